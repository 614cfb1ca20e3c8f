"""A Paddle optimizer's state dict, both ways. Its keys are `<generated name>_<slot>_<counter>`."""

import functools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from polyopt.checkpoint.weights import Weight
from polyopt.errors import CheckpointError, listing
from polyopt.formats.arrays import Named
from polyopt.frameworks.codec import NativeLayout, decode, encode, native_layout
from polyopt.frameworks.constructor import leading_group
from polyopt.frameworks.group_schedules import PLATEAU_LOST
from polyopt.frameworks.infer_groups import Evidence, stated_groups
from polyopt.frameworks.load_options import Context
from polyopt.frameworks.metadata import KEY, TRANSPOSED, metadata_in, write_metadata
from polyopt.frameworks.paddle.layers import BUFFER, NAME_TABLE
from polyopt.frameworks.paddle.optimizers import DIALECTS, STEP, own_dialect
from polyopt.frameworks.paddle.schedulers import memory, remembering
from polyopt.frameworks.raw import Parts, tensors_of
from polyopt.frameworks.run import OptimizerState, refuse_names, stored_param
from polyopt.model.arrays import Spec
from polyopt.model.dialect import Dialect, NativeClass, could_write
from polyopt.model.state import ParamState
from polyopt.rule import Rule
from polyopt.schedules import Plateau

SCHEDULER, MASTERS, MASTER_SUFFIX = "LR_Scheduler", "master_weights", "_fp32_master_0"
SPLIT_TABLE = "UnpackBigParamInfor@@"  # in a file that stores large arrays in parts
SLOTS = sorted({entry.key for dialect in DIALECTS.values() for entry in dialect.entries})
SLOT_KEY = re.compile(rf"(.*?)_({'|'.join(SLOTS)})_\d+", re.DOTALL)


def layout_of(rule: Rule, dialect: Dialect | None, param: Spec, transposed: bool) -> NativeLayout:
    return native_layout(rule, dialect, param, transposed, STEP)


def split_keys(
    keys: Iterable[str], slots: Collection[str], owners: Collection[str], name: str | None
) -> tuple[dict[str, dict[str, str]], list[str]]:
    """Sort keys by parameter and slot, whatever their counters. Also return those that fit none.

    `name` is the optimizer's, which comes before the slot's.
    """
    named = re.escape(f"_{name}") if name else ""
    bare = re.compile(rf"(.*?)(_fp32_master_\d+)?({named})?", re.DOTALL)
    entries: dict[str, dict[str, str]] = defaultdict(dict)
    endings, strangers = [f"_{slot}" for slot in sorted(slots, key=len, reverse=True)], []
    for key in keys:
        stem, _, counter = key.rpartition("_")
        heads = [
            (stem[: -len(x)], x[1:]) for x in endings if stem.endswith(x) and counter.isdigit()
        ]
        if not (ways := [each for each in heads if each[0] in owners]):
            ways = [(found[1], slot) for head, slot in heads if (found := bare.fullmatch(head))]
        owner, slot = next((x for x in ways if x[0] in owners), ways[0] if ways else ("", ""))
        if not slot or entries[owner].setdefault(slot, key) != key:
            strangers.append(key)
    return dict(entries), strangers


def nested(tree: Mapping[Any, Any], key: str) -> Mapping[str, Any]:
    if not isinstance(value := tree.get(key, {}), Mapping):
        raise CheckpointError(
            f"The state dict's {key!r} must be a dictionary, but is a {type(value).__name__}. "
            "The file is damaged; use an earlier one."
        )
    return value


