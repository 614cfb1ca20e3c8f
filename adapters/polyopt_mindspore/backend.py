"""MindSpore's tensors as the engines need them, and the device and mode that they run in."""

import contextlib
import functools
import importlib.util
import io
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import mindspore
import numpy as np
from mindspore import Parameter, Tensor, ops

from polyopt import FallbackWarning
from polyopt.adapter import (
    HOST,
    Array,
    Backend,
    Engine,
    NumpyArray,
    Spec,
    Stepper,
    View,
    numpy_dtype,
)
from polyopt_mindspore import private
from polyopt_mindspore.namespace import BITS, NAMESPACE, dtype_name

# In MindSpore 2.7.0, operations work on a copy of what `asnumpy` shows, even on the CPU. The
# tensor's address is that of the copy.
_DEVICE_COPIES = private.RELEASE == (2, 7, 0)
# MindSpore 2.7 has one switch for recording gradients in all threads. Steps that overlapped would
# leave it off.
_no_grad_lock = threading.RLock() if private.RELEASE < (2, 10) else contextlib.nullcontext()


@functools.cache
def device() -> str:
    """Start MindSpore, which fixes its device, and return that device's name."""
    # Under NumPy 2, the first arithmetic in a process prints a complaint and raises. Then it works.
    with contextlib.suppress(SystemError), contextlib.redirect_stderr(io.StringIO()):
        Tensor([1.0]) * 2.0
    target = mindspore.get_context("device_target")
    return HOST if target == "CPU" else str(target)


def parallel_mode() -> str:
    return str(mindspore.get_auto_parallel_context("parallel_mode"))


def may_divide_model() -> bool:
    """Whether the parallel mode lets a device hold only a part of the model."""
    return parallel_mode() not in ("stand_alone", "data_parallel")


def compiler_shards_parameters() -> bool:
    """Whether the compiler may divide parameters, or pipeline stages, between devices."""
    return parallel_mode().endswith("auto_parallel")


def compiler_may_slice() -> bool:
    """Whether a later graph may. `AutoParallel` sets the parallel mode only while it compiles."""
    return bool(mindspore.communication.GlobalComm.INITED) or compiler_shards_parameters()


def initialize(tensor: Array) -> None:
    """Give a lazy tensor its data. A slice keeps its mark, or it would be sliced again."""
    if tensor.has_init:
        if isinstance(tensor, Parameter):
            tensor.init_data(set_sliced=tensor.sliced)
        else:
            tensor.init_data()


def dtypes(tensors: Sequence[Array]) -> list[Any]:
    return list(map(private.dtype_of, tensors))


def shapes(tensors: Sequence[Array]) -> list[Any]:
    return list(map(private.shape_of, tensors))


def first_address(tensor: Array) -> int:
    """Return the address of the first element. MindSpore 2.7.0 leaves out a view's offset."""
    skipped = tensor.storage_offset() if _DEVICE_COPIES else 0
    return private.address_of(tensor) + int(skipped * tensor.itemsize)


def _make_device_copy(tensor: Array) -> None:
    if tensor.dtype == mindspore.bfloat16:
        tensor.view(tensor.shape)
    else:
        ops.assign(tensor, tensor)  # Unlike a view, this adopts the memory that is there.


def with_fixed_address(tensor: Array) -> Array:
    """Return the tensor, safe to hold the address of. In 2.7.0 its first view would move it."""
    if _DEVICE_COPIES and tensor.size and device() == HOST and not tensor.has_init:
        BACKEND.view(tensor)
        tensor.view(tensor.shape)
    return tensor


def _address_of_copy(tensor: Array) -> int:
    """Return the address in 2.7.0, where the first operation on a tensor makes its copy."""
    if not tensor.size or tensor.has_init:
        return 0
    if not private.address_of(tensor):
        _make_device_copy(tensor)
    return first_address(tensor)


