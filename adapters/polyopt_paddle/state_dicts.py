"""Paddle's flat state dict, whose keys are `<parameter name>_<slot>_<counter>`."""

import math
from collections.abc import Collection, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import paddle

from polyopt import CheckpointError, Rule
from polyopt.adapter import (
    TRANSPOSED,
    Array,
    Dialect,
    NativeLayout,
    NumpyArray,
    ParamState,
    Shape,
    Stacked,
    Stored,
    as_numpy,
    decode,
    from_stored,
    listing,
    number,
    numpy_dtype,
    trainable_spec,
)
from polyopt.frameworks.paddle import state_dict
from polyopt.frameworks.paddle.layers import match_names
from polyopt_paddle.backend import BACKEND
from polyopt_paddle.private import TENSOR

_ON_HOST = SimpleNamespace(place=paddle.CPUPlace())


def layout_of(slot: ParamState, rule: Rule, dialect: Dialect | None) -> NativeLayout:
    return state_dict.layout_of(rule, dialect, trainable_spec(BACKEND, slot), slot.transposed)


def to_numpy(value: Any) -> NumpyArray:
    array = as_numpy(BACKEND, value, TENSOR)
    return array.view(numpy_dtype("bfloat16")) if array.dtype == np.uint16 else array


def native_entries(
    slot: ParamState, rule: Rule, dialect: Dialect | None, made: Mapping[str, Array] = {}
) -> dict[str, Array]:
    """Return a slot's tensors by Paddle's keys. Beta powers are made here, unless in `made`."""
    entries = {}
    for each in layout_of(slot, rule, dialect).fields:
        spec = each.spec
        if each.entry.key in made:
            value = made[each.entry.key]
        elif not slot.arrays.keys() >= set(each.sources):
            continue  # The script has deleted it.
        elif isinstance(each.entry, Stacked):
            parts = [BACKEND.borrow(slot.arrays[source]) for source in each.sources]
            value = BACKEND.upload(np.stack(parts), slot.param)
        elif each.sources:
            value = slot.arrays[each.sources[0]]
        else:
            if isinstance(each.entry, Stored) and slot.arrays:  # unused, but typed like the rest
                spec = BACKEND.spec(next(iter(slot.arrays.values())))
            lacks = spec.dtype == "float64" != BACKEND.widest_float(slot.param)
            # A single number is rewritten at each step while a script holds it.
            on_host = lacks or not isinstance(each.entry, Stored)
            value = BACKEND.empty(spec, _ON_HOST if on_host else slot.param)
            BACKEND.write(value, number(each, rule, slot.step, dict(slot.scalars)))
        entries[each.entry.key] = value
    return entries


def _may_hold(array: NumpyArray, shape: Shape) -> bool:
    return any(from_stored(array, shape, turned).shape == shape for turned in (False, True))


def _without_aliases(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """`Model.load` adds each tensor a second time, under a garbled key with "__" in it."""
    kept: dict[str, Any] = {}
    first_keys: dict[int, str] = {}
    for key, value in tensors.items():
        first = first_keys.setdefault(id(value), str(key))
        owner, gap, _ = str(key).partition("__")
        if first == str(key) or not (gap and first.startswith(owner)):
            kept[str(key)] = value
    return kept


class Saved:
    """A state dict's tensors, matched to slots. `listed` names parameters that may have none."""

    def __init__(
        self,
        tensors: Mapping[str, Any],
        masters: Mapping[str, Any],
        layouts: Mapping[ParamState, NativeLayout],
        prefix: str | None,
        listed: Collection[str] = (),
    ) -> None:
        keys = {each.entry.key for layout in layouts.values() for each in layout.fields}
        live = {slot.name: layout for slot, layout in layouts.items()}
        found, strangers = state_dict.split_keys(_without_aliases(tensors), keys, live, prefix)
        if strangers:
            raise CheckpointError(
                f"This optimizer keeps one each of the slots {listing(sorted(keys), 9)}, but the "
                f"state dict has {listing(strangers)}. Build the optimizer with the class and "
                "options of the saved run."
            )
        self._entries = {
            name: {k: tensors[x] for k, x in own.items()} for name, own in found.items()
        }
        self._masters, self._layouts = masters, layouts

        def fits(name: str, saved: str) -> bool:
            entries = self._entries.get(saved, {})
            return all(
                _may_hold(to_numpy(entries[each.entry.key]), each.spec.shape)
                for each in live[name].fields
                if each.sources and each.entry.key in entries
            )

        trained = [slot.name for slot in layouts if not slot.param.stop_gradient]
        self.names = match_names({*self._entries, *masters, *listed}, live, trained, fits)

    def largest_shape(self, slot: ParamState) -> list[int] | None:
        """Return the shape of a parameter's largest saved tensor, if it has any."""
        name = self.names.get(slot.name, "")
        stacked = {x.entry.key for x in self._layouts[slot].fields if isinstance(x.entry, Stacked)}
        tensors = [x for key, x in self._entries.get(name, {}).items() if key not in stacked]
        tensors += [self._masters[name]] if name in self._masters else []
        return max((list(each.shape) for each in tensors), key=math.prod, default=None)

    def read(
        self,
        slot: ParamState,
        layout: NativeLayout,
        rule: Rule,
        position: int | None,
        recorded: ParamState | None,
    ) -> ParamState | None:
        """Check a slot's entries, and return them as its state."""
        name = self.names.get(slot.name, "")
        entries = {key: to_numpy(value) for key, value in self._entries.get(name, {}).items()}
        if not (entries or name in self._masters or (recorded and recorded.step)):
            return None
        # Without a count of its own, the schedule's position is the best sign of the step.
        known = recorded or (None if position is None else ParamState.saved(max(position, 1)))
        if recorded:  # int8 state lies as the saved run saw it.
            layout = layout._replace(transposed=TRANSPOSED in recorded.scalars)
        state = decode(slot.name, rule, layout, entries, known)
        state.master = to_numpy(self._masters[name]) if name in self._masters else None
        return state
