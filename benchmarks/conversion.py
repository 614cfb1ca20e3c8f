"""Time `polyopt convert` beside the frameworks' own load and save, as whole processes.

    python benchmarks/conversion.py TRAINER_FOLDER

The folder is a Hugging Face Trainer checkpoint. It goes to Paddle and to MindSpore and back, and
must return bit for bit. Run nothing else meanwhile. Memory is read from /proc, so this needs Linux.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import polyopt
from polyopt.frameworks.files import write

# Each loads the files of the folder in its first argument, and saves them in the second.
NATIVE = {
    "torch": "import torch\nfor name in ('model.pt', 'optimizer.pt'):\n"
    "    torch.save(torch.load(f'{old}/{name}'), f'{new}/{name}')",
    "Trainer": "import torch, safetensors.torch as s\n"
    "s.save_file(s.load_file(f'{old}/model.safetensors'), f'{new}/model.safetensors')\n"
    "torch.save(torch.load(f'{old}/optimizer.pt'), f'{new}/optimizer.pt')",
    "paddle": "import paddle\nfor name in ('model.pdparams', 'optimizer.pdopt'):\n"
    "    paddle.save(paddle.load(f'{old}/{name}'), f'{new}/{name}')",
    "mindspore": "import mindspore as ms\nfor name in ('model.ckpt', 'optimizer.ckpt'):\n"
    "    ms.save_checkpoint(ms.load_checkpoint(f'{old}/{name}'), f'{new}/{name}')",
}


def run(*arguments: object) -> tuple[float, float]:
    """Return a Python process's seconds, and its peak private memory in MiB."""
    os.sync()
    start, peak = time.perf_counter(), 0
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(
        command,
        stdout=subprocess.DEVNULL,
        env=os.environ | {"GLOG_v": "3"} if "mindspore as" in command[2] else None,
    ) as process:
        while process.poll() is None:
            found = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
            peak = max(peak, int(found[1]) if found else 0)
            time.sleep(0.01)
    if process.returncode:
        sys.exit(f"{command} failed.")
    return time.perf_counter() - start, peak / 1024


def race(
    name: str, source: Path, native: str, options: list[object], output: Path, rounds: int
) -> None:
    ours, theirs = [], []
    for _ in range(rounds):
        ours.append(run("-m", "polyopt", "convert", source, *options, "-o", output, "--force"))
        with tempfile.TemporaryDirectory(dir=output.parent) as copy:
            theirs.append(
                run("-c", f"import sys; _, old, new = sys.argv\n{NATIVE[native]}", source, copy)
            )
    (seconds, peak), (usual, _) = (
        map(statistics.median, zip(*each, strict=True)) for each in (ours, theirs)
    )
    print(
        f"| {name} | {seconds:.1f} | {usual:.1f} | {seconds / usual:.2f} | {peak:.0f} |", flush=True
    )


def check_returned(first: polyopt.Checkpoint, back: polyopt.Checkpoint) -> None:
    for name, weight in first.weights.items():
        pairs = [(weight, back.weights[name])]
        pairs += [(x, back.state[name].arrays[key]) for key, x in first.state[name].arrays.items()]
        if not all(np.array_equal(*each) for each in pairs):
            sys.exit(f"{name} came back changed.")


def many_tensors(folder: Path, count: int) -> float:
    """Return the seconds that a torch run of so many small tensors takes to reach Paddle."""
    weights = {f"norm{at}.weight": np.ones(64, np.float32) for at in range(count)}
    state = {
        at: {"step": np.array(1, np.float32), "exp_avg": x.copy(), "exp_avg_sq": x.copy()}
        for at, x in enumerate(weights.values())
    }
    group = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0, "amsgrad": False}
    group |= {"maximize": False, "decoupled_weight_decay": True}
    optimizer = {"state": state, "param_groups": [group | {"params": list(state)}]}
    write("torch", folder / "many.pt", {"model": weights, "optimizer": optimizer})
    start = time.perf_counter()
    polyopt.convert(polyopt.load(folder / "many.pt"), "paddle", folder / "many", force=True)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    source, rounds = arguments.folder, arguments.rounds
    first = polyopt.load(source)
    print(
        "| | polyopt, s | native, s | ratio | peak private memory, MiB |\n|---|---:|---:|---:|---:|"
    )
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        for target in ("paddle", "mindspore"):
            race(
                f"Trainer to {target}",
                source,
                "Trainer",
                ["--to", target],
                scratch / target,
                rounds,
            )
            home = ["--to", "torch", "--template", source]
            race(f"{target} to torch", scratch / target, target, home, scratch / "back", rounds)
            check_returned(first, polyopt.load(scratch / "back"))
            race(
                f"torch to {target}",
                scratch / "back",
                "torch",
                ["--to", target],
                scratch / target,
                rounds,
            )
        times = [[many_tensors(scratch, count) for count in (1000, 10_000)] for _ in range(rounds)]
    few, many = map(statistics.median, zip(*times, strict=True))
    print(
        f"\n1,000 tensors take {few:.2f} s, and 10,000 take {many:.2f} s: {many / few:.1f} times."
    )


if __name__ == "__main__":
    main()
