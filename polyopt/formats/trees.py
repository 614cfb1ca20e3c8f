"""Turns what a pickle would build into plain values. This is the allow-list."""

import codecs
import itertools
import re
from typing import Any

import numpy as np

from polyopt.formats.arrays import Foreign
from polyopt.formats.blocks import BLOCK_BYTES
from polyopt.formats.mapped_files import array_over, checked_shape, read_only
from polyopt.formats.pickle_parser import Call, Global, LongText, is_key
from polyopt.formats.refusals import (
    MAX_NESTING,
    MAX_TENSORS,
    MAX_UNSTORED_BYTES,
    MAX_VALUES,
    RESAVE,
    RefusalError,
    check_limit,
    damaged,
)
from polyopt.model.arrays import NumpyArray, numpy_dtype

_ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_MOST_ATTRIBUTES, _MOST_SETTINGS = 1000, 32
_DICTIONARIES = ("collections.OrderedDict", "collections.Counter", "builtins.dict")
_NUMPY_BUILDER = re.compile(r"numpy\._?core\.(?:multiarray|numeric)\.(\w+)")
_NUMPY_CODE = re.compile(r"b1|[iu][1248]|f[248]|c8|c16|U\d{1,6}")


def _latin1(text: str | LongText) -> bytes | bytearray:
    if isinstance(text, str):
        return text.encode("latin1")
    # In pieces, so that the text and the bytes of a large array are never both in memory.
    decoder, result = codecs.getincrementaldecoder("utf-8")(), bytearray()
    for start in range(0, len(text.data), BLOCK_BYTES):
        result += decoder.decode(text.data[start : start + BLOCK_BYTES]).encode("latin1")
    decoder.decode(b"", final=True)
    return result


def _numpy_type(node: Any) -> np.dtype[Any] | None:
    """Return None for objects, records, dates and whatever else is no number or text."""
    match node:
        case Call("numpy.dtype", (str(code), *_), (_, "<" | ">" | "|" as order, *_)):
            return np.dtype(order + code) if _NUMPY_CODE.fullmatch(code) else None
        case Call("numpy.dtype", (kind, *_)):
            name = getattr(kind, "name", None)
            return numpy_dtype("bfloat16") if name == "ml_dtypes.bfloat16" else None
    raise damaged("an array has no type")


def _setting(node: Any) -> Any:
    """A member of an enumeration is pickled as a call with its value, or by its name."""
    match node:
        case Call(_, (str(value),)):
            return value
        case Global(name):
            return name.rpartition(".")[2].lower()
    return node if type(node) in _ATOMS else None


def attributes_of(node: Any) -> dict[str, Any]:
    """Return the numbers and texts that a pickled object holds, and short collections of them."""
    state = node.state if isinstance(node, Call) and isinstance(node.state, dict) else {}

    def value(x: Any) -> Any:
        if isinstance(x, dict) and len(x) <= _MOST_SETTINGS:
            return {key: _setting(each) for key, each in x.items() if type(key) is str}
        short = isinstance(x, list | tuple) and len(x) <= _MOST_SETTINGS
        return tuple(map(_setting, x)) if short else _setting(x)

    return {
        key: value(x)
        for key, x in itertools.islice(state.items(), _MOST_ATTRIBUTES)
        if type(key) is str
    }


