"""Convert a sharded Trainer folder of 8 GB in a process that may allocate 2 GB.

    python benchmarks/streaming.py [--layers N]

The folder is that of a Llama with AdamW's state, with made-up values. It goes to PaddleNLP and
back, and must return bit for bit. This needs Linux, and 25 GB in TMPDIR.
"""

import argparse
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from conversion import check_returned

import polyopt

CAP = 2 * 10**9


def write_folder(folder: Path, layers: int) -> None:
    """Save one step, as the Trainer does."""
    import torch
    import transformers

    config = transformers.LlamaConfig(
        hidden_size=2048, intermediate_size=5632, num_hidden_layers=layers, num_key_value_heads=4
    )
    model = transformers.LlamaForCausalLM(config)
    arguments = transformers.TrainingArguments(str(folder), max_steps=100, use_cpu=True)
    trainer = transformers.Trainer(model, arguments)
    trainer.create_optimizer_and_scheduler(100)
    for param in model.parameters():
        param.grad = torch.rand_like(param)
    trainer.optimizer.step()
    trainer.lr_scheduler.step()
    model.save_pretrained(folder, max_shard_size="500MB")
    torch.save(arguments, folder / "training_args.bin")
    torch.save(trainer.optimizer.state_dict(), folder / "optimizer.pt")
    torch.save(trainer.lr_scheduler.state_dict(), folder / "scheduler.pt")
    state = transformers.TrainerState(global_step=1, max_steps=100, epoch=0.01)
    state.save_to_json(str(folder / "trainer_state.json"))


def measured(command: list[object], cap: int = resource.RLIM_INFINITY) -> tuple[float, float]:
    """Return a command's seconds until its files are on disk, and its largest process's peak GB."""
    measure = (
        "import json, resource, subprocess, sys\n"
        "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)\n"
        "print(json.dumps(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss))"
    )  # A child of this process would start with its peak.
    os.sync()
    start = time.perf_counter()
    peak = subprocess.check_output(
        [sys.executable, "-c", measure, *map(str, command)],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (cap, cap)),
    )
    os.sync()
    return time.perf_counter() - start, json.loads(peak) * 1024 / 1e9


def capped(*arguments: object) -> tuple[float, float]:
    """Measure a conversion that may allocate `CAP` bytes."""
    return measured([sys.executable, "-m", "polyopt", "convert", *arguments], CAP)


def copying(source: Path, copy: Path) -> float:
    start = time.perf_counter()
    shutil.copytree(source, copy)
    os.sync()
    seconds = time.perf_counter() - start
    shutil.rmtree(copy)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--layers", type=int, default=13)
    with tempfile.TemporaryDirectory() as name:
        first, moved, back = (Path(name, each) for each in ("checkpoint-1", "moved", "back"))
        write_folder(first, parser.parse_args().layers)
        size = np.sum([each.stat().st_size for each in first.iterdir()]) / 1e9
        print(
            f"{size:.1f} GB\n\n| | s | Times a copy's | Peak resident, GB |\n|---|---:|---:|---:|"
        )
        for source, target, output in ((first, "paddlenlp", moved), (moved, "transformers", back)):
            seconds, peak = capped(source, "--to", target, "-o", output)
            ratio = seconds / copying(source, Path(name, "copy"))
            print(f"| To {target} | {seconds:.0f} | {ratio:.1f} | {peak:.2f} |", flush=True)
        check_returned(polyopt.load(first), polyopt.load(back))


if __name__ == "__main__":
    main()
