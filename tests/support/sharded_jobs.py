"""A small Llama on two CPU processes, and the check that its checkpoint goes on in one."""

import datetime
import functools
import multiprocessing
import os
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import transformers
from torch.distributed import fsdp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp.wrap import ModuleWrapPolicy, size_based_auto_wrap_policy
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

import polyopt

SAVED, LAST, LIMIT = 4, 8, 0.7
ADAMW = {"lr": 3e-3, "betas": (0.9, 0.95), "eps": 1e-6, "weight_decay": 0.1}
# Odd sizes leave the ranks uneven shards, and the attention's matrices are square.
_CONFIG = {"vocab_size": 41, "hidden_size": 12, "intermediate_size": 19, "num_hidden_layers": 2}
_CONFIG |= {"num_attention_heads": 2, "initializer_range": 0.2, "use_cache": False}
_CONFIG |= {"architectures": ["LlamaForCausalLM"]}


def llama(tied=False, seed=0):
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(**_CONFIG, tie_word_embeddings=tied)
    return transformers.LlamaForCausalLM(config)


def on_two_ranks(function):
    """Call a function in two forks of this process, which has done the slow imports."""

    def run(rank):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
        os.environ.update(MASTER_ADDR="127.0.0.1", LOCAL_WORLD_SIZE="2")
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        limit = datetime.timedelta(seconds=120)
        dist.init_process_group("gloo", Path("store").absolute().as_uri(), limit, 2, rank)
        function()
        dist.barrier()

    torch.set_num_threads(1)
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=run, args=(rank,)) for rank in range(2)]
    for each in ranks:
        each.start()
    for each in ranks:
        each.join(400)
        each.kill()
    assert [each.exitcode for each in ranks] == [0, 0]


def loss(model, step):
    """Every rank has the same batch, so that one process has the same gradients."""
    words = torch.randint(41, (3, 8), generator=torch.Generator().manual_seed(step))
    return model(input_ids=words, labels=words).loss


def train(model, optimizer, scheduler, steps):
    for step in steps:
        loss(model, step).backward()
        if isinstance(model, fsdp.FullyShardedDataParallel):
            model.clip_grad_norm_(LIMIT)
        else:
            torch.nn.utils.clip_grad_norm_(model.parameters(), LIMIT)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()


def note(name, model, optimizers):
    """Save the weights and the state as torch itself gathers them."""
    weights, state = get_state_dict(model, optimizers, options=StateDictOptions(True))
    if dist.get_rank() == 0:
        torch.save((weights, state["state"]), f"{name}.pt")


def fsdp2(model, shape=(2,)):
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("ddp", "fsdp")[-len(shape) :])
    for each in (*model.model.layers, model):
        fsdp.fully_shard(each, mesh=mesh)
    return model


def fsdp1(model, mesh=True, **options):
    """Without a mesh the weights are saved as ShardedTensors."""
    options["device_mesh"] = (
        init_device_mesh("cpu", (2,), mesh_dim_names=("fsdp",)) if mesh else None
    )
    options.setdefault("auto_wrap_policy", ModuleWrapPolicy([LlamaDecoderLayer]))
    return fsdp.FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)


_BY_SIZE = functools.partial(size_based_auto_wrap_policy, min_num_params=200)
VERL_MODELS = {
    "fsdp2": lambda: fsdp2(llama()),
    "fsdp2-tied": lambda: fsdp2(llama(tied=True)),
    "fsdp2-replicas": lambda: fsdp2(llama(), (2, 1)),
    "fsdp1": lambda: fsdp1(llama()),
    "fsdp1-tied": lambda: fsdp1(llama(tied=True)),
    "fsdp1-no-mesh": lambda: fsdp1(llama(), mesh=False),
    "fsdp1-one-unit": lambda: fsdp1(llama(), auto_wrap_policy=None),
    "fsdp1-orig": lambda: fsdp1(llama(), use_orig_params=True),
    "fsdp1-orig-tied": lambda: fsdp1(llama(tied=True), use_orig_params=True),
    "by-size": lambda: fsdp1(llama(), auto_wrap_policy=_BY_SIZE),
}
VERL_SCHEDULE = "Warmup(length=3, then=Cosine(length=7))"


def run_verl_jobs(save, cosine):
    """`save(model, optimizer, scheduler, folder)` and `cosine(optimizer, 3, 10)` are verl's."""
    for name, build in VERL_MODELS.items():
        model = build()
        optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
        run = model, optimizer, cosine(optimizer, 3, 10)
        train(*run, range(SAVED))
        save(*run, name)
        note(f"{name}-saved", model, optimizer)
        train(*run, range(SAVED, LAST))
        save(*run, f"{name}-later")
        note(f"{name}-last", model, optimizer)


def assert_holds(run, noted):
    """The weights and the state must be those that torch gathered, bit for bit."""
    weights, state = torch.load(noted)
    first = {x: name for name, info in run.tensors.items() for x in (name, *info.aliases)}
    assert first.keys() == weights.keys()
    for name, weight in weights.items():
        np.testing.assert_array_equal(run.weights[first[name]], weight, strict=True)
    assert run.state.keys() == {first[name] for name in state}
    for name, entry in state.items():
        found = run.state[first[name]]
        assert found.step == entry["step"]
        np.testing.assert_array_equal(found.arrays["first_moment"], entry["exp_avg"])
        np.testing.assert_array_equal(found.arrays["second_moment"], entry["exp_avg_sq"])


def drift(model, noted):
    """Return the gap from the run that was never interrupted, over the distance that it moved."""
    start, end = (torch.load(f"{noted}-{when}.pt")[0] for when in ("saved", "last"))
    found = model.state_dict()
    gap, moved = (sum((x[k] - end[k]).square().sum() for k in end) for x in (found, start))
    return float((gap / moved).sqrt())


def assert_goes_on(source, noted, schedule, tied=False):
    """Convert a folder, and train on in this process with the code that is printed."""
    run = polyopt.load(source, schedule=schedule, set={"max_grad_norm": LIMIT})
    assert_holds(run, f"{noted}-saved.pt")
    report = polyopt.convert(run, "torch", "out")
    assert report["verdict"] == "equivalent"
    assert "Carried: the schedule and the clipping." in report["scope"]
    variables = {"model": llama(tied, seed=1)}
    exec(report["code"], variables)
    for step in range(SAVED, LAST):
        loss(variables["model"], step).backward()
        variables["optimizer"].step()
        variables["scheduler"].step()
        variables["optimizer"].zero_grad()
    assert drift(variables["model"], noted) < 2e-5
