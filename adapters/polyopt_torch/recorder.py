"""Record a torch run."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from polyopt.adapter import Run
from polyopt.adapter.recorder import Recorder
from polyopt_torch.base import unwrapped
from polyopt_torch.model import MODELS
from polyopt_torch.transfer import runs_of


class _Recorder(Recorder):
    models = MODELS

    def attach(self, hooks: contextlib.ExitStack) -> None:
        self.optimizers = [unwrapped(each, "optimizer") for each in self.optimizers]
        # Hooks on the optimizer itself would be lost when a trainer replaces its state.
        for handle in (
            register_optimizer_step_pre_hook(self._stepping),
            register_optimizer_step_post_hook(self._stepped_once),
            self.model.register_forward_pre_hook(_Passes(self), with_kwargs=True),
        ):
            hooks.callback(handle.remove)

    def _watches(self, optimizer: Any) -> bool:
        if torch.compiler.is_compiling():
            return False
        if not self.optimizers:
            held = {id(x) for tensors, _ in self.rates(optimizer) for x in tensors}
            self.optimizers += [optimizer] * (not held.isdisjoint(map(id, self.model.parameters())))
        return any(optimizer is each for each in self.optimizers)

    def _stepping(self, optimizer: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        def take() -> None:
            scale = getattr(optimizer, "grad_scale", None)  # A fused step unscales by itself.
            self.before(optimizer, lambda param: param.grad, 1 if scale is None else float(scale))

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

    def _stepped_once(self, optimizer: Any, *others: Any) -> None:
        if self._watches(optimizer):
            self.after(optimizer)

    def run_of(self, optimizer: Any) -> contextlib.AbstractContextManager[Sequence[Run]]:
        return runs_of(optimizer, None)

    def rates(self, optimizer: Any) -> list[tuple[Sequence[Any], float | None]]:
        groups = optimizer.param_groups
        return [(x["params"], None if x.get("lr") is None else float(x["lr"])) for x in groups]


class _Passes:
    """The model's hook. A copy or a pickle of the model gets one that does nothing."""

    def __init__(self, recorder: Recorder | None = None) -> None:
        self._recorder = recorder

    def __call__(self, model: Any, arguments: Any, keywords: Any) -> None:
        if not torch.compiler.is_compiling() and self._recorder:
            self._recorder.passing(arguments, keywords)

    def __reduce__(self) -> Any:
        return _Passes, ()


def record(
    model: torch.nn.Module, optimizer: Any, path: str | os.PathLike[str], *, steps: int = 20
) -> contextlib.AbstractContextManager[Any]:
    """Return a context in which the first `steps` steps are written to a folder.

    `polyopt diff` compares two such records. The optimizer may be of any class, or a list of
    several. With None it is the first that steps the model, as when a trainer builds
    it. The run itself is not changed.
    """
    return _Recorder(model, optimizer, path, steps)
