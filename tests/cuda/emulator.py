"""A GPU made of host memory, which takes the place of CuPy's calls to the driver.

Its streams are as lazy as a real one may be: nothing runs until someone waits for it. Memory is
poisoned when it is allocated and when it is freed.
"""

import ctypes
import functools
import hashlib
import subprocess
from collections import defaultdict, deque
from pathlib import Path

import numpy as np

from polyopt.arrays import ArrayBackend
from polyopt.backend import Backend

# A 16-byte access at another address stops the process, as it would stop a GPU.
_GXX = ["g++", "-std=c++17", "-shared", "-fPIC", "-pipe", "-ffp-contract=off", "-w"]
_GXX += ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
_GXX += ["-include", str(Path(__file__).with_name("shim.h")), "-x", "c++", "-"]


@functools.cache
def _build(source, folder):
    path = folder / f"{hashlib.sha256(source.encode()).hexdigest()}.so"
    subprocess.run([*_GXX, "-o", path], input=source + "LAUNCHER", text=True, check=True)
    return ctypes.CDLL(path)


class _Pinned:
    def __init__(self, size, graveyard):
        self._bytes = np.full(size, 0xFF, np.uint8)
        self.ptr = self._bytes.ctypes.data
        graveyard.append(self._bytes)

    def __del__(self):
        self._bytes.fill(0xFF)


class _Event:
    def __init__(self, gpu):
        self._gpu, self.ptr, self.done, self.stream = gpu, self, False, None

    def reach(self):
        while not self.done:
            self._gpu.queues[self.stream].popleft()()

    def synchronize(self):
        self._gpu.log.append("wait for an event")
        self.reach()


class Gpu:
    def __init__(self, folder):
        self.queues = defaultdict(deque)
        self.stream, self.device, self.capturing = 7, 0, False
        self.log = []
        self._folder, self._pinned = folder, []

    def install(self, monkeypatch):
        """Replace CuPy's functions. Each call must still suit the real one's signature."""
        from cupy import cuda

        from polyopt.engines.cuda import device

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
        replace(cuda.runtime, "streamIsCapturing", lambda stream: self.capturing)
        replace(cuda.runtime, "eventRecord", self._record)
        replace(cuda.runtime, "streamWaitEvent", lambda to, event: self.queue(to, event.reach))
        replace(cuda.runtime, "memcpyAsync", self._copy)
        replace(cuda.driver, "moduleGetFunction", lambda library, name: (library, name))
        replace(cuda.driver, "launchKernel", self._launch)
        replace(cuda, "alloc_pinned_memory", lambda size: _Pinned(size, self._pinned))
        monkeypatch.setattr(cuda, "Event", lambda disable_timing: _Event(self))
        monkeypatch.setattr(device, "_load_module", lambda text, index: _build(text, self._folder))
        monkeypatch.setattr(device, "load_kernel", functools.cache(device.load_kernel.__wrapped__))
        monkeypatch.setattr(device, "_held", [])

    def queue(self, stream, work):
        self.queues[stream].append(work)

    def synchronize(self):
        """Finish all work, that of the current stream first."""
        for queue in [self.queues[self.stream], *self.queues.values()]:
            while queue:
                queue.popleft()()

    def _record(self, event, stream):
        event.stream = stream
        self.queue(stream, lambda: setattr(event, "done", True))

    def _copy(self, target, source, size, kind, stream):
        self.log.append({1: "upload", 2: "read back"}[kind])
        self.queue(stream, lambda: ctypes.memmove(target, source, size))

    def _launch(self, function, *arguments):
        (library, name), (blocks, _, _, threads, _, _, _, stream, pointers, _) = function, arguments
        first = ctypes.c_void_p.from_address(pointers).value
        copied = ctypes.string_at(first, library.argument_size())
        self.log.append("launch")

        def run():
            assert not library.launch(getattr(library, name), blocks, threads, copied)

        self.queue(stream, run)


class OnGpu(ArrayBackend):
    """Passes NumPy's arrays off as the emulated GPU's. Those in `elsewhere` are on a second one."""

    def __init__(self, gpu):
        super().__init__(np.empty(0))
        self.gpu, self.elsewhere = gpu, []

    def view(self, tensor):
        index = int(any(tensor is each for each in self.elsewhere))
        return super().view(tensor)._replace(device=f"cuda:{index}")

    def layouts(self, tensors):
        return Backend.layouts(self, tensors)

    def empty(self, spec, like):
        array = super().empty(spec, like)
        array[...] = np.nan
        if any(like is each for each in self.elsewhere):
            self.elsewhere.append(array)
        return array

    def download(self, tensor):
        self.gpu.log.append("wait for the stream")
        self.gpu.synchronize()
        return tensor.copy()

    def cuda_stream(self, index):
        assert index == self.gpu.device
        return self.gpu.stream
