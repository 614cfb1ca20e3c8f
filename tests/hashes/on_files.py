"""Conversion between the frameworks' files, and the stored files of earlier formats."""

import io
import json
import pickle
import shutil
import subprocess
import sys
import tokenize
from pathlib import Path

import mindspore  # It must come before Paddle, or the process crashes.
import on_mindspore
import on_paddle
import on_torch
import paddle
import torch
from common import FIXTURES, KINDS, RULES, Cases, checkpoint_file

import polyopt

TARGETS = ("torch", "paddle", "mindspore", "polyopt")
# Sentences may be reworded, so only their number is hashed.
SENTENCES = {
    "assumed",
    "dropped",
    "synthesized",
    "inexact",
    "notes",
    "paired",
    "guessed",
    "unchecked",
    "carried",
}
SENTENCE = {"scope", "evidence", "what", "remedy"}


def without_comments(code):
    """Return the code's tokens, but for comments and blank lines."""
    tokens = tokenize.generate_tokens(io.StringIO(code).readline)
    return [x.string for x in tokens if x.type not in (tokenize.COMMENT, tokenize.NL)]


def without_prose(value, key=None):
    if key == "code":
        return without_comments(value)
    if key in SENTENCE:
        return bool(value)
    if key in SENTENCES:
        return len(value)
    if isinstance(value, dict):
        return {name: without_prose(x, name) for name, x in value.items()}
    if isinstance(value, list):
        return [without_prose(x) for x in value]
    return value.replace(str(Path.cwd()), ".") if isinstance(value, str) else value


def written(folder):
    for path in sorted(x for x in Path(folder).rglob("*") if x.is_file()):
        yield path.as_posix()
        if path.name == "report.json":
            yield without_prose(json.loads(path.read_text()))
        else:
            yield checkpoint_file(path) if path.name == "run.safetensors" else path.read_bytes()


def save_torch(name, engine, scheduled=False, **options):
    run = on_torch.TorchRun(name, engine, **options)
    more = {}
    if scheduled:
        run.rates, scheduler = [], torch.optim.lr_scheduler.CosineAnnealingLR(run.optimizer, 10)
    for step in range(3):
        run.step(step)
        if scheduled:
            scheduler.step()
            more = {"scheduler": scheduler.state_dict(), "epoch": 1, "loss": 0.5}
    saved = {"model": run.model.state_dict(), "optimizer": run.optimizer.state_dict()}
    torch.save(saved | more, "run.pt")
    return ["run.pt"], {}


def save_paddle(name, engine, **options):
    run = on_paddle.PaddleRun(name, engine, **options)
    for step in (1, 2, 4):  # Every parameter has a gradient in these.
        run.step(step)
    paddle.save(run.model.state_dict(), "run.pdparams")
    paddle.save(run.optimizer.state_dict(), "run.pdopt")
    hints = {"set": {"learning_rate": 0.01}}
    if engine in ("native", "drop-in"):
        hints = {"optimizer": f"paddle.{name}", "set": hints["set"] | on_paddle.DROP_INS[name]}
    return ["run.pdparams", "run.pdopt"], hints


def save_mindspore(name, engine, **options):
    native = engine in ("native", "drop-in")
    options |= {"learning_rate": 0.01} if native else {}
    run = on_mindspore.MindSporeRun(name, engine, **options)
    for step in range(3):
        run.step(step)
    mindspore.save_checkpoint(run.model, "model.ckpt")
    mindspore.save_checkpoint(run.optimizer, "optimizer.ckpt")
    hints = {"optimizer": f"mindspore.{name}", "set": on_mindspore.DROP_INS[name]} if native else {}
    return ["model.ckpt", "optimizer.ckpt"], hints


SAVERS = {"torch": save_torch, "paddle": save_paddle, "mindspore": save_mindspore}


def converted(source, name, engine, target, without="", **options):
    """Convert what an optimizer saved, and then convert the result back."""
    files, hints = SAVERS[source](name, engine, **options)
    checkpoint = polyopt.load(*files, layer={"0": "linear", "1": "linear", "2": "linear"}, **hints)
    yield loaded(checkpoint)
    without = without.split()
    polyopt.convert(checkpoint, target, "out", without=() if target == "polyopt" else without)
    yield from written("out")
    polyopt.convert(polyopt.load("out"), source, "back", without=without)
    yield from written("back")


def command(target):
    save_torch("AdamW", "native", scheduled=True)
    layers = [f"--layer={at}=linear" for at in range(3)]
    for words in (["inspect", "run.pt"], ["convert", "run.pt", "--to", target, "-o", "out"]):
        line = [sys.executable, "-m", "polyopt", *words, *layers, "--json"]
        printed = subprocess.run(line, capture_output=True, text=True, check=True).stdout
        yield without_prose(json.loads(printed))
    yield from written("out")


def loaded(checkpoint):
    groups = [(x.parameters, x.rule, x.base_lr, x.lazy, x.schedule) for x in checkpoint.groups]
    state = {name: (x.step, x.arrays, x.scalars, x.master) for name, x in checkpoint.state.items()}
    names = "framework weights tensors schedule_position evaluating average scaler training config"
    omitted = [x.kind for x in checkpoint.omissions]
    return [getattr(checkpoint, x) for x in (*names.split(), "lora")], groups, state, omitted


def fixture(name):
    path = FIXTURES / name
    if path.suffix == ".pickle":
        checkpoint = pickle.loads(path.read_bytes())
    else:
        checkpoint = polyopt.load((shutil.copytree if path.is_dir() else shutil.copy)(path, name))
    yield loaded(checkpoint)
    checkpoint.save("run.safetensors")
    yield checkpoint_file("run.safetensors")


CASES = Cases()
for name in (
    "checkpoint-0.1.0.pickle",
    *(f"checkpoint-format-{x}.safetensors" for x in (1, 2, 3, 4)),
    "folder-format-1",
):
    CASES.add(fixture, name)
CASES.add(command, "paddle")
for source, side in {"torch": on_torch, "paddle": on_paddle, "mindspore": on_mindspore}.items():
    for target in TARGETS:
        for name in side.DROP_INS:
            missing = "." in name or name == "SparseAdam" or (source, name) == ("mindspore", "Lamb")
            if name != "SparseAdam":
                engine = "drop-in" if missing else "native"
                CASES.add(converted, source, name, engine, target, long=target == source)
        for name in RULES:
            long = name not in KINDS or source == target
            CASES.add(converted, source, name, "fused", target, long=long)
        for options in (
            {"dtype": "float16", "master_weights": True},
            {"dtype": "bfloat16", "state_dtype": "int8"},
        ):
            CASES.add(converted, source, "AdamW", "fused", target, **options)
for target in TARGETS:
    CASES.add(converted, "torch", "AdamW", "native", target, scheduled=True)
    CASES.add(converted, "torch", "AdamW", "native", target, dtype="bfloat16")
    CASES.add(converted, "paddle", "AdamW", "native", target, without="schedule", extra="schedule")
    CASES.add(converted, "mindspore", "Momentum", "native", target, without="loss_scale")
