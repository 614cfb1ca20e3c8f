"""Fit a checkpoint's names and layouts to a target model, live or in a file, or refuse."""

from collections.abc import Callable, Collection, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

from polyopt.checkpoint.architectures import follow_table
from polyopt.checkpoint.checkpoint import Checkpoint
from polyopt.checkpoint.findings import Findings
from polyopt.checkpoint.fusions import fusing_steps
from polyopt.checkpoint.lazy_rows import check_lazy_rows
from polyopt.checkpoint.match import pair, renamed, without_tensors
from polyopt.checkpoint.orientation import Placed, check_weight_norms, orient, unconfirmed_linears
from polyopt.checkpoint.pairing import Pairing, propose
from polyopt.checkpoint.patterns import renamer, select
from polyopt.checkpoint.reshape import (
    Change,
    History,
    Lineage,
    Reshaping,
    attention_reshapings,
    lineages,
    reshaped,
)
from polyopt.checkpoint.twins import packed_names, twin_names, without_identities
from polyopt.checkpoint.usual_model import usual_model
from polyopt.checkpoint.weights import (
    Naming,
    Weight,
    spellings,
    unwrapped,
)
from polyopt.errors import CheckpointError, listing
from polyopt.formats.arrays import hollow
from polyopt.model.arrays import FLOAT_SIZES, NumpyArray, Spec, dtype_name, holds, working_dtype
from polyopt.model.layout import state_layout, without_lr
from polyopt.rule import Rule, from_record

Rename = Mapping[str, str] | Callable[[str], str]


class TargetModel(NamedTuple):
    """Without a `model`, it has the checkpoint's names and its framework's own layers."""

    naming: Naming
    model: list[Weight] | None
    classes: Collection[type[Rule]]
    rename: Rename | None = None
    skip: str | None = None
    layers: Mapping[str, str] = {}
    approximate: bool = False
    qkv_blocks: int | None = None
    ordered: bool = True  # whether the model's tensors are in its own order
    keeps_types: bool = False  # The model's tensors take the types of the checkpoint's.
    read: Callable[[Weight], NumpyArray] = attrgetter("array")  # gives one of their values
    accept_pairing: bool = False  # A guessed pairing of layers is taken as an assumption.
    # It corrects or confirms the pairing that names suggest, given other evidence.
    revise: Callable[[Pairing], Pairing] | None = None


class EarlierConversion(NamedTuple):
    """What the conversion that wrote the files changed, so that the way back can undo it."""

    framework: str = ""
    packed: Collection[str] = ()  # attention projections that it split
    in_out: Collection[str] = ()  # matrices that its source stored as GPT-2's
    half_state: bool = False  # its source was a class whose state has the weight's type
    changes: Sequence[Change] = ()


class SourceModel(NamedTuple):
    """`keys` has the files' own spelling of each name."""

    naming: Naming
    keys: Mapping[str, str]
    earlier: EarlierConversion


def _check_state(checkpoint: Checkpoint, classes: Collection[type[Rule]]) -> None:
    for group in checkpoint.groups:
        rule = without_lr(from_record(group.rule, classes))
        for name in filter(checkpoint.state.__contains__, group.parameters):
            state, shape = checkpoint.state[name], checkpoint.weights[name].shape
            layout = state_layout(rule, Spec(shape, "float32"))
            expected = {key: spec.shape for key, spec in layout.arrays.items()}
            found = {
                key: x.shape if dtype_name(x.dtype) in FLOAT_SIZES else x.dtype.name
                for key, x in state.arrays.items()
            }
            alike = found == expected and state.scalars.keys() == set(layout.scalars)
            if not alike or (state.master is not None and state.master.shape != shape):
                raise CheckpointError(
                    f"{rule.name} keeps the state {expected} and {list(layout.scalars)} for "
                    f"{name!r}, but the checkpoint has {found} and {list(state.scalars)}. Supply "
                    "the class that the saved run used."
                )


def _usual_model(
    checkpoint: Checkpoint,
    origins: Mapping[str, Lineage],
    source: SourceModel,
    target: TargetModel,
    findings: Findings,
) -> list[Weight]:
    if target.naming.framework != checkpoint.framework:
        findings.assumed.append(
            "The target model has the same names, and its framework's own layers."
        )
    goes_back = target.naming.framework == source.earlier.framework
    in_out = source.earlier.in_out if goes_back else ()
    return usual_model(checkpoint, origins, (source.naming, target.naming), target.layers, in_out)


