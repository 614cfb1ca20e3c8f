"""SOAP."""

from dataclasses import dataclass

from polyopt import scalar
from polyopt.options import Beta, Count, NonNegative, PositiveCount
from polyopt.rule import Array, Namespace, Rule, State
from polyopt.rules._shared import adam_moments, gram, moving_average, transformed, zero_moments


@dataclass(frozen=True, kw_only=True)
class SOAP(Rule):
    """Adam in the eigenbasis of Shampoo's statistics.

    Choose it when steps are expensive, as with large batches, and memory is not. It often needs
    fewer steps than `AdamW`, but keeps two square matrices for each axis on top of Adam's state.
    Start from the authors' `lr=3e-3`. For a matrix, with t counted from step 2:

        G' = QL^T G QR,   m and v are Adam's moments of G'
        p = p - lr * sqrt(1 - beta2^t) / (1 - beta1^t) * QL (m / (sqrt(v) + eps)) QR^T
        p = p * (1 - lr * weight_decay)
        L = beta * L + (1 - beta) * G G^T,   R likewise of G^T G;   beta is `shampoo_beta` or beta2

    The first step moves nothing: it takes QL and QR from the eigenvectors of L and R. Each axis of
    a larger array has a basis too.

    Where eigenvalues are equal or nearly so, as for any matrix that is far from square, the basis
    is a library's choice. Runs in two libraries then diverge at once, though both are right.

    Vyas et al., "SOAP: Improving and Stabilizing Shampoo using Adam", arXiv:2409.11321. The first
    step, the place of the decay and the defaults are those of the authors' code.

    Args:
        lr: The learning rate.
        betas: The decay rates of the moving averages of the gradient and of its square.
        shampoo_beta: The decay rate of the statistics L and R. None means beta2.
        eps: Added to the denominator, to keep it above zero.
        weight_decay: Decoupled weight decay, which shrinks the weights after the step.
        precondition_frequency: After every so many steps, one power iteration and a QR
            decomposition renew the bases.
        max_precondition_dim: A longer axis, such as a vocabulary, has no basis.
        precondition_1d: Whether vectors have a basis too.

    Raises:
        TypeError: An option's name is unknown.
        ValueError: An option is out of its range.

    Examples:
        >>> import numpy as np, polyopt
        >>> optimizer = polyopt.Optimizer([weights := np.zeros((2, 2))], polyopt.SOAP(lr=0.1))
        >>> for _ in range(2):
        ...     optimizer.step([np.diag([10.0, 1.0])])
        >>> weights.diagonal().round(3).tolist()
        [-0.1, -0.1]
    """

    lr: NonNegative = 3e-3
    betas: tuple[Beta, Beta] = (0.95, 0.95)
    shampoo_beta: Beta | None = None
    eps: NonNegative = 1e-8
    weight_decay: NonNegative = 1e-2
    precondition_frequency: PositiveCount = 10
    max_precondition_dim: Count = 10000
    precondition_1d: bool = False

    def _axes(self, param: Array) -> list[int]:
        sizes = param.shape if param.ndim > 1 or self.precondition_1d else ()
        return [axis for axis, size in enumerate(sizes) if 1 < size <= self.max_precondition_dim]

    def init(self, xp: Namespace, param: Array) -> State:
        return zero_moments(xp, param) | {
            f"{kind}_{axis}": xp.zeros((param.shape[axis],) * 2, dtype=param.dtype)
            for axis in self._axes(param)
            for kind in ("statistics", "basis")
        }

    def update(
        self, xp: Namespace, param: Array, grad: Array, state: State, step: int
    ) -> tuple[Array, State]:
        beta = self.betas[1] if self.shampoo_beta is None else self.shampoo_beta
        state = state | {
            f"statistics_{x}": moving_average(state[f"statistics_{x}"], gram(xp, grad, x), beta)
            for x in self._axes(param)
        }
        return scalar.cond(
            step == 1,
            lambda: (param, state | self._first_bases(xp, param, state)),
            lambda: self._step(xp, param, grad, state, step - 1),
        )

    def _first_bases(self, xp: Namespace, param: Array, state: State) -> State:
        bases = {}
        for axis in self._axes(param):
            values, vectors = xp.linalg.eigh(state[f"statistics_{axis}"])
            vectors = xp.take(vectors, xp.argsort(values, descending=True), axis=1)
            bases[f"basis_{axis}"] = _with_one_sign(xp, vectors)
        return bases

    def _step(
        self, xp: Namespace, param: Array, grad: Array, state: State, t: int
    ) -> tuple[Array, State]:
        beta1, beta2 = self.betas
        bases = {axis: state[f"basis_{axis}"] for axis in self._axes(param)}
        back = {axis: xp.matrix_transpose(each) for axis, each in bases.items()}
        moments = adam_moments(state, transformed(xp, grad, bases), self.betas)
        first, second = moments.values()
        step_size = self.lr * scalar.sqrt(1 - beta2**t) / (1 - beta1**t)
        param = param - step_size * transformed(xp, first / (xp.sqrt(second) + self.eps), back)
        if self.weight_decay:
            param = param * (1 - self.lr * self.weight_decay)
        state = state | moments
        if not bases:
            return param, state
        is_due = t % self.precondition_frequency == 0
        return param, scalar.cond(is_due, lambda: _renewed(xp, state, back), lambda: state)


def _renewed(xp: Namespace, state: State, back: dict[int, Array]) -> State:
    """Return the state with new bases, and with the moments carried over to them."""
    second, bases = state["second_moment"], {}
    for axis in back:
        basis = state[f"basis_{axis}"]
        power = state[f"statistics_{axis}"] @ basis
        order = xp.argsort(xp.sum(basis * power, axis=0), descending=True)
        second = xp.take(second, order, axis=axis)
        bases[axis] = _with_one_sign(xp, xp.linalg.qr(xp.take(power, order, axis=1)).Q)
    first = transformed(xp, transformed(xp, state["first_moment"], back), bases)
    moments = {"first_moment": first, "second_moment": second}
    return state | moments | {f"basis_{axis}": each for axis, each in bases.items()}


def _with_one_sign(xp: Namespace, basis: Array) -> Array:
    """A vector's sign changes no step. Fixing it makes the state alike in all libraries."""
    return xp.where(xp.sum(basis, axis=0, keepdims=True) < 0, -basis, basis)
