"""What each process holds of a model that is divided among several.

A process holds some tensors whole, slices along axes, or ranges of the flattened elements. An
adapter states which as data on the parameter, and the runtime adds the collectives.
"""

import itertools
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Protocol, TypeAlias

from polyopt.model.arrays import Shape
from polyopt.rule import Array


class Peers(Hashable, Protocol):
    """The ranks of a process group. Two that stand for one group are equal."""

    @property
    def rank(self) -> int:
        """This process's rank in the group."""

    @property
    def count(self) -> int:
        """The size of the group."""

    def add_up(self, tensor: Array) -> None:
        """Replace a tensor, in every process, by the sum of all."""

    def exchange(
        self, sent: Array, sent_sizes: list[int], received: Array, received_sizes: list[int]
    ) -> None:
        """Do an all-to-all of two 1-d tensors of bytes, which are cut into a stretch a rank."""


class ReplicaPeers(Peers, Protocol):
    """Ranks that have equal parameters and gradients."""

    def broadcast(self, tensor: Array, sender: int) -> None:
        """Replace a tensor, in every process, by that of one rank of the group."""


# A group for each dimension of a device mesh. A *place* numbers its processes in row-major order.
Grid: TypeAlias = tuple[Peers, ...]
Box: TypeAlias = tuple[range, ...]  # the indices along each axis


def own_place(grid: Grid) -> int:
    place = 0
    for peers in grid:
        place = place * peers.count + peers.rank
    return place


def size_of(box: Box) -> int:
    return math.prod(map(len, box))


