"""Keep `optimizer.state` and the `ParamState`s in agreement.

Scripts and libraries read and edit `optimizer.state`. So it holds the very tensors that the kernels
write, under the native keys, and whatever is changed there is taken over before the next step.

A parameter's keys follow from its group's rule and dialect, so the two come as a `Pair`.
"""

import ctypes
import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch

from polyopt.adapter import (
    CODES,
    COUNT,
    FLOAT_SIZES,
    HOST,
    Deferred,
    Field,
    NativeLayout,
    ParamGroup,
    ParamState,
    Spec,
    Stepper,
    as_numpy,
    make_counters,
    numpy_dtype,
    read_counters,
    watch_addresses,
)
from polyopt.frameworks.torch.optimizers import STEP
from polyopt.frameworks.torch.state_dict import (
    MASTER,
    counter_names,
    keys_in_use,
    layout_of,
    read_param,
    write_param,
)
from polyopt_torch.backend import BACKEND, outside_inference_mode
from polyopt_torch.flat import check_pieces, flat_layout, taken_apart
from polyopt_torch.groups import unchanged
from polyopt_torch.namespace import is_distributed
from polyopt_torch.shards import Shards
from polyopt_torch.watched_state import HOLDERS, Entry

StateDict = defaultdict[Any, Any]  # `optimizer.state`
Pair = tuple[ParamGroup, ParamState]

_FLOATS: dict[torch.dtype, Any] = {torch.float32: ctypes.c_float, torch.float64: ctypes.c_double}
_INTEGERS: dict[torch.dtype, Any] = {torch.int32: ctypes.c_int32, torch.int64: ctypes.c_int64}
_value = attrgetter("value")


def can_train(param_state: ParamState) -> bool:
    """Adagrad's constructor makes state even for the integers of a quantized model."""
    return BACKEND.spec(param_state.param).dtype in FLOAT_SIZES


def layout_for(group: ParamGroup, param_state: ParamState) -> NativeLayout:
    if buffer := taken_apart(group.rule, param_state):
        return flat_layout(group, param_state, buffer)
    return layout_of(group, BACKEND.spec(param_state.param))


def keys_for(group: ParamGroup, param_state: ParamState) -> set[str]:
    """Return the keys that the rule uses with its present options. Others are the user's."""
    return keys_in_use(layout_for(group, param_state)) if can_train(param_state) else set()


def entry_in(state: Mapping[Any, Any], param_state: ParamState) -> Mapping[str, Any]:
    """Return a parameter's entry in `optimizer.state`, without making one."""
    entry = state.get(param_state.param)
    return entry if isinstance(entry, Mapping) else {}


def up_to_date(param_state: ParamState) -> ParamState:
    """Return the state, or a copy with what its device has counted. That waits for the device."""
    if not param_state.counters or param_state.param.is_meta:
        return param_state
    copy = param_state.copy()
    read_counters(BACKEND, [copy])
    return copy


@functools.lru_cache(maxsize=1024)
def _ones(spec: Spec) -> Any:
    return np.broadcast_to(np.ones((), numpy_dtype(spec.dtype)), spec.shape)


def stand_in(value: Any, *, read: bool = False) -> Any:
    """Return an array with the shape and dtype of a saved value, and with `read` its values.

    A tensor that is not read gives ones. As a step count, 1 says that a step was taken.
    """
    if isinstance(value, torch.Tensor) and (value.is_meta or not read):
        return _ones(BACKEND.spec(value))
    return value if isinstance(value, Deferred) else as_numpy(BACKEND, value, torch.Tensor)


def _checked_as(field: Field, value: Any) -> Any:
    return stand_in(value, read=not field.sources)


def read_entry(
    group: ParamGroup, param_state: ParamState, entry: Mapping[str, Any], known: ParamState | None
) -> ParamState:
    """Check an entry, and return new state for the same parameter that holds its very values."""
    result = param_state.blank()
    # A parameter without state may be frozen, and of a dtype or shape that the rule would refuse.
    if can_train(param_state) and (entry or (known and known.step)):
        layout = layout_for(group, param_state)
        result.take(read_param(param_state.name, group.rule, layout, entry, known, _checked_as))
        result.stream = result.stream or param_state.stream
    return result


def _as_tensor(field: Field, value: Any) -> Any:
    if not field.sources:
        wide = torch.get_default_dtype() == torch.float64
        return torch.full((), value, dtype=torch.float64 if wide else torch.float32, device="cpu")
    shape, dtype = BACKEND.spec(value)
    fits = shape == field.spec.shape or dtype in CODES
    return value if fits else BACKEND.xp.reshape(value, field.spec.shape)


