"""A file that cannot be read gets one line with its name, the cause and a remedy."""

import argparse
import gzip
import io
import json
import os
import pickle
import shutil
import struct
import subprocess
import tarfile
import zipfile

import pytest
from format_samples import Calls, values

from polyopt.errors import CheckpointError
from polyopt.formats import pickle_parser
from polyopt.frameworks.files import read, write


def refusal(path):
    with pytest.raises(CheckpointError) as caught:
        read(path)
    message = str(caught.value)
    assert message.startswith(repr(str(path))[:-1])
    assert message.isprintable()
    return message[len(repr(str(path))) :]


def zipped(records, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", compression) as archive:
        for name, data in records.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def tarred():
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("model.pt"))
    return buffer.getvalue()


def safetensors(header, body=b""):
    text = header.encode() if isinstance(header, str) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + body


def entry(dtype, shape, length):
    return {"w": {"dtype": dtype, "shape": shape, "data_offsets": [0, length]}}


def ckpt(tensor, field=b"\x12"):
    record = b"\x0a\x01w" + field + bytes([len(tensor)]) + tensor
    return b"\x0a" + bytes([len(record)]) + record


EMPTY_ENTRY = json.dumps(entry("U8", [0], 0)["w"])
ONE_BYTE = b"\x12\x04Int8\x1a\x01\x07"
FILES = {
    "is empty": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n",
    "web page": b"\n\n<!DOCTYPE html><html>Sign in</html>",
    "gzip": gzip.compress(b"weights"),
    "tar archive": tarred(),
    "not one that torch.save wrote": zipped({"run/model.pt": b""}),
    "compressed after torch": zipped({"a/data.pkl": b"\x80\x02}."}, zipfile.ZIP_DEFLATED),
    "big-endian": zipped({"a/data.pkl": b"\x80\x02}.", "a/byteorder": b"big"}),
    "repeats a name": zipped({"a/data.pkl": b"\x80\x02}.", "a/DATA.PKL": b"\x80\x02]."}),
    "is encrypted": b"Salted__" + bytes(range(64)),
    "nothing but zeros": bytes(4096),
    "is not a PyTorch, Paddle": b"step,loss\n1,2.5\n",
    "no index of shards": b'{"model_type": "gpt2"}',
    "text pickle": pickle.dumps(Calls(os.getcwd), protocol=0),
    "pickled 'argparse.Namespace'": pickle.dumps(argparse.Namespace()),
    "follow the end": pickle.dumps({}) * 2,
    "declares 1,099,511,627,776 bytes": b"\x80\x04\x8e" + struct.pack("<Q", 2**40),
    "needs 24 bytes, but has 12": pickle.dumps(values(3), 3).replace(b"K\x03\x85", b"K\x06\x85"),
    "bytes of header": struct.pack("<Q", 2**31) + b"{}",
    "invalid shape, data type, or offset": safetensors(entry("F32", [2**40], 4), bytes(4)),
    "'F8_E8M0', a type": safetensors(entry("F8_E8M0", [1], 1), bytes(1)),
    "header repeats": safetensors(f'{{"w": {EMPTY_ENTRY}, "w": {EMPTY_ENTRY}}}'),
    "needs 34,359,738,368 bytes": ckpt(b"\x08\x80\x80\x80\x80\x80\x01" + ONE_BYTE),
    "32 axes": ckpt(b"\x08\x01" * 33 + ONE_BYTE),
    "'Int4', a type": ckpt(ONE_BYTE.replace(b"Int8", b"Int4")),
    "MapParameter": ckpt(b"", field=b"\x1a"),
    "'w' twice": ckpt(ONE_BYTE) + ckpt(ONE_BYTE).replace(b"w", b"v") + ckpt(ONE_BYTE),
}


@pytest.mark.parametrize("words", FILES)
def test_other_files(tmp_path, words):
    path = tmp_path / "odd\x1b[2J\nname.pt"
    path.write_bytes(FILES[words])
    assert words in refusal(path)


