"""The checkpoint file: safetensors, with one JSON description in its metadata."""

import json
import os
import secrets
from dataclasses import asdict, astuple
from pathlib import Path
from typing import Any, Literal, get_type_hints

import numpy as np
import safetensors
import safetensors.numpy

from polyopt.checkpoint.contents import Checkpoint, Clipping, SavedGroup, TensorInfo
from polyopt.dialects.codec import ParameterState
from polyopt.dtypes import NumpyArray
from polyopt.errors import CheckpointError, listing
from polyopt.options import Count, NonNegative, UnfitError, conform, describe
from polyopt.treatment import Treatment

FORMAT_VERSION = 1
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
    # safetensors writes an array's memory as it lies, whatever its strides.
    return {key: np.asarray(array, order="C") for key, array in arrays.items()}, description


def save(checkpoint: Checkpoint, path: str | os.PathLike[str]) -> None:
    """Write under a temporary name, and rename once the data is on disk."""
    arrays, description = _flatten(checkpoint)
    target = Path(path).resolve()
    temporary = target.with_name(f".polyopt-{secrets.token_hex(8)}.tmp")
    temporary.touch(exist_ok=False)
    try:
        mode = temporary.stat().st_mode  # safetensors makes its files private.
        safetensors.numpy.save_file(arrays, temporary, {_METADATA_KEY: json.dumps(description)})
        temporary.chmod(mode)
        with temporary.open("rb+") as written:
            os.fsync(written.fileno())
        temporary.replace(target)
    except safetensors.SafetensorError as error:
        raise OSError(f"Could not write {str(path)!r}: {error}") from None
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


def load(path: str | os.PathLike[str]) -> Checkpoint:
    """Read a file that `Checkpoint.save` wrote. Nothing in it is run or imported."""
    shown = repr(os.fspath(path))
    with open(path, "rb"):  # Python's own errors for a missing file or a folder are the clearest.
        pass
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            text = (file.metadata() or {}).get(_METADATA_KEY)
            if text is None:
                raise CheckpointError(
                    f"{shown} is a safetensors file, but not a polyopt checkpoint. Load it into "
                    "its model, and save the run with an adapter's export()."
                )
            description = json.loads(text)
            if _get(description, "format", int) > FORMAT_VERSION:
                raise CheckpointError(
                    f"{shown} has format version {description['format']}, but this polyopt reads "
                    f"versions up to {FORMAT_VERSION}. Upgrade polyopt."
                )
            return _assemble(description, {key: file.get_tensor(key) for key in file.keys()})  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise CheckpointError(
            f"{shown} is not a whole safetensors file ({str(error)!r}). It may be cut short, or a "
            "framework's own checkpoint: load that in its framework, and call the adapter's export()."
        ) from None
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
