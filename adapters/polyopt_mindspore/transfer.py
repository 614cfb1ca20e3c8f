"""Move a run out of MindSpore, or into it."""

import functools
import math
import pkgutil
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from mindspore import Tensor, nn
from typing_extensions import Unpack

from polyopt import Checkpoint, CheckpointError
from polyopt.adapter import (
    KEY,
    Dialect,
    LearningRate,
    LiveOptimizer,
    ParamState,
    RestorePoint,
    ResumeOptions,
    Scaler,
    Stepper,
    StoredGroup,
    Transfer,
    common_lr,
    dialect_of,
    install_state,
    intended,
    lr_ratios,
)
from polyopt.frameworks.mindspore import FRAMEWORK
from polyopt.frameworks.mindspore.optimizers import NN, STEP
from polyopt.frameworks.mindspore.schedulers import like_torch
from polyopt.frameworks.mindspore.state_dict import fields_by_key
from polyopt.schedules import Plateau, Schedule
from polyopt_mindspore.backend import BACKEND
from polyopt_mindspore.base import BaseOptimizer
from polyopt_mindspore.groups import (
    ExperimentalGroups,
    Hyperparameter,
    LiveGroup,
    NativeGroups,
    PlateauScheduler,
    RuleGroups,
)
from polyopt_mindspore.loader import read_parameters
from polyopt_mindspore.masters import give_up_masters
from polyopt_mindspore.model import MindSporeModel
from polyopt_mindspore.optimizer import Optimizer
from polyopt_mindspore.schedules import Scaled, ScheduledRate
from polyopt_mindspore.shards import check_whole_model
from polyopt_mindspore.state import Binding, parameters_by_key

_NATIVES = {pkgutil.resolve_name(each.path): each.dialect for each in FRAMEWORK.classes}


def _schedule_position(
    scheduled: Sequence[tuple[Hyperparameter, LearningRate]], position: int | None, step: int
) -> int:
    """MindSpore's schedules count steps. A saved schedule may have counted epochs, or restarted."""
    if position is None or not scheduled:
        return step
    fits = all(math.isclose(x.now(position), lr.current, rel_tol=1e-4) for x, lr in scheduled)
    return position if fits else step


class _LiveOptimizer(LiveOptimizer[LiveGroup]):
    framework = FRAMEWORK

    def __init__(self, optimizer: Any, scheduler: Any, restoring: bool) -> None:
        self._optimizer, self._scheduler = optimizer, scheduler
        is_native = not isinstance(optimizer, BaseOptimizer)
        if is_native:
            binding = _native_binding(optimizer)
            if not restoring:
                read_parameters(binding)
            self._rebind = binding.rebind
        else:
            binding, self._rebind = optimizer._step_cell.binding, optimizer._step_cell.rebind
            if not restoring:
                optimizer._step_cell.synchronize()
            binding.follow(binding.groups.current())
        if binding.may_be_sliced:
            check_whole_model(binding.groups.states)
        self._binding, self._settings = binding, binding.groups
        settings, groups = binding.groups, binding.groups.current()
        position = None
        if scheduler is not None and not _is_plateau(scheduler):
            position = int(scheduler.last_epoch.asnumpy())
        elif any(group.lr.is_scheduled for group in groups):
            position = settings.position
        dialect = None if binding.stepper.has_own_precision else binding.dialect
        super().__init__(binding.stepper, groups, dialect, position, is_native)
        if is_native and isinstance(settings, NativeGroups):
            self.note_mishandled(settings.given)
            for name in settings.ignored_natively():
                self.note_native_bug(f"ignores {name}")
        elif is_native:
            for arguments in optimizer.param_groups:
                self.note_mishandled(arguments)

    def state_dict(self) -> Any:
        binding = self._binding
        keys = [
            key
            for state, layout in binding.layouts.items()
            for key in fields_by_key(state.name, layout)
        ]
        keys += [*binding.state_keys, *binding.parameters.keys() & {STEP.key, KEY}]
        return {key: self.read(binding.parameters[key]) for key in dict.fromkeys(keys)}

    def describe_group(self, group: LiveGroup) -> None:
        if hasattr(self._scheduler, "base_lrs"):
            group.base_lr = intended(self._scheduler.base_lrs[group.index].asnumpy())
        elif group.lr.is_scheduled:
            group.base_lr = group.lr.base(self._settings.position)

    def describe_param(self, state: ParamState) -> ParamState:
        known = super().describe_param(state)
        dtypes = (BACKEND.spec(each).dtype for each in state.arrays.values())
        known.native_dtype = None if state.precision.is_compact else next(dtypes, None)
        return known

    def state_dialects(self, groups: Sequence[StoredGroup]) -> list[Dialect | None]:
        return [self._binding.dialect] * len(groups)  # It was fixed when the optimizer was built.

    def find_schedule(self, group: LiveGroup) -> Schedule | None:
        lr, own = group.lr, getattr(self._optimizer, "scheduler", None)
        if isinstance(own, PlateauScheduler):
            return own.plateaus.get(lr)
        if self._scheduler is not None:
            return like_torch(self._scheduler, group.index, group.base_lr)
        return None if self.position is None else lr.schedule(self.position)

    def upcoming_lrs(self, count: int) -> list[list[float]]:
        if self._scheduler is not None:
            raise CheckpointError(
                "A scheduler of experimental.optim cannot be sampled. Leave sample= out."
            )
        positions = range(self.position or 0, (self.position or 0) + count)
        return [list(map(group.lr.now, positions)) for group in self.groups]

    def store(self, group: LiveGroup, state: ParamState, saved: ParamState | None) -> None:
        install_state(self.stepper, state, group.rule, saved, in_place=True)
        if saved is None:
            self.stepper.prepare_state(state, group.rule)
            state.started = False

    def prepare_restore(self, point: RestorePoint) -> Callable[[], None]:
        steps, has_own_counts = point.steps, isinstance(self._optimizer, Optimizer)
        latest = max(steps.values())
        behind = next((state for state, step in steps.items() if step != latest), None)
        if behind and not has_own_counts:
            raise CheckpointError(
                f"{type(self._optimizer).__name__} keeps one step count, but parameter "
                f"{behind.name!r} has taken {steps[behind]} steps and others {latest}. "
                "Use polyopt_mindspore.resume."
            )
        scheduled, wanted = [], defaultdict(list)
        for group, lr in zip(self.groups, point.lrs, strict=True):
            if lr and group.lr.is_scheduled:
                scheduled.append((group.lr, lr))
            elif lr:
                wanted[group.lr].append(lr.current)
        constants = {setting: common_lr(lrs, "this optimizer") for setting, lrs in wanted.items()}
        if not scheduled and self._scheduler is None:
            point.warn_of_lost_schedule("Give the optimizer a schedule as learning_rate=.")
        start = _schedule_position(scheduled, point.position, latest) if has_own_counts else latest

        def finish() -> None:
            for setting, value in constants.items():
                assert value is not None
                setting.assign(value)
            if self._scheduler is not None:
                _restore_scheduler(self._scheduler, point)
            self._settings.position = start
            self._rebind()
            replace(point, position=start).check_lrs([x.rule.lr for x in self._settings.current()])
            if point.rounds_to_nearest and self._binding.chose_masters:
                give_up_masters(self._binding)
                self._rebind()

        return finish


