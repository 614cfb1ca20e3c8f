"""Compact state and stochastic rounding by a framework's own operations, with a kernel's bits."""

import math
from collections.abc import Sequence

import numpy as np

from polyopt.model.arrays import Shape
from polyopt.model.quantize import (
    BLOCK,
    BLOCK_BYTES,
    CODES,
    NUMPY_BITS,
    noise_for,
    pack,
    random_bits,
    round_stochastically,
    step_bits,
    unpack,
    wrapped,
)
from polyopt.rule import Array
from polyopt.runtime.backend import Backend


def values_of(backend: Backend, blocks: Array, dtype: str, lead: Shape, shape: Shape) -> Array:
    """Return the float32 arrays of `shape` that some blocks hold, stacked along `lead`."""
    xp, bits = backend.xp, backend.bits
    flat = xp.reshape(unpack(bits, xp.reshape(blocks, (-1, BLOCK_BYTES)), dtype), (*lead, -1))
    size = math.prod(shape)
    return xp.reshape(bits.cut(flat, 0, size) if size % BLOCK else flat, (*lead, *shape))


class Rounding:
    """The random bits of one step for arrays of one shape, as the rule sees them.

    `starts` has the index of each one's first element. Several are stacked along a first axis.
    `step` is a number, or a tensor with one for each.
    """

    def __init__(
        self, backend: Backend, starts: Sequence[int], shape: Shape, step: Array, like: Array
    ) -> None:
        self._backend, self._count, self._size = backend, len(starts), math.prod(shape)
        xp, bits = backend.xp, backend.bits
        self._length = -(-self._size // BLOCK) * BLOCK
        if isinstance(step, int | float):
            key = int(step_bits(NUMPY_BITS, np.array([step], np.int32))[0])
        else:
            key = step_bits(bits, bits.convert(xp.reshape(step, (-1, 1)), "int32"))
        places = xp.reshape(bits.count(self._length, like), (1, -1))
        # A copy from the host would wait for the device, and could not be captured in a graph.
        index = bits.concat([places + wrapped(each) for each in starts])
        self._random = random_bits(bits, xp.reshape(index, (self._count, -1)), key)

    def __call__(self, x: Array, number: int, dtype: str) -> Array:
        """Return blocks, or float32 of the shape of `x` that the half-precision `dtype` holds."""
        xp, bits, size = self._backend.xp, self._backend.bits, self._size
        flat = xp.reshape(xp.astype(x, xp.float32), (self._count, size))
        noise, missing = noise_for(bits, self._random, number), self._length - size
        if dtype not in CODES:
            noise = bits.cut(noise, 0, size) if missing else noise
            return xp.reshape(round_stochastically(bits, flat, noise, dtype), tuple(x.shape))
        if missing:
            flat = bits.concat([flat, xp.zeros_like(bits.cut(flat, 0, missing))])
        return pack(bits, xp.reshape(flat, (-1, BLOCK)), xp.reshape(noise, (-1, BLOCK)), dtype)
