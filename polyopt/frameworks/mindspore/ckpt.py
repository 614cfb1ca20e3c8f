"""MindSpore's .ckpt: a run of protobuf records, each a name and a tensor or a slice of one.

The protobuf library stays unloaded: MindSpore before 2.10 cannot be imported after it.
"""

import contextlib
import itertools
import re
import zlib
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import numpy as np

from polyopt.errors import CheckpointError
from polyopt.formats.blocks import Progress, Tensor, blocks, flat_tensors, spelled
from polyopt.formats.mapped_files import array_over, check_size, checked_shape, joined
from polyopt.formats.refusals import (
    MAX_AXES,
    MAX_TENSORS,
    RefusalError,
    check_limit,
    damaged,
    quoted,
    unread_type,
)
from polyopt.model.arrays import NumpyArray, numpy_dtype

SLICE_BYTES = 512 * 2**20
_MAX_RECORD_BYTES = 2**31 - 1  # protobuf's own limit
_CRC_MARK = b"crc_num"
_CRC_BYTES = 10
_NAMES = ["Bool", "BFloat16", "Float16", "Float32", "Float64"]
_NAMES += [f"{kind}{bits}" for kind in ("Int", "UInt") for bits in (8, 16, 32, 64)]
_CODES = {name.lower(): name for name in _NAMES}
_TYPES = {name: name.lower() for name in _NAMES}
# The byte that opens each field. Dimensions come one by one, or packed.
_RECORD = b"\x0a"
_NAME, _TENSOR, _TABLE = b"\x0a", b"\x12", b"\x1a"
_DIM, _DIMS, _TYPE, _CONTENT = b"\x08", b"\x0a", b"\x12", b"\x1a"
# A field that MindSpore passes over. In the first record, it promises a checksum at the end.
_SEALED = b"\x78"
_VARINT, _PREFIXED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}  # protobuf's wire types
_MAX_FIELDS = 4 * MAX_AXES


class _Slice(NamedTuple):
    name: str
    type: str
    dims: tuple[int, ...]
    content: memoryview
    sealed: bool


def _varint(data: memoryview, position: int) -> tuple[int, int]:
    """Return the number that starts at `position`, and where it ends."""
    number = 0
    for index, byte in enumerate(data[position : position + 10]):
        number |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return number, position + index + 1
    raise damaged("a record is not valid protobuf")


def _record_span(data: memoryview, position: int) -> tuple[int, int]:
    if data[position] == _RECORD[0]:
        with contextlib.suppress(RefusalError):
            length, start = _varint(data, position + 1)
            return start, start + length
    raise damaged(f"no record starts at byte {position:,}")


