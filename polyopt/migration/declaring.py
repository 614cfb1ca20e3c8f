"""The rules of a Paddle or MindSpore run, whose files hold no class, options or groups."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from polyopt.adapter.record import Record
from polyopt.dialects.catalogue import CLASSES, NativeClass, find_class
from polyopt.errors import CheckpointError, listing
from polyopt.migration.hints import Findings, Hints, Setting, select
from polyopt.migration.outline import Group, Member
from polyopt.migration.weights import spellings
from polyopt.options import NonNegative, UnfitError, conform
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
    record: Record | None
    label: Callable[[Member], str]  # by which the record knows a member


def _overrides(members: Sequence[Member], hints: Hints) -> dict[Member, dict[str, Any]]:
    """Return what --group says of each member. The first pattern that matches it counts."""
    by_name = {member.weight.names[0]: member for member in members}
    names, found = spellings(member.weight for member in members), {}
    for pattern, values in hints.get("group", {}).items():
        for name in select(pattern, names, "--group"):
            found.setdefault(by_name[name], dict(values))
    return found


def _rate(framework: str, shared: Any, own: dict[str, Any]) -> Any:
    """Take a group's rate out of its settings. Paddle's is a multiplier."""
    if "learning_rate" in own and framework == "paddle":
        return conform(own.pop("learning_rate"), NonNegative) * conform(shared, NonNegative)
    return own.pop("lr", own.pop("learning_rate", shared))


def _grouped(rules: Mapping[Member, tuple[Rule, float]]) -> list[Group]:
    alike = defaultdict(list)
    for member, key in rules.items():
        alike[key].append(member)
    return [Group(rule, base, members) for (rule, base), members in alike.items()]


def _from_report(
    report: Any, members: Sequence[Member], evidence: Evidence, hints: Hints, findings: Findings
) -> tuple[NativeClass | None, list[Group]]:
    target, by_key = report["target"], {key: each for each in members for key in each.weight.keys}
    classes, groups = (*hints.get("rules", ()), *BUILT_IN), []
    # Training may have gone on since the report was written.
    then = conform(target["rate"], NonNegative)
    factor = evidence.rate / then if evidence.rate is not None and then else 1.0
    factor = 1.0 if abs(factor - 1) < 1e-7 else factor
    for saved in target["groups"]:
        rule = from_record(saved["rule"], classes)
        rule = with_options(rule, {"lr": rule.lr * factor})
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
    classes, rules, built = (*hints.get("rules", ()), *BUILT_IN), {}, {}
    for member in members:
        written, own = (
            evidence.record.rules[evidence.label(member)],
            dict(overrides.get(member, {})),
        )
        key = id(written), repr(own)
        if key not in built:
            rate = _rate(framework, shared, own)
            options = {**written["options"], **supplied, **own, "lr": rate}
            built[key] = from_record({**written, "options": options}, classes)
        rules[member] = built[key], built[key].lr
    if not overrides:
        findings.assumed.append("All groups have one learning rate. --group gives others.")
    return _grouped(rules)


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
    treatment = Treatment(loss_scale=conform(scale, NonNegative) or 1.0)
    read, rate = dict(evidence.arguments(native)), native.rate_argument
    base = supplied.get(rate)
    if evidence.rate is not None:
        read[rate] = evidence.rate
    # Under Paddle's schedulers the constructor's rate is the base, and the file has the present one.
    now = (
        {rate: evidence.rate} if native.framework == "paddle" and evidence.rate is not None else {}
    )
    shared = native.defaults | read | native.known(supplied) | now
    findings.settings += [
        Setting(
            name,
            value,
            "supplied"
            if name in supplied and name not in now
            else "read"
            if name in read
            else "assumed",
        )
        for name, value in shared.items()
    ]
    findings.settings += [
        Setting(f"{pattern}: {name}", value, "supplied")
        for pattern, values in hints.get("group", {}).items()
        for name, value in values.items()
    ]
    filters = native.path.startswith("mindspore.nn") and native.dialect.name not in (
        "FTRL",
        "AdaFactor",
    )
    rules, built, exempt = {}, {}, []
    for member in members:
        own = dict(overrides.get(member, {}))
        if (
            filters
            and not overrides
            and shared.get("weight_decay")
            and ("beta" in member.key or "gamma" in member.key)
        ):
            own["weight_decay"] = 0.0
            exempt.append(member.key)
        key = repr(own)
        if key not in built:
            first = _rate(native.framework, base, dict(own)) if base is not None and now else None
            present = (
                {rate: _rate(native.framework, shared.get(rate), own)}
                if rate in shared or own.keys() & {"lr", rate}
                else {}
            )
            rule = native.rule(shared | own | present)
            built[key] = rule, rule.lr if first is None else conform(first, NonNegative)
        rules[member] = built[key]
    if exempt:
        findings.assumed.append(
            f"The run had no groups, so MindSpore kept decay from {listing(exempt)}. Otherwise pass --group."
        )
    elif not overrides:
        findings.assumed.append("All parameters have the same settings. --group gives others.")
    groups = _grouped(rules)
    for group in groups:
        group.lazy, group.treatment = lazy, treatment
    return groups


def declare(
    framework: str,
    members: Sequence[Member],
    evidence: Evidence,
    report: Any,
    hints: Hints,
    findings: Findings,
) -> tuple[NativeClass | None, list[Group]]:
    """Return the class, which is None for our own `Optimizer`, and the groups."""
    try:
        if "optimizer" in hints:
            native = find_class(hints["optimizer"])
            if native not in evidence.candidates:
                raise CheckpointError(
                    f"--optimizer names the class that wrote the files, but their state is not that "
                    f"of {native}. It fits {listing(map(str, evidence.candidates), 9)}."
                )
            findings.settings.append(Setting("optimizer", str(native), "supplied"))
            return native, _from_class(native, members, evidence, hints, findings)
        if report and not ({"set", "group"} & hints.keys()):
            return _from_report(report, members, evidence, hints, findings)
        if evidence.record:
            return None, _from_record(framework, members, evidence, hints, findings)
    except UnfitError:
        raise CheckpointError(
            "A learning rate or a loss scale is not a number of 0 or more. Check --set and --group."
        ) from None
    fitting = [str(each) for each in evidence.candidates]
    raise CheckpointError(
        f"These files do not say which class wrote them. Their state fits {listing(fitting, 9)}. "
        f"Name it, as in --optimizer {fitting[-1] if fitting else f'{framework}.Adam'}, and give "
        "with --set the arguments that were not its defaults."
    )
