"""The codec of a Paddle optimizer's state dict, for live tensors and for files alike.

Each accumulator has the key `<owner>_<kind>_<counter>`. The owner is the parameter's generated
name, or that of its master weights. The kind, such as "moment1", follows any name that the
optimizer has.
"""

import contextlib
import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from polyopt.checkpoint.compact import from_stored
from polyopt.checkpoint.weights import Weight
from polyopt.errors import CheckpointError, listing
from polyopt.formats.arrays import Named, hollow
from polyopt.formats.schema import FieldError
from polyopt.frameworks.codec import NativeLayout, decode, encode, native_layout
from polyopt.frameworks.constructor import leading_group
from polyopt.frameworks.load_options import ReadContext
from polyopt.frameworks.metadata import (
    KEY,
    TRANSPOSED,
    Metadata,
    check_same_rule,
    metadata_in,
    read_metadata,
    recorded_rule,
    write_metadata,
)
from polyopt.frameworks.paddle.layers import NAME_TABLE, match_names
from polyopt.frameworks.paddle.optimizers import DIALECTS, STEP
from polyopt.frameworks.paddle.schedulers import memory
from polyopt.frameworks.raw import tensors_of
from polyopt.frameworks.run import OptimizerState, refuse_names
from polyopt.model.arrays import NumpyArray, Shape, Spec
from polyopt.model.dialect import Dialect
from polyopt.model.entries import Count, Power, Stacked
from polyopt.model.state import ParamState
from polyopt.rule import Rule
from polyopt.schedules import Plateau

SCHEDULER, MASTERS = "LR_Scheduler", "master_weights"
FLEX_MASTER = "w"  # the kind under which a flex checkpoint has master weights
SPLIT_TABLE = "UnpackBigParamInfor@@"  # in a file that stores large arrays in parts
KINDS = sorted({entry.key for dialect in DIALECTS.values() for entry in dialect.entries})
STATE_KEY = re.compile(rf"(.*?)_({'|'.join(KINDS)})_\d+", re.DOTALL)
# The room in a live metadata entry: for the rules, and for the numbers beside each label.
_METADATA_BYTES, _BYTES_PER_LABEL = 32768, 48


def layout_of(rule: Rule, dialect: Dialect | None, param: Spec, transposed: bool) -> NativeLayout:
    return native_layout(rule, dialect, param, transposed, STEP)


# Keys


def owner_name(name: str, has_master: bool) -> str:
    """Return the name under which a parameter's state is kept. Its master weights have it too."""
    return f"{name}_fp32_master_0" if has_master else name


def accumulator_name(kind: str, optimizer_name: str | None) -> str:
    return f"{optimizer_name}_{kind}" if optimizer_name else kind


def state_key(owner: str, kind: str, optimizer_name: str | None = None, joint: str = "_") -> str:
    return f"{owner}{joint}{accumulator_name(kind, optimizer_name)}_0"


def flex_key(weight_key: str, kind: str, optimizer_name: str | None = None) -> str:
    """Return a key of a flex checkpoint, which goes by the model's own key for the weight."""
    return state_key(weight_key, kind, optimizer_name, joint=".")


def with_first_counter(key: str) -> str:
    """Return a key as the first optimizer of a process would have written it."""
    return re.sub(r"_\d+$", "_0", key)


def keyed(
    name: str, entries: Mapping[str, Any], has_master: bool, optimizer_name: str | None = None
) -> dict[str, Any]:
    """Return a parameter's accumulators, given by kind, under their keys in a state dict."""
    owner = owner_name(name, has_master)
    return {state_key(owner, kind, optimizer_name): x for kind, x in entries.items()}


def _accumulator_keys(tree: Mapping[Any, Any]) -> list[Any]:
    return [key for key in tree if key not in (SCHEDULER, MASTERS, NAME_TABLE, KEY)]


def split_keys(
    keys: Iterable[str], kinds: Collection[str], owners: Collection[str], name: str | None
) -> tuple[dict[str, dict[str, str]], list[str]]:
    """Sort keys by parameter and kind, whatever their counters. Also return those that fit none.

    `name` is the optimizer's, which comes before the kind.
    """
    named = re.escape(f"_{name}") if name else ""
    bare = re.compile(rf"(.*?)(_fp32_master_\d+)?({named})?", re.DOTALL)
    entries: dict[str, dict[str, str]] = defaultdict(dict)
    endings, unknown = [f"_{kind}" for kind in sorted(kinds, key=len, reverse=True)], []
    for key in keys:
        stem, _, counter = key.rpartition("_")
        heads = [
            (stem[: -len(x)], x[1:]) for x in endings if stem.endswith(x) and counter.isdigit()
        ]
        if not (ways := [each for each in heads if each[0] in owners]):
            ways = [(found[1], kind) for head, kind in heads if (found := bare.fullmatch(head))]
        owner, kind = next((x for x in ways if x[0] in owners), ways[0] if ways else ("", ""))
        if not kind or entries[owner].setdefault(kind, key) != key:
            unknown.append(key)
    return dict(entries), unknown


