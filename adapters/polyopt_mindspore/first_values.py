"""State before a parameter's first step.

An optimizer's Parameters exist from the start, so a script can assign to them. The first step keeps
what it has assigned, and makes the other first values again from the present weights and options.

Like their classes, the drop-ins Rprop and ASGD take `step_size` and `eta` from the learning rate,
and SGD discards `accum` unless `stat` is zero.

Under `no_init_parameters`, state stays lazy with its weights unless it is compact. Master weights
and state that starts from the weights are then zeros until the first step, which makes them
whatever was assigned. In a divided model too, the step whose count is 1 makes them, so weights may
be loaded after the compilation, and winding `global_step` back to 0 makes them again. In a graph
that costs a `Select` and an `Assign` for each such tensor at every step.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from polyopt import Rule
from polyopt.adapter import (
    FRUGAL_NUMPY,
    FirstStepFlag,
    FirstValues,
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
from polyopt_mindspore.groups import LiveGroup
from polyopt_mindspore.state import Binding, rules_by_state


def _first_scalars(state: ParamState, rule: Rule) -> dict[str, float]:
    shape, dtype = BACKEND.spec(state.param)
    with np.errstate(all="ignore"):
        return first_state(rule, FRUGAL_NUMPY, hollow(Spec(shape, working_dtype(dtype)), 1))[1]


def start_lazily(state: ParamState, rule: Rule) -> None:
    """Give a lazy parameter the first values that do not follow from its weights."""
    for key, value in first_constants(BACKEND, state, rule).items():
        BACKEND.write(state.arrays[key], value)
    state.scalars = _first_scalars(state, rule)


class FirstStep:
    """Remembers first values, to tell at the first step which ones a script has assigned."""

    def __init__(self, binding: Binding) -> None:
        self._binding = binding
        self._arrays: dict[ParamState, FirstValues] = {}
        self._rules: dict[ParamState, Rule] = {}  # those from which the first values came
        self._scalars: dict[ParamState, dict[str, float]] = {}
        self.remember()

    def remember(self) -> None:
        """Take the present state of unstarted parameters as unassigned, as after a load."""
        for state, rule in rules_by_state(self._binding.groups.current()).items():
            if not state.started:
                if state.param.has_init:
                    self._arrays.pop(state, None)
                else:
                    self._arrays[state] = FirstValues(BACKEND, state, rule)
                self._rules[state], self._scalars[state] = rule, _first_scalars(state, rule)

    def prepare(
        self, groups: Sequence[LiveGroup], states: Iterable[ParamState], read_weights: bool
    ) -> None:
        """Give these parameters, which have not started, the state from which they are to start.

        Without `read_weights`, the state that follows from the weights is left to a graph.
        """
        rules = rules_by_state(groups)
        with BACKEND.stepping():
            for state in states:
                rule, first = rules[state], _first_scalars(state, rules[state])
                if read_weights:
                    self._first_values(state).refresh(state, rule)
                else:
                    self._refresh_constants(state, rule)
                self._rules[state] = rule
                before = self._scalars[state]
                assigned = {
                    key: value
                    for key, value in state.scalars.items()
                    if np.float32(value) != np.float32(before.get(key, value))
                }
                state.scalars, self._scalars[state] = first | assigned, first
                self._follow_native_class(state, rule, first)

    def _first_values(self, state: ParamState) -> FirstValues:
        """Nothing is known of the values that lazy or sliced weights had before."""
        if state not in self._arrays or self._binding.is_divided:
            self._arrays[state] = FirstValues(BACKEND, state, self._rules[state])
        return self._arrays[state]

    def _refresh_constants(self, state: ParamState, rule: Rule) -> None:
        before = first_constants(BACKEND, state, self._rules[state])
        for key, value in first_constants(BACKEND, state, rule).items():
            if key in before and value != before[key]:
                held = BACKEND.borrow(state.arrays[key])
                if (held == held.dtype.type(before[key])).all():
                    BACKEND.write(state.arrays[key], value)

    def _follow_native_class(self, state: ParamState, rule: Rule, first: dict[str, float]) -> None:
        """Some classes overwrite state in their first step, and hold zeros there until then."""
        is_drop_in = not self._binding.groups.can_skip
        entries = [each.entry for each in self._binding.layouts[state].fields]
        flagged = any(isinstance(each, FirstStepFlag) for each in entries)
        for entry in entries:
            if isinstance(entry, Scalar) and entry.key in SET_BY_FIRST_STEP:
                scalars = dict(state.scalars)
                if is_drop_in or not scalars[entry.state]:
                    state.scalars = scalars | {entry.state: first[entry.state]}
            elif isinstance(entry, Stored) and (flagged or entry.key in SET_BY_FIRST_STEP):
                tensor = state.arrays.get(entry.state)
                if tensor is None or not tensor.size:
                    continue
                if is_drop_in or not BACKEND.borrow(tensor).any():
                    if not state.precision.is_compact:
                        BACKEND.write(tensor, first_constants(BACKEND, state, rule)[entry.state])
                elif flagged and not state.precision.is_compact:
                    state.step, state.started = 1, True  # The flag would discard this momentum.
