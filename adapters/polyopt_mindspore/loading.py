"""Check what is loaded into an optimizer's parameters, and make the slots follow it.

`load_param_into_net` gives parameters new memory without telling the optimizer. So before every
step the addresses show whether, and how completely, something was loaded.
"""

from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np
from mindspore import Parameter, Tensor

from polyopt import CheckpointError, Rule
from polyopt.adapter import (
    HOST,
    KEY,
    Derived,
    Field,
    FirstStepFlag,
    NumpyArray,
    ParamGroup,
    ParamState,
    Power,
    check_same_rule,
    decode,
    is_half,
    is_shared,
    listing,
    read_metadata,
    recorded_rule,
)
from polyopt.frameworks.mindspore.layers import MASTER_PREFIX, key_of
from polyopt.frameworks.mindspore.optimizers import STEP
from polyopt.frameworks.mindspore.state_dict import AT_REST, OWN_RATE, own_fields, recorded_progress
from polyopt_mindspore import private
from polyopt_mindspore.backend import BACKEND, device, settled
from polyopt_mindspore.binding import Binding
from polyopt_mindspore.precision import follow_saved_run


def read(binding: Binding, loaded: Collection[str] = ()) -> None:
    """Make the slots follow the parameters, or raise and leave the slots as they are.

    `loaded` names the keys that came from a checkpoint. With none, the run is the optimizer's own.
    """
    groups, parameters = binding.groups, binding.parameters
    counted = binding.global_step is not None and (not loaded or STEP.key in loaded)
    position = _position(binding) if counted else None
    record = None
    if binding.record is not None and (not loaded or KEY in loaded):
        record = read_metadata(BACKEND.borrow(binding.record).tobytes())

    # Beta powers that were assigned before the first step say more than our own entry.
    by_powers = not (loaded or position or any(slot.started for slot in groups.slots)) and any(
        isinstance(x.field.entry, Power) and (BACKEND.borrow(x.parameter) != 1).any()
        for x in binding.numbers
    )
    states, resting, own_rates = {}, set(), {}
    values: dict[str, NumpyArray] = {}
    for part, batch in zip(groups.parts, groups.batches(), strict=True):
        for slot in batch.parameters:
            recorded = recorded_progress(record, slot.name, position or 0)
            if record and recorded:
                if loaded:
                    saved_rule = recorded_rule(record.rules[slot.name], batch.rule, slot.name)
                    check_same_rule(saved_rule, batch.rule, slot.name)
                if AT_REST in recorded.scalars:
                    resting.add(slot)
                if OWN_RATE in recorded.scalars:
                    own_rates[part.group] = recorded.scalars[OWN_RATE]
            known = recorded or (None if position is None else ParamState.saved(position))
            layout = own_fields(binding.layouts[slot], bool(recorded) and not by_powers)
            keys = {each.entry.key: key_of(each.entry, slot.name) for each in layout.fields}
            values |= {k: _value(parameters[k]) for k in keys.values() if k not in values}
            saved = {name: values[key] for name, key in keys.items()}
            if loaded:
                _check_settings(layout.fields, saved, batch.rule)
            state = states[slot] = decode(slot.name, batch.rule, layout, saved, known)
            flags = (
                saved[x.entry.key] for x in layout.fields if isinstance(x.entry, FirstStepFlag)
            )
            if not state.step and any(each.size and not each.flat[0] for each in flags):
                state.step = 1  # The momentum buffer has been started, whatever the count says.

    latest = max(state.step for state in states.values())
    groups.position = latest if position is None else position
    binding.resting, binding.stepper.evaluating = resting, bool(record and record.evaluating)
    if loaded:
        groups.replace_own_rates(own_rates)
    for slot, state in states.items():
        # Winding `global_step` back to restart a schedule does not discard the state.
        slot.step, slot.started = state.step, state.step > 0 or (slot.started and not loaded)
        slot.scalars, stream = state.scalars, state.stream
        if stream and stream != slot.stream:
            slot.stream = stream
            binding.stepper.invalidate_plan()


def _position(binding: Binding) -> int:
    position = int(BACKEND.borrow(binding.global_step).item())
    if position < 0:
        raise CheckpointError(
            f"{STEP.key!r} must be a count of steps, but is {position}. Use an earlier checkpoint."
        )
    return position


def _value(parameter: Parameter) -> NumpyArray:
    """Return what checks need of a parameter: its shape, its type and its first element."""
    view = BACKEND.view(parameter)
    if view.address or parameter.size <= 1:
        return BACKEND.borrow(parameter)
    return np.broadcast_to(BACKEND.borrow(parameter.reshape(-1)[0]), view.shape)


def _check_settings(fields: list[Field], saved: Mapping[str, NumpyArray], rule: Rule) -> None:
    for entry in (each.entry for each in fields):
        if isinstance(entry, Derived) and np.float32(entry.value(rule, 0)) != saved[entry.key]:
            raise CheckpointError(
                f"The loaded {entry.key!r} is {saved[entry.key]}, but this optimizer has "
                f"{entry.value(rule, 0)}. Build it like the saved run's."
            )


