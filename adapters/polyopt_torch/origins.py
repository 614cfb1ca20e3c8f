"""Follow edits to what `Optimizer` built its groups from: a dictionary and a rule."""

import itertools
import operator
from collections.abc import Iterable
from dataclasses import dataclass

from polyopt.optimizer import group_rule
from polyopt.rule import Rule, options_of, same_algorithm
from polyopt_torch.groups import ParamGroup, plain


@dataclass
class _Origin:
    group: ParamGroup  # held, since its address is the key
    rule: Rule
    given: ParamGroup
    seen: ParamGroup

    def edits(self) -> ParamGroup:
        return {
            key: value
            for key, value in self.given.items()
            if key != "params" and (key not in self.seen or value is not self.seen[key])
        }


class Origins:
    """torch's classes use the very dictionaries that they are given, so scripts edit those.

    `Optimizer` uses copies, or a second optimizer over the same dictionaries would find the first
    one's rule in them.
    """

    def __init__(self, groups: Iterable[ParamGroup] = ()) -> None:
        self._origins: dict[int, _Origin] = {}
        self._given: list[ParamGroup] = []
        self._followed: list[object] = []
        for group in groups:
            self.add(group, {})

    def add(self, group: ParamGroup, given: ParamGroup) -> None:
        self._origins[id(group)] = _Origin(group, group["rule"], given, dict(given))
        self._given += [given] if given else []

    def _origin(self, group: ParamGroup) -> _Origin:
        if id(group) in self._origins:
            return self._origins[id(group)]
        # A copy that took a group's place still has the options of that group's rule.
        rules = {id(each.group["params"]): each.rule for each in self._origins.values()}
        return _Origin(group, rules.get(id(group["params"])) or group["rule"], {}, {})

    def _watched(self, groups: list[ParamGroup]) -> list[object]:
        given = itertools.chain.from_iterable(map(dict.values, self._given))
        return [*groups, *map(operator.itemgetter("rule"), groups), *given]

    def edited(self, groups: list[ParamGroup]) -> list[ParamGroup]:
        """Return copies of the groups as `follow` would leave them."""
        copies = []
        for number, group in enumerate(groups):
            origin = self._origin(group)
            copies.append(group | origin.edits())
            if copies[-1]["rule"] is not origin.rule:
                _check_replacement(number, copies[-1], origin.rule)
        return copies

    def follow(self, groups: list[ParamGroup]) -> None:
        watched = self._watched(groups)
        if len(watched) == len(self._followed) and all(map(operator.is_, watched, self._followed)):
            return
        for number, group in enumerate(groups):
            origin = self._origins[id(group)] = self._origin(group)
            edits = origin.edits()
            group |= edits
            origin.seen |= edits
            if group["rule"] is not origin.rule:
                _check_replacement(number, group, origin.rule)
                origin.rule = group["rule"]
        self._followed = self._watched(groups)


def _check_replacement(number: int, group: ParamGroup, old: Rule) -> None:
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
