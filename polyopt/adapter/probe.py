"""Run a batch through a live model, and keep a sample of each layer's output."""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from polyopt.adapter.live import LiveModel
from polyopt.adapter.probe_comparison import difference
from polyopt.checkpoint.probe import Call, Probe, Sample, mapped
from polyopt.checkpoint.samples import norm, sample
from polyopt.checkpoint.weights import unwrapped
from polyopt.errors import CheckpointError
from polyopt.model.arrays import FLOAT_SIZES, dtype_name

_MOST_CALLS = 4  # Only so many calls of one layer are kept.
_EPSILONS = ("eps", "epsilon", "variance_epsilon")
_SETTINGS = ["padding", "pad_mode", "padding_mode", "ceil_mode", "count_include_pad", "exclusive"]
_SETTINGS += ["approximate", "negative_slope"]


def _samples(model: LiveModel, tree: Any) -> Iterator[Sample]:
    for array in map(model.backend.borrow, model.tensors_in(tree)):
        if dtype_name(array.dtype) in FLOAT_SIZES:
            yield Sample(array.shape, sample(array), norm(array))


def _settings(layer: Any) -> dict[str, Any]:
    own = {name.lstrip("_"): value for name, value in vars(layer).items()}
    epsilon = next((own[name] for name in _EPSILONS if type(own.get(name)) is float), None)
    found = {name: repr(own[name])[:40] for name in _SETTINGS if name in own}
    return found if epsilon is None else found | {"epsilon": epsilon}


def _run_with_hooks(model: LiveModel, run: Callable[[], Any]) -> tuple[Any, list[Call]]:
    calls, counts, layers = list[Call](), Counter[str](), dict(model.layers())
    names = unwrapped((f"{name}.x" for name in layers), model.framework.naming.wrappers)

    def watch(name: str, layer: Any) -> Any:
        given: list[Sample | None] = []

        def before(layer: Any, inputs: Any) -> None:  # The layer may overwrite its input.
            given.append(next(_samples(model, inputs), None))

        def after(layer: Any, inputs: Any, output: Any) -> None:
            counts[name], first = counts[name] + 1, given.pop()
            if counts[name] <= _MOST_CALLS and (out := next(_samples(model, output), None)):
                calls.append(Call(name, type(layer).__name__, _settings(layer), first, [out]))

        return model.hook(layer, before, after)

    with contextlib.ExitStack() as stack:
        for name, layer in layers.items():
            for handle in watch(names[f"{name}.x"].removesuffix("x").rstrip("."), layer):
                stack.callback(handle.remove)
        return run(), [each for each in calls if each.layer]


def _calls(model: LiveModel, probe: Probe) -> list[Call]:
    weights = model.weights()
    types = {x.array.dtype for x in weights if x.may_train}

    def tensor(value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return value
        # Floating-point inputs get the type of the parameters, if those have only one.
        is_cast = len(types) == 1 and dtype_name(value.dtype) in FLOAT_SIZES
        array = np.array(value, next(iter(types)) if is_cast else None)
        return model.backend.upload(array, weights[0].tensor)

    def run() -> Any:
        return model.module(*mapped(probe.arguments, tensor), **mapped(probe.keywords, tensor))

    try:
        output, calls = _run_with_hooks(model, run)
    except Exception:  # A compiled layer takes no hooks. Any other fault is raised again.
        output, calls = run(), []
    return [*calls, Call("", type(model.module).__name__, {}, None, list(_samples(model, output)))]


def run_probe(model: LiveModel, probe: Probe) -> list[Call]:
    """Run a probe's batch. The model's modes and gradients stay as they are."""
    with model.backend.stepping(), model.evaluating():
        return _calls(model, probe)


def _calls_without_side_effects(model: LiveModel, probe: Probe) -> list[Call]:
    """Undo what a pass writes even in evaluation mode, as an observer or `max_norm` does."""
    backend = model.backend
    own = [(x.tensor, backend.read(x.tensor)) for x in model.weights() if model.is_tensor(x.tensor)]
    try:
        return _calls(model, probe)
    finally:
        for tensor, array in own:
            now = backend.borrow(tensor)
            if now.shape == array.shape and now.tobytes() != array.tobytes():
                backend.write(tensor, array)


def take_probe(model: LiveModel, inputs: Any) -> Probe:
    """Run a batch through a model, and return it with a sample of each layer's output.

    `inputs` is a tuple of the model's arguments, a dictionary of its keywords, or a tensor.
    """

    def stored(value: Any) -> Any:
        if model.is_tensor(value):
            return model.backend.read(value)
        if value is None or isinstance(value, bool | int | float | str | np.ndarray):
            return value.copy() if isinstance(value, np.ndarray) else value
        raise CheckpointError(
            f"probe= can hold tensors, numbers and text, but not a {type(value).__name__}. Pass "
            "the model's arguments, as in probe=(batch,)."
        )

    found = mapped(inputs, stored)
    listed = found if isinstance(found, list) else [found]
    probe = Probe([], found, []) if isinstance(found, dict) else Probe(listed, {}, [])
    with model.backend.stepping(), model.evaluating():
        probe.calls, again = (
            _calls_without_side_effects(model, probe),
            _calls_without_side_effects(model, probe),
        )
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
