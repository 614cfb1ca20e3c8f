"""Step a conversion's source and target on the same gradients, and measure how far they diverge."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from polyopt.advice import advising_only
from polyopt.checkpoint.checkpoint import Checkpoint
from polyopt.checkpoint.reshape import ancestors
from polyopt.checkpoint.weights import Weight
from polyopt.compiler.traits import traits
from polyopt.conversion.assembly import provenance_of
from polyopt.conversion.load import open_run
from polyopt.conversion.report import scope
from polyopt.errors import CheckpointError, listing
from polyopt.formats.output import scratch_folder
from polyopt.frameworks.files import read, read_report
from polyopt.frameworks.load_options import LoadOptions
from polyopt.frameworks.report_file import REPORT
from polyopt.model.arrays import NumpyArray, Spec
from polyopt.model.state import ParamState
from polyopt.rule import Rule, from_record
from polyopt.rules import BUILT_IN
from polyopt.testing import trajectories
from polyopt.testing.model_check import check_model
from polyopt.testing.resumed_run import FACTORS, Derivation, RandomGradient, resume_and_step
from polyopt.testing.trajectories import TOLERANCE
from polyopt.testing.worker import Worker

_MAX_FLOOR = 0.05  # A floor above this could hide a wrong state.
_DEFAULT_GRADIENT_SCALE = 1e-2


def _gradient_scale(state: ParamState | None) -> float:
    """Estimate the size of the run's gradients. Much larger ones would swamp the saved state."""
    arrays = state.arrays if state else {}
    squares = [key for key in arrays if any(word in key for word in ("square", "second", "spread"))]
    plain = [key for key in arrays if any(word in key for word in ("gradient", "first"))]
    size = 0.0
    if (keys := squares or plain) and arrays[keys[0]].size:
        mean = float(np.abs(np.asarray(arrays[keys[0]])).mean(dtype=np.float64))
        size = mean**0.5 if squares else mean
    return size if 0 < size < math.inf else _DEFAULT_GRADIENT_SCALE


def _source_derivations(checkpoint: Checkpoint) -> dict[str, Derivation]:
    """Return how the checkpoint's own files store each trained tensor."""
    stored, derivations = provenance_of(checkpoint).weights, {}
    for name in (name for group in checkpoint.groups for name in group.parameters):
        weight = stored.get(name) or Weight([name], [name], checkpoint.weights[name])
        derivations[weight.keys[0]] = Derivation(
            [name], (0, 1), weight.transposed, weight.array.shape
        )
    return derivations


def _tensor_result(
    key: str, found: NumpyArray, expected: NumpyArray, start: NumpyArray
) -> dict[str, Any]:
    drift = trajectories.drift([found], [expected], [start])
    moved = trajectories.length(expected.astype(np.float64) - start.astype(np.float64))
    floor = trajectories.rounding(expected, len(FACTORS)) / moved if moved else 0.0
    agrees = drift <= max(TOLERANCE, floor)
    return {"tensor": key, "drift": drift, "floor": floor, "moved": moved, "agrees": agrees}


def _untrained_results(
    report: Mapping[str, Any], source: Checkpoint, trained: Collection[str], target: Checkpoint
) -> Iterator[dict[str, Any]]:
    """Yield a row for each buffer or frozen weight that did not arrive as it was."""
    stored = {x.keys[0]: x.array for x in provenance_of(target).weights.values()} or target.weights
    for key, derivation in _target_derivations(report, source).items():
        if derivation.names[0] not in trained:
            expected = derivation.apply([source.weights[name] for name in derivation.names])
            if not np.array_equal(stored[key], expected, equal_nan=True):
                yield {"tensor": key, "drift": math.inf, "floor": 0, "moved": 0, "agrees": False}


def _target_derivations(report: Mapping[str, Any], source: Checkpoint) -> dict[str, Derivation]:
    """Return how each target tensor is made. polyopt's own format stores them as they are."""
    return {
        row["destination"]: Derivation(
            row["neutral_names"],
            row["neutral_part"],
            row["neutral_transposed"],
            tuple(row["shape"]),
            row.get("neutral_cut"),
        )
        for row in report["tensors"]
        if row["neutral_names"]
    } or {name: Derivation([name], (0, 1), False, x.shape) for name, x in source.weights.items()}


def _check_source(report: Mapping[str, Any], source: Checkpoint, folder: Path) -> None:
    """Raise unless the source still has the tensors from which the report makes the target's."""
    for key, made in _target_derivations(report, source).items():
        index, count = made.part
        names = {*made.names, *(ancestors(made.lineage) if made.lineage else ())}
        fits = index < count and names == set(made.names) and source.weights.keys() >= names
        if fits and not made.lineage:
            fits = sum(source.weights[name].size for name in names) == math.prod(made.shape) * count
        if not fits:
            raise CheckpointError(
                f"{str(folder / REPORT)!r} makes {key!r} of {listing(made.names)}, but the "
                "source's files have no such tensors. One of them has changed: convert again."
            )


