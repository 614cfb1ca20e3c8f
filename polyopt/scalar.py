"""Functions for `step` and the options that accept Python numbers and 0-d arrays alike.

A rule that uses these in place of `math.sqrt`, `min`, `max` and `if` stays valid where those
values are arrays.
"""

import math
from typing import Any

from array_api_compat import array_namespace

__all__ = ["maximum", "minimum", "sqrt", "where"]


def _namespace(*values: Any) -> Any:
    for value in values:
        if not issubclass(type(value), int | float):  # A symbol notices `isinstance`.
            own = getattr(value, "__array_namespace__", None)  # NumPy 1 and torch lack it.
            return own() if own else array_namespace(value)
    return None


def sqrt(x: Any) -> Any:
    """Return the square root."""
    xp = _namespace(x)
    return math.sqrt(x) if xp is None else xp.sqrt(x)


def minimum(x: Any, y: Any) -> Any:
    """Return the smaller value."""
    xp = _namespace(x, y)
    return min(x, y) if xp is None else xp.minimum(x, y)


def maximum(x: Any, y: Any) -> Any:
    """Return the larger value."""
    xp = _namespace(x, y)
    return max(x, y) if xp is None else xp.maximum(x, y)


def where(condition: Any, x: Any, y: Any) -> Any:
    """Return `x` if the condition holds, else `y`. Both have been computed by then."""
    xp = _namespace(condition)
    if xp is None:
        return x if condition else y
    return xp.where(condition, x, y)
