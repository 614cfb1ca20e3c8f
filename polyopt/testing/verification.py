"""Step a conversion's source and target on the same gradients, and measure how far they diverge.

The gradients have the size that the saved state suggests. Buffers and frozen weights must be equal.
A drop-in or the rule stands in for a class that has no kernel here, and NumPy steps both sides of a
rule that needs eigenvectors.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from polyopt.advice import advising_only
from polyopt.checkpoint.checkpoint import Checkpoint
from polyopt.checkpoint.reshape import ancestors
from polyopt.compiler.traits import traits
from polyopt.conversion.assembly import provenance_of
from polyopt.conversion.load import open_run
from polyopt.conversion.report import scope
from polyopt.errors import CheckpointError, listing
from polyopt.formats.output import scratch_folder
from polyopt.frameworks.catalogue import FRAMEWORKS
from polyopt.frameworks.files import read, read_report
from polyopt.frameworks.load_options import LoadOptions
from polyopt.frameworks.report_file import REPORT
from polyopt.model.arrays import NumpyArray, Spec
from polyopt.model.state import ParamState
from polyopt.rule import Rule, from_record
from polyopt.rules import BUILT_IN
from polyopt.testing import trajectories
from polyopt.testing.derivations import source_derivations, target_derivations
from polyopt.testing.model_check import Side, check_builder, check_model
from polyopt.testing.resumed_run import FACTORS, RandomGradient, resume_and_step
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
    for key, derivation in target_derivations(report, source).items():
        if derivation.names[0] not in trained:
            expected = derivation.apply([source.weights[name] for name in derivation.names])
            if not np.array_equal(stored[key], expected, equal_nan=True):
                yield {"tensor": key, "drift": math.inf, "floor": 0, "moved": 0, "agrees": False}


def _check_source(report: Mapping[str, Any], source: Checkpoint, folder: Path) -> None:
    """Raise unless the source still has the tensors from which the report makes the target's."""
    for key, made in target_derivations(report, source).items():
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


