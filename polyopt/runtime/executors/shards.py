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
from polyopt.rule import Rule
from polyopt.runtime.backend import Backend, View
from polyopt.runtime.executors.fused import Kernels, Launch
from polyopt.runtime.operands import Operands
from polyopt.runtime.plan import Gradients
from polyopt.runtime.routes import Numbers
from polyopt.runtime.totals import Totals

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


def _sharding(param: Operands) -> Sharding:
    assert param.sharding
    return param.sharding


class _Cell(NamedTuple):
    """Where one parameter's total lies: its stage, its kind, and its place among those."""

    stage: int
    kind: str
    start: int
    size: int


class ShardExecutor:
    """For programs, each with its parameters, whose shards all have the same peers and device."""

    def __init__(self, backend: Backend, parts: Sequence[tuple[Program, list[Operands]]]) -> None:
        first = parts[0][1][0]
        self._backend, self._like = backend, first.tensors[PARAM]
        self._peers = _sharding(first).peers
        self._sizes: dict[int, dict[str, int]] = defaultdict(lambda: dict.fromkeys(_KINDS, 0))
        self._divisors: dict[int, list[Any]] = defaultdict(list)
        staged = [split_at_reductions(p, _sharding(params[0]).axis) for p, params in parts]
        cells = {
            param.position: {
                total.link.operand: self._reserve(at, total, program, param)
                for at, stage in enumerate(stages)
                for total in stage.totals
            }
            for (program, params), stages in zip(parts, staged, strict=True)
            for param in params
        }
        self._totals = {
            at: Totals(backend, sum(each.values()), self._like) for at, each in self._sizes.items()
        }
        self._means = {
            at: backend.upload(np.concatenate(each), self._like)
            for at, each in self._divisors.items()
        }
        # Shapes that take the same kernel share its launch.
        alike: dict[Any, list[tuple[int, Operands]]] = defaultdict(list)
        loop_nests = {}
        for part, ((_, params), stages) in enumerate(zip(parts, staged, strict=True)):
            for at, stage in enumerate(stages):
                loops = loop_nest(stage.program)
                key = at, loops.kernel, loops.merged, *loops.arrays.items()
                loop_nests[key] = loops
                for param in params:
                    own = {x: self._view(cell) for x, cell in cells[param.position].items()}
                    alike[key].append((part, param.with_views(own)))
        self._stages: dict[int, list[tuple[Kernels, Any]]] = defaultdict(list)
        for key, pairs in alike.items():
            rows, params = np.array([part for part, _ in pairs]), [each for _, each in pairs]
            self._stages[key[0]].append((Kernels(backend, loop_nests[key], params), rows))

    def _reserve(self, stage: int, total: Total, program: Program, param: Operands) -> _Cell:
        operation, axis_of = program.operations[total.link.node], parameter_axes(program)

        def count(labels: Sequence[int], shape: Sequence[int]) -> int:
            return math.prod(shape[axis_of[label]] for label in labels if label != UNIT)

        size = count(operation.labels, param.views[PARAM].shape)
        kind = total.op.replace("mean", "sum") if total.shared else "own"
        if kind == "sum":
            reduced = [
                program.operations[operation.arguments[0]].labels[at] for at in operation.detail
            ]
            divisor = count(reduced, _sharding(param).whole) if total.op == "mean" else 1
            self._divisors[stage].append(np.full(size, divisor, np.float64))
        self._sizes[stage][kind] += size
        return _Cell(stage, kind, self._sizes[stage][kind] - size, size)

    def _view(self, cell: _Cell) -> View:
        sizes = self._sizes[cell.stage]
        start = cell.start + sum(sizes[kind] for kind in _KINDS[: _KINDS.index(cell.kind)])
        return self._totals[cell.stage].view(start, (cell.size,))

    def _combine(self, stage: int) -> None:
        """Extremes travel in the sum too: each shard adds its own to a row of zeros."""
        xp, buffer, peers = self._backend.xp, self._totals[stage].buffer, self._peers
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
                if stage in self._totals:
                    self._combine(stage)

        return run
