"""What drop-in classes share."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from polyopt.errors import CheckpointError, listing
from polyopt.model.dialect import Dialect, Values
from polyopt.rule import Rule

T = TypeVar("T", bound=type)


def finished_by(finish: Callable[[Any], None]) -> Callable[[T], T]:
    """Run `finish` after the native constructor, which keeps its signature and its checks."""

    def decorate(cls: Any) -> Any:
        native = cls.__init__

        @functools.wraps(native)
        def construct(self: Any, *arguments: Any, **keywords: Any) -> None:
            native(self, *arguments, **keywords)
            finish(self)

        cls.__init__ = construct
        return cls

    return decorate


def changed_arguments(dialect: Dialect, rule: Rule, changed: Iterable[str]) -> Values:
    """Return the native arguments that stand for a rule's changed options, or raise."""
    arguments = dialect.from_rule(rule)
    options = {name: target.partition(".")[0] for name, target in dialect.arguments.items()}
    if arguments is None or not set(changed) <= set(options.values()):
        raise ValueError(
            f"{dialect.name} has no arguments for this value of {listing(changed)}, and its state "
            "dict could not record it. Use the adapter's Optimizer with a rule instead."
        )
    return {name: value for name, value in arguments.items() if options[name] in changed}


def dialect_of(optimizer: Any, natives: Mapping[type, Dialect]) -> Dialect:
    """Return the dialect of a framework's own optimizer."""
    cls = type(optimizer)
    if cls not in natives:  # A subclass may compute anything.
        raise CheckpointError(
            f"The update of {cls.__module__}.{cls.__qualname__} is not known. Pass a polyopt "
            f"optimizer, or one of {listing([each.name for each in natives.values()], 40)}."
        )
    return natives[cls]
