"""Complete a run with its schedule, clipping and counters, from whatever tells them."""

from dataclasses import replace
from typing import Any

from polyopt.checkpoint.checkpoint import Checkpoint
from polyopt.checkpoint.findings import Setting
from polyopt.checkpoint.info import Training
from polyopt.conversion.assembly import with_layers
from polyopt.errors import CheckpointError
from polyopt.frameworks.group_schedules import adopt, gives_lr, infer_units
from polyopt.frameworks.load_options import LoadOptions, ReadContext
from polyopt.frameworks.raw import RunContents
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


def _take_reported(optimizer: OptimizerState, contents: RunContents, report: Report) -> None:
    if "carried" not in report:
        return
    kept, target = report["carried"], report["target"]
    contents.trainer.max_grad_norm = contents.trainer.max_grad_norm or kept["max_grad_norm"]
    contents.config = contents.config or kept["config"]
    contents.lora = contents.lora or kept["lora"]
    if max(optimizer.steps) == target["step"]:  # Training has not gone on in this folder.
        contents.scaler = contents.scaler or kept["scaler"]
        contents.training = kept["training"]
        if optimizer.position is None:
            optimizer.position = target.get("schedule_position")


def _mismatch(schedule: Schedule, position: int | None, base: float, lr: float) -> CheckpointError:
    if position is None:
        return CheckpointError("The files hold no position for --schedule. Leave it out.")
    return CheckpointError(
        f"--schedule gives a learning rate of {base * schedule(position):.6g} at position "
        f"{position}, from a base of {base:.6g}, but the run had {lr:.6g}. Check its arguments."
    )


def _take_schedule(optimizer: OptimizerState, contents: RunContents, context: ReadContext) -> None:
    groups, position, stated = optimizer.groups, optimizer.position, context.told_schedule()
    if stated and not (isinstance(stated, Plateau) and contents.trainer.schedule):
        placed = position is not None or isinstance(stated, Plateau)
        if not (placed and adopt(groups, [stated] * len(groups), position)):
            raise _mismatch(stated, position, groups[0].base_lr, groups[0].rule.lr)
        return
    reported = dict(zip(context.reported_parameters, context.reported_schedules, strict=True))
    for found in (
        [
            contents.trainer.schedule and contents.trainer.schedule(group.base_lr)
            for group in groups
        ],
        [
            next((x for k, x in reported.items() if group.parameters[0].name in k), None)
            for group in groups
        ],
    ):
        placed = position is not None or isinstance(found[0], Plateau)
        if placed and not optimizer.schedules:
            adopt(groups, found, position)
    if contents.trainer.schedule and position is not None and not optimizer.schedules:
        context.findings.notes.append(
            "The trainer's settings do not give the learning rate that the run had, so its "
            "schedule is not known. --schedule states it."
        )


def _with_counts(training: Training, options: LoadOptions) -> Training:
    given: Any = {name: options.get(name) for name in ("step", "steps_per_epoch")}
    return replace(training, **{name: x for name, x in given.items() if x is not None})


def add_training_settings(
    optimizer: OptimizerState, contents: RunContents, context: ReadContext
) -> None:
    placed = optimizer.position is not None
    if context.report:
        _take_reported(optimizer, contents, context.report)
    _take_schedule(optimizer, contents, context)
    # A report or --schedule may have supplied what the optimizer's own files lack.
    if optimizer.schedules or (optimizer.position is not None and not placed):
        context.findings.retract("schedule")
    if optimizer.schedules and all(getattr(x, "momentum", None) for x in optimizer.schedules):
        context.findings.retract("momentum_cycle")
    steps, times = max(optimizer.steps), contents.trainer.schedule_repeats
    if (
        times > 1
        and optimizer.schedules
        and optimizer.counts_steps
        and optimizer.position == times * steps
    ):
        optimizer.position = steps
        for group, schedule in zip(optimizer.groups, optimizer.schedules, strict=True):
            group.schedule = Rescaled(inner=schedule, times=times)
    for group in optimizer.groups if contents.trainer.max_grad_norm else ():
        limits = [
            *(group.clipping.limits if group.clipping else ()),
            contents.trainer.max_grad_norm,
        ]
        group.clipping = by_global_norm(min(filter(None, limits)))
    contents.training = _with_counts(contents.training, context.options)
    if optimizer.max_grad_norm:
        origin = contents.trainer.limit_origin
        context.findings.settings.append(Setting("max_grad_norm", optimizer.max_grad_norm, origin))


# The options of `load` that can also be applied to a checkpoint that is already in memory.
RESTATABLE = ("layer", "schedule", "step", "steps_per_epoch")


def restated(checkpoint: Checkpoint, options: LoadOptions) -> Checkpoint:
    """Return the checkpoint with what the user tells of it. It shares the arrays."""
    if options.keys().isdisjoint(RESTATABLE):
        return checkpoint
    checkpoint = with_layers(checkpoint, options.get("layer", {}))
    position, stated = checkpoint.schedule_position, options.get("schedule")
    if isinstance(stated, Schedule):
        for group in checkpoint.groups:
            lr = group.rule["options"]["lr"]
            if position is None or not gives_lr(stated, position, group.base_lr, lr):
                raise _mismatch(stated, position, group.base_lr, lr)
        checkpoint.groups = [replace(group, schedule=stated) for group in checkpoint.groups]
        checkpoint.omissions = tuple(x for x in checkpoint.omissions if x.kind != "schedule")
    checkpoint.training = _with_counts(checkpoint.training, options)
    infer_units(checkpoint)
    return checkpoint
