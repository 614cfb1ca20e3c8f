"""Give groups their schedules, find out what those count, and put them into steps.

The unit comes from the trainer, or from comparing the position with the optimizer's step count and
a saved epoch. Steps that a loss scaler skipped are allowed for.
"""

import ast
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from polyopt.checkpoint.checkpoint import Checkpoint
from polyopt.checkpoint.findings import Findings, Setting
from polyopt.checkpoint.info import Training
from polyopt.errors import CheckpointError, listing
from polyopt.frameworks.run import StoredGroup
from polyopt.schedules import (
    CLASSES,
    Constant,
    OneCycle,
    Plateau,
    Rescaled,
    Schedule,
    Table,
    Warmup,
)
from polyopt.schedules import Sequence as Succession

# What reading a scheduler raises if it is not quite of the class that it resembles. Its schedule
# then counts as unknown, which the user is told. No file is ever refused or blamed on these.
UNRECOGNIZED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
# What building a schedule raises for settings whose types were checked, if none fits their values.
# A `TypeError` or an `AttributeError` can then only be a bug in polyopt, and is not caught.
UNSUPPORTED = (ArithmeticError, LookupError, ValueError)
PLATEAU_LOST = (
    "The plateau schedule's best value and patience. A new one goes on from this learning rate."
)
STATE_SCHEDULE = "State its function with --schedule."
MOMENTUM_LOST = (
    "The schedule's cycle of the momentum, which stays as it is now.",
    "Only torch's own OneCycleLR and CyclicLR go on with it.",
)


def warmed(length: int, then: Schedule, start: float = 0.0) -> Schedule:
    return Warmup(length=length, start=start, then=then) if length else then


def held(schedule: Schedule, after: int, factor: float | None = None) -> Schedule:
    """Return a schedule that stays, from a position on, at its value there or at `factor`."""
    last = Constant(factor=max(schedule(after), 0) if factor is None else factor)
    return Succession(parts=(schedule, last), milestones=(after,))


def sampled(lrs: Sequence[float], base: float, first: int) -> Schedule:
    """Return the schedule that gives these learning rates, from the position `first` on."""
    return Table(values=tuple(each / base if base else 1.0 for each in lrs), first=first)


def gives_lr(schedule: Schedule, position: int, base: float, lr: float) -> bool:
    return math.isclose(base * schedule(position), lr, rel_tol=1e-5, abs_tol=1e-7 * base)


def adopt(
    groups: Sequence[StoredGroup], found: Sequence[Schedule | None], position: int | None
) -> bool:
    """Give each group its schedule, if all of them give the learning rates that the run has."""
    pairs = list(zip(groups, found, strict=True))
    for group, schedule in pairs:
        group.base_lr = group.rule.lr if isinstance(schedule, Plateau) else group.base_lr
    fit = all(x and gives_lr(x, position or 0, group.base_lr, group.rule.lr) for group, x in pairs)
    for group, schedule in pairs if fit else ():
        group.schedule = schedule
    return fit


def parse(text: str) -> Schedule:
    """Read a schedule as Python spells it. Nothing is evaluated."""

    def value(node: ast.expr) -> Any:
        if isinstance(node, ast.Tuple | ast.List):
            return tuple(map(value, node.elts))
        if not isinstance(node, ast.Call):
            return ast.literal_eval(node)
        if node.args:
            raise TypeError("Give every argument by its name")
        if (kind := ast.unparse(node.func).rpartition(".")[2]) not in CLASSES:
            raise ValueError(f"There is no kind {kind}")
        options = {str(each.arg): value(each.value) for each in node.keywords}
        return CLASSES[kind](**{"unit": None} | options)

    try:
        if isinstance(found := value(ast.parse(text.strip(), mode="eval").body), Schedule):
            return found
        raise TypeError("It is a plain value")
    # These are what `ast.literal_eval` raises on bad text, and a schedule on bad arguments.
    except (MemoryError, RecursionError, SyntaxError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"--schedule must be like 'Warmup(length=100, then=Cosine(length=900))', and {text!r} "
            f"is not ({error!r}). The kinds are {listing(CLASSES, 20)}."
        ) from None


def _counts(checkpoint: Checkpoint) -> Training:
    """A trainer counts the steps that a scaler skipped, and an optimizer does not."""
    taken = max((state.step for state in checkpoint.state.values()), default=None)
    training = checkpoint.training
    return training if None in (taken, training.step) else replace(training, step=taken)


def _unit(position: int, training: Training) -> Any:
    step, epoch = training.step, training.epoch
    if training.steps_per_epoch == 1:
        return "step"
    if step is None:
        length = training.steps_per_epoch
        if length and epoch is not None and position > epoch + 1 >= position // length >= epoch - 1:
            return "step"
        return "epoch" if length or (epoch is not None and position - epoch in (0, 1)) else None
    # A scaler skips some steps, and a script may save before its scheduler has stepped.
    if step > 1 and max(step - 1, 2) <= position < 2 * step:
        return "step"
    if training.steps_per_epoch or (0 < position < step and step % position == 0):
        return "epoch"
    return "step" if position == step == 1 else None


def infer_units(checkpoint: Checkpoint) -> None:
    """Say of each schedule whether it counts steps or epochs, where the counts show that."""
    if checkpoint.schedule_position is None:
        return
    known = {x.schedule.unit for x in checkpoint.groups if x.schedule} - {None}
    unit = known.pop() if known else _unit(checkpoint.schedule_position, _counts(checkpoint))
    checkpoint.groups = [
        replace(x, schedule=replace(x.schedule, unit=unit)) if x.schedule else x
        for x in checkpoint.groups
    ]


