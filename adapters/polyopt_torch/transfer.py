"""Move a run out of PyTorch, or into it."""

import contextlib
import copy
import sys
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, OneCycleLR, ReduceLROnPlateau
from typing_extensions import Unpack

from polyopt import Checkpoint, CheckpointError
from polyopt.adapter import (
    MOMENTUM_LOST,
    Dialect,
    Engine,
    Extras,
    LearningRate,
    NumpyArray,
    Omission,
    Options,
    ParamGroup,
    ParamState,
    Restorer,
    Rounding,
    Run,
    StateDtype,
    Stepper,
    as_list,
    check_schedule,
    construct,
    dialect_of,
    export_run,
    listing,
    live_schedule,
    lr_of,
    scaler_in,
    scaler_state,
    take_probe,
    warn,
    warn_unscheduled,
)
from polyopt.frameworks.torch import FRAMEWORK
from polyopt.frameworks.torch.optimizers import DIALECTS
from polyopt.frameworks.torch.schedulers import (
    MODULE,
    SCALER_KEYS,
    construction,
    memory,
    position_of,
    recognize,
)
from polyopt.schedules import Constant, OneCycle, Plateau, Schedule
from polyopt_torch import private
from polyopt_torch.backend import BACKEND
from polyopt_torch.base import Fused, unwrapped
from polyopt_torch.drop_ins import DropIn, group_arguments, split_by_precision
from polyopt_torch.groups import GroupDict, assign_settings, param_states_of, plain
from polyopt_torch.model import MODELS, model_tensors, with_extra_state
from polyopt_torch.optimizer import Optimizer
from polyopt_torch.state import can_train, up_to_date, write_entry

_NO_SCHEDULER = Omission(
    "schedule", "The schedule's position.", "Give the scheduler to `export` as scheduler=."
)


def _natives() -> dict[type, Dialect]:
    natives = {
        getattr(torch.optim, name): each
        for name, each in DIALECTS.items()
        if hasattr(torch.optim, name)
    }
    if library := sys.modules.get("transformers.optimization"):
        natives[library.Adafactor] = DIALECTS["transformers.Adafactor"]
    return natives


def _arrays(tree: Any, read: Callable[[Any], NumpyArray]) -> Any:
    if isinstance(tree, Mapping):
        return {key: _arrays(value, read) for key, value in tree.items()}
    return read(tree) if isinstance(tree, torch.Tensor) else tree


