"""The jobs under Hugging Face's Trainer."""

import peft
import torch
import transformers

from trainer_jobs import JOBS, RECIPE, STEPS, examples, run_printed, watching

QUIET = {"report_to": [], "disable_tqdm": True, "use_cpu": True, "logging_steps": 1}
QUIET |= {"train_sampling_strategy": "sequential", "save_steps": 10, "dataloader_pin_memory": False}


def fresh(name, head=None, **changes):
    torch.manual_seed(0)
    cls = getattr(transformers, head or JOBS[name][0])
    model = cls(cls.config_class(**JOBS[name][1] | changes))
    if name == "flan-t5":  # transformers unties T5 only as it loads a head of its own.
        model.lm_head.weight = torch.nn.Parameter(0.2 * torch.randn_like(model.lm_head.weight))
    return model


def base_model(name, folder):
    return getattr(transformers, JOBS[name][0]).from_pretrained(folder / "base")


def model_for(name, folder):
    model = fresh(name)
    if "lora" in name:
        model.save_pretrained(folder / "base")
        task, layers = (
            ("SEQ_CLS", ["query", "value", "intermediate.dense"])
            if "bert" in name
            else ("CAUSAL_LM", ["v_proj", "q_proj", "down_proj"])
        )
        config = peft.LoraConfig(task_type=task, r=2, lora_alpha=6, target_modules=layers)
        model = peft.get_peft_model(base_model(name, folder), config)
    if name == "frozen":
        model.model.layers[0].requires_grad_(False)
    return model


def train(model, folder, dataset, until=STEPS, **arguments):
    """Return each step's loss. The folder gets a checkpoint every 10 steps."""
    given = transformers.TrainingArguments(str(folder), **QUIET | RECIPE | arguments)
    watch = watching(transformers.TrainerCallback, until)
    trainer = transformers.Trainer(model, given, train_dataset=dataset, callbacks=[watch])
    trainer.train()
    return watch.losses


def train_job(name, folder):
    head, _, arguments = JOBS[name]
    return train(model_for(name, folder), folder / "run", examples(head), **arguments)


def go_on(code, folder, dataset, **variables):
    more = QUIET | {"output_dir": str(folder)}
    return run_printed(
        code, variables | {"dataset": dataset}, more, watching(transformers.TrainerCallback)
    )
