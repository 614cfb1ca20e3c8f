"""Classes that replace those of `torch.optim`.

Each derives from its namesake, whose signature, defaults and checks it keeps.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import torch
from torch.optim.optimizer import ParamsT

from polyopt import CheckpointError, Rule
from polyopt.adapter import (
    Dialect,
    DropInKeywords,
    LossScale,
    Metadata,
    ParamGroup,
    ParamState,
    Work,
    changed_arguments,
    check_same_rule,
    drop_in_class,
    is_accelerator,
    options_of,
    recorded_rule,
)
from polyopt.frameworks.torch.optimizers import DIALECTS, LATE_ARGUMENTS
from polyopt.frameworks.torch.state_dict import check_native_group, write_group
from polyopt_torch import private, unsafe
from polyopt_torch.backend import BACKEND
from polyopt_torch.groups import GroupDict, assign_settings, ignores_lr, in_turns, plain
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
    _state_follows_param = True  # whether the native class's state has the parameter's dtype

    def _construct(self, keywords: DropInKeywords, run_native: Callable[[], None]) -> None:
        stepper = keywords.stepper(
            BACKEND,
            state_follows_param=self._state_follows_param,
            float32_scalars=torch.get_default_dtype() != torch.float64,
        )
        self._attach(stepper)
        self._parts.note_wrappers(unsafe.calling_optimizers(self))
        run_native()
        if self.defaults.get("differentiable") and stepper.has_own_precision:
            raise ValueError(
                "With differentiable=True the step is torch's own, which has no state_dtype, "
                "rounding or master_weights. Leave them out."
            )
        if stepper.has_own_precision:
            self.state.clear()  # Adagrad's constructor makes state of the parameters' types.
        if keywords != DropInKeywords():
            unsafe.check_trainers_lr(self)
        self._set_max_grad_norm(stepper.max_grad_norm)
        self._take_edits()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            self._check_keys(param_group)
        super().add_param_group(param_group)

    def _followed_keys(self, group: GroupDict) -> set[str]:
        return super()._followed_keys(group) | ({"sparse"} if self._dialect.lazy else set())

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

    def _saved_group(self, group: GroupDict, param_states: list[ParamState]) -> GroupDict:
        rule, saved = self._rule_of(group), dict(group)
        if ignores_lr(group):
            saved["lr"] = rule.lr
        if self._dialect.lazy:
            saved["sparse"] = "lazy"
        return write_group(ParamGroup(rule, param_states), saved, evaluating=False)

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


_DOC = """{summary}

It takes the native class's arguments, with their defaults, and these keywords. `foreach` and
`fused` are accepted and saved, but polyopt's engines take the step either way.

Args:
    params: Parameters, named parameters or groups.{keywords}

Raises:
    ValueError: A value is out of range, or the update cannot keep its state as `state_dtype`.

Examples:
    >>> import polyopt_torch, torch
    >>> embedding = torch.nn.Embedding(9, 4, sparse=SPARSE)
    >>> optimizer = PATH(embedding.parameters())
    >>> embedding(torch.tensor([3])).sum().backward()
    >>> optimizer.step()
"""


def drop_in(cls: D) -> D:
    """Give a class its dialect, polyopt's keywords and the rest of its docstring."""
    cls._dialect = dialect = vars(cls).get("_dialect") or DIALECTS[cls.__name__]
    doc = _DOC.replace("PATH", f"polyopt_torch.{dialect.name}")
    doc = doc.replace(", sparse=SPARSE", ", sparse=True" if dialect.lazy else "")
    return drop_in_class(DropIn._construct, doc)(cls)


@drop_in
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


@drop_in
class Adam(DropIn, torch.optim.Adam):
    """`torch.optim.Adam` on polyopt's engines."""


@drop_in
class AdamW(DropIn, torch.optim.AdamW):
    """`torch.optim.AdamW` on polyopt's engines."""


@drop_in
class Adamax(DropIn, torch.optim.Adamax):
    """`torch.optim.Adamax` on polyopt's engines."""


@drop_in
class NAdam(DropIn, torch.optim.NAdam):
    """`torch.optim.NAdam` on polyopt's engines."""


@drop_in
class RAdam(DropIn, torch.optim.RAdam):
    """`torch.optim.RAdam` on polyopt's engines."""


@drop_in
class Adagrad(DropIn, torch.optim.Adagrad):
    """`torch.optim.Adagrad` on polyopt's engines."""


@drop_in
class Adadelta(DropIn, torch.optim.Adadelta):
    """`torch.optim.Adadelta` on polyopt's engines."""


@drop_in
class RMSprop(DropIn, torch.optim.RMSprop):
    """`torch.optim.RMSprop` on polyopt's engines."""


@drop_in
class Rprop(DropIn, torch.optim.Rprop):
    """`torch.optim.Rprop` on polyopt's engines."""


@drop_in
class ASGD(DropIn, torch.optim.ASGD):
    """`torch.optim.ASGD` on polyopt's engines."""


@drop_in
class Adafactor(DropIn, torch.optim.Adafactor):
    """`torch.optim.Adafactor` on polyopt's engines."""

    def _split(self, groups: list[ParamGroup]) -> list[ParamGroup]:
        if self._stepper.has_own_precision:  # The default epsilon is that of float32 state.
            return groups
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


@drop_in
class Muon(DropIn, NativeMuon):
    """`torch.optim.Muon` on polyopt's engines."""


@drop_in
class SparseAdam(DropIn, torch.optim.SparseAdam):
    """`torch.optim.SparseAdam` on polyopt's engines."""

    def _check_gradients(self, grads: list[Any]) -> None:
        if any(grad is not None and not grad.is_sparse for grad in grads):
            raise RuntimeError("SparseAdam does not support dense gradients. Use Adam for those.")
