"""Time the rules that no framework has, beside the packages that they are checked against.

Run nothing else meanwhile. The large set needs about 6 GB.
"""

import argparse
import sys
from pathlib import Path

import pytorch_optimizer
import torch
from run import FULL, Step, medians
from tensor_sets import TENSOR_SETS, Shapes

import polyopt
import polyopt_torch

sys.path.append(str(Path(__file__).parents[1]))
from conformance.references import muon
from conformance.references.packages import optimizer_for

CYCLE = 10  # steps between decompositions
ELEMENTWISE = {
    "`Prodigy`": (polyopt.Prodigy(growth_rate=1.01), "prodigyopt"),
    "`ADOPT`": (polyopt.ADOPT(), "timm"),
    "`MARS`": (polyopt.MARS(), "timm"),
    "`ScheduleFreeSGD`": (polyopt.ScheduleFreeSGD(lr=1e-3), "schedulefree"),
    "`AdamW(cautious=True)`": (polyopt.AdamW(cautious=True), "timm"),
    "`Lion(cautious=True)`": (polyopt.Lion(cautious=True), "timm"),
}
DECOMPOSING = {
    "`SOAP`": (polyopt.SOAP(precondition_frequency=CYCLE), pytorch_optimizer.SOAP),
    "`Shampoo`": (
        polyopt.Shampoo(lr=1e-3, precondition_frequency=CYCLE),
        lambda params: pytorch_optimizer.Shampoo(params, preconditioning_compute_steps=CYCLE),
    ),
}
# The package iterates in bfloat16, which most CPUs emulate, so it is kept in float32 as ours is.
NORMUON = polyopt.NorMuon()
# Two transformer blocks of width 256. GPT-2's would take minutes a step.
BLOCKS: Shapes = [(768, 256), (256, 256), (1024, 256), (256, 1024), (256,), (256,)] * 2


def parameters(shapes: Shapes) -> list[torch.nn.Parameter]:
    torch.manual_seed(0)
    params = [torch.nn.Parameter(0.1 * torch.randn(shape)) for shape in shapes]
    for param in params:
        param.grad = 0.01 * torch.randn_like(param)
    return params


def cycle(optimizer: torch.optim.Optimizer, params: list[torch.nn.Parameter]) -> Step:
    """A cycle has one decomposition. A constant gradient would leave its matrix singular."""
    grads = [[0.01 * torch.randn_like(each) for each in params] for _ in range(CYCLE)]

    def steps() -> None:
        for given in grads:
            for param, grad in zip(params, given, strict=True):
                param.grad = grad.clone()  # The package's Shampoo transposes it in place.
            optimizer.step()

    return steps


def race(steps: dict[str, Step], count: int = 1) -> str:
    for step in [*steps.values()] * (2 if count == 1 else 1):  # The first compile and allocate.
        step()
    ours, theirs = medians(steps, {}, FULL._replace(seconds=8)).values()
    return f"{1e3 * ours / count:.1f} | {theirs / ours:.2f}"


def elementwise(rule: polyopt.Rule, shapes: Shapes) -> str:
    params = parameters(shapes)
    ours, theirs = polyopt_torch.Optimizer(params, rule), optimizer_for(rule, params)
    return race({"polyopt": ours.step, "package": theirs.step})


def decomposing(rule: polyopt.Rule, build: type, shapes: Shapes) -> str:
    params = parameters(shapes)
    ours, theirs = polyopt_torch.Optimizer(params, rule), build(params)
    return race({"polyopt": cycle(ours, params), "package": cycle(theirs, params)}, CYCLE)


def normuon(shapes: Shapes) -> str:
    params = parameters([shape for shape in shapes if len(shape) == 2])
    ours, theirs = polyopt_torch.Optimizer(params, NORMUON), muon.package_optimizer(NORMUON, params)
    with muon.iterating_in(torch.float32):
        return race({"polyopt": ours.step, "package": theirs.step})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the rows whose name has this text")
    only = parser.parse_args().only
    print("| | Package | Large, ms | Speed-up | Small, ms | Speed-up | Target |")
    print("|---|---|" + "---:|" * 5)
    for name, (rule, package) in ELEMENTWISE.items():
        if only in name:
            cells = [elementwise(rule, TENSOR_SETS[each]) for each in ("large", "small")]
            print(f"| {name} | {package} | {' | '.join(cells)} | 3 |", flush=True)
    for name, (rule, build) in DECOMPOSING.items():
        if only in name:
            cells = [decomposing(rule, build, each) for each in (BLOCKS, TENSOR_SETS["small"])]
            print(f"| {name} | pytorch_optimizer | {' | '.join(cells)} | 1 |", flush=True)
    if only in "`NorMuon`":
        cells = [normuon(each) for each in (BLOCKS, TENSOR_SETS["small"])]
        print(f"| `NorMuon` | pytorch_optimizer | {' | '.join(cells)} | 1 |", flush=True)


if __name__ == "__main__":
    main()
