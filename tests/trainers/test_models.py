"""The tables of known models: their names, their experts and their settings.

tests/real_trainers holds the tables against the libraries themselves.
"""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import yaml
from safetensors.numpy import load_file, save_file

import hf_jobs
import polyopt
import polyopt_torch
from command_line import verify
from polyopt import CheckpointError
from polyopt.formats.arrays import Deferred, Joined, Stacked, as_type, unstacked
from problems import saved_state
from trainer_jobs import JOBS, examples

# One tensor of each model: its name in transformers, and in Paddle's library.
NAMES = {
    "bert": (
        "bert.encoder.layer.1.attention.output.dense",
        "bert.encoder.layers.1.self_attn.out_proj",
    ),
    "roberta-masked": ("roberta.encoder.layer.0.output.dense", "roberta.encoder.layers.0.linear2"),
    "mistral": ("model.layers.1.self_attn.k_proj", "mistral.layers.1.self_attn.k_proj"),
    "gemma": ("model.layers.1.mlp.up_proj", "gemma.layers.1.mlp.up_proj"),
    "qwen3": ("model.layers.1.self_attn.o_proj",) * 2,
    "mixtral": ("model.layers.1.mlp.gate", "mixtral.layers.1.block_sparse_moe.gate"),
    "qwen2_moe": ("model.layers.0.mlp.shared_expert_gate",) * 2,
    "qwen3_moe": ("model.layers.1.mlp.gate",) * 2,
    "t5": (
        "decoder.block.1.layer.1.EncDecAttention.k",
        "t5.decoder.block.1.layer.1.EncDecAttention.k",
    ),
    "flan-t5": ("lm_head",) * 2,
    "gpt2": ("transformer.h.1.attn.c_proj", "gpt.decoder.layers.1.self_attn.out_proj"),
}
ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
YARN = {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6, "factor": 2.0}}


def run_of(name):
    """Return a job's model after two steps, and the run as its folder has it."""
    model = hf_jobs.fresh(name)
    hf_jobs.train(model, "run", examples(JOBS[name][0]), until=2, save_steps=2, warmup_steps=0)
    return model, polyopt.load("run/checkpoint-2")


def weights_of(name, folder="source", **changes):
    hf_jobs.fresh(name, **changes).save_pretrained(folder)
    return polyopt.load(folder, drop_optimizer=True)


def config_in(folder):
    return json.loads(Path(folder, "config.json").read_text())


def edit(folder, *dropped, **changes):
    """Change a folder's configuration, and leave it as its library would have saved it."""
    kept = {key: x for key, x in config_in(folder).items() if key not in dropped}
    Path(folder, "config.json").write_text(json.dumps(kept | changes))
    Path(folder, "report.json").unlink(missing_ok=True)
    return folder


def stored(folder, part):
    return load_file(f"{folder}/{part}-00001-of-00001.safetensors")


@pytest.mark.slow(keep=3)
@pytest.mark.parametrize("name", NAMES)
def test_a_known_model_goes_to_paddlenlp_and_back_by_its_table(name):
    model, source = run_of(name)
    report = polyopt.convert(source, "paddlenlp", "moved", layout="unified")
    ours, theirs = (f"{each}.weight" for each in NAMES[name])
    transposed = np.asarray if name == "gpt2" else np.transpose
    expected = transposed(model.get_parameter(ours).detach().numpy())
    np.testing.assert_array_equal(stored("moved", "model")[theirs], expected)
    np.testing.assert_array_equal(
        stored("moved", "optimizer")[f"{theirs}/moment2_0"],
        transposed(source.state[ours].arrays["second_moment"]),
    )
    # Without the report, nothing but the table tells the way back.
    back = polyopt.convert(polyopt.load(edit("moved")), "transformers", "back")
    assert (report["verdict"], report["paired"], back["paired"]) == ("equivalent", [], [])
    found = polyopt.load("back")
    np.testing.assert_equal(found.weights, source.weights)
    np.testing.assert_equal(saved_state(found), saved_state(source))


