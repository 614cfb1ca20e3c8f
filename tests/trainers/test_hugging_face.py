"""Folders of Hugging Face's Trainer, read and written."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import hf_jobs
import polyopt
import polyopt_torch
from command_line import verify
from polyopt import CheckpointError
from polyopt.trainers.arguments import NamedSchedule
from problems import saved_state
from trainer_jobs import JOBS, RECIPE, examples

TOLERANCE = 1e-5


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder / "run/checkpoint-10", hf_jobs.train_job("llama", folder)


def assert_goes_on(report, whole, dataset, **variables):
    found = hf_jobs.go_on(report["code"], "continued", dataset, **variables)
    assert sorted(found) == list(range(11, 31))
    assert max(abs(found[step] - whole[step]) for step in found) < TOLERANCE


def test_a_job_goes_through_every_trainers_folder_and_back(llama):
    source, whole = llama
    for target in ("paddlenlp", "mindformers", "paddle", "polyopt", "transformers"):
        report = polyopt.convert(polyopt.load(source), target, source := Path(target))
        assert "Carried: the schedule and the clipping." in report["scope"]
    assert "optimizers=" not in report["code"]
    assert_goes_on(report, whole, examples("CausalLM"))


def test_verify_follows_joined_layers(llama):
    polyopt.convert(polyopt.load(llama[0]), "mindformers", "out")
    assert verify("out")["verdict"] == "equivalent"


def test_lora_comes_back_without_its_base():
    whole = hf_jobs.train_job("bert-lora", Path())
    polyopt.convert(source := polyopt.load("run/checkpoint-10"), "paddlenlp", "moved")
    report = polyopt.convert(polyopt.load("moved"), "transformers", "back")
    assert_goes_on(
        report, whole, examples("Classification"), model=hf_jobs.base_model("bert-lora", Path())
    )

    live = hf_jobs.model_for("bert-lora", Path())
    with pytest.warns(polyopt.MigrationWarning, match="Paired"):
        polyopt_torch.resume(source, live)
    found = live.get_parameter(
        "base_model.model.bert.encoder.layer.1.attention.self.value.lora_B.default.weight"
    )
    np.testing.assert_array_equal(
        found.detach(), source.weights["bert.encoder.layer.1.attention.self.value.lora_B.weight"]
    )

    shutil.rmtree("base")
    with pytest.raises(CheckpointError, match="order is not known, because transformers cannot"):
        polyopt.load("run/checkpoint-10")


@pytest.mark.parametrize("head", ["BertForMaskedLM", "BertForPreTraining"])
def test_berts_weights_alone_come_back(head):
    cls = getattr(transformers, head)
    cls(cls.config_class(**JOBS["masked"][1])).save_pretrained("base")
    polyopt.convert(polyopt.load("base", drop_optimizer=True), "paddlenlp", "moved")
    polyopt.convert(polyopt.load("moved", drop_optimizer=True), "transformers", "back")
    found, expected = (load_file(f"{each}/model.safetensors") for each in ("back", "base"))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def one_step(model, dataset, **arguments):
    """Return the live run's own checkpoint. The Trainer's is in run/checkpoint-2."""
    given = hf_jobs.QUIET | RECIPE | {"max_steps": 2, "warmup_steps": 0} | arguments
    trainer = transformers.Trainer(
        model, transformers.TrainingArguments("run", **given), train_dataset=dataset
    )
    trainer.train()
    return polyopt_torch.export(model, trainer.optimizer, scheduler=trainer.lr_scheduler)


def assert_same(found, expected):
    np.testing.assert_equal(found.weights, expected.weights)
    np.testing.assert_equal(saved_state(found), saved_state(expected))
    assert [set(each.parameters) for each in found.groups] == [
        set(x.parameters) for x in expected.groups
    ]


def test_a_pretrained_models_old_names_in_shards():
    hf_jobs.fresh("bert").save_pretrained("base")
    old = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}
    tensors = load_file("base/model.safetensors")
    for new, spelt in old.items():
        tensors = {key.replace(new, spelt): x for key, x in tensors.items()}
    save_file(tensors, "base/model.safetensors", {"format": "pt"})
    model = hf_jobs.base_model("bert", Path())
    expected = one_step(model, examples("Classification"))
    Path("run/checkpoint-2/model.safetensors").unlink()
    model.save_pretrained("run/checkpoint-2", max_shard_size="8KB")
    assert "LayerNorm.gamma" in Path("run/checkpoint-2/model.safetensors.index.json").read_text()
    assert_same(polyopt.load("run/checkpoint-2"), expected)

    next(Path("run/checkpoint-2").glob("model-00002-*")).unlink()
    with pytest.raises(CheckpointError, match="lacks its shard 'model-00002"):
        polyopt.load("run/checkpoint-2")


@pytest.mark.parametrize(
    ("head", "options"),
    [
        ("ViTForImageClassification", {"image_size": 8, "patch_size": 4}),
        ("MixtralForCausalLM", {"num_local_experts": 11}),
        (
            "Qwen3MoeForCausalLM",
            {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
        ),
    ],
)
def test_models_whose_saved_tensors_are_not_the_live_ones(head, options):
    cls = getattr(transformers, head)
    model = cls(cls.config_class(**JOBS["llama"][1] | options))
    pictures = [{"pixel_values": torch.randn(3, 8, 8), "labels": at % 2} for at in range(8)]
    expected = one_step(model, pictures if "ViT" in head else examples(head))
    assert not load_file("run/checkpoint-2/model.safetensors").keys() <= expected.weights.keys()
    assert_same(polyopt.load("run/checkpoint-2"), expected)


def test_frozen_layers_show_by_their_values_or_beside_another_step():
    model = hf_jobs.model_for("frozen", None)
    expected = one_step(model, examples("CausalLM"))
    assert_same(polyopt.load("run/checkpoint-2"), expected)

    for param in model.parameters():
        param.data += 0.01 * torch.randn_like(param)  # as if pretrained
    expected = one_step(model, examples("CausalLM"), save_steps=1)
    assert_same(polyopt.load("run/checkpoint-2"), expected)
    shutil.rmtree("run/checkpoint-1")
    with pytest.raises(
        CheckpointError, match=r"holds 12 of 21 tensors.*which were frozen.*frozen="
    ):
        polyopt.load("run/checkpoint-2")


def test_a_run_that_the_arguments_cannot_describe_gets_its_own_optimizer():
    model, dataset = hf_jobs.fresh("llama"), examples("CausalLM")
    optimizer = torch.optim.RMSprop(model.parameters(), 1e-3, eps=1e-4)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 7, 0.5)
    watch = hf_jobs.watching(transformers.TrainerCallback)
    given = transformers.TrainingArguments("run", **hf_jobs.QUIET | RECIPE)
    transformers.Trainer(
        model, given, train_dataset=dataset, optimizers=(optimizer, scheduler), callbacks=[watch]
    ).train()
    source = polyopt.load("run/checkpoint-10")
    assert_goes_on(polyopt.convert(source, "transformers", "out"), watch.losses, dataset)
    with pytest.raises(CheckpointError, match=r"paddle\.AdamW is unrelated to RMSprop"):
        polyopt.convert(source, "paddlenlp", "refused")
    assert not Path("refused").exists()


def test_what_a_trainer_cannot_take_is_refused(llama):
    source = polyopt.load(llama[0])
    for change, message in [
        ({"model_type": "falcon"}, r"known here for 'bert', 'gemma', 'gpt2'.*template="),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope_scaling is .*yarn"),
        ({"head_dim": 8, "hidden_size": 32}, "rename"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            polyopt.convert(replace(source, config=source.config | change), "paddlenlp", "out")
    decayed = replace(
        source, groups=[replace(x, rule=source.groups[0].rule) for x in source.groups]
    )
    with pytest.raises(CheckpointError, match=r"another weight decay.*approximate=True"):
        polyopt.convert(decayed, "paddlenlp", "out")
    unknown = replace(source, groups=[replace(x, schedule=None) for x in source.groups])
    with pytest.raises(CheckpointError, match=r"schedule=.*without=..schedule.."):
        polyopt.convert(unknown, "paddlenlp", "out")
    assert not Path("out").exists()
    assert (
        polyopt.convert(decayed, "paddlenlp", "out", approximate=True)["verdict"] == "approximate"
    )


@pytest.mark.parametrize("lost", ["scheduler.pt", "trainer_state.json"])
def test_the_arguments_stand_in_for_a_lost_file(llama, lost):
    folder = Path(shutil.copytree(llama[0], "run"))
    (folder / lost).unlink()
    found = polyopt.convert(polyopt.load(folder), "paddlenlp", "out")["target"]
    wanted = {"lr_scheduler_type": "cosine", "warmup_steps": 13, "max_steps": 30}
    assert found["arguments"].items() >= (wanted | {"num_cycles": 0.5}).items()
    assert found["schedule_position"] == 10


def with_arguments(source, **changes):
    """Return a copy of a Trainer's folder, with some of its pickled arguments changed."""
    folder = Path(shutil.copytree(source, "run"))
    arguments = torch.load(folder / "training_args.bin", weights_only=False)
    vars(arguments).update(changes)
    torch.save(arguments, folder / "training_args.bin")
    return folder


