"""One of two processes that train together: `python two_ranks.py RANK FOLDER`.

Rank 0 saves every scenario's outcome in the folder, for test_distributed.py to judge.
"""

import contextlib
import datetime
import os
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch_runs import through_a_file

import polyopt
import polyopt_torch
import problems
from polyopt.adapter import backward
from random_rules import Drawing, Sketching

HALFWAY, STEPS = 3, 6
MAX_NORM, CLIPPED_RULE = 1.25, polyopt.AdamW(lr=0.02)
CLIPPED = ["AdamW", "Adafactor", "Muon", "Prodigy"]
COMPACT = {
    "bfloat16": (polyopt.AdamW(lr=0.02), "bfloat16"),
    "int8": (polyopt.AdamW(lr=0.02), "int8"),
    "Lamb": (polyopt.Lamb(lr=0.02), "int8"),
}
MESHES = [((1, 2), "fused"), ((2, 1), "foreach")]


def muon(params):
    params = list(params)
    groups = [
        {"params": [each for each in params if each.ndim > 1], "rule": polyopt.Muon(lr=0.02)},
        {"params": [each for each in params if each.ndim == 1]},
    ]
    return polyopt_torch.Optimizer(groups, polyopt.AdamW(lr=0.02))


def general(rule, **arguments):
    return lambda params: polyopt_torch.Optimizer(params, rule, **arguments)


# engine="fused" raises if it cannot fuse.
HAS_FSDP2 = hasattr(torch.cpu.Stream, "record_event")  # on the CPU; torch 2.6 has not
OPTIMIZERS = {
    "AdamW": general(polyopt.AdamW(lr=0.02), engine="fused"),
    "ScheduleFreeAdamW": general(polyopt.ScheduleFreeAdamW(lr=0.02), engine="fused"),
    "FTRL": general(polyopt.FTRL(lr=0.02), engine="fused"),
    "NAdam drop-in": lambda params: polyopt_torch.NAdam(params, lr=0.02),
    "Adafactor": general(polyopt.Adafactor(lr=0.05, beta1=0.5), engine="fused"),
    "Adafactor drop-in": lambda params: polyopt_torch.Adafactor(params, lr=0.05),
    "Hugging Face's Adafactor": polyopt_torch.transformers.Adafactor,
    "Lamb": general(polyopt.Lamb(lr=0.05), engine="fused"),
    "Muon": muon,
    "Prodigy": general(polyopt.Prodigy(d0=1e-2), engine="fused"),
    "MARS": general(polyopt.MARS(lr=0.02), engine="fused"),
    "Shampoo": general(polyopt.Shampoo(lr=0.1, eps=0.1, max_precondition_dim=6)),
    "SOAP": general(polyopt.SOAP(lr=0.02, precondition_frequency=2, max_precondition_dim=5)),
    "a user's rule": general(problems.RowNormalized(), engine="fused"),
    "noise": general(Drawing(), engine="fused"),
    "random sketches": general(Sketching()),
}
USERS_RULES = [problems.RowNormalized, Drawing, Sketching]
ZERO_ARGUMENTS = {
    "NAdam drop-in": {"optimizer_class": polyopt_torch.NAdam, "lr": 0.02},
    "Lamb": {"optimizer_class": polyopt_torch.Optimizer, "rule": polyopt.Lamb(lr=0.05)},
}


def network(seed=0):
    """Its rows divide unevenly, and the last layer leaves rank 1 with empty shards."""
    torch.manual_seed(seed)
    layers = [nn.Conv1d(2, 5, 3), nn.Flatten(), nn.Linear(10, 10), nn.Tanh(), nn.Linear(10, 1)]
    return nn.Sequential(*layers).double()


def fit(model, optimizer, steps, share=slice(None)):
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        batch = torch.randn(16, 2, 4, generator=generator, dtype=torch.float64)[share]
        batch = batch.to(next(model.parameters()).dtype)
        optimizer.zero_grad()
        (model(batch)[:, 0] - batch[:, 0, 0]).square().mean().backward()
        optimizer.step()
    return list(model.parameters())


