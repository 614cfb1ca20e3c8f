"""Which class wrote a torch optimizer's state dict, with what groups and schedule."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from polyopt.checkpoint.findings import Setting
from polyopt.checkpoint.weights import Weight
from polyopt.compiler.compaction import compact_dtypes
from polyopt.errors import CheckpointError, listing
from polyopt.frameworks.group_schedules import MOMENTUM_LOST, PLATEAU_LOST, adopt
from polyopt.frameworks.load_options import ReadContext
from polyopt.frameworks.metadata import KEY, read_metadata
from polyopt.frameworks.raw import RunContents, tensors_of
from polyopt.frameworks.run import OptimizerState, StoredGroup, stored_param
from polyopt.frameworks.torch.bitsandbytes import check_is_adam, unread_class
from polyopt.frameworks.torch.libraries import LIBRARIES, PLAIN_SGD, Library
from polyopt.frameworks.torch.optimizers import (
    DIALECTS,
    IMPLEMENTATION_FLAGS,
    LATE_ARGUMENTS,
    own_dialect,
)
from polyopt.frameworks.torch.param_names import AmbiguousError, by_name, by_shape
from polyopt.frameworks.torch.schedulers import position_of, recognize
from polyopt.frameworks.torch.state_dict import (
    ARGUMENTS,
    BOOKKEEPING,
    ENTRIES,
    layout_of,
    metadata_of,
    plain_value,
    saved_parts,
)
from polyopt.model.arrays import Shape, Spec
from polyopt.model.dialect import NativeClass
from polyopt.model.groups import by_global_norm
from polyopt.model.precision import FULL_PRECISION
from polyopt.model.quantize import CODES, coded_shape
from polyopt.rule import from_record, options_of, to_record
from polyopt.schedules import Schedule

# Any optimizer that someone wrote may have these, so they are no evidence of a class of torch's.
_COMMONPLACE = {"lr", "betas", "eps", "weight_decay", "momentum"}
_COMMONPLACE |= {"step", "exp_avg", "exp_avg_sq", "momentum_buffer"}


_LIBRARY_KEYS = set[str]().union(*(each.keys for each in LIBRARIES.values()), ARGUMENTS)
_LIBRARY_KEYS |= IMPLEMENTATION_FLAGS.keys()


def _wrote(library: Library, groups: Sequence[Mapping[str, Any]], keys: set[str]) -> bool:
    dialect, marks = library.dialect, library.marks
    if marks is None or not keys <= {entry.key for entry in dialect.entries}:
        return False
    needed, known = {*dialect.arguments, *marks}, library.keys
    if dialect.arguments.keys() <= _COMMONPLACE and not marks:  # Then nothing else may be there.
        return bool(keys) and all(
            x.keys() - BOOKKEEPING - set(library.idle) == needed and "foreach" not in x
            for x in groups
        )
    return all(needed <= group.keys() & _LIBRARY_KEYS <= known for group in groups)


def candidates(tree: Any) -> list[NativeClass]:
    """Return the classes that could have written this state dict, unknown keys aside."""
    groups, entries = saved_parts(tree)
    if unread_class(groups, entries):
        return []
    keys = {key for each in entries.values() for key in each}
    if others := [each.dialect for each in LIBRARIES.values() if _wrote(each, groups, keys)]:
        return [NativeClass("torch", each) for each in others]
    keys &= ENTRIES
    fitting = [
        NativeClass("torch", dialect)
        for dialect in DIALECTS.values()
        if keys <= {entry.key for entry in dialect.entries}
        and all(
            dialect.arguments.keys() - LATE_ARGUMENTS
            <= group.keys() & ARGUMENTS
            <= dialect.arguments.keys()
            for group in groups
        )
    ]
    if [each.dialect.name for each in fitting] == ["Adam", "AdamW"]:
        # Before torch 2.6 the two left the same keys.
        decoupled = [group.get("decoupled_weight_decay") for group in groups]
        if None not in decoupled or not any(plain_value(group["weight_decay"]) for group in groups):
            return fitting[1:] if all(each is True for each in decoupled) else fitting[:1]
    marks = keys.union(*groups) & {*ENTRIES, *ARGUMENTS, *IMPLEMENTATION_FLAGS}
    return fitting if marks - _COMMONPLACE else []


def _identify(tree: Any, by_trainer: NativeClass | None, context: ReadContext) -> NativeClass:
    known = context.stated or by_trainer
    fitting = [known] if known else candidates(tree)
    if len(fitting) != 1:
        groups, entries = saved_parts(tree)
        keys = sorted(map(str, set().union(*groups, *entries.values()) - BOOKKEEPING))
        problem = f"fits {listing(map(str, fitting))}" if fitting else "shows no class of torch's"
        raise CheckpointError(
            f"The optimizer's state, with the keys {listing(keys, 12)}, {problem}. Name the class "
            "that implements the same update, as in --optimizer "
            f"{fitting[-1] if fitting else 'torch.AdamW'}."
        )
    origin: Any = "supplied" if context.stated else "derived"
    context.findings.settings.append(Setting("optimizer", str(fitting[0]), origin))
    return fitting[0]


def _group(
    number: int, saved: Mapping[str, Any], native: NativeClass | None, context: ReadContext
) -> StoredGroup:
    supplied, settings = dict(context.options.get("set", {})), context.findings.settings
    values = {k: plain_value(v) for k, v in saved.items() if k not in ("params", "param_names")}
    if (library := native and LIBRARIES.get(native.dialect.name)) and library.rest:
        both = library.dialect.arguments.keys() | library.rest.dialect.arguments.keys()
        native = NativeClass("torch", library.of(saved).dialect)
        others = both - native.dialect.arguments.keys()
        supplied = {name: x for name, x in supplied.items() if name not in others}
    if native is None:
        written = next(iter(read_metadata(saved[KEY]).rules.values()))
        options = {**written["options"], "lr": values.get("lr")}
        rule = from_record({**written, "options": options}, context.classes)
        dialect = own_dialect(rule, values.get("sparse") == "lazy")
        # A native optimizer saves our entry again, stale, so its own fields win.
        if dialect and (arguments := dialect.from_rule(rule)):
            edited = arguments | {name: values[name] for name in arguments.keys() & values.keys()}
            rule = rule if edited == arguments else NativeClass("torch", dialect).rule(edited)
        read = options_of(rule)
        rule = from_record(to_record(rule) | {"options": read | supplied}, [type(rule)])
    else:
        dialect = native.dialect
        read = {name: values[name] for name in dialect.arguments if name in values}
        rule = native.rule(read | supplied)
        settings += [
            Setting(f"group {number}: {name}", value, "assumed")
            for name, value in native.defaults.items()
            if name not in read | supplied
        ]
    settings += [
        Setting(f"group {number}: {name}", value, "supplied" if name in supplied else "read")
        for name, value in (read | supplied).items()
    ]
    base = values.get("initial_lr")
    base = float(base) if isinstance(base, int | float) and base >= 0 else rule.lr
    lazy = bool(dialect and dialect.lazy) or values.get("sparse") == "lazy"
    group = StoredGroup(rule, [], lazy=lazy, dialect=dialect, base_lr=base)
    if library := native and LIBRARIES.get(native.dialect.name):
        library.check(values | supplied, context.findings)
        group.clipping = by_global_norm((library.clips and values.get("max_grad_norm")) or None)
    return group


def _owners(
    contents: RunContents,
    groups: Mapping[int, StoredGroup],
    weights: Sequence[Weight],
    context: ReadContext,
) -> list[Weight]:
    """Return the tensor behind each index, for one optimizer after another."""
    found_parts = list(map(saved_parts, contents.optimizers))
    options = context.options
    saved = [group for each, _ in found_parts for group in each]
    states = [[own[index] for index in x["params"]] for each, own in found_parts for x in each]
    entries = [index for group in saved for index in group["params"]]
    listed = [name for group in saved for name in group.get("param_names") or ()]
    if "names" in options:
        owners = by_name(cast(list[str], options["names"]), weights, "--names")
        if len(owners) != len(entries):
            raise CheckpointError(
                f"--names must list the optimizer's {len(entries)} parameters, but has "
                f"{len(owners)}."
            )
        return owners
    if all(isinstance(index, str) for index in entries):
        return by_name(entries, weights, "the optimizer's state")
    if len(listed) == len(entries):
        return by_name(listed, weights, "the optimizer's 'param_names'")
    for number in options.get("members", {}).keys() - groups.keys():
        raise CheckpointError(
            f"--members names group {number}, but the optimizer's are {listing(groups)}."
        )

    @functools.cache
    def expected(number: int, spec: Spec) -> dict[str, Shape] | None:
        try:
            found = layout_of(groups[number], spec).fields
        except ValueError:  # The rule does not take such a parameter.
            return None
        metadata = metadata_of(saved[number]) if number < len(saved) else None
        precisions = [each.precision for each in metadata.progress.values()] if metadata else []
        kept = precisions[0] if precisions else FULL_PRECISION
        dtypes = compact_dtypes(groups[number].rule, spec, kept.state_dtype, "")
        return {
            x.entry.key: coded_shape(spec.shape)
            if dtypes.get(x.sources[0]) in CODES
            else x.spec.shape
            for x in found
            if x.sources and x.spec.shape
        }

    def shapes(entry: Mapping[str, Any]) -> dict[str, Shape] | None:
        known = entry.keys() & {*ENTRIES, "z"} or any(KEY in each for each in saved)
        return (
            {k: x.shape for k, x in tensors_of(entry).items() if x.ndim}
            if entry and known
            else None
        )

    found = [list(map(shapes, each)) for each in states]
    if contents.trainer.groups_in_order and len(saved) == len(entries) == len(groups):
        found = [[each for (each,) in found]]
    context.findings.assumed.append("Each group lists its parameters in the model's order.")
    match = functools.partial(
        by_shape,
        found,
        expected,
        ordered=contents.ordered,
        stated=options.get("members", {}),
        context=context,
    )
    try:
        return match(weights)
    except AmbiguousError:
        with contextlib.suppress(CheckpointError):
            if owners := _with_evidence(match, contents, len(saved), weights, context):
                return owners
        raise


def _with_evidence(
    match: Callable[..., list[Weight]],
    contents: RunContents,
    groups: int,
    weights: Sequence[Weight],
    context: ReadContext,
) -> list[Weight]:
    """A trainer decays its first group and not its second, and frozen tensors may show."""
    assumed, undecayed = context.findings.assumed, contents.trainer.undecayed
    if contents.trainer.belongs:
        assumed.append("The groups are the trainer's own: one for each layer and decay.")
        return match(weights, allowed=contents.trainer.belongs)
    if undecayed and groups == 2:
        match = functools.partial(match, allowed=lambda number, x: undecayed(x) == bool(number))
        assumed.append("The groups are the trainer's own: with decay, and without.")
        with contextlib.suppress(AmbiguousError):
            return match(weights)
    keys, sign = contents.trainer.untouched() if contents.trainer.untouched else (set(), "")
    if not keys:
        return []
    assumed.append(f"{listing(sorted(keys))} was frozen, since {sign}. --frozen says otherwise.")
    return match([each for each in weights if each.keys[0] not in keys])


def _optimizer(
    tree: Any, first: int, by_trainer: NativeClass | None, context: ReadContext
) -> tuple[OptimizerState, dict[int, StoredGroup]]:
    """`first` is the number of its first group among those of all optimizers."""
    saved = {n: each for n, each in enumerate(saved_parts(tree)[0], first) if each["params"]}
    if not saved:
        raise CheckpointError("The optimizer has no parameters. Pass --drop-optimizer.")
    check_is_adam(*saved_parts(tree))
    metadata = map(metadata_of, saved.values())
    ours = not context.stated and all(each and each.rules for each in metadata)
    native = None if ours else _identify(tree, by_trainer, context)
    groups = {n: _group(n, each, native, context) for n, each in saved.items()}
    return OptimizerState("torch", native, list(groups.values()), None), groups


def _drives(scheduler: Mapping[str, Any], tree: Any) -> bool:
    """A scheduler has its optimizer's lrs, and all but a plateau's leave "initial_lr" there."""
    groups = saved_parts(tree)[0]
    lrs = [plain_value(group.get("lr")) for group in groups]
    marked = "num_bad_epochs" in scheduler or all("initial_lr" in group for group in groups)
    return marked and list(plain_value(scheduler.get("_last_lr", ()))) == lrs


def _own_schedulers(tree: Any, contents: RunContents, context: ReadContext) -> list[Any]:
    """Return the optimizer's own, where the files may hold those of other optimizers too."""
    if not (len(contents.optimizers) > 1 or "optimizer_key" in context.options):
        return contents.schedulers
    own = [x for x in contents.schedulers if _drives(x, tree)]
    rivals = [x for x in contents.optimizers if own and _drives(own[0], x)]
    if len(rivals) < 2:
        return own
    one_each = len(own) == len(rivals)
    if tree is rivals[0]:
        how = "are in the order of their schedulers" if one_each else "follow the same schedule"
        context.findings.assumed.append(f"The optimizers with the same learning rates {how}.")
    return [x for x, each in zip(own, rivals, strict=True) if each is tree] if one_each else own


