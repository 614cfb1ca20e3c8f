"""LAMB."""

from dataclasses import dataclass

from polyopt import scalar
from polyopt.options import Beta, NonNegative
from polyopt.rule import Array, Namespace, Rule, State
from polyopt.rules._shared import adam_moments, norm, trust_ratio, zero_moments


@dataclass(frozen=True, kw_only=True)
class Lamb(Rule):
    """Adam with each tensor's step scaled to its own norm. m and v are as in `Adam`.

        r = (m / (1 - beta1^t)) / (sqrt(v / (1 - beta2^t)) + eps) + weight_decay * p
        p = p - lr * trust * r,   trust = |p| / |r|, or 1 if either norm is 0

    Without weight decay trust is 1, unless `always_adapt` is set. The LAMB of TensorFlow Addons
    scales with or without decay, and has none by default.

    You et al., "Large Batch Optimization for Deep Learning: Training BERT in 76 minutes",
    arXiv:1904.00962.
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
