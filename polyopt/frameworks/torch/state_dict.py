"""The codec of a torch optimizer's state dict.

`read_param`, `write_param`, `read_group` and `write_group` translate one entry or group. They serve
the adapter's live tensors as well as `read_state` and `state_dicts`, which handle whole files.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from polyopt.checkpoint.weights import Weight
from polyopt.errors import CheckpointError, listing
from polyopt.formats.arrays import Deferred
from polyopt.formats.schema import validated
from polyopt.frameworks.codec import Field, NativeLayout, decode, encode, entry_value, native_layout
from polyopt.frameworks.constructor import native_arguments
from polyopt.frameworks.load_options import ReadContext
from polyopt.frameworks.metadata import KEY, Metadata, read_metadata, write_metadata
from polyopt.frameworks.run import OptimizerState
from polyopt.frameworks.torch.bitsandbytes import dequantized
from polyopt.frameworks.torch.libraries import LIBRARIES
from polyopt.frameworks.torch.optimizers import (
    DIALECTS,
    IMPLEMENTATION_FLAGS,
    LATE_ARGUMENTS,
    STEP,
)
from polyopt.model.arrays import FLOAT_SIZES, Spec
from polyopt.model.dialect import Dialect
from polyopt.model.entries import Count, Scalar
from polyopt.model.groups import ParamGroup
from polyopt.model.precision import FULL_PRECISION
from polyopt.model.state import COUNT, ParamState
from polyopt.rule import Rule, options_of

MASTER = "master_param"
# In the entry of a flat buffer: each parameter's piece of the state that is not flat, by name.
PIECES = "pieces"
# What torch's schedulers, scripts that label their groups, and we leave in a group.
BOOKKEEPING = {
    *("params", "param_names", "initial_lr", "max_lr", "min_lr", "swa_lr", "sparse", KEY),
    "state_dtype",
    *("base_momentum", "max_momentum", "name", "group_name", *IMPLEMENTATION_FLAGS),
}
ARGUMENTS = {name for dialect in DIALECTS.values() for name in dialect.arguments}
ENTRIES = {entry.key for dialect in DIALECTS.values() for entry in dialect.entries}


def layout_of(group: ParamGroup[Any], param: Spec) -> NativeLayout:
    """Return the keys and shapes under which a group keeps such a parameter's state."""
    return native_layout(group.rule, group.dialect, param, False, STEP)


def keys_in_use(layout: NativeLayout) -> set[str]:
    """Return the keys of an entry that the rule uses with its present options."""
    return {MASTER, *(field.entry.key for field in layout.fields)}


def counter_names(layout: NativeLayout) -> dict[str, str]:
    """Return the keys of the step count and the scalar state, with their names in `counters`."""
    entries = [field.entry for field in layout.fields]
    counts = {each.key: COUNT for each in entries if isinstance(each, Count)}
    return counts | {each.key: each.state for each in entries if isinstance(each, Scalar)}


def _as_array(field: Field, value: Any) -> Any:
    return value if isinstance(value, Deferred) else np.asarray(value)


def read_param(
    name: str,
    rule: Rule,
    layout: NativeLayout,
    entry: Mapping[str, Any],
    known: ParamState | None,
    stand_in: Callable[[Field, Any], Any] | None = None,
) -> ParamState | None:
    """Check one parameter's entry and return its state, or None if it has not been stepped.

    Args:
        name: The parameter's, for messages.
        rule: That of its group.
        layout: What `layout_of` gives for it.
        entry: Its entry in "state". Keys that are not in use are left alone.
        known: A step count and scalar state that are recorded elsewhere.
        stand_in: For live tensors, gives the NumPy array that is checked in a value's place. The
            result then holds the entry's own tensors.
    """
    present = [field for field in layout.fields if entry.get(field.entry.key) is not None]
    master = entry.get(MASTER)
    stepped = bool(present) if layout.fields else known is not None or master is not None
    if not stepped:
        return None
    as_array = stand_in or _as_array
    arrays = {field.entry.key: as_array(field, entry[field.entry.key]) for field in present}
    state = decode(name, rule, layout, arrays, known)
    if stand_in:
        state.arrays = {x.sources[0]: entry[x.entry.key] for x in present if x.sources}
    state.master = master
    return state


def write_param(
    rule: Rule,
    layout: NativeLayout,
    state: ParamState,
    as_tensor: Callable[[Field, Any], Any] | None = None,
) -> dict[str, Any]:
    """Return the entry of a parameter that has been stepped.

    Args:
        rule: That of its group.
        layout: What `layout_of` gives for it.
        state: Its state.
        as_tensor: For live tensors, gives the tensor for a field's state array or number. Counters
            on the device appear as they are.
    """
    if as_tensor is None:
        entry = encode(rule, layout.fields, state, state.native_dtype)
    else:
        entry, counters = {}, counter_names(layout) if state.counters else {}
        for field in layout.fields:
            key = field.entry.key
            if field.sources:
                entry[key] = as_tensor(field, state.arrays[field.sources[0]])
            elif counters.get(key) in state.counters:
                entry[key] = state.counters[counters[key]]
            else:
                value = entry_value(field, rule, state.step, state.scalars)
                entry[key] = int(value) if field.spec.dtype == "int" else as_tensor(field, value)
    return entry if state.master is None else entry | {MASTER: state.master}


