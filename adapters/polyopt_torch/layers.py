"""A torch model's tensors."""

import sys
from collections.abc import Iterator

import torch

from polyopt import CheckpointError
from polyopt.adapter import Layer, Role, Weight, merge_tied
from polyopt.frameworks.torch.param_names import NAMING
from polyopt_torch import private
from polyopt_torch.backend import BACKEND

_PARALLEL = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)


def _layer(module: torch.nn.Module) -> Layer:
    if isinstance(module, torch.nn.Linear):
        return "linear"
    if isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag):
        return "embedding"
    if isinstance(module, torch.nn.PReLU):
        return "prelu"
    library = sys.modules.get("transformers.pytorch_utils")
    return "in-out" if library and isinstance(module, library.Conv1D) else "unknown"


def _tensors(module: torch.nn.Module, prefix: str = "") -> Iterator[Weight]:
    buffers = private.saved_buffers(module)
    for name, tensor in (private.own_parameters(module) | buffers).items():
        if tensor is None:
            continue
        if torch.nn.parameter.is_lazy(tensor):
            raise CheckpointError(f"{prefix + name!r} has no shape yet. Run the model once first.")
        role: Role = (
            "buffer" if name in buffers else "parameter" if tensor.requires_grad else "frozen"
        )
        layer = _layer(module) if name == "weight" else "unknown"
        if isinstance(module, torch.nn.MultiheadAttention) and name.endswith("proj_weight"):
            layer = "linear"
        yield Weight.live(prefix + name, tensor, BACKEND.spec(tensor), role, layer)
    for name, child in private.children(module).items():
        if child is not None:
            wrapped = name in NAMING.wrappers or isinstance(module, _PARALLEL)
            yield from _tensors(child, prefix if wrapped else f"{prefix}{name}.")


def model_tensors(model: torch.nn.Module) -> list[Weight]:
    """Return each of a model's tensors once."""
    return merge_tied(_tensors(model))


def with_extra_state(model: torch.nn.Module) -> list[str]:
    """Name the modules that add something besides tensors to the state dict."""
    return [
        name or type(module).__name__
        for name, module in model.named_modules()
        if type(module).get_extra_state is not torch.nn.Module.get_extra_state
    ]
