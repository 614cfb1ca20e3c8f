"""Trace a rule once for each distinct case, and keep the trace while only its symbols change."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

from polyopt.compiler.inline import inline
from polyopt.compiler.ir import FACTOR, GRAD, HALF, LR, NotFusableError, Program
from polyopt.compiler.loops import LoopNest, loop_nest
from polyopt.compiler.lower import with_rounding
from polyopt.compiler.step import Update
from polyopt.compiler.tape import Reads
from polyopt.compiler.trace import Trace, trace
from polyopt.model.arrays import Spec
from polyopt.model.layout import state_layout
from polyopt.model.state import Scalars
from polyopt.rule import structure
from polyopt.runtime.operands import EXACT, Case, Operands

Numbers = tuple[float, ...]

_LEVEL = {Reads.NOTHING: 0, Reads.RANK: 1, Reads.AXES: 1, Reads.SHAPE: EXACT}
_MOST_RULES = 1024  # A schedule of any option but the learning rate makes a new rule at each step.
_serial = itertools.count()


@functools.cache
def _identity(*key: object) -> int:
    """Return a stand-in for a key that is slow to hash."""
    return next(_serial)


class Route:
    """What one trace shows of how to step a case. Without a program, the trace did not finish.

    `lowered` is the program together with any stochastic rounding and coding, as kernels run it.
    """

    def __init__(
        self, update: Update, param: Operands, traced: Trace | None, obstacle: str | None = None
    ) -> None:
        self.traced, self.obstacle = traced, traced.obstacle if traced else obstacle
        self.program: Program | None = traced.program if traced else None
        self.is_empty = 0 in param.spec.shape
        self.level = 0 if self.is_empty else _LEVEL[traced.reads if traced else Reads.SHAPE]
        if param.sharding:
            self.level = EXACT
        self.constants: Numbers | None = None  # the numbers, if the device has counters
        self.lasts = False  # whether it holds at any step and learning rate
        self._device = param.views[GRAD].device
        if traced and (counters := param.counters):
            stored = {operand: view.dtype for operand, view in counters.items()}
            self.program, self.constants = inline(traced, stored, stored[LR], counts=True)
            if self.is_empty:  # Only the counters change.
                kept = self.program.results[len(traced.program.results) :]
                self.program = self.program._replace(results=kept)
        self.lowered = self.program
        if traced and self.program and param.rounded and not self.is_empty:
            counted = self.constants is not None
            step = len(traced.prologue.numbers) - 1
            if counted:
                _, step = self.program.results[len(traced.program.results)]
            stochastic = update.method == "update"
            self.lowered = with_rounding(self.program, param.rounded, step, counted, stochastic)
        # It gives the program's numbers, and the new scalar state as far as the host knows it.
        self.evaluate = traced.evaluate if traced and self.constants is None else self._constant

    def _constant(self, update: Update) -> tuple[Numbers, Scalars]:
        return self.constants or (), update.scalars

    @property
    def has_linear_algebra(self) -> bool:
        return self.traced is not None and self.traced.has_linear_algebra

    @cached_property
    def loops(self) -> LoopNest | str:
        """The loops of its kernel, or the reason why it has none."""
        if self.lowered is None or self.obstacle:
            return str(self.obstacle)
        try:
            return loop_nest(self.lowered)
        except NotFusableError as obstacle:
            return str(obstacle)

    @cached_property
    def kernel(self) -> int | None:
        """A number that is equal for routes that can share a kernel's launch, if they have one."""
        if self.is_empty or isinstance(self.loops, str):
            return None
        kernel, merged, arrays, written = self.loops
        return _identity(kernel, self.level and merged, *arrays.items(), written, self._device)


class Task(NamedTuple):
    """The parameters of a case, by position, that take one update by one route."""

    update: Update
    case: Case
    chosen: list[int]
    route: Route


def _trace(update: Update, param: Operands, **symbols: Any) -> Trace:
    spec, storages = param.spec, param.storages
    # The program sees state as it is stored, unless `with_rounding` is to load it.
    state = {
        operand.key: Spec(each.seen.shape, (each.stored if each.noise is None else each.seen).dtype)
        for operand, each in storages.items()
        if operand.role == "state"
    }
    if 0 in spec.shape:  # An empty shard's scalar state must keep up with that of the others.
        spec = Spec(tuple(size or 2 for size in spec.shape), spec.dtype)
        state = state_layout(update.rule, spec).arrays
    return trace(
        update,
        spec,
        param.views[GRAD].dtype,
        state,
        storages[HALF].stored.dtype if HALF in storages else None,
        clipped=FACTOR in storages,
        totals={x.key: each.stored.dtype for x, each in storages.items() if x.role == "total"},
        with_step=bool(param.rounded),
        **symbols,
    )


def _with_symbols(update: Update, param: Operands) -> Route | None:
    """Return None for a rule that asks for the value of the step or the learning rate."""
    on_device = bool(param.counters)
    # If the fault is not the symbols', it shows again with numbers.
    with contextlib.suppress(Exception):
        traced = _trace(update, param, changing=("lr",), one_way=not on_device)
        # A device would have to compute the linear algebra of both branches at every step.
        wasteful = traced.selects and traced.has_linear_algebra
        if not (wasteful if on_device else traced.prefers_numbers):
            route = Route(update, param, traced)
            route.lasts = not traced.branches
            return route
    return None


def _with_numbers(update: Update, param: Operands) -> Route:
    if param.counters:
        return Route(update, param, None, "it needs the step count on the host")
    if 0 in param.spec.shape and not update.scalars:
        return Route(update, param, None)
    try:
        return Route(update, param, _trace(update, param))
    except NotFusableError as reason:
        return Route(update, param, None, str(reason))


# By a case's key: a route for each way through a rule's conditionals, or None if the rule must be
# traced with numbers at every step.
_Known = dict[str, list[Route] | None]


class Router:
    """The routes of one optimizer."""

    def __init__(self) -> None:
        self._known: dict[object, _Known] = {}

    def tasks(self, update: Update, case: Case, chosen: list[int], level: int = 0) -> list[Task]:
        """Divide parameters until they are alike at `level`, and in all that their trace reads."""
        key = structure(update.rule), update.preprocessing, update.method, *update.scalars
        if key not in self._known and len(self._known) >= _MOST_RULES:
            self._known.clear()
        return list(_tasks(self._known.setdefault(key, {}), update, case, chosen, level, {}))


def _tasks(
    known: _Known,
    update: Update,
    case: Case,
    chosen: list[int],
    level: int,
    fresh: dict[int, tuple[Route, bool]],
) -> Iterator[Task]:
    """`fresh` holds what this call has traced and whether with symbols, by the position."""
    first, routes = case.params[0], known.setdefault(case.key, [])
    route = next((x for x in routes or () if x.traced and x.traced.holds_for(update)), None)
    if route is None:
        if first.position not in fresh:
            symbolic = None if routes is None else _with_symbols(update, first)
            fresh[first.position] = symbolic or _with_numbers(update, first), bool(symbolic)
        route, is_symbolic = fresh[first.position]
        known[case.key] = [*(routes or ()), route] if is_symbolic else None
    if case.level >= max(level, route.level):
        yield Task(update, case, chosen, route)
    else:
        for finer, part in case.divide(chosen):
            yield from _tasks(known, update, finer, part, level, fresh)