class TreeBuilder:
    """Converts each node once, and measures the tree as if nothing in it were shared."""

    tuples: tuple[str, ...] = ("builtins.tuple", "builtins.frozenset")

    def __init__(self, file_size: int) -> None:
        self.tensor_count = 0
        self._byte_limit = 4 * file_size + MAX_UNSTORED_BYTES
        self._bytes = 0
        self._values = 0
        self._deepest = 0
        self._open: set[int] = set()
        self._done: dict[int, tuple[Any, int, int, Any]] = {}
        self._decoded: dict[int, tuple[Any, Any]] = {}

    def build(self, node: Any) -> Any:
        self._values += 1
        if self._values > MAX_VALUES:
            check_limit(self._values, MAX_VALUES, "values")
        if type(node) in _ATOMS:
            return node
        identity, depth = id(node), len(self._open)
        if identity in self._done:
            result, values, height, _ = self._done[identity]
            self._values += values
            self._deepest = max(self._deepest, depth + height)
            check_limit(self._values, MAX_VALUES, "values")
            check_limit(self._deepest, MAX_NESTING, "levels of nesting")
            return result
        if identity in self._open:
            raise RefusalError("holds a container that contains itself", RESAVE)
        check_limit(depth + 1, MAX_NESTING, "levels of nesting")
        values, deepest, self._deepest = self._values, self._deepest, depth + 1
        self._open.add(identity)
        result = self.convert(node)
        self._open.remove(identity)
        # The node is kept so that no other takes its identity.
        self._done[identity] = (result, self._values - values, self._deepest - depth, node)
        self._deepest = max(deepest, self._deepest)
        return result

    def declare(self, nbytes: int) -> None:
        """Count a tensor, before any memory is spent on it."""
        self.tensor_count += 1
        self._bytes += nbytes
        check_limit(self.tensor_count, MAX_TENSORS, "tensors")
        check_limit(self._bytes, self._byte_limit, "bytes of tensors for a file of its size")

    def convert(self, node: Any) -> Any:
        match node:
            case Call():
                return self.convert_call(node)
            case dict():
                return self._dictionary(node.items())
            case tuple():
                return tuple(map(self.build, node))
            case list():
                return list(map(self.build, node))
            case memoryview() | bytearray():
                return bytes(node)
            case LongText(data):
                return str(data, "utf-8", "surrogatepass")
            case Global(name):
                return Foreign(name)
        raise damaged("it refers to data that it does not hold")

    def convert_call(self, call: Call) -> Any:
        if call.items is not None:
            return self._dictionary(call.items.items())
        if call.elements is not None:
            return self.build(call.elements)
        if builder := _NUMPY_BUILDER.fullmatch(call.name):
            return self._numpy(builder[1], call)
        match call.name, call.args:
            case "collections.defaultdict", _:
                return {}
            case name, () if name in _DICTIONARIES:
                return {}
            case name, (dict() as items,) if name in _DICTIONARIES:
                return self.build(items)
            case name, (list() as pairs,) if name in _DICTIONARIES:
                if not all(isinstance(each, list | tuple) and len(each) == 2 for each in pairs):
                    raise damaged("a dictionary is not made of pairs")
                return self._dictionary(pairs)
            case name, (tuple() | list() as values,) if name in self.tuples:
                return self.build(tuple(values))
            case "builtins.list" | "builtins.set", (tuple() | list() as values,):
                return self.build(list(values))
            case "_codecs.encode" | "builtins.bytes" | "builtins.bytearray", _:
                return self.build(self._buffer(call))
        attributes = attributes_of(call)
        self._values += sum(
            len(x) if isinstance(x, dict | tuple) else 1 for x in attributes.values()
        )
        return Foreign(call.name, attributes)

    def convert_array(self, array: NumpyArray) -> NumpyArray:
        self.declare(array.nbytes)
        if array.dtype.isnative:
            return array
        return read_only(array.astype(array.dtype.newbyteorder("=")))

    def _dictionary(self, pairs: Any) -> dict[Any, Any]:
        result: dict[Any, Any] = {}
        for key, value in pairs:
            name = self.build(key)
            if type(name) not in _ATOMS:
                if not is_key(name):
                    name = Foreign(type(name).__name__)
                if name in result:  # Two members of one enum have the same stand-in.
                    name = (name, len(result))
            result[name] = self.build(value)
        return result

    def _buffer(self, node: Any) -> Any:
        match node:
            case memoryview() | bytes() | bytearray():
                return node
            case Call("builtins.bytes" | "builtins.bytearray", ()):
                return b""
            case Call("builtins.bytearray", (inner,)):
                return self._buffer(inner)
            case Call("_codecs.encode", (str() | LongText() as text, "latin1")) | (str() as text):
                if id(text) not in self._decoded:
                    self._decoded[id(text)] = (_latin1(text), text)
                return self._decoded[id(text)][0]
        raise damaged("it has something else where bytes belong")

    def _numpy(self, builder: str, call: Call) -> Any:
        axes = None
        shape: Any
        match builder, call.args, call.state:
            case "scalar", (kind, data), _:
                shape, fortran = (), False
            case "_reconstruct", _, (_, shape, kind, fortran, data):
                pass
            case "_frombuffer", (data, kind, shape, "K", axes), _:
                fortran = False
            case "_frombuffer", (data, kind, shape, "C" | "F" as order, *_), _:
                fortran = order == "F"
            case _:
                raise damaged("an array is incomplete")
        dtype = _numpy_type(kind)
        if dtype is None or (dtype.kind == "U" and builder != "scalar"):
            return Foreign("numpy.ndarray")
        if dtype.kind == "U":
            self.declare(len(self._buffer(data)))
            return str(self._buffer(data), "utf-32-le")
        shape = checked_shape(shape)
        array = array_over(self._buffer(data), dtype, shape[::-1] if fortran else shape)
        if builder == "scalar":
            return self.build(array.item())
        if axes is not None:
            if sorted(checked_shape(axes)) != list(range(array.ndim)):
                raise damaged("an array has an impossible order of axes")
            array = array.transpose(axes)
        return self.convert_array(array.T if fortran else array)
