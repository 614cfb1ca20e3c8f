"""From Paddle's groups and per-parameter attributes to batches."""

import abc
import functools
import itertools
import operator
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from paddle.optimizer.lr import LRScheduler
from paddle.regularizer import L1Decay, L2Decay

from polyopt import Rule
from polyopt.adapter import Array, Dialect, ParamGroup, ParamState, structure, with_options
from polyopt_paddle import private
from polyopt_paddle.slices import Slices, is_slice

T = TypeVar("T")
Clips = list[tuple[Any, list[ParamState]]]


class Part(NamedTuple):
    """What the parameters of one batch have in common, besides their group's rule."""

    group: int
    multiplier: float  # of the optimizer's rate, or of the group's own
    clipped: bool
    l1: float = 0.0
    l2: float | None = None  # None without a regularizer
    decays: bool = True


def penalties(regularizer: Any, owner: str) -> tuple[float, float | None]:
    """Return a regularizer's L1 and L2 coefficients."""
    if regularizer is None or isinstance(regularizer, int | float):
        return 0.0, regularizer
    if type(regularizer) not in (L1Decay, L2Decay):
        raise TypeError(
            f"The regularizer of {owner} must be L1Decay or L2Decay, not "
            f"{type(regularizer).__name__}. Add that penalty to the loss instead."
        )
    coefficient = private.coefficient(regularizer)
    return (coefficient, 0.0) if type(regularizer) is L1Decay else (0.0, coefficient)


def renumbered(values: Mapping[int, T], moves: Mapping[int, int]) -> dict[int, T]:
    return {moves[number]: value for number, value in values.items() if number in moves}


def attributes(params: Iterable[Array]) -> list[tuple[float, bool, Any]]:
    """Return each parameter's ParamAttr: its multiplier, `need_clip` and regularizer."""
    return [
        (
            (getattr(param, "optimize_attr", None) or {}).get("learning_rate", 1.0),
            getattr(param, "need_clip", True),
            getattr(param, "regularizer", None),
        )
        for param in params
    ]


class _Reading:
    """Objects as they were at one time. Comparing by identity is quick, and safe for tensors."""

    def __init__(self, objects: list[Any], tensors: Iterable[Array]) -> None:
        self._objects, self._tensors = objects, list(tensors)
        self._regularizers = [each for each in objects if isinstance(each, L1Decay | L2Decay)]
        self._values = self._inner_values()

    def _inner_values(self) -> list[Any]:
        numbers = [tensor.tolist() for tensor in self._tensors]
        return [*numbers, *map(private.coefficient, self._regularizers)]

    def holds(self, objects: list[Any]) -> bool:
        return (
            len(objects) == len(self._objects)
            and all(map(operator.is_, objects, self._objects))
            and self._inner_values() == self._values
        )


