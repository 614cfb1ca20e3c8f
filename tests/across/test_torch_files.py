"""torch checkpoints as people save them give the same run as a tidy one, or say what is missing."""

import argparse
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import polyopt
import polyopt_torch
from polyopt import CheckpointError


def network():
    torch.manual_seed(0)
    layers = [nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Linear(6, 6), nn.LayerNorm(6), nn.Linear(6, 3)]
    return nn.Sequential(*layers)


def trained(model, optimizer, steps=3):
    for step in range(steps):
        optimizer.zero_grad()
        model(torch.randn(5, 6, generator=torch.manual_seed(step))).square().sum().backward()
        optimizer.step()
    return model, optimizer


def by_rank(model):
    params = list(model.parameters())
    vectors = {"params": [p for p in params if p.ndim == 1], "weight_decay": 0.0}
    return torch.optim.AdamW([{"params": [p for p in params if p.ndim > 1]}, vectors])


@pytest.fixture
def run():
    model = network()
    return trained(model, by_rank(model))


def saved(folder, **files):
    for name, tree in files.items():
        torch.save(tree, folder / f"{name}.pt")
    return [folder / f"{name}.pt" for name in files]


def both(folder, model, optimizer):
    return saved(folder, run={"model": model.state_dict(), "optimizer": optimizer.state_dict()})


def assert_same_run(found, model, optimizer):
    expected = polyopt_torch.export(model, optimizer)
    assert [(x.parameters, x.rule) for x in found.groups] == [
        (x.parameters, x.rule) for x in expected.groups
    ]
    assert (found.weights.keys(), found.state.keys()) == (
        expected.weights.keys(),
        expected.state.keys(),
    )
    for name, weight in expected.weights.items():
        np.testing.assert_array_equal(found.weights[name], weight)
    for name, state in expected.state.items():
        assert found.state[name].step == state.step
        for key, array in state.arrays.items():
            np.testing.assert_array_equal(found.state[name].arrays[key], array)


def prefixed(state, prefix):
    return {prefix + key: value for key, value in state.items()}


EXTRAS = {
    "args": argparse.Namespace(lr=0.1, data=Path("x")),
    "best": np.float32(0.5),
    "loss": torch.ones(()),
    "rng": torch.get_rng_state(),
}
SHAPES_OF_FILES = {
    "model and optimizer": lambda m, o: {"a": {"model": m, "optimizer": o, "epoch": 3}},
    "tutorial": lambda m, o: {"a": {"model_state_dict": m, "optimizer_state_dict": o} | EXTRAS},
    "other words": lambda m, o: {"a": {"generator": m, "opt": o}},
    "nested": lambda m, o: {"a": {"state": {"net": m, "optim": [o]}}},
    "saved twice": lambda m, o: {"a": {"best": prefixed(m, "module."), "now": m, "optimizer": o}},
    "beside a loss's weights": lambda m, o: {
        "a": {"model": {"weight": torch.ones(3)}, "student": m, "optimizer": o}
    },
    "with a counter": lambda m, o: {"a": {"model": m, "optimizer": o, "last_epoch": 2}},
    "a loss among the weights": lambda m, o: {"a": m | {"optimizer": o} | EXTRAS},
    "weights at the top": lambda m, o: {"a": m | {"optimizer": o}},
    "separate": lambda m, o: {"model": m, "optimizer": o},
    "numbered": lambda m, o: {"optimizer_3": o, "model_3": m},
    "wrapped": lambda m, o: {"a": {"model": prefixed(m, "module._orig_mod."), "optimizer": o}},
    "partly compiled": lambda m, o: {
        "a": {"model": {k.replace("2.", "2._orig_mod."): v for k, v in m.items()}, "optimizer": o}
    },
}


@pytest.mark.parametrize("shape", SHAPES_OF_FILES)
def test_the_usual_dictionaries(tmp_path, run, shape):
    files = saved(tmp_path, **SHAPES_OF_FILES[shape](*(each.state_dict() for each in run)))
    assert_same_run(polyopt.load(*files), *run)
    assert_same_run(polyopt.load(tmp_path), *run)


