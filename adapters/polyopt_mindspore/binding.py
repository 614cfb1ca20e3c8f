"""Keep an optimizer's state parameters and the slots in agreement.

`save_checkpoint` reads the parameters and `load_param_into_net` replaces their memory, both
without telling the optimizer. So counters are written after every step, and before every step
the addresses show whether, and how completely, something was loaded.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from mindspore import Parameter

from polyopt.adapter.record import check_same_rule, read_record, recorded_rule, write_record
from polyopt.adapter.storage import NativeLayout, native_layout
from polyopt.dialects.codec import Field, ParameterState, decode, number
from polyopt.dialects.dialect import Dialect
from polyopt.dialects.entries import Derived, Scalar, Stored
from polyopt.dialects.mindspore import STEP
from polyopt.dtypes import NumpyArray
from polyopt.errors import CheckpointError, listing
from polyopt.optimizer import Batch, Stepper
from polyopt.rule import Rule
from polyopt.slot import Slot
from polyopt.state import without_rate
from polyopt_mindspore.backend import BACKEND
from polyopt_mindspore.groups import Groups

MASTER_PREFIX = "master_param."


def layout_of(slot: Slot, rule: Rule, dialect: Dialect | None) -> NativeLayout:
    return native_layout(BACKEND, slot, rule, dialect, STEP, suffix=".")


def is_shared(each: Field) -> bool:
    return bool(getattr(each.entry, "shared", False))


def key_of(each: Field, slot: Slot) -> str:
    return each.entry.key if is_shared(each) else each.entry.key + slot.name


class Loaded(NamedTuple):
    """What the parameters say, once checked."""

    position: int
    states: dict[Slot, ParameterState]
    evaluating: bool


class Binding:
    """`parameters` maps each key of the optimizer's checkpoint to its parameter."""

    def __init__(
        self,
        stepper: Stepper,
        groups: Groups,
        dialect: Dialect | None,
        parameters: Mapping[str, Parameter],
        record: Parameter | None = None,
    ) -> None:
        self.stepper, self._groups, self._dialect = stepper, groups, dialect
        self._parameters, self._record = parameters, record
        self._global_step = parameters.get(STEP.key)
        self._structure: list[Rule] = []
        self.bind()
        self._remember()

    def _rules(self) -> dict[Slot, Rule]:
        return {slot: batch.rule for batch in self._groups.batches() for slot in batch.slots}

    def bind(self) -> None:
        """Point the slots at the parameters that hold the state of their present rules."""
        rules = self._rules()
        layouts = {slot: layout_of(slot, rule, self._dialect) for slot, rule in rules.items()}
        keyed = {
            key_of(each, slot): (each, slot)
            for slot, layout in layouts.items()
            for each in layout.fields
        }
        if missing := keyed.keys() - self._parameters.keys():
            raise ValueError(
                f"These options need the state {listing(sorted(missing))}, and a MindSpore "
                "optimizer's parameters are fixed when it is built. Build a new optimizer."
            )
        self._layouts = layouts
        self._keys = {key: each for key, (each, _) in keyed.items()}
        self._numbers = [
            (self._parameters[key], each, slot)
            for key, (each, slot) in keyed.items()
            if not isinstance(each.entry, Stored)
        ]
        self._written: list[float | None] = [None] * len(self._numbers)
        for key, (each, slot) in keyed.items():
            if each.sources:
                slot.arrays[each.sources[0]] = self._parameters[key]
        masters = [MASTER_PREFIX + slot.name for slot in rules]
        for slot, key in zip(rules, masters, strict=True):
            slot.master = self._parameters.get(key)
        watched = [
            key
            for key, (each, _) in keyed.items()
            if each.sources or not isinstance(each.entry, Stored)
        ]
        self._required = watched + [key for key in masters if key in self._parameters]
        self._watched = {key: self._parameters[key] for key in self._required}
        self._watched |= {} if self._global_step is None else {STEP.key: self._global_step}
        self._watched |= {} if self._record is None else {self._record.name: self._record}
        self._counters = [
            each
            for key, each in self._watched.items()
            if key == STEP.key or (key in self._keys and is_shared(self._keys[key]))
        ]
        self.stepper.forget_tensors()

    def follow(self, batches: Sequence[Batch]) -> None:
        """Bind again if an option has changed which state a rule keeps."""
        structure = [without_rate(batch.rule) for batch in batches]
        if structure != self._structure:
            firsts = [(batch.slots[0], batch.rule) for batch in batches]
            if any(
                layout_of(slot, rule, self._dialect) != self._layouts[slot] for slot, rule in firsts
            ):
                self.bind()
                self._remember()
            self._structure = structure

    def load(self, values: Sequence[tuple[Parameter, NumpyArray]]) -> None:
        """Write values into parameters, unless they would leave the state incomplete or wrong."""
        new = {id(parameter): array for parameter, array in values}
        replaced = {key for key, each in self._watched.items() if id(each) in new}
        if missing := [key for key in self._required if key not in replaced]:
            raise CheckpointError(
                f"The state dict lacks {listing(missing)}. Build the optimizer with the class and "
                "options of the saved run."
            )
        # A drop-in's momentum is one of these parameters, so the check must see the new one.
        settings = [(each, BACKEND.read(each)) for each, _ in values if not each.ndim]
        try:
            for each, _ in settings:
                BACKEND.write(each, new[id(each)].copy())
            loaded = self.read(
                lambda each: new[id(each)] if id(each) in new else BACKEND.borrow(each), replaced
            )
        except ValueError:
            for each, old in settings:
                BACKEND.write(each, old)
            raise
        for parameter, array in values:
            BACKEND.write(parameter, array)
        self.settle(loaded)

    def settle(self, loaded: Loaded | None = None) -> None:
        """Make the parameters and the slots agree after a load."""
        if loaded is not None:
            self.bind()
            self.take(loaded)
        self._written = [None] * len(self._numbers)
        self.publish(record=True)
        self._remember()

    def _remember(self) -> None:
        tensors = list(self._watched.values())
        self._addresses = dict(zip(self._watched, BACKEND.addresses(tensors), strict=True))
        # Holding on to the memory means that a later load cannot be given the same address.
        self._held = [tensor.detach() for tensor in tensors]
        self._counts = self._read_counters()

    def _read_counters(self) -> list[bytes]:
        return [BACKEND.borrow(each).tobytes() for each in self._counters]

    def read(self, value: Callable[[Parameter], NumpyArray], replaced: Collection[str]) -> Loaded:
        """Check the values that the parameters have, or are about to get."""
        rules = self._rules()
        position = 0 if self._global_step is None else int(value(self._global_step).flat[0])
        counted = STEP.key in self._keys or STEP.key in replaced or not replaced
        record = None
        if self._record is not None and (not replaced or self._record.name in replaced):
            record = read_record(value(self._record).tobytes())
        states = {}
        for slot, rule in rules.items():
            layout = self._layouts[slot]
            fields = [each for each in layout.fields if each.entry is not STEP]
            saved = {each.entry.key: value(self._parameters[key_of(each, slot)]) for each in fields}
            self._check_settings(fields, saved, rule)
            known = ParameterState(position) if counted and self._global_step is not None else None
            state = states[slot] = decode(slot.name, rule, fields, layout.state, saved, known)
            if record and slot.name in record.rules:
                if replaced:
                    check_same_rule(
                        recorded_rule(record.rules[slot.name], rule, slot.name), rule, slot.name
                    )
                state.step = max(position + record.progress[slot.name].step, 0)
        if not counted:
            position = max(state.step for state in states.values())
        self._check_complete(replaced, position or max(state.step for state in states.values()))
        return Loaded(position, states, bool(record and record.evaluating))

    @staticmethod
    def _check_settings(fields: list[Field], saved: Mapping[str, NumpyArray], rule: Rule) -> None:
        for each in fields:
            entry = each.entry
            if isinstance(entry, Derived) and np.float32(entry.value(rule, 0)) != saved[entry.key]:
                raise CheckpointError(
                    f"The loaded {entry.key!r} is {saved[entry.key]}, but this optimizer has "
                    f"{entry.value(rule, 0)}. Build it like the saved run's."
                )

    def _check_complete(self, replaced: Collection[str], step: int) -> None:
        counters = {
            key for key, each in self._watched.items() if any(each is c for c in self._counters)
        }
        state = set(self._required) - counters
        whole_load = (counters & set(replaced) and step) or (
            state and state <= set(replaced) and not self._groups.position
        )
        if whole_load and (missing := [key for key in self._required if key not in replaced]):
            raise CheckpointError(
                f"A checkpoint was loaded into the optimizer without {listing(missing)}, so it is "
                "another optimizer's, or its names differ. Load a whole one, with strict_load=True. "
                "To move only a counter, use ops.assign."
            )

    def take(self, loaded: Loaded) -> None:
        """Make the slots follow what `read` found."""
        self._groups.position = loaded.position
        self.stepper.evaluating = loaded.evaluating
        for slot, state in loaded.states.items():
            slot.step, slot.started = state.step, state.step > 0
            slot.scalars = tuple(state.scalars.items())

    def notice_loads(self) -> None:
        """Take over whatever was loaded or assigned since the last step."""
        now = BACKEND.addresses(list(self._watched.values()))
        if now != list(self._addresses.values()) or self._read_counters() != self._counts:
            replaced = {
                key
                for key, address in zip(self._watched, now, strict=True)
                if address != self._addresses.get(key, address)
            }
            self.bind()
            self.settle(self.read(BACKEND.borrow, replaced))

    def publish(self, record: bool = False, rules: Mapping[Slot, Rule] | None = None) -> None:
        """Write the counters and scalars, and with `record` our own entry too."""
        rules = rules or self._rules()
        position, latest = self._groups.position, max(slot.step for slot in rules)
        for index, (parameter, each, slot) in enumerate(self._numbers):
            if each.entry is STEP or (isinstance(each.entry, Scalar) and not slot.scalars):
                continue
            value = number(
                each, rules[slot], latest if is_shared(each) else slot.step, dict(slot.scalars)
            )
            if value != self._written[index]:
                BACKEND.write(parameter, value)
                self._written[index] = value
        if self._global_step is not None:
            BACKEND.write(self._global_step, position)
        if record and self._record is not None:
            # Steps are relative to `global_step`, so an ordinary step leaves the entry as it is.
            rows = [(slot.name, rule, slot.step - position, {}) for slot, rule in rules.items()]
            text = write_record(rows, self.stepper.evaluating).encode()
            BACKEND.write(self._record, np.frombuffer(text.ljust(self._record.shape[0]), np.uint8))
        self._counts = self._read_counters()
