"""MindFormers' optimizer, schedules, saver and loader, as far as they run on a CPU."""

import numpy as np
import pytest
import torch

import hf_jobs
import polyopt
import polyopt_torch
from polyopt.frameworks.files import write
from polyopt.trainers import arguments
from problems import saved_state
from trainer_jobs import RECIPE


def test_a_job_goes_there_and_back(elsewhere, tmp_path):
    hf_jobs.train_job("qwen3", tmp_path)
    source, model = polyopt.load(tmp_path / "run/checkpoint-10"), hf_jobs.fresh("qwen3")
    report = polyopt.convert(source, "mindformers", tmp_path / "moved")
    optimizer, files, rates = polyopt_torch.resume(source, model, without=["clipping"]), [], []
    for step in range(10):
        for param in model.parameters():
            param.grad = 0.01 * torch.randn_like(param)
        np.savez(tmp_path / f"{step}.npz", **{k: x.grad for k, x in model.named_parameters()})
        files.append(f"{step}.npz")
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        optimizer.scheduler.step()
    np.savez(tmp_path / "end.npz", **model.state_dict())

    found = elsewhere(
        "mindformers",
        "go_on",
        tmp_path,
        folder="moved",
        gradients=files,
        expected="end.npz",
        output="saved",
    )
    assert max(found["gaps"].values()) < 5e-5
    assert list(found["settings"].values()) == [500, 1e-5, 0, 8]
    np.testing.assert_allclose(found["rates"][10:20], rates, rtol=1e-6)
    written = {
        key: x["rule"]["options"]["weight_decay"]
        for x in report["target"]["groups"]
        for key in x["parameters"]
    }
    assert written == found["decays"]

    told = tmp_path / "moved/resume.yaml", tmp_path / "moved/config.json"
    back = polyopt.convert(
        polyopt.load(tmp_path / "saved", *told), "transformers", tmp_path / "back"
    )
    again, expected = polyopt.load(tmp_path / "back"), polyopt_torch.export(model, optimizer)
    for name, state in expected.state.items():
        assert again.state[name].step == 20
        np.testing.assert_allclose(again.weights[name], expected.weights[name], atol=1e-6)
        np.testing.assert_allclose(
            again.state[name].arrays["first_moment"], state.arrays["first_moment"], atol=1e-8
        )
    assert f"max_grad_norm={RECIPE['max_grad_norm']}" in back["code"]
    assert arguments.same_schedule(again.groups[0].schedule, source.groups[0].schedule, 30)


def test_its_adamw_corrects_the_bias(elsewhere, tmp_path):
    expected = elsewhere("mindformers", "small_run", tmp_path, fused=False, output="saved")
    checkpoint, model = polyopt.load(tmp_path / "saved"), torch.nn.Sequential(torch.nn.Linear(3, 4))
    with pytest.warns(polyopt.MigrationWarning):
        optimizer = polyopt_torch.resume(checkpoint, model)
    for _ in range(3):
        for param in model.parameters():
            param.grad = torch.full_like(param, 1e-7)
        optimizer.step()
    np.testing.assert_allclose(model[0].weight.detach(), expected["0.weight"], atol=1e-6)
    assert checkpoint.scaler.scale == 1024


def test_its_fused_adamw_counts_from_minus_one(elsewhere, tmp_path):
    elsewhere("mindformers", "small_run", tmp_path, fused=True, output="saved")
    assert {each.step for each in polyopt.load(tmp_path / "saved").state.values()} == {3}


def test_the_shards_of_four_ranks(elsewhere, tmp_path):
    hf_jobs.train_job("qwen3", tmp_path)
    polyopt.convert(polyopt.load(tmp_path / "run/checkpoint-10"), "mindformers", tmp_path / "moved")
    (cut := tmp_path / "cut").mkdir()
    elsewhere("mindformers", "cut_for_ranks", tmp_path, whole="moved", output="cut")
    found, expected = (
        polyopt.load(cut, tmp_path / "moved/resume.yaml"),
        polyopt.load(tmp_path / "moved"),
    )
    np.testing.assert_equal(found.weights, expected.weights)
    np.testing.assert_equal(saved_state(found), saved_state(expected))
    (cut / "model-0000002-0000004.safetensors").unlink()
    with pytest.raises(polyopt.CheckpointError, match="lacks its shard 'model-0000002"):
        polyopt.load(cut)


def test_its_schedules(elsewhere, tmp_path):
    steps = {"warmup_steps": 5, "total_steps": 40}
    cases = [
        (name, steps) for name in ("ConstantWarmUpLR", "LinearWithWarmUpLR", "CosineWithWarmUpLR")
    ]
    cases += [
        ("CosineWithWarmUpLR", steps | {"lr_end": 0.1, "warmup_lr_init": 0.2, "decay_steps": 30}),
        ("CosineWithRestartsAndWarmUpLR", steps | {"num_cycles": 2, "lr_end": 0.1}),
        ("PolynomialWithWarmUpLR", steps | {"power": 2, "lr_end": 0.1}),
        ("WarmUpStableDecayLR", steps | {"decay_start_steps": 20, "lr_end": 0.1}),
    ]
    for case, (own, recognized) in zip(
        cases, elsewhere("mindformers", "schedules", tmp_path, cases=cases), strict=True
    ):
        np.testing.assert_allclose(recognized, own, atol=0.5e-6, err_msg=str(case))


BASE = """
run_mode: train
trainer: {type: CausalLanguageModelingTrainer}
model: {model_config: {type: LlamaConfig}, arch: {type: LlamaForCausalLM}}
train_dataset: {batch_size: 1}
train_dataset_task: {type: CausalLanguageModelDataset}
runner_config: {epochs: 3, batch_size: 16, sink_size: 2}
lr_schedule: {type: cosine, learning_rate: 0.5, lr_end: 0.01, warmup_steps: 4, total_steps: -1}
"""
CHANGES = [
    "lr_scale: true",
    "runner_config: {sink_mode: false}",
    "lr_schedule: {warmup_epochs: 2, warmup_ratio: 0.2}",
    "lr_schedule: {type: polynomial, power: 2, decay_ratio: 0.5}",
    "lr_schedule: {type: cosine_with_restarts, num_cycles: 3, decay_ratio: 0.5}",
    "lr_schedule: null",
]


def test_its_yaml_files_give_the_lrs_that_its_trainer_builds(elsewhere, tmp_path):
    (tmp_path / "base.yaml").write_text(BASE)
    files = elsewhere("mindformers", "shipped_configurations", tmp_path)
    assert len(files) > 5
    for number, change in enumerate(CHANGES):
        (file := tmp_path / f"{number}.yaml").write_text(f"base_config: base.yaml\n{change}")
        files.append(str(file))
    ones = np.ones((2, 3), np.float32)
    tree = dict.fromkeys(["fc.weight", "adam_m.fc.weight", "adam_v.fc.weight"], ones)
    write("mindspore", tmp_path / "run.ckpt", tree | {"global_step": np.array([3], np.int32)})
    real = elsewhere("mindformers", "configured_rates", tmp_path, files=files, epoch_length=7)
    for file, expected in zip(files, real, strict=True):
        checkpoint = polyopt.load(tmp_path / "run.ckpt", file, steps_per_epoch=7)
        group, total = checkpoint.groups[0], checkpoint.training.total_steps
        found = [group.base_lr * group.schedule(at) for at in range(total)]
        np.testing.assert_allclose(found, expected, atol=1e-6 * group.base_lr, err_msg=file)
        assert not checkpoint.omissions
