"""DeepSpeed's folders inside those of the Trainer, Accelerate and Lightning."""

import importlib.util
import json

import pytest
import zero_runs
import zero_trainers
from test_deepspeed import TOLERANCE, assert_holds, gap, gone_on, held
from zero_trainers import JOBS

import hf_jobs
import polyopt
from trainer_jobs import JOBS as MODELS
from trainer_jobs import examples

pytestmark = pytest.mark.slow
LOOPS = {"accelerate": "state", "lightning": f"step={zero_runs.SAVED}.ckpt"}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    if importlib.util.find_spec("deepspeed") is None:
        pytest.skip("needs DeepSpeed, which `make test` installs")
    root = tmp_path_factory.mktemp("trainers")
    for name, (job, _) in JOBS.items():  # Each rank has its own base model, and only one saves.
        hf_jobs.fresh(job).save_pretrained(root / name / "1/base")
    jobs = [("under_the_trainer", name, root / name) for name in JOBS]
    jobs += [(f"under_{loop}", root / name) for loop, name in LOOPS.items()]
    zero_runs.launch(2, jobs, zero_trainers.__file__)
    return root


def assert_same_losses(found, folder):
    expected = json.loads((folder / "whole.json").read_text())
    found = {str(step): loss for step, loss in found.items()}
    assert max(abs(found[str(x)] - expected[str(x)]) for x in range(11, 21)) < 1e-5


@pytest.mark.parametrize("name", JOBS)
def test_the_trainer_goes_on_without_deepspeed(root, name, tmp_path):
    job, folder = JOBS[name][0], root / name
    report = polyopt.convert(polyopt.load(folder / "run/checkpoint-10"), "transformers", "moved")
    assert report["verdict"] == "equivalent"
    assert any("had 2 ranks" in each for each in report["notes"])
    code = report["code"].replace("per_device_train_batch_size=2", "per_device_train_batch_size=4")
    base = {"model": hf_jobs.base_model(job, folder / "0")} if "lora" in job else {}
    assert_same_losses(hf_jobs.go_on(code, tmp_path, examples(MODELS[job][0]), **base), folder)


def test_the_trainer_goes_on_under_deepspeed_on_one_rank(root):
    for name in JOBS:
        polyopt.convert(
            polyopt.load(root / name / "run/checkpoint-10"), "deepspeed", root / name / "moved"
        )
        assert polyopt.load(root / name / "moved").training.step == 10
    zero_runs.launch(1, [("trainer_goes_on", x, root / x) for x in JOBS], zero_trainers.__file__)
    for name in JOBS:
        assert_same_losses(json.loads((root / name / "last.json").read_text()), root / name)
        assert all(x.schedule for x in polyopt.load(root / name / "last/checkpoint-20").groups)


@pytest.mark.parametrize("loop", LOOPS)
def test_other_loops(root, loop):
    checkpoint, run = polyopt.load(root / LOOPS[loop]), held(root, LOOPS[loop])
    assert checkpoint.training.trainer == loop
    assert_holds(checkpoint, run["saved"])
    assert gap(gone_on(checkpoint), run) < TOLERANCE
