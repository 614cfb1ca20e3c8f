"""Run a batch through a live model, and keep a sample of each layer's output.

The batch runs twice, in evaluation mode, and a model whose output is random or has NaN is refused.
What a pass writes to the model's tensors is undone, and so is its use of the random generator.
Layers inside a compiled graph are not seen.
"""

import contextlib
import dataclasses
import inspect
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from polyopt.adapter.layer_settings import fixed_settings, named_layers
from polyopt.adapter.live import LiveModel
from polyopt.adapter.probe_comparison import OUTPUT_KEYS, difference
from polyopt.checkpoint.probe import Call, Probe, Sample, mapped
from polyopt.checkpoint.samples import norm, sample
from polyopt.errors import CheckpointError
from polyopt.model.arrays import FLOAT_SIZES, dtype_name
from polyopt.rule import Array

_MOST_CALLS = 4  # Only so many calls of one layer are kept.


def _samples(model: LiveModel, tree: Any) -> Iterator[Sample]:
    for array in map(model.backend.borrow, model.tensors_in(tree)):
        if dtype_name(array.dtype) in FLOAT_SIZES:
            yield Sample(array.shape, sample(array), norm(array))


def _run_with_hooks(model: LiveModel, run: Callable[[], Any]) -> tuple[Any, list[Call]]:
    calls, counts = list[Call](), Counter[str]()

    def watch(name: str, layer: Any) -> Any:
        given: list[Sample | None] = []

        def before(layer: Any, inputs: Any) -> None:  # The layer may overwrite its input.
            given.append(next(_samples(model, inputs), None))

        def after(layer: Any, inputs: Any, output: Any) -> None:
            counts[name], first = counts[name] + 1, given.pop()
            if counts[name] <= _MOST_CALLS and (out := next(_samples(model, output), None)):
                calls.append(Call(name, type(layer).__name__, fixed_settings(layer), first, [out]))

        return model.hook(layer, before, after)

    with contextlib.ExitStack() as stack:
        for name, layer in named_layers(model).items():
            for handle in watch(name, layer):
                stack.callback(handle.remove)
        return run(), calls


def _as_taken(model: LiveModel, probe: Probe) -> tuple[list[Any], dict[str, Any]]:
    """Return the batch as the model takes it. One library's `pixel_values` is another's `x`.

    Keywords that the model does not name become its leading arguments, or else are left out.
    """
    arguments, keywords = list(probe.arguments), dict(probe.keywords)
    forward = getattr(model.module, model.forward_method, None)
    if not (keywords and inspect.ismethod(forward)):
        return arguments, keywords
    parameters = inspect.signature(forward).parameters
    unknown = sorted((x for x in keywords if x not in parameters), key=lambda x: "label" in x)
    for at, each in list(enumerate(parameters.values()))[len(arguments) :]:
        # Where all have defaults, the first is needed unless the batch starts with another of them.
        is_needed = each.default is each.empty or (at == 0 and next(iter(keywords)) in unknown)
        is_plain = each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
        if not (unknown and is_needed and is_plain):
            break
        arguments.append(keywords.pop(each.name if each.name in keywords else unknown.pop(0)))
    if all(each.kind != each.VAR_KEYWORD for each in parameters.values()):
        keywords = {name: x for name, x in keywords.items() if name not in unknown}
    return arguments, keywords


def outputs_of(model: LiveModel, probe: Probe) -> list[tuple[str, Array]]:
    """Call the model. Return its floating-point outputs, each with its key if it has one."""
    weights = model.weights()
    types = {x.array.dtype for x in weights if x.may_train}

    def tensor(value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return value
        # Floating-point inputs get the type of the parameters, if those have only one.
        is_cast = len(types) == 1 and dtype_name(value.dtype) in FLOAT_SIZES
        array = np.array(value, next(iter(types)) if is_cast else None)
        return model.backend.upload(array, weights[0].tensor)

    arguments, keywords = mapped(_as_taken(model, probe), tensor)
    output = model.module(*arguments, **keywords)
    if not isinstance(output, Mapping):
        fields = dataclasses.fields(output) if dataclasses.is_dataclass(output) else ()
        output = {x.name: getattr(output, x.name) for x in fields} or {"": output}
    found = [(str(key), x) for key, each in output.items() for x in model.tensors_in(each)]
    return [(key, x) for key, x in found if model.backend.spec(x).dtype in FLOAT_SIZES]


def _calls(model: LiveModel, probe: Probe) -> list[Call]:
    try:
        outputs, calls = _run_with_hooks(model, lambda: outputs_of(model, probe))
    except Exception:  # A compiled layer takes no hooks. Any other fault is raised again.
        outputs, calls = outputs_of(model, probe), []
    samples = list(_samples(model, [tensor for _, tensor in outputs]))
    settings = {OUTPUT_KEYS: [key for key, _ in outputs]}
    return [*calls, Call("", type(model.module).__name__, settings, None, samples)]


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
