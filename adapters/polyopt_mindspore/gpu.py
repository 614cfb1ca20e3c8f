"""MindSpore's tensors as the CUDA engine needs them: on the GPU, at known addresses."""

from collections.abc import Sequence

import mindspore
from mindspore import ops
from mindspore._c_expression import TensorPy

from polyopt.backend import View
from polyopt.engines.dispatch import Engine
from polyopt.rule import Array
from polyopt.state import Spec
from polyopt_mindspore.backend import BACKEND, MindSporeBackend, device


def _gpu_of(tensor: Array) -> str:
    """Return the number of a tensor's GPU. It moves there when an operation first uses it."""
    if tensor.has_init:
        tensor.init_data()
    if not tensor.device.startswith("GPU:"):
        ops.assign(tensor, tensor)
    kind, _, number = str(tensor.device).partition(":")
    if kind != "GPU":
        raise RuntimeError(
            f"The CUDA engine needs tensors on the GPU, but MindSpore keeps one of shape "
            f"{tensor.shape} on {tensor.device}. Use engine='auto'. Nothing was updated."
        )
    return number


class GpuBackend(MindSporeBackend):
    def __reduce__(self) -> str:
        return "GPU_BACKEND"

    def view(self, tensor: Array) -> View:
        shape, dtype = self.spec(tensor)
        if 0 in shape:
            return View(shape, dtype, f"cuda:{mindspore.get_context('device_id')}")
        place = f"cuda:{_gpu_of(tensor)}"
        strides = tuple(tensor.itemsize * each for each in tensor.stride())
        return View(shape, dtype, place, TensorPy._data_ptr(tensor), strides)

    def addresses(self, tensors: Sequence[Array]) -> list[int]:
        # Asking for an address waits until MindSpore's threads have put their work on the stream.
        return [self.view(each).address for each in tensors]

    def empty(self, spec: Spec, like: Array) -> Array:
        return ops.zeros(spec.shape, getattr(mindspore, spec.dtype))

    def cuda_stream(self, index: int) -> int:
        return int(mindspore.runtime.current_stream().stream_ptr())


GPU_BACKEND = GpuBackend()


def backend_for(engine: Engine) -> MindSporeBackend:
    """Return the backend with which an optimizer steps."""
    return GPU_BACKEND if engine == "fused" and device() == "GPU" else BACKEND
