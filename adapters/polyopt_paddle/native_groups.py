"""The groups of a native optimizer or a drop-in, read from the attributes that both have."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import paddle

from polyopt import Rule
from polyopt.adapter import (
    Dialect,
    DropInKeywords,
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
from polyopt.frameworks.paddle.optimizers import FLOAT32_STATE, own_dialect
from polyopt_paddle import private
from polyopt_paddle.backend import BACKEND
from polyopt_paddle.groups import (
    LINEAR_WEIGHT,
    Alike,
    Groups,
    Subgroup,
    param_attrs,
    penalties,
    renumbered,
)
from polyopt_paddle.operators import OperatorChoice

_READ_IN_EVERY_GROUP = {"learning_rate", "weight_decay"}
# What a step reads besides the dialect's arguments.
_SETTINGS = (
    "regularization",
    "regularization_method",
    "regularization_coeff",
    "rescale_grad",
    "lazy_mode",
)


def _native_stepper(optimizer: Any, dialect: Dialect, keywords: DropInKeywords) -> Stepper:
    """Return a stepper that keeps state in the native class's types, unless asked otherwise."""
    low_precision = private.lowprecision_moment.get(optimizer, False)
    if low_precision and keywords.asks_precision:
        raise ValueError(
            "use_lowprecision_moment=True does not go with state_dtype, rounding or "
            "master_weights. Pass state_dtype='bfloat16' in its place."
        )
    return keywords.stepper(
        BACKEND,
        master_weights=bool(private.multi_precision(optimizer)),
        state_follows_param=low_precision or dialect.name not in FLOAT32_STATE,
        float32_scalars=private.dtype(optimizer) != paddle.float64,
    )


def _plain(value: Any) -> Any:
    return intended(value.numpy()) if isinstance(value, paddle.Tensor) else value


class NativeGroups(Groups):
    """Options come from the native attributes and group dictionaries, and from `set`."""

    def __init__(
        self, optimizer: Any, dialect: Dialect, keywords: DropInKeywords | None = None
    ) -> None:
        """Only a drop-in has `keywords`."""
        super().__init__(
            optimizer, _native_stepper(optimizer, dialect, keywords or DropInKeywords())
        )
        self._dialect, self._is_drop_in = dialect, keywords is not None
        # Whether the class's "weight_decay" is a regularizer.
        self._regularizes = "weight_decay" in dialect.arguments and dialect.name != "AdamW"
        self._changed: dict[int, Values] = defaultdict(dict)  # by `set`
        self._rules: dict[int, tuple[Values, Rule]] = {}  # with the arguments that gave each
        names = [*dialect.arguments.keys() - {"learning_rate"}, *_SETTINGS]
        self._option_attributes = [*names, *map(private.argument_attribute, names)]

    def setting(self, number: int, name: str, default: Any = None) -> Any:
        """Return the value that a constructor argument now has in a group."""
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
            self._tensor_options[id(value)] = value
        return _plain(value)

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
        """Whether `set` has changed anything that the native attributes do not show."""
        return bool(self.own_lrs) or any(
            x.keys() - {"learning_rate"} for x in self._changed.values()
        )

    def dialect(self, rules: Iterable[Rule]) -> Dialect | None:
        if self.stepper.has_own_precision:
            return own_dialect(list(dict.fromkeys(rules)))
        return self._dialect

    def choose_operator(self) -> None:
        """Off the CPU, the native class's operator serves if the state has that class's types."""
        merged = bool(private.use_multi_tensor.get(self.optimizer))
        is_own = self.stepper.has_own_precision
        choice = OperatorChoice() if is_own else OperatorChoice(self._dialect, merged)
        self.stepper.engine_choice.operator = choice

    def _renumber(self, moves: Mapping[int, int]) -> None:
        self._changed = defaultdict(dict, renumbered(self._changed, moves))

    def _check_keys(self, group: Mapping[str, Any]) -> None:
        if not self._is_drop_in:  # A native optimizer is only read.
            return
        followed = ["master_weights", "multi_precision"]
        followed = followed if private.multi_precision(self.optimizer) else []
        followed += ["state_dtype", "rounding"] if self.stepper.has_own_precision else []
        if group.get("lazy_mode", private.defaults(self.optimizer).get("lazy_mode")):
            followed.append("sparse")
        check_followed(group, followed, self._dialect.name)

    def _read_edits(self) -> object:
        for group in self.dictionaries:
            self._check_keys(group)
        return list(map(self._inherited, range(len(self.states)))) if self._regularizes else None

    def _check_group(self, number: int, states: list[ParamState]) -> None:
        read = _READ_IN_EVERY_GROUP | private.defaults(self.optimizer).keys()
        options = {"lr", *self._dialect.arguments}
        if unread := options.intersection(self.dictionaries[number]) - read:
            warnings.warn(
                f"Paddle's {self._dialect.name} does not read {listing(sorted(unread))} from a "
                f"group, so it has no effect in group {number}. polyopt_paddle.Optimizer takes "
                "any option in any group.",
                stacklevel=2,
            )
        if self.stepper.has_own_precision:
            self._check_compaction(number, self.rule(number), states)
            self._linear |= {
                x for x in states if LINEAR_WEIGHT.fullmatch(self._whole(x.param).name)
            }

    def _sort(self, number: int) -> Alike:
        ratio = self.setting(number, "lr_ratio")
        included = self.setting(number, "apply_decay_param_fun")
        excluded = self.setting(number, "exclude_from_weight_decay_fn")
        inherited = self._inherited(number) if self._regularizes else (0.0, None)
        states = self.states[number]
        attrs = param_attrs(state.param for state in states)
        alike: Alike = defaultdict(list)
        for state, (multiplier, need_clip, regularizer) in zip(states, attrs, strict=True):
            param = state.param
            if ratio:
                multiplier *= ratio(param)
            decays = bool(included(param.name)) if included else True
            if excluded:
                decays = not excluded(param)
            l1, l2 = inherited
            if regularizer is not None:
                l1, l2 = penalties(regularizer, f"parameter {param.name!r}")
            # What a parameter merely inherits stays with its group's rule, which `set` can change.
            own_l2 = None if l2 == inherited[1] else l2
            alike[multiplier, need_clip, l1, own_l2, decays or self._regularizes].append(state)
        return alike

    def _split(self, number: int, alike: Alike) -> Iterator[Subgroup]:
        for (multiplier, need_clip, l1, l2, decays), states in alike.items():
            rule = self.rule(number)
            if l2 is not None and self._regularizes:
                rule, l2 = with_options(rule, {"weight_decay": l2}), None
            if not decays:
                rule = with_options(rule, {"weight_decay": 0.0})
            yield Subgroup(
                rule,
                states,
                Preprocessing(loss_scale=self._loss_scale(number), l1=l1, l2=l2 or 0.0),
                lazy=bool(self.setting(number, "lazy_mode")),
                number=number,
                lr_multiplier=multiplier,
                need_clip=need_clip,
            )

    def _loss_scale(self, number: int) -> float:
        rescale = self.setting(number, "rescale_grad", 1.0)
        if not rescale > 0:
            raise ValueError(f"rescale_grad must be a positive number, not {rescale!r}.")
        return float(1 / rescale)

    def _store_rules(self, changes: Mapping[int, Rule], names: Iterable[str]) -> None:
        arguments = {
            at: changed_arguments(self._dialect, rule, names) for at, rule in changes.items()
        }
        for number, values in arguments.items():
            self._changed[number] |= values
