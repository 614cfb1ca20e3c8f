"""The folders that verl's and torchtitan's own checkpoint managers write on two CPU processes."""

import numpy as np
import pytest
import torch

import polyopt
from sharded_jobs import SAVED, VERL_MODELS, VERL_SCHEDULE, assert_goes_on

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
TITAN_SCHEDULE = (
    "WarmupStableDecay(warmup=1, start=0.5, stable=1, decay=8, end=0.1, curve='cosine')"
)


@pytest.fixture(scope="module")
def folders(elsewhere, tmp_path_factory):
    found = {name: tmp_path_factory.mktemp(name) for name in ("verl", "torchtitan")}
    for name, folder in found.items():
        elsewhere(name, "jobs", folder)
    return found


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", [each for each in VERL_MODELS if each != "by-size"])
def test_verls_run_goes_on_in_one_process(folders, name):
    source = folders["verl"] / name
    assert_goes_on(source, source, VERL_SCHEDULE, tied="tied" in name)


def test_verls_folder_goes_to_a_trainer_with_its_own_config(folders):
    run = polyopt.load(folders["verl"] / "fsdp1", schedule=VERL_SCHEDULE, set={"max_grad_norm": 0})
    report = polyopt.convert(run, "transformers", "out")
    assert report["verdict"] == "equivalent"
    assert report["target"]["arguments"]["max_grad_norm"] == 0


@pytest.mark.parametrize("name", ["plain", "tied", "replicas", "two-classes"])
def test_torchtitans_run_goes_on_in_one_process(folders, name):
    job = folders["torchtitan"] / name
    assert_goes_on(job / f"step-{SAVED}", job, TITAN_SCHEDULE, tied=name == "tied")


def test_torchtitans_average_is_kept(folders):
    source = folders["torchtitan"] / f"plain/step-{SAVED}"
    run, key = polyopt.load(source), "state.lm_head.weight.ema_params.decay_0p5"
    expected = {"ema": {key: torch.zeros(run.weights["lm_head.weight"].shape)}}
    with pytest.warns(UserWarning, match="torch.distributed is disabled"):
        torch.distributed.checkpoint.load(expected, checkpoint_id=source)
    assert run.average.keys() == run.weights.keys()
    np.testing.assert_array_equal(run.average["lm_head.weight"], expected["ema"][key])
