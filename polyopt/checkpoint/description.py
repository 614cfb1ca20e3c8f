"""The JSON description in a checkpoint file: its schema, and the way to and from a checkpoint.

Formats 1 to 5 share the schema. A field that a later format added has a default.
"""

import json
import reprlib
from dataclasses import astuple
from typing import Any, Literal, cast

import numpy as np
from msgspec import UNSET, Struct, UnsetType
from typing_extensions import TypedDict

from polyopt import schedules
from polyopt.checkpoint import probe
from polyopt.checkpoint.compact import from_stored, to_stored
from polyopt.checkpoint.file import FORMAT_VERSION, take_array
from polyopt.checkpoint.findings import Omission
from polyopt.checkpoint.info import Lora, Scaler, TensorInfo, Training
from polyopt.errors import listing
from polyopt.formats.schema import Count, FieldError, NonNegative, StepCount, Stream, validated
from polyopt.model.arrays import NumpyArray, Shape
from polyopt.model.groups import Clipping, Preprocessing, SavedGroup
from polyopt.model.precision import FULL_PRECISION, Precision
from polyopt.model.state import ParamState
from polyopt.options import UnfitError, conform
from polyopt.options import describe as describe_type

_LAYERS_OF_FORMAT_5 = ("bilinear", "instance-norm")


class RuleRecord(TypedDict):
    """The JSON form of a rule."""

    name: str
    version: int
    options: dict[str, Any]


class _ScheduleRecord(TypedDict):
    name: str
    options: dict[str, Any]


class GroupRecord(Struct, kw_only=True):
    parameters: tuple[str, ...]
    rule: RuleRecord
    base_lr: NonNegative
    lazy: bool
    treatment: Preprocessing
    clipping: Clipping | None
    schedule: dict[str, Any] | None = None
    precision: Precision = FULL_PRECISION


class StateRecord(Struct, kw_only=True):
    step: StepCount
    arrays: list[str]
    scalars: dict[str, float]
    master: bool
    stream: Stream | None = None


class Description(Struct, kw_only=True):
    """The fields are written in this order."""

    format: Literal[1, 2, 3, 4, 5]
    framework: str
    tensors: dict[str, TensorInfo]
    groups: list[GroupRecord]
    state: dict[str, StateRecord]
    schedule_position: Count | None
    evaluating: bool
    average: list[str] = []
    scaler: Scaler | None = None
    training: Training = Training()
    config: dict[str, Any] | None = None
    lora: Lora | None = None
    probe: dict[str, Any] | None = None
    omissions: tuple[Omission, ...] | UnsetType = UNSET  # It is left out where there are none.
    sparse_gradients: dict[str, bool] | UnsetType = UNSET  # So is this.


def _state_key(parameter: str, entry: str) -> str:
    return f"state/{json.dumps([parameter, entry])}"  # Either name may contain any separator.


def _group_record(group: SavedGroup) -> GroupRecord:
    return GroupRecord(
        parameters=group.parameters,
        rule=cast(RuleRecord, group.rule),
        base_lr=group.base_lr,
        lazy=group.lazy,
        treatment=group.preprocessing,
        clipping=group.clipping,
        schedule=schedules.to_record(group.schedule),
        precision=group.precision,
    )


def describe(checkpoint: Any) -> tuple[Description, dict[str, NumpyArray]]:
    """Return a `Checkpoint` as a file holds it: its description, and its arrays by key."""
    arrays = {f"weights/{name}": array for name, array in checkpoint.weights.items()}
    arrays |= {f"average/{name}": array for name, array in checkpoint.average.items()}
    states = {}
    for name, state in checkpoint.state.items():
        arrays |= {_state_key(name, entry): to_stored(x) for entry, x in state.arrays.items()}
        if state.master is not None:
            arrays[f"master/{name}"] = state.master
        states[name] = StateRecord(
            step=state.step,
            arrays=list(state.arrays),
            scalars=state.scalars,
            master=state.master is not None,
            stream=state.stream or None,
        )
    # A reader of format 4 would ignore these fields, and take these layers for damage.
    layers = {each.layer for each in checkpoint.tensors.values()}.intersection(_LAYERS_OF_FORMAT_5)
    sparse = checkpoint.sparse_gradients
    description = Description(
        format=FORMAT_VERSION if checkpoint.omissions or sparse is not None or layers else 4,
        framework=checkpoint.framework,
        tensors=checkpoint.tensors,
        groups=list(map(_group_record, checkpoint.groups)),
        state=states,
        schedule_position=checkpoint.schedule_position,
        evaluating=checkpoint.evaluating,
        average=list(checkpoint.average),
        scaler=checkpoint.scaler,
        training=checkpoint.training,
        config=checkpoint.config,
        lora=checkpoint.lora,
        probe=checkpoint.probe and probe.to_json(checkpoint.probe, arrays),
        omissions=checkpoint.omissions or UNSET,
        sparse_gradients=UNSET if sparse is None else sparse,
    )
    return description, arrays


