"""A MindSpore model: its tensors, its layers and its groups for Muon."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from mindspore import Tensor, get_rng_state, mint, nn, set_rng_state

from polyopt import Rule
from polyopt.adapter import (
    BATCH_COUNTER,
    STATISTICS,
    Layer,
    Models,
    Role,
    Weight,
    divide_for_muon,
    merge_tied,
)
from polyopt.frameworks.mindspore import FRAMEWORK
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


class _Models(Models):
    framework, backend = FRAMEWORK, BACKEND

    def tensors(self, model: Any) -> list[Weight]:
        return model_tensors(model)

    def layers(self, model: Any) -> Iterable[tuple[str, Any]]:
        return [(name, each) for name, each in model.cells_and_names() if name]

    def hook(self, layer: Any, before: Callable[..., None], after: Callable[..., None]) -> Any:
        return layer.register_forward_pre_hook(before), layer.register_forward_hook(after)

    @contextlib.contextmanager
    def evaluating(self, model: Any) -> Iterator[None]:
        modes = [(each, each.training) for _, each in model.cells_and_names()]
        random = get_rng_state()
        try:
            model.set_train(False)
            yield
        finally:
            set_rng_state(random)
            for cell, training in modes:  # Outer cells come first.
                if cell.training != training:
                    cell.set_train(training)

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, Tensor)


MODELS = _Models()


def muon_groups(
    model: nn.Cell,
    *,
    muon: Rule | None = None,
    adamw: Rule | None = None,
    exclude: Iterable[str] = (),
) -> list[dict[str, Any]]:
    """Return groups for `Optimizer`: Muon for hidden matrices and convolutions, AdamW for the rest.

    A stack of experts is seen as separate matrices, in a Muon group with the option `stacked`.

    The rest is embeddings, heads, norms, biases and what the patterns in `exclude` match. A head is
    known by its name, or as the last matrix unless that lies in a repeated block. A rule that is
    not given is the optimizer's own if that is of its kind, and else `AdamW()` or
    `Muon(adjust_lr_fn="match_rms_adamw")`. Either way it follows the optimizer's rate.
    """
    layers = (x for _, x in model.cells_and_names() if "Conv1d" in type(x).__name__)
    kernels = [each for layer in layers for each in layer.get_parameters()]
    groups = divide_for_muon(model_tensors(model), kernels, muon, adamw, exclude, {"lr": None})
    return [group for _, group in groups]
