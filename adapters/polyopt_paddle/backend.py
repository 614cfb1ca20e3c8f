"""Paddle's tensors."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from polyopt.backend import HOST, Backend, View
from polyopt.dtypes import NumpyArray, numpy_dtype, working_dtype
from polyopt.rule import Array
from polyopt.state import Spec
from polyopt_paddle.namespace import NAMESPACE

TENSOR: Any = paddle.Tensor
CORE: Any = paddle.base.core
_HOST_ONLY = not (
    paddle.is_compiled_with_cuda()
    or paddle.is_compiled_with_xpu()
    or paddle.device.get_all_custom_device_type()
)
_LAYOUT = [attrgetter("shape"), TENSOR.get_strides, attrgetter("dtype")]
if not _HOST_ONLY:
    _LAYOUT.append(lambda tensor: str(tensor.place))


def _openmp_library() -> str | None:
    """Paddle computes on one thread unless this variable, which its import sets, asks for more."""
    library = Path(paddle.__file__).parent / "libs" / "libiomp5.so"
    threaded = int(os.environ.get("OMP_NUM_THREADS", "1")) > 1
    return str(library) if threaded and library.exists() else None


def _device(place: Any) -> str | None:
    """Return the engines' name for a place whose memory they can reach."""
    if place.is_cpu_place():
        return HOST
    nvidia = place.is_gpu_place() and not paddle.is_compiled_with_rocm()
    return f"cuda:{place.gpu_device_id()}" if nvidia else None


class PaddleBackend(Backend):
    xp = NAMESPACE
    openmp_library = _openmp_library()

    def __reduce__(self) -> str:
        return "BACKEND"

    def spec(self, tensor: Array) -> Spec:
        return Spec(tuple(tensor.shape), str(tensor.dtype).removeprefix("paddle."))

    def view(self, tensor: Array) -> View:
        shape, dtype = self.spec(tensor)
        if 0 not in shape and not tensor._is_initialized():
            raise ValueError(
                f"Tensor {tensor.name!r} has no memory. If it was made under paddle.LazyGuard, "
                "call its initialize() first."
            )
        device = _device(tensor.place)
        if device is None or not tensor.is_dense():
            return View(shape, dtype, str(tensor.place))
        size = numpy_dtype(dtype).itemsize
        return View(
            shape, dtype, device, tensor.data_ptr(), tuple(size * each for each in tensor.strides)
        )

    def addresses(self, tensors: Sequence[Array]) -> list[int]:
        return list(map(TENSOR.data_ptr, tensors))

    def layouts(self, tensors: Sequence[Array]) -> object:
        return [list(map(read, tensors)) for read in _LAYOUT]

    def empty(self, spec: Spec, like: Array) -> Array:
        return paddle.empty(list(spec.shape), getattr(paddle, spec.dtype), device=like.place)

    def assign(self, target: Array, value: Array) -> None:
        value = value.detach().astype(target.dtype)
        if value.shape != target.shape:
            value = paddle.broadcast_to(value, target.shape)
        # Unlike `paddle.assign`, this leaves the version counter alone, as native steps do.
        target.copy_(value, False)

    def download(self, tensor: Array) -> NumpyArray:
        array: NumpyArray = tensor.numpy()
        return array.view(numpy_dtype("bfloat16")) if tensor.dtype == paddle.bfloat16 else array

    def upload(self, array: NumpyArray, like: Array) -> Array:
        if array.dtype == numpy_dtype("bfloat16"):
            array = array.view(np.uint16)  # That is how Paddle spells bfloat16 in NumPy.
        return paddle.to_tensor(array, place=like.place)

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        # `auto_cast(False)` would do, but it is slow and registers hooks for master gradients.
        casting = CORE._get_amp_attrs()
        level, casting._amp_level = casting._amp_level, CORE.AmpLevel.O0
        try:
            with paddle.no_grad():
                yield
        finally:
            casting._amp_level = level

    def cuda_stream(self, index: int) -> int:
        stream: Any = paddle.device.current_stream(paddle.CUDAPlace(index))
        return int(stream.__cuda_stream__()[1])

    def sparse(self, grads: Sequence[Array]) -> list[bool]:
        return list(map(TENSOR.is_selected_rows, grads))

    def rows(self, grad: Array) -> tuple[Array, Array]:
        # `merge_selected_rows` has no half-precision kernel.
        rows, places = np.unique(np.array(grad.rows(), np.int64), return_inverse=True)
        values = grad._get_tensor_from_selected_rows()
        values = values.astype(working_dtype(self.spec(values).dtype))
        sums = paddle.zeros([len(rows), *values.shape[1:]], values.dtype, device=values.place)
        return self.upload(rows, values), sums.index_add_(self.upload(places, values), 0, values)

    def take_rows(self, tensor: Array, rows: Array) -> Array:
        return paddle.gather(tensor, rows)

    def put_rows(self, tensor: Array, rows: Array, values: Array) -> None:
        if self.view(tensor).device == HOST:
            self.borrow(tensor)[rows.numpy()] = self.borrow(values)
        else:
            tensor.detach().scatter_(rows, values)


BACKEND = PaddleBackend()
