"""Off the CPU the drop-ins call Paddle's operators. These tests send the CPU that way."""

import copy
import math

import ml_dtypes
import numpy as np
import paddle
import pytest
from paddle.regularizer import L1Decay, L2Decay
from paddle_runs import (
    GRADS,
    START,
    assert_follows,
    assert_identical,
    assert_same_state,
    give,
    new_process,
    operations,
    parameters,
    python_calls,
    run,
    through_file,
    values,
    without_kernels,
)
from test_drop_ins import build, every_case, every_class

import polyopt
import polyopt_paddle
from polyopt_paddle import Optimizer, operators
from problems import gradients, weights


def both(name, /, start=START, arrange=list, **options):
    """Return a drop-in that calls operators and one that fuses, each with its parameters."""
    sides = []
    for route in (without_kernels, lambda optimizer: optimizer):
        params = parameters(start)
        sides.append((route(build(polyopt_paddle, name, arrange(params), **options)), params))
    return sides


def assert_alike(sides, steps, start=START):
    assert_follows(*(run(*side, steps) for side in sides), start)
    assert_same_state(*(optimizer.state_dict() for optimizer, _ in sides))


def next_operations(optimizer, params, grads):
    give(params, grads)
    return operations(optimizer.step)


def calls_operator(name, optimizer, params):
    grads = [np.ones(param.shape, np.float32) for param in params]
    return next_operations(optimizer, params, grads)[name.lower()] == len(params)


@every_case
def test_results_and_state_are_those_of_the_fused_engine(name, options):
    sides = both(name, **options)
    assert_alike(sides, GRADS[:20])
    assert calls_operator(name, *sides[0]) or options.get("use_multi_tensor")


def regularized(params):
    params[0].optimize_attr["learning_rate"] = 0.5
    params[1].regularizer, params[2].regularizer = L2Decay(0.2), L1Decay(0.02)
    return params


@every_class
def test_attributes_absent_gradients_and_odd_shapes(name):
    shapes = [(5, 3), (4, 4), (7,), (), (0, 3)]
    start, steps = weights(shapes), gradients(12, shapes, smallest=1e-3)
    for at, grads in enumerate(steps):
        grads[at % 3] = None
    assert_alike(both(name, start, regularized), steps, start)


def cost(module, name, arrange, options):
    with new_process():
        shapes = [(3, 2)] * 30
        params, steps = parameters(weights(shapes)), gradients(3, shapes)
        optimizer = without_kernels(build(module, name, arrange(params), **options))
        run(optimizer, params, steps)
        found = next_operations(optimizer, params, steps[0]).total()
        return found, python_calls(optimizer.step)


ARRANGEMENTS = {
    "one list": list,
    "attributes": regularized,
    "a group each": lambda params: [{"params": [each]} for each in params],
}


@pytest.mark.slow(keep=3)
@every_case
def test_no_more_operations_than_the_native_class(name, options):
    ours, native = (cost(each, name, list, options) for each in (polyopt_paddle, paddle.optimizer))
    assert 0 < ours[0] <= native[0]


@pytest.mark.slow(keep=4)
@every_class
@pytest.mark.parametrize("arrange", ARRANGEMENTS.values(), ids=ARRANGEMENTS)
def test_no_more_operations_at_a_constant_lr(name, arrange):
    options = {"learning_rate": 0.01}
    ours, native = (cost(m, name, arrange, options) for m in (polyopt_paddle, paddle.optimizer))
    assert 0 < ours[0] <= native[0]


@pytest.mark.parametrize("name", ["Adam", "Momentum"])
def test_use_multi_tensor_is_one_operation(name):
    sides = both(name, use_multi_tensor=True)
    assert_alike(sides, GRADS[:10])
    found = next_operations(*sides[0], GRADS[0])
    assert (found[f"merged_{name.lower()}"], found.total()) == (1, 2)  # The other makes the lr.


