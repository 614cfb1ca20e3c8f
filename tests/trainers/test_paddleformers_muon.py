"""PaddleFormers' Muon runs. No release of Paddle has the class, so its update is restated here."""

import json

import numpy as np
import pytest
import torch

import polyopt
import polyopt_torch
from polyopt import CheckpointError
from polyopt.frameworks.files import write
from polyopt.frameworks.muon_tables import PADDLE

LR, DECAY, SAVED = 0.02, 0.1, 3
WORDS, FUSED = "model.embed_tokens.weight", "model.layers.0.self_attn.qkv_proj.weight"
SHAPES = {WORDS: (7, 6), FUSED: (6, 18), "model.layers.0.mlp.down_proj.weight": (10, 6)}
SHAPES |= {"model.layers.0.mlp.experts.weight1": (2, 6, 8), "model.norm.weight": (6,)}
ADAM = {WORDS, "model.norm.weight"}


def gradients(step):
    random = np.random.default_rng(step)
    return {key: random.standard_normal(shape, np.float32) for key, shape in SHAPES.items()}


def orthogonalized(x, given):
    """Matrices are (in, out), and the table's rows repeat."""
    inputs, outputs = x.shape[-2:]
    table = given.get("muon_ns_coeffs") or PADDLE[given.get("muon_ns_coeff_type", "quintic")]
    left, values, right = np.linalg.svd(x, full_matrices=False)
    values /= np.linalg.norm(values, axis=-1, keepdims=True)
    for a, b, c in (table[at % len(table)] for at in range(given.get("muon_ns_steps", 5))):
        values = a * values + b * values**3 + c * values**5
    scales = {1: max(1, outputs / inputs), 2: outputs / inputs, 3: max(inputs, outputs)}
    scale = scales[given.get("muon_version", 3)] ** 0.5 * given.get("muon_extra_scale_factor", 0.2)
    return scale * (left * values[..., None, :]) @ right


def trained(steps, given, heads=1):
    weights = {key: x.astype(float) for key, x in gradients(99).items()}
    first, second = dict.fromkeys(SHAPES, 0), dict.fromkeys(ADAM, 0)
    for step in range(1, steps + 1):
        for key, grad in gradients(step).items():
            beta, grad = (
                0.9 if key in ADAM else given.get("muon_momentum", 0.95),
                grad.astype(float),
            )
            first[key] = beta * first[key] + (1 - beta) * grad
            if key in ADAM:
                second[key] = 0.95 * second[key] + 0.05 * grad**2
                change = first[key] / (1 - 0.9**step) / np.sqrt(second[key] / (1 - 0.95**step))
            else:
                ahead = beta * first[key] + (1 - beta) * grad
                parts = np.split(ahead, heads if key == FUSED else 1, -1)
                change = np.concatenate([orthogonalized(x, given) for x in parts], -1)
            weights[key] = weights[key] * (1 - LR * DECAY * ("norm" not in key)) - LR * change
    return weights, first, second


def save(folder, given, family="qwen3_next", heads=1):
    weights, first, second = trained(SAVED, given, heads)
    state = {f"{key}_moment1_0": x for key, x in first.items()}
    for key, x in second.items():
        state[f"{key}_moment2_0"] = x
        state[f"{key}_beta1_pow_acc_0"] = np.array([0.9 ** (SAVED + 1)])
        state[f"{key}_beta2_pow_acc_0"] = np.array([0.95 ** (SAVED + 1)])
    names = {"StructuredToParameterName@@": {key: key for key in SHAPES}}
    for name, tree, more in (
        ("model_state.pdparams", weights, names),
        ("optimizer.pdopt", state, {}),
    ):
        write("paddle", folder / name, {k: x.astype(np.float32) for k, x in tree.items()} | more)
    write("paddle", folder / "scheduler.pdparams", {"last_epoch": SAVED, "last_lr": LR})
    usual = {"optim": "muon", "learning_rate": LR, "weight_decay": DECAY, "max_grad_norm": 0}
    usual |= {"lr_scheduler_type": "constant", "adam_beta2": 0.999, "max_steps": 9}
    (folder / "training_args.json").write_text(json.dumps(usual | given))
    (folder / "trainer_state.json").write_text(json.dumps({"global_step": SAVED, "max_steps": 9}))
    (folder / "config.json").write_text(json.dumps({"model_type": family}))
    return folder


def assert_goes_on(checkpoint, given, heads=1):
    stored = checkpoint.provenance.weights
    assert stored[FUSED].transposed

    def laid_out(name, array):
        return torch.tensor(np.array(array.T if stored[name].transposed else array, np.float32))

    model = torch.nn.Module()
    for name, array in checkpoint.weights.items():
        *path, leaf = name.split(".")
        layer = model
        for part in path:
            if not hasattr(layer, part):
                layer.add_module(part, torch.nn.Module())
            layer = getattr(layer, part)
        layer.register_parameter(leaf, torch.nn.Parameter(torch.zeros(array.shape)))
    optimizer = polyopt_torch.resume(checkpoint, model)
    for step in range(SAVED + 1, 2 * SAVED + 1):
        for name, grad in gradients(step).items():
            model.get_parameter(name).grad = laid_out(name, grad)
        optimizer.step()
    weights, first, _ = trained(2 * SAVED, given, heads)
    state = polyopt_torch.export(model, optimizer).state
    for name, param in model.named_parameters():
        torch.testing.assert_close(param.data, laid_out(name, weights[name]), rtol=0, atol=3e-6)
        momentum = torch.tensor(next(iter(state[name].arrays.values())))
        torch.testing.assert_close(momentum, laid_out(name, first[name]), rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"muon_version": 1, "muon_momentum": 0.8, "muon_ns_coeff_type": "aol"},
        {"muon_version": 2, "muon_extra_scale_factor": 0.7, "muon_ns_coeff_type": "custom"}
        | {"muon_ns_coeffs": [[3, -3, 1], [2, -1.5, 0.5]], "muon_ns_steps": 3},
    ],
    ids=str,
)
def test_a_run_goes_on_in_torch(tmp_path, given):
    assert_goes_on(polyopt.load(save(tmp_path, given)), given)


def test_the_splits_of_a_models_own_code_must_be_stated(tmp_path):
    save(tmp_path, {}, "minimax_m2", heads=6)
    with pytest.raises(CheckpointError, match="minimax_m2 divides matrices by its own code"):
        polyopt.load(tmp_path)
    with pytest.raises(CheckpointError, match="a multiple of 4 outputs"):
        polyopt.load(tmp_path, set={"output_split": 4})
    run = polyopt.load(tmp_path, set={"output_split": 1}, group={FUSED: {"output_split": 6}})
    assert_goes_on(run, {}, heads=6)
    polyopt.convert(run, "paddle", tmp_path.with_name("in_paddle"))
    assert_goes_on(polyopt.load(tmp_path.with_name("in_paddle")), {}, heads=6)


def test_no_folder_is_written_for_its_muon(tmp_path):
    with pytest.raises(CheckpointError, match="no release of Paddle"):
        polyopt.convert(polyopt.load(save(tmp_path, {})), "paddlenlp", tmp_path.with_name("back"))