def _recognize(
    scheduler: Mapping[str, Any],
    saved: Mapping[str, Any],
    number: int,
    count: int,
    group: StoredGroup,
) -> Schedule | None:
    """Return the schedule of group `number` of `count`.

    A flattened state dict may have other groups than its scheduler, since equal ones merge and
    empty ones vanish. Then all of the scheduler's groups with this learning rate must agree.
    """
    lrs, numbers = plain_value(scheduler.get("_last_lr")), [number]
    if isinstance(lrs, tuple) and len(lrs) != count:
        numbers = [at for at, lr in enumerate(lrs) if lr == plain_value(saved.get("lr"))]
    found = [recognize(scheduler, saved, at, group.base_lr) for at in numbers]
    return found[0] if found and all(each == found[0] for each in found) else None


def _schedule(
    optimizer: OptimizerState, tree: Any, contents: RunContents, context: ReadContext
) -> None:
    findings, schedulers = context.findings, _own_schedulers(tree, contents, context)
    saved = [(n, each) for n, each in enumerate(saved_parts(tree)[0]) if each["params"]]
    positions = set(map(position_of, schedulers)) - {None}
    if len(positions) > 1:
        findings.omit(
            "schedule",
            "The schedule's position, since the files hold several.",
            "Pass the state of this optimizer's scheduler alone.",
        )
    optimizer.position = positions.pop() if len(positions) == 1 else contents.trainer.position
    if len(schedulers) == 1:
        pairs = zip(saved, optimizer.groups, strict=True)
        count = len(saved_parts(tree)[0])
        found = [_recognize(schedulers[0], x, n, count, group) for (n, x), group in pairs]
        adopt(optimizer.groups, found, optimizer.position)
    if optimizer.schedules:
        return
    if any("num_bad_epochs" in each for each in schedulers):
        findings.omit("schedule", PLATEAU_LOST, "--schedule 'Plateau(...)' states them.")
    elif optimizer.position is None and any("initial_lr" in group for _, group in saved):
        findings.omit(
            "schedule",
            "The run's schedule, since the files give no position for it.",
            "Pass the scheduler's file too.",
        )
    if any("base_momentum" in group for _, group in saved):
        findings.omit("momentum_cycle", *MOMENTUM_LOST)


