"""torch's own fused operators, for devices on which no kernel of ours runs.

Each device has its own kernels for them, so an operator is used only once it has followed the rule
on scratch tensors there.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from polyopt import Rule
from polyopt.adapter import (
    COUNT,
    NO_PREPROCESSING,
    NUMPY,
    LossScale,
    ParamState,
    Update,
    capacity,
    is_half,
    native_for,
    options_of,
    with_options,
    without_lr,
)
from polyopt.frameworks.torch.optimizers import DIALECTS
from polyopt_torch import private
from polyopt_torch.backend import BACKEND

_FUSED_CLASSES = {name: DIALECTS[name] for name in ("SGD", "Adam", "AdamW", "Adagrad")}
# With these values, each option that is turned on shows in one step, even in bfloat16.
_TELLING = {
    "lr": 0.5,
    "betas": (0.5, 0.75),
    "eps": 0.5,
    "weight_decay": 0.5,
    "momentum": 0.5,
    "dampening": 0.25,
    "lr_decay": 0.25,
}


class _Operator(NamedTuple):
    name: str
    state: tuple[str | None, ...]  # the arrays that it takes; None stands for an empty list
    options: dict[str, Any]
    telling: Rule  # the rule of its check

    def call(
        self, step: int, counts: list[Tensor], tensors: Sequence[list[Tensor]], **keywords: Any
    ) -> None:
        """`tensors` has the parameters, their gradients and each kind of state."""
        if self.name == "sgd":
            keywords["is_first_step"] = step == 1 and bool(self.options["dampening"])
        else:
            tensors = [*tensors, counts]
        private.fused_operator(self.name)(*tensors, **self.options, **keywords)


@functools.lru_cache(maxsize=1024)
def _operator_for(rule: Any) -> _Operator | None:
    """Return the operator that implements the same update, if torch has one."""
    dialect = native_for(_FUSED_CLASSES, rule)
    if dialect is None:
        return None
    given = options_of(rule)
    telling = with_options(rule, {key: x for key, x in _TELLING.items() if given.get(key)})
    options = {key: given[key] for key in ("weight_decay", "maximize")}
    if dialect.name == "SGD":
        options |= {key: given[key] for key in ("momentum", "dampening", "nesterov")}
        trace = "gradient_trace" if rule.momentum else None
        return _Operator("sgd", (trace,), options, telling)
    if dialect.name == "Adagrad":
        options |= {"lr_decay": rule.lr_decay, "eps": rule.eps}
        return _Operator("adagrad", ("square_sum",), options, telling)
    options |= {"beta1": rule.betas[0], "beta2": rule.betas[1]}
    options |= {"eps": rule.eps, "amsgrad": rule.amsgrad}
    name = "adamw" if rule.decoupled_weight_decay else "adam"
    state = "first_moment", "second_moment", "max_second_moment" if rule.amsgrad else None
    return _Operator(name, state, options, telling)


@functools.cache
def _follows_rule(rule: Rule, device: torch.device, dtype: torch.dtype, counted: bool) -> bool:
    """Whether a device has a kernel that takes the rule's step. This waits for the device.

    If the device keeps the counts, the kernel must also read a tensor `lr` and `found_inf`.
    """
    operator, step, random = _operator_for(rule), 3, np.random.default_rng(0)
    if operator is None or not private.has_kernel(operator.name, device):
        return False
    names = "param", "grad", *filter(None, operator.state)
    old = {name: random.integers(32, 96, 67) / 64 for name in names}  # exact in every type
    tensors = {name: torch.tensor(x, dtype=dtype).to(device) for name, x in old.items()}
    columns = [[tensors[name]] if name else [] for name in ("param", "grad", *operator.state)]

    def number(value: float) -> Tensor:
        return torch.full((), value, dtype=torch.float32, device=device)

    calls = [{"lr": number(rule.lr), "found_inf": number(skip)} for skip in (1, 0)]
    try:
        for keywords in calls if counted else [{"lr": rule.lr}]:
            operator.call(step, [number(step)], columns, **keywords)
        found = {name: BACKEND.read(x).astype(np.float64) for name, x in tensors.items()}
    except (RuntimeError, TypeError):  # It lacks this type, or an argument.
        return False
    state = {name: old[name] for name in names[2:]}
    param, state, _ = Update(rule, step).apply(NUMPY, old["param"], old["grad"], state)
    limit = 2e-2 if dtype.itemsize == 2 else 2e-5  # The values are near 1.
    expected = old | state | {"param": param}
    return all(np.abs(found[name] - x).max() <= limit for name, x in expected.items())


def _line_up(columns: Sequence[list[Tensor]]) -> bool:
    """Whether each parameter's tensors are dense and in one order, as the operators assume."""
    if all(map(Tensor.is_contiguous, itertools.chain(*columns))):
        return True
    for tensors in zip(*filter(None, columns), strict=True):
        if not all(map(Tensor.is_contiguous, tensors)):
            order = sorted(range(tensors[0].ndim), key=tensors[0].stride, reverse=True)
            if not all(each.permute(order).is_contiguous() for each in tensors):
                return False
    return True


