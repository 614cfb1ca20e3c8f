"""All that the engine asks of CuPy. Streams are the framework's own, known by their handles."""

import ctypes
import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cupy import cuda
from cupy.cuda import driver, nvrtc, runtime

from polyopt.compiler.cuda.kernel import BLOCK, OPTIONS, print_kernel
from polyopt.compiler.sweeps import Kernel
from polyopt.dtypes import NumpyArray

_lock = threading.Lock()
_held: list[tuple[Any, object]] = []  # memory that queued work uses, and the event that frees it


@contextmanager
def using(index: int) -> Iterator[None]:
    """Make a GPU this thread's current one, for the calls below."""
    before = runtime.getDevice()
    runtime.setDevice(index)  # This also gives a new thread its context.
    try:
        yield
    finally:
        if before != index:
            runtime.setDevice(before)


@contextmanager
def compiled(source: str, architecture: str) -> Iterator[int]:
    """Yield NVRTC's program. `cupy.RawKernel` would not do: it flushes subnormals to zero."""
    program = nvrtc.createProgram(source, "polyopt.cu", [], [])
    try:
        try:
            nvrtc.compileProgram(program, [*OPTIONS, f"--gpu-architecture={architecture}"])
        except nvrtc.NVRTCError as error:
            raise RuntimeError(
                f"NVRTC could not compile a step for {architecture}. Use engine='eager'.\n"
                f"{nvrtc.getProgramLog(program)}"
            ) from error
        yield program
    finally:
        nvrtc.destroyProgram(program)


def _load_module(source: str, index: int) -> int:
    with compiled(source, f"sm_{cuda.Device(index).compute_capability}") as program:
        module: int = driver.moduleLoadData(nvrtc.getCUBIN(program))
    return module


@functools.cache
def load_kernel(kernel: Kernel, grad: int | None, index: int) -> tuple[int, ...]:
    """Return each sweep's function on the current GPU, which is number `index`."""
    module = _load_module(print_kernel(kernel, grad), index)
    return tuple(driver.moduleGetFunction(module, f"sweep{at}") for at in range(len(kernel.sweeps)))


def is_capturing(stream: int) -> bool:
    return bool(runtime.streamIsCapturing(stream))


def launch(function: int, blocks: int, argument: Any, stream: int) -> None:
    """Queue a kernel. Its one argument, a ctypes value, is copied at once."""
    pointers = (ctypes.c_void_p * 1)(ctypes.addressof(argument))
    grid, block = (blocks, 1, 1), (BLOCK, 1, 1)
    driver.launchKernel(function, *grid, *block, 0, stream, ctypes.addressof(pointers), 0)


def hold(memory: object, stream: int) -> Any:
    """Keep memory until the work now queued on a stream is done. Return the event of that.

    An allocator hands freed memory out again at once, trusting that one stream does all the work.
    """
    event = cuda.Event(disable_timing=True)
    runtime.eventRecord(event.ptr, stream)
    with _lock:
        _held[:] = [*(each for each in _held if not each[0].done), (event, memory)]
    return event


def follow(stream: int, event: Any) -> None:
    """Make a stream, and not the host, wait for an event."""
    runtime.streamWaitEvent(stream, event.ptr)


def upload(address: int, values: NumpyArray, stream: int) -> None:
    """Queue a copy of a contiguous array. A copy from memory that is not pinned might wait."""
    staged = cuda.alloc_pinned_memory(values.nbytes)
    ctypes.memmove(staged.ptr, values.ctypes.data, values.nbytes)
    runtime.memcpyAsync(address, staged.ptr, values.nbytes, runtime.memcpyHostToDevice, stream)
    hold(staged, stream)


class Readback:
    """A float32 on its way to the host."""

    def __init__(self, address: int, owner: object, stream: int) -> None:
        self._staged = cuda.alloc_pinned_memory(4)
        runtime.memcpyAsync(self._staged.ptr, address, 4, runtime.memcpyDeviceToHost, stream)
        self._event = hold((self._staged, owner), stream)

    def wait(self) -> float:
        """Wait for the copy, though not for anything that was queued after it."""
        self._event.synchronize()
        return ctypes.c_float.from_address(self._staged.ptr).value
