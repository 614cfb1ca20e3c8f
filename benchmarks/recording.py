"""What `record` adds to training GPT-2 in PyTorch, in time and on disk.

    python benchmarks/recording.py [--steps N] [--tokens N]

Two copies of the model take turns, one of them recorded. The times are the process's CPU time, and
then the clock's, for which nothing else may run meanwhile.
"""

import argparse
import copy
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers

import polyopt_torch
from polyopt.diff.runs import diff


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--tokens", type=int, default=512)
    given = parser.parse_args()
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config()).train()
    models = model, copy.deepcopy(model)
    optimizers = [torch.optim.AdamW(each.parameters(), 1e-4, fused=True) for each in models]

    def steps() -> list[tuple[float, float]]:
        words, times = torch.randint(50257, (given.tokens // 128, 128)), []
        for each, optimizer in zip(models, optimizers, strict=True):
            cpu, clock = time.process_time(), time.perf_counter()
            each(words, labels=words).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            times.append((time.process_time() - cpu, time.perf_counter() - clock))
        return times

    steps()
    with tempfile.TemporaryDirectory() as folder:
        with polyopt_torch.record(model, optimizers[0], folder, steps=given.steps):
            recorded, plain = np.mean([steps() for _ in range(given.steps)], axis=0)
        size, start = sum(x.stat().st_size for x in Path(folder).iterdir()), time.perf_counter()
        verdict, seconds = diff(folder, folder)["verdict"], time.perf_counter() - start
    for name, usual, slower in zip(("CPU time", "Clock"), plain, recorded, strict=True):
        added = slower / usual - 1
        print(f"{name}: {usual:.2f} s a step, and {slower:.2f} s recorded: {added:.1%} more.")
    print(f"The record has {size / 1e6:.0f} MB. diff takes {seconds:.1f} s to call it {verdict}.")


if __name__ == "__main__":
    main()
