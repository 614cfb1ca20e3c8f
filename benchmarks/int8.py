"""Time int8 state beside float32 state under the same rule, in several shapes and orientations.

Run nothing else meanwhile. A transposed matrix is stored as Paddle stores a linear layer's.
"""

import argparse

import numpy as np
from run import FULL, medians

import polyopt
from polyopt.rules import BUILT_IN

# Each set has six tensors, and 14 million elements.
SETS = {
    "3072 x 768": ((3072, 768), "C"),
    "3001 x 771": ((3001, 771), "C"),
    "3072 x 768, transposed": ((3072, 768), "F"),
    "3001 x 771, transposed": ((3001, 771), "F"),
    "512 x 512 x 3 x 3": ((512, 512, 3, 3), "C"),
}
# By default these have no state as large as the parameter.
OWN_OPTIONS = {"SGD": {"momentum": 0.9}, "Adafactor": {"beta1": 0.9}}
LEFT_OUT = ("Muon", "NorMuon", "SOAP", "Shampoo")  # Their time is in matrix products.


def speed(rule: polyopt.Rule, params: list, grads: list, rounds: int) -> float:
    """Return the time in float32 over that in int8."""
    steps = {}
    for form in ("float32", "int8"):
        optimizer = polyopt.Optimizer(params, rule, state_dtype=form, engine="fused")
        steps[form] = lambda optimizer=optimizer: optimizer.step(grads)
        for _ in range(2):
            optimizer.step(grads)
    times = medians(steps, {}, FULL._replace(fewest=rounds, most=rounds))
    return times["float32"] / times["int8"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rules", nargs="+", default=[x.name for x in BUILT_IN])
    parser.add_argument("--rounds", type=int, default=5)
    arguments, random = parser.parse_args(), np.random.default_rng(0)
    tensors = {
        name: [
            [np.asarray(size * random.standard_normal(shape, "f"), order=order) for _ in range(6)]
            for size in (0.1, 0.01)
        ]
        for name, (shape, order) in SETS.items()
    }
    print(f"| | {' | '.join(SETS)} |\n|---|" + "---:|" * len(SETS))
    for name in (each for each in arguments.rules if each not in LEFT_OUT):
        rule = polyopt.create(name, **OWN_OPTIONS.get(name, {}))
        try:
            ratios = [speed(rule, *each, arguments.rounds) for each in tensors.values()]
        except ValueError:  # Rounding would spoil this rule's state.
            continue
        print(f"| `{name}` | {' | '.join(f'{each:.2f}' for each in ratios)} |", flush=True)


if __name__ == "__main__":
    main()
