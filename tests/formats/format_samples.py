"""Arrays that every framework saves and loads, and one way to compare trees."""

import ml_dtypes
import numpy as np

from polyopt.formats.arrays import Deferred, Named

TYPES = "bool uint8 int8 int16 int32 int64 float16 float32 float64 bfloat16".split()  # noqa: SIM905


class Calls:
    """Pickles as a call of `function`."""

    def __init__(self, function, *args):
        self.reduced = (function, args)

    def __reduce__(self):
        return self.reduced


def values(*shape, dtype="float32"):
    """Distinct numbers, so that any misplaced element shows."""
    numbers = np.arange(np.prod(shape, dtype=int)).reshape(shape) * 1.25 + 1
    if dtype == "bool":
        return np.asarray(numbers > 3)
    return np.asarray(numbers).astype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)


def plain_arrays():
    return {
        **{name: values(2, 3, dtype=name) for name in TYPES},
        "scalar": values(),
        "层.weight": values(40, 50),
    }


def awkward_arrays():
    """Every way in which a leaf can differ from a plain array."""
    return plain_arrays() | {
        "transposed": values(70, 130).T,
        "transposed_bfloat16": values(3, 5, dtype="bfloat16").T,
        "permuted": values(2, 3, 4).transpose(2, 0, 1),
        "strided": values(6, 8)[::-2, 1::3],
        "broadcast": np.broadcast_to(values(3), (4, 3)),
        "big_endian": values(2, 2).astype(">f4"),
        "empty": values(0, 3),
        "deferred": Deferred((5, 2), "float32", lambda: values(2, 5).T),
    }


def describe(tree):
    """Spell a tree with lists and numbers, keeping order and types, for `==` and for JSON."""
    if isinstance(tree, Named):
        return ["named", tree.name, describe(tree.array)]
    if isinstance(tree, np.ndarray | Deferred):
        array = np.asarray(tree)
        return ["array", array.dtype.name, list(array.shape), array.astype("f8").ravel().tolist()]
    if isinstance(tree, dict):
        return ["dict", [[repr(key), describe(value)] for key, value in tree.items()]]
    if isinstance(tree, list | tuple):
        return [type(tree).__name__, [describe(value) for value in tree]]
    return repr(tree)


def torch_tree():
    tied = values(3, 2)
    return {
        "model": awkward_arrays() | {"embedding": tied, "head": tied},
        "newer": {"uint16": values(3, dtype="uint16")},
        "optimizer": {
            "state": {0: {"step": values()}},
            "param_groups": [{"lr": 1e-3, "betas": (0.9, 0.999), "fused": None, "params": [0]}],
        },
        "extras": [True, -(2**70), 2**31, "é\n", b"\x00\xff", (), {}],
    }


def paddle_nested_tree():
    return {
        "linear_0.w_0_moment1_0": Named("linear_0.w_0_moment1_0", values(2, 3).T),
        "master_weights": {"linear_0.w_0": Named("linear_0.w_0_fp32_master_0", values(3, 2))},
        "LR_Scheduler": {"last_epoch": 7, "last_lr": 0.25},
    }
