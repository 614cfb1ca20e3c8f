"""Runs in torchtitan's environment. Its Trainer and its models need a later torch."""

import torch
from torchtitan.components.checkpointer.dcp import CheckpointManager
from torchtitan.components.optim import EMA, LRSchedulersContainer, OptimizersContainer
from torchtitan.components.optim.optimizer import Adam, AdamW

from sharded_jobs import ADAMW, LAST, LIMIT, SAVED, fsdp2, llama, loss, note, on_two_ranks

PLAIN = [AdamW.Config(pattern=".*", **ADAMW)]
JOBS = {
    "plain": (lambda: fsdp2(llama()), PLAIN),
    "tied": (lambda: fsdp2(llama(tied=True)), PLAIN),
    "replicas": (lambda: fsdp2(llama(), (2, 1)), PLAIN),
    "two-classes": (
        lambda: fsdp2(llama()),
        [Adam.Config(pattern="norm", lr=0.01, weight_decay=0.05), *PLAIN],
    ),
}


class State(dict):
    """Stands for the Trainer and its data loader, with the entries that they save."""

    def state_dict(self):
        return dict(self)

    def load_state_dict(self, state):
        self.update(state)


def job(name, model, configs):
    optimizers = OptimizersContainer.Config(optimizers=configs).build(model_parts=[model])
    schedule = LRSchedulersContainer.Config(warmup_steps=2, decay_type="cosine", min_lr_factor=0.1)
    schedulers = schedule.build(optimizers=optimizers, training_steps=10)
    ema = EMA.Config(decays=[0.5]).build(model_parts=[model])
    progress = State(step=0, ntokens_seen=0)
    rank = f"dp_rank_{torch.distributed.get_rank()}"
    loader = State({"version": 1, "dp_world_size": 2, rank: {"next_index": 3}})
    manager = CheckpointManager.Config(folder=name, interval=SAVED, keep_latest_k=0).build(
        model_parts=[model],
        optimizers=optimizers,
        lr_schedulers=schedulers,
        ema=ema,
        extra_states={"train_state": progress, "dataloader": loader},
        sd_adapter=None,
    )
    for step in range(1, LAST + 1):
        loss(model, step - 1).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), LIMIT)
        optimizers.step()
        schedulers.step()
        ema.step(step)
        optimizers.zero_grad()
        progress["step"] = step
        if manager.save(step):
            note(f"{name}-{'saved' if step == SAVED else 'last'}", model, optimizers.optimizers)


def jobs():
    on_two_ranks(lambda: [job(name, build(), x) for name, (build, x) in JOBS.items()])
