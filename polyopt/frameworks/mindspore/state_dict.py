"""The codec of a MindSpore optimizer's state, for its live Parameters and for files alike.

The state dict is flat. A key is a prefix followed by the weight's own key, except for the numbers
that all parameters share, such as `global_step` and Adam's beta powers.
"""

import json
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from polyopt.checkpoint.weights import Weight
from polyopt.errors import CheckpointError, listing
from polyopt.frameworks.codec import Field, NativeLayout, decode, encode, entry_value, native_layout
from polyopt.frameworks.load_options import ReadContext
from polyopt.frameworks.metadata import KEY, Metadata, metadata_in, write_metadata
from polyopt.frameworks.mindspore.layers import (
    MASTER_PREFIX,
    PREFIXES,
    SETTINGS,
    SHARED,
    is_reserved,
    owners_of,
    state_prefixes,
)
from polyopt.frameworks.mindspore.optimizers import STEP
from polyopt.frameworks.mindspore.snippet import constructor_of
from polyopt.frameworks.run import (
    OptimizerState,
    refuse_names,
)
from polyopt.model.arrays import NumpyArray, Spec
from polyopt.model.dialect import Dialect, NativeClass
from polyopt.model.entries import Count, Derived, FirstStepFlag, Scalar, is_shared
from polyopt.model.precision import FULL_PRECISION, Precision
from polyopt.model.state import ParamState
from polyopt.rule import Rule

# These may stand among a parameter's scalars in our metadata. A step count there is relative to
# `global_step`, so that it stays true under a compiled graph, which cannot rewrite the metadata.
SKIPPED = "at rest"  # The parameter missed the last step, so its step count is absolute.
OWN_LR = "own rate"  # `set` gave its group a learning rate that no Parameter holds.
_METADATA_BYTES, _METADATA_BYTES_PER_LABEL = 32768, 28

Tree: TypeAlias = Mapping[str, Any]  # arrays by key
Fields: TypeAlias = Mapping[str, Field]  # by key


def layout_of(rule: Rule, dialect: Dialect | None, param: Spec) -> NativeLayout:
    """Return how a parameter's state appears in the state dict."""
    layout = native_layout(rule, dialect, param, False, STEP, suffix=".")
    # Ascend has no float64. Our metadata keeps the remaining digits of scalar state.
    single = Spec((), "float32")
    found = [x._replace(spec=single) if isinstance(x.entry, Scalar) else x for x in layout.fields]
    return layout._replace(fields=found)


def fields_by_key(name: str, layout: NativeLayout) -> dict[str, Field]:
    """Return the fields of the parameter `name` under their keys in the state dict."""
    return {
        field.entry.key if is_shared(field.entry) else field.entry.key + name: field
        for field in layout.fields
    }


def master_key(name: str) -> str:
    """Return the key of a parameter's master weights."""
    return MASTER_PREFIX + name


def encode_numbers(
    fields: Iterable[tuple[Field, ParamState]], rules: Mapping[ParamState, Rule]
) -> list[float | None]:
    """Return the number that fills each field: a count, a beta power, a flag or scalar state.

    A shared field follows the parameter that has taken the most steps. Scalar state that has not
    been initialized gives None.
    """
    latest = max(state.step for state in rules)
    values: list[float | None] = []
    for field, state in fields:
        if state.scalars or not isinstance(field.entry, Scalar):
            step = latest if is_shared(field.entry) else state.step
            values.append(entry_value(field, rules[state], step, state.scalars))
        else:
            values.append(None)
    return values


def fields_to_decode(name: str, layout: NativeLayout, use_shared: bool) -> dict[str, Field]:
    """Return the fields from which `decode_state` reads a parameter's state, by key.

    Shared numbers describe only one group and one step count. Leave them out for a parameter that
    our metadata describes.
    """
    return {
        key: field
        for key, field in fields_by_key(name, layout).items()
        if key != STEP.key and (use_shared or not is_shared(field.entry))
    }


def decode_state(
    tree: Tree,
    name: str,
    rule: Rule,
    layout: NativeLayout,
    fields: Fields,
    known: ParamState | None,
) -> ParamState:
    """Check a parameter's entries and return its state, which shares their memory.

    `known` has the step count and the scalar state according to the metadata or to `global_step`.
    """
    saved = {field.entry.key: np.asarray(tree[key]) for key, field in fields.items() if key in tree}
    return decode(name, rule, layout._replace(fields=list(fields.values())), saved, known)


