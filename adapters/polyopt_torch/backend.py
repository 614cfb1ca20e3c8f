"""PyTorch's tensors."""

import contextlib
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any

import array_api_compat.torch as compat
import numpy as np
import torch
from torch import Tensor

from polyopt.backend import HOST, Backend, View
from polyopt.dtypes import NumpyArray, numpy_dtype
from polyopt.namespace import restrict
from polyopt.state import Spec

_layout = attrgetter("shape", "dtype", "is_cpu")


class TorchBackend(Backend):
    xp = restrict(compat)
    openmp_library = torch._C.__file__

    def __reduce__(self) -> str:
        return "BACKEND"

    def view(self, tensor: Tensor) -> View:
        shape, dtype = tuple(tensor.shape), str(tensor.dtype).removeprefix("torch.")
        # A wrapper such as DTensor has no memory of its own.
        wraps = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
        if wraps or not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_neg():
            kind = f" ({type(tensor).__name__}, {tensor.layout})" if tensor.is_cpu else ""
            return View(shape, dtype, f"{tensor.device}{kind}")
        strides = tuple(stride * tensor.element_size() for stride in tensor.stride())
        return View(shape, dtype, HOST, tensor.data_ptr(), strides)

    def addresses(self, tensors: Sequence[Tensor]) -> list[int]:
        return list(map(Tensor.data_ptr, tensors))

    def layouts(self, tensors: Sequence[Tensor]) -> object:
        return list(map(_layout, tensors)), list(map(Tensor.stride, tensors))

    def empty(self, spec: Spec, like: Tensor) -> Tensor:
        dtype = getattr(torch, spec.dtype)
        if spec.shape == like.shape:
            return torch.empty_like(like, dtype=dtype)
        return torch.empty(spec.shape, dtype=dtype, device=like.device)

    def assign(self, target: Tensor, value: Tensor) -> None:
        target.detach().copy_(value.detach())

    def download(self, tensor: Tensor) -> NumpyArray:
        copy = tensor.detach().to_dense().to("cpu", copy=True)
        return self.view(copy).numpy(copy)

    def upload(self, array: NumpyArray, like: Tensor) -> Tensor:
        if array.dtype == numpy_dtype("bfloat16"):
            return self.upload(array.view(np.int16), like).view(torch.bfloat16)
        return torch.tensor(array, device=like.device)

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        with torch.no_grad(), torch._C._DisableAutocast():
            yield

    def mark_written(self, tensors: Sequence[Tensor]) -> None:
        torch.autograd.graph.increment_version(tensors)

    def threads(self) -> int:
        return torch.get_num_threads()

    def sparse(self, grads: Sequence[Tensor]) -> list[bool]:
        return [grad.is_sparse for grad in grads]

    def rows(self, grad: Tensor) -> tuple[Any, Tensor]:
        grad = grad.coalesce()
        return tuple(grad.indices()), grad.values()


BACKEND = TorchBackend()
