"""From MindSpore's groups, decay filters and loss scale to batches."""

import abc
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from polyopt import Rule
from polyopt.adapter import (
    Array,
    ParamGroup,
    ParamState,
    Preprocessing,
    has_coupled_decay,
    with_options,
)
from polyopt_mindspore import private
from polyopt_mindspore.backend import device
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
    return bool(param.ndim > 1 and param.shape[1] % 16 == 0)


class Groups(abc.ABC):
    """An optimizer's parameters, in the order of its gradients, and their parts."""

    skips = False  # whether it has a step count for each parameter, and so can skip one
    held_keys: Collection[str] = ()  # entries of the checkpoint that are settings here, not state

    def __init__(self, optimizer: Any, declared: Sequence[Sequence[Array]] = ()) -> None:
        device()
        self.optimizer = optimizer
        self.position = 0  # completed steps: where the schedules stand
        # A cell that wraps the optimizer may rename parameters, but not these keys.
        names = {id(param): key for key, param in private.own_parameters(optimizer).items()}
        self.slots = [
            ParamState(param, names.get(id(param), param.name)) for param in optimizer.parameters
        ]
        self._settings: dict[int, Setting] = {}
        self.count = len(declared) or 1
        number_of = {
            id(param): number for number, params in enumerate(declared) for param in params
        }
        self.parts: dict[Part, list[ParamState]] = {}
        for index, slot in enumerate(self.slots):
            self.parts.setdefault(self._part(index, number_of.get(id(slot.param), 0)), []).append(
                slot
            )
        self.own_rates: dict[int, Setting] = {}  # of groups that `set` parted from a shared one

    @abc.abstractmethod
    def _part(self, index: int, number: int) -> Part:
        """Return the settings of the parameter at `index`, which is in group `number`."""

    @abc.abstractmethod
    def _batch(self, part: Part, rate: float, slots: list[ParamState]) -> ParamGroup:
        """Return a part's batch at a rate."""

    def _keep(self, changes: Mapping[int, Rule], names: Iterable[str]) -> None:
        """Make the groups follow these rules, the rate aside, or raise and keep none."""
        raise NotImplementedError

    def attributes_read(self) -> set[str]:
        """Name the optimizer's attributes that are not read again at each step."""
        return {"learning_rate", "weight_decay", "reciprocal_scale", "grad_centralization_flags"}

    def changing(self, part: Part, batch: ParamGroup) -> dict[str, Setting]:
        """Return the options that a graph must read from a parameter or a schedule."""
        return {"lr": self.lr_of(part)}

    def frozen(self) -> set[ParamState]:
        """Return the slots that a step leaves alone whatever their gradient."""
        return (
            {slot for slot in self.slots if not slot.param.requires_grad} if self.skips else set()
        )

    def replace_own_rates(self, rates: Mapping[int, float]) -> None:
        self.own_rates = {number: Setting(rate) for number, rate in rates.items()}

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

    def lr_of(self, part: Part) -> Setting:
        return self.own_rates.get(part.group, part.rate)

    def batches(self, stepping: bool = False) -> list[ParamGroup]:
        settings = {self.lr_of(part) for part in self.parts}
        rates = {each: (each.at if stepping else each.now)(self.position) for each in settings}
        return [
            self._batch(part, rates[self.lr_of(part)], slots) for part, slots in self.parts.items()
        ]

    def declared_rules(self) -> list[Rule]:
        first: dict[int, Rule] = {}
        for part in self.parts:
            rate = self.lr_of(part).now(self.position)
            first.setdefault(
                part.group,
                self._batch(part._replace(centralize=False, filtered=False), rate, []).rule,
            )
        return [first[number] for number in range(self.count)]

    def change(self, changes: Mapping[int, Rule], names: Iterable[str]) -> None:
        touched = {part.group: self.lr_of(part) for part in self.parts if part.group in changes}
        if "lr" in names and any(rate.is_scheduled for rate in touched.values()):
            raise ValueError("lr follows the optimizer's schedule, and cannot be set.")
        others = {self.lr_of(part) for part in self.parts if part.group not in changes}
        shared = [number for number, rate in touched.items() if "lr" in names and rate in others]
        if shared and not self.skips:
            raise ValueError(
                f"Group {shared[0]} shares its rate with another, and the checkpoint could not "
                "hold a second. Build the optimizer with an 'lr' in that group."
            )
        self._keep(changes, names)
        for number, rate in touched.items():
            if number in shared:
                self.own_rates[number] = Setting(changes[number].lr)
            elif "lr" in names:
                rate.assign(changes[number].lr)


def preprocessed(
    rule: Any, preprocessing: Preprocessing, slots: list[ParamState], lazy: bool
) -> ParamGroup:
    """Return a batch in which coupled decay joins the gradient before it is centralized."""
    if preprocessing.centralize and has_coupled_decay(rule) and rule.weight_decay:
        preprocessing = replace(preprocessing, l2=rule.weight_decay)
        rule = with_options(rule, {"weight_decay": 0.0})
    return ParamGroup(rule, slots, preprocessing, lazy)


class RuleGroups(Groups):
    """The groups of `Optimizer`."""

    skips = True

    def __init__(
        self,
        optimizer: Any,
        declared: Sequence[Sequence[Array]],
        rules: Sequence[Rule],
        lazy: Sequence[bool],
    ) -> None:
        super().__init__(optimizer, declared)
        self.rules, self._lazy = list(rules), lazy
        self.preprocessings: list[Preprocessing] | None = None  # those of a resumed run

    def _part(self, index: int, number: int) -> Part:
        return Part(number, self._rate_at(index), centralize=self._centralize_at(index))

    def _batch(self, part: Part, rate: float, slots: list[ParamState]) -> ParamGroup:
        rule, lazy = with_options(self.rules[part.group], {"lr": rate}), self._lazy[part.group]
        if self.preprocessings is not None:
            return ParamGroup(rule, slots, self.preprocessings[part.group], lazy)
        preprocessing = Preprocessing(
            loss_scale=self.optimizer.loss_scale, centralize=part.centralize
        )
        return preprocessed(rule, preprocessing, slots, lazy)

    def _keep(self, changes: Mapping[int, Rule], names: Iterable[str]) -> None:
        for number, rule in changes.items():
            self.rules[number] = rule