def _projections(
    checkpoint: Checkpoint, source: SourceModel, target: TargetModel
) -> Collection[str]:
    """Return the names among which the target's attention layers have theirs."""
    if target.model is not None:
        return {name for each in target.model for name in each.names}
    if not target.naming.splits_attention:
        goes_back = target.naming.framework == source.earlier.framework
        if goes_back or not source.naming.splits_attention:
            return source.earlier.packed
        # A lone attention layer may be the user's own, which has its projections apart everywhere.
        return {*source.earlier.packed, *packed_names(checkpoint.weights, target.naming)}
    last = "out_proj.weight"
    prefixes = [name.removesuffix(last) for name in checkpoint.weights if name.endswith(last)]
    return {
        f"{each}{x}_proj.{part}" for each in prefixes for x in "qkv" for part in ("weight", "bias")
    }


def _skipping(
    checkpoint: Checkpoint, keys: Mapping[str, str], target: TargetModel, findings: Findings
) -> tuple[Checkpoint, set[Weight]]:
    """Return the checkpoint without what --skip names, and the template's tensors that it names."""
    if not target.skip:
        return checkpoint, set()
    known = spellings(target.model or ())
    for name, info in checkpoint.tensors.items():
        known[name] = (*known.get(name, ()), name, keys.get(name, name), *info.aliases)
    chosen = set(select(target.skip, known, "--skip"))
    if trained := [x for group in checkpoint.groups for x in group.parameters if x in chosen]:
        raise CheckpointError(
            f"--skip matches {listing(trained)}, which the optimizer trains. Narrow the pattern."
        )
    kept = [each for each in target.model or () if each.names[0] in chosen]
    if lost := [name for name in checkpoint.tensors if name in chosen]:
        findings.dropped.append(f"{listing(lost)}, as asked.")
    if kept:
        findings.synthesized.append(
            f"{listing(each.keys[0] for each in kept)} has the target model's values, as asked."
        )
    return without_tensors(checkpoint, chosen), set(kept)


def _rename(checkpoint: Checkpoint, source: SourceModel, target: TargetModel) -> dict[str, str]:
    """Return each name's new one. The model's tensors take the spelling that then matches."""
    names = [x for name, info in checkpoint.tensors.items() for x in (name, *info.aliases)]
    rename, model = target.rename or {}, target.model or []
    # Beside a model, a rule that matches nothing leaves a tensor without a partner, or is harmless.
    change = rename if callable(rename) else renamer(rename, names, strict=not model)
    wanted, new = {name for each in model for name in each.names}, {}
    for name in names:
        new[name] = change(name)
        # What looked like a norm's `gamma` may be a model's own, and called so in the target too.
        if wanted and new[name] not in wanted and name in source.keys:
            new[name] = own if (own := change(source.keys[name])) in wanted else new[name]
    twins = twin_names(set(new.values()), source.naming, target.naming, wanted or None)
    if not model and target.naming.framework == source.earlier.framework:
        twins = {}  # They have their first names again.
    new = {name: twins.get(each, each) for name, each in new.items()}
    present = set(new.values())
    if absent := [each for each in model if present.isdisjoint(each.names)]:
        bare = unwrapped(wanted, source.naming.wrappers)
        for each in absent:
            choices = each.keys, [bare[name] for name in each.names]
            each.names = next((list(x) for x in choices if x[0] in present), each.names)
    return new


def _check_types(checkpoint: Checkpoint, placed: Sequence[Placed], findings: Findings) -> None:
    """Raise unless the model's types hold the saved values exactly."""
    upcast = []
    for each in placed:
        name, (_, wanted) = each.target.keys[0], each.target.spec
        saved = checkpoint.weights[each.name or ""].dtype
        state = checkpoint.state.get(each.name or "")
        if not holds(wanted, dtype_name(saved)):
            raise CheckpointError(
                f"{name!r} is {saved} in the checkpoint, and would lose digits as the model's "
                f"{wanted}. Build the model in {saved}; you can cast it afterwards."
            )
        if state and state.master is not None and working_dtype(wanted) == wanted:
            raise CheckpointError(
                f"{name!r} has float32 master weights, but is not half precision in the model. "
                f"Build the model in {saved}, as the saved run did."
            )
        if dtype_name(saved) != wanted:
            upcast.append((name, saved, wanted))
    if upcast:
        findings.notes.append(
            f"{listing(each[0] for each in upcast)} is upcast to the model's type, the first "
            f"from {upcast[0][1]} to {upcast[0][2]}."
        )


def _guess_axes(magnitudes: Sequence[Placed], target: TargetModel, findings: Findings) -> None:
    """Which of a square matrix's axes is which is a pairing too."""
    if magnitudes and not target.accept_pairing:
        raise CheckpointError(
            f"One model takes the norms of {listing(x.target.keys[0] for x in magnitudes)} for a "
            "square Linear's outputs, and the other's files do not show its axis. A Linear that "
            "stores (in, out) needs weight_norm with dim=1 for that, which is not the default. If "
            "it has that, pass --accept-pairing. If it has dim=0, the other model needs dim=1."
        )
    findings.guessed += [each.target.names[0] for each in magnitudes]


