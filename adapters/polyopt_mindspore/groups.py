"""Read a MindSpore optimizer's groups, decay filter, schedules and loss scale as `ParamGroup`s."""

import abc
import functools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import mindspore
import numpy as np
from mindspore import Parameter, Tensor, nn

from polyopt import Rule
from polyopt.adapter import (
    NO_PREPROCESSING,
    Array,
    Dialect,
    ParamGroup,
    ParamState,
    Preprocessing,
    changed_arguments,
    has_coupled_decay,
    intended,
    sampled,
    with_options,
)
from polyopt.frameworks.mindspore.schedulers import recognize
from polyopt.schedules import Constant, Plateau, Schedule
from polyopt_mindspore import private
from polyopt_mindspore.backend import BACKEND, device
from polyopt_mindspore.schedules import Scaled, ScheduledRate


class Hyperparameter:
    """A learning rate, weight decay or momentum, read from wherever MindSpore holds it.

    The `source` is a number, a float32 Parameter, a tensor with a value for each step, or a cell.
    """

    def __init__(self, source: Any) -> None:
        wrapped = isinstance(source, private.LR_WRAPPERS)
        self.source: Any = source.learning_rate if wrapped else source
        self._exact: float | None = None

    @property
    def is_list(self) -> bool:
        return bool(getattr(self.source, "ndim", 0))

    @property
    def is_scheduled(self) -> bool:
        return isinstance(self.source, nn.Cell) or self.is_list

    def at(self, position: int) -> float:
        """Return the value for the step that follows `position` completed ones."""
        source = self.source
        if isinstance(source, int | float):
            return float(source)
        if isinstance(source, ScheduledRate):
            return source.rate * source.schedule(position)
        if isinstance(source, nn.Cell):
            return intended(BACKEND.borrow(source(Tensor([position], mindspore.int32))))
        value = BACKEND.borrow(source)
        if value.ndim and position >= len(value):
            raise ValueError(
                f"The list of learning rates has {len(value)} entries, and step {position + 1} "
                "needs another. Pass a longer list."
            )
        if value.ndim:
            return intended(value[position])
        if self._exact is not None and np.float32(self._exact) == value:
            return self._exact
        return intended(value)

    def now(self, position: int) -> float:
        """Like `at`, but a list that has just run out gives its last entry."""
        return self.at(min(position, self.source.shape[0] - 1) if self.is_list else position)

    def base(self, position: int) -> float:
        """Return the value that the schedule multiplies. For a list, its peak stands in."""
        if self.is_list:
            return intended(BACKEND.borrow(self.source).max())
        schedule, ratio = self.source, 1.0
        if isinstance(schedule, Scaled):
            schedule, ratio = schedule.schedule, schedule.ratio
        for name in ("rate", "learning_rate", "max_lr", "start_learning_rate"):
            if isinstance(value := getattr(schedule, name, None), float):
                return value * ratio
        return self.at(position)

    def schedule(self, position: int) -> Schedule | None:
        """Return the function by which the base value is multiplied, if it is known."""
        if not self.is_scheduled:
            return Constant()
        source, base = self.source, self.base(position)
        if self.is_list:
            return sampled(BACKEND.borrow(source).tolist(), base, 0)
        if isinstance(source, Scaled):
            source, base = source.schedule, base / (source.ratio or 1)
        return source.schedule if isinstance(source, ScheduledRate) else recognize(source, base)

    def assign(self, value: float) -> None:
        """Change a constant. It keeps all its digits for as long as the Parameter agrees."""
        self._exact = value
        if isinstance(self.source, Parameter):
            BACKEND.write(self.source, value)
        else:
            self.source = value


class PlateauScheduler:
    """Lowers learning rates as a `Plateau` says. `mindspore.nn` has no such schedule."""

    def __init__(self, plateaus: dict[Hyperparameter, Plateau]) -> None:
        self.plateaus = plateaus

    def step(self, metric: Any) -> None:
        for lr, plateau in self.plateaus.items():
            self.plateaus[lr], value = plateau.after(float(metric), lr.at(0))
            lr.assign(value)


