"""Decide how each parameter's results are stored: its rounding, its state's type and its master."""

import abc
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from polyopt.model.precision import Precision, Rounding, StateDtype
from polyopt.model.state import ParamState
from polyopt.rule import Array
from polyopt.runtime.backend import Backend

Grouped = Sequence[tuple[Mapping[str, Any], Sequence[ParamState]]]


class Precisions(abc.ABC):
    """The part of a stepper that gives each parameter its precision.

    An optimizer that was given no `rounding` chooses one for all its parameters. That is stochastic
    rounding once it trains half-precision weights without masters, unless a saved run says
    otherwise.
    """

    backend: Backend
    precision: Precision  # of the groups that do not state their own
    master_weights = False
    chooses_rounding = False
    has_own_precision = False  # A drop-in without such arguments has its native class's.
    _keeps_nearest = False
    _grouped: tuple[Grouped, Callable[[Array], bool]] | None = None

    @abc.abstractmethod
    def invalidate_plan(self) -> None:
        """Have the next step look at every parameter anew."""

    def ask_precision(self, state_dtype: StateDtype, rounding: Rounding | None, seed: int) -> None:
        """Take the arguments of an `Optimizer`."""
        self.precision = Precision(state_dtype, "nearest" if rounding is None else rounding, seed)
        self.has_own_precision, self.chooses_rounding = True, rounding is None

    def set_precision(
        self,
        groups: Iterable[tuple[Mapping[str, Any], Sequence[ParamState]]],
        trains: Callable[[Array], bool] = lambda param: True,
    ) -> None:
        """Give each parameter its group's precision and, unless it has some, its random bits.

        Those follow from its place among the trained parameters, on which frameworks agree.
        """
        groups = list(groups)
        self._grouped = groups, trains
        if self._may_round():
            states = (x for group, xs in groups if group.get("rounding") != "nearest" for x in xs)
            if any(trains(state.param) and self.backend.is_half(state.param) for state in states):
                self.precision = replace(self.precision, rounding="stochastic")
        pairs = [(self.precision.of_group(group), xs) for group, xs in groups]
        if not any(own.is_random or any(x.precision.is_random for x in xs) for own, xs in pairs):
            return
        places = {True: itertools.count(), False: itertools.count(-1, -1)}
        precisions = {state: own for own, xs in pairs for state in xs}
        taken = {state.stream for state in precisions}
        for state, precision in precisions.items():
            free = map(precision.stream, places[bool(trains(state.param))])
            stream = state.stream or next(each for each in free if each not in taken)
            if (precision, stream) != (state.precision, state.stream):
                state.precision, state.stream = precision, stream
                self.invalidate_plan()

    def follow_cast(self, state: ParamState) -> None:
        """Choose again if a parameter was cast to half precision, or thawed, in the meantime."""
        undecided = self._may_round() and self.backend.is_half(state.param)
        if self._grouped and (undecided or state.precision.rounding != self.precision.rounding):
            self.set_precision(*self._grouped)

    def follow_saved_run(self, rounding: Rounding, master_weights: bool) -> None:
        """Go on as a saved run stored its half-precision weights, unless `rounding` was given."""
        if self.chooses_rounding:
            self.master_weights |= master_weights
            self.precision = replace(self.precision, rounding=rounding)
            self._keeps_nearest = rounding == "nearest"
            if self._grouped:
                self.set_precision(*self._grouped)

    def fall_back_on_masters(self) -> None:
        """Keep master weights from now on, if the optimizer chose a rounding that cannot run."""
        if self.chooses_rounding and not self.master_weights:
            self.master_weights = True
            self.invalidate_plan()

    def _may_round(self) -> bool:
        is_open = self.chooses_rounding and not (self.master_weights or self._keeps_nearest)
        return is_open and self.precision.rounding == "nearest"
