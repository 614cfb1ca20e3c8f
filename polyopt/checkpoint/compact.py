"""Compact state among a checkpoint's arrays."""

import functools
from typing import Any

import numpy as np

from polyopt.formats.arrays import Deferred, as_type
from polyopt.model.arrays import Shape, dtype_name
from polyopt.model.quantize import CODES, coded, coded_shape, decoded


class Coded(Deferred):
    """int8 state. `np.asarray` gives its float32 values, and `blocks` is what is stored.

    If it is `transposed`, the blocks hold its transpose.
    """

    def __init__(self, blocks: Any, shape: Shape, transposed: bool = False) -> None:
        super().__init__(shape, np.float32, functools.partial(_values, blocks, shape, transposed))
        self.blocks, self.transposed = blocks, transposed

    @property
    def T(self) -> Deferred:
        if self.ndim != 2:
            return super().T
        return Coded(self.blocks, self.shape[::-1], not self.transposed)

    def reshape(self, *shape: Any) -> Deferred:
        plain = super().reshape(*shape)
        if self.transposed:
            return self if plain.shape == self.shape else plain
        return Coded(self.blocks.reshape(coded_shape(plain.shape)), plain.shape)


def _values(blocks: Any, shape: Shape, transposed: bool) -> Any:
    values = decoded(np.asarray(blocks), shape[::-1] if transposed else shape)
    return values.T if transposed else values


def from_stored(array: Any, shape: Shape, transposed: bool = False) -> Any:
    """Return a tensor of a state dict or a file as state of this shape, if it has its blocks."""
    in_blocks = dtype_name(array.dtype) in CODES
    fits = in_blocks and array.shape == coded_shape(shape[::-1] if transposed else shape)
    return Coded(array, shape, transposed) if fits else array


def to_stored(array: Any) -> Any:
    """Return the array that holds some state, which for int8 state is its blocks of bytes."""
    return array.blocks if isinstance(array, Coded) else array


def stored_dtype(array: Any) -> str:
    return dtype_name(to_stored(array).dtype)


def as_stored(array: Any, dtype: str, transposed: bool) -> Any:
    """Give state another form once it is needed, unless it has that form."""
    if dtype not in CODES:
        plain = Deferred(array.shape, array.dtype, array.__array__)
        return as_type(plain if isinstance(array, Coded) else array, dtype)
    if isinstance(array, Coded) and (stored_dtype(array), array.transposed) == (dtype, transposed):
        return array
    seen = array.T if transposed else array
    blocks = Deferred(coded_shape(seen.shape), dtype, lambda: coded(np.asarray(seen), dtype))
    return Coded(blocks, array.shape, transposed)
