"""Step during the backward pass, from a hook on each parameter."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from polyopt.adapter import (
    GradientBuckets,
    backward_step_error,
    check_backward_step,
    refusing_scalers,
)
from polyopt_torch import private, unsafe
from polyopt_torch.base import BaseOptimizer, unwrapped
from polyopt_torch.dtensors import sharded_dims
from polyopt_torch.peers import has_other_ranks


def _check(optimizer: BaseOptimizer, params: list[torch.Tensor]) -> None:
    # fully_shard calls a parameter's hooks once its gradient has been reduced.
    averaged = has_other_ranks() and not all(map(sharded_dims, params))
    check_backward_step(
        optimizer,
        optimizer._current_groups(),
        clips=optimizer.max_grad_norm is not None,
        processes=torch.distributed.get_world_size() if averaged else 1,
    )
    if private.has_step_pre_hooks(optimizer):
        raise backward_step_error("a hook before the step, such as a record's, would miss most")


def _version(param: torch.Tensor) -> object:
    return param.grad is not None and (id(param.grad), private.version_of(param.grad))


def _is_accumulating(optimizer: Any) -> bool:
    """Whether this is Accelerate's wrapper, in a pass after which its `step` does nothing."""
    return hasattr(optimizer, "gradient_state") and not optimizer.gradient_state.sync_gradients


class _StepInBackward(contextlib.ContextDecorator):
    """Dynamo cannot trace any of this, so a compiled function breaks its graph around it."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __enter__(self) -> None:
        optimizer = self._optimizer
        self._context: contextlib.AbstractContextManager[None] = (
            contextlib.nullcontext()
            if _is_accumulating(optimizer)
            else _stepping(unwrapped(optimizer, "optimizer"))
        )
        self._context.__enter__()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __exit__(self, *raised: Any) -> None:
        self._context.__exit__(*raised)


@contextlib.contextmanager
def _stepping(optimizer: BaseOptimizer) -> Iterator[None]:
    param_states = {
        x: None
        for group in optimizer._current_groups()
        for x in group.parameters
        if x.param.requires_grad
    }
    _check(optimizer, [state.param for state in param_states])
    unsafe.refuse_late_clipping()
    # The gradients that wait for the end of the pass, each with its own class.
    guarded: list[tuple[torch.Tensor, type[torch.Tensor]]] = []

    def unguard() -> None:
        while guarded:
            grad, cls = guarded.pop()
            grad.__class__ = cls

    def apply(params: list[torch.Tensor]) -> None:
        unguard()
        optimizer._apply_gradients(set(map(id, params)))
        for param in params:
            param.grad = None
        for grad in (each.grad for each in buckets.waiting if each.grad is not None):
            cls: Any = type(grad)
            guarded.append((grad, cls))
            grad.__class__ = unsafe.without_data(cls)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def complete(name: str, param: torch.Tensor) -> None:
        buckets.add(param, name, param.numel() * param.element_size())

    with contextlib.ExitStack() as stack:
        buckets = stack.enter_context(
            GradientBuckets(optimizer._stepper, apply, _version, optimizer._current_groups)
        )
        stack.enter_context(refusing_scalers(torch.amp.GradScaler, torch.amp.GradScaler.is_enabled))
        stack.callback(unguard)
        stack.callback(optimizer.register_step_pre_hook(lambda *_: unguard()).remove)
        for state in param_states:
            hook = functools.partial(complete, state.name)
            stack.callback(state.param.register_post_accumulate_grad_hook(hook).remove)
        yield
        if not buckets.has_stepped:
            optimizer.step()  # It takes the rest, and lets schedulers and hooks know of the step.
    optimizer.zero_grad()


def step_in_backward(optimizer: torch.optim.Optimizer) -> contextlib.AbstractContextManager[None]:
    """Make one backward pass take the step, so that the gradients never exist all at once.

    The result is that of `backward()`, `step()` and `zero_grad()`. Gradients that were accumulated
    before are included. Global clipping, a loss scaler and DistributedDataParallel are refused.
    Inside Accelerate's `accumulate`, only the passes that its optimizer would step are stepped.

    Args:
        optimizer: `Optimizer` or a drop-in, possibly in the wrapper of a trainer.

    Returns:
        A context manager in which to run one backward pass.

    Raises:
        RuntimeError: The step needs all the gradients first, as it does in the cases above.
        TypeError: The optimizer is not one of polyopt's.

    Examples:
        >>> import polyopt_torch, torch
        >>> model = torch.nn.Linear(4, 1)
        >>> optimizer = polyopt_torch.AdamW(model.parameters())
        >>> with polyopt_torch.step_in_backward(optimizer):
        ...     model(torch.ones(4)).backward()
    """
    inner = unwrapped(optimizer, "optimizer")
    if not isinstance(inner, BaseOptimizer):
        raise TypeError(
            f"step_in_backward needs an optimizer of polyopt_torch, not {type(inner).__name__}. "
            "Use the drop-in of that name, or polyopt_torch.Optimizer."
        )
    return _StepInBackward(optimizer)
