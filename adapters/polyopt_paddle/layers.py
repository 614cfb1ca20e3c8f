"""A Paddle model's tensors, under torch's names."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from paddle import nn

from polyopt.checkpoint.contents import Layer, Role
from polyopt.checkpoint.matching import ModelTensor, merge_tied
from polyopt_paddle import private
from polyopt_paddle.backend import BACKEND

_BATCH_NORMS = (nn.BatchNorm, private.BATCH_NORM)
_RENAMED: list[tuple[Any, dict[str, str]]] = [
    (_BATCH_NORMS, private.STATISTICS),
    (private.INSTANCE_NORM, {"scale": "weight"}),
    (nn.PReLU, {private.PRELU_WEIGHT: "weight"}),
]
# Fleet's parallel layers store their weights as Linear does.
_LINEAR_NAME = re.compile(r"((Fused|Column|Row)\w*)?Linear")


def _is_torch_linear(layer: Any) -> bool:
    """`paddle.compat.nn.Linear`, which came with Paddle 3.3, stores its weight as (out, in)."""
    kinds = [cls for cls in type(layer).__mro__ if cls.__module__.startswith("paddle.compat.")]
    return any(cls.__name__ == "Linear" for cls in kinds)


def _is_linear(layer: Any) -> bool:
    kinds = [cls for cls in type(layer).__mro__ if cls.__module__.startswith("paddle.")]
    return any(_LINEAR_NAME.fullmatch(cls.__name__) for cls in kinds)


def _tensors(layer: Any, prefix: str) -> Iterator[ModelTensor]:
    if type(layer).__name__ == "DataParallel":
        yield from _tensors(private.wrapped_layer(layer), prefix)
        return
    renamed = next((names for kind, names in _RENAMED if isinstance(layer, kind)), {})
    unsaved = private.unsaved_buffers(layer)
    buffers = {k: v for k, v in private.own_buffers(layer).items() if k not in unsaved}
    for name, tensor in (private.own_parameters(layer) | buffers).items():
        if tensor is None:
            continue
        role: Role = "frozen" if tensor.stop_gradient else "parameter"
        if name in buffers or (renamed is private.STATISTICS and name in renamed):
            role = "buffer"
        spec = BACKEND.spec(tensor)
        linear = name == "weight" and len(spec.shape) == 2 and _is_linear(layer)
        kind: Layer = (
            "linear" if linear else "embedding" if isinstance(layer, nn.Embedding) else "unknown"
        )
        out_by_in = _is_torch_linear(layer) or getattr(layer, "transpose_weight", False)
        names = (prefix + renamed.get(name, name),)
        yield ModelTensor(names, tensor, spec, role, kind, transposed=linear and not out_by_in)
    for name, child in private.sublayers(layer).items():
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
