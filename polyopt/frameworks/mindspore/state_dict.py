"""A MindSpore optimizer's state, both ways. Its keys are a prefix and the weight's own key."""

import functools
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from polyopt.checkpoint.findings import Setting
from polyopt.checkpoint.weights import Weight
from polyopt.errors import CheckpointError, listing
from polyopt.frameworks.codec import NativeLayout, decode, encode, native_layout
from polyopt.frameworks.group_schedules import sampled
from polyopt.frameworks.infer_groups import Evidence, stated_groups
from polyopt.frameworks.load_options import Context
from polyopt.frameworks.metadata import KEY, Metadata, metadata_in, write_metadata
from polyopt.frameworks.mindspore.layers import (
    MASTER_PREFIX,
    PREFIXES,
    SETTINGS,
    SHARED,
    is_reserved,
    key_of,
    owners_of,
    state_prefixes,
)
from polyopt.frameworks.mindspore.optimizers import DIALECTS, FORMERS, NN, STEP, own_dialect
from polyopt.frameworks.mindspore.snippet import recipe
from polyopt.frameworks.raw import Parts
from polyopt.frameworks.run import (
    OptimizerState,
    StoredGroup,
    StoredParam,
    refuse_names,
    stored_param,
)
from polyopt.model.arrays import FLOAT_SIZES, Spec, intended
from polyopt.model.dialect import Dialect, NativeClass, could_write
from polyopt.model.entries import Count, Scalar, is_shared
from polyopt.model.precision import FULL_PRECISION
from polyopt.model.state import ParamState
from polyopt.rule import Rule, with_options

# These may stand among a parameter's scalars in our own entry. A step there is relative to
# `global_step`, so that a compiled graph, which cannot rewrite the entry, leaves it true.
AT_REST = "at rest"  # its step is absolute, because it did not take part in the last one
OWN_RATE = "own rate"  # `set` parted its rate from a parameter that other groups share
_RECORD_BYTES, _RECORD_BYTES_A_LABEL = 32768, 28


def record_size(parameters: Iterable[tuple[str, Iterable[str]]]) -> int:
    """Return the length of our entry, given each parameter's name and those of its scalars.

    It must not depend on options or groups, or a checkpoint would not load.
    """
    labels = [each for name, scalars in parameters for each in (name, AT_REST, OWN_RATE, *scalars)]
    return _RECORD_BYTES + sum(len(json.dumps(each)) + _RECORD_BYTES_A_LABEL for each in labels)


def layout_of(rule: Rule, dialect: Dialect | None, param: Spec) -> NativeLayout:
    layout = native_layout(rule, dialect, param, False, STEP, suffix=".")
    # Ascend has no float64. Our own entry keeps the remaining digits of scalar state.
    single = Spec((), "float32")
    found = [x._replace(spec=single) if isinstance(x.entry, Scalar) else x for x in layout.fields]
    return layout._replace(fields=found)


def recorded_progress(record: Metadata | None, name: str, position: int) -> ParamState | None:
    known = record.progress.get(name) if record else None
    if known is None or AT_REST in known.scalars:
        return known
    return replace(known, step=max(known.step + position, 0))


def own_fields(layout: NativeLayout, is_recorded: bool) -> NativeLayout:
    """Shared numbers speak for one group and one step count. Our own entry says more."""
    kept = [
        x
        for x in layout.fields
        if x.entry.key != STEP.key and not (is_recorded and is_shared(x.entry))
    ]
    return layout._replace(fields=kept)


def _state_keys(tree: Mapping[str, Any]) -> set[str]:
    return {x for x in tree if not (SETTINGS.fullmatch(x) or x.startswith(MASTER_PREFIX))}


def candidates(tree: Mapping[str, Any], others: bool = False) -> list[NativeClass]:
    """Return the classes that could have written this state, beside `others` keys or not."""
    found = {next((x for x in PREFIXES if key.startswith(x)), key) for key in _state_keys(tree)}

    def fits(dialect: Dialect) -> bool:
        # Some versions count only under a schedule, and some classes save no scalar state.
        unsaved = {
            x.key
            for x in dialect.entries
            if x.key == STEP.key or (isinstance(x, Scalar) and dialect.name not in NN)
        }
        return could_write(dialect, found - {STEP.key} | unsaved, others)

    known = (DIALECTS | FORMERS).values()
    return [NativeClass("mindspore", dialect) for dialect in known if fits(dialect)]


def _rate(value: Any, position: int) -> float | None:
    rates = np.ravel(value)
    if not rates.size or rates.dtype.kind != "f":
        return None
    return intended(rates[min(position, rates.size - 1)])


