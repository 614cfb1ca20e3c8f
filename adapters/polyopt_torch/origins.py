"""Follow edits to what `Optimizer` built its groups from: a dictionary and a rule."""

from collections.abc import Iterable
from dataclasses import dataclass

from polyopt.optimizer import group_rule
from polyopt.rule import Rule, options_of, same_algorithm
from polyopt_torch.base import plain
from polyopt_torch.state_dicts import ParamGroup


@dataclass
class _Origin:
    group: ParamGroup  # held, since its address is the key
    rule: Rule
    given: ParamGroup
    seen: ParamGroup


class Origins:
    """torch's classes use the very dictionaries that they are given, so scripts edit those.

    `Optimizer` uses copies, or a second optimizer over the same dictionaries would find the first
    one's rule in them.
    """

    def __init__(self, groups: Iterable[ParamGroup] = ()) -> None:
        self._origins: dict[int, _Origin] = {}
        for group in groups:
            self.add(group, {})

    def add(self, group: ParamGroup, given: ParamGroup) -> None:
        self._origins[id(group)] = _Origin(group, group["rule"], given, dict(given))

    def _add_stranger(self, group: ParamGroup) -> None:
        """A copy that took a group's place still has the options of that group's rule."""
        rules = {id(each.group["params"]): each.rule for each in self._origins.values()}
        rule = rules.get(id(group["params"])) or group["rule"]
        self._origins[id(group)] = _Origin(group, rule, {}, {})

    def follow(self, groups: Iterable[ParamGroup]) -> None:
        for number, group in enumerate(groups):
            if id(group) not in self._origins:
                self._add_stranger(group)
            origin = self._origins[id(group)]
            for key, value in origin.given.items():
                if key != "params" and (key not in origin.seen or value is not origin.seen[key]):
                    group[key] = origin.seen[key] = value
            if group["rule"] is not origin.rule:
                _check_replacement(number, group, origin.rule)
                origin.rule = group["rule"]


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
