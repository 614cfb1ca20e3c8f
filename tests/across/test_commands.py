"""The `polyopt` command."""

import os
import pickle
import re
import resource
import signal
import subprocess
import sys

import pytest
import torch
from sides import distance

from command_line import polyopt
from manual import ROOT

ADAMW = ("AdamW", {"lr": 0.01, "weight_decay": 0.1})


def contents(folder):
    return {each.name: each.read_bytes() for each in folder.iterdir()}


@pytest.fixture(scope="module")
def run(inside, tmp_path_factory):
    folder = tmp_path_factory.mktemp("torch") / "run"
    inside("torch", "train", range(10), native=ADAMW, files=folder)
    return folder


@pytest.fixture(scope="module")
def paddle_run(inside, tmp_path_factory):
    folder = tmp_path_factory.mktemp("paddle") / "run"
    inside(
        "paddle",
        "train",
        range(10),
        native=("AdamW", {"beta1": 0.8, "epsilon": 1e-6}),
        files=folder,
    )
    return folder


def test_convert_prints_code_that_resumes_the_run(inside, run, templates, tmp_path):
    before = contents(run)
    printed = polyopt(
        "convert",
        *run.iterdir(),
        "--to",
        "paddle",
        "-o",
        tmp_path / "out",
        "--template",
        templates["paddle"],
    )
    assert printed.startswith("Equivalent within rounding: torch.AdamW -> paddle.AdamW")
    assert contents(tmp_path / "out").keys() == {"model.pdparams", "optimizer.pdopt", "report.json"}
    assert contents(run) == before
    found, _ = inside("paddle", "train", range(10, 20), code=printed.partition("then:")[2])
    assert distance(found, inside("torch", "train", range(20), native=ADAMW)[0]) < 5e-5


def test_paddle_needs_its_class_and_the_betas_that_its_powers_show(paddle_run, tmp_path):
    command = "convert", paddle_run, "--to", "torch", "-o", tmp_path / "out"
    assert "'paddle.Adam', 'paddle.AdamW', 'paddle.Lamb'" in polyopt(*command, status=2)
    assert "is not that of paddle.Adagrad" in polyopt(
        *command, "--optimizer", "paddle.Adagrad", status=2
    )
    command += "--optimizer", "paddle.optimizer.AdamW"
    assert "beta" in polyopt(*command, status=2)
    assert "no argument 'eps'" in polyopt(*command, "--set", "eps=1e-6", status=2)
    report = polyopt(*command, "--set", "beta1=0.8", "--set", "epsilon=1e-6", "--json")
    origins = {each["name"]: (each["value"], each["origin"]) for each in report["settings"]}
    assert origins["epsilon"] == (1e-6, "supplied")
    assert origins["weight_decay"] == (0.01, "assumed")
    assert origins["step"] == (10, "derived")
    assert [row["destination"] for row in report["tensors"] if row["transposed"]] == [
        "square.weight",
        "head.weight",
    ]


def test_inspect_says_what_is_there_and_what_is_missing(run, paddle_run):
    found = polyopt("inspect", run, "--json")
    assert (found["optimizer"], found["step"], found["needs"]) == ("torch.AdamW", 10, None)
    assert "square.weight" in polyopt("inspect", run / "model.pt")
    assert "torch.AdamW" in polyopt("inspect", run / "optimizer.pt")
    assert "--optimizer" in polyopt("inspect", paddle_run)


@pytest.mark.parametrize("target", ["paddle", "mindspore", "polyopt"])
@pytest.mark.slow(keep=3)
def test_verify_passes_a_conversion(run, templates, tmp_path, target):
    template = ("--template", templates[target]) if target in templates else ()
    polyopt("convert", run, "--to", target, "-o", tmp_path, *template)
    result = polyopt("verify", tmp_path, "--json")
    assert result["source"]["ran"] == "torch.optim.AdamW"
    assert len(result["tensors"]) == 11
    assert max(row["drift"] for row in result["tensors"]) < 5e-5


@pytest.mark.own_processes
def test_verify_finds_moments_that_were_not_transposed(paddle_run, tmp_path):
    polyopt(
        "convert",
        paddle_run,
        "--to",
        "torch",
        "-o",
        tmp_path,
        "--optimizer",
        "paddle.AdamW",
        "--set",
        "beta1=0.8,epsilon=1e-6",
    )
    state = torch.load(tmp_path / "optimizer.pt")
    entries = state["state"][state["param_groups"][0]["param_names"].index("square.weight")]
    entries["exp_avg"] = entries["exp_avg"].T
    torch.save(state, tmp_path / "optimizer.pt")
    rows = polyopt("verify", tmp_path, "--json", status=1)["tensors"]
    assert [row["tensor"] for row in rows if not row["agrees"]] == ["square.weight"]


def test_verify_says_when_a_class_has_no_kernel(inside, templates, tmp_path):
    inside("paddle", "train", range(3), native=("Lamb", {}), files=tmp_path / "run")
    polyopt(
        "convert",
        tmp_path / "run",
        "--optimizer",
        "paddle.Lamb",
        "--to",
        "mindspore",
        "-o",
        tmp_path / "out",
        "--template",
        templates["mindspore"],
    )
    assert "mindspore.nn.Lamb cannot step on this machine" in polyopt("verify", tmp_path / "out")


