"""Tell a group's options from a script's own keys, and find out how its rule uses them."""

import difflib
import functools
from collections.abc import Container, Iterable, Mapping
from typing import Any

import numpy as np

from polyopt.model.arrays import Shape
from polyopt.model.layout import FRUGAL_NUMPY, first_state
from polyopt.rule import Rule, check_names, options_of, with_options
from polyopt.rules import BUILT_IN

# The keys that a group may not have unless they are its own rule's options. Scripts keep keys of
# their own in groups, so a name that is added here breaks any script that uses it.
_FOREIGN_OPTIONS = {
    *("lr", "learning_rate", "lr_decay", "lr_in_momentum", "lr_power", "weight_lr_power"),
    *("adjust_lr_fn", "relative_step", "scale_parameter", "warmup_init", "warmup_steps"),
    *("weight_decay", "decoupled_weight_decay", "scale_weight_decay", "post_decay", "no_prox"),
    *("l1", "l2", "lambd", "maximize", "global_norm", "trust_coefficient", "always_adapt"),
    *("momentum", "momentum_decay", "dampening", "nesterov", "keep_buffer", "keep_rms"),
    *("betas", "beta1", "beta2", "beta2_decay", "beta3_warmup", "alpha", "alpha_warmup", "rho"),
    *("eps", "epsilon", "eps_added_to", "eps_added_to_squares", "eps_before_correction"),
    *("eps_inside_root", "initial_accumulator_value", "amsgrad", "bias_correction", "centered"),
    *("rectify", "etas", "step_sizes", "batches", "d", "r", "t0"),
    *("ns_coefficients", "ns_dtype", "ns_steps", "inputs_first"),
}


def own_keys(rule: Rule, keys: Iterable[Any]) -> list[Any]:
    """Return the keys that are no option, or raise for a misspelt one or another rule's."""
    options = options_of(rule)
    others = [key for key in keys if key not in options]
    for key in others:
        if key in _FOREIGN_OPTIONS or difflib.get_close_matches(str(key), options, cutoff=0.85):
            check_names(type(rule), [key])
    return others


def check_one_lr(learning_rate: object, options: Mapping[str, Any]) -> None:
    """Raise if a constructor was given both its framework's argument and the rule's option."""
    if learning_rate is not None and "lr" in options:
        raise TypeError(
            f"The optimizer was given learning_rate={learning_rate!r} and lr={options['lr']!r}, "
            "which are one setting. Pass only learning_rate."
        )


_ARGUMENTS = ("max_grad_norm", "master_weights", "multi_precision")  # of the whole optimizer
_FORMS = {"state_dtype": ("bfloat16", "int8"), "rounding": ("stochastic",), "sparse": ("lazy",)}
_RULE_NAMES = {cls.name.lower() for cls in BUILT_IN}


def ignored_keys(group: Mapping[str, Any], followed: Container[str], drop_in: bool) -> list[str]:
    """Return the keys with which a group asks for something that it would not get.

    `followed` has those that the optimizer obeys anyway, such as its rule's options.
    """
    asking = [key for key in _ARGUMENTS if group.get(key)]
    if drop_in:
        asking += [key for key, values in _FORMS.items() if str(group.get(key)).endswith(values)]
        asking += ["cautious"] if group.get("cautious") is True else []
        asking += ["rule"] if _names_rule(group.get("rule")) else []
    return [key for key in asking if key not in followed]


def _names_rule(value: object) -> bool:
    """Scripts may keep other things under so plain a key."""
    if isinstance(value, str):
        return value.lower() in _RULE_NAMES
    return issubclass(value if isinstance(value, type) else type(value), Rule)


def check_followed(
    group: Mapping[str, Any],
    followed: Container[str] = (),
    drop_in: str | None = None,
    instead: str = "this adapter's Optimizer",
) -> None:
    """Raise if a group has a setting that would be ignored. `drop_in` is such a class's name."""
    for key in ignored_keys(group, followed, drop_in is not None):
        if key == "max_grad_norm":
            raise ValueError(
                f"A group has max_grad_norm={group[key]!r}, but that is one norm over all groups, "
                "so it is a setting of the optimizer and no key of a group. Remove the key, and "
                "pass max_grad_norm to the optimizer."
            )
        if drop_in and key in ("state_dtype", "rounding", "master_weights"):
            raise ValueError(
                f"A group has {key}={group[key]!r}, but without such an argument {drop_in} stores "
                f"what the native class does. Pass {key} to its constructor too."
            )
        if drop_in:
            raise ValueError(
                f"{drop_in} computes what the native class does, so a group cannot have the key "
                f"{key!r}, but one has {key}={group[key]!r}. Use {instead}."
            )
        raise ValueError(
            f"A group has {key}={group[key]!r}, but that is an argument of the whole optimizer. "
            "Remove the key, and pass master_weights=True there."
        )


@functools.lru_cache(maxsize=1024)
def state_starts_from_lr(rule: Rule, shape: Shape) -> bool:
    """Whether a parameter's first state depends on the learning rate, as Rprop's step sizes do."""
    param, rule = np.broadcast_to(np.float32(1), shape), rule._for_trial_on(shape)
    rules = rule, with_options(rule, {"lr": rule.lr / 2})
    with np.errstate(all="ignore"):
        first, second = (repr(first_state(each, FRUGAL_NUMPY, param)) for each in rules)
    return first != second
