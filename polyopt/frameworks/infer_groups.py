"""The groups of a run whose files hold no class, options or groups: the user states them."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from polyopt.checkpoint.findings import Setting, SettingOrigin
from polyopt.checkpoint.patterns import select
from polyopt.checkpoint.weights import spellings
from polyopt.errors import CheckpointError, listing
from polyopt.frameworks.load_options import LoadOptions, ReadContext
from polyopt.frameworks.metadata import Metadata
from polyopt.frameworks.raw import RunContents
from polyopt.frameworks.run import StoredGroup, StoredParam
from polyopt.model.dialect import NativeClass
from polyopt.model.groups import ParamGroup, Preprocessing
from polyopt.options import NonNegative, Positive, UnfitError, conform
from polyopt.rule import Rule, from_record, with_options


class Evidence(NamedTuple):
    """What a file does tell, and what its framework does where the user is silent."""

    candidates: Callable[[bool], list[NativeClass]]  # given whether it may have other keys too
    arguments: Callable[[NativeClass], Mapping[str, Any]]
    lr: float | None  # the present one, before any group's multiplier
    base: float | None  # a guess at the base learning rate, if there is a schedule
    metadata: Metadata | None
    contents: RunContents
    position: int | None
    multiplies: bool = False  # A group's "learning_rate" multiplies the optimizer's.
    lazy: str = ""  # the argument that makes a class update only the rows of a sparse gradient
    may_be_lazy: tuple[str, ...] = ()  # the classes that take it
    loss_scale: str = ""  # the argument that divides the gradients
    undecayed: Callable[[NativeClass, StoredParam], bool] = lambda native, param_state: False


def _overrides(
    param_states: Sequence[StoredParam], options: LoadOptions
) -> dict[StoredParam, dict[str, Any]]:
    """Return what --group says of each parameter. The first pattern that matches it counts."""
    by_name = {param_state.param.names[0]: param_state for param_state in param_states}
    names = spellings(param_state.param for param_state in param_states)
    found: dict[StoredParam, dict[str, Any]] = {}
    for pattern, values in options.get("group", {}).items():
        for name in select(pattern, names, "--group"):
            found.setdefault(by_name[name], dict(values))
    return found


def _lr(evidence: Evidence, shared: Any, own: dict[str, Any]) -> Any:
    """Take a group's learning rate out of its settings."""
    if "learning_rate" in own and evidence.multiplies:
        return conform(own.pop("learning_rate"), NonNegative) * conform(shared, NonNegative)
    return own.pop("lr", own.pop("learning_rate", shared))


def _grouped(
    param_states: Sequence[StoredParam],
    overrides: Mapping[StoredParam, dict[str, Any]],
    rule_with: Callable[[StoredParam, dict[str, Any]], Rule],
    kind: Callable[[StoredParam], object],
) -> list[StoredGroup]:
    """Build a rule once for each kind of parameter and its settings, and group equal rules."""
    built: dict[object, Rule] = {}
    alike = defaultdict(list)
    for param_state in param_states:
        own = overrides.get(param_state, {})
        if (key := (kind(param_state), repr(own))) not in built:
            built[key] = rule_with(param_state, dict(own))
        alike[built[key]].append(param_state)
    return [ParamGroup(rule, each, base_lr=rule.lr) for rule, each in alike.items()]


def _from_report(
    param_states: Sequence[StoredParam], evidence: Evidence, context: ReadContext
) -> tuple[NativeClass | None, list[StoredGroup]]:
    assert context.report is not None
    target, groups = context.report["target"], []
    by_key = {key: each for each in param_states for key in each.param.keys}
    native = next((x for x in evidence.candidates(True) if str(x) == target["optimizer"]), None)
    absent = [key for saved in target["groups"] for key in saved["parameters"] if key not in by_key]
    if absent or not (native or evidence.metadata):
        raise CheckpointError(
            f"report.json lists state of {target['optimizer']} that the files lack "
            f"({listing(absent)}). One of them is cut short, or another run's: convert again, or "
            "name the class with --optimizer."
        )
    # Training may have gone on since the report was written.
    then = target["rate"]
    lrs = [conform(x["rule"]["options"]["lr"], NonNegative) for x in target["groups"]]
    if evidence.lr is not None and not math.isclose(evidence.lr, then, rel_tol=1e-7):
        shares = lrs if then else [x["base_lr"] for x in target["groups"]]
        leader = next(filter(None, shares), 0)
        lrs = [evidence.lr * (each / leader if leader else 1) for each in shares]
    for saved, lr in zip(target["groups"], lrs, strict=True):
        rule = with_options(from_record(saved["rule"], context.classes), {"lr": lr})
        own = [by_key.pop(key) for key in saved["parameters"]]
        groups.append(ParamGroup(rule, own, base_lr=saved["base_lr"], lazy=saved["lazy"]))
    context.findings.assumed.append(
        "The class, its options and the groups are still those in report.json."
    )
    return native, groups


