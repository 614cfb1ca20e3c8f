"""Adan."""

from collections.abc import Iterator
from dataclasses import dataclass

from polyopt import scalar
from polyopt.options import Beta, NonNegative
from polyopt.rule import Array, Namespace, Rule, State
from polyopt.rules._shared import moving_average


@dataclass(frozen=True, kw_only=True)
class Adan(Rule):
    """Adaptive Nesterov momentum, which looks ahead by the change in the gradient.

    Choose it to try for fewer epochs than `AdamW` needs, if you can afford four arrays for each
    parameter. The authors mostly use 5 to 10 times AdamW's learning rate.

        d = g - previous g                 (0 at the first step)
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * d
        n = beta3 * n + (1 - beta3) * (g + beta2 * d)^2
        u = (m / c1 + beta2 * v / c2) / (sqrt(n / c3) + eps),   ci = 1 - betai^t
        p = (p - lr * u) / (1 + lr * weight_decay)

    The betas and the bias corrections are those of the authors' package: the paper's betas are one
    minus these. The package's `max_grad_norm` spans all parameters: give it to the optimizer.

    Xie et al., "Adan: Adaptive Nesterov Momentum Algorithm for Faster Optimizing Deep Models",
    arXiv:2208.06677.

    Args:
        lr: The learning rate.
        betas: The decay rates of the averages of the gradient, its change and the square.
        eps: Added to the denominator, to keep it above zero.
        weight_decay: Decoupled weight decay, which divides the weights after the step.
        no_prox: Whether the decay is AdamW's instead: p = p * (1 - lr * weight_decay) - lr * u.

    Raises:
        TypeError: An option's name is unknown.
        ValueError: An option is out of its range.

    Examples:
        >>> import numpy as np, polyopt
        >>> weights, grad = np.ones(2), np.array([3.0, -0.5])
        >>> polyopt.Optimizer([weights], polyopt.Adan(lr=0.1)).step([grad])
        >>> weights.round(3).tolist()
        [0.9, 1.1]
    """

    lr: NonNegative = 1e-3
    betas: tuple[Beta, Beta, Beta] = (0.98, 0.92, 0.99)
    eps: NonNegative = 1e-8
    weight_decay: NonNegative = 0.0
    no_prox: bool = False

    def init(self, xp: Namespace, param: Array) -> State:
        names = ("gradient_average", "change_average", "lookahead_moment", "previous_gradient")
        return {name: xp.zeros_like(param) for name in names}

    def update(
        self, xp: Namespace, param: Array, grad: Array, state: State, step: int
    ) -> tuple[Array, State]:
        beta1, beta2, beta3 = self.betas
        change = scalar.where(step == 1, 0.0, 1.0) * (grad - state["previous_gradient"])
        lookahead = grad + beta2 * change
        average = moving_average(state["gradient_average"], grad, beta1)
        trend = moving_average(state["change_average"], change, beta2)
        moment = moving_average(state["lookahead_moment"], lookahead * lookahead, beta3)

        root_correction = scalar.sqrt(1 - beta3**step)
        step_size = self.lr * root_correction
        mixture = (step_size / (1 - beta1**step)) * average + (
            step_size * beta2 / (1 - beta2**step)
        ) * trend
        move = mixture / (xp.sqrt(moment) + self.eps * root_correction)
        if not self.weight_decay:
            param = param - move
        elif self.no_prox:
            param = param * (1 - self.lr * self.weight_decay) - move
        else:
            param = (param - move) * (1 / (1 + self.lr * self.weight_decay))
        return param, {
            "gradient_average": average,
            "change_average": trend,
            "lookahead_moment": moment,
            "previous_gradient": grad,
        }

    def _inert_options(self) -> Iterator[str]:
        if not self.weight_decay:
            yield "no_prox"
