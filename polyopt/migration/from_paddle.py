"""Read the state dict of a Paddle optimizer, whose keys are `<generated name>_<slot>_<counter>`."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from polyopt.adapter.conventions import (
    PADDLE_MASTER_SUFFIX,
    PADDLE_MASTERS,
    PADDLE_SCHEDULER,
    TRANSPOSED,
)
from polyopt.adapter.record import KEY, Record, read_record
from polyopt.checkpoint.formats.arrays import NAME_TABLE, Named
from polyopt.compiler.traits import traits
from polyopt.dialects.catalogue import CLASSES, NativeClass
from polyopt.dialects.codec import ParameterState, decode
from polyopt.dialects.dialect import native_for
from polyopt.dialects.entries import Stored
from polyopt.dialects.paddle import DIALECTS
from polyopt.errors import CheckpointError, listing
from polyopt.migration.declaring import Evidence, declare
from polyopt.migration.hints import Findings, Hints, follows_metric
from polyopt.migration.outline import Member, Outline, layout_of
from polyopt.migration.weights import Weight, frozen_names

_SLOTS = sorted({entry.key for dialect in DIALECTS.values() for entry in dialect.entries})
SLOT_KEY = re.compile(rf"(.+?)_({'|'.join(_SLOTS)})_\d+", re.DOTALL)
_MASTER = re.compile(r"fp32_master_\d+_")
_BUFFER = re.compile(r"(generated_tensor|eager_tmp|auto)_\d+.*")


def _array(value: Any) -> Any:
    return value.array if isinstance(value, Named) else value


def _tensors(tree: Mapping[Any, Any]) -> dict[str, Any]:
    others = (PADDLE_SCHEDULER, PADDLE_MASTERS, NAME_TABLE, KEY)
    return {str(key): np.asarray(_array(value)) for key, value in tree.items() if key not in others}


def candidates(tree: Mapping[Any, Any]) -> list[NativeClass]:
    """Return the classes that could have written this state dict."""
    slots = {found[2] if (found := SLOT_KEY.fullmatch(key)) else key for key in _tensors(tree)}
    return [
        each
        for each in CLASSES.values()
        if each.framework == "paddle"
        and (
            not slots
            or slots | {"moment2_max"} == {"moment2_max", *(x.key for x in each.dialect.entries)}
        )
        and (slots or not each.dialect.entries)
        and slots <= {entry.key for entry in each.dialect.entries}
    ] or ([] if slots else [CLASSES["paddle.SGD"]])


def _by_owner(
    tree: Mapping[Any, Any], owners: Collection[str], ours: bool
) -> dict[str, dict[str, Any]]:
    entries: dict[str, dict[str, Any]] = defaultdict(dict)
    strangers = []
    for key, value in _tensors(tree).items():
        cuts = [at for at, letter in enumerate(key[:4096]) if letter == "_" and key[:at] in owners]
        slot = re.sub(r"_\d+$", "", key[cuts[-1] + 1 :]) if cuts else ""
        slot = _MASTER.sub("", slot, count=1)
        # An optimizer's `name` comes before the slot's.
        known = None if ours else SLOT_KEY.fullmatch(f"x_{slot}_0")
        slot = known[2] if known else slot
        if not cuts or slot in entries[key[: cuts[-1]]]:
            strangers.append(key)
        else:
            entries[key[: cuts[-1]]][slot] = value
    if strangers:
        raise CheckpointError(
            f"The optimizer's state has {listing(strangers, 3)}, but the model's generated names "
            f"are {listing(owners, 3)}. Pass files that one process saved, or map the model's keys "
            "to the optimizer's names in a JSON object with --names FILE."
        )
    return dict(entries)


def _members(
    weights: Sequence[Weight], held: Collection[str], stateless: bool, hints: Hints
) -> list[Member]:
    frozen = frozen_names(weights, hints)
    if stateless:
        chosen = [x for x in weights if x.may_train and not _BUFFER.fullmatch(x.generated or "")]
    else:
        chosen = [each for each in weights if each.generated in held]
    return [Member(each) for each in chosen if each.names[0] not in frozen or not stateless]


def read_optimizer(
    tree: Mapping[Any, Any],
    weights: Sequence[Weight],
    report: Any,
    step: int | None,
    hints: Hints,
    findings: Findings,
) -> Outline:
    """`step` is the best guess for state that does not count."""
    schedule, masters = (tree.get(key, {}) for key in (PADDLE_SCHEDULER, PADDLE_MASTERS))
    if not (isinstance(schedule, Mapping) and isinstance(masters, Mapping)):
        raise CheckpointError(
            f"{PADDLE_SCHEDULER!r} and {PADDLE_MASTERS!r} must be dictionaries. Use another file."
        )
    record: Record | None = (
        read_record(np.asarray(_array(tree[KEY])).tobytes()) if KEY in tree else None
    )
    owners = {each.generated: None for each in weights if each.generated}
    entries = _by_owner(tree, owners, record is not None)
    held = record.rules if record else {*entries, *masters}
    members = _members(weights, held, not held, hints)
    if not held:
        findings.assumed.append(
            "Every parameter is trained: the state does not tell. --frozen names others."
        )
    if record:
        members = [each for each in members if each.weight.may_train]

    def arguments(native: NativeClass) -> dict[str, Any]:
        first = next(iter(entries.values()), {})
        shown: dict[str, Any] = {"amsgrad": "moment2_max" in first}
        shown |= {"batch_num": len(first["y"])} if np.ndim(first.get("y", 0)) else {}
        return {name: value for name, value in shown.items() if name in native.dialect.arguments}

    rate, position = (
        np.asarray(_array(schedule.get(key))).tolist() for key in ("last_lr", "last_epoch")
    )
    position = position if type(position) is int and position >= 0 else None
    rate = base = rate if type(rate) in (int, float) else None
    if follows_metric(schedule, findings):
        position = base = None
    evidence = Evidence(
        candidates(tree), arguments, rate, base, record, lambda x: x.weight.generated or ""
    )
    native, groups = declare("paddle", members, evidence, report, hints, findings)
    dialect = native.dialect if native else native_for(DIALECTS, *(group.rule for group in groups))

    state_dict: dict[str, Any] = {KEY: _array(tree[KEY])} if record and not native else {}
    for group in groups:
        group.dialect = dialect
        for member in group.members:
            weight, name = member.weight, member.weight.generated or ""
            known = record.progress.get(name) if record else None
            if known and traits(group.rule, weight.spec).oriented:
                member.transposed = TRANSPOSED in known.scalars
            else:
                member.transposed = weight.layer in ("linear", "in-out") and weight.array.ndim == 2
            layout = layout_of("paddle", group, weight.spec, member.transposed)
            guess = position if step is None else step
            known = known or (None if guess is None else ParameterState(max(guess, 1)))
            found = entries.get(name, {})
            if found or not layout.fields:
                spare = [x.entry.key for x in layout.fields if isinstance(x.entry, Stored)]
                member.state = decode(
                    member.key, group.rule, layout.fields, layout.state, found, known, spare
                )
                member.state.master = np.asarray(_array(masters[name])) if name in masters else None
            owner = name + PADDLE_MASTER_SUFFIX * (name in masters)
            state_dict |= {f"{owner}_{slot}_0": value for slot, value in found.items()}
    if masters:
        state_dict[PADDLE_MASTERS] = {
            name: Named(f"{name}{PADDLE_MASTER_SUFFIX}", _array(x)) for name, x in masters.items()
        }
    return Outline(
        "paddle", native, groups, position, bool(record and record.evaluating), tree=state_dict
    )