class Groups(abc.ABC):
    """An optimizer's groups. Scripts and wrappers edit them, so each step looks for changes."""

    slices: Slices | None = None  # under sharding stage 3
    merges = 0  # grows whenever the merged batches are made anew

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        self.slots: list[list[ParamState]] = []
        self.own_rates: dict[int, float] = {}  # groups that do not follow the optimizer's rate
        self.merged_params: list[list[Array]] = []  # those of the latest `merged_batches`
        self._order: list[dict[str, Any]] = []
        self._identities: list[list[int]] = []
        self._attributes: object = None
        self._parts: dict[Part, list[ParamState]] = {}
        self._tensors: dict[int, Array] = {}  # options whose value may change in place
        self._reading: _Reading | None = None
        self._merged: list[tuple[Part, ParamGroup]] = []
        self._latest: tuple[float, list[ParamGroup]] | None = None

    @functools.cached_property
    def by_name(self) -> dict[str, ParamState]:
        return {slot.name: slot for slot in itertools.chain(*self.slots)}

    @abc.abstractmethod
    def rule(self, number: int) -> Rule:
        """Return a group's rule, at any rate."""

    @abc.abstractmethod
    def dialect(self, rules: Iterable[Rule]) -> Dialect | None:
        """Return the class whose keys hold the state."""

    @abc.abstractmethod
    def _admit(self, number: int, slots: list[ParamState]) -> None:
        """Check a group that is new, or whose parameters have changed."""

    def _admitted(self) -> None:  # noqa: B027
        """All groups have been checked, and have their slots."""

    @abc.abstractmethod
    def _part(self, number: int, param: Array) -> Part:
        """Return a parameter's own settings."""

    @abc.abstractmethod
    def _batch(self, part: Part, rule: Rule, slots: list[ParamState]) -> ParamGroup:
        """Apply a part's settings to its group's rule."""

    @abc.abstractmethod
    def _keep(self, changes: Mapping[int, Rule], names: Iterable[str]) -> None:
        """Make `rule` return these, or raise and keep none."""

    @abc.abstractmethod
    def _renumber(self, moves: Mapping[int, int]) -> None:
        """Carry what is kept for each group to its new number, and forget those that have none."""

    @abc.abstractmethod
    def _take_edits(self) -> object:
        """Take over edits to the groups. Return whatever `_part` reads of them."""

    @abc.abstractmethod
    def _watched(self) -> list[Any]:
        """Return the optimizer's attributes that `rule`, `_part` and `_batch` read."""

    @property
    def declared(self) -> list[Any]:
        """The list of groups, or of parameters."""
        return private.param_groups(self.optimizer) or []

    @property
    def grouped(self) -> bool:
        declared = self.declared
        return bool(declared) and isinstance(declared[0], dict)

    @property
    def dictionaries(self) -> list[dict[str, Any]]:
        return self.declared if self.grouped else [{"params": self.declared}]

    @property
    def scheduler(self) -> Any:
        rate = private.learning_rate(self.optimizer)
        return rate if isinstance(rate, LRScheduler) else None

    def clips(self) -> Clips:
        """Return each clipper with its slots. Paddle clips a group alone, even by "global" norm."""
        default = private.grad_clip(self.optimizer)
        return [
            (clip, slots)
            for group, slots in zip(self.dictionaries, self.slots, strict=True)
            if (clip := group.get("grad_clip", default)) is not None
        ]

    def hidden_clips(self) -> list[Any]:
        """Return the clippers that Paddle's wrappers do not find."""
        return []

    def follow_precision(self, stepping: bool = False) -> None:  # noqa: B027
        """Choose how weights are rounded, if that is open. `stepping` allows master weights."""

    def _follow(self, members: list[list[Array]]) -> None:
        identities = [list(map(id, params)) for params in members]
        if identities == self._identities:
            return
        known = {id(slot.param): slot for slot in itertools.chain(*self.slots)}
        stays = {id(each) for each in itertools.chain(*members)}
        left = {x.name: x for key, x in known.items() if key not in stays and is_slice(x.name)}
        slots = [
            [known.get(id(x)) or left.pop(x.name, None) or ParamState(x, x.name) for x in params]
            for params in members
        ]
        for slot, param in zip(itertools.chain(*slots), itertools.chain(*members), strict=True):
            slot.param = param
        counts = Counter(map(id, itertools.chain(*members)))
        for number, group in enumerate(slots):
            for slot in group:
                if counts[id(slot.param)] > 1:
                    raise ValueError(f"Parameter {slot.name!r} is listed twice. List each once.")
            self._admit(number, group)
        self.slots, self._identities, self._attributes = slots, identities, None
        vars(self).pop("by_name", None)
        self._admitted()

    def _follow_order(self) -> None:
        """Follow groups that were removed, replaced or reordered."""
        order = list(self.dictionaries)
        # A copy of a group shares its list of parameters.
        numbers = {id(group["params"]): number for number, group in enumerate(order)}
        keys = [id(group["params"]) for group in self._order]
        moves = {at: numbers[key] for at, key in enumerate(keys) if key in numbers}
        if self._order and not self.grouped:
            moves = {0: 0}
        if list(moves.values()) != list(range(len(self._order))):
            self.own_rates, self._identities = renumbered(self.own_rates, moves), []
            self._renumber(moves)
        self._order = order

    def parts(self) -> dict[Part, list[ParamState]]:
        self._follow_order()
        members = [group["params"] for group in self.dictionaries]
        if self.slices:
            # In a group, stage 3 renews a slice only where it finds the whole parameter.
            for params in members if self.grouped else ():
                params[:] = map(self.slices.whole, params)
            members = [list(map(self.slices.present, params)) for params in members]
        self._follow(members)
        own = attributes(itertools.chain(*members))
        coefficients = [private.coefficient.get(each, each) for *_, each in own if each is not None]
        multipliers = [group.get("learning_rate") for group in self.dictionaries]
        found = own, coefficients, multipliers, self._take_edits()
        if found != self._attributes:
            parts = defaultdict(list)
            for number, slots in enumerate(self.slots):
                for slot in slots:
                    parts[self._part(number, slot.param)].append(slot)
            self._attributes, self._parts = found, dict(parts)
        return self._parts

    def _at_rate(self, number: int, multiplier: float, rule: Rule | None = None) -> Rule:
        rate = self.own_rates[number] if number in self.own_rates else self.optimizer.get_lr()
        return with_options(rule or self.rule(number), {"lr": multiplier * float(rate)})

    def multiplier(self, number: int) -> float:
        return float(self.dictionaries[number].get("learning_rate", 1.0))

    def declared_rules(self) -> list[Rule]:
        self.parts()
        return [self._at_rate(at, self.multiplier(at)) for at in range(len(self.slots))]

    def batches(self) -> list[ParamGroup]:
        return [
            self._batch(part, self._at_rate(part.group, part.multiplier), slots)
            for part, slots in self.parts().items()
        ]

    def _sources(self) -> list[Any]:
        """Return every object on which the batches depend, besides the optimizer's rate."""
        groups, chain = self.dictionaries, itertools.chain.from_iterable
        members = [group["params"] for group in groups]
        return [
            *self._watched(),
            *chain(self.own_rates.items()),
            *map(len, groups),
            *chain(groups),
            *chain(map(dict.values, groups)),
            *chain([*params, None] for params in members),
            *chain(attributes(chain(members))),
        ]

    def merged_batches(self) -> list[ParamGroup]:
        """Like `batches`, but groups that step alike share one, and it is kept while it holds."""
        sources = self._sources()
        if self._reading is None or self.slices or not self._reading.holds(sources):
            self._reading, self._tensors = None, {}
            merged: dict[object, tuple[Part, ParamGroup]] = {}
            for batch, part in zip(self.batches(), self._parts, strict=True):
                rate = part.multiplier, self.own_rates.get(part.group)
                key = structure(batch.rule), rate, batch.preprocessing, batch.lazy
                merged.setdefault(key, (part, replace(batch, parameters=[])))[1].parameters.extend(
                    batch.parameters
                )
            self._merged, self._latest = list(merged.values()), None
            self.merges += 1
            self.merged_params = [[s.param for s in batch.parameters] for _, batch in self._merged]
            self._reading = _Reading(sources, self._tensors.values())
        now = self.optimizer.get_lr()
        if self._latest is None or self._latest[0] != now:
            self._latest = (
                now,
                [
                    batch.like(
                        self._at_rate(part.group, part.multiplier, batch.rule), batch.parameters
                    )
                    for part, batch in self._merged
                ],
            )
        return self._latest[1]

    def change(self, changes: Mapping[int, Rule], names: Iterable[str]) -> None:
        self._reading = None
        if "lr" in names:
            if self.scheduler is not None and changes.keys() - self.own_rates.keys():
                raise ValueError("lr follows the optimizer's scheduler. Change that instead.")
            if not all(map(self.multiplier, changes)):
                raise ValueError(
                    "lr cannot be set in a group whose 'learning_rate' multiplier is 0."
                )
        self._keep(changes, names)
        if "lr" in names:
            everywhere = len(changes) == len(self.slots) and self.scheduler is None
            for number, rule in changes.items():
                if everywhere and number not in self.own_rates and self.multiplier(number) == 1:
                    self.optimizer.set_lr(rule.lr)
                else:
                    self.own_rates[number] = rule.lr / self.multiplier(number)
