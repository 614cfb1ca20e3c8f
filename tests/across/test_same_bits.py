"""The fused engine gives the same bits under NumPy and every framework, on any thread count."""

import functools

import numpy as np
import pytest
from sides import FRAMEWORKS

import polyopt
from polyopt.runtime.executors.cpu.launcher import TILE
from problems import RowNormalized, gradients, rate_factor, weights

SHAPES = [(517, 389), (256, 256), (3 * TILE + 5,), (9, 7, 33, 31), (3,)]
STEPS = 200


class Recorded:
    """Gradients for every step. They are made where they are used, being too large to send."""

    def __iter__(self):
        kinds = gradients(7, SHAPES)
        for step in range(STEPS):
            yield [grad * np.float32(1 + step / 64) for grad in kinds[step % 7]]


@functools.cache
def under_numpy(rule, threads):
    params = weights(SHAPES)
    optimizer = polyopt.Optimizer(params, rule, engine="fused", threads=threads)
    for step, grads in enumerate(Recorded()):
        optimizer.set(lr=rule.lr * rate_factor(step))
        optimizer.step(grads)
    return params


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("framework", ["numpy", *FRAMEWORKS])
@pytest.mark.parametrize(
    "rule",
    [polyopt.AdamW(), RowNormalized(), polyopt.Prodigy(d0=1e-3, growth_rate=1.02)],
    ids=lambda rule: rule.name,
)
@pytest.mark.slow(keep=5)
def test_200_steps_give_the_same_bits(inside, rule, framework, threads):
    if framework == "numpy":
        found = under_numpy(rule, threads + 1)
    else:
        found = inside(framework, "follow", rule, weights(SHAPES), Recorded(), threads)
    for one, expected, start in zip(found, under_numpy(rule, 1), weights(SHAPES), strict=True):
        assert np.isfinite(expected).all()
        assert (expected != start).mean() > 0.5
        assert one.tobytes() == expected.tobytes()
