"""`state_dict` and `set_state_dict`."""

import copy
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import paddle
from paddle.optimizer.lr import LambdaDecay

from polyopt import CheckpointError, MigrationWarning, Rule
from polyopt.adapter import (
    KEY,
    TRANSPOSED,
    Metadata,
    ParamState,
    Stepper,
    check_master,
    check_same_rule,
    install,
    is_half,
    listing,
    recorded_rule,
    traits,
    warn_of_nearest_rounding,
)
from polyopt.frameworks.paddle.layers import NAME_TABLE
from polyopt.frameworks.paddle.state_dict import MASTERS, SCHEDULER, nested
from polyopt_paddle import private
from polyopt_paddle.accumulator_views import key_prefix, named, owner_of
from polyopt_paddle.accumulators import Accumulators, is_allocated, named_rules
from polyopt_paddle.backend import BACKEND
from polyopt_paddle.entry import parsed
from polyopt_paddle.state_dicts import Saved, layout_of, to_numpy


def _check_orientation(slot: ParamState, rule: Rule, recorded: ParamState) -> None:
    """Nothing else tells a square matrix's row state from its column state."""
    differs = recorded.step and (TRANSPOSED in recorded.scalars) != slot.transposed
    if differs and traits(rule, BACKEND.spec(slot.param)).oriented:
        then, now = ("(out, in)", "(in, out)")[:: 1 if slot.transposed else -1]
        raise CheckpointError(
            f"The saved run took parameter {slot.name!r} to be stored as {then}, but this "
            f"optimizer as {now}. Pass the saved run's model= or 'transposed'."
        )


def save(state: Accumulators, with_record: bool) -> dict[str, Any]:
    stepper, groups = state.stepper, state.groups
    rules = named_rules(groups)
    dialect = groups.dialect(dict.fromkeys(rules.values()))
    saved: dict[str, Any] = {}
    for live, rule in rules.items():
        # Beside our entry, a native class insists on state for every parameter that it meets.
        if (holder := state.holder(live, rule, always=with_record)) is None:
            continue
        slot = state.as_saved(holder, rule)
        owner = owner_of(live, slot)
        if slot.master is not None:
            saved.setdefault(MASTERS, {})[live.name] = named(slot.master, owner)
        for key, tensor in state.entries(live, slot, rule, dialect).items():
            name = f"{owner}_{key_prefix(state)}{key}_0"
            # The live tensors are not named after master weights that they do not have yet.
            saved[name] = named(tensor if slot.master is holder.master else tensor.detach(), name)
    if "foreach" in stepper.engines:  # It holds joined state, which the script may now free.
        stepper.invalidate_plan()
    if groups.scheduler is not None:
        saved[SCHEDULER] = groups.scheduler.state_dict()
    if with_record:
        saved[KEY] = state.record(rules)
    return saved


