"""Write a state dict in torch's layout, and check one before any of it is loaded."""

import copy
import functools
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from typing import Any

import numpy as np
import torch

from polyopt import CheckpointError
from polyopt.adapter import (
    CODES,
    Deferred,
    Dialect,
    ParamState,
    Spec,
    Stepper,
    as_numpy,
    check_master,
    compact_specs,
    fill_state,
    from_stored,
    listing,
)
from polyopt.frameworks.torch import bitsandbytes
from polyopt.frameworks.torch.optimizers import DIALECTS, LATE_ARGUMENTS
from polyopt.frameworks.torch.state_dict import MASTER
from polyopt_torch.backend import BACKEND
from polyopt_torch.groups import GroupDict
from polyopt_torch.shown import Shown


def _snapshot(entry: Any) -> Any:
    """Copy the counts, so that all of them stay those of one step."""
    if isinstance(entry, dict):
        return {key: _snapshot(value) for key, value in entry.items()}
    return entry.clone() if isinstance(entry, torch.Tensor) and not entry.ndim else entry


def pack(
    groups: Iterable[GroupDict], state: Mapping[Any, Any], counted: Container[int]
) -> dict[str, Any]:
    """Return a state dict: the groups and the state, with a number for each parameter.

    `counted` has the ids of the parameters whose "step" is ours.
    """
    numbers: dict[int, int] = {}
    places: dict[int, tuple[torch.device, torch.dtype | None]] = {}
    packed, first = [], 0
    for group in groups:
        params = group["params"]
        # As in torch, a parameter that a group lists twice has the number of its last place.
        numbers |= {id(p): at for at, p in enumerate(params, first) if id(p) not in numbers}
        packed.append(group | {"params": [numbers[id(param)] for param in params]})
        first += len(params)
        dtype = torch.float32 if group.get("fused") else None
        beside = group.get("fused") or group.get("capturable")
        for param in (each for each in params if id(each) in counted):
            places[numbers[id(param)]] = param.device if beside else torch.device("cpu"), dtype
    entries = {
        numbers[id(key)] if isinstance(key, torch.Tensor) else key: _snapshot(entry)
        for key, entry in list(state.items())
    }
    for number, (device, dtype) in places.items():  # torch's own classes expect the count there.
        step = entries[number].get("step") if isinstance(entries.get(number), dict) else None
        if isinstance(step, torch.Tensor) and not step.is_meta:
            entries[number]["step"] = step.to(device, dtype, non_blocking=step.is_cpu)
    return {"state": entries, "param_groups": packed}


def check_outline(state_dict: Mapping[str, Any], groups: list[GroupDict]) -> None:
    if not {"state", "param_groups"} <= state_dict.keys():
        raise CheckpointError(
            "An optimizer's state dict has the keys 'state' and 'param_groups', but this one has "
            f"{listing(state_dict)}. Pass the entry that optimizer.state_dict() returned."
        )
    saved_groups = state_dict["param_groups"]
    sizes, saved_sizes = (
        [len(group["params"]) for group in each] for each in (groups, saved_groups)
    )
    if sizes != saved_sizes:
        raise CheckpointError(
            f"The optimizer's groups have {sizes} parameters, but the saved groups have "
            f"{saved_sizes}. Build the groups of the saved run."
        )
    names, saved_names = (
        [name for group in each for name in group.get("param_names", ())]
        for each in (groups, saved_groups)
    )
    if names != saved_names and set(names) == set(saved_names):
        here, there = next(
            pair for pair in zip(names, saved_names, strict=True) if pair[0] != pair[1]
        )
        raise CheckpointError(
            f"The optimizer has parameter {here!r} where the saved one had {there!r}, and would "
            "take its state. List the parameters in the saved order."
        )


def from_bitsandbytes(state_dict: dict[str, Any]) -> dict[str, Any]:
    """Return a state dict of its Adam or AdamW in the terms of torch's AdamW, and others as is."""
    borrow = functools.partial(as_numpy, BACKEND, tensor_type=torch.Tensor)
    state = {
        key: bitsandbytes.dequantized(each, borrow) if isinstance(each, Mapping) else each
        for key, each in state_dict["state"].items()
    }
    entries = [each for each in state.values() if isinstance(each, dict) and each]
    if any("state1" in each for each in entries):
        bitsandbytes.check_is_adam(state_dict["param_groups"], dict(enumerate(entries)))
    if not entries or any(each.keys() != {"step", *bitsandbytes.MOMENTS} for each in entries):
        return state_dict
    for each in entries:
        each.update({new: each.pop(old) for old, new in bitsandbytes.MOMENTS.items()})
    usual = {"amsgrad": False, "maximize": False, "decoupled_weight_decay": True}
    groups = [
        {key: x for key, x in group.items() if key not in bitsandbytes.MARKS} | usual
        for group in state_dict["param_groups"]
    ]
    return {"state": state, "param_groups": groups}


