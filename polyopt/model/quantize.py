"""State in a byte an element: blocks of 64 codes, each followed by its float32 scale.

A code is a root of the value's share of the scale, taken by shifting its bits. Like a float's,
the codes are then evenly spaced within each power of two, so stochastic rounding is unbiased. The
scale is a power of two, so a value that does not change keeps its code. docs/checkpoint-format.md
has the format.
"""

import math
from typing import Any, NamedTuple

import array_api_compat.numpy as compat
import numpy as np

from polyopt.model.arrays import NumpyArray, Shape
from polyopt.rule import Array

SIGN, MAGNITUDE, EXPONENT = -(2**31), 2**31 - 1, 0x7F800000


class Bits:
    """For NumPy and libraries like it. Integers are int32, and their arithmetic wraps around."""

    def __init__(self, library: Any) -> None:
        self._library = library

    def view(self, x: Array, dtype: str) -> Array:
        """Read the same bytes as another type. Sizes may differ along the last axis."""
        return x.view(getattr(self._library, dtype))

    def convert(self, x: Array, dtype: str) -> Array:
        return self._library.astype(x, getattr(self._library, dtype))

    def shift(self, x: Array, places: int) -> Array:
        """Shift left, or right with the sign if `places` is negative."""
        return x << places if places > 0 else x >> -places

    def mask(self, x: Array, kept: int) -> Array:
        return x & kept

    def xor(self, x: Array, y: Array) -> Array:
        return x ^ y

    def where(self, condition: Array, x: Array, y: Array | float) -> Array:
        return self._library.where(condition, x, y)

    def at_least(self, x: Array, least: int) -> Array:
        return self.where(x > least, x, least)

    def block_max(self, x: Array) -> Array:
        """Return the largest element of each block. In an array, blocks are the last axis."""
        return self._library.max(x, axis=-1, keepdims=True)

    def truncate(self, x: Array) -> Array:
        """Round a float32 towards zero, to one that bfloat16 has."""
        return self.view(self.mask(self.view(x, "int32"), -(2**16)), "float32")

    # Kernels need none of these.

    def concat(self, arrays: list[Array]) -> Array:
        """Join along the last axis."""
        return self._library.concat(arrays, axis=-1)

    def cut(self, x: Array, start: int, stop: int) -> Array:
        """Copy a stretch of the last axis."""
        return self.concat([x[..., start:stop]])

    def count(self, length: int, like: Array) -> Array:
        """Return 0, 1, 2... on the device of `like`."""
        library = self._library
        return library.arange(length, dtype=library.int32, device=getattr(like, "device", None))


NUMPY_BITS = Bits(compat)


def wrapped(value: int) -> int:
    """Return the int32 with the low bits of an integer."""
    return int(np.array(value % 2**32, np.uint32).view(np.int32))


HALFWAY = 2**15  # the noise that rounds to nearest
_SMALLEST_FLOAT16 = 2.0**-14  # normal one


def _scrambled(bits: Bits, x: Array) -> Array:
    x = x * -0x61C8864F  # 2^32 over the golden ratio
    return bits.xor(x, bits.mask(bits.shift(x, -16), 0xFFFF)) * 0x7FEB352D


def step_bits(bits: Bits, step: Array) -> Array:
    return _scrambled(bits, _scrambled(bits, step))


def random_bits(bits: Bits, index: Array, key: Array) -> Array:
    """Return 32 bits for each element. `index` is its place, counted from its stream's start.

    For any one element they are a permutation of the step's bits, `key`, and so uniform over a run.
    """
    return _scrambled(bits, index + key)


def noise_for(bits: Bits, random: Array, half: int) -> Array:
    """Return the high 16 bits for half 0, and the low ones for half 1."""
    return bits.mask(random if half else bits.shift(random, -16), 0xFFFF)


def round_stochastically(bits: Bits, x: Array, noise: Array, dtype: str) -> Array:
    """Return one of the two nearest half-precision numbers, as float32. Its mean is `x`."""
    noise = bits.where(x == x, noise, 0)  # A carry would turn some NaNs into numbers.
    raw = bits.view(x, "int32")
    if dtype == "bfloat16":
        return bits.truncate(bits.view(raw + noise, "float32"))
    # Subnormal numbers are spaced like the smallest normal ones, so they are rounded among those.
    size = bits.view(bits.mask(raw, MAGNITUDE), "float32")
    small = size < _SMALLEST_FLOAT16
    lifted = bits.view(bits.where(small, size + _SMALLEST_FLOAT16, size), "int32")
    size = bits.view(bits.mask(lifted + bits.shift(noise, -3), -(2**13)), "float32")
    size = bits.where(small, size - _SMALLEST_FLOAT16, size)
    return bits.view(bits.view(size, "int32") + bits.mask(raw, SIGN), "float32")


BLOCK = 64  # elements
BLOCK_BYTES = BLOCK + 4
_DOUBLING = 2**23  # Adding this to a float's bits doubles it.
# Added to the largest value, it leaves two codes free above it, for infinity and NaN.
_HEADROOM = 2 * _DOUBLING + 3 * 2**19 - 1
_BLOCKS_AT_ONCE = 256  # NumPy's temporaries then stay in cache.


class _Code(NamedTuple):
    signed: bool
    shift: int  # It takes the root of degree 2^shift.

    @property
    def width(self) -> int:
        return 8 - self.signed

    @property
    def infinity(self) -> int:
        return int(2**self.width - 2)

    @property
    def root_of_two(self) -> float:
        """What the shift makes of a share of 2, which would be the code after the last."""
        return 2.0 ** ((128 >> self.shift) - 127)