def _native_binding(optimizer: Any) -> Binding:
    dialect = dialect_of(optimizer, _NATIVES)
    groups = (NativeGroups if dialect.name in NN else ExperimentalGroups)(optimizer, dialect)
    return Binding(Stepper(BACKEND), groups, dialect, parameters_by_key(optimizer))


def _is_plateau(scheduler: Any) -> bool:
    return hasattr(scheduler, "patience")


def _restore_scheduler(scheduler: Any, point: RestorePoint) -> None:
    """Move a scheduler of `experimental.optim` to the saved point."""
    if point.position is not None:
        BACKEND.write(scheduler.last_epoch, point.position)
    saved = point.schedule
    if isinstance(saved, Plateau) and _is_plateau(scheduler):
        memory = {"best": saved.best, "wait": saved.bad, "cooldown_counter": saved.cooling}
        for name, value in memory.items():
            if value is not None:
                BACKEND.write(getattr(scheduler, name), value)


class _Transfer(Transfer):
    live_model = MindSporeModel
    foreign_scheduler = (
        "scheduler= is for the schedulers of experimental.optim, with their own optimizer. "
        "Other optimizers know their schedule: leave it out."
    )

    def live_optimizer(
        self, optimizer: Any, scheduler: Any = None, restoring: bool = False
    ) -> LiveOptimizer:
        return _LiveOptimizer(optimizer, scheduler, restoring)

    def read_scaler(self, scaler: Any) -> Scaler:
        factor, scale = float(scaler.scale_factor), float(BACKEND.read(scaler.scale_value))
        good_steps = int(BACKEND.read(scaler.counter))
        return Scaler(scale, factor, 1 / factor, scaler.scale_window, good_steps)

    def write_scaler(self, scaler: Any, saved: Scaler) -> None:
        BACKEND.write(scaler.scale_value, saved.scale)
        BACKEND.write(scaler.counter, saved.good or 0)
        scaler.scale_window = saved.interval or scaler.scale_window
        scaler.scale_factor = saved.growth or scaler.scale_factor


TRANSFER = _Transfer()
export = TRANSFER.export
"""Copy a live run into a checkpoint. See [export][polyopt.adapter.transfer.Transfer.export]."""
restore = TRANSFER.restore
"""Fill a model and its optimizer. See [restore][polyopt.adapter.transfer.Transfer.restore]."""


