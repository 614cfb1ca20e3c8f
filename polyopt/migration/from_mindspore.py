"""Read a MindSpore optimizer's state, whose keys are a prefix and the weight's own key."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from polyopt.adapter.conventions import (
    AT_REST,
    MINDSPORE_MASTER_PREFIX,
    OWN_RATE,
    mindspore_dialect,
)
from polyopt.adapter.drop_in import intended
from polyopt.adapter.record import KEY, Record, read_record
from polyopt.dialects.catalogue import CLASSES, NativeClass
from polyopt.dialects.codec import ParameterState, decode, own_entries
from polyopt.dialects.entries import Scalar, Stored
from polyopt.dialects.mindspore import DIALECTS, STEP
from polyopt.errors import CheckpointError, listing
from polyopt.migration.declaring import Evidence, declare
from polyopt.migration.hints import Findings, Hints, Setting
from polyopt.migration.outline import Group, Member, Outline, layout_of
from polyopt.migration.weights import Weight, frozen_names
from polyopt.rule import from_record, with_options
from polyopt.rules import BUILT_IN
from polyopt.state import Spec, state_layout

_ENTRIES = [entry for dialect in DIALECTS.values() for entry in dialect.entries]
_SHARED = {entry.key for entry in _ENTRIES if getattr(entry, "shared", False)}
_PREFIXES = {entry.key for entry in _ENTRIES} - _SHARED
# What optimizers, training cells and ModelCheckpoint save besides.
_SETTINGS = re.compile(
    r"learning_rate(_group_\d+)?|Parameter\$\d+|epoch_num|step_num|loss_scale|scale_sense|random_op"
    rf"|(current|last_overflow)_iterator_step|crc_num|{KEY}"
)


def _record(tree: Mapping[str, Any]) -> Record | None:
    return read_record(np.asarray(tree[KEY]).tobytes()) if KEY in tree else None


def _own_prefixes(record: Record, hints: Hints) -> set[str]:
    prefixes, classes = set(), (*hints.get("rules", ()), *BUILT_IN)
    for written in {id(each): each for each in record.rules.values()}.values():
        rule = from_record(written, classes)
        for shape in ((2, 2), (2,))[: 1 if rule.name == "Muon" else 2]:
            layout = state_layout(rule, Spec(shape, "float32"))
            prefixes |= {entry.key for entry in own_entries(layout, STEP, ".")[1:]}
    return prefixes


def split_flat(
    tree: Mapping[str, Any], keys: Collection[str], hints: Hints
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a file's weights, and the rest. `keys` are those of all the files."""
    record = _record(tree)
    prefixes = {
        *_PREFIXES,
        MINDSPORE_MASTER_PREFIX,
        *(_own_prefixes(record, hints) if record else ()),
    }
    weights, rest = {}, {}
    for key, value in tree.items():
        is_state = any(key.startswith(each) and key[len(each) :] in keys for each in prefixes)
        if is_state or key in _SHARED or _SETTINGS.fullmatch(key):
            rest[key] = value
        elif isinstance(value, np.ndarray):
            weights[key] = value
    return weights, rest


def is_extra(key: str, value: Any, keys: Collection[str]) -> bool:
    """Whether an entry is a number that the script appended, such as its best score."""
    return np.ndim(value) == 0 and "." not in key and not any(x + key in keys for x in _PREFIXES)


def unwrapped_file(tree: Mapping[str, Any]) -> Mapping[str, Any]:
    """A cell around the network renames its weights, but not state that was made before."""
    owners = {key[len(x) :] for key in tree for x in _PREFIXES if key.startswith(x)}
    if not owners or _SHARED.isdisjoint(tree) or owners & tree.keys():
        return tree
    first = min(owners)
    wrappers = {key.removesuffix(first) for key in tree if key.endswith(f".{first}")}
    fitting = [x for x in wrappers - _PREFIXES if all(x + owner in tree for owner in owners)]
    if len(fitting) != 1:
        return tree
    bare = {key.removeprefix(fitting[0]): value for key, value in tree.items()}
    return bare if len(bare) == len(tree) else tree


def _state_keys(tree: Mapping[str, Any]) -> set[str]:
    return {
        key
        for key in tree
        if not (_SETTINGS.fullmatch(key) or key.startswith(MINDSPORE_MASTER_PREFIX))
    }


def candidates(tree: Mapping[str, Any]) -> list[NativeClass]:
    """Return the classes that could have written this state."""
    keys = _state_keys(tree)
    longest_first = sorted(_PREFIXES, key=len, reverse=True)
    found = {
        key if key in _SHARED else next((x for x in longest_first if key.startswith(x)), key)
        for key in keys
    }
    fitting = []
    for native in CLASSES.values():
        entries = native.dialect.entries
        optional = (
            {"vhat.", "mean_grad.", "exp_avg."}
            if "." not in native.dialect.name
            else {x.key for x in entries if isinstance(x, Scalar)}
        )
        all_keys = {entry.key for entry in entries}
        if native.framework == "mindspore" and all_keys - optional <= found <= all_keys | {
            STEP.key
        }:
            fitting.append(native)
    return fitting


def _rate(value: Any, position: int) -> float | None:
    rates = np.ravel(value)
    if not rates.size or rates.dtype.kind != "f":
        return None
    return intended(rates[min(position, rates.size - 1)])


