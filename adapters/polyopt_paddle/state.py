"""State as a script sees it between steps, and whatever the script then writes into it.

Paddle's loaders ask for an optimizer's tensors and fill them in place, even before the first step.
State arrays are the live ones. Beta powers, counts and state that no step has made yet are copies,
which the next step reads back. While the script holds them, each step also brings them up to date.

Throughout, `live` is the `ParamState` that the optimizer steps, and `state` the one that holds its
tensors. They differ only until the parameter's first step.

A dictionary that the script holds thus stays live until `set_state_dict` or `restore` replaces the
state. On two x86-64 cores that costs each step 10 to 15 µs a parameter tensor, or about 0.4 ms for
ASGD and for an `Optimizer`'s `sharded_state_dict`. Filling a `state_dict()` also restores `eval()`
mode and the rounding. The next step raises if it has another rule or other options, or if the beta
powers fit no step. The entry "polyopt" is padded to a little over 32 KiB, so that its length does
not depend on progress and it can be filled too.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import paddle

from polyopt import CheckpointError, Rule
from polyopt.adapter import (
    HOST,
    KEY,
    Array,
    Dialect,
    FirstValues,
    Metadata,
    NativeLayout,
    NumpyArray,
    ParamState,
    Stacked,
    Stepper,
    Stored,
    as_numpy,
    entry_value,
    fill_state,
    structure,
    trainable_spec,
    warn_of_nearest_rounding,
    without_lr,
)
from polyopt.frameworks.paddle import state_dict as codec
from polyopt.frameworks.paddle.files import as_bfloat16
from polyopt_paddle import private
from polyopt_paddle.backend import BACKEND
from polyopt_paddle.groups import Groups
from polyopt_paddle.pieces import layout_of_piece, prepare_piece

_ON_HOST = SimpleNamespace(place=paddle.CPUPlace())
_QUICK_STEPS = 100  # After so many, the slow way finds out whether the script still holds copies.


def layout_of(state: ParamState, rule: Rule, dialect: Dialect | None) -> NativeLayout:
    if state.partition:
        return layout_of_piece(state, rule, dialect)
    return codec.layout_of(rule, dialect, trainable_spec(BACKEND, state), state.transposed)


def to_numpy(value: Any) -> NumpyArray:
    return as_bfloat16(as_numpy(BACKEND, value, private.TENSOR))


def is_allocated(tensor: Array) -> bool:
    return 0 in tensor.shape or bool(private.has_memory(tensor))


def native_entries(
    state: ParamState, rule: Rule, dialect: Dialect | None, made: Mapping[str, Array] = {}
) -> dict[str, Array]:
    """Return a parameter's accumulators by kind. Copies that `made` lacks are made here."""
    entries = {}
    for each in layout_of(state, rule, dialect).fields:
        spec = each.spec
        if each.entry.key in made:
            value = made[each.entry.key]
        elif not state.arrays.keys() >= set(each.sources):
            continue  # The script has deleted it.
        elif isinstance(each.entry, Stacked):
            parts = [BACKEND.borrow(state.arrays[source]) for source in each.sources]
            value = BACKEND.upload(np.stack(parts), state.param)
        elif each.sources:
            value = state.arrays[each.sources[0]]
        else:
            is_placeholder = isinstance(each.entry, Stored)
            if is_placeholder and state.arrays:  # It is unused, but typed like the rest.
                spec = BACKEND.spec(next(iter(state.arrays.values())))
            too_wide = spec.dtype == "float64" and BACKEND.widest_float(state.param) != "float64"
            # A number stays on the host, since each step rewrites it while a script holds it.
            value = BACKEND.empty(
                spec, state.param if is_placeholder and not too_wide else _ON_HOST
            )
            BACKEND.write(value, entry_value(each, rule, state.step, state.scalars))
        entries[each.entry.key] = value
    return entries


def follow_saved_rounding(
    stepper: Stepper, metadata: Metadata | None, has_masters: bool, to_nearest: bool
) -> None:
    """Go on storing half-precision weights as a saved run did, unless `rounding` was given.

    `to_nearest` says that the run had such weights, which without masters it rounded to nearest
    unless its metadata says otherwise.
    """
    if metadata and any(x.precision.rounding == "stochastic" for x in metadata.progress.values()):
        stepper.follow_saved_run("stochastic", has_masters)
    elif has_masters or to_nearest:
        stepper.follow_saved_run("nearest", has_masters)
        if stepper.chooses_rounding and not stepper.master_weights:
            warn_of_nearest_rounding()


