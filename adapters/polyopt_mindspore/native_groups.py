"""The groups of MindSpore's own optimizers, and of the drop-ins, which are built by them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from mindspore import Parameter, Tensor, nn

from polyopt import Rule
from polyopt.adapter import (
    Array,
    Dialect,
    ParamGroup,
    ParamState,
    Preprocessing,
    Values,
    changed_arguments,
    has_coupled_decay,
    intended,
    with_options,
)
from polyopt_mindspore.backend import BACKEND
from polyopt_mindspore.groups import Groups, Part, preprocessed
from polyopt_mindspore.rates import Setting


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    return intended(BACKEND.borrow(value)) if isinstance(value, Tensor) else value


class NativeGroups(Groups):
    """The groups of an `nn` optimizer or its drop-in, read from the attributes that both have."""

    held_keys = ("momentum",)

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
        decay = (
            optimizer.group_weight_decay[index] if optimizer.is_group else optimizer.weight_decay
        )
        # The base class multiplies decay by the loss scale, to divide both out together.
        if isinstance(decay, nn.Cell):
            decay = self._setting(decay.weight_decay)
        elif not optimizer.is_group and "weight_decay" in self.given:
            decay = self.given["weight_decay"]
        else:
            decay = float(f"{_plain(decay) / optimizer.loss_scale:.15g}")
        return Part(number, self._rate_at(index), decay, self._centralize_at(index), filtered)

    def attributes_read(self) -> set[str]:
        filters = ("decay_flags", "exec_weight_decay") if self.optimizer.exec_weight_decay else ()
        return {*super().attributes_read(), *self._arguments, *filters}

    def ignored_natively(self) -> Iterator[str]:
        """Name the settings that a drop-in honours, but the native class passes over."""
        name, given = self._dialect.name, self.given
        skips_centralization = name in ("AdamWeightDecay", "AdaFactor") or getattr(
            self.optimizer, "use_offload", False
        )
        if skips_centralization and any(part.centralize for part in self.parts):
            yield "grad_centralization"
        if name == "AdaFactor" and any(part.decay != given["weight_decay"] for part in self.parts):
            yield "a group's weight_decay"
        if given.get("use_amsgrad") and given.get("use_nesterov"):
            yield "use_nesterov beside use_amsgrad"

    def changing(self, part: Part, batch: ParamGroup) -> dict[str, Setting]:
        settings = {} if self._arguments.get("relative_step") else super().changing(part, batch)
        if self._momentum is not None and self._momentum.at(0):
            settings["momentum"] = self._momentum
        fixed = part.filtered or "weight_decay" in self._changed[part.group]
        if isinstance(part.decay, Setting) and not fixed:
            if part.centralize and has_coupled_decay(batch.rule):
                raise TypeError(
                    "A compiled graph cannot centralize gradients under a schedule of weight "
                    "decay. Make the decay constant, or step outside the graph."
                )
            settings["weight_decay"] = part.decay
        return settings

    def _batch(self, part: Part, rate: float, slots: list[ParamState]) -> ParamGroup:
        optimizer = self.optimizer
        decay = part.decay.at(self.position) if isinstance(part.decay, Setting) else part.decay
        arguments = self._arguments | {"weight_decay": decay}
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
        preprocessing = Preprocessing(loss_scale=optimizer.loss_scale, centralize=part.centralize)
        lazy = self._dialect.lazy or bool(getattr(optimizer, "use_lazy", False))
        return preprocessed(rule, preprocessing, slots, lazy)

    def _keep(self, changes: Mapping[int, Rule], names: Iterable[str]) -> None:
        arguments = {
            at: changed_arguments(self._dialect, rule, names) for at, rule in changes.items()
        }
        if len(changes) < self.count and not set(names) <= {"lr", "weight_decay"}:
            raise ValueError(
                f"{self._dialect.name} keeps only lr and weight_decay for each group. Set the "
                "other options in all groups, or use polyopt_mindspore.Optimizer."
            )
        for number, values in arguments.items():
            if self._momentum is not None and "momentum" in values:
                self._momentum.assign(values.pop("momentum"))
            self._changed[number] |= values


class ExperimentalGroups(Groups):
    """The groups of an `experimental.optim` optimizer, which are dictionaries like torch's."""

    def __init__(self, optimizer: Any, dialect: Dialect) -> None:
        self._dialect = dialect
        self._rates = [_GroupRate(group) for group in optimizer.param_groups]
        super().__init__(optimizer, [group["params"] for group in optimizer.param_groups])

    def _part(self, index: int, number: int) -> Part:
        return Part(number, self._rates[number])

    def _batch(self, part: Part, rate: float, slots: list[ParamState]) -> ParamGroup:
        group = self.optimizer.param_groups[part.group]
        arguments = {name: _plain(group[name]) for name in self._dialect.arguments}
        return ParamGroup(self._dialect.to_rule(arguments), slots)


class _GroupRate(Setting):
    """A group's "lr": its parameter, unless the user has put a number in its place."""

    def __init__(self, group: dict[str, Any]) -> None:
        super().__init__(group["lr"])
        self._group = group

    def assign(self, value: float) -> None:
        super().assign(value)
        self._group["lr"] = self.source
        if "lr_float" in self._group:  # mint's SGD steps with this.
            self._group["lr_float"] = value
