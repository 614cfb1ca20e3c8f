"""A run that `max_grad_norm` clips at some steps, and the same run clipped by hand."""

import math

import numpy as np

import polyopt
from problems import SHAPES, gradients, weights

MAX_NORM = 3.0
SIZES = (2.0, 0.1, 9.0, 1.0, 0.2, 30.0)  # At a size of 1 the norm is about 7.


def uneven_gradients(shapes=SHAPES, dtype="float32"):
    steps = gradients(len(SIZES), shapes, "float64", smallest=1e-3)
    pairs = zip(SIZES, steps, strict=True)
    return [[np.asarray(size * each).astype(dtype) for each in grads] for size, grads in pairs]


def norm_of(grads):
    squares = [np.square(each, dtype="float64").ravel() for each in grads if each is not None]
    return math.sqrt(math.fsum(np.concatenate([[0.0], *squares])))


def clipped(grads, max_norm=MAX_NORM):
    """Return gradients in float64, clipped by torch's formula."""
    factor = min(1.0, max_norm / (norm_of(grads) + 1e-6))
    return [None if each is None else np.asarray(factor * each.astype("f8")) for each in grads]


def in_two_groups(params, **more):
    return [{"params": params[:1], **more}, {"params": params[1:], "weight_decay": 0.25, **more}]


def by_hand(rule, steps, start=None, max_norm=MAX_NORM):
    """Return the weights and the state of a float64 run in two groups."""
    params = [each.astype("float64") for each in (weights() if start is None else start)]
    optimizer = polyopt.Optimizer(in_two_groups(params), rule, engine="eager")
    for grads in steps:
        optimizer.step(clipped(grads, max_norm))
    return params, optimizer.state


def under_numpy(rule, steps, start=None):
    """Return the weights and the last norm that the fused engine gives."""
    params = [each.copy() for each in (weights() if start is None else start)]
    optimizer = polyopt.Optimizer(in_two_groups(params), rule, max_grad_norm=MAX_NORM)
    for grads in steps:
        optimizer.step(grads)
    return params, optimizer.grad_norm
