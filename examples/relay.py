"""Train one network as a relay: a third in PyTorch, a third in Paddle, a third in MindSpore.

Each framework runs in its own process and hands the run on in a checkpoint file. The result is
compared with an uninterrupted PyTorch run, and with a relay that hands on only the weights.
"""

import argparse
import dataclasses
import json
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import polyopt

STEPS = 300
LEGS = {"torch": range(100), "paddle": range(100, 200), "mindspore": range(200, 300)}
LR, WARM_UP, BATCH, HELD_OUT = 3e-3, 20, 64, 360
TOLERANCE = 1e-4


def schedule(step: int) -> float:
    """Return the multiple of LR to use: a warm-up, then half a cosine."""
    return min(1, (step + 1) / WARM_UP) * (1 + math.cos(math.pi * step / STEPS)) / 2


class Leg:
    """The data, and the folder through which the processes talk."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        digits = np.load(folder / "digits.npz")
        self.images, self.labels = digits["images"], digits["labels"]
        self.held_out = self.images[:HELD_OUT]

    def batches(self, steps: range) -> Iterator[tuple[Any, Any]]:
        for step in steps:
            chosen = np.random.default_rng(step).integers(HELD_OUT, len(self.labels), BATCH)
            yield self.images[chosen], self.labels[chosen]

    def batons(self, giver: str) -> Iterator[tuple[str, polyopt.Checkpoint]]:
        yield "relay", polyopt.load(self.folder / f"relay-{giver}.safetensors")
        whole = polyopt.load(self.folder / f"weights-{giver}.safetensors")
        yield "weights", dataclasses.replace(whole, state={})

    def report(self, run: str, framework: str, losses: list[float], scores: Any) -> None:
        accuracy = float(np.mean(scores.argmax(axis=1) == self.labels[:HELD_OUT]))
        (self.folder / f"{run}-{framework}.json").write_text(json.dumps([losses, accuracy]))


def run_torch(leg: Leg) -> None:
    import torch
    from torch import nn

    import polyopt_torch

    for run, steps in (("reference", range(STEPS)), ("relay", LEGS["torch"])):
        torch.manual_seed(0)
        model = nn.Sequential(
            nn.Conv2d(1, 8, 3, padding=1),
            nn.Tanh(),
            nn.Flatten(),
            nn.Linear(512, 48),
            nn.LayerNorm(48),
            nn.Tanh(),
            nn.Linear(48, 48),
            nn.Tanh(),
            nn.Linear(48, 10),
        )
        groups = [
            {"params": [p for p in model.parameters() if p.ndim > 1]},
            {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
        ]
        rule = polyopt.AdamW(lr=LR, weight_decay=0.1)
        optimizer = polyopt_torch.Optimizer(groups, rule, engine="fused")
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, schedule)
        losses = []
        for images, labels in leg.batches(steps):
            loss = nn.functional.cross_entropy(model(torch.tensor(images)), torch.tensor(labels))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
            losses.append(loss.item())
        scores = model(torch.tensor(leg.held_out)).detach().numpy()
        leg.report(run, "torch", losses, scores)

    checkpoint = polyopt_torch.export(model, optimizer, scheduler=scheduler)
    checkpoint.save(leg.folder / "relay-torch.safetensors")
    checkpoint.save(leg.folder / "weights-torch.safetensors")
    leg.report("weights", "torch", losses, scores)


def run_paddle(leg: Leg) -> None:
    import paddle
    from paddle import nn

    import polyopt_paddle

    for run, checkpoint in leg.batons("torch"):
        model = nn.Sequential(
            nn.Conv2D(1, 8, 3, padding=1),
            nn.Tanh(),
            nn.Flatten(),
            nn.Linear(512, 48),
            nn.LayerNorm(48),
            nn.Tanh(),
            nn.Linear(48, 48),
            nn.Tanh(),
            nn.Linear(48, 10),
        )
        scheduler = paddle.optimizer.lr.LambdaDecay(LR, schedule)
        optimizer = polyopt_paddle.resume(
            checkpoint, model, learning_rate=scheduler, engine="fused"
        )
        losses = []
        for images, labels in leg.batches(LEGS["paddle"]):
            scores = model(paddle.to_tensor(images))
            loss = nn.functional.cross_entropy(scores, paddle.to_tensor(labels))
            optimizer.clear_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
            losses.append(loss.item())
        polyopt_paddle.export(model, optimizer).save(leg.folder / f"{run}-paddle.safetensors")
        leg.report(run, "paddle", losses, model(paddle.to_tensor(leg.held_out)).numpy())


def run_mindspore(leg: Leg) -> None:
    from mindspore import Tensor, nn

    import polyopt_mindspore

    for run, checkpoint in leg.batons("paddle"):
        model = nn.SequentialCell(
            nn.Conv2d(1, 8, 3, pad_mode="pad", padding=1, has_bias=True),
            nn.Tanh(),
            nn.Flatten(),
            nn.Dense(512, 48),
            nn.LayerNorm((48,), epsilon=1e-5),
            nn.Tanh(),
            nn.Dense(48, 48),
            nn.Tanh(),
            nn.Dense(48, 10),
        )
        lrs = [LR * schedule(step) for step in range(STEPS)]
        optimizer = polyopt_mindspore.resume(checkpoint, model, learning_rate=lrs, engine="fused")
        train = nn.TrainOneStepCell(nn.WithLossCell(model, nn.CrossEntropyLoss()), optimizer)
        losses = [
            float(train(Tensor(images), Tensor(labels.astype(np.int32))).asnumpy())
            for images, labels in leg.batches(LEGS["mindspore"])
        ]
        leg.report(run, "mindspore", losses, model(Tensor(leg.held_out)).asnumpy())


RUNNERS: dict[str, Callable[[Leg], None]] = {
    "torch": run_torch,
    "paddle": run_paddle,
    "mindspore": run_mindspore,
}


def run_legs(folder: Path) -> dict[str, tuple[Any, float]]:
    """Return each run's losses and its final accuracy."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    images = (digits.images[order, None] / 16).astype(np.float32)
    np.savez(folder / "digits.npz", images=images, labels=digits.target[order].astype(np.int64))
    for framework, steps in LEGS.items():
        print(f"steps {steps.start + 1}-{steps.stop} in {framework}", flush=True)
        command = [sys.executable, os.path.abspath(__file__), "--leg", framework, str(folder)]
        # The frameworks are talkative, so their output is shown only if something fails.
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"The {framework} leg failed:\n{done.stdout}{done.stderr}")

    results = {}
    for run, frameworks in (("reference", ["torch"]), ("relay", LEGS), ("weights", LEGS)):
        parts = [json.loads((folder / f"{run}-{name}.json").read_text()) for name in frameworks]
        results[run] = np.concatenate([losses for losses, _ in parts]), parts[-1][1]
    return results


