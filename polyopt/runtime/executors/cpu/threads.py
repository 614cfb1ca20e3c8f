"""Run a job on several threads, without the GIL."""

import ctypes
import functools
import os
import queue
import threading
from collections.abc import Callable
from typing import Any

from polyopt.runtime.executors.cpu.jit import runtime

_TaskLoop = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class _Pool:
    """Helpers that join a job if they wake in time. The caller never waits for one to start."""

    def __init__(self, forked: bool = False) -> None:
        self.forked = forked
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._size = 0

    def _serve(self, assist: Callable[[Any], None]) -> None:
        while True:
            assist(self._jobs.get())

    def invite(self, job: Any, helpers: int) -> None:
        while self._size < helpers:
            self._size += 1
            assist = _TaskLoop(runtime().assist)
            threading.Thread(
                target=self._serve, args=(assist,), name="polyopt", daemon=True
            ).start()
        for _ in range(helpers):
            self._jobs.put(job)


_pool = _Pool()
if hasattr(os, "register_at_fork"):
    # A child has none of its parent's threads, and OpenMP would wait for them for ever.
    os.register_at_fork(after_in_child=functools.partial(_Pool.__init__, _pool, forked=True))


@functools.cache
def _openmp_parallel(library: str) -> Any:
    """Find the entry point of the OpenMP runtime that `library` is linked to, if it has one."""
    parallel = getattr(ctypes.CDLL(library), "GOMP_parallel", None)
    if parallel is not None:
        parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
        parallel.restype = None
    return parallel


def launch(job: Any, threads: int, openmp_library: str | None) -> None:
    """Return when every task of `job`, a ctypes array, is done."""
    loops = runtime()
    if threads > 1:
        parallel = openmp_library and not _pool.forked and _openmp_parallel(openmp_library)
        if parallel:
            parallel(loops.assist, job, threads, 0)
            return
    try:
        _pool.invite(job, threads - 1)
    finally:  # Even when interrupted, never leave a helper writing behind the caller's back.
        _TaskLoop(loops.lead)(job)
