"""What `Optimizer` and the drop-ins share: stepping, and state dicts in torch's layout."""

import abc
import copy
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from polyopt.adapter.record import KEY, Record, read_record
from polyopt.compiler.traits import traits
from polyopt.dialects.dialect import Dialect
from polyopt.engines.scaling import Scaling
from polyopt.errors import CheckpointError
from polyopt.optimizer import Batch, Controls, Stepper
from polyopt.rule import Rule, with_options
from polyopt.rules import ignores_zeros
from polyopt.slot import Slot
from polyopt_torch import private
from polyopt_torch.backend import BACKEND, is_distributed
from polyopt_torch.mirror import Mirror, Shown
from polyopt_torch.shards import Shards
from polyopt_torch.state_dicts import Arrival, ParamGroup, check_no_strays, check_outline, pack

_gradient = operator.attrgetter("param.grad")


def plain(value: Any) -> Any:
    """Return a group's value without tensors, and with tuples for lists."""
    if isinstance(value, list | tuple):
        return tuple(map(plain, value))
    return value.item() if isinstance(value, torch.Tensor) else value


def slots_of(groups: Iterable[ParamGroup], existing: Mapping[int, Slot]) -> list[list[Slot]]:
    """Return each group's slots, named by `param_names` or else by their index in a state dict."""
    result: list[list[Slot]] = []
    seen: dict[int, str] = {}
    for group in groups:
        params, names = group["params"], group.get("param_names", ())
        result.append([])
        for position, param in enumerate(params):
            label = names[position] if len(names) == len(params) else str(len(seen))
            if id(param) in seen:
                raise ValueError(
                    f"Parameters {seen[id(param)]!r} and {label!r} are the same tensor, which "
                    "would be stepped twice. List it once, as model.parameters() does."
                )
            seen[id(param)] = label
            result[-1].append(existing.get(id(param)) or Slot(param, label))
    return result


def _within_range(group: ParamGroup) -> ParamGroup:
    """Past its last step a schedule may leave a negative rate. Only stepping refuses that."""
    overshot = "initial_lr" in group and (group.get("lr") or 0) < 0
    return group | {"lr": 0.0} if overshot else group


def _is_unusual(param: torch.Tensor) -> bool:
    """Whether a parameter is complex, or a piece of FSDP1's flat buffer."""
    return param.is_complex() or private.is_flattened(param)


def _check_unusual(rule: Rule, slot: Slot) -> None:
    """Raise if a rule would misread such a parameter's shape."""
    found = traits(rule, BACKEND.spec(slot.param))
    if slot.param.is_complex() and found.oriented:
        raise RuntimeError(
            f"{rule.name} does not support complex parameters such as {slot.name!r}: it would "
            "take their two parts for an axis. Give them a group with another rule."
        )
    if not slot.param.is_complex() and not found.elementwise:
        raise RuntimeError(
            f"{rule.name} needs the whole of parameter {slot.name!r}, but FullyShardedDataParallel "
            "leaves it a flat piece. Shard the model with torch.distributed.fsdp.fully_shard."
        )


class _Resolved(NamedTuple):
    settings: object
    rule: Rule


