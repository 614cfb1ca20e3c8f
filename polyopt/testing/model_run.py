"""Build one side's model, fill it from its files and run it, in its framework's process."""

import importlib.util
import itertools
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from polyopt.adapter.driver import Driver, driver_for
from polyopt.adapter.live import LiveModel
from polyopt.adapter.probe import outputs_of, run_probe, take_probe
from polyopt.adapter.probe_check import find_pairing
from polyopt.checkpoint.checkpoint import Checkpoint
from polyopt.checkpoint.findings import Findings
from polyopt.checkpoint.fit import TargetModel, fit
from polyopt.checkpoint.probe import Probe
from polyopt.checkpoint.reshape import ancestors
from polyopt.checkpoint.weights import LINEAR, Weight
from polyopt.conversion.assembly import provenance_of, source_of
from polyopt.conversion.load import open_run
from polyopt.errors import CheckpointError, listing
from polyopt.frameworks.catalogue import FRAMEWORKS
from polyopt.frameworks.files import write
from polyopt.model.arrays import NumpyArray, last_digit
from polyopt.testing.derivations import Derivation
from polyopt.trainers.model_builders import BUILDERS

_MOST_BATCHES = 12  # that are made up and tried


class ModelRun(NamedTuple):
    """One model's pass. `tensors` says how each of the model's is made from those of the files."""

    probe: Probe
    tensors: dict[str, Derivation]
    names: dict[str, str]  # from the files' names for tensors to the model's


class _Built(NamedTuple):
    driver: Driver
    model: LiveModel
    arrays: Mapping[str, NumpyArray]  # as the files hold them
    run: ModelRun


# The backward pass must wait for the other side's outputs, so the model stays here until then.
_built: list[_Built] = []


def _call_users(builder: str) -> Any:
    """Import the file that the user named as FILE:FUNCTION, and call that function."""
    file, _, function = builder.rpartition(":")
    path = Path(file).resolve()
    spec = importlib.util.spec_from_file_location(f"_model_{path.stem}", path)
    assert spec
    assert spec.loader
    # The file imports what it would as a script, and packages of the working directory too.
    sys.path[:] = [str(path.parent), *sys.path, str(Path.cwd())]
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
        return getattr(module, function)()
    except (Exception, SystemExit) as error:
        raise CheckpointError(
            f"{builder!r} raised {error!r:.300}. Name a function that takes no arguments and "
            "returns the model."
        ) from error


def _driver_of(module: Any, builder: str, run: Checkpoint) -> Driver:
    """polyopt's own file fits any framework's model, and other files only their own's."""
    wanted = [run.framework] if provenance_of(run).weights else list(FRAMEWORKS)
    packages = (cls.__module__.partition(".")[0] for cls in type(module).__mro__)
    if (framework := next(filter(wanted.__contains__, packages), None)) is None:
        raise CheckpointError(
            f"{builder!r} must return a model of {listing(wanted)}, alone or with a batch, but "
            f"returned a {type(module).__name__!r}. Check which function is the source's."
        )
    return driver_for(framework)


def _without_optimizer(run: Checkpoint) -> Checkpoint:
    return replace(run, groups=[], state={}, average={})


def _target(model: LiveModel, run: Checkpoint) -> TargetModel:
    """Beside LoRA adapters, the base model is the builder's to load."""
    weights = [each for each in model.weights() if each.role == "parameter" or not run.lora]
    return TargetModel(model.framework.naming, weights, ())


def _derivations(model: LiveModel, run: Checkpoint) -> tuple[dict[str, Derivation], dict[str, str]]:
    """Return a `ModelRun`'s `tensors` and `names`.

    A framework's files are loaded as its own loader would: no matrix is transposed to fit.
    """
    _, placed, _ = fit(_without_optimizer(run), source_of(run), _target(model, run), Findings())
    stored, tensors, names = provenance_of(run).weights, {}, {}
    for each in placed:
        if each.lineage is None:
            continue
        name, shape, sources = each.target.names[0], each.target.spec.shape, ancestors(each.lineage)
        if isinstance(each.lineage, str):
            names[each.lineage] = name
        if not stored:
            tensors[name] = Derivation(sources, (0, 1), each.transposed, shape, each.lineage)
        elif isinstance(each.lineage, str) and stored[each.lineage].array.shape == shape:
            tensors[name] = Derivation(stored[each.lineage].keys[:1], (0, 1), False, shape)
        else:
            raise CheckpointError(
                f"The model's {name!r} has shape {shape}, and the files have "
                f"{listing(sources)} of shape {stored[sources[0]].array.shape}."
            )
    return tensors, names


def _fill(built: _Built, noise: float = 0.0) -> None:
    """Write the files' tensors into the model. `noise` moves each parameter by such a share."""
    backend, random = built.model.backend, np.random.default_rng(0)
    with backend.stepping():
        for weight in built.model.weights():
            if made := built.run.tensors.get(weight.names[0]):
                array = made.apply([built.arrays[key] for key in made.names])
                if noise and weight.role == "parameter":
                    share = max(noise, last_digit(weight.array))
                    array = array * (1 + share * random.standard_normal(array.shape, np.float32))
                backend.write(weight.tensor, array)