@pytest.mark.parametrize(
    ("make", "words"),
    [(str, "No such file"), (os.mkdir, "folder without"), (os.mkfifo, "not a regular file")],
)
def test_paths_that_are_no_files(tmp_path, make, words):
    make(tmp_path / "path")
    assert words in refusal(tmp_path / "path")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("torch/module.pt", "whole pickled 'torch.nn.modules.container.Sequential'"),
        ("torch/module_legacy.pt", "whole pickled"),
        ("torch/nested_module.pt", "whole pickled"),
        ("torch/whole_optimizer.pt", "whole pickled 'torch.optim.adamw.AdamW'"),
        ("torch/script.pt", "TorchScript"),
        ("torch/code.pt", "carries code: loading it would use 'posix.mkdir'"),
        ("torch/distributed_code", "carries code"),
        ("torch/distributed/__0_0.distcp", "Give the folder"),
        ("torch/allocation.pt", "where bytes belong"),
        ("torch/meta.pt", "meta_tensor"),
        ("torch/csr.pt", "compressed sparse"),
        ("torch/vast.pt", "bytes of tensors"),
        ("torch/vast_sparse.pt", "bytes of tensors"),
        ("mindspore/AES-GCM.ckpt", "encrypted by MindSpore"),
        ("mindspore/AES-CBC.ckpt", "encrypted by MindSpore"),
    ],
)
def test_files_from_the_frameworks(saved, name, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert words in refusal(saved(name))
    assert not os.listdir()


def as_torch(pickled):
    return zipped({"archive/data.pkl": pickled, "archive/version": b"3\n"})


@pytest.mark.parametrize("wrap", [bytes, as_torch])
@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize(
    "call",
    [
        Calls(os.system, "touch ran"),
        Calls(subprocess.run, ["touch", "ran"]),
        Calls(eval, "open('ran', 'w')"),
        Calls(eval, "data", {"data": "open('ran', 'w')"}),
        Calls(exec, "open('ran', 'w')"),
        Calls(open, "ran", "w"),
        Calls(list, Calls(map, eval, ["open('ran', 'w')"])),
        Calls(pickle.loads, b""),
    ],
)
def test_code_is_refused_and_not_run(tmp_path, monkeypatch, wrap, protocol, call):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").write_bytes(wrap(pickle.dumps({"extra": call}, protocol)))
    assert "carries code" in refusal(tmp_path / "file")
    assert os.listdir() == ["file"]


@pytest.mark.parametrize("wrap", [bytes, as_torch])
def test_an_unknown_function_is_neither_imported_nor_called(tmp_path, monkeypatch, wrap):
    (tmp_path / "local_tool.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "file").write_bytes(wrap(b"\x80\x02]clocal_tool\nrun\n)Ra."))
    assert [value.name for value in read(tmp_path / "file").tree] == ["local_tool.run"]


DOUBLED = b")" + b"q\x00h\x00\x86" * 60  # Sixty tuples, each holding the last one twice.
PICKLES = {
    "contains itself": b"]q\x00h\x00a",
    "levels of nesting": b")" + b"\x85" * 100_000,
    "64 levels": b"()" + b"\x85" * 40 + b"q\x00h\x00" + b"\x85" * 40 + b"t",
    "5,000,000 values": DOUBLED,
    "parts in a dictionary key": b"}" + DOUBLED + b"Ns",
    "64 parts": b"})" + b"\x85" * 100_000 + b"Ns",
    "bits in a dictionary key": b"}\x8a\x10" + b"\x01" * 16 + b"Ns",
    "classes and functions": b"(" + b"".join(b"cm\nf%d\n" % n for n in range(1001)) + b"t",
}