def write_entry(
    group: ParamGroup, param_state: ParamState, layout: NativeLayout | None = None
) -> dict[str, Any]:
    """Return a parameter's own tensors under their keys, and new ones for numbers on the host."""
    if not param_state.started:
        return {}
    layout = layout or layout_for(group, param_state)
    if any(name not in param_state.arrays for field in layout.fields for name in field.sources):
        return {}  # An option was changed, and its state starts at the next step.
    with outside_inference_mode():
        return write_param(group.rule, layout, param_state, _as_tensor)


class _Cell(NamedTuple):
    """A CPU tensor of one element in `optimizer.state`, and the number that belongs in it."""

    owner: ParamState
    name: str  # a key of the owner's scalar state, or `COUNT`
    tensor: torch.Tensor
    address: int
    memory: Any  # valid while the tensor has that address
    shared: bool  # with other processes


def _cell_of(owner: ParamState, name: str, value: Any) -> _Cell | None:
    """Return None unless `value` is a tensor in host memory that can hold such a number."""
    if not isinstance(value, torch.Tensor) or value.numel() != 1:
        return None
    kind = _FLOATS.get(value.dtype) or (name == COUNT and _INTEGERS.get(value.dtype))
    view = BACKEND.view(value)
    if not kind or view.device != HOST:
        return None
    memory = kind.from_address(view.address)
    shared = value.untyped_storage().is_shared()
    return _Cell(owner, name, value, view.address, memory, shared)


class _Counts:
    """The CPU tensors in which `optimizer.state` has the step counts and the scalar state.

    They are ordinary tensors, and may be the user's own. One operation of torch's on each would
    cost more than the step of a small parameter, so they are read and written by address.
    """

    def __init__(self, cells: Iterable[_Cell] = ()) -> None:
        self._cells = cells = sorted(cells, key=lambda cell: cell.name != COUNT)
        self._counted = [cell.owner for cell in cells if cell.name == COUNT]
        self._scalars = [(cell.owner, cell.name) for cell in cells if cell.name != COUNT]
        self._shared = [at for at, cell in enumerate(cells) if cell.shared and cell.name == COUNT]
        # Assigning to `data` moves a tensor, and so does `share_memory_`.
        self.in_place = watch_addresses(BACKEND, [cell.tensor for cell in cells])
        self._memory = [cell.memory for cell in cells]
        self._written: list[float] = []

    def _read(self) -> list[float]:
        return list(map(_value, self._memory))

    def edited(self) -> set[ParamState]:
        """Return the states whose numbers someone else has moved or changed since `write`."""
        if not self._cells or (self.in_place() and self._read() == self._written):
            return set()
        return {
            cell.owner
            for cell, written in zip(self._cells, self._written, strict=True)
            if cell.tensor.data_ptr() != cell.address or cell.memory.value != written
        }

    def write(self) -> None:
        """Write the present numbers. The cells must be `in_place`."""
        if not self._cells:
            return
        numbers: list[float] = [owner.step for owner in self._counted]
        for owner, name in self._scalars:
            numbers.append(owner.scalars[name])
        # Steps that another process took meanwhile stay counted, and are found as an edit.
        gains = []
        for at in self._shared:
            gains.append((at, gain := self._memory[at].value - (self._written or numbers)[at]))
            numbers[at] += gain
        for memory, number in zip(self._memory, numbers, strict=True):
            memory.value = number
        exact = not self._scalars and max(numbers) <= 2**24
        self._written = numbers if exact else self._read()
        for at, gain in gains:
            self._written[at] -= gain


def _tensors_of(param_state: ParamState) -> list[Any]:
    return [param_state.master, *param_state.arrays.values(), *param_state.counters.values()]


