"""The groups of a native optimizer or a drop-in, read from the attributes that both have."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import paddle

from polyopt import Rule
from polyopt.adapter import (
    Array,
    Dialect,
    ParamGroup,
    ParamState,
    Preprocessing,
    Stepper,
    Values,
    changed_arguments,
    check_followed,
    intended,
    listing,
    with_options,
)
from polyopt.frameworks.paddle.optimizers import WIDENING
from polyopt_paddle import private
from polyopt_paddle.backend import BACKEND
from polyopt_paddle.groups import Groups, Part, attributes, penalties, renumbered

_READ_IN_EVERY_GROUP = {"learning_rate", "weight_decay"}
# What a step reads besides the dialect's arguments.
_SETTINGS = (
    "regularization",
    "regularization_method",
    "regularization_coeff",
    "rescale_grad",
    "lazy_mode",
)


def native_stepper(optimizer: Any, dialect: Dialect) -> Stepper:
    """Return a stepper that keeps state in the types that the native class does."""
    stepper = Stepper(BACKEND)
    narrowed = private.lowprecision_moment.get(optimizer, False)
    stepper.state_follows_param = narrowed or dialect.name not in WIDENING
    stepper.float32_scalars = private.dtype(optimizer) != paddle.float64
    stepper.master_weights = bool(private.multi_precision(optimizer))
    return stepper


def _plain(value: Any) -> Any:
    return intended(value.numpy()) if isinstance(value, paddle.Tensor) else value


class NativeGroups(Groups):
    _is_drop_in = False

    def __init__(self, optimizer: Any, dialect: Dialect, is_drop_in: bool = False) -> None:
        super().__init__(optimizer)
        self._dialect, self._is_drop_in = dialect, is_drop_in
        # Whether the class's "weight_decay" is a regularizer.
        self._regularizes = "weight_decay" in dialect.arguments and dialect.name != "AdamW"
        self._changed: dict[int, Values] = defaultdict(dict)
        self._rules: dict[int, tuple[Values, Rule]] = {}
        names = [*dialect.arguments.keys() - {"learning_rate"}, *_SETTINGS]
        self._attribute_names = [*names, *map(private.argument_attribute, names)]

    def setting(self, number: int, name: str, default: Any = None) -> Any:
        optimizer = self.optimizer
        # With groups, a native step leaves the last group's values in the attributes.
        if self.grouped and name in private.defaults(optimizer):
            value = self.dictionaries[number].get(name, private.defaults(optimizer)[name])
        else:
            attribute = private.argument_attribute(name)
            value = getattr(optimizer, attribute, getattr(optimizer, name, default))
        if name in ("learning_rate_range", "etas"):  # A native step turns these into tensors.
            return tuple(map(_plain, value[0]))
        if isinstance(value, paddle.Tensor):
            self._tensors[id(value)] = value
        return _plain(value)

    def _watched(self) -> list[Any]:
        found, defaults = vars(self.optimizer), private.defaults(self.optimizer)
        return [*map(found.get, self._attribute_names), *defaults.values()]

    def _inherited(self, number: int) -> tuple[float, float | None]:
        """Return the penalties of a parameter that has no regularizer of its own."""
        l1, l2 = penalties(self.optimizer.regularization, "the optimizer")
        if self.setting(number, "regularization_method"):  # Momentum keeps its L2 apart.
            l2 = self.setting(number, "regularization_coeff")
        in_group = self.dictionaries[number].get("weight_decay")
        return (l1, l2) if in_group is None else penalties(in_group, f"group {number}")

    def rule(self, number: int) -> Rule:
        dialect = self._dialect
        arguments = {
            name: self.setting(number, name)
            for name in dialect.arguments.keys() - {"learning_rate"}
        }
        if self._regularizes:
            arguments["weight_decay"] = self._inherited(number)[1] or 0.0
        arguments |= self._changed[number]
        if number not in self._rules or self._rules[number][0] != arguments:
            self._rules[number] = arguments, dialect.to_rule(arguments | {"learning_rate": 1.0})
        return self._rules[number][1]

    @property
    def was_set(self) -> bool:
        """Whether `set` has changed an option or a rate that the native attributes do not show."""
        return bool(self.own_rates) or any(
            x.keys() - {"learning_rate"} for x in self._changed.values()
        )

    def dialect(self, rules: Iterable[Rule]) -> Dialect:
        return self._dialect

    def _renumber(self, moves: Mapping[int, int]) -> None:
        self._changed = defaultdict(dict, renumbered(self._changed, moves))

    def _check_keys(self, group: Mapping[str, Any]) -> None:
        if not self._is_drop_in:  # A native optimizer is only read.
            return
        followed = ["master_weights", "multi_precision"]
        followed = followed if private.multi_precision(self.optimizer) else []
        if group.get("lazy_mode", private.defaults(self.optimizer).get("lazy_mode")):
            followed.append("sparse")
        check_followed(group, followed, self._dialect.name)

    def _take_edits(self) -> object:
        for group in self.dictionaries:
            self._check_keys(group)
        return list(map(self._inherited, range(len(self.slots)))) if self._regularizes else None

    def _admit(self, number: int, slots: list[ParamState]) -> None:
        read = _READ_IN_EVERY_GROUP | private.defaults(self.optimizer).keys()
        options = {"lr", *self._dialect.arguments}
        if unread := options.intersection(self.dictionaries[number]) - read:
            warnings.warn(
                f"Paddle's {self._dialect.name} does not read {listing(sorted(unread))} from a "
                f"group, so it has no effect in group {number}. polyopt_paddle.Optimizer takes "
                "any option in any group.",
                stacklevel=2,
            )

    def _part(self, number: int, param: Array) -> Part:
        ((multiplier, clipped, regularizer),) = attributes([param])
        if ratio := self.setting(number, "lr_ratio"):
            multiplier *= ratio(param)
        decays = True
        if included := self.setting(number, "apply_decay_param_fun"):
            decays = bool(included(param.name))
        if excluded := self.setting(number, "exclude_from_weight_decay_fn"):
            decays = not excluded(param)
        own = penalties(regularizer, f"parameter {param.name!r}")
        if not self._regularizes:
            return Part(number, multiplier, clipped, *own, decays)
        inherited = self._inherited(number)
        l1, l2 = inherited if regularizer is None else own
        # What a parameter merely inherits stays with its group's rule, which `set` can change.
        return Part(number, multiplier, clipped, l1, None if l2 == inherited[1] else l2)

    def _batch(self, part: Part, rule: Rule, slots: list[ParamState]) -> ParamGroup:
        l2 = part.l2
        if l2 is not None and self._regularizes:
            rule, l2 = with_options(rule, {"weight_decay": l2}), None
        if not part.decays:
            rule = with_options(rule, {"weight_decay": 0.0})
        rescale = self.setting(part.group, "rescale_grad", 1.0)
        if not rescale > 0:
            raise ValueError(f"rescale_grad must be a positive number, not {rescale!r}.")
        preprocessing = Preprocessing(loss_scale=1 / rescale, l1=part.l1, l2=l2 or 0.0)
        return ParamGroup(rule, slots, preprocessing, bool(self.setting(part.group, "lazy_mode")))

    def _keep(self, changes: Mapping[int, Rule], names: Iterable[str]) -> None:
        arguments = {
            at: changed_arguments(self._dialect, rule, names) for at, rule in changes.items()
        }
        for number, values in arguments.items():
            self._changed[number] |= values
