"""Time `max_grad_norm` beside `clip_grad_norm_` and torch's fused AdamW, interleaved in one run.

Run nothing else meanwhile. The large set needs about 4 GB.
"""

import argparse

import torch
from run import FULL, medians
from tensor_sets import TENSOR_SETS, Shapes

import polyopt
import polyopt_torch

MAX_NORM, TARGET = 1.0, 1.25
HEADINGS = ("tensors", "polyopt, ms", "unclipped, ms", "torch, ms", "speed-up", "target", "met")


def race(shapes: Shapes) -> dict[str, float]:
    """All entrants step the same parameters. What they cost does not depend on the factor."""
    torch.manual_seed(0)
    params = [torch.nn.Parameter(0.1 * torch.randn(shape)) for shape in shapes]
    for param in params:
        param.grad = 0.01 * torch.randn_like(param)
    ours = polyopt_torch.Optimizer(params, polyopt.AdamW(), engine="fused", max_grad_norm=MAX_NORM)
    unclipped = polyopt_torch.Optimizer(params, polyopt.AdamW(), engine="fused")
    native = torch.optim.AdamW(params, fused=True)

    def clip_and_step() -> None:
        torch.nn.utils.clip_grad_norm_(params, MAX_NORM, foreach=True)
        native.step()

    steps = {"polyopt": ours.step, "unclipped": unclipped.step, "torch": clip_and_step}
    for step in steps.values():  # The first step compiles and allocates.
        step()
    return medians(steps, {}, FULL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    choices = ["small", "resnet50", "large"]
    parser.add_argument("--sets", nargs="+", choices=choices, default=["small", "large"])
    chosen = parser.parse_args().sets
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads\n")
    print(f"| {' | '.join(HEADINGS)} |\n|{'---|' * len(HEADINGS)}")
    for name in chosen:
        times = race(TENSOR_SETS[name])
        ratio = times["torch"] / times["polyopt"]
        verdict = f"{ratio:.2f}", f"{TARGET}", "yes" if ratio >= TARGET else "NO"
        cells = name, *(f"{1e3 * each:.2f}" for each in times.values()), *verdict
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