def nested(tree: Mapping[Any, Any], key: str) -> Mapping[str, Any]:
    if not isinstance(value := tree.get(key, {}), Mapping):
        raise CheckpointError(
            f"The state dict's {key!r} must be a dictionary, but is a {type(value).__name__}. "
            "The file is damaged; use an earlier one."
        )
    return value


# One parameter's state


def decode_state(
    name: str,
    rule: Rule,
    layout: NativeLayout,
    entries: Mapping[str, NumpyArray],
    recorded: ParamState | None,
    position: int | None = None,
    master: Any = None,
) -> ParamState:
    """Check a parameter's accumulators, given by kind, and return them as its state.

    `recorded` is its progress in the metadata. Without that and without a count of its own, the
    schedule's `position` is the best sign of the step.
    """
    if recorded is None and position is not None:
        recorded = ParamState.saved(max(position, 1))
    state = decode(name, rule, layout, entries, recorded)
    state.master = master
    return state


def decode_progress(
    name: str,
    rule: Rule,
    layout: NativeLayout,
    numbers: Mapping[str, NumpyArray],
    recorded: ParamState | None,
) -> ParamState:
    """Return the step and the scalar state, from the first elements of the counts and powers."""
    entries = {
        each.entry.key: hollow(each.spec, next(iter(numbers.get(each.entry.key, ())), 0))
        for each in layout.fields
    }
    return decode_state(name, rule, layout, entries, recorded)


def counts_steps(layout: NativeLayout) -> bool:
    """Whether any accumulator shows how many steps were taken."""
    return any(isinstance(each.entry, Count | Power) for each in layout.fields)


# The metadata entry


def encode_metadata(
    parameters: Iterable[tuple[str, Rule, ParamState]],
    evaluating: bool,
    lazy: Container[str],
    length: int = 0,
) -> NumpyArray:
    """Return the entry as an array of bytes, padded with spaces to at least `length`."""
    text = write_metadata(parameters, evaluating, lazy)
    return np.frombuffer(text.encode().ljust(length), np.uint8)


def padded_length(layouts: Mapping[str, NativeLayout]) -> int:
    """Return a length that holds these parameters' entry at any step, for loading it in place."""
    labels = [
        label
        for name, layout in layouts.items()
        for label in (name, TRANSPOSED, *layout.state.scalars)
    ]
    return _METADATA_BYTES + sum(len(json.dumps(label)) + _BYTES_PER_LABEL for label in labels)


def decode_metadata(data: bytes) -> Metadata:
    """Parse an entry that may have been loaded in place, over the start of a longer one."""
    with contextlib.suppress(ValueError, RecursionError):  # `read_metadata` reports these.
        _, end = json.JSONDecoder().raw_decode(data.decode("latin-1"))
        data = data[:end]
    return read_metadata(data)


def recorded_progress(
    metadata: Metadata | None, label: str | None, name: str, rule: Rule
) -> ParamState | None:
    """Return what is recorded of parameter `name` under `label`, or raise for another rule."""
    if metadata is None or label is None or label not in metadata.rules:
        return None
    check_same_rule(recorded_rule(metadata.rules[label], rule, name), rule, name)
    return metadata.progress[label]


def encode_flex_progress(state: ParamState, evaluating: bool) -> NumpyArray:
    """A flex checkpoint has each parameter's step, mode and place among the random bits."""
    return np.array([state.step, evaluating, state.stream], np.int64)


def decode_flex_progress(data: bytes) -> tuple[ParamState, bool]:
    step, evaluating, stream = np.frombuffer(data, np.int64).tolist()
    return ParamState.saved(step, stream=stream), bool(evaluating)


# A state dict for a live optimizer, whose class and parameters are known


def _without_aliases(tree: Mapping[Any, Any]) -> dict[str, Any]:
    """`Model.load` adds each accumulator a second time, under a garbled key with "__" in it."""
    kept: dict[str, Any] = {}
    first_keys: dict[int, str] = {}
    for key in _accumulator_keys(tree):
        first = first_keys.setdefault(id(tree[key]), str(key))
        owner, gap, _ = str(key).partition("__")
        if first == str(key) or not (gap and first.startswith(owner)):
            kept[str(key)] = tree[key]
    return kept


