"""Choose the optimizer that goes on with a run, and give it the state."""

from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from polyopt.checkpoint.checkpoint import Checkpoint
from polyopt.checkpoint.compact import as_stored, stored_dtype
from polyopt.checkpoint.findings import Findings
from polyopt.checkpoint.fit import TargetModel
from polyopt.checkpoint.orientation import Placed
from polyopt.compiler.compaction import compact_dtypes
from polyopt.errors import CheckpointError, listing
from polyopt.formats.arrays import as_type, hollow
from polyopt.frameworks.catalogue import FRAMEWORKS
from polyopt.frameworks.codec import AS_IT_IS
from polyopt.frameworks.run import (
    OptimizerState,
    StoredGroup,
    StoredParam,
    notices_orientation,
    stored_param,
)
from polyopt.model.arrays import Spec, dtype_name, holds, working_dtype
from polyopt.model.dialect import NativeClass, mishandled
from polyopt.model.layout import FRUGAL_NUMPY, first_state, state_layout
from polyopt.model.precision import FULL_PRECISION
from polyopt.model.state import ParamState
from polyopt.rule import Rule, differences, from_record, same_algorithm
from polyopt.trainers.destination import Destination


def _is_half(array: Any) -> bool:
    return bool(working_dtype(dtype_name(array.dtype)) != dtype_name(array.dtype))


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


def _obstacle(native: NativeClass, optimizer: OptimizerState) -> str | None:
    """Say why a class cannot go on with the run, although it implements each group's update."""
    rules, dialect = optimizer.rules, native.dialect
    varying = {name for rule in rules for name in differences(rule, rules[0])}
    varying |= {"lr"} if len({rule.lr for rule in rules}) > 1 else set()
    free = {"lr", *varying} if dialect.per_group is None else set(dialect.per_group)
    if varying - free:
        return f"its groups cannot differ in {listing(sorted(varying - free))}"
    if any(group.lazy != dialect.lazy for group in optimizer.groups):
        return "it treats sparse gradients otherwise"
    if optimizer.position is not None and "lr" not in free:
        return "it cannot follow a schedule as the saved run did"
    if dialect.one_count and len(optimizer.steps) > 1:
        return "it keeps one step count for all parameters"
    for group, param_state in optimizer.pairs:
        spec, arrays = param_state.param.spec, list(param_state.arrays.values())
        if found := dialect.obstacle(group.rule, spec):
            return found
        if _is_half(param_state.param.array) and dialect.half_state != "float32":
            # Compact state has been rounded all along.
            arrays = [] if param_state.precision.is_random else arrays
            narrow = dialect.half_state and param_state.master is None
            if not narrow or any(each.dtype != param_state.param.array.dtype for each in arrays):
                return "it does not keep float32 state for half-precision weights"
            if dialect.for_dtype(group.rule, spec.dtype) != group.rule:
                return "it has other defaults for half-precision weights"
    return None


def _unclipped(native: NativeClass, optimizer: OptimizerState) -> str | None:
    clips = not optimizer.max_grad_norm or FRAMEWORKS[optimizer.framework].clips(native, optimizer)
    return None if clips else "it cannot clip all its groups by one norm"


def _unrounded(optimizer: OptimizerState) -> str | None:
    """Say what of the run's precision no native class has."""
    if any(each.precision.is_compact for each in optimizer.param_states):
        return "it does not keep compact state"
    return "it does not round stochastically" if _stochastic_weights(optimizer) else None


def _stochastic_weights(optimizer: OptimizerState) -> list[str]:
    halves = [x for x in optimizer.param_states if _is_half(x.param.array)]
    bare = [x for x in halves if x.master is None]
    return [each.name for each in bare if each.precision.rounding == "stochastic"]


def choose(
    optimizer: OptimizerState, findings: Findings, preferred: NativeClass | None = None
) -> NativeClass | None:
    framework, rules, reasons = FRAMEWORKS[optimizer.framework], optimizer.rules, []
    fitting = [
        x for x in framework.classes if all(x.dialect.from_rule(r) is not None for r in rules)
    ]
    # The class with our own optimizer's layout comes first, unless its kernel has a fault.
    own = framework.own_dialects(optimizer.groups)[0]
    fitting.sort(
        key=lambda each: (
            bool(mishandled(each.dialect, rules)),
            each != preferred,
            each.dialect is not own,
        )
    )
    for native in fitting:
        obstacle = (
            _unrounded(optimizer) or _obstacle(native, optimizer) or _unclipped(native, optimizer)
        )
        if (obstacle := obstacle or native.dialect.avoided) is None:
            return native
        reasons.append(f"{native} implements the same update, but {obstacle}.")
    reasons.append(f"No class of {optimizer.framework} implements this update.")
    findings.notes.append(f"{reasons[0]} The state is for {optimizer.name}.")
    return None


