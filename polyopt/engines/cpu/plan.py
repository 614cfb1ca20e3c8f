"""The tables that run one kernel over many tensors in one call."""

import ctypes
import math
from collections.abc import Sequence

import numpy as np

from polyopt.compiler.llvm.kernel import RecordLayout
from polyopt.compiler.sweeps import Kernel, Schedule
from polyopt.compiler.tape import NotFusableError
from polyopt.compiler.trace import GRAD
from polyopt.dtypes import FLOAT_SIZES, NumpyArray
from polyopt.engines.cpu.jit import compile_kernel, compile_transfer
from polyopt.engines.cpu.memory import any_overlap, memory_order, walk
from polyopt.engines.cpu.threads import launch
from polyopt.engines.roster import Member

# Tiles fix the order of every sum: changing one of these three changes results in the last bits.
TILE = 32768  # elements
_LONGEST_ROW = 4096
_FEWEST_REDUCED = 64  # A reduction's slabs are at most 1/64 as many numbers as the parameter.

_TILE_OVERHEAD = 256  # the cost of starting a tile, in elements
_WORK_A_THREAD = 4 * TILE
_IDENTITY = {"sum": 0.0, "mean": 0.0, "max": -math.inf, "min": math.inf}


def _tile_sizes(kernel: Kernel, extents: NumpyArray) -> NumpyArray:
    reduced = {axis for buffer in kernel.buffers for axis in buffer.reduced}
    sizes = np.ones_like(extents)
    for axis in reversed(range(kernel.rank)):
        wanted = np.maximum(TILE // sizes.prod(axis=1), _FEWEST_REDUCED if axis in reduced else 1)
        if axis == kernel.rank - 1 > 0:
            wanted = _LONGEST_ROW
        sizes[:, axis] = np.minimum(extents[:, axis], wanted)
    return sizes


def _starts(lengths: NumpyArray) -> NumpyArray:
    starts: NumpyArray = np.cumsum(lengths) - lengths
    return starts


class Plan:
    """With `flatten`, the kernel ignores axes, and members may differ in rank."""

    def __init__(self, schedule: Schedule, members: Sequence[Member], flatten: bool) -> None:
        kernel = self._kernel = schedule.kernel
        if any_overlap([member.views[number] for member in members for number in schedule.written]):
            raise NotFusableError("two parameters, or their state, share memory")
        self._layout = layout = RecordLayout.of(kernel)
        self._records = np.zeros((len(members), layout.width), np.int64)
        extents = self._records[:, layout.extents : layout.tile_sizes]
        for row, member in zip(extents, members, strict=True):
            shape = member.views[0].shape
            merged = [range(len(shape))] * kernel.rank if flatten else schedule.merged
            row[:] = [math.prod(shape[axis] for axis in axes) for axes in merged]
        sizes = _tile_sizes(kernel, extents)
        counts = -(-extents // sizes)
        self._records[:, layout.tile_sizes : layout.addresses] = np.hstack([sizes, counts])

        self._bind_arrays(schedule, members, extents)
        self._allocate_scratch(extents, counts)
        self._make_tasks(sizes, counts)
        self._grad_columns = [
            layout.addresses + at for at, n in schedule.arrays.items() if n == GRAD
        ]

    def _bind_arrays(
        self, schedule: Schedule, members: Sequence[Member], extents: NumpyArray
    ) -> None:
        kernel, layout = self._kernel, self._layout
        self._walks: list[NumpyArray] = []
        in_any_order = kernel.is_elementwise
        for record, lengths, member in zip(self._records, extents.tolist(), members, strict=True):
            order = memory_order(member.views[0]) if in_any_order else None
            for at, number in schedule.arrays.items():
                view, axes = member.views[number], kernel.buffers[at].axes
                if math.prod(view.shape) != math.prod(lengths[axis] for axis in axes):
                    raise NotFusableError("its state does not line up with the parameter's axes")
                record[layout.addresses + at] = view.address
                if route := walk(view, order):
                    if len(axes) < kernel.rank:
                        raise NotFusableError("state that is smaller than the parameter is strided")
                    transfer = compile_transfer(FLOAT_SIZES[view.dtype])
                    self._walks.append(np.array([transfer, *route], np.int64))
                    record[layout.walks + at] = self._walks[-1].ctypes.data

    def _allocate_scratch(self, extents: NumpyArray, counts: NumpyArray) -> None:
        self._partials: list[tuple[NumpyArray, float]] = []
        self._scratch: list[NumpyArray] = []
        for at, buffer in enumerate(self._kernel.buffers):
            if buffer.role == "array":
                continue
            slabs = counts[:, list(buffer.reduced)].prod(axis=1)
            lengths = extents[:, list(buffer.axes)].prod(axis=1) * slabs
            memory = np.empty(lengths.sum(), buffer.dtype)
            offsets = memory.itemsize * _starts(lengths)
            self._records[:, self._layout.addresses + at] = memory.ctypes.data + offsets
            self._scratch.append(memory)
            if buffer.role == "partial":
                self._partials.append((memory, _IDENTITY[buffer.reduction]))

    def _make_tasks(self, sizes: NumpyArray, counts: NumpyArray) -> None:
        records = self._records.ctypes.data + self._records.strides[0] * np.arange(len(sizes))
        self._tiles: list[NumpyArray] = []
        tasks: list[tuple[int, int, int, int]] = []
        self._work = 0
        for function, sweep in zip(compile_kernel(self._kernel), self._kernel.sweeps, strict=True):
            axes = list(sweep.axes)
            number = counts[:, axes].prod(axis=1)
            within = np.arange(number.sum()) - np.repeat(_starts(number), number)
            pairs = np.column_stack([np.repeat(records, number), within])
            cost = np.repeat(sizes[:, axes].prod(axis=1) + _TILE_OVERHEAD, number)
            # Small tensors share a task, so that threads seldom meet at the counter.
            firsts = np.unique(_starts(cost) // TILE, return_index=True)[1]
            edges = (pairs.ctypes.data + 16 * np.append(firsts, len(pairs))).tolist()
            earlier = len(tasks)
            tasks += [(function, edges[k], edges[k + 1], earlier) for k in range(len(firsts))]
            self._tiles.append(pairs)
            self._work += int(cost.sum())
        self._tasks = np.array(tasks, np.int64)
        self._tasks_address = self._tasks.ctypes.data

    def run(
        self, grads: list[int], numbers: list[float], threads: int, openmp_library: str | None
    ) -> None:
        """Run every sweep, with the gradients at these addresses."""
        for column in self._grad_columns:
            self._records[:, column] = grads
        for memory, identity in self._partials:
            memory.fill(identity)
        arguments = (ctypes.c_double * len(numbers))(*numbers)
        job = (ctypes.c_int64 * 5)(
            0, 0, len(self._tasks), self._tasks_address, ctypes.addressof(arguments)
        )
        launch(job, min(threads, 1 + self._work // _WORK_A_THREAD), openmp_library)