def _chunk(indices: range, number: int, count: int) -> range:
    """Cut as `torch.chunk` does, so that the last chunks may be short or empty."""
    length = -(-len(indices) // count)
    return indices[number * length : (number + 1) * length]


@dataclass(frozen=True, eq=False)
class Partition:
    """The piece that each process holds of one tensor. All of them describe it alike.

    Attributes:
        shape: That of the whole tensor, as it is stored.
        grid: The processes among which it is divided. Its replicas have grids of their own.
        boxes: The piece of each holder, by its place. Holders have the tensor's gradient and step
            count, even if their piece is empty.
        axes: The axis that each dimension of the grid cuts, or None where it repeats the piece.
            With None in its own place, each box is one range of the flattened elements.
    """

    shape: Shape
    grid: Grid
    boxes: Mapping[int, Box]
    axes: tuple[int | None, ...] | None = None

    @classmethod
    def along_axes(
        cls,
        shape: Shape,
        grid: Grid,
        axes: Sequence[int | None],
        order: Sequence[int] | None = None,
    ) -> "Partition":
        """Cut an axis into equal chunks for each dimension of the grid, in some `order`."""
        boxes = {}
        for place, ranks in enumerate(itertools.product(*(range(each.count) for each in grid))):
            box = list(map(range, shape))
            for dim in order or range(len(grid)):
                if (axis := axes[dim]) is not None:
                    box[axis] = _chunk(box[axis], ranks[dim], grid[dim].count)
            boxes[place] = tuple(box)
        return cls(shape, grid, boxes, tuple(axes))

    @classmethod
    def in_flat_buffer(cls, shape: Shape, peers: Peers, start: int, length: int) -> "Partition":
        """Describe a tensor at `start` in a flat buffer, of which each rank holds `length`."""
        stop, boxes = start + math.prod(shape), {}
        for rank in range(start // length, -(-stop // length)) if stop > start else ():
            first, last = max(start, rank * length), min(stop, (rank + 1) * length)
            boxes[rank] = (range(first - start, last - start),)
        return cls(shape, (peers,), boxes)

    @property
    def is_flat(self) -> bool:
        return self.axes is None

    @cached_property
    def box(self) -> Box | None:
        """This process's piece, if it is a holder."""
        return self.boxes.get(own_place(self.grid))

    @cached_property
    def local_shape(self) -> Shape:
        """The shape in which the runtime takes this process's piece.

        A flat range has as many axes as the whole, since a rule may ask for their number.
        """
        if self.box is not None and not self.is_flat:
            return tuple(map(len, self.box))
        size = 0 if self.box is None else size_of(self.box)
        if size == math.prod(self.shape):
            return self.shape
        long = max((axis for axis, length in enumerate(self.shape) if length > 1), default=0)
        return tuple(size if axis == long else 1 for axis in range(max(len(self.shape), 1)))

    @cached_property
    def distinct_boxes(self) -> dict[int, Box]:
        """The boxes that make up the whole, each with its first holder."""
        first = {box: place for place, box in reversed(list(self.boxes.items()))}
        return {place: box for place, box in self.boxes.items() if first[box] == place}

    def ranges(self) -> dict[int, range] | None:
        """Return each piece as a range of the flattened elements, if all of them are such."""
        found = {}
        for place, box in self.boxes.items():
            if self.is_flat or not size_of(box):
                found[place] = box[0] if self.is_flat else range(0)
            elif tuple(map(len, box[1:])) == self.shape[1:]:
                start = box[0].start * math.prod(self.shape[1:]) if box else 0
                found[place] = range(start, start + size_of(box))
            else:
                return None
        return found

    def has_same_pieces(self, other: "Partition") -> bool:
        ranges = self.ranges()
        return self.boxes == other.boxes if ranges is None else ranges == other.ranges()

    def transposed(self) -> "Partition":
        """Return the slices of a matrix with its axes exchanged. Flat ranges have no such form."""
        assert self.axes is not None
        boxes = {place: box[::-1] for place, box in self.boxes.items()}
        axes = tuple(axis if axis is None else 1 - axis for axis in self.axes)
        return replace(self, shape=self.shape[::-1], boxes=boxes, axes=axes)

    def of_ranges(self, shape: Shape, ranges: Iterable[range]) -> "Partition":
        """Give the same holders a flat range each of another tensor."""
        boxes = {place: (each,) for place, each in zip(self.boxes, ranges, strict=True)}
        return Partition(shape, self.grid, boxes)

    def spread(self, shape: Shape) -> "Partition":
        """Divide another tensor evenly among the same holders. Each has a single number whole."""
        elements, count = range(math.prod(shape)), len(self.boxes)
        if len(elements) == 1:
            return self.repeated(shape)
        return self.of_ranges(shape, (_chunk(elements, at, count) for at in range(count)))

    def repeated(self, shape: Shape) -> "Partition":
        """Give each of the same holders the whole of another tensor."""
        return self.of_ranges(shape, [range(math.prod(shape))] * len(self.boxes))

    def following(self, axes: Sequence[int | None]) -> "Partition":
        """Divide a tensor whose axes are some of this one's, or have length 1, as this one is."""
        shape = tuple(1 if axis is None else self.shape[axis] for axis in axes)
        boxes = {
            place: tuple(range(1) if axis is None else box[axis] for axis in axes)
            for place, box in self.boxes.items()
        }
        cut = [None if x is None or x not in axes else axes.index(x) for x in self.axes or ()]
        return Partition(shape, self.grid, boxes, tuple(cut))


class Sharding(NamedTuple):
    """How kernels step one piece of a tensor under a rule with reductions, as the rule sees it."""

    whole: Shape
    shape: Shape  # the same as it is traced: a program would take no notice of an axis of length 1
    cuts: tuple[frozenset[int], ...]  # for each dimension of the grid, the axes that it cuts
    grid: Grid


class Ranks(NamedTuple):
    """The processes that take a step together, beside those that the parameters themselves name.

    Attributes:
        like: A tensor on the device from which messages are sent.
        grids: Those whose sums this process must join, even if it holds none of their gradients.
        stages: The groups whose other ranks hold other parameters, as in a pipeline.
    """

    like: Array
    grids: tuple[Grid, ...] = ()
    stages: Grid = ()
