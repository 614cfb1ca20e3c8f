"""The values that a tree may hold beside Python's own and NumPy's arrays."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from polyopt.model.arrays import NumpyArray, Spec, dtype_name, numpy_dtype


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

    @property
    def T(self) -> "Deferred":
        return Deferred(self.shape[::-1], self.dtype, lambda: np.asarray(self).T)

    def reshape(self, *shape: Any) -> "Deferred":
        """Take what `ndarray.reshape` takes, and raise at once if the size differs."""
        # A broadcast scalar has the shape without the memory.
        lengths = np.broadcast_to(False, self.shape).reshape(*shape).shape
        return Deferred(lengths, self.dtype, lambda: np.asarray(self).reshape(lengths))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NumpyArray:
        array = np.asarray(self._compute())
        if (array.shape, array.dtype) != (self.shape, self.dtype):
            raise ValueError(
                f"An array announced as {self.dtype} {self.shape} "
                f"was computed as {array.dtype} {array.shape}."
            )
        return np.array(array, dtype) if copy else np.asarray(array, dtype)


class Joined(Deferred):
    """An array whose elements, in C order, are those of several vectors. A writer joins none."""

    def __init__(self, shape: Iterable[int], dtype: Any, parts: Sequence[NumpyArray]) -> None:
        lengths = tuple(shape)
        super().__init__(
            lengths, dtype, lambda: np.concatenate([np.empty(0, dtype), *parts]).reshape(lengths)
        )
        self.parts = parts

    def reshape(self, *shape: Any) -> "Joined":
        return Joined(super().reshape(*shape).shape, self.dtype, self.parts)


class Stacked(Deferred):
    """Arrays of one shape along a new first axis. `unstacked` gives them back at no cost."""

    def __init__(self, parts: Sequence[Any]) -> None:
        shape = (len(parts), *parts[0].shape)
        super().__init__(shape, parts[0].dtype, lambda: np.stack([*map(np.asarray, parts)]))
        self.parts = parts


def unstacked(array: Any) -> list[Any]:
    """Return the slices along the first axis, if possible without computing the whole for each."""
    if isinstance(array, np.ndarray | Stacked):
        return list(array.parts if isinstance(array, Stacked) else array)
    count, *shape = array.shape
    if isinstance(array, Joined):
        size, starts = math.prod(shape), np.cumsum([0, *map(len, array.parts)])
        pieces = list(zip(array.parts, starts, strict=False))
        return [
            Joined(
                shape, array.dtype, [x[max(at - n, 0) : max(at + size - n, 0)] for x, n in pieces]
            )
            for at in range(0, count * size, size)
        ]

    def part(at: int) -> Any:
        return np.asarray(array)[at]

    return [Deferred(shape, array.dtype, partial(part, at)) for at in range(count)]


class Named(NamedTuple):
    """A tensor that a file stores together with its generated name."""

    name: str
    array: Any


@dataclass(frozen=True)
class Foreign:
    """Stands where the file had an object of another library. It keeps its plain attributes."""

    name: str
    attributes: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)


class PickledModel(dict[str, Any]):
    """The tensors of a model that was pickled whole. Its state dict might have held others."""


def hollow(spec: Spec, value: float = 0) -> NumpyArray:
    """Return an array that takes no memory."""
    return np.broadcast_to(np.asarray(value, numpy_dtype(spec.dtype)), spec.shape)


def as_type(array: Any, dtype: str) -> Any:
    """Convert an array once it is needed."""
    if dtype_name(array.dtype) == dtype:
        return array
    if isinstance(array, Stacked):
        return Stacked([as_type(each, dtype) for each in array.parts])
    wanted = numpy_dtype(dtype)
    return Deferred(array.shape, wanted, lambda: np.asarray(array).astype(wanted))
