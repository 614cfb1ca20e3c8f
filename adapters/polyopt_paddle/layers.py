"""A Paddle model's tensors, under torch's names."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from paddle import nn
from paddle.compat.nn import Linear as TorchLinear

from polyopt.checkpoint.contents import Layer, Role
from polyopt.checkpoint.matching import ModelTensor, merge_tied
from polyopt_paddle.backend import BACKEND

_STATISTICS = {"_mean": "running_mean", "_variance": "running_var"}
_BATCH_NORMS = (nn.BatchNorm, nn.layer.norm._BatchNormBase)
_RENAMED: list[tuple[Any, dict[str, str]]] = [
    (_BATCH_NORMS, _STATISTICS),
    (nn.layer.norm._InstanceNormBase, {"scale": "weight"}),
    (nn.PReLU, {"_weight": "weight"}),
]
# Fleet's parallel layers store their weights as Linear does.
_LINEAR_NAME = re.compile(r"(Fused|Column|Row)\w*Linear")


def _is_linear(layer: Any) -> bool:
    kinds = [cls for cls in type(layer).__mro__ if cls.__module__.startswith("paddle.")]
    return isinstance(layer, nn.Linear | TorchLinear) or any(
        _LINEAR_NAME.fullmatch(cls.__name__) for cls in kinds
    )


def _tensors(layer: Any, prefix: str) -> Iterator[ModelTensor]:
    if type(layer).__name__ == "DataParallel":
        yield from _tensors(layer._layers, prefix)
        return
    renamed = next((names for kind, names in _RENAMED if isinstance(layer, kind)), {})
    buffers = {
        k: v for k, v in layer._buffers.items() if k not in layer._non_persistable_buffer_names_set
    }
    for name, tensor in (layer._parameters | buffers).items():
        if tensor is None:
            continue
        role: Role = "frozen" if tensor.stop_gradient else "parameter"
        if name in buffers or (renamed is _STATISTICS and name in renamed):
            role = "buffer"
        spec = BACKEND.spec(tensor)
        linear = name == "weight" and len(spec.shape) == 2 and _is_linear(layer)
        kind: Layer = (
            "linear" if linear else "embedding" if isinstance(layer, nn.Embedding) else "unknown"
        )
        out_by_in = isinstance(layer, TorchLinear) or getattr(layer, "transpose_weight", False)
        names = (prefix + renamed.get(name, name),)
        yield ModelTensor(names, tensor, spec, role, kind, transposed=linear and not out_by_in)
    for name, child in layer._sub_layers.items():
        if child is not None:
            yield from _tensors(child, f"{prefix}{name}.")


def model_tensors(model: Any) -> list[ModelTensor]:
    """Return each of a model's tensors once."""
    found = list(
        _tensors(getattr(model, "network", model) if not isinstance(model, nn.Layer) else model, "")
    )
    # A Linear that shares an embedding's table must use it the embedding's way round.
    tables = {id(each.tensor) for each in found if each.layer == "embedding"}
    return merge_tied(
        replace(each, layer="embedding", transposed=False) if id(each.tensor) in tables else each
        for each in found
    )
