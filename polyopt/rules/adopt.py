"""ADOPT."""

from dataclasses import dataclass

from polyopt import scalar
from polyopt.options import Beta, NonNegative, Positive
from polyopt.rule import Array, Namespace, Rule, State
from polyopt.rules._shared import descent_gradient, moving_average, zero_moments


@dataclass(frozen=True, kw_only=True)
class ADOPT(Rule):
    """Adam that divides by the earlier gradients' size alone, and averages afterwards.

    Choose it where Adam fails to converge on very noisy gradients, or is sensitive to beta2. Start
    from Adam's learning rate. The first step moves nothing, and only sets v = g^2.

        g = grad + weight_decay * p       (decoupled: g = grad, p = p * (1 - lr * weight_decay))
        n = clip(g / max(sqrt(v), eps), -c, c),   c = (t - 1)^clip_exponent
        m = beta1 * m + (1 - beta1) * n
        p = p - lr * m
        v = beta2 * v + (1 - beta2) * g^2

    Taniguchi et al., "ADOPT: Modified Adam Can Converge with Any beta2 with the Optimal Rate",
    arXiv:2411.02853. The defaults are those of the authors' code.

    Args:
        lr: The learning rate.
        betas: The decay rates of the momentum m and of the second moment v.
        eps: A floor on the denominator.
        weight_decay: The strength of the weight decay.
        decoupled_weight_decay: Whether the decay shrinks the weights, as in `AdamW`. If not, it is
            added to the gradient.
        clip_exponent: How fast the clipping limit grows, or None for no clipping. timm has 0.333.

    Raises:
        TypeError: An option's name is unknown.
        ValueError: An option is out of its range.

    Examples:
        >>> import numpy as np, polyopt
        >>> optimizer = polyopt.Optimizer([weights := np.ones(2)], polyopt.ADOPT(lr=0.1))
        >>> for _ in range(2):
        ...     optimizer.step([np.array([3.0, -0.5])])
        >>> weights.round(3).tolist()
        [0.99, 1.01]
    """

    lr: NonNegative = 1e-3
    betas: tuple[Beta, Beta] = (0.9, 0.9999)
    eps: Positive = 1e-6
    weight_decay: NonNegative = 0.0
    decoupled_weight_decay: bool = False
    clip_exponent: NonNegative | None = 0.25

    def init(self, xp: Namespace, param: Array) -> State:
        return zero_moments(xp, param)

    def update(
        self, xp: Namespace, param: Array, grad: Array, state: State, step: int
    ) -> tuple[Array, State]:
        beta1, beta2 = self.betas
        later, decoupled = scalar.where(step > 1, 1.0, 0.0), self.decoupled_weight_decay
        grad = descent_gradient(param, grad, False, 0 if decoupled else self.weight_decay)
        scaled = later * grad / xp.maximum(xp.sqrt(state["second_moment"]), self.eps)
        if self.clip_exponent is not None:
            limit = scalar.maximum(step - 1, 1) ** self.clip_exponent
            scaled = xp.minimum(xp.maximum(scaled, -limit), limit)
        first = moving_average(state["first_moment"], scaled, beta1)
        second = moving_average(state["second_moment"], grad * grad, later * beta2)
        if decoupled and self.weight_decay:
            param = param * (1 - later * self.lr * self.weight_decay)
        return param - self.lr * first, {"first_moment": first, "second_moment": second}

    def _inert_options(self) -> tuple[str, ...]:
        return () if self.weight_decay else ("decoupled_weight_decay",)
