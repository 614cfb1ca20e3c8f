"""Run an elementwise kernel on rows that lie anywhere in memory, each as a tensor of one tile."""

import ctypes
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from polyopt.compiler.descriptors import DescriptorLayout
from polyopt.compiler.ir import Operand
from polyopt.compiler.loops import LoopNest
from polyopt.model.arrays import NumpyArray
from polyopt.runtime.executors.cpu.jit import compile_kernel
from polyopt.runtime.executors.cpu.launcher import TILE, TILE_OVERHEAD, WORK_A_THREAD, launch


def prepare_rows(
    loops: LoopNest,
    lengths: NumpyArray,
    addresses: Mapping[Operand, NumpyArray],
    numbers: NumpyArray,
    threads: int,
    openmp_library: str | None = None,
) -> Callable[[], None]:
    """Row i has an operand at `addresses[operand][i]` and its numbers at the address `numbers[i]`.

    One thread takes the rows in order.
    """
    (function,) = compile_kernel(loops.kernel)
    layout, count = DescriptorLayout.of(loops.kernel), len(lengths)
    descriptors = np.zeros((count, layout.width), np.int64)
    descriptors[:, layout.extents] = descriptors[:, layout.tile_sizes] = lengths
    descriptors[:, layout.tile_counts] = 1
    descriptors[:, layout.numbers] = numbers
    for buffer, operand in loops.arrays.items():
        descriptors[:, layout.addresses + buffer] = addresses[operand]
    pairs = np.zeros((count, 2), np.int64)
    pairs[:, 0] = descriptors.ctypes.data + 8 * layout.width * np.arange(count)

    work = int(lengths.sum()) + TILE_OVERHEAD * count
    shares = min(count, 1 + work // TILE)
    first = pairs.ctypes.data
    edges = first + 16 * (np.arange(shares + 1) * count // max(shares, 1))
    chunks = np.zeros((shares, 4), np.int64)
    chunks[:, 0], chunks[:, 1], chunks[:, 2] = function, edges[:-1], edges[1:]
    job = (ctypes.c_int64 * 5)(0, 0, shares, chunks.ctypes.data, layout.numbers)
    threads = min(threads, 1 + work // WORK_A_THREAD)
    return partial(_run, job, threads, openmp_library, descriptors, pairs, chunks)


def _run(job: object, threads: int, openmp_library: str | None, *owners: NumpyArray) -> None:
    launch(job, threads, openmp_library)
