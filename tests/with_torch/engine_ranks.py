"""One rank of a job under sharding engines. `RANK COUNT FOLDER CASES` runs it.

Each case is an engine and an optimizer. It trains, is saved halfway with the engine's own
checkpoints, and goes on from those too. All ranks see all the data, so that averaging changes no
gradient and the optimizer is all that can differ from one process.
"""

import contextlib
import datetime
import gc
import json
import sys
import warnings
import weakref
from pathlib import Path

import torch
import torch.distributed as dist
from engine_optimizers import ADAMW, OPTIMIZERS, chain, chosen, clipped_drop_in, general
from engines import ENGINES, HALFWAY, OFFLOAD, STEPS, Alone, import_deepspeed, network
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves

import polyopt
import polyopt_torch
from polyopt.runtime import owners


def gap(found, expected, start=None):
    """Return the largest gap of any tensor, over the distance that it moved or its size."""
    gaps = [0.0]
    for one, other, first in zip(found, expected, start or [0] * len(found), strict=True):
        one, other = one.double().reshape(other.shape), other.double()
        gaps.append(((one - other).norm() / (other - first).norm().clamp(min=1e-30)).item())
    return float(torch.tensor(gaps).max())


@contextlib.contextmanager
def counting_collectives():
    """Count those that polyopt makes."""
    calls, peers = [], polyopt_torch.peers.GroupPeers
    before = {name: getattr(peers, name) for name in ("add_up", "exchange")}
    for name, method in before.items():
        setattr(peers, name, lambda *x, method=method: (calls.append(1), method(*x))[1])
    yield calls
    for name, method in before.items():
        setattr(peers, name, method)


def held_bytes(optimizer):
    tensors = filter(torch.is_tensor, tree_leaves(list(optimizer.state.values())))
    return sum((x.to_local() if isinstance(x, DTensor) else x).nbytes for x in tensors) + 1


def run(engine, name, folder):
    cls, make = ENGINES[engine], OPTIMIZERS[name]
    first = cls(make, folder)
    alone = first.reference(make)
    start = alone.weights()
    alone.train(range(STEPS))
    first.train(range(HALFWAY))
    first.save()
    first.train(range(HALFWAY, STEPS - 1))
    with counting_collectives() as calls:
        first.train([STEPS - 1])
    second = cls(make, folder, seed=1)
    second.load(first)
    second.train(range(HALFWAY, STEPS))
    if name == "schedule-free":
        for each in (alone, first, second):
            each.eval()
    weights, pairs = first.weights(), zip(first.state(), alone.state(), strict=True)
    pairs = [(found[key], expected[key]) for found, expected in pairs for key in found]
    return {
        "weights": gap(weights, alone.weights(), start),
        "state": gap([x for x, _ in pairs], [x for _, x in pairs]),
        "compared": len(pairs),
        "resumed": gap(second.weights(), weights, start),
        "collectives": len(calls) / (STEPS if engine == "Trainer" else 1),
        "share": held_bytes(getattr(first.optimizer, "optim", first.optimizer))
        / held_bytes(alone.optimizer),
    }


def logged(engine, name, folder):
    """Measure every other step, and compare what is logged with the values of one process."""
    own = ENGINES[engine](OPTIMIZERS[name], folder)
    alone = own.reference(OPTIMIZERS[name])
    start, logs = alone.weights(), []
    for each in (own, alone):
        optimizer = getattr(each.optimizer, "optim", each.optimizer)
        logs.append([])
        for step in range(5):
            optimizer.track_update_norm = step % 2 == 1
            each.train([step])
            logs[-1] += [optimizer.update_norm or 0.0, optimizer.effective_lr or 0.0]
    return {"weights": gap(own.weights(), alone.weights(), start), "logs": logs}