def _first_element(tensor: Array) -> NumpyArray:
    whole = math.prod(tensor.shape) <= 1  # Paddle's `size` is slow.
    return BACKEND.read(tensor if whole else tensor.detach().reshape([-1])[:1]).ravel()


def _refilled(old: Array | None, new: Array) -> Array:
    """Return `old` with the values of `new` if they fit, and else `new`."""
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

    state: ParamState
    first_values: FirstValues


class _Copy(NamedTuple):
    """A tensor that was handed out, and the bytes that it was last given."""

    tensor: Array
    given: bytes

    def written(self) -> bytes | None:
        """Return its bytes, if the script has changed them."""
        now = BACKEND.borrow(self.tensor).tobytes()
        return None if now == self.given else now


@dataclass
class _Copies:
    """A parameter's accumulators that are not its own arrays, by kind."""

    rule: Rule
    dialect: Dialect | None
    progress: object = None  # the step and the scalar state that they show
    tensors: dict[str, Array] = field(default_factory=dict)
    given: dict[str, bytes] = field(default_factory=dict)  # the first element of each


class _HostNumbers:
    """NumPy views of copies that are single numbers in host memory. `fits` says whether all are.

    Reading and remaking each through Paddle would take far longer than the step.
    """

    def __init__(self, held: Mapping[ParamState, _Copies]) -> None:
        self._held, self._steps_left = dict(held), _QUICK_STEPS
        self._structures = [structure(copies.rule) for copies in held.values()]
        fields = [
            (state, copies, each, copies.tensors[each.entry.key])
            for state, copies in held.items()
            for each in layout_of(state, copies.rule, copies.dialect).fields
            if each.entry.key in copies.tensors and not isinstance(each.entry, Stored)
        ]
        self._tensors = [tensor for *_, tensor in fields]
        self._addresses = BACKEND.addresses(self._tensors)
        self.fits = all(
            math.prod(x.shape) == 1 and BACKEND.view(x).device == HOST for x in self._tensors
        )
        self._views = [
            (state, copies, each, BACKEND.borrow(tensor))
            for state, copies, each, tensor in (fields if self.fits else ())
        ]

    def are_untouched(self) -> bool:
        """Call this before each step."""
        self._steps_left -= 1
        return (
            self._steps_left > 0
            and BACKEND.addresses(self._tensors) == self._addresses
            and all(
                view.tobytes() == copies.given[each.entry.key]
                for _, copies, each, view in self._views
            )
        )

    def rewrite(self, rules: Mapping[ParamState, Rule]) -> bool:
        """Write the present values, or return False if an option or the parameters have changed."""
        if [x in rules and structure(rules[x]) for x in self._held] != self._structures:
            return False
        known: dict[object, float] = {}
        for state, copies, each, view in self._views:
            rule = rules[state]
            key = id(rule), each.entry.key, each.spec.dtype, state.step, *state.scalars.items()
            if key not in known:
                known[key] = entry_value(each, rule, state.step, state.scalars)
            view.fill(known[key])
            copies.given[each.entry.key] = view.tobytes()
        for state, copies in self._held.items():
            copies.progress = state.step, state.scalars
        return True


