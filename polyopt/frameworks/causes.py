"""Why two classes of one name compute different things, in words."""

from typing import Any

from polyopt.frameworks.catalogue import CLASSES
from polyopt.model.dialect import NativeClass
from polyopt.rule import same_algorithm

# An option that no argument sets, and what it means to have it true.
_MEANINGS = {
    "bias_correction": "the moments are bias-corrected",
    "eps_before_correction": "epsilon is added before the bias correction",
    "eps_inside_root": "epsilon is inside the square root",
    "eps_added_to_squares": "epsilon is added to the squared gradient, and is no floor",
    "lr_in_momentum": "the learning rate is inside the momentum buffer",
    "decoupled_weight_decay": "weight decay is decoupled from the gradient",
    "scale_weight_decay": "weight decay is scaled by the step size",
    "always_adapt": "the trust ratio applies without weight decay too",
    "keep_buffer": "a momentum buffer is kept without momentum too",
}
_NAMES = {
    "lr": "learning rate",
    "eps": "epsilon",
    "alpha": "decay",
    "rho": "decay",
    "weight_decay": "weight decay",
    "initial_accumulator_value": "first value of the accumulator",
    "eps_added_to": "place where epsilon is added",
    "beta1": "first moment's beta",
    "step_sizes": "range of step sizes",
    "ns_dtype": "precision of the iteration",
}
_FAMILIES = {"AdamWeightDecay": "adamw", "Momentum": "momentum", "LazyAdam": "sparseadam"}


def cause(option: str, sides: dict[str, Any], by_default: bool = False) -> str:
    """Describe one differing option. `sides` has each optimizer's name and its value."""
    (first, one), (second, other) = sides.items()
    if option in _MEANINGS:
        having, lacking = (first, second) if one else (second, first)
        return f"{_MEANINGS[option]} in {having}, but not in {lacking}"
    what = f"the {'default ' * by_default}{_NAMES.get(option, option)}"
    return f"{what} differs: {one!r} in {first}, {other!r} in {second}"


def family(native: NativeClass) -> str:
    name = native.dialect.name.rpartition(".")[2]
    return _FAMILIES.get(name, name.lower())


def namesakes(native: NativeClass) -> list[NativeClass]:
    """Return the other classes that a user would take for the same."""
    return [x for x in CLASSES.values() if family(x) == family(native) and x != native]


def related(one: NativeClass, other: NativeClass) -> bool:
    return same_algorithm(one.dialect.rule, other.dialect.rule)
