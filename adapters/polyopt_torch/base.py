"""What `Optimizer` and the drop-ins share: stepping, and state dicts in torch's layout."""

import abc
import copy
import functools
import weakref
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from typing_extensions import Self

from polyopt import CheckpointError, Rule
from polyopt.adapter import (
    KEY,
    Controls,
    Dialect,
    LossScale,
    Metadata,
    ParamGroup,
    ParamState,
    Stepper,
    around_step,
    check_followed,
    ignored_keys,
    read_metadata,
)
from polyopt.frameworks.torch.state_dict import MASTER
from polyopt_torch import private
from polyopt_torch.groups import GroupDict, Groups, in_turns, shared, slots_of, within_range
from polyopt_torch.namespace import is_distributed
from polyopt_torch.parts import Parts
from polyopt_torch.pickles import Picklable
from polyopt_torch.rates import device_rate, is_blank, ready_to_start
from polyopt_torch.shards import Shards, Work
from polyopt_torch.shown import Shown
from polyopt_torch.state_dicts import (
    SavedEntry,
    check_no_strays,
    check_outline,
    from_bitsandbytes,
    pack,
)
from polyopt_torch.state_sync import State, StateSync
from polyopt_torch.watched_state import Lookup, WatchedState, release
from polyopt_torch.work import check_complex, in_rounds

_NOT_LOADED = ("params", "param_names", "state_dtype", "rounding")


