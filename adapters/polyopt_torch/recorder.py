"""Record a torch run."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from polyopt.adapter.recorder import Hook, Recorder, Settings, batch_norm_settings, replaced
from polyopt_torch import private
from polyopt_torch.transfer import TRANSFER


class _Recorder(Recorder):
    transfer = TRANSFER

    def attach(self, hooks: contextlib.ExitStack) -> None:
        def before_forward(model: Any, arguments: Any, keywords: Any) -> None:
            self.before_forward(arguments, keywords)

        forward_hook, plain = Hook(before_forward, self.is_eager), torch.autograd.backward

        @torch.compiler.disable  # type: ignore[untyped-decorator]
        @functools.wraps(plain)
        def backward(tensors: Any, *others: Any, **keywords: Any) -> None:
            self.before_backward(tensors)
            plain(tensors, *others, **keywords)

        hooks.enter_context(replaced(torch.autograd, "backward", backward))
        # Hooks on the optimizer itself would be lost when a trainer replaces its state.
        for handle in (
            register_optimizer_step_pre_hook(self._pre_step_hook),
            register_optimizer_step_post_hook(self._post_step_hook),
            self.model.module.register_forward_pre_hook(forward_hook, with_kwargs=True),
        ):
            hooks.callback(handle.remove)

    def is_eager(self) -> bool:
        return not (torch.compiler.is_compiling() or private.is_transforming())

    def is_opaque(self, layer: Any) -> bool:
        # An encoder layer with hooks would leave its fast path for evaluation.
        is_fast = isinstance(layer, torch.nn.TransformerEncoderLayer) and not layer.training
        return is_fast or isinstance(layer, torch.jit.ScriptModule) or private.is_compiled(layer)

    def watch_gradient(self, tensor: Any, hook: Callable[[Any], None]) -> bool:
        if tensor.grad_fn is not None:
            tensor.register_hook(Hook(hook, self.is_eager))
        return tensor.grad_fn is not None

    def own_settings(self, layer: Any) -> Settings:
        if isinstance(layer, private.NORM) and layer.track_running_stats:
            return batch_norm_settings(
                layer.momentum, layer.training, weighs_old=False, unbiased=True
            )
        if isinstance(layer, torch.nn.Embedding | torch.nn.EmbeddingBag):
            return {"padding_idx": layer.padding_idx}
        return {}

    def _watches(self, optimizer: Any) -> bool:
        if torch.compiler.is_compiling():
            return False
        if not self.optimizers:
            held = {id(x) for tensors, _ in self.group_lrs(optimizer) for x in tensors}
            if not held.isdisjoint(map(id, self.model.module.parameters())):
                self.optimizers.append(optimizer)
        return any(optimizer is each for each in self.optimizers)

    def _pre_step_hook(self, optimizer: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        def take() -> None:
            scale = getattr(optimizer, "grad_scale", None)  # A fused step unscales by itself.
            self.before_step(
                optimizer, lambda param: param.grad, 1 if scale is None else float(scale)
            )

        if not self._watches(optimizer):
            return None
        closure: Any = keywords.get("closure") or next(iter(arguments[1:]), None)
        if not callable(closure):
            return take()

        def with_gradients() -> Any:
            loss = closure()
            take()
            return loss

        if "closure" in keywords:
            return arguments, keywords | {"closure": with_gradients}
        return (optimizer, with_gradients, *arguments[2:]), keywords

    def _post_step_hook(self, optimizer: Any, *others: Any) -> None:
        if self._watches(optimizer):
            self.after_step(optimizer)

    def group_lrs(self, optimizer: Any) -> list[tuple[Sequence[Any], float | None]]:
        groups = optimizer.param_groups
        return [(x["params"], None if x.get("lr") is None else float(x["lr"])) for x in groups]


record = _Recorder.record
"""Record a run's first steps. See [record][polyopt.adapter.recorder.Recorder.record]."""
