"""A conversion removes only its own files, notices a cut one, and keeps or refuses every name."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from sides import FRAMEWORKS
from torch_saves import trained

import polyopt
import polyopt_torch
from polyopt import CheckpointError
from polyopt.checkpoint.info import TensorInfo
from polyopt.model.groups import SavedGroup
from polyopt.model.state import ParamState
from polyopt.rule import to_record

pytestmark = pytest.mark.usefixtures("in_a_new_folder")
TARGETS = (*FRAMEWORKS, "polyopt")


@pytest.mark.parametrize("earlier", [False, True], ids=["no report", "another target's report"])
@pytest.mark.parametrize("mine", ["model.ckpt/notes.txt", "model.ckpt", "run.safetensors"])
def test_force_removes_only_what_a_report_lists(mine, earlier):
    checkpoint = polyopt_torch.export(*trained())
    if earlier:
        polyopt.convert(checkpoint, "torch", "out")
    Path("out", mine).parent.mkdir(parents=True, exist_ok=True)
    Path("out", mine).write_text("mine")
    with pytest.raises(CheckpointError, match=f"'{mine.partition('/')[0]}', which no report"):
        polyopt.convert(checkpoint, "paddle", "out", force=True)
    assert Path("out", mine).read_text() == "mine"


def test_force_spares_a_folder_in_a_listed_files_place_and_what_arrives_meanwhile():
    checkpoint = polyopt_torch.export(*trained())
    polyopt.convert(checkpoint, "torch", "out")
    with pytest.raises(CheckpointError, match="'late'"):
        polyopt.convert(
            checkpoint, "torch", "out", force=True, progress=lambda *_: Path("out/late").touch()
        )
    os.remove("out/late")
    os.remove("out/model.pt")
    os.mkdir("out/model.pt")
    with pytest.raises(CheckpointError, match=r"'model\.pt'"):
        polyopt.convert(checkpoint, "torch", "out", force=True)
    assert os.listdir() == ["out"]


def run_with(names, rule, buffers=()):
    values = {name: np.float32([at, 2, 3]) for at, name in enumerate((*names, *buffers))}
    infos = dict.fromkeys(names, TensorInfo("parameter", "plain"))
    infos |= dict.fromkeys(buffers, TensorInfo("buffer", "plain"))
    group = SavedGroup(to_record(rule), tuple(names), base_lr=rule.lr)
    keys = rule.init(np, values[names[0]])
    state = {
        x: ParamState.saved(3, {k: values[x] + at for at, k in enumerate(keys)}) for x in names
    }
    return polyopt.Checkpoint("torch", values, infos, [group], state, None, False)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.slow(keep=4)
def test_every_cut_of_every_file_is_refused(target):
    polyopt.convert(run_with(["a", "b"], polyopt.Adadelta(), ["c"]), target, "out")
    files = sorted(Path("out").iterdir())
    for file in files:
        whole = file.read_bytes()
        for length in reversed(range(0, len(whole), 7 if file.suffix == ".json" else 1)):
            os.truncate(file, length)
            with pytest.raises(CheckpointError, match=file.name):
                polyopt.load("out")
        file.write_bytes(whole)
    assert len(polyopt.load("out").weights) == 3


def test_a_cut_ckpt_is_refused_without_its_report():
    polyopt.convert(run_with(["a"], polyopt.Adadelta()), "mindspore", "out")
    os.truncate("out/optimizer.ckpt", Path("out/optimizer.ckpt").stat().st_size - 17)
    with pytest.raises(CheckpointError, match="ends before its checksum"):
        polyopt.load("out/optimizer.ckpt", optimizer="mindspore.Adadelta")


NAMES = [
    *("global_step", "learning_rate", "momentum", "epoch_num", "crc_num", "random_op", "step_t"),
    *("polyopt", "param_groups", "state", "last_epoch", "_schedulers", "loss", "__metadata__"),
    *("LR_Scheduler", "master_weights", "StructuredToParameterName@@", "UnpackBigParamInfor@@"),
    *("accum.w", "master_param.w", "first_moment.w", "ema.w", "w__avg_squared_grad_0", "w_first"),
    *("w_fp32_master_0", "module.x", "_orig_mod.x", "a.bn2d.x", "n.gamma", "n._mean", "a.w"),
    *("0.cell.weight_ih", "x.num_batches_tracked", "x.running_mean", "auto_1", "Parameter$1"),
    *("", " ", "a..b", "a,b*", "a/b\\c", 'quote"\n', "名前", "\ud800", "\0", "x" * 5000),
]


@pytest.mark.parametrize("rule", [polyopt.Adadelta(), polyopt.Lion()], ids=["native", "own"])
@pytest.mark.parametrize("is_trained", [True, False], ids=["trained", "buffer"])
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.slow(keep=3)
def test_any_name_survives_or_is_refused_by_name(target, is_trained, rule):
    refused = 0
    for name in NAMES:
        first = run_with(["w", name], rule) if is_trained else run_with(["w"], rule, [name])
        try:
            report = polyopt.convert(first, target, "out", force=True)
        except CheckpointError as refusal:
            assert repr(name)[1:-1] in str(refusal) or name in str(refusal)  # noqa: PT017
            refused += 1
            continue
        back = polyopt.load("out")
        if name not in back.weights and name in "".join(report["dropped"]):
            continue
        assert {k: x.tolist() for k, x in back.weights.items()} == {
            k: x.tolist() for k, x in first.weights.items()
        }, name
        np.testing.assert_equal(
            *({k: x.arrays for k, x in each.state.items()} for each in (back, first))
        )
    assert refused <= 16


@pytest.mark.parametrize("name", ["module", "_orig_mod", "gamma"])
@pytest.mark.parametrize("route", ["files", "our file", "live"])
def test_a_layer_that_is_named_like_a_wrapper_goes_back_into_its_model(name, route):
    def make():
        return torch.nn.ModuleDict({name: torch.nn.Linear(3, 5)})

    model, optimizer = trained(model=make())
    checkpoint = polyopt_torch.export(model, optimizer)
    if route != "live":
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "run.pt")
        checkpoint = polyopt.load("run.pt")
    if route == "our file":
        checkpoint.save("run.safetensors")
        checkpoint = polyopt.load("run.safetensors")
    polyopt_torch.resume(checkpoint, other := make())
    torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)