def _check_group_rates(
    tree: Mapping[str, Any], groups: Sequence[StoredGroup], position: int
) -> None:
    stated = [group.rule.lr for group in groups]
    for key in tree:
        rate = _rate(tree[key], position) if key.startswith("learning_rate_group_") else None
        if rate is not None and not np.isclose(stated, rate, rtol=1e-6, atol=0).any():
            raise CheckpointError(
                f"The run had a group with the rate {rate!r} ({key!r}), and the file does not say "
                f"who was in it. Name them: --group 'PATTERN:lr={rate!r}'."
            )


def _offset(dialect: Dialect | None) -> int:
    """Return what a class's `global_step` is ahead of the steps taken."""
    entries = dialect.entries if dialect else ()
    return next((x.offset for x in entries if isinstance(x, Count) and x.key == STEP.key), 0)


def _counted(tree: Mapping[str, Any], native: NativeClass | None) -> int | None:
    counts = np.ravel(tree.get(STEP.key, [])) - _offset(native and native.dialect)
    if counts.size != 1 or counts.dtype.kind not in "iu" or counts[0] < 0:
        return None
    # Earlier releases counted only under a schedule.
    stepped = (tree[key].size and np.ptp(tree[key]) for key in _state_keys(tree))
    return None if not counts[0] and KEY not in tree and any(stepped) else int(counts[0])


def _is_undecayed(native: NativeClass, member: StoredParam) -> bool:
    """Without groups, most of the `nn` classes go by a parameter's name."""
    filters = native.dialect.name in NN.keys() - {"FTRL", "AdaFactor"}
    return filters and ("beta" in member.name or "gamma" in member.name)


def describe(parts: Parts, weights: Sequence[Weight], context: Context) -> OptimizerState:
    tree, hints, report = parts.optimizer, context.hints, context.report
    record, keys = metadata_in(tree), _state_keys(tree)
    counted = _counted(tree, context.stated or parts.native)
    held = record.rules if record else {x for key in keys for x in owners_of(key, PREFIXES)}
    frozen = context.frozen(weights)
    chosen = [x for x in weights if x.keys[0] in held and x.names[0] not in frozen]
    chosen = [x for x in chosen if x.spec.dtype in FLOAT_SIZES]

    def arguments(native: NativeClass) -> dict[str, Any]:
        def has(prefix: str) -> bool:
            return any(key.startswith(prefix) for key in keys)

        shown: dict[str, Any] = {"use_amsgrad": has("vhat.")}
        if native.dialect.library:
            shown["amsgrad"] = has("max_exp_avg_sq.")
        if native.dialect.name in NN:
            shown["centered"] = has("mean_grad.")
            if np.size(tree.get("momentum", [])) == 1:
                shown["momentum"] = intended(tree["momentum"])
        if native.dialect.name == "AdaFactor" and not has("exp_avg."):
            shown["beta1"] = None
        return {name: value for name, value in shown.items() if name in native.dialect.arguments}

    # The fused AdamW reads its schedule at `global_step`, which is one behind.
    position = max((counted or 0) + _offset((x := context.stated or parts.native) and x.dialect), 0)
    rates = [tree[key] for key in sorted(key for key in tree if key.startswith("learning_rate"))]
    rate = _rate(rates[0], position) if rates else None
    base = intended(np.max(rates[0])) if rate is not None and np.ndim(rates[0]) else None
    if base is not None:
        upcoming = [intended(each) for each in np.ravel(rates[0])[position : position + 3]]
        context.findings.settings.append(Setting("next rates", upcoming, "read"))
    evidence = Evidence(
        *(functools.partial(candidates, tree), arguments, rate, base, record),
        parts=parts,
        position=position if counted is not None and (base is not None or not rates) else None,
        lazy="use_lazy",
        loss_scale="loss_scale",
        undecayed=_is_undecayed,
    )
    native, groups = stated_groups([stored_param(x, x.keys[0]) for x in chosen], evidence, context)
    # A schedule object leaves no key, and a list is saved whole.
    scheduled = any(map(np.ndim, rates)) if rates else counted is not None
    if context.stated:
        scheduled &= bool(groups) and not getattr(groups[0].rule, "relative_step", False)
        if (
            scheduled
            and rate is None
            and not ("learning_rate" in hints.get("set", {}) or parts.schedule)
        ):
            raise CheckpointError(
                "The run followed a schedule object, which leaves no rate in the file. Give the "
                "present one with --set learning_rate=VALUE, or the base rate with that and the "
                "function with --schedule."
            )
    if not report or context.stated:
        _check_group_rates(tree, groups, position)
    elif scheduled := report["target"]["schedule_position"] is not None:
        # A native class counts steps, which the schedule of the saved run may not have.
        position += (
            report["target"]["schedule_position"] - (report["target"]["step"] or 0) if native else 0
        )
    for group in groups:
        group.dialect = native.dialect if native else own_dialect([x.rule for x in groups])
        for member in group.parameters if record and not hints.get("group") else ():
            if (known := recorded_progress(record, member.label, 0)) and OWN_RATE in known.scalars:
                group.rule = with_options(group.rule, {"lr": known.scalars[OWN_RATE]})
    if scheduled and base is not None and len(rates) == 1 and not report:
        table = sampled(np.ravel(rates[0]).tolist(), base, 0)
        parts.schedule = parts.schedule or (lambda base: table)
    return OptimizerState("mindspore", native, groups, position if scheduled else None)


