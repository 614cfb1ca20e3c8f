"""A fixed sample of a tensor's elements, and its norm."""

import functools
import math
from typing import Any

import numpy as np

from polyopt.model.arrays import NumpyArray, Shape

MOST_ELEMENTS = 2048
_BLOCK = 2**16  # A float32 sum of this many squares is still good to seven digits.


@functools.lru_cache(maxsize=4096)
def grid(shape: Shape) -> tuple[slice, ...]:
    """Return every so-manieth index of each axis. A transposed tensor has the transposed grid.

    The strides are powers of two, so that a matrix and its parts have rows in common.
    """
    most = MOST_ELEMENTS
    while True:
        strides = [1 << (max(n - 1, 0) // most).bit_length() for n in shape]
        if math.prod(-(-n // x) for n, x in zip(shape, strides, strict=True)) <= MOST_ELEMENTS:
            return tuple(slice(None, None, each) for each in strides)
        most //= 2


def sample(array: Any, like: Shape | None = None) -> NumpyArray:
    """Copy an array's sample. State follows the grid of its weight, whose shape is `like`."""
    shape = like if like is not None and len(like) == array.ndim else array.shape
    return np.array(np.asarray(array)[grid(shape)], order="C")


def sampled_shape(shape: Shape) -> Shape:
    return tuple(len(range(n)[x]) for n, x in zip(shape, grid(shape), strict=True))


def norm(array: NumpyArray) -> float:
    flat, total = array.ravel(order="K"), 0.0
    wide = np.float64 if array.dtype == np.float64 else np.float32
    with np.errstate(all="ignore"):
        for start in range(0, flat.size, _BLOCK):
            block = flat[start : start + _BLOCK].astype(wide, copy=False)
            total += float(np.dot(block, block))
    return math.sqrt(total)


def gap(one: NumpyArray, other: NumpyArray) -> float:
    """Return the distance as a share of the larger's norm. Equal infinities and NaNs agree."""
    x, y = (each.astype(np.float64).ravel() for each in (one, other))
    finite = np.isfinite(x) & np.isfinite(y)
    if not np.array_equal(x[~finite], y[~finite], equal_nan=True):
        return math.inf
    x, y = x[finite], y[finite]
    return norm(x - y) / (max(norm(x), norm(y)) or 1.0)
