"""Move a run out of MindSpore, or into it."""

import contextlib
import functools
import math
import pkgutil
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from mindspore import Tensor, nn
from typing_extensions import Unpack

from polyopt import Checkpoint, CheckpointError
from polyopt.adapter import (
    KEY,
    Dialect,
    Engine,
    Extras,
    LearningRate,
    Options,
    ParamGroup,
    ParamState,
    Restorer,
    Rounding,
    Run,
    Scaler,
    StateDtype,
    StepLock,
    Stepper,
    StoredGroup,
    as_list,
    check_schedule,
    dialect_of,
    export_run,
    install,
    intended,
    lr_of,
    one_rate,
    rate_ratios,
    take_probe,
    warn_unscheduled,
)
from polyopt.frameworks.mindspore import FRAMEWORK
from polyopt.frameworks.mindspore.optimizers import NN, STEP
from polyopt.frameworks.mindspore.schedulers import like_torch
from polyopt.frameworks.mindspore.state_dict import fields_by_key
from polyopt.schedules import Plateau, Schedule
from polyopt_mindspore.backend import BACKEND
from polyopt_mindspore.groups import (
    ExperimentalGroups,
    Hyperparameter,
    NativeGroups,
    PlateauScheduler,
    RuleGroups,
)
from polyopt_mindspore.loader import read_parameters
from polyopt_mindspore.masters import give_up_masters
from polyopt_mindspore.model import MODELS, model_tensors
from polyopt_mindspore.optimizer import Base, Optimizer
from polyopt_mindspore.schedules import Scaled, ScheduledRate
from polyopt_mindspore.state import Binding, parameters_by_key

_NATIVES = {pkgutil.resolve_name(each.path): each.dialect for each in FRAMEWORK.classes}


def _schedule_position(
    rates: Sequence[tuple[Hyperparameter, LearningRate]], position: int | None, step: int
) -> int:
    """MindSpore's schedules count steps. A saved schedule may have counted epochs, or restarted."""
    fits = position is not None and all(
        math.isclose(setting.now(position), rate.current, rel_tol=1e-4) for setting, rate in rates
    )
    return position if position is not None and rates and fits else step


