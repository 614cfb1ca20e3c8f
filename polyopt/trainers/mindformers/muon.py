"""MindFormers' Muon in graph mode: its settings, the parts of each matrix, and its momentum.

It keeps the sum m = momentum * m + g, which is our average over 1 - momentum.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any

import numpy as np

from polyopt.checkpoint.weights import Weight
from polyopt.errors import CheckpointError
from polyopt.formats.arrays import Deferred
from polyopt.frameworks.catalogue import LIBRARY_CLASSES
from polyopt.frameworks.load_options import ReadContext
from polyopt.frameworks.mindspore.optimizers import STEP
from polyopt.frameworks.raw import RunContents
from polyopt.frameworks.run import OptimizerState, StoredParam
from polyopt.model.dialect import Dialect, NativeClass
from polyopt.model.entries import Stored
from polyopt.options import Beta, Count, NonNegative, PositiveCount, Range
from polyopt.rule import Rule
from polyopt.rules import AdamW, Muon
from polyopt.rules._matrices import split_options
from polyopt.trainers import muon
from polyopt.trainers.inputs import CONFIG, RawRun, unknown_layout
from polyopt.trainers.settings import Settings

MOMENTUM, _FIRST, _SECOND = "muon_m.", "adam_m.", "adam_v."
_ADAMW = LIBRARY_CLASSES["mindformers.AdamW"]
MUON = NativeClass(
    _ADAMW.framework,
    replace(
        _ADAMW.dialect,
        name="mindformers.Muon",
        rule=Muon,
        arguments={"learning_rate": "lr", "weight_decay": "weight_decay"},
        entries=(STEP, Stored(MOMENTUM, "gradient_average")),
        avoided="it needs a model of MindFormers",
    ),
)
SIZES = ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "kv_lora_rank", "n_routed_experts")
_ARGUMENTS: dict[str, tuple[Any, Any]] = {
    "weight_decay": (NonNegative, 0.0),  # The Trainer's default, where the class has 0.1.
    "matched_adamw_rms": (NonNegative, 0.2),
    "momentum": (Beta, 0.95),
    "nesterov": (bool, True),
    "ns_steps": (Count, 5),
    "adamw_betas": (tuple[Beta, Beta], (0.95, 0.95)),
    "adamw_eps": (NonNegative, 1e-8),
    "qk_clip_threshold": (Annotated[float, Range(0, math.inf, "(]")], 100.0),
}


def _split(weight: Weight, config: Mapping[str, Any]) -> dict[str, Any]:
    """Return how its GPTModel divides a matrix."""
    key = weight.keys[0]

    def size(name: str) -> int:
        if type(value := config.get(name)) is not int or value < 1:
            raise CheckpointError(
                f"MindFormers' Muon divides {key!r} by the model's {name}, which is {value!r}. "
                f"State it under model.model_config in the YAML file, or in {CONFIG}."
            )
        return value

    def by_head(second: str) -> dict[str, Any]:
        return split_options((size("qk_nope_head_dim"), size(second)), size("num_attention_heads"))

    if (
        "mlp.experts.weight1" in key
    ):  # The experts' rows follow each other. Gate and up are columns.
        return {"output_split": size("n_routed_experts"), "input_split": 2}
    if "mlp.experts.weight2" in key:
        return {"output_split": size("n_routed_experts")}
    if key.endswith(("attention.linear_q_proj.weight", "attention.linear_q_up_proj.weight")):
        return by_head("qk_rope_head_dim")
    if key.endswith("attention.linear_kv_up_proj.weight"):
        return by_head("v_head_dim")
    if key.endswith("attention.linear_kv_down_proj.weight"):
        return split_options((size("kv_lora_rank"), size("qk_rope_head_dim")))
    if key.endswith(("mlp.linear_fc1.weight", "mlp.shared_experts.linear_fc1.weight")):
        return split_options((1, 1), weight.array.shape[0] // 2)
    return {}


def _options(given: Mapping[str, Any], weight: Weight, config: Mapping[str, Any]) -> dict[str, Any]:
    return _split(weight, config) | {
        "momentum": given["momentum"],
        "nesterov": given["nesterov"],
        "eps": 1e-7 * (1 - given["momentum"]),
        "eps_added_to_norm": True,
        "adjust_lr_fn": "match_rms_adamw",
        "extra_scale": round(given["matched_adamw_rms"] / 0.2, 12),
        "scale_by_last_part": True,
        "stacked": weight.array.ndim > 2,
    }


def _scaled(array: Any, factor: float) -> Deferred:
    single = np.dtype(np.float32)
    return Deferred(
        array.shape, single, lambda: (np.asarray(array, np.float64) * factor).astype(single)
    )


# Reading


def take_momenta(tree: dict[str, Any]) -> dict[str, Any]:
    """Take Muon's momenta out of a checkpoint, by their weights' keys.

    What remains has AdamW's keys for every parameter, of which Muon's are only placeholders.
    """
    saved = {x.removeprefix(MOMENTUM): tree.pop(x) for x in list(tree) if x.startswith(MOMENTUM)}
    momenta = {key: x for key, x in saved.items() if np.ndim(getattr(x, "array", x)) > 1}
    for prefix in (_FIRST, _SECOND) if saved else ():
        for key in [each for each in tree if each.startswith(f"{prefix}placeholder.")]:
            del tree[key]  # Later releases number them.
        tree |= {prefix + key: np.zeros(1, np.float32) for key in momenta}
    return momenta


def apply_settings(saved: RawRun, settings: Settings, momenta: Mapping[str, Any]) -> None:
    """Have the run read as one of AdamW, whose matrices then get Muon's options and state."""
    _, contents, context = saved
    section = settings.section("optimizer")
    if "lr_scheduler" in settings or not momenta:
        sign = f"{section.quoted('type')}, and the run is not one of graph mode's Muon"
        raise unknown_layout("MindFormers", sign, "Pass --drop-optimizer to move the weights")
    section.check_keys({"type", "learning_rate", *_ARGUMENTS}, context)
    given = {key: section.get(key, *how) for key, how in _ARGUMENTS.items()}
    contents.trainer.native = _ADAMW
    contents.trainer.arguments = {
        "weight_decay": given["weight_decay"],
        "betas": given["adamw_betas"],
        "eps": given["adamw_eps"],
    }
    if given["ns_steps"] != 5:
        context.findings.notes.append(f"{MUON} iterates 5 times, whatever its ns_steps.")
    if math.isfinite(limit := given["qk_clip_threshold"]):
        contents.training = replace(contents.training, qk_clip=limit)
        context.findings.omit(
            "qk_clip",
            f"QK-clip, which shrinks the weights of a head whose largest logit passes {limit:g}.",
            "It needs that logit from the model, and only MindFormers has it.",
        )
    model = settings.section("model").section("model_config")
    keys = (key for key in (*SIZES, "num_attention_heads") if key in model)
    config = contents.config = (contents.config or {}) | {
        key: model.get(key, PositiveCount) for key in keys
    }

    def options_for(
        rule: Rule, state: StoredParam, stated: Mapping[str, Any]
    ) -> dict[str, Any] | None:
        return _options(given, state.param, config) if state.label in momenta else None

    def describe(
        contents: RunContents, weights: Sequence[Weight], context: ReadContext
    ) -> OptimizerState:
        optimizer, tree = (
            muon.describe(MUON, options_for, contents, weights, context),
            contents.optimizer,
        )
        for group, state in optimizer.pairs:
            if isinstance(group.rule, Muon):
                del tree[_FIRST + state.label], tree[_SECOND + state.label]
                momentum = getattr(momenta[state.label], "array", momenta[state.label])
                tree[MOMENTUM + state.label] = _scaled(momentum, 1 - group.rule.momentum)
        return optimizer

    contents.trainer.describe = describe


