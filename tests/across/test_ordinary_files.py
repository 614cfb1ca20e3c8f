"""Files with the quirks of real scripts are read rightly, or refused with a remedy."""

import json

import numpy as np
import pytest
import torch
from torch import nn

import polyopt
from command_line import polyopt as command
from polyopt import CheckpointError
from polyopt.frameworks.files import write
from polyopt.frameworks.paddle.layers import NAME_TABLE

RANDOM = np.random.default_rng(0)


def values(*shape):
    return RANDOM.random(shape, np.float32)


def torch_run(file, model=None, schedule=None, **extras):
    model = model or nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 2))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    parts = {"model": model, "optimizer": optimizer}
    parts |= {"scheduler": schedule(optimizer)} if schedule else {}
    for param in model.parameters():
        param.grad = torch.tensor(values(*param.shape)).to(param.dtype)
    optimizer.step()
    torch.save({key: each.state_dict() for key, each in parts.items()} | extras, file)
    return model


def paddle_run(folder, weights, names, state=None):
    write("paddle", folder / "run.pdparams", weights | {NAME_TABLE: names})
    if state is not None:
        write("paddle", folder / "run.pdopt", state)


@pytest.mark.parametrize(
    "saved", [{"schedule": lambda x: torch.optim.lr_scheduler.StepLR(x, 3)}, {"step": 0}]
)
def test_momentum_is_kept_while_the_scripts_counters_stand_at_zero(tmp_path, saved):
    model = torch_run(tmp_path / "run.pt", **saved)
    state = polyopt.load(tmp_path).state["0.weight"]
    assert repr(state.step) == "1"
    np.testing.assert_array_equal(state.arrays["gradient_trace"], model[0].weight.grad)


@pytest.mark.parametrize(
    ("wrapper", "steps", "extras"),
    [("", 0, {}), ("net.", 3, {}), ("", 3, {"lr": np.float32(0.1), "best": np.int64(3)})],
    ids=["uncounted", "renamed by a wrapper", "appended numbers"],
)
@pytest.mark.parametrize("kind", ["mindspore", "safetensors"])
def test_mindspore_files(tmp_path, kind, wrapper, steps, extras):
    tree = {f"{wrapper}fc.bias": values(3), "accum.fc.bias": values(3)}
    tree |= {"global_step": np.int32([steps]), "learning_rate": np.float32(0.1)} | extras
    file = tmp_path / ("run.ckpt" if kind == "mindspore" else "run.safetensors")
    metadata = [{"format": "ms"}] if kind == "safetensors" else []
    write(kind, file, {key: np.asarray(x) for key, x in tree.items()}, *metadata)
    assert "mindspore.Adagrad" in command("inspect", file, "--json")["candidates"]
    found = polyopt.load(file, optimizer="mindspore.Adagrad")
    assert list(found.weights) == ["fc.bias"]
    np.testing.assert_array_equal(
        found.state["fc.bias"].arrays["square_sum"], tree["accum.fc.bias"]
    )


def test_paddles_sgd_needs_no_file(tmp_path):
    paddle_run(tmp_path, {"bias": values(3)}, {"bias": "linear_0.b_0"})
    (group,) = polyopt.load(tmp_path, optimizer="paddle.SGD", set={"learning_rate": 0.3}).groups
    assert (group.parameters, group.rule["options"]["lr"]) == (("bias",), 0.3)


def test_a_schedule_at_zero_needs_its_base_lr(tmp_path):
    schedule = {"LR_Scheduler": {"last_epoch": 0, "last_lr": 0.0}}
    paddle_run(tmp_path, {"bias": values(3)}, {"bias": "linear_0.b_0"}, schedule)
    with pytest.raises(CheckpointError, match=r"set=.'learning_rate'"):
        polyopt.load(tmp_path, optimizer="paddle.SGD")


@pytest.mark.filterwarnings("ignore:Detected call of")
def test_the_code_stops_at_a_schedule_that_is_not_the_runs(tmp_path):
    schedule = {"LR_Scheduler": {"last_epoch": 3, "last_lr": 0.03}}
    paddle_run(tmp_path, {"bias": values(3)}, {"bias": "linear_0.b_0"}, schedule)
    warm_up = "scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 10)"

    def resume(**hints):
        run = polyopt.load(*tmp_path.glob("run.*"), optimizer="paddle.SGD", **hints)
        code = polyopt.convert(run, "torch", tmp_path / "out", force=True)["code"]
        model = nn.ParameterDict({"bias": torch.ones(3)})
        exec(code.replace("scheduler = None", warm_up), {"model": model})

    resume(set={"learning_rate": 0.1})
    with pytest.raises(AssertionError, match="does not give the saved rate"):
        resume()