def test_two_models_need_a_choice(tmp_path, run):
    model, optimizer = (each.state_dict() for each in run)
    other = torch.optim.SGD(nn.Linear(2, 2).parameters()).state_dict()
    (file,) = saved(
        tmp_path, gan={"G": model, "D": nn.Linear(2, 2).state_dict(), "g": optimizer, "d": other}
    )
    with pytest.raises(CheckpointError, match=r"'G', 'D'.*model_key="):
        polyopt.load(file)
    with pytest.raises(CheckpointError, match=r"'g', 'd'.*optimizer_key="):
        polyopt.load(file, model_key="G")
    assert_same_run(polyopt.load(file, model_key="G", optimizer_key="g"), *run)


def test_a_distributed_folder(tmp_path, run):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict

    model, optimizer = get_state_dict(*run)
    with pytest.warns(UserWarning, match="single process"):
        dcp.save({"app": {"model": model, "optim": optimizer}}, checkpoint_id=tmp_path / "step")
    assert_same_run(polyopt.load(tmp_path / "step"), *run)


def test_a_lightning_checkpoint(tmp_path):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self, data=Path("x")):
            super().__init__()
            self.save_hyperparameters()
            self.net = network()

        def training_step(self, batch):
            return self.net(batch).square().sum()

        def configure_optimizers(self):
            optimizer = by_rank(self)
            schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer, module = lightning.Trainer(max_steps=3, default_root_dir=tmp_path, **quiet), Module()
    trainer.fit(module, torch.utils.data.DataLoader(torch.randn(15, 6), 5))
    found = polyopt.load(next(tmp_path.rglob("*.ckpt")))
    assert_same_run(found, module, trainer.optimizers[0])
    assert (found.schedule_position, found.groups[0].base_lr) == (3, 1e-3)


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    import transformers

    sizes = {"n_embd": 8, "n_layer": 2, "n_head": 2, "n_positions": 8, "vocab_size": 11}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    arguments = transformers.TrainingArguments(
        tmp_path_factory.mktemp("trainer"),
        max_steps=6,
        save_steps=3,
        weight_decay=0.1,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(11, (16, 8))]
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    trainer.train()
    return trainer


def test_a_trainer_folder(trainer, tmp_path):
    folder = Path(trainer.args.output_dir) / "checkpoint-6"
    found = polyopt.load(folder)
    assert_same_run(
        found, trainer.model, getattr(trainer.optimizer, "optimizer", trainer.optimizer)
    )
    assert found.tensors["transformer.wte.weight"].aliases == ("lm_head.weight",)
    # GPT-2 stores its matrices as Paddle does, and MindSpore the other way round.
    for target, turned in (("paddle", 0), ("mindspore", 8)):
        report = polyopt.convert(found, target, tmp_path / target)
        assert sum(row["transposed"] for row in report["tensors"]) == turned


def test_a_trainer_folder_without_its_description_needs_the_order(trainer):
    folder = Path(trainer.args.output_dir) / "checkpoint-6"
    files = [folder / "model.safetensors", folder / "optimizer.pt"]
    with pytest.raises(CheckpointError, match=r"lost the model's order.*order="):
        polyopt.load(*files)
    found = polyopt.load(*files, order=list(dict(trainer.model.named_parameters())))
    assert_same_run(
        found, trainer.model, getattr(trainer.optimizer, "optimizer", trainer.optimizer)
    )
    with pytest.raises(CheckpointError, match=r"different steps.*checkpoint-3"):
        polyopt.load(files[0], folder.with_name("checkpoint-3") / "optimizer.pt")
    with pytest.raises(CheckpointError, match=r"Name one of its folders.*checkpoint-3"):
        polyopt.load(folder.parent)


def test_a_trainer_state_of_another_step_is_refused(tmp_path, run):
    saved(tmp_path, model=run[0].state_dict(), optimizer=run[1].state_dict())
    (tmp_path / "trainer_state.json").write_text(json.dumps({"global_step": 9}))
    with pytest.raises(CheckpointError, match=r"step 9 and the optimizer at 3.*mixed_steps="):
        polyopt.load(tmp_path)
    assert_same_run(polyopt.load(tmp_path, mixed_steps=True), *run)


