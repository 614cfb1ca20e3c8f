"""Step a conversion's source and target on the same gradients, and measure how far they part."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from polyopt.checkpoint.weights import Weight
from polyopt.compiler.traits import traits
from polyopt.conversion.assembly import Loaded, origin_of
from polyopt.conversion.load import open_run
from polyopt.conversion.report import scope
from polyopt.errors import MALFORMED, CheckpointError, listing
from polyopt.formats.temporaries import scratch_folder
from polyopt.frameworks.files import read, read_report
from polyopt.frameworks.report_file import REPORT
from polyopt.model.arrays import NumpyArray, Spec
from polyopt.model.state import ParamState
from polyopt.rule import Rule, from_record
from polyopt.rules import BUILT_IN
from polyopt.testing import trajectories
from polyopt.testing.model_check import check_model
from polyopt.testing.resumed_run import FACTORS, Cut, Gradient, replay
from polyopt.testing.trajectories import TOLERANCE
from polyopt.testing.worker import Worker

_BLURRED = 0.05  # A floor above this could hide a wrong state.
_USUAL_GRADIENT = 1e-2


def _scale(state: ParamState | None) -> float:
    """Gradients much larger than the run's own would drown the state under test."""
    arrays = state.arrays if state else {}
    squares = [key for key in arrays if any(word in key for word in ("square", "second", "spread"))]
    plain = [key for key in arrays if any(word in key for word in ("gradient", "first"))]
    size = 0.0
    if (keys := squares or plain) and arrays[keys[0]].size:
        size = float(np.abs(np.asarray(arrays[keys[0]])).mean(dtype=np.float64)) ** (
            0.5 if squares else 1
        )
    return size if 0 < size < math.inf else _USUAL_GRADIENT


def _own_cuts(checkpoint: Loaded) -> dict[str, Cut]:
    """Return how the checkpoint's own files store each trained tensor."""
    stored, cuts = origin_of(checkpoint).weights, {}
    for name in (name for group in checkpoint.groups for name in group.parameters):
        weight = stored.get(name) or Weight([name], [name], checkpoint.weights[name])
        cuts[weight.keys[0]] = Cut([name], (0, 1), weight.transposed, weight.array.shape)
    return cuts


def _row(key: str, found: NumpyArray, expected: NumpyArray, start: NumpyArray) -> dict[str, Any]:
    drift = trajectories.drift([found], [expected], [start])
    moved = trajectories.length(expected.astype(np.float64) - start.astype(np.float64))
    floor = trajectories.rounding(expected, len(FACTORS)) / moved if moved else 0.0
    agrees = drift <= max(TOLERANCE, floor)
    return {"tensor": key, "drift": drift, "floor": floor, "moved": moved, "agrees": agrees}


def _untrained_rows(
    report: Mapping[str, Any], source: Loaded, trained: Collection[str], target: Loaded
) -> Iterator[dict[str, Any]]:
    """Yield a row for each buffer or frozen weight that did not arrive as it was."""
    stored = {x.keys[0]: x.array for x in origin_of(target).weights.values()} or target.weights
    for key, cut in _target_cuts(report, source).items():
        if cut.names[0] not in trained:
            expected = cut.apply([source.weights[name] for name in cut.names])
            if not np.array_equal(stored[key], expected, equal_nan=True):
                yield {"tensor": key, "drift": math.inf, "floor": 0, "moved": 0, "agrees": False}


def _target_cuts(report: Mapping[str, Any], source: Loaded) -> dict[str, Cut]:
    """polyopt's own file has no rows, since it stores each tensor as it is."""
    return {
        row["destination"]: Cut(
            row["neutral_names"],
            row["neutral_part"],
            row["neutral_transposed"],
            tuple(row["shape"]),
            row.get("neutral_cut"),
        )
        for row in report["tensors"]
        if row["neutral_names"]
    } or {name: Cut([name], (0, 1), False, x.shape) for name, x in source.weights.items()}


def _decomposes(source: Loaded, classes: Sequence[type[Rule]]) -> bool:
    return any(
        traits(from_record(group.rule, classes), Spec(shape, "float32")).decomposes
        for group in source.groups
        for shape in {source.weights[name].shape for name in group.parameters}
    )


