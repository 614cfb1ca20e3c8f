"""What `Optimizer` and the drop-ins share: stepping, and state dicts in torch's layout."""

import abc
import copy
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from polyopt.adapter.record import KEY, Record, read_record
from polyopt.adapter.storage import check_master, install
from polyopt.dialects.codec import ParameterState
from polyopt.dialects.dialect import Dialect
from polyopt.dialects.torch import DIALECTS, LATE_ARGUMENTS
from polyopt.errors import CheckpointError, listing
from polyopt.optimizer import Batch, Controls, Stepper
from polyopt.rule import Rule, with_options
from polyopt.slot import Slot
from polyopt_torch.mirror import Mirror, Shown

ParamGroup = dict[str, Any]
_ALL_ARGUMENTS = {name for dialect in DIALECTS.values() for name in dialect.arguments}


def plain(value: Any) -> Any:
    """Return a group's value without tensors, and with tuples for lists."""
    if isinstance(value, list | tuple):
        return tuple(map(plain, value))
    return value.item() if isinstance(value, torch.Tensor) else value


def slots_of(groups: Iterable[ParamGroup], existing: Mapping[int, Slot]) -> list[list[Slot]]:
    """Return each group's slots, named by `param_names` or else by their index in a state dict."""
    result: list[list[Slot]] = []
    first = 0
    for group in groups:
        params, names = group["params"], group.get("param_names", ())
        labels = names if len(names) == len(params) else map(str, range(first, first + len(params)))
        pairs = zip(params, labels, strict=True)
        result.append([existing.get(id(param)) or Slot(param, label) for param, label in pairs])
        first += len(params)
    return result


