"""Muon, Prodigy and int8 AdamW under PaddleNLP's Trainer, and in a plain loop."""

import functools

import numpy as np
import paddle
import side_paddlenlp as side
from paddlenlp.trainer import Trainer, TrainingArguments
from paddlenlp.trainer.trainer_utils import get_scheduler

import polyopt
import polyopt_paddle
from manual import ROOT, blocks
from problems import distance
from trainer_jobs import BATCH, JOBS, examples

(CODE,) = [x for x in blocks(ROOT / "docs/using-trainers.md", "python") if "paddlenlp" in x]
STEPS, SAVED, WARMUP, DECAY, CLIP = 6, 3, 2, 0.1, 0.7
HEAD, CONFIG = JOBS["llama"][0], JOBS["llama"][1] | {"hidden_size": 64}  # enough for int8 state
DATASET = examples(HEAD, shifted=True)
CHOICES = {
    "Muon": (polyopt_paddle.MuonWithAdamW, 3e-3),
    "Prodigy": (functools.partial(polyopt_paddle.Prodigy, d0=1e-3), 0.8),
    "int8 AdamW": (functools.partial(polyopt_paddle.AdamW, state_dtype="int8"), 3e-3),
}


def weights(model):
    return [each.numpy() for each in model.parameters()]


def in_trainer(choice, folder, checkpoint=None, **more):
    chosen, lr = CHOICES[choice]
    exec(CODE.replace("polyopt_paddle.MuonWithAdamW", "chosen"), {"chosen": chosen})
    settings = side.QUIET | {"save_steps": SAVED, "max_steps": STEPS, "warmup_steps": WARMUP}
    settings |= {"learning_rate": lr, "weight_decay": DECAY, "max_grad_norm": CLIP}
    args = TrainingArguments(folder, per_device_train_batch_size=BATCH, **settings, **more)
    trainer = Trainer(model=side._model(HEAD, CONFIG), args=args, train_dataset=DATASET)
    trainer.train(checkpoint)
    return trainer


def plain_loop(choice):
    """Build the choice from rules, and from groups that name Muon's matrices."""
    model, lr = side._model(HEAD, CONFIG), CHOICES[choice][1]
    rule, groups = polyopt.Prodigy(d0=1e-3) if choice == "Prodigy" else polyopt.AdamW(), []
    for name, param in model.named_parameters():
        groups.append({"params": [param], "weight_decay": 0.0 if "norm" in name else DECAY})
        if choice == "Muon" and name.endswith("proj.weight"):
            groups[-1] |= {"rule": polyopt.Muon(adjust_lr_fn="match_rms_adamw"), "learning_rate": 1}
    scheduler = get_scheduler("linear", lr, WARMUP, STEPS)
    state_dtype = "int8" if "int8" in choice else "float32"
    optimizer = polyopt_paddle.Optimizer(
        groups, rule, learning_rate=scheduler, model=model, state_dtype=state_dtype
    )
    start, clip = weights(model), paddle.nn.ClipGradByGlobalNorm(CLIP)
    for step in range(STEPS):
        rows = DATASET[step * BATCH : (step + 1) * BATCH]
        batch = {key: paddle.to_tensor(np.stack([x[key] for x in rows])) for key in rows[0]}
        model(**batch)[0].backward()
        optimizer.apply_gradients(clip([(x, x.grad) for x in model.parameters()]))
        optimizer.clear_grad()
        scheduler.step()
    return start, weights(model)


def outcome(choice):
    start, expected = plain_loop(choice)
    whole = in_trainer(choice, choice)
    resumed = in_trainer(choice, "resumed", f"{choice}/checkpoint-{SAVED}")
    found = {
        "gap": distance(weights(whole.model), expected) / distance(expected, start),
        "resumed": distance(weights(resumed.model), weights(whole.model)),
        "int8": paddle.int8
        in [getattr(x, "dtype", 0) for x in whole.optimizer.state_dict().values()],
    }
    try:
        in_trainer(choice, "unified", unified_checkpoint=True)
    except (TypeError, KeyError) as error:
        found["unified"] = repr(error)
    return found