def test_experts_are_taken_apart_with_their_state():
    _, source = run_of("mixtral")
    polyopt.convert(source, "paddlenlp", "moved")
    moments, block = stored("moved", "optimizer"), "mixtral.layers.1.block_sparse_moe"
    stack = "model.layers.1.mlp.experts.{}_proj".format
    gate, up = np.split(source.state[stack("gate_up")].arrays["first_moment"][2], 2)
    down = source.state[stack("down")].arrays["first_moment"][2]
    for name, expected in {"w1": gate, "w2": down, "w3": up}.items():
        found = moments[f"{block}.experts.2.{name}.weight/moment1_0"]
        np.testing.assert_array_equal(found, expected.T)
    polyopt.convert(apart := polyopt.load("moved"), "transformers", "back")
    np.testing.assert_equal(saved_state(polyopt.load("back")), saved_state(source))

    # PaddleNLP does not step an expert that gets no token.
    apart = polyopt.load(edit("moved"))
    for name in ("w1", "w2", "w3"):
        apart.state[f"{block}.experts.1.{name}.weight"].step = 1
        del apart.state[f"{block}.experts.0.{name}.weight"]
    with pytest.raises(CheckpointError, match=r"taken 0 steps and .* 2\. Pass approximate=True"):
        polyopt.convert(apart, "transformers", "idle")
    report = polyopt.convert(apart, "transformers", "idle", approximate=True)
    found, expected = (x.state[stack("down")] for x in (polyopt.load("idle"), source))
    assert (report["verdict"], found.step) == ("approximate", 2)
    np.testing.assert_array_equal(found.arrays["first_moment"][0], 0)
    np.testing.assert_equal(found.arrays["first_moment"][1:], expected.arrays["first_moment"][1:])


@pytest.mark.slow
def test_verify_follows_the_experts():
    polyopt.convert(run_of("qwen2_moe")[1], "paddlenlp", "moved")
    assert verify("moved")["verdict"] == "equivalent"


def test_one_expert_is_cut_out_without_making_the_whole_stack():
    whole = np.arange(24, dtype=np.float32).reshape(4, 3, 2)
    joined = Joined(whole.shape, whole.dtype, np.split(whole.ravel(), [5, 6, 20]))
    stacked = as_type(Stacked(list(whole.astype(np.float16))), "float32")
    for each in (joined, stacked):
        each._compute = None
    for each in (whole, joined, stacked, Deferred(whole.shape, whole.dtype, whole.copy)):
        np.testing.assert_array_equal([np.asarray(x) for x in unstacked(each)], whole)


@pytest.mark.parametrize(
    ("name", "changes", "expected"),
    [
        ("mistral", ROPE | {"sliding_window": 32}, {"rope_theta": 1e6, "hidden_act": "relu"}),
        (
            "llama",
            {"rope_parameters": {"rope_type": "linear", "rope_theta": 9.0, "factor": 2.0}},
            {"rope_theta": 9.0, "rope_scaling_type": "linear", "rope_scaling_factor": 2.0},
        ),
        ("mixtral", {}, {"router_aux_loss_coef": 0.1, "output_router_logits": True}),
        ("t5", {}, {"bos_token_id": 3, "layer_norm_epsilon": 1e-2}),
        ("gpt2", {}, {"ignore_index": -100, "intermediate_size": 64, "hidden_dropout_prob": 0}),
    ],
)
def test_settings_are_spelt_as_paddlenlp_reads_them(name, changes, expected):
    polyopt.convert(weights_of(name, **changes), "paddlenlp", "moved")
    assert config_in("moved").items() >= expected.items()


@pytest.mark.parametrize(
    ("target", "name", "changes"),
    [
        ("paddlenlp", "mistral", {"sliding_window": 8}),
        ("paddlenlp", "mistral", {"attention_dropout": 0.1}),
        ("paddlenlp", "llama", {"rope_scaling": YARN["rope_parameters"]}),
        ("paddlenlp", "bert", {"hidden_act": "gelu_new"}),
        ("paddlenlp", "gpt2", {"resid_pdrop": 0.1}),
        ("paddlenlp", "mixtral", {"router_jitter_noise": 0.1}),
        ("paddlenlp", "qwen2_moe", {"output_router_logits": True}),
        ("mindformers", "mistral", {"sliding_window": 8}),
        ("mindformers", "qwen3", {"rope_scaling": YARN["rope_parameters"]}),
    ],
)
def test_a_setting_that_the_library_lacks_is_refused_and_both_remedies_work(target, name, changes):
    source, (key,) = weights_of(name), changes
    source = replace(source, config=source.config | changes)
    framework = {"paddlenlp": "paddle", "mindformers": "mindspore"}[target]
    with pytest.raises(CheckpointError, match=f"{key} is .*to='{framework}'.*approximate=True"):
        polyopt.convert(source, target, "out")
    assert not Path("out").exists()
    report = polyopt.convert(source, target, "out", approximate=True)
    assert report["verdict"] == "approximate"
    assert key in report["inexact"][0]
    polyopt.convert(source, framework, "own")
    with pytest.raises(CheckpointError, match=f"{key} is "):  # No template can have it either.
        polyopt.convert(source, target, "again", template=edit("out", **changes))