@pytest.mark.parametrize("name", ["AdamW", "Lamb", "NAdam", "RAdam"])
def test_the_powers_follow_loading_new_betas_and_a_copy(name):
    sides = both(name)
    assert_alike(sides, GRADS[:3])
    saved = through_file(sides[1][0].state_dict())
    assert_alike(sides, GRADS[3:6])
    for optimizer, _ in sides:
        optimizer.set_state_dict(saved)
    assert_alike(sides, GRADS[6:9])
    for optimizer, _ in sides:
        optimizer.set(betas=(0.5, 0.75))
    assert_alike(sides, GRADS[9:12])
    optimizer, params = copy.deepcopy(sides[0])
    assert_follows(run(optimizer, params, GRADS[12:15]), run(*sides[1], GRADS[12:15]))


def test_rescale_grad_counts_although_the_cpu_kernel_ignores_it():
    sides = both("Momentum", rescale_grad=0.25, weight_decay=0.1)
    assert_alike(sides, GRADS[:10])
    assert calls_operator("Momentum", *sides[0])


def test_nadam_leaves_the_operator_before_its_schedule_freezes():
    sides = both("NAdam")
    assert_alike(sides, GRADS[:2])
    for optimizer, _ in sides:
        for state in optimizer._groups.states[0]:
            state.step = 2135
    assert_alike(sides, GRADS[2:4])
    for optimizer, _ in sides:
        for state in optimizer._groups.states[0]:
            state.step = 3000
    assert_alike(sides, GRADS[4:10])
    assert not calls_operator("NAdam", *sides[0])


@pytest.mark.parametrize("name", ["SGD", "Rprop", "AdamW"])
def test_an_operator_that_is_wrong_or_missing_is_not_used(name):
    """On the CPU the first two never update bfloat16's master weights, and AdamW has no kernel."""
    start = [each.astype(ml_dtypes.bfloat16) for each in START]
    sides = both(name, start, multi_precision=True)
    assert_alike(sides, GRADS[:5], start)
    assert not calls_operator(name, *sides[0])


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_a_kernel_that_adds_epsilon_before_the_correction(name, monkeypatch):
    """Ascend's does. The CPU's computes the same when its epsilon is divided by the correction."""
    kernel = operators._function(name.lower())

    def ascend(*given):
        eps = given[12] / math.sqrt(1 - given[7].item())
        kernel(*given[:12], eps, *given[13:])

    monkeypatch.setattr(operators, "_function", lambda _: ascend)
    sides = both(name, epsilon=1e-3)
    assert_alike(sides, GRADS[:10])
    assert calls_operator(name, *sides[0])


@pytest.mark.parametrize(
    ("rule", "name"),
    [
        (polyopt.AdamW(betas=(0.5, 0.75)), "adamw"),
        (polyopt.SGD(momentum=0.9, weight_decay=0.1), "momentum"),
        (polyopt.SGD(weight_decay=0.1), "sgd"),
        (polyopt.AdamW(nesterov=True), None),
        (polyopt.RAdam(), None),
    ],
)
def test_any_optimizer_takes_an_operator_that_costs_it_nothing(rule, name):
    params, others = parameters(), parameters()
    sides = (without_kernels(Optimizer(params, rule)), params), (Optimizer(others, rule), others)
    assert_follows(*(run(*side, GRADS[:10]) for side in sides), limit=1e-4)
    found = next_operations(*sides[0], GRADS[0])
    assert found[name] == len(params) if name else found["copy"]


def test_a_step_reads_nothing_back(monkeypatch):
    (optimizer, params), _ = both("AdamW")
    run(optimizer, params, GRADS[:2])
    give(params, GRADS[2])
    reads = []
    for method in ("numpy", "item", "tolist", "__bool__", "__float__"):
        real = getattr(paddle.Tensor, method)
        monkeypatch.setattr(
            paddle.Tensor, method, lambda x, *a, f=real: reads.append(x) or f(x, *a)
        )
    optimizer.step()
    assert not reads
    # GradScaler's verdict is read once, as by the native class, and the scaler is handed it.
    before, verdict = values(params), paddle.full([1], True)
    reads.clear()
    optimizer._set_auxiliary_var("found_inf", verdict)
    optimizer.step()
    assert {id(each) for each in reads} == {id(verdict)}
    assert optimizer._get_auxiliary_var("found_inf") is True
    assert_identical(values(params), before)