def test_without_its_arguments_the_trainer_clipped_at_its_default(llama):
    (with_arguments(llama[0]) / "training_args.bin").unlink()
    default = transformers.TrainingArguments("unused").max_grad_norm
    assert polyopt.load("run").groups[0].clipping.limits == (default,)


def test_a_schedule_that_has_no_function_here_is_refused_by_name(llama):
    folder = with_arguments(llama[0], lr_scheduler_type="greedy")
    with pytest.raises(CheckpointError, match=r"lr_scheduler_type='greedy'.*schedule="):
        polyopt.convert(polyopt.load(folder), "torch", "out")
    stated = polyopt.load(folder, schedule="Warmup(length=13, then=Cosine(length=17))")
    assert polyopt.convert(stated, "torch", "out")["verdict"] == "equivalent"

    def own(optimizer):
        return transformers.get_cosine_schedule_with_warmup(optimizer, 13, 30)

    with pytest.raises(CheckpointError, match="greedy"):
        polyopt_torch.resume(polyopt.load(folder), hf_jobs.fresh("llama"))
    resumed = polyopt_torch.resume(polyopt.load(folder), hf_jobs.fresh("llama"), scheduler=own)
    assert resumed.scheduler.last_epoch == 10


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"lr_scheduler_kwargs": {"restarts": 2}},
            "training_args.bin.*lr_scheduler_kwargs.restarts",
        ),
        ({"lr_scheduler_kwargs": '{"num_cycles": "two"}'}, "num_cycles.* must be a number.*'two'"),
        ({"lr_scheduler_kwargs": "{"}, "lr_scheduler_kwargs in .* must be a JSON object"),
        ({"max_grad_norm": "high"}, "max_grad_norm in '.*training_args.bin' must be a number"),
    ],
)
def test_a_bad_argument_is_named_with_its_file(llama, changes, message):
    with pytest.raises(CheckpointError, match=message):
        polyopt.load(with_arguments(llama[0], **changes))


