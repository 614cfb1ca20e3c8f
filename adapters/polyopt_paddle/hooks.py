"""The hooks with which a backward pass takes the step."""

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import paddle

from polyopt.adapter import (
    Array,
    GradientBuckets,
    check_backward_step,
    check_not_freed,
    refusing_scalers,
)
from polyopt_paddle import private
from polyopt_paddle.base import BaseOptimizer, gradients

# Paddle cannot remove a hook, so each parameter gets one, which looks here for what to call.
_hooked: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_listeners: dict[int, Callable[[], None]] = {}
_stepped: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # by the last pass


def _notify(key: int) -> None:
    if key in _listeners:
        _listeners[key]()


def _free(params: list[Array]) -> None:
    for param in params:
        param.clear_gradient(False)
        if getattr(param, "main_grad", None) is not None:
            param.main_grad = None


def _version(param: Array) -> object:
    (grad,) = gradients([param])
    return grad is not None and grad.is_dense() and (grad.inplace_version, grad.data_ptr())


@contextlib.contextmanager
def _marking_writes(buckets: GradientBuckets) -> Iterator[None]:
    """`set_value`, `copy_` and assigning to `grad` leave a gradient's version as it was."""

    def marking(method: Callable[..., Any]) -> Callable[..., Any]:
        def write(tensor: Array, *arguments: Any, **keywords: Any) -> Any:
            params = buckets.waiting if tensor.is_dense() else []
            for param, grad in zip(params, gradients(params), strict=True):
                if _version(param) and (param is tensor or grad.data_ptr() == tensor.data_ptr()):
                    private.mark_written(grad)
            return method(tensor, *arguments, **keywords)

        return write

    natives = {name: vars(paddle.Tensor)[name] for name in ("set_value", "copy_", "grad")}
    try:
        for name, native in natives.items():
            is_method = callable(native)
            ours = (
                marking(native) if is_method else property(native.__get__, marking(native.__set__))
            )
            setattr(paddle.Tensor, name, ours)
        yield
    finally:
        for name, native in natives.items():
            setattr(paddle.Tensor, name, native)


@functools.cache
def _refuse_late_clipping() -> None:
    """`clip_grad_norm_` passes over parameters without gradients, and has no hook."""
    name = private.grad_for_clipping.name
    native = getattr(paddle.Tensor, name)

    def read(param: Array) -> Array:
        grad = native.__get__(param)
        if grad is None and all(each.grad is None for each in _stepped.values()):
            check_not_freed([param])
        return grad

    setattr(private.PARAMETER, name, property(read, native.__set__))


def _check(optimizer: BaseOptimizer) -> None:
    _, groups = optimizer._current()
    by_one_norm = [isinstance(x, paddle.nn.ClipGradByGlobalNorm) for x, _ in groups.clips()]
    check_backward_step(
        optimizer,
        optimizer._current_groups(),
        clips=optimizer.max_grad_norm is not None or any(by_one_norm),
        scales=private.get_auxiliary(optimizer, "found_inf") is not None,
        processes=paddle.distributed.get_world_size(),
    )


@contextlib.contextmanager
def step_in_backward(optimizer: paddle.optimizer.Optimizer) -> Iterator[None]:
    """Make one backward pass take the step, so that the gradients never exist all at once.

    The result is that of `backward()`, `step()` and `clear_grad(False)`. Gradients that were
    accumulated before are included. Global clipping, a loss scaler and DataParallel are refused.

    Args:
        optimizer: `polyopt_paddle.Optimizer` or a drop-in.

    Returns:
        A context manager in which to run one backward pass.

    Raises:
        RuntimeError: The step needs all the gradients first, as it does in the cases above.
        TypeError: The optimizer is not one of polyopt's.

    Examples:
        >>> import paddle, polyopt_paddle
        >>> model = paddle.nn.Linear(4, 2)
        >>> optimizer = polyopt_paddle.AdamW(1e-3, parameters=model.parameters())
        >>> with polyopt_paddle.step_in_backward(optimizer):
        ...     model(paddle.ones([1, 4])).sum().backward()
    """
    if not isinstance(optimizer, BaseOptimizer):
        raise TypeError(
            f"step_in_backward needs an optimizer of polyopt_paddle, not "
            f"{type(optimizer).__name__}. Use the drop-in of that name, or "
            "polyopt_paddle.Optimizer."
        )
    _check(optimizer)
    params = [x.param for group in optimizer._current_groups() for x in group.parameters]
    params = [each for each in params if not each.stop_gradient]

    def apply(chosen: list[Array]) -> None:
        optimizer._apply_pairs(list(zip(chosen, gradients(chosen), strict=True)))
        _free(chosen)
        for param in chosen:  # If the rest of the pass still needs the old values, it must raise.
            private.mark_written(param)

    errors: list[BaseException] = []

    def complete(param: Array) -> None:
        try:
            if not errors:
                buckets.add(param, param.name, math.prod(param.shape) * param.element_size())
        except BaseException as error:  # Paddle would turn it into a SystemError.
            errors.append(error)

    with contextlib.ExitStack() as stack:
        buckets = stack.enter_context(
            GradientBuckets(optimizer._stepper, apply, _version, optimizer._current_groups)
        )
        stack.enter_context(
            refusing_scalers(paddle.amp.GradScaler, paddle.amp.GradScaler.is_enable)
        )
        stack.enter_context(_marking_writes(buckets))
        for param in params:
            if _hooked.get(id(param)) is not param:
                private.after_accumulation(param, functools.partial(_notify, id(param)))
                _hooked[id(param)] = param
            _listeners[id(param)] = functools.partial(complete, param)
            stack.callback(_listeners.pop, id(param), None)
        yield
        if errors:
            raise errors[0]
        if not buckets.has_stepped:
            optimizer.step()  # It takes the rest.
    _free(params)
    _refuse_late_clipping()
    _stepped.clear()
    _stepped.update((id(param), param) for param in params)
