"""Classes that replace those of `torch.optim`.

Each derives from its namesake, whose signature, defaults and checks it keeps.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any, ClassVar, TypeVar

import torch

from polyopt import CheckpointError, Rule
from polyopt.adapter import (
    Dialect,
    LossScale,
    Metadata,
    ParamGroup,
    ParamState,
    Stepper,
    changed_arguments,
    check_same_rule,
    finished_by,
    options_of,
    recorded_rule,
)
from polyopt.frameworks.torch.optimizers import DIALECTS, LATE_ARGUMENTS
from polyopt_torch import private
from polyopt_torch.backend import BACKEND
from polyopt_torch.base import Fused
from polyopt_torch.groups import GroupDict, in_turns, plain
from polyopt_torch.native_muon import NativeMuon
from polyopt_torch.optimizer import assign_settings
from polyopt_torch.shards import Work
from polyopt_torch.state_dicts import check_native_group


def group_arguments(dialect: Dialect, group: GroupDict) -> dict[str, Any]:
    """Return the plain values of a native group's arguments, which an older torch may lack."""
    return {
        name: getattr(dialect.rule, option)
        if name not in group and name in LATE_ARGUMENTS
        else plain(group[name])
        for name, option in dialect.arguments.items()
    }


def split_by_precision(dialect: Dialect, batch: ParamGroup) -> list[ParamGroup]:
    """Divide a batch whose class has another default for some types of parameter."""
    parts: dict[Rule, list[ParamState]] = {}
    rules = {
        dtype: dialect.for_dtype(batch.rule, str(dtype).removeprefix("torch."))
        for dtype in {slot.param.dtype for slot in batch.parameters}
    }
    if all(rule is batch.rule for rule in rules.values()):
        return [batch]
    for slot in batch.parameters:
        parts.setdefault(rules[slot.param.dtype], []).append(slot)
    return [replace(batch, rule=rule, parameters=slots) for rule, slots in parts.items()]


class DropIn(Fused):
    """Runs a native class's mathematics on polyopt's engines."""

    _dialect: ClassVar[Dialect]
    _is_drop_in = True

    def _finish_construction(self) -> None:
        stepper = Stepper(BACKEND)
        stepper.state_follows_param = True
        stepper.float32_scalars = torch.get_default_dtype() != torch.float64
        self._attach(stepper)
        self._parts.check_wrappers(private.calling_optimizers(self), (), None)
        self._take_edits()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            self._check_keys(param_group)
        super().add_param_group(param_group)

    def _followed_keys(self, group: GroupDict) -> Collection[str]:
        return ("sparse",) if self._dialect.lazy else ()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step. A closure is called first, with gradients enabled, for its result."""
        if not self.defaults.get("differentiable"):
            return super().step(closure)
        # Autograd can record only torch's own operations. Our `step` has run the hooks already.
        return private.unhooked_step(getattr(torch.optim, self._dialect.name))(self, closure)

    def _set_max_grad_norm(self, value: float | None) -> None:
        if value is not None and self.defaults.get("differentiable"):
            raise ValueError(
                "With differentiable=True the step is torch's own, which has no max_grad_norm. "
                "Clip the gradients before the step."
            )
        super()._set_max_grad_norm(value)

    def _scaling(self) -> LossScale | None:
        """Only a GPU knows whether it skipped a step, so from now on it keeps the counts."""
        scaling, backend = super()._scaling(), self._stepper.backend
        if scaling and not self._counts_on_device and backend.view(scaling.skip).is_cuda:
            self._counts_on_device = True
            self._groups.forget()
        return scaling

    def _step_work(self, work: Work, scaling: LossScale | None, whole: Work) -> None:
        """With `fused=True` GradScaler leaves unscaling and skipping to us."""
        if scaling is None:
            super()._step_work(work, scaling, whole)
            return
        # As in torch, state begins even in a step that is skipped. Nothing then waits to know.
        for batch, given in work:
            for slot, grad in zip(batch.parameters, given, strict=True):
                if grad is not None and not slot.started:
                    self._stepper.prepare_state(slot, batch.rule)
        super()._step_work(work, scaling, whole)
        if scaling.scale is None:
            return
        # torch's kernels leave the gradients unscaled, and scripts log them.
        divisor = torch.where(scaling.skip != 0, 1.0, scaling.scale).reshape(())
        alike: dict[object, dict[int, torch.Tensor]] = {}
        for grad in (grad for _, grads in work for grad in grads if grad is not None):
            alike.setdefault((grad.device, grad.dtype), {})[id(grad)] = grad
        with torch.no_grad():
            for grads in (list(each.values()) for each in alike.values()):
                private.foreach_div_(grads, divisor.to(grads[0].device))

    def _any_rate(self, group: GroupDict) -> float:
        return self._dialect.rule.lr

    def _settings(self, group: GroupDict) -> Mapping[str, Any]:
        return group_arguments(self._dialect, group)

    def _rule_from(self, settings: Mapping[str, Any]) -> Rule:
        return self._dialect.to_rule(settings)

    def _dialect_for(self, rule: Rule, lazy: bool) -> Dialect:
        return self._dialect

    def _is_lazy(self, group: GroupDict) -> bool:
        return self._dialect.lazy

    def _set_options(self, changes: Mapping[int, Rule], names: Iterable[str]) -> None:
        arguments = {
            at: changed_arguments(self._dialect, rule, names) for at, rule in changes.items()
        }
        for number, values in arguments.items():
            assign_settings(self.param_groups[number], values)

    def _merge_group(
        self, number: int, saved: GroupDict, record: Metadata | None, name: str
    ) -> GroupDict:
        dialect, live = self._dialect, self.param_groups[number]
        check_native_group(saved, dialect, number)
        if saved.pop("sparse", None) == "lazy" and not dialect.lazy:
            raise CheckpointError(
                f"Saved group {number} updated only the rows of its sparse gradients, which "
                f"{dialect.name} does not. Build the Optimizer of the saved run."
            )
        # How the saved run was executed says nothing about this one.
        flags = {flag: live[flag] for flag in ("differentiable", "capturable") if flag in live}
        group = {key: live[key] for key in self.defaults if key in live} | saved | flags
        rule: Any = dialect.to_rule(group_arguments(dialect, group))
        if dialect.name == "AdamW" and rule.weight_decay and not rule.decoupled_weight_decay:
            raise CheckpointError(
                f"Saved group {number} has coupled weight decay, which AdamW would decouple. "
                "Build Adam, as in the saved run."
            )
        if dialect.name == "AdamW" and "decoupled_weight_decay" in group:
            group["decoupled_weight_decay"] = True  # torch 2.6 would keep what Adam had saved.
        if record and record.rules:
            recorded = recorded_rule(next(iter(record.rules.values())), rule, name)
            native = {option.partition(".")[0] for option in dialect.arguments.values()}
            check_same_rule(recorded, rule, name, ignored=native & options_of(rule).keys())
        return group


D = TypeVar("D", bound=type[DropIn])


def _drop_in(cls: D) -> D:
    cls._dialect = DIALECTS[cls.__name__]
    return finished_by(DropIn._finish_construction)(cls)


@_drop_in
class SGD(DropIn, torch.optim.SGD):
    """`torch.optim.SGD` on polyopt's engines."""

    def _in_turns(self, batch: ParamGroup) -> list[ParamGroup]:
        """At its first step torch starts a buffer for each listing, and keeps the last."""
        last = {slot: at for at, slot in enumerate(batch.parameters)}
        slots = [
            slot if slot.arrays or last[slot] == at else ParamState(slot.param, slot.name)
            for at, slot in enumerate(batch.parameters)
        ]
        rule: Any = batch.rule
        return in_turns(replace(batch, parameters=slots) if rule.momentum else batch)


