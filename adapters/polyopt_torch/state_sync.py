"""Keep `optimizer.state` and the slots in agreement.

Scripts and libraries read and edit `optimizer.state`, so it shows the slots' own tensors under
the native keys, and whatever is changed there is taken over before the next step.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from polyopt.adapter import COUNT, FLOAT_SIZES, ParamState, Stepper, make_counters
from polyopt.frameworks.torch.state_dict import MASTER
from polyopt_torch.backend import BACKEND
from polyopt_torch.comparing import unchanged
from polyopt_torch.counts import Cell, Counts, cell_of
from polyopt_torch.namespace import is_distributed
from polyopt_torch.shards import Shards
from polyopt_torch.shown import Shown, up_to_date
from polyopt_torch.watched_state import HOLDERS, Entry

State = defaultdict[Any, Any]


def entry_of(state: Mapping[Any, Any], slot: ParamState) -> Mapping[str, Any]:
    entry = state.get(slot.param)
    return entry if isinstance(entry, Mapping) else {}


def _tensors(slot: ParamState) -> list[Any]:
    return [slot.master, *slot.arrays.values(), *slot.counters.values()]


class _Record(NamedTuple):
    """How a started slot was last shown."""

    shown: Shown
    entries: dict[str, Any] | None  # None in a copy of an optimizer, until it has read its state
    tensors: list[Any]
    cells: list[Cell]
    integer: str | None = None  # the key of a count that is Python's


class StateSync:
    """The link between a stepper's slots and one optimizer's `state`."""

    def __init__(self, stepper: Stepper, terms: Iterable[Shown] = ()) -> None:
        self._stepper = stepper
        self.shards: Shards | None = None  # They hold views of the same tensors.
        self._allocations = -1
        self._records = {shown.slot: _Record(shown, None, [], []) for shown in terms}
        self._counts = Counts()
        self._contents: object = None
        self._owners: dict[int, ParamState] = {}  # of the tensors that are shown, by their ids
        self._integers: list[tuple[ParamState, str, Any, Any]] = []
        # Whether an entry has keys besides ours, which a changed option could bring into use.
        self.has_other_keys = False

    def terms(self) -> dict[ParamState, Shown]:
        """Return the terms in which `state` has each started slot."""
        return {slot: record.shown for slot, record in self._records.items()}

    def release(self, tensor: torch.Tensor) -> None:
        """Let go of the state that a tensor belongs to. The next step reads its entry again."""
        with self._stepper.lock:
            slot = self._owners.get(id(tensor))
            record = self._records.get(slot) if slot else None
            if not (slot and record and any(tensor is each for each in record.tensors)):
                return
            self._records[slot] = _Record(record.shown, None, [], [])
            slot.arrays, slot.master = {}, None
            self._contents, self._integers = None, []
            self._stepper.invalidate_plan()
            if self.shards:
                self.shards.forget(slot)

    def is_intact(self, state: State) -> bool:
        """Whether nobody has changed `state` since it was shown."""
        contents = list(state), list(state.values())
        return unchanged(contents, self._contents) and not self._counts.edited()

    def edits(
        self, state: Mapping[Any, Any], everything: Iterable[Shown]
    ) -> dict[ParamState, Shown]:
        """Check what was changed in `state`, and return new slots that have those very tensors."""
        recounted, found = self._counts.edited(), {}
        for now in everything:
            slot, entry = now.slot, entry_of(state, now.slot)
            record = self._records.get(slot)
            if record is None and not entry:
                continue
            if record and slot not in recounted and _is_as_shown(record, now, entry):
                continue
            shown = now if record is None or _fits(now, record.shown, entry) else record.shown
            last = up_to_date(slot)
            known = (
                ParamState.saved(last.step, scalars=dict(last.scalars)) if slot.started else None
            )
            checked = shown.check(entry, known)
            if checked or slot.started:
                found[slot] = shown.filled(entry, checked)
        return found

    def adopt(self, state: State, everything: list[Shown]) -> None:
        """Take over what `state` holds now, or raise and take nothing."""
        edits = self.edits(state, everything)
        for slot, shown in edits.items():
            if not unchanged(_tensors(shown.slot), _tensors(slot)):
                self._stepper.invalidate_plan()
            for field in dataclasses.fields(ParamState):
                setattr(slot, field.name, getattr(shown.slot, field.name))
        present = {now.slot for now in everything}
        self._records = {slot: each for slot, each in self._records.items() if slot in present}
        self._owners = {key: slot for key, slot in self._owners.items() if slot in present}
        changed = []
        for now in everything:
            slot, record = now.slot, self._records.get(now.slot)
            if slot in edits:
                changed.append(edits[slot]._replace(slot=slot, on_device=now.on_device))
            elif record and bool(slot.counters) != now.on_device:
                changed.append(record.shown._replace(on_device=now.on_device))
        self.show(state, changed)

    def is_stale(self) -> bool:
        """Whether some slot may have been given new tensors since."""
        return self._allocations != self._stepper.allocations

    def stale(self, slots: Iterable[ParamState]) -> set[ParamState]:
        """Return those of the slots that have."""
        records = self._records
        started = [slot for slot in slots if slot.started]
        known = [slot for slot in started if slot in records]
        found = set(started).difference(known)
        if not unchanged(list(map(_tensors, known)), [records[slot].tensors for slot in known]):
            found.update(s for s in known if not unchanged(_tensors(s), records[s].tensors))
        return found

    def replace(self, state: State, everything: Iterable[Shown]) -> None:
        """Show slots that were filled anew. Nothing of their earlier state stays."""
        everything = list(everything)
        for now in everything:
            record = self._records.pop(now.slot, None)
            if record and (entry := state.get(now.slot.param)):
                for key in (*record.shown.layout().keys, MASTER):
                    entry.pop(key, None)
                if not entry:
                    del state[now.slot.param]
        self.show(state, everything)

    def show(self, state: State, changed: Iterable[Shown]) -> None:
        """Make `state` show these slots' tensors, and every slot's numbers."""
        for shown in changed:
            self._show(state, shown)
        records = self._records
        self._counts = Counts(cell for record in records.values() for cell in record.cells)
        self._allocations = self._stepper.allocations
        copies = [
            dict(each) if isinstance(each, dict | Mapping) else each for each in state.values()
        ]
        self._contents = list(state), copies
        ours = sum(len(record.entries or ()) for record in records.values())
        self.has_other_keys = sum(len(each) for each in copies if isinstance(each, dict)) > ours
        self._integers = []
        if integers := [
            (s, each.integer, each.entries) for s, each in records.items() if each.integer
        ]:
            copy_of = dict(zip(map(id, state), copies, strict=True))
            for slot, key, entries in integers:
                self._integers.append((slot, key, entries, copy_of[id(slot.param)]))
        self.advance(state)

    def _place_counters(self, shown: Shown, entry: Mapping[str, Any]) -> None:
        """Do now what the next step would. It may be captured, and its replays would repeat it."""
        slot, before = shown.slot, shown.slot.counters
        if not shown.on_device:
            last = up_to_date(slot)
            slot.step, slot.scalars, slot.counters = last.step, last.scalars, {}
        elif not is_distributed(slot.param):  # Those are counted beside their shards.
            own = {
                name: entry[key]
                for key, name in shown.counters().items()
                if _can_count(entry.get(key), slot.param)
            }
            slot.counters = own | before
            make_counters(BACKEND, slot, self._stepper.float32_scalars)
        if len(slot.counters) != len(before):
            self._stepper.invalidate_plan()

    def _show(self, state: State, shown: Shown) -> None:
        if shown.slot.started:
            self._place_counters(shown, entry_of(state, shown.slot))
        slot, entries = shown.slot, shown.entries()
        entry = state.setdefault(slot.param, Entry()) if entries else state.get(slot.param, {})
        if before := self._records.pop(slot, None):
            # As in torch, state that an option has put out of use stays.
            same = slot.started and before.shown.dialect is shown.dialect
            for key in [MASTER] if same else before.entries or ():
                if key not in entries and key in entry:
                    del entry[key]
        if not slot.started:
            return
        cells, integer = [], None
        hosted = {} if slot.counters else shown.counters()
        for each in shown.layout().fields if entries else ():
            key = each.entry.key
            if each.sources and slot.arrays[each.sources[0]] is not entries[key]:
                slot.arrays[each.sources[0]] = entries[key]  # It was reshaped.
                self._stepper.invalidate_plan()
            elif key in hosted:
                at = None if hosted[key] == COUNT else hosted[key]
                # A tensor that is there already stays the one that counts: it may be shared.
                if cell := cell_of(slot, at, entry.get(key)) or cell_of(slot, at, entries[key]):
                    entries[key] = cell.tensor
                    cells.append(cell)
                elif each.spec.dtype == "int":
                    integer = key
        if entries:
            entry.update(entries)
        self._records[slot] = _Record(shown, entries, _tensors(slot), cells, integer)
        for tensor in filter(torch.is_tensor, (slot.master, *slot.arrays.values())):
            self._owners[id(tensor)], HOLDERS[id(tensor)] = slot, self

    def advance(self, state: State) -> None:
        """Show the step counts and scalars after a step that made no new tensor."""
        self._counts.write()
        for slot, key, entries, copy in self._integers:
            state[slot.param][key] = entries[key] = copy[key] = slot.step

    def take_back(self, state: State) -> None:
        """Like `advance`, when the user's code has run since the step."""
        if self._counts.in_place():
            self.advance(state)
        else:
            self.show(state, self.terms().values())


def _can_count(value: Any, param: torch.Tensor) -> bool:
    if not isinstance(value, torch.Tensor):
        return False
    view = BACKEND.view(value)
    wide = FLOAT_SIZES.get(view.dtype, 0) >= 4
    return wide and view.shape == () and view.device == BACKEND.view(param).device


def _is_as_shown(record: _Record, now: Shown, entry: Mapping[str, Any]) -> bool:
    ours = record.entries
    if ours is None or any(entry.get(key) is not value for key, value in ours.items()):
        return False
    if len(entry) == len(ours):
        return True
    used = (now if now.dialect is record.shown.dialect else record.shown).keys()
    return all(entry[key] is None for key in used.intersection(entry) - ours.keys())


def _fits(now: Shown, before: Shown, entry: Mapping[str, Any]) -> bool:
    """Whether an entry that was shown under other options has what the present ones need."""
    needed = now.keys() - {MASTER}
    return now.dialect is before.dialect and all(entry.get(key) is not None for key in needed)