WeightDecay: TypeAlias = float | Hyperparameter | None  # None leaves it to the group's rule.


@dataclass(slots=True, kw_only=True)
class LiveGroup(ParamGroup):
    """A `ParamGroup` that knows where MindSpore holds its options.

    A group that the user declared becomes several of these if the decay filter or centralization
    applies to only some of its parameters.
    """

    index: int  # of the declared group
    lr: Hyperparameter
    weight_decay: WeightDecay
    exempt: bool  # Its parameters' names exempt them from weight decay.
    centralize: bool


@functools.lru_cache(maxsize=64, typed=True)
def _preprocessing(loss_scale: float, centralize: bool) -> Preprocessing:
    """Every group asks for one at every step, and a frozen dataclass is slow to build."""
    return Preprocessing(loss_scale=loss_scale, centralize=centralize)


class Groups(abc.ABC):
    """An optimizer's parameters and their groups.

    Attributes:
        states: The state of each parameter, in the order of the gradients.
        resolved: The groups as they were when the optimizer was built. See `current`.
        position: The number of completed steps, at which the schedules are read.
        own_lrs: By index, the learning rates that `set` split from one that other groups share.
    """

    can_skip = False  # whether each parameter has its own step count, and so can miss a step
    option_keys: Collection[str] = ()  # entries of the state dict that hold options, not state

    def __init__(self, optimizer: Any, declared: Sequence[Sequence[Array]] = ()) -> None:
        device()
        self.optimizer = optimizer
        self.position = 0
        self.own_lrs: dict[int, Hyperparameter] = {}
        self.declared_count = len(declared) or 1
        self._hyperparameters: dict[int, Hyperparameter] = {}
        # A cell that wraps the optimizer may rename parameters, but not these keys.
        names = {id(param): key for key, param in private.own_parameters(optimizer).items()}
        self.states = [
            ParamState(param, names.get(id(param), param.name)) for param in optimizer.parameters
        ]
        self.resolved = self._resolve(declared)

    def _resolve(self, declared: Sequence[Sequence[Array]]) -> list[LiveGroup]:
        """Put the parameters that MindSpore treats alike into one group."""
        index_of = {id(param): index for index, params in enumerate(declared) for param in params}
        alike = defaultdict(list)
        for at, state in enumerate(self.states):
            index = index_of.get(id(state.param), 0)
            key = index, self._lr_at(at, index), *self._decay_at(at), self._centralizes_at(at)
            alike[key].append(state)
        return [
            LiveGroup(
                self._rule(index, lr.now(0), weight_decay, exempt),
                states,
                index=index,
                lr=lr,
                weight_decay=weight_decay,
                exempt=exempt,
                centralize=centralize,
            )
            for (index, lr, weight_decay, exempt, centralize), states in alike.items()
        ]

    def _hyperparameter(self, source: Any) -> Hyperparameter:
        return self._hyperparameters.setdefault(id(source), Hyperparameter(source))

    def _lr_at(self, at: int, index: int) -> Hyperparameter:
        """Return the learning rate of parameter number `at`, which is in declared group `index`."""
        optimizer = self.optimizer
        source = optimizer.group_lr[at] if optimizer.is_group_lr else optimizer.learning_rate
        return self._hyperparameter(source)

    def _decay_at(self, at: int) -> tuple[WeightDecay, bool]:
        """Return a parameter's weight decay, and whether its name exempts it."""
        return None, False

    def _centralizes_at(self, at: int) -> bool:
        """MindSpore centralizes a gradient only if its second axis is a multiple of 16."""
        optimizer, param = self.optimizer, self.states[at].param
        asked = optimizer.is_group and optimizer.grad_centralization_flags[at]
        return bool(asked and param.ndim > 1 and param.shape[1] % 16 == 0)

    @abc.abstractmethod
    def _rule(self, index: int, lr: float, weight_decay: WeightDecay, exempt: bool) -> Rule:
        """Return the rule of a declared group, with these options."""

    def _preprocess(self, group: LiveGroup, rule: Any) -> tuple[Rule, Preprocessing]:
        """Return a group's rule and preprocessing. Coupled decay comes before centralization."""
        preprocessing = _preprocessing(self.optimizer.loss_scale, group.centralize)
        if group.centralize and has_coupled_decay(rule) and rule.weight_decay:
            preprocessing = replace(preprocessing, l2=rule.weight_decay)
            rule = with_options(rule, {"weight_decay": 0.0})
        return rule, preprocessing

    def _is_lazy(self, index: int) -> bool:
        return False

    def _keep_options(self, changes: Mapping[int, Rule], names: Iterable[str]) -> None:
        """Keep these rules' options other than the learning rate, or raise and keep none."""
        raise NotImplementedError

    def lr_of(self, group: LiveGroup) -> Hyperparameter:
        return self.own_lrs.get(group.index, group.lr)

    def replace_own_lrs(self, lrs: Mapping[int, float]) -> None:
        self.own_lrs = {index: Hyperparameter(lr) for index, lr in lrs.items()}

    def current(self, stepping: bool = False) -> list[LiveGroup]:
        """Return the groups with the rules of their next step.

        With `stepping`, raise if a list of learning rates has run out.
        """
        groups, values = [], {}
        for group in self.resolved:
            lr = self.lr_of(group)
            if lr not in values:
                values[lr] = lr.at(self.position) if stepping else lr.now(self.position)
            rule = self._rule(group.index, values[lr], group.weight_decay, group.exempt)
            rule, preprocessing = self._preprocess(group, rule)
            groups.append(
                LiveGroup(
                    rule,
                    group.parameters,
                    preprocessing,
                    self._is_lazy(group.index),
                    index=group.index,
                    lr=lr,
                    weight_decay=group.weight_decay,
                    exempt=group.exempt,
                    centralize=group.centralize,
                )
            )
        return groups

    def declared_rules(self) -> list[Rule]:
        """Return the rule of each group as the user declared it, at its present learning rate."""
        rules: dict[int, Rule] = {}
        for group in self.resolved:
            lr = self.lr_of(group).now(self.position)
            rules.setdefault(group.index, self._rule(group.index, lr, group.weight_decay, False))
        return [rules[index] for index in range(self.declared_count)]

    def frozen(self) -> set[ParamState]:
        """Return the parameters that a step leaves alone whatever their gradient."""
        if not self.can_skip:
            return set()
        return {state for state in self.states if not state.param.requires_grad}

    def attributes_read(self) -> set[str]:
        """Name the optimizer's attributes that are not read again at each step."""
        return {"learning_rate", "weight_decay", "reciprocal_scale", "grad_centralization_flags"}

    def graph_inputs(self, group: LiveGroup) -> dict[str, Hyperparameter]:
        """Return the options that a graph must read from a Parameter or a schedule."""
        return {"lr": self.lr_of(group)}

    def set_options(self, changes: Mapping[int, Rule], names: Iterable[str]) -> None:
        """Give declared groups new rules, in which the options `names` have changed."""
        sets_lr = "lr" in names
        touched = {x.index: self.lr_of(x) for x in self.resolved if x.index in changes}
        if sets_lr and any(lr.is_scheduled for lr in touched.values()):
            raise ValueError("lr follows the optimizer's schedule, and cannot be set.")
        others = {self.lr_of(x) for x in self.resolved if x.index not in changes}
        shared = [index for index, lr in touched.items() if sets_lr and lr in others]
        if shared and not self.can_skip:
            raise ValueError(
                f"Group {shared[0]} shares its learning rate with another, and the checkpoint "
                "could not hold a second. Build the optimizer with an 'lr' in that group."
            )
        self._keep_options(changes, names)
        for index, lr in touched.items():
            if index in shared:
                self.own_lrs[index] = Hyperparameter(changes[index].lr)
            elif sets_lr:
                lr.assign(changes[index].lr)


