"""What Accelerate, Lightning and mmengine save goes on, with no flag."""

import copy
import uuid
import warnings
from collections import OrderedDict
from pathlib import Path

import accelerate
import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import (
    EMAWeightAveraging,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from mmengine.model import BaseModel
from mmengine.runner import Runner
from torch import nn
from torch.optim import lr_scheduler

import polyopt
import polyopt_torch
from command_line import verify

BATCHES, EPOCHS = 3, 6
DATA = torch.randn(BATCHES, 4, 5, generator=torch.Generator().manual_seed(0))


def network():
    """Its order is not that of its names, and it has tensors of one shape."""
    torch.manual_seed(0)
    body = nn.Sequential(*(nn.Linear(6, 6) for _ in range(11)))
    return nn.Sequential(
        OrderedDict(stem=nn.Linear(5, 6), norm=nn.LayerNorm(6), body=body, head=nn.Linear(6, 2))
    )


def loss_of(model, batch):
    return model(batch).square().sum()


def resumed(path, model, steps, **options):
    """Take the remaining steps with what `resume` builds, and step its schedule as that says."""
    checkpoint = polyopt.load(path)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Not carried over: Other")
        optimizer = polyopt_torch.resume(checkpoint, model, **options)
    every = {"step": 1, "epoch": BATCHES}[checkpoint.groups[0].schedule.unit]
    assert checkpoint.training.step == steps[0]
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, DATA[step % BATCHES]).backward()
        optimizer.step()
        if (step + 1) % every == 0:
            optimizer.scheduler.step()
    return checkpoint


def assert_same(model, other):
    torch.testing.assert_close(
        list(model.parameters()), list(other.parameters()), rtol=0, atol=2e-6
    )


def test_accelerates_folder_and_wrappers():
    accelerator, model = accelerate.Accelerator(cpu=True), network()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-4)
    model, optimizer, scheduler = accelerator.prepare(
        model, optimizer, lr_scheduler.CosineAnnealingLR(optimizer, 12)
    )
    for step in range(12):
        if step == 5:
            accelerator.save_state("state")
            polyopt_torch.export(model, optimizer, scheduler=scheduler).save("run.safetensors")
        optimizer.zero_grad()
        accelerator.backward(loss_of(model, DATA[step % BATCHES]))
        optimizer.step()
        scheduler.step()
    for path in ("state", "run.safetensors"):
        resumed(path, other := network(), range(5, 12))
        assert_same(other, model)


def test_a_scheduler_that_accelerate_steps_for_each_process():
    accelerator, model = accelerate.Accelerator(cpu=True), nn.Linear(5, 2)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    model, optimizer, scheduler = accelerator.prepare(
        model, optimizer, lr_scheduler.ExponentialLR(optimizer, 0.5)
    )
    for _ in range(3):
        loss_of(model, DATA[0]).backward()
        for each in (optimizer, scheduler, scheduler):
            each.step()
    accelerator.save_state("state")
    Path("state/random_states_1.pkl").write_bytes(Path("state/random_states_0.pkl").read_bytes())
    found = polyopt.load("state")
    assert (found.schedule_position, found.groups[0].schedule(4)) == (3, 0.5**8)


def test_siblings_of_one_shape_need_their_order():
    accelerator = accelerate.Accelerator(cpu=True)
    model = nn.Sequential(OrderedDict(query=nn.Linear(5, 5), key=nn.Linear(5, 5)))
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    loss_of(model, DATA[0]).backward()
    optimizer.step()
    accelerator.save_state("state")
    with pytest.raises(polyopt.CheckpointError, match=r"lost the model's order.*order="):
        polyopt.load("state")


class Module(lightning.LightningModule):
    def __init__(self, interval):
        super().__init__()
        self.net, self.interval = network(), interval

    def forward(self, batch):
        return self.net(batch)

    def training_step(self, batch):
        return loss_of(self, batch)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.01, 0.9)
        return [optimizer], [
            {"scheduler": lr_scheduler.StepLR(optimizer, 2, 0.7), "interval": self.interval}
        ]


