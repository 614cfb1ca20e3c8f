"""Write a saved run into a live model and its optimizers, once all of it has been checked."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from polyopt.adapter.export import warn_of_findings
from polyopt.adapter.learning_rates import LearningRate, RestorePoint, common_lr
from polyopt.adapter.live import LiveOptimizer, StoredForm
from polyopt.adapter.restore_checks import (
    check_omissions,
    check_same_group,
    check_same_norms,
    check_same_parameters,
    note_other_rounding,
    unconfirmed_tables,
)
from polyopt.adapter.saved_run import SavedRun
from polyopt.adapter.state import check_master
from polyopt.compiler.traits import traits
from polyopt.conversion.target import complete_state
from polyopt.errors import CheckpointError
from polyopt.frameworks.run import StoredParam
from polyopt.model.groups import ParamGroup
from polyopt.model.state import ParamState
from polyopt.runtime.state import trainable_spec


def restore_run(saved: SavedRun, optimizers: Sequence[LiveOptimizer]) -> None:
    """Fill the model and its optimizers. If this raises `CheckpointError`, nothing has changed."""
    forms = [each.stored_form(saved.weights) for each in optimizers]
    check_same_parameters(saved, [entry for form in forms for entry in form.params.values()])
    writes = [_prepare(saved, *each) for each in zip(optimizers, forms, strict=True)]
    check_omissions(saved, optimizers)
    saved.findings.notes += saved.findings.inexact
    warn_of_findings(saved.findings, stacklevel=4)

    _write_model(saved)
    for write in writes:
        write()


def _prepare(saved: SavedRun, optimizer: LiveOptimizer, form: StoredForm) -> Callable[[], None]:
    """Check one optimizer, and return the function that fills it."""
    params, stepper = form.params, optimizer.stepper
    lrs = [_stage_group(saved, optimizer, group, params) for group in optimizer.groups]
    if "clipping" not in saved.without:
        check_same_norms(saved, optimizer, params)
    rounded_randomly = {
        entry
        for state, entry in params.items()
        if (group := saved.group_of(state.param)) and group.precision.is_random
    }
    complete_state(form.optimizer, saved.findings, rounded_randomly)
    note_other_rounding(saved, optimizer, params)
    tables = unconfirmed_tables(saved, optimizer)

    staged = {state: entry for state, entry in params.items() if entry.started}
    steps = {
        state: staged[state].step if state in staged else 0
        for group in optimizer.groups
        for state in group.parameters
    }
    rounding, master_weights = saved.rounding, saved.master_weights
    point = RestorePoint(lrs, saved.position, steps, rounding == "nearest" and not master_weights)
    set_lrs = optimizer.prepare_restore(point)

    def write() -> None:
        if rounding:
            stepper.follow_saved_run(rounding, master_weights)
        with stepper.backend.stepping():
            for group in optimizer.groups:
                for state in group.parameters:
                    optimizer.store(group, state, staged.get(state))
        stepper.evaluating = saved.checkpoint.evaluating
        stepper.sparse_only = {id(each): each for each in tables}
        set_lrs()

    return write


def _stage_group(
    saved: SavedRun,
    optimizer: LiveOptimizer,
    group: ParamGroup,
    params: Mapping[ParamState, StoredParam],
) -> LearningRate | None:
    """Put the saved state of a live group into its entries, and return its saved learning rate."""
    lrs: dict[int, LearningRate] = {}  # of each saved group that its parameters come from
    for state in group.parameters:
        if (entry := params.get(state)) is None:
            continue
        entry.take(None)
        if (saved_group := saved.group_of(state.param)) is None:
            continue
        if id(saved_group) not in lrs:
            check_same_group(saved, saved_group, optimizer, group, entry.name)
            lrs[id(saved_group)] = LearningRate.of(saved_group)
        placed = saved.placed[entry.param]
        disagrees = placed.stored_transposed != state.transposed
        if disagrees and traits(group.rule, entry.param.spec).oriented:
            raise CheckpointError(
                f"{group.rule.name} depends on the orientation of {entry.name!r}, and the "
                "optimizer and the model disagree about it. State it with transposed=."
            )
        entry.take(placed.state(saved.checkpoint))
        if entry.started:
            trainable_spec(optimizer.stepper.backend, state)
            check_master(optimizer.stepper, state, entry.master)
    common_lr((lr.current for lr in lrs.values()), "a group")
    return next(iter(lrs.values()), None)


def _write_model(saved: SavedRun) -> None:
    backend, checkpoint = saved.model.backend, saved.checkpoint
    with backend.stepping():
        for weight, placed in saved.placed.items():
            backend.write(weight.tensor, np.asarray(placed.values(checkpoint)))
            if copy := saved.averages.get(weight):
                backend.write(copy.tensor, np.asarray(placed.average(checkpoint)))
        backend.mark_written([each.tensor for each in (*saved.placed, *saved.averages.values())])
        if saved.average_count:
            # While its count is 0, an average takes the model's weights for its own.
            backend.write(saved.average_count.tensor, checkpoint.training.average_count or 1)
