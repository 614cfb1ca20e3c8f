"""Run a batch through a live model, and keep a sample of each layer's output."""

import abc
import contextlib
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from polyopt.adapter.probe_comparison import difference
from polyopt.checkpoint.probe import Call, Probe, Sample, mapped
from polyopt.checkpoint.samples import norm, sample
from polyopt.checkpoint.weights import Weight, unwrapped
from polyopt.errors import CheckpointError
from polyopt.frameworks.interface import Framework
from polyopt.model.arrays import FLOAT_SIZES, dtype_name
from polyopt.runtime.backend import Backend

_MOST_CALLS = 4  # that are kept of one layer
_EPSILONS = ("eps", "epsilon", "variance_epsilon")
_SETTINGS = ["padding", "pad_mode", "padding_mode", "ceil_mode", "count_include_pad", "exclusive"]
_SETTINGS += ["approximate", "negative_slope"]


class Models(abc.ABC):
    """One framework's models."""

    framework: Framework
    backend: Backend

    @abc.abstractmethod
    def tensors(self, model: Any) -> list[Weight]:
        """Return each of a model's tensors once."""

    @abc.abstractmethod
    def layers(self, model: Any) -> Iterable[tuple[str, Any]]:
        """Return the layers inside a model, at any depth, with their names."""

    @abc.abstractmethod
    def hook(self, layer: Any, before: Callable[..., None], after: Callable[..., None]) -> Any:
        """Return handles with a `remove`. Both functions get the layer and its inputs."""

    @abc.abstractmethod
    def evaluating(self, model: Any) -> contextlib.AbstractContextManager[None]:
        """Put every layer into evaluation mode. Afterwards restore the modes and the generator."""

    @abc.abstractmethod
    def is_tensor(self, value: Any) -> bool:
        """Whether it is a dense tensor with values."""

    def tensors_in(self, tree: Any) -> Iterator[Any]:
        if isinstance(tree, Mapping | list | tuple):
            for each in tree.values() if isinstance(tree, Mapping) else tree:
                yield from self.tensors_in(each)
        elif self.is_tensor(tree):
            yield tree


def _samples(models: Models, tree: Any) -> Iterator[Sample]:
    for array in map(models.backend.borrow, models.tensors_in(tree)):
        if dtype_name(array.dtype) in FLOAT_SIZES:
            yield Sample(array.shape, sample(array), norm(array))


def _settings(layer: Any) -> dict[str, Any]:
    own = {name.lstrip("_"): value for name, value in vars(layer).items()}
    epsilon = next((own[name] for name in _EPSILONS if type(own.get(name)) is float), None)
    found = {name: repr(own[name])[:40] for name in _SETTINGS if name in own}
    return found if epsilon is None else found | {"epsilon": epsilon}


def _watched(models: Models, model: Any, run: Callable[[], Any]) -> tuple[Any, list[Call]]:
    calls, counts, layers = list[Call](), Counter[str](), dict(models.layers(model))
    names = unwrapped((f"{name}.x" for name in layers), models.framework.naming.wrappers)

    def watch(name: str, layer: Any) -> Any:
        given: list[Sample | None] = []

        def before(layer: Any, inputs: Any) -> None:  # The layer may overwrite its input.
            given.append(next(_samples(models, inputs), None))

        def after(layer: Any, inputs: Any, output: Any) -> None:
            counts[name], first = counts[name] + 1, given.pop()
            if counts[name] <= _MOST_CALLS and (out := next(_samples(models, output), None)):
                calls.append(Call(name, type(layer).__name__, _settings(layer), first, [out]))

        return models.hook(layer, before, after)

    with contextlib.ExitStack() as stack:
        for name, layer in layers.items():
            for handle in watch(names[f"{name}.x"].removesuffix("x").rstrip("."), layer):
                stack.callback(handle.remove)
        return run(), [each for each in calls if each.layer]


def _calls(models: Models, model: Any, probe: Probe) -> list[Call]:
    weights = models.tensors(model)
    types = {x.array.dtype for x in weights if x.may_train}

    def tensor(value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return value
        follows = len(types) == 1 and dtype_name(value.dtype) in FLOAT_SIZES
        return models.backend.upload(np.array(value, *types if follows else ()), weights[0].tensor)

    def run() -> Any:
        return model(*mapped(probe.arguments, tensor), **mapped(probe.keywords, tensor))

    try:
        output, calls = _watched(models, model, run)
    except Exception:  # A compiled layer takes no hooks. Any other fault is raised again.
        output, calls = run(), []
    return [*calls, Call("", type(model).__name__, {}, None, list(_samples(models, output)))]


def run_probe(models: Models, model: Any, probe: Probe) -> list[Call]:
    """Run a probe's batch. The model's modes and gradients stay as they are."""
    with models.backend.stepping(), models.evaluating(model):
        return _calls(models, model, probe)


def _undone(models: Models, model: Any, probe: Probe) -> list[Call]:
    """Undo what a pass writes even in evaluation mode, as an observer or `max_norm` does."""
    backend = models.backend
    own = [
        (x.tensor, backend.read(x.tensor))
        for x in models.tensors(model)
        if models.is_tensor(x.tensor)
    ]
    try:
        return _calls(models, model, probe)
    finally:
        for tensor, array in own:
            now = backend.borrow(tensor)
            if now.shape == array.shape and now.tobytes() != array.tobytes():
                backend.write(tensor, array)


def take_probe(models: Models, model: Any, inputs: Any) -> Probe:
    """`inputs` is a tuple of the model's arguments, a dictionary of its keywords, or a tensor."""

    def stored(value: Any) -> Any:
        if models.is_tensor(value):
            return models.backend.read(value)
        if value is None or isinstance(value, bool | int | float | str | np.ndarray):
            return value.copy() if isinstance(value, np.ndarray) else value
        raise CheckpointError(
            f"probe= can hold tensors, numbers and text, but not a {type(value).__name__}. Pass "
            "the model's arguments, as in probe=(batch,)."
        )

    found = mapped(inputs, stored)
    listed = found if isinstance(found, list) else [found]
    probe = Probe([], found, []) if isinstance(found, dict) else Probe(listed, {}, [])
    with models.backend.stepping(), models.evaluating(model):
        probe.calls, again = _undone(models, model, probe), _undone(models, model, probe)
    if not probe.calls[-1].outputs:
        raise CheckpointError(
            "probe= needs a model that returns floating-point tensors, alone or in a tuple or a "
            "dictionary, and this one returned none. Leave it out."
        )
    if any(math.isnan(each.norm) for each in probe.calls[-1].outputs):
        raise CheckpointError(
            "The model's output on the probe has NaN, which any other model could match. Pass "
            "another batch."
        )
    if difference(probe.calls, again, {}):
        raise CheckpointError(
            "The model gives two outputs for one probe, even in evaluation mode, so no other could "
            "match it. Turn its sampling off, or leave probe= out."
        )
    return probe
