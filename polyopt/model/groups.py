"""What a framework does to a gradient before the rule sees it."""

from dataclasses import dataclass

from polyopt.rule import Array, Namespace


def clipping_factor(xp: Namespace, norm: Array, max_norm: float) -> Array:
    """Return what brings gradients of this norm down to `max_norm`. It is NaN if the norm is."""
    ratio = max_norm / (norm + 1e-6)
    return xp.where(ratio > 1.0, xp.ones_like(ratio), ratio)  # Some `minimum`s drop a NaN.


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