def _by_owner(
    tree: Mapping[Any, Any], slots: Collection[str], owners: Collection[str]
) -> tuple[dict[str, dict[str, str]], list[str]]:
    """Like `split_keys`, for state that must belong to these parameters."""
    keys = [str(key) for key in tree if key not in (SCHEDULER, MASTERS, NAME_TABLE, KEY)]
    entries, strangers = split_keys(keys, slots, owners, None)
    if entries and entries.keys().isdisjoint(owners):  # The optimizer may have had a name.
        head = next(iter(entries))
        cuts = [
            at for at, letter in enumerate(head[:4096]) if letter == "_" and head[:at] in owners
        ]
        name = re.sub(r"^fp32_master_\d+_", "", head[cuts[-1] + 1 :]) if cuts else None
        entries, strangers = split_keys(keys, slots, owners, name)
    if foreign := [key for x in entries.keys() - set(owners) for key in entries[x].values()]:
        raise CheckpointError(
            f"The optimizer's state has {listing(sorted(foreign), 3)}, but the model's generated "
            f"names are {listing(owners, 3)}. Pass files that one process saved, or map the "
            "model's keys to the optimizer's names in a JSON object with --names FILE."
        )
    return entries, strangers


def candidates(tree: Mapping[Any, Any], others: bool = False) -> list[NativeClass]:
    """Return the classes that could have written this state dict, beside `others` keys or not."""
    keys = tensors_of(tree).keys() - {KEY}
    slots = {found[2] if (found := SLOT_KEY.fullmatch(key)) else key for key in keys}
    return [
        NativeClass("paddle", dialect)
        for dialect in DIALECTS.values()
        if (not slots and others) or could_write(dialect, slots, others)
    ]


def _schedule(parts: Parts, context: Context) -> tuple[int | None, float | None]:
    """Return the position and the present rate. A plateau schedule's memory joins what is told."""
    saved = dict(nested(parts.optimizer, SCHEDULER) or next(iter(parts.schedulers), {}))
    saved |= {key: x.item() for key, x in tensors_of(saved).items() if x.size == 1}
    position, rate = saved.get("last_epoch"), saved.get("last_lr")
    if "num_bad_epochs" in saved:
        position, plateau = (
            None,
            next(filter(None, [context.told_schedule(), *context.reported_schedules]), None),
        )
        if isinstance(plateau, Plateau):
            parts.schedule = lambda base: remembering(plateau, saved)
        else:
            context.findings.omit("schedule", PLATEAU_LOST, "--schedule 'Plateau(...)' keeps them.")
    counts = type(position) is int and position >= 0
    return position if counts else None, rate if type(rate) in (int, float) else None


def describe(parts: Parts, weights: Sequence[Weight], context: Context) -> OptimizerState:
    tree, record = parts.optimizer, metadata_in(tensors_of(parts.optimizer))
    owners = {each.generated: None for each in weights if each.generated is not None}
    stated = context.stated.dialect.entries if context.stated else ()
    slots = [entry.key for entry in stated] or SLOTS
    entries = {} if record and not stated else _by_owner(tree, slots, owners)[0]
    if held := record.rules if record else {*entries, *nested(tree, MASTERS)}:
        # Our entry also lists a norm's statistics, which Paddle counts among the parameters.
        moved = {name for name, x in record.progress.items() if x.step} if record else held
        chosen = [x for x in weights if x.generated in (held if x.may_train else moved)]
    else:
        frozen = context.frozen(weights)
        chosen = [x for x in weights if x.may_train and x.names[0] not in frozen]
        chosen = [
            x
            for x in chosen
            if not BUFFER.fullmatch(x.generated or "") and x.keys[0] not in parts.loose
        ]
        context.findings.assumed.append(
            "Every parameter is trained: the state does not tell. --frozen names others."
        )

    def arguments(native: NativeClass) -> dict[str, Any]:
        first, tensors = next(iter(entries.values()), {}), tensors_of(tree)
        shown: dict[str, Any] = {"amsgrad": "moment2_max" in first}
        shown |= {"batch_num": len(tensors[first["y"]])} if "y" in first else {}
        return {name: value for name, value in shown.items() if name in native.dialect.arguments}

    position, rate = _schedule(parts, context)
    evidence = Evidence(
        *(functools.partial(candidates, tree), arguments, rate),
        base=None if position is None else rate,
        record=record,
        parts=parts,
        position=position,
        multiplies=True,
        lazy="lazy_mode",
    )
    native, groups = stated_groups(
        [stored_param(x, x.generated) for x in chosen], evidence, context
    )
    for group in groups:
        group.dialect = native.dialect if native else own_dialect([x.rule for x in groups])
    return OptimizerState("paddle", native, groups, position)


