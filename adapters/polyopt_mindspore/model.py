"""A MindSpore model: its tensors, its layers and its groups for Muon."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar

from mindspore import Tensor, get_rng_state, mint, nn, set_rng_state

from polyopt.adapter import (
    BATCH_COUNTER,
    STATISTICS,
    Layer,
    LiveModel,
    Role,
    Weight,
    instances_of,
    merge_tied,
)
from polyopt.frameworks.mindspore import FRAMEWORK
from polyopt.frameworks.mindspore.layers import NAMING
from polyopt_mindspore import private
from polyopt_mindspore.backend import BACKEND

_KINDS: list[tuple[Any, Layer]] = [
    ((nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d), "instance-norm"),
    ((*private.NORMS_WITH_STATISTICS, nn.LayerNorm, nn.GroupNorm), "norm"),
    ((mint.nn.LayerNorm, mint.nn.GroupNorm), "norm"),
    ((nn.Embedding, nn.EmbeddingLookup, mint.nn.Embedding), "embedding"),
    ((nn.PReLU, mint.nn.PReLU), "prelu"),
    (nn.BiDense, "bilinear"),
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
        layer = (
            kind if name == "weight" or kind in ("norm", "instance-norm", "bilinear") else "unknown"
        )
        if isinstance(cell, nn.MultiheadAttention) and name.endswith("proj_weight"):
            layer = "linear"
        weight = Weight.live(prefix + name, tensor, BACKEND.spec(tensor), role, layer)
        # What an EmbeddingLookup with `sparse=True` gives depends on the mode of execution.
        if kind == "embedding" and not (isinstance(cell, nn.EmbeddingLookup) and cell.sparse):
            weight.sparse = False
        yield weight
    for name, child in private.children(cell).items():
        if child is not None:
            yield from _tensors(child, f"{prefix}{name}.")


class MindSporeModel(LiveModel):
    framework, backend = FRAMEWORK, BACKEND
    follow_lr: ClassVar = {"lr": None}
    forward_method = "construct"

    def weights(self) -> list[Weight]:
        return merge_tied(_tensors(self.module, ""))

    def layers(self) -> Iterable[tuple[str, Any]]:
        return [(name, each) for name, each in self.module.cells_and_names() if name]

    @classmethod
    def all_layers(cls) -> Iterable[tuple[Any, Iterable[Any]]]:
        built = (each for each in instances_of(nn.Cell) if "training" in vars(each))
        return [(x, x.get_parameters()) for x in built if not isinstance(x, nn.Optimizer)]

    def hook(self, layer: Any, before: Callable[..., None], after: Callable[..., None]) -> Any:
        return layer.register_forward_pre_hook(before), layer.register_forward_hook(after)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        modes = [(each, each.training) for _, each in self.module.cells_and_names()]
        random = get_rng_state()
        try:
            self.module.set_train(False)
            yield
        finally:
            set_rng_state(random)
            for cell, training in modes:  # Outer cells come first.
                if cell.training != training:
                    cell.set_train(training)

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, Tensor)

    def conv1d_parameters(self) -> Iterable[Any]:
        layers = (x for _, x in self.module.cells_and_names() if "Conv1d" in type(x).__name__)
        return [each for layer in layers for each in layer.get_parameters()]


muon_groups = MindSporeModel.muon_groups
"""Choose Muon's parameters. See [muon_groups][polyopt.adapter.live.LiveModel.muon_groups]."""
