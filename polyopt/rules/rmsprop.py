"""Rules that divide by a moving average of squared gradients."""

from collections.abc import Iterator
from dataclasses import dataclass

from polyopt.options import Fraction, NonNegative
from polyopt.rule import Array, Namespace, Rule, State
from polyopt.rules._shared import descent_gradient, moving_average


@dataclass(frozen=True, kw_only=True)
class RMSprop(Rule):
    """RMSprop: each element's step is divided by the root mean square of its recent gradients.

    Choose it to follow a recipe that uses it, as many in reinforcement learning do. Without
    momentum it keeps half of Adam's state. Most recipes use a learning rate of 1e-3 or less, below
    the default. The defaults are torch's.

        g = grad + weight_decay * p
        s = alpha * s + (1 - alpha) * g^2
        c = alpha * c + (1 - alpha) * g  if `centered`,  else 0
        b = momentum * b + g / (sqrt(s - c^2) + eps)
        p = p - lr * b

    Tieleman and Hinton, "Neural Networks for Machine Learning", lecture 6.5, 2012.
    Graves, "Generating Sequences With Recurrent Neural Networks", arXiv:1308.0850 (centered).

    Args:
        lr: The learning rate.
        alpha: The decay rate of the averages s and c. The lecture has 0.9.
        eps: Added to the denominator, to keep it above zero.
        weight_decay: The L2 penalty: this multiple of the weights is added to the gradient.
        momentum: The share of the buffer b that each step keeps.
        centered: Whether to divide by the gradient's standard deviation instead.
        maximize: Whether to maximize the objective.
        eps_inside_root: Whether the denominator is sqrt(s - c^2 + eps).
        lr_in_momentum: Whether lr multiplies g as it enters b, so that p = p - b. The two forms
            differ once the learning rate changes.
        initial_accumulator_value: The first value of the mean square s.

    Raises:
        TypeError: An option's name is unknown.
        ValueError: An option is out of its range.

    Examples:
        >>> import numpy as np, polyopt
        >>> weights, grad = np.ones(2), np.array([3.0, -0.5])
        >>> polyopt.Optimizer([weights], polyopt.RMSprop(lr=0.01)).step([grad])
        >>> weights.round(3).tolist()
        [0.9, 1.1]
    """

    lr: NonNegative = 1e-2
    alpha: Fraction = 0.99
    eps: NonNegative = 1e-8
    weight_decay: NonNegative = 0.0
    momentum: NonNegative = 0.0
    centered: bool = False
    maximize: bool = False
    eps_inside_root: bool = False
    lr_in_momentum: bool = False
    initial_accumulator_value: NonNegative = 0.0

    def init(self, xp: Namespace, param: Array) -> State:
        state = {"square_average": xp.full_like(param, self.initial_accumulator_value)}
        if self.centered:
            state["gradient_average"] = xp.zeros_like(param)
        if self.momentum or self.lr_in_momentum:
            state["update_trace"] = xp.zeros_like(param)
        return state

    def update(
        self, xp: Namespace, param: Array, grad: Array, state: State, step: int
    ) -> tuple[Array, State]:
        grad = descent_gradient(param, grad, self.maximize, self.weight_decay)
        spread = moving_average(state["square_average"], grad * grad, self.alpha)
        new_state = {"square_average": spread}
        if self.centered:
            mean = moving_average(state["gradient_average"], grad, self.alpha)
            new_state["gradient_average"], spread = mean, spread - mean * mean
        root = xp.sqrt(spread + self.eps) if self.eps_inside_root else xp.sqrt(spread) + self.eps
        change = self.lr * (grad / root) if self.lr_in_momentum else grad / root
        if "update_trace" in state:
            change = new_state["update_trace"] = self.momentum * state["update_trace"] + change
        return param - (change if self.lr_in_momentum else self.lr * change), new_state

    def _inert_options(self) -> Iterator[str]:
        if not self.momentum:
            yield "lr_in_momentum"
        if not self.eps:
            yield "eps_inside_root"


@dataclass(frozen=True, kw_only=True)
class Adadelta(Rule):
    """Adadelta: RMSprop whose step size follows the size of its own recent steps.

    Choose it to follow a recipe that uses it; `Adam` usually trains faster with the same memory.
    The paper has no learning rate, which is `lr=1`.

        g = grad + weight_decay * p
        s = rho * s + (1 - rho) * g^2
        d = g * sqrt((u + eps) / (s + eps))
        u = rho * u + (1 - rho) * d^2
        p = p - lr * d

    Zeiler, "ADADELTA: An Adaptive Learning Rate Method", arXiv:1212.5701.

    Args:
        lr: A factor on the step.
        rho: The decay rate of both averages.
        eps: Added to both averages. It sets the size of the first steps, since u starts at 0.
        weight_decay: The L2 penalty: this multiple of the weights is added to the gradient.
        maximize: Whether to maximize the objective.

    Raises:
        TypeError: An option's name is unknown.
        ValueError: An option is out of its range.

    Examples:
        >>> import numpy as np, polyopt
        >>> weights, grad = np.ones(2), np.array([3.0, -0.5])
        >>> polyopt.Optimizer([weights], polyopt.Adadelta()).step([grad])
        >>> weights.round(3).tolist()
        [0.997, 1.003]
    """

    lr: NonNegative = 1.0
    rho: Fraction = 0.9
    eps: NonNegative = 1e-6
    weight_decay: NonNegative = 0.0
    maximize: bool = False

    def init(self, xp: Namespace, param: Array) -> State:
        return {"square_average": xp.zeros_like(param), "delta_average": xp.zeros_like(param)}

    def update(
        self, xp: Namespace, param: Array, grad: Array, state: State, step: int
    ) -> tuple[Array, State]:
        grad = descent_gradient(param, grad, self.maximize, self.weight_decay)
        squares = moving_average(state["square_average"], grad * grad, self.rho)
        delta = grad * xp.sqrt((state["delta_average"] + self.eps) / (squares + self.eps))
        deltas = moving_average(state["delta_average"], delta * delta, self.rho)
        return param - self.lr * delta, {"square_average": squares, "delta_average": deltas}
