"""Step tensors under an elementwise rule as if they were one flat buffer."""

from collections.abc import Sequence
from typing import Any

from polyopt.compiler.ir import FACTOR, GRAD, PARAM, Operand, Program
from polyopt.model.arrays import FLOAT_SIZES
from polyopt.rule import Array
from polyopt.runtime.backend import Backend
from polyopt.runtime.buckets import Piece, capacity, fill
from polyopt.runtime.executors.foreach.base import Columns, Executor
from polyopt.runtime.executors.foreach.evaluation import Evaluator, peak_bytes
from polyopt.runtime.executors.foreach.scratch import Joined, Scratch
from polyopt.runtime.operands import Operands


class JoinedExecutor(Executor):
    """A bucket's tensors are copied into flat buffers, unless they are state that lives in one."""

    def __init__(
        self,
        backend: Backend,
        program: Program,
        params: Sequence[Operands],
        scratch: Scratch,
        move_state: bool,
    ) -> None:
        super().__init__(backend, program, params)
        self._scratch, first = scratch, params[0]
        self._inputs.pop(FACTOR, None)
        self._dtypes = {operand: first.views[operand].dtype for operand in self._inputs}
        size = peak_bytes(program, None) + sum(map(FLOAT_SIZES.__getitem__, self._dtypes.values()))
        self._buckets = fill(self._shapes, capacity(size))
        self._evaluator = Evaluator(backend, program, None, self._like)
        ours = [x for x in self._inputs if x != GRAD and first.tensors[x] is not first.state.param]
        # The state of a flat range may be a view of a tensor that a state dict shows.
        move_state &= not any(x.state.partition and x.state.partition.is_flat for x in params)
        self._state = [
            {
                x: scratch.state(backend, self._pick(self._columns[x], bucket), move_state)
                for x in ours
            }
            if len(bucket) > 1
            else {}
            for bucket in self._buckets
        ]
        self._sizes = [tuple(each.shape for each in bucket) for bucket in self._buckets]

    def _run(self, columns: Columns, numbers: Sequence[float]) -> None:
        for each in zip(self._buckets, self._sizes, self._state, strict=True):
            self._run_bucket(columns, numbers, *each)

    def _run_bucket(
        self,
        columns: Columns,
        numbers: Sequence[float],
        bucket: list[Piece],
        shapes: Any,
        state: dict[Operand, Array | None],
    ) -> None:
        backend, device = self._backend, self._params[0].views[PARAM].device
        tensors = {operand: self._pick(columns[operand], bucket) for operand in self._inputs}
        flat, copies = {}, {}
        for operand, dtype in self._dtypes.items():
            flat[operand] = tensors[operand][0] if len(bucket) == 1 else state.get(operand)
            if flat[operand] is None:
                joined = self._scratch.joined(backend, operand, dtype, shapes, device, self._like)
                assert isinstance(joined, Joined)
                flat[operand], copies[operand] = joined

        def load(operand: Operand) -> Array:
            if operand in copies:
                backend.assign_all(copies[operand], tensors[operand])
            return self._factor if operand == FACTOR else flat[operand]

        results = self._compute(self._evaluator, load, numbers)
        for operand, (value, _) in zip(self._targets, results, strict=True):
            backend.assign(flat[operand], value)
            if operand in copies:
                backend.assign_all(tensors[operand], copies[operand])