def test_a_plateau_schedule_has_no_position(tmp_path):
    torch_run(tmp_path / "run.pt", schedule=torch.optim.lr_scheduler.ReduceLROnPlateau)
    found = command("inspect", tmp_path, "--json")
    assert found["schedule_position"] is None
    assert polyopt.load(tmp_path).groups[0].schedule.patience == 10


def test_projections_of_unknown_layout_are_not_joined(tmp_path):
    weights = {f"{x}_proj.weight": values(4, 4) for x in ("q", "k", "v", "out")}
    paddle_run(tmp_path, weights, {key: f"my_{key}" for key in weights})
    torch.save(nn.MultiheadAttention(4, 1, bias=False).state_dict(), tmp_path / "fresh.pt")

    def convert(pattern):
        run = polyopt.load(
            tmp_path / "run.pdparams", drop_optimizer=True, layer={pattern: "linear"}
        )
        polyopt.convert(run, "torch", tmp_path / "out", template=tmp_path / "fresh.pt")

    with pytest.raises(CheckpointError, match=r"q_proj.weight.*layer="):
        convert("out_proj")
    convert("*_proj.weight")
    packed = torch.load(tmp_path / "out/model.pt")["in_proj_weight"]
    np.testing.assert_array_equal(packed[4:8], weights["k_proj.weight"].T)


@pytest.mark.parametrize("target", ["paddle", "mindspore"])
def test_the_way_back_restores_gpt2s_layout(tmp_path, target):
    model = nn.ParameterDict({"weight": torch.rand(4, 4), "bias": torch.rand(4)})
    torch_run(tmp_path / "run.pt", model)
    run = polyopt.load(tmp_path / "run.pt", layer={"weight": "in-out"})
    polyopt.convert(run, target, tmp_path / "there")
    polyopt.convert(polyopt.load(tmp_path / "there"), "torch", tmp_path / "back")
    assert torch.equal(torch.load(tmp_path / "back/model.pt")["weight"], model["weight"])
    state = torch.load(tmp_path / "back/optimizer.pt")
    at = state["param_groups"][0]["param_names"].index("weight")
    assert torch.equal(state["state"][at]["momentum_buffer"], model["weight"].grad)


@pytest.mark.parametrize("target", ["paddle", "mindspore"])
def test_the_way_back_restores_half_precision_state(tmp_path, target):
    model = torch_run(tmp_path / "run.pt", nn.Linear(4, 6).bfloat16())
    report = polyopt.convert(polyopt.load(tmp_path / "run.pt"), target, tmp_path / "there")
    assert "upcast to float32" in report["notes"][-1]
    report = polyopt.convert(polyopt.load(tmp_path / "there"), "torch", tmp_path / "back")
    assert report["target"]["optimizer"] == "torch.SGD"
    found = torch.load(tmp_path / "back/optimizer.pt")["state"][0]["momentum_buffer"]
    torch.testing.assert_close(found, model.weight.grad, rtol=0, atol=0)


def test_the_code_stops_at_a_model_that_lacks_a_tie(tmp_path):
    tied, untied = (nn.Sequential(nn.Embedding(6, 4), nn.Linear(4, 6)) for _ in range(2))
    tied[1].weight = tied[0].weight
    torch_run(tmp_path / "run.pt", tied)
    run = polyopt.load(tmp_path, layer={"0": "embedding"})
    polyopt.convert(run, "mindspore", tmp_path / "there")
    code = polyopt.convert(polyopt.load(tmp_path / "there"), "torch", tmp_path / "out")["code"]
    exec(code, {"model": tied})
    with pytest.raises(AssertionError, match=r"1\.weight"):
        exec(code, {"model": untied})


