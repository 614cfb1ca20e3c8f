"""Split a program into sweeps: loops over a set of axes, with nothing in between.

A reduction ends a sweep. So does a value on few axes that is used on more, such as a row's
factor: it is computed once into a small temporary. Values as large as the parameter are never
stored, but computed again. Only the last sweeps write to the user's arrays, so every earlier one
sees their old values.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable
from typing import Literal, NamedTuple, TypeAlias

from polyopt.compiler.draws import with_draws
from polyopt.compiler.ir import (
    PARAM_NODE,
    REDUCTIONS,
    UNIT,
    VIEWS,
    Labels,
    NotFusableError,
    Operand,
    Program,
    parameter_axes,
    renumbered,
)

Axes: TypeAlias = tuple[int, ...]
NUMBERS = ("number", "constant")


class Buffer(NamedTuple):
    """Memory that sweeps use: a user's array, a temporary, or a reduction's partial results."""

    role: Literal["array", "temporary", "partial"]
    dtype: str
    axes: Axes
    reduction: str = ""
    reduced: Axes = ()


class Instruction(NamedTuple):
    """One value of a sweep. `arguments` are earlier values.

    `source` is a buffer, the place of a number, or the bits of a constant.
    """

    op: str
    dtype: str
    arguments: tuple[int, ...] = ()
    source: int = -1


class Sweep(NamedTuple):
    """A loop over `axes`. Each write sends a value to a buffer, once all values are computed."""

    axes: Axes
    instructions: tuple[Instruction, ...]
    writes: tuple[tuple[int, int], ...]

    @property
    def waiting(self) -> frozenset[int]:
        """The values that need the maximum of a block, and so all of that block's elements."""
        found: set[int] = set()
        for at, each in enumerate(self.instructions):
            if each.op == "block_max" or found.intersection(each.arguments):
                found.add(at)
        return frozenset(found)


class Kernel(NamedTuple):
    """Sweeps to run in order. It is the same for all ranks that give the same loops."""

    rank: int
    buffers: tuple[Buffer, ...]
    sweeps: tuple[Sweep, ...]

    @property
    def is_elementwise(self) -> bool:
        return all(buffer.role == "array" for buffer in self.buffers) and self.rank <= 1

    @property
    def has_blocks(self) -> bool:
        return any(buffer.dtype == "scale" for buffer in self.buffers)

    def is_full(self, at: int) -> bool:
        """Whether a buffer is an array as large as the parameter. Only those can be strided."""
        return self.buffers[at].role == "array" and len(self.buffers[at].axes) == self.rank > 0

    def is_flat(self, sweep: Sweep) -> bool:
        """Whether a sweep must take several axes as one: it writes blocks, which may span rows.

        Such a sweep is among the last. It has no reduction, and writes only full arrays.
        """
        return self.rank > 1 and bool(sweep.waiting)


class LoopNest(NamedTuple):
    """A kernel, and how a step's operands map onto it."""

    kernel: Kernel
    merged: tuple[Axes, ...]  # for each of the kernel's axes, the parameter's axes that form it
    arrays: dict[int, Operand]  # by buffer
    written: frozenset[Operand]


def _without_views(program: Program) -> Program:
    """Loops go by labels, so to them a view is its source."""
    sources: list[int] = []
    for node, operation in enumerate(program.operations):
        sources.append(sources[operation.arguments[0]] if operation.op in VIEWS else node)
    operations = tuple([renumbered(each, sources) for each in program.operations])
    return Program(
        operations, tuple((old, sources[new]) for old, new in program.results), program.rank
    )


