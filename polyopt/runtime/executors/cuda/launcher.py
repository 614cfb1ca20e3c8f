"""The tables that run one kernel over many tensors, with one launch for each sweep.

All that changes from step to step travels in the launch's argument if it fits. A CUDA graph
copies arguments, so a captured step depends on nothing that a later one changes.
"""

import math
import struct
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from polyopt.compiler.cuda.kernel import ARGUMENT_WORDS, BLOCK, HEAD_WORDS, number_count
from polyopt.compiler.cuda.sweep import LANES
from polyopt.compiler.ir import GRAD, NotFusableError
from polyopt.compiler.loops import LoopNest
from polyopt.model.arrays import ELEMENT_SIZES, FLOAT_SIZES, NumpyArray, Spec
from polyopt.rule import Array
from polyopt.runtime.amp import Guard
from polyopt.runtime.backend import Backend
from polyopt.runtime.executors.cuda import device
from polyopt.runtime.executors.cuda.tiles import make_tables
from polyopt.runtime.executors.tables import Tables, starts
from polyopt.runtime.operands import Operands

_HEAD = struct.Struct(f"{HEAD_WORDS}q")  # as `Arguments` in the source
_ROOM = 8 * (ARGUMENT_WORDS - HEAD_WORDS)  # bytes
_SECTOR_WORDS = 4


def _check_placement(addresses: Sequence[int], size: int, strides: Sequence[int] = ()) -> None:
    if not all(addresses):
        raise NotFusableError("one of its tensors has no memory on the GPU")
    if math.gcd(size, *addresses, *strides) != size:
        raise NotFusableError("the elements of one of its tensors are not aligned to their size")


