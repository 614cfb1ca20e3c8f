"""The groups of `Optimizer`."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import paddle

from polyopt import Rule
from polyopt.adapter import (
    Array,
    Dialect,
    ParamState,
    Preprocessing,
    Stepper,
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
from polyopt_paddle.backend import BACKEND
from polyopt_paddle.engines import SLICE_PREFIX
from polyopt_paddle.groups import (
    LINEAR_WEIGHT,
    Alike,
    Clips,
    Groups,
    Subgroup,
    param_attrs,
    penalties,
    renumbered,
)
from polyopt_paddle.model import model_tensors, models_holding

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


def _is_bare(param: Array) -> bool:
    """Whether a script made a tensor by itself, as opposed to a layer or a sharding engine."""
    return (
        re.match(r"create_parameter_|generated_tensor_|_eager_param_base_", param.name) is not None
    )


def _check_local(rule: Rule, states: list[ParamState]) -> None:
    for state in states:
        is_divided = isinstance(state.param, paddle.Tensor) and state.param.is_dist()
        if (
            is_divided
            and not state.param.stop_gradient
            and stored_layout(BACKEND, state, rule).arrays
        ):
            raise ValueError(
                f"Parameter {state.name!r} is a distributed tensor, and Optimizer cannot divide "
                f"the state of {rule.name} likewise. Under automatic parallelism, use a drop-in "
                "such as polyopt_paddle.AdamW."
            )


class RuleGroups(Groups):
    """A group's dictionary is turned into a rule when it is added. Edits then change that rule."""

    def __init__(self, optimizer: Any, stepper: Stepper, default: Rule, model: Any) -> None:
        super().__init__(optimizer, stepper)
        self._default, self._model = default, model
        self._rules: dict[int, Rule] = {}
        self._seen: dict[int, dict[str, Any]] = {}  # each group's settings, as last read
        self._found: dict[object, bool | None] = {}  # by `_looked_up`
        self._preprocessings: dict[int, Preprocessing] = {}  # a checkpoint's, from `pin`

    def pin(self, preprocessings: list[Preprocessing], clips: Clips) -> None:
        """Use a checkpoint's settings, into which the parameters' attributes were resolved."""
        self._preprocessings, self._scopes = dict(enumerate(preprocessings)), clips
        self._checked_ids, self._snapshot = [], None
        self.refresh()

    def hidden_clips(self) -> list[Any]:
        own = [group.get("grad_clip") for group in self.dictionaries]
        return [*own, *(clip for clip, _ in self._scopes)]

    def follow_list(self, listed: list[Array], stepped: list[Array]) -> None:
        """Keep the groups, of which sharding knows nothing, with the tensors of their names."""
        if not self.grouped:
            super().follow_list(listed, stepped)
            return
        given = {param.name: param for param in stepped}
        if unknown := given.keys() - {x.name for x in self.params}:
            raise ValueError(
                f"The optimizer has groups, and was handed {listing(sorted(unknown))}, which is "
                "in none of them. Build the optimizer over a plain list of parameters."
            )
        for group in self.dictionaries:
            kept = [at for at, param in enumerate(group["params"]) if param.name in given]
            if isinstance(flags := group.get("transposed"), list):
                flags[:] = [flags[at] for at in kept]
            group["params"][:] = [given[group["params"][at].name] for at in kept]
        self._hidden = listed, self.dictionaries

    def rule(self, number: int) -> Rule:
        return self._rules[number]

    def dialect(self, rules: Iterable[Rule]) -> Dialect | None:
        return own_dialect(list(dict.fromkeys(rules)))

    def _check_group(self, number: int, states: list[ParamState]) -> None:
        group = self.dictionaries[number]
        rule = self._rules.get(number)
        if rule is None:
            rule = group_rule(self._default, {"rule": group.get("rule", self._default)})
            _refuse_native_arguments(rule, group)
            rule = with_options(rule, _options(rule, group))
        is_lazy(group)
        self._check_keys(rule, group)
        _check_local(rule, states)
        self._check_lr_keys(number, group)
        self._orient(number, rule, states)
        self._check_compaction(number, rule, states)
        if number not in self._rules:
            self._rules[number], self._seen[number] = rule, _settings(group)
            if "learning_rate" not in group and {"lr", "rule"} & group.keys():
                self.own_lrs[number] = rule.lr

    def _renumber(self, moves: Mapping[int, int]) -> None:
        self._rules, self._seen = renumbered(self._rules, moves), renumbered(self._seen, moves)
        self._preprocessings = renumbered(self._preprocessings, moves)

    def _read_edits(self) -> None:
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
            self.stepper.precision.of_group(edits)
            self._check_lr_keys(number, group)
            self._store_rules({number: with_options(rule, _options(rule, edits))}, ())
            if "lr" in edits:
                self.own_lrs[number] = self._rules[number].lr
            elif "learning_rate" in edits.keys() - seen.keys():
                self.own_lrs.pop(number, None)
            self._seen[number] = now

    def _check_keys(self, rule: Rule, group: Mapping[str, Any]) -> None:
        masters = ("master_weights", "multi_precision") if self.stepper.master_weights else ()
        check_followed(group, {*options_of(rule), *masters})

    def _check_lr_keys(self, number: int, group: Mapping[str, Any]) -> None:
        lr_keys = {"lr", "learning_rate"} & group.keys()
        if len(lr_keys) == 2:
            raise ValueError(
                f"Group {number} has both 'lr', a constant learning rate, and 'learning_rate', "
                "a multiplier of the optimizer's. Give it one of them."
            )
        if "rule" in group and self.scheduler is not None and not lr_keys:
            raise ValueError(
                f"Group {number} has its own rule, and the optimizer has a schedule. Give the "
                "group 'learning_rate', a multiplier of the schedule, or 'lr', a constant."
            )

    def _orient(self, number: int, rule: Rule, states: list[ParamState]) -> None:
        """Find out which of a group's matrices are stored as (in, out)."""
        stated: Any = self.dictionaries[number].get("transposed")
        flags = list(stated) if is_sequence(stated) else [stated] * len(states)
        if len(flags) != len(states) or not all(isinstance(each, bool | None) for each in flags):
            raise ValueError(
                f"'transposed' in group {number} must be True, False or a list of {len(states)} "
                f"of these, one for each parameter, not {stated!r}."
            )
        tensors = [] if self._model is None else model_tensors(self._model)
        by_layer = {_identity(each.tensor): each.transposed for each in tensors}
        centralizes = number in self._preprocessings and self._preprocessings[number].centralize
        for state, flag in zip(states, flags, strict=True):
            param = self._whole(state.param)
            spec = BACKEND.spec(param)
            transposed = by_layer.get(_identity(param)) if flag is None else flag
            if len(spec.shape) != 2 or transposed is False or state.started:
                continue
            oriented = centralizes or traits(rule, spec).oriented
            if oriented and transposed is None and self._model is None:
                transposed = self._looked_up(param)
                if transposed is False:
                    continue
            if oriented and transposed is None:
                raise ValueError(
                    f"{rule.name} depends on the orientation of parameter {state.name!r}, and "
                    "Paddle stores a Linear's weight as (in, out). Pass the model that holds it "
                    "as model=, or set 'transposed' in its group."
                )
            # Only the choice of random bits depends on a guess from the name.
            state.transposed, self._final_precision = oriented, None
            self._linear.discard(state)
            if not oriented and (transposed or LINEAR_WEIGHT.fullmatch(param.name)):
                self._linear.add(state)

    def _looked_up(self, param: Array) -> bool | None:
        """Say whether a parameter is stored as (in, out), going by the layers that hold it."""
        if _identity(param) not in self._found:  # One search serves all the groups.
            params = [self._whole(each) for each in self.params]
            self._found = {_identity(each): False if _is_bare(each) else None for each in params}
            weights = [each for model in models_holding(params) for each in model_tensors(model)]
            # As inside one model, an embedding outweighs a Linear, and that any other holder.
            weights.sort(key=lambda each: (each.layer == "embedding", each.transposed))
            self._found |= {_identity(each.tensor): each.transposed for each in weights}
        return self._found.get(_identity(param))

    def _sort(self, number: int) -> Alike:
        group, states = self.dictionaries[number], self.states[number]
        pinned = self._preprocessings.get(number)
        attrs = param_attrs(state.param for state in states)
        decays = private.decay_filter.get(self.optimizer)
        alike: Alike = defaultdict(list)
        for state, (multiplier, need_clip, regularizer) in zip(states, attrs, strict=True):
            if pinned:
                multiplier, regularizer = self.lr_multiplier(number), None
            else:
                multiplier = group.get("learning_rate", multiplier)
            l1, l2 = penalties(regularizer, f"parameter {state.name!r}")
            name = state.param.name.removeprefix(SLICE_PREFIX)  # Sharding stage 3 adds that.
            is_exempt = decays is not None and not decays(name)
            alike[multiplier, need_clip, l1, l2, is_exempt].append(state)
        return alike

    def _split(self, number: int, alike: Alike) -> Iterator[Subgroup]:
        group, pinned = self.dictionaries[number], self._preprocessings.get(number)
        for (multiplier, need_clip, l1, l2, is_exempt), states in alike.items():
            rule = self._rules[number]
            if is_exempt and "weight_decay" in options_of(rule):
                rule = with_options(rule, {"weight_decay": 0.0})
            if l2 is not None and has_coupled_decay(rule):
                # As in Paddle, a parameter's own regularizer takes the place of the optimizer's.
                rule, l2 = with_options(rule, {"weight_decay": l2}), None
            yield Subgroup(
                rule,
                states,
                pinned or Preprocessing(l1=l1, l2=l2 or 0.0),
                lazy=is_lazy(group),
                number=number,
                lr_multiplier=multiplier,
                need_clip=need_clip,
            )

    def _store_rules(self, changes: Mapping[int, Rule], names: Iterable[str]) -> None:
        for number, rule in changes.items():
            # An option may decide whether orientation matters. Later, the state's shapes tell.
            if not any(state.started for state in self.states[number]):
                self._orient(number, rule, self.states[number])
        self._rules |= changes
        for number, rule in changes.items():
            for name in self._seen[number].keys() & names:
                self.dictionaries[number][name] = self._seen[number][name] = getattr(rule, name)
