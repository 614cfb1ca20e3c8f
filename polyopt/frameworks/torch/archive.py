"""The containers of `torch.save`: a zip archive, or the run of pickles that came before it."""

import io
import math
import pickle
import struct
import zipfile
from collections.abc import Iterable
from typing import IO, Any, NamedTuple

from polyopt.formats.blocks import Progress, Tensor, blocks, spelled
from polyopt.formats.mapped_files import checksum
from polyopt.formats.pickle_parser import Call, Program, parse
from polyopt.formats.pickle_writer import Pickler
from polyopt.formats.refusals import (
    MAX_HEADER_BYTES,
    MAX_TENSORS,
    RESAVE,
    UNPACK,
    RefusalError,
    check_limit,
    damaged,
    quoted,
)
from polyopt.frameworks.torch.tensors import TYPE_NAMES, TorchTree, View, storage_of

ZIP_SIGNATURE = b"PK\x03\x04"
_LEGACY_SIGNATURE = pickle.LONG1 + b"\x0a" + (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_ZIP64_FIELD_BYTES = 20
_ALIGNMENT = 64


class Archive(NamedTuple):
    program: Program
    records: dict[str, memoryview]  # The bytes of each storage, by its key.
    size: int
    name: str = ""  # torch names a zip archive after the file, as it was called when it was saved.

    def tree(self) -> Any:
        return TorchTree(self.records, self.size).build(self.program.root)


class _Window(io.RawIOBase):
    """A file over mapped bytes, which `BytesIO` would copy."""

    def __init__(self, data: memoryview) -> None:
        self._data, self._position = data, 0

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(0, (0, self._position, len(self._data))[whence] + offset)
        return self._position

    def read(self, size: int = -1) -> bytes:
        part = self._data[self._position :][: None if size < 0 else size]
        check_limit(len(part), MAX_HEADER_BYTES, "bytes of header")
        self._position += len(part)
        return bytes(part)


def is_legacy(data: memoryview) -> bool:
    return bytes(data[:1]) == pickle.PROTO and _LEGACY_SIGNATURE in bytes(data[:24])


def _big_endian() -> RefusalError:
    return RefusalError("was saved on a big-endian machine", "Load and save it again with torch")


def _stored(data: memoryview, info: zipfile.ZipInfo) -> memoryview:
    if info.flag_bits & 1:
        raise RefusalError("is an encrypted zip archive", "Decrypt it first")
    if info.compress_type != zipfile.ZIP_STORED:
        raise RefusalError(
            "was compressed after torch saved it", "Load and save it again with torch"
        )
    if not 0 <= info.header_offset <= len(data) - _LOCAL_HEADER.size:
        raise damaged(f"its record {quoted(info.filename)} is not where its index says")
    signature, name_length, extra_length = _LOCAL_HEADER.unpack_from(data, info.header_offset)
    start = info.header_offset + _LOCAL_HEADER.size + name_length + extra_length
    record = data[start : start + info.file_size]
    if signature != ZIP_SIGNATURE or len(record) != info.compress_size:
        raise damaged(f"its record {quoted(info.filename)} is not where its index says")
    # torch skips this check when it maps a file. It writes zero when told to compute none.
    if info.CRC and checksum(record) != info.CRC:
        raise damaged(f"its record {quoted(info.filename)} does not match its checksum")
    return record


def open_zip(data: memoryview) -> Archive:
    try:
        with zipfile.ZipFile(_Window(data)) as archive:
            infos = archive.infolist()
    except (zipfile.BadZipFile, NotImplementedError):  # The second is for an unknown version.
        raise damaged("the index at the end of its zip archive is missing or wrong") from None
    check_limit(len(infos), MAX_TENSORS, "tensors")
    entries = {info.filename.partition("/")[2]: info for info in infos}
    if "constants.pkl" in entries or "archive_format" in entries:
        raise RefusalError("is a TorchScript or torch.export program, not a checkpoint", RESAVE)
    if "data.pkl" not in entries:
        raise RefusalError("is a zip archive, but not one that torch.save wrote", UNPACK)
    if min(info.header_offset for info in infos) > 0:
        raise RefusalError(
            "holds several archives, as a shard of a distributed checkpoint does",
            "Give the folder instead",
        )
    if len({name.lower() for name in entries}) != len(infos):  # torch ignores case.
        raise damaged("its zip archive repeats a name")
    if sum(info.file_size for info in infos if not info.compress_type) > len(data):
        raise damaged("its records declare more bytes than the file has")
    check_limit(entries["data.pkl"].file_size, MAX_HEADER_BYTES, "bytes of header")
    records = {name: _stored(data, info) for name, info in entries.items()}
    if bytes(records.get("byteorder", b"")) == b"big":
        raise _big_endian()
    storages = {name[5:]: record for name, record in records.items() if name.startswith("data/")}
    name = entries["data.pkl"].filename.partition("/")[0]
    return Archive(parse(records["data.pkl"]), storages, len(data), name)


def open_legacy(data: memoryview) -> Archive:
    position, programs = 0, []
    for _ in ("signature", "version", "machine", "contents", "order of storages"):
        programs.append(parse(data, position))
        position = programs[-1].end
    *_, machine, contents, order = programs
    if not (isinstance(machine.root, dict) and isinstance(order.root, list)):
        raise damaged("its header is incomplete")
    if "little_endian" not in machine.root:
        raise damaged("its header does not give the byte order")
    if not machine.root["little_endian"]:
        raise _big_endian()
    storages = {storage.key: storage for storage in map(storage_of, contents.references)}
    records = {}
    for key in order.root:
        if not isinstance(key, str) or key not in storages:
            raise damaged("it lists a storage that no tensor has")
        if position > len(data):
            break
        (count,) = struct.unpack_from("<Q", data, position)
        start, position = position + 8, position + 8 + count * storages[key].dtype.itemsize
        records[key] = data[start:position]
    if position != len(data):
        raise damaged(f"it declares {position:,} bytes, but has {len(data):,}")
    return Archive(contents, records, len(data))


def write_zip(file: IO[bytes], tree: Any, progress: Progress | None) -> None:
    pending: dict[str, Iterable[Any]] = {}

    def express(tensor: Tensor) -> Call:
        spelled(tensor, TYPE_NAMES, "PyTorch")
        shape, key = tensor.shape, str(len(pending))
        strides = tuple(math.prod(n or 1 for n in shape[axis + 1 :]) for axis in range(len(shape)))
        pending[key] = blocks(tensor, progress)
        return View(key, tensor.dtype, 0, shape, strides).express(tensor.nbytes)

    pickled = io.BytesIO()
    Pickler(pickled, express).dump(tree, protocol=2)
    records: dict[str, Iterable[Any]] = {
        "data.pkl": [pickled.getvalue()],
        "byteorder": [b"little"],
        **{f"data/{key}": parts for key, parts in pending.items()},
        "version": [b"3\n"],
    }
    with zipfile.ZipFile(file, "w") as archive:
        for name, parts in records.items():
            info = zipfile.ZipInfo(f"archive/{name}")
            # torch maps records in place, so each is aligned by padding its header.
            header = _LOCAL_HEADER.size + len(info.filename) + 4 + _ZIP64_FIELD_BYTES
            padding = -(file.tell() + header) % _ALIGNMENT
            info.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
            with archive.open(info, "w", force_zip64=True) as record:
                record.writelines(parts)
            info.extra = b""  # The index needs no padding.
