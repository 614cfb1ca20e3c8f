"""Check data from a file against a type with msgspec, and name the key that does not fit."""

import dataclasses
import json
import math
import re
import reprlib
import sys
from collections.abc import Collection, Mapping
from types import NoneType, UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin, overload

import msgspec
from msgspec import Meta
from typing_extensions import NotRequired, Required, get_type_hints, is_typeddict

from polyopt import options

T = TypeVar("T")
_MARKS: Any = (NotRequired, Required)
# What `msgspec.convert` raises for a bad value. It tries to index an array like a dictionary.
_REFUSALS = (msgspec.ValidationError, IndexError, OverflowError, UnicodeEncodeError)

# The ranges of `polyopt.options`, with the bounds that msgspec reads. A plain float may be NaN.
NonNegative = Annotated[options.NonNegative, Meta(ge=0, le=sys.float_info.max)]
Positive = Annotated[options.Positive, Meta(gt=0, le=sys.float_info.max)]
Fraction = Annotated[options.Fraction, Meta(ge=0, le=1)]
Limit = Annotated[options.Limit, Meta(ge=0)]
Count = Annotated[int, options.Range(0, math.inf), Meta(ge=0)]
PositiveCount = Annotated[int, options.Range(1, math.inf), Meta(ge=1)]
StepCount = Annotated[int, options.Range(0, 2**63), Meta(ge=0, le=2**63 - 1)]
Stream = Annotated[int, options.Range(0, 2**32), Meta(ge=0, lt=2**32)]


class FieldError(ValueError):
    """A key is missing, or has a value that it cannot have."""


@overload
def validated(schema: type[T], value: Any, place: str = "") -> T: ...
@overload
def validated(schema: Any, value: Any, place: str = "") -> Any: ...
def validated(schema: Any, value: Any, place: str = "") -> Any:
    """Return `value` as the type `schema`, or raise `FieldError`.

    Args:
        schema: Any type that msgspec knows. Keys that it does not declare are dropped.
        value: Parsed JSON, or a tree from a pickle.
        place: Where the value is in its file, as "target.groups[0]", for the message.
    """
    try:
        return msgspec.convert(value, schema)
    except _REFUSALS:
        return _validated_by_parts(schema, value, place)


def _validated_by_parts(schema: Any, value: Any, place: str) -> Any:
    """Find the part that msgspec refused, since its messages leave out a dictionary's keys.

    A number that is only spelt otherwise, as 3.0 for 3 or as a NumPy scalar, is accepted here.
    """
    kinds = {_kind(each): each for each in _alternatives(schema)}
    if isinstance(value, Mapping) and "an object" in kinds:
        parts: Any = _validated_entries(kinds["an object"], value, place)
    elif isinstance(value, list | tuple) and "a list" in kinds:
        parts = _validated_items(kinds["a list"], value, place)
    elif kinds.keys() & {"an object", "a list"}:
        raise _unfit(place, " or ".join(kinds), value)
    else:
        try:
            return options.conform(value, schema)
        except options.UnfitError:
            raise _unfit(place, options.describe(schema), value) from None
    try:
        return msgspec.convert(parts, schema)
    except _REFUSALS as error:
        if missing := re.fullmatch(r"Object missing required field `(\w+)`", str(error)):
            raise FieldError(f"{_inside(place, missing[1])} is missing") from None
        raise FieldError(f"{place or 'it'} cannot be {reprlib.repr(value)} ({error})") from None


def _validated_entries(schema: Any, value: Mapping[Any, Any], place: str) -> dict[Any, Any]:
    if get_origin(schema):
        key_type, entry_type = get_args(schema)
        return {
            validated(key_type, key, f"a key of {place or 'it'}"): validated(
                entry_type, entry, f"{place}[{key!r:.120}]"
            )
            for key, entry in value.items()
        }
    return {
        name: validated(field_type, value[name], _inside(place, name))
        for name, field_type in _field_types(schema).items()
        if name in value
    }


def _validated_items(schema: Any, value: Any, place: str) -> list[Any]:
    item_types = get_args(schema)
    places = [f"{place}[{index}]" for index in range(len(value))]
    if not get_origin(schema):  # It is a named tuple.
        item_types = tuple(_field_types(schema).values())
        places = [_inside(place, name) for name in schema._fields]
    elif get_origin(schema) is not tuple or item_types[-1] is ...:
        item_types = item_types[:1] * len(value)
    return [*map(validated, item_types, value, places), *value[len(item_types) :]]


def _field_types(record: type) -> dict[str, Any]:
    return {
        name: get_args(each)[0] if get_origin(each) in _MARKS else each
        for name, each in get_type_hints(record, include_extras=True).items()
    }


def _alternatives(schema: Any) -> list[Any]:
    if get_origin(schema) in (Union, UnionType):
        members = [each for each in get_args(schema) if each not in (NoneType, msgspec.UnsetType)]
        return [inner for each in members for inner in _alternatives(each)]
    return [get_args(schema)[0] if get_origin(schema) is Annotated else schema]


def _kind(schema: Any) -> str:
    cls = get_origin(schema) or schema
    if not isinstance(cls, type) or cls is str:
        return options.describe(schema)
    if is_typeddict(cls) or dataclasses.is_dataclass(cls):
        return "an object"
    if issubclass(cls, Mapping | msgspec.Struct):
        return "an object"
    return "a list" if issubclass(cls, Collection) else options.describe(schema)


def _inside(place: str, name: str) -> str:
    return f"{place}.{name}" if place else name


def _unfit(place: str, expected: str, value: Any) -> FieldError:
    return FieldError(f"{place or 'the top level'} must be {expected}, not {reprlib.repr(value)}")


def parse_json(text: str | bytes | bytearray) -> Any:
    """Parse JSON in any Unicode encoding. Unlike msgspec's parser, this one takes NaN."""
    try:
        return json.loads(text)
    except (RecursionError, ValueError) as error:
        raise FieldError(f"the text is no JSON ({error})") from None


def to_json(value: Any, **layout: Any) -> str:
    """Write records as `json.dumps` writes dictionaries, since stored bytes must not change."""
    return json.dumps(value, default=_plain, **layout)


def _plain(value: Any) -> Any:
    if isinstance(value, msgspec.Struct):
        fields = msgspec.structs.asdict(value)
        return {name: each for name, each in fields.items() if each is not msgspec.UNSET}
    if dataclasses.is_dataclass(value):
        return {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    return value.tolist() if hasattr(value, "tolist") else list(value)