class StateView:
    """Publishes `ParamState`s in one optimizer's `state`, and takes over the edits made there."""

    def __init__(self, stepper: Stepper, published: Iterable[Pair] = ()) -> None:
        """`published` is for a copy of an optimizer, which has yet to read its `state`."""
        self._stepper = stepper
        self.shards: Shards | None = None  # They hold views of the same tensors.
        # For each started parameter, the group under whose keys it was last published.
        self.groups = {param_state: group for group, param_state in published}
        # What it had then. One that is missing from these must be read from `state` again.
        self._entries: dict[ParamState, dict[str, Any]] = {}
        self._tensors: dict[ParamState, list[Any]] = {}
        self._cells: dict[ParamState, list[_Cell]] = {}
        self._owners: dict[int, ParamState] = {}  # by the id of each published tensor

        self._allocations = -1  # the stepper's count of them, when last publishing
        self._snapshot: object = None  # the keys of `state`, and copies of its entries
        self._counts = _Counts()
        # Where the step count is a Python int: the state, its entry and the copy of that.
        self._int_counts: list[tuple[ParamState, Any, Any]] = []
        # Whether an entry has keys besides ours, which a changed option could bring into use.
        self.has_other_keys = False

    def is_intact(self, state: StateDict) -> bool:
        """Whether nobody has changed `state` since it was published. Every step asks."""
        contents = list(state), list(state.values())
        return unchanged(contents, self._snapshot) and not self._counts.edited()

    def edits(self, state: Mapping[Any, Any], pairs: Iterable[Pair]) -> dict[ParamState, Pair]:
        """Check what was changed in `state`, and return new `ParamState`s with those tensors."""
        recounted, found = self._counts.edited(), {}
        for group, param_state in pairs:
            entry, before = entry_in(state, param_state), self.groups.get(param_state)
            if before is None and not entry:
                continue
            if param_state not in recounted and self._is_as_published(group, param_state, entry):
                continue
            if before is not None and not _has_keys_of(group, before, param_state, entry):
                group = before
            last = up_to_date(param_state)
            known = ParamState.saved(last.step, scalars=last.scalars) if last.started else None
            edited = read_entry(group, param_state, entry, known)
            edited.arrays = {name: torch.as_tensor(each) for name, each in edited.arrays.items()}
            if edited.started or param_state.started:
                found[param_state] = group, edited
        return found

    def _is_as_published(
        self, group: ParamGroup, param_state: ParamState, entry: Mapping[str, Any]
    ) -> bool:
        ours = self._entries.get(param_state)
        if ours is None or any(entry.get(key) is not value for key, value in ours.items()):
            return False
        if len(entry) == len(ours):
            return True
        before = self.groups[param_state]
        used = keys_for(group if group.dialect is before.dialect else before, param_state)
        return all(entry[key] is None for key in used.intersection(entry) - ours.keys())

    def adopt(self, state: StateDict, pairs: list[Pair]) -> None:
        """Take over what `state` holds now for all parameters, or raise and take nothing."""
        for group, param_state in pairs:
            check_pieces(group, param_state, entry_in(state, param_state))
        edits = self.edits(state, pairs)
        for param_state, (_, edited) in edits.items():
            if not unchanged(_tensors_of(edited), _tensors_of(param_state)):
                self._stepper.invalidate_plan()
            for field in dataclasses.fields(ParamState):
                setattr(param_state, field.name, getattr(edited, field.name))
        present = {param_state for _, param_state in pairs}
        for param_state in self.groups.keys() - present:
            self._unpublish(param_state)
        self._owners = {key: each for key, each in self._owners.items() if each in present}
        changed = []
        for now, param_state in pairs:
            if param_state in edits:
                group = edits[param_state][0]
            elif param_state in self.groups and bool(param_state.counters) != now.uses_counters:
                group = self.groups[param_state]
            else:
                continue
            if (
                group is not now
            ):  # The keys are the earlier ones, but the counts go where they do now.
                group = dataclasses.replace(now, rule=group.rule, dialect=group.dialect)
            changed.append((group, param_state))
        self.publish(state, changed)

    def is_stale(self) -> bool:
        """Whether some parameter may have been given new tensors since they were published."""
        return self._allocations != self._stepper.allocations

    def stale(self, param_states: Iterable[ParamState]) -> set[ParamState]:
        """Return those that have."""
        tensors = self._tensors
        started = [each for each in param_states if each.started]
        known = [each for each in started if each in tensors]
        found = set(started).difference(known)
        if not unchanged(list(map(_tensors_of, known)), [tensors[each] for each in known]):
            found.update(each for each in known if not unchanged(_tensors_of(each), tensors[each]))
        return found

    def replace(self, state: StateDict, pairs: list[Pair]) -> None:
        """Publish state that was filled anew. Nothing of the earlier state stays."""
        for _, param_state in pairs:
            before, entry = self._unpublish(param_state), state.get(param_state.param)
            if before and entry:
                for key in (*layout_for(before, param_state).keys, MASTER):
                    entry.pop(key, None)
                if not entry:
                    del state[param_state.param]
        self.publish(state, pairs)

    def publish(self, state: StateDict, changed: Iterable[Pair]) -> None:
        """Put these parameters' tensors into `state`, and every parameter's numbers."""
        for group, param_state in changed:
            self._publish_entry(state, group, param_state)
        self._counts = _Counts(itertools.chain.from_iterable(self._cells.values()))
        self._allocations = self._stepper.allocations
        copies = [
            dict(each) if isinstance(each, dict | Mapping) else each for each in state.values()
        ]
        self._snapshot = list(state), copies
        ours = sum(map(len, self._entries.values()))
        self.has_other_keys = sum(len(each) for each in copies if isinstance(each, dict)) > ours
        counted = [x for x, entry in self._entries.items() if type(entry.get(STEP.key)) is int]
        copy_of = dict(zip(map(id, state), copies, strict=True)) if counted else {}
        self._int_counts = [(x, self._entries[x], copy_of[id(x.param)]) for x in counted]
        self.write_counts(state)

    def _publish_entry(self, state: StateDict, group: ParamGroup, param_state: ParamState) -> None:
        param, layout = param_state.param, None
        if param_state.started:
            layout = layout_for(group, param_state)
            if group.uses_counters or param_state.counters:
                self._place_counters(group, param_state, entry_in(state, param_state))
        ours = write_entry(group, param_state, layout)
        entry = state.setdefault(param, Entry()) if ours else state.get(param, {})
        earlier_keys = list(self._entries.get(param_state, ()))
        if before := self._unpublish(param_state):
            # As in torch, state that an option has put out of use stays.
            goes_on = param_state.started and before.dialect is group.dialect
            for key in [MASTER] if goes_on else earlier_keys:
                if key not in ours and key in entry:
                    del entry[key]
        if layout is None:
            return
        cells = []
        on_host = {} if param_state.counters else counter_names(layout)
        for field in layout.fields if ours else ():
            key = field.entry.key
            if field.sources and param_state.arrays[field.sources[0]] is not ours[key]:
                param_state.arrays[field.sources[0]] = ours[key]  # It was reshaped.
                self._stepper.invalidate_plan()
            elif key in on_host:
                # A tensor that is there already stays the one that counts: it may be shared.
                cell = _cell_of(param_state, on_host[key], entry.get(key))
                cell = cell or _cell_of(param_state, on_host[key], ours[key])
                if cell:
                    ours[key] = cell.tensor
                    cells.append(cell)
        if ours:
            entry.update(ours)
        self.groups[param_state], self._entries[param_state] = group, ours
        self._tensors[param_state], self._cells[param_state] = _tensors_of(param_state), cells
        for tensor in filter(torch.is_tensor, (param_state.master, *param_state.arrays.values())):
            self._owners[id(tensor)], HOLDERS[id(tensor)] = param_state, self

    def _place_counters(
        self, group: ParamGroup, param_state: ParamState, entry: Mapping[str, Any]
    ) -> None:
        """Move the counts to where the group keeps them.

        The next step would, but it may be captured, and its replays would repeat the move.
        """
        before = param_state.counters
        if not group.uses_counters:
            last = up_to_date(param_state)
            param_state.step, param_state.scalars = last.step, last.scalars
            param_state.counters = {}
        elif not is_distributed(param_state.param):  # Those are counted beside their shards.
            given = {
                name: entry[key]
                for key, name in counter_names(layout_for(group, param_state)).items()
                if _can_count(entry.get(key), param_state.param)
            }
            param_state.counters = given | before
            make_counters(BACKEND, param_state, self._stepper.float32_scalars)
        if len(param_state.counters) != len(before):
            self._stepper.invalidate_plan()

    def write_counts(self, state: StateDict) -> None:
        """Publish the step counts and the scalar state, after a step that made no new tensor."""
        self._counts.write()
        key = STEP.key
        for param_state, ours, copy in self._int_counts:
            state[param_state.param][key] = ours[key] = copy[key] = param_state.step

    def rewrite_counts(self, state: StateDict) -> None:
        """Like `write_counts`, when the user's code has run since the step."""
        if self._counts.in_place():
            self.write_counts(state)
        else:
            self.publish(state, [(group, each) for each, group in self.groups.items()])

    def release(self, tensor: torch.Tensor) -> None:
        """Let go of the state that a tensor belongs to. The next step reads its entry again."""
        with self._stepper.lock:
            owner = self._owners.get(id(tensor))
            if owner is None or not any(tensor is each for each in self._tensors.get(owner, ())):
                return
            self._drop_tensors(owner)
            owner.arrays, owner.master = {}, None
            self._snapshot, self._int_counts = None, []
            self._stepper.invalidate_plan()
            if self.shards:
                self.shards.forget(owner)

    def _drop_tensors(self, param_state: ParamState) -> None:
        for held in (self._entries, self._tensors, self._cells):
            held.pop(param_state, None)

    def _unpublish(self, param_state: ParamState) -> ParamGroup | None:
        """Forget a parameter, and return the group under whose keys it was published."""
        self._drop_tensors(param_state)
        return self.groups.pop(param_state, None)


def _can_count(value: Any, param: torch.Tensor) -> bool:
    """Whether a value in `optimizer.state` can serve as a counter on the parameter's device."""
    if not isinstance(value, torch.Tensor):
        return False
    view = BACKEND.view(value)
    wide = FLOAT_SIZES.get(view.dtype, 0) >= 4
    return wide and view.shape == () and view.device == BACKEND.view(param).device


def _has_keys_of(
    now: ParamGroup, before: ParamGroup, param_state: ParamState, entry: Mapping[str, Any]
) -> bool:
    """Whether an entry that was published under other options has what the present ones need."""
    needed = keys_for(now, param_state) - {MASTER}
    return now.dialect is before.dialect and all(entry.get(key) is not None for key in needed)
