"""Arrays that write down, as lines of Python, what is done to them.

The kernel's stand-ins (`tape.py`) track axes so that one trace serves many shapes. A graph is
built once for exact shapes, and must also keep matrix products and the step count.
"""

import math
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from polyopt.dtypes import Shape

_PROMOTION = ("bool", "bfloat16", "float32", "float64")
_COMPARISONS = ("less", "less_equal", "equal", "not_equal")


class Line(NamedTuple):
    """An assignment, and the names that it reads."""

    name: str
    expression: str
    reads: tuple[str, ...]


class Script:
    """The lines of one update. Numbers stay out of them, so that they can change later."""

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype
        self.lines: list[Line] = []
        self.numbers: list[float] = []
        self.xp: Any = None

    def define(
        self, expression: str, shape: Shape, dtype: str, reads: Sequence["Symbol"] = ()
    ) -> "Symbol":
        name = f"v{len(self.lines)}"
        self.lines.append(Line(name, expression, tuple(each.name for each in reads)))
        return Symbol(self, name, tuple(shape), dtype)

    def call(self, function: str, shape: Shape, dtype: str, *arguments: Any) -> "Symbol":
        symbols = [each for each in arguments if isinstance(each, Symbol)]
        words = [each.name if isinstance(each, Symbol) else str(each) for each in arguments]
        return self.define(f"{function}({', '.join(words)})", shape, dtype, symbols)

    def operand(self, value: Any, dtype: str) -> "Symbol":
        if not isinstance(value, Symbol):
            if not isinstance(value, int | float):
                refuse(f"mixes a {type(value).__name__} into its arrays", "Make it with xp")
            self.numbers.append(float(value))
            value = self.define(f"numbers[{len(self.numbers) - 1}]", (), self.dtype)
        symbol: Symbol = value
        if symbol.dtype == dtype:
            return symbol
        return self.call("astype", symbol.shape, dtype, symbol, dtype.replace("bool", "boolean"))

    def elementwise(self, function: str, *values: Any, condition: Any = None) -> "Symbol":
        dtypes = [each.dtype for each in values if isinstance(each, Symbol)]
        dtype = max(dtypes, key=_PROMOTION.index, default="bool")
        if function.startswith("logical"):
            dtype = "bool"
        elif dtype == "bool":  # Python does arithmetic on booleans, as in `(step > 5) * rate`.
            dtype = self.dtype
        operands = [self.operand(value, dtype) for value in values]
        if condition is not None:
            operands.insert(0, self.operand(condition, "bool"))
        shape = np.broadcast_shapes(*(each.shape for each in operands))
        return self.call(function, shape, "bool" if function in _COMPARISONS else dtype, *operands)

    def needed_for(self, results: Sequence["Symbol"]) -> list[Line]:
        needed, kept = {each.name for each in results}, []
        for line in reversed(self.lines):
            if line.name in needed:
                needed.update(line.reads)
                kept.append(line)
        return kept[::-1]


def refuse(problem: str, remedy: str) -> NoReturn:
    """Raise, naming the rule's line."""
    here = Path(__file__).parent
    frame = next(f for f in traceback.extract_stack()[::-1] if Path(f.filename).parent != here)
    raise TypeError(
        f"This rule cannot run in a compiled graph: {frame.filename}, line {frame.lineno} "
        f"({frame.line!r}) {problem}. {remedy}, or step outside the graph."
    )


def _binary(function: str, swapped: bool = False) -> Callable[["Symbol", Any], "Symbol"]:
    order = -1 if swapped else 1
    return lambda *operands: operands[0].script.elementwise(function, *operands[::order])


