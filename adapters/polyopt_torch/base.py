"""The step that `Optimizer` and the drop-ins share.

A step takes over the edits to `param_groups` (groups.py) and to `state` (state.py), hands the
gradients to the stepper, and publishes the new step counts. While nothing changes it runs no other
code of the adapter than that and the backend's.
"""

import abc
import contextlib
import functools
import operator
import sys
import weakref
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch.nn.parameter import is_lazy as lacks_shape
from typing_extensions import Self

from polyopt import Rule
from polyopt.adapter import (
    Controls,
    Dialect,
    LossScale,
    ParamGroup,
    ParamState,
    Stepper,
    Work,
    around_step,
    check_compaction,
    check_followed,
    has_two_sets_of_weights,
    needs_pieces,
    skipping_zeros,
    state_starts_from_lr,
    traits,
    with_options,
)
from polyopt.frameworks.torch.state_dict import MASTER
from polyopt_torch import private, unsafe
from polyopt_torch.backend import BACKEND
from polyopt_torch.flat import FLAT_BUFFERS
from polyopt_torch.groups import (
    GivenGroups,
    GroupDict,
    Groups,
    in_turns,
    interned,
    is_meta,
    lr_tensor_of,
    param_states_of,
    within_range,
)
from polyopt_torch.operators import native_step
from polyopt_torch.parts import Parts
from polyopt_torch.peers import GroupPeers, check_group
from polyopt_torch.pickles import Picklable
from polyopt_torch.shards import Shards
from polyopt_torch.state import Pair, StateDict, StateView, keys_for
from polyopt_torch.watched_state import Lookup, WatchedState, release

_WRAPPERS = (
    "AcceleratedOptimizer",
    "AcceleratedScheduler",
    "LightningOptimizer",
    private.FABRIC_WRAPPER,
)


def unwrapped(value: Any, attribute: str) -> Any:
    """Return what lies inside the wrappers of Accelerate, Lightning and Fabric.

    `attribute` is "optimizer" or "scheduler".
    """
    while any(cls.__name__ in _WRAPPERS for cls in type(value).__mro__):
        value = getattr(value, attribute)
    return value


