"""The contract that every algorithm fulfils."""

import dataclasses
import difflib
import functools
import inspect
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias, TypeVar, get_type_hints

from polyopt.errors import CheckpointError, listing
from polyopt.options import NonNegative, UnfitError, conform, describe

# No one type covers the arrays of every framework and the compiler's stand-ins.
Array: TypeAlias = Any
Namespace: TypeAlias = Any
State: TypeAlias = dict[str, Any]

R = TypeVar("R", bound="Rule")


class _Validated(type):
    """Checks options around `__init__`, which `dataclass` writes anew for each subclass."""

    if not TYPE_CHECKING:  # Type checkers should see each dataclass's own signature.

        def __call__(cls, /, *arguments, **given):
            check_names(cls, given)
            given = {name: _checked(cls, name, value) for name, value in given.items()}
            rule = super().__call__(*arguments, **given)
            for name in _hints(cls).keys() - given.keys():
                object.__setattr__(rule, name, _checked(cls, name, getattr(rule, name)))
            rule._check_options()
            return rule

        @property
        def __signature__(cls):
            return inspect.signature(functools.partial(cls.__init__, None))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rule(metaclass=_Validated):
    """The base class of all algorithms: a frozen value that holds the options, in no framework.

    Subclass it as a frozen, keyword-only dataclass and write `init` and `update` as pure functions
    over the array namespace `xp`. Each field is an option, and is checked against its annotation.
    Files record `name` (the class name unless you set it), `version` and every option.

    Args:
        lr: The learning rate. Every rule has it, and it is what schedulers change.

    Raises:
        TypeError: An option's name is unknown, or a subclass with options is not a dataclass.
        ValueError: An option does not fit its annotation.

    Examples:
        >>> import numpy as np, polyopt
        >>> class SignDescent(polyopt.Rule):
        ...     def update(self, xp, param, grad, state, step):
        ...         return param - self.lr * xp.sign(grad), state
        >>> weights = np.ones(2)
        >>> polyopt.Optimizer([weights], SignDescent(lr=0.5)).step([np.array([3.0, -0.1])])
        >>> weights.tolist()
        [0.5, 1.5]
    """

    name: ClassVar[str] = "Rule"
    version: ClassVar[int] = 1

    lr: NonNegative = 1.0

    def __init_subclass__(cls) -> None:
        cls.name = cls.__dict__.get("name", cls.__name__)

    def init(self, xp: Namespace, param: Array) -> State:
        """Make a parameter's first state. It may be called before any gradient, and repeatedly.

        Args:
            xp: The array namespace to compute with.
            param: The parameter.

        Returns:
            The state by name: arrays, and Python floats for scalar state.
        """
        return {}

    def update(
        self, xp: Namespace, param: Array, grad: Array, state: State, step: int
    ) -> tuple[Array, State]:
        """Take one parameter's step, without changing any argument in place.

        Args:
            xp: The array namespace to compute with.
            param: The parameter. Half precision arrives as float32, and a matrix as (out, in).
            grad: Its gradient.
            state: What `init` or the last `update` returned, and any shared numbers.
            step: The number of this parameter's update, counted from 1.

        Returns:
            The new parameter, and the new state with the same keys, shapes and dtypes.
        """
        raise NotImplementedError(f"{self.name} must define update(xp, param, grad, state, step)")

    def init_shared(self) -> dict[str, float]:
        """Declare numbers that all parameters share. Each parameter finds them in its `state`.

        A step then has two phases. `shared_terms` is summed over all parameters, and
        `update_shared` makes new numbers of the sums. Then `update` reads those.

        Returns:
            The first value of each number, by name.
        """
        return {}

    def shared_terms(
        self, xp: Namespace, param: Array, grad: Array, state: State, step: int
    ) -> dict[str, Array]:
        """Compute one parameter's part of the sums that `update_shared` needs.

        Args:
            xp: The array namespace to compute with.
            param: The parameter.
            grad: Its gradient.
            state: Its state, with the shared numbers of the last step.
            step: The number of this parameter's update, counted from 1.

        Returns:
            Arrays by name, each of which is summed over its elements and over all parameters.
        """
        return {}

    def update_shared(
        self, shared: dict[str, float], sums: dict[str, float], step: int
    ) -> dict[str, float]:
        """Advance the shared numbers, once in each step.

        Args:
            shared: Their present values.
            sums: The sums of what `shared_terms` returned.
            step: The number of the optimizer's step, counted from 1.

        Returns:
            The new shared numbers.
        """
        return shared

    def to_eval(self, xp: Namespace, param: Array, state: State) -> Array:
        """Switch to evaluation, in a rule that keeps two sets of weights.

        Args:
            xp: The array namespace to compute with.
            param: The training weights.
            state: The parameter's state.

        Returns:
            The weights to evaluate with.
        """
        return param

    def to_train(self, xp: Namespace, param: Array, state: State) -> Array:
        """Undo `to_eval`. Define both or neither.

        Args:
            xp: The array namespace to compute with.
            param: What `to_eval` returned.
            state: The parameter's state.

        Returns:
            The training weights.
        """
        return param

    def _check_options(self) -> None:
        """Raise if options that are each valid do not go together."""

    def _inert_options(self) -> Iterable[str]:
        """Name the options that cannot change the weights, given the values of the others."""
        return ()

    def _for_trial_on(self, shape: tuple[int, ...]) -> "Rule":
        """Leave out the options that need other sizes. The shape may be made up, or transposed."""
        return self

    def _ignores_zeros(self) -> bool:
        """Whether an element, and its state, is known to stay as it is if its gradient is zero."""
        return False


