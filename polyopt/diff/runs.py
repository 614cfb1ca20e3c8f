"""Compare two records, or two checkpoints."""

import itertools
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from polyopt.checkpoint import run_record
from polyopt.checkpoint.checkpoint import Checkpoint
from polyopt.checkpoint.findings import Findings
from polyopt.checkpoint.fit import Rename
from polyopt.checkpoint.match import without_tensors
from polyopt.checkpoint.run_record import RunRecord, buffers_of
from polyopt.checkpoint.samples import gap
from polyopt.conversion.assembly import provenance_of
from polyopt.conversion.load import open_run
from polyopt.diff.buffers import BufferComparison
from polyopt.diff.causes import SIDES, Cause, Causes
from polyopt.diff.gradient_gaps import OVER_BEST
from polyopt.diff.gradients import GradientComparison
from polyopt.diff.layers import LayerComparison
from polyopt.diff.pairs import TensorPair, pair_tensors
from polyopt.diff.replay import RecordedStep, rule_of, steps_of, tensor_steps
from polyopt.diff.start import check_start
from polyopt.diff.update_causes import differing_options, option_cause
from polyopt.diff.updates import EIGENBASIS, UpdateComparison
from polyopt.errors import CheckpointError, listing
from polyopt.frameworks.load_options import reading
from polyopt.model.groups import SavedGroup
from polyopt.rule import Rule

RuleClasses = Sequence[type[Rule]]
_SCOPE_OF_RECORDS = "Large tensors were compared by a sample and a norm."
_SCOPE_OF_CHECKPOINTS = (
    "Not checked: the models' code, the losses and the data. Record both runs for that."
)
_NO_MOVEMENT = "No weight moved in the steps that both records have."
_STAGES = {"forward": "forward pass"}
_SCHEDULE_STEPS = 10_000  # Two checkpoints' schedules are compared this far ahead.


def _check_finite(number: int, steps: Sequence[RecordedStep], causes: Causes) -> bool:
    """Return whether both runs' gradients are finite, and report it if not."""
    overflowed = [
        [name for name, x in step.snapshot.gradient_norms.items() if not math.isfinite(x)]
        for step in steps
    ]
    if all(overflowed):
        causes.doubt(f"At step {number} both runs' gradients stop being finite.")
    elif any(overflowed):
        side = 1 if overflowed[1] else 0
        message = f"{SIDES[side]} steps on gradients that are not finite."
        fix = "Look for an overflow in that run, or let a loss scaler skip the step."
        causes.add(Cause("not_finite", number, "gradient", message, fix), overflowed[side])
    return not any(overflowed)


def _weight_gaps(pairs: Sequence[TensorPair], steps: Sequence[RecordedStep]) -> tuple[float, float]:
    """Return the gap between all weights of A and of B after a step, and the largest error."""
    aligned = [(np.zeros(1), np.zeros(1))]
    for pair in pairs:
        one, other = tensor_steps(pair, steps)
        aligned.append(pair.align(one.after, other.after))
    a, b = map(np.concatenate, zip(*aligned, strict=True))
    return gap(a, b), float(np.abs(a - b).max())


def _compare_steps(
    records: Sequence[RunRecord], pairs: Sequence[TensorPair], classes: RuleClasses, causes: Causes
) -> dict[str, list[Any]]:
    """Return how far apart the gradients and the weights are at each step, and the losses."""
    if records[0].count != records[1].count:
        causes.note(f"A has {records[0].count} steps, and B {records[1].count}.")
    both = zip(*(steps_of(record, classes) for record in records), strict=False)
    if (first := next(both, None)) is None:
        causes.doubt(_NO_MOVEMENT)
        return {"gradients": [], "weights": [], "losses": []}
    in_a, in_b = (buffers_of(record.start.run) for record in records)
    trained = [x for x in pairs if x.names[0] not in in_a and x.names[1] not in in_b]
    layers = LayerComparison(pairs, first)
    gradients = GradientComparison(trained, layers, causes)
    updates = UpdateComparison(records, trained, causes)
    buffers = BufferComparison([x for x in pairs if x not in trained], layers.pairs, causes)
    weight_gaps = []
    for number, steps in enumerate(itertools.chain([first], both), 1):
        if not _check_finite(number, steps, causes):
            break
        layers.add(number, steps)
        gradients.add(number, steps)
        updates.add(number, steps)
        weight_gap, drift = _weight_gaps(trained, steps)
        weight_gaps.append(weight_gap)
        tolerance = OVER_BEST * gradients.steps[-1].tolerance
        buffers.add(number, steps, tolerance, drift if number > 1 else 0.0)
    if weight_gaps:
        updates.finish()
        gradients.finish()
        causes.demote(EIGENBASIS)
        buffers.finish()
    if not updates.weights_moved:
        causes.doubt(_NO_MOVEMENT)
    medians = [step.median for step in gradients.steps]
    return {"gradients": medians, "weights": weight_gaps, "losses": gradients.losses}


