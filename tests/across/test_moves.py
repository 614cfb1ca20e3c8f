"""A run that changes framework halfway ends where the uninterrupted run does."""

import itertools

import numpy as np
import pytest
from sides import DIRECTIONS, FRAMEWORKS, MULTIPLYING, ORIENTED, SETUPS, distance, on_matrices

import polyopt

FIRST, SECOND, WHOLE = range(10), range(10, 20), range(20)


@pytest.mark.parametrize("name", SETUPS)
def test_a_relay_through_every_direction_keeps_the_bits(inside, tmp_path, name):
    rules, file = SETUPS[name], tmp_path / "run.safetensors"
    expected, _ = inside("torch", "train", range(14), rules=rules)
    inside("torch", "train", range(2), rules=rules, target=file)
    tour = ["paddle", "mindspore", "torch", "mindspore", "paddle", "torch"]
    for leg, framework in enumerate(tour, 1):
        found, _ = inside(framework, "train", range(2 * leg, 2 * leg + 2), source=file, target=file)
    assert distance(found, expected) <= (1e-5 if name in MULTIPLYING else 0)


@pytest.mark.parametrize("framework", FRAMEWORKS[1:])
@pytest.mark.parametrize("rule", ORIENTED, ids=lambda rule: rule.name)
def test_a_rule_that_depends_on_orientation_gives_the_same_model(inside, framework, rule):
    expected, _ = inside("torch", "train", WHOLE, rules=on_matrices(rule))
    found, _ = inside(framework, "train", WHOLE, rules=on_matrices(rule))
    assert distance(found, expected) <= (1e-5 if "Muon" in rule.name else 0)


@pytest.mark.parametrize(("source", "target"), DIRECTIONS)
def test_the_moved_model_computes_the_same_function(inside, tmp_path, source, target):
    file = tmp_path / "run.safetensors"
    _, expected = inside(source, "train", FIRST, rules={...: polyopt.AdamW(lr=0.01)}, target=file)
    _, found = inside(target, "train", (), source=file)
    np.testing.assert_allclose(found, expected, atol=2e-6)


# Native classes with the same mathematics.
NAMESAKES = [
    {
        "torch": ("SGD", {"lr": 0.01, "momentum": 0.9}),
        "paddle": ("Momentum", {"learning_rate": 0.01, "momentum": 0.9}),
        "mindspore": ("Momentum", {"learning_rate": 0.01, "momentum": 0.9}),
    },
    {
        "torch": ("AdamW", {"lr": 0.01, "weight_decay": 0.1}),
        "paddle": ("AdamW", {"learning_rate": 0.01, "weight_decay": 0.1}),
    },
    {
        "torch": ("Adadelta", {"lr": 0.5}),
        "paddle": ("Adadelta", {"learning_rate": 0.5, "rho": 0.9}),
        "mindspore": ("Adadelta", {"learning_rate": 0.5}),
    },
]


@pytest.mark.parametrize(
    ("source", "target"),
    [pair for classes in NAMESAKES for pair in itertools.permutations(classes.items(), 2)],
    ids=lambda side: f"{side[0]}.{side[1][0]}",
)
def test_one_native_optimizer_continues_from_another(inside, tmp_path, source, target):
    file = tmp_path / "run.safetensors"
    expected, _ = inside(source[0], "train", WHOLE, native=source[1])
    inside(source[0], "train", FIRST, native=source[1], target=file)
    found, _ = inside(target[0], "train", SECOND, native=target[1], source=file)
    assert distance(found, expected) < 1e-5


@pytest.mark.parametrize(
    ("source", "native"),
    [
        ("paddle", ("RMSProp", {"learning_rate": 0.01, "momentum": 0.5})),
        ("mindspore", ("AdamWeightDecay", {"learning_rate": 0.01, "weight_decay": 0.1})),
    ],
)
def test_torch_continues_with_another_frameworks_update(inside, tmp_path, source, native):
    file = tmp_path / "run.safetensors"
    expected, _ = inside(source, "train", WHOLE, native=native)
    inside(source, "train", FIRST, native=native, target=file)
    assert distance(inside("torch", "train", SECOND, source=file)[0], expected) < 1e-5


def test_a_namesake_with_a_different_update_is_refused(inside, tmp_path):
    file = tmp_path / "run.safetensors"
    inside("torch", "train", FIRST, native=("AdamW", {"weight_decay": 0.0}), target=file)
    with pytest.raises(polyopt.CheckpointError, match="bias_correction=True"):
        inside("mindspore", "train", (), native=("AdamWeightDecay", {"eps": 1e-8}), source=file)


def test_a_rule_that_depends_on_axes_is_refused_where_the_layer_has_others(inside, tmp_path):
    file = tmp_path / "run.safetensors"
    inside("torch", "train", FIRST, rules={...: polyopt.Adafactor()}, target=file)
    with pytest.raises(polyopt.CheckpointError, match=r"axes of 'conv\.weight'"):
        inside("mindspore", "train", (), source=file)
