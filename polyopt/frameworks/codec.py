"""Translate one parameter's state between a rule's names and a native layout."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from polyopt.checkpoint.compact import from_stored, to_stored
from polyopt.errors import CheckpointError, listing
from polyopt.formats.arrays import Deferred, as_type, hollow
from polyopt.model.arrays import (
    FLOAT_SIZES,
    NumpyArray,
    Shape,
    Spec,
    dtype_name,
    numpy_dtype,
    working_dtype,
)
from polyopt.model.dialect import Dialect
from polyopt.model.entries import (
    Count,
    Entry,
    EntryShape,
    FirstStepFlag,
    Number,
    Power,
    Scalar,
    Stacked,
    Stored,
)
from polyopt.model.layout import StateLayout, state_layout, without_lr
from polyopt.model.state import ParamState
from polyopt.rule import Rule

AS_IT_IS = "as it is"


class Field(NamedTuple):
    """An entry as it appears for one parameter. `sources` names the state arrays in it."""

    entry: Entry
    spec: Spec
    sources: tuple[str, ...] = ()


def own_entries(layout: StateLayout, count: Count, suffix: str = "") -> tuple[Entry, ...]:
    """Return the layout for a rule that no native class follows."""

    def key(name: str) -> str:
        return (f"state_{name}" if name == count.key else name) + suffix

    arrays = [Stored(key(name), name) for name in layout.arrays]
    scalars = [Scalar(key(name), name, dtype="float64") for name in layout.scalars]
    return (count, *arrays, *scalars)


def _fields(entries: Iterable[Entry], param: Spec, layout: StateLayout) -> list[Field]:
    """Return the entries that exist for a parameter with this state."""

    def spec(shape: EntryShape, dtype: str | None = None) -> Spec:
        return Spec(param.shape if shape == "param" else shape, dtype or working_dtype(param.dtype))

    found = []
    for entry in entries:
        if isinstance(entry, Stacked):
            names = [n for n in layout.arrays if n.removeprefix(entry.prefix).isdigit()]
            found.append(Field(entry, spec((len(names), *param.shape)), tuple(names)))
        elif not isinstance(entry, Stored):
            found.append(Field(entry, spec(entry.shape, entry.dtype)))
        elif entry.state in layout.arrays:
            shape, dtype = layout.arrays[entry.state]
            kept = list(shape)
            if entry.drop_axis is not None:
                del kept[entry.drop_axis]
            found.append(Field(entry, Spec(tuple(kept), dtype), (entry.state,)))
        elif entry.placeholder is not None:
            found.append(Field(entry, spec(entry.placeholder)))
    return found


class NativeLayout(NamedTuple):
    """A parameter's state as the rule has it, and as a state dict shows it."""

    state: StateLayout
    fields: list[Field]
    keys: frozenset[str]  # every key of the class, present for this parameter or not
    transposed: bool = False  # The rule sees the parameter so, and int8 state is laid out so.

    @property
    def present_keys(self) -> list[str]:
        """The keys that this parameter has, in the native order."""
        return [each.entry.key for each in self.fields]


def native_layout(
    rule: Rule,
    dialect: Dialect | None,
    param: Spec,
    transposed: bool,
    count: Count,
    suffix: str = "",
) -> NativeLayout:
    """Lay state out for `dialect`, or without one under the rule's own names beside `count`."""
    return _native_layout(without_lr(rule), dialect, param, transposed, count, suffix)


@functools.lru_cache(maxsize=4096)
def _native_layout(
    rule: Rule, dialect: Dialect | None, param: Spec, transposed: bool, count: Count, suffix: str
) -> NativeLayout:
    layout = state_layout(rule, param, transposed)
    entries = dialect.entries if dialect else own_entries(layout, count, suffix)
    keys = frozenset(entry.key for entry in entries)
    fields = _fields(entries, param, layout)
    if dialect and (lost := set(layout.arrays).difference(*(each.sources for each in fields))):
        followed = dialect.to_rule(dialect.nearest_arguments(rule))
        if needed := sorted(lost & state_layout(followed, param, transposed).arrays.keys()):
            raise CheckpointError(
                f"The dialect of {dialect.name} has no key for {listing(needed)}."
            )
    return NativeLayout(layout, fields, keys, transposed)


def entry_value(each: Field, rule: Rule, step: int, scalars: Mapping[str, float]) -> float:
    """Return the value that fills a field which holds no state array."""
    entry = each.entry
    if isinstance(entry, Stored | Stacked):
        return 0.0
    if isinstance(entry, Scalar):
        return scalars[entry.state]
    if isinstance(entry, Power):
        return entry.value(rule, step, each.spec.dtype)
    return entry.value(rule, step)


def encode(
    rule: Rule, fields: Iterable[Field], state: ParamState, dtype: str | None = None
) -> dict[str, Any]:
    """Return a parameter's native entries. `dtype` replaces that of the state arrays.

    With `AS_IT_IS`, compact state stays so.
    """
    entries = {}
    for each in fields:
        shape, kept = each.spec.shape, each.spec.dtype if dtype in (None, AS_IT_IS) else dtype
        parts = [state.arrays[source] for source in each.sources]
        if isinstance(each.entry, Stacked):
            stack = functools.partial(np.stack, parts, dtype=numpy_dtype(kept))
            value: Any = Deferred(shape, numpy_dtype(kept), stack)
        elif parts and dtype == AS_IT_IS:
            value = to_stored(parts[0].reshape(shape))
        elif parts:
            value = as_type(parts[0].reshape(shape), kept)
        else:
            value = entry_value(each, rule, state.step, state.scalars)
            value = int(value) if each.spec.dtype == "int" else hollow(each.spec, value)
        entries[each.entry.key] = value
    return entries


