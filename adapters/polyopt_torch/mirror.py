"""Keep `optimizer.state` and the slots in agreement.

Scripts and libraries read and edit `optimizer.state`, so it shows the slots' own tensors under
the native keys, and whatever is changed there is taken over before the next step.
"""

import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from polyopt.adapter.conventions import TORCH_MASTER
from polyopt.adapter.storage import NativeLayout, as_numpy, native_layout
from polyopt.dialects.codec import Field, ParameterState, decode, number
from polyopt.dialects.dialect import Dialect
from polyopt.dialects.entries import Count, Scalar
from polyopt.dialects.torch import DIALECTS, STEP
from polyopt.dtypes import FLOAT_SIZES, NumpyArray, numpy_dtype
from polyopt.optimizer import Stepper
from polyopt.rule import Rule
from polyopt.slot import Slot
from polyopt_torch.backend import BACKEND, is_distributed

_NATIVE_KEYS = {entry.key for dialect in DIALECTS.values() for entry in dialect.entries}


def _values(value: Any) -> NumpyArray:
    return as_numpy(BACKEND, value, torch.Tensor)


def _outline(value: Any) -> NumpyArray:
    if not isinstance(value, torch.Tensor) or value.numel() == 1:
        return _values(value)
    shape, dtype = BACKEND.spec(value)
    return np.broadcast_to(np.zeros((), numpy_dtype(dtype)), shape)


class Shown(NamedTuple):
    """A slot, and the terms in which it appears."""

    slot: Slot
    rule: Rule
    dialect: Dialect | None

    @property
    def can_train(self) -> bool:
        """Adagrad's constructor makes state even for the integers of a quantized model."""
        return BACKEND.spec(self.slot.param).dtype in FLOAT_SIZES

    def layout(self) -> NativeLayout:
        return native_layout(BACKEND, self.slot, self.rule, self.dialect, STEP)

    def is_ours(self, key: str, layout: NativeLayout) -> bool:
        """Other keys belong to the user, and are left alone."""
        return key in layout.keys or key in _NATIVE_KEYS or key == TORCH_MASTER

    def read(
        self,
        entry: Mapping[str, Any],
        known: ParameterState | None = None,
        convert: Callable[[Any], NumpyArray] = _values,
    ) -> ParameterState | None:
        """Check one parameter's entries, and return its state if it has any."""
        if not (self.can_train and (entry or (known and known.step))):
            return None  # It may be frozen, and of a type or shape that the rule would refuse.
        layout = self.layout()
        saved = {
            key: convert(value)
            for key, value in entry.items()
            if value is not None and self.is_ours(key, layout)
        }
        if not saved and (layout.fields or not known):
            return None
        master = saved.pop(TORCH_MASTER, None)
        state = decode(
            self.slot.name, self.rule, layout.fields, layout.state, saved, known, layout.keys
        )
        state.master = master
        return state

    def check(
        self, entry: Mapping[str, Any], known: ParameterState | None
    ) -> ParameterState | None:
        """Like `read`, but leave large tensors where they are: the arrays returned are blank."""
        return self.read(entry, known, _outline)

    def fill(self, tensors: Mapping[str, Any], checked: ParameterState | None) -> None:
        """Give the slot these very tensors, and the counts that `check` found."""
        slot = self.slot
        slot.reset()
        if checked is not None:
            for each in self.layout().fields:
                if each.sources:
                    slot.arrays[each.sources[0]] = torch.as_tensor(tensors[each.entry.key])
            slot.step, slot.scalars = checked.step, tuple(checked.scalars.items())
            slot.started, slot.master = True, tensors.get(TORCH_MASTER)


def _number_dtype() -> torch.dtype:
    return torch.float64 if torch.get_default_dtype() == torch.float64 else torch.float32


def native_entries(shown: Shown) -> tuple[dict[str, Any], list[Field]]:
    """Return a started slot's entries, and the fields among them that change with each step."""
    slot, entries, changing = shown.slot, {}, []
    fields = shown.layout().fields
    if any(source not in slot.arrays for each in fields for source in each.sources):
        return {}, []  # An option was changed, and its state starts at the next step.
    for each in fields:
        value: Any
        if each.sources:
            value = slot.arrays[each.sources[0]]
            if BACKEND.spec(value).shape != each.spec.shape:
                value = BACKEND.xp.reshape(value, each.spec.shape)
                if is_distributed(value):  # That was a copy.
                    slot.arrays[each.sources[0]] = value
        else:
            value = number(each, shown.rule, slot.step, dict(slot.scalars))
            if each.spec.dtype != "int":
                value = torch.tensor(value, dtype=_number_dtype(), device="cpu")
            if isinstance(each.entry, Count | Scalar):
                changing.append(each)
        entries[each.entry.key] = value
    return entries | ({} if slot.master is None else {TORCH_MASTER: slot.master}), changing


