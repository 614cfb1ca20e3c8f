"""`max_grad_norm`, in polyopt's engines and in MindSpore's operations."""

import math

import mindspore
import numpy as np
import pytest
from mindspore import Tensor, nn, ops
from mindspore.common.sparse_tensor import RowTensorInner
from ms_runs import (
    Net,
    assert_same,
    batches,
    jitted,
    one_by_one,
    parameters,
    run,
    saved,
    tensors,
    values,
)
from test_ascend import HOST_ACCESS, assert_fit_for_ascend, watch

import polyopt
from clipped_runs import MAX_NORM, by_hand, in_two_groups, norm_of, under_numpy, uneven_gradients
from polyopt_mindspore import Optimizer, export
from problems import SHAPES, drift, weights

every_mode = pytest.mark.parametrize("mode", ["fused", "eager", "foreach", "graph"])
STEPS = uneven_gradients()
SGD, ADAMW = polyopt.SGD(lr=0.05, momentum=0.9), polyopt.AdamW(lr=0.05, betas=(0.875, 0.96875))


def build(groups, rule, mode="fused", max_grad_norm=MAX_NORM, **arguments):
    """Return an optimizer, and what steps it."""
    engine = "auto" if mode == "graph" else mode
    optimizer = Optimizer(groups, rule, max_grad_norm=max_grad_norm, engine=engine, **arguments)
    return optimizer, jitted(optimizer) if mode == "graph" else optimizer


@every_mode
@pytest.mark.parametrize(
    "rule", [ADAMW, polyopt.Adamax(lr=0.05), polyopt.Lamb(lr=0.05)], ids=lambda rule: rule.name
)
def test_one_norm_of_the_unscaled_gradients_spans_the_groups(rule, mode):
    """In a graph, these rules take an operator, are joined, and go alone."""
    params = parameters()
    optimizer, step = build(in_two_groups(params), rule, mode, loss_scale=128.0)
    assert optimizer.grad_norm is None
    for grads in STEPS:
        given = tensors([128 * each for each in grads])
        step(given)
        assert optimizer.grad_norm == pytest.approx(norm_of(grads), rel=1e-6)
        assert_same(values(given), [128 * each for each in grads])
    expected, state = by_hand(rule, STEPS)
    assert drift(values(params), expected, weights()) < 1e-5
    model = nn.Cell(auto_prefix=False)
    model.weights = mindspore.ParameterTuple(params)
    found = export(model, optimizer).state
    for param, entry in zip(params, state, strict=True):
        assert all(drift([found[param.name].arrays[key]], [entry[key]]) < 1e-5 for key in entry)


@every_mode
def test_it_is_mindspores_own_clipping(mode):
    params, natives = parameters(), parameters()
    native = nn.Momentum(natives, 0.05, 0.9)
    run(build(params, SGD, mode)[1], STEPS)
    run(lambda grads: native(ops.clip_by_global_norm(grads, MAX_NORM)), STEPS)
    assert drift(values(params), values(natives), weights()) < 1e-5


def test_the_bits_are_those_under_numpy():
    params = parameters()
    (optimizer, _), (expected, norm) = (
        build(in_two_groups(params), ADAMW),
        under_numpy(ADAMW, STEPS),
    )
    run(optimizer, STEPS)
    assert_same(values(params), expected)
    assert optimizer.grad_norm == norm


@every_mode
def test_master_weights_and_a_frozen_parameter(mode):
    start, steps = weights(dtype="float16"), uneven_gradients(dtype="float16")
    params = parameters(start)
    optimizer, step = build(in_two_groups(params), SGD, mode, master_weights=True)
    params[1].requires_grad = False
    run(step, steps)
    masters = [saved(optimizer)[f"master_param.{param.name}"] for param in params]
    expected, _ = by_hand(SGD, [[grads[0], None, *grads[2:]] for grads in steps], start)
    assert drift(masters, expected, start) < 1e-5