def load(model, optimizer, path):
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=path)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    fully_shard(model[2], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def gathered(params):
    return [param.detach().full_tensor() for param in params]


def run_ddp(name, share):
    model = nn.parallel.DistributedDataParallel(network(), gradient_as_bucket_view=True)
    return fit(model, OPTIMIZERS[name](model.parameters()), range(STEPS), share)


def run_zero(arguments, share):
    model = nn.parallel.DistributedDataParallel(network())
    first, second = (ZeroRedundancyOptimizer(model.parameters(), **arguments) for _ in range(2))
    fit(model, first, range(HALFWAY), share)
    for rank in range(2):
        first.consolidate_state_dict(rank)
        if rank == dist.get_rank():
            second.load_state_dict(through_a_file(first.state_dict()))
    return fit(model, second, range(HALFWAY, STEPS), share)


def run_fsdp(name, share, folder):
    model = sharded(network())
    optimizer = OPTIMIZERS[name](model.parameters())
    fit(model, optimizer, range(HALFWAY), share)
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=folder / name)
    checkpoint = polyopt_torch.export(model, optimizer)
    if dist.get_rank() == 0:
        checkpoint.save(folder / f"{name}.safetensors")
    outcomes = {"whole": gathered(fit(model, optimizer, range(HALFWAY, STEPS), share))}

    with CommDebugMode() as collectives:
        optimizer.step()
    outcomes["cost"] = optimizer.engines, collectives.get_total_counts()

    model = sharded(network(1))
    optimizer = OPTIMIZERS[name](model.parameters())
    load(model, optimizer, folder / name)
    outcomes["loaded"] = gathered(fit(model, optimizer, range(HALFWAY, STEPS), share))
    polyopt_torch.restore(checkpoint, model, optimizer, rules=USERS_RULES)
    outcomes["restored"] = gathered(fit(model, optimizer, range(HALFWAY, STEPS), share))
    return outcomes


def run_muon_groups(shard, share):
    model = shard(network())
    optimizer = polyopt_torch.Optimizer(polyopt_torch.muon_groups(model), polyopt.Muon(lr=0.02))
    return fit(model, optimizer, range(STEPS), share)


def run_fsdp_with_masters():
    model = sharded(network().bfloat16())
    optimizer = general(polyopt.AdamW(), master_weights=True, engine="fused")(model.parameters())
    params = fit(model, optimizer, range(STEPS))
    return gathered(optimizer.state[param]["master_param"] for param in params)


def run_fsdp_to_eval(share):
    model = sharded(network())
    optimizer = OPTIMIZERS["ScheduleFreeAdamW"](model.parameters())
    params = fit(model, optimizer, range(STEPS), share)
    optimizer.eval()
    return gathered(params)


def run_with_partial_gradients(name, share):
    """Sequence parallelism leaves such gradients on replicated parameters."""
    mesh, model = init_device_mesh("cpu", (2,)), network()
    plain = list(model.parameters())
    params = [nn.Parameter(DTensor.from_local(each.detach(), mesh)) for each in plain]
    optimizer = OPTIMIZERS[name](params)

    def step():
        for param, each in zip(params, plain, strict=True):
            param.grad = DTensor.from_local(each.grad / 2, mesh, [Partial()])
        optimizer.step()

    return fit(model, SimpleNamespace(zero_grad=model.zero_grad, step=step), range(STEPS), share)


def run_clipped(name, share):
    model = sharded(network())
    optimizer = OPTIMIZERS[name](model.parameters())
    optimizer.max_grad_norm = MAX_NORM
    params = gathered(fit(model, optimizer, range(STEPS), share))
    norm = optimizer.grad_norm
    with CommDebugMode() as collectives:
        optimizer.step()
    return params, norm, collectives.get_total_counts()