@functools.cache
def _hints(cls: type[Rule]) -> dict[str, Any]:
    if inspect.get_annotations(cls) and "__dataclass_fields__" not in cls.__dict__:
        raise TypeError(
            f"{cls.__name__} declares options but is not a dataclass. "
            "Decorate it with @dataclasses.dataclass(frozen=True, kw_only=True)."
        )
    annotated = get_type_hints(cls, include_extras=True)
    hints = {field.name: annotated[field.name] for field in dataclasses.fields(cls)}
    if reserved := hints.keys() & {"name", "version", "params", "rule", "sparse", "transposed"}:
        raise TypeError(
            f"{cls.__name__} cannot have an option called {listing(sorted(reserved))}: "
            "rename it, or write `name` and `version` without an annotation."
        )
    return hints | ({"lr": NonNegative} if hints["lr"] is float else {})


def _checked(cls: type[Rule], name: str, value: Any) -> Any:
    hint = _hints(cls)[name]
    try:
        return conform(value, hint)
    except UnfitError:
        raise ValueError(f"{cls.name}: {name} must be {describe(hint)}, not {value!r}.") from None


def check_names(cls: type[Rule], names: Iterable[str]) -> None:
    """Raise if one of `names` is not an option of `cls`."""
    known = _hints(cls)
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(str(name), known, n=1)
            hint = f" Did you mean {close[0]!r}, {describe(known[close[0]])}?" if close else ""
            raise TypeError(
                f"{cls.name} has no option {name!r}.{hint} Its options are {', '.join(known)}."
            )


def options_of(rule: Rule) -> dict[str, Any]:
    """Return every option's value."""
    return {name: getattr(rule, name) for name in _hints(type(rule))}


@functools.cache
def _structure_getter(cls: type[Rule]) -> Callable[[Rule], Hashable]:
    return operator.attrgetter("__class__", *(name for name in _hints(cls) if name != "lr"))


def structure(rule: Rule) -> Hashable:
    """Return a key for all of a rule but its learning rate."""
    return _structure_getter(type(rule))(rule)


def with_options(rule: R, changes: Mapping[str, Any]) -> R:
    """Like `dataclasses.replace`, but quick enough for an `lr` that changes every step."""
    cls = type(rule)
    # Anything that a rule holds besides its options may have been derived from the old `lr`.
    plain = len(vars(rule)) == len(_hints(cls)) and not hasattr(cls, "__post_init__")
    if changes.keys() != {"lr"} or not plain or hasattr(cls, "__slots__"):
        return cls(**options_of(rule) | dict(changes))
    lr = changes["lr"]
    if type(lr) is float and lr == rule.lr:
        return rule
    if not (type(lr) is float and 0 <= lr < math.inf and _hints(cls)["lr"] is NonNegative):
        lr = _checked(cls, "lr", lr)
    copy = object.__new__(cls)
    copy.__dict__.update(rule.__dict__, lr=lr)
    return copy


def has_two_sets_of_weights(rule: Rule) -> bool:
    """Whether `eval` swaps a rule's weights. Raise if it could not swap them both ways."""
    methods = "to_eval", "to_train"
    own = [name for name in methods if getattr(type(rule), name) is not getattr(Rule, name)]
    if len(own) == 1:
        (missing,) = set(methods) - set(own)
        raise TypeError(
            f"{rule.name} defines {own[0]} but not {missing}, so eval() and train() would lose the "
            f"training weights. Define {missing}, so that to_train undoes to_eval. The rule may "
            "need to keep the training weights in its state. Nothing was changed."
        )
    return bool(own)


def same_algorithm(first: type[Rule], second: type[Rule]) -> bool:
    """Whether two classes differ in their defaults alone, as `Adam` and `AdamW` do."""
    return first.update is second.update and _hints(first).keys() == _hints(second).keys()


def differences(first: Rule, second: Rule) -> dict[str, tuple[Any, Any]]:
    """Return what makes two rules different mathematics, the learning rate aside."""
    if not same_algorithm(type(first), type(second)):
        return {"rule": (first.name, second.name)}
    inert = {"lr"} | set(first._inert_options()) & set(second._inert_options())
    theirs = options_of(second)
    return {
        name: (value, theirs[name])
        for name, value in options_of(first).items()
        if value != theirs[name] and name not in inert
    }


def to_record(rule: Rule) -> dict[str, Any]:
    """Return the JSON form of a rule."""
    return {"name": rule.name, "version": rule.version, "options": options_of(rule)}


def from_record(record: Mapping[str, Any], classes: Iterable[type[Rule]]) -> Rule:
    """Rebuild a rule from its JSON form, with the first of `classes` that bears its name."""
    name = record["name"]
    cls = next((cls for cls in classes if cls.name == name), None)
    if cls is None:
        raise CheckpointError(
            f"The run used a rule called {name!r}, which is not built in. "
            "Supply its class with --rules MODULE."
        )
    if record["version"] != cls.version:
        raise CheckpointError(
            f"The run used version {record['version']!r} of the rule {name!r}, but the class at "
            f"hand is version {cls.version}. Supply the matching class with --rules MODULE."
        )
    try:
        return cls(**record["options"])
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"The saved options do not fit the rule. {error}") from None
