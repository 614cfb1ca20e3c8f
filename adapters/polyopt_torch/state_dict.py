"""Save and load a live optimizer's state dict. A load checks everything before it changes anything.

The keys are those of the codec in `polyopt.frameworks.torch.state_dict`, which also serves files.
"""

import abc
import copy
import functools
from collections.abc import Container, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from polyopt import CheckpointError
from polyopt.adapter import (
    CODES,
    KEY,
    Deferred,
    Metadata,
    ParamGroup,
    ParamState,
    Spec,
    Stepper,
    as_numpy,
    check_master,
    compact_specs,
    fill_state,
    from_stored,
    ignored_keys,
    listing,
    warn_of_nearest_rounding,
)
from polyopt.frameworks.torch import bitsandbytes
from polyopt.frameworks.torch.state_dict import PIECES, counter_names, read_group
from polyopt_torch import fsdp1, private, unsafe
from polyopt_torch.backend import BACKEND
from polyopt_torch.base import BaseOptimizer
from polyopt_torch.flat import FLAT_BUFFERS, taken_apart
from polyopt_torch.groups import GroupDict, is_meta, param_states_of, within_range
from polyopt_torch.state import (
    Pair,
    can_train,
    entry_in,
    keys_for,
    layout_for,
    read_entry,
    stand_in,
    up_to_date,
    write_entry,
)
from polyopt_torch.watched_state import WatchedState, release

_NOT_LOADED = ("params", "param_names", "state_dtype", "rounding")
_CPU = torch.device("cpu")
_as_array = functools.partial(as_numpy, BACKEND, tensor_type=torch.Tensor)