def test_a_different_update_needs_asking_for(run, templates, tmp_path):
    command = (
        "convert",
        run,
        "--to",
        "mindspore",
        "-o",
        tmp_path,
        "--template",
        templates["mindspore"],
        "--target-optimizer",
        "mindspore.AdamWeightDecay",
    )
    assert "bias_correction is False for True" in polyopt(*command, status=2)
    assert polyopt(*command, "--approximate").startswith("Approximate")
    assert "differs" in polyopt("verify", tmp_path, status=1)


def test_explain_names_the_equal_and_what_its_namesake_lacks():
    (target,) = polyopt("explain", "mindspore.AdamWeightDecay", "--to", "torch", "--json")[
        "targets"
    ]
    assert target["native"] is None
    assert "bias_correction=False" in target["constructor"]
    assert target["namesakes"] == {
        "torch.AdamW": [
            "the moments are bias-corrected in torch.AdamW, but not in mindspore.AdamWeightDecay"
        ]
    }
    assert "torch.optim.AdamW(params, lr=0.001, eps=1e-06)" in polyopt(
        "explain", "paddle.AdamW", "--set", "epsilon=1e-6"
    )
    assert "'paddle.AdamW'" in polyopt("explain", "AdamW", status=2)


def test_output_is_replaced_only_on_request_and_other_files_never(run, tmp_path):
    command = "convert", run, "--to", "polyopt", "-o"
    polyopt("convert", run, "--to", "torch", "-o", tmp_path)
    assert "--force" in polyopt(*command, tmp_path, status=2)
    polyopt(*command, tmp_path, "--force")
    assert contents(tmp_path).keys() == {"run.safetensors", "report.json"}
    (tmp_path / "notes.txt").write_text("mine")
    assert "notes.txt" in polyopt(*command, tmp_path, "--force", status=2)
    assert "holds the input" in polyopt(*command, run, "--force", status=2)


def test_a_full_disk_leaves_the_earlier_result(run, tmp_path):
    polyopt("convert", run, "--to", "torch", "-o", tmp_path / "out")
    before = contents(tmp_path / "out")

    def limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2048, 2048))

    command = [
        sys.executable,
        "-B",
        "-m",
        "polyopt",
        "convert",
        run,
        "--to",
        "polyopt",
        "-o",
        tmp_path / "out",
        "--force",
    ]
    done = subprocess.run(command, preexec_fn=limit, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1), done.stderr
    assert contents(tmp_path / "out") == before
    assert os.listdir(tmp_path) == ["out"]


def test_a_kill_leaves_no_result_and_no_other_framework_is_needed(paddle_run, tmp_path):
    script = (
        "import os, sys; sys.modules.update(paddle=None, mindspore=None, torch=None); import "
        "polyopt\n"
        "run = polyopt.load(sys.argv[1], optimizer='paddle.Adam', set={'beta1': 0.8})\n"
        "polyopt.convert(run, 'mindspore', 'whole')\n"
        "polyopt.convert(run, 'mindspore', 'cut', progress=lambda *_: os.kill(os.getpid(), 9))"
    )
    assert subprocess.run([sys.executable, "-c", script, paddle_run], cwd=tmp_path).returncode == -9
    assert [name for name in os.listdir(tmp_path) if not name.startswith(".")] == ["whole"]


def test_bad_files_get_one_line(run, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    whole = (run / "model.pt").read_bytes()
    for at, data in enumerate(
        [
            whole[: len(whole) // 2],
            b"",
            b"<html>",
            os.urandom(0) + bytes(range(256)),
            pickle.dumps({"w": Payload()}),
        ]
    ):
        (tmp_path / f"{at}.pt").write_bytes(data)
        assert f"{at}.pt" in polyopt("inspect", tmp_path / f"{at}.pt", status=2)
    assert "absent.pt" in polyopt("inspect", tmp_path / "absent.pt", status=2)
    assert not (tmp_path / "ran").exists()


def test_names_from_a_file_stay_text(tmp_path):
    name = "\x1b[31m[bold]\"']);\nraise SystemExit#\u202e"
    model = torch.nn.Module()
    model.register_parameter(name, torch.nn.Parameter(torch.ones(3)))
    optimizer = torch.optim.Adam(model.parameters())
    model.get_parameter(name).grad = torch.ones(3)
    optimizer.step()
    torch.save(
        {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "run.pt"
    )
    listed = polyopt("inspect", tmp_path / "run.pt")
    printed = polyopt("convert", tmp_path / "run.pt", "--to", "torch", "-o", tmp_path / "it's")
    assert "[bold]" in listed
    assert not {"\x1b", "\u202e"} & {*listed, *printed}
    exec(printed.partition("then:")[2], scope := {"model": model})
    assert scope["optimizer"].state[model.get_parameter(name)]["step"] == 1


def test_the_version_is_the_changelogs_latest():
    version = polyopt("--version").removeprefix("polyopt ").strip()
    assert re.findall(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text("utf-8"), re.M)[0] == version
