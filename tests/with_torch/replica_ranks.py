"""One of the processes of test_replicas.py: two under DDP, or four under HSDP.

Each saves its own outcomes.
"""

import copy
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch_runs import state_columns
from two_ranks import join

import polyopt
import polyopt_torch

HALFWAY, STEPS = 3, 6


def general(rule, **settings):
    def build(model):
        groups = [
            {"params": [x for x in model.parameters() if x.ndim > 1]},
            {"params": [x for x in model.parameters() if x.ndim == 1], "rule": polyopt.AdamW()},
        ]
        return polyopt_torch.Optimizer(groups, rule, **settings)

    return build


def drop_in(model):
    return polyopt_torch.Muon([x for x in model.parameters() if x.ndim > 1], lr=0.02)


MUON = polyopt.Muon(lr=0.02)
# Each has the type of the model, and what builds its optimizer.
CASES = {
    "clipped": (torch.float32, general(MUON, max_grad_norm=0.1)),
    "scaled": (torch.float32, general(MUON)),
    "Shampoo": (torch.float64, general(polyopt.Shampoo(lr=0.1, eps=0.1, precondition_frequency=2))),
    "int8": (torch.float32, general(MUON, state_dtype="int8")),
    "masters": (torch.bfloat16, general(MUON, master_weights=True)),
    "stochastic": (torch.bfloat16, general(MUON, rounding="stochastic")),
    "capturable": (torch.float32, general(MUON, capturable=True)),
}
if hasattr(polyopt_torch, "Muon"):
    CASES["drop-in"] = torch.float32, drop_in


class Network(nn.Module):
    """Its matrices have a shape each, so that no product is one of a stack."""

    def __init__(self, dtype):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(6, 64), nn.Linear(64, 70)
        self.sometimes, self.last = nn.Linear(70, 70), nn.Linear(70, 3)
        self.to(dtype)

    def forward(self, x, step):
        x = self.second(self.first(x.to(self.first.weight.dtype)).tanh())
        return self.last(self.sometimes(x) if step % 3 else x).float().square().mean()


def loss_of(model, step):
    seed = 100 * step + dist.get_rank()
    return model(torch.randn(8, 6, generator=torch.Generator().manual_seed(seed)), step)


def fit(model, optimizer, steps, scaled=False):
    scaler = torch.amp.GradScaler("cpu", enabled=scaled)
    for step in steps:
        optimizer.zero_grad()
        overflows = scaled and step == 1 and dist.get_rank() == 1
        scaler.scale(loss_of(model, step) * (torch.inf if overflows else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
    tensors = {"params": list(model.parameters())} | state_columns(optimizer)
    return {key: [getattr(x, "full_tensor", x.clone)() for x in xs] for key, xs in tensors.items()}


def ddp(name, group):
    dtype, build = CASES[name]
    model = nn.parallel.DistributedDataParallel(Network(dtype), find_unused_parameters=True)
    optimizer = build(model)
    optimizer.replica_group = group
    return model, optimizer


def run_ddp(name, folder):
    scaled, (model, optimizer) = name == "scaled", ddp(name, dist.group.WORLD)
    fit(model, optimizer, range(HALFWAY), scaled)
    if dist.get_rank() == 0:  # A collective in `state_dict` would hang.
        torch.save([model.state_dict(), optimizer.state_dict()], folder / name)
    found = {"shared": fit(model, optimizer, range(HALFWAY, STEPS), scaled)}
    resumed = ddp(name, dist.group.WORLD)
    for each, saved in zip(resumed, torch.load(folder / name), strict=True):
        each.load_state_dict(saved)
    found["resumed"] = fit(*resumed, range(HALFWAY, STEPS), scaled)
    return found | {"alone": fit(*ddp(name, None), range(STEPS), scaled)}


def check_refusals():
    model, optimizer = ddp("clipped", dist.group.WORLD)
    assert copy.deepcopy(optimizer).replica_group is dist.group.WORLD
    with model.no_sync():
        loss_of(model, 1).backward()
    with pytest.raises(ValueError, match="must have equal gradients"):
        optimizer.step()
    assert not optimizer.state
    with pytest.raises(TypeError, match="replica_group must be a ProcessGroup"):
        polyopt_torch.Optimizer(model.parameters(), MUON, replica_group=[0, 1])


def run_hsdp(name, mesh, group):
    dtype, build = CASES[name]
    model = fully_shard(Network(dtype), mesh=mesh)
    optimizer = build(model)
    optimizer.replica_group = group
    return fit(model, optimizer, range(STEPS))


def main(rank, folder):
    join(rank, folder)
    if dist.get_world_size() == 2:
        outcomes = {name: run_ddp(name, folder) for name in CASES}
        check_refusals()
    else:
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
        groups = {"shared": mesh.get_group("replicate"), "alone": None}
        outcomes = {
            name: {key: run_hsdp(name, mesh, group) for key, group in groups.items()}
            for name in ("clipped", "Shampoo", "masters")
        }
        with pytest.raises(ValueError, match="must have the same matrices"):
            run_hsdp("clipped", mesh, dist.group.WORLD)
    torch.save(outcomes, folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
