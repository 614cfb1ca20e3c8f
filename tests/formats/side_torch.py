"""Run as a script: torch saves the files that the tests read, and loads those that they wrote."""

import argparse
import collections
import dataclasses
import enum
import functools
import json
import os
import pathlib
import sys

import ml_dtypes
import numpy as np
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from format_samples import Calls, describe, plain_arrays, values
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor


class Mode(enum.Enum):
    FAST = 1
    SLOW = 2


@dataclasses.dataclass
class Config:
    mode: Mode

    class Inner:
        pass


class Attributes(dict):
    pass


class History(list):
    pass


def tensor(array):
    if array.dtype.name == "bfloat16":
        return torch.tensor(array.astype("float32")).bfloat16()
    return torch.tensor(array)


def as_numpy(tree):
    if isinstance(tree, torch.Tensor):
        if tree.dtype == torch.bfloat16:
            return tree.float().numpy().astype(ml_dtypes.bfloat16)
        return tree.detach().to_dense().numpy()
    if isinstance(tree, dict):
        return {key: as_numpy(value) for key, value in tree.items()}
    return type(tree)(map(as_numpy, tree)) if type(tree) in (list, tuple) else tree


def trained():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5))
    model[1].weight = model[0].weight
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4])
    model(torch.tensor([1, 2])).sum().backward()
    optimizer.step()
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    return model, optimizer, {key: part.state_dict() for key, part in state.items()}


def foreign():
    config = Config(Mode.FAST)
    config.parent, config.buffer = config, torch.ones(2)
    return {
        "weight": tensor(values(2, 3)),
        "args": argparse.Namespace(lr=0.1),
        "config": config,
        "path": pathlib.PurePosixPath("runs"),
        "modes": {Mode.FAST: 1, Mode.SLOW: 2},
        "activation": torch.nn.functional.gelu,
        "partial": functools.partial(max, 1),
        "loss": torch.nn.MSELoss(),
        "version": torch.__version__,
        "dtype": torch.bfloat16,
        "device": torch.device("cuda", 0),
        "attributes": Attributes(depth=2),
        "default": collections.defaultdict(list, seen=[1]),
        "numbers": [np.float32(0.5), np.float64(0.1), np.int64(3), np.bool_(True), np.str_("é")],
        "array": np.asfortranarray(values(2, 3)),
        "objects": np.array([None]),
        "size": torch.Size([2, 3]),
        "set": {3},
        "bytes": b"\xff",
    }


def save_all():
    model, optimizer, run = trained()
    base = tensor(values(4, 6))
    marked = torch.nn.Parameter(base[2])
    marked.note = "kept apart"
    views = {"all": base, "t": base.T, "part": base[1:, ::2], "wide": base[0].expand(3, 6)}
    views |= {"parameter": torch.nn.Parameter(base[1]), "marked": marked, "empty": base[:0]}
    plain = {name: tensor(array) for name, array in plain_arrays().items()}
    whole = run | {"views": views, "plain": plain, "new": base.to(torch.uint16)}
    expected = {}

    def save(name, tree, **options):
        torch.save(tree, name, **options)
        expected[name] = describe(as_numpy(tree))

    for protocol in (2, 3, 4, 5):
        save(f"protocol{protocol}.pt", whole, pickle_protocol=protocol)
        torch.save(foreign(), f"foreign{protocol}.pt", pickle_protocol=protocol)
    save("legacy.pt", whole, _use_new_zipfile_serialization=False)
    torch.save(foreign(), "foreign_legacy.pt", _use_new_zipfile_serialization=False)
    save("misnamed.safetensors", whole)
    save("small.pt", run)
    save("small_legacy.pt", run, _use_new_zipfile_serialization=False)
    torch.serialization.set_crc32_options(False)
    save("unsummed.pt", run)
    torch.serialization.set_crc32_options(True)
    rare = [Config.Inner(), History([1, base]), collections.deque([2]), os.stat(".")]
    torch.save(rare, "rare.pt")

    table = torch.nn.Embedding(6, 2, sparse=True)
    sparse = torch.optim.SGD(table.parameters(), momentum=0.9)
    for rows in ([1, 4, 1], [4, 5]):
        sparse.zero_grad()
        table(torch.tensor(rows)).sum().backward()
        sparse.step()
    save("sparse.pt", sparse.state_dict())

    safetensors.torch.save_file(plain, "plain.safetensors", {"format": "pt"})
    expected["plain.safetensors"] = describe(as_numpy(plain))

    torch.save(model, "module.pt")
    torch.save(model, "module_legacy.pt", _use_new_zipfile_serialization=False)
    torch.save({"model": model, "epoch": 1}, "nested_module.pt")
    torch.save(optimizer, "whole_optimizer.pt")
    torch.jit.save(torch.jit.trace(model, torch.tensor([1])), "script.pt")
    torch.save({"w": base, "x": Calls(os.mkdir, "ran")}, "code.pt")
    torch.save({"w": base, "x": Calls(bytearray, 2**40)}, "allocation.pt")
    torch.save({"w": torch.empty(2, device="meta")}, "meta.pt")
    torch.save({"w": base.to_sparse_csr()}, "csr.pt")
    torch.save({"w": torch.zeros(1).expand(2**40)}, "vast.pt")
    nothing = torch.zeros(1, 0, dtype=torch.int64)
    torch.save({"w": torch.sparse_coo_tensor(nothing, [], [2**40])}, "vast_sparse.pt")

    torch.serialization.register_package(0, lambda _: "cuda:1", lambda *_: None)
    save("cuda.pt", whole)
    return expected


def save_distributed(rank):
    torch.distributed.init_process_group("gloo", f"file://{os.getcwd()}/store", None, 2, rank)
    mesh = init_device_mesh("cpu", (2,))
    whole = {
        "rows": tensor(values(5, 3)),
        "columns": tensor(values(3, 5, dtype="bfloat16")),
        "even": tensor(values(4, 2)),
        "one_row": tensor(values(1, 4)),
    }
    axes = {"rows": 0, "columns": 1, "even": 0, "one_row": 0}
    model = {name: distribute_tensor(whole[name], mesh, [Shard(axes[name])]) for name in whole}
    rest = {
        "optimizer": {
            "state": {"0.weight": {"step": torch.tensor(3.0), "exp_avg": tensor(values(2, 3))}},
            "param_groups": [{"lr": 0.1, "betas": (0.9, 0.99), "fused": None, "params": ["0.w"]}],
        },
        "empty": torch.zeros(0, 2),
        "epoch": 4,
    }
    dcp.save({"model": model, **rest}, checkpoint_id="distributed")
    dcp.save({"w": whole["rows"], "x": Calls(os.mkdir, "ran")}, checkpoint_id="distributed_code")
    torch.distributed.destroy_process_group()
    return {"distributed": describe(as_numpy({"model": whole, **rest}))}


def load_all():
    loaded = {"ours.safetensors": safetensors.torch.load_file("ours.safetensors")}
    for mmap in (False, True):
        loaded[f"mmap={mmap}"] = tree = torch.load("ours.pt", weights_only=True, mmap=mmap)
    report = {name: describe(as_numpy(value)) for name, value in loaded.items()}
    return report | {"addresses": {key: value.data_ptr() for key, value in tree["model"].items()}}


if __name__ == "__main__":
    child = os.fork()  # The second rank, without a second import of torch.
    report = save_distributed(rank=int(child == 0))
    if child == 0:
        os._exit(0)
    os.waitpid(child, 0)
    pathlib.Path(sys.argv[1]).write_text(json.dumps(report | load_all() | save_all()))
