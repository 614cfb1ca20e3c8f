"""How one native optimizer class relates to a rule."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeAlias

from polyopt.errors import CheckpointError, listing
from polyopt.model.arrays import Spec
from polyopt.model.entries import Entry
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
    only_sparse: bool = False  # it raises for a dense gradient
    has_drop_in: bool = True
    module: str = ""  # where a script finds it
    defaults: Mapping[str, Any] = field(default_factory=dict)  # besides a decay of 0
    immaterial: Collection[str] = ()  # arguments that only pick an implementation or a precision
    # Arguments that no option expresses, each with what it does. All are off by default.
    unsupported: Mapping[str, str] = field(default_factory=dict)
    # The rule that it follows on parameters of a type, where a default depends on that.
    for_dtype: Callable[[Any, str], Rule] = lambda rule, dtype: rule
    # What it takes to go on with a run:
    per_group: Collection[str] | None = None  # the options in which groups can differ; None is all
    one_count: bool = False  # All parameters share a step count.
    half_state: Literal["weight", "float32"] | None = None  # its type, if it steps half precision
    obstacle: Callable[[Any, Spec], str | None] = lambda rule, param: None
    avoided: str | None = None  # why it is a target only on request
    library: bool = False  # It is another package's, and `name` starts with that package.
    quantizes: bool = False  # It rounds its state, so that its steps stray from the rule's.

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


def index(*dialects: Dialect, **common: Any) -> dict[str, Dialect]:
    """Return dialects by class name, in order of preference. `common` fills what is not given."""
    unset = Dialect("", Rule, {}, ())
    return {
        each.name: replace(
            each, **{k: x for k, x in common.items() if getattr(each, k) == getattr(unset, k)}
        )
        for each in dialects
    }


class Bug(NamedTuple):
    """What some classes get wrong on the CPU, and polyopt leaves out. With none named, all do."""

    classes: tuple[str, ...]
    fault: str
    remedy: str = ""  # what polyopt does, unless it simply computes the right thing


WARNS = "`export` warns about such a run."


def could_write(dialect: Dialect, keys: Collection[str], others: bool) -> bool:
    """Whether `keys` has all that a class always saves and, unless `others` may be, no more."""
    needed = {x.key for x in dialect.entries if not getattr(x, "optional", False)}
    return needed <= set(keys) and (others or set(keys) <= {x.key for x in dialect.entries})


def native_for(dialects: Mapping[str, Dialect], *rules: Rule) -> Dialect | None:
    """Return the class that has the mathematics of all `rules`, if there is one."""
    fitting = [
        dialect
        for dialect in dialects.values()
        if not dialect.lazy and all(dialect.from_rule(rule) is not None for rule in rules)
    ]
    namesakes = [dialect for dialect in fitting if dialect.rule is type(rules[0])]
    return next(iter(namesakes or fitting), None)


_BY_GROUP = " State what it does, as in --group '*.bias:weight_decay=0'."


class NativeClass(NamedTuple):
    """One framework's optimizer class."""

    framework: str
    dialect: Dialect

    def __str__(self) -> str:
        return (
            self.dialect.name if self.dialect.library else f"{self.framework}.{self.dialect.name}"
        )

    @property
    def path(self) -> str:
        """The dotted path by which a script reaches the class."""
        return f"{self.dialect.module}.{self.dialect.name.rpartition('.')[2]}"

    @property
    def drop_in(self) -> str:
        return f"polyopt_{self}"

    @property
    def rate_argument(self) -> str:
        return "lr" if "lr" in self.dialect.arguments else "learning_rate"

    @property
    def defaults(self) -> Values:
        stated = {"weight_decay": 0.0} | dict(self.dialect.defaults)
        return {name: stated[name] for name in self.dialect.arguments if name in stated}

    def check_supported(self, given: Mapping[str, Any]) -> None:
        """Raise if an argument is turned on that no rule can follow."""
        for name, effect in self.dialect.unsupported.items():
            if given.get(name):
                raise CheckpointError(
                    f"The argument {name!r} of {self} {effect}, which no option of "
                    f"{self.dialect.rule.name} does. Leave it out."
                )

    def known(self, given: Mapping[str, Any]) -> Values:
        """Return the given arguments that bear on the mathematics, or raise for a stranger."""
        self.check_supported(given)
        names = self.dialect.arguments
        for name in given.keys() - {*names, *self.dialect.immaterial, *self.dialect.unsupported}:
            raise CheckpointError(
                f"{self} has no argument {name!r} that can be set here. It has "
                f"{listing(names, 12)}.{_BY_GROUP * name.endswith(('_fun', '_fn', 'lr_ratio'))}"
            )
        return {
            name: 0.0 if (name, value) == ("weight_decay", None) else value
            for name, value in given.items()
            if name in names
        }

    def rule(self, given: Mapping[str, Any]) -> Rule:
        """Return the rule that the class follows with these arguments and its own defaults."""
        arguments = self.defaults | self.known(given)
        for name in self.dialect.arguments.keys() - arguments.keys():
            raise CheckpointError(f"{self} has no default for {name}. Give it: --set {name}=VALUE.")
        try:
            return self.dialect.to_rule(arguments)
        except (TypeError, ValueError) as error:
            raise CheckpointError(f"These are no valid arguments of {self}. {error}") from None


def mishandled(dialect: Dialect, rules: Sequence[Rule]) -> list[str]:
    """Name the arguments that the CPU kernel would get wrong for these rules."""
    given = [dialect.from_rule(rule) or {} for rule in rules]
    return [
        name
        for name, safe in dialect.mishandled.items()
        if any(x.get(name, safe) != safe for x in given)
    ]