def into_int8(folder, from_blocks):
    """Load flat float32 state, or the flat blocks that version 0.1 kept, as each piece's int8."""
    first = ENGINES["ZeRO 2"](general(ADAMW), folder)
    start = first.weights()
    first.train(range(HALFWAY))
    first.save()
    first.train(range(HALFWAY, STEPS))
    if from_blocks:  # An optimizer that knows nothing of ZeRO takes a partition for a parameter.
        (path,) = folder.glob(f"*/zero_pp_rank_{dist.get_rank()}_*_optim_states.pt")
        saved = torch.load(path, weights_only=False)
        groups = [
            {"params": [x["params"][0].detach().clone()]} for x in first.optimizer.param_groups
        ]
        flat = OPTIMIZERS["int8"](groups)
        flat.load_state_dict(saved["optimizer_state_dict"]["base_optimizer_state"])
        saved["optimizer_state_dict"]["base_optimizer_state"] = flat.state_dict()
        assert flat.state_dict()["state"][0]["exp_avg"].dtype == torch.int8
        torch.save(saved, path)
        dist.barrier()
    second = ENGINES["ZeRO 2"](OPTIMIZERS["int8"], folder, seed=1)
    second.load(first)
    second.train(range(HALFWAY, STEPS))
    share = held_bytes(second.optimizer) / held_bytes(first.optimizer)
    return {"weights": gap(second.weights(), first.weights(), start), "share": share}


def out_of_int8(run):
    """Take two steps with int8 state, and ask for float32."""
    run.train(range(2))
    for group in run.optimizer.param_groups:
        group["state_dtype"] = "float32"


def pieces_into_int8(folder):
    make = general(ADAMW, master_weights=True)
    own = type("Half", (ENGINES["FSDP1"],), {"dtype": torch.bfloat16})(make, folder)
    alone = own.reference(make)
    start = alone.weights()
    for each in (own, alone):
        each.train(range(2))
        for group in each.optimizer.param_groups:
            group["state_dtype"] = "int8"
        each.train(range(2, 5))
    return {"weights": gap(own.weights(), alone.weights(), start)}


def shards_out_of_int8(folder):
    own = ENGINES["columns"](OPTIMIZERS["int8"], folder)
    alone = own.reference(OPTIMIZERS["int8"])
    start = alone.weights()
    for each in (own, alone):
        out_of_int8(each)
        each.train([2])
    return {"weights": gap(own.weights(), alone.weights(), start)}


def momentum_turned_on(folder):
    make = general(polyopt.SGD(lr=0.1), state_dtype="bfloat16")
    own = ENGINES["FSDP1"](make, folder)
    alone = own.reference(make)
    start = alone.weights()
    for each in (own, alone):
        each.train(range(2))
        each.optimizer.set(momentum=0.9)
        each.train(range(2, 4))
    return {"weights": gap(own.weights(), alone.weights(), start)}


def in_a_chain(engine, folder):
    own = ENGINES[engine](chain(), folder)
    alone = own.reference(chain())
    start = alone.weights()
    for each in (own, alone):
        each.train(range(HALFWAY))
        each.eval()
    return {"weights": gap(own.weights(), alone.weights(), start)}


def left_after(letting_go, folder):
    """Count the state tensors that stay alive until the garbage collector runs."""
    own = ENGINES["FSDP1"](OPTIMIZERS["int8 Muon"], folder)
    own.train(range(2))
    leaves = tree_leaves(list(own.optimizer.state.values()))
    arrays = [weakref.ref(x) for x in leaves if torch.is_tensor(x) and x.ndim]
    del leaves
    gc.collect()
    gc.disable()
    letting_go(own)
    left = sum(each() is not None for each in arrays)
    gc.enable()
    return {"held": len(arrays), "left": left}


def refusal_of(action, weights):
    before = weights()
    try:
        action()
    except (RuntimeError, ValueError) as refusal:
        return {"message": str(refusal), "moved": gap(weights(), before)}
    return None


def one_optimizer_for_each_stage(folder):
    from torch.distributed.pipelining import PipelineStage

    model, rank = [nn.Linear(2, 2) for _ in range(2)], dist.get_rank()
    stages = [PipelineStage(x, rank + 2 * at, 4, torch.device("cpu")) for at, x in enumerate(model)]
    optimizer = OPTIMIZERS["Prodigy"](model[0].parameters())
    model[0](torch.ones(2)).sum().backward()
    return refusal_of(optimizer.step, lambda: [stages[0].submod.weight.detach().clone()])


def in_deepspeeds_pipeline(folder):
    layers = [nn.Linear(2, 2) for _ in range(2)]
    library = import_deepspeed()
    library.init_distributed()
    model = library.PipelineModule(layers, num_stages=2, loss_fn=nn.functional.mse_loss)
    optimizer = clipped_drop_in(model.parameters())
    layers[dist.get_rank()](torch.ones(2)).sum().backward()
    return refusal_of(optimizer.step, lambda: [x.detach().clone() for x in model.parameters()])


