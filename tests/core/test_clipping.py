"""`max_grad_norm` on plain arrays."""

import copy
import dataclasses
import math
import pickle

import numpy as np
import pytest

import polyopt
from clipped_runs import MAX_NORM, by_hand, in_two_groups, norm_of, uneven_gradients
from pickled_runs import fixture
from polyopt.rules import BUILT_IN
from polyopt.runtime import buckets
from polyopt.runtime.executors.cpu import jit
from polyopt.runtime.executors.cpu.launcher import TILE
from polyopt.runtime.norm import Squares
from problems import SHAPES, RowNormalized, drift, gradients, weights

every_engine = pytest.mark.parametrize("engine", ["fused", "foreach", "eager"])
SGD = polyopt.SGD(lr=0.05, momentum=0.9)


def run(optimizer, steps):
    for grads in steps:
        optimizer.step(grads)
    return optimizer


def assert_follows(params, optimizer, expected, start, limit=1e-5):
    assert drift(params, expected[0], start) < limit
    for found, wanted in zip(optimizer.state, expected[1], strict=True):
        assert all(drift([found[key]], [wanted[key]]) < limit for key in wanted)


@every_engine
@pytest.mark.parametrize(
    "rule",
    [SGD, polyopt.Adam(lr=0.05), polyopt.Adafactor(), polyopt.Muon(lr=0.05)],
    ids=lambda x: x.name,
)
@pytest.mark.filterwarnings("error")
def test_it_is_clipping_and_then_a_step(rule, engine):
    shapes = [(12, 7), (8, 8), (8, 8)] + [(19,), (), (0, 3), (4, 3, 2)] * ("Muon" not in rule.name)
    params, steps = weights(shapes), uneven_gradients(shapes)
    steps[2][1] = steps[3][0] = None
    given = copy.deepcopy(steps)
    optimizer = polyopt.Optimizer(
        in_two_groups(params), rule, max_grad_norm=MAX_NORM, engine=engine
    )
    assert optimizer.grad_norm is None
    for grads in given:
        optimizer.step(grads)
        assert optimizer.grad_norm == pytest.approx(norm_of(grads), rel=1e-6)
    assert optimizer.engines == (engine,)
    np.testing.assert_equal(given, steps)
    assert min(map(norm_of, steps)) < MAX_NORM < max(map(norm_of, steps))
    start = weights(shapes)
    assert_follows(params, optimizer, by_hand(rule, steps, start), start)
    assert drift(params, by_hand(rule, steps, start, math.inf)[0], start) > 1e-2


@pytest.mark.parametrize("engine", ["fused", "foreach"])
@pytest.mark.parametrize("cls", BUILT_IN, ids=lambda cls: cls.name)
def test_every_rule_takes_the_factor(cls, engine, monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 4096)  # The first tensor then goes in pieces.
    start, steps = weights(SHAPES[:2], "float64"), uneven_gradients(SHAPES[:2], "float64")
    params, rule = copy.deepcopy(start), cls(lr=0.05)
    optimizer = polyopt.Optimizer(
        in_two_groups(params), rule, max_grad_norm=MAX_NORM, engine=engine
    )
    for grads in steps:
        optimizer.step(grads)
    expected, norm = by_hand(rule, steps, start), optimizer.grad_norm
    assert_follows(params, optimizer, expected, start, 1e-5 if "Muon" in cls.name else 1e-12)
    optimizer.eval()
    assert optimizer.grad_norm == norm


@every_engine
def test_mixed_types_and_strides(engine):
    types = ["float64", "float32", "float32", "float64"]
    params = [each.astype(kind) for each, kind in zip(weights(), types, strict=True)]
    steps = [
        [a.T.copy().T, b.astype("f2"), np.broadcast_to(c[0], c.shape), d.repeat(2, -1)[..., ::2]]
        for a, b, c, d in uneven_gradients()
    ]
    steps[3][0] = steps[3][0].copy()
    optimizer = polyopt.Optimizer(in_two_groups(params), SGD, max_grad_norm=MAX_NORM, engine=engine)
    assert_follows(params, run(optimizer, steps), by_hand(SGD, steps), weights())


def test_the_bits_depend_on_neither_threads_nor_order_nor_layout():
    shapes = [(517, 389), (256, 256), (9 * TILE + 5,), *SHAPES]
    (grads,), outcomes = gradients(1, shapes, "float64"), set()
    for threads, order, layout in [(1, 1, "C"), (2, 1, "C"), (3, -1, "C"), (1, 1, "F")]:
        params = weights(shapes, "float64")
        optimizer = polyopt.Optimizer(params[::order], SGD, max_grad_norm=1, threads=threads)
        optimizer.step([each.copy(layout) for each in grads[::order]])
        outcomes.add((optimizer.grad_norm, *(each.tobytes() for each in params)))
    assert len(outcomes) == 1


