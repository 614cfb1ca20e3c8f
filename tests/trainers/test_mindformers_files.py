"""MindFormers' checkpoints and YAML files. tests/real_trainers holds them against the real one."""

import math
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
import yaml

import polyopt
import polyopt_torch
from polyopt import CheckpointError
from polyopt.frameworks.files import write
from polyopt.trainers.arguments import NamedSchedule

MASTER = np.linspace(0.1, 0.9, 6, dtype=np.float32).reshape(2, 3)
STEP = 3
YAML = """\
optimizer:
  type: AdamW
  betas: [0.9, 0.98]
  eps: 1.e-6
  weight_decay: 0.1
lr_schedule:
  type: LinearWithWarmUpLR
  learning_rate: 0.003
  warmup_steps: 10
  total_steps: 30
runner_wrapper:
  type: MFTrainOneStepCell
  use_clip_grad: True
  max_grad_norm: 0.7
"""


def save(**more):
    tree = {"fc.weight": MASTER, "adam_m.fc.weight": MASTER / 10, "adam_v.fc.weight": MASTER / 100}
    write("mindspore", "run.ckpt", tree | {"global_step": np.array([STEP], np.int32)} | more)


def load(text=YAML, **hints):
    save()
    Path("run.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return polyopt.load("run.ckpt", "run.yaml", **hints)


def changed(**sections):
    """Return the YAML file with some sections replaced, or left out where they are None."""
    settings = yaml.safe_load(YAML) | sections
    return yaml.safe_dump({key: x for key, x in settings.items() if x is not None})


def rates(checkpoint, *positions):
    group = checkpoint.groups[0]
    return pytest.approx([group.base_lr * group.schedule(at) for at in positions], rel=1e-12)


def limit(checkpoint):
    clipping = checkpoint.groups[0].clipping
    return clipping and clipping.limits[0]


def test_master_weights_are_kept():
    save(**{"fc.weight": MASTER.astype(ml_dtypes.bfloat16), "main_param.fc.weight": MASTER})
    found = polyopt.load("run.ckpt", optimizer="mindformers.AdamW", set={"learning_rate": 0.01})
    state = found.state["fc.weight"]
    assert (list(found.weights), state.step) == (["fc.weight"], STEP)
    np.testing.assert_array_equal(state.master, MASTER)
    np.testing.assert_array_equal(state.arrays["second_moment"], MASTER / 100)


@pytest.mark.parametrize("target", ["polyopt", "mindspore"])
def test_pending_gradients_are_left_out_only_on_request(target):
    Path("run.yaml").write_text(YAML)
    save(**{"accu_grads.fc.weight": MASTER * 0})
    report = polyopt.convert(polyopt.load("run.ckpt", "run.yaml"), target, "settled")
    assert (report["verdict"], report["dropped"]) == ("equivalent", [])

    save(**{"accu_grads.fc.weight": MASTER})
    found = polyopt.load("run.ckpt", "run.yaml")
    with pytest.raises(CheckpointError, match=r"accumulated.*without=..pending_gradients.."):
        polyopt.convert(found, target, "out")
    assert not Path("out").exists()
    for accepted in ({"without": ["pending_gradients"]}, {"approximate": True}):
        report = polyopt.convert(found, target, "out", force=True, **accepted)
        assert report["verdict"] == "approximate"
        assert "pending_gradients" in report["inexact"][0]
    weights = polyopt.load("run.ckpt", "run.yaml", drop_optimizer=True)
    assert polyopt.convert(weights, target, "weights")["verdict"] == "weights only"


def test_resume_writes_nothing_until_pending_gradients_are_given_up():
    Path("run.yaml").write_text(YAML)
    save(**{"accu_grads.fc.weight": MASTER})
    polyopt.load("run.ckpt", "run.yaml").save("run.safetensors")
    model = torch.nn.ModuleDict({"fc": torch.nn.Linear(3, 2, bias=False)})
    before = model.fc.weight.detach().clone()
    with pytest.raises(CheckpointError, match=r"without=\['pending_gradients'\]"):
        polyopt_torch.resume(polyopt.load("run.safetensors"), model)
    assert torch.equal(model.fc.weight, before)
    with pytest.warns(polyopt.MigrationWarning, match="accumulated"):
        polyopt_torch.resume(polyopt.load("run.safetensors"), model, approximate=True)
    np.testing.assert_array_equal(model.fc.weight.detach(), MASTER)


@pytest.mark.parametrize(
    "text",
    [
        *(YAML.replace("0.003", x) for x in ("3E-3", "3e-3", "3.e-3", "+3e-03", ".3e-2")),
        YAML.replace("30", "3e1").replace("0.98", "98e-2"),
        YAML.replace("True", "yes"),
        "\ufeff" + YAML.replace("\n", "\r\n"),
        YAML.encode("utf-16"),
        "---\n# 学习率\n" + YAML,
    ],
    ids=range(10),
)
def test_yaml_as_people_type_it(text):
    found = load(text)
    assert rates(found, 5, 20) == [0.0015, 0.0015]
    assert (found.groups[0].rule["options"]["betas"], limit(found)) == ((0.9, 0.98), 0.7)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("30", "thirty", r"lr_schedule.total_steps in '.*run.yaml' must be an integer.*'thirty'"),
        ("0.003", "0,003", r"lr_schedule.learning_rate in .* must be a number.*'0,003'"),
        ("0.003", "", r"lr_schedule.learning_rate in .* must be a number.*missing"),
        ("0.98]", "1.98]", r"optimizer.betas in .* in \[0, 1\).*1.98"),
        ("0.1", "-0.1", r"optimizer.weight_decay in .*, but is -0.1"),
        ("0.7", ".nan", r"runner_wrapper.max_grad_norm in .*, but is nan"),
        ("True", "'false'", r"runner_wrapper.use_clip_grad in .* True or False.*'false'"),
        ("optimizer:\n", "optimizer: AdamW\nother:\n", r"optimizer in .* must be a section"),
        ("  eps", "\teps", r"run.yaml' is not valid YAML at line 4"),
        ("0.1", "2024-13-45", r"run.yaml' is not valid YAML .*month"),
        (YAML, "", r"run.yaml' must hold keys and their values, but holds nothing"),
    ],
    ids=range(11),
)
def test_a_bad_value_is_named_with_its_file(old, new, message):
    with pytest.raises(CheckpointError, match=message):
        load(YAML.replace(old, new))


