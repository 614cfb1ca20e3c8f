"""Steps whose loss scale, and the verdict on whether to skip them, are still on the GPU.

The kernels read both, and the host counts the step as taken. The verdict is copied back in the
background. It is needed at the next step, by when the GPU has that step's passes queued, so
waiting for it never leaves the GPU idle. If the step was skipped, the counts go back then.

Reading an optimizer's state waits for the verdict too. A scaled step itself waits for the stream if
it creates state, or has sparse gradients, matrix products, DTensors or several GPUs.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from polyopt.model.groups import ParamGroup, Work
from polyopt.model.state import ParamState
from polyopt.rule import Array
from polyopt.runtime.backend import Backend, cuda_index, is_accelerator


class LossScale(NamedTuple):
    """A gradient scaler's tensors, of one element each."""

    scale: Array | None  # by which to divide the gradients
    skip: Array  # not zero if they overflowed


class Guard(NamedTuple):
    """The same, as a kernel reads them."""

    device: str
    scale: int
    skip: int
    owner: LossScale


def guard_of(backend: Backend, scaling: LossScale, on_host_too: bool) -> Guard | None:
    """Return None unless both are float32 on one accelerator."""
    skip = backend.view(scaling.skip)
    scale = skip._replace(address=0) if scaling.scale is None else backend.view(scaling.scale)
    reachable = is_accelerator(skip.device) or on_host_too
    if not reachable or scale.device != skip.device or {scale.dtype, skip.dtype} != {"float32"}:
        return None
    return Guard(skip.device, scale.address, skip.address, scaling)


class PendingSkip:
    """A step that is about to be queued, and the progress to go back to if it is skipped."""

    def __init__(
        self, backend: Backend, guard: Guard, states: Iterable[ParamState], with_cupy: bool
    ) -> None:
        self._before = [(state, state.step, state.scalars) for state in states]
        index = cuda_index(guard.device)
        if index is None or not with_cupy:
            self._wait = backend.read_later(guard.owner.skip)
            return
        from polyopt.runtime.executors.cuda import device  # CuPy loads with the first kernel.

        with device.using(index):
            self._wait = device.Readback(guard.skip, guard, backend.cuda_stream(index)).wait

    def synchronize(self) -> None:
        if self._wait():
            for state, step, scalars in self._before:
                state.step, state.scalars = step, scalars


def with_loss_scale(work: Work, scale: float) -> Work:
    """Return the work for gradients that are `scale` times too large."""

    def scaled(group: ParamGroup) -> ParamGroup:
        loss_scale = scale * group.preprocessing.loss_scale
        return replace(group, preprocessing=replace(group.preprocessing, loss_scale=loss_scale))

    return [(scaled(group), grads) for group, grads in work]