def load(accumulators: Accumulators, state_dict: Mapping[str, Any]) -> None:
    stepper, groups = accumulators.stepper, accumulators.groups
    schedule, masters = nested(state_dict, SCHEDULER), nested(state_dict, MASTERS)
    if is_own := accumulators.shows(state_dict.get(KEY)):
        accumulators.follow()  # It may have been filled in place, and perhaps only in part.
    record = parsed(to_numpy(state_dict[KEY]).tobytes()) if KEY in state_dict else None
    tensors = {
        k: x for k, x in state_dict.items() if k not in (NAME_TABLE, SCHEDULER, MASTERS, KEY)
    }
    rules = named_rules(groups)
    dialect = groups.dialect(dict.fromkeys(rules.values()))
    layouts = {slot: layout_of(slot, rule, dialect) for slot, rule in rules.items()}
    # Parameters that never moved need no place here.
    listed = record.progress if record else {}
    if len(listed) != len(rules):
        listed = {name: progress for name, progress in listed.items() if progress.step}
    saved = Saved(tensors, masters, layouts, private.key_prefix(groups.optimizer), listed)

    # The slices of sharding V2 get their memory, and their shapes, at the first step.
    holders = {
        slot: replace(slot.blank(), param=paddle.zeros(shape, slot.param.dtype))
        for slot in rules
        if not is_allocated(slot.param) and (shape := saved.largest_shape(slot)) is not None
    }
    position = schedule.get("last_epoch")
    states, streams = {}, {}
    for slot, rule in rules.items():
        name, recorded = saved.names.get(slot.name), None
        if record and name in record.rules:
            check_same_rule(recorded_rule(record.rules[name], rule, slot.name), rule, slot.name)
            recorded = record.progress[name]
            _check_orientation(slot, rule, recorded)
            streams[slot] = recorded.stream
        holder = holders.get(slot, slot)
        layout = layout_of(holder, rule, dialect)
        state = saved.read(
            slot, layout, rule, position if type(position) is int else None, recorded
        )
        check_master(stepper, holder, state.master if state else None)
        states[slot] = state
    _check_schedule(groups.scheduler, schedule)
    if bool(schedule) == (groups.scheduler is None):
        warnings.warn(
            "Only one of this optimizer and the saved run has a schedule, so none was loaded.",
            MigrationWarning,
            stacklevel=3,
        )
    absent = [
        slot.name
        for slot, layout in layouts.items()
        if layout.fields and not (slot.name in saved.names or slot.param.stop_gradient)
    ]
    if absent and saved.names:
        warnings.warn(
            f"The state dict has no state for {listing(absent)}, which will start afresh.",
            MigrationWarning,
            stacklevel=3,
        )

    _follow_saved_run(stepper, states, None if is_own else record)
    groups.follow_precision()
    with stepper.backend.stepping():
        accumulators.given_masters.clear()
        accumulators.forget()
        for slot, state in states.items():
            waits = slot in holders or not (state and state.step)
            install(stepper, slot, rules[slot], None if waits else state)
            slot.stream = streams.get(slot) or slot.stream
            if state and waits:  # The first step takes over whatever is no first value.
                fresh = accumulators.fresh(slot, rules[slot], holders.get(slot, slot).param)
                install(stepper, fresh, rules[slot], state, in_place=True)
    stepper.evaluating = bool(record and record.evaluating)
    if schedule and groups.scheduler is not None:
        groups.scheduler.set_state_dict(schedule)


def _follow_saved_run(
    stepper: Stepper, states: Mapping[ParamState, ParamState | None], record: Metadata | None
) -> None:
    """Go on storing half-precision weights as the saved run did, unless `rounding` was given."""
    half = [state for slot, state in states.items() if state and BACKEND.is_half(slot.param)]
    stepped = [state for state in half if state.step]
    masters = any(state.master is not None for state in half)
    # A native class's float32 state does not tell whether its weights had half precision.
    narrow = any(is_half(x.dtype.name) for state in stepped for x in state.arrays.values())
    if record and any(each.precision.rounding == "stochastic" for each in record.progress.values()):
        stepper.follow_saved_run("stochastic", masters)
    elif masters or narrow or (stepped and record):
        stepper.follow_saved_run("nearest", masters)
        if stepper.chooses_rounding and not stepper.master_weights:
            warn_of_nearest_rounding()


def _check_schedule(scheduler: Any, schedule: Mapping[str, Any]) -> None:
    if scheduler is not None and schedule:
        try:
            copy.deepcopy(scheduler).set_state_dict(schedule)
        except (KeyError, RuntimeError, TypeError) as error:
            raise CheckpointError(
                f"The saved {SCHEDULER!r} does not fit {type(scheduler).__name__} "
                f"({error!r}). Build the scheduler of the saved run."
            ) from None
    elif scheduler is not None and not isinstance(scheduler, LambdaDecay):
        raise CheckpointError(
            f"The optimizer has a scheduler, but the state dict has no {SCHEDULER!r}. Add "
            "scheduler.state_dict() under that key to start the schedule from where it is now."
        )
