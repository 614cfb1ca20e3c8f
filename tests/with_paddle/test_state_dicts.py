"""Saving and loading: what is accepted, what is refused, and that a refusal changes nothing."""

import copy
import json
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.optimizer import lr
from paddle_runs import (
    GRADS,
    Net,
    assert_follows,
    assert_identical,
    new_process,
    parameters,
    run,
    since,
    tensors_of,
    through_file,
    train,
    values,
    wave,
)

import polyopt
import polyopt_paddle
from polyopt import CheckpointError, MigrationWarning
from polyopt.rules import BUILT_IN
from polyopt_paddle import Optimizer
from problems import RowNormalized

FIXTURE = Path(__file__).with_name("format_1.json")


def with_rule(rule, params, **options):
    groups = [{"params": params, "transposed": True}]
    return Optimizer(groups, rule, learning_rate=wave(rule.lr), **options)


@pytest.mark.parametrize(
    "rule",
    [*(cls() for cls in BUILT_IN), polyopt.SGD(momentum=0.9, dampening=0.5), RowNormalized()],
    ids=lambda rule: rule.name,
)
def test_every_rule_resumes_exactly(rule):
    params = parameters()
    optimizer = with_rule(rule, params[:2])
    copies = parameters(run(optimizer, params, GRADS[:7]))
    resumed = with_rule(rule, copies[:2])
    resumed.set_state_dict(through_file(optimizer.state_dict()))
    assert_identical(run(resumed, copies, GRADS[7:12]), run(optimizer, params, GRADS[7:12]))