def _as_schedule(learning_rate: Any) -> Any:
    """Return a cell or a tensor of learning rates, or None for a number or for None."""
    if learning_rate is None or isinstance(learning_rate, int | float):
        return None
    if isinstance(learning_rate, nn.Cell | Tensor):
        return learning_rate
    return Tensor(np.array(list(learning_rate), np.float32))


def _group_lr(schedule: Any, ratio: float, current: float) -> Any:
    """Return the "lr" of a group that keeps a ratio to the optimizer's. None follows that."""
    if ratio == 1:
        return None
    if schedule is None:
        return current
    if isinstance(schedule, nn.Cell):
        return Scaled(schedule, ratio)
    return Tensor(schedule.asnumpy() * ratio)


def resume(
    checkpoint: Checkpoint,
    model: nn.Cell,
    *,
    learning_rate: Any = None,
    **options: Unpack[ResumeOptions],
) -> Optimizer:
    """Fill a model, and build an optimizer that goes on where the checkpoint's stopped.

    Args:
        checkpoint: What `export` or `polyopt.load` returned. The groups of several saved optimizers
            all go into the one that is built.
        model: The model to fill.
        learning_rate: A whole schedule, from the run's first step, in place of the saved one, or a
            number to replace the saved learning rate. Groups keep the ratios of their learning
            rates.
        **options: The keywords of `restore`, and `state_dtype`, `rounding`, `engine` and `threads`
            as `Optimizer` takes them. By default the first two are the saved run's.

    Returns:
        An optimizer whose `parameters` are in the order of `model.trainable_params()`. It follows
        the saved schedule, and applies saved clipping by one norm, a loss scale, penalties and
        centralization. A plateau schedule is its attribute `scheduler`, whose `step` takes the
        metric.

    Raises:
        CheckpointError: The model differs from the saved run's, or later updates would differ.
            Nothing was written.

    Examples:
        >>> import mindspore, polyopt_mindspore
        >>> old, new = mindspore.nn.Dense(4, 2), mindspore.nn.Dense(4, 2)
        >>> native = mindspore.nn.AdamWeightDecay(old.trainable_params())
        >>> optimizer = polyopt_mindspore.resume(polyopt_mindspore.export(old, native), new)
        >>> optimizer.rule.weight_decay, optimizer.rule.bias_correction
        (0.0, False)
    """
    saved = TRANSFER.fit(checkpoint, model, options, builds_schedule=learning_rate is None)
    all_groups, arguments = saved.optimizer_arguments(options)
    param_groups, groups = [], []
    for own, group in zip(all_groups, saved.groups, strict=True):
        # A frozen parameter gets no gradient here, so it may stay out unless it has state.
        own["params"] = [
            each.target.tensor
            for each in group.parameters
            if each.target.role == "parameter" or each.name in saved.checkpoint.state
        ]
        if own["params"]:
            param_groups.append(own)
            groups.append(group)

    schedule, now = _as_schedule(learning_rate), None
    if schedule is not None:
        steps = max((state.step for state in checkpoint.state.values()), default=0)
        now = Hyperparameter(schedule).now(checkpoint.schedule_position or steps)
    leader, ratios = lr_ratios([LearningRate.of(group) for group in groups], now)
    follows_saved = learning_rate is None and saved.schedules is not None
    plateaus = [x.schedule for x in groups if follows_saved and isinstance(x.schedule, Plateau)]
    if follows_saved and not plateaus:
        length = max(2**22, 2 * min(saved.position or 0, 2**26))
        cell = functools.cache(lambda base, function: ScheduledRate(base, function, length))
        cells = [cell(group.base_lr, group.schedule) for group in groups]
        schedule, lrs = cells[0], [None if each is cells[0] else each for each in cells]
    else:
        lrs = [_group_lr(schedule, x, g.rule.lr) for g, x in zip(groups, ratios, strict=True)]
    for own, lr in zip(param_groups, lrs, strict=True):
        own["lr"] = lr

    trained = {id(param) for own in param_groups for param in own["params"]}
    order = {"order_params": [param for param in model.get_parameters() if id(param) in trained]}
    optimizer = Optimizer(
        [*param_groups, order],
        groups[0].rule,
        learning_rate=leader.current if schedule is None else schedule,
        loss_scale=groups[0].preprocessing.loss_scale,
        **arguments,
    )
    settings = optimizer._step_cell.groups
    assert isinstance(settings, RuleGroups)
    settings.preprocessings = [group.preprocessing for group in groups]
    TRANSFER.fill(saved, [TRANSFER.live_optimizer(optimizer, restoring=True)])
    optimizer.scheduler = (
        PlateauScheduler({each.lr: plateaus[each.index] for each in settings.resolved})
        if plateaus
        else None
    )
    if isinstance(learning_rate, int | float):
        for each in settings.resolved:
            each.lr.assign(learning_rate * ratios[each.index])
    return optimizer
