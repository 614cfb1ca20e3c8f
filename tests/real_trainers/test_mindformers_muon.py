"""MindFormers' Muon, with the splits of its own DeepSeek-V3, against runs that moved."""

import json

import numpy as np
import pytest
import torch
import yaml

import polyopt
import polyopt_torch
from command_line import polyopt as command
from command_line import verify
from polyopt import CheckpointError
from polyopt.frameworks.files import read_dict, write
from trainer_jobs import muon_gradients

MODEL = {
    "model_type": "deepseek_v3",
    "vocab_size": 10,
    "hidden_size": 12,
    "intermediate_size": 20,
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "num_nextn_predict_layers": 0,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "q_lora_rank": 6,
    "kv_lora_rank": 14,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 4,
    "v_head_dim": 6,
    "mla_qkv_concat": False,
    "n_routed_experts": 3,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "n_group": 1,
    "topk_group": 1,
    "moe_grouped_gemm": True,
}
OPTIMIZER = {"type": "Muon", "weight_decay": 0.1, "momentum": 0.9, "matched_adamw_rms": 0.3}
OPTIMIZER |= {"adamw_betas": [0.8, 0.9], "adamw_eps": 0.01, "qk_clip_threshold": 50}
SETTINGS = {
    "model": {"model_config": MODEL},
    "optimizer": OPTIMIZER,
    "lr_schedule": {"type": "LinearWithWarmUpLR", "learning_rate": 0.02}
    | {"warmup_steps": 2, "total_steps": 10},
    "runner_wrapper": {"use_clip_grad": False},
}


@pytest.fixture(scope="module")
def root(elsewhere, tmp_path_factory):
    root = tmp_path_factory.mktemp("muon")
    (root / "run.yaml").write_text(yaml.safe_dump(SETTINGS))
    elsewhere("mindformers", "muon_run", root, settings=str(root / "run.yaml"), output="run")
    return root


def saved(root, step, run="run", settings="run.yaml"):
    return polyopt.load(root / f"{run}/iteration_{step:08d}", root / settings)


def assert_ends_alike(found, root):
    start, end = saved(root, 3), saved(root, 6)
    for name, state in end.state.items():
        moved = np.linalg.norm(end.weights[name] - start.weights[name])
        assert np.linalg.norm(found.weights[name] - end.weights[name]) < 1e-4 * moved, name
        for key, x in state.arrays.items():
            np.testing.assert_allclose(found.state[name].arrays[key], x, rtol=0, atol=1e-6)


def model_like(checkpoint):
    model = torch.nn.Module()
    for name, array in checkpoint.weights.items():
        *path, leaf = name.split(".")
        layer = model
        for part in path:
            if not hasattr(layer, part):
                layer.add_module(part, torch.nn.Module())
            layer = getattr(layer, part)
        tensor = torch.from_numpy(np.zeros_like(array))
        layer.register_parameter(leaf, torch.nn.Parameter(tensor, name in checkpoint.state))
    return model


def test_a_run_goes_on_in_torch(root):
    source = saved(root, 3)
    with pytest.raises(CheckpointError, match=r"QK-clip, which .* passes 50"):
        polyopt.convert(source, "torch", root / "refused")
    polyopt.convert(source, "torch", root / "in torch", without=["qk_clip"])
    assert verify(root / "in torch")["verdict"] == "approximate"
    assert "mindformers.Muon" in command(
        "inspect", root / "run/iteration_00000003", root / "run.yaml"
    )
    model = model_like(source)
    optimizer = polyopt_torch.resume(source, model, without=["qk_clip"])
    keys = {name: x.keys[0] for name, x in source.provenance.weights.items()}
    for step in range(3, 6):
        grads = muon_gradients({keys[k]: source.weights[k].shape for k in source.state}, step)
        for name in source.state:
            model.get_parameter(name).grad = torch.from_numpy(grads[keys[name]])
        optimizer.step()
        optimizer.scheduler.step()
    assert_ends_alike(polyopt_torch.export(model, optimizer), root)


def test_a_run_comes_back_from_torch(root, elsewhere):
    polyopt.convert(saved(root, 3), "torch", root / "there", without=["qk_clip"])
    template = root / "run/iteration_00000003"
    polyopt.convert(polyopt.load(root / "there"), "mindformers", root / "back", template=template)
    assert verify(root / "back")["verdict"] == "equivalent"
    elsewhere("mindformers", "muon_go_on", root, folder="back", config=MODEL, output="again")
    assert_ends_alike(saved(root, 6, "again"), root)


def test_qk_clip_is_carried_to_mindformers(root):
    saved(root, 3).save(root / "run.safetensors")
    polyopt.convert(polyopt.load(root / "run.safetensors"), "mindformers", root / "kept")
    assert yaml.safe_load((root / "kept/resume.yaml").read_text())["optimizer"] == OPTIMIZER | {
        "nesterov": True
    }
    assert polyopt.load(root / "kept").training.qk_clip == 50


def test_the_numbered_placeholders_of_later_releases_are_passed_over(root, tmp_path):
    for file in (root / "run/iteration_00000003").glob("*.safetensors"):
        tree = {
            f"{key[:6]}.placeholder.{at}" if key[4:5] == "_" and x.shape == (1,) else key: x
            for at, (key, x) in enumerate(read_dict(file).items())
        }
        write("safetensors", tmp_path / file.name, tree)
    assert any(b"adam_m.placeholder" in file.read_bytes() for file in tmp_path.iterdir())
    found, expected = polyopt.load(tmp_path, root / "run.yaml"), saved(root, 3)
    assert found.groups == expected.groups
    for name, state in expected.state.items():
        np.testing.assert_equal(found.state[name].arrays, state.arrays)


def test_what_the_files_do_not_tell_is_refused(root):
    with pytest.raises(CheckpointError, match="only the run's YAML file tells"):
        polyopt.load(root / "run/iteration_00000003")
    for change, message in (
        ({"model": {"model_config": MODEL | {"v_head_dim": None}}}, "the model's v_head_dim"),
        ({"optimizer": OPTIMIZER | {"ns_coefficients": [2, -1.5, 0.5]}}, "ns_coefficients"),
    ):
        (root / "other.yaml").write_text(json.dumps(SETTINGS | change))
        with pytest.raises(CheckpointError, match=message):
            saved(root, 3, settings="other.yaml")


def test_options_that_mindformers_lacks_are_refused(root):
    files = root / "run/iteration_00000003", root / "run.yaml"
    run = polyopt.load(*files, group={"*linear_fc2*": {"output_split": 2}})
    with pytest.raises(CheckpointError, match="output_split is 1 for 2"):
        polyopt.convert(run, "mindformers", root / "other")
