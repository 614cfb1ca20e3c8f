"""A torch optimizer's state dict, both ways."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from polyopt.checkpoint.weights import Weight
from polyopt.errors import CheckpointError, listing
from polyopt.formats.arrays import Deferred
from polyopt.frameworks.codec import NativeLayout, decode, encode, native_layout
from polyopt.frameworks.constructor import native_arguments
from polyopt.frameworks.load_options import Context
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
from polyopt.model.precision import FULL_PRECISION
from polyopt.model.state import ParamState
from polyopt.rule import Rule, options_of

MASTER = "master_param"
# What torch's schedulers, scripts that label their groups, and we leave in a group.
BOOKKEEPING = {
    *("params", "param_names", "initial_lr", "max_lr", "min_lr", "swa_lr", "sparse", KEY),
    "state_dtype",
    *("base_momentum", "max_momentum", "name", "group_name", *IMPLEMENTATION_FLAGS),
}
ARGUMENTS = {name for dialect in DIALECTS.values() for name in dialect.arguments}
ENTRIES = {entry.key for dialect in DIALECTS.values() for entry in dialect.entries}


def layout_of(rule: Rule, dialect: Dialect | None, param: Spec) -> NativeLayout:
    return native_layout(rule, dialect, param, False, STEP)


def plain_value(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(plain_value, value))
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
        index: dequantized({k: v for k, v in state.get(index, {}).items() if v is not None})
        for index in indices
    }
    return [dict(group) for group in groups], entries


def record_of(group: Mapping[str, Any]) -> Metadata | None:
    return read_metadata(group[KEY]) if KEY in group else None


def _check_settings(
    saved: Sequence[Mapping[str, Any]], outline: OptimizerState, context: Context
) -> None:
    """A key too many or too few may be the sign of other mathematics."""
    keys, native = set().union(*saved) - BOOKKEEPING, outline.native
    if native is None:  # Our entry names the rule, so other keys are the script's own.
        known = ARGUMENTS.union(*map(options_of, outline.rules))
        if others := sorted(map(str, keys - known)):
            context.findings.dropped.append(f"The groups' own keys {listing(others)}.")
        return
    library = LIBRARIES.get(native.dialect.name)
    context.reject_unknown(
        "settings", keys - (library.keys if library else set(native.dialect.arguments))
    )
    if library and library.twin and not context.stated:
        raise CheckpointError(
            f"The optimizer's state is that of {native} or of {library.twin}, whose mathematics "
            f"differs. If it is the first, pass --optimizer {native}."
        )
    needed = native.dialect.arguments.keys() - LATE_ARGUMENTS - context.hints.get("set", {}).keys()
    if missing := sorted({name for group in saved for name in needed - group.keys()}):
        raise CheckpointError(
            f"{native} saves {listing(missing)} in each group, but this optimizer did not. State "
            f"what it did, as in --set {missing[0]}={native.defaults.get(missing[0])}."
        )


def read_state(tree: Any, outline: OptimizerState, step: int | None, context: Context) -> None:
    saved, entries = saved_parts(tree)
    saved = [group for group in saved if group["params"]]
    _check_settings(saved, outline, context)
    progress: dict[Any, ParamState | None] = {}
    library = LIBRARIES.get(outline.native.dialect.name) if outline.native else None
    for written in saved:
        if library:
            entries |= {at: library.entries(written, entries[at]) for at in written["params"]}
            outline.evaluating |= written.get("train_mode") is False
        if record := record_of(written):
            outline.evaluating |= record.evaluating
            labels = {index: str(at) for at, index in enumerate(written["params"])}
            progress |= {index: record.progress.get(x) for index, x in labels.items()}
    unknown, unused = tree.get("state", {}).keys() - entries.keys(), set[str]()
    unknown |= tree.keys() - {"state", "param_groups"}
    state: dict[Any, dict[str, Any]] = {}
    for group, member in outline.pairs:
        found, known = entries[member.label], member.pop()
        recorded = progress.get(member.label)
        member.precision = recorded.precision if recorded and not outline.native else FULL_PRECISION
        if member.param.spec.dtype not in FLOAT_SIZES:
            if member.param.array.dtype.kind == "c":
                raise CheckpointError(
                    f"{member.name!r} is complex, and only real parameters are read from files. "
                    "Use polyopt_torch.export on the live optimizer."
                )
            continue  # Adagrad makes state even for whole numbers, which never step.
        if not found and member.param.role == "frozen":
            continue
        layout = layout_of(group.rule, group.dialect, member.param.spec)
        if layout.fields and "state" not in tree:
            raise CheckpointError(
                "The optimizer has 'param_groups' but no 'state'. Save optimizer.state_dict() "
                "whole, or pass --drop-optimizer."
            )
        own = {x.entry.key: found[x.entry.key] for x in layout.fields if x.entry.key in found}
        own = {key: x if isinstance(x, Deferred) else np.asarray(x) for key, x in own.items()}
        unknown |= (
            found.keys() - layout.keys - {MASTER, *(library.shared.values() if library else ())}
        )
        unused |= found.keys() & layout.keys - own.keys()
        if own or not layout.fields:
            # Saved state shows that a step was taken, even within a schedule's first epoch.
            guess = ParamState.saved(1 if step is None else max(step, int(bool(own))))
            known = recorded or known or guess
            member.take(decode(member.name, group.rule, layout, own, known))
            member.master = found.get(MASTER)
            state[member.label] = {k: x for k, x in found.items() if k in own or k == MASTER}
    context.reject_unknown("state", unknown)
    if any(isinstance(x, Deferred) for each in state.values() for x in each.values()) and library:
        context.findings.notes.append(
            f"The 8-bit state of {outline.native} is widened to float32. state_dtype='int8' keeps "
            "it as small."
        )
    if unused:
        context.findings.dropped.append(
            f"The state {listing(sorted(unused))}, which the present options do not use."
        )
    outline.tree = tree if library else {"state": state, "param_groups": saved}


def state_dicts(
    model: dict[str, Any], weights: Sequence[Weight], outline: OptimizerState | None
) -> list[Any]:
    if outline is None:
        return [model]
    groups, count, state = [], 0, dict[int, Any]()
    for group in outline.groups:
        indices = list(range(count, count := count + len(group.parameters)))
        settings = (
            IMPLEMENTATION_FLAGS | native_arguments(group)
            if group.dialect
            else options_of(group.rule)
        )
        if outline.position is not None:
            settings["initial_lr"] = group.base_lr
        if outline.native is None:
            rows = [(str(at), group.rule, member) for at, member in enumerate(group.parameters)]
            settings |= {KEY: write_metadata(rows, outline.evaluating), "lr": group.rule.lr}
            settings |= {"sparse": "lazy"} if group.lazy else {}
        groups.append(
            settings | {"params": indices, "param_names": [x.name for x in group.parameters]}
        )
        for index, member in zip(indices, group.parameters, strict=True):
            if member.started:
                layout = layout_of(group.rule, group.dialect, member.param.spec)
                entries = encode(group.rule, layout.fields, member, member.native_dtype)
                entries |= {} if member.master is None else {MASTER: member.master}
                state |= {index: entries} if entries else {}
    return [model, {"state": state, "param_groups": groups}]
