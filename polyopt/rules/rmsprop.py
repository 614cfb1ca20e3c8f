"""Rules that divide by a moving average of squared gradients."""

from collections.abc import Iterator
from dataclasses import dataclass

from polyopt.options import Fraction, NonNegative
from polyopt.rule import Array, Namespace, Rule, State
from polyopt.rules._shared import descent_gradient, moving_average


@dataclass(frozen=True, kw_only=True)
class RMSprop(Rule):
    """RMSprop.

        g = grad + weight_decay * p
        s = alpha * s + (1 - alpha) * g^2          (s starts at initial_accumulator_value)
        c = alpha * c + (1 - alpha) * g  if `centered`,  else 0
        b = momentum * b + g / (sqrt(s - c^2) + eps)
        p = p - lr * b

    - `eps_inside_root`: the divisor is sqrt(s - c^2 + eps).
    - `lr_in_momentum`: lr multiplies g as it enters b, and p = p - b. The two differ once the
      learning rate changes.

    The defaults are torch's. The lecture has alpha=0.9.

    Tieleman and Hinton, "Neural Networks for Machine Learning", lecture 6.5, 2012.
    Graves, "Generating Sequences With Recurrent Neural Networks", arXiv:1308.0850 (centered).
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
    """Adadelta.

        g = grad + weight_decay * p
        s = rho * s + (1 - rho) * g^2
        d = g * sqrt((u + eps) / (s + eps))
        u = rho * u + (1 - rho) * d^2
        p = p - lr * d

    `rho` is the memory of both averages. `eps` also sets the size of the first steps, since u
    starts at 0. The paper has no learning rate, which is lr=1.

    Zeiler, "ADADELTA: An Adaptive Learning Rate Method", arXiv:1212.5701.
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
