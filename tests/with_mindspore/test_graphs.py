"""Graph mode and `jit`."""

import dataclasses

import mindspore
import numpy as np
import pytest
from mindspore import Tensor, nn, ops
from ms_runs import (
    RULES,
    assert_same,
    jitted,
    one_by_one,
    parameters,
    rates,
    run,
    saved,
    tensors,
    through_file,
    values,
    with_numpy,
)

import polyopt
import polyopt_mindspore
import problems
from polyopt_mindspore import Optimizer

SHAPES = [(5, 7), (4, 3, 2)]
WEIGHTS, GRADIENTS = problems.weights(SHAPES), problems.gradients(12, SHAPES)
ADAMW = polyopt.AdamW(lr=0.01, weight_decay=0.1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TwoStepsBehind(polyopt.Rule):
    """It hands its inputs back as state, so the order of writes must not matter."""

    def init(self, xp, param):
        return {"last": 2 * param, "before": xp.zeros_like(param)}

    def update(self, xp, param, grad, state, step):
        new = param - self.lr * (grad + state["before"])
        return new, {"last": param, "before": state["last"]}


def gap(params, expected):
    return problems.drift(values(params), expected, WEIGHTS)


@pytest.mark.parametrize(
    "name", [*(x.name for x in problems.IN_GRAPHS), "RowNormalized", "TwoStepsBehind"]
)
@pytest.mark.slow(keep=7)
def test_every_rule_runs_in_graph_mode_and_outside_graphs(name, request):
    """One run steps in all ways in turn, so each must find the state that the last one left."""
    rule, schedule = RULES.get(name, TwoStepsBehind(lr=0.03)), rates(0.03, 12)
    params = parameters(WEIGHTS)
    optimizer = Optimizer(params, rule, learning_rate=schedule)
    # conformance/ has the built-in rules under jit. These have state that is not elementwise.
    compiles = name in ("NAdam", "ScheduleFreeAdamW", "RowNormalized", "TwoStepsBehind")
    run(jitted(optimizer) if compiles else optimizer, GRADIENTS[:4])
    run(optimizer, GRADIENTS[4:6])
    run(one_by_one(optimizer), GRADIENTS[6:8])
    request.getfixturevalue("graph_mode")
    run(optimizer, GRADIENTS[8:])
    assert gap(params, with_numpy(rule, WEIGHTS, GRADIENTS, schedule)) < 1e-5


def test_groups_and_schedules_of_lr_and_decay(graph_mode):
    def make(module, params):
        groups = [
            {"params": params[:1], "weight_decay": nn.ExponentialDecayLR(0.5, 0.5, 2), "lr": 0.02},
            {"params": params[1:], "weight_decay": 0.1},
        ]
        return module.Adam(groups, nn.CosineDecayLR(0.0, 0.1, 10), beta2=0.9, loss_scale=4.0)

    ours, native = parameters(WEIGHTS), parameters(WEIGHTS)
    run(make(polyopt_mindspore, ours), GRADIENTS)
    run(make(nn, native), GRADIENTS)
    assert gap(ours, values(native)) < 1e-5


def test_set_reaches_a_compiled_graph_or_is_refused():
    graph, host = (Optimizer(parameters(WEIGHTS), ADAMW) for _ in range(2))
    step = jitted(graph)
    run(step, GRADIENTS[:6])
    run(host, GRADIENTS[:6])
    for optimizer in (graph, host):
        optimizer.set(lr=0.05, betas=(0.5, 0.9), weight_decay=0.5)
    with pytest.raises(ValueError, match=r"'maximize'.* needs other operations"):
        graph.set(maximize=True, lr=1.0)
    run(step, GRADIENTS[6:])
    run(host, GRADIENTS[6:])
    assert graph.rule == host.rule
    assert gap(graph.parameters, values(host.parameters)) < 1e-5


def test_the_momentum_parameter_reaches_kernels_and_graphs():
    results = []
    for module, mode in ((nn, None), (polyopt_mindspore, None), (polyopt_mindspore, jitted)):
        optimizer = module.Momentum(parameters(WEIGHTS), 0.1, 0.9)
        step = mode(optimizer) if mode else optimizer
        run(step, GRADIENTS[:6])
        ops.assign(optimizer.momentum, Tensor(0.5))
        run(step, GRADIENTS[6:])
        results.append(optimizer.parameters)
    assert max(gap(each, values(results[0])) for each in results[1:]) < 1e-6


def test_a_compiled_graph_refuses_to_step_in_eval_mode():
    rule, params = RULES["ScheduleFreeAdamW"], parameters(WEIGHTS)
    optimizer = Optimizer(params, rule)
    step = jitted(optimizer)
    run(step, GRADIENTS[:6])
    training = values(params)
    optimizer.eval()
    assert gap(params, training) > 0.01
    optimizer.train()
    run(step, GRADIENTS[6:])
    assert gap(params, with_numpy(rule, WEIGHTS, GRADIENTS)) < 1e-5
    optimizer.eval()
    before = saved(optimizer)
    with pytest.raises(RuntimeError, match="eval mode"):
        step(tensors(GRADIENTS[6]))
    assert_same(saved(optimizer), before)


@pytest.mark.parametrize(
    "rule", [polyopt.RAdam(lr=0.03), polyopt.AdaBelief(lr=0.03)], ids=["RAdam", "AdaBelief"]
)
def test_rectification_keeps_four_digits_in_float32(rule):
    """Its early steps subtract two numbers near 2 / (1 - beta2), and a graph has no float64."""
    optimizer = Optimizer(parameters(WEIGHTS), rule)
    run(jitted(optimizer), GRADIENTS)
    assert gap(optimizer.parameters, with_numpy(rule, WEIGHTS, GRADIENTS)) < 1e-4


def test_a_frozen_parameter_keeps_its_step_count_through_a_graph_and_a_file(tmp_path):
    first, second = (Optimizer(parameters(WEIGHTS), ADAMW) for _ in range(2))
    run(first, GRADIENTS[:3])
    first.parameters[0].requires_grad = False
    run(jitted(first), GRADIENTS[3:8])
    mindspore.load_param_into_net(second, through_file(first, tmp_path))
    run(jitted(second), GRADIENTS[8:])
    seen = [[None if 3 <= at < 8 else a, b] for at, (a, b) in enumerate(GRADIENTS)]
    assert gap(second.parameters, with_numpy(ADAMW, WEIGHTS, seen)) < 1e-5


def test_load_state_dict_reaches_a_compiled_graph(tmp_path):
    optimizer = polyopt_mindspore.Rprop(parameters(WEIGHTS))
    file, step = through_file(optimizer, tmp_path), jitted(optimizer)
    run(step, GRADIENTS)
    expected = saved(optimizer)
    optimizer.load_state_dict(file)
    run(step, GRADIENTS)
    assert_same(saved(optimizer), expected)

    mindspore.load_param_into_net(optimizer, file)
    with pytest.warns(RuntimeWarning, match="out of date"):
        optimizer(tensors(GRADIENTS[0]))


def test_compiling_checks_what_was_loaded(tmp_path):
    native, ours = nn.SGD(parameters(WEIGHTS)), polyopt_mindspore.Adam(parameters(WEIGHTS))
    mindspore.load_param_into_net(ours, through_file(native, tmp_path))
    with pytest.raises(ValueError, match=r"without .*'moment1\.w0'"):
        jitted(ours)(tensors(GRADIENTS[0]))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Branching(polyopt.Rule):
    def update(self, xp, param, grad, state, step):
        return (param - self.lr * grad if step > 1 else param), {}


@pytest.mark.parametrize(
    ("rule", "engine", "grads", "error", "message"),
    [
        (ADAMW, "auto", GRADIENTS[0][:1], ValueError, "2 gradients"),
        (ADAMW, "auto", [np.ones(7, "f"), GRADIENTS[0][1]], ValueError, "'w0' must have shape"),
        (ADAMW, "auto", [None, GRADIENTS[0][1]], ValueError, "'w0' has no gradient"),
        (ADAMW, "fused", GRADIENTS[0], RuntimeError, "cannot be fused"),
        (Branching(), "auto", GRADIENTS[0], TypeError, "if step > 1"),
    ],
)
def test_what_a_graph_cannot_do_is_refused(rule, engine, grads, error, message):
    optimizer = Optimizer(parameters(WEIGHTS), rule, engine=engine)
    with pytest.raises(error, match=message):
        jitted(optimizer)(tensors(grads))
    assert_same(values(optimizer.parameters), WEIGHTS)


def test_on_a_device_a_rule_that_needs_python_numbers_falls_back():
    optimizer = Optimizer(parameters(WEIGHTS), Branching(lr=0.1))
    with pytest.warns(polyopt.FallbackWarning, match="if step > 1"):
        run(one_by_one(optimizer), GRADIENTS)
    assert gap(optimizer.parameters, with_numpy(Branching(lr=0.1), WEIGHTS, GRADIENTS)) < 1e-6


def test_a_subclass_and_hooks_wrap_the_step():
    class Doubling(polyopt_mindspore.SGD):
        def construct(self, gradients):
            return super().construct((2 * gradients[0], 2 * gradients[1]))

    optimizer, calls = Doubling(parameters(WEIGHTS), 0.1), []
    hook = optimizer.register_forward_hook(lambda cell, inputs, output: calls.append(output))
    run(optimizer, GRADIENTS[:6])
    hook.remove()
    run(jitted(optimizer), GRADIENTS[6:])
    assert calls == [True] * 6
    assert gap(optimizer.parameters, with_numpy(polyopt.SGD(lr=0.2), WEIGHTS, GRADIENTS)) < 1e-6


def test_compact_state_is_refused_in_a_graph():
    optimizer = Optimizer(parameters(WEIGHTS), polyopt.AdamW(), state_dtype="bfloat16")
    with pytest.raises(RuntimeError, match="outside graph mode"):
        jitted(optimizer)(tensors(GRADIENTS[0]))
    assert_same(values(optimizer.parameters), WEIGHTS)


@pytest.mark.parametrize("cls", [polyopt.Prodigy, polyopt.SOAP], ids=lambda cls: cls.name)
def test_shared_state_and_decompositions_step_outside_graphs_only(cls):
    params, grads = parameters(WEIGHTS), tensors(WEIGHTS)
    optimizer = Optimizer(params, cls())
    with pytest.raises(TypeError, match="cannot run in a compiled graph"):
        jitted(optimizer)(grads)
    optimizer(grads)
    assert optimizer.engines == ("fused",)
