"""The compiler computes half of a product only if it is symmetric."""

import pytest

import polyopt
from polyopt.compiler.products import join_products
from polyopt.compiler.step import Update
from polyopt.compiler.symmetry import symmetric_products
from polyopt.compiler.trace import trace
from polyopt.model.arrays import Spec
from polyopt.model.layout import state_layout
from polyopt.runtime.executors.foreach import symmetric
from problems import drift, gradients, weights


def halved(rule, shape):
    spec = Spec(shape, "float64")
    traced = trace(Update(rule, 1), spec, spec.dtype, state_layout(rule, spec).arrays)
    return len(symmetric_products(join_products(traced.program)))


def rule_of(function):
    class Multiplying(polyopt.Rule):
        def update(self, xp, param, grad, state, step):
            return function(xp, grad, param, grad @ xp.matrix_transpose(grad)) / 50, {}

    return Multiplying()


def transposed(xp, x):
    return xp.matrix_transpose(x)


# Each has the number of its symmetric products. `r` is x x^T.
PROGRAMS = {
    "a polynomial": (3, lambda xp, x, y, r: (2 * r - r @ r) @ r),
    "two Gram matrices": (2, lambda xp, x, y, r: r @ (transposed(xp, x) @ x)),
    "another matrix": (0, lambda xp, x, y, r: x @ transposed(xp, y)),
    "a square": (0, lambda xp, x, y, r: x @ x),
    "an addend that is not symmetric": (2, lambda xp, x, y, r: (y + 3 * (r @ r)) @ r),
    "a number added to each element": (1, lambda xp, x, y, r: (r + 1) @ r),
    "squared elements": (1, lambda xp, x, y, r: (r * r) @ r),
    "scaled columns": (1, lambda xp, x, y, r: (x * xp.sum(y, axis=0)) @ transposed(xp, x)),
    "scaled rows": (0, lambda xp, x, y, r: (x * xp.sum(y, axis=1)[:, None]) @ transposed(xp, x)),
}


@pytest.fixture
def panels(monkeypatch):
    """Small matrices are halved too. The list has an entry for each such product."""
    calls, product = [], symmetric.symmetric_product
    for name, value in {"_FEWEST_ROWS": 4, "_SHORTEST_SUM": 1, "_NARROWEST": 3}.items():
        monkeypatch.setattr(symmetric, name, value)
    monkeypatch.setattr(symmetric, "symmetric_product", lambda *x: calls.append(x) or product(*x))
    return calls


def run(rule, shapes, engine):
    params = weights(shapes, "float64")
    optimizer = polyopt.Optimizer(params, rule, engine=engine)
    for grads in gradients(3, shapes, "float64", smallest=0.1):
        optimizer.step(grads)
    return params


@pytest.mark.parametrize(("count", "function"), PROGRAMS.values(), ids=PROGRAMS)
def test_which_products_are_symmetric(count, function, panels):
    rule, shapes = rule_of(function), [(7, 7)] * 2
    assert halved(rule, shapes[0]) == count
    assert drift(run(rule, shapes, "foreach"), run(rule, shapes, "eager")) < 1e-13
    assert len(panels) == 3 * count


@pytest.mark.parametrize(
    ("rule", "shape", "count"),
    [
        (polyopt.Muon(), (7, 7), 10),
        (polyopt.Muon(), (64, 32), 16),
        (polyopt.Muon(output_split=2), (64, 64), 16),
        (polyopt.SOAP(), (7, 7), 2),
        (polyopt.Shampoo(eps=0.1), (7, 5), 4),
    ],
)
def test_the_rules_keep_their_results(rule, shape, count, panels):
    assert halved(rule, shape) == count
    start = weights([shape], "float64")
    assert drift(run(rule, [shape], "fused"), run(rule, [shape], "eager"), start) < 1e-9
    assert len(panels) == 3 * count


def test_products_that_are_rounded_to_bfloat16_stay_whole(panels):
    run(polyopt.Muon(ns_dtype="bfloat16"), [(7, 7)], "fused")
    assert not panels
