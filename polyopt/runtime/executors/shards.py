"""Step shards under a rule with reductions: each stage's kernels, then one collective for all."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from polyopt.compiler.ir import PARAM, UNIT, NotFusableError, Program, parameter_axes
from polyopt.compiler.loops import loop_nest
from polyopt.compiler.stages import Total, split_at_reductions
from polyopt.compiler.traits import state_axes, traits
from polyopt.model.arrays import Spec
from polyopt.model.layout import state_layout
from polyopt.model.partition import Peers, Sharding
from polyopt.rule import Array, Rule
from polyopt.runtime.backend import Backend, View
from polyopt.runtime.executors.fused import Kernels, Launch, Numbers
from polyopt.runtime.operands import Member
from polyopt.runtime.plan import Gradients

_KINDS = ("sum", "max", "min", "own")  # in the order in which they lie in a stage's buffer


def sharding_of(
    rule: Rule, param: Spec, axis: int, peers: Peers
) -> tuple[Sharding, dict[str, int | None]] | None:
    """Return a parameter's sharding, and the axis along which to divide each state array, if any.

    Return None if kernels cannot step its shards.
    """
    whole = param.shape
    traced = Spec((*whole[:axis], max(whole[axis], 2), *whole[axis + 1 :]), param.dtype)
    try:
        axes = state_axes(rule, traced)
    except NotFusableError:
        return None
    shapes = {key: tuple(1 if at is None else whole[at] for at in axes[key]) for key in axes}
    expected = {key: spec.shape for key, spec in state_layout(rule, param).arrays.items()}
    if 0 in whole or shapes != expected or (traced != param and traits(rule, traced).reads_shape):
        return None  # The rule reads a shape whose sharded axis is too short to divide.
    dividing = {key: each.index(axis) if axis in each else None for key, each in axes.items()}
    return Sharding(whole, traced.shape, axis, peers), dividing


class _Cell(NamedTuple):
    """Where one member's total lies: its stage, its kind, and its place among those."""

    stage: int
    kind: str
    start: int
    size: int


class ShardPlan:
    """For programs, each with its members, all of whose shards have the same peers and device."""

    def __init__(self, backend: Backend, parts: Sequence[tuple[Program, list[Member]]]) -> None:
        first = parts[0][1][0]
        self._backend, self._like = backend, first.tensors[PARAM]
        self._peers = first.slot.sharding.peers
        self._sizes: dict[int, dict[str, int]] = defaultdict(lambda: dict.fromkeys(_KINDS, 0))
        self._divisors: dict[int, list[Any]] = defaultdict(list)
        staged = [split_at_reductions(p, members[0].slot.sharding.axis) for p, members in parts]
        cells = {
            member.position: sorted(
                (total.link.number, self._reserve(at, total, program, member))
                for at, stage in enumerate(stages)
                for total in stage.totals
            )
            for (program, members), stages in zip(parts, staged, strict=True)
            for member in members
        }
        self._buffers = {at: self._empty(sum(each.values())) for at, each in self._sizes.items()}
        self._means = {
            at: backend.upload(np.concatenate(each), self._like)
            for at, each in self._divisors.items()
        }
        views = {at: backend.view(buffer) for at, buffer in self._buffers.items()}
        # Shapes that take the same kernel share its launch.
        alike: dict[Any, list[tuple[int, Member]]] = defaultdict(list)
        schedules = {}
        for part, ((_, members), stages) in enumerate(zip(parts, staged, strict=True)):
            for at, stage in enumerate(stages):
                plan = loop_nest(stage.program)
                key = at, plan.kernel, plan.merged, *plan.arrays.items()
                schedules[key] = plan
                for member in members:
                    own = [
                        self._view(views[cell.stage], cell) for _, cell in cells[member.position]
                    ]
                    alike[key].append((part, member._replace(views=[*member.views, *own])))
        self._stages: dict[int, list[tuple[Kernels, Any]]] = defaultdict(list)
        for key, pairs in alike.items():
            rows, members = np.array([part for part, _ in pairs]), [each for _, each in pairs]
            self._stages[key[0]].append((Kernels(backend, schedules[key], members), rows))

    def _empty(self, size: int) -> Array:
        return self._backend.empty(Spec((size,), "float64"), self._like)

    def _reserve(self, stage: int, total: Total, program: Program, member: Member) -> _Cell:
        record, axis_of = program.records[total.link.node], parameter_axes(program)

        def count(labels: Sequence[int], shape: Sequence[int]) -> int:
            return math.prod(shape[axis_of[label]] for label in labels if label != UNIT)

        size = count(record.labels, member.views[PARAM].shape)
        kind = total.op.replace("mean", "sum") if total.shared else "own"
        if kind == "sum":
            reduced = [program.records[record.arguments[0]].labels[at] for at in record.detail]
            divisor = count(reduced, member.slot.sharding.whole) if total.op == "mean" else 1
            self._divisors[stage].append(np.full(size, divisor, np.float64))
        self._sizes[stage][kind] += size
        return _Cell(stage, kind, self._sizes[stage][kind] - size, size)

    def _view(self, buffer: View, cell: _Cell) -> View:
        sizes = self._sizes[cell.stage]
        start = cell.start + sum(sizes[kind] for kind in _KINDS[: _KINDS.index(cell.kind)])
        return View((cell.size,), "float64", buffer.device, buffer.address + 8 * start, (8,))

    def _combine(self, stage: int) -> None:
        """Extremes travel in the sum too: each shard adds its own to a row of zeros."""
        xp, buffer, peers = self._backend.xp, self._buffers[stage], self._peers
        sums, maxima, shared, _ = itertools.accumulate(self._sizes[stage].values())
        if not shared:
            return
        message = buffer[:sums]
        if shared > sums:
            size = sums + peers.count * (shared - sums)
            message = xp.zeros((size,), dtype=xp.float64, device=buffer.device)
            extremes = xp.reshape(message[sums:], (peers.count, -1))
            message[:sums], extremes[peers.rank] = buffer[:sums], buffer[sums:shared]
        peers.add_up(message)
        if sums:
            buffer[:sums] = message[:sums] / self._means[stage]
        if shared > sums:
            buffer[sums:maxima] = xp.max(extremes, axis=0)[: maxima - sums]
            buffer[maxima:shared] = xp.min(extremes, axis=0)[maxima - sums :]

    def prepare(
        self, launch: Launch, grads: Gradients, numbers: Sequence[Numbers]
    ) -> Callable[[], None]:
        """`numbers` has one list for each program."""
        calls = {
            stage: [kernels.prepare(launch, grads, numbers, rows) for kernels, rows in plans]
            for stage, plans in sorted(self._stages.items())
        }

        def run() -> None:
            for stage, launches in calls.items():
                for each in launches:
                    each()
                if stage in self._buffers:
                    self._combine(stage)

        return run
