"""MARS."""

from dataclasses import dataclass

from polyopt import scalar
from polyopt.options import Beta, NonNegative
from polyopt.rule import Array, Namespace, Rule, State
from polyopt.rules._shared import adam_moments, norm, zero_moments


@dataclass(frozen=True, kw_only=True)
class MARS(Rule):
    """AdamW on a gradient whose variance is reduced by its change since the last step.

        c = g + gamma * beta1 / (1 - beta1) * (g - previous g)          (c = g at the first step)
        c = c / max(||c||, 1)
        m and v are Adam's moments of c, and the step is AdamW's

    Unless `optimize_1d` is set, a parameter with fewer than two axes takes AdamW's step on g, with
    `betas_1d` and the learning rate times `lr_1d_factor`.

    This is the paper's approximate MARS-AdamW, which needs no second backward pass. The defaults
    are those of the authors' code. That code takes the first previous g as zero, treats
    convolutions as it does vectors, and gives those a decay of their own. Here timm's choices hold.

    Yuan et al., "MARS: Unleashing the Power of Variance Reduction for Training Large Models",
    arXiv:2411.10438.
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
