"""The step and the state dicts that `Optimizer` and the drop-ins share.

They differ from the native classes in these small ways:

- `minimize` also works with groups, and raises for a parameter that is not the optimizer's.
- Sparse gradients work in every class, with weight decay too. `lazy_mode` costs time in proportion
  to the rows seen.
- Half precision works on the CPU too. Beta powers are never half precision, and with master weights
  ASGD and Rprop keep float32 state. A native class that has half precision for these refuses our
  state dict.
- Master weights follow a model that is cast, and one that is reloaded unless an operator steps it.
- A drop-in warns of an option that Paddle does not read from a group. Regularizers other than
  `L1Decay` and `L2Decay` raise, and so does a parameter that is listed twice.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar, cast

import paddle
from typing_extensions import Self

from polyopt import Rule
from polyopt.adapter import (
    KEY,
    Array,
    Controls,
    ParamGroup,
    Stepper,
    around_step,
    deep_copy_optimizer,
    ignores_shapes,
    listing,
)
from polyopt.frameworks.paddle.state_dict import decode_metadata
from polyopt_paddle import private
from polyopt_paddle.accumulators import Accumulators, MasterWeights
from polyopt_paddle.engines import V1, V2
from polyopt_paddle.flex import save_sharded_state
from polyopt_paddle.groups import Groups
from polyopt_paddle.pickles import pickled_state, restore_pickled
from polyopt_paddle.shards import Shards
from polyopt_paddle.state import ExposedState, to_numpy
from polyopt_paddle.state_dict import load_state, save_state

F = TypeVar("F", bound=Callable[..., Any])
Pairs = list[tuple[Array, Array]]


def gradients(params: list[Array]) -> list[Array]:
    """Return each parameter's gradient, or None if it is frozen or has none."""
    grads: list[Array] = private.all_grads(params)
    for at, param in enumerate(params):
        main = getattr(param, "main_grad", None)  # Distributed training accumulates there.
        if main is not None and not param.stop_gradient:
            grads[at] = main
    return grads


def _clipped(clip: Any, pairs: Pairs) -> Pairs:
    """Apply one of Paddle's `ClipGradBy` objects."""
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


def _refuse_unknown(names: list[str]) -> None:
    if names:
        raise ValueError(
            f"{listing(names)} is not among this optimizer's parameters. Build it with every "
            "parameter that it is to train."
        )


def _unless_native(ours: F) -> F:
    """Call the native class's method instead, once a drop-in has left its work to that class."""

    @functools.wraps(ours)
    def method(self: "BaseOptimizer", *arguments: Any, **keywords: Any) -> Any:
        if self._is_native:
            return getattr(super(BaseOptimizer, self), ours.__name__)(*arguments, **keywords)
        return ours(self, *arguments, **keywords)

    return cast(F, method)


