"""Step divided parameters whole, each on one of the processes that hold it.

The owner gathers the weights, the gradient and the state, takes the step of one process, and sends
the pieces back. State thus stays divided between steps, and an owner may change at any time.
Tensors go in buckets, so that a process holds few wholes at once.

A bucket has up to 128 MiB for each owner, or one larger parameter, and takes two all-to-alls. The
owner keeps that much memory, and briefly needs as much again for each direction. Owners get nearly
equal work. Under ZeRO 1 and 2 and FSDP1, most parameters lie whole on one rank, which steps them
without any message.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from polyopt.compiler.ir import GRAD, PARAM, Operand
from polyopt.model.arrays import Spec, is_half
from polyopt.model.groups import ParamGroup, Work
from polyopt.model.partition import Grid, Partition, own_place
from polyopt.model.state import ParamState
from polyopt.rule import Array, Rule
from polyopt.runtime.division import Divisions, divide_array, partition_of
from polyopt.runtime.exchange import Shipment, carved, empty_bytes, gather, padded_bytes, scatter
from polyopt.runtime.executors.fused import refuse_capture
from polyopt.runtime.plan import Plan
from polyopt.runtime.state import whole_state_specs, with_host_lr

# What one owner gathers at a time, unless a single parameter needs more.
BUCKET_BYTES = 2**27
_MASTER = Operand("param", "master")

# It steps or measures whole parameters. The key names their entry in the plan.
Action = Callable[[Hashable, Work], None]
_Arrays = dict[Operand, tuple[Partition, Array]]  # each with this process's piece


class _Entry(NamedTuple):
    """A parameter with its gradient, and the place of its owner."""

    group: ParamGroup
    state: ParamState
    grad: Array
    owner: int


def balanced(costs: Sequence[int], holders: Sequence[Iterable[int]]) -> list[tuple[int, int]]:
    """Return the position of each tensor and its owner among its holders, the costliest first."""
    loads: dict[int, int] = defaultdict(int)
    assigned = []
    for at in sorted(range(len(costs)), key=lambda at: -costs[at]):
        owner = min(holders[at], key=loads.__getitem__)
        loads[owner] += costs[at]
        assigned.append((at, owner))
    return assigned


class Owners:
    """The buckets of one optimizer, and the memory in which this process gathers its wholes."""

    def __init__(
        self,
        plan: Plan,
        divisions: Divisions,
        prepare: Callable[[ParamState, Rule], None],
        master_weights: bool,
    ) -> None:
        """`prepare` gives a whole parameter the state that it lacks."""
        self._plan, self._backend, self.divisions = plan, plan.backend, divisions
        self._prepare, self._master_weights = prepare, master_weights
        self._buckets: dict[Hashable, tuple[object, list[list[tuple[int, int]]]]] = {}
        self._wholes: dict[Hashable, tuple[object, list[tuple[ParamState, Array]]]] = {}
        self._memory: dict[str, Array] = {}  # by device

    def run(self, name: Hashable, work: Work, act: Action, *, writes: bool, steps: int) -> None:
        """Have each parameter's owner act on it. Every process calls this, with or without pieces.

        Args:
            name: Tells this work from any other of the same step.
            work: Parameters that `Divisions.sort` has left to owners.
            act: What is done to the wholes of one bucket.
            writes: Whether that changes them. If not, only state that is new is sent back.
            steps: By how much it advances their counts.
        """
        backend, by_grid = self._backend, defaultdict(list)
        for group, grads in work:
            if backend.is_capturing():
                raise refuse_capture(group.rule.name)
            group = with_host_lr(backend, group)
            for state, grad in zip(group.parameters, grads, strict=True):
                kind = partition_of(state).grid, backend.view(state.param).device
                by_grid[kind].append((group, state, grad))
        for kind, alike in by_grid.items():
            states, like = [state for _, state, _ in alike], alike[0][1].param
            for number, bucket in enumerate(self._bucketed((name, kind), states)):
                entries = [_Entry(*alike[at], owner) for at, owner in bucket]
                entries = [each for each in entries if each.grad is not None]
                key = "owners", name, kind, number
                self._run_bucket(key, kind[0], like, entries, act, writes, steps)

    def _bucketed(self, key: Hashable, states: list[ParamState]) -> list[list[tuple[int, int]]]:
        """Return the positions and owners of each bucket, which follow from the shapes alone."""
        made_from = states, [self.divisions[state] for state in states]
        if key in self._buckets and self._buckets[key][0] == made_from:
            return self._buckets[key][1]
        buckets: dict[int, list[tuple[int, int]]] = defaultdict(list)
        filling: dict[int, tuple[int, int]] = {}  # each owner's bucket, and its bytes there
        costs = [self.divisions[state].cost for state in states]
        for at, owner in balanced(costs, [partition_of(state).boxes for state in states]):
            size, (number, used) = self._bytes(states[at]), filling.get(owner, (0, 0))
            if used and used + size > BUCKET_BYTES:
                number, used = number + 1, 0
            filling[owner] = number, used + size
            buckets[number].append((at, owner))
        self._buckets[key] = made_from, [sorted(buckets[number]) for number in sorted(buckets)]
        return self._buckets[key][1]

    def _bytes(self, state: ParamState) -> int:
        size, arrays = math.prod(partition_of(state).shape), self.divisions[state].arrays.values()
        own = 2 * padded_bytes(size, self._backend.spec(state.param).dtype)
        return own + sum(padded_bytes(math.prod(x.partition.shape), x.local.dtype) for x in arrays)

    def _wants_master(self, state: ParamState) -> bool:
        wanted = self._master_weights or state.master is not None
        return wanted and is_half(self._backend.spec(state.param).dtype)

    def _is_ready(self, state: ParamState) -> bool:
        has_master = state.master is not None
        return self.divisions.has_its_arrays(state) and has_master == self._wants_master(state)

    def _held(self, entry: _Entry) -> _Arrays:
        """Return the arrays that a parameter has now, but for its gradient."""
        state, partition = entry.state, partition_of(entry.state)
        found: _Arrays = {PARAM: (partition, state.param)}
        if state.started and state.master is not None:
            found[_MASTER] = partition, state.master
        for key, wanted in self.divisions[state].arrays.items():
            if state.started and key in state.arrays:
                dtype = self._backend.spec(state.arrays[key]).dtype
                if dtype != wanted.local.dtype:  # It is about to be converted.
                    stored = Spec(partition.shape, "float32")
                    spec = whole_state_specs(entry.group.rule, state, stored, dtypes={key: dtype})
                    wanted = divide_array(entry.group.rule, state, key, spec[key])
                found[Operand("state", key)] = wanted.partition, state.arrays[key]
        return found

    def _shipments(
        self, entry: _Entry, arrays: _Arrays, whole: ParamState | None, grad: Array = None
    ) -> Iterator[Shipment]:
        wholes = _named(whole) | {GRAD: grad} if whole else {}
        for operand, (partition, piece) in arrays.items():
            dtype = self._backend.spec(piece).dtype
            yield Shipment(entry.owner, partition, dtype, piece, wholes.get(operand))

    def _run_bucket(
        self,
        key: Hashable,
        grid: Grid,
        like: Array,
        entries: list[_Entry],
        act: Action,
        writes: bool,
        steps: int,
    ) -> None:
        backend = self._backend
        ready = {each.state: self._is_ready(each.state) for each in entries}
        held = {x.state: self._held(x) | {GRAD: (partition_of(x.state), x.grad)} for x in entries}
        own = [each for each in entries if each.owner == own_place(grid)]
        keeps = all(ready.values()) and sum(self._bytes(x.state) for x in own) <= BUCKET_BYTES
        made = self._wholes_for(key, own, [held[each.state] for each in own], like, keeps)
        wholes = {entry.state: pair for entry, pair in zip(own, made, strict=True)}
        inward: list[Shipment] = []
        for each in entries:
            inward += self._shipments(each, held[each.state], *wholes.get(each.state, (None, None)))
        gather(backend, grid, like, inward)

        by_group: dict[int, tuple[ParamGroup, list[Array]]] = {}
        for (group, state, _, _), (whole, grad) in zip(own, made, strict=True):
            whole.started, whole.step, whole.scalars = state.started, state.step, state.scalars
            if not ready[state]:
                self._prepare(whole, group.rule)
            part, grads = by_group.setdefault(id(group), (group.like(group.rule, []), []))
            part.parameters.append(whole)
            grads.append(grad)
        if own:
            act(key, list(by_group.values()))
        if not keeps:
            self._plan.forget(key)
        changed = [each for each in entries if writes or not ready[each.state]]
        self._send_back(grid, like, changed, {x: whole for x, (whole, _) in wholes.items()}, steps)

    def _send_back(
        self,
        grid: Grid,
        like: Array,
        entries: list[_Entry],
        wholes: dict[ParamState, ParamState],
        steps: int,
    ) -> None:
        backend, outward, numbers = self._backend, list[Shipment](), {}
        for entry in entries:
            state, whole = entry.state, wholes.get(entry.state)
            names = self.divisions[state].scalars
            self._allocate(state)
            outward += self._shipments(entry, self._held(entry), whole)
            if names:  # Only the owner has run the rule. Not every device has float64.
                values = np.array([whole.scalars[name] if whole else 0.0 for name in names])
                numbers[state] = backend.upload(values.view(np.uint8), like)
                partition = partition_of(state).repeated((values.nbytes,))
                outward.append(Shipment(entry.owner, partition, "uint8", *[numbers[state]] * 2))
        scatter(backend, grid, like, outward)
        for _, state, _, _ in entries:
            state.step += steps
            if state in numbers:
                values = backend.read(numbers[state]).view(np.float64).tolist()
                state.scalars = dict(zip(self.divisions[state].scalars, values, strict=True))
        backend.mark_written([each.state.param for each in entries])

    def _allocate(self, state: ParamState) -> None:
        """Give a parameter the pieces of state that its owner is about to fill."""
        if self._is_ready(state):
            return
        backend, wanted = self._backend, self.divisions[state].arrays
        if not state.started or (wanted and not (state.arrays or state.scalars)):
            state.step = 0
        for key, (_, spec) in wanted.items():
            if key not in state.arrays or backend.spec(state.arrays[key]).dtype != spec.dtype:
                state.arrays[key] = backend.empty(spec, state.param)
        if not self._wants_master(state):
            state.master = None
        elif state.master is None:
            spec = Spec(backend.spec(state.param).shape, "float32")
            state.master = backend.empty(spec, state.param)
        state.started = True
        self._plan.revision += 1

    def _wholes_for(
        self, key: Hashable, own: list[_Entry], arrays: list[_Arrays], like: Array, keeps: bool
    ) -> list[tuple[ParamState, Array]]:
        """Return a whole state and gradient for each parameter that this process owns.

        With `keeps` they lie in memory that all buckets share, so that their plan holds.
        """
        backend = self._backend
        specs = [
            {x: Spec(cut.shape, backend.spec(piece).dtype) for x, (cut, piece) in each.items()}
            for each in arrays
        ]
        made_from = [(x.state, x.state.precision, x.state.stream) for x in own], specs
        if keeps and key in self._wholes and self._wholes[key][0] == made_from:
            return self._wholes[key][1]
        listed = [spec for each in specs for spec in each.values()]
        size = sum(padded_bytes(math.prod(shape), dtype) for shape, dtype in listed)
        memory = self._shared_memory(size, like) if keeps else empty_bytes(backend, size, like)
        tensors, wholes = iter(carved(backend, memory, listed)), []
        for (_, state, _, _), each in zip(own, specs, strict=True):
            named, whole = {operand: next(tensors) for operand in each}, state.blank()
            whole.param, whole.master, whole.peers = named[PARAM], named.get(_MASTER), state.peers
            whole.arrays = {x.key: tensor for x, tensor in named.items() if x.role == "state"}
            wholes.append((whole, named[GRAD]))
        if keeps:
            self._wholes[key] = made_from, wholes
        return wholes

    def _shared_memory(self, size: int, like: Array) -> Array:
        device = self._backend.view(like).device
        if device not in self._memory or self._memory[device].shape[0] < size:
            for key in self._wholes:
                self._plan.forget(key)
            self._wholes.clear()
            self._memory[device] = empty_bytes(self._backend, size, like)
        return self._memory[device]


def _named(state: ParamState) -> dict[Operand, Array]:
    arrays = {Operand("state", key): tensor for key, tensor in state.arrays.items()}
    return {PARAM: state.param, _MASTER: state.master, **arrays}