class Saveable(BaseOptimizer):
    """Adds `state_dict` and `load_state_dict` to the step."""

    @abc.abstractmethod
    def _merge_group(
        self, index: int, saved: GroupDict, metadata: Metadata | None, name: str
    ) -> GroupDict:
        """Check a saved group, and return the live group that loading it gives.

        `name` is that of its first parameter.
        """

    @abc.abstractmethod
    def _saved_group(self, group: GroupDict, param_states: list[ParamState]) -> GroupDict:
        """Return a group as a state dict has it, with our entry."""

    def _saved(self) -> tuple[list[GroupDict], Mapping[Any, Any]]:
        """Return the groups and the state as a state dict has them, and change nothing.

        Unless that is exactly a native class's, the state gets the keys that the present options
        call for, and the groups get our entry.
        """
        groups = self._stored("param_groups")
        if not self._stepper.has_own_precision:
            return groups, self.state
        if self._given_groups:
            groups = self._given_groups.edited(groups)
        state = dict(self.state)
        param_states = param_states_of(groups, self._groups.all_states())
        pairs = self._pairs_afresh(groups, param_states)
        # What `state` holds, under the keys that it has there. Edits are not yet taken over.
        held = {each: (group, each) for each, group in self._view.groups.items()}
        held |= self._view.edits(state, pairs)
        for group, param_state in pairs:
            before, latest = held.get(param_state, (group, param_state))
            if before.dialect is not group.dialect and latest.started:
                ours = keys_for(before, latest) | layout_for(before, latest).keys
                others = {k: x for k, x in entry_in(state, latest).items() if k not in ours}
                state[latest.param] = write_entry(group, latest) | others
        saved = [
            self._saved_group(group, [up_to_date(held[x][1] if x in held else x) for x in states])
            for group, states in zip(groups, param_states, strict=True)
        ]
        return saved, state

    @property
    def param_groups(self) -> list[GroupDict]:
        """torch's `param_groups`.

        torch looks in a flattened state dict for the keys that it finds here. It is shown the
        saved form, which may have our entry, and has no rule.
        """
        own = self if "param_groups" in vars(self) else self._unwrapped()
        groups: list[GroupDict] | None = vars(own).get("param_groups")
        if groups is None:
            raise AttributeError("The optimizer has no param_groups until its constructor has run.")
        stepper = vars(own).get("_stepper")
        if stepper is None or not (stepper.has_own_precision or stepper.takes_norm):
            return groups  # A native class could take its place.
        reader = unsafe.reading_function()
        unsafe.refuse_replacement(own, reader)
        return own._saved()[0] if reader == private.UNFLATTEN_FUNCTION else groups

    @param_groups.setter
    def param_groups(self, groups: list[GroupDict]) -> None:
        vars(self._unwrapped())["param_groups"] = groups

    def _pairs_afresh(
        self, groups: list[GroupDict], param_states: list[list[ParamState]]
    ) -> list[Pair]:
        """Like `_pairs`, for groups that are not yet the optimizer's own."""
        known: dict[Any, ParamGroup] = {}
        self._set_precision(groups, param_states)
        parsed = [
            replace(self._parse_group(group, known), parameters=states)
            for group, states in zip(groups, param_states, strict=True)
        ]
        return self._pairs(self._split(parsed))

    def _listed_params(self) -> list[torch.Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def state_dict(self) -> dict[str, Any]:
        """Return the state in torch's layout. Its large tensors are the live ones."""
        for hook in private.hooks(self, "state_dict_pre"):
            hook(self)
        with self._stepper.lock:
            published = self._view.groups.items()
            # A group's keys for counts are the same for all its parameters.
            one_each = {id(group): (group, each) for each, group in published}
            counting = {
                key for key, pair in one_each.items() if "step" in counter_names(layout_for(*pair))
            }
            counted = {id(each.param) for each, group in published if id(group) in counting}
            groups, state = self._saved()
            if fsdp1.is_being_gathered(self._listed_params()):
                state = fsdp1.with_equal_keys(state, self._pairs(self._current_groups()))
            saved = _pack(groups, state, counted)
        for post_hook in private.hooks(self, "state_dict_post"):
            saved = post_hook(self, saved) or saved
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a copy of a state dict. If anything does not fit, raise and change nothing.

        Args:
            state_dict: That of a polyopt optimizer, or of the native class with the same update.
        """
        state_dict = dict(state_dict)
        for hook in private.hooks(self, "load_state_dict_pre"):
            state_dict = hook(self, state_dict) or state_dict
        with self._stepper.lock:
            self._unwrapped()._synchronize()
            self._groups.forget()  # The stepper is about to see other groups, even if they fail.
            self._unwrapped()._parts.look_for_zero(self)
            fsdp1.describe_fsdp1(self._listed_params())
            self._unwrapped()._load(state_dict)
        for post_hook in private.hooks(self, "load_state_dict_post"):
            post_hook(self)

    def _load(self, state_dict: dict[str, Any]) -> None:
        """Build new groups and state, and then put them in the place of the old."""
        _check_parameters(state_dict, self.param_groups)
        state_dict, stepper = bitsandbytes.as_adamw(state_dict, _as_array), self._stepper
        param_states = param_states_of(self.param_groups)
        owners: dict[Any, ParamState] = {}  # by their keys in the state dict
        progress: dict[int, ParamState | None] = {}  # by the ids of the parameters
        groups, metadata = [], []
        for index, saved in enumerate(copy.deepcopy(state_dict["param_groups"])):
            states = param_states[index]
            own_metadata, recorded = read_group(saved)
            if own_metadata:
                metadata.append(own_metadata)
                progress.update(zip([id(each.param) for each in states], recorded, strict=True))
            owners.update(zip(saved["params"], states, strict=True))
            name = states[0].name if states else ""
            groups.append(self._loaded_group(index, saved, own_metadata, name))

        entries = {owners[key]: each for key, each in state_dict["state"].items() if key in owners}
        others = {key: each for key, each in state_dict["state"].items() if key not in owners}
        checked: list[Pair] = []  # These still hold the state dict's tensors.
        users_own = []
        pairs = self._pairs_afresh(groups, param_states)
        padding = fsdp1.padding_keys(pairs)
        for group, blank in pairs:
            known = progress.get(id(blank.param))
            param_state, rest = _check_entry(stepper, group, blank, entries.get(blank, {}), known)
            checked.append((group, param_state))
            rest = {key: x for key, x in rest.items() if key not in padding or x.any()}
            users_own.append((blank.param, rest))
        _check_no_strays(others)

        state = WatchedState.of(others)
        for param, rest in users_own:
            if rest:
                state[param].update(_copy_of_users_own(rest, param))
        copied = [(group, _copy_of_state(stepper, group, each)) for group, each in checked]
        before = dict(vars(self))
        try:
            self._attach(stepper, [param_state for _, param_state in copied])
            self._view.publish(state, copied)
            self.__setstate__({"state": state, "param_groups": groups})
        except BaseException:  # A subclass's own `__setstate__` may refuse.
            vars(self).update(before)
            raise
        release([before["state"]])
        stepper.invalidate_plan()
        stepper.evaluating = any(each.evaluating for each in metadata)
        _follow_saved_rounding(stepper, [each for _, each in checked], progress, metadata)

    def _loaded_group(
        self, index: int, saved: GroupDict, metadata: Metadata | None, name: str
    ) -> GroupDict:
        """Return the live group for a copy of a saved one, or raise if it does not fit."""
        live = self.param_groups[index]
        kept: GroupDict = {key: live[key] for key in _NOT_LOADED if key in live}
        saved.pop(KEY, None)
        saved.pop("state_dtype", None)
        # These arguments are this optimizer's, even where a wrapper has put them into groups.
        followed = {"sparse", *self._followed_keys(live)}  # `_merge_group` checks the first.
        for key in ("rounding", *ignored_keys(saved, followed, self._dialect is not None)):
            saved.pop(key, None)
        lr = saved.get("lr")
        if isinstance(lr, torch.Tensor) and lr.is_cpu and isinstance(live["lr"], torch.Tensor):
            # An lr that a file brought to the CPU goes back, or a graph would hold it fixed.
            kept["lr"] = lr.to(live["lr"].device)
        elif lr is not None:
            kept["lr"] = lr
        if is_meta(lr):
            saved["lr"] = self._placeholder_lr(live)
        try:
            group = self._merge_group(index, within_range(saved), metadata, name) | kept
            self._rule_of(group)
        except (TypeError, ValueError) as error:
            raise CheckpointError(str(error)) from None
        return group


def _snapshot(entry: Any) -> Any:
    """Copy the counts, so that all of them stay those of one step."""
    if isinstance(entry, dict):
        return {key: _snapshot(value) for key, value in entry.items()}
    return entry.clone() if isinstance(entry, torch.Tensor) and not entry.ndim else entry


def _pack(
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
        for param in [each for each in params if id(each) in counted]:
            places[numbers[id(param)]] = param.device if beside else _CPU, dtype
    entries = {
        numbers[id(key)] if isinstance(key, torch.Tensor) else key: _snapshot(entry)
        for key, entry in list(state.items())
    }
    for number, (device, dtype) in places.items():  # torch's own classes expect the count there.
        step = entries[number].get("step") if isinstance(entries.get(number), dict) else None
        if not isinstance(step, torch.Tensor) or (device is _CPU and step.is_cpu):
            continue
        if not step.is_meta:
            entries[number]["step"] = step.to(device, dtype, non_blocking=step.is_cpu)
    return {"state": entries, "param_groups": packed}


def _check_parameters(state_dict: Mapping[str, Any], groups: list[GroupDict]) -> None:
    """Raise unless a state dict has the parameters of these groups, in the same order."""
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


def _check_no_strays(remaining: Iterable[Any]) -> None:
    """Raise if state is left over that belongs to a parameter."""
    if stray := [key for key in remaining if isinstance(key, int)]:
        raise CheckpointError(
            f"The state dict has state for the parameters {listing(stray)}, which are in none of "
            "its groups. Check how it was edited."
        )


def _check_entry(
    stepper: Stepper, group: ParamGroup, blank: ParamState, entry: Any, known: ParamState | None
) -> tuple[ParamState, dict[str, Any]]:
    """Return a parameter's state with the saved values themselves, and the user's own keys."""
    name = blank.name
    if not isinstance(entry, Mapping):
        raise CheckpointError(
            f"The saved state of parameter {name!r} must be a dictionary, but is a "
            f"{type(entry).__name__}. Check how the state dict was edited."
        )
    # Rebuilding a flattened state dict, torch gives an empty dictionary for a missing key.
    ours = keys_for(group, blank) if entry else set()
    entry = {k: x for k, x in entry.items() if k not in ours or not isinstance(x, dict) or x}
    blank.stream = (known and known.stream) or blank.stream
    param_state = read_entry(group, blank, entry, known)
    has_values = can_train(blank) and any(each is not None for each in entry.values())
    # Where a class keeps no count, the user's keys may be all that an entry has.
    if has_values and not param_state.started and counter_names(layout_for(group, blank)):
        raise CheckpointError(
            f"The saved state of parameter {name!r} has the entries {listing(entry)}, which "
            f"are not those of {group.rule.name}. Build the optimizer of the saved run."
        )
    on_meta = [key for key, value in entry.items() if is_meta(value)]
    if on_meta and not blank.param.is_meta:
        raise CheckpointError(
            f"The saved {listing(on_meta)} of parameter {name!r} must have values, but the meta "
            "device keeps none. Load a state dict of a run that has them."
        )
    if param_state.master is not None:
        check_master(stepper, blank, stand_in(param_state.master))
    return param_state, {key: value for key, value in entry.items() if key not in ours}


def _copy_of_state(stepper: Stepper, group: ParamGroup, saved: ParamState) -> ParamState:
    """Return the state with new tensors, on the parameter's device and in this run's dtypes."""
    result = saved.copy()
    if not saved.started:
        return result
    param, is_flat = BACKEND.spec(saved.param), taken_apart(group.rule, saved)
    compact = {} if is_flat else compact_specs(BACKEND, saved, group.rule)
    for field in layout_for(group, saved).fields:
        for name in field.sources:
            dtype = param.dtype if stepper.state_follows_param else field.spec.dtype
            spec = compact.get(name, Spec(field.spec.shape, dtype))
            result.arrays[name] = _copy_of_tensor(saved, saved.arrays[name], spec)
    if saved.master is not None:
        result.master = _copy_of_tensor(saved, saved.master, Spec(param.shape, "float32"))
    return result


def _copy_of_tensor(owner: ParamState, saved: Any, spec: Spec) -> torch.Tensor:
    tensor = BACKEND.empty(spec, owner.param)
    if owner.param.is_meta:
        return tensor
    value = torch.as_tensor(np.asarray(saved) if isinstance(saved, Deferred) else saved)
    dtypes = {BACKEND.spec(value).dtype, spec.dtype}
    if len(dtypes) > 1 and dtypes & CODES.keys():  # int8 state changes its form.
        values = from_stored(BACKEND.borrow(value), BACKEND.spec(owner.param).shape)
        fill_state(BACKEND, owner, tensor, values)
    else:
        BACKEND.assign(tensor, value.to_dense() if value.is_sparse else value)
    return tensor


def _copy_of_users_own(value: Any, param: torch.Tensor, key: object = None) -> Any:
    """Copy a user's own state. As in torch, its tensors go to the parameter's device and type."""
    if key == PIECES and param in FLAT_BUFFERS:  # These are ours, and keep their types.
        return private.tree_map_only(torch.Tensor, lambda x: x.to(param.device, copy=True), value)
    if isinstance(value, dict):
        return {name: _copy_of_users_own(each, param, name) for name, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_copy_of_users_own(each, param) for each in value)
    if not isinstance(value, torch.Tensor):
        return copy.deepcopy(value)
    if key == "step":
        return value.detach().clone()
    # torch would also round a tensor of integers to the parameter's type.
    floating = value.is_floating_point() and param.is_floating_point()
    return value.detach().to(param.device, param.dtype if floating else value.dtype, copy=True)


def _follow_saved_rounding(
    stepper: Stepper,
    saved: list[ParamState],
    progress: Mapping[int, ParamState | None],
    metadata: list[Metadata],
) -> None:
    """Store half-precision weights as the saved run did, if the optimizer was left to choose."""
    if not stepper.chooses_rounding:
        return
    counted = {key for key, each in progress.items() if each and each.step}
    half = [each for each in saved if BACKEND.is_half(each.param)]
    stepped = [each for each in half if each.started or id(each.param) in counted]
    masters = any(each.master is not None for each in stepped)
    values = [value for each in stepped for value in each.arrays.values()]
    half_state = any(isinstance(x, torch.Tensor) and BACKEND.is_half(x) for x in values)
    roundings = {x.precision.rounding for each in metadata for x in each.progress.values()}
    if "stochastic" in roundings:
        stepper.follow_saved_run("stochastic", masters)
    # torch's own classes keep float32 state only for float32 weights, which tell nothing.
    elif masters or (stepped and metadata) or half_state:
        stepper.follow_saved_run("nearest", masters)
        if not stepper.master_weights:
            warn_of_nearest_rounding()
