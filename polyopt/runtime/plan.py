"""The one cache of a stepper: all that a step works out, kept for the next while it holds."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from polyopt.compiler.ir import FACTOR, GRAD, LR, PARAM, Operand
from polyopt.compiler.step import Method, Update
from polyopt.model.arrays import Spec, working_dtype
from polyopt.model.groups import ParamGroup
from polyopt.model.layout import state_layout
from polyopt.model.state import ParamState
from polyopt.rule import Array, Rule, structure
from polyopt.runtime.backend import Backend, View
from polyopt.runtime.executors.foreach.scratch import Scratch
from polyopt.runtime.memory import GradientOverlap, any_overlap
from polyopt.runtime.operands import Case, Kinds, Operands, bind
from polyopt.runtime.routes import Route, Router, Task
from polyopt.runtime.totals import Cell, shared_totals
from polyopt.runtime.watch import Watch, presence, watch

Prepare = Callable[[ParamState, ParamGroup], None]  # It gives a parameter the state that it lacks.

_NOWHERE = View((), "float32", "nowhere")
_membership, _rule = operator.attrgetter("parameters", "uses_counters"), operator.attrgetter("rule")


class Gradients(NamedTuple):
    """For each parameter its gradient or None, whether it has one, and its address or 0."""

    tensors: Sequence[Array]
    present: list[bool]
    addresses: list[int]
    conflict: str | None = None  # why these tensors cannot be stepped together


class PlanKey(NamedTuple):
    """What some groups' tensors are checked for. The plan has an entry for each."""

    name: Hashable
    clipped: bool = False
    sums: bool = False  # whether it sums the terms of shared state, and does not update


class Plan:
    """Checked tensors with the executors that were built for them, traces and scratch memory.

    An entry holds while its parameters, the state that their rules need and `revision` stay.
    Kernels write through raw pointers, so `check` also compares addresses and layouts at each step.
    """

    def __init__(self, backend: Backend) -> None:
        self.backend, self.router, self.scratch = backend, Router(), Scratch()
        self.revision = 0  # It grows whenever a parameter is given other tensors.
        self.rebuilds = 0  # how often tensors were found to have changed
        self.in_turn = False  # whether groups share memory, and so cannot share a kernel's call
        self.is_one_call = False  # whether the last step was one call of a kernel that it knew
        self.counts_on_host: set[type[Rule]] = set()  # rules that cannot do with counters
        self.norm: Any = None  # what measures the gradients
        self.owners: Any = None  # what steps the parameters that are divided among processes
        self._checked: dict[PlanKey, CheckedTensors] = {}
        self._cells: dict[tuple[str, str, str], Array] = {}

    def invalidate(self) -> None:
        """Let go of all tensors. Traces stay, and so do the cells that a graph may hold."""
        self.revision += 1
        self._checked, self.norm, self.in_turn = {}, None, False
        self.owners = None
        self.scratch.forget_state()

    def forget(self, name: Hashable) -> None:
        """Let go of the tensors that were checked under one name."""
        self._checked = {key: each for key, each in self._checked.items() if key.name != name}

    def cell(self, purpose: str, like: Array, dtype: str) -> Array:
        """Return a 0-d tensor on the device of `like`, which is the same at every step."""
        key = purpose, self.backend.view(like).device, dtype
        if key not in self._cells:
            self._cells[key] = self.backend.empty(Spec((), dtype), like)
        return self._cells[key]

    def factor_for(self, param: Array) -> Array:
        """Return the cell in which a parameter's update finds the clipping factor."""
        dtype = working_dtype(self.backend.spec(param).dtype)
        return self.cell("factor", param, dtype)

    def check(
        self,
        plan_key: PlanKey,
        groups: Sequence[ParamGroup],
        grads: Sequence[Array],
        prepare: Prepare,
    ) -> tuple["CheckedTensors", Gradients]:
        """Return the checked tensors of some groups, which are the last step's if those hold."""
        checked = self.entry(plan_key, groups)
        found = checked.locate(grads) if checked else None
        if checked is None or found is None:
            intact = checked if checked and checked.is_unmoved() else None
            checked = self._rebuild(plan_key, groups, grads, prepare, intact)
            found = checked.locate(grads)
            assert found
        return checked, found

    def check_without_gradients(
        self, plan_key: PlanKey, groups: Sequence[ParamGroup], places: list[int], prepare: Prepare
    ) -> "CheckedTensors":
        """Like `check`, for the parameters at some positions, each in the place of its gradient."""
        checked = self.entry(plan_key, groups)
        intact = checked if checked and checked.is_unmoved() else None
        if intact and all(map(intact.operands.__contains__, places)):
            return intact
        states = [state for group in groups for state in group.parameters]
        stand_ins: list[Array] = [None] * len(states)
        for at in places:
            stand_ins[at] = states[at].param
        return self._rebuild(plan_key, groups, stand_ins, prepare, intact)

    def entry(self, plan_key: PlanKey, groups: Sequence[ParamGroup]) -> "CheckedTensors | None":
        """Return what was last checked for these groups. Its tensors may have changed since."""
        checked = self._checked.get(plan_key)
        if checked and checked.revision == self.revision and checked.fits(groups):
            return checked
        return None

    def _rebuild(
        self,
        plan_key: PlanKey,
        groups: Sequence[ParamGroup],
        grads: Sequence[Array],
        prepare: Prepare,
        intact: "CheckedTensors | None",
    ) -> "CheckedTensors":
        pairs = [(state, group) for group in groups for state in group.parameters]
        for at, (state, group) in itertools.compress(enumerate(pairs), presence(grads)):
            if not intact or at not in intact.operands:
                prepare(state, group)
        self.rebuilds += 1
        # Entries of an earlier revision would keep the tensors alive that were replaced since.
        self._checked = {
            x: old for x, old in self._checked.items() if old.revision == self.revision
        }
        checked = self._checked[plan_key] = CheckedTensors(self, plan_key, groups, grads, intact)
        return checked


