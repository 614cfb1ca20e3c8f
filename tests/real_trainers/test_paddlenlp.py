"""Jobs that go from Hugging Face's Trainer to PaddleNLP's and back, by the code that is printed."""

import pickle
import shutil
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

import hf_jobs
import polyopt
from polyopt.testing import model_check
from problems import saved_state
from trainer_jobs import JOBS, LENGTH, environment_of, examples

TOLERANCE = 1e-5
MOVES = [(name, False) for name in ("bert", "masked", "llama", "qwen2", "frozen")]
MOVES += [(name, True) for name in ("bert", "masked", "llama", "qwen2", "lora", "bert-lora")]
_MORE = ("mistral", "gemma", "mixtral", "roberta", "roberta-masked", "gpt2", "t5")
MOVES += [(name, unified) for name in (*_MORE, "flan-t5") for unified in (False, True)]
MOVES += [("qwen3", True), ("qwen2_moe", True), ("qwen3_moe", True)]
ONE_LAYOUT = ("lora", "bert-lora", "qwen3", "qwen2_moe", "qwen3_moe")
FUSED = {"fuse_attention_qkv": True, "fuse_attention_ffn": True}


def gap(found, expected, steps):
    return max(abs(found[step] - expected[step]) for step in steps)


def by_step(losses):
    return {int(step): loss for step, loss in losses.items()}


@pytest.fixture(scope="module")
def moved(elsewhere, tmp_path_factory):
    root, whole, runs = tmp_path_factory.mktemp("jobs"), {}, defaultdict(dict)
    for name in dict(MOVES):
        whole[name] = hf_jobs.train_job(name, root / name)
        polyopt.convert(
            polyopt.load(root / name / "run/checkpoint-10"), "paddlenlp", root / name / "moved"
        )
        if "lora" in name:
            base = polyopt.load(root / name / "base", drop_optimizer=True)
            polyopt.convert(base, "paddlenlp", root / name / "moved-base")
    for name, unified in MOVES:
        more = {"unified_checkpoint": unified} if name not in ONE_LAYOUT else {}
        run = name, str(root / name / "moved"), more | {"output_dir": f"{name}/{unified}"}
        runs[environment_of(name)][name, unified] = run
    middles = {}
    for (trainer, release), own in runs.items():
        found = elsewhere(trainer, "go_on", root, release, runs=list(own.values()))
        middles |= zip(own, map(by_step, found), strict=True)
    return root, whole, middles


@pytest.mark.parametrize(("name", "unified"), MOVES)
def test_there_and_back(moved, name, unified, record_property):
    root, whole, middles = moved
    folder, middle = root / name, middles[name, unified]
    assert sorted(middle) == list(range(11, 21))
    if name == "gpt2":  # as the report says. Every step is clipped, so the scale changes no update.
        assert "n/(n-1)" in (folder / "moved/report.json").read_text()
        middle = {step: loss * (LENGTH - 1) / LENGTH for step, loss in middle.items()}
    told = (
        {"schedule": "Warmup(length=13, then=InverseSqrt(timescale=13))"}
        if name == "frozen"
        else {}
    )
    back = polyopt.load(folder / f"{unified}/checkpoint-20", **told)
    report = polyopt.convert(back, "transformers", folder / f"back-{unified}")
    assert "optimizers=" not in report["code"]
    base = {"model": hf_jobs.base_model(name, folder)} if "lora" in name else {}
    last = hf_jobs.go_on(report["code"], folder / "last", examples(JOBS[name][0]), **base)
    assert sorted(last) == list(range(21, 31))
    record_property("gap", found := gap(middle | last, whole[name], range(11, 31)))
    assert found < TOLERANCE


def test_one_round_trip(elsewhere, tmp_path):
    """This needs no other environment than PaddleNLP's, so CI runs it."""
    whole = hf_jobs.train_job("llama", tmp_path)
    polyopt.convert(polyopt.load(tmp_path / "run/checkpoint-10"), "paddlenlp", tmp_path / "moved")
    run = "llama", "moved", {"output_dir": "there"}
    (middle,) = elsewhere("paddlenlp", "go_on", tmp_path, runs=[run])
    back = polyopt.load(tmp_path / "there/checkpoint-20")
    report = polyopt.convert(back, "transformers", tmp_path / "back")
    last = hf_jobs.go_on(report["code"], tmp_path / "last", examples(JOBS["llama"][0]))
    assert gap(by_step(middle) | last, whole, range(11, 31)) < TOLERANCE


