"""The file that mmengine's `Runner` writes.

Its schedulers count iterations, of which a step has `accumulative_counts`. A checkpoint's schedule
counts steps, and gives the learning rate that the groups hold between two of them. An update uses
that of its last iteration, and so does the schedule that `convert` and `resume` build.
"""

import ast
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from typing_extensions import TypedDict

from polyopt import schedules as s
from polyopt.checkpoint.info import Training
from polyopt.errors import CheckpointError, listing
from polyopt.formats import schema
from polyopt.formats.refusals import quoted
from polyopt.formats.schema import validated
from polyopt.frameworks.group_schedules import STATE_SCHEDULE, UNRECOGNIZED, held
from polyopt.options import Limit, PositiveCount
from polyopt.trainers.inputs import Inputs, RawRun
from polyopt.trainers.settings import REQUIRED, Settings

NAME = "mmengine"
_COMMON = {
    "param_name",
    "begin",
    "end",
    "by_epoch",
    "base_values",
    "last_step",
    "_global_step",
    "verbose",
    "_last_value",
}
# The factors are already in each group's settings, and a scheduler keeps the others.
_GROUP_KEYS = ("lr_mult", "decay_mult", "initial_momentum", "initial_betas", "initial_weight_decay")
_LONGEST_CONFIG = 2**20
_WRAPPERS = ("OptimWrapper", "AmpOptimWrapper")
_WRAPPER_KEYS = (
    *("type", "clip_grad", "accumulative_counts"),
    # The saved groups and the saved scaler show what these did.
    *("optimizer", "paramwise_cfg", "constructor", "loss_scale"),
    *("dtype", "use_fsdp", "_scope_", "_delete_"),
)
_CLIPPING_KEYS = ("type", "max_norm", "norm_type", "error_if_nonfinite", "foreach", "_delete_")


class _Meta(TypedDict, total=False):
    iter: schema.Count | None


class _RuntimeInfo(TypedDict, total=False):
    max_iters: schema.Count | None
    max_epochs: schema.Count | None


class _MessageHub(TypedDict, total=False):
    runtime_info: _RuntimeInfo
    log_scalars: dict[Any, Any]


class _Counted(TypedDict, total=False):
    step: schema.NonNegative


class _Optimizer(TypedDict, total=False):
    param_groups: list[dict[Any, Any]]


class _File(TypedDict, total=False):
    """The entries that are read here."""

    meta: _Meta | None
    message_hub: _MessageHub
    optimizer: _Optimizer
    param_schedulers: list[Any] | dict[Any, Any] | None


class _Scheduler(TypedDict):
    param_name: str
    by_epoch: bool
    _global_step: int


def _one_schedule(x: Mapping[str, Any], base: float) -> s.Schedule:
    """Recognize one scheduler by the keys of its state, which does not name its class."""
    match " ".join(sorted(x.keys() - _COMMON)):
        case "gamma step_size":
            return s.Step(every=x["step_size"], gamma=x["gamma"])
        case "gamma milestones":
            passed = tuple(at for at, n in x["milestones"].items() for _ in range(min(n, 99)))
            return s.MultiStep(milestones=passed, gamma=x["gamma"])
        case "gamma":
            return s.Exponential(gamma=x["gamma"])
        case "end_factor start_factor total_iters":
            return s.Linear(length=x["total_iters"], start=x["start_factor"], end=x["end_factor"])
        case "factor total_iters":
            return held(s.Constant(factor=x["factor"]), x["total_iters"], 1.0)
        case "T_max eta_min" | "T_max eta_min eta_min_ratio":
            ratio = x.get("eta_min_ratio")
            return s.Cosine(length=x["T_max"], end=x["eta_min"] / base if ratio is None else ratio)
        case "eta_min power total_iters":
            return s.Polynomial(length=x["total_iters"], power=x["power"], end=x["eta_min"] / base)
    raise LookupError


