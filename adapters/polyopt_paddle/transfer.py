"""Move a run out of Paddle, or into it."""

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import paddle
from paddle.optimizer.lr import LRScheduler, ReduceOnPlateau
from typing_extensions import Unpack

from polyopt import Checkpoint, CheckpointError
from polyopt.adapter import (
    KEY,
    Clipping,
    LearningRate,
    LiveOptimizer,
    NumpyArray,
    ParamState,
    RestorePoint,
    ResumeOptions,
    Scaler,
    Stepper,
    Transfer,
    common_lr,
    construct,
    dialect_of,
    ignores_shapes,
    lr_ratios,
)
from polyopt.frameworks.paddle import FRAMEWORK, schedulers
from polyopt.frameworks.paddle.layers import NAME_TABLE
from polyopt.frameworks.paddle.optimizers import DIALECTS
from polyopt.frameworks.paddle.state_dict import MASTERS, SCHEDULER
from polyopt.schedules import Constant, Plateau, Schedule
from polyopt_paddle import private
from polyopt_paddle.backend import BACKEND
from polyopt_paddle.base import BaseOptimizer
from polyopt_paddle.groups import Groups, Subgroup
from polyopt_paddle.model import PaddleModel
from polyopt_paddle.native_groups import NativeGroups
from polyopt_paddle.optimizer import Optimizer
from polyopt_paddle.rates import GroupRates
from polyopt_paddle.state import native_entries, to_numpy

_NATIVES = {getattr(paddle.optimizer, name): dialect for name, dialect in DIALECTS.items()}
# Each kind's class, and its attributes in the constructor's order.
_CLIPS: dict[Any, tuple[Any, tuple[str, ...]]] = {
    "value": (paddle.nn.ClipGradByValue, ("max", "min")),
    "norm": (paddle.nn.ClipGradByNorm, ("clip_norm",)),
    "global_norm": (paddle.nn.ClipGradByGlobalNorm, ("clip_norm",)),
}


def _advanced(scheduler: Any, position: int | None, lr: float) -> Any:
    """Return a copy of a scheduler at a position. Only stepping sets every kind's inner state."""
    moved = scheduler if isinstance(scheduler, GroupRates) else copy.deepcopy(scheduler)
    if isinstance(moved, ReduceOnPlateau):
        moved.last_epoch, moved.last_lr = position or moved.last_epoch, lr
        return moved
    if position is None:
        return moved
    if moved.last_epoch > position:
        raise CheckpointError(
            f"The scheduler is at position {moved.last_epoch}, past the saved run's {position}, "
            "and cannot be wound back. Pass a new one."
        )
    for _ in range(position - moved.last_epoch):
        moved.step()
    return moved


def _arrays(tree: Mapping[str, Any], read: Callable[[Any], NumpyArray]) -> dict[str, Any]:
    arrays: dict[str, Any] = {}
    for key, value in tree.items():
        if key == MASTERS:
            arrays[key] = _arrays(value, read)
        elif isinstance(value, paddle.Tensor):
            arrays[key] = read(value)
        elif key not in (SCHEDULER, NAME_TABLE):
            arrays[key] = to_numpy(value).copy()
    return arrays


def _check_whole(groups: Groups) -> None:
    """A slice can pass for a parameter of its own, unless its state speaks of the whole."""
    for state, rule in groups.rules_by_state().items() if groups.has_pieces else ():
        if state.partition and not (ignores_shapes(rule) and state.precision.state_dtype != "int8"):
            raise CheckpointError(
                f"This rank has only a piece of parameter {state.name!r} and of its state. Save "
                "each rank's state_dict(), or a flex checkpoint."
            )