class SavedState:
    """A state dict, matched to an optimizer's parameters even if Paddle has numbered them anew.

    Args:
        tree: The state dict, with tensors or arrays.
        layouts: The layout of each of the optimizer's parameters, by name.
        trained: The names of those that are not frozen.
        optimizer_name: The optimizer's own name, if it has one.
        to_numpy: Returns one of the values as an array.
    """

    def __init__(
        self,
        tree: Mapping[Any, Any],
        layouts: Mapping[str, NativeLayout],
        trained: Collection[str],
        optimizer_name: str | None,
        to_numpy: Callable[[Any], NumpyArray],
    ) -> None:
        self._layouts, self._to_numpy = layouts, to_numpy
        self.schedule, self._masters = nested(tree, SCHEDULER), nested(tree, MASTERS)
        self.metadata = decode_metadata(to_numpy(tree[KEY]).tobytes()) if KEY in tree else None

        values = _without_aliases(tree)
        kinds = {kind for layout in layouts.values() for kind in layout.present_keys}
        keys, unknown = split_keys(values, kinds, layouts, optimizer_name)
        if unknown:
            raise CheckpointError(
                f"This optimizer keeps one each of the accumulators {listing(sorted(kinds), 9)}, "
                f"but the state dict has {listing(unknown)}. Build the optimizer with the class "
                "and options of the saved run."
            )
        self._entries = {
            label: {kind: values[key] for kind, key in own.items()} for label, own in keys.items()
        }

        listed = self.metadata.progress if self.metadata else {}
        if len(listed) != len(layouts):  # Parameters that never moved need no place here.
            listed = {label: progress for label, progress in listed.items() if progress.step}
        labels = {*self._entries, *self._masters, *listed}
        self._labels = match_names(labels, layouts, trained, self._fits)
        # The trained parameters that need state and get none, while others do.
        missing = set(trained) - self._labels.keys() if self._labels else set()
        self.absent = [name for name in layouts if name in missing and layouts[name].fields]

    def _fits(self, name: str, label: str) -> bool:
        def may_hold(value: Any, shape: Shape) -> bool:
            array = self._to_numpy(value)
            return any(from_stored(array, shape, x).shape == shape for x in (False, True))

        entries = self._entries.get(label, {})
        return all(
            may_hold(entries[each.entry.key], each.spec.shape)
            for each in self._layouts[name].fields
            if each.sources and each.entry.key in entries
        )

    def largest_shape(self, name: str) -> list[int] | None:
        """Return the shape of a parameter's largest saved tensor, if it has any."""
        label = self._labels.get(name, "")
        stacked = {x.entry.key for x in self._layouts[name].fields if isinstance(x.entry, Stacked)}
        tensors = [x for kind, x in self._entries.get(label, {}).items() if kind not in stacked]
        if label in self._masters:
            tensors.append(self._masters[label])
        return max((list(each.shape) for each in tensors), key=math.prod, default=None)

    def recorded(self, name: str, rule: Rule) -> ParamState | None:
        """Return a parameter's progress in the metadata, or raise if it had another rule."""
        return recorded_progress(self.metadata, self._labels.get(name), name, rule)

    def read(
        self, name: str, rule: Rule, layout: NativeLayout, recorded: ParamState | None
    ) -> ParamState | None:
        """Check a parameter's accumulators, and return them as its state, if it has any."""
        label = self._labels.get(name, "")
        entries = {kind: self._to_numpy(x) for kind, x in self._entries.get(label, {}).items()}
        master = self._to_numpy(self._masters[label]) if label in self._masters else None
        if not entries and master is None and not (recorded and recorded.step):
            return None
        if recorded:  # int8 state is laid out as the saved run saw it.
            layout = layout._replace(transposed=TRANSPOSED in recorded.scalars)
        position = self.schedule.get("last_epoch")
        position = position if type(position) is int else None
        return decode_state(name, rule, layout, entries, recorded, position, master)


# A state dict in a file, from which the class and the groups are inferred