class _MindSporeRun(Run):
    framework = FRAMEWORK

    def __init__(self, optimizer: Any, scheduler: Any = None, exporting: bool = False) -> None:
        self._optimizer, self._scheduler = optimizer, scheduler
        if isinstance(optimizer, Base):
            binding, self._rebind = optimizer._step_cell.binding, optimizer._step_cell.rebind
            if exporting:
                optimizer._step_cell.synchronize()
            binding.follow(binding.groups.current())
        else:
            binding = self._native_binding(exporting)
            self._rebind = binding.rebind
        self._binding, groups = binding, binding.groups
        self.dialect = None if isinstance(optimizer, Optimizer) else binding.dialect
        self.is_ours = isinstance(optimizer, Base)
        self._groups, self.stepper, self.batches = groups, binding.stepper, [*groups.current()]
        self._parts = {group.parameters[0]: group for group in groups.resolved}
        if scheduler is not None and not hasattr(scheduler, "patience"):
            self.position = int(scheduler.last_epoch.asnumpy())
        elif any(groups.lr_of(part).is_scheduled for part in groups.resolved):
            self.position = groups.position

    def _native_binding(self, exporting: bool) -> Binding:
        optimizer = self._optimizer
        dialect = self.dialect = dialect_of(optimizer, _NATIVES)
        groups = (NativeGroups if dialect.name in NN else ExperimentalGroups)(optimizer, dialect)
        binding = Binding(Stepper(BACKEND), groups, dialect, parameters_by_key(optimizer))
        if exporting:
            read_parameters(binding)
        for arguments in (
            [groups.given] if isinstance(groups, NativeGroups) else optimizer.param_groups
        ):
            self.list_mishandled(arguments)
        for setting in groups.ignored_natively() if isinstance(groups, NativeGroups) else ():
            self.list_ignored(f"ignores {setting}")
        return binding

    def state_dict(self) -> Any:
        binding = self._binding
        keys = [
            key
            for state, layout in binding.layouts.items()
            for key in fields_by_key(state.name, layout)
        ]
        keys += [*binding.state_keys, *binding.parameters.keys() & {STEP.key, KEY}]
        return {key: self.read(binding.parameters[key]) for key in dict.fromkeys(keys)}

    def dialects(self, groups: Sequence[StoredGroup]) -> list[Dialect | None]:
        return [self._binding.dialect] * len(groups)  # It was fixed when the optimizer was built.

    def keep_no_masters(self) -> None:
        if self._binding.chose_masters:
            give_up_masters(self._binding)
            self._rebind()

    def state_dtype(self, slot: ParamState) -> str | None:
        dtypes = (BACKEND.spec(each).dtype for each in slot.arrays.values())
        return None if slot.precision.is_compact else next(dtypes, None)

    def _setting(self, batch: ParamGroup) -> Hyperparameter:
        return self._groups.lr_of(self._parts[batch.parameters[0]])

    def base_rate(self, batch: ParamGroup) -> float:
        if hasattr(self._scheduler, "base_lrs"):
            return intended(
                self._scheduler.base_lrs[self._parts[batch.parameters[0]].index].asnumpy()
            )
        setting = self._setting(batch)
        return setting.base(self._groups.position) if setting.is_scheduled else batch.rule.lr

    def schedule(self, batch: ParamGroup) -> Schedule | None:
        setting, own = self._setting(batch), getattr(self._optimizer, "scheduler", None)
        if isinstance(own, PlateauScheduler):
            return own.plateaus.get(setting)
        if self._scheduler is not None:
            return like_torch(
                self._scheduler, self._parts[batch.parameters[0]].index, self.base_rate(batch)
            )
        return None if self.position is None else setting.schedule(self.position)

    def upcoming(self, count: int) -> list[list[float]]:
        if self._scheduler is not None:
            raise CheckpointError(
                "A scheduler of experimental.optim cannot be sampled. Leave sample= out."
            )
        positions = range(self.position or 0, (self.position or 0) + count)
        return [list(map(self._setting(batch).now, positions)) for batch in self.batches]

    def store(self, batch: ParamGroup, slot: ParamState, state: ParamState | None) -> None:
        install(self.stepper, slot, batch.rule, state, in_place=True)
        if state is None:
            self.stepper.prepare_state(slot, batch.rule)
            slot.started = False

    def plan(
        self,
        rates: Sequence[LearningRate | None],
        position: int | None,
        steps: Mapping[ParamState, int],
    ) -> Callable[[], None]:
        latest, ours = max(steps.values()), isinstance(self._optimizer, Optimizer)
        if not ours and (behind := [slot for slot, step in steps.items() if step != latest]):
            raise CheckpointError(
                f"{type(self._optimizer).__name__} keeps one step count, but parameter "
                f"{behind[0].name!r} has taken {steps[behind[0]]} steps and others {latest}. "
                "Use polyopt_mindspore.resume."
            )
        known = [
            (self._setting(batch), rate)
            for batch, rate in zip(self.batches, rates, strict=True)
            if rate
        ]
        scheduled = [(setting, rate) for setting, rate in known if setting.is_scheduled]
        wanted = defaultdict(list)
        for setting, rate in known:
            if not setting.is_scheduled:
                wanted[setting].append(rate.current)
        constants = {setting: one_rate(each, "this optimizer") for setting, each in wanted.items()}
        if not scheduled and self._scheduler is None:
            warn_unscheduled(position, "Give the optimizer a schedule as learning_rate=.")
        start = _schedule_position(scheduled, position, latest) if ours else latest

        def finish() -> None:
            for setting, value in constants.items():
                assert value is not None
                setting.assign(value)
            if self._scheduler is not None and position is not None:
                BACKEND.write(self._scheduler.last_epoch, position)
            saved = next((rate.schedule for _, rate in known), None)
            if isinstance(saved, Plateau) and hasattr(self._scheduler, "patience"):
                memory = {"best": saved.best, "wait": saved.bad, "cooldown_counter": saved.cooling}
                for name in (name for name, x in memory.items() if x is not None):
                    BACKEND.write(getattr(self._scheduler, name), memory[name])
            self._groups.position = start
            self._rebind()
            check_schedule(rates, [batch.rule.lr for batch in self._groups.current()], start)

        return finish


