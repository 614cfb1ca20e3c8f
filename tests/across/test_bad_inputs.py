"""An edited file, a pipe and a lack of memory each get a message that names the cause."""

import json
import os
import re
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.numpy
import torch
from safetensors.torch import save_file
from torch_saves import save, trained

import polyopt
import polyopt_torch
from command_line import polyopt as command
from polyopt.testing.worker import Worker, WorkerError

pytestmark = pytest.mark.usefixtures("in_a_new_folder")
RECORD = Path(__file__).parents[1] / "fixtures" / "record-format-1"
ABSENT = object()


def edited(text, place, value):
    tree = inner = json.loads(text)
    *outer, last = [int(x) if x.isdigit() else x for x in re.findall(r"\w+", place)]
    for key in outer:
        inner = inner[key]
    if value is ABSENT:
        del inner[last]
    else:
        inner[last] = value
    return json.dumps(tree)


@pytest.mark.parametrize(
    ("to", "place", "value", "words"),
    [
        ("paddle", "target.rate", "1e-3", "must be a number in [0, inf), not '1e-3'"),
        ("paddle", "target.framework", "Paddle", "must be one of"),
        ("paddle", "target.groups[0].lazy", "false", "must be True or False"),
        ("mindspore", "target.groups[0].rule.options.lr", None, "must be a number"),
        ("mindspore", "target.step", -1, "must be an integer"),
        ("torch", "carried.max_grad_norm", "1e-3", "must be a number"),
        ("torch", "carried.scaler", {"scale": 0}, ".scale must be a number in (0, inf)"),
        ("torch", "tensors[1].destination", ABSENT, "is missing"),
        pytest.param("torch", "target.rate", 10**400, "must be a number", id="too large"),
        ("torch", "changes", [{"names": [[[], ["0.bias"]]]}], "names[0][0] cannot be []"),
        ("torch", "tensors", {}, "must be a list"),
        ("polyopt", "verdict", "aproximate", "must be one of"),
        ("polyopt", "polyopt_report", "1", "must be one of 1"),
    ],
)
def test_a_bad_value_in_a_report_is_named(to, place, value, words):
    polyopt.convert(polyopt.load(save(*trained())), to, "out")
    report = Path("out/report.json")
    report.write_text(edited(report.read_text(), place, value))
    with pytest.raises(polyopt.CheckpointError) as caught:
        polyopt.load("out")
    messages = [
        str(caught.value),
        command("convert", "out", "--to", "torch", "-o", "next", status=2),
        command("inspect", "out", status=2),
        command("verify", "out", status=2),
        command("diff", "run.pt", "out", status=2),
    ]
    for each in messages:
        assert f"report.json', {place}" in each
        assert words in each
    assert not Path("next").exists()


@pytest.mark.parametrize(
    ("place", "value", "words"),
    [
        ("record.format", "1", "record.format must be an integer"),
        ("record.passes", [[True, "many", 0, 0]], "size must be an integer"),
        ("record.weight_norms", [], "record.weight_norms must be an object"),
        ("record.identity", ABSENT, "record.identity is missing"),
        ("groups[0].base_lr", "1e-3", "groups[0].base_lr must be a number"),
    ],
)
def test_a_bad_value_in_a_record_is_named(place, value, words):
    path = shutil.copytree(RECORD, Path("a")) / "step-000001.safetensors"
    with safetensors.safe_open(path, "numpy") as file:
        text = edited(file.metadata()["polyopt_record"], "format", 1)  # That has no checksums.
    arrays = {key: x.copy() for key, x in safetensors.numpy.load_file(path).items()}
    safetensors.numpy.save_file(arrays, path, {"polyopt_record": edited(text, place, value)})
    message = command("diff", "a", RECORD, status=2)
    assert path.name in message
    assert words in message


def index_of(places, encoding="utf-8", start=""):
    save_file({"weight": torch.ones(3)}, "model-1-of-1.safetensors")
    Path("model.index.json").write_text(start + json.dumps({"weight_map": places}), encoding)
    return "model.index.json"


@pytest.mark.parametrize(
    ("places", "words"),
    [({"weight": ["a"]}, "weight_map['weight'] must be a string"), ("a", "must be an object")],
)
def test_a_bad_value_in_an_index_is_named(places, words):
    assert words in command("inspect", index_of(places), status=2)


@pytest.mark.parametrize(
    ("encoding", "start"), [("utf-8-sig", ""), ("utf-16", ""), ("utf-8", "\n")]
)
def test_an_index_that_an_editor_saved_is_read(encoding, start):
    index = index_of({"weight": "model-1-of-1.safetensors"}, encoding, start)
    assert polyopt.load(index, drop_optimizer=True).weights["weight"].tolist() == [1, 1, 1]


def in_a_process(code, *arguments):
    line = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, timeout=100, check=False)


