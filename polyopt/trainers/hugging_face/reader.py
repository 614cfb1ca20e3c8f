"""Read a Trainer's folder, or any torch run that comes with a config.json.

The optimizer's file has indices, and does not say what was frozen. That is inferred from the
shapes, from another step's checkpoint beside it, or from norms and biases that still have their
first values.
"""

import contextlib
import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from polyopt.checkpoint.info import Lora
from polyopt.errors import CheckpointError, listing
from polyopt.formats.arrays import Deferred, Stacked
from polyopt.formats.blocks import same_values
from polyopt.frameworks.files import read_dict
from polyopt.frameworks.load_options import ReadContext
from polyopt.frameworks.raw import RunContents
from polyopt.frameworks.torch import FRAMEWORK
from polyopt.model.arrays import NumpyArray, Shape
from polyopt.options import Count, Fraction, NonNegative, Positive, PositiveCount
from polyopt.schedules import Schedule
from polyopt.trainers import arguments
from polyopt.trainers.arguments import NamedSchedule
from polyopt.trainers.deepspeed import reader as deepspeed
from polyopt.trainers.hugging_face.model import (
    ADAPTER_CONFIG,
    ADAPTER_PREFIX,
    ModelBuildError,
    ModelInfo,
    ModelTensor,
    fusions,
    model_describer,
    with_adapters,
)
from polyopt.trainers.inputs import CONFIG, Inputs, RawRun, unknown_layout
from polyopt.trainers.model_config import lora_in
from polyopt.trainers.settings import Settings

NAME = "transformers"
_WEIGHTS = re.compile(r"(adapter_|pytorch_)?model\.(safetensors|bin)(\.index\.json)?")
_ADAPTER_NAME = re.compile(r"(\.modules_to_save)?\.default(?=\.|$)")
_OTHER_ADAPTERS = (
    "use_dora",
    "rank_pattern",
    "alpha_pattern",
    "lora_bias",
    "target_parameters",
    "layer_replication",
    "trainable_token_indices",
)
# The function behind each of the LambdaLRs that `get_scheduler` makes.
_FUNCTIONS = {
    "_get_constant_schedule_with_warmup_lr_lambda": "constant_with_warmup",
    "_get_linear_schedule_with_warmup_lr_lambda": "linear",
    "_get_cosine_schedule_with_warmup_lr_lambda": "cosine",
    "_get_cosine_with_hard_restarts_schedule_with_warmup_lr_lambda": "cosine_with_restarts",
    "_get_polynomial_decay_schedule_with_warmup_lr_lambda": "polynomial",
    "_get_inverse_sqrt_schedule_lr_lambda": "inverse_sqrt",
    "_get_cosine_with_min_lr_schedule_with_warmup_lr_rate_lambda": "cosine_warmup_with_min_lr",
    "_get_wsd_scheduler_lambda": "warmup_stable_decay",
    "_get_constant_lambda": "constant",
}
_SCHEDULE_OPTIONS: dict[str, Any] = {
    "num_cycles": Positive,
    "lr_end": NonNegative,
    "power": NonNegative,
    "timescale": PositiveCount,
    "min_lr": NonNegative,
    "min_lr_rate": NonNegative,
    "min_lr_ratio": NonNegative,
    "warmup_lr_rate": NonNegative,
    "num_stable_steps": Count,
    "num_decay_steps": Count,
    "warmup_type": str,
    "decay_type": str,
}


def live_schedule(function: Any, base: float) -> Schedule | None:
    """Return the schedule of a live function, if transformers made it."""
    inner = getattr(function, "func", function)
    given = getattr(function, "keywords", {})
    if getattr(inner, "__module__", "") != "transformers.optimization":
        return None
    if inner.__name__ not in _FUNCTIONS:
        return None
    steps = given.get("num_warmup_steps", 0), given.get("num_training_steps", 0)
    return NamedSchedule(_FUNCTIONS[inner.__name__], *steps, given).schedule(
        given.get("lr_init", base)
    )