def check_native_group(saved: ParamGroup, dialect: Dialect, number: int) -> None:
    """Raise unless a saved group has the settings of `dialect`, and of no other class."""
    missing = dialect.arguments.keys() - saved.keys() - LATE_ARGUMENTS
    foreign = (saved.keys() & _ALL_ARGUMENTS) - dialect.arguments.keys()
    if missing or foreign:
        raise CheckpointError(
            f"Saved group {number} is not one of {dialect.name}: it lacks {listing(sorted(missing))} "
            f"and has {listing(sorted(foreign))} besides. Build the optimizer of the saved run."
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
    def _dialect_for(self, rule: Rule) -> Dialect | None:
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

    def __getstate__(self) -> dict[str, Any]:
        self._take_edits()
        slots = [slot for slots in self._slots for slot in slots]
        return super().__getstate__() | {"_stepper": self._stepper, "_copied_slots": slots}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_copied_slots" in state:
            self._attach(self._stepper, vars(self).pop("_copied_slots"))

    def _rule_of(self, number: int, group: ParamGroup) -> Rule:
        settings = dict(self._settings(group))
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
            dialect = self._dialect_for(batch.rule)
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
        return True

    def _take_edits(self) -> list[Batch]:
        """Return the batches, with whatever was changed in `param_groups` and `state`."""
        regrouped = self._follow_membership()
        batches = [
            part
            for rule, slots, group in zip(
                self._declared_rules(), self._slots, self.param_groups, strict=True
            )
            for part in self._split(Batch(rule, slots, lazy=self._is_lazy(group)))
        ]
        if regrouped or not self._mirror.is_intact(self.state):
            self._mirror.adopt(self.state, self._shown(batches))
            self._mirror.show(self.state, self._shown(batches))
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
        batches = self._take_edits()
        work = [(batch, [slot.param.grad for slot in batch.slots]) for batch in batches]
        for _, grads in work:
            self._check_gradients(grads)
        try:
            self._stepper.step(work)
        finally:
            if self._mirror.is_stale():
                self._mirror.show(self.state, self._shown(batches))
            else:
                self._mirror.advance(self.state)
        return loss

    def state_dict(self) -> dict[str, Any]:
        """Return the state in torch's layout. Its large tensors are the live ones."""
        self._mirror.show(self.state, self._shown(self._take_edits()))
        saved = super().state_dict()
        for key, entry in saved["state"].items():
            if isinstance(entry, dict):  # Counts share a buffer, which some savers refuse.
                saved["state"][key] = {
                    name: value.clone()
                    if isinstance(value, torch.Tensor) and not value.ndim
                    else value
                    for name, value in entry.items()
                }
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load our state or the native class's. If anything does not fit, nothing is changed."""
        state_dict = dict(state_dict)
        for hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = hook(self, state_dict) or state_dict
        self._follow_membership()
        _check_outline(state_dict, self.param_groups)

        groups, loaded, evaluating = [], [], False
        remaining = dict(state_dict["state"])
        for number, saved in enumerate(copy.deepcopy(state_dict["param_groups"])):
            record = read_record(saved.pop(KEY)) if KEY in saved else None
            evaluating |= bool(record and record.evaluating)
            live = self.param_groups[number]
            kept = {key: live[key] for key in ("params", "param_names") if key in live}
            try:
                groups.append(self._merge_group(number, saved, record) | kept)
                rule = self._rule_from(self._settings(groups[-1]))
            except (TypeError, ValueError) as error:
                raise CheckpointError(str(error)) from None
            shown = {
                each.slot: each
                for each in self._shown(self._split(Batch(rule, self._slots[number])))
            }
            for position, (slot, key) in enumerate(
                zip(self._slots[number], saved["params"], strict=True)
            ):
                entry = remaining.pop(key, {})
                known = record.progress.get(str(position)) if record else None
                loaded.append((shown[slot], entry, self._read(shown[slot], entry, known)))
        if stray := [key for key in remaining if isinstance(key, int)]:
            raise CheckpointError(
                f"The state dict has state for the parameters {listing(stray)}, which are in none "
                "of its groups. Check how it was edited."
            )

        state = defaultdict(dict, remaining)
        for each, entry, decoded in loaded:
            install(self._stepper, each.slot, each.rule, decoded)
            layout = each.layout()
            if others := {k: v for k, v in entry.items() if not each.is_ours(k, layout)}:
                state[each.slot.param] = others
        self._stepper.evaluating = evaluating
        self._mirror = Mirror(self._stepper)
        self._mirror.show(state, [each for each, _, _ in loaded])
        self.__setstate__({"state": state, "param_groups": groups})
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def _read(
        self, shown: Shown, entry: Mapping[str, Any], known: ParameterState | None
    ) -> ParameterState | None:
        state = shown.read(entry, known)
        if (
            state is None
            and any(value is not None for value in entry.values())
            and shown.layout().fields
        ):
            raise CheckpointError(
                f"The saved state of parameter {shown.slot.name!r} has the entries {listing(entry)}, "
                f"which are not those of {shown.rule.name}. Build the optimizer of the saved run."
            )
        check_master(self._stepper, shown.slot, state and state.master)
        return state


def _check_outline(state_dict: Mapping[str, Any], groups: list[ParamGroup]) -> None:
    if not {"state", "param_groups"} <= state_dict.keys():
        raise CheckpointError(
            "An optimizer's state dict has the keys 'state' and 'param_groups', but this one has "
            f"{listing(state_dict)}. Pass the entry that optimizer.state_dict() returned."
        )
    saved_groups = state_dict["param_groups"]
    sizes, saved_sizes = (
        [len(group["params"]) for group in each] for each in (groups, saved_groups)
    )
    if sizes != saved_sizes:
        raise CheckpointError(
            f"The optimizer's groups have {sizes} parameters, but the saved groups have "
            f"{saved_sizes}. Build the groups of the saved run."
        )
    names, saved_names = (
        [name for group in each for name in group.get("param_names", ())]
        for each in (groups, saved_groups)
    )
    if names != saved_names and set(names) == set(saved_names):
        here, there = next(
            pair for pair in zip(names, saved_names, strict=True) if pair[0] != pair[1]
        )
        raise CheckpointError(
            f"The optimizer has parameter {here!r} where the saved one had {there!r}, and would "
            "take its state. List the parameters in the saved order."
        )