def _epoch_length(position: int, training: Training, skips: bool, findings: Findings) -> int | None:
    step = training.step
    if training.steps_per_epoch or not (step and position):
        return training.steps_per_epoch
    # The run may have been saved anywhere in its epoch, so only one length must fit.
    if skips or math.ceil(step / (position + 1)) != step // position:
        return None
    findings.settings.append(Setting("steps per epoch", step // position, "assumed"))
    return step // position


def _loop_step(checkpoint: Checkpoint, step: int, every: int, findings: Findings) -> int:
    """Return the loop's count of steps, which has those that a scaler skipped."""
    position, own = checkpoint.schedule_position or 0, checkpoint.training.step or 0
    for each in (max(own, step) if checkpoint.scaler else step, step):
        if each // every - position in (0, 1):
            return each
    # A script may number its steps from 0.
    if 0 < position * every - step < (every if checkpoint.scaler else 2):
        findings.assumed.append(f"The run was saved as epoch {position} began.")
        return position * every
    raise CheckpointError(
        f"The schedule stands at epoch {position}, which step {step} is not in if an epoch has "
        f"{every} steps. Check --steps-per-epoch, or give the steps taken in all: --step N."
    )


def in_steps(
    checkpoint: Checkpoint, steps_per_epoch: int | None, findings: Findings, shifts: bool = True
) -> Checkpoint:
    """Return the run with schedules that count steps. With `shifts`, their position is its step."""
    position, training = checkpoint.schedule_position, _counts(checkpoint)
    found = [group.schedule for group in checkpoint.groups]
    if position is None or None in found or not found:
        return checkpoint
    training = replace(training, steps_per_epoch=steps_per_epoch or training.steps_per_epoch)
    unit = (found[0] and found[0].unit) or _unit(position, training)
    skips = bool(checkpoint.scaler)
    every = 1 if unit == "step" else unit and _epoch_length(position, training, skips, findings)
    if not every:
        raise CheckpointError(
            f"The schedule stands at position {position}, and the target counts steps, but "
            f"nothing tells {'how many an epoch has' if unit else 'what the position counts'}. "
            "Give the steps in an epoch, or 1 if the schedule counts steps: --steps-per-epoch N."
        )
    step = position * every if training.step is None else training.step
    shift, groups = position - step if shifts else 0, []
    if every > 1:
        shift = _loop_step(checkpoint, step, every, findings) - step
    for group in checkpoint.groups:
        assert group.schedule
        schedule = replace(group.schedule, unit="step")
        if every > 1 or shift:
            schedule = Rescaled(inner=schedule, every=every, shift=shift)
        options = group.rule["options"] | {"lr": group.base_lr * schedule(step)}
        behind = (step + shift) // every > position and every > 1
        groups.append(
            replace(
                group,
                schedule=schedule,
                rule=group.rule | {"options": options} if behind else group.rule,
            )
        )
    state = checkpoint.state
    if training.step is None:  # The state has no count, and the position stood in for it.
        state = {name: replace(each, step=max(step, 1)) for name, each in state.items()}
    training = replace(training, step=checkpoint.training.step or step)
    position = step if shifts or every > 1 else position
    return replace(
        checkpoint, groups=groups, state=state, schedule_position=position, training=training
    )


def update_schedule(schedule: Schedule | None, training: Training) -> Schedule | None:
    """Return the schedule of the learning rates that updates use, if that is another one.

    mmengine steps its schedulers after every batch. Under accumulation, an update therefore uses
    the learning rate of its last batch, which is not the one that the groups held before its first.
    """
    if training.trainer != "mmengine" or not isinstance(schedule, Rescaled):
        return None
    by_batch = schedule.times > 1 and schedule.times == training.accumulation
    return replace(schedule, shift=schedule.times - 1) if by_batch else None


def at_updates(checkpoint: Checkpoint) -> Checkpoint:
    """Return the run for a loop that steps its schedule once for each update."""
    groups = list(checkpoint.groups)
    for at, group in enumerate(groups):
        if schedule := update_schedule(group.schedule, checkpoint.training):
            lr = group.base_lr * schedule(checkpoint.schedule_position or 0)
            rule = group.rule | {"options": group.rule["options"] | {"lr": lr}}
            groups[at] = replace(group, schedule=schedule, rule=rule)
    return replace(checkpoint, groups=groups)


def has_schedule(checkpoint: Checkpoint) -> bool:
    """Whether the learning rate may still change."""
    placed = checkpoint.schedule_position is not None
    found = [group.schedule for group in checkpoint.groups]
    return any(not isinstance(x, Constant) if x else placed for x in found)


def without_schedule(checkpoint: Checkpoint) -> Checkpoint:
    groups = [replace(x, schedule=None, base_lr=x.rule["options"]["lr"]) for x in checkpoint.groups]
    return replace(checkpoint, groups=groups, schedule_position=None)


def list_lost_momentum(checkpoint: Checkpoint, findings: Findings, cycles: bool) -> None:
    """List a one-cycle schedule's momentum, unless it is over or the target `cycles` it too.

    Such a target does so only for a plain `OneCycle` that all groups share.
    """
    found, position = [group.schedule for group in checkpoint.groups], checkpoint.schedule_position
    plain = all(isinstance(each, OneCycle) for each in found)
    if cycles and plain and len({getattr(each, "momentum", None) for each in found}) == 1:
        return
    for schedule in found:
        reached = position or 0
        while isinstance(schedule, Rescaled):
            reached = (reached * schedule.times + schedule.shift) // schedule.every
            schedule = schedule.inner
        if isinstance(schedule, OneCycle) and schedule.momentum and reached < schedule.length - 1:
            findings.omit("momentum_cycle", *MOMENTUM_LOST)
