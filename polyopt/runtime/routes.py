"""Trace a rule once for each distinct case, and keep the trace while only its symbols change."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

from polyopt.compiler.inline import inline
from polyopt.compiler.ir import GRAD, NotFusableError, Program
from polyopt.compiler.loops import LoopNest, loop_nest
from polyopt.compiler.lower import with_rounding
from polyopt.compiler.step import Update
from polyopt.compiler.tape import Reads
from polyopt.compiler.trace import Trace, trace
from polyopt.model.arrays import Spec
from polyopt.model.layout import state_layout
from polyopt.model.state import Scalars
from polyopt.rule import Rule, structure
from polyopt.runtime.operands import Member
from polyopt.runtime.plan import Case

EXACT = 2  # the level of likeness at which members have one shape
_LEVEL = {Reads.NOTHING: 0, Reads.RANK: 1, Reads.AXES: 1, Reads.SHAPE: EXACT}
_MOST_RULES = 1024  # A schedule of an option other than the rate makes a new rule at each step.
_serial = itertools.count()


class NeedsHostError(Exception):
    """This class of rule asks for the values of the step or the rate, which are on the device."""

    def __init__(self, rule: Rule) -> None:
        self.cls = type(rule)


@functools.cache
def _identity(*key: object) -> int:
    """Return a stand-in for a key that is slow to hash."""
    return next(_serial)


class Route:
    """What one trace shows of how to step a case. Without a program, the trace did not finish.

    `stored` is the program together with any stochastic rounding and coding, as kernels run it.
    """

    def __init__(
        self, update: Update, member: Member, traced: Trace | None, obstacle: str | None = None
    ) -> None:
        self.traced, self.obstacle = traced, traced.obstacle if traced else obstacle
        self.program: Program | None = traced and traced.program  # type: ignore[assignment]
        self.is_empty = 0 in member.spec.shape
        self.level = 0 if self.is_empty else _LEVEL[traced.reads if traced else Reads.SHAPE]
        self.constants: tuple[float, ...] | None = None  # the numbers, if the device has counters
        self.lasts = False  # whether it holds at any step and rate
        self._device = member.views[GRAD].device
        if member.slot.sharding:
            self.level = EXACT
        if traced and (counters := member.counters):
            stored = [view.dtype for view in counters]
            self.program, self.constants = inline(traced, stored, stored[1], counts=True)
            if self.is_empty:
                kept = self.program.results[len(traced.program.results) :]
                self.program = self.program._replace(results=kept)
        self.stored = self.program
        if traced and self.program and member.rounded and not self.is_empty:
            counted = self.constants is not None
            step = len(traced.prologue.numbers) - 1
            step = self.program.results[len(traced.program.results)][1] if counted else step
            stochastic = update.method == "update"
            self.stored = with_rounding(self.program, member.rounded, step, counted, stochastic)

    def evaluate(self, update: Update) -> tuple[tuple[float, ...], Scalars]:
        """Return the program's numbers, and the new scalar state as far as the host knows it."""
        if self.traced is None or self.constants is not None:
            return self.constants or (), update.scalars
        return self.traced.evaluate(update)

    @cached_property
    def loop_nest(self) -> LoopNest:
        if self.stored is None or self.obstacle:
            raise NotFusableError(self.obstacle)
        return loop_nest(self.stored)

    @cached_property
    def kernel(self) -> int | None:
        """A number that is equal for routes whose members can share a plan, if they have one."""
        if self.is_empty:
            return None
        try:
            kernel, merged, arrays, written = self.loop_nest
        except NotFusableError:
            return None
        return _identity(kernel, self.level and merged, *arrays.items(), written, self._device)


class Task(NamedTuple):
    """The members of a case, by position, that take one update by one route."""

    update: Update
    case: Case
    chosen: list[int]
    route: Route


def _trace(update: Update, member: Member, **symbols: Any) -> Trace:
    spec, state = member.spec, member.state
    if 0 in spec.shape:  # An empty shard's scalar state must keep up with that of the others.
        spec = Spec(tuple(size or 2 for size in spec.shape), spec.dtype)
        state = state_layout(update.rule, spec).arrays
    symbols |= {"clipped": member.factor is not None, "with_step": bool(member.rounded)}
    return trace(update, spec, member.views[GRAD].dtype, state, member.rounded_dtype, **symbols)


def _with_symbols(update: Update, member: Member) -> Route | None:
    # If the fault is not the symbols', it shows again with numbers.
    with contextlib.suppress(Exception):
        traced = _trace(update, member, changing=("lr",))
        if member.counters or not traced.prefers_numbers:
            route = Route(update, member, traced)
            route.lasts = True
            return route
    if member.counters:
        raise NeedsHostError(update.rule)
    return None


def _with_numbers(update: Update, member: Member) -> Route:
    if 0 in member.spec.shape and not update.scalars:
        return Route(update, member, None)
    try:
        return Route(update, member, _trace(update, member))
    except NotFusableError as reason:
        return Route(update, member, None, str(reason))


class Router:
    """The routes of one optimizer. None stands for a rule that must be traced with numbers."""

    def __init__(self) -> None:
        self._known: dict[object, dict[object, Route | None]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def tasks(self, update: Update, case: Case, chosen: list[int], level: int = 0) -> list[Task]:
        """Divide members until they are alike at `level`, and in all that their trace reads."""
        key = structure(update.rule), update.preprocessing, update.method, *dict(update.scalars)
        known = self._known.get(key)
        if known is None:
            if len(self._known) >= _MOST_RULES:
                self._known.clear()
            known = self._known[key] = {}
        return list(_tasks(known, update, case, chosen, level, {}))


def _tasks(
    known: dict[object, Route | None],
    update: Update,
    case: Case,
    chosen: list[int],
    level: int,
    fresh: dict[int, tuple[Route | None, Route]],
) -> Iterator[Task]:
    """`fresh` holds what this call has traced, by the position of the member."""
    first = case.members[0]
    route = known.get(case.key)
    if route is None:
        if first.position not in fresh:
            lasting = None if case.key in known else _with_symbols(update, first)
            fresh[first.position] = lasting, lasting or _with_numbers(update, first)
        known[case.key], route = fresh[first.position]
    if level <= case.level >= route.level:
        yield Task(update, case, chosen, route)
    else:
        for finer, part in case.divide(chosen):
            yield from _tasks(known, update, finer, part, level, fresh)
