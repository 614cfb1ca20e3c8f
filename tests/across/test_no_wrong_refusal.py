"""Ordinary files and arguments are taken, and a bad argument is not blamed on a file."""

import os
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from sides import FRAMEWORKS, distance
from torch_saves import network, save, trained

import polyopt
import polyopt_torch
from command_line import polyopt as command
from polyopt import CheckpointError
from polyopt.frameworks.files import read, write

pytestmark = pytest.mark.usefixtures("in_a_new_folder")
ONES = np.ones(3, np.float32)


@pytest.mark.parametrize("form", ["metadata", "function"])
def test_a_file_saved_on_ascend(form, monkeypatch):
    """torch_npu needs the device, so this has torch's own pickler write its two forms."""
    module = types.ModuleType("torch_npu.utils.storage")
    exec("def _rebuild_npu_tensor(): pass", vars(module))
    for name in ("torch_npu", "torch_npu.utils", module.__name__):
        monkeypatch.setitem(sys.modules, name, module)
    model, optimizer = trained()
    expected = polyopt.load(save(model, optimizer, "cpu.pt"))
    usual = torch.Tensor.__reduce_ex__

    def reduce(tensor, protocol):
        function, arguments = usual(tensor, protocol)
        if form == "function":
            return module._rebuild_npu_tensor, (*arguments, 2)
        return function, (*arguments, {"base_sizes_/5/3/": True, "npu_format_/2/": True})

    monkeypatch.setattr(torch.Tensor, "__reduce_ex__", reduce)
    found = polyopt.load(save(model, optimizer))
    assert b"npu" in Path("run.pt").read_bytes()
    np.testing.assert_equal(found.weights, expected.weights)
    np.testing.assert_equal(found.state["0.bias"].arrays, expected.state["0.bias"].arrays)


def test_mints_adamw_counts_from_minus_one(inside):
    """Its step has no CPU kernel, so the test counts for it."""
    inside("mindspore", "train", (), native=("mint.AdamW", {}), files=Path("run").absolute())
    tree = dict(read("run/optimizer.ckpt").tree)
    tree["state_step"] = tree["state_step"] + 5
    write("mindspore", "later.ckpt", tree)
    found = polyopt.load("later.ckpt", optimizer="mindspore.mint.optim.AdamW", set={"lr": 0.01})
    assert {state.step for state in found.state.values()} == {5}
    assert found.groups[0].rule == {
        "name": "AdamW",
        "version": 1,
        "options": vars(polyopt.AdamW(lr=0.01)),
    }


@pytest.mark.parametrize(
    ("name", "options"), [("SGD", {"momentum": 0.9}), ("Adam", {}), ("AdamW", {})]
)
@pytest.mark.slow
def test_a_run_goes_into_mints_classes_and_back(name, options):
    """They step on Ascend alone, so `verify` has them load, and a rule stands in."""
    model, optimizer = trained(getattr(torch.optim, name), lr=0.01, **options)
    first, cls = polyopt_torch.export(model, optimizer), f"mindspore.mint.{name}"
    polyopt.convert(first, "mindspore", "out", target_optimizer=cls)
    files = "out/model.ckpt", "out/optimizer.ckpt"
    back = polyopt.load(*files, optimizer=cls, set={"lr": 0.01, **options})
    assert back.groups[0].rule == first.groups[0].rule
    for key, state in first.state.items():
        np.testing.assert_equal(back.state[key].arrays, state.arrays)
    polyopt.convert(back, "torch", "back")
    result = command("verify", "back", "--json")
    assert (result["verdict"], result["source"]["ran"]) == ("equivalent", "polyopt.Optimizer")


def test_a_momentum_file_without_a_count():
    tree = {"fc.bias": ONES, "moments.fc.bias": 2 * ONES, "momentum": np.float32(0.8)}
    write("mindspore", "a.ckpt", tree | {"learning_rate": np.float32(0.1)})
    found = polyopt.load("a.ckpt", optimizer="mindspore.Momentum")
    assert found.state["fc.bias"].arrays["gradient_trace"].tolist() == [2, 2, 2]
    assert found.groups[0].rule["options"]["momentum"] == 0.8


