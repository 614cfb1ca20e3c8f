"""What `record` adds to training GPT-2 in PyTorch, in time and on disk.

    python benchmarks/recording.py [--steps N] [--tokens N]

Plain steps come before and after the recorded ones. Run nothing else meanwhile.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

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
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def step() -> float:
        words, start = torch.randint(50257, (given.tokens // 128, 128)), time.perf_counter()
        optimizer.zero_grad()
        model(words, labels=words).loss.backward()
        optimizer.step()
        return time.perf_counter() - start

    step()
    with tempfile.TemporaryDirectory() as folder:
        plain = [step() for _ in range(given.steps // 4)]
        with polyopt_torch.record(model, optimizer, folder, steps=given.steps):
            recorded = [step() for _ in range(given.steps)]
        plain += [step() for _ in range(given.steps // 4)]
        size, start = sum(x.stat().st_size for x in Path(folder).iterdir()), time.perf_counter()
        verdict, seconds = diff(folder, folder)["verdict"], time.perf_counter() - start
    usual, slower = statistics.mean(plain), statistics.mean(recorded)
    print(
        f"A step takes {usual:.2f} s, and {slower:.2f} s recorded: {slower / usual - 1:.1%} more."
    )
    print(f"The record has {size / 1e6:.0f} MB. diff takes {seconds:.1f} s to call it {verdict}.")


if __name__ == "__main__":
    main()
