"""Compare two records, or two checkpoints."""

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
from polyopt.checkpoint.run_record import RunRecord
from polyopt.checkpoint.samples import gap
from polyopt.conversion.assembly import origin_of
from polyopt.conversion.load import open_run
from polyopt.diff.causes import SIDES, Cause, Causes
from polyopt.diff.gradients import Gradients
from polyopt.diff.pairs import TensorPair, link_tensors
from polyopt.diff.replay import RecordedStep, rule_of, steps_of
from polyopt.diff.start import check_start
from polyopt.diff.update_causes import differing, option_cause
from polyopt.diff.updates import BASIS, Updates
from polyopt.errors import CheckpointError, listing
from polyopt.frameworks.load_options import reading
from polyopt.rule import Rule

Classes = Sequence[type[Rule]]
_OF_RECORDS = (
    "Large tensors were compared by a sample and a norm. Not checked: buffers, such as running "
    "statistics."
)
_OF_CHECKPOINTS = (
    "Not checked: the models' code, the losses and the data. Record both runs for that."
)


def _overflows(number: int, steps: Sequence[RecordedStep], causes: Causes) -> bool:
    broken = [
        [k for k, x in each.snapshot.gradient_norms.items() if not math.isfinite(x)]
        for each in steps
    ]
    if all(broken):
        causes.doubts[f"At step {number} both runs' gradients stop being finite."] = None
    elif any(broken):
        side = int(bool(broken[1]))
        words = f"{SIDES[side]} steps on gradients that are not finite."
        fix = "Look for an overflow in that run, or let a loss scaler skip the step."
        causes.add(Cause("not_finite", number, "gradient", words, fix), broken[side])
    return any(broken)


def _follow(
    records: Sequence[RunRecord], links: Sequence[TensorPair], classes: Classes, causes: Causes
) -> dict[str, list[float]]:
    """Return how far apart the gradients and the weights are at each step."""
    gradients, updates, drifts = Gradients(links, causes), Updates(records, links, causes), []
    both = zip(*(steps_of(each, classes) for each in records), strict=False)
    for number, steps in enumerate(both, 1):
        if _overflows(number, steps, causes):
            break
        gradients.take(number, steps)
        updates.take(number, steps)
        pairs = [
            x.pick(*(y.changes[k].after for y, k in zip(steps, x.names, strict=True)))
            for x in links
        ]
        drifts.append(gap(*map(np.concatenate, zip(*pairs, strict=True))))
    if drifts:
        updates.finish()
        gradients.finish()
        causes.demote(BASIS)
    if not updates.moved:
        causes.doubts["No weight moved in the steps that both records have."] = None
    if records[0].count != records[1].count:
        causes.notes[f"A has {records[0].count} steps, and B {records[1].count}."] = None
    return {"gradients": [each.usual for each in gradients.steps], "weights": drifts}


def _opened(path: Path, side: str, classes: Classes, causes: Causes) -> Checkpoint:
    try:
        run = open_run([path], {"rules": classes} if classes else {})
    except CheckpointError as refusal:
        try:
            run = open_run([path], {"drop_optimizer": True})
        except CheckpointError:
            raise refusal from None
        if not (path.is_file() and "holds no optimizer state" in str(refusal)):
            advice = "Pass that to convert --to polyopt first."
            causes.doubts[f"{side}'s optimizer was not read. {refusal} {advice}"] = None
        return run
    if assumed := origin_of(run).findings.assumed_settings():
        causes.notes[f"{side}'s files do not tell {listing(assumed)}, which is assumed."] = None
    return run


def _check_recipes(
    runs: Sequence[Checkpoint], links: Sequence[TensorPair], classes: Classes, causes: Causes
) -> None:
    """With no gradients to replay, any option that can matter is a cause."""
    if not all(run.groups for run in runs):
        told = causes.doubts if any(run.groups for run in runs) else causes.notes
        told["Only the weights were compared."] = None
        return
    owners = [
        {x: (y, z) for y in run.groups for z in [rule_of(y, classes)] for x in y.parameters}
        for run in runs
    ]
    outline = origin_of(runs[1]).outline
    for link in links:
        (one, first), (other, second) = (
            own.get(x, (None, None)) for own, x in zip(owners, link.names, strict=True)
        )
        if one and other and first and second:
            found = differing((first, second), (one.preprocessing, other.preprocessing))
            found |= (
                {}
                if math.isclose(first.lr, second.lr, rel_tol=1e-5)
                else {"lr": (first.lr, second.lr)}
            )
            limits = tuple(x.clipping and x.clipping.describe() for x in (one, other))
            found |= {"clipping": limits} if all(limits) and limits[0] != limits[1] else {}
            if limits.count(None) == 1:
                causes.notes[
                    "Only one checkpoint tells of clipping. The other's loop may clip."
                ] = None
            if one.schedule and other.schedule:
                ahead = [
                    x.base_lr * x.schedule.factors((run.schedule_position or 0) + np.arange(10_000))
                    for x, run in zip((one, other), runs, strict=True)
                    if x.schedule
                ]
                if (
                    "lr" not in found
                    and one.schedule.unit == other.schedule.unit
                    and gap(*ahead) > 1e-5
                ):
                    found["schedule"] = one.schedule, other.schedule
            for option, values in found.items():
                cause = option_cause(
                    option, values, 1, second, outline.name if outline else "", runs[1].framework
                )
                causes.add(cause, link.names[:1], repr(values))
        elif one and other:
            causes.doubts["A rule is not built in, so its options were not compared."] = None
        elif (one or other) and link.names[bool(other)] in runs[bool(other)].state:
            words = f"Only {SIDES[bool(other)]} trains these tensors."
            causes.add(
                Cause("frozen", 1, "update", words, "Freeze the same layers in both."),
                link.names[:1],
            )