@pytest.fixture(scope="module")
def in_paddlenlp(llama, tmp_path_factory):
    """The run as PaddleNLP's folder, without the report that would tell its recipe."""
    folder = tmp_path_factory.mktemp("paddlenlp") / "run"
    polyopt.convert(polyopt.load(llama[0]), "paddlenlp", folder, layout="plain")
    (folder / "report.json").unlink()
    return folder


def edited(source, file, **changes):
    path = Path(shutil.copytree(source, "run")) / file
    settings = json.loads(path.read_text()) | changes
    text = json.dumps({key: x for key, x in settings.items() if x is not None}, indent=1)
    path.write_text(text, "utf-8-sig", newline="\r\n")
    return path.parent


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("training_args.json", "adam_beta2", 1.5),
        ("training_args.json", "warmup_steps", "some"),
        ("training_args.json", "gradient_accumulation_steps", [2]),
        ("trainer_state.json", "global_step", "ten"),
        ("trainer_state.json", "logging_steps", {}),
        ("config.json", "hidden_size", "wide"),
    ],
)
def test_a_bad_value_in_a_json_file_is_named(in_paddlenlp, file, key, value):
    with pytest.raises(CheckpointError, match=f"{key} in '.*{file}' must be ") as caught:
        polyopt.load(edited(in_paddlenlp, file, **{key: value}))
    assert f"but is {value!r}" in str(caught.value)


