"""A MindSpore model's tensors, under the checkpoint's names."""

from collections.abc import Iterator
from typing import Any

from mindspore import mint, nn

from polyopt.adapter import BATCH_COUNTER, STATISTICS, Layer, Role, Weight, merge_tied
from polyopt.frameworks.mindspore.layers import NAMING
from polyopt_mindspore import private
from polyopt_mindspore.backend import BACKEND

_KINDS: list[tuple[Any, Layer]] = [
    ((*private.NORMS_WITH_STATISTICS, nn.LayerNorm, nn.GroupNorm), "norm"),
    ((nn.Embedding, mint.nn.Embedding), "embedding"),
    (nn.PReLU, "prelu"),
    ((nn.Dense, mint.nn.Linear), "linear"),
    ((nn.Conv1d, nn.Conv1dTranspose), "conv1d"),
]


def _tensors(cell: Any, prefix: str) -> Iterator[Weight]:
    if isinstance(cell, nn.BatchNorm3d):  # It is a 2-d norm in a wrapper.
        yield from _tensors(cell.bn2d, prefix)
        return
    kind: Layer = next((kind for cls, kind in _KINDS if isinstance(cell, cls)), "unknown")
    buffers = private.saved_buffers(cell)
    for key, tensor in (private.own_parameters(cell) | buffers).items():
        if tensor is None:
            continue
        name = NAMING.neutral(kind).get(key, key)
        role: Role = "parameter" if tensor.requires_grad else "frozen"
        role = "buffer" if key in buffers or name in (*STATISTICS, BATCH_COUNTER) else role
        layer = kind if name == "weight" or kind == "norm" else "unknown"
        if isinstance(cell, nn.MultiheadAttention) and name.endswith("proj_weight"):
            layer = "linear"
        yield Weight.live(prefix + name, tensor, BACKEND.spec(tensor), role, layer)
    for name, child in private.children(cell).items():
        if child is not None:
            yield from _tensors(child, f"{prefix}{name}.")


def model_tensors(model: nn.Cell) -> list[Weight]:
    """Return each of a model's tensors once."""
    return merge_tied(_tensors(model, ""))
