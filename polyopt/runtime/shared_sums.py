"""Bring shared state up to date ahead of an update, from sums over all parameters.

A stage that runs the rule's `shared_terms` leaves each parameter's sums in cells. Any engine can
run it, and it writes nothing of the user's.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from polyopt.model.groups import ParamGroup, Work
from polyopt.model.partition import Peers
from polyopt.model.shared_state import advanced, exact_sum, latest
from polyopt.model.state import ParamState
from polyopt.rule import Array
from polyopt.runtime.backend import Backend
from polyopt.runtime.jobs import Draft, StepContext
from polyopt.runtime.plan import PlanKey, presence
from polyopt.runtime.sparse import densify
from polyopt.runtime.totals import Cell


class SharedSums:
    """The checked sums of some groups that share state. Checking gives each parameter its state."""

    def __init__(self, context: StepContext, number: int, work: Work) -> None:
        self._context, self._groups = context, [group for group, _ in work]
        backend, plan_key = context.plan.backend, PlanKey(number, context.clipped, sums=True)
        grads = [grad for group, given in work for grad in densify(backend, group, given)]
        self._checked, self._grads = context.plan.check(
            plan_key, self._groups, grads, presence(grads), context.prepare
        )

    def run(self) -> None:
        """Give the new shared state to the parameters that have a gradient."""
        context, groups, checked = self._context, self._groups, self._checked
        positions = itertools.compress(itertools.count(), self._grads.present)
        totals = {checked.states[at]: checked.totals[at] for at in positions}
        if not totals:
            return
        # A parameter that sat steps out has an old copy.
        copies = {id(state.scalars): state.scalars for state in checked.states}
        shared = latest(groups[0].rule, copies.values())
        _share(totals, shared)
        draft, tasks = Draft(), checked.tasks(groups, self._grads.present, "shared_terms")
        draft.add_tasks(context, groups, checked, self._grads, tasks)
        for job in draft.jobs:
            job.run()
        _share(totals, _next_shared(context.plan.backend, groups, shared, totals))


def check_shared_sums(context: StepContext, work: Work) -> list[SharedSums]:
    """Return the sums of each algorithm among some groups, or raise if they cannot share state."""
    by_algorithm = defaultdict(list)
    for group, grads in work:
        if group.uses_counters or group.lazy:
            because = "sparse='lazy'" if group.lazy else "capturable=True and an lr on a GPU"
            raise ValueError(
                f"{group.rule.name} needs sums over all elements of all parameters, on the host, "
                f"at every step. That rules out {because}. Nothing was updated."
            )
        cls = type(group.rule)
        by_algorithm[cls.shared_terms, cls.update_shared].append((group, grads))
    parts = map(_without_repeats, by_algorithm.values())
    return [SharedSums(context, number, part) for number, part in enumerate(parts)]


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


def _next_shared(
    backend: Backend,
    groups: Sequence[ParamGroup],
    shared: dict[str, float],
    totals: Mapping[ParamState, Mapping[str, Cell]],
) -> dict[str, float]:
    """Add up the cells over the parameters and the processes, and return the new shared state."""
    buffers = {id(cell.buffer): cell.buffer for cells in totals.values() for cell in cells.values()}
    values = {key: backend.borrow(each).reshape(-1).tolist() for key, each in buffers.items()}
    terms: dict[tuple[Peers, ...], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for state, cells in totals.items():
        for name, cell in cells.items():
            terms[state.peers][name].append(values[id(cell.buffer)][cell.place])
    sums, like = defaultdict(list), next(iter(totals)).param
    for all_peers, own in terms.items():
        found = list(map(exact_sum, own.values()))
        for peers in all_peers:
            message = backend.upload(np.array(found, backend.widest_float(like)), like)
            peers.add_up(message)
            found = backend.borrow(message).tolist()
        for name, value in zip(own, found, strict=True):
            sums[name].append(value)
    dtypes = {state.param.dtype: state.param for state in totals}
    narrow = all(backend.spec(param).dtype != "float64" for param in dtypes.values())
    rules = list(dict.fromkeys(group.rule for group in groups))
    return advanced(rules, shared, {name: exact_sum(x) for name, x in sums.items()}, narrow)
