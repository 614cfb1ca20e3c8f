"""`Optimizer` in PyNative mode: rules, groups, learning rates, and odd tensors."""

import collections
import dataclasses
import sys

import mindspore
import numpy as np
import pytest
from mindspore import Parameter, Tensor, nn, ops
from mindspore.common.initializer import initializer
from ms_runs import (
    RULES,
    assert_same,
    parameters,
    rates,
    run,
    saved,
    shapes_for,
    tensors,
    value,
    values,
    with_numpy,
)

import onnx_cases
import polyopt
import polyopt_mindspore
import problems
from polyopt.adapter import ParamState, Preprocessing, with_options
from polyopt.model.layout import NUMPY
from polyopt.model.namespace import SUBSET
from polyopt_mindspore import Optimizer
from polyopt_mindspore.backend import BACKEND

WEIGHTS, GRADIENTS = problems.weights(), problems.gradients(12)
ADAMW = polyopt.AdamW(lr=0.01, weight_decay=0.1)


@pytest.mark.parametrize("engine", ["fused", "eager"])
@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
@pytest.mark.slow(keep=5)
def test_every_rule_agrees_with_numpy(rule, engine):
    start, gradients = problems.weights(shapes_for(rule)), problems.gradients(12, shapes_for(rule))
    schedule, params = [float(np.float32(each)) for each in rates(0.03, 12)], parameters(start)
    run(Optimizer(params, rule, learning_rate=schedule, engine=engine), gradients)
    expected = with_numpy(rule, start, gradients, schedule)
    if engine == "fused" and not isinstance(rule, polyopt.Muon):
        assert_same(values(params), expected)
    assert problems.drift(values(params), expected, start) < 1e-5


def test_groups_override_options_or_bring_a_rule():
    a, b, c, d = params = parameters()
    groups = [
        {"params": [a], "lr": 0.05, "betas": (0.5, 0.9)},
        {"params": [d, b], "rule": polyopt.Lion(lr=0.02)},
        {"params": [c], "weight_decay": 0.0},
        {"order_params": params},
    ]
    optimizer = Optimizer(groups, ADAMW)
    run(optimizer, GRADIENTS)
    lion = polyopt.Lion(lr=0.02)
    rules = [dataclasses.replace(ADAMW, lr=0.05, betas=(0.5, 0.9)), lion]
    rules += [dataclasses.replace(ADAMW, weight_decay=0.0), lion]
    for at, rule in enumerate(rules):
        expected = with_numpy(rule, [WEIGHTS[at]], [[grads[at]] for grads in GRADIENTS])
        assert_same([value(params[at])], expected)
    assert [group.rule for group in optimizer.groups] == rules[:3]
    with pytest.raises(ValueError, match="different rules"):
        _ = optimizer.rule


def test_a_schedule_cell_counts_steps_as_it_does_natively():
    def groups(params):
        return [
            {"params": params[:1], "lr": nn.ExponentialDecayLR(0.2, 0.5, 3)},
            {"params": params[1:2], "lr": rates(0.3, 12)},
            {"params": params[2:3], "lr": 0.07},
            {"params": params[3:]},
        ]

    ours, native = parameters(), parameters()
    schedule = nn.CosineDecayLR(0.0, 0.1, 10)
    optimizer = Optimizer(groups(ours), polyopt.SGD(), learning_rate=schedule)
    run(optimizer, GRADIENTS)
    run(nn.SGD(groups(native), schedule), GRADIENTS)
    assert problems.drift(values(ours), values(native), WEIGHTS) < 1e-6
    with pytest.raises(ValueError, match="has 12 entries, and step 13"):
        optimizer(tensors(GRADIENTS[0]))
    with pytest.raises(ValueError, match="follows the optimizer's schedule"):
        optimizer.set(lr=0.1)


def test_the_lr_parameter_and_set_both_change_the_lr():
    params = parameters()
    optimizer = Optimizer(params, ADAMW)
    run(optimizer, GRADIENTS[:4])
    ops.assign(optimizer.learning_rate, Tensor(0.3))
    run(optimizer, GRADIENTS[4:8])
    optimizer.set(lr=0.002)
    run(optimizer, GRADIENTS[8:])
    assert value(optimizer.get_lr()) == np.float32(0.002)
    schedule = np.repeat([0.01, 0.3, 0.002], 4).tolist()
    assert_same(values(params), with_numpy(ADAMW, WEIGHTS, GRADIENTS, schedule))


def test_an_option_that_needs_more_state_is_refused_and_forgotten():
    params = parameters()
    optimizer = Optimizer(params, polyopt.RMSprop(initial_accumulator_value=0.5))
    with pytest.raises(ValueError, match=r"gradient_average\.w0"):
        optimizer.set(centered=True, lr=0.5)
    run(optimizer, GRADIENTS)
    rule = polyopt.RMSprop(initial_accumulator_value=0.5)
    assert_same(values(params), with_numpy(rule, WEIGHTS, GRADIENTS))


