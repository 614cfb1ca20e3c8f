"""Keep up the beta powers and counts of a state dict that a script holds over many steps.

Reading and remaking each through Paddle would take far longer than the step.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from polyopt import Rule
from polyopt.adapter import HOST, Array, Dialect, ParamState, Stored, number, structure
from polyopt_paddle.backend import BACKEND
from polyopt_paddle.state_dicts import layout_of

_STEPS = 100  # After so many, the slow way finds out whether the script still holds them.


@dataclass
class Copies:
    """A slot's entries that are not its own arrays, and the values that they were given."""

    rule: Rule
    dialect: Dialect | None
    progress: object = None  # the step and the scalar state that they show
    tensors: dict[str, Array] = field(default_factory=dict)
    values: dict[str, bytes] = field(default_factory=dict)


class HeldNumbers:
    """Views of copies that are single numbers in host memory. `fits` says whether all are."""

    def __init__(self, held: Mapping[ParamState, Copies]) -> None:
        self._held, self._steps_left = dict(held), _STEPS
        self._structures = [structure(copies.rule) for copies in held.values()]
        fields = [
            (slot, copies, each, copies.tensors[each.entry.key])
            for slot, copies in held.items()
            for each in layout_of(slot, copies.rule, copies.dialect).fields
            if each.entry.key in copies.tensors and not isinstance(each.entry, Stored)
        ]
        self._tensors = [tensor for *_, tensor in fields]
        self._addresses = BACKEND.addresses(self._tensors)
        self.fits = all(x.size == 1 and BACKEND.view(x).device == HOST for x in self._tensors)
        self._views = [
            (slot, copies, each, BACKEND.borrow(x)) for slot, copies, each, x in fields if self.fits
        ]

    def are_untouched(self) -> bool:
        """Call this before each step."""
        self._steps_left -= 1
        return (
            self._steps_left > 0
            and BACKEND.addresses(self._tensors) == self._addresses
            and all(
                view.tobytes() == copies.values[each.entry.key]
                for _, copies, each, view in self._views
            )
        )

    def renew(self, rules: Mapping[ParamState, Rule]) -> bool:
        """Write the present values, unless an option or the parameters have changed."""
        if [x in rules and structure(rules[x]) for x in self._held] != self._structures:
            return False
        known: dict[object, float] = {}
        for slot, copies, each, view in self._views:
            key = id(rules[slot]), each.entry.key, each.spec.dtype, slot.step, *slot.scalars.items()
            if key not in known:
                known[key] = number(each, rules[slot], slot.step, dict(slot.scalars))
            view.fill(known[key])
            copies.values[each.entry.key] = view.tobytes()
        for slot, copies in self._held.items():
            copies.progress = slot.step, slot.scalars
        return True
