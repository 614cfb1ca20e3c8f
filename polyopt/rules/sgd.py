"""Stochastic gradient descent."""

from collections.abc import Iterator
from dataclasses import dataclass

from polyopt import scalar
from polyopt.options import Fraction, NonNegative
from polyopt.rule import Array, Namespace, Rule, State
from polyopt.rules._shared import descent_gradient


@dataclass(frozen=True, kw_only=True)
class SGD(Rule):
    """Stochastic gradient descent with momentum.

    Choose it for convolutional networks, or where memory is tight: it keeps one array for each
    parameter, or none without momentum. Transformers train worse with it than with `AdamW`. ResNets
    usually start from `lr=0.1, momentum=0.9, weight_decay=1e-4`.

        g = grad + weight_decay * p
        b = momentum * b + (1 - dampening) * g      (the first step is not damped)
        p = p - lr * b,  or with `nesterov`  p - lr * (g + momentum * b)

    This is torch's form. The paper has no dampening, and multiplies by the learning rate before the
    buffer: the two differ once the learning rate changes.

    Sutskever et al., "On the importance of initialization and momentum in deep learning", 2013.

    Args:
        lr: The learning rate.
        momentum: The share of the buffer b that each step keeps. With 0 there is no buffer.
        dampening: The share of each gradient that is kept out of the buffer.
        weight_decay: The L2 penalty: this multiple of the weights is added to the gradient.
        nesterov: Whether to use Nesterov momentum.
        maximize: Whether to maximize the objective.
        keep_buffer: Whether to keep the buffer even with `momentum=0`.

    Raises:
        TypeError: An option's name is unknown.
        ValueError: An option is out of its range.

    Examples:
        >>> import numpy as np, polyopt
        >>> weights, grad = np.ones(2), np.array([3.0, -0.5])
        >>> polyopt.Optimizer([weights], polyopt.SGD(lr=0.1, momentum=0.9)).step([grad])
        >>> weights.round(3).tolist()
        [0.7, 1.05]
    """

    lr: NonNegative = 1e-3
    momentum: NonNegative = 0.0
    dampening: Fraction = 0.0
    weight_decay: NonNegative = 0.0
    nesterov: bool = False
    maximize: bool = False
    keep_buffer: bool = False

    def init(self, xp: Namespace, param: Array) -> State:
        buffered = self.keep_buffer or self.momentum
        return {"gradient_trace": xp.zeros_like(param)} if buffered else {}

    def update(
        self, xp: Namespace, param: Array, grad: Array, state: State, step: int
    ) -> tuple[Array, State]:
        grad = descent_gradient(param, grad, self.maximize, self.weight_decay)
        if not state:
            return param - self.lr * grad, {}
        weight = scalar.where(step == 1, 1.0, 1 - self.dampening)
        trace = self.momentum * state["gradient_trace"] + weight * grad
        direction = grad + self.momentum * trace if self.nesterov else trace
        return param - self.lr * direction, {"gradient_trace": trace}

    def _inert_options(self) -> Iterator[str]:
        if self.momentum or not self.dampening:
            yield "keep_buffer"
        if not self.momentum and not (self.keep_buffer and self.dampening):
            yield from ("nesterov", "dampening", "keep_buffer")

    def _ignores_zeros(self) -> bool:
        return type(self) is SGD and not (self.weight_decay or self.momentum or self.keep_buffer)
