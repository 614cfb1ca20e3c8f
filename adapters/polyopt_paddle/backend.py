"""Paddle's tensors.

With OMP_NUM_THREADS above 1, kernels run on Paddle's OpenMP threads, which would otherwise compete
with ours. Sums and scalar state on a device are float64 only on CPUs and GPUs.
"""

import contextlib
import functools
import itertools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter, eq
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from polyopt.adapter import (
    HOST,
    Array,
    Backend,
    ExchangeTable,
    HostRows,
    NumpyArray,
    Shape,
    Spec,
    View,
    numpy_dtype,
    working_dtype,
)
from polyopt_paddle import private
from polyopt_paddle.namespace import BITS, NAMESPACE
from polyopt_paddle.private import TENSOR

_HOST_ONLY = not (
    paddle.is_compiled_with_cuda()
    or paddle.is_compiled_with_xpu()
    or paddle.device.get_all_custom_device_type()
)
_layout = attrgetter("shape", "strides", "dtype")
# Paddle's table takes every tensor for a dense one, and crashes on one that was cleared.
_TABLE = (_table := ExchangeTable.of(TENSOR)) and _table._replace(test=TENSOR.is_dense)


def _openmp_library() -> str | None:
    """Paddle computes on one thread unless this variable, which its import sets, asks for more."""
    library = Path(paddle.__file__).parent / "libs" / "libiomp5.so"
    threaded = int(os.environ.get("OMP_NUM_THREADS", "1")) > 1
    return str(library) if threaded and library.exists() else None


@functools.lru_cache(maxsize=None, typed=True)  # Paddle has two enumerations of types.
def _dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("paddle.")


def _device(place: Any) -> str | None:
    """Return the engines' name for a place whose memory they can reach."""
    if place.is_cpu_place():
        return HOST
    nvidia = place.is_gpu_place() and not paddle.is_compiled_with_rocm()
    return f"cuda:{place.gpu_device_id()}" if nvidia else None


def is_cpu_or_gpu(place: Any) -> bool:
    """Other devices, such as XPU and Ascend, lack float64 and may lack operations on bits."""
    return bool(place.is_cpu_place() or place.is_gpu_place() or place.is_cuda_pinned_place())


def has_views() -> bool:
    """Whether indexing gives a view. On devices without strided kernels it copies."""
    matrix = paddle.zeros([2, 2])
    return bool(private.shares_memory(matrix, matrix[:, 1:]))


def _rows_as(tensor: Array, start: int, stop: int, shape: Sequence[int]) -> Array:
    """Return a view of contiguous rows. Indexing copies on devices without strided kernels."""
    view = private.slice_view(tensor, start, stop)
    private.set_shape(view.get_tensor(), list(shape))
    return view


