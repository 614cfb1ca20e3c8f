"""PyTorch's tensors.

A complex tensor appears to the engines as a real one with a last axis of length 2, which is how
torch's own optimizers treat it. A DTensor appears whole, as if on a device of its own.
"""

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter, itemgetter
from typing import Any

import array_api_compat.torch as compat
import numpy as np
import torch
from torch import Tensor

from polyopt.adapter import (
    CODES,
    FREED,
    HOST,
    Backend,
    Bits,
    ExchangeTable,
    HostRows,
    NumpyArray,
    Shape,
    Spec,
    View,
    is_accelerator,
    is_half,
    working_dtype,
)
from polyopt_torch import private
from polyopt_torch.namespace import XP, as_standard, beside, is_distributed

_layout = attrgetter("shape", "dtype", "is_cpu")
_TINY_MATRIX = 256  # elements
_CAPTURING_DEVICES = ("cuda", "xpu", "npu")  # torch has a module for each that can record graphs.
# Addresses on Intel's GPUs begin with several ones. Without the first they fit in an int64.
_ADDRESS_BITS = 2**63 - 1
_HAS_XPU = getattr(torch.version, "xpu", None) is not None
_PLAIN_NPU_FORMATS = (0, 2, 30)  # NCHW, ND and NCDHW
# The names of torch's `_foreach_` functions where they differ, and the keywords of their factors.
_NAMES = {"negative": "neg", "subtract": "sub", "multiply": "mul", "divide": "div"}
_NAMES |= {"add_scaled": "add", "add_product": "addcmul", "add_quotient": "addcdiv"}
_FACTORS = {"add_scaled": "alpha", "add_product": "value", "add_quotient": "value"}
_NO_CONTEXT = contextlib.nullcontext()


@functools.cache
def _described(dtype: torch.dtype) -> tuple[str, Shape, int]:
    """Return the name of a type's real numbers, the axes that they add, and their size."""
    real = dtype.to_real()
    return str(real).removeprefix("torch."), (2,) * dtype.is_complex, real.itemsize


def is_on_cuda(tensor: Tensor) -> bool:
    """torch_npu's `transfer_to_npu` makes `is_cuda` true on Ascend."""
    return tensor.device.type == "cuda"


def _follows_strides(tensor: Tensor) -> bool:
    """On Ascend, a tensor's memory may be in a tiled format of which its strides say nothing."""
    if tensor.device.type != "npu":
        return True
    return int(sys.modules["torch_npu"].get_npu_format(tensor)) in _PLAIN_NPU_FORMATS


def _empty_beside(shape: Shape, dtype: torch.dtype, like: Any) -> Tensor:
    """Allocate a DTensor's state of another shape. Matrices and int8 blocks are sharded too."""
    dtensor = torch.distributed.tensor
    long = [axis for axis, length in enumerate(shape) if length > 1]
    # Blocks that lie in rows are cut as the rows and the columns of their parameter are.
    in_rows = len(shape) == 3 and _described(dtype)[0] in CODES
    placements: list[Any] = []
    for each in like.placements:
        if each.is_replicate() or each.is_partial() or len(long) < 2:
            placements.append(dtensor.Replicate())
        else:
            placements.append(each if in_rows and each.dim < 2 else dtensor.Shard(long[0]))
    empty = dtensor.empty(shape, dtype=dtype, device_mesh=like.device_mesh, placements=placements)
    on_device: Tensor = empty.to(like.device)  # Under CPU offload, that is not the mesh's.
    return on_device


