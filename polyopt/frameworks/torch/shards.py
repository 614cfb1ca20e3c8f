"""One rank's share of a `DTensor` or a `ShardedTensor`, as `torch.save` pickles it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from polyopt.formats.mapped_files import checked_shape
from polyopt.formats.pickle_parser import Call, Global
from polyopt.formats.pieces import Piece
from polyopt.formats.refusals import RefusalError, damaged, quoted
from polyopt.frameworks.torch.tensors import SUBCLASS, TorchTree, unread_tensor
from polyopt.model.arrays import NumpyArray, Shape

RESHARD = "Load it where it was made, and save it with torch.distributed.checkpoint"
_WRAPPER = "torch._utils._rebuild_wrapper_subclass"


class Cut(NamedTuple):
    """What one dimension of a mesh does to a tensor. With no `axis`, it replicates it."""

    axis: int | None
    split_factor: int = 1  # the number of parts into which later dimensions have cut that axis


@dataclass(frozen=True, eq=False)
class Share:
    """A rank's part of a tensor of this shape.

    A `ShardedTensor` states the offsets of its `pieces`. Those of a `DTensor`'s one piece follow
    from its `cuts` and the rank's `coordinate`, once all ranks have shown the size of the mesh.
    """

    shape: Shape
    pieces: tuple[Piece, ...]
    cuts: tuple[Cut, ...] = ()
    coordinate: Shape = ()

    def placed(self, mesh: Shape) -> list[Piece] | None:
        """Return the pieces with their offsets, or None if such a mesh would give other sizes."""
        if not self.cuts:
            return list(self.pieces)
        offsets, lengths = [0] * len(self.shape), list(self.shape)
        for axis in range(len(self.shape)):
            if (order := _order_of_cuts(self.cuts, axis, mesh)) is None:
                return None
            for dim in order:  # This is how torch.chunk divides, so the last parts may be empty.
                full = -(-lengths[axis] // mesh[dim])
                start = min(full * self.coordinate[dim], lengths[axis])
                offsets[axis] += start
                lengths[axis] = min(full, lengths[axis] - start)
        ((_, local),) = self.pieces
        if local.shape == tuple(lengths):
            return [(tuple(offsets), local)]
        return None if local.size or all(lengths) else []


def _order_of_cuts(cuts: Sequence[Cut], axis: int, mesh: Shape) -> list[int] | None:
    """Return the mesh's dimensions in the order in which they cut an axis.

    That is from left to right, but a strided shard comes after some of those to its right, as FSDP
    cuts what tensor parallelism has left it.
    """
    order: list[int] = []
    for dim in reversed([dim for dim, cut in enumerate(cuts) if cut.axis == axis]):
        parts = [math.prod(mesh[each] for each in order[:at]) for at in range(len(order) + 1)]
        if cuts[dim].split_factor not in parts:
            return None
        order.insert(parts.index(cuts[dim].split_factor), dim)
    return order


def _attributes(node: Any) -> dict[Any, Any]:
    """Return a pickled object's attributes. Those of a class with slots come as a second part."""
    state = node.state if isinstance(node, Call) else node
    parts = state if isinstance(state, tuple) else (state,)
    return {key: x for part in parts if isinstance(part, dict) for key, x in part.items()}


def _cut(placement: Any, axes: int) -> Cut:
    kind = placement.name.rpartition(".")[2] if isinstance(placement, Call) else "none"
    if kind == "Replicate":
        return Cut(None)
    if kind not in ("Shard", "_StridedShard"):
        raise RefusalError(f"holds a DTensor with the placement {quoted(kind)}", RESHARD)
    fields = _attributes(placement)
    axis, factor = fields.get("dim"), fields.get("split_factor", 1 if kind == "Shard" else None)
    if type(axis) is not int or type(factor) is not int or not -axes <= axis < axes:
        raise damaged("a DTensor is cut along no axis of its own")
    return Cut(axis % axes, factor)


def _check_shard_order(order: Any) -> None:
    for entry in order if isinstance(order, tuple) else ():
        match entry:
            case Call(args=(_, dims)) if checked_shape(dims) == tuple(sorted(dims)):
                pass
            case _:
                raise RefusalError("holds a DTensor with a shard_order of its own", RESHARD)


class RankTree(TorchTree):
    """Builds the tree of one rank's file, with a `Share` for each sharded tensor."""

    def convert_call(self, call: Call) -> Any:
        match call.args:
            case (Global(function), Global(kind), (_, _, size, *_), state) if (
                call.name == SUBCLASS and function == _WRAPPER
            ):
                shape = checked_shape(self.build(size))
                if kind.endswith(".DTensor"):
                    return self._dtensor(shape, _attributes(state))
                if kind.endswith(".ShardedTensor"):
                    return self._sharded_tensor(shape, state)
                raise unread_tensor(kind)
        return super().convert_call(call)

    def _local(self, node: Any) -> NumpyArray:
        array = self.build(node)
        if isinstance(array, Share):
            raise RefusalError("holds a sharded tensor inside another", RESHARD)
        if not isinstance(array, np.ndarray):
            raise damaged("a sharded tensor has no values")
        return array

    def _dtensor(self, shape: Shape, fields: dict[Any, Any]) -> Share:
        spec = _attributes(fields.get("_spec"))
        placements, mesh = spec.get("placements"), _attributes(spec.get("mesh"))
        if not isinstance(placements, tuple | list) or mesh.get("_coordinate_on_dim") is None:
            raise RefusalError("holds a DTensor that does not tell this rank's place", RESHARD)
        coordinate = checked_shape(mesh["_coordinate_on_dim"])
        if not coordinate or len(coordinate) != len(placements):
            raise damaged("a DTensor's placements do not fit its mesh")
        _check_shard_order(spec.get("shard_order"))
        cuts = tuple(_cut(each, len(shape)) for each in placements)
        return Share(shape, (((), self._local(fields.get("_local_tensor"))),), cuts, coordinate)

    def _sharded_tensor(self, shape: Shape, state: Any) -> Share:
        match state:
            case (list() as shards, *_):
                pieces = []
                for shard in map(_attributes, shards):
                    offsets = _attributes(shard.get("metadata")).get("shard_offsets")
                    pieces.append((checked_shape(offsets), self._local(shard.get("tensor"))))
                return Share(shape, tuple(pieces))
        raise damaged("a ShardedTensor has no shards")