@pytest.mark.parametrize(
    "changes", [{"head_dim": 8}, {"attention_bias": True}, {"mlp_bias": True}], ids=str
)
def test_a_setting_that_changes_the_tensors_cannot_be_approximated(changes):
    source = weights_of("llama", **changes)
    with pytest.raises(CheckpointError, match=f"{next(iter(changes))} is ") as refusal:
        polyopt.convert(source, "paddlenlp", "out", approximate=True)
    assert "approximate" not in str(refusal.value)


@pytest.mark.parametrize("target", ["paddlenlp", "mindformers", "transformers"])
def test_the_runs_settings_take_the_place_of_a_templates(target):
    source = weights_of("mistral", **ROPE)
    polyopt.convert(source, target, "fresh")
    stale = {"rope_theta": 1e4, "rms_norm_eps": 1e-5, "num_key_value_heads": 1}
    edit("fresh", "rope_parameters", num_attention_heads=2, **stale)
    (note,) = polyopt.convert(source, target, "out", template="fresh")["notes"][:1]
    assert "rope_theta is 1000000.0 in the run and 10000.0 in the template" in note
    expected = {"rope_theta": 1e6, "rms_norm_eps": 1e-2, "num_attention_heads": 4}
    assert config_in("out").items() >= expected.items()
    polyopt.convert(polyopt.load("out", drop_optimizer=True), "transformers", "back")
    np.testing.assert_equal(polyopt.load("back", drop_optimizer=True).weights, source.weights)


def test_a_framework_writes_no_configuration_so_its_template_must_agree():
    source = weights_of("mistral", **ROPE)
    weights_of("mistral", "fresh")
    with pytest.raises(CheckpointError, match=r"rope_theta is 1000000.0 .* 500.0 in the template"):
        polyopt.convert(source, "torch", "out", template="fresh")
    polyopt.convert(source, "torch", "out", template=edit("fresh", **ROPE))


def test_a_template_of_another_architecture_is_refused():
    polyopt.convert(weights_of("qwen2", "other"), "mindformers", "fresh")
    source = weights_of("gemma")
    with pytest.raises(CheckpointError, match="model_type is 'gemma' in the run and 'qwen2'"):
        polyopt.convert(source, "mindformers", "out", template="fresh")


@pytest.mark.parametrize(("change", "aliases"), [(0, ("lm_head.weight",)), (1, ())])
def test_a_copy_of_a_tied_tensor_stays_tied_unless_it_differs(change, aliases):
    hf_jobs.fresh("qwen2").save_pretrained("source")
    weights = load_file(file := "source/model.safetensors")
    head = weights["model.embed_tokens.weight"] + change
    save_file(weights | {"lm_head.weight": head}, file, {"format": "pt"})
    tensors = polyopt.load("source", drop_optimizer=True).tensors
    assert tensors["model.embed_tokens.weight"].aliases == aliases


def test_an_unknown_models_settings_are_compared_by_name():
    head = "Gemma2ForCausalLM"
    source = weights_of("gemma", head=head)
    weights_of("gemma", "fresh", head=head, **ROPE)
    edit("fresh", "attn_logit_softcapping", use_cache=False)
    with pytest.raises(CheckpointError, match=r"attn_logit_softcapping is 50.0.*rope_theta is 500"):
        polyopt.convert(source, "transformers", "out", template="fresh")
    edit("fresh", "rope_parameters", attn_logit_softcapping=50.0, rope_theta=500)
    assert not polyopt.convert(source, "transformers", "out", template="fresh")["inexact"]


