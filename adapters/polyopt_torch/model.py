"""A torch model: its tensors, its layers and its groups for Muon."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from polyopt import CheckpointError, Rule
from polyopt.adapter import Layer, Models, Role, Weight, divide_for_muon, merge_tied
from polyopt.frameworks.torch import FRAMEWORK
from polyopt.frameworks.torch.param_names import NAMING
from polyopt_torch import private
from polyopt_torch.backend import BACKEND, is_on_cuda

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


class _Models(Models):
    framework, backend = FRAMEWORK, BACKEND

    def tensors(self, model: Any) -> list[Weight]:
        return model_tensors(model)

    def layers(self, model: Any) -> Iterable[tuple[str, Any]]:
        return [(name, each) for name, each in model.named_modules() if name]

    def hook(self, layer: Any, before: Callable[..., None], after: Callable[..., None]) -> Any:
        return layer.register_forward_pre_hook(before), layer.register_forward_hook(after)

    @contextlib.contextmanager
    def evaluating(self, model: Any) -> Iterator[None]:
        modes = {each: each.training for each in model.modules()}
        devices = {each.device for each in model.parameters() if is_on_cuda(each)}
        fast = torch.backends.mha.get_fastpath_enabled()
        try:
            for module in modes:  # Its eval() may do more, such as merge an adapter's weights.
                module.training = False
            # The fast path gives zeros at padded positions, and training does not.
            torch.backends.mha.set_fastpath_enabled(False)
            with torch.random.fork_rng(devices), torch.compiler.set_stance("force_eager"):
                yield
        finally:
            torch.backends.mha.set_fastpath_enabled(fast)
            for module, training in modes.items():
                module.training = training

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and BACKEND.is_plain(value) and not value.is_nested


MODELS = _Models()


def muon_groups(
    model: nn.Module,
    *,
    muon: Rule | None = None,
    adamw: Rule | None = None,
    exclude: Iterable[str] = (),
) -> list[dict[str, Any]]:
    """Return groups for `Optimizer`: Muon for hidden matrices and convolutions, AdamW for the rest.

    A stack of experts is seen as separate matrices. Stacks, and layers that store (in, out), get
    Muon groups of their own, with the options `stacked` and `inputs_first`.

    The rest is embeddings, heads, norms, biases and what the patterns in `exclude` match. A head is
    known by its name, or as the last matrix unless that lies in a repeated block. A rule that is
    not given is the optimizer's own if that is of its kind, and else `AdamW()` or
    `Muon(adjust_lr_fn="match_rms_adamw")`. Either way it follows the optimizer's rate.
    """
    layers = (x for x in model.modules() if isinstance(x, nn.Conv1d | nn.ConvTranspose1d))
    kernels = [each for layer in layers for each in layer.parameters()]
    return [
        group for _, group in divide_for_muon(model_tensors(model), kernels, muon, adamw, exclude)
    ]
