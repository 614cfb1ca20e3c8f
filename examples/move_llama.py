"""Train a small Llama under ZeRO on two ranks, then under PaddleNLP, then under ZeRO on one rank.

    pip install deepspeed
    make .venv-paddlenlp/trainer-installed
    python examples/move_llama.py .venv-paddlenlp/bin/python

The argument is the Python that has PaddleNLP, whose requirements clash with those of transformers.
Each stretch is 10 steps on the CPU, with warm-up, decay and clipping. The losses are shown beside
those of a run that stayed on two ranks. The task is to predict the bytes of Python's reference.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from move_bert import IN_ORDER, QUIET, convert, train, trainer_arguments

BATCH, LENGTH, STEPS = 8, 32, 30  # The batch is that of all ranks together.
SIZES = {"vocab_size": 256, "hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": LENGTH}
AUTO = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")


def passages(shifted: bool = False) -> list[dict[str, np.ndarray]]:
    """PaddleNLP's model wants the labels shifted, and that of transformers shifts them itself."""
    text = np.frombuffer(topics["compound"].encode(), np.uint8).astype(np.int64)
    rows = text[: STEPS * BATCH * LENGTH].reshape(-1, LENGTH)
    return [{"input_ids": x, "labels": np.append(x[1:], -100) if shifted else x} for x in rows]


def under_deepspeed(folder: Path, stretch: str) -> dict[int, float]:
    import deepspeed  # noqa: F401
    import torch
    import transformers as hf

    # On a CPU, DeepSpeed would first compile an extension that this run can do without.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store = (folder / f"{stretch}.store").as_uri()
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=ranks)
    if stretch == "first":
        hf.set_seed(0)
        model, resume = hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES)), None
        given = {"max_steps": STEPS, "learning_rate": 3e-3, "warmup_steps": 13}
        given |= {"weight_decay": 0.1, "max_grad_norm": 0.7, "lr_scheduler_type": "cosine"}
        given["deepspeed"] = dict.fromkeys(AUTO, "auto") | {"zero_optimization": {"stage": 3}}
    else:
        resume = folder / "back"
        model, given = hf.LlamaForCausalLM.from_pretrained(resume), trainer_arguments(resume)
    given["per_device_train_batch_size"] = BATCH // ranks
    arguments = hf.TrainingArguments(str(folder / stretch), **given | IN_ORDER)
    trainer = hf.Trainer(model, arguments, train_dataset=passages())
    return train(trainer, hf.TrainerCallback, STEPS, resume)


def under_paddlenlp(folder: Path) -> dict[int, float]:
    import paddle
    from paddlenlp.trainer import Trainer, TrainerCallback, TrainingArguments
    from paddlenlp.transformers import LlamaForCausalLM

    class InOrder(Trainer):
        def _get_train_sampler(self):
            return paddle.io.BatchSampler(self.train_dataset, batch_size=BATCH)

    moved, output = folder / "moved", str(folder / "middle")
    given = trainer_arguments(moved) | QUIET | {"per_device_train_batch_size": BATCH}
    arguments = TrainingArguments(output, logging_dir=output, device="cpu", **given)
    model = LlamaForCausalLM.from_pretrained(str(moved))
    trainer = InOrder(model=model, args=arguments, train_dataset=passages(shifted=True))
    return train(trainer, TrainerCallback, 20, moved)


def run(python: str, folder: Path, stretch: str, ranks: int = 0) -> dict[int, float]:
    """Run a stretch in new processes, and return its losses. DeepSpeed's have `ranks`."""
    shared = {"DS_ACCELERATOR": "cpu", "MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
    shared |= {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    shared |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
    settings = [shared | {"RANK": str(x), "LOCAL_RANK": str(x)} for x in range(ranks)] or [{}]
    command = [python, __file__, "--stretch", stretch, folder]
    started = [subprocess.Popen(command, env=os.environ | each) for each in settings]
    try:
        if any(each.wait(600) for each in started):
            sys.exit(f"The {stretch} stretch failed.")
    finally:
        for each in started:
            each.kill()
    return {
        int(x): loss for x, loss in json.loads((folder / f"{stretch}.json").read_text()).items()
    }


def main(python: str) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        expected = run(sys.executable, folder, "first", ranks=2)
        convert(folder / "first/checkpoint-10", "paddlenlp", folder / "moved")
        found = run(python, folder, "middle")
        convert(folder / "middle/checkpoint-20", "deepspeed", folder / "back")
        found |= run(sys.executable, folder, "last", ranks=1)
    gaps = {step: abs(found[step] - expected[step]) for step in range(11, STEPS + 1)}
    print("step  trainer    loss       never moved  gap")
    for step, gap in gaps.items():
        trainer = "PaddleNLP" if step <= 20 else "DeepSpeed"
        print(f"{step:4}  {trainer}  {found[step]:.7f}  {expected[step]:.7f}    {gap:.1e}")
    print(f"The largest gap is {max(gaps.values()):.1e}.")


def take_stretch(stretch: str, folder: Path) -> None:
    losses = under_paddlenlp(folder) if stretch == "middle" else under_deepspeed(folder, stretch)
    if os.environ.get("RANK", "0") == "0":
        (folder / f"{stretch}.json").write_text(json.dumps(losses))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--stretch", stretch, folder]:
            take_stretch(stretch, Path(folder))
        case [python]:
            main(python)
        case _:
            sys.exit(__doc__)
