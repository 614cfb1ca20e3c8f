"""Describe many tensors to one kernel: the part of a plan that all processors share."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from polyopt.compiler.descriptors import DescriptorLayout
from polyopt.compiler.ir import GRAD, PARAM, NotFusableError
from polyopt.compiler.loops import Buffer, Kernel, LoopNest, Sweep
from polyopt.model.arrays import NumpyArray
from polyopt.model.quantize import IN_BLOCKS
from polyopt.runtime.memory import any_overlap, memory_order, walk
from polyopt.runtime.operands import Operands, by_kind


class Tiling(NamedTuple):
    """Tiles fix the order of every sum: changing them changes results in the last bits."""

    elements: int
    longest_row: int = 1  # along the last axis, if there are several
    longest_column: int = 1  # along each of the others
    fewest_reduced: int = (
        1  # A reduction's slabs have at most this share of the parameter's numbers.
    )
    in_memory_order: bool = False  # even for a sum, whose bits then depend on the layout

    def sizes(self, kernel: Kernel, extents: NumpyArray) -> NumpyArray:
        extents = np.maximum(extents, 1)  # An empty axis has no tiles, of any length.
        if kernel.rank < 2:
            return np.minimum(extents, self.elements)
        reduced = {axis for buffer in kernel.buffers for axis in buffer.reduced}
        sizes = np.ones_like(extents)
        sizes[:, -1] = np.minimum(extents[:, -1], self.longest_row)
        for axis in reversed(range(kernel.rank - 1)):
            fewest = self.fewest_reduced if axis in reduced else 1
            wanted = np.clip(self.elements // sizes.prod(axis=1), fewest, self.longest_column)
            sizes[:, axis] = np.minimum(extents[:, axis], wanted)
        return sizes


class Walk(NamedTuple):
    """How to visit a strided array, and the cell of the descriptors that must point to that."""

    cell: tuple[int, int]
    dtype: str
    route: list[int]


def starts(lengths: NumpyArray) -> NumpyArray:
    """Return where each piece begins, when pieces of these lengths lie end to end."""
    result: NumpyArray = np.cumsum(lengths) - lengths
    return result


def _loop_lengths(loops: LoopNest, flatten: bool, param: Operands) -> list[int]:
    """Return the length of each of a kernel's loops for one parameter."""
    shape = param.views[PARAM].shape
    merged = [range(len(shape))] * loops.kernel.rank if flatten else loops.merged
    return [math.prod(shape[axis] for axis in axes) for axes in merged]


class Tables:
    """Each parameter's descriptor, but for the addresses of walks and scratch memory.

    With `flatten`, the kernel ignores axes, and parameters may differ in rank.
    """

    def __init__(
        self, loops: LoopNest, params: Sequence[Operands], flatten: bool, tiling: Tiling
    ) -> None:
        kernel = self._kernel = loops.kernel
        written = [param.views[operand] for param in params for operand in loops.written]
        if any_overlap([view for view in written if view.dtype != "scale"]):
            raise NotFusableError("two parameters, or their state, share memory")
        self.layout = layout = DescriptorLayout.of(kernel)
        self.descriptors = np.zeros((len(params), layout.width), np.int64)
        self._extents = extents = self.descriptors[:, layout.extents : layout.tile_sizes]
        self._lengths = partial(_loop_lengths, loops, flatten)
        extents[:] = list(by_kind(self._lengths, params))
        self._sizes = tiling.sizes(kernel, extents)
        self._counts = -(-extents // self._sizes)
        tiles = np.hstack([self._sizes, self._counts])
        self.descriptors[:, layout.tile_sizes : layout.addresses] = tiles
        self.grad = next((at for at, operand in loops.arrays.items() if operand == GRAD), None)
        self.walks: list[Walk] = []
        self._bind_arrays(loops, params, tiling.in_memory_order)

    def _bind_arrays(self, loops: LoopNest, params: Sequence[Operands], in_any_order: bool) -> None:
        kernel, layout = self._kernel, self.layout
        in_any_order |= kernel.rank <= 1 and all(each.role != "partial" for each in kernel.buffers)
        in_any_order &= not kernel.has_blocks

        def routes(param: Operands) -> list[tuple[int, str, list[int]]]:
            """Return each strided array's column, type and route."""
            order = memory_order(param.views[PARAM]) if in_any_order else None
            lengths, found = self._lengths(param), []
            for at, operand in loops.arrays.items():
                view, axes = param.views[operand], kernel.buffers[at].axes
                if math.prod(view.shape) != math.prod(lengths[axis] for axis in axes):
                    raise NotFusableError("its state does not line up with the parameter's axes")
                smaller = len(axes) < kernel.rank
                if view.dtype in IN_BLOCKS:
                    continue
                if 0 not in view.shape and (route := walk(view, None if smaller else order)):
                    if smaller:
                        raise NotFusableError("state that is smaller than the parameter is strided")
                    found.append((layout.walks + at, view.dtype, route))
            return found

        for row, found in enumerate(by_kind(routes, params)):
            for column, dtype, route in found:
                self.walks.append(Walk((row, column), dtype, route))
        for at, operand in loops.arrays.items():
            self.descriptors[:, layout.addresses + at] = [x.views[operand].address for x in params]

    def scratch(self) -> Iterator[tuple[int, Buffer, NumpyArray]]:
        """Yield each scratch buffer, its column in the descriptors, and its lengths."""
        for at, buffer in enumerate(self._kernel.buffers):
            if buffer.role != "array":
                lengths = self._extents[:, list(buffer.axes)].prod(axis=1) * self.slab_counts(at)
                yield self.layout.addresses + at, buffer, lengths

    def slab_counts(self, at: int) -> NumpyArray:
        """Return how many slabs each parameter has in a buffer."""
        counts: NumpyArray = self._counts[:, list(self._kernel.buffers[at].reduced)].prod(axis=1)
        return counts

    def tile_counts(self, sweep: Sweep) -> NumpyArray:
        """Return how many tiles each parameter has in a sweep."""
        counts: NumpyArray = self._counts[:, list(sweep.axes)].prod(axis=1)
        return counts

    def tile_elements(self, sweep: Sweep) -> NumpyArray:
        """Return how many elements a whole tile of each parameter has in a sweep."""
        elements: NumpyArray = self._sizes[:, list(sweep.axes)].prod(axis=1)
        return elements
