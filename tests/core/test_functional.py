"""`polyopt.functional` gives the bits of the eager engine, and writes nothing in place."""

import collections
import copy

import array_api_strict
import ml_dtypes
import numpy as np
import pytest

import polyopt
import problems
from polyopt import functional
from polyopt.rules import BUILT_IN

SHAPES = [(12, 7), (8, 8), (4, 3, 2, 5)]
RULES = [*(cls() for cls in BUILT_IN), problems.RowNormalized(), problems.GloballyNormalized()]
SOME = [polyopt.AdamW(), polyopt.Adafactor(), polyopt.Prodigy(), polyopt.ScheduleFreeAdamW()]
ADAM = polyopt.Adam()
every_rule = pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
some_rules = pytest.mark.parametrize("rule", SOME, ids=lambda rule: rule.name)


def plain(x):
    return np.from_dlpack(x) if type(x).__module__.startswith("array_api") else np.asarray(x)


def assert_same_bits(found, expected):
    for one, other in zip(map(plain, found), map(plain, expected), strict=True):
        assert (one.dtype, one.shape) == (other.dtype, other.shape)
        assert one.tobytes() == other.tobytes()


def pure_run(rule, start, steps, state_dtype="float32", master_weights=False, **options):
    params, lrs = start, [rule.lr * problems.rate_factor(at) for at in range(len(steps))]
    state = functional.init(
        rule, params, learning_rate=lrs[0], state_dtype=state_dtype, master_weights=master_weights
    )
    for lr, grads in zip(lrs, steps, strict=True):
        params, state = functional.update(rule, params, grads, state, learning_rate=lr, **options)
    return params, state


def eager_run(rule, start, steps, **options):
    params = copy.deepcopy(start)
    optimizer = polyopt.Optimizer(params, rule, engine="eager", **options)
    for at, grads in enumerate(steps):
        optimizer.set(lr=rule.lr * problems.rate_factor(at))
        optimizer.step(grads)
    return params, optimizer


def assert_runs_agree(rule, start, steps, **options):
    params, state = pure_run(rule, start, steps, **options)
    expected, optimizer = eager_run(rule, start, steps, **options)
    assert_same_bits(params, expected)
    for own, wanted in zip(state, optimizer.state, strict=True):
        assert_same_bits([own.values[key] for key in wanted], wanted.values())


def problem(dtype="float32", shapes=SHAPES, steps=4):
    return problems.weights(shapes, dtype), problems.gradients(steps, shapes, dtype, smallest=1e-3)


@every_rule
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_rule_on_numpy(rule, dtype):
    assert_runs_agree(rule, *problem(dtype))


@every_rule
def test_a_rule_on_strict_arrays(rule):
    start, steps = problem(steps=3)
    start, *steps = ([array_api_strict.asarray(x) for x in each] for each in (start, *steps))
    assert_runs_agree(rule, start, steps)


@some_rules
@pytest.mark.filterwarnings("ignore:Mean of empty slice")
def test_vectors_scalars_and_empty_arrays(rule):
    assert_runs_agree(rule, *problem(shapes=[(19,), (), (0,)]))


@some_rules
def test_clipping(rule):
    assert_runs_agree(rule, *problem(), max_grad_norm=0.5)


@some_rules
@pytest.mark.parametrize("max_grad_norm", [None, 0.5])
def test_a_loss_scale_is_divided_out_before_clipping(rule, max_grad_norm):
    start, steps = problem()
    scaled = [[1024 * each for each in grads] for grads in steps]
    found, _ = pure_run(rule, start, scaled, loss_scale=1024, max_grad_norm=max_grad_norm)
    assert_same_bits(found, eager_run(rule, start, steps, max_grad_norm=max_grad_norm)[0])


@some_rules
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_master_weights_take_the_steps_of_float32_weights(rule, dtype):
    start, steps = problem(dtype)
    params, state = pure_run(rule, start, steps, master_weights=True)
    wide, *wide_steps = ([x.astype("float32") for x in each] for each in (start, *steps))
    expected, _ = eager_run(rule, wide, wide_steps)
    assert_same_bits([each.master for each in state], expected)
    assert_same_bits(params, [each.astype(dtype) for each in expected])


