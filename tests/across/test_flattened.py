"""torch's flattened optimizer state dicts give the run that was never interrupted."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

import polyopt
import polyopt_torch
from command_line import polyopt as command

pytestmark = [
    pytest.mark.usefixtures("in_a_new_folder"),
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
    pytest.mark.filterwarnings("ignore::polyopt.MigrationWarning"),
]
FLAT = StateDictOptions(flatten_optimizer_state_dict=True)


def network(seed=0):
    """Its layers have equal shapes, so only their names can tell them apart."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(5, 5), nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5)))


def groups(model):
    """The first two have equal options, and none is in the model's order."""
    first, (second, third) = model
    return [
        {"params": [third.weight]},
        {"params": [first.weight]},
        {"params": [third.bias, first.bias], "lr": 0.02, "weight_decay": 0.0},
        {"params": [second.weight, second.bias], "lr": 0.003},
    ]


OPTIMIZERS = {
    "AdamW": lambda x: torch.optim.AdamW(x, 0.01, (0.8, 0.9), weight_decay=0.1, amsgrad=True),
    "SGD without state": lambda x: torch.optim.SGD(x, 0.01, weight_decay=0.1),
    "a drop-in": lambda x: polyopt_torch.NAdam(x, 0.01, weight_decay=0.1),
    "Lion": lambda x: polyopt_torch.Optimizer(x, polyopt.Lion(lr=0.01, weight_decay=0.1)),
    "int8": lambda x: polyopt_torch.Optimizer(x, polyopt.AdamW(lr=0.01), state_dtype="int8"),
    "schedule-free": lambda x: polyopt_torch.Optimizer(x, polyopt.ScheduleFreeAdamW(lr=0.01)),
}


def train(model, optimizer, steps):
    for step in steps:
        model(torch.randn(4, 5, generator=torch.manual_seed(step))).square().sum().backward()
        if step == 1:
            model[0].bias.grad = None  # So the members of one group have different counts.
        optimizer.step()
        optimizer.zero_grad()
    return nn.utils.parameters_to_vector(model.parameters()).detach().clone()


def flattened(make=OPTIMIZERS["AdamW"]):
    model = network()
    optimizer = make(groups(model))
    train(model, optimizer, range(3))
    return model, optimizer, *get_state_dict(model, optimizer, options=FLAT)


def saved(form, weights, state, **more):
    if form == "torchtitan":
        dcp.save({**weights, "optimizer": state, **more}, checkpoint_id="step-3")
        return ["step-3"]
    if form == "one file":
        torch.save({"model": weights, "optimizer": state, **more}, "run.pt")
        return ["run.pt"]
    torch.save(weights, "model.pt")
    torch.save(state, "optimizer.pt")
    return ["model.pt", "optimizer.pt"]


@pytest.mark.parametrize("form", ["torchtitan", "one file", "two files"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_run_continues_unchanged(name, form):
    model, optimizer, weights, state = flattened(OPTIMIZERS[name])
    files, start = saved(form, weights, state), train(model, optimizer, [])
    command("convert", *files, "--to", "torch", "-o", "out")
    runs = polyopt.load(*files), polyopt.load("out")
    expected = train(model, optimizer, range(3, 7))
    for run in runs:
        other = network(seed=1)
        found = train(other, polyopt_torch.resume(run, other), range(3, 7))
        assert (found - expected).norm() < 1e-5 * (expected - start).norm()


def test_each_group_keeps_its_own_schedule_where_equal_groups_merge():
    model, optimizer, *_ = flattened()
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, min_lr=[0, 0, 1e-3, 2e-3])
    scheduler.step(1.0)
    weights, state = get_state_dict(model, optimizer, options=FLAT)
    run = polyopt.load(*saved("torchtitan", weights, state, lr_scheduler=scheduler.state_dict()))
    assert [(x.base_lr, x.schedule.min_lr) for x in run.groups] == [
        (0.01, 0),
        (0.02, 1e-3),
        (0.003, 2e-3),
    ]


def test_state_without_its_group_is_refused():
    *_, weights, state = flattened()
    state = {key: x for key, x in state.items() if not key.startswith("param_groups.0.bias")}
    with pytest.raises(polyopt.CheckpointError, match=r"'state\.0\.bias\.step', but no 'param_gr"):
        polyopt.load(*saved("one file", weights, state))


def test_a_layer_called_param_groups_is_no_optimizer():
    model = nn.ModuleDict({"param_groups": network(), "state": nn.Linear(2, 3)})
    torch.save(model.state_dict(), "model.pt")
    assert list(polyopt.load("model.pt", drop_optimizer=True).weights) == list(model.state_dict())
