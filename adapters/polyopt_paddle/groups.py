"""Read an optimizer's groups, and each parameter's `ParamAttr`, into `ParamGroup`s.

Scripts and wrappers edit Paddle's attributes between steps. One snapshot of them tells whether
the groups must be read again.
"""

import abc
import functools
import itertools
import operator
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from paddle.optimizer.lr import LRScheduler
from paddle.regularizer import L1Decay, L2Decay

from polyopt import CheckpointError, Rule
from polyopt.adapter import (
    Array,
    Dialect,
    ParamGroup,
    ParamState,
    Stepper,
    check_compaction,
    listing,
    structure,
    with_options,
)
from polyopt_paddle import private
from polyopt_paddle.backend import BACKEND, is_cpu_or_gpu
from polyopt_paddle.slices import Slices, is_slice

T = TypeVar("T")
Clips = list[tuple[Any, list[ParamState]]]  # each `grad_clip` object, with what it clips
Alike = dict[tuple[Any, ...], list[ParamState]]  # a group's parameters, by their own settings
CLIP_SCOPE = "clip_scope"  # Groups with equal values under this key are clipped as if one.
LINEAR_WEIGHT = re.compile(r"linear_\d+\.w_\d+(_deepcopy_\d+)*")


@dataclass(slots=True)
class Subgroup(ParamGroup):
    """The parameters of one declared group whose own settings, such as `ParamAttr`, agree."""

    number: int = 0  # of the declared group
    lr_multiplier: float = 1.0  # of the optimizer's learning rate, or of the group's own
    need_clip: bool = True


def penalties(regularizer: Any, owner: str) -> tuple[float, float | None]:
    """Return a regularizer's L1 and L2 coefficients. Without a regularizer, the second is None."""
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


def param_attrs(params: Iterable[Array]) -> list[tuple[float, bool, Any]]:
    """Return each parameter's learning-rate multiplier, `need_clip` and regularizer."""
    return [
        (
            (getattr(param, "optimize_attr", None) or {}).get("learning_rate", 1.0),
            getattr(param, "need_clip", True),
            getattr(param, "regularizer", None),
        )
        for param in params
    ]


def _can_round(param: Array) -> bool:
    """Whether stochastic rounding is known to work for a parameter."""
    # Pipeline stages would round their copies of a tied weight with different bits.
    is_tied = private.first_of_tied.get(param) is not None
    return is_cpu_or_gpu(param.place) and not (is_tied or param.is_dist())


class _Snapshot:
    """Objects as they were at one time. Comparing by identity is quick, and safe for tensors."""

    def __init__(self, objects: list[Any], tensors: Iterable[Array]) -> None:
        self._objects, self._tensors = objects, list(tensors)
        self._regularizers = [each for each in objects if isinstance(each, L1Decay | L2Decay)]
        self._values = self._mutable_values()

    def _mutable_values(self) -> list[Any]:
        numbers = [tensor.tolist() for tensor in self._tensors]
        return [*numbers, *map(private.coefficient, self._regularizers)]

    def matches(self, objects: list[Any]) -> bool:
        return (
            len(objects) == len(self._objects)
            and all(map(operator.is_, objects, self._objects))
            and self._mutable_values() == self._values
        )


