"""Writes a tree in a framework's format, a tensor at a time and without that framework."""

import os
from typing import Any

from polyopt.checkpoint.formats import mindspore_file, paddle_file, safetensors_file, torch_archive
from polyopt.checkpoint.formats.blocks import Progress

_KINDS = ("torch", "paddle", "mindspore", "safetensors")


def write(
    kind: str,
    path: str | os.PathLike[str],
    tree: Any,
    metadata: dict[str, str] | None = None,
    progress: Progress | None = None,
) -> None:
    """Write straight to `path`; after an error, the caller removes what is there.

    `progress` gets the number of tensor bytes written since its last call. torch's and Paddle's
    files hold an array once however often the tree names it, and torch loads it as one tensor.
    """
    if kind not in _KINDS:
        raise ValueError(f"kind must be one of {_KINDS}, not {kind!r}.")
    if metadata and kind != "safetensors":
        raise ValueError(f"A {kind} file has no place for metadata. Put it in the tree.")
    with open(path, "wb") as file:
        if kind == "torch":
            torch_archive.write_zip(file, tree, progress=progress)
        elif kind == "paddle":
            paddle_file.write(file, tree, progress)
        elif kind == "mindspore":
            mindspore_file.write(file, tree, progress)
        else:
            safetensors_file.write(file, tree, metadata or {}, progress)
