"""A network ported from PyTorch to Paddle trains differently. Find out why, one cause at a time.

    python examples/find_differences.py

The port has three mistakes that are easy to make, and raises no error for any of them.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import paddle
import torch
from sklearn.datasets import load_digits

import polyopt_paddle
import polyopt_torch

STEPS, BATCH = 20, 32
DIGITS = load_digits()
IMAGES = (DIGITS.images[: STEPS * BATCH] / 16).astype(np.float32).reshape(STEPS, BATCH, 1, 8, 8)
LABELS = DIGITS.target[: STEPS * BATCH].reshape(STEPS, BATCH)


def original() -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(0)
    nn = torch.nn
    model = nn.Sequential(
        *(nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(), nn.AvgPool2d(3, 2, padding=1), nn.Flatten()),
        *(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)),
    )
    return model, torch.optim.Adagrad(model.parameters(), lr=0.01)


def port(fixed: int) -> tuple[paddle.nn.Layer, paddle.optimizer.Optimizer]:
    """Return the port, with this many of its mistakes fixed."""
    nn = paddle.nn
    pool = nn.AvgPool2D(3, 2, padding=1, **{"exclusive": False} if fixed >= 2 else {})
    model = nn.Sequential(
        *(nn.Conv2D(1, 4, 3, padding=1), nn.ReLU(), pool, nn.Flatten()),
        *(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)),
    )
    for param, source in zip(model.parameters(), original()[0].parameters(), strict=True):
        value = source.detach().numpy()
        transpose = value.ndim == 2 if fixed >= 1 else list(value.shape) != param.shape
        param.set_value(value.T.copy() if transpose else value)
    options = {"epsilon": 1e-10} if fixed >= 3 else {}
    return model, paddle.optimizer.Adagrad(0.01, parameters=model.parameters(), **options)


def record_original(folder: Path) -> None:
    model, optimizer = original()
    with polyopt_torch.record(model, optimizer, folder, steps=STEPS):
        for x, y in zip(torch.tensor(IMAGES), torch.tensor(LABELS), strict=True):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()


def record_port(folder: Path, fixed: int) -> None:
    model, optimizer = port(fixed)
    with polyopt_paddle.record(model, optimizer, folder, steps=STEPS):
        for x, y in zip(IMAGES, LABELS, strict=True):
            optimizer.clear_grad()
            logits = model(paddle.to_tensor(x))
            paddle.nn.functional.cross_entropy(logits, paddle.to_tensor(y)).backward()
            optimizer.step()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        record_original(Path(folder, "torch"))
        for fixed in range(4):
            record_port(Path(folder, "paddle"), fixed)
            print(f"\n$ polyopt diff torch paddle   # with {fixed} of 3 mistakes fixed", flush=True)
            subprocess.run([sys.executable, "-m", "polyopt", "diff", "torch", "paddle"], cwd=folder)


if __name__ == "__main__":
    main()
