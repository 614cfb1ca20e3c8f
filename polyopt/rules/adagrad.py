"""Adagrad and the rules that share its growing sum of squares."""

from collections.abc import Iterator
from dataclasses import dataclass

from polyopt.options import NonNegative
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
        rate = self.lr / (1 + (step - 1) * self.lr_decay)
        return param - rate * (grad / root), {"square_sum": total}

    def _inert_options(self) -> Iterator[str]:
        if not self.eps:
            yield "eps_inside_root"
