"""The groups of `Optimizer`."""

import functools
import itertools
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import paddle

from polyopt import Rule
from polyopt.adapter import (
    Array,
    Dialect,
    ParamGroup,
    ParamState,
    Preprocessing,
    Stepper,
    check_compaction,
    check_followed,
    group_rule,
    has_coupled_decay,
    is_lazy,
    is_sequence,
    listing,
    options_of,
    own_keys,
    stored_layout,
    traits,
    with_options,
)
from polyopt.frameworks.paddle.optimizers import own_dialect
from polyopt_paddle import private
from polyopt_paddle.backend import BACKEND, is_cpu_or_gpu
from polyopt_paddle.groups import Clips, Groups, Part, attributes, penalties, renumbered
from polyopt_paddle.model import model_tensors

_RESERVED = ("params", "rule", "sparse", "learning_rate", "grad_clip", "transposed", "state_dtype")
# Arguments of Paddle's classes that bear on the update: the value that asks for nothing, and what
# to do instead. Those that are options of some rule are refused as such.
_NATIVE_ARGUMENTS = {
    "use_nesterov": (False, "Use the option 'nesterov' of polyopt.SGD"),
    "lazy_mode": (False, "Use 'sparse': 'lazy'"),
    "lamb_weight_decay": (None, "Use the option 'weight_decay'"),
    "batch_num": (None, "Use the option 'batches' of polyopt.SAG"),
    "learning_rate_range": (None, "Use the option 'step_sizes' of polyopt.Rprop"),
    "use_lowprecision_moment": (False, "Use 'state_dtype'"),
    "rescale_grad": (1.0, "Scale the loss, or use the drop-in polyopt_paddle.Momentum"),
    "lr_ratio": (None, "Make a group for each ratio, with that as its 'learning_rate'"),
    "apply_decay_param_fun": (None, "Put the exempt parameters in a group with 'weight_decay': 0"),
    "exclude_from_weight_decay_fn": (
        None,
        "Put those parameters in a group with 'weight_decay': 0",
    ),
}
_LINEAR_WEIGHT = re.compile(r"linear_\d+\.w_\d+(_deepcopy_\d+)*")


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key != "params"}


