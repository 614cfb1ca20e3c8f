"""What `Optimizer` and the drop-ins share."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar, cast

import paddle

from polyopt import Rule
from polyopt.adapter import Array, Controls, ParamGroup, Stepper, around_step, listing
from polyopt_paddle import flex, private, saving
from polyopt_paddle.accumulator_views import AccumulatorsByKind, MasterWeights
from polyopt_paddle.accumulators import Accumulators
from polyopt_paddle.groups import Groups
from polyopt_paddle.parts import Parts
from polyopt_paddle.slices import Slices

F = TypeVar("F", bound=Callable[..., Any])
Pairs = list[tuple[Array, Array]]


def gradients(params: list[Array]) -> list[Array]:
    """Return None for a parameter that is frozen or has no gradient."""
    grads: list[Array] = private.all_grads(params)
    for at, param in enumerate(params):
        main = getattr(param, "main_grad", None)  # Distributed training accumulates there.
        if main is not None and not param.stop_gradient:
            grads[at] = main
    return grads


def _clipped(clip: Any, pairs: Pairs) -> Pairs:
    sparse = []
    if isinstance(clip, paddle.nn.ClipGradByValue):  # Its kernel fails on SelectedRows.
        sparse = [
            (param, private.merge_rows(grad))
            for param, grad in pairs
            if grad.is_selected_rows() and getattr(param, "need_clip", True)
        ]
        for _, grad in sparse:
            private.row_values(grad).clip_(clip.min, clip.max)
        pairs = [(param, grad) for param, grad in pairs if not grad.is_selected_rows()]
    return [*sparse, *clip(pairs)]


def untraced(method: F) -> F:
    """Make `jit.to_static` call a method as it is, instead of following its code."""
    plain = functools.wraps(method)(private.no_eval_frame(method))
    private.break_graph_at(plain)
    return cast(F, paddle.jit.not_to_static(plain))


def refuse_strangers(names: list[str]) -> None:
    if names:
        raise ValueError(
            f"{listing(names)} is not among this optimizer's parameters. Build it with every "
            "parameter that it is to train."
        )


class Fused(Controls, paddle.optimizer.Optimizer):  # type: ignore[misc]
    """In dynamic mode, steps with polyopt's engines and keeps its state in slots."""

    _groups: Groups
    _records_rules = False
    _is_native = False  # whether a drop-in has left its work to the native class

    def _attach(self, stepper: Stepper, groups: Groups) -> None:
        self._stepper, self._groups = stepper, groups
        self._static = not paddle.in_dynamic_mode()
        self._state, self._parts = Accumulators(stepper, groups), Parts()
        self._kept_masters = bool(private.multi_precision(self))
        if not self._static:
            self.__dict__[private.accumulators.name] = AccumulatorsByKind(self._state)
            self.__dict__[private.master_weights.name] = MasterWeights(self._state)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if "_state" not in state:  # Earlier versions pickled fewer attributes.
            self._attach(self._stepper, self._groups)

    def __setattr__(self, name: str, value: Any) -> None:
        """Notice what wrappers and scripts assign to Paddle's attributes."""
        replaces_groups = name == private.param_groups.name and "_parts" in vars(self)
        if replaces_groups and not (value and isinstance(value[0], dict)):
            self._take_plain_list(value)
        if name == private.STAGE_3_MARK:
            groups = self._groups
            groups.slices = Slices(x for group in groups.dictionaries for x in group["params"])
        view = vars(self).get(name)
        if not isinstance(view, AccumulatorsByKind | MasterWeights):
            super().__setattr__(name, value)
        elif value is not view:
            given = dict(value)
            if not (given and isinstance(view, AccumulatorsByKind)):
                view.clear()
            view.update(given)

    def _take_plain_list(self, params: list[Array]) -> None:
        """Sharding gives the optimizer a plain list of the tensors that this rank steps."""
        if not self._static:
            before = [each for group in self._groups.dictionaries for each in group["params"]]
            self._parts.reassign(before, params)

    def _check_mode(self, static: bool) -> None:
        """Slots and a program's variables know nothing of each other, so only one may be used."""
        if self._static != static or paddle.in_dynamic_mode() == static:
            raise RuntimeError(
                "An optimizer built in dynamic mode steps in dynamic mode: under "
                "jit.to_static(full_graph=True), convert the model and leave the step outside. "
                "One built after paddle.enable_static() takes minimize(loss), and its state is "
                "saved with paddle.static.save."
            )

    def _current(self) -> tuple[Stepper, Groups]:
        self._check_mode(static=False)
        with self._stepper.lock:
            self._batches()
            self._state.follow()
        return self._stepper, self._groups

    def _batches(self) -> list[ParamGroup]:
        with self._stepper.lock:
            self._follow_precision()
            batches = self._groups.batches()
            self._groups.follow_precision()
            return batches

    def _follow_precision(self) -> None:
        """`amp.decorate` turns master weights on through Paddle's flag, and a load through ours."""
        stepper, flag = self._stepper, bool(private.multi_precision(self))
        if flag != self._kept_masters:
            stepper.master_weights = flag
        elif flag != stepper.master_weights:
            private.multi_precision.set(self, stepper.master_weights)
        self._kept_masters = stepper.master_weights

    def _merged_batches(self) -> list[ParamGroup]:
        self._follow_precision()
        batches = self._groups.merged_batches()
        self._groups.follow_precision(stepping=True)
        if paddle.distributed.is_initialized():
            self._parts.check(self._groups, batches, self.max_grad_norm, self._groups.merges)
        if self._state.is_shown:
            self._state.follow(stepping=True)
        return batches

    def _declared_rules(self) -> list[Rule]:
        return self._groups.declared_rules()

    def _set_options(self, changes: Mapping[int, Rule], names: Iterable[str]) -> None:
        if self._static:
            raise RuntimeError(
                "A static program's options are fixed. Pass them to the constructor, and change "
                "the rate with a scheduler."
            )
        self._state.follow()
        self._groups.change(changes, names)

    def _set_max_grad_norm(self, value: float | None) -> None:
        if self._static:
            raise RuntimeError(
                "A static program's max_grad_norm is fixed. Pass it to polyopt_paddle.Optimizer."
            )
        super()._set_max_grad_norm(value)

    def _update(self, batches: list[ParamGroup], grads: Sequence[list[Array]]) -> None:
        overflowed = private.get_auxiliary(self, "found_inf")  # That is how GradScaler skips.
        if isinstance(overflowed, paddle.Tensor):
            # As in the native class, the scaler reads the answer back instead of waiting again.
            overflowed = bool(overflowed)
            private.set_auxiliary(self, "found_inf", overflowed)
        if overflowed:
            return
        if clips := self._groups.clips():
            found = {
                id(slot.param): grad
                for batch, given in zip(batches, grads, strict=True)
                for slot, grad in zip(batch.parameters, given, strict=True)
                if grad is not None
            }
            with self._stepper.backend.stepping():
                for clip, slots in clips:
                    pairs = [(s.param, found[id(s.param)]) for s in slots if id(s.param) in found]
                    found |= {id(param): grad for param, grad in _clipped(clip, pairs)}
            grads = [[found.get(id(slot.param)) for slot in batch.parameters] for batch in batches]
        self._stepper.step(zip(batches, grads, strict=True))

    @untraced
    def step(self) -> None:
        """Take one step with the parameters' gradients."""
        self._check_mode(static=False)
        with self._stepper.lock, around_step(self._stepper, self._has_gradients):
            batches = self._merged_batches()
            try:
                self._update(batches, list(map(gradients, self._groups.merged_params)))
            finally:
                self._state.renew()

    def _has_gradients(self) -> bool:
        groups = self._groups.dictionaries
        return any(x is not None for group in groups for x in gradients(list(group["params"])))

    @untraced
    def minimize(
        self,
        loss: Array,
        startup_program: Any = None,
        parameters: Any = None,
        no_grad_set: Any = None,
    ) -> Any:
        """Step with the gradients that `loss.backward()` left, or add the step to a program."""
        self._check_mode(self._static)
        if self._static:
            return super().minimize(loss, startup_program, parameters, no_grad_set)
        params = list(parameters or (p for g in self._groups.dictionaries for p in g["params"]))
        left_out = {getattr(each, "name", each) for each in no_grad_set or ()}
        pairs = [
            (param, grad)
            for param, grad in zip(params, gradients(params), strict=True)
            if grad is not None and not (left_out and param.name in left_out)
        ]
        return self.apply_gradients(pairs), pairs

    def apply_gradients(self, params_grads: Pairs) -> Any:
        """Take one step with these pairs of parameter and gradient."""
        self._check_mode(self._static)
        if self._static:
            return super().apply_gradients(params_grads)
        with around_step(self._stepper, lambda: bool(params_grads)):
            try:
                self._apply_pairs(params_grads)
            finally:
                with self._stepper.lock:
                    self._state.renew()
        return []

    def _apply_pairs(self, params_grads: Pairs) -> None:
        given = {id(param): grad for param, grad in params_grads}
        with self._stepper.lock:
            batches = self._merged_batches()
            grads = [
                [given.pop(id(slot.param), None) for slot in each.parameters] for each in batches
            ]
            refuse_strangers([param.name for param, _ in params_grads if id(param) in given])
            self._update(batches, grads)

    def _apply_optimize(
        self, loss: Any, startup_program: Any, params_grads: Any, param_group_idx: int = 0
    ) -> Any:
        if self._static:
            return super()._apply_optimize(loss, startup_program, params_grads, param_group_idx)
        grouped = isinstance(params_grads, dict)
        return self.apply_gradients(params_grads["params"] if grouped else params_grads)

    def _create_optimization_pass(self, *arguments: Any, **keywords: Any) -> Any:
        self._check_mode(static=True)  # It would run a native kernel on state of its own.
        return super()._create_optimization_pass(*arguments, **keywords)

    def _create_accumulators(self, block: Any, parameters: Any) -> None:
        """Make the state that a loader is about to fill in place."""
        if self._static:
            super()._create_accumulators(block, parameters)
            return
        with self._stepper.lock:
            self._current()
            self._groups.follow_precision(stepping=True)
            self._state.create(parameters["params"] if isinstance(parameters, dict) else parameters)

    def eval(self) -> None:
        """Put the evaluation weights into the model, for a rule that keeps two sets."""
        with self._stepper.lock:
            self._state.follow()
            super().eval()
            self._state.renew(switched=True)

    def train(self) -> None:
        """Put the training weights back after `eval`."""
        with self._stepper.lock:
            self._state.follow()
            super().train()
            self._state.renew(switched=True)

    def state_dict(self) -> dict[str, Any]:
        """Return the state in Paddle's layout. The next step follows what is written into it."""
        with self._stepper.lock:
            self._current()
            return saving.save(self._state, self._records_rules)

    def sharded_state_dict(self, model_sharded_state_dict: Mapping[str, Any]) -> dict[str, Any]:
        """Return the state for a flex checkpoint, to be saved or to be loaded in place."""
        with self._stepper.lock:
            self._current()
            self._groups.follow_precision(stepping=True)
            return flex.sharded_state_dict(
                self._state, model_sharded_state_dict, self._records_rules
            )

    def set_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load our state or the native class's. If anything does not fit, nothing is changed."""
        self._check_mode(static=False)
        with self._stepper.lock:
            self._batches()
            saving.load(self._state, state_dict)
            self._follow_precision()

    load_state_dict = set_state_dict
