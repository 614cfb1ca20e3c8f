"""Run one kernel over many tensors in one call, on several threads and without the GIL."""

import array
import ctypes
import functools
import itertools
import math
import os
import queue
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from polyopt.compiler.loops import Kernel, LoopNest
from polyopt.model.arrays import NumpyArray
from polyopt.runtime.backend import usable_cores
from polyopt.runtime.executors.cpu.jit import (
    compile_kernel,
    compile_strided,
    compile_transfer,
    runtime,
)
from polyopt.runtime.executors.tables import Tables, Tiling, starts
from polyopt.runtime.operands import Operands

TILE = 32768  # elements
_TILING = Tiling(TILE, longest_row=4096, longest_column=TILE, fewest_reduced=64)
TILE_OVERHEAD = 256  # the cost of starting a tile, in elements
WORK_A_THREAD = 4 * TILE
_WAVE_A_THREAD = 8 * TILE
# A long chunk keeps the processor's prefetcher going, and many let the threads finish together.
_LONGEST_CHUNK, _CHUNKS_A_THREAD = 16 * TILE, 16
_Job = ctypes.c_int64 * 5
_IDENTITY = {"sum": 0.0, "mean": 0.0, "max": -math.inf, "min": math.inf}


class CpuLauncher:
    """With `flatten`, the kernel ignores axes, and parameters may differ in rank."""

    def __init__(self, loops: LoopNest, params: Sequence[Operands], flatten: bool) -> None:
        tables = Tables(loops, params, flatten, _TILING)
        self._descriptors, self._numbers_column = tables.descriptors, tables.layout.numbers
        self._numbers = self._descriptors[:, self._numbers_column]
        self._grads: list[int] = []
        self._grad_column = None if tables.grad is None else tables.layout.addresses + tables.grad
        self._walks: list[NumpyArray] = []
        for cell, dtype, route in tables.walks:
            self._walks.append(np.array([compile_transfer(dtype), *route], np.int64))
            self._descriptors[cell] = self._walks[-1].ctypes.data
        self._allocate_scratch(tables)
        self._make_chunks(loops.kernel, tables)

    def _allocate_scratch(self, tables: Tables) -> None:
        self._partials: list[tuple[NumpyArray, float]] = []
        self._scratch: list[NumpyArray] = []
        for column, buffer, lengths in tables.scratch():
            memory = np.empty(lengths.sum(), buffer.dtype)
            self._descriptors[:, column] = memory.ctypes.data + memory.itemsize * starts(lengths)
            self._scratch.append(memory)
            if buffer.role == "partial":
                self._partials.append((memory, _IDENTITY[buffer.reduction]))

    def _make_chunks(self, kernel: Kernel, tables: Tables) -> None:
        rows = np.arange(len(self._descriptors))
        descriptors = self._descriptors.ctypes.data + self._descriptors.strides[0] * rows
        functions = compile_strided(kernel) if tables.walks else compile_kernel(kernel)
        sweeps = [
            (function, tables.tile_counts(sweep), tables.tile_elements(sweep) + TILE_OVERHEAD)
            for function, sweep in zip(functions, kernel.sweeps, strict=True)
        ]
        self._work = sum(int(numbers @ costs) for _, numbers, costs in sweeps)
        # A few tensors go through all their sweeps together, while they are still in cache.
        sizes = np.max(
            [np.zeros_like(rows), *(numbers * costs for _, numbers, costs in sweeps)], axis=0
        )
        waves = starts(sizes) // (_WAVE_A_THREAD * usable_cores())
        if len(sweeps) == 1:
            waves[:] = 0
        self._tiles: list[NumpyArray] = []
        chunks: list[tuple[int, int, int, int]] = []
        for wave in np.split(rows, np.flatnonzero(np.diff(waves)) + 1):
            for function, numbers, costs in sweeps:
                number = numbers[wave]
                within = np.arange(number.sum()) - np.repeat(starts(number), number)
                pairs = np.column_stack([np.repeat(descriptors[wave], number), within])
                # Small tensors share a chunk, so that threads seldom meet at the counter.
                cost = np.repeat(costs[wave], number)
                share = int(cost.sum()) // (_CHUNKS_A_THREAD * usable_cores())
                size = min(max(share, TILE), _LONGEST_CHUNK)
                firsts = np.unique(starts(cost) // size, return_index=True)[1]
                edges = (pairs.ctypes.data + 16 * np.append(firsts, len(pairs))).tolist()
                earlier = len(chunks)
                chunks += [(function, edges[k], edges[k + 1], earlier) for k in range(len(firsts))]
                self._tiles.append(pairs)
        self._chunks = np.array(chunks, np.int64)
        self._chunks_address = self._chunks.ctypes.data

    def prepare(
        self,
        grads: list[int],
        numbers: Sequence[Sequence[float]],
        rows: NumpyArray | None,
        threads: int,
        openmp_library: str | None,
    ) -> Callable[[], None]:
        """Return what runs every sweep, with the gradients at these addresses."""
        values = array.array("d", [*itertools.chain(*numbers), 0.0])
        places: Any = values.buffer_info()[0]
        if rows is not None:
            firsts = itertools.accumulate([8 * len(each) for each in numbers[:-1]], initial=places)
            places = np.array([*firsts, 0], np.int64)[rows]
        threads = min(threads, 1 + self._work // WORK_A_THREAD)
        return partial(self._run, grads, values, places, threads, openmp_library)

    def _run(
        self, grads: list[int], values: object, places: Any, threads: int, library: str | None
    ) -> None:
        """`values` owns the memory at `places`."""
        if self._grad_column is not None and grads is not self._grads and grads != self._grads:
            self._descriptors[:, self._grad_column] = np.fromiter(grads, np.int64, len(grads))
            self._grads = grads
        self._numbers[:] = places
        for memory, identity in self._partials:
            memory.fill(identity)
        job = _Job(0, 0, len(self._chunks), self._chunks_address, self._numbers_column)
        launch(job, threads, library)


_ChunkLoop = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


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
            assist = _ChunkLoop(runtime().assist)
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


@functools.cache
def _chunk_loops() -> tuple[Callable[[Any], None], int]:
    """Return the calling thread's loop over a job's chunks, and the address of a helper's."""
    loops = runtime()
    return _ChunkLoop(loops.lead), loops.assist


def launch(job: Any, threads: int, openmp_library: str | None) -> None:
    """Return when every chunk of `job`, a ctypes array, is done."""
    lead, assist = _chunk_loops()
    if threads <= 1:
        lead(job)
    elif parallel := openmp_library and not _pool.forked and _openmp_parallel(openmp_library):
        parallel(assist, job, threads, 0)
    else:
        try:
            _pool.invite(job, threads - 1)
        finally:  # Even when interrupted, never leave a helper writing behind the caller's back.
            lead(job)
