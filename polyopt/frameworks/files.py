"""Read a file of any format, which its content tells, and write one a tensor at a time."""

import json
import re
from pathlib import Path
from typing import Any

from polyopt.errors import CheckpointError, listing
from polyopt.formats import safetensors_file
from polyopt.formats.arrays import Foreign
from polyopt.formats.blocks import Progress
from polyopt.formats.mapped_files import check_regular, map_file, shard_path
from polyopt.formats.pickle_parser import parse
from polyopt.formats.refusals import (
    MAX_HEADER_BYTES,
    MAX_TENSORS,
    RESAVE,
    UNPACK,
    RefusalError,
    blaming,
    check_limit,
    damaged,
    quoted,
)
from polyopt.formats.schema import parse_json, validated
from polyopt.formats.trees import attributes_of
from polyopt.frameworks.catalogue import FRAMEWORKS
from polyopt.frameworks.load_options import StrPath
from polyopt.frameworks.raw import FileContents
from polyopt.frameworks.report_file import Report, checked_report, is_report

# A length, whose low bytes can look like any signature, and then JSON.
_SAFETENSORS = re.compile(rb"(?s).{4}\0\0\0\0\{")
_JSON = re.compile(rb'\{\s*["}][^\0]*\Z')
_DOWNLOAD = "Download the file itself"
_OTHER_FORMATS = [
    (rb"\Z", "is empty", "Copy or save it again"),
    (rb"version https://git-lfs", "is a Git LFS pointer, not the file", "Run: git lfs pull"),
    (rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml)", "is a web page", _DOWNLOAD),
    (rb"\x1f\x8b", "is compressed with gzip", UNPACK),
    (rb"BZh\d|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!|PK\x05\x06", "is an archive", UNPACK),
    (rb"(?s).{257}ustar( +)?\0", "is a tar archive", UNPACK),
    (rb"\x89HDF|GGUF|\x93NUMPY", "is an HDF5, GGUF or NumPy file", RESAVE),
    (rb"Salted__|age-encryption|-----BEGIN PGP", "is encrypted", "Decrypt it first"),
    (rb"\(?c[\w.]+\n[\w.]+\n|\([dl]p\d+\n", "is a text pickle, which may carry code", RESAVE),
    (rb"\x00{64}", "starts with nothing but zeros", "Copy or save it again"),
]


_INDEXES = [each.folder_index for each in FRAMEWORKS.values() if each.folder_index]
_SUFFIXES = (
    ".safetensors",
    ".index.json",
    *(x for each in FRAMEWORKS.values() for x in each.suffixes),
)
_BYSTANDERS = re.compile(
    r"\..*|rng_state.*|random_states.*|(training_args|trainer_state)\.bin|.*-\d+-of-\d+\..*"
)
_LARGEST_JSON = 2**28


def _refuse_other_formats(head: bytes) -> None:
    for pattern, cause, remedy in _OTHER_FORMATS:
        if re.match(pattern, head):
            raise RefusalError(cause, remedy)


def _read_file(path: Path, data: memoryview) -> FileContents:
    head = bytes(data[:512])
    if _SAFETENSORS.match(head):
        arrays, metadata = safetensors_file.read(path, data)
        owners = [name for name, x in FRAMEWORKS.items() if x.owns_safetensors(arrays, metadata)]
        return FileContents(next(iter(owners), "safetensors"), arrays, metadata)
    _refuse_other_formats(head)
    for framework in FRAMEWORKS.values():
        if contents := framework.read(path, data):
            return contents
    raise RefusalError(
        f"is not a {', '.join(x.title for x in FRAMEWORKS.values())} or safetensors checkpoint",
        "If it is encrypted or packed, undo that first",
    )