def _starts(records: Sequence[RunRecord], causes: Causes) -> list[Checkpoint]:
    """Return the runs before their first step. Beside format 1, buffers cannot be compared."""
    runs = [record.start.run for record in records]
    if all(record.format > 1 for record in records):
        return runs
    if any(map(buffers_of, runs)):
        causes.doubt("The model has buffers, which a record of format 1 lacks. Record it again.")
    elif all(record.format == 1 for record in records):
        causes.qualify("Not checked: buffers, which records of format 1 lack.")
    return [without_tensors(run, buffers_of(run)) for run in runs]


def _open_checkpoint(path: Path, side: str, classes: RuleClasses, causes: Causes) -> Checkpoint:
    """Open a checkpoint, or only its weights if the optimizer cannot be read."""
    try:
        run = open_run([path], {"rules": classes} if classes else {})
    except CheckpointError as refusal:
        try:
            run = open_run([path], {"drop_optimizer": True})
        except CheckpointError:
            raise refusal from None
        if not (path.is_file() and "holds no optimizer state" in str(refusal)):
            advice = "Pass that to convert --to polyopt first."
            causes.doubt(f"{side}'s optimizer was not read. {refusal} {advice}")
        return run
    if assumed := provenance_of(run).findings.assumed_settings():
        causes.note(f"{side}'s files do not tell {listing(assumed)}, which is assumed.")
    return run


def _schedules_differ(runs: Sequence[Checkpoint], a: SavedGroup, b: SavedGroup) -> bool:
    if not (a.schedule and b.schedule and a.schedule.unit == b.schedule.unit):
        return False
    ahead = np.arange(_SCHEDULE_STEPS)
    lrs_a = a.base_lr * a.schedule.factors((runs[0].schedule_position or 0) + ahead)
    lrs_b = b.base_lr * b.schedule.factors((runs[1].schedule_position or 0) + ahead)
    return gap(lrs_a, lrs_b) > 1e-5


def _group_differences(
    runs: Sequence[Checkpoint],
    groups: tuple[SavedGroup, SavedGroup],
    rules: tuple[Rule, Rule],
    causes: Causes,
) -> dict[str, Any]:
    """Return both values of each setting in which two parameter groups differ."""
    a, b = groups
    found = differing_options(rules, (a.preprocessing, b.preprocessing))
    if not math.isclose(rules[0].lr, rules[1].lr, rel_tol=1e-5):
        found["lr"] = rules[0].lr, rules[1].lr
    if a.clipping and b.clipping:
        if a.clipping.describe() != b.clipping.describe():
            found["clipping"] = a.clipping.describe(), b.clipping.describe()
    elif a.clipping or b.clipping:
        causes.note("Only one checkpoint tells of clipping. The other's loop may clip.")
    if "lr" not in found and _schedules_differ(runs, a, b):
        found["schedule"] = a.schedule, b.schedule
    return found


def _groups_by_name(
    run: Checkpoint, classes: RuleClasses
) -> dict[str, tuple[SavedGroup, Rule | None]]:
    found: dict[str, tuple[SavedGroup, Rule | None]] = {}
    for group in run.groups:
        found |= dict.fromkeys(group.parameters, (group, rule_of(group, classes)))
    return found


def _compare_settings(
    runs: Sequence[Checkpoint], pairs: Sequence[TensorPair], classes: RuleClasses, causes: Causes
) -> None:
    """Compare two checkpoints. With no gradients to replay, any option that can matter counts."""
    if not all(run.groups for run in runs):
        report = causes.doubt if any(run.groups for run in runs) else causes.note
        report("Only the weights were compared.")
        return
    in_a, in_b = (_groups_by_name(run, classes) for run in runs)
    optimizer = provenance_of(runs[1]).optimizer
    class_name = optimizer.name if optimizer else ""
    for pair in pairs:
        group_a, rule_a = in_a.get(pair.names[0], (None, None))
        group_b, rule_b = in_b.get(pair.names[1], (None, None))
        if group_a and group_b and rule_a and rule_b:
            found = _group_differences(runs, (group_a, group_b), (rule_a, rule_b), causes)
            for option, values in found.items():
                cause = option_cause(option, values, 1, rule_b, class_name, runs[1].framework)
                causes.add(cause, pair.names[:1], repr(values))
        elif group_a and group_b:
            causes.doubt("A rule is not built in, so its options were not compared.")
        elif group_a or group_b:
            side = 1 if group_b else 0
            if pair.names[side] in runs[side].state:
                message = f"Only {SIDES[side]} trains these tensors."
                cause = Cause("frozen", 1, "update", message, "Freeze the same layers in both.")
                causes.add(cause, pair.names[:1])


