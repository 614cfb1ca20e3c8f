"""What the trainers' Muon classes share. Each steps matrices by Muon, and the rest by AdamW.

A run is read as groups of those two rules, one for each way of splitting a matrix. --set and
--group take the options of `polyopt.Muon`, except `eps`. The classes differ in their scale,
coefficients and epsilon, so a target that lacks an option refuses it by name. Where a target's
model cuts, joins or stacks matrices, the splits follow.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from polyopt.checkpoint.checkpoint import Checkpoint
from polyopt.checkpoint.findings import Setting
from polyopt.checkpoint.patterns import select
from polyopt.checkpoint.weights import Weight, spellings
from polyopt.errors import CheckpointError, listing
from polyopt.frameworks.catalogue import FRAMEWORKS
from polyopt.frameworks.load_options import LoadOptions, ReadContext
from polyopt.frameworks.muon_tables import table_options
from polyopt.frameworks.raw import RunContents
from polyopt.frameworks.run import OptimizerState, StoredGroup, StoredParam
from polyopt.model.dialect import Dialect, NativeClass
from polyopt.rule import Rule, differences, options_of, same_algorithm, with_options
from polyopt.rules import AdamW, Muon
from polyopt.rules._matrices import split_options
from polyopt.trainers.destination import Request

# Gives a parameter's options, or None if AdamW steps it. It is told its group's rule, and the
# options that the user states.
MuonOptions: TypeAlias = Callable[[Rule, StoredParam, Mapping[str, Any]], Mapping[str, Any] | None]

_OWN_OPTIONS = options_of(Muon()).keys() - {"lr", "weight_decay", "eps"}
_PRECISION = (
    "{} iterates in half precision on an accelerator, which moves a step by a percent or two."
)


def has_muon(checkpoint: Checkpoint) -> bool:
    return any(group.rule["name"] == Muon.__name__ for group in checkpoint.groups)


def _divide(
    optimizer: OptimizerState, choose: Callable[[Rule, StoredParam], tuple[Rule, Dialect | None]]
) -> None:
    """Give each parameter the rule and the keys chosen for it. Equal ones stay together."""
    groups = dict[tuple[int, Rule], StoredGroup]()
    for group, state in optimizer.pairs:
        rule, dialect = choose(group.rule, state)
        new = replace(group, rule=rule, parameters=[], dialect=dialect or group.dialect)
        groups.setdefault((id(group), rule), new).parameters.append(state)
    optimizer.groups = list(groups.values())


def _chosen(values: Mapping[str, Any], own: bool) -> dict[str, Any]:
    return {name: x for name, x in values.items() if (name in _OWN_OPTIONS) == own}


def describe(
    native: NativeClass,
    options_for: MuonOptions,
    contents: RunContents,
    weights: Sequence[Weight],
    context: ReadContext,
) -> OptimizerState:
    """Find the groups as the framework does, and then which parameters Muon stepped, and how.

    --set and --group may state options of `polyopt.Muon`, which override the trainer's.
    """
    supplied, patterns = context.options.get("set", {}), context.options.get("group", {})
    shared: LoadOptions = {
        "set": _chosen(supplied, False),
        "group": {key: rest for key, x in patterns.items() if (rest := _chosen(x, False))},
    }
    # A report would give the groups as already divided. The trainer's settings tell as much.
    inner = replace(context, options=context.options | shared, report=None)
    optimizer = FRAMEWORKS[native.framework].describe(contents, weights, inner)
    stated = dict[str, dict[str, Any]]()
    for pattern, values in patterns.items():
        for name in select(pattern, spellings(weights), "--group"):
            stated.setdefault(name, _chosen(values, True))
    settings = context.findings.settings
    settings[:] = [x._replace(value=str(native)) if x.name == "optimizer" else x for x in settings]

    def choose(rule: Any, state: StoredParam) -> tuple[Rule, Dialect | None]:
        own = _chosen(supplied, True) | stated.get(state.param.names[0], {})
        if (read := options_for(rule, state, own)) is None:
            return rule, None
        usual = options_of(rule) if type(rule) is Muon else {"weight_decay": rule.weight_decay}
        try:
            rule = Muon(**{**usual, **read, **own, "lr": rule.lr})
            rule._matrix_shape(state.param.spec.shape[:: -1 if state.transposed else 1])
        except (TypeError, ValueError) as error:
            raise CheckpointError(f"{state.name!r} cannot have these options. {error}") from None
        for name, value in own.items():
            if Setting(name, value, "supplied") not in settings:
                settings.append(Setting(name, value, "supplied"))
        return rule, native.dialect

    _divide(optimizer, choose)
    optimizer.native = native
    context.findings.notes.append(
        f"{_PRECISION.format(native)} It is read as iterating in float32, unless you pass --set "
        "ns_dtype=bfloat16."
    )
    return optimizer


def _simplest(rule: Rule, axes: int) -> Rule:
    """Return one form for the rules that step such a tensor alike, but for rounding."""
    if type(rule) is not Muon:
        return rule
    shares = (1,) * rule.output_split if isinstance(rule.output_split, int) else rule.output_split
    options = table_options(rule.table) | split_options(shares, rule.output_interleave)
    options |= {"ns_dtype": "float32", "stacked": rule.stacked and axes > 2}
    options |= {"adjust_lr_fn": rule.adjust_lr_fn or "original"}
    return with_options(rule, options)


def conform(
    optimizer: OptimizerState,
    native: NativeClass,
    nearest: Callable[[Any, StoredParam], tuple[Rule, Dialect]],
    request: Request,
) -> None:
    """Give each parameter what the trainer's class does to it, or raise if that is another update.

    `nearest` is given the run's rule, which is Muon or AdamW, in its simplest form.
    """
    changes = dict[str, list[str]]()
    remedy = f"Convert --to {native.framework}, whose code builds polyopt's own optimizer"

    def choose(rule: Rule, state: StoredParam) -> tuple[Rule, Dialect]:
        axes = state.param.array.ndim
        own = _simplest(rule, axes)
        known = type(rule) is Muon or same_algorithm(type(rule), AdamW)
        found = nearest(own, state) if known else None
        if not (found and same_algorithm(type(rule), type(found[0]))):
            raise CheckpointError(
                f"{native} cannot step {state.name!r} by {rule.name}, as the run did. {remedy}."
            )
        for name, (then, now) in differences(own, _simplest(found[0], axes)).items():
            changes.setdefault(f"{name} is {now!r} for {then!r}", []).append(state.name)
        return found

    if any(group.lazy for group in optimizer.groups):
        raise CheckpointError(f"{native} treats sparse gradients otherwise. {remedy}.")
    _divide(optimizer, choose)
    if changes:
        stated = "; ".join(f"{what} in {listing(names, 2)}" for what, names in changes.items())
        request.findings.inexact.append(
            inexact := f"{native} computes something else than the saved run did: {stated}."
        )
        if not request.approximate:
            raise CheckpointError(f"{inexact} {remedy}, or accept that with --approximate.")
    request.findings.notes.append(_PRECISION.format(native))
