"""Any rule as a MindSpore optimizer."""

from collections.abc import Iterable, Mapping
from operator import attrgetter
from typing import Any

import mindspore
import numpy as np
from mindspore import nn

from polyopt import Rule
from polyopt.adapter import (
    HOST,
    Array,
    Dialect,
    Engine,
    Rounding,
    StateDtype,
    Stepper,
    check_followed,
    check_one_lr,
    check_rule_is_used,
    chosen_rule,
    group_rule,
    is_lazy,
    options_of,
    with_options,
)
from polyopt.frameworks.mindspore.optimizers import own_dialect
from polyopt_mindspore.backend import (
    BACKEND,
    backend_for,
    device,
    initialize,
)
from polyopt_mindspore.base import BaseOptimizer
from polyopt_mindspore.first_values import start_lazily
from polyopt_mindspore.groups import Groups, RuleGroups
from polyopt_mindspore.masters import fall_back_on_masters
from polyopt_mindspore.state import Binding, create_parameters, rules_by_state

_MASTER_KEYS = ("master_weights", "multi_precision")
# The keys of a group that are no options of its rule, unless the rule has such an option.
_NOT_OPTIONS = {"grad_centralization", "max_grad_norm", "rounding", *_MASTER_KEYS}


class Optimizer(BaseOptimizer):
    """A `mindspore.nn.Optimizer` that follows a polyopt rule.

    A parameter that is frozen, or whose gradient is None, is left as it is. No parameter is exempt
    from weight decay because of its name.

    Args:
        params: Parameters, or group dictionaries. A group may override any option of the rule, or
            have a "rule" of its own. Its "lr" may be a schedule, or None to follow the optimizer's.
        rule: A built-in rule's name, such as "soap", or any rule, such as `polyopt.SOAP(lr=1e-3)`.
        learning_rate: A number, list, tensor or schedule cell, in place of the rule's `lr`.
        loss_scale: Gradients are divided by it.
        max_grad_norm: After that division, clip the gradients by one L2 norm over all groups.
        master_weights: Keep float32 weights behind float16 and bfloat16 parameters.
        state_dtype: "float32", "bfloat16" or "int8". A group may have its own.
        rounding: "stochastic" or "nearest", for half-precision weights without master weights. By
            default they are rounded stochastically, or get master weights where that cannot run,
            as in a graph, and a loaded run goes on as it was saved.
        seed: Chooses the random bits of stochastic rounding.
        track_update_norm: Whether each step measures `update_norm`.
        engine: "auto", "fused", "triton", "foreach" or "eager". "foreach" runs a graph's
            operations one by one.
        threads: A limit on the threads of the fused engine.
        **options: Options of the rule, such as `weight_decay`.

    Raises:
        TypeError: The rule has no option of some name.
        ValueError: No rule has that name, a value is out of range, or the rule cannot keep its
            state as `state_dtype`.

    Examples:
        >>> import polyopt_mindspore
        >>> from mindspore import nn, ops
        >>> params = nn.Dense(4, 2).trainable_params()
        >>> optimizer = polyopt_mindspore.Optimizer(params, "lion", learning_rate=1e-4)
        >>> optimizer(tuple(ops.ones_like(param) for param in params))
        True
    """

    def __init__(
        self,
        params: Iterable[Array] | Iterable[Mapping[str, Any]],
        rule: Rule | str,
        *,
        learning_rate: Any = None,
        loss_scale: float = 1.0,
        max_grad_norm: float | None = None,
        master_weights: bool = False,
        state_dtype: StateDtype = "float32",
        rounding: Rounding | None = None,
        seed: int = 0,
        track_update_norm: bool = False,
        engine: Engine = "auto",
        threads: int | None = None,
        **options: Any,
    ) -> None:
        backend = backend_for(engine)
        stepper = Stepper(backend, engine, threads, max_grad_norm, master_weights=master_weights)
        stepper.ask_precision(state_dtype, rounding, seed)
        check_one_lr(learning_rate, options)
        rule = chosen_rule(rule, options)
        if _is_number(learning_rate):
            rule = with_options(rule, {"lr": learning_rate})
        if learning_rate is None or _is_number(learning_rate):
            learning_rate = rule.lr

        items: list[Any] = list(params)
        has_groups = bool(items) and isinstance(items[0], Mapping)
        declared, order = [{"params": items}], []
        if has_groups:
            declared = [each for each in items if "order_params" not in each]
            order = [each for each in items if "order_params" in each]
        check_rule_is_used(rule, declared)
        rules, natives = [], []
        for index, group in enumerate(declared):
            rules.append(_rule_of(group, rule, master_weights))
            natives.append(_native_group(index, group, rules[-1], learning_rate))
        nn.Optimizer.__init__(
            self, learning_rate, natives + order if has_groups else items, loss_scale=loss_scale
        )

        group_params = [each["params"] for each in natives]
        groups = RuleGroups(self, group_params, rules, [is_lazy(each) for each in declared])
        for resolved in groups.resolved:
            lr = natives[resolved.index].get("lr", learning_rate)
            if _is_number(lr):
                resolved.lr.assign(float(lr))  # MindSpore has kept only float32's digits.
        state_of = {id(state.param): state for state in groups.states}
        states = [[state_of[id(param)] for param in each] for each in group_params]
        stepper.set_precision(zip(declared, states, strict=True), attrgetter("requires_grad"))
        self._attach(new_binding(stepper, groups, own_dialect(groups.declared_rules())))
        self.track_update_norm = track_update_norm


