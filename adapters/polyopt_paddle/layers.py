"""A Paddle model's tensors, under the checkpoint's names."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from paddle import nn

from polyopt.adapter import STATISTICS, Layer, Role, Weight, merge_tied
from polyopt.frameworks.paddle.layers import NAMING
from polyopt_paddle import private
from polyopt_paddle.backend import BACKEND

_KINDS: list[tuple[Any, Layer]] = [
    ((nn.BatchNorm, private.BATCH_NORM, private.INSTANCE_NORM), "norm"),
    (nn.PReLU, "prelu"),
    (nn.Embedding, "embedding"),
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


def _tensors(layer: Any, prefix: str) -> Iterator[Weight]:
    if type(layer).__name__ == "DataParallel":
        yield from _tensors(private.wrapped_layer(layer), prefix)
        return
    kind: Layer = next((kind for cls, kind in _KINDS if isinstance(layer, cls)), "unknown")
    unsaved = private.unsaved_buffers(layer)
    buffers = {k: v for k, v in private.own_buffers(layer).items() if k not in unsaved}
    for key, tensor in (private.own_parameters(layer) | buffers).items():
        if tensor is None:
            continue
        name, spec = NAMING.neutral(kind).get(key, key), BACKEND.spec(tensor)
        role: Role = "frozen" if tensor.stop_gradient else "parameter"
        role = "buffer" if key in buffers or (kind == "norm" and name in STATISTICS) else role
        linear = name == "weight" and len(spec.shape) == 2 and _is_linear(layer)
        turned = linear and not (
            _is_torch_linear(layer) or getattr(layer, "transpose_weight", False)
        )
        yield Weight.live(prefix + name, tensor, spec, role, "linear" if linear else kind, turned)
    for name, child in private.sublayers(layer).items():
        if child is not None:
            yield from _tensors(child, f"{prefix}{name}.")


def model_tensors(model: Any) -> list[Weight]:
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
