"""By default `Optimizer` trains half-precision weights without losing small steps."""

import copy
import json
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch_runs import assert_same, assert_same_runs, parameters, through_a_file, train

import polyopt
import polyopt_torch
from polyopt_torch import Optimizer

RULE = polyopt.AdamW(lr=1e-4, weight_decay=0)
FORMS = {
    "default": {},
    "nearest": {"rounding": "nearest"},
    "masters": {"master_weights": True},
    "stochastic with a seed": {"rounding": "stochastic", "seed": 5},
}


def ones(dtype):
    return nn.Parameter(torch.ones(4096, dtype=dtype))


def distance(optimizer, param, steps=100):
    """Each step is 1e-4, a fortieth of the spacing of bfloat16 below 1."""
    start, param.grad = param.double().mean().item(), torch.ones_like(param)
    for _ in range(steps):
        optimizer.step()
    return start - param.double().mean().item()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("engine", ["fused", "foreach", "eager"])
def test_small_steps_add_up(dtype, engine):
    param = ones(dtype)
    assert distance(Optimizer([param], RULE, engine=engine), param) == pytest.approx(0.01, rel=0.05)


def test_drop_ins_and_nearest_rounding_lose_them_as_torch_does():
    param = ones(torch.bfloat16)
    for optimizer in (
        torch.optim.AdamW([param], lr=1e-4),
        polyopt_torch.AdamW([param], lr=1e-4),
        Optimizer([param], RULE, rounding="nearest"),
        Optimizer([{"params": [param], "rounding": "nearest"}], RULE),
    ):
        assert distance(optimizer, param) == 0


@pytest.mark.parametrize("change", ["cast", "thawed", "added", "copied"])
def test_half_precision_that_comes_later_is_rounded_too(change):
    first, param = ones(torch.float32), ones(torch.float32 if change == "cast" else torch.bfloat16)
    param.requires_grad_(change != "thawed")
    optimizer = Optimizer([first] if change == "added" else [first, param], RULE)
    distance(optimizer, first, 2)
    param.data = param.data.bfloat16()
    param.requires_grad_()
    if change == "added":
        optimizer.add_param_group({"params": [param]})
    if change == "copied":
        optimizer, param = pickle.loads(pickle.dumps((optimizer, param)))
    assert distance(optimizer, param) == pytest.approx(0.01, rel=0.05)


def test_a_float32_run_saves_what_it_would_with_nearest_rounding():
    found, expected = (
        train(Optimizer(parameters(), RULE, **FORMS[x]), 2).state_dict()["param_groups"]
        for x in ("default", "nearest")
    )
    assert found == expected


def model_and_optimizer(settings):
    model = nn.ParameterList(parameters([(70, 64), (9, 9), (33,)], torch.bfloat16))
    return model, Optimizer(model.parameters(), polyopt.AdamW(), **settings)


@pytest.mark.parametrize("settings", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("way", ["state dict", "restore", "resume"])
def test_a_saved_run_keeps_its_form(settings, way, recwarn):
    model, optimizer = model_and_optimizer(settings)
    train(optimizer, 3, schedule=False)
    other, resumed = model_and_optimizer({})
    if way == "state dict":
        other.load_state_dict(model.state_dict())
        resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    elif way == "restore":
        polyopt_torch.restore(polyopt_torch.export(model, optimizer), other, resumed)
    else:
        resumed = polyopt_torch.resume(polyopt_torch.export(model, optimizer), other)
    told = [each for each in recwarn if "goes on rounding" in str(each.message)]
    assert len(told) == (way == "state dict" and settings is FORMS["nearest"])
    assert_same_runs(train(resumed, 6, 3), train(optimizer, 6, 3))


@pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
def test_a_rounding_that_is_given_wins_over_the_saved_one(rounding):
    model = nn.ParameterList([ones(torch.bfloat16)])
    other = "stochastic" if rounding == "nearest" else "nearest"
    optimizer = Optimizer(model.parameters(), RULE, rounding=other)
    distance(optimizer, model[0], 1)
    loaded = Optimizer(model.parameters(), RULE, rounding=rounding)
    loaded.load_state_dict(optimizer.state_dict())
    with torch.no_grad(), pytest.warns() if other == "stochastic" else torch.no_grad():
        resumed = polyopt_torch.resume(
            polyopt_torch.export(model, optimizer), model, rounding=rounding
        )
    for each in (loaded, resumed):
        assert (distance(each, model[0]) > 0.009) == (rounding == "stochastic")


def test_torchs_float32_run_goes_on_in_bfloat16_with_stochastic_rounding():
    wide, param = ones(torch.float32), ones(torch.bfloat16)
    native = torch.optim.AdamW([wide], lr=1e-4, weight_decay=0)
    distance(native, wide, 2)
    optimizer = Optimizer([param], RULE)
    optimizer.load_state_dict(copy.deepcopy(native.state_dict()))
    assert distance(optimizer, param) == pytest.approx(0.01, rel=0.05)


def test_a_sparse_step_still_takes_only_its_rows():
    """A dense copy of this gradient is what an optimizer would run out of memory on."""
    table = nn.Parameter(torch.ones(50_000, 64, dtype=torch.bfloat16))
    optimizer = Optimizer([table], polyopt.SGD(lr=1e-4))
    rows = torch.arange(64)[None]
    table.grad = torch.sparse_coo_tensor(
        rows, torch.ones_like(table[:64]).detach(), table.shape, check_invariants=True
    )
    with torch.profiler.profile(profile_memory=True) as profile:
        optimizer.step()
    assert max(each.cpu_memory_usage for each in profile.events()) < table.nbytes / 10
    for _ in range(99):
        optimizer.step()
    assert 1 - table[:64].double().mean().item() == pytest.approx(0.01, rel=0.05)
    assert_same(table[64:], torch.ones_like(table[64:]))


def test_a_group_rounds_to_nearest_by_itself_and_goes_on_so():
    model = nn.ParameterList([ones(torch.bfloat16), ones(torch.bfloat16)])
    optimizer = Optimizer(
        [{"params": [model[0]], "rounding": "nearest"}, {"params": [model[1]]}], RULE
    )
    for _ in range(2):
        assert distance(optimizer, model[0]) == 0
        assert distance(optimizer, model[1]) == pytest.approx(0.01, rel=0.05)
        optimizer = polyopt_torch.resume(polyopt_torch.export(model, optimizer), model)


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("settings", [FORMS["default"], FORMS["nearest"]], ids=str)
def test_the_conversion_of_a_half_precision_run_is_verified(settings, tmp_path):
    model, optimizer = model_and_optimizer(settings)
    optimizer.set(lr=0.5)
    polyopt_torch.export(model, train(optimizer, 3, schedule=False)).save(
        tmp_path / "run.safetensors"
    )
    report = polyopt.convert(polyopt.load(tmp_path / "run.safetensors"), "torch", tmp_path / "out")
    assert settings.get("rounding", "stochastic") in report["code"]
    command = [sys.executable, "-m", "polyopt", "verify", tmp_path / "out", "--json"]
    found = json.loads(subprocess.check_output(command))
    assert found["verdict"] == "equivalent"
    assert {each["drift"] for each in found["tensors"]} == {0}
