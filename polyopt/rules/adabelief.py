"""AdaBelief."""

from collections.abc import Iterator
from dataclasses import dataclass

from polyopt import scalar
from polyopt.options import Beta, NonNegative
from polyopt.rule import Array, Namespace, Rule, State
from polyopt.rules._shared import moving_average

_SHORTEST = 5.0  # the shortest effective length at which the variance is trusted


@dataclass(frozen=True, kw_only=True)
class AdaBelief(Rule):
    """Adam with the gradient's spread about its average in place of its square.

    Choose it as a variation on Adam that takes longer steps where successive gradients agree. Start
    from Adam's `lr=1e-3`. The authors advise `eps=1e-16` for transformers and GANs, and `eps=1e-8`
    where SGD beats Adam.

        g = grad + weight_decay * p       (decoupled: g = grad, p = p * (1 - lr * weight_decay))
        m = beta1 * m + (1 - beta1) * g
        s = beta2 * s + (1 - beta2) * (g - m)^2 + eps
        p = p - lr * (m / c1) / (sqrt(s / c2) + eps),   c1 = 1 - beta1^t,  c2 = 1 - beta2^t

    That is the paper's algorithm, and needs `rectify=False`. The authors' package, whose defaults
    these are, adds RAdam's warm-up. With L = 2 / (1 - beta2) - 1 and l = L - 2 t beta2^t / c2:

        p = p - lr * m / c1                                          while l < 5
        p = p - lr * k * (m / c1) * sqrt(c2) / (sqrt(s) + eps)       afterwards
        k = sqrt((l - 4) (l - 2) L / ((L - 4) (L - 2) l))

    Zhuang et al., "AdaBelief Optimizer: Adapting Stepsizes by the Belief in Observed Gradients",
    arXiv:2010.07468.

    Args:
        lr: The learning rate.
        betas: The decay rates of the gradient's average m and of its spread s.
        eps: Added to the spread at every step, and to the denominator.
        weight_decay: The strength of the weight decay.
        decoupled_weight_decay: Whether the decay shrinks the weights, as in `AdamW`. If not, it is
            added to the gradient.
        rectify: Whether to use RAdam's warm-up.

    Raises:
        TypeError: An option's name is unknown.
        ValueError: An option is out of its range.

    Examples:
        >>> import numpy as np, polyopt
        >>> weights, grad = np.ones(2), np.array([3.0, -0.5])
        >>> polyopt.Optimizer([weights], polyopt.AdaBelief(lr=0.1, rectify=False)).step([grad])
        >>> weights.round(3).tolist()
        [0.889, 1.111]
    """

    lr: NonNegative = 1e-3
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    eps: NonNegative = 1e-16
    weight_decay: NonNegative = 0.0
    decoupled_weight_decay: bool = True
    rectify: bool = True

    def init(self, xp: Namespace, param: Array) -> State:
        return {name: xp.zeros_like(param) for name in ("gradient_average", "gradient_spread")}

    def update(
        self, xp: Namespace, param: Array, grad: Array, state: State, step: int
    ) -> tuple[Array, State]:
        beta1, beta2 = self.betas
        if self.weight_decay and self.decoupled_weight_decay:
            param = param * (1 - self.lr * self.weight_decay)
        elif self.weight_decay:
            grad = grad + self.weight_decay * param
        average = moving_average(state["gradient_average"], grad, beta1)
        surprise = grad - average
        spread = moving_average(state["gradient_spread"], surprise * surprise, beta2) + self.eps

        step_size = self.lr / (1 - beta1**step)
        root_correction = scalar.sqrt(1 - beta2**step)
        if self.rectify:
            limit = 2 / (1 - beta2) - 1
            length = limit - 2 * step * beta2**step / (1 - beta2**step)
            ready = length >= _SHORTEST
            factor = scalar.sqrt(_steadiness(length) / _steadiness(limit))
            step_size = step_size * scalar.where(ready, factor * root_correction, 1.0)
            # The early steps divide by 0 * sqrt(s) + 1, so one kernel serves both phases.
            root = scalar.where(ready, 1.0, 0.0) * xp.sqrt(spread)
            divisor = root + scalar.where(ready, self.eps, 1.0)
        else:
            step_size = step_size * root_correction
            divisor = xp.sqrt(spread) + self.eps * root_correction
        new_state = {"gradient_average": average, "gradient_spread": spread}
        return param - step_size * (average / divisor), new_state

    def _inert_options(self) -> Iterator[str]:
        if not self.weight_decay:
            yield "decoupled_weight_decay"


def _steadiness(length: float) -> float:
    safe: float = scalar.maximum(length, _SHORTEST)  # Keeps the unused branch finite.
    return (safe - 4) * (safe - 2) / safe
