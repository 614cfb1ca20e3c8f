"""Read-only arrays over the bytes of a file."""

import math
import mmap
import os
import stat
import tempfile
import threading
import weakref
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import IO, Any, TypeVar

import numpy as np

from polyopt.formats.refusals import (
    MAX_AXES,
    RefusalError,
    check_limit,
    damaged,
    is_out_of_memory,
    quoted,
)
from polyopt.model.arrays import NumpyArray, Shape

Key = TypeVar("Key")
_RESIDENT_BYTES = 2**28
_SPECIAL_KINDS = {stat.S_IFDIR: "a folder", stat.S_IFIFO: "a pipe", stat.S_IFSOCK: "a socket"}


class _Maps:
    """The system counts a mapped page as the process's memory until it is given back."""

    def __init__(self) -> None:
        self._open, self._passed, self._lock = weakref.WeakSet[mmap.mmap](), 0, threading.Lock()

    def add(self, data: mmap.mmap) -> memoryview:
        with self._lock:
            self._open.add(data)
        return memoryview(data)

    def passed(self, count: int) -> None:
        """Note that some bytes have been read, and now and then give all pages back."""
        with self._lock:
            self._passed += count
            if self._passed >= _RESIDENT_BYTES and hasattr(mmap, "MADV_DONTNEED"):
                self._passed = 0
                for each in self._open:
                    each.madvise(mmap.MADV_DONTNEED)


MAPS = _Maps()


def checksum(data: memoryview) -> int:
    """Return the CRC-32."""
    total = 0
    for start in range(0, len(data), _RESIDENT_BYTES // 4):
        total = zlib.crc32(part := data[start : start + _RESIDENT_BYTES // 4], total)
        MAPS.passed(len(part))
    return total


def _map(file: IO[bytes]) -> memoryview:
    if os.fstat(file.fileno()).st_size == 0:
        return memoryview(b"")
    return MAPS.add(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def special_kind(path: Path) -> str | None:
    """Say what a path is, unless it is a regular file."""
    kind = stat.S_IFMT(path.stat().st_mode)
    return None if kind == stat.S_IFREG else _SPECIAL_KINDS.get(kind, "a device")


def check_regular(path: Path) -> None:
    """Call this before a file is opened, since opening a pipe would wait for ever."""
    if kind := special_kind(path):
        raise RefusalError(f"is {kind}, not a regular file", "Give a file that is saved on disk")


def map_file(path: Path) -> memoryview:
    check_regular(path)
    with path.open("rb") as file:
        return _map(file)


def shard_path(folder: Path, name: object) -> Path:
    """Return the path of a shard. It may be a link, as in Hugging Face's cache."""
    if not isinstance(name, str) or PurePath(name).anchor or ".." in PurePath(name).parts:
        raise RefusalError(
            f"names the shard {quoted(name)}, which is outside its folder",
            "Use only checkpoints whose shards lie beside their index",
        )
    if not (folder / name).exists():
        raise RefusalError(f"lacks its shard {quoted(name)}", "Copy the whole folder again")
    return folder / name


def checked_shape(lengths: Any) -> Shape:
    if not isinstance(lengths, tuple | list):
        raise damaged("a tensor has no shape")
    check_limit(len(lengths), MAX_AXES, "axes in a tensor")
    if not all(type(length) is int and 0 <= length < 2**63 for length in lengths):
        raise damaged("a tensor has an impossible shape")
    return tuple(lengths)


def check_addressable(dtype: np.dtype[Any], shape: Shape) -> None:
    """NumPy refuses a vast shape even where one of its axes is empty."""
    if math.prod(filter(None, shape)) * dtype.itemsize >= 2**63:
        raise damaged("a tensor has an impossible shape")


def check_size(dtype: np.dtype[Any], shape: Shape, stored: int) -> None:
    check_addressable(dtype, shape)
    declared = math.prod(shape) * dtype.itemsize
    if declared != stored:
        raise damaged(f"a tensor of shape {shape} needs {declared:,} bytes, but has {stored:,}")


def array_over(data: Any, dtype: np.dtype[Any], lengths: Any) -> NumpyArray:
    """View bytes as an array in C order, which must account for all of them."""
    shape = checked_shape(lengths)
    check_size(dtype, shape, len(data))
    return read_only(np.frombuffer(data, dtype).reshape(shape))


def read_only(array: NumpyArray) -> NumpyArray:
    array.flags.writeable = False
    return array


@contextmanager
def _temporary_space() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if is_out_of_memory(error):
            raise
        raise RefusalError(
            f"needs room in {tempfile.gettempdir()!r} to be read ({error.strerror})",
            "Set TMPDIR to a folder with as much free space as the checkpoint takes",
        ) from None


def joined(parts: Mapping[Key, Iterable[Any]]) -> dict[Key, memoryview]:
    """Join each key's buffers in a nameless temporary file, so that they take no private memory."""
    if not parts:
        return {}
    spans = {}
    with _temporary_space(), tempfile.TemporaryFile() as file:
        for key, buffers in parts.items():
            file.write(bytes(-file.tell() % 64))
            start = file.tell()
            file.writelines(buffers)
            spans[key] = slice(start, file.tell())
        file.flush()
        data = _map(file)
    return {key: data[span] for key, span in spans.items()}
