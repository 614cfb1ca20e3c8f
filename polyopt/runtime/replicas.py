"""Share out the matrix products among ranks that have equal parameters and gradients.

Each matrix is stepped where it lies by one replica, its owner, which then broadcasts the weights
and the state. Between steps every replica thus has all state, and an owner may change at any time.

Owners get nearly equal numbers of multiplications. Every replica steps all other parameters, and
measures the gradient norm. Before anything is written, one small all-reduce compares the matrices'
shapes, step counts and types of state, and the first rows of their gradients. There is then one
broadcast for every 128 MiB that an owner has stepped, or for each larger tensor.
"""

import itertools
import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable

import numpy as np

from polyopt.compiler.traits import Traits, traits
from polyopt.model.arrays import Spec
from polyopt.model.groups import Work
from polyopt.model.partition import ReplicaPeers
from polyopt.model.state import ParamState
from polyopt.rule import Array
from polyopt.runtime.backend import Backend
from polyopt.runtime.exchange import broadcast, from_every_rank
from polyopt.runtime.jobs import Draft, StepContext
from polyopt.runtime.owners import BUCKET_BYTES, balanced
from polyopt.runtime.plan import PlanKey
from polyopt.runtime.state import trainable_spec

_FAILED = -1  # It takes the place of the checksum of a replica that cannot step.
_TOLERANCE = 1e-4  # Ranks may add up the same squares in different orders.


class ReplicaStep:
    """One step of this replica: the owner of each matrix, and the messages that follow from it.

    Attributes:
        owned: The divided parameters that the ranks of this replica step, once it is drafted.
    """

    def __init__(self, context: StepContext, peers: ReplicaPeers, owned: Work) -> None:
        self._context, self._backend, self._peers = context, context.plan.backend, peers
        self.owned = owned
        self._owners: dict[ParamState, int] = {}
        self._listings: Counter[ParamState] = Counter()  # A step advances the count once for each.

    def draft(self, work: Work, draft_own: Callable[[Work], Draft]) -> Draft:
        """Return this replica's part of the step. If any replica cannot step, all of them raise."""
        everything = [*work, *self.owned]
        like = next((state.param for group, _ in work for state in group.parameters), None)
        if like is None:
            return draft_own(work)
        if self._backend.is_capturing():
            raise RuntimeError(
                "A step with replica_group cannot be captured in a CUDA graph, since the host "
                "compares the replicas. Step outside the graph. Nothing was updated."
            )
        try:
            grads = self._assign(everything)
            self._prepare_others(work)
            draft = draft_own([(x, self._own(x.parameters, given)) for x, given in work])
            summary = [self._checksum(everything), _sampled_squares(self._backend, grads)]
        except Exception:
            from_every_rank(self._backend, self._peers, [_FAILED, 0], like)
            raise
        _check_agreement(from_every_rank(self._backend, self._peers, summary, like))
        self.owned = self._without_others(self.owned)
        draft.written += [state.param for state in self._owners if self._is_others(state)]
        draft.afterwards.append(self._share)
        return draft

    def _is_others(self, state: ParamState) -> bool:
        return self._owners.get(state, self._peers.rank) != self._peers.rank

    def _own(self, states: list[ParamState], grads: Array) -> list[Array]:
        return [None if self._is_others(x) else grad for x, grad in zip(states, grads, strict=True)]

    def _without_others(self, work: Work) -> Work:
        """The owners of divided parameters balance all that is listed, with a gradient or not."""
        kept = []
        for group, grads in work:
            own = [not self._is_others(state) for state in group.parameters]
            states = list(itertools.compress(group.parameters, own))
            kept.append((group.like(group.rule, states), list(itertools.compress(grads, own))))
        return kept

    def _assign(self, work: Work) -> list[Array]:
        """Give an owner to each matrix that has a gradient, and return those gradients."""
        costs: dict[ParamState, int] = {}
        grads = []
        for group, given in work:
            known: dict[Spec, Traits] = {}
            for state, grad in zip(group.parameters, given, strict=True):
                if grad is None:
                    continue
                stored = trainable_spec(self._backend, state)
                if state.partition:
                    stored = stored._replace(shape=state.partition.shape)
                if (whole := state.seen(stored)) not in known:
                    known[whole] = traits(group.rule, whole)
                if known[whole].products:
                    _check_whole_state(state)
                    costs[state] = known[whole].products
                    self._listings[state] += 1
                    grads.append(grad)
        states, everyone = list(costs), [range(self._peers.count)] * len(costs)
        self._owners = {states[at]: x for at, x in sorted(balanced([*costs.values()], everyone))}
        return grads

    def _prepare_others(self, work: Work) -> None:
        """Give the other replicas' matrices the state that their owners are about to fill."""
        groups, context = [group for group, _ in work], self._context
        listed = itertools.chain.from_iterable(zip(x.parameters, y, strict=True) for x, y in work)
        places = [
            at for at, (x, grad) in enumerate(listed) if grad is not None and self._is_others(x)
        ]
        if places:
            context.plan.check_without_gradients(
                PlanKey("replicas"), groups, places, context.prepare
            )

    def _checksum(self, work: Work) -> int:
        """Tensors travel as bytes, so nothing else would notice replicas that expect others."""
        spec, described = self._backend.spec, []
        for at, state in enumerate(state for group, _ in work for state in group.parameters):
            if state in self._owners:
                step = None if state.counters else state.step
                piece = state.partition and state.partition.box
                specs = list(map(spec, _tensors(state)))
                described.append((at, self._owners[state], step, piece, specs))
        return zlib.crc32(repr(described).encode())

    def _share(self) -> None:
        backend = self._backend
        messages: dict[tuple[int, str], list[Array]] = defaultdict(list)
        numbers: dict[ParamState, Array] = {}
        for state, owner in self._owners.items():
            tensors = _tensors(state)
            if state.scalars:  # Only the owner has run the rule. Not every device has float64.
                values = np.array([value for _, value in sorted(state.scalars.items())], np.float64)
                numbers[state] = backend.upload(values.view(np.uint8), state.param)
                tensors.append(numbers[state])
            messages[owner, backend.view(state.param).device] += tensors
        for (owner, _), tensors in messages.items():
            broadcast(backend, self._peers, owner, tensors, BUCKET_BYTES)
        for state in filter(self._is_others, self._owners):
            state.step += self._listings[state]
            if state in numbers:
                received = backend.read(numbers[state]).view(np.float64).tolist()
                state.scalars = state.scalars | dict(
                    zip(sorted(state.scalars), received, strict=True)
                )