@pytest.mark.parametrize("cls", [torch.optim.AdamW, torch.optim.Adagrad, torch.optim.SGD])
@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.bool])
@pytest.mark.slow(keep=4)
def test_a_frozen_parameter_of_integers(cls, dtype):
    model = network()
    model[0].index = torch.nn.Parameter(torch.ones(5, dtype=dtype), requires_grad=False)
    run = trained(cls, model)
    for checkpoint in (polyopt.load(save(*run)), polyopt_torch.export(*run)):
        assert checkpoint.groups[0].parameters == ("0.weight", "0.bias", "1.weight", "1.bias")
        assert checkpoint.tensors["0.index"].role == "frozen"
        polyopt_torch.restore(checkpoint, *run)
    if (cls, dtype) == (torch.optim.AdamW, torch.int64):
        command("convert", "run.pt", "--to", "torch", "-o", "out")
        command("verify", "out")


def test_a_folder_with_a_pth_tar():
    os.mkdir("run")
    save(*trained(), "run/checkpoint.pth.tar")
    assert len(polyopt.load("run").state) == 4


@pytest.mark.parametrize("option", ["order", "names"])
@pytest.mark.parametrize("spell", [str, Path])
def test_names_given_as_a_path(option, spell):
    model, optimizer = trained()
    Path("names.txt").write_text("\n".join(model.state_dict()))
    assert len(polyopt.load(save(model, optimizer), **{option: spell("names.txt")}).state) == 4


@pytest.mark.parametrize(
    ("hints", "blamed"),
    [
        *(({name: 3}, name) for name in ("order", "names", "frozen", "optimizer", "set", "rules")),
        ({"order": "absent.txt"}, "absent.txt"),
        ({"order": []}, "order="),
        ({"layer": ["0"]}, "layer"),
        ({"layer": {"0": "dense"}}, "layer="),
        ({"frozen": ["0"]}, "frozen"),
        ({"members": {"0": "*"}}, "members"),
        ({"set": {"lr": "fast"}}, "lr"),
        ({"set": {"betas": 0.9}}, "betas"),
        ({"set": {"speed": 1}}, "speed"),
        ({"step": "3"}, "step"),
        ({"rules": [polyopt.Lion()]}, "rules"),
    ],
    ids=str,
)
@pytest.mark.parametrize("options", [{}, {"cls": polyopt_torch.Optimizer, "rule": polyopt.Lion()}])
def test_a_bad_argument_is_named_and_the_file_is_not_blamed(hints, blamed, options):
    with pytest.raises(CheckpointError, match=blamed) as refusal:
        polyopt.load(save(*trained(**options)), **hints)
    assert "run.pt" not in str(refusal.value)


@pytest.mark.parametrize("name", ["rename", "skip", "target_layer", "without", "template"])
def test_so_is_one_of_convert(name):
    with pytest.raises(CheckpointError, match=f"argument {name} must be"):
        polyopt.convert(polyopt_torch.export(*trained()), "torch", "out", **{name: 3})


@pytest.mark.parametrize(
    "rename", [{"*": "net.*"}, {"0": "net.0", "1.*": "net.1.*"}, lambda name: f"net.{name}"]
)
def test_rename_means_the_same_to_resume_and_convert(rename):
    model, optimizer = trained()
    checkpoint, other = (
        polyopt_torch.export(model, optimizer),
        torch.nn.ModuleDict({"net": network(1)}),
    )
    polyopt_torch.resume(checkpoint, other, rename=rename)
    polyopt.convert(checkpoint, "torch", "out", rename=rename)
    for found in (other.state_dict(), torch.load("out/model.pt")):
        assert list(found) == [f"net.{key}" for key in model.state_dict()]
        assert all(map(torch.equal, found.values(), model.state_dict().values()))


@pytest.mark.parametrize("target", FRAMEWORKS)
def test_the_printed_code_runs_twice_in_one_process(inside, templates, tmp_path, target):
    native, run = ("Adadelta", {}), tmp_path / "run"
    expected, _ = inside("torch", "train", range(6), native=native, files=run, save_at=3)
    report = polyopt.convert(
        polyopt.load(run), target, tmp_path / "out", template=templates[target]
    )
    step = f"""
import sides
side = sides.side_of({target!r})
grads = [side.to_native(name, x) for name, x in sides.GRADIENTS[0].items()]
side.step(optimizer, [side.tensor(model, name) for name in sides.SHAPES], grads)
"""
    found, _ = inside(target, "train", range(3, 6), code=report["code"] + step + report["code"])
    assert distance(found, expected) < 5e-5
