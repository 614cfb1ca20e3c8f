"""From MindSpore's groups, decay filters and loss scale to batches."""

import abc
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from mindspore import Parameter, Tensor, nn

from polyopt.adapter.drop_in import changed_arguments, intended
from polyopt.dialects.dialect import Dialect, Values
from polyopt.optimizer import Batch
from polyopt.rule import Array, Rule, with_options
from polyopt.rules import has_coupled_decay
from polyopt.slot import Slot
from polyopt.treatment import UNTREATED, Treatment
from polyopt_mindspore.backend import BACKEND
from polyopt_mindspore.rates import Setting


class Part(NamedTuple):
    """What the parameters of one batch have in common."""

    group: int
    rate: Setting
    decay: float | Setting | None = None  # None leaves it to the group's rule
    centralize: bool = False
    filtered: bool = False  # its name exempts it from decay


def centralizes(param: Array) -> bool:
    """MindSpore centralizes a gradient only if its second axis is a multiple of 16."""
    return param.ndim > 1 and param.shape[1] % 16 == 0


class Groups(abc.ABC):
    """An optimizer's parameters, in the order of its gradients, and their parts."""

    def __init__(self, optimizer: Any, declared: Sequence[Sequence[Array]] = ()) -> None:
        self.optimizer = optimizer
        self.position = 0  # completed steps: where the schedules stand
        # A cell that wraps the optimizer may rename parameters, but not these keys.
        names = {id(param): key for key, param in optimizer._params.items()}
        self.slots = [
            Slot(param, names.get(id(param), param.name)) for param in optimizer.parameters
        ]
        self._settings: dict[int, Setting] = {}
        self.count = len(declared) or 1
        number_of = {
            id(param): number for number, params in enumerate(declared) for param in params
        }
        self.parts: dict[Part, list[Slot]] = defaultdict(list)
        for index, slot in enumerate(self.slots):
            self.parts[self._part(index, number_of.get(id(slot.param), 0))].append(slot)
        self._own_rates: dict[int, Setting] = {}

    @abc.abstractmethod
    def _part(self, index: int, number: int) -> Part:
        """Return the settings of the parameter at `index`, which is in group `number`."""

    @abc.abstractmethod
    def _batch(self, part: Part, rate: float, slots: list[Slot]) -> Batch:
        """Return a part's batch at a rate."""

    @abc.abstractmethod
    def _keep(self, changes: Mapping[int, Rule], names: Iterable[str]) -> None:
        """Make the groups follow these rules, the rate aside, or raise and keep none."""

    def _setting(self, source: Any) -> Setting:
        return self._settings.setdefault(id(source), Setting(source))

    def _rate_at(self, index: int) -> Setting:
        optimizer = self.optimizer
        return self._setting(
            optimizer.group_lr[index] if optimizer.is_group_lr else optimizer.learning_rate
        )

    def _centralize_at(self, index: int) -> bool:
        optimizer = self.optimizer
        asked = optimizer.is_group and optimizer.grad_centralization_flags[index]
        return bool(asked) and centralizes(self.slots[index].param)

    def rate_of(self, part: Part) -> Setting:
        return self._own_rates.get(part.group, part.rate)

    def batches(self, stepping: bool = False) -> list[Batch]:
        settings = {self.rate_of(part) for part in self.parts}
        rates = {each: (each.at if stepping else each.now)(self.position) for each in settings}
        return [
            self._batch(part, rates[self.rate_of(part)], slots)
            for part, slots in self.parts.items()
        ]

    def declared_rules(self) -> list[Rule]:
        first: dict[int, Rule] = {}
        for part in self.parts:
            rate = self.rate_of(part).now(self.position)
            first.setdefault(
                part.group,
                self._batch(part._replace(centralize=False, filtered=False), rate, []).rule,
            )
        return [first[number] for number in range(self.count)]

    def change(self, changes: Mapping[int, Rule], names: Iterable[str]) -> None:
        touched = {part.group: self.rate_of(part) for part in self.parts if part.group in changes}
        if "lr" in names and any(rate.is_scheduled for rate in touched.values()):
            raise ValueError("lr follows the optimizer's schedule, and cannot be set.")
        self._keep(changes, names)
        if "lr" in names:
            others = {self.rate_of(part) for part in self.parts if part.group not in changes}
            for number, rate in touched.items():
                if rate in others:
                    self._own_rates[number] = Setting(changes[number].lr)
                else:
                    rate.assign(changes[number].lr)


def _treated(rule: Any, treatment: Treatment, slots: list[Slot], lazy: bool) -> Batch:
    # Coupled decay joins the gradient before it is centralized.
    if treatment.centralize and has_coupled_decay(rule) and rule.weight_decay:
        treatment = replace(treatment, l2=rule.weight_decay)
        rule = with_options(rule, {"weight_decay": 0.0})
    return Batch(rule, slots, treatment, lazy)


