"""From Paddle's groups and per-parameter attributes to batches."""

import abc
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import paddle
from paddle.optimizer.lr import LRScheduler
from paddle.regularizer import L1Decay, L2Decay

from polyopt.adapter.drop_in import changed_arguments, intended
from polyopt.dialects.dialect import Dialect, Values, native_for
from polyopt.dialects.paddle import DIALECTS
from polyopt.optimizer import Batch, group_rule, is_lazy
from polyopt.rule import Rule, with_options
from polyopt.rules import has_coupled_decay
from polyopt.slot import Slot
from polyopt.treatment import Treatment

_NO_ATTRIBUTES = {"learning_rate": 1.0}


class Part(NamedTuple):
    """What the parameters of one batch have in common, besides their group's rule."""

    group: int
    multiplier: float  # of the optimizer's rate, or of the group's own
    l1: float = 0.0
    l2: float | None = None  # None without a regularizer
    decays: bool = True


def _penalties(regularizer: Any, name: str) -> tuple[float, float | None]:
    if regularizer is None or isinstance(regularizer, int | float):
        return 0.0, regularizer
    if type(regularizer) not in (L1Decay, L2Decay):
        raise TypeError(
            f"The regularizer of parameter {name!r} must be L1Decay or L2Decay, not "
            f"{type(regularizer).__name__}. Add that penalty to the loss instead."
        )
    return (regularizer._coeff, 0.0) if type(regularizer) is L1Decay else (0.0, regularizer._coeff)


def _attributes(param: Any) -> tuple[Any, Any]:
    rate = (getattr(param, "optimize_attr", None) or _NO_ATTRIBUTES).get("learning_rate", 1.0)
    return rate, getattr(param, "regularizer", None)


class Groups(abc.ABC):
    """An optimizer's groups. Parameters' attributes are read anew at each step."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        declared = optimizer._param_groups
        self.grouped = bool(declared) and isinstance(declared[0], dict)
        self.dictionaries: list[dict[str, Any]] = (
            declared if self.grouped else [{"params": declared}]
        )
        self.slots = [
            [Slot(param, param.name) for param in group["params"]] for group in self.dictionaries
        ]
        self.own_rates: dict[int, float] = {}  # groups that do not follow the optimizer's rate
        # Paddle clips each group by itself, even by "global" norm.
        self.clips = [
            (clip, slots)
            for group, slots in zip(self.dictionaries, self.slots, strict=True)
            if (clip := group.get("grad_clip", optimizer._grad_clip)) is not None
        ]
        self._attributes: object = None
        self._parts: dict[Part, list[Slot]] = {}

    @abc.abstractmethod
    def rule(self, number: int) -> Rule:
        """Return a group's rule, at any rate."""

    @abc.abstractmethod
    def dialect(self, rules: Iterable[Rule]) -> Dialect | None:
        """Return the class whose keys hold the state."""

    @abc.abstractmethod
    def _part(self, number: int, param: Any) -> Part:
        """Return a parameter's own settings."""

    @abc.abstractmethod
    def _batch(self, part: Part, rule: Rule, slots: list[Slot]) -> Batch:
        """Apply a part's settings to its group's rule."""

    @abc.abstractmethod
    def _keep(self, changes: Mapping[int, Rule], names: Iterable[str]) -> None:
        """Make `rule` return these, or raise and keep none."""

    @property
    def scheduler(self) -> Any:
        rate = self.optimizer._learning_rate
        return rate if isinstance(rate, LRScheduler) else None

    def parts(self) -> dict[Part, list[Slot]]:
        attributes = [_attributes(slot.param) for slots in self.slots for slot in slots]
        if attributes != self._attributes:
            parts = defaultdict(list)
            for number, slots in enumerate(self.slots):
                for slot in slots:
                    parts[self._part(number, slot.param)].append(slot)
            self._attributes, self._parts = attributes, dict(parts)
        return self._parts

    def _at_rate(self, rule: Rule, number: int, multiplier: float) -> Rule:
        rate = self.own_rates.get(number)
        return with_options(
            rule, {"lr": multiplier * (self.optimizer.get_lr() if rate is None else rate)}
        )

    def _multiplier(self, number: int) -> float:
        return float(self.dictionaries[number].get("learning_rate", 1.0))

    def declared_rules(self) -> list[Rule]:
        return [
            self._at_rate(self.rule(at), at, self._multiplier(at)) for at in range(len(self.slots))
        ]

    def batches(self) -> list[Batch]:
        rules = [self.rule(number) for number in range(len(self.slots))]
        return [
            self._batch(part, self._at_rate(rules[part.group], part.group, part.multiplier), slots)
            for part, slots in self.parts().items()
        ]

    def change(self, changes: Mapping[int, Rule], names: Iterable[str]) -> None:
        if "lr" in names:
            if self.scheduler is not None and changes.keys() - self.own_rates.keys():
                raise ValueError("lr follows the optimizer's scheduler. Change that instead.")
            if not all(map(self._multiplier, changes)):
                raise ValueError(
                    "lr cannot be set in a group whose 'learning_rate' multiplier is 0."
                )
        self._keep(changes, names)
        if "lr" in names:
            everywhere = len(changes) == len(self.slots) and self.scheduler is None
            for number, rule in changes.items():
                if everywhere and number not in self.own_rates and self._multiplier(number) == 1:
                    self.optimizer.set_lr(rule.lr)
                else:
                    self.own_rates[number] = rule.lr / self._multiplier(number)


