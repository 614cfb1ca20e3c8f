"""Adagrad and the rules that share its growing sum of squares."""

from collections.abc import Iterator
from dataclasses import dataclass

from polyopt import scalar
from polyopt.options import NonNegative, NonPositive
from polyopt.rule import Array, Namespace, Rule, State
from polyopt.rules._shared import descent_gradient


@dataclass(frozen=True, kw_only=True)
class Adagrad(Rule):
    """Adagrad: each element's step is divided by the root of all its squared gradients so far.

    Choose it for sparse features and embedding tables, where rare rows need longer steps. Its steps
    only shrink, which can stall a long run of a deep network. Start from `lr=1e-2`.

        g = grad + weight_decay * p
        s = s + g^2
        p = p - lr / (1 + (t - 1) * lr_decay) * g / (sqrt(s) + eps)

    Duchi et al., "Adaptive Subgradient Methods for Online Learning and Stochastic Optimization",
    JMLR 12, 2011.

    Args:
        lr: The learning rate.
        lr_decay: How fast the learning rate falls with the number of steps.
        weight_decay: The L2 penalty: this multiple of the weights is added to the gradient.
        initial_accumulator_value: The first value of the sum of squares s.
        eps: Added to the denominator, to keep it above zero.
        maximize: Whether to maximize the objective.
        eps_inside_root: Whether the denominator is sqrt(s + eps).

    Raises:
        TypeError: An option's name is unknown.
        ValueError: An option is out of its range.

    Examples:
        >>> import numpy as np, polyopt
        >>> weights, grad = np.ones(2), np.array([3.0, -0.5])
        >>> polyopt.Optimizer([weights], polyopt.Adagrad(lr=0.1)).step([grad])
        >>> weights.round(3).tolist()
        [0.9, 1.1]
    """

    lr: NonNegative = 1e-2
    lr_decay: NonNegative = 0.0
    weight_decay: NonNegative = 0.0
    initial_accumulator_value: NonNegative = 0.0
    eps: NonNegative = 1e-10
    maximize: bool = False
    eps_inside_root: bool = False

    def init(self, xp: Namespace, param: Array) -> State:
        return {"square_sum": xp.full_like(param, self.initial_accumulator_value)}

    def update(
        self, xp: Namespace, param: Array, grad: Array, state: State, step: int
    ) -> tuple[Array, State]:
        grad = descent_gradient(param, grad, self.maximize, self.weight_decay)
        total = state["square_sum"] + grad * grad
        root = xp.sqrt(total + self.eps) if self.eps_inside_root else xp.sqrt(total) + self.eps
        step_size = self.lr / (1 + (step - 1) * self.lr_decay)
        return param - step_size * (grad / root), {"square_sum": total}

    def _inert_options(self) -> Iterator[str]:
        if not self.eps:
            yield "eps_inside_root"

    def _ignores_zeros(self) -> bool:
        return type(self) is Adagrad and not self.weight_decay


@dataclass(frozen=True, kw_only=True)
class ProximalAdagrad(Rule):
    """Adagrad with a proximal step for L1 and L2 penalties.

    Choose it where you would use `Adagrad` and want an L1 penalty to set weights to exactly zero.
    Tune the learning rate as for Adagrad.

        g = grad + weight_decay * p
        s = s + g^2,   step_size = lr / sqrt(s),   q = p - step_size * g
        p = sign(q) * max(|q| - step_size * l1, 0) / (1 + step_size * l2)

    Duchi and Singer, "Efficient Learning using Forward-Backward Splitting", 2009 (proximal step).
    Duchi et al., "Adaptive Subgradient Methods for Online Learning and Stochastic Optimization",
    JMLR 12, 2011 (a learning rate for each element).

    Args:
        lr: The learning rate.
        initial_accumulator_value: The first value of the sum of squares s.
        l1: The weight of the penalty |p|.
        l2: The weight of the penalty p^2 / 2.
        weight_decay: The L2 penalty: this multiple of the weights is added to the gradient.

    Raises:
        TypeError: An option's name is unknown.
        ValueError: An option is out of its range.

    Examples:
        >>> import numpy as np, polyopt
        >>> weights, grad = np.ones(2), np.array([3.0, -0.5])
        >>> polyopt.Optimizer([weights], polyopt.ProximalAdagrad(lr=0.1, l1=10)).step([grad])
        >>> weights.round(3).tolist()
        [0.569, 0.0]
    """

    lr: NonNegative = 1e-3
    initial_accumulator_value: NonNegative = 0.1
    l1: NonNegative = 0.0
    l2: NonNegative = 0.0
    weight_decay: NonNegative = 0.0

    def init(self, xp: Namespace, param: Array) -> State:
        return {"square_sum": xp.full_like(param, self.initial_accumulator_value)}

    def update(
        self, xp: Namespace, param: Array, grad: Array, state: State, step: int
    ) -> tuple[Array, State]:
        grad = descent_gradient(param, grad, False, self.weight_decay)
        total = state["square_sum"] + grad * grad
        step_size = self.lr / xp.sqrt(total)
        param = param - step_size * grad
        if self.l1:
            param = xp.sign(param) * xp.maximum(xp.abs(param) - step_size * self.l1, 0.0)
        return (param / (1 + step_size * self.l2) if self.l2 else param), {"square_sum": total}


