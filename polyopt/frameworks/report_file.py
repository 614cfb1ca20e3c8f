"""Read the report.json of an earlier conversion, which people open and sometimes edit."""

from pathlib import Path
from typing import Any, Literal

from polyopt.checkpoint.checkpoint import Fusion, Lora, Scaler, Training
from polyopt.checkpoint.description import OMISSION_LAYOUT, SCHEDULE_LAYOUT, STEP_COUNT, fields_of
from polyopt.errors import CheckpointError
from polyopt.formats.fields import FieldError, Nullable, anything, check_fields
from polyopt.frameworks.catalogue import FRAMEWORKS
from polyopt.frameworks.files import read_json
from polyopt.options import Count, Limit, NonNegative, PositiveCount


def _names(value: Any) -> None:
    check_fields(value, [str], "it")
    if not value:
        raise ValueError("it must have a name")


def _renaming(value: Any) -> None:
    old, new = value
    _names(old)
    _names(new)


_CUT = {
    "sources": _names,
    "results": _names,
    "transpose": bool,
    "fusion": Nullable(fields_of(Fusion)),
}
_GROUP = {
    "parameters": [str],
    "rule": {"name": str, "version": int, "options": {"lr": NonNegative}},
    "base_lr": NonNegative,
    "lazy": bool,
    "schedule?": SCHEDULE_LAYOUT,
}
_TENSOR = {
    "destination": str,
    "aliases?": [str],
    "names?": [str],
    "shape": [Count],
    "layer": str,
    "source_layer?": str | None,
    "fusion?": Nullable(fields_of(Fusion)),
    "neutral_names": [str],
    "neutral_part": tuple[Count, PositiveCount],
    "neutral_transposed": bool,
    "neutral_cut?": Nullable(_CUT | {"of": [anything], "part": Count}),
}
# What is read again. The rest of a report is only for people.
_LAYOUT = {
    "verdict": Literal["equivalent", "approximate", "weights only"],
    "files?": [str],
    "source": {"framework": str, "optimizer": str | None, "files": [str], "options": {}},
    "target": {
        "framework": Literal[(*FRAMEWORKS, "polyopt")],
        "optimizer": str | None,
        "step": STEP_COUNT | None,
        "trainer?": str,
    },
    "settings": [
        {
            "name": str,
            "value": anything,
            "origin": Literal["read", "derived", "assumed", "supplied"],
        }
    ],
    "carried?": {
        "max_grad_norm": Limit | None,
        "scaler": Nullable(fields_of(Scaler)),
        "training": fields_of(Training),
        "config": Nullable({}),
        "lora": Nullable(fields_of(Lora)),
    },
    "changes?": [{"names?": [_renaming], "cuts?": [_CUT]}],
    "omissions?": [OMISSION_LAYOUT],
    "tensors": [_TENSOR],
}
# The target has these too, where it is a framework's optimizer.
_OPTIMIZER = {
    "constructor": str,
    "step": STEP_COUNT,
    "schedule_position": STEP_COUNT | None,
    "rate": NonNegative,
    "groups": [_GROUP],
}


def is_report(value: Any) -> bool:
    return isinstance(value, dict) and "polyopt_report" in value


def read_report(path: Path) -> dict[str, Any] | None:
    """Return the report, or None if the file is another program's."""
    if not is_report(report := read_json(path)):
        return None
    try:
        check_fields(report, {"polyopt_report": Literal[1]} | _LAYOUT)
        if report["target"]["optimizer"] and report["target"]["framework"] in FRAMEWORKS:
            check_fields(report["target"], _OPTIMIZER, "target")
    except FieldError as error:
        raise CheckpointError(
            f"In {str(path)!r}, {error}. Correct that, or convert the run again."
        ) from None
    return dict(report)