@pytest.mark.filterwarnings("ignore:.*(workers|LeafSpec)")
@pytest.mark.parametrize("interval", ["step", "epoch"])
def test_lightnings_file(interval):
    model, average = Module(interval), EMAWeightAveraging(decay=0.5)
    saving = [
        ModelCheckpoint(".", "{step}", save_top_k=-1),
        ModelCheckpoint(".", "inside-{step}", save_top_k=-1, every_n_train_steps=7),
    ]
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(max_epochs=EPOCHS, callbacks=[average, *saving], **quiet)
    trainer.fit(model, torch.utils.data.DataLoader(DATA, batch_size=None))
    last = torch.load(f"step={BATCHES * EPOCHS}.ckpt")
    for file, step in (("step=9.ckpt", 9), ("inside-step=7.ckpt", 7)):
        other, copied = Module(interval), Module(interval)
        checkpoint = resumed(file, other, range(step, BATCHES * EPOCHS), average=copied)
        torch.testing.assert_close(
            other.state_dict(), last["current_model_state"], rtol=0, atol=2e-6
        )
        torch.testing.assert_close(
            copied.state_dict(), torch.load(file)["state_dict"], rtol=0, atol=0
        )
        assert checkpoint.training.steps_per_epoch == BATCHES
        assert (
            polyopt.convert(checkpoint, "mindspore", f"out{step}")["target"]["schedule_position"]
            == step
        )


@pytest.mark.filterwarnings("ignore:.*(workers|LeafSpec)")
def test_a_lightning_callback_that_will_replace_the_schedule_is_refused_by_name():
    callbacks = [StochasticWeightAveraging(0.1, 3), ModelCheckpoint(".", "{step}", save_top_k=-1)]
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(max_epochs=4, callbacks=callbacks, **quiet)
    trainer.fit(Module("epoch"), torch.utils.data.DataLoader(DATA, batch_size=None))
    checkpoint = polyopt.load("step=3.ckpt", model_key="state_dict")
    with pytest.raises(polyopt.CheckpointError, match="StochasticWeightAveraging"):
        polyopt.convert(checkpoint, "torch", "out")


class Model(BaseModel):
    def __init__(self):
        super().__init__()
        self.net = network()

    def forward(self, batch, mode=None):
        return {"loss": loss_of(self.net, batch)} if mode else self.net(batch)


WARMUP = {"type": "LinearLR", "start_factor": 0.1, "by_epoch": False, "end": 9}


@pytest.mark.parametrize(
    "schedulers",
    [
        [{"type": "MultiStepLR", "milestones": [1, 4]}],
        [WARMUP, {"type": "StepLR", "step_size": 2, "gamma": 0.5}],
        [WARMUP, {"type": "CosineAnnealingLR", "begin": 3, "end": 6, "eta_min": 1e-3}],
        [
            {"type": "ConstantLR", "end": 5, "by_epoch": False},
            {"type": "PolyLR", "begin": 5, "end": 16, "by_epoch": False},
        ],
    ],
    ids=lambda given: given[-1]["type"],
)
def test_mmengines_file(schedulers):
    wrapper = {
        "optimizer": {"type": "AdamW", "lr": 0.01, "eps": 1e-4, "weight_decay": 0.1},
        "clip_grad": {"max_norm": 0.05},
    }
    wrapper["paramwise_cfg"] = {"bias_decay_mult": 0.0, "custom_keys": {"head": {"lr_mult": 2}}}
    model = Model()
    Runner(
        model,
        ".",
        torch.utils.data.DataLoader(DATA, collate_fn=tuple),
        train_cfg={"by_epoch": True, "max_epochs": EPOCHS},
        optim_wrapper=copy.deepcopy(wrapper),
        param_scheduler=schedulers,
        custom_hooks=[{"type": "EMAHook", "momentum": 0.5}],
        cfg={"optim_wrapper": wrapper},
        log_level="ERROR",
        experiment_name=uuid.uuid4().hex,  # Or runs that start in one second share logs.
    ).train()
    other, average = Model(), Model()
    checkpoint = resumed(
        "epoch_2.pth", other, range(2 * BATCHES, BATCHES * EPOCHS), average=average
    )
    assert_same(other, model)
    tested = torch.load("epoch_2.pth", weights_only=False)["state_dict"]
    torch.testing.assert_close(average.state_dict(), tested, rtol=0, atol=0)
    assert not np.array_equal(checkpoint.weights["net.head.bias"], tested["net.head.bias"])


