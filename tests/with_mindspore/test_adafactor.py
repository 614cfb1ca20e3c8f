"""`polyopt.Adafactor` against MindSpore's two fused operators."""

import itertools

import numpy as np
import pytest
from mindspore import Parameter, Tensor, ops
from ms_runs import jitted, parameters, rates, saved, tensors, value, values

import polyopt
import problems
from polyopt_mindspore import Optimizer

SHAPES = [(19,), (12, 7), (8, 8), (3, 5, 4), (4, 3, 2, 5)]
STEPS = 20
EPS, CLIP, BETA1, DECAY = (1e-12, 0.3), 0.8, 0.9, 0.1  # Both epsilons and the clip take effect.
RATES = rates(0.05, STEPS)
NORMS = [0.25, 7.0, 0.0, 1.0, 300.0] * 4  # It is a plain divisor, and zero stands for one.
KEYS = ("exp_avg.", "exp_avg_sq_row_", "exp_avg_sq_col_", "exp_avg_sq_")
SWITCHES = list(itertools.product([False, True], repeat=3))


def with_operator(switches, start, gradients, norms=None, eps=EPS):
    """Return the weights, and the state under the keys of `nn.AdaFactor`."""
    operator = (ops.FusedAdaFactorWithGlobalNorm if norms else ops.FusedAdaFactor)(*switches)
    params, state = parameters(start), {}
    for param, array in zip(params, start, strict=True):
        shape = array.shape
        factored = [shape[:-1], shape[:-2] + shape[-1:], (1,)]
        shapes = [shape, *(factored if len(shape) > 1 else [(1,), (1,), shape])]
        for key, each in zip(KEYS, shapes, strict=True):
            state[key + param.name] = Parameter(np.zeros(each, array.dtype), key + param.name)
    for step, grads in enumerate(gradients):
        numbers = CLIP, BETA1, 1 - (step + 1) ** -0.8, DECAY, RATES[step]
        settings = [Tensor(np.array(each, np.float32)) for each in (eps, *numbers)]
        norm = [Tensor(np.float32(norms[step]))] if norms else []
        for param, grad in zip(params, grads, strict=True):
            operator(*settings, Tensor(grad), param, *(state[k + param.name] for k in KEYS), *norm)
    return values(params), {key: value(each) for key, each in state.items()}


def with_rule(switches, start, gradients, norms=None, eps=EPS, route=lambda each: each):
    scaled, first_moment, decayed = switches
    rule = polyopt.Adafactor(
        eps=eps,
        d=CLIP,
        scale_parameter=scaled,
        beta1=BETA1 if first_moment else None,
        weight_decay=DECAY if decayed else 0.0,
        relative_step=False,
        eps_added_to_squares=True,
        scale_weight_decay=True,
    )
    params = parameters(start)
    optimizer = Optimizer(params, rule, learning_rate=RATES)
    take_step = route(optimizer)
    for step, grads in enumerate(gradients):
        if norms:
            optimizer.set(global_norm=norms[step])
        take_step(tensors(grads))
    return values(params), saved(optimizer)


def assert_agree(ours, theirs, start, tolerance=1e-5):
    for found, expected, first in zip(ours[0], theirs[0], start, strict=True):
        assert problems.drift([found], [expected], [first]) < tolerance
    for key, expected in theirs[1].items():
        assert problems.drift([ours[1].get(key, 0 * expected)], [expected]) < tolerance, key


@pytest.mark.parametrize("norms", [None, NORMS], ids=["plain", "global_norm"])
@pytest.mark.parametrize("switches", SWITCHES, ids=str)
def test_follows_the_operators(switches, norms):
    start, gradients = problems.weights(SHAPES), problems.gradients(STEPS, SHAPES)
    arguments = switches, start, gradients, norms
    assert_agree(with_rule(*arguments), with_operator(*arguments), start)


def test_global_norm_reaches_a_compiled_graph():
    start, gradients = problems.weights(SHAPES[:2]), problems.gradients(STEPS, SHAPES[:2])
    arguments = (True, True, True), start, gradients, NORMS
    assert_agree(with_rule(*arguments, route=jitted), with_operator(*arguments), start)


@pytest.mark.parametrize("norms", [None, NORMS], ids=["plain", "global_norm"])
@pytest.mark.parametrize("eps", [EPS, (1e-30, 1e-3)])
def test_all_zero_gradients(eps, norms):
    start, gradients = problems.weights(SHAPES), problems.gradients(6, SHAPES)
    gradients[0] = gradients[3] = [0 * each for each in start]
    for steps in (1, 6):
        arguments = (True, True, False), start, gradients[:steps], norms, eps
        assert_agree(with_rule(*arguments), with_operator(*arguments), start)


@pytest.mark.parametrize("norms", [None, [0.5, 2.0] * 10], ids=["plain", "global_norm"])
def test_float16(norms):
    """The operators round their state to float16, and the rule does not."""
    start = problems.weights(SHAPES, "float16")
    gradients = problems.gradients(5, SHAPES, "float16", smallest=0.1)
    arguments = (False, False, True), start, gradients, norms
    assert_agree(with_rule(*arguments), with_operator(*arguments), start, 3e-3)


def test_float16_with_small_gradients_follows_the_operator_in_float32():
    start, switches, eps = problems.weights(SHAPES, "float16"), (False, False, True), (1e-30, 1e-3)
    gradients = problems.gradients(5, SHAPES, smallest=0.1)
    gradients = [[(1e-4 * each).astype("float16") for each in grads] for grads in gradients]
    wide = [each.astype("float32") for each in start]
    expected, _ = with_operator(switches, wide, gradients, eps=eps)
    assert problems.drift(with_rule(switches, start, gradients, eps=eps)[0], expected, start) < 5e-3
    assert (
        not problems.drift(with_operator(switches, start, gradients, eps=eps)[0], expected, start)
        < 0.1
    )
