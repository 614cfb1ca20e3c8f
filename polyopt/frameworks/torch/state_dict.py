"""A torch optimizer's state dict, both ways."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np

from polyopt.checkpoint.contents import ParameterState
from polyopt.checkpoint.findings import Setting
from polyopt.checkpoint.weights import Weight
from polyopt.core.dtypes import FLOAT_SIZES, Shape
from polyopt.core.state import Spec
from polyopt.errors import CheckpointError, listing
from polyopt.frameworks.codec import NativeLayout, decode, encode, native_layout
from polyopt.frameworks.dialect import Dialect, NativeClass
from polyopt.frameworks.hints import Context
from polyopt.frameworks.outline import Group, Member, Outline, record_row
from polyopt.frameworks.parts import Parts, tensors_of
from polyopt.frameworks.recipe import native_arguments
from polyopt.frameworks.record import KEY, Record, read_record, write_record
from polyopt.frameworks.torch.classes import (
    DIALECTS,
    IMPLEMENTATION_FLAGS,
    LATE_ARGUMENTS,
    STEP,
    own_dialect,
)
from polyopt.frameworks.torch.naming import by_name, by_shape
from polyopt.rule import Rule, from_record, options_of, to_record

MASTER = "master_param"
# What torch's schedulers, scripts that label their groups, and we leave in a group.
_BOOKKEEPING = {
    *("params", "param_names", "initial_lr", "max_lr", "min_lr", "swa_lr", "sparse", KEY),
    *("base_momentum", "max_momentum", "name", "group_name", *IMPLEMENTATION_FLAGS),
}
_ARGUMENTS = {name for dialect in DIALECTS.values() for name in dialect.arguments}
_ENTRIES = {entry.key for dialect in DIALECTS.values() for entry in dialect.entries}
# Any optimizer that someone wrote may have these, so they are no evidence of a class of torch's.
_COMMONPLACE = {"lr", "betas", "eps", "weight_decay", "momentum"}
_COMMONPLACE |= {"step", "exp_avg", "exp_avg_sq", "momentum_buffer"}


def layout_of(rule: Rule, dialect: Dialect | None, param: Spec) -> NativeLayout:
    return native_layout(rule, dialect, param, False, STEP)


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    return value.item() if isinstance(value, np.ndarray) and value.size == 1 else value


def saved_parts(tree: Any) -> tuple[list[dict[str, Any]], dict[Any, dict[str, Any]]]:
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
    state = {
        key: each for key, each in state.items() if type(key) in indexed
    }  # Others are the user's.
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
        index: {k: v for k, v in state.get(index, {}).items() if v is not None} for index in indices
    }
    return [dict(group) for group in groups], entries


def candidates(tree: Any) -> list[NativeClass]:
    """Return the classes that could have written this state dict, unknown keys aside."""
    groups, entries = saved_parts(tree)
    keys = {key for each in entries.values() for key in each} & _ENTRIES
    fitting = [
        NativeClass("torch", dialect)
        for dialect in DIALECTS.values()
        if keys <= {entry.key for entry in dialect.entries}
        and all(
            dialect.arguments.keys() - LATE_ARGUMENTS
            <= group.keys() & _ARGUMENTS
            <= dialect.arguments.keys()
            for group in groups
        )
    ]
    if [each.dialect.name for each in fitting] == ["Adam", "AdamW"]:
        # Before torch 2.6 the two left the same keys.
        decoupled = [group.get("decoupled_weight_decay") for group in groups]
        if None not in decoupled or not any(_plain(group["weight_decay"]) for group in groups):
            return fitting[1:] if all(each is True for each in decoupled) else fitting[:1]
    marks = keys.union(*groups) & {*_ENTRIES, *_ARGUMENTS, *IMPLEMENTATION_FLAGS}
    return fitting if marks - _COMMONPLACE else []


def _identify(tree: Any, context: Context) -> NativeClass:
    fitting = [context.stated] if context.stated else candidates(tree)
    if len(fitting) != 1:
        groups, entries = saved_parts(tree)
        keys = sorted(map(str, set().union(*groups, *entries.values()) - _BOOKKEEPING))
        problem = f"fits {listing(map(str, fitting))}" if fitting else "shows no class of torch's"
        raise CheckpointError(
            f"The optimizer's state, with the keys {listing(keys, 12)}, {problem}. Name the class "
            "whose mathematics it follows, as in --optimizer "
            f"{fitting[-1] if fitting else 'torch.AdamW'}."
        )
    origin: Any = "supplied" if context.stated else "derived"
    context.findings.settings.append(Setting("optimizer", str(fitting[0]), origin))
    return fitting[0]


def _record(group: Mapping[str, Any]) -> Record | None:
    return read_record(group[KEY]) if KEY in group else None


def _group(
    number: int, saved: Mapping[str, Any], native: NativeClass | None, context: Context
) -> Group:
    supplied, settings = dict(context.hints.get("set", {})), context.findings.settings
    values = {k: _plain(v) for k, v in saved.items() if k not in ("params", "param_names")}
    if native is None:
        written = next(iter(read_record(saved[KEY]).rules.values()))
        options = {**written["options"], "lr": values.get("lr")}
        rule = from_record({**written, "options": options}, context.classes)
        dialect = own_dialect(rule, values.get("sparse") == "lazy")
        # A native optimizer saves our entry again, stale, so its own fields win.
        if dialect and (arguments := dialect.from_rule(rule)):
            edited = arguments | {name: values[name] for name in arguments.keys() & values.keys()}
            rule = rule if edited == arguments else NativeClass("torch", dialect).rule(edited)
        shown = options_of(rule)
        rule = from_record(to_record(rule) | {"options": shown | supplied}, [type(rule)])
    else:
        dialect = native.dialect
        shown = {name: values[name] for name in dialect.arguments if name in values}
        rule = native.rule(shown | supplied)
        settings += [
            Setting(f"group {number}: {name}", value, "assumed")
            for name, value in native.defaults.items()
            if name not in shown | supplied
        ]
    settings += [
        Setting(f"group {number}: {name}", value, "supplied" if name in supplied else "read")
        for name, value in (shown | supplied).items()
    ]
    base = values.get("initial_lr")
    base = float(base) if isinstance(base, int | float) and base >= 0 else rule.lr
    lazy = bool(dialect and dialect.lazy) or values.get("sparse") == "lazy"
    return Group(rule, base, [], dialect, lazy)


def schedule_position(scheduler: Mapping[str, Any]) -> int | None:
    """A chain has no count of its own, and a schedule with restarts may count in fractions."""
    if "last_epoch" not in scheduler:
        return next(map(schedule_position, scheduler.get("_schedulers", ())), None)
    epoch = scheduler["last_epoch"]
    return int(epoch) if isinstance(epoch, int | float) and 0 <= epoch < 2**62 else None


def _owners(
    parts: Parts, groups: Mapping[int, Group], weights: Sequence[Weight], context: Context
) -> list[Weight]:
    """Return the tensor behind each index."""
    (saved, entries), hints = saved_parts(parts.optimizer), context.hints
    listed = [name for group in saved for name in group.get("param_names") or ()]
    if "names" in hints:
        owners = by_name(cast(list[str], hints["names"]), weights, "--names")
        if len(owners) != len(entries):
            raise CheckpointError(
                f"--names must list the optimizer's {len(entries)} parameters, but has "
                f"{len(owners)}."
            )
        return owners
    if all(isinstance(index, str) for index in entries):
        return by_name(list(entries), weights, "the optimizer's state")
    if len(listed) == len(entries):
        return by_name(listed, weights, "the optimizer's 'param_names'")
    for number in hints.get("members", {}).keys() - groups.keys():
        raise CheckpointError(
            f"--members names group {number}, but the optimizer's are {listing(groups)}."
        )

    @functools.cache
    def expected(number: int, spec: Spec) -> dict[str, Shape] | None:
        try:
            found = layout_of(groups[number].rule, groups[number].dialect, spec).fields
        except ValueError:  # The rule does not take such a parameter.
            return None
        return {x.entry.key: x.spec.shape for x in found if x.sources and x.spec.shape}

    def shapes(entry: Mapping[str, Any]) -> dict[str, Shape] | None:
        known = entry.keys() & _ENTRIES or KEY in saved[0]
        return (
            {k: x.shape for k, x in tensors_of(entry).items() if x.ndim}
            if entry and known
            else None
        )

    found = [[shapes(entries[index]) for index in group["params"]] for group in saved]
    context.findings.assumed.append("Each group lists its parameters in the model's order.")
    return by_shape(found, expected, weights, parts.ordered, hints.get("members", {}), context)


def describe(parts: Parts, weights: Sequence[Weight], context: Context) -> Outline:
    findings = context.findings
    saved = {n: each for n, each in enumerate(saved_parts(parts.optimizer)[0]) if each["params"]}
    if not saved:
        raise CheckpointError("The optimizer has no parameters. Pass --drop-optimizer.")
    ours = not context.stated and all((x := _record(each)) and x.rules for each in saved.values())
    native = None if ours else _identify(parts.optimizer, context)
    groups = {n: _group(n, each, native, context) for n, each in saved.items()}
    owners = iter(_owners(parts, groups, weights, context))
    for number, group in groups.items():
        group.members = [Member(next(owners), index) for index in saved[number]["params"]]

    counting = [each for each in parts.schedulers if not context.follows_metric(each)]
    positions = set(map(schedule_position, counting)) - {None}
    if len(positions) > 1:
        findings.dropped.append("The schedule's position, since the files hold several.")
    position = positions.pop() if len(positions) == 1 else None
    if position is None and any("initial_lr" in group for group in saved.values()):
        findings.notes.append(
            "The run had a schedule, but the files give no position. The code keeps the present "
            "rate; pass the scheduler's file too to go on with it."
        )
    if any("base_momentum" in group for group in saved.values()):
        findings.notes.append(
            "The schedule cycles the momentum too. Only its present value is carried."
        )
    return Outline("torch", native, list(groups.values()), position)


def _check_settings(saved: Sequence[Mapping[str, Any]], outline: Outline, context: Context) -> None:
    """A key too many or too few may be the sign of other mathematics."""
    keys, native = set().union(*saved) - _BOOKKEEPING, outline.native
    if native is None:  # Our entry names the rule, so other keys are the script's own.
        known = _ARGUMENTS.union(*map(options_of, outline.rules))
        if others := sorted(map(str, keys - known)):
            context.findings.dropped.append(f"The groups' own keys {listing(others)}.")
        return
    context.settle("settings", keys - native.dialect.arguments.keys())
    needed = native.dialect.arguments.keys() - LATE_ARGUMENTS - context.hints.get("set", {}).keys()
    if missing := sorted({name for group in saved for name in needed - group.keys()}):
        raise CheckpointError(
            f"{native} saves {listing(missing)} in each group, but this optimizer did not. State "
            f"what it did, as in --set {missing[0]}={native.defaults.get(missing[0])}."
        )


def read_state(tree: Any, outline: Outline, step: int | None, context: Context) -> None:
    saved, entries = saved_parts(tree)
    saved = [group for group in saved if group["params"]]
    _check_settings(saved, outline, context)
    progress: dict[Any, ParameterState | None] = {}
    for written in saved:
        if record := _record(written):
            outline.evaluating |= record.evaluating
            progress |= {x: record.progress.get(str(at)) for at, x in enumerate(written["params"])}
    unknown, unused = tree.get("state", {}).keys() - entries.keys(), set[str]()
    unknown |= tree.keys() - {"state", "param_groups"}
    state: dict[Any, dict[str, Any]] = {}
    for group, member in outline.pairs:
        found, known, member.state = entries[member.label], member.state, None
        if member.weight.spec.dtype not in FLOAT_SIZES:
            if member.weight.array.dtype.kind == "c":
                raise CheckpointError(
                    f"{member.key!r} is complex, and only real parameters are read from files. Use "
                    "polyopt_torch.export on the live optimizer."
                )
            continue  # Adagrad makes state even for whole numbers, which never step.
        if not found and member.weight.role == "frozen":
            continue
        layout = layout_of(group.rule, group.dialect, member.weight.spec)
        if layout.fields and "state" not in tree:
            raise CheckpointError(
                "The optimizer has 'param_groups' but no 'state'. Save optimizer.state_dict() "
                "whole, or pass --drop-optimizer."
            )
        own = {
            x.entry.key: np.asarray(found[x.entry.key])
            for x in layout.fields
            if x.entry.key in found
        }
        unknown |= found.keys() - layout.keys - {MASTER}
        unused |= found.keys() & layout.keys - own.keys()
        if own or not layout.fields:
            # Saved state shows that a step was taken, even within a schedule's first epoch.
            guess = ParameterState(1 if step is None else max(step, int(bool(own))))
            known = progress.get(member.label) or known or guess
            member.state = decode(member.key, group.rule, layout, own, known)
            member.state.master = found.get(MASTER)
            state[member.label] = {k: x for k, x in found.items() if k in own or k == MASTER}
    context.settle("state", unknown)
    if unused:
        context.findings.dropped.append(
            f"The state {listing(sorted(unused))}, which the present options do not use."
        )
    outline.tree = {"state": state, "param_groups": saved}


def state_dicts(
    model: dict[str, Any], weights: Sequence[Weight], outline: Outline | None
) -> list[Any]:
    if outline is None:
        return [model]
    groups, count, state = [], 0, dict[int, Any]()
    for group in outline.groups:
        indices = list(range(count, count := count + len(group.members)))
        settings = (
            IMPLEMENTATION_FLAGS | native_arguments(group)
            if group.dialect
            else options_of(group.rule)
        )
        if outline.position is not None:
            settings["initial_lr"] = group.base_lr
        if outline.native is None:
            rows = [record_row(str(at), group, member) for at, member in enumerate(group.members)]
            settings |= {KEY: write_record(rows, outline.evaluating), "lr": group.rule.lr}
            settings |= {"sparse": "lazy"} if group.lazy else {}
        groups.append(settings | {"params": indices, "param_names": [x.key for x in group.members]})
        for index, member in zip(indices, group.members, strict=True):
            if member.state is not None:
                layout = layout_of(group.rule, group.dialect, member.weight.spec)
                entries = encode(group.rule, layout.fields, member.state, member.dtype)
                entries |= {} if member.state.master is None else {MASTER: member.state.master}
                state |= {index: entries} if entries else {}
    return [model, {"state": state, "param_groups": groups}]
