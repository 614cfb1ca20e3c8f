"""Run as a script: MindSpore saves the files that the tests read, and loads those they wrote."""

import contextlib
import json
import pathlib
import sys

import mindspore as ms
import ml_dtypes
import numpy as np
from format_samples import describe, plain_arrays
from mindspore.train import serialization


def entry(name, array):
    if array.dtype.name == "bfloat16":
        return {"name": name, "data": ms.Tensor(array.astype("float32")).astype(ms.bfloat16)}
    return {"name": name, "data": ms.Tensor(array)}


def as_numpy(value):
    if isinstance(value, str):
        return value
    if value.dtype == ms.bfloat16:
        return np.frombuffer(value.get_bytes(), ml_dtypes.bfloat16).reshape(value.shape)
    return value.asnumpy()


def load(name, **options):
    loaded = ms.load_checkpoint(name, crc_check=True, **options)
    return describe({key: as_numpy(value) for key, value in loaded.items()})


def save_all():
    def save(name, arrays, **options):
        ms.save_checkpoint([entry(*pair) for pair in arrays.items()], name, **options)

    arrays = plain_arrays()
    extras = {"epoch": 3, "rate": 0.5, "done": True, "note": "第三 é", "blank": ""}
    save("plain.ckpt", arrays, append_dict=extras)
    save("summed.ckpt", arrays, append_dict=extras, crc_check=True)
    small = {name: arrays[name] for name in ("float32", "scalar", "int64")}
    save("small.ckpt", small, append_dict=extras)
    for mode in ("AES-GCM", "AES-CBC"):
        save(f"{mode}.ckpt", small, enc_key=b"0123456789abcdef", enc_mode=mode)
    serialization.SLICE_SIZE = 1  # kilobyte
    save("sliced.ckpt", arrays, append_dict=extras, crc_check=True)
    del arrays["bfloat16"]  # MindSpore cannot write it to safetensors under NumPy 2.
    save("ms.safetensors", arrays | {"step": np.array(5)}, format="safetensors", crc_check=True)


if __name__ == "__main__":
    with contextlib.suppress(SystemError):  # The first operation fails under NumPy 2.
        ms.Tensor(1.0) * 2.0
    save_all()
    report = {name: load(name) for name in ("ours.ckpt", "ours_sliced.ckpt")}
    report["ours_ms.safetensors"] = load("ours_ms.safetensors", format="safetensors")
    pathlib.Path(sys.argv[1]).write_text(json.dumps(report))