class _LiveOptimizer(LiveOptimizer[Subgroup]):
    framework = FRAMEWORK

    def __init__(
        self, optimizer: Any, stepper: Stepper, settings: Groups, is_native: bool = False
    ) -> None:
        self._optimizer, self._settings = optimizer, settings
        dialect = None if stepper.has_own_precision else settings.dialect(())
        groups, scheduler = settings.subgroups(), settings.scheduler
        counts = scheduler is not None and not isinstance(scheduler, ReduceOnPlateau)
        position = scheduler.last_epoch if counts else None
        super().__init__(stepper, groups, dialect, position, is_native)

    def state_dict(self) -> Any:
        return _arrays(self._optimizer.state_dict(), self.read)

    def describe_group(self, group: Subgroup) -> None:
        scheduler = self._settings.scheduler
        if self.position is not None and group.number not in self._settings.own_lrs:
            if isinstance(scheduler, GroupRates):
                group.base_lr = scheduler.rates[group.number].base
            else:
                group.base_lr = float(group.lr_multiplier * schedulers.base_lr(scheduler))
        clips = self._settings.clips()
        if group.clipping and clips:
            raise CheckpointError(
                "A checkpoint records one clipping, and this optimizer has both grad_clip and "
                "max_grad_norm. Keep one."
            )
        for scope, (clip, states) in enumerate(clips):
            if group.need_clip and group.parameters[0] in states:
                group.clipping = _clipping_of(clip, scope)
                break

    def describe_param(self, state: ParamState) -> ParamState:
        known = super().describe_param(state)
        known.label = state.param.name
        return known

    def find_schedule(self, group: Subgroup) -> Schedule | None:
        scheduler = self._settings.scheduler
        if scheduler is None:
            return None
        if group.number in self._settings.own_lrs:
            return Constant(unit=None)
        if isinstance(scheduler, GroupRates):
            return scheduler.rates[group.number].schedule
        found = schedulers.recognize(scheduler)
        if isinstance(found, Plateau):
            return replace(found, min_lr=found.min_lr * group.lr_multiplier)
        return found

    def upcoming_lrs(self, count: int) -> list[list[float]]:
        scheduler, scheduled = copy.deepcopy(self._settings.scheduler), []
        for at in range(count):
            if at:
                scheduler.step()
            scheduled.append(scheduler())
        lrs = super().upcoming_lrs(count)
        for at, group in enumerate(self.groups):
            if group.number not in self._settings.own_lrs:
                lrs[at] = [group.lr_multiplier * lr for lr in scheduled]
        return lrs

    def prepare_restore(self, point: RestorePoint) -> Callable[[], None]:
        optimizer, settings, scheduler = self._optimizer, self._settings, self._settings.scheduler
        # What the saved run asks of the optimizer's learning rate, and of each group's own.
        of_optimizer: list[float] = []
        of_group: dict[int, list[float]] = defaultdict(list)
        for group, lr in zip(self.groups, point.lrs, strict=True):
            if lr and group.lr_multiplier:
                wanted = (
                    of_group[group.number] if group.number in settings.own_lrs else of_optimizer
                )
                wanted.append(lr.current / group.lr_multiplier)
        own_lrs = {at: common_lr(each, "a group") or 0.0 for at, each in of_group.items()}
        if scheduler is None:
            shared = common_lr(of_optimizer, "this optimizer")
            point.warn_of_lost_schedule("Give the optimizer a scheduler as learning_rate=.")
        else:
            current = next(iter(of_optimizer), scheduler.last_lr)
            moved = _advanced(scheduler, point.position, current)
            if isinstance(scheduler, ReduceOnPlateau) and isinstance(point.schedule, Plateau):
                vars(moved).update(schedulers.memory(point.schedule))
            elif isinstance(scheduler, ReduceOnPlateau):
                point.warn_of_lost_metric("ReduceOnPlateau")

        def finish() -> None:
            settings.own_lrs.update(own_lrs)
            if scheduler is not None:
                vars(scheduler).update(vars(moved))
            elif shared is not None:
                optimizer.set_lr(shared)
            point.check_lrs([group.rule.lr for group in settings.subgroups()])
            if isinstance(optimizer, BaseOptimizer):
                optimizer._state.given_masters.clear()
                optimizer._state.forget()

        return finish