class MindSporeBackend(Backend):
    """Tensors on any device. Only those on the CPU have addresses that kernels can use."""

    bits = BITS

    @property
    def xp(self) -> Any:
        device()
        return NAMESPACE

    def view(self, tensor: Array) -> View:
        shape, dtype = tuple(tensor.shape), dtype_name(tensor.dtype)
        if device() != HOST:  # There, tensors move to the device when an operation first uses them.
            return View(shape, dtype, device())
        initialize(tensor)
        if _DEVICE_COPIES and tensor.size and not private.has_device_memory(tensor):
            _make_device_copy(tensor)
        (address,), size = self.addresses([tensor]), tensor.itemsize
        return View(shape, dtype, HOST, address, tuple(size * each for each in tensor.stride()))

    def spec(self, tensor: Array) -> Spec:
        return Spec(tuple(tensor.shape), dtype_name(tensor.dtype))

    def addresses(self, tensors: Sequence[Array]) -> list[int]:
        if device() != HOST:
            return [0] * len(tensors)
        # Asking for an address waits for the queued operations.
        return list(map(_address_of_copy if _DEVICE_COPIES else private.address_of, tensors))

    def layouts(self, tensors: Sequence[Array]) -> object:
        return shapes(tensors), dtypes(tensors), list(map(private.strides_of, tensors))

    def empty(self, spec: Spec, like: Array) -> Array:
        if spec.dtype == "bfloat16":  # MindSpore cannot take NumPy 2's arrays of this type.
            return ops.cast(Tensor(np.zeros(spec.shape, np.float32)), mindspore.bfloat16)
        return with_fixed_address(Tensor.from_numpy(np.empty(spec.shape, spec.dtype)))

    def assign(self, target: Array, value: Array) -> None:
        value = self.xp.broadcast_to(ops.cast(value, target.dtype), target.shape)
        if target.dtype == mindspore.bfloat16 and device() == HOST:  # There is no kernel for it.
            self.write(target, self.borrow(value))
        else:
            ops.assign(target, value)

    def borrow(self, tensor: Array) -> NumpyArray:
        """Reading a Parameter that is lazily filled with one number leaves it lazy."""
        if tensor.has_init and (value := private.lazy_constant(tensor)) is not None:
            shape, dtype = self.spec(tensor)
            return np.broadcast_to(np.array(value, numpy_dtype(dtype)), shape)
        return super().borrow(tensor)

    def write(self, tensor: Array, array: Any) -> None:
        """Writing one number into such a Parameter leaves it lazy too."""
        if tensor.has_init:
            if np.ndim(array) == 0 and private.lazy_constant(tensor) is not None:
                private.set_lazy_constant(tensor, float(array))
                return
            initialize(tensor)
        super().write(tensor, array)

    def filler(self, tensor: Array) -> Callable[[float], None]:
        """Return a quick way to fill a tensor, good for as long as it keeps its memory."""
        if device() == HOST and not tensor.has_init:
            return self.borrow(with_fixed_address(tensor)).fill
        return functools.partial(self.write, tensor)

    def download(self, tensor: Array) -> NumpyArray:
        if tensor.dtype == mindspore.bfloat16:
            upcast = self.download(ops.cast(tensor, mindspore.float32))
            return upcast.astype(numpy_dtype("bfloat16"))
        return np.array(tensor.asnumpy())

    def upload(self, array: NumpyArray, like: Array) -> Array:
        if array.dtype.name == "bfloat16":
            return ops.cast(Tensor(array.astype(np.float32)), mindspore.bfloat16)
        return Tensor(array)

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        with _no_grad_lock, private.no_grad(), private.no_autocast():
            yield

    def widest_float(self, like: Array) -> str:
        return "float64" if device() in (HOST, "GPU") else "float32"

    def sparse(self, grads: Sequence[Array]) -> list[bool]:
        return [isinstance(grad, private.RowTensor) for grad in grads]

    def rows(self, grad: Array) -> tuple[Array, Array]:
        rows, positions = ops.unique(grad.indices)
        return rows, ops.unsorted_segment_sum(grad.values, positions, rows.shape[0])

    def take_rows(self, tensor: Array, rows: Array) -> Array:
        return ops.gather(tensor, rows, 0)

    def put_rows(self, tensor: Array, rows: Array, values: Array) -> None:
        if device() == HOST:  # MindSpore's own scatter copies the whole table there.
            self.borrow(tensor)[self.borrow(rows)] = self.borrow(values)
        else:
            ops.assign(tensor, ops.tensor_scatter_update(tensor, ops.expand_dims(rows, 1), values))


BACKEND = MindSporeBackend()


def _is_on_device(tensor: Array) -> bool:
    """Move a tensor to the device, as the first operation on it does, and say if it is there."""
    initialize(tensor)
    if not tensor.device.startswith(device()) or not private.address_of(tensor):
        ops.assign(tensor, tensor)
    return bool(tensor.device.startswith(device()))


class DeviceBackend(MindSporeBackend):
    """Tensors as kernels need them: on the GPU or on Ascend, at known addresses."""

    @property
    def launches_triton(self) -> bool:  # type: ignore[override]
        return device() == "Ascend"

    def view(self, tensor: Array) -> View:
        shape, dtype = self.spec(tensor)
        kind = "npu" if device() == "Ascend" else "cuda"
        place = f"{kind}:{mindspore.get_context('device_id')}"
        if 0 in shape or not _is_on_device(tensor):  # No kernel can reach it.
            return View(shape, dtype, place)
        strides = tuple(tensor.itemsize * each for each in tensor.stride())
        return View(shape, dtype, place, first_address(tensor), strides)

    def addresses(self, tensors: Sequence[Array]) -> list[int]:
        # Asking for an address waits until MindSpore's threads have put their work on the stream.
        return [self.view(each).address for each in tensors]

    def empty(self, spec: Spec, like: Array) -> Array:
        return ops.zeros(spec.shape, getattr(mindspore, spec.dtype))

    def cuda_stream(self, index: int) -> int:
        return private.stream_handle(mindspore.runtime.current_stream())


DEVICE_BACKEND = DeviceBackend()


def backend_for(engine: Engine) -> MindSporeBackend:
    """Return the backend with which an optimizer steps."""
    if (device(), engine) in (("GPU", "fused"), ("Ascend", "triton")):
        return DEVICE_BACKEND
    if engine != "auto" or mindspore.get_context("mode") == mindspore.GRAPH_MODE:
        return BACKEND
    if device() == "Ascend" and importlib.util.find_spec("triton"):
        return DEVICE_BACKEND
    if device() != "GPU":
        return BACKEND
    if importlib.util.find_spec("cupy") is None:
        _warn_without_kernels("they need CuPy, which polyopt[cuda12] or polyopt[cuda13] installs")
        return BACKEND
    return DEVICE_BACKEND


def uses_device_kernels(stepper: Stepper, param: Array) -> bool:
    """Whether "auto" steps with the CUDA or Triton kernels, which first have to pass a check."""
    if stepper.backend is not DEVICE_BACKEND:
        return False
    if reason := stepper.engine_choice.distrust(DEVICE_BACKEND.view(param).device, param):
        _warn_without_kernels(reason)
    return not reason


@functools.cache
def _warn_without_kernels(reason: str) -> None:
    message = f"The step runs as MindSpore's operations, not as our kernels, because {reason}."
    warnings.warn(message, FallbackWarning, stacklevel=2)
