"""A kernel's tables in an accelerator's memory: what the CUDA and Triton launchers share."""

import math
import struct
from collections.abc import Callable, Sequence

import numpy as np

from polyopt.compiler.descriptors import number_count
from polyopt.compiler.ir import GRAD, NotFusableError
from polyopt.compiler.loops import LoopNest
from polyopt.model.arrays import ELEMENT_SIZES, FLOAT_SIZES, NumpyArray, Spec
from polyopt.rule import Array
from polyopt.runtime.backend import Backend
from polyopt.runtime.executors.tables import Tables, starts
from polyopt.runtime.operands import Operands

_SECTOR_WORDS = 4


def _check_placement(addresses: Sequence[int], size: int, strides: Sequence[int] = ()) -> None:
    if not all(addresses):
        raise NotFusableError("one of its tensors has no memory that a kernel can reach")
    if math.gcd(size, *addresses, *strides) != size:
        raise NotFusableError("the elements of one of its tensors are not aligned to their size")


class DeviceTables:
    """A plan's memory, which comes from the framework: tables, spilled words, then scratch."""

    def __init__(
        self, tables: Tables, firsts: NumpyArray, spill: int, backend: Backend, like: Array
    ) -> None:
        descriptors, scratch = tables.descriptors.copy(), list(tables.scratch())
        routes = [np.array(walk.route, np.int64) for walk in tables.walks]
        pieces = [descriptors.reshape(-1), firsts.astype(np.int64).reshape(-1), *routes]
        # Lengths are in words of 8 bytes. Each scratch buffer starts a sector.
        lengths = np.array([*map(len, pieces), spill], np.int64)
        used = -(-int(lengths.sum()) // _SECTOR_WORDS) * _SECTOR_WORDS
        sizes = [count * np.dtype(buffer.dtype).itemsize for _, buffer, count in scratch]
        needs = [-(-size // (8 * _SECTOR_WORDS)) * _SECTOR_WORDS for size in sizes]
        total = used + sum(int(need.sum()) for need in needs)
        self.memory = backend.empty(Spec((2 * total,), "float32"), like)  # Every device has these.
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


class DeviceLauncher:
    """Checks where the tensors lie, and packs what changes from step to step into words."""

    def __init__(self, loops: LoopNest, params: Sequence[Operands]) -> None:
        for view in (param.views[at] for param in params for at in loops.arrays.values()):
            if 0 not in view.shape:
                _check_placement([view.address], ELEMENT_SIZES[view.dtype], view.strides)
        self._params, self._numbers = len(params), number_count(loops.kernel)
        self._most_words = len(params) * (2 + self._numbers)
        self._pack_numbers: Callable[..., bytes] = struct.Struct(f"{self._numbers}d").pack
        self._pack_grads = struct.Struct(f"{len(params)}q").pack
        self._grad_size = FLOAT_SIZES[params[0].views[GRAD].dtype]
        self._filled = np.array([0 not in param.views[GRAD].shape for param in params])

    def _gradient_words(self, grads: list[int], rows: NumpyArray | None) -> bytes:
        words, read = self._pack_grads(*grads), grads
        if not all(grads):
            needed = self._filled if rows is None else self._filled & (rows >= 0)
            read = np.frombuffer(words, np.int64)[needed].tolist()
        _check_placement(read, self._grad_size)
        return words

    def _own_numbers(self, numbers: Sequence[Sequence[float]], rows: NumpyArray) -> bytes:
        """Return the word at which each parameter's numbers begin, and then those numbers."""
        params, count = self._params, self._numbers
        places = np.asarray(rows, np.int64)
        if len(numbers) > params:  # There is room for one list a parameter.
            used, places = np.unique(places, return_inverse=True)
            numbers = [numbers[row] for row in used.tolist()]
        places = np.where(rows < 0, -1, 2 * params + count * places)
        return places.tobytes() + b"".join([self._pack_numbers(*each[:count]) for each in numbers])
