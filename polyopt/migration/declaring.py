"""The rules of a Paddle or MindSpore run, whose files hold no class, options or groups."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from polyopt.adapter.record import Record
from polyopt.dialects.catalogue import CLASSES, NativeClass, find_class
from polyopt.errors import CheckpointError, listing
from polyopt.migration.hints import Findings, Hints, Setting, select
from polyopt.migration.outline import Group, Member
from polyopt.migration.weights import spellings
from polyopt.options import NonNegative, Positive, UnfitError, conform
from polyopt.rule import Rule, from_record, with_options
from polyopt.rules import BUILT_IN
from polyopt.treatment import Treatment

# Arguments that change the run without being options of the rule.
_LAZY, _LOSS_SCALE = ("lazy_mode", "use_lazy"), "loss_scale"


class Evidence(NamedTuple):
    """What a file does tell."""

    candidates: Sequence[NativeClass]
    arguments: Callable[[NativeClass], Mapping[str, Any]]
    rate: float | None  # the present one, before any group's multiplier
    base: float | None  # a guess at the base rate, if there is a schedule
    record: Record | None
    label: Callable[[Member], str]  # by which the record knows a member


def _overrides(members: Sequence[Member], hints: Hints) -> dict[Member, dict[str, Any]]:
    """Return what --group says of each member. The first pattern that matches it counts."""
    by_name = {member.weight.names[0]: member for member in members}
    names = spellings(member.weight for member in members)
    found: dict[Member, dict[str, Any]] = {}
    for pattern, values in hints.get("group", {}).items():
        for name in select(pattern, names, "--group"):
            found.setdefault(by_name[name], dict(values))
    return found


def _rate(framework: str, shared: Any, own: dict[str, Any]) -> Any:
    """Take a group's rate out of its settings. Paddle's is a multiplier."""
    if "learning_rate" in own and framework == "paddle":
        return conform(own.pop("learning_rate"), NonNegative) * conform(shared, NonNegative)
    return own.pop("lr", own.pop("learning_rate", shared))


def _grouped(
    members: Sequence[Member],
    overrides: Mapping[Member, dict[str, Any]],
    rule_with: Callable[[Member, dict[str, Any]], Rule],
    kind: Callable[[Member], object],
) -> list[Group]:
    """Build a rule once for each kind of member and its settings, and group equal rules."""
    built: dict[object, Rule] = {}
    alike = defaultdict(list)
    for member in members:
        own = overrides.get(member, {})
        if (key := (kind(member), repr(own))) not in built:
            built[key] = rule_with(member, dict(own))
        alike[built[key]].append(member)
    return [Group(rule, rule.lr, each) for rule, each in alike.items()]


def _from_report(
    report: Any, members: Sequence[Member], evidence: Evidence, hints: Hints, findings: Findings
) -> tuple[NativeClass | None, list[Group]]:
    target, by_key = report["target"], {key: each for each in members for key in each.weight.keys}
    classes, groups = (*hints.get("rules", ()), *BUILT_IN), []
    # Training may have gone on since the report was written.
    then = conform(target["rate"], NonNegative)
    rates = [conform(x["rule"]["options"]["lr"], NonNegative) for x in target["groups"]]
    if evidence.rate is not None and not math.isclose(evidence.rate, then, rel_tol=1e-7):
        shares = rates if then else [conform(x["base_lr"], NonNegative) for x in target["groups"]]
        leader = next(filter(None, shares), 0)
        rates = [evidence.rate * (each / leader if leader else 1) for each in shares]
    for saved, rate in zip(target["groups"], rates, strict=True):
        rule = with_options(from_record(saved["rule"], classes), {"lr": rate})
        own = [by_key.pop(key) for key in saved["parameters"] if key in by_key]
        groups.append(
            Group(rule, conform(saved["base_lr"], NonNegative), own, lazy=bool(saved["lazy"]))
        )
    findings.assumed.append("The class, its options and the groups are still those in report.json.")
    return CLASSES.get(target["optimizer"]), [group for group in groups if group.members]


def _from_record(
    framework: str, members: Sequence[Member], evidence: Evidence, hints: Hints, findings: Findings
) -> list[Group]:
    assert evidence.record is not None
    supplied, overrides = dict(hints.get("set", {})), _overrides(members, hints)
    given = supplied.pop("lr", supplied.pop("learning_rate", None))
    shared = evidence.rate if given is None else given
    if shared is None:
        raise CheckpointError(
            "The files do not hold the learning rate. Give it: --set learning_rate=VALUE."
        )
    findings.settings.append(
        Setting("learning_rate", shared, "read" if given is None else "supplied")
    )
    classes, recorded = (*hints.get("rules", ()), *BUILT_IN), evidence.record.rules

    def rule_with(member: Member, own: dict[str, Any]) -> Rule:
        written, rate = recorded[evidence.label(member)], _rate(framework, shared, own)
        options = {**written["options"], **supplied, **own, "lr": rate}
        return from_record({**written, "options": options}, classes)

    if not overrides:
        findings.assumed.append("All groups have one learning rate. --group gives others.")
    return _grouped(members, overrides, rule_with, lambda x: id(recorded[evidence.label(x)]))


def _exempt_from_decay(native: NativeClass, members: Sequence[Member]) -> list[Member]:
    """Without groups, most of MindSpore's `nn` classes go by a parameter's name."""
    if not native.path.startswith("mindspore.nn") or native.dialect.name in ("FTRL", "AdaFactor"):
        return []
    return [each for each in members if "beta" in each.key or "gamma" in each.key]


def _from_class(
    native: NativeClass,
    members: Sequence[Member],
    evidence: Evidence,
    hints: Hints,
    findings: Findings,
) -> list[Group]:
    supplied, overrides = dict(hints.get("set", {})), _overrides(members, hints)
    lazy = any([supplied.pop(name, False) for name in _LAZY]) or native.dialect.lazy  # noqa: C419
    scale = supplied.pop(_LOSS_SCALE, 1.0) if native.framework == "mindspore" else 1.0
    read, rate = dict(evidence.arguments(native)), native.rate_argument
    read |= {} if evidence.rate is None else {rate: evidence.rate}
    shared = native.defaults | read | native.known(supplied)
    findings.settings += [
        Setting(name, x, "supplied" if name in supplied else "read" if name in read else "assumed")
        for name, x in shared.items()
    ]
    exempt = _exempt_from_decay(native, members) if shared.get("weight_decay") else []
    if exempt and not overrides:
        overrides = {member: {"weight_decay": 0.0} for member in exempt}
        findings.assumed.append(
            "The run had no groups, so MindSpore kept decay from "
            f"{listing(each.key for each in exempt)}. Otherwise pass --group."
        )
    elif not overrides:
        findings.assumed.append("All parameters have the same settings. --group gives others.")

    def rule_with(member: Member, own: dict[str, Any]) -> Rule:
        if own.keys() & {"lr", "learning_rate"}:
            own[rate] = _rate(native.framework, shared.get(rate), own)
        return native.rule(shared | own)

    groups = _grouped(members, overrides, rule_with, lambda member: None)
    for group in groups:
        group.lazy = lazy
        group.treatment = Treatment(loss_scale=conform(scale, Positive))
    return groups


def _declared(
    framework: str, members: Sequence[Member], evidence: Evidence, hints: Hints, findings: Findings
) -> tuple[NativeClass | None, list[Group]]:
    if "optimizer" in hints:
        native = find_class(hints["optimizer"])
        if native not in evidence.candidates:
            raise CheckpointError(
                "--optimizer names the class that wrote the files, but their state is not that "
                f"of {native}. It fits {listing(map(str, evidence.candidates), 9)}."
            )
        findings.settings.append(Setting("optimizer", str(native), "supplied"))
        return native, _from_class(native, members, evidence, hints, findings)
    if evidence.record:
        return None, _from_record(framework, members, evidence, hints, findings)
    fitting = [str(each) for each in evidence.candidates]
    raise CheckpointError(
        f"These files do not say which class wrote them. Their state fits {listing(fitting, 9)}. "
        f"Name it, as in --optimizer {fitting[0] if fitting else f'{framework}.Adam'}, and give "
        "with --set the arguments that were not its defaults."
    )


def declare(
    framework: str,
    members: Sequence[Member],
    evidence: Evidence,
    report: Any,
    hints: Hints,
    findings: Findings,
) -> tuple[NativeClass | None, list[Group]]:
    """Return the class, which is None for our own `Optimizer`, and the groups."""
    if report and not ({"optimizer", "set", "group"} & hints.keys()):
        return _from_report(report, members, evidence, hints, findings)
    findings.settings += [
        Setting(f"{pattern}: {name}", value, "supplied")
        for pattern, values in hints.get("group", {}).items()
        for name, value in values.items()
    ]
    try:
        if evidence.base is None or evidence.rate is None:
            return _declared(framework, members, evidence, hints, findings)
        # Under a schedule the file has the present rate, and the constructor's is the base.
        supplied = dict(hints.get("set", {}))
        given = supplied.pop("lr", supplied.pop("learning_rate", None))
        base, now = evidence.base if given is None else conform(given, NonNegative), evidence.rate
        if not base:
            raise CheckpointError(
                "The schedule stands at a rate of 0, and the files do not hold its base rate. Give "
                "it: --set learning_rate=VALUE."
            )
        findings.settings.append(
            Setting("base rate", base, "assumed" if given is None else "supplied")
        )
        if given is None:
            findings.assumed.append(
                "The base rate is the largest in the files. --set learning_rate gives another."
            )
        # A present rate of zero would lose the ratios between groups.
        evidence = evidence._replace(rate=now or base)
        native, groups = _declared(
            framework, members, evidence, hints | {"set": supplied}, findings
        )
    except UnfitError:
        raise CheckpointError(
            "A learning rate or a loss scale is negative or no number. Check --set and --group."
        ) from None
    for group in groups:
        group.base_lr = group.rule.lr / now * base if now else group.rule.lr
        group.rule = group.rule if now else with_options(group.rule, {"lr": 0.0})
    return native, groups
