"""One parameter's state under the keys of `optimizer.state`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from polyopt import Rule
from polyopt.adapter import (
    CODES,
    COUNT,
    FLOAT_SIZES,
    Count,
    Deferred,
    Dialect,
    NativeLayout,
    NumpyArray,
    ParamState,
    Scalar,
    as_numpy,
    decode,
    number,
    numpy_dtype,
    read_counters,
)
from polyopt.frameworks.torch.state_dict import MASTER, layout_of
from polyopt_torch.backend import BACKEND


def up_to_date(slot: ParamState) -> ParamState:
    """Return a slot, or a copy with what its device has counted. That waits for the device."""
    if not slot.counters or slot.param.is_meta:
        return slot
    copy = slot.copy()
    read_counters(BACKEND, [copy])
    return copy


def _blank(tensor: torch.Tensor) -> NumpyArray:
    """Return ones in a tensor's shape and type. As a count, 1 says that a step was taken."""
    shape, dtype = BACKEND.spec(tensor)
    return np.broadcast_to(np.ones((), numpy_dtype(dtype)), shape)


class Shown(NamedTuple):
    """A slot, and the terms in which it appears."""

    slot: ParamState
    rule: Rule
    dialect: Dialect | None
    on_device: bool = False  # whether the parameter's device keeps its count and scalar state

    @property
    def can_train(self) -> bool:
        """Adagrad's constructor makes state even for the integers of a quantized model."""
        return BACKEND.spec(self.slot.param).dtype in FLOAT_SIZES

    def layout(self) -> NativeLayout:
        return layout_of(self.rule, self.dialect, BACKEND.spec(self.slot.param))

    def keys(self) -> set[str]:
        """Return the keys that the rule uses with its present options. Others are the user's."""
        if not self.can_train:
            return set()
        return {MASTER, *(each.entry.key for each in self.layout().fields)}

    def counters(self) -> dict[str, str]:
        """Return the keys of the count and the scalar state, each with its name among counters."""
        entries = [each.entry for each in self.layout().fields]
        counts = {each.key: COUNT for each in entries if isinstance(each, Count)}
        return counts | {each.key: each.state for each in entries if isinstance(each, Scalar)}

    def check(self, entry: Mapping[str, Any], known: ParamState | None) -> ParamState | None:
        """Check one parameter's entries, and return its state, if any, with blank arrays."""
        if not (self.can_train and (entry or (known and known.step))):
            return None  # It may be frozen, and of a type or shape that the rule would refuse.
        layout, ours = self.layout(), self.keys()
        numbers = {each.entry.key for each in layout.fields if not each.sources}

        def convert(key: str, value: Any) -> Any:
            tensor = isinstance(value, torch.Tensor)
            if tensor and (value.is_meta or key not in numbers):
                return _blank(value)
            return value if isinstance(value, Deferred) else as_numpy(BACKEND, value, torch.Tensor)

        saved = {k: convert(k, v) for k, v in entry.items() if k in ours and v is not None}
        master = saved.pop(MASTER, None)
        if not saved and (layout.fields or not (known or master is not None)):
            return None
        state = decode(self.slot.name, self.rule, layout, saved, known)
        state.master = master
        return state

    def filled(self, tensors: Mapping[str, Any], checked: ParamState | None) -> "Shown":
        """Return these terms for a new slot, with these very tensors and what `check` found."""
        slot = self.slot.blank()
        if checked is not None:
            for each in self.layout().fields:
                if each.sources:
                    slot.arrays[each.sources[0]] = torch.as_tensor(tensors[each.entry.key])
            slot.step, slot.scalars = checked.step, checked.scalars
            slot.started, slot.master = True, tensors.get(MASTER)
            slot.stream = checked.stream or slot.stream
        return self._replace(slot=slot)

    def entries(self) -> dict[str, Any]:
        """Return the slot's own tensors under their keys, and new ones for numbers on the host."""
        slot, entries = self.slot, {}
        if not slot.started:
            return {}
        fields = self.layout().fields
        if any(source not in slot.arrays for each in fields for source in each.sources):
            return {}  # An option was changed, and its state starts at the next step.
        counters = self.counters() if slot.counters else {}
        counting = torch.float64 if torch.get_default_dtype() == torch.float64 else torch.float32
        with torch.inference_mode(False):
            for each in fields:
                value: Any
                if each.sources:
                    value = slot.arrays[each.sources[0]]
                    shape, dtype = BACKEND.spec(value)
                    if shape != each.spec.shape and dtype not in CODES:
                        value = BACKEND.xp.reshape(value, each.spec.shape)
                elif (name := counters.get(each.entry.key)) in slot.counters:
                    value = slot.counters[name]
                else:
                    value = number(each, self.rule, slot.step, dict(slot.scalars))
                    if each.spec.dtype != "int":
                        value = torch.full((), value, dtype=counting, device="cpu")
                entries[each.entry.key] = value
        return entries | ({} if slot.master is None else {MASTER: slot.master})
