"""Gradient descent that averages: the weights, or the gradients."""

from dataclasses import dataclass

from polyopt import scalar
from polyopt.options import Finite, NonNegative, PositiveCount
from polyopt.rule import Array, Namespace, Rule, State
from polyopt.rules._shared import descent_gradient


@dataclass(frozen=True, kw_only=True)
class ASGD(Rule):
    """Averaged stochastic gradient descent.

    Choose it for convex problems, or to follow a recipe that averages SGD's weights. Use SGD's
    learning rate, and lower `t0`, since by default averaging begins after a million steps. The
    average is the state "param_average", which you copy into the model yourself.

        g = grad + weight_decay * p
        p = p * (1 - lambd * eta) - eta * g            (eta starts at lr, and mu at 1)
        a = a + mu * (p - a)
        eta = lr / (1 + lambd * lr * t)^alpha,   mu = 1 / max(1, t - t0)

    Polyak and Juditsky, "Acceleration of Stochastic Approximation by Averaging", 1992 (averaging).
    The formulas for eta and mu are torch's, which follow Bottou's program sgd-2.0.

    Args:
        lr: The learning rate. A change takes effect one step late.
        lambd: Shrinks the weights, and lowers the learning rate over time.
        alpha: The power with which the learning rate falls.
        t0: The step after which averaging begins. Until then the average is a copy of the weights.
        weight_decay: The L2 penalty: this multiple of the weights is added to the gradient.
        maximize: Whether to maximize the objective.

    Raises:
        TypeError: An option's name is unknown.
        ValueError: An option is out of its range.

    Examples:
        >>> import numpy as np, polyopt
        >>> optimizer = polyopt.Optimizer([np.ones(2)], polyopt.ASGD(lr=0.1, t0=100))
        >>> optimizer.step([np.array([3.0, -0.5])])
        >>> optimizer.state[0]["param_average"].round(3).tolist()
        [0.7, 1.05]
    """

    lr: NonNegative = 1e-2
    lambd: NonNegative = 1e-4
    alpha: Finite = 0.75
    t0: Finite = 1e6
    weight_decay: NonNegative = 0.0
    maximize: bool = False

    def init(self, xp: Namespace, param: Array) -> State:
        return {"param_average": xp.zeros_like(param), "next_rate": self.lr, "next_weight": 1.0}

    def update(
        self, xp: Namespace, param: Array, grad: Array, state: State, step: int
    ) -> tuple[Array, State]:
        grad = descent_gradient(param, grad, self.maximize, self.weight_decay)
        step_size, weight = state["next_rate"], state["next_weight"]
        param = param * (1 - self.lambd * step_size) - step_size * grad
        # Starting from zero makes the average an exact copy until averaging begins.
        average = scalar.where(weight == 1, 0.0, 1.0) * state["param_average"]
        return param, {
            "param_average": average + weight * (param - average),
            "next_rate": self.lr / (1 + self.lambd * self.lr * step) ** self.alpha,
            "next_weight": 1 / scalar.maximum(1.0, step - self.t0),
        }


@dataclass(frozen=True, kw_only=True)
class SAG(Rule):
    """Stochastic average gradient: descends along the mean of the last `batches` gradients.

    Choose it for a small convex problem with a few fixed batches, or to continue a run of Paddle's
    `ASGD`. It keeps `batches` + 1 arrays for each parameter, which rules out large models.

        g = grad + weight_decay * p,   i = (t - 1) mod batches
        d = d - y[i] + g,   y[i] = g
        p = p - lr * d / min(t, batches)

    The paper draws i at random and keeps y[i] for batch i. Taking turns, as Paddle does, makes this
    the incremental aggregated gradient method if the batches repeat in one order.

    Schmidt et al., "Minimizing Finite Sums with the Stochastic Average Gradient", arXiv:1309.2388.

    Args:
        lr: The learning rate.
        batches: The number of batches in an epoch. The default of 1 is plain gradient descent.
        weight_decay: The L2 penalty: this multiple of the weights is added to the gradient.

    Raises:
        TypeError: An option's name is unknown.
        ValueError: An option is out of its range.

    Examples:
        >>> import numpy as np, polyopt
        >>> weights, grad = np.ones(2), np.array([3.0, -0.5])
        >>> polyopt.Optimizer([weights], polyopt.SAG(lr=0.1, batches=4)).step([grad])
        >>> weights.round(3).tolist()
        [0.7, 1.05]
    """

    lr: NonNegative = 1e-3
    batches: PositiveCount = 1
    weight_decay: NonNegative = 0.0

    def init(self, xp: Namespace, param: Array) -> State:
        names = ["gradient_sum", *(f"gradient_{index}" for index in range(self.batches))]
        return {name: xp.zeros_like(param) for name in names}

    def update(
        self, xp: Namespace, param: Array, grad: Array, state: State, step: int
    ) -> tuple[Array, State]:
        grad = descent_gradient(param, grad, False, self.weight_decay)
        turn = (step - 1) % self.batches
        oldest, new_state = state["gradient_0"], {}
        for index in range(self.batches):
            kept = state[f"gradient_{index}"]
            oldest = scalar.where(turn == index, kept, oldest)
            new_state[f"gradient_{index}"] = scalar.where(turn == index, grad, kept)
        total = state["gradient_sum"] - oldest + grad
        param = param - self.lr / scalar.minimum(step, self.batches) * total
        return param, new_state | {"gradient_sum": total}
