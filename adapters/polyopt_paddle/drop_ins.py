"""Classes that replace those of `paddle.optimizer`.

Each derives from its namesake, whose signature, defaults and checks it keeps. In a static graph it
leaves the work to that class, whose operators and variables Paddle's passes and savers know.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import paddle

from polyopt import Rule
from polyopt.adapter import Array, DropInKeywords, Stepper, drop_in_class
from polyopt.frameworks.paddle.optimizers import DIALECTS
from polyopt.frameworks.paddle.state_dict import MASTERS, SCHEDULER, with_first_counter
from polyopt_paddle import private
from polyopt_paddle.base import BaseOptimizer
from polyopt_paddle.groups import Groups
from polyopt_paddle.native_groups import NativeGroups

D = TypeVar("D", bound="type[DropIn]")

_WHERE = "Under shard_optimizer, or with distributed parameters, a drop-in is the native class"


def _prepare_waiting_state(waiting: dict[str, Any], params: Iterable[Array]) -> None:
    """Give these parameters' loaded state the form that new accumulators can take."""
    names = tuple(f"{param.name}_" for param in params) if waiting else ()
    for key in [key for key in waiting if key.startswith(names)]:
        value = waiting.pop(key)
        if isinstance(value, paddle.Tensor) and value.is_dist():
            value = paddle.distributed.unshard_dtensor(value)
        waiting[with_first_counter(key)] = value


class DropIn(BaseOptimizer):
    """A drop-in, which under Paddle's automatic parallelism is simply the native class.

    `shard_optimizer` makes the native accumulators, divides them among the processes and runs the
    native operator on them. Nothing of that goes through the optimizer's `step`.
    """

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
        if self.track_update_norm:
            raise RuntimeError(f"{_WHERE}, which has no track_update_norm. Turn it off.")
        if self._stepper.has_own_precision:
            raise RuntimeError(
                f"{_WHERE}, which has no state_dtype, rounding or master_weights. Leave them out, "
                "and pass multi_precision=True for master weights."
            )
        if self.max_grad_norm is not None or self._groups.was_set:
            raise RuntimeError(
                f"{_WHERE}, which knows nothing of max_grad_norm and set(). Pass "
                "grad_clip=paddle.nn.ClipGradByGlobalNorm(...) and the options to the constructor."
            )
        state = BaseOptimizer.state_dict(self) if paddle.in_dynamic_mode() else {}
        state.pop(SCHEDULER, None)
        masters = self._state.given_masters | state.pop(MASTERS, {})
        self.__dict__[private.accumulators.name] = defaultdict(dict)
        self.__dict__[private.master_weights.name] = masters
        private.waiting_state.set(self, state)
        for param_state in self._groups.by_name.values():
            param_state.reset()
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

    def _check_update_norm(self) -> None:
        self._refuse_if_native("track_update_norm", "Leave it off.")
        super()._check_update_norm()

    def _create_accumulators(self, block: Any, parameters: Any) -> None:
        if not self._is_native:
            super()._create_accumulators(block, parameters)
        elif not paddle.in_dynamic_mode():
            super(BaseOptimizer, self)._create_accumulators(block, parameters)
        else:
            params = parameters["params"] if isinstance(parameters, dict) else parameters
            _prepare_waiting_state(private.waiting_state(self), params)
            # As everywhere else, a drop-in's keys end in 0, however many optimizers came before.
            with paddle.utils.unique_name.guard():
                super(BaseOptimizer, self)._create_accumulators(block, parameters)


_DOC = """{summary}

It takes the native class's arguments, with their defaults, and these keywords.

Args:{keywords}

Raises:
    ValueError: A value is out of range, the update cannot keep its state as `state_dtype`, or one
        of these keywords is given in a static graph.

Examples:
    >>> import paddle, polyopt_paddle
    >>> model = paddle.nn.Linear(4, 2)
    >>> optimizer = polyopt_paddle.{name}(learning_rate=1e-3, parameters=model.parameters())
    >>> model(paddle.ones([1, 4])).sum().backward()
    >>> optimizer.step()
"""


def _drop_in(cls: D) -> D:
    dialect = DIALECTS[cls.__name__]

    def construct(self: DropIn, keywords: DropInKeywords, run_native: Callable[[], None]) -> None:
        if not paddle.in_dynamic_mode() and (keywords.asks_precision or keywords.max_grad_norm):
            raise ValueError(
                "In a static graph a drop-in is the native class, which has no state_dtype, "
                "rounding, master_weights or max_grad_norm. Pass multi_precision and grad_clip, "
                "or use polyopt_paddle.Optimizer."
            )
        run_native()
        groups = NativeGroups(self, dialect, keywords)
        groups.choose_operator()
        if keywords.master_weights:
            private.multi_precision.set(self, True)
        self._attach(groups)
        if not self._static:
            self._current_groups()  # A bad option raises here, and not at the first step.
            if any(state.param.is_dist() for state in self._groups.by_name.values()):
                self._hand_over()

    return drop_in_class(construct, _DOC)(cls)


@_drop_in
class SGD(DropIn, paddle.optimizer.SGD):
    """`paddle.optimizer.SGD` on polyopt's engines, with the same arguments and state dict."""


@_drop_in
class Momentum(DropIn, paddle.optimizer.Momentum):
    """`paddle.optimizer.Momentum` on polyopt's engines, with the same arguments and state dict."""


@_drop_in
class Adagrad(DropIn, paddle.optimizer.Adagrad):
    """`paddle.optimizer.Adagrad` on polyopt's engines, with the same arguments and state dict."""


@_drop_in
class Adadelta(DropIn, paddle.optimizer.Adadelta):
    """`paddle.optimizer.Adadelta` on polyopt's engines, with the same arguments and state dict."""


@_drop_in
class Adam(DropIn, paddle.optimizer.Adam):
    """`paddle.optimizer.Adam` on polyopt's engines, with the same arguments and state dict."""


@_drop_in
class AdamW(DropIn, paddle.optimizer.AdamW):
    """`paddle.optimizer.AdamW` on polyopt's engines, with the same arguments and state dict."""


@_drop_in
class Adamax(DropIn, paddle.optimizer.Adamax):
    """`paddle.optimizer.Adamax` on polyopt's engines, with the same arguments and state dict."""


@_drop_in
class RMSProp(DropIn, paddle.optimizer.RMSProp):
    """`paddle.optimizer.RMSProp` on polyopt's engines, with the same arguments and state dict."""


@_drop_in
class Lamb(DropIn, paddle.optimizer.Lamb):
    """`paddle.optimizer.Lamb` on polyopt's engines, with the same arguments and state dict."""


@_drop_in
class NAdam(DropIn, paddle.optimizer.NAdam):
    """`paddle.optimizer.NAdam` on polyopt's engines, with the same arguments and state dict."""


@_drop_in
class RAdam(DropIn, paddle.optimizer.RAdam):
    """`paddle.optimizer.RAdam` on polyopt's engines, with the same arguments and state dict."""


@_drop_in
class ASGD(DropIn, paddle.optimizer.ASGD):
    """`paddle.optimizer.ASGD` on polyopt's engines, with the same arguments and state dict."""


@_drop_in
class Rprop(DropIn, paddle.optimizer.Rprop):
    """`paddle.optimizer.Rprop` on polyopt's engines, with the same arguments and state dict."""
