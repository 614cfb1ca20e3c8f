"""The plain, unified and flex layouts, each read as whole tensors by their keys in the model."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct

from polyopt.errors import CheckpointError, listing
from polyopt.formats.mapped_files import checked_shape, map_file, shard_path
from polyopt.formats.pickle_parser import Call, parse
from polyopt.formats.pieces import Piece, put_together, side_by_side
from polyopt.formats.refusals import blaming, damaged, quoted
from polyopt.formats.schema import Count, validated
from polyopt.formats.trees import TreeBuilder
from polyopt.frameworks.files import read, read_dict
from polyopt.frameworks.paddle.files import as_bfloat16
from polyopt.frameworks.paddle.layers import NAME_TABLE
from polyopt.frameworks.paddle.state_dict import KINDS, MASTERS, SCHEDULER, nested, split_keys
from polyopt.frameworks.raw import tensors_of
from polyopt.model.arrays import NumpyArray, Shape
from polyopt.trainers.inputs import Inputs, unknown_layout
from polyopt.trainers.paddlenlp.models import GATE_UP

TITLE = "PaddleNLP"
MASTER = "master"  # the key of the master weights in a tensor's state
UNIFIED_WEIGHTS = ("model.safetensors.index.json", "peft_model.safetensors.index.json")
UNIFIED_STATE = "optimizer.safetensors.index.json"
UNIFIED_MASTERS = "master_weights.safetensors.index.json"
PLAIN_WEIGHTS = re.compile(r"(?:lora_)?model_state(?:\.(\w+))?\.pdparams(?:\.index\.json)?")
FLEX = "model_state", "optimizer_state", "master_weight"
_RANKS = re.compile(r"(?:tp(\d+))?_?(?:pp(\d+))?_?(?:shard(\d+))?")
_SAVE_UNIFIED = "Have PaddleNLP save it again with unified_checkpoint=True"

States = dict[str, dict[str, NumpyArray]]  # by a tensor's key, then by the accumulator's name
ByRank = dict[str, dict[int, NumpyArray]]  # by name, then by tensor-parallel rank


@dataclass
class Tensors:
    weights: dict[str, NumpyArray]
    states: States | None  # None without an optimizer
    generated: dict[str, str] = field(default_factory=dict)


def _ranks(name: str, suffix: str | None) -> tuple[int, int, int]:
    if not (found := _RANKS.fullmatch(suffix or "")):
        raise unknown_layout(TITLE, f"{name!r} is one rank's share of the experts", _SAVE_UNIFIED)
    tp, pp, shard = (int(each or 0) for each in found.groups())
    return tp, pp, shard


def _by_rank(
    inputs: Inputs, pattern: re.Pattern[str], degrees: Sequence[int]
) -> dict[tuple[int, int, int], Any]:
    """Read one file for each rank. `degrees` are those of the training arguments."""
    files = {
        _ranks(k, x[1]): path for k, path in inputs.named.items() if (x := pattern.fullmatch(k))
    }
    if files:
        suffix = next(iter(files.values())).name
        stated = [
            n if re.search(rf"[._]{x}\d", suffix) else 1
            for x, n in zip(("tp", "pp", "shard"), degrees, strict=True)
        ]
        sizes = np.maximum(np.max(list(files), axis=0) + 1, stated)
        if len(files) != np.prod(sizes):
            raise CheckpointError(
                f"The run had {np.prod(sizes)} ranks that each saved a file like "
                f"{next(iter(files.values())).name!r}, but there are only "
                f"{listing(x.name for x in files.values())}. Copy the whole folder again."
            )
    return {rank: read_dict(files[rank]) for rank in sorted(files)}


def _in_halves(shape: Shape, pieces: Sequence[Piece]) -> list[Piece]:
    """Split fused pieces. Each rank holds its share of the gate projection, then of the up one."""
    return [
        ((*offsets[:-1], (at * shape[-1] + offsets[-1]) // 2), half)
        for offsets, array in pieces
        for at, half in enumerate(np.split(array, 2, axis=-1))
    ]


def _whole(
    tensors: Mapping[str, tuple[Shape, Sequence[Piece]]], key_of: Callable[[str], str]
) -> dict[str, NumpyArray]:
    def arranged(name: str, shape: Shape, pieces: Sequence[Piece]) -> Sequence[Piece]:
        cut = pieces and shape and pieces[0][1].shape[-1] != shape[-1] and shape != (1,)
        return _in_halves(shape, pieces) if cut and GATE_UP.fullmatch(key_of(name)) else pieces

    with blaming(TITLE):
        return put_together(
            {k: (shape, arranged(k, shape, x)) for k, (shape, x) in tensors.items()}
        )


def _merged(
    by_rank: ByRank, shapes: Mapping[str, Shape], key_of: Callable[[str], str] = str
) -> dict[str, NumpyArray]:
    """Join each tensor's shards along the axis in which they fall short of the whole."""
    tensors = {}
    for name, shards in by_rank.items():
        arrays = [shards[rank] for rank in sorted(shards)]
        whole = shapes.get(key_of(name))
        first = arrays[0]
        if first.shape == whole or first.shape == (1,) or (whole is None and len(arrays) == 1):
            tensors[name] = first.shape, [((0,) * first.ndim, first)]
            continue
        axes = [
            at
            for at in range(first.ndim)
            if whole and first.ndim == len(whole) and first.shape[at] != whole[at]
        ]
        if len(axes) == 1:
            tensors[name] = side_by_side(arrays, axes[0])
        if name not in tensors or tensors[name][0] != whole:
            sign = (
                f"{len(arrays)} shards of {name!r}, of shape {first.shape}, do not make a tensor "
                "of the model"
            )
            raise unknown_layout(
                TITLE, sign, f"Copy the whole folder again. If it is whole: {_SAVE_UNIFIED}"
            )
    return _whole(tensors, key_of)


