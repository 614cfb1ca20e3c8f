"""The subset of the array API standard (2024.12) that rules may use."""

import functools
import math
import operator
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

from polyopt.model.arrays import numpy_dtype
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
    | {"abs", "sign", "sqrt", "exp", "log", "tanh", "maximum", "minimum", "clip", "where"}
    | {"isfinite", "logical_and", "logical_or", "logical_not"}
    | {"sum", "mean", "max", "min", "any", "all"}
    | {"zeros", "ones", "full", "zeros_like", "ones_like", "full_like", "asarray"}
    | {"reshape", "expand_dims", "squeeze", "broadcast_to", "permute_dims", "matrix_transpose"}
    | {"eye", "argsort", "take"}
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


def _eigh(source: Any, eigh: Callable[[Array], Any], x: Array, /) -> Eigh:
    """Give NaN for a matrix that is not finite. Libraries would raise, in the middle of a step."""
    finite, vectors = source.where(source.isfinite(x), x, source.zeros_like(x)), None
    # In float32, rows of zeros make some libraries raise or return NaN. An embedding has such.
    try:
        values, vectors = eigh(finite)
    except NotImplementedError:  # The device has no eigh, and a wider type will not help.
        raise
    except (RuntimeError, ValueError):
        pass
    if vectors is None or not bool(source.isfinite(source.sum(vectors) + source.sum(values))):
        wide = eigh(source.astype(finite, source.float64))
        values, vectors = (source.astype(each, x.dtype) for each in wide)
    zero_or_nan = source.sum(x * 0.0, axis=(-2, -1), keepdims=True)
    return Eigh(values + source.squeeze(zero_or_nan, axis=-1), vectors + zero_or_nan)


def restrict(source: Any, **replacements: Any) -> Any:
    """Return the `xp` that rules receive: the subset of `source`, and an error for the rest."""
    members = {name: getattr(source, name) for name in SUBSET - replacements.keys()}
    members["finfo"] = functools.partial(_finfo, replacements.pop("finfo", None) or source.finfo)
    members |= {name: getattr(source, name) for name in _OPTIONAL if hasattr(source, name)}
    linalg = {name: getattr(source.linalg, name) for name in ("vector_norm", "eigh", "qr")}
    linalg["eigh"] = functools.partial(_eigh, source, linalg["eigh"])
    linalg |= replacements.pop("linalg", {})
    return _Closed(**members | replacements, linalg=_Closed(**linalg))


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
        self.linalg = SimpleNamespace(vector_norm=self._vector_norm, eigh=self._eigh, qr=self._qr)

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
