"""Read `param_groups` at every step, at the cost of one comparison while they are unchanged."""

import copy
import itertools
import operator
from collections.abc import Callable, Iterable, Mapping, MutableSequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode, has_torch_function

from polyopt import Rule
from polyopt.adapter import (
    ParamGroup,
    ParamState,
    chosen_rule,
    group_rule,
    is_sequence,
    options_of,
    same_algorithm,
    with_options,
)
from polyopt_torch import private

GroupDict = dict[str, Any]  # one of `param_groups`
_LISTS = ("params", "param_names")
_PROBE = (torch.empty(0, device="cpu"),)
_lr = operator.itemgetter("lr")
_rule = operator.itemgetter("rule")


class _ByIdentity(TorchFunctionMode):
    """Lists and dicts call `Tensor.__eq__` only for two objects, so the answer is always no."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> bool:
        return False


_BY_IDENTITY = _ByIdentity()


def unchanged(now: object, before: object) -> bool:
    """Whether two nests of lists and dicts hold equal values and the very same tensors."""
    with _BY_IDENTITY:
        try:  # A tensor subclass can switch modes off, and an array's `==` has no truth value.
            return has_torch_function(_PROBE) and bool(now == before)
        except (TypeError, ValueError):
            return False


def _changed_at(now: list[Any], before: list[Any]) -> list[int]:
    """Return the positions at which two lists of one length are not `unchanged`."""
    with _BY_IDENTITY:
        try:
            if has_torch_function(_PROBE):
                return [at for at, each in enumerate(now) if each != before[at]]
        except (TypeError, ValueError):
            pass
    return list(range(len(now)))


def plain(value: Any) -> Any:
    """Return a group's value without tensors, and with tuples for lists."""
    if is_sequence(value):
        return tuple(map(plain, value))
    return value.item() if isinstance(value, torch.Tensor) else value


def assign_settings(group: GroupDict, values: Mapping[str, Any]) -> None:
    """Write into a group. A tensor is filled in place, as schedulers do."""
    for name, value in values.items():
        if isinstance(group.get(name), torch.Tensor):
            group[name].fill_(value)
        elif plain(group.get(name)) != value or name not in group:
            group[name] = value


def within_range(group: GroupDict) -> GroupDict:
    """Return a group whose schedule has run past its end with an lr of 0, not a negative one.

    Only stepping refuses such a group.
    """
    overshot = "initial_lr" in group and (group.get("lr") or 0) < 0
    return group | {"lr": 0.0} if overshot else group


def is_meta(value: object) -> bool:
    """Whether this is a tensor on the meta device, which keeps no values."""
    return isinstance(value, torch.Tensor) and value.is_meta


def ignores_lr(group: GroupDict) -> bool:
    """Under Hugging Face's relative step, the rule has a learning rate of its own."""
    return bool(group.get("relative_step")) and "decay_rate" in group


def lr_tensor_of(group: GroupDict) -> torch.Tensor | None:
    """Return a group's learning rate, if it is a tensor that the kernels read where it lies."""
    lr = group["lr"]
    if not isinstance(lr, torch.Tensor) or lr.numel() != 1 or ignores_lr(group):
        return None
    beside_params = group.get("capturable") and all(param.is_cpu for param in group["params"])
    return lr if beside_params or not lr.is_cpu else None


def param_states_of(
    groups: Iterable[GroupDict], existing: Iterable[ParamState] = ()
) -> list[list[ParamState]]:
    """Return a `ParamState` for each parameter of each group: an existing one, or a new one.

    A new one is named by `param_names`, or else by its index in a state dict. A parameter that is
    listed twice has the same one in both places.
    """
    states, result, first = {id(state.param): state for state in existing}, [], 0
    for group in groups:
        params, names = group["params"], group.get("param_names", ())
        for at, param in enumerate(params):
            if id(param) not in states:
                name = names[at] if len(names) == len(params) else str(first + at)
                states[id(param)] = ParamState(param, name)
        result.append([states[id(param)] for param in params])
        first += len(params)
    return result


def in_turns(group: ParamGroup) -> list[ParamGroup]:
    """Move each further listing of a parameter to a later copy of its group."""
    turns: list[list[ParamState]] = []
    listings: dict[int, int] = {}
    for state in group.parameters:
        turn = listings.get(id(state.param), 0)
        listings[id(state.param)] = turn + 1
        if turn == len(turns):
            turns.append([])
        turns[turn].append(state)
    return [replace(group, parameters=states) for states in turns]


def _copy(group: GroupDict) -> GroupDict:
    """Copy the lists too, since a script may edit those in place."""
    editable = MutableSequence, np.ndarray
    return {key: copy.copy(x) if isinstance(x, editable) else x for key, x in group.items()}