class Fused(Controls, Picklable):
    """Subclasses say how a group's settings become a rule."""

    _counts_on_device = False  # in every group, capturable or not
    _is_drop_in = False

    @abc.abstractmethod
    def _any_rate(self, group: GroupDict) -> float:
        """Return a rate that the group's rule takes, to stand for one that is not read."""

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

    @abc.abstractmethod
    def _followed_keys(self, group: GroupDict) -> Collection[str]:
        """Return the keys of a group that are obeyed, of those that might be ignored."""

    @abc.abstractmethod
    def _merge_group(
        self, number: int, saved: GroupDict, record: Metadata | None, name: str
    ) -> GroupDict:
        """Check a saved group, and return the live group that loading it gives.

        `name` is that of its first parameter.
        """

    def _attach(
        self, stepper: Stepper, slots: Iterable[ParamState] = (), terms: Iterable[Shown] = ()
    ) -> None:
        self._stepper, self._itself = stepper, weakref.ref(self)
        self._sync = StateSync(stepper, terms)
        self._groups = Groups(slots)
        self._unchecked = True  # whether `state` must be read, even if it looks unchanged
        self._complex: set[ParamState] = set()
        self._repeats = False  # whether a parameter is listed twice

    def _unwrapped(self) -> Self:
        """Lightning's and Fabric's wrappers inherit our methods, and forward what those read."""
        itself: Any = self._itself() if hasattr(self, "_itself") else None
        return self if itself is None else itself

    @functools.cached_property
    def _parts(self) -> Parts:
        return Parts()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        self._unwrapped()._parts.add(self.param_groups[-1]["params"])

    def _check_keys(self, group: GroupDict) -> None:
        name = type(self).__name__ if self._is_drop_in else None
        check_followed(group, self._followed_keys(group), name, "polyopt_torch.Optimizer")

    @property
    def state(self) -> State:
        """torch's `state`. Reading it waits to learn whether the GPU skipped the last step."""
        own = self if "state" in vars(self) else self._unwrapped()
        own._synchronize()
        state: State = vars(own)["state"]
        return Lookup(own._possible_keys) if private.is_unflattening_state_dict() else state

    @state.setter
    def state(self, state: State) -> None:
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
        batches = self._batches()
        slots = {slot for batch in batches for slot in batch.parameters if slot.param is param}
        keys = (each.keys() for each in self._shown(batches, slots))
        unlikely = set() if self._stepper.master_weights else {MASTER}
        return dict.fromkeys({*self.state.get(param, ()), *set().union(*keys) - unlikely})

    def _synchronize(self) -> None:
        stepper = vars(self).get("_stepper")  # A native constructor runs before there is one.
        if stepper is not None and stepper.pending_skip is not None:
            with stepper.lock:
                stepper.synchronize()
                self._sync.take_back(vars(self)["state"])

    def _readable(self, group: GroupDict) -> GroupDict:
        """Return a group with a rate that a rule takes. The meta device has no values."""
        blank = is_blank(group.get("lr"))
        return group | {"lr": self._any_rate(group)} if blank else within_range(group)

    def _rule_of(self, group: GroupDict) -> Rule:
        return self._rule_from(self._settings(self._readable(group)))

    def _reading(self, group: GroupDict, known: dict[Any, ParamGroup]) -> ParamGroup:
        """Return how a group is stepped, as a batch without slots. This reads no device's rate."""
        self._check_keys(group)
        rate, lazy = device_rate(group), self._is_lazy(group)
        counted = bool(group.get("capturable")) or self._counts_on_device
        group = within_range(group) if rate is None else group | {"lr": self._any_rate(group)}
        settings = self._settings(group)

        def build() -> ParamGroup:
            rule = self._rule_from(settings)
            return ParamGroup(rule, [], lazy=lazy, counts_on_device=counted, lr_tensor=rate)

        return shared((*settings.values(), lazy, counted, id(rate)), build, known)

    def _declared_rules(self) -> list[Rule]:
        return list(map(self._rule_of, self.param_groups))

    def _shown(
        self, batches: Iterable[ParamGroup], only: Container[ParamState] | None = None
    ) -> Iterator[Shown]:
        for batch in batches:
            slots = [
                slot for slot in dict.fromkeys(batch.parameters) if only is None or slot in only
            ]
            dialect = self._dialect_for(batch.rule, batch.lazy) if slots else None
            yield from (Shown(slot, batch.rule, dialect, batch.uses_counters) for slot in slots)

    def _shown_afresh(self, groups: list[GroupDict], slots: list[list[ParamState]]) -> list[Shown]:
        """Return the terms that these groups give, and keep nothing of them."""
        known: dict[Any, ParamGroup] = {}
        self._set_precision(groups, slots)
        batches = [
            replace(self._reading(group, known), parameters=members)
            for group, members in zip(groups, slots, strict=True)
        ]
        return list(self._shown(self._split(batches)))

    def _set_precision(self, groups: list[GroupDict], slots: list[list[ParamState]]) -> None:
        """Give the slots what their groups ask for. A drop-in's ask for nothing."""

    def _follow_saved_run(self, saved: list[SavedEntry], records: list[Metadata]) -> None:
        """Store half-precision weights as a loaded run did. A drop-in has only one way."""

    def _split(self, batches: list[ParamGroup]) -> list[ParamGroup]:
        """Divide the batches whose parameters do not all follow their rule as it stands."""
        return batches

    def _take_edits(self) -> list[ParamGroup]:
        """Take over what was changed in `param_groups` and `state`. Return the batches to step."""
        state, groups, sync = self.state, self._groups, self._sync
        regrouped, reread = groups.follow(self.param_groups, self._reading)
        if reread:
            try:
                self._set_precision(self.param_groups, groups.slots)
            except ValueError:
                groups.forget()
                raise
        if regrouped:
            slots = groups.all_slots()
            distributed = any(is_distributed(slot.param) for slot in slots)
            self._sync.shards = Shards(self._stepper) if distributed else None
            self._complex = {slot for slot in slots if slot.param.is_complex()}
            self._parts.regroup(slot.param for slot in slots)
            self._repeats = len(slots) < sum(map(len, groups.slots))
        self._unchecked |= regrouped or (reread and sync.has_other_keys)
        batches = self._split(groups.merged())
        if self._unchecked or not sync.is_intact(state):
            sync.adopt(state, list(self._shown(batches)))
            self._unchecked = False
        return batches

    def _batches(self) -> list[ParamGroup]:
        with self._stepper.lock:
            self._unwrapped()._take_edits()
            pairs = zip(self._groups.batches(), self.param_groups, strict=True)
            return self._split(
                [
                    b if b.lr_tensor is None else replace(b, rule=self._rule_of(group))
                    for b, group in pairs
                ]
            )

    def _check_gradients(self, grads: list[Any]) -> None:
        """Raise for gradients that the native class refuses."""

    def _in_turns(self, batch: ParamGroup) -> list[ParamGroup]:
        """Divide a batch that lists a parameter twice. torch steps it twice."""
        return in_turns(batch)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step. A closure is called first, with gradients enabled, for its result."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step_all()
        return loss

    # The step is compiled already. Dynamo would specialize on each step count and rate.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _step_all(self) -> None:
        with around_step(self._stepper, self._has_gradients):
            self._unwrapped()._apply_gradients()

    def _has_gradients(self) -> bool:
        return any(x.grad is not None for group in self.param_groups for x in group["params"])

    def _apply_gradients(self, only: Container[int] | None = None) -> None:
        """`only` has the ids of the parameters to step."""
        with self._stepper.lock:
            scaling = self._scaling()
            batches, state, sync = self._take_edits(), self.state, self._sync
            if self._groups.overshot:
                number = min(self._groups.overshot)
                raise ValueError(
                    f"The lr of group {number} must not be negative, but is "
                    f"{self.param_groups[number]['lr']}. Check that its schedule is as long as "
                    "the run. Nothing was updated."
                )
            self._parts.check(batches, self.max_grad_norm)
            try:
                whole = self._work(batches, only)
                any_bits = self._stepper.chooses_rounding
                for work in in_rounds(whole, any_bits) if self._repeats else [whole]:
                    self._step_work(work, scaling, whole)
            finally:
                sync.advance(state)
                if sync.is_stale():
                    stale = sync.stale(slot for batch in batches for slot in batch.parameters)
                    sync.show(state, self._shown(batches, stale))

    def _work(self, batches: list[ParamGroup], only: Container[int] | None) -> Work:
        if self._repeats:
            batches = [turn for batch in batches for turn in self._in_turns(batch)]
        work = []
        for batch in batches:
            grads = [slot.param.grad for slot in batch.parameters]
            if only is not None:
                grads = [
                    x if id(s.param) in only else None
                    for s, x in zip(batch.parameters, grads, strict=True)
                ]
            self._check_gradients(grads)
            if self._complex:
                for at, slot in enumerate(batch.parameters):
                    if slot in self._complex and grads[at] is not None:
                        check_complex(batch.rule, slot)
                        grads[at] = grads[at].resolve_conj()
            if batch.lr_tensor is not None:
                batch = ready_to_start(batch, grads)
            work.append((batch, grads))
        return work

    def _step_work(self, work: Work, scaling: LossScale | None, whole: Work) -> None:
        stepper = self._sync.shards or self._stepper
        try:
            return stepper.step(work, scaling, whole)
        except ValueError:
            # The backward pass of sgn, for one, gives zeros that have no memory. The stepper's own
            # checks refuse them before it writes, which spares every other step a search.
            zeros = [
                (grads, at)
                for _, grads in work
                for at, grad in enumerate(grads)
                if grad is not None and private.is_zero_tensor(grad)
            ]
            if not zeros:
                raise
        for grads, at in zeros:
            grads[at] = grads[at].clone()
        return stepper.step(work, scaling, whole)

    def _scaling(self) -> LossScale | None:
        """Return what GradScaler has left for this step, if it was told that we take it."""
        skip = vars(self).get("found_inf")  # With no gradients at all, it is a plain 0.
        if not isinstance(skip, torch.Tensor):
            return None
        return LossScale(vars(self).get("grad_scale"), skip)

    def eval(self) -> None:
        """Put the evaluation weights into the model, for a rule that keeps two sets."""
        self._switch(evaluating=True)

    def train(self) -> None:
        """Put the training weights back after `eval`."""
        self._switch(evaluating=False)

    def _switch(self, evaluating: bool) -> None:
        with self._stepper.lock:
            if evaluating != self._stepper.evaluating:
                batches = [part for each in self._batches() for part in in_turns(each)[:1]]
                (self._sync.shards or self._stepper).switch(batches, evaluating)

    def _saved(self) -> tuple[list[GroupDict], Mapping[Any, Any]]:
        """Return the groups and the state as a state dict has them, and change nothing."""
        return self.param_groups, self.state

    def state_dict(self) -> dict[str, Any]:
        """Return the state in torch's layout. Its large tensors are the live ones."""
        for hook in private.hooks(self, "state_dict_pre"):
            hook(self)
        with self._stepper.lock:
            terms = self._sync.terms().values()
            counted = {id(each.slot.param) for each in terms if "step" in each.counters()}
            saved = pack(*self._saved(), counted)
        for post_hook in private.hooks(self, "state_dict_post"):
            saved = post_hook(self, saved) or saved
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load our state or the native class's. If anything does not fit, nothing is changed."""
        state_dict = dict(state_dict)
        for hook in private.hooks(self, "load_state_dict_pre"):
            state_dict = hook(self, state_dict) or state_dict
        with self._stepper.lock:
            self._unwrapped()._synchronize()
            self._groups.forget()  # The stepper is about to see other groups, even if they fail.
            self._unwrapped()._load(state_dict)
        for post_hook in private.hooks(self, "load_state_dict_post"):
            post_hook(self)

    def _load(self, state_dict: dict[str, Any]) -> None:
        """Build new groups, slots and state, and then put them in the place of the old."""
        check_outline(state_dict, self.param_groups)
        state_dict, slots = from_bitsandbytes(state_dict), slots_of(self.param_groups)
        owners: dict[Any, ParamState] = {}
        groups, records, progress = [], [], {}
        for number, saved in enumerate(copy.deepcopy(state_dict["param_groups"])):
            record = read_metadata(saved.pop(KEY)) if KEY in saved else None
            records += [record] if record else []
            live = self.param_groups[number]
            kept: GroupDict = {key: live[key] for key in _NOT_LOADED if key in live}
            saved.pop("state_dtype", None)
            # These arguments are this optimizer's, even where a wrapper has put them into groups.
            followed = {"sparse", *self._followed_keys(live)}  # `_merge_group` checks the first.
            for key in ("rounding", *ignored_keys(saved, followed, self._is_drop_in)):
                saved.pop(key, None)
            if (rate := saved.get("lr")) is not None:
                # A rate that a file brought to the CPU goes back, or a graph would hold it fixed.
                tensors = isinstance(rate, torch.Tensor) and isinstance(live["lr"], torch.Tensor)
                kept["lr"] = rate.to(live["lr"].device) if tensors and rate.is_cpu else rate
            saved |= {"lr": self._any_rate(live)} if is_blank(rate) else {}
            owners.update(zip(saved["params"], slots[number], strict=True))
            for position, slot in enumerate(slots[number] if record else ()):
                progress[slot] = record and record.progress.get(str(position))
            name = slots[number][0].name if slots[number] else ""
            try:
                groups.append(self._merge_group(number, within_range(saved), record, name) | kept)
                self._rule_of(groups[-1])
            except (TypeError, ValueError) as error:
                raise CheckpointError(str(error)) from None
        entries = {owners[key]: each for key, each in state_dict["state"].items() if key in owners}
        others = {key: each for key, each in state_dict["state"].items() if key not in owners}
        checked = [
            SavedEntry(self._stepper, shown, entries.get(shown.slot, {}), progress.get(shown.slot))
            for shown in self._shown_afresh(groups, slots)
        ]
        check_no_strays(others)

        state = WatchedState.of(others)
        filled = [each.store(state) for each in checked]
        before = dict(vars(self))
        try:
            self._attach(self._stepper, [shown.slot for shown in filled])
            self._sync.show(state, filled)
            self.__setstate__({"state": state, "param_groups": groups})
        except BaseException:  # A subclass's own `__setstate__` may refuse.
            vars(self).update(before)
            raise
        release([before["state"]])
        self._stepper.invalidate_plan()
        self._stepper.evaluating = any(record.evaluating for record in records)
        self._follow_saved_run(checked, records)