def test_counters_that_disagree_are_refused(tmp_path, run):
    model, optimizer = (each.state_dict() for each in run)
    files = saved(tmp_path, a={"model": model, "epoch": 4}, b={"optimizer": optimizer, "epoch": 5})
    with pytest.raises(CheckpointError, match="epoch is 4 in one and 5"):
        polyopt.load(*files)


def test_a_frozen_layer_left_out_of_the_optimizer_is_ambiguous(tmp_path):
    model = nn.Sequential(*(nn.Linear(6, 6) for _ in range(4)))
    model[0].requires_grad_(False)
    run = trained(model, torch.optim.Adam(model[1:].parameters()))
    (file,) = both(tmp_path, *run)
    with pytest.raises(CheckpointError, match=r"more than one way.*names=.*frozen="):
        polyopt.load(file)
    assert_same_run(polyopt.load(file, frozen="0"), *run)
    assert_same_run(polyopt.load(file, names=list(dict(model.named_parameters()))[2:]), *run)


def test_a_frozen_layer_inside_the_optimizer_is_not(tmp_path):
    model = nn.Sequential(*(nn.Linear(6, 6) for _ in range(4)))
    model[1].requires_grad_(False)
    run = trained(model, torch.optim.Adam(model.parameters()))
    assert_same_run(polyopt.load(*both(tmp_path, *run)), *run)


def test_groups_that_share_shapes_need_their_members(tmp_path):
    model = network()
    named = dict(model.named_parameters())
    groups = [
        {"params": [p for name, p in named.items() if name.endswith(x)]} for x in ("weight", "bias")
    ]
    run = trained(model, torch.optim.Adam([groups[0], groups[1] | {"lr": 0.1}]))
    (file,) = both(tmp_path, *run)
    with pytest.raises(CheckpointError, match=r"more than one way.*members="):
        polyopt.load(file)
    assert_same_run(polyopt.load(file, members={1: "*.bias"}), *run)


def test_saved_names_beat_the_order(tmp_path):
    model = network()
    run = trained(model, torch.optim.Adam(list(model.named_parameters())[::-1]))
    assert_same_run(polyopt.load(*both(tmp_path, *run)), *run)


def test_safetensors_with_distinct_shapes_needs_no_order(tmp_path):
    model = nn.Sequential(nn.Linear(6, 4), nn.Linear(4, 3))
    run = trained(model, torch.optim.Adam(model.parameters()))
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    saved(tmp_path, optimizer=run[1].state_dict())
    assert_same_run(polyopt.load(tmp_path), *run)


def test_an_old_file_does_not_tell_adam_from_adamw(tmp_path, run):
    state = run[1].state_dict()
    for group in state["param_groups"]:
        del group["decoupled_weight_decay"]
    files = saved(tmp_path, model=run[0].state_dict(), optimizer=state)
    with pytest.raises(CheckpointError, match=r"'torch.Adam', 'torch.AdamW'.*optimizer="):
        polyopt.load(*files)
    assert_same_run(polyopt.load(*files, optimizer="torch.optim.AdamW"), *run)


def test_another_librarys_settings_are_not_passed_over(tmp_path, run):
    run[1].param_groups[0]["caution"] = True
    with pytest.raises(CheckpointError, match="unknown settings 'caution'"):
        polyopt.load(*both(tmp_path, *run))


def test_weights_alone_are_taken_only_on_request(tmp_path, run):
    (file,) = saved(tmp_path, model=run[0].state_dict())
    with pytest.raises(CheckpointError, match=r"no optimizer state.*drop_optimizer="):
        polyopt.load(file)
    report = polyopt.convert(polyopt.load(file, drop_optimizer=True), "mindspore", tmp_path / "out")
    assert report["verdict"] == "weights only"
    assert {each.name for each in (tmp_path / "out").iterdir()} == {"model.ckpt", "report.json"}
