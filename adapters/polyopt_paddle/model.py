"""A Paddle model: its tensors, its layers and its groups for Muon."""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, ClassVar

import paddle
from paddle import nn
from paddle.distributed.fleet.meta_parallel import VocabParallelEmbedding

from polyopt.adapter import (
    STATISTICS,
    WEIGHT_NAMES,
    Array,
    Layer,
    LiveModel,
    Role,
    Shape,
    Weight,
    instances_of,
    merge_tied,
)
from polyopt.frameworks.paddle import FRAMEWORK
from polyopt.frameworks.paddle.layers import NAMING, recurrent_names
from polyopt_paddle import private
from polyopt_paddle.backend import BACKEND

_KINDS: list[tuple[Any, Layer]] = [
    ((nn.BatchNorm, private.BATCH_NORM, nn.LayerNorm, nn.GroupNorm), "norm"),
    (private.INSTANCE_NORM, "instance-norm"),
    (nn.Bilinear, "bilinear"),
    (nn.PReLU, "prelu"),
    ((nn.Embedding, VocabParallelEmbedding), "embedding"),
]
# Fleet's parallel layers store their weights as Linear does.
_LINEAR_NAME = re.compile(r"((Fused|Column|Row)\w*)?Linear")


def _is_compat(layer: Any, name: str) -> bool:
    """The layers of `paddle.compat.nn`, which came with Paddle 3.3, store (out, in)."""
    kinds = [cls for cls in type(layer).__mro__ if cls.__module__.startswith("paddle.compat.")]
    return any(cls.__name__ == name for cls in kinds)


def _is_linear(layer: Any) -> bool:
    kinds = [cls for cls in type(layer).__mro__ if cls.__module__.startswith("paddle.")]
    return any(_LINEAR_NAME.fullmatch(cls.__name__) for cls in kinds)


def _full_shapes(layer: Any) -> dict[str, Shape]:
    """Return the shapes of the tensors that a layer stores flat."""
    shapes = {}
    if isinstance(layer, nn.LayerNorm) and len(shape := tuple(private.normalized_shape(layer))) > 1:
        shapes = {"weight": shape, "bias": shape}
    for hook in private.pre_hooks(layer).values():
        if isinstance(hook, private.WEIGHT_NORM) and hook.dim != -1:
            lengths = enumerate(getattr(layer, f"{hook.name}_v").shape)
            shapes[f"{hook.name}_g"] = tuple(n if at == hook.dim else 1 for at, n in lengths)
    return shapes


def _tensors(layer: Any, prefix: str) -> Iterator[Weight]:
    if type(layer).__name__ == "DataParallel":
        yield from _tensors(private.wrapped_layer(layer), prefix)
        return
    kind: Layer = next((kind for cls, kind in _KINDS if isinstance(layer, cls)), "unknown")
    unsaved = private.unsaved_buffers(layer)
    buffers = {k: v for k, v in private.own_buffers(layer).items() if k not in unsaved}
    full_shapes = _full_shapes(layer)
    for key, tensor in (private.own_parameters(layer) | buffers).items():
        if tensor is None:
            continue
        name, spec = NAMING.neutral(kind).get(key, key), BACKEND.spec(tensor)
        role: Role = "frozen" if tensor.stop_gradient else "parameter"
        role = "buffer" if key in buffers or (kind == "norm" and name in STATISTICS) else role
        linear = name in WEIGHT_NAMES and len(spec.shape) == 2 and _is_linear(layer)
        transposed = linear and not (
            _is_compat(layer, "Linear") or getattr(layer, "transpose_weight", False)
        )
        linear |= name.endswith("proj_weight") and _is_compat(layer, "MultiheadAttention")
        weight = Weight.live(
            prefix + name, tensor, spec, role, "linear" if linear else kind, transposed
        )
        sparse = bool(private.gives_sparse.get(layer)) if kind == "embedding" else None
        yield replace(weight, full_shape=full_shapes.get(key), sparse=sparse)
    for name, child in private.sublayers(layer).items():
        if child is not None:
            yield from _tensors(child, f"{prefix}{name}.")


def model_tensors(model: Any) -> list[Weight]:
    """Return each of a model's tensors once."""
    if not isinstance(model, nn.Layer):
        model = getattr(model, "network", model)  # A `paddle.Model` holds its layer there.
    found = list(_tensors(model, ""))
    names = recurrent_names({each.names[0] for each in found})
    in_cells = {id(each.tensor) for each in found if each.names[0] in names}
    for each in found:
        if each.names[0] in names:
            each.keys = each.names = [names[each.names[0]]]
        elif id(each.tensor) in in_cells:
            each.keys = each.names = []
    # A Linear that shares an embedding's table does not see it transposed.
    tables = {id(each.tensor) for each in found if each.layer == "embedding"}
    return merge_tied(
        replace(each, layer="embedding", transposed=False) if id(each.tensor) in tables else each
        for each in found
    )


def _built_layers() -> list[Any]:
    """Return every layer in the process, but for those whose constructor has not yet run."""
    return [each for each in instances_of(nn.Layer) if private.sublayers.name in vars(each)]


def models_holding(params: Iterable[Array]) -> list[Any]:
    """Search the process for the outermost layers that hold any of these parameters."""
    layers = _built_layers()
    inner = {id(child) for each in layers for child in private.sublayers(each).values()}
    names = {param.name for param in params}
    outermost = (each for each in layers if id(each) not in inner)
    return [each for each in outermost if any(x.name in names for x in each.parameters())]


class PaddleModel(LiveModel):
    framework, backend = FRAMEWORK, BACKEND
    follow_lr: ClassVar = {"learning_rate": 1.0}

    def weights(self) -> list[Weight]:
        return model_tensors(self.module)

    def layers(self) -> Iterable[tuple[str, Any]]:
        return [(name, each) for name, each in self.module.named_sublayers() if name]

    @classmethod
    def all_layers(cls) -> Iterable[tuple[Any, Iterable[Any]]]:
        return [(each, each.parameters()) for each in _built_layers()]

    def hook(self, layer: Any, before: Callable[..., None], after: Callable[..., None]) -> Any:
        return layer.register_forward_pre_hook(before), layer.register_forward_post_hook(after)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        # Its eval() would also switch the mode of the whole process.
        modes = [(each, each.training) for each in self.module.sublayers(include_self=True)]
        random = paddle.get_rng_state()
        try:
            for layer, _ in modes:
                layer.training = False
            yield
        finally:
            paddle.set_rng_state(random)
            for layer, training in modes:
                layer.training = training

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, paddle.Tensor) and BACKEND.is_plain(value)

    def conv1d_parameters(self) -> Iterable[Any]:
        kinds = nn.Conv1D, nn.Conv1DTranspose
        layers = (x for x in self.module.sublayers(include_self=True) if isinstance(x, kinds))
        return [each for layer in layers for each in layer.parameters()]


muon_groups = PaddleModel.muon_groups
"""Choose Muon's parameters. See [muon_groups][polyopt.adapter.live.LiveModel.muon_groups]."""
