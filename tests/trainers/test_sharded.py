"""The sharded checkpoints of verl, torchtitan and Hugging Face's Trainer."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import mesh_jobs
import numpy as np
import pytest
import sharded_ranks
import torch
import torch.distributed.checkpoint as dcp

import hf_jobs
import polyopt
from command_line import diff, verify
from command_line import polyopt as command
from polyopt.frameworks.files import read
from sharded_jobs import LIMIT, VERL_MODELS, VERL_SCHEDULE, assert_goes_on, assert_holds
from trainer_jobs import BATCH, JOBS, RECIPE, examples

pytestmark = [
    pytest.mark.integration,
    pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step"),
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
]
STATED = "--schedule", VERL_SCHEDULE, "--set", f"max_grad_norm={LIMIT}"


def saved_by_ranks(folder, *names):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    arguments = [sys.executable, sharded_ranks.__file__, *names]
    done = subprocess.run(
        arguments, cwd=folder, env=environment, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return folder


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return saved_by_ranks(tmp_path_factory.mktemp("runs"))


@pytest.fixture(scope="module")
def trainer_runs(tmp_path_factory):
    return saved_by_ranks(tmp_path_factory.mktemp("trainer"), *sharded_ranks.TRAINER_JOBS)


def refusal(*arguments):
    message = command("convert", *arguments, "--to", "torch", "-o", "out", status=2)
    assert not Path("out").exists()
    return message


@pytest.mark.parametrize("name", [each for each in VERL_MODELS if each != "by-size"])
def test_verls_run_goes_on_in_one_process(runs, name):
    assert_goes_on(runs / name, runs / name, VERL_SCHEDULE, tied="tied" in name)


def test_torchtitans_run_goes_on_in_one_process(runs):
    assert_goes_on(runs / "titan/saved", runs / "titan", VERL_SCHEDULE)


@pytest.mark.parametrize("name", mesh_jobs.MESHES)
def test_a_mesh_gives_the_state_of_one_process(runs, name):
    model = mesh_jobs.network(mesh_jobs.MESHES[name][1])
    optimizer, run = mesh_jobs.trained(model), polyopt.load(runs / name)
    for key, weight in model.state_dict().items():
        np.testing.assert_allclose(run.weights[key], weight, rtol=1e-6, atol=1e-8)
    for key, param in model.named_parameters():
        found, expected = run.state[key].arrays, optimizer.state[param]
        np.testing.assert_allclose(found["first_moment"], expected["exp_avg"], 1e-5, 1e-8)
        np.testing.assert_allclose(found["second_moment"], expected["exp_avg_sq"], 1e-5, 1e-11)


@pytest.mark.parametrize("name", ["fsdp1", "fsdp1-orig"])
def test_hybrid_sharding_repeats_the_flat_state(runs, name):
    Path("four").mkdir()
    for kind, rank in ((kind, rank) for kind in ("model", "optim") for rank in range(4)):
        source = runs / name / f"{kind}_world_size_2_rank_{rank % 2}.pt"
        shutil.copy(source, f"four/{kind}_world_size_4_rank_{rank}.pt")
    assert_holds(polyopt.load("four"), runs / f"{name}-saved.pt")


@pytest.mark.parametrize("name", ["fsdp2", "fsdp1", "titan/saved"])
def test_no_verdict_is_equivalent_without_the_schedule_and_the_clipping(runs, name):
    assert "--without schedule" in refusal(runs / name)
    assert "--set max_grad_norm=1.0" in refusal(runs / name, *STATED[:2])
    assert "the run had" in refusal(runs / name, "--schedule", "Constant()")
    assert "or 0 if it did not clip" in refusal(runs / name, "--set", "max_grad_norm=-1")
    convert = "convert", runs / name, "--to", "torch", "--force", "-o", "out", "--json"
    assert command(*convert, *STATED[:2], "--without", "clipping")["verdict"] == "approximate"
    assert command(*convert, *STATED[2:], "--without", "schedule")["verdict"] == "approximate"
    report = command(*convert, *STATED)
    assert {"name": "max_grad_norm", "value": LIMIT, "origin": "supplied"} in report["settings"]
    assert report["verdict"] == diff(runs / name, "out")["verdict"] == "equivalent"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fsdp1", "titan/saved"])
def test_verify_reads_the_shards_again(runs, name):
    command("convert", runs / name, *STATED, "--to", "torch", "-o", "out")
    assert verify("out")["verdict"] == "equivalent"


def test_inspect_and_diff_need_no_torch(runs):
    script = "import sys; sys.modules['torch'] = None; from polyopt.cli.commands import app; app()"

    def run(*arguments):
        return subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True)

    assert b"torch.AdamW, step 4, schedule at 4" in run("inspect", runs / "fsdp1").stdout
    assert b"different weights" in run("diff", runs / "titan/saved", runs / "fsdp2-later").stdout


def test_one_ranks_file_names_the_others(runs):
    files = [runs / "fsdp2" / f"{kind}_world_size_2_rank_1.pt" for kind in ("model", "optim")]
    assert_holds(polyopt.load(*files), runs / "fsdp2-saved.pt")
    assert not polyopt.load(files[0], drop_optimizer=True).state
    later = runs / "fsdp2-later" / files[1].name
    assert "several of verl's saves" in refusal(files[0], later)


def cut_short(path, runs):
    path.write_bytes(path.read_bytes()[:-100])


def from_folder(name):
    return lambda path, runs: shutil.copy(runs / name / path.name, path)


def from_rank_0(path, runs):
    shutil.copy(re.sub(r"rank_\d", "rank_0", str(path)), path)


@pytest.mark.parametrize(
    ("name", "file", "change", "words"),
    [
        ("fsdp2", "model*1.pt", lambda path, _: path.unlink(), "is missing"),
        ("fsdp1", "optim*0.pt", lambda path, _: path.unlink(), "is missing"),
        ("fsdp2", "extra*1.pt", lambda path, _: path.unlink(), "is missing"),
        ("fsdp2", "optim*1.pt", cut_short, "cut short"),
        ("fsdp1", "model*1.pt", lambda path, _: path.write_bytes(b""), "cut short"),
        ("fsdp2", "model*1.pt", from_rank_0, "another rank's"),
        ("fsdp1", "optim*1.pt", from_rank_0, "another rank's"),
        ("fsdp2", "optim*1.pt", from_folder("fsdp2-later"), "'state.0.step' is 8.0 against 4.0"),
        ("fsdp1", "optim*1.pt", from_folder("fsdp1-later"), "'param_groups.0.lr' is"),
        ("fsdp2", "extra*1.pt", from_folder("fsdp2-later"), "is 8 against 4"),
        ("fsdp2", "optim*1.pt", from_folder("fsdp1"), "does not belong with"),
        ("fsdp2", "model*1.pt", from_folder("fsdp2-replicas"), "another shape, type or placement"),
        ("fsdp2-replicas", "model*1.pt", from_folder("fsdp2-replicas-later"), "where both hold it"),
        ("titan/saved", "__1_0.distcp", lambda path, _: path.unlink(), "lacks its shard"),
        ("titan/saved", "__1_0.distcp", cut_short, "cut short"),
    ],
)
def test_a_bad_rank_file_is_named(runs, name, file, change, words):
    (path,) = shutil.copytree(runs / name, Path("copy")).glob(file)
    change(path, runs)
    message = refusal("copy", *STATED)
    assert words in message
    assert path.name in message


def test_what_cannot_be_placed_is_refused(runs):
    assert "Either LoRA or a size decided" in refusal(runs / "by-size")
    weights = polyopt.load(runs / "by-size", drop_optimizer=True).weights
    for name, weight in torch.load(runs / "by-size-saved.pt")[0].items():
        np.testing.assert_array_equal(weights[name], weight)
    shutil.copy(runs / "partial.pt", "model_world_size_1_rank_0.pt")
    assert "placement 'Partial'" in refusal("model_world_size_1_rank_0.pt", "--drop-optimizer")
    shutil.copytree(runs / "fsdp2", "global_step_4/actor")
    assert "Name one" in refusal("global_step_4")


def test_accelerates_rank_files_must_cover_the_mesh(runs):
    """No name tells how many there are."""
    for rank in range(6):
        source = runs / f"fsdp-tp-uneven/model_world_size_6_rank_{rank}.pt"
        shutil.copy(source, f"pytorch_model_fsdp_0_rank{rank}.bin")
    assert polyopt.load(".", drop_optimizer=True).weights["0.weight"].shape == (7, 7)
    for rank in range(5, 0, -1):
        Path(f"pytorch_model_fsdp_0_rank{rank}.bin").unlink()
        assert "Copy all ranks' files" in refusal(".", "--drop-optimizer")


def test_no_code_runs_from_a_rank_file():
    class Calls:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    torch.save({"w": torch.ones(2), "x": Calls()}, "model_world_size_1_rank_0.pt")
    assert "carries code" in refusal(".", "--drop-optimizer")
    assert not Path("ran").exists()


def with_muon(tree):
    tree["optimizer"]["param_groups.lm_head.weight.ns_steps"] = 5


def with_narrow_moments(tree):
    key = "state.lm_head.weight.exp_avg"
    tree["optimizer"][key] = tree["optimizer"][key].bfloat16()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (with_muon, "DistMuon"),
        (with_narrow_moments, "rounding to bfloat16"),
        (lambda tree: tree.update({"moe.expert_bias_E": torch.ones(4)}), "balancing of experts"),
        (lambda tree: tree["train_state"].update(step=torch.tensor(5)), "different steps"),
        (lambda tree: tree["train_state"].update(step="4"), "train_state.step must be"),
    ],
)
def test_what_else_torchtitan_does_is_refused_by_name(runs, change, words):
    def tensors(x):
        if isinstance(x, dict):
            return {key: tensors(each) for key, each in x.items()}
        return torch.tensor(np.asarray(x)) if hasattr(x, "shape") else x

    change(tree := tensors(read(runs / "titan/saved").tree))
    dcp.save(tree, checkpoint_id="changed")
    assert words in refusal("changed", *STATED)


@pytest.mark.slow
@pytest.mark.parametrize("name", sharded_ranks.TRAINER_JOBS)
def test_the_trainers_job_goes_on_in_one_process(trainer_runs, name):
    _, job, kind, _ = sharded_ranks.TRAINER_JOBS[name]
    files, variables = [trainer_runs / name / "checkpoint-4"], {}
    if job == "lora":
        variables["model"] = hf_jobs.base_model(job, trainer_runs)
    if kind == "SHARDED":  # Such a folder has neither the model's settings nor the Trainer's.
        assert "--without schedule" in refusal(*files)
        hf_jobs.fresh(job).save_pretrained("base")
        adapter = trainer_runs / "lora-full/checkpoint-4/adapter_config.json"
        curve = JOBS[job][2].get("lr_scheduler_type", "linear").title()
        files += [adapter if job == "lora" else "base/config.json"]
        files += ["--schedule", f"Warmup(length=13, then={curve}(length=17))"]
        files += ["--set", f"max_grad_norm={RECIPE['max_grad_norm']}"]
    report = command("convert", *files, "--to", "transformers", "-o", "out", "--json")
    assert report["verdict"] == "equivalent"
    code = re.sub(r" *per_device_train_batch_size=\d+,\n", "", report["code"])
    code = code.replace("    max_steps=", f"    per_device_train_batch_size={BATCH}, max_steps=")
    found = hf_jobs.go_on(code, "continued", examples("CausalLM"), **variables)
    whole = torch.load(trainer_runs / name / "losses.pt")
    assert max(abs(found[step] - whole[step]) for step in range(5, 9)) < 1e-5
