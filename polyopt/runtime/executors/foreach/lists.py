"""Step tensors by a framework's operations on lists, such as torch's `_foreach_add_`."""

from collections.abc import Sequence
from typing import Any

from polyopt.compiler.foreach import ListProgram
from polyopt.compiler.ir import FACTOR, PARAM, Operand, Program
from polyopt.model.arrays import FLOAT_SIZES
from polyopt.rule import Array
from polyopt.runtime.backend import Backend
from polyopt.runtime.buckets import capacity, fill
from polyopt.runtime.executors.foreach.base import Columns, Executor
from polyopt.runtime.executors.foreach.evaluation import Evaluator
from polyopt.runtime.operands import Operands


def _signed(sign: float, factor: Any) -> Any:
    return [sign * each for each in factor] if type(factor) is list else sign * factor


class ListExecutor(Executor):
    """Each call takes a list of the tensors themselves. A number may be a list, by parameter."""

    def __init__(
        self, backend: Backend, program: Program, params: Sequence[Operands], printed: ListProgram
    ) -> None:
        super().__init__(backend, program, params)
        self._printed = printed
        size = FLOAT_SIZES[params[0].views[PARAM].dtype]
        # A factor that differs between parameters takes one more list.
        self._buckets = [
            fill(self._shapes, capacity(size * (printed.temporaries + more))) for more in (0, 1)
        ]
        self._inputs = {operand: node for operand, node in self._inputs.items() if operand.is_array}
        operations = program.operations
        self._numbers = {
            at: each.detail for at, each in enumerate(operations) if each.op == "number"
        }
        self._counters = [pair for pair in program.changes if not program.operand(pair[0]).is_array]
        self._evaluator = Evaluator(backend, program, None, self._like)

    def _singles(self, columns: Columns, numbers: Sequence[float]) -> dict[int, Sequence[Array]]:
        """Compute what follows from the factor and the counters, for all parameters at once."""
        backend, count = self._backend, len(self._params)
        nodes = (*self._printed.singles, *(new for _, new in self._counters))

        def load(operand: Operand) -> Array:
            return self._factor if operand == FACTOR else backend.stack(columns[operand])

        values = self._evaluator(nodes, load, numbers)
        return {
            node: backend.unstack(x) if x.shape else [x] * count
            for node, (x, _) in zip(nodes, values, strict=True)
        }

    def _run(self, columns: Columns, numbers: Sequence[float]) -> None:
        backend, printed = self._backend, self._printed
        known: dict[Any, Any] = {node: numbers[at] for node, at in self._numbers.items()}
        known[None] = 1.0
        varying: dict[int, Sequence[Any]] = {
            node: each for node, each in known.items() if type(each) is list
        }
        singles = self._singles(columns, numbers) if printed.singles or self._counters else {}
        buckets = self._buckets[bool(varying)]
        varying |= {node: singles[node] for node in printed.singles}
        for bucket in buckets:
            values: dict[Any, Any] = known | {
                n: self._pick(columns[at], bucket) for at, n in self._inputs.items()
            }
            values |= {n: [x[each.place] for each in bucket] for n, x in varying.items()}
            targets = [values[old] for old, _ in printed.copies]
            for op, result, operands, factors, sign, in_place, dying in printed.calls:
                x, *others = map(values.__getitem__, operands)
                scale = [_signed(sign, values[each]) for each in factors[:1]]
                if op == "blend":
                    op, own = "lerp", values[factors[1]]
                    if list in (type(own), type(scale[0])) or own + scale[0] != 1:
                        x = backend.apply_to_lists("multiply", in_place, x, own)
                        op, in_place = "add_scaled", True
                if op == "add_scaled" and type(scale[0]) is list:
                    others = [backend.apply_to_lists("multiply", False, *others, scale[0])]
                    scale = [1.0]
                values[result] = backend.apply_to_lists(op, in_place, x, *others, *scale)
                del x, others
                for each in dying:
                    del values[each]
            for target, (_, new) in zip(targets, printed.copies, strict=True):
                value = values[new]
                if type(value) is float:
                    value = [self._evaluator((new,), columns.__getitem__, numbers)[0][0]] * len(
                        target
                    )
                backend.assign_all(target, value)
        for old, new in self._counters:
            backend.assign_all(columns[self._program.operand(old)], singles[new])
