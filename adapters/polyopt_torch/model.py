"""A torch model: its tensors, its layers and its groups for Muon."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from polyopt import CheckpointError
from polyopt.adapter import (
    WEIGHT_NAMES,
    Layer,
    LiveModel,
    Role,
    Shape,
    Weight,
    hollow,
    instances_of,
    listing,
    merge_tied,
)
from polyopt.frameworks.torch import FRAMEWORK
from polyopt.frameworks.torch.param_names import NAMING
from polyopt_torch import private
from polyopt_torch.backend import BACKEND, is_on_cuda
from polyopt_torch.flat import FLAT_BUFFERS
from polyopt_torch.fsdp1 import describe_fsdp1

# What spectral_norm and weight_norm keep that is laid out as the weight.
_PARAMETRIZED = ("parametrizations.weight.original", "parametrizations.weight.original1")
_PARALLEL = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)
_INSTANCE_NORMS = (torch.nn.InstanceNorm1d, torch.nn.InstanceNorm2d, torch.nn.InstanceNorm3d)


def _layer(module: torch.nn.Module) -> Layer:
    if isinstance(module, torch.nn.Linear):
        return "linear"
    if isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag):
        return "embedding"
    if isinstance(module, torch.nn.PReLU):
        return "prelu"
    if isinstance(module, torch.nn.Bilinear):
        return "bilinear"
    if isinstance(module, _INSTANCE_NORMS):
        return "instance-norm"
    library = sys.modules.get("transformers.pytorch_utils")
    return "in-out" if library and isinstance(module, library.Conv1D) else "unknown"


def _tensors(module: torch.nn.Module, prefix: str = "") -> Iterator[Weight]:
    kind, buffers = _layer(module), private.saved_buffers(module)
    for name, tensor in (private.own_parameters(module) | buffers).items():
        if tensor is None:
            continue
        if torch.nn.parameter.is_lazy(tensor):
            raise CheckpointError(f"{prefix + name!r} has no shape yet. Run the model once first.")
        role: Role = (
            "buffer" if name in buffers else "parameter" if tensor.requires_grad else "frozen"
        )
        is_weight = name == "weight" or (name in WEIGHT_NAMES and tensor.ndim > 1)
        layer = kind if is_weight or kind in ("bilinear", "instance-norm") else "unknown"
        if isinstance(module, torch.nn.MultiheadAttention) and name.endswith("proj_weight"):
            layer = "linear"
        weight = Weight.live(prefix + name, tensor, BACKEND.spec(tensor), role, layer)
        if layer == "embedding":
            weight.sparse = bool(module.sparse)
        yield weight
    for name, child in private.children(module).items():
        if child is not None:
            wrapped = name in NAMING.wrappers or isinstance(module, _PARALLEL)
            for each in _tensors(child, prefix if wrapped else f"{prefix}{name}."):
                if each.names[0].removeprefix(prefix) in _PARAMETRIZED:
                    each.layer = kind
                yield each


def _whole_shape(weight: Weight) -> Shape:
    """DeepSpeed's stage 3 leaves a parameter empty, and FSDP1 leaves it a flat piece."""
    buffer = FLAT_BUFFERS.get(weight.tensor)
    if buffer is None:
        return tuple(getattr(weight.tensor, "ds_shape", weight.spec.shape))
    if len(buffer.pieces) > 1:
        raise ValueError(
            f"polyopt must tell a model's parameters apart, but {weight.names[0]!r} is a flat "
            "buffer of several. Pass use_orig_params=True to FullyShardedDataParallel."
        )
    return buffer.pieces[0].partition.shape


class TorchModel(LiveModel):
    framework, backend = FRAMEWORK, BACKEND

    def weights(self) -> list[Weight]:
        weights = self.whole_weights()
        for each in weights:
            if each.spec != BACKEND.spec(each.tensor):
                raise CheckpointError(
                    f"{each.names[0]!r} must have its shape {each.spec.shape}, but a sharding "
                    f"engine has left this rank {tuple(each.tensor.shape)}. Save the engine's own "
                    "checkpoint, and give that to polyopt.load or polyopt convert."
                )
        return weights

    def whole_weights(self) -> list[Weight]:
        weights = merge_tied(_tensors(self.module))
        describe_fsdp1([each.tensor for each in weights])
        for each in weights:
            if (shape := _whole_shape(each)) != each.spec.shape:
                each.array = hollow(each.spec._replace(shape=shape))
        return weights

    def layers(self) -> Iterable[tuple[str, Any]]:
        # A parametrization computes a weight, and no data passes through it.
        named = self.module.named_modules()
        return [
            (name, x) for name, x in named if name and "parametrizations" not in name.split(".")
        ]

    @classmethod
    def all_layers(cls) -> Iterable[tuple[Any, Iterable[Any]]]:
        built = (each for each in instances_of(torch.nn.Module) if "training" in vars(each))
        return [(each, each.parameters()) for each in built]

    def hook(self, layer: Any, before: Callable[..., None], after: Callable[..., None]) -> Any:
        return layer.register_forward_pre_hook(before), layer.register_forward_hook(after)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        modes = {each: each.training for each in self.module.modules()}
        devices = {each.device for each in self.module.parameters() if is_on_cuda(each)}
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

    def conv1d_parameters(self) -> Iterable[Any]:
        kinds = torch.nn.Conv1d, torch.nn.ConvTranspose1d
        layers = (each for each in self.module.modules() if isinstance(each, kinds))
        return [each for layer in layers for each in layer.parameters()]

    def unsaved_state(self) -> list[str]:
        layers = [
            name or type(module).__name__
            for name, module in self.module.named_modules()
            if type(module).get_extra_state is not torch.nn.Module.get_extra_state
        ]
        return [f"What get_extra_state() gives in {listing(layers)}."] if layers else []


muon_groups = TorchModel.muon_groups
"""Choose Muon's parameters. See [muon_groups][polyopt.adapter.live.LiveModel.muon_groups]."""
