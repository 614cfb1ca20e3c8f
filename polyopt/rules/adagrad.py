"""Adagrad and the rules that share its growing sum of squares."""

from collections.abc import Iterator
from dataclasses import dataclass

from polyopt import scalar
from polyopt.options import NonNegative, NonPositive
from polyopt.rule import Array, Namespace, Rule, State
from polyopt.rules._shared import descent_gradient


@dataclass(frozen=True, kw_only=True)
class Adagrad(Rule):
    """Adagrad.

        g = grad + weight_decay * p
        s = s + g^2                        (s starts at initial_accumulator_value)
        p = p - lr / (1 + (t - 1) * lr_decay) * g / (sqrt(s) + eps)

    With `eps_inside_root` the divisor is sqrt(s + eps).

    Duchi et al., "Adaptive Subgradient Methods for Online Learning and Stochastic
    Optimization", JMLR 12, 2011.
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

        g = grad + weight_decay * p
        s = s + g^2,   step_size = lr / sqrt(s),   q = p - step_size * g
        p = sign(q) * max(|q| - step_size * l1, 0) / (1 + step_size * l2)

    s starts at `initial_accumulator_value`. `l1` and `l2` weigh the penalties |p| and p^2 / 2.

    Duchi and Singer, "Efficient Learning using Forward-Backward Splitting", 2009 (proximal step).
    Duchi et al., "Adaptive Subgradient Methods for Online Learning and Stochastic
    Optimization", JMLR 12, 2011 (a learning rate for each element).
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

        g = grad + weight_decay * p
        s' = s + g^2,   k = -lr_power
        z = z + g - p * (s'^k - s^k) / lr
        p = (sign(z) * l1 - z) / (s'^k / lr + 2 * l2)  where |z| > l1,  else 0

    The learning rate divides. At a learning rate of 0, where many schedules begin, nothing changes.

    s starts at `initial_accumulator_value`, and `lr_power=0` gives a fixed learning rate. The paper
    has k = 1/2, starts s at 0 and adds a constant beta to its root. Its lambda2 is 2 * l2.

    McMahan et al., "Ad Click Prediction: a View from the Trenches", KDD 2013.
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