def _is_number(lr: Any) -> bool:
    return isinstance(lr, int | float | np.floating)


def _rule_of(group: Mapping[str, Any], default: Rule, master_weights: bool) -> Rule:
    """Return the rule of a group dictionary, with the group's options."""
    options = options_of(group_rule(default, {"rule": group.get("rule", default)})).keys()
    check_followed(group, {*options, *(_MASTER_KEYS if master_weights else ())})
    ignored = _NOT_OPTIONS - options
    if not _is_number(group.get("lr")):
        ignored.add("lr")
    return group_rule(default, group, ignored)


def _native_group(
    index: int, group: Mapping[str, Any], rule: Rule, learning_rate: Any
) -> dict[str, Any]:
    """Return a group dictionary with only the keys that `nn.Optimizer` takes."""
    lr, takes_rules_lr = group.get("lr"), "rule" in group and "lr" not in group
    if takes_rules_lr and not _is_number(learning_rate):
        raise ValueError(
            f"Group {index} has its own rule, and the optimizer has a schedule. Give the "
            "group an 'lr': a constant, a schedule, or None to follow the optimizer's."
        )
    native = {
        "params": list(group["params"]),
        "lr": rule.lr if takes_rules_lr or _is_number(lr) else lr,
        "grad_centralization": group.get("grad_centralization"),
    }
    return {key: value for key, value in native.items() if value is not None}


def new_binding(stepper: Stepper, groups: Groups, dialect: Dialect | None) -> Binding:
    """Create the Parameters of the state under a class's keys, and fill them with first values."""
    binding = Binding(stepper, groups, dialect, create_parameters(groups, dialect))
    lacks_kernels = device() != HOST and stepper.backend is BACKEND
    in_graph_mode = mindspore.get_context("mode") == mindspore.GRAPH_MODE
    if (lacks_kernels or in_graph_mode) and not binding.is_compact:
        fall_back_on_masters(binding)
    current = groups.current()
    for state, rule in rules_by_state(current).items():
        # A checkpoint saved now should hold first values. The first step makes them again, since
        # weights may be loaded in between.
        if state.param.has_init and not state.precision.is_compact:
            start_lazily(state, rule)
        else:
            initialize(state.param)
            stepper.prepare_state(state, rule)
        state.started = False
    binding.publish(current)
    return binding
