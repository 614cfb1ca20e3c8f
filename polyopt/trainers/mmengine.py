"""The file that mmengine's `Runner` writes."""

import ast
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from polyopt import schedules as s
from polyopt.checkpoint.contents import Training, checked
from polyopt.errors import MALFORMED
from polyopt.frameworks.scheduling import held
from polyopt.trainers.inputs import Inputs, Saved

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
_LONGEST_CONFIG = 2**20


def _own(x: Mapping[str, Any], base: float) -> s.Schedule:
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
    states: Sequence[Mapping[str, Any]], epoch_length: int | None, base: float
) -> s.Schedule | None:
    """Each scheduler scales the rate from its `begin` to its `end`, in epochs or in iterations."""
    mixed, parts, spans = len({each["by_epoch"] for each in states}) > 1, [], []
    try:
        for each in states:
            begin, end, every = (
                each["begin"],
                each["end"],
                epoch_length if mixed and each["by_epoch"] else 1,
            )
            own = held(_own(each, base), end - begin - 1)
            own = s.Sequence(parts=(s.Constant(), own), milestones=(begin,)) if begin else own
            parts.append(own if every == 1 else s.Rescaled(inner=own, every=every))  # type: ignore[arg-type]
            spans.append([begin * every, min(end * every, 10**7)])
    except MALFORMED:
        return None
    # One with a floor is no factor, unless the others stand at 1 meanwhile.
    for at, each in enumerate(states):
        others = s.Product(parts=(*parts[:at], *parts[at + 1 :]))
        floor = each.get("eta_min") or each.get("eta_min_ratio")
        if floor and not np.allclose(
            others.factors(np.linspace(spans[at][0], spans[at][1] - 1, 1000) // 1), 1
        ):
            return None
    whole = s.Product(parts=tuple(parts)) if len(parts) > 1 else parts[0]
    return replace(whole, unit="epoch" if states[0]["by_epoch"] and not mixed else None)


def _clipping(config: str) -> dict[str, Any]:
    """Find `clip_grad=dict(...)` in the text of the configuration, which is never run."""
    nodes = (
        ast.walk(ast.parse(config))
        if "clip_grad" in config and len(config) < _LONGEST_CONFIG
        else ()
    )
    for node in nodes:
        if (
            isinstance(node, ast.keyword)
            and node.arg == "clip_grad"
            and isinstance(node.value, ast.Call)
        ):
            return {str(each.arg): ast.literal_eval(each.value) for each in node.value.keywords}
    return {}


def read(inputs: Inputs) -> Saved | None:
    _, tree = inputs.only_tree()
    meta, averaged = tree.get("meta"), tree.get("ema_state_dict")
    swapped = isinstance(averaged, dict) and "steps" in averaged
    if not (swapped or (isinstance(meta, dict) and "mmengine_version" in meta)):
        return None
    own = {
        k: x
        for k, x in tree.items()
        if k not in ("meta", "message_hub", "param_schedulers", "ema_state_dict")
    }
    if swapped and averaged:  # `EMAHook` exchanges the two, so that the average is what is tested.
        trained = {k.removeprefix("module."): x for k, x in averaged.items() if k != "steps"}
        own |= {"state_dict": trained, "average": own["state_dict"] | {"steps": averaged["steps"]}}
    if "param_groups" in (optimizer := dict(own.get("optimizer", {}))):
        optimizer.pop("base_param_settings", None)
        own |= {"loss_scaler": optimizer.pop("loss_scaler")} if "loss_scaler" in optimizer else {}
        groups = [  # The factors are already in each group's rate and decay.
            {key: x for key, x in group.items() if key not in ("lr_mult", "decay_mult")}
            for group in optimizer["param_groups"]
        ]
        own["optimizer"] = optimizer | {"param_groups": groups}
    saved, meta = inputs.rearranged(own), meta or {}
    parts, dropped = saved.parts, saved.context.findings.dropped
    parts.groups_in_order = True
    info = tree.get("message_hub", {}).get("runtime_info", {})
    length = (
        info["max_iters"] // info["max_epochs"]
        if info.get("max_epochs") and info.get("max_iters")
        else None
    )
    counters = {
        "step": meta.get("iter"),
        "epoch": meta.get("epoch"),
        "total_steps": info.get("max_iters"),
    }
    parts.training = checked(
        Training,
        counters
        | {
            "trainer": NAME,
            "steps_per_epoch": length,
            "average_count": parts.training.average_count,
        },
    )
    states = tree.get("param_schedulers") or []
    rates = [x for x in states if x["param_name"] == "lr"] if isinstance(states, list) else []
    dropped += ["The schedules of other settings than the rate."] * (len(rates) < len(states))
    if rates:
        parts.position = max(each["_global_step"] for each in rates)
        parts.schedule = lambda base: _schedule(rates, length, base)
    try:
        clipping = _clipping(meta.get("cfg", ""))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        clipping = {"type": "unknown"}
    if clipping.get("type", "norm") == "norm" and clipping.get("norm_type", 2) == 2:
        parts.max_grad_norm = float(clipping["max_norm"]) if clipping else None
    else:
        dropped.append("The clipping, which is not by the Euclidean norm.")
    return saved
