"""Move a run out of PyTorch, or into it."""

import contextlib
import sys
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from typing_extensions import Unpack

from polyopt.checkpoint.contents import Checkpoint, ParameterState
from polyopt.engines.batch import Batch
from polyopt.engines.dispatch import Engine
from polyopt.engines.slot import Slot
from polyopt.errors import CheckpointError, listing
from polyopt.frameworks.dialect import Dialect
from polyopt.frameworks.torch import FRAMEWORK
from polyopt.frameworks.torch.classes import DIALECTS
from polyopt.frameworks.torch.state_dict import schedule_position
from polyopt.live import run as live
from polyopt.live.drop_in import dialect_of
from polyopt.live.rates import Rate, check_schedule, warn, warn_unscheduled
from polyopt.live.restoring import Options, Restorer
from polyopt.live.run import Run
from polyopt.stepping.stepper import Stepper
from polyopt_torch.backend import BACKEND
from polyopt_torch.base import Fused
from polyopt_torch.drop_ins import DropIn, group_arguments, split_by_precision
from polyopt_torch.groups import ParamGroup, plain, slots_of
from polyopt_torch.layers import model_tensors, with_extra_state
from polyopt_torch.optimizer import Optimizer, assign_settings
from polyopt_torch.shown import Shown, up_to_date


def _natives() -> dict[type, Dialect]:
    natives = {
        getattr(torch.optim, name): each
        for name, each in DIALECTS.items()
        if hasattr(torch.optim, name)
    }
    if library := sys.modules.get("transformers.optimization"):
        natives[library.Adafactor] = DIALECTS["transformers.Adafactor"]
    return natives


def _arrays(tree: Any) -> Any:
    if isinstance(tree, Mapping):
        return {key: _arrays(value) for key, value in tree.items()}
    return BACKEND.read(tree) if isinstance(tree, torch.Tensor) else tree


class _TorchRun(Run):
    framework = FRAMEWORK

    def __init__(self, optimizer: torch.optim.Optimizer, scheduler: LRScheduler | None) -> None:
        if scheduler is not None and scheduler.optimizer is not optimizer:
            raise ValueError("The scheduler belongs to another optimizer. Pass this one's.")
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
                for group, slots in zip(groups, slots_of(groups), strict=True)
                for part in split_by_precision(
                    dialect,
                    Batch(
                        dialect.to_rule(group_arguments(dialect, group)), slots, lazy=dialect.lazy
                    ),
                )
            ]
        self.batches = [batch for batch in self.batches if batch.slots]
        params = [param for group in groups for param in group["params"]]
        self._indices = {id(param): index for index, param in enumerate(params)}
        self._group_of = {id(param): group for group in groups for param in group["params"]}
        self._reached = schedule_position(scheduler.state_dict()) or 0 if scheduler else 0
        if scheduler is not None and not self.context.follows_metric(vars(scheduler)):
            self.position = self._reached

    def _group(self, batch: Batch) -> ParamGroup:
        return self._group_of[id(batch.slots[0].param)]

    def state_dict(self) -> Any:
        return _arrays(self._optimizer.state_dict())

    def label(self, slot: Slot) -> int:
        return self._indices[id(slot.param)]

    def progress(self, slot: Slot) -> ParameterState | None:
        return super().progress(up_to_date(slot))

    def base_rate(self, batch: Batch) -> float:
        group = self._group(batch)
        return (
            batch.rule.lr
            if group["lr"] is None
            else float(plain(group.get("initial_lr", group["lr"])))
        )

    def scheduled_options(self, batch: Batch) -> Collection[str]:
        return ("betas", "momentum") if "max_momentum" in self._group(batch) else ()

    def plan(
        self, rates: Sequence[Rate | None], position: int | None, steps: Mapping[Slot, int]
    ) -> Callable[[], None]:
        scheduler = self._scheduler
        if scheduler is None:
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
            if scheduler is not None and position is not None:
                _wind_forward(scheduler, self._reached, position)
            if scheduler is not None and not isinstance(scheduler, ReduceLROnPlateau):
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
            optimizer._sync.replace(optimizer.state, optimizer._shown(self.batches))
            return
        for batch in self.batches:
            on_device = self._group(batch).get("fused") or self._group(batch).get("capturable")
            for slot in batch.slots:
                shown = Shown(slot, batch.rule, self.dialect)
                if not shown.can_train:
                    continue
                optimizer.state.pop(slot.param, None)
                if not slot.started and isinstance(optimizer, torch.optim.Adagrad):
                    self.stepper.prepare_state(slot, batch.rule)  # It makes state only once.
                entries = shown.entries()
                if entries:
                    optimizer.state[slot.param] = {
                        key: value.to(slot.param.device) if on_device else value
                        for key, value in entries.items()
                    }


