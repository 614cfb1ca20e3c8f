"""One step of one parameter, as a pure function of named operands.

Every engine and every graph runs this function: on a framework's arrays, or on the stand-ins from
which the compiler makes a program. `lower` loads the operands for it, and stores its results.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

from polyopt.compiler.ir import FACTOR, GRAD, HALF, PARAM, Operand
from polyopt.errors import listing
from polyopt.model.arrays import Spec
from polyopt.model.groups import NO_PREPROCESSING, Preprocessing
from polyopt.model.layout import first_shared
from polyopt.model.state import Scalars
from polyopt.rule import Array, Namespace, Rule, State

Method: TypeAlias = Literal["update", "shared_terms", "to_eval", "to_train"]


class Update(NamedTuple):
    """One call of a rule's method, and all that it depends on besides its arrays."""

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

    def check_result(self, operand: Operand, expected: Spec, found: Spec | None) -> None:
        """Raise unless a returned array is like the one that it replaces."""
        if found != expected:
            what = f"state {operand.key!r}" if operand.role == "state" else "the parameter"
            returned = f"{found.dtype} of shape {found.shape}" if found else "no array"
            raise ValueError(
                f"{self.rule.name}.{self.method} must return {what} as {expected.dtype} of shape "
                f"{expected.shape}, but returned {returned}."
            )


def step(
    xp: Namespace,
    update: Update,
    values: Mapping[Operand, Array],
    to_half: Callable[[Array], Array],
) -> tuple[dict[Operand, Array], Scalars]:
    """Unscale and clip a gradient, and apply a rule to a parameter or to its master weights.

    Args:
        xp: The namespace of the values.
        update: The rule, the step count and the scalar state that is known as numbers.
        values: The operands, in the type and the orientation in which the rule computes.
        to_half: Rounds master weights to the nearest values that their parameter can hold.

    Returns:
        The new value of each operand that may change, and the new scalar state.
    """
    param, grad, factor = values[PARAM], values[GRAD], values.get(FACTOR)
    if HALF in values:
        # Where someone has written to the parameter since the last step, that value counts.
        param = xp.where(to_half(param) == values[HALF], param, values[HALF])
    own = [operand for operand in values if operand.role in ("state", "scalar")]
    state = {operand.key: values[operand] for operand in own}
    if update.method == "shared_terms":
        grad = update.preprocessing.apply(xp, param, grad, factor)
        terms = update.rule.shared_terms(xp, param, grad, state | update.scalars, update.step)
        return _totals(xp, update.rule, terms, values), update.scalars
    param, state, scalars = update.apply(xp, param, grad, state, factor)
    results = {PARAM: param} | {operand: state[operand.key] for operand in own}
    if HALF in values:
        results[HALF] = param
    return results, scalars


def _totals(
    xp: Namespace, rule: Rule, terms: Mapping[str, Array], values: Mapping[Operand, Array]
) -> dict[Operand, Array]:
    """Sum each of a rule's shared terms over the parameter."""
    totals = [operand for operand in values if operand.role == "total"]
    names = tuple(operand.key for operand in totals)
    if tuple(terms) != names:
        raise ValueError(f"{rule.name}.shared_terms must always return {names}, not {(*terms,)}.")
    return {each: xp.sum(xp.astype(terms[each.key], values[each].dtype)) for each in totals}


def gradient_norm(xp: Namespace, squares: Iterable[tuple[Array, float]]) -> Array:
    """Return the norm of all unscaled gradients.

    `squares` has 0-d sums of their squared elements, each with the loss scale of its gradients.
    """
    return xp.sqrt(unscaled_sum(squares))


def unscaled_sum(squares: Iterable[tuple[Array, float]]) -> Array:
    """Add sums of squared gradients, each given with the loss scale of those gradients."""
    terms = (total if scale == 1 else total / scale**2 for total, scale in squares)
    return functools.reduce(operator.add, terms)


def clipping_factor(xp: Namespace, norm: Array, max_norm: float) -> Array:
    """Return what brings gradients of this norm down to `max_norm`. It is NaN if the norm is."""
    ratio = max_norm / (norm + 1e-6)
    return xp.where(ratio > 1.0, xp.ones_like(ratio), ratio)  # Some `minimum`s drop a NaN.