def exported_in_pieces(folder):
    own = ENGINES["FSDP1"](OPTIMIZERS["Lamb"], folder)
    own.train([0])
    return refusal_of(lambda: polyopt_torch.export(own.model, own.optimizer), own.weights)


def clipped_in_a_chain(folder):
    own = ENGINES["ZeRO 3"](chain(max_grad_norm=0.05), folder)
    return refusal_of(lambda: own.train([0]), own.weights)


def measured_in_a_chain(folder):
    own = ENGINES["ZeRO 3"](chain(), folder)
    own.optimizer.optimizers[0].track_update_norm = True
    return refusal_of(lambda: own.train([0]), own.weights)


def pieces_out_of_int8(folder):
    own = ENGINES["ZeRO 3"](OPTIMIZERS["int8"], folder)
    out_of_int8(own)
    return refusal_of(lambda: own.train([2]), own.weights)


def refusal_to_build(build):
    model = network()
    return refusal_of(
        lambda: build(model), lambda: [x.detach().clone() for x in model.parameters()]
    )


def adagrad_under_zero(folder):
    make = chosen(polyopt_torch.Adagrad, max_grad_norm=0.05)
    own = ENGINES["ZeRO 2"].__new__(ENGINES["ZeRO 2"])
    own.model, own.shapes = network(), None
    return refusal_of(lambda: own.start(make), lambda: Alone.weights(own))


def offloaded_by_accelerate(folder):
    import accelerate

    import_deepspeed()
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 2} | OFFLOAD}
    plugin = accelerate.DeepSpeedPlugin(hf_ds_config=config)
    prepare = accelerate.Accelerator(deepspeed_plugin=plugin).prepare
    return refusal_to_build(lambda model: prepare(model, polyopt_torch.Lion(model.parameters())))


def muon_under_redundancy(folder):
    cls = polyopt_torch.MuonWithAdamW
    return refusal_to_build(lambda model: ZeroRedundancyOptimizer(model.parameters(), cls, lr=0.01))


def muon_groups_under_redundancy(folder):
    runs = []
    for build in (ZeroRedundancyOptimizer, lambda groups, cls, **more: cls(groups, **more)):
        run = Alone(OPTIMIZERS["Muon"], folder)
        groups, start = polyopt_torch.muon_groups(run.model), run.weights()
        run.optimizer = build(groups, polyopt_torch.Optimizer, rule="muon", lr=0.02)
        run.first_lrs = [0.02] * len(groups)
        run.train(range(HALFWAY))
        runs.append(run.weights())
    return {"weights": gap(*runs, start)}


OTHERS = {
    "replaced Adagrad": adagrad_under_zero,
    "replaced for offload": offloaded_by_accelerate,
    "divided groups": muon_under_redundancy,
    "muon_groups": muon_groups_under_redundancy,
    "pieces into int8": pieces_into_int8,
    "pieces out of int8": pieces_out_of_int8,
    "shards out of int8": shards_out_of_int8,
    "momentum turned on": momentum_turned_on,
    "cleared": lambda folder: left_after(lambda own: own.optimizer.state.clear(), folder),
    "deleted": lambda folder: left_after(lambda own: delattr(own, "optimizer"), folder),
    "chain in stage 2": lambda folder: in_a_chain("ZeRO 2", folder),
    "chain in stage 3": lambda folder: in_a_chain("ZeRO 3", folder),
    "clipped chain": clipped_in_a_chain,
    "measured chain": measured_in_a_chain,
    "from float32": lambda folder: into_int8(folder, False),
    "from blocks": lambda folder: into_int8(folder, True),
    "stages apart": one_optimizer_for_each_stage,
    "pipeline": in_deepspeeds_pipeline,
    "export": exported_in_pieces,
}


def main(rank, count, folder, cases):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    store, patience = f"file://{folder}/store", datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", store, patience, world_size=count, rank=rank)
    usual, found = owners.BUCKET_BYTES, []
    for number, (engine, name) in enumerate(cases):
        # These take several buckets, and one matrix is larger than a bucket.
        owners.BUCKET_BYTES = 100_000 if name in ("SOAP", "clipped Muon") else usual
        own = folder / str(number)
        if name.startswith("logged "):
            found.append(logged(engine, name.removeprefix("logged "), own))
        else:
            found.append(OTHERS[name](own) if name in OTHERS else run(engine, name, own))
        (folder / f"{rank}.json").write_text(json.dumps(found))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]), json.loads(sys.argv[4]))