def _from_metadata(
    param_states: Sequence[StoredParam],
    evidence: Evidence,
    supplied: dict[str, Any],
    context: ReadContext,
) -> list[StoredGroup]:
    assert evidence.metadata is not None
    findings, overrides = context.findings, _overrides(param_states, context.options)
    given = supplied.pop("lr", supplied.pop("learning_rate", None))
    shared = evidence.lr if given is None else given
    if shared is None:
        raise CheckpointError(
            "The files do not hold the learning rate. Give it: --set learning_rate=VALUE."
        )
    findings.settings.append(
        Setting("learning_rate", shared, "read" if given is None else "supplied")
    )
    classes, recorded = context.classes, evidence.metadata.rules

    def rule_with(param_state: StoredParam, own: dict[str, Any]) -> Rule:
        written, lr = recorded[param_state.label], _lr(evidence, shared, own)
        options = {**written["options"], **supplied, **own, "lr": lr}
        return from_record({**written, "options": options}, classes)

    if not overrides:
        findings.assumed.append("All groups have one learning rate. --group gives others.")
    groups = []
    for lazy in (False, True):
        alike = [x for x in param_states if (x.label in evidence.metadata.lazy) == lazy]
        found = _grouped(alike, overrides, rule_with, lambda x: id(recorded[x.label]))
        groups += [replace(group, lazy=lazy) for group in found]
    return groups


def _from_class(
    param_states: Sequence[StoredParam],
    evidence: Evidence,
    supplied: dict[str, Any],
    context: ReadContext,
) -> list[StoredGroup]:
    native, findings, contents = context.stated, context.findings, evidence.contents
    overrides = _overrides(param_states, context.options)
    assert native is not None
    has_table = any(each.param.layer == "embedding" for each in param_states)
    if has_table and native.dialect.name in evidence.may_be_lazy and not contents.trainer.native:
        origin: SettingOrigin = "supplied" if evidence.lazy in supplied else "assumed"
        findings.settings.append(Setting(evidence.lazy, supplied.get(evidence.lazy, False), origin))
    lazy = bool(supplied.pop(evidence.lazy, False)) or native.dialect.lazy
    scale = supplied.pop(evidence.loss_scale, 1.0)
    read, lr = dict(evidence.arguments(native)), native.rate_argument
    read |= contents.trainer.arguments if native == contents.trainer.native else {}
    read |= {} if evidence.lr is None else {lr: evidence.lr}
    shared = native.defaults | read | native.known(supplied)
    findings.settings += [
        Setting(name, x, "supplied" if name in supplied else "read" if name in read else "assumed")
        for name, x in shared.items()
    ]
    exempt = [
        x for x in param_states if shared.get("weight_decay") and evidence.undecayed(native, x)
    ]
    if contents.trainer.undecayed and shared.get("weight_decay"):
        exempt = [each for each in param_states if contents.trainer.undecayed(each.param)]
        overrides = {x: {"weight_decay": 0.0} for x in exempt if not overrides} | overrides
    elif exempt and not overrides:
        overrides = {param_state: {"weight_decay": 0.0} for param_state in exempt}
        findings.assumed.append(
            f"The run had no groups, so {native} kept decay from "
            f"{listing(each.name for each in exempt)}. Otherwise pass --group."
        )
    elif not (overrides or contents.trainer.undecayed):
        findings.assumed.append("All parameters have the same settings. --group gives others.")

    def rule_with(param_state: StoredParam, own: dict[str, Any]) -> Rule:
        if own.keys() & {"lr", "learning_rate"}:
            own[lr] = _lr(evidence, shared.get(lr), own)
        return native.rule(shared | own)

    groups = _grouped(param_states, overrides, rule_with, lambda param_state: None)
    for group in groups:
        group.lazy = lazy
        group.preprocessing = Preprocessing(loss_scale=conform(scale, Positive))
    return groups