def test_a_tie_that_was_saved_as_two_copies(tmp_path):
    model = nn.Sequential(nn.Embedding(6, 4), nn.LayerNorm(4), nn.Linear(4, 6, bias=False))
    model[2].weight = model[0].weight
    torch_run(file := tmp_path / "run.pt", model)
    torch.save(model.state_dict(), fresh := tmp_path / "fresh.pt")
    run = torch.load(file)
    run["model"]["2.weight"] = run["model"]["2.weight"].clone()  # as .cpu() does on a GPU
    torch.save(run, file)
    report = polyopt.convert(polyopt.load(file), "torch", tmp_path / "out", template=fresh)
    exec(report["code"], scope := {"model": model})
    found = scope["optimizer"].state[model[2].weight]["momentum_buffer"]
    assert torch.equal(found, model[0].weight.grad)
    run["model"]["2.weight"] += 1
    torch.save(run, file)
    with pytest.raises(CheckpointError, match="tied to another tensor in only one"):
        polyopt.convert(polyopt.load(file), "torch", tmp_path / "other", template=fresh)


def test_buffers_that_one_model_lacks_can_be_skipped(tmp_path):
    source, target = nn.Linear(4, 6), nn.Linear(4, 6)
    source.register_buffer("mask", torch.ones(5))
    target.register_buffer("positions", torch.arange(7))
    torch_run(tmp_path / "run.pt", source)
    torch.save(target.state_dict(), tmp_path / "fresh.pt")
    words = "convert", tmp_path / "run.pt", "--to", "torch", "-o", tmp_path / "out"
    words += "--template", tmp_path / "fresh.pt"
    assert "--skip" in command(*words, status=2)
    assert "the optimizer trains" in command(*words, "--skip", "*", status=2)
    command(*words, "--skip", "mask", "--skip", "positions")
    target.load_state_dict(torch.load(tmp_path / "out/model.pt"))
    assert torch.equal(target.positions, torch.arange(7))
    assert torch.equal(target.weight, source.weight)


def test_verify_looks_at_buffers_too(tmp_path):
    torch_run(tmp_path / "run.pt", nn.BatchNorm1d(3))
    command("convert", tmp_path / "run.pt", "--to", "torch", "-o", tmp_path / "out")
    file = tmp_path / "out/model.pt"
    torch.save(torch.load(file) | {"running_var": torch.zeros(3)}, file)
    rows = command("verify", tmp_path / "out", "--json", status=1)["tensors"]
    assert [row["tensor"] for row in rows if not row["agrees"]] == ["running_var"]


def test_a_loss_beside_the_model_is_no_second_model(tmp_path):
    model = nn.Linear(4, 6)
    torch.save({"model": model.state_dict(), "loss": torch.ones(())}, tmp_path / "run.pt")
    assert list(polyopt.load(tmp_path, drop_optimizer=True).weights) == ["weight", "bias"]


def test_tensors_beside_the_model_are_dropped_by_name(tmp_path):
    torch_run(tmp_path / "run.pt", loss=torch.ones(()), rng=torch.get_rng_state())
    command("convert", tmp_path / "run.pt", "--to", "torch", "-o", tmp_path / "out", "--json")
    report = json.loads((tmp_path / "out" / "report.json").read_bytes())
    assert "Other tensors in the files: 'loss', 'rng'." in report["dropped"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("spell", ["\r\n".join, json.dumps, repr])
def test_names_as_people_save_them(tmp_path, spell, encoding):
    torch_run(tmp_path / "run.pt", nn.LayerNorm(3))
    (tmp_path / "names").write_bytes((spell(["bias", "weight"]) + "\r\n").encode(encoding))
    found = command("inspect", tmp_path / "run.pt", "--names", tmp_path / "names", "--json")
    assert found["groups"][0]["parameters"] == ["bias", "weight"]


@pytest.mark.parametrize(
    "hints",
    [
        {"group": {"*": {"lr": 0.1}}},
        {"drop_optimizer": True, "set": {"lr": 0.1}},
        {"names": ["weight", "bias"], "order": ["weight", "bias"]},
    ],
)
def test_no_option_is_passed_over(tmp_path, hints):
    torch_run(tmp_path / "run.pt", nn.Linear(4, 6))
    with pytest.raises(CheckpointError, match="has no meaning"):
        polyopt.load(tmp_path, **hints)


@pytest.mark.parametrize("key", ["target", "tensors"])
@pytest.mark.parametrize("value", [None, [1]])
def test_an_altered_report_gives_no_traceback(tmp_path, key, value):
    torch_run(tmp_path / "run.pt")
    out = tmp_path / "out"
    report = command("convert", tmp_path / "run.pt", "--to", "paddle", "-o", out, "--json")
    (out / "report.json").write_text(json.dumps(report | {key: value}))
    command("convert", out, "--to", "torch", "-o", tmp_path / "back", status=2)
    command("inspect", out, status=2)
