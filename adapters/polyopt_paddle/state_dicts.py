"""Paddle's flat state dict, whose keys are `<parameter name>_<slot>_<counter>`."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from polyopt.adapter.storage import NativeLayout, as_numpy, native_layout
from polyopt.dialects.codec import ParameterState, decode, number
from polyopt.dialects.dialect import Dialect
from polyopt.dialects.entries import Stacked
from polyopt.dialects.paddle import STEP
from polyopt.dtypes import NumpyArray, numpy_dtype
from polyopt.errors import CheckpointError, listing
from polyopt.rule import Array, Rule
from polyopt.slot import Slot
from polyopt_paddle.backend import BACKEND, TENSOR

SCHEDULER = "LR_Scheduler"
MASTERS = "master_weights"
MASTER_SUFFIX = "_fp32_master_0"

_GENERATED_NAME = re.compile(r"(?P<kind>.+?)_(?P<counter>\d+)(?P<rest>\.\w+_\d+)?")


def layout_of(slot: Slot, rule: Rule, dialect: Dialect | None) -> NativeLayout:
    return native_layout(BACKEND, slot, rule, dialect, STEP)


def to_numpy(value: Any) -> NumpyArray:
    array = as_numpy(BACKEND, value, TENSOR)
    return array.view(numpy_dtype("bfloat16")) if array.dtype == np.uint16 else array


def native_entries(slot: Slot, rule: Rule, dialect: Dialect | None) -> dict[str, Array]:
    """Return a started slot's tensors by slot name. Beta powers are made here, from the step."""
    entries = {}
    for each in layout_of(slot, rule, dialect).fields:
        if isinstance(each.entry, Stacked):
            parts = [BACKEND.borrow(slot.arrays[source]) for source in each.sources]
            value = BACKEND.upload(np.stack(parts), slot.param)
        elif each.sources:
            value = slot.arrays[each.sources[0]]
        else:
            value = BACKEND.empty(each.spec, slot.param)
            BACKEND.write(value, number(each, rule, slot.step, dict(slot.scalars)))
        entries[each.entry.key] = value
    return entries


class Saved(NamedTuple):
    """A state dict's tensors by parameter name and slot, and its master weights."""

    entries: dict[str, dict[str, Any]]
    masters: Mapping[str, Any]

    def read(
        self, name: str, slot: Slot, rule: Rule, layout: NativeLayout, known: ParameterState | None
    ) -> ParameterState | None:
        """Check the entries saved under `name`, and return them as the state of `slot`."""
        entries = {key: to_numpy(value) for key, value in self.entries.get(name, {}).items()}
        if not entries and (layout.fields or not (known or name in self.masters)):
            return None
        state = decode(slot.name, rule, layout.fields, layout.state, entries, known)
        state.master = to_numpy(self.masters[name]) if name in self.masters else None
        return state if state.step else None


def split_keys(
    tensors: Mapping[str, Any], slot_names: Collection[str], prefix: str | None
) -> dict[str, dict[str, Any]]:
    """Sort a state dict's tensors by parameter name and slot, whatever their counters."""
    slots = "|".join(map(re.escape, slot_names)) or "(?!)"
    named = f"(?:{re.escape(prefix)}_)?" if prefix else ""
    pattern = re.compile(rf"(.+?)(?:_fp32_master_\d+)?_{named}({slots})_\d+")
    entries: dict[str, dict[str, Any]] = defaultdict(dict)
    strangers = []
    for key, value in tensors.items():
        found = pattern.fullmatch(str(key))
        if found is None or found[2] in entries[found[1]]:
            strangers.append(key)
        else:
            entries[found[1]][found[2]] = value
    if strangers:
        raise CheckpointError(
            f"This optimizer keeps one each of the slots {listing(sorted(slot_names), 9)}, but the "
            f"state dict has {listing(strangers)}. Build the optimizer with the class and options "
            "of the saved run."
        )
    return dict(entries)


def match_names(saved: Iterable[str], live: Sequence[str]) -> dict[str, str]:
    """Return the saved name of each live parameter that has one.

    Generated names count the layers that the process has made, so a model built twice has
    `linear_2` for `linear_0`. Such names match if exactly one shift fits each kind of layer.
    """
    saved, present = list(saved), set(live)
    if present.issuperset(saved):
        return {name: name for name in saved}

    def by_kind(names: Iterable[str]) -> dict[str, dict[tuple[int, str], str]]:
        kinds: dict[str, dict[tuple[int, str], str]] = defaultdict(dict)
        for name in names:
            if found := _GENERATED_NAME.fullmatch(name):
                kinds[found["kind"]][int(found["counter"]), found["rest"] or ""] = name
            else:
                kinds[name][0, name] = name
        return kinds

    matched, here = {}, by_kind(live)
    for kind, names in by_kind(saved).items():
        first = min(names)[0]
        shifts = [
            shift
            for shift in {counter - first for counter, _ in here[kind]}
            if all((counter + shift, rest) in here[kind] for counter, rest in names)
        ]
        if len(shifts) != 1:
            raise CheckpointError(
                f"The state dict has state for {listing(names.values())}, which fits this "
                f"optimizer's parameters ({listing(here[kind].values() or live)}) in "
                f"{'more than one way' if shifts else 'no way'}. Paddle numbers layers as a "
                "process makes them: build the model inside paddle.utils.unique_name.guard()."
            )
        matched |= {
            here[kind][counter + shifts[0], rest]: name for (counter, rest), name in names.items()
        }
    return matched
