"""State as a script sees it between steps, and whatever the script then writes into it.

Paddle's loaders ask for an optimizer's tensors and fill them in place, even before the first step.
State arrays are the live ones. Beta powers, counts and state that no step has made yet are copies,
which are kept until the next step, so that it can follow them.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from polyopt.checkpoint.contents import ParameterState
from polyopt.checkpoint.formats.arrays import hollow
from polyopt.core.dtypes import NumpyArray
from polyopt.core.state import without_rate
from polyopt.engines.slot import Slot
from polyopt.errors import CheckpointError, listing
from polyopt.frameworks.codec import decode
from polyopt.frameworks.dialect import Dialect
from polyopt.frameworks.entries import Count, Power, Stacked
from polyopt.live.first_values import FirstValues
from polyopt.live.storage import fill_state
from polyopt.rule import Array, Rule
from polyopt.stepping.stepper import Stepper
from polyopt_paddle import private
from polyopt_paddle.backend import BACKEND
from polyopt_paddle.groups import Groups
from polyopt_paddle.state_dicts import layout_of, native_entries


def named_rules(groups: Groups) -> dict[Slot, Rule]:
    """Return each slot's rule, and bring its name up to date: a parameter's can be assigned."""
    rules = {slot: batch.rule for batch in groups.batches() for slot in batch.slots}
    for slot in rules:
        slot.name = slot.param.name
    names = Counter(slot.name for slot in rules)
    if repeated := [name for name, count in names.items() if count > 1]:
        raise CheckpointError(
            f"A state dict is keyed by parameter name, but {listing(repeated)} names several "
            "parameters. Give each its own `name`."
        )
    groups.by_name = {slot.name: slot for slot in rules}
    return rules


def is_allocated(tensor: Array) -> bool:
    return 0 in tensor.shape or bool(private.has_memory(tensor))


def _first_element(tensor: Array) -> NumpyArray:
    whole = tensor.size <= 1
    return BACKEND.read(tensor if whole else tensor.detach().reshape([-1])[:1]).ravel()


class _Fresh(NamedTuple):
    """The state of a parameter that has not stepped."""

    slot: Slot
    first: FirstValues


@dataclass
class _Copies:
    """A slot's entries that are not its own arrays, and the values that they were given."""

    rule: Rule
    dialect: Dialect | None
    progress: object = None  # the step and the scalar state that they show
    tensors: dict[str, Array] = field(default_factory=dict)
    values: dict[str, bytes] = field(default_factory=dict)