def _buckets(grads: Sequence[Tensor]) -> Iterator[slice]:
    """Divide the gradients, so that their scaled copies fit the limit on temporary memory."""
    start = used = 0
    for at, grad in enumerate(grads):
        if used and used + grad.nbytes > capacity(1):
            yield slice(start, at)
            start, used = at, 0
        used += grad.nbytes
    yield slice(start, None)


def native_step(
    update: Update,
    states: list[ParamState],
    grads: list[Tensor],
    factor: Tensor | None,
    lr: Tensor | None = None,
    scaling: LossScale | None = None,
) -> Callable[[], None] | None:
    """Return what steps these parameters with one of torch's operators, or None if none can.

    They are alike in their device and in every type. With `lr`, the device keeps their counts.
    """
    first, param, loss_scale = states[0], states[0].param, update.preprocessing.loss_scale
    operator = _operator_for(without_lr(update.rule)) if update.method == "update" else None
    if operator is None or param.is_meta or param.is_complex() or first.master is not None:
        return None
    scale, found_inf = scaling or (None, None)
    rescales = factor is not None or scale is not None or loss_scale != 1
    if (
        replace(update.preprocessing, loss_scale=1.0) != NO_PREPROCESSING
        or first.arrays.keys() != set(filter(None, operator.state))
        or any(each.dtype != param.dtype for each in (grads[0], *first.arrays.values()))
        or (rescales and is_half(BACKEND.spec(param).dtype))  # It would round the gradient.
        or (lr is not None and operator.options.get("dampening"))  # The first step differs.
    ):
        return None
    columns = [[state.param for state in states], grads]
    columns += [[state.arrays[key] for state in states] if key else [] for key in operator.state]
    is_counted = lr is not None
    if not (
        _line_up(columns) and _follows_rule(operator.telling, param.device, param.dtype, is_counted)
    ):
        return None

    def run() -> None:
        keywords: dict[str, Any] = {"lr": update.rule.lr if lr is None else lr.float()}
        if is_counted:
            counts = [state.counters[COUNT] for state in states]
            private.FOREACH["add_"](counts, 1)
        else:
            count = torch.full((), update.step, dtype=torch.float32, device=param.device)
            counts = [count] * len(states)
        if found_inf is not None:  # The operators skip only if it is exactly 1.
            keywords["found_inf"] = (found_inf != 0).float().reshape(())
        multiplier: Any = 1 / loss_scale if factor is None else factor / loss_scale
        if scale is not None:  # Given the scale itself, an operator would write to the gradients.
            multiplier = multiplier / scale.reshape(()).to(param.dtype)
        for part in _buckets(grads) if rescales else [slice(None)]:
            tensors = [column[part] for column in columns]
            if rescales:
                tensors[1] = private.FOREACH["mul"](tensors[1], multiplier)
            operator.call(update.step, counts[part], tensors, **keywords)
        if found_inf is not None:
            private.FOREACH["sub_"](counts, [keywords["found_inf"]] * len(counts))

    return run