@pytest.mark.parametrize("key", ["rotary_dim", "qk_rope_head_dim", "attention_chunk_size"])
def test_a_size_that_no_shape_shows_is_compared(key):
    source = weights_of("gemma", head="Gemma2ForCausalLM", **{key: 4})
    edit(shutil.copytree("source", "fresh"), **{key: 2})
    with pytest.raises(CheckpointError, match=f"{key} is 4 in the run and 2 in the template"):
        polyopt.convert(source, "transformers", "out", template="fresh")


def test_an_unknown_model_of_paddlenlp_is_compared_in_both_directions():
    source = weights_of("roberta", head="XLMRobertaForSequenceClassification")
    polyopt.convert(
        replace(source, config=weights_of("roberta", "known").config), "paddlenlp", "fresh"
    )
    names = {"model_type": "xlm-roberta", "architectures": source.config["architectures"]}
    edit("fresh", **names, position_embedding_type="absolute", layer_norm_eps=1e-5)
    options = {"template": "fresh", "accept_pairing": True}
    with pytest.raises(CheckpointError, match=r"differ: layer_norm_eps is 0.001 in the run[^;]*$"):
        polyopt.convert(source, "paddlenlp", "out", **options)

    saved = polyopt.load(edit("fresh", alibi=True), drop_optimizer=True)
    with pytest.raises(CheckpointError, match="alibi is True in the run"):
        polyopt.convert(saved, "transformers", "out")


def test_a_model_that_only_the_targets_table_knows_is_taken_at_its_word():
    source = weights_of("qwen2")
    source = replace(source, config=source.config | {"paddleformers_version": "1.2.0"})
    for target in ("transformers", "paddlenlp"):
        report = polyopt.convert(source, target, target)
        assert config_in(target)["rope_theta"] == 500
        assert any("mean the same by each key" in each for each in report["assumed"])


def test_the_way_back_has_the_settings_that_paddlenlp_used():
    polyopt.convert(weights_of("mistral"), "paddlenlp", "moved")
    # As MistralConfig.from_pretrained leaves it: two keys that its model never reads.
    edit("moved", rope_theta=1e4, sliding_window=4, **ROPE)
    polyopt.convert(polyopt.load("moved", drop_optimizer=True), "transformers", "back")
    found = hf_jobs.transformers.AutoConfig.from_pretrained("back")
    assert (found.rope_parameters["rope_theta"], found.sliding_window) == (1e4, None)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {"alibi": True}),
        ("llama", {"rope_scaling_type": "ntk"}),
        ("bert", {"pool_act": "relu"}),
        ("gpt2", {"normalize_before": False}),
    ],
)
def test_paddlenlps_own_settings_stay_there_and_are_refused_by_transformers(name, changes):
    polyopt.convert(weights_of(name), "paddlenlp", "moved")
    shutil.copytree("moved", "fresh")
    source = polyopt.load(edit("moved", **changes), drop_optimizer=True)
    with pytest.raises(CheckpointError, match=f"{next(iter(changes))} is .* in transformers"):
        polyopt.convert(source, "transformers", "out")
    polyopt.convert(source, "paddlenlp", "out", template="fresh")
    assert config_in("out").items() >= changes.items()


def test_mindformers_yaml_file_overrides_its_configuration():
    polyopt.convert(run_of("qwen3")[1], "mindformers", "moved")
    settings = yaml.safe_load(Path("moved/resume.yaml").read_text())
    section = settings["model"]["model_config"]
    assert section["rope_theta"] == config_in("moved")["rope_theta"] == 500

    def back(**changes):
        section.update(changes)
        Path("moved/resume.yaml").write_text(yaml.safe_dump(settings))
        polyopt.convert(polyopt.load("moved"), "transformers", "back", force=True)
        return config_in("back")

    assert back(rms_norm_eps="1e-3")["rms_norm_eps"] == 1e-3
    with pytest.raises(CheckpointError, match=r"hidden_dropout is 0\.1 in the run"):
        back(hidden_dropout=0.1)


