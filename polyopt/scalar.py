"""Functions for `step` and the options that accept Python numbers and 0-d arrays alike.

A rule that uses these in place of `math.sqrt`, `min`, `max` and `if` stays valid where those
values are arrays.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

from array_api_compat import array_namespace

__all__ = ["cond", "maximum", "minimum", "sqrt", "where"]


T = TypeVar("T")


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


def cond(condition: Any, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
    """Return the result of one of two functions, as an `if` on the step or an option would.

    Where the condition is known, the other function is not called. Kernels are compiled once for
    each outcome. In a graph both are computed, except that JAX skips unused linear algebra.

    Args:
        condition: A comparison of `step`, options or scalar state.
        if_true: Takes no arguments. Returns arrays or numbers, alone or in tuples and dictionaries.
        if_false: Returns the same structure, with the same shapes.

    Examples:
        >>> cond(3 % 2 == 0, lambda: "even", lambda: "odd")
        'odd'
    """
    if hasattr(type(condition), "__outcome__"):  # It is a symbol of a trace.
        outcome = condition.__outcome__()
    else:
        outcome = bool(condition) if _namespace(condition) is None else None
    if outcome is not None:
        return if_true() if outcome else if_false()
    chosen: T = _select(condition, if_true(), if_false())
    return chosen


def _select(condition: Any, x: Any, y: Any) -> Any:
    if x is y:
        return x
    if type(x) is dict:
        return {key: _select(condition, x[key], y[key]) for key in x | y}
    if type(x) in (tuple, list):
        return type(x)(_select(condition, *pair) for pair in zip(x, y, strict=True))
    return where(condition, x, y)
