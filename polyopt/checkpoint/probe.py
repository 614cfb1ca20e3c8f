"""One batch, and what each of a model's layers made of it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from polyopt.checkpoint.samples import sampled_shape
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


def from_json(saved: Any, arrays: dict[str, NumpyArray]) -> Probe:
    """Undo `to_json`, and take those tensors out of `arrays`."""

    def filled(value: Any) -> Any:
        if isinstance(value, dict) and "probe/" in value:
            return arrays.pop(value["probe/"])
        if isinstance(value, dict):
            return {key: filled(each) for key, each in value.items()}
        return list(map(filled, value)) if isinstance(value, list) else value

    def sample(x: Any) -> Sample:
        if x["values"].shape != sampled_shape(shape := tuple(x["shape"])):
            raise ValueError("a probe's sample does not fit its shape")
        return Sample(shape, x["values"], float(x["norm"]))

    found = filled(saved)
    calls = [
        Call(
            str(x["layer"]),
            str(x["kind"]),
            dict(x["settings"]),
            x["given"] and sample(x["given"]),
            list(map(sample, x["outputs"])),
        )
        for x in found["calls"]
    ]
    if not calls:
        raise ValueError("its probe has no output")
    return Probe(list(found["arguments"]), dict(found["keywords"]), calls)