def test_a_name_that_the_terminal_cannot_show_gives_no_traceback():
    torch.save({"größe.weight": torch.ones(2)}, "model.pt")
    line = [sys.executable, "-m", "polyopt", "inspect", "model.pt"]
    printed = subprocess.check_output(line, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert b"gr??e.weight" in printed


def test_a_crash_does_not_exit_like_runs_that_diverge():
    code = "from polyopt.cli import commands; commands.runs.diff = None; commands.main()"
    result = in_a_process(code, "diff", "a", "b")
    assert result.returncode == 3
    assert "Traceback" in result.stderr
    assert "TypeError" in result.stderr


def test_a_pipe_is_refused_wherever_it_is():
    run = polyopt.load(save(*trained()))
    for name in ("torch", "polyopt"):
        polyopt.convert(run, name, name)
        polyopt.convert(run, name, f"{name}-report")
    shutil.copytree(RECORD, "record")
    for name in (
        *("pipe.pt", "pipe.py", "pipe.safetensors", "torch/model.pt", "polyopt/run.safetensors"),
        *("torch-report/report.json", "polyopt-report/report.json"),
        "record/step-000001.safetensors",
    ):
        Path(name).unlink(missing_ok=True)
        os.mkfifo(name)
    lines = [
        *("inspect pipe.pt", "inspect torch", "inspect polyopt", "inspect torch-report"),
        *("inspect polyopt-report", "verify torch-report", "diff run.pt pipe.pt"),
        *("diff record record", "inspect run.pt --names pipe.pt", "inspect run.pt --rules pipe.py"),
        "convert pipe.safetensors --to torch -o out",
        "convert run.pt --to torch -o out --template pipe.pt",
    ]
    # A read that hangs cannot be interrupted, so the commands run in a process of their own.
    code = (
        "import sys; from polyopt.cli.commands import app\n"
        "for line in sys.argv[1:]: print(app(line.split(), standalone_mode=False))"
    )
    result = in_a_process(code, *lines)
    assert result.stdout.split() == ["2"] * len(lines)
    assert result.stderr.count("is a pipe, not a regular file") == len(lines), result.stderr
    with (
        pytest.raises(polyopt.CheckpointError, match="step-000001"),
        polyopt_torch.record(*trained(), "record"),
    ):
        pass


# This limits the process to what it uses and `spare` MiB more, and prints how each call ends.
LIMITED = """
import re, resource, sys, threading, polyopt
from polyopt.cli.commands import app
limit, field, spare, *calls = sys.argv[1:]
run = polyopt.load("run.pt")
threading.stack_size(2**26)
used = int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) * 2**10
resource.setrlimit(int(limit), (used + int(spare) * 2**20, resource.RLIM_INFINITY))
for call in calls:
    try:
        eval(call)
    except MemoryError as error:
        print("MemoryError:", error, file=sys.stderr)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces these limits.")
@pytest.mark.parametrize("limit", ["address space", "data"])
def test_running_out_of_memory_is_called_that(limit):
    save(*trained())
    large = {"weight": torch.zeros(2**24)}
    torch.save(large, "large.pt")
    save_file(large, "large.safetensors")
    polyopt.load("large.pt", drop_optimizer=True).save("own")
    calls = [
        *(f"polyopt.load('large.{x}', drop_optimizer=True)" for x in ("pt", "safetensors")),
        "polyopt.load('own')",
        "polyopt.convert(run, 'torch', 'out')",  # There is no room for a thread's stack.
        "app('convert run.pt --to torch -o out'.split(), standalone_mode=False)",
    ]
    if limit == "address space":  # A mapped file counts against this limit alone.
        lines = ("inspect large.pt", "diff own own")
        calls += [f"app({line!r}.split(), standalone_mode=False)" for line in lines]
    which = (resource.RLIMIT_DATA, "VmData") if limit == "data" else (resource.RLIMIT_AS, "VmSize")
    messages = in_a_process(LIMITED, *which, 24, *calls).stderr.splitlines()
    assert [each.partition(":")[0] for each in messages] == [
        "Refused" if each.startswith("app") else "MemoryError" for each in calls
    ]
    assert all("ran out of memory" in each for each in messages), messages
    assert not [*Path().glob(".polyopt-*"), *Path().glob("out")]


def test_a_framework_that_the_system_kills_is_said_to_lack_memory():
    with Worker("numpy") as worker:
        for _ in range(2):  # The second call finds the process gone.
            with pytest.raises(WorkerError, match="runs out of memory"):
                worker.call(lambda: os.kill(os.getpid(), 9))


def test_a_bug_in_a_reader_is_not_blamed_on_the_file(monkeypatch):
    path = save(*trained())
    monkeypatch.setattr("zlib.crc32", lambda: 0)
    with pytest.raises(TypeError, match="positional argument"):
        polyopt.load(path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_report_that_an_editor_saved_gives_the_same_run(encoding):
    polyopt.convert(polyopt.load(save(*trained())), "paddle", "out")
    before, report = polyopt.load("out"), Path("out/report.json")
    text = report.read_text()
    for place, value in {
        "target.step": float(json.loads(text)["target"]["step"]),
        "target.groups[0].lazy": 0,
        "settings[0].value": float("nan"),
        "notes": "Checked on Monday.",
        "comment": "A key of my own.",
        "code": ABSENT,
    }.items():
        text = edited(text, place, value)
    report.write_text(json.dumps(json.loads(text), indent=4), encoding, newline="\r\n")
    after = polyopt.load("out")
    assert (after.groups, after.training) == (before.groups, before.training)
