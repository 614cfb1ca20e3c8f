"""What the three ways of giving a framework many tensors at once have in common."""

import abc
import functools
from collections.abc import Callable, Sequence

from polyopt.compiler.ir import FACTOR, GRAD, PARAM, REARRANGING, Operand, Program
from polyopt.rule import Array
from polyopt.runtime.backend import Backend
from polyopt.runtime.buckets import Piece
from polyopt.runtime.executors.foreach.evaluation import Evaluator, is_borrowed
from polyopt.runtime.operands import Operands

Columns = dict[Operand, Sequence[Array]]  # for each operand, that tensor of every parameter


@functools.lru_cache(maxsize=1024)
def is_elementwise(program: Program) -> bool:
    """Whether all of the rule's arrays have one shape, and no element needs another."""
    operations, full = [program.operations[node] for node in program.needed()], program.param_labels
    return not any(
        each.op in REARRANGING
        or each.labels not in (full, ())
        or (each.op == "input" and each.detail[0].is_array and each.labels != full)
        for each in operations
    )


class Executor(abc.ABC):
    """A program, and the parameters that it steps with one list of numbers."""

    def __init__(self, backend: Backend, program: Program, params: Sequence[Operands]) -> None:
        self._backend, self._program, self._params = backend, program, params
        first = params[0]
        self._columns: Columns = {x: [each.tensors[x] for each in params] for x in first.tensors}
        self._like = backend.operand(first.tensors[PARAM])
        self._complex = any(backend.operand(each) is not each for each in self._columns[PARAM])
        self._shapes = [each.storages[PARAM].stored.shape for each in params]
        self._factor = first.tensors.get(FACTOR)  # All parameters have the same one, if any.
        self._inputs = program.inputs()
        self._targets = [program.operand(old) for old, _ in program.changes]
        self._results = tuple(new for _, new in program.changes)

    def run(self, grads: Sequence[Array], numbers: Sequence[float], overwritten: bool) -> None:
        """`overwritten` says that some gradient is a tensor which its own update writes."""
        if overwritten and GRAD in self._inputs:
            grads = [grad * 1.0 for grad in grads]
        columns = self._columns | {GRAD: grads}
        if self._complex:
            columns = {x: list(map(self._backend.operand, each)) for x, each in columns.items()}
        self._run(columns, numbers)

    @abc.abstractmethod
    def _run(self, columns: Columns, numbers: Sequence[float]) -> None: ...

    def _pick(self, column: Sequence[Array], bucket: list[Piece]) -> list[Array]:
        if bucket[0].index is not None:
            return [self._backend.piece(column[bucket[0].place], bucket[0].index)]
        return [column[each.place] for each in bucket]

    def _compute(
        self, evaluator: Evaluator, load: Callable[[Operand], Array], numbers: Sequence[float]
    ) -> list[tuple[Array, str]]:
        """Return the results, in memory that writing the inputs will not spoil."""
        results = evaluator(self._results, load, numbers)
        return [
            (x * 1.0 if is_borrowed(self._program, node) else x, dtype)
            for node, (x, dtype) in zip(self._results, results, strict=True)
        ]