def _measure(
    report: Mapping[str, Any], folder: Path, rules: Sequence[type[Rule]], scratch: Path
) -> dict[str, Any]:
    own: Any = {"rules": rules} if rules else {}
    paths, hints = report["source"]["files"], report["source"]["options"] | own
    if not paths or report["verdict"] == "weights only":
        raise CheckpointError(
            f"{str(folder)!r} was not made from an optimizer's files, so there is nothing to step."
        )
    if "members" in hints:
        hints["members"] = {int(number): each for number, each in hints["members"].items()}
    try:
        source = open_run(paths, hints)
    except CheckpointError as refusal:
        advice = " `verify` takes no such options, so convert again." * (
            "--rules" not in str(refusal)
        )
        raise CheckpointError(f"{refusal}{advice}") from None
    source_cuts = _own_cuts(source)
    keys = {cut.names[0]: key for key, cut in source_cuts.items()}
    gradients = {
        name: Gradient(seed, source.weights[name].shape, _scale(source.state.get(name)))
        for seed, name in enumerate(keys)
    }
    target = report["target"]
    cuts = {key: cut for key, cut in _target_cuts(report, source).items() if cut.names[0] in keys}
    drop_in = target.get("constructor", "").startswith("polyopt_")
    on_arrays = _decomposes(source, (*rules, *BUILT_IN))
    with Worker(source.framework) as first, Worker(target["framework"]) as second:
        first.send(
            replay, paths, hints, source_cuts, gradients, False, on_arrays, scratch / "source"
        )
        second.send(
            replay, [str(folder)], own, cuts, gradients, drop_in, on_arrays, scratch / "target"
        )
        sides = {"source": first.receive(), "target": second.receive()}
        model = check_model(report, source, folder, [first, second])

    ends, found = (read(scratch / side).tree for side in sides)
    expected = {
        name: ends[key].T if source_cuts[key].transposed else ends[key]
        for name, key in keys.items()
    }
    rows = [
        _row(
            key,
            found[key],
            *(cut.apply([each[name] for name in cut.names]) for each in (expected, source.weights)),
        )
        for key, cut in cuts.items()
    ]
    rows += _untrained_rows(report, source, keys, open_run([folder], own))
    moved = [row for row in rows if row["moved"]]
    blurred = [row["tensor"] for row in moved if row["floor"] >= _BLURRED]
    verdict = "equivalent" if len(blurred) < len(moved) else "inconclusive"
    verdict = (
        verdict
        if all(row["agrees"] for row in rows) and not model.get("difference")
        else "different"
    )
    findings = origin_of(source).findings
    # These steps cannot show what the conversion left out, such as a schedule or pending gradients.
    for each in report.get("omissions", ()):
        findings.omit(each["kind"], each["what"], each["remedy"])
    findings.list_omissions_as_inexact()
    verdict = "approximate" if verdict == "equivalent" and findings.omissions else verdict
    unseen = f", nor the state of {listing(blurred)}, which moved too little" * bool(blurred)
    if any(group.precision.is_random for group in source.groups):
        unseen += ", nor stochastic rounding, since both sides stepped with widened state"
    if on_arrays:
        unseen += (
            ", nor that the two frameworks stay together: their eigenvectors differ, so each "
            "loaded "
            "its state and NumPy stepped both"
        )
    return {
        "verdict": verdict,
        "scope": scope(findings, unseen, model=not model["checked"]),
        "model": model,
        "steps": len(FACTORS),
        "tolerance": TOLERANCE,
        **sides,
        **findings.as_json(),
        "tensors": rows,
    }


def verify(folder: Path, rules: Sequence[type[Rule]] = ()) -> dict[str, Any]:
    """Return each tensor's drift, as a share of the distance that the source moved it."""
    file = folder / REPORT
    if not (report := read_report(file) if file.exists() else None):
        raise CheckpointError(
            f"{str(folder)!r} has no {REPORT} of polyopt's. Name a folder that `polyopt convert` "
            "wrote."
        )
    with scratch_folder() as scratch:
        try:
            return _measure(report, folder, rules, scratch)
        except CheckpointError:
            raise
        except (*MALFORMED, AssertionError) as error:
            raise CheckpointError(
                f"{str(file)!r} could not be verified ({error!r}). If it or a file has changed, "
                "convert again. Otherwise this is a bug in polyopt: please report it."
            ) from error
