"""Move a run out of Paddle, or into it."""

import contextlib
import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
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
    Engine,
    Extras,
    LearningRate,
    NumpyArray,
    Options,
    ParamGroup,
    ParamState,
    Restorer,
    Rounding,
    Run,
    StateDtype,
    StepLock,
    Stepper,
    as_list,
    check_schedule,
    construct,
    dialect_of,
    export_run,
    lr_of,
    one_rate,
    rate_ratios,
    scaler_in,
    scaler_state,
    take_probe,
    warn,
    warn_unscheduled,
)
from polyopt.frameworks.paddle import FRAMEWORK, schedulers
from polyopt.frameworks.paddle.layers import NAME_TABLE
from polyopt.frameworks.paddle.optimizers import DIALECTS
from polyopt.frameworks.paddle.state_dict import MASTERS, SCHEDULER
from polyopt.schedules import Constant, Plateau, Schedule
from polyopt_paddle import private, state_dicts
from polyopt_paddle.backend import BACKEND
from polyopt_paddle.groups import Groups
from polyopt_paddle.model import MODELS, model_tensors
from polyopt_paddle.native_groups import NativeGroups
from polyopt_paddle.optimizer import BaseOptimizer, Optimizer
from polyopt_paddle.rates import GroupRates

_NATIVES = {getattr(paddle.optimizer, name): dialect for name, dialect in DIALECTS.items()}
# Each kind's class, and its attributes in the constructor's order.
_CLIPS: dict[Any, tuple[Any, tuple[str, ...]]] = {
    "value": (paddle.nn.ClipGradByValue, ("max", "min")),
    "norm": (paddle.nn.ClipGradByNorm, ("clip_norm",)),
    "global_norm": (paddle.nn.ClipGradByGlobalNorm, ("clip_norm",)),
}


def _wound_forward(scheduler: Any, position: int | None, rate: float) -> Any:
    """Return a copy of a scheduler at a position. Only stepping sets every kind's inner state."""
    moved = scheduler if isinstance(scheduler, GroupRates) else copy.deepcopy(scheduler)
    if isinstance(moved, ReduceOnPlateau):
        moved.last_epoch, moved.last_lr = position or moved.last_epoch, rate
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
    return {
        key: _arrays(x, read)
        if key == MASTERS
        else read(x)
        if isinstance(x, paddle.Tensor)
        else state_dicts.to_numpy(x).copy()
        for key, x in tree.items()
        if key not in (SCHEDULER, NAME_TABLE)
    }


