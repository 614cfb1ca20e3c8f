"""The schema of report.json, which `convert` writes and which people open and sometimes edit.

The first class of each pair has what polyopt reads again, and is checked. The `Written` one adds
what is only for people. A key that is `NotRequired` was not written by every version.
"""

from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, Literal, Union

from msgspec import Meta
from typing_extensions import NotRequired, TypedDict

from polyopt.checkpoint.description import RuleRecord, read_rule, read_schedule
from polyopt.checkpoint.findings import SettingOrigin
from polyopt.checkpoint.info import Fusion, Lora, Scaler, Training
from polyopt.errors import CheckpointError
from polyopt.formats.schema import (
    Count,
    FieldError,
    Limit,
    NonNegative,
    PositiveCount,
    StepCount,
    validated,
)

REPORT = "report.json"
Verdict = Literal["equivalent", "approximate", "weights only"]
_Names = Annotated[list[str], Meta(min_length=1)]


class ReportedSource(TypedDict):
    framework: str
    optimizer: str | None
    files: list[str]
    options: dict[str, Any]  # those of `load`


class ReportedGroup(TypedDict):
    parameters: list[str]
    rule: RuleRecord
    base_lr: NonNegative
    lazy: bool
    schedule: NotRequired[dict[str, Any] | None]


class ReportedTarget(TypedDict):
    framework: str
    optimizer: str | None
    step: StepCount | None
    trainer: NotRequired[str]
    arguments: NotRequired[Any]  # the trainer's
    # These are there if, and only if, the target is a framework's optimizer.
    constructor: NotRequired[str]
    schedule_position: NotRequired[StepCount | None]
    rate: NotRequired[NonNegative]  # the learning rate
    groups: NotRequired[list[ReportedGroup]]


class ReportedSetting(TypedDict):
    name: str
    value: Any
    origin: SettingOrigin


class ReportedOmission(TypedDict):
    kind: str
    what: str
    remedy: str


class Carried(TypedDict):
    """What a framework's own files have no place for."""

    max_grad_norm: Limit | None
    scaler: Scaler | None
    training: Training
    config: dict[str, Any] | None
    lora: Lora | None


class _Cut(TypedDict):
    sources: _Names
    results: _Names
    transpose: bool
    fusion: Fusion | None
    stack: NotRequired[bool]


class _Lineage(_Cut):
    of: list[Union[str, "_Lineage"]]  # In Python 3.10, `list` leaves a string unresolved.
    part: Count


class _Change(TypedDict, total=False):
    names: list[tuple[_Names, _Names]]
    cuts: list[_Cut]


class ReportedTensor(TypedDict):
    """The `neutral` fields say how the tensor is made from those of the checkpoint."""

    destination: str
    aliases: NotRequired[list[str]]
    names: NotRequired[list[str]]
    shape: tuple[Count, ...]
    layer: str
    source_layer: NotRequired[str | None]
    fusion: NotRequired[Fusion | None]
    sparse: NotRequired[bool]  # whether its gradients are, under a lazy rule
    neutral_names: list[str]
    neutral_part: tuple[Count, PositiveCount]
    neutral_transposed: bool
    neutral_cut: NotRequired[_Lineage | None]


class WrittenTensor(ReportedTensor):
    source: list[str]
    transposed: bool  # This compares the two files.
    evidence: str


class Report(TypedDict):
    polyopt_report: Literal[1]
    verdict: Verdict
    files: NotRequired[list[str]]
    source: ReportedSource
    target: ReportedTarget
    settings: list[ReportedSetting]
    omissions: NotRequired[list[ReportedOmission]]
    guessed: NotRequired[list[str]]  # the layers whose partner --accept-pairing took on trust
    carried: NotRequired[Carried]
    changes: NotRequired[list[_Change]]
    tensors: list[ReportedTensor]


class WrittenReport(Report):
    scope: str
    assumed: list[str]
    dropped: list[str]
    synthesized: list[str]
    inexact: list[str]
    notes: list[str]
    paired: list[str]
    unchecked: list[str]
    code: str


def is_report(value: Any) -> bool:
    return isinstance(value, dict) and "polyopt_report" in value


def _check_target(target: ReportedTarget, frameworks: Collection[str]) -> None:
    validated(Literal[(*frameworks, "polyopt")], target["framework"], "target.framework")
    if not target["optimizer"] or target["framework"] == "polyopt":
        return
    for key in ("constructor", "schedule_position", "rate", "groups"):
        if key not in target:
            raise FieldError(f"target.{key} is missing")
    validated(StepCount, target["step"], "target.step")
    for at, group in enumerate(target["groups"]):
        read_rule(group["rule"], f"target.groups[{at}].rule")
        read_schedule(group.get("schedule"), f"target.groups[{at}].schedule")


def checked_report(saved: Any, path: Path, frameworks: Collection[str]) -> Report:
    """Return the parsed JSON of a report as a `Report`, or raise and name the key that is wrong."""
    try:
        report = validated(Report, saved)
        _check_target(report["target"], frameworks)
    except FieldError as error:
        raise CheckpointError(
            f"In {str(path)!r}, {error}. Correct that, or convert the run again."
        ) from None
    return report
