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
    """Take a square root, in place of `math.sqrt`.

    Args:
        x: A number or a 0-d array.

    Returns:
        Its square root.

    Examples:
        >>> import polyopt
        >>> polyopt.scalar.sqrt(6.25)
        2.5
    """
    xp = _namespace(x)
    return math.sqrt(x) if xp is None else xp.sqrt(x)


def minimum(x: Any, y: Any) -> Any:
    """Compare two values, in place of `min`.

    Args:
        x: A number or a 0-d array.
        y: Another.

    Returns:
        The smaller of the two.

    Examples:
        >>> import polyopt
        >>> [polyopt.scalar.minimum(step / 2, 1.0) for step in (1, 2, 3)]
        [0.5, 1.0, 1.0]
    """
    xp = _namespace(x, y)
    return min(x, y) if xp is None else xp.minimum(x, y)


def maximum(x: Any, y: Any) -> Any:
    """Compare two values, in place of `max`.

    Args:
        x: A number or a 0-d array.
        y: Another.

    Returns:
        The larger of the two.

    Examples:
        >>> import polyopt
        >>> [polyopt.scalar.maximum(step - 1, 1) for step in (1, 2, 3)]
        [1, 1, 2]
    """
    xp = _namespace(x, y)
    return max(x, y) if xp is None else xp.maximum(x, y)


def where(condition: Any, x: Any, y: Any) -> Any:
    """Choose between two values that have both been computed, in place of `x if ... else y`.

    Args:
        condition: A comparison of `step`, options or scalar state.
        x: A number or an array.
        y: Another.

    Returns:
        `x` if the condition holds, and `y` otherwise.

    Examples:
        >>> import polyopt
        >>> [polyopt.scalar.where(step == 1, 0.0, 0.9) for step in (1, 2)]
        [0.0, 0.9]
    """
    xp = _namespace(condition)
    if xp is None:
        return x if condition else y
    return xp.where(condition, x, y)


def cond(condition: Any, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
    """Call one of two functions, as an `if` on the step or an option would.

    Where the condition is known, the other function is not called. Kernels are compiled once for
    each outcome. In a graph both are computed, except that JAX skips unused linear algebra.

    Args:
        condition: A comparison of `step`, options or scalar state.
        if_true: Takes no arguments. Returns arrays or numbers, alone or in tuples and dictionaries.
        if_false: Returns the same structure, with the same shapes.

    Returns:
        What `if_true` returns if the condition holds, and what `if_false` returns otherwise.

    Examples:
        >>> import polyopt
        >>> polyopt.scalar.cond(3 % 2 == 0, lambda: "even", lambda: "odd")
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