class BaseOptimizer(Controls, Picklable):
    """A torch optimizer on polyopt's engines. Subclasses say how a group becomes a rule."""

    _dialect: ClassVar[Dialect | None] = None  # the class that a drop-in replaces
    # Where `param_groups` are copies of the script's. A default would hide it from wrappers.
    _given_groups: GivenGroups | None
    _counts_on_device = False  # in every group, capturable or not

    @abc.abstractmethod
    def _placeholder_lr(self, group: GroupDict) -> float:
        """Return a learning rate that the group's rule takes, to stand for one that is not read."""

    @abc.abstractmethod
    def _settings(self, group: GroupDict) -> Mapping[str, Any]:
        """Return the plain values of a group that its rule depends on."""

    @abc.abstractmethod
    def _rule_from(self, settings: Mapping[str, Any]) -> Rule:
        """Build the rule from what `_settings` returned."""

    @abc.abstractmethod
    def _dialect_for(self, rule: Rule, lazy: bool) -> Dialect | None:
        """Return the class whose keys hold this rule's state."""

    @abc.abstractmethod
    def _is_lazy(self, group: GroupDict) -> bool:
        """Whether a group updates only the rows of a sparse gradient."""

    def _followed_keys(self, group: GroupDict) -> set[str]:
        """Return the keys of a group that are obeyed, of those that might be ignored."""
        stepper = self._stepper
        keys = {"state_dtype", "rounding"} if stepper.has_own_precision else set()
        if stepper.master_weights:
            keys |= {"master_weights", "multi_precision"}
        # ZeroRedundancyOptimizer copies the constructor's arguments into the groups.
        wrapped = self._parts.process_group is not None
        if wrapped and group.get("max_grad_norm") == stepper.max_grad_norm:
            keys.add("max_grad_norm")
        return keys

    def _set_precision(self, groups: list[GroupDict], param_states: list[list[ParamState]]) -> None:
        """Give each parameter the precision that its group asks for."""
        if self._stepper.has_own_precision:
            pairs = zip(groups, param_states, strict=True)
            self._stepper.set_precision(pairs, operator.attrgetter("requires_grad"))

    def _split(self, groups: list[ParamGroup]) -> list[ParamGroup]:
        """Divide the groups whose parameters do not all follow their rule as it stands."""
        return groups

    def _check_gradients(self, grads: list[Any]) -> None:
        """Raise for gradients that the native class refuses."""

    def _in_turns(self, group: ParamGroup) -> list[ParamGroup]:
        """Divide a group that lists a parameter twice. torch steps it twice."""
        return in_turns(group)

    def _attach(
        self,
        stepper: Stepper,
        param_states: Iterable[ParamState] = (),
        published: Iterable[Pair] = (),
    ) -> None:
        """Start on these `ParamState`s, and have the next step read all groups and all state."""
        self._stepper, self._itself = stepper, weakref.ref(self)
        if (choice := stepper.engine_choice).engine == "auto":
            choice.operator = choice.counting_operator = native_step
        self._view = StateView(stepper, published)
        self._groups = Groups(param_states)
        self._must_read_state = True  # even if it looks unchanged
        self._complex: set[ParamState] = set()
        self._has_repeats = False  # whether a parameter is listed twice

    def _unwrapped(self) -> Self:
        """Lightning's and Fabric's wrappers inherit our methods, and forward what those read."""
        itself: Any = self._itself() if hasattr(self, "_itself") else None
        return self if itself is None else itself

    @functools.cached_property
    def _parts(self) -> Parts:
        return Parts()

    @property
    def process_group(self) -> Any:
        """The ranks whose parameters together are the model, where no engine shows that."""
        return self._unwrapped()._parts.process_group

    @process_group.setter
    def process_group(self, group: Any) -> None:
        check_group("process_group", group)
        parts = self._unwrapped()._parts
        parts.process_group, parts.needs_check = group, True

    @property
    def replica_group(self) -> Any:
        """The ranks with equal parameters and gradients, which share out the matrix products."""
        return getattr(self._stepper.replicas, "group", None)

    @replica_group.setter
    def replica_group(self, group: Any) -> None:
        check_group("replica_group", group)
        self._stepper.replicas = None if group is None else GroupPeers.of(group)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        # torch refuses anything but a dictionary.
        has_say = self._stepper.has_own_precision and isinstance(param_group, dict)
        precision = self._stepper.precision.of_group(param_group if has_say else {})
        super().add_param_group(param_group)
        if precision.is_compact:
            added = param_states_of(self.param_groups)[-1]
            states = [replace(x, precision=precision) for x in added if _has_shape(x.param)]
            try:
                check_compaction(BACKEND, [ParamGroup(self._rule_of(param_group), states)])
            except ValueError:
                self.param_groups.pop()
                raise
        self._unwrapped()._parts.add(self.param_groups[-1]["params"])

    def _check_keys(self, group: GroupDict) -> None:
        name = type(self).__name__ if self._dialect else None
        check_followed(group, self._followed_keys(group), name, "polyopt_torch.Optimizer")

    @property
    def state(self) -> StateDict:
        """torch's `state`. Reading it waits to learn whether the GPU skipped the last step."""
        own = self if "state" in vars(self) else self._unwrapped()
        own._synchronize()
        state: StateDict = vars(own)["state"]
        is_unflattening = unsafe.reading_function() == private.UNFLATTEN_FUNCTION
        return Lookup(own._possible_keys) if is_unflattening else state

    @state.setter
    def state(self, state: StateDict) -> None:
        own = self._unwrapped()
        own._synchronize()
        before = vars(own).get("state")
        # The constructor's is the first. Later ones may be shared, and so stay what they are.
        vars(own)["state"] = WatchedState.of(state) if before is None else state
        release([before] if before is not state else ())

    def _possible_keys(self, param: torch.Tensor) -> dict[str, None]:
        """torch takes from a flattened state dict only the keys that it finds in `state`.

        A new optimizer has none if the model has gradients, so torch is shown all it could have.
        """
        groups = self._current_groups()
        own = {each for group in groups for each in group.parameters if each.param is param}
        keys = {key for pair in self._pairs(groups, own) for key in keys_for(*pair)}
        if not self._stepper.master_weights:
            keys.discard(MASTER)
        return dict.fromkeys({*self.state.get(param, ()), *keys})

    def _synchronize(self) -> None:
        """Learn whether the GPU skipped the last step, and if so take back its counts."""
        stepper = vars(self).get("_stepper")  # An optimizer that is being unpickled has none yet.
        if stepper is not None and stepper.pending_skip is not None:
            with stepper.lock:
                stepper.synchronize()
                self._view.rewrite_counts(vars(self)["state"])

    def _rule_of(self, group: GroupDict) -> Rule:
        """Return a group's rule at its present learning rate. This may wait for the device."""
        if is_meta(group.get("lr")):
            group = group | {"lr": self._placeholder_lr(group)}
        return self._rule_from(self._settings(within_range(group)))

    def _declared_rules(self) -> list[Rule]:
        if self._given_groups:
            self._given_groups.follow(self.param_groups)
        return list(map(self._rule_of, self.param_groups))

    def _parse_group(self, group: GroupDict, known: dict[Any, ParamGroup]) -> ParamGroup:
        """Return how a group is stepped, without its parameters. This never waits for a device."""
        self._check_keys(group)
        lr_tensor, lazy = lr_tensor_of(group), self._is_lazy(group)
        on_device = bool(group.get("capturable")) or self._counts_on_device
        if lr_tensor is None:
            settings = self._settings(within_range(group))
        else:
            settings = self._settings(group | {"lr": self._placeholder_lr(group)})

        def build() -> ParamGroup:
            rule = self._rule_from(settings)
            return ParamGroup(rule, [], lazy=lazy, counts_on_device=on_device, lr_tensor=lr_tensor)

        return interned((*settings.values(), lazy, on_device, id(lr_tensor)), build, known)

    def _pairs(
        self, groups: Iterable[ParamGroup], only: Container[ParamState] | None = None
    ) -> list[Pair]:
        """Pair each parameter's state with its group, which now has its dialect.

        A step does without dialects, since they take long to find and change with the options.
        """
        pairs: list[Pair] = []
        for group in groups:
            chosen = [x for x in dict.fromkeys(group.parameters) if only is None or x in only]
            if chosen:
                settings = self._with_dialect(group)
                pairs += [(settings, each) for each in chosen]
        return pairs

    def _with_dialect(self, group: ParamGroup) -> ParamGroup:
        """Return a group's settings, with the class under whose keys its state is kept."""
        settings = group.like(group.rule, [])
        settings.dialect = self._dialect_for(group.rule, group.lazy)
        return settings

    def _stored(self, name: str) -> Any:
        """Return `state` or `param_groups` quickly. A subclass may keep it behind a property."""
        own = vars(self)
        return own[name] if name in own else getattr(self, name)

    def _take_edits(self) -> list[ParamGroup]:
        """Take over what was changed in `param_groups` and `state`. Return the groups to step."""
        self._synchronize()
        param_groups, state = self._stored("param_groups"), self._stored("state")
        if self._given_groups:
            self._given_groups.follow(param_groups)
        regrouped, reread = self._groups.follow(param_groups, self._parse_group)
        if reread:
            self._parts.needs_check = True
            try:
                self._set_precision(param_groups, self._groups.param_states)
            except ValueError:
                self._groups.forget()
                raise
        if regrouped:
            self._survey_parameters()
        self._must_read_state |= regrouped or (reread and self._view.has_other_keys)
        groups = self._split(self._groups.merged())
        if self._must_read_state or not self._view.is_intact(state):
            self._view.adopt(state, self._pairs(groups))
            self._must_read_state = False
        return groups

    def _survey_parameters(self) -> None:
        """Note the parameters that need special care, so that no step has to look for them."""
        states = self._groups.all_states()
        self._view.shards = None
        self._complex = {each for each in states if each.param.is_complex()}
        self._parts.regroup(each.param for each in states)
        self._has_repeats = len(states) < sum(map(len, self._groups.param_states))

    def _current_groups(self) -> list[ParamGroup]:
        with self._stepper.lock:
            self._unwrapped()._take_edits()
            groups = [
                group if group.lr_tensor is None else replace(group, rule=self._rule_of(settings))
                for group, settings in zip(self._groups.separate(), self.param_groups, strict=True)
            ]
            return self._split(groups)

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """torch's wrapper costs as much as a small step, so it runs only if someone is watching."""
        hooked = torch.optim.Optimizer.profile_hook_step(func)

        @functools.wraps(func)
        def step(self: torch.optim.Optimizer, *arguments: Any, **keywords: Any) -> Any:
            observed = (
                getattr(self, private.STEP_PRE_HOOKS)
                or getattr(self, private.STEP_POST_HOOKS)
                or any(private.GLOBAL_STEP_HOOKS)
                or getattr(torch.autograd.profiler, private.IS_PROFILING)
            )
            return (hooked if observed else func)(self, *arguments, **keywords)

        return step

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step.

        Args:
            closure: Is called first, with gradients enabled. Its result is returned.
        """
        if self._dialect and self.defaults.get("differentiable"):
            # Autograd can record only torch's own operations. The hooks have run already.
            return private.unhooked_step(getattr(torch.optim, self._dialect.name))(self, closure)
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step_all()
        return loss

    # The step is compiled already. Dynamo would specialize on each step count and learning rate.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _step_all(self) -> None:
        own = self._unwrapped()
        if "deepspeed" in sys.modules and own._step_under_zero():
            return
        if own._stepper.steps_in_backward:
            with around_step(own._stepper, own._has_gradients):
                own._apply_gradients()
        else:
            own._apply_gradients()

    def _step_under_zero(self) -> bool:
        """Take over a call of ZeRO's, if its partition must be stepped together with the others."""
        self._parts.look_for_zero(self)
        zero = self._parts.zero
        handed_over = zero.handed_over(self) if zero else None
        if not (zero and handed_over) or zero.partitions[0] not in FLAT_BUFFERS:
            return False
        number, group = handed_over
        rule, precision = self._rule_of(group), self._stepper.precision.of_group(group)
        dtype = BACKEND.spec(zero.partitions[number]).dtype
        waits = zero.steps_together or self._stepper.takes_norm
        if not (waits or needs_pieces(rule, precision, dtype)):
            return False
        if zero.wait(number):
            with zero.with_waiting_gradients(self) as waiting:
                self._apply_gradients(waiting)
        return True

    def _has_gradients(self) -> bool:
        return any(x.grad is not None for group in self.param_groups for x in group["params"])

    def _apply_gradients(self, only: Container[int] | None = None) -> None:
        """Step the parameters that have gradients, or of those the ones whose ids are in `only`."""
        stepper = self._stepper
        with stepper.lock:
            # GradScaler leaves this if we unscale. With no gradients at all, it is a plain 0.
            found_inf = vars(self).get("found_inf")
            scaling = self._loss_scale(found_inf) if isinstance(found_inf, torch.Tensor) else None
            groups, state, view = self._take_edits(), self._stored("state"), self._view
            if self._groups.overshot:
                index = min(self._groups.overshot)
                raise ValueError(
                    f"The lr of group {index} must not be negative, but is "
                    f"{self.param_groups[index]['lr']}. Check that its schedule is as long as "
                    "the run. Nothing was updated."
                )
            if self._parts.needs_check or stepper.takes_norm:
                self._check_parts(groups)
            try:
                whole = self._with_gradients(groups, only)
                rounds = (
                    _in_rounds(whole, stepper.chooses_rounding) if self._has_repeats else [whole]
                )
                for work in rounds:
                    if scaling is None:
                        (view.shards or stepper).step(work, None, whole)
                    else:
                        self._step_scaled(work, scaling, whole)
            finally:
                view.write_counts(state)
                if view.is_stale():
                    stale = view.stale(each for group in groups for each in group.parameters)
                    view.publish(state, self._pairs(groups, stale))

    def _check_parts(self, groups: list[ParamGroup]) -> None:
        """Tell the stepper of the other ranks, or raise if it could not step as one process."""
        stepper, view = self._stepper, self._view
        stepper.ranks = self._parts.check(groups, stepper)
        if stepper.ranks is None:
            view.shards = None
        elif view.shards is None:
            itself = weakref.proxy(self)  # A cycle would keep the state alive.
            view.shards = Shards(
                stepper,
                self._groups.all_states(),
                lambda: itself._stored("state"),
                lambda group: itself._with_dialect(group),
            )

    def _with_gradients(self, groups: list[ParamGroup], only: Container[int] | None) -> Work:
        if self._has_repeats:
            groups = [turn for group in groups for turn in self._in_turns(group)]
        work = []
        for group in groups:
            states = group.parameters
            if only is None:
                grads = [each.param.grad for each in states]
            else:
                grads = [each.param.grad if id(each.param) in only else None for each in states]
            self._check_gradients(grads)
            if self._complex:
                for at, param_state in enumerate(states):
                    if param_state in self._complex and grads[at] is not None:
                        _check_complex(group.rule, param_state)
                        grads[at] = grads[at].resolve_conj()
            if group.lr_tensor is not None:
                group = _with_lr_for_new_state(group, grads)
            work.append((group, grads))
        return work

    def _loss_scale(self, found_inf: torch.Tensor) -> LossScale:
        """Return what GradScaler has left for this step."""
        return LossScale(vars(self).get("grad_scale"), found_inf)

    def _step_scaled(self, work: Work, scaling: LossScale, whole: Work) -> None:
        """Unscale the gradients inside the step, and skip it on `found_inf`."""
        (self._view.shards or self._stepper).step(work, scaling, whole)

    def eval(self) -> None:
        """Put the evaluation weights into the model, for a rule that keeps two sets."""
        self._switch(evaluating=True)

    def train(self) -> None:
        """Put the training weights back after `eval`."""
        self._switch(evaluating=False)

    def _switch(self, evaluating: bool) -> None:
        own = self._unwrapped()
        with self._stepper.lock:
            if evaluating == self._stepper.evaluating:
                return
            zero = own._parts.zero if own._parts.zero and own._parts.zero.wrapper else None
            with zero.all_groups(own) if zero else contextlib.nullcontext():
                groups = [part for each in self._current_groups() for part in in_turns(each)[:1]]
                groups = [each for each in groups if has_two_sets_of_weights(each.rule)]
                if groups:
                    own._check_parts(self._current_groups())
                (self._view.shards or self._stepper).switch(groups, evaluating)
            if zero and groups:
                zero.update_model()


