"""Files that the frameworks saved come back as what was saved."""

import json
import mmap
import pickle
import shutil
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from format_samples import describe, plain_arrays, values

from polyopt.formats.arrays import Deferred, Foreign
from polyopt.frameworks.files import read, write

WHOLE = [*(f"protocol{n}.pt" for n in (2, 3, 4, 5)), "legacy.pt", "cuda.pt", "misnamed.safetensors"]


def is_mapped(array):
    owner = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return isinstance(owner, mmap.mmap)


@pytest.mark.parametrize("name", [*WHOLE, "unsummed.pt", "sparse.pt"])
def test_torch_files(torch_side, name):
    kind, tree, metadata = read(torch_side.folder / name)
    assert (kind, metadata) == ("torch", {})
    assert describe(tree) == torch_side.report[name]


@pytest.mark.parametrize("name", WHOLE)
def test_tied_tensors_are_one_read_only_array(torch_side, name):
    tree = read(torch_side.folder / name).tree
    assert tree["model"]["0.weight"] is tree["model"]["1.weight"]
    assert not any(array.flags.writeable for array in (tree["plain"] | tree["views"]).values())


def test_the_cuda_file_is_tagged_cuda(torch_side):
    assert b"cuda:1" in (torch_side.folder / "cuda.pt").read_bytes()


@pytest.mark.parametrize("suffix", [2, 3, 4, 5, "_legacy"])
def test_foreign_objects_are_inert(torch_side, suffix):
    expected = {
        "weight": values(2, 3),
        "args": Foreign("argparse.Namespace"),
        "config": Foreign("__main__.Config"),
        "path": Foreign("pathlib.PurePosixPath"),
        "modes": {Foreign("__main__.Mode"): 1, (Foreign("__main__.Mode"), 1): 2},
        "activation": Foreign("torch._C._nn.gelu"),
        "partial": Foreign("functools.partial"),
        "loss": Foreign("torch.nn.modules.loss.MSELoss"),
        "version": Foreign("torch.torch_version.TorchVersion"),
        "dtype": Foreign("torch.bfloat16"),
        "device": Foreign("torch.device"),
        "attributes": {"depth": 2},
        "default": {"seen": [1]},
        "numbers": [0.5, 0.1, 3, True, "é"],
        "array": values(2, 3),
        "objects": Foreign("numpy.ndarray"),
        "size": (2, 3),
        "set": [3],
        "bytes": b"\xff",
    }
    assert describe(read(torch_side.folder / f"foreign{suffix}.pt").tree) == describe(expected)


def test_objects_that_torchs_loader_cannot_make(torch_side):
    expected = [Foreign("__main__.Config.Inner"), [1, values(4, 6)], [2], Foreign("os.stat_result")]
    assert describe(read(torch_side.folder / "rare.pt").tree) == describe(expected)


def test_distributed_folder(torch_side):
    kind, tree, _ = read(torch_side.folder / "distributed")
    assert kind == "distributed"
    assert describe(tree) == torch_side.report["distributed"]
    assert all(isinstance(x, Deferred) or is_mapped(x) for x in tree["model"].values())


def test_safetensors(torch_side):
    kind, tree, metadata = read(torch_side.folder / "plain.safetensors")
    assert (kind, metadata) == ("safetensors", {"format": "pt"})
    assert sorted(describe(tree)[1]) == sorted(torch_side.report["plain.safetensors"][1])


@pytest.mark.parametrize("kind", ["safetensors", "torch"])
def test_an_index_joins_its_shards_in_their_order(tmp_path, kind):
    first, second = {"z": values(2), "b": values(3)}, {"a": values(2, 2)}
    write(kind, tmp_path / "blob", first)
    (tmp_path / "model-1").symlink_to(tmp_path / "blob")
    write(kind, tmp_path / "model-2", second)
    places = {"a": "model-2", "b": "model-1", "z": "model-1"}
    (tmp_path / "model.index.json").write_text(json.dumps({"weight_map": places}, indent=2))
    contents = read(tmp_path / "model.index.json")
    assert (contents.kind, describe(contents.tree)) == (kind, describe(first | second))