class Watch:
    """Keeps a binding true while others load into its parameters, or step them in a graph."""

    def __init__(self, binding: Binding, after_load: Callable[[], None] = lambda: None) -> None:
        self.binding, self._after_load = binding, after_load
        self.graphs_step = False  # whether a graph may advance `global_step`
        self._remember()

    def _remember(self) -> None:
        binding = self.binding
        extra = [key for key in (STEP.key, KEY) if key in binding.parameters]
        self._keys = list(dict.fromkeys(binding.state_keys + extra))
        self._watched = [settled(binding.parameters[key]) for key in self._keys]
        shared = [each.field.entry.key for each in binding.numbers if is_shared(each.field.entry)]
        self._counters = [key for key in (STEP.key, *shared) if key in binding.parameters]
        self._addresses = [BACKEND.view(each).address for each in self._watched]
        self._numbers = [binding.parameters[key] for key in extra]
        self._numbers += [each.parameter for each in binding.numbers]
        self._number_addresses = BACKEND.addresses(self._numbers)
        # Holding on to the counters' memory means that a later load cannot get their addresses.
        self._held = [Tensor(binding.parameters[key]) for key in (*self._counters, *extra)]
        for each in self._watched if device() == HOST else ():
            private.mark_unassigned(each)
        self._counts = self._read_counters()

    def _read_counters(self) -> list[bytes]:
        return [BACKEND.borrow(self.binding.parameters[key]).tobytes() for key in self._counters]

    def has_new_memory(self) -> bool:
        """Whether a load gave the numbers new memory. That shows only on the host."""
        return BACKEND.addresses(self._numbers) != self._number_addresses

    def notice(self) -> bool:
        """Take over whatever was loaded, assigned or stepped from outside. Say if anything was."""
        binding, now = self.binding, self._addresses
        # Once a run is under way, a load shows in the numbers. The engines see to lone arrays.
        if not binding.groups.position or self.has_new_memory():
            now = BACKEND.addresses(self._watched)
        if now != self._addresses:
            rows = zip(self._keys, self._watched, now, self._addresses, strict=True)
            replaced = {k: x for k, x, new, old in rows if new != old or private.was_loaded(x)}
            if self._is_checkpoint(replaced):
                binding.bind(binding.groups.batches())
                self._check_complete(replaced, "A checkpoint was loaded into the optimizer without")
                read(binding, replaced)
                self._finish_load(replaced, None)
            else:
                self._follow_assignments(counted=self._read_counters() != self._counts)
                self.settle()
        elif self._read_counters() != self._counts:
            self._follow_assignments(counted=True)
            binding.forget_written()
            self.publish(binding.groups.batches())
        else:
            return False
        return True

    def read_numbers(self) -> None:
        """Take over each parameter's own counts and scalar state, which no step looks at."""
        if not all(is_shared(each.field.entry) for each in self.binding.numbers):
            read(self.binding)
            self.binding.forget_written()

    def _follow_assignments(self, counted: bool) -> None:
        binding = self.binding
        is_ours = binding.groups.skips and not self.graphs_step
        if counted and is_ours and binding.shows_no_progress():
            # Only the schedule was moved. Bias correction goes on from the steps taken.
            binding.groups.position = _position(binding)
        else:
            read(binding)

    def _is_checkpoint(self, replaced: Mapping[str, Parameter]) -> bool:
        """A script's own `set_data` is no load, and nor is some state in the middle of a run."""
        if KEY in replaced:
            return True
        if replaced.keys().isdisjoint(self._counters):
            by_loader = any(map(private.was_loaded, replaced.values()))
            return by_loader and not self.binding.groups.position
        return not all(map(private.was_set, replaced.values()))

    def _finish_load(self, loaded: Collection[str], was_half: bool | None) -> None:
        follow_saved_run(self.binding, loaded, KEY in loaded, was_half)
        self.settle()
        self._after_load()

    def _check_complete(self, loaded: Collection[str], problem: str) -> None:
        keys = self.binding.state_keys
        if self.binding.chose_masters:  # The saved run need not have had any.
            keys = [key for key in keys if not key.startswith(MASTER_PREFIX)]
        if missing := [key for key in keys if key not in loaded]:
            raise CheckpointError(
                f"{problem} {listing(missing)}, so it is another optimizer's, or its names differ. "
                "Build the optimizer with the class and options of the saved run, and load all of "
                "its state. To move only a counter, use ops.assign."
            )

    def follow(self, batches: Sequence[ParamGroup]) -> None:
        """Bind again if the model was cast, or an option changed which state a rule keeps."""
        if not self.binding.fits(batches):
            self.binding.bind(batches)
            self._remember()

    def publish(self, batches: Sequence[ParamGroup]) -> None:
        """Write the slots' progress into the parameters."""
        self.binding.publish(batches)
        self._counts = self._read_counters()

    def settle(self) -> None:
        """Take the slots for the truth, whatever has happened to the parameters."""
        batches = self.binding.groups.batches()
        self.binding.bind(batches)
        self.binding.publish(batches)
        self._remember()

    def load(self, values: Sequence[tuple[Parameter, NumpyArray]]) -> None:
        """Write values of the right shapes into parameters, or raise and change none."""
        binding = self.binding
        given = {id(parameter) for parameter, _ in values}
        loaded = {key for key, each in binding.parameters.items() if id(each) in given}
        bulk = {
            id(each)
            for slot in binding.groups.slots
            for each in (slot.param, slot.master, *slot.arrays.values())
        }
        # Counters and settings are written first, since the checks read them where they belong.
        small = [(each, array) for each, array in values if id(each) not in bulk]
        before = [(each, BACKEND.read(each)) for each, _ in small]
        try:
            _write(small)
            binding.bind(binding.groups.batches())
            self._check_complete(loaded, "The state dict lacks")
            read(binding, loaded or {KEY})
        except ValueError:
            _write(before)
            binding.bind(binding.groups.batches())
            raise
        _write([(each, array) for each, array in values if id(each) in bulk])
        weights = {id(slot.param) for slot in binding.groups.slots}
        halves = [is_half(array.dtype.name) for each, array in values if id(each) in weights]
        self._finish_load(loaded, any(halves) if halves else None)


def _write(values: Sequence[tuple[Parameter, NumpyArray]]) -> None:
    for parameter, array in values:
        BACKEND.write(parameter, np.asarray(array))