def diff(
    first: str | os.PathLike[str],
    second: str | os.PathLike[str],
    rename: Rename | None = None,
    rules: Iterable[type[Rule]] = (),
) -> dict[str, Any]:
    """Return what `polyopt diff --json` prints: the verdict, and all causes in order."""
    paths, classes = [Path(first), Path(second)], list(rules)
    causes, findings = Causes(), Findings()
    is_record = [run_record.is_record(path) for path in paths]
    curves: dict[str, list[Any]] = {}
    with reading(paths), np.errstate(all="ignore"):
        if all(is_record):
            records = [run_record.read(path) for path in paths]
            runs = _starts(records, causes)
            a, b = (
                {x: own.shapes[x] for x in run.weights}
                for own, run in zip(records, runs, strict=True)
            )
            gradients = [next(each.steps(), each.start).gradients for each in records]
            pairs = pair_tensors(runs, (a, b), rename, findings, gradients)
            check_start(runs, pairs, [record.start.weight_norms for record in records], causes)
            curves = _compare_steps(records, [x for x in pairs if x.shapes_match], classes, causes)
        elif any(is_record):
            record_path, other_path = paths if is_record[0] else reversed(paths)
            raise CheckpointError(
                f"{str(record_path)!r} is a record, and {str(other_path)!r} is not. Name two "
                "records, or two checkpoints."
            )
        else:
            runs = [
                _open_checkpoint(path, side, classes, causes)
                for path, side in zip(paths, SIDES, strict=True)
            ]
            pairs = pair_tensors(runs, None, rename, findings)
            check_start(runs, pairs, [], causes)
            _compare_settings(runs, [x for x in pairs if x.shapes_match], classes, causes)
    found = causes.in_order()
    otherwise = "inconclusive" if causes.doubts else "equivalent"
    scope = _SCOPE_OF_RECORDS if all(is_record) else _SCOPE_OF_CHECKPOINTS
    return {
        "verdict": "different" if found else otherwise,
        "step": found[0].step if found else None,
        "stage": found[0].stage if found else None,
        "tensors": found[0].tensors if found else [],
        "layer": found[0].layer if found else None,
        "causes": list(map(asdict, found)),
        "runs": dict(zip(SIDES, map(str, paths), strict=True)),
        "steps": len(curves.get("weights", ())),
        "scope": " ".join([scope, *causes.qualifications]),
        "notes": [*causes.doubts, *causes.notes],
        "paired": findings.paired,
        "curves": curves,
    }


def summary(result: Mapping[str, Any]) -> list[str]:
    """Return the verdict and the causes, as lines of text."""
    runs = "A is {A!r}, and B is {B!r}.".format_map(result["runs"])
    if not result["causes"]:
        length = f" over {result['steps']} steps" if result["steps"] else ""
        return [f"{result['verdict'].capitalize()}{length}. {runs} {result['scope']}"]
    if result["stage"] == "start":
        lines = [f"Different from the start. {runs}"]
    else:
        stage = _STAGES.get(result["stage"], result["stage"])
        lines = [f"Different from step {result['step']}, in the {stage}. {runs}"]
    for number, cause in enumerate(result["causes"], 1):
        when = "start" if cause["stage"] == "start" else f"step {cause['step']}, {cause['stage']}"
        lines.append(f"{number}. ({when}) {cause['cause']}")
        if cause["tensors"]:
            lines.append(f"   In {listing(cause['tensors'])}.")
        lines.append(f"   {cause['fix']}")
    return lines


def assert_same_run(
    first: str | os.PathLike[str],
    second: str | os.PathLike[str],
    *,
    rename: Rename | None = None,
    rules: Iterable[type[Rule]] = (),
) -> None:
    """Check that two records, or two checkpoints, agree. This is `polyopt diff` as an assertion.

    Args:
        first: A record's folder, or a checkpoint's file or folder.
        second: Another of the same kind, from any framework.
        rename: Maps the first run's tensor names to the second's, where they do not pair alone. It
            is a function of a name, or a dictionary of tensors, layers or patterns.
        rules: Rule classes of your own that the runs use.

    Raises:
        AssertionError: The runs differ, or the result is inconclusive. It lists the causes.
        CheckpointError: A run cannot be read, or the two have no tensor in common.

    Examples:
        >>> import polyopt.testing, polyopt_torch, torch
        >>> model = torch.nn.Linear(4, 2)
        >>> polyopt_torch.export(model, torch.optim.AdamW(model.parameters())).save("a")
        >>> polyopt_torch.export(model, polyopt_torch.AdamW(model.parameters())).save("b")
        >>> polyopt.testing.assert_same_run("a", "b")
    """
    result = diff(first, second, rename, rules)
    if result["verdict"] != "equivalent":
        raise AssertionError("\n".join([*summary(result), *result["notes"]]))