def _schedule(
    states: Sequence[Mapping[str, Any]], epoch_length: int | None, base: float, mixed: bool
) -> s.Schedule | None:
    """Each scheduler scales the learning rate from `begin` to `end`, in epochs or iterations.

    With `mixed`, the result counts iterations whatever they count.
    """
    parts, spans = [], []
    try:
        for each in states:
            begin = each["begin"]
            end = each["end"]
            every = epoch_length if mixed and each["by_epoch"] else 1
            own = held(_one_schedule(each, base), end - begin - 1)
            own = s.Sequence(parts=(s.Constant(), own), milestones=(begin,)) if begin else own
            parts.append(own if every == 1 else s.Rescaled(inner=own, every=every))  # type: ignore[arg-type]
            spans.append([begin * every, min(end * every, 10**7)])
    except UNRECOGNIZED:
        return None
    # A scheduler with a minimum is not a plain factor, unless the others are 1 meanwhile.
    for at, each in enumerate(states):
        others = s.Product(parts=(*parts[:at], *parts[at + 1 :]))
        floor = each.get("eta_min") or each.get("eta_min_ratio")
        if floor and not np.allclose(
            others.factors(np.linspace(spans[at][0], spans[at][1] - 1, 1000) // 1), 1
        ):
            return None
    whole = s.Product(parts=tuple(parts)) if len(parts) > 1 else parts[0]
    return replace(whole, unit="epoch" if states[0]["by_epoch"] and not mixed else None)


def _value(node: ast.expr) -> Any:
    """Return an expression's value if it is plain data, or else its text."""
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "dict" and not node.args:
        return {each.arg: _value(each.value) for each in node.keywords}
    if isinstance(node, ast.Dict):
        pairs = zip(node.keys, node.values, strict=True)
        return {key and str(_value(key)): _value(value) for key, value in pairs}
    try:
        return ast.literal_eval(node)
    except (TypeError, ValueError):
        return ast.unparse(node)


def _read_wrapper(file: Path, text: str) -> Settings:
    """Find `optim_wrapper = dict(...)` in the text of the configuration, which is never run."""
    try:
        if len(text) > _LONGEST_CONFIG:
            raise ValueError("it is too long")
        assignments = [x for x in ast.parse(text).body if isinstance(x, ast.Assign)]
        found = [
            _value(x.value) for x in assignments if ast.unparse(x.targets[0]) == "optim_wrapper"
        ]
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise CheckpointError(
            f"The configuration meta['cfg'] in {str(file)!r} must be Python text, but is not "
            f"({quoted(error)}). Remove that entry, or pass --drop-optimizer."
        ) from None
    return Settings.of(file, {"optim_wrapper": found[-1]} if found else {}).section("optim_wrapper")


def _apply_wrapper(saved: RawRun, wrapper: Settings, shared: bool = True) -> None:
    """Add a wrapper's clipping. Unless `shared`, it is one of several, each with its own norm."""
    context, omit = saved.context, saved.context.findings.omit
    if inner := _inner_wrappers(wrapper):
        for each in inner:
            _apply_wrapper(saved, each, len(inner) == 1)
        return
    wrapper.check_keys(_WRAPPER_KEYS, context)
    if not wrapper.get("type", str, _WRAPPERS[0]).endswith(_WRAPPERS):
        omit("trainer_settings", f"What {wrapper.quoted('type')} does to the gradients.")
    if not (clipping := wrapper.section("clip_grad")):
        return
    by_norm = clipping.get("type", str, "norm") == "norm"
    if shared and by_norm and clipping.raw("norm_type") in (None, 2):
        clipping.check_keys(_CLIPPING_KEYS, context)
        saved.contents.trainer.max_grad_norm = clipping.get("max_norm", Limit, REQUIRED)
    else:
        what = f"The clipping of {wrapper.quoted('clip_grad')}"
        omit("clipping", f"{what}, which is not by one Euclidean norm of all gradients.")


def _inner_wrappers(wrapper: Settings) -> list[Settings]:
    """A model with several optimizers has a wrapper for each, under the name of its part."""
    names = [x for x in sorted(wrapper.listed, key=str) if isinstance(wrapper.raw(x), dict)]
    return [wrapper.section(x) for x in names if "optimizer" in wrapper.raw(x)]


def _accumulation(wrapper: Settings, optimizer: Mapping[str, Any], iterations: int) -> int:
    """Without a configuration, the optimizer's own count shows how many batches a step has."""
    if wrapper:
        wrappers = _inner_wrappers(wrapper) or [wrapper]
        return int(max(each.get("accumulative_counts", PositiveCount, 1) for each in wrappers))
    states = validated(dict[Any, _Counted], optimizer.get("state", {}), "optimizer.state")
    steps = max((int(x.get("step", 0)) for x in states.values()), default=0)
    return max(iterations // steps, 1) if steps and "loss_scaler" not in optimizer else 1


def _apply_schedule(saved: RawRun, states: Any, iterations: int, epoch_length: int | None) -> None:
    contents, omit = saved.contents, saved.context.findings.omit
    if not isinstance(states, list):
        omit("schedule", "The param_schedulers, which are kept apart for each optimizer.")
        return
    validated(list[dict[str, Any]], states, "param_schedulers")
    validated(list[_Scheduler], states, "param_schedulers")
    if others := sorted({x["param_name"] for x in states} - {"lr"}):
        omit("trainer_settings", f"The param_schedulers of {listing(others)}.")
    if not (lr_schedulers := [x for x in states if x["param_name"] == "lr"]):
        return
    batches = contents.training.accumulation or 1
    mixed = batches > 1 or len({each["by_epoch"] for each in lr_schedulers}) > 1

    def schedule(base: float) -> s.Schedule | None:
        found = _schedule(lr_schedulers, epoch_length, base, mixed)
        if found and batches > 1:  # The schedulers step after every batch.
            return s.Rescaled(inner=found, times=batches, shift=iterations % batches, unit="step")
        return found

    contents.trainer.schedule = schedule
    contents.trainer.position = (
        contents.training.step if batches > 1 else max(x["_global_step"] for x in lr_schedulers)
    )
    # This omission is withdrawn once the schedule has been recognized.
    options = [", ".join(sorted(each.keys() - _COMMON)) for each in lr_schedulers]
    omit("schedule", f"The param_schedulers with the options {listing(options)}.", STATE_SCHEDULE)


def _native_group(group: Mapping[str, Any]) -> dict[str, Any]:
    """Return a group without mmengine's keys. A momentum scheduler copies Adam's first beta."""
    copied = "momentum" if "betas" in group and "initial_momentum" in group else None
    return {key: x for key, x in group.items() if key not in (*_GROUP_KEYS, copied)}


def read(inputs: Inputs) -> RawRun | None:
    file, tree = inputs.only_tree()
    meta, averaged = tree.get("meta"), tree.get("ema_state_dict")
    swapped = isinstance(averaged, dict) and "steps" in averaged
    if not (swapped or (isinstance(meta, dict) and "mmengine_version" in meta)):
        return None
    validated(_File, tree)
    own = {
        k: x
        for k, x in tree.items()
        if k not in ("meta", "message_hub", "param_schedulers", "ema_state_dict")
    }
    if swapped and averaged:  # `EMAHook` exchanges the two, so that the average is what is tested.
        validated(dict[str, Any], averaged, "ema_state_dict")
        validated(dict[Any, Any], own.get("state_dict"), "state_dict")
        trained = {k.removeprefix("module."): x for k, x in averaged.items() if k != "steps"}
        own |= {"state_dict": trained, "average": own["state_dict"] | {"steps": averaged["steps"]}}
    if "param_groups" in (optimizer := dict(own.get("optimizer", {}))):
        optimizer.pop("base_param_settings", None)
        if "loss_scaler" in optimizer:
            own["loss_scaler"] = optimizer.pop("loss_scaler")
        groups = list(map(_native_group, optimizer["param_groups"]))
        own["optimizer"] = optimizer | {"param_groups": groups}
    saved, meta = inputs.rearranged(own), meta or {}
    contents, hub = saved.contents, tree.get("message_hub", {})
    contents.trainer.groups_in_order = True
    has_optimizer = contents.optimizer is not None
    text = validated(str | None, meta.get("cfg"), "meta.cfg") if has_optimizer else None
    wrapper = _read_wrapper(file, text or "")
    info, iterations = hub.get("runtime_info", {}), meta.get("iter") or 0
    total = info.get("max_iters")
    batches = _accumulation(wrapper, tree.get("optimizer", {}), iterations)
    length = total // info["max_epochs"] if total and info.get("max_epochs") else None
    found = {
        "trainer": NAME,
        "step": iterations // batches if "iter" in meta else None,
        "epoch": meta.get("epoch"),
        "total_steps": total and math.ceil(total / batches),
        "steps_per_epoch": length // batches if length and length % batches == 0 else None,
        "accumulation": batches if batches > 1 else None,
        "average_count": contents.training.average_count,
    }
    contents.training = validated(Training, found)
    if not has_optimizer:
        return saved
    _apply_wrapper(saved, wrapper)
    _apply_schedule(saved, tree.get("param_schedulers") or [], iterations, length)
    omit = saved.context.findings.omit
    if iterations % batches and iterations != total:
        omit(
            "pending_gradients",
            f"The gradients of {iterations % batches} of the {batches} batches of a step, which "
            "mmengine does not save.",
            "Use a checkpoint whose iteration is a multiple of accumulative_counts.",
        )
    # A wrapper that clips logs one of these.
    if not wrapper and {"train/grad_norm", "train/grad_value"} & hub.get("log_scalars", {}).keys():
        omit(
            "clipping", "The clipping, since the file holds no configuration that gives its limit."
        )
    return saved
