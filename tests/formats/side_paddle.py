"""Run as a script: Paddle saves the files that the tests read, and loads those that they wrote."""

import json
import pathlib
import sys
from unittest import mock

import ml_dtypes
import numpy as np
import paddle
from format_samples import describe, plain_arrays, values

from polyopt.formats.arrays import Named


def tensor(array):
    return paddle.to_tensor(array.view("uint16") if array.dtype.name == "bfloat16" else array)


def as_numpy(tree, named):
    if isinstance(tree, paddle.Tensor):
        array = tree.numpy()
        array = array.view(ml_dtypes.bfloat16) if tree.dtype == paddle.bfloat16 else array
        return Named(tree.name, array) if named else array
    if isinstance(tree, dict):
        return {key: as_numpy(value, named) for key, value in tree.items()}
    return tree.item() if isinstance(tree, np.generic) else tree


def flat(tree):
    table = {key: value.name for key, value in tree.items() if isinstance(value, paddle.Tensor)}
    return describe(as_numpy(tree, False) | {"StructuredToParameterName@@": table})


def trained(dtype):
    model = paddle.nn.Linear(2, 3).to(dtype=dtype)
    rate = paddle.optimizer.lr.LambdaDecay(0.1, lambda epoch: np.cos(epoch / 9))
    kind = paddle.optimizer.AdamW if dtype == "float32" else paddle.optimizer.SGD
    optimizer = kind(rate, parameters=model.parameters(), multi_precision=True)
    sum(parameter.astype("float32").sum() for parameter in model.parameters()).backward()
    optimizer.step()
    rate.step()
    return model.state_dict(), optimizer.state_dict()


def save_all():
    expected = {}
    plain = {name: tensor(array) for name, array in plain_arrays().items()}
    weights, state = trained("float32")
    nested = {"model": weights, "optimizer": state, "epoch": 3, "tied": weights["weight"]}
    for protocol in (2, 3, 4):
        paddle.save(plain, f"flat{protocol}.pdparams", protocol)
        expected[f"flat{protocol}.pdparams"] = flat(plain)
        paddle.save(nested, f"nested{protocol}.pd", protocol)
        expected[f"nested{protocol}.pd"] = describe(as_numpy(nested, True))
    paddle.save(state, "adamw.pdopt")
    expected["adamw.pdopt"] = flat(state)
    _, state = trained("bfloat16")
    assert state["master_weights"]
    paddle.save(state, "masters.pdopt")
    expected["masters.pdopt"] = describe(as_numpy(state, True))

    # Paddle splits at a gigabyte. Its own code does so here at five elements.
    large = {"first": tensor(values(3, 4)), "second": tensor(values(2))}
    with mock.patch("paddle.framework.io_utils.int", lambda n: min(int(n), 5), create=True):
        paddle.save(large, "split.pdparams", protocol=2)
    expected["split.pdparams"] = flat(large)

    dense = tensor(values(2, 3))
    paddle.save({"raw": dense.get_tensor(), "epoch": 1}, "dense.pd")
    expected["dense.pd"] = describe({"raw": values(2, 3), "epoch": 1})
    return expected


def load_all():
    return {
        "ours.pdparams": describe(as_numpy(paddle.load("ours.pdparams"), True)),
        "ours.pdopt": describe(as_numpy(paddle.load("ours.pdopt"), True)),
    }


if __name__ == "__main__":
    pathlib.Path(sys.argv[1]).write_text(json.dumps(load_all() | save_all()))
