"""MindSpore's tensors."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any

import mindspore
import numpy as np
from mindspore import Tensor, ops
from mindspore.graph.api import _no_grad
from mindspore.common.sparse_tensor import RowTensorInner

from polyopt.backend import HOST, Backend, View
from polyopt.dtypes import NumpyArray, numpy_dtype
from polyopt.rule import Array
from polyopt.state import Spec
from polyopt_mindspore.namespace import NAMESPACE, dtype_name

_layout = attrgetter("_shape", "_dtype")


@functools.cache
def absorb_first_error() -> None:
    """Under NumPy 2, the first arithmetic in a process raises once and then works."""
    with contextlib.suppress(SystemError):
        Tensor([1.0]) * 2.0


def _on_host() -> bool:
    return bool(mindspore.get_context("device_target") == "CPU")


class MindSporeBackend(Backend):
    @property
    def xp(self) -> Any:  # type: ignore[override]
        absorb_first_error()  # Not at import: an operation fixes the device.
        return NAMESPACE

    def __reduce__(self) -> str:
        return "BACKEND"

    def view(self, tensor: Array) -> View:
        shape, dtype = tuple(tensor.shape), dtype_name(tensor.dtype)
        if not _on_host():  # There, tensors move to the device when an operation first uses them.
            return View(shape, dtype, mindspore.get_context("device_target"))
        if tensor.has_init:
            tensor.init_data()
        # Asking for the address waits for the queued operations.
        address, size = tensor.data_ptr(), numpy_dtype(dtype).itemsize
        return View(shape, dtype, HOST, address, tuple(size * each for each in tensor.stride()))

    def addresses(self, tensors: Sequence[Array]) -> list[int]:
        return list(map(Tensor._data_ptr, tensors)) if _on_host() else [0] * len(tensors)

    def layouts(self, tensors: Sequence[Array]) -> object:
        return list(map(_layout, tensors)), list(map(Tensor.stride, tensors))

    def empty(self, spec: Spec, like: Array) -> Array:
        if spec.dtype == "bfloat16":
            return mindspore.mint.empty(spec.shape, dtype=mindspore.bfloat16)
        return Tensor(np.empty(spec.shape, spec.dtype))

    def assign(self, target: Array, value: Array) -> None:
        if _on_host():
            self.write(target, self.borrow(value))
        else:
            ops.assign(target, self.xp.broadcast_to(ops.cast(value, target.dtype), target.shape))

    def download(self, tensor: Array) -> NumpyArray:
        if tensor.dtype == mindspore.bfloat16:
            return self.download(ops.cast(tensor, mindspore.float32)).astype(
                numpy_dtype("bfloat16")
            )
        return np.array(tensor.asnumpy())

    def upload(self, array: NumpyArray, like: Array) -> Array:
        if array.dtype == numpy_dtype("bfloat16"):
            return ops.cast(Tensor(array.astype(np.float32)), mindspore.bfloat16)
        return Tensor(array)

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        with _no_grad():
            yield

    def sparse(self, grads: Sequence[Array]) -> list[bool]:
        return [isinstance(grad, RowTensorInner) for grad in grads]

    def rows(self, grad: Array) -> tuple[Array, Array]:
        rows, positions = ops.unique(grad.indices)
        return rows, ops.unsorted_segment_sum(grad.values, positions, rows.shape[0])

    def take_rows(self, tensor: Array, rows: Array) -> Array:
        return ops.gather(tensor, rows, 0)

    def put_rows(self, tensor: Array, rows: Array, values: Array) -> None:
        if _on_host():
            self.borrow(tensor)[rows.asnumpy()] = self.borrow(values)
        else:
            ops.assign(tensor, ops.tensor_scatter_update(tensor, ops.expand_dims(rows, 1), values))


BACKEND = MindSporeBackend()
