"""Follow edits to what `Optimizer` built its groups from: a dictionary and a rule."""

import itertools
import operator
from collections.abc import Iterable
from dataclasses import dataclass

from polyopt import Rule
from polyopt.adapter import group_rule, options_of, same_algorithm
from polyopt_torch.groups import GroupDict, plain


@dataclass
class _Source:
    group: GroupDict  # held, since its address is the key
    rule: Rule
    given: GroupDict
    seen: GroupDict

    def edits(self) -> GroupDict:
        return {
            key: value
            for key, value in self.given.items()
            if key != "params" and (key not in self.seen or value is not self.seen[key])
        }


class GivenGroups:
    """torch's classes use the very dictionaries that they are given, so scripts edit those.

    `Optimizer` uses copies, or a second optimizer over the same dictionaries would find the first
    one's rule in them.
    """

    def __init__(self, groups: Iterable[GroupDict] = ()) -> None:
        self._sources: dict[int, _Source] = {}
        self.given: list[GroupDict] = []
        self._followed: list[object] = []
        for group in groups:
            self.add(group, {})

    def add(self, group: GroupDict, given: GroupDict) -> None:
        self._sources[id(group)] = _Source(group, group["rule"], given, dict(given))
        self.given += [given] if given else []

    def _find(self, group: GroupDict) -> _Source:
        if id(group) in self._sources:
            return self._sources[id(group)]
        # A copy that took a group's place still has the options of that group's rule.
        rules = {id(each.group["params"]): each.rule for each in self._sources.values()}
        return _Source(group, rules.get(id(group["params"])) or group["rule"], {}, {})

    def _watched(self, groups: list[GroupDict]) -> list[object]:
        given = itertools.chain.from_iterable(map(dict.values, self.given))
        return [*groups, *map(operator.itemgetter("rule"), groups), *given]

    def edited(self, groups: list[GroupDict]) -> list[GroupDict]:
        """Return copies of the groups as `follow` would leave them."""
        copies = []
        for number, group in enumerate(groups):
            source = self._find(group)
            copies.append(group | source.edits())
            if copies[-1]["rule"] is not source.rule:
                _check_replacement(number, copies[-1], source.rule)
        return copies

    def follow(self, groups: list[GroupDict]) -> None:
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
                source.rule = group["rule"]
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
