"""Choose the optimizer that goes on with a run, and give it the state."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from polyopt.adapter.conventions import mindspore_dialect
from polyopt.checkpoint.contents import Checkpoint
from polyopt.compiler.traits import traits
from polyopt.dialects.catalogue import FRAMEWORKS, NativeClass, mishandled
from polyopt.dialects.codec import ParameterState
from polyopt.dialects.dialect import Dialect, native_for
from polyopt.dialects.entries import Scalar
from polyopt.dtypes import working_dtype
from polyopt.errors import CheckpointError, listing
from polyopt.migration.from_torch import own_dialect
from polyopt.migration.hints import Findings
from polyopt.migration.outline import Group, Member, Outline, as_type, hollow, layout_of
from polyopt.migration.placement import Placed
from polyopt.rule import Rule, differences, from_record, same_algorithm
from polyopt.state import FRUGAL_NUMPY, Spec, first_state

# The options in which a class's groups cannot differ, besides those that it has only one of.
_UNGROUPED = {
    "mindspore.AdaFactor": {"lr", "weight_decay"},
    "mindspore.FTRL": {"lr"},
    "paddle.Rprop": {"lr"},
}


def _is_half(array: Any) -> bool:
    return bool(working_dtype(array.dtype.name) != array.dtype.name)


def narrowed(checkpoint: Checkpoint) -> Checkpoint:
    """Give state its half-precision weight's type again, unless that would change any value."""
    states = dict(checkpoint.state)
    for name, state in checkpoint.state.items():
        if not _is_half(weight := checkpoint.weights[name]):
            continue
        arrays = {key: as_type(x, weight.dtype.name) for key, x in state.arrays.items()}
        with np.errstate(over="ignore"):
            if not all(np.array_equal(arrays[key], x) for key, x in state.arrays.items()):
                return checkpoint
        states[name] = replace(state, arrays=arrays)
    return replace(checkpoint, state=states)


def _note_precision(outline: Outline, findings: Findings) -> None:
    halves = [each for each in outline.members if _is_half(each.weight.array)]
    if outline.native and outline.framework == "torch":
        return
    if any(_is_half(x) for each in halves if each.state for x in each.state.arrays.values()):
        findings.notes.append(
            "The half-precision state is widened to float32, so later steps round less than the "
            "saved run's did."
        )
    if halves and outline.native:
        findings.notes.append(
            f"{outline.native} has no half-precision kernel on CPU. There, use polyopt_"
            f"{outline.native} in its place."
        )


def _obstacle(native: NativeClass, outline: Outline) -> str | None:
    """Say why a class cannot go on with the run, although it has the mathematics of each group."""
    rules, dialect, members = (
        [group.rule for group in outline.groups],
        native.dialect,
        outline.members,
    )
    varying = {name for rule in rules for name in differences(rule, rules[0])}
    varying |= {"lr"} if len({rule.lr for rule in rules}) > 1 else set()
    like_torch = "lr" in dialect.arguments
    fixed = (set() if like_torch else varying - {"lr", "weight_decay"}) | varying & _UNGROUPED.get(
        str(native), set()
    )
    halves = [each for each in members if _is_half(each.weight.array)]
    if fixed:
        return f"its groups cannot differ in {listing(sorted(fixed))}"
    if any(group.lazy != dialect.lazy for group in outline.groups):
        return "it treats sparse gradients otherwise"
    if outline.position is not None and "lr" in _UNGROUPED.get(str(native), ()):
        return "it cannot follow a schedule as the saved run did"
    if native.framework == "mindspore" and len(outline.steps) > 1:
        return "it keeps one step count for all parameters"
    if "." in dialect.name and any(isinstance(entry, Scalar) for entry in dialect.entries):
        return "it does not load all of its state"
    limits = [(getattr(rule, "step_sizes", (0, 0)), rule.lr) for rule in rules]
    if str(native) == "paddle.Rprop" and not all(x[0] <= rate <= x[1] for x, rate in limits):
        return "its rate must lie among its step sizes"
    if str(native) == "torch.Muon" and any(each.weight.array.ndim != 2 for each in members):
        return "it takes only matrices"
    if halves and str(native) not in ("paddle.Adam", "paddle.AdamW"):
        arrays = [(x, array) for x in halves if x.state for array in x.state.arrays.values()]
        if (
            native.framework != "torch"
            or outline.has_masters
            or any(a.dtype != x.weight.array.dtype for x, a in arrays)
        ):
            return "it does not keep float32 state for half-precision weights"
    return None