class RuleGroups(Groups):
    """The groups of `Optimizer`."""

    can_skip = True

    def __init__(
        self,
        optimizer: Any,
        declared: Sequence[Sequence[Array]],
        rules: Sequence[Rule],
        lazy: Sequence[bool],
    ) -> None:
        self.rules, self._lazy = list(rules), lazy
        self.preprocessings: list[Preprocessing] | None = None  # those of a resumed run
        super().__init__(optimizer, declared)

    def _rule(self, index: int, lr: float, weight_decay: WeightDecay, exempt: bool) -> Rule:
        return with_options(self.rules[index], {"lr": lr})

    def _preprocess(self, group: LiveGroup, rule: Any) -> tuple[Rule, Preprocessing]:
        if self.preprocessings is None:
            return super()._preprocess(group, rule)
        return rule, self.preprocessings[group.index]

    def _is_lazy(self, index: int) -> bool:
        return self._lazy[index]

    def _keep_options(self, changes: Mapping[int, Rule], names: Iterable[str]) -> None:
        for index, rule in changes.items():
            self.rules[index] = rule


def _plain(value: Any) -> Any:
    """Return an optimizer's attribute with Python numbers in place of tensors."""
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    return intended(BACKEND.borrow(value)) if isinstance(value, Tensor) else value


