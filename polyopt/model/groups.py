"""A parameter group, and what a framework does to its gradients before the rule sees them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeAlias

from typing_extensions import TypeVar

from polyopt.model.dialect import Dialect
from polyopt.model.precision import FULL_PRECISION, Precision
from polyopt.model.state import ParamState
from polyopt.rule import Array, Namespace, Rule
from polyopt.schedules import Schedule


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """Applied in field order, inside the same kernel as the rule.

    `l2` is for decay that the rule's own `weight_decay` cannot stand for: a penalty on top of
    decoupled decay, or one that is centralized with the gradient.
    """

    loss_scale: float = 1.0
    l1: float = 0.0
    l2: float = 0.0
    centralize: bool = False

    def apply(self, xp: Namespace, param: Array, grad: Array, factor: Array = None) -> Array:
        """`factor`, a 0-d array, clips the gradient once it is unscaled."""
        if self.loss_scale != 1:
            grad = grad * (1 / self.loss_scale)
        if factor is not None:
            grad = grad * factor
        if self.l1:
            grad = grad + self.l1 * xp.sign(param)
        if self.l2:
            grad = grad + self.l2 * param
        if self.centralize and grad.ndim > 1:
            grad = grad - xp.mean(grad, axis=tuple(range(1, grad.ndim)), keepdims=True)
        return grad


NO_PREPROCESSING = Preprocessing()
# What `without=` can name, and the fields of a preprocessing that each stands for.
PREPROCESSING_FIELDS = {
    "loss_scale": ("loss_scale",),
    "penalties": ("l1", "l2"),
    "centralization": ("centralize",),
}


@dataclass(frozen=True)
class Clipping:
    """Gradient clipping. Groups with the same `scope` share one global norm."""

    kind: Literal["value", "norm", "global_norm"]
    limits: tuple[float, ...]
    scope: int

    def describe(self) -> str:
        return f"by {self.kind} to {self.limits}"


def global_norm(clippings: Iterable[Clipping | None]) -> float | None:
    """Return the limit, if all these groups are clipped by one norm."""
    first, *others = {*clippings} or {None}
    return first.limits[0] if first and first.kind == "global_norm" and not others else None


def by_global_norm(limit: float | None) -> Clipping | None:
    return None if limit in (None, math.inf) else Clipping("global_norm", (float(limit or 0),), 0)


Parameters = TypeVar("Parameters", default=list[ParamState])
R = TypeVar("R", default=Rule)


@dataclass(slots=True)
class ParamGroup(Generic[Parameters, R]):
    """Parameters that are stepped alike: in a live optimizer, a state dict or a checkpoint.

    The rule is at the present learning rate. Each parameter comes with its state, except in a
    checkpoint. That has their names, and the rule's JSON form, since its class may not be at hand.
    """

    rule: R
    parameters: Parameters
    preprocessing: Preprocessing = NO_PREPROCESSING
    lazy: bool = False  # A sparse gradient updates only its own rows.
    dialect: Dialect | None = None  # the native class under whose keys the state is saved
    precision: Precision = FULL_PRECISION

    # What the framework or the training loop does around the rule.
    base_lr: float = 0.0  # the learning rate from which the schedule started
    schedule: Schedule | None = None  # None where there is none, or its function is not known
    clipping: Clipping | None = None

    # For a step that must not wait for the host, as under `capturable=True`.
    counts_on_device: bool = False
    lr_tensor: Array = None  # It has one element, which takes the place of the rule's `lr`.

    @property
    def uses_counters(self) -> bool:
        """Whether the device keeps the counts and the scalar state, and does their arithmetic."""
        return self.counts_on_device or self.lr_tensor is not None

    def like(self, rule: R, parameters: Parameters) -> "ParamGroup[Parameters, R]":
        """Like `dataclasses.replace`, but quick enough for every group at every step."""
        return ParamGroup(
            rule,
            parameters,
            self.preprocessing,
            self.lazy,
            self.dialect,
            self.precision,
            self.base_lr,
            self.schedule,
            self.clipping,
            self.counts_on_device,
            self.lr_tensor,
        )


SavedGroup: TypeAlias = ParamGroup[tuple[str, ...], dict[str, Any]]  # a checkpoint's


Work = Sequence[tuple[ParamGroup, Sequence[Array]]]  # groups, each with its gradients


def stepped(work: Work) -> list[ParamState]:
    """Return the parameters that have a gradient."""
    pairs = (pair for group, grads in work for pair in zip(group.parameters, grads, strict=True))
    return [state for state, grad in pairs if grad is not None]