def metadata_of(saved: Mapping[str, Any]) -> Metadata | None:
    """Return our entry in a saved group. A native optimizer's has none."""
    return read_metadata(saved[KEY]) if KEY in saved else None


def read_group(saved: Mapping[str, Any]) -> tuple[Metadata | None, list[ParamState | None]]:
    """Return our entry in a saved group, and the progress that it records for each parameter."""
    metadata = metadata_of(saved)
    progress = metadata.progress if metadata else {}
    return metadata, [progress.get(str(position)) for position in range(len(saved["params"]))]


def write_group(
    group: ParamGroup[Any], settings: Mapping[str, Any], evaluating: bool
) -> dict[str, Any]:
    """Return a group's settings with our entry, which records its rule and its progress."""
    labelled = [(str(at), group.rule, state) for at, state in enumerate(group.parameters)]
    return {**settings, KEY: write_metadata(labelled, evaluating)}


def check_native_group(saved: Mapping[str, Any], dialect: Dialect, index: int) -> None:
    """Raise unless a saved group has the settings of `dialect`, and of no other class."""
    needed = dialect.arguments.keys() - LATE_ARGUMENTS
    missing = needed - saved.keys()
    # Wrappers such as SAM keep keys of their own in a group, so only a whole set tells of a class.
    foreign = {
        name
        for other in DIALECTS.values()
        if missing or needed <= other.arguments.keys() <= {*saved, *LATE_ARGUMENTS}
        for name in (other.arguments.keys() & saved.keys()) - dialect.arguments.keys()
    }
    if missing or foreign:
        raise CheckpointError(
            f"Saved group {index} is not one of {dialect.name}: it lacks "
            f"{listing(sorted(missing))} and has {listing(sorted(foreign))} besides. Build the "
            "optimizer of the saved run."
        )


def plain_value(value: Any) -> Any:
    """Return a saved setting without arrays, and with tuples for lists."""
    if isinstance(value, list | tuple):
        return tuple(map(plain_value, value))
    return value.item() if isinstance(value, np.ndarray) and value.size == 1 else value


def saved_parts(tree: Any) -> tuple[list[dict[str, Any]], dict[Any, dict[str, Any]]]:
    """Check the form of a state dict, and return its groups and each parameter's entry."""
    groups, state = tree["param_groups"], tree.get("state", {})
    if not (
        isinstance(groups, list | tuple)
        and all(
            isinstance(x, Mapping) and isinstance(x.get("params"), list | tuple) for x in groups
        )
        and all(isinstance(index, int | str) for group in groups for index in group["params"])
        and isinstance(state, Mapping)
    ):
        raise CheckpointError(
            "The optimizer's 'state' and 'param_groups' are not as torch writes them. Save "
            "optimizer.state_dict() itself."
        )
    indices = [index for group in groups for index in group["params"]]
    indexed = {type(index) for index in indices}
    # Keys of other types are the user's.
    state = {key: each for key, each in state.items() if type(key) in indexed}
    strays = state.keys() - set(indices)
    if len(set(indices)) < len(indices):
        raise CheckpointError(
            "The optimizer lists a parameter twice and so steps it twice, which a checkpoint "
            "cannot say. List it once, as model.parameters() does."
        )
    if strays or not all(isinstance(x, Mapping) for x in state.values()):
        raise CheckpointError(
            f"The optimizer's state ({listing(strays or state)}) does not fit the parameters of "
            "its groups. It may be one rank's share, or a wrapper's: save the whole inner "
            "optimizer."
        )
    entries = {
        index: dequantized({k: v for k, v in state.get(index, {}).items() if v is not None})
        for index in indices
    }
    return [_settings(group, number) for number, group in enumerate(groups)], entries


def _settings(group: Mapping[str, Any], number: int) -> dict[str, Any]:
    """Copy a saved group. An argument that is an array becomes a list, which can be compared."""
    validated(list[str] | None, group.get("param_names"), f"param_groups[{number}].param_names")
    return {
        key: x.tolist() if key in ARGUMENTS and isinstance(x, np.ndarray) and x.size != 1 else x
        for key, x in group.items()
    }