@pytest.mark.parametrize("wrap", [bytes, as_torch])
@pytest.mark.parametrize("words", PICKLES)
def test_pickles_past_the_limits(tmp_path, wrap, words):
    (tmp_path / "file").write_bytes(wrap(b"\x80\x02" + PICKLES[words] + b"."))
    assert words in refusal(tmp_path / "file")


def test_the_limit_on_instructions(tmp_path, monkeypatch):
    monkeypatch.setattr(pickle_parser, "MAX_INSTRUCTIONS", 100)
    (tmp_path / "file").write_bytes(pickle.dumps(list(range(100))))
    assert "100 pickle instructions" in refusal(tmp_path / "file")


@pytest.mark.parametrize(
    ("record", "change"),
    [
        ("archive/data/0", lambda data: data[:-4]),
        ("archive/data.pkl", lambda data: data.replace(b"(J\x07\0\0\0t", b"(J\x08\0\0\0t")),
    ],
)
def test_a_tensor_never_reaches_past_its_storage(tmp_path, record, change):
    write("torch", tmp_path / "file", {"a": values(7), "b": values(9)})
    with zipfile.ZipFile(tmp_path / "file") as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    (tmp_path / "file").write_bytes(zipped(records | {record: change(records[record])}))
    assert "does not fit its" in refusal(tmp_path / "file")


@pytest.mark.parametrize(
    "name",
    [
        "torch/protocol2.pt",
        "mindspore/summed.ckpt",
        "mindspore/ours.ckpt",
        "mindspore/ms.safetensors",
    ],
)
def test_a_changed_number_fails_its_checksum(saved, tmp_path, name):
    data = saved(name).read_bytes()
    changed = data.replace(values(40, 50).tobytes(), (-values(40, 50)).tobytes())
    (tmp_path / "file").write_bytes(changed)
    assert "checksum" in refusal(tmp_path / "file")


@pytest.mark.parametrize(
    ("places", "words"),
    [
        ({"w": "../outside"}, "outside its folder"),
        ({"w": "/outside"}, "outside its folder"),
        ({"w": "absent"}, "lacks its shard 'absent'"),
        ({"w": "shard", "v": "shard"}, "disagree about 'v'"),
        ({"v": "shard"}, "disagree about 'v'"),
    ],
)
def test_indexes_that_do_not_fit_their_shards(tmp_path, places, words):
    (tmp_path / "run").mkdir()
    for path in (tmp_path / "outside", tmp_path / "run/shard"):
        write("safetensors", path, {"w": values(2)})
    (tmp_path / "run/model.index.json").write_text(json.dumps({"weight_map": places}))
    assert words in refusal(tmp_path / "run/model.index.json")


def drop_piece(metadata):
    metadata.state_dict_metadata["model.rows"].chunks.pop()


def repeat_piece(metadata):
    chunks = metadata.state_dict_metadata["model.even"].chunks
    chunks[1] = chunks[0]


def move_shards(path):
    def move(metadata):
        for place in metadata.storage_data.values():
            place.relative_path = path

    return move


def misplace(path):
    return lambda metadata: metadata.planner_data.update(epoch=path)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (drop_piece, "do not add up"),
        (repeat_piece, "overlap"),
        (move_shards("../__0_0.distcp"), "outside its folder"),
        (move_shards("__2_0.distcp"), "lacks its shard"),
        (misplace(("model", "rows")), "place of another"),
        (misplace(("model", "rows", "inside")), "no place"),
        (misplace(("list", 2**40)), "5,000,000 values"),
    ],
)
def test_distributed_metadata_that_does_not_fit(torch_side, tmp_path, change, words):
    folder = shutil.copytree(torch_side.folder / "distributed", tmp_path / "copy")
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    change(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    assert words in refusal(folder)


def test_no_room_to_join_slices(mindspore_side, monkeypatch):
    monkeypatch.setattr("tempfile.TemporaryFile", lambda: open("/dev/full", "wb"))  # noqa: SIM115
    assert "Set TMPDIR" in refusal(mindspore_side.folder / "sliced.ckpt")
