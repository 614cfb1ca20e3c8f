"""Check that a live optimizer would go on as the saved run's did. Nothing here writes to it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from polyopt.adapter.live import LiveOptimizer
from polyopt.adapter.saved_run import PlacedGroup, SavedRun
from polyopt.checkpoint.lazy_rows import omit_lazy_rows
from polyopt.errors import CheckpointError, listing
from polyopt.frameworks.metadata import check_same_rule
from polyopt.frameworks.run import StoredParam
from polyopt.model.arrays import working_dtype
from polyopt.model.groups import PREPROCESSING_FIELDS, ParamGroup
from polyopt.model.state import ParamState


def check_same_parameters(saved: SavedRun, entries: Iterable[StoredParam]) -> None:
    """Raise unless the optimizers, taken together, train what the saved run trained."""
    held = {id(each.param.tensor) for each in entries}
    added, dropped, changed = [], [], []
    for weight, placed in saved.placed.items():
        name, is_held = placed.name or "", id(weight.tensor) in held
        trains = weight.role == "parameter"
        if saved.group_of(weight.tensor) is None:
            if is_held and trains:
                added.append(weight.keys[0])
            continue
        trained = saved.checkpoint.tensors[name].role == "parameter"
        if not is_held and (name in saved.checkpoint.state or (trains and trained)):
            dropped.append(weight.keys[0])
        elif trains != trained:
            changed.append(weight.keys[0])
    if added or dropped:
        raise CheckpointError(
            "The optimizer must train what the saved run trained. Only here: "
            f"{listing(added)}. Only in the saved run: {listing(dropped)}. Let `resume` build "
            "the optimizer."
        )
    if changed:
        saved.findings.notes.append(
            f"{listing(changed)} is frozen in only one of the saved run and this model."
        )


def check_same_group(
    saved: SavedRun, then: PlacedGroup, optimizer: LiveOptimizer, now: ParamGroup, name: str
) -> None:
    """Raise unless the saved and the live group of the parameter `name` update it alike."""
    check_same_rule(then.rule, now.rule, name, optimizer.scheduled_options(now))
    preprocessing = saved.wanted_preprocessing(now.preprocessing)
    for setting, fields in PREPROCESSING_FIELDS.items():
        _check_same_setting(
            setting,
            {field: getattr(then.preprocessing, field) for field in fields},
            {field: getattr(preprocessing, field) for field in fields},
            name,
        )
    clipping = None if "clipping" in saved.without else now.clipping
    if saved.checkpoint.training.trainer and saved.max_grad_norm and clipping is None:
        # The trainer's loop did the clipping, and the user's loop may do so again.
        note = (
            f"The saved run's trainer clipped by one norm to {saved.max_grad_norm}, and this "
            "optimizer does not."
        )
        if note not in saved.findings.notes:
            saved.findings.notes.append(note)
    else:
        described = [each and each.describe() for each in (then.clipping, clipping)]
        _check_same_setting("clipping", described[0], described[1], name)
    if then.lazy != now.lazy:
        raise CheckpointError(
            f"Only one of the saved run and this optimizer updates parameter {name!r} lazily "
            "from sparse gradients. Let `resume` build the optimizer."
        )


def _check_same_setting(setting: str, then: Any, now: Any, name: str) -> None:
    if then != now:
        raise CheckpointError(
            f"The saved run and this optimizer differ in {setting} for parameter {name!r}: "
            f"{then} then, {now} now. Build an optimizer that agrees or, if your training "
            f"loop sees to it, pass without=[{setting!r}]."
        )


def check_same_norms(
    saved: SavedRun, optimizer: LiveOptimizer, params: Mapping[ParamState, StoredParam]
) -> None:
    """Raise unless each global norm is taken over the same parameters as in the saved run."""
    # Scopes may be numbered differently, so each is known by its first parameter.
    first_then: dict[int, ParamState] = {}
    first_now: dict[int, ParamState] = {}
    for now in optimizer.groups:
        if now.clipping is None or now.clipping.kind != "global_norm":
            continue
        for state in now.parameters:
            then = saved.group_of(state.param)
            if then is None or then.clipping is None or state not in params:
                continue
            firsts = {
                first_then.setdefault(then.clipping.scope, state),
                first_now.setdefault(now.clipping.scope, state),
            }
            if len(firsts) > 1:
                names = sorted(params[each].name for each in firsts | {state})
                raise CheckpointError(
                    f"{listing(names)} are clipped by one global norm in only one of the saved "
                    "run and this optimizer. Let `resume` build the optimizer."
                )


def note_other_rounding(
    saved: SavedRun, optimizer: LiveOptimizer, params: Mapping[ParamState, StoredParam]
) -> None:
    """Note the parameters that this optimizer will round in another way than the saved run."""
    follows_saved_run = optimizer.stepper.chooses_rounding
    to_nearest, other_bits = [], []
    for state, entry in params.items():
        if (group := saved.group_of(state.param)) is None:
            continue
        then, now, dtype = group.precision, state.precision, entry.param.spec.dtype
        is_rounded = working_dtype(dtype) != dtype and entry.master is None
        stops_stochastic = (then.rounding, now.rounding) == ("stochastic", "nearest")
        if is_rounded and stops_stochastic and not follows_saved_run:
            to_nearest.append(entry.name)
        is_transposed = saved.placed[entry.param].transposed != state.transposed
        if then.is_random and now.is_random and is_transposed:
            other_bits.append(entry.name)
    if to_nearest:
        saved.findings.notes.append(
            f"The saved run rounded {listing(to_nearest)} stochastically. This optimizer rounds "
            "to nearest, which loses small steps, unless it keeps master weights."
        )
    if other_bits:
        saved.findings.notes.append(
            f"This optimizer sees {listing(other_bits)} transposed from how the saved run did, so "
            "it draws other random bits."
        )


def unconfirmed_tables(saved: SavedRun, optimizer: LiveOptimizer) -> list[Any]:
    """Return the tensors whose gradients must be sparse, although their layers do not tell.

    One of our optimizers checks their gradients at each step. A native one does not.
    """
    held = {id(state.param) for group in optimizer.groups for state in group.parameters}
    tables = [
        placed
        for weight, placed in saved.placed.items()
        if placed.sparse and weight.sparse is None and id(weight.tensor) in held
    ]
    is_checked = not optimizer.is_native or (optimizer.dialect and optimizer.dialect.only_sparse)
    if not is_checked and saved.checkpoint.framework != optimizer.framework.name:
        problem = "nothing shows that this model gives sparse gradients, as the saved run's did"
        omit_lazy_rows(saved.findings, tables, problem, "Let `resume` build the optimizer.")
    accepted = saved.approximate or "lazy_rows" in saved.without
    return [] if accepted else [each.target.tensor for each in tables]


def check_omissions(saved: SavedRun, optimizers: Sequence[LiveOptimizer]) -> None:
    """Raise if the checkpoint lacks something that changes later updates, unless accepted."""
    accepted = set(saved.without)
    if saved.position is None:
        # The script may set the learning rate, or load its own scheduler.
        accepted.add("schedule")
    elif all(each.position is not None for each in optimizers):
        # The user's own scheduler stands in for a function that the checkpoint does not hold.
        saved.findings.retract("schedule")
        if any(each.cycles_momentum for each in optimizers):
            saved.findings.retract("momentum_cycle")
    saved.findings.check_omissions(accepted, saved.approximate)
