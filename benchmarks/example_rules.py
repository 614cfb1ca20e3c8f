"""Time the rules in examples/ beside their authors' code, and `xp.random` beside torch's.

Run nothing else meanwhile. The matrices are those of one block of GPT-2.
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from muon import parameters
from run import FULL, medians

import polyopt
import polyopt_torch

sys.path += [str(Path(__file__).parents[1] / "examples"), str(Path(sys.prefix) / "references")]

from apollo_torch import APOLLOAdamW
from galore_torch import GaLoreAdamW

from apollo import Apollo
from galore import GaLore

Step = Callable[[], object]


class Langevin(polyopt.Rule):
    def update(self, xp, param, grad, state, step):
        return param - self.lr * grad + 0.01 * xp.random.normal(step, param), {}


def contests() -> Iterator[tuple[str, Step, Step]]:
    for rule, authors in ((Apollo, APOLLOAdamW), (GaLore, GaLoreAdamW)):
        for name, gap in (("usual step", 10**6), ("step that projects anew", 1)):
            options = {"rank": 128, "update_proj_gap": gap, "scale": 0.25, "weight_decay": 0.1}
            others = {"proj_type": "std", "proj": "random", "scale_type": "channel"}
            ours = polyopt_torch.Optimizer(parameters(1), rule(**options))
            group = {
                "params": [each.requires_grad_() for each in parameters(1)],
                **options,
                **others,
            }
            yield (
                f"{rule.name}, {name}",
                ours.step,
                authors([group], no_deprecation_warning=True).step,
            )

    params = parameters(1)

    def add_noise() -> None:
        for param in params:
            param.sub_(param.grad).add_(torch.randn_like(param), alpha=0.01)

    yield (
        "SGD with normal noise",
        polyopt_torch.Optimizer(parameters(1), Langevin()).step,
        add_noise,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=10)
    settings = FULL._replace(seconds=parser.parse_args().seconds)
    print("| Step | polyopt, ms | The authors' code or plain torch, ms | Speed-up |")
    print("|---|" + "---:|" * 3)
    for name, *steps in contests():
        for step in steps * 2:  # The first two steps take the two branches, and compile.
            step()
        ours, theirs = medians(dict(zip("ab", steps, strict=True)), {}, settings).values()
        print(
            f"| {name} | {1e3 * ours:.1f} | {1e3 * theirs:.1f} | {theirs / ours:.2f} |", flush=True
        )


if __name__ == "__main__":
    main()
