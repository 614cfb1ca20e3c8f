"""The plan for members that have compact state or round stochastically."""

import functools
import math
from collections.abc import Iterator, Sequence

from polyopt.compiler.ir import PARAM, Program, shape_of
from polyopt.model.arrays import Shape
from polyopt.model.quantize import BLOCK, BLOCK_BYTES, CODES
from polyopt.rule import Array
from polyopt.runtime.backend import Backend
from polyopt.runtime.buckets import capacity
from polyopt.runtime.executors.foreach.evaluation import Evaluator, cast
from polyopt.runtime.executors.foreach.plans import Columns, StackedPlan, is_elementwise
from polyopt.runtime.executors.foreach.scratch import Scratch
from polyopt.runtime.executors.rounding import Rounding, values_of
from polyopt.runtime.operands import Member

# Far more than the temporaries need, since they must stay small beside the memory that is saved.
_BYTES_AN_ELEMENT = 256


class RoundedPlan(StackedPlan):
    """Small tensors are stacked. Under an elementwise rule, a large one goes in parts."""

    def __init__(
        self,
        backend: Backend,
        program: Program,
        members: Sequence[Member],
        extents: Sequence[int],
        scratch: Scratch,
        stochastic: bool,
    ) -> None:
        super().__init__(backend, program, members, extents)
        first = members[0]
        self._rounded, self._stochastic = dict(first.rounded), stochastic
        self._shape = first.views[PARAM].shape
        self._count = first.array_count + (first.factor is not None) if first.counters else None
        self._in_parts = None
        if is_elementwise(program, first.array_count) and scratch.has_views(backend, self._like):
            self._in_parts = Evaluator(backend, self._program, None, self._like)

    def _bytes_each(self, extents: Sequence[int]) -> int:
        size = math.prod(shape_of(self._program.records[PARAM].labels, extents))
        return max(super()._bytes_each(extents), size * _BYTES_AN_ELEMENT)

    def _stretches(self) -> Iterator[tuple[int, int]]:
        """Yield where some rows begin and end. Each stretch begins with a block."""
        rows, length = self._shape[0], math.prod(self._shape[1:])
        fewest = BLOCK // math.gcd(BLOCK, length)
        taken = fewest * capacity(fewest * length * _BYTES_AN_ELEMENT)
        return ((start, min(start + taken, rows)) for start in range(0, rows, taken))

    def _run_bucket(
        self, tensors: Columns, numbers: Sequence[float], members: Sequence[Member]
    ) -> None:
        backend, first = self._backend, members[0]
        step = numbers[-1] if self._count is None else backend.stack(tensors[self._count]) + 1
        large = math.prod(self._shape) > capacity(_BYTES_AN_ELEMENT)
        if not (large and self._in_parts) or first.slot.transposed:
            evaluator = self._evaluators[len(members) > 1]
            self._run_part(evaluator, tensors, numbers, members, self._shape, 0, step)
            return
        length = math.prod(self._shape[1:])
        for start, stop in self._stretches():
            part = [
                [self._rows(column[0], number, start, stop)]
                if number < first.array_count
                else column
                for number, column in enumerate(tensors)
            ]
            shape, last = (stop - start, *self._shape[1:]), stop == self._shape[0]
            self._run_part(
                self._in_parts, part, numbers, members, shape, start * length, step, last
            )

    def _rows(self, tensor: Array, number: int, start: int, stop: int) -> Array:
        if self._rounded.get(number) in CODES and len(tensor.shape) == 2:
            start, stop = (-(-x * math.prod(self._shape[1:]) // BLOCK) for x in (start, stop))
        return self._backend.piece(tensor, (slice(start, stop),))

    def _widened(
        self, tensors: Columns, members: Sequence[Member], shape: Shape, number: int
    ) -> Array:
        backend, lead = self._backend, (len(members),) * (len(members) > 1)
        dtype = self._rounded.get(number, "")
        if dtype in CODES:
            blocks = backend.stack(tensors[number]) if lead else tensors[number][0]
            x, dtype = values_of(backend, blocks, dtype, lead, shape), "float32"
        elif shape == self._shape:
            x = self._load(tensors, members, number)
        else:
            x = tensors[number][0]
        wanted = self._program.records[self._inputs[number]].detail[1]
        return cast(backend, x, dtype or wanted, wanted)

    def _run_part(
        self,
        evaluator: Evaluator,
        tensors: Columns,
        numbers: Sequence[float],
        members: Sequence[Member],
        shape: Shape,
        offset: int,
        step: Array,
        last: bool = True,
    ) -> None:
        """The counters advance with the `last` part."""
        backend, lead = self._backend, (len(members),) * (len(members) > 1)
        load = functools.partial(self._widened, tensors, members, shape)
        results = self._compute(evaluator, load, numbers)
        starts = [each.slot.stream + offset for each in members]
        rounding = Rounding(backend, starts, shape, step, self._like)
        for (number, dtype), (x, held) in zip(self._targets, results, strict=True):
            like, dtype = tensors[number][0], self._rounded.get(number, dtype)
            if number in self._rounded and self._stochastic:
                x = rounding(backend.xp.broadcast_to(x, (*lead, *shape)), number, dtype)
                held = dtype if dtype in CODES else "float32"
            if dtype in CODES:
                x = backend.xp.reshape(x, (*lead, *like.shape[:-1], BLOCK_BYTES))
            elif shape == self._shape:
                x = self._as_stored(x, number, like, members)
            if last or number < members[0].array_count:
                self._store(tensors[number], x, held, dtype)
