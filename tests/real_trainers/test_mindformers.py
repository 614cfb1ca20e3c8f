"""MindFormers' optimizer, schedules, saver and loader, as far as they run on a CPU."""

import numpy as np
import pytest
import torch

import hf_jobs
import polyopt
import polyopt_torch
from polyopt.trainers import arguments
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
    assert arguments.same_rates(again.groups[0].schedule, source.groups[0].schedule, 30)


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
    np.testing.assert_equal(
        *({k: vars(x) for k, x in each.state.items()} for each in (found, expected))
    )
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
