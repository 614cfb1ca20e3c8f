"""Choose each tensor's loops, grids of lanes and tiles, which fix the order of its sums.

Only the tensor's own shape and the order of its axes in memory enter into that choice.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from polyopt.compiler.cuda.kernel import Nests, nested_layout
from polyopt.compiler.cuda.nested import Loops, Nest
from polyopt.compiler.cuda.sweep import LANES, pack_length
from polyopt.compiler.ir import PARAM
from polyopt.compiler.loops import Axes, Kernel, LoopNest, Sweep
from polyopt.model.arrays import FLOAT_SIZES, NumpyArray, Shape
from polyopt.runtime.backend import View
from polyopt.runtime.executors.tables import Tables, Tiling
from polyopt.runtime.memory import memory_order
from polyopt.runtime.operands import Operands

TILE = 4096  # elements
_SHORT_TILE = 1024
_FEW_ELEMENTS = 1 << 26  # Whole tiles of fewer would not fill a large GPU several times over.
_SECTOR = 32  # bytes: the least that an access moves
_ARITHMETIC = 6  # what a warp's work on one element a lane costs, in sectors


class _Grid(NamedTuple):
    """How one sweep covers one tensor."""

    nest: Nest
    sides: dict[int, int]  # loop -> lanes

    def spans(self, kernel: Kernel) -> dict[int, int]:
        """Return how many elements a warp takes at once along each loop."""
        packed, length = self.nest.packed, self.nest.length(kernel)
        return {loop: side * (length if loop == packed else 1) for loop, side in self.sides.items()}


def _loops_of(loops: LoopNest, view: View) -> tuple[Loops, Shape]:
    """Return a parameter's loops, and their lengths."""
    kernel = loops.kernel
    if kernel.has_blocks:  # Blocks follow the indices, whatever the order in memory.
        lengths = [math.prod(view.shape[part] for part in parts) for parts in loops.merged]
        return Loops(*[tuple(range(kernel.rank))] * 2), tuple(lengths)
    axis_of = {part: axis for axis, parts in enumerate(loops.merged) for part in parts}
    small = [each for each in kernel.buffers if each.role == "array"]
    indexed = {axis for each in small if len(each.axes) < kernel.rank for axis in each.axes}
    long = [part for part, size in enumerate(view.shape) if size != 1]
    axes = [axis_of[part] for part in long]
    # A run is the kernel's axis, and the places among the long axes of what one loop covers.
    runs: list[tuple[int, list[int]]] = [(a, []) for a in range(kernel.rank) if a not in axes]
    for at in memory_order(view):
        axis = axes[at]
        if runs and runs[-1][0] == axis and (axis not in indexed or runs[-1][1][-1] == at - 1):
            runs[-1][1].append(at)
        else:
            runs.append((axis, [at]))
    by_index = tuple(sorted(range(len(runs)), key=runs.__getitem__))
    extents = tuple(math.prod(view.shape[long[at]] for at in places) for _, places in runs)
    return Loops(tuple(axis for axis, _ in runs), by_index), extents