def _fields(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    """Yield the opening and the bytes of each field of a message."""
    position = count = 0
    while position < len(data):
        count += 1
        check_limit(count, _MAX_FIELDS, "fields in a record")
        key, start = _varint(data, position)
        opening, wire_type = bytes(data[position:start]), key & 7
        if wire_type == _VARINT:
            _, position = _varint(data, start)
        elif wire_type == _PREFIXED:
            length, start = _varint(data, start)
            position = start + length
        else:
            position = start + _FIXED_BYTES.get(wire_type, len(data))
        if position > len(data) or key < 8:
            raise damaged("a record is not valid protobuf")
        yield opening, data[start:position]


def _dims(fields: list[tuple[bytes, memoryview]]) -> tuple[int, ...]:
    dims: list[int] = []
    for opening, data in fields:
        position = 0
        while opening in (_DIM, _DIMS) and position < len(data):
            size, position = _varint(data, position)
            dims.append(size if size < 2**63 else size - 2**64)
            check_limit(len(dims), MAX_AXES, "axes in a tensor")
    return tuple(dims)


def recognizes(data: memoryview) -> bool:
    """A .ckpt has no signature, but its first record starts with a name."""
    try:
        start, _ = _record_span(data, 0)
    except RefusalError:
        return False
    return data[start : start + 1] == _RECORD


def _parse(data: memoryview) -> _Slice:
    record, empty = dict(_fields(data)), data[:0]
    name = str(record.get(_NAME, empty), "utf-8")
    if _TABLE in record:
        raise RefusalError(
            f"holds {quoted(name)} as a MapParameter, which no other framework has",
            "Save the checkpoint without it",
        )
    fields = list(_fields(record.get(_TENSOR, empty)))
    tensor = dict(fields)
    if _NAME not in record or _CONTENT not in tensor:
        raise damaged("a record is incomplete")
    kind = str(tensor.get(_TYPE, empty), "utf-8")
    return _Slice(name, kind, _dims(fields), tensor[_CONTENT], _SEALED in record)


def _slices(data: memoryview) -> Iterator[_Slice]:
    position = count = 0
    while position < len(data):
        start, position = _record_span(data, position)
        if position > len(data):
            raise damaged(f"a record needs {position - len(data):,} more bytes than the file has")
        count += 1
        check_limit(count, MAX_TENSORS, "tensors")
        check_limit(position - start, _MAX_RECORD_BYTES, "bytes in a record")
        yield _parse(data[start:position])


def _check_crc(found: int, stated: int) -> None:
    if found != stated:
        raise damaged("its contents do not match their checksum")


def _verified(data: memoryview) -> memoryview:
    body, trailer = data[: -len(_CRC_MARK) - _CRC_BYTES], data[-len(_CRC_MARK) - _CRC_BYTES :]
    if trailer[:-_CRC_BYTES] != _CRC_MARK:
        if next(_slices(data)).sealed:
            raise damaged("it ends before its checksum")
        return data
    _check_crc(zlib.crc32(body), int.from_bytes(trailer[-_CRC_BYTES:], "big"))
    return body


def _shape(first: _Slice) -> tuple[int, ...]:
    # Old versions gave scalars the dimensions [0].
    return () if first.dims == (0,) and len(first.content) else checked_shape(first.dims)


def read(data: memoryview) -> dict[str, NumpyArray | str]:
    entries: dict[str, list[_Slice]] = {}
    for name, run in itertools.groupby(_slices(_verified(data)), lambda part: part.name):
        parts = list(run)
        if name in entries or len({(part.type, part.dims) for part in parts}) > 1:
            raise damaged(f"it holds {quoted(name)} twice")
        if parts[0].type in _TYPES:
            stored = sum(len(part.content) for part in parts)
            check_size(numpy_dtype(_TYPES[parts[0].type]), _shape(parts[0]), stored)
        elif parts[0].type != "str":
            raise unread_type(name, parts[0].type)
        entries[name] = parts
    whole = joined(
        {name: [part.content for part in parts] for name, parts in entries.items() if parts[1:]}
    )
    tree: dict[str, NumpyArray | str] = {}
    for name, (first, *_) in entries.items():
        content = whole.get(name, first.content)
        if first.type == "str":
            tree[name] = str(content, "utf-32-le").rstrip("\0")
        else:
            tree[name] = array_over(content, numpy_dtype(_TYPES[first.type]), _shape(first))
    return tree


def check_safetensors(arrays: dict[str, NumpyArray], metadata: dict[str, str]) -> None:
    """Apply what MindSpore notes in the metadata of its safetensors files."""
    for name in arrays.keys() & metadata.keys():
        if metadata[name] == "Int4":
            raise unread_type(name, "Int4")
    if "crc_num" in metadata:
        crc = 0
        for name in sorted(arrays):
            crc = zlib.crc32(name.encode(), crc)
            for block in _checksummed(arrays[name]):
                crc = zlib.crc32(block, crc)
        stated = metadata["crc_num"]
        _check_crc(crc, int(stated) if re.fullmatch(r"[0-9]{1,10}", stated) else -1)


def _checksummed(array: NumpyArray) -> Iterator[Any]:
    # MindSpore sums `bytes(array)`, which for an integer scalar n is n zeros.
    if array.ndim == 0 and array.dtype.kind in "iu":
        if array < 0:  # MindSpore could not have summed it.
            raise damaged("its contents do not match their checksum")
        check_limit(int(array), 2**32, "in an integer scalar under MindSpore's checksum")
        return blocks(np.broadcast_to(np.uint8(0), int(array)))
    return blocks(array)


def _opening(key: bytes, length: int) -> bytes:
    result = bytearray(key)
    while length >= 0x80:
        result.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*result, length])


def _records(name: str, tensor: Tensor, first: bool, progress: Progress | None) -> Iterator[Any]:
    """Yield an entry's bytes."""
    if tensor.dtype.kind == "U":
        code, dims = "str", [0]
        tensor = np.frombuffer(np.asarray(tensor).tobytes(), np.uint8)
    else:
        code, dims = spelled(tensor, _CODES, "MindSpore"), list(tensor.shape)
        if dims == [0]:
            raise CheckpointError(
                f"A MindSpore file cannot hold {name!r}: the shape (0,) means a scalar there. "
                "Leave the tensor out, as MindSpore does."
            )
    named = _opening(_NAME, len(name.encode())) + name.encode() + (_SEALED + b"\x01") * first
    described = b"".join(_opening(_DIM, size) for size in dims)
    described += _opening(_TYPE, len(code)) + code.encode()

    def head(length: int) -> bytes:
        inner: bytes = described + _opening(_CONTENT, length)
        outer: bytes = named + _opening(_TENSOR, len(inner) + length) + inner
        return _opening(_RECORD, len(outer) + length) + outer

    yield head(min(tensor.nbytes, SLICE_BYTES))
    written = 0
    for block in blocks(tensor, progress):
        while block:
            if written and written % SLICE_BYTES == 0:
                yield head(min(tensor.nbytes - written, SLICE_BYTES))
            room = SLICE_BYTES - written % SLICE_BYTES
            yield block[:room]
            written, block = written + min(room, len(block)), block[room:]


def write(file: IO[bytes], tree: Any, progress: Progress | None) -> None:
    crc = 0
    for at, (name, tensor) in enumerate(flat_tensors(tree, "MindSpore").items()):
        for piece in _records(name, tensor, at == 0, progress):
            crc = zlib.crc32(piece, crc)
            file.write(piece)
    # Without this, a file cut between two records would look whole.
    file.write(_CRC_MARK + crc.to_bytes(_CRC_BYTES, "big"))