def read_schedule(saved: Any, place: str) -> Any:
    """Rebuild a schedule, or one of its options, from its JSON form. None stays None."""
    if isinstance(saved, list):
        return tuple(read_schedule(each, f"{place}[{at}]") for at, each in enumerate(saved))
    if not isinstance(saved, dict):
        return saved
    record = validated(_ScheduleRecord, saved, place)
    name = validated(Literal[tuple(schedules.CLASSES)], record["name"], f"{place}.name")
    options = {
        key: read_schedule(each, f"{place}.options.{key}")
        for key, each in record["options"].items()
    }
    try:
        return schedules.CLASSES[name](**options)
    except (TypeError, ValueError) as error:  # That is how a schedule refuses its arguments.
        raise FieldError(f"{place} is no schedule ({error})") from None


def read_rule(record: RuleRecord, place: str) -> dict[str, Any]:
    """Return a group's rule with hashable options, among which is a learning rate."""
    options = {}
    for key, value in record["options"].items():
        try:
            options[key] = conform(value, Any)
        except UnfitError:
            raise FieldError(
                f"{place}.options.{key} must be {describe_type(Any)}, not {reprlib.repr(value)}"
            ) from None
    if "lr" not in options:
        raise FieldError(f"{place}.options.lr is missing")
    validated(NonNegative, options["lr"], f"{place}.options.lr")
    return {**record, "options": options}


def _group(record: GroupRecord, place: str) -> SavedGroup:
    preprocessing = record.treatment
    if not preprocessing.loss_scale > 0 or not np.isfinite(astuple(preprocessing)).all():
        raise FieldError(f"{place} has a loss scale or a penalty that is out of range")
    if record.clipping and np.isnan(record.clipping.limits).any():
        raise FieldError(f"{place}.clipping.limits must be numbers, not NaN")
    return SavedGroup(
        parameters=record.parameters,
        rule=read_rule(record.rule, f"{place}.rule"),
        base_lr=record.base_lr,
        lazy=record.lazy,
        preprocessing=preprocessing,
        clipping=record.clipping,
        schedule=read_schedule(record.schedule, f"{place}.schedule"),
        precision=record.precision,
    )


def _state(
    name: str, record: StateRecord, shape: Shape, arrays: dict[str, NumpyArray]
) -> ParamState:
    return ParamState.saved(
        record.step,
        {x: from_stored(take_array(arrays, _state_key(name, x)), shape) for x in record.arrays},
        record.scalars,
        take_array(arrays, f"master/{name}") if record.master else None,
        record.stream,
    )


def checkpoint_fields(description: Description, arrays: dict[str, NumpyArray]) -> dict[str, Any]:
    """Undo `describe`: return the arguments of `Checkpoint`. This empties `arrays`."""
    weights = {name: take_array(arrays, f"weights/{name}") for name in description.tensors}
    average = {name: take_array(arrays, f"average/{name}") for name in description.average}
    if any(name not in weights or x.shape != weights[name].shape for name, x in average.items()):
        raise FieldError("an average has another shape than its weight")
    trained = [name for group in description.groups for name in group.parameters]
    is_nested = description.state.keys() <= set(trained) <= weights.keys()
    if len(trained) != len(set(trained)) or not is_nested:
        raise FieldError("its groups, state and weights name different parameters")
    fields = {
        "framework": description.framework,
        "weights": weights,
        "tensors": description.tensors,
        "groups": [_group(each, f"groups[{at}]") for at, each in enumerate(description.groups)],
        "state": {
            name: _state(name, record, weights[name].shape, arrays)
            for name, record in description.state.items()
        },
        "schedule_position": description.schedule_position,
        "evaluating": description.evaluating,
        "average": average,
        "scaler": description.scaler,
        "training": description.training,
        "config": description.config,
        "lora": description.lora,
        "probe": None if description.probe is None else probe.from_json(description.probe, arrays),
        "omissions": () if description.omissions is UNSET else description.omissions,
        "sparse_gradients": None
        if description.sparse_gradients is UNSET
        else description.sparse_gradients,
    }
    if arrays:
        raise FieldError(f"it does not describe the tensors {listing(arrays)}")
    return fields
