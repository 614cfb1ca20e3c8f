"""The optimizer for plain arrays."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from polyopt.model.groups import ParamGroup
from polyopt.model.precision import Rounding, StateDtype
from polyopt.model.state import ParamState
from polyopt.rule import Array, Rule, State
from polyopt.runtime.arrays import plain_backend
from polyopt.runtime.batch import check_compaction
from polyopt.runtime.controls import Controls, group_rule, is_lazy
from polyopt.runtime.dispatch import Engine
from polyopt.runtime.stepper import Stepper


class Optimizer(Controls):
    """Updates NumPy or CuPy arrays, or other mutable array API arrays, in place.

    `params` holds arrays, or groups: dictionaries with the arrays under "params", and any of the
    rule's options or a "rule" of their own. `engine` is "auto", "fused", "foreach" or "eager".
    `threads` limits the fused engine, and never changes its results. `max_grad_norm` clips the
    gradients of all groups by one norm, without writing to them.

    `state_dtype` is "float32", "bfloat16" or "int8", and a group may have its own. Half-precision
    weights are rounded stochastically, so that small steps are not lost, unless `rounding` is
    "nearest". `seed` chooses the random bits of both.
    """

    def __init__(
        self,
        params: Iterable[Array] | Iterable[Mapping[str, Any]],
        rule: Rule,
        *,
        max_grad_norm: float | None = None,
        state_dtype: StateDtype = "float32",
        rounding: Rounding | None = None,
        seed: int = 0,
        engine: Engine = "auto",
        threads: int | None = None,
    ) -> None:
        if hasattr(params, "shape") or isinstance(params, Mapping):
            raise TypeError("params must be a list of arrays or of groups. Wrap it in a list.")
        items: list[Any] = list(params)
        groups = items if items and isinstance(items[0], Mapping) else [{"params": items}]
        self._slots: list[ParamState] = []
        self._groups: list[ParamGroup] = []
        for group in groups:
            arrays = [group["params"]] if hasattr(group["params"], "shape") else group["params"]
            slots = [
                ParamState(array, str(at)) for at, array in enumerate(arrays, len(self._slots))
            ]
            self._groups.append(ParamGroup(group_rule(rule, group), slots, lazy=is_lazy(group)))
            self._slots += slots
        _check_parameters(self._slots)
        backend = plain_backend(self._slots[0].param)
        self._stepper = Stepper(backend, engine, threads, max_grad_norm)
        self._stepper.ask_precision(state_dtype, rounding, seed)
        self._stepper.set_precision(zip(groups, (x.parameters for x in self._groups), strict=True))
        check_compaction(backend, self._groups)

    def step(self, grads: Iterable[Array | None]) -> None:
        """Take one step. `grads` follows the parameters' order, and None skips a parameter."""
        given = [np.asarray(each) if isinstance(each, np.generic) else each for each in grads]
        if len(given) != len(self._slots):
            raise ValueError(
                f"Expected {len(self._slots)} gradients, one for each parameter, but got "
                f"{len(given)}. Pass None for a parameter that has none."
            )
        for slot, grad in zip(self._slots, given, strict=True):
            if grad is not None and not hasattr(grad, "dtype"):
                raise TypeError(
                    f"The gradient of parameter {slot.name!r} must be an array or None, not a "
                    f"{type(grad).__name__}."
                )
        remaining = iter(given)
        self._stepper.step(
            [(batch, [next(remaining) for _ in batch.parameters]) for batch in self._groups]
        )

    @property
    def state(self) -> list[State]:
        """Each parameter's state under the rule's own names. The arrays are the live ones."""
        return [slot.arrays | dict(slot.scalars) for slot in self._slots]

    @property
    def steps(self) -> list[int]:
        """How often each parameter has been updated."""
        return [slot.step for slot in self._slots]

    def _batches(self) -> list[ParamGroup]:
        return self._groups

    def _declared_rules(self) -> list[Rule]:
        return [batch.rule for batch in self._groups]

    def _set_options(self, changes: Mapping[int, Rule], names: Iterable[str]) -> None:
        for at, rule in changes.items():
            self._groups[at] = replace(self._groups[at], rule=rule)


def _check_parameters(slots: Sequence[ParamState]) -> None:
    if not slots:
        raise ValueError("params is empty. Pass at least one array.")
    seen = set()
    for slot in slots:
        param = slot.param
        if (
            not hasattr(param, "__setitem__")
            or not hasattr(param, "dtype")
            or (isinstance(param, np.ndarray) and not param.flags.writeable)
        ):
            raise TypeError(
                f"Parameter {slot.name!r} must be a writable array, but is a read-only or plain "
                f"{type(param).__name__}. Pass a copy made with np.array."
            )
        if id(param) in seen:
            raise ValueError(f"Parameter {slot.name!r} is listed twice. List each array once.")
        seen.add(id(param))
