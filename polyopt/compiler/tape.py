"""Stand-in arrays that record the operations applied to them.

Every axis longer than 1 carries a label. A parameter's axes are labelled by their position; other
axes get fresh labels, which broadcasting later ties to the parameter's. That is how the row and
the column statistics of a square matrix are told apart. Reordering axes or adding unit axes
only changes labels, and records nothing.
"""

import enum
import math
from collections.abc import Callable
from typing import Any, NoReturn, TypeAlias

import numpy as np

from polyopt.dtypes import Shape

UNIT = -1  # the label of an axis of length 1
Labels: TypeAlias = tuple[int, ...]
# Operation, argument nodes, dtype, labels, detail. Plain tuples: a step builds and hashes them.
Record: TypeAlias = tuple[str, tuple[int, ...], str, Labels, Any]

COMPARISONS = frozenset({"less", "less_equal", "equal", "not_equal"})
_PROMOTION = ("bool", "bfloat16", "float32", "float64")
_LOGIC = frozenset({"and", "or", "not"})
# The standard leaves the result's dtype open, and libraries disagree.
NO_FLOAT_ARRAY = "it does arithmetic on booleans or numbers alone; convert one with xp.astype"


class NotFusableError(Exception):
    """An update is valid but cannot run as a kernel. The message completes 'because ...'."""


class Reads(enum.IntEnum):
    """How much of a parameter's shape a trace depends on."""

    NOTHING = 0
    RANK = 1
    AXES = 2  # it treats one axis otherwise than another
    SHAPE = 3


class Tape:
    """The operations of one trace, and the numbers that met its arrays."""

    def __init__(self, shape: Shape) -> None:
        self.records: list[Record] = []
        self.numbers: list[float] = []
        self.extents = list(shape)
        self.ties: list[tuple[int, int]] = []
        self.broadcasts: list[Labels] = []
        self.reads = Reads.NOTHING
        self.obstacle: str | None = None
        self.has_matmul = False

    def note(self, reads: Reads) -> None:
        self.reads = max(self.reads, reads)

    def fresh_labels(self, shape: Shape) -> Labels:
        self.note(Reads.AXES)
        first = len(self.extents)
        self.extents += shape
        return tuple(UNIT if size == 1 else first + axis for axis, size in enumerate(shape))

    def record(
        self, op: str, arguments: tuple[int, ...], dtype: str, labels: Labels, detail: Any = None
    ) -> "Traced":
        if dtype == "bfloat16":
            self.obstacle = self.obstacle or "it computes in bfloat16"
        self.records.append((op, arguments, dtype, labels, detail))
        return Traced(self, len(self.records) - 1, dtype, labels)

    def opaque(self, obstacle: str, dtype: str, shape: Shape) -> "Traced":
        """Stand for a result that no kernel can compute, so that the trace may go on."""
        self.obstacle = self.obstacle or obstacle
        self.note(Reads.SHAPE)
        return self.record("opaque", (), dtype, self.fresh_labels(shape))

    def operand(self, value: Any, dtype: str) -> "Traced":
        """Return `value` as an array of `dtype`. A number becomes a kernel argument."""
        if type(value) is Traced:
            if value.dtype == dtype:
                return value
            return self.record("convert", (value.node,), dtype, value.labels)
        if not isinstance(value, int | float):
            raise NotFusableError(f"it mixes a {type(value).__name__} into its arrays")
        self.numbers.append(float(value))
        return self.record("number", (), dtype, (), len(self.numbers) - 1)

    def elementwise(self, op: str, *values: Any, condition: "Traced | None" = None) -> "Traced":
        dtypes = [value.dtype for value in values if type(value) is Traced]
        dtype = "bool" if op in _LOGIC else max(dtypes, key=_PROMOTION.index, default="bool")
        if dtype == "bool" and op not in _LOGIC:
            if op in COMPARISONS and len(dtypes) == len(values):
                dtype = "float32"
            elif op != "where" or any(type(value) not in (Traced, bool) for value in values):
                raise NotFusableError(NO_FLOAT_ARRAY)
        operands = [self.operand(value, dtype) for value in values]
        if condition is not None:
            operands.insert(0, condition)
        labels = operands[0].labels
        for operand in operands[1:]:
            labels = self.broadcast(labels, operand.labels)
        nodes = tuple([operand.node for operand in operands])
        return self.record(op, nodes, "bool" if op in COMPARISONS else dtype, labels)

    def broadcast(self, first: Labels, second: Labels) -> Labels:
        if first == second or not second:
            return first
        if not first:
            return second
        self.note(Reads.RANK)
        rank = max(len(first), len(second))
        padded = [(UNIT,) * (rank - len(labels)) + labels for labels in (first, second)]
        for one, other in zip(*padded, strict=True):
            if UNIT in (one, other) or one == other:
                continue
            if self.extents[one] != self.extents[other]:
                raise ValueError(
                    f"shapes {self.shape_of(first)} and {self.shape_of(second)} do not broadcast"
                )
            self.ties.append((one, other))
        self.broadcasts.append(tuple(map(max, *padded)))
        return self.broadcasts[-1]

    def shape_of(self, labels: Labels) -> Shape:
        return tuple([1 if label == UNIT else self.extents[label] for label in labels])


