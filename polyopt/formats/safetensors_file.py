"""safetensors. Its library judges a file; the arrays are then mapped, where it would copy them."""

import json
import struct
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any

import safetensors

from polyopt.formats.blocks import Progress, blocks, flat_tensors, spelled
from polyopt.formats.mapped_files import array_over
from polyopt.formats.refusals import (
    MAX_HEADER_BYTES,
    MAX_TENSORS,
    check_limit,
    damaged,
    quoted,
    unread_type,
)
from polyopt.model.arrays import NumpyArray, numpy_dtype

_METADATA = "__metadata__"
_CODES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
_TYPES = {code: name for name, code in _CODES.items()}


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(pairs)) != len(pairs):
        raise damaged("its header repeats a name")
    return result


def read_metadata(path: Path) -> dict[str, str]:
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            return file.metadata() or {}
    except safetensors.SafetensorError as error:
        raise damaged(quoted(error)) from None


def read(path: Path, data: memoryview) -> tuple[dict[str, NumpyArray], dict[str, str]]:
    (length,) = struct.unpack_from("<Q", data)
    check_limit(length, MAX_HEADER_BYTES, "bytes of header")
    metadata = read_metadata(path)
    header = json.loads(bytes(data[8 : 8 + length]), object_pairs_hook=_without_repeats)
    header.pop(_METADATA, None)
    check_limit(len(header), MAX_TENSORS, "tensors")
    body, arrays = data[8 + length :], {}
    for name, entry in header.items():
        if entry["dtype"] not in _TYPES:
            raise unread_type(name, entry["dtype"])
        start, end = entry["data_offsets"]
        dtype = numpy_dtype(_TYPES[entry["dtype"]])
        arrays[name] = array_over(body[start:end], dtype, entry["shape"])
    return arrays, metadata


def write(
    file: IO[bytes],
    tree: Any,
    progress: Progress | None = None,
    metadata: Callable[[Mapping[str, int]], dict[str, str]] = lambda sums: {},
) -> None:
    """Stream the tensors. The library's writer needs them all in memory at once.

    `metadata` is given each tensor's CRC-32, and must give text of one length whatever they are.
    """
    tensors, sums = flat_tensors(tree, "safetensors"), dict[str, int]()
    if _METADATA in tensors or not all(type(x) is str for x in metadata(sums).values()):
        raise TypeError(f"safetensors keeps the name {_METADATA!r} for a table of strings.")
    # Widest first keeps every tensor aligned. MindSpore wants the header in the same order.
    stored = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)
    entries, offset = {}, 0
    for name in stored:
        tensor = tensors[name]
        entries[name] = {
            "dtype": spelled(tensor, _CODES, "safetensors"),
            "shape": tensor.shape,
            "data_offsets": (offset, offset + tensor.nbytes),
        }
        offset += tensor.nbytes

    def write_header() -> None:
        table = {_METADATA: found} if (found := metadata(sums)) else {}
        text = json.dumps(table | entries, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        file.write(struct.pack("<Q", len(text)) + text)

    write_header()
    for name in stored:
        for block in blocks(tensors[name], progress):
            sums[name] = zlib.crc32(block, sums.get(name, 0))
            file.write(block)
    file.seek(0)
    write_header()
