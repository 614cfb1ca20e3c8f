"""Recognize torch's files, and find a run in them. torch itself is not needed."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from polyopt.frameworks.load_options import ReadContext
from polyopt.frameworks.raw import FileContents, RunContents, tensors_of
from polyopt.frameworks.search import Found, Search
from polyopt.frameworks.torch import distributed
from polyopt.frameworks.torch.archive import (
    ZIP_SIGNATURE,
    is_legacy,
    open_legacy,
    open_zip,
    write_zip,
)
from polyopt.frameworks.torch.flattened import unflattened
from polyopt.frameworks.torch.schedulers import SCALER_KEYS
from polyopt.frameworks.torch.state_dict import saved_parts
from polyopt.frameworks.torch.tensors import refuse_whole_model
from polyopt.model.arrays import Shape
from polyopt.model.quantize import CODES

METADATA, write = distributed.METADATA, write_zip


def read(path: Path, data: memoryview) -> FileContents | None:
    if path.name == METADATA:
        return FileContents("distributed", distributed.read(path.parent), {})
    if data[:4] != ZIP_SIGNATURE and not is_legacy(data):
        return None
    archive = open_legacy(data) if is_legacy(data) else open_zip(data)
    refuse_whole_model(archive.program.root)
    return FileContents("torch", archive.tree(), {})


def _is_optimizer(found: Found) -> bool:
    return "param_groups" in found.value.keys() - tensors_of(found.value).keys()


def _shapes(tree: Any) -> list[Shape | None]:
    """A parameter has the shape of its largest state, unless that is factored or int8."""
    shapes = [
        [x.shape for x in tensors_of(each).values() if x.ndim and x.dtype.name not in CODES]
        for each in saved_parts(tree)[1].values()
    ]
    return [max(each, key=math.prod, default=None) for each in shapes]


def find_run(files: Mapping[Path, FileContents], context: ReadContext) -> RunContents:
    files = {path: each._replace(tree=unflattened(each.tree)) for path, each in files.items()}
    return Search(files, context, _is_optimizer, _shapes, SCALER_KEYS).contents(
        joins_optimizers=True
    )
