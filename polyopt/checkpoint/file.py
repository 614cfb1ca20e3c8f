"""The checkpoint file: safetensors, with one JSON description in its metadata."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Final

from msgspec import Struct

from polyopt.formats import safetensors_file
from polyopt.formats.blocks import Progress
from polyopt.formats.mapped_files import checksum, map_file
from polyopt.formats.refusals import (
    RefusalError,
    blaming,
    damaged,
    needing_memory,
    quoted,
)
from polyopt.formats.schema import FieldError, parse_json, to_json, validated
from polyopt.model.arrays import NumpyArray

FORMAT_VERSION: Final = 5
FILE_NAME = "run.safetensors"  # in a folder that `convert` writes
_DESCRIPTION, _CHECKSUMS = "polyopt", "polyopt_checksums"  # the entries of the metadata


class _Version(Struct):
    """What the description of every format has, past or future."""

    format: int


def take_array(arrays: dict[str, NumpyArray], key: str) -> NumpyArray:
    """Remove a tensor that the description lists from those of the file, and return it."""
    if key not in arrays:
        raise FieldError(f"it lists the tensor {quoted(key)}, which the file lacks")
    return arrays.pop(key)


def _checksums(text: str, tensors: Mapping[str, Any], sums: Mapping[str, int]) -> list[str]:
    """Return the description's, which covers all types and shapes too, and then each tensor's."""
    specs = [[name, x.dtype.name, x.shape] for name, x in sorted(tensors.items())]
    first = zlib.crc32((text + json.dumps(specs)).encode())
    return [f"{each:08x}" for each in (first, *(sums.get(name, 0) for name in sorted(tensors)))]


def write(
    path: Path,
    description: Struct,
    arrays: Mapping[str, Any],
    progress: Progress | None = None,
    entry: str = _DESCRIPTION,
) -> None:
    """Write straight to `path`, a tensor at a time."""
    text = to_json(description)

    def metadata(sums: Mapping[str, int]) -> dict[str, str]:
        return {entry: text, _CHECKSUMS: " ".join(_checksums(text, arrays, sums))}

    with path.open("wb") as opened:
        safetensors_file.write(opened, arrays, progress, metadata)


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
        if entry not in metadata:
            raise FieldError(f"__metadata__.{entry} is missing")
        text = metadata[entry]
        description = parse_json(text)
        version = validated(_Version, description).format
        if version > FORMAT_VERSION:
            raise RefusalError(
                f"has format version {version}, but this polyopt reads versions up to "
                f"{FORMAT_VERSION}",
                "Upgrade polyopt",
            )
        if version > 1 or _CHECKSUMS in metadata:
            sums = {name: checksum(x.reshape(-1).view("u1").data) for name, x in arrays.items()}
            found, stated = _checksums(text, arrays, sums), metadata.get(_CHECKSUMS, "").split(" ")
            if len(found) != len(stated):
                raise damaged("it lacks a checksum, or a tensor")
            for name, own, wanted in zip([None, *sorted(arrays)], found, stated, strict=True):
                if own != wanted:
                    what = "its description" if name is None else quoted(name)
                    raise damaged(f"{what} does not match its checksum")
    return description, arrays
