"""State for Paddle's flex checkpoints, which are loaded in place."""

from collections.abc import Mapping
from typing import Any

import paddle

from polyopt import CheckpointError, Rule
from polyopt.adapter import KEY, Array, Stored
from polyopt_paddle.accumulator_views import key_prefix
from polyopt_paddle.accumulators import Accumulators, named_rules
from polyopt_paddle.state_dicts import layout_of


def _sharded(key: str, tensor: Array, weight: Any | None) -> Any:
    """Describe a tensor that is divided like `weight`, or that each process has whole."""
    shape = tuple(tensor.shape)
    whole, offset = (shape, (0,) * len(shape))
    if weight is not None:
        whole, offset = tuple(weight.global_shape), tuple(weight.global_offset)
    return paddle.distributed.ShardedWeight(key, tensor, shape, whole, offset)


def sharded_state_dict(
    state: Accumulators, weights: Mapping[str, Any], with_record: bool
) -> dict[str, Any]:
    """Return the state under the keys of the model's own `sharded_state_dict`."""
    rules = named_rules(state.groups)
    dialect = state.groups.dialect(dict.fromkeys(rules.values()))
    # Of a tied weight's keys, Paddle's AdamW takes the first in sorted order.
    keys = {weights[key].local_tensor.name: key for key in sorted(weights, reverse=True)}
    prefix, found = key_prefix(state), {}
    for live, rule in rules.items():
        if (slot := state.holder(live, rule, always=with_record)) is None:
            continue
        if live.name not in keys:
            raise CheckpointError(
                f"Parameter {live.name!r} has state, but is not in the model's sharded_state_dict. "
                "Pass that of every layer that the optimizer trains."
            )
        key, slot = keys[live.name], state.as_saved(slot, rule)
        weight, entries = weights[key], state.entries(live, slot, rule, dialect)
        for each in layout_of(slot, rule, dialect).fields:
            tensor, name = entries[each.entry.key], f"{key}.{prefix}{each.entry.key}_0"
            follows = tensor.shape == slot.param.shape and (
                isinstance(each.entry, Stored) or getattr(each.entry, "shape", None) == "param"
            )
            is_sliced = tuple(weight.local_shape) != tuple(weight.global_shape)
            if each.sources and is_sliced and not follows:
                raise CheckpointError(
                    f"A flex checkpoint cannot divide {name!r}, of shape {tensor.shape}, like its "
                    f"parameter, of shape {slot.param.shape}. Save each rank's state_dict() "
                    "instead, or for int8 state use state_dtype='bfloat16'."
                )
            found[name] = _sharded(name, tensor, weight if follows else None)
        if slot.master is not None:
            found[f"{key}.w_0"] = _sharded(f"{key}.w_0", slot.master, weight)
        if with_record and (slot.stream or type(rule).to_eval is not Rule.to_eval):
            name = f"{key}.{KEY}_0"
            found[name] = _sharded(name, state.progress(live, slot), None)
    return found
