"""Data types by name, the one spelling that all frameworks share."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

NumpyArray: TypeAlias = np.ndarray[Any, Any]
Shape: TypeAlias = tuple[int, ...]

FLOAT_SIZES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}


def working_dtype(stored: str) -> str:
    """Return the type in which a rule sees values stored as `stored`."""
    return "float32" if stored in ("float16", "bfloat16") else stored


def numpy_dtype(name: str) -> np.dtype[Any]:
    """Return NumPy's type of that name, bfloat16 included."""
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)
