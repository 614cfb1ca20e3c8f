"""What is written stays as private as what it replaces, and a killed run leaves nothing behind."""

import contextlib
import os
import signal
import stat
import struct
import subprocess
import sys
import time
import warnings
from pathlib import Path

import pytest
from torch_saves import save, trained

import polyopt
import polyopt_torch
from command_line import polyopt as command

pytestmark = pytest.mark.usefixtures("in_a_new_folder")


@pytest.fixture(autouse=True)
def _usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture
def run(in_a_new_folder):
    return polyopt.load(save(*trained()))


def mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def modes(folder):
    return {each.name: mode(each) for each in Path(folder).iterdir()}


def contents(folder):
    return {each.name: each.read_bytes() for each in Path(folder).iterdir()}


def temporaries(folder="."):
    return sorted(Path(folder).glob(".polyopt-*"))


def record(path, steps=2):
    model, optimizer = trained()
    with polyopt_torch.record(model, optimizer, path, steps=steps):
        for _ in range(steps):
            optimizer.step()


@pytest.mark.parametrize("wanted", [0o600, 0o640, 0o664, 0o400], ids=oct)
def test_a_saved_file_keeps_its_permissions(run, wanted):
    run.save("saved")
    assert mode("saved") == 0o644
    Path("saved").chmod(wanted)
    Path("link").symlink_to("saved")
    for name in ("saved", "link"):
        run.save(name)
        assert mode("saved") == wanted
    assert Path("link").is_symlink()


def test_a_saved_file_keeps_its_group(run):
    group = 54321 if os.geteuid() == 0 else os.getgroups()[-1]
    run.save("saved")
    os.chown("saved", -1, group)
    Path("saved").chmod(0o640)
    run.save("saved")
    assert (Path("saved").stat().st_gid, mode("saved")) == (group, 0o640)


@pytest.mark.skipif(sys.platform != "linux", reason="The access list is set in Linux's form.")
def test_a_file_that_is_shared_with_one_user_is_not_opened_to_its_group(run):
    # The owner, one named user, the group with no rights, the mask, and others with none.
    entries = [(1, 6, -1), (2, 4, 54321), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    access = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *each) for each in entries)
    run.save("saved")
    os.setxattr("saved", "system.posix_acl_access", access)
    run.save("saved")
    assert os.getxattr("saved", "system.posix_acl_access") == access


def test_a_converted_folder_keeps_its_permissions_and_those_of_its_files(run):
    polyopt.convert(run, "torch", "new")
    assert (mode("new"), set(modes("new").values())) == (0o755, {0o644})
    Path("out").mkdir(0o750)
    polyopt.convert(run, "torch", "out")
    assert mode("out") == 0o750
    Path("out/optimizer.pt").chmod(0o600)
    polyopt.convert(run, "torch", "out", force=True)
    assert mode("out") == 0o750
    assert modes("out") == {"model.pt": 0o644, "optimizer.pt": 0o600, "report.json": 0o644}
    polyopt.convert(run, "polyopt", "out", force=True)
    assert modes("out") == {"run.safetensors": 0o600, "report.json": 0o644}


def test_nobody_else_can_read_what_is_being_written(run):
    seen = []
    polyopt.convert(run, "torch", "out", progress=lambda *_: seen.extend(map(mode, temporaries())))
    assert set(seen) == {0o700}


def test_a_record_and_a_plot_keep_their_permissions():
    record("a")
    assert set(modes("a").values()) == {0o644}
    for each in Path("a").iterdir():
        each.chmod(0o600)
    Path("a").chmod(0o710)
    record("a", steps=3)
    assert (mode("a"), list(modes("a").values())) == (0o710, [0o600] * 4)
    Path("gap.png").touch(0o600)
    command("diff", "a", "a", "--plot", "gap.png")
    assert (mode("gap.png"), Path("gap.png").read_bytes()[1:4]) == (0o600, b"PNG")