def read_state(tree: Any, outline: OptimizerState, step: int | None, context: Context) -> None:
    tensors, masters = tensors_of(tree), tensors_of(nested(tree, MASTERS))
    record, layouts = metadata_in(tensors), {}
    for group, member in outline.pairs:
        if record and (recorded := record.progress.get(member.label)):
            member.take(recorded)
            member.transposed = TRANSPOSED in recorded.scalars
            member.precision = recorded.precision
        layouts[member] = layout_of(group.rule, group.dialect, member.param.spec, member.transposed)
    slots = {each.entry.key for layout in layouts.values() for each in layout.fields}
    entries, strangers = _by_owner(tree, slots, {each.label: None for each in layouts})
    outline.evaluating = bool(record and record.evaluating)
    outline.tree = {KEY: tensors[KEY]} if record and not outline.native else {}
    for group, member in outline.pairs:
        name, layout, known = member.label, layouts[member], member.pop()
        found = {slot: np.asarray(tensors[key]) for slot, key in entries.get(name, {}).items()}
        if found or not (layout.fields or member.param.role == "frozen"):
            known = known or (None if step is None else ParamState.saved(max(step, 1)))
            member.take(decode(member.name, group.rule, layout, found, known))
            member.master = masters.get(name)
        outline.tree |= keyed(name, found, name in masters)
    context.reject_unknown("state", strangers)
    if masters:
        outline.tree[MASTERS] = {
            name: Named(name + MASTER_SUFFIX, x) for name, x in masters.items()
        }


def keyed(name: str, entries: Mapping[str, Any], has_master: bool) -> dict[str, Any]:
    return {f"{name}{MASTER_SUFFIX * has_master}_{slot}_0": x for slot, x in entries.items()}


def _name_of(weight: Weight) -> str:
    """A guess at Paddle's numbering could hand state to another parameter of the same shape."""
    return weight.generated or weight.keys[0]


def state_dicts(
    model: dict[str, Any], weights: Sequence[Weight], outline: OptimizerState | None
) -> list[Any]:
    refuse_names(model.keys() & {NAME_TABLE, SPLIT_TABLE, ""}, "Paddle")
    model = model | {NAME_TABLE: {key: _name_of(each) for each in weights for key in each.keys}}
    if outline is None:
        return [model]
    tree: dict[str, Any] = {}
    masters = {}
    for group, member in outline.pairs:
        name, state = _name_of(member.param), member
        if state.master is not None:
            masters[name] = Named(name + MASTER_SUFFIX, state.master)
        layout = layout_of(group.rule, group.dialect, member.param.spec, member.transposed)
        entries = keyed(
            name, encode(group.rule, layout.fields, state, member.native_dtype), name in masters
        )
        refuse_names([member.name] if tree.keys() & entries.keys() else [], "Paddle")
        tree |= entries
    if outline.native is None:
        rows = [(_name_of(x.param), group.rule, x) for group, x in outline.pairs]
        tree[KEY] = np.frombuffer(write_metadata(rows, outline.evaluating).encode(), np.uint8)
    if masters:  # Paddle finds them by the names that its nested layout stores.
        tree = {key: Named(key, value) for key, value in tree.items()} | {MASTERS: masters}
    first, rate = next(iter(outline.schedules or ()), None), leading_group(outline).rule.lr
    if outline.position is not None or first:
        tree[SCHEDULER] = {"last_epoch": outline.position or 0, "last_lr": rate}
        tree[SCHEDULER] |= memory(first) if isinstance(first, Plateau) else {}
    return [model, tree]
