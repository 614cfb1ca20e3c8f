"""MindSpore's .ckpt: a run of protobuf records, each a name and a tensor or a slice of one."""

import itertools
import zlib
from collections.abc import Iterator
from functools import cache
from typing import IO, Any, NamedTuple

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

from polyopt.checkpoint.formats.blocks import Progress, Tensor, blocks, flat_tensors, spelled
from polyopt.checkpoint.formats.mapping import array_over, check_size, checked_shape, joined
from polyopt.checkpoint.formats.refusals import (
    MAX_AXES,
    MAX_TENSORS,
    RefusalError,
    check_limit,
    damaged,
    quoted,
    unread_type,
)
from polyopt.dtypes import NumpyArray, numpy_dtype
from polyopt.errors import CheckpointError

SLICE_BYTES = 512 * 2**20
_MAX_RECORD_BYTES = 2**31 - 1  # protobuf's own limit
_CRC_MARK = b"crc_num"
_CRC_BYTES = 10
_NAMES = ["Bool", "BFloat16", "Float16", "Float32", "Float64"]
_NAMES += [f"{kind}{bits}" for kind in ("Int", "UInt") for bits in (8, 16, 32, 64)]
_CODES = {name.lower(): name for name in _NAMES}
_TYPES = {name: numpy_dtype(name.lower()) for name in _NAMES}
# The byte that opens each length-prefixed field.
_RECORD, _TENSOR, _CONTENT = b"\x0a", b"\x12", b"\x1a"


@cache
def _messages() -> tuple[Any, Any]:
    """Return the classes of a record and of its tensor."""
    field = descriptor_pb2.FieldDescriptorProto
    schema = descriptor_pb2.FileDescriptorProto(name="ckpt.proto", syntax="proto2")
    tensor = schema.message_type.add(name="Tensor").field
    tensor.add(name="dims", number=1, type=field.TYPE_INT64, label=field.LABEL_REPEATED)
    tensor.add(name="type", number=2, type=field.TYPE_BYTES)
    tensor.add(name="content", number=3, type=field.TYPE_BYTES)
    record = schema.message_type.add(name="Record").field
    record.add(name="name", number=1, type=field.TYPE_BYTES)
    record.add(name="tensor", number=2, type=field.TYPE_MESSAGE, type_name=".Tensor")
    record.add(name="table", number=3, type=field.TYPE_BYTES)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(schema)
    return (
        message_factory.GetMessageClass(pool.FindMessageTypeByName("Record")),
        message_factory.GetMessageClass(pool.FindMessageTypeByName("Tensor")),
    )


class _Slice(NamedTuple):
    name: str
    type: str
    dims: tuple[int, ...]
    content: memoryview


def _record_span(data: memoryview, position: int) -> tuple[int, int]:
    if data[position] == _RECORD[0]:
        length = 0
        for index, byte in enumerate(data[position + 1 : position + 11]):
            length |= (byte & 0x7F) << 7 * index
            if byte < 0x80:
                return position + index + 2, position + index + 2 + length
    raise damaged(f"no record starts at byte {position:,}")


def recognizes(data: memoryview) -> bool:
    """A .ckpt has no signature, but its first record starts with a name."""
    try:
        start, _ = _record_span(data, 0)
    except RefusalError:
        return False
    return data[start : start + 1] == _RECORD


def _parse(data: memoryview) -> _Slice:
    try:
        record = _messages()[0].FromString(data)
    except message.DecodeError:
        raise damaged("a record is not valid protobuf") from None
    name = record.name.decode()
    if record.HasField("table"):
        raise RefusalError(
            f"holds {quoted(name)} as a MapParameter, which no other framework has",
            "Save the checkpoint without it",
        )
    if not record.HasField("name") or not record.tensor.HasField("content"):
        raise damaged("a record is incomplete")
    check_limit(len(record.tensor.dims), MAX_AXES, "axes in a tensor")
    # protobuf hands out a copy. Writers put the content last, so the file's own bytes can serve.
    content = record.tensor.content
    tail = data[len(data) - len(content) :]
    kept = tail if content.startswith(tail) else memoryview(content)
    return _Slice(name, record.tensor.type.decode(), tuple(record.tensor.dims), kept)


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
            check_size(_TYPES[parts[0].type], _shape(parts[0]), stored)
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
            tree[name] = array_over(content, _TYPES[first.type], _shape(first))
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
        _check_crc(crc, int(metadata["crc_num"]))


def _checksummed(array: NumpyArray) -> Iterator[Any]:
    # MindSpore sums `bytes(array)`, which for an integer scalar n is n zeros.
    if array.ndim == 0 and array.dtype.kind in "iu":
        check_limit(int(array), 2**32, "in an integer scalar under MindSpore's checksum")
        return blocks(np.broadcast_to(np.uint8(0), int(array)))
    return blocks(array)


def _opening(key: bytes, length: int) -> bytes:
    result = bytearray(key)
    while length >= 0x80:
        result.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*result, length])


def _records(name: str, tensor: Tensor, progress: Progress | None) -> Iterator[Any]:
    """Yield an entry's bytes. The content goes around protobuf, which would copy it three times."""
    record_class, tensor_class = _messages()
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
    named = record_class(name=name.encode()).SerializeToString()
    described = tensor_class(dims=dims, type=code.encode()).SerializeToString()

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
    for name, tensor in flat_tensors(tree, "MindSpore").items():
        for piece in _records(name, tensor, progress):
            crc = zlib.crc32(piece, crc)
            file.write(piece)
    # Without this, a file cut between two records would look whole.
    file.write(_CRC_MARK + crc.to_bytes(_CRC_BYTES, "big"))
