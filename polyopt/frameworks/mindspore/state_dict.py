"""The codec of a MindSpore optimizer's state, for its live Parameters and for files alike.

The state dict is flat. A key is a prefix followed by the weight's own key, except for the numbers
that all parameters share, such as `global_step` and Adam's beta powers.
"""

import functools
import json
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from polyopt.checkpoint.findings import Setting
from polyopt.checkpoint.weights import Weight
from polyopt.errors import CheckpointError, listing
from polyopt.frameworks.codec import Field, NativeLayout, decode, encode, entry_value, native_layout
from polyopt.frameworks.group_schedules import sampled
from polyopt.frameworks.infer_groups import Evidence, stated_groups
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
from polyopt.frameworks.mindspore.optimizers import DIALECTS, FORMERS, NN, STEP, own_dialect
from polyopt.frameworks.mindspore.snippet import recipe
from polyopt.frameworks.raw import RunContents
from polyopt.frameworks.run import (
    OptimizerState,
    StoredGroup,
    StoredParam,
    refuse_names,
    stored_param,
)
from polyopt.model.arrays import FLOAT_SIZES, NumpyArray, Spec, intended
from polyopt.model.dialect import Dialect, NativeClass, could_write
from polyopt.model.entries import Count, Derived, FirstStepFlag, Scalar, is_shared
from polyopt.model.precision import FULL_PRECISION, Precision
from polyopt.model.state import ParamState
from polyopt.rule import Rule, with_options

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
        skipped: The parameters that missed the last step.
        own_lrs: The learning rates that no Parameter holds.
        precisions: A precision and a random stream to record in place of a parameter's own.
    """
    described = []
    for state, rule in rules.items():
        step, scalars = state.step - position, state.scalars
        if state in own_lrs:
            scalars = scalars | {OWN_LR: own_lrs[state]}
        if state in skipped:
            step, scalars = state.step, scalars | {SKIPPED: 1}
        precision, stream = precisions.get(state) or (state.precision, state.stream)
        progress = ParamState(
            transposed=state.transposed,
            step=step,
            scalars=scalars,
            precision=precision,
            stream=stream,
        )
        described.append((state.name, rule, progress))
    text = write_metadata(described, evaluating).encode()
    return np.frombuffer(text.ljust(size), np.uint8)


def recorded_progress(metadata: Metadata | None, name: str, position: int) -> ParamState | None:
    """Return what the metadata says of a parameter, with an absolute step count."""
    known = metadata.progress.get(name) if metadata else None
    if known is None or SKIPPED in known.scalars:
        return known
    return replace(known, step=max(known.step + position, 0))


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
    saved = np.ravel(tree.get(STEP.key, []))
    if saved.size != 1 or saved.dtype.kind not in "iu":
        return None
    if (counts := saved - _offset(native and native.dialect))[0] < 0:
        return None
    # Earlier releases counted only under a schedule.
    stepped = (tree[key].size and np.ptp(tree[key]) for key in _state_keys(tree))
    return None if not counts[0] and KEY not in tree and any(stepped) else int(counts[0])


def _is_undecayed(native: NativeClass, member: StoredParam) -> bool:
    """Without groups, most of the `nn` classes go by a parameter's name."""
    filters = native.dialect.name in NN.keys() - {"FTRL", "AdaFactor"}
    return filters and ("beta" in member.name or "gamma" in member.name)


