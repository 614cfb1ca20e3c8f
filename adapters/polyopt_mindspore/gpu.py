"""MindSpore's tensors as the CUDA engine needs them: on the GPU, at known addresses."""

import functools
import importlib.util
import warnings
from collections.abc import Sequence

import mindspore
from mindspore import ops

from polyopt import FallbackWarning
from polyopt.adapter import Array, Engine, Spec, Stepper, View
from polyopt_mindspore import private
from polyopt_mindspore.backend import BACKEND, MindSporeBackend, device, first_address


def _is_on_gpu(tensor: Array) -> bool:
    """Move a tensor to the GPU, as the first operation on it does, and say if it is there."""
    if tensor.has_init:
        tensor.init_data()
    if not tensor.device.startswith("GPU") or not private.address_of(tensor):
        ops.assign(tensor, tensor)
    return bool(tensor.device.startswith("GPU"))


class GpuBackend(MindSporeBackend):
    def __reduce__(self) -> str:
        return "GPU_BACKEND"

    def view(self, tensor: Array) -> View:
        shape, dtype = self.spec(tensor)
        place = f"cuda:{mindspore.get_context('device_id')}"
        if 0 in shape or not _is_on_gpu(tensor):  # No kernel can reach it.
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


GPU_BACKEND = GpuBackend()


def backend_for(engine: Engine) -> MindSporeBackend:
    """Return the backend with which an optimizer steps."""
    if device() != "GPU" or engine not in ("auto", "fused"):
        return BACKEND
    if engine == "fused":
        return GPU_BACKEND
    if mindspore.get_context("mode") == mindspore.GRAPH_MODE:
        return BACKEND
    if importlib.util.find_spec("cupy") is None:
        _warn("they need CuPy, which polyopt[cuda12] or polyopt[cuda13] installs")
        return BACKEND
    return GPU_BACKEND


def takes_kernels(stepper: Stepper, param: Array) -> bool:
    """Whether "auto" steps with the CUDA kernels, which first have to pass a check."""
    if stepper.backend is not GPU_BACKEND:
        return False
    if reason := stepper.engine_choice.distrust(GPU_BACKEND.view(param).device, param):
        _warn(reason)
    return not reason


@functools.cache
def _warn(reason: str) -> None:
    message = f"The step runs as MindSpore's operations, not as CUDA kernels, because {reason}."
    warnings.warn(message, FallbackWarning, stacklevel=2)
