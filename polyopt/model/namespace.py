"""The subset of the array API standard (2024.12) that rules may use, and `random`."""

import functools
import math
import operator
import re
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from polyopt.model.arrays import numpy_dtype
from polyopt.model.quantize import Bits
from polyopt.model.random_numbers import DISTRIBUTIONS, sample
from polyopt.rule import Array

Axis = int | tuple[int, ...] | None

_BY_OPERATOR: dict[str, Callable[..., Array]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "pow": operator.pow,
    "negative": operator.neg,
    "matmul": operator.matmul,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1.0 / x,
    "isnan": lambda x: x != x,
}
SUBSET = frozenset(
    {*_BY_OPERATOR}
    | {"abs", "sign", "sqrt", "exp", "log", "tanh", "atan2", "maximum", "minimum", "clip"}
    | {"where", "isfinite", "logical_and", "logical_or", "logical_not"}
    | {"sum", "mean", "max", "min", "any", "all"}
    | {"zeros", "ones", "full", "zeros_like", "ones_like", "full_like", "asarray"}
    | {"reshape", "expand_dims", "squeeze", "broadcast_to", "permute_dims", "matrix_transpose"}
    | {"eye", "triu", "argsort", "take"}
    | {"astype", "finfo", "float32", "float64", "bool", "inf"}
)
_OPTIONAL = ("bfloat16", "concat")  # Only some options of the built-in rules need these.


class Eigh(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array


class QR(NamedTuple):
    """What `linalg.qr` returns."""

    Q: Array
    R: Array


class SVD(NamedTuple):
    U: Array
    S: Array
    Vh: Array


class _Closed(SimpleNamespace):
    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"{name!r} is outside the part of the array API that rules may use. "
            f"This namespace has {', '.join(sorted(vars(self)))}."
        )


class _ClosedOverNumpyTypes(_Closed):
    @property
    def bfloat16(self) -> Any:
        return numpy_dtype("bfloat16")


def _finfo(source: Callable[[Any], Any], of: Any, /) -> Any:
    # NumPy's own scalars would carry their dtype into the arithmetic.
    info = source(of if isinstance(of, type) else getattr(of, "dtype", of))
    names = ("eps", "max", "min", "smallest_normal")
    return SimpleNamespace(**{name: float(getattr(info, name)) for name in names})


def _zero_or_nan(source: Any, x: Array) -> Array:
    """Return 0 for each finite matrix of a stack, and NaN for the others."""
    return source.sum(x * 0.0, axis=(-2, -1), keepdims=True)


def nan_unless_finite(
    source: Any, result: Any, decompose: Callable[..., Any], x: Array, /, **options: Any
) -> Any:
    """Give NaN for a matrix that is not finite. Libraries would raise, in the middle of a step."""
    parts = decompose(source.where(source.isfinite(x), x, source.zeros_like(x)), **options)
    for_matrix = _zero_or_nan(source, x)
    for_vector = source.squeeze(for_matrix, axis=-1)
    return result(*(each + (for_matrix if each.ndim == x.ndim else for_vector) for each in parts))


def _retried(source: Any, decompose: Callable[..., Any], x: Array, /, **options: Any) -> Any:
    """In float32, rows of zeros make some libraries raise or return NaN. An embedding has such."""
    parts = None
    try:
        parts = decompose(x, **options)
    except NotImplementedError:  # The device lacks the function, and a wider type will not help.
        raise
    except (RuntimeError, ValueError):
        pass
    if parts is not None and bool(source.isfinite(sum(map(source.sum, parts)))):
        return parts
    wide = decompose(source.astype(x, source.float64), **options)
    return [source.astype(each, x.dtype) for each in wide]


def _solve(source: Any, solve: Callable[[Array, Array], Array], a: Array, b: Array, /) -> Array:
    """Give NaN for each system that is singular or not finite."""
    if a.ndim < 2 or b.ndim < 1 or not a.shape[-1] == a.shape[-2] == b.shape[-min(b.ndim, 2)]:
        raise ValueError(
            "solve needs square matrices and right-hand sides with as many rows, not the shapes "
            f"{tuple(a.shape)} and {tuple(b.shape)}"
        )
    if b.ndim == 1:
        return source.squeeze(_solve(source, solve, a, source.expand_dims(b, axis=1)), axis=-1)
    if a.dtype != b.dtype:
        a, b = (source.astype(x, source.float64) for x in (a, b))
    if tuple(a.shape[:-2]) != tuple(b.shape[:-2]):  # Not every library broadcasts.
        stack = np.broadcast_shapes(tuple(a.shape[:-2]), tuple(b.shape[:-2]))
        a, b = (source.broadcast_to(x, (*stack, *x.shape[-2:])) for x in (a, b))
    try:
        x = solve(a, b)
    except (RuntimeError, ValueError) as error:  # Each library has its own class of error.
        if not re.search("[Ss]ingular|invertible", str(error)):
            raise
        if a.ndim == 2:
            return b * math.nan
        each = (_solve(source, solve, a[at, ...], b[at, ...]) for at in range(a.shape[0]))
        return source.concat([source.expand_dims(x, axis=0) for x in each], axis=0)
    return x + (_zero_or_nan(source, a) + _zero_or_nan(source, x))