def _options(rule: Rule, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the rule's options among a group's settings. Keys such as "name" are the user's."""
    others = {*_RESERVED, *own_keys(rule, [key for key in settings if key not in _RESERVED])}
    return {key: value for key, value in settings.items() if key not in others}


def _refuse_native_arguments(rule: Rule, group: Mapping[str, Any]) -> None:
    for key, (neutral, remedy) in _NATIVE_ARGUMENTS.items():
        if key == "use_nesterov":
            neutral = group.get("nesterov", getattr(rule, "nesterov", False))
        if group.get(key) not in (None, neutral) and key not in options_of(rule):
            raise ValueError(
                f"A group of Optimizer takes the options of its rule, {rule.name}, but one has "
                f"{key}={group[key]!r}, which only Paddle's own classes read. {remedy}."
            )


def _identity(param: Array) -> object:
    """A static program hands out a new object each time it is asked for a parameter."""
    return id(param) if isinstance(param, paddle.Tensor) else param.name


def _can_round(param: Array) -> bool:
    """Whether stochastic rounding is known to work for a parameter."""
    # Pipeline stages would round their copies of a tied weight with different bits.
    is_tied = private.first_of_tied.get(param) is not None
    return is_cpu_or_gpu(param.place) and not (is_tied or param.is_dist())


def _check_local(rule: Rule, slots: list[ParamState]) -> None:
    for slot in slots:
        is_divided = isinstance(slot.param, paddle.Tensor) and slot.param.is_dist()
        if (
            is_divided
            and not slot.param.stop_gradient
            and stored_layout(BACKEND, slot, rule).arrays
        ):
            raise ValueError(
                f"Parameter {slot.name!r} is a distributed tensor, and Optimizer cannot divide the "
                f"state of {rule.name} likewise. Under automatic parallelism, use a drop-in such "
                "as polyopt_paddle.AdamW."
            )


class RuleGroups(Groups):
    """A group's dictionary is turned into a rule when it is added. Edits then change that rule."""

    _rounded_as: object = None
    # The plain list that sharding has put in the place of the groups, and those groups.
    _behind: tuple[list[Array], list[dict[str, Any]]] | None = None

    def __init__(self, optimizer: Any, default: Rule, model: Any, stepper: Stepper) -> None:
        super().__init__(optimizer)
        self._default, self._stepper = default, stepper
        self._rules: dict[int, Rule] = {}
        self._seen: dict[int, dict[str, Any]] = {}
        self._model = model
        self._preprocessings: dict[int, Preprocessing] = {}
        self._scopes: Clips = []

    @functools.cached_property
    def _linear(self) -> set[ParamState]:
        """The matrices that are stored as (in, out), where only the random bits would notice."""
        return set()

    def pin(self, preprocessings: list[Preprocessing], clips: Clips) -> None:
        """Use a checkpoint's settings, into which the parameters' attributes were resolved."""
        self._preprocessings, self._scopes = dict(enumerate(preprocessings)), clips
        self._identities, self._reading = [], None
        self.parts()

    def clips(self) -> Clips:
        return self._scopes + super().clips()

    def hidden_clips(self) -> list[Any]:
        own = [group.get("grad_clip") for group in self.dictionaries]
        return [*own, *(clip for clip, _ in self._scopes)]

    def keep_only(self, params: list[Array]) -> None:
        """Leave in each group those of these tensors that have the name of one of its own."""
        given = {param.name: param for param in params}
        if strangers := given.keys() - {x.name for g in self.dictionaries for x in g["params"]}:
            raise ValueError(
                f"The optimizer has groups, and was handed {listing(sorted(strangers))}, which is "
                "in none of them. Turn off the sharding's tensor fusion, or build the optimizer "
                "over a plain list of parameters."
            )
        for group in self.dictionaries:
            kept = [at for at, param in enumerate(group["params"]) if param.name in given]
            if isinstance(flags := group.get("transposed"), list):
                flags[:] = [flags[at] for at in kept]
            group["params"][:] = [given[group["params"][at].name] for at in kept]
        self._behind = params, self.dictionaries

    @property
    def declared(self) -> list[Any]:
        is_hidden = self._behind and self._behind[0] is private.param_groups(self.optimizer)
        return self._behind[1] if self._behind and is_hidden else super().declared

    def follow_precision(self, stepping: bool = False) -> None:
        """Until the first step the model may be cast, and a load may change the rounding."""
        stepper = self._stepper
        if stepper.engines and stepper.precision is self._rounded_as:
            return
        slots = list(itertools.chain(*self.slots))
        for slot in slots:
            stepper.follow_cast(slot)
        if stepping and stepper.precision.rounding == "stochastic":
            rounded = (slot.param for slot in slots if slot.precision.rounding == "stochastic")
            params = (param for param in rounded if not param.stop_gradient)
            if any(BACKEND.is_half(each) and not _can_round(each) for each in params):
                stepper.fall_back_on_masters()
        for slot in self._linear:
            rounds = BACKEND.is_half(slot.param) or not stepper.chooses_rounding
            turned = slot.precision.is_compact or (slot.precision.is_random and rounds)
            if turned != slot.transposed:
                slot.transposed = turned
                stepper.invalidate_plan()
        self._rounded_as = stepper.precision if stepping else None

    def rule(self, number: int) -> Rule:
        return self._rules[number]

    def dialect(self, rules: Iterable[Rule]) -> Dialect | None:
        return own_dialect(list(rules))

    def _admit(self, number: int, slots: list[ParamState]) -> None:
        group = self.dictionaries[number]
        rule = self._rules.get(number)
        if rule is None:
            rule = group_rule(self._default, {"rule": group.get("rule", self._default)})
            _refuse_native_arguments(rule, group)
            rule = with_options(rule, _options(rule, group))
        is_lazy(group)
        self._check_keys(rule, group)
        _check_local(rule, slots)
        self._check_rates(number, group)
        self._orient(number, rule, slots)
        precision = self._stepper.precision.of_group(group)
        check_compaction(
            BACKEND, [ParamGroup(rule, [replace(x, precision=precision) for x in slots])]
        )
        if number not in self._rules:
            self._rules[number], self._seen[number] = rule, _settings(group)
            if "learning_rate" not in group and {"lr", "rule"} & group.keys():
                self.own_rates[number] = rule.lr

    def _admitted(self) -> None:
        self._linear.intersection_update(itertools.chain(*self.slots))
        self._rounded_as = None
        pairs = zip(self.dictionaries, self.slots, strict=True)
        self._stepper.set_precision(pairs, lambda param: not param.stop_gradient)

    def _renumber(self, moves: Mapping[int, int]) -> None:
        self._rules, self._seen = renumbered(self._rules, moves), renumbered(self._seen, moves)
        self._preprocessings = renumbered(self._preprocessings, moves)

    def _take_edits(self) -> None:
        for number, group in enumerate(self.dictionaries):
            now, seen = _settings(group), self._seen[number]
            edits = {k: v for k, v in now.items() if k not in seen or v is not seen[k]}
            if not edits and len(now) == len(seen):
                continue
            rule, removed = self._rules[number], seen.keys() - now.keys()
            fixed = (edits.keys() | removed) & {"rule", "transposed", "state_dtype"}
            if refused := fixed | (removed & options_of(rule).keys()):
                raise ValueError(
                    f"Group {number} cannot have its {listing(sorted(refused))} replaced or "
                    "removed. Put that back and assign new values to options, or build a new "
                    "optimizer."
                )
            _refuse_native_arguments(rule, edits)
            self._check_keys(rule, edits)
            self._stepper.precision.of_group(edits)
            self._check_rates(number, group)
            self._keep({number: with_options(rule, _options(rule, edits))}, ())
            if "lr" in edits:
                self.own_rates[number] = self._rules[number].lr
            elif "learning_rate" in edits.keys() - seen.keys():
                self.own_rates.pop(number, None)
            self._seen[number] = now

    def _watched(self) -> list[Any]:
        return []

    def _check_keys(self, rule: Rule, group: Mapping[str, Any]) -> None:
        masters = ("master_weights", "multi_precision") if self._stepper.master_weights else ()
        check_followed(group, {*options_of(rule), *masters})

    def _check_rates(self, number: int, group: Mapping[str, Any]) -> None:
        rates = {"lr", "learning_rate"} & group.keys()
        if len(rates) == 2:
            raise ValueError(
                f"Group {number} has both 'lr', a constant rate, and 'learning_rate', a "
                "multiplier of the optimizer's. Give it one of them."
            )
        if "rule" in group and self.scheduler is not None and not rates:
            raise ValueError(
                f"Group {number} has its own rule, and the optimizer has a schedule. Give the "
                "group 'learning_rate', a multiplier of the schedule, or 'lr', a constant rate."
            )

    def _orient(self, number: int, rule: Rule, slots: list[ParamState]) -> None:
        stated: Any = self.dictionaries[number].get("transposed")
        flags = list(stated) if is_sequence(stated) else [stated] * len(slots)
        if len(flags) != len(slots) or not all(isinstance(each, bool | None) for each in flags):
            raise ValueError(
                f"'transposed' in group {number} must be True, False or a list of {len(slots)} "
                f"of these, one for each parameter, not {stated!r}."
            )
        tensors = [] if self._model is None else model_tensors(self._model)
        by_layer = {_identity(each.tensor): each.transposed for each in tensors}
        centralizes = number in self._preprocessings and self._preprocessings[number].centralize
        for slot, flag in zip(slots, flags, strict=True):
            spec = BACKEND.spec(slot.param)
            transposed = by_layer.get(_identity(slot.param)) if flag is None else flag
            if len(spec.shape) != 2 or transposed is False or slot.started:
                continue
            oriented = centralizes or traits(rule, spec).oriented
            if oriented and transposed is None:
                raise ValueError(
                    f"{rule.name} depends on the orientation of parameter {slot.name!r}, and "
                    "Paddle stores a Linear's weight as (in, out). Pass the model that holds it "
                    "as model=, or set 'transposed' in its group."
                )
            # Only the choice of random bits hangs on a guess from the name.
            slot.transposed, self._rounded_as = oriented, None
            self._linear.discard(slot)
            if not oriented and (transposed or _LINEAR_WEIGHT.fullmatch(slot.name)):
                self._linear.add(slot)

    def _part(self, number: int, param: Array) -> Part:
        ((multiplier, clipped, regularizer),) = attributes([param])
        if number in self._preprocessings:
            return Part(number, self.multiplier(number), clipped)
        multiplier = self.dictionaries[number].get("learning_rate", multiplier)
        own = penalties(regularizer, f"parameter {param.name!r}")
        return Part(number, multiplier, clipped, *own)

    def _batch(self, part: Part, rule: Rule, slots: list[ParamState]) -> ParamGroup:
        preprocessing = self._preprocessings.get(part.group) or Preprocessing(
            l1=part.l1, l2=part.l2 or 0.0
        )
        if part.l2 is not None and has_coupled_decay(rule):
            # As in Paddle, a parameter's own regularizer takes the place of the optimizer's.
            rule, preprocessing = (
                with_options(rule, {"weight_decay": part.l2}),
                Preprocessing(l1=part.l1),
            )
        return ParamGroup(rule, slots, preprocessing, is_lazy(self.dictionaries[part.group]))

    def _keep(self, changes: Mapping[int, Rule], names: Iterable[str]) -> None:
        for number, rule in changes.items():
            # An option may decide whether orientation matters. Later, the state's shapes tell.
            if not any(slot.started for slot in self.slots[number]):
                self._orient(number, rule, self.slots[number])
        self._rules |= changes
        for number, rule in changes.items():
            for name in self._seen[number].keys() & names:
                self.dictionaries[number][name] = self._seen[number][name] = getattr(rule, name)