class NativeGroups(Groups):
    """The groups of an `nn` optimizer or its drop-in, read from the attributes that both have."""

    option_keys = ("momentum",)

    def __init__(
        self, optimizer: Any, dialect: Dialect, declared: Sequence[Sequence[Array]] = ()
    ) -> None:
        device()
        self._dialect = dialect
        self.given = dict(getattr(optimizer, "init_args", {}))
        # Attributes are what a step uses, but the constructor's values have all their digits.
        self._arguments = {
            name: self.given[name]
            if name in self.given and name != "scale_parameter"
            else _plain(getattr(optimizer, name))
            for name in dialect.arguments.keys() - {"learning_rate", "weight_decay"}
        }
        momentum = getattr(optimizer, "momentum", None)
        self._momentum = Hyperparameter(momentum) if isinstance(momentum, Parameter) else None
        self._changed: dict[int, dict[str, Any]] = defaultdict(dict)  # the arguments, by `set`
        self._last_rules: dict[object, tuple[dict[str, Any], Rule]] = {}  # with their arguments
        super().__init__(optimizer, declared)

    def _decay_at(self, at: int) -> tuple[WeightDecay, bool]:
        optimizer = self.optimizer
        has_filter = not optimizer.is_group and self._dialect.name != "AdaFactor"
        exempt = has_filter and not optimizer.decay_flags[at]
        decay = optimizer.group_weight_decay[at] if optimizer.is_group else optimizer.weight_decay
        if isinstance(decay, nn.Cell):
            return self._hyperparameter(decay.weight_decay), exempt
        if not optimizer.is_group and "weight_decay" in self.given:
            return self.given["weight_decay"], exempt
        # The base class multiplies decay by the loss scale, to divide both out together.
        return float(f"{_plain(decay) / optimizer.loss_scale:.15g}"), exempt

    def _rule(self, index: int, lr: float, weight_decay: WeightDecay, exempt: bool) -> Rule:
        key = index, weight_decay, exempt
        if isinstance(weight_decay, Hyperparameter):
            weight_decay = weight_decay.at(self.position)
        arguments = self._arguments | {"weight_decay": weight_decay}
        if self._momentum is not None:
            arguments["momentum"] = self._momentum.at(0)
        arguments |= self._changed[index]
        if exempt:
            arguments["weight_decay"] = 0.0
        last_arguments, rule = self._last_rules.get(key, (None, None))
        if rule is None or last_arguments != arguments:
            rule = self._dialect.to_rule(arguments | {"learning_rate": 1.0})
        if rule.lr != lr and not arguments.get("relative_step"):
            rule = with_options(rule, {"lr": lr})
        self._last_rules[key] = arguments, rule
        return rule

    def _is_lazy(self, index: int) -> bool:
        return self._dialect.lazy or bool(getattr(self.optimizer, "use_lazy", False))

    def _keep_options(self, changes: Mapping[int, Rule], names: Iterable[str]) -> None:
        arguments = {
            index: changed_arguments(self._dialect, rule, names) for index, rule in changes.items()
        }
        if len(changes) < self.declared_count and not set(names) <= {"lr", "weight_decay"}:
            raise ValueError(
                f"{self._dialect.name} keeps only lr and weight_decay for each group. Set the "
                "other options in all groups, or use polyopt_mindspore.Optimizer."
            )
        for index, values in arguments.items():
            if self._momentum is not None and "momentum" in values:
                self._momentum.assign(values.pop("momentum"))
            self._changed[index] |= values

    def attributes_read(self) -> set[str]:
        filters = ("decay_flags", "exec_weight_decay") if self.optimizer.exec_weight_decay else ()
        return {*super().attributes_read(), *self._arguments, *filters}

    def graph_inputs(self, group: LiveGroup) -> dict[str, Hyperparameter]:
        inputs = {} if self._arguments.get("relative_step") else super().graph_inputs(group)
        if self._momentum is not None and self._momentum.at(0):
            inputs["momentum"] = self._momentum
        fixed = group.exempt or "weight_decay" in self._changed[group.index]
        if isinstance(group.weight_decay, Hyperparameter) and not fixed:
            if group.centralize and has_coupled_decay(group.rule):
                raise TypeError(
                    "A compiled graph cannot centralize gradients under a schedule of weight "
                    "decay. Make the decay constant, or step outside the graph."
                )
            inputs["weight_decay"] = group.weight_decay
        return inputs

    def ignored_natively(self) -> Iterator[str]:
        """Name the settings that a drop-in honours, but the native class passes over."""
        name, given = self._dialect.name, self.given
        offloads = getattr(self.optimizer, "use_offload", False)
        skips_centralization = name in ("AdamWeightDecay", "AdaFactor") or offloads
        if skips_centralization and any(group.centralize for group in self.resolved):
            yield "grad_centralization"
        decays = (group.weight_decay for group in self.resolved)
        if name == "AdaFactor" and any(decay != given["weight_decay"] for decay in decays):
            yield "a group's weight_decay"
        if given.get("use_amsgrad") and given.get("use_nesterov"):
            yield "use_nesterov beside use_amsgrad"


