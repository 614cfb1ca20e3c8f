"""A `torch.distributed.checkpoint` folder, put together again.

`.metadata` is a pickle that lists the pieces of every entry. Each piece is a small `torch.save`
archive inside a shard file.
"""

from pathlib import Path
from typing import Any

from msgspec import Struct

from polyopt.formats.mapped_files import checked_shape, map_file, shard_path
from polyopt.formats.pickle_parser import Call, is_key, parse
from polyopt.formats.pieces import Piece, lazily_joined
from polyopt.formats.refusals import (
    MAX_HEADER_BYTES,
    MAX_NESTING,
    MAX_TENSORS,
    MAX_UNSTORED_BYTES,
    MAX_VALUES,
    RefusalError,
    blaming,
    check_limit,
    damaged,
    quoted,
)
from polyopt.formats.schema import Count, validated
from polyopt.formats.trees import TreeBuilder
from polyopt.frameworks.torch.archive import ZIP_SIGNATURE, open_zip
from polyopt.frameworks.torch.tensors import TorchTree
from polyopt.model.arrays import Shape

METADATA = ".metadata"
_PACKAGE = "torch.distributed.checkpoint."


class _Chunk(Struct):
    offsets: Any
    sizes: Any


class _Entry(Struct):
    """An entry without chunks is no tensor, and is stored whole."""

    size: Any = None
    chunks: list[_Chunk] | None = None


class _Place(Struct):
    relative_path: str
    offset: Count
    length: Count
    transform_descriptors: Any = None


class _Index(Struct):
    fqn: str
    offset: Any = None


class _Metadata(Struct):
    state_dict_metadata: dict[str, _Entry]
    storage_data: dict[Any, _Place]
    planner_data: dict[str, list[Any]] | None = None  # each entry's path in the saved dictionary


class _MetadataTree(TreeBuilder):
    """Reads the package's own records as dictionaries, and its index as (name, offsets)."""

    tuples = TorchTree.tuples

    def convert_call(self, call: Call) -> Any:
        if not call.name.startswith(_PACKAGE):
            return super().convert_call(call)
        fields = self.build(call.state)
        if call.name.endswith(".MetadataIndex"):
            index = validated(_Index, fields, "an index of storage_data")
            return index.fqn, index.offset
        return fields or {}


class _Shards:
    def __init__(self, folder: Path, places: dict[Any, _Place]) -> None:
        self._folder = folder
        self._places = places
        self._files: dict[str, memoryview] = {}
        self._bytes_read = self._bytes_mapped = 0

    def load(self, name: str, offsets: Shape | None) -> Any:
        if (name, offsets) not in self._places:
            raise damaged(f"it does not say where {quoted(name)} is stored")
        place = self._places[name, offsets]
        if place.transform_descriptors:
            raise RefusalError("has compressed or encrypted shards", "Save it without extensions")
        shard = place.relative_path
        if shard not in self._files:
            path = shard_path(self._folder, shard)
            with blaming(path):
                self._files[shard] = map_file(path)
            self._bytes_mapped += len(self._files[shard])
        start, length = place.offset, place.length
        data = self._files[shard][start : start + length]
        with blaming(self._folder / shard):
            self._bytes_read += length
            if len(data) != length or self._bytes_read > self._bytes_mapped:
                raise damaged(f"{quoted(name)} lies past its end")
            if data[:4] != ZIP_SIGNATURE:
                raise RefusalError(
                    f"does not hold {quoted(name)} as torch.save writes it",
                    "Copy it again, or save it with the default serialization format",
                )
            return open_zip(data).tree()

    def check_declared(self, nbytes: int) -> None:
        limit = self._bytes_mapped + MAX_UNSTORED_BYTES
        check_limit(nbytes, limit, "bytes of tensors for a folder of its size")


def _pieces(name: str, entry: _Entry, shards: _Shards) -> list[Piece]:
    shape, pieces = checked_shape(entry.size), []
    for chunk in entry.chunks or ():
        offsets, sizes = checked_shape(chunk.offsets), checked_shape(chunk.sizes)
        if all(sizes) or not all(shape):
            array = shards.load(name, offsets)
            if getattr(array, "shape", None) != sizes:
                raise damaged(f"a piece of {quoted(name)} does not fit its shape {shape}")
            pieces.append((offsets, array))
    return pieces


def _nested(values: dict[str, Any], paths: dict[str, Any]) -> dict[Any, Any]:
    """Undo the flattening. In a path, an integer is a position in a list."""
    root: dict[Any, Any] = {}
    made, slots = {id(root)}, 0
    # The paths are in the order of the saved dictionary; the entries are in that of the ranks.
    for name in dict.fromkeys([*filter(values.__contains__, paths), *values]):
        path = paths.get(name, (name,))
        check_limit(len(path), MAX_NESTING, "levels of nesting")
        container: Any = root
        for depth, key in enumerate(path, 1):
            fits = is_key(key) and isinstance(container, list) == isinstance(key, int)
            if id(container) not in made or not fits:
                raise damaged(f"{quoted(name)} has no place among the other entries")
            if isinstance(container, list):
                slots += max(0, checked_shape([key])[0] + 1 - len(container))
                check_limit(slots, MAX_VALUES, "values")
                container += [None] * (key + 1 - len(container))
            else:
                container.setdefault(key)
            if container[key] is None and depth < len(path):
                container[key] = [] if isinstance(path[depth], int) else {}
                made.add(id(container[key]))
            elif depth == len(path):
                if container[key] is not None:
                    raise damaged(f"{quoted(name)} takes the place of another entry")
                container[key] = values[name]
            container = container[key]
    return root


def read(folder: Path) -> dict[Any, Any]:
    data = map_file(folder / METADATA)
    check_limit(len(data), MAX_HEADER_BYTES, "bytes of header")
    metadata = validated(_Metadata, _MetadataTree(len(data)).build(parse(data).root))
    entries = metadata.state_dict_metadata
    check_limit(len(entries), MAX_TENSORS, "tensors")
    shards = _Shards(folder, metadata.storage_data)
    values: dict[str, Any] = {}
    declared = 0
    for name, entry in entries.items():
        if entry.chunks is None:
            values[name] = shards.load(name, None)
            continue
        pieces = _pieces(name, entry, shards)
        declared += sum(array.nbytes for _, array in pieces)
        shards.check_declared(declared)
        values[name] = lazily_joined(name, checked_shape(entry.size), pieces)
    return _nested(values, metadata.planner_data or {})
