"""The checkpoint file: safetensors, with one JSON description in its metadata."""

import json
import os
import zlib
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from polyopt.checkpoint import probe
from polyopt.checkpoint.compact import to_stored
from polyopt.checkpoint.output import replacing_file
from polyopt.formats import safetensors_file
from polyopt.formats.blocks import Progress
from polyopt.formats.fields import check_fields
from polyopt.formats.mapping import checksum, map_file
from polyopt.formats.refusals import (
    RefusalError,
    blaming,
    damaged,
    needing_memory,
    quoted,
)
from polyopt.model.arrays import NumpyArray
from polyopt.model.groups import SavedGroup
from polyopt.schedules import to_record

FORMAT_VERSION = 4
FILE_NAME = "run.safetensors"  # in a folder that `convert` writes
_DESCRIPTION, _CHECKSUMS = "polyopt", "polyopt_checksums"  # the entries of the metadata


def state_key(parameter: str, entry: str) -> str:
    return f"state/{json.dumps([parameter, entry])}"  # Either name may contain any separator.


def _group(group: SavedGroup) -> dict[str, Any]:
    return {
        "parameters": group.parameters,
        "rule": group.rule,
        "base_lr": group.base_lr,
        "lazy": group.lazy,
        "treatment": asdict(group.preprocessing),
        "clipping": group.clipping and asdict(group.clipping),
        "schedule": to_record(group.schedule),
        "precision": asdict(group.precision),
    }


def flatten(checkpoint: Any) -> tuple[dict[str, NumpyArray], dict[str, Any]]:
    arrays = {f"weights/{name}": array for name, array in checkpoint.weights.items()}
    arrays |= {f"average/{name}": array for name, array in checkpoint.average.items()}
    states = {}
    for name, state in checkpoint.state.items():
        arrays |= {state_key(name, entry): to_stored(x) for entry, x in state.arrays.items()}
        if state.master is not None:
            arrays[f"master/{name}"] = state.master
        states[name] = {
            "step": state.step,
            "arrays": list(state.arrays),
            "scalars": state.scalars,
            "master": state.master is not None,
            "stream": state.stream or None,
        }
    description = {
        "format": FORMAT_VERSION,
        "framework": checkpoint.framework,
        "tensors": {name: asdict(info) for name, info in checkpoint.tensors.items()},
        "groups": list(map(_group, checkpoint.groups)),
        "state": states,
        "schedule_position": checkpoint.schedule_position,
        "evaluating": checkpoint.evaluating,
        "average": list(checkpoint.average),
        "scaler": checkpoint.scaler and asdict(checkpoint.scaler),
        "training": asdict(checkpoint.training),
        "config": checkpoint.config,
        "lora": checkpoint.lora and asdict(checkpoint.lora),
        "probe": checkpoint.probe and probe.to_json(checkpoint.probe, arrays),
    }
    if checkpoint.omissions:
        description["omissions"] = [asdict(each) for each in checkpoint.omissions]
    return arrays, description


def _checksums(text: str, tensors: Mapping[str, Any], sums: Mapping[str, int]) -> list[str]:
    """Return the description's, which covers all types and shapes too, and then each tensor's."""
    outline = [[name, x.dtype.name, x.shape] for name, x in sorted(tensors.items())]
    first = zlib.crc32((text + json.dumps(outline)).encode())
    return [f"{each:08x}" for each in (first, *(sums.get(name, 0) for name in sorted(tensors)))]


def write(checkpoint: Any, path: Path, progress: Progress | None = None) -> None:
    """Write straight to `path`, a tensor at a time."""
    write_described(*flatten(checkpoint), path, progress)


def write_described(
    arrays: Mapping[str, Any],
    description: Any,
    path: Path,
    progress: Progress | None = None,
    entry: str = _DESCRIPTION,
) -> None:
    text = json.dumps(description)

    def metadata(sums: Mapping[str, int]) -> dict[str, str]:
        return {entry: text, _CHECKSUMS: " ".join(_checksums(text, arrays, sums))}

    with path.open("wb") as opened:
        safetensors_file.write(opened, arrays, progress, metadata)


def save(checkpoint: Any, path: str | os.PathLike[str]) -> None:
    """Write under a temporary name, and rename once the data is on disk."""
    with needing_memory(f"writing {os.fspath(path)!r}"), replacing_file(path) as new:
        write(checkpoint, new)


def find(path: Path) -> Path | None:
    """Return the file if it is one of ours, or ours inside it if it is a folder."""
    with blaming(path):
        file = path / FILE_NAME if path.is_dir() else path
        if not file.is_file():  # The general reader will say what is wrong, here and below.
            return None
        try:
            with needing_memory(f"reading {str(file)!r}"):
                metadata = safetensors_file.read_metadata(file)
        except (OSError, RefusalError):
            return None
    return file if {_DESCRIPTION, _CHECKSUMS} & metadata.keys() else None


def read(path: Path, entry: str = _DESCRIPTION) -> tuple[Any, dict[str, NumpyArray]]:
    """Return the description and the mapped arrays, once they have matched their checksums."""
    with blaming(path):
        arrays, metadata = safetensors_file.read(path, map_file(path))
        check_fields(metadata, {entry: str}, "__metadata__")
        text = metadata[entry]
        description = json.loads(text)
        check_fields(description, {"format": int})
        if description["format"] > FORMAT_VERSION:
            raise RefusalError(
                f"has format version {description['format']}, but this polyopt reads versions up "
                f"to {FORMAT_VERSION}",
                "Upgrade polyopt",
            )
        if description["format"] > 1 or _CHECKSUMS in metadata:
            sums = {name: checksum(x.reshape(-1).view("u1").data) for name, x in arrays.items()}
            found, stated = _checksums(text, arrays, sums), metadata.get(_CHECKSUMS, "").split(" ")
            if len(found) != len(stated):
                raise damaged("it lacks a checksum, or a tensor")
            for name, own, wanted in zip([None, *sorted(arrays)], found, stated, strict=True):
                if own != wanted:
                    what = "its description" if name is None else quoted(name)
                    raise damaged(f"{what} does not match its checksum")
    return description, arrays
