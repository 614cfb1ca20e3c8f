"""The one cache of a stepper: all that a step works out, kept for the next while it holds."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from polyopt.compiler.ir import FACTOR, GRAD, LR, PARAM, Operand
from polyopt.compiler.step import Method, Update
from polyopt.model.arrays import Spec, working_dtype
from polyopt.model.groups import ParamGroup
from polyopt.model.layout import state_layout
from polyopt.model.state import ParamState, Scalars
from polyopt.rule import Array, Rule, structure
from polyopt.runtime.backend import Backend, View
from polyopt.runtime.executors.foreach.scratch import Scratch
from polyopt.runtime.memory import GradientOverlap, any_overlap
from polyopt.runtime.operands import Case, Operands, bind
from polyopt.runtime.routes import Route, Router, Task
from polyopt.runtime.totals import Cell, shared_totals

Prepare = Callable[[ParamState, ParamGroup], None]  # It gives a parameter the state that it lacks.

_NOWHERE = View((), "float32", "nowhere")


class Gradients(NamedTuple):
    """For each parameter its gradient or None, whether it has one, and its address or 0."""

    tensors: Sequence[Array]
    present: list[bool]
    addresses: list[int]
    conflict: str | None = None  # why these tensors cannot be stepped together


def presence(grads: Iterable[Array]) -> list[bool]:
    return list(map(operator.is_not, grads, itertools.repeat(None)))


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
        present: list[bool],
        prepare: Prepare,
    ) -> tuple["CheckedTensors", Gradients]:
        """Return the checked tensors of some groups, which are the last step's if those hold."""
        checked = self._entry(plan_key, groups)
        found = checked.locate(grads, present) if checked else None
        if checked is None or found is None:
            intact = checked if checked and checked.is_unmoved() else None
            checked = self._rebuild(plan_key, groups, grads, prepare, intact)
            found = checked.locate(grads, present)
            assert found
        return checked, found

    def check_without_gradients(
        self, plan_key: PlanKey, groups: Sequence[ParamGroup], places: list[int], prepare: Prepare
    ) -> "CheckedTensors":
        """Like `check`, for the parameters at some positions, each in the place of its gradient."""
        checked = self._entry(plan_key, groups)
        intact = checked if checked and checked.is_unmoved() else None
        if intact and all(map(intact.operands.__contains__, places)):
            return intact
        states = [state for group in groups for state in group.parameters]
        stand_ins: list[Array] = [None] * len(states)
        for at in places:
            stand_ins[at] = states[at].param
        return self._rebuild(plan_key, groups, stand_ins, prepare, intact)

    def _entry(self, plan_key: PlanKey, groups: Sequence[ParamGroup]) -> "CheckedTensors | None":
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


class _Watch(NamedTuple):
    """Some parameters' tensors, where they lay, and a test of all their layouts."""

    kept: list[Array]
    addresses: list[int]
    alike: Callable[[Sequence[Array]], bool]