class CheckedTensors:
    """The operands of some groups' parameters. Positions count the parameters of all the groups.

    A parameter gets operands with its first gradient, and keeps them through steps without any.
    """

    def __init__(
        self,
        plan: Plan,
        plan_key: PlanKey,
        groups: Sequence[ParamGroup],
        grads: Sequence[Array],
        earlier: "CheckedTensors | None" = None,
    ) -> None:
        """`earlier` is intact, but lacks a parameter, or the layout of a gradient."""
        self._backend, self._router, self.revision = plan.backend, plan.router, plan.revision
        self._membership = [(list(group.parameters), group.uses_counters) for group in groups]
        self._rules = [group.rule for group in groups]
        self._structures = list(map(structure, self._rules))
        self._routes: dict[Case, tuple[Route, object]] = {}  # each with what it was traced for
        self.executors: dict[object, Any] = {}
        self.for_one_set: dict[object, Any] = {}  # executors that serve only these very parameters
        self.fused_as_one: dict[Case, Route] = {}  # tasks that a single kernel has taken
        self.states = [state for group in groups for state in group.parameters]
        self.params = [state.param for state in self.states]
        # By the number of a group and a device, the cell that holds the learning rate there.
        self.lr_cells: dict[tuple[int, str], Array] = dict(earlier.lr_cells) if earlier else {}
        self.totals: dict[int, dict[str, Cell]] = dict(earlier.totals) if earlier else {}
        self.operands: dict[int, Operands] = {}
        self._kept: dict[int, list[Array]] = {}  # the operands that are not the plan's own

        owners = [number for number, group in enumerate(groups) for _ in group.parameters]
        new = []
        for at, grad in enumerate(grads):
            known = earlier and at in earlier.operands
            if earlier and known and (grad is None or earlier.watch.takes(at, grad)):
                self.operands[at], self._kept[at] = earlier.operands[at], earlier._kept[at]
            elif grad is not None:
                new.append(at)
        if plan_key.sums:
            summing = {at: (groups[owners[at]].rule, self.states[at]) for at in new}
            self.totals |= shared_totals(self._backend, summing)
        kinds: list[Kinds] = [{} for _ in groups]
        for at in new:
            number = owners[at]
            self._bind(plan, plan_key, number, groups[number], at, grads[at], kinds[number])

        by_group: list[list[Operands]] = [[] for _ in groups]
        for at in sorted(self.operands):
            by_group[owners[at]].append(self.operands[at])
        self._cases = [Case(each).finer if each else [] for each in by_group]
        last = earlier.watch if earlier else None
        self.watch: Watch = watch(self._backend, self._kept, grads, last)
        self._find_overlap(writes_arrays=not plan_key.sums)

    def _bind(
        self,
        plan: Plan,
        plan_key: PlanKey,
        number: int,
        group: ParamGroup,
        at: int,
        grad: Array,
        kinds: Kinds,
    ) -> None:
        backend, state = self._backend, self.states[at]
        helpers = {Operand("total", key): x.tensor for key, x in self.totals.get(at, {}).items()}
        if plan_key.clipped:
            helpers[FACTOR] = plan.factor_for(state.param)
        if group.uses_counters:
            key = number, backend.view(state.param).device
            if key not in self.lr_cells:
                spec = Spec((), backend.widest_float(state.param))
                self.lr_cells[key] = backend.empty(spec, state.param)
            helpers[LR] = self.lr_cells[key]
        operands = self.operands[at] = bind(backend, group.rule, at, state, grad, helpers, kinds)
        self._kept[at] = [x for operand, x in operands.tensors.items() if operand not in helpers]

    def _find_overlap(self, writes_arrays: bool) -> None:
        backend = self._backend
        read: list[View] = [_NOWHERE] * len(self.states)
        written: list[list[View]] = [[] for _ in self.states]
        hidden = []  # Where strides are not known, equal addresses still give tied weights away.
        for at, param in self.operands.items() if writes_arrays else ():
            views = param.views
            read[at], written[at] = views[GRAD], [views[x] for x in param.tensors if x.is_array]
            if not views[PARAM].addressable and 0 not in param.spec.shape:
                hidden.append(param.state.param)
        self._overlap = GradientOverlap(read, written)
        starts = list(filter(None, backend.addresses(hidden)))
        near = [] if self._overlap.bounds.are_apart else itertools.chain(*written)
        known = [view for view in near if view.addressable]
        self.overlapping = len(set(starts)) < len(starts) or any_overlap(known)
        self.conflict = None  # why the groups cannot be stepped together
        if len(set(self.states)) < len(self.states):
            self.conflict = "A parameter is listed twice in one group. List it once."
        elif self.overlapping and len(self._cases) > 1:
            self.conflict = "Two parameters, or their state, share memory."

    def is_unmoved(self) -> bool:
        """Whether the tensors of all parameters, stepped or not, lie as they did."""
        return self.watch.is_unmoved()

    def fits(self, groups: Sequence[ParamGroup]) -> bool:
        """Whether these are the same parameters, and their rules need no other state."""
        if list(map(_membership, groups)) != self._membership:
            return False
        rules = list(map(_rule, groups))
        if all(map(operator.is_, rules, self._rules)):
            return True
        structures = list(map(structure, rules))
        if structures != self._structures:
            for cases, old, new in zip(self._cases, self._rules, rules, strict=True):
                specs = {param.spec for case in cases for param in case.params}
                if any(state_layout(old, spec) != state_layout(new, spec) for spec in specs):
                    return False
            self._structures, self._routes = structures, {}
        self._rules = rules
        return True

    def locate(self, grads: Sequence[Array]) -> Gradients | None:
        """Return None if a gradient is its parameter's first, or a layout or an address is new.

        Only the parameters that have a gradient are checked, since no kernel touches the others.
        """
        if (found := self.watch.locate(grads)) is None:
            return None
        present, addresses = found
        conflict = self.conflict
        if not conflict and (at := self._overlap.find(addresses)) is not None:
            if not self.is_unmoved():  # The memory may be what a resting parameter has left.
                return None
            conflict = (
                f"The gradient of parameter {self.states[at].name!r} shares memory with a "
                "parameter or state that the step overwrites. Pass a copy. Nothing was updated."
            )
        return Gradients(grads, present, addresses, conflict)

    def is_overwritten(self, grads: Gradients) -> bool:
        """Whether a gradient is the very tensor that its own update writes."""
        return not self._written_addresses.isdisjoint(grads.addresses)

    @cached_property
    def _written_addresses(self) -> frozenset[int]:
        kept = list(itertools.chain.from_iterable(self._kept.values()))
        return frozenset(self._backend.addresses(kept)) - {0}

    def tasks(
        self, groups: Sequence[ParamGroup], present: list[bool], method: Method = "update"
    ) -> list[Task]:
        """Sort the parameters that have a gradient by their update and its route."""
        states, advance = self.states, method == "update" or method == "shared_terms"
        in_step = all(present) and _are_in_step(states)
        tasks: list[Task] = []
        for group, cases in zip(groups, self._cases, strict=True):
            rule, preprocessing = group.rule, group.preprocessing
            for case in cases:
                for chosen in [case.positions] if in_step else _by_progress(case, states, present):
                    first = states[chosen[0]]
                    scalars = first.scalars
                    update = Update(rule, first.step + advance, scalars, preprocessing, method)
                    last, purpose = self._routes.get(case), (preprocessing, method, len(scalars))
                    if last and last[1] == purpose:
                        tasks.append(Task(update, case, chosen, last[0]))
                        continue
                    # The eager engine traces too, so a broken contract raises before any write.
                    tasks += self._router.tasks(update, case, chosen)
                    if tasks[-1].case is case and tasks[-1].route.lasts:
                        self._routes[case] = tasks[-1].route, purpose
        return tasks

    def were_fused_as_one(self, tasks: Sequence[Task]) -> bool:
        """Whether one kernel has taken these cases by these routes before."""
        known = self.fused_as_one
        for task in tasks:  # noqa: SIM110
            if known.get(task.case) is not task.route:
                return False
        return True


def _are_in_step(states: Sequence[ParamState]) -> bool:
    """Whether parameters have one count and one scalar state."""
    step, scalars = (states[0].step, states[0].scalars) if states else (0, {})
    for state in states:
        if state.step != step or (state.scalars is not scalars and state.scalars != scalars):
            return False
    return True


def _by_progress(case: Case, states: list[ParamState], present: list[bool]) -> list[list[int]]:
    """Sort the positions of a case that have a gradient by count and scalar state."""
    alike = defaultdict(list)
    for position in filter(present.__getitem__, case.positions):
        state = states[position]
        key = (state.step, *state.scalars.items()) if state.scalars else state.step
        alike[key].append(position)
    return [case.positions if len(x) == len(case.positions) else x for x in alike.values()]
