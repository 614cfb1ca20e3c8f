"""How an optimizer is pickled and copied.

Its pickle holds Paddle's own attributes and those of a user's subclass. Beside them, under
"polyopt", is plain data in which a parameter's state is referred to by its position. No constructor
runs, and the groups are read again when they are next used: the model may not be whole before then.
"""

import itertools
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from polyopt.adapter import (
    DropInKeywords,
    FirstValues,
    ParamState,
    Preprocessing,
    Stepper,
    pickle_run,
    unpickle_run,
)
from polyopt.frameworks.paddle.optimizers import DIALECTS
from polyopt_paddle.accumulators import Accumulators, MasterWeights
from polyopt_paddle.backend import BACKEND
from polyopt_paddle.groups import Groups
from polyopt_paddle.native_groups import NativeGroups
from polyopt_paddle.operators import OperatorChoice
from polyopt_paddle.rule_groups import RuleGroups
from polyopt_paddle.slices import Slices
from polyopt_paddle.state import ExposedState, _Fresh

if TYPE_CHECKING:
    from polyopt_paddle.base import BaseOptimizer

Record = dict[str, Any]
Positions = dict[ParamState, int]

_INTERNAL = (
    "_stepper",
    "_groups",
    "_state",
    "_shards",
    "_static",
    "_is_native",
    "_multi_precision_seen",
)


def _plain_groups(groups: Groups, positions: Positions) -> Record:
    """Return what the groups know, beyond what Paddle's attributes say."""
    record: Record = {
        "sizes": [len(states) for states in groups.states],
        "order": groups._order,
        "own_lrs": dict(groups.own_lrs),
        "hidden": groups._hidden,
        "linear": sorted(positions[state] for state in groups._linear),
        "sliced": groups.slices and list(groups.slices._wholes.values()),
    }
    if isinstance(groups, NativeGroups):
        return record | {"native_class": groups._dialect.name, "changed": dict(groups._changed)}
    assert isinstance(groups, RuleGroups)
    return record | {
        "default_rule": groups._default,
        "model": groups._model,
        "rules": dict(groups._rules),
        "settings": dict(groups._seen),
        "preprocessing": {number: asdict(each) for number, each in groups._preprocessings.items()},
        "clips": [
            (clip, [positions[state] for state in states if state in positions])
            for clip, states in groups._scopes
        ],
    }


def _native_groups(optimizer: "BaseOptimizer", record: Record, stepper: Stepper) -> NativeGroups:
    dialect = DIALECTS[record["native_class"]]
    groups = NativeGroups(optimizer, dialect, DropInKeywords())
    groups.stepper = stepper
    groups._changed.update(record["changed"])
    groups.choose_operator()
    return groups


def _rule_groups(
    optimizer: "BaseOptimizer", record: Record, stepper: Stepper, states: list[ParamState]
) -> RuleGroups:
    groups = RuleGroups(optimizer, stepper, record["default_rule"], record["model"])
    groups._rules, groups._seen = record["rules"], record["settings"]
    stepper.has_own_precision = True
    groups._preprocessings = {
        number: Preprocessing(**each) for number, each in record["preprocessing"].items()
    }
    groups._scopes = [(clip, [states[at] for at in places]) for clip, places in record["clips"]]
    if stepper.engine_choice.engine == "auto":
        stepper.engine_choice.operator = OperatorChoice()
    return groups


def _groups(
    optimizer: "BaseOptimizer", record: Record, stepper: Stepper, states: list[ParamState]
) -> Groups:
    groups: Groups
    if "native_class" in record:
        groups = _native_groups(optimizer, record, stepper)
    else:
        groups = _rule_groups(optimizer, record, stepper, states)
    remaining = iter(states)
    groups.states = [list(itertools.islice(remaining, size)) for size in record["sizes"]]
    groups._order, groups._hidden = record["order"], record["hidden"]
    groups._linear = {states[at] for at in record.get("linear", ())}
    groups.own_lrs = record["own_lrs"]
    groups.slices = None if record["sliced"] is None else Slices(record["sliced"])
    return groups


def _plain_unstepped(exposed: ExposedState, positions: Positions) -> Record:
    """Return the state that was made, and perhaps written to, before a parameter's first step."""
    return {
        "created": sorted(positions[each] for each in exposed._created if each in positions),
        "given_masters": dict(exposed.given_masters),
        "first": [
            {
                "position": positions[live],
                "state": positions[state],
                "constants": first._constants,
                "checksums": first._checksums,
            }
            for live, (state, first) in exposed._fresh.items()
            if live in positions
        ],
    }


def _restore_unstepped(exposed: ExposedState, record: Record, states: list[ParamState]) -> None:
    exposed._created = {states[at] for at in record["created"]}
    exposed.given_masters = record["given_masters"]
    for each in record["first"]:
        first = FirstValues.__new__(FirstValues)
        first._backend = BACKEND
        first._constants, first._checksums = each["constants"], each["checksums"]
        exposed._fresh[states[each["position"]]] = _Fresh(states[each["state"]], first)
    exposed.is_exposed = bool(record["first"] or record["given_masters"])


def pickled_state(optimizer: "BaseOptimizer") -> Record:
    """Return an optimizer's attributes, with plain data in the place of ours."""
    stepper, groups, exposed = optimizer._stepper, optimizer._groups, optimizer._state
    if optimizer._shards.process_group is not None or stepper.replicas:
        name = "replica_group" if stepper.replicas else "process_group"
        raise TypeError(
            f"An optimizer with a {name} cannot be pickled or copied, since the group cannot. "
            "Save its state_dict()."
        )
    with stepper.lock:
        exposed.read_back()  # A script may have written into a state dict.
        states = [*itertools.chain(*groups.states)]
        states += [state for state, _ in exposed._fresh.values()]
        positions = {state: at for at, state in enumerate(states)}
        run = pickle_run(stepper, states) | {
            "groups": _plain_groups(groups, positions),
            "unstepped": _plain_unstepped(exposed, positions),
            "static": optimizer._static,
            "is_native": optimizer._is_native,
            "multi_precision": optimizer._multi_precision_seen,
            "sharded": optimizer._shards.marks,
        }
    attributes = {
        name: value
        for name, value in vars(optimizer).items()
        if name not in _INTERNAL and not isinstance(value, Accumulators | MasterWeights)
    }
    return attributes | {"polyopt": run}


def restore_pickled(optimizer: "BaseOptimizer", state: Record) -> None:
    """Fill a blank optimizer with what `pickled_state` returned."""
    attributes = dict(state)
    run = attributes.pop("polyopt")
    optimizer.__dict__.update(attributes)
    stepper, states = unpickle_run(run, BACKEND)
    optimizer._attach(_groups(optimizer, run["groups"], stepper, states), run["static"])
    optimizer.__dict__.update(attributes)  # Native accumulators take the place of our views again.
    _restore_unstepped(optimizer._state, run["unstepped"], states)
    optimizer._is_native = run["is_native"]
    optimizer._multi_precision_seen = run["multi_precision"]
    optimizer._shards.marks = run["sharded"]