def _tensors(state: ParamState) -> list[Array]:
    """Return all that a step may write."""
    named = (each[key] for each in (state.arrays, state.counters) for key in sorted(each))
    return [state.param, *([] if state.master is None else [state.master]), *named]


def _check_whole_state(state: ParamState) -> None:
    """A divided parameter needs pieces of state that the adapter has placed, on every replica."""
    if state.partition and (state.partition.is_flat or not state.started):
        raise ValueError(
            f"replica_group needs parameters that are whole or are DTensors, but {state.name!r} is "
            "divided in another way. Leave replica_group out: the ranks that divide a model share "
            "out its matrices already. Nothing was updated."
        )


def _sampled_squares(backend: Backend, grads: list[Array]) -> float:
    """Return the sum of squares of each gradient's first row. This waits for the device."""
    rows = defaultdict(list)
    for grad, is_sparse in zip(grads, backend.sparse(grads), strict=True):
        view = None if is_sparse else backend.view(grad)
        if view and view.shape and 0 not in view.shape:
            rows[view.dtype, view.device].append(backend.piece(grad, (slice(0, 1),)))
    return sum(float(backend.borrow(backend.sum_of_squares(x)).item()) for x in rows.values())


def _check_agreement(summaries: list[list[float]]) -> None:
    checksums, squares = zip(*summaries, strict=True)
    if _FAILED in checksums:
        raise RuntimeError(
            f"Rank {checksums.index(_FAILED)} of replica_group cannot take this step. See its own "
            "error. Nothing was updated."
        )
    for rank in range(1, len(summaries)):
        if checksums[rank] != checksums[0]:
            raise ValueError(
                "The ranks of replica_group must have the same matrices, with gradients for the "
                f"same ones and with the same state, but its ranks 0 and {rank} differ. Pass the "
                "data-parallel group, and load the state on every rank. Nothing was updated."
            )
        finite = math.isfinite(squares[rank]) or math.isfinite(squares[0])
        if finite and not math.isclose(squares[rank], squares[0], rel_tol=_TOLERANCE):
            raise ValueError(
                f"The ranks of replica_group must have equal gradients, but those of its ranks 0 "
                f"and {rank} differ. Average them before the step, as data parallelism does, or "
                "leave replica_group out. Nothing was updated."
            )
