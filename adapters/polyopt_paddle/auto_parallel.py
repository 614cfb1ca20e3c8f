"""A drop-in under Paddle's automatic parallelism, where it is simply the native class.

`shard_optimizer` makes the native accumulators, divides them among the processes and runs the
native operator on them. Nothing of that goes through the optimizer's `step`.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import paddle

from polyopt import Rule
from polyopt.adapter import Array, Stepper
from polyopt.frameworks.paddle.state_dict import MASTERS, SCHEDULER
from polyopt_paddle import private
from polyopt_paddle.base import Fused, untraced
from polyopt_paddle.groups import Groups
from polyopt_paddle.native_groups import NativeGroups

_WHERE = "Under shard_optimizer, or with distributed parameters, a drop-in is the native class"


def _native_if_handed_over(ours: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(ours, updated=())
    def method(self: Fused, *arguments: Any, **keywords: Any) -> Any:
        if self._is_native:
            return getattr(super(Fused, self), ours.__name__)(*arguments, **keywords)
        return ours(self, *arguments, **keywords)

    return method


def _prepare_waiting_state(waiting: dict[str, Any], params: Iterable[Array]) -> None:
    """Give these parameters' loaded state the form that new accumulators can take."""
    names = tuple(f"{param.name}_" for param in params) if waiting else ()
    for key in [key for key in waiting if key.startswith(names)]:
        value = waiting.pop(key)
        if isinstance(value, paddle.Tensor) and value.is_dist():
            value = paddle.distributed.unshard_dtensor(value)
        waiting[re.sub(r"_\d+$", "_0", key)] = value


class DropIn(Fused):
    """What the drop-ins have beside `Optimizer`."""

    _groups: NativeGroups

    def __setattr__(self, name: str, value: Any) -> None:
        # Paddle gives an optimizer a helper just before it makes native accumulators for it.
        if name == "helper" and value is not None and "_state" in vars(self):
            self._hand_over()
        super().__setattr__(name, value)

    def _hand_over(self) -> None:
        """Leave all further work, and the state so far, to the native class."""
        if self._static or self._is_native:
            return
        if self.max_grad_norm is not None or self._groups.was_set:
            raise RuntimeError(
                f"{_WHERE}, which knows nothing of max_grad_norm and set(). Pass "
                "grad_clip=paddle.nn.ClipGradByGlobalNorm(...) and the options to the constructor."
            )
        state = Fused.state_dict(self) if paddle.in_dynamic_mode() else {}
        state.pop(SCHEDULER, None)
        masters = self._state.given_masters | state.pop(MASTERS, {})
        self.__dict__[private.accumulators.name] = defaultdict(dict)
        self.__dict__[private.master_weights.name] = masters
        private.waiting_state.set(self, state)
        for slot in self._groups.by_name.values():
            slot.reset()
        self._state.forget()
        self._stepper.invalidate_plan()
        self._is_native = True

    def _refuse_if_native(self, what: str, remedy: str) -> None:
        if self._is_native:
            raise RuntimeError(f"{_WHERE}, which has no {what}. {remedy}")

    def _current(self) -> tuple[Stepper, Groups]:
        self._refuse_if_native("step_in_backward", "Call step() after the backward pass.")
        return super()._current()

    def _set_options(self, changes: Mapping[int, Rule], names: Iterable[str]) -> None:
        self._refuse_if_native("set()", "Use set_lr, and pass other options to the constructor.")
        super()._set_options(changes, names)

    def _set_max_grad_norm(self, value: float | None) -> None:
        if value is not None:
            self._refuse_if_native("max_grad_norm", "Pass grad_clip to the constructor.")
        super()._set_max_grad_norm(value)

    def _create_accumulators(self, block: Any, parameters: Any) -> None:
        if not self._is_native:
            super()._create_accumulators(block, parameters)
        elif not paddle.in_dynamic_mode():
            super(Fused, self)._create_accumulators(block, parameters)
        else:
            params = parameters["params"] if isinstance(parameters, dict) else parameters
            _prepare_waiting_state(private.waiting_state(self), params)
            # As everywhere else, a drop-in's keys end in 0, however many optimizers came before.
            with paddle.utils.unique_name.guard():
                super(Fused, self)._create_accumulators(block, parameters)

    step = untraced(_native_if_handed_over(Fused.step))
    minimize = untraced(_native_if_handed_over(Fused.minimize))
    apply_gradients = _native_if_handed_over(Fused.apply_gradients)
    _apply_optimize = _native_if_handed_over(Fused._apply_optimize)
    _create_optimization_pass = _native_if_handed_over(Fused._create_optimization_pass)
    state_dict = _native_if_handed_over(Fused.state_dict)
    sharded_state_dict = _native_if_handed_over(Fused.sharded_state_dict)
    set_state_dict = load_state_dict = _native_if_handed_over(Fused.set_state_dict)
