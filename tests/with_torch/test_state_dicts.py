"""Saving and loading `Optimizer`, and loading what does not fit."""

import copy
import json
import pickle
from pathlib import Path

import pytest
import torch
from torch_runs import (
    RULES,
    SETTINGS,
    assert_close_runs,
    assert_same,
    assert_same_runs,
    copies,
    drop_in_class,
    native_class,
    parameters,
    parameters_of,
    require_arguments,
    rule_id,
    shapes_for,
    skeleton,
    through_a_file,
    train,
)

import polyopt
import polyopt_torch
from polyopt import CheckpointError
from polyopt_torch import Optimizer

NATIVE_TWINS = [name for name in SETTINGS if name != "SparseAdam"]


def loaded(optimizer, source):
    optimizer.load_state_dict(through_a_file(source.state_dict()))
    return optimizer


@pytest.mark.parametrize("rule", RULES, ids=rule_id)
def test_every_rule_resumes_exactly(rule):
    first = train(Optimizer(parameters(shapes_for(rule.name)), rule), 7)
    second = loaded(Optimizer(copies(parameters_of(first)), type(rule)()), first)
    assert second.rule == first.rule
    assert_same_runs(train(second, 12, 7), train(first, 12, 7))


@pytest.mark.parametrize("name", NATIVE_TWINS)
def test_the_native_class_and_the_rule_resume_from_each_other(name):
    settings, start = SETTINGS[name][0], parameters(shapes_for(name))
    rule = drop_in_class(name)(start, **settings).rule
    first = train(Optimizer(copies(start), rule), 10)
    second = train(loaded(native_class(name)(copies(parameters_of(first))), first), 20, 10)
    third = train(loaded(Optimizer(copies(parameters_of(second)), rule), second), 30, 20)
    assert_close_runs(third, train(first, 30, 10), start)


def test_an_lr_changed_under_the_native_class_wins_over_our_stale_entry():
    native = loaded(
        torch.optim.Adam(parameters()), train(Optimizer(parameters(), polyopt.Adam()), 2)
    )
    native.param_groups[0].update(lr=0.5, betas=(0.1, 0.2))
    found = loaded(Optimizer(parameters(), polyopt.Adam()), native)
    assert found.rule == polyopt.Adam(lr=0.5, betas=(0.1, 0.2))


def test_no_native_class_takes_the_state_of_another_update():
    ours = train(Optimizer(parameters(), polyopt.Adam(eps_before_correction=True)), 2)
    assert ours.state_dict()["state"][0].keys() == {"step", "first_moment", "second_moment"}
    with pytest.raises(CheckpointError):
        loaded(polyopt_torch.Adam(parameters()), ours)
    with pytest.raises(CheckpointError, match="no native class implements the update"):
        loaded(ours, train(torch.optim.Adam(parameters()), 2))


def test_eval_mode_is_saved():
    first = train(Optimizer(parameters(), polyopt.ScheduleFreeAdamW()), 5)
    first.eval()
    second = loaded(Optimizer(copies(parameters_of(first)), polyopt.ScheduleFreeAdamW()), first)
    for optimizer in (first, second):
        optimizer.train()
    assert_same_runs(train(second, 8, 5), train(first, 8, 5))


def test_loading_copies():
    first = train(polyopt_torch.Adam(parameters()), 2)
    before = copy.deepcopy(first.state_dict())
    second = polyopt_torch.Adam(parameters())
    second.load_state_dict(first.state_dict())
    train(second, 4, 2)
    assert_same(first.state_dict()["state"], before["state"])


def test_a_checkpoint_of_an_early_torch_loads():
    native = train(torch.optim.AdamW(parameters(), lr=0.02), 5)
    saved = through_a_file(native.state_dict())
    for key in ("maximize", "foreach", "fused", "capturable", "decoupled_weight_decay"):
        saved["param_groups"][0].pop(key, None)
    for entry in saved["state"].values():
        entry["step"] = int(entry["step"])
    params = parameters_of(native)
    ours = [polyopt_torch.AdamW(copies(params)), Optimizer(copies(params), polyopt.AdamW())]
    train(native, 10, 5)
    for optimizer in ours:
        optimizer.load_state_dict(saved)
        assert_close_runs(train(optimizer, 10, 5), native, parameters())


def test_a_run_captured_on_a_gpu_loads():
    saved = train(torch.optim.Adam(parameters()), 2).state_dict()
    saved["param_groups"][0]["capturable"] = True
    ours = polyopt_torch.Adam(parameters())
    ours.load_state_dict(saved)
    assert train(ours, 3, 2).state_dict()["state"][0]["step"] == 3


def test_the_users_own_entries_survive():
    first = train(polyopt_torch.Adam(parameters()), 2)
    first.state[parameters_of(first)[0]]["note"] = "kept"
    first.state["epoch"] = 3
    second = train(loaded(polyopt_torch.Adam(parameters()), first), 3, 2)
    assert (second.state[parameters_of(second)[0]]["note"], second.state["epoch"]) == ("kept", 3)