def _tensor_settings(group: GroupDict, lr_tensor: object) -> list[torch.Tensor]:
    """Return the settings that can change in place, but for an lr that the kernels read."""
    values = [x for key, x in group.items() if key not in _LISTS and x is not lr_tensor]
    values += [each for value in values if isinstance(value, list | tuple) for each in value]
    return [value for value in values if isinstance(value, torch.Tensor)]


def _stamp(tensor: torch.Tensor) -> object:
    """Return what changes with a tensor's value, if possible without waiting for its device."""
    if tensor.is_cpu or tensor.is_inference():
        return tensor.tolist() if tensor.numel() == 1 else None
    return private.version_of(tensor)


def interned(
    key: object, build: Callable[[], ParamGroup], known: dict[Any, ParamGroup]
) -> ParamGroup:
    """Return one object for equal keys, so that groups which are stepped alike can be merged."""
    try:
        found = known.get(key)
    except TypeError:  # `build` raises a clearer error for a setting that cannot be hashed.
        return build()
    return found or known.setdefault(key, build())


class Groups:
    """An optimizer's `param_groups` as `ParamGroup`s, as of the last `follow`."""

    def __init__(self, states: Iterable[ParamState] = ()) -> None:
        self.param_states: list[list[ParamState]] = [list(states)]  # by group
        self.overshot: set[int] = set()  # the groups whose lr is negative
        self._copies: list[GroupDict] = []  # of the dictionaries, as they were read
        self._parsed: list[ParamGroup] = []  # without parameters; equal groups share one
        self._stamps: dict[int, tuple[list[torch.Tensor], list[object]]] = {}
        self._has_plain_lr: list[bool] = []  # whether the rule's lr is the group's own number
        self._leaders: list[int] = []  # for each group, the first that is stepped alike
        self._states_by_leader: dict[int, list[ParamState]] = {}
        self._merged: list[ParamGroup] | None = None

    def all_states(self) -> list[ParamState]:
        """Return each parameter's state once."""
        return list(dict.fromkeys(itertools.chain.from_iterable(self.param_states)))

    def forget(self) -> None:
        """Have every group read again."""
        self._copies = []

    def follow(
        self,
        groups: list[GroupDict],
        parse: Callable[[GroupDict, dict[Any, ParamGroup]], ParamGroup],
    ) -> tuple[bool, bool]:
        """Read the groups that have changed. One that `parse` refuses is read again next time.

        Return whether the parameters or the device of their step counts have changed, and whether
        any group was read.
        """
        if len(groups) != len(self._copies):
            stale, regrouped = list(range(len(groups))), True
        else:
            stale = self._changed(groups)
            if not stale:
                return False, False
            params = [[each[at]["params"] for at in stale] for each in (groups, self._copies)]
            regrouped = not unchanged(*params)
        known: dict[Any, ParamGroup] = {}
        parsed = {at: parse(groups[at], known) for at in stale}
        if regrouped:
            self.param_states, self._leaders = param_states_of(groups, self.all_states()), [-1]
        else:
            regrouped = any(
                new.uses_counters != self._parsed[at].uses_counters for at, new in parsed.items()
            )
        if len(stale) == len(groups):
            self._parsed, self._copies = list(parsed.values()), [{}] * len(groups)
            self._stamps, self.overshot, self._has_plain_lr = {}, set(), [False] * len(groups)
        for at, each in parsed.items():
            self._remember(at, groups[at], each)
        self._merged = None
        return regrouped, True

    def _remember(self, at: int, group: GroupDict, parsed: ParamGroup) -> None:
        self._parsed[at], self._copies[at] = parsed, _copy(group)
        self._stamps.pop(at, None)
        if tensors := _tensor_settings(group, parsed.lr_tensor):
            self._stamps[at] = tensors, list(map(_stamp, tensors))
        self.overshot.discard(at)
        if parsed.lr_tensor is None and within_range(group) is not group:
            self.overshot.add(at)
        is_usual = isinstance(group["lr"], float) and at not in self.overshot
        self._has_plain_lr[at] = is_usual and not ignores_lr(group)

    def _changed(self, groups: list[GroupDict]) -> list[int]:
        """Return the groups that must be read again."""
        stale = []
        if not unchanged(groups, self._copies):
            self._follow_lrs(groups)
            if not unchanged(groups, self._copies):
                stale = _changed_at(groups, self._copies)
        for at, (tensors, stamps) in self._stamps.items():
            if list(map(_stamp, tensors)) != stamps:
                stale.append(at)
        return sorted(set(stale))

    def _follow_lrs(self, groups: list[GroupDict]) -> None:
        """Take over what a scheduler did, without reading the other settings."""
        known: dict[object, ParamGroup] = {}
        before, parsed = self._parsed, list(self._parsed)
        lrs = zip(map(_lr, groups), self._copies, map(id, before), strict=True)
        try:
            for at, (lr, seen, source) in enumerate(lrs):
                if not (self._has_plain_lr[at] and isinstance(lr, float) and lr >= 0):
                    continue
                group = known.get((source, lr))
                if group is None:
                    rule = with_options(before[at].rule, {"lr": lr})
                    group = known[source, lr] = before[at].like(rule, [])
                parsed[at], seen["lr"] = group, lr
        finally:
            self._parsed, self._merged = parsed, None

    def separate(self) -> list[ParamGroup]:
        """Return a `ParamGroup` for each group."""
        pairs = zip(self._parsed, self.param_states, strict=True)
        return [replace(group, parameters=states) for group, states in pairs]

    def merged(self) -> list[ParamGroup]:
        """Return one `ParamGroup` for all the groups that are stepped alike."""
        if self._merged is None:
            firsts: dict[int, int] = {}
            leaders = list(map(firsts.setdefault, map(id, self._parsed), itertools.count()))
            if leaders != self._leaders:  # A scheduler leaves the same groups alike.
                self._leaders = leaders
                self._states_by_leader = {at: [] for at in firsts.values()}
                for leader, states in zip(leaders, self.param_states, strict=True):
                    self._states_by_leader[leader] += states
            pairs = [(self._parsed[at], states) for at, states in self._states_by_leader.items()]
            self._merged = [group.like(group.rule, states) for group, states in pairs]
        return self._merged


