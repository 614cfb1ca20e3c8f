"""Paddle's tensors."""

import contextlib
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import paddle

from polyopt.backend import HOST, Backend, View
from polyopt.dtypes import NumpyArray, numpy_dtype
from polyopt.rule import Array
from polyopt.state import Spec
from polyopt_paddle.namespace import NAMESPACE

TENSOR: Any = paddle.Tensor
_layout = attrgetter("shape", "strides", "dtype")
_HOST_ONLY = not (
    paddle.is_compiled_with_cuda()
    or paddle.is_compiled_with_xpu()
    or paddle.device.get_all_custom_device_type()
)


class PaddleBackend(Backend):
    xp = NAMESPACE

    def __reduce__(self) -> str:
        return "BACKEND"

    def view(self, tensor: Array) -> View:
        shape, dtype = tuple(tensor.shape), str(tensor.dtype).removeprefix("paddle.")
        if not tensor.place.is_cpu_place() or not tensor.is_dense():
            return View(shape, dtype, str(tensor.place))
        size = numpy_dtype(dtype).itemsize
        return View(
            shape, dtype, HOST, tensor.data_ptr(), tuple(size * each for each in tensor.strides)
        )

    def addresses(self, tensors: Sequence[Array]) -> list[int]:
        return list(map(TENSOR.data_ptr, tensors))

    def layouts(self, tensors: Sequence[Array]) -> object:
        places = None if _HOST_ONLY else [str(tensor.place) for tensor in tensors]
        return list(map(_layout, tensors)), places

    def empty(self, spec: Spec, like: Array) -> Array:
        return paddle.empty(list(spec.shape), spec.dtype, device=like.place)

    def assign(self, target: Array, value: Array) -> None:
        value = value.detach().astype(target.dtype)
        if value.shape != target.shape:
            value = paddle.broadcast_to(value, target.shape)
        paddle.assign(value, target)

    def download(self, tensor: Array) -> NumpyArray:
        array: NumpyArray = tensor.numpy()
        return array.view(numpy_dtype("bfloat16")) if tensor.dtype == paddle.bfloat16 else array

    def upload(self, array: NumpyArray, like: Array) -> Array:
        if array.dtype == numpy_dtype("bfloat16"):
            array = array.view(np.uint16)  # That is how Paddle spells bfloat16 in NumPy.
        return paddle.to_tensor(array, place=like.place)

    def stepping(self) -> contextlib.AbstractContextManager[Any]:
        return paddle.no_grad()

    def sparse(self, grads: Sequence[Array]) -> list[bool]:
        return list(map(TENSOR.is_selected_rows, grads))

    def rows(self, grad: Array) -> tuple[Array, Array]:
        merged = paddle.nn.clip.merge_selected_rows(grad)
        rows = paddle.to_tensor(merged.rows(), "int64", grad.place)
        return rows, paddle.nn.clip.get_tensor_from_selected_rows(merged)

    def take_rows(self, tensor: Array, rows: Array) -> Array:
        return paddle.gather(tensor, rows)

    def put_rows(self, tensor: Array, rows: Array, values: Array) -> None:
        if self.view(tensor).device == HOST:
            self.borrow(tensor)[rows.numpy()] = self.borrow(values)
        else:
            tensor.detach().scatter_(rows, values)


BACKEND = PaddleBackend()