def _binary(op: str, swapped: bool = False) -> Callable[["Traced", Any], "Traced"]:
    if swapped:
        return lambda self, other: self.tape.elementwise(op, other, self)
    return lambda self, other: self.tape.elementwise(op, self, other)


def _in_place(apply: Callable[["Traced", Any], "Traced"]) -> Callable[["Traced", Any], "Traced"]:
    def overwrite(self: "Traced", other: Any) -> "Traced":
        self.refuse_if_input()
        result = apply(self, other)
        self.node, self.dtype, self.labels = result.node, result.dtype, result.labels
        return self

    return overwrite


class Traced:
    """An array without values."""

    __slots__ = ("dtype", "labels", "node", "tape")
    __array_ufunc__ = None  # NumPy scalars then leave the operation to us.
    device = None

    def __init__(self, tape: Tape, node: int, dtype: str, labels: Labels) -> None:
        self.tape = tape
        self.node = node
        self.dtype = dtype
        self.labels = labels

    def relabelled(self, labels: Labels) -> "Traced":
        self.tape.note(Reads.AXES)
        return Traced(self.tape, self.node, self.dtype, labels)

    def refuse_if_input(self) -> None:
        if self.tape.records[self.node][0] == "input":
            raise TypeError(
                "A rule must not change the parameter, the gradient or the state in place. "
                "Write `x = x + y` for `x += y`, and return the new arrays."
            )

    def __array_namespace__(self, api_version: str | None = None) -> Any:
        from polyopt.compiler.stand_in import STAND_IN  # which is built on this module

        return STAND_IN

    @property
    def ndim(self) -> int:
        self.tape.note(Reads.RANK)
        return len(self.labels)

    @property
    def shape(self) -> Shape:
        self.tape.note(Reads.SHAPE)
        return self.tape.shape_of(self.labels)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def mT(self) -> "Traced":
        *batch, rows, columns = self.labels
        return self.relabelled((*batch, columns, rows))

    @property
    def T(self) -> "Traced":
        return self.relabelled(self.labels[::-1])

    __add__, __radd__ = _binary("add"), _binary("add", swapped=True)
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", swapped=True)
    __mul__, __rmul__ = _binary("multiply"), _binary("multiply", swapped=True)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", swapped=True)
    __lt__, __gt__ = _binary("less"), _binary("less", swapped=True)
    __le__, __ge__ = _binary("less_equal"), _binary("less_equal", swapped=True)
    __and__, __or__ = _binary("and"), _binary("or")
    __rand__, __ror__ = __and__, __or__
    __iadd__, __isub__ = _in_place(__add__), _in_place(__sub__)
    __imul__, __itruediv__ = _in_place(__mul__), _in_place(__truediv__)
    __rpow__ = _binary("pow", swapped=True)

    def __eq__(self, other: object) -> Any:
        return self.tape.elementwise("equal", self, other)

    def __ne__(self, other: object) -> Any:
        return self.tape.elementwise("not_equal", self, other)

    def __neg__(self) -> "Traced":
        return self.tape.elementwise("negative", self)

    def __pos__(self) -> "Traced":
        return self

    def __abs__(self) -> "Traced":
        return self.tape.elementwise("abs", self)

    def __invert__(self) -> "Traced":
        return self.tape.elementwise("not", self)

    def __pow__(self, exponent: Any) -> "Traced":
        if type(exponent) is not Traced:
            if exponent == 2:
                return self * self
            if exponent in (0.5, -0.5):
                root = self.tape.elementwise("sqrt", self)
                return root if exponent > 0 else 1.0 / root
        return self.tape.elementwise("pow", self, exponent)

    __ipow__ = _in_place(__pow__)

    def __matmul__(self, other: "Traced") -> "Traced":
        left, right = self.shape, other.shape
        batch = np.broadcast_shapes(left[:-2], right[:-2])
        columns = right[-1:] if len(right) > 1 else ()
        self.tape.has_matmul = True
        return self.tape.opaque("it multiplies matrices", self.dtype, batch + left[-2:-1] + columns)

    def __getitem__(self, key: Any) -> "Traced":
        items = key if isinstance(key, tuple) else (key,)
        whole = [item for item in items if isinstance(item, slice) and item == slice(None)]
        if len(whole) + sum(item is None or item is ... for item in items) != len(items):
            raise NotFusableError("it selects part of an array")
        remaining, labels = list(self.labels), []
        for item in items:
            if item is None:
                labels.append(UNIT)
            else:
                count = len(self.labels) - len(whole) if item is ... else 1
                labels += [remaining.pop(0) for _ in range(count)]
        return self.relabelled((*labels, *remaining))

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        self.refuse_if_input()
        raise NotFusableError("it assigns to part of an array")

    def _lacking(self, *arguments: Any) -> NoReturn:
        raise NotFusableError("it uses %, //, ^ or len() on an array")

    __mod__ = __rmod__ = __floordiv__ = __rfloordiv__ = __xor__ = __len__ = _lacking

    def _read(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise NotFusableError(
            "it reads an array's value in Python (an `if`, float(), math or NumPy); "
            "xp.where and the other xp functions can be fused"
        )

    __bool__ = __float__ = __int__ = __array__ = __iter__ = _read

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise NotFusableError(f"it uses the array method {name!r}, which the standard lacks")
