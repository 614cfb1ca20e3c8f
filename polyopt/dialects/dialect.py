"""How one native optimizer class relates to a rule."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from polyopt.dialects.entries import Entry
from polyopt.rule import Rule, differences, options_of, same_algorithm

Values: TypeAlias = dict[str, Any]


def same(*names: str) -> dict[str, str]:
    """Return the mapping of arguments that are called what their options are."""
    return {name: name for name in names}


@dataclass(frozen=True, eq=False)
class Dialect:
    """A native class: its arguments as rule options, and its saved keys as rule state."""

    name: str
    rule: type[Rule]
    # Native argument -> option. "betas.0" is the first element of a tuple.
    arguments: Mapping[str, str]
    entries: tuple[Entry, ...]
    # Options that the class has no argument for, where they differ from the rule's defaults.
    fixed: Mapping[str, Any] = field(default_factory=dict)
    # For options that are more than a renamed argument: the changes each way.
    to_options: Callable[[Values], Values] = lambda options: {}
    to_arguments: Callable[[Values], Values] = lambda arguments: {}
    # The class rejects some combinations that the rule accepts.
    accepts: Callable[[Any], bool] = lambda rule: True
    # Arguments that the class's CPU kernel mishandles, each with its one harmless value.
    mishandled: Mapping[str, Any] = field(default_factory=dict)
    lazy: bool = False  # it updates only the rows of a sparse gradient

    def to_rule(self, arguments: Mapping[str, Any]) -> Rule:
        """Return the rule that the class follows with these arguments."""
        options = dict(self.fixed)
        for argument, target in self.arguments.items():
            option, indexed, _ = target.partition(".")
            value = arguments[argument]
            options[option] = (*options.get(option, ()), value) if indexed else value
        return self.rule(**options | self.to_options(options))

    def nearest_arguments(self, rule: Rule) -> Values:
        """Return each argument's value in `rule`, whatever the class makes of them."""
        options, arguments = options_of(rule), {}
        for argument, target in self.arguments.items():
            option, indexed, index = target.partition(".")
            arguments[argument] = options[option][int(index)] if indexed else options[option]
        return arguments | self.to_arguments(arguments)

    def from_rule(self, rule: Rule) -> Values | None:
        """Return the arguments with which the class follows `rule`, or None if none do."""
        if not same_algorithm(type(rule), self.rule) or not self.accepts(rule):
            return None
        arguments = self.nearest_arguments(rule)
        followed = self.to_rule(arguments)
        return None if differences(followed, rule) or followed.lr != rule.lr else arguments


def index(*dialects: Dialect) -> dict[str, Dialect]:
    """Return a framework's dialects by class name, in order of preference."""
    return {dialect.name: dialect for dialect in dialects}


def native_for(dialects: Mapping[str, Dialect], *rules: Rule) -> Dialect | None:
    """Return the class that has the mathematics of all `rules`, if there is one."""
    fitting = [
        dialect
        for dialect in dialects.values()
        if not dialect.lazy and all(dialect.from_rule(rule) is not None for rule in rules)
    ]
    namesakes = [dialect for dialect in fitting if dialect.rule is type(rules[0])]
    return next(iter(namesakes or fitting), None)
