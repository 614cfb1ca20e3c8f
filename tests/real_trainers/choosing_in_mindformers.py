"""Muon, Prodigy and int8 AdamW from MindFormers' registry, and built by hand."""

from pathlib import Path

import mindspore
import numpy as np
import side_mindformers as side
import yaml
from mindformers import MindFormerConfig
from mindformers.checkpoint.checkpoint import CommonInfo, load_checkpoint, save_checkpoint
from mindformers.trainer.base_trainer import BaseTrainer
from mindformers.wrapper import MFTrainOneStepCell
from mindspore import nn

import polyopt
import polyopt_mindspore
from manual import ROOT, blocks
from problems import distance
from trainer_jobs import JOBS, muon_gradients

# On these small tensors, threads that wait for each other cost far more than they save.
mindspore.device_context.cpu.op_tuning.threads_num(1)
PAGE = ROOT / "docs/using-trainers.md"
exec(next(x for x in blocks(PAGE, "python") if "mindformers" in x))
STEPS, SAVED, WARMUP, DECAY, BETAS = 6, 3, 2, 0.1, (0.9, 0.95)
# What each choice changes in the page's section, and its learning rate.
CHOICES = {
    "Muon": ({}, 3e-3),
    "Prodigy": ({"type": "Prodigy", "d0": 1e-3}, 0.8),
    "int8 AdamW": ({"type": "AdamW8bit", "state_dtype": "int8"}, 3e-3),
}
# Each group of heads has two queries, a key and a value. Gate and up alternate row by row.
SPLITS = {
    "linear_qkv": {"output_split": (2, 1, 1), "output_interleave": 2},
    "linear_fc1": {"output_split": 2, "output_interleave": 24},
}


def qwen3():
    mindspore.set_seed(0)
    config = JOBS["qwen3"][1] | {"hidden_size": 64, "head_dim": 16}  # enough for int8 state
    model = side.TrainingQwen3ForCausalLM(
        side.Qwen3Config(**config, seq_length=8, params_dtype="float32")
    )
    return with_first_values(model)


def with_first_values(model):
    params = model.trainable_params()
    first = muon_gradients({x.name: x.shape for x in params}, 99)
    for param in params:
        param.set_data(mindspore.Tensor(first[param.name] / 8))
    return model


def weights(model):
    return [each.asnumpy().copy() for each in model.trainable_params()]


def from_yaml(choice, model, delayed=False):
    """Build the groups, the schedule and the optimizer with the Trainer's own code."""
    settings, lr = yaml.safe_load(*blocks(PAGE, "yaml")), CHOICES[choice][1]
    settings["optimizer"] |= CHOICES[choice][0]
    settings["lr_schedule"] = {"type": "LinearWithWarmUpLR", "learning_rate": lr}
    settings["lr_schedule"] |= {"warmup_steps": WARMUP, "total_steps": STEPS}
    Path("run.yaml").write_text(yaml.safe_dump(settings))
    trainer = BaseTrainer.__new__(BaseTrainer)
    trainer.config, trainer.grouped_lr_scheduler = MindFormerConfig("run.yaml"), None
    trainer.train_dataset = mindspore.dataset.NumpySlicesDataset(np.zeros(STEPS))
    if delayed:  # It does this when it resumes.
        return trainer.create_optimizer_scheduler_without_param_init(model, set())
    return trainer.create_optimizer_scheduler(model, set())


def by_hand(choice, model):
    lr, groups, params = CHOICES[choice][1], [], model.trainable_params()
    for param in sorted(params, key=lambda x: x.ndim == 1):
        groups.append({"params": [param], "weight_decay": DECAY if param.ndim > 1 else 0.0})
        if choice == "Muon" and ".linear_" in param.name and param.ndim > 1:
            split = SPLITS.get(param.name.split(".")[-2], {})
            groups[-1] |= {
                "rule": polyopt.Muon(adjust_lr_fn="match_rms_adamw", **split),
                "lr": None,
            }
    rates = [lr * min(at / WARMUP, (STEPS - at) / (STEPS - WARMUP)) for at in range(STEPS)]
    rule = polyopt.Prodigy(d0=1e-3) if choice == "Prodigy" else polyopt.AdamW()
    state_dtype = "int8" if "int8" in choice else "float32"
    return polyopt_mindspore.Optimizer(
        groups, rule, betas=BETAS, learning_rate=rates, state_dtype=state_dtype
    )


def take_steps(optimizer, steps):
    """Half of each gradient stays from step to step, so that Prodigy's estimate grows."""
    shapes = {x.name: x.shape for x in optimizer.parameters}
    lasting = muon_gradients(shapes, 98)
    for step in steps:
        side._step(optimizer, {k: x + lasting[k] for k, x in muon_gradients(shapes, step).items()})


def with_qwen3(choice):
    model = qwen3()
    start = weights(model)
    take_steps(by_hand(choice, model), range(STEPS))
    expected, model = weights(model), qwen3()
    optimizer, folder = from_yaml(choice, model), str(Path(choice.split()[0]).resolve())
    take_steps(optimizer, range(SAVED))
    info = CommonInfo(1, SAVED, SAVED, 1.0, 4)
    save_checkpoint(SAVED, model, optimizer, common_info=info, save_checkpoint_path=folder)
    take_steps(optimizer, range(SAVED, STEPS))

    resumed = qwen3()
    second = from_yaml(choice, resumed, delayed=True)
    load_checkpoint(folder, resumed, second)
    second.init_parameters_data()
    take_steps(second, range(SAVED, STEPS))
    return {
        "gap": distance(weights(model), expected) / distance(expected, start),
        "resumed": distance(weights(resumed), weights(model)),
        "int8": mindspore.int8 in [x.dtype for x in optimizer.get_parameters()],
    }


class Network(nn.Cell):
    """It has no operation that a CPU lacks, and returns its loss as MindFormers' models do."""

    def __init__(self):
        super().__init__()
        self.linear_in, self.head = nn.Dense(64, 64), nn.Dense(64, 2)

    def get_gpt_transformer_config(self):
        return None

    def construct(self, x):
        loss = self.head(self.linear_in(x).tanh()).square().mean()
        return loss, loss * 0, loss * 0


class TrainingCell(MFTrainOneStepCell):
    def get_overflow_status(self, status, grads):
        """A CPU lacks the operation with which MindSpore looks for overflows."""
        return grads[0].isnan().any()


def in_training_cell(choice, mode):
    """Return the weights that MindFormers' training cell comes to, or else the refusal."""
    mindspore.set_context(mode=mode)
    model = with_first_values(Network())
    start, cell = weights(model), TrainingCell(model, from_yaml(choice, model), use_clip_grad=True)
    try:
        for step in range(STEPS):
            cell(mindspore.Tensor(muon_gradients({"x": (4, 64)}, step)["x"]))
    except (RuntimeError, TypeError) as refusal:
        assert distance(weights(model), start) == 0
        return str(refusal)
    finally:
        mindspore.set_context(mode=mindspore.PYNATIVE_MODE)
    return start, weights(model)


def outcome(choice):
    found = with_qwen3(choice)
    start, expected = in_training_cell(choice, mindspore.PYNATIVE_MODE)
    graph = in_training_cell(choice, mindspore.GRAPH_MODE)
    moved = distance(expected, start)
    return found | {
        "graph": graph if isinstance(graph, str) else distance(graph[1], expected) / moved
    }
