"""`Optimizer`: any rule, with groups, schedules, every engine and awkward tensors."""

import copy
import dataclasses

import numpy as np
import paddle
import pytest
from paddle.optimizer import lr
from paddle.regularizer import L1Decay, L2Decay
from paddle_runs import (
    GRADS,
    START,
    Net,
    array,
    assert_follows,
    assert_identical,
    give,
    parameters,
    run,
    tensor,
    train,
    values,
    wave,
)

import onnx_cases
import polyopt
from polyopt_paddle import Optimizer
from problems import STEADY, RowNormalized, drift, gradients, numpy_run, rate_factor, weights

RULES = [cls() for cls in STEADY] + [RowNormalized(), polyopt.SAG(batches=3)]
every_rule = pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
every_engine = pytest.mark.parametrize("engine", ["fused", "foreach", "eager"])


def under_numpy(rule, start, steps, scheduled=False):
    lr_at = (lambda step: rule.lr * rate_factor(step)) if scheduled else None
    return numpy_run(rule, start, steps, lr_at, engine="fused")


def as_stored(params):
    return [{"params": params, "transposed": False}]


@every_rule
@pytest.mark.parametrize(("engine", "dtype"), [("fused", "float32"), ("eager", "float64")])
def test_a_rule_gives_what_it_gives_under_numpy(rule, engine, dtype):
    shapes = [(12, 7), (8, 8)] + ([] if "Muon" in rule.name else [(19,), (4, 3, 2, 5), ()])
    start, steps = weights(shapes, dtype), gradients(12, shapes, dtype)
    params = parameters(start)
    optimizer = Optimizer(as_stored(params), rule, learning_rate=wave(rule.lr), engine=engine)
    found, expected = run(optimizer, params, steps), under_numpy(rule, start, steps, scheduled=True)
    if "Muon" in rule.name:
        assert_follows(found, expected, start, 1e-4)  # Its iteration is in float32.
    elif engine == "fused":
        assert_identical(found, expected)
    else:
        assert_follows(found, expected, start, 1e-9)


def test_onnx_nodes():
    onnx_cases.check_all(tensor, array)


SCHEDULERS = {
    "warm-up": lambda: lr.LinearWarmup(lr.CosineAnnealingDecay(0.01, 20), 5, 0, 0.01),
    "steps": lambda: lr.PiecewiseDecay([5, 12], [0.02, 0.01, 0.001]),
    "one cycle": lambda: lr.OneCycleLR(0.02, 30),
    "noam": lambda: lr.NoamDecay(64, 8),
}


@pytest.mark.parametrize("scheduler", SCHEDULERS.values(), ids=SCHEDULERS)
def test_schedulers_groups_and_clipping_act_as_on_the_native_class(scheduler):
    ours, theirs = parameters(), parameters()
    clip, own_clip = paddle.nn.ClipGradByGlobalNorm(1.0), paddle.nn.ClipGradByValue(0.1)
    first = {"learning_rate": 0.5, "weight_decay": 0.4, "grad_clip": own_clip}
    optimizer = Optimizer(
        [{"params": ours[:2], **first}, {"params": ours[2:], "betas": (0.5, 0.999)}],
        polyopt.AdamW(),
        learning_rate=scheduler(),
        grad_clip=clip,
    )
    native = paddle.optimizer.AdamW(
        scheduler(),
        parameters=[{"params": theirs[:2], **first}, {"params": theirs[2:], "beta1": 0.5}],
        grad_clip=clip,
    )
    assert_follows(run(optimizer, ours, GRADS[:25]), run(native, theirs, GRADS[:25]))


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_parameter_attributes_act_as_on_the_native_class(name):
    ours, theirs = parameters(), parameters()
    for params in (ours, theirs):
        params[0].optimize_attr["learning_rate"] = 0.5
        params[1].regularizer, params[2].regularizer = L2Decay(0.2), L1Decay(0.02)
    # Unlike the native classes, a group does not wipe them out.
    optimizer = Optimizer([{"params": ours}], getattr(polyopt, name)(lr=0.01, weight_decay=0.1))
    native = getattr(paddle.optimizer, name)(0.01, parameters=theirs, weight_decay=0.1)
    assert_follows(run(optimizer, ours, GRADS[:20]), run(native, theirs, GRADS[:20]))


