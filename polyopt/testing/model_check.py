"""Run one batch forwards and backwards through a conversion's two models, each in its process.

The outputs are compared as a probe's are. If they differ, another pairing is looked for before a
layer is blamed. The loss weighs the outputs at random, and the source's gradients are converted as
its weights were. A gradient agrees within 1e-4, or within three times what it changes when the
source's weights move by 3e-5. Agreement confirms a guessed pairing for each layer with a gradient.
"""

import importlib.util
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from polyopt.adapter.probe_comparison import (
    TOLERANCE,
    difference,
    enclosing,
    layer_names,
    output_pairs,
)
from polyopt.checkpoint.checkpoint import Checkpoint
from polyopt.checkpoint.layer_names import split_name
from polyopt.checkpoint.pairing import rename_options
from polyopt.checkpoint.patterns import rules_for
from polyopt.checkpoint.samples import norm
from polyopt.errors import CheckpointError
from polyopt.formats.mapped_files import check_regular
from polyopt.formats.refusals import blaming
from polyopt.frameworks.files import read
from polyopt.model.arrays import NumpyArray, last_digit
from polyopt.testing.derivations import source_derivations, target_derivations
from polyopt.testing.model_run import ModelRun, backward, better_pairing, outputs
from polyopt.testing.worker import Worker, WorkerError
from polyopt.trainers.model_builders import BUILDERS, random_batch

Arrays = Mapping[str, NumpyArray]
_GRADIENT_TOLERANCE = 1e-4  # of a tensor's gradient
_FLOOR_FACTOR = 3
_NEGLIGIBLE = 1e-6  # of the largest gradient, element for element


class Side(NamedTuple):
    """A framework's process, and the files that it loads."""

    worker: Worker
    paths: Sequence[str]
    options: Any  # those of `load`


class _Gradient(NamedTuple):
    """How far a tensor's two gradients are apart, and may be, as shares of the larger."""

    tensor: str
    gap: float
    tolerance: float


def check_builder(given: str) -> str:
    """Raise unless this is FILE:FUNCTION. Nothing is run yet."""
    file, _, function = given.rpartition(":")
    if not (file.endswith(".py") and function.isidentifier()):
        raise CheckpointError(
            f"A model is named as FILE:FUNCTION, such as 'models.py:build', not as {given!r}."
        )
    with blaming(file):
        check_regular(Path(file))
    return given


def _moved_whole(report: Mapping[str, Any]) -> dict[str, str]:
    """Return the target's name for each of the source's tensors that is not split or joined."""
    rows = [x for x in report["tensors"] if x["neutral_names"] and not x.get("neutral_cut")]
    return {x["neutral_names"][0]: (x.get("names") or [x["destination"]])[0] for x in rows}


def compare_outputs(
    report: Mapping[str, Any], runs: Sequence[ModelRun], why: bool = True
) -> str | None:
    source, target = runs
    moved = _moved_whole(report) or {name: name for name in source.names}
    names = layer_names(
        (source.names[old], target.names[new])
        for old, new in moved.items()
        if old in source.names and new in target.names
    )
    return difference(source.probe.calls, target.probe.calls, names, why)


def _suspect_pairing(
    report: Mapping[str, Any], sides: Sequence[Side], runs: Sequence[ModelRun], found: str
) -> str:
    """Put before a difference of the outputs what another pairing of the layers does."""
    better = sides[1].worker.call(better_pairing, sides[0].paths, sides[0].options, runs[0].probe)
    if better and any(better.get(old, new) != new for old, new in _moved_whole(report).items()):
        return (
            f"The layers are paired wrongly. {compare_outputs(report, runs, why=False)} With "
            "another pairing the outputs agree, so convert again with "
            f"{rename_options(rules_for(better))}"
        )
    if report.get("guessed"):
        return f"The pairing was a guess, though no other that was tried does better. {found}"
    return found


def _as_target(
    report: Mapping[str, Any], source: Checkpoint, runs: Sequence[ModelRun], grads: Arrays
) -> dict[str, NumpyArray]:
    """Take gradients the way of the weights: from the source's model to its files, and on."""
    in_files = {
        made.names[0]: grads[name].T if made.transposed else grads[name]
        for name, made in runs[0].tensors.items()
        if name in grads and not isinstance(made.lineage, Mapping)
    }
    found = {}
    for key, made in source_derivations(source, source.weights).items():
        if (grad := in_files.get(key)) is not None:
            shape = source.weights[made.names[0]].shape
            found[made.names[0]] = (grad.T if made.transposed else grad).reshape(shape)
    for derivations in (target_derivations(report, source), runs[1].tensors):
        found = {
            key: made.apply([found[name] for name in made.names])
            for key, made in derivations.items()
            if all(name in found for name in made.names)
        }
    return found


