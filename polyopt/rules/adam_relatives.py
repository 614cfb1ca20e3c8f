"""Rules that keep Adam's first moment and change how the step is scaled."""

from dataclasses import dataclass
from typing import Literal

from polyopt import scalar
from polyopt.options import Beta, NonNegative
from polyopt.rule import Array, Namespace, Rule, State
from polyopt.rules._shared import (
    adam_moments,
    decay,
    descent_gradient,
    moving_average,
    zero_moments,
)


@dataclass(frozen=True, kw_only=True)
class Adamax(Rule):
    """Adam with the infinity norm.

    Choose it to follow a recipe that uses it, or where rare large gradients upset Adam: they lower
    its step size at once. The paper has `lr=2e-3`.

        g = grad + weight_decay * p
        m = beta1 * m + (1 - beta1) * g
        u = max(beta2 * u, |g|)
        p = p - lr / (1 - beta1^t) * m / u

    Kingma and Ba, "Adam: A Method for Stochastic Optimization", arXiv:1412.6980, section 7.

    Args:
        lr: The learning rate.
        betas: The decay rates of the gradient's average m and of its running maximum u.
        eps: Keeps the denominator above zero. The paper has none.
        weight_decay: The L2 penalty: this multiple of the weights is added to the gradient.
        maximize: Whether to maximize the objective.
        eps_added_to: Where `eps` is added: to |g| ("gradient"), to beta2 * u ("norm"), or to u in
            the last line alone ("divisor").

    Raises:
        TypeError: An option's name is unknown.
        ValueError: An option is out of its range.

    Examples:
        >>> import numpy as np, polyopt
        >>> weights, grad = np.ones(2), np.array([3.0, -0.5])
        >>> polyopt.Optimizer([weights], polyopt.Adamax(lr=0.1)).step([grad])
        >>> weights.round(3).tolist()
        [0.9, 1.1]
    """

    lr: NonNegative = 2e-3
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    eps: NonNegative = 1e-8
    weight_decay: NonNegative = 0.0
    maximize: bool = False
    eps_added_to: Literal["gradient", "norm", "divisor"] = "gradient"

    def init(self, xp: Namespace, param: Array) -> State:
        return {"first_moment": xp.zeros_like(param), "infinity_norm": xp.zeros_like(param)}

    def update(
        self, xp: Namespace, param: Array, grad: Array, state: State, step: int
    ) -> tuple[Array, State]:
        beta1, beta2 = self.betas
        grad = descent_gradient(param, grad, self.maximize, self.weight_decay)

        def padded(x: Array, place: str) -> Array:
            return x + self.eps if self.eps_added_to == place else x

        first = moving_average(state["first_moment"], grad, beta1)
        decayed = padded(beta2 * state["infinity_norm"], "norm")
        norm = xp.maximum(decayed, padded(xp.abs(grad), "gradient"))
        param = param - self.lr / (1 - beta1**step) * (first / padded(norm, "divisor"))
        return param, {"first_moment": first, "infinity_norm": norm}


@dataclass(frozen=True, kw_only=True)
class NAdam(Rule):
    """Adam with Nesterov momentum on a schedule.

    Choose it as a small variation on `Adam` that needs no more memory. Expect similar results, and
    start from the paper's `lr=2e-3`. Weight decay, m and v are as in `Adam`.

        mu(t) = beta1 * (1 - 0.96^(t * momentum_decay) / 2),   P = mu(1) * ... * mu(t)
        n = mu(t + 1) * m / (1 - P * mu(t + 1)) + (1 - mu(t)) * g / (1 - P)
        p = p - lr * n / (sqrt(v / (1 - beta2^t)) + eps)

    Dozat, "Incorporating Nesterov Momentum into Adam", ICLR workshop, 2016. The schedule is from
    his Stanford CS229 report of 2015.

    Args:
        lr: The learning rate.
        betas: The decay rates of the moving averages of the gradient and of its square.
        eps: Added to the denominator, to keep it above zero.
        weight_decay: The strength of the weight decay.
        momentum_decay: How fast the momentum mu rises from about beta1 / 2 towards beta1.
        decoupled_weight_decay: Whether the decay shrinks the weights, as in `AdamW`. If not, it is
            added to the gradient.
        maximize: Whether to maximize the objective.

    Raises:
        TypeError: An option's name is unknown.
        ValueError: An option is out of its range.

    Examples:
        >>> import numpy as np, polyopt
        >>> weights, grad = np.ones(2), np.array([3.0, -0.5])
        >>> polyopt.Optimizer([weights], polyopt.NAdam(lr=0.1)).step([grad])
        >>> weights.round(3).tolist()
        [0.894, 1.106]
    """

    lr: NonNegative = 2e-3
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    eps: NonNegative = 1e-8
    weight_decay: NonNegative = 0.0
    momentum_decay: NonNegative = 4e-3
    decoupled_weight_decay: bool = False
    maximize: bool = False

    def init(self, xp: Namespace, param: Array) -> State:
        return zero_moments(xp, param) | {"momentum_product": 1.0}

    def update(
        self, xp: Namespace, param: Array, grad: Array, state: State, step: int
    ) -> tuple[Array, State]:
        beta1, beta2 = self.betas
        param, grad = decay(self, param, grad)
        moments = adam_moments(state, grad, self.betas)
        now, then = (beta1 * (1 - 0.96 ** (t * self.momentum_decay) / 2) for t in (step, step + 1))
        product = state["momentum_product"] * now
        root_correction = scalar.sqrt(1 - beta2**step)
        step_size = self.lr * root_correction
        ahead = step_size * then / (1 - product * then) * moments["first_moment"]
        ahead = ahead + step_size * (1 - now) / (1 - product) * grad
        param = param - ahead / (xp.sqrt(moments["second_moment"]) + self.eps * root_correction)
        return param, moments | {"momentum_product": product}

    def _inert_options(self) -> tuple[str, ...]:
        return () if self.weight_decay else ("decoupled_weight_decay",)