def _has_shape(param: torch.Tensor) -> bool:
    """Lazy modules and sharding engines hide a parameter's shape until later."""
    return not (lacks_shape(param) or private.is_flattened(param) or hasattr(param, "ds_shape"))


def _check_complex(rule: Rule, param_state: ParamState) -> None:
    """Raise if a rule would misread a complex parameter."""
    if param_state.precision.is_compact:
        raise RuntimeError(
            f"Parameter {param_state.name!r} is complex, and compact state is real. Give it a "
            "group with state_dtype='float32'."
        )
    if traits(rule, BACKEND.spec(param_state.param)).oriented:
        raise RuntimeError(
            f"{rule.name} does not support complex parameters such as {param_state.name!r}: it "
            "would take their two parts for an axis. Give them a group with another rule."
        )


def _with_lr_for_new_state(group: ParamGroup, grads: list[torch.Tensor | None]) -> ParamGroup:
    """Read a tensor lr on the host, if new state starts from it as Rprop's step sizes do."""
    shapes = {
        tuple(param_state.param.shape)
        for param_state, grad in zip(group.parameters, grads, strict=True)
        if grad is not None and not param_state.started
    }
    if is_meta(group.lr_tensor) or not any(state_starts_from_lr(group.rule, x) for x in shapes):
        return group
    return replace(group, rule=with_options(group.rule, {"lr": group.lr_tensor.item()}))


def _in_rounds(work: Work, any_rounding_bits: bool) -> Sequence[Work]:
    """Give a second listing of a parameter a step of its own, if sparse rows are updated.

    A step reads all such rows before it writes any.
    """
    if not any(
        grad is not None and grad.is_sparse and skipping_zeros(group, any_rounding_bits).lazy
        for group, grads in work
        for grad in grads
    ):
        return [work]
    rounds: list[list[tuple[ParamGroup, Sequence[Any]]]] = [[]]
    seen: set[int] = set()
    for group, grads in work:
        params = {id(each.param) for each in group.parameters}
        if seen & params:
            rounds.append([(group, grads)])
        else:
            rounds[0].append((group, grads))
        seen |= params
    return rounds