class Accumulators:
    """An optimizer's state in Paddle's layout."""

    def __init__(self, stepper: Stepper, groups: Groups) -> None:
        self.stepper, self.groups = stepper, groups
        self.created: set[Slot] = set()  # These have state in a state dict, stepped or not.
        self.given_masters: dict[str, Array] = {}  # by sharding, for parameters without state
        self.is_shown = False  # whether the next step has anything to follow
        self._fresh: dict[Slot, _Fresh] = {}
        self._copies: dict[Slot, _Copies] = {}
        self._progress: dict[Slot, tuple[Array, list[int]]] = {}

    def create(self, params: Iterable[Array]) -> None:
        """Make the first state of these parameters, or of those that they are named after."""
        rules = named_rules(self.groups)
        for param in params:
            if (live := self.groups.by_name.get(param.name)) is None:
                raise ValueError(
                    f"{param.name!r} is not among this optimizer's parameters. Build it with every "
                    "parameter that it is to train."
                )
            if not live.started:
                self.fresh(live, rules[live], param)
            self.created.add(live)

    def fresh(self, live: Slot, rule: Rule, stand_in: Array = None) -> Slot:
        """Return first state. A slice of sharding V2 has no memory yet, and needs a stand-in."""
        if live not in self._fresh:
            param = live.param if stand_in is None or is_allocated(live.param) else stand_in
            slot = replace(live, param=param, arrays=dict(live.arrays))
            self._prepare(slot, rule)
            self._fresh[live] = _Fresh(slot, FirstValues(BACKEND, slot, rule))
            self.is_shown = True
        return self._fresh[live].slot

    def _prepare(self, slot: Slot, rule: Rule) -> None:
        scratch = Stepper(BACKEND)
        scratch.master_weights = self.stepper.master_weights
        scratch.state_follows_param = self.stepper.state_follows_param
        with BACKEND.stepping():
            scratch.prepare_state(slot, rule)

    def existing(self, live: Slot) -> Slot:
        return self._fresh[live].slot if live in self._fresh else live

    def holder(self, live: Slot, rule: Rule, always: bool = False) -> Slot | None:
        """Return the slot with a parameter's state. With `always`, make first state if need be."""
        if live.started:
            return live
        wanted = live in self.created or (always and not live.param.stop_gradient)
        makeable = wanted and is_allocated(live.param)
        return self.fresh(live, rule) if makeable or live in self._fresh else None

    def as_saved(self, slot: Slot, rule: Rule) -> Slot:
        """Return a copy with any state that is due, as for a model that was cast since its step."""
        slot = replace(slot, arrays=dict(slot.arrays))
        if all(is_allocated(x) for x in (slot.param, *slot.arrays.values())):
            self._prepare(slot, rule)
        return slot

    def entries(
        self, live: Slot, slot: Slot, rule: Rule, dialect: Dialect | None
    ) -> dict[str, Array]:
        """Return the tensors of `slot`, which holds the state of `live`, by Paddle's keys."""
        copies, progress = self._copies.get(live), (slot.step, slot.scalars)
        wanted = without_rate(rule), dialect, progress
        if copies is None or (without_rate(copies.rule), copies.dialect, copies.progress) != wanted:
            copies = self._copies[live] = _Copies(rule, dialect, progress)
        found = native_entries(slot, rule, dialect, copies.tensors)
        own = set(map(id, slot.arrays.values()))
        for key, tensor in found.items():
            if id(tensor) not in own and key not in copies.tensors:
                copies.tensors[key], copies.values[key] = tensor, _first_element(tensor).tobytes()
        self.is_shown = True
        return found

    def replace_entry(self, live: Slot, slot: Slot, key: str, tensor: Array | None) -> None:
        """Put another tensor, or none, in the place of one that `entries` has returned."""
        copies = self._copies[live]
        fields = layout_of(slot, copies.rule, copies.dialect).fields
        (each,) = (each for each in fields if each.entry.key == key)
        if each.sources and not isinstance(each.entry, Stacked):
            slot.arrays.pop(each.sources[0], None)
            slot.arrays |= {} if tensor is None else {each.sources[0]: tensor}
            self.stepper.forget_tensors()
        elif tensor is not None:
            copies.tensors[key] = tensor

    def progress(self, live: Slot, slot: Slot) -> Array:
        """Return the step, the mode and the place among the random bits, as a tensor."""
        values = [slot.step, int(self.stepper.evaluating), slot.stream]
        if live not in self._progress or self._progress[live][1] != values:
            self._progress[live] = BACKEND.upload(np.array(values, np.int64), slot.param), values
        return self._progress[live][0]

    def follow(self, stepping: bool = False) -> None:
        """Take over what was written into the copies, or raise and change nothing."""
        if not self.is_shown:
            return
        slots = {live: self.existing(live) for live in self._copies}
        states = {live: self._written(live, slot) for live, slot in slots.items()}
        with BACKEND.stepping():
            for live, state in states.items():
                self._take(live, slots[live], state)
            rules = named_rules(self.groups) if self._fresh or self.given_masters else {}
            for live in [each for each in self._fresh if each in rules]:
                self._adopt(live, rules[live], stepping)
            if stepping:
                self._adopt_masters(rules)
                self._copies, self._progress = {}, {}
                self.is_shown = False

    def _written(self, live: Slot, slot: Slot) -> ParameterState | None:
        """Return the step and the scalar state that a slot's copies show, if they were changed."""
        copies, known = self._copies[live], None
        layout = layout_of(slot, copies.rule, copies.dialect)
        numbers = {
            each.entry.key: _first_element(copies.tensors[each.entry.key])
            for each in layout.fields
            if not each.sources and is_allocated(copies.tensors[each.entry.key])
        }
        changed = any(x.tobytes() != copies.values[key] for key, x in numbers.items())
        if (
            live in self._progress
            and (now := self._progress[live][0].tolist()) != (self._progress[live][1])
        ):
            known = ParameterState(now[0], stream=now[2])
        elif not any(isinstance(each.entry, Count | Power) for each in layout.fields):
            # Nothing here counts the steps, so state that was assigned is that of a started run.
            changed = live in self._fresh and self._fresh[live].first.any_assigned(slot)
            known = ParameterState(max(slot.step, 1)) if changed else None
        if not (changed or known):
            return None
        saved = {
            x.entry.key: hollow(x.spec, next(iter(numbers.get(x.entry.key, ())), 0))
            for x in layout.fields
        }
        return decode(slot.name, copies.rule, layout, saved, known)

    def _take(self, live: Slot, slot: Slot, state: ParameterState | None) -> None:
        copies = self._copies[live]
        for each in layout_of(slot, copies.rule, copies.dialect).fields:
            if isinstance(each.entry, Stacked) and each.entry.key in copies.tensors:
                stacked = BACKEND.borrow(copies.tensors[each.entry.key])
                for at, source in enumerate(each.sources):
                    fill_state(BACKEND, slot, slot.arrays[source], stacked[at, ...])
        if state is None:
            return
        slot.step, slot.scalars = state.step, tuple(state.scalars.items())
        slot.stream, copies.progress = state.stream or slot.stream, (slot.step, slot.scalars)
        copies.values = {key: _first_element(x).tobytes() for key, x in copies.tensors.items()}
        if live in self._progress and state.stream is not None:
            tensor = self._progress[live][0]
            self._progress[live] = tensor, tensor.tolist()
            self.stepper.evaluating = bool(self._progress[live][1][1])
        self.stepper.forget_tensors()

    def _adopt(self, live: Slot, rule: Rule, stepping: bool) -> None:
        """Give a parameter its fresh state if that was written to, and else drop it at a step."""
        slot, first = self._fresh[live]
        if not (is_allocated(live.param) and (stepping or slot.step)):
            return
        del self._fresh[live]
        assigned = bool(slot.step) or first.any_assigned(slot)
        if assigned or live in self.created:
            slot.param = live.param
            if assigned and not slot.step:
                first.refresh(slot, rule)
            live.arrays, live.master, live.scalars = slot.arrays, slot.master, slot.scalars
            live.step, live.stream, live.started = slot.step, slot.stream, assigned
            self.stepper.forget_tensors()

    def _adopt_masters(self, rules: dict[Slot, Rule]) -> None:
        for live, rule in rules.items() if self.stepper.master_weights else ():
            if live.name in self.given_masters and is_allocated(live.param):
                self._prepare(live, rule)
                if live.master is not None:
                    live.master = self.given_masters.pop(live.name)
                self.stepper.forget_tensors()

    def forget(self) -> None:
        """Drop all copies, because the state was loaded or cleared."""
        self._fresh, self._copies, self._progress, self.created = {}, {}, {}, set()
        self.is_shown = bool(self.given_masters)
