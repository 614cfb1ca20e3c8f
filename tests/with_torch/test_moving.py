"""Export a run, and resume or restore it."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.optim import lr_scheduler as lrs
from torch_runs import (
    RULES,
    SETTINGS,
    assert_close_runs,
    assert_same,
    assert_same_runs,
    drift,
    drop_in_class,
    native_class,
    parameters,
    parameters_of,
    rule_id,
    shapes_for,
    skeleton,
    train,
)
from transformers.pytorch_utils import Conv1D

import polyopt
import polyopt_torch
import problems
from polyopt import CheckpointError, MigrationWarning
from polyopt_torch import Optimizer, export, restore, resume

pytestmark = pytest.mark.filterwarnings("error::polyopt.MigrationWarning")


def plain_model(name="", dtype=torch.float32):
    return nn.ParameterList(parameters(shapes_for(name), dtype))


def network(seed):
    torch.manual_seed(seed)
    layers = [nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.Flatten(), nn.Linear(8, 8), nn.Linear(8, 8)]
    layers[4].weight = layers[3].weight
    layers[0].bias.requires_grad_(False)
    return nn.Sequential(*layers)


def fit(model, optimizer, steps, scheduler=None):
    for step in steps:
        optimizer.zero_grad()
        model(torch.arange(24.0).mul(step + 1).sin().reshape(3, 2, 4)).sin().sum().backward()
        optimizer.step()
        if scheduler:
            scheduler.step()


def grouped(model):
    return [
        {"params": [each for each in model.parameters() if each.ndim > 1], "weight_decay": 0.3},
        {"params": [each for each in model.parameters() if each.ndim == 1], "lr": 0.03},
    ]


@pytest.fixture
def saved(tmp_path):
    def through_a_file(*arguments, **keywords):
        export(*arguments, **keywords).save(tmp_path / "run.safetensors")
        return polyopt.load(tmp_path / "run.safetensors")

    return through_a_file


@pytest.mark.parametrize("rule", RULES, ids=rule_id)
def test_every_rule_resumes_exactly(rule, saved):
    model = plain_model(rule.name)
    first = train(Optimizer(model.parameters(), rule), 7, schedule=False)
    second = resume(saved(model, first), plain_model(rule.name), rules=[problems.RowNormalized])
    assert_same_runs(train(second, 12, 7), train(first, 12, 7))


@pytest.mark.parametrize("name", SETTINGS)
def test_a_native_run_resumes(name, saved):
    model = plain_model(name)
    native = train(native_class(name)(model.parameters(), **SETTINGS[name][0]), 7, schedule=False)
    ours = train(
        resume(saved(model, native), plain_model(name)), 14, 7, sparse=name == "SparseAdam"
    )
    train(native, 14, 7)
    assert drift(parameters_of(ours), parameters_of(native), parameters(shapes_for(name))) < 1e-5


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("order", [1, -1], ids=["into-ours", "into-native"])
def test_restore_fills_an_optimizer_that_has_stepped(name, order, saved):
    models = plain_model(name), plain_model(name)
    first, second = (
        train(pick(name)(model.parameters(), **SETTINGS[name][0]), steps, schedule=False)
        for pick, model, steps in zip(
            (native_class, drop_in_class)[::order], models, (7, 2), strict=True
        )
    )
    restore(saved(models[0], first), models[1], second)
    assert_same_runs(second, first)
    assert skeleton(second.state_dict()) == skeleton(first.state_dict())
    assert_close_runs(train(second, 14, 7), train(first, 14, 7), parameters(shapes_for(name)))


SCHEDULES = {
    "cosine": lambda opt: lrs.CosineAnnealingLR(opt, 20),
    "one cycle": lambda opt: lrs.OneCycleLR(opt, [0.05, 0.02], total_steps=20),
    "sequence": lambda opt: lrs.SequentialLR(opt, [lrs.LinearLR(opt), lrs.StepLR(opt, 2)], [4]),
    "chain": lambda opt: lrs.ChainedScheduler([lrs.LinearLR(opt), lrs.ExponentialLR(opt, 0.9)]),
    "restarts": lambda opt: lrs.CosineAnnealingWarmRestarts(opt, 2, 2),
}


@pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)
def test_buffers_groups_ties_and_the_schedule_are_carried(schedule, saved):
    model, resumed_model, restored_model = map(network, range(3))
    first, restored = (polyopt_torch.AdamW(grouped(each)) for each in (model, restored_model))
    scheduler, restored_scheduler = schedule(first), schedule(restored)
    fit(model, first, range(7), scheduler)
    checkpoint = saved(model, first, scheduler=scheduler)
    fit(model, first, range(7, 12), scheduler)

    resumed = resume(checkpoint, resumed_model, scheduler=schedule)
    fit(resumed_model, resumed, range(7, 12), resumed.scheduler)
    assert_same(resumed_model.state_dict(), model.state_dict())
    restore(checkpoint, restored_model, restored, scheduler=restored_scheduler)
    fit(restored_model, restored, range(7, 12), restored_scheduler)
    assert_same(restored_model.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("schedule", "message"),
    [(None, "had a schedule"), (lambda opt: lrs.StepLR(opt, 1), "Check the schedule")],
)
def test_a_missing_or_different_schedule_is_reported(schedule, message):
    model = network(0)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = lrs.LambdaLR(optimizer, lambda at: 1 / (1 + at))
    fit(model, optimizer, range(3), scheduler)
    with pytest.warns(MigrationWarning, match=message):
        resume(export(model, optimizer, scheduler=scheduler), network(1), scheduler=schedule)


def test_a_schedule_that_export_was_not_given_is_reported():
    model = network(0)
    optimizer = torch.optim.AdamW(model.parameters())
    fit(model, optimizer, range(3), SCHEDULES["cosine"](optimizer))
    with pytest.warns(MigrationWarning, match="no position .* `export` as scheduler="):
        resume(export(model, optimizer), network(1), scheduler=SCHEDULES["cosine"])


def test_restore_matches_by_name_not_by_order():
    model, other = network(0), network(1)
    first = polyopt_torch.Adam(model.parameters())
    second = torch.optim.Adam(list(other.parameters())[::-1])
    fit(model, first, range(3))
    restore(export(model, first), other, second)
    for one, another in zip(model.parameters(), other.parameters(), strict=True):
        assert_same(second.state.get(another), first.state.get(one))


def test_wrappers_do_not_appear_in_names():
    model = network(0)
    optimizer = polyopt_torch.Adam(model.parameters())
    names = export(model, optimizer).weights.keys()
    model[0], model[3] = torch.compile(model[0], backend="eager"), checkpoint_wrapper(model[3])
    assert export(nn.DataParallel(model), optimizer).weights.keys() == names


def test_hugging_faces_transposed_layer_is_recognised():
    model = nn.Sequential(Conv1D(3, 3), nn.Linear(3, 3), nn.Embedding(3, 3))
    tensors = export(model, polyopt_torch.Adam(model.parameters())).tensors
    assert [tensors[f"{at}.weight"].layer for at in range(3)] == ["in-out", "linear", "embedding"]


def test_master_weights_and_eval_mode_are_carried(saved):
    model = plain_model(dtype=torch.bfloat16)
    first = Optimizer(model.parameters(), polyopt.ScheduleFreeAdamW(), master_weights=True)
    train(first, 5, schedule=False).eval()
    second = resume(saved(model, first), plain_model(dtype=torch.bfloat16))
    for optimizer in (first, second):
        optimizer.train()
    assert_same_runs(train(second, 9, 5), train(first, 9, 5))


def test_complex_weights_are_carried(saved):
    model, other = (nn.Linear(3, 2, dtype=torch.complex64) for _ in range(2))
    first = torch.optim.Adam(model.parameters())
    model(torch.ones(3, dtype=torch.complex64)).abs().sum().backward()
    first.step()
    assert_same_runs(resume(saved(model, first), other), first)


def test_a_checkpoint_does_not_change_as_training_goes_on():
    model = plain_model()
    optimizer = train(polyopt_torch.Adam(model.parameters()), 3)
    checkpoint, before = export(model, optimizer), copy.deepcopy(optimizer)
    train(optimizer, 5, 3)
    assert_same_runs(resume(checkpoint, plain_model()), before)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda params: torch.optim.Adam(params, eps=0.1), "trained with eps=1e-08"),
        (polyopt_torch.RAdam, "trained with rule='Adam'"),
        (lambda params: polyopt_torch.Adam(params[1:]), "Only in the saved run: '0'"),
        (torch.optim.LBFGS, "LBFGS is not known"),
    ],
)
def test_an_optimizer_that_differs_is_refused_and_the_model_left_alone(build, message):
    model, other = plain_model(), plain_model()
    checkpoint = export(model, train(torch.optim.Adam(model.parameters()), 3))
    with pytest.raises(CheckpointError, match=message):
        restore(checkpoint, other, build(list(other)))
    assert_same(list(other), parameters())