@every_mode
@pytest.mark.parametrize("sparse", ["dense", "lazy"])
def test_a_repeated_row_is_summed_before_it_is_squared(sparse, mode):
    params, rule, rows = parameters(), polyopt.SGD(lr=0.05), np.array([5, 1, 5], np.int32)
    optimizer, _ = build([{"params": params, "sparse": sparse}], rule, mode)

    def step(first, *others):
        return optimizer((RowTensorInner(Tensor(rows), first, SHAPES[0]), *others))

    (first, *others), dense = STEPS[0], np.zeros(SHAPES[0], np.float32)
    (mindspore.jit(step) if mode == "graph" else step)(*tensors([first[:3], *others]))
    np.add.at(dense, rows, first[:3])
    assert optimizer.grad_norm == pytest.approx(norm_of([dense, *others]), rel=1e-6)
    assert drift(values(params)[:1], by_hand(rule, [[dense, *others]])[0][:1], weights()[:1]) < 1e-5


@every_mode
def test_a_nan_reaches_every_parameter(mode):
    params = parameters()
    optimizer, step = build(params, SGD, mode)
    run(step, [[np.full(SHAPES[0], np.nan, np.float32), *STEPS[0][1:]]])
    assert math.isnan(optimizer.grad_norm)
    assert all(np.isnan(each).all() for each in values(params))


def moved_by(step, params, grads):
    before = values(params)
    step(tensors(grads))
    return norm_of([old - new for old, new in zip(before, values(params), strict=True)])


def test_a_new_limit_reaches_a_compiled_graph_and_steps_outside_it():
    params = parameters()
    optimizer, graph = build(params, polyopt.SGD(lr=1), "graph")
    for at, limit in enumerate([0.5, 0.25, 2.0, math.inf]):
        optimizer.max_grad_norm, norm = limit, norm_of(STEPS[at])
        moved = moved_by(optimizer if at == 2 else graph, params, STEPS[at])
        assert (moved, optimizer.grad_norm) == pytest.approx((min(limit, norm), norm), rel=1e-5)
    with pytest.raises(ValueError, match="before compiling"):
        optimizer.max_grad_norm = None
    assert optimizer.max_grad_norm == math.inf


def test_a_training_cell_in_graph_mode(graph_mode):
    def train(engine):
        net = Net()
        optimizer, _ = build(in_two_groups(net.trainable_params()), SGD, engine, 0.25)
        cell = nn.TrainOneStepCell(nn.WithLossCell(net, nn.MSELoss()), optimizer)
        for batch in batches(3):
            cell(*tensors(batch))
        return values(net.trainable_params()), optimizer.grad_norm

    found, norm = train("auto")
    mindspore.set_context(mode=mindspore.PYNATIVE_MODE)
    expected, wanted = train("fused")
    assert norm == pytest.approx(wanted, rel=1e-5)
    assert norm > 1
    assert drift(found, expected, values(Net().trainable_params())) < 1e-5


def test_uncompiled_operations_follow_a_new_limit():
    params, norm = parameters(), norm_of(STEPS[0])
    optimizer, _ = build(params, polyopt.SGD(lr=1), "foreach")
    for limit in [None, 0.5, 2.0, None]:
        optimizer.max_grad_norm = limit
        assert moved_by(optimizer, params, STEPS[0]) == pytest.approx(limit or norm, rel=1e-5)
        assert optimizer.grad_norm == (limit and pytest.approx(norm))


def test_a_checkpoint_has_the_same_keys():
    sides = [build(parameters(), ADAMW, "foreach", limit) for limit in (MAX_NORM, None)]
    for optimizer, _ in sides:
        run(optimizer, STEPS[:1])
    assert saved(sides[0][0]).keys() == saved(sides[1][0]).keys()


def test_a_step_on_a_device_stays_there():
    optimizer, _ = build(parameters(), ADAMW, "auto", loss_scale=2.0)
    seen = watch(one_by_one(optimizer), tensors(STEPS[0]))
    assert_fit_for_ascend(optimizer, seen)
    assert not seen.names & HOST_ACCESS
