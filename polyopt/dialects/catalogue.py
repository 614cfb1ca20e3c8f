"""Every framework's classes, by the names that users type: `paddle.AdamW`."""

import difflib
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from polyopt.dialects import mindspore, paddle, torch
from polyopt.dialects.defaults import defaults_of
from polyopt.dialects.dialect import Dialect, Values
from polyopt.errors import CheckpointError, listing
from polyopt.rule import Rule

FRAMEWORKS: Mapping[str, Mapping[str, Dialect]] = {
    "torch": torch.DIALECTS,
    "paddle": paddle.DIALECTS,
    "mindspore": mindspore.DIALECTS,
}
_MODULES = {"torch": "torch.optim", "paddle": "paddle.optimizer", "mindspore": "mindspore.nn"}
# Arguments that only pick an implementation or a precision, which the saved state shows anyway.
_IMMATERIAL = {
    *torch.IMPLEMENTATION_FLAGS,
    *("multi_precision", "use_multi_tensor", "name", "use_locking", "use_offload", "compression"),
}
_BY_GROUP = " State what it does with --group, as in '*.bias:weight_decay=0'."


class NativeClass(NamedTuple):
    """One framework's optimizer class."""

    framework: str
    dialect: Dialect

    def __str__(self) -> str:
        return f"{self.framework}.{self.dialect.name}"

    @property
    def path(self) -> str:
        """The dotted path by which a script reaches the class."""
        family, _, name = self.dialect.name.rpartition(".")
        modules = {"transformers": "transformers", "experimental": "mindspore.experimental.optim"}
        return f"{modules.get(family, _MODULES[self.framework])}.{name}"

    @property
    def rate_argument(self) -> str:
        return "lr" if "lr" in self.dialect.arguments else "learning_rate"

    @property
    def defaults(self) -> Values:
        return defaults_of(self.framework, self.dialect)

    def known(self, given: Mapping[str, Any]) -> Values:
        """Return the given arguments that bear on the mathematics, or raise for a stranger."""
        names = self.dialect.arguments
        for name in given.keys() - names.keys() - _IMMATERIAL:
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


CLASSES = {
    str(each): each
    for framework, dialects in FRAMEWORKS.items()
    for each in (NativeClass(framework, dialect) for dialect in dialects.values())
}


def mishandled(dialect: Dialect, rules: Sequence[Rule]) -> list[str]:
    """Name the arguments that the CPU kernel would get wrong for these rules."""
    given = [dialect.from_rule(rule) or {} for rule in rules]
    return [
        name
        for name, safe in dialect.mishandled.items()
        if any(x.get(name, safe) != safe for x in given)
    ]


def find_class(text: str) -> NativeClass:
    """Return the class that is called so, with or without its module path, in any case."""
    short = re.sub(r"\.(optim|optimizer|optimization|nn)(?=\.)", "", text.removeprefix("polyopt_"))
    short = re.sub(r"^transformers\.", "torch.transformers.", short)
    by_lower = {name.lower(): each for name, each in CLASSES.items()}
    if short.lower() in by_lower:
        return by_lower[short.lower()]
    close = [name for name in by_lower if name.endswith(f".{short.lower()}")]
    close = close or difflib.get_close_matches(short.lower(), by_lower)
    raise CheckpointError(
        f"{text!r} is not a known optimizer class. Write the framework and the class, as in "
        f"{listing([str(by_lower[name]) for name in close] or ['paddle.AdamW'])}."
    )
