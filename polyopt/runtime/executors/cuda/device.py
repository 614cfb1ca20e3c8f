"""All that the engine asks of CuPy. Streams are the framework's own, known by their handles."""

import ctypes
import functools
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from cuda.pathfinder import load_nvidia_dynamic_lib
from cupy import cuda
from cupy.cuda import driver, nvrtc, runtime

from polyopt.compiler.cuda.kernel import (
    ARGUMENT_WORDS,
    BLOCK,
    OPTIONS,
    UPLOAD,
    UPLOAD_WORDS,
    Nests,
    print_kernel,
)
from polyopt.compiler.ir import NotFusableError
from polyopt.compiler.loops import Kernel

# Memory that queued work uses, and the event that frees it. The garbage collector adds to this
# at any moment, so it has no lock.
_held: dict[object, tuple[Any, object]] = {}


def select(index: int) -> int:
    """Make a GPU this thread's current one, for the calls below. Return the one that was."""
    before: int = runtime.getDevice()
    runtime.setDevice(index)  # This also gives a new thread its context.
    return before


def restore(before: int, index: int) -> None:
    if before != index:
        runtime.setDevice(before)


@contextmanager
def using(index: int) -> Iterator[None]:
    before = select(index)
    try:
        yield
    finally:
        restore(before, index)


@contextmanager
def compiled(source: str, architecture: str) -> Iterator[int]:
    """Yield NVRTC's program. `cupy.RawKernel` would not do: it flushes subnormals to zero."""
    load_nvidia_dynamic_lib("nvrtc")  # CuPy 13 does not find the one that pip installs.
    program = nvrtc.createProgram(source, "polyopt.cu", [], [])
    try:
        try:
            nvrtc.compileProgram(program, [*OPTIONS, "-w", f"--gpu-architecture={architecture}"])
        except nvrtc.NVRTCError as error:
            log = nvrtc.getProgramLog(program).strip()
            raise NotFusableError(f"NVRTC could not compile for {architecture} ({log})") from error
        yield program
    finally:
        nvrtc.destroyProgram(program)


def _load_module(source: str, index: int) -> int:
    with compiled(source, f"sm_{cuda.Device(index).compute_capability}") as program:
        module: int = driver.moduleLoadData(nvrtc.getCUBIN(program))
    return module


def _load(source: str, names: list[str], index: int) -> tuple[int, ...]:
    """Modules are never unloaded, so a CUDA graph may keep their functions."""
    try:
        with using(index):
            module = _load_module(source, index)
            return tuple(driver.moduleGetFunction(module, name) for name in names)
    except NotFusableError:
        raise
    except (RuntimeError, OSError) as error:  # CUDA's own errors, and libraries that are missing
        raise NotFusableError(f"CuPy could not load a kernel on cuda:{index} ({error})") from error


@functools.cache
def load_kernel(
    kernel: Kernel, grad: int | None, nests: Nests, strided: bool, index: int
) -> tuple[int, ...]:
    """Return each sweep's function on GPU number `index`."""
    names = [f"sweep{at}" for at in range(len(kernel.sweeps))]
    return _load(print_kernel(kernel, grad, nests, strided), names, index)


@functools.cache
def load_upload(index: int) -> int:
    return _load(UPLOAD, ["upload"], index)[0]


def is_capturing(stream: int) -> bool:
    return bool(runtime.streamIsCapturing(stream))


def launch(kernels: Iterable[tuple[int, int]], argument: bytes, stream: int) -> None:
    """Queue functions, each with its number of blocks. Their one argument is copied at once."""
    pointer = ctypes.c_char_p(argument.ljust(8 * ARGUMENT_WORDS, b"\0"))
    pointers = ctypes.addressof(pointer)
    for function, blocks in kernels:
        driver.launchKernel(function, blocks, 1, 1, BLOCK, 1, 1, 0, stream, pointers, 0)


def upload(address: int, words: bytes, index: int, stream: int) -> None:
    """Queue a copy to the GPU, in the arguments of a kernel.

    Unlike a memcpy, that needs no pinned memory, never waits, and is kept whole in a CUDA graph.
    """
    kernels = [(load_upload(index), ARGUMENT_WORDS // BLOCK)]
    for start in range(0, len(words), 8 * UPLOAD_WORDS):
        piece = words[start : start + 8 * UPLOAD_WORDS]
        launch(kernels, struct.pack("2q", address + start, len(piece) // 8) + piece, stream)


def new_event() -> Any:
    return cuda.Event(disable_timing=True)


def descriptor(event: Any, stream: int) -> None:
    runtime.eventRecord(event.ptr, stream)


def follow(stream: int, event: Any) -> None:
    """Make a stream, and not the host, wait for an event."""
    runtime.streamWaitEvent(stream, event.ptr)


def hold_until(event: Any, memory: object) -> None:
    """Keep memory until an event is done.

    An allocator hands freed memory out again at once, trusting that one stream does all the work.
    """
    _held[object()] = event, memory


def hold(memory: object, stream: int) -> Any:
    """Keep memory until the work now queued on a stream is done. Return the event of that."""
    event = new_event()
    descriptor(event, stream)
    hold_until(event, memory)
    return event


def release_finished() -> None:
    """Let go of what need no longer be held. This would invalidate a capture."""
    for key, (event, _) in _held.copy().items():
        if event.done:
            _held.pop(key, None)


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
