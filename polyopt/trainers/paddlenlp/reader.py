"""Read a Trainer's folder as if Paddle had saved the run in two files."""

from collections.abc import Mapping
from typing import Any

from polyopt.checkpoint.info import Lora
from polyopt.errors import CheckpointError, listing
from polyopt.formats.blocks import same_values
from polyopt.frameworks.catalogue import CLASSES
from polyopt.frameworks.files import read_dict
from polyopt.frameworks.group_schedules import STATE_SCHEDULE
from polyopt.frameworks.paddle import FRAMEWORK
from polyopt.frameworks.paddle.schedulers import SCALER_KEYS
from polyopt.frameworks.paddle.state_dict import MASTERS, keyed
from polyopt.frameworks.raw import AVERAGE_FILE, RunContents, scaler_in, tensors_of
from polyopt.options import Beta, Count, Finite, Fraction, NonNegative
from polyopt.trainers import arguments
from polyopt.trainers.arguments import NamedSchedule
from polyopt.trainers.inputs import CONFIG, Inputs, RawRun, unknown_layout
from polyopt.trainers.model_config import lora_in
from polyopt.trainers.paddlenlp import layouts, models, muon
from polyopt.trainers.paddlenlp.layouts import MASTER, TITLE, Tensors
from polyopt.trainers.paddlenlp.structures import structure
from polyopt.trainers.settings import Settings

NAME = "paddlenlp"
LORA_CONFIG = "lora_config.json"
SCHEDULER_FILE = "scheduler.pdparams"
SCALER_FILE = "scaler.pdparams"
LORA_KEYS = {
    "rank": "r",
    "alpha": "lora_alpha",
    "dropout": "lora_dropout",
    "rank_stabilized": "rslora",
    "base": "base_model_name_or_path",
}
_OTHER_LORAS = ("pissa", "loraga", "use_mora", "lora_use_mixer", "do_qat", "enable_lora_list")
_DEGREES = (
    "tensor_parallel_degree tensor_model_parallel_size",
    "pipeline_parallel_degree pipeline_model_parallel_size",
    "sharding_parallel_degree sharding_parallel_size",
)
# Each argument of AdamW: the trainer's name for it, its type and its default.
_ARGUMENTS: dict[str, tuple[str, Any, float]] = {
    "learning_rate": ("learning_rate", NonNegative, 5e-5),
    "weight_decay": ("weight_decay", NonNegative, 0.0),
    "beta1": ("adam_beta1", Beta, 0.9),
    "beta2": ("adam_beta2", Beta, 0.999),
    "epsilon": ("adam_epsilon", NonNegative, 1e-8),
}
# The schedules of its `get_scheduler`, and the arguments that each of them reads.
_SCHEDULES = {
    "constant": (),
    "constant_with_warmup": (),
    "linear": (),
    "cosine": ("num_cycles", "min_lr"),
    "polynomial": ("lr_end", "power"),
}


def _lora(config: Settings) -> Lora:
    unsupported = [key for key in _OTHER_LORAS if config.raw(key)]
    if config.get("lora_plus_scale", Finite, 1) != 1:
        unsupported.append("lora_plus_scale")
    if unsupported:
        sign = f"the adapter uses {listing(unsupported)}, and only plain LoRA is read"
        raise unknown_layout(TITLE, sign, "Name its checkpoint files alone, with --optimizer")
    return lora_in(config, LORA_KEYS["rank_stabilized"])


def _tie(tensors: Tensors) -> None:
    """Some layouts save a tied tensor under each of its names, and its state under one."""
    weights, states = tensors.weights, tensors.states or {}
    embedding = models.word_embedding_key({key: x.shape for key, x in weights.items()})
    for key in weights:
        first = key.replace("lm_head.decoder.bias", "lm_head.bias")
        first = first.replace("decoder.bias", "decoder_bias")
        if key.endswith(("lm_head.weight", "decoder.weight", "coder.embed_tokens.weight")):
            first = embedding or key
        untied = key in states and first in states
        if (
            first != key
            and first in weights
            and not untied
            and same_values(weights[first], weights[key])
        ):
            tensors.generated |= dict.fromkeys((first, key), tensors.generated.get(first, first))


def _parts(tensors: Tensors, config: Mapping[str, Any] | None) -> RunContents:
    _tie(tensors)
    shapes = {key: x.shape for key, x in tensors.weights.items()}
    generated = {key: key for key in shapes} | tensors.generated
    embedding = models.word_embedding_key(shapes)
    # A tensor's first name tells its layer, and the layouts do not all keep the model's order.
    later = "lm_head.weight", "decoder.weight", "decoder.bias", "coder.embed_tokens.weight"
    order = sorted(shapes, key=lambda key: key.endswith(later))
    contents = RunContents({key: tensors.weights[key] for key in order}, generated=generated)
    for key in order:
        if layer := models.layer_of(key, shapes[key], shapes.get(embedding or "")):
            contents.layers[key] = layer
        if fusion := models.fusion_of(key, shapes[key], config):
            contents.fusions[key] = fusion
        contents.names[key] = f"{key}.weight" if models.ADAPTER.fullmatch(key) else key
    if tensors.states is None:
        return contents
    if orphans := sorted(tensors.states.keys() - shapes.keys()):
        raise CheckpointError(
            f"The optimizer has state for {listing(orphans)}, which the weights lack. Copy the "
            "whole folder of one step again."
        )
    contents.optimizers, masters = [{}], {}
    for key, states in tensors.states.items():
        master = states.pop(MASTER, None)
        # Float32 weights are saved among the masters too.
        if states and master is not None and master.dtype != tensors.weights[key].dtype:
            masters[generated[key]] = master
        contents.optimizers[0] |= keyed(generated[key], states, generated[key] in masters)
    if masters:
        contents.optimizer[MASTERS] = masters
    return contents


