"""The call that builds a stored optimizer, as data: to be printed, or made."""

from typing import Any, NamedTuple

from polyopt.frameworks.run import OptimizerState, StoredGroup, precision_of
from polyopt.model.arrays import is_half
from polyopt.model.precision import own_settings, shared_arguments


class Constructor(NamedTuple):
    """Each group's "params" holds the keys of its tensors. Other values are literals or rules."""

    constructor: str
    groups: list[dict[str, Any]]
    arguments: dict[str, Any]


def leading_group(optimizer: OptimizerState) -> StoredGroup:
    """Return the group whose learning rate is the optimizer's, where others are multiples."""
    return max(optimizer.groups, key=lambda group: (group.rule.lr > 0, group.base_lr > 0))


def multiplier(optimizer: OptimizerState, group: StoredGroup) -> float:
    """While a schedule stands at 0, only the base learning rates show the ratio."""
    leader = leading_group(optimizer)
    if leader.rule.lr:
        return group.rule.lr / leader.rule.lr
    return group.base_lr / leader.base_lr if leader.base_lr else 1.0


def native_arguments(group: StoredGroup) -> dict[str, Any]:
    assert group.dialect is not None
    arguments = group.dialect.from_rule(group.rule) or {}
    if arguments.get("relative_step"):  # These classes then insist on having no `lr`.
        arguments |= dict.fromkeys({"lr", "learning_rate"} & arguments.keys())
    return arguments


def _own(optimizer: OptimizerState) -> Constructor:
    leader, groups = leading_group(optimizer), []
    precision = shared_arguments([precision_of(group) for group in optimizer.groups])
    if not optimizer.has_masters and any(
        is_half(x.param.spec.dtype) for x in optimizer.param_states
    ):
        precision.setdefault("rounding", "nearest")
    for group in optimizer.groups:
        settings: dict[str, Any] = {"params": [each.name for each in group.parameters]}
        share = multiplier(optimizer, group)
        settings |= {} if group.rule == leader.rule and share == 1 else {"rule": group.rule}
        settings |= {"sparse": "lazy"} if group.lazy else {}
        groups.append(settings | own_settings(precision_of(group), precision))
    masters = {"master_weights": True} if optimizer.has_masters else {}
    clipping = {"max_grad_norm": optimizer.max_grad_norm} if optimizer.max_grad_norm else {}
    return Constructor(
        optimizer.name, groups, {"rule": leader.rule, **masters, **clipping, **precision}
    )


def constructor_for(optimizer: OptimizerState) -> Constructor:
    """Return the call at the present learning rates, in the words that most frameworks use."""
    native = optimizer.native
    if native is None:
        return _own(optimizer)
    shared, groups = native_arguments(leading_group(optimizer)), []
    for group in optimizer.groups:
        own = {name: x for name, x in native_arguments(group).items() if x != shared[name]}
        own.pop("learning_rate", None)
        if shared.get("learning_rate") is not None and multiplier(optimizer, group) != 1:
            own["lr"] = group.rule.lr
        groups.append({"params": [param_state.name for param_state in group.parameters], **own})
    defaults = native.defaults
    arguments = {
        name: value
        for name, value in shared.items()
        if name == native.rate_argument or name not in defaults or value != defaults[name]
    }
    return Constructor(native.drop_in if optimizer.drop_in else native.path, groups, arguments)
