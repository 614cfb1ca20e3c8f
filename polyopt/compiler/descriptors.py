"""The descriptor that tells a kernel about one tensor, on any processor."""

from typing import NamedTuple

from polyopt.compiler.loops import Kernel


def number_count(kernel: Kernel) -> int:
    """Return how many of the update's numbers the kernel reads."""
    used = [each for sweep in kernel.sweeps for each in sweep.instructions if each.op == "number"]
    return 1 + max((each.source for each in used), default=-1)


class DescriptorLayout(NamedTuple):
    """Where each list starts in a tensor's descriptor, a row of int64."""

    extents: int  # for each axis, its length
    tile_sizes: int  # ... a tile's length
    tile_counts: int  # ... and the number of tiles
    addresses: int  # for each buffer, its address
    walks: int  # ... and 0 if it is contiguous, else the address of its walk
    numbers: int  # on the CPU, the address of the numbers that the tensor's update uses
    width: int

    @classmethod
    def of(cls, kernel: Kernel) -> "DescriptorLayout":
        rank, buffers = kernel.rank, len(kernel.buffers)
        numbers = 3 * rank + 2 * buffers
        return cls(0, rank, 2 * rank, 3 * rank, 3 * rank + buffers, numbers, numbers + 1)


class NestedLayout(NamedTuple):
    """What follows that on a GPU, where a kernel with several axes has `depth` loops at most."""

    depth: int
    extents: int  # for each loop, its length
    slabs: int  # for each buffer, how many slabs it has
    nests: int  # for each sweep, which of its nests the tensor takes
    first_grid: int  # ... and for each loop, its lanes, a tile's length and the number of tiles
    width: int

    @classmethod
    def of(cls, kernel: Kernel, depth: int) -> "NestedLayout":
        extents, sweeps = DescriptorLayout.of(kernel).width, len(kernel.sweeps)
        nests = extents + depth + len(kernel.buffers)
        width = nests + sweeps * (1 + 3 * depth)
        return cls(depth, extents, extents + depth, nests, nests + sweeps, width)

    def grids(self, sweep: int) -> int:
        return self.first_grid + 3 * self.depth * sweep