def _distinct(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """torch's guards fail on a tensor that comes twice, as one gradient for two parameters does."""
    last = {id(tensor): at for at, tensor in enumerate(tensors)}
    return [each if last[id(each)] == at else each.detach() for at, each in enumerate(tensors)]


def _call(name: str, in_place: bool, x: Any, *others: Any, **factor: float) -> Sequence[Tensor]:
    result = private.FOREACH[name + "_" if in_place else name](x, *others, **factor)
    return x if in_place else result  # type: ignore[no-any-return]


def _is_one_number(y: Any) -> bool:
    """Whether a list repeats a 0-d tensor. Given the list, a GPU would take each tensor alone."""
    single = type(y) is list and isinstance(y[0], Tensor) and not y[0].ndim
    return single and all(each is y[0] for each in y)


def _apply_foreach(op: str, in_place: bool, x: Any, *others: Any) -> Sequence[Tensor]:
    """Apply one of the foreach engine's operations to lists of tensors."""
    name = _NAMES.get(op, op)
    if op in _FACTORS and type(others[-1]) is float:
        return _call(name, in_place, x, *others[:-1], **{_FACTORS[op]: others[-1]})
    if op == "multiply" and _is_one_number(others[0]):
        return _call(name, in_place, x, others[0][0])
    if type(x) is float and op == "subtract":
        return _call("add", True, _call("neg", False, *others), x)
    if type(x) is float and op == "divide":
        return _call("mul", True, _call("reciprocal", False, *others), x)
    if op == "sign":  # torch's sign of NaN is 0, which would hide a run that has diverged.
        floor = _call("minimum", False, x, -1.0)
        return _call("maximum", True, _call("sign", in_place, x), floor)
    return _call(name, in_place, x, *others)


def outside_inference_mode() -> contextlib.AbstractContextManager[Any]:
    """State outlives the mode in which it was made."""
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else _NO_CONTEXT


def _give_memory(tensor: Tensor) -> None:
    """Turn one of autograd's zeros without memory, as `sgn` leaves them, into ordinary zeros.

    Such a gradient never passes the guards of a plan, so it comes here before any kernel reads it,
    and an ordinary step need not look for one.
    """
    with torch.inference_mode(tensor.is_inference()):
        tensor.data = tensor.detach().clone()


def _exchange_table() -> ExchangeTable | None:
    table = ExchangeTable.of(Tensor)
    tag = table and private.dispatch_keys_place()
    return table._replace(tag=tag) if table and tag else None


_TABLE = _exchange_table()


def _is_ordinary(tensor: Tensor) -> bool:
    """Compiled code sees neither what a subclass overrides, nor when a parameter is thawed."""
    cls = type(tensor)
    known = cls is Tensor or (cls is torch.nn.Parameter and tensor.requires_grad)
    return known and (tensor.is_cpu or is_on_cuda(tensor))


class TorchBackend(Backend):
    """torch's tensors, as the engines see them."""

    xp = XP
    bits = Bits(compat)
    openmp_library = private.OPENMP_LIBRARY
    launches_triton = True

    def operand(self, tensor: Tensor) -> Tensor:
        return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor

    def for_rule(self, tensor: Tensor) -> Tensor:
        return as_standard(tensor)

    def spec(self, tensor: Tensor) -> Spec:
        name, axes, _ = _described(tensor.dtype)
        return Spec((*tensor.shape, *axes), name)

    def is_half(self, tensor: Tensor) -> bool:
        return is_half(_described(tensor.dtype)[0])

    def view(self, tensor: Tensor) -> View:
        name, axes, size = _described(tensor.dtype)
        shape = (*tensor.shape, *axes)
        # A wrapper such as DTensor has no memory of its own.
        wraps = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
        if wraps or tensor.layout is not torch.strided:
            kind = type(tensor).__name__ if wraps else tensor.layout
            return View(shape, name, f"{tensor.device} ({kind})")
        device = HOST if tensor.is_cpu else str(tensor.device)
        if torch.version.hip and is_on_cuda(tensor):
            device = f"hip:{tensor.device.index}"
        if not (tensor.is_cpu or (is_accelerator(device) and _follows_strides(tensor))):
            return View(shape, name, device)
        if tensor.is_neg() or (axes and tensor.is_conj()):
            return View(shape, name, f"{device} (with a pending negation)")
        address = tensor.data_ptr()
        if not address and private.is_zero_tensor(tensor):
            _give_memory(tensor)
            address = tensor.data_ptr()
        if not address and 0 not in shape:
            return View(shape, name, device + FREED)
        strides = (self.operand(tensor) if axes else tensor).stride()
        return View(
            shape, name, device, address & _ADDRESS_BITS, tuple([size * n for n in strides])
        )

    def addresses(self, tensors: Sequence[Tensor]) -> list[int]:
        found = list(map(Tensor.data_ptr, tensors))
        if "torch_npu" in sys.modules:  # A gradient's format may differ from the last one's.
            return [x if _follows_strides(y) else 0 for x, y in zip(found, tensors, strict=True)]
        return [each & _ADDRESS_BITS for each in found] if _HAS_XPU else found

    def layouts(self, tensors: Sequence[Tensor]) -> object:
        return list(map(_layout, tensors)), list(map(Tensor.stride, tensors))

    def watch(self, tensors: Sequence[Tensor]) -> Callable[[Sequence[Tensor]], bool]:
        for tensor in filter(private.is_zero_tensor, tensors):
            _give_memory(tensor)
        check = private.TensorGuards(
            *_distinct(tensors), dynamic_dims_sizes=None, dynamic_dims_strides=None
        ).check
        return lambda now: check(*now) or check(*_distinct(now))

    def exchange_table(self, tensors: Sequence[Tensor]) -> ExchangeTable | None:
        return _TABLE if _TABLE and all(map(_is_ordinary, tensors)) else None

    def empty(self, spec: Spec, like: Tensor) -> Tensor:
        shape, dtype = spec.shape, getattr(torch, spec.dtype)
        if like.is_complex() and shape[-1:] == (2,):
            shape, dtype = shape[:-1], dtype.to_complex()
        with outside_inference_mode():
            if shape == like.shape and spec.dtype not in CODES:
                return torch.empty_like(like, dtype=dtype)
            if is_distributed(like):
                return _empty_beside(shape, dtype, like)
            return torch.empty(shape, dtype=dtype, device=like.device)

    def zero(self, tensor: Tensor) -> None:
        tensor.zero_()

    def carve(self, buffer: Tensor, start: int, spec: Spec) -> Tensor:
        dtype = getattr(torch, spec.dtype)
        stop = start + math.prod(spec.shape) * dtype.itemsize
        return buffer[start:stop].view(dtype).view(spec.shape)

    def assign(self, target: Any, value: Any) -> None:
        target, value = self.operand(target.detach()), self.operand(value.detach())
        if is_distributed(target):
            value = beside(value, target).expand(target.shape)
            value = value.redistribute(placements=target.placements).to_local()
            target = target.to_local()
        elif is_distributed(value):
            value = value.full_tensor()
        target.copy_(value)

    def download(self, tensor: Any) -> NumpyArray:
        whole = tensor.detach().full_tensor() if is_distributed(tensor) else tensor.detach()
        copy = whole.to_dense().to("cpu", copy=True)
        return self.view(copy).numpy(copy)

    def upload(self, array: NumpyArray, like: Tensor) -> Tensor:
        if array.dtype.name == "bfloat16":
            return self.upload(array.view(np.int16), like).view(torch.bfloat16)
        return torch.tensor(array, device=like.device)

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        with torch.no_grad(), private.DisableAutocast():
            yield

    def mark_written(self, tensors: Sequence[Tensor]) -> None:
        torch.autograd.graph.increment_version(tensors)

    def cuda_stream(self, index: int) -> int:
        return int(torch.cuda.current_stream(index).cuda_stream)

    def on_device(self, like: Tensor) -> contextlib.AbstractContextManager[Any]:
        if like.is_cpu:
            return contextlib.nullcontext()
        return getattr(torch, like.device.type).device(like.device.index)  # type: ignore[no-any-return]

    def read_later(self, tensor: Tensor) -> Callable[[], float]:
        if tensor.is_cpu:
            return super().read_later(tensor)
        staged = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        staged.copy_(tensor, non_blocking=True)
        copied = getattr(torch, tensor.device.type).current_stream(tensor.device).record_event()

        def wait() -> float:
            copied.synchronize()
            return float(staged.item())

        return wait

    def threads(self) -> int:
        return torch.get_num_threads()

    def is_capturing(self) -> bool:
        for name in _CAPTURING_DEVICES:
            device = vars(torch).get(name)
            captures = getattr(device, "is_current_stream_capturing", None)
            if device and captures and device.is_initialized() and captures():
                return True
        return False

    def widest_float(self, like: Tensor) -> str:
        return "float64" if like.is_cpu or is_on_cuda(like) else "float32"

    def is_plain(self, tensor: Tensor) -> bool:
        wraps = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
        return not (wraps or tensor.is_conj()) and tensor.layout is torch.strided

    def sum_of_squares(self, tensors: Sequence[Tensor]) -> Tensor:
        dtype = getattr(torch, working_dtype(self.spec(tensors[0]).dtype))
        norms = private.foreach_norm(list(map(self.operand, tensors)), 2, dtype=dtype)
        return torch.stack(norms).square().sum()

    def apply_to_lists(self, op: str, in_place: bool, *operands: Any) -> Sequence[Tensor]:
        return _apply_foreach(op, in_place, *operands)

    def assign_all(self, targets: Sequence[Tensor], values: Sequence[Tensor]) -> None:
        private.foreach_copy_(list(targets), list(values))

    def split(self, flat: Tensor, shapes: Sequence[Shape]) -> Sequence[Tensor]:
        pieces = flat.split_with_sizes(list(map(math.prod, shapes)))
        return list(map(Tensor.view, pieces, shapes))

    def stack(self, tensors: Sequence[Tensor]) -> Tensor:
        return torch.stack(list(tensors))

    def unstack(self, tensor: Tensor) -> Sequence[Tensor]:
        return tensor.unbind()

    def multiplies_bfloat16(self, like: Tensor) -> bool:
        tiny = like.numel() <= _TINY_MATRIX  # Casts would cost more than float32 saves.
        return tiny or not like.is_cpu or private.has_bfloat16_instructions()

    def multiplies_in_panels(self, like: Tensor) -> bool:
        return like.is_cpu and self.is_plain(like)

    def add_product(self, z: Tensor, x: Tensor, y: Tensor, beta: float, alpha: float) -> Tensor:
        if x.shape[:-2] != y.shape[:-2] or not beta:  # With a factor of 0, torch would drop a NaN.
            return super().add_product(z, x, y, beta, alpha)  # type: ignore[no-any-return]
        if x.ndim > 3:
            whole = z.expand(*x.shape[:-1], y.shape[-1])
            z, x, y = (each.flatten(0, -3) for each in (whole, x, y))
            return self.add_product(z, x, y, beta, alpha).view(whole.shape)
        return (torch.baddbmm if x.ndim == 3 else torch.addmm)(z, x, y, beta=beta, alpha=alpha)

    def sparse(self, grads: Sequence[Tensor]) -> list[bool]:
        return [grad.is_sparse for grad in grads]

    def rows(self, grad: Tensor) -> tuple[Any, Tensor]:
        grad = grad.coalesce()
        indices = grad.indices()
        return indices[0] if len(indices) == 1 else tuple(indices), grad.values()

    def host_rows(self, grads: Sequence[Tensor]) -> HostRows | None:
        layouts = list(map(_layout, grads))
        if not all(map(itemgetter(-1), layouts)):
            return None
        indices = list(map(private.sparse_indices, grads))
        values = list(map(private.sparse_values, grads))
        sparse_axes, counts = zip(*map(Tensor.size, indices), strict=True)
        if set(sparse_axes) != {1} or not all(map(Tensor.is_contiguous, values)):
            return None
        numbers = torch.cat(indices, 1).numpy()[0]
        return HostRows(numbers, list(counts), values, layouts)

    def summing_order(self, grad: Tensor) -> NumpyArray:
        order: NumpyArray = private.sparse_indices(grad)[0].sort().indices.numpy()  # not stable
        return order

    def join_rows(self, tensors: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
        joined = torch.cat(list(tensors))
        return joined, joined.split_with_sizes([tensor.shape[0] for tensor in tensors])

    def take_rows(self, tensor: Tensor, rows: Any) -> Tensor:
        return tensor[rows] if isinstance(rows, tuple) else tensor.index_select(0, rows)


BACKEND = TorchBackend()
