"""Stand-in arrays that record the operations applied to them."""

import enum
import math
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from polyopt.compiler.ir import (
    COMPARISONS,
    UNIT,
    VIEWS,
    Labels,
    NotFusableError,
    Operation,
    shape_of,
)
from polyopt.compiler.prologue import Recorder, Symbol, is_number
from polyopt.model.arrays import Shape

_PROMOTION = ("bool", "int32", "bfloat16", "float32", "float64")
INDICES = "int64"  # of what argsort gives, whatever the library's own type is
_LOGIC = frozenset({"and", "or", "not"})
# The standard leaves the result's dtype open, and libraries disagree.
_NO_FLOAT_ARRAY = "it does arithmetic on booleans or numbers alone; convert one with xp.astype"


class Reads(enum.IntEnum):
    """How much of a parameter's shape a trace depends on."""

    NOTHING = 0
    RANK = 1
    AXES = 2  # it treats one axis otherwise than another
    SHAPE = 3


class Tape:
    """The operations of one trace, and the numbers that met its arrays.

    `dtype` is the parameter's working type, and `default_dtype` that of arrays made without one.
    """

    def __init__(self, xp: Any, shape: Shape, dtype: str, default_dtype: str = "float64") -> None:
        self.xp, self.dtype, self.default_dtype = xp, dtype, default_dtype
        self.operations: list[Operation] = []
        self.prologue = Recorder()
        self.numbers: list[Any] = []
        self.extents = list(shape)
        self.reads = Reads.NOTHING
        self.obstacle: str | None = None  # why no kernel can run it, though a framework can

    def obstruct(self, obstacle: str) -> None:
        self.obstacle = self.obstacle or obstacle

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
        types = [self.operations[each].dtype for each in arguments] + [dtype] * (op != "convert")
        if "bfloat16" in types:
            self.obstruct("it computes in bfloat16")
        self.operations.append(Operation(op, arguments, dtype, labels, detail))
        return Traced(self, len(self.operations) - 1, dtype, labels)

    def reshaped(
        self, op: str, arguments: tuple[int, ...], dtype: str, shape: Shape, detail: Any = None
    ) -> "Traced":
        """Record a result whose axes are not those of its arguments."""
        self.note(Reads.SHAPE)
        return self.record(op, arguments, dtype, self.fresh_labels(shape), detail)

    def operand(self, value: Any, dtype: str) -> "Traced":
        """Return `value` as an array of `dtype`. A number becomes a kernel argument."""
        if type(value) is Traced:
            if value.dtype == dtype:
                return value
            op, arguments, *_ = self.operations[value.node]
            narrowed = (op, value.dtype) == ("convert", "bfloat16")
            if narrowed and dtype == self.operations[arguments[0]].dtype == "float32":
                return self.record("round_bfloat16", arguments, dtype, value.labels)
            return self.record("convert", (value.node,), dtype, value.labels)
        if not is_number(value):
            raise NotFusableError(f"it mixes a {type(value).__name__} into its arrays")
        self.numbers.append(value)
        return self.record("number", (), dtype, (), len(self.numbers) - 1)

    def as_float(self) -> str:
        """Return the type for arithmetic that has no float array to take one from."""
        self.obstruct(_NO_FLOAT_ARRAY)
        return self.dtype

    def elementwise(self, op: str, *values: Any, condition: "Traced | None" = None) -> "Traced":
        dtypes = [value.dtype for value in values if type(value) is Traced]
        if INDICES in dtypes:
            raise NotFusableError("it does arithmetic on indices; convert them with xp.astype")
        dtype = "bool" if op in _LOGIC else max(dtypes, key=_PROMOTION.index, default="bool")
        if dtype == "bool" and op not in _LOGIC:
            if op in COMPARISONS and len(dtypes) == len(values):
                dtype = "float32"
            elif op != "where" or any(type(value) not in (Traced, bool) for value in values):
                dtype = self.as_float()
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
            if UNIT not in (one, other) and self.extents[one] != self.extents[other]:
                raise ValueError(
                    f"shapes {self.shape_of(first)} and {self.shape_of(second)} do not broadcast"
                )
        return tuple(map(max, *padded))

    def shape_of(self, labels: Labels) -> Shape:
        return shape_of(labels, self.extents)


def _binary(op: str, swapped: bool = False) -> Callable[["Traced", Any], "Traced"]:
    if swapped:
        return lambda self, other: self.tape.elementwise(op, other, self)
    return lambda self, other: self.tape.elementwise(op, self, other)


def _unfused(op: str, swapped: bool = False) -> Callable[["Traced", Any], "Traced"]:
    def apply(self: "Traced", other: Any) -> "Traced":
        self.tape.obstruct("it uses % or // on an array")
        return _binary(op, swapped)(self, other)

    return apply


