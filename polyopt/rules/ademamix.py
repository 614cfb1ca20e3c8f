"""AdEMAMix."""

import math
from dataclasses import dataclass

from polyopt import scalar
from polyopt.options import Beta, NonNegative, PositiveCount
from polyopt.rule import Array, Namespace, Rule, State
from polyopt.rules._shared import moving_average


@dataclass(frozen=True, kw_only=True)
class AdEMAMix(Rule):
    """AdamW with a second, much slower gradient average.

    Choose it for pretraining over tens of thousands of steps or more, since the slow average
    remembers about 10,000. Keep AdamW's learning rate. The paper uses an `alpha` of 4 to 10, with
    both warm-ups as long as the run. It keeps three arrays for each parameter.

        m = beta1 * m + (1 - beta1) * g,      c1 = 1 - beta1^t
        v = beta2 * v + (1 - beta2) * g^2,    c2 = 1 - beta2^t
        s = beta3 * s + (1 - beta3) * g
        p = p * (1 - lr * weight_decay) - lr * (m / c1 + alpha * s) / (sqrt(v / c2) + eps)

    Pagliardini et al., "The AdEMAMix Optimizer: Better, Faster, Older", arXiv:2409.03137.

    Args:
        lr: The learning rate.
        betas: The decay rates of the fast average m, the second moment v and the slow average s.
        alpha: The weight of the slow average, which has no bias correction.
        beta3_warmup: Over this many steps, the half-life of s rises linearly from that of m. It has
            no effect unless beta3 > beta1. This is the paper's formula; the authors' code adds 1e-8
            to both betas while it lasts.
        alpha_warmup: Over this many steps, `alpha` rises linearly from 0.
        eps: Added to the denominator, to keep it above zero.
        weight_decay: Decoupled weight decay: the weights shrink by lr * weight_decay a step.

    Raises:
        TypeError: An option's name is unknown.
        ValueError: An option is out of its range.

    Examples:
        >>> import numpy as np, polyopt
        >>> weights, grad = np.ones(2), np.array([3.0, -0.5])
        >>> polyopt.Optimizer([weights], polyopt.AdEMAMix(lr=0.1, alpha=5)).step([grad])
        >>> weights.round(3).tolist()
        [0.9, 1.1]
    """

    lr: NonNegative = 1e-3
    betas: tuple[Beta, Beta, Beta] = (0.9, 0.999, 0.9999)
    alpha: NonNegative = 2.0
    beta3_warmup: PositiveCount | None = None
    alpha_warmup: PositiveCount | None = None
    eps: NonNegative = 1e-8
    weight_decay: NonNegative = 0.0

    def init(self, xp: Namespace, param: Array) -> State:
        names = ("fast_average", "slow_average", "second_moment")
        return {name: xp.zeros_like(param) for name in names}

    def update(
        self, xp: Namespace, param: Array, grad: Array, state: State, step: int
    ) -> tuple[Array, State]:
        beta1, beta2, beta3 = self.betas
        alpha = self.alpha
        if self.alpha_warmup:
            alpha = alpha * scalar.minimum(step / self.alpha_warmup, 1.0)
        if self.beta3_warmup and beta3 > beta1:
            progress = scalar.minimum(step / self.beta3_warmup, 1.0)
            half_life = (1 - progress) * _half_life(beta1) + progress * _half_life(beta3)
            beta3 = scalar.where(progress < 1, 0.5 ** (1 / half_life), beta3)

        fast = moving_average(state["fast_average"], grad, beta1)
        slow = moving_average(state["slow_average"], grad, beta3)
        second = moving_average(state["second_moment"], grad * grad, beta2)

        root_correction = scalar.sqrt(1 - beta2**step)
        step_size = self.lr * root_correction
        mixture = (step_size / (1 - beta1**step)) * fast + (step_size * alpha) * slow
        if self.weight_decay:
            param = param * (1 - self.lr * self.weight_decay)
        param = param - mixture / (xp.sqrt(second) + self.eps * root_correction)
        return param, {"fast_average": fast, "slow_average": slow, "second_moment": second}


def _half_life(beta: float) -> float:
    return -1 / math.log2(beta) if beta else 0.0
