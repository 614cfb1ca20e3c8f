"""Move a run out of PyTorch, or into it."""

import contextlib
import copy
import sys
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, OneCycleLR, ReduceLROnPlateau
from typing_extensions import Unpack

from polyopt import Checkpoint, CheckpointError
from polyopt.adapter import (
    Dialect,
    LiveOptimizer,
    NumpyArray,
    ParamGroup,
    ParamState,
    RestorePoint,
    ResumeOptions,
    Stepper,
    Transfer,
    construct,
    dialect_of,
    live_schedule,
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
from polyopt.schedules import Constant, Plateau, Schedule
from polyopt_torch import private
from polyopt_torch.backend import BACKEND
from polyopt_torch.base import BaseOptimizer, unwrapped
from polyopt_torch.drop_ins import group_arguments, split_by_precision
from polyopt_torch.groups import GroupDict, assign_settings, param_states_of, plain
from polyopt_torch.model import TorchModel
from polyopt_torch.optimizer import Optimizer
from polyopt_torch.state import can_train, up_to_date, write_entry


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


class _LiveOptimizer(LiveOptimizer[ParamGroup]):
    framework = FRAMEWORK

    def __init__(self, optimizer: torch.optim.Optimizer, scheduler: LRScheduler | None) -> None:
        self._optimizer, self._scheduler = optimizer, scheduler
        param_groups = optimizer.param_groups
        if isinstance(optimizer, BaseOptimizer):
            stepper, groups = optimizer._stepper, optimizer._current_groups()
            dialect = None if stepper.has_own_precision else optimizer._dialect
        else:
            dialect = dialect_of(optimizer, _natives())
            stepper = Stepper(BACKEND, state_follows_param="." not in dialect.name)
            groups = _native_groups(param_groups, dialect)
        params = [param for group in param_groups for param in group["params"]]
        self._indices = {id(param): index for index, param in enumerate(params)}
        self._dicts = {id(param): group for group in param_groups for param in group["params"]}
        self.has_outside_scheduler = any("initial_lr" in group for group in param_groups)
        position = position_of(scheduler.state_dict()) if scheduler else None
        super().__init__(
            stepper, groups, dialect, position, not isinstance(optimizer, BaseOptimizer)
        )

    def _dict_of(self, group: ParamGroup) -> GroupDict:
        """Return the group's entry in `param_groups`."""
        return self._dicts[id(group.parameters[0].param)]

    def state_dict(self) -> Any:
        return _arrays(self._optimizer.state_dict(), self.read)

    def describe_group(self, group: ParamGroup) -> None:
        own = self._dict_of(group)
        if own["lr"] is not None:
            group.base_lr = float(plain(own.get("initial_lr", own["lr"])))

    def describe_param(self, state: ParamState) -> ParamState:
        known = super().describe_param(up_to_date(state))
        known.label = self._indices[id(state.param)]
        return known

    def find_schedule(self, group: ParamGroup) -> Schedule | None:
        scheduler, own = self._scheduler, self._dict_of(group)
        if scheduler is None or not _is_built_in(scheduler):
            return None
        number = [id(each) for each in self._optimizer.param_groups].index(id(own))
        if type(scheduler) is LambdaLR and (
            found := live_schedule(scheduler.lr_lambdas[number], group.base_lr)
        ):
            return replace(found, unit=None)
        return recognize(scheduler.state_dict(), own, number, group.base_lr)

    def upcoming_lrs(self, count: int) -> list[list[float]]:
        copies = {
            id(each): {k: x if k == "params" else copy.deepcopy(x) for k, x in each.items()}
            for each in self._optimizer.param_groups
        }
        stand_in = torch.optim.Optimizer([torch.empty(0)], dict(self._optimizer.defaults))
        stand_in.param_groups = list(copies.values())
        scheduler: Any = copy.deepcopy(self._scheduler, {id(self._optimizer): stand_in})
        watched = [copies[id(self._dict_of(group))] for group in self.groups]
        lrs: list[list[float]] = [[] for _ in watched]
        for at in range(count):
            if at:
                _advance(scheduler, 1)
            for own, group in zip(lrs, watched, strict=True):
                own.append(float(group["lr"]))
        return lrs

    def scheduled_options(self, group: ParamGroup) -> Collection[str]:
        return ("betas", "momentum") if "max_momentum" in self._dict_of(group) else ()

    def prepare_restore(self, point: RestorePoint) -> Callable[[], None]:
        scheduler, position, reached = self._scheduler, point.position, self.position or 0
        if scheduler is None:
            if not all(lr and isinstance(lr.schedule, Constant) for lr in point.lrs):
                point.warn_of_lost_schedule("Pass scheduler=.")
        elif position is not None and reached > position:
            raise CheckpointError(
                f"The scheduler is at position {reached}, past the saved run's "
                f"{position}, and cannot be wound back. Pass a new one."
            )
        elif position is not None and position > getattr(scheduler, "total_steps", position):
            raise CheckpointError(
                f"The scheduler ends before the saved position, {position}. Pass a longer one."
            )

        def finish() -> None:
            self._publish_state()
            if scheduler is None:
                self._set_lrs(point)
            elif isinstance(scheduler, ReduceLROnPlateau):
                if isinstance(point.schedule, Plateau):
                    vars(scheduler).update(memory(point.schedule))
                elif position is not None:
                    scheduler.last_epoch = position
                    point.warn_of_lost_metric("ReduceLROnPlateau")
                self._set_lrs(point)
            else:
                _advance(scheduler, position - reached if position else 0)
                point.check_lrs([plain(self._dict_of(x)["lr"]) or 0.0 for x in self.groups])

        return finish

    def _set_lrs(self, point: RestorePoint) -> None:
        for own, lr in zip(map(self._dict_of, self.groups), point.lrs, strict=True):
            if lr and own["lr"] is not None:
                assign_settings(own, {"lr": lr.current})
                if point.position is not None:
                    own.setdefault("initial_lr", lr.base)

    def _publish_state(self) -> None:
        """Put the restored state into `optimizer.state`."""
        optimizer = self._optimizer
        if isinstance(optimizer, BaseOptimizer):
            optimizer._view.replace(optimizer.state, optimizer._pairs(self.groups))
            return
        for group in self.groups:
            own = self._dict_of(group)
            on_device = own.get("fused") or own.get("capturable")
            for state in group.parameters:
                if not can_train(state):
                    continue
                optimizer.state.pop(state.param, None)
                if not state.started and isinstance(optimizer, torch.optim.Adagrad):
                    self.stepper.prepare_state(state, group.rule)  # It makes state only once.
                if entries := write_entry(replace(group, dialect=self.dialect), state):
                    optimizer.state[state.param] = {
                        key: value.to(state.param.device) if on_device else value
                        for key, value in entries.items()
                    }


def _native_groups(param_groups: list[GroupDict], dialect: Dialect) -> list[ParamGroup]:
    groups = []
    for own, states in zip(param_groups, param_states_of(param_groups), strict=True):
        rule = dialect.to_rule(group_arguments(dialect, own))
        groups += split_by_precision(dialect, ParamGroup(rule, states, lazy=dialect.lazy))
    return groups


def _is_built_in(scheduler: Any) -> bool:
    """A subclass may have the same attributes, and compute anything."""
    return type(scheduler).__module__ == MODULE and all(
        map(_is_built_in, private.inner_schedulers(scheduler))
    )


def _advance(scheduler: LRScheduler, steps: int) -> None:
    """Step a scheduler forward. Only stepping sets the inner state of every kind."""
    if type(scheduler) in (LambdaLR, OneCycleLR) and steps > 0:  # These have no inner state.
        scheduler.last_epoch += steps - 1
        steps = 1
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
        for _ in range(steps):
            scheduler.step()


class _Transfer(Transfer):
    live_model, scaler_keys = TorchModel, SCALER_KEYS

    def live_optimizer(
        self, optimizer: Any, scheduler: Any = None, restoring: bool = False
    ) -> LiveOptimizer:
        return _LiveOptimizer(optimizer, scheduler)

    def unwrap(self, wrapped: Any, kind: str) -> Any:
        return unwrapped(wrapped, kind)

    def lock(self, optimizer: Any) -> contextlib.AbstractContextManager[Any]:
        return (
            super().lock(optimizer)
            if isinstance(optimizer, BaseOptimizer)
            else contextlib.nullcontext()
        )


TRANSFER = _Transfer()
export = TRANSFER.export
"""Copy a live run into a checkpoint. See [export][polyopt.adapter.transfer.Transfer.export]."""
restore = TRANSFER.restore
"""Fill a model and its optimizer. See [restore][polyopt.adapter.transfer.Transfer.restore]."""


def resume(
    checkpoint: Checkpoint,
    model: torch.nn.Module,
    *,
    scheduler: Callable[[Optimizer], LRScheduler] | None = None,
    **options: Unpack[ResumeOptions],
) -> Optimizer:
    """Fill a model, and build an optimizer that goes on where the checkpoint's stopped.

    Args:
        checkpoint: What `export` or `polyopt.load` returned. The groups of several saved optimizers
            all go into the one that is built.
        model: The model to fill.
        scheduler: A function that builds a scheduler for the optimizer, in place of the saved one.
        **options: The keywords of `restore`, and `state_dtype`, `rounding`, `engine` and `threads`
            as `Optimizer` takes them. By default the first two are the saved run's.

    Returns:
        An optimizer that clips as the saved run did. Its attribute `scheduler` is the schedule at
        the saved position, for your loop to step, or None.

    Raises:
        CheckpointError: The model differs from the saved run's, or later updates would differ.
            Nothing was written.

    Examples:
        >>> import polyopt_torch, torch
        >>> old, new = torch.nn.Linear(4, 2), torch.nn.Linear(4, 2)
        >>> native = torch.optim.AdamW(old.parameters())
        >>> optimizer = polyopt_torch.resume(polyopt_torch.export(old, native), new)
        >>> optimizer.rule.weight_decay, optimizer.rule.bias_correction
        (0.01, True)
    """
    saved = TRANSFER.fit(checkpoint, model, options)
    param_groups, arguments = saved.optimizer_arguments(options)
    if scheduler is None and saved.schedules:
        base_lrs = [group.base_lr for group in saved.groups]
        constructor = construction(saved.schedules, base_lrs, saved.position or 0)
        scheduler = lambda optimizer: construct(constructor, optimizer=optimizer)  # noqa: E731
    for own, group in zip(param_groups, saved.groups, strict=True):
        own["params"] = [(each.target.keys[0], each.target.tensor) for each in group.parameters]
        if scheduler:
            own["lr"] = group.base_lr
    optimizer = Optimizer(param_groups, saved.groups[0].rule, **arguments)
    optimizer.scheduler = scheduler and scheduler(optimizer)
    TRANSFER.fill(saved, [_LiveOptimizer(optimizer, optimizer.scheduler)])
    return optimizer
