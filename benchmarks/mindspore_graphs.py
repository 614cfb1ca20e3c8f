"""Time compiling and stepping in MindSpore's graph mode, beside the native classes.

    python benchmarks/mindspore_graphs.py [--device Ascend] [--width 128]

The model has the 100 tensors of a small transformer. Steps take turns, to share the noise.
"""

import argparse
import os
import statistics
import time

os.environ.setdefault("GLOG_v", "3")

import mindspore
import numpy as np
from mindspore import Parameter, Tensor, nn

import polyopt
import polyopt_mindspore

ROUNDS, STEPS = 9, 5


def drop_in(name, **arguments):
    return [
        (f"{module.__name__.removeprefix('mindspore.')}.{name}", getattr(module, name), arguments)
        for module in (nn, polyopt_mindspore)
    ]


def with_rule(rule):
    return f"Optimizer({rule.name})", polyopt_mindspore.Optimizer, {"rule": rule}


# Each contest starts with the native class that the others are measured against.
CONTESTS = [
    [*drop_in("Adam"), with_rule(polyopt.Lion()), with_rule(polyopt.RAdam())],
    [*drop_in("AdamWeightDecay", weight_decay=0.01), with_rule(polyopt.AdamW())],
    drop_in("Momentum", learning_rate=0.01, momentum=0.9, weight_decay=1e-4),
]


def shapes_of(width):
    linear = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    layer = [*linear, *(shape[:1] for shape in linear), *[(width,)] * 4]
    return [(1000, width), (128, width), *layer * 8, (width,), (width,)]


class Step(nn.Cell):
    def __init__(self, optimizer):
        super().__init__(auto_prefix=False)
        self.optimizer = optimizer

    def construct(self, *grads):
        return self.optimizer(grads)


def seconds(step, grads, count, clock):
    start = clock()
    for _ in range(count):
        step(*grads)
    step.optimizer.global_step.asnumpy()  # This waits for the device.
    return (clock() - start) / count


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="CPU", choices=["CPU", "GPU", "Ascend"])
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine; one thread")
    options = parser.parse_args()
    mindspore.set_device(options.device)
    if options.cpu_time:
        mindspore.device_context.cpu.op_tuning.threads_num(1)
    mindspore.set_context(mode=mindspore.GRAPH_MODE)
    clock = time.process_time if options.cpu_time else time.perf_counter
    random = np.random.default_rng(0)
    arrays = [random.standard_normal(shape, "float32") for shape in shapes_of(options.width)]
    grads = [Tensor(each) for each in arrays]

    def built(cls, arguments, count=None):
        params = [Parameter(Tensor(each), f"w{at}") for at, each in enumerate(arrays[:count])]
        return Step(cls(params, **arguments))

    for _, cls, arguments in CONTESTS[0][1::-1]:  # The first graphs also pay for imports.
        built(cls, arguments, 2)(*grads[:2])
    size = sum(each.size for each in arrays) / 1e6
    print(
        f"MindSpore {mindspore.__version__}, {options.device}, {len(arrays)} tensors, {size:.1f} M"
    )
    print("\n| Optimizer | Compile, s | Ratio | Step, ms | Ratio |\n|---|---|---|---|---|")
    for contest in CONTESTS:
        steps = [built(cls, arguments) for _, cls, arguments in contest]
        first = [seconds(step, grads, 1, clock) for step in steps]
        rounds = [[seconds(step, grads, STEPS, clock) for step in steps] for _ in range(ROUNDS)]
        later = [statistics.median(each) for each in zip(*rounds, strict=True)]
        for (name, _, _), compiling, stepping in zip(contest, first, later, strict=True):
            print(
                f"| {name} | {compiling:.2f} | {compiling / first[0]:.2f} "
                f"| {stepping * 1e3:.2f} | {stepping / later[0]:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