def restrict(source: Any, bits: Bits | None = None, **replacements: Any) -> Any:
    """Return the `xp` that rules receive: the subset of `source`, and an error for the rest.

    `bits` has the integer operations of a library that does not follow the standard in those.
    """
    linalg = {name: getattr(source.linalg, name) for name in ("vector_norm", "qr")}
    for name, result in (("eigh", Eigh), ("svd", SVD)):
        retried = functools.partial(_retried, source, getattr(source.linalg, name))
        linalg[name] = functools.partial(nan_unless_finite, source, result, retried)
    linalg["solve"] = functools.partial(_solve, source, source.linalg.solve)
    linalg |= replacements.pop("linalg", {})
    random = {x: functools.partial(sample, source, bits or Bits(source), x) for x in DISTRIBUTIONS}
    random |= replacements.pop("random", {})
    members = {name: getattr(source, name) for name in SUBSET - replacements.keys()}
    members["finfo"] = functools.partial(_finfo, replacements.pop("finfo", None) or source.finfo)
    members |= {name: getattr(source, name) for name in _OPTIONAL if hasattr(source, name)}
    return _Closed(**members | replacements, linalg=_Closed(**linalg), random=_Closed(**random))


def with_bfloat16(xp: Any) -> Any:
    """Add bfloat16 to a namespace that has NumPy's types. It is loaded when first used."""
    return _ClosedOverNumpyTypes(**vars(xp))


def normalize_axes(axis: Axis, ndim: int) -> tuple[int, ...]:
    """Return the axes that `axis` names, counted from 0."""
    if axis is None:
        return tuple(range(ndim))
    axes = (axis,) if isinstance(axis, int) else tuple(axis)
    if not all(-ndim <= each < ndim for each in axes):
        raise ValueError(f"axis {axis} is out of range for an array with {ndim} axes")
    return tuple(each % ndim for each in axes)


class Composites:
    """Base of our own namespaces: the functions that follow from a library's primitives."""

    inf = math.inf

    def __init__(self: Any) -> None:
        vars(self).update(_BY_OPERATOR)
        names = "vector_norm", "eigh", "qr", "svd", "solve"
        self.linalg = SimpleNamespace(**{name: getattr(self, f"_{name}") for name in names})

    def zeros(self: Any, shape: Any, **placement: Any) -> Array:
        return self.full(shape, 0.0, **placement)

    def ones(self: Any, shape: Any, **placement: Any) -> Array:
        return self.full(shape, 1.0, **placement)

    def zeros_like(self: Any, x: Array, /, **placement: Any) -> Array:
        return self.full_like(x, 0.0, **placement)

    def ones_like(self: Any, x: Array, /, **placement: Any) -> Array:
        return self.full_like(x, 1.0, **placement)

    def isfinite(self: Any, x: Array, /) -> Array:
        return self.abs(x) < math.inf

    def clip(self: Any, x: Array, /, min: Any = None, max: Any = None) -> Array:
        x = x if min is None else self.maximum(x, min)
        return x if max is None else self.minimum(x, max)

    def any(self: Any, x: Array, /, **over: Any) -> Array:
        return self.max(self.astype(self.astype(x, self.bool), self.float32), **over) != 0.0

    def all(self: Any, x: Array, /, **over: Any) -> Array:
        return self.min(self.astype(self.astype(x, self.bool), self.float32), **over) != 0.0

    def matrix_transpose(self: Any, x: Array, /) -> Array:
        return self.permute_dims(x, (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))

    def _vector_norm(self: Any, x: Array, /, *, ord: float = 2, **over: Any) -> Array:
        if ord == 2:
            return self.sqrt(self.sum(x * x, **over))
        if ord == 0:
            return self.sum(self.astype(x != 0.0, x.dtype), **over)
        if math.isinf(ord):
            return (self.max if ord > 0 else self.min)(self.abs(x), **over)
        return self.sum(self.abs(x) ** ord, **over) ** (1 / ord)
