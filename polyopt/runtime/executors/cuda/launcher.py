"""The tables that run one kernel over many tensors, with one launch for each sweep.

All that changes from step to step travels in the launch's argument if it fits. A CUDA graph
copies arguments, so a captured step depends on nothing that a later one changes.
"""

import struct
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from polyopt.compiler.cuda.kernel import ARGUMENT_WORDS, BLOCK, HEAD_WORDS
from polyopt.compiler.cuda.sweep import LANES
from polyopt.compiler.ir import NotFusableError
from polyopt.compiler.loops import LoopNest
from polyopt.model.arrays import NumpyArray
from polyopt.rule import Array
from polyopt.runtime.amp import Guard
from polyopt.runtime.backend import Backend
from polyopt.runtime.executors.cuda import device
from polyopt.runtime.executors.cuda.tiles import make_tables
from polyopt.runtime.executors.device_tables import DeviceLauncher, DeviceTables
from polyopt.runtime.operands import Operands

_HEAD = struct.Struct(f"{HEAD_WORDS}q")  # as `Arguments` in the source
_ROOM = 8 * (ARGUMENT_WORDS - HEAD_WORDS)  # bytes


class CudaLauncher(DeviceLauncher):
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
        super().__init__(loops, params)
        kernel, self._backend, self._index = loops.kernel, backend, index
        if 8 * self._numbers > _ROOM:
            raise NotFusableError("it uses more numbers than a CUDA launch can pass")

        tables = make_tables(loops, params, flatten)
        firsts = np.array([np.cumsum([0, *tables.tile_counts(each)]) for each in kernel.sweeps])
        functions = device.load_kernel(kernel, tables.grad, tables.nests, bool(tables.walks), index)
        device.load_upload(index)  # If that fails too, it must be before anything is written.
        blocks = [-(-int(tiles[-1]) * LANES // BLOCK) for tiles in firsts]
        self._launches = [each for each in zip(functions, blocks, strict=True) if each[1]]

        self._new_block = partial(DeviceTables, tables, firsts, self._most_words, backend, like)
        self._block: DeviceTables | None = None  # that of ordinary steps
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

    def _block_for(self, capturing: bool) -> DeviceTables:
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
        words = self._gradient_words(grads, rows)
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

    def _queue(self, block: DeviceTables, argument: bytes, spilled: bytes, stream: int) -> None:
        if block.unsent:
            device.upload(block.descriptors, block.unsent, self._index, stream)
            block.unsent = b""
        if spilled and (block.in_graph or spilled != block.spilled):
            block.spilled = b""
            device.upload(block.spill, spilled, self._index, stream)
            block.spilled = spilled
        device.launch(self._launches, argument, stream)

    def _capture(
        self, block: DeviceTables, argument: bytes, spilled: bytes, stream: int, guard: Guard | None
    ) -> None:
        block.in_graph = True
        with device.using(self._index):
            self._queue(block, argument, spilled, stream)

    def _run(
        self, block: DeviceTables, argument: bytes, spilled: bytes, stream: int, guard: Guard | None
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