def _fits(each: Field, shape: Shape) -> bool:
    # Frameworks have changed their minds between () and (1,) for single numbers.
    single = not each.sources and math.prod(each.spec.shape) == 1
    return shape == each.spec.shape or (single and math.prod(shape) == 1)


def decode(
    name: str,
    rule: Rule,
    native: NativeLayout,
    saved: Mapping[str, NumpyArray],
    known: ParamState | None = None,
) -> ParamState:
    """Check a parameter's native entries and return its state, sharing their memory.

    `known` holds a step and scalars recorded elsewhere. They count only where the native entries
    agree but say less.
    """
    layout, expected, _, transposed = native
    keys = native.present_keys
    needed = [each.entry.key for each in expected if each.sources or isinstance(each.entry, Number)]
    if not set(needed) <= saved.keys() <= set(keys):
        raise CheckpointError(
            f"The saved state of parameter {name!r} must have the entries {listing(keys, 9)}, but "
            f"has {listing(saved, 9)}. Build the optimizer with the class and options of the "
            "saved run."
        )
    state, numbers = ParamState.saved(0, stream=known.stream if known else None), []
    for each in expected:
        entry = each.entry
        if entry.key not in needed:
            continue
        value = saved[entry.key]
        value = from_stored(value, each.spec.shape, transposed) if each.sources else value
        typed = dtype_name(value.dtype) in (*FLOAT_SIZES, each.spec.dtype) or (
            not each.sources and value.dtype.kind in "biu"
        )
        if not (typed and _fits(each, value.shape)):
            raise CheckpointError(
                f"The saved {entry.key!r} of parameter {name!r} must be {each.spec.dtype} of shape "
                f"{each.spec.shape}, but is {value.dtype} of shape {value.shape}. Check that the "
                "model and the order of its parameters are those of the saved run."
            )
        parts = (
            [value[at, ...] for at in range(len(value))] if isinstance(entry, Stacked) else [value]
        )
        for source, part in zip(each.sources, parts, strict=False):
            state.arrays[source] = part.reshape(layout.arrays[source].shape)
        if not each.sources and value.size:
            numbers.append((entry, float(value.flat[0]), dtype_name(value.dtype)))

    state.step = recover_step(name, rule, numbers, known.step if known else None)
    state.scalars = dict.fromkeys(layout.scalars, 1.0)  # An empty array cannot hold its number.
    for entry, rounded, _ in numbers:
        if isinstance(entry, Scalar):
            exact = known.scalars.get(entry.state, rounded) if known else rounded
            state.scalars[entry.state] = exact if float(np.float32(exact)) == rounded else rounded
    return state


def recover_step(
    name: str, rule: Rule, numbers: Sequence[tuple[Entry, float, str]], recorded: int | None
) -> int:
    """Return the step that saved numbers show. Where they show none, it cannot matter."""
    for entry, value, _ in numbers:
        if isinstance(entry, Count):
            value -= entry.offset
            if value < 0 or not value.is_integer():
                raise CheckpointError(
                    f"The saved {entry.key!r} of parameter {name!r} must be a count of steps, but "
                    f"is {value}. The file is damaged; use an earlier one."
                )
            # Counting in float32 stops at 2^24.
            return recorded if recorded and value >= 2**24 and recorded > value else int(value)
        if isinstance(entry, FirstStepFlag) and value and getattr(rule, "momentum", 0):
            return 0
    powers = [each for each in numbers if isinstance(each[0], Power)]
    if powers:
        return _step_from_powers(name, rule, powers, recorded)
    return 1 if recorded is None else recorded


def _step_from_powers(
    name: str, rule: Rule, powers: Sequence[tuple[Entry, float, str]], recorded: int | None
) -> int:
    estimates, at_least = [], 1
    for entry, value, dtype in powers:
        assert isinstance(entry, Power)
        base, tiny = entry.stored_base(rule, dtype), float(np.finfo(working_dtype(dtype)).tiny)
        if not 0 < base < 1:
            continue
        if 0 <= value < tiny:
            at_least = max(at_least, int(math.log(tiny) / math.log(base)) - entry.offset)
        else:
            steps = math.log(value, base) - entry.offset if 0 < value <= 1 else -1.0
            estimates.append((base, steps, entry.key, value))
    if not estimates:  # Every power has underflowed, so all later steps are alike.
        return max(at_least, recorded or 0)
    step = round(min(estimates)[1])
    for base, steps, key, value in estimates:
        # Each multiplication may have added a rounding error to the logarithm.
        slack = 0.01 + (abs(step) + 1) * 2**-23 / -math.log(base)
        if step < 0 or abs(steps - step) > slack or 1 < at_least > step + 1 + slack:
            raise CheckpointError(
                f"The saved {key!r} of parameter {name!r} is {value:.7g}, which does not fit "
                f"{base:.7g} and the other powers at any one step. Build the optimizer with the "
                "betas of the saved run; `set` can change them afterwards."
            )
    return step
