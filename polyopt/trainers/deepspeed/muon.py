"""DeepSpeed's MuonWithAuxAdam: what its engine does besides what the groups say."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from polyopt.checkpoint.weights import Weight
from polyopt.errors import CheckpointError, listing
from polyopt.frameworks.catalogue import CLASSES, LIBRARY_CLASSES
from polyopt.frameworks.run import OptimizerState, StoredParam
from polyopt.frameworks.snippet import literal
from polyopt.frameworks.torch.libraries import MUON_HEADS, USE_MUON
from polyopt.model.dialect import Dialect
from polyopt.options import PositiveCount
from polyopt.rule import Rule, with_options
from polyopt.rules import Muon
from polyopt.trainers import muon
from polyopt.trainers.deepspeed.folder import Folder
from polyopt.trainers.deepspeed.partitions import MOMENTUM
from polyopt.trainers.inputs import CONFIG, Inputs, RawRun
from polyopt.trainers.settings import REQUIRED, Settings

MUON, _ADAMW = LIBRARY_CLASSES["deepspeed.Muon"], CLASSES["torch.AdamW"]
CLIPS_UPDATES = (
    "Under ZeRO, DeepSpeed clips Muon's orthogonalized updates, and not its gradients. They are "
    "far above the usual limit, so that shortens every step."
)
# How the names of layers start, in the order in which per_head_muon tries them.
_UNSPLIT = ("qkv_proj", "query_key_value", "wqkv")
_KEYS_AND_VALUES = ("k_proj", "key", "wk", "v_proj", "value", "wv")
_QUERIES = ("q_proj", "query", "wq")


def _is_stack(axes: int) -> bool:
    """It flattens a tensor of four axes, and takes any other for a stack of matrices."""
    return axes not in (2, 4)


def _heads(weight: Weight, config: Settings) -> int:
    """Return the number of parts into which per_head_muon divides a matrix."""
    layer = ["", *weight.keys[0].lower().split(".")][-2] or weight.keys[0].lower()
    is_latent = layer.startswith(("q_b_proj", "kv_b_proj"))
    is_attention = layer.startswith(_KEYS_AND_VALUES + _QUERIES) and not layer.startswith(_UNSPLIT)
    if weight.array.ndim != 2 or not (is_latent or is_attention):
        return 1

    def size(key: str, default: Any = REQUIRED) -> int:
        return int(config.get(key, PositiveCount, default))

    heads = size("num_attention_heads")
    if is_latent or (layer.startswith(_QUERIES) and "qk_nope_head_dim" in config):
        rest = "v_head_dim" if layer.startswith("kv_b_proj") else "qk_rope_head_dim"
        width = size("qk_nope_head_dim") + size(rest)
    else:
        width = size("head_dim", 0) or size("hidden_size") // heads
        heads = size("num_key_value_heads", heads) if layer.startswith(_KEYS_AND_VALUES) else heads
    if (rows := weight.array.shape[0]) != heads * width or "linear_attn_config" in config:
        raise CheckpointError(
            f"The run had per_head_muon, and its {CONFIG} does not show how that divided "
            f"{weight.keys[0]!r}: it gives {heads} heads of {width} for {rows} rows. "
            "Name the model's own, or pass --drop-optimizer to move the weights."
        )
    return heads


def _name_parameters(groups: Sequence[dict[str, Any]], folder: Folder, weights: Any) -> None:
    """Without ZeRO no names are saved, and the class has sorted its matrices by shape."""
    model, first_names = folder.model, dict[tuple[int, Any], str]()
    for key, array in weights.items():  # A tied tensor has several.
        if key not in (model.buffer_names or ()):
            first_names.setdefault((array.ctypes.data, array.shape), key)
    names = list(first_names.values())
    hidden = [x for x in names if "embed" not in x.lower() and "lm_head" not in x.lower()]
    matrices = [x for x in hidden if weights[x].ndim > 1]
    usual = {
        "muon-params": sorted(matrices, key=lambda name: weights[name].shape, reverse=True),
        "adam-params": [name for name in names if name not in matrices],
    }
    for group in groups:
        group["param_names"] = usual.get(str(group.get("name")), [])
        if len(group["param_names"]) != len(group["params"]):
            raise CheckpointError(
                "Without ZeRO, the files do not say which parameters are in Muon's groups, if the "
                "script chose them or froze some. List them in the optimizer's order: --names FILE."
            )


def complete(saved: RawRun, folder: Folder, config: Settings, inputs: Inputs) -> None:
    """Add to a run under Muon what its groups do not say, or raise if nothing does."""
    _, contents, context = saved
    groups, state = contents.optimizer["param_groups"], contents.optimizer["state"]
    if folder.is_universal and not context.report:
        raise CheckpointError(
            "DeepSpeed's converter does not know how ZeRO lays out Muon's momentum. Name the ZeRO "
            "folder from which this one was made."
        )
    matrices = [name for group in groups if group[USE_MUON] for name in group["params"]]
    lost = [name for name in matrices if MOMENTUM not in state[name]]
    if lost and folder.model.global_steps > folder.model.skipped_steps:
        raise CheckpointError(
            f"The files have no momentum for {listing(lost)}. It was swapped out, or the "
            "parameters lacked use_muon. Pass --drop-optimizer to move the weights."
        )
    if not folder.model.param_shapes and "names" not in context.options:
        _name_parameters(groups, folder, contents.weights)
    built = config.section("optimizer")
    by_head = built.section("params").get("per_head_muon", bool, False)
    if not built and not all(MUON_HEADS in group for group in groups if group[USE_MUON]):
        if not config:
            raise CheckpointError(
                "Only DeepSpeed's configuration tells whether Muon divided matrices by head. Name "
                f"its file too ({folder.model.ds_config!r:.200})."
            )
        context.findings.assumed.append(f"The script gave no parameter {MUON_HEADS}.")
    for group in (each for each in groups if each[USE_MUON]):
        group.setdefault(MUON_HEADS, None)
    model = inputs.settings(CONFIG) if by_head else None
    if by_head and not model:
        raise CheckpointError(
            f"The run had per_head_muon, and only the model's {CONFIG} tells the heads. Name that "
            "file too."
        )
    model = model and (model.section("text_config") or model)

    def options_for(
        rule: Rule, each: StoredParam, stated: Mapping[str, Any]
    ) -> dict[str, Any] | None:
        if type(rule) is not Muon:
            return None
        split = {"output_split": _heads(each.param, model)} if model else {}
        return split | {"stacked": _is_stack(each.param.array.ndim)}

    contents.trainer.describe = partial(muon.describe, MUON, options_for)


def nearest(rule: Any, state: StoredParam) -> tuple[Rule, Dialect]:
    """Return what the class does to a parameter, where its arguments are those of `rule`."""
    if type(rule) is not Muon:
        given = {name: getattr(rule, name) for name in ("lr", "weight_decay", "betas", "eps")}
        return _ADAMW.rule(given), _ADAMW.dialect
    axes, given = state.param.array.ndim, MUON.dialect.nearest_arguments(rule)
    if axes != 2 or rule.output_interleave > 1 or rule.inputs_first:
        given[MUON_HEADS] = None
    return with_options(MUON.rule(given), {"stacked": _is_stack(axes)}), MUON.dialect


def settings_of(rule: Rule) -> dict[str, Any]:
    """Return the keys of a group with such a rule."""
    native = MUON if type(rule) is Muon else _ADAMW
    return native.dialect.nearest_arguments(rule) | {USE_MUON: native is MUON}


def optimizer_code(optimizer: OptimizerState) -> list[str]:
    groups = [
        settings_of(group.rule)
        | {"lr": group.base_lr, "params": [x.name for x in group.parameters]}
        for group in optimizer.groups
    ]
    return [
        "from deepspeed.runtime.zero.muon.muon_optimizer import MuonWithAuxAdam",
        "groups = [",
        *(f"    {literal(group)}," for group in groups),
        "]",
        "for group in groups:",
        "    group['params'] = [params[name] for name in group['params']]",
        "    for param in group['params']:",
        f"        param.{USE_MUON} = group[{USE_MUON!r}]",
        f"        param.{MUON_HEADS} = group.get({MUON_HEADS!r})",
        "optimizer = MuonWithAuxAdam(groups, torch.optim.AdamW)",
    ]


def momentum_code(folder: Path) -> list[str]:
    """Return the lines that follow the loading, given the folder with one for each parameter."""
    return [
        "# Without offload, a rank needs the whole momentum of each matrix that it has a part of.",
        "# DeepSpeed's loader gives it only that part.",
        f"zero, folder = engine.optimizer, {literal(str(folder))}",
        "for group, held in zip(optimizer.param_groups, zero.params_in_partition):",
        f"    if group[{USE_MUON!r}] and held and not zero.cpu_offload:",
        f"        files = [f'{{folder}}/{{zero.param_names[x]}}/{MOMENTUM}.pt' for x in held]",
        "        momentum = torch.cat([torch.load(file)['param'].flatten() for file in files])",
        f"        optimizer.state[group['params'][0]][{MOMENTUM!r}] = momentum.to(engine.device)",
    ]
