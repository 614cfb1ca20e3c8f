"""What a drop-in shares with its native class besides the update, which conformance/ has."""

import subprocess
import sys

import pytest
import torch
from torch_runs import (
    CASE_IDS,
    CASES,
    HUGGING_FACE,
    SETTINGS,
    assert_close_runs,
    assert_same_runs,
    copies,
    drop_in_class,
    native_class,
    parameters,
    parameters_of,
    require_arguments,
    shapes_for,
    skeleton,
    through_a_file,
    train,
)

import polyopt
import polyopt_torch
from constructors import native_arguments

every_case = pytest.mark.parametrize(("name", "settings"), CASES, ids=CASE_IDS)
every_class = pytest.mark.parametrize("name", SETTINGS)


@every_case
@pytest.mark.parametrize("order", [1, -1], ids=["from-native", "to-native"])
@pytest.mark.slow(keep=3)
def test_one_resumes_from_the_other(name, settings, order):
    require_arguments(name, settings)
    first_class, second_class = (native_class(name), drop_in_class(name))[::order]
    start = parameters(shapes_for(name))
    first = train(first_class(copies(start), **settings), 50)
    second = second_class(copies(parameters_of(first)))
    second.load_state_dict(through_a_file(first.state_dict()))
    assert_same_runs(second, first)
    assert_close_runs(train(second, 60, 50), train(first, 60, 50), start)


@every_case
def test_resuming_is_exact(name, settings):
    require_arguments(name, settings)
    first = train(drop_in_class(name)(parameters(shapes_for(name)), **settings), 5)
    second = drop_in_class(name)(copies(parameters_of(first)))
    second.load_state_dict(through_a_file(first.state_dict()))
    assert_same_runs(train(second, 10, 5), train(first, 10, 5))


@every_case
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.slow(keep=5)
def test_the_state_dict_is_the_native_one(name, settings, dtype):
    require_arguments(name, settings)
    ours, native = (
        pick(name)(parameters(shapes_for(name), dtype), **settings)
        for pick in (drop_in_class, native_class)
    )
    assert skeleton(ours.state_dict()) == skeleton(native.state_dict())
    assert skeleton(train(ours, 2).state_dict()) == skeleton(train(native, 2).state_dict())


@every_class
def test_the_signature_is_the_native_one(name):
    assert native_arguments(drop_in_class(name)) == native_arguments(native_class(name))


@every_class
def test_its_rule_gives_the_same_run(name):
    ours = drop_in_class(name)(parameters(shapes_for(name)), **SETTINGS[name][0])
    group = {"params": parameters(shapes_for(name))}
    group |= {"sparse": "lazy"} if name == "SparseAdam" else {}
    general = polyopt_torch.Optimizer([group], ours.rule)
    train(ours, 10)
    train(general, 10, sparse=name == "SparseAdam")
    torch.testing.assert_close(parameters_of(general), parameters_of(ours), rtol=0, atol=1e-6)


@pytest.mark.parametrize("settings", [{"lr": 0.1}, {"relative_step": False, "warmup_init": True}])
def test_hugging_faces_checks_are_kept(settings):
    for pick in (native_class, drop_in_class):
        with pytest.raises(ValueError, match="relative_step"):
            pick(HUGGING_FACE)(parameters(), **settings)


def test_importing_the_adapter_does_not_import_transformers():
    script = "import sys, polyopt_torch; sys.exit('transformers' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_set_writes_the_native_arguments():
    optimizer = polyopt_torch.transformers.Adafactor(parameters())
    optimizer.set(d=2.0)
    assert optimizer.param_groups[0]["clip_threshold"] == optimizer.rule.d == 2.0


def test_set_refuses_what_the_state_dict_could_not_record():
    optimizer = polyopt_torch.Adam(parameters())
    with pytest.raises(ValueError, match="Adam has no arguments for this value of 'nesterov'"):
        optimizer.set(nesterov=True)
    assert optimizer.rule == polyopt.Adam()