def run_clipped_in_every_placement(shape, engine):
    """Parameters are sharded, replicated with whole or partial gradients, and plain."""
    mesh, model = init_device_mesh("cpu", shape, mesh_dim_names=("outer", "inner")), network()
    plain, both = list(model.parameters()), [Replicate(), Replicate()]
    ways = [[Replicate(), Shard(0)], both, [Shard(0), Shard(1)], both, [Shard(1), Replicate()]]

    def placed(tensors):
        tensors = [each.detach().clone() for each in tensors]
        return [*map(distribute_tensor, tensors, [mesh] * len(ways), ways), tensors[-1]]

    params = list(map(nn.Parameter, placed(plain)))
    optimizer = polyopt_torch.Optimizer(params, CLIPPED_RULE, max_grad_norm=MAX_NORM, engine=engine)

    def step():
        for param, grad in zip(params, placed(each.grad for each in plain), strict=True):
            param.grad = grad
        params[1].grad = DTensor.from_local(plain[1].grad / 2, mesh, [Partial(), Partial()])
        optimizer.step()
        for param, each in zip(params, plain, strict=True):
            each.data.copy_(param.full_tensor() if isinstance(param, DTensor) else param)

    fit(model, SimpleNamespace(zero_grad=model.zero_grad, step=step), range(STEPS))
    return plain, optimizer.grad_norm


def error_of(run, *arguments):
    try:
        run(*arguments)
    except (RuntimeError, ValueError) as error:
        return str(error)
    return ""


def run_compact(rule, state_dtype, sharded, early=False):
    """Both ranks see all the data, so that averaging changes no gradient."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 33)).bfloat16()
    for each in (model[0], model[2], model) if sharded else ():
        fully_shard(each)

    def build():
        return polyopt_torch.Optimizer(
            model.parameters(), rule, state_dtype=state_dtype, rounding="stochastic"
        )

    optimizer = build()
    for step, x in enumerate(torch.randn(4, 8, 64).bfloat16()):
        with polyopt_torch.step_in_backward(optimizer) if early else contextlib.nullcontext():
            model(x).square().sum().backward()
            optimizer.step()
        optimizer.zero_grad()
        if step == 1:
            saved, optimizer = optimizer.state_dict(), build()
            optimizer.load_state_dict(saved)
    return [(x.full_tensor() if sharded else x).detach() for x in model.parameters()]


def run_compact_shards():
    backward.BUCKET_BYTES = 4096
    return {name: run_compact(*each, sharded=True) for name, each in COMPACT.items()} | {
        "in backward": run_compact(*COMPACT["int8"], sharded=True, early=True),
        "unsharded in backward": error_of(run_compact, *COMPACT["int8"], False, True),
    }


class BySize(polyopt.Rule):
    def update(self, xp, param, grad, state, step):
        return param - xp.sum(grad * grad, axis=0) * xp.sign(grad) / (2 * grad).size, {}


ON_WHOLE_TENSORS = {
    "experts": (polyopt.Muon(lr=0.1, stacked=True), "auto"),
    "caution": (polyopt.AdamW(lr=0.1, cautious=True), "foreach"),
    "size": (BySize(), "eager"),
}


IN_HALF_PRECISION = {
    "on shards": (polyopt.AdamW(), {}),
    "counting on the device": (polyopt.AdamW(), {"capturable": True}),
    "on whole tensors": (polyopt.Muon(), {}),
}


def run_on_tensors(rule, engine="auto", sharded=True, dtype=torch.float32, **settings):
    """Return a stack and a matrix after four steps, with a reload halfway, and the state's keys."""
    mesh, random = init_device_mesh("cpu", (2,)) if sharded else None, torch.Generator()
    random.manual_seed(0)

    def tensors():
        whole = [torch.randn(x, generator=random).to(dtype) for x in [(3, 6, 4), (5, 8)]]
        return [distribute_tensor(x, mesh, [Shard(0)]) if sharded else x for x in whole]

    def build():
        groups = [{"params": params[1:], "rule": polyopt.Lion()}, {"params": params[:1]}]
        return polyopt_torch.Optimizer(groups, rule, engine=engine, **settings)

    params = list(map(nn.Parameter, tensors()))
    optimizer = build()
    for step in range(4):
        for param, grad in zip(params, tensors(), strict=True):
            param.grad = grad
        optimizer.step()
        if step == 1:
            saved, optimizer = optimizer.state_dict(), build()
            optimizer.load_state_dict(saved)
    keys = [sorted(optimizer.state[each]) for each in params]
    return [(x.full_tensor() if sharded else x).detach() for x in params], keys


