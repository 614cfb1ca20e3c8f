"""Bring shared state up to date ahead of an update, from sums over all parameters.

A stage that runs the rule's `shared_terms` leaves each parameter's sums in cells. Any engine can
run it, and it writes nothing of the user's.

In a divided model the sums take one all-reduce, and one more where a rank may hold no piece of a
parameter.
"""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from polyopt.model.groups import ParamGroup, Work
from polyopt.model.layout import without_lr
from polyopt.model.partition import Grid, Ranks
from polyopt.model.shared_state import advanced, exact_sum, latest, term_names
from polyopt.model.state import ParamState
from polyopt.rule import Array, Rule
from polyopt.runtime.backend import Backend
from polyopt.runtime.exchange import from_every_rank
from polyopt.runtime.jobs import Draft, StepContext
from polyopt.runtime.plan import PlanKey
from polyopt.runtime.sparse import densify
from polyopt.runtime.totals import sum_over_model
from polyopt.runtime.watch import presence

_Terms = dict[Grid, dict[str, list[float]]]  # the sums over each parameter, by its grid and name


class SharedState(NamedTuple):
    """The shared state that a step has left, and the rules of the groups that share it."""

    values: dict[str, float]
    rules: list[Rule]


class _Stage:
    """The checked sums of some parameters. Checking gives each of them its state."""

    def __init__(self, context: StepContext, name: Hashable, work: Work) -> None:
        self._context, self._groups = context, [group for group, _ in work]
        backend, plan_key = context.plan.backend, PlanKey(name, context.clipped, sums=True)
        grads = [grad for group, given in work for grad in densify(backend, group, given)]
        self._checked, self._grads = context.plan.check(
            plan_key, self._groups, grads, context.prepare
        )
        positions = itertools.compress(itertools.count(), self._grads.present)
        # Those of the parameters that have a gradient.
        self.cells = {self._checked.states[at]: self._checked.totals[at] for at in positions}

    def run(self, shared: Mapping[str, float], terms: _Terms) -> None:
        """Add each parameter's sums to `terms`."""
        context, groups, checked = self._context, self._groups, self._checked
        _share(self.cells, shared)
        draft, tasks = Draft(), checked.tasks(groups, self._grads.present, "shared_terms")
        draft.add_tasks(context, groups, checked, self._grads, tasks)
        for job in draft.jobs:
            job.run()
        buffers = {id(x.buffer): x.buffer for cells in self.cells.values() for x in cells.values()}
        read = context.plan.backend.borrow
        values = {key: read(each).reshape(-1).tolist() for key, each in buffers.items()}
        for state, cells in self.cells.items():
            for name, cell in cells.items():
                terms[state.peers][name].append(values[id(cell.buffer)][cell.place])


class SharedSums:
    """The sums of some groups that share state. `owned` is what owners must sum for them."""

    def __init__(self, context: StepContext, number: int, work: Work, owned: Work) -> None:
        self._context, self._number, self._owned = context, number, owned
        self._groups, self._stage = [group for group, _ in work], _Stage(context, number, work)

    def run(self) -> SharedState | None:
        """Give the new shared state to the parameters that have a gradient, if any has one."""
        context, rule = self._context, self._groups[0].rule
        backend, ranks = context.plan.backend, context.ranks
        stepped = [*self._stage.cells]
        for group, grads in self._owned:
            stepped += itertools.compress(group.parameters, presence(grads))
        must_join = ranks is not None and bool(ranks.grids or ranks.stages)
        if not (stepped or must_join):
            return None
        # A parameter that sat steps out has an old copy, and so may a whole process.
        states = [state for group in self._groups for state in group.parameters]
        shared = latest(rule, {id(state.scalars): state.scalars for state in states}.values())
        if ranks and must_join:
            shared = _newest(backend, ranks, rule, shared)
        terms: _Terms = defaultdict(lambda: defaultdict(list))
        self._stage.run(shared, terms)
        if self._owned:

            def act(name: Hashable, wholes: Work) -> None:
                _Stage(context._replace(prepare=lambda *_: None), name, wholes).run(shared, terms)

            context.plan.owners.run(self._number, self._owned, act, writes=False, steps=0)
        if ranks is None:
            sums = {name: exact_sum(each) for name, each in terms[()].items()}
        elif not (sums := _over_ranks(backend, ranks, rule, stepped, terms)):
            return None
        dtypes = {state.param.dtype: state.param for state in stepped or states}
        narrow = all(backend.spec(param).dtype != "float64" for param in dtypes.values())
        rules = list(dict.fromkeys(group.rule for group in self._groups))
        shared = advanced(rules, shared, sums, narrow)
        _share(stepped, shared)
        return SharedState(shared, rules)


