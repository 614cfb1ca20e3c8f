"""The dictionaries in which a native optimizer keeps its state, as views of ours.

Wrappers read them, and scripts offload or free state by replacing or deleting their tensors.
"""

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

from polyopt import Rule
from polyopt.adapter import Array, ParamState
from polyopt.frameworks.paddle.state_dict import MASTER_SUFFIX
from polyopt_paddle import private
from polyopt_paddle.accumulators import Accumulators, named_rules
from polyopt_paddle.state_dicts import layout_of


def named(tensor: Array, name: str) -> Array:
    tensor.name = name
    return tensor


def key_prefix(state: Accumulators) -> str:
    return f"{name}_" if (name := private.key_prefix(state.groups.optimizer)) else ""


def owner_of(live: ParamState, slot: ParamState) -> str:
    """Return the name under which Paddle keeps a parameter's state."""
    return live.name if slot.master is None else live.name + MASTER_SUFFIX


class MasterWeights(MutableMapping[str, Array]):
    """Master weights by their parameters' names."""

    def __init__(self, state: Accumulators) -> None:
        self._state = state

    def _holder(self, name: str) -> ParamState | None:
        live = self._state.groups.by_name.get(name)
        return live and self._state.existing(live)

    def __getitem__(self, name: str) -> Array:
        slot = self._holder(name)
        if slot is None or slot.master is None:
            return self._state.given_masters[name]
        return named(slot.master, name + MASTER_SUFFIX)

    def __setitem__(self, name: str, tensor: Array) -> None:
        state, slot = self._state, self._holder(name)
        with state.stepper.lock:
            if slot is None or slot.master is None:
                state.given_masters[name], state.is_shown = tensor, True
            else:
                slot.master = tensor
                state.stepper.invalidate_plan()

    def __delitem__(self, name: str) -> None:
        state, slot = self._state, self._holder(name)
        with state.stepper.lock:
            if slot is None or slot.master is None:
                del state.given_masters[name]
            else:
                slot.master = None
                state.stepper.invalidate_plan()

    def __iter__(self) -> Iterator[str]:
        slots = {name: self._holder(name) for name in self._state.groups.by_name}
        own = [name for name, slot in slots.items() if slot and slot.master is not None]
        return iter(dict.fromkeys([*own, *self._state.given_masters]))

    def __len__(self) -> int:
        return len(list(iter(self)))

    def clear(self) -> None:
        for name in self:
            del self[name]


class _OneKind(MutableMapping[str, Array]):
    """One kind of accumulator, such as "moment1", by the names of its owners."""

    def __init__(self, state: Accumulators, key: str) -> None:
        self._state, self._key = state, key
        rules = named_rules(state.groups)
        self._dialect = state.groups.dialect(dict.fromkeys(rules.values()))
        self._owners: dict[str, tuple[ParamState, Rule]] = {}
        for live, rule in rules.items():
            slot = state.holder(live, rule)
            if slot and key in (x.entry.key for x in layout_of(slot, rule, self._dialect).fields):
                self._owners[owner_of(live, slot)] = live, rule

    def _entries(self, owner: str) -> tuple[ParamState, ParamState, dict[str, Array]]:
        live, rule = self._owners[owner]
        if (slot := self._state.holder(live, rule)) is None:
            raise KeyError(owner)
        return live, slot, self._state.entries(live, slot, rule, self._dialect)

    def __getitem__(self, owner: str) -> Array:
        with self._state.stepper.lock:
            name = f"{owner}_{key_prefix(self._state)}{self._key}_0"
            return named(self._entries(owner)[2][self._key], name)

    def __setitem__(self, owner: str, tensor: Array) -> None:
        if owner not in self._owners:
            raise KeyError(
                f"{owner!r} has no accumulator {self._key!r} to replace. Take a step or call "
                "_create_accumulators first, or use set_state_dict."
            )
        with self._state.stepper.lock:
            self._state.replace_entry(*self._entries(owner)[:2], self._key, tensor)

    def __delitem__(self, owner: str) -> None:
        self[owner] = None

    def __iter__(self) -> Iterator[str]:
        return iter([owner for owner in self._owners if owner in self])

    def __len__(self) -> int:
        return len(list(iter(self)))

    def clear(self) -> None:
        for owner in self:
            del self[owner]


class AccumulatorsByKind(MutableMapping[str, Any]):
    """Like a `defaultdict`, it has an empty dictionary for a kind that no parameter has."""

    def __init__(self, state: Accumulators) -> None:
        self._state = state

    def __getitem__(self, kind: str) -> _OneKind:
        return _OneKind(self._state, kind.removeprefix(key_prefix(self._state)))

    def __setitem__(self, kind: str, tensors: Mapping[str, Array]) -> None:
        given, view = dict(tensors), self[kind]
        view.clear()
        view.update(given)

    def __delitem__(self, kind: str) -> None:
        self[kind].clear()

    def __contains__(self, kind: object) -> bool:
        return kind in list(iter(self))

    def __iter__(self) -> Iterator[str]:
        state, rules = self._state, named_rules(self._state.groups)
        dialect = state.groups.dialect(dict.fromkeys(rules.values()))
        slots = [(slot, rule) for x, rule in rules.items() if (slot := state.holder(x, rule))]
        fields = (each for slot, rule in slots for each in layout_of(slot, rule, dialect).fields)
        return iter(dict.fromkeys(key_prefix(state) + each.entry.key for each in fields))

    def __len__(self) -> int:
        return len(list(iter(self)))

    def clear(self) -> None:
        """Free all state but the master weights. The next step starts afresh."""
        state = self._state
        with state.stepper.lock:
            for slot in named_rules(state.groups):
                master = slot.master
                slot.reset()
                if master is not None:
                    private.master_weights(state.groups.optimizer)[slot.name] = master
            state.forget()
            state.stepper.invalidate_plan()
