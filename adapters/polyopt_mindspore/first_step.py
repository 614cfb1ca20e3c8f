"""State before a parameter's first step.

An optimizer's parameters exist from the start, so a script can assign to them. The first step keeps
what it has assigned, and makes the other first values again from the present weights and options.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from polyopt import Rule
from polyopt.adapter import (
    FRUGAL_NUMPY,
    FirstStepFlag,
    FirstValues,
    ParamGroup,
    ParamState,
    Scalar,
    Spec,
    Stored,
    first_constants,
    first_state,
    hollow,
    working_dtype,
)
from polyopt.frameworks.mindspore.optimizers import SET_BY_FIRST_STEP
from polyopt_mindspore.backend import BACKEND
from polyopt_mindspore.binding import Binding


def _first_scalars(slot: ParamState, rule: Rule) -> dict[str, float]:
    shape, dtype = BACKEND.spec(slot.param)
    with np.errstate(all="ignore"):
        return first_state(rule, FRUGAL_NUMPY, hollow(Spec(shape, working_dtype(dtype)), 1))[1]


class FirstStep:
    def __init__(self, binding: Binding) -> None:
        self._binding = binding
        self._arrays: dict[ParamState, FirstValues] = {}
        self._scalars: dict[ParamState, dict[str, float]] = {}
        self.remember()

    def remember(self) -> None:
        """Take what follows from the weights for first values, as after a load."""
        for batch in self._binding.groups.batches():
            for slot in batch.parameters:
                if not slot.started:
                    self._arrays[slot] = FirstValues(BACKEND, slot, batch.rule)
                    self._scalars[slot] = _first_scalars(slot, batch.rule)

    def prepare(self, batches: Sequence[ParamGroup], slots: Iterable[ParamState]) -> None:
        """Give these slots, which have not started, the state from which they are to start."""
        rules = {slot: batch.rule for batch in batches for slot in batch.parameters}
        with BACKEND.stepping():
            for slot in slots:
                rule, first = rules[slot], _first_scalars(slot, rules[slot])
                self._arrays[slot].refresh(slot, rule)
                before = self._scalars[slot]
                assigned = {
                    key: value
                    for key, value in slot.scalars.items()
                    if np.float32(value) != np.float32(before.get(key, value))
                }
                slot.scalars, self._scalars[slot] = first | assigned, first
                self._follow_native_class(slot, rule, first)

    def _follow_native_class(self, slot: ParamState, rule: Rule, first: dict[str, float]) -> None:
        """Some classes overwrite state in their first step, and hold zeros there until then."""
        is_drop_in = not self._binding.groups.skips
        entries = [each.entry for each in self._binding.layouts[slot].fields]
        flagged = any(isinstance(each, FirstStepFlag) for each in entries)
        for entry in entries:
            if isinstance(entry, Scalar) and entry.key in SET_BY_FIRST_STEP:
                scalars = dict(slot.scalars)
                if is_drop_in or not scalars[entry.state]:
                    slot.scalars = scalars | {entry.state: first[entry.state]}
            elif isinstance(entry, Stored) and (flagged or entry.key in SET_BY_FIRST_STEP):
                tensor = slot.arrays.get(entry.state)
                if tensor is None or not tensor.size:
                    continue
                if is_drop_in or not BACKEND.borrow(tensor).any():
                    if not slot.precision.is_compact:
                        BACKEND.write(tensor, first_constants(BACKEND, slot, rule)[entry.state])
                elif flagged and not slot.precision.is_compact:
                    slot.step, slot.started = 1, True  # The flag would discard this momentum.