class RuleGroups(Groups):
    """The groups of `Optimizer`."""

    RESERVED = ("learning_rate", "grad_clip", "transposed")

    def __init__(self, optimizer: Any, default: Rule) -> None:
        super().__init__(optimizer)
        self.rules = [group_rule(default, group, self.RESERVED) for group in self.dictionaries]
        self.lazy = [is_lazy(group) for group in self.dictionaries]
        self._pinned: list[Treatment] | None = None
        for number, group in enumerate(self.dictionaries):
            if "learning_rate" in group and "lr" in group:
                raise ValueError(
                    f"Group {number} has both 'lr', a constant rate, and 'learning_rate', a "
                    "multiplier of the optimizer's. Give it one of them."
                )
            if (
                "rule" in group
                and self.scheduler is not None
                and not {"lr", "learning_rate"} & group.keys()
            ):
                raise ValueError(
                    f"Group {number} has its own rule, and the optimizer has a schedule. Give the "
                    "group 'learning_rate', a multiplier of the schedule, or 'lr', a constant rate."
                )
            if "learning_rate" not in group and {"lr", "rule"} & group.keys():
                self.own_rates[number] = self.rules[number].lr

    def pin(self, treatments: list[Treatment]) -> None:
        """Ignore the parameters' attributes, which a checkpoint has resolved into its groups."""
        self._pinned, self._attributes = treatments, None

    def rule(self, number: int) -> Rule:
        return self.rules[number]

    def dialect(self, rules: Iterable[Rule]) -> Dialect | None:
        return native_for(DIALECTS, *rules)

    def _part(self, number: int, param: Any) -> Part:
        if self._pinned is not None:
            return Part(number, self._multiplier(number))
        multiplier, regularizer = _attributes(param)
        multiplier = self.dictionaries[number].get("learning_rate", multiplier)
        return Part(number, multiplier, *_penalties(regularizer, param.name))

    def _batch(self, part: Part, rule: Rule, slots: list[Slot]) -> Batch:
        treatment = Treatment(l1=part.l1, l2=part.l2 or 0.0)
        if self._pinned is not None:
            treatment = self._pinned[part.group]
        elif part.l2 is not None and has_coupled_decay(rule):
            # As in Paddle, a parameter's own regularizer takes the place of the optimizer's.
            rule, treatment = with_options(rule, {"weight_decay": part.l2}), Treatment(l1=part.l1)
        return Batch(rule, slots, treatment, self.lazy[part.group])

    def _keep(self, changes: Mapping[int, Rule], names: Iterable[str]) -> None:
        for number, rule in changes.items():
            self.rules[number] = rule