def _exclusive(optimizer: torch.optim.Optimizer) -> contextlib.AbstractContextManager[None]:
    return (
        optimizer._stepper.exclusive if isinstance(optimizer, Fused) else contextlib.nullcontext()
    )


def _wind_forward(scheduler: LRScheduler, reached: int, position: int) -> None:
    """Step a scheduler to a position. Only stepping sets the inner state of every kind."""
    if isinstance(scheduler, ReduceLROnPlateau):
        scheduler.last_epoch = position
        warn("ReduceLROnPlateau goes on from the saved rate, but forgets its best metric.")
        return
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
        for _ in range(position - reached):
            scheduler.step()


def export(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    *,
    scheduler: LRScheduler | None = None,
    transposed: Mapping[str, bool] | None = None,
) -> Checkpoint:
    """Copy a run into a checkpoint. The optimizer may be polyopt's or torch's own.

    `transposed` names matrices that the model stores as (in, out), in layers of its own.
    """
    with _exclusive(optimizer):
        run = _TorchRun(optimizer, scheduler)
        dropped = run.context.findings.dropped
        if layers := with_extra_state(model):
            dropped.append(f"What get_extra_state() gives in {listing(layers)}.")
        checkpoint = live.export(model_tensors(model), run, transposed)
    # This is for a conversion's report. `resume` warns only if it is given a schedule.
    if scheduler is None and any("initial_lr" in group for group in optimizer.param_groups):
        dropped.append("The schedule's position, since `export` was given no scheduler=.")
    return checkpoint


def restore(
    checkpoint: Checkpoint,
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    *,
    scheduler: LRScheduler | None = None,
    **options: Unpack[Options],
) -> None:
    """Fill a model and its optimizer, polyopt's or torch's own, and wind a new scheduler on."""
    restorer = Restorer(FRAMEWORK, checkpoint, model_tensors(model), options)
    with _exclusive(optimizer):
        restorer.restore(_TorchRun(optimizer, scheduler))


def resume(
    checkpoint: Checkpoint,
    model: torch.nn.Module,
    *,
    scheduler: Callable[[Optimizer], LRScheduler] | None = None,
    engine: Engine = "auto",
    threads: int | None = None,
    **options: Unpack[Options],
) -> Optimizer:
    """Fill a model, and return an optimizer that goes on where the checkpoint's stopped.

    `scheduler` builds the schedule for that optimizer. It is wound forward, and becomes the
    optimizer's attribute `scheduler`.
    """
    restorer = Restorer(FRAMEWORK, checkpoint, model_tensors(model), options)
    groups = [
        group.dictionary()
        | {"params": [(each.target.keys[0], each.target.tensor) for each in group.placed]}
        | ({"lr": group.rate.base} if scheduler else {})
        for group in restorer.groups
    ]
    optimizer = Optimizer(
        groups,
        restorer.groups[0].rule,
        master_weights=restorer.master_weights,
        engine=engine,
        threads=threads,
    )
    optimizer.scheduler = scheduler and scheduler(optimizer)
    restorer.restore(_TorchRun(optimizer, optimizer.scheduler))
    return optimizer
