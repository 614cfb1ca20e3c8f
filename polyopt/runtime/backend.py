"""What the engines need from an array library. Each adapter implements it."""

import abc
import contextlib
import functools
import math
import operator
import os
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from polyopt.model.arrays import NumpyArray, Shape, Spec, is_half, numpy_dtype, working_dtype
from polyopt.model.quantize import Bits
from polyopt.rule import Array, Namespace
from polyopt.runtime.unsafe import ExchangeTable

FREED = " (without memory)"  # ends the device of a tensor whose storage was given back
HOST = "cpu"
_CACHE_BYTES = 16 * 2**20
_MOST_THREADS = 32  # Memory bandwidth runs out well before this.


@functools.cache
def cuda_index(device: str) -> int | None:
    """Return the number in "cuda:0", the name for plain memory on an NVIDIA GPU."""
    kind, _, number = device.partition(":")
    return int(number) if kind == "cuda" and number.isdigit() else None


@functools.cache
def is_accelerator(device: str) -> bool:
    """Whether this is plain memory of NVIDIA's, AMD's or Intel's GPUs or of Ascend, as "hip:0"."""
    kind, _, number = device.partition(":")
    return kind in ("cuda", "hip", "xpu", "npu") and number.isdigit()


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_THREADS)


class View(NamedTuple):
    """Where a tensor's elements lie. Strides are in bytes, and known only if it is addressable."""

    shape: Shape
    dtype: str
    device: str
    address: int = 0
    strides: Shape = ()

    @property
    def spec(self) -> Spec:
        return Spec(self.shape, self.dtype)

    @property
    def addressable(self) -> bool:
        """Whether a kernel could reach it. The host and all GPUs share one range of addresses."""
        return self.device == HOST or (self.address != 0 and is_accelerator(self.device))

    def transposed(self) -> "View":
        return self._replace(shape=self.shape[::-1], strides=self.strides[::-1])

    def numpy(self, owner: Array = None) -> NumpyArray:
        """Borrow host memory. The array is valid only while `owner` keeps that memory."""
        dtype = numpy_dtype(self.dtype)
        if 0 in self.shape:
            return np.empty(self.shape, dtype)
        interface = {
            "version": 3,
            "data": (self.address, False),
            "shape": self.shape,
            "strides": self.strides,
            "typestr": f"|V{dtype.itemsize}",
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).view(dtype)


class HostRows(NamedTuple):
    """Sparse gradients as they lie in host memory. A row may come several times."""

    numbers: NumpyArray  # of all their rows, end to end
    counts: list[int]
    values: list[Array]  # contiguous
    layouts: list[Any]  # each changes with the shape of a row, its dtype or its device