def _schedule_options(given: Settings, context: ReadContext) -> dict[str, Any]:
    key = "lr_scheduler_kwargs"
    if isinstance(text := given.raw(key), str):  # The command line gives them as JSON.
        try:
            options = Settings.of(given.name(key), {**json.loads(text)})
        except (RecursionError, TypeError, ValueError):
            raise given.unfit(key, "a JSON object") from None
    else:
        options = given.section(key)
    options.check_keys(_SCHEDULE_OPTIONS, context)
    return {name: options.get(name, x) for name, x in _SCHEDULE_OPTIONS.items() if name in options}


def _named_schedule(given: Settings, total: int, context: ReadContext) -> NamedSchedule:
    kind = given.get("lr_scheduler_type", str, "linear")
    warmup = given.get("warmup_steps", NonNegative, 0)
    ratio = warmup or given.get("warmup_ratio", Fraction, 0)
    steps = int(warmup) if warmup >= 1 else math.ceil(total * ratio)
    takes_options = kind in (*_FUNCTIONS.values(), "cosine_with_min_lr")
    options = _schedule_options(given, context) if takes_options else {}
    return NamedSchedule(kind, steps, total, options)


def _lora(adapter: Settings) -> Lora:
    unsupported = [key for key in _OTHER_ADAPTERS if adapter.raw(key)]
    if adapter.raw("peft_type") != "LORA":
        unsupported.append("peft_type")
    if adapter.get("bias", str, "none") != "none":
        unsupported.append("bias")
    if unsupported:
        sign = f"the adapter has {adapter.quoted(unsupported[0])}, and only plain LoRA is read"
        raise unknown_layout("peft", sign, "Name its checkpoint files alone, with --order FILE")
    return lora_in(adapter, "use_rslora")


def _assembled(shape: Shape, pieces: Sequence[tuple[NumpyArray, Sequence[Any]]]) -> NumpyArray:
    whole = np.empty(math.prod(shape), pieces[0][0].dtype)
    for array, (offset, lengths, strides) in pieces:
        steps = [each * whole.itemsize for each in strides]
        np.ndarray(lengths, whole.dtype, whole, offset * whole.itemsize, steps)[...] = array
    return whole.reshape(shape)


