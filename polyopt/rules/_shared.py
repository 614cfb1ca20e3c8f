"""Pieces of mathematics that several families use."""

from polyopt.rule import Array, Namespace


def descent_gradient(param: Array, grad: Array, maximize: bool, weight_decay: float = 0) -> Array:
    """Return the gradient to descend along: negated to maximize, plus coupled weight decay."""
    if maximize:
        grad = -grad
    return grad + weight_decay * param if weight_decay else grad


def moving_average(average: Array, value: Array, beta: float) -> Array:
    """Return `beta * average + (1 - beta) * value`."""
    return beta * average + (1 - beta) * value


def norm(xp: Namespace, x: Array) -> Array:
    """Return the Euclidean norm of all elements."""
    return xp.sqrt(xp.sum(x * x))


def trust_ratio(xp: Namespace, numerator: Array, denominator: Array) -> Array:
    """Return the ratio of two norms, or 1 where either is zero."""
    usable = xp.logical_and(numerator > 0, denominator > 0)
    return xp.where(usable, numerator, 1.0) / xp.where(usable, denominator, 1.0)
