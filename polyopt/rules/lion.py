"""Lion."""

from dataclasses import dataclass

from polyopt.options import Fraction, NonNegative
from polyopt.rule import Array, Namespace, Rule, State
from polyopt.rules._shared import caution, moving_average


@dataclass(frozen=True, kw_only=True)
class Lion(Rule):
    """Lion: steps of one size, along the sign of a gradient average.

    Choose it to halve AdamW's state, above all with large batches. The paper advises a learning
    rate 3 to 10 times smaller than AdamW's, and a weight decay as many times larger.

        p = p * (1 - lr * weight_decay) - lr * sign(beta1 * m + (1 - beta1) * g)
        m = beta2 * m + (1 - beta2) * g

    Chen et al., "Symbolic Discovery of Optimization Algorithms", arXiv:2302.06675.

    Args:
        lr: The learning rate, which is how far each weight moves in a step.
        betas: The first blends the average with the gradient for this step only. The second is the
            average's decay rate.
        weight_decay: Decoupled weight decay: the weights shrink by lr * weight_decay a step.
        cautious: Whether to leave out the part of a step that opposes the gradient, as in `Adam`.

    Raises:
        TypeError: An option's name is unknown.
        ValueError: An option is out of its range.

    Examples:
        >>> import numpy as np, polyopt
        >>> weights, grad = np.ones(2), np.array([3.0, -0.5])
        >>> polyopt.Optimizer([weights], polyopt.Lion(lr=0.1)).step([grad])
        >>> weights.round(3).tolist()
        [0.9, 1.1]
    """

    lr: NonNegative = 1e-4
    betas: tuple[Fraction, Fraction] = (0.9, 0.99)
    weight_decay: NonNegative = 0.0
    cautious: bool = False

    def init(self, xp: Namespace, param: Array) -> State:
        return {"gradient_average": xp.zeros_like(param)}

    def update(
        self, xp: Namespace, param: Array, grad: Array, state: State, step: int
    ) -> tuple[Array, State]:
        beta1, beta2 = self.betas
        average = state["gradient_average"]
        if self.weight_decay:
            param = param * (1 - self.lr * self.weight_decay)
        direction = xp.sign(moving_average(average, grad, beta1))
        param = param - self.lr * (caution(xp, direction, grad) if self.cautious else direction)
        return param, {"gradient_average": moving_average(average, grad, beta2)}
