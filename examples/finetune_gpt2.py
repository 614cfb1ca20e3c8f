"""Fine-tune distilgpt2 with Hugging Face's Trainer and any polyopt rule.

    pip install transformers accelerate
    python examples/finetune_gpt2.py --rule Adafactor --lr 1e-3 --text book.txt

The model (350 MB) is downloaded on first use. Without --text it learns from Python's own help
pages. Run it again with --resume and more --steps to continue from the last checkpoint.

The Trainer picks the best device present. At the end, the optimizer's step is timed beside that
of torch's own class, or of torch's AdamW for a rule that torch lacks.
"""

import argparse
import copy
import inspect
import statistics
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import polyopt
import polyopt_torch

RULES = ("AdamW", "Adafactor", "Lamb", "Lion", "AdEMAMix", "Adan", "ScheduleFreeAdamW")
BLOCK = 64  # tokens in an example
HELD_OUT = 16  # examples
ROUNDS = 7  # of timing


def examples(text: str, model_name: str) -> list[dict[str, torch.Tensor]]:
    tokens = AutoTokenizer.from_pretrained(model_name)(text, verbose=False)["input_ids"]
    if len(tokens) < 2 * HELD_OUT * BLOCK:
        raise SystemExit(f"The text has {len(tokens)} tokens, but needs {2 * HELD_OUT * BLOCK}.")
    blocks = torch.tensor(tokens).unfold(0, BLOCK, BLOCK)
    return [{"input_ids": block, "labels": block} for block in blocks]


def groups(model: torch.nn.Module) -> list[dict[str, object]]:
    return [
        {"params": [each for each in model.parameters() if each.ndim > 1]},
        {"params": [each for each in model.parameters() if each.ndim == 1], "weight_decay": 0.0},
    ]


def seconds(optimizer: torch.optim.Optimizer, device: torch.device) -> float:
    """An accelerator runs its work later, so wait for it on both sides of the step."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    optimizer.step()
    synchronize()
    return time.perf_counter() - start


def compare_steps(model: torch.nn.Module, rule: polyopt.Rule, tokens: torch.Tensor) -> None:
    """Let the optimizers take turns on a copy of the model, with the gradients of one example."""
    model = copy.deepcopy(model)
    tokens = tokens[None].to(model.device)
    model(input_ids=tokens, labels=tokens).loss.backward()
    ours = polyopt_torch.Optimizer(groups(model), rule)
    optimizers = {f"polyopt.{rule.name}": ours}
    native = getattr(torch.optim, rule.name, torch.optim.AdamW)
    flags = [flag for flag in ("foreach", "fused") if flag in inspect.signature(native).parameters]
    for choice in ({}, *({flag: True} for flag in flags)):
        label = f"torch.optim.{native.__name__}({''.join(f'{flag}=True' for flag in choice)})"
        optimizers[label] = native(groups(model), lr=rule.lr, weight_decay=0.01, **choice)
    # The first round makes the state.
    rounds = [[seconds(each, model.device) for each in optimizers.values()] for _ in range(ROUNDS)]
    print(f"A step of the optimizer on {model.device}:")
    for (label, optimizer), *times in zip(optimizers.items(), *rounds[1:], strict=True):
        engines = f"  ({', '.join(ours.engines)})" if optimizer is ours else ""
        print(f"  {label:36}{1e3 * statistics.median(times):8.1f} ms{engines}")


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
    optimizer = polyopt_torch.Optimizer(groups(model.to(settings.device)), rule)
    trainer = Trainer(
        model,
        settings,
        train_dataset=data[HELD_OUT:],
        eval_dataset=data[:HELD_OUT],
        optimizers=(optimizer, None),
    )

    before = trainer.evaluate()["eval_loss"]
    trainer.train(resume_from_checkpoint=arguments.resume)
    print(f"Held-out loss: {before:.3f} pretrained, {trainer.evaluate()['eval_loss']:.3f} now.")
    print(f"Trained on {model.device}. Engine: {', '.join(optimizer.engines) or 'no step taken'}.")
    compare_steps(model, rule, data[0]["input_ids"])


if __name__ == "__main__":
    main()
