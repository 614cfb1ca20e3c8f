"""Pieces of mathematics that several families use."""

from collections.abc import Mapping
from typing import Any

from polyopt.rule import Array, Namespace, State


def descent_gradient(param: Array, grad: Array, maximize: bool, weight_decay: float = 0) -> Array:
    """Return the gradient to descend along: negated to maximize, plus coupled weight decay."""
    if maximize:
        grad = -grad
    return grad + weight_decay * param if weight_decay else grad


def moving_average(average: Array, value: Array, beta: float) -> Array:
    """Return `beta * average + (1 - beta) * value`."""
    return beta * average + (1 - beta) * value


def norm(xp: Namespace, x: Array, **over: Any) -> Array:
    """Return the Euclidean norm of all elements, or along the axes that `over` gives to `sum`."""
    return xp.sqrt(xp.sum(x * x, **over))


def trust_ratio(xp: Namespace, numerator: Array, denominator: Array) -> Array:
    """Return the ratio of two norms, or 1 where either is zero."""
    usable = xp.logical_and(numerator > 0, denominator > 0)
    return xp.where(usable, numerator, 1.0) / xp.where(usable, denominator, 1.0)


def decay(rule: Any, param: Array, grad: Array) -> tuple[Array, Array]:
    """Return the parameter and gradient after a rule's weight decay, coupled or decoupled."""
    if rule.decoupled_weight_decay and rule.weight_decay:
        shrunk = param * (1 - rule.lr * rule.weight_decay)
        return shrunk, descent_gradient(param, grad, rule.maximize)
    return param, descent_gradient(param, grad, rule.maximize, rule.weight_decay)


def zero_moments(xp: Namespace, param: Array) -> State:
    """Return Adam's two moments before the first step."""
    return {"first_moment": xp.zeros_like(param), "second_moment": xp.zeros_like(param)}


def adam_moments(state: State, grad: Array, betas: tuple[float, float]) -> State:
    """Return Adam's two moments after a gradient."""
    return {
        "first_moment": moving_average(state["first_moment"], grad, betas[0]),
        "second_moment": moving_average(state["second_moment"], grad * grad, betas[1]),
    }


def caution(xp: Namespace, direction: Array, grad: Array) -> Array:
    """Keep the elements that have the gradient's sign, and lengthen them by the share that do."""
    agrees = xp.astype(xp.sign(direction) * grad > 0, grad.dtype)
    return direction * agrees * (1 / xp.maximum(xp.mean(agrees), 1e-3))


def unfolded(xp: Namespace, x: Array, axis: int) -> Array:
    """Return the matrix whose rows follow one axis of an array."""
    order = (axis, *(each for each in range(x.ndim) if each != axis))
    return xp.reshape(xp.permute_dims(x, order), (x.shape[axis], -1))


def gram(xp: Namespace, x: Array, axis: int) -> Array:
    """Return the products of an array's slices along one axis: G G^T, or G^T G."""
    rows = unfolded(xp, x, axis)
    return rows @ xp.matrix_transpose(rows)


def transformed(xp: Namespace, x: Array, matrices: Mapping[int, Array]) -> Array:
    """Multiply some axes of an array, each by its matrix: A^T X B for two."""
    shape = tuple(x.shape)
    if len(shape) == 2:
        x = xp.matrix_transpose(matrices[0]) @ x if 0 in matrices else x
        return x @ matrices[1] if 1 in matrices else x
    for axis, size in enumerate(shape if matrices else ()):  # Each axis in turn goes to the end.
        x = xp.matrix_transpose(xp.reshape(x, (size, -1)))
        x = x @ matrices[axis] if axis in matrices else x
    return xp.reshape(x, shape) if matrices else x