class ExposedState:
    """An optimizer's state in Paddle's layout, and the copies of it that were handed out."""

    def __init__(self, groups: Groups) -> None:
        self.stepper, self.groups = groups.stepper, groups
        self.given_masters: dict[str, Array] = {}  # by sharding, for parameters without state
        self.forget()

    def forget(self) -> None:
        """Drop all copies, because the state was loaded or cleared."""
        self.is_exposed = bool(self.given_masters)  # whether a step may have anything to read back
        self._created: set[ParamState] = set()  # These have state in a state dict, stepped or not.
        self._fresh: dict[ParamState, _Fresh] = {}
        self._copies: dict[ParamState, _Copies] = {}
        self._flex_progress: dict[ParamState, _Copy] = {}
        self._metadata: _Copy | None = None
        self._numbers: _HostNumbers | None = None  # the quick way, while nobody asks for the state
        # During a step, the copies that the script still holds. The metadata entry is under None.
        self.held: Mapping[ParamState | None, Mapping[str, Array]] = {}

    # Making and handing out state

    def create(self, params: Iterable[Array]) -> None:
        """Make the first state of these parameters, or of those that they are named after."""
        rules = self.groups.rules_by_state()
        for param in params:
            if (live := self.groups.by_name.get(param.name)) is None:
                raise ValueError(
                    f"{param.name!r} is not among this optimizer's parameters. Build it with every "
                    "parameter that it is to train."
                )
            if live.partition and live in self.groups.elsewhere:
                continue
            if not live.started:
                self.fresh(live, rules[live], param)
            self._created.add(live)

    def fresh(self, live: ParamState, rule: Rule, stand_in: Array = None) -> ParamState:
        """Return first state. A slice of sharding V2 has no memory yet, and needs a stand-in."""
        if live not in self._fresh:
            state = live.copy()
            if stand_in is not None and not is_allocated(live.param):
                state.param = stand_in
            self._prepare(state, rule)
            if state.master is not None:  # A loader must fill those that the first step will take.
                state.master = self.given_masters.get(live.name, state.master)
            self._fresh[live] = _Fresh(state, FirstValues(BACKEND, state, rule))
            self.is_exposed = True
        return self._fresh[live].state

    def _prepare(self, state: ParamState, rule: Rule) -> None:
        """Allocate what a step would, and leave the optimizer's own stepper alone."""
        if state.partition:
            with BACKEND.stepping():
                prepare_piece(self.stepper, state, rule)
            return
        scratch = Stepper(
            BACKEND,
            master_weights=self.stepper.master_weights,
            state_follows_param=self.stepper.state_follows_param,
        )
        with BACKEND.stepping():
            scratch.prepare_state(state, rule)

    def existing(self, live: ParamState) -> ParamState:
        """Return a parameter's state as it is, without making any."""
        return self._fresh[live].state if live in self._fresh else live

    def visible(self, live: ParamState, rule: Rule, always: bool = False) -> ParamState | None:
        """Return a parameter's state, if a script can see any. `always` makes first state."""
        if live.started:
            return live
        always = always and not (live.param.stop_gradient or live in self.groups.elsewhere)
        wanted = always or live in self._created
        if live in self._fresh or (wanted and is_allocated(live.param)):
            return self.fresh(live, rule)
        return None

    def as_saved(self, state: ParamState, rule: Rule) -> ParamState:
        """Return a copy with any state that is due, as for a model that was cast since its step."""
        state = state.copy()
        if all(is_allocated(x) for x in (state.param, *state.arrays.values())):
            self._prepare(state, rule)
        return state

    def entries(
        self, live: ParamState, state: ParamState, rule: Rule, dialect: Dialect | None
    ) -> dict[str, Array]:
        """Hand out a parameter's accumulators, by kind."""
        self._numbers = None
        copies, progress = self._copies.get(live), (state.step, state.scalars)
        wanted = without_lr(rule), dialect, progress
        old = copies.tensors if copies else self.held.get(live, {})
        if copies is None or (without_lr(copies.rule), copies.dialect, copies.progress) != wanted:
            copies = self._copies[live] = _Copies(rule, dialect, progress)
        entries = native_entries(state, rule, dialect, copies.tensors)
        own = set(map(id, state.arrays.values()))
        for kind, tensor in entries.items():
            if id(tensor) not in own and kind not in copies.tensors:
                copies.tensors[kind] = entries[kind] = _refilled(old.get(kind), tensor)
                copies.given[kind] = _first_element(tensor).tobytes()
        self.is_exposed = True
        return entries

    def replace_entry(
        self, live: ParamState, state: ParamState, kind: str, tensor: Array | None
    ) -> None:
        """Put another tensor, or none, in the place of one that `entries` has returned."""
        copies, self._numbers = self._copies[live], None
        fields = layout_of(state, copies.rule, copies.dialect).fields
        (each,) = (each for each in fields if each.entry.key == kind)
        if each.sources and not isinstance(each.entry, Stacked):
            state.arrays.pop(each.sources[0], None)
            if tensor is not None:
                state.arrays[each.sources[0]] = tensor
            self.stepper.invalidate_plan()
        elif tensor is not None:
            copies.tensors[kind] = tensor

    def flex_progress(self, live: ParamState, state: ParamState) -> Array:
        """Hand out what a flex checkpoint has in place of a parameter's metadata."""
        values = codec.encode_flex_progress(state, self.stepper.evaluating)
        copy = self._flex_progress.get(live)
        if copy is None or copy.given != values.tobytes():
            old = copy.tensor if copy else self.held.get(live, {}).get(KEY)
            tensor = _refilled(old, BACKEND.upload(values, state.param))
            copy = self._flex_progress[live] = _Copy(tensor, values.tobytes())
        return copy.tensor

    def metadata(self, rules: Mapping[ParamState, Rule]) -> Array:
        """Hand out the metadata entry, at a length that does not depend on the run's progress."""
        layouts = {live.name: layout_of(live, rule, None) for live, rule in rules.items()}
        text = self._encode_metadata(rules, codec.padded_length(layouts))
        old = self._metadata.tensor if self._metadata else self.held.get(None, {}).get(KEY)
        tensor = _refilled(old, BACKEND.upload(text, _ON_HOST))
        self._metadata, self.is_exposed = _Copy(tensor, text.tobytes()), True
        return tensor

    def _encode_metadata(self, rules: Mapping[ParamState, Rule], length: int) -> NumpyArray:
        parameters = []
        for live, rule in rules.items():
            state = self.existing(live)
            if state.transposed != live.transposed:  # It can change until the first step.
                state = replace(state, transposed=live.transposed)
            parameters.append((live.name, rule, state))
        lazy = {x.name for group in self.groups.subgroups() if group.lazy for x in group.parameters}
        return codec.encode_metadata(parameters, self.stepper.evaluating, lazy, length)

    def is_own_metadata(self, tensor: Array | None) -> bool:
        """Whether a tensor is the metadata entry of this optimizer's own state dict."""
        return self._metadata is not None and self._metadata.tensor is tensor

    # Keeping held copies up to date

    def rewrite_copies(self, switched: bool = False) -> None:
        """After a step or a change of mode, bring the copies that are still in use up to date."""
        if not (self.held or self._numbers or (switched and self.is_exposed)):
            return
        rules = self.groups.rules_by_state()
        if self._numbers and not self.held and self._numbers.rewrite(rules):
            if self._metadata:
                self._rewrite_metadata(rules, self._metadata)
            return
        dialect = self.groups.dialect(rules.values())
        with BACKEND.stepping():
            for live, rule in rules.items():
                state = self.existing(live)
                if live in self.held or live in self._copies:
                    self.entries(live, state, rule, dialect)
                if KEY in self.held.get(live, {}) or live in self._flex_progress:
                    self.flex_progress(live, state)
            if self._metadata or None in self.held:
                self.metadata(rules)
        self.held = {}
        numbers = None if self._fresh or self._flex_progress else _HostNumbers(self._copies)
        self._numbers = numbers if numbers and numbers.fits else None

    def _rewrite_metadata(self, rules: Mapping[ParamState, Rule], old: _Copy) -> None:
        text = self._encode_metadata(rules, len(old.given))
        if len(text) == len(old.given):
            BACKEND.write(old.tensor, text)
            self._metadata = _Copy(old.tensor, text.tobytes())
        else:
            self.metadata(rules)

    def _release(self) -> None:
        """Let go of the copies, and note which of them the script keeps alive."""
        held: dict[ParamState | None, WeakValueDictionary[str, Array]] = {
            live: WeakValueDictionary(copies.tensors) for live, copies in self._copies.items()
        }
        for live in self._flex_progress:  # A variable here would keep a tensor alive.
            held[live][KEY] = self._flex_progress[live].tensor
        if self._metadata:
            held[None] = WeakValueDictionary({KEY: self._metadata.tensor})
        self._copies, self._flex_progress, self._metadata = {}, {}, None
        # The metadata speaks for every parameter, even for one without copies.
        self.held = {live: dict(x) for live, x in held.items() if x or held.get(None)}

    # Reading back what the script has written

    def read_back(self, stepping: bool = False) -> None:
        """Take over what was written into the copies, or raise and change nothing."""
        if not self.is_exposed or self._is_untouched():
            return
        self._numbers = None
        text = self._metadata.written() if self._metadata else None
        metadata = None if text is None else codec.decode_metadata(text)
        written = {live: self._written_progress(live, metadata) for live in self._copies}
        to_nearest = bool(metadata) and self._lacked_masters(written)
        with BACKEND.stepping():
            for live, progress in written.items():
                self._unstack(live)
                if progress:
                    self._take_progress(live, progress)
            if stepping:
                self._release()
            rules = self.groups.rules_by_state() if self._fresh or self.given_masters else {}
            for live in [each for each in self._fresh if each in rules]:
                self._adopt_fresh(live, rules[live], stepping)
            if stepping:
                self._adopt_masters(rules)
                self.is_exposed = False
        if metadata and text:
            if self._metadata:
                self._metadata = self._metadata._replace(given=text)
            self.stepper.evaluating = metadata.evaluating
            follow_saved_rounding(self.stepper, metadata, False, to_nearest)
            self.groups.follow_precision()

    def _is_untouched(self) -> bool:
        """Whether the quick way shows that there is nothing to read back."""
        if self._numbers is None or self._fresh or self._flex_progress or self.given_masters:
            return False
        if self._metadata and self._metadata.written() is not None:
            return False
        return self._numbers.are_untouched()

    def _was_assigned(self, live: ParamState) -> bool:
        """Whether the script has written into the state of a parameter that has not stepped."""
        fresh = self._fresh.get(live)
        return fresh is not None and fresh.first_values.any_assigned(fresh.state)

    def _written_progress(self, live: ParamState, metadata: Metadata | None) -> ParamState | None:
        """Return the step and the scalar state that the copies show, if they were changed."""
        state, copies = self.existing(live), self._copies[live]
        layout = layout_of(state, copies.rule, copies.dialect)
        numbers = {
            each.entry.key: _first_element(copies.tensors[each.entry.key])
            for each in layout.fields
            if not each.sources and is_allocated(copies.tensors[each.entry.key])
        }
        changed = any(x.tobytes() != copies.given[kind] for kind, x in numbers.items())
        known = codec.recorded_progress(metadata, live.name, live.name, copies.rule)
        flex = self._flex_progress.get(live)
        if not known and flex and (data := flex.written()):
            known, _ = codec.decode_flex_progress(data)
        if not known and not codec.counts_steps(layout):
            # State that was assigned is then taken for that of a started run.
            changed = self._was_assigned(live)
            known = ParamState.saved(max(state.step, 1)) if changed else None
        if not (changed or known):
            return None
        progress = codec.decode_progress(state.name, copies.rule, layout, numbers, known)
        if metadata and known and known.step != progress.step and not changed:
            raise _not_loaded(live.name)
        return progress

    def _lacked_masters(self, written: Mapping[ParamState, ParamState | None]) -> bool:
        """Whether the filled keys show that the run had half-precision weights without masters."""
        states = {live: self.existing(live) for live, x in written.items() if x and x.step}
        half = [live for live, x in states.items() if x.arrays and BACKEND.is_half(x.param)]
        if half and all(live in self._fresh and not self._was_assigned(live) for live in half):
            raise _not_loaded(half[0].name)
        return any(states[live].master is None for live in half)

    def _unstack(self, live: ParamState) -> None:
        """Copy an accumulator that stacks several state arrays back into them."""
        state, copies = self.existing(live), self._copies[live]
        for each in layout_of(state, copies.rule, copies.dialect).fields:
            if isinstance(each.entry, Stacked) and each.entry.key in copies.tensors:
                stacked = BACKEND.borrow(copies.tensors[each.entry.key])
                for at, source in enumerate(each.sources):
                    fill_state(BACKEND, state, state.arrays[source], stacked[at, ...])

    def _take_progress(self, live: ParamState, progress: ParamState) -> None:
        state, copies = self.existing(live), self._copies[live]
        state.step, state.scalars = progress.step, progress.scalars
        state.started |= progress.step > 0
        state.stream = progress.stream or state.stream
        copies.progress = state.step, state.scalars
        copies.given = {kind: _first_element(x).tobytes() for kind, x in copies.tensors.items()}
        flex = self._flex_progress.get(live)
        if flex and (data := flex.written()):
            self._flex_progress[live] = flex._replace(given=data)
            _, self.stepper.evaluating = codec.decode_flex_progress(data)
        self.stepper.invalidate_plan()

    def _adopt_fresh(self, live: ParamState, rule: Rule, stepping: bool) -> None:
        """Give a parameter its fresh state if that was written to, and else drop it at a step."""
        state, first_values = self._fresh[live]
        if not (is_allocated(live.param) and (stepping or state.step)):
            return
        del self._fresh[live]
        # Pieces start together, from the whole parameter.
        assigned = bool(state.step) or (not live.partition and first_values.any_assigned(state))
        if assigned or live in self._created or live in self.held:
            state.param = live.param
            if assigned and not state.step:
                first_values.refresh(state, rule)
            live.take(replace(state, started=assigned))
            self.stepper.invalidate_plan()

    def _adopt_masters(self, rules: Mapping[ParamState, Rule]) -> None:
        if not self.stepper.master_weights:
            return
        for live, rule in rules.items():
            if live.name in self.given_masters and is_allocated(live.param):
                if not live.partition:
                    live.master = None  # It may be the given one, which this must not overwrite.
                    self._prepare(live, rule)
                if BACKEND.is_half(live.param):
                    live.master = self.given_masters.pop(live.name)
                self.stepper.invalidate_plan()