def _in_place(apply: Callable[["Traced", Any], "Traced"]) -> Callable[["Traced", Any], "Traced"]:
    def overwrite(self: "Traced", other: Any) -> "Traced":
        self.refuse_if_input()
        result = apply(self, other)
        self.node, self.dtype, self.labels = result.node, result.dtype, result.labels
        return self

    return overwrite


def _is_plain_slice(item: Any) -> bool:
    if type(item) is not slice or item.step is not None:
        return False
    return all(end is None or type(end) is int for end in (item.start, item.stop))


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
        """Return the same elements with other axes of length 1."""
        self.tape.note(Reads.AXES)
        return self.tape.record("view", (self.node,), self.dtype, labels)

    def permuted(self, order: tuple[int, ...]) -> "Traced":
        self.tape.note(Reads.AXES)
        labels = tuple([self.labels[position] for position in order])
        return self.tape.record("permute", (self.node,), self.dtype, labels, order)

    def refuse_if_input(self) -> None:
        operation = self.tape.operations[self.node]
        while operation.op in VIEWS:
            operation = self.tape.operations[operation.arguments[0]]
        if operation.op == "input":
            raise TypeError(
                "A rule must not change the parameter, the gradient or the state in place. "
                "Write `x = x + y` for `x += y`, and return the new arrays."
            )

    def __array_namespace__(self, api_version: str | None = None) -> Any:
        return self.tape.xp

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
        *batch, rows, columns = range(len(self.labels))
        return self.permuted((*batch, columns, rows))

    @property
    def T(self) -> "Traced":
        return self.permuted(tuple(range(len(self.labels)))[::-1])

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
    __mod__, __rmod__ = _unfused("remainder"), _unfused("remainder", swapped=True)
    __floordiv__, __rfloordiv__ = _unfused("floor_divide"), _unfused("floor_divide", swapped=True)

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
        if type(exponent) is Symbol:
            self.tape.prologue.prefers_numbers = True  # Some exponents have an exact form.
        elif type(exponent) is not Traced:
            if exponent == 2:
                return self * self
            if exponent in (0.5, -0.5):
                root = self.tape.elementwise("sqrt", self)
                return root if exponent > 0 else 1.0 / root
        return self.tape.elementwise("pow", self, exponent)

    __ipow__ = _in_place(__pow__)

    def __matmul__(self, other: "Traced") -> "Traced":
        left, right = self.shape, other.shape
        if not (left and right) or left[-1] != right[-min(len(right), 2)]:
            raise ValueError(f"cannot multiply matrices of shapes {left} and {right}")
        if len(right) == 1:
            return self._without_unit(self @ other[:, None], -1)
        if len(left) == 1:
            return self._without_unit(self[None] @ other, -2)
        dtype = max(self.dtype, other.dtype, key=_PROMOTION.index)
        nodes = tuple([self.tape.operand(each, dtype).node for each in (self, other)])
        shape = (*np.broadcast_shapes(left[:-2], right[:-2]), left[-2], right[-1])
        return self.tape.reshaped("matmul", nodes, dtype, shape)

    @staticmethod
    def _without_unit(x: "Traced", axis: int) -> "Traced":
        return x.relabelled((*x.labels[:axis], *x.labels[axis:][1:]))

    def __getitem__(self, key: Any) -> "Traced":
        items = key if isinstance(key, tuple) else (key,)
        whole = [item for item in items if isinstance(item, slice) and item == slice(None)]
        if len(whole) + sum(item is None or item is ... for item in items) != len(items):
            return self._sliced(items)
        remaining, labels = list(self.labels), []
        for item in items:
            if item is None:
                labels.append(UNIT)
            else:
                count = len(self.labels) - len(whole) if item is ... else 1
                labels += [remaining.pop(0) for _ in range(count)]
        return self.relabelled((*labels, *remaining))

    def _sliced(self, items: tuple[Any, ...]) -> "Traced":
        shape, reason = self.shape, "it selects part of an array"
        if len(items) != len(shape) or not all(map(_is_plain_slice, items)):
            raise NotFusableError(reason)
        self.tape.obstruct(reason)
        kept = [range(size)[item] for size, item in zip(shape, items, strict=True)]
        starts = tuple(each.start for each in kept)
        return self.tape.reshaped("slice", (self.node,), self.dtype, tuple(map(len, kept)), starts)

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        self.refuse_if_input()
        raise NotFusableError("it assigns to part of an array")

    def _lacking(self, *arguments: Any) -> NoReturn:
        raise NotFusableError("it uses ^ or len() on an array")

    __xor__ = __len__ = _lacking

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