def read_state(tree: Any, outline: OptimizerState, step: int | None, context: Context) -> None:
    record, counted, used = metadata_in(tree), _counted(tree, outline.native), set(SHARED)
    for group, member in outline.pairs:
        name, recorded = member.label, recorded_progress(record, member.label, counted or 0)
        layout = own_fields(layout_of(group.rule, group.dialect, member.param.spec), bool(recorded))
        keys = {each.entry: key_of(each.entry, name) for each in layout.fields}
        if lost := [x.key for x, key in keys.items() if isinstance(x, Scalar) and key not in tree]:
            raise CheckpointError(
                f"{outline.name} leaves {listing(lost)} out of its checkpoints, so no run can go "
                "on from them exactly. Use polyopt_mindspore.export on the live optimizer."
            )
        found = {x.key: np.asarray(tree[key]) for x, key in keys.items() if key in tree}
        guess = ParamState.saved(max(step or 0, 1) if counted is None else counted)
        member.take(decode(name, group.rule, layout, found, recorded or member.pop() or guess))
        member.precision = (
            record.progress[name].precision if record and recorded else FULL_PRECISION
        )
        member.master = tree.get(MASTER_PREFIX + name)
        used.update(keys.values())
    labels, rest = {each.label for each in outline.members}, _state_keys(tree) - used
    context.reject_unknown(
        "state", unknown := {x for x in rest if labels.intersection(owners_of(x, PREFIXES))}
    )
    if unused := sorted(rest - unknown):
        context.findings.dropped.append(
            f"State of tensors that are not trained: {listing(unused)}."
        )
    outline.evaluating = bool(record and record.evaluating)
    outline.tree = {
        k: x for k, x in tree.items() if not k.startswith("learning_rate") and k not in rest
    }


def state_dicts(
    model: dict[str, Any], weights: Sequence[Weight], outline: OptimizerState | None
) -> list[Any]:
    refuse_names(model.keys() & {"", "crc_num", "random_op"}, "MindSpore")
    if outline is None:
        return [model]
    # Without its weights, MindSpore's loader may take a moment for the weight of that name.
    tree = {each.name: model[each.name] for each in outline.members}
    prefixes = state_prefixes(() if outline.native else outline.rules)
    owners = {key: x for key in tree for x in owners_of(key, prefixes) if x in model}
    refuse_names([key for key in tree if is_reserved(key) or key in owners], "MindSpore")
    _, groups, arguments = recipe(outline)
    rate, labels = arguments.get("learning_rate"), []
    # Loading it would overwrite a schedule, and with groups of their own rates it has other keys.
    if outline.native and rate and outline.position is None and all("lr" not in x for x in groups):
        tree["learning_rate"] = np.array(rate, np.float32)
    # The native classes index a schedule by their count. Ours can keep the two apart.
    position = (
        max(outline.steps) if outline.native or outline.position is None else outline.position
    )
    for group, member in sorted(outline.pairs, key=lambda x: x[1].step):
        layout = layout_of(group.rule, group.dialect, member.param.spec)
        labels.append((member.name, layout.state.scalars))
        entries = encode(group.rule, layout.fields, member, member.native_dtype)
        tree |= {key_of(x.entry, member.name): entries[x.entry.key] for x in layout.fields}
        if member.master is not None:
            tree[MASTER_PREFIX + member.name] = member.master
    if outline.native is None or STEP.key in tree:
        tree[STEP.key] = np.array([position + _offset(outline.groups[0].dialect)], np.int32)
    if outline.native is None:
        rows = [
            (member.name, group.rule, replace(member, step=member.step - position))
            for group, member in outline.pairs
        ]
        text = write_metadata(rows, outline.evaluating).encode()
        tree[KEY] = np.frombuffer(text.ljust(record_size(labels)), np.uint8)
    return [model, tree]
