"""Move a run out of PyTorch, or into it."""

import contextlib
import sys
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from typing_extensions import Unpack

from polyopt.adapter import transfer
from polyopt.adapter.arrival import Arrival, Options
from polyopt.adapter.drop_in import dialect_of
from polyopt.adapter.transfer import Rate, Run
from polyopt.checkpoint.contents import Checkpoint, Layer, Role
from polyopt.checkpoint.matching import ModelTensor, merge_tied
from polyopt.dialects.codec import ParameterState
from polyopt.dialects.dialect import Dialect
from polyopt.dialects.torch import DIALECTS
from polyopt.engines.dispatch import Engine
from polyopt.errors import CheckpointError
from polyopt.optimizer import Batch, Stepper
from polyopt.slot import Slot
from polyopt_torch import private
from polyopt_torch.backend import BACKEND
from polyopt_torch.base import Fused
from polyopt_torch.drop_ins import group_arguments, split_by_precision
from polyopt_torch.groups import ParamGroup, plain, slots_of
from polyopt_torch.optimizer import Optimizer, assign_settings
from polyopt_torch.shown import Shown, up_to_date

_FRAMEWORK = "torch"
_PARALLEL = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)


def _layer(module: torch.nn.Module) -> Layer:
    if isinstance(module, torch.nn.Linear):
        return "linear"
    if isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag):
        return "embedding"
    library = sys.modules.get("transformers.pytorch_utils")
    return "in-out" if library and isinstance(module, library.Conv1D) else "unknown"


def _tensors(module: torch.nn.Module, prefix: str = "") -> Iterator[ModelTensor]:
    buffers = private.saved_buffers(module)
    for name, tensor in (private.own_parameters(module) | buffers).items():
        if tensor is None:
            continue
        if torch.nn.parameter.is_lazy(tensor):
            raise CheckpointError(f"{prefix + name!r} has no shape yet. Run the model once first.")
        role: Role = (
            "buffer" if name in buffers else "parameter" if tensor.requires_grad else "frozen"
        )
        layer = _layer(module) if name == "weight" else "unknown"
        yield ModelTensor((prefix + name,), tensor, BACKEND.spec(tensor), role, layer)
    for name, child in private.children(module).items():
        if child is not None:
            wrapped = name in private.WRAPPED_MODULES or isinstance(module, _PARALLEL)
            yield from _tensors(child, prefix if wrapped else f"{prefix}{name}.")


def _natives() -> dict[type, Dialect]:
    natives = {
        getattr(torch.optim, name): each
        for name, each in DIALECTS.items()
        if hasattr(torch.optim, name)
    }
    if library := sys.modules.get("transformers.optimization"):
        natives[library.Adafactor] = DIALECTS["transformers.Adafactor"]
    return natives


class _TorchRun(Run):
    def __init__(self, optimizer: torch.optim.Optimizer, scheduler: LRScheduler | None) -> None:
        if scheduler is not None and scheduler.optimizer is not optimizer:
            raise ValueError("The scheduler belongs to another optimizer. Pass this one's.")
        self._optimizer, self._scheduler = optimizer, scheduler
        self._dialect: Dialect | None = None
        groups = optimizer.param_groups
        if isinstance(optimizer, Fused):
            self.stepper, self.batches = optimizer._stepper, optimizer._batches()
        else:
            dialect = self._dialect = dialect_of(optimizer, _natives())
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
        seen: set[Slot] = set()
        for slot in (slot for batch in self.batches for slot in batch.slots):
            if slot in seen:
                raise CheckpointError(
                    f"The optimizer lists parameter {slot.name!r} twice and so steps it twice, "
                    "which a checkpoint cannot say. List it once, as model.parameters() does."
                )
            seen.add(slot)
        self._group_of = {id(param): group for group in groups for param in group["params"]}
        self.position = None if scheduler is None else _position(scheduler)

    def _group(self, batch: Batch) -> ParamGroup:
        return self._group_of[id(batch.slots[0].param)]

    def state(self, batch: Batch, slot: Slot) -> ParameterState | None:
        if self._dialect is None:
            return super().state(batch, up_to_date(slot))
        return Shown(slot, batch.rule, self._dialect).read(
            self._optimizer.state.get(slot.param, {})
        )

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
            transfer.warn_unscheduled(position, "Pass scheduler=.")
        elif position is not None and _position(scheduler) > position:
            raise CheckpointError(
                f"The scheduler is at position {_position(scheduler)}, past the saved run's "
                f"{position}, and cannot be wound back. Pass a new one."
            )
        elif position is not None and position > getattr(scheduler, "total_steps", position):
            raise CheckpointError(
                f"The scheduler ends before the saved position, {position}. Pass a longer one."
            )

        def finish() -> None:
            self._publish()
            if scheduler is not None and position is not None:
                _wind_forward(scheduler, position)
            if scheduler is not None and not isinstance(scheduler, ReduceLROnPlateau):
                found = [plain(self._group(batch)["lr"]) or 0.0 for batch in self.batches]
                transfer.check_schedule(rates, found, position)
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
            optimizer._mirror.replace(optimizer.state, optimizer._shown(self.batches))
            return
        for batch in self.batches:
            on_device = self._group(batch).get("fused") or self._group(batch).get("capturable")
            for slot in batch.slots:
                shown = Shown(slot, batch.rule, self._dialect)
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


def _position(scheduler: Any) -> int:
    # A chain has no count of its own, and one with restarts may count in fractions.
    return int(
        scheduler.last_epoch
        if hasattr(scheduler, "last_epoch")
        else _position(private.chained_schedulers(scheduler)[0])
    )


def _wind_forward(scheduler: LRScheduler, position: int) -> None:
    """Step a scheduler to a position. Only stepping sets the inner state of every kind."""
    if isinstance(scheduler, ReduceLROnPlateau):
        scheduler.last_epoch = position
        transfer.warn("ReduceLROnPlateau goes on from the saved rate, but forgets its best metric.")
        return
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
        for _ in range(position - _position(scheduler)):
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
        return transfer.export(_FRAMEWORK, merge_tied(_tensors(model)), run, transposed)


def restore(
    checkpoint: Checkpoint,
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    *,
    scheduler: LRScheduler | None = None,
    **options: Unpack[Options],
) -> None:
    """Fill a model and its optimizer, polyopt's or torch's own, and wind a new scheduler on."""
    arrival = Arrival(_FRAMEWORK, checkpoint, merge_tied(_tensors(model)), options)
    with _exclusive(optimizer):
        arrival.restore(_TorchRun(optimizer, scheduler))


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
    arrival = Arrival(_FRAMEWORK, checkpoint, merge_tied(_tensors(model)), options)
    groups = [
        group.dictionary()
        | {"params": [(each.names[0], each.tensor) for each in group.tensors]}
        | ({"lr": group.rate.base} if scheduler else {})
        for group in arrival.groups
    ]
    optimizer = Optimizer(
        groups,
        arrival.groups[0].rule,
        master_weights=arrival.master_weights,
        engine=engine,
        threads=threads,
    )
    optimizer.scheduler = scheduler and scheduler(optimizer)
    arrival.restore(_TorchRun(optimizer, optimizer.scheduler))
    return optimizer