class ExperimentalGroups(Groups):
    """The groups of an `experimental.optim` optimizer, which are dictionaries like torch's."""

    def __init__(self, optimizer: Any, dialect: Dialect) -> None:
        self._dialect = dialect
        self._lrs = [_DictionaryLr(group) for group in optimizer.param_groups]
        super().__init__(optimizer, [group["params"] for group in optimizer.param_groups])

    def _lr_at(self, at: int, index: int) -> Hyperparameter:
        return self._lrs[index]

    def _centralizes_at(self, at: int) -> bool:
        return False

    def _rule(self, index: int, lr: float, weight_decay: WeightDecay, exempt: bool) -> Rule:
        group = self.optimizer.param_groups[index]
        arguments = {name: _plain(group[name]) for name in self._dialect.arguments}
        return self._dialect.to_rule(arguments)

    def _preprocess(self, group: LiveGroup, rule: Any) -> tuple[Rule, Preprocessing]:
        return rule, NO_PREPROCESSING


class _DictionaryLr(Hyperparameter):
    """A group's "lr": its Parameter, unless the user has put a number in its place."""

    def __init__(self, group: dict[str, Any]) -> None:
        super().__init__(group["lr"])
        self._group = group

    def assign(self, value: float) -> None:
        super().assign(value)
        self._group["lr"] = self.source
        if "lr_float" in self._group:  # mint's SGD steps with this.
            self._group["lr_float"] = value
