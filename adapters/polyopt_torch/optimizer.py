"""Any rule as a PyTorch optimizer."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from polyopt import CheckpointError, Muon, Rule
from polyopt.adapter import (
    BUILT_IN,
    Dialect,
    Engine,
    Metadata,
    ParamGroup,
    ParamState,
    Rounding,
    StateDtype,
    Stepper,
    check_rule_is_used,
    chosen_rule,
    group_rule,
    is_lazy,
    options_of,
    own_keys,
    recorded_rule,
    with_options,
    without_lr,
)
from polyopt.frameworks.torch.optimizers import IMPLEMENTATION_FLAGS, own_dialect
from polyopt.frameworks.torch.state_dict import check_native_group, write_group
from polyopt_torch import unsafe
from polyopt_torch.backend import BACKEND, is_on_cuda
from polyopt_torch.groups import GivenGroups, GroupDict, assign_settings, plain
from polyopt_torch.state_dict import Saveable

# ZeroRedundancyOptimizer saves the live groups, rules and all. A rule is nothing but its options.
torch.serialization.add_safe_globals(list(BUILT_IN))


# Options that Muon has gained, with their defaults.
_LATER_OPTIONS = {
    name: getattr(Muon, name)
    for name in (
        *("stacked", "inputs_first", "output_split", "output_interleave", "input_split"),
        *("extra_scale", "cautious_decay", "eps_added_to_norm", "bias_correction"),
        "scale_by_last_part",
    )
}
_CYCLED = frozenset({"betas", "momentum"})
_dialect_for = functools.lru_cache(maxsize=1024)(own_dialect)


class Optimizer(Saveable):
    """A `torch.optim.Optimizer` that follows a polyopt rule.

    The rule's options stand in `param_groups`, where schedulers change them. `state_dict()` has the
    keys of the native class that implements the same update, if there is one. Each of its groups
    also has the entry "polyopt", which records the rule as JSON text.

    Args:
        params: Parameters, named parameters or groups, as for torch's own classes. A group may
            override any of the rule's options, or have a "rule" or "state_dtype" of its own.
        rule: A built-in rule's name, such as "soap", or any rule, such as `polyopt.SOAP(lr=1e-3)`.
        max_grad_norm: Clips like `clip_grad_norm_` over all groups, but leaves `.grad` as it is.
        master_weights: Whether to keep float32 weights behind half-precision parameters.
        state_dtype: "float32", "bfloat16" or "int8".
        rounding: "stochastic" or "nearest", for half-precision weights without master weights. By
            default they are rounded stochastically, or get master weights where that cannot run,
            and a loaded run goes on as it was saved.
        seed: Chooses the random bits of stochastic rounding.
        track_update_norm: Whether each step measures `update_norm`.
        engine: "auto", "fused", "triton", "foreach" or "eager".
        threads: Defaults to `torch.get_num_threads()`, and never changes a result.
        capturable: Whether the parameters' device keeps the step counts, so that a CUDA graph can
            replay the step. Give each group a tensor as its "lr" to change that between replays.
        process_group: The ranks whose parameters together are the model, if you divide it by hand.
            `max_grad_norm` and shared state then go by all of them, so they must step together.
        replica_group: Data-parallel ranks, whose parameters and gradients are equal. They share out
            the matrices of a rule such as Muon, so they must step together. Each keeps all state.
        **options: Options of the rule, such as `lr` and `weight_decay`.

    Raises:
        TypeError: The rule has no option of some name.
        ValueError: No rule has that name, a value is out of range, or the rule cannot keep its
            state as `state_dtype`.

    Examples:
        >>> import polyopt_torch, torch
        >>> model = torch.nn.Linear(4, 1)
        >>> optimizer = polyopt_torch.Optimizer(model.parameters(), "lion", lr=1e-4)
        >>> model(torch.ones(4)).backward()
        >>> optimizer.step()
    """

    _given_groups: GivenGroups
    scheduler: Any = None  # the one that `resume` built, if it was asked to

    def __init__(
        self,
        params: ParamsT,
        rule: Rule | str,
        *,
        max_grad_norm: float | None = None,
        master_weights: bool = False,
        state_dtype: StateDtype = "float32",
        rounding: Rounding | None = None,
        seed: int = 0,
        track_update_norm: bool = False,
        engine: Engine = "auto",
        threads: int | None = None,
        capturable: bool = False,
        process_group: "torch.distributed.ProcessGroup | None" = None,
        replica_group: "torch.distributed.ProcessGroup | None" = None,
        **options: Any,
    ) -> None:
        # A tensor stays in the groups, where schedulers fill it.
        tensors = {name: x for name, x in options.items() if isinstance(x, torch.Tensor)}
        rule = chosen_rule(rule, options | {name: plain(x) for name, x in tensors.items()})
        stepper = Stepper(BACKEND, engine, threads, max_grad_norm, master_weights=master_weights)
        self._attach(stepper)
        stepper.ask_precision(state_dtype, rounding, seed)
        self._given_groups, self.process_group = GivenGroups(), process_group
        self.replica_group = replica_group
        flags = {"capturable": True} if capturable else {}
        super().__init__(params, options_of(rule) | tensors | {"rule": rule} | flags)
        check_rule_is_used(rule, self._given_groups.given)
        if rule.lr == type(rule).lr:
            unsafe.check_trainers_lr(self)
        self.track_update_norm = track_update_norm

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._stepper.has_own_precision = True
        for group in self.param_groups:  # A rule may have gained an option.
            group |= {k: x for k, x in options_of(group["rule"]).items() if k not in group}
        self._given_groups = GivenGroups(self.param_groups)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Whether GradScaler should leave unscaling and skipping to the CUDA or Triton kernels."""
        engine = self._stepper.engine_choice.engine
        firsts = (group["params"][0] for group in self.param_groups if group["params"])
        return engine == "triton" or (engine == "fused" and all(map(is_on_cuda, firsts)))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group.

        Args:
            param_group: Its "params", and any options or "rule" of its own. Keys that are no
                option, such as "name", are kept for your own use.
        """
        own = "rule" in param_group
        rule = group_rule(self.defaults["rule"], {"rule": param_group["rule"]} if own else {})
        options = options_of(rule)
        options |= {} if own else {key: x for key, x in self.defaults.items() if key in options}
        # A wrapper such as SAM builds us over its own groups, which hold its settings.
        wrappers = unsafe.calling_optimizers(self)
        own_keys(rule, [key for key in param_group if not any(key in x.defaults for x in wrappers)])
        flags = {"capturable": True} if self.defaults.get("capturable") else {}
        group = options | flags | param_group | {"rule": rule}
        self._parts.note_wrappers(wrappers)
        self._rule_of(group)
        self._check_keys(group)
        is_lazy(group)
        inherited = self.defaults.keys() - group.keys()
        super().add_param_group(group)
        for name in inherited:
            del group[name]
        self._given_groups.add(group, param_group)
        # Schedulers and callbacks expect of every group what `defaults` has, such as "betas".
        for name in inherited & _CYCLED:
            del self.defaults[name]

    def _followed_keys(self, group: GroupDict) -> set[str]:
        return super()._followed_keys(group) | options_of(group["rule"]).keys()

    def _placeholder_lr(self, group: GroupDict) -> float:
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
        for index, rule in changes.items():
            assign_settings(self.param_groups[index], {name: getattr(rule, name) for name in names})

    def _saved_group(self, group: GroupDict, param_states: list[ParamState]) -> GroupDict:
        """Use the keys of the native class that implements the same update, and add our entry."""
        rule = self._rule_of(group)
        saved = {name: value for name, value in group.items() if name != "rule"}
        if dialect := self._dialect_for(rule, is_lazy(group)):
            arguments = dialect.from_rule(rule) or {}
            for name in options_of(rule).keys() - arguments.keys():
                del saved[name]
            saved = IMPLEMENTATION_FLAGS | arguments | saved
        # torch's distributed checkpoint asks a file for every key, and older ones lack these.
        later = _LATER_OPTIONS if isinstance(rule, Muon) else {}
        saved = {k: x for k, x in saved.items() if k not in later or x != later[k]}
        return write_group(ParamGroup(rule, param_states), saved, self._stepper.evaluating)

    def _merge_group(
        self, index: int, saved: GroupDict, metadata: Metadata | None, name: str
    ) -> GroupDict:
        live = self.param_groups[index]
        rule = self._rule_of(live)
        if metadata and metadata.rules:
            rule = recorded_rule(next(iter(metadata.rules.values())), rule, name)
            rule = with_options(rule, {"lr": plain(saved.get("lr")) or rule.lr})
        if metadata is None and "sparse" in live:  # A native group cannot say.
            saved = {"sparse": live["sparse"]} | saved
        dialect = self._dialect_for(rule, is_lazy(saved))
        if dialect is None and metadata is None:
            raise CheckpointError(
                f"Saved group {index} is a native optimizer's, but no native class implements "
                f"the update of {rule}. Build the optimizer with the rule of the saved run."
            )
        options = options_of(rule)
        if dialect is not None:
            check_native_group(saved, dialect, index)
            # A native optimizer saves our entry again, stale, so its own fields win.
            arguments = dialect.from_rule(rule) or {}
            edits = {name: plain(saved[name]) for name in arguments.keys() & saved.keys()}
            followed = options_of(dialect.to_rule(arguments | edits))
            before = options_of(dialect.to_rule(arguments))
            options |= {name: value for name, value in followed.items() if value != before[name]}
            consumed = {*IMPLEMENTATION_FLAGS, *arguments}
            if saved["lr"] is not None:
                consumed.discard("lr")
            saved = {name: value for name, value in saved.items() if name not in consumed}
        saved.pop("capturable", None)  # How the saved run was executed says nothing about this one.
        return options | saved | {key: live[key] for key in ("rule", "capturable") if key in live}
