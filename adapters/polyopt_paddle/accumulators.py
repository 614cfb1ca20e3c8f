"""The dictionaries in which a native optimizer keeps its state, as views of ours.

Wrappers read them, and scripts offload or free state by replacing or deleting their tensors.
"""

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

from polyopt import Rule
from polyopt.adapter import Array, ParamState
from polyopt.frameworks.paddle.state_dict import accumulator_name, owner_name, state_key
from polyopt_paddle import private
from polyopt_paddle.state import ExposedState, layout_of


def named(tensor: Array, name: str) -> Array:
    tensor.name = name
    return tensor


class _View(MutableMapping[str, Any]):
    def __init__(self, exposed: ExposedState) -> None:
        self._exposed, self._groups, self._stepper = exposed, exposed.groups, exposed.stepper

    def __len__(self) -> int:
        return len(list(iter(self)))

    def clear(self) -> None:
        for key in self:
            del self[key]


class MasterWeights(_View):
    """`_master_weights`: master weights by their parameters' names."""

    def _state_with_master(self, name: str) -> ParamState | None:
        live = self._groups.by_name.get(name)
        state = live and self._exposed.existing(live)
        return state if state and state.master is not None else None

    def __getitem__(self, name: str) -> Array:
        if state := self._state_with_master(name):
            return named(state.master, owner_name(name, has_master=True))
        return self._exposed.given_masters[name]

    def __setitem__(self, name: str, tensor: Array) -> None:
        with self._stepper.lock:
            if state := self._state_with_master(name):
                state.master = tensor
                self._stepper.invalidate_plan()
            else:
                self._exposed.given_masters[name] = tensor
                self._exposed.is_exposed = True

    def __delitem__(self, name: str) -> None:
        with self._stepper.lock:
            if state := self._state_with_master(name):
                state.master = None
                self._stepper.invalidate_plan()
            else:
                del self._exposed.given_masters[name]

    def __iter__(self) -> Iterator[str]:
        own = filter(self._state_with_master, self._groups.by_name)
        return iter(dict.fromkeys([*own, *self._exposed.given_masters]))


class _OneKind(_View):
    """One kind of accumulator, such as "moment1", by the names of its owners."""

    def __init__(self, exposed: ExposedState, kind: str) -> None:
        super().__init__(exposed)
        rules = self._groups.rules_by_state()
        self._kind, self._dialect = kind, self._groups.dialect(rules.values())
        self._owners: dict[str, tuple[ParamState, Rule]] = {}
        for live, rule in rules.items():
            state = exposed.visible(live, rule)
            if state and kind in layout_of(state, rule, self._dialect).present_keys:
                self._owners[owner_name(live.name, state.master is not None)] = live, rule

    def _entries(self, owner: str) -> tuple[ParamState, ParamState, dict[str, Array]]:
        live, rule = self._owners[owner]
        if (state := self._exposed.visible(live, rule)) is None:
            raise KeyError(owner)
        return live, state, self._exposed.entries(live, state, rule, self._dialect)

    def __getitem__(self, owner: str) -> Array:
        with self._stepper.lock:
            _, _, entries = self._entries(owner)
            key = state_key(owner, self._kind, private.optimizer_name(self._groups.optimizer))
            return named(entries[self._kind], key)

    def __setitem__(self, owner: str, tensor: Array) -> None:
        if owner not in self._owners:
            raise KeyError(
                f"{owner!r} has no accumulator {self._kind!r} to replace. Take a step or call "
                "_create_accumulators first, or use set_state_dict."
            )
        with self._stepper.lock:
            live, state, _ = self._entries(owner)
            self._exposed.replace_entry(live, state, self._kind, tensor)

    def __delitem__(self, owner: str) -> None:
        self[owner] = None

    def __iter__(self) -> Iterator[str]:
        return iter([owner for owner in self._owners if owner in self])


class Accumulators(_View):
    """`_accumulators`. Like a `defaultdict`, it has an empty dictionary for an unknown kind."""

    def _name_of(self, kind: str) -> str:
        return accumulator_name(kind, private.optimizer_name(self._groups.optimizer))

    def __getitem__(self, name: str) -> _OneKind:
        return _OneKind(self._exposed, name.removeprefix(self._name_of("")))

    def __setitem__(self, name: str, tensors: Mapping[str, Array]) -> None:
        given, view = dict(tensors), self[name]
        view.clear()
        view.update(given)

    def __delitem__(self, name: str) -> None:
        self[name].clear()

    def __contains__(self, name: object) -> bool:
        return name in list(iter(self))

    def __iter__(self) -> Iterator[str]:
        rules = self._groups.rules_by_state()
        dialect, kinds = self._groups.dialect(rules.values()), []
        for live, rule in rules.items():
            if state := self._exposed.visible(live, rule):
                kinds += layout_of(state, rule, dialect).present_keys
        return map(self._name_of, dict.fromkeys(kinds))

    def clear(self) -> None:
        """Free all state but the master weights. The next step starts afresh."""
        with self._stepper.lock:
            for state in self._groups.rules_by_state():
                master = state.master
                state.reset()
                if master is not None:
                    private.master_weights(self._groups.optimizer)[state.name] = master
            self._exposed.forget()
            self._stepper.invalidate_plan()
