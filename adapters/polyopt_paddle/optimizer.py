"""Any rule as a Paddle optimizer."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import paddle
from paddle.optimizer.lr import LRScheduler

from polyopt.adapter.record import KEY, write_record
from polyopt.compiler.traits import traits
from polyopt.engines.dispatch import Engine
from polyopt.optimizer import Stepper, group_rule
from polyopt.rule import Array, Rule, with_options
from polyopt.slot import Slot
from polyopt_paddle.backend import BACKEND
from polyopt_paddle.base import Fused
from polyopt_paddle.groups import RuleGroups
from polyopt_paddle.layers import model_tensors


class Optimizer(Fused):
    """A `paddle.optimizer.Optimizer` that follows a polyopt rule.

    `learning_rate`, a number or a scheduler, takes the place of the rule's `lr`. A group may
    override any option or carry a "rule" of its own; its "lr" is a constant rate, and its
    "learning_rate" a multiplier. A rule that depends on a matrix's orientation needs `model`, or
    each group's "transposed" (a boolean, or a list of them), to tell which weights are stored as (in, out).
    """

    def __init__(
        self,
        parameters: Iterable[Array] | Iterable[Mapping[str, Any]],
        rule: Rule,
        *,
        learning_rate: float | LRScheduler | None = None,
        model: paddle.nn.Layer | None = None,
        grad_clip: Any = None,
        master_weights: bool = False,
        engine: Engine = "auto",
        threads: int | None = None,
    ) -> None:
        stepper, rule = Stepper(BACKEND, engine, threads), group_rule(rule, {})
        if not isinstance(learning_rate, LRScheduler):
            rule = rule if learning_rate is None else with_options(rule, {"lr": learning_rate})
            learning_rate = rule.lr
        if isinstance(parameters, paddle.Tensor | Mapping):
            raise TypeError("parameters must be a list of tensors or of groups. Wrap it in a list.")
        items: list[Any] = [
            _with_list(each) if isinstance(each, Mapping) else each for each in parameters
        ]
        if not items:
            raise ValueError("parameters is empty. Pass at least one tensor.")
        self._multi_precision = master_weights
        super().__init__(learning_rate, items, None, grad_clip)
        groups = RuleGroups(self, rule)
        stored = (
            {id(each.tensor): each.transposed for each in model_tensors(model)}
            if model is not None
            else {}
        )
        seen: set[int] = set()
        for group, own, slots in zip(groups.dictionaries, groups.rules, groups.slots, strict=True):
            stated = group.get("transposed")
            flags = stated if isinstance(stated, list) else [stated] * len(slots)
            for slot, flag in zip(slots, flags, strict=True):
                if id(slot.param) in seen:
                    raise ValueError(f"Parameter {slot.name!r} is listed twice. List each once.")
                seen.add(id(slot.param))
                self._orient(slot, own, stored.get(id(slot.param)) if flag is None else flag)
        self._attach(stepper, groups)

    def _add_param_group(self, param_group: dict[str, Any]) -> None:
        # The inherited method would overwrite each parameter's own rate and regularizer.
        self._param_groups.append(param_group)

    @staticmethod
    def _orient(slot: Slot, rule: Rule, transposed: bool | None) -> None:
        spec = BACKEND.spec(slot.param)
        if len(spec.shape) != 2 or transposed is False or not traits(rule, spec).oriented:
            return
        if transposed is None:
            raise ValueError(
                f"{rule.name} depends on the orientation of parameter {slot.name!r}, and Paddle "
                "stores a Linear's weight as (in, out). Pass model=, or set 'transposed' in its group."
            )
        slot.transposed = True

    def state_dict(self) -> dict[str, Any]:
        """Return the state as the native class with the same mathematics would, if there is one.

        The entry "polyopt" records the rules as JSON text in a uint8 tensor.
        """
        pairs = self._named_slots()
        # Beside our entry, a native class insists on state for every parameter that it meets.
        complete = [
            (
                slot if slot.started or slot.param.stop_gradient else self._first_state(slot, rule),
                rule,
            )
            for slot, rule in pairs
        ]
        rows = [(slot.name, rule, slot.step, dict(slot.scalars)) for slot, rule in pairs]
        text = write_record(rows, self._stepper.evaluating).encode()
        return self._native_state(complete) | {KEY: paddle.to_tensor(np.frombuffer(text, np.uint8))}

    def _first_state(self, slot: Slot, rule: Rule) -> Slot:
        spare = replace(slot, arrays={})
        with BACKEND.stepping():
            self._stepper.prepare_state(spare, rule)
        return spare


def _with_list(group: Mapping[str, Any]) -> dict[str, Any]:
    params = group["params"]
    return {**group, "params": [params] if isinstance(params, paddle.Tensor) else list(params)}
