"""Pickles of `polyopt.Optimizer` and of checkpoints, of this version and of earlier ones.

tests/support/pickled_runs.py wrote each folder of fixtures, under a checkout of that version.
"""

import copy
import importlib
import pickle
import subprocess
import sys

import numpy as np
import pytest

import polyopt
from pickled_runs import (
    ARRAY_RUNS,
    FIXTURES,
    VERSIONS,
    ArrayRun,
    fixture,
    fixture_cases,
    private_names,
)
from polyopt.old_pickles import OLD_NAMES

each_clone = pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))], ids=["copy", "pickle"]
)


class Counting(polyopt.Optimizer):
    def __init__(self, params):
        super().__init__(params, polyopt.NAdam())
        self.calls, self.itself = 0, self

    def step(self, grads):
        self.calls += 1
        super().step(grads)


def saved_bytes(checkpoint, path):
    checkpoint.save(path)
    return path.read_bytes()


@pytest.mark.parametrize(("version", "name"), fixture_cases("arrays"))
def test_a_stored_optimizer_goes_on_as_it_did_then(version, name):
    data, expected = fixture(version, "arrays")[name]
    run = pickle.loads(data)
    assert type(run[1]) is polyopt.Optimizer
    assert not private_names(pickle.dumps(run))
    assert ArrayRun.go_on(run) == expected


@pytest.mark.parametrize(("version", "name"), fixture_cases("checkpoints"))
def test_a_stored_checkpoint_opens_whole(version, name, tmp_path):
    found, expected = (
        pickle.loads(fixture(version, "checkpoints")[name]),
        polyopt.load(FIXTURES / name),
    )
    assert type(found) is polyopt.Checkpoint
    assert not private_names(pickle.dumps(found))
    for field in ("tensors", "groups", "scaler", "training", "lora", "omissions"):
        assert getattr(found, field) == getattr(expected, field)
    assert saved_bytes(found, tmp_path / "found") == saved_bytes(expected, tmp_path / "expected")


@pytest.mark.parametrize("version", VERSIONS)
def test_every_rule_is_where_stored_pickles_look_for_it(version):
    for rule in pickle.loads(fixture(version, "classes")["rules"]):
        assert type(rule) is getattr(polyopt, rule.name)


@pytest.mark.parametrize("module", [each for each in OLD_NAMES if each.startswith("polyopt.")])
def test_every_old_name_is_found(module):
    assert set(OLD_NAMES[module]) <= vars(importlib.import_module(module)).keys()


def test_old_modules_exist_only_once_a_pickle_asks():
    script = """
import pickle, sys
import polyopt
assert not {"polyopt.slot", "polyopt.stepping"} & sys.modules.keys()
assert pickle.loads(sys.stdin.buffer.read())[1].steps == [3, 3]
"""
    data, _ = fixture("a39e8e0", "arrays")["groups"]
    subprocess.run([sys.executable, "-c", script], input=data, check=True)
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("polyopt.stepping.never_pickled")


@each_clone
@pytest.mark.parametrize("name", ARRAY_RUNS)
def test_a_copy_goes_on_like_the_original(name, clone):
    run = ARRAY_RUNS[name]()
    twin = clone(run)
    assert not private_names(pickle.dumps(run))
    assert (twin[1].engines, twin[1].grad_norm) == (run[1].engines, run[1].grad_norm)
    assert ArrayRun.go_on(twin) == ArrayRun.go_on(run)
    assert twin[1].engines == run[1].engines


@each_clone
def test_a_subclass_keeps_its_own_attributes(clone):
    params = [np.ones(3, np.float32)]
    run = params, Counting(params)
    ArrayRun.go_on(run)
    twin = clone(run)
    assert twin[1].itself is twin[1]
    assert ArrayRun.go_on(twin) == ArrayRun.go_on(run)
    assert twin[1].calls == 6


def test_a_shallow_copy_shares_the_run():
    params, optimizer = ARRAY_RUNS["groups"]()
    ArrayRun.go_on((params, copy.copy(optimizer)))
    assert optimizer.steps == [6, 6]


def test_a_later_format_is_refused():
    optimizer, checkpoint = ARRAY_RUNS["groups"]()[1], FIXTURES / "checkpoint-format-4.safetensors"
    for each in (optimizer, polyopt.load(checkpoint)):
        data = pickle.dumps(each, 4).replace(b"format\x94K\x01", b"format\x94K\x02")
        with pytest.raises(polyopt.CheckpointError, match=r"version 2.*Upgrade polyopt"):
            pickle.loads(data)