# By the type of the tensor that holds them. State that cannot be negative has a bit to spare.
CODES = {"int8": _Code(True, 2), "uint8": _Code(False, 3)}
IN_BLOCKS = (*CODES, "scale")  # To a kernel, the scales are an array of their own.


def has_whole_rows(shape: Shape) -> bool:
    """Whether no block spans two rows, so that a tensor can be divided along its first axis."""
    return len(shape) > 1 and math.prod(shape[1:]) % BLOCK == 0


def coded_shape(shape: Shape) -> Shape:
    """Return the shape of the bytes that hold an array."""
    if has_whole_rows(shape):
        return shape[0], math.prod(shape[1:]) // BLOCK, BLOCK_BYTES
    return -(-math.prod(shape) // BLOCK), BLOCK_BYTES


def decode(bits: Bits, codes: Array, scale: Array, dtype: str) -> Array:
    """Return the float32 values of codes that were converted to int32."""
    code = CODES[dtype]
    size = bits.mask(codes, 127) if code.signed else codes
    root = bits.convert(size, "float32") * (code.root_of_two / 2**code.width)
    share = bits.view(bits.shift(bits.view(root, "int32"), code.shift), "float32")
    special = bits.shift(size, 22) + (EXPONENT - (code.infinity << 22))
    raw = bits.where(size < code.infinity, bits.view(share * scale, "int32"), special)
    return bits.view(raw + bits.mask(codes, SIGN) if code.signed else raw, "float32")


def encode(bits: Bits, x: Array, noise: Array, dtype: str) -> tuple[Array, Array]:
    """Return int32 whose low bytes are the codes, and the scales. `noise` has 16 bits."""
    code, raw = CODES[dtype], bits.view(x, "int32")
    size = bits.mask(raw, MAGNITUDE)
    raised = size + _HEADROOM  # Infinities and NaN overflow, and so leave the scale alone.
    scale = bits.at_least(bits.mask(bits.block_max(raised), EXPONENT) - 2 * _DOUBLING, _DOUBLING)
    share = bits.view(size, "float32") * bits.view(254 * _DOUBLING - scale, "float32")
    root = bits.view(bits.shift(bits.view(share, "int32"), -code.shift), "float32")
    # The mantissa of this sum is the code, and after it the fraction that is to be rounded away.
    total, places = root + code.root_of_two, 23 - code.width
    # The lowest codes are several powers of two apart. There an average rounds towards zero and
    # a sum of squares away from it, so that a step can only get shorter.
    close = total >= code.root_of_two * (1 + 2.0 ** (code.shift - code.width))
    if code.signed:
        noise = bits.where(close, noise, 0)
    else:
        noise = bits.where(close, bits.shift(noise, -1), 2**places - 1)
    finite = bits.shift(bits.view(total, "int32") + noise, -places)
    codes = bits.where(raised < 0, bits.shift(bits.at_least(size, EXPONENT), -22), finite)
    if code.signed:
        codes = bits.mask(codes, 127) + bits.mask(bits.shift(raw, -24), 128)
    return codes, bits.view(scale, "float32")


def unpack(bits: Bits, blocks: Array, dtype: str) -> Array:
    """Return the values of blocks that lie along the last axis."""
    codes = bits.convert(bits.cut(blocks, 0, BLOCK), "int32")
    return decode(bits, codes, bits.view(bits.cut(blocks, BLOCK, BLOCK_BYTES), "float32"), dtype)


def pack(bits: Bits, x: Array, noise: Array, dtype: str) -> Array:
    """Undo `unpack`."""
    codes, scales = encode(bits, x, noise, dtype)
    # Not every device wraps around when it narrows an integer.
    codes = bits.shift(bits.shift(codes, 24), -24) if dtype == "int8" else bits.mask(codes, 255)
    return bits.concat([bits.convert(codes, dtype), bits.view(scales, dtype)])


def decoded(coded: NumpyArray, shape: Shape) -> NumpyArray:
    """Return the float32 array that some blocks hold."""
    blocks = np.ascontiguousarray(coded).reshape(-1, BLOCK_BYTES)
    values = np.empty((len(blocks), BLOCK), np.float32)
    with np.errstate(all="ignore"):
        for start in range(0, len(blocks), _BLOCKS_AT_ONCE):
            part = slice(start, start + _BLOCKS_AT_ONCE)
            values[part] = unpack(NUMPY_BITS, blocks[part], coded.dtype.name)
    return values.reshape(-1)[: math.prod(shape)].reshape(shape)


def coded(array: NumpyArray, dtype: str) -> NumpyArray:
    """Return the blocks that are nearest to an array."""
    flat, shape = array.reshape(-1), coded_shape(array.shape)
    blocks = np.empty((math.prod(shape[:-1]), BLOCK_BYTES), dtype)
    halfway, length = np.full(1, HALFWAY, np.int32), _BLOCKS_AT_ONCE * BLOCK
    for start in range(0, len(blocks), _BLOCKS_AT_ONCE):
        part, values = blocks[start:][:_BLOCKS_AT_ONCE], flat[start * BLOCK :][:length]
        if start and len(values) == length and not flat.strides[0]:  # First state is constant.
            part[:] = blocks[0]
            continue
        with np.errstate(all="ignore"):
            padded = np.pad(values.astype(np.float32), (0, -len(values) % BLOCK))
            part[:] = pack(NUMPY_BITS, padded.reshape(-1, BLOCK), halfway, dtype)
    return blocks.reshape(shape)