ADAMW = {"optimizer": {"type": "AdamW", "lr": 0.01, "eps": 1e-4}}
BY_ITERATION = [{"type": "CosineAnnealingLR", "by_epoch": False, "T_max": 18}]


def run_mmengine(wrapper, schedulers=BY_ITERATION, config=None):
    """`config` is what the checkpoint records, if not just the wrapper."""
    model = Model()
    Runner(
        model,
        ".",
        torch.utils.data.DataLoader(DATA, collate_fn=tuple),
        train_cfg={"by_epoch": True, "max_epochs": EPOCHS},
        optim_wrapper=copy.deepcopy(wrapper),
        param_scheduler=copy.deepcopy(schedulers),
        cfg={"optim_wrapper": wrapper} if config is None else config,
        log_level="ERROR",
        experiment_name=uuid.uuid4().hex,  # Or runs that start in one second share logs.
    ).train()
    return model


@pytest.mark.filterwarnings("ignore:Not carried over. Other", "ignore:Detected call")
@pytest.mark.parametrize(
    ("schedulers", "config"),
    [
        (BY_ITERATION, None),
        (BY_ITERATION, {}),
        ([{"type": "StepLR", "step_size": 1, "gamma": 0.5}], None),
        ([WARMUP, {"type": "MultiStepLR", "milestones": [3, 5]}], None),
    ],
)
def test_under_accumulation_an_update_has_the_lr_of_its_last_iteration(schedulers, config):
    model = run_mmengine(ADAMW | {"accumulative_counts": 2}, schedulers, config)
    report = polyopt.convert(polyopt.load("epoch_2.pth"), "torch", "out")
    assert (report["verdict"], report["carried"]["training"]["total_steps"]) == ("equivalent", 9)
    for source in ("epoch_2.pth", "out"):
        optimizer = polyopt_torch.resume(polyopt.load(source), other := Model())
        for iteration in range(2 * BATCHES, EPOCHS * BATCHES):
            (loss_of(other, DATA[iteration % BATCHES]) / 2).backward()
            if iteration % 2:
                optimizer.step()
                optimizer.zero_grad()
                optimizer.scheduler.step()
        assert_same(other, model)
    assert verify("out")["verdict"] == "equivalent"
    with pytest.raises(polyopt.CheckpointError, match=r"1 of the 2 batches.*pending_gradients"):
        polyopt.convert(polyopt.load("epoch_3.pth"), "torch", "inside")


@pytest.mark.parametrize(
    ("wrapper", "schedulers", "config", "message"),
    [
        (
            {"clip_grad": {"type": "value", "clip_value": 1}},
            None,
            None,
            "clip_grad=.*without=..clipping..",
        ),
        (
            {"clip_grad": {"max_norm": 1, "norm_type": 1}},
            None,
            None,
            "clip_grad=.*without=..clipping..",
        ),
        ({"clip_grad": {"max_norm": 1}}, None, {}, "no configuration.*without=..clipping.."),
        ({}, None, {"optim_wrapper": {"rho": 0.1}}, "epoch_2.pth.*optim_wrapper.rho"),
        ({}, None, {"optim_wrapper": {"type": "SAMWrapper"}}, "optim_wrapper.type='SAMWrapper'"),
        ({}, [{"type": "StepMomentum", "step_size": 3}], None, "param_schedulers of 'momentum'"),
        (
            {},
            [{"type": "CosineRestartLR", "periods": [6], "eta_min": 0}],
            None,
            "periods.*schedule=",
        ),
    ],
)
def test_mmengines_other_settings_are_refused_by_name(wrapper, schedulers, config, message):
    run_mmengine(ADAMW | wrapper, schedulers, config)
    with pytest.raises(polyopt.CheckpointError, match=message):
        polyopt.convert(polyopt.load("epoch_2.pth"), "torch", "out")


def test_only_the_wrapper_in_use_gives_mmengines_clipping():
    run_mmengine(ADAMW, config={"optim_wrapper": ADAMW, "unused": {"clip_grad": {"max_norm": 1}}})
    assert polyopt.load("epoch_2.pth").groups[0].clipping is None
