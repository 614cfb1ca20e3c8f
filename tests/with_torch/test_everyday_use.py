"""What training scripts and wrappers do to an optimizer between steps."""

import copy

import pytest
import torch
from torch.testing._internal import common_optimizers as database
from torch_runs import (
    SETTINGS,
    assert_close_runs,
    assert_same,
    assert_same_runs,
    copies,
    parameters,
    parameters_of,
    through_a_file,
    train,
)

import polyopt
import polyopt_torch
from polyopt import CheckpointError
from polyopt_torch import Optimizer

BUILDERS = {
    "drop-in": lambda params: polyopt_torch.AdamW(params, lr=0.02),
    "Optimizer": lambda params: Optimizer(params, polyopt.AdamW(lr=0.02)),
}
both_kinds = pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)
WITH_FLAGS = [name for name in SETTINGS if name not in ("Adafactor", "Muon", "SparseAdam")][:-1]


def assert_like_native(script, build):
    expected = script(lambda params: torch.optim.AdamW(params, lr=0.02))
    assert_close_runs(script(build), expected, parameters())


@both_kinds
def test_edits_to_the_dictionaries_that_were_passed_reach_the_step(build):
    def script(build):
        params = parameters()
        groups = [{"params": params[:2], "lr": 0.01}, {"params": params[2:]}]
        optimizer = train(build(groups), 3, schedule=False)
        groups[0]["lr"] *= 5
        groups[1]["weight_decay"] = 0.7
        train(optimizer, 6, 3, schedule=False)
        optimizer.param_groups[0]["lr"] = 0.03
        return train(optimizer, 9, 6, schedule=False)

    assert_like_native(script, build)


def test_dictionaries_can_serve_a_second_optimizer():
    groups = [{"params": parameters()}]
    Optimizer(groups, polyopt.AdamW())
    assert Optimizer(groups, polyopt.Lion()).rule == polyopt.Lion()


@pytest.mark.parametrize(
    "rule", [polyopt.AdamW(weight_decay=0.5), polyopt.Adam(), polyopt.Lamb(), polyopt.AdamW(lr=1)]
)
@pytest.mark.parametrize("renew", [lambda each: each, copy.deepcopy])
def test_replacing_a_groups_rule_is_refused(rule, renew):
    optimizer = renew(train(Optimizer(parameters(), polyopt.AdamW()), 2))
    before = copies(parameters_of(optimizer))
    optimizer.param_groups[0]["rule"] = rule
    with pytest.raises(ValueError, match=r"'rule' of group 0 was replaced.*set\(group=0"):
        train(optimizer, 3, 2)
    assert_same(parameters_of(optimizer), before)
    optimizer.param_groups[0]["rule"] = polyopt.AdamW()
    assert_same_runs(train(optimizer, 4, 2), train(Optimizer(parameters(), polyopt.AdamW()), 4))


def test_a_copy_of_a_group_cannot_bring_another_rule():
    optimizer = Optimizer(parameters(), polyopt.AdamW())
    optimizer.param_groups[0] = optimizer.param_groups[0] | {"rule": polyopt.Adam()}
    with pytest.raises(ValueError, match="'rule' of group 0 was replaced"):
        optimizer.step()


def test_an_option_can_be_set_from_a_tensor():
    optimizer = Optimizer(parameters(), polyopt.Adafactor())
    optimizer.set(global_norm=torch.nn.utils.get_total_norm([torch.tensor([3.0, 4.0])]))
    assert optimizer.rule == polyopt.Adafactor(global_norm=5.0)


@both_kinds
def test_a_wrappers_keys_may_be_arguments_of_other_classes(build):
    def script(build):
        first = train(build(parameters()), 3)
        first.param_groups[0].update(rho=0.05, alpha=0.5, momentum=0.9)
        second = build(copies(parameters_of(first)))
        second.load_state_dict(through_a_file(first.state_dict()))
        assert second.param_groups[0]["rho"] == 0.05
        return train(second, 6, 3)

    assert_like_native(script, build)


def test_no_class_loads_anothers_groups():
    names = [name for name in SETTINGS if name != "AdamW" and hasattr(torch.optim, name)]
    for saver in names:
        saved = train(getattr(torch.optim, saver)(parameters([(3, 2)])), 1).state_dict()
        for loader in set(names) - {saver}:
            with pytest.raises(
                CheckpointError, match=f"is not one of {loader}|must have the entries"
            ):
                getattr(polyopt_torch, loader)(parameters([(3, 2)])).load_state_dict(saved)


@both_kinds
def test_state_moved_through_its_data_attribute_goes_on_counting(build):
    def script(build):
        optimizer = train(build(parameters()), 3)
        for entry in optimizer.state.values():
            for value in entry.values():
                value.data = value.data.clone()
        train(optimizer, 6, 3)
        entry["exp_avg"] = torch.zeros_like(entry["exp_avg"])
        return train(optimizer, 9, 6)

    assert_like_native(script, build)


def test_adagrad_takes_frozen_integer_parameters():
    def run(saver, loader):
        model = torch.nn.Linear(3, 2, bias=False)
        model.weight.data.fill_(0.5)
        model.codes = torch.nn.Parameter(torch.ones(4, dtype=torch.int8), requires_grad=False)
        optimizer = saver(model.parameters())
        for _ in range(3):
            model(torch.arange(3.0)).square().sum().backward()
            optimizer.step()
            saved, checkpoint = optimizer.state_dict(), polyopt_torch.export(model, optimizer)
            optimizer = loader(model.parameters())
            optimizer.load_state_dict(through_a_file(saved))
            polyopt_torch.restore(checkpoint, model, optimizer)
        return model.weight, optimizer.state_dict()["state"]

    ours, native = polyopt_torch.Adagrad, torch.optim.Adagrad
    for pair in ((ours, ours), (ours, native), (native, ours)):
        torch.testing.assert_close(run(*pair), run(native, native))


@pytest.mark.parametrize("name", WITH_FLAGS)
def test_a_differentiable_step_gives_the_native_hypergradient(name):
    def run(module):
        start = torch.linspace(0.5, 2, 4, requires_grad=True)
        param, calls = start.clone(), []
        param.retain_grad()
        optimizer = getattr(module, name)([param], lr=0.1, differentiable=True)
        optimizer.register_step_post_hook(lambda *_: calls.append(None))
        param.grad = start**3
        optimizer.step()
        assert len(calls) == 1
        return param, torch.autograd.grad(param.sum(), start), optimizer.state_dict()["state"]

    expected = run(torch.optim)
    assert_same(run(polyopt_torch), expected)


@pytest.mark.parametrize("name", WITH_FLAGS)
def test_the_differentiable_configurations_of_torchs_database(name):
    (info,) = [each for each in database.optim_db if each.optim_cls.__name__ == name]
    inputs = database._get_optim_inputs_including_global_cliquey_kwargs("cpu", torch.float64, info)
    chosen = [each.kwargs for each in inputs if each.kwargs.get("differentiable")]
    assert chosen
    for settings in chosen:
        ours, native = (
            train(cls([each.detach() for each in parameters()], **settings), 3, schedule=False)
            for cls in (getattr(polyopt_torch, name), info.optim_cls)
        )
        assert_same_runs(ours, native)
