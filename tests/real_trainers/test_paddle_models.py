"""The tables of Paddle's models and of their settings, against the libraries' own models."""

import json
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import pytest
import torch

import hf_jobs
import polyopt
from polyopt.trainers.paddlenlp.structures import structure
from trainer_jobs import JOBS, WORDS, environment_of, is_causal

TOLERANCE = 2e-5


def rope(kind, **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 50.0, "factor": 4.0, **more}}


LLAMA3 = rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0)
LLAMA3["rope_parameters"]["original_max_position_embeddings"] = 16
YARN = rope("yarn", original_max_position_embeddings=8)
WINDOW = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}
TIED, ROUTER_LOSS = {"tie_word_embeddings": True}, {"output_router_logits": True}
ROUTER_LOSS["router_aux_loss_coef"] = 0.1
_HEADS = ["Model", "ForQuestionAnswering", "ForTokenClassification"]
# A job, and the changes to its model.
CARRIED = [(name, {}) for name in JOBS if "lora" not in name and name != "frozen"]
CARRIED += [
    (name, {"head": f"{name.title()}{x}", "num_labels": 2})
    for name in ("bert", "roberta")
    for x in _HEADS
]
CARRIED += [
    ("bert", {"hidden_act": "relu", "layer_norm_eps": 1e-3}),
    ("llama", rope("linear")),
    ("llama", LLAMA3),
    ("llama", TIED),
    ("llama", {"head": "LlamaModel"}),
    ("qwen2", {"hidden_act": "gelu_pytorch_tanh", "tie_word_embeddings": False}),
    ("qwen2", {"head": "Qwen2ForSequenceClassification", "pad_token_id": 0, "num_labels": 3}),
    ("gemma", {"hidden_act": "gelu_python", "tie_word_embeddings": False}),
    ("mixtral", {"num_local_experts": 16, "num_experts_per_tok": 3, "intermediate_size": 16}),
    ("gpt2", {"n_inner": 16, "head": "GPT2Model"}),
    ("t5", {"feed_forward_proj": "gated-silu", "relative_attention_num_buckets": 8}),
    ("t5", {"head": "T5EncoderModel"}),
    ("qwen3", TIED | {"attention_bias": True, "hidden_act": "relu"}),
    ("qwen3", WINDOW),
    ("qwen2_moe", {"norm_topk_prob": True, "qkv_bias": False}),
    ("qwen3_moe", {"norm_topk_prob": False, "mlp_only_layers": []}),
]
# The first key that the refusal names, and a model that has that setting.
LACKING = [
    ("hidden_act", "bert", {"hidden_act": "gelu_new", "initializer_range": 0.5}),
    ("layer_norm_eps", "bert", {"layer_norm_eps": 1e-2}),
    ("is_decoder", "masked", {"is_decoder": True}),
    ("hidden_act", "llama", {"hidden_act": "relu"}),
    ("rope_scaling", "llama", YARN),
    ("rope_scaling", "qwen2", rope("linear")),
    ("sliding_window", "qwen2", WINDOW),
    ("sliding_window", "mistral", {"sliding_window": 3}),
    ("rope_scaling", "mistral", rope("linear")),
    ("hidden_act", "gemma", {"hidden_act": "silu"}),
    ("sliding_window", "mixtral", {"sliding_window": 3}),
    ("sliding_window", "qwen2_moe", WINDOW),
    ("output_router_logits", "qwen2_moe", ROUTER_LOSS),
    ("output_router_logits", "qwen3_moe", ROUTER_LOSS),
    ("rope_scaling", "qwen3", YARN),
    ("sliding_window", "qwen3_moe", WINDOW),
    ("layer_norm_epsilon", "gpt2", {"layer_norm_epsilon": 1e-2}),
    ("activation_function", "gpt2", {"activation_function": "relu"}),
    ("scale_attn_by_inverse_layer_idx", "gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    ("feed_forward_proj", "t5", {"feed_forward_proj": "gelu"}),
    (
        "relative_attention_max_distance",
        "t5",
        {"relative_attention_max_distance": 6, "relative_attention_num_buckets": 8},
    ),
]
CASES = CARRIED + [each[1:] for each in LACKING]
INPUTS = np.random.default_rng(0).integers(1, WORDS, (3, 10))
INPUTS_WITH_ZEROS = np.where(INPUTS % 3, INPUTS, 0)


class Moved(NamedTuple):
    folder: object
    batch: dict
    expected: dict
    found: dict


def batch_for(model):
    head = type(model).__name__
    inputs = INPUTS_WITH_ZEROS if "GPT2" in head else INPUTS
    if head.endswith("QuestionAnswering"):
        labels = {"start_positions": np.array([1, 2, 3]), "end_positions": np.array([4, 2, 9])}
    elif head.endswith("Classification"):
        labels = {"labels": inputs % 2 if "Token" in head else inputs[:, 0] % 3}
    else:
        labels = {"labels": inputs} if "For" in head or is_causal(head) else {}
    return {"input_ids": inputs, **labels}


def shifted(batch):
    return batch | {
        "labels": np.pad(batch["labels"][:, 1:], [(0, 0), (0, 1)], constant_values=-100)
    }


def outputs(model, batch):
    found = model.eval()(**{key: torch.tensor(x) for key, x in batch.items()})
    keys = [key for key in ("logits", "start_logits", "last_hidden_state") if key in found]
    return {"logits": found[keys[0]].tolist(), "loss": "loss" in found and found["loss"].item()}


def gap(one, other):
    return max(np.abs(np.subtract(one[key], other[key], dtype=float)).max() for key in one)


@pytest.fixture(scope="module")
def moved(elsewhere, tmp_path_factory):
    root, cases, known = tmp_path_factory.mktemp("models"), defaultdict(dict), []
    for at, (name, changes) in enumerate(CASES):
        model, folder = hf_jobs.fresh(name, **changes), root / str(at)
        for param in model.parameters():  # Norms and biases begin as constants.
            param.data += 0.1 * torch.randn_like(param)
        model.save_pretrained(folder / "source")
        run = polyopt.load(folder / "source", drop_optimizer=True)
        polyopt.convert(run, "paddlenlp", folder / "moved", approximate=at >= len(CARRIED))
        batch = batch_for(model)
        batches = [shifted(batch), batch] if is_causal(type(model).__name__) else [batch]
        cases[environment_of(name)][str(folder / "moved")] = [
            {key: x.tolist() for key, x in each.items()} for each in batches
        ]
        known.append((folder, batch, outputs(model, batch)))
    found = {}
    for (trainer, release), own in cases.items():
        found |= elsewhere(trainer, "outputs_of_folders", root, release, cases=own)
    return [Moved(*each, found[str(each[0] / "moved")]) for each in known]


def each_of(cases, first=0):
    return pytest.mark.parametrize("at", range(first, first + len(cases)), ids=map(str, cases))


@each_of(CARRIED)
def test_the_logits_and_the_loss_agree(moved, at, record_property):
    record_property("gap", found := gap(moved[at].expected, moved[at].found["outputs"][0]))
    assert found < TOLERANCE


@each_of(CARRIED)
def test_the_tensors_are_the_librarys(moved, at):
    folder, _, _, found = moved[at]
    known = structure(json.loads((folder / "moved/config.json").read_text()), 9)
    real = found["tensors"]
    assert {k: [x.generated or real[k][0], [*x.array.shape]] for x in known for k in x.keys} == real


@each_of(CARRIED)
def test_what_the_library_saves_comes_back_and_serves_as_a_template(moved, at):
    folder, batch, expected, _ = moved[at]
    saved = polyopt.load(folder / "moved-saved", drop_optimizer=True)
    exec(polyopt.convert(saved, "transformers", folder / "back")["code"], scope := {})
    assert gap(outputs(scope["model"], batch), expected) < TOLERANCE

    run = polyopt.load(folder / "source", drop_optimizer=True)
    report = polyopt.convert(run, "paddlenlp", folder / "again", template=folder / "moved-saved")
    assert not report["paired"] + report["notes"]
    again, first = (polyopt.load(folder / x, drop_optimizer=True) for x in ("again", "moved"))
    np.testing.assert_equal(again.weights, first.weights)


@each_of(LACKING, len(CARRIED))
def test_a_refused_setting_does_change_the_model(moved, at):
    folder, batch, expected, found = moved[at]
    run = polyopt.load(folder / "source", drop_optimizer=True)
    with pytest.raises(polyopt.CheckpointError, match=f"differ: .*{LACKING[at - len(CARRIED)][0]}"):
        polyopt.convert(run, "paddlenlp", folder / "refused")
    assert gap(expected, found["outputs"][0]) > 10 * TOLERANCE

    # The way back gives the model that Paddle did compute.
    saved = polyopt.load(folder / "moved-saved", drop_optimizer=True)
    exec(polyopt.convert(saved, "transformers", folder / "back")["code"], scope := {})
    assert gap(outputs(scope["model"], batch), found["outputs"][0]) < TOLERANCE


@pytest.mark.parametrize("name", [x for x, y in CARRIED if not y and is_causal(JOBS[x][0])])
def test_unshifted_labels_give_another_loss_and_the_report_says_so(moved, name, record_property):
    folder, _, expected, found = moved[CARRIED.index((name, {}))]
    record_property("gap", off := abs(found["outputs"][1]["loss"] - expected["loss"]))
    assert off > 100 * TOLERANCE
    report = json.loads((folder / "moved/report.json").read_text())
    assert any("labels[:, t] must be input_ids[:, t + 1]" in each for each in report["assumed"])


def test_paddlenlps_own_qwen2_moe_is_reached_by_a_template(moved, elsewhere, tmp_path):
    folder, batch, expected, _ = moved[CARRIED.index(("qwen2_moe", {}))]
    head, config, _ = JOBS["qwen2_moe"]
    other = config | {"rope_theta": 1e4, "num_experts_per_tok": 1, "fuse_attention_ffn": True}
    elsewhere("paddlenlp", "save_fresh", tmp_path, head=head, config=other, folder="fresh")
    run = polyopt.load(folder / "source", drop_optimizer=True)
    polyopt.convert(run, "paddlenlp", tmp_path / "moved", template=tmp_path / "fresh")
    cases = {"moved": [{key: x.tolist() for key, x in shifted(batch).items()}]}
    release = environment_of("mixtral")[1]
    found = elsewhere("paddlenlp", "outputs_of_folders", tmp_path, release, cases=cases)
    assert gap(expected, found["moved"]["outputs"][0]) < TOLERANCE


_SIZES = {key: x for key, x in JOBS["llama"][1].items() if not key.startswith(("rope", "rms"))}
_FUSED = {"fuse_attention_qkv": True, "fuse_attention_ffn": True}
# A job, with a class and a configuration of PaddleNLP's that leave all else at its defaults.
NATIVE = {
    "masked": ("BertForMaskedLM", _SIZES | {"type_vocab_size": 2}),
    "roberta-masked": ("RobertaForMaskedLM", _SIZES | {"type_vocab_size": 2}),
    "gpt2": (
        "GPTForCausalLM",
        _SIZES | _FUSED | {"intermediate_size": 64, "num_key_value_heads": 4},
    ),
    "llama": ("LlamaForCausalLM", _SIZES | _FUSED | {"rope_scaling_type": "linear"}),
    "mistral": ("MistralForCausalLM", _SIZES | {"sliding_window": 2}),
    "gemma": ("GemmaForCausalLM", _SIZES | {"head_dim": 8}),
    "t5": ("T5ForConditionalGeneration", JOBS["t5"][1] | {"bos_token_id": 5}),
    "flan-t5": ("T5ForConditionalGeneration", JOBS["flan-t5"][1] | {"bos_token_id": 5}),
}


@pytest.fixture(scope="module")
def native(elsewhere, tmp_path_factory):
    root, batch = tmp_path_factory.mktemp("native"), {"input_ids": INPUTS.tolist()}
    cases = {
        name: (*each, batch | ({"labels": INPUTS.tolist()} if "t5" in name else {}))
        for name, each in NATIVE.items()
    }
    return root, cases, elsewhere("paddlenlp", "fresh_outputs", root, cases=cases)


@pytest.mark.parametrize("name", NATIVE)
def test_a_model_that_paddlenlp_made_goes_to_transformers(native, name):
    root, cases, expected = native
    run = polyopt.load(root / name, drop_optimizer=True)
    exec(polyopt.convert(run, "transformers", root / f"{name}-back")["code"], scope := {})
    assert gap(outputs(scope["model"], cases[name][2]), expected[name]) < TOLERANCE


def test_paddlenlps_own_models_as_templates_take_the_runs_settings(
    moved, native, elsewhere, tmp_path
):
    cases, expected = {}, {}
    for name in NATIVE:
        folder, batch, expected[name], _ = moved[CARRIED.index((name, {}))]
        run = polyopt.load(folder / "source", drop_optimizer=True)
        report = polyopt.convert(run, "paddlenlp", tmp_path / name, template=native[0] / name)
        assert "in the place of the template's" in report["notes"][0]
        batch = shifted(batch) if is_causal(JOBS[name][0]) else batch
        cases[name] = [{key: x.tolist() for key, x in batch.items()}]
    found = elsewhere("paddlenlp", "outputs_of_folders", tmp_path, cases=cases)
    gaps = {name: gap(expected[name], found[name]["outputs"][0]) for name in NATIVE}
    assert max(gaps.values()) < TOLERANCE, gaps