def _decomposes(source: Checkpoint, classes: Sequence[type[Rule]]) -> bool:
    return any(
        traits(from_record(group.rule, classes), Spec(shape, "float32")).decomposes
        for group in source.groups
        for shape in {source.weights[name].shape for name in group.parameters}
    )


def _measure(
    report: Mapping[str, Any], folder: Path, rules: Sequence[type[Rule]], scratch: Path
) -> dict[str, Any]:
    with_rules: Any = {"rules": rules} if rules else {}
    paths = report["source"]["files"]
    options = report["source"]["options"] | with_rules
    if not paths or report["verdict"] == "weights only":
        raise CheckpointError(
            f"{str(folder)!r} was not made from an optimizer's files, so there is nothing to step."
        )
    if unknown := options.keys() - LoadOptions.__annotations__.keys():
        raise CheckpointError(
            f"In {str(folder / REPORT)!r}, source.options has the unknown {listing(unknown)}. "
            "Correct that, or convert the run again."
        )
    if isinstance(members := options.get("members"), dict):  # JSON has made its keys text.
        options["members"] = {int(x) if x.isdecimal() else x: each for x, each in members.items()}
    with advising_only(("rules",), "The source has changed, so convert again."):
        source = open_run(paths, options)
    _check_source(report, source, folder)
    in_source = _source_derivations(source)
    keys = {derivation.names[0]: key for key, derivation in in_source.items()}
    gradients = {
        name: RandomGradient(
            seed, source.weights[name].shape, _gradient_scale(source.state.get(name))
        )
        for seed, name in enumerate(keys)
    }
    target = report["target"]
    derivations = {
        key: derivation
        for key, derivation in _target_derivations(report, source).items()
        if derivation.names[0] in keys
    }
    drop_in = target.get("constructor", "").startswith("polyopt_")
    on_arrays = _decomposes(source, (*rules, *BUILT_IN))
    with Worker(source.framework) as first, Worker(target["framework"]) as second:
        first.send(
            resume_and_step,
            paths,
            options,
            in_source,
            gradients,
            False,
            on_arrays,
            scratch / "source",
        )
        second.send(
            resume_and_step,
            [str(folder)],
            with_rules,
            derivations,
            gradients,
            drop_in,
            on_arrays,
            scratch / "target",
        )
        sides = {"source": first.receive(), "target": second.receive()}
        model = check_model(report, source, folder, [first, second])

    source_weights, found = (read(scratch / side).tree for side in sides)
    expected = {
        name: source_weights[key].T if in_source[key].transposed else source_weights[key]
        for name, key in keys.items()
    }
    rows = [
        _tensor_result(
            key,
            found[key],
            *(
                derivation.apply([each[name] for name in derivation.names])
                for each in (expected, source.weights)
            ),
        )
        for key, derivation in derivations.items()
    ]
    rows += _untrained_results(report, source, keys, open_run([folder], with_rules))
    moved = [row for row in rows if row["moved"]]
    barely_moved = [row["tensor"] for row in moved if row["floor"] >= _MAX_FLOOR]
    if not all(row["agrees"] for row in rows) or model.get("difference"):
        verdict = "different"
    else:
        verdict = "equivalent" if len(barely_moved) < len(moved) else "inconclusive"
    findings = provenance_of(source).findings
    # These steps cannot show what the conversion left out, such as a schedule or pending gradients.
    for each in report.get("omissions", ()):
        findings.omit(each["kind"], each["what"], each["remedy"])
    findings.list_omissions_as_inexact()
    findings.guessed = list(dict.fromkeys([*findings.guessed, *report.get("guessed", ())]))
    if verdict == "equivalent" and findings.omissions:
        verdict = "approximate"
    unchecked = ""
    if barely_moved:
        unchecked += f", nor the state of {listing(barely_moved)}, which moved too little"
    if any(group.precision.is_random for group in source.groups):
        unchecked += ", nor stochastic rounding, since both sides stepped with upcast state"
    if on_arrays:
        unchecked += (
            ", nor that the two frameworks stay together: their eigenvectors differ, so each "
            "loaded its state and NumPy stepped both"
        )
    return {
        "verdict": verdict,
        "scope": scope(findings, unchecked, model=not model["checked"]),
        "model": model,
        "steps": len(FACTORS),
        "tolerance": TOLERANCE,
        **sides,
        **findings.as_json(),
        "tensors": rows,
    }


def verify(folder: Path, rules: Sequence[type[Rule]] = ()) -> dict[str, Any]:
    """Return each tensor's drift, as a fraction of the distance that the source moved it."""
    file = folder / REPORT
    if not (report := read_report(file) if file.exists() else None):
        raise CheckpointError(
            f"{str(folder)!r} has no {REPORT} of polyopt's. Name a folder that `polyopt convert` "
            "wrote."
        )
    with scratch_folder() as scratch:
        return _measure(report, folder, rules, scratch)
