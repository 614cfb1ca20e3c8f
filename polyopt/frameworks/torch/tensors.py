"""How torch's pickles describe tensors, checked against the bytes that are really there."""

import contextlib
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from polyopt.formats.arrays import PickledModel
from polyopt.formats.mapped_files import check_addressable, checked_shape, read_only
from polyopt.formats.pickle_parser import Call, Global, Persistent
from polyopt.formats.refusals import RESAVE, RefusalError, damaged, quoted
from polyopt.formats.trees import TreeBuilder
from polyopt.model.arrays import NumpyArray, Shape, dtype_name, numpy_dtype

_STORAGE_CLASSES = {
    "bool": "BoolStorage",
    "uint8": "ByteStorage",
    "int8": "CharStorage",
    "int16": "ShortStorage",
    "int32": "IntStorage",
    "int64": "LongStorage",
    "bfloat16": "BFloat16Storage",
    "float16": "HalfStorage",
    "float32": "FloatStorage",
    "float64": "DoubleStorage",
    "complex64": "ComplexFloatStorage",
    "complex128": "ComplexDoubleStorage",
}
_NEWER_TYPES = ("uint16", "uint32", "uint64", "float8_e4m3fn", "float8_e5m2")
TYPE_NAMES = {name: f"torch.{name}" for name in (*_STORAGE_CLASSES, *_NEWER_TYPES)}
TYPES = {spelling: name for name, spelling in TYPE_NAMES.items()}
_STORAGE_TYPES = {storage: name for name, storage in _STORAGE_CLASSES.items()}
_STORAGE_TYPES["UntypedStorage"] = "uint8"

_REBUILD = "torch._utils._rebuild_"
_DENSE = frozenset(_REBUILD + name for name in ("tensor", "tensor_v2", "tensor_v3"))
# torch_npu's. Its seventh argument is the layout that the tensor will get back on the device.
_ASCEND = re.compile(r"torch_npu\.[\w.]+\._rebuild_npu_tensor")
# These take a tensor as their first argument.
_WRAPPERS = frozenset(
    _REBUILD + name
    for name in ("parameter", "parameter_with_state", "device_tensor_from_cpu_tensor")
)
_SPARSE = _REBUILD + "sparse_tensor"
SUBCLASS = "torch._tensor._rebuild_from_type_v2"


class Storage(NamedTuple):
    key: str
    dtype: np.dtype[Any]
    length: int


class View(NamedTuple):
    """A tensor's place in a storage, in elements. Tied tensors have equal views."""

    key: str
    dtype: np.dtype[Any]
    offset: int
    shape: Shape
    strides: Shape

    def express(self, stored_bytes: int) -> Call:
        """Return the call by which torch's loader rebuilds this tensor."""
        storage_class = _STORAGE_CLASSES.get(dtype_name(self.dtype))
        typed = storage_class is not None
        kind = Global(f"torch.{storage_class or 'storage.UntypedStorage'}")
        length = stored_bytes // self.dtype.itemsize if typed else stored_bytes
        storage = Persistent(("storage", kind, self.key, "cpu", length))
        hooks = Call("collections.OrderedDict")
        args = (storage, self.offset, self.shape, self.strides, False, hooks)
        if typed:
            return Call(_REBUILD + "tensor_v2", args)
        return Call(_REBUILD + "tensor_v3", (*args, Global(TYPE_NAMES[dtype_name(self.dtype)])))


def unread_tensor(kind: str) -> RefusalError:
    return RefusalError(
        f"holds a kind of tensor that is not read ({quoted(kind)})",
        "Save whole, unquantized tensors, or use torch.distributed.checkpoint for sharded ones",
    )


def storage_of(reference: Any) -> Storage:
    match reference:
        case Persistent(
            ("storage", Global(name), str(key), str(), int(length))
            | ("storage", Global(name), str(key), str(), int(length), None)
        ):
            if (dtype := _STORAGE_TYPES.get(name.rpartition(".")[2])) is None:
                raise unread_tensor(name)
            return Storage(key, numpy_dtype(dtype), length)
    raise damaged("a tensor has no storage")


def _view_of(call: Call, records: Mapping[str, memoryview]) -> View:
    """Check a tensor against its record. torch would map whatever follows a short one."""
    if len(call.args) < 4:
        raise damaged("a tensor is incomplete")
    reference, offset, shape, strides, *rest = call.args
    storage = storage_of(reference)
    dtype, flags = storage.dtype, rest[2:]
    if call.name.endswith("v3"):
        if not (flags and isinstance(flags[0], Global | Call)):
            raise damaged("a tensor has no type")
        kind, *flags = flags
        if kind.name not in TYPES:
            raise unread_tensor(kind.name)
        dtype = numpy_dtype(TYPES[kind.name])
    if any(type(each) is dict and (each.get("neg") or each.get("conj")) for each in flags):
        raise unread_tensor("a negated or conjugated view")
    if storage.key not in records:
        raise damaged(f"the storage {quoted(storage.key)} is missing")
    stored = len(records[storage.key])
    (offset,) = checked_shape([offset])
    view = View(storage.key, dtype, offset, checked_shape(shape), checked_shape(strides))
    check_addressable(dtype, view.shape)
    if len(strides) != len(shape) or max(strides, default=0) * dtype.itemsize >= 2**63:
        raise damaged("a tensor has impossible strides")
    last = offset + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
    needed = (last + 1) * dtype.itemsize if all(shape) else 0
    if storage.length * storage.dtype.itemsize != stored or needed > stored:
        raise damaged(f"a tensor of shape {view.shape} does not fit its {stored:,} stored bytes")
    return view