def _go_back(history: History, source: SourceModel, target: TargetModel) -> None:
    """Undo an earlier conversion's changes on the way back, unless the user knows better."""
    earlier = source.earlier
    if target.rename or target.naming.framework != earlier.framework or not earlier.changes:
        return
    trial = History(history.checkpoint, target.classes, True, Findings())
    trial.undo(earlier.changes)
    wanted = {name for each in target.model or () for name in each.names}
    if not wanted or wanted >= trial.checkpoint.tensors.keys():
        history.undo(earlier.changes)


def aligned(
    checkpoint: Checkpoint,
    source: SourceModel,
    target: TargetModel,
    findings: Findings,
    skipped: Collection[Weight] = (),
) -> tuple[History, Pairing]:
    """Rename, split and join tensors into the target's, as far as they have partners.

    The pairing may have guesses. The caller confirms, refuses or reports them.
    """
    history = History(checkpoint, target.classes, target.approximate, findings)
    _go_back(history, source, target)
    new, tensors = _rename(history.checkpoint, source, target), history.checkpoint.tensors
    renamed(history.checkpoint, new.__getitem__)  # It raises if two tensors get one name.
    history.rename({name: [new[x] for x in (name, *y.aliases)] for name, y in tensors.items()})
    projections = _projections(history.checkpoint, source, target)
    history.cut(attention_reshapings(history.checkpoint, projections))
    model = [each for each in target.model or () if each not in skipped]
    if target.model is not None:
        follow_table(history, model, target.approximate, findings)
        for join in (False, True):
            history.cut(fusing_steps(history.checkpoint, model, join, target.qkv_blocks, findings))
    pairing = propose(history.checkpoint, model, lineages(history.changes, checkpoint.tensors), new)
    if target.revise:
        pairing = target.revise(pairing)
    history.rename(pairing.names())
    return history, pairing


def fit(
    checkpoint: Checkpoint, source: SourceModel, target: TargetModel, findings: Findings
) -> tuple[Checkpoint, list[Placed], list[Change]]:
    """Return the checkpoint in the target's names and shapes, its tensors, and the changes."""
    _check_state(checkpoint, target.classes)
    checkpoint, skipped = _skipping(checkpoint, source.keys, target, findings)
    remedy = "--rename OLD=NEW. --skip PATTERN passes over untrained ones"
    history, pairing = aligned(checkpoint, source, target, findings, skipped)
    weights = target.model
    origins, checkpoint = lineages(history.changes, checkpoint.tensors), history.checkpoint
    if weights is None:
        weights = _usual_model(checkpoint, origins, source, target, findings)
    wanted = [each for each in weights if each not in skipped]
    checkpoint, idle = without_identities(checkpoint, wanted, target.read, findings)
    skipped |= idle
    names = pair(checkpoint, [each for each in weights if each not in skipped], remedy, findings)
    if pairing.guesses and not target.accept_pairing:
        raise pairing.refusal(
            "--accept-pairing takes it as an assumption. Running both models can check it: a probe "
            "does that for `resume`, and so does `polyopt verify`."
        )
    pairing.report(findings)
    weights = [each for each in weights if each in names or not each.optional]
    placed = [Placed(each, names.get(each)) for each in weights]
    for counter in set(weights) - names.keys() - skipped:
        counter.array = hollow(counter.spec)

    moved, changes = [each for each in placed if each.name is not None], []
    for each in moved:
        each.lineage = origins[each.name or ""]
    orient(checkpoint, moved, source.naming, target.naming)
    doubted = check_weight_norms(checkpoint, moved, findings)
    if target.naming.framework != checkpoint.framework:
        _guess_axes(doubted, target, findings)
        findings.assumed += unconfirmed_linears(target.model or ())
    check_lazy_rows(checkpoint, moved, target.naming, target.classes, findings)
    for each in moved if target.keeps_types else ():
        saved = dtype_name(checkpoint.weights[each.name or ""].dtype)
        each.target.array = hollow(Spec(each.target.array.shape, saved))
    _check_types(checkpoint, moved, findings)
    for each in moved:
        name, shape = each.name or "", each.target.array.shape
        if len(shape) != checkpoint.weights[name].ndim:
            changes.append(Reshaping((name,), (name,), shape))
        elif each.transposed and not each.stored_transposed:
            changes.append(Reshaping((name,), (name,), transpose=True))
    fitted = reshaped(checkpoint, changes, target.classes, target.approximate, findings)
    return fitted, placed, history.changes
