"""An adapter's view of a live run, and exporting one."""

import abc
import math
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from polyopt.adapter.storage import install, snapshot
from polyopt.checkpoint.contents import Checkpoint, Clipping, SavedGroup
from polyopt.checkpoint.matching import ModelTensor, with_stated_layouts
from polyopt.compiler.traits import traits
from polyopt.dialects.codec import ParameterState
from polyopt.dialects.dialect import Dialect
from polyopt.dtypes import NumpyArray, Shape
from polyopt.errors import CheckpointError, MigrationWarning
from polyopt.optimizer import Batch, Stepper
from polyopt.rule import Rule, to_record
from polyopt.slot import Slot
from polyopt.state import Spec, state_layout


class Rate(NamedTuple):
    """A learning rate before its schedule, and now."""

    base: float
    current: float


class Run(abc.ABC):
    """An optimizer, native or ours, as `export` and `restore` see it."""

    stepper: Stepper
    batches: list[Batch]
    position: int | None = None

    def state(self, batch: Batch, slot: Slot) -> ParameterState | None:
        return snapshot(self.stepper.backend, slot, batch.rule)

    def base_rate(self, batch: Batch) -> float:
        return batch.rule.lr

    def clipping(self, batch: Batch) -> Clipping | None:
        return None

    def scheduled_options(self, batch: Batch) -> Collection[str]:
        """Name the options besides the rate that a schedule rewrites."""
        return ()

    def store(self, batch: Batch, slot: Slot, state: ParameterState | None) -> None:
        install(self.stepper, slot, batch.rule, state)

    @abc.abstractmethod
    def plan(
        self, rates: Sequence[Rate | None], position: int | None, steps: Mapping[Slot, int]
    ) -> Callable[[], None]:
        """Check that the optimizer can take each batch's rate, and these steps.

        Return what sets the rates and the schedule, to be called once the state is stored.
        """


def warn(message: str) -> None:
    warnings.warn(message, MigrationWarning, stacklevel=4)


def warn_if_mishandled(dialect: Dialect, arguments: Mapping[str, Any]) -> None:
    """Say so if a native run did not do what its arguments ask, since ours will."""
    for name, harmless in dialect.mishandled.items():
        if arguments.get(name, harmless) != harmless:
            warn(
                f"The native {dialect.name} mishandles {name}={arguments[name]!r} on CPU. The "
                "checkpoint records what was asked for, so the resumed run may take another course."
            )


def check_schedule(
    saved: Iterable[Rate | None], found: Iterable[float], position: int | None
) -> None:
    """Warn if a schedule, moved to the saved position, does not give the saved rates."""
    for rate, now in zip(saved, found, strict=True):
        if rate and not math.isclose(rate.current, now, rel_tol=1e-4, abs_tol=1e-6 * rate.base):
            gap = (
                f"the schedule gives a rate of {now:.6g}, but the saved run had "
                f"{rate.current:.6g}, from a base of {rate.base:.6g}."
            )
            warn(
                f"The checkpoint has no position for a schedule, and {gap} If that run had a "
                "schedule, pass it to `export` as scheduler=."
                if position is None
                else f"At position {position} {gap} Check the schedule."
            )
            return


def warn_unscheduled(position: int | None, remedy: str) -> None:
    if position is not None:
        warn(f"The saved run had a schedule, but this rate will stay as it is now. {remedy}")


def one_rate(rates: Iterable[float], what: str) -> float | None:
    """Return the value of a setting that several saved rates must share."""
    first = next(iter(rates := list(rates)), None)
    for other in rates:
        if first is not None and not math.isclose(first, other, rel_tol=1e-9):
            raise CheckpointError(
                f"The saved run has the rates {first:.6g} and {other:.6g} where {what} has only "
                "one. Give the optimizer the saved run's groups, or let `resume` build it."
            )
    return first


def rate_ratios(rates: Sequence[Rate], scheduled: float | None) -> tuple[Rate, list[float]]:
    """Return the group rate that the optimizer's own stands for, and each one's ratio to it.

    `scheduled` is what the optimizer's schedule gives now, if it has one.
    """
    usable = [rate for rate in rates if (rate.current if scheduled is None else rate.base)]
    if not usable:
        return rates[0], [1.0] * len(rates)
    if scheduled is None:
        return usable[0], [rate.current / usable[0].current for rate in rates]
    leader = min(usable, key=lambda rate: abs(rate.current - scheduled))
    return leader, [rate.base / leader.base for rate in rates]


def reoriented(
    state: ParameterState, whole: Collection[str], turn: Callable[[NumpyArray], NumpyArray]
) -> ParameterState:
    """Lay out, like its weight, the state that has the weight's shape."""
    arrays = {key: turn(array) if key in whole else array for key, array in state.arrays.items()}
    master = None if state.master is None else turn(state.master)
    return ParameterState(state.step, arrays, dict(state.scalars), master)


def like_weight(rule: Rule, shape: Shape, dtype: str) -> list[str]:
    arrays = state_layout(rule, Spec(shape, dtype)).arrays
    return [key for key, spec in arrays.items() if spec.shape == shape]


def members_of(run: Run, model: Sequence[ModelTensor]) -> dict[Slot, ModelTensor]:
    """Find the optimizer's parameters in the model. Paddle lists buffers among them."""
    by_identity, members = {id(each.tensor): each for each in model}, {}
    for batch in run.batches:
        for slot in batch.slots:
            found = by_identity.get(id(slot.param))
            if found is None:
                raise CheckpointError(
                    f"The optimizer's parameter {slot.name!r} is not in the model, so it has no "
                    "name. Pass a model that holds everything the optimizer trains."
                )
            if found.role == "buffer":
                continue
            if (found.transposed != slot.transposed or found.padded) and traits(
                batch.rule, slot.seen(found.spec)
            ).oriented:
                if not found.padded:
                    raise CheckpointError(
                        f"{batch.rule.name} depends on the orientation of {found.names[0]!r}, and "
                        "the optimizer and the model disagree about it. State it with transposed=."
                    )
                found = replace(found, padded=False)  # The extra axis is part of the mathematics.
            members[slot] = found
    return members


def export(
    framework: str, model: Sequence[ModelTensor], run: Run, transposed: Mapping[str, bool] | None
) -> Checkpoint:
    """Copy a run into a checkpoint."""
    backend = run.stepper.backend
    model = with_stated_layouts(model, transposed)
    members = members_of(run, model)
    tensors = {each.names[0]: each for each in (*model, *members.values())}
    groups, states = [], {}
    for batch in run.batches:
        slots = [slot for slot in batch.slots if slot in members]
        for slot in slots:
            state, each = run.state(batch, slot), members[slot]
            if state is not None:
                whole = like_weight(batch.rule, slot.seen(each.spec).shape, each.spec.dtype)
                state = states[each.names[0]] = reoriented(state, whole, each.to_neutral)
                state.arrays = {key: array.copy() for key, array in state.arrays.items()}
                state.master = None if state.master is None else state.master.copy()
        if slots:
            names = tuple(members[slot].names[0] for slot in slots)
            rule, base = to_record(batch.rule), run.base_rate(batch)
            groups.append(
                SavedGroup(names, rule, base, batch.lazy, batch.treatment, run.clipping(batch))
            )
    return Checkpoint(
        framework=framework,
        weights={
            name: each.to_neutral(backend.borrow(each.tensor)).copy()
            for name, each in tensors.items()
        },
        tensors={name: each.info for name, each in tensors.items()},
        groups=groups,
        state=states,
        schedule_position=run.position,
        evaluating=run.stepper.evaluating,
    )
