"""Runs of DeepSpeed's own Muon go on elsewhere, and come back, as if they had never moved."""

import importlib.util
import json

import numpy as np
import pytest
import torch
import zero_muon
import zero_runs
from zero_muon import CASES, CONFIG, LAST, SAVED, Network

import polyopt
import polyopt_torch
from command_line import polyopt as command
from command_line import verify
from polyopt import CheckpointError

pytestmark = pytest.mark.slow
TOLERANCE = 5e-5  # of the distance moved
# The settings of ZeRO with which each run goes on
MOVES = {
    "by head": {"stage": 1},
    "stage 3": {"stage": 2},
    "stage 1": {"stage": 2, **zero_runs.OFFLOAD},
}


def files(root, name):
    return [root / name, *([root / "config.json"] if CASES[name][1].get("per_head_muon") else [])]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    if importlib.util.find_spec("deepspeed") is None:
        pytest.skip("needs DeepSpeed, which `make test` installs")
    root = tmp_path_factory.mktemp("muon")
    (root / "config.json").write_text(json.dumps(CONFIG))
    jobs = [("train", name, root / name) for name in CASES]
    jobs += [("resume", files(root, x), root / f"{x} again", zero) for x, zero in MOVES.items()]
    zero_runs.launch(2, jobs, zero_muon.__file__)
    return root


def gap(found, root, name):
    start, end = torch.load(root / f"{name}.pt")
    return max(((found[k] - x).norm() / (x - start[k]).norm()).item() for k, x in end.items())


def go_on(checkpoint, **options):
    model = Network(seed=1, only_matrices="experts" not in checkpoint.weights)
    optimizer = polyopt_torch.resume(checkpoint, model, **options)
    for step in range(SAVED, LAST):
        optimizer.zero_grad()
        model(step).backward()
        optimizer.step()
        optimizer.scheduler.step()
    return model, optimizer


def assert_same_state(found, expected, tolerance=1e-5):
    assert found.state.keys() == expected.state.keys()
    for name, state in expected.state.items():
        assert found.state[name].arrays.keys() == state.arrays.keys()
        for key, x in state.arrays.items():
            np.testing.assert_allclose(found.state[name].arrays[key], x, rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", [x for x in CASES if x not in ("clipped", "bfloat16")])
def test_a_run_goes_on_in_one_process(root, name):
    model, optimizer = go_on(polyopt.load(*files(root, name)))
    usual = "stage 1" if name == "round robin" else name  # DeepSpeed's accessors overlook that.
    assert gap(dict(model.named_parameters()), root, usual) < TOLERANCE
    later = polyopt.load(root / f"{name} later", *files(root, name)[1:])
    assert_same_state(polyopt_torch.export(model, optimizer), later)


def test_the_bfloat16_optimizer_has_its_momentum_in_partitions(root):
    model, expected = Network(only_matrices=True).bfloat16(), 0
    for step in range(SAVED):
        model.zero_grad()
        model(step).backward()
        expected = 0.9 * expected + 0.1 * model.q_proj.weight.grad.float()
    found = polyopt.load(root / "bfloat16").state["q_proj.weight"].arrays["gradient_average"]
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", MOVES)
def test_a_run_comes_back_at_another_stage(root, name):
    assert gap(torch.load(root / f"{name} again.pt")[1], root, name) < TOLERANCE
    later = polyopt.load(root / f"{name} later", *files(root, name)[1:])
    again = polyopt.load(root / f"{name} again later")
    assert_same_state(again, later)
    splits = [
        {key: x.rule["options"].get("output_split") for x in run.groups for key in x.parameters}
        for run in (again, later)
    ]
    assert splits[0] == splits[1]


def test_the_commands_describe_and_verify_it(root):
    assert "deepspeed.Muon" in command("inspect", *files(root, "by head"))
    for folder in ("by head again in torch", "by head again"):
        assert verify(root / folder)["verdict"] == "equivalent"


def test_heads_need_the_models_configuration(root, tmp_path):
    with pytest.raises(CheckpointError, match=r"per_head_muon, and only the model's config\.json"):
        polyopt.load(root / "by head")
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"num_key_value_heads": 4}))
    with pytest.raises(CheckpointError, match="4 heads of 3 for 6 rows"):
        polyopt.load(root / "by head", tmp_path / "config.json")


def test_the_clipping_of_updates_is_not_carried_either_way(root, tmp_path):
    with pytest.raises(CheckpointError, match="clips Muon's orthogonalized updates"):
        polyopt.convert(polyopt.load(root / "clipped"), "torch", tmp_path / "out")
    model, _ = go_on(polyopt.load(root / "clipped"), without=["clipping"])
    assert gap(dict(model.named_parameters()), root, "clipped") > 1
    with pytest.raises(CheckpointError, match="clips Muon's orthogonalized updates"):
        polyopt.convert(
            polyopt.load(root / "no ZeRO"), "deepspeed", tmp_path / "out", layout="stages-1-2"
        )


def test_options_that_deepspeed_lacks_are_refused(root, tmp_path):
    run = polyopt.load(root / "stage 1", set={"nesterov": False, "betas": (0.5, 0.6)})
    with pytest.raises(CheckpointError, match="nesterov is True for False"):
        polyopt.convert(run, "deepspeed", tmp_path / "out", layout="stages-1-2")
    with pytest.raises(CheckpointError, match="ZeRO 3 would load Muon without"):
        polyopt.convert(polyopt.load(root / "stage 1"), "deepspeed", tmp_path / "out")
