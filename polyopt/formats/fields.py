"""Check parsed JSON against a layout, and name the key that does not fit."""

import reprlib
from types import FunctionType
from typing import Any, NamedTuple

from polyopt.errors import MALFORMED
from polyopt.options import UnfitError, conform, describe


class FieldError(ValueError):
    """A key is missing, or has a value that it cannot have."""


class Nullable(NamedTuple):
    """A value that has this layout, or is null."""

    layout: Any


def anything(value: Any) -> None:
    """The layout of a key that only has to be there."""


def any_number(value: Any) -> None:
    """The layout of a measured number, which unlike an option may be NaN."""
    if not isinstance(value, int | float):
        raise ValueError("it must be a number")
    float(value)


def _unfit(place: str, expected: str, value: Any) -> FieldError:
    return FieldError(f"{place or 'the top level'} must be {expected}, not {reprlib.repr(value)}")


def _check_object(value: Any, layout: dict[str, Any], place: str) -> None:
    if not isinstance(value, dict):
        raise _unfit(place, "an object", value)
    for key, each in value.items() if "*" in layout else ():
        check_fields(each, layout["*"], f"{place}[{key!r:.120}]")
    for key, inner in layout.items():
        name = key.removesuffix("?")
        where = f"{place}.{name}" if place else name
        if name in value:
            check_fields(value[name], inner, where)
        elif name == key != "*":
            raise FieldError(f"{where} is missing")


def check_fields(value: Any, layout: Any, place: str = "") -> None:
    """Raise `FieldError` unless `value` has the layout.

    A layout is a type annotation, a function that raises on a bad value, a list with the layout of
    every item, or a dictionary of layouts. There, "key?" may be absent and "*" is every key.
    """
    if isinstance(layout, Nullable):
        if value is not None:
            check_fields(value, layout.layout, place)
    elif isinstance(layout, dict):
        _check_object(value, layout, place)
    elif isinstance(layout, list):
        if not isinstance(value, list):
            raise _unfit(place, "a list", value)
        for index, each in enumerate(value):
            check_fields(each, layout[0], f"{place}[{index}]")
    elif isinstance(layout, FunctionType):
        try:
            layout(value)
        except (*MALFORMED, RecursionError) as error:
            cause = error if isinstance(error, ValueError) else repr(error)
            raise FieldError(f"{place} cannot be {reprlib.repr(value)} ({cause})") from None
    else:
        try:
            conform(value, layout)
        except UnfitError:
            raise _unfit(place, describe(layout), value) from None
