"""Shampoo."""

from dataclasses import dataclass

from polyopt import scalar
from polyopt.options import Beta, Count, NonNegative, Positive, PositiveCount
from polyopt.rule import Array, Namespace, Rule, State
from polyopt.rules._shared import descent_gradient, gram, moving_average, transformed


@dataclass(frozen=True, kw_only=True)
class Shampoo(Rule):
    """Shampoo: Adagrad with a full matrix for each axis.

    Choose it to study or reproduce the original algorithm. It has no grafting, unlike the versions
    used at scale, so prefer `SOAP` for training. The paper has `lr=1`. For a matrix:

        G = grad + weight_decay * p
        L = L + G G^T,   R = R + G^T G                  (both start at eps * I)
        m = momentum * m + (1 - momentum) * L^(-1/4) G R^(-1/4)
        p = p - lr * m

    With k axes the power is -1/(2k).

    Gupta, Koren and Singer, "Shampoo: Preconditioned Stochastic Tensor Optimization",
    arXiv:1802.09568.

    Args:
        lr: The learning rate.
        momentum: The decay rate of the update's average m. The paper averages the gradients with
            0.9; here momentum follows the preconditioner, as in later implementations.
        eps: A floor on the eigenvalues. Those below about 1e-7 of the largest are rounding in
            float32, so runs in two libraries agree only if `eps` is well above that.
        weight_decay: The L2 penalty: this multiple of the weights is added to the gradient.
        precondition_frequency: The roots are computed at the first step, and again after every so
            many steps. The paper has 20 to 100.
        max_precondition_dim: A longer axis keeps only its matrix's diagonal. The default is about
            the paper's.

    Raises:
        TypeError: An option's name is unknown.
        ValueError: An option is out of its range.

    Examples:
        >>> import numpy as np, polyopt
        >>> weights = np.zeros((2, 2))
        >>> polyopt.Optimizer([weights], polyopt.Shampoo(lr=0.1)).step([np.diag([10.0, 1.0])])
        >>> weights.diagonal().round(3).tolist()  # Both directions move alike.
        [-0.1, -0.1]
    """

    lr: NonNegative = 1.0
    momentum: Beta = 0.0
    eps: Positive = 1e-4
    weight_decay: NonNegative = 0.0
    precondition_frequency: PositiveCount = 1
    max_precondition_dim: Count = 1200

    def _is_full(self, size: int) -> bool:
        return 1 < size <= self.max_precondition_dim

    def init(self, xp: Namespace, param: Array) -> State:
        state = {"update_average": xp.zeros_like(param)} if self.momentum else {}
        for axis, size in enumerate(param.shape or (1,)):
            if self._is_full(size):
                state[f"statistics_{axis}"] = self.eps * xp.eye(size, dtype=param.dtype)
                state[f"root_{axis}"] = xp.zeros((size, size), dtype=param.dtype)
            else:
                shape = tuple(size if each == axis else 1 for each in range(param.ndim))
                state[f"diagonal_{axis}"] = xp.full(shape, self.eps, dtype=param.dtype)
        return state

    def _root(self, xp: Namespace, total: Array, power: float, last: Array, step: int) -> Array:
        def anew() -> Array:
            values, vectors = xp.linalg.eigh(total)
            return (vectors * xp.maximum(values, self.eps) ** power) @ xp.matrix_transpose(vectors)

        return scalar.cond((step - 1) % self.precondition_frequency == 0, anew, lambda: last)

    def update(
        self, xp: Namespace, param: Array, grad: Array, state: State, step: int
    ) -> tuple[Array, State]:
        direction = grad = descent_gradient(param, grad, False, self.weight_decay)
        state, roots, power = dict(state), {}, -0.5 / max(param.ndim, 1)
        for axis, size in enumerate(param.shape or (1,)):
            if self._is_full(size):
                total = state[f"statistics_{axis}"] + gram(xp, grad, axis)
                roots[axis] = self._root(xp, total, power, state[f"root_{axis}"], step)
                state |= {f"statistics_{axis}": total, f"root_{axis}": roots[axis]}
            else:
                others = tuple(each for each in range(param.ndim) if each != axis)
                squares = xp.sum(grad * grad, axis=others, keepdims=True) if others else grad * grad
                total = state[f"diagonal_{axis}"] = state[f"diagonal_{axis}"] + squares
                direction = direction * total**power
        direction = transformed(xp, direction, roots)
        if self.momentum:
            direction = moving_average(state["update_average"], direction, self.momentum)
            state["update_average"] = direction
        return param - self.lr * direction, state
