"""The tables that run one kernel over many tensors, with a launch for each sweep and tile shape.

What changes from step to step is written to the tables by a kernel, from its arguments. Unlike a
copy, that needs no pinned memory, never waits, and is kept whole in a captured graph.

That takes one small launch a step, and one more for every 120 values that have changed.
"""

import itertools
import struct
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from polyopt.compiler.ir import NotFusableError
from polyopt.compiler.loops import Kernel, LoopNest
from polyopt.compiler.triton import Variant, print_sweep, print_upload, tile_sides
from polyopt.model.arrays import NumpyArray, Shape
from polyopt.model.quantize import BLOCK
from polyopt.rule import Array
from polyopt.runtime.amp import Guard
from polyopt.runtime.backend import Backend
from polyopt.runtime.executors.device_tables import DeviceLauncher, DeviceTables
from polyopt.runtime.executors.tables import Tables, Tiling
from polyopt.runtime.executors.triton import device
from polyopt.runtime.operands import Operands

MOST_PROGRAMS = 2**16 - 1  # in one launch, which is Ascend's limit
UPLOAD_WIDTHS = 16, 120  # words; Some of Intel's GPUs take only 1 KB of arguments.
_NO_GUARD = np.array([1.0, 0.0], np.float32).view(np.int64)  # a scale, and a step not to skip


def _as_float32(*numbers: float) -> bytes:
    """Each lies in the first half of its word."""
    with np.errstate(over="ignore"):
        return np.array(numbers, np.float32).view(np.int32).astype(np.int64).tobytes()


class TritonLauncher(DeviceLauncher):
    """`like` is a tensor on the parameters' device. `choose_sides` shapes each one's tiles."""

    def __init__(
        self,
        loops: LoopNest,
        params: Sequence[Operands],
        flatten: bool,
        backend: Backend,
        like: Array,
        choose_sides: Callable[[Sequence[int]], Shape] = tile_sides,
    ) -> None:
        super().__init__(loops, params)
        kernel, name, widest = loops.kernel, backend.view(like).device, backend.widest_float(like)
        self._backend, self._like = backend, like
        if widest == "float32":
            self._pack_numbers = _as_float32
        sides: list[Shape] = []

        class Tiles(Tiling):
            def sizes(self, kernel: Kernel, extents: NumpyArray) -> NumpyArray:
                if kernel.has_blocks and kernel.rank > 1 and (extents[:, -1] % BLOCK).any():
                    raise NotFusableError(f"its rows of int8 state are not whole blocks of {BLOCK}")
                sides.extend(map(choose_sides, extents.tolist()))
                return np.array(sides, np.int64).reshape(extents.shape)

        tables = Tables(loops, params, flatten, Tiles(0, in_memory_order=kernel.rank <= 1))
        if tables.walks and name.startswith("npu"):  # It would gather one element at a time.
            raise NotFusableError("its tensors are strided, or differ in the order of their axes")
        self.variants = [Variant(x, bool(tables.walks), widest) for x in dict.fromkeys(sides)]
        starts = []
        # Each launch has the word at which its starts lie, and its first tile.
        self._launches: list[tuple[Callable[..., None], int, int]] = []
        with backend.on_device(like):
            self._uploads = {x: device.load(print_upload(x), name)(1) for x in UPLOAD_WIDTHS}
            for variant, number in itertools.product(self.variants, range(len(kernel.sweeps))):
                function = device.load(print_sweep(kernel, number, tables.grad, variant), name)
                own = [each == variant.sides for each in sides]
                starts.append(np.cumsum([0, *tables.tile_counts(kernel.sweeps[number]) * own]))
                word, tiles = 1 + (len(starts) - 1) * (len(params) + 1), int(starts[-1][-1])
                self._launches += [
                    (function(min(tiles - first, MOST_PROGRAMS)), word, first)
                    for first in range(0, tiles, MOST_PROGRAMS)
                ]
        firsts = np.concatenate([_NO_GUARD, *starts])
        self._new_tables = partial(DeviceTables, tables, firsts, self._most_words, backend, like)
        # An allocator reuses freed memory in the order of the stream on which it was taken.
        self._by_stream: dict[int, DeviceTables] = {}
        self._same_numbers = np.zeros(len(params), np.int64)

    def is_capturing(self) -> bool:
        """Whether a step would now be captured in a graph."""
        with self._backend.on_device(self._like):
            return self._backend.is_capturing()

    def _tables(self) -> DeviceTables:
        if self._backend.is_capturing():
            # A graph uploads its own tables unless some are there already.
            sent = [each for each in self._by_stream.values() if not each.unsent]
            tables = sent[-1] if sent else self._new_tables()
            tables.in_graph = True
            return tables
        if (stream := device.current_stream()) not in self._by_stream:
            self._by_stream[stream] = self._new_tables()
        return self._by_stream[stream]

    def prepare(
        self,
        grads: list[int],
        numbers: Sequence[Sequence[float]],
        rows: NumpyArray | None,
        guard: Guard | None,
    ) -> Callable[[], None]:
        """Check a step, and return what queues it. The arguments are `CudaLauncher.prepare`'s."""
        words = self._gradient_words(grads, rows)
        words += self._own_numbers(numbers, self._same_numbers if rows is None else rows)
        with self._backend.on_device(self._like):
            return partial(self._run, self._tables(), words, guard)

    def _upload(self, address: int, data: bytes) -> None:
        words, (few, most) = struct.unpack(f"{len(data) // 8}q", data), UPLOAD_WIDTHS
        for start in range(0, len(words), most):
            piece = words[start : start + most]
            width = few if len(piece) <= few else most
            padding = (0,) * (width - len(piece))
            self._uploads[width](address + 8 * start, len(piece), *piece, *padding)

    def _run(self, tables: DeviceTables, words: bytes, guard: Guard | None) -> None:
        count = self._params
        scale = guard.scale if guard and guard.scale else tables.firsts
        skip = guard.skip if guard else tables.firsts + 4
        rest = tables.spill, scale, skip, count, (count - 1).bit_length()
        with self._backend.on_device(self._like):
            if tables.unsent:
                self._upload(tables.descriptors, tables.unsent)
                tables.unsent = b""
            # The addresses and the places of the numbers are often those of the last step.
            before, tables.spilled = b"" if tables.in_graph else tables.spilled, b""
            for start, stop in itertools.pairwise([0, 8 * count, 16 * count, len(words)]):
                if words[start:stop] != before[start:stop]:
                    self._upload(tables.spill + start, words[start:stop])
            tables.spilled = words
            for launch, word, first in self._launches:
                launch(tables.descriptors, tables.firsts + 8 * word, *rest, first)
