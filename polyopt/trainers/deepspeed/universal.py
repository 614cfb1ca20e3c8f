"""A Universal checkpoint: a folder for each parameter, with a file for each entry of its state."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from polyopt.errors import CheckpointError, listing
from polyopt.formats.arrays import Deferred
from polyopt.formats.mapped_files import shard_path
from polyopt.formats.refusals import blaming
from polyopt.formats.schema import FieldError, validated
from polyopt.frameworks.files import read, read_dict
from polyopt.frameworks.torch.state_dict import PIECES, plain_value, saved_parts
from polyopt.model.arrays import FLOAT_SIZES, NumpyArray, Shape, dtype_name
from polyopt.trainers.deepspeed.folder import UNIVERSAL, Folder, mismatch
from polyopt.trainers.deepspeed.partitions import INNER, WholeState, check_groups

SETTINGS_FILE = "optimizer_state.pt"
MASTER, STEP, PARAM = "fp32", "step", "param"


def _values(path: Path, shape: Shape) -> NumpyArray:
    """A tensor that came from stage 3 is saved bare, and flat."""
    tree = read(path).tree
    array = tree.get(PARAM) if isinstance(tree, Mapping) else tree
    with blaming(path):
        if not (isinstance(array, np.ndarray) and dtype_name(array.dtype) in FLOAT_SIZES):
            raise FieldError(f"{PARAM} must be a tensor of floats")
        if array.shape not in (shape, (math.prod(shape),)):
            raise FieldError(f"the tensor must have the shape {shape}, not {array.shape}")
    return array.reshape(shape)


def _tensor(path: Path, shape: Shape) -> Deferred:
    """Each mapped file stays open, and there are thousands. So it is read again when needed."""
    return Deferred(shape, _values(path, shape).dtype, lambda: _values(path, shape))


def _entry(folder: Path, shape: Shape) -> dict[str, Any]:
    files = sorted(folder.glob("*.pt"))
    return {x.stem: read(x).tree if x.stem == STEP else _tensor(x, shape) for x in files}


def read_universal(folder: Folder) -> WholeState:
    root = folder.path / UNIVERSAL
    wrapper = read_dict(root / SETTINGS_FILE)
    with blaming(root / SETTINGS_FILE):
        # From stage 3, the counts of steps are still in the first rank's state dict.
        inner = validated(dict[str, Any], wrapper.get(INNER, {}), INNER)
        groups, flat_entries = saved_parts({"param_groups": wrapper.get("param_groups")} | inner)
        check_groups(root / SETTINGS_FILE, groups, folder)
    whole, steps = WholeState(groups, {}, {}, {}, wrapper), dict[int, str]()
    for number, shapes in enumerate(folder.model.param_shapes or ()):
        with blaming(root):
            entries = {name: _entry(shard_path(root, name), x) for name, x in shapes.items()}
        if PIECES in flat_entries[number]:
            raise CheckpointError(
                f"{str(root)!r} lacks the state that is not flat, which DeepSpeed's converter "
                "leaves out. Name the ZeRO folder from which it was made."
            )
        counted = {key: x for key, x in flat_entries[number].items() if not getattr(x, "ndim", 0)}
        needed = {MASTER, *(flat_entries[number].keys() - counted.keys())}.union(*entries.values())
        for name, entry in entries.items():
            if absent := sorted(f"{key}.pt" for key in needed - entry.keys()):
                raise CheckpointError(
                    f"{str(root / name)!r} lacks {listing(absent)}. Copy the whole folder again, "
                    "or name the ZeRO folder from which it was made."
                )
            step = repr(plain_value(entry.get(STEP)))
            if steps.setdefault(number, step) != step:
                sign = f"it counts {step:.40} steps, and the rest of its group {steps[number]:.40}"
                raise mismatch(root / name / f"{STEP}.pt", sign)
            whole.masters[name] = entry.pop(MASTER)
            whole.entries[name] = counted | entry
    return whole