def _clipping_of(clip: Any, scope: int) -> Clipping:
    for kind, (cls, attributes) in _CLIPS.items():
        if type(clip) is cls:
            return Clipping(kind, tuple(float(getattr(clip, name)) for name in attributes), scope)
    raise CheckpointError(
        f"A checkpoint can record Paddle's three ClipGradBy classes, but not "
        f"{type(clip).__name__}. Use one of those, or clip in the training loop."
    )


class _NativeOptimizer(_LiveOptimizer):
    """Paddle's own optimizer, whose state is in its accumulators or still waiting to be."""

    _settings: NativeGroups

    def __init__(self, optimizer: Any) -> None:
        ours = isinstance(optimizer, BaseOptimizer)
        dialect = optimizer._groups.dialect(()) if ours else dialect_of(optimizer, _NATIVES)
        settings = NativeGroups(optimizer, dialect)
        super().__init__(optimizer, settings.stepper, settings, is_native=True)

    def state_dict(self) -> Any:
        optimizer, settings = self._optimizer, self._settings
        settings.rules_by_state()  # It raises if two parameters have one name.
        for number in range(len(settings.states)):
            self.note_mishandled({"rescale_grad": settings.setting(number, "rescale_grad", 1.0)})
        by_key = private.accumulators(optimizer)
        live = {each.name: each for by_param in by_key.values() for each in by_param.values()}
        # Loaded state waits here for its parameter's first step.
        waiting = {k: v for k, v in private.waiting_state(optimizer).items() if k != KEY}
        return _arrays(live | waiting | {MASTERS: private.master_weights(optimizer)}, self.read)

    def store(self, group: Subgroup, state: ParamState, saved: ParamState | None) -> None:
        optimizer, param = self._optimizer, state.param
        private.waiting_state.set(optimizer, {})
        if saved is None and state.name not in private.has_state(optimizer):
            return
        super().store(group, state, saved)
        self.stepper.prepare_state(state, group.rule)
        block = paddle.static.default_main_program().global_block()
        private.create_accumulators(optimizer)(block, [param])
        for key, tensor in native_entries(state, group.rule, self.dialect).items():
            BACKEND.write(private.accumulator(optimizer, key, param), BACKEND.borrow(tensor))
        if state.master is not None:
            BACKEND.assign(private.master_weights(optimizer)[state.name], state.master)
        state.reset()


class _Transfer(Transfer):
    live_model, scaler_keys = PaddleModel, schedulers.SCALER_KEYS
    foreign_scheduler = "The scheduler is not this optimizer's learning_rate. Leave it out."

    def live_optimizer(
        self, optimizer: Any, scheduler: Any = None, restoring: bool = False
    ) -> LiveOptimizer:
        if isinstance(optimizer, BaseOptimizer) and not optimizer._is_native:
            stepper, groups = optimizer._current()
            _check_whole(groups)
            return _LiveOptimizer(optimizer, stepper, groups)
        return _NativeOptimizer(optimizer)

    def drives(self, scheduler: Any, optimizer: Any) -> bool:
        return scheduler is private.learning_rate(optimizer)

    def scaler_entries(self, saved: Scaler) -> dict[str, Any]:
        return super().scaler_entries(saved) | {"scale": np.array([saved.scale], np.float32)}


TRANSFER = _Transfer()
export = TRANSFER.export
"""Copy a live run into a checkpoint. See [export][polyopt.adapter.transfer.Transfer.export]."""
restore = TRANSFER.restore
"""Fill a model and its optimizer. See [restore][polyopt.adapter.transfer.Transfer.restore]."""


def _saved_scheduler(lrs: Sequence[LearningRate], position: int | None) -> LRScheduler:
    """Return the checkpoint's schedule at its position."""
    leader = max(lrs, key=lambda lr: lr.base > 0)
    assert leader.schedule
    is_plateau = isinstance(leader.schedule, Plateau)
    scheduler: LRScheduler
    if len({lr.schedule for lr in lrs}) > 1 and not is_plateau:
        scheduler = GroupRates(lrs)
    else:
        scheduler = construct(schedulers.construction(leader.schedule, leader.base))
    if not is_plateau:
        scheduler.step(position)
    return scheduler