def _states(by_rank: ByRank, weights: Mapping[str, NumpyArray]) -> States:
    """Join state that is named like `key/moment1_0`, and group it by key."""
    shapes, states = {key: x.shape for key, x in weights.items()}, States()
    for name, array in _merged(by_rank, shapes, lambda name: name.rpartition("/")[0]).items():
        key, _, accumulator = name.rpartition("/")
        states.setdefault(key, {})[accumulator.removesuffix("_0")] = as_bfloat16(array)
    return states


def plain(inputs: Inputs, degrees: Sequence[int], shapes: Mapping[str, Shape]) -> Tensors:
    """Read .pdparams and .pdopt files. Tensor-parallel shards need the whole model's `shapes`."""
    models = _by_rank(inputs, PLAIN_WEIGHTS, (*degrees[:2], 1))
    by_rank = defaultdict[str, Any](dict)
    state = defaultdict[str, Any](dict)
    tables = {}
    for (tp, pp, _), tree in models.items():
        tables[tp, pp] = {
            name: key for key, name in reversed(list(nested(tree, NAME_TABLE).items()))
        }
        for key, array in tensors_of(tree).items():
            by_rank[key][tp] = array
    weights = _merged(by_rank, shapes if any(tp for tp, _, _ in models) else {})
    generated = {
        key: f"{name}@{pp}" if pp else f"{name}"
        for (_, pp, _), x in models.items()
        for key, name in nested(x, NAME_TABLE).items()
    }
    optimizers = (
        {}
        if inputs.options.get("drop_optimizer")
        else _by_rank(inputs, re.compile(r"optimizer(?:\.(\w+))?\.pdopt"), degrees)
    )
    for (tp, pp, _), tree in optimizers.items():
        table = tables.get((tp, pp)) or tables.get((0, pp), {})
        tensors = tensors_of(tree)
        entries, unknown = split_keys(tensors.keys() - {SCHEDULER}, KINDS, table, None)
        masters = tensors_of(nested(tree, MASTERS))
        if lost := unknown + [name for name in (*entries, *masters) if name not in table]:
            sign = (
                f"the optimizer has {listing(sorted(lost), 3)}, and the file of weights names no "
                "such tensor"
            )
            raise unknown_layout(TITLE, sign, _SAVE_UNIFIED)
        for name, keys in entries.items():
            for accumulator, key in keys.items():
                state[f"{table[name]}/{accumulator}"][tp] = tensors[key]
        for name, array in masters.items():
            state[f"{table[name]}/{MASTER}"][tp] = array
    return Tensors(weights, _states(state, weights) if optimizers else None, generated)


def _undo_transposition(weights: dict[str, NumpyArray], state: ByRank) -> dict[str, NumpyArray]:
    """Undo PaddleFormers' transposition of a Linear's weight. It leaves the moments as they are."""

    def is_transposed(key: str, array: NumpyArray) -> bool:
        moment = next(iter(state.get(f"{key}/moment1_0", {}).values()), None)
        if array.ndim == 2 and moment is not None and array.shape[0] != array.shape[1]:
            return bool(moment.shape == array.shape[::-1])
        if array.ndim == 2 and key.endswith((".qkv_proj.weight", ".up_gate_proj.weight")):
            return bool(array.shape[0] > array.shape[1])  # Most models leave these as they are.
        return array.ndim == 2 and (
            key.endswith(("_proj.weight", ".gate.weight")) or ".lora_" in key
        )

    return {key: x.T if is_transposed(key, x) else x for key, x in weights.items()}


