"""Read `param_groups` at every step, at the cost of one comparison while they are unchanged."""

import copy
import itertools
import operator
from collections.abc import Callable, Iterable, MutableSequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from polyopt.adapter import ParamGroup, ParamState, is_sequence, with_options
from polyopt_torch import private
from polyopt_torch.comparing import changed_at, unchanged

GroupDict = dict[str, Any]
_LISTS = ("params", "param_names")
_rate = operator.itemgetter("lr")


def plain(value: Any) -> Any:
    """Return a group's value without tensors, and with tuples for lists."""
    if is_sequence(value):
        return tuple(map(plain, value))
    return value.item() if isinstance(value, torch.Tensor) else value


def within_range(group: GroupDict) -> GroupDict:
    """Past its last step a schedule may leave a negative rate. Only stepping refuses that."""
    overshot = "initial_lr" in group and (group.get("lr") or 0) < 0
    return group | {"lr": 0.0} if overshot else group


def ignores_rate(group: GroupDict) -> bool:
    """Under Hugging Face's relative step, the rule has a rate of its own."""
    return bool(group.get("relative_step")) and "decay_rate" in group


def slots_of(
    groups: Iterable[GroupDict], existing: Iterable[ParamState] = ()
) -> list[list[ParamState]]:
    """Return each group's slots, named by `param_names` or else by their index in a state dict.

    A parameter that is listed twice has one slot.
    """
    slots, result, first = {id(slot.param): slot for slot in existing}, [], 0
    for group in groups:
        params, names = group["params"], group.get("param_names", ())
        for at, param in enumerate(params):
            if id(param) not in slots:
                label = names[at] if len(names) == len(params) else str(first + at)
                slots[id(param)] = ParamState(param, label)
        result.append([slots[id(param)] for param in params])
        first += len(params)
    return result


def _copy(group: GroupDict) -> GroupDict:
    """Copy the lists too, since a script may edit those in place."""
    editable = MutableSequence, np.ndarray
    return {key: copy.copy(x) if isinstance(x, editable) else x for key, x in group.items()}


def _tensors(group: GroupDict, rate: object) -> list[torch.Tensor]:
    """Return the settings that can change in place, but for a rate that the kernels read."""
    values = [value for key, value in group.items() if key not in _LISTS and value is not rate]
    values += [each for value in values if isinstance(value, list | tuple) for each in value]
    return [value for value in values if isinstance(value, torch.Tensor)]


def _stamp(tensor: torch.Tensor) -> object:
    """Return what changes with a tensor's value, if possible without waiting for its device."""
    if tensor.is_cpu or tensor.is_inference():
        return tensor.tolist() if tensor.numel() == 1 else None
    return private.version_of(tensor)


def shared(
    key: object, build: Callable[[], ParamGroup], known: dict[Any, ParamGroup]
) -> ParamGroup:
    """Return one object for equal keys, so that groups which are stepped alike make one batch."""
    try:
        found = known.get(key)
    except TypeError:  # `build` has the words for a setting that cannot be hashed.
        return build()
    return found or known.setdefault(key, build())


