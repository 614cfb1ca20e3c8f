"""report.json: what was done to each tensor and setting, and on what evidence."""

from collections.abc import Iterable, Sequence
from typing import Any

from polyopt.checkpoint.contents import Checkpoint
from polyopt.checkpoint.findings import Findings, Setting
from polyopt.checkpoint.orientation import Placed
from polyopt.errors import listing
from polyopt.frameworks.catalogue import FRAMEWORKS
from polyopt.frameworks.outline import Outline
from polyopt.frameworks.recipe import leading_group
from polyopt.migration.assembly import Origin
from polyopt.rule import to_record

_UNCHECKED = [
    "The order of the data, and random state.",
    "The model's own defaults: padding, a norm's epsilon and momentum, train or eval mode.",
    "BatchNorm's statistics from here on, which each framework updates in its own way.",
    "Gradient clipping, loss scaling and the schedule's function, which such files do not hold.",
]


def is_report(value: Any) -> bool:
    return isinstance(value, dict) and value.get("polyopt_report") == 1


def scope(findings: Findings, more: str = "") -> str:
    """Say what a verdict rests on, and what it does not cover."""
    names, others = findings.assumed_settings(), len(findings.assumed)
    assumed = [f"the settings {listing(names)}"] if names else []
    assumed += [f"{others} {'more ' * bool(names)}below"] if others else []
    return (
        f"Assumed: {' and '.join(assumed)}. " * bool(assumed)
        + "Some of the run was dropped. " * bool(findings.dropped)
        + f"Not checked: the schedule, the clipping and the model{more}."
    )


def inherit(findings: Findings, report: Any) -> None:
    """Add what the conversion that wrote the files had to assume, or could only approximate."""
    settled = {each.name for each in findings.settings} | {
        "step"
    }  # A count that is needed is read.
    findings.settings += [
        Setting(**each)
        for each in report["settings"]
        if each["origin"] == "assumed" and each["name"] not in settled
    ]
    if report["verdict"] == "approximate":
        findings.assumed.append("The approximate conversion that wrote these files is good enough.")


def tensor_rows(placed: Sequence[Placed], origin: Origin) -> list[dict[str, Any]]:
    """`transposed` compares the two files. The `neutral` fields start from the checkpoint."""
    rows = []
    for each in placed:
        sources = [origin.weights[name] for name in each.sources if name in origin.weights]
        evidence = [*(source.evidence for source in sources[:1]), each.evidence]
        rows.append(
            {
                "source": [source.keys[0] for source in sources] or list(each.sources),
                "destination": each.target.keys[0],
                "aliases": each.target.keys[1:],
                "names": each.target.names,
                "shape": each.target.array.shape,
                "transposed": each.transposed != any(x.turned for x in sources),
                "layer": each.target.layer,
                "source_layer": sources[0].layer if sources else None,
                "evidence": "; ".join(filter(None, dict.fromkeys(evidence))),
                "neutral_names": each.sources,
                "neutral_part": each.part,
                "neutral_transposed": each.transposed,
            }
        )
    return rows


def target_of(framework: str, outline: Outline | None) -> dict[str, Any]:
    if outline is None:
        return {"framework": framework, "optimizer": None, "step": None}
    return {
        "framework": framework,
        "optimizer": outline.name,
        "constructor": FRAMEWORKS[framework].recipe(outline).constructor,
        "step": max(outline.steps),
        "schedule_position": outline.position,
        "rate": leading_group(outline).rule.lr,
        "groups": [
            {
                "parameters": [x.key for x in group.members],
                "rule": to_record(group.rule),
                "base_lr": group.base_lr,
                "lazy": group.lazy,
            }
            for group in outline.groups
        ],
    }


def report_of(
    checkpoint: Checkpoint,
    origin: Origin,
    target: dict[str, Any],
    rows: list[dict[str, Any]],
    findings: Findings,
    code: str,
    files: Iterable[str],
) -> dict[str, Any]:
    verdict = (
        "approximate" if findings.inexact else "equivalent" if checkpoint.groups else "weights only"
    )
    return {
        "polyopt_report": 1,
        "verdict": verdict,
        "scope": scope(findings),
        "files": list(files),
        "source": {
            "framework": checkpoint.framework,
            "optimizer": origin.outline and origin.outline.name,
            "files": [str(each) for each in origin.paths],
            "options": {name: value for name, value in origin.hints.items() if name != "rules"},
        },
        "target": target,
        **findings.as_json(),
        "unchecked": _UNCHECKED,
        "tensors": rows,
        "code": code,
    }