def unified(inputs: Inputs, degrees: Sequence[int], expects_masters: bool) -> Tensors:
    """Read the safetensors files of `unified_checkpoint=True`."""
    named, state = inputs.named, defaultdict[str, Any](dict)
    index = {} if inputs.options.get("drop_optimizer") else inputs.json(UNIFIED_STATE) or {}
    if index.get("ckpt_quant_stage", "O0") != "O0":
        raise unknown_layout(
            TITLE,
            "its optimizer state is quantized",
            "Have PaddleNLP save it again with ckpt_quant_stage='O0'",
        )
    if index.get("master_weights") and UNIFIED_MASTERS not in named and expects_masters:
        raise CheckpointError(
            f"{UNIFIED_STATE} promises master weights, and {UNIFIED_MASTERS} is missing. Copy the "
            "whole folder again."
        )
    for stem, name, accumulator in (
        ("optimizer", UNIFIED_STATE, ""),
        ("master_weights", UNIFIED_MASTERS, f"/{MASTER}"),
    ):
        if "weight_map" in index and name in named:
            trees = {(0, 0, 0): read_dict(named[name])}
        elif index:
            trees = _by_rank(inputs, re.compile(rf"{stem}(?:\.(\w+))?\.safetensors"), degrees)
        else:
            trees = {}
        for (tp, _, _), tree in trees.items():
            for key, array in tree.items():
                state[key + accumulator][tp] = array
    contents = read(next(named[x] for x in (*UNIFIED_WEIGHTS, UNIFIED_MASTERS) if x in named))
    weights = {key: as_bfloat16(x) for key, x in contents.tree.items()}
    if contents.metadata.get("format") == "pt":
        weights = _undo_transposition(weights, state)
    return Tensors(weights, _states(state, weights) if index else None)


class _FlexRecord(Struct, kw_only=True):
    global_offset: tuple[Count, ...]
    is_flattened: Any = False
    flattened_range: list[Any] | None = None  # a slice's arguments

    @property
    def start(self) -> int:
        """Where a flattened piece begins among the elements of its shard."""
        if not self.is_flattened:
            return 0
        return validated(Count, next(iter(self.flattened_range or ()), None), "flattened_range")


class _FlexIndex(_FlexRecord, kw_only=True):
    tensor_key: str
    replica_id: Any = None


class _FlexPiece(_FlexRecord, kw_only=True):
    local_shape: tuple[Count, ...]
    global_shape: tuple[Count, ...] | None = None


class _FlexFile(Struct):
    storage_metadata: dict[Any, str]
    state_dict_metadata: dict[str, Annotated[list[_FlexPiece], Meta(min_length=1)]]


class _FlexMetadata(TreeBuilder):
    """Reads the records as dictionaries, and an index as its name, offsets and start."""

    def convert_call(self, call: Call) -> Any:
        if call.name == "builtins.slice":
            return self.build(call.args)
        if ".metadata." not in call.name:
            return super().convert_call(call)
        found = self.build(call.state)
        if not call.name.endswith(".LocalTensorIndex"):
            return found
        index = validated(_FlexIndex, found, "an index of storage_metadata")
        return index.tensor_key, index.global_offset, index.start, index.replica_id


def _flex_tensor(
    key: str, records: Sequence[_FlexPiece], places: Mapping[Any, str], files: Mapping[str, Any]
) -> tuple[Shape, list[Piece]]:
    runs: dict[tuple[Shape, Shape], dict[int, NumpyArray]] = defaultdict(dict)
    for each in records:
        name = places.get((key, each.global_offset, each.start))
        if name is None or key not in files[name]:
            raise damaged(f"a piece of {quoted(key)} is missing")
        runs[each.global_offset, each.local_shape][each.start] = files[name][key]
    pieces, rank = [], len(records[0].local_shape)
    for (offsets, lengths), run in runs.items():
        fits = len(offsets) == len(lengths) == rank
        if not fits or sum(each.size for each in run.values()) != math.prod(lengths):
            raise damaged(f"a piece of {quoted(key)} does not fit its shape {lengths}")
        parts = [run[start] for start in sorted(run)]
        whole = np.concatenate(parts, axis=None) if len(parts) > 1 else parts[0]
        pieces.append((offsets, whole.reshape(lengths)))
    ends = np.max([np.add(offsets, x.shape) for offsets, x in pieces], axis=0)
    return checked_shape(records[0].global_shape or tuple(map(int, ends))), pieces


def _flex_part(folder: Path) -> dict[str, NumpyArray]:
    indexes = sorted(folder.glob("*.metadata"))
    if len(indexes) != 1:
        raise unknown_layout(
            TITLE,
            f"{str(folder)!r} has {len(indexes)} files of metadata",
            "Copy the folder of one step again",
        )
    with blaming(indexes[0]):
        data = map_file(indexes[0])
        metadata = validated(_FlexFile, _FlexMetadata(len(data)).build(parse(data).root))
        stored = metadata.storage_metadata.items()
        places = {index[:3]: name for index, name in stored if isinstance(index, tuple)}
        files = {
            name: tensors_of(read_dict(shard_path(folder, name))) for name in set(places.values())
        }
        tensors = {
            key: _flex_tensor(key, records, places, files)
            for key, records in metadata.state_dict_metadata.items()
        }
    return _whole(tensors, lambda name: re.sub(r"\.(\w+_0)$", "", name))


def flex(inputs: Inputs) -> Tensors:
    """Read the three folders of a flex checkpoint."""
    weights, states = _flex_part(inputs.named[FLEX[0]]), States()
    if FLEX[1] not in inputs.named or inputs.options.get("drop_optimizer"):
        return Tensors(weights, None)
    for folder in filter(None, map(inputs.named.get, FLEX[1:])):
        for name, array in _flex_part(folder).items():
            key, _, accumulator = name.rpartition(".")
            states.setdefault(key, {})[
                MASTER if accumulator == "w_0" else accumulator.removesuffix("_0")
            ] = array
    return Tensors(weights, states)