def _nearest_rule(native: NativeClass, rule: Rule) -> Rule:
    """Return what a class computes when each of its arguments has the value that `rule` has."""
    if not same_algorithm(type(rule), native.dialect.rule):
        raise CheckpointError(
            f"{native} is unrelated to {rule.name}, and has no use for its state. Choose another "
            "class, or another target."
        )
    return native.rule(native.dialect.nearest_arguments(rule))


def _demand(
    optimizer: OptimizerState,
    native: NativeClass,
    approximate: bool,
    findings: Findings,
    by_trainer: bool,
) -> None:
    remedy = f"Convert --to {optimizer.framework}" if by_trainer else "Leave --target-optimizer out"
    if native.framework != optimizer.framework:
        raise CheckpointError(
            f"--target-optimizer must be a class of {optimizer.framework}, not {native}."
        )
    changes: dict[str, Any] = {}
    inexact = []
    for group in optimizer.groups:
        nearest = _nearest_rule(native, group.rule)
        changes |= differences(group.rule, nearest)
        group.rule = nearest
    if changes:
        stated = ", ".join(
            f"{name} is {now!r} for {then!r}" for name, (then, now) in changes.items()
        )
        inexact.append(f"{native} computes something else than the saved run did: {stated}.")
    if keys := _stochastic_weights(optimizer):
        inexact.append(
            f"The saved run rounded {listing(keys)} stochastically. {native} rounds to nearest, "
            "which loses small steps."
        )
    findings.inexact += inexact
    if inexact and not approximate:
        raise CheckpointError(f"{inexact[0]} {remedy}, or accept that with --approximate.")
    if obstacle := _obstacle(native, optimizer) or (
        not by_trainer and _unclipped(native, optimizer)
    ):
        raise CheckpointError(f"{native} cannot go on with this run: {obstacle}. {remedy}.")


def _first_state(rule: Rule, each: Placed, checkpoint: Checkpoint) -> ParamState:
    seen = np.asarray(checkpoint.weights[each.name or ""])
    with np.errstate(all="ignore"):
        found = first_state(
            rule, FRUGAL_NUMPY, seen.astype(working_dtype(seen.dtype.name), copy=False)
        )
    return ParamState.saved(0, *found).laid_out(seen.shape, each.stored)


def complete_state(
    optimizer: OptimizerState, findings: Findings, rounded: Container[StoredParam]
) -> None:
    """Give parameters the state that their optimizer keeps and no other, and list the changes.

    `rounded` has those that the saved run rounded stochastically.
    """
    made, lost, anew = set[str](), set[str](), []
    retyped: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for group, param_state in optimizer.pairs:
        if not param_state.started:
            continue
        arrays = param_state.arrays
        specs = state_layout(group.rule, param_state.param.spec, param_state.transposed).arrays
        lost |= arrays.keys() - specs.keys()
        made |= specs.keys() - arrays.keys()
        kept = {key: arrays[key] if key in arrays else hollow(spec) for key, spec in specs.items()}
        seen = param_state.seen(Spec(param_state.param.spec.shape, "float32"))
        dtypes = {key: param_state.native_dtype or spec.dtype for key, spec in specs.items()}
        if param_state.precision.is_compact:
            dtypes |= compact_dtypes(
                group.rule, seen, param_state.precision.state_dtype, param_state.name
            )
            kept = {
                key: as_stored(x, dtypes[key], param_state.transposed) for key, x in kept.items()
            }
            param_state.native_dtype = AS_IT_IS
        param_state.arrays = kept
        goes_on = param_state in rounded and param_state.precision.is_random
        if goes_on and param_state.step and not param_state.stream:
            anew.append(param_state.name)
            continue
        for key in specs.keys() & arrays.keys():
            old, new = (
                x.replace("uint8", "int8") for x in (stored_dtype(arrays[key]), dtypes[key])
            )
            retyped[old, new][param_state.name] = None
    if anew:
        findings.notes.append(f"{listing(anew)} was split or joined, and draws other random bits.")
    if made:
        findings.synthesized.append(
            f"The state {listing(sorted(made))}, which the saved run did not keep, is zero."
        )
    if lost:
        findings.dropped.append(
            f"The state {listing(sorted(lost))}, which {optimizer.name} does not keep."
        )
    for (old, new), keys in retyped.items():
        how, then = ("upcast", "less") if old == "int8" or holds(new, old) else ("rounded", "more")
        if old != new:
            findings.notes.append(
                f"The {old} state of {listing(keys)} is {how} to {new}, so later steps round "
                f"{then} than the saved run's did."
            )


