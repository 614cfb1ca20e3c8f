"""A record's folder: one file for the start and one for each step, each whole or absent.

A weight's sample follows `samples.grid`, and an activation's `layer_samples.spread`. A step's
groups are those that it was taken with. A record of format 1 is compared without its layers, and is
inconclusive beside one that has buffers.
"""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from msgspec import UNSET, Struct, UnsetType, structs

from polyopt.checkpoint import file, layer_samples
from polyopt.checkpoint.checkpoint import Checkpoint
from polyopt.checkpoint.description import Description, checkpoint_fields, describe
from polyopt.checkpoint.layer_samples import LayerSamples
from polyopt.checkpoint.samples import sampled_shape
from polyopt.errors import CheckpointError, listing
from polyopt.formats.output import copy_access, folder_beside, most_private, remove_abandoned
from polyopt.formats.refusals import RefusalError, blaming, damaged
from polyopt.formats.schema import Count, FieldError, PositiveCount, validated
from polyopt.model.arrays import NumpyArray, Shape

FORMAT_VERSION = 2
UNKNOWN, NO_LR = "unknown", "unknown, at an unknown rate"  # in the place of a rule's name
_ENTRY = "polyopt_record"
_FILE = re.compile(r"step-(\d{6})\.safetensors")


class Pass(NamedTuple):
    """A call of the model: its mode, and the size, sum and norm of its first tensor."""

    training: bool
    size: Count
    total: float
    norm: float


class _StepRecord(Struct, kw_only=True):
    """What a record's file has besides a checkpoint's description."""

    format: PositiveCount
    identity: str
    step: Count
    # Only the file of the start has these two.
    shapes: dict[str, tuple[Count, ...]] | UnsetType = UNSET
    optimizers: dict[str, str] | UnsetType = UNSET
    weight_norms: dict[str, float]
    gradient_norms: dict[str, float]
    passes: list[Pass]
    model: LayerSamples | UnsetType = UNSET  # Format 1 lacks it, and has no buffers.


class _StepDescription(Description, kw_only=True):
    record: _StepRecord


class _Version(Struct):
    format: PositiveCount


class _VersionedStep(Struct):
    """What the files of every format have, past or future."""

    record: _Version


@dataclass
class Snapshot:
    """Samples of a run after a step, with the groups and the gradients that the step had."""

    run: Checkpoint
    weight_norms: dict[str, float]
    gradients: dict[str, NumpyArray] = field(default_factory=dict)
    gradient_norms: dict[str, float] = field(default_factory=dict)
    passes: list[Pass] = field(default_factory=list)
    model: LayerSamples = field(default_factory=LayerSamples)


@dataclass
class RunRecord:
    """`start` is from before the first step. `optimizers` has the class that held each tensor."""

    folder: Path
    identity: str  # that all its files share
    shapes: dict[str, Shape]
    optimizers: dict[str, str]
    start: Snapshot
    count: int = 0
    format: int = FORMAT_VERSION

    def steps(self) -> Iterator[Snapshot]:
        for number in range(1, self.count + 1):
            yield _read(self.folder, number, self).start


def buffers_of(run: Checkpoint) -> set[str]:
    return {name for name, each in run.tensors.items() if each.role == "buffer"}


def _path(folder: Path, number: int) -> Path:
    return folder / f"step-{number:06}.safetensors"


def is_record(path: Path) -> bool:
    return path.is_dir() and any(_FILE.fullmatch(each.name) for each in path.iterdir())


def _earlier_files(folder: Path) -> list[Path]:
    """Return the files of the record that the folder holds, or raise if it holds others."""
    found = sorted(each for each in folder.iterdir() if not each.name.startswith("."))
    if others := [x.name for x in found if not (_FILE.fullmatch(x.name) and _is_ours(x))]:
        raise CheckpointError(
            f"A record needs a new folder, or that of an earlier record, but {str(folder)!r} "
            f"holds {listing(others)}. Name another."
        )
    return found


def _is_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as opened:
        return _ENTRY.encode() in opened.read(64)


def prepare(folder: Path) -> None:
    """Make the folder, or check that it holds no more than an earlier record."""
    folder.mkdir(parents=True, exist_ok=True)
    _earlier_files(folder)
    remove_abandoned(folder)