def _joined(shape: Shape, pieces: Sequence[tuple[NumpyArray, Sequence[Any]]]) -> Deferred:
    """Stacked experts are assembled one at a time, so that each can be written on its own."""
    size, by_expert = math.prod(shape[1:]), defaultdict(list)
    for array, (offset, lengths, strides) in pieces:
        last = offset + sum((n - 1) * step for n, step in zip(lengths, strides, strict=True))
        if len(shape) != 3 or offset // size != last // size:
            return Deferred(shape, array.dtype, partial(_assembled, shape, pieces))
        by_expert[offset // size].append((array, (offset % size, lengths, strides)))
    return Stacked([_joined(shape[1:], by_expert[at]) for at in range(shape[0])])


def _as_live(saved: Mapping[str, Any], description: ModelInfo) -> dict[str, Any]:
    """Return the tensors as the live model has them, which is how the optimizer saw them."""
    shapes = {name: each.shape for each in description.tensors for name in each.names}
    live, pieces = {}, defaultdict(list)
    for key, array in saved.items():
        name, *place = description.places.get(key, [key])
        if place and tuple(place[1]) == array.shape:
            pieces[name].append((array, place))
        else:
            live[key if place else name] = array
    for name, own in pieces.items():
        if sum(array.size for array, _ in own) != math.prod(shapes[name]):
            raise ModelBuildError(f"the files lack some of the pieces of {name!r}")
        live[name] = _joined(shapes[name], own)
    return live


def _apply_model(
    contents: RunContents, live: Mapping[str, Any], tensors: Sequence[ModelTensor], prefix: str = ""
) -> None:
    """Put the weights into the model's order, with its ties and layers."""
    ordered, undecayed = dict[str, Any](), set[str]()
    for each in tensors:
        keys = [prefix + name for name in each.names]
        if not (present := [key for key in keys if key in live]):
            if each.parameter and not prefix:
                raise ModelBuildError(
                    f"the model of {CONFIG} has {keys[0]!r}, and the files do not"
                )
            continue
        # FSDP saves a copy for each name of a tied tensor.
        first, *others = map(live.__getitem__, present)
        if all(each is first or same_values(each, first) for each in others):
            ordered |= dict.fromkeys(keys, first)
        else:
            ordered |= {key: live[key] for key in present}
        if each.layer != "unstated":
            contents.layers |= dict.fromkeys(present, each.layer)
        contents.names |= zip(keys, each.names, strict=True)
        if not each.decays:
            undecayed.update(keys)
    if prefix and (unplaced := live.keys() - ordered.keys()):
        raise ModelBuildError(f"the base model has no place for {listing(sorted(unplaced))}")
    contents.weights = ordered | {k: x for k, x in live.items() if k not in ordered}
    contents.ordered = True
    contents.trainer.undecayed = lambda weight: weight.keys[0] in undecayed


def _looks_untrained(array: Any) -> bool:
    """Training rarely leaves a float32 tensor constant, or exactly representable in float16."""
    if not isinstance(array, np.ndarray) or array.dtype != np.float32 or array.size < 4:
        return False
    return bool(
        np.ptp(array) == 0 or not (array.reshape(-1)[: 2**16].view(np.uint32) & 0x1FFF).any()
    )


def _find_frozen(
    contents: RunContents, folder: Path, description: ModelInfo
) -> tuple[set[str], str]:
    """Find frozen tensors, which the folder does not name, by what they hold."""
    weights = contents.weights
    beside = []
    if folder.name.startswith("checkpoint-"):
        beside = sorted(x for x in folder.parent.glob("checkpoint-*") if x != folder and x.is_dir())
    for other in beside:
        with contextlib.suppress(CheckpointError, ModelBuildError, StopIteration):
            file = next(x for x in sorted(other.iterdir()) if _WEIGHTS.fullmatch(x.name))
            then = _as_live(read_dict(file), description)
            same = {
                k
                for k, x in then.items()
                if k in weights and same_values(np.asarray(x), np.asarray(weights[k]))
            }
            if len(same) < len(then):
                return same, f"it is the same in {other.name}"
    blocks = defaultdict(list)
    for key in weights:
        numbered = re.match(r".*?\.\d+\.", key)
        blocks[numbered[0] if numbered else key.rpartition(".")[0]].append(key)
    vectors = {
        name: [k for k in keys if weights[k].ndim == 1] or keys for name, keys in blocks.items()
    }
    untrained = [
        name for name, keys in vectors.items() if all(_looks_untrained(weights[k]) for k in keys)
    ]
    return {
        key for name in untrained for key in blocks[name]
    }, "its block's vectors show no training"


def _describe_model(
    saved: RawRun, inputs: Inputs, describe: Any, adapter: Mapping[str, Any] | None
) -> None:
    """Complete `saved` with the order, ties and layers of the model that transformers builds."""
    contents = saved.contents
    query: dict[str, Any] = {"config": contents.config, "keys": list(contents.weights)}
    if (head := contents.weights.get("lm_head.weight")) is not None:
        shared = contents.weights.get("shared.weight", head)
        query["own_head"] = shared is not head and not same_values(shared, head)
    if adapter and contents.lora:
        named = inputs.settings(ADAPTER_CONFIG).section("auto_mapping").raw("base_model_class")
        query |= {
            "base": contents.lora.base,
            "task": adapter.get("task_type"),
            "class": named,
            "keys": [],
        }
        if not (contents.config or contents.lora.base):
            raise ModelBuildError(f"the adapter names no base model, whose {CONFIG} is needed")
    description: ModelInfo = describe(query)
    contents.config = description.config
    if contents.lora:
        _apply_model(
            contents,
            contents.weights,
            list(with_adapters(description.tensors, contents.lora.rank)),
            ADAPTER_PREFIX,
        )
        heads = [
            x
            for k, x in contents.weights.items()
            if k.endswith(("classifier.weight", "score.weight"))
        ]
        if heads and len(contents.config.get("id2label") or "01") != heads[0].shape[0]:
            contents.config |= {
                "id2label": {str(at): f"LABEL_{at}" for at in range(heads[0].shape[0])},
                "label2id": None,
            }
    else:
        _apply_model(contents, _as_live(contents.weights, description), description.tensors)
        contents.trainer.untouched = partial(
            _find_frozen, contents, inputs.named[CONFIG].parent, description
        )
    contents.fusions = fusions(description.config, contents.weights)
    saved.context.findings.assumed.append(
        f"The model is the one that the installed transformers builds from {CONFIG}."
    )


def _as_peft_saves(contents: RunContents) -> None:
    """DeepSpeed saves the live model, which has the adapter's name in its keys, and buffers."""
    kept = {
        key: _ADAPTER_NAME.sub("", key) for key in contents.weights if _ADAPTER_NAME.search(key)
    }
    contents.weights = {name: contents.weights[key] for key, name in kept.items()}
    for tree in contents.optimizers:
        tree["state"] = {kept.get(key, key): each for key, each in tree["state"].items()}
        for group in tree["param_groups"]:
            group["params"] = [kept.get(key, key) for key in group["params"]]


def _apply_arguments(saved: RawRun, inputs: Inputs, by_engine: bool) -> None:
    """Under DeepSpeed the engine clips, and may have a scheduler, whatever the arguments say."""
    contents, facts = saved.contents, saved.contents.trainer
    given = arguments.read_pickled(inputs, arguments.ARGUMENTS_PICKLE, arguments.ARGUMENTS_JSON)
    limit = facts.max_grad_norm
    arguments.apply_arguments(saved, NAME, given, inputs.settings(arguments.TRAINER_STATE))
    if by_engine:
        facts.max_grad_norm = limit
        if facts.position is not None:
            return
    # The arguments that `convert` writes name no schedule where its code builds one.
    if "lr_scheduler_type" in given or (given and not saved.context.report):
        found = _named_schedule(given, contents.training.total_steps or 0, saved.context)
        arguments.apply_schedule(saved, given, found)
    if given:
        facts.position = None if contents.schedulers else contents.training.step


def read(inputs: Inputs) -> RawRun | None:
    names = inputs.named.keys()
    if not names & {CONFIG, ADAPTER_CONFIG, arguments.TRAINER_STATE, arguments.ARGUMENTS_PICKLE}:
        return None
    weights_alone = inputs.options.get("drop_optimizer")
    shards = [name for name in names if re.fullmatch(r"rank\d+-of-\d+-.*", name)]
    if shards and not weights_alone:
        sign = f"{shards[0]!r} holds the optimizer in the shards of XLA"
        raise unknown_layout("the Trainer", sign, "Pass --drop-optimizer to move the weights")
    adapter = inputs.json(ADAPTER_CONFIG)
    wanted = names & {CONFIG, ADAPTER_CONFIG} and not {"order", "names"} & inputs.options.keys()
    with model_describer(inputs.paths) if wanted else contextlib.nullcontext() as describe:
        has_weights = weights_alone and any(map(_WEIGHTS.fullmatch, names))
        engine = None if has_weights else deepspeed.read(inputs)
        saved = engine or inputs.saved()
        if engine and adapter:
            _as_peft_saves(engine.contents)
        contents, findings = saved.contents, saved.context.findings
        contents.config = inputs.json(CONFIG)
        contents.lora = _lora(inputs.settings(ADAPTER_CONFIG)) if adapter else None
        if saved.framework is not FRAMEWORK:
            return saved
        try:
            if describe and contents.weights:
                _describe_model(saved, inputs, describe, adapter)
        except ModelBuildError as reason:
            contents.names, contents.layers = {}, {}
            saved.context.remark = f"The model's order is not known, because {reason}."
            findings.notes.append(saved.context.remark)
    if names & {arguments.TRAINER_STATE, arguments.ARGUMENTS_PICKLE}:
        _apply_arguments(saved, inputs, by_engine=engine is not None)
    return saved
