"""report.json: what was done to each tensor and setting, and on what evidence."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, cast

from polyopt import schedules
from polyopt.checkpoint.checkpoint import Checkpoint
from polyopt.checkpoint.description import RuleRecord
from polyopt.checkpoint.findings import Findings, Setting
from polyopt.checkpoint.orientation import Placed
from polyopt.checkpoint.reshape import Change, ancestors
from polyopt.conversion.assembly import Provenance
from polyopt.conversion.training import carried
from polyopt.errors import listing
from polyopt.frameworks.catalogue import FRAMEWORKS
from polyopt.frameworks.constructor import leading_group
from polyopt.frameworks.report_file import (
    Report,
    ReportedTarget,
    ReportedTensor,
    Verdict,
    WrittenReport,
    WrittenTensor,
)
from polyopt.frameworks.run import OptimizerState
from polyopt.rule import to_record

_UNCHECKED = [
    "The order of the data, and random state.",
    "The model's own defaults: padding, a norm's epsilon and momentum, train or eval mode.",
    "BatchNorm's statistics from here on, which each framework updates in its own way.",
]
_UNKNOWN = {
    "schedule": "The schedule's function, which the files do not hold.",
    "clipping": "Gradient clipping that the training loop applied.",
}


def scope(
    findings: Findings, more: str = "", carried: Collection[str] = (), model: bool = True
) -> str:
    """Say what a verdict rests on, and what it does not cover."""
    names, others = findings.assumed_settings(), len(findings.assumed)
    assumed = [f"the settings {listing(names)}"] if names else []
    if others:
        assumed.append(f"{others} more below" if names else f"{others} below")
    parts = [findings.guessed_pairing()] if findings.guessed else []
    parts += [" and ".join(assumed)] if assumed else []
    sentences = [f"Assumed: {'; '.join(parts)}."] if parts else []
    if findings.dropped:
        sentences.append("Some of the run was dropped.")
    if carried:
        sentences.append(f"Carried: the {' and the '.join(carried)}.")
    unchecked = "the model" if model else "the loss"
    if unknown := [f"the {each}" for each in _UNKNOWN if each not in carried]:
        unchecked = f"{', '.join(unknown)} and {unchecked}"
    return " ".join([*sentences, f"Not checked: {unchecked}{more}."])


def inherit(findings: Findings, report: Report) -> None:
    """Add what the conversion that wrote the files had to assume, or could only approximate."""
    # A step count that matters is read from the state, so it is never inherited.
    known = {"step", *(each.name for each in findings.settings)}
    findings.settings += [
        Setting(**each)
        for each in report["settings"]
        if each["origin"] == "assumed" and each["name"] not in known
    ]
    findings.guessed += report.get("guessed", ())
    if report["verdict"] == "approximate":
        findings.assumed.append("The approximate conversion that wrote these files is good enough.")


def tensor_rows(placed: Sequence[Placed], provenance: Provenance) -> list[ReportedTensor]:
    rows: list[ReportedTensor] = []
    for each in placed:
        names = ancestors(each.lineage) if each.lineage else ()
        cut: Any = each.lineage if isinstance(each.lineage, Mapping) else None
        sources = [provenance.weights[name] for name in names if name in provenance.weights]
        evidence = [*(source.evidence for source in sources[:1]), each.evidence]
        rows.append(
            WrittenTensor(
                {
                    "source": [source.keys[0] for source in sources] or list(names),
                    "destination": each.target.keys[0],
                    "aliases": each.target.keys[1:],
                    "names": each.target.names,
                    "shape": each.target.array.shape,
                    "transposed": each.transposed != any(x.transposed for x in sources),
                    "layer": each.target.layer,
                    "source_layer": sources[0].layer if sources else None,
                    "evidence": "; ".join(filter(None, dict.fromkeys(evidence))),
                    "neutral_names": list(names),
                    "neutral_part": (cut["part"], len(cut["results"])) if cut else (0, 1),
                    "neutral_cut": cut,
                    "fusion": each.target.fusion,
                    "neutral_transposed": each.transposed,
                }
            )
        )
        if each.sparse is not None:
            rows[-1]["sparse"] = each.sparse
    return rows


def target_of(framework: str, optimizer: OptimizerState | None) -> ReportedTarget:
    if optimizer is None:
        return {"framework": framework, "optimizer": None, "step": None}
    return {
        "framework": framework,
        "optimizer": optimizer.name,
        "constructor": optimizer.native.path
        if optimizer.native and optimizer.native.dialect.library
        else FRAMEWORKS[framework].constructor(optimizer).constructor,
        "step": max(optimizer.steps),
        "schedule_position": optimizer.position,
        "rate": leading_group(optimizer).rule.lr,
        "groups": [
            {
                "parameters": [x.name for x in group.parameters],
                "rule": cast(RuleRecord, to_record(group.rule)),
                "base_lr": group.base_lr,
                "lazy": group.lazy,
                "schedule": schedules.to_record(group.schedule),
            }
            for group in optimizer.groups
        ],
    }


def report_of(
    checkpoint: Checkpoint,
    provenance: Provenance,
    findings: Findings,
    *,
    target: ReportedTarget,
    tensors: list[ReportedTensor],
    changes: Sequence[Change],
    files: Iterable[str],
    code: str,
) -> WrittenReport:
    """`checkpoint` is the run as it was written."""
    known = {
        "schedule": all(group.schedule for group in checkpoint.groups),
        "clipping": any(group.clipping for group in checkpoint.groups),
    }
    kept = [name for name, each in known.items() if each and checkpoint.groups]
    if checkpoint.groups:
        findings.list_omissions_as_inexact()
    verdict: Verdict = (
        "approximate" if findings.inexact else "equivalent" if checkpoint.groups else "weights only"
    )
    return {
        "polyopt_report": 1,
        "verdict": verdict,
        "scope": scope(findings, carried=kept),
        "files": list(files),
        "source": {
            "framework": checkpoint.framework,
            "optimizer": provenance.optimizer.name if provenance.optimizer else None,
            "files": [str(each) for each in provenance.paths],
            "options": {
                name: value for name, value in provenance.options.items() if name != "rules"
            }
            | (
                {"schedule": repr(provenance.options["schedule"])}
                if "schedule" in provenance.options
                else {}
            ),
        },
        "target": target,
        "settings": [
            {"name": each.name, "value": each.value, "origin": each.origin}
            for each in findings.settings
        ],
        "assumed": findings.assumed,
        "dropped": findings.dropped,
        "synthesized": findings.synthesized,
        "inexact": findings.inexact,
        "notes": findings.notes,
        "paired": findings.paired,
        "guessed": findings.guessed,
        "omissions": [
            {"kind": each.kind, "what": each.what, "remedy": each.remedy}
            for each in findings.omissions
        ],
        "unchecked": _UNCHECKED + [x for name, x in _UNKNOWN.items() if name not in kept],
        "carried": carried(checkpoint),
        "changes": cast(Any, changes),
        "tensors": tensors,
        "code": code,
    }
