"""How a step changes the counts, beta powers and flags that a MindSpore optimizer keeps.

Outside graphs the host writes them from the step count. A graph has to compute them itself, with
these pure functions of one-element arrays, which the adapter prints.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

from polyopt.model.entries import Count, Entry, FirstStepFlag, Power
from polyopt.rule import Array, Namespace, Rule


class Advance(NamedTuple):
    """How a graph gets a counter's value after the step.

    Each input is the counter's "old" value, the "step" count that includes this step, or a number.
    Without a `function`, the only input is the new value.
    """

    inputs: tuple[Literal["old", "step"] | float, ...]
    function: Callable[..., tuple[Array]] | None = None


def _next_power(xp: Namespace, power: Array, base: Array) -> tuple[Array]:
    return (power * base,)


def _power_at_step(xp: Namespace, base: Array, step: Array) -> tuple[Array]:
    return (base**step,)


def own_step(xp: Namespace, global_step: Array, offset: Array) -> tuple[Array]:
    """Return the step count of a parameter that is `offset` steps ahead of `global_step`."""
    return (global_step + offset,)


INCREMENT = Advance(("old",))  # It stands for the operator AssignAdd with 1, which works in place.


def advance_for(entry: Entry, rule: Rule, native: bool) -> Advance | None:
    """Return how a graph advances an entry, or None if it leaves the entry to the update.

    A drop-in is `native`: like its class, it goes on from the old value. `Optimizer` derives the
    value from the parameter's own step count.
    """
    if isinstance(entry, Power) and native:
        return Advance(("old", entry.base(rule)), _next_power)
    if isinstance(entry, Power):
        return Advance((entry.base(rule), "step"), _power_at_step)
    if isinstance(entry, Count):
        return INCREMENT if native else Advance(("step",))
    if isinstance(entry, FirstStepFlag) and not entry.value(rule, 1):
        return Advance((0.0,))
    return None