@dataclass(frozen=True, kw_only=True)
class FTRL(Rule):
    """Follow the regularized leader.

    Choose it for large linear models on sparse features, such as click prediction, where `l1` sets
    most weights to exactly zero. It recomputes each weight from its sums, and largely forgets the
    initial weights: do not fine-tune with it.

        g = grad + weight_decay * p
        s' = s + g^2,   k = -lr_power
        z = z + g - p * (s'^k - s^k) / lr
        p = (sign(z) * l1 - z) / (s'^k / lr + 2 * l2)  where |z| > l1,  else 0

    The paper has k = 1/2, starts s at 0 and adds a constant beta to its root. Its lambda2 is 2 *
    l2.

    McMahan et al., "Ad Click Prediction: a View from the Trenches", KDD 2013.

    Args:
        lr: The learning rate. At 0, where many schedules begin, a step changes nothing.
        lr_power: The power of s that scales each element's learning rate. 0 keeps that fixed.
        initial_accumulator_value: The first value of the sum of squares s.
        l1: The weight of the penalty |p|.
        l2: The weight of the penalty p^2.
        weight_decay: The L2 penalty: this multiple of the weights is added to the gradient.

    Raises:
        TypeError: An option's name is unknown.
        ValueError: An option is out of its range.

    Examples:
        >>> import numpy as np, polyopt
        >>> weights, grad = np.ones(2), np.array([3.0, -0.5])
        >>> polyopt.Optimizer([weights], polyopt.FTRL(lr=0.1, l1=5)).step([grad])
        >>> weights.round(3).tolist()
        [0.63, 0.0]
    """

    lr: NonNegative = 1e-3
    lr_power: NonPositive = -0.5
    initial_accumulator_value: NonNegative = 0.1
    l1: NonNegative = 0.0
    l2: NonNegative = 0.0
    weight_decay: NonNegative = 0.0

    def init(self, xp: Namespace, param: Array) -> State:
        total = xp.full_like(param, self.initial_accumulator_value)
        return {"square_sum": total, "linear_term": xp.zeros_like(param)}

    def update(
        self, xp: Namespace, param: Array, grad: Array, state: State, step: int
    ) -> tuple[Array, State]:
        moves = scalar.where(self.lr > 0, 1.0, 0.0)
        inverse_rate = 1 / scalar.where(self.lr > 0, self.lr, 1.0)
        grad = moves * descent_gradient(param, grad, False, self.weight_decay)
        total = state["square_sum"] + grad * grad
        before, after = state["square_sum"] ** -self.lr_power, total**-self.lr_power
        linear = state["linear_term"] + (grad - param * (after - before) * inverse_rate)
        curvature = after * inverse_rate + 2 * self.l2
        leader = (xp.sign(linear) * self.l1 - linear) / curvature
        param = moves * xp.where(xp.abs(linear) <= self.l1, 0.0, leader) + (1 - moves) * param
        return param, {"square_sum": total, "linear_term": linear}