class _PaddleRun(Run):
    framework = FRAMEWORK

    def __init__(self, optimizer: Any, stepper: Stepper, groups: Groups) -> None:
        self._optimizer, self.stepper, self._groups = optimizer, stepper, groups
        self.dialect = groups.dialect(()) if isinstance(groups, NativeGroups) else None
        self.batches = list(groups.subgroups())
        self._parts = {group.parameters[0]: group for group in groups.subgroups()}
        if groups.scheduler is not None and not isinstance(groups.scheduler, ReduceOnPlateau):
            self.position = groups.scheduler.last_epoch

    def label(self, slot: ParamState) -> Any:
        return slot.param.name

    def state_dict(self) -> Any:
        return _arrays(self._optimizer.state_dict(), self.read)

    def base_rate(self, batch: ParamGroup) -> float:
        part, scheduler = self._parts[batch.parameters[0]], self._groups.scheduler
        if scheduler is None or self.position is None or part.number in self._groups.own_lrs:
            return batch.rule.lr
        if isinstance(scheduler, GroupRates):
            return scheduler.rates[part.number].base
        return float(part.lr_multiplier * schedulers.base_rate(scheduler))

    def schedule(self, batch: ParamGroup) -> Schedule | None:
        part, scheduler = self._parts[batch.parameters[0]], self._groups.scheduler
        if scheduler is None or part.number in self._groups.own_lrs:
            return scheduler and Constant(unit=None)
        if isinstance(scheduler, GroupRates):
            return scheduler.rates[part.number].schedule
        found = schedulers.recognize(scheduler)
        return (
            replace(found, min_lr=found.min_lr * part.lr_multiplier)
            if isinstance(found, Plateau)
            else found
        )

    def upcoming(self, count: int) -> list[list[float]]:
        scheduler, rates = copy.deepcopy(self._groups.scheduler), []
        for at in range(count):
            if at:
                scheduler.step()
            rates.append(scheduler())
        parts = [self._parts[batch.parameters[0]] for batch in self.batches]
        return [
            [
                batch.rule.lr if part.number in self._groups.own_lrs else part.lr_multiplier * x
                for x in rates
            ]
            for batch, part in zip(self.batches, parts, strict=True)
        ]

    def clipping(self, batch: ParamGroup) -> Clipping | None:
        if own := super().clipping(batch):
            if self._groups.clips():
                raise CheckpointError(
                    "A checkpoint records one clipping, and this optimizer has both grad_clip and "
                    "max_grad_norm. Keep one."
                )
            return own
        for scope, (clip, slots) in enumerate(self._groups.clips()):
            if batch.parameters[0] not in slots or not self._parts[batch.parameters[0]].need_clip:
                continue
            kind = next((kind for kind, (cls, _) in _CLIPS.items() if type(clip) is cls), None)
            if kind is None:
                raise CheckpointError(
                    f"A checkpoint can record Paddle's three ClipGradBy classes, but not "
                    f"{type(clip).__name__}. Use one of those, or clip in the training loop."
                )
            return Clipping(
                kind, tuple(float(getattr(clip, name)) for name in _CLIPS[kind][1]), scope
            )
        return None

    def plan(
        self,
        rates: Sequence[LearningRate | None],
        position: int | None,
        steps: Mapping[ParamState, int],
    ) -> Callable[[], None]:
        groups, scheduler = self._groups, self._groups.scheduler
        parts = [self._parts[batch.parameters[0]] for batch in self.batches]
        following: list[float] = []
        wanted: dict[int, list[float]] = defaultdict(list)
        for part, rate in zip(parts, rates, strict=True):
            if rate and part.lr_multiplier:
                owner = wanted[part.number] if part.number in groups.own_lrs else following
                owner.append(rate.current / part.lr_multiplier)
        own_rates = {at: one_rate(each, "a group") or 0.0 for at, each in wanted.items()}
        if scheduler is None:
            shared = one_rate(following, "this optimizer")
            warn_unscheduled(position, "Give the optimizer a scheduler as learning_rate=.")
        else:
            moved = _wound_forward(scheduler, position, next(iter(following), scheduler.last_lr))
            saved = next((rate.schedule for rate in rates if rate), None)
            if isinstance(scheduler, ReduceOnPlateau) and isinstance(saved, Plateau):
                vars(moved).update(schedulers.memory(saved))
            elif isinstance(scheduler, ReduceOnPlateau) and position is not None:
                warn("ReduceOnPlateau goes on from the saved rate, but forgets its best metric.")

        def finish() -> None:
            groups.own_lrs.update(own_rates)
            if scheduler is not None:
                vars(scheduler).update(vars(moved))
            elif shared is not None:
                self._optimizer.set_lr(shared)
            check_schedule(rates, [batch.rule.lr for batch in groups.subgroups()], position)

        return finish