def _read_shards(path: Path, data: memoryview) -> FileContents:
    """Follow a Hugging Face index, which maps each tensor's name to a file."""
    check_limit(len(data), MAX_HEADER_BYTES, "bytes of header")
    _refuse_other_formats(bytes(data[:512]))
    index = parse_json(bytes(data))
    if not isinstance(index, dict) or not (places := index.get("weight_map")):
        raise RefusalError(
            "is JSON, but no index of shards, since it has no 'weight_map' with entries",
            "Give the checkpoint files instead",
        )
    places = validated(dict[str, str], places, "weight_map")
    check_limit(len(places), MAX_TENSORS, "tensors")
    shards = {}
    for name in dict.fromkeys(places.values()):
        shard = shard_path(path.parent, name)
        with blaming(shard):
            shards[name] = _read_file(shard, map_file(shard))
            if not isinstance(shards[name].tree, dict):
                raise RefusalError("is no dictionary of tensors", "Copy or save it again")
    kinds = {contents.kind for contents in shards.values()}
    held = [(key, name) for name, contents in shards.items() for key in contents.tree]
    if disputed := set(held) ^ set(places.items()):
        key, name = min(disputed, key=str)
        raise damaged(f"it and its shard {quoted(name)} disagree about {quoted(key)}")
    if len(kinds) > 1:
        raise damaged("its shards have different formats")
    # The index is sorted by name. The shards, in their own order, keep that of the model.
    ordered = [shards[name] for name in sorted(shards)]
    tree = {key: value for contents in ordered for key, value in contents.tree.items()}
    metadata = {key: value for contents in ordered for key, value in contents.metadata.items()}
    return FileContents(kinds.pop(), tree, metadata)


def _index_of(folder: Path) -> Path | None:
    return next((folder / name for name in _INDEXES if (folder / name).exists()), None)


def read(path: StrPath) -> FileContents:
    """Read a file, an index of shards or a distributed folder. Nothing in it is run or imported.

    Arrays are read-only and mostly mapped, so the files must not change while they are in use.
    """
    path = Path(path)
    with blaming(path):
        if (file := _index_of(path) if path.is_dir() else path) is None:
            raise RefusalError(
                f"is a folder without the {' or '.join(_INDEXES)} of a distributed checkpoint",
                "Give the files inside it, or copy the whole folder again",
            )
        data = map_file(file)
        is_index = file.name.endswith(".index.json") or _JSON.match(bytes(data[:64]))
        return (_read_shards if is_index else _read_file)(file, data)


def read_dict(path: StrPath) -> dict[str, Any]:
    """Like `read`, for a file that must hold a dictionary with names as its keys."""
    tree = read(path).tree
    with blaming(path):
        return validated(dict[str, Any], tree)


def read_json(path: Path) -> Any:
    with blaming(path):
        check_regular(path)
        try:
            if path.stat().st_size > _LARGEST_JSON:
                raise ValueError(f"it is larger than {_LARGEST_JSON >> 20} MiB")
            return json.loads(path.read_bytes())
        except (RecursionError, ValueError) as error:
            raise RefusalError(
                f"cannot be read as JSON: {error}", "Restore it, or name the other files"
            ) from None


def read_report(path: Path) -> Report | None:
    """Return the report of an earlier conversion, or None if the file is another program's."""
    saved = read_json(path)
    return checked_report(saved, path, FRAMEWORKS) if is_report(saved) else None


def expand(path: Path) -> list[Path]:
    """Return the checkpoint files in a folder, or else the path itself."""
    if not path.is_dir() or _index_of(path):
        return [path]
    inside = sorted(path.iterdir())
    files = [x for x in inside if (_index_of(x) if x.is_dir() else x.name.endswith(_SUFFIXES))]
    if not (files := [each for each in files if not _BYSTANDERS.fullmatch(each.name)]):
        inner = [each.name for each in inside if each.is_dir()]
        hint = f"Name one of its folders ({listing(inner)})" if inner else "Name the files"
        raise CheckpointError(f"{str(path)!r} holds no checkpoint files. {hint}.")
    return files


def write(
    kind: str,
    path: StrPath,
    tree: Any,
    metadata: dict[str, str] | None = None,
    progress: Progress | None = None,
) -> None:
    """Write straight to `path`; after an error, the caller removes what is there.

    `kind` is a framework, or "safetensors", which alone takes `metadata`. `progress` gets the
    number of tensor bytes written since its last call.
    """
    with open(path, "wb") as file:
        if kind == "safetensors":
            safetensors_file.write(file, tree, progress, lambda sums: metadata or {})
        else:
            FRAMEWORKS[kind].write(file, tree, progress)


def read_attributes(path: Path) -> dict[str, Any]:
    """Return the plain attributes of one object that torch or Paddle pickled."""
    with blaming(path):
        data = map_file(path)
        if re.match(rb"\x80[\x02-\x05]", data[:2]) and (found := attributes_of(parse(data).root)):
            return found
        tree = _read_file(path, data).tree
        if not isinstance(tree, Foreign):
            raise RefusalError("holds no pickled object", "Restore it, or name the other files")
        return dict(tree.attributes)
