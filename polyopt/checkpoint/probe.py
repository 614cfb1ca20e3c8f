"""One batch, and what each of a model's layers made of it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec import Struct

from polyopt.checkpoint.file import take_array
from polyopt.checkpoint.samples import sampled_shape
from polyopt.formats.schema import Count, FieldError, validated
from polyopt.model.arrays import NumpyArray, Shape


@dataclass
class Sample:
    shape: Shape
    values: NumpyArray
    norm: float


@dataclass
class Call:
    """One pass through a layer. `given` is its first input, and `kind` its class's name."""

    layer: str
    kind: str
    settings: dict[str, Any]
    given: Sample | None
    outputs: list[Sample]


@dataclass
class Probe:
    """`calls` are in the order in which they ended, so the model's own is the last."""

    arguments: list[Any]
    keywords: dict[str, Any]
    calls: list[Call]


def mapped(tree: Any, change: Callable[[Any], Any]) -> Any:
    """Apply a function to all that nested lists and dictionaries hold."""
    if isinstance(tree, Mapping):
        return {key: mapped(each, change) for key, each in tree.items()}
    return [mapped(x, change) for x in tree] if isinstance(tree, list | tuple) else change(tree)


def to_json(probe: Probe, arrays: dict[str, NumpyArray]) -> Any:
    """Return the description, and add the tensors that it names to `arrays`."""

    def stored(value: Any) -> Any:
        if isinstance(value, Call | Sample):
            return mapped(vars(value), stored)
        if not isinstance(value, np.ndarray):
            return value
        arrays[key := f"probe/{len(arrays)}"] = value
        return {"probe/": key}

    return mapped(vars(probe), stored)


class _SampleRecord(Struct):
    shape: tuple[Count, ...]
    values: Any
    norm: float


class _CallRecord(Struct):
    layer: str
    kind: str
    settings: dict[str, Any]
    given: _SampleRecord | None
    outputs: list[_SampleRecord]


class _ProbeRecord(Struct):
    arguments: list[Any]
    keywords: dict[str, Any]
    calls: list[_CallRecord]


def from_json(saved: Any, arrays: dict[str, NumpyArray]) -> Probe:
    """Undo `to_json`, and take those tensors out of `arrays`."""

    def filled(value: Any) -> Any:
        if isinstance(value, dict) and "probe/" in value:
            return take_array(arrays, validated(str, value["probe/"], "a probe's tensor"))
        if isinstance(value, dict):
            return {key: filled(each) for key, each in value.items()}
        return list(map(filled, value)) if isinstance(value, list) else value

    def sample(record: _SampleRecord) -> Sample:
        if getattr(record.values, "shape", None) != sampled_shape(record.shape):
            raise FieldError("a probe's sample does not fit its shape")
        return Sample(record.shape, record.values, record.norm)

    record = validated(_ProbeRecord, filled(saved), "probe")
    if not record.calls:
        raise FieldError("its probe has no output")
    calls = [
        Call(
            each.layer,
            each.kind,
            each.settings,
            sample(each.given) if each.given else None,
            list(map(sample, each.outputs)),
        )
        for each in record.calls
    ]
    return Probe(record.arguments, record.keywords, calls)
