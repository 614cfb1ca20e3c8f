"""What DeepSpeed's configuration and ZeRO's own entries tell of the optimizer and its loop.

`gradient_clipping` is 1.0 by default from DeepSpeed 0.19.3 on.
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

from msgspec import Struct

from polyopt.checkpoint.findings import Setting
from polyopt.checkpoint.info import Scaler
from polyopt.formats.arrays import Foreign
from polyopt.formats.schema import Count, Limit, Positive, PositiveCount, validated
from polyopt.frameworks.catalogue import LIBRARY_CLASSES
from polyopt.frameworks.load_options import ReadContext
from polyopt.frameworks.metadata import KEY
from polyopt.frameworks.torch.libraries import USE_MUON
from polyopt.frameworks.torch.state_dict import BOOKKEEPING, plain_value
from polyopt.model.dialect import NativeClass
from polyopt.options import NonNegative
from polyopt.trainers.deepspeed.folder import RESAVE, TITLE, Folder
from polyopt.trainers.deepspeed.muon import MUON
from polyopt.trainers.inputs import Inputs, unknown_layout
from polyopt.trainers.settings import Settings

ADAM, LION, ADAGRAD = (LIBRARY_CLASSES[f"deepspeed.{x}"] for x in ("Adam", "Lion", "Adagrad"))
_MODE = "adam_w_mode"
_LION_SETTINGS = {"lr", "betas", "weight_decay"}
_CLIPS_BY_DEFAULT_SINCE = [0, 19, 3]
# These build optimizers of their own, which delay updates or keep their state elsewhere.
_OTHER_ENGINES = {"zenflow": "ZenFlow", "super_offload": "SuperOffload"}


class _DynamicScaler(Struct):
    cur_scale: Positive
    scale_factor: Positive
    scale_window: PositiveCount
    cur_iter: Count
    last_overflow_iter: int


def read_config(folder: Folder, inputs: Inputs) -> Settings:
    """An engine that was given a file's path saves only that, so the user names the file too."""
    saved = folder.model.ds_config
    if isinstance(saved, Mapping):
        return Settings.of(f"{folder.model_path} (ds_config)", saved)
    return inputs.settings(PurePath(saved).name) if isinstance(saved, str) else Settings.of("", {})


def refuse_other_engines(config: Settings) -> None:
    zero = config.section("zero_optimization")
    for section in (zero, zero.section("offload_optimizer")):
        for key in _OTHER_ENGINES.keys() & section.listed:
            if section.raw(key) not in (None, False):
                sign = f"{section.name(key)} shows a run under {_OTHER_ENGINES[key]}"
                raise unknown_layout(TITLE, sign, RESAVE)


def _decouples(group: Mapping[str, Any], config: Settings, context: ReadContext) -> bool:
    """DeepSpeed's Adam does not save whether it is AdamW, which it is by default."""
    optimizer = config.section("optimizer")
    if optimizer.get("type", str, "").lower() == "adamw":
        return True
    stated = optimizer.section("params").get(_MODE, bool, group.get("decoupled_weight_decay"))
    matters = plain_value(group.get("weight_decay")) and _MODE not in context.options.get("set", {})
    assumed = Setting(_MODE, True, "assumed")
    if stated is None and matters and assumed not in context.findings.settings:
        context.findings.settings.append(assumed)
    return stated is not False


def own_class(
    groups: Sequence[dict[str, Any]],
    entries: Mapping[str, dict[str, Any]],
    config: Settings,
    context: ReadContext,
) -> NativeClass | None:
    """Return the class if it is DeepSpeed's own, and complete the groups as that is read."""
    settings, state = set[str]().union(*groups), set[str]().union(*entries.values())
    if KEY in settings or context.stated not in (None, ADAM, LION, ADAGRAD, MUON):
        return None
    if all(USE_MUON in group for group in groups):
        native = MUON
    elif "bias_correction" in settings:
        native = ADAM
    elif state >= {"step", "exp_avg"} and settings - BOOKKEEPING - {"step"} == _LION_SETTINGS:
        native = LION
    elif state == {"step", "exp_avg_sq"} and "amsgrad" in settings and "betas" not in settings:
        native = ADAGRAD
    else:
        return None
    for group in groups:
        if native is ADAM or (native is MUON and not group[USE_MUON]):
            group.setdefault("bias_correction", True)
            group[_MODE] = _decouples(group, config, context)
        step = group.pop("step", None)  # The fused classes once counted here.
        for entry in (entries[name] for name in group["params"]):
            if entry and step is not None:
                entry.setdefault("step", step)
            if native is LION:
                entry.pop("exp_avg_sq", None)  # The CPU class makes it, and never uses it.
    return native


def max_grad_norm(
    folder: Folder, wrapper: Mapping[str, Any], config: Settings, context: ReadContext
) -> float | None:
    """Stages 1 and 2 save their limit. Elsewhere only the configuration has it."""
    if "clip_grad" in wrapper:
        return float(validated(Limit, wrapper["clip_grad"], "clip_grad")) or None
    if not config:
        context.findings.omit(
            "clipping",
            "Any gradient clipping, which only DeepSpeed's configuration tells.",
            f"Name its file too ({folder.model.ds_config!r:.200}).",
        )
        return None
    version = [int(each) for each in re.findall(r"\d{1,9}", folder.model.ds_version)[:3]]
    default = 1.0 if version >= _CLIPS_BY_DEFAULT_SINCE else 0.0
    return float(config.get("gradient_clipping", NonNegative, default)) or None


def loss_scaler(wrapper: Mapping[str, Any], context: ReadContext) -> Scaler | None:
    saved = wrapper.get("loss_scaler")
    attributes = saved.attributes if isinstance(saved, Foreign) else {}
    if "scale_window" not in attributes:
        if (scale := attributes.get("cur_scale", 1)) != 1:
            context.findings.dropped.append(f"The static loss scale of {scale!r:.40}.")
        return None
    found = validated(_DynamicScaler, attributes, "loss_scaler")
    if attributes.get("delayed_shift", 1) != 1:
        context.findings.dropped.append(
            "The loss scaler's hysteresis, by which it bears some overflows before it backs off."
        )
    good = max(found.cur_iter - found.last_overflow_iter - 1, 0) % found.scale_window
    return Scaler(
        found.cur_scale, found.scale_factor, 1 / found.scale_factor, found.scale_window, good
    )


def batches(config: Settings, ranks: int) -> tuple[int | None, int | None]:
    """Return each rank's batch size and the accumulation, either of which the total may imply."""
    size = config.get("train_micro_batch_size_per_gpu", PositiveCount)
    accumulation = config.get("gradient_accumulation_steps", PositiveCount)
    if share := config.get("train_batch_size", PositiveCount, 0) // ranks:
        size = size or max(share // (accumulation or 1), 1)
        accumulation = accumulation or max(share // size, 1)
    return size, accumulation
