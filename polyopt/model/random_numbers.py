"""`xp.random`: numbers that follow from a seed and from each element's place, and nothing else.

The bits come from the hash of stochastic rounding. They must give the same floats in every library
and on every device, whose `log`, `sqrt` and division differ, and whose compilers may fuse a product
with a sum. So floats are only converted, added and multiplied here, and no sum takes a rounded
product.
"""

import math
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from polyopt.model.arrays import Shape
from polyopt.model.quantize import NUMPY_BITS, Bits, random_bits, step_bits
from polyopt.rule import Array, Namespace

Distribution: TypeAlias = Literal["uniform", "normal"]
DISTRIBUTIONS: tuple[Distribution, ...] = ("uniform", "normal")

_SEEDS = (
    2**24
)  # Graphs and some devices hold a seed as float32, which has every integer below this.
_ONE = 2**24  # in the fixed-point numbers below
# Chebyshev interpolants for z in [-1, 1], highest power first. This one is -log2((z + 3) / 4).
_LOGARITHM = (6440, -23020, 74236, -297218, 1344749, -8068338, 6963174)
# This is x / s, where s is the chance that a normal number lies within x of 0, as a function of
# z = -log2(1 - s^2) / 16 - 1. That variable is from Giles, "Approximating the erfinv function".
_QUANTILE = (
    *(-1467310, 1897591, 2895827, -4942441, 230841, 1705242, -109635),
    *(580721, -2428363, 4557114, -9636464, 39743905, 75084111),
)


def seed_parts(seed: Any) -> tuple[Any, ...]:
    return (tuple(seed) or (seed,)) if type(seed) in (tuple, list) else (seed,)


def checked_seed(part: Any) -> int:
    """Return one part of a seed as an integer, or raise if some route would round it."""
    if not (isinstance(part, int | float) and 0 <= part < _SEEDS and part == int(part)):
        raise ValueError(
            f"A seed for xp.random must be a whole number from 0 to {_SEEDS - 1:,} or a tuple of "
            f"them, but has {part!r}. Join numbers in a tuple, as in (self.seed, step), and split "
            "a large one with divmod(seed, 2**24)."
        )
    return int(part)


def keys_of(bits: Bits, distribution: Distribution, seed: Sequence[Array]) -> tuple[Array, Array]:
    """Hash the int32 parts of a seed. With one key, two seeds could give the same run, shifted."""
    first, second = 1 + DISTRIBUTIONS.index(distribution), 1
    for part in seed:
        first = step_bits(bits, part + first)
        second = random_bits(bits, first, second)
    return first, second


def host_keys(distribution: Distribution, seed: Sequence[int]) -> tuple[int, int]:
    first, second = keys_of(NUMPY_BITS, distribution, list(np.array(seed, np.int32)[:, None]))
    return int(first[0]), int(second[0])


def draw(bits: Bits, distribution: Distribution, places: Array, keys: Sequence[Array]) -> Array:
    """Return the float32 number at each of some int32 places."""
    random = random_bits(bits, random_bits(bits, places, keys[0]), keys[1])
    if distribution == "normal":
        return _normal(bits, random)
    return bits.convert(bits.mask(bits.shift(random, -8), _ONE - 1), "float32") * (1 / _ONE)


def _polynomial(bits: Bits, coefficients: Sequence[int], z: Array) -> Array:
    """Use Estrin's scheme, whose products a processor can compute side by side."""
    powers = [bits.convert(z, "float32") * (1 / _ONE)]  # z, z^2, z^4...
    while 2 ** len(powers) < len(coefficients):
        powers.append(powers[-1] * powers[-1])
    return _sum_of_terms(bits, coefficients, powers)


def _sum_of_terms(bits: Bits, coefficients: Sequence[int], powers: Sequence[Array]) -> Array:
    if len(coefficients) == 1:
        return coefficients[0]
    level = (len(coefficients) - 1).bit_length() - 1
    high = _sum_of_terms(bits, coefficients[: -(2**level)], powers)
    high = float(high) if type(high) is int else bits.convert(high, "float32")
    product = bits.convert(powers[level] * high, "int32")
    return product + _sum_of_terms(bits, coefficients[-(2**level) :], powers)


def _normal(bits: Bits, random: Array) -> Array:
    """Invert the normal distribution function, to within 2e-5. Results reach 6.3."""
    sign = bits.shift(random, -31)
    tail = (bits.convert(bits.xor(random, sign), "float32") + 0.5) * 2.0**-31  # This is 1 - s.
    scaled, doublings = tail * (2.0 - tail), bits.mask(sign, 0)
    for count in (16, 8, 4, 2, 1):  # They bring it to [0.5, 1]. A graph cannot read an exponent.
        is_small = scaled < 2.0**-count
        scaled = bits.where(is_small, scaled * 2.0**count, scaled)
        doublings = bits.where(is_small, doublings + count * _ONE, doublings)
    mantissa = bits.convert(scaled * (4.0 * _ONE), "int32") + -3 * _ONE
    logarithm = doublings + _polynomial(bits, _LOGARITHM, mantissa)
    ratio = _polynomial(bits, _QUANTILE, bits.shift(logarithm, -4) + -_ONE)
    size = bits.convert(bits.convert(ratio, "float32") * (1.0 - tail), "int32")
    return bits.convert(bits.xor(size, sign), "float32") * (1 / _ONE)


def shape_for(like: Array, shape: int | Sequence[int] | None) -> Shape:
    return (shape,) if isinstance(shape, int) else tuple(like.shape if shape is None else shape)


def sample(
    xp: Namespace,
    bits: Bits,
    distribution: Distribution,
    /,
    seed: Any,
    like: Array,
    shape: int | Sequence[int] | None = None,
) -> Array:
    """Return random numbers with the type and device of `like`, and by default with its shape."""
    keys = host_keys(distribution, list(map(checked_seed, seed_parts(seed))))
    shape = shape_for(like, shape)
    numbers = draw(bits, distribution, bits.count(math.prod(shape), like), keys)
    return xp.astype(xp.reshape(numbers, shape), like.dtype)
