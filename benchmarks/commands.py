"""Time each command as a whole process, on a small run of PyTorch and on a large one.

Run nothing else meanwhile. It needs all three frameworks, and about 8 GB in TMPDIR.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import polyopt_torch

WIDTHS = 16, 2048  # of a network with 24 layers
COMMANDS = [
    "--help",
    "explain torch.AdamW",
    "compare torch.RMSprop paddle.RMSProp",
    "inspect run.pt",
    "convert run.pt --to paddle -o paddle --layer *.weight=linear",
    "verify paddle",
    "convert run.pt --to mindspore -o mindspore --layer *.weight=linear",
    "verify mindspore",
    "convert run.pt --to deepspeed -o deepspeed",
    "diff record record",
]


def train(folder: Path, width: int) -> int:
    """Leave a checkpoint and a record of five steps, and return the number of weights."""
    layers = [x for _ in range(24) for x in (torch.nn.Linear(width, width), torch.nn.Tanh())]
    model = torch.nn.Sequential(*layers)
    optimizer = polyopt_torch.AdamW(model.named_parameters())
    with polyopt_torch.record(model, optimizer, folder / "record"):
        for _ in range(5):
            optimizer.zero_grad()
            model(torch.randn(8, width)).square().mean().backward()
            optimizer.step()
    saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save(saved, folder / "run.pt")
    return sum(each.numel() for each in model.parameters())


def seconds(command: str, folder: Path) -> float:
    start = time.perf_counter()
    arguments = [sys.executable, "-m", "polyopt", *command.split()]
    done = subprocess.run(arguments, cwd=folder, capture_output=True, text=True)
    if done.returncode > 1:  # 1 says that two optimizers differ.
        sys.exit(f"polyopt {command} failed: {done.stderr}")
    return time.perf_counter() - start


def main() -> None:
    columns = {}
    for width in WIDTHS:
        with tempfile.TemporaryDirectory() as folder:
            size = train(Path(folder), width)
            columns[f"{size:,} weights, s"] = [seconds(x, Path(folder)) for x in COMMANDS]
    print(f"| `polyopt` | {' | '.join(columns)} |\n|---|---:|---:|")
    for command, *times in zip(COMMANDS, *columns.values(), strict=True):
        print(f"| `{command}` | {' | '.join(f'{each:.1f}' for each in times)} |")


if __name__ == "__main__":
    main()
