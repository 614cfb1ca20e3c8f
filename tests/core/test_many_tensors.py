"""Many groups, changing sets of gradients, and what their steps share."""

import os
import signal
import warnings

import numpy as np
import pytest
from fused_runs import Factored, arrays, each_rule, snapshot

import polyopt
from polyopt.runtime import buckets
from polyopt.runtime.executors.cpu import launcher
from problems import drift

SHAPES = [(5, 3), (4, 4), (5, 3), (7,)] * 3
each_engine = pytest.mark.parametrize("engine", ["fused", "foreach", "eager"])


@pytest.fixture
def calls(monkeypatch):
    """The plans that the CPU engine makes, and its calls of kernels."""
    found = []

    def counting(function, name):
        return lambda *arguments: (found.append(name), function(*arguments))[1]

    monkeypatch.setattr(launcher, "launch", counting(launcher.launch, "call"))
    monkeypatch.setattr(launcher, "Tables", counting(launcher.Tables, "plan"))
    return found


def experts(rule, engine, steps=12):
    """Yield after each step of a run with a group for each tensor, and half of the gradients."""
    params, random = arrays(SHAPES), np.random.default_rng(0)
    groups = [{"params": [each], "lr": 0.01 * (1 + at)} for at, each in enumerate(params)]
    optimizer = polyopt.Optimizer(groups, rule, engine=engine)
    for step in range(steps):
        grads = arrays(SHAPES, seed=1 + step)
        optimizer.step([grad if step == 3 or random.random() < 0.5 else None for grad in grads])
        yield params, optimizer


@pytest.mark.parametrize("engine", ["fused", "foreach"])
@pytest.mark.parametrize("rule", [polyopt.AdamW(), polyopt.NAdam()], ids=lambda rule: rule.name)
def test_each_tensor_keeps_its_own_lr_and_count(rule, engine):
    for found, expected in zip(experts(rule, engine), experts(rule, "eager"), strict=True):
        assert found[1].steps == expected[1].steps
        assert repr(found[1].state) == repr(expected[1].state)
        assert [x.tobytes() for x in found[0]] == [x.tobytes() for x in expected[0]]
    assert len(set(found[1].steps)) > 3


def test_all_groups_and_counts_take_one_call_and_no_new_plan(calls):
    for step, _ in enumerate(experts(polyopt.AdamW(), "fused")):
        assert step <= 3 or calls == ["call"]
        calls.clear()


def test_reductions_of_tensors_that_sit_out_are_left_alone():
    *_, (found, _) = experts(Factored(), "fused")
    *_, (expected, _) = experts(Factored(), "eager")
    assert drift(found, expected, arrays(SHAPES)) < 1e-5


@each_engine
def test_groups_that_share_memory_are_stepped_in_turn(engine):
    block = np.zeros(6)
    groups = [{"params": [block[:4]]}, {"params": [block[2:]]}, {"params": [np.zeros(4)]}]
    optimizer = polyopt.Optimizer(groups, polyopt.SGD(lr=1), engine=engine)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        optimizer.step([np.ones(4), np.full(4, 2.0), block[1:5]])
    assert block.tolist() == [-1, -1, -3, -3, -2, -2]
    assert groups[2]["params"][0].tolist() == [1, 3, 3, 2]
    assert optimizer.engines == (engine,)


@each_rule
@each_engine
def test_state_reshaped_in_place_is_noticed(rule, engine):
    params, grads = arrays([(6, 4)]), arrays([(6, 4)], seed=1)
    optimizer = polyopt.Optimizer(params, rule, engine=engine)
    optimizer.step(grads)
    key, state = next(iter(optimizer.state[0].items()))
    state.shape = (2, -1)
    before = snapshot(params, optimizer)
    with pytest.raises(ValueError, match=f"state '{key}' of parameter '0' must have shape"):
        optimizer.step(grads)
    assert snapshot(params, optimizer) == before