class _TorchRun(Run):
    framework = FRAMEWORK

    def __init__(self, optimizer: torch.optim.Optimizer, scheduler: LRScheduler | None) -> None:
        self._optimizer, self._scheduler = optimizer, scheduler
        groups, self.is_ours = optimizer.param_groups, isinstance(optimizer, Fused)
        if isinstance(optimizer, Fused):
            self.stepper, self.batches = optimizer._stepper, optimizer._batches()
            self.dialect = optimizer._dialect if isinstance(optimizer, DropIn) else None
        else:
            dialect = self.dialect = dialect_of(optimizer, _natives())
            self.stepper = Stepper(BACKEND)
            self.stepper.state_follows_param = "." not in dialect.name
            self.batches = [
                part
                for group, slots in zip(groups, param_states_of(groups), strict=True)
                for part in split_by_precision(
                    dialect,
                    ParamGroup(
                        dialect.to_rule(group_arguments(dialect, group)), slots, lazy=dialect.lazy
                    ),
                )
            ]
        self.batches = [batch for batch in self.batches if batch.parameters]
        params = [param for group in groups for param in group["params"]]
        self._indices = {id(param): index for index, param in enumerate(params)}
        self._group_of = {id(param): group for group in groups for param in group["params"]}
        self.position = position_of(scheduler.state_dict()) if scheduler else None
        self._reached = self.position or 0

    def _group(self, batch: ParamGroup) -> GroupDict:
        return self._group_of[id(batch.parameters[0].param)]

    def state_dict(self) -> Any:
        return _arrays(self._optimizer.state_dict(), self.read)

    def label(self, slot: ParamState) -> int:
        return self._indices[id(slot.param)]

    def progress(self, slot: ParamState) -> ParamState | None:
        return super().progress(up_to_date(slot))

    def base_rate(self, batch: ParamGroup) -> float:
        group = self._group(batch)
        return (
            batch.rule.lr
            if group["lr"] is None
            else float(plain(group.get("initial_lr", group["lr"])))
        )

    def schedule(self, batch: ParamGroup) -> Schedule | None:
        scheduler, group = self._scheduler, self._group(batch)
        if scheduler is None or not _is_torchs(scheduler):
            return None
        number = [id(each) for each in self._optimizer.param_groups].index(id(group))
        base = self.base_rate(batch)
        if type(scheduler) is LambdaLR and (
            found := live_schedule(scheduler.lr_lambdas[number], base)
        ):
            return replace(found, unit=None)
        return recognize(scheduler.state_dict(), group, number, base)

    def upcoming(self, count: int) -> list[list[float]]:
        groups = self._optimizer.param_groups
        copies = [
            {k: x if k == "params" else copy.deepcopy(x) for k, x in each.items()}
            for each in groups
        ]
        stand_in = torch.optim.Optimizer([torch.empty(0)], dict(self._optimizer.defaults))
        stand_in.param_groups = copies
        scheduler: Any = copy.deepcopy(self._scheduler, {id(self._optimizer): stand_in})
        rates: list[dict[int, float]] = []
        for _ in range(count):
            _wind_forward(scheduler, 0, bool(rates))
            rates.append({id(x): float(own["lr"]) for x, own in zip(groups, copies, strict=True)})
        return [[each[id(self._group(batch))] for each in rates] for batch in self.batches]

    def scheduled_options(self, batch: ParamGroup) -> Collection[str]:
        return ("betas", "momentum") if "max_momentum" in self._group(batch) else ()

    def plan(
        self,
        rates: Sequence[LearningRate | None],
        position: int | None,
        steps: Mapping[ParamState, int],
    ) -> Callable[[], None]:
        scheduler = self._scheduler
        if scheduler is None:
            if not all(rate and isinstance(rate.schedule, Constant) for rate in rates):
                warn_unscheduled(position, "Pass scheduler=.")
        elif position is not None and self._reached > position:
            raise CheckpointError(
                f"The scheduler is at position {self._reached}, past the saved run's "
                f"{position}, and cannot be wound back. Pass a new one."
            )
        elif position is not None and position > getattr(scheduler, "total_steps", position):
            raise CheckpointError(
                f"The scheduler ends before the saved position, {position}. Pass a longer one."
            )

        def finish() -> None:
            self._publish()
            saved = next((rate.schedule for rate in rates if rate), None)
            if isinstance(scheduler, ReduceLROnPlateau) and isinstance(saved, Plateau):
                vars(scheduler).update(memory(saved))
            elif isinstance(scheduler, ReduceLROnPlateau) and position is not None:
                scheduler.last_epoch = position
                warn("ReduceLROnPlateau goes on from the saved rate, but forgets its best metric.")
            elif scheduler is not None and not isinstance(scheduler, ReduceLROnPlateau):
                _wind_forward(scheduler, self._reached, position or self._reached)
                found = [plain(self._group(batch)["lr"]) or 0.0 for batch in self.batches]
                check_schedule(rates, found, position)
                return
            for batch, rate in zip(self.batches, rates, strict=True):
                group = self._group(batch)
                if rate and group["lr"] is not None:
                    assign_settings(group, {"lr": rate.current})
                    if position is not None:
                        group.setdefault("initial_lr", rate.base)

        return finish

    def _publish(self) -> None:
        optimizer = self._optimizer
        if isinstance(optimizer, Fused):
            optimizer._view.replace(optimizer.state, optimizer._pairs(self.batches))
            return
        for batch in self.batches:
            on_device = self._group(batch).get("fused") or self._group(batch).get("capturable")
            for slot in batch.parameters:
                if not can_train(slot):
                    continue
                optimizer.state.pop(slot.param, None)
                if not slot.started and isinstance(optimizer, torch.optim.Adagrad):
                    self.stepper.prepare_state(slot, batch.rule)  # It makes state only once.
                entries = write_entry(replace(batch, dialect=self.dialect), slot)
                if entries:
                    optimizer.state[slot.param] = {
                        key: value.to(slot.param.device) if on_device else value
                        for key, value in entries.items()
                    }


def _is_torchs(scheduler: Any) -> bool:
    """A subclass may have the same attributes, and compute anything."""
    return type(scheduler).__module__ == MODULE and all(
        map(_is_torchs, private.inner_schedulers(scheduler))
    )


@contextlib.contextmanager
def runs_of(optimizer: Any, scheduler: Any) -> Iterator[list[_TorchRun]]:
    """Yield each optimizer with its own scheduler, and keep other threads from stepping them."""
    optimizers = [unwrapped(each, "optimizer") for each in as_list(optimizer)]
    schedulers = {
        id(unwrapped(x.optimizer, "optimizer")): x
        for each in as_list(scheduler)
        for x in [unwrapped(each, "scheduler")]
    }
    if not optimizers or len(schedulers.keys() & map(id, optimizers)) < len(as_list(scheduler)):
        raise ValueError("The scheduler belongs to another optimizer. Pass this one's.")
    with contextlib.ExitStack() as stack:
        for each in (x for x in optimizers if isinstance(x, Fused)):
            stack.enter_context(each._stepper.lock)
        yield [_TorchRun(each, schedulers.get(id(each))) for each in optimizers]