def _sides(loops: Axes, extents: Shape, lanes: int = LANES) -> Iterator[dict[int, int]]:
    """Yield grids that fit in a warp, first those with most lanes along the inner loops."""
    if not loops:
        yield {}
        return
    extent = max(extents[loops[-1]], 1)
    most = min(extent, lanes)
    # A side is as long as it can be, a power of two, or an even share of a short axis.
    shares = {-(-extent // parts) for parts in range(1, 5)}
    choices = {most, *shares, 1, 2, 4, 8, 16} if loops[1:] or lanes < LANES else {most}
    for side in sorted((each for each in choices if each <= most), reverse=True):
        for outer in _sides(loops[:-1], extents, lanes // side):
            yield outer | {loops[-1]: side}


def _nests(kernel: Kernel, sweep: Sweep, loops: Loops, extents: Shape) -> Iterator[Nest]:
    own = loops.over(sweep.axes)
    if len(own) < 2:  # The sweep is short, and packs would only slow compiling.
        yield Nest(loops)
        return
    # Lanes whose packs of float64 lay side by side would each fill half a sector of a slab.
    kept = [loops.over(kernel.buffers[at].axes) for at, _ in sweep.writes]
    deposits_often = any(1 < len(each) < len(own) and own[-1] in each for each in kept)
    if len(own) == len(extents) and not deposits_often and extents[-1] % pack_length(kernel) == 0:
        yield Nest(loops, own[-1], wide=True)
    yield from (Nest(loops, loop) for loop in reversed(own))


def _grid(kernel: Kernel, sweep: Sweep, loops: Loops, extents: Shape) -> _Grid:
    """Return the grid that wastes least, in idle lanes and in sectors that it uses in part."""
    own = loops.over(sweep.axes)
    read = [each.source for each in sweep.instructions if each.op in ("load", "combine")]
    streams = [
        (loops.of_buffer(kernel, at), FLOAT_SIZES.get(kernel.buffers[at].dtype, 1))
        for at in (*read, *dict(sweep.writes))
        if kernel.buffers[at].axes == sweep.axes and kernel.buffers[at].dtype != "index"
    ]

    def cost(grid: _Grid) -> float:
        spans, length = grid.spans(kernel), grid.nest.length(kernel)
        accessed, accesses = (spans, 1) if grid.nest.wide else (grid.sides, length)
        elements, sectors = math.prod(accessed.values()), 0.0
        for order, size in streams:
            run = 1
            for loop in reversed(order):
                run *= accessed[loop]
                if accessed[loop] < extents[loop]:
                    break
            sectors += elements / run * (1 + (run - 1) * size / _SECTOR)
        rounds = math.prod(-(-extents[loop] // spans[loop]) for loop in own)
        return rounds * (_ARITHMETIC * length + accesses * sectors)

    sides = list(_sides(own, extents))
    nests = _nests(kernel, sweep, loops, extents)
    return min((_Grid(nest, each) for nest in nests for each in sides), key=cost)


def _tile(kernel: Kernel, number: int, grid: _Grid, extents: Shape) -> dict[int, int]:
    """Return a tile's length along each loop."""
    loops, spans = grid.nest.loops, grid.spans(kernel)
    written = [kernel.buffers[at] for at, _ in kernel.sweeps[number].writes]
    reduced = {loop for each in written if each.axes for loop in loops.over(each.reduced)}
    elements = _SHORT_TILE * (1 + grid.nest.wide)
    if len(spans) == 1:  # An element may wait for many slabs, so many warps share a short sweep.
        elements = min(elements, extents[min(spans)] // 256)
    sizes = dict(spans)
    for loop in sorted(spans.keys() - {loops.fixed(kernel, number)}, reverse=True):
        wanted = elements * spans[loop] // math.prod(sizes.values())
        if loop in reduced:  # This bounds the share of memory that slabs take.
            wanted = max(wanted, min(max(extents[loop] // 64, 16), 64))
        sizes[loop] *= max(-(-min(wanted, extents[loop]) // spans[loop]), 1)
    return sizes


class _Cover(NamedTuple):
    """How all sweeps cover one tensor."""

    nests: list[Nest]
    grids: NumpyArray  # by sweep and loop: the lanes, a tile's length and the number of tiles
    slabs: list[int]  # by buffer


@functools.lru_cache(maxsize=1024)
def _cover(kernel: Kernel, loops: Loops, extents: Shape) -> _Cover:
    shape = len(kernel.sweeps), len(extents), 3
    cover = _Cover([], np.ones(shape, np.int64), [1] * len(kernel.buffers))
    for number, sweep in enumerate(kernel.sweeps):
        if kernel.is_flat(sweep):  # Its first loop stands for all.
            cover.nests.append(Nest(loops))
            cover.grids[number, 0] = LANES, _SHORT_TILE, -(-math.prod(extents) // _SHORT_TILE)
            continue
        grid = _grid(kernel, sweep, loops, extents)
        cover.nests.append(grid.nest)
        for loop, size in _tile(kernel, number, grid, extents).items():
            cover.grids[number, loop] = grid.sides[loop], size, -(-extents[loop] // size)
        for at, _ in sweep.writes:
            reduced = list(loops.over(kernel.buffers[at].reduced))
            cover.slabs[at] = int(cover.grids[number, reduced, 2].prod())
    return cover


class FlatTables(Tables):
    """The tables of a kernel with one axis or none."""

    nests: Nests = ()

    def __init__(self, loops: LoopNest, params: Sequence[Operands], flatten: bool) -> None:
        # With a sum, the tile must not depend on the other tensors.
        sums = any(each.role == "partial" for each in loops.kernel.buffers)
        few = sum(math.prod(param.views[PARAM].shape) for param in params) < _FEW_ELEMENTS
        tile = _SHORT_TILE if few and not sums else TILE
        super().__init__(loops, params, flatten, Tiling(tile, in_memory_order=True))


class NestedTables(Tables):
    """The tables of a kernel with several axes, in which each sweep has tiles of its own."""

    def __init__(self, loops: LoopNest, params: Sequence[Operands], flatten: bool) -> None:
        super().__init__(loops, params, flatten, Tiling(TILE, in_memory_order=True))
        kernel = loops.kernel
        orders = [_loops_of(loops, param.views[PARAM]) for param in params]
        covers = [_cover(kernel, *each) for each in orders]
        by_sweep = zip(*(cover.nests for cover in covers), strict=True)
        self.nests: Nests = tuple(tuple(sorted(set(each))) for each in by_sweep)
        self._nested = layout = nested_layout(kernel, self.nests)
        self._grids = np.ones((len(params), len(kernel.sweeps), layout.depth, 3), np.int64)
        self.descriptors = np.pad(self.descriptors, [(0, 0), (0, layout.width - layout.extents)])
        for row, ((_, extents), cover) in enumerate(zip(orders, covers, strict=True)):
            descriptor = self.descriptors[row]
            descriptor[layout.extents : layout.extents + len(extents)] = extents
            descriptor[layout.slabs : layout.nests] = cover.slabs
            descriptor[layout.nests : layout.first_grid] = [
                *map(tuple.index, self.nests, cover.nests)
            ]
            self._grids[row, :, : len(extents)] = cover.grids
        self.descriptors[:, layout.first_grid :] = self._grids.reshape(len(params), -1)

    def slab_counts(self, at: int) -> NumpyArray:
        return self.descriptors[:, self._nested.slabs + at]

    def tile_counts(self, sweep: Sweep) -> NumpyArray:
        counts: NumpyArray = self._grids[:, self._kernel.sweeps.index(sweep), :, 2].prod(axis=1)
        return counts


def make_tables(
    loops: LoopNest, params: Sequence[Operands], flatten: bool
) -> FlatTables | NestedTables:
    return (NestedTables if loops.kernel.rank > 1 else FlatTables)(loops, params, flatten)