class Groups(abc.ABC):
    """An optimizer's groups, as declared, as split into subgroups, and as merged for a step.

    A subclass says where the options come from. A step that follows no edit runs none of its code.
    """

    _option_attributes: Sequence[str] = ()  # the optimizer's attributes that hold options

    def __init__(self, optimizer: Any, stepper: Stepper) -> None:
        self.optimizer, self.stepper = optimizer, stepper
        self.states: list[list[ParamState]] = []  # for each declared group
        self.own_lrs: dict[int, float] = {}  # of groups that ignore the optimizer's learning rate
        self.slices: Slices | None = None  # under sharding stage 3
        # Under an engine with flat slices, it returns the whole parameter that one was cut from.
        self.unflattened: Callable[[Array], Array] | None = None
        self.elsewhere: set[ParamState] = set()  # the parameters that only other ranks step
        self._scopes: Clips = []  # a checkpoint's clipping, which may span several groups
        # The matrices that are stored as (in, out), where only the random bits would notice.
        self._linear: set[ParamState] = set()
        self.version = 0  # It grows whenever the groups are read again.
        # The plain list that sharding has given the optimizer, and what is stepped in its place.
        self._hidden: tuple[list[Array], list[Any]] | None = None

        self._snapshot: _Snapshot | None = None
        self._tensor_options: dict[int, Array] = {}  # Their values may change in place.
        self._order: list[dict[str, Any]] = []
        self._checked_ids: list[list[int]] = []  # of the parameters that `_check_group` has seen
        self._final_precision: object = None  # the stepper's, once a step has been taken with it

        self._alike: list[Alike] = []  # for each declared group
        self._sorted_by: object = None  # what `_alike` depends on
        self._subgroups: list[Subgroup] = []
        self._merged: list[Subgroup] = []
        self._merged_at_lr: tuple[float, list[ParamGroup]] | None = None
        self.merged_params: list[list[Array]] = []  # the tensors of each merged group

    @abc.abstractmethod
    def rule(self, number: int) -> Rule:
        """Return a group's rule, at any learning rate."""

    @abc.abstractmethod
    def dialect(self, rules: Iterable[Rule]) -> Dialect | None:
        """Return the native class under whose keys the state is saved."""

    @abc.abstractmethod
    def _check_group(self, number: int, states: list[ParamState]) -> None:
        """Check a group that is new, or whose parameters have changed."""

    @abc.abstractmethod
    def _read_edits(self) -> object:
        """Check the groups' dictionaries, and take over any options that were edited there.

        Return whatever `_sort` reads of them, besides the multipliers.
        """

    @abc.abstractmethod
    def _sort(self, number: int) -> Alike:
        """Sort a group's parameters by their own settings."""

    @abc.abstractmethod
    def _split(self, number: int, alike: Alike) -> Iterator[Subgroup]:
        """Make subgroups of what `_sort` returned. The rules may have any learning rate."""

    @abc.abstractmethod
    def _store_rules(self, changes: Mapping[int, Rule], names: Iterable[str]) -> None:
        """Make `rule` return these, whose options `names` have changed, or raise and store none."""

    @abc.abstractmethod
    def _renumber(self, moves: Mapping[int, int]) -> None:
        """Carry what is kept for each group to its new number, and forget those that have none."""

    @property
    def declared(self) -> list[Any]:
        """The list of groups, or of parameters."""
        declared = private.param_groups(self.optimizer)
        if self._hidden and self._hidden[0] is declared:
            return self._hidden[1]
        return declared or []

    @property
    def grouped(self) -> bool:
        declared = self.declared
        return bool(declared) and isinstance(declared[0], dict)

    @property
    def dictionaries(self) -> list[dict[str, Any]]:
        return self.declared if self.grouped else [{"params": self.declared}]

    @property
    def params(self) -> list[Array]:
        return [param for group in self.dictionaries for param in group["params"]]

    @property
    def scheduler(self) -> Any:
        lr = private.learning_rate(self.optimizer)
        return lr if isinstance(lr, LRScheduler) else None

    @property
    def has_pieces(self) -> bool:
        """Whether any parameter is stepped as a piece of one that is divided among processes."""
        return any(state.partition for state in itertools.chain(*self.states))

    @functools.cached_property
    def by_name(self) -> dict[str, ParamState]:
        return {state.name: state for state in itertools.chain(*self.states)}

    def lr_multiplier(self, number: int) -> float:
        return float(self.dictionaries[number].get("learning_rate", 1.0))

    def clips(self) -> Clips:
        """Return each `grad_clip` with its parameters. Even a "global" norm is one group's."""
        default = private.grad_clip(self.optimizer)
        scopes: dict[object, tuple[Any, list[ParamState]]] = {}
        for group, states in zip(self.dictionaries, self.states, strict=True):
            if (clip := group.get("grad_clip", default)) is not None:
                key = id(clip), group.get(CLIP_SCOPE, id(group))
                scopes.setdefault(key, (clip, []))[1].extend(states)
        return [*self._scopes, *scopes.values()]

    def follow_list(self, listed: list[Array], stepped: list[Array]) -> None:
        """Step some tensors for as long as the optimizer has the list that it is being given."""
        if stepped is not listed:
            self._hidden = listed, stepped

    def hidden_clips(self) -> list[Any]:
        """Return the `grad_clip` objects that Paddle's wrappers do not find."""
        return []

    def follow_precision(self, stepping: bool = False) -> None:
        """Until the first step the model may be cast, and a load may change the rounding.

        With `stepping`, the optimizer may fall back on master weights.
        """
        stepper = self.stepper
        is_final = stepper.engines and stepper.precision is self._final_precision
        if stepper.has_own_precision and not is_final:
            self._choose_precision(stepping)
            self._final_precision = stepper.precision if stepping else None

    def _choose_precision(self, stepping: bool) -> None:
        stepper, states = self.stepper, list(itertools.chain(*self.states))
        for state in states:
            stepper.follow_cast(state)
        if stepping and stepper.precision.rounding == "stochastic":
            rounded = (state.param for state in states if state.precision.rounding == "stochastic")
            params = (param for param in rounded if not param.stop_gradient)
            # Flat slices of a Linear's weight would have to be gathered to be rounded.
            is_flat = self.unflattened is not None
            if any(BACKEND.is_half(x) and (is_flat or not _can_round(x)) for x in params):
                stepper.fall_back_on_masters()
        for state in self._linear:
            is_asked = not stepper.chooses_rounding and state.param.ndim == 2  # It is no slice.
            rounds = BACKEND.is_half(state.param) or is_asked
            transposed = state.precision.is_compact or (state.precision.is_random and rounds)
            if transposed != state.transposed:
                state.transposed = transposed
                stepper.invalidate_plan()

    def _check_compaction(self, number: int, rule: Rule, states: list[ParamState]) -> None:
        precision = self.stepper.precision.of_group(self.dictionaries[number])
        wholes = [replace(x, param=self._whole(x.param), precision=precision) for x in states]
        check_compaction(BACKEND, [ParamGroup(rule, wholes)])

    def _whole(self, param: Array) -> Array:
        return self.unflattened(param) if self.unflattened else param

    def declared_rules(self) -> list[Rule]:
        """Return each declared group's rule, at its present learning rate."""
        self.refresh()
        return [
            self._at_lr(self.rule(number), number, self.lr_multiplier(number))
            for number in range(len(self.states))
        ]

    def subgroups(self) -> list[Subgroup]:
        """Return all subgroups, at their present learning rates."""
        self.refresh()
        return [
            replace(group, rule=self._at_lr(group.rule, group.number, group.lr_multiplier))
            for group in self._subgroups
        ]

    def merged(self) -> list[ParamGroup]:
        """Like `subgroups`, but those that step alike are joined."""
        self.refresh()
        lr = self.optimizer.get_lr()
        if self._merged_at_lr is None or self._merged_at_lr[0] != lr:
            groups = [
                group.like(
                    self._at_lr(group.rule, group.number, group.lr_multiplier), group.parameters
                )
                for group in self._merged
            ]
            self._merged_at_lr = lr, groups
        return self._merged_at_lr[1]

    def rules_by_state(self) -> dict[ParamState, Rule]:
        """Return each parameter's rule for a state dict, and bring its name up to date."""
        rules = {state: group.rule for group in self.subgroups() for state in group.parameters}
        for state in rules:
            state.name = state.param.name  # A script can assign it.
        names = Counter(state.name for state in rules)
        if repeated := [name for name, count in names.items() if count > 1]:
            raise CheckpointError(
                f"A state dict is keyed by parameter name, but {listing(repeated)} names several "
                "parameters. Give each its own `name`."
            )
        self.by_name = {state.name: state for state in rules}
        return rules

    def set_options(self, changes: Mapping[int, Rule], names: Iterable[str]) -> None:
        """Give these groups their rules, whose options `names` have changed, or raise."""
        self._snapshot = None
        if "lr" in names:
            if self.scheduler is not None and changes.keys() - self.own_lrs.keys():
                raise ValueError("lr follows the optimizer's scheduler. Change that instead.")
            if not all(map(self.lr_multiplier, changes)):
                raise ValueError(
                    "lr cannot be set in a group whose 'learning_rate' multiplier is 0."
                )
        self._store_rules(changes, names)
        if "lr" in names:
            everywhere = len(changes) == len(self.states) and self.scheduler is None
            for number, rule in changes.items():
                if everywhere and number not in self.own_lrs and self.lr_multiplier(number) == 1:
                    self.optimizer.set_lr(rule.lr)
                else:
                    self.own_lrs[number] = rule.lr / self.lr_multiplier(number)

    def _at_lr(self, rule: Rule, number: int, multiplier: float) -> Rule:
        lr = self.own_lrs[number] if number in self.own_lrs else self.optimizer.get_lr()
        return with_options(rule, {"lr": multiplier * float(lr)})

    def refresh(self) -> None:
        """Read the groups again if anything was edited, or raise if it cannot be followed."""
        sources = self._sources()
        if self._snapshot and not self.slices and self._snapshot.matches(sources):
            return
        self._snapshot, self._tensor_options = None, {}
        self._read_order()
        self._read_parameters()
        self._sort_parameters(self._read_edits())
        self._subgroups = [
            group
            for number, alike in enumerate(self._alike)
            for group in self._split(number, alike)
        ]
        self._merge()
        self.version += 1
        self._snapshot = _Snapshot(sources, self._tensor_options.values())

    def _sources(self) -> list[Any]:
        """Return every object on which the groups depend, besides the optimizer's learning rate."""
        groups, chain = self.dictionaries, itertools.chain.from_iterable
        param_lists = [group["params"] for group in groups]
        sources = [
            *chain(self.own_lrs.items()),
            *map(len, groups),
            *chain(groups),
            *chain(map(dict.values, groups)),
            *chain([*params, None] for params in param_lists),
            *chain(param_attrs(chain(param_lists))),
        ]
        if self._option_attributes:
            sources += map(vars(self.optimizer).get, self._option_attributes)
            sources += private.defaults(self.optimizer).values()
        return sources

    def _read_order(self) -> None:
        """Follow groups that were removed, replaced or reordered."""
        order = list(self.dictionaries)
        # A copy of a group shares its list of parameters.
        numbers = {id(group["params"]): number for number, group in enumerate(order)}
        keys = [id(group["params"]) for group in self._order]
        moves = {at: numbers[key] for at, key in enumerate(keys) if key in numbers}
        if self._order and not self.grouped:
            moves = {0: 0}
        if list(moves.values()) != list(range(len(self._order))):
            self.own_lrs, self._checked_ids = renumbered(self.own_lrs, moves), []
            self._renumber(moves)
        self._order = order

    def _read_parameters(self) -> None:
        """Give each parameter its `ParamState`, which it keeps if it moves to another group."""
        param_lists = [group["params"] for group in self.dictionaries]
        if self.slices:
            if self.grouped:  # There, stage 3 renews a slice only where it finds the parameter.
                for params in param_lists:
                    params[:] = map(self.slices.whole, params)
            param_lists = [list(map(self.slices.present, params)) for params in param_lists]
        ids = [list(map(id, params)) for params in param_lists]
        if ids == self._checked_ids:
            return

        counts = Counter(itertools.chain(*ids))
        known = {id(state.param): state for state in itertools.chain(*self.states)}
        old_slices = {
            x.name: x for key, x in known.items() if key not in counts and is_slice(x.name)
        }

        def state_of(param: Array) -> ParamState:
            state = known.get(id(param)) or old_slices.pop(param.name, None)
            state = state or ParamState(param, param.name)
            state.param = param
            return state

        grouped_states = [list(map(state_of, params)) for params in param_lists]
        for number, states in enumerate(grouped_states):
            for state in states:
                if counts[id(state.param)] > 1:
                    raise ValueError(f"Parameter {state.name!r} is listed twice. List each once.")
            self._check_group(number, states)
        self.states, self._checked_ids, self._final_precision = grouped_states, ids, None
        self._sorted_by = None
        vars(self).pop("by_name", None)
        if self.stepper.has_own_precision:
            self._linear.intersection_update(itertools.chain(*self.states))
            pairs = zip(self.dictionaries, self.states, strict=True)
            self.stepper.set_precision(pairs, lambda param: not param.stop_gradient)

    def _sort_parameters(self, inherited: object) -> None:
        """Sorting calls the script's functions, so an option that changes every step skips it."""
        attrs = param_attrs(map(operator.attrgetter("param"), itertools.chain(*self.states)))
        coefficients = [private.coefficient.get(x, x) for _, _, x in attrs if x is not None]
        multipliers = [group.get("learning_rate") for group in self.dictionaries]
        sorted_by = attrs, coefficients, multipliers, inherited
        if sorted_by != self._sorted_by:
            self._alike = list(map(self._sort, range(len(self.states))))
            self._sorted_by = sorted_by

    def _merge(self) -> None:
        merged: dict[object, Subgroup] = {}
        for group in self._subgroups:
            lr = group.lr_multiplier, self.own_lrs.get(group.number)
            key = structure(group.rule), lr, group.preprocessing, group.lazy
            if key not in merged:
                merged[key] = replace(group, parameters=[])
            merged[key].parameters += group.parameters
        self._merged, self._merged_at_lr = list(merged.values()), None
        self.merged_params = [[x.param for x in group.parameters] for group in self._merged]