def _mapped(view: View, records: Mapping[str, memoryview]) -> NumpyArray:
    if not all(view.shape):
        return read_only(np.empty(view.shape, view.dtype))
    width = view.dtype.itemsize
    strides = [step * width for step in view.strides]
    return np.ndarray(view.shape, view.dtype, records[view.key], view.offset * width, strides)


def _densified(indices: Any, values: Any, shape: Shape) -> NumpyArray:
    """Expand a COO tensor. Rows that it never mentions take no memory."""
    is_table = indices.ndim == 2 and indices.dtype == np.int64 and len(indices) <= len(shape)
    if not is_table or not all(
        ((row >= 0) & (row < length)).all() for row, length in zip(indices, shape, strict=False)
    ):
        raise damaged("a sparse tensor has impossible indices")
    if values.shape != (indices.shape[1], *shape[len(indices) :]):
        raise damaged("a sparse tensor's values do not fit its shape")
    dense = np.zeros(shape, values.dtype)
    np.add.at(dense, tuple(indices), values)
    return read_only(dense)


class TorchTree(TreeBuilder):
    """Builds the tree of a parsed pickle, with one array for each distinct tensor."""

    tuples = (*TreeBuilder.tuples, "torch.Size")

    def __init__(self, records: Mapping[str, memoryview], file_size: int) -> None:
        super().__init__(file_size)
        self._arrays: dict[View, NumpyArray] = {}
        self._records = records

    def convert(self, node: Any) -> Any:
        if isinstance(node, Persistent):
            raise unread_tensor("a bare storage")
        return super().convert(node)

    def convert_call(self, call: Call) -> Any:
        if call.name in _DENSE or _ASCEND.fullmatch(call.name):
            view = _view_of(call, self._records)
            if view not in self._arrays:
                self.declare(math.prod(view.shape) * view.dtype.itemsize)
                self._arrays[view] = _mapped(view, self._records)
            return self._arrays[view]
        match call.args:
            case (tensor, *_) if call.name in _WRAPPERS:
                return self.build(tensor)
            case (Global(function), _, tuple() as args, _) if call.name == SUBCLASS:
                return self.build(Call(function, args))
            case (Call() as layout, tuple() as parts) if call.name == _SPARSE:
                return self._sparse(layout, parts)
        if call.name in (*_WRAPPERS, SUBCLASS, _SPARSE):
            raise damaged("a tensor is incomplete")
        if call.name.startswith(_REBUILD):
            raise unread_tensor(call.name.removeprefix(_REBUILD))
        with contextlib.suppress(RefusalError):  # It is no concern of ours what else it holds.
            if tensors := _module_tensors(call):
                return PickledModel({key: self.convert(x) for key, x in tensors.items()})
        return super().convert_call(call)

    def _sparse(self, layout: Call, parts: tuple[Any, ...]) -> NumpyArray:
        if layout.args != ("torch.sparse_coo",):
            raise unread_tensor("a compressed sparse layout")
        match [self.build(each) for each in parts[:3]]:
            case [np.ndarray() as indices, np.ndarray() as values, lengths]:
                shape = checked_shape(lengths)
                check_addressable(values.dtype, shape)
                self.declare(math.prod(shape) * values.itemsize)
                return _densified(indices, values, shape)
        raise damaged("a sparse tensor is incomplete")


def _module_tensors(root: Call) -> dict[str, Any]:
    """Return the tensors of a pickled module, if it is one and has parameters."""

    def entries(module: Any, kind: str) -> list[tuple[str, Any]]:
        state = getattr(module, "state", None)
        table = state.get(kind) if isinstance(state, dict) else None
        table = table.items if isinstance(table, Call) else table
        pairs = table.items() if isinstance(table, dict) else ()
        return [(name, x) for name, x in pairs if isinstance(name, str) and isinstance(x, Call)]

    found, trains, seen, waiting = dict[str, Any](), False, set[Call](), [root]
    while waiting:
        if (module := waiting.pop()) not in seen:
            seen.add(module)
            trains |= bool(parameters := entries(module, "_parameters"))
            for name, tensor in parameters + entries(module, "_buffers"):
                found[f"{len(seen)}.{name}"] = tensor
            waiting += [child for _, child in reversed(entries(module, "_modules"))]
    return found if trains else {}


def refuse_whole_model(root: Any) -> None:
    """A module elsewhere, as among the hyperparameters, may be beside the point."""
    for node in (root, root.get("model") if isinstance(root, dict) else None):
        match node:
            case Call(name, state={"_parameters": _, "_modules": _} | {"param_groups": _}):
                raise RefusalError(f"holds a whole pickled {quoted(name)}, not its state", RESAVE)