def _regularizes(dialect: Dialect) -> bool:
    """Whether the class's "weight_decay" is a regularizer."""
    return "weight_decay" in dialect.arguments and dialect.name != "AdamW"


class NativeGroups(Groups):
    """The groups of a native optimizer or a drop-in, read from the attributes that both have."""

    def __init__(self, optimizer: Any, dialect: Dialect) -> None:
        super().__init__(optimizer)
        self._dialect = dialect
        self._changed: dict[int, Values] = defaultdict(dict)
        self._rules: dict[int, tuple[Values, Rule]] = {}

    def setting(self, number: int, name: str, default: Any = None) -> Any:
        optimizer = self.optimizer
        # With groups, a native step leaves the last group's values in the attributes.
        if self.grouped and name in optimizer._default_dict:
            value = self.dictionaries[number].get(name, optimizer._default_dict[name])
        else:
            attribute = "_n" if name == "batch_num" else f"_{name}"
            value = getattr(optimizer, attribute, getattr(optimizer, name, default))
        if name in ("learning_rate_range", "etas"):
            return tuple(value[0])
        return intended(value.numpy()) if isinstance(value, paddle.Tensor) else value

    def _regularizer(self, number: int) -> Any:
        if self._dialect.name == "Momentum" and self.setting(number, "regularization_method"):
            return self.setting(number, "regularization_coeff")
        in_group = self.dictionaries[number].get("weight_decay")
        return self.optimizer.regularization if in_group is None else in_group

    def rule(self, number: int) -> Rule:
        dialect = self._dialect
        arguments = {
            name: self.setting(number, name)
            for name in dialect.arguments.keys() - {"learning_rate"}
        }
        if _regularizes(dialect):
            arguments["weight_decay"] = _penalties(self._regularizer(number), "")[1] or 0.0
        arguments |= self._changed[number]
        if number not in self._rules or self._rules[number][0] != arguments:
            self._rules[number] = arguments, dialect.to_rule(arguments | {"learning_rate": 1.0})
        return self._rules[number][1]

    def dialect(self, rules: Iterable[Rule]) -> Dialect:
        return self._dialect

    def _part(self, number: int, param: Any) -> Part:
        multiplier, regularizer = _attributes(param)
        if ratio := self.setting(number, "lr_ratio"):
            multiplier *= ratio(param)
        decays = True
        if included := self.setting(number, "apply_decay_param_fun"):
            decays = bool(included(param.name))
        if excluded := self.setting(number, "exclude_from_weight_decay_fn"):
            decays = not excluded(param)
        if not _regularizes(self._dialect):
            return Part(number, multiplier, *_penalties(regularizer, param.name), decays)
        inherited = _penalties(self._regularizer(number), param.name)
        l1, l2 = inherited if regularizer is None else _penalties(regularizer, param.name)
        # What a parameter merely inherits stays with its group's rule, which `set` can change.
        return Part(number, multiplier, l1, None if l2 == inherited[1] else l2)

    def _batch(self, part: Part, rule: Rule, slots: list[Slot]) -> Batch:
        l2 = part.l2
        if l2 is not None and _regularizes(self._dialect):
            rule, l2 = with_options(rule, {"weight_decay": l2}), None
        if not part.decays:
            rule = with_options(rule, {"weight_decay": 0.0})
        rescale = self.setting(part.group, "rescale_grad", 1.0)
        if not rescale > 0:
            raise ValueError(f"rescale_grad must be a positive number, not {rescale!r}.")
        treatment = Treatment(loss_scale=1 / rescale, l1=part.l1, l2=l2 or 0.0)
        return Batch(rule, slots, treatment, bool(self.setting(part.group, "lazy_mode")))

    def _keep(self, changes: Mapping[int, Rule], names: Iterable[str]) -> None:
        arguments = {
            at: changed_arguments(self._dialect, rule, names) for at, rule in changes.items()
        }
        for number, values in arguments.items():
            self._changed[number] |= values
