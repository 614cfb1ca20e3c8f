"""The pickles of `paddle.save`, and finding a run in them."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
from msgspec import Struct

from polyopt.formats.arrays import Foreign, Named
from polyopt.formats.blocks import Progress, Tensor, blocks, spelled
from polyopt.formats.mapped_files import array_over, joined
from polyopt.formats.pickle_parser import Call, Global, code_bearing, parse
from polyopt.formats.pickle_writer import Payload, Pickler
from polyopt.formats.refusals import RESAVE, RefusalError, damaged, quoted
from polyopt.formats.schema import validated
from polyopt.formats.trees import TreeBuilder
from polyopt.frameworks.load_options import ReadContext
from polyopt.frameworks.metadata import KEY
from polyopt.frameworks.paddle.layers import NAME_TABLE
from polyopt.frameworks.paddle.schedulers import SCALER_KEYS
from polyopt.frameworks.paddle.state_dict import MASTERS, SCHEDULER, SPLIT_TABLE, STATE_KEY
from polyopt.frameworks.raw import FileContents, RunContents, tensors_of
from polyopt.frameworks.search import Found, Search
from polyopt.model.arrays import NumpyArray, Shape, numpy_dtype

_EVAL = "builtins.eval"
_PLAIN_TYPES = "bool uint8 int8 int16 int32 int64 float16 float32 float64 complex64 complex128"
# Paddle takes every uint16 array for bfloat16.
_CODES = {name: np.dtype(name).str for name in _PLAIN_TYPES.split()} | {"bfloat16": "<u2"}


def _dense_tensor(call: Call) -> Call:
    """Paddle pickles a raw DenseTensor as `eval("data", {"data": array})`."""
    match call.args:
        case ("data", {"data": Call() as array}):
            return array
    raise code_bearing(_EVAL)


class _PaddleTree(TreeBuilder):
    def convert(self, node: Any) -> Any:
        match super().convert(node):
            case tuple((str(name), np.ndarray() as array)):
                return Named(name, array)
            case value:
                return value

    def convert_call(self, call: Call) -> Any:
        if call.name == _EVAL:
            return self.build(_dense_tensor(call))
        return super().convert_call(call)

    def convert_array(self, array: NumpyArray) -> NumpyArray:
        return as_bfloat16(super().convert_array(array))


class _SplitArray(Struct):
    slices: list[str]
    OriginShape: Any


def _rejoined(tree: dict[Any, Any]) -> dict[Any, Any]:
    """Protocols 2 and 3 cut arrays of a gigabyte into parts."""
    table = validated(dict[str, _SplitArray], tree[SPLIT_TABLE], SPLIT_TABLE)
    result = {key: value for key, value in tree.items() if key != SPLIT_TABLE}
    parts = {key: [result.pop(name, None) for name in x.slices] for key, x in table.items()}
    if not all(isinstance(array, np.ndarray) for arrays in parts.values() for array in arrays):
        raise damaged("a part of a split array is missing")
    if any(len({array.dtype for array in arrays}) != 1 for arrays in parts.values()):
        raise damaged("the parts of a split array differ in type")
    data = joined({key: _all_blocks(arrays) for key, arrays in parts.items()})
    for key, entry in table.items():
        result[key] = array_over(data[key], parts[key][0].dtype, entry.OriginShape)
    # Splitting moved those entries to the end; the name table still has the model's order.
    names = result.get(NAME_TABLE)
    order = [key for key in names if key in result] if isinstance(names, dict) else []
    return {key: result[key] for key in order} | result


def _all_blocks(arrays: list[NumpyArray]) -> Iterator[memoryview]:
    return (block for array in arrays for block in blocks(array))


def read(path: Path, data: memoryview) -> FileContents | None:
    if not re.match(rb"\x80[\x02-\x05]", data[:2]):
        return None
    program = parse(data, spared=frozenset({_EVAL}))
    tensors = [_dense_tensor(call) for call in program.calls if call.name == _EVAL]
    if _EVAL in program.names and not tensors:
        raise code_bearing(_EVAL)
    if program.end != len(data):
        raise damaged(f"{len(data) - program.end:,} bytes follow the end of its pickle")
    tree = _PaddleTree(len(data)).build(program.root)
    if not isinstance(tree, dict | list | tuple | np.ndarray):
        name = tree.name if isinstance(tree, Foreign) else type(tree).__name__
        raise RefusalError(f"is a pickled {quoted(name)}, not a checkpoint", RESAVE)
    if isinstance(tree, dict) and SPLIT_TABLE in tree:
        tree = _rejoined(tree)
    return FileContents("paddle", tree, {})


def as_bfloat16(array: NumpyArray) -> NumpyArray:
    """Paddle hands NumPy its bfloat16 as uint16."""
    return array.view(numpy_dtype("bfloat16")) if array.dtype == np.uint16 else array


def owns_safetensors(arrays: dict[str, NumpyArray], metadata: dict[str, str]) -> bool:
    """PaddleNLP marks its files "np"."""
    if found := metadata.get("format") in ("np", "pd", "paddle"):
        arrays |= {key: as_bfloat16(x) for key, x in arrays.items()}
    return found


def write(file: IO[bytes], tree: Any, progress: Progress | None) -> None:
    def express(tensor: Tensor) -> Call:
        code = spelled(tensor, _CODES, "Paddle")
        dtype = Call("numpy.dtype", (code[1:], False, True), (3, code[0], *[None] * 3, -1, -1, 0))
        data = Payload(tensor.nbytes, blocks(tensor, progress))
        # NumPy 2 still answers to this name, and NumPy 1 to no other.
        return Call(
            "numpy.core.multiarray._reconstruct",
            (Global("numpy.ndarray"), (0,), "b"),
            (1, tensor.shape, dtype, False, data),
        )

    Pickler(file, express).dump(tree, protocol=4)


def _is_optimizer(found: Found) -> bool:
    tree = found.value
    if isinstance(tree.get(SCHEDULER, tree.get(MASTERS)), Mapping) or KEY in tree:
        return True
    if tensors := tensors_of(tree):
        known = [key for key in tensors if STATE_KEY.fullmatch(key)]
        return bool(known) and all(re.search(r"_\d+$", key) for key in tensors)
    # SGD saves nothing at all.
    return tree.keys() <= {NAME_TABLE} and "opt" in str(found).lower()


def _shapes(tree: Any) -> list[Shape | None]:
    accumulators = [
        (found, x) for key, x in tensors_of(tree).items() if (found := STATE_KEY.fullmatch(key))
    ]
    shapes = {found[1]: x.shape for found, x in accumulators if x.size > 1 and found[2] != "y"}
    return list(shapes.values())


def find_run(files: Mapping[Path, FileContents], context: ReadContext) -> RunContents:
    return Search(files, context, _is_optimizer, _shapes, SCALER_KEYS, NAME_TABLE).contents()