def describe(
    contents: RunContents, weights: Sequence[Weight], context: ReadContext
) -> OptimizerState:
    tree, hints, report = contents.optimizer, context.options, context.report
    record, keys = metadata_in(tree), _state_keys(tree)
    counted = _counted(tree, context.stated or contents.trainer.native)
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
    position = max(
        (counted or 0) + _offset((x := context.stated or contents.trainer.native) and x.dialect), 0
    )
    rates = [tree[key] for key in sorted(key for key in tree if key.startswith("learning_rate"))]
    rate = _rate(rates[0], position) if rates else None
    base = intended(np.max(rates[0])) if rate is not None and np.ndim(rates[0]) else None
    if base is not None:
        upcoming = [intended(each) for each in np.ravel(rates[0])[position : position + 3]]
        context.findings.settings.append(Setting("next rates", upcoming, "read"))
    evidence = Evidence(
        *(functools.partial(candidates, tree), arguments, rate, base, record),
        contents=contents,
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
            and not ("learning_rate" in hints.get("set", {}) or contents.trainer.schedule)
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
            if (known := recorded_progress(record, member.label, 0)) and OWN_LR in known.scalars:
                group.rule = with_options(group.rule, {"lr": known.scalars[OWN_LR]})
    if scheduled and base is not None and len(rates) == 1 and not report:
        table = sampled(np.ravel(rates[0]).tolist(), base, 0)
        contents.trainer.schedule = contents.trainer.schedule or (lambda base: table)
    return OptimizerState("mindspore", native, groups, position if scheduled else None)


def read_state(tree: Any, outline: OptimizerState, step: int | None, context: ReadContext) -> None:
    record, counted, used = metadata_in(tree), _counted(tree, outline.native), set(SHARED)
    for group, member in outline.pairs:
        name, recorded = member.label, recorded_progress(record, member.label, counted or 0)
        layout = layout_of(group.rule, group.dialect, member.param.spec)
        fields = fields_to_decode(name, layout, use_shared=recorded is None)
        absent = [field.entry for key, field in fields.items() if key not in tree]
        if lost := [entry.key for entry in absent if isinstance(entry, Scalar)]:
            raise CheckpointError(
                f"{outline.name} leaves {listing(lost)} out of its checkpoints, so no run can go "
                "on from them exactly. Use polyopt_mindspore.export on the live optimizer."
            )
        guess = ParamState.saved(max(step or 0, 1) if counted is None else counted)
        known = recorded or member.pop() or guess
        member.take(decode_state(tree, name, group.rule, layout, fields, known))
        member.precision = (
            record.progress[name].precision if record and recorded else FULL_PRECISION
        )
        member.master = tree.get(master_key(name))
        used.update(fields)
    labels, rest = {each.label for each in outline.param_states}, _state_keys(tree) - used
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
    tree = {each.name: model[each.name] for each in outline.param_states}
    prefixes = state_prefixes(() if outline.native else outline.rules)
    owners = {key: x for key in tree for x in owners_of(key, prefixes) if x in model}
    refuse_names([key for key in tree if is_reserved(key) or key in owners], "MindSpore")
    _, groups, arguments = recipe(outline)
    rate, layouts = arguments.get("learning_rate"), []
    # Loading it would overwrite a schedule, and with groups of their own rates it has other keys.
    if outline.native and rate and outline.position is None and all("lr" not in x for x in groups):
        tree["learning_rate"] = np.array(rate, np.float32)
    # The native classes index a schedule by their count. Ours can keep the two apart.
    position = (
        max(outline.steps) if outline.native or outline.position is None else outline.position
    )
    # The parameter that has taken the most steps comes last, and so decides the shared numbers.
    for group, member in sorted(outline.pairs, key=lambda x: x[1].step):
        layout = layout_of(group.rule, group.dialect, member.param.spec)
        layouts.append((member.name, layout))
        entries = encode(group.rule, layout.fields, member, member.native_dtype)
        for key, field in fields_by_key(member.name, layout).items():
            tree[key] = entries[field.entry.key]
        if member.master is not None:
            tree[master_key(member.name)] = member.master
    if outline.native is None or STEP.key in tree:
        tree[STEP.key] = np.array([position + _offset(outline.groups[0].dialect)], np.int32)
    if outline.native is None:
        rules = {member: group.rule for group, member in outline.pairs}
        tree[KEY] = encode_metadata(rules, position, outline.evaluating, metadata_size(layouts))
    return [model, tree]