@contextlib.contextmanager
def runs_of(optimizer: Any, scheduler: Any, exporting: bool) -> Iterator[list[_MindSporeRun]]:
    """A native optimizer has no lock to share, but signals can still be held back."""
    optimizers = as_list(optimizer)
    schedulers = {id(getattr(each, "optimizer", None)): each for each in as_list(scheduler)}
    if len(schedulers.keys() & map(id, optimizers)) < len(as_list(scheduler)):
        raise ValueError(
            "scheduler= is for the schedulers of experimental.optim, with their own optimizer. "
            "Other optimizers know their schedule: leave it out."
        )
    with contextlib.ExitStack() as stack:
        for each in optimizers:
            stack.enter_context(each._stepper.lock if isinstance(each, Base) else StepLock())
        yield [_MindSporeRun(each, schedulers.get(id(each)), exporting) for each in optimizers]


def _restore(restorer: Restorer, runs: Sequence[_MindSporeRun]) -> None:
    restorer.restore(*runs)
    if restorer.saved_rounding() == "nearest" and not restorer.master_weights:
        for run in runs:
            run.keep_no_masters()


def _scaler(scaler: Any) -> Scaler:
    factor, scale = float(scaler.scale_factor), float(BACKEND.read(scaler.scale_value))
    return Scaler(scale, factor, 1 / factor, scaler.scale_window, int(BACKEND.read(scaler.counter)))


def _fill_scaler(restorer: Restorer) -> None:
    if (scaler := restorer.scaler) and (saved := restorer.checkpoint.scaler):
        BACKEND.write(scaler.scale_value, saved.scale)
        BACKEND.write(scaler.counter, saved.good or 0)
        scaler.scale_window = saved.interval or scaler.scale_window
        scaler.scale_factor = saved.growth or scaler.scale_factor


def export(
    model: nn.Cell,
    optimizer: nn.Cell | Sequence[nn.Cell],
    *,
    scheduler: Any = None,
    transposed: Mapping[str, bool] | None = None,
    scaler: Any = None,
    average: nn.Cell | None = None,
    sample: int | None = None,
    probe: Any = None,
) -> Checkpoint:
    """Copy a run into a checkpoint. The optimizers may be polyopt's or MindSpore's own.

    `scheduler` is for `experimental.optim`, whose optimizers do not know theirs. `transposed`
    names matrices that the model stores as (in, out). `scaler` is an `amp.DynamicLossScaler`, and
    `average` the model's averaged copy. With `sample`, a schedule whose function is not known is
    stored as a table of its rates below that position.

    `probe` is one batch: the model's arguments as a tuple, or its keywords as a dictionary. The
    layers' outputs are stored, and `resume` and `restore` refuse a model that gives others.
    """
    extras = Extras(
        transposed,
        scaler and _scaler(scaler),
        None if average is None else model_tensors(average),
        sample,
        None if probe is None else take_probe(MODELS, model, probe),
    )
    with runs_of(optimizer, scheduler, exporting=True) as runs:
        return export_run(model_tensors(model), runs, extras)


def restore(
    checkpoint: Checkpoint,
    model: nn.Cell,
    optimizer: nn.Cell | Sequence[nn.Cell],
    *,
    scheduler: Any = None,
    **options: Unpack[Options],
) -> None:
    """Fill a model and its optimizers, polyopt's or MindSpore's own."""
    restorer = Restorer(MODELS, checkpoint, model, options)
    with runs_of(optimizer, scheduler, exporting=False) as runs:
        _restore(restorer, runs)
    _fill_scaler(restorer)


