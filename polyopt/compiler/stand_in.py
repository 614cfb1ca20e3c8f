"""The array namespace that a rule sees while it is traced."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from polyopt.compiler.ir import PARAM_NODE, UNIT, NotFusableError
from polyopt.compiler.prologue import is_number
from polyopt.compiler.tape import INDICES, Reads, Tape, Traced
from polyopt.model.arrays import Shape, finfo
from polyopt.model.namespace import (
    QR,
    SVD,
    Axis,
    Composites,
    Eigh,
    nan_unless_finite,
    normalize_axes,
    restrict,
)
from polyopt.model.random_numbers import (
    DISTRIBUTIONS,
    Distribution,
    checked_seed,
    seed_parts,
    shape_for,
)

# Functions such as `zeros` receive no array from which to learn the tape.
current_tape: ContextVar[Tape] = ContextVar("current_tape")


def _elementwise(op: str) -> Callable[..., Traced]:
    return lambda self, *values: current_tape.get().elementwise(op, *values)


def _reduction(op: str) -> Callable[..., Traced]:
    def reduce(
        self: Any, x: Traced, /, *, axis: Axis = None, keepdims: bool = False, dtype: Any = None
    ) -> Traced:
        tape = x.tape
        x = tape.operand(x, dtype or x.dtype)
        if x.dtype == "bool":
            x = tape.operand(x, tape.as_float())
        if axis is not None or keepdims:
            tape.note(Reads.RANK if axis is None else Reads.AXES)
        axes = normalize_axes(axis, len(x.labels))
        labels = tuple(
            UNIT if position in axes else label
            for position, label in enumerate(x.labels)
            if keepdims or position not in axes
        )
        if all(x.labels[position] == UNIT for position in axes):
            return tape.record("view", (x.node,), x.dtype, labels)
        return tape.record(op, (x.node,), x.dtype, labels, axes)

    return reduce


def _as_shape(shape: Any) -> tuple[int, ...]:
    return (shape,) if isinstance(shape, int) else tuple(shape)


def _parts(op: str, x: Traced, *shapes: Shape, detail: Any = None) -> list[Traced]:
    whole = x.tape.reshaped(op, (x.node,), x.dtype, x.shape, detail)
    return [
        x.tape.reshaped("part", (whole.node,), x.dtype, shape, at)
        for at, shape in enumerate(shapes)
    ]


def _sample(distribution: Distribution, /, seed: Any, like: Traced, shape: Any = None) -> Traced:
    tape, shape = like.tape, shape_for(like, shape)
    # A symbol's value is known only at each step, so the prologue checks the seed.
    parts = [
        tape.prologue.apply("seed", x) if is_number(x) else checked_seed(x)
        for x in seed_parts(seed)
    ]
    nodes = tuple([tape.operand(each, "float32").node for each in parts])
    if shape == like.shape and like.labels == tape.operations[PARAM_NODE].labels:
        numbers = tape.record("noise", nodes, "float32", like.labels, distribution)
    else:
        numbers = tape.reshaped("random", nodes, "float32", shape, distribution)
    return tape.operand(numbers, like.dtype)


class _StandIn(Composites):
    float32, float64, bfloat16, bool = "float32", "float64", "bfloat16", "bool"

    abs, sign, sqrt = _elementwise("abs"), _elementwise("sign"), _elementwise("sqrt")
    exp, log, tanh = _elementwise("exp"), _elementwise("log"), _elementwise("tanh")
    maximum, minimum, atan2 = map(_elementwise, ("maximum", "minimum", "atan2"))
    logical_and, logical_or = _elementwise("and"), _elementwise("or")
    logical_not = _elementwise("not")
    sum, mean, max, min = map(_reduction, ("sum", "mean", "max", "min"))

    def where(self, condition: Traced, x: Any, y: Any, /) -> Traced:
        tape = current_tape.get()
        return tape.elementwise("where", x, y, condition=tape.operand(condition, "bool"))

    def astype(self, x: Traced, dtype: str, /, *, copy: Any = True) -> Traced:
        return self.asarray(x, dtype=dtype, copy=copy)

    def finfo(self, of: Any, /) -> Any:
        return finfo(of)

    def asarray(
        self, x: Any, /, *, dtype: Any = None, device: Any = None, copy: Any = None
    ) -> Traced:
        tape = current_tape.get()
        array = tape.operand(
            x, dtype or getattr(x, "dtype", "bool" if type(x) is bool else tape.default_dtype)
        )
        if copy and array is x:
            return tape.record("broadcast", (array.node,), array.dtype, array.labels)
        return array

    def full(self, shape: Any, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Traced:
        return self.broadcast_to(self.asarray(fill_value, dtype=dtype), shape)

    def full_like(
        self, x: Traced, /, fill_value: Any, *, dtype: Any = None, device: Any = None
    ) -> Traced:
        fill = x.tape.operand(fill_value, dtype or x.dtype)
        return x.tape.record("broadcast", (fill.node,), fill.dtype, x.labels)

    def broadcast_to(self, x: Traced, /, shape: Any) -> Traced:
        shape = _as_shape(shape)
        if not shape and not x.labels:
            return x
        x.tape.note(Reads.SHAPE)
        labels = x.tape.broadcast(x.labels, x.tape.fresh_labels(shape))
        if x.tape.shape_of(labels) != shape:
            raise ValueError(f"cannot broadcast {x.shape} to {shape}")
        return x.tape.record("broadcast", (x.node,), x.dtype, labels)

    def reshape(self, x: Traced, /, shape: Any, *, copy: Any = None) -> Traced:
        old, new = x.shape, _as_shape(shape)
        if -1 in new:
            new = tuple(math.prod(old) // -math.prod(new) if size == -1 else size for size in new)
        if math.prod(old) != math.prod(new):
            raise ValueError(f"cannot reshape {old} to {shape}")
        if [size for size in old if size != 1] != [size for size in new if size != 1]:
            x.tape.obstruct("it joins or splits axes with reshape")
            return x.tape.reshaped("reshape", (x.node,), x.dtype, new)
        kept = (label for label in x.labels if label != UNIT)
        return x.relabelled(tuple(UNIT if size == 1 else next(kept) for size in new))

    def expand_dims(self, x: Traced, /, axis: int = 0) -> Traced:
        (position,) = normalize_axes(axis, len(x.labels) + 1)
        return x.relabelled((*x.labels[:position], UNIT, *x.labels[position:]))

    def squeeze(self, x: Traced, /, axis: Axis) -> Traced:
        axes = normalize_axes(axis, len(x.labels))
        if any(x.labels[position] != UNIT for position in axes):
            raise ValueError(f"cannot squeeze axis {axis} of shape {x.shape}")
        return x.relabelled(tuple(label for at, label in enumerate(x.labels) if at not in axes))

    def permute_dims(self, x: Traced, /, axes: tuple[int, ...]) -> Traced:
        return x.permuted(normalize_axes(axes, len(x.labels)))

    def concat(self, arrays: Sequence[Traced], /, *, axis: int = 0) -> Traced:
        first, tape = arrays[0], arrays[0].tape
        (at,) = normalize_axes(axis, first.ndim)
        if len({(x.dtype, x.shape[:at], x.shape[at + 1 :], x.ndim) for x in arrays}) > 1:
            raise ValueError(f"concat needs arrays of one type that differ only on axis {axis}")
        tape.obstruct("it joins arrays with concat")
        shape = (*first.shape[:at], sum(x.shape[at] for x in arrays), *first.shape[at + 1 :])
        return tape.reshaped("concat", tuple(x.node for x in arrays), first.dtype, shape, at)

    def eye(self, n_rows: int, /, *, dtype: Any = None, device: Any = None) -> Traced:
        tape = current_tape.get()
        return tape.reshaped("eye", (), dtype or tape.default_dtype, (n_rows, n_rows))

    def triu(self, x: Traced, /, *, k: int = 0) -> Traced:
        if x.ndim < 2:
            raise ValueError(f"triu needs matrices, not the shape {x.shape}")
        return x.tape.reshaped("triu", (x.node,), x.dtype, x.shape, int(k))

    def argsort(
        self, x: Traced, /, *, axis: int = -1, descending: Any = False, stable: Any = True
    ) -> Traced:
        detail = *normalize_axes(axis, x.ndim), descending
        return x.tape.reshaped("argsort", (x.node,), INDICES, x.shape, detail)

    def take(self, x: Traced, indices: Traced, /, *, axis: int | None = None) -> Traced:
        if type(indices) is not Traced or indices.dtype != INDICES:
            raise NotFusableError("it takes by other indices than argsort gave")
        if indices.ndim != 1 or (axis is None and x.ndim != 1):
            raise ValueError("take needs indices with one axis, and an axis= unless x has one too")
        (at,) = normalize_axes(axis or 0, x.ndim)
        shape = (*x.shape[:at], *indices.shape, *x.shape[at + 1 :])
        return x.tape.reshaped("take", (x.node, indices.node), x.dtype, shape, at)

    def _eigh(self, x: Traced, /) -> Eigh:
        if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
            raise ValueError(f"eigh needs square matrices, not the shape {x.shape}")
        return Eigh(*_parts("eigh", x, x.shape[:-1], x.shape))

    def _qr(self, x: Traced, /) -> QR:
        *stack, rows, columns = x.shape
        rank = min(rows, columns)
        return QR(*_parts("qr", x, (*stack, rows, rank), (*stack, rank, columns)))

    def _svd(self, x: Traced, /, *, full_matrices: Any = True) -> list[Traced]:
        *stack, rows, columns = x.shape
        rank = min(rows, columns)
        left, right = (rows, columns) if full_matrices else (rank, rank)
        shapes = (*stack, rows, left), (*stack, rank), (*stack, right, columns)
        return _parts("svd", x, *shapes, detail=bool(full_matrices))

    def _solve(self, a: Traced, b: Traced, /) -> Traced:
        return a.tape.reshaped("solve", (a.node, b.node), b.dtype, b.shape)


_SOURCE = _StandIn()
STAND_IN = restrict(
    _SOURCE,
    # A graph calls the library's own svd, so the program itself keeps NaN away from that.
    linalg={
        "eigh": _SOURCE.linalg.eigh,
        "svd": functools.partial(nan_unless_finite, _SOURCE, SVD, _SOURCE.linalg.svd),
    },
    random={name: functools.partial(_sample, name) for name in DISTRIBUTIONS},
)


@contextlib.contextmanager
def recording(tape: Tape) -> Iterator[None]:
    """Have the arrays that are made from nothing, as by `zeros`, go onto this tape."""
    token = current_tape.set(tape)
    try:
        yield
    finally:
        current_tape.reset(token)
