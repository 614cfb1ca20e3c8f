"""Record a torch run."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from polyopt.adapter.recorder import Recorder
from polyopt_torch.transfer import TRANSFER


class _Recorder(Recorder):
    transfer = TRANSFER

    def attach(self, hooks: contextlib.ExitStack) -> None:
        # Hooks on the optimizer itself would be lost when a trainer replaces its state.
        for handle in (
            register_optimizer_step_pre_hook(self._pre_step_hook),
            register_optimizer_step_post_hook(self._post_step_hook),
            self.model.module.register_forward_pre_hook(_ForwardHook(self), with_kwargs=True),
        ):
            hooks.callback(handle.remove)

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


class _ForwardHook:
    """The model's hook. A copy or a pickle of the model gets one that does nothing."""

    def __init__(self, recorder: Recorder | None = None) -> None:
        self._recorder = recorder

    def __call__(self, model: Any, arguments: Any, keywords: Any) -> None:
        if not torch.compiler.is_compiling() and self._recorder:
            self._recorder.before_forward(arguments, keywords)

    def __reduce__(self) -> Any:
        return _ForwardHook, ()


record = _Recorder.record
"""Write a run's first steps to a folder, for `polyopt diff`. See `Recorder.record`."""
