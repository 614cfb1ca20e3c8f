"""The source of a step, written line by line, and the tensors that it refers to.

MindSpore's compiler is slow on Python: it unrolls loops, and reads a function again at each call.
So a script has no loops, and applies a primitive to many tensors with one `Map`.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import mindspore
from mindspore import Parameter, ops

from polyopt.adapter import define
from polyopt_mindspore import private
from polyopt_mindspore.namespace import svd


class _Pick(ops.Primitive):  # type: ignore[misc]
    """The primitive behind a subscript, which compiles far quicker than the subscript."""

    def __init__(self) -> None:
        super().__init__("TupleGetItem")

    def __call__(self, items: Any, place: int) -> Any:
        return items[place]


# Primitives, since the functions of `ops` are Python that the compiler would have to read.
OPERATIONS = {
    "negative": ops.Neg(),
    "abs": ops.Abs(),
    "sign": ops.Sign(),
    "sqrt": ops.Sqrt(),
    "exp": ops.Exp(),
    "expm1": ops.Expm1(),
    "log": ops.Log(),
    "tanh": ops.Tanh(),
    "logical_not": ops.LogicalNot(),
    "add": ops.Add(),
    "subtract": ops.Sub(),
    "multiply": ops.Mul(),
    "divide": ops.Div(),
    "remainder": ops.FloorMod(),
    "pow": ops.Pow(),
    "matmul": ops.matmul,
    "maximum": ops.Maximum(),
    "minimum": ops.Minimum(),
    "less": ops.Less(),
    "less_equal": ops.LessEqual(),
    "equal": ops.Equal(),
    "not_equal": ops.NotEqual(),
    "atan2": ops.atan2,
    "logical_and": ops.LogicalAnd(),
    "logical_or": ops.LogicalOr(),
    "bitwise_and": ops.BitwiseAnd(),
    "bitwise_xor": ops.BitwiseXor(),
    "bitwise_right_shift": ops.RightShift(),
    "where": ops.Select(),
    "reduce_sum": ops.sum,
    "reduce_mean": ops.mean,
    "reduce_max": ops.amax,
    "reduce_min": ops.amin,
    "reshape": ops.Reshape(),
    "broadcast_to": ops.broadcast_to,
    "permute_dims": ops.Transpose(),
    "slice": ops.Slice(),
    "concat": ops.cat,
    "triu": ops.triu,
    "svd": svd,
    "pick": _Pick(),
    "full": ops.full,
    "arange": ops.arange,
    "astype": ops.Cast(),
    "boolean": mindspore.bool_,
    "int32": mindspore.int32,
    "float16": mindspore.float16,
    "bfloat16": mindspore.bfloat16,
    "float32": mindspore.float32,
    "float64": mindspore.float64,
}
_assign, _gather, _square, _sum = ops.Assign(), ops.Gather(), ops.Square(), ops.ReduceSum()


def _applied(apply: Any, shared: Any, param: Any, grad: Any) -> Any:
    return apply(param, grad, shared, ())[0]


def _squared_norm(grad: Any) -> Any:
    return _sum(_square(grad))


def _summed_by_row(values: Any, rows: Any) -> Any:
    # A repeated row is updated once for each mention, alike. That keeps every shape static.
    places = ops.unique(rows)[1]
    return _gather(ops.unsorted_segment_sum(values, places, rows.shape[0]), places, 0)


def _summed_once(values: Any, rows: Any) -> Any:
    # Each row's sum comes once, and zeros fill the rest.
    return ops.unsorted_segment_sum(values, ops.unique(rows)[1], rows.shape[0])


NAMES = OPERATIONS | {
    "assign": _assign,
    "assign_add": ops.AssignAdd(),
    "concat": ops.Concat(0),
    "split": private.SplitWithSize(),
    "cut": ops.Slice(),
    "gather": _gather,
    "scatter": ops.scatter_update,
    "densify": ops.unsorted_segment_sum,
    "summed_by_row": _summed_by_row,
    "summed_once": _summed_once,
    "add_all": ops.AddN(),
    "squared_norm": _squared_norm,
    "depend": ops.Depend(),
    "each": ops.Map(),
    "partial": ops.Partial(),
    "applied": _applied,
}


@functools.cache
def primitive(name: str, attributes: tuple[Any, ...]) -> Any:
    return (private.Lamb if name == "Lamb" else getattr(ops, name))(*attributes)


def listed(names: Iterable[str]) -> str:
    return f"({''.join(f'{name}, ' for name in names)})"


def gradient(grad: int | str) -> str:
    return f"pick(grads, {grad})" if isinstance(grad, int) else grad


class Script:
    """The lines of a step. Each method returns an expression for use in later lines.

    Numbers stay out of the lines, so that they can change without compiling again.
    """

    def __init__(self) -> None:
        self.numbers: list[tuple[float, str]] = []
        self._lines: list[str] = []
        self._held: list[Any] = []
        self._names: dict[object, str] = {}

    def hold(self, thing: Any) -> str:
        """Name a parameter, a tuple of them, or something to call."""
        key = tuple(map(id, thing)) if isinstance(thing, tuple) else id(thing)
        if key not in self._names:
            self._names[key] = f"h{len(self._held)}"
            self._held.append(thing)
        return self._names[key]

    def number(self, value: float, dtype: str) -> str:
        self.numbers.append((value, dtype))
        return f"n{len(self.numbers) - 1}"

    def number_names(self) -> list[str]:
        return [f"n{at}" for at in range(len(self.numbers))]

    def let(self, expression: str) -> str:
        """Name a value, which is computed where it is first asked for."""
        if expression not in self._names:
            self._names[expression] = f"v{len(self._lines)}"
            self.do(f"{self._names[expression]} = {expression}")
        return self._names[expression]

    def constant(self, value: Any) -> str:
        """Name nested tuples of integers. A long literal would be slow to read."""
        key = "constant", value
        if key not in self._names:
            self._names[key] = f"h{len(self._held)}"
            self._held.append(value)
        return self._names[key]

    def gradients(self, grads: Sequence[int | str]) -> str:
        """List gradients, each given by its place or by an expression."""
        if all(isinstance(each, int) for each in grads):
            return f"each(partial(pick, grads), {self.constant(tuple(grads))})"
        return listed(map(gradient, grads))

    def repeated(self, expression: str, count: int) -> str:
        """Spell a tuple out. The compiler's time for `(x,) * count` is quadratic."""
        return self.let(listed([self.let(expression)] * count))

    def do(self, statement: str) -> None:
        self._lines.append(statement)

    def structure(self) -> object:
        """Return what two scripts must share for one compiled graph to serve both."""
        return self._lines, list(self._names), [dtype for _, dtype in self.numbers]

    def function(self, numbers: Sequence[Parameter]) -> Callable[[Any], bool]:
        """Return the step, which takes the gradients and reads its numbers from these."""
        names = [f"h{at}" for at in range(len(self._held))]
        names += [f"n{at}" for at in range(len(numbers))]
        # As a closure, the step frees its tensors. A module would keep them for good.
        body = "".join(f"        {line}\n" for line in [*self._lines, "return True"])
        source = f"def bind({', '.join(names)}):\n    def step(grads):\n{body}    return step\n"
        step: Callable[[Any], bool] = define(source, NAMES).bind(*self._held, *numbers)
        return step