def choose(outline: Outline, findings: Findings) -> NativeClass | None:
    rules, reasons = [group.rule for group in outline.groups], []
    fitting = [
        NativeClass(outline.framework, dialect)
        for dialect in FRAMEWORKS[outline.framework].values()
        if all(dialect.from_rule(rule) is not None for rule in rules)
    ]
    # The class with our own optimizer's layout comes first, unless its kernel has a fault.
    own = _own_dialect(outline.framework, rules)
    fitting.sort(key=lambda each: (bool(mishandled(each.dialect, rules)), each.dialect is not own))
    for native in fitting:
        obstacle = _obstacle(native, outline)
        if str(native) == "torch.SparseAdam":
            obstacle = obstacle or "it takes no dense gradients"
        if obstacle is None:
            return native
        reasons.append(f"{native} has the mathematics, but {obstacle}.")
    because = reasons[0] if reasons else f"No class of {outline.framework} has this mathematics."
    findings.notes.append(f"{because} The state is for {outline.name}.")
    return None


def _own_dialect(framework: str, rules: Sequence[Rule]) -> Dialect | None:
    return (
        mindspore_dialect(rules)
        if framework == "mindspore"
        else native_for(FRAMEWORKS[framework], *rules)
    )


def nearest_rule(native: NativeClass, rule: Rule) -> Rule:
    """Return what a class computes when each of its arguments has the value that `rule` has."""
    if not same_algorithm(type(rule), native.dialect.rule):
        raise CheckpointError(
            f"{native} is unrelated to {rule.name}, and has no use for its state. Choose another "
            "class."
        )
    return native.rule(native.dialect.nearest_arguments(rule))


def _demand(outline: Outline, native: NativeClass, approximate: bool, findings: Findings) -> None:
    if native.framework != outline.framework:
        raise CheckpointError(
            f"--target-optimizer must be a class of {outline.framework}, not {native}."
        )
    changes: dict[str, Any] = {}
    for group in outline.groups:
        nearest = nearest_rule(native, group.rule)
        changes |= differences(group.rule, nearest)
        group.rule = nearest
    if changes:
        told = ", ".join(f"{name} is {now!r} for {then!r}" for name, (then, now) in changes.items())
        findings.inexact.append(f"{native} computes something else than the saved run did: {told}.")
        if not approximate:
            raise CheckpointError(
                f"{findings.inexact[-1]} Leave --target-optimizer out, or accept that with "
                "--approximate."
            )
    if obstacle := _obstacle(native, outline):
        raise CheckpointError(
            f"{native} cannot go on with this run: {obstacle}. Leave --target-optimizer out."
        )


def _first_state(rule: Rule, member: Member, value: Any) -> ParameterState:
    seen = np.asarray(value.T if member.transposed else value)
    with np.errstate(all="ignore"):
        arrays, scalars = first_state(
            rule, FRUGAL_NUMPY, seen.astype(working_dtype(seen.dtype.name), copy=False)
        )
    stored = {
        key: x.T if member.transposed and x.shape == seen.shape else x for key, x in arrays.items()
    }
    return ParameterState(0, stored, scalars)


