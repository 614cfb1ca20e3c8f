"""Groups, and the methods that every optimizer has."""

import abc
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from polyopt.model.groups import ParamGroup
from polyopt.model.layout import SHARED_STEP
from polyopt.rule import Array, Rule, differences, same_algorithm, with_options
from polyopt.rules import Prodigy, create
from polyopt.runtime.norm import checked_max_norm
from polyopt.runtime.stepper import Stepper


class Group(NamedTuple):
    """Parameters, and the rule that their next step will use."""

    parameters: list[Array]
    rule: Rule


# By identity, since a rule that a script wrote may equal one of these.
_DEFAULTS: weakref.WeakValueDictionary[int, Rule] = weakref.WeakValueDictionary()


def as_default(rule: Rule) -> Rule:
    """Make a group's rule take the optimizer's `lr`, and all its options if it is of one kind."""
    _DEFAULTS[id(rule)] = rule
    return rule


def _is_of_kind(rule: Rule, other: Rule) -> bool:
    """Whether a rule is the other's algorithm or a variant of it, as NorMuon is of Muon."""
    is_variant = isinstance(rule, type(other)) and type(rule).update is type(other).update
    return is_variant or same_algorithm(type(rule), type(other))


def chosen_rule(rule: Rule | str, options: Mapping[str, Any] | None = None) -> Rule:
    """Return a rule that was given as such or by its name, with any options that came beside it."""
    if isinstance(rule, str):
        return create(rule, **options or {})
    if not isinstance(rule, Rule):
        raise TypeError(
            f"Expected a rule such as polyopt.AdamW(lr=1e-3), or a name such as 'adamw', but got "
            f"{rule!r}."
        )
    return with_options(rule, options) if options else rule


def group_rule(default: Rule, group: Mapping[str, Any], reserved: Iterable[str] = ()) -> Rule:
    """Return the rule of a group dictionary: its own or the default, with its overrides."""
    rule = chosen_rule(group.get("rule", default))
    if id(rule) in _DEFAULTS:
        alike = _is_of_kind(default, rule)
        rule = default if alike else with_options(rule, {"lr": default.lr})
    skipped = {"params", "rule", "sparse", "state_dtype", *reserved}
    overrides = {key: value for key, value in group.items() if key not in skipped}
    return with_options(rule, overrides) if overrides else rule


def check_rule_is_used(default: Rule, groups: Iterable[Mapping[str, Any]]) -> None:
    """Raise if `muon_groups` has left the optimizer's rule without a parameter."""
    rules = [chosen_rule(group.get("rule", default)) for group in groups]
    chosen = [rule for rule in rules if id(rule) in _DEFAULTS]
    if chosen and not any(_is_of_kind(default, each) for each in rules):
        names = " and ".join(dict.fromkeys(each.name for each in rules))
        raise ValueError(
            f"The optimizer's rule is {default.name}, but muon_groups has given every parameter "
            f"to {names}, so none would follow it. Give the optimizer {chosen[0].name} as its "
            f"rule or, to train those parameters with {default.name}, pass it to muon_groups as "
            f"{' or '.join(dict.fromkeys(each.name.lower() + '=' for each in chosen))}."
        )


def is_lazy(group: Mapping[str, Any]) -> bool:
    """Whether a group dictionary asks to update only the rows of a sparse gradient."""
    setting = group.get("sparse", "dense")
    if setting not in ("dense", "lazy"):
        raise ValueError(f"A group's 'sparse' must be 'dense' or 'lazy', not {setting!r}.")
    return bool(setting == "lazy")


