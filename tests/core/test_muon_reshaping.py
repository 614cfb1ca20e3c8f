"""Muon orthogonalizes the same parts after its matrices are cut, joined or transposed."""

import numpy as np
import pytest

import polyopt
from polyopt import CheckpointError
from polyopt.checkpoint.findings import Findings
from polyopt.checkpoint.info import Fusion, TensorInfo
from polyopt.checkpoint.reshape import Reshaping, reshaped
from polyopt.model.groups import ParamGroup
from polyopt.model.layout import NUMPY
from polyopt.rule import from_record, to_record
from polyopt.rules import BUILT_IN

QKV, GROUPED = ("q", "k", "v"), Fusion((8, 4, 4), 2)
CUT, JOIN = Reshaping(("w",), QKV, fusion=GROUPED), Reshaping(QKV, ("w",), fusion=GROUPED)
TRANSPOSE = Reshaping(("w",), ("w",), transpose=True)
STACK = Reshaping(("k", "v"), ("w",), stack=True)
SHAPES = {"w": (16, 6), "q": (8, 6), "k": (4, 6), "v": (4, 6)}
LAYERS = {"output_split": (2, 1, 1), "output_interleave": 2}


def changed(change, options, approximate=False, shapes=SHAPES):
    """`options` has those of each source. The weights stand for gradients too."""
    random, names = np.random.default_rng(0), {}
    for name, own in zip(change.sources, options, strict=True):
        names.setdefault(polyopt.Muon(lr=0.1, **own), []).append(name)
    weights = {name: random.standard_normal(shapes[name]) for name in change.sources}
    tensors = dict.fromkeys(weights, TensorInfo("parameter", "linear"))
    groups = [ParamGroup(to_record(rule), tuple(own), base_lr=0.1) for rule, own in names.items()]
    before = polyopt.Checkpoint("torch", weights, tensors, groups, {}, None, False)
    return before, reshaped(before, [change], BUILT_IN, approximate, Findings())


def stepped(checkpoint, names):
    found = {}
    for group in checkpoint.groups:
        for name in group.parameters:
            assert name not in found
            weight = np.array(checkpoint.weights[name])
            rule = from_record(group.rule, BUILT_IN)
            found[name] = rule.update(NUMPY, weight, weight, rule.init(NUMPY, weight), 1)[0]
    return [found[name] for name in names]


def assert_exact(change, before, after):
    expected = change.apply(stepped(before, change.sources))
    for found, each in zip(stepped(after, change.results), expected, strict=True):
        np.testing.assert_allclose(found, np.asarray(each), rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    ("change", "options"),
    [
        (CUT, [LAYERS]),
        (CUT, [{"output_split": 8}]),
        (CUT, [{"output_split": 8, "input_split": 2, "scale_by_last_part": True}]),
        (JOIN, [{}] * 3),
        (JOIN, [{"output_split": 4}, {"output_split": 2}, {"output_split": 2}]),
        (TRANSPOSE, [LAYERS | {"adjust_lr_fn": "match_rms_adamw"}]),
        (TRANSPOSE, [{"inputs_first": True}]),
        (STACK, [{"output_split": 2}] * 2),
    ],
)
def test_the_options_follow(change, options):
    assert_exact(change, *changed(change, options))


def test_a_stack_comes_apart():
    change = STACK.undone()
    assert_exact(change, *changed(change, [{"stacked": True}], shapes={"w": (2, 4, 6)}))


@pytest.mark.parametrize(
    "options",
    [{}, {"output_split": 2}, LAYERS | {"scale_by_last_part": True}, {"inputs_first": True}],
)
def test_a_cut_that_changes_a_part_is_refused(options):
    with pytest.raises(CheckpointError, match="changes what Muon computes"):
        changed(CUT, [options])
    assert len(stepped(changed(CUT, [options], approximate=True)[1], QKV)) == 3


def test_matrices_with_other_options_are_not_joined():
    with pytest.raises(CheckpointError, match="differ in their groups"):
        changed(JOIN, [{}, {}, {"momentum": 0.5}])
