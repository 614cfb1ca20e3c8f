"""The backends of NumPy, CuPy and other libraries of plain arrays."""

import contextlib
import functools
import itertools
import math
import sys
from collections.abc import Callable, Sequence
from importlib.metadata import EntryPoints, entry_points
from typing import Any

import array_api_compat
import numpy as np

from polyopt.model.arrays import NumpyArray, Shape, Spec, numpy_dtype, working_dtype
from polyopt.model.layout import NUMPY
from polyopt.model.namespace import restrict, with_bfloat16
from polyopt.model.quantize import Bits
from polyopt.rule import Array
from polyopt.runtime.backend import HOST, Backend, View
from polyopt.runtime.unsafe import numpy_addresses

# An older NumPy cannot ask another library to bring an array off its device.
_TO_HOST: dict[str, Any] = (
    {"device": "cpu"} if np.lib.NumpyVersion(np.__version__) >= "2.1.0" else {}
)


class ArrayBackend(Backend):
    """NumPy, or another library of mutable arrays that follows the array API standard."""

    def __init__(self, example: Array) -> None:
        self._library = array_api_compat.array_namespace(example)
        self.xp = NUMPY if isinstance(example, np.ndarray) else restrict(self._library)
        self.bits = Bits(self._library)

    def for_rule(self, tensor: Array) -> Array:
        """A framework's tensors may be stepped as plain arrays too."""
        own = self if isinstance(tensor, np.ndarray | np.generic) else backend_for(tensor)
        return tensor if isinstance(own, ArrayBackend) else own.for_rule(tensor)

    def view(self, tensor: Array) -> View:
        if isinstance(tensor, np.ndarray | np.generic):
            array = np.asarray(tensor)
            dtype = array.dtype.name if array.dtype.isnative else array.dtype.str
            return View(array.shape, dtype, HOST, array.ctypes.data, array.strides)
        device = f"{type(tensor).__module__.partition('.')[0]}:{tensor.device}"
        return View(tuple(tensor.shape), str(tensor.dtype).rpartition(".")[2], device)

    def addresses(self, tensors: Sequence[Array]) -> list[int]:
        return numpy_addresses(tensors)

    def layouts(self, tensors: Sequence[Array]) -> object:
        return [
            (each.shape, each.strides, each.dtype)
            if isinstance(each, np.ndarray)
            else self.view(each)
            for each in tensors
        ]

    def empty(self, spec: Spec, like: Array) -> Array:
        if not isinstance(like, np.ndarray):
            dtype = getattr(self._library, spec.dtype)
            return self._library.empty(spec.shape, dtype=dtype, device=like.device)
        order: Any = "K" if spec.shape == like.shape else "C"
        return np.empty_like(like, numpy_dtype(spec.dtype), order, subok=False, shape=spec.shape)

    def assign(self, target: Array, value: Array) -> None:
        target[...] = self._library.astype(self._library.asarray(value), target.dtype, copy=False)

    def download(self, tensor: Array) -> NumpyArray:
        return np.from_dlpack(tensor, **_TO_HOST).copy()

    def upload(self, array: NumpyArray, like: Array) -> Array:
        return self._library.asarray(array, device=array_api_compat.device(like))

    def stepping(self) -> contextlib.AbstractContextManager[Any]:
        return np.errstate(all="ignore")  # As in a kernel, infinities and NaN pass in silence.

    def split(self, flat: Array, shapes: Sequence[Shape]) -> Sequence[Array] | None:
        if not (isinstance(flat, np.ndarray) or array_api_compat.is_cupy_array(flat)):
            return None  # The standard promises no views.
        ends = itertools.accumulate(map(math.prod, shapes), initial=0)
        pairs = zip(itertools.pairwise(ends), shapes, strict=True)
        return [flat[start:stop].reshape(shape) for (start, stop), shape in pairs]

    def carve(self, buffer: Array, start: int, spec: Spec) -> Array:
        dtype = numpy_dtype(spec.dtype)  # The namespace has no bfloat16.
        stop = start + math.prod(spec.shape) * dtype.itemsize
        return buffer[start:stop].view(dtype).reshape(spec.shape)

    def multiplies_in_panels(self, like: Array) -> bool:
        return isinstance(like, np.ndarray)

    def stack(self, tensors: Sequence[Array]) -> Array:
        return self._library.stack(tensors)


class CupyBackend(ArrayBackend):
    """CuPy, whose arrays the CUDA engine can reach."""

    def __init__(self, example: Array) -> None:
        super().__init__(example)
        self.xp = with_bfloat16(restrict(self._library))

    def view(self, tensor: Array) -> View:
        if not isinstance(tensor, self._library.ndarray):
            return super().view(tensor)
        kind = "hip" if self._library.cuda.runtime.is_hip else "cuda"
        device = f"{kind}:{tensor.data.device_id}"
        return View(tensor.shape, tensor.dtype.name, device, tensor.data.ptr, tensor.strides)

    def addresses(self, tensors: Sequence[Array]) -> list[int]:
        ours = self._library.ndarray
        return [each.data.ptr if isinstance(each, ours) else 0 for each in tensors]

    def layouts(self, tensors: Sequence[Array]) -> object:
        ours = self._library.ndarray
        return [
            (each.shape, each.strides, each.dtype, each.data.device_id)
            if isinstance(each, ours)
            else self.view(each)
            for each in tensors
        ]

    def empty(self, spec: Spec, like: Array) -> Array:
        with like.device:
            if spec.shape == like.shape:
                return self._library.empty_like(like, dtype=numpy_dtype(spec.dtype))
            return self._library.empty(spec.shape, dtype=numpy_dtype(spec.dtype))

    def download(self, tensor: Array) -> NumpyArray:
        array: NumpyArray = tensor.get()
        return array

    def cuda_stream(self, index: int) -> int:
        return int(self._library.cuda.get_current_stream(index).ptr)


class LazyBackend(ArrayBackend):
    """JAX, or another library whose arrays may have no values yet. Only pure steps use it."""

    def __init__(self, example: Array) -> None:
        super().__init__(example)
        self.xp = self._library  # Rules see only stand-ins, and programs need more than they may.

    def for_rule(self, tensor: Array) -> Array:
        return tensor

    def view(self, tensor: Array) -> View:
        return View(tuple(tensor.shape), str(tensor.dtype).rpartition(".")[2], "any")

    def upload(self, array: NumpyArray, like: Array) -> Array:
        return self._library.asarray(array)

    def widest_float(self, like: Array) -> str:
        return working_dtype(self.spec(like).dtype)  # JAX has float64 only on request.

    def cond(
        self,
        condition: Array,
        if_true: Callable[[], list[Array]],
        if_false: Callable[[], list[Array]],
    ) -> list[Array]:
        if not array_api_compat.is_jax_array(condition):
            return super().cond(condition, if_true, if_false)
        return list(sys.modules["jax"].lax.cond(condition, if_true, if_false))


def plain_backend(array: Array) -> Backend:
    return (CupyBackend if array_api_compat.is_cupy_array(array) else ArrayBackend)(array)


@functools.cache
def _adapters() -> EntryPoints:
    return entry_points(group="polyopt.adapters")


def backend_for(array: Array) -> Backend:
    """Return the backend of an array's library: its adapter's, or the one for plain arrays."""
    libraries = {cls.__module__.partition(".")[0] for cls in type(array).__mro__}
    for adapter in _adapters():
        if adapter.name in libraries:
            backend: Backend = adapter.load()
            return backend
    return LazyBackend(array) if array_api_compat.is_lazy_array(array) else plain_backend(array)