@pytest.mark.parametrize(
    "build", [torch.optim.Adam, polyopt_torch.Adam, lambda each: Optimizer(each, polyopt.Muon())]
)
def test_frozen_parameters_may_be_quantized(build):
    model = torch.nn.Linear(3, 3)
    model.bias = torch.nn.Parameter(torch.ones(3, dtype=torch.int8), requires_grad=False)
    model.weight.grad = torch.eye(3)
    first = build(model.parameters())
    first.step()
    second = loaded(build(model.parameters()), first)
    third = polyopt_torch.resume(polyopt_torch.export(model, second), model)
    assert_same(third.state[model.weight], first.state[model.weight])


def _last(**changes):
    return lambda saved: saved["state"][3].update(changes)


def _group(**changes):
    return lambda saved: saved["param_groups"][0].update(changes)


def _replaced_by(cls, **settings):
    return lambda saved: saved.update(train(cls(parameters(), **settings), 1).state_dict())


DAMAGE = {
    "shape": (_last(exp_avg=torch.zeros(4, 3, 5, 2)), "'exp_avg' of parameter '3' must be"),
    "type": (_last(exp_avg=torch.zeros(4, 3, 2, 5, dtype=torch.int32)), "but is int32"),
    "text": (_last(exp_avg="none"), "'exp_avg' of parameter '3' must be"),
    "step": (_last(step=torch.tensor(-1.0)), "must be a count of steps"),
    "step as text": (_last(step="many"), "'step' of parameter '3'"),
    "master": (_last(master_param=torch.zeros(4, 3, 2, 5)), "keeps none"),
    "missing entry": (lambda saved: saved["state"][3].pop("exp_avg_sq"), "must have the entries"),
    "no dictionary": (lambda saved: saved["state"].update({3: [1]}), "must be a dictionary"),
    "stray": (lambda saved: saved["state"].update({9: {}}), "in none of its groups"),
    "option": (_group(betas=(0.9, 1.0)), "betas must be"),
    "amsgrad": (_group(amsgrad=True), "max_exp_avg_sq"),
    "missing option": (lambda saved: saved["param_groups"][0].pop("eps"), "lacks 'eps'"),
    "group size": (_group(params=[0, 1, 2]), r"\[4\] parameters, but the saved groups have \[3\]"),
    "whole checkpoint": (lambda saved: saved.pop("state"), "has the keys 'state' and"),
    "RAdam": (_replaced_by(torch.optim.RAdam), "is not one of Adam"),
    "Lamb": (_replaced_by(Optimizer, rule=polyopt.Lamb()), "Lamb|is not one of Adam"),
    "record": (_group(polyopt="{"), "entry is damaged"),
    "later format": (_group(polyopt='{"format": 99}'), "Upgrade polyopt"),
}


@pytest.mark.parametrize(("damage", "message"), DAMAGE.values(), ids=DAMAGE)
@pytest.mark.parametrize(
    "build",
    [polyopt_torch.Adam, lambda params: Optimizer(params, polyopt.Adam())],
    ids=["drop-in", "rule"],
)
def test_what_does_not_fit_changes_nothing(build, damage, message):
    saved = train(torch.optim.Adam(parameters(), lr=0.5), 5).state_dict()
    damage(saved)
    ours, untouched = (train(build(parameters()), 2) for _ in range(2))
    with pytest.raises(CheckpointError, match=message):
        ours.load_state_dict(saved)
    assert skeleton(ours.state_dict()) == skeleton(untouched.state_dict())
    assert_same_runs(train(ours, 4, 2), train(untouched, 4, 2))


def test_adamw_refuses_coupled_decay():
    require_arguments("Adam", ["decoupled_weight_decay"])  # Without it, the two save alike.
    with pytest.raises(CheckpointError, match="coupled weight decay"):
        loaded(polyopt_torch.AdamW(parameters()), torch.optim.Adam(parameters(), weight_decay=0.1))


def test_named_parameters_in_another_order_are_refused():
    named = list(zip("ab", parameters([(3, 3), (3, 3)]), strict=True))
    first = train(polyopt_torch.Adam(named), 2)
    assert first.state_dict()["param_groups"][0]["param_names"] == ["a", "b"]
    with pytest.raises(CheckpointError, match="'b' where the saved one had 'a'"):
        loaded(polyopt_torch.Adam(named[::-1]), first)


def test_a_pickle_of_version_0_1_0_goes_on():
    def build():
        return train(Optimizer(parameters([(2,)]), polyopt.NAdam()), 3)

    found = pickle.loads((Path(__file__).parent / "optimizer_0_1_0.pickle").read_bytes())
    assert_same_runs(train(found, 6, 3), train(build(), 6, 3))


def test_format_1_opens():
    saved = json.loads((Path(__file__).parent / "format_1.json").read_text())
    saved["state"] = {
        int(number): {key: torch.tensor(value) for key, value in entry.items()}
        for number, entry in saved["state"].items()
    }
    rule = polyopt.ScheduleFreeAdamW(lr=0.5, warmup_steps=4)
    expected = train(Optimizer(parameters([(2,)]), rule), 3)
    found = Optimizer(parameters([(2,)]), polyopt.ScheduleFreeAdamW())
    found.load_state_dict(saved)
    assert found.rule == expected.rule
    assert_same(found.state_dict()["state"], expected.state_dict()["state"])
    with pytest.raises(RuntimeError, match="eval mode"):
        found.step()