def _apply_schedule(saved: RawRun, given: Settings) -> None:
    total = saved.contents.training.total_steps or 0
    kind = given.get("lr_scheduler_type", str, "linear")
    warmup = given.get("warmup_steps", Count) or int(given.get("warmup_ratio", Fraction, 0) * total)
    length = max(given.get("decay_steps", int, 0), 0) or total
    options = {key: given.get(key, NonNegative) for key in _SCHEDULES.get(kind, ())}
    # The Trainer never reads min_learning_rate, so a script with it builds its own scheduler.
    keys = ["min_learning_rate"] if given.get("min_learning_rate", NonNegative) else []
    if given.get("freeze_training", bool):
        keys.append("freeze_training")
    if kind not in _SCHEDULES:
        keys.append("lr_scheduler_type")
    if keys:
        what = f"The schedule of {given.quoted(keys[0])}."
        saved.context.findings.omit("schedule", what, STATE_SCHEDULE)
    else:
        arguments.apply_schedule(saved, given, NamedSchedule(kind, warmup, length, options))


def _apply_arguments(saved: RawRun, inputs: Inputs, given: Settings) -> None:
    contents, named = saved.contents, inputs.named
    state = arguments.read_pickled(inputs, "trainer_state.bin", arguments.TRAINER_STATE)
    arguments.apply_arguments(saved, NAME, given, state)
    if contents.optimizer is None:
        return
    contents.schedulers = [read_dict(named[SCHEDULER_FILE])] if SCHEDULER_FILE in named else []
    if SCALER_FILE in named:
        contents.scaler = scaler_in(read_dict(named[SCALER_FILE]), SCALER_KEYS)
    optim = given.get("optim", str, "adamw")
    if optim not in ("adamw", "muon") and not saved.context.stated:
        sign = f"the optimizer is {given.quoted('optim')}, and only 'adamw' and 'muon' are known"
        raise unknown_layout(
            TITLE, sign, "Name the class with --optimizer, or pass --drop-optimizer"
        )
    if given and not contents.schedulers:
        raise CheckpointError(
            f"The folder lacks {SCHEDULER_FILE}, which has the learning rate. Copy it again."
        )
    if given:
        native = contents.trainer.native = saved.context.stated or CLASSES["paddle.AdamW"]
        contents.trainer.undecayed = models.undecayed
        contents.trainer.arguments = {
            name: given.get(*how)
            for name, how in _ARGUMENTS.items()
            if name in native.dialect.arguments
        }
    if optim == "muon" and not saved.context.stated:
        muon.apply_arguments(saved, given)
    # The arguments that `convert` writes name no schedule where its code builds one.
    if "lr_scheduler_type" in given or (given and not saved.context.report):
        _apply_schedule(saved, given)


def read(inputs: Inputs) -> RawRun | None:
    named = inputs.named
    index = next((named[name] for name in layouts.UNIFIED_WEIGHTS if name in named), None)
    marks = {
        SCHEDULER_FILE,
        LORA_CONFIG,
        layouts.UNIFIED_STATE,
        layouts.UNIFIED_MASTERS,
    } & named.keys()
    is_plain = any(map(layouts.PLAIN_WEIGHTS.fullmatch, named))
    is_flex = layouts.FLEX[0] in named and named[layouts.FLEX[0]].is_dir()
    described = named.keys() & {CONFIG, arguments.ARGUMENTS_PICKLE}
    config = inputs.json(CONFIG) if index or is_plain or is_flex else None
    by_paddle = any(key.startswith("paddle") for key in config or ())
    if not (
        is_flex
        or (is_plain and described)
        or (index and (marks or by_paddle))
        or layouts.UNIFIED_MASTERS in named
    ):
        return None
    given = arguments.read_pickled(inputs, arguments.ARGUMENTS_PICKLE, arguments.ARGUMENTS_JSON)
    lora = inputs.settings(LORA_CONFIG)
    degrees = [max(given.get(key, int) or 1 for key in each.split()) for each in _DEGREES]
    if is_flex:
        tensors = layouts.flex(inputs)
    elif index or layouts.UNIFIED_MASTERS in named:
        options = str(given.raw("unified_checkpoint_config"))
        tensors = layouts.unified(
            inputs, degrees, not ("remove_master" in options or "skip_save" in options)
        )
    else:
        known = structure(config, 10**4) if config and not lora else None
        shapes = {key: each.array.shape for each in known or () for key in each.keys}
        tensors = layouts.plain(inputs, degrees, shapes)
    saved = RawRun(FRAMEWORK, _parts(tensors, config), inputs.context(FRAMEWORK))
    if config and not by_paddle:  # Early releases did not say that they had saved it.
        config = config | {"paddlenlp_version": None}
    saved.contents.config, saved.contents.lora = config, _lora(lora) if lora else None
    if average := named.get(f"{AVERAGE_FILE}.pdparams"):
        saved.contents.average = tensors_of(read_dict(average))
    _apply_arguments(saved, inputs, given)
    return saved
