"""Complete a run with its schedule, clipping and counters, from whatever tells them."""

from dataclasses import replace
from typing import Any

from polyopt.checkpoint.checkpoint import Checkpoint
from polyopt.checkpoint.findings import Setting
from polyopt.errors import CheckpointError
from polyopt.frameworks.group_schedules import adopt, gives_rate, infer_units
from polyopt.frameworks.load_options import Context, LoadOptions
from polyopt.frameworks.raw import Parts
from polyopt.frameworks.report_file import Carried, Report
from polyopt.frameworks.run import OptimizerState
from polyopt.model.groups import by_global_norm, global_norm
from polyopt.schedules import Plateau, Rescaled, Schedule


def carried(checkpoint: Checkpoint) -> Carried:
    return {
        "max_grad_norm": global_norm(group.clipping for group in checkpoint.groups),
        "scaler": checkpoint.scaler,
        "training": checkpoint.training,
        "config": checkpoint.config,
        "lora": checkpoint.lora,
    }


def _take_reported(outline: OptimizerState, parts: Parts, report: Report) -> None:
    if "carried" not in report:
        return
    kept, target = report["carried"], report["target"]
    parts.trainer.max_grad_norm = parts.trainer.max_grad_norm or kept["max_grad_norm"]
    parts.config = parts.config or kept["config"]
    parts.lora = parts.lora or kept["lora"]
    if max(outline.steps) == target["step"]:  # Training has not gone on in this folder.
        parts.scaler = parts.scaler or kept["scaler"]
        parts.training = kept["training"]
        if outline.position is None:
            outline.position = target.get("schedule_position")


def _mismatch(
    schedule: Schedule, position: int | None, base: float, rate: float
) -> CheckpointError:
    if position is None:
        return CheckpointError("The files hold no position for --schedule. Leave it out.")
    return CheckpointError(
        f"--schedule gives a rate of {base * schedule(position):.6g} at position {position}, from "
        f"a base of {base:.6g}, but the run had {rate:.6g}. Check its arguments."
    )


def _take_schedule(outline: OptimizerState, parts: Parts, context: Context) -> None:
    groups, position, told = outline.groups, outline.position, context.told_schedule()
    if told and not (isinstance(told, Plateau) and parts.trainer.schedule):
        placed = position is not None or isinstance(told, Plateau)
        if not (placed and adopt(groups, [told] * len(groups), position)):
            raise _mismatch(told, position, groups[0].base_lr, groups[0].rule.lr)
        return
    reported = dict(zip(context.reported_members, context.reported_schedules, strict=True))
    for found in (
        [parts.trainer.schedule and parts.trainer.schedule(group.base_lr) for group in groups],
        [
            next((x for k, x in reported.items() if group.parameters[0].name in k), None)
            for group in groups
        ],
    ):
        placed = position is not None or isinstance(found[0], Plateau)
        if placed and not outline.schedules:
            adopt(groups, found, position)
    if parts.trainer.schedule and position is not None and not outline.schedules:
        context.findings.notes.append(
            "The trainer's settings do not give the rate that the run had, so its schedule is not "
            "known. --schedule states it."
        )


def complete_recipe(outline: OptimizerState, parts: Parts, context: Context) -> None:
    placed = outline.position is not None
    if context.report:
        _take_reported(outline, parts, context.report)
    _take_schedule(outline, parts, context)
    # A report or --schedule may have supplied what the optimizer's own files lack.
    if outline.schedules or (outline.position is not None and not placed):
        context.findings.retract("schedule")
    if outline.schedules and all(getattr(x, "momentum", None) for x in outline.schedules):
        context.findings.retract("momentum_cycle")
    steps, times = max(outline.steps), parts.trainer.schedule_repeats
    if (
        times > 1
        and outline.schedules
        and outline.counts_steps
        and outline.position == times * steps
    ):
        outline.position = steps
        for group, schedule in zip(outline.groups, outline.schedules, strict=True):
            group.schedule = Rescaled(inner=schedule, times=times)
    for group in outline.groups if parts.trainer.max_grad_norm else ():
        limits = [*(group.clipping.limits if group.clipping else ()), parts.trainer.max_grad_norm]
        group.clipping = by_global_norm(min(filter(None, limits)))
    given: Any = {name: context.hints.get(name) for name in ("step", "steps_per_epoch")}
    parts.training = replace(parts.training, **{k: x for k, x in given.items() if x is not None})
    settings = context.findings.settings
    settings += (
        [Setting("max_grad_norm", outline.max_grad_norm, "read")] if outline.max_grad_norm else []
    )


def with_told_recipe(checkpoint: Checkpoint, hints: LoadOptions) -> Checkpoint:
    """Apply to our own file what the user tells of a schedule whose function it lacks."""
    position, told = checkpoint.schedule_position, hints.get("schedule")
    if isinstance(told, Schedule):
        for group in checkpoint.groups:
            rate = group.rule["options"]["lr"]
            if position is None or not gives_rate(told, position, group.base_lr, rate):
                raise _mismatch(told, position, group.base_lr, rate)
        checkpoint.groups = [replace(group, schedule=told) for group in checkpoint.groups]
        checkpoint.omissions = tuple(x for x in checkpoint.omissions if x.kind != "schedule")
    if "steps_per_epoch" in hints:
        checkpoint.training = replace(checkpoint.training, steps_per_epoch=hints["steps_per_epoch"])
    infer_units(checkpoint)
    return checkpoint