def test_a_pipe_is_not_replaced(run):
    os.mkfifo("gap.png")
    with pytest.raises(polyopt.CheckpointError, match=r"'gap\.png' is a pipe"):
        run.save("gap.png")
    assert "is a pipe" in command("diff", "run.pt", "run.pt", "--plot", "gap.png", status=2)
    assert Path("gap.png").is_fifo()


@pytest.mark.parametrize("how", ["no step", "an error before the step", "an error in the step"])
def test_the_earlier_record_stays_until_the_new_one_has_a_step(how):
    record("a", steps=3)
    before, (model, optimizer) = contents("a"), trained()
    with warnings.catch_warnings(), contextlib.suppress(ZeroDivisionError):
        warnings.simplefilter("ignore")
        with polyopt_torch.record(model, optimizer, "a"):
            if how == "an error in the step":
                optimizer.register_step_pre_hook(lambda *_: 1 / 0)
                optimizer.step()
            elif how == "an error before the step":
                raise ZeroDivisionError
    assert contents("a") == before
    record("a", steps=1)
    assert sorted(contents("a")) == ["step-000000.safetensors", "step-000001.safetensors"]
    assert command("diff", "a", "a", "--json")["steps"] == 1


# An audit hook stops the writer just before a rename, so that the test can send it a signal there.
WRITER = """
import os, runpy, sys, polyopt
what, renames = sys.argv[1], int(sys.argv[2])

def pause(event, arguments):
    global renames
    if event == "os.rename" and ".polyopt-" in str(arguments) and not (renames := renames - 1):
        print("paused", file=sys.__stdout__, flush=True)
        sys.stdin.readline()

sys.addaudithook(pause)
if what == "save":
    polyopt.load("run.pt").save("saved")
else:
    sys.argv[1:] = ["convert", "run.pt", "--to", "polyopt", "-o", "out", "--force"]
    runpy.run_module("polyopt", run_name="__main__")
"""


@contextlib.contextmanager
def paused(what, before_rename=1):
    line = [sys.executable, "-c", WRITER, what, str(before_rename)]
    with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"paused\n"
            yield process
        finally:
            process.kill()


def test_the_next_run_removes_a_killed_runs_temporaries_and_not_a_live_ones(run):
    with paused("convert") as live:
        in_use = temporaries()
        with paused("save"):
            assert len(temporaries()) == 2
        run.save("other")
        assert temporaries() == in_use
        live.communicate(b"\n", timeout=60)
    assert (live.returncode, temporaries()) == (0, [])
    assert polyopt.load("out").state.keys() == run.state.keys()


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGKILL], ids=lambda each: each.name)
def test_a_result_that_was_moved_aside_is_put_back(run, number):
    polyopt.convert(run, "torch", "out")
    before = contents("out")
    with paused("convert", before_rename=2) as process:
        assert not Path("out").exists()
        process.send_signal(number)
        process.wait(60)
    assert bool(temporaries()) == (number == signal.SIGKILL)
    with pytest.raises(polyopt.CheckpointError, match="force="):
        polyopt.convert(run, "torch", "out")
    assert (contents("out"), temporaries()) == (before, [])


def test_a_result_that_cannot_be_put_back_is_kept(run):
    polyopt.convert(run, "torch", "out")
    before = contents("out")
    with paused("convert", before_rename=2):
        Path("out").mkdir()
        Path("out/notes.txt").write_text("mine")
    run.save("other")
    (kept,) = temporaries()
    assert (contents(kept / "old"), contents("out")) == (before, {"notes.txt": b"mine"})


def test_another_machines_temporaries_are_removed_only_after_a_day(run):
    with paused("save"):
        (left,) = temporaries()
    (left / "lock").write_text("another machine/saved")
    Path(".polyopt-notes").mkdir()
    run.save("other")
    assert left.exists()
    for each in (left, *left.iterdir()):
        os.utime(each, (time.time() - 25 * 3600,) * 2)
    run.save("other")
    assert temporaries() == [Path(".polyopt-notes")]
