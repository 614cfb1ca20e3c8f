"""What drop-in classes share."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from polyopt.adapter.rule_classes import declare
from polyopt.errors import CheckpointError, listing
from polyopt.model.dialect import Dialect, Values
from polyopt.model.precision import FULL_PRECISION, Rounding, StateDtype
from polyopt.rule import Rule
from polyopt.runtime.backend import Backend
from polyopt.runtime.stepper import Stepper

T = TypeVar("T", bound=type)


@dataclass(frozen=True, kw_only=True)
class DropInKeywords:
    """The arguments that a drop-in takes beside those of its native class."""

    state_dtype: StateDtype | None = None
    rounding: Rounding | None = None
    seed: int = 0
    master_weights: bool = False
    max_grad_norm: float | None = None
    track_update_norm: bool = False

    @property
    def asks_precision(self) -> bool:
        """Whether state and weights are to be stored, and saved, as `Optimizer` does it."""
        return self.state_dtype is not None or self.rounding is not None or self.master_weights

    def stepper(self, backend: Backend, **like_native: bool) -> Stepper:
        """Return a drop-in's stepper. With `like_native` it stores what the native class does."""
        if not self.asks_precision:
            return Stepper(backend, "auto", None, self.max_grad_norm, FULL_PRECISION, **like_native)
        masters = self.master_weights or like_native.get("master_weights", False)
        stepper = Stepper(backend, max_grad_norm=self.max_grad_norm, master_weights=masters)
        state_dtype = "float32" if self.state_dtype is None else self.state_dtype
        stepper.ask_precision(state_dtype, self.rounding, self.seed)
        return stepper


_KEYWORDS = inspect.signature(DropInKeywords).parameters
_KEYWORDS_DOC = """
    state_dtype: "float32", "bfloat16" or "int8". With this, `rounding` or `master_weights`, state
        and half-precision weights are stored as by `Optimizer`, and the state dict is that class's.
    rounding: "stochastic" or "nearest", for half-precision weights without master weights.
    seed: Chooses the random bits of stochastic rounding.
    master_weights: Whether to keep float32 weights behind half-precision parameters.
    max_grad_norm: Clips the gradients of all groups by one norm, inside the step.
    track_update_norm: Whether each step measures `update_norm`."""


def drop_in_class(construct: Callable[..., None], doc: str) -> Callable[[T], T]:
    """Give a class the keywords of `DropInKeywords` beside its constructor's own arguments.

    Args:
        construct: It is called with the optimizer, those keywords, and a function that runs the
            class's own constructor, which so keeps its defaults and its checks.
        doc: The class's docstring, in which `{summary}`, `{name}` and `{keywords}` are filled in.
    """

    def decorate(cls: Any) -> Any:
        native = cls.__init__

        @functools.wraps(native)
        def constructor(self: Any, *arguments: Any, **keywords: Any) -> None:
            ours = {name: keywords.pop(name) for name in _KEYWORDS if name in keywords}
            run_native = functools.partial(native, self, *arguments, **keywords)
            construct(self, given := DropInKeywords(**ours), run_native)
            self.track_update_norm = given.track_update_norm

        declare(
            constructor, (dict(inspect.signature(native).parameters) | dict(_KEYWORDS)).values()
        )
        cls.__init__ = constructor
        cls.__doc__ = inspect.cleandoc(doc).format(
            summary=inspect.cleandoc(cls.__doc__), name=cls.__name__, keywords=_KEYWORDS_DOC
        )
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
