"""5,000 fused steps in float32, against the rule called on float64 arrays."""

import math

import numpy as np
import pytest

import polyopt
import problems
from conformance.report import covers
from conformance.running import call_purely
from polyopt.model.layout import NUMPY
from polyopt.rules import BUILT_IN

STEPS, SHAPES = 5000, [(6, 11)]
# Rounding errors add up like a random walk, or a little faster where a sum keeps growing.
TOLERANCE = 1e-4
_OPTIONS = {
    "SGD": {"momentum": 0.9},
    "Adam": {"amsgrad": True},
    "Adafactor": {"eps": (1e-7, 1e-3), "beta1": 0.9},  # The default epsilon follows the type.
    "ASGD": {"t0": 1000},
    "SAG": {"batches": 3},
    "AdEMAMix": {"alpha_warmup": 3000, "beta3_warmup": 3000},
}
# Eigenvectors magnify rounding, and on an endless trend Prodigy's d grows without bound.
_UNSTABLE = ("SOAP", "Shampoo", "Prodigy")
RULES = [cls(**_OPTIONS.get(cls.name, {})) for cls in BUILT_IN if cls.name not in _UNSTABLE]


@pytest.fixture(scope="module")
def gradients():
    return problems.gradients(STEPS, SHAPES)


@pytest.mark.parametrize(
    "rule", [covers(x, backend="numpy", subject=x.name, route="long run", id=x.name) for x in RULES]
)
@pytest.mark.slow
def test_float32_stays_near_float64(rule, gradients, record_property):
    start = [each / 100 for each in problems.weights(SHAPES)]
    rates = [{"lr": rule.lr * (0.6 + 0.4 * math.cos(step / 300))} for step in range(STEPS)]
    steps, params = list(zip(rates, gradients, strict=True)), [each.copy() for each in start]
    optimizer = polyopt.Optimizer(params, rule, engine="fused")
    exact = call_purely(rule, NUMPY, lambda array: array.astype(np.float64), start, steps)
    worst = 0.0
    for number, ((rate, grads), (weights, (state,))) in enumerate(
        zip(steps, exact, strict=True), 1
    ):
        optimizer.set(**rate)
        optimizer.step(grads)
        if number % 250 == 0:
            found = {key: problems.drift([optimizer.state[0][key]], [state[key]]) for key in state}
            found["parameter"] = problems.drift(params, weights, start)
            assert all(gap < TOLERANCE for gap in found.values()), (number, found)
            worst = max(worst, *found.values())
    record_property("gap", worst)