def test_loss_scale_divides_the_gradients():
    params = parameters()
    run(Optimizer(params, ADAMW, loss_scale=64), [[64 * g for g in each] for each in GRADIENTS])
    assert_same(values(params), with_numpy(ADAMW, WEIGHTS, GRADIENTS))


def test_eval_swaps_the_weights_and_forbids_steps():
    rule, params, arrays = RULES["ScheduleFreeAdamW"], parameters(), problems.weights()
    ours, plain = Optimizer(params, rule), polyopt.Optimizer(arrays, rule)
    run(ours, GRADIENTS)
    for grads in GRADIENTS:
        plain.step(grads)
    training = values(params)
    ours.eval()
    plain.eval()
    assert_same(values(params), arrays)
    assert problems.drift(arrays, training, WEIGHTS) > 0.01
    with pytest.raises(RuntimeError, match="eval mode"):
        ours(tensors(GRADIENTS[0]))
    ours.train()
    assert problems.drift(values(params), training, WEIGHTS) < 1e-6


@pytest.mark.parametrize("engine", ["fused", "eager"])
@pytest.mark.parametrize("name", ["AdamW", "Adafactor", "Lamb"])
def test_odd_tensors(name, engine):
    shapes = [(0, 3), (), (5, 7), (5, 7), (6, 6), (3, 4), (2, 2)]
    start, gradients = problems.weights(shapes), problems.gradients(3, shapes)
    params = parameters(start)
    optimizer = Optimizer(params, RULES[name], engine=engine)
    for grads in gradients:
        grads[3][:], grads[6][:] = grads[3][0], 1.0
        given = list(tensors(grads))
        given[2], given[4] = (Tensor(grads[at].T.copy()).T for at in (2, 4))
        given[3] = ops.broadcast_to(Tensor(grads[3][0]), shapes[3])
        given[5] = Tensor(np.pad(grads[5], 1))[1:-1, 1:-1]
        given[6] = initializer("ones", shapes[6], mindspore.float32)
        assert not any(each.is_contiguous() for each in given[2:6])
        optimizer(given)
    assert problems.drift(values(params), with_numpy(RULES[name], start, gradients), start) < 1e-5


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda grads: grads[:3], ValueError, "4 gradients.*got 3"),
        (lambda grads: grads[0], ValueError, "got a Tensor"),
        (lambda grads: (*grads[:3], grads[0]), ValueError, "'w3' must have shape"),
        (lambda grads: (*grads[:3], value(grads[3])), TypeError, "'w3' must be a Tensor"),
        (lambda grads: (*grads[:3], grads[3].astype("int32")), ValueError, "'w3'.*int32"),
    ],
)
def test_wrong_gradients_change_nothing(spoil, error, message):
    optimizer = Optimizer(parameters(), ADAMW)
    run(optimizer, GRADIENTS[:2])
    before = saved(optimizer)
    with pytest.raises(error, match=message):
        optimizer(spoil(tensors(GRADIENTS[2])))
    assert_same(saved(optimizer), before)


def test_a_step_waits_for_queued_operations_that_read_the_weights():
    weight = Parameter(ops.ones((300, 300)), name="weight")
    optimizer, grad = Optimizer([weight], polyopt.SGD(lr=1.0)), ops.ones((300, 300))
    sums = []
    for _ in range(10):
        sums.append(sum([(weight @ grad) * 0 + weight for _ in range(4)]))
        optimizer((grad,))
    assert [np.unique(value(each)).tolist() for each in sums] == [[4 - 4 * t] for t in range(10)]


def test_onnx_cases():
    onnx_cases.check_all(Tensor, value, dtypes=("float32",))


def test_mindspore_still_rounds_python_numbers_to_float32():
    """So the eager engine's options have float32's digits only. The fused engine is exact."""
    assert value(Tensor(1.0, mindspore.float64) * 0.1) == np.float32(0.1)
    start, gradients = problems.weights(dtype="float64"), problems.gradients(5, dtype="float64")
    params = parameters(start)
    run(Optimizer(params, ADAMW), gradients)
    assert_same(values(params), with_numpy(ADAMW, start, gradients))


