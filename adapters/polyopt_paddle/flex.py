"""The state for a flex checkpoint, which says of each tensor where it lies in the whole.

Such a checkpoint does not record the rules, so the optimizer must be built as the saved run's was.
If that had `master_weights=True` and this one has no precision argument, Paddle 3.3 raises a
KeyError for `polyopt_0`. A schedule-free rule loads even then, and goes on with stochastic
rounding.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import paddle

from polyopt import CheckpointError, Rule
from polyopt.adapter import KEY, Array, Field, ParamState, Partition, Stored
from polyopt.frameworks.paddle import state_dict as codec
from polyopt_paddle import private
from polyopt_paddle.backend import BACKEND
from polyopt_paddle.engines import SLICE_PREFIX
from polyopt_paddle.pieces import stored_arrays
from polyopt_paddle.state import ExposedState, layout_of


def _whole(key: str, tensor: Array) -> Any:
    shape = tuple(tensor.shape)
    return paddle.distributed.ShardedWeight(key, tensor, shape, shape, (0,) * len(shape))


def _in_box(key: str, tensor: Array, whole: Any, offset: Any) -> Any:
    shape = tuple(tensor.shape)
    return paddle.distributed.ShardedWeight(key, tensor, shape, tuple(whole), tuple(offset))


def _in_range(key: str, tensor: Array, ranges: Partition, whole: Any, offset: Any) -> Any:
    """Describe a flat range of a box of the shape `ranges.shape`. Padding is left out."""
    assert ranges.box
    (own,) = ranges.box
    flat = private.slice_view(BACKEND.xp.reshape(tensor, (-1,)), 0, len(own))
    return paddle.distributed.ShardedWeight(
        key, flat, ranges.shape, tuple(whole), tuple(offset), True, slice(own.start, own.stop)
    )


def _like_weight(key: str, tensor: Array, weight: Any, ranges: Partition | None) -> Any:
    if ranges is None:
        return _in_box(key, tensor, weight.global_shape, weight.global_offset)
    return _in_range(key, tensor, ranges, weight.global_shape, weight.global_offset)


def _piece(key: str, tensor: Array, partition: Partition) -> Any:
    """Describe state that the runtime has divided in a way of its own."""
    if tensor.size == math.prod(partition.shape):
        return _whole(key, BACKEND.xp.reshape(tensor, partition.shape))
    if partition.is_flat:
        return _in_range(key, tensor, partition, partition.shape, [0] * len(partition.shape))
    assert partition.box
    tensor = BACKEND.xp.reshape(tensor, partition.local_shape)
    return _in_box(key, tensor, partition.shape, [each.start for each in partition.box])


def _is_like_param(each: Field, tensor: Array, state: ParamState) -> bool:
    by_entry = isinstance(each.entry, Stored) or getattr(each.entry, "shape", None) == "param"
    return by_entry and tensor.shape == state.param.shape


def save_sharded_state(
    exposed: ExposedState,
    weights: Mapping[str, Any],
    with_metadata: bool,
    ranges_of: Callable[[Array], Partition | None],
) -> dict[str, Any]:
    """Return the state under the keys of the model's sharded `weights`.

    `ranges_of` gives the pieces of a parameter for which the optimizer has a flat slice.
    """
    rules = exposed.groups.rules_by_state()
    dialect = exposed.groups.dialect(rules.values())
    optimizer_name = private.optimizer_name(exposed.groups.optimizer)
    # Of a tied weight's keys, Paddle's AdamW takes the first in sorted order.
    weight_keys = {weights[key].local_tensor.name: key for key in sorted(weights, reverse=True)}
    saved = []
    for live, rule in rules.items():
        state, ranges = exposed.visible(live, rule, always=with_metadata), ranges_of(live.param)
        if state is None or (ranges and ranges.box is None):
            continue
        if (weight_key := weight_keys.get(live.name.removeprefix(SLICE_PREFIX))) is None:
            raise CheckpointError(
                f"Parameter {live.name!r} has state, but is not in the model's sharded_state_dict. "
                "Pass that of every layer that the optimizer trains."
            )
        state = exposed.as_saved(state, rule)
        weight, entries = weights[weight_key], exposed.entries(live, state, rule, dialect)
        is_divided = ranges or tuple(weight.local_shape) != tuple(weight.global_shape)
        stored = stored_arrays(state, rule) if state.partition else {}
        for each in layout_of(state, rule, dialect).fields:
            tensor = entries[each.entry.key]
            key = codec.flex_key(weight_key, each.entry.key, optimizer_name)
            own = stored.get(each.sources[0]) if each.sources else None
            if own and not own.is_like_param:
                saved += [_piece(key, tensor, own.partition)] if tensor.size else []
            elif _is_like_param(each, tensor, state):
                saved.append(_like_weight(key, tensor, weight, ranges))
            elif each.sources and is_divided:
                raise CheckpointError(
                    f"A flex checkpoint cannot divide {key!r}, of shape {tensor.shape}, like its "
                    f"parameter, of shape {state.param.shape}. Save each rank's state_dict() "
                    "instead, or for int8 state use state_dtype='bfloat16'."
                )
            else:
                saved.append(_whole(key, tensor))
        if state.master is not None:
            key = codec.flex_key(weight_key, codec.FLEX_MASTER)
            saved.append(_like_weight(key, state.master, weight, ranges))
        if with_metadata and (state.stream or type(rule).to_eval is not Rule.to_eval):
            saved.append(
                _whole(codec.flex_key(weight_key, KEY), exposed.flex_progress(live, state))
            )
    return {each.key: each for each in saved}
