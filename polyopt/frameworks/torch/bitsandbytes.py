"""The 8-bit state of bitsandbytes: indices into a table, and the largest value of each block."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from polyopt.errors import CheckpointError
from polyopt.formats.arrays import Deferred
from polyopt.model.arrays import NumpyArray

MARKS = ("alpha", "t_alpha", "t_beta3")  # Newer versions leave AdEMAMix's keys in every group.
MOMENTS = {"state1": "exp_avg", "state2": "exp_avg_sq"}
_NESTED = "__bnb_optimizer_quant_state__"
_BLOCKS = (256, 2048)  # elements, by version


def _values(codes: NumpyArray, table: NumpyArray, largest: NumpyArray, block: int) -> NumpyArray:
    values = np.zeros((len(largest), block), np.float32)
    flat = values.reshape(-1)[: codes.size]
    flat[:] = table[codes.reshape(-1)]
    values *= largest[:, None]
    return flat.reshape(codes.shape)


def dequantized(
    entry: Mapping[str, Any], as_array: Callable[[Any], NumpyArray] = np.asarray
) -> dict[str, Any]:
    """Return one parameter's state with float32 moments, which are made when they are needed."""
    found = dict(entry)
    if isinstance(found.get(_NESTED), Mapping):
        found |= found.pop(_NESTED)
    if len(getattr(found.get("absmax1"), "shape", ())) == 2:
        return found  # AdEMAMix stacks two averages, and `check_is_adam` refuses it.
    for number in "12":
        keys = f"state{number}", f"qmap{number}", f"absmax{number}"
        if not found.keys() >= set(keys):
            continue
        codes, table, largest = (as_array(found.pop(key)) for key in keys)
        fitting = [x for x in _BLOCKS if largest.shape == (-(-codes.size // x),)]
        if codes.dtype != np.uint8 or table.shape != (256,) or not fitting:
            raise CheckpointError(
                f"The 8-bit {keys[0]!r} of bitsandbytes must be uint8, with a table of 256 and one "
                f"{keys[2]!r} for each {_BLOCKS[0]} elements. It is {codes.dtype} of shape "
                f"{codes.shape}, with {table.shape} and {largest.shape}. Save the run again, or "
                "pass --drop-optimizer to move the weights alone."
            )
        compute = functools.partial(_values, codes, table, largest, fitting[0])
        found[keys[0]] = Deferred(codes.shape, np.float32, compute)
    return found


def unread_class(
    groups: Sequence[Mapping[str, Any]], entries: Mapping[Any, Mapping[str, Any]]
) -> str | None:
    """Say which class of bitsandbytes wrote a state dict and what shows it, unless that is Adam."""
    keys = set[str]().union(*entries.values())
    if any("max_unorm" in group for group in groups):
        return "PytorchLARS, since its groups have 'max_unorm'"
    if "state1" not in keys:
        return None
    if "unorm_vec" in keys:
        return f"{'LAMB' if 'state2' in keys else 'LARS'}, since it has 'unorm_vec'"
    if "state2" not in keys:
        return "Lion, SGD, RMSprop or Adagrad, which all save one 'state1' and not their name"
    if any(len(group.get("betas", ())) == 3 for group in groups):
        return "AdEMAMix, since it has three betas"
    return None


def check_is_adam(
    groups: Sequence[Mapping[str, Any]], entries: Mapping[Any, Mapping[str, Any]]
) -> None:
    """Raise if a class of bitsandbytes other than Adam or AdamW wrote this state dict."""
    if found := unread_class(groups, entries):
        raise CheckpointError(
            f"The optimizer's state is that of bitsandbytes' {found}. Of bitsandbytes, only Adam "
            "and AdamW are read. Go on with a new optimizer: --drop-optimizer moves the weights "
            "alone."
        )


def as_adamw(state_dict: dict[str, Any], as_array: Callable[[Any], NumpyArray]) -> dict[str, Any]:
    """Return a state dict of bitsandbytes' Adam or AdamW as torch's AdamW, and any other as is."""
    state = {
        key: dequantized(each, as_array) if isinstance(each, Mapping) else each
        for key, each in state_dict["state"].items()
    }
    entries = [each for each in state.values() if isinstance(each, dict) and each]
    if any("state1" in each for each in entries):
        check_is_adam(state_dict["param_groups"], dict(enumerate(entries)))
    if not entries or any(each.keys() != {"step", *MOMENTS} for each in entries):
        return state_dict
    for each in entries:
        each.update({new: each.pop(old) for old, new in MOMENTS.items()})
    usual = {"amsgrad": False, "maximize": False, "decoupled_weight_decay": True}
    groups = [
        {key: x for key, x in group.items() if key not in MARKS} | usual
        for group in state_dict["param_groups"]
    ]
    return {"state": state, "param_groups": groups}
