"""Read a folder of safetensors that MindFormers saved, and the YAML file of its run."""

import ast
import contextlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from polyopt.checkpoint.contents import Scaler, Training, checked
from polyopt.checkpoint.formats.mapping import checked_shape, map_file, member
from polyopt.checkpoint.formats.pieces import put_together
from polyopt.checkpoint.formats.refusals import blaming, check_limit, damaged, quoted
from polyopt.errors import MALFORMED, CheckpointError, listing
from polyopt.frameworks.catalogue import LIBRARY_CLASSES, find_class
from polyopt.frameworks.files import read as read_file
from polyopt.frameworks.mindspore import FRAMEWORK
from polyopt.frameworks.mindspore.schedulers import formers_schedule
from polyopt.frameworks.parts import AVERAGE_FILE, Contents
from polyopt.trainers.inputs import CONFIG, Inputs, Saved, unknown_layout
from polyopt.trainers.mindformers import models

NAME, TITLE = "mindformers", "MindFormers"
COMMON, _METADATA, _LATEST = "common.json", "metadata.json", "latest_checkpointed_iteration.txt"
ADAMW, _FUSED = (LIBRARY_CLASSES[f"{NAME}.{name}"] for name in ("AdamW", "FusedAdamW"))
_SHARD = re.compile(r"(?:.*-)?(model|opt)-(\d{7})-(\d{7})\.safetensors")
_RANDOM_STATE = re.compile(r".*(dropout|drop)\w*\.(seed|offset)")
_LARGEST_YAML = 2**20


def _sharded(folder: Path, metadata: Mapping[str, Any]) -> dict[str, Any]:
    """A chunk's offset is its number among the equal parts of its tensor, in C order."""
    with blaming(folder / _METADATA):
        places = {
            ast.literal_eval(key[:4096]): x[0]["file_name"]
            for key, x in metadata["storage_data"].items()
        }
        files = {name: read_file(member(folder, name)).tree for name in set(places.values())}
        tensors = {}
        for key, entry in metadata["state_dict_metadata"].items():
            shape, cuts, pieces = (
                checked_shape(entry["global_shape"]),
                entry["axis_fragmentations"],
                [],
            )
            for (number,) in (chunk["global_offset"] for chunk in entry["chunk"]):
                if (array := files[places[key, (number,)]].get(key)) is not None:
                    place = np.unravel_index(number, cuts) if shape else ()
                    pieces.append(
                        (
                            tuple(int(at) * n for at, n in zip(place, array.shape, strict=True)),
                            array,
                        )
                    )
            # The metadata also lists the accumulated gradients, which are not saved.
            if pieces or not key.startswith("accu_grads."):
                tensors[key] = shape, pieces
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
    return {key: x for each in shards for key, x in read_file(named[each[0]]).tree.items()}


def _settings(inputs: Inputs) -> dict[str, Any]:
    files = [path for name, path in inputs.named.items() if name.endswith((".yaml", ".yml"))]
    if len(files) > 1:
        raise CheckpointError(
            f"{listing(x.name for x in files)} are several YAML files. Keep the run's own."
        )
    for path in files:
        with blaming(path):
            check_limit(len(data := map_file(path)), _LARGEST_YAML, "bytes of YAML")
            try:
                return {**yaml.safe_load(bytes(data))}
            except yaml.YAMLError as error:
                raise damaged(quoted(error)) from None
    return {}


def _number(value: Any) -> Any:
    """YAML 1.1 reads 1e-8 as text."""
    if isinstance(value, list):
        return tuple(float(each) for each in value[:8])
    return (
        float(value) if isinstance(value, str) and re.fullmatch(r"[\d.]+e-?\d+", value) else value
    )


def _take_recipe(saved: Saved, settings: Mapping[str, Any]) -> None:
    parts, context = saved.parts, saved.context
    given, rate, wrapper = (
        {key: _number(x) for key, x in (settings.get(name) or {}).items()}
        for name in ("optimizer", "lr_schedule", "runner_wrapper")
    )
    fused = any(key.startswith("exp_avg.") for key in parts.optimizer)
    own, kind = _FUSED if fused else ADAMW, given.get("type", "AdamW")
    if kind not in ("AdamW", "AdamWeightDecay") and not context.stated:
        raise unknown_layout(
            TITLE, f"the optimizer is {quoted(kind)}", "Pass --drop-optimizer to move the weights"
        )
    parts.native = own if kind == "AdamW" else find_class("mindspore.AdamWeightDecay")
    parts.undecayed = models.undecayed
    parts.arguments = {key: x for key, x in given.items() if key in parts.native.dialect.arguments}
    if settings.get("grouped_lr_schedule") or settings.get("layer_scale"):
        raise unknown_layout(
            TITLE,
            "its groups have schedules of their own",
            "Leave the YAML file out, and pass --group",
        )
    if "learning_rate" in rate:
        parts.arguments["learning_rate"] = rate["learning_rate"]
        with contextlib.suppress(*MALFORMED):
            schedule = formers_schedule(rate["type"], rate)
            parts.schedule = lambda base: schedule
    if settings and wrapper.get("use_clip_grad", True):
        parts.max_grad_norm = float(wrapper.get("max_grad_norm", 1.0))
    if not settings:
        context.findings.assumed.append(
            f"The optimizer was {own} and nothing was clipped. The run's YAML file would tell: "
            "name it beside the folder."
        )


def _latest(inputs: Inputs) -> Inputs:
    path = inputs.named[_LATEST]
    with blaming(path):
        folder = member(path.parent, f"iteration_{int(bytes(map_file(path)[:64])):08d}")
    others = [each for each in inputs.paths if each not in (path, path.parent)]
    return Inputs([folder, *others], inputs.hints, FRAMEWORK)


def read(inputs: Inputs) -> Saved | None:
    inputs = _latest(inputs) if _LATEST in inputs.named else inputs
    in_folder = any(map(_SHARD.fullmatch, inputs.named))
    has_settings = any(each.name.endswith((".yaml", ".yml")) for each in inputs.paths)
    if not in_folder and not (
        has_settings and inputs.framework_of(inputs.contents.values()) is FRAMEWORK
    ):
        return None
    files = (
        {inputs.paths[0]: Contents(FRAMEWORK.name, _tree(inputs), {})}
        if in_folder
        else inputs.contents
    )
    files = {
        file: each._replace(
            tree={k: x for k, x in each.tree.items() if not _RANDOM_STATE.fullmatch(k)}
        )
        for file, each in files.items()
    }
    if average := inputs.named.get(f"{AVERAGE_FILE}.ckpt"):
        files[average] = read_file(average)
    saved, settings, common = inputs.saved(files), _settings(inputs), inputs.json(COMMON) or {}
    parts, shapes = saved.parts, {key: x.shape for key, x in saved.parts.weights.items()}
    parts.config = inputs.json(CONFIG)
    config = (parts.config or {}) | ((settings.get("model") or {}).get("model_config") or {})
    parts.layers = {k: layer for k, shape in shapes.items() if (layer := models.layer_of(k, shape))}
    parts.fusions = models.fusions(shapes, config)
    total = (settings.get("lr_schedule") or {}).get("total_steps") or 0
    counters = {
        "epoch": common.get("epoch_num", parts.training.epoch),
        "total_steps": max(total, 0) or None,
    }
    parts.training = checked(Training, {"trainer": NAME, **counters})
    if common.get("loss_scale") not in (None, 1):
        parts.scaler = checked(Scaler, {"scale": common["loss_scale"]})
    if parts.optimizer is not None and not inputs.hints.get("drop_optimizer"):
        _take_recipe(saved, settings)
    return saved