def test_paddlenlps_missing_arguments_have_its_defaults(in_paddlenlp):
    missing = dict.fromkeys(["weight_decay", "adam_epsilon", "max_grad_norm", "lr_scheduler_type"])
    found = polyopt.load(edited(in_paddlenlp, "training_args.json", decay_steps=-1, **missing))
    group = found.groups[0]
    assert (group.rule["options"]["weight_decay"], group.rule["options"]["eps"]) == (0, 1e-8)
    assert (group.clipping.limits, group.schedule(20)) == ((1.0,), pytest.approx(10 / 17))


@pytest.mark.parametrize(
    "changes",
    [
        {"min_learning_rate": 1e-5},
        {"freeze_training": True},
        {"lr_scheduler_type": "inverse_sqrt"},
        {"moe_router_bias_update_rate": 1e-3},
    ],
    ids=str,
)
def test_paddlenlps_other_settings_are_refused_by_name(in_paddlenlp, changes):
    found = polyopt.load(edited(in_paddlenlp, "training_args.json", **changes))
    with pytest.raises(CheckpointError, match=f"{next(iter(changes))}=.*without="):
        polyopt.convert(found, "polyopt", "out")


def test_a_schedule_without_its_length_is_not_known():
    assert NamedSchedule("linear", 13, 0).schedule(0.1) is None


@pytest.mark.parametrize("warmup", [0, 1])
def test_a_cosine_with_a_floor_and_hardly_a_warmup(warmup):
    kind, options = "cosine_warmup_with_min_lr", {"min_lr_rate": 0.1}
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.1)
    (real,) = transformers.get_scheduler(kind, optimizer, warmup, 20, options).lr_lambdas
    found = NamedSchedule(kind, warmup, 20, options).schedule(0.1)
    np.testing.assert_allclose(*([each(at) for at in range(20)] for each in (found, real)))


def test_the_report_says_what_does_not_move():
    more = {"label_smoothing_factor": 0.1, "gradient_accumulation_steps": 2, "max_steps": 4}
    one_step(hf_jobs.fresh("llama"), examples("CausalLM"), save_steps=2, **more)
    source = polyopt.load("run/checkpoint-2")
    with pytest.raises(CheckpointError, match=r"label_smoothing_factor=0.1.*trainer_settings"):
        polyopt.convert(source, "paddlenlp", "out", without=["schedule"])
    report = polyopt.convert(source, "paddlenlp", "out", without=["schedule", "trainer_settings"])
    assert report["verdict"] == "approximate"
    assert "label_smoothing_factor=0.1" in str(report["dropped"])
    assert "accumulated batches" in str(report["assumed"])
    assert "Carried: the clipping. Not checked: the schedule" in report["scope"]

    groups = [replace(x, schedule=None) for x in source.groups]
    with pytest.raises(CheckpointError, match=r"no position.*without=..schedule.."):
        polyopt.convert(replace(source, groups=groups, schedule_position=None), "paddlenlp", "no")


def test_an_unknown_layout_is_named(llama):
    folder = Path(shutil.copytree(llama[0], "run"))
    (folder / "rank0-of-2-optimizer.pt").touch()
    with pytest.raises(CheckpointError, match=r"does not know: 'rank0-of-2-optimizer.pt'.*XLA"):
        polyopt.load(folder)


@pytest.mark.own_processes
def test_text_from_a_configuration_stays_out_of_the_code(llama):
    source = polyopt.load(llama[0])
    polyopt.convert(source, "paddlenlp", "fresh", layout="plain")
    Path("fresh/config.json").write_text(
        json.dumps(source.config | {"architectures": ["X; import os"]})
    )
    assert "import os" not in polyopt.convert(source, "paddlenlp", "out", template="fresh")["code"]
