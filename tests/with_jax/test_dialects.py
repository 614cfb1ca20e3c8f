"""The dialects of optax's own optimizers against the real ones, and the commands that use them."""

import inspect
from operator import attrgetter

import jax
import optax
import pytest
from jax_runs import assert_close, lr_schedule, reference, run

import polyopt
import problems
from command_line import polyopt as command
from polyopt.frameworks.catalogue import CLASSES, find_class
from polyopt.frameworks.optax import FRAMEWORK
from polyopt.testing import assert_equivalent, check_rule

BETAS = {"b1": 0.7, "b2": 0.8}
RMSPROP = {"decay": 0.7, "eps": 1e-3, "initial_scale": 0.2, "centered": True, "momentum": 0.6}
SETTINGS = [
    *((name, {}) for name in FRAMEWORK.dialects),
    ("sgd", {"momentum": 0.8}),
    ("sgd", {"momentum": 0.8, "nesterov": True}),
    ("adam", BETAS | {"eps": 1e-3}),
    ("adamw", BETAS | {"eps": 1e-3, "weight_decay": 0.3}),
    ("rmsprop", RMSPROP),
    ("rmsprop", {"eps": 1e-3, "eps_in_sqrt": False}),
    ("adagrad", {"initial_accumulator_value": 1e-3, "eps": 1e-2}),
    ("lion", BETAS | {"weight_decay": 0.3}),
    ("lamb", BETAS | {"eps": 1e-3, "weight_decay": 0.3}),
    ("contrib.muon", {"beta": 0.7, "eps": 0.1, "weight_decay": 0.3, "consistent_rms": 0.3}),
    ("contrib.muon", {"nesterov": False, "ns_coeffs": ((3, -3, 1), (2, -1.5, 0.5)), "ns_steps": 2}),
]
SHAPES = [(12, 7), (19,)]


@pytest.mark.parametrize(("name", "arguments"), SETTINGS, ids=str)
def test_a_dialect_gives_the_rule_that_optax_follows(name, arguments):
    native = find_class(f"optax.{name}", needs_files=False)
    rule = native.rule({"learning_rate": 0.05, **arguments})
    shapes = [(12, 7), (5, 9)] if "muon" in name else SHAPES  # It leaves the rest to Adam.
    start = problems.weights(shapes, "float64")
    steps = problems.gradients(12, shapes, "float64")
    with jax.enable_x64():
        schedule = lr_schedule(rule)
        optimizer = attrgetter(name)(optax)(
            lambda count: schedule(count.astype(float)), **arguments
        )
        found, _ = run(optimizer, start, steps)
    assert_close(found, reference(rule, start, steps)[0], start, 1e-11)
    assert native.dialect.from_rule(rule) == native.defaults | arguments | {"learning_rate": 0.05}


@pytest.mark.parametrize("native", FRAMEWORK.classes, ids=str)
def test_every_argument_is_mapped_or_refused(native):
    parameters = inspect.signature(attrgetter(native.dialect.name)(optax)).parameters
    defaults = {name: each.default for name, each in parameters.items() if name != "learning_rate"}
    for name in [x for x in defaults if x.startswith(("adam_", "muon_", "preconditioning"))]:
        del defaults[name]
        assert name in command("explain", native, "--set", f"{name}=1", status=2)
    for name in native.dialect.unsupported:
        assert not defaults.pop(name)
        assert name in command("explain", native, "--set", f"{name}=1", status=2)
    assert native.defaults == defaults
    assert native.dialect.arguments.keys() == {"learning_rate", *defaults}


def test_explain_names_the_same_optimizer_on_either_side():
    printed = command("explain", "optax.adamw")
    assert "torch.optim.AdamW(params, lr=0.001, weight_decay=0.0001)" in printed
    assert "eps_root adds a second epsilon under the root" in printed
    printed = command("explain", "torch.AdamW", "--to", "optax")
    assert "optax.adamw(learning_rate=0.001, weight_decay=0.01)" in printed
    printed = command("explain", "torch.RMSprop", "--set", "momentum=0.9", "--to", "optax")
    assert "polyopt_optax.transform(rule=polyopt.RMSprop(" in printed
    assert "the learning rate is inside the momentum buffer in optax.rmsprop" in printed


def test_compare_says_why_rmsprop_differs():
    arguments = "torch.RMSprop", "optax.rmsprop", "--set", "momentum=0.9", "--json"
    result = command("compare", *arguments, status=1)
    causes = {each["option"] for each in result["causes"]}
    assert causes == {"alpha", "eps_inside_root", "lr_in_momentum"}
    assert result["verdict"] == "different"
    assert result["constructor"].startswith("polyopt_optax.transform(")
    assert result["drift_with_constructor"] < 2e-5


@pytest.mark.slow
def test_compare_finds_adamw_the_same_but_for_its_default_decay():
    pair = "optax.adamw", "torch.AdamW"
    assert "the default weight decay differs" in command("compare", *pair, status=1)
    assert command("compare", *pair, "--set", "weight_decay=0.1").startswith("Equivalent")


def test_compare_refuses_an_argument_that_only_the_other_class_could_take():
    arguments = "optax.adam", "optax.sgd", "--set", "nesterov=True"
    assert "'nesterov' of optax.adam" in command("compare", *arguments, status=2)


@pytest.mark.slow
def test_the_checks_of_polyopt_testing_run_in_optax():
    check_rule(problems.RowNormalized(), frameworks=["optax"], steps=5)
    assert_equivalent(
        ("optax.lion", {"learning_rate": 0.01}), polyopt.Lion(lr=0.01, weight_decay=1e-3)
    )


def test_checkpoints_are_refused(tmp_path):
    assert not [name for name in CLASSES if "optax" in name]
    checkpoint = polyopt.Checkpoint(
        framework="torch",
        weights={},
        tensors={},
        groups=[],
        state={},
        schedule_position=None,
        evaluating=False,
    )
    checkpoint.save(file := tmp_path / "run.safetensors")
    message = "neither reads nor writes checkpoints of optax"
    assert message in command("convert", file, "-o", tmp_path / "out", "--to", "optax", status=2)
    with pytest.raises(polyopt.CheckpointError, match=message):
        find_class("optax.adam")  # as --optimizer and --target-optimizer do


@pytest.mark.slow
def test_compare_names_what_sets_optaxs_muon_apart():
    settings = "--set", "ns_coeffs='dion'", "--set", "ns_steps=7"
    assert command("compare", *["optax.contrib.muon"] * 2, *settings).startswith("Equivalent")
    found = command("compare", "optax.contrib.muon", "torch.Muon", "--json", status=1)
    assert {"bias_correction", "inputs_first"} < {each["option"] for each in found["causes"]}
