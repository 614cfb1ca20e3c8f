"""Write a state dict in torch's layout, and check one before any of it is loaded."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from polyopt.adapter.conventions import TORCH_MASTER
from polyopt.adapter.storage import check_master
from polyopt.dialects.codec import ParameterState
from polyopt.dialects.dialect import Dialect
from polyopt.dialects.torch import DIALECTS, LATE_ARGUMENTS
from polyopt.errors import CheckpointError, listing
from polyopt.optimizer import Stepper
from polyopt.state import Spec
from polyopt_torch.backend import BACKEND
from polyopt_torch.mirror import Shown

ParamGroup = dict[str, Any]


def _unshared(entry: Any) -> Any:
    """Counts are views of one buffer, which some savers refuse."""
    if isinstance(entry, dict):
        return {key: _unshared(value) for key, value in entry.items()}
    return entry.clone() if isinstance(entry, torch.Tensor) and not entry.ndim else entry


def pack(groups: Iterable[ParamGroup], state: Mapping[Any, Any]) -> dict[str, Any]:
    """Return a state dict: the groups and the state, with a number for each parameter."""
    numbers: dict[int, int] = {}
    packed = [
        group | {"params": [numbers.setdefault(id(each), len(numbers)) for each in group["params"]]}
        for group in groups
    ]
    entries = {
        numbers[id(key)] if isinstance(key, torch.Tensor) else key: _unshared(entry)
        for key, entry in state.items()
    }
    return {"state": entries, "param_groups": packed}


def check_outline(state_dict: Mapping[str, Any], groups: list[ParamGroup]) -> None:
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


def check_native_group(saved: ParamGroup, dialect: Dialect, number: int) -> None:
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


class Arrival:
    """One parameter's saved entries, checked."""

    def __init__(
        self, stepper: Stepper, shown: Shown, entry: Any, known: ParameterState | None
    ) -> None:
        name = shown.slot.name
        if not isinstance(entry, Mapping):
            raise CheckpointError(
                f"The saved state of parameter {name!r} must be a dictionary, but is a "
                f"{type(entry).__name__}. Check how the state dict was edited."
            )
        checked = shown.check(entry, known)
        filled = shown.can_train and any(each is not None for each in entry.values())
        if checked is None and filled and shown.layout().fields:
            raise CheckpointError(
                f"The saved state of parameter {name!r} has the entries {listing(entry)}, which "
                f"are not those of {shown.rule.name}. Build the optimizer of the saved run."
            )
        check_master(stepper, shown.slot, checked.master if checked else None)
        self.shown, self._entry, self._checked = shown, entry, checked
        self._others = {
            key: value
            for key, value in entry.items()
            if not (shown.can_train and shown.is_ours(key, shown.layout()))
        }
        self._follows_param = stepper.state_follows_param

    def store(self, state: defaultdict[Any, Any]) -> None:
        """Copy our entries into the slot, and the user's own into `state`."""
        param = self.shown.slot.param
        stored, specs = BACKEND.spec(param), {}
        if self._checked is not None:
            for each in self.shown.layout().fields:
                if each.sources:
                    dtype = stored.dtype if self._follows_param else each.spec.dtype
                    specs[each.entry.key] = Spec(each.spec.shape, dtype)
            if self._checked.master is not None:
                specs[TORCH_MASTER] = Spec(stored.shape, "float32")
        copies = {key: BACKEND.empty(spec, param) for key, spec in specs.items()}
        for key, tensor in copies.items():
            value = torch.as_tensor(self._entry[key])
            BACKEND.assign(tensor, value.to_dense() if value.is_sparse else value)
        self.shown.fill(copies, self._checked)
        if self._others:
            state[param] = copy.deepcopy(self._others)
