"""Fine-tune pretrained BERT under Hugging Face's Trainer, then PaddleNLP's, then the first again.

    make .venv-paddlenlp/trainer-installed
    python examples/move_bert.py .venv-paddlenlp/bin/python [--exact-norm]

The argument is the Python that has PaddleNLP, whose requirements clash with those of transformers.
Each trainer takes 10 steps, and the losses are shown beside those of a run that never moved. The
task is to tell which chapter of Python's reference a passage is from. It downloads 440 MB, and
needs 10 GB of temporary disk.

On a CPU, torch's float32 norm of these gradients is up to 1e-4 too small, and Paddle's is not. So
the two clip a little differently, and fine-tuning magnifies that. With --exact-norm, the first
trainer sums its norm in float64.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

MODEL = "google-bert/bert-base-uncased"
CHAPTERS = ("compound", "specialnames", "types")
BATCH, LENGTH, STEPS = 16, 22, 30
QUIET = {"report_to": [], "disable_tqdm": True, "logging_steps": 1}
IN_ORDER = QUIET | {"use_cpu": True, "train_sampling_strategy": "sequential"}


def write_passages(folder: Path) -> None:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    chapters = [tokenizer(topics[name], verbose=False)["input_ids"][1:-1] for name in CHAPTERS]
    random, rows = np.random.default_rng(0), []
    for label in random.integers(len(CHAPTERS), size=STEPS * BATCH).tolist():
        start = random.integers(len(chapters[label]) - LENGTH)
        words = [tokenizer.cls_token_id, *chapters[label][start : start + LENGTH]]
        rows.append({"input_ids": [*words, tokenizer.sep_token_id], "labels": label})
    (folder / "passages.json").write_text(json.dumps(rows))


def passages(folder: Path) -> list[dict[str, np.ndarray]]:
    rows = json.loads((folder / "passages.json").read_text())
    return [{key: np.array(value) for key, value in row.items()} for row in rows]


def train(trainer, callbacks: type, until: int, resume: Path | None = None) -> dict[int, float]:
    """Train up to a step, and return each step's loss."""
    losses = {}

    class Watch(callbacks):
        def on_step_end(self, args, state, control, **others):
            control.should_training_stop = state.global_step == until
            control.should_save = state.global_step in (10, 20)

        def on_log(self, args, state, control, logs, **others):
            losses.setdefault(state.global_step, logs.get("loss"))

    trainer.add_callback(Watch())
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return losses


def with_exact_norm(trainer: type) -> type:
    class Exact(trainer):
        def _clip_grad_norm(self, model):
            grads = [param.grad for param in model.parameters()]
            norm = sum(grad.double().square().sum().item() for grad in grads) ** 0.5
            for grad in grads:
                grad *= min(1.0, self.args.max_grad_norm / (norm + 1e-6))
            return norm

    return Exact


def never_moved(folder: Path, cls: type) -> dict[int, float]:
    import transformers as hf

    hf.set_seed(0)
    model = hf.BertForSequenceClassification.from_pretrained(
        MODEL, num_labels=len(CHAPTERS), hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0
    )
    arguments = hf.TrainingArguments(
        str(folder / "run"),
        max_steps=STEPS,
        per_device_train_batch_size=BATCH,
        learning_rate=2e-5,
        warmup_steps=13,
        weight_decay=0.01,
        max_grad_norm=1.0,
        **IN_ORDER,
    )
    trainer = cls(model, arguments, train_dataset=passages(folder))
    return train(trainer, hf.TrainerCallback, STEPS)


def convert(source: Path, target: str, output: Path) -> None:
    command = ["polyopt", "convert", source, "--to", target, "-o", output]
    subprocess.run([sys.executable, "-m", *command], check=True)


def trainer_arguments(folder: Path) -> dict[str, object]:
    """Return the trainer's arguments, as `convert` printed them."""
    return json.loads((folder / "report.json").read_text())["target"]["arguments"]


def under_paddlenlp(folder: Path) -> None:
    import paddle
    from paddlenlp.trainer import Trainer, TrainerCallback, TrainingArguments
    from paddlenlp.transformers import BertForSequenceClassification

    class InOrder(Trainer):
        def _get_train_sampler(self):
            return paddle.io.BatchSampler(self.train_dataset, batch_size=BATCH)

    moved, output = folder / "moved", str(folder / "middle")
    model = BertForSequenceClassification.from_pretrained(str(moved))
    arguments = TrainingArguments(
        output, logging_dir=output, device="cpu", **trainer_arguments(moved) | QUIET
    )
    trainer = InOrder(model=model, args=arguments, train_dataset=passages(folder))
    (folder / "losses.json").write_text(json.dumps(train(trainer, TrainerCallback, 20, moved)))


def back_home(folder: Path, cls: type) -> dict[int, float]:
    import transformers as hf

    back = folder / "back"
    model = hf.BertForSequenceClassification.from_pretrained(back)
    arguments = hf.TrainingArguments(str(folder / "last"), **trainer_arguments(back) | IN_ORDER)
    trainer = cls(model, arguments, train_dataset=passages(folder))
    return train(trainer, hf.TrainerCallback, STEPS, back)


def main(python: str, exact_norm: bool) -> None:
    from transformers import Trainer

    cls = with_exact_norm(Trainer) if exact_norm else Trainer
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_passages(folder)
        expected = never_moved(folder, cls)
        convert(folder / "run/checkpoint-10", "paddlenlp", folder / "moved")
        subprocess.run([python, __file__, "--under-paddlenlp", folder], check=True)
        convert(folder / "middle/checkpoint-20", "transformers", folder / "back")
        middle = json.loads((folder / "losses.json").read_text())
        found = {int(step): loss for step, loss in middle.items()} | back_home(folder, cls)
    gaps = {step: abs(found[step] - expected[step]) for step in range(11, STEPS + 1)}
    print("step  trainer       loss       never moved  gap")
    for step, gap in gaps.items():
        trainer = "PaddleNLP" if step <= 20 else "transformers"
        print(f"{step:4}  {trainer:12}  {found[step]:.7f}  {expected[step]:.7f}    {gap:.1e}")
    print(f"The largest gap is {max(gaps.values()):.1e}.")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--under-paddlenlp", folder]:
            under_paddlenlp(Path(folder))
        case [python] | [python, "--exact-norm"]:
            main(python, "--exact-norm" in sys.argv)
        case _:
            sys.exit(__doc__)
