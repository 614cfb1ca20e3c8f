"""Build and step optax optimizers for `compare`, `check_rule` and the conformance suite."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import optax

from polyopt import Rule
from polyopt.adapter import Array, NumpyArray
from polyopt.adapter.driver import ArrayDriver
from polyopt_optax.transformation import TransformState, transform


class _Optimizer:
    """A function of optax, its arguments and its state. Each step is compiled by `jax.jit`."""

    def __init__(self, function: Callable[..., Any], arguments: Mapping[str, Any]) -> None:
        self._function, self._arguments = function, dict(arguments)
        self.lr = self._arguments.pop("learning_rate")
        self.state: Any = None
        self._compiled: Any = None

    def set(self, lr: float, **options: Any) -> None:
        """Change the learning rate, and any options of the rule."""
        self.lr = lr
        if options:
            self._arguments["rule"] = dataclasses.replace(self._arguments["rule"], **options)
            self._compiled = None

    def step(self, params: list[Array], grads: list[Array]) -> Any:
        build = functools.partial(self._function, **self._arguments)

        def step(lr: Any, params: Any, grads: Any, state: Any) -> Any:
            updates, state = build(learning_rate=lr).update(grads, state, params)
            return optax.apply_updates(params, updates), state

        if self.state is None:
            self.state = build(learning_rate=self.lr).init(params)
        self._compiled = self._compiled or jax.jit(step)
        params, self.state = self._compiled(float(self.lr), params, grads, self.state)
        return params


class OptaxDriver(ArrayDriver):
    """JAX's arrays cannot be written, so between steps the parameters are NumPy's."""

    def own(self, params: Sequence[Array], rule: Rule, **options: Any) -> Any:
        options.pop("engine", None)  # XLA is the only one.
        return _Optimizer(
            transform, {"rule": rule, "learning_rate": rule.lr, "layouts": "torch", **options}
        )

    def construct(
        self, cls: Any, groups: list[dict[str, Any]], arguments: Mapping[str, Any]
    ) -> Any:
        return self.own([], **arguments) if cls is transform else _Optimizer(cls, arguments)

    def step(self, optimizer: Any, params: Sequence[Array], grads: Sequence[NumpyArray]) -> None:
        platform, _, index = self.device.partition(":")
        device = jax.devices(platform)[int(index or 0)]
        with jax.enable_x64(any(param.dtype == np.float64 for param in params)):
            # On the CPU, JAX may share a NumPy array's memory, and the parameters are overwritten.
            copies = [param.copy() for param in params]
            stepped = _checked(optimizer).step(*jax.device_put((copies, list(grads)), device))
        for param, new in zip(params, stepped, strict=True):
            param[...] = new

    def lr_scaler(self, optimizer: Any) -> Callable[[float], None]:
        lr = _checked(optimizer).lr
        return lambda factor: optimizer.set(lr * factor)

    def states(self, optimizer: Any, params: Sequence[Array]) -> list[dict[str, NumpyArray]]:
        if not isinstance(optimizer.state, TransformState):  # No dialect maps optax's own state.
            return [{} for _ in params]
        states = [optimizer.state.param_states[str(at)] for at in range(len(params))]
        return [{key: np.array(x) for key, x in state.values.items()} for state in states]


def _checked(optimizer: Any) -> _Optimizer:
    if not isinstance(optimizer, _Optimizer):
        raise TypeError(
            "A finished optax optimizer hides its learning rate. Give its name and arguments, as "
            "in ('optax.adamw', {'learning_rate': 1e-3}), or ('optax', a rule)."
        )
    return optimizer