def resume(
    checkpoint: Checkpoint,
    model: nn.Cell,
    *,
    learning_rate: Any = None,
    state_dtype: StateDtype | None = None,
    rounding: Rounding | None = None,
    engine: Engine = "auto",
    threads: int | None = None,
    **options: Unpack[Options],
) -> Optimizer:
    """Fill a model, and return an optimizer that goes on where the checkpoint's stopped.

    Its `parameters` are in the order of `model.trainable_params()`. It follows the checkpoint's
    schedule; a plateau schedule is its attribute `scheduler`, whose `step` takes the metric.
    `learning_rate` is a whole schedule in that one's place, from the run's first step, or a number
    to replace the saved rate. Groups then keep the ratios of their rates. Saved clipping by one
    norm, a loss scale, penalties and centralization are applied.
    `state_dtype` and `rounding` take the place of the saved ones.
    """
    restorer = Restorer(MODELS, checkpoint, model, options, learning_rate is None)
    precision = restorer.precision(state_dtype, rounding)
    # A frozen parameter gets no gradient here, so it may stay out unless it has state.
    members = [
        [
            x.target
            for x in group.parameters
            if x.target.role == "parameter" or x.name in restorer.checkpoint.state
        ]
        for group in restorer.groups
    ]
    groups = [group for group, tensors in zip(restorer.groups, members, strict=True) if tensors]
    members = [tensors for tensors in members if tensors]

    schedule, now = None, None
    if learning_rate is not None and not isinstance(learning_rate, int | float):
        schedule = (
            learning_rate
            if isinstance(learning_rate, nn.Cell | Tensor)
            else Tensor(np.array(list(learning_rate), np.float32))
        )
        steps = max((state.step for state in checkpoint.state.values()), default=0)
        now = Hyperparameter(schedule).now(checkpoint.schedule_position or steps)
    leader, ratios = rate_ratios([lr_of(group) for group in groups], now)

    def own_rate(ratio: float, current: float) -> Any:
        if ratio == 1:
            return None
        if schedule is None:
            return current
        return (
            Scaled(schedule, ratio)
            if isinstance(schedule, nn.Cell)
            else Tensor(schedule.asnumpy() * ratio)
        )

    rates = [
        own_rate(ratio, lr_of(group).current) for group, ratio in zip(groups, ratios, strict=True)
    ]
    saved = [group.schedule for group in groups if learning_rate is None and restorer.schedules]
    plateaus = [each for each in saved if isinstance(each, Plateau)]
    if saved and not plateaus:
        length = max(2**22, 2 * min(restorer.checkpoint.schedule_position or 0, 2**26))
        cell = functools.cache(lambda base, schedule: ScheduledRate(base, schedule, length))
        cells = [cell(lr_of(group).base, lr_of(group).schedule) for group in groups]
        schedule, rates = cells[0], [None if each is cells[0] else each for each in cells]
    dictionaries = [
        restorer.dictionary(group) | {"params": [each.tensor for each in tensors], "lr": rate}
        for group, tensors, rate in zip(groups, members, rates, strict=True)
    ]
    trained = {id(each.tensor) for tensors in members for each in tensors}
    order = {"order_params": [param for param in model.get_parameters() if id(param) in trained]}
    optimizer = Optimizer(
        [*dictionaries, order],
        groups[0].rule,
        learning_rate=leader.current if schedule is None else schedule,
        loss_scale=groups[0].preprocessing.loss_scale,
        master_weights=restorer.master_weights,
        **precision,
        engine=engine,
        threads=threads,
        max_grad_norm=restorer.max_grad_norm,
    )
    resolved = optimizer._step_cell.groups
    assert isinstance(resolved, RuleGroups)
    resolved.preprocessings = [group.preprocessing for group in groups]
    _restore(restorer, [_MindSporeRun(optimizer)])
    _fill_scaler(restorer)
    settings = [(part.lr, plateaus[part.index]) for part in resolved.resolved if plateaus]
    optimizer.scheduler = PlateauScheduler(dict(settings)) if settings else None
    if isinstance(learning_rate, int | float):
        for part in resolved.resolved:
            part.lr.assign(learning_rate * ratios[part.index])
    return optimizer
