"""Tensors that several processes saved in pieces, put together again."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from polyopt.formats.blocks import blocks
from polyopt.formats.mapped_files import array_over, joined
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


def _assembled(name: str, shape: Shape, pieces: Sequence[Piece]) -> Iterator[memoryview]:
    whole, covered = np.empty(shape, pieces[0][1].dtype), np.zeros(shape, bool)
    for offsets, array in pieces:
        region = tuple(slice(at, at + n) for at, n in zip(offsets, array.shape, strict=True))
        whole[region], covered[region] = array, True
    if not covered.all():
        raise damaged(f"the pieces of {quoted(name)} overlap")
    yield from blocks(whole)


def put_together(tensors: Mapping[str, tuple[Shape, Sequence[Piece]]]) -> dict[str, NumpyArray]:
    """Given each tensor's shape and pieces, return it. Only one is in memory at a time."""
    for name, each in tensors.items():
        _check(name, *each)
    values = {name: pieces[0][1] for name, (_, pieces) in tensors.items()}
    split = {k: _assembled(k, *x) for k, x in tensors.items() if values[k].shape != x[0]}
    for name, whole in joined(split).items():
        values[name] = array_over(whole, values[name].dtype, tensors[name][0])
    return values


def side_by_side(arrays: Sequence[NumpyArray], axis: int) -> tuple[Shape, list[Piece]]:
    """Return the shape and the pieces of a tensor that was cut along one axis."""
    if any(each.ndim <= axis for each in arrays):
        raise damaged(f"a tensor that was cut along axis {axis} has no such axis")
    starts = np.cumsum([0, *(each.shape[axis] for each in arrays)]).tolist()
    axes = range(arrays[0].ndim)
    shape = tuple(starts[-1] if at == axis else arrays[0].shape[at] for at in axes)
    offsets = [tuple(start if at == axis else 0 for at in axes) for start in starts]
    return shape, list(zip(offsets, arrays, strict=False))