class _NativeRun(_PaddleRun):
    """Paddle's own optimizer, whose state is in its accumulators or still waiting to be."""

    is_ours = False

    def __init__(self, optimizer: Any) -> None:
        ours = isinstance(optimizer, BaseOptimizer)
        dialect = optimizer._groups.dialect(()) if ours else dialect_of(optimizer, _NATIVES)
        self._settings = NativeGroups(optimizer, dialect)
        super().__init__(optimizer, self._settings.stepper, self._settings)

    def state_dict(self) -> Any:
        optimizer = self._optimizer
        self._groups.rules_by_state()  # It raises if two parameters have one name.
        for number in range(len(self._groups.states)):
            self.list_mishandled(
                {"rescale_grad": self._settings.setting(number, "rescale_grad", 1.0)}
            )
        live = [each for slot in private.accumulators(optimizer).values() for each in slot.values()]
        # Loaded state waits here for its parameter's first step.
        waiting = {k: v for k, v in private.waiting_state(optimizer).items() if k != KEY}
        return _arrays(
            {each.name: each for each in live}
            | waiting
            | {MASTERS: private.master_weights(optimizer)},
            self.read,
        )

    def store(self, batch: ParamGroup, slot: ParamState, state: ParamState | None) -> None:
        optimizer = self._optimizer
        private.waiting_state.set(optimizer, {})
        if state is None and slot.name not in private.has_state(optimizer):
            return
        super().store(batch, slot, state)
        self.stepper.prepare_state(slot, batch.rule)
        private.create_accumulators(optimizer)(
            paddle.static.default_main_program().global_block(), [slot.param]
        )
        for key, tensor in state_dicts.native_entries(slot, batch.rule, self.dialect).items():
            BACKEND.write(private.accumulator(optimizer, key, slot.param), BACKEND.borrow(tensor))
        if slot.master is not None:
            BACKEND.assign(private.master_weights(optimizer)[slot.name], slot.master)
        slot.reset()


def _run_of(optimizer: Any) -> Run:
    ours = isinstance(optimizer, BaseOptimizer) and not optimizer._is_native
    return _PaddleRun(optimizer, *optimizer._current()) if ours else _NativeRun(optimizer)


@contextlib.contextmanager
def runs_of(optimizer: Any) -> Iterator[list[Run]]:
    """Keep other threads, and signals, from the optimizers meanwhile."""
    with contextlib.ExitStack() as stack:
        for each in as_list(optimizer):
            stack.enter_context(
                each._stepper.lock if isinstance(each, BaseOptimizer) else StepLock()
            )
        yield list(map(_run_of, as_list(optimizer)))


def _fill_scaler(restorer: Restorer) -> None:
    if (scaler := restorer.scaler) and (saved := restorer.checkpoint.scaler):
        scale = {"scale": np.array([saved.scale], np.float32)}
        scaler.load_state_dict(
            scaler.state_dict() | scaler_state(saved, schedulers.SCALER_KEYS) | scale
        )


def export(
    model: paddle.nn.Layer,
    optimizer: paddle.optimizer.Optimizer | Sequence[paddle.optimizer.Optimizer],
    *,
    scheduler: LRScheduler | None = None,
    transposed: Mapping[str, bool] | None = None,
    scaler: Any = None,
    average: paddle.nn.Layer | None = None,
    sample: int | None = None,
    probe: Any = None,
) -> Checkpoint:
    """Copy a run into a checkpoint. The optimizers may be polyopt's or Paddle's own.

    An optimizer knows its scheduler, so `scheduler` may be left out. `transposed` says of
    matrices outside Linear layers that they are stored as (in, out). `average` is the model's
    averaged copy. With `sample`, a schedule whose function is not known is stored as a table of
    its rates below that position.

    `probe` is one batch: the model's arguments as a tuple, or its keywords as a dictionary. The
    layers' outputs are stored, and `resume` and `restore` refuse a model that gives others.
    """
    if scheduler is not None and all(
        scheduler is not private.learning_rate(x) for x in as_list(optimizer)
    ):
        raise ValueError("The scheduler is not this optimizer's learning_rate. Leave it out.")
    saved = scaler and scaler_in(scaler.state_dict(), schedulers.SCALER_KEYS)
    outputs = None if probe is None else take_probe(MODELS, model, probe)
    extras = Extras(
        transposed, saved, None if average is None else model_tensors(average), sample, outputs
    )
    with runs_of(optimizer) as runs:
        return export_run(model_tensors(model), runs, extras)


def restore(
    checkpoint: Checkpoint,
    model: paddle.nn.Layer,
    optimizer: paddle.optimizer.Optimizer | Sequence[paddle.optimizer.Optimizer],
    **options: Unpack[Options],
) -> None:
    """Fill a model and its optimizers, polyopt's or Paddle's own, and wind their schedulers on."""
    restorer = Restorer(MODELS, checkpoint, model, options)
    with runs_of(optimizer) as runs:
        restorer.restore(*runs)
        for each in as_list(optimizer):
            if isinstance(each, BaseOptimizer):
                each._state.given_masters.clear()
                each._state.forget()
    _fill_scaler(restorer)


