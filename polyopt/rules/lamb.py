"""LAMB."""

from dataclasses import dataclass

from polyopt import scalar
from polyopt.options import Beta, NonNegative
from polyopt.rule import Array, Namespace, Rule, State
from polyopt.rules._shared import adam_moments, norm, trust_ratio, zero_moments


@dataclass(frozen=True, kw_only=True)
class Lamb(Rule):
    """Adam with each tensor's step scaled to its own norm.

    Choose it to train a transformer with very large batches, where AdamW stops scaling. For BERT,
    the paper has `lr=5e-3` at a batch of 32,768, and scales it with the root of the batch size. The
    moments m and v are as in `Adam`.

        r = (m / (1 - beta1^t)) / (sqrt(v / (1 - beta2^t)) + eps) + weight_decay * p
        p = p - lr * trust * r,   trust = |p| / |r|, or 1 if either norm is 0

    You et al., "Large Batch Optimization for Deep Learning: Training BERT in 76 minutes",
    arXiv:1904.00962.

    Args:
        lr: The learning rate, which is the norm of a step as a share of the parameter's.
        betas: The decay rates of the moving averages of the gradient and of its square.
        eps: Added to the denominator, to keep it above zero.
        weight_decay: Decoupled weight decay, which the trust ratio scales too.
        always_adapt: Whether the trust ratio applies without weight decay too. If not, it is then
            1. The LAMB of TensorFlow Addons always applies it, and has no decay by default.

    Raises:
        TypeError: An option's name is unknown.
        ValueError: An option is out of its range.

    Examples:
        >>> import numpy as np, polyopt
        >>> weights, grad = np.ones(2), np.array([3.0, -0.5])
        >>> polyopt.Optimizer([weights], polyopt.Lamb(lr=0.1)).step([grad])
        >>> weights.round(3).tolist()
        [0.899, 1.099]
    """

    lr: NonNegative = 1e-3
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    eps: NonNegative = 1e-6
    weight_decay: NonNegative = 1e-2
    always_adapt: bool = False

    def init(self, xp: Namespace, param: Array) -> State:
        return zero_moments(xp, param)

    def update(
        self, xp: Namespace, param: Array, grad: Array, state: State, step: int
    ) -> tuple[Array, State]:
        beta1, beta2 = self.betas
        moments = adam_moments(state, grad, self.betas)
        root_correction = scalar.sqrt(1 - beta2**step)
        root = xp.sqrt(moments["second_moment"]) + self.eps * root_correction
        direction = root_correction / (1 - beta1**step) * (moments["first_moment"] / root)
        step_size = self.lr
        if self.weight_decay:
            direction = direction + self.weight_decay * param
        if self.weight_decay or self.always_adapt:
            step_size = step_size * trust_ratio(xp, norm(xp, param), norm(xp, direction))
        return param - step_size * direction, moments

    def _inert_options(self) -> tuple[str, ...]:
        return ("always_adapt",) if self.weight_decay else ()
