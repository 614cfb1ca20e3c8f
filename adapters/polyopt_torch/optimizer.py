"""Any rule as a PyTorch optimizer."""

import functools
import operator
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.nn.parameter import is_lazy as lacks_shape
from torch.optim.optimizer import ParamsT

from polyopt import CheckpointError, Rule
from polyopt.adapter import (
    BUILT_IN,
    KEY,
    Dialect,
    Engine,
    Metadata,
    ParamGroup,
    ParamState,
    Rounding,
    StateDtype,
    Stepper,
    check_compaction,
    check_rule_is_used,
    group_rule,
    is_lazy,
    options_of,
    own_keys,
    recorded_rule,
    warn_of_nearest_rounding,
    with_options,
    without_lr,
    write_metadata,
)
from polyopt.frameworks.torch.optimizers import IMPLEMENTATION_FLAGS, own_dialect
from polyopt_torch import private
from polyopt_torch.backend import BACKEND, is_on_cuda
from polyopt_torch.base import Fused
from polyopt_torch.given_groups import GivenGroups
from polyopt_torch.groups import GroupDict, plain, slots_of
from polyopt_torch.shown import Shown, up_to_date
from polyopt_torch.state_dicts import SavedEntry, check_native_group
from polyopt_torch.state_sync import entry_of

# ZeroRedundancyOptimizer saves the live groups, rules and all. A rule is nothing but its options.
torch.serialization.add_safe_globals(list(BUILT_IN))


def assign_settings(group: GroupDict, values: Mapping[str, Any]) -> None:
    """Write into a group. A tensor is filled in place, as schedulers do."""
    for name, value in values.items():
        if isinstance(group.get(name), torch.Tensor):
            group[name].fill_(value)
        elif plain(group.get(name)) != value or name not in group:
            group[name] = value


_LAYOUT_OPTIONS = ("stacked", "inputs_first")
_CYCLED = frozenset({"betas", "momentum"})
_dialect_for = functools.lru_cache(maxsize=1024)(own_dialect)