def _fit_state(outline: Outline, values: dict[Member, Any], findings: Findings) -> None:
    """Give each member the state that its class keeps, and no other."""
    started, made, lost = [], set(), set()
    for group in outline.groups:
        for member in group.members:
            layout = layout_of(
                outline.framework, group, member.weight.spec, member.transposed
            ).state
            if member.state is None:
                if outline.framework != "torch":  # The others insist on state for every parameter.
                    member.state = _first_state(group.rule, member, values[member])
                    started += [member.key] if any(layout) else []
                continue
            arrays = member.state.arrays
            lost |= arrays.keys() - layout.arrays.keys()
            made |= layout.arrays.keys() - arrays.keys()
            kept = {
                key: arrays[key] if key in arrays else hollow(spec)
                for key, spec in layout.arrays.items()
            }
            member.state = replace(member.state, arrays=kept)
    if started:
        findings.synthesized.append(
            f"{listing(started)} had no state yet, and gets the first values."
        )
    if made:
        findings.synthesized.append(
            f"The state {listing(sorted(made))}, which the saved run did not keep, is zero."
        )
    if lost:
        findings.dropped.append(
            f"The state {listing(sorted(lost))}, which {outline.name} does not keep."
        )


def outline_for(
    checkpoint: Checkpoint,
    placed: Sequence[Placed],
    framework: str,
    demanded: NativeClass | None,
    approximate: bool,
    classes: Collection[type[Rule]],
    findings: Findings,
) -> Outline:
    """Return the target's optimizer, with each group's members in the target model's order."""
    groups = [
        Group(from_record(x.rule, classes), x.base_lr, [], lazy=x.lazy) for x in checkpoint.groups
    ]
    group_of = {
        name: group
        for saved, group in zip(checkpoint.groups, groups, strict=True)
        for name in saved.parameters
    }
    values = {}
    for each in placed:
        if group := group_of.get(each.name or ""):
            turned = each.transposed and framework == "paddle"
            member, weight = Member(each.target), checkpoint.weights[each.name or ""]
            seen = Spec(weight.shape, each.target.spec.dtype)
            member.transposed = turned and traits(group.rule, seen).oriented
            member.state, values[member] = (
                checkpoint.state.get(each.name or ""),
                weight.T if turned else weight,
            )
            if member.state and turned:
                arrays = {
                    k: x.T if x.shape == weight.shape else x for k, x in member.state.arrays.items()
                }
                master = None if member.state.master is None else member.state.master.T
                member.state = replace(member.state, arrays=arrays, master=master)
            if member.state and member.state.master is not None and not _is_half(each.target.array):
                raise CheckpointError(
                    f"{member.key!r} has float32 master weights, but the template's is not half "
                    "precision. Make the template in the type that the saved run used."
                )
            group.members.append(member)
    outline = Outline(
        framework,
        None,
        [x for x in groups if x.members],
        checkpoint.schedule_position,
        checkpoint.evaluating,
    )
    if demanded:
        _demand(outline, demanded, approximate, findings)
    native = outline.native = demanded or choose(outline, findings)
    rules = [group.rule for group in outline.groups]
    shared = native.dialect if native else _own_dialect(framework, rules)
    for group in outline.groups:
        group.dialect = (
            own_dialect(group.rule, group.lazy) if framework == "torch" and not native else shared
        )
        if native:
            group.rule = native.dialect.to_rule(native.dialect.from_rule(group.rule) or {})
    if native and (faults := mishandled(native.dialect, rules)):
        outline.drop_in = True
        findings.notes.append(
            f"{native} mishandles this value of {listing(faults)} on CPU, so the code uses "
            "polyopt's drop-in."
        )
    progress = [x.rule.lr / x.base_lr for x in outline.groups if x.base_lr]
    uneven = progress and not np.allclose(progress, progress[0], rtol=1e-5, atol=0)
    if uneven and outline.position is not None and framework != "torch":
        findings.notes.append(
            "The schedule did not keep the groups' rates in proportion. The code starts from the "
            "present rates, and one schedule for all would keep their present ratios."
        )
    _note_precision(outline, findings)
    _fit_state(outline, values, findings)
    return outline