def _list_surprises(optimizer: OptimizerState, findings: Findings) -> None:
    native, notes = optimizer.native, findings.notes
    if native and (faults := mishandled(native.dialect, optimizer.rules)):
        optimizer.drop_in = True
        notes.append(
            f"{native} mishandles this value of {listing(faults)} on CPU, so the code uses "
            "polyopt's drop-in."
        )
    progress = [x.rule.lr / x.base_lr for x in optimizer.groups if x.base_lr]
    uneven = progress and not np.allclose(progress, progress[0], rtol=1e-5, atol=0)
    if uneven and optimizer.position is not None and not optimizer.schedules:
        notes.append(
            "The schedule did not keep the groups' learning rates in proportion. The code starts "
            "from the present ones, and one schedule for all would keep their present ratios."
        )
    halves = any(_is_half(each.param.array) for each in optimizer.param_states)
    if halves and native and native.dialect.half_state == "float32" and native.dialect.has_drop_in:
        notes.append(
            f"{native} has no half-precision kernel on CPU. There, use {native.drop_in} instead."
        )


def _with_one_class(
    optimizer: OptimizerState, demanded: NativeClass | None, destination: Destination
) -> None:
    """Choose the class unless one is demanded, and give each group its keys and its rule."""
    findings, groups = destination.findings, optimizer.groups
    demanded = destination.native if destination.insists else demanded
    if demanded:
        _demand(optimizer, demanded, destination.request.approximate, findings, destination.insists)
    native = optimizer.native = demanded or choose(optimizer, findings, destination.native)
    _list_surprises(optimizer, findings)
    for group, own in zip(groups, destination.framework.own_dialects(groups), strict=True):
        group.dialect = native.dialect if native else own
        if native:
            group.rule = native.dialect.to_rule(native.dialect.from_rule(group.rule) or {})


def optimizer_for(
    checkpoint: Checkpoint,
    placed: Sequence[Placed],
    target: TargetModel,
    demanded: NativeClass | None,
    destination: Destination,
) -> OptimizerState:
    """Return the target's optimizer, with each group's parameters in the model's order."""
    framework, group_of, groups = FRAMEWORKS[target.naming.framework], dict[str, StoredGroup](), []
    findings = destination.findings
    for saved in checkpoint.groups:
        groups.append(
            StoredGroup(
                from_record(saved.rule, target.classes),
                [],
                base_lr=saved.base_lr,
                precision=saved.precision,
                lazy=saved.lazy,
                clipping=saved.clipping,
                schedule=saved.schedule,
            )
        )
        group_of |= dict.fromkeys(saved.parameters, groups[-1])
    places, saved_order = {}, {name: at for at, name in enumerate(group_of)}
    # A template that has lost its order has none to impose.
    for each in (
        placed if target.ordered else sorted(placed, key=lambda x: saved_order.get(x.name or "", 0))
    ):
        if each.name is not None and (group := group_of.get(each.name)):
            param_state = stored_param(each.target)
            param_state.take(each.state(checkpoint))
            param_state.precision = group.precision
            param_state.transposed = each.stored_transposed and notices_orientation(
                param_state, group.rule
            )
            group.parameters.append(param_state)
            places[param_state] = each
    groups = [each for each in groups if each.parameters]
    optimizer = OptimizerState(
        framework.name, None, groups, checkpoint.schedule_position, checkpoint.evaluating
    )
    if not destination.is_trainer and (obstacle := framework.schedule_obstacle(optimizer)):
        findings.omit(
            "schedule",
            f"The schedule's function, since {obstacle}.",
            "`resume` can follow it: convert --to polyopt.",
        )
        for group in groups:
            group.schedule = None
    optimizer.native = destination.own_class(optimizer, checkpoint)
    if optimizer.native is None:
        _with_one_class(optimizer, demanded, destination)
    native = optimizer.native
    destination.arrange(optimizer, checkpoint)
    started, rounded = [], {x for x in optimizer.param_states if x.precision.is_random}
    for group, param_state in optimizer.pairs:
        if native:
            param_state.precision = FULL_PRECISION
        if native and native.dialect.half_state == "weight":
            param_state.native_dtype = param_state.param.spec.dtype
        if not (param_state.started or framework.starts_lazily):
            param_state.take(_first_state(group.rule, places[param_state], checkpoint))
            started += [param_state.name] if param_state.arrays or param_state.scalars else []
    if started:
        findings.synthesized.append(
            f"{listing(started)} had no state yet, and gets the first values."
        )
    complete_state(optimizer, findings, rounded)
    return optimizer
