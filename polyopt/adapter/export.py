"""An adapter's view of a live run, and exporting one."""

import abc
import itertools
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from polyopt.adapter.learning_rates import LearningRate
from polyopt.adapter.state import install
from polyopt.checkpoint.checkpoint import Checkpoint
from polyopt.checkpoint.compact import from_stored
from polyopt.checkpoint.findings import Findings
from polyopt.checkpoint.info import Scaler, Training
from polyopt.checkpoint.probe import Probe
from polyopt.checkpoint.weights import Weight, state_layouts
from polyopt.conversion.assembly import Origin, assemble, detach
from polyopt.errors import CheckpointError, MigrationWarning, listing
from polyopt.frameworks.group_schedules import adopt, sampled
from polyopt.frameworks.interface import Framework
from polyopt.frameworks.load_options import Context, check_count
from polyopt.frameworks.raw import AVERAGE_COUNTS, Parts, averages
from polyopt.frameworks.run import OptimizerState, StoredGroup, StoredParam, stored_param
from polyopt.model.arrays import NumpyArray
from polyopt.model.dialect import Dialect, NativeClass
from polyopt.model.groups import Clipping, ParamGroup, by_global_norm
from polyopt.model.state import ParamState
from polyopt.runtime.stepper import Stepper
from polyopt.schedules import Schedule


class Run(abc.ABC):
    """An optimizer, native or ours, as `export_run` and `restore` see it."""

    framework: Framework
    stepper: Stepper
    batches: list[ParamGroup]
    position: int | None = None
    dialect: Dialect | None = None  # of its class, which our `Optimizer` has none of
    is_ours = True  # whether its slots, and not the framework, keep the counts
    copies = True  # Otherwise the state that is read is valid only until the next step.

    @cached_property
    def context(self) -> Context:
        """The class is known for certain, so other keys are only listed."""
        return Context({"ignore": "*"}, Findings())

    @abc.abstractmethod
    def state_dict(self) -> Any:
        """Return the native state dict, with what `read` makes of each tensor."""

    def read(self, tensor: Any) -> NumpyArray:
        backend = self.stepper.backend
        return backend.read(tensor) if self.copies else backend.borrow(tensor)

    def label(self, slot: ParamState) -> Any:
        """Return that by which the state dict knows a parameter."""
        return slot.name

    def dialects(self, groups: Sequence[StoredGroup]) -> list[Dialect | None]:
        """Return the class whose keys each group's state has."""
        return [self.dialect] * len(groups) if self.dialect else self.framework.own_dialects(groups)

    def progress(self, slot: ParamState) -> ParamState | None:
        """Return the count, which not every class's state dict has."""
        return ParamState.saved(slot.step, scalars=dict(slot.scalars)) if self.is_ours else None

    def state_dtype(self, slot: ParamState) -> str | None:
        """Return the type in which state will be kept, if not that in which the rule computes."""
        follows = self.stepper.state_follows_param and not self.stepper.master_weights
        return self.stepper.backend.spec(slot.param).dtype if follows else None

    def list_mishandled(self, arguments: Mapping[str, Any]) -> None:
        """Say so if a native run did not do what its arguments ask, since ours will."""
        assert self.dialect is not None
        for name, harmless in self.dialect.mishandled.items():
            if arguments.get(name, harmless) != harmless:
                self.list_ignored(f"mishandles {name}={arguments[name]!r} on CPU")

    def list_ignored(self, fault: str) -> None:
        assert self.dialect is not None
        self.context.findings.notes.append(
            f"The native {self.dialect.name} {fault}. The checkpoint records what was asked for, "
            "so the resumed run may take another course."
        )

    def base_rate(self, batch: ParamGroup) -> float:
        return batch.rule.lr

    def schedule(self, batch: ParamGroup) -> Schedule | None:
        """Return the schedule that a batch follows, if its function is known."""
        return None

    def upcoming(self, count: int) -> list[list[float]]:
        """Return each batch's rates at the next positions, from this one on. Nothing changes."""
        raise NotImplementedError

    def clipping(self, batch: ParamGroup) -> Clipping | None:
        return by_global_norm(self.stepper.max_grad_norm)

    def scheduled_options(self, batch: ParamGroup) -> Collection[str]:
        """Name the options besides the rate that a schedule rewrites."""
        return ()

    def store(self, batch: ParamGroup, slot: ParamState, state: ParamState | None) -> None:
        install(self.stepper, slot, batch.rule, state)

    @abc.abstractmethod
    def plan(
        self,
        rates: Sequence[LearningRate | None],
        position: int | None,
        steps: Mapping[ParamState, int],
    ) -> Callable[[], None]:
        """Check that the optimizer can take each batch's rate, and these steps.

        Return what sets the rates and the schedule, to be called once the state is stored.
        """


def warn_of(findings: Findings) -> None:
    sentences = [f"Not carried over: {each}" for each in findings.dropped]
    sentences += [f"Paired layers whose names differ: {'; '.join(findings.paired)}."] * bool(
        findings.paired
    )
    for sentence in (*sentences, *findings.synthesized, *findings.notes):
        warnings.warn(sentence, MigrationWarning, stacklevel=4)


