"""`export`, `resume` and `restore`, with polyopt's optimizers and Paddle's own."""

from dataclasses import replace

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.optimizer import lr
from paddle.regularizer import L1Decay, L2Decay
from paddle_runs import (
    Net,
    assert_follows,
    assert_identical,
    new_process,
    run,
    since,
    through_file,
    train,
    values,
    wave,
)

import polyopt
import polyopt_paddle
from polyopt import CheckpointError, MigrationWarning
from polyopt.frameworks.paddle.optimizers import DIALECTS
from polyopt.model.groups import Preprocessing
from polyopt_paddle import Optimizer, export, restore, resume
from problems import RowNormalized, gradients

pytestmark = pytest.mark.filterwarnings("error::polyopt.MigrationWarning")
STEPS = gradients(20, [(20, 6), (6, 6), (6,), (6,), (6,), (6, 3), (3,)], smallest=1e-4)
both_sources = pytest.mark.parametrize(
    "source", [paddle.optimizer, polyopt_paddle], ids=["native", "drop-in"]
)


def warm_up():
    return lr.LinearWarmup(lr.CosineAnnealingDecay(0.02, 30), 12, 0, 0.02)


@pytest.fixture
def check_moves(tmp_path):
    """Stop a run half way, and finish it in each way that there is."""

    def check(build, source, schedule=lambda: None, limit=2e-5, **network):
        model = Net(**network)
        optimizer = build(source, model, schedule())
        middle = run(optimizer, model.parameters(), STEPS[:10])
        checkpoint = export(model, optimizer)
        expected = run(optimizer, model.parameters(), STEPS[10:])
        checkpoint.save(tmp_path / "run.safetensors")
        checkpoint = polyopt.load(tmp_path / "run.safetensors")

        other = Net(seed=1)
        resumed = resume(checkpoint, other, learning_rate=schedule(), rules=[RowNormalized])
        assert_follows(run(resumed, other.parameters(), STEPS[10:]), expected, middle, limit)
        for module in (paddle.optimizer, polyopt_paddle):
            other = Net(seed=1, **network)
            restored = build(module, other, schedule())
            restore(checkpoint, other, restored, rules=[RowNormalized])
            assert_follows(run(restored, other.parameters(), STEPS[10:]), expected, middle, limit)

    return check


@both_sources
@pytest.mark.parametrize("name", DIALECTS)
def test_every_class(name, source, check_moves):
    options = {"ASGD": {"batch_num": 3}, "RMSProp": {"momentum": 0.5}, "Adadelta": {"epsilon": 0.1}}

    def build(module, model, _):
        betas = {"beta2": 0.9375} if "beta2" in DIALECTS[name].arguments else {}
        return getattr(module, name)(
            0.05, parameters=model.parameters(), **options.get(name, betas)
        )

    check_moves(build, source)


@both_sources
@pytest.mark.parametrize(
    "clip",
    [nn.ClipGradByValue(0.3, -0.1), nn.ClipGradByNorm(0.5), nn.ClipGradByGlobalNorm(0.5)],
    ids=lambda clip: type(clip).__name__,
)
def test_clipping_regularizers_attributes_and_a_schedule(clip, source, check_moves):
    def build(module, model, schedule):
        params = model.parameters()
        return module.Adam(schedule, parameters=params, weight_decay=L1Decay(1e-3), grad_clip=clip)

    attr = paddle.ParamAttr(learning_rate=0.5, regularizer=L2Decay(0.3), need_clip=False)
    check_moves(build, source, warm_up, square_attr=attr)


@both_sources
def test_groups_and_a_decay_filter(source, check_moves):
    def build(module, model, schedule):
        params = model.parameters()
        groups = [
            {"params": params[:3], "learning_rate": 0.5, "beta1": 0.5},
            {"params": params[3:]},
        ]
        return module.AdamW(
            schedule,
            parameters=groups,
            weight_decay=0.5,
            apply_decay_param_fun=lambda name: ".b_" not in name,
            grad_clip=nn.ClipGradByGlobalNorm(0.5),
        )

    check_moves(build, source, wave)


