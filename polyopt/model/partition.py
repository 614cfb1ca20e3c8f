"""What a process holds of a parameter that is divided among several."""

from typing import NamedTuple, Protocol

from polyopt.model.arrays import Shape
from polyopt.rule import Array


class Peers(Protocol):
    """The processes that hold the shards of some tensors."""

    rank: int
    count: int

    def add_up(self, tensor: Array) -> None:
        """Replace a tensor, in every process, by the sum of all."""


class Sharding(NamedTuple):
    """The whole tensor of which a process holds one shard, and the axis along which it is cut."""

    whole: Shape
    shape: Shape  # the same as it is traced: a program would take no notice of an axis of length 1
    axis: int
    peers: Peers
