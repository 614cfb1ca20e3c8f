"""One call of a rule, as every engine makes it."""

import functools
import operator
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

from polyopt.errors import listing
from polyopt.model.arrays import Spec
from polyopt.model.groups import NO_PREPROCESSING, Preprocessing
from polyopt.model.layout import first_shared
from polyopt.model.state import Scalars
from polyopt.rule import Array, Namespace, Rule, State

Method: TypeAlias = Literal["update", "to_eval", "to_train"]


def current_weights(xp: Namespace, master: Array, rounded_master: Array, param: Array) -> Array:
    """Return the master weights, except where someone else has written to the parameter since."""
    return xp.where(rounded_master == param, master, param)


class Update(NamedTuple):
    """All that an update depends on besides its arrays."""

    rule: Rule
    step: int
    scalars: Scalars = {}  # noqa: RUF012
    preprocessing: Preprocessing = NO_PREPROCESSING
    method: Method = "update"

    def apply(
        self,
        xp: Namespace,
        param: Array,
        grad: Array,
        arrays: Mapping[str, Array],
        factor: Array = None,
    ) -> tuple[Array, State, Scalars]:
        """Return the new parameter, state arrays and scalar state. `factor` clips `grad`."""
        state = {**arrays, **self.scalars}
        if self.method != "update":
            return getattr(self.rule, self.method)(xp, param, state), dict(arrays), self.scalars
        expected, shared = set(state), {key: state[key] for key in first_shared(self.rule)}
        grad = self.preprocessing.apply(xp, param, grad, factor)
        result: Any = self.rule.update(xp, param, grad, state, self.step)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise TypeError(f"{self.rule.name}.update must return (new parameter, state dict).")
        param, state = result[0], result[1] | shared
        if state.keys() != expected:
            raise ValueError(
                f"{self.rule.name}.update must return the state keys that init made "
                f"({listing(sorted(expected))}), but returned {listing(sorted(state))}."
            )
        scalars = {key: self.scalar(key, state[key]) for key in self.scalars}
        return param, {key: state[key] for key in arrays}, scalars

    def scalar(self, key: str, value: Any) -> float:
        """Check a returned value of the scalar state."""
        # A float64 sum under NumPy is a subclass of float, but an array everywhere else.
        if type(value) not in (int, float, bool):
            raise TypeError(
                f"{self.rule.name}: state {key!r} began as a Python float, but update returned "
                "something else. To keep an array there, start it with "
                "xp.zeros((), dtype=param.dtype)."
            )
        return float(value)

    def check_result(self, what: str, expected: Spec, found: Spec | None) -> None:
        """Raise unless a returned array is like the one that it replaces."""
        if found != expected:
            returned = f"{found.dtype} of shape {found.shape}" if found else "no array"
            raise ValueError(
                f"{self.rule.name}.{self.method} must return {what} as {expected.dtype} of shape "
                f"{expected.shape}, but returned {returned}."
            )


def gradient_norm(xp: Namespace, squares: Iterable[tuple[Array, float]]) -> Array:
    """Return the norm of all unscaled gradients.

    `squares` has 0-d sums of their squared elements, each with the loss scale of its gradients.
    """
    terms = (total if scale == 1 else total / scale**2 for total, scale in squares)
    return xp.sqrt(functools.reduce(operator.add, terms))


def clipping_factor(xp: Namespace, norm: Array, max_norm: float) -> Array:
    """Return what brings gradients of this norm down to `max_norm`. It is NaN if the norm is."""
    ratio = max_norm / (norm + 1e-6)
    return xp.where(ratio > 1.0, xp.ones_like(ratio), ratio)  # Some `minimum`s drop a NaN.