def _membership(groups: Sequence[ParamGroup]) -> list[tuple[list[ParamState], bool]]:
    return [(x.parameters, x.counts_on_device or x.lr_tensor is not None) for x in groups]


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
        self._membership = [(list(states), counted) for states, counted in _membership(groups)]
        self._rules = [group.rule for group in groups]
        self._structures = list(map(structure, self._rules))
        self._routes: dict[Case, tuple[Route, object]] = {}  # each with what it was traced for
        self.executors: dict[object, Any] = {}
        self.for_one_set: dict[object, Any] = {}  # executors that serve only these very parameters
        self.fused_as_one: list[tuple[Case, Route]] = []  # tasks that a single kernel has taken
        self.states = [state for group in groups for state in group.parameters]
        self.params = [state.param for state in self.states]
        # By the number of a group and a device, the cell that holds the learning rate there.
        self.lr_cells: dict[tuple[int, str], Array] = dict(earlier.lr_cells) if earlier else {}
        self.totals: dict[int, dict[str, Cell]] = dict(earlier.totals) if earlier else {}
        self.operands: dict[int, Operands] = {}
        self._watches: dict[int, _Watch] = {}

        owners = [number for number, group in enumerate(groups) for _ in group.parameters]
        new = []
        for at, grad in enumerate(grads):
            if earlier and at in earlier.operands and (grad is None or earlier._takes(at, grad)):
                self.operands[at], self._watches[at] = earlier.operands[at], earlier._watches[at]
            elif grad is not None:
                new.append(at)
        if plan_key.sums:
            summing = {at: (groups[owners[at]].rule, self.states[at]) for at in new}
            self.totals |= shared_totals(self._backend, summing)
        for at in new:
            self._bind(plan, plan_key, owners[at], groups[owners[at]], at, grads[at])

        by_group: list[list[Operands]] = [[] for _ in groups]
        for at in sorted(self.operands):
            by_group[owners[at]].append(self.operands[at])
        self._cases = [Case(each).finer if each else [] for each in by_group]
        self._watch(grads)
        self._find_overlap(writes_arrays=not plan_key.sums)

    def _bind(
        self, plan: Plan, plan_key: PlanKey, number: int, group: ParamGroup, at: int, grad: Array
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
        operands = self.operands[at] = bind(backend, group.rule, at, state, grad, helpers)
        kept = [tensor for operand, tensor in operands.tensors.items() if operand not in helpers]
        self._watches[at] = _Watch(kept, backend.addresses(kept), backend.watch([grad, *kept]))

    def _watch(self, grads: Sequence[Array]) -> None:
        backend = self._backend
        self._kept = [each for watch in self._watches.values() for each in watch.kept]
        self._addresses = [each for watch in self._watches.values() for each in watch.addresses]
        self._kept_alike = backend.watch(self._kept)
        self._expected = self._latest = presence(grads)
        self._watch_together(list(itertools.compress(grads, self._expected)))

    def _find_overlap(self, writes_arrays: bool) -> None:
        backend = self._backend
        read: list[View] = [_NOWHERE] * len(self.states)
        written: list[list[View]] = [[] for _ in self.states]
        hidden = []  # Where strides are not known, equal addresses still give tied weights away.
        for at, param in self.operands.items() if writes_arrays else ():
            arrays = param.arrays
            read[at], written[at] = arrays.pop(GRAD), list(arrays.values())
            if not arrays[PARAM].addressable and 0 not in param.spec.shape:
                hidden.append(param.state.param)
        self._overlap = GradientOverlap(read, written)
        starts = list(filter(None, backend.addresses(hidden)))
        known = [view for view in itertools.chain(*written) if view.addressable]
        self.overlapping = len(set(starts)) < len(starts) or any_overlap(known)
        self.conflict = None  # why the groups cannot be stepped together
        if len(set(self.states)) < len(self.states):
            self.conflict = "A parameter is listed twice in one group. List it once."
        elif self.overlapping and len(self._cases) > 1:
            self.conflict = "Two parameters, or their state, share memory."

    def _watch_together(self, given: Sequence[Array]) -> None:
        positions = itertools.compress(itertools.count(), self._expected)
        watches = [self._watches[at] for at in positions]
        kept = [each for watch in watches for each in watch.kept]
        addresses = [each for watch in watches for each in watch.addresses]
        self._together = _Watch(kept, addresses, self._backend.watch([*given, *kept]))

    def _takes(self, at: int, grad: Array) -> bool:
        return self._watches[at].alike([grad, *self._watches[at].kept])

    def is_unmoved(self) -> bool:
        """Whether the tensors of all parameters, stepped or not, lie as they did."""
        kept = self._kept
        return self._kept_alike(kept) and self._backend.addresses(kept) == self._addresses

    def fits(self, groups: Sequence[ParamGroup]) -> bool:
        """Whether these are the same parameters, and their rules need no other state."""
        if _membership(groups) != self._membership:
            return False
        rules = [group.rule for group in groups]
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

    def _are_as_before(self, given: Sequence[Array], present: list[bool]) -> bool:
        """Check the parameters that have a gradient. No kernel touches the others."""
        addresses = self._backend.addresses
        if present == self._expected:
            kept, before, alike = self._together
            return alike([*given, *kept]) and addresses(kept) == before
        kept, before = [], []
        watches = map(self._watches.get, itertools.compress(itertools.count(), present))
        for watch, grad in zip(watches, given, strict=True):
            if watch is None or not watch.alike([grad, *watch.kept]):
                return False
            kept += watch.kept
            before += watch.addresses
        if addresses(kept) != before:
            return False
        if present == self._latest:  # This set seems to last, and one test of it is quicker.
            self._expected = present
            self._watch_together(given)
        return True

    def locate(self, grads: Sequence[Array], present: list[bool]) -> Gradients | None:
        """Return None if a gradient is its parameter's first, or a layout or an address is new."""
        backend, everyone = self._backend, all(present)
        given = grads if everyone else list(itertools.compress(grads, present))
        if not self._are_as_before(given, present):
            return None
        self._latest, addresses = present, backend.addresses(given)
        if not everyone:
            following = iter(addresses).__next__
            addresses = [following() if each else 0 for each in present]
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
        return frozenset(self._addresses) - {0}

    def tasks(
        self, groups: Sequence[ParamGroup], present: list[bool], method: Method = "update"
    ) -> list[Task]:
        """Sort the parameters that have a gradient by their update and its route."""
        by_progress, advance = self._by_progress(present), method in ("update", "shared_terms")
        tasks: list[Task] = []
        for group, cases in zip(groups, self._cases, strict=True):
            rule, preprocessing = group.rule, group.preprocessing
            for case in cases:
                for step, scalars, chosen in by_progress(case):
                    update = Update(rule, step + advance, scalars, preprocessing, method)
                    last, purpose = self._routes.get(case), (preprocessing, method, len(scalars))
                    if last and last[1] == purpose:
                        tasks.append(Task(update, case, chosen, last[0]))
                        continue
                    # The eager engine traces too, so a broken contract raises before any write.
                    tasks += self._router.tasks(update, case, chosen)
                    if tasks[-1].case is case and tasks[-1].route.lasts:
                        self._routes[case] = tasks[-1].route, purpose
        return tasks

    def _by_progress(
        self, present: list[bool]
    ) -> Callable[[Case], list[tuple[int, Scalars, list[int]]]]:
        """Return what sorts a case's parameters that have a gradient by count and scalar state."""
        states = self.states
        if states and all(present):
            steps, scalars = [each.step for each in states], [each.scalars for each in states]
            if steps.count(steps[0]) == scalars.count(scalars[0]) == len(states):
                return lambda case: [(steps[0], scalars[0], case.positions)]

        def sort(case: Case) -> list[tuple[int, Scalars, list[int]]]:
            alike = defaultdict(list)
            for position in case.positions:
                if present[position]:
                    state = states[position]
                    key = (state.step, *state.scalars.items()) if state.scalars else state.step
                    alike[key].append(position)
            found = [case.positions if len(x) == len(case.positions) else x for x in alike.values()]
            return [(states[x[0]].step, states[x[0]].scalars, x) for x in found]

        return sort
