"""Choosing Muon, Prodigy and int8 AdamW in a trainer, with the code of the manual's page."""

import accelerate
import lightning
import pytest
import torch
import transformers

import polyopt
import polyopt_torch
from hf_jobs import QUIET
from manual import ROOT, blocks
from problems import distance

TRAINER, LIGHTNING, ACCELERATE, _, _, LOGGING = blocks(ROOT / "docs/using-trainers.md", "python")
STEPS, SAVED, WARMUP, DECAY, CLIP = 6, 3, 2, 0.1, 0.7
BATCHES = torch.randint(40, (STEPS, 4, 8), generator=torch.Generator().manual_seed(0))
# Each class, with a learning rate that is not its default, and its other keywords.
CHOICES = {
    "Muon": (polyopt_torch.MuonWithAdamW, 3e-3, {}),
    "int8 NorMuon": (polyopt_torch.MuonWithAdamW, 3e-3, {"rule": "normuon", "state_dtype": "int8"}),
    "Prodigy": (polyopt_torch.Prodigy, 0.8, {"d0": 1e-3}),
    "int8 AdamW": (polyopt_torch.AdamW, 3e-3, {"state_dtype": "int8"}),
}
every_choice = pytest.mark.parametrize("choice", CHOICES)
pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def llama(seed=0):
    """Its attention's matrices are large enough for int8 state."""
    torch.manual_seed(seed)
    sizes = {"vocab_size": 40, "hidden_size": 64, "intermediate_size": 24, "num_hidden_layers": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=4))


def weights(model):
    return [each.detach().numpy().copy() for each in model.parameters()]


def loss_of(model, batch):
    return model(batch, labels=batch, num_items_in_batch=batch[:, 1:].numel()).loss


def decay_groups(model):
    return [
        {"params": [x for x in model.parameters() if x.ndim == 2], "weight_decay": DECAY},
        {"params": [x for x in model.parameters() if x.ndim == 1], "weight_decay": 0.0},
    ]


def run_page(code, choice, **variables):
    variables["chosen"], _, variables["more"] = CHOICES[choice]
    code = code.replace('{"lr"', '{**more, "lr"').replace(" lr=", " **more, lr=")
    exec(code.replace("polyopt_torch.MuonWithAdamW", "chosen"), variables)
    return variables


def by_hand(choice, model, groups):
    """Build the choice from rules, and from groups that name Muon's matrices."""
    lr, state_dtype = CHOICES[choice][1], "int8" if "int8" in choice else "float32"
    rule = polyopt.Prodigy(lr=lr, d0=1e-3) if choice == "Prodigy" else polyopt.AdamW(lr=lr)
    if "Muon" in choice:
        muon = polyopt.create(choice.split()[-1], lr=lr, adjust_lr_fn="match_rms_adamw")
        hidden = [x for name, x in model.named_parameters() if name.endswith("proj.weight")]
        rest = [x | {"params": [p for p in x["params"] if p not in set(hidden)]} for x in groups]
        groups = [{"params": hidden, "rule": muon, "weight_decay": DECAY}, *rest]
    return polyopt_torch.Optimizer(groups, rule, state_dtype=state_dtype)


def linear(optimizer):
    return transformers.get_linear_schedule_with_warmup(optimizer, WARMUP, STEPS)