def _check_group_rates(tree: Mapping[str, Any], groups: Sequence[Group], position: int) -> None:
    stated = [group.rule.lr for group in groups]
    for key in tree:
        rate = _rate(tree[key], position) if key.startswith("learning_rate_group_") else None
        if rate is not None and not np.isclose(stated, rate, rtol=1e-6, atol=0).any():
            raise CheckpointError(
                f"The run had a group with the rate {rate!r} ({key!r}), and the file does not say "
                f"who was in it. Name them: --group 'PATTERN:lr={rate!r}'."
            )


def read_optimizer(
    tree: Mapping[str, Any],
    weights: Sequence[Weight],
    report: Any,
    step: int | None,
    hints: Hints,
    findings: Findings,
) -> Outline:
    """`step` is the best guess for state that does not count."""
    record, keys = _record(tree), _state_keys(tree)
    counts = np.ravel(tree.get(STEP.key, []))
    counted = (
        int(counts[0])
        if counts.size == 1 and counts.dtype.kind in "iu" and counts[0] >= 0
        else None
    )
    if counted == 0 and not record and any(np.ptp(tree[key]) for key in keys if tree[key].size):
        counted = None  # Earlier releases counted only under a schedule.
    held = (
        set(record.rules)
        if record
        else {key[len(x) :] for key in keys for x in _PREFIXES if key.startswith(x)}
    )
    frozen = frozen_names(weights, hints)
    members = [
        Member(x) for x in weights if x.keys[0] in held and x.may_train and x.names[0] not in frozen
    ]

    def arguments(native: NativeClass) -> dict[str, Any]:
        def has(prefix: str) -> bool:
            return any(key.startswith(prefix) for key in keys)

        shown: dict[str, Any] = {"use_amsgrad": has("vhat.")}
        if "." not in native.dialect.name:
            shown["centered"] = has("mean_grad.")
            shown |= (
                {"momentum": intended(tree["momentum"])}
                if np.size(tree.get("momentum", [])) == 1
                else {}
            )
        if native.dialect.name == "AdaFactor" and not has("exp_avg."):
            shown["beta1"] = None
        return {name: value for name, value in shown.items() if name in native.dialect.arguments}

    position = counted or 0
    rates = [tree[key] for key in sorted(tree) if key.startswith("learning_rate")]
    rate = _rate(rates[0], position) if rates else None
    base = intended(np.max(rates[0])) if rate is not None and np.ndim(rates[0]) else None
    if base is not None:
        upcoming = [intended(each) for each in np.ravel(rates[0])[position : position + 3]]
        findings.settings.append(Setting("next rates", upcoming, "read"))
    evidence = Evidence(candidates(tree), arguments, rate, base, record, lambda member: member.key)
    native, groups = declare("mindspore", members, evidence, report, hints, findings)
    # A schedule object leaves no key, and a list is saved whole.
    scheduled = any(map(np.ndim, rates)) if rates else counted is not None
    if "optimizer" in hints and native:
        relative = getattr(groups[0].rule, "relative_step", False) if groups else True
        scheduled &= not relative
        if scheduled and rate is None and "learning_rate" not in hints.get("set", {}):
            raise CheckpointError(
                "The run followed a schedule object, which leaves no rate in the file. Give the "
                "present one: --set learning_rate=VALUE."
            )
    if not report or "optimizer" in hints:
        _check_group_rates(tree, groups, position)
    dialect = native.dialect if native else mindspore_dialect([group.rule for group in groups])

    used = set()
    for group in groups:
        group.dialect = dialect
        for member in group.members:
            layout = layout_of("mindspore", group, member.weight.spec)
            fields = [each for each in layout.fields if each.entry is not STEP]
            names = {
                x.entry.key: x.entry.key + member.key * (x.entry.key not in _SHARED) for x in fields
            }
            found = {short: np.asarray(tree[key]) for short, key in names.items() if key in tree}
            used |= set(names.values())
            if lost := [
                x.entry.key
                for x in fields
                if isinstance(x.entry, Scalar) and x.entry.key not in found
            ]:
                raise CheckpointError(
                    f"{native} leaves {listing(lost)} out of its checkpoints, so no run can go on "
                    "from them exactly. Use polyopt_mindspore.export on the live optimizer."
                )
            guess = max(step or 0, 1) if counted is None else counted
            recorded = record.progress.get(member.key) if record else None
            known = recorded or ParameterState(guess)
            if recorded and AT_REST not in recorded.scalars:
                recorded.step = max(recorded.step + position, 0)
            if recorded and OWN_RATE in recorded.scalars and not hints.get("group"):
                group.rule = with_options(group.rule, {"lr": recorded.scalars[OWN_RATE]})
            spare = [x.entry.key for x in fields if isinstance(x.entry, Stored)]
            member.state = decode(member.key, group.rule, fields, layout.state, found, known, spare)
            # Shared counters show only the furthest parameter's step.
            member.state.step = recorded.step if recorded else member.state.step
            member.state.master = tree.get(MINDSPORE_MASTER_PREFIX + member.key)
    if unused := sorted(keys - used - _SHARED):
        findings.dropped.append(f"State of tensors that are not trained: {listing(unused)}.")
    state_dict = {key: value for key, value in tree.items() if not key.startswith("learning_rate")}
    evaluating = bool(record and record.evaluating)
    return Outline(
        "mindspore", native, groups, position if scheduled else None, evaluating, tree=state_dict
    )
