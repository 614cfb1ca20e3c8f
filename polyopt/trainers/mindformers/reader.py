"""Read a folder of safetensors that MindFormers saved, and the YAML file of its run."""

import ast
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct

from polyopt.checkpoint.info import Scaler, Training
from polyopt.errors import CheckpointError
from polyopt.formats import schema
from polyopt.formats.mapped_files import checked_shape, map_file, shard_path
from polyopt.formats.pieces import Piece, put_together
from polyopt.formats.refusals import RefusalError, blaming, damaged, quoted
from polyopt.formats.schema import validated
from polyopt.frameworks.files import read as read_file
from polyopt.frameworks.files import read_dict
from polyopt.frameworks.mindspore import FRAMEWORK
from polyopt.frameworks.raw import AVERAGE_FILE, FileContents, tensors_of
from polyopt.options import NonNegative, Positive, PositiveCount
from polyopt.trainers.inputs import CONFIG, Inputs, RawRun
from polyopt.trainers.mindformers import models, muon
from polyopt.trainers.mindformers.config import config_in
from polyopt.trainers.mindformers.optimizer_config import NAME, apply_settings
from polyopt.trainers.mindformers.yaml_file import SUFFIXES, read_settings
from polyopt.trainers.settings import Settings

COMMON = "common.json"
_METADATA = "metadata.json"
_LATEST = "latest_checkpointed_iteration.txt"
_SHARD = re.compile(r"(?:.*-)?(model|opt)-(\d{7})-(\d{7})\.safetensors")
_RANDOM_STATE = re.compile(r".*(dropout|drop)\w*\.(seed|offset)")
_MODEL_KEYS: dict[str, Any] = {
    "head_dim": PositiveCount,
    "num_attention_heads": PositiveCount,
} | dict.fromkeys(models.LAYOUT_KEYS, bool)


class _Chunk(Struct):
    global_offset: tuple[schema.Count]  # its number among the equal parts of its tensor, in C order


class _Tensor(Struct):
    global_shape: tuple[schema.Count, ...]
    axis_fragmentations: tuple[schema.PositiveCount, ...] | None
    chunk: list[_Chunk]


class _Place(Struct):
    file_name: str


class _Metadata(Struct):
    # Each key is the text of a tuple, with a tensor's name and its chunk's offset.
    storage_data: dict[str, Annotated[list[_Place], Meta(min_length=1)]]
    state_dict_metadata: dict[str, _Tensor]


def _pieces(
    key: str, entry: _Tensor, places: Mapping[str, str], files: Mapping[str, Any]
) -> list[Piece]:
    pieces, cuts = [], entry.axis_fragmentations or ()
    for chunk in entry.chunk:
        if (name := places.get(repr((key, chunk.global_offset)))) is None:
            raise damaged(f"it does not say where {quoted(key)} is stored")
        if (array := files[name].get(key)) is None:
            continue
        (number,) = chunk.global_offset
        if entry.global_shape and (len(cuts) != array.ndim or number >= math.prod(cuts)):
            raise damaged(f"a piece of {quoted(key)} does not fit its axis_fragmentations")
        place = np.unravel_index(number, cuts) if entry.global_shape else ()
        offsets = tuple(int(at) * n for at, n in zip(place, array.shape, strict=False))
        pieces.append((offsets, array))
    return pieces


def _place_key(text: str) -> str:
    """Return a key of `storage_data` as Python prints it."""
    try:
        return repr(ast.literal_eval(text[:4096]))
    except (MemoryError, SyntaxError, TypeError, ValueError):
        raise damaged(f"{quoted(text)} names no chunk") from None


