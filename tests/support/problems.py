"""Recorded training problems, and the measure by which two runs are compared."""

import dataclasses
import math

import numpy as np

import polyopt
from polyopt.rules import BUILT_IN

SHAPES = [(12, 7), (8, 8), (19,), (4, 3, 2, 5)]
# Eigenvectors magnify the last digit, so these have tests of their own in float64.
DECOMPOSING = (polyopt.SOAP, polyopt.Shampoo)
STEADY = [cls for cls in BUILT_IN if cls not in DECOMPOSING]
IN_GRAPHS = [cls for cls in STEADY if cls is not polyopt.Prodigy]  # It needs its sums on the host.
# Each lays out an array's values with other strides.
STRIDED = {
    "transposed": np.asfortranarray,
    "channels last": lambda x: np.moveaxis(np.moveaxis(x, x.ndim // 2, -1).copy(), -1, x.ndim // 2),
    "sliced": lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
    "reversed": lambda x: np.flip(np.flip(x).copy()),
}


def weights(shapes=SHAPES, dtype="float32", seed=0):
    random = np.random.default_rng(seed)
    return [np.asarray(0.3 * random.standard_normal(shape), dtype) for shape in shapes]


def gradients(steps, shapes=SHAPES, dtype="float32", seed=1, smallest=1e-9):
    """Return each step's gradients. Each element keeps a size, from `smallest` up to 1."""
    random = np.random.default_rng(seed)
    sizes = [smallest ** (random.random(shape) ** 3) for shape in shapes]
    trends = [0.5 * random.standard_normal(shape) for shape in shapes]
    return [
        [
            np.asarray(size * (trend + random.standard_normal(np.shape(size))), dtype)
            for size, trend in zip(sizes, trends, strict=True)
        ]
        for _ in range(steps)
    ]


def rate_factor(step):
    """A warm-up and then a wave, for a step counted from 0."""
    return min(1.0, (step + 1) / 5) * (0.6 + 0.4 * math.cos(step / 9))


def numpy_run(rule, start, steps, rate_at=None, **settings):
    """Return the weights that the optimizer for plain arrays reaches from a copy of `start`."""
    params = [each.copy() for each in start]
    optimizer = polyopt.Optimizer(params, rule, **settings)
    for step, grads in enumerate(steps):
        if rate_at:
            optimizer.set(lr=rate_at(step))
        optimizer.step(grads)
    return params


def _length(arrays):
    return math.sqrt(sum(float(np.sum(np.square(array))) for array in arrays))


def drift(found, expected, start=None):
    """Return the distance between two lists of arrays, as a share of how far `expected` moved."""
    assert [np.shape(each) for each in found] == [np.shape(each) for each in expected]
    found, expected = ([np.asarray(x, np.float64) for x in each] for each in (found, expected))
    start = [0.0] * len(expected) if start is None else start
    gap = _length(one - other for one, other in zip(found, expected, strict=True))
    moved = _length(one - other for one, other in zip(expected, start, strict=True))
    return gap / moved if moved else math.inf if gap else 0.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class RowNormalized(polyopt.Rule):
    """A user's rule with axis and whole-tensor reductions, factored state and scalar state."""

    lr: float = 1e-2
    beta: float = 0.9

    def init(self, xp, param):
        state = {"average": xp.zeros_like(param), "weight": 0.0}
        if param.ndim > 1:
            state["rows"] = xp.zeros(tuple(param.shape[:-1]), dtype=param.dtype)
        return state

    def update(self, xp, param, grad, state, step):
        weight = self.beta * state["weight"] + (1 - self.beta)
        average = self.beta * state["average"] + (1 - self.beta) * grad
        new_state = {"average": average, "weight": weight}
        direction = average / weight
        if param.ndim > 1:
            rows = self.beta * state["rows"] + (1 - self.beta) * xp.mean(grad * grad, axis=-1)
            direction = direction / xp.sqrt(xp.expand_dims(rows, axis=-1) / weight + 1e-8)
            direction = direction - 0.1 * xp.mean(direction, axis=0, keepdims=True)
            new_state["rows"] = rows
        size = xp.sqrt(xp.mean(direction * direction)) + 0.1 * xp.max(xp.abs(direction))
        return param - self.lr * direction / (size + 1e-8), new_state


@dataclasses.dataclass(frozen=True, kw_only=True)
class ByExtremes(polyopt.Rule):
    """It reads and writes its state beside statistics of each axis, all exact in any order."""

    def init(self, xp, param):
        return {"average": xp.zeros_like(param)}

    def update(self, xp, param, grad, state, step):
        average = 0.9 * state["average"] + 0.1 * grad
        for axis in (0, -1):
            average = average / (1 + xp.max(xp.abs(average), axis=axis, keepdims=True))
        rising = xp.max(grad, axis=-1, keepdims=True) > -xp.min(grad, axis=-1, keepdims=True)
        return param - xp.where(rising, average, 0.5 * average), {"average": average}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Whitened(polyopt.Rule):
    """A user's rule with all the linear algebra, whose results depend on no library's choice."""

    lr: float = 1e-2

    def init(self, xp, param):
        return {"left": xp.eye(param.shape[0], dtype=param.dtype), "sizes": xp.zeros_like(param)}

    def update(self, xp, param, grad, state, step):
        left = 0.9 * state["left"] + grad @ xp.matrix_transpose(grad)
        values, vectors = xp.linalg.eigh(left + xp.eye(param.shape[0], dtype=param.dtype))
        white = vectors / xp.sqrt(values) @ xp.matrix_transpose(vectors) @ grad
        sizes = 0.5 * state["sizes"] + white * white
        q, r = xp.linalg.qr(white / (xp.sqrt(sizes) + 0.1))
        ranked = xp.take(q @ r, xp.argsort(xp.sum(sizes, axis=0), descending=True), axis=1)
        return param - self.lr * ranked, {"left": left, "sizes": sizes}


@dataclasses.dataclass(frozen=True, kw_only=True)
class GloballyNormalized(polyopt.Rule):
    """A user's rule with shared state: Adagrad with one sum for the whole model."""

    lr: float = 0.1
    beta: float = 1.0

    def init_shared(self):
        return {"squares": 0.0}

    def shared_terms(self, xp, param, grad, state, step):
        return {"squares": grad * grad}

    def update_shared(self, shared, sums, step):
        return {"squares": self.beta * shared["squares"] + sums["squares"]}

    def update(self, xp, param, grad, state, step):
        return param - self.lr / polyopt.scalar.sqrt(state["squares"]) * grad, {}


def saved_state(checkpoint):
    """Return a checkpoint's optimizer state as dictionaries, which `assert_equal` can compare."""
    keys = "step", "arrays", "scalars", "master", "stream"
    return {name: {k: getattr(x, k) for k in keys} for name, x in checkpoint.state.items()}


def distance(first, second):
    """Return the L2 distance between two lists of arrays, in float64."""
    pairs = zip(first, second, strict=True)
    return float(np.sqrt(sum(np.sum((np.float64(x) - np.float64(y)) ** 2) for x, y in pairs)))