@pytest.mark.parametrize(
    "rule", [RowNormalized(), polyopt.Adafactor(), polyopt.Lion()], ids=lambda rule: rule.name
)
def test_rules_with_muon_for_the_matrices(rule, check_moves):
    def build(_, model, schedule):
        rest = [param for param in model.parameters() if param is not model.head.weight]
        muon = {"params": [model.head.weight], "rule": polyopt.Muon(), "learning_rate": 2.0}
        return Optimizer([{"params": rest}, muon], rule, learning_rate=schedule, model=model)

    check_moves(build, None, wave, limit=1e-7)


def test_rescale_grad_is_carried_and_a_native_run_is_flagged():
    model, other = Net(), Net(seed=1)
    optimizer = polyopt_paddle.Momentum(parameters=model.parameters(), rescale_grad=0.25)
    train(model, optimizer, range(3))
    checkpoint = export(model, optimizer)
    assert_identical(train(other, resume(checkpoint, other), [3]), train(model, optimizer, [3]))
    with pytest.raises(CheckpointError, match="loss_scale"):
        resume(replace(checkpoint, framework="mindspore"), other)
    with pytest.warns(MigrationWarning, match="mishandles rescale_grad"):
        export(model, paddle.optimizer.Momentum(parameters=model.parameters(), rescale_grad=0.25))


def test_centralization_acts_on_each_output_of_a_linear_layer():
    layer = nn.Linear(3, 2, bias_attr=False)
    checkpoint = export(layer, Optimizer(layer.parameters(), polyopt.SGD(lr=1.0)))
    checkpoint.groups[0] = replace(
        checkpoint.groups[0], preprocessing=Preprocessing(centralize=True)
    )
    start, grad = values(layer.parameters()), np.array([[1, 2], [2, 4], [6, 9]], np.float32)
    found = run(resume(checkpoint, layer), layer.parameters(), [[grad]])
    assert_identical(found, [start[0] - (grad - grad.mean(axis=0))])


def test_a_checkpoint_has_torchs_names_and_layouts():
    model = nn.LayerDict(
        {
            "square": nn.Linear(4, 4),
            "batch": nn.BatchNorm1D(4),
            "instance": nn.InstanceNorm1D(4),
            "slope": nn.PReLU(),
            "table": nn.Embedding(4, 4),
        }
    )
    optimizer = paddle.optimizer.Momentum(parameters=model.parameters())
    trained = [model["square"].weight, model["table"].weight]
    grad = np.arange(16, dtype=np.float32).reshape(4, 4)
    square, table = run(optimizer, trained, [[grad, grad]])
    checkpoint = export(model, optimizer)
    assert {name: info.role for name, info in checkpoint.tensors.items()} == {
        **dict.fromkeys(["batch.running_mean", "batch.running_var"], "buffer"),
        **{f"{layer}.weight": "parameter" for layer in model},
        **{f"{layer}.bias": "parameter" for layer in ("square", "batch", "instance")},
    }
    names = ["square.weight", "table.weight"]
    assert_identical([checkpoint.weights[name] for name in names], [square.T, table])
    traces = [checkpoint.state[name].arrays["gradient_trace"] for name in names]
    assert_identical(traces, [grad.T, grad])


@pytest.mark.parametrize(
    "linear",
    [
        lambda: nn.Linear(3, 2),
        pytest.param(
            lambda: paddle.compat.nn.Linear(3, 2),
            marks=since("3.3", "paddle.compat.nn.Linear"),
        ),
        lambda: paddle.incubate.nn.FusedLinear(3, 2),
        lambda: paddle.incubate.nn.FusedLinear(3, 2, transpose_weight=True),
    ],
)
def test_every_kind_of_linear_is_saved_as_out_by_in(linear):
    layer = linear()
    checkpoint = export(layer, polyopt_paddle.SGD(parameters=layer.parameters()))
    assert checkpoint.weights["weight"].shape == (2, 3)
    assert checkpoint.tensors["weight"].layer == "linear"