def _split_off_plain_tensors(optimizer: OptimizerState, tree: Any) -> None:
    """Give the tensors that a LARS does not adapt a group of their own."""
    if not (library := optimizer.native and LIBRARIES.get(optimizer.native.dialect.name)):
        return
    saved = [group for group in saved_parts(tree)[0] if group["params"]]
    for group, settings in zip(list(optimizer.groups), saved, strict=True):
        if plain := [x for x in group.parameters if library.plain(settings, x.param.array.ndim)]:
            rule = PLAIN_SGD.to_rule(options_of(group.rule) | {"weight_decay": 0.0})
            optimizer.groups.append(replace(group, rule=rule, parameters=plain, dialect=PLAIN_SGD))
            group.parameters = [each for each in group.parameters if each not in plain]
    optimizer.groups = [group for group in optimizer.groups if group.parameters]


def describe(
    contents: RunContents, weights: Sequence[Weight], context: ReadContext
) -> OptimizerState:
    trees, optimizers = contents.optimizers, []
    groups, saved = dict[int, StoredGroup](), list[dict[str, Any]]()
    for tree in trees:
        optimizer, own = _optimizer(tree, len(saved), contents.trainer.native, context)
        optimizers.append(optimizer)
        groups, saved = groups | own, saved + saved_parts(tree)[0]
    owners = iter(_owners(contents, groups, weights, context))
    for number, group in groups.items():
        group.parameters = [stored_param(next(owners), index) for index in saved[number]["params"]]
    for optimizer, tree in zip(optimizers, trees, strict=True):
        _schedule(optimizer, tree, contents, context)
        _split_off_plain_tensors(optimizer, tree)
    return OptimizerState.joined(optimizers)