def _write(record: RunRecord, number: int, snapshot: Snapshot, path: Path) -> None:
    description, arrays = describe(snapshot.run)
    arrays |= {f"gradient/{name}": each for name, each in snapshot.gradients.items()}
    step = _StepRecord(
        format=FORMAT_VERSION,
        identity=record.identity,
        step=number,
        shapes=record.shapes if number == 0 else UNSET,
        optimizers=record.optimizers if number == 0 else UNSET,
        weight_norms=snapshot.weight_norms,
        gradient_norms=snapshot.gradient_norms,
        passes=snapshot.passes,
        model=layer_samples.stored(snapshot.model, arrays),
    )
    file.write(
        path, _StepDescription(**structs.asdict(description), record=step), arrays, entry=_ENTRY
    )


def append(record: RunRecord, step: Snapshot) -> None:
    """Write the next step. The first comes with the start, and replaces an earlier record."""
    start, is_first = _path(record.folder, 0), record.count == 0
    snapshots = {0: record.start, 1: step} if is_first else {record.count + 1: step}
    earlier = _earlier_files(record.folder) if is_first else []
    private = most_private(earlier) if is_first else start
    with folder_beside(start) as temporary:
        for number, snapshot in snapshots.items():
            _write(record, number, snapshot, _path(temporary, number))
            copy_access(private, _path(temporary, number))
        for each in reversed(earlier):  # In this order, what remains is always a readable record.
            if each != start:
                each.unlink()
        for number in snapshots:
            _path(temporary, number).replace(_path(record.folder, number))
    record.count += 1


def _read(folder: Path, number: int, first: RunRecord | None) -> RunRecord:
    """Return a record whose start is that step."""
    with blaming(path := _path(folder, number)):
        saved, arrays = file.read(path, _ENTRY)
        if (version := validated(_VersionedStep, saved).record.format) > FORMAT_VERSION:
            raise RefusalError(f"is a record of format {version}", "Upgrade polyopt")
        description = validated(_StepDescription, saved)
        step = description.record
        if step.step != number or (first and step.identity != first.identity):
            raise RefusalError("is of another step or another record", "Record the run again")
        if first:
            shapes, optimizers = first.shapes, first.optimizers
        elif step.shapes is UNSET or step.optimizers is UNSET:
            absent = "shapes" if step.shapes is UNSET else "optimizers"
            raise FieldError(f"record.{absent} is missing")
        else:
            shapes, optimizers = step.shapes, step.optimizers
        if lacking := [name for name in step.gradient_norms if f"gradient/{name}" not in arrays]:
            raise damaged(f"it lacks the gradient of {listing(lacking)}")
        gradients = {name: arrays.pop(f"gradient/{name}") for name in step.gradient_norms}
        model = LayerSamples() if step.model is UNSET else step.model
        layer_samples.fill(model, arrays)
        run = Checkpoint(**checkpoint_fields(description, arrays))
        if lacking := sorted(run.weights.keys() - step.weight_norms.keys()):
            raise damaged(f"its weight_norms lack {listing(lacking)}")
        # A step leaves out a buffer that has changed its shape.
        optional = buffers_of(first.start.run) if first else set()
        samples = [*gradients.items(), *run.weights.items()]
        if shapes.keys() - run.weights.keys() - optional or any(
            name not in shapes or each.shape != sampled_shape(shapes[name])
            for name, each in samples
        ):
            raise damaged("its samples do not fit the model's shapes")
        weight_norms = {name: step.weight_norms[name] for name in run.weights}
        snapshot = Snapshot(run, weight_norms, gradients, step.gradient_norms, step.passes, model)
        return RunRecord(folder, step.identity, shapes, optimizers, snapshot, format=version)


def read(path: str | os.PathLike[str]) -> RunRecord:
    folder = Path(path)
    found = {int(x[1]) for each in folder.iterdir() if (x := _FILE.fullmatch(each.name))}
    if (missing := min(set(range(len(found) + 1)) - found)) < len(found):
        raise CheckpointError(
            f"The record {str(folder)!r} lacks {_path(folder, missing).name}. Copy it again."
        )
    record = _read(folder, 0, None)
    record.count = len(found) - 1
    return record