def plain_loop(choice, groups_of=decay_groups, schedule=linear, clips_by_group=False):
    """Return the last weights, and each step's update norm and Prodigy's step size in it."""
    model, logs = llama(), []
    optimizer = by_hand(choice, model, groups_of(model))
    scheduler, d = schedule(optimizer), 1e-3
    for batch in BATCHES:
        before, lr = weights(model), optimizer.param_groups[0]["lr"]
        loss_of(model, batch).backward()
        by_group = [x for group in optimizer.param_groups for x in group["params"]]
        torch.nn.utils.clip_grad_norm_(by_group if clips_by_group else model.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        logs.append({"update_norm": distance(weights(model), before)})
        if choice == "Prodigy":
            logs[-1]["effective_lr"], d = d * lr, optimizer.shared_state["d"]
    types = {x.dtype for entry in optimizer.state.values() for x in entry.values() if x.ndim}
    assert (torch.int8 in types) == ("int8" in choice)
    return weights(model), logs


def hugging_face(choice, folder, seed=0):
    settings = QUIET | {"save_steps": SAVED, "logging_steps": 2, "max_steps": STEPS}
    settings |= {"warmup_steps": WARMUP, "weight_decay": DECAY, "max_grad_norm": CLIP}
    args = transformers.TrainingArguments(
        folder, learning_rate=CHOICES[choice][1], per_device_train_batch_size=4, **settings
    )
    dataset = [{"input_ids": row, "labels": row} for row in BATCHES.flatten(0, 1)]
    return run_page(TRAINER, choice, model=llama(seed), args=args, dataset=dataset)["trainer"]


@every_choice
@pytest.mark.slow(keep=4)
def test_hugging_faces_trainer(choice):
    class Logger(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **others):
            found.extend([logs] if "loss" in logs else [])

    (expected, logs), found = plain_loop(choice), []
    trainer = hugging_face(choice, "whole")
    trainer.add_callback(Logger())
    run_page(LOGGING, choice, trainer=trainer)
    trainer.train()
    assert distance(weights(trainer.model), expected) == 0
    for own, wanted in zip(found, logs[1::2], strict=True):
        assert {name: own[name] for name in wanted} == pytest.approx(wanted, rel=1e-6)

    resumed = hugging_face(choice, "resumed", seed=1)
    resumed.train(f"whole/checkpoint-{SAVED}")
    assert distance(weights(resumed.model), expected) == 0


@pytest.mark.slow
def test_the_trainers_folder_of_a_muon_run_can_be_read():
    trainer = hugging_face("Muon", "run")
    trainer.train()
    found = polyopt.load(f"run/checkpoint-{STEPS}")
    expected = polyopt_torch.export(
        trainer.model, trainer.optimizer, scheduler=trainer.lr_scheduler
    )
    assert found.state.keys() == expected.state.keys()
    for name, state in expected.state.items():
        assert distance(found.state[name].arrays.values(), state.arrays.values()) == 0


def test_the_trainers_keyword_model_is_explained():
    trainer = hugging_face("Muon", "run")
    trainer.optimizer_cls_and_kwargs[1]["model"] = trainer.model
    with pytest.raises(TypeError, match="Leave that out"):
        trainer.create_optimizer()


@every_choice
@pytest.mark.slow(keep=4)
def test_lightning(choice):
    class Module(lightning.LightningModule):
        configure_optimizers = run_page(LIGHTNING, choice)["configure_optimizers"]

        def __init__(self, seed):
            super().__init__()
            self.model, self.lr, self.logs = llama(seed), CHOICES[choice][1], []

        def training_step(self, batch):
            self.optimizers().track_update_norm = True
            return loss_of(self.model, BATCHES[self.global_step])

        def on_train_batch_end(self, *others):
            self.logs.append({name: getattr(self.optimizers(), name) for name in logs[0]})

    def fit(folder, seed=0, checkpoint=None):
        saving = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1)
        quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
        trainer = lightning.Trainer(
            max_epochs=2, accelerator="cpu", callbacks=[saving], gradient_clip_val=CLIP, **quiet
        )
        module = Module(seed)
        trainer.fit(module, torch.utils.data.DataLoader(range(SAVED)), ckpt_path=checkpoint)
        return module

    expected, logs = plain_loop(
        choice,
        lambda model: [{"params": list(model.parameters()), "weight_decay": DECAY}],
        lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS),
        clips_by_group=True,  # The order shows in the last bit of the norm.
    )
    whole = fit("whole")
    assert distance(weights(whole), expected) == 0
    assert whole.logs == [pytest.approx(each, rel=1e-6) for each in logs]
    assert distance(weights(fit("resumed", 1, f"whole/step={SAVED}.ckpt")), expected) == 0


@every_choice
@pytest.mark.slow(keep=4)
def test_accelerate(choice):
    expected, logs = plain_loop(choice)
    for first in (0, SAVED):
        accelerator, model = accelerate.Accelerator(cpu=True), llama(seed=first)
        given = {"lr": CHOICES[choice][1], "warmup_steps": WARMUP, "total_steps": STEPS}
        given |= {"accelerator": accelerator, "model": model, "groups": decay_groups(model)}
        made = run_page(ACCELERATE, choice, **given)
        model, optimizer, scheduler = made["model"], made["optimizer"], made["scheduler"]
        optimizer.optimizer.track_update_norm = True
        if first:
            accelerator.load_state("saved")
        for step in range(first, STEPS):
            if step == SAVED and not first:
                accelerator.save_state("saved")
            accelerator.backward(loss_of(model, BATCHES[step]))
            accelerator.clip_grad_norm_(model.parameters(), CLIP)
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            found = {name: getattr(optimizer.optimizer, name) for name in logs[step]}
            assert found == pytest.approx(logs[step], rel=1e-6)
        assert distance(weights(model), expected) == 0


@pytest.mark.parametrize(
    ("cls", "keywords"),
    [
        (polyopt_torch.Lion, {}),
        (polyopt_torch.AdamW, {"state_dtype": "int8"}),
        (polyopt_torch.Optimizer, {"rule": "lion"}),
        (polyopt_torch.Optimizer, {"rule": polyopt.Lion()}),
    ],
)
def test_the_trainers_learning_rate_is_never_passed_over(cls, keywords, tmp_path):
    def build(learning_rate, **more):
        args = transformers.TrainingArguments(tmp_path, learning_rate=learning_rate, **QUIET)
        choice = cls, keywords | more
        trainer = transformers.Trainer(llama(), args, optimizer_cls_and_kwargs=choice)
        return trainer.create_optimizer().param_groups[0]["lr"]

    with pytest.raises(ValueError, match="learning_rate=3e-06, but does not pass it"):
        build(3e-6)
    assert build(3e-6, lr=3e-6) == 3e-6
    usual = transformers.TrainingArguments.learning_rate  # Many scripts choose this very value.
    if isinstance(keywords.get("rule"), polyopt.Rule):
        assert build(usual) == 1e-4
    else:
        with pytest.raises(ValueError, match="learning_rate=5e-05, but does not pass it"):
            build(usual)