@_drop_in
class Adam(DropIn, torch.optim.Adam):
    """`torch.optim.Adam` on polyopt's engines."""


@_drop_in
class AdamW(DropIn, torch.optim.AdamW):
    """`torch.optim.AdamW` on polyopt's engines."""


@_drop_in
class Adamax(DropIn, torch.optim.Adamax):
    """`torch.optim.Adamax` on polyopt's engines."""


@_drop_in
class NAdam(DropIn, torch.optim.NAdam):
    """`torch.optim.NAdam` on polyopt's engines."""


@_drop_in
class RAdam(DropIn, torch.optim.RAdam):
    """`torch.optim.RAdam` on polyopt's engines."""


@_drop_in
class Adagrad(DropIn, torch.optim.Adagrad):
    """`torch.optim.Adagrad` on polyopt's engines."""


@_drop_in
class Adadelta(DropIn, torch.optim.Adadelta):
    """`torch.optim.Adadelta` on polyopt's engines."""


@_drop_in
class RMSprop(DropIn, torch.optim.RMSprop):
    """`torch.optim.RMSprop` on polyopt's engines."""


@_drop_in
class Rprop(DropIn, torch.optim.Rprop):
    """`torch.optim.Rprop` on polyopt's engines."""


@_drop_in
class ASGD(DropIn, torch.optim.ASGD):
    """`torch.optim.ASGD` on polyopt's engines."""


@_drop_in
class Adafactor(DropIn, torch.optim.Adafactor):
    """`torch.optim.Adafactor` on polyopt's engines."""

    def _split(self, batches: list[ParamGroup]) -> list[ParamGroup]:
        return [part for batch in batches for part in split_by_precision(self._dialect, batch)]


@_drop_in
class Muon(DropIn, NativeMuon):
    """`torch.optim.Muon` on polyopt's engines."""


@_drop_in
class SparseAdam(DropIn, torch.optim.SparseAdam):
    """`torch.optim.SparseAdam` on polyopt's engines."""

    def _check_gradients(self, grads: list[Any]) -> None:
        if any(grad is not None and not grad.is_sparse for grad in grads):
            raise RuntimeError("SparseAdam does not support dense gradients. Use Adam for those.")