def test_each_group_has_its_own_rule_and_lr():
    params, default = parameters(), polyopt.Adam(lr=0.01, weight_decay=0.1)
    groups = [
        {"params": params[0]},
        {"params": iter(params[1:2]), "rule": polyopt.Lion(lr=0.002)},
        {"params": params[2:3], "lr": 0.003},
    ]
    optimizer = Optimizer(groups, default)
    optimizer._add_param_group({"params": params[3:], "learning_rate": 0.5, "eps": 0.1})
    optimizer.set_lr(0.02)
    optimizer.set(group=2, weight_decay=0.0)
    rules = [
        polyopt.Adam(lr=0.02, weight_decay=0.1),
        polyopt.Lion(lr=0.002),
        polyopt.Adam(lr=0.003),
        polyopt.Adam(lr=0.01, weight_decay=0.1, eps=0.1),
    ]
    assert [group.rule for group in optimizer.groups] == rules
    for at, found in enumerate(run(optimizer, params, GRADS[:5])):
        steps = [[grads[at]] for grads in GRADS[:5]]
        assert_identical([found], under_numpy(rules[at], [START[at]], steps))
    optimizer.clear_grad(False)
    assert [param.grad for param in params] == [None] * 4


@pytest.mark.parametrize(
    ("arrange", "error", "message"),
    [
        (lambda p: p[0], TypeError, "Wrap it in a list"),
        (lambda p: [], ValueError, "empty"),
        (lambda p: set(p), TypeError, "fixed order"),
        (lambda p: [p[0], {"params": p[1:]}], TypeError, "has a dict where a tensor belongs"),
        (lambda p: [{"lr": 0.1}], ValueError, "needs 'params'"),
        (lambda p: [{"params": p}, {"params": p[:1]}], ValueError, "'p0' is listed twice"),
        (lambda p: [{"params": p, "beta1": 0.5}], TypeError, "Did you mean 'betas'"),
        (lambda p: [{"params": p, "lr": 0.1, "learning_rate": 2}], ValueError, "both 'lr'"),
        (lambda p: [{"params": p, "rule": polyopt.SGD()}], ValueError, "has a schedule"),
        (lambda p: [{"params": p, "transposed": [True]}], ValueError, "a list of 4"),
        (lambda p: [{"params": p, "sparse": True}], ValueError, "'dense' or 'lazy'"),
    ],
)
def test_bad_groups_are_refused_at_construction(arrange, error, message):
    with pytest.raises(error, match=message):
        Optimizer(arrange(parameters()), polyopt.Adam(), learning_rate=wave())


def test_a_refused_group_is_not_added():
    params = parameters()
    optimizer = Optimizer(params[:2], polyopt.Adam())
    with pytest.raises(TypeError, match="no option 'momentum'"):
        optimizer._add_param_group({"params": params[2:], "momentum": 0.9})
    found = run(optimizer, params, GRADS[:2])
    assert_identical(
        found, under_numpy(polyopt.Adam(), START[:2], [g[:2] for g in GRADS[:2]]) + START[2:]
    )


def test_the_lr_cannot_be_set_against_a_scheduler():
    optimizer = Optimizer(parameters(), polyopt.Adam(), learning_rate=wave())
    with pytest.raises(ValueError, match="scheduler"):
        optimizer.set(lr=0.1, eps=0.5)
    assert optimizer.rule.eps == 1e-8


@every_engine
@pytest.mark.parametrize("rule", [polyopt.Muon(), RowNormalized()], ids=lambda rule: rule.name)
@pytest.mark.parametrize("told_by", ["model", "group"])
def test_an_oriented_rule_sees_linear_weights_as_out_by_in(rule, engine, told_by):
    model = Net()
    params, flags = (
        [model.table.weight, model.square.weight, model.head.weight],
        [False, True, True],
    )
    start = values(params)
    steps = gradients(8, [each.shape for each in start], smallest=0.1)
    if told_by == "model":
        optimizer = Optimizer(params, rule, model=model, engine=engine)
    else:
        optimizer = Optimizer([{"params": params, "transposed": flags}], rule, engine=engine)

    def transposed(arrays):
        return [each.T if flag else each for each, flag in zip(arrays, flags, strict=True)]

    expected = transposed(under_numpy(rule, transposed(start), map(transposed, steps)))
    assert_follows(run(optimizer, params, steps), expected, start, 1e-4)
    assert drift(under_numpy(rule, start, steps), expected, start) > 0.02


