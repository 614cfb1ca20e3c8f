"""The array API subset on Paddle's operations."""

from collections.abc import Callable, Sequence
from typing import Any

import paddle

from polyopt.adapter import QR, Array, Axis, Bits, Composites, normalize_axes, restrict
from polyopt_paddle import private

TENSORS = (paddle.Tensor, private.VALUE)  # in dynamic mode, and in a static graph


def _tensors(x: Any, y: Any) -> tuple[Array, Array]:
    """Paddle's binary functions take no numbers."""
    like = x if isinstance(x, TENSORS) else y
    dtype = like.dtype if isinstance(like, TENSORS) else paddle.float32
    x, y = (each if isinstance(each, TENSORS) else paddle.full([], each, dtype) for each in (x, y))
    return x, y


def _reduction(function: Callable[..., Array]) -> Callable[..., Array]:
    def reduce(
        self: Any, x: Array, /, *, axis: Axis = None, keepdims: bool = False, dtype: Any = None
    ) -> Array:
        x = x if dtype is None else x.astype(dtype)
        axes = normalize_axes(axis, x.ndim)
        return function(x, axis=list(axes), keepdim=keepdims) if axes else x  # [] would mean all.

    return reduce


class _Paddle(Composites):
    float32, float64, bfloat16, bool = paddle.float32, paddle.float64, paddle.bfloat16, paddle.bool

    abs, sign, sqrt = map(staticmethod, (paddle.abs, paddle.sign, paddle.sqrt))
    exp, log, tanh = map(staticmethod, (paddle.exp, paddle.log, paddle.tanh))
    logical_and, logical_or = staticmethod(paddle.logical_and), staticmethod(paddle.logical_or)
    logical_not = staticmethod(paddle.logical_not)
    sum, mean = _reduction(paddle.sum), _reduction(paddle.mean)
    max, min = _reduction(paddle.max), _reduction(paddle.min)

    def maximum(self, x: Any, y: Any, /) -> Array:
        return paddle.maximum(*_tensors(x, y))

    def minimum(self, x: Any, y: Any, /) -> Array:
        return paddle.minimum(*_tensors(x, y))

    def atan2(self, y: Any, x: Any, /) -> Array:
        return paddle.atan2(*_tensors(y, x))

    def where(self, condition: Array, x: Any, y: Any, /) -> Array:
        return paddle.where(condition, *_tensors(x, y))

    def astype(self, x: Array, dtype: Any, /, *, copy: Any = True) -> Array:
        return x.astype(dtype)

    def finfo(self, of: Any, /) -> Any:
        return paddle.finfo(getattr(of, "dtype", of))

    def asarray(
        self, x: Any, /, *, dtype: Any = None, device: Any = None, copy: Any = None
    ) -> Array:
        if isinstance(x, TENSORS):
            return x if dtype is None else x.astype(dtype)
        return paddle.to_tensor(x, dtype=dtype)

    def full(self, shape: Any, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Array:
        return paddle.full([shape] if isinstance(shape, int) else list(shape), fill_value, dtype)

    def full_like(
        self, x: Array, /, fill_value: Any, *, dtype: Any = None, device: Any = None
    ) -> Array:
        return paddle.full(x.shape, fill_value, dtype or x.dtype)

    def broadcast_to(self, x: Array, /, shape: Any) -> Array:
        return paddle.broadcast_to(x, list(shape))

    def reshape(self, x: Array, /, shape: Any, *, copy: Any = None) -> Array:
        return paddle.reshape(x, list(shape))

    def expand_dims(self, x: Array, /, axis: int = 0) -> Array:
        return paddle.unsqueeze(x, axis)

    def squeeze(self, x: Array, /, axis: Axis) -> Array:
        return paddle.squeeze(x, list(normalize_axes(axis, x.ndim)))

    def permute_dims(self, x: Array, /, axes: tuple[int, ...]) -> Array:
        return paddle.transpose(x, list(axes))

    def concat(self, arrays: Sequence[Array], /, *, axis: int = 0) -> Array:
        return paddle.concat(list(arrays), axis)

    def eye(self, n_rows: int, /, *, dtype: Any = None, device: Any = None) -> Array:
        return paddle.eye(n_rows, dtype=dtype)

    def triu(self, x: Array, /, *, k: int = 0) -> Array:
        return paddle.triu(x, k)

    def argsort(
        self, x: Array, /, *, axis: int = -1, descending: Any = False, stable: Any = True
    ) -> Array:
        return paddle.argsort(x, axis, descending, stable=True)

    def take(self, x: Array, indices: Array, /, *, axis: int | None = None) -> Array:
        return paddle.index_select(x, indices, axis or 0)

    def _eigh(self, x: Array, /) -> Any:
        return paddle.linalg.eigh(x)

    def _qr(self, x: Array, /) -> QR:
        return QR(*paddle.linalg.qr(x))

    def _svd(self, x: Array, /, *, full_matrices: Any = True) -> Any:
        return paddle.linalg.svd(x, full_matrices)

    def _solve(self, a: Array, b: Array, /) -> Array:
        return paddle.linalg.solve(a, b)


class PaddleBits(Bits):
    def view(self, x: Array, dtype: str) -> Array:
        return x.contiguous().view(dtype)

    def convert(self, x: Array, dtype: str) -> Array:
        return x.astype(dtype)

    def mask(self, x: Array, kept: int) -> Array:
        return x & private.full([], kept, x.dtype, x.place)

    def where(self, condition: Array, x: Array, y: Any) -> Array:
        other = y if isinstance(y, TENSORS) else private.full([], y, x.dtype, x.place)
        return paddle.where(condition, x, other)

    def block_max(self, x: Array) -> Array:
        return paddle.max(x, axis=-1, keepdim=True)

    def cut(self, x: Array, start: int, stop: int) -> Array:
        return x[..., start:stop].contiguous()

    def count(self, length: int, like: Array) -> Array:
        return paddle.arange(length, dtype="int32")


BITS = PaddleBits(paddle)
NAMESPACE = restrict(_Paddle(), BITS)
