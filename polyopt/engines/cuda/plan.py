"""The tables that run one kernel over many tensors, with one launch for each sweep."""

import ctypes
import struct
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from polyopt.backend import Backend
from polyopt.compiler.cuda.kernel import BLOCK, LANES, number_count, pack_length
from polyopt.compiler.program import GRAD, NotFusableError
from polyopt.compiler.sweeps import Schedule
from polyopt.dtypes import FLOAT_SIZES, NumpyArray
from polyopt.engines.cuda import device
from polyopt.engines.roster import Member
from polyopt.engines.scaling import Guard
from polyopt.engines.tables import Tables, Tiling, starts
from polyopt.rule import Array
from polyopt.state import Spec

TILE = 4096  # elements
_FEWEST_REDUCED = 64
_LARGEST_ARGUMENT = 4096  # bytes


def _check_placement(addresses: list[int], dtype: str, strides: Iterable[int] = ()) -> None:
    if not all(addresses):
        raise NotFusableError("one of its tensors has no memory on the GPU")
    if any(each % FLOAT_SIZES[dtype] for each in (*addresses, *strides)):
        raise NotFusableError("the elements of one of its tensors are not aligned to their size")


class Plan:
    """Its memory comes from the framework, in one block: tables, then scratch.

    `like` is a tensor on the members' GPU, whose number is `index`.
    """

    def __init__(
        self,
        schedule: Schedule,
        members: Sequence[Member],
        flatten: bool,
        backend: Backend,
        like: Array,
        index: int,
    ) -> None:
        kernel, self._backend, self._index = schedule.kernel, backend, index
        for view in (member.views[at] for member in members for at in schedule.arrays.values()):
            if 0 not in view.shape:
                _check_placement([view.address], view.dtype, view.strides)
        self._numbers = number_count(kernel)
        self._argument = struct.Struct(f"7q{self._numbers}d")  # as `Arguments` in the source
        if self._argument.size > _LARGEST_ARGUMENT:
            raise NotFusableError("it uses more numbers than a CUDA launch can pass")
        side = LANES * pack_length(kernel)
        tables = Tables(schedule, members, flatten, Tiling(TILE, side, side, _FEWEST_REDUCED))
        self._filled = np.array([0 not in member.views[GRAD].shape for member in members])
        self._grads = [member.views[GRAD].address for member in members]
        self._grad_dtype = members[0].views[GRAD].dtype
        self._tiles = [np.cumsum([0, *tables.tile_counts(sweep)]) for sweep in kernel.sweeps]

        with device.using(index):
            self._stream = self._current_stream()
            functions = device.load_kernel(kernel, tables.grad, index)
            self._upload(tables, like)
        blocks = [-(-int(tiles[-1]) * LANES // BLOCK) for tiles in self._tiles]
        self._launches = [each for each in zip(functions, blocks, strict=True) if each[1]]

    def _current_stream(self) -> int:
        stream = self._backend.cuda_stream(self._index)
        if device.is_capturing(stream):
            raise RuntimeError(
                "A fused step cannot be captured in a CUDA graph, whose replays would repeat this "
                "step's rate and count. Step outside the graph. Nothing was updated."
            )
        return stream

    def _upload(self, tables: Tables, like: Array) -> None:
        records, scratch = tables.records, list(tables.scratch())
        firsts = [first for tiles in self._tiles for first in tiles]
        rows = np.zeros(len(records) * (1 + self._numbers))
        lists = [self._grads, firsts, rows, *(walk.route for walk in tables.walks)]
        pieces = [records.reshape(-1), *(np.array(each, np.int64) for each in lists)]
        # Lengths are in units of 8 bytes. Each scratch buffer starts on a multiple of 16 bytes.
        lengths = np.array([len(piece) for piece in pieces], np.int64)
        used = int(lengths.sum() + 1) // 2 * 2
        needs = [-(-n * np.dtype(buffer.dtype).itemsize // 16) * 2 for _, buffer, n in scratch]
        total = used + sum(int(need.sum()) for need in needs)
        self._memory = self._backend.empty(Spec((total,), "float64"), like)
        (base,) = self._backend.addresses([self._memory])
        _check_placement([base], "float64")

        addresses = (base + 8 * starts(lengths)).tolist()
        for walk, address in zip(tables.walks, addresses[4:], strict=True):
            records[walk.cell] = address
        for (column, _, _), need in zip(scratch, needs, strict=True):
            records[:, column] = base + 8 * (used + starts(need))
            used += int(need.sum())
        self._tables = len(records), *addresses[:3]
        self._grads_address, self._rows_address = addresses[1], addresses[3]
        device.upload(base, np.concatenate(pieces), self._stream)
        self._last_use = device.hold(self._memory, self._stream)

    def is_capturing(self) -> bool:
        """Whether a step would now be captured in a CUDA graph."""
        with device.using(self._index):
            return device.is_capturing(self._backend.cuda_stream(self._index))

    def prepare(
        self,
        grads: list[int],
        numbers: list[list[float]],
        rows: NumpyArray | None,
        guard: Guard | None,
    ) -> Callable[[], None]:
        """Check a step with the gradients at these addresses, and return what queues it.

        Member `i` uses `numbers[rows[i]]`, or sits the step out if that row is -1. Without
        `rows`, all use the first list.
        """
        read = self._filled if rows is None else self._filled & (rows >= 0)
        _check_placement(np.array(grads, np.int64)[read].tolist(), self._grad_dtype)
        padded = [[*each, 0.0][: self._numbers] for each in numbers]
        table = None
        if rows is not None:
            used, places = np.unique(np.maximum(rows, 0), return_inverse=True)
            first = self._rows_address + 8 * len(rows)
            places = np.where(rows < 0, 0, first + 8 * self._numbers * places)
            table = np.append(places, np.array(padded, np.float64)[used].view(np.int64))
        with device.using(self._index):
            stream = self._current_stream()
        flags = (guard.scale, guard.skip) if guard else (0, 0)
        packed = self._argument.pack(
            *self._tables, 0 if table is None else self._rows_address, *flags, *padded[0]
        )
        argument = ctypes.create_string_buffer(packed)

        def run() -> None:
            with device.using(self._index):
                if stream != self._stream:  # The last step may still be reading the tables.
                    device.follow(stream, self._last_use)
                    self._stream = stream
                try:
                    if grads != self._grads:
                        device.upload(self._grads_address, np.array(grads, np.int64), stream)
                        self._grads = grads
                    if table is not None:
                        device.upload(self._rows_address, table, stream)
                    for function, blocks in self._launches:
                        device.launch(function, blocks, argument, stream)
                finally:
                    self._last_use = device.hold((self._memory, guard), stream)

        return run
