"""A MindSpore model's tensors, under torch's names."""

from collections.abc import Iterator
from typing import Any

from mindspore import mint, nn

from polyopt.checkpoint.contents import Layer, Role
from polyopt.checkpoint.matching import ModelTensor, merge_tied
from polyopt_mindspore import private
from polyopt_mindspore.backend import BACKEND

_AFFINE = {"gamma": "weight", "beta": "bias"}
_STATISTICS = {"moving_mean": "running_mean", "moving_variance": "running_var"}
_RENAMED: list[tuple[Any, dict[str, str]]] = [
    (private.NORMS_WITH_STATISTICS, _AFFINE | _STATISTICS),
    ((nn.LayerNorm, nn.GroupNorm), _AFFINE),
    (nn.Embedding, {"embedding_table": "weight"}),
    (nn.PReLU, {"w": "weight"}),
]
_BUFFERS = {*_STATISTICS.values(), "num_batches_tracked"}


def _tensors(cell: Any, prefix: str) -> Iterator[ModelTensor]:
    if isinstance(cell, nn.BatchNorm3d):  # It is a 2-d norm in a wrapper.
        yield from _tensors(cell.bn2d, prefix)
        return
    renamed = next((names for kind, names in _RENAMED if isinstance(cell, kind)), {})
    buffers = private.saved_buffers(cell)
    for key, tensor in (private.own_parameters(cell) | buffers).items():
        if tensor is None:
            continue
        name, spec = renamed.get(key, key), BACKEND.spec(tensor)
        role: Role = "buffer"
        if key not in buffers and name not in _BUFFERS:
            role = "parameter" if tensor.requires_grad else "frozen"
        layer: Layer = (
            "embedding" if isinstance(cell, nn.Embedding | mint.nn.Embedding) else "unknown"
        )
        if isinstance(cell, nn.Dense | mint.nn.Linear) and name == "weight":
            layer = "linear"
        padded = isinstance(cell, nn.Conv1d | nn.Conv1dTranspose) and len(spec.shape) == 4
        yield ModelTensor((prefix + name,), tensor, spec, role, layer, padded=padded)
    for name, child in private.children(cell).items():
        if child is not None:
            yield from _tensors(child, f"{prefix}{name}.")


def model_tensors(model: nn.Cell) -> list[ModelTensor]:
    """Return each of a model's tensors once."""
    return merge_tied(_tensors(model, ""))
