"""Runs in verl's environment."""

from verl.utils.checkpoint.fsdp_checkpoint_manager import FSDPCheckpointManager
from verl.utils.torch_functional import get_cosine_schedule_with_warmup

from sharded_jobs import on_two_ranks, run_verl_jobs


def save(model, optimizer, scheduler, folder):
    FSDPCheckpointManager(model, optimizer, scheduler).save_checkpoint(folder)


def jobs():
    on_two_ranks(lambda: run_verl_jobs(save, get_cosine_schedule_with_warmup))