class _Splitter:
    def __init__(self, program: Program) -> None:
        axis_of, program = parameter_axes(program), _without_views(program)
        self.operations, self.results = program.operations, program.changes
        self.buffers: list[Buffer] = []
        self.buffer_of: dict[tuple[str, int], int] = {}
        self.arrays: dict[int, Operand] = {}
        self.live = program.needed([PARAM_NODE, *itertools.chain(*self.results)])

        spans = {node: self._span(node, axis_of) for node in self.live}
        # Neighbouring axes that no value tells apart become one loop.
        runs = itertools.groupby(
            spans[PARAM_NODE], lambda axis: [axis in s for s in spans.values()]
        )
        self.merged = tuple(tuple(run) for _, run in runs)
        self.axes = {
            node: tuple(index for index, run in enumerate(self.merged) if run[0] in span)
            for node, span in spans.items()
        }

    def _span(self, node: int, axis_of: dict[int, int]) -> Labels:
        op, _, _, labels, _ = self.operations[node]
        if any(label != UNIT and label not in axis_of for label in labels):
            raise NotFusableError("one of its arrays has an axis that the parameter lacks")
        span = tuple(axis_of[label] for label in labels if label != UNIT)
        if op == "input" and list(span) != sorted(span):
            raise NotFusableError("its state has the parameter's axes in another order")
        return span

    def _is_handed_over(self, node: int, to_axes: Axes) -> bool:
        """Whether `node` reaches a sweep over `to_axes` through a temporary."""
        return self.axes[node] != to_axes and self.operations[node].op not in ("input", *NUMBERS)

    def _buffer(self, role: Literal["array", "temporary", "partial"], node: int) -> int:
        if (role, node) not in self.buffer_of:
            op, arguments, dtype, _, detail = self.operations[node]
            axes = self.axes[node]
            buffer = Buffer(role, dtype, axes)
            if role == "array":
                self.arrays[len(self.buffers)] = detail[0]
                buffer = Buffer(role, detail[1], axes)
            elif role == "partial":
                reduced = tuple(axis for axis in self.axes[arguments[0]] if axis not in axes)
                buffer = Buffer(role, "float64", axes, op, reduced)
            self.buffer_of[role, node] = len(self.buffers)
            self.buffers.append(buffer)
        return self.buffer_of[role, node]

    def split(self) -> list[Sweep]:
        level: dict[int, int] = {}
        early: dict[tuple[int, Axes], dict[int, int]] = defaultdict(dict)
        for node in self.live:
            op, arguments, *_ = self.operations[node]
            level[node] = 0
            for argument in arguments:
                if op in REDUCTIONS:
                    target = self._buffer("partial", node)
                elif self._is_handed_over(argument, self.axes[node]):
                    target = self._buffer("temporary", argument)
                else:
                    level[node] = max(level[node], level[argument])
                    continue
                early[level[argument], self.axes[argument]][target] = argument
                level[node] = max(level[node], level[argument] + 1)

        final: dict[Axes, dict[int, int]] = defaultdict(dict)
        for old, new in self.results:
            final[self.axes[old]][self._buffer("array", old)] = new
        # A sweep reads arrays on its own axes or fewer, so the wider ones must write first.
        widest_first = sorted(final, key=len, reverse=True)
        return [self._sweep(axes, early[at, axes].items()) for at, axes in sorted(early)] + [
            self._sweep(axes, final[axes].items()) for axes in widest_first
        ]

    def _sweep(self, axes: Axes, writes: Iterable[tuple[int, int]]) -> Sweep:
        writes = list(writes)
        needed = {node for _, node in writes}
        for node in reversed(self.live):
            op, arguments, *_ = self.operations[node]
            if node in needed and op not in REDUCTIONS and not self._is_handed_over(node, axes):
                needed.update(arguments)

        value_of: dict[int, int] = {}
        # Equal instructions share a value, so a rule may spell out a subexpression twice.
        position: dict[Instruction, int] = {}
        for node in sorted(needed):
            op, arguments, dtype, _, detail = self.operations[node]
            if op in NUMBERS:
                instruction = Instruction(op, dtype, source=detail)
            elif op == "input":
                instruction = Instruction("load", dtype, source=self._buffer("array", node))
            elif self._is_handed_over(node, axes):
                instruction = Instruction("load", dtype, source=self._buffer("temporary", node))
            elif op in REDUCTIONS:
                instruction = Instruction("combine", dtype, source=self._buffer("partial", node))
            else:
                instruction = Instruction(op, dtype, tuple(value_of[each] for each in arguments))
            value_of[node] = position.setdefault(instruction, len(position))
        return Sweep(axes, tuple(position), tuple((to, value_of[node]) for to, node in writes))


@functools.lru_cache(maxsize=1024)
def loop_nest(program: Program) -> LoopNest:
    """Return the sweeps that compute `program`."""
    if program.has_linear_algebra:
        raise NotFusableError("it multiplies matrices")
    program = with_draws(program, in_kernel=True)
    splitter = _Splitter(program)
    sweeps = splitter.split()
    kernel = Kernel(len(splitter.merged), tuple(splitter.buffers), tuple(sweeps))
    written = frozenset(program.operand(old) for old, _ in splitter.results)
    return LoopNest(kernel, splitter.merged, splitter.arrays, written)