def diff(
    first: str | os.PathLike[str],
    second: str | os.PathLike[str],
    rename: Rename | None = None,
    rules: Iterable[type[Rule]] = (),
) -> dict[str, Any]:
    """Return the verdict, where the runs first differ, and all causes in order."""
    paths, causes, findings, classes = (
        [Path(first), Path(second)],
        Causes(),
        Findings(),
        list(rules),
    )
    kinds, curves = list(map(run_record.is_record, paths)), dict[str, list[float]]()
    with reading(paths), np.errstate(all="ignore"):
        if all(kinds):
            records = list(map(run_record.read, paths))
            runs = [each.start.run for each in records]
            links = link_tensors(runs, (records[0].shapes, records[1].shapes), rename, findings)
            check_start(runs, links, [each.start.weight_norms for each in records], causes)
            curves = _follow(records, [each for each in links if each.fits], classes, causes)
        elif any(kinds):
            raise CheckpointError(
                f"{str(paths[kinds.index(True)])!r} is a record, and "
                f"{str(paths[kinds.index(False)])!r} "
                "is not. Name two records, or two checkpoints."
            )
        else:
            runs = [
                _opened(path, side, classes, causes)
                for path, side in zip(paths, SIDES, strict=True)
            ]
            links = link_tensors(runs, None, rename, findings)
            check_start(runs, links, [], causes)
            _check_recipes(runs, [each for each in links if each.fits], classes, causes)
    found = causes.in_order()
    return {
        "verdict": "different" if found else "inconclusive" if causes.doubts else "equivalent",
        "step": found[0].step if found else None,
        "stage": found[0].stage if found else None,
        "tensors": found[0].tensors if found else [],
        "causes": list(map(asdict, found)),
        "runs": dict(zip(SIDES, map(str, paths), strict=True)),
        "steps": len(curves.get("weights", ())),
        "scope": _OF_RECORDS if all(kinds) else _OF_CHECKPOINTS,
        "notes": [*causes.doubts, *causes.notes],
        "paired": findings.paired,
        "curves": curves,
    }


def summary(result: Mapping[str, Any]) -> list[str]:
    """Return the verdict and the causes, as lines of text."""
    runs = "A is {A!r}, and B is {B!r}.".format_map(result["runs"])
    if result["causes"]:
        where = (
            "the start"
            if result["stage"] == "start"
            else f"step {result['step']}, in the {result['stage']}"
        )
        lines = [f"Different from {where}. {runs}"]
    else:
        length = f" over {result['steps']} steps" * bool(result["steps"])
        lines = [f"{result['verdict'].capitalize()}{length}. {runs} {result['scope']}"]
    for number, each in enumerate(result["causes"], 1):
        when = "start" if each["stage"] == "start" else f"step {each['step']}, {each['stage']}"
        lines += [f"{number}. ({when}) {each['cause']}"]
        lines += [f"   In {listing(each['tensors'])}."] * bool(each["tensors"]) + [
            f"   {each['fix']}"
        ]
    return lines


def assert_same_run(
    first: str | os.PathLike[str],
    second: str | os.PathLike[str],
    *,
    rename: Rename | None = None,
    rules: Iterable[type[Rule]] = (),
) -> None:
    """Raise `AssertionError`, with the causes, unless two records or two checkpoints agree.

    It also raises where it cannot tell. `rename` maps the first run's names to the second's, and
    `rules` supplies classes of your own.
    """
    result = diff(first, second, rename, rules)
    if result["verdict"] != "equivalent":
        raise AssertionError("\n".join([*summary(result), *result["notes"]]))