@some_rules
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
def test_rounding(rule, dtype, rounding):
    assert_runs_agree(rule, *problem(dtype), rounding=rounding, seed=7)


@every_rule
@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
@pytest.mark.slow(keep=5)
def test_compact_state(rule, state_dtype):
    start, steps = problem(shapes=[(70, 65), (8, 8)], steps=3)
    try:
        expected, _ = eager_run(rule, start, steps, state_dtype=state_dtype, seed=7)
    except ValueError as refusal:
        with pytest.raises(ValueError, match=str(refusal)[:12]):
            functional.init(rule, start, state_dtype=state_dtype)
    else:
        assert_same_bits(pure_run(rule, start, steps, state_dtype, seed=7)[0], expected)


@some_rules
def test_a_gradient_of_none_skips_its_parameter(rule):
    start, steps = problem()
    steps[0][1] = steps[2][0] = None
    steps[1] = [None] * len(start)
    params, state = pure_run(rule, start, steps)
    assert_same_bits(params, eager_run(rule, start, steps)[0])
    assert [each.step for each in state] == [2, 2, 3]


@every_rule
def test_the_inputs_stay_as_they_are(rule):
    start, steps = problem(steps=2)
    params, state = pure_run(rule, start, steps[:1])
    inputs = [*start, *params, *steps[1], *(x for each in state for x in each.values.values())]
    before, keys = copy.deepcopy(inputs), copy.deepcopy([list(each.values) for each in state])
    functional.update(rule, params, steps[1], state, max_grad_norm=0.1)
    functional.eval_params(rule, params, state)
    assert_same_bits(inputs, before)
    assert [(each.step, list(each.values)) for each in state] == [(1, each) for each in keys]


@some_rules
def test_eval_params_are_those_of_eval(rule):
    start, steps = problem()
    assert_same_bits(functional.eval_params(rule, start, functional.init(rule, start)), start)
    expected, optimizer = eager_run(rule, start, steps)
    optimizer.eval()
    assert_same_bits(functional.eval_params(rule, *pure_run(rule, start, steps)), expected)


def test_the_nesting_is_kept():
    Pair, x = collections.namedtuple("Pair", "first second"), np.ones(2)
    params = {"b": [x, (x,)], "a": Pair(x, {})}
    new, state = functional.update(ADAM, params, params, functional.init(ADAM, params))
    assert list(new) == ["b", "a"]
    assert (type(new["b"]), type(new["b"][1]), type(new["a"])) == (list, tuple, Pair)
    assert state["a"].first.step == 1


def update(rule=ADAM, **changes):
    params = {"layer": [np.ones((2, 3))]}
    arguments = {"params": params, "grads": params, "state": functional.init(ADAM, params)}
    return functional.update(rule, **arguments | changes)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: functional.init(ADAM, {"a": 1.0}), "'a' is a float"),
        (lambda: functional.init(ADAM, {"a": np.arange(2)}), "'a' must be one of .* but is int"),
        (lambda: functional.init(ADAM, [], state_dtype="int4"), "state_dtype must be one of"),
        (lambda: update(grads={}), "grads must be nested like params, .* 'layer.0'"),
        (lambda: update(state={}), "state must be nested like params"),
        (lambda: update(state={"layer": [{}]}), "must be a State, but is a dict"),
        (lambda: update(grads={"layer": [np.ones((3, 2))]}), r"floats of shape \(2, 3\), but"),
        (lambda: update(grads={"layer": [np.ones((2, 3), int)]}), "must have floats"),
        (lambda: update(polyopt.Lion()), "Lion needs the state 'gradient_average'"),
        (
            lambda: update(state=functional.init(ADAM, {"layer": [np.ones(6)]})),
            r"'first_moment' of parameter 'layer.0' must have shape \(2, 3\)",
        ),
        (lambda: update(learning_rate=-1), "lr must be"),
        (lambda: update(max_grad_norm=0), "max_grad_norm must be a positive number"),
        (lambda: update(loss_scale=0), "loss_scale must be a positive number"),
        (lambda: update(rounding="up"), "rounding must be one of"),
    ],
)
def test_a_mistake_is_explained(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