class BaseOptimizer(Controls, paddle.optimizer.Optimizer):  # type: ignore[misc]
    """In dynamic mode, it steps with polyopt's engines and keeps its state in `ParamState`s."""

    _groups: Groups
    _is_native = False  # whether a drop-in has left its work to the native class

    def _attach(self, groups: Groups, static: bool | None = None) -> None:
        """Finish the construction, once Paddle's own attributes are set.

        A copy passes `static`, since it keeps the mode in which its original was built.
        """
        self._stepper, self._groups = groups.stepper, groups
        self._static = not paddle.in_dynamic_mode() if static is None else static
        self._state, self._shards = ExposedState(groups), Shards(groups)
        self._multi_precision_seen = bool(private.multi_precision(self))
        if not self._static:
            self.__dict__[private.accumulators.name] = Accumulators(self._state)
            self.__dict__[private.master_weights.name] = MasterWeights(self._state)

    def __getstate__(self) -> dict[str, Any]:
        return pickled_state(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        restore_pickled(self, state)

    def __copy__(self) -> Self:
        """A shallow copy shares the run, step counts included."""
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return deep_copy_optimizer(self, self._stepper, memo)

    def __setattr__(self, name: str, value: Any) -> None:
        """Notice what wrappers and scripts assign to Paddle's attributes."""
        replaces_groups = name == private.param_groups.name and "_shards" in vars(self)
        if replaces_groups and not (value and isinstance(value[0], dict)):
            self._take_plain_list(value)
        if name == private.STAGE_3_MARK:
            self._shards.follow_stage_3(value.__self__)
        if name == "sharded_state_dict" and self._groups.slices:
            return  # Stage 3's own knows only Adam's keys, and misplaces a Momentum's velocity.
        view = vars(self).get(name)
        if not isinstance(view, Accumulators | MasterWeights):
            super().__setattr__(name, value)
        elif value is not view:
            given = dict(value)
            if not (given and isinstance(view, Accumulators)):
                view.clear()
            view.update(given)

    def _take_plain_list(self, params: list[Array]) -> None:
        """Sharding gives the optimizer a plain list of the tensors that this rank steps."""
        stepped = params
        if not self._static:
            # Only a drop-in has the native class's state for the buffers of tensor fusion.
            is_plain = not self._stepper.has_own_precision
            wants_buffers = is_plain and ignores_shapes(self._groups.rule(0))
            stepped = self._shards.reassign(params, wants_buffers)
        self._groups.follow_list(params, stepped)
        # The wrappers of V1 and V2 would drop the entry "polyopt", or raise at the sight of it.
        if self._stepper.has_own_precision and isinstance(self._shards.engine, V1 | V2):
            wrapper = self._shards.engine.wrapper
            wrapper.sharded_state_dict = self.sharded_state_dict
            wrapper.set_state_dict = self._load_under_wrapper

    def _load_under_wrapper(self, state_dict: dict[str, Any]) -> None:
        """Load this rank's own state dict whole. The wrapper picks its share from any other."""
        names, wrapper = {each.name for each in self._groups.params}, self._shards.engine.wrapper
        entry = state_dict.get(KEY)
        if entry is not None and decode_metadata(to_numpy(entry).tobytes()).rules.keys() == names:
            self.set_state_dict(state_dict)
        else:
            type(wrapper).set_state_dict(wrapper, state_dict)

    def _check_mode(self, static: bool) -> None:
        """Dynamic state and a program's variables know nothing of each other. Allow only one."""
        if self._static != static or paddle.in_dynamic_mode() == static:
            raise RuntimeError(
                "An optimizer built in dynamic mode steps in dynamic mode: under "
                "jit.to_static(full_graph=True), convert the model and leave the step outside. "
                "One built after paddle.enable_static() takes minimize(loss), and its state is "
                "saved with paddle.static.save."
            )

    def _current(self) -> tuple[Stepper, Groups]:
        """Return the stepper and the groups, with all edits to options and state taken over."""
        self._check_mode(static=False)
        with self._stepper.lock:
            self._shards.place(self._current_groups())
            self._state.read_back()
        return self._stepper, self._groups

    def _current_groups(self) -> list[ParamGroup]:
        with self._stepper.lock:
            self._sync_multi_precision()
            groups = self._groups.subgroups()
            self._groups.follow_precision()
            return list(groups)

    def _sync_multi_precision(self) -> None:
        """`amp.decorate` turns master weights on through Paddle's flag, and a load through ours."""
        stepper, flag = self._stepper, bool(private.multi_precision(self))
        if flag != self._multi_precision_seen:
            stepper.master_weights = self._multi_precision_seen = flag
        elif flag != stepper.master_weights:
            private.multi_precision.set(self, stepper.master_weights)
            self._multi_precision_seen = stepper.master_weights

    def _groups_for_step(self) -> list[ParamGroup]:
        """Follow whatever the script has changed since the last step, and return what to step."""
        self._sync_multi_precision()
        groups = self._groups.merged()
        self._groups.follow_precision(stepping=True)
        if paddle.distributed.is_initialized():
            self._shards.prepare_step(groups)
        if self._state.is_exposed:
            self._state.read_back(stepping=True)
        return groups

    def _declared_rules(self) -> list[Rule]:
        return self._groups.declared_rules()

    def _set_options(self, changes: Mapping[int, Rule], names: Iterable[str]) -> None:
        if self._static:
            raise RuntimeError(
                "A static program's options are fixed. Pass them to the constructor, and change "
                "the learning rate with a scheduler."
            )
        self._state.read_back()
        self._groups.set_options(changes, names)

    def _set_max_grad_norm(self, value: float | None) -> None:
        if self._static:
            raise RuntimeError(
                "A static program's max_grad_norm is fixed. Pass it to polyopt_paddle.Optimizer."
            )
        super()._set_max_grad_norm(value)

    def _check_update_norm(self) -> None:
        if self._static:
            raise RuntimeError("A static program has no track_update_norm. Train in dynamic mode.")

    def _update(self, groups: list[ParamGroup], grads: Sequence[list[Array]]) -> None:
        overflowed = private.get_auxiliary(self, "found_inf")  # That is how GradScaler skips.
        if isinstance(overflowed, paddle.Tensor):
            # As in the native class, the scaler reads the answer back instead of waiting again.
            overflowed = bool(overflowed)
            private.set_auxiliary(self, "found_inf", overflowed)
        if overflowed:
            return
        if clips := self._groups.clips():
            found = {
                id(state.param): grad
                for group, given in zip(groups, grads, strict=True)
                for state, grad in zip(group.parameters, given, strict=True)
                if grad is not None
            }
            with self._stepper.backend.stepping():
                for clip, states in clips:
                    pairs = [(s.param, found[id(s.param)]) for s in states if id(s.param) in found]
                    found |= {id(param): grad for param, grad in _clipped(clip, pairs)}
            grads = [[found.get(id(state.param)) for state in group.parameters] for group in groups]
        step = self._stepper.step if self._stepper.ranks is None else self._shards.step
        step(list(zip(groups, grads, strict=True)))

    @untraced
    @_unless_native
    def step(self) -> None:
        """Take one step with the parameters' gradients."""
        self._check_mode(static=False)
        with self._stepper.lock, self._around_step(self._has_gradients):
            groups = self._groups_for_step()
            try:
                self._update(groups, list(map(gradients, self._groups.merged_params)))
            finally:
                if self._state.is_exposed or self._state.held:
                    self._state.rewrite_copies()

    def _around_step(self, has_gradients: Callable[[], bool]) -> Any:
        if self._stepper.steps_in_backward:
            return around_step(self._stepper, has_gradients)
        return contextlib.nullcontext()

    def _has_gradients(self) -> bool:
        return any(grad is not None for grad in gradients(self._groups.params))

    @untraced
    @_unless_native
    def minimize(
        self,
        loss: Array,
        startup_program: Any = None,
        parameters: Any = None,
        no_grad_set: Any = None,
    ) -> Any:
        """Step with the gradients that `loss.backward()` left, or add the step to a program.

        Args:
            loss: The loss. Only a static graph reads it.
            startup_program: In a static graph, the program that initializes the state.
            parameters: The parameters to step, if not all.
            no_grad_set: Parameters to leave out, or their names.
        """
        self._check_mode(self._static)
        if self._static:
            return super().minimize(loss, startup_program, parameters, no_grad_set)
        params = list(parameters or self._groups.params)
        left_out = {getattr(each, "name", each) for each in no_grad_set or ()}
        pairs = [
            (param, grad)
            for param, grad in zip(params, gradients(params), strict=True)
            if grad is not None and not (left_out and param.name in left_out)
        ]
        return self.apply_gradients(pairs), pairs

    @_unless_native
    def apply_gradients(self, params_grads: Pairs) -> Any:
        """Take one step with these pairs of parameter and gradient."""
        self._check_mode(self._static)
        if self._static:
            return super().apply_gradients(params_grads)
        with self._around_step(lambda: bool(params_grads)):
            try:
                self._apply_pairs(params_grads)
            finally:
                with self._stepper.lock:
                    self._state.rewrite_copies()
        return []

    def _apply_pairs(self, params_grads: Pairs) -> None:
        if params_grads and id(params_grads[0][0]) in self._shards.buffers:
            params = self._groups.params  # Their gradients are views of the buffers' own.
            params_grads = list(zip(params, gradients(params), strict=True))
        given = {id(param): grad for param, grad in params_grads}
        with self._stepper.lock:
            groups = self._groups_for_step()
            grads = [
                [given.pop(id(state.param), None) for state in each.parameters] for each in groups
            ]
            _refuse_unknown([param.name for param, _ in params_grads if id(param) in given])
            self._update(groups, grads)

    @_unless_native
    def _apply_optimize(
        self, loss: Any, startup_program: Any, params_grads: Any, param_group_idx: int = 0
    ) -> Any:
        if self._static:
            return super()._apply_optimize(loss, startup_program, params_grads, param_group_idx)
        grouped = isinstance(params_grads, dict)
        return self.apply_gradients(params_grads["params"] if grouped else params_grads)

    @_unless_native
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
        self._switch(evaluating=True)

    def train(self) -> None:
        """Put the training weights back after `eval`."""
        self._switch(evaluating=False)

    def _switch(self, evaluating: bool) -> None:
        with self._stepper.lock:
            self._state.read_back()
            self._shards.switch(self._current_groups(), evaluating)
            self._state.rewrite_copies(switched=True)

    @_unless_native
    def state_dict(self) -> dict[str, Any]:
        """Return the state in Paddle's layout. The next step follows what is written into it."""
        with self._stepper.lock:
            self._current()
            return save_state(self._state, with_metadata=self._stepper.has_own_precision)

    @_unless_native
    def sharded_state_dict(self, model_sharded_state_dict: Mapping[str, Any]) -> dict[str, Any]:
        """Return the state for a flex checkpoint, to be saved or to be loaded in place.

        Args:
            model_sharded_state_dict: The result of the model's own `sharded_state_dict()`.

        Returns:
            Each state tensor as a sharded weight, by its key.
        """
        with self._stepper.lock:
            self._shards.look_for_stage_2(everywhere=True)
            self._current()
            self._groups.follow_precision(stepping=True)
            weights, ranges_of = model_sharded_state_dict, self._shards.ranges_of
            return save_sharded_state(
                self._state, weights, self._stepper.has_own_precision, ranges_of
            )

    def set_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load saved state. If anything does not fit, raise and change nothing.

        Args:
            state_dict: One of ours or of the native class, with tensors or NumPy arrays.
        """
        if self._is_native:  # A decorator's frame would take the blame for the warnings.
            super().set_state_dict(state_dict)
            return
        self._check_mode(static=False)
        with self._stepper.lock:
            self._shards.place(self._current_groups())
            load_state(self._state, state_dict)
            self._sync_multi_precision()

    load_state_dict = set_state_dict