def test_recurrent_and_tied_weights_appear_once():
    def network():
        model = nn.LayerDict({"lstm": nn.LSTM(3, 4), "a": nn.Linear(4, 4), "b": nn.Linear(4, 4)})
        model["b"].weight = model["a"].weight
        return model

    model, other = network(), network()
    optimizer = polyopt_paddle.Adam(parameters=model.parameters())
    steps = gradients(4, [tuple(param.shape) for param in model.parameters()])
    run(optimizer, model.parameters(), steps[:2])
    checkpoint = export(model, optimizer)
    assert checkpoint.tensors["a.weight"].aliases == ("b.weight",)
    assert "lstm.weight_ih_l0" in checkpoint.weights
    assert len(checkpoint.weights) == len(model.parameters())
    found = run(resume(checkpoint, other), other.parameters(), steps[2:])
    assert_identical(found, run(optimizer, model.parameters(), steps[2:]))


def test_state_that_a_native_optimizer_has_loaded_but_not_used_is_exported():
    with new_process():
        model = Net()
        optimizer = paddle.optimizer.Adam(parameters=model.parameters())
        train(model, optimizer, range(3))
    other = Net()
    waiting = paddle.optimizer.Adam(parameters=other.parameters())
    waiting.set_state_dict(through_file(optimizer.state_dict()))
    found, expected = export(other, waiting).state, export(model, optimizer).state
    assert [state.step for state in found.values()] == [3] * 7
    assert_identical(found["square.weight"].arrays, expected["square.weight"].arrays)


def test_restoring_an_unstarted_run_resets_a_native_optimizer():
    model = Net()
    optimizer = paddle.optimizer.Adam(parameters=model.parameters(), use_multi_tensor=True)
    checkpoint = export(model, optimizer)
    expected = train(model, optimizer, range(3))
    restore(checkpoint, model, optimizer)
    assert_identical(train(model, optimizer, range(3)), expected)


def clipped_adam(params, **options):
    settings = {"learning_rate": wave(), "grad_clip": nn.ClipGradByGlobalNorm(1.0)} | options
    return polyopt_paddle.Adam(parameters=params, **settings)


def past_schedule():
    schedule = wave()
    schedule.step(9)
    return schedule


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda p: clipped_adam(p, beta1=0.5), "betas"),
        (lambda p: clipped_adam(p, grad_clip=None), "clipping"),
        (lambda p: clipped_adam([{"params": p[:2]}, {"params": p[2:]}]), "norm"),
        (lambda p: clipped_adam(p, weight_decay=L1Decay(0.1)), "penalties"),
        (lambda p: clipped_adam(p[1:]), "table.weight"),
        (lambda p: clipped_adam(p, learning_rate=past_schedule()), "cannot be wound back"),
        (lambda p: paddle.optimizer.LBFGS(parameters=p), "not known"),
    ],
)
def test_an_optimizer_that_differs_is_refused_and_nothing_changes(build, message):
    model, other = Net(), Net(seed=1)
    optimizer = clipped_adam(model.parameters())
    train(model, optimizer, range(3))
    with pytest.raises(CheckpointError, match=message):
        restore(export(model, optimizer), other, build(other.parameters()))
    assert_identical(values(other.parameters()), other.first_weights(seed=1))


def test_a_schedule_that_is_lost_or_differs_is_reported():
    model = Net()
    optimizer = polyopt_paddle.Adam(wave(), parameters=model.parameters())
    train(model, optimizer, range(3))
    checkpoint = export(model, optimizer, scheduler=optimizer._learning_rate)
    with pytest.warns(MigrationWarning, match="had a schedule"):
        assert resume(checkpoint, model).rule.lr == optimizer.get_lr()
    with pytest.warns(MigrationWarning, match="Check the schedule"):
        resume(checkpoint, model, learning_rate=wave(0.5))
    with pytest.warns(MigrationWarning, match="forgets its best metric"):
        plateau = resume(checkpoint, model, learning_rate=lr.ReduceOnPlateau(1.0))
    assert plateau.get_lr() == optimizer.get_lr()
    assert (
        resume(replace(checkpoint, schedule_position=None), model, learning_rate=0.5).rule.lr == 0.5
    )
    with pytest.raises(ValueError, match="not this optimizer's"):
        export(model, optimizer, scheduler=wave())