def _compare_gradients(
    report: Mapping[str, Any],
    source: Checkpoint,
    sides: Sequence[Side],
    runs: Sequence[ModelRun],
    scratch: Path,
) -> list[_Gradient]:
    """Rounding can put a unit on the other side of a ReLU's kink, which changes gradients much.

    So the source runs once more with slightly moved weights, and shows each tensor's floor.
    """
    chosen = list(zip(*output_pairs(*(run.probe.calls[-1] for run in runs)), strict=True))
    files = [scratch / f"{name} gradients" for name in ("source", "moved", "target")]
    for side, noise, file in zip((0, 0, 1), (0.0, TOLERANCE, 0.0), files, strict=True):
        sides[side].worker.call(backward, chosen[side], noise, file)
    expected, moved = (_as_target(report, source, runs, read(file).tree) for file in files[:2])
    found, rows = read(files[2]).tree, []
    largest = max((norm(x) / math.sqrt(x.size or 1) for x in expected.values()), default=0.0)
    for name, wanted in expected.items():
        grad = found.get(name, np.zeros_like(wanted))  # The target's model has it frozen.
        share = max(_GRADIENT_TOLERANCE, 8 * last_digit(wanted), 8 * last_digit(grad))
        own, other, again = (np.asarray(x, np.float64) for x in (wanted, grad, moved[name]))
        size = max(norm(own), norm(other))
        floor = _FLOOR_FACTOR * norm(own - again) + _NEGLIGIBLE * largest * math.sqrt(own.size)
        if size:
            rows.append(_Gradient(name, norm(own - other) / size, max(share, floor / size)))
        else:
            rows.append(_Gradient(name, 0.0, math.inf))
    return rows


def _first_backwards(wrong: Sequence[_Gradient], run: ModelRun) -> str:
    """The backward pass meets first the layer that ran last."""
    ends = {call.layer: at for at, call in enumerate(run.probe.calls)}
    first = max(wrong, key=lambda x: next((ends[k] for k in enclosing(x.tensor) if k in ends), -1))
    return (
        "The outputs agree, but the gradients do not. Going backwards, the first layer that "
        f"differs is {split_name(first.tensor)[0]!r}: the gradient of {first.tensor!r} is off by "
        f"{first.gap:.1e}, where rounding explains {first.tolerance:.1e}. Look there and just "
        "after it for a frozen weight, a stopped gradient or an embedding's padding_idx."
    )


def _compare(
    report: Mapping[str, Any],
    source: Checkpoint,
    sides: Sequence[Side],
    builders: Sequence[str],
    batch: Any,
    scratch: Path,
) -> tuple[dict[str, Any], set[str]]:
    runs: list[ModelRun] = []
    for side, builder in zip(sides, builders, strict=True):
        runs.append(side.worker.call(outputs, builder, side.paths, side.options, batch))
        batch = runs[0].probe
    if found := compare_outputs(report, runs):
        return {"checked": True, "difference": _suspect_pairing(report, sides, runs, found)}, set()
    try:
        rows = _compare_gradients(report, source, sides, runs, scratch)
    except (NotImplementedError, WorkerError) as error:
        reason = f"Their outputs agree, but a backward pass failed ({error!r:.300})."
        return {"checked": True, "difference": None, "reason": reason}, set()
    if wrong := [each for each in rows if not each.gap <= each.tolerance]:
        # Layers with equal weights, as at the start of a run, show an exchange only here.
        doubt = "The pairing was a guess, so check that first. " if report.get("guessed") else ""
        return {"checked": True, "difference": doubt + _first_backwards(wrong, runs[1])}, set()
    # A gradient that is mostly rounding, or none at all, says nothing of its layer.
    confirmed = {split_name(each.tensor)[0] for each in rows if each.tolerance < 0.5}
    unreached = {split_name(x.tensor)[0]: None for x in rows if x.tolerance == math.inf}
    missed = [layer for layer in unreached if layer not in confirmed]
    result: dict[str, Any] = {"checked": True, "difference": None}
    return result | ({"unreached": missed} if missed else {}), confirmed


def check_model(
    report: Mapping[str, Any],
    source: Checkpoint,
    sides: Sequence[Side],
    builders: Sequence[str],
    scratch: Path,
) -> tuple[dict[str, Any], set[str]]:
    """Compare the user's two models, or else those of two trainers' folders.

    Returns:
        Whether they were `checked`, with their `difference` and any `reason` why not or not in
        full, and any layers that were `unreached`; and the target's layers whose gradients have
        confirmed their pairing.
    """
    if builders:
        return _compare(report, source, sides, builders, None, scratch)
    trainers = [source.training.trainer or "", report["target"].get("trainer", "")]
    if not (source.config and set(trainers) <= BUILDERS.keys()) or source.lora:
        return {"checked": False, "reason": None}, set()
    if absent := [name for name in trainers if not importlib.util.find_spec(name)]:
        return {"checked": False, "reason": f"{absent[0]} is not installed."}, set()
    try:
        return _compare(report, source, sides, trainers, random_batch(source.config), scratch)
    except Exception as error:  # The models are other libraries' code, and may raise anything.
        return {"checked": False, "reason": f"A model could not be run ({error!r:.300})."}, set()
