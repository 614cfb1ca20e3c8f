"""Any rule as a Paddle optimizer."""

from collections.abc import Iterable, Mapping
from typing import Any

import paddle
from paddle.optimizer.lr import LRScheduler

from polyopt import Rule
from polyopt.adapter import (
    Array,
    Engine,
    Rounding,
    StateDtype,
    Stepper,
    check_one_lr,
    check_rule_is_used,
    chosen_rule,
    is_sequence,
    with_options,
)
from polyopt_paddle import private
from polyopt_paddle.backend import BACKEND
from polyopt_paddle.base import BaseOptimizer, Pairs, _refuse_unknown
from polyopt_paddle.graph import ProgramStep
from polyopt_paddle.namespace import TENSORS
from polyopt_paddle.operators import OperatorChoice
from polyopt_paddle.peers import GroupPeers
from polyopt_paddle.rule_groups import RuleGroups


def _listed(items: Any) -> list[Any]:
    if isinstance(items, set):
        raise TypeError("Parameters must come in a fixed order. Pass a list, not a set.")
    return [items] if isinstance(items, TENSORS) else list(items)


def _group(group: Mapping[str, Any]) -> dict[str, Any]:
    if "params" not in group:
        raise ValueError(f"Every group needs 'params', but one has only {list(group)}.")
    own = {**group, "params": _listed(group["params"])}
    if is_sequence(own.get("transposed")):
        own["transposed"] = list(own["transposed"])
    return own


def _declared(parameters: Any) -> list[Any]:
    """Return a list of tensors, or of groups that each have one."""
    if isinstance(parameters, (*TENSORS, Mapping)):
        raise TypeError("parameters must be a list of tensors or of groups. Wrap it in a list.")
    items = tensors = _listed(parameters)
    if all(isinstance(each, Mapping) for each in items):
        items = list(map(_group, items))
        tensors = [tensor for group in items for tensor in group["params"]]
    if not tensors:
        raise ValueError("parameters is empty. Pass at least one tensor.")
    for each in tensors:
        if not isinstance(each, TENSORS):
            raise TypeError(
                f"parameters must hold tensors alone or groups alone, but has a "
                f"{type(each).__name__} where a tensor belongs."
            )
    return items


def _check_group(name: str, group: Any, holding: str) -> None:
    if group is None:
        return
    if not isinstance(group, private.GROUP):
        raise TypeError(f"{name} must be a group from paddle.distributed.new_group, not {group!r}.")
    if group.rank < 0 or not paddle.in_dynamic_mode():
        raise ValueError(
            f"{name} needs dynamic mode and must include this rank, but has the ranks "
            f"{group.ranks}. Pass the group of the ranks that hold {holding} of this model."
        )