def resume(
    checkpoint: Checkpoint,
    model: paddle.nn.Layer,
    *,
    learning_rate: LRScheduler | float | None = None,
    **options: Unpack[ResumeOptions],
) -> Optimizer:
    """Fill a model, and build an optimizer that goes on where the checkpoint's stopped.

    Args:
        checkpoint: What `export` or `polyopt.load` returned. The groups of several saved optimizers
            all go into the one that is built.
        model: The model to fill.
        learning_rate: A scheduler, which is stepped to the saved position in place of the saved
            schedule, or a number to replace the saved learning rate. Groups keep the ratios of
            their learning rates.
        **options: The keywords of `restore`, and `state_dtype`, `rounding`, `engine` and `threads`
            as `Optimizer` takes them. By default the first two are the saved run's.

    Returns:
        An optimizer with the saved clipping and regularizers. Its attribute `scheduler` is the
        schedule at the saved position, for your loop to step, or None.

    Raises:
        CheckpointError: The model differs from the saved run's, or later updates would differ.
            Nothing was written.

    Examples:
        >>> import paddle, polyopt_paddle
        >>> old, new = paddle.nn.Linear(4, 2), paddle.nn.Linear(4, 2)
        >>> native = paddle.optimizer.AdamW(parameters=old.parameters())
        >>> optimizer = polyopt_paddle.resume(polyopt_paddle.export(old, native), new)
        >>> optimizer.rule.weight_decay, optimizer.rule.bias_correction
        (0.01, True)
    """
    saved = TRANSFER.fit(checkpoint, model, options)
    param_groups, arguments = saved.optimizer_arguments(options)
    lrs = [LearningRate.of(group) for group in saved.groups]
    if learning_rate is None and saved.schedules:
        learning_rate = _saved_scheduler(lrs, saved.position)
    scheduler = learning_rate if isinstance(learning_rate, LRScheduler) else None
    now = None if scheduler is None else _advanced(scheduler, saved.position, lrs[0].current)()
    leader, multipliers = lr_ratios(lrs, now)
    for own, group, multiplier in zip(param_groups, saved.groups, multipliers, strict=True):
        own["learning_rate"] = multiplier
        own["transposed"] = [each.stored_transposed for each in group.parameters]
    from_paddle = saved.checkpoint.framework == FRAMEWORK.name
    if from_paddle and not saved.checkpoint.training.trainer and saved.rounding is None:
        # Paddle's own clipper skips parameters without `need_clip`, which other runs ignore. On
        # the CPU it cannot take half precision.
        arguments["max_grad_norm"] = None

    arguments["learning_rate"] = leader.current if scheduler is None else scheduler
    optimizer = Optimizer(param_groups, saved.groups[0].rule, **arguments)
    optimizer.scheduler = scheduler
    if isinstance(scheduler, GroupRates):
        scheduler.drive(optimizer._groups.dictionaries)
    scopes: dict[Clipping, list[ParamState]] = defaultdict(list)
    for group, states in zip(saved.groups, optimizer._groups.states, strict=True):
        if group.clipping and arguments["max_grad_norm"] is None:
            scopes[group.clipping] += states
    # Another framework's loss scale undoes scaling that a Paddle script may not do, so it is left
    # out and `fill` refuses. Paddle's own is Momentum's `rescale_grad`.
    unscaled: dict[str, Any] = {} if from_paddle else {"loss_scale": 1.0}
    optimizer._groups.pin(
        [replace(group.preprocessing, **unscaled) for group in saved.groups],
        [(_CLIPS[clip.kind][0](*clip.limits), states) for clip, states in scopes.items()],
    )
    TRANSFER.fill(saved, [TRANSFER.live_optimizer(optimizer)])
    if isinstance(learning_rate, int | float):
        optimizer.set_lr(learning_rate)
    return optimizer
