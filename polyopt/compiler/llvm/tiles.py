"""Read from a tensor's descriptor how a sweep divides it into tiles."""

from collections.abc import Iterable, Mapping

from polyopt.compiler.descriptors import DescriptorLayout
from polyopt.compiler.llvm.writer import Function
from polyopt.compiler.loops import Kernel, Sweep
from polyopt.model.quantize import BLOCK


class Tiles:
    """The `axes` along which a sweep loops. Each has an extent, a tile's size and a count of tiles.

    A flat sweep has one loop, over all elements in the order of their indices. It has as many tiles
    as the other sweeps, each of whole blocks, so the last ones may be empty.
    """

    def __init__(self, f: Function, kernel: Kernel, sweep: Sweep) -> None:
        layout = DescriptorLayout.of(kernel)
        self._function, self.axes = f, sweep.axes
        self.extents, self.sizes, self.counts = (
            {axis: f.field("%descriptor", first + axis) for axis in range(kernel.rank)}
            for first in (layout.extents, layout.tile_sizes, layout.tile_counts)
        )
        if kernel.is_flat(sweep):
            whole = kernel.rank  # a number that no axis has
            self.axes = (whole,)
            for lengths in (self.extents, self.sizes, self.counts):
                lengths[whole] = self.product(lengths, sweep.axes)
            padded = f.integer("add", self.sizes[whole], BLOCK - 1)
            self.sizes[whole] = f.integer("and", padded, -BLOCK)

    def product(self, lengths: Mapping[int, str], axes: Iterable[int]) -> str:
        result = "1"
        for axis in axes:
            result = self._function.integer("mul", result, lengths[axis])
        return result

    def flat(
        self, index: Mapping[int, str], lengths: Mapping[int, str], axes: Iterable[int]
    ) -> str:
        """Return the place of an index in an array that has these axes."""
        f, result = self._function, "0"
        for axis in axes:
            result = f.integer("add", f.integer("mul", result, lengths[axis]), index[axis])
        return result

    def index(
        self, place: str, lengths: Mapping[int, str], axes: tuple[int, ...]
    ) -> dict[int, str]:
        """Undo `flat`."""
        f, index = self._function, {}
        for axis in reversed(axes[1:]):
            index[axis] = f.integer("urem", place, lengths[axis])
            place = f.integer("udiv", place, lengths[axis])
        return index | dict.fromkeys(axes[:1], place)

    def corner(self, tile: str) -> dict[int, str]:
        """Return the index of a tile's first element."""
        position = self.index(tile, self.counts, self.axes)
        return {x: self._function.integer("mul", position[x], self.sizes[x]) for x in self.axes}