@pytest.mark.parametrize("lost", ["schedule", "clipping"])
def test_the_tolerance_shows_lost_settings(moved, elsewhere, tmp_path, lost):
    root, whole, _ = moved
    polyopt.convert(
        polyopt.load(root / "llama/run/checkpoint-10"),
        "paddlenlp",
        tmp_path / "moved",
        without=[lost],
    )
    (found,) = elsewhere(
        "paddlenlp", "go_on", tmp_path, runs=[("llama", "moved", {"output_dir": "x"})]
    )
    assert gap(by_step(found), whole["llama"], range(11, 21)) > 100 * TOLERANCE


def test_a_template_with_fused_layers(moved, elsewhere, tmp_path):
    root, whole, _ = moved
    head, config, _ = JOBS["qwen2"]
    elsewhere("paddlenlp", "save_fresh", tmp_path, head=head, config=config | FUSED, folder="fresh")
    source = polyopt.load(root / "qwen2/run/checkpoint-10")
    polyopt.convert(source, "paddlenlp", tmp_path / "moved", template=tmp_path / "fresh")
    (middle,) = elsewhere(
        "paddlenlp", "go_on", tmp_path, runs=[("qwen2", "moved", {"output_dir": "x"})]
    )
    report = polyopt.convert(
        polyopt.load(tmp_path / "x/checkpoint-20"), "transformers", tmp_path / "back"
    )
    last = hf_jobs.go_on(report["code"], tmp_path / "last", examples(head))
    assert gap(by_step(middle) | last, whole["qwen2"], range(11, 31)) < TOLERANCE


@pytest.mark.parametrize("config", [{}, FUSED], ids=["apart", "fused"])
def test_tensor_parallel_shards(elsewhere, tmp_path, config):
    elsewhere(
        "paddlenlp", "train", tmp_path, name="qwen2", config=config, folder="run", max_steps=20
    )
    whole, cut = tmp_path / "run/checkpoint-10", tmp_path / "cut"
    shutil.copytree(whole, cut, ignore=shutil.ignore_patterns("model_state.*", "optimizer.*"))
    elsewhere("paddlenlp", "cut_for_ranks", tmp_path, folder=str(whole), output=str(cut))
    found, expected = polyopt.load(cut), polyopt.load(whole)
    np.testing.assert_equal(found.weights, expected.weights)
    np.testing.assert_equal(saved_state(found), saved_state(expected))
    (cut / "optimizer.tp01.pdopt").unlink()
    with pytest.raises(polyopt.CheckpointError, match="Copy the whole folder"):
        polyopt.load(cut)


@pytest.mark.parametrize("unified", [False, True])
def test_bfloat16_with_master_weights(elsewhere, tmp_path, unified):
    real = elsewhere("paddlenlp", "train_in_bfloat16", tmp_path, folder="first", unified=unified)
    found = polyopt.load(tmp_path / "first-run/checkpoint-2")
    for key, (weight, master) in real.items():
        turned = (lambda x: x.T) if found.tensors[key].layer == "linear" else (lambda x: x)
        assert found.weights[key].dtype.name == "bfloat16"
        np.testing.assert_array_equal(turned(found.weights[key]).astype(np.float32), weight)
        np.testing.assert_array_equal(turned(found.state[key].master), master)
    polyopt.convert(found, "paddlenlp", tmp_path / "again")
    assert (
        elsewhere("paddlenlp", "train_in_bfloat16", tmp_path, folder="again", unified=True) == real
    )


def test_what_verify_makes_of_the_two_models(elsewhere, tmp_path):
    """The two libraries cannot share an environment here, so each side runs in its own."""
    words, cases = np.arange(1, 17).reshape(2, 8), {}
    swap = {"*.query.*": "*.value.*", "*.value.*": "*.query.*"}
    for at, (name, rename) in enumerate(
        [("bert", None), ("qwen2", None), ("llama", None), ("bert", swap)]
    ):
        hf_jobs.fresh(name).save_pretrained(source := tmp_path / name)
        run, folder = polyopt.load(source, drop_optimizer=True), tmp_path / f"moved{at}"
        report = polyopt.convert(run, "paddlenlp", folder, rename=rename)
        cases[str(folder)] = (
            report,
            model_check.outputs(
                "transformers", [source], {"drop_optimizer": True}, {"input_ids": words}
            ),
        )
    elsewhere("paddlenlp", "outputs", tmp_path, folders=list(cases), words=words.tolist())
    *right, wrong = (
        model_check.compare_outputs(
            report, [calls, pickle.loads(Path(f"{folder}.pickle").read_bytes())]
        )
        for folder, (report, calls) in cases.items()
    )
    assert right == [None] * 3
    assert "layers.0.self_attn" in wrong
    assert "exchanged" in wrong