class PaddleBackend(Backend):
    xp, bits = NAMESPACE, BITS
    openmp_library = _openmp_library()

    def spec(self, tensor: Array) -> Spec:
        return Spec(tuple(tensor.shape), _dtype_name(tensor.dtype))

    def view(self, tensor: Array) -> View:
        shape, dtype = self.spec(tensor)
        if 0 not in shape and not private.has_memory(tensor):
            raise ValueError(
                f"Tensor {tensor.name!r} has no memory. If it was made under paddle.LazyGuard, "
                "call its initialize() first."
            )
        device = _device(tensor.place)
        if device is None or not tensor.is_dense():
            return View(shape, dtype, str(tensor.place))
        size = numpy_dtype(dtype).itemsize
        strides = tuple([size * each for each in tensor.strides])
        return View(shape, dtype, device, tensor.data_ptr(), strides)

    def addresses(self, tensors: Sequence[Array]) -> list[int]:
        return list(map(TENSOR.data_ptr, tensors))

    def watch(self, tensors: Sequence[Array]) -> Callable[[Sequence[Array]], bool]:
        count, layouts = len(tensors), list(map(_layout, tensors))

        def alike(now: Sequence[Array]) -> bool:
            return len(now) == count and all(map(eq, map(_layout, now), layouts))

        if _HOST_ONLY:
            return alike
        places = list(zip(self.addresses(tensors), map(private.place_name, tensors), strict=True))
        # Asking for a place costs more than all the rest, and the same address implies it.
        return lambda now: (
            alike(now)
            and all(
                tensor.data_ptr() == address or private.place_name(tensor) == place
                for tensor, (address, place) in zip(now, places, strict=True)
            )
        )

    def exchange_table(self, tensors: Sequence[Array]) -> ExchangeTable | None:
        return _TABLE if {TENSOR, private.PARAMETER}.issuperset(map(type, tensors)) else None

    def empty(self, spec: Spec, like: Array) -> Array:
        if isinstance(like, TENSOR) and like.is_dist() and spec.shape == tuple(like.shape):
            return paddle.zeros_like(like.detach(), getattr(paddle, spec.dtype))
        return private.empty(list(spec.shape), getattr(paddle, spec.dtype), like.place)

    def assign(self, target: Array, value: Array) -> None:
        if value.dtype != target.dtype:
            value = value.detach().astype(target.dtype)
        if value.shape != target.shape:
            value = paddle.broadcast_to(value, target.shape)
        if target.is_contiguous():
            # Unlike `paddle.assign`, this leaves the version counter alone, as native steps do.
            target.copy_(value, False)
        else:  # Under Paddle 3.0, `copy_` would replace its strides.
            target.detach()[...] = value

    def split(self, flat: Array, shapes: Sequence[Shape]) -> list[Array]:
        pieces, start = [], 0
        for shape in shapes:
            end = start + math.prod(shape)
            if end > start:
                pieces.append(_rows_as(flat, start, end, shape))
            else:
                pieces.append(private.empty(list(shape), flat.dtype, flat.place))
            start = end
        return pieces

    def piece(self, tensor: Array, index: tuple[Any, ...]) -> Array:
        if not index:
            return tensor
        if not tensor.is_contiguous() or (len(index) > 1 and isinstance(index[0], slice)):
            return tensor.detach()[index]
        for at in index[:-1]:
            tensor = _rows_as(tensor, at, at + 1, tensor.shape[1:])
        start, stop, _ = index[-1].indices(tensor.shape[0])
        return private.slice_view(tensor, start, stop)

    def carve(self, buffer: Array, start: int, spec: Spec) -> Array:
        if 0 in spec.shape:
            return self.empty(spec, buffer)
        # Paddle misplaces a view of another type, unless that begins where the memory does.
        first = start // numpy_dtype(spec.dtype).itemsize
        return _rows_as(buffer.view(spec.dtype), first, first + math.prod(spec.shape), spec.shape)

    def join(self, tensors: Sequence[Array]) -> Array | None:
        if not all(map(TENSOR.is_contiguous, tensors)):
            return None
        shapes = [tuple(tensor.shape) for tensor in tensors]
        flat = private.empty([sum(map(math.prod, shapes))], tensors[0].dtype, tensors[0].place)
        for piece, tensor in zip(self.split(flat, shapes), tensors, strict=True):
            if 0 not in piece.shape:
                piece.copy_(tensor, False)
                private.share_memory(piece, tensor)
        return flat

    def stack(self, tensors: Sequence[Array]) -> Array:
        return paddle.stack(list(tensors))

    def unstack(self, tensor: Array) -> list[Array]:
        count, *shape = tensor.shape
        if 0 in shape:
            return self.split(tensor, [tuple(shape)] * count)
        tensor = tensor.contiguous()
        return [_rows_as(tensor, at, at + 1, shape) for at in range(count)]

    def widest_float(self, like: Array) -> str:
        return "float64" if is_cpu_or_gpu(like.place) else "float32"

    def is_plain(self, tensor: Array) -> bool:
        return bool(tensor.is_dense())

    def sum_of_squares(self, tensors: Sequence[Array]) -> Array:
        dtype = getattr(paddle, working_dtype(self.spec(tensors[0]).dtype))
        wide = (each if each.dtype == dtype else each.astype(dtype) for each in tensors)
        sums = [private.squared_norm(each) for each in wide if 0 not in each.shape]
        return paddle.add_n(sums).reshape([]) if sums else paddle.zeros([], dtype)

    def download(self, tensor: Array) -> NumpyArray:
        array: NumpyArray = tensor.numpy()
        return array.view(numpy_dtype("bfloat16")) if tensor.dtype == paddle.bfloat16 else array

    def upload(self, array: NumpyArray, like: Array) -> Array:
        if array.dtype.name == "bfloat16":
            array = array.view(np.uint16)  # That is how Paddle spells bfloat16 in NumPy.
        return paddle.to_tensor(array, place=like.place)

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        # `auto_cast(False)` would do, but it is slow and registers hooks for master gradients.
        casting = private.amp_state()
        level = private.amp_level(casting)
        private.amp_level.set(casting, private.AMP_OFF)
        try:
            with paddle.no_grad():
                yield
        finally:
            private.amp_level.set(casting, level)

    def cuda_stream(self, index: int) -> int:
        stream = paddle.device.current_stream(paddle.CUDAPlace(index))
        return int(private.cuda_stream(private.stream_base(stream)))

    def sparse(self, grads: Sequence[Array]) -> list[bool]:
        return list(map(TENSOR.is_selected_rows, grads))

    def rows(self, grad: Array) -> tuple[Array, Array]:
        # `merge_selected_rows` has no half-precision kernel.
        rows, places = np.unique(np.array(grad.rows(), np.int64), return_inverse=True)
        values = private.row_values(grad)
        values = values.astype(working_dtype(self.spec(values).dtype))
        sums = private.full([len(rows), *values.shape[1:]], 0.0, values.dtype, values.place)
        return self.upload(rows, values), sums.index_add_(self.upload(places, values), 0, values)

    def host_rows(self, grads: Sequence[Array]) -> HostRows | None:
        values = list(map(private.row_values, grads))
        layouts = [(each.shape[1:], each.dtype) for each in values]
        on_host = _HOST_ONLY or all(each.place.is_cpu_place() for each in values)
        # The rows of half-precision gradients are summed in float32.
        if not (on_host and {dtype for _, dtype in layouts} <= {paddle.float32, paddle.float64}):
            return None
        rows = list(map(TENSOR.rows, grads))
        counts = list(map(len, rows))
        if not all(counts) or not all(map(TENSOR.is_contiguous, values)):
            return None
        return HostRows(np.fromiter(itertools.chain(*rows), np.int64), counts, values, layouts)

    def take_rows(self, tensor: Array, rows: Array) -> Array:
        return paddle.gather(tensor, rows)

    def put_rows(self, tensor: Array, rows: Array, values: Array) -> None:
        if self.view(tensor).device == HOST:
            self.borrow(tensor)[rows.numpy()] = self.borrow(values)
        else:
            tensor.detach().scatter_(rows, values)


BACKEND = PaddleBackend()