def on_small_tensors(build, sharded=True, dtype=torch.float32):
    mesh, random = init_device_mesh("cpu", (2,)) if sharded else None, torch.Generator()
    params = []
    for _ in range(20):
        pair = torch.randn(2, 5, 3, generator=random, dtype=dtype)
        value, grad = (distribute_tensor(x, mesh, [Shard(0)]) if sharded else x for x in pair)
        params.append(nn.Parameter(value))
        params[-1].grad = grad
    return build(params), params


def run_complex(sharded=True):
    """Return the first rank's shards."""
    optimizer, params = on_small_tensors(OPTIMIZERS["AdamW"], sharded, torch.complex64)
    optimizer.step()
    optimizer.step()
    return [(x.to_local() if sharded else x.chunk(2)[0]).detach() for x in params]


def first_collectives(name):
    optimizer, _ = on_small_tensors(OPTIMIZERS[name])
    with CommDebugMode() as collectives:
        optimizer.step()
    return collectives.get_total_counts()


def calls_in_a_steady_step(build):
    (optimizer, _), events = on_small_tensors(build), []
    for _ in range(3):
        optimizer.step()
    sys.setprofile(lambda frame, event, _: events.append(event))
    optimizer.step()
    sys.setprofile(None)
    return events.count("call")


def run_compact_replicas(share):
    """Return how each rank's weights moved. Ranks differ in data and in torch's own seed."""
    model = nn.parallel.DistributedDataParallel(nn.Linear(64, 128).bfloat16())
    optimizer = general(polyopt.AdamW(), state_dtype="int8", rounding="stochastic")(
        model.parameters()
    )
    start = model.module.weight.detach().float()
    torch.manual_seed(dist.get_rank())
    for x in torch.randn(4, 8, 64).bfloat16():
        optimizer.zero_grad()
        model(x[share]).square().sum().backward()
        optimizer.step()
    moves = [torch.empty_like(start) for _ in range(2)]
    dist.all_gather(moves, model.module.weight.detach().float() - start)
    return moves


def launch(module, count, folder):
    """Run a module on some ranks, each with its number and the folder as arguments."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "WORLD_SIZE": str(count),
    }
    with contextlib.ExitStack() as stack:
        ranks = [
            subprocess.Popen([sys.executable, module.__file__, str(rank), folder], env=environment)
            for rank in range(count)
        ]
        for process in ranks:
            stack.callback(process.kill)
        assert [process.wait(600) for process in ranks] == [0] * count


def join(rank, folder):
    warnings.simplefilter("ignore", polyopt.FallbackWarning)
    torch.set_num_threads(1)
    count, patience = int(os.environ["WORLD_SIZE"]), datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{folder}/store", patience, count, rank)


def main(rank, folder):
    join(rank, folder)
    share = slice(rank, None, 2)
    outcomes = {
        "ddp": {name: run_ddp(name, share) for name in ("AdamW", "Prodigy")},
        "compact replicas": run_compact_replicas(share),
        "zero": {name: run_zero(each, share) for name, each in ZERO_ARGUMENTS.items()},
        "partial": {name: run_with_partial_gradients(name, share) for name in ("AdamW", "Lamb")},
        "complex": run_complex(),
        "first step": {name: first_collectives(name) for name in ("AdamW", "ScheduleFreeAdamW")},
        "calls": [calls_in_a_steady_step(x) for x in (polyopt_torch.AdamW, torch.optim.AdamW)],
        "clipped": {each: run_clipped_in_every_placement(*each) for each in MESHES},
    }
    if HAS_FSDP2:
        outcomes["clipped fsdp"] = {name: run_clipped(name, share) for name in CLIPPED}
        outcomes["fsdp"] = {name: run_fsdp(name, share, folder) for name in OPTIMIZERS}
        outcomes["muon groups"] = gathered(run_muon_groups(sharded, share))
        outcomes["whole"] = {name: run_on_tensors(*x) for name, x in ON_WHOLE_TENSORS.items()}
        outcomes["half"] = {
            name: run_on_tensors(rule, dtype=torch.bfloat16, **settings)
            for name, (rule, settings) in IN_HALF_PRECISION.items()
        }
        outcomes["compact"] = run_compact_shards()
        outcomes |= {"masters": run_fsdp_with_masters(), "eval": run_fsdp_to_eval(share)}
    if rank == 0:
        torch.save(outcomes, folder / "outcomes.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
