"""Symbols for the numbers that change from step to step, and the arithmetic done on them.

That arithmetic is a program's prologue. On the host it runs as the Python that the rule wrote, so a
trace with symbols gives the same bits as a trace with numbers.
"""

import functools
import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn, TypeAlias

from polyopt.model.random_numbers import checked_seed

# An operation and its argument nodes, or "input" or "constant" and a place in that list.
ScalarNode: TypeAlias = tuple[str, tuple[int, ...]]
_OPERATORS = {
    "add": "+",
    "subtract": "-",
    "multiply": "*",
    "divide": "/",
    "pow": "**",
    "remainder": "%",
    "floor_divide": "//",
    "and": "&",
    "or": "|",
    "less": "<",
    "less_equal": "<=",
    "equal": "==",
    "not_equal": "!=",
}
_FORMS = {op: f"v{{}} {sign} v{{}}" for op, sign in _OPERATORS.items()} | {
    "input": "inputs[{}]",
    "constant": "constants[{}]",
    "negative": "-v{}",
    "not": "~v{}",
    "abs": "abs(v{})",
    "sqrt": "sqrt(v{})",
    "seed": "checked_seed(v{})",
    "minimum": "min(v{}, v{})",
    "maximum": "max(v{}, v{})",
    "where": "v{1} if v{0} else v{2}",
}


class NeedsNumbersError(Exception):
    """A rule asked for a symbol's value."""


class Prologue(NamedTuple):
    """Its inputs are the step, the options that change, and the scalar state."""

    nodes: tuple[ScalarNode, ...]
    constants: tuple[float, ...]
    numbers: tuple[int, ...]  # the nodes that meet arrays
    scalars: tuple[int, ...]  # the nodes of the new scalar state

    def function(self) -> Callable[[Sequence[float]], tuple[tuple[float, ...], tuple[float, ...]]]:
        """Return the function from the inputs to the numbers and the new scalar state."""
        return functools.partial(_compile(self.nodes, self.numbers, self.scalars), self.constants)


@functools.lru_cache(maxsize=1024)
def _compile(nodes: tuple[ScalarNode, ...], *results: tuple[int, ...]) -> Any:
    lines = [f"v{at} = {_FORMS[op].format(*arguments)}" for at, (op, arguments) in enumerate(nodes)]
    lists = ("(" + "".join(f"float(v{node}), " for node in each) + ")" for each in results)
    body = [*lines, f"return {', '.join(lists)}"]
    scope: dict[str, Any] = {"sqrt": math.sqrt, "checked_seed": checked_seed}
    exec("\n    ".join(["def prologue(constants, inputs):", *body]), scope)
    return scope["prologue"]


class Branch(NamedTuple):
    """The way that a trace took at a conditional."""

    condition: Callable[[Sequence[float]], Any]  # a prologue whose one number is the condition
    outcome: bool

    def is_taken(self, inputs: Sequence[float]) -> bool:
        (value,), _ = self.condition(inputs)
        return bool(value) == self.outcome


def is_number(value: Any) -> bool:
    """Whether this is a Python number or a symbol for one."""
    return issubclass(type(value), int | float | Symbol)


class Recorder:
    """A prologue in the making."""

    def __init__(self) -> None:
        self.nodes: list[ScalarNode] = []
        self.constants: list[float] = []
        self.inputs = 0
        # With numbers the rule might do otherwise, or its program would be a shorter one.
        self.prefers_numbers = False
        self.known_inputs: Sequence[float] | None = None  # They decide conditionals.
        self.branches: list[Branch] = []
        self.selects = False

    def decide(self, condition: "Symbol") -> bool | None:
        """Return which branch of a conditional to trace, or None for both."""
        if self.known_inputs is None:
            self.selects = True
            return None
        branch = Branch(self.finish([condition], []).function(), True)
        self.branches.append(branch._replace(outcome=branch.is_taken(self.known_inputs)))
        return self.branches[-1].outcome

    def _add(self, op: str, *arguments: int) -> "Symbol":
        self.nodes.append((op, arguments))
        return Symbol(self, len(self.nodes) - 1)

    def input(self) -> "Symbol":
        self.inputs += 1
        return self._add("input", self.inputs - 1)

    def node(self, value: Any) -> int:
        if type(value) is Symbol:
            return value.node
        self.constants.append(value)
        return self._add("constant", len(self.constants) - 1).node

    def apply(self, op: str, *values: Any) -> Any:
        if not all(map(is_number, values)):
            return NotImplemented
        return self._add(op, *map(self.node, values))

    def finish(self, numbers: Sequence[Any], scalars: Sequence[Any]) -> Prologue:
        results = [tuple(map(self.node, each)) for each in (numbers, scalars)]
        return Prologue(tuple(self.nodes), tuple(self.constants), *results)


def _operator(op: str, swapped: bool = False) -> Callable[..., Any]:
    order = -1 if swapped else 1
    return lambda *operands: operands[0].recorder.apply(op, *operands[::order])


def _function(op: str) -> Callable[..., Any]:
    def apply(*values: Any) -> Any:
        symbol = next(each for each in values if type(each) is Symbol)
        arrays = [each for each in values if not is_number(each)]
        if not arrays:
            return symbol.recorder.apply(op, *values)
        if not hasattr(arrays[0], "__array_namespace__"):
            symbol.read()
        symbol.recorder.prefers_numbers |= op == "where"  # They would spare it the other array.
        return getattr(arrays[0].__array_namespace__(), op)(*values)

    return apply


_FUNCTIONS = SimpleNamespace(
    **{op: _function(op) for op in ("sqrt", "minimum", "maximum", "where")}
)


class Symbol:
    """A Python number that is known only when the step is taken."""

    __slots__ = ("node", "nonzero", "recorder")
    __array_ufunc__ = None  # NumPy scalars then leave the operation to us.

    def __init__(self, recorder: Recorder, node: int) -> None:
        self.recorder, self.node, self.nonzero = recorder, node, False

    def __array_namespace__(self, api_version: str | None = None) -> Any:
        return _FUNCTIONS  # for polyopt.scalar

    def __outcome__(self) -> bool | None:
        return self.recorder.decide(self)  # for polyopt.scalar.cond

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        self.recorder.prefers_numbers = True  # `isinstance` asks, and would say no to int or float.
        return Symbol

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", swapped=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", swapped=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", swapped=True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", swapped=True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", swapped=True)
    __floordiv__ = _operator("floor_divide")
    __rfloordiv__ = _operator("floor_divide", swapped=True)
    __lt__, __gt__ = _operator("less"), _operator("less", swapped=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", swapped=True)
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")
    __and__ = __rand__ = _operator("and")
    __or__ = __ror__ = _operator("or")
    __neg__, __abs__, __invert__ = _operator("negative"), _operator("abs"), _operator("not")

    def __pos__(self) -> "Symbol":
        return self

    def read(self, *arguments: Any, **keywords: Any) -> NoReturn:
        self.recorder.prefers_numbers = True  # The rule may catch what follows.
        raise NeedsNumbersError("it needs in Python a value that changes from step to step")

    __float__ = __int__ = __index__ = __round__ = __trunc__ = __hash__ = read
    __array__ = __iter__ = __format__ = __str__ = read

    def __bool__(self) -> bool:
        return self.nonzero or self.read()
