"""Layer-wise adaptive rate scaling."""

from dataclasses import dataclass

from polyopt.options import NonNegative, Positive
from polyopt.rule import Array, Namespace, Rule, State
from polyopt.rules._shared import norm, trust_ratio


@dataclass(frozen=True, kw_only=True)
class LARS(Rule):
    """Momentum SGD in which each parameter's step is in proportion to its norm.

    Choose it to train a convolutional network with batches of many thousands. It needs a warm-up
    and a high learning rate: SimCLR has 0.3 for every 256 examples in a batch. Every parameter is
    scaled, as in the paper. To exempt biases and gains, give their group the rule `SGD`.

        q = trust_coefficient * ||p|| / (||g|| + weight_decay * ||p|| + eps)    (1 if a norm is 0)
        u = q * (g + weight_decay * p)
        b = momentum * b + u
        p = p - lr * b,  or with `nesterov`  p - lr * (u + momentum * b)

    The paper multiplies by the learning rate before the buffer. Here it comes after, as in `SGD`:
    the two agree at a constant learning rate, and this way a learning rate of zero stops the
    parameter.

    You et al., "Large Batch Training of Convolutional Networks", arXiv:1708.03888.

    Args:
        lr: The learning rate.
        momentum: The share of the buffer b that each step keeps.
        weight_decay: The L2 penalty: this multiple of the weights is added to the gradient.
        trust_coefficient: The largest norm of u, as a share of the parameter's. It is the paper's
            eta.
        nesterov: Whether to use Nesterov momentum, which the paper does not.
        eps: Added to the denominator. The paper has none.

    Raises:
        TypeError: An option's name is unknown.
        ValueError: An option is out of its range.

    Examples:
        >>> import numpy as np, polyopt
        >>> weights, grad = np.ones(2), np.array([3.0, -0.5])
        >>> polyopt.Optimizer([weights], polyopt.LARS(lr=10)).step([grad])
        >>> weights.round(3).tolist()
        [0.986, 1.002]
    """

    lr: NonNegative = 1.0
    momentum: NonNegative = 0.9
    weight_decay: NonNegative = 0.0
    trust_coefficient: Positive = 1e-3
    nesterov: bool = False
    eps: NonNegative = 0.0

    def init(self, xp: Namespace, param: Array) -> State:
        return {"scaled_gradient_trace": xp.zeros_like(param)}

    def update(
        self, xp: Namespace, param: Array, grad: Array, state: State, step: int
    ) -> tuple[Array, State]:
        size, pull = norm(xp, param), norm(xp, grad)
        if self.weight_decay:
            pull = pull + self.weight_decay * size
            grad = grad + self.weight_decay * param
        if self.eps:
            pull = xp.where(pull > 0, pull + self.eps, pull)
        scaled = trust_ratio(xp, self.trust_coefficient * size, pull) * grad
        trace = self.momentum * state["scaled_gradient_trace"] + scaled
        direction = scaled + self.momentum * trace if self.nesterov else trace
        return param - self.lr * direction, {"scaled_gradient_trace": trace}