def outline_of(
    run: Run, model: Sequence[Weight]
) -> tuple[OptimizerState, dict[ParamState, StoredParam]]:
    """Find the optimizer's parameters in the model. Some frameworks list buffers among them."""
    by_identity, members, groups = {id(each.tensor): each for each in model}, {}, []
    for batch in run.batches:
        own = []
        for slot in batch.parameters:
            weight = by_identity.get(id(slot.param))
            if weight is None or slot in members:
                raise CheckpointError(
                    f"The optimizer lists parameter {slot.name!r} twice and so steps it twice, "
                    "which a checkpoint cannot say. List it once, as model.parameters() does."
                    if weight
                    else f"The optimizer's parameter {slot.name!r} is not in the model, so it has "
                    "no name. Pass a model that holds everything the optimizer trains."
                )
            if weight.role != "buffer":
                member = members[slot] = stored_param(weight, run.label(slot))
                member.take(run.progress(slot))
                member.transposed, member.precision = slot.transposed, slot.precision
                own.append(member)
        if own:
            group = StoredGroup(batch.rule, own, batch.preprocessing, batch.lazy)
            group.base_lr, group.clipping = run.base_rate(batch), run.clipping(batch)
            groups.append(group)
    for group, dialect in zip(groups, run.dialects(groups) if groups else (), strict=True):
        group.dialect = dialect
    native = NativeClass(run.framework.name, run.dialect) if run.dialect else None
    return OptimizerState(
        run.framework.name, native, groups, run.position, run.stepper.evaluating
    ), members


def read_run(run: Run, model: Sequence[Weight]) -> OptimizerState:
    """Read the state with the code that reads it from the framework's files."""
    outline, members = outline_of(run, model)
    run.framework.read_state(run.state_dict(), outline, run.position, run.context)
    for slot, member in members.items() if outline.native is None else ():
        # A native class's keys have no place for state that nothing reads.
        if member.started:
            lacking = slot.arrays.keys() - member.arrays.keys()
            shape = member.param.spec.shape
            member.arrays |= {
                key: from_stored(run.read(slot.arrays[key]), shape, slot.transposed)
                for key in lacking
            }
    return outline


def _take_schedule(run: Run, outline: OptimizerState, length: int | None) -> None:
    trained = {id(member.param.tensor) for member in outline.members}
    used = [any(id(slot.param) in trained for slot in batch.parameters) for batch in run.batches]
    found = [run.schedule(batch) for batch in itertools.compress(run.batches, used)]
    if adopt(outline.groups, found, run.position) or run.position is None or length is None:
        return
    rates = itertools.compress(run.upcoming(max(length - run.position, 1)), used)
    tables = [
        sampled(x, group.base_lr, run.position)
        for group, x in zip(outline.groups, rates, strict=True)
    ]
    adopt(outline.groups, [replace(each, unit=None) for each in tables], run.position)


def paired_with_average(model: Sequence[Weight], average: Sequence[Weight]) -> dict[Weight, Weight]:
    """Return each tensor's counterpart in a copy of the model, which may be in a wrapper."""
    keys = {key: each for each in average for key in each.keys}
    copies = averages(
        {key: each.array for key, each in keys.items()}, {x.keys[0]: x.array for x in model}
    )
    by_array = {id(each.array): each for each in average}
    if not copies:
        raise CheckpointError(
            "average= must be a copy of the model, with the same names and shapes. Its tensors are "
            f"like {listing(keys, 3)}."
        )
    return {each: by_array[id(copies[each.keys[0]])] for each in model if each.keys[0] in copies}


def average_count(average: Sequence[Weight]) -> Weight | None:
    return next((each for each in average if each.keys[0] in AVERAGE_COUNTS), None)


class Extras(NamedTuple):
    """What `export_run` takes besides the model and its optimizers."""

    transposed: Mapping[str, bool] | None
    scaler: Scaler | None
    average: Sequence[Weight] | None
    sample: int | None
    probe: Probe | None


def export_run(model: Sequence[Weight], runs: Sequence[Run], extras: Extras) -> Checkpoint:
    """Copy a run, which has one optimizer or several, into a checkpoint."""
    state_layouts(model, extras.transposed)
    check_count("sample=", extras.sample)
    outlines, findings, read = [], runs[0].context.findings, runs[0].stepper.backend.read
    for scope, run in enumerate(runs):
        run.context.findings = _merged(findings, run.context.findings)
        outlines.append(outline := read_run(run, model))
        _take_schedule(run, outline, extras.sample)
        for group in (each for each in outline.groups if each.clipping and scope):
            group.clipping = group.clipping and replace(
                group.clipping, scope=group.clipping.scope + 1000 * scope
            )
    origin = Origin([], {}, findings, OptimizerState.joined(outlines))
    held = Counter(member.name for each in outlines for member in each.members)
    if twice := [key for key, count in held.items() if count > 1]:
        raise CheckpointError(
            f"Several of the optimizers hold {listing(twice)}. Export one at a time."
        )
    warn_of(findings)
    parts = Parts(scaler=extras.scaler)
    if extras.average is not None:
        for weight, copy in paired_with_average(model, extras.average).items():
            weight.average = read(copy.tensor)
        if count := average_count(extras.average):
            parts.training = Training(average_count=int(read(count.tensor)))
    for weight in model:
        weight.array = read(weight.tensor)
    checkpoint = assemble(runs[0].framework.naming, model, origin, parts)
    checkpoint.probe = extras.probe
    return detach(checkpoint, partial(np.asarray, order="C"))


def _merged(first: Findings, other: Findings) -> Findings:
    for name, found in vars(other).items() if other is not first else ():
        getattr(first, name).extend(found)
    return first


def as_list(value: Any) -> list[Any]:
    """Return one optimizer or scheduler, or several, as a list."""
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]