@pytest.mark.parametrize("value", [0.1, 1e30, 1e-30])
def test_the_norm_is_accurate_where_float32_would_not_be(value):
    grad = np.full(1 << 20, value, "float32")
    optimizer = polyopt.Optimizer([np.zeros_like(grad)], SGD, max_grad_norm=1)
    optimizer.step([grad])
    assert optimizer.grad_norm == pytest.approx(1024 * float(grad[0]), rel=1e-14, abs=0)


def test_neither_the_factor_nor_the_limit_nor_a_missing_gradient_plans_anew(monkeypatch):
    traces = []

    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Counted(RowNormalized):
        def update(self, *arguments):
            traces.append(1)
            return super().update(*arguments)

    first, *steps = uneven_gradients()
    optimizer = run(polyopt.Optimizer(weights(), Counted(), max_grad_norm=1), [first])
    before = len(traces), jit.compile_kernel.cache_info().misses
    monkeypatch.delattr(Squares, "__init__")
    for at, grads in enumerate(steps):
        optimizer.max_grad_norm, grads[at % 4] = 2 + at, None
        optimizer.step(grads)
        assert optimizer.grad_norm == pytest.approx(norm_of(grads), rel=1e-14)
    assert (len(traces), jit.compile_kernel.cache_info().misses) == before


@every_engine
def test_it_can_be_turned_on_and_off(engine):
    params, steps = weights(), uneven_gradients()
    optimizer = polyopt.Optimizer(params, polyopt.SGD(lr=1), engine=engine)
    for limit, grads in zip([None, 0.5, None, math.inf, 0.25, 2], steps, strict=True):
        before, optimizer.max_grad_norm = copy.deepcopy(params), limit
        optimizer.step(grads)
        moved = norm_of([old - new for old, new in zip(before, params, strict=True)])
        assert moved == pytest.approx(min(limit or math.inf, norm_of(grads)), rel=1e-5)
        assert (optimizer.grad_norm is None) == (limit is None)


def test_without_gradients_the_norm_is_zero():
    assert run(polyopt.Optimizer(weights(), SGD, max_grad_norm=1), [[None] * 4]).grad_norm == 0


@every_engine
def test_a_gradient_that_is_its_own_parameter_is_measured_first(engine):
    param = np.array([3.0, 4.0])
    polyopt.Optimizer([param], polyopt.SGD(lr=1), max_grad_norm=1, engine=engine).step([param])
    np.testing.assert_allclose(param, [2.4, 3.2], rtol=1e-6)


@pytest.mark.parametrize("value", [0, -1.0, math.nan, "1", True, [1.0]])
def test_a_bad_limit_is_refused(value):
    with pytest.raises((TypeError, ValueError), match="max_grad_norm must be a positive number"):
        polyopt.Optimizer(weights(), SGD, max_grad_norm=value)
    optimizer = polyopt.Optimizer(weights(), SGD, max_grad_norm=np.float32(2))
    with pytest.raises((TypeError, ValueError), match="max_grad_norm"):
        optimizer.max_grad_norm = value
    assert repr(optimizer.max_grad_norm) == "2.0"


def test_a_refused_step_changes_nothing():
    params, steps = weights(), uneven_gradients()
    optimizer = run(polyopt.Optimizer(params, SGD, max_grad_norm=1), steps[:1])
    before = copy.deepcopy((params, optimizer.state, optimizer.steps, optimizer.grad_norm))
    with pytest.raises(ValueError, match="Nothing was updated"):
        optimizer.step([*steps[1][:3], np.ones(2, "float32")])
    np.testing.assert_equal((params, optimizer.state, optimizer.steps, optimizer.grad_norm), before)


@every_engine
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_its_own_way(clone, engine):
    params, steps = weights(), uneven_gradients()
    optimizer = run(polyopt.Optimizer(params, SGD, max_grad_norm=1, engine=engine), steps[:3])
    (twins, twin), norm = clone((params, optimizer)), optimizer.grad_norm
    assert (twin.max_grad_norm, twin.grad_norm) == (1, norm)
    run(twin, steps[3:])
    assert optimizer.grad_norm == norm
    run(optimizer, steps[3:])
    np.testing.assert_equal(twins, params)


def test_a_pickle_without_the_setting_loads():
    params, twin = pickle.loads(fixture("0.1.0", "arrays")["groups"][0])
    grads = [[np.ones_like(param) for param in params]]
    run(twin, grads)
    assert (twin.max_grad_norm, twin.grad_norm) == (None, None)
    twin.max_grad_norm = 1
    assert run(twin, grads).grad_norm > 1
