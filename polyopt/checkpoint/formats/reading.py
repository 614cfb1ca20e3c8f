"""Tells a checkpoint's format from its content, and reads it."""

import json
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from polyopt.checkpoint.formats import (
    distributed,
    mindspore_file,
    paddle_file,
    safetensors_file,
    torch_archive,
    torch_loader,
)
from polyopt.checkpoint.formats.mapping import map_file, member
from polyopt.checkpoint.formats.refusals import (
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

# A length, whose low bytes can look like any signature, and then JSON.
_SAFETENSORS = re.compile(rb"(?s).{4}\0\0\0\0\{")
_PICKLE = re.compile(rb"\x80[\x02-\x05]")
_JSON = re.compile(rb'\{\s*["}][^\0]*\Z')
_DOWNLOAD = "Download the file itself"
_STRANGERS = [
    (rb"\Z", "is empty", "Copy or save it again"),
    (rb"version https://git-lfs", "is a Git LFS pointer, not the file", "Run: git lfs pull"),
    (rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml)", "is a web page", _DOWNLOAD),
    (rb"\x1f\x8b", "is compressed with gzip", UNPACK),
    (rb"BZh\d|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!|PK\x05\x06", "is an archive", UNPACK),
    (rb"(?s).{257}ustar", "is a tar archive", UNPACK),
    (rb"\x89HDF|GGUF|\x93NUMPY", "is an HDF5, GGUF or NumPy file", RESAVE),
    (
        rb"[\xd8-\xda]\x5e\x3a\x7f",
        "is encrypted by MindSpore",
        "Load it there with its dec_key, and save it without enc_key",
    ),
    (rb"Salted__|age-encryption|-----BEGIN PGP", "is encrypted", "Decrypt it first"),
    (rb"\(?c[\w.]+\n[\w.]+\n|\([dl]p\d+\n", "is a text pickle, which may carry code", RESAVE),
    (rb"\x00{64}", "starts with nothing but zeros", "Copy or save it again"),
]


class Contents(NamedTuple):
    kind: str  # "torch", "distributed", "paddle", "mindspore" or "safetensors"
    tree: Any
    metadata: dict[str, str]


def _stranger(head: bytes) -> RefusalError | None:
    for pattern, cause, remedy in _STRANGERS:
        if re.match(pattern, head):
            return RefusalError(cause, remedy)
    return None


def _read_file(path: Path, data: memoryview) -> Contents:
    head = bytes(data[:512])
    if _SAFETENSORS.match(head):
        arrays, metadata = safetensors_file.read(path, data)
        if metadata.get("format") != "ms":
            return Contents("safetensors", arrays, metadata)
        mindspore_file.check_safetensors(arrays, metadata)
        return Contents("mindspore", arrays, metadata)
    if head.startswith(torch_archive.ZIP_SIGNATURE):
        return Contents("torch", torch_loader.read(path, torch_archive.open_zip(data), True), {})
    if torch_archive.is_legacy(data):
        archive = torch_archive.open_legacy(data)
        return Contents("torch", torch_loader.read(path, archive, False), {})
    if _PICKLE.match(head):
        return Contents("paddle", paddle_file.read(data), {})
    if refusal := _stranger(head):
        raise refusal
    if mindspore_file.recognizes(data):
        return Contents("mindspore", mindspore_file.read(data), {})
    raise RefusalError(
        "is not a PyTorch, Paddle, MindSpore or safetensors checkpoint",
        "If it is encrypted or packed, undo that first",
    )


def _read_shards(path: Path, data: memoryview) -> Contents:
    """Follow a Hugging Face index, which maps each tensor's name to a file."""
    check_limit(len(data), MAX_HEADER_BYTES, "bytes of header")
    places = json.loads(bytes(data)).get("weight_map")
    if not isinstance(places, dict) or not places:
        raise RefusalError("is JSON, but no index of shards", "Give the checkpoint files instead")
    check_limit(len(places), MAX_TENSORS, "tensors")
    shards = {}
    for name in dict.fromkeys(places.values()):
        shard = member(path.parent, name)
        with blaming(shard):
            shards[name] = _read_file(shard, map_file(shard))
    kinds = {contents.kind for contents in shards.values()}
    held = [(key, name) for name, contents in shards.items() for key in contents.tree]
    if strays := set(held) ^ set(places.items()):
        key, name = min(strays, key=str)
        raise damaged(f"it and its shard {quoted(name)} disagree about {quoted(key)}")
    if len(kinds) > 1:
        raise damaged("its shards have different formats")
    # The index is sorted by name. The shards, in their own order, keep that of the model.
    ordered = [shards[name] for name in sorted(shards)]
    tree = {key: value for contents in ordered for key, value in contents.tree.items()}
    metadata = {key: value for contents in ordered for key, value in contents.metadata.items()}
    return Contents(kinds.pop(), tree, metadata)


def read(path: str | os.PathLike[str]) -> Contents:
    """Read a file, an index of shards or a distributed folder. Nothing in it is run or imported.

    Arrays are read-only and mostly mapped, so the files must not change while they are in use.
    """
    path = Path(path)
    with blaming(path):
        if path.is_dir():
            if not (path / distributed.METADATA).exists():
                raise RefusalError(
                    f"is a folder without the {distributed.METADATA} of a distributed checkpoint",
                    "Give the files inside it, or copy the whole folder again",
                )
            return Contents("distributed", distributed.read(path), {})
        if path.name == distributed.METADATA:
            return Contents("distributed", distributed.read(path.parent), {})
        data = map_file(path)
        if _JSON.match(bytes(data[:64])):
            return _read_shards(path, data)
        return _read_file(path, data)