class Symbol:
    """An array of known shape and type, or a number that is known only when the graph runs."""

    __array_ufunc__ = None
    device = None

    def __init__(self, script: Script, name: str, shape: Shape, dtype: str) -> None:
        self.script, self.name, self.shape, self.dtype = script, name, shape, dtype
        self.ndim, self.size = len(shape), math.prod(shape)
        self.known_nonzero = False
        # 1 - self, where there is a more exact way than subtracting: in float32, `1 - 0.999**step`
        # would lose half its digits.
        self.complement: Symbol | None = None

    def __array_namespace__(self, api_version: str | None = None) -> Any:
        return self.script.xp

    @property
    def mT(self) -> Any:
        return self.script.xp.matrix_transpose(self)

    @property
    def T(self) -> Any:
        return self.script.xp.permute_dims(self, tuple(range(self.ndim))[::-1])

    __add__, __radd__ = _binary("add"), _binary("add", swapped=True)
    __mul__, __rmul__ = _binary("multiply"), _binary("multiply", swapped=True)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", swapped=True)
    __mod__, __rmod__ = _binary("remainder"), _binary("remainder", swapped=True)
    __lt__, __gt__ = _binary("less"), _binary("less", swapped=True)
    __le__, __ge__ = _binary("less_equal"), _binary("less_equal", swapped=True)
    __and__ = __rand__ = _binary("logical_and")
    __or__ = __ror__ = _binary("logical_or")
    __sub__ = _binary("subtract")

    def __rsub__(self, other: Any) -> "Symbol":
        if other == 1 and self.complement is not None:
            return self.complement
        difference = self.script.elementwise("subtract", other, self)
        if other == 1 and self.dtype == difference.dtype:
            difference.complement = self
        return difference

    def __floordiv__(self, other: Any) -> "Symbol":
        quotient: Symbol = (self - self % other) / other
        return quotient

    def __pow__(self, exponent: Any) -> "Symbol":
        if not isinstance(exponent, Symbol) and exponent in (2, 0.5, -0.5):
            if exponent == 2:
                return self * self
            root = self.script.elementwise("sqrt", self)
            return root if exponent > 0 else 1.0 / root
        return self.script.elementwise("pow", self, exponent)

    def __rpow__(self, base: Any) -> "Symbol":
        if not 0 < base < 1:
            return self.script.elementwise("pow", base, self)
        logarithm = self * math.log(base)
        power = self.script.elementwise("exp", logarithm)
        power.complement = -self.script.elementwise("expm1", logarithm)
        return power

    def __eq__(self, other: object) -> Any:
        return False if other is None else self.script.elementwise("equal", self, other)

    def __ne__(self, other: object) -> Any:
        return True if other is None else self.script.elementwise("not_equal", self, other)

    def __neg__(self) -> "Symbol":
        return self.script.elementwise("negative", self)

    def __pos__(self) -> "Symbol":
        return self

    def __abs__(self) -> "Symbol":
        return self.script.elementwise("abs", self)

    def __invert__(self) -> "Symbol":
        return self.script.elementwise("logical_not", self)

    def __matmul__(self, other: "Symbol") -> "Symbol":
        dtype = max(self.dtype, other.dtype, key=_PROMOTION.index)
        batch = np.broadcast_shapes(self.shape[:-2], other.shape[:-2])
        shape = batch + self.shape[-2:-1] + (other.shape[-1:] if other.ndim > 1 else ())
        operands = [self.script.operand(each, dtype) for each in (self, other)]
        return self.script.call("matmul", shape, dtype, *operands)

    def __getitem__(self, key: Any) -> Any:
        items = key if isinstance(key, tuple) else (key,)
        if not all(item is None or item is ... or item == slice(None) for item in items):
            refuse("selects part of an array", "Index with None, : and ... alone")
        return self.script.xp.reshape(self, np.broadcast_to(0, self.shape)[key].shape)

    def _read(self, *arguments: Any, **keywords: Any) -> NoReturn:
        refuse(
            "needs in Python a value that changes from step to step",
            "Use operators, xp, and polyopt.scalar's sqrt, minimum, maximum and where",
        )

    __float__ = __int__ = __index__ = __array__ = __iter__ = __format__ = __round__ = _read

    def __bool__(self) -> bool:
        return self.known_nonzero or self._read()

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        refuse(f"uses the array method {name!r}", "Use the functions of xp")
