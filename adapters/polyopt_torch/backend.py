"""PyTorch's tensors.

A complex tensor appears to the engines as a real one with a last axis of length 2, which is how
torch's own optimizers treat it. A DTensor appears whole, as if on a device of its own.
"""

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


def is_distributed(tensor: Tensor) -> bool:
    """Whether this is a DTensor. Not every build of torch can import that class."""
    return hasattr(tensor, "device_mesh")


def _beside(value: Tensor, like: Any) -> Tensor:
    """Make a tensor of which every rank has a copy usable together with `like`."""
    if is_distributed(value) or not is_distributed(like):
        return value
    return torch.distributed.tensor.DTensor.from_local(value, like.device_mesh)


class TorchBackend(Backend):
    xp = restrict(compat)
    openmp_library = torch._C.__file__

    def __reduce__(self) -> str:
        return "BACKEND"

    def operand(self, tensor: Tensor) -> Tensor:
        return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor

    def view(self, tensor: Tensor) -> View:
        shape, dtype = tuple(tensor.shape), tensor.dtype
        if dtype.is_complex:
            shape, dtype = (*shape, 2), dtype.to_real()
        name = str(dtype).removeprefix("torch.")
        # A wrapper such as DTensor has no memory of its own.
        wraps = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
        if wraps or tensor.layout != torch.strided:
            kind = type(tensor).__name__ if wraps else tensor.layout
            return View(shape, name, f"{tensor.device} ({kind})")
        if not tensor.is_cpu:
            return View(shape, name, str(tensor.device))
        if tensor.is_neg() or tensor.is_conj():
            return View(shape, name, "cpu (with a pending negation)")
        strides = tuple([stride * dtype.itemsize for stride in self.operand(tensor).stride()])
        return View(shape, name, HOST, tensor.data_ptr(), strides)

    def addresses(self, tensors: Sequence[Tensor]) -> list[int]:
        return list(map(Tensor.data_ptr, tensors))

    def layouts(self, tensors: Sequence[Tensor]) -> object:
        return list(map(_layout, tensors)), list(map(Tensor.stride, tensors))

    def empty(self, spec: Spec, like: Tensor) -> Tensor:
        shape, dtype = spec.shape, getattr(torch, spec.dtype)
        if like.is_complex() and shape[-1:] == (2,):
            shape, dtype = shape[:-1], dtype.to_complex()
        with torch.inference_mode(False):  # State outlives the mode in which it was made.
            if shape == like.shape:
                return torch.empty_like(like, dtype=dtype)
            return _beside(torch.empty(shape, dtype=dtype, device=like.device), like)

    def assign(self, target: Tensor, value: Tensor) -> None:
        if is_distributed(value) and not is_distributed(target):
            value = value.full_tensor()  # type: ignore[attr-defined]
        self.operand(target.detach()).copy_(_beside(self.operand(value.detach()), target))

    def download(self, tensor: Any) -> NumpyArray:
        whole = tensor.detach().full_tensor() if is_distributed(tensor) else tensor.detach()
        copy = whole.to_dense().to("cpu", copy=True)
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