def check_saved_options(tree: Tree, fields: Fields, rule: Rule) -> None:
    """Raise if an entry that holds an option, such as `momentum`, contradicts the rule."""
    for key, field in fields.items():
        entry = field.entry
        if isinstance(entry, Derived) and np.float32(entry.value(rule, 0)) != tree[key]:
            raise CheckpointError(
                f"The loaded {entry.key!r} is {tree[key]}, but this optimizer has "
                f"{entry.value(rule, 0)}. Build it like the saved run's."
            )


def has_started_momentum(tree: Tree, fields: Fields) -> bool:
    """Whether SGD's flag says that the momentum buffer is in use, whatever the step count says."""
    flags = (tree[key] for key, field in fields.items() if isinstance(field.entry, FirstStepFlag))
    return any(flag.size and not flag.flat[0] for flag in flags)


def metadata_size(layouts: Iterable[tuple[str, NativeLayout]]) -> int:
    """Return the length of our metadata entry, given each parameter's name and layout.

    It must not depend on options or groups, or a checkpoint would not load.
    """
    labels = [
        label
        for name, layout in layouts
        for label in (name, SKIPPED, OWN_LR, *layout.state.scalars)
    ]
    return _METADATA_BYTES + sum(len(json.dumps(x)) + _METADATA_BYTES_PER_LABEL for x in labels)


def encode_metadata(
    rules: Mapping[ParamState, Rule],
    position: int,
    evaluating: bool,
    size: int,
    *,
    lazy: Container[str],
    skipped: Container[ParamState] = (),
    own_lrs: Mapping[ParamState, float] = {},
    precisions: Mapping[ParamState, tuple[Precision, int]] = {},
) -> NumpyArray:
    """Return our metadata entry as an array of at least `size` bytes.

    Args:
        rules: Each parameter's rule.
        position: The value of `global_step`.
        evaluating: Whether the model holds the weights for evaluation.
        size: The length to which the text is padded.
        lazy: The names of the parameters that are updated lazily.
        skipped: The parameters that missed the last step.
        own_lrs: The learning rates that no Parameter holds.
        precisions: A precision and a random stream to record in place of a parameter's own.
    """

    def rows() -> Iterator[tuple[str, Rule, ParamState]]:
        # Scalar state brings this here at every step, so one object serves each row in turn.
        row = ParamState()
        for state, rule in rules.items():
            row.step, row.scalars = state.step - position, state.scalars
            if state in own_lrs:
                row.scalars = row.scalars | {OWN_LR: own_lrs[state]}
            if state in skipped:
                row.step, row.scalars = state.step, row.scalars | {SKIPPED: 1}
            row.precision, row.stream = precisions.get(state) or (state.precision, state.stream)
            row.transposed = state.transposed
            yield state.name, rule, row

    text = write_metadata(rows(), evaluating, lazy).encode()
    return np.frombuffer(text.ljust(size), np.uint8)


def recorded_progress(metadata: Metadata | None, name: str, position: int) -> ParamState | None:
    """Return what the metadata says of a parameter, with an absolute step count."""
    known = metadata.progress.get(name) if metadata else None
    if known is None or SKIPPED in known.scalars:
        return known
    return replace(known, step=max(known.step + position, 0))


def state_keys(tree: Mapping[str, Any]) -> set[str]:
    """Return the keys other than those of learning rates, metadata and master weights."""
    return {x for x in tree if not (SETTINGS.fullmatch(x) or x.startswith(MASTER_PREFIX))}


def step_offset(dialect: Dialect | None) -> int:
    """Return what a class's `global_step` is ahead of the steps taken."""
    entries = dialect.entries if dialect else ()
    return next((x.offset for x in entries if isinstance(x, Count) and x.key == STEP.key), 0)


def steps_counted(tree: Mapping[str, Any], native: NativeClass | None) -> int | None:
    """Return the number of steps that `global_step` shows, or None if it shows none."""
    saved = np.ravel(tree.get(STEP.key, []))
    if saved.size != 1 or saved.dtype.kind not in "iu":
        return None
    if (counts := saved - step_offset(native and native.dialect))[0] < 0:
        return None
    # Earlier releases counted only under a schedule.
    stepped = (tree[key].size and np.ptp(tree[key]) for key in state_keys(tree))
    return None if not counts[0] and KEY not in tree and any(stepped) else int(counts[0])


