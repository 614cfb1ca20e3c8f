"""The file that timm's `CheckpointSaver` writes, with the arguments of its training script."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
from msgspec import Meta
from typing_extensions import Required, TypedDict

from polyopt import schedules as s
from polyopt.checkpoint.info import Training
from polyopt.checkpoint.weights import BATCH_COUNTER, STATISTICS, Weight
from polyopt.formats import schema
from polyopt.formats.schema import validated
from polyopt.frameworks.group_schedules import held
from polyopt.options import Count, Fraction, Limit, NonNegative, Positive, PositiveCount
from polyopt.trainers.inputs import Inputs, RawRun
from polyopt.trainers.settings import Settings

NAME = "timm"
# Only these values are supported. Only the cosine and poly schedules read the second set.
_PLAIN = {"lr_noise": None, "sched_on_updates": False}
_ONE_CYCLE = {"lr_cycle_limit": 1, "lr_cycle_mul": 1, "lr_k_decay": 1}


class _Group(TypedDict, total=False):
    params: Required[list[Any]]
    lr_scale: schema.NonNegative
    weight_decay: float | None


class _ScheduledGroup(TypedDict):
    """Without a scheduler, `lr` is the optimizer's own affair: Adafactor's may be None."""

    lr: schema.NonNegative
    initial_lr: schema.NonNegative


class _Optimizer(TypedDict):
    param_groups: Annotated[list[_Group], Meta(min_length=1)]


class _File(TypedDict):
    """The entries that are read here."""

    epoch: schema.Count
    optimizer: _Optimizer


def _schedule(given: Settings, base: float) -> s.Schedule:
    """Build timm's schedule, with its defaults, or raise `LookupError` with the key at fault."""
    kind = given.get("sched", str)
    for key, value in (_PLAIN | (_ONE_CYCLE if kind in ("cosine", "poly") else {})).items():
        if key in given and given.raw(key) != value:
            raise LookupError(key)
    then: s.Schedule
    epochs = given.get("epochs", PositiveCount, 100)
    decay_rate = given.get("decay_rate", NonNegative, 0.1)
    end = given.get("min_lr", NonNegative, 0.0) / base
    match kind:
        case "constant":
            then = s.Constant()
        case "cosine":
            then = held(s.Cosine(length=epochs, end=end), epochs)
        case "poly":
            then = s.Polynomial(length=epochs, power=decay_rate, end=end)
        case "step":
            every = given.get(
                "decay_epochs", Positive, 90 if "decay_epochs" in given.listed else 30
            )
            if every % 1:
                raise LookupError("decay_epochs")
            then = s.Step(every=int(every), gamma=decay_rate)
        case "multistep":
            milestones = given.get("decay_milestones", tuple[Count, ...], (30, 60))
            then = s.MultiStep(
                milestones=tuple(max(x - 1, 0) for x in milestones), gamma=decay_rate
            )
        case _:
            raise LookupError("sched")
    if not (warmup := given.get("warmup_epochs", Count, 5)):
        return replace(then, unit="epoch")
    # Unless the warm-up is a prefix, it hides the first epochs of what follows.
    shift = 0 if given.get("warmup_prefix", bool) else warmup
    start = given.get("warmup_lr", NonNegative, 1e-5) / base
    parts = s.Linear(length=warmup, start=start, end=1), s.Rescaled(inner=then, shift=shift)
    return s.Sequence(parts=parts, milestones=(warmup,), unit="epoch")


def _for_next_epoch(
    groups: list[dict[str, Any]], given: Settings, epoch: int, supplied: s.Schedule | None
) -> s.Schedule:
    """Advance the groups' learning rates by one epoch, and return the schedule.

    timm saves the file before it steps the scheduler, and a resumed run steps it at once.
    """
    for group in groups:
        for key in group.keys() & {"lr", "initial_lr"}:
            if isinstance(group[key], np.ndarray) and group[key].size == 1:
                group[key] = group[key].reshape(())  # torch takes any tensor of one element.
    validated(list[_ScheduledGroup], groups, "optimizer.param_groups")
    base, *others = {float(group["initial_lr"]) for group in groups}
    if not supplied and (others or not base):
        raise LookupError("sched")
    schedule = supplied or _schedule(given, base)
    bases = [group["initial_lr"] * group.get("lr_scale", 1) for group in groups]
    if not np.allclose([x["lr"] for x in groups], np.multiply(bases, schedule(epoch)), 1e-6, 0):
        raise LookupError("sched")
    for group, own in zip(groups, bases, strict=True):
        group |= {"initial_lr": own, "lr": own * schedule(epoch + 1)}
    return schedule


def _by_layer(groups: list[dict[str, Any]], keys: Iterable[str]) -> Callable[[int, Weight], bool]:
    """Return a test of group membership. Layer decay's scales rise in the parameters' order."""
    scales = sorted(group["lr_scale"] for group in groups for _ in group["params"])
    trained = [x for x in keys if x.rpartition(".")[2] not in (*STATISTICS, BATCH_COUNTER)]
    own = dict(zip(trained, scales, strict=True)) if len(trained) == len(scales) else {}
    return lambda number, weight: (
        own.get(weight.keys[0]) == groups[number]["lr_scale"]
        and (weight.array.ndim > 1 or not groups[number].get("weight_decay"))
    )


def read(inputs: Inputs) -> RawRun | None:
    file, tree = inputs.only_tree()
    version = tree["version"] if isinstance(tree.get("version"), int | float | np.ndarray) else 0
    if not (
        tree.keys() >= {"arch", "epoch", "optimizer", "state_dict"} and np.array_equal(version, 2)
    ):
        return None
    validated(_File, tree)
    given = Settings.of(file, getattr(tree.get("args"), "attributes", {}))
    groups = [dict(x) for x in tree["optimizer"]["param_groups"]]
    supplied = inputs.options.get("schedule")
    schedule, unsupported = None, None
    if all("initial_lr" in group for group in groups):  # Every scheduler leaves this key.
        try:
            schedule = _for_next_epoch(
                groups, given, tree["epoch"], supplied if isinstance(supplied, s.Schedule) else None
            )
        except LookupError as error:
            unsupported = given.quoted(error.args[0])
    groups = [{key: x for key, x in group.items() if key != "lr_scale"} for group in groups]
    own = {key: x for key, x in tree.items() if key not in ("arch", "version", "args")}
    saved = inputs.rearranged(own | {"optimizer": tree["optimizer"] | {"param_groups": groups}})
    contents, findings = saved.contents, saved.context.findings
    found = {"trainer": NAME, "epoch": tree["epoch"]}
    if contents.average:
        found["average_decay"] = given.get("model_ema_decay", Fraction)
    found |= {"accumulation": given.get("grad_accum_steps", PositiveCount)}
    contents.training = validated(Training, found)
    if all("lr_scale" in group for group in tree["optimizer"]["param_groups"]):
        contents.trainer.belongs = _by_layer(tree["optimizer"]["param_groups"], contents.weights)
    if schedule:
        contents.trainer.schedule, contents.trainer.position = (
            lambda base: schedule,
            tree["epoch"] + 1,
        )
    elif unsupported:
        contents.trainer.position = tree["epoch"] if supplied else None
        remedy = "State its function of the epoch with --schedule."
        findings.omit("schedule", f"The schedule of {unsupported}.", remedy)
    if limit := given.get("clip_grad", Limit):
        if given.get("clip_mode", str, "norm") == "norm":
            contents.trainer.max_grad_norm = limit
        else:
            findings.omit("clipping", f"The clipping of {given.quoted('clip_mode')}.")
    return saved
