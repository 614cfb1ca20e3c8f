"""The frameworks' own loaders take what is written, and writing streams."""

import errno
import tracemalloc
import zipfile

import numpy as np
import pytest
from format_samples import awkward_arrays, describe, paddle_nested_tree, torch_tree, values

from polyopt.errors import CheckpointError
from polyopt.formats import blocks
from polyopt.formats.arrays import Deferred, Foreign, Named
from polyopt.frameworks.files import read, write

KINDS = ["torch", "paddle", "mindspore", "safetensors"]


@pytest.mark.parametrize("mmap", [False, True])
def test_torch_loads_ours(torch_side, mmap):
    assert torch_side.report[f"mmap={mmap}"] == describe(torch_tree())


def test_torch_maps_ours_aligned_and_tied(torch_side):
    addresses = torch_side.report["addresses"]
    assert addresses["embedding"] == addresses["head"]
    assert {address % 64 for address in addresses.values()} == {0}
    assert zipfile.ZipFile(torch_side.folder / "ours.pt").testzip() is None


def test_safetensors_loads_ours(torch_side):
    assert sorted(torch_side.report["ours.safetensors"][1]) == sorted(describe(awkward_arrays())[1])


def test_paddle_loads_ours(paddle_side):
    named = {name: Named(f"{name}_0", array) for name, array in awkward_arrays().items()}
    assert paddle_side.report["ours.pdparams"] == describe(named)
    assert paddle_side.report["ours.pdopt"] == describe(paddle_nested_tree())


@pytest.mark.parametrize("name", ["ours.ckpt", "ours_sliced.ckpt"])
def test_mindspore_loads_ours(mindspore_side, name):
    expected = awkward_arrays() | {"note": "第三 é", "blank": "", "epoch": np.array(3)}
    assert mindspore_side.report[name] == describe(expected)


def test_mindspore_loads_our_safetensors(mindspore_side):
    expected = {name: array for name, array in awkward_arrays().items() if "bfloat16" not in name}
    assert sorted(mindspore_side.report["ours_ms.safetensors"][1]) == sorted(describe(expected)[1])


@pytest.mark.parametrize("kind", KINDS)
def test_mapped_arrays_go_round_in_order(tmp_path, kind):
    # safetensors puts the widest types first.
    arrays = dict(sorted(awkward_arrays().items(), key=lambda pair: -pair[1].dtype.itemsize))
    write("mindspore", tmp_path / "first", arrays)
    write(kind, tmp_path / "second", read(tmp_path / "first").tree)
    contents = read(tmp_path / "second")
    assert (contents.kind, describe(contents.tree)) == (kind, describe(arrays))


@pytest.mark.parametrize(
    ("kind", "copies"), [("torch", 1), ("paddle", 1), ("mindspore", 2), ("safetensors", 2)]
)
def test_ties_and_progress(tmp_path, kind, copies):
    tied, reported = Deferred((30, 20), "float32", lambda: values(30, 20)), []
    write(kind, tmp_path / "file", {"a": tied, "b": tied}, progress=reported.append)
    tree = read(tmp_path / "file").tree
    assert (tree["a"] is tree["b"]) == (copies == 1)
    assert describe(tree["b"]) == describe(tied)
    assert sum(reported) == copies * 2400


@pytest.mark.parametrize("kind", KINDS)
def test_memory_stays_near_one_tensor(tmp_path, kind):
    def compute():
        return np.ones((512, 512), "float32").T

    tree = {f"w{index}": Deferred((512, 512), "float32", compute) for index in range(24)}
    write(kind, tmp_path / "file", {"warm": values(1)})
    read(tmp_path / "file")
    tracemalloc.start()
    write(kind, tmp_path / "file", tree)
    read(tmp_path / "file")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 5 * 2**20


@pytest.mark.parametrize("seed", range(20))
def test_blocks_are_the_bytes_in_c_order(monkeypatch, seed):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 512)
    random = np.random.default_rng(seed)
    rank = seed % 4 + 1
    array = values(*random.integers(1, (3000, 300, 70, 20)[rank - 1], rank))
    steps = tuple(slice(None, None, step) for step in random.choice([1, 1, 2, -1], rank))
    array = array[steps].transpose(random.permutation(rank))
    assert b"".join(map(bytes, blocks.blocks(array))) == array.tobytes()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("length", [1, 2**20])
def test_a_full_disk_raises_os_error(kind, length):
    with pytest.raises(OSError, match="No space") as caught:
        write(kind, "/dev/full", {"w": values(length)})
    assert caught.value.errno == errno.ENOSPC


@pytest.mark.parametrize(
    ("kind", "value", "error", "words"),
    [
        ("paddle", values(2, dtype="uint16"), CheckpointError, "cannot hold a uint16"),
        ("mindspore", values(2, dtype="complex64"), CheckpointError, "cannot hold a complex64"),
        ("mindspore", values(0), CheckpointError, "means a scalar"),
        ("torch", np.array([None]), CheckpointError, "cannot hold a object"),
        ("safetensors", "text", CheckpointError, "cannot hold a str"),
        ("safetensors", {"nested": 1}, TypeError, "cannot hold a dict"),
        ("torch", Foreign("argparse.Namespace"), TypeError, "cannot hold a Foreign"),
        ("torch", Deferred((2,), "float32", lambda: values(3)), ValueError, "announced as"),
    ],
)
def test_what_a_format_cannot_hold(tmp_path, kind, value, error, words):
    with pytest.raises(error, match=words):
        write(kind, tmp_path / "file", {"w": value})


def test_a_deferred_array_is_rearranged_without_being_made():
    made = []
    deferred = Deferred((2, 6), "float32", lambda: made.append(1) or values(2, 6))
    rearranged = deferred.T.reshape((3, -1)).T
    with pytest.raises(ValueError, match="cannot reshape"):
        deferred.reshape(5)
    assert (rearranged.shape, rearranged.ndim, rearranged.size, made) == ((4, 3), 2, 12, [])
    assert describe(rearranged) == describe(values(2, 6).T.reshape(3, 4).T)


def test_metadata_is_written(tmp_path):
    write("safetensors", tmp_path / "file", {}, {"note": "é"})
    assert read(tmp_path / "file") == ("safetensors", {}, {"note": "é"})
