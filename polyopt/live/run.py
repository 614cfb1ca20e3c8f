"""An adapter's view of a live run, and exporting one."""

import abc
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from polyopt.checkpoint.contents import Checkpoint, Clipping, ParameterState
from polyopt.checkpoint.findings import Findings
from polyopt.checkpoint.weights import Weight, state_layouts
from polyopt.engines.batch import Batch
from polyopt.engines.slot import Slot
from polyopt.errors import CheckpointError, MigrationWarning
from polyopt.frameworks.dialect import Dialect, NativeClass
from polyopt.frameworks.hints import Context
from polyopt.frameworks.interface import Framework
from polyopt.frameworks.outline import Group, Member, Outline
from polyopt.live.rates import Rate
from polyopt.live.storage import install
from polyopt.migration.assembly import Origin, assemble, detach
from polyopt.stepping.stepper import Stepper


class Run(abc.ABC):
    """An optimizer, native or ours, as `export` and `restore` see it."""

    framework: Framework
    stepper: Stepper
    batches: list[Batch]
    position: int | None = None
    dialect: Dialect | None = None  # of its class, which our `Optimizer` has none of
    is_ours = True  # whether its slots, and not the framework, keep the counts

    @cached_property
    def context(self) -> Context:
        """The class is known for certain, so other keys are only listed."""
        return Context({"ignore": "*"}, Findings())

    @abc.abstractmethod
    def state_dict(self) -> Any:
        """Return a copy of the native state dict, with NumPy's arrays for tensors."""

    def label(self, slot: Slot) -> Any:
        """Return that by which the state dict knows a parameter."""
        return slot.name

    def dialects(self, groups: Sequence[Group]) -> list[Dialect | None]:
        """Return the class whose keys each group's state has."""
        return [self.dialect] * len(groups) if self.dialect else self.framework.own_dialects(groups)

    def progress(self, slot: Slot) -> ParameterState | None:
        """Return the count, which not every class's state dict has."""
        return ParameterState(slot.step, scalars=dict(slot.scalars)) if self.is_ours else None

    def state_dtype(self, slot: Slot) -> str | None:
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


def warn_of(findings: Findings) -> None:
    sentences = [f"Not carried over: {each}" for each in findings.dropped]
    for sentence in (*sentences, *findings.synthesized, *findings.notes):
        warnings.warn(sentence, MigrationWarning, stacklevel=4)


def outline_of(run: Run, model: Sequence[Weight]) -> tuple[Outline, dict[Slot, Member]]:
    """Find the optimizer's parameters in the model. Some frameworks list buffers among them."""
    by_identity, members, groups = {id(each.tensor): each for each in model}, {}, []
    for batch in run.batches:
        own = []
        for slot in batch.slots:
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
                own.append(Member(weight, run.label(slot), slot.transposed, run.progress(slot)))
                members[slot] = own[-1]
        if own:
            settings = batch.lazy, batch.preprocessing, run.clipping(batch)
            groups.append(Group(batch.rule, run.base_rate(batch), own, None, *settings))
    for group, dialect in zip(groups, run.dialects(groups) if groups else (), strict=True):
        group.dialect = dialect
    native = NativeClass(run.framework.name, run.dialect) if run.dialect else None
    return Outline(
        run.framework.name, native, groups, run.position, run.stepper.evaluating
    ), members


def read_run(run: Run, model: Sequence[Weight]) -> Outline:
    """Read the state with the code that reads it from the framework's files."""
    outline, members = outline_of(run, model)
    run.framework.read_state(run.state_dict(), outline, run.position, run.context)
    for slot, member in members.items() if outline.native is None else ():
        # A native class's keys have no place for state that nothing reads.
        if state := member.state:
            lacking, read = slot.arrays.keys() - state.arrays.keys(), run.stepper.backend.read
            state.arrays |= {key: read(slot.arrays[key]) for key in lacking}
    return outline


def export(model: Sequence[Weight], run: Run, transposed: Mapping[str, bool] | None) -> Checkpoint:
    """Copy a run into a checkpoint."""
    state_layouts(model, transposed)
    origin = Origin([], {}, run.context.findings, read_run(run, model))
    warn_of(origin.findings)
    for weight in model:
        weight.array = run.stepper.backend.read(weight.tensor)
    return detach(assemble(run.framework.naming, model, origin), partial(np.asarray, order="C"))