def _made_up_batches(weights: Sequence[Weight]) -> Iterator[NumpyArray]:
    """Yield an input for each layer in turn. One of the first is likely to be the model's own."""
    random, shapes = np.random.default_rng(0), set()
    for weight in (x for x in weights if x.names[0].endswith("weight") and x.array.ndim > 1):
        rows, columns, *kernel = weight.array.shape
        if weight.layer == "embedding":  # The first tokens often stand for padding.
            yield random.integers(min(2, rows - 1), rows, (2, 8))
            continue
        if weight.layer in LINEAR:
            width = rows if weight.transposed or weight.layer == "in-out" else columns
            found: list[tuple[int, ...]] = [(4, width), (2, 8, width)]
        else:
            axes = 1 if weight.layer == "conv1d" else len(kernel)
            found = [(2, columns, *[n] * axes) for n in (32, 28, 224 if axes < 3 else 16)]
        for shape in found:
            if shape not in shapes:
                shapes.add(shape)
                yield random.standard_normal(shape, np.float32)


def _probe_of_made_up_batch(model: LiveModel) -> Probe:
    errors = []
    for batch in itertools.islice(_made_up_batches(model.weights()), _MOST_BATCHES):
        try:
            return take_probe(model, (batch,))
        except Exception as error:  # That is how a model refuses an input.
            errors.append(error)
    raise errors[0] if errors else ValueError("no layer tells what the model takes")


def _probe(model: LiveModel, batch: Any) -> Probe:
    if isinstance(batch, Probe):
        return replace(batch, calls=run_probe(model, batch))
    return _probe_of_made_up_batch(model) if batch is None else take_probe(model, batch)


def outputs(builder: str, paths: Sequence[str], options: Mapping[str, Any], batch: Any) -> ModelRun:
    """Build a model, fill it and run it. The weights come through our reader, which runs no code.

    Args:
        builder: A trainer's name, or the user's FILE:FUNCTION.
        paths: The files of the weights.
        options: Those of `load`.
        batch: The inputs or another model's probe, unless the builder returns a batch.
    """
    run = open_run(paths, options)
    module = BUILDERS[builder](run.config or {}) if builder in BUILDERS else _call_users(builder)
    if isinstance(module, tuple) and len(module) == 2:
        module, batch = module
    driver = _driver_of(module, builder, run)
    model = driver.transfer.live_model(module)
    try:
        tensors, names = _derivations(model, run)
    except CheckpointError as error:
        raise CheckpointError(
            f"{builder!r} builds another model than its files hold. {error}"
        ) from None
    arrays = {x.keys[0]: x.array for x in provenance_of(run).weights.values()} or run.weights
    built = _Built(driver, model, arrays, ModelRun(Probe([], {}, []), tensors, names))
    _fill(built)
    batch = run.probe if batch is None else batch
    try:
        probe = _probe(model, batch)
    except Exception as error:
        which = "a batch that was made up from its first layers" if batch is None else "the batch"
        raise CheckpointError(
            f"The model of {builder!r} cannot run {which} ({error!r:.300}). Have that function "
            "return (model, batch), where the batch is a tuple of arguments or a dictionary of "
            "keywords."
        ) from error
    _built[:] = [built._replace(run=built.run._replace(probe=probe))]
    return _built[0].run


def backward(chosen: Sequence[int], noise: float, result: Path) -> None:
    """Write each parameter's gradient, for a loss that weighs the chosen outputs at random."""
    (built,) = _built
    model, probe, random = built.model, built.run.probe, np.random.default_rng(0)
    _fill(built, noise)
    params = [
        x for x in model.weights() if x.role == "parameter" and x.names[0] in built.run.tensors
    ]
    samples = [probe.calls[-1].outputs[at] for at in chosen]
    factors = [np.asarray(random.standard_normal(x.shape), x.values.dtype) for x in samples]

    def loss() -> Any:
        found = [tensor for _, tensor in outputs_of(model, probe)]
        terms = zip((found[at] for at in chosen), factors, strict=True)
        return sum((tensor * model.backend.upload(x, tensor)).sum() for tensor, x in terms)

    with model.evaluating():
        grads = built.driver.gradients(loss, [each.tensor for each in params])
    arrays = {
        x.names[0]: np.zeros_like(x.array) if grad is None else model.backend.read(grad)
        for x, grad in zip(params, grads, strict=True)
    }
    write("safetensors", result, arrays)


def better_pairing(
    paths: Sequence[str], options: Mapping[str, Any], probe: Probe
) -> dict[str, str] | None:
    """Look for new names for the source's tensors, with which this model gives its outputs."""
    (built,) = _built
    source = _without_optimizer(open_run(paths, options))
    probe = replace(built.run.probe, calls=probe.calls)
    try:
        pairing, found, _ = find_pairing(built.model, source, probe, _target(built.model, source))
    except CheckpointError:  # The conversion had options that its report does not keep.
        return None
    return None if found else pairing.destinations()
