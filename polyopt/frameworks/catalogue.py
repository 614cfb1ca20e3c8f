"""The frameworks, their classes by the names that users type, and how namesakes differ."""

import difflib
import re
from importlib.metadata import entry_points
from typing import Any

from polyopt.checkpoint.weights import Naming
from polyopt.errors import CheckpointError, listing
from polyopt.frameworks import mindspore, optax, paddle, torch
from polyopt.frameworks.interface import Framework, FrameworkWithoutFiles
from polyopt.model.dialect import NativeClass
from polyopt.rule import same_algorithm

_BUILT_IN = (torch.FRAMEWORK, paddle.FRAMEWORK, mindspore.FRAMEWORK)
_ADDED: list[Framework] = [each.load() for each in entry_points(group="polyopt.frameworks")]
FRAMEWORKS = {each.name: each for each in (*_BUILT_IN, *_ADDED)}
USUAL = _BUILT_IN[0]  # whose a file is taken to be if its format does not tell
CLASSES = {str(each): each for framework in FRAMEWORKS.values() for each in framework.classes}
LIBRARY_CLASSES = {
    name: NativeClass(x.name, each)
    for x in FRAMEWORKS.values()
    for name, each in x.libraries.items()
}
WITHOUT_FILES = {optax.FRAMEWORK.name: optax.FRAMEWORK}
# The frameworks that `compare` and `explain` take
COMPARABLE: dict[str, Framework | FrameworkWithoutFiles] = {**FRAMEWORKS, **WITHOUT_FILES}
_COMPARABLE_CLASSES = {str(each): each for x in COMPARABLE.values() for each in x.classes}


def check_has_files(framework: str) -> None:
    if framework in WITHOUT_FILES:
        raise CheckpointError(
            f"polyopt neither reads nor writes checkpoints of {framework}. It can compare and "
            f"explain its optimizers, and moves runs among {listing(FRAMEWORKS)}."
        )


def naming_of(framework: str) -> Naming:
    """A checkpoint may come from a framework that is not installed here."""
    return FRAMEWORKS[framework].naming if framework in FRAMEWORKS else Naming(framework=framework)


def bugs_of(native: NativeClass) -> list[str]:
    bugs = FRAMEWORKS[native.framework].bugs.values() if native.framework in FRAMEWORKS else ()
    return [bug.fault for bug in bugs if native.dialect.name in bug.classes or not bug.classes]


def _short(path: str) -> str:
    return re.sub(r"\.(optim|optimizer|optimization|nn)(?=\.)", "", path).lower()


def find_class(text: str, *, needs_files: bool = True) -> NativeClass:
    """Return the class that is called so, with or without its module path, in any case."""
    short = _short(text.removeprefix("polyopt_"))
    if needs_files:
        check_has_files(short.partition(".")[0])
    classes = (CLASSES if needs_files else _COMPARABLE_CLASSES) | LIBRARY_CLASSES
    known = {_short(x): each for name, each in classes.items() for x in (name, each.path)}
    if short in known:
        return known[short]
    close = [name for name in known if name.endswith(f".{short}")]
    close = close or difflib.get_close_matches(short, known) or list(known)[:1]
    raise CheckpointError(
        f"{text!r} is not a known optimizer class. Write the framework and the class, as in "
        f"{listing({str(known[name]): None for name in close})}."
    )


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
    "eps_added_to_norm": "epsilon is added to the norm, and is no floor",
    "inputs_first": "a matrix is taken as (in, out)",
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
    "ns_coefficients": "iteration's table of coefficients",
    "adjust_lr_fn": "scale for a matrix's shape",
    "ns_dtype": "precision of the iteration",
}
_FAMILIES = {"AdamWeightDecay": "adamw", "Momentum": "momentum", "LazyAdam": "sparseadam"}


def cause(option: str, sides: dict[str, Any], by_default: bool = False) -> str:
    """Describe one differing option. `sides` has each optimizer's name and its value."""
    (first, one), (second, other) = sides.items()
    if option in _MEANINGS:
        having, lacking = (first, second) if one else (second, first)
        return f"{_MEANINGS[option]} in {having}, but not in {lacking}"
    name = _NAMES.get(option, option)
    what = f"the default {name}" if by_default else f"the {name}"
    return f"{what} differs: {one!r} in {first}, {other!r} in {second}"


def family(native: NativeClass) -> str:
    name = native.dialect.name.rpartition(".")[2]
    return _FAMILIES.get(name, name.lower())


def namesakes(native: NativeClass) -> list[NativeClass]:
    """Return the other classes that a user would take for the same."""
    return [x for x in _COMPARABLE_CLASSES.values() if family(x) == family(native) and x != native]


def related(one: NativeClass, other: NativeClass) -> bool:
    return same_algorithm(one.dialect.rule, other.dialect.rule)