def entries_by_owner(
    tree: Mapping[Any, Any], kinds: Collection[str], owners: Collection[str]
) -> tuple[dict[str, dict[str, str]], list[str]]:
    """Like `split_keys`, for state that must belong to these parameters."""
    keys = list(map(str, _accumulator_keys(tree)))
    entries, unknown = split_keys(keys, kinds, owners, None)
    if entries and entries.keys().isdisjoint(owners):  # The optimizer may have had a name.
        head = next(iter(entries))
        cuts = [
            at for at, letter in enumerate(head[:4096]) if letter == "_" and head[:at] in owners
        ]
        name = re.sub(r"^fp32_master_\d+_", "", head[cuts[-1] + 1 :]) if cuts else None
        entries, unknown = split_keys(keys, kinds, owners, name)
    if foreign := [key for x in entries.keys() - set(owners) for key in entries[x].values()]:
        raise CheckpointError(
            f"The optimizer's state has {listing(sorted(foreign), 3)}, but the model's generated "
            f"names are {listing(owners, 3)}. Pass files that one process saved, or map the "
            "model's keys to the optimizer's names in a JSON object with --names FILE."
        )
    claimed = {key for each in entries.values() for key in each.values()}
    if odd := sorted(claimed - tensors_of(tree).keys()):
        raise FieldError(f"the optimizer's {listing(odd)} must be a tensor")
    return entries, unknown


def read_state(
    tree: Any, optimizer: OptimizerState, step: int | None, context: ReadContext
) -> None:
    tensors, masters = tensors_of(tree), tensors_of(nested(tree, MASTERS))
    metadata, layouts = metadata_in(tensors), {}
    for group, state in optimizer.pairs:
        if metadata and (recorded := metadata.progress.get(state.label)):
            state.take(recorded)
            state.transposed = TRANSPOSED in recorded.scalars
            state.precision = recorded.precision
        layouts[state] = layout_of(group.rule, group.dialect, state.param.spec, state.transposed)
    kinds = {kind for layout in layouts.values() for kind in layout.present_keys}
    entries, unknown = entries_by_owner(tree, kinds, {each.label: None for each in layouts})
    optimizer.evaluating = bool(metadata and metadata.evaluating)
    optimizer.tree = {KEY: tensors[KEY]} if metadata and not optimizer.native else {}
    for group, state in optimizer.pairs:
        name, layout, known = state.label, layouts[state], state.pop()
        found = {kind: np.asarray(tensors[key]) for kind, key in entries.get(name, {}).items()}
        if found or not (layout.fields or state.param.role == "frozen"):
            master = masters.get(name)
            state.take(decode_state(state.name, group.rule, layout, found, known, step, master))
        optimizer.tree |= keyed(name, found, name in masters)
    context.reject_unknown("state", unknown)
    if masters:
        optimizer.tree[MASTERS] = _named_masters(masters)


def _named_masters(masters: Mapping[str, Any]) -> dict[str, Named]:
    return {name: Named(owner_name(name, has_master=True), x) for name, x in masters.items()}


def _name_of(weight: Weight) -> str:
    """A guess at Paddle's numbering could hand state to another parameter of the same shape."""
    return weight.generated or weight.keys[0]


def state_dicts(
    model: dict[str, Any], weights: Sequence[Weight], optimizer: OptimizerState | None
) -> list[Any]:
    refuse_names(model.keys() & {NAME_TABLE, SPLIT_TABLE, ""}, "Paddle")
    model = model | {NAME_TABLE: {key: _name_of(each) for each in weights for key in each.keys}}
    if optimizer is None:
        return [model]
    tree: dict[str, Any] = {}
    masters = {}
    for group, state in optimizer.pairs:
        name = _name_of(state.param)
        if state.master is not None:
            masters[name] = state.master
        layout = layout_of(group.rule, group.dialect, state.param.spec, state.transposed)
        entries = keyed(
            name, encode(group.rule, layout.fields, state, state.native_dtype), name in masters
        )
        refuse_names([state.name] if tree.keys() & entries.keys() else [], "Paddle")
        tree |= entries
    if optimizer.native is None:
        parameters = [(_name_of(x.param), group.rule, x) for group, x in optimizer.pairs]
        lazy = {_name_of(x.param) for group, x in optimizer.pairs if group.lazy}
        tree[KEY] = encode_metadata(parameters, optimizer.evaluating, lazy)
    if masters:  # Paddle finds them by the names that its nested layout stores.
        tree = {key: Named(key, value) for key, value in tree.items()}
        tree[MASTERS] = _named_masters(masters)
    first, lr = next(iter(optimizer.schedules or ()), None), leading_group(optimizer).rule.lr
    if optimizer.position is not None or first:
        tree[SCHEDULER] = {"last_epoch": optimizer.position or 0, "last_lr": lr}
        tree[SCHEDULER] |= memory(first) if isinstance(first, Plateau) else {}
    return [model, tree]