def test_base_config_is_merged_as_mindformers_merges_it():
    Path("shared").mkdir()
    Path("shared/first.yaml").write_text(YAML)
    Path("shared/root.yaml").write_text("runner_wrapper: {use_clip_grad: true}")
    Path("shared/second.yaml").write_text("base_config: root.yaml")
    text = "base_config: [shared/first.yaml, shared/second.yaml]\nlr_schedule: {total_steps: 50}"
    found = load(text)
    assert rates(found, 5, 30) == [0.0015, 0.0015]
    assert limit(found) == 1  # The second base replaces the first one's whole section.

    Path("shared/root.yaml").write_text("runner_wrapper: {use_clip_grad: 7}")
    with pytest.raises(CheckpointError, match=r"use_clip_grad in '.*root.yaml'"):
        load(text)
    Path("shared/root.yaml").write_text("base_config: second.yaml")
    with pytest.raises(CheckpointError, match=r"base_config in .* leads back"):
        load(text)
    Path("shared/root.yaml").unlink()
    with pytest.raises(CheckpointError, match=r"base_config in '.*second.yaml' names 'root.yaml'"):
        load(text)


def test_a_base_may_be_named_beside_the_runs_file():
    Path("base.yaml").write_text(YAML)
    load("base_config: base.yaml\nrunner_wrapper: {max_grad_norm: 2}")
    assert limit(polyopt.load("run.ckpt", "base.yaml", "run.yaml")) == 2


LINEAR = {"type": "linear", "learning_rate": 0.003}


@pytest.mark.parametrize(
    ("schedule", "key", "warmup", "total"),
    [
        ({"warmup_epochs": 2, "total_steps": 30}, "warmup_epochs", 14, 30),
        ({"warmup_steps": 4, "total_steps": -1}, "total_steps", 4, 20),
        ({"warmup_ratio": 0.25}, "total_steps", 5, 20),
    ],
)
def test_what_depends_on_the_dataset_needs_its_size(schedule, key, warmup, total):
    text = changed(lr_schedule=LINEAR | schedule, runner_config={"epochs": 3, "sink_size": 2})
    with pytest.raises(CheckpointError, match=rf"lr_schedule.{key}.*steps_per_epoch="):
        load(text)
    found = load(text, steps_per_epoch=7)
    assert rates(found, 1, warmup, total - 1) == [0.003 / warmup, 0.003, 0.003 / (total - warmup)]


def test_a_warmup_ratio_takes_precedence_over_epochs():
    given = {"warmup_epochs": 2, "warmup_ratio": 0.2, "total_steps": 30}
    assert rates(load(changed(lr_schedule=LINEAR | given)), 3, 6) == [0.0015, 0.003]


@pytest.mark.parametrize(
    "schedule", [{"type": "ConstantWarmUpLR"}, {"type": "CosineWithWarmUpLR", "lr_end": 1e-6}]
)
def test_a_level_schedule_needs_no_length(schedule):
    given = schedule | {"learning_rate": 1e-6, "warmup_ratio": 0, "total_steps": -1}
    assert rates(load(changed(lr_schedule=given)), 0, 10**6) == [1e-6, 1e-6]


def test_lr_scale_multiplies_the_base_lr_and_not_the_floor():
    cosine = {"type": "cosine", "learning_rate": 0.004, "lr_end": 1e-4, "total_steps": 30}
    scaled = {"lr_scale": True, "runner_config": {"batch_size": 64}, "lr_schedule": cosine}
    assert rates(load(changed(**scaled)), 0, 30) == [0.001, 1e-4]
    assert rates(load(changed(**scaled, lr_scale_factor=32)), 0) == [0.008]
    parallel = changed(**scaled, use_parallel=True)
    with pytest.raises(CheckpointError, match=r"lr_scale=True in .*set=.'learning_rate'"):
        load(parallel)
    assert rates(load(parallel, set={"learning_rate": 0.016}), 0, 30) == [0.016, 1e-4]