def _fill_scaler(restorer: Restorer) -> None:
    if (scaler := restorer.scaler) and restorer.checkpoint.scaler:
        scaler.load_state_dict(
            scaler.state_dict() | scaler_state(restorer.checkpoint.scaler, SCALER_KEYS)
        )


def _wind_forward(scheduler: LRScheduler, reached: int, position: int) -> None:
    """Step a scheduler to a position. Only stepping sets the inner state of every kind."""
    if (
        type(scheduler) in (LambdaLR, OneCycleLR) and position > reached
    ):  # These have no such state.
        scheduler.last_epoch = reached = scheduler.last_epoch + position - reached - 1
        position = reached + 1
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
        for _ in range(position - reached):
            scheduler.step()


def export(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
    *,
    scheduler: LRScheduler | Sequence[LRScheduler] | None = None,
    transposed: Mapping[str, bool] | None = None,
    scaler: Any = None,
    average: torch.nn.Module | None = None,
    sample: int | None = None,
    probe: Any = None,
) -> Checkpoint:
    """Copy a run into a checkpoint. The optimizers may be polyopt's or torch's own.

    `transposed` names matrices that the model stores as (in, out), in layers of its own. `average`
    is the model's averaged copy. With `sample`, a schedule whose function is not known is stored
    as a table of its rates below that position.

    `probe` is one batch: the model's arguments as a tuple, or its keywords as a dictionary. The
    layers' outputs are stored, and `resume` and `restore` refuse a model that gives others.
    """
    saved = scaler and scaler_in(scaler.state_dict(), SCALER_KEYS)
    outputs = None if probe is None else take_probe(MODELS, model, probe)
    extras = Extras(
        transposed, saved, None if average is None else model_tensors(average), sample, outputs
    )
    with runs_of(optimizer, scheduler) as runs:
        dropped = runs[0].context.findings.dropped
        if layers := with_extra_state(model):
            dropped.append(f"What get_extra_state() gives in {listing(layers)}.")
        checkpoint = export_run(model_tensors(model), runs, extras)
    groups = [group for each in as_list(optimizer) for group in each.param_groups]
    if scheduler is None and any("initial_lr" in group for group in groups):
        checkpoint.omissions += (_NO_SCHEDULER,)
    elif any("base_momentum" in group for group in groups) and not all(
        isinstance(group.schedule, OneCycle) for group in checkpoint.groups
    ):
        checkpoint.omissions += (Omission("momentum_cycle", *MOMENTUM_LOST),)
    return checkpoint


def restore(
    checkpoint: Checkpoint,
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
    *,
    scheduler: LRScheduler | Sequence[LRScheduler] | None = None,
    **options: Unpack[Options],
) -> None:
    """Fill a model and its optimizers, polyopt's or torch's own, and wind new schedulers on."""
    restorer = Restorer(MODELS, checkpoint, model, options)
    with runs_of(optimizer, scheduler) as runs:
        restorer.restore(*runs)
    _fill_scaler(restorer)


def resume(
    checkpoint: Checkpoint,
    model: torch.nn.Module,
    *,
    scheduler: Callable[[Optimizer], LRScheduler] | None = None,
    state_dtype: StateDtype | None = None,
    rounding: Rounding | None = None,
    engine: Engine = "auto",
    threads: int | None = None,
    **options: Unpack[Options],
) -> Optimizer:
    """Fill a model, and return an optimizer that goes on where the checkpoint's stopped.

    It clips as the saved run did. Its attribute `scheduler` is the checkpoint's schedule at the
    saved position, or the one that the function `scheduler` builds for it.
    `state_dtype` and `rounding` take the place of the saved ones.
    """
    restorer = Restorer(MODELS, checkpoint, model, options)
    precision = restorer.precision(state_dtype, rounding)
    if scheduler is None and restorer.schedules:
        bases = [lr_of(group).base for group in restorer.groups]
        made = construction(restorer.schedules, bases, restorer.checkpoint.schedule_position or 0)
        scheduler = lambda optimizer: construct(made, optimizer=optimizer)  # noqa: E731
    groups = [
        restorer.dictionary(group)
        | {"params": [(each.target.keys[0], each.target.tensor) for each in group.parameters]}
        | ({"lr": lr_of(group).base} if scheduler else {})
        for group in restorer.groups
    ]
    optimizer = Optimizer(
        groups,
        restorer.groups[0].rule,
        master_weights=restorer.master_weights,
        **precision,
        engine=engine,
        threads=threads,
        max_grad_norm=restorer.max_grad_norm,
    )
    optimizer.scheduler = scheduler and scheduler(optimizer)
    restorer.restore(_TorchRun(optimizer, optimizer.scheduler))
    _fill_scaler(restorer)
    return optimizer
