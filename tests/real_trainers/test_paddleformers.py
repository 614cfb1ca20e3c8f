"""The folders of PaddleFormers' Trainer."""

import numpy as np
import pytest

import polyopt
from polyopt import schedules
from trainer_jobs import RECIPE

UNIFIED = dict.fromkeys(("save_checkpoint_format", "load_checkpoint_format"), "unified_checkpoint")
RUNS = {"flex": {}, "unified": UNIFIED, "unturned": UNIFIED | {"save_to_hf": False}}


@pytest.fixture(scope="module")
def saved(elsewhere, tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    return root, dict(zip(RUNS, elsewhere("paddleformers", "train", root, runs=RUNS), strict=True))


@pytest.mark.parametrize("name", RUNS)
def test_a_folder_gives_the_live_run(saved, name):
    root, live = saved
    found = polyopt.load(root / name / "checkpoint-10")
    assert found.weights.keys() == live[name].keys()
    for key, (weight, moment) in live[name].items():
        turned = np.transpose if key.endswith("_proj.weight") else np.asarray
        np.testing.assert_array_equal(found.weights[key], turned(weight))
        np.testing.assert_array_equal(found.state[key].arrays["first_moment"], turned(moment))
    assert {each.step for each in found.state.values()} == {10}
    assert {each.rule["options"]["weight_decay"] for each in found.groups} == {
        0,
        RECIPE["weight_decay"],
    }
    assert found.groups[0].schedule == schedules.Warmup(length=3, then=schedules.Linear(length=7))
    assert found.groups[0].clipping.limits == (RECIPE["max_grad_norm"],)


def test_it_continues_to_transformers(saved, tmp_path):
    import torch
    import transformers

    root, live = saved
    flex = polyopt.load(root / "flex/checkpoint-10", root / "unified/checkpoint-10/config.json")
    polyopt.convert(flex, "transformers", tmp_path / "out")
    model = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "out")
    assert live["flex"]
    for key, (weight, _) in live["flex"].items():
        expected = torch.tensor(weight)
        assert torch.equal(model.get_parameter(key), expected.T if "_proj" in key else expected)
