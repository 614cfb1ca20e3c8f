"""Copy a live model and its optimizers into a checkpoint."""

import itertools
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from polyopt.adapter.live import LiveModel, LiveOptimizer
from polyopt.checkpoint.checkpoint import Checkpoint
from polyopt.checkpoint.findings import Findings
from polyopt.checkpoint.info import Scaler, Training
from polyopt.checkpoint.weights import Weight
from polyopt.conversion.assembly import Provenance, assemble, detach
from polyopt.errors import CheckpointError, MigrationWarning, listing
from polyopt.frameworks.group_schedules import adopt, sampled
from polyopt.frameworks.raw import AVERAGE_COUNTS, averages
from polyopt.frameworks.run import OptimizerState
from polyopt.model.groups import Clipping

_SCOPES_PER_OPTIMIZER = 1000


def read_optimizers(
    optimizers: Sequence[LiveOptimizer],
    weights: Sequence[Weight],
    sample: int | None,
    findings: Findings,
) -> OptimizerState:
    """Return the groups, state and schedules of a run's optimizers, as if it had one."""
    stored = []
    for number, optimizer in enumerate(optimizers):
        for name, found in vars(optimizer.context.findings).items():
            getattr(findings, name).extend(found)
        optimizer.context.findings = findings
        stored.append(optimizer.read_state(weights))
        _add_schedules(optimizer, stored[-1], sample)
        for group in stored[-1].groups:
            group.clipping = in_own_scope(group.clipping, number)
    joined = OptimizerState.joined(stored)
    listings = Counter(x.name for each in stored for g in each.groups for x in g.parameters)
    if twice := [name for name, count in listings.items() if count > 1]:
        raise CheckpointError(
            f"Several of the optimizers hold {listing(twice)}. Export one at a time."
        )
    return joined


def in_own_scope(clipping: Clipping | None, optimizer_number: int) -> Clipping | None:
    """Renumber a clipping's scope, so that two optimizers never seem to share a global norm."""
    if clipping is None:
        return None
    return replace(clipping, scope=clipping.scope + _SCOPES_PER_OPTIMIZER * optimizer_number)


def _add_schedules(live: LiveOptimizer, stored: OptimizerState, sample: int | None) -> None:
    """Give the stored groups their schedules, or else tables that reach the position `sample`."""
    trained = {id(each.param.tensor) for group in stored.groups for each in group.parameters}
    is_stored = [any(id(x.param) in trained for x in group.parameters) for group in live.groups]
    found = [live.find_schedule(group) for group in itertools.compress(live.groups, is_stored)]
    if adopt(stored.groups, found, live.position) or live.position is None or sample is None:
        return
    upcoming = itertools.compress(live.upcoming_lrs(max(sample - live.position, 1)), is_stored)
    tables = [
        replace(sampled(lrs, group.base_lr, live.position), unit=None)
        for group, lrs in zip(stored.groups, upcoming, strict=True)
    ]
    adopt(stored.groups, tables, live.position)


def copy_to_checkpoint(
    model: LiveModel,
    weights: Sequence[Weight],
    origin: Provenance,
    scaler: Scaler | None,
    average: Sequence[Weight] | None,
) -> Checkpoint:
    """Read the weights and their averages, and join them with the optimizer of `origin`."""
    read, training = model.backend.read, Training()
    if average is not None:
        for weight, copy in pair_with_average(weights, average).items():
            weight.average = read(copy.tensor)
        if count := average_count(average):
            training = Training(average_count=int(read(count.tensor)))
    for weight in weights:
        weight.array = read(weight.tensor)
    checkpoint = assemble(model.framework.naming, weights, origin, scaler=scaler, training=training)
    return detach(checkpoint, partial(np.asarray, order="C"))


def pair_with_average(weights: Sequence[Weight], average: Sequence[Weight]) -> dict[Weight, Weight]:
    """Return each tensor's counterpart in a copy of the model, which may be in a wrapper."""
    by_key = {key: each.array for each in average for key in each.keys}
    copies = averages(by_key, {each.keys[0]: each.array for each in weights})
    if not copies:
        raise CheckpointError(
            "average= must be a copy of the model, with the same names and shapes. Its tensors are "
            f"like {listing(by_key, 3)}."
        )
    by_array = {id(each.array): each for each in average}
    return {each: by_array[id(copies[each.keys[0]])] for each in weights if each.keys[0] in copies}


def average_count(average: Sequence[Weight]) -> Weight | None:
    """Return the tensor in which an averaged model counts its updates."""
    return next((each for each in average if each.keys[0] in AVERAGE_COUNTS), None)


def warn_of_findings(findings: Findings, stacklevel: int) -> None:
    """Give a `MigrationWarning` for each finding. `stacklevel` counts from the caller."""
    sentences = [f"Not carried over: {each}" for each in findings.dropped]
    if findings.guessed:
        sentences.insert(0, f"Assumed: {findings.guessed_pairing()}.")
    if findings.paired:
        sentences.append(f"Paired layers whose names differ: {'; '.join(findings.paired)}.")
    for sentence in (*sentences, *findings.synthesized, *findings.notes):
        warnings.warn(sentence, MigrationWarning, stacklevel=stacklevel + 1)