def _own_scheduler(rates: Sequence[LearningRate], position: int | None) -> LRScheduler:
    """Return the checkpoint's schedule at its position."""
    leader = max(rates, key=lambda rate: rate.base > 0)
    assert leader.schedule
    if isinstance(leader.schedule, Plateau):
        scheduler: LRScheduler = construct(schedulers.construction(leader.schedule, leader.base))
        return scheduler
    if len({rate.schedule for rate in rates}) > 1:
        scheduler = GroupRates(rates)
    else:
        scheduler = construct(schedulers.construction(leader.schedule, leader.base))
    scheduler.step(position)
    return scheduler


def resume(
    checkpoint: Checkpoint,
    model: paddle.nn.Layer,
    *,
    learning_rate: LRScheduler | float | None = None,
    state_dtype: StateDtype | None = None,
    rounding: Rounding | None = None,
    engine: Engine = "auto",
    threads: int | None = None,
    **options: Unpack[Options],
) -> Optimizer:
    """Fill a model, and return an optimizer that goes on where the checkpoint's stopped.

    Its attribute `scheduler` is the checkpoint's schedule at the saved position. A scheduler given
    as `learning_rate` is wound forward in its place, and a number replaces the saved rate. Groups
    then keep the ratios of their rates. Saved clipping and regularizers are applied.
    `state_dtype` and `rounding` take the place of the saved ones.
    """
    restorer = Restorer(MODELS, checkpoint, model, options)
    precision = restorer.precision(state_dtype, rounding)
    rates, checkpoint = [lr_of(group) for group in restorer.groups], restorer.checkpoint
    if learning_rate is None and restorer.schedules:
        learning_rate = _own_scheduler(rates, checkpoint.schedule_position)
    scheduled = isinstance(learning_rate, LRScheduler)
    now = (
        _wound_forward(learning_rate, checkpoint.schedule_position, rates[0].current)()
        if scheduled
        else None
    )
    leader, multipliers = rate_ratios(rates, now)
    # Paddle's own clipper keeps to `need_clip`, which no other framework's run has heeded.
    max_grad_norm = (
        None
        if checkpoint.framework == FRAMEWORK.name and not checkpoint.training.trainer
        else restorer.max_grad_norm
    )

    optimizer = Optimizer(
        [
            restorer.dictionary(group)
            | {
                "learning_rate": multiplier,
                "transposed": [each.stored_transposed for each in group.parameters],
            }
            for group, multiplier in zip(restorer.groups, multipliers, strict=True)
        ],
        restorer.groups[0].rule,
        learning_rate=learning_rate if scheduled else leader.current,
        master_weights=restorer.master_weights,
        **precision,
        engine=engine,
        threads=threads,
        max_grad_norm=max_grad_norm,
    )
    optimizer.scheduler = learning_rate if scheduled else None
    if isinstance(learning_rate, GroupRates):
        learning_rate.drive(optimizer._groups.dictionaries)
    scopes: dict[Clipping, list[ParamState]] = defaultdict(list)
    for group, slots in zip(restorer.groups, optimizer._groups.states, strict=True):
        if group.clipping and max_grad_norm is None:
            scopes[group.clipping] += slots
    # Another framework's loss scale undoes scaling that a Paddle script may not do: `restore`
    # then refuses. Paddle's own is Momentum's `rescale_grad`.
    unscaled: dict[str, Any] = {} if checkpoint.framework == FRAMEWORK.name else {"loss_scale": 1.0}
    optimizer._groups.pin(
        [replace(group.preprocessing, **unscaled) for group in restorer.groups],
        [(_CLIPS[clip.kind][0](*clip.limits), slots) for clip, slots in scopes.items()],
    )
    restorer.restore(_run_of(optimizer))
    _fill_scaler(restorer)
    if isinstance(learning_rate, int | float):
        optimizer.set_lr(learning_rate)
    return optimizer