class Fused(Controls, torch.optim.Optimizer):
    """Subclasses say how a group's settings become a rule."""

    @abc.abstractmethod
    def _settings(self, group: ParamGroup) -> Mapping[str, Any]:
        """Return the plain values of a group that its rule depends on."""

    @abc.abstractmethod
    def _rule_from(self, settings: Mapping[str, Any]) -> Rule:
        """Build the rule from what `_settings` returned."""

    @abc.abstractmethod
    def _dialect_for(self, rule: Rule, lazy: bool) -> Dialect | None:
        """Return the class whose keys hold this rule's state."""

    @abc.abstractmethod
    def _is_lazy(self, group: ParamGroup) -> bool:
        """Whether a group updates only the rows of a sparse gradient."""

    @abc.abstractmethod
    def _merge_group(self, number: int, saved: ParamGroup, record: Record | None) -> ParamGroup:
        """Check a saved group, and return the live group that loading it gives."""

    def _attach(self, stepper: Stepper, slots: Iterable[Slot] = ()) -> None:
        self._stepper = stepper
        self._mirror = Mirror(stepper)
        self._slots: list[list[Slot]] = [list(slots)]
        self._members: list[list[torch.Tensor]] = []
        self._resolved: dict[int, _Resolved] = {}
        self._shards: Shards | None = None
        self._unusual: set[Slot] = set()

    @property
    def state(self) -> defaultdict[torch.Tensor, Any]:
        """torch's `state`. Reading it waits to learn whether the GPU skipped the last step."""
        self._settle()
        state: defaultdict[torch.Tensor, Any] = vars(self)["state"]
        return state

    @state.setter
    def state(self, state: defaultdict[torch.Tensor, Any]) -> None:
        self._settle()
        vars(self)["state"] = state

    def _settle(self) -> None:
        stepper = vars(self).get("_stepper")  # A native constructor runs before there is one.
        if stepper is not None and stepper.unsettled is not None:
            stepper.settle()
            self._mirror.advance(vars(self)["state"])

    def __getstate__(self) -> dict[str, Any]:
        self._take_edits()
        slots = [slot for slots in self._slots for slot in slots]
        return super().__getstate__() | {"_stepper": self._stepper, "_copied_slots": slots}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_copied_slots" in state:
            self._attach(self._stepper, vars(self).pop("_copied_slots"))

    def _rule_of(self, number: int, group: ParamGroup) -> Rule:
        settings = dict(self._settings(_within_range(group)))
        rate, last = settings.pop("lr"), self._resolved.get(number)
        # A relative step ignores the group's rate, and its rule has a rate of its own.
        if last and last.settings == settings and not settings.get("relative_step"):
            return with_options(last.rule, {"lr": rate})
        rule = self._rule_from(settings | {"lr": rate})
        self._resolved[number] = _Resolved(settings, rule)
        return rule

    def _declared_rules(self) -> list[Rule]:
        return [self._rule_of(number, group) for number, group in enumerate(self.param_groups)]

    def _shown(self, batches: Iterable[Batch]) -> Iterator[Shown]:
        for batch in batches:
            dialect = self._dialect_for(batch.rule, batch.lazy)
            yield from (Shown(slot, batch.rule, dialect) for slot in batch.slots)

    def _split(self, batch: Batch) -> list[Batch]:
        """Divide a group whose parameters do not all follow its rule as it stands."""
        return [batch]

    def _follow_membership(self) -> bool:
        """Keep a slot for each parameter of `param_groups`. Return whether any were added."""
        members = [group["params"] for group in self.param_groups]
        if list(map(len, members)) == list(map(len, self._members)) and all(
            all(map(operator.is_, now, then))
            for now, then in zip(members, self._members, strict=True)
        ):
            return False
        existing = {id(slot.param): slot for slots in self._slots for slot in slots}
        self._slots = slots_of(self.param_groups, existing)
        self._members = list(map(list, members))
        slots = [slot for slots in self._slots for slot in slots]
        distributed = any(is_distributed(slot.param) for slot in slots)
        self._shards = Shards(self._stepper) if distributed else None
        self._unusual = {slot for slot in slots if _is_unusual(slot.param)}
        return True

    def _take_edits(self) -> list[Batch]:
        """Return the batches, with whatever was changed in `param_groups` and `state`."""
        state, regrouped = self.state, self._follow_membership()
        batches = [
            part
            for rule, slots, group in zip(
                self._declared_rules(), self._slots, self.param_groups, strict=True
            )
            for part in self._split(Batch(rule, slots, lazy=self._is_lazy(group)))
        ]
        if regrouped or not self._mirror.is_intact(state):
            self._mirror.adopt(state, self._shown(batches))
            self._mirror.show(state, self._shown(batches))
        return batches

    def _batches(self) -> list[Batch]:
        return self._take_edits()

    def _check_gradients(self, grads: list[Any]) -> None:
        """Raise for gradients that the native class refuses."""

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step. A closure is called first, with gradients enabled, for its result."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._apply_gradients()
        return loss

    # The step is compiled already. Dynamo would specialize on each step count and rate.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _apply_gradients(self) -> None:
        batches = self._take_edits()
        for number, group in enumerate(self.param_groups):
            if (group["lr"] or 0) < 0:
                raise ValueError(
                    f"The lr of group {number} must not be negative, but is {group['lr']}. Check "
                    "that its schedule is as long as the run. Nothing was updated."
                )
        work = []
        for batch in batches:
            grads = list(map(_gradient, batch.slots))
            # The backward pass of sgn, for one, gives zeros that have no memory.
            if any(map(private.is_zero_tensor, [g for g in grads if g is not None])):
                grads = [
                    g.clone() if g is not None and private.is_zero_tensor(g) else g for g in grads
                ]
            self._check_gradients(grads)
            if self._unusual:
                for at, slot in enumerate(batch.slots):
                    if slot in self._unusual and grads[at] is not None:
                        _check_unusual(batch.rule, slot)
                        grads[at] = grads[at].resolve_conj()
            work.append((batch._replace(lazy=batch.lazy or ignores_zeros(batch.rule)), grads))
        state = self.state
        try:
            (self._shards or self._stepper).step(work, self._scaling())
        finally:
            if self._mirror.is_stale():
                self._mirror.show(state, self._shown(batches))
            else:
                self._mirror.advance(state)

    def _scaling(self) -> Scaling | None:
        """Return what GradScaler has left for this step, if it was told that we take it."""
        skip = vars(self).get("found_inf")  # With no gradients at all, it is a plain 0.
        if not isinstance(skip, torch.Tensor):
            return None
        return Scaling(vars(self).get("grad_scale"), skip)

    def eval(self) -> None:
        """Put the evaluation weights into the model, for a rule that keeps two sets."""
        self._switch(evaluating=True)

    def train(self) -> None:
        """Put the training weights back after `eval`."""
        self._switch(evaluating=False)

    def _switch(self, evaluating: bool) -> None:
        if evaluating != self._stepper.evaluating:
            batches = self._take_edits()
            (self._shards or self._stepper).switch(batches, evaluating)

    def _saved_group(self, number: int, group: ParamGroup) -> ParamGroup:
        """Return a group as a state dict has it."""
        return group

    def state_dict(self) -> dict[str, Any]:
        """Return the state in torch's layout. Its large tensors are the live ones."""
        for hook in private.hooks(self, "state_dict_pre"):
            hook(self)
        self._mirror.show(self.state, self._shown(self._take_edits()))
        groups = [self._saved_group(*each) for each in enumerate(self.param_groups)]
        saved = pack(groups, self.state)
        for post_hook in private.hooks(self, "state_dict_post"):
            saved = post_hook(self, saved) or saved
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load our state or the native class's. If anything does not fit, nothing is changed."""
        state_dict = dict(state_dict)
        for hook in private.hooks(self, "load_state_dict_pre"):
            state_dict = hook(self, state_dict) or state_dict
        self._follow_membership()
        self._settle()
        check_outline(state_dict, self.param_groups)

        groups, arrivals, evaluating = [], [], False
        remaining = dict(state_dict["state"])
        for number, saved in enumerate(copy.deepcopy(state_dict["param_groups"])):
            record = read_record(saved.pop(KEY)) if KEY in saved else None
            evaluating |= bool(record and record.evaluating)
            live, slots = self.param_groups[number], self._slots[number]
            kept: ParamGroup = {key: live[key] for key in ("params", "param_names") if key in live}
            kept |= {"lr": saved["lr"]} if saved.get("lr") is not None else {}
            try:
                groups.append(self._merge_group(number, _within_range(saved), record) | kept)
                rule, lazy = self._rule_of(number, groups[-1]), self._is_lazy(groups[-1])
            except (TypeError, ValueError) as error:
                raise CheckpointError(str(error)) from None
            batches = self._split(Batch(rule, slots, lazy=lazy))
            shown = {each.slot: each for each in self._shown(batches)}
            for position, (slot, key) in enumerate(zip(slots, saved["params"], strict=True)):
                known = record.progress.get(str(position)) if record else None
                arrivals.append(Arrival(self._stepper, shown[slot], remaining.pop(key, {}), known))
        check_no_strays(remaining)

        state = defaultdict(dict, remaining)
        for arrival in arrivals:
            arrival.store(state)
        self._stepper.forget_tensors()
        self._stepper.evaluating = evaluating
        self._mirror = Mirror(self._stepper)
        self._mirror.show(state, [arrival.shown for arrival in arrivals])
        self.__setstate__({"state": state, "param_groups": groups})
        for post_hook in private.hooks(self, "load_state_dict_post"):
            post_hook(self)