class RuleGroups(Groups):
    """The groups of `Optimizer`."""

    def __init__(
        self,
        optimizer: Any,
        declared: Sequence[Sequence[Array]],
        rules: Sequence[Rule],
        lazy: Sequence[bool],
    ) -> None:
        super().__init__(optimizer, declared)
        self.rules, self._lazy = list(rules), lazy
        self.treatments: list[Treatment] | None = None  # those of a resumed run

    def _part(self, index: int, number: int) -> Part:
        return Part(number, self._rate_at(index), centralize=self._centralize_at(index))

    def _batch(self, part: Part, rate: float, slots: list[Slot]) -> Batch:
        rule, lazy = with_options(self.rules[part.group], {"lr": rate}), self._lazy[part.group]
        if self.treatments is not None:
            return Batch(rule, slots, self.treatments[part.group], lazy)
        treatment = Treatment(centralize=True) if part.centralize else UNTREATED
        return _treated(rule, treatment, slots, lazy)

    def _keep(self, changes: Mapping[int, Rule], names: Iterable[str]) -> None:
        for number, rule in changes.items():
            self.rules[number] = rule


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    return intended(BACKEND.borrow(value)) if isinstance(value, Tensor) else value


class NativeGroups(Groups):
    """The groups of an `nn` optimizer or its drop-in, read from the attributes that both have."""

    def __init__(
        self, optimizer: Any, dialect: Dialect, declared: Sequence[Sequence[Array]] = ()
    ) -> None:
        self._dialect = dialect
        self.given = dict(getattr(optimizer, "init_args", {}))
        super().__init__(optimizer, declared)
        # Attributes are what a step uses, but the constructor's values have all their digits.
        self._arguments = {
            name: self.given[name]
            if name in self.given and name != "scale_parameter"
            else _plain(getattr(optimizer, name))
            for name in dialect.arguments.keys() - {"learning_rate", "weight_decay"}
        }
        momentum = getattr(optimizer, "momentum", None)
        self._momentum = Setting(momentum) if isinstance(momentum, Parameter) else None
        self._changed: dict[int, Values] = defaultdict(dict)
        self._rules: dict[Part, tuple[Values, Rule]] = {}

    def _part(self, index: int, number: int) -> Part:
        optimizer = self.optimizer
        unfiltered = optimizer.is_group or self._dialect.name == "AdaFactor"
        filtered = not (unfiltered or optimizer.decay_flags[index])
        if optimizer.is_group:
            decay = optimizer.group_weight_decay[index]
        elif isinstance(optimizer.weight_decay, nn.Cell):
            decay = optimizer.weight_decay
        elif "weight_decay" in self.given:
            decay = self.given["weight_decay"] * optimizer.loss_scale
        else:
            decay = _plain(optimizer.weight_decay)
        decay = self._setting(decay) if isinstance(decay, nn.Cell) else decay
        return Part(number, self._rate_at(index), decay, self._centralize_at(index), filtered)

    def _batch(self, part: Part, rate: float, slots: list[Slot]) -> Batch:
        optimizer = self.optimizer
        decay = part.decay.at(self.position) if isinstance(part.decay, Setting) else part.decay
        # The base class multiplies decay by the loss scale, to divide both out together.
        arguments = self._arguments | {"weight_decay": (decay or 0.0) / optimizer.loss_scale}
        if self._momentum is not None:
            arguments["momentum"] = self._momentum.at(0)
        arguments |= self._changed[part.group]
        if part.filtered:
            arguments["weight_decay"] = 0.0
        if part not in self._rules or self._rules[part][0] != arguments:
            self._rules[part] = arguments, self._dialect.to_rule(arguments | {"learning_rate": 1.0})
        rule = self._rules[part][1]
        if not arguments.get("relative_step"):
            rule = with_options(rule, {"lr": rate})
        treatment = Treatment(loss_scale=optimizer.loss_scale, centralize=part.centralize)
        lazy = self._dialect.lazy or bool(getattr(optimizer, "use_lazy", False))
        return _treated(rule, treatment, slots, lazy)

    def _keep(self, changes: Mapping[int, Rule], names: Iterable[str]) -> None:
        arguments = {
            at: changed_arguments(self._dialect, rule, names) for at, rule in changes.items()
        }
        if len(changes) < self.count and not set(names) <= {"lr", "weight_decay"}:
            raise ValueError(
                f"{self._dialect.name} keeps only lr and weight_decay for each group. Set the other "
                "options in all groups, or use polyopt_mindspore.Optimizer."
            )
        for number, values in arguments.items():
            self._changed[number] |= values


class ExperimentalGroups(Groups):
    """The groups of an `experimental.optim` optimizer, which are dictionaries like torch's."""

    def __init__(self, optimizer: Any, dialect: Dialect) -> None:
        self._dialect = dialect
        super().__init__(optimizer, [group["params"] for group in optimizer.param_groups])

    def _part(self, index: int, number: int) -> Part:
        return Part(number, self._setting(self.optimizer.lrs[number]))

    def _batch(self, part: Part, rate: float, slots: list[Slot]) -> Batch:
        group = self.optimizer.param_groups[part.group]
        arguments = {name: _plain(group[name]) for name in self._dialect.arguments}
        return Batch(self._dialect.to_rule(arguments), slots)

    def _keep(self, changes: Mapping[int, Rule], names: Iterable[str]) -> None:
        raise NotImplementedError("These classes have no drop-in, and so no `set`.")
