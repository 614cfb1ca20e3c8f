"""Classes that replace those of `torch.optim`.

Each derives from its namesake, whose signature, defaults and checks it keeps.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import torch
from torch.optim.optimizer import ParamsT

from polyopt import CheckpointError, Rule
from polyopt.adapter import (
    Dialect,
    LossScale,
    Metadata,
    ParamGroup,
    ParamState,
    Stepper,
    Work,
    changed_arguments,
    check_same_rule,
    finished_by,
    is_accelerator,
    options_of,
    recorded_rule,
)
from polyopt.frameworks.torch.optimizers import DIALECTS, LATE_ARGUMENTS
from polyopt.frameworks.torch.state_dict import check_native_group
from polyopt_torch import private, unsafe
from polyopt_torch.backend import BACKEND
from polyopt_torch.groups import GroupDict, assign_settings, in_turns, plain
from polyopt_torch.state_dict import Saveable


def group_arguments(dialect: Dialect, group: GroupDict) -> dict[str, Any]:
    """Return the plain values of a native group's arguments, which an older torch may lack."""
    return {
        name: getattr(dialect.rule, option)
        if name not in group and name in LATE_ARGUMENTS
        else plain(group[name])
        for name, option in dialect.arguments.items()
    }


def split_by_precision(dialect: Dialect, group: ParamGroup) -> list[ParamGroup]:
    """Divide a group whose class has another default for some types of parameter."""
    parts: dict[Rule, list[ParamState]] = {}
    rules = {
        dtype: dialect.for_dtype(group.rule, str(dtype).removeprefix("torch."))
        for dtype in {state.param.dtype for state in group.parameters}
    }
    if all(rule is group.rule for rule in rules.values()):
        return [group]
    for state in group.parameters:
        parts.setdefault(rules[state.param.dtype], []).append(state)
    return [replace(group, rule=rule, parameters=states) for rule, states in parts.items()]


class DropIn(Saveable):
    """Takes a native class's step on polyopt's engines. The arguments are that class's."""

    _dialect: ClassVar[Dialect]
    _given_groups = None

    def _finish_construction(self, state_follows_param: bool = True) -> None:
        """`state_follows_param` says that the native class's state has the parameter's dtype."""
        float32_scalars = torch.get_default_dtype() != torch.float64
        self._attach(
            Stepper(
                BACKEND, state_follows_param=state_follows_param, float32_scalars=float32_scalars
            )
        )
        self._parts.note_wrappers(unsafe.calling_optimizers(self))
        self._take_edits()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            self._check_keys(param_group)
        super().add_param_group(param_group)

    def _followed_keys(self, group: GroupDict) -> Collection[str]:
        return ("sparse",) if self._dialect.lazy else ()

    def _set_max_grad_norm(self, value: float | None) -> None:
        if value is not None and self.defaults.get("differentiable"):
            raise ValueError(
                "With differentiable=True the step is torch's own, which has no max_grad_norm. "
                "Clip the gradients before the step."
            )
        super()._set_max_grad_norm(value)

    def _check_update_norm(self) -> None:
        if self.defaults.get("differentiable"):
            raise ValueError(
                "With differentiable=True the step is torch's own, which has no track_update_norm. "
                "Compare the weights before and after the step."
            )

    def _loss_scale(self, found_inf: torch.Tensor) -> LossScale:
        """Only a GPU knows whether it skipped a step, so from now on it keeps the counts."""
        device = self._stepper.backend.view(found_inf).device
        if not self._counts_on_device and is_accelerator(device):
            self._counts_on_device = True
            self._groups.forget()
        return super()._loss_scale(found_inf)

    def _step_scaled(self, work: Work, scaling: LossScale, whole: Work) -> None:
        """With `fused=True` GradScaler leaves unscaling and skipping to us."""
        # As in torch, state begins even in a step that is skipped. Nothing then waits to know.
        for group, given in work:
            for state, grad in zip(group.parameters, given, strict=True):
                if grad is not None and not state.started:
                    self._stepper.prepare_state(state, group.rule)
        super()._step_scaled(work, scaling, whole)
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

    def _placeholder_lr(self, group: GroupDict) -> float:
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
        for index, values in arguments.items():
            assign_settings(self.param_groups[index], values)

    def _merge_group(
        self, index: int, saved: GroupDict, metadata: Metadata | None, name: str
    ) -> GroupDict:
        dialect, live = self._dialect, self.param_groups[index]
        check_native_group(saved, dialect, index)
        if saved.pop("sparse", None) == "lazy" and not dialect.lazy:
            raise CheckpointError(
                f"Saved group {index} updated only the rows of its sparse gradients, which "
                f"{dialect.name} does not. Build the Optimizer of the saved run."
            )
        # How the saved run was executed says nothing about this one.
        flags = {flag: live[flag] for flag in ("differentiable", "capturable") if flag in live}
        group = {key: live[key] for key in self.defaults if key in live} | saved | flags
        rule: Any = dialect.to_rule(group_arguments(dialect, group))
        if dialect.name == "AdamW" and rule.weight_decay and not rule.decoupled_weight_decay:
            raise CheckpointError(
                f"Saved group {index} has coupled weight decay, which AdamW would decouple. "
                "Build Adam, as in the saved run."
            )
        if dialect.name == "AdamW" and "decoupled_weight_decay" in group:
            group["decoupled_weight_decay"] = True  # torch 2.6 would keep what Adam had saved.
        if metadata and metadata.rules:
            recorded = recorded_rule(next(iter(metadata.rules.values())), rule, name)
            native = {option.partition(".")[0] for option in dialect.arguments.values()}
            check_same_rule(recorded, rule, name, ignored=native & options_of(rule).keys())
        return group