def check_shared_sums(context: StepContext, work: Work, owned: Work) -> list[SharedSums]:
    """Return the sums of each algorithm among some groups, or raise if they cannot share state."""
    by_algorithm = defaultdict(list)
    for group, grads in work:
        if group.uses_counters or group.lazy:
            because = "sparse='lazy'" if group.lazy else "capturable=True and an lr on a GPU"
            raise ValueError(
                f"{group.rule.name} needs sums over all elements of all parameters, on the host, "
                f"at every step. That rules out {because}. Nothing was updated."
            )
        by_algorithm[_algorithm(group)].append((group, grads))
    return [
        SharedSums(
            context, number, _without_repeats(part), [x for x in owned if _algorithm(x[0]) == key]
        )
        for number, (key, part) in enumerate(by_algorithm.items())
    ]


def _algorithm(group: ParamGroup) -> Hashable:
    return type(group.rule).shared_terms, type(group.rule).update_shared


def _without_repeats(work: Work) -> Work:
    """A parameter that is listed twice counts once, with its first gradient."""
    once = []
    seen: set[ParamState] = set()
    for group, grads in work:
        first: dict[ParamState, Array] = {}
        for state, grad in zip(group.parameters, grads, strict=True):
            if state not in seen and first.get(state) is None:
                first[state] = grad
        seen.update(state for state, grad in first.items() if grad is not None)
        once.append((group.like(group.rule, list(first)), list(first.values())))
    return once


def _share(states: Iterable[ParamState], shared: Mapping[str, float]) -> None:
    """Give parameters their copies of the shared state."""
    updated = {}  # Parameters that had one dictionary go on with one.
    for state in states:
        if id(state.scalars) not in updated:
            updated[id(state.scalars)] = state.scalars, {**state.scalars, **shared}
        _, state.scalars = updated[id(state.scalars)]


def _newest(backend: Backend, ranks: Ranks, rule: Rule, own: dict[str, float]) -> dict[str, float]:
    """Return the newest copy that any process has."""
    for peers in (*itertools.chain(*ranks.grids), *ranks.stages):
        copies = from_every_rank(backend, peers, list(own.values()), ranks.like)
        own = latest(rule, [dict(zip(own, each, strict=True)) for each in copies])
    return own


def _over_ranks(
    backend: Backend, ranks: Ranks, rule: Rule, stepped: Sequence[ParamState], terms: _Terms
) -> dict[str, float]:
    """Return the sums over all processes, or none if no process has a gradient."""
    like = stepped[0].param if stepped else ranks.like
    wide, grids = backend.widest_float(like), dict.fromkeys(state.peers for state in stepped)
    # Every process must send the same names, whatever parameters it has.
    names = sorted({name for rank in (1, 2) for name in term_names(without_lr(rule), rank)})

    def message(values: Sequence[float]) -> Array:
        return backend.upload(np.array(values, wide), like)

    totals = {x: message([1.0, *(exact_sum(terms[x][name]) for name in names)]) for x in grids}
    total = sum_over_model(ranks, totals, lambda: message([0.0] * (1 + len(names))))
    contributors, *sums = backend.borrow(total).tolist()
    return dict(zip(names, sums, strict=True)) if contributors else {}
