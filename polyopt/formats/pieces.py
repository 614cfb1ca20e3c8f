"""Tensors that several processes saved in pieces, put together again."""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from polyopt.formats.arrays import Deferred, Joined
from polyopt.formats.blocks import Tensor, blocks
from polyopt.formats.mapped_files import MAPS, array_over, joined
from polyopt.formats.refusals import damaged, quoted
from polyopt.model.arrays import NumpyArray, Shape

Piece = tuple[Shape, NumpyArray]  # Its offsets in the whole tensor, and its values.


def _check(name: str, shape: Shape, pieces: Sequence[Piece]) -> None:
    for offsets, array in pieces:
        axes = zip(offsets, array.shape, shape, strict=False)
        has_all_axes = len(offsets) == array.ndim == len(shape)
        if not has_all_axes or any(at + n > length for at, n, length in axes):
            raise damaged(f"a piece of {quoted(name)} does not fit its shape {shape}")
    if sum(array.size for _, array in pieces) != math.prod(shape):
        raise damaged(f"the pieces of {quoted(name)} do not add up to its shape {shape}")
    if len({array.dtype for _, array in pieces}) != 1:
        raise damaged(f"the pieces of {quoted(name)} have no common type")


def _check_overlap(name: str, shape: Shape, pieces: Sequence[Piece]) -> None:
    """Mark the cells of the grid that the pieces' edges form, which is far smaller than they."""
    boxes = [
        [(at, at + n) for at, n in zip(offsets, array.shape, strict=True)]
        for offsets, array in pieces
    ]
    edges = [sorted({end for box in boxes for end in box[axis]}) for axis in range(len(shape))]
    covered = np.zeros([len(each) - 1 for each in edges], bool)
    for box in boxes:
        cells = tuple(
            slice(bisect_left(each, start), bisect_left(each, stop))
            for each, (start, stop) in zip(edges, box, strict=True)
        )
        if covered[cells].any():
            raise damaged(f"the pieces of {quoted(name)} overlap")
        covered[cells] = True


def _assembled(shape: Shape, pieces: Sequence[Piece]) -> NumpyArray:
    whole = np.empty(shape, pieces[0][1].dtype)
    for offsets, array in pieces:
        region = tuple(slice(at, at + n) for at, n in zip(offsets, array.shape, strict=True))
        whole[region] = array
        MAPS.passed(array.nbytes)
    return whole


def lazily_joined(name: str, shape: Shape, pieces: Sequence[Piece]) -> Tensor:
    """Check that the pieces fill a tensor exactly, and return it without copying them yet."""
    _check(name, shape, pieces)
    for _, array in pieces:
        if array.shape == shape:
            return array
    _check_overlap(name, shape, pieces)
    rows = [array for _, array in sorted(pieces, key=lambda piece: piece[0])]
    if all(each.shape[1:] == shape[1:] and each.flags.c_contiguous for each in rows):
        return Joined(shape, rows[0].dtype, [each.reshape(-1) for each in rows])
    return Deferred(shape, rows[0].dtype, partial(_assembled, shape, pieces))


def put_together(tensors: Mapping[str, tuple[Shape, Sequence[Piece]]]) -> dict[str, NumpyArray]:
    """Given each tensor's shape and pieces, return it as an array over a temporary file."""
    values = {name: lazily_joined(name, *each) for name, each in tensors.items()}
    split = joined({name: blocks(x) for name, x in values.items() if isinstance(x, Deferred)})
    return {
        name: array_over(split[name], x.dtype, x.shape) if isinstance(x, Deferred) else x
        for name, x in values.items()
    }


def side_by_side(arrays: Sequence[NumpyArray], axis: int) -> tuple[Shape, list[Piece]]:
    """Return the shape and the pieces of a tensor that was cut along one axis."""
    if any(each.ndim <= axis for each in arrays):
        raise damaged(f"a tensor that was cut along axis {axis} has no such axis")
    starts = np.cumsum([0, *(each.shape[axis] for each in arrays)]).tolist()
    axes = range(arrays[0].ndim)
    shape = tuple(starts[-1] if at == axis else arrays[0].shape[at] for at in axes)
    offsets = [tuple(start if at == axis else 0 for at in axes) for start in starts]
    return shape, list(zip(offsets, arrays, strict=False))
