"""Rules and short runs that exercise the fused engine."""

import numpy as np
import pytest

import polyopt
from polyopt.model.arrays import numpy_dtype

DTYPES = ["float32", "float64", "float16", "bfloat16"]
SHAPES = [(301, 4099), (70, 9, 33), (5, 5), (200_003,)]


class Factored(polyopt.Rule):
    """Reduces along the first axis, the last, and all."""

    def init(self, xp, param):
        return {"rows": xp.zeros_like(xp.sum(param, axis=-1, keepdims=True))}

    def update(self, xp, param, grad, state, step):
        rows = 0.5 * state["rows"] + xp.mean(grad * grad, axis=-1, keepdims=True)
        scaled = (grad - xp.mean(grad, axis=0)) / xp.sqrt(rows + 1e-3)
        return param - self.lr * scaled / (1 + xp.linalg.vector_norm(scaled)), {"rows": rows}


class CopyGradient(polyopt.Rule):
    def update(self, xp, param, grad, state, step):
        return grad, {}


SCALARS_KEEP_TYPE = (np.float32(1) * 1.0).dtype == np.float32  # NumPy 1 widens them.
each_rule = pytest.mark.parametrize("rule", [polyopt.AdamW(), Factored()], ids=["AdamW", "sums"])


def arrays(shapes, dtype="float32", seed=0):
    generator = np.random.default_rng(seed)
    return [generator.normal(size=shape).astype(numpy_dtype(dtype)) for shape in shapes]


def snapshot(params, optimizer):
    state = [array for each in optimizer.state for array in each.values()]
    return [array.tobytes() for array in (*params, *state)], optimizer.steps


def unchanged(array):
    return array


def run(rule, shapes=SHAPES, dtype="float32", lay_param=unchanged, lay_grad=unchanged, **settings):
    params = [lay_param(each) for each in arrays(shapes, dtype)]
    optimizer = polyopt.Optimizer(params, rule, **{"engine": "fused"} | settings)
    for seed in (1, 2):
        optimizer.step([lay_grad(each) for each in arrays(shapes, dtype, seed)])
    return snapshot(params, optimizer)
