"""Step shards under a rule with reductions: each stage's kernels, then one collective for all."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from polyopt.compiler.ir import PARAM, UNIT, Program, parameter_axes
from polyopt.compiler.loops import loop_nest
from polyopt.compiler.stages import Total, split_at_reductions
from polyopt.model.arrays import NumpyArray
from polyopt.model.partition import Grid, Sharding
from polyopt.rule import Array
from polyopt.runtime.backend import Backend, View
from polyopt.runtime.executors.fused import Kernels, Launch
from polyopt.runtime.operands import Operands
from polyopt.runtime.plan import Gradients
from polyopt.runtime.routes import Numbers
from polyopt.runtime.totals import Totals

_KINDS = ("sum", "max", "min")  # in the order in which they lie in a section


def _sharding(param: Operands) -> Sharding:
    assert param.sharding
    return param.sharding


class _Section:
    """The totals of one stage that are combined along the same dimensions of the grid."""

    def __init__(self) -> None:
        self._sizes = dict.fromkeys(_KINDS, 0)
        self._divisors: list[NumpyArray] = []

    def reserve(self, kind: str, size: int, divisor: int) -> "_Cell":
        if kind == "sum":
            self._divisors.append(np.full(size, divisor, np.float64))
        self._sizes[kind] += size
        return _Cell(self, kind, self._sizes[kind] - size, size)

    def allocate(self, backend: Backend, like: Array) -> None:
        self._xp, self._totals = backend.xp, Totals(backend, sum(self._sizes.values()), like)
        self._means = backend.upload(np.concatenate([[], *self._divisors]), like)

    def view(self, cell: "_Cell") -> View:
        start = cell.start + sum(self._sizes[kind] for kind in _KINDS[: _KINDS.index(cell.kind)])
        return self._totals.view(start, (cell.size,))

    def combine(self, grid: Grid) -> None:
        """Extremes travel in the sum too: each shard adds its own to a row of zeros."""
        xp, buffer = self._xp, self._totals.buffer
        sums, maxima, end = itertools.accumulate(self._sizes.values())
        for peers in grid if end else ():
            if end == sums:
                peers.add_up(buffer)
                continue
            width, device = end - sums, getattr(buffer, "device", None)
            message = xp.zeros((sums + peers.count * width,), dtype=xp.float64, device=device)
            own = sums + peers.rank * width
            message[own : own + width] = buffer[sums:]
            if sums:  # Not every library can assign to an empty slice.
                message[:sums] = buffer[:sums]
            peers.add_up(message)
            extremes = xp.reshape(message[sums:], (peers.count, -1))
            if sums:
                buffer[:sums] = message[:sums]
            if maxima > sums:
                buffer[sums:maxima] = xp.max(extremes, axis=0)[: maxima - sums]
            if end > maxima:
                buffer[maxima:] = xp.min(extremes, axis=0)[maxima - sums :]
        if grid and sums:
            buffer[:sums] = buffer[:sums] / self._means


class _Cell(NamedTuple):
    """Where one parameter's total lies: its section, its kind, and its place among those."""

    section: _Section
    kind: str
    start: int
    size: int


class ShardExecutor:
    """For programs, each with its parameters, whose shards all have the same grid and device."""

    def __init__(
        self, backend: Backend, parts: Sequence[tuple[Program, list[Operands]]], engine: str
    ) -> None:
        first = parts[0][1][0]
        self._backend, self._grid = backend, _sharding(first).grid
        # By their stage, and the dimensions along which they are combined.
        self._sections: dict[tuple[int, tuple[int, ...]], _Section] = defaultdict(_Section)
        staged = [split_at_reductions(p, _sharding(params[0]).cuts) for p, params in parts]
        cells = {
            param.position: {
                total.link.operand: self._reserve(at, total, program, param)
                for at, stage in enumerate(stages)
                for total in stage.totals
            }
            for (program, params), stages in zip(parts, staged, strict=True)
            for param in params
        }
        for section in self._sections.values():
            section.allocate(backend, first.tensors[PARAM])
        # Shapes that take the same kernel share its launch.
        alike: dict[Any, list[tuple[int, Operands]]] = defaultdict(list)
        loop_nests = {}
        for part, ((_, params), stages) in enumerate(zip(parts, staged, strict=True)):
            for at, stage in enumerate(stages):
                loops = loop_nest(stage.program)
                key = at, loops.kernel, loops.merged, *loops.arrays.items()
                loop_nests[key] = loops
                for param in params:
                    own = {x: cell.section.view(cell) for x, cell in cells[param.position].items()}
                    alike[key].append((part, param.with_views(own)))
        self._stages: dict[int, list[tuple[Kernels, Any]]] = defaultdict(list)
        for key, pairs in alike.items():
            rows, params = np.array([part for part, _ in pairs]), [each for _, each in pairs]
            kernels = Kernels(backend, loop_nests[key], params, engine=engine)
            self._stages[key[0]].append((kernels, rows))

    def _reserve(self, stage: int, total: Total, program: Program, param: Operands) -> _Cell:
        operation, axis_of = program.operations[total.link.node], parameter_axes(program)

        def count(labels: Sequence[int], shape: Sequence[int]) -> int:
            return math.prod(shape[axis_of[label]] for label in labels if label != UNIT)

        reduced = [program.operations[operation.arguments[0]].labels[at] for at in operation.detail]
        return self._sections[stage, total.over].reserve(
            total.op.replace("mean", "sum"),
            count(operation.labels, param.views[PARAM].shape),
            count(reduced, _sharding(param).whole) if total.op == "mean" and total.over else 1,
        )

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
                for at, over in sorted(self._sections):
                    if at == stage and over:
                        self._sections[at, over].combine(tuple(self._grid[dim] for dim in over))

        return run
