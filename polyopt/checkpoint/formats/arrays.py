"""The values that a tree may hold beside Python's own and NumPy's arrays."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from polyopt.dtypes import NumpyArray


class Deferred:
    """An array that is made only when a writer reaches it, and is not kept afterwards."""

    def __init__(self, shape: Iterable[int], dtype: Any, compute: Callable[[], Any]) -> None:
        self.shape = tuple(int(length) for length in shape)
        self.dtype: np.dtype[Any] = np.dtype(dtype)
        self._compute = compute

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NumpyArray:
        array = np.asarray(self._compute())
        if (array.shape, array.dtype) != (self.shape, self.dtype):
            raise ValueError(
                f"An array announced as {self.dtype} {self.shape} "
                f"was computed as {array.dtype} {array.shape}."
            )
        return np.array(array, dtype) if copy else np.asarray(array, dtype)


class Named(NamedTuple):
    """A tensor of Paddle's nested layout, which carries its internal name."""

    name: str
    array: Any


@dataclass(frozen=True)
class Foreign:
    """Stands where the file had an object of another library. Only its dotted name is kept."""

    name: str