def _sharded(folder: Path, saved: Mapping[str, Any]) -> dict[str, Any]:
    with blaming(folder / _METADATA):
        metadata = validated(_Metadata, saved)
        places = {_place_key(key): x[0].file_name for key, x in metadata.storage_data.items()}
        files = {x: tensors_of(read_dict(shard_path(folder, x))) for x in set(places.values())}
        tensors = {}
        for key, entry in metadata.state_dict_metadata.items():
            pieces = _pieces(key, entry, places, files)
            # The metadata also lists the accumulated gradients, which are not saved.
            if pieces or not key.startswith("accu_grads."):
                tensors[key] = checked_shape(entry.global_shape), pieces
        unlisted = {k: x for tree in files.values() for k, x in tree.items() if k not in tensors}
        return unlisted | put_together(tensors)


def _tree(inputs: Inputs) -> dict[str, Any]:
    named = inputs.named
    if metadata := inputs.json(_METADATA):
        return _sharded(named[_METADATA].parent, metadata)
    shards = [found for name in named if (found := _SHARD.fullmatch(name))]
    if any(int(each[3]) > 1 for each in shards):
        raise CheckpointError(
            f"{shards[0][0]!r} is one of {int(shards[0][3])} ranks' files, and {_METADATA}, which "
            "says how they fit together, is missing. Copy the whole folder again."
        )
    return {key: x for each in shards for key, x in read_dict(named[each[0]]).items()}


def _latest(inputs: Inputs) -> Inputs:
    path = inputs.named[_LATEST]
    with blaming(path):
        if not (text := bytes(map_file(path)[:64]).strip()).isdigit():
            raise RefusalError("must hold the number of a step", "Name that step's folder")
        folder = shard_path(path.parent, f"iteration_{int(text):08d}")
    others = [each for each in inputs.paths if each not in (path, path.parent)]
    return Inputs([folder, *others], inputs.options, FRAMEWORK)


def _layout_settings(inputs: Inputs, section: Settings) -> dict[str, Any]:
    """Return the settings that decide fused layouts. The YAML file overrides config.json."""
    sources = inputs.settings(CONFIG), section
    return {
        k: each.get(k, hint) for each in sources for k, hint in _MODEL_KEYS.items() if k in each
    }


def read(inputs: Inputs) -> RawRun | None:
    inputs = _latest(inputs) if _LATEST in inputs.named else inputs
    in_folder = any(map(_SHARD.fullmatch, inputs.named))
    has_settings = any(each.name.endswith(SUFFIXES) for each in inputs.paths)
    if not in_folder and not (
        has_settings and inputs.framework_of(inputs.contents.values()) is FRAMEWORK
    ):
        return None
    files = (
        {inputs.paths[0]: FileContents(FRAMEWORK.name, _tree(inputs), {})}
        if in_folder
        else inputs.contents
    )
    files = {
        file: each._replace(
            tree={k: x for k, x in each.tree.items() if not _RANDOM_STATE.fullmatch(k)}
        )
        for file, each in files.items()
    }
    momenta = {k: x for each in files.values() for k, x in muon.take_momenta(each.tree).items()}
    if average := inputs.named.get(f"{AVERAGE_FILE}.ckpt"):
        files[average] = read_file(average)
    settings = read_settings([x for name, x in inputs.named.items() if name.endswith(SUFFIXES)])
    saved, common = inputs.saved(files), inputs.settings(COMMON)
    contents = saved.contents
    shapes = {key: x.shape for key, x in saved.contents.weights.items()}
    section = (settings or Settings.of(NAME, None)).section("model").section("model_config")
    contents.config = config_in(inputs.json(CONFIG), section)
    contents.layers = {
        k: layer for k, shape in shapes.items() if (layer := models.layer_of(k, shape))
    }
    contents.fusions = models.fusions(shapes, _layout_settings(inputs, section))
    contents.training = Training(
        NAME, epoch=common.get("epoch_num", NonNegative, contents.training.epoch)
    )
    if (scale := common.get("loss_scale", Positive, 1)) != 1:
        contents.scaler = Scaler(scale)
    if contents.optimizer is not None and not inputs.options.get("drop_optimizer"):
        apply_settings(saved, settings, momenta)
    return saved
