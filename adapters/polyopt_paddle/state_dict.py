"""`state_dict` and `set_state_dict`.

The keys, and the numbers under them, come from the codec that also reads and writes Paddle's files.
"""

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
    ParamState,
    check_master,
    install_state,
    is_half,
    listing,
    traits,
)
from polyopt.frameworks.paddle import state_dict as codec
from polyopt.frameworks.paddle.state_dict import MASTERS, SCHEDULER
from polyopt_paddle import private
from polyopt_paddle.accumulators import named
from polyopt_paddle.backend import BACKEND
from polyopt_paddle.pieces import install_piece, whole_spec
from polyopt_paddle.state import (
    ExposedState,
    follow_saved_rounding,
    is_allocated,
    layout_of,
    to_numpy,
)


def save_state(exposed: ExposedState, with_metadata: bool) -> dict[str, Any]:
    """Return the state dict, whose state arrays are the live tensors."""
    stepper, groups = exposed.stepper, exposed.groups
    rules = groups.rules_by_state()
    dialect = groups.dialect(rules.values())
    optimizer_name = private.optimizer_name(groups.optimizer)
    saved: dict[str, Any] = {}
    for live, rule in rules.items():
        # Beside our entry, a native class insists on state for every parameter that it meets.
        if (visible := exposed.visible(live, rule, always=with_metadata)) is None:
            continue
        state = exposed.as_saved(visible, rule)
        has_master = state.master is not None
        if has_master:
            owner = codec.owner_name(live.name, has_master)
            saved.setdefault(MASTERS, {})[live.name] = named(state.master, owner)
        entries = exposed.entries(live, state, rule, dialect)
        for key, tensor in codec.keyed(live.name, entries, has_master, optimizer_name).items():
            # The live tensors are not named after master weights that they do not have yet.
            saved[key] = named(tensor if state.master is visible.master else tensor.detach(), key)
    if "foreach" in stepper.engines:  # It holds joined state, which the script may now free.
        stepper.invalidate_plan()
    if groups.scheduler is not None:
        saved[SCHEDULER] = groups.scheduler.state_dict()
    if with_metadata:
        saved[KEY] = exposed.metadata(rules)
    return saved


def load_state(exposed: ExposedState, state_dict: Mapping[str, Any]) -> None:
    """Check all of a state dict, and then copy it into the optimizer."""
    stepper, groups = exposed.stepper, exposed.groups
    if is_own := exposed.is_own_metadata(state_dict.get(KEY)):
        exposed.read_back()  # It may have been filled in place, and perhaps only in part.
    rules = groups.rules_by_state()
    dialect = groups.dialect(rules.values())
    saved = codec.SavedState(
        state_dict,
        layouts={live.name: layout_of(live, rule, dialect) for live, rule in rules.items()},
        trained=[x.name for x in rules if not (x.param.stop_gradient or x in groups.elsewhere)],
        optimizer_name=private.optimizer_name(groups.optimizer),
        to_numpy=to_numpy,
    )

    # The slices of sharding V2 get their memory, and their shapes, at the first step.
    stand_ins = {
        live: replace(live.blank(), param=paddle.zeros(shape, live.param.dtype))
        for live in rules
        if not (live.partition or is_allocated(live.param))
        and (shape := saved.largest_shape(live.name)) is not None
    }
    states, streams = {}, {}
    for live, rule in rules.items():
        if recorded := saved.recorded(live.name, rule):
            _check_orientation(live, rule, recorded)
            streams[live] = recorded.stream
        target = stand_ins.get(live, live)
        state = saved.read(live.name, rule, layout_of(target, rule, dialect), recorded)
        check_master(stepper, target, state.master if state else None)
        states[live] = state
    _check_schedule(groups.scheduler, saved.schedule)
    if bool(saved.schedule) == (groups.scheduler is None):
        _warn("Only one of this optimizer and the saved run has a schedule, so none was loaded.")
    if saved.absent:
        _warn(f"The state dict has no state for {listing(saved.absent)}, which will start afresh.")

    metadata = None if is_own else saved.metadata
    has_masters, to_nearest = _half_precision_form(states, metadata is not None)
    follow_saved_rounding(stepper, metadata, has_masters, to_nearest)
    groups.follow_precision()
    with BACKEND.stepping():
        exposed.given_masters.clear()
        exposed.forget()
        for live, state in states.items():
            waits = not live.partition and (live in stand_ins or not (state and state.step))
            install = install_piece if live.partition else install_state
            install(stepper, live, rules[live], None if waits else state)
            live.stream = streams.get(live) or live.stream
            if state and waits:  # The first step takes over whatever is no first value.
                fresh = exposed.fresh(live, rules[live], stand_ins.get(live, live).param)
                install_state(stepper, fresh, rules[live], state, in_place=True)
    stepper.evaluating = bool(saved.metadata and saved.metadata.evaluating)
    if saved.schedule and groups.scheduler is not None:
        groups.scheduler.set_state_dict(saved.schedule)


def _warn(message: str) -> None:
    """Warn the caller of `set_state_dict`."""
    warnings.warn(message, MigrationWarning, stacklevel=4)


def _half_precision_form(
    states: Mapping[ParamState, ParamState | None], has_metadata: bool
) -> tuple[bool, bool]:
    """Return whether the saved run had master weights, and whether it stepped half precision."""
    half = [state for live, state in states.items() if state and BACKEND.is_half(live.param)]
    stepped = [state for state in half if state.step]
    has_masters = any(state.master is not None for state in half)
    # A native class's float32 state does not tell whether its weights had half precision.
    half_state = any(is_half(x.dtype.name) for state in stepped for x in state.arrays.values())
    return has_masters, half_state or (bool(stepped) and has_metadata)


def _check_orientation(live: ParamState, rule: Rule, recorded: ParamState) -> None:
    """Nothing else tells a square matrix's row state from its column state."""
    was_transposed = TRANSPOSED in recorded.scalars
    differs = recorded.step and was_transposed != live.transposed
    in_blocks = live.partition and live.precision.state_dtype == "int8"
    if differs and (in_blocks or traits(rule, whole_spec(live)).oriented):
        stored_as = {False: "(out, in)", True: "(in, out)"}
        raise CheckpointError(
            f"The saved run took parameter {live.name!r} to be stored as "
            f"{stored_as[was_transposed]}, but this optimizer as {stored_as[live.transposed]}. "
            "Pass the saved run's model= or 'transposed'."
        )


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