_UNARY = "abs sign exp tanh negative square reciprocal isnan isfinite zeros_like ones_like"
_BINARY = "add subtract multiply divide maximum minimum less less_equal greater greater_equal"
USES = {
    **{name: lambda f, xp, x: f(x) for name in [*_UNARY.split(), "matrix_transpose", "asarray"]},
    **{
        name: lambda f, xp, x: (
            xp.astype(f(x, x[0]), xp.float32) + xp.astype(f(0.25, x + 3), x.dtype)
        )
        for name in [*_BINARY.split(), "equal", "not_equal", "atan2"]
    },
    **dict.fromkeys(["sqrt", "log"], lambda f, xp, x: f(x * x + 1)),
    **dict.fromkeys(["logical_and", "logical_or"], lambda f, xp, x: f(x > 0, x < 0.2)),
    **dict.fromkeys(
        ["sum", "mean", "max", "min"],
        lambda f, xp, x: f(x) + f(x, axis=-1, keepdims=True) + f(x, axis=(0, 1)) + f(x, axis=()),
    ),
    **dict.fromkeys(["any", "all"], lambda f, xp, x: f(x > 0, axis=0)),
    **dict.fromkeys(["zeros", "ones"], lambda f, xp, x: f((2, 3), dtype=x.dtype)),
    "pow": lambda f, xp, x: f(x * x, 0.3) + f(2.0, x),
    "matmul": lambda f, xp, x: f(x, xp.matrix_transpose(x)),
    "logical_not": lambda f, xp, x: f(x > 0),
    "clip": lambda f, xp, x: f(x, -0.1, 0.2) + f(x, max=0.0),
    "where": lambda f, xp, x: f(x > 0, x, 2.0) + f(x[0] > 0, 0.5, x),
    "full": lambda f, xp, x: f((2,), 1.5, dtype=xp.float32),
    "full_like": lambda f, xp, x: f(x, 1.5),
    "reshape": lambda f, xp, x: f(x, (4, -1)),
    "expand_dims": lambda f, xp, x: f(x, axis=-2),
    "squeeze": lambda f, xp, x: f(x[:1], axis=0),
    "broadcast_to": lambda f, xp, x: f(x[0], (5, 3, 4)),
    "permute_dims": lambda f, xp, x: f(x, (2, 0, 1)),
    "astype": lambda f, xp, x: f(x, xp.float64),
    "triu": lambda f, xp, x: f(x, k=1) + f(x),
    "eye": lambda f, xp, x: f(3, dtype=x.dtype),
    "argsort": lambda f, xp, x: xp.astype(f(x, axis=1, descending=True), x.dtype),
    "take": lambda f, xp, x: f(x, xp.argsort(x[0, 0]), axis=2),
    "finfo": lambda f, xp, x: x * 1e7 * f(x.dtype).eps,
}


@pytest.mark.parametrize("name", sorted(SUBSET - {"float32", "float64", "bool", "inf"}))
def test_the_namespace_agrees_with_numpy(name):
    [x], xp = problems.weights([(2, 3, 4)]), BACKEND.xp
    found = value(USES[name](getattr(xp, name), xp, Tensor(x)))
    expected = USES[name](getattr(NUMPY, name), NUMPY, x)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("shape", [(4, 4), (2, 3, 4, 4)])
def test_decompositions_take_stacks(shape):
    [x], xp = problems.weights([shape]), BACKEND.xp
    x = x @ x.swapaxes(-1, -2)
    values, vectors = map(value, xp.linalg.eigh(Tensor(x)))
    q, r = map(value, xp.linalg.qr(Tensor(x)))
    for found in (q @ r, vectors * values[..., None, :] @ vectors.swapaxes(-1, -2)):
        np.testing.assert_allclose(found, x, atol=1e-5)


@pytest.mark.parametrize(
    "make", [polyopt_mindspore.Adam, lambda params: Optimizer(params, polyopt.AdamW())]
)
def test_a_steady_step_runs_in_few_modules(make):
    optimizer, grads, modules = make(parameters()), tensors(problems.gradients(1)[0]), set()
    optimizer(grads)
    optimizer(grads)
    sys.setprofile(lambda frame, *_: modules.add(frame.f_globals.get("__name__", "")))
    try:
        optimizer(grads)
    finally:
        sys.setprofile(None)
    ours = {name for name in modules if name.startswith(("polyopt_mindspore", "polyopt.adapter"))}
    assert 0 < len(ours) <= 4, ours


def _calls_in_a_steady_step(make, count):
    """Count the calls of each Python function, for an optimizer with `count` groups."""
    arrays = [np.ones(3, np.float32)] * count
    groups = [{"params": [x], "lr": 0.1 / (at + 1)} for at, x in enumerate(parameters(arrays))]
    optimizer, grads, calls = make(groups), tensors(arrays), collections.Counter()
    for _ in range(3):
        optimizer(grads)
    sys.setprofile(lambda frame, event, _: calls.update([frame.f_code] * (event == "call")))
    try:
        optimizer(grads)
    finally:
        sys.setprofile(None)
    return calls


@pytest.mark.parametrize("make", [polyopt_mindspore.Adam, polyopt_mindspore.AdamWeightDecay])
def test_a_steady_step_builds_no_rule_and_no_preprocessing(make):
    calls = _calls_in_a_steady_step(make, 8)
    assert not calls[with_options.__code__]
    assert not calls[Preprocessing.__init__.__code__]


def test_recording_scalar_state_builds_no_state_for_each_parameter():
    def make(groups):
        return Optimizer(groups, polyopt.NAdam())

    few, many = (_calls_in_a_steady_step(make, count) for count in (2, 8))
    assert few[ParamState.__init__.__code__] == many[ParamState.__init__.__code__]
