"""A GPU made of host memory, which takes the place of CuPy's calls to the driver.

Its streams are as lazy as a real one may be: nothing runs until someone waits for it. Memory is
poisoned when it is allocated and when it is freed.
"""

import contextlib
import ctypes
import functools
import hashlib
import math
import subprocess
import weakref
from collections import defaultdict, deque
from pathlib import Path
from typing import NamedTuple

import numpy as np

from polyopt.model.arrays import numpy_dtype
from polyopt.runtime import device_check
from polyopt.runtime.arrays import ArrayBackend
from polyopt.runtime.backend import Backend

_USUAL_STREAM = 7
_CAPTURING = 99  # the stream
_HERE = Path(__file__).parent
_GXX = ["g++", "-std=c++17", "-shared", "-fPIC", "-pipe", "-ffp-contract=off", "-w"]
# A wide access at an address that is no multiple of its size stops the process, as it would a GPU.
_CHECKED = ["-DMETERED=0", "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
# meter.cpp takes the place of the sanitizers' own libraries.
_METERED = ["-DMETERED=1", "-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0"]
_METERED += ["-fsanitize-coverage=trace-pc", "-nodefaultlibs"]


@functools.cache
def _meter(folder):
    path = folder / "meter.so"
    subprocess.run([*_GXX, "-O2", _HERE / "meter.cpp", "-o", path], check=True)
    return ctypes.CDLL(path, ctypes.RTLD_GLOBAL)


@functools.cache
def _build(source, folder, metered):
    path = folder / f"{hashlib.sha256(source.encode()).hexdigest()}-{metered}.so"
    # A GPU's threads share one argument, and copying it for each would take most of the time.
    source = source.replace("__grid_constant__ Arguments", "Arguments&") + "LAUNCHER"
    flags = [*(_METERED if metered else _CHECKED), "-include", _HERE / "shim.h", "-o", path]
    libraries = ["-lm", "-lc", "-lgcc"]
    subprocess.run([*_GXX, *flags, "-xc++", "-", *libraries], input=source, text=True, check=True)
    return ctypes.CDLL(path)


class Counts(NamedTuple):
    """What warps did. A warp runs a basic block once for all the lanes that reach it together."""

    blocks: int
    lane_blocks: int  # the same, counted for each lane that took part
    accesses: int  # loads and stores
    sectors: int  # of 32 bytes, which each of those touched, as if there were no cache

    @property
    def busy(self):
        return self.lane_blocks / (32 * self.blocks)


class CaptureError(AssertionError):
    """A call that CUDA forbids during a capture, or that a graph would not repeat."""


class _Pinned:
    def __init__(self, size, graveyard):
        self._bytes = np.full(size, 0xFF, np.uint8)
        self.ptr = self._bytes.ctypes.data
        graveyard.append(self._bytes)

    def __del__(self):
        self._bytes.fill(0xFF)


class _Mark:
    """One recording of an event."""

    def __init__(self, queue):
        self._queue, self.done = queue, False
        queue.append(lambda: setattr(self, "done", True))

    def reach(self):
        while not self.done:
            self._queue.popleft()()


class _Event:
    def __init__(self, gpu):
        gpu.created["event"] += 1
        self._gpu, self.ptr, self.mark = gpu, self, None

    @property
    def done(self):
        self._gpu.forbid_in_capture("querying an event")
        return not self.mark or self.mark.done

    def synchronize(self):
        self._gpu.forbid_in_capture("waiting for an event")
        self._gpu.log.append("wait for an event")
        self.mark.reach()


class Graph:
    def __init__(self, gpu):
        self._gpu, self.launches, self.pool = gpu, [], []

    def replay(self):
        """Other graphs may have used the memory that was allocated during the capture."""
        for memory in self.pool:
            self._gpu.queue(self._gpu.stream, functools.partial(memory.fill, np.nan))
        self._gpu.queues[self._gpu.stream].extend(self.launches)


class Gpu:
    engine = "fused"

    def __init__(self, folder):
        self.queues = defaultdict(deque)
        self.stream, self.device, self.graph = _USUAL_STREAM, 0, None
        self.log, self.created = [], defaultdict(int)
        self.lazy = True  # NumPy's arithmetic is on no stream, so a test that uses it clears this.
        self.metered = False  # Set it before the first kernel is loaded.
        self._folder, self._pinned = folder, []

    def backend(self):
        return OnGpu(self)

    def install(self, monkeypatch):
        """Replace CuPy's functions. Each call must still suit the real one's signature."""
        from cupy import cuda

        from polyopt.runtime.executors.cuda import device

        def replace(module, name, stand_in):
            # Compiled functions state their signature only in the first line of their docstring.
            listed = getattr(module, name).__doc__.partition("(")[2].partition(")")[0]
            required = [each for each in listed.split(",") if each and "=" not in each]

            def checked(*arguments):
                assert len(arguments) == len(required)
                return stand_in(*arguments)

            monkeypatch.setattr(module, name, checked)

        replace(cuda.runtime, "getDevice", lambda: self.device)
        replace(cuda.runtime, "setDevice", lambda index: setattr(self, "device", index))
        replace(cuda.runtime, "streamIsCapturing", lambda stream: stream == _CAPTURING)
        replace(cuda.runtime, "eventRecord", self._record)
        replace(cuda.runtime, "streamWaitEvent", self._follow)
        replace(cuda.runtime, "memcpyAsync", self._copy)
        replace(cuda.driver, "moduleGetFunction", lambda library, name: (library, name))
        replace(cuda.driver, "launchKernel", self._launch)
        replace(cuda, "alloc_pinned_memory", self._pin)
        monkeypatch.setattr(cuda, "Event", lambda disable_timing: _Event(self))
        monkeypatch.setattr(device, "_load_module", self._load)
        for name in ("load_kernel", "load_upload"):
            monkeypatch.setattr(device, name, functools.cache(getattr(device, name).__wrapped__))
        monkeypatch.setattr(device, "_held", {})
        monkeypatch.setattr(device_check, "verdicts", {})

    @contextlib.contextmanager
    def capture(self):
        """As torch does, finish all work, and then capture on a stream of its own."""
        self.synchronize()
        before, self.stream, self.graph = self.stream, _CAPTURING, Graph(self)
        try:
            yield self.graph
        finally:
            self.stream, self.graph = before, None

    def forbid_in_capture(self, what):
        if self.graph:
            raise CaptureError(f"{what} during a capture")

    def measure(self):
        """Finish all work, and return the counts of it."""
        counts = (ctypes.c_int64 * 4).in_dll(_meter(self._folder), "counts")
        counts[:] = [0] * 4
        self.synchronize()
        return Counts(*counts)

    def queue(self, stream, work):
        if stream == _CAPTURING:
            self.graph.launches.append(work)
        else:
            self.forbid_in_capture("work on another stream")
            self.queues[stream].append(work)
            if not self.lazy:
                self.synchronize()

    def synchronize(self):
        """Finish all work, that of the current stream first."""
        self.forbid_in_capture("waiting for the GPU")
        for queue in [self.queues[self.stream], *self.queues.values()]:
            while queue:
                queue.popleft()()

    def _load(self, source, index):
        assert index == self.device
        if self.metered:
            _meter(self._folder)
        return _build(source, self._folder, self.metered)

    def _pin(self, size):
        self.forbid_in_capture("allocating pinned memory")
        self.created["pinned memory"] += 1
        return _Pinned(size, self._pinned)

    def _record(self, event, stream):
        self.forbid_in_capture("recording an event for use outside the graph")
        event.mark = _Mark(self.queues[stream])

    def _follow(self, stream, event):
        self.forbid_in_capture("following an event from outside the graph")
        self.queue(stream, event.mark.reach)

    def _copy(self, target, source, size, kind, stream):
        assert kind == 2
        self.log.append("read back")
        self.queue(stream, lambda: ctypes.memmove(target, source, size))

    def _launch(self, function, *arguments):
        (library, name), (blocks, _, _, threads, _, _, _, stream, pointers, _) = function, arguments
        assert blocks > 0
        copied = ctypes.string_at(ctypes.c_void_p.from_address(pointers).value, 4096)
        self.log.append("upload" if name == "upload" else "launch")

        def run():
            assert not library.launch(getattr(library, name), blocks, threads, copied)

        self.queue(stream, run)


def allocate(shape, order=None, dtype="float32"):
    """Return ones whose axes lie in this order, aligned as a GPU's allocator would have them."""
    order, kind = list(order or range(len(shape))), numpy_dtype(dtype)
    block = np.ones(math.prod(shape) + 256, kind)
    flat = block[-block.ctypes.data % 256 // kind.itemsize :][: math.prod(shape)]
    return flat.reshape([shape[axis] for axis in order]).transpose(np.argsort(order).tolist())


class OnGpu(ArrayBackend):
    """Passes NumPy's arrays off as the emulated GPU's. Those in `elsewhere` are on a second one."""

    def __init__(self, gpu):
        super().__init__(np.empty(0))
        self.gpu, self.elsewhere, self.counting = gpu, [], False

    def view(self, tensor):
        index = int(any(tensor is each for each in self.elsewhere))
        return super().view(tensor)._replace(device=f"cuda:{index}")

    def layouts(self, tensors):
        return Backend.layouts(self, tensors)

    def empty(self, spec, like):
        strides = super().empty(spec, like).strides
        order = sorted(range(len(strides)), key=lambda axis: -strides[axis])
        array = allocate(spec.shape, order, spec.dtype)
        array[...] = 85 if array.dtype.kind in "iu" else np.nan
        if not array.ndim:  # A framework reuses freed memory, but only in its stream's order.
            reuse = functools.partial(array.base.fill, np.nan)
            weakref.finalize(array, self.gpu.queues[_USUAL_STREAM].append, reuse)
        if self.gpu.graph:
            self.gpu.graph.pool.append(array)
        if any(like is each for each in self.elsewhere):
            self.elsewhere.append(array)
        return array

    def assign(self, target, value):
        """Counters and rates are written in the stream's order. NumPy uses the rest at once."""
        if self.gpu.graph or (self.counting and not target.ndim):
            self.gpu.queue(self.gpu.stream, functools.partial(super().assign, target, value))
        else:
            super().assign(target, value)

    def is_capturing(self):
        return self.gpu.graph is not None

    def download(self, tensor):
        self.gpu.log.append("wait for the stream")
        self.gpu.synchronize()
        return tensor.copy()

    def cuda_stream(self, index):
        assert index == self.gpu.device
        return self.gpu.stream