def _contents(state: Mapping[Any, Any]) -> list[Any]:
    entries = filter(dict.__instancecheck__, state.values())
    return [*state, *itertools.chain.from_iterable(map(dict.values, entries))]


def _addresses(views: Iterable[torch.Tensor]) -> list[int]:
    return list(map(torch.Tensor.data_ptr, views))


class Mirror:
    """The link between a stepper's slots and one optimizer's `state`."""

    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper
        self._allocations = -1
        self._contents: list[Any] = []
        self._terms: dict[Slot, tuple[Shown, dict[str, Any]]] = {}
        # All step counts and scalars are views of one buffer, which one assignment updates.
        self._numbers = np.empty(0)
        self._expected = np.empty(0)
        self._views: tuple[torch.Tensor, ...] = ()
        self._addresses: list[int] = []
        self._counted: list[Slot] = []
        self._scalars: list[tuple[Slot, int]] = []
        self._integers: list[tuple[Slot, str]] = []

    def is_intact(self, state: Mapping[Any, Any]) -> bool:
        """Whether nobody has changed `state` since it was shown."""
        contents = _contents(state)
        return (
            len(contents) == len(self._contents)
            and all(map(operator.is_, contents, self._contents))
            and self._numbers.tobytes() == self._expected.tobytes()
            and _addresses(self._views) == self._addresses  # Assigning to `data` moves a view.
        )

    def is_stale(self) -> bool:
        """Whether a slot has been given new tensors since."""
        return self._allocations != self._stepper.allocations

    def adopt(self, state: Mapping[Any, Any], everything: Iterable[Shown]) -> None:
        """Take over what `state` holds now, using its tensors themselves."""
        found = []
        for now in everything:
            slot, entry = now.slot, state.get(now.slot.param, {})
            shown, before = self._terms.get(slot, (now, {}))
            if entry or before:
                known = (
                    ParameterState(slot.step, scalars=dict(slot.scalars)) if slot.started else None
                )
                found.append((shown, entry, shown.check(entry, known)))
        for shown, entry, checked in found:
            shown.fill(entry, checked)
        self._stepper.forget_tensors()

    def show(self, state: defaultdict[Any, Any], everything: Iterable[Shown]) -> None:
        """Make `state` show the slots."""
        counts: list[tuple[Slot, str]] = []
        scalars, terms = [], {}
        self._integers = []
        for shown in everything:
            slot = shown.slot
            entries, changing = native_entries(shown) if slot.started else ({}, [])
            for key in self._terms.get(slot, (shown, {}))[1].keys() - entries.keys():
                state.get(slot.param, {}).pop(key, None)
            terms[slot] = shown, entries
            if not entries:
                if slot.param in state and not state[slot.param]:
                    del state[slot.param]
                continue
            state[slot.param].update(entries)
            for each in changing:
                place = slot, each.entry.key
                if isinstance(each.entry, Scalar):
                    scalars.append((place, list(dict(slot.scalars)).index(each.entry.state)))
                else:
                    (self._integers if each.spec.dtype == "int" else counts).append(place)

        places = counts + [place for place, _ in scalars]
        with torch.inference_mode(False):
            buffer = torch.empty(len(places), dtype=_number_dtype(), device="cpu")
            self._views = buffer.unbind()
        for (slot, key), view in zip(places, self._views, strict=True):
            state[slot.param][key] = view
        self._addresses = _addresses(self._views)
        self._numbers, self._terms = buffer.numpy(), terms
        self._counted = [slot for slot, _ in counts]
        self._scalars = [(slot, position) for (slot, _), position in scalars]
        self._allocations = self._stepper.allocations
        self.advance(state)
        self._contents = _contents(state)

    def advance(self, state: Mapping[Any, Any]) -> None:
        """Show the step counts and scalars after a step that made no new tensor."""
        steps: list[float] = [slot.step for slot in self._counted]
        self._numbers[:] = steps + [slot.scalars[position][1] for slot, position in self._scalars]
        self._expected = self._numbers.copy()
        if self._integers:
            for slot, key in self._integers:
                state[slot.param][key] = slot.step
            self._contents = _contents(state)
