"""Time steps on two CPU processes, whose parameters are DTensors as FSDP2 leaves them.

With --replicas, both have whole parameters as under DDP, and share out the matrices.

python benchmarks/sharded.py [--layers N] [--replicas [RULE ...]]
"""

import argparse
import os
import statistics
import tempfile
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import polyopt
import polyopt_torch

LAYER = [(2304, 768), (768, 768), (3072, 768), (768, 3072)]  # GPT-2's
SMALL = [(64, 64)] * 200
MATRIX_RULES = {"Muon": polyopt.Muon(), "SOAP": polyopt.SOAP(precondition_frequency=100)}
FEWEST_ROUNDS, MOST_ROUNDS, SECONDS = 3, 51, 2


def native_clipped(params):
    optimizer = torch.optim.AdamW(params, fused=True)
    return lambda: (torch.nn.utils.clip_grad_norm_(params, 1.0), optimizer.step())


def ours(rule, **settings):
    return lambda params: polyopt_torch.Optimizer(params, rule, **settings).step


# Each is our step, and torch's own if it has one that runs on DTensors.
CONTESTS = {
    "AdamW": (ours(polyopt.AdamW()), lambda params: torch.optim.AdamW(params, fused=True).step),
    "AdamW, clipped": (ours(polyopt.AdamW(), max_grad_norm=1.0), native_clipped),
    "Lamb": (ours(polyopt.Lamb()), None),
    "Muon": (ours(MATRIX_RULES["Muon"]), None),  # torch's has bfloat16, which most CPUs emulate.
    "SOAP": (ours(MATRIX_RULES["SOAP"]), None),
}


def parameters(shapes, mesh):
    """Without a mesh, they are whole."""
    torch.manual_seed(0)
    params = []
    for shape in shapes:
        value, grad = torch.randn(2, *shape)
        if mesh:
            value, grad = (distribute_tensor(x, mesh, [Shard(0)]) for x in (value, grad))
        params.append(torch.nn.Parameter(value))
        params[-1].grad = grad
    return params


def medians(steps):
    """The entrants take turns, after two steps that start their state."""
    times = [[] for _ in steps]
    for done in range(-1, MOST_ROUNDS + 1):
        for own, step in zip(times, steps, strict=True):
            dist.barrier()
            start = time.perf_counter()
            step()
            dist.barrier()
            own.append(time.perf_counter() - start)
        spent = torch.tensor(sum(sum(each[2:]) for each in times), dtype=torch.float64)
        dist.broadcast(spent, 0)  # Both ranks must stop in the same round.
        if done >= FEWEST_ROUNDS and spent > SECONDS:
            break
    return [statistics.median(each[2:]) for each in times]


def replicated(layers, names):
    lines = ["| | ms | Over each doing all |", "|---|---:|---:|"]
    for name in names:
        makers = ours(MATRIX_RULES[name], replica_group=dist.group.WORLD), ours(MATRIX_RULES[name])
        shared, alone = medians([make(parameters(LAYER * layers, None)) for make in makers])
        lines.append(f"| {name} | {1000 * shared:.1f} | {alone / shared:.2f} |")
    return lines


def sharded(layers):
    mesh = init_device_mesh("cpu", (2,))
    lines = ["| | Set | ms | Over unsharded | Over torch's |", "|---|---|---:|---:|---:|"]
    for label, shapes in {"layer": LAYER * layers, "small": SMALL}.items():
        for name, (make, native) in CONTESTS.items():
            steps = [make(parameters(shapes, mesh)), make(parameters(shapes, None))]
            steps += [native(parameters(shapes, mesh))] if native else []
            own, *others = medians(steps)
            ratios = [f"{each / own:.2f}" for each in others] + ["-"]
            lines.append(f"| {name} | {label} | {1000 * own:.1f} | {ratios[0]} | {ratios[1]} |")
    return lines


def run(rank, store, layers, replicas):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store, world_size=2, rank=rank)
    if replicas is None:
        lines = sharded(layers or 1)
    else:  # The matrices of one layer cannot be shared out evenly.
        lines = replicated(layers or 2, replicas or MATRIX_RULES)
    if rank == 0:
        print("\n".join(lines))
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int)
    parser.add_argument("--replicas", nargs="*", choices=list(MATRIX_RULES), metavar="RULE")
    given = parser.parse_args()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        arguments = f"file://{folder}/store", given.layers, given.replicas
        torch.multiprocessing.spawn(run, arguments, nprocs=2)