@dataclass
class _Source:
    """What one of `Optimizer`'s groups was built from."""

    group: GroupDict  # held, since its address is the key
    rule: Rule
    given: GroupDict  # the script's dictionary
    seen: GroupDict  # its values when they were last taken over

    def edits(self) -> GroupDict:
        return {
            key: value
            for key, value in self.given.items()
            if key != "params" and (key not in self.seen or value is not self.seen[key])
        }


class GivenGroups:
    """Follows edits to the dictionaries and the rules that `Optimizer` built its groups from.

    torch's classes use the very dictionaries that they are given, so scripts edit those.
    `Optimizer` uses copies, or a second optimizer over the same dictionaries would find the first
    one's rule in them. Values are compared by identity: assigning an equal lr is an edit too, since
    a scheduler may have changed the copy meanwhile.
    """

    def __init__(self, groups: Iterable[GroupDict] = ()) -> None:
        self._sources: dict[int, _Source] = {}
        self.given: list[GroupDict] = []
        self._followed: list[object] = []
        for group in groups:
            self.add(group, {})

    def add(self, group: GroupDict, given: GroupDict) -> None:
        self._sources[id(group)] = _Source(group, group["rule"], given, dict(given))
        if given:
            self.given.append(given)

    def _find(self, group: GroupDict) -> _Source:
        if id(group) in self._sources:
            return self._sources[id(group)]
        # A copy that took a group's place still has the options of that group's rule.
        rules = {id(each.group["params"]): each.rule for each in self._sources.values()}
        return _Source(group, rules.get(id(group["params"])) or group["rule"], {}, {})

    def _watched(self, groups: list[GroupDict]) -> list[object]:
        given = itertools.chain.from_iterable(map(dict.values, self.given))
        return [*groups, *map(_rule, groups), *given]

    def edited(self, groups: list[GroupDict]) -> list[GroupDict]:
        """Return copies of the groups as `follow` would leave them."""
        copies = []
        for number, group in enumerate(groups):
            source = self._find(group)
            copies.append(group | source.edits())
            if copies[-1]["rule"] is not source.rule:
                _check_replacement(number, copies[-1], source.rule)
                copies[-1]["rule"] = chosen_rule(copies[-1]["rule"])
        return copies

    def follow(self, groups: list[GroupDict]) -> None:
        """Copy the edits into the groups, or raise if a rule was replaced."""
        watched = self._watched(groups)
        if len(watched) == len(self._followed) and all(map(operator.is_, watched, self._followed)):
            return
        for number, group in enumerate(groups):
            source = self._sources[id(group)] = self._find(group)
            edits = source.edits()
            group |= edits
            source.seen |= edits
            if group["rule"] is not source.rule:
                _check_replacement(number, group, source.rule)
                # ZeroRedundancyOptimizer copies a rule's name into the groups at every step.
                is_name = isinstance(group["rule"], str)
                source.rule = group["rule"] = source.rule if is_name else group["rule"]
        self._followed = self._watched(groups)


def _check_replacement(number: int, group: GroupDict, old: Rule) -> None:
    """The options in a group decide its step, so a new rule alone would change nothing."""
    new = group_rule(old, {"rule": group["rule"]})
    held = {**group, "lr": group.get("initial_lr", group["lr"])}
    if not same_algorithm(type(new), type(old)) or any(
        value not in (getattr(old, name), plain(held[name]))
        for name, value in options_of(new).items()
    ):
        raise ValueError(
            f"The 'rule' of group {number} was replaced, but its options and state are those of "
            f"{old}. Put that rule back and change options with set(group={number}, ...), or "
            "build a new optimizer."
        )