class Optimizer(Fused):
    """A `torch.optim.Optimizer` that follows a polyopt rule.

    A group may override any of the rule's options, or carry a "rule" of its own. The options then
    stand in `param_groups`, where schedulers change them. `engine` is "auto", "fused", "foreach"
    or "eager". `threads` defaults to `torch.get_num_threads()`, and never changes a result. With
    `capturable` the parameters' device keeps the step counts, so that a CUDA graph can replay the
    step. Give each group a tensor as its "lr" to change the rate between replays.
    `max_grad_norm` stands for `clip_grad_norm_` over all groups, but leaves `.grad` as it is.

    `state_dtype` is "float32", "bfloat16" or "int8", and a group may have its own. `rounding` is
    "stochastic" or "nearest", for half-precision weights without a master. By default they are
    rounded stochastically, or get masters where that cannot run, and a loaded run keeps its form.
    `seed` chooses the random bits.

    `state_dict()` has the keys of the native class with the same mathematics, if there is one.
    Each of its groups also has the entry "polyopt", which records the rule as JSON text.
    """

    scheduler: Any = None  # the one that `resume` built, if it was asked to

    def __init__(
        self,
        params: ParamsT,
        rule: Rule,
        *,
        max_grad_norm: float | None = None,
        master_weights: bool = False,
        state_dtype: StateDtype = "float32",
        rounding: Rounding | None = None,
        seed: int = 0,
        engine: Engine = "auto",
        threads: int | None = None,
        capturable: bool = False,
    ) -> None:
        self._attach(Stepper(BACKEND, engine, threads, max_grad_norm))
        self._stepper.ask_precision(state_dtype, rounding, seed)
        self._stepper.master_weights = master_weights
        self._given_groups = GivenGroups()
        flags = {"capturable": True} if capturable else {}
        super().__init__(params, options_of(group_rule(rule, {})) | {"rule": rule} | flags)
        check_rule_is_used(rule, self._given_groups.given)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:  # A rule may have gained an option.
            group |= {k: x for k, x in options_of(group["rule"]).items() if k not in group}
        self._given_groups = GivenGroups(self.param_groups)

    @property
    def param_groups(self) -> list[GroupDict]:
        """torch's `param_groups`.

        torch looks in a flattened state dict for the keys that it finds here. It is shown the
        saved form, which has our entry in place of the rule.
        """
        own = self if "param_groups" in vars(self) else self._unwrapped()
        groups: list[GroupDict] = vars(own)["param_groups"]
        return own._saved()[0] if private.is_unflattening_state_dict() else groups

    @param_groups.setter
    def param_groups(self, groups: list[GroupDict]) -> None:
        vars(self._unwrapped())["param_groups"] = groups

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Whether GradScaler should leave unscaling and skipping to the CUDA kernels."""
        return self._stepper.engine_choice.engine == "fused" and all(
            is_on_cuda(group["params"][0]) for group in self.param_groups if group["params"]
        )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group. Keys that are no option, such as "name", are kept for your own use."""
        own = "rule" in param_group
        rule = group_rule(self.defaults["rule"], {"rule": param_group["rule"]} if own else {})
        options = options_of(rule)
        options |= {} if own else {key: x for key, x in self.defaults.items() if key in options}
        # A wrapper such as SAM builds us over its own groups, which hold its settings.
        wrappers = private.calling_optimizers(self)
        own_keys(rule, [key for key in param_group if not any(key in x.defaults for x in wrappers)])
        flags = {"capturable": True} if self.defaults.get("capturable") else {}
        group = options | flags | param_group | {"rule": rule}
        self._parts.check_wrappers(wrappers, [self._rule_of(group)], self.max_grad_norm)
        self._check_keys(group)
        is_lazy(group)
        precision = self._stepper.precision.of_group(group)
        inherited = self.defaults.keys() - group.keys()
        super().add_param_group(group)
        for name in inherited:
            del group[name]
        if precision.is_compact:
            added = slots_of(self.param_groups)[-1]
            slots = [replace(x, precision=precision) for x in added if not lacks_shape(x.param)]
            try:
                check_compaction(BACKEND, [ParamGroup(self._rule_of(group), slots)])
            except ValueError:
                self.param_groups.pop()
                raise
        self._given_groups.add(group, param_group)
        # Schedulers and callbacks expect of every group what `defaults` has, such as "betas".
        for name in inherited & _CYCLED:
            del self.defaults[name]

    def _followed_keys(self, group: GroupDict) -> Collection[str]:
        masters = ("master_weights", "multi_precision") if self._stepper.master_weights else ()
        return {*options_of(group["rule"]), *masters}

    def _follow_saved_run(self, saved: list[SavedEntry], records: list[Metadata]) -> None:
        stepped = [each for each in saved if each.has_half_precision_steps]
        recorded = [
            x.rounding
            for record in records
            for x in (x.precision for x in record.progress.values())
        ]
        masters = any(each.has_master for each in stepped)
        if "stochastic" in recorded:
            self._stepper.follow_saved_run("stochastic", masters)
        # torch's own classes keep float32 state only for float32 weights, which tell nothing.
        elif masters or (stepped and records) or any(each.is_half for each in stepped):
            self._stepper.follow_saved_run("nearest", masters)
            if not self._stepper.master_weights and self._stepper.chooses_rounding:
                warn_of_nearest_rounding()

    def _set_precision(self, groups: list[GroupDict], slots: list[list[ParamState]]) -> None:
        pairs = zip(groups, slots, strict=True)
        self._stepper.set_precision(pairs, operator.attrgetter("requires_grad"))

    def _declared_rules(self) -> list[Rule]:
        self._given_groups.follow(self.param_groups)
        return super()._declared_rules()

    def _take_edits(self) -> list[ParamGroup]:
        self._given_groups.follow(self.param_groups)
        return super()._take_edits()

    def _any_rate(self, group: GroupDict) -> float:
        return without_lr(group["rule"]).lr

    def _settings(self, group: GroupDict) -> Mapping[str, Any]:
        return {name: plain(group[name]) for name in (*options_of(group["rule"]), "rule")}

    def _rule_from(self, settings: Mapping[str, Any]) -> Rule:
        return group_rule(settings["rule"], settings)

    def _dialect_for(self, rule: Rule, lazy: bool) -> Dialect | None:
        return _dialect_for(rule, lazy)

    def _is_lazy(self, group: GroupDict) -> bool:
        return is_lazy(group)

    def _set_options(self, changes: Mapping[int, Rule], names: Iterable[str]) -> None:
        for number, rule in changes.items():
            assign_settings(
                self.param_groups[number], {name: getattr(rule, name) for name in names}
            )

    def _saved(self) -> tuple[list[GroupDict], Mapping[Any, Any]]:
        """Give the state the keys that the present options call for."""
        groups, state = self._given_groups.edited(self.param_groups), dict(self.state)
        slots = slots_of(groups, self._groups.all_slots())
        everything = self._shown_afresh(groups, slots)
        terms = self._sync.terms() | self._sync.edits(state, everything)
        for now in everything:
            before = terms.get(now.slot, now)
            if before.dialect is not now.dialect and before.slot.started:
                ours = before.keys() | before.layout().keys
                others = {k: v for k, v in entry_of(state, now.slot).items() if k not in ours}
                state[now.slot.param] = Shown(before.slot, now.rule, now.dialect).entries() | others
        saved = [
            self._saved_group(
                group, [up_to_date(terms[s].slot if s in terms else s) for s in members]
            )
            for group, members in zip(groups, slots, strict=True)
        ]
        return saved, state

    def _saved_group(self, group: GroupDict, slots: list[ParamState]) -> GroupDict:
        """Use the keys of the native class with the same mathematics, and record the rule."""
        rule = self._rule_of(group)
        saved = {name: value for name, value in group.items() if name != "rule"}
        if dialect := self._dialect_for(rule, is_lazy(group)):
            arguments = dialect.from_rule(rule) or {}
            for name in options_of(rule).keys() - arguments.keys():
                del saved[name]
            saved = IMPLEMENTATION_FLAGS | arguments | saved
        # torch's distributed checkpoint asks a file for every key, and older ones lack these.
        saved = {k: x for k, x in saved.items() if x is not False or k not in _LAYOUT_OPTIONS}
        rows = [(str(at), rule, slot) for at, slot in enumerate(slots)]
        return saved | {KEY: write_metadata(rows, self._stepper.evaluating)}

    def _merge_group(
        self, number: int, saved: GroupDict, record: Metadata | None, name: str
    ) -> GroupDict:
        live = self.param_groups[number]
        rule = self._rule_of(live)
        if record and record.rules:
            rule = recorded_rule(next(iter(record.rules.values())), rule, name)
            rule = with_options(rule, {"lr": plain(saved.get("lr")) or rule.lr})
        if record is None and "sparse" in live:  # A native group cannot say.
            saved = {"sparse": live["sparse"]} | saved
        dialect = self._dialect_for(rule, is_lazy(saved))
        if dialect is None and record is None:
            raise CheckpointError(
                f"Saved group {number} is a native optimizer's, but no native class has the "
                f"mathematics of {rule}. Build the optimizer with the rule of the saved run."
            )
        options = options_of(rule)
        if dialect is not None:
            check_native_group(saved, dialect, number)
            # A native optimizer saves our entry again, stale, so its own fields win.
            arguments = dialect.from_rule(rule) or {}
            edits = {name: plain(saved[name]) for name in arguments.keys() & saved.keys()}
            followed, before = (
                options_of(dialect.to_rule(each)) for each in (arguments | edits, arguments)
            )
            options |= {name: value for name, value in followed.items() if value != before[name]}
            consumed = {*IMPLEMENTATION_FLAGS, *arguments} - (
                {"lr"} if saved["lr"] is not None else set()
            )
            saved = {name: value for name, value in saved.items() if name not in consumed}
        saved.pop("capturable", None)  # How the saved run was executed says nothing about this one.
        return options | saved | {key: live[key] for key in ("rule", "capturable") if key in live}
