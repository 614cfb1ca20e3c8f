"""The file that timm's `CheckpointSaver` writes, with the arguments of its training script."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from polyopt import schedules as s
from polyopt.checkpoint.contents import Training, checked
from polyopt.checkpoint.weights import BATCH_COUNTER, STATISTICS, Weight
from polyopt.errors import MALFORMED
from polyopt.frameworks.scheduling import held
from polyopt.trainers.inputs import Inputs, Saved

NAME = "timm"
_PLAIN = {
    "lr_noise": None,
    "lr_cycle_limit": 1,
    "lr_cycle_mul": 1,
    "lr_k_decay": 1,
    "sched_on_updates": False,
    "lr_decay_fn": None,
}


def _schedule(x: Mapping[str, Any], base: float) -> s.Schedule:
    if any(x.get(key, value) != value for key, value in _PLAIN.items()):
        raise LookupError
    then: s.Schedule
    end = x["min_lr"] / base
    match x["sched"]:
        case "cosine":
            then = held(s.Cosine(length=x["epochs"], end=end), x["epochs"])
        case "poly":
            then = s.Polynomial(length=x["epochs"], power=x["decay_rate"], end=end)
        case "step":
            then = s.Step(every=x["decay_epochs"], gamma=x["decay_rate"])
        case "multistep":
            milestones = tuple(max(each - 1, 0) for each in x["decay_milestones"])
            then = s.MultiStep(milestones=milestones, gamma=x["decay_rate"])
        case _:
            raise LookupError
    if not (warmup := x["warmup_epochs"]):
        return replace(then, unit="epoch")
    # Unless the warm-up is a prefix, it hides the first epochs of what follows.
    shift = 0 if x.get("warmup_prefix") else warmup
    rising = s.Linear(length=warmup, start=x["warmup_lr"] / base, end=1)
    parts = rising, s.Rescaled(inner=then, shift=shift)
    return s.Sequence(parts=parts, milestones=(warmup,), unit="epoch")


def _for_next_epoch(
    groups: list[dict[str, Any]], given: Mapping[str, Any], epoch: int
) -> s.Schedule | None:
    """The file is saved before the scheduler steps, and a resumed run steps it at once."""
    try:
        (base,) = {group["initial_lr"] for group in groups}
        schedule = _schedule(given, base)
    except MALFORMED:
        return None
    bases = [base * group.get("lr_scale", 1) for group in groups]
    if not np.allclose([x["lr"] for x in groups], np.multiply(bases, schedule(epoch)), 1e-6, 0):
        return None
    for group, own in zip(groups, bases, strict=True):
        group |= {"initial_lr": own, "lr": own * schedule(epoch + 1)}
    return schedule


def _by_layer(groups: list[dict[str, Any]], keys: Iterable[str]) -> Callable[[int, Weight], bool]:
    """With layer decay, each scale is for the next stretch of the model's parameters."""
    scales = sorted(group["lr_scale"] for group in groups for _ in group["params"])
    trained = [x for x in keys if x.rpartition(".")[2] not in (*STATISTICS, BATCH_COUNTER)]
    own = dict(zip(trained, scales, strict=True)) if len(trained) == len(scales) else {}
    return lambda number, weight: (
        own.get(weight.keys[0]) == groups[number]["lr_scale"]
        and (weight.array.ndim > 1 or not groups[number]["weight_decay"])
    )


def read(inputs: Inputs) -> Saved | None:
    _, tree = inputs.only_tree()
    if not (
        tree.keys() >= {"arch", "epoch", "optimizer", "state_dict"} and tree.get("version") == 2
    ):
        return None
    given, groups = (
        getattr(tree.get("args"), "attributes", {}),
        [dict(x) for x in tree["optimizer"]["param_groups"]],
    )
    schedule = _for_next_epoch(groups, given, tree["epoch"])
    groups = [{key: x for key, x in group.items() if key != "lr_scale"} for group in groups]
    own = {key: x for key, x in tree.items() if key not in ("arch", "version", "args")}
    saved = inputs.rearranged(own | {"optimizer": tree["optimizer"] | {"param_groups": groups}})
    parts, decay = saved.parts, given.get("model_ema_decay") if saved.parts.average else None
    parts.training = checked(
        Training, {"trainer": NAME, "epoch": tree["epoch"], "average_decay": decay}
    )
    if all("lr_scale" in group for group in tree["optimizer"]["param_groups"]):
        parts.belongs = _by_layer(tree["optimizer"]["param_groups"], parts.weights)
    if schedule:
        parts.schedule, parts.position = lambda base: schedule, tree["epoch"] + 1
    if given.get("clip_grad") and given.get("clip_mode", "norm") == "norm":
        parts.max_grad_norm = float(given["clip_grad"])
    elif given.get("clip_grad"):
        saved.context.findings.dropped.append(f"The clipping by {given['clip_mode']!r}.")
    return saved
