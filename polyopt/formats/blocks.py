"""The bytes of any array in C order, a block at a time."""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from polyopt.errors import CheckpointError
from polyopt.formats.arrays import Deferred, Joined
from polyopt.formats.mapped_files import MAPS
from polyopt.model.arrays import NumpyArray, dtype_name

Tensor: TypeAlias = NumpyArray | Deferred
Progress: TypeAlias = Callable[[int], object]

BLOCK_BYTES = 4 * 2**20
_BAND = 64


def _gather(array: NumpyArray) -> NumpyArray:
    if array.ndim < 2 or abs(array.strides[-1]) <= array.itemsize:
        return np.ascontiguousarray(array)
    # In a transposed array each column lies in other cache lines, so take a few at a time.
    result = np.empty(array.shape, array.dtype)
    band = max(_BAND, 4096 * array.shape[-1] // array.size)
    for start in range(0, array.shape[-1], band):
        result[..., start : start + band] = array[..., start : start + band]
    return result


def _contiguous_runs(array: NumpyArray) -> Iterator[NumpyArray]:
    if array.flags.c_contiguous:
        yield array
    elif array.ndim > 2 and array[0].nbytes > BLOCK_BYTES:
        for row in array:
            yield from _contiguous_runs(row)
    else:
        # At least a cache line of each column, or a transposed array is read many times over.
        rows = max(32, BLOCK_BYTES * len(array) // array.nbytes)
        for start in range(0, len(array), rows):
            yield _gather(array[start : start + rows])


def blocks(tensor: Tensor, progress: Progress | None = None) -> Iterator[memoryview]:
    """Yield little-endian bytes, and report each block once its consumer is done with it."""
    if isinstance(tensor, Joined):
        for part in tensor.parts:
            yield from blocks(part, progress)
        return
    array = np.asarray(tensor)
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if array.itemsize <= 8:  # NumPy copies its own types far more quickly than bfloat16.
        array = array.view(f"u{array.itemsize}")
    for run in _contiguous_runs(array):
        data = run.reshape(-1).view(np.uint8).data
        for start in range(0, len(data), BLOCK_BYTES):
            block = data[start : start + BLOCK_BYTES]
            yield block
            MAPS.passed(len(block))
            if progress is not None:
                progress(len(block))


def same_values(one: Tensor, other: Tensor) -> bool:
    """Compare two arrays' bits, a block at a time."""
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    flat = np.asarray(one).reshape(-1), np.asarray(other).reshape(-1)
    return all(x == y for x, y in zip(*(map(bytes, blocks(each)) for each in flat), strict=True))


def spelled(tensor: Tensor, spellings: dict[str, str], kind: str) -> str:
    """Return a format's word for a tensor's type."""
    if dtype_name(tensor.dtype) not in spellings:
        raise CheckpointError(
            f"A {kind} file cannot hold a {tensor.dtype.name} tensor of shape {tensor.shape}. "
            "Cast it to another type first."
        )
    return spellings[dtype_name(tensor.dtype)]


def flat_tensors(tree: Any, kind: str) -> dict[str, Tensor]:
    """Check a tree for a format without nesting, in which a number is a 0-d tensor."""
    tensors = {}
    for name, value in tree.items():
        if not isinstance(name, str) or not isinstance(
            value, np.ndarray | Deferred | np.generic | int | float | str
        ):
            raise TypeError(f"A {kind} file cannot hold a {type(value).__name__} under {name!r}.")
        if name.encode(errors="replace").decode() != name:
            raise CheckpointError(
                f"A {kind} file cannot hold the name {name!r}, which is no Unicode text. Rename it."
            )
        tensors[name] = value if isinstance(value, Deferred) else np.asarray(value)
    return tensors