def _check_settings(
    saved: Sequence[Mapping[str, Any]], optimizer: OptimizerState, context: ReadContext
) -> None:
    """A key too many or too few may be the sign of another update."""
    keys, native = set().union(*saved) - BOOKKEEPING, optimizer.native
    if native is None:  # Our entry names the rule, so other keys are the script's own.
        known = ARGUMENTS.union(*map(options_of, optimizer.rules))
        if others := sorted(map(str, keys - known)):
            context.findings.dropped.append(f"The groups' own keys {listing(others)}.")
        return
    library = LIBRARIES.get(native.dialect.name)
    context.reject_unknown(
        "settings", keys - (library.keys if library else set(native.dialect.arguments))
    )
    if library and library.twin and not context.stated:
        raise CheckpointError(
            f"The optimizer's state is that of {native} or of {library.twin}, which implements "
            f"another update. If it is the first, pass --optimizer {native}."
        )
    spared = LATE_ARGUMENTS | context.options.get("set", {}).keys()
    needed = [(library.of(x).dialect if library else native.dialect).arguments for x in saved]
    absent = (names.keys() - spared - x.keys() for names, x in zip(needed, saved, strict=True))
    if missing := sorted(set[str]().union(*absent)):
        raise CheckpointError(
            f"{native} saves {listing(missing)} in each group, but this optimizer did not. State "
            f"what it did, as in --set {missing[0]}={native.defaults.get(missing[0])}."
        )


def read_state(
    tree: Any, optimizer: OptimizerState, step: int | None, context: ReadContext
) -> None:
    """Give the parameters of `optimizer` the state that a file's state dict has for them."""
    saved, entries = saved_parts(tree)
    saved = [group for group in saved if group["params"]]
    _check_settings(saved, optimizer, context)
    progress: dict[Any, ParamState | None] = {}
    library = LIBRARIES.get(optimizer.native.dialect.name) if optimizer.native else None
    for written in saved:
        if library:
            entries |= {at: library.entries(written, entries[at]) for at in written["params"]}
            optimizer.evaluating |= written.get("train_mode") is False
        metadata, recorded_states = read_group(written)
        optimizer.evaluating |= bool(metadata and metadata.evaluating)
        progress.update(zip(written["params"], recorded_states, strict=True))
    unknown, unused = tree.get("state", {}).keys() - entries.keys(), set[str]()
    unknown |= tree.keys() - {"state", "param_groups"}
    state: dict[Any, dict[str, Any]] = {}
    for group, param_state in optimizer.pairs:
        found, known = entries[param_state.label], param_state.pop()
        recorded = progress.get(param_state.label)
        param_state.precision = (
            recorded.precision if recorded and not optimizer.native else FULL_PRECISION
        )
        if param_state.param.spec.dtype not in FLOAT_SIZES:
            if param_state.param.array.dtype.kind == "c":
                raise CheckpointError(
                    f"{param_state.name!r} is complex, and only real parameters are read from "
                    "files. Use polyopt_torch.export on the live optimizer."
                )
            continue  # Adagrad makes state even for whole numbers, which never step.
        if not found and param_state.param.role == "frozen":
            continue
        layout = layout_of(group, param_state.param.spec)
        if layout.fields and "state" not in tree:
            raise CheckpointError(
                "The optimizer has 'param_groups' but no 'state'. Save optimizer.state_dict() "
                "whole, or pass --drop-optimizer."
            )
        used = keys_in_use(layout)
        unknown |= (
            found.keys() - layout.keys - {MASTER, *(library.shared.values() if library else ())}
        )
        unused |= (found.keys() & layout.keys) - used
        # Saved state shows that a step was taken, even within a schedule's first epoch.
        guess = ParamState.saved(1 if step is None else max(step, 1 if layout.fields else 0))
        if read := read_param(
            param_state.name, group.rule, layout, found, recorded or known or guess
        ):
            param_state.take(read)
            state[param_state.label] = {key: value for key, value in found.items() if key in used}
    context.reject_unknown("state", unknown)
    is_decoded = any(isinstance(x, Deferred) for each in state.values() for x in each.values())
    if is_decoded and library and library.dialect.quantizes:
        context.findings.notes.append(
            f"The 8-bit state of {optimizer.native} is upcast to float32. state_dtype='int8' keeps "
            "it as small."
        )
    if unused:
        context.findings.dropped.append(
            f"The state {listing(sorted(unused))}, which the present options do not use."
        )
    optimizer.tree = tree if library else {"state": state, "param_groups": saved}


def state_dicts(
    model: dict[str, Any], weights: Sequence[Weight], optimizer: OptimizerState | None
) -> list[Any]:
    """Return the state dicts to write: the model's, and the optimizer's if there is one."""
    if optimizer is None:
        return [model]
    groups, count, state = [], 0, dict[int, Any]()
    for group in optimizer.groups:
        indices = list(range(count, count + len(group.parameters)))
        count += len(indices)
        settings = (
            IMPLEMENTATION_FLAGS | native_arguments(group)
            if group.dialect
            else options_of(group.rule)
        )
        if optimizer.position is not None:
            settings["initial_lr"] = group.base_lr
        if optimizer.native is None:
            settings = write_group(group, settings, optimizer.evaluating) | {"lr": group.rule.lr}
            settings |= {"sparse": "lazy"} if group.lazy else {}
        groups.append(
            settings | {"params": indices, "param_names": [x.name for x in group.parameters]}
        )
        for index, param_state in zip(indices, group.parameters, strict=True):
            if param_state.started:
                entry = write_param(
                    group.rule, layout_of(group, param_state.param.spec), param_state
                )
                state |= {index: entry} if entry else {}
    return [model, {"state": state, "param_groups": groups}]
