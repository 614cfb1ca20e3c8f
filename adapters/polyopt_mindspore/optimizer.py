"""Any rule as a MindSpore optimizer."""

from collections.abc import Iterable, Mapping
from operator import attrgetter
from typing import Any

import mindspore
import numpy as np
from mindspore import ParameterTuple, nn

from polyopt import Rule
from polyopt.adapter import (
    HOST,
    KEY,
    Array,
    Engine,
    Rounding,
    Spec,
    StateDtype,
    Stepper,
    check_followed,
    check_rule_is_used,
    compact_specs,
    group_rule,
    is_lazy,
    is_shared,
    listing,
    options_of,
    trainable_spec,
    with_options,
)
from polyopt.frameworks.mindspore.layers import key_of
from polyopt.frameworks.mindspore.optimizers import STEP, own_dialect
from polyopt.frameworks.mindspore.state_dict import layout_of, record_size
from polyopt_mindspore import private
from polyopt_mindspore.backend import BACKEND, device
from polyopt_mindspore.base import Base
from polyopt_mindspore.binding import Binding, new_parameter
from polyopt_mindspore.gpu import backend_for
from polyopt_mindspore.groups import RuleGroups
from polyopt_mindspore.precision import fall_back_on_masters

_MASTERS = ("master_weights", "multi_precision")
_NO_OPTIONS = {"grad_centralization", "max_grad_norm", "rounding", *_MASTERS}


def _is_number(rate: Any) -> bool:
    return isinstance(rate, int | float | np.floating)


def _steps_with_operations(stepper: Stepper) -> bool:
    """Whether it is known already that steps will be a graph's operations, compiled or not."""
    lacks_kernels = device() != HOST and stepper.backend is BACKEND
    return lacks_kernels or bool(mindspore.get_context("mode") == mindspore.GRAPH_MODE)


class Optimizer(Base):
    """A `mindspore.nn.Optimizer` that follows a polyopt rule.

    `learning_rate`, in any of MindSpore's forms, takes the place of the rule's `lr`. A group may
    override any option or carry a "rule" of its own. Its "lr" may be a schedule too, or None to
    follow the optimizer's. Gradients are divided by `loss_scale`, and then clipped by one norm over
    all groups if there is a `max_grad_norm`. No parameter is exempt from decay because of its name.
    One that is frozen, or whose gradient is None, is left as it is.

    `state_dtype` is "float32", "bfloat16" or "int8", and a group may have its own. `rounding` is
    "stochastic" or "nearest", for half-precision weights without a master. By default they are
    rounded stochastically, or get masters where that cannot run, as in a graph, and a loaded run
    keeps its form. `seed` chooses the random bits.
    """

    def __init__(
        self,
        params: Iterable[Array] | Iterable[Mapping[str, Any]],
        rule: Rule,
        *,
        learning_rate: Any = None,
        loss_scale: float = 1.0,
        max_grad_norm: float | None = None,
        master_weights: bool = False,
        state_dtype: StateDtype = "float32",
        rounding: Rounding | None = None,
        seed: int = 0,
        engine: Engine = "auto",
        threads: int | None = None,
    ) -> None:
        stepper = Stepper(backend_for(engine), engine, threads, max_grad_norm)
        stepper.ask_precision(state_dtype, rounding, seed)
        rule = group_rule(rule, {})
        if learning_rate is None or _is_number(learning_rate):
            rule = rule if learning_rate is None else with_options(rule, {"lr": learning_rate})
            learning_rate = rule.lr
        items: list[Any] = list(params)
        grouped = bool(items) and isinstance(items[0], Mapping)
        groups = (
            [each for each in items if "order_params" not in each]
            if grouped
            else [{"params": items}]
        )
        check_rule_is_used(rule, groups)
        rules, natives = [], []
        constants: list[Any] = []
        for number, group in enumerate(groups):
            rate = group.get("lr")
            own = group_rule(rule, {"rule": group.get("rule", rule)})
            check_followed(group, {*options_of(own), *(_MASTERS if master_weights else ())})
            skipped = _NO_OPTIONS - options_of(own).keys()
            skipped |= set() if _is_number(rate) else {"lr"}
            rules.append(group_rule(rule, group, skipped))
            if "rule" in group and "lr" not in group and not _is_number(learning_rate):
                raise ValueError(
                    f"Group {number} has its own rule, and the optimizer has a schedule. Give the "
                    "group an 'lr': a constant, a schedule, or None to follow the optimizer's."
                )
            if _is_number(rate) or ("rule" in group and "lr" not in group):
                rate = rules[-1].lr
            native = {
                "params": list(group["params"]),
                "lr": rate,
                "grad_centralization": group.get("grad_centralization"),
            }
            natives.append({key: value for key, value in native.items() if value is not None})
            constants.append(learning_rate if rate is None else rate)
        order = [each for each in items if "order_params" in each] if grouped else []
        nn.Optimizer.__init__(
            self, learning_rate, natives + order if grouped else items, loss_scale=loss_scale
        )

        resolved = RuleGroups(
            self, [each["params"] for each in natives], rules, list(map(is_lazy, groups))
        )
        for part in resolved.parts:
            if _is_number(constants[part.group]):
                part.rate.assign(float(constants[part.group]))
        stepper.master_weights = master_weights
        slot_of = {id(slot.param): slot for slot in resolved.slots}
        members = [[slot_of[id(param)] for param in each["params"]] for each in natives]
        stepper.set_precision(zip(groups, members, strict=True), attrgetter("requires_grad"))
        self._attach(self._make_state(stepper, resolved))

    def _make_state(self, stepper: Stepper, groups: RuleGroups) -> Binding:
        batches, dialect = groups.batches(), own_dialect(groups.rules)
        pairs = [(slot, batch.rule) for batch in batches for slot in batch.parameters]
        layouts = {
            slot: layout_of(rule, dialect, trainable_spec(BACKEND, slot)) for slot, rule in pairs
        }
        compact = {slot: compact_specs(BACKEND, slot, rule) for slot, rule in pairs}
        specs = {
            key_of(f.entry, slot.name): compact[slot].get(next(iter(f.sources), ""), f.spec)
            for slot, each in layouts.items()
            for f in each.fields
        }
        labels = [(slot.name, each.state.scalars) for slot, each in layouts.items()]
        specs[KEY] = Spec((record_size(labels),), "uint8")
        specs.pop(STEP.key, None)
        if taken := specs.keys() & private.own_parameters(self).keys():
            raise ValueError(
                f"The optimizer needs the name {listing(sorted(taken))} for its state, but a "
                "parameter has it. Rename that parameter."
            )
        weights = {
            key_of(f.entry, slot.name): slot.param
            for slot, each in layouts.items()
            for f in each.fields
            if not is_shared(f.entry) and getattr(f.entry, "shape", "param") == "param"
        }
        made = {key: new_parameter(spec, key, weights.get(key)) for key, spec in specs.items()}
        self.state = ParameterTuple(made.values())
        binding = Binding(stepper, groups, dialect, made | {STEP.key: self.global_step})
        if not binding.is_compact and _steps_with_operations(stepper):
            fall_back_on_masters(binding)
        for slot, rule in pairs:
            # A checkpoint saved now should hold first values. The first step makes them again,
            # since weights may be loaded in between.
            stepper.prepare_state(slot, rule)
            slot.started = False
        binding.publish(batches)
        return binding
