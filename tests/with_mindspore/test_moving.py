"""`export`, `resume` and `restore`, with our optimizers and MindSpore's own."""

import mindspore
import numpy as np
import pytest
from mindspore import mint, nn, ops
from mindspore.experimental import optim as experimental
from ms_runs import RULES, Net, assert_same, rates, run, saved, through_file, value, values

import polyopt
import polyopt_mindspore
import problems
from polyopt import CheckpointError, MigrationWarning
from polyopt_mindspore import Optimizer, export, restore, resume

START = values(Net().trainable_params())
GRADIENTS = problems.gradients(16, [each.shape for each in START])
EARLY, LATE = GRADIENTS[:8], GRADIENTS[8:]
LIST = rates(0.05, 16)


def weights(model):
    return values(model.trainable_params())


def moved(model, optimizer, folder, **options):
    export(model, optimizer, **options).save(folder / "run.safetensors")
    return polyopt.load(folder / "run.safetensors")


@pytest.mark.parametrize("name", [name for name in RULES if "Muon" not in name])
def test_every_rule_resumes_exactly(name, tmp_path):
    model, other = Net(), Net(seed=1)
    optimizer = Optimizer(model.trainable_params(), RULES[name], learning_rate=LIST)
    run(optimizer, EARLY)
    ops.assign(model.norm.moving_mean, ops.ones(2))
    checkpoint = moved(model, optimizer, tmp_path)
    run(resume(checkpoint, other, learning_rate=LIST, rules=[problems.RowNormalized]), LATE)
    run(optimizer, LATE)
    assert_same(values(other.get_parameters()), values(model.get_parameters()))


DECAY = {"weight_decay": 0.1}
NN = {
    "SGD": DECAY | {"momentum": 0.9, "dampening": 0.2, "loss_scale": 3.0},
    "Momentum": {"momentum": 0.9},
    "Adagrad": DECAY,
    "Adadelta": {"epsilon": 1e-2},
    "Adam": DECAY | {"use_amsgrad": True, "beta2": 0.9},
    "LazyAdam": {"beta2": 0.9},
    "AdamWeightDecay": DECAY | {"beta2": 0.9},
    "AdaMax": DECAY,
    "RMSProp": {"centered": True, "momentum": 0.5},
    "AdaFactor": DECAY | {"relative_step": False},
    "FTRL": {"l2": 0.1, "learning_rate": 0.05},
    "ASGD": {"t0": 3.0},
    "Rprop": {},
    "ProximalAdagrad": {"l1": 0.01},
}
EXPERIMENTAL = {
    "SGD": DECAY | {"momentum": 0.9, "dampening": 0.2, "maximize": True},
    "Adam": DECAY | {"eps": 1e-3, "betas": (0.8, 0.9), "maximize": True},
    "AdamW": {"eps": 1e-3, "betas": (0.8, 0.9), "amsgrad": True},
    "Adamax": DECAY | {"eps": 1e-3},
    "NAdam": DECAY | {"betas": (0.8, 0.9)},
    "RAdam": DECAY | {"betas": (0.8, 0.9)},
    "Adagrad": DECAY | {"lr_decay": 0.1, "initial_accumulator_value": 0.1, "eps": 1e-2},
    "Adadelta": DECAY | {"eps": 1e-2},
    "RMSprop": DECAY | {"centered": True, "momentum": 0.5, "eps": 1e-3},
    "ASGD": DECAY | {"t0": 3.0, "lambd": 0.01},
    "Rprop": {},
}


def native_class(module, name):
    if module is experimental:
        return lambda params: getattr(module, name)(params, lr=0.05, **EXPERIMENTAL[name])
    return lambda params: getattr(module, name)(params, **{"learning_rate": LIST} | NN[name])


@pytest.mark.filterwarnings("error::polyopt.MigrationWarning")
@pytest.mark.parametrize(
    ("module", "name"),
    [(nn, name) for name in NN] + [(experimental, name) for name in EXPERIMENTAL],
    ids=lambda each: getattr(each, "__name__", each),
)
@pytest.mark.slow(keep=7)
def test_native_state_is_read_and_written(module, name, tmp_path):
    """The run goes from the native class to ours and back, and ends where the native one does."""
    model, second, third = Net(), Net(seed=1), Net(seed=2)
    native, again = (native_class(module, name)(each.trainable_params()) for each in (model, third))
    run(native, GRADIENTS[:6])
    schedule = LIST if getattr(native, "dynamic_lr", False) else None
    ours = resume(moved(model, native, tmp_path), second, learning_rate=schedule)
    run(ours, GRADIENTS[6:11])
    restore(moved(second, ours, tmp_path), third, again)
    run(again, GRADIENTS[11:])
    run(native, GRADIENTS[6:])
    assert problems.drift(weights(third), weights(model), START) < 1e-5
    found = saved(again)
    for key, expected in saved(native).items():
        assert problems.drift([found[key]], [expected]) < 1e-5, key