@dataclasses.dataclass(frozen=True, kw_only=True)
class MaybeCentred(polyopt.Rule):
    centred: bool = False

    def update(self, xp, param, grad, state, step):
        return param - grad + (xp.mean(grad, axis=0) if self.centred else 0.0), state


def test_an_oriented_rule_needs_to_be_told_where_no_layer_says():
    model = Net()
    with pytest.raises(ValueError, match="orientation of parameter 'p0'"):
        Optimizer(parameters(), RowNormalized())
    with pytest.raises(ValueError, match="orientation of parameter 'p0'"):
        Optimizer(parameters(), RowNormalized(), model=model)
    optimizer = Optimizer(parameters(), MaybeCentred())
    with pytest.raises(ValueError, match="orientation of parameter 'p0'"):
        optimizer.set(centred=True)


@every_engine
@pytest.mark.parametrize(
    "rule", [polyopt.AdamW(lr=0.1), polyopt.Lamb(lr=0.1)], ids=["AdamW", "Lamb"]
)
def test_empty_0d_transposed_and_broadcast_tensors(rule, engine):
    shapes = [(0, 3), (), (5, 3), (5, 3), (5, 3), (1031,)]
    start, steps = weights(shapes), gradients(4, shapes)
    params = parameters(start)
    whole = paddle.zeros([3, 7])
    params[4] = whole[:, 1:6].T  # A strided view, among numbers that must stay as they are.
    params[4][...] = tensor(start[4])
    optimizer = Optimizer(params, rule, engine=engine)
    params[4].stop_gradient = False
    for at, grads in enumerate(steps):
        given = list(map(tensor, grads))
        if at % 2:  # The layout changes from step to step.
            given[2] = tensor(grads[2].T.copy()).T
            given[3] = tensor(grads[3][0]).as_strided([5, 3], [0, 1])
            grads[3] = np.broadcast_to(grads[3][0], (5, 3))
            assert (given[2].strides, given[3].strides) == ([1, 5], [0, 1])
        optimizer.apply_gradients(list(zip(params, given, strict=True)))
    assert_follows(values(params), under_numpy(rule, start, steps), start)
    assert_identical([whole.numpy()[:, 1:6].T], values(params[4:5]))
    assert not whole.numpy()[:, [0, 6]].any()


@every_engine
def test_a_bad_gradient_changes_nothing(engine):
    params = parameters()
    optimizer = Optimizer(params, polyopt.Adam(), engine=engine)
    before = run(optimizer, params, GRADS[:1])
    grads = [*map(tensor, GRADS[1][:3]), paddle.ones([4, 3])]
    with pytest.raises(ValueError, match="gradient of parameter 'p3' must have shape"):
        optimizer.apply_gradients(list(zip(params, grads, strict=True)))
    assert_identical(values(params), before)
    assert_identical(run(optimizer, params, GRADS[1:3]), run(*fresh(engine), GRADS[:3]))


def fresh(engine):
    params = parameters()
    return Optimizer(params, polyopt.Adam(), engine=engine), params


def test_a_parameter_without_memory_is_refused():
    params = parameters()
    optimizer = Optimizer(params, polyopt.Adam())
    run(optimizer, params, GRADS[:1])
    give(params, GRADS[1])
    params[1]._clear_data()
    with pytest.raises(ValueError, match="'p1' has no memory"):
        optimizer.step()


def test_eval_and_train():
    rule, params = polyopt.ScheduleFreeAdamW(lr=0.05), parameters()
    optimizer, arrays = Optimizer(params, rule), [each.copy() for each in START]
    reference = polyopt.Optimizer(arrays, rule)
    for grads in GRADS[:5]:
        reference.step(grads)
    training = run(optimizer, params, GRADS[:5])
    optimizer.eval()
    reference.eval()
    assert_identical(values(params), arrays)
    assert drift(arrays, training, START) > 0.01
    with pytest.raises(RuntimeError, match="eval mode"):
        optimizer.step()
    optimizer.train()
    assert_follows(values(params), training)


def test_a_deep_copy_steps_its_own_model():
    model = Net()
    optimizer = Optimizer(model.parameters(), polyopt.Adam(), learning_rate=wave())
    before = train(model, optimizer, range(3))
    found = train(*copy.deepcopy((model, optimizer)), range(3, 6))
    assert_identical(values(model.parameters()), before)
    assert_identical(found, train(model, optimizer, range(3, 6)))
