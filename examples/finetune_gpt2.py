"""Fine-tune distilgpt2 with Hugging Face's Trainer and any polyopt rule.

    pip install transformers accelerate
    python examples/finetune_gpt2.py --rule Adafactor --lr 1e-3 --text book.txt

The model (350 MB) is downloaded on first use. Without --text it learns from Python's own help
pages. Run it again with --resume and more --steps to go on from the last checkpoint.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import polyopt
import polyopt_torch

RULES = ("AdamW", "Adafactor", "Lamb", "Lion", "AdEMAMix", "Adan", "ScheduleFreeAdamW")
BLOCK = 64  # tokens in an example
HELD_OUT = 16  # examples


def examples(text: str, model_name: str) -> list[dict[str, torch.Tensor]]:
    tokens = AutoTokenizer.from_pretrained(model_name)(text, verbose=False)["input_ids"]
    if len(tokens) < 2 * HELD_OUT * BLOCK:
        raise SystemExit(f"The text has {len(tokens)} tokens, but needs {2 * HELD_OUT * BLOCK}.")
    blocks = torch.tensor(tokens).unfold(0, BLOCK, BLOCK)
    return [{"input_ids": block, "labels": block} for block in blocks]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to learn from")
    parser.add_argument("--rule", choices=RULES, default="AdamW")
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--output", default="finetuned-gpt2", help="the folder for checkpoints")
    parser.add_argument("--resume", action="store_true")
    arguments = parser.parse_args()

    text = arguments.text.read_text("utf-8") if arguments.text else "\n".join(topics.values())
    data = examples(text, arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model)
    groups = [
        {"params": [each for each in model.parameters() if each.ndim > 1]},
        {"params": [each for each in model.parameters() if each.ndim == 1], "weight_decay": 0.0},
    ]
    rule = getattr(polyopt, arguments.rule)(lr=arguments.lr, weight_decay=0.01)
    settings = TrainingArguments(
        arguments.output,
        max_steps=arguments.steps,
        per_device_train_batch_size=4,
        lr_scheduler_type="constant_with_warmup",
        warmup_steps=3,
        save_total_limit=1,
        dataloader_pin_memory=False,
    )
    trainer = Trainer(
        model,
        settings,
        train_dataset=data[HELD_OUT:],
        eval_dataset=data[:HELD_OUT],
        optimizers=(polyopt_torch.Optimizer(groups, rule), None),
    )

    before = trainer.evaluate()["eval_loss"]
    trainer.train(resume_from_checkpoint=arguments.resume)
    print(f"Held-out loss: {before:.3f} pretrained, {trainer.evaluate()['eval_loss']:.3f} now.")


if __name__ == "__main__":
    main()