def test_the_template_supplies_a_missing_schedule():
    found = load(changed(lr_schedule=None, run_mode="train"), steps_per_epoch=12)
    assert rates(found, 3) == [5e-5 * (1 + math.cos(math.pi / 4)) / 2]


PLAIN = {"runner_wrapper": {"type": "MFTrainOneStepCell"}}
ACCUMULATING = PLAIN | {"runner_config": {"gradient_accumulation_steps": 2}}


@pytest.mark.parametrize(
    ("sections", "expected"),
    [
        ({"runner_wrapper": None}, 1),
        (PLAIN, None),
        ({"runner_wrapper": {"type": "MFTrainOneStepCell", "max_grad_norm": 3}}, None),
        ({"runner_wrapper": {"type": "MFPipelineWithLossScaleCell", "max_grad_norm": 3}}, 3),
        (PLAIN | {"use_parallel": True, "parallel_config": {"pipeline_stage": 2}}, 1),
        (ACCUMULATING, None),
        (ACCUMULATING | {"use_parallel": True}, 1),
        (ACCUMULATING | {"use_parallel": True, "parallel": {"parallel_mode": 0}}, None),
    ],
)
def test_each_wrapper_has_its_own_default_for_clipping(sections, expected):
    assert limit(load(changed(**sections))) == expected


@pytest.mark.parametrize("section", ["optimizer", "lr_schedule", "runner_wrapper"])
def test_an_unknown_key_is_refused_by_name(section):
    text = YAML.replace(f"{section}:\n", f"{section}:\n  surprise: 2\n")
    with pytest.raises(CheckpointError, match=rf"run.yaml.*'{section}.surprise'.*ignore="):
        load(text)
    assert limit(load(text, ignore="*.surprise")) == 0.7


@pytest.mark.parametrize(
    ("sections", "key"),
    [
        ({"optimizer": {"type": "Muon"}}, "optimizer.type='Muon'"),
        ({"optimizer": {"type": "AdamW", "maximize": True}}, "optimizer.maximize"),
        ({"layer_scale": True}, "layer_scale"),
        ({"grouped_lr_schedule": {"grouped": []}}, "grouped_lr_schedule"),
        ({"lr_schedule": LINEAR | {"type": "Mine"}}, "lr_schedule.type='Mine'"),
        (
            {"lr_schedule": LINEAR | {"type": "polynomial", "total_steps": 9, "decay_steps": 5}},
            "decay_steps",
        ),
        ({"runner_wrapper": {"type": "Mine"}}, "runner_wrapper.type='Mine'"),
        ({"use_skip_data_by_global_norm": True}, "use_skip_data_by_global_norm"),
        ({"callbacks": [{"type": "TopkBiasBalanceCallback"}]}, "TopkBiasBalanceCallback"),
    ],
)
def test_a_setting_that_cannot_be_followed_is_refused_by_name(sections, key):
    with pytest.raises(CheckpointError, match=key):
        polyopt.convert(load(changed(**sections)), "polyopt", "out")


def test_a_stated_schedule_stands_in_for_an_unknown_class():
    found = load(changed(lr_schedule=LINEAR | {"type": "Mine"}), schedule="Exponential(gamma=0.5)")
    assert rates(found, 1) == [0.0015]
    assert polyopt.convert(found, "polyopt", "out")["verdict"] == "equivalent"


def test_the_arguments_of_a_stated_class_are_read():
    given = {"type": "MyAdam", "beta2": 0.5, "eps": 1e-3}
    found = load(changed(optimizer=given), optimizer="mindspore.AdamWeightDecay")
    options = found.groups[0].rule["options"]
    assert (options["betas"], options["eps"]) == ((0.9, 0.5), 1e-3)


def test_the_scalers_settings_are_read():
    cell = {"type": "DynamicLossScaleUpdateCell", "scale_factor": 4, "scale_window": 50}
    save(scale_sense=np.float32(128))
    Path("run.yaml").write_text(changed(runner_wrapper={"scale_sense": cell}))
    scaler = polyopt.load("run.ckpt", "run.yaml").scaler
    assert (scaler.scale, scaler.growth, scaler.backoff, scaler.interval) == (128, 4, 0.25, 50)


@pytest.mark.parametrize("bug", [AttributeError, TypeError])
def test_a_bug_of_ours_is_not_taken_for_an_unknown_schedule(monkeypatch, bug):
    def broken(**options):
        raise bug("ours")

    monkeypatch.setattr(polyopt.schedules, "Linear", broken)
    with pytest.raises(bug, match="ours"):
        load()
    with pytest.raises(bug, match="ours"):
        NamedSchedule("linear", 2, 10).schedule(0.1)