def _source_options(report: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    options = dict(report["source"]["options"])
    if unknown := options.keys() - LoadOptions.__annotations__.keys():
        raise CheckpointError(
            f"In {str(folder / REPORT)!r}, source.options has the unknown {listing(unknown)}. "
            "Correct that, or convert the run again."
        )
    if isinstance(members := options.get("members"), dict):  # JSON has made its keys text.
        options["members"] = {int(x) if x.isdecimal() else x: each for x, each in members.items()}
    return options


def _step_both(
    report: Mapping[str, Any],
    source: Checkpoint,
    sides: Sequence[Side],
    on_arrays: bool,
    scratch: Path,
) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Return what took each side's steps, and a row for each tensor that they trained."""
    in_source = source_derivations(source, (x for each in source.groups for x in each.parameters))
    keys = {derivation.names[0]: key for key, derivation in in_source.items()}
    gradients = {
        name: RandomGradient(
            seed, source.weights[name].shape, _gradient_scale(source.state.get(name))
        )
        for seed, name in enumerate(keys)
    }
    derivations = {
        key: derivation
        for key, derivation in target_derivations(report, source).items()
        if derivation.names[0] in keys
    }
    drop_in = report["target"].get("constructor", "").startswith("polyopt_")
    results = scratch / "source", scratch / "target"
    for side, made, is_drop_in, result in zip(
        sides, (in_source, derivations), (False, drop_in), results, strict=True
    ):
        side.worker.send(
            resume_and_step,
            side.paths,
            side.options,
            made,
            gradients,
            is_drop_in,
            on_arrays,
            result,
        )
    ran = [side.worker.receive() for side in sides]

    source_weights, found = (read(each).tree for each in results)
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
    return ran, rows


def _verdict(rows: Sequence[Mapping[str, Any]], model: Mapping[str, Any], is_asked: bool) -> str:
    """`is_asked` says that the user named the models, so that all of their check must have run."""
    if not all(row["agrees"] for row in rows) or model.get("difference"):
        return "different"
    is_blind = rows and not any(row["moved"] and row["floor"] < _MAX_FLOOR for row in rows)
    return "inconclusive" if is_blind or (is_asked and model.get("reason")) else "equivalent"


def _unchecked(
    report: Mapping[str, Any],
    source: Checkpoint,
    rows: Sequence[Mapping[str, Any]],
    on_arrays: bool,
) -> str:
    """Go on with the list of what the steps have not checked."""
    unchecked = ""
    if barely_moved := [x["tensor"] for x in rows if x["moved"] and x["floor"] >= _MAX_FLOOR]:
        unchecked += f", nor the state of {listing(barely_moved)}, which moved too little"
    if any(group.precision.is_random for group in source.groups):
        unchecked += ", nor stochastic rounding, since both sides stepped with upcast state"
    if on_arrays:
        unchecked += (
            ", nor that the two frameworks stay together: their eigenvectors differ, so each "
            "loaded its state and NumPy stepped both"
        )
    if report["verdict"] == "weights only":
        unchecked += ", nor an optimizer, since only the weights were converted"
    return unchecked


def _measure(
    report: Mapping[str, Any],
    folder: Path,
    rules: Sequence[type[Rule]],
    builders: Sequence[str],
    scratch: Path,
) -> dict[str, Any]:
    paths, is_stepped = report["source"]["files"], report["verdict"] != "weights only"
    if not paths or not (is_stepped or builders):
        advice = " To compare the models, pass --source-model and --target-model." if paths else ""
        raise CheckpointError(
            f"{str(folder)!r} was not made from an optimizer's files, so there is nothing to "
            f"step.{advice}"
        )
    with_rules: dict[str, Any] = {"rules": rules} if rules else {}
    options, framework = _source_options(report, folder) | with_rules, report["target"]["framework"]
    with advising_only(("rules",), "The source has changed, so convert again."):
        source = open_run(paths, options)
    _check_source(report, source, folder)
    is_bare = not is_stepped and framework in FRAMEWORKS
    target_options = {"drop_optimizer": True} if is_bare else with_rules
    on_arrays = _decomposes(source, (*rules, *BUILT_IN))
    with Worker(source.framework) as first, Worker(framework) as second:
        sides = Side(first, paths, options), Side(second, [str(folder)], target_options)
        ran = [{"ran": name, "no_kernel": None} for name in (source.framework, framework)]
        rows: list[dict[str, Any]] = []
        if is_stepped:
            ran, rows = _step_both(report, source, sides, on_arrays, scratch)
        model, confirmed = check_model(report, source, sides, builders, scratch)

    trained = {name for group in source.groups for name in group.parameters}
    rows += _untrained_results(report, source, trained, open_run([folder], target_options))
    verdict, findings = _verdict(rows, model, bool(builders)), provenance_of(source).findings
    # These steps cannot show what the conversion left out, such as a schedule or pending gradients.
    for each in report.get("omissions", ()) if is_stepped else ():
        findings.omit(each["kind"], each["what"], each["remedy"])
    findings.list_omissions_as_inexact()
    if verdict == "equivalent" and findings.omissions:
        verdict = "approximate"
    guessed = [layer for layer in report.get("guessed", ()) if layer not in confirmed]
    findings.guessed = list(dict.fromkeys([*findings.guessed, *guessed]))
    unchecked = _unchecked(report, source, rows, on_arrays)
    if missed := model.get("unreached"):
        unchecked = f", nor {listing(missed)}, which got no gradient{unchecked}"
    if model["checked"]:
        unchecked = f", nor training mode, with its dropout and BatchNorm's momentum{unchecked}"
    elif any("names" in each for each in report.get("changes", ())):
        unchecked = f", nor the pairing of its layers, which these steps only repeat{unchecked}"
    return {
        "verdict": verdict,
        "scope": scope(findings, unchecked, model=not model["checked"]),
        "model": model,
        "steps": len(FACTORS) if is_stepped else 0,
        "tolerance": TOLERANCE,
        "source": ran[0],
        "target": ran[1],
        **findings.as_json(),
        "tensors": rows,
    }


def verify(
    folder: Path,
    rules: Sequence[type[Rule]] = (),
    source_model: str | None = None,
    target_model: str | None = None,
) -> dict[str, Any]:
    """Return each tensor's drift, as a fraction of the distance that the source moved it.

    The models, each given as FILE:FUNCTION, are compared too.
    """
    file = folder / REPORT
    if not (report := read_report(file) if file.exists() else None):
        raise CheckpointError(
            f"{str(folder)!r} has no {REPORT} of polyopt's. Name a folder that `polyopt convert` "
            "wrote."
        )
    builders = [check_builder(each) for each in (source_model, target_model) if each is not None]
    if len(builders) == 1:
        raise CheckpointError(
            "It takes two models to compare. Pass --source-model and --target-model."
        )
    with scratch_folder() as scratch:
        return _measure(report, folder, rules, builders, scratch)
