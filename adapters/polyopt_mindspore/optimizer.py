"""Any rule as a MindSpore optimizer."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from mindspore import Parameter, ParameterTuple, Tensor, nn

from polyopt.adapter.record import KEY
from polyopt.dialects.dialect import Dialect, native_for
from polyopt.dialects.mindspore import DIALECTS
from polyopt.dtypes import working_dtype
from polyopt.engines.dispatch import Engine
from polyopt.optimizer import Stepper, group_rule, is_lazy
from polyopt.rule import Array, Rule, differences, with_options
from polyopt.state import Spec
from polyopt_mindspore.backend import BACKEND
from polyopt_mindspore.base import Fused
from polyopt_mindspore.binding import MASTER_PREFIX, Binding, key_of, layout_of
from polyopt_mindspore.groups import RuleGroups

# Our entry's length must not depend on options or groups, or a checkpoint would not load.
_RECORD_BYTES = 32768
_RECORD_BYTES_EACH = 32


def _is_number(rate: Any) -> bool:
    return isinstance(rate, int | float | np.floating)


def _dialect_for(rules: Sequence[Rule]) -> Dialect | None:
    """The `nn` classes vary only the rate and the decay between groups."""
    varying = {name for rule in rules for name in differences(rule, rules[0])}
    uniform = varying <= {"weight_decay"}
    return native_for(
        {name: each for name, each in DIALECTS.items() if uniform or "." in name}, *rules
    )


class Optimizer(Fused):
    """A `mindspore.nn.Optimizer` that follows a polyopt rule.

    `learning_rate`, in any of MindSpore's forms, takes the place of the rule's `lr`. A group may
    override any option or carry a "rule" of its own. Its "lr" may be a schedule too, or None to
    follow the optimizer's. No parameter is exempt from decay because of its name.
    """

    _skips_missing_gradients = True

    def __init__(
        self,
        params: Iterable[Array] | Iterable[Mapping[str, Any]],
        rule: Rule,
        *,
        learning_rate: Any = None,
        master_weights: bool = False,
        engine: Engine = "auto",
        threads: int | None = None,
    ) -> None:
        stepper, rule = Stepper(BACKEND, engine, threads), group_rule(rule, {})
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
        rules, natives, constants = [], [], []
        for number, group in enumerate(groups):
            rate = group.get("lr")
            skipped = (
                ("grad_centralization",) if _is_number(rate) else ("grad_centralization", "lr")
            )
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
        nn.Optimizer.__init__(self, learning_rate, natives + order if grouped else items)

        resolved = RuleGroups(
            self, [each["params"] for each in natives], rules, list(map(is_lazy, groups))
        )
        for part in resolved.parts:
            if _is_number(constants[part.group]):
                part.rate.assign(constants[part.group])
        stepper.master_weights = master_weights
        self._attach(resolved, self._make_state(stepper, resolved))

    def _make_state(self, stepper: Stepper, groups: RuleGroups) -> Binding:
        batches = groups.batches()
        dialect = _dialect_for([batch.rule for batch in batches])
        pairs = [(slot, batch.rule) for batch in batches for slot in batch.slots]
        specs = {
            key_of(each, slot): each.spec
            for slot, rule in pairs
            for each in layout_of(slot, rule, dialect).fields
        }
        for slot, _ in pairs:
            spec = BACKEND.spec(slot.param)
            if stepper.master_weights and working_dtype(spec.dtype) != spec.dtype:
                specs[MASTER_PREFIX + slot.name] = Spec(spec.shape, "float32")
        labels = sum(len(json.dumps(slot.name)) + _RECORD_BYTES_EACH for slot, _ in pairs)
        specs[KEY] = Spec((_RECORD_BYTES + labels,), "uint8")
        specs.pop("global_step", None)
        made = {
            key: Parameter(Tensor.from_numpy(np.zeros(*spec)), name=key, requires_grad=False)
            for key, spec in specs.items()
        }
        self.state = ParameterTuple(made.values())
        binding = Binding(
            stepper, groups, dialect, made | {"global_step": self.global_step}, made[KEY]
        )
        for slot, rule in pairs:
            # A checkpoint saved now should hold first values. The first step makes them again,
            # since weights may be loaded in between.
            stepper.prepare_state(slot, rule)
            slot.started = False
        binding.settle()
        return binding
