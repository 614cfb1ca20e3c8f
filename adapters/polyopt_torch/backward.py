"""Step during the backward pass."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any, NoReturn

import torch

from polyopt.adapter import (
    GradientBuckets,
    backward_step_error,
    check_backward_step,
    check_not_clipped_late,
    refusing_scalers,
)
from polyopt_torch import private
from polyopt_torch.backend import BACKEND
from polyopt_torch.base import Fused
from polyopt_torch.parts import has_other_ranks
from polyopt_torch.wrappers import is_accumulating, unwrapped


def _check(optimizer: Fused, params: list[torch.Tensor]) -> None:
    # fully_shard calls a parameter's hooks once its gradient has been reduced.
    averaged = has_other_ranks() and not all(map(BACKEND.peers, params))
    check_backward_step(
        optimizer,
        optimizer._batches(),
        clips=optimizer.max_grad_norm is not None,
        processes=torch.distributed.get_world_size() if averaged else 1,
    )
    if private.has_step_pre_hooks(optimizer):
        raise backward_step_error("a hook before the step, such as a record's, would miss most")


def _version(param: torch.Tensor) -> object:
    return param.grad is not None and (id(param.grad), private.version_of(param.grad))


@functools.cache
def _without_data(cls: type[torch.Tensor]) -> type[torch.Tensor]:
    """Return a class for the gradient that stays. A write through `.data` leaves no other trace."""

    def refuse(grad: torch.Tensor, *value: object) -> NoReturn:
        raise backward_step_error("the loop reaches for their `.data`, and would miss most")

    members = {"data": property(refuse, refuse), "__torch_function__": private.no_torch_function}
    return type(cls.__name__, (cls,), members)


@functools.cache
def _check_clipping_in(owner: Any, name: str, place: int) -> None:
    """Give a function that clips, whose argument at `place` has the parameters, a check."""
    clip = getattr(owner, name)

    @functools.wraps(clip)
    def checked(*arguments: Any, **keywords: Any) -> Any:
        first, rest = arguments[:place], arguments[place:]
        given = rest[0] if rest else keywords.pop("parameters")
        params = [given] if isinstance(given, torch.Tensor) else list(given)
        check_not_clipped_late(params, lambda param: param.grad is not None)
        return clip(*first, params, *rest[1:], **keywords)

    setattr(owner, name, checked)


def _refuse_late_clipping() -> None:
    """These pass over parameters without gradients, and have no hook."""
    _check_clipping_in(*private.SCALING_OF_CLIP_GRAD_NORM, 0)
    _check_clipping_in(torch.nn.utils, "clip_grads_with_norm_", 0)
    if library := sys.modules.get("accelerate"):
        _check_clipping_in(library.Accelerator, "clip_grad_norm_", 1)


class _StepInBackward(contextlib.ContextDecorator):
    """Dynamo cannot trace any of this, so a compiled function breaks its graph around it."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __enter__(self) -> None:
        optimizer = self._optimizer
        self._context: contextlib.AbstractContextManager[None] = (
            contextlib.nullcontext()
            if is_accumulating(optimizer)
            else _stepping(unwrapped(optimizer, "optimizer"))
        )
        self._context.__enter__()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __exit__(self, *raised: Any) -> None:
        self._context.__exit__(*raised)


@contextlib.contextmanager
def _stepping(optimizer: Fused) -> Iterator[None]:
    slots = {
        x: None for batch in optimizer._batches() for x in batch.parameters if x.param.requires_grad
    }
    _check(optimizer, [slot.param for slot in slots])
    _refuse_late_clipping()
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
            grad.__class__ = _without_data(cls)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def complete(name: str, param: torch.Tensor) -> None:
        buckets.add(param, name, param.numel() * param.element_size())

    with contextlib.ExitStack() as stack:
        buckets = stack.enter_context(
            GradientBuckets(optimizer._stepper, apply, _version, optimizer._batches)
        )
        stack.enter_context(refusing_scalers(torch.amp.GradScaler, torch.amp.GradScaler.is_enabled))
        stack.callback(unguard)
        stack.callback(optimizer.register_step_pre_hook(lambda *_: unguard()).remove)
        for slot in slots:
            hook = functools.partial(complete, slot.name)
            stack.callback(slot.param.register_post_accumulate_grad_hook(hook).remove)
        yield
        if not buckets.has_stepped:
            optimizer.step()  # It takes the rest, and lets schedulers and hooks know of the step.
    optimizer.zero_grad()


def step_in_backward(optimizer: torch.optim.Optimizer) -> contextlib.AbstractContextManager[None]:
    """Make one backward pass take the step, so that the gradients never exist all at once.

    The result is that of `backward()`, `step()` and `zero_grad()`. Gradients that were accumulated
    before are included. Global clipping, a loss scaler and DistributedDataParallel are refused.
    Inside Accelerate's `accumulate`, only the passes that its optimizer would step are stepped.
    """
    inner = unwrapped(optimizer, "optimizer")
    if not isinstance(inner, Fused):
        raise TypeError(
            f"step_in_backward needs an optimizer of polyopt_torch, not {type(inner).__name__}. "
            "Use the drop-in of that name, or polyopt_torch.Optimizer."
        )
    return _StepInBackward(optimizer)