@dataclass(frozen=True, kw_only=True)
class RAdam(Rule):
    """Adam with a built-in warm-up, which rectifies the variance of its step size.

    Choose it where Adam is unstable at the start and you would rather not tune a warm-up. Use
    Adam's learning rate. Its first steps are those of momentum SGD. Weight decay, m and v are as in
    `Adam`.

        R = 2 / (1 - beta2) - 1,   r = R - 2 * t * beta2^t / (1 - beta2^t)
        k = sqrt((r - 4) * (r - 2) * R / ((R - 4) * (R - 2) * r))
        p = p - lr * m / (1 - beta1^t) * k * sqrt(1 - beta2^t) / (sqrt(v) + eps)   if r > 5
        p = p - lr * m / (1 - beta1^t)                                             otherwise

    This is torch's form. The paper adapts once r > 4. The authors' code decouples weight decay, and
    by default leaves p alone while r < 5.

    Liu et al., "On the Variance of the Adaptive Learning Rate and Beyond", arXiv:1908.03265.

    Args:
        lr: The learning rate.
        betas: The decay rates of the moving averages of the gradient and of its square.
        eps: Added to the denominator, to keep it above zero.
        weight_decay: The strength of the weight decay.
        decoupled_weight_decay: Whether the decay shrinks the weights, as in `AdamW`. If not, it is
            added to the gradient.
        maximize: Whether to maximize the objective.

    Raises:
        TypeError: An option's name is unknown.
        ValueError: An option is out of its range.

    Examples:
        >>> import numpy as np, polyopt
        >>> weights, grad = np.ones(2), np.array([3.0, -0.5])
        >>> polyopt.Optimizer([weights], polyopt.RAdam(lr=0.1)).step([grad])
        >>> weights.round(3).tolist()
        [0.7, 1.05]
    """

    lr: NonNegative = 1e-3
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    eps: NonNegative = 1e-8
    weight_decay: NonNegative = 0.0
    decoupled_weight_decay: bool = False
    maximize: bool = False

    def init(self, xp: Namespace, param: Array) -> State:
        return zero_moments(xp, param)

    def update(
        self, xp: Namespace, param: Array, grad: Array, state: State, step: int
    ) -> tuple[Array, State]:
        beta1, beta2 = self.betas
        param, grad = decay(self, param, grad)
        moments = adam_moments(state, grad, self.betas)

        limit = 2 / (1 - beta2) - 1
        length = limit - 2 * step * beta2**step / (1 - beta2**step)
        adapts = length > 5
        # Both cases share one program. The floors keep the unused case's root real.
        length, limit = scalar.maximum(length, 5.0), scalar.maximum(limit, 5.0)
        variance = (length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length)
        scale = scalar.where(adapts, scalar.sqrt(variance * (1 - beta2**step)), 1.0)
        root = scalar.where(adapts, 1.0, 0.0) * xp.sqrt(moments["second_moment"])
        direction = moments["first_moment"] / (root + scalar.where(adapts, self.eps, 1.0))
        return param - self.lr * scale / (1 - beta1**step) * direction, moments

    def _inert_options(self) -> tuple[str, ...]:
        return () if self.weight_decay else ("decoupled_weight_decay",)