LABELS = {
    "reference": "PyTorch, uninterrupted",
    "relay": "relay with polyopt checkpoints",
    "weights": "relay with weights only",
}


def draw(results: dict[str, tuple[Any, float]], picture: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    curves, gaps = figure.subplots(1, 2)
    steps, reference = np.arange(1, STEPS + 1), results["reference"][0]
    curves.semilogy(steps, reference, color="0.75", linewidth=4, label=LABELS["reference"])
    for run, color in (("weights", "tab:orange"), ("relay", "tab:blue")):
        losses = results[run][0]
        curves.semilogy(steps, losses, color=color, linewidth=1, label=LABELS[run])
        gap = np.abs(losses - reference)
        gaps.semilogy(steps, np.where(gap > 0, gap, np.nan), ".", color=color, markersize=3)
    for axes, label in ((curves, "training loss"), (gaps, "gap to the uninterrupted run")):
        axes.set(xlabel="step", ylabel=label, xlim=(0, STEPS))
        for name, leg in zip(("PyTorch", "Paddle", "MindSpore"), LEGS.values(), strict=True):
            axes.axvline(leg.start, color="0.6", linewidth=0.7, linestyle=":")
            axes.text(
                (leg.start + leg.stop) / 2 / STEPS,
                1.02,
                name,
                ha="center",
                transform=axes.transAxes,
            )
    gaps.text(1 / 6, 0.5, "identical", ha="center", color="0.4", transform=gaps.transAxes)
    curves.legend(frameon=False)
    figure.savefig(picture, dpi=110, metadata={"Software": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--picture", type=Path, default=Path("relay.png"), help="where to draw")
    parser.add_argument("--leg", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.leg:
        framework, folder = arguments.leg
        RUNNERS[framework](Leg(Path(folder)))
        return

    with tempfile.TemporaryDirectory() as folder:
        results = run_legs(Path(folder))
    gaps = {
        run: np.abs(losses - results["reference"][0]).max() for run, (losses, _) in results.items()
    }
    print(f"\n{'':32}{'accuracy':>9}{'largest loss gap':>18}")
    for run, (_, accuracy) in results.items():
        print(
            f"{LABELS[run]:32}{accuracy:9.1%}"
            + (f"{gaps[run]:18.1e}" if run != "reference" else "")
        )
    draw(results, arguments.picture)
    print(f"\nThe curves are in {arguments.picture}")
    if not gaps["relay"] < TOLERANCE:
        sys.exit(f"The relay strayed by more than {TOLERANCE:g} from the uninterrupted run.")


if __name__ == "__main__":
    main()