@pytest.mark.parametrize(
    "name",
    [
        *(f"flat{protocol}.pdparams" for protocol in (2, 3, 4)),
        *(f"nested{protocol}.pd" for protocol in (2, 3, 4)),
        *("adamw.pdopt", "masters.pdopt", "split.pdparams", "dense.pd"),
    ],
)
def test_paddle_files(paddle_side, name):
    kind, tree, _ = read(paddle_side.folder / name)
    assert kind == "paddle"
    assert describe(tree) == paddle_side.report[name]


def test_a_tensor_that_paddle_stored_once_is_one_array(paddle_side):
    tree = read(paddle_side.folder / "nested4.pd").tree
    assert tree["tied"].array is tree["model"]["weight"].array


@pytest.mark.parametrize(
    ("name", "mark", "count"),
    [("paddle/split.pdparams", b"first@@.2", 1), ("mindspore/sliced.ckpt", b".weight", 8)],
)
def test_the_split_files_are_split(saved, name, mark, count):
    assert saved(name).read_bytes().count(mark) == count


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_numpy_pickles(tmp_path, protocol):
    tree = {
        "fortran": np.asfortranarray(values(2, 3)),
        "permuted": values(2, 3, 4).transpose(1, 2, 0),
        "big_endian": values(3).astype(">f8"),
        "bfloat16": values(3).astype(ml_dtypes.bfloat16),
        "empty": values(0, 2),
        "long": values(3000),
        "text": "é" * 5000,
    }
    (tmp_path / "file").write_bytes(pickle.dumps(tree, protocol))
    assert describe(read(tmp_path / "file").tree) == describe(tree)


@pytest.mark.parametrize("module", [b"numpy.core.", b"numpy._core."])
def test_pickles_of_numpy_1_and_2(tmp_path, module):
    data = pickle.dumps({"array": values(2), "scalar": np.float32(2)}, protocol=3)
    data = data.replace(b"numpy._core.", module).replace(b"numpy.core.", module)
    (tmp_path / "file").write_bytes(data)
    assert describe(read(tmp_path / "file").tree) == describe({"array": values(2), "scalar": 2.0})


@pytest.mark.parametrize("name", ["plain.ckpt", "summed.ckpt", "sliced.ckpt"])
def test_mindspore_files(mindspore_side, name):
    extras = {"epoch": np.array(3), "rate": np.array(0.5, "float32"), "done": np.array(True)}
    extras |= {"note": "第三 é", "blank": ""}
    kind, tree, _ = read(mindspore_side.folder / name)
    assert kind == "mindspore"
    assert describe(tree) == describe(plain_arrays() | extras)


def test_mindspore_safetensors(mindspore_side):
    expected = plain_arrays() | {"step": np.array(5)}
    del expected["bfloat16"]
    kind, tree, metadata = read(mindspore_side.folder / "ms.safetensors")
    assert (kind, sorted(metadata)) == ("mindspore", ["crc_num", "format"])
    assert sorted(describe(tree)[1]) == sorted(describe(expected)[1])


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("paddle/flat4.pdparams", "paddle"),
        ("mindspore/plain.ckpt", "mindspore"),
        ("mindspore/sliced.ckpt", "mindspore"),
        ("torch/plain.safetensors", "safetensors"),
    ],
)
def test_arrays_are_mapped_whatever_the_suffix(saved, tmp_path, name, kind):
    contents = read(shutil.copy(saved(name), tmp_path / "model.pt"))
    array = contents.tree["层.weight"]
    assert (contents.kind, is_mapped(array), array.flags.writeable) == (kind, True, False)


def test_no_file_needs_a_framework(saved, tmp_path):
    script = """
import sys
sys.modules.update(torch=None, paddle=None, mindspore=None)
from polyopt.frameworks.files import read, write
for path in sys.argv[2:]:
    write("torch", sys.argv[1], read(path).tree)
    assert read(sys.argv[1]).tree.keys() == read(path).tree.keys()
"""
    names = ["paddle/flat4.pdparams", "mindspore/plain.ckpt", "torch/distributed", "torch/small.pt"]
    subprocess.run(
        [sys.executable, "-c", script, tmp_path / "out.pt", *map(saved, names)], check=True
    )