def read_state(
    tree: Any, optimizer: OptimizerState, step: int | None, context: ReadContext
) -> None:
    """Decode a file's entries into the `ParamState`s of the groups that were detected."""
    metadata, counted, used = metadata_in(tree), steps_counted(tree, optimizer.native), set(SHARED)
    for group, state in optimizer.pairs:
        name, recorded = state.label, recorded_progress(metadata, state.label, counted or 0)
        layout = layout_of(group.rule, group.dialect, state.param.spec)
        fields = fields_to_decode(name, layout, use_shared=recorded is None)
        absent = [field.entry for key, field in fields.items() if key not in tree]
        if lost := [entry.key for entry in absent if isinstance(entry, Scalar)]:
            raise CheckpointError(
                f"{optimizer.name} leaves {listing(lost)} out of its checkpoints, so no run can go "
                "on from them exactly. Use polyopt_mindspore.export on the live optimizer."
            )
        guess = ParamState.saved(max(step or 0, 1) if counted is None else counted)
        known = recorded or state.pop() or guess
        state.take(decode_state(tree, name, group.rule, layout, fields, known))
        state.precision = (
            metadata.progress[name].precision if metadata and recorded else FULL_PRECISION
        )
        state.master = tree.get(master_key(name))
        used.update(fields)
    labels, rest = {each.label for each in optimizer.param_states}, state_keys(tree) - used
    unknown = {key for key in rest if labels.intersection(owners_of(key, PREFIXES))}
    context.reject_unknown("state", unknown)
    if unused := sorted(rest - unknown):
        context.findings.dropped.append(
            f"State of tensors that are not trained: {listing(unused)}."
        )
    optimizer.evaluating = bool(metadata and metadata.evaluating)
    optimizer.tree = {
        k: x for k, x in tree.items() if not k.startswith("learning_rate") and k not in rest
    }


def state_dicts(
    model: dict[str, Any], weights: Sequence[Weight], optimizer: OptimizerState | None
) -> list[Any]:
    """Return the contents of the model's file and, if there is an optimizer, of its file."""
    refuse_names(model.keys() & {"", "crc_num", "random_op"}, "MindSpore")
    if optimizer is None:
        return [model]
    # Without its weights, MindSpore's loader may take a moment for the weight of that name.
    tree = {each.name: model[each.name] for each in optimizer.param_states}
    prefixes = state_prefixes(() if optimizer.native else optimizer.rules)
    owners = {key: x for key in tree for x in owners_of(key, prefixes) if x in model}
    refuse_names([key for key in tree if is_reserved(key) or key in owners], "MindSpore")
    _, groups, arguments = constructor_of(optimizer)
    lr, layouts = arguments.get("learning_rate"), []
    # Loading it would overwrite a schedule, and a group's own learning rate has another key.
    if (
        optimizer.native
        and lr
        and optimizer.position is None
        and all("lr" not in x for x in groups)
    ):
        tree["learning_rate"] = np.array(lr, np.float32)
    # The native classes index a schedule by their count. Ours can keep the two apart.
    position = (
        max(optimizer.steps)
        if optimizer.native or optimizer.position is None
        else optimizer.position
    )
    # The parameter that has taken the most steps comes last, and so decides the shared numbers.
    for group, state in sorted(optimizer.pairs, key=lambda x: x[1].step):
        layout = layout_of(group.rule, group.dialect, state.param.spec)
        layouts.append((state.name, layout))
        entries = encode(group.rule, layout.fields, state, state.native_dtype)
        for key, field in fields_by_key(state.name, layout).items():
            tree[key] = entries[field.entry.key]
        if state.master is not None:
            tree[master_key(state.name)] = state.master
    if optimizer.native is None or STEP.key in tree:
        tree[STEP.key] = np.array([position + step_offset(optimizer.groups[0].dialect)], np.int32)
    if optimizer.native is None:
        rules = {state: group.rule for group, state in optimizer.pairs}
        lazy = {state.name for group, state in optimizer.pairs if group.lazy}
        tree[KEY] = encode_metadata(
            rules, position, optimizer.evaluating, metadata_size(layouts), lazy=lazy
        )
    return [model, tree]