D = TypeVar("D", bound=type[DropIn])


_ARGS = """

    Args:
        params: Parameters, named parameters or groups.
        **kwargs: The native class's arguments, with its defaults. `foreach` and `fused` are
            accepted and saved, but polyopt's engines take the step either way.
    """


def _drop_in(cls: D) -> D:
    cls.__doc__ = f"{cls.__doc__}{_ARGS}"
    cls._dialect = DIALECTS[cls.__name__]
    return finished_by(DropIn._finish_construction)(cls)


@_drop_in
class SGD(DropIn, torch.optim.SGD):
    """`torch.optim.SGD` on polyopt's engines."""

    def _in_turns(self, group: ParamGroup) -> list[ParamGroup]:
        """At its first step torch starts a buffer for each listing, and keeps the last."""
        last = {state: at for at, state in enumerate(group.parameters)}
        states = [
            state if state.arrays or last[state] == at else ParamState(state.param, state.name)
            for at, state in enumerate(group.parameters)
        ]
        rule: Any = group.rule
        return in_turns(replace(group, parameters=states) if rule.momentum else group)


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

    def _split(self, groups: list[ParamGroup]) -> list[ParamGroup]:
        return [part for group in groups for part in split_by_precision(self._dialect, group)]


class MuonArguments(torch.optim.Optimizer):
    """The constructor of `torch.optim.Muon`, for a torch before 2.9. The rule checks the values."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
        }
        super().__init__(params, defaults)
        for param in (param for group in self.param_groups for param in group["params"]):
            if param.ndim != 2:
                raise ValueError(
                    f"Muon takes matrices only, but a parameter has shape {tuple(param.shape)}. "
                    "Give the others to AdamW."
                )


if TYPE_CHECKING:
    NativeMuon = torch.optim.Muon
else:
    NativeMuon = getattr(torch.optim, "Muon", MuonArguments)


@_drop_in
class Muon(DropIn, NativeMuon):
    """`torch.optim.Muon` on polyopt's engines."""


@_drop_in
class SparseAdam(DropIn, torch.optim.SparseAdam):
    """`torch.optim.SparseAdam` on polyopt's engines."""

    def _check_gradients(self, grads: list[Any]) -> None:
        if any(grad is not None and not grad.is_sparse for grad in grads):
            raise RuntimeError("SparseAdam does not support dense gradients. Use Adam for those.")
