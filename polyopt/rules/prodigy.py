"""Prodigy."""

import math
from dataclasses import dataclass
from typing import Annotated

from polyopt import scalar
from polyopt.options import Beta, NonNegative, Positive, Range
from polyopt.rule import Array, Namespace, Rule, State
from polyopt.rules._shared import adam_moments, zero_moments


@dataclass(frozen=True, kw_only=True)
class Prodigy(Rule):
    """Adam scaled by d, a growing estimate of the distance to the solution.

    Choose it when you cannot afford to tune a learning rate, as for a LoRA or a new problem. Leave
    `lr` at 1. The authors advise no schedule or a cosine one, and `safeguard_warmup=True` with a
    warm-up. It keeps four arrays for each parameter.

        step_size = d * lr,   m and v are Adam's moments of d * g
        s = beta3 * s + (d / d0) * step_size * g
        r = beta3 * r + (d / d0) * step_size * sum(g * (first p - p))
        new d = max(d, d_coef * r / sum(|s|))
        p = p * (1 - step_size * weight_decay) - step_size * m / (sqrt(v) + new d * eps)

    The sums are over all parameters, in every group.

    Mishchenko and Defazio, "Prodigy: An Expeditiously Adaptive Parameter-Free Learner",
    arXiv:2306.06101. The options and defaults are those of the authors' package.

    Args:
        lr: A factor on the estimate, for a schedule to change. At 0 nothing changes, and t does not
            count that step.
        betas: The decay rates of the moving averages of the gradient and of its square.
        beta3: The decay rate of the sums s and r. None means sqrt(beta2).
        eps: Added to the denominator, to keep it above zero.
        weight_decay: The strength of the weight decay.
        decoupled_weight_decay: Whether the decay shrinks the weights, as in `AdamW`. If not, it is
            added to the gradient.
        bias_correction: Whether the step size is multiplied by sqrt(1 - beta2^t) / (1 - beta1^t).
        safeguard_warmup: Whether s takes d for the step size, so that a warm-up does not inflate d.
        d0: The first value of d.
        d_coef: Multiplies the estimate. Change this, not `lr`, for longer or shorter steps.
        growth_rate: After its first rise, d grows by at most this factor a step.

    Raises:
        TypeError: An option's name is unknown.
        ValueError: An option is out of its range.

    Examples:
        >>> import numpy as np, polyopt
        >>> optimizer = polyopt.Optimizer([weights := np.zeros(1)], polyopt.Prodigy())
        >>> for _ in range(300):
        ...     optimizer.step([weights - 50])  # The minimum is at 50.
        >>> weights.round().tolist()
        [50.0]
    """

    lr: NonNegative = 1.0
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    beta3: Beta | None = None
    eps: NonNegative = 1e-8
    weight_decay: NonNegative = 0.0
    decoupled_weight_decay: bool = True
    bias_correction: bool = False
    safeguard_warmup: bool = False
    d0: Positive = 1e-6
    d_coef: Positive = 1.0
    growth_rate: Annotated[float, Range(1, math.inf, "[]")] = math.inf

    def init(self, xp: Namespace, param: Array) -> State:
        return zero_moments(xp, param) | {"gradient_sum": xp.zeros_like(param), "start": param}

    def init_shared(self) -> dict[str, float]:
        estimates = dict.fromkeys(("d", "previous_d", "largest_d"), self.d0)
        return estimates | {"numerator": 0.0, "count": 0.0}

    def _beta3(self) -> float:
        return math.sqrt(self.betas[1]) if self.beta3 is None else self.beta3

    def _step_size(self, d: float, t: float) -> float:
        beta1, beta2 = self.betas
        step_size = d * self.lr
        if self.bias_correction:
            step_size = step_size * (1 - beta2**t) ** 0.5 / (1 - beta1**t)
        return step_size

    def _last_step_size(self, shared: dict[str, float]) -> float:
        """Return the step size of the step that has left this shared state."""
        return self._step_size(shared["previous_d"], max(shared["count"], 1))

    def _weighted(
        self, param: Array, grad: Array, state: State, d: float, t: float
    ) -> tuple[Array, float, Array]:
        """Return the gradient, the step_size and the new s."""
        if self.weight_decay and not self.decoupled_weight_decay:
            grad = grad + self.weight_decay * param
        step_size = self._step_size(d, t)
        weight = d / self.d0 * (d if self.safeguard_warmup else step_size)
        return grad, step_size, self._beta3() * state["gradient_sum"] + weight * grad

    def shared_terms(
        self, xp: Namespace, param: Array, grad: Array, state: State, step: int
    ) -> dict[str, Array]:
        grad, step_size, total = self._weighted(param, grad, state, state["d"], state["count"] + 1)
        weight = state["d"] / self.d0 * step_size * (step > 1)
        progress = weight * (grad * (state["start"] - param))
        return {"progress": progress, "size": xp.abs(total) * (1.0 * (self.lr > 0))}

    def update_shared(
        self, shared: dict[str, float], sums: dict[str, float], step: int
    ) -> dict[str, float]:
        d = shared["d"]

        def grown() -> dict[str, float]:
            numerator = self._beta3() * shared["numerator"] + sums["progress"]
            estimate = self.d_coef * numerator / sums["size"]
            largest = scalar.maximum(shared["largest_d"], estimate)
            limit = self.growth_rate * scalar.where(d <= self.d0, scalar.maximum(d, estimate), d)
            estimates = {"d": scalar.minimum(largest, limit), "largest_d": largest}
            return estimates | {"numerator": numerator, "count": shared["count"] + 1}

        unchanged = {key: value for key, value in shared.items() if key != "previous_d"}
        return scalar.cond(sums["size"] != 0, grown, lambda: unchanged) | {"previous_d": d}

    def update(
        self, xp: Namespace, param: Array, grad: Array, state: State, step: int
    ) -> tuple[Array, State]:
        # Weights may have been loaded between `init` and the first step.
        state = state | {"start": scalar.cond(step == 1, lambda: param, lambda: state["start"])}
        return scalar.cond(
            self.lr != 0, lambda: self._step(xp, param, grad, state), lambda: (param, state)
        )

    def _step(self, xp: Namespace, param: Array, grad: Array, state: State) -> tuple[Array, State]:
        d, t = state["previous_d"], scalar.maximum(state["count"], 1)
        grad, step_size, total = self._weighted(param, grad, state, d, t)
        moments = adam_moments(state, d * grad, self.betas)
        move = moments["first_moment"] / (xp.sqrt(moments["second_moment"]) + state["d"] * self.eps)
        if self.weight_decay and self.decoupled_weight_decay:
            move = move + self.weight_decay * param
        return param - step_size * move, state | moments | {"gradient_sum": total}

    def _inert_options(self) -> tuple[str, ...]:
        return () if self.weight_decay else ("decoupled_weight_decay",)