def test_mindformers_refuses_a_model_that_no_table_knows():
    source = weights_of("gemma", tie_word_embeddings=False)
    with pytest.raises(CheckpointError, match=r"this is 'gemma'.*template=.*to='mindspore'"):
        polyopt.convert(source, "mindformers", "out")
    polyopt.convert(source, "mindspore", "own")
    report = polyopt.convert(source, "mindformers", "out", template="own/model.ckpt")
    assert any("has the settings of the run's" in each for each in report["assumed"])
    with pytest.raises(CheckpointError, match=r"the run has no config\.json"):
        polyopt.convert(replace(source, config=None), "mindformers", "other")


@pytest.mark.parametrize(
    ("target", "file"),
    [("mindformers", "model-0000000-0000001.safetensors"), ("paddlenlp", "model_state.pdparams")],
)
def test_a_template_that_is_a_bare_file_needs_no_flag(target, file):
    source = weights_of("qwen2")
    polyopt.convert(source, target, "fresh")
    shutil.copy(f"fresh/{file}", bare := f"bare{Path(file).suffix}")
    assert not polyopt.convert(source, target, "out", template=bare)["paired"]
    assert config_in("out")["rope_theta"] == 500
    found, expected = (polyopt.load(each, drop_optimizer=True) for each in ("out", "fresh"))
    np.testing.assert_equal(found.weights, expected.weights)


@pytest.mark.parametrize(
    ("name", "stale"),
    [
        ("gpt2", "transformer.h.0.attn.bias"),
        ("roberta-masked", "roberta.embeddings.position_ids"),
        ("t5", "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"),
    ],
)
def test_what_published_weights_have_from_earlier_releases_is_dropped(name, stale):
    weights_of(name)
    tensors = load_file("source/model.safetensors") | {stale: np.ones((1, 8), np.float32)}
    save_file(tensors, "source/model.safetensors", {"format": "pt"})
    report = polyopt.convert(polyopt.load("source", drop_optimizer=True), "paddlenlp", "out")
    assert stale in report["dropped"][-1]


def test_an_adapter_of_a_fused_layer_stays_with_it_or_is_merged():
    hf_jobs.fresh("gpt2").save_pretrained("base")
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=2, fan_in_fan_out=True)
    model = peft.get_peft_model(hf_jobs.base_model("gpt2", Path()), lora)
    model.save_pretrained("adapter")
    source = polyopt.load("adapter", drop_optimizer=True)
    polyopt.convert(source, "transformers", "same")
    with pytest.raises(CheckpointError, match=r"c_attn\.lora_B.*Merge the adapters"):
        polyopt.convert(source, "paddlenlp", "out")
    model.merge_and_unload().save_pretrained("merged")
    polyopt.convert(polyopt.load("merged", drop_optimizer=True), "paddlenlp", "out")


def test_the_report_says_how_the_losses_differ_in_both_directions():
    there = polyopt.convert(weights_of("gpt2"), "paddlenlp", "moved")
    native = polyopt.load(edit("moved", ignore_index=0), drop_optimizer=True)
    back = polyopt.convert(native, "transformers", "back")
    for report, ignored in ((there, "ignore_index=-100"), (back, "Labels of 0 become -100")):
        assert "labels[:, t] must be input_ids[:, t + 1]" in " ".join(report["assumed"])
        assert "A factor of n/(n-1) in the loss" in " ".join(report["assumed"])
        assert ignored in " ".join(report["assumed"])


def test_a_folder_of_paddlenlp_resumes_in_a_live_model_of_transformers():
    model, source = run_of("gpt2")
    polyopt.convert(source, "paddlenlp", "moved")
    other = hf_jobs.fresh("gpt2")
    polyopt_torch.resume(polyopt.load(edit("moved")), other, without=["clipping"])
    torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "changes",
    [
        {"num_local_experts": 10**9},
        {"num_hidden_layers": 10**9},
        {"rope_parameters": 3},
        {"sliding_window": "wide"},
        {"hidden_act": ["silu"]},
        {"num_attention_heads": 0},
    ],
    ids=str,
)
def test_an_absurd_configuration_is_refused(changes):
    source = weights_of("mixtral")
    with pytest.raises(CheckpointError):
        polyopt.convert(replace(source, config=source.config | changes), "paddlenlp", "out")