# Writing


def arguments_of(optimizer: OptimizerState, qk_clip: float | None) -> dict[str, Any]:
    """Return the class's arguments that are nearest to the run's rules."""
    first: Any = next(x for x in optimizer.rules if type(x) is Muon)
    rest: Any = next((x for x in optimizer.rules if hasattr(x, "betas")), AdamW())
    return {
        "weight_decay": max(getattr(rule, "weight_decay", 0.0) for rule in optimizer.rules),
        "matched_adamw_rms": round(0.2 * first.extra_scale, 12),
        "momentum": first.momentum,
        "nesterov": first.nesterov,
        "adamw_betas": list(rest.betas),
        "adamw_eps": rest.eps,
        "qk_clip_threshold": qk_clip or math.inf,
    }


def nearest(
    given: Mapping[str, Any], config: Mapping[str, Any], rule: Any, state: StoredParam
) -> tuple[Rule, Dialect]:
    """Return what the class does to a parameter, with the arguments `given`."""
    weight = state.param
    decays = weight.array.ndim != 1 and not state.name.endswith(".bias")
    shared = {"lr": rule.lr, "weight_decay": given["weight_decay"] * decays}
    is_hidden = "word_embeddings" not in state.name and "output_layer" not in state.name
    if is_hidden and weight.array.ndim in (2, 3):
        return Muon(**shared, **_options(given, weight, config)), MUON.dialect
    return AdamW(
        **shared, betas=tuple(given["adamw_betas"]), eps=given["adamw_eps"]
    ), _ADAMW.dialect


def state_of(optimizer: OptimizerState) -> dict[str, Any]:
    """Return the optimizer's tensors. Each parameter has placeholders for the other rule's."""
    tree: dict[str, Any] = {STEP.key: np.array([max(optimizer.steps)], np.int32)}
    for group, state in optimizer.pairs:
        arrays: dict[str, Any] = dict.fromkeys((MOMENTUM, _FIRST, _SECOND), np.zeros(1, np.float32))
        if isinstance(group.rule, Muon):
            factor = 1 / (1 - group.rule.momentum)
            arrays[MOMENTUM] = _scaled(state.arrays["gradient_average"], factor)
        else:
            arrays[_FIRST] = _scaled(state.arrays["first_moment"], 1)
            arrays[_SECOND] = _scaled(state.arrays["second_moment"], 1)
        tree |= {prefix + state.name: x for prefix, x in arrays.items()}
    return tree
