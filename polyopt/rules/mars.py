"""MARS."""

from dataclasses import dataclass

from polyopt import scalar
from polyopt.options import Beta, NonNegative
from polyopt.rule import Array, Namespace, Rule, State
from polyopt.rules._shared import adam_moments, norm, zero_moments


@dataclass(frozen=True, kw_only=True)
class MARS(Rule):
    """AdamW on a gradient whose variance is reduced by its change since the last step.

    Choose it to try for fewer steps than `AdamW` needs in pretraining. It keeps a third array for
    each matrix, and takes a higher learning rate than AdamW: start from the authors' `lr=3e-3`.

        c = g + gamma * beta1 / (1 - beta1) * (g - previous g)          (c = g at the first step)
        c = c / max(||c||, 1)
        m and v are Adam's moments of c, and the step is AdamW's

    This is the paper's approximate MARS-AdamW, which needs no second backward pass. The defaults
    are those of the authors' code. That code takes the first previous g as zero, treats
    convolutions as it does vectors, and gives those a decay of their own. Here timm's choices hold.

    Yuan et al., "MARS: Unleashing the Power of Variance Reduction for Training Large Models",
    arXiv:2411.10438.

    Args:
        lr: The learning rate.
        betas: The decay rates of the moving averages of the gradient and of its square.
        eps: Added to the denominator, to keep it above zero.
        weight_decay: Decoupled weight decay: the weights shrink by lr * weight_decay a step.
        gamma: The strength of the variance reduction.
        optimize_1d: Whether parameters with fewer than two axes take this step too. If not, they
            take AdamW's step on g.
        betas_1d: The betas of the parameters that take AdamW's step.
        lr_1d_factor: Multiplies the learning rate of the parameters that take AdamW's step.

    Raises:
        TypeError: An option's name is unknown.
        ValueError: An option is out of its range.

    Examples:
        >>> import numpy as np, polyopt
        >>> weights, grad = np.ones(2), np.array([3.0, -0.5])
        >>> polyopt.Optimizer([weights], polyopt.MARS(lr=0.1)).step([grad])
        >>> weights.round(3).tolist()
        [0.9, 1.1]
    """

    lr: NonNegative = 3e-3
    betas: tuple[Beta, Beta] = (0.95, 0.99)
    eps: NonNegative = 1e-8
    weight_decay: NonNegative = 0.0
    gamma: NonNegative = 0.025
    optimize_1d: bool = False
    betas_1d: tuple[Beta, Beta] = (0.9, 0.95)
    lr_1d_factor: NonNegative = 1.0

    def _corrects(self, param: Array) -> bool:
        return self.optimize_1d or bool(param.ndim >= 2)

    def init(self, xp: Namespace, param: Array) -> State:
        previous = {"previous_gradient": xp.zeros_like(param)} if self._corrects(param) else {}
        return zero_moments(xp, param) | previous

    def update(
        self, xp: Namespace, param: Array, grad: Array, state: State, step: int
    ) -> tuple[Array, State]:
        if self._corrects(param):
            (beta1, beta2), step_size, kept = self.betas, self.lr, {"previous_gradient": grad}
            weight = scalar.where(step > 1, self.gamma * beta1 / (1 - beta1), 0.0)
            grad = grad + weight * (grad - state["previous_gradient"])
            grad = grad * (1 / xp.maximum(norm(xp, grad), 1.0))
        else:
            (beta1, beta2), step_size, kept = self.betas_1d, self.lr * self.lr_1d_factor, {}
        moments = adam_moments(state, grad, (beta1, beta2))
        root_correction = scalar.sqrt(1 - beta2**step)
        root = xp.sqrt(moments["second_moment"]) + self.eps * root_correction
        if self.weight_decay:
            param = param * (1 - step_size * self.weight_decay)
        step_size = step_size * root_correction / (1 - beta1**step)
        return param - step_size * (moments["first_moment"] / root), moments | kept

    def _inert_options(self) -> tuple[str, ...]:
        return ("betas_1d", "lr_1d_factor") if self.optimize_1d else ()