@each_engine
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_takes_effect_when_the_step_is_whole(engine, number):
    params, seen = arrays(SHAPES), []
    groups = [{"params": params[:5]}, {"params": params[5:], "rule": Factored()}]
    optimizer = polyopt.Optimizer(groups, polyopt.AdamW(), engine=engine)
    advance = optimizer._stepper._advance

    def signalling(*arguments):  # between a kernel and its counts
        os.kill(os.getpid(), number)
        advance(*arguments)

    def handler(*_):
        seen.append(optimizer.steps)
        raise KeyboardInterrupt

    optimizer._stepper._advance = signalling
    before = signal.signal(number, handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            optimizer.step(arrays(SHAPES, seed=1))
        assert signal.getsignal(number) is handler
    finally:
        signal.signal(number, before)
    assert seen == [[1] * len(SHAPES)]


class Preconditioned(polyopt.Rule):
    """Unless the parameter is square, its state has axes that no kernel takes."""

    def init(self, xp, param):
        return {"left": xp.zeros((param.shape[0],) * 2, dtype=param.dtype)}

    def update(self, xp, param, grad, state, step):
        left = 0.5 * state["left"] + grad @ xp.matrix_transpose(grad)
        return param - 0.01 * (left @ grad), {"left": left}


class Projected(polyopt.Rule):
    """Products with vectors, and a reduction after them."""

    def update(self, xp, param, grad, state, step):
        column = grad @ xp.mean(grad, axis=0)
        change = column[:, None] * (column @ param) / step
        return param - 0.1 * change / (1 + xp.max(xp.abs(change))), {}


def with_products(rule, engine, shapes):
    params = arrays(shapes, "float64")
    optimizer = polyopt.Optimizer(params, rule, engine=engine)
    for step in range(4):
        grads = arrays(shapes, "float64", 1 + step)
        optimizer.step([None if at == step else grad for at, grad in enumerate(grads)])
    assert optimizer.engines == ("fused" if engine == "auto" else engine,)
    return params + [array for state in optimizer.state for array in state.values()]


@pytest.mark.parametrize("engine", ["auto", "foreach"])
@pytest.mark.parametrize("bucket_bytes", [buckets.BUCKET_BYTES, 2000])
@pytest.mark.parametrize(
    "rule", [polyopt.Muon(lr=0.1), Projected(), Preconditioned()], ids=lambda rule: rule.name
)
def test_matrices_of_one_shape_are_multiplied_together(rule, engine, bucket_bytes, monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", bucket_bytes)
    shapes = [(5, 3), (4, 4), (3, 5)] * 3 + [(6, 2, 1, 2), (1, 4)] * 2 * ("Muon" in rule.name)
    found, expected = (with_products(rule, each, shapes) for each in (engine, "eager"))
    assert drift(found, expected) < 1e-13


def test_all_that_surrounds_muons_products_is_two_calls(calls):
    optimizer = polyopt.Optimizer(arrays([(6, 4)] * 20), polyopt.Muon(), engine="fused")
    for _ in range(2):
        calls.clear()
        optimizer.step(arrays([(6, 4)] * 20, seed=1))
    assert calls == ["call"] * 2


class Symmetrized(polyopt.Rule):
    def update(self, xp, param, grad, state, step):
        return param - 0.01 * (grad + xp.matrix_transpose(grad)) @ param, {}


def test_fused_says_so_when_only_the_framework_can_run_a_product():
    optimizer = polyopt.Optimizer(arrays([(4, 4)]), Symmetrized(), engine="fused")
    with pytest.warns(polyopt.FallbackWarning, match="Symmetrized cannot be fused .* foreach"):
        optimizer.step(arrays([(4, 4)]))


@pytest.mark.parametrize("engine", ["fused", "foreach"])
def test_parameters_of_one_shape_keep_their_own_strides_and_types(engine):
    params, grads = arrays([(4, 4)] * 5), arrays([(4, 4)] * 5, seed=1)
    params[1], params[2] = params[1].T, params[2].astype(np.float64)
    grads[3], grads[4] = grads[3].T, grads[4].astype(np.float16)
    expected = [
        each - 0.5 * grad.astype(each.dtype) for each, grad in zip(params, grads, strict=True)
    ]
    polyopt.Optimizer(params, polyopt.SGD(lr=0.5), engine=engine).step(grads)
    assert all(map(np.array_equal, params, expected))


@pytest.mark.parametrize(
    "first",
    [
        lambda xp, param: xp.ones_like(param),
        lambda xp, param: -xp.zeros_like(param),
        lambda xp, param: param * 1,
        lambda xp, param: xp.full_like(param, float(xp.any(param == 0))),
    ],
    ids=["ones", "negative zeros", "the weights", "a test of the weights"],
)
def test_state_starts_as_zeros_only_if_init_says_so_whatever_the_weights(first):
    class Keeping(polyopt.Rule):
        def init(self, xp, param):
            return {"kept": first(xp, param)}

        def update(self, xp, param, grad, state, step):
            return param - grad, state

    params = [np.ones(3, np.float32), np.arange(3, dtype=np.float32)]
    expected = [first(np, each).tobytes() for each in params]
    optimizer = polyopt.Optimizer(params, Keeping())
    optimizer.step(arrays([(3,), (3,)]))
    assert [each["kept"].tobytes() for each in optimizer.state] == expected
