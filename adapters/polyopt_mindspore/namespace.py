"""The array API subset on MindSpore's operations."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import mindspore
import numpy as np
from mindspore import Tensor, ops

from polyopt.adapter import (
    QR,
    Array,
    Axis,
    Bits,
    Composites,
    finfo,
    normalize_axes,
    numpy_dtype,
    restrict,
)
from polyopt_mindspore import private


@functools.cache
def dtype_name(dtype: Any) -> str:
    return str(dtype).lower()


def _tensors(x: Any, y: Any) -> tuple[Array, Array]:
    like = x if isinstance(x, Tensor) else y
    dtype = like.dtype if isinstance(like, Tensor) else mindspore.float32
    x, y = (each if isinstance(each, Tensor) else Tensor(each, dtype) for each in (x, y))
    return x, y


def _reduction(function: Callable[..., Array]) -> Callable[..., Array]:
    def reduce(
        self: Any, x: Array, /, *, axis: Axis = None, keepdims: bool = False, dtype: Any = None
    ) -> Array:
        x = x if dtype is None else ops.cast(x, dtype)
        axes = normalize_axes(axis, x.ndim)
        return function(x, axes, keepdims) if axes else x  # () would mean all.

    return reduce


def svd(x: Array, full_matrices: bool) -> tuple[Array, Array, Array]:
    values, left, right = ops.svd(x, full_matrices)
    return left, values, ops.swapaxes(right, -1, -2)


class _MindSpore(Composites):
    float32, float64 = mindspore.float32, mindspore.float64
    bfloat16, bool = mindspore.bfloat16, mindspore.bool_

    abs, sign, sqrt = map(staticmethod, (ops.abs, ops.sign, ops.sqrt))
    exp, log, tanh = map(staticmethod, (ops.exp, ops.log, ops.tanh))
    logical_and, logical_or = staticmethod(ops.logical_and), staticmethod(ops.logical_or)
    logical_not = staticmethod(ops.logical_not)
    sum, mean, max, min = map(_reduction, (ops.sum, ops.mean, ops.amax, ops.amin))

    def maximum(self, x: Any, y: Any, /) -> Array:
        return ops.maximum(*_tensors(x, y))

    def minimum(self, x: Any, y: Any, /) -> Array:
        return ops.minimum(*_tensors(x, y))

    def atan2(self, y: Any, x: Any, /) -> Array:
        return ops.atan2(*_tensors(y, x))

    def where(self, condition: Array, x: Any, y: Any, /) -> Array:
        return ops.select(condition, *_tensors(x, y))

    def astype(self, x: Array, dtype: Any, /, *, copy: Any = True) -> Array:
        return ops.cast(x, dtype)

    def finfo(self, of: Any, /) -> Any:
        return finfo(dtype_name(getattr(of, "dtype", of)))

    def asarray(
        self, x: Any, /, *, dtype: Any = None, device: Any = None, copy: Any = None
    ) -> Array:
        if isinstance(x, Tensor):
            return x if dtype is None else ops.cast(x, dtype)
        return Tensor(x, dtype)

    def full(self, shape: Any, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Array:
        shape = (shape,) if isinstance(shape, int) else shape
        return self.broadcast_to(self.asarray(fill_value, dtype=dtype), shape)

    def full_like(
        self, x: Array, /, fill_value: Any, *, dtype: Any = None, device: Any = None
    ) -> Array:
        return self.full(x.shape, fill_value, dtype=dtype or x.dtype)

    def broadcast_to(self, x: Array, /, shape: Any) -> Array:
        return x if x.shape == tuple(shape) else ops.broadcast_to(x, tuple(shape))

    def reshape(self, x: Array, /, shape: Any, *, copy: Any = None) -> Array:
        return ops.reshape(x, tuple(shape))

    def expand_dims(self, x: Array, /, axis: int = 0) -> Array:
        return ops.expand_dims(x, axis)

    def squeeze(self, x: Array, /, axis: Axis) -> Array:
        return ops.squeeze(x, normalize_axes(axis, x.ndim))

    def permute_dims(self, x: Array, /, axes: tuple[int, ...]) -> Array:
        return ops.transpose(x, tuple(axes))

    def concat(self, arrays: Sequence[Array], /, *, axis: int = 0) -> Array:
        return ops.concat(list(arrays), axis)

    def eye(self, n_rows: int, /, *, dtype: Any = None, device: Any = None) -> Array:
        return ops.eye(n_rows, dtype=dtype)

    def triu(self, x: Array, /, *, k: int = 0) -> Array:
        return ops.triu(x, k)

    def argsort(
        self, x: Array, /, *, axis: int = -1, descending: Any = False, stable: Any = True
    ) -> Array:
        return ops.argsort(x, axis, descending)

    def take(self, x: Array, indices: Array, /, *, axis: int | None = None) -> Array:
        return ops.gather(x, indices, axis or 0)

    def _eigh(self, x: Array, /) -> Any:
        if x.ndim > 2:  # The operator takes a stack for one matrix, and says nothing.
            return tuple(map(ops.stack, zip(*map(self._eigh, ops.unstack(x)), strict=True)))
        return private.Eigh(compute_eigenvectors=True, lower=True)(x)

    def _qr(self, x: Array, /) -> QR:
        return QR(*ops.qr(x))

    def _svd(self, x: Array, /, *, full_matrices: Any = True) -> Any:
        return svd(x, full_matrices)

    def _solve(self, a: Array, b: Array, /) -> Array:
        x = ops.matrix_solve(a, b)
        x.asnumpy()  # This waits, or the error for a singular matrix would come later.
        return x


class MindSporeBits(Bits):
    def view(self, x: Array, dtype: str) -> Array:
        try:
            return x.contiguous().view(getattr(mindspore, dtype))
        except TypeError:  # In MindSpore 2.7, `view` takes only shapes.
            return Tensor(np.array(x.asnumpy()).view(numpy_dtype(dtype)))

    def convert(self, x: Array, dtype: str) -> Array:
        return ops.cast(x, getattr(mindspore, dtype))

    def shift(self, x: Array, places: int) -> Array:
        return (ops.bitwise_left_shift if places > 0 else ops.bitwise_right_shift)(x, abs(places))

    def where(self, condition: Array, x: Array, y: Any) -> Array:
        return ops.select(condition, *_tensors(x, y))

    def block_max(self, x: Array) -> Array:
        return ops.amax(x, -1, True)

    def concat(self, arrays: list[Array]) -> Array:
        return ops.concat(arrays, -1)

    def count(self, length: int, like: Array) -> Array:
        return ops.arange(0, length, dtype=mindspore.int32)


BITS = MindSporeBits(ops)
NAMESPACE = restrict(_MindSpore(), BITS)
