"""Resilient backpropagation."""

import math
from dataclasses import dataclass
from typing import Annotated

from polyopt.options import Limit, NonNegative, Range
from polyopt.rule import Array, Namespace, Rule, State
from polyopt.rules._shared import descent_gradient

Shrink = Annotated[float, Range(0, 1, "()")]
Growth = Annotated[float, Range(1, math.inf, "()")]


@dataclass(frozen=True, kw_only=True)
class Rprop(Rule):
    """Resilient backpropagation: steps by the gradient's sign, with a step size for each element.

    Choose it only if every gradient covers the whole data set: the noise of mini-batches flips the
    signs that it adapts to. The defaults rarely need tuning.

        g = grad + weight_decay * p
        size = clip(size * (etas[1] if g * last > 0, etas[0] if g * last < 0, else 1), step_sizes)
        last = 0 where g * last < 0, else g
        p = p - size * sign(last)

    The 1993 paper undoes the last step where the sign turns. Here, as in torch, that element only
    rests for a step: Igel and Hüsken's iRprop-.

    Riedmiller and Braun, "A Direct Adaptive Method for Faster Backpropagation Learning: The RPROP
    Algorithm", 1993.
    Igel and Hüsken, "Empirical Evaluation of the Improved Rprop Learning Algorithms", 2003.

    Args:
        lr: The first step size and nothing else, so a schedule has no effect.
        etas: The factors that shrink and grow a step size.
        step_sizes: The smallest and the largest step size.
        weight_decay: The L2 penalty: this multiple of the weights is added to the gradient.
        maximize: Whether to maximize the objective.

    Raises:
        TypeError: An option's name is unknown.
        ValueError: An option is out of its range, or `step_sizes` is not in rising order.

    Examples:
        >>> import numpy as np, polyopt
        >>> weights, grad = np.ones(2), np.array([3.0, -0.5])
        >>> polyopt.Optimizer([weights], polyopt.Rprop(lr=0.1)).step([grad])
        >>> weights.round(3).tolist()
        [0.9, 1.1]
    """

    lr: NonNegative = 1e-2
    etas: tuple[Shrink, Growth] = (0.5, 1.2)
    step_sizes: tuple[NonNegative, Limit] = (1e-6, 50.0)
    weight_decay: NonNegative = 0.0
    maximize: bool = False

    def __post_init__(self) -> None:
        if self.step_sizes[0] > self.step_sizes[1]:
            raise ValueError(f"Rprop: step_sizes must be (least, most), not {self.step_sizes}.")

    def init(self, xp: Namespace, param: Array) -> State:
        return {"last_gradient": xp.zeros_like(param), "step_length": xp.full_like(param, self.lr)}

    def update(
        self, xp: Namespace, param: Array, grad: Array, state: State, step: int
    ) -> tuple[Array, State]:
        grad = descent_gradient(param, grad, self.maximize, self.weight_decay)
        agreement, size = grad * state["last_gradient"], state["step_length"]
        reversed_sign = agreement < 0
        size = xp.where(
            agreement > 0, size * self.etas[1], xp.where(reversed_sign, size * self.etas[0], size)
        )
        size = xp.minimum(xp.maximum(size, self.step_sizes[0]), self.step_sizes[1])
        grad = xp.where(reversed_sign, 0.0, grad)
        return param - size * xp.sign(grad), {"last_gradient": grad, "step_length": size}