class Backend(abc.ABC):
    """One framework's tensors."""

    xp: Namespace
    bits: Bits  # for compact state and stochastic rounding
    # A library whose OpenMP threads should run our kernels, since they would compete with ours.
    openmp_library: str | None = None
    launches_triton = False  # whether Triton's driver follows its accelerators and streams

    @abc.abstractmethod
    def view(self, tensor: Array) -> View:
        """Describe one tensor."""

    @abc.abstractmethod
    def addresses(self, tensors: Sequence[Array]) -> list[int]:
        """Return each tensor's address, as quickly as possible."""

    @abc.abstractmethod
    def empty(self, spec: Spec, like: Array) -> Array:
        """Allocate on the device of `like`."""

    @abc.abstractmethod
    def assign(self, target: Array, value: Array) -> None:
        """Overwrite `target` in place, converting the dtype."""

    @abc.abstractmethod
    def download(self, tensor: Array) -> NumpyArray:
        """Copy a tensor that is not in host memory."""

    @abc.abstractmethod
    def upload(self, array: NumpyArray, like: Array) -> Array:
        """Copy an array to the device of `like`."""

    def for_rule(self, tensor: Array) -> Array:
        """Return a tensor with the attributes of the array API, for a rule that is not traced."""
        return tensor

    def is_half(self, tensor: Array) -> bool:
        """Whether a tensor is float16 or bfloat16. It may have no shape yet."""
        return is_half(self.spec(tensor).dtype)

    def layouts(self, tensors: Sequence[Array]) -> object:
        """Return a value that changes if a shape, stride, dtype or device does."""
        return [self.view(each)._replace(address=0) for each in tensors]

    def watch(self, tensors: Sequence[Array]) -> Callable[[Sequence[Array]], bool]:
        """Return a test, run at every step, of whether tensors are laid out as these are now."""
        before = self.layouts(tensors)
        return lambda now: self.layouts(now) == before

    def exchange_table(self, tensors: Sequence[Array]) -> ExchangeTable | None:
        """Return how compiled code can read all these tensors, in place of `watch`, if it can."""
        return None

    def operand(self, tensor: Array) -> Array:
        """Return a tensor in the form that `view` describes, for `xp` to compute with."""
        return tensor

    def stepping(self) -> contextlib.AbstractContextManager[Any]:
        """Return a context with no autograd, no autocast and no queued work on the host."""
        return contextlib.nullcontext()

    def mark_written(self, tensors: Sequence[Array]) -> None:  # noqa: B027
        """Tell autograd that these tensors were changed behind its back."""

    def cuda_stream(self, index: int) -> int:
        """Return the handle of the stream on which the framework now queues work for a GPU."""
        raise NotImplementedError

    def on_device(self, like: Array) -> contextlib.AbstractContextManager[Any]:
        """Return a context in which a tensor's device is the current one."""
        return contextlib.nullcontext()

    def read_later(self, tensor: Array) -> Callable[[], float]:
        """Start copying one number to the host. Return what waits for that copy alone."""
        value = float(self.read(tensor).item())
        return lambda: value

    def threads(self) -> int:
        return usable_cores()

    def is_capturing(self) -> bool:
        """Whether operations are now being recorded, to be replayed without Python."""
        return False

    def widest_float(self, like: Array) -> str:
        """Return the type in which a tensor's device should do scalar arithmetic."""
        return "float64"

    def is_plain(self, tensor: Array) -> bool:
        """Whether a tensor can be joined with others, as a distributed one cannot."""
        return True

    def sum_of_squares(self, tensors: Sequence[Array]) -> Array:
        """Return a 0-d sum over tensors of one type and device, in float32 or wider."""
        xp = self.xp
        dtype = getattr(xp, working_dtype(self.spec(tensors[0]).dtype))
        wide = (x if x.dtype == dtype else xp.astype(x, dtype) for x in map(self.operand, tensors))
        return functools.reduce(operator.add, (xp.sum(x * x) for x in wide))

    def apply_to_lists(self, op: str, in_place: bool, *operands: Any) -> Sequence[Array]:
        """Apply an operation of `compiler.lists` to lists of tensors and to numbers, if possible.

        A factor comes last. A later operand of a binary operation, and the factor of a product or
        quotient, may be a list with one number for each tensor. "lerp" stands for "blend", as
        x + s * (y - x).
        """
        raise NotImplementedError

    def assign_all(self, targets: Sequence[Array], values: Sequence[Array]) -> None:
        for target, value in zip(targets, values, strict=True):
            self.assign(target, value)

    def split(self, flat: Array, shapes: Sequence[Shape]) -> Sequence[Array] | None:
        """Return tensors that share the memory of consecutive pieces of a 1-d one."""
        return None

    def piece(self, tensor: Array, index: tuple[Any, ...]) -> Array:
        """Return a view, given integers and slices. Only `split` and divided tensors need it."""
        return tensor[index]

    def carve(self, buffer: Array, start: int, spec: Spec) -> Array:
        """Return a contiguous tensor in the memory of a 1-d tensor of bytes, from `start` on."""
        stop = start + math.prod(spec.shape) * numpy_dtype(spec.dtype).itemsize
        return self.xp.reshape(self.bits.view(buffer[start:stop], spec.dtype), spec.shape)

    def join(self, tensors: Sequence[Array]) -> Array | None:
        """Move these very tensors' memory into consecutive pieces of a new 1-d one, if it can."""
        return None

    def stack(self, tensors: Sequence[Array]) -> Array:
        """Copy tensors of one shape along a new first axis. Without this each goes alone."""
        raise NotImplementedError

    def unstack(self, tensor: Array) -> Sequence[Array]:
        return [tensor[at, ...] for at in range(tensor.shape[0])]

    def most_stacked(self, like: Array, size: int) -> int:
        """Return how many matrices to multiply at once, if each needs `size` bytes meanwhile."""
        return max(_CACHE_BYTES // size, 1) if self.view(like).device == HOST else 2**31

    def multiplies_bfloat16(self, like: Array) -> bool:
        """Whether a tensor's device multiplies bfloat16 matrices faster than float32 ones."""
        return False

    def multiplies_in_panels(self, like: Array) -> bool:
        """Whether slices are views, and multiply about as quickly as whole matrices do."""
        return False

    def add_product(self, z: Array, x: Array, y: Array, beta: float, alpha: float) -> Array:
        """Return `beta * z + alpha * (x @ y)`, for matrices or stacks of them."""
        return (z if beta == 1 else beta * z) + (x @ y if alpha == 1 else alpha * (x @ y))

    def cond(
        self,
        condition: Array,
        if_true: Callable[[], list[Array]],
        if_false: Callable[[], list[Array]],
    ) -> list[Array]:
        """Return the arrays of one branch. A library without conditionals runs both."""
        return [self.xp.where(condition, *pair) for pair in zip(if_true(), if_false(), strict=True)]

    def sparse(self, grads: Sequence[Array]) -> list[bool]:
        """Say of each gradient whether it holds some rows only."""
        return [False] * len(grads)

    def rows(self, grad: Array) -> tuple[Array, Array]:
        """Return a sparse gradient's distinct row numbers, and the summed values of each."""
        raise NotImplementedError

    def host_rows(self, grads: Sequence[Array]) -> HostRows | None:
        """Describe sparse gradients without copying their values, if all of them allow it."""
        return None

    def summing_order(self, grad: Array) -> NumpyArray | None:
        """Return the order in which `rows` adds up a host gradient's rows, if not as they come."""
        return None

    def take_rows(self, tensor: Array, rows: Array) -> Array:
        return tensor[rows]

    def put_rows(self, tensor: Array, rows: Array, values: Array) -> None:
        tensor[rows] = values

    def join_rows(self, tensors: Sequence[Array]) -> tuple[Array, Sequence[Array]] | None:
        """Concatenate tensors and return a view of each one's rows too, if the library can."""
        return None

    def spec(self, tensor: Array) -> Spec:
        return self.view(tensor).spec

    def zero(self, tensor: Array) -> None:
        """Fill a new tensor on the host with zeros."""
        self.write(tensor, 0.0)

    def borrow(self, tensor: Array) -> NumpyArray:
        """Return a tensor's values for reading at once, without a copy where that is possible."""
        view = self.view(tensor)
        return view.numpy(tensor) if view.device == HOST else self.download(tensor)

    def read(self, tensor: Array) -> NumpyArray:
        """Return a contiguous copy of a tensor's values."""
        view = self.view(tensor)
        return view.numpy().copy() if view.device == HOST else self.download(tensor)

    def write(self, tensor: Array, array: Any) -> None:
        """Overwrite a tensor with a NumPy array or a number, converting the dtype."""
        view = self.view(tensor)
        if view.device == HOST:
            np.copyto(view.numpy(), array, casting="unsafe")
        else:
            values = np.broadcast_to(array, view.shape).astype(numpy_dtype(view.dtype))
            self.assign(tensor, self.upload(values, tensor))
