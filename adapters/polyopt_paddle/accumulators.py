"""State as a script sees it between steps, and whatever the script then writes into it.

Paddle's loaders ask for an optimizer's tensors and fill them in place, even before the first step.
State arrays are the live ones. Beta powers, counts and state that no step has made yet are copies,
which the next step follows. While the script holds them, each step also brings them up to date.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import paddle

from polyopt import CheckpointError, Rule
from polyopt.adapter import (
    KEY,
    TRANSPOSED,
    Array,
    Count,
    Dialect,
    FirstValues,
    Metadata,
    NumpyArray,
    ParamState,
    Power,
    Stacked,
    Stepper,
    check_same_rule,
    decode,
    fill_state,
    hollow,
    recorded_rule,
    warn_of_nearest_rounding,
    without_lr,
    write_metadata,
)
from polyopt_paddle import private
from polyopt_paddle.backend import BACKEND
from polyopt_paddle.entry import padded, parsed
from polyopt_paddle.groups import Groups
from polyopt_paddle.held_numbers import Copies, HeldNumbers
from polyopt_paddle.state_dicts import layout_of, native_entries


def named_rules(groups: Groups) -> dict[ParamState, Rule]:
    return groups.rules_by_state()


def is_allocated(tensor: Array) -> bool:
    return 0 in tensor.shape or bool(private.has_memory(tensor))


def _first_element(tensor: Array) -> NumpyArray:
    whole = tensor.size <= 1
    return BACKEND.read(tensor if whole else tensor.detach().reshape([-1])[:1]).ravel()


def _renewed(old: Array | None, new: Array) -> Array:
    """Return `old` with the values of `new`, if they fit."""
    if old is None or not is_allocated(old) or BACKEND.spec(old) != BACKEND.spec(new):
        return new
    BACKEND.write(old, BACKEND.borrow(new))
    return old


def _not_loaded(name: str) -> CheckpointError:
    return CheckpointError(
        f"The state dict was filled in place with a run that had stepped {name!r}, but that "
        "parameter's state was not filled. Its keys differ if only one of the two runs has master "
        "weights. Build the optimizer as the saved run did, and load again."
    )


class _Fresh(NamedTuple):
    """The state of a parameter that has not stepped."""

    slot: ParamState
    first: FirstValues


class Accumulators:
    """An optimizer's state in Paddle's layout."""

    _record: tuple[Array, bytes] | None = None  # our own entry, and the text that it was given
    # During a step, the copies that the script still holds. Our own entry is under None.
    _held: Mapping[ParamState | None, Mapping[str, Array]] = {}
    _numbers: HeldNumbers | None = None  # the quick way, while nobody asks for the state

    def __init__(self, stepper: Stepper, groups: Groups) -> None:
        self.stepper, self.groups = stepper, groups
        self.created: set[ParamState] = set()  # These have state in a state dict, stepped or not.
        self.given_masters: dict[str, Array] = {}  # by sharding, for parameters without state
        self.is_shown = False  # whether the next step has anything to follow
        self._fresh: dict[ParamState, _Fresh] = {}
        self._copies: dict[ParamState, Copies] = {}
        self._progress: dict[ParamState, tuple[Array, list[int]]] = {}

    @property
    def has_held_copies(self) -> bool:
        return bool(self._held or self._numbers)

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

    def fresh(self, live: ParamState, rule: Rule, stand_in: Array = None) -> ParamState:
        """Return first state. A slice of sharding V2 has no memory yet, and needs a stand-in."""
        if live not in self._fresh:
            param = live.param if stand_in is None or is_allocated(live.param) else stand_in
            slot = replace(live, param=param, arrays=dict(live.arrays))
            self._prepare(slot, rule)
            self._fresh[live] = _Fresh(slot, FirstValues(BACKEND, slot, rule))
            self.is_shown = True
        return self._fresh[live].slot

    def _prepare(self, slot: ParamState, rule: Rule) -> None:
        scratch = Stepper(BACKEND)
        scratch.master_weights = self.stepper.master_weights
        scratch.state_follows_param = self.stepper.state_follows_param
        with BACKEND.stepping():
            scratch.prepare_state(slot, rule)

    def existing(self, live: ParamState) -> ParamState:
        return self._fresh[live].slot if live in self._fresh else live

    def holder(self, live: ParamState, rule: Rule, always: bool = False) -> ParamState | None:
        """Return the slot with a parameter's state. With `always`, make first state if need be."""
        if live.started:
            return live
        wanted = live in self.created or (always and not live.param.stop_gradient)
        makeable = wanted and is_allocated(live.param)
        return self.fresh(live, rule) if makeable or live in self._fresh else None

    def as_saved(self, slot: ParamState, rule: Rule) -> ParamState:
        """Return a copy with any state that is due, as for a model that was cast since its step."""
        slot = replace(slot, arrays=dict(slot.arrays))
        if all(is_allocated(x) for x in (slot.param, *slot.arrays.values())):
            self._prepare(slot, rule)
        return slot

    def entries(
        self, live: ParamState, slot: ParamState, rule: Rule, dialect: Dialect | None
    ) -> dict[str, Array]:
        """Return the tensors of `slot`, which holds the state of `live`, by Paddle's keys."""
        self._numbers = None
        copies, progress = self._copies.get(live), (slot.step, slot.scalars)
        wanted = without_lr(rule), dialect, progress
        old = copies.tensors if copies else self._held.get(live, {})
        if copies is None or (without_lr(copies.rule), copies.dialect, copies.progress) != wanted:
            copies = self._copies[live] = Copies(rule, dialect, progress)
        found = native_entries(slot, rule, dialect, copies.tensors)
        own = set(map(id, slot.arrays.values()))
        for key, tensor in found.items():
            if id(tensor) not in own and key not in copies.tensors:
                copies.tensors[key] = found[key] = _renewed(old.get(key), tensor)
                copies.values[key] = _first_element(tensor).tobytes()
        self.is_shown = True
        return found

    def replace_entry(
        self, live: ParamState, slot: ParamState, key: str, tensor: Array | None
    ) -> None:
        """Put another tensor, or none, in the place of one that `entries` has returned."""
        copies, self._numbers = self._copies[live], None
        fields = layout_of(slot, copies.rule, copies.dialect).fields
        (each,) = (each for each in fields if each.entry.key == key)
        if each.sources and not isinstance(each.entry, Stacked):
            slot.arrays.pop(each.sources[0], None)
            slot.arrays |= {} if tensor is None else {each.sources[0]: tensor}
            self.stepper.invalidate_plan()
        elif tensor is not None:
            copies.tensors[key] = tensor

    def progress(self, live: ParamState, slot: ParamState) -> Array:
        """Return the step, the mode and the place among the random bits, as a tensor."""
        values = [slot.step, int(self.stepper.evaluating), slot.stream]
        if live not in self._progress or self._progress[live][1] != values:
            shown = self._progress.get(live)
            old = shown[0] if shown else self._held.get(live, {}).get(KEY)
            new = BACKEND.upload(np.array(values, np.int64), slot.param)
            self._progress[live] = _renewed(old, new), values
        return self._progress[live][0]

    def record(self, rules: Mapping[ParamState, Rule]) -> Array:
        """Return our own entry, which has the rules, the progress and the mode."""
        labels = []
        for live, rule in rules.items():
            labels += [live.name, TRANSPOSED, *layout_of(live, rule, None).state.scalars]
        text = padded(self._rows(rules), self.stepper.evaluating, labels)
        old = self._record[0] if self._record else self._held.get(None, {}).get(KEY)
        new = paddle.to_tensor(text, place=paddle.CPUPlace())
        self._record, self.is_shown = (_renewed(old, new), text.tobytes()), True
        return self._record[0]

    def _rows(self, rules: Mapping[ParamState, Rule]) -> list[tuple[str, Rule, ParamState]]:
        return [(x.name, rule, self.existing(x)) for x, rule in rules.items()]

    def shows(self, record: Array | None) -> bool:
        """Whether a tensor is the entry of this optimizer's own state dict."""
        return self._record is not None and self._record[0] is record

    def renew(self, switched: bool = False) -> None:
        """After a step or a change of mode, bring the copies that are still in use up to date."""
        if not (self._held or self._numbers or (switched and self.is_shown)):
            return
        rules = named_rules(self.groups)
        if self._numbers and not self._held and self._numbers.renew(rules):
            if self._record:
                self._rewrite_record(rules, *self._record)
            return
        dialect = self.groups.dialect(dict.fromkeys(rules.values()))
        with BACKEND.stepping():
            for live, rule in rules.items():
                held, slot = self._held.get(live, {}), self.existing(live)
                if live in self._held or live in self._copies:
                    self.entries(live, slot, rule, dialect)
                if KEY in held or live in self._progress:
                    self.progress(live, slot)
            if self._record or None in self._held:
                self.record(rules)
        self._held = {}
        numbers = None if self._fresh or self._progress else HeldNumbers(self._copies)
        self._numbers = numbers if numbers and numbers.fits else None

    def _rewrite_record(
        self, rules: Mapping[ParamState, Rule], tensor: Array, before: bytes
    ) -> None:
        text = (
            write_metadata(self._rows(rules), self.stepper.evaluating).encode().ljust(len(before))
        )
        if len(text) == len(before):
            BACKEND.write(tensor, np.frombuffer(text, np.uint8))
            self._record = tensor, text
        else:
            self.record(rules)

    def _is_untouched(self) -> bool:
        """Whether the quick way shows that there is nothing to follow."""
        if self._numbers is None or self._fresh or self._progress or self.given_masters:
            return False
        same = not self._record or BACKEND.borrow(self._record[0]).tobytes() == self._record[1]
        return same and self._numbers.are_untouched()

    def _release(self) -> None:
        """Let go of the copies, and note which of them the script keeps alive."""
        held: dict[ParamState | None, WeakValueDictionary[str, Array]] = {
            live: WeakValueDictionary(copies.tensors) for live, copies in self._copies.items()
        }
        for live in self._progress:
            held[live][KEY] = self._progress[live][0]
        if self._record:
            held[None] = WeakValueDictionary({KEY: self._record[0]})
        self._copies, self._progress, self._record = {}, {}, None
        # Our own entry speaks for every parameter, even for one without copies.
        self._held = {live: dict(x) for live, x in held.items() if x or held.get(None)}

    def follow(self, stepping: bool = False) -> None:
        """Take over what was written into the copies, or raise and change nothing."""
        if not self.is_shown or self._is_untouched():
            return
        self._numbers = None
        slots = {live: self.existing(live) for live in self._copies}
        text = BACKEND.borrow(self._record[0]).tobytes() if self._record else b""
        record = parsed(text) if self._record and text != self._record[1] else None
        states = {live: self._written(live, slot, record) for live, slot in slots.items()}
        rounded = self._rounded(states) if record else []
        with BACKEND.stepping():
            for live, state in states.items():
                self._take(live, slots[live], state)
            if stepping:
                self._release()
            rules = named_rules(self.groups) if self._fresh or self.given_masters else {}
            for live in [each for each in self._fresh if each in rules]:
                self._adopt(live, rules[live], stepping)
            if stepping:
                self._adopt_masters(rules)
                self.is_shown = False
        if record:
            self._record = self._record and (self._record[0], text)
            self.stepper.evaluating = record.evaluating
            self._follow_rounding(record, bool(rounded))

    def _rounded(self, states: Mapping[ParamState, ParamState | None]) -> list[ParamState]:
        """Return the loaded half-precision slots whose keys show that the run had no masters."""
        slots = {live: self.existing(live) for live, x in states.items() if x and x.step}
        half = [live for live, x in slots.items() if x.arrays and BACKEND.is_half(x.param)]
        if half and all(
            live in self._fresh and not self._fresh[live].first.any_assigned(slots[live])
            for live in half
        ):
            raise _not_loaded(half[0].name)
        return [live for live in half if slots[live].master is None]

    def _follow_rounding(self, record: Metadata, lacked_masters: bool) -> None:
        """Go on storing half-precision weights as the loaded run did, where that is known."""
        if any(
            each.rounding == "stochastic"
            for each in (x.precision for x in record.progress.values())
        ):
            self.stepper.follow_saved_run("stochastic", False)
        elif lacked_masters and self.stepper.chooses_rounding:
            self.stepper.follow_saved_run("nearest", False)
            warn_of_nearest_rounding()
        self.groups.follow_precision()

    def _written(
        self, live: ParamState, slot: ParamState, record: Metadata | None
    ) -> ParamState | None:
        """Return the step and the scalar state that a slot's copies show, if they were changed."""
        copies, known = self._copies[live], None
        layout = layout_of(slot, copies.rule, copies.dialect)
        numbers = {
            each.entry.key: _first_element(copies.tensors[each.entry.key])
            for each in layout.fields
            if not each.sources and is_allocated(copies.tensors[each.entry.key])
        }
        changed = any(x.tobytes() != copies.values[key] for key, x in numbers.items())
        if record and (known := record.progress.get(live.name)):
            saved_rule = recorded_rule(record.rules[live.name], copies.rule, live.name)
            check_same_rule(saved_rule, copies.rule, live.name)
        elif (
            live in self._progress
            and (now := self._progress[live][0].tolist()) != (self._progress[live][1])
        ):
            known = ParamState.saved(now[0], stream=now[2])
        elif not any(isinstance(each.entry, Count | Power) for each in layout.fields):
            # Nothing here counts the steps, so state that was assigned is that of a started run.
            changed = live in self._fresh and self._fresh[live].first.any_assigned(slot)
            known = ParamState.saved(max(slot.step, 1)) if changed else None
        if not (changed or known):
            return None
        saved = {
            x.entry.key: hollow(x.spec, next(iter(numbers.get(x.entry.key, ())), 0))
            for x in layout.fields
        }
        state = decode(slot.name, copies.rule, layout, saved, known)
        if record and known and known.step != state.step and not changed:
            raise _not_loaded(live.name)
        return state

    def _take(self, live: ParamState, slot: ParamState, state: ParamState | None) -> None:
        copies = self._copies[live]
        for each in layout_of(slot, copies.rule, copies.dialect).fields:
            if isinstance(each.entry, Stacked) and each.entry.key in copies.tensors:
                stacked = BACKEND.borrow(copies.tensors[each.entry.key])
                for at, source in enumerate(each.sources):
                    fill_state(BACKEND, slot, slot.arrays[source], stacked[at, ...])
        if state is None:
            return
        slot.step, slot.scalars = state.step, state.scalars
        slot.started |= state.step > 0
        slot.stream, copies.progress = state.stream or slot.stream, (slot.step, slot.scalars)
        copies.values = {key: _first_element(x).tobytes() for key, x in copies.tensors.items()}
        if live in self._progress:
            tensor, shown = self._progress[live]
            if (now := tensor.tolist()) != shown:
                self._progress[live], self.stepper.evaluating = (tensor, now), bool(now[1])
        self.stepper.invalidate_plan()

    def _adopt(self, live: ParamState, rule: Rule, stepping: bool) -> None:
        """Give a parameter its fresh state if that was written to, and else drop it at a step."""
        slot, first = self._fresh[live]
        if not (is_allocated(live.param) and (stepping or slot.step)):
            return
        del self._fresh[live]
        assigned = bool(slot.step) or first.any_assigned(slot)
        if assigned or live in self.created or live in self._held:
            slot.param = live.param
            if assigned and not slot.step:
                first.refresh(slot, rule)
            live.arrays, live.master, live.scalars = slot.arrays, slot.master, slot.scalars
            live.step, live.stream, live.started = slot.step, slot.stream, assigned
            self.stepper.invalidate_plan()

    def _adopt_masters(self, rules: dict[ParamState, Rule]) -> None:
        for live, rule in rules.items() if self.stepper.master_weights else ():
            if live.name in self.given_masters and is_allocated(live.param):
                self._prepare(live, rule)
                if live.master is not None:
                    live.master = self.given_masters.pop(live.name)
                self.stepper.invalidate_plan()

    def forget(self) -> None:
        """Drop all copies, because the state was loaded or cleared."""
        self._fresh, self._copies, self._progress, self.created = {}, {}, {}, set()
        self._record, self._held, self.is_shown = None, {}, bool(self.given_masters)
        self._numbers = None
