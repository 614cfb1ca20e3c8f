"""The checkpoint file: safetensors, with one JSON description in its metadata."""

import json
import os
import secrets
from dataclasses import asdict, astuple
from pathlib import Path
from typing import Any, Literal, get_type_hints

import numpy as np
import safetensors

from polyopt.checkpoint.contents import Checkpoint, Clipping, SavedGroup, TensorInfo
from polyopt.checkpoint.formats import reading, writing
from polyopt.checkpoint.formats.blocks import Progress
from polyopt.dialects.codec import ParameterState
from polyopt.dtypes import NumpyArray
from polyopt.errors import CheckpointError, listing
from polyopt.options import Count, NonNegative, UnfitError, conform, describe
from polyopt.treatment import Treatment

FORMAT_VERSION = 1
FILE_NAME = "run.safetensors"  # in a folder that `convert` writes
_METADATA_KEY = "polyopt"


def _state_key(parameter: str, entry: str) -> str:
    return f"state/{json.dumps([parameter, entry])}"  # Either name may contain any separator.


def _flatten(checkpoint: Checkpoint) -> tuple[dict[str, NumpyArray], dict[str, Any]]:
    arrays = {f"weights/{name}": array for name, array in checkpoint.weights.items()}
    states = {}
    for name, state in checkpoint.state.items():
        arrays |= {_state_key(name, entry): array for entry, array in state.arrays.items()}
        if state.master is not None:
            arrays[f"master/{name}"] = state.master
        states[name] = {
            "step": state.step,
            "arrays": list(state.arrays),
            "scalars": state.scalars,
            "master": state.master is not None,
        }
    description = {
        "format": FORMAT_VERSION,
        "framework": checkpoint.framework,
        "tensors": {name: asdict(info) for name, info in checkpoint.tensors.items()},
        "groups": [asdict(group) for group in checkpoint.groups],
        "state": states,
        "schedule_position": checkpoint.schedule_position,
        "evaluating": checkpoint.evaluating,
    }
    return arrays, description


def write(checkpoint: Checkpoint, path: Path, progress: Progress | None = None) -> None:
    """Write straight to `path`, a tensor at a time."""
    arrays, description = _flatten(checkpoint)
    writing.write("safetensors", path, arrays, {_METADATA_KEY: json.dumps(description)}, progress)


def sync(path: Path) -> None:
    with path.open("rb+") as written:
        os.fsync(written.fileno())


def temporary_beside(path: Path) -> Path:
    return path.with_name(f".polyopt-{secrets.token_hex(8)}.tmp")


def save(checkpoint: Checkpoint, path: str | os.PathLike[str]) -> None:
    """Write under a temporary name, and rename once the data is on disk."""
    target = Path(path).resolve()
    temporary = temporary_beside(target)
    try:
        write(checkpoint, temporary)
        sync(temporary)
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def _get(record: Any, key: str, hint: Any) -> Any:
    try:
        return conform(record[key], hint)
    except UnfitError:
        raise ValueError(f"{key!r} must be {describe(hint)}") from None


def _build(cls: Any, record: Any) -> Any:
    return cls(**{key: _get(record, key, hint) for key, hint in get_type_hints(cls).items()})


def _group(record: Any) -> SavedGroup:
    rule = record["rule"]
    options = {key: _get(rule["options"], key, Any) for key in rule["options"]}
    _get(options, "lr", NonNegative)
    treatment = _build(Treatment, record["treatment"])
    if not treatment.loss_scale > 0 or not np.isfinite(astuple(treatment)).all():
        raise ValueError("a loss scale or a penalty is out of range")
    return SavedGroup(
        parameters=_get(record, "parameters", tuple[str, ...]),
        rule={
            "name": _get(rule, "name", str),
            "version": _get(rule, "version", int),
            "options": options,
        },
        base_lr=_get(record, "base_lr", NonNegative),
        lazy=_get(record, "lazy", bool),
        treatment=treatment,
        clipping=None if record["clipping"] is None else _build(Clipping, record["clipping"]),
    )


def _assemble(description: Any, arrays: dict[str, NumpyArray]) -> Checkpoint:
    _get(description, "format", Literal[1])
    tensors = {name: _build(TensorInfo, info) for name, info in description["tensors"].items()}
    checkpoint = Checkpoint(
        framework=_get(description, "framework", str),
        weights={name: arrays.pop(f"weights/{name}") for name in tensors},
        tensors=tensors,
        groups=[_group(record) for record in description["groups"]],
        state={
            name: ParameterState(
                _get(record, "step", Count),
                {entry: arrays.pop(_state_key(name, entry)) for entry in record["arrays"]},
                {entry: float(value) for entry, value in record["scalars"].items()},
                arrays.pop(f"master/{name}") if record["master"] else None,
            )
            for name, record in description["state"].items()
        },
        schedule_position=_get(description, "schedule_position", Count | None),
        evaluating=_get(description, "evaluating", bool),
    )
    members = [name for group in checkpoint.groups for name in group.parameters]
    if (
        len(members) != len(set(members))
        or not checkpoint.state.keys() <= set(members) <= tensors.keys()
    ):
        raise ValueError("its groups, state and weights name different parameters")
    if arrays:
        raise ValueError(f"it does not describe the tensors {listing(arrays)}")
    return checkpoint


def find(path: Path) -> Path | None:
    """Return the file if it is one of ours, or ours inside it if it is a folder."""
    file = path / FILE_NAME if path.is_dir() else path
    try:
        with safetensors.safe_open(file, framework="numpy") as opened:
            return file if _METADATA_KEY in (opened.metadata() or {}) else None
    except (OSError, safetensors.SafetensorError):  # The general reader will say what is wrong.
        return None


def read(path: Path) -> Checkpoint:
    """Read a file that `find` found. Its arrays stay mapped."""
    shown, contents = repr(os.fspath(path)), reading.read(path)
    try:
        description = json.loads(contents.metadata[_METADATA_KEY])
        if _get(description, "format", int) > FORMAT_VERSION:
            raise CheckpointError(
                f"{shown} has format version {description['format']}, but this polyopt reads "
                f"versions up to {FORMAT_VERSION}. Upgrade polyopt."
            )
        return _assemble(description, contents.tree)
    except CheckpointError:
        raise
    except (
        ArithmeticError,
        AttributeError,
        KeyError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        raise CheckpointError(
            f"{shown} has a damaged description ({error!r}). Export the run again."
        ) from None