def test_an_experimental_scheduler_moves_with_its_optimizer(tmp_path):
    runs = []
    for seed in (0, 1):
        model = Net(seed)
        params = model.trainable_params()
        optimizer = experimental.AdamW([{"params": params[:2], "lr": 0.1}, {"params": params[2:]}])
        runs.append((model, optimizer, experimental.lr_scheduler.StepLR(optimizer, 3, 0.5)))

    def train(optimizer, scheduler, gradients):
        for grads in gradients:
            run(optimizer, [grads])
            scheduler.step()

    (model, optimizer, scheduler), second = runs
    train(optimizer, scheduler, EARLY)
    checkpoint = moved(model, optimizer, tmp_path, scheduler=scheduler)
    assert [group.base_lr for group in checkpoint.groups] == [0.1, 0.001]
    restore(checkpoint, *second[:2], scheduler=second[2])
    for _, *each in runs:
        train(*each, LATE)
    assert_same(weights(second[0]), weights(model))


def test_a_number_put_into_an_experimental_group_is_its_learning_rate():
    model, other = Net(), Net()
    first, second = (experimental.Adam(each.trainable_params()) for each in (model, other))
    first.param_groups[0]["lr"], second.param_groups[0]["lr"] = 0.25, 0.5
    restore(export(model, first), other, second)
    assert second.param_groups[0]["lr"] == 0.25


def test_groups_schedules_loss_scale_and_centralization_move(tmp_path):
    def make(model):
        params = model.trainable_params()
        groups = [
            {"params": params[3:], "weight_decay": 0.1, "grad_centralization": True},
            {"params": params[:3], "lr": nn.ExponentialDecayLR(0.01, 0.5, 4)},
            {"order_params": params},
        ]
        return polyopt_mindspore.Adam(groups, nn.ExponentialDecayLR(0.04, 0.5, 4), loss_scale=6.0)

    models = [Net(seed) for seed in range(3)]
    first, third = make(models[0]), make(models[2])
    run(first, EARLY)
    checkpoint = moved(models[0], first, tmp_path)
    second = resume(checkpoint, models[1], learning_rate=nn.ExponentialDecayLR(0.04, 0.5, 4))
    restore(checkpoint, models[2], third)
    for optimizer in (first, second, third):
        run(optimizer, LATE)
    assert problems.drift(weights(models[1]), weights(models[0]), START) < 1e-6
    assert_same(saved(third), saved(first))


def test_a_run_that_does_not_fit_changes_nothing():
    model, other = Net(), Net(seed=1)
    source = Optimizer(model.trainable_params(), polyopt.AdamW())
    run(source, EARLY)
    target = nn.AdamWeightDecay(other.trainable_params(), eps=1e-8, weight_decay=0.01)
    before = saved(target)
    with pytest.raises(CheckpointError, match="bias_correction"):
        restore(export(model, source), other, target)
    assert_same(saved(target), before)
    with pytest.raises(CheckpointError, match="is not known"):
        export(model, type("Mine", (nn.Adam,), {})(model.trainable_params()))


def test_restore_fixes_an_optimizer_that_was_given_a_wrong_file(tmp_path):
    model, other = Net(), Net(seed=1)
    source, target = (polyopt_mindspore.Adam(each.trainable_params()) for each in (model, other))
    run(source, EARLY)
    mindspore.load_param_into_net(target, through_file(nn.SGD(Net().trainable_params()), tmp_path))
    restore(export(model, source), other, target)
    for optimizer in (source, target):
        run(optimizer, LATE)
    assert_same(saved(target), saved(source))


@pytest.mark.parametrize(
    ("name", "arguments", "group", "message"),
    [
        ("Momentum", {"learning_rate": 0.1, "momentum": 0.9, "use_nesterov": True}, {}, "nesterov"),
        ("Adam", {"use_nesterov": True, "use_amsgrad": True}, {}, "nesterov"),
        ("AdaFactor", {}, {"weight_decay": 0.1}, "weight_decay"),
        ("AdamWeightDecay", {}, {"grad_centralization": True}, "grad_centralization"),
    ],
)
def test_export_says_what_the_native_class_ignored(name, arguments, group, message):
    model = Net()
    native = getattr(nn, name)([{"params": model.trainable_params(), **group}], **arguments)
    with pytest.warns(MigrationWarning, match=message):
        export(model, native)


def test_layers_get_torchs_names_and_shapes():
    def make():
        layers = [nn.Embedding(5, 3), nn.LayerNorm([3]), nn.Conv1d(2, 4, 3), nn.BatchNorm3d(2)]
        return nn.SequentialCell([*layers, nn.PReLU(2), mint.nn.Linear(3, 2)])

    model, other = make(), make()
    optimizer = polyopt_mindspore.Adam(model.trainable_params())
    run(optimizer, problems.gradients(2, [each.shape for each in optimizer.parameters]))
    checkpoint = export(model, optimizer)
    assert {name: each.shape for name, each in checkpoint.weights.items()} == {
        "0.weight": (5, 3),
        **dict.fromkeys(["1.weight", "1.bias"], (3,)),
        "2.weight": (4, 2, 3),
        **dict.fromkeys(["3.weight", "3.bias", "3.running_mean", "3.running_var"], (2,)),
        "4.weight": (2,),
        "5.weight": (2, 3),
        "5.bias": (2,),
    }
    found = saved(resume(checkpoint, other))
    np.testing.assert_equal(found["moment2.2.weight"], value(optimizer.moment2[3]))
