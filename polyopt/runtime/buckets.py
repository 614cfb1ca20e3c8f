"""Divide tensors into buckets, so that a step's temporary memory does not grow with the model."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from polyopt.model.arrays import Shape

BUCKET_BYTES = 256 * 2**20


class Piece(NamedTuple):
    """The tensor at `place` in a list, or with an `index` a part of it."""

    place: int
    shape: Shape
    index: tuple[Any, ...] | None = None  # type: ignore[assignment]


def capacity(bytes_each: int) -> int:
    """Return how many things fit in a bucket, if each needs this much temporary memory."""
    return max(BUCKET_BYTES // bytes_each, 1) if bytes_each else 2**62


def _parts(place: int, shape: Shape, limit: int) -> Iterator[Piece]:
    axis = next(at for at in range(len(shape)) if math.prod(shape[at + 1 :]) <= limit)
    length = limit // math.prod(shape[axis + 1 :])
    for outer in itertools.product(*map(range, shape[:axis])):
        for start in range(0, shape[axis], length):
            stop = min(start + length, shape[axis])
            yield Piece(place, (stop - start, *shape[axis + 1 :]), (*outer, slice(start, stop)))


def fill(shapes: Sequence[Shape], limit: int) -> list[list[Piece]]:
    """Return buckets of at most `limit` elements. Each part of a larger tensor has its own."""
    buckets: list[list[Piece]] = []
    current: list[Piece] = []
    room = 0
    for place, shape in enumerate(shapes):
        size = math.prod(shape)
        if size > limit:
            buckets += [[piece] for piece in _parts(place, shape, limit)]
            continue
        if size > room:
            current, room = [], limit
            buckets.append(current)
        current.append(Piece(place, shape))
        room -= size
    return buckets