class Optimizer(BaseOptimizer):
    """A `paddle.optimizer.Optimizer` that follows a polyopt rule.

    The state dict has the keys of the native class that implements the same update, if there is
    one. Its entry "polyopt" records the rules, as JSON text in a uint8 tensor.

    Args:
        parameters: Tensors, or groups of them. A group may override any option or carry a "rule" of
            its own; its "lr" is a constant learning rate, and its "learning_rate" a multiplier.
            Keys that are no option, such as "name", are kept for your own use. In a static graph,
            None stands for all of the program's parameters.
        rule: A built-in rule's name, such as "soap", or any rule, such as `polyopt.SOAP(lr=1e-3)`.
        learning_rate: A number or a scheduler, which takes the place of the rule's `lr`.
        model: Tells a rule that depends on a matrix's orientation which weights are stored as
            (in, out). By default, the layers that hold the parameters are looked up. A group's
            "transposed" (a boolean, or a list of them) overrides both.
        grad_clip: As on Paddle's classes, where it clips each group alone.
        max_grad_norm: Clips all groups by one norm, after any `grad_clip`.
        master_weights: Keeps float32 copies of half-precision parameters.
        state_dtype: "float32", "bfloat16" or "int8". A group may have its own.
        rounding: "stochastic" or "nearest", for half-precision weights without master weights. By
            default they are rounded stochastically, or get master weights where that cannot run,
            as in a static graph, and a loaded run keeps its form.
        seed: Chooses the random bits of stochastic rounding.
        track_update_norm: Whether each step measures `update_norm`.
        engine: "auto", or the name of the one engine to use.
        threads: The number of threads for fused kernels.
        process_group: The ranks whose parameters together are the model, where that was divided
            by other means than fleet's. Clipping and shared state then go by sums over them.
        replica_group: Data-parallel ranks, whose parameters and gradients are equal. They share out
            the matrices of a rule such as Muon, so they must step together. Each keeps all state.
        **options: Options of the rule, such as `weight_decay`.

    Raises:
        TypeError: The rule has no option of some name.
        ValueError: No rule has that name, a value is out of range, or the rule cannot keep its
            state as `state_dtype`.

    Examples:
        >>> import paddle, polyopt_paddle
        >>> model = paddle.nn.Linear(4, 2)
        >>> optimizer = polyopt_paddle.Optimizer(model.parameters(), "lion", learning_rate=1e-4)
        >>> model(paddle.ones([1, 4])).sum().backward()
        >>> optimizer.step()
        >>> optimizer.clear_grad()
    """

    _groups: RuleGroups

    def __init__(
        self,
        parameters: Iterable[Array] | Iterable[Mapping[str, Any]] | None,
        rule: Rule | str,
        *,
        learning_rate: float | LRScheduler | None = None,
        model: paddle.nn.Layer | None = None,
        grad_clip: Any = None,
        max_grad_norm: float | None = None,
        master_weights: bool = False,
        state_dtype: StateDtype = "float32",
        rounding: Rounding | None = None,
        seed: int = 0,
        track_update_norm: bool = False,
        engine: Engine = "auto",
        threads: int | None = None,
        process_group: Any = None,
        replica_group: Any = None,
        **options: Any,
    ) -> None:
        stepper = Stepper(BACKEND, engine, threads, max_grad_norm, master_weights=master_weights)
        check_one_lr(learning_rate, options)
        rule = chosen_rule(rule, options)
        stepper.ask_precision(state_dtype, rounding, seed)
        _check_group("process_group", process_group, "the other parts")
        if not isinstance(learning_rate, LRScheduler):
            rule = rule if learning_rate is None else with_options(rule, {"lr": learning_rate})
            learning_rate = rule.lr
        if engine == "auto":
            stepper.engine_choice.operator = OperatorChoice()
        if engine in ("fused", "triton") and not paddle.in_dynamic_mode():
            raise ValueError(
                f"engine={engine!r} needs dynamic mode: in a static graph the step is made of "
                "Paddle's own operations. Use engine='auto'."
            )
        declared = None if parameters is None else _declared(parameters)
        grouped = declared is not None and isinstance(declared[0], dict)
        groups = declared if declared and grouped else [{}]
        check_rule_is_used(rule, groups)
        if not paddle.in_dynamic_mode() and any(
            stepper.precision.of_group(x).is_random for x in groups
        ):
            raise ValueError(
                "state_dtype and rounding need dynamic mode: a static graph has no operation that "
                "reads a number's bits. Leave them out, or train in dynamic mode."
            )
        # The inherited handling of groups overwrites each parameter's own `ParamAttr`.
        flat = [each for g in declared or () for each in g["params"]] if grouped else declared
        super().__init__(learning_rate, flat, None, grad_clip)
        if not (paddle.in_dynamic_mode() or any("rounding" in group for group in groups)):
            stepper.fall_back_on_masters()
        private.multi_precision.set(self, stepper.master_weights)
        private.param_groups.set(self, declared if grouped else private.parameter_list(self))
        self._attach(RuleGroups(self, stepper, rule, model))
        self._shards.process_group, self.replica_group = process_group, replica_group
        self._current_groups()
        self._program_step: ProgramStep | None = None
        self.track_update_norm = track_update_norm

    @property
    def replica_group(self) -> Any:
        """The ranks with equal parameters and gradients, which share out the matrix products."""
        return getattr(self._stepper.replicas, "group", None)

    @replica_group.setter
    def replica_group(self, group: Any) -> None:
        _check_group("replica_group", group, "the other replicas")
        self._stepper.replicas = None if group is None else GroupPeers.of(group)

    def _add_param_group(self, param_group: dict[str, Any]) -> None:
        with self._stepper.lock:
            before = private.param_groups(self)
            groups = [*self._groups.dictionaries, _group(param_group)]
            private.param_groups.set(self, groups)
            try:
                self._groups.refresh()
            except (TypeError, ValueError):
                self.__dict__[private.param_groups.name] = before
                raise
            private.parameter_list.set(self, self._groups.params)

    def apply_gradients(self, params_grads: Pairs) -> Any:
        """Take one step with these pairs of parameter and gradient, or add it to a program."""
        if not self._static:
            return super().apply_gradients(params_grads)
        self._check_mode(static=True)
        if not private.in_pir_mode():
            raise RuntimeError("A static graph needs Paddle's PIR. Unset FLAGS_enable_pir_api.")
        pairs = {
            param.name: (param, grad)
            for param, grad in params_grads
            if grad is not None and not param.stop_gradient
        }
        if private.param_groups(self) is None:
            private.param_groups.set(self, [param for param, _ in params_grads])
        groups = self._current_groups()
        self._shards.check_program(groups)
        names = {state.name for group in groups for state in group.parameters}
        _refuse_unknown([name for name in pairs if name not in names])
        block = paddle.static.default_main_program().global_block()
        last = block.ops[-1]
        self._program_step = ProgramStep(self._groups, pairs)
        operations = block.ops
        return operations[operations.index(last) + 1 :]

    def _apply_optimize(
        self, loss: Any, startup_program: Any, params_grads: Any, param_group_idx: int = 0
    ) -> Any:
        if not self._static:
            return super()._apply_optimize(loss, startup_program, params_grads)
        with paddle.static.program_guard(loss.block.program, startup_program):
            return self.apply_gradients(params_grads)

    @property
    def grad_norm(self) -> float | None:
        """The last step's norm before clipping, or None. A program keeps it in the global scope."""
        return super().grad_norm if self._program_step is None else self._program_step.grad_norm()

    def eval(self) -> None:
        """Put the evaluation weights into the model, for a rule that keeps two sets."""
        if self._program_step is None:
            super().eval()
        else:
            self._program_step.switch(evaluating=True)

    def train(self) -> None:
        """Put the training weights back after `eval`."""
        if self._program_step is None:
            super().train()
        else:
            self._program_step.switch(evaluating=False)
