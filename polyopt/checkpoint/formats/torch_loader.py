"""Reads a .pt file with torch's `weights_only` loader. Only this module imports torch.

The pickle is parsed first, for the limits and checks that the loader lacks. The loader then maps
the file itself, with stand-ins for foreign classes. It understands only part of protocol 2, so
for any other file it gets a temporary archive that holds just the tensors.
"""

import tempfile
import warnings
from collections import OrderedDict
from pathlib import Path
from types import ModuleType
from typing import Any

from polyopt.checkpoint.formats.arrays import Foreign
from polyopt.checkpoint.formats.mapping import read_only, temporary_space
from polyopt.checkpoint.formats.refusals import MAX_VALUES, RefusalError, damaged, quoted
from polyopt.checkpoint.formats.torch_archive import Archive, write_zip
from polyopt.checkpoint.formats.torch_tensors import (
    DENSE,
    PARAMETERS,
    TYPES,
    TorchTree,
    View,
    mapped,
    refuse_whole_model,
)
from polyopt.checkpoint.formats.trees import TreeBuilder
from polyopt.checkpoint.formats.unpickling import Call
from polyopt.dtypes import NumpyArray

# Classes that the loader builds for real, and that cost no more than their arguments.
_VALUE_CLASSES = {
    "collections.OrderedDict",
    "collections.Counter",
    "builtins.set",
    "builtins.complex",
    "torch.Size",
    "torch.device",
}
_BLOCKED_MODULES = ("os.", "posix.", "nt.")


def _import_torch() -> ModuleType:
    try:
        import torch
    except ImportError:
        raise RefusalError(
            "is a PyTorch file, and reading it needs PyTorch", "Run: pip install torch"
        ) from None
    return torch


class _StandIn(Call):
    """Takes the place of a foreign class, and notes what `unpickling` would."""

    def __new__(cls, *args: Any) -> Any:
        call = super().__new__(cls)
        Call.__init__(call, cls.__name__, args)
        return call

    def __init__(self, *args: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _stand_in(name: str, is_dictionary: bool) -> type:
    # The loader sets items only on the standard dictionaries themselves.
    members: dict[str, Any] = {"__new__": lambda *_: OrderedDict()} if is_dictionary else {}
    return type(name, (_StandIn,), members)


def _as_array(tensor: Any) -> NumpyArray:
    torch = _import_torch()
    dtype = TYPES[str(tensor.dtype)]
    tensor = tensor.detach()
    if dtype.isbuiltin != 1:  # torch hands NumPy only the types that NumPy was born with.
        tensor = tensor.view(torch.int16 if dtype.itemsize == 2 else torch.int8)
    return read_only(tensor.numpy().view(dtype))


class _LoadedTree(TreeBuilder):
    """Builds the tree of what the loader returned."""

    def __init__(self, file_size: int) -> None:
        super().__init__(file_size)
        self._torch = _import_torch()
        self._arrays: dict[object, NumpyArray] = {}

    def convert(self, node: Any) -> Any:
        if isinstance(node, self._torch.Tensor):
            place = (node.data_ptr() or id(node), node.dtype, node.shape, node.stride())
            if place not in self._arrays:
                self._arrays[place] = _as_array(node)
            return self._arrays[place]
        if isinstance(node, Call | dict | tuple | list | set | complex):
            return super().convert(node)
        if isinstance(node, self._torch.dtype):
            return Foreign(str(node))
        if isinstance(node, type) and issubclass(node, _StandIn):
            return Foreign(node.__name__)
        named = node if hasattr(node, "__qualname__") else type(node)
        return Foreign(f"{named.__module__}.{named.__qualname__}")


def _load(path: Path, stand_ins: list[tuple[type, str]]) -> Any:
    torch = _import_torch()
    try:
        with torch.serialization.safe_globals(stand_ins), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:  # Its errors have no common class.
        raise damaged(f"torch says {quoted(error)}") from error


def _loader_can_make(call: Call, foreign: set[str], dictionaries: set[str]) -> bool:
    if call.elements is not None:
        return False
    if call.name in dictionaries:
        known = call.name in foreign or call.name == "collections.OrderedDict"
        return known and isinstance(call.state, dict | None)
    if call.name in foreign:
        return True
    if call.name == "_codecs.encode":
        return call.args[1:] == ("latin1",) and call.state is None
    known = call.name in DENSE or call.name in PARAMETERS or call.name in _VALUE_CLASSES
    return known and call.state is None


def _stand_ins(path: Path, archive: Archive) -> list[tuple[type, str]] | None:
    """Return what the loader needs to take the file as it is, or None if it cannot."""
    program = archive.program
    if program.protocol != 2 or program.calls_a_result:
        return None
    if sum(len(call.state) for call in program.calls if type(call.state) is dict) > MAX_VALUES:
        return None  # The loader would copy a shared state once for each use.
    if path.suffix == ".safetensors":  # The loader believes that suffix.
        return None
    try:
        foreign = set(_import_torch().serialization.get_unsafe_globals_in_checkpoint(path))
    except RefusalError:
        raise
    except Exception:  # An instruction or a container that it does not know.
        return None
    dictionaries = {call.name for call in program.calls if call.items is not None}
    dictionaries.add("collections.OrderedDict")
    if any(name.startswith(_BLOCKED_MODULES) for name in foreign) or not all(
        _loader_can_make(call, foreign, dictionaries) for call in program.calls
    ):
        return None
    return [(_stand_in(name, name in dictionaries), name) for name in foreign]


def _load_repacked(archive: Archive, views: list[View]) -> dict[View, NumpyArray]:
    # Storages are numbered afresh for each type: torch keeps one type to a storage.
    keys = dict.fromkeys((view.key, view.dtype) for view in views)
    numbers = {key: str(number) for number, key in enumerate(keys)}
    calls = [
        view._replace(key=numbers[view.key, view.dtype]).express(len(archive.records[view.key]))
        for view in views
    ]
    storages = {number: [archive.records[key]] for (key, _), number in numbers.items()}
    # The mapping outlives the file's name.
    with temporary_space(), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder, "tensors.pt")
        with path.open("wb") as file:
            write_zip(file, calls, storages)
        return dict(zip(views, map(_as_array, _load(path, [])), strict=True))


def read(path: Path, archive: Archive, is_zip: bool) -> Any:
    root, records = archive.program.root, archive.records
    refuse_whole_model(root)
    checked = TorchTree(records, archive.size, lambda view: mapped(view, records))
    checked.build(root)
    stand_ins = _stand_ins(path, archive) if is_zip else None
    if stand_ins is None:
        arrays = _load_repacked(archive, list(checked.arrays))
        return TorchTree(records, archive.size, arrays.__getitem__).build(root)
    # The loader also builds what lies inside foreign objects, where the tree does not reach.
    for call in archive.program.calls:
        if call.name in DENSE:
            checked.build(call)
        elif call.name in _VALUE_CLASSES:
            checked.build(call.args)
    return _LoadedTree(archive.size).build(_load(path, stand_ins))
