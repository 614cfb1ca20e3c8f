"""A script that saves sharded runs on two CPU processes, in the working directory."""

import contextlib
import functools
import sys
from pathlib import Path
from unittest import mock

import accelerate
import mesh_jobs
import torch
import torch.distributed as dist
import transformers
from torch.distributed import checkpoint, fsdp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

import hf_jobs
import sharded_jobs as jobs
from trainer_jobs import BATCH, examples

# FSDP's version, the job, the kind of state dict, and whether a distributed checkpoint holds it.
# FSDP1 crashes on a CPU when it gathers a full one.
TRAINER_JOBS = {
    "full": (2, "qwen2", "FULL", True),
    "sharded": (2, "qwen2", "SHARDED", True),
    "rank-files": (2, "llama", "SHARDED", False),
    "sharded-1": (1, "llama", "SHARDED", True),
    "rank-files-1": (1, "qwen2", "SHARDED", False),
    "lora-full": (2, "lora", "FULL", True),
    "lora-sharded": (2, "lora", "SHARDED", True),
}


def save_as_verl(model, optimizer, scheduler, folder):
    """tests/real_trainers makes the same folders with verl's own code."""
    Path(folder).mkdir(exist_ok=True)
    context = contextlib.nullcontext()
    if isinstance(model, fsdp.FullyShardedDataParallel):
        context = model.state_dict_type(model, fsdp.StateDictType.SHARDED_STATE_DICT)
    with context:
        extra = {"lr_scheduler": scheduler.state_dict(), "rng": torch.tensor([dist.get_rank()])}
        trees = {"model": model.state_dict(), "optim": optimizer.state_dict(), "extra_state": extra}
    for kind, tree in trees.items():
        torch.save(tree, f"{folder}/{kind}_world_size_2_rank_{dist.get_rank()}.pt")


def cosine(optimizer, warmup, total):
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, warmup, total).lr_lambdas[0]
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: schedule(step))


def titan_job():
    """tests/real_trainers makes such a folder with torchtitan's own code."""
    model = jobs.fsdp2(jobs.llama())
    optimizer = torch.optim.AdamW(model.parameters(), **jobs.ADAMW)
    scheduler, flat = cosine(optimizer, 3, 10), StateDictOptions(flatten_optimizer_state_dict=True)
    for when, steps in {"saved": range(jobs.SAVED), "last": range(jobs.SAVED, jobs.LAST)}.items():
        jobs.train(model, optimizer, scheduler, steps)
        weights, state = get_state_dict(model, optimizer, options=flat)
        rest = {"train_state": {"step": steps.stop}, "lr_scheduler": {"last_epoch": steps.stop}}
        rest["dataloader"] = {f"dp_rank_{dist.get_rank()}": b"position"}
        checkpoint.save(weights | rest | {"optimizer": state}, checkpoint_id=f"titan/{when}")
        jobs.note(f"titan-{when}", model, optimizer)


def allow_fsdp_on_a_cpu():
    """On a CPU, Accelerate passes over its FSDP plugin and takes DDP."""
    original = accelerate.state.AcceleratorState.__init__

    def init(self, *args, fsdp_plugin=None, **others):
        original(self, *args, fsdp_plugin=fsdp_plugin, **others)
        if fsdp_plugin := fsdp_plugin or vars(self).get("fsdp_plugin"):
            self.distributed_type, self.fsdp_plugin = accelerate.DistributedType.FSDP, fsdp_plugin
            self.device = torch.device("cpu")  # FSDP1 takes "cpu:0" for another device.

    accelerate.state.AcceleratorState.__init__ = init


def trainer_job(name, model):
    version, _, kind, use_dcp = TRAINER_JOBS[name]
    config = {"version": version, "state_dict_type": f"{kind}_STATE_DICT"}
    config |= {"cpu_ram_efficient_loading": False, "sync_module_states": False}
    savers = {
        each: functools.partial(getattr(accelerate.utils, each), use_dcp=use_dcp)
        for each in ("save_fsdp_model", "save_fsdp_optimizer")
    }
    arguments = {"fsdp": True, "fsdp_config": config, "per_device_train_batch_size": BATCH // 2}
    with mock.patch.multiple(transformers.trainer, **savers):
        losses = hf_jobs.train(model, name, examples("CausalLM"), 8, save_steps=4, **arguments)
    if dist.get_rank() == 0:
        torch.save(losses, f"{name}/losses.pt")


def trainer_jobs(models):
    allow_fsdp_on_a_cpu()
    for name, model in models.items():
        trainer_job(name, model)


def main(names):
    """Run the Trainer's jobs of these names, or else all the others."""
    torch.set_num_threads(1)
    if not names:
        mesh_jobs.save_all()
        return jobs.on_two_ranks(lambda: (jobs.run_verl_jobs(save_as_verl, cosine), titan_job()))
    assert transformers.Trainer  # It is imported once, before the fork.
    models = {name: hf_jobs.model_for(TRAINER_JOBS[name][1], Path.cwd()) for name in names}
    return jobs.on_two_ranks(lambda: trainer_jobs(models))


if __name__ == "__main__":
    main(sys.argv[1:])