class Controls(abc.ABC):
    """The methods that every polyopt optimizer has, beside its framework's own."""

    _stepper: Stepper

    @abc.abstractmethod
    def _current_groups(self) -> list[ParamGroup]:
        """Return the parameters with the rules that their next step will use."""

    @abc.abstractmethod
    def _declared_rules(self) -> list[Rule]:
        """Return the rule of each group as the user declared it, at its present learning rate."""

    @abc.abstractmethod
    def _set_options(self, changes: Mapping[int, Rule], names: Iterable[str]) -> None:
        """Give these groups their changed rules, or raise and change none."""

    @property
    def groups(self) -> list[Group]:
        """Each group's `parameters` and `rule`, after decay filters and per-parameter settings."""
        return [
            Group([state.param for state in group.parameters], group.rule)
            for group in self._current_groups()
        ]

    @property
    def engines(self) -> tuple[str, ...]:
        """The engines that took the last step, by name. "native" is the framework's operator."""
        return self._stepper.engines

    @property
    def max_grad_norm(self) -> float | None:
        """The limit on the L2 norm of all gradients together, or None for no clipping."""
        return self._stepper.max_grad_norm

    @max_grad_norm.setter
    def max_grad_norm(self, value: float | None) -> None:
        with self._stepper.lock:
            self._set_max_grad_norm(checked_max_norm(value))

    def _set_max_grad_norm(self, value: float | None) -> None:
        self._stepper.max_grad_norm = value

    @property
    def grad_norm(self) -> float | None:
        """The last step's norm before clipping, or None. Reading it may wait for the device."""
        return self._stepper.grad_norm

    @property
    def track_update_norm(self) -> bool:
        """Whether each step measures `update_norm`. It may change between steps.

        A step that measures holds a float32 copy of the weights meanwhile, and waits for the
        device. Where the model is divided among processes, all of them must set it alike.
        """
        return self._stepper.track_update_norm

    @track_update_norm.setter
    def track_update_norm(self, value: bool) -> None:
        if not isinstance(value, bool):
            raise TypeError(f"track_update_norm must be True or False, not {value!r}.")
        with self._stepper.lock:
            if value:
                self._check_update_norm()
            self._stepper.track_update_norm = value

    def _check_update_norm(self) -> None:  # noqa: B027
        """Raise if the steps are taken where their update norm cannot be measured."""

    @property
    def update_norm(self) -> float | None:
        """The L2 norm of the last step's change to all weights, or None if it was not measured.

        It includes the weight decay. Where there are master weights, it is their change.

        Examples:
            >>> import numpy as np, polyopt
            >>> optimizer = polyopt.Optimizer([np.zeros(2)], "sgd", lr=0.5, track_update_norm=True)
            >>> optimizer.step([np.array([3.0, 4.0])])
            >>> optimizer.update_norm
            2.5
        """
        return self._stepper.update_norm

    @property
    def shared_state(self) -> dict[str, float]:
        """The numbers that all parameters share, such as Prodigy's "d", after the last step.

        It is empty until this object has taken a step, and for a rule without such state. If the
        groups follow several rules with shared state, it is that of the first.
        """
        last = self._stepper.last_shared
        return {key: x for key, x in last.values.items() if key != SHARED_STEP} if last else {}

    @property
    def effective_lr(self) -> float | None:
        """The step size that Prodigy used in the last step: d * lr, with any bias correction.

        If the groups' learning rates differ, it is the largest. It is None until this object has
        taken a step, and for other rules.

        Examples:
            >>> import numpy as np, polyopt
            >>> optimizer = polyopt.Optimizer([np.zeros(2)], polyopt.Prodigy(lr=0.5, d0=1e-3))
            >>> optimizer.step([np.ones(2)])
            >>> optimizer.shared_state["d"], optimizer.effective_lr
            (0.001, 0.0005)
        """
        shared, rules = self._stepper.last_shared or ({}, [])
        sizes = (rule._last_step_size(shared) for rule in rules if isinstance(rule, Prodigy))
        return max(sizes, default=None)

    @property
    def rule(self) -> Rule:
        """The one rule that all parameters follow, usable in any other framework.

        Raises:
            ValueError: The groups follow different rules. Read `groups` instead.
        """
        first, *others = [group.rule for group in self._current_groups() if group.parameters]
        for other in others:
            found = differences(first, other) or (
                first.lr != other.lr and {"lr": (first.lr, other.lr)}
            )
            if found:
                name, (one, another) = next(iter(found.items()))
                raise ValueError(
                    f"The groups follow different rules ({name} is {one!r} in one and {another!r} "
                    "in another). Read `groups` instead."
                )
        return first

    def set(self, *, group: int | None = None, **options: Any) -> None:
        """Change options of the rule between steps.

        Args:
            group: The index of the one parameter group to change. By default all of them change.
            **options: The new values, such as `lr=1e-4`. A tensor of one element counts as a
                number.

        Raises:
            IndexError: There is no such group.
            TypeError: A group's rule has no such option. No group was changed.
            ValueError: A value is out of its range, or this optimizer cannot change that option.

        Examples:
            >>> import numpy as np, polyopt
            >>> optimizer = polyopt.Optimizer([np.ones(2)], polyopt.AdamW())
            >>> optimizer.set(lr=1e-4, weight_decay=0)
            >>> optimizer.rule.lr
            0.0001
        """
        for (
            name,
            value,
        ) in options.items():  # A norm or a learning rate is often a tensor of one element.
            if hasattr(value, "item") and tuple(value.shape) in ((), (1,)):
                options[name] = value.item()
        with self._stepper.lock:
            rules = dict(enumerate(self._declared_rules()))
            if group is not None and group not in rules:
                raise IndexError(f"group must be between 0 and {len(rules) - 1}, not {group!r}.")
            chosen = rules if group is None else {group: rules[group]}
            changes = {at: with_options(rule, options) for at, rule in chosen.items()}
            self._set_options(changes, options)

    def eval(self) -> None:
        """Put the evaluation weights into the model, for a rule that keeps two sets of weights.

        The schedule-free rules do. With any other rule, the weights stay as they are. Call `train`
        before the next step.

        Examples:
            >>> import numpy as np, polyopt
            >>> optimizer = polyopt.Optimizer([np.ones(2)], polyopt.ScheduleFreeAdamW())
            >>> optimizer.eval()  # Evaluate or publish the model now.
            >>> optimizer.train()
        """
        self._stepper.switch(self._current_groups(), evaluating=True)

    def train(self) -> None:
        """Put the training weights back after `eval`."""
        self._stepper.switch(self._current_groups(), evaluating=False)