def _stated(
    param_states: Sequence[StoredParam],
    evidence: Evidence,
    supplied: dict[str, Any],
    context: ReadContext,
) -> list[StoredGroup]:
    fitting = [str(each) for each in evidence.candidates(False) or evidence.candidates(True)]
    if native := context.stated:
        if native not in evidence.candidates(True):
            raise CheckpointError(
                "--optimizer names the class that wrote the files, but their state is not that "
                f"of {native}. It fits {listing(fitting, 9)}."
            )
        origin: Any = "supplied" if "optimizer" in context.options else "derived"
        context.findings.settings.append(Setting("optimizer", str(native), origin))
        return _from_class(param_states, evidence, supplied, context)
    if evidence.metadata:
        return _from_metadata(param_states, evidence, supplied, context)
    raise CheckpointError(
        f"These files do not say which class wrote them. Their state fits {listing(fitting, 9)}. "
        f"Name it with --optimizer {fitting[0] if len(fitting) == 1 else 'CLASS'}, and give with "
        "--set the arguments that were not its defaults. Classes with the same keys may compute "
        "different things."
    )


def _with_told_schedule(
    evidence: Evidence, supplied: dict[str, Any], context: ReadContext
) -> Evidence:
    """A known function gives the base learning rate from the present one, or the reverse."""
    schedule, position = context.told_schedule(), evidence.position
    base: Any = supplied.get("lr", supplied.get("learning_rate"))
    base = evidence.contents.trainer.arguments.get("learning_rate") if base is None else base
    if position is None or (base is None and schedule is None):
        return evidence
    if not schedule and evidence.contents.trainer.schedule:
        schedule = evidence.contents.trainer.schedule(conform(base, NonNegative))
    factor = schedule(position) if schedule else None
    if evidence.lr is None:
        found = None if base is None or factor is None else conform(base, NonNegative) * factor
        return evidence if found is None else evidence._replace(lr=found, base=base)
    if base is None:
        return evidence._replace(base=evidence.lr / factor if factor else 0.0)
    return evidence._replace(base=conform(base, NonNegative))


def stated_groups(
    param_states: Sequence[StoredParam], evidence: Evidence, context: ReadContext
) -> tuple[NativeClass | None, list[StoredGroup]]:
    """Return the class, which is None for our own `Optimizer`, and the groups."""
    options, findings, supplied = (
        context.options,
        context.findings,
        dict(context.options.get("set", {})),
    )
    if context.report and not ({"optimizer", "set", "group"} & options.keys()):
        return _from_report(param_states, evidence, context)
    context.stated = context.stated or (
        None if evidence.metadata else evidence.contents.trainer.native
    )
    findings.settings += [
        Setting(f"{pattern}: {name}", value, "supplied")
        for pattern, values in options.get("group", {}).items()
        for name, value in values.items()
    ]
    try:
        evidence = _with_told_schedule(evidence, supplied, context)
        if evidence.base is None or evidence.lr is None:
            return context.stated, _stated(param_states, evidence, supplied, context)
        # Under a schedule the file has the present learning rate, and the constructor the base.
        given = supplied.pop("lr", supplied.pop("learning_rate", None))
        known = evidence.contents.trainer.arguments.get("learning_rate") or context.told_schedule()
        base, now = evidence.base if given is None else conform(given, NonNegative), evidence.lr
        if not base:
            raise CheckpointError(
                "The schedule stands at a learning rate of 0, and the files do not hold its base. "
                "Give it: --set learning_rate=VALUE."
            )
        origin: Any = "supplied" if given is not None else "derived" if known else "assumed"
        findings.settings.append(Setting("base rate", base, origin))
        if origin == "assumed":
            findings.assumed.append(
                "The base learning rate is the largest in the files. --set learning_rate=VALUE "
                "gives another."
            )
        # A present learning rate of zero would lose the ratios between groups.
        groups = _stated(param_states, evidence._replace(lr=now or base), supplied, context)
    except UnfitError:
        raise CheckpointError(
            "A learning rate or a loss scale is negative or no number. Check --set and --group."
        ) from None
    for group in groups:
        group.base_lr = group.rule.lr / now * base if now else group.rule.lr
        group.rule = group.rule if now else with_options(group.rule, {"lr": 0.0})
    return context.stated, groups
