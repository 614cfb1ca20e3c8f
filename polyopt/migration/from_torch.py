"""Read the state dict of a torch optimizer."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from polyopt.adapter.conventions import TORCH_MASTER
from polyopt.adapter.record import KEY, Record, read_record
from polyopt.dialects.catalogue import NativeClass, find_class
from polyopt.dialects.codec import ParameterState, decode
from polyopt.dialects.dialect import Dialect, native_for
from polyopt.dialects.torch import DIALECTS, IMPLEMENTATION_FLAGS, LATE_ARGUMENTS
from polyopt.errors import CheckpointError, listing
from polyopt.migration.hints import Findings, Hints, Setting, select
from polyopt.migration.indices import align
from polyopt.migration.outline import Group, Member, Outline, layout_of
from polyopt.migration.weights import Weight, frozen_names, spellings, unwrapped
from polyopt.rule import Rule, from_record, options_of, with_options
from polyopt.rules import BUILT_IN
from polyopt.state import Spec

# What torch's schedulers, and we, leave in a group.
_BOOKKEEPING = {
    *("params", "param_names", "initial_lr", "max_lr", "min_lr", "swa_lr", "sparse", KEY),
    *("base_momentum", "max_momentum", *IMPLEMENTATION_FLAGS),
}
_ARGUMENTS = {name for dialect in DIALECTS.values() for name in dialect.arguments}


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    return value.item() if isinstance(value, np.ndarray) and value.size == 1 else value


def _saved_parts(tree: Any) -> tuple[list[dict[str, Any]], dict[Any, dict[str, Any]]]:
    groups, state = tree["param_groups"], tree.get("state", {})
    if not (
        isinstance(groups, list | tuple)
        and all(
            isinstance(x, Mapping) and isinstance(x.get("params"), list | tuple) for x in groups
        )
        and all(isinstance(index, int | str) for group in groups for index in group["params"])
        and isinstance(state, Mapping)
    ):
        raise CheckpointError(
            "The optimizer's 'state' and 'param_groups' are not as torch writes them. Save "
            "optimizer.state_dict() itself."
        )
    indices = [index for group in groups for index in group["params"]]
    strays = state.keys() - set(indices)
    if (
        strays
        or len(set(indices)) < len(indices)
        or not all(isinstance(x, Mapping) for x in state.values())
    ):
        raise CheckpointError(
            f"The optimizer's state ({listing(strays or state)}) does not fit the parameters of "
            "its groups. It may be one rank's share, or a wrapper's: save the whole inner "
            "optimizer."
        )
    entries = {
        index: {k: np.asarray(v) for k, v in state.get(index, {}).items() if v is not None}
        for index in indices
    }
    return [dict(group) for group in groups], entries


def own_dialect(rule: Rule, lazy: bool) -> Dialect | None:
    """Return the class under whose keys `polyopt_torch.Optimizer` saves a group."""
    sparse = DIALECTS["SparseAdam"]
    return sparse if lazy and sparse.from_rule(rule) else native_for(DIALECTS, rule)


def candidates(tree: Any) -> list[NativeClass]:
    """Return the classes that could have written this state dict."""
    groups, entries = _saved_parts(tree)
    keys = {key for each in entries.values() for key in each} - {TORCH_MASTER}
    fitting = [
        NativeClass("torch", dialect)
        for dialect in DIALECTS.values()
        if keys <= {entry.key for entry in dialect.entries}
        and all(
            dialect.arguments.keys() - LATE_ARGUMENTS
            <= group.keys() & _ARGUMENTS
            <= dialect.arguments.keys()
            for group in groups
        )
    ]
    if [each.dialect.name for each in fitting] == ["Adam", "AdamW"]:
        # Before torch 2.6 the two left the same keys.
        decoupled = [group.get("decoupled_weight_decay") for group in groups]
        if None not in decoupled or not any(_plain(group["weight_decay"]) for group in groups):
            return fitting[1:] if all(each is True for each in decoupled) else fitting[:1]
    return fitting


def _identify(
    tree: Any, groups: Sequence[Mapping[str, Any]], hints: Hints, findings: Findings
) -> NativeClass:
    strangers = sorted(
        {
            str(key)
            for group in groups
            for key, value in group.items()
            if key not in _ARGUMENTS | _BOOKKEEPING and not isinstance(value, str)
        }
    )
    if "optimizer" in hints:
        native = find_class(hints["optimizer"])
        if native.framework != "torch":
            raise CheckpointError(
                f"The files are torch's, but --optimizer names {native}. It is the class that "
                "wrote them."
            )
        if others := sorted(
            {
                *strangers,
                *(
                    k
                    for g in groups
                    for k in g.keys() & _ARGUMENTS - native.dialect.arguments.keys()
                ),
            }
        ):
            findings.dropped.append(f"Settings that {native} does not have: {listing(others)}.")
        findings.settings.append(Setting("optimizer", str(native), "supplied"))
        return native
    fitting = candidates(tree)
    if len(fitting) != 1 or strangers:
        problem = (
            f"fits {listing(map(str, fitting))}" if fitting else "fits no class of torch.optim"
        )
        besides = f", and has the unknown settings {listing(strangers)}" if strangers else ""
        raise CheckpointError(
            f"The optimizer's state {problem}{besides}. Name the class whose mathematics it "
            f"follows, as in --optimizer {fitting[-1] if fitting else 'torch.AdamW'}."
        )
    findings.settings.append(Setting("optimizer", str(fitting[0]), "derived"))
    return fitting[0]


def _group(
    number: int,
    saved: Mapping[str, Any],
    native: NativeClass | None,
    record: Record | None,
    hints: Hints,
    findings: Findings,
) -> Group:
    supplied, values = dict(hints.get("set", {})), {k: _plain(v) for k, v in saved.items()}
    if native is None:
        assert record is not None
        written = next(iter(record.rules.values()))
        options = {**written["options"], "lr": values.get("lr")}
        rule = from_record({**written, "options": options}, (*hints.get("rules", ()), *BUILT_IN))
        dialect = own_dialect(rule, values.get("sparse") == "lazy")
        # A native optimizer saves our entry again, stale, so its own fields win.
        if dialect and (arguments := dialect.from_rule(rule)):
            edited = arguments | {name: values[name] for name in arguments.keys() & values.keys()}
            rule = rule if edited == arguments else NativeClass("torch", dialect).rule(edited)
        rule, shown = with_options(rule, supplied), options_of(rule)
    else:
        dialect = native.dialect
        shown = {name: values[name] for name in dialect.arguments if name in values}
        rule = native.rule(shown | supplied)
        findings.settings += [
            Setting(f"group {number}: {name}", value, "assumed")
            for name, value in native.defaults.items()
            if name not in shown | supplied
        ]
    findings.settings += [
        Setting(f"group {number}: {name}", value, "supplied" if name in supplied else "read")
        for name, value in (shown | supplied).items()
    ]
    base = values.get("initial_lr")
    lazy = bool(dialect and dialect.lazy) or values.get("sparse") == "lazy"
    return Group(
        rule,
        float(base) if isinstance(base, int | float) and base >= 0 else rule.lr,
        [],
        dialect,
        lazy,
    )


def _by_name(names: Sequence[Any], weights: Sequence[Weight], origin: str) -> list[Weight]:
    """Names may lack a prefix that the weights have, as when the model is inside a wrapper."""
    known = {name: each for each in weights for name in (*each.keys, *each.names)}
    plain = unwrapped(map(str, names))
    spelt = [name if name in known else plain[str(name)] for name in names]
    prefixes = {name.removesuffix(spelt[0]) for name in known if name.endswith(f".{spelt[0]}")}
    for choices in ([""], prefixes):
        fitting = [prefix for prefix in choices if all(prefix + name in known for name in spelt)]
        if len(fitting) == 1:
            found = [known[fitting[0] + name] for name in spelt]
            if len(set(found)) == len(found):
                return found
    absent = [name for name in spelt if name not in known]
    raise CheckpointError(
        f"Each name in {origin} must be one tensor of the model, but "
        f"{f'{listing(absent)} is not among its names' if absent else 'one is there twice'}. They "
        f"are like {listing(known, 3)}. List the parameters by index with --names FILE."
    )


def _aligned(
    groups: Sequence[Group],
    entries: Sequence[Sequence[Mapping[str, Any]]],
    weights: Sequence[Weight],
    ordered: bool,
    hints: Hints,
) -> list[Weight]:
    if "order" in hints:
        weights, ordered = _by_name(hints["order"], weights, "--order"), True
    frozen = frozen_names(weights, hints)
    pool = [each for each in weights if each.may_train and each.names[0] not in frozen]
    stated = {
        number: set(select(pattern, spellings(weights), "--members"))
        for number, pattern in hints.get("members", {}).items()
    }
    claimed = set().union(*stated.values())
    found = [
        [{k: v.shape for k, v in each.items() if v.ndim} for each in group] for group in entries
    ]

    @functools.cache
    def expected(number: int, spec: Spec) -> dict[str, Any] | None:
        try:
            fields = layout_of("torch", groups[number], spec).fields
        except ValueError:  # The rule does not take such a parameter.
            return None
        return {
            each.entry.key: each.spec.shape for each in fields if each.sources and each.spec.shape
        }

    def fits(number: int, member: int, at: int) -> bool:
        name, shapes = pool[at].names[0], expected(number, pool[at].spec)
        if shapes is None or (name not in stated[number] if number in stated else name in claimed):
            return False
        saved = found[number][member]
        return not entries[number][member] or (
            all(saved.get(k) == v for k, v in shapes.items())
            and (bool(shapes) or not any(np.prod(x) > 1 for x in saved.values()))
        )

    sizes = list(map(len, entries))
    if ordered:
        return [
            pool[at] for group in align(sizes, [x.names[0] for x in pool], fits) for at in group
        ]
    chosen = []
    for number, member in ((n, m) for n, size in enumerate(sizes) for m in range(size)):
        options = [at for at in range(len(pool)) if fits(number, member, at)]
        if len(options) != 1 or pool[options[0]] in chosen:
            raise CheckpointError(
                "The optimizer's state is stored by index, and the file of weights has lost the "
                "model's order, so the indices fit its names in more than one way. List the names "
                "as model.named_parameters() gives them, one a line, in --order FILE."
            )
        chosen.append(pool[options[0]])
    return chosen


def read_optimizer(
    tree: Any,
    weights: Sequence[Weight],
    ordered: bool,
    position: int | None,
    step: int | None,
    hints: Hints,
    findings: Findings,
) -> Outline:
    """`step` is the best guess for state that does not count."""
    everyone, entries = _saved_parts(tree)
    saved = [group for group in everyone if group["params"]]
    if not saved:
        raise CheckpointError("The optimizer has no parameters. Pass --drop-optimizer.")
    if "members" in hints:
        renumbered = {
            n: sum(bool(g["params"]) for g in everyone[:n])
            for n, g in enumerate(everyone)
            if g["params"]
        }
        for number in hints["members"].keys() - renumbered.keys():
            raise CheckpointError(
                f"--members names group {number}, but the optimizer's are {listing(renumbered)}."
            )
        hints = hints | {"members": {renumbered[n]: each for n, each in hints["members"].items()}}
    records = [read_record(group[KEY]) if KEY in group else None for group in saved]
    ours = all(record and record.rules for record in records) and "optimizer" not in hints
    native = None if ours else _identify(tree, saved, hints, findings)
    groups = [
        _group(number, group, native, record, hints, findings)
        for number, (group, record) in enumerate(zip(saved, records, strict=True))
    ]

    if position is None and any("initial_lr" in group for group in saved):
        findings.notes.append(
            "The run had a schedule, but the files give no position. The code keeps the present "
            "rate; pass the scheduler's file too to go on with it."
        )
    if any("base_momentum" in group for group in saved):
        findings.notes.append(
            "The schedule cycles the momentum too. Only its present value is carried."
        )

    indices = list(entries)
    listed = [name for group in saved for name in group.get("param_names") or ()]
    if "names" in hints:
        owners = _by_name(list(hints["names"]), weights, "--names")
        if len(owners) != len(indices):
            raise CheckpointError(
                f"--names must list the optimizer's {len(indices)} parameters, but has "
                f"{len(owners)}."
            )
    elif all(isinstance(index, str) for index in indices):
        owners = _by_name(indices, weights, "the optimizer's state")
    elif len(listed) == len(indices):
        owners = _by_name(listed, weights, "the optimizer's 'param_names'")
    else:
        grouped = [[entries[index] for index in group["params"]] for group in saved]
        owners = _aligned(groups, grouped, weights, ordered, hints)
        findings.assumed.append("Each group lists its parameters in the model's order.")

    owner_of = dict(zip(indices, owners, strict=True))
    for group, written, record in zip(groups, saved, records, strict=True):
        for at, index in enumerate(written["params"]):
            member, found = Member(owner_of[index]), dict(entries[index])
            layout = layout_of("torch", group, member.weight.spec)
            known = record.progress.get(str(at)) if record else None
            master = found.pop(TORCH_MASTER, None)
            if found or not layout.fields:
                # Saved state shows that a step was taken, even within a schedule's first epoch.
                least = 1 if found else 0
                known = known or ParameterState(1 if step is None else max(step, least))
                member.state = decode(
                    member.key, group.rule, layout.fields, layout.state, found, known, layout.keys
                )
                member.state.master = master
            group.members.append(member)
    evaluating = any(record and record.evaluating for record in records)
    state_dict = {"state": tree.get("state", {}), "param_groups": saved}
    return Outline("torch", native, groups, position, evaluating, tree=state_dict)
