"""The types and ranges of rule options, read from a rule's annotations."""

import math
import numbers
import types
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import numpy as np

__all__ = [
    "Beta",
    "Count",
    "Finite",
    "Fraction",
    "Limit",
    "NonNegative",
    "NonPositive",
    "Positive",
    "PositiveCount",
    "Range",
]


@dataclass(frozen=True)
class Range:
    """The interval in which an option must lie, for use in `typing.Annotated`.

    Args:
        low: The lower end.
        high: The upper end.
        ends: The interval's two brackets: round for an open end, and square for a closed one.

    Examples:
        >>> import dataclasses, typing, polyopt
        >>> @dataclasses.dataclass(frozen=True, kw_only=True)
        ... class MyRule(polyopt.Rule):
        ...     power: typing.Annotated[float, polyopt.options.Range(0, 2, "(]")] = 1.0
        >>> MyRule(power=3)
        Traceback (most recent call last):
        ValueError: MyRule: power must be a number in (0, 2], not 3.
    """

    low: float
    high: float
    ends: str = "[)"

    def __contains__(self, value: float) -> bool:
        above = value >= self.low if self.ends[0] == "[" else value > self.low
        below = value <= self.high if self.ends[1] == "]" else value < self.high
        return above and below

    def __str__(self) -> str:
        return f"{self.ends[0]}{self.low:g}, {self.high:g}{self.ends[1]}"


NonNegative = Annotated[float, Range(0, math.inf)]
"""A finite number that is 0 or more."""
NonPositive = Annotated[float, Range(-math.inf, 0, "(]")]
"""A finite number that is 0 or less."""
Positive = Annotated[float, Range(0, math.inf, "()")]
"""A finite number above 0."""
Finite = Annotated[float, Range(-math.inf, math.inf, "()")]
"""Any finite number."""
Limit = Annotated[float, Range(0, math.inf, "[]")]
"""A number that is 0 or more, and may be infinite."""
Beta = Annotated[float, Range(0, 1)]
"""A decay rate: 0 or more, and below 1."""
Fraction = Annotated[float, Range(0, 1, "[]")]
"""A number from 0 to 1, both included."""
Count = Annotated[int, Range(0, math.inf)]
"""An integer that is 0 or more."""
PositiveCount = Annotated[int, Range(1, math.inf)]
"""An integer that is 1 or more."""

_UNIONS = (Union, types.UnionType)
_PLAIN = {
    float: "a number",
    int: "an integer",
    bool: "True or False",
    str: "a string",
    type(None): "None",
}


class UnfitError(Exception):
    """A value is not of the annotated type, or lies outside its range."""


def is_sequence(value: object) -> bool:
    """A configuration library, such as OmegaConf, has lists of its own."""
    if isinstance(value, float | int | str | bytes | None):
        return False
    return isinstance(value, Sequence) or (isinstance(value, np.ndarray) and value.ndim > 0)


def conform(value: Any, hint: Any) -> Any:
    """Return `value` as the plain, hashable Python value that `hint` asks for."""
    if type(value) is hint and value == value:
        return value
    origin, arguments = get_origin(hint), get_args(hint)
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if origin is Annotated:
        value = conform(value, arguments[0])
        ranges = [extra for extra in arguments[1:] if isinstance(extra, Range)]
        if value is None or all(value in each for each in ranges):
            return value
    elif origin in _UNIONS:
        for member in arguments:
            try:
                return conform(value, member)
            except UnfitError:
                continue
    elif origin is Literal:
        if value in arguments:
            return value
    elif origin is tuple:
        return _conform_tuple(value, arguments)
    elif hint in _PLAIN:
        return _conform_plain(value, hint)
    else:
        return conform(value, tuple[Any, ...] if is_sequence(value) else _kind(value))
    raise UnfitError


def _kind(value: Any) -> type:
    if type(value) not in _PLAIN:
        raise UnfitError
    return type(value)


def _conform_tuple(value: Any, members: tuple[Any, ...]) -> tuple[Any, ...]:
    if not is_sequence(value):
        raise UnfitError
    if members[-1:] == (...,):
        members = members[:1] * len(value)
    if len(members) != len(value):
        raise UnfitError
    return tuple(map(conform, value, members))


def _conform_plain(value: Any, hint: type) -> Any:
    if hint is bool and isinstance(value, int) and value in (0, 1):
        return bool(value)
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        try:
            number = float(value)
        except OverflowError:
            raise UnfitError from None
        if hint is float and not math.isnan(number):
            return number
        if hint is int and number.is_integer():
            return int(number)
    if hint in (str, type(None)) and isinstance(value, hint):
        return value
    raise UnfitError


def describe(hint: Any) -> str:
    """Say in words what `conform` accepts."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        ranges = [f" in {extra}" for extra in arguments[1:] if isinstance(extra, Range)]
        return describe(arguments[0]) + "".join(ranges)
    if origin in _UNIONS:
        return " or ".join(map(describe, arguments))
    if origin is Literal:
        return "one of " + ", ".join(map(repr, arguments))
    if origin is tuple:
        return "(" + ", ".join("..." if item is ... else describe(item) for item in arguments) + ")"
    return _PLAIN.get(hint, "a number, a boolean, a string, None or a tuple of these")