def check_native_group(saved: GroupDict, dialect: Dialect, number: int) -> None:
    """Raise unless a saved group has the settings of `dialect`, and of no other class."""
    needed = dialect.arguments.keys() - LATE_ARGUMENTS
    missing = needed - saved.keys()
    # Wrappers such as SAM keep keys of their own in a group, so only a whole set tells of a class.
    foreign = {
        name
        for other in DIALECTS.values()
        if missing or needed <= other.arguments.keys() <= {*saved, *LATE_ARGUMENTS}
        for name in (other.arguments.keys() & saved.keys()) - dialect.arguments.keys()
    }
    if missing or foreign:
        raise CheckpointError(
            f"Saved group {number} is not one of {dialect.name}: it lacks "
            f"{listing(sorted(missing))} and has {listing(sorted(foreign))} besides. Build the "
            "optimizer of the saved run."
        )


def check_no_strays(remaining: Iterable[Any]) -> None:
    """Raise if state is left over that belongs to a parameter."""
    if stray := [key for key in remaining if isinstance(key, int)]:
        raise CheckpointError(
            f"The state dict has state for the parameters {listing(stray)}, which are in none of "
            "its groups. Check how it was edited."
        )


def _brought(value: Any, param: torch.Tensor, key: object = None) -> Any:
    """Copy a user's own state. As in torch, its tensors go to the parameter's device and type."""
    if isinstance(value, dict):
        return {name: _brought(each, param, name) for name, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_brought(each, param) for each in value)
    if not isinstance(value, torch.Tensor):
        return copy.deepcopy(value)
    if key == "step":
        return value.detach().clone()
    # torch would also round a tensor of integers to the parameter's type.
    floating = value.is_floating_point() and param.is_floating_point()
    return value.detach().to(param.device, param.dtype if floating else value.dtype, copy=True)


class SavedEntry:
    """One parameter's saved entries, checked."""

    def __init__(
        self, stepper: Stepper, shown: Shown, entry: Any, known: ParamState | None
    ) -> None:
        name = shown.slot.name
        if not isinstance(entry, Mapping):
            raise CheckpointError(
                f"The saved state of parameter {name!r} must be a dictionary, but is a "
                f"{type(entry).__name__}. Check how the state dict was edited."
            )
        # Rebuilding a flattened state dict, torch gives an empty dictionary for a missing key.
        ours = shown.keys() if entry else set()
        entry = {k: x for k, x in entry.items() if k not in ours or not isinstance(x, dict) or x}
        checked = shown.check(entry, known)
        filled = shown.can_train and any(each is not None for each in entry.values())
        # Where a class keeps no count, the user's keys may be all that an entry has.
        if checked is None and filled and shown.counters():
            raise CheckpointError(
                f"The saved state of parameter {name!r} has the entries {listing(entry)}, which "
                f"are not those of {shown.rule.name}. Build the optimizer of the saved run."
            )
        blank = [k for k, each in entry.items() if isinstance(each, torch.Tensor) and each.is_meta]
        if blank and not shown.slot.param.is_meta:
            raise CheckpointError(
                f"The saved {listing(blank)} of parameter {name!r} must have values, but the meta "
                "device keeps none. Load a state dict of a run that has them."
            )
        check_master(stepper, shown.slot, checked.master if checked else None)
        shown.slot.stream = (known and known.stream) or shown.slot.stream
        self.shown, self._entry, self._checked = shown, entry, checked
        self._others = {key: value for key, value in entry.items() if key not in ours}
        self._follows_param = stepper.state_follows_param
        self.has_master = checked is not None and checked.master is not None
        stepped = checked is not None or bool(known and known.step)
        self.has_half_precision_steps = stepped and BACKEND.is_half(shown.slot.param)
        tensors = [entry[key] for key in ours if isinstance(entry.get(key), torch.Tensor)]
        self.is_half = any(map(BACKEND.is_half, tensors))

    def store(self, state: defaultdict[Any, Any]) -> Shown:
        """Copy our entries into a new slot, and the user's own into `state`."""
        slot, param = self.shown.slot, self.shown.slot.param
        specs = {}
        if self._checked is not None:
            stored, compact = BACKEND.spec(param), compact_specs(BACKEND, slot, self.shown.rule)
            for each in self.shown.layout().fields:
                if each.sources:
                    dtype = stored.dtype if self._follows_param else each.spec.dtype
                    specs[each.entry.key] = compact.get(
                        each.sources[0], Spec(each.spec.shape, dtype)
                    )
            if self._checked.master is not None:
                specs[MASTER] = Spec(stored.shape, "float32")
        copies = {key: BACKEND.empty(spec, param) for key, spec in specs.items()}
        for key, tensor in copies.items():
            saved = self._entry[key]
            value = torch.as_tensor(np.asarray(saved) if isinstance(saved, Deferred) else saved)
            dtypes = {BACKEND.spec(value).dtype, specs[key].dtype}
            if len(dtypes) > 1 and dtypes & CODES.keys() and not param.is_meta:
                values = from_stored(BACKEND.borrow(value), BACKEND.spec(param).shape)
                fill_state(BACKEND, slot, tensor, values)
            elif not param.is_meta:
                BACKEND.assign(tensor, value.to_dense() if value.is_sparse else value)
        if self._others:
            state[param].update(_brought(self._others, param))
        return self.shown.filled(copies, self._checked)