@pytest.mark.parametrize(
    ("rule", "name", "options"),
    [
        (polyopt.AdamW(amsgrad=True), "AdamW", {"amsgrad": True}),
        (polyopt.SGD(momentum=0.9), "Momentum", {}),
        (polyopt.Adagrad(eps=1e-6), "Adagrad", {}),
        (polyopt.NAdam(), "NAdam", {}),
        (polyopt.SAG(batches=2), "ASGD", {"batch_num": 2}),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_the_native_class_with_the_same_mathematics_takes_turns(rule, name, options):
    builders = [
        lambda params: Optimizer(params, rule, learning_rate=wave()),
        lambda params: getattr(paddle.optimizer, name)(wave(), parameters=params, **options),
    ]
    # The last parameter has its first gradient under the native class.
    steps = [[*grads[:3], grads[3] if at >= 10 else None] for at, grads in enumerate(GRADS[:30])]
    params, saved = parameters(), None
    for turn in range(3):
        with new_process():
            optimizer = builders[turn % 2](params)
            if saved:
                optimizer.set_state_dict(saved)
            run(optimizer, params, steps[10 * turn : 10 * turn + 10])
            saved = through_file(optimizer.state_dict())
    others = parameters()
    assert_follows(values(params), run(builders[0](others), others, steps))


def test_other_mathematics_has_keys_of_its_own():
    params = parameters()[:1]
    optimizer = Optimizer(params, polyopt.Adam(bias_correction=False))
    run(optimizer, params, [GRADS[0][:1]])
    keys = {"p0_step_0", "p0_first_moment_0", "p0_second_moment_0", "polyopt"}
    assert optimizer.state_dict().keys() == keys
    with pytest.raises(CheckpointError, match="p0_first_moment_0"):
        polyopt_paddle.Adam(parameters=params).set_state_dict(optimizer.state_dict())


def changed(key, value):
    return lambda state: state | {key: value}


def without(*keys):
    return lambda state: {key: value for key, value in state.items() if key not in keys}


def text(content):
    return np.frombuffer(content.encode(), np.uint8)


DAMAGE = {
    "shape": (
        changed("p3_moment2_0", paddle.ones([4, 3])),
        r"'moment2' of parameter 'p3'.*\(4, 3\)",
    ),
    "transposed": (changed("p0_moment1_0", paddle.ones([7, 12])), r"\(12, 7\)"),
    "integers": (changed("p2_moment1_0", np.ones(19, np.int32)), "is int32"),
    "text": (changed("p2_beta1_pow_acc_0", "0.9"), "'beta1_pow_acc' of parameter 'p2'"),
    "missing": (without("p3_moment2_0"), "'p3' must have the entries"),
    "all missing": (lambda s: {k: v for k, v in s.items() if "p3_" not in k}, "'p3' must have"),
    "surplus": (changed("p3_velocity_0", paddle.ones([1])), "p3_velocity_0"),
    "twice": (changed("p3_moment1_1", paddle.ones([4, 3, 2, 5])), "p3_moment1_1"),
    "unknown parameter": (changed("q_moment1_0", paddle.ones([1])), "'q'.*no way"),
    "powers": (changed("p3_beta1_pow_acc_0", paddle.full([1], 0.77)), "does not fit"),
    "no schedule": (without("LR_Scheduler"), "no 'LR_Scheduler'"),
    "half a schedule": (changed("LR_Scheduler", {"last_epoch": 3}), "does not fit StepDecay"),
    "masters": (changed("master_weights", {"p2": paddle.ones([19])}), "master weights"),
    "masters' type": (changed("master_weights", paddle.ones([19])), "must be a dictionary"),
    "record": (changed("polyopt", text("{")), "damaged"),
    "future": (changed("polyopt", text('{"format": 99}')), "Upgrade polyopt"),
}


@pytest.mark.parametrize(("damage", "message"), DAMAGE.values(), ids=DAMAGE)
def test_a_refused_state_dict_changes_nothing(damage, message):
    def started(steps):
        params = parameters()
        optimizer = Optimizer(params, polyopt.Adam(), learning_rate=lr.StepDecay(0.01, 2))
        run(optimizer, params, GRADS[:steps])
        return optimizer

    optimizer = started(2)
    before = tensors_of(optimizer.state_dict())
    with pytest.raises(CheckpointError, match=message):
        optimizer.set_state_dict(damage(started(5).state_dict()))
    assert_identical(tensors_of(optimizer.state_dict()), before)
    assert optimizer._learning_rate.last_epoch == 2


def test_state_of_another_rule_is_refused():
    params = parameters()
    optimizer = Optimizer(params, polyopt.Adam(eps=1e-3))
    run(optimizer, params, GRADS[:2])
    with pytest.raises(CheckpointError, match=r"eps=0\.001"):
        polyopt_paddle.Adam(parameters=params).set_state_dict(optimizer.state_dict())
    with pytest.raises(CheckpointError, match="follows Lamb here"):
        Optimizer(params, polyopt.Lamb()).set_state_dict(optimizer.state_dict())


@pytest.mark.parametrize("transposed", [True, False])
def test_state_kept_the_other_way_round_is_refused(transposed):
    square = parameters()[1:2]
    first, second = (
        Optimizer([{"params": square, "transposed": flag}], RowNormalized())
        for flag in (transposed, not transposed)
    )
    run(first, square, [GRADS[0][1:2]])
    with pytest.raises(
        CheckpointError, match=r"stored as \(in" if transposed else r"stored as \(out"
    ):
        second.set_state_dict(first.state_dict())


def test_what_is_left_behind_is_reported():
    params = parameters()
    optimizer = polyopt_paddle.Adam(wave(), parameters=params[:3])
    run(optimizer, params, GRADS[:2])
    with pytest.warns(MigrationWarning) as caught:
        polyopt_paddle.Adam(parameters=params).set_state_dict(optimizer.state_dict())
    schedule, state = (str(each.message) for each in caught)
    assert "has a schedule" in schedule
    assert "no state for 'p3'" in state


@pytest.mark.parametrize(
    "form",
    [
        {"return_numpy": True},
        pytest.param({"safetensors": True}, marks=since("3.2", "safetensors files")),
        {"keep_name_table": True},
    ],
    ids=lambda form: next(iter(form)),
)
def test_each_form_that_paddle_loads(form, tmp_path):
    params, path = parameters(), str(tmp_path / "state")
    optimizer = Optimizer(params, polyopt.NAdam())
    copies = parameters(run(optimizer, params, GRADS[:3]))
    paddle.save(optimizer.state_dict(), path, **(form if "safetensors" in form else {}))
    resumed = Optimizer(copies, polyopt.NAdam())
    resumed.set_state_dict(paddle.load(path, **form))
    assert_identical(run(resumed, copies, GRADS[3:6]), run(optimizer, params, GRADS[3:6]))


def test_loading_into_a_running_optimizer_copies():
    params = parameters()
    optimizer = polyopt_paddle.Adam(parameters=params)
    middle = run(optimizer, params, GRADS[:3])
    saved = through_file(optimizer.state_dict())
    before, expected = tensors_of(saved), run(optimizer, params, GRADS[3:6])
    for param, value in zip(params, middle, strict=True):
        param.set_value(value)
    optimizer.set_state_dict(saved)
    assert_identical(run(optimizer, params, GRADS[3:6]), expected)
    assert_identical(tensors_of(saved), before)


@pytest.mark.parametrize("steps", [1000, 30_000, 200_000])
@pytest.mark.filterwarnings("ignore:Only one of this optimizer")
def test_the_step_survives_powers_that_have_underflowed(steps):
    """Native powers are repeated float32 products, which stick at a subnormal number."""
    params = parameters()[2:3]
    state = {"p2_moment1_0": np.ones(19, np.float32), "p2_moment2_0": np.ones(19, np.float32)}
    for key, beta in (("p2_beta1_pow_acc_0", 0.9), ("p2_beta2_pow_acc_0", 0.999)):
        state[key] = np.cumprod(np.full(steps + 1, beta, np.float32))[-1:]
    optimizer = Optimizer(params, polyopt.Adam())
    optimizer.set_state_dict(
        state | {"LR_Scheduler": {"last_epoch": steps}} if steps > 1e5 else state
    )
    record = json.loads(optimizer.state_dict()["polyopt"].numpy().tobytes())
    assert record["parameters"]["p2"][1] == steps


def test_eval_mode_is_saved():
    params, rule = parameters(), polyopt.ScheduleFreeAdamW()
    optimizer = Optimizer(params, rule)
    run(optimizer, params, GRADS[:3])
    optimizer.eval()
    copies = parameters(values(params))
    resumed = Optimizer(copies, rule)
    resumed.set_state_dict(through_file(optimizer.state_dict()))
    optimizer.train()
    resumed.train()
    assert_identical(run(resumed, copies, GRADS[3:6]), run(optimizer, params, GRADS[3:6]))


def test_format_1_still_opens():
    fixture = json.loads(FIXTURE.read_text())
    state = {key: np.array(value, np.float32) for key, value in fixture["tensors"].items()}
    params = parameters([np.zeros(2, np.float32)])
    optimizer = Optimizer(params, polyopt.SGD(lr=1.0, momentum=0.5, dampening=0.75))
    optimizer.set_state_dict(state | {"polyopt": text(fixture["polyopt"])})
    # A first step would not be damped.
    assert_identical(run(optimizer, params, [[np.ones(2)]]), [np.array([-1.25, -2.25], np.float32)])
    with pytest.raises(CheckpointError, match=r"dampening=0\.75"):
        Optimizer(params, polyopt.SGD(momentum=0.5, dampening=0.5)).set_state_dict(
            state | {"polyopt": text(fixture["polyopt"])}
        )


class Cloned(Net):
    def __init__(self):
        super().__init__()
        self.square = nn.Sequential(*(copy.deepcopy(self.square) for _ in range(2)))


class Stack(Net):
    """Its two square layers differ in nothing but their names."""

    def __init__(self, frozen=None):
        super().__init__()
        self.square = nn.Sequential(self.square, nn.Linear(6, 6))
        for layer in (self.head, *([] if frozen is None else [self.square[frozen]])):
            layer.weight.stop_gradient = layer.bias.stop_gradient = True


class FineTuned(Net):
    def __init__(self):
        super().__init__()
        self.square.weight.stop_gradient = self.square.bias.stop_gradient = True


def adam(module):
    return lambda model: module.Adam(0.01, parameters=model.parameters())


def any_rule(model):
    return Optimizer(model.parameters(), polyopt.Adam(lr=0.01))


@pytest.mark.parametrize(
    ("network", "first", "second"),
    [
        (Net, adam(paddle.optimizer), adam(polyopt_paddle)),
        (Cloned, adam(paddle.optimizer), adam(polyopt_paddle)),
        (FineTuned, adam(polyopt_paddle), adam(polyopt_paddle)),  # The shapes decide.
        (lambda: Stack(frozen=0), any_rule, any_rule),  # The record lists every parameter.
    ],
)
def test_a_model_built_twice(network, first, second):
    model = network()
    train(model, first(model), range(1))  # The next optimizer's keys end in _1.
    optimizer = first(model)
    middle = train(model, optimizer, range(4))
    again = network()
    again.set_state_dict(model.state_dict())
    assert again.head.weight.name != model.head.weight.name
    resumed = second(again)
    resumed.set_state_dict(through_file(optimizer.state_dict()))
    assert_follows(train(again, resumed, [4, 5]), train(model, optimizer, [4, 5]), middle, 1e-4)


@pytest.mark.parametrize("layers_before", [2, 3], ids=["same name by chance", "other names"])
def test_an_uncertain_match_is_refused_at_load_time(layers_before):
    with new_process():
        model = Stack(frozen=0)
        optimizer = adam(polyopt_paddle)(model)
        train(model, optimizer, range(2))
    for _ in range(layers_before):
        nn.Linear(1, 1)
    with pytest.raises(CheckpointError, match=r"more than one way.*unique_name\.guard"):
        adam(polyopt_paddle)(Stack(frozen=0)).set_state_dict(optimizer.state_dict())


def test_parameters_that_share_a_name_step_apart_but_cannot_be_saved():
    params, others = parameters(), parameters()
    params[1].name = "p0"
    optimizer = polyopt_paddle.Adam(parameters=params)
    expected = run(polyopt_paddle.Adam(parameters=others), others, GRADS[:3])
    assert_identical(run(optimizer, params, GRADS[:3]), expected)
    with pytest.raises(CheckpointError, match="'p0' names several"):
        optimizer.state_dict()
