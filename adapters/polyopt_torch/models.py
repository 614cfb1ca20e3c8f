"""torch's models, as probes and records see them."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from polyopt.adapter import Models, Weight
from polyopt.frameworks.torch import FRAMEWORK
from polyopt_torch.backend import BACKEND, is_on_cuda
from polyopt_torch.layers import model_tensors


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
