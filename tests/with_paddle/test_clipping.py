"""`max_grad_norm`, against Paddle's own clipping where that means the same."""

import copy
import math

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.regularizer import L1Decay
from paddle_runs import (
    START,
    Net,
    array,
    assert_follows,
    assert_identical,
    give,
    parameters,
    run,
    tensors_of,
    train,
    values,
    without_kernels,
)
from test_static import Program, static_mode

import polyopt
from clipped_runs import (
    MAX_NORM,
    by_hand,
    in_two_groups,
    norm_of,
    under_numpy,
    uneven_gradients,
)
from polyopt_paddle import Optimizer
from problems import drift

every_route = pytest.mark.parametrize("route", ["fused", "foreach", "eager", "native"])
STEPS = uneven_gradients()
SGD, ADAMW = polyopt.SGD(lr=0.05, momentum=0.9), polyopt.AdamW(lr=0.05, betas=(0.875, 0.96875))


def build(params, rule, route="fused", max_grad_norm=MAX_NORM, **arguments):
    engine = "auto" if route == "native" else route
    optimizer = Optimizer(params, rule, max_grad_norm=max_grad_norm, engine=engine, **arguments)
    return without_kernels(optimizer) if route == "native" else optimizer


@every_route
def test_one_norm_spans_the_groups(route):
    params, steps = parameters(), copy.deepcopy(STEPS)
    steps[2][1] = None
    optimizer = build(in_two_groups(params), ADAMW, route)
    assert optimizer.grad_norm is None
    for grads in steps:
        run(optimizer, params, [grads])
        assert optimizer.grad_norm == pytest.approx(norm_of(grads), rel=1e-6)
        assert_identical([array(params[at].grad) for at in (0, 2)], [grads[0], grads[2]])
    assert optimizer.engines == (route,)
    expected, state = by_hand(ADAMW, steps)
    assert_follows(values(params), expected)
    saved = tensors_of(optimizer.state_dict())
    for at, entry in enumerate(state):
        found = [saved[f"p{at}_moment{order}_0"] for order in (1, 2)]
        assert_follows(found, list(entry.values()), [0.0, 0.0])


@every_route
def test_on_one_group_it_is_paddles_clipping_which_comes_before_a_penalty(route):
    params, natives = parameters(), parameters()
    params[0].regularizer = natives[0].regularizer = L1Decay(0.1)
    clip = nn.ClipGradByGlobalNorm(MAX_NORM)
    native = paddle.optimizer.Momentum(0.05, 0.9, natives, grad_clip=clip)
    assert_follows(run(build(params, SGD, route), params, STEPS), run(native, natives, STEPS))


def test_the_bits_are_those_under_numpy():
    params = parameters()
    optimizer, (expected, norm) = build(in_two_groups(params), ADAMW), under_numpy(ADAMW, STEPS)
    assert_identical(run(optimizer, params, STEPS), expected)
    assert optimizer.grad_norm == norm


def test_it_measures_what_grad_clip_leaves_whatever_need_clip_says():
    params = parameters()
    params[2].need_clip = False
    optimizer = build(in_two_groups(params), SGD, grad_clip=nn.ClipGradByValue(1.0))
    steps = [[x if at == 2 else x.clip(-1, 1) for at, x in enumerate(grads)] for grads in STEPS]
    assert_follows(run(optimizer, params, STEPS), by_hand(SGD, steps)[0])


@every_route
def test_master_weights(route):
    params, steps = parameters(dtype="float16"), uneven_gradients(dtype="float16")
    start = values(params)
    optimizer = build(in_two_groups(params), SGD, route, master_weights=True)
    run(optimizer, params, steps)
    masters = optimizer.state_dict()["master_weights"]
    found = [array(masters[param.name]) for param in params]
    assert drift(found, by_hand(SGD, steps, start)[0], start) < 1e-5


@every_route
def test_a_nan_reaches_every_parameter(route):
    params = parameters()
    optimizer = build(params, SGD, route)
    give(params, [np.full_like(START[0], np.nan), *STEPS[0][1:]])
    optimizer.step()
    assert math.isnan(optimizer.grad_norm)
    assert all(np.isnan(each).all() for each in values(params))


@every_route
@pytest.mark.parametrize("rule", [SGD, polyopt.SGD(lr=0.05)], ids=["made dense", "rows alone"])
def test_a_sparse_gradient_counts_as_the_dense_one(rule, route):
    models = Net(sparse=True), Net()
    optimizers = [build(model.parameters(), rule, route, 0.1) for model in models]
    found, expected = map(train, models, optimizers, [range(4)] * 2)
    assert optimizers[0].grad_norm == pytest.approx(optimizers[1].grad_norm, rel=1e-5)
    assert optimizers[0].grad_norm > 0.5
    assert_follows(found, expected, Net().first_weights())


def test_a_matrix_that_the_rule_sees_transposed():
    rule, transposed = polyopt.Adafactor(), [each.T.copy() for each in START[:2]]
    params, steps = parameters(transposed), [grads[:2] for grads in STEPS]
    optimizer = build(in_two_groups(params, transposed=True), rule)
    found = run(optimizer, params, [[each.T.copy() for each in grads] for grads in steps])
    expected, norm = under_numpy(rule, steps, START[:2])
    assert_identical([each.T for each in found], expected)
    assert optimizer.grad_norm == norm


@pytest.mark.parametrize("sparse", [False, True])
def test_a_static_graph_clips_as_dynamic_mode_does(sparse):
    def make(model, max_norm=0.25):
        return Optimizer(in_two_groups(model.parameters()), SGD, max_grad_norm=max_norm)

    model, plain = Net(sparse=sparse), Net(sparse=sparse)
    optimizer, start = make(model), model.first_weights()
    expected = train(model, optimizer, range(6))
    assert drift(train(plain, make(plain, None), range(6)), expected, start) > 1e-2
    with static_mode():
        program = Program(make, sparse=sparse)
        assert program.optimizer.grad_norm is None
        assert_follows(program.train(range(6)), expected, start, 1e-4)  # Gradients differ too.
        norm = program.optimizer.grad_norm
        with pytest.raises(RuntimeError, match="max_grad_norm is fixed"):
            program.optimizer.max_grad_norm = 1.0
    assert norm == pytest.approx(optimizer.grad_norm, rel=1e-5)