class Groups:
    """The slots of an optimizer's groups and what their settings mean, as of the last `follow`."""

    def __init__(self, slots: Iterable[ParamState] = ()) -> None:
        self.slots: list[list[ParamState]] = [list(slots)]
        self.overshot: set[int] = set()  # the groups whose rate is negative
        self._copies: list[GroupDict] = []
        self._readings: list[ParamGroup] = []  # without slots
        self._stamps: dict[int, tuple[list[torch.Tensor], list[object]]] = {}
        self._plain_rates: list[bool] = []  # whether the rule's rate is the group's own number
        self._leaders: list[int] = []  # for each group, the first that is stepped alike
        self._members: dict[int, list[ParamState]] = {}  # by leader
        self._merged: list[ParamGroup] | None = None

    def all_slots(self) -> list[ParamState]:
        return list(dict.fromkeys(slot for slots in self.slots for slot in slots))

    def forget(self) -> None:
        """Have every group read again."""
        self._copies = []

    def follow(
        self,
        groups: list[GroupDict],
        read: Callable[[GroupDict, dict[Any, ParamGroup]], ParamGroup],
    ) -> tuple[bool, bool]:
        """Read the groups that have changed. One that `read` refuses is read again next time.

        Return whether the parameters, or the place of their counts, are others, and whether any
        group was read.
        """
        if len(groups) != len(self._copies):
            stale, regrouped = list(range(len(groups))), True
        else:
            if not (stale := self._changed(groups)):
                return False, False
            members = [[each[at]["params"] for at in stale] for each in (groups, self._copies)]
            regrouped = not unchanged(*members)
        known: dict[Any, ParamGroup] = {}
        readings = [read(groups[at], known) for at in stale]
        if regrouped:
            self.slots, self._leaders = slots_of(groups, self.all_slots()), [-1]
        else:
            pairs = zip(stale, readings, strict=True)
            regrouped = any(
                new.uses_counters != self._readings[at].uses_counters for at, new in pairs
            )
        if len(stale) == len(groups):
            self._readings, self._copies = list(readings), [{}] * len(groups)
            self._stamps, self.overshot, self._plain_rates = {}, set(), [False] * len(groups)
        for at, reading in zip(stale, readings, strict=True):
            group = groups[at]
            self._readings[at], self._copies[at] = reading, _copy(group)
            self._stamps.pop(at, None)
            if tensors := _tensors(group, reading.lr_tensor):
                self._stamps[at] = tensors, list(map(_stamp, tensors))
            self.overshot.discard(at)
            if reading.lr_tensor is None and within_range(group) is not group:
                self.overshot.add(at)
            usual = isinstance(group["lr"], float) and at not in self.overshot
            self._plain_rates[at] = usual and not ignores_rate(group)
        self._merged = None
        return regrouped, True

    def _follow_rates(self, groups: list[GroupDict]) -> None:
        """Take over what a schedule did, without reading the other settings."""
        known: dict[object, ParamGroup] = {}
        before, readings = self._readings, list(self._readings)
        rates = zip(map(_rate, groups), self._copies, map(id, before), strict=True)
        try:
            for at, (rate, seen, source) in enumerate(rates):
                if not (self._plain_rates[at] and isinstance(rate, float) and rate >= 0):
                    continue
                reading = known.get((source, rate))
                if reading is None:
                    rule = with_options(before[at].rule, {"lr": rate})
                    reading = known[source, rate] = before[at].like(rule, [])
                readings[at], seen["lr"] = reading, rate
        finally:
            self._readings, self._merged = readings, None

    def _changed(self, groups: list[GroupDict]) -> list[int]:
        """Return the groups that need a new reading."""
        stale = []
        if not unchanged(groups, self._copies):
            self._follow_rates(groups)
            if not unchanged(groups, self._copies):
                stale = changed_at(groups, self._copies)
        for at, (tensors, stamps) in self._stamps.items():
            if list(map(_stamp, tensors)) != stamps:
                stale.append(at)
        return sorted(set(stale))

    def batches(self) -> list[ParamGroup]:
        """Return a batch for each group."""
        pairs = zip(self._readings, self.slots, strict=True)
        return [replace(reading, parameters=slots) for reading, slots in pairs]

    def merged(self) -> list[ParamGroup]:
        """Return one batch for all the groups that are stepped alike."""
        if self._merged is None:
            firsts: dict[int, int] = {}
            leaders = list(map(firsts.setdefault, map(id, self._readings), itertools.count()))
            if leaders != self._leaders:  # A schedule leaves the same groups alike.
                self._leaders, self._members = leaders, {at: [] for at in firsts.values()}
                for leader, slots in zip(leaders, self.slots, strict=True):
                    self._members[leader] += slots
            pairs = [(self._readings[at], slots) for at, slots in self._members.items()]
            self._merged = [each.like(each.rule, slots) for each, slots in pairs]
        return self._merged


def in_turns(batch: ParamGroup) -> list[ParamGroup]:
    """Move each further listing of a parameter to a later batch."""
    turns: list[list[ParamState]] = []
    listings: dict[int, int] = {}
    for slot in batch.parameters:
        turn = listings[id(slot.param)] = listings.get(id(slot.param), -1) + 1
        if turn == len(turns):
            turns.append([])
        turns[turn].append(slot)
    return [replace(batch, parameters=slots) for slots in turns]
