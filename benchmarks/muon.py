"""Time Muon on GPT-2's matrices, beside the usual iteration in plain torch and the same type.

Run nothing else meanwhile. GPT-2 has twelve blocks.
"""

import argparse
import math

import torch
from run import FULL, medians

import polyopt
import polyopt_torch

BLOCK = [(2304, 768), (768, 768), (3072, 768), (768, 3072)]
RULE = polyopt.Muon()


@torch.no_grad()
def usual_step(params: list[torch.Tensor], averages: list[torch.Tensor]) -> None:
    for param, average in zip(params, averages, strict=True):
        average.lerp_(param.grad, 1 - RULE.momentum)
        rows, columns = param.shape
        x = param.grad.lerp(average, RULE.momentum)
        x = x.T if rows > columns else x
        x = x / x.norm().clamp(min=RULE.eps)
        for a, b, c in RULE.table:
            gram = x @ x.T
            x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
        scale = RULE.lr * math.sqrt(max(1, rows / columns))
        param.mul_(1 - RULE.lr * RULE.weight_decay).sub_(x.T if rows > columns else x, alpha=scale)


def parameters(blocks: int) -> list[torch.Tensor]:
    torch.manual_seed(0)
    params = [torch.zeros(shape) for shape in BLOCK * blocks]
    for param in params:
        param.grad = 0.01 * torch.randn_like(param)
    return params


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=12)
    parser.add_argument("--seconds", type=float, default=30)
    arguments = parser.parse_args()
    ours, theirs = parameters(arguments.blocks), parameters(arguments.blocks)
    optimizer, averages = polyopt_torch.Optimizer(ours, RULE), list(map(torch.zeros_like, theirs))
    steps = {"polyopt": optimizer.step, "usual": lambda: usual_step(theirs, averages)}
    for step in steps.values():  # The first step compiles and allocates.
        step()
    gap = max(float((x - y).norm() / y.norm()) for x, y in zip(ours, theirs, strict=True))
    own, usual = medians(steps, {}, FULL._replace(seconds=arguments.seconds)).values()
    print("| Blocks | `Muon()`, ms | Usual, ms | Speed-up | Target | Difference of the steps |")
    print("|" + "---:|" * 6)
    cells = f"{1e3 * own:.0f} | {1e3 * usual:.0f} | {usual / own:.2f} | 1.5 | {gap:.0e}"
    print(f"| {arguments.blocks} | {cells} |")


if __name__ == "__main__":
    main()