class _Block:
    """A plan's memory, which comes from the framework: tables, spilled words, then scratch."""

    def __init__(
        self, tables: Tables, firsts: NumpyArray, spill: int, backend: Backend, like: Array
    ) -> None:
        descriptors, scratch = tables.descriptors.copy(), list(tables.scratch())
        routes = [np.array(walk.route, np.int64) for walk in tables.walks]
        pieces = [descriptors.reshape(-1), firsts.reshape(-1), *routes]
        # Lengths are in words of 8 bytes. Each scratch buffer starts a sector.
        lengths = np.array([*map(len, pieces), spill], np.int64)
        used = -(-int(lengths.sum()) // _SECTOR_WORDS) * _SECTOR_WORDS
        sizes = [count * np.dtype(buffer.dtype).itemsize for _, buffer, count in scratch]
        needs = [-(-size // (8 * _SECTOR_WORDS)) * _SECTOR_WORDS for size in sizes]
        total = used + sum(int(need.sum()) for need in needs)
        self.memory = backend.empty(Spec((total,), "float64"), like)
        (base,) = backend.addresses([self.memory])
        _check_placement([base], 8)

        self.descriptors, self.firsts, *walks, self.spill = (base + 8 * starts(lengths)).tolist()
        for walk, address in zip(tables.walks, walks, strict=True):
            descriptors[walk.cell] = address
        for (column, _, _), need in zip(scratch, needs, strict=True):
            descriptors[:, column] = base + 8 * (used + starts(need))
            used += int(need.sum())
        self.unsent = np.concatenate(pieces).tobytes()  # the tables, until a step uploads them
        self.spilled = b""  # the words that the last step uploaded
        self.in_graph = False  # If so, a replay may overwrite those at any time.


class CudaLauncher:
    """`like` is a tensor on the parameters' GPU, whose number is `index`."""

    def __init__(
        self,
        loops: LoopNest,
        params: Sequence[Operands],
        flatten: bool,
        backend: Backend,
        like: Array,
        index: int,
    ) -> None:
        kernel, self._backend, self._index = loops.kernel, backend, index
        for view in (param.views[at] for param in params for at in loops.arrays.values()):
            if 0 not in view.shape:
                _check_placement([view.address], ELEMENT_SIZES[view.dtype], view.strides)
        self._params, self._numbers = len(params), number_count(kernel)
        if 8 * self._numbers > _ROOM:
            raise NotFusableError("it uses more numbers than a CUDA launch can pass")
        self._pack_numbers = struct.Struct(f"{self._numbers}d").pack
        self._pack_grads = struct.Struct(f"{len(params)}q").pack
        self._grad_size = FLOAT_SIZES[params[0].views[GRAD].dtype]
        self._filled = np.array([0 not in param.views[GRAD].shape for param in params])

        tables = make_tables(loops, params, flatten)
        firsts = np.array([np.cumsum([0, *tables.tile_counts(each)]) for each in kernel.sweeps])
        functions = device.load_kernel(kernel, tables.grad, tables.nests, bool(tables.walks), index)
        device.load_upload(index)  # If that fails too, it must be before anything is written.
        blocks = [-(-int(tiles[-1]) * LANES // BLOCK) for tiles in firsts]
        self._launches = [each for each in zip(functions, blocks, strict=True) if each[1]]

        spill = len(params) * (2 + self._numbers)
        self._new_block = partial(_Block, tables, firsts.astype(np.int64), spill, backend, like)
        self._block: _Block | None = None  # that of ordinary steps
        self._stream: int | None = None  # of the last ordinary step
        self._last_use: Any = None  # ... and the event that follows it

    def _current_stream(self) -> tuple[int, bool]:
        before = device.select(self._index)
        try:
            stream = self._backend.cuda_stream(self._index)
            return stream, device.is_capturing(stream)
        finally:
            device.restore(before, self._index)

    def is_capturing(self) -> bool:
        """Whether a step would now be captured in a CUDA graph."""
        return self._current_stream()[1]

    def _block_for(self, capturing: bool) -> _Block:
        if capturing:
            # A graph uploads its own tables unless they are there already. Ordinary steps cannot
            # use those: it may never be replayed, and other graphs may share its pool of memory.
            return self._block if self._block and not self._block.unsent else self._new_block()
        if self._block is None:
            block = self._new_block()
            with device.using(self._index):
                self._last_use = device.new_event()
            weakref.finalize(self, device.hold_until, self._last_use, block.memory)
            self._block = block
        return self._block

    def _own_numbers(self, numbers: Sequence[Sequence[float]], rows: NumpyArray) -> bytes:
        """Return the word at which each parameter's numbers begin, and then those numbers."""
        params, count = self._params, self._numbers
        places = np.asarray(rows, np.int64)
        if len(numbers) > params:  # There is room for one list a parameter.
            used, places = np.unique(places, return_inverse=True)
            numbers = [numbers[row] for row in used.tolist()]
        places = np.where(rows < 0, -1, 2 * params + count * places)
        return places.tobytes() + b"".join([self._pack_numbers(*each[:count]) for each in numbers])

    def prepare(
        self,
        grads: list[int],
        numbers: Sequence[Sequence[float]],
        rows: NumpyArray | None,
        guard: Guard | None,
    ) -> Callable[[], None]:
        """Check a step with the gradients at these addresses, and return what queues it.

        Parameter `i` uses `numbers[rows[i]]`, or sits the step out if that row is -1. Without
        `rows`, all use the first list. Whoever captures the call must keep it for as long as the
        graph may be replayed: it holds the memory that the graph uses.
        """
        words, read = self._pack_grads(*grads), grads
        if not all(grads):
            needed = self._filled if rows is None else self._filled & (rows >= 0)
            read = np.frombuffer(words, np.int64)[needed].tolist()
        _check_placement(read, self._grad_size)
        if rows is None:
            count, shared = self._numbers, self._pack_numbers(*numbers[0][: self._numbers])
        else:
            count, shared, words = -1, b"", words + self._own_numbers(numbers, rows)
        stream, capturing = self._current_stream()
        block = self._block_for(capturing)
        carried, spilled = (words, b"") if len(shared) + len(words) <= _ROOM else (b"", words)
        scale, skip = (guard.scale, guard.skip) if guard else (0, 0)
        spill = block.spill if spilled else 0
        head = _HEAD.pack(self._params, block.descriptors, block.firsts, scale, skip, spill, count)
        queue = self._capture if capturing else self._run
        return partial(queue, block, head + shared + carried, spilled, stream, guard)

    def _queue(self, block: _Block, argument: bytes, spilled: bytes, stream: int) -> None:
        if block.unsent:
            device.upload(block.descriptors, block.unsent, self._index, stream)
            block.unsent = b""
        if spilled and (block.in_graph or spilled != block.spilled):
            block.spilled = b""
            device.upload(block.spill, spilled, self._index, stream)
            block.spilled = spilled
        device.launch(self._launches, argument, stream)

    def _capture(
        self, block: _Block, argument: bytes, spilled: bytes, stream: int, guard: Guard | None
    ) -> None:
        block.in_graph = True
        with device.using(self._index):
            self._queue(block, argument, spilled, stream)

    def _run(
        self, block: _Block, argument: bytes, spilled: bytes, stream: int, guard: Guard | None
    ) -> None:
        before = device.select(self._index)
        try:
            if self._stream not in (stream, None):  # The last step may still be using the block.
                device.follow(stream, self._last_use)
            self._stream = stream
            try:
                self._queue(block, argument, spilled, stream)
            finally:
                device.descriptor(self._last_use, stream)
                if guard:
                    device.hold(guard, stream)
            device.release_finished()
        finally:
            device.restore(before, self._index)
