"""Data types by name, the one spelling that all frameworks share."""

import functools
import math
from typing import Any, NamedTuple, TypeAlias

import numpy as np

NumpyArray: TypeAlias = np.ndarray[Any, Any]
Shape: TypeAlias = tuple[int, ...]

FLOAT_SIZES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}
# Kernels also read codes with their blocks' scales, and the index, which is its own address.
ELEMENT_SIZES = FLOAT_SIZES | {"int8": 1, "uint8": 1, "scale": 4, "index": 1}


def working_dtype(stored: str) -> str:
    """Return the type in which a rule sees values stored as `stored`."""
    return "float32" if stored in ("float16", "bfloat16") else stored


def is_half(dtype: str) -> bool:
    """Whether a type is float16 or bfloat16."""
    return FLOAT_SIZES.get(dtype) == 2


@functools.cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    """Return NumPy's type of that name, bfloat16 and the float8 types included."""
    if name.startswith(("bfloat16", "float8")):
        import ml_dtypes  # It takes longer to import than all of polyopt.

        kind: type[np.generic] = getattr(ml_dtypes, name)
        return np.dtype(kind)
    return np.dtype(name)


def finfo(name: str) -> Any:
    """Return the limits of the floating-point type of that name."""
    if name == "bfloat16":
        import ml_dtypes

        return ml_dtypes.finfo(name)  # type: ignore[no-untyped-call, unused-ignore]
    return np.finfo(name)


@functools.cache
def dtype_name(dtype: np.dtype[Any]) -> str:
    """NumPy works a type's name out anew each time, in Python."""
    return dtype.name


@functools.cache
def holds(wide: str, narrow: str) -> bool:
    """Whether one type has every value of another."""
    exact = wide in ("float32", "float64") and FLOAT_SIZES.get(narrow) == 2
    return exact or np.can_cast(numpy_dtype(narrow), numpy_dtype(wide), "safe")


def intended(value: Any) -> float:
    """Return the number that was probably typed, given its float32 form: 0.9 for 0.89999998."""
    array = np.asarray(value).reshape(())
    return float(str(array)) if array.dtype == np.float32 else float(array)


def last_digit(array: Any) -> float:
    """Return the spacing of an array's numbers near 1, or 0 if they are whole."""
    name = dtype_name(array.dtype)
    return float(finfo(name).eps) if name in FLOAT_SIZES else 0.0


class Spec(NamedTuple):
    """The shape and type of an array."""

    shape: Shape
    dtype: str


def contiguous_strides(shape: Shape) -> Shape:
    """Return the strides, in elements, of an array in row-major order."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
