"""Rebuild a checkpoint from its file, and refuse a description that does not fit."""

import reprlib
from collections.abc import Callable
from dataclasses import astuple
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np

from polyopt.checkpoint import file, probe
from polyopt.checkpoint.checkpoint import Checkpoint, Lora, Scaler, TensorInfo, Training, checked
from polyopt.checkpoint.compact import from_stored
from polyopt.checkpoint.findings import Omission
from polyopt.errors import listing
from polyopt.formats.fields import (
    FieldError,
    Nullable,
    any_number,
    anything,
    check_fields,
)
from polyopt.formats.refusals import RefusalError, blaming, quoted
from polyopt.model.arrays import NumpyArray, Shape
from polyopt.model.groups import Clipping, Preprocessing, SavedGroup
from polyopt.model.precision import Precision, Stream
from polyopt.model.state import ParamState
from polyopt.options import Count, NonNegative, Range, UnfitError, conform, describe
from polyopt.schedules import from_record


def fields_of(cls: type) -> Callable[[Any], Any]:
    """Return the layout of a JSON object that has the fields of a dataclass."""
    return lambda value: checked(cls, {**value})


STEP_COUNT = Annotated[int, Range(0, 2**63)]
SCHEDULE_LAYOUT = Nullable(lambda value: from_record({**value}))
OMISSION_LAYOUT = {"kind": str, "what": str, "remedy": str}
# The containers of a description. Plain values are checked where they are read.
_LAYOUT = {
    "tensors": {"*": fields_of(TensorInfo)},
    "groups": [
        {
            "rule": {"options": {}},
            "treatment": fields_of(Preprocessing),
            "clipping": Nullable(fields_of(Clipping)),
            "schedule?": SCHEDULE_LAYOUT,
            "precision?": lambda value: Precision(**value),
        }
    ],
    "state": {"*": {"arrays": [str], "scalars": {"*": any_number}, "master": bool}},
    "average?": [str],
    "scaler?": Nullable(fields_of(Scaler)),
    "training?": fields_of(Training),
    "config?": Nullable({}),
    "lora?": Nullable(fields_of(Lora)),
    "probe?": Nullable({"arguments": [anything], "keywords": {}, "calls": [{}]}),
    "omissions?": [OMISSION_LAYOUT],
}


def _get(record: Any, key: str, hint: Any) -> Any:
    try:
        return conform(record[key], hint)
    except KeyError:
        raise FieldError(f"{key!r} is missing") from None
    except UnfitError:
        found = reprlib.repr(record[key])
        raise FieldError(f"{key!r} must be {describe(hint)}, not {found}") from None


def _take(arrays: dict[str, NumpyArray], key: str) -> NumpyArray:
    if key not in arrays:
        raise FieldError(f"it lists the tensor {quoted(key)}, which the file lacks")
    return arrays.pop(key)


def _optional(cls: Any, record: Any) -> Any:
    return None if record is None else checked(cls, record)


def _group(record: Any) -> SavedGroup:
    rule = record["rule"]
    options = {key: _get(rule["options"], key, Any) for key in rule["options"]}
    _get(options, "lr", NonNegative)
    preprocessing = checked(Preprocessing, record["treatment"])
    if not preprocessing.loss_scale > 0 or not np.isfinite(astuple(preprocessing)).all():
        raise FieldError("a loss scale or a penalty is out of range")
    return SavedGroup(
        parameters=_get(record, "parameters", tuple[str, ...]),
        rule={
            "name": _get(rule, "name", str),
            "version": _get(rule, "version", int),
            "options": options,
        },
        base_lr=_get(record, "base_lr", NonNegative),
        lazy=_get(record, "lazy", bool),
        preprocessing=preprocessing,
        clipping=_optional(Clipping, record["clipping"]),
        schedule=None if record.get("schedule") is None else from_record({**record["schedule"]}),
        precision=Precision(**record.get("precision", {})),
    )


def _state(name: str, record: Any, shape: Shape, arrays: dict[str, NumpyArray]) -> ParamState:
    return ParamState.saved(
        _get(record, "step", STEP_COUNT),
        {
            key: from_stored(_take(arrays, file.state_key(name, key)), shape)
            for key in record["arrays"]
        },
        {key: float(value) for key, value in record["scalars"].items()},
        _take(arrays, f"master/{name}") if record["master"] else None,
        _get({"stream": None} | record, "stream", Stream | None),
    )


def rebuild(description: Any, arrays: dict[str, NumpyArray]) -> Checkpoint:
    _get(description, "format", Literal[1, 2, 3, 4])
    check_fields(description, _LAYOUT)
    tensors = {name: checked(TensorInfo, info) for name, info in description["tensors"].items()}
    weights = {name: _take(arrays, f"weights/{name}") for name in tensors}
    checkpoint = Checkpoint(
        framework=_get(description, "framework", str),
        weights=weights,
        tensors=tensors,
        groups=[_group(record) for record in description["groups"]],
        state={
            name: _state(name, record, np.shape(weights.get(name, ())), arrays)
            for name, record in description["state"].items()
        },
        schedule_position=_get(description, "schedule_position", Count | None),
        evaluating=_get(description, "evaluating", bool),
        average={name: _take(arrays, f"average/{name}") for name in description.get("average", ())},
        scaler=_optional(Scaler, description.get("scaler")),
        training=checked(Training, description.get("training", {})),
        config=description.get("config") and {**description["config"]},
        lora=_optional(Lora, description.get("lora")),
        probe=probe.from_json(saved, arrays) if (saved := description.get("probe")) else None,
        omissions=tuple(checked(Omission, each) for each in description.get("omissions", ())),
    )
    if any(x.shape != checkpoint.weights[name].shape for name, x in checkpoint.average.items()):
        raise FieldError("an average has another shape than its weight")
    members = [name for group in checkpoint.groups for name in group.parameters]
    if (
        len(members) != len(set(members))
        or not checkpoint.state.keys() <= set(members) <= tensors.keys()
    ):
        raise FieldError("its groups, state and weights name different parameters")
    if arrays:
        raise FieldError(f"it does not describe the tensors {listing(arrays)}")
    return checkpoint


def read_checkpoint(path: Path) -> Checkpoint:
    """Read a file that `file.find` found. Its arrays stay mapped."""
    with blaming(path):
        try:
            return rebuild(*file.read(path))
        except FieldError as error:
            raise RefusalError(
                f"has a damaged description ({error})", "Export the run again"
            ) from None
