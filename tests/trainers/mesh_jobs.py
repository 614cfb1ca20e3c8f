"""Meshes of more than two ranks, which torch's fake process group lets run one rank at a time.

FSDP and tensor parallelism cut the tensors as they always do. Nothing has to be sent, because each
gradient is a function of its own weight.
"""

import math
import multiprocessing
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard, parallel
from torch.testing._internal.distributed.fake_pg import FakeStore

# The sizes of each mesh's dimensions, and the model's width.
MESHES = {
    "one-rank": ({"shard": 1}, 7),
    "empty-shards": ({"shard": 5}, 7),
    "columns": ({"shard": 2}, 6),
    "hsdp": ({"replicate": 2, "shard": 3}, 7),
    "fsdp-tp": ({"shard": 2, "tp": 2}, 8),
    "fsdp-tp-uneven": ({"shard": 3, "tp": 2}, 7),
    "hsdp-tp": ({"replicate": 2, "shard": 2, "tp": 2}, 8),
}


def network(width):
    torch.manual_seed(0)
    layers = nn.Linear(width, width), nn.Linear(width, width), nn.Linear(width, 2)
    return nn.Sequential(*layers, nn.BatchNorm1d(2))


def trained(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, foreach=False)
    for _ in range(2):
        for param in model.parameters():
            param.grad = param.detach() * param.detach() - 0.05
        optimizer.step()
    return optimizer


def _save_rank(name, rank):
    sizes, width = MESHES[name]
    count = math.prod(sizes.values())
    dist.init_process_group("fake", rank=rank, world_size=count, store=FakeStore())
    mesh = init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    model, options = network(width), {}
    if "tp" in sizes:
        plan = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
        parallel.parallelize_module(model, mesh["tp"], plan, src_data_rank=None)
    if name == "columns":
        options["shard_placement_fn"] = lambda param: Shard(param.ndim - 1)
    fully_shard(model, mesh=mesh[tuple(each for each in sizes if each != "tp")], **options)
    model[3].running_mean += rank
    optimizer = trained(model)
    trees = {"model": model.state_dict(), "optim": optimizer.state_dict()}
    for kind, tree in trees.items():
        torch.save(tree, f"{name}/{kind}_world_size_{count}_rank_{rank}.pt")
    if name == "one-rank":
        torch.save({"w": DTensor.from_local(torch.ones(2), mesh, [Partial()])}, "partial.pt")


def save_all():
    for name, (sizes, _) in MESHES.items():
        Path(name).mkdir()
        for rank in range(math.prod(sizes.values())):
            process = multiprocessing.get_context("fork").Process(
                None, _save_rank, args=(name, rank)
            )
            process.start()
            process.join(120)
            process.kill()
            assert process.exitcode == 0
