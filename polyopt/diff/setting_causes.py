"""Describe the settings in which two runs' layers differ, and how to fix them in B."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from polyopt.diff.causes import SIDES, Cause
from polyopt.diff.layer_pairs import LayerPairs, Names

RANDOM = "random"  # the kind of cause for runs that draw their own masks
MOMENTUM, PADDING = "batch_norm_momentum", "padding_idx"


class Difference(NamedTuple):
    """A setting of a pair of layers. Layers with the same `values` share one cause."""

    layers: Names
    cause: Cause
    values: Any


def _cause(kind: str, message: str, fix: str) -> Cause:
    return Cause(kind, 1, "forward", message, fix)


def activation_cause(a: str | None, b: str | None) -> Cause:
    in_a, in_b = (each or "another function" for each in (a, b))
    message = f"The activation differs: A applies {in_a}, and B {in_b}."
    fix = "Use A's activation in B."
    if "GELU" in in_a and "GELU" in in_b:
        fix += " Each framework's GELU takes approximate=, and their defaults differ."
    return _cause("activation", message, fix)


def dropout_cause(a: float, b: float) -> Cause:
    if math.isclose(a, b):
        message = f"Both runs apply dropout of {a:g}, each with its own masks."
        return _cause(RANDOM, message, "Set it to 0 in both, and record them again.")
    message = f"Dropout differs: {a:g} in A, {b:g} in B."
    fix = (
        "Give both the same rate and mode. No two frameworks draw the same masks, so compare at 0."
    )
    return _cause("dropout", message, fix)


def _momentum_cause(a: Any, b: Any, kind: str, weighs_old: bool) -> Cause:
    in_a, in_b = ("an equal share" if each is None else each for each in (a, b))
    message = (
        f"BatchNorm's momentum differs: a new batch has the weight {in_a} in A's running "
        f"statistics, and {in_b} in B's."
    )
    if weighs_old and not isinstance(a, int | float):
        fix = f"B's {kind} has no cumulative average. Give A a momentum."
    elif weighs_old:
        fix = f"Give B's {kind} momentum={1 - a:g}. There it is the weight of the old value."
    else:
        fix = f"Give B's {kind} momentum={a}."
    return _cause(MOMENTUM, message, fix)


def _are_close(a: Any, b: Any) -> bool:
    """One framework may keep a setting in float32."""
    return math.isclose(a, b, rel_tol=1e-5) if type(a) is type(b) is float else bool(a == b)


def norm_differences(pairs: LayerPairs, layers: Names) -> Iterator[Difference]:
    """Yield the settings of two norms that change what they compute, whatever the batch."""
    a, b = (pairs.info(side, name).settings for side, name in enumerate(layers))
    kind, both = pairs.info(1, layers[1]).kind, a.keys() & b.keys()
    epsilons = a.get("epsilon"), b.get("epsilon")
    are_norms = all(pairs.family(side, name) == "norm" for side, name in enumerate(layers))
    numbers = [each for each in epsilons if isinstance(each, float)]
    if are_norms and len(numbers) == 2 and not math.isclose(*numbers, rel_tol=1e-3):
        message = f"A norm's epsilon differs: {numbers[0]:g} in A, {numbers[1]:g} in B."
        cause = _cause("norm_epsilon", message, f"Give B's {kind} an epsilon of {numbers[0]:g}.")
        yield Difference(layers, cause, epsilons)
    if "batch_statistics" not in both:
        return
    if a["batch_statistics"] != b["batch_statistics"]:
        side = SIDES[bool(b["batch_statistics"])]
        message = f"Only {side}'s BatchNorm uses the batch's statistics, as in training mode."
        fix = "Put both models into the same mode. Not every framework starts in training mode."
        yield Difference(layers, _cause("mode", message, fix), side)
    elif a["batch_statistics"] and not _are_close(a.get("momentum"), b.get("momentum")):
        rates = a.get("momentum"), b.get("momentum")
        cause = _momentum_cause(*rates, kind, bool(b.get("momentum_weighs_old")))
        yield Difference(layers, cause, rates)


def padding_cause(pairs: LayerPairs, layers: Names) -> Cause | None:
    """Compare two embeddings. That shows only in a batch that has the padding's index."""
    settings = [pairs.info(side, name).settings for side, name in enumerate(layers)]
    if not all(PADDING in each for each in settings):
        return None
    a, b = (each[PADDING] for each in settings)
    if a == b:
        return None
    message = f"The embedding's padding_idx differs: {a} in A, {b} in B. That row gets no gradient."
    fix = f"Give B's {pairs.info(1, layers[1]).kind} padding_idx={a}."
    if settings[1].get("trains_padding"):
        fix = f"B's class trains that row even with padding_idx. Stop the gradient where it is {a}."
    return Cause(PADDING, 1, "gradient", message, fix)


def zeroed_padding_cause(pairs: LayerPairs, layers: Names) -> Cause | None:
    """Explain two embeddings that give other outputs from the same table."""
    a, b = (
        bool(pairs.info(x, name).settings.get("zeroes_padding")) for x, name in enumerate(layers)
    )
    if a == b:
        return padding_cause(pairs, layers) if a else None
    message = f"{SIDES[b]}'s embedding gives zeros for its padding_idx, and the other that row."
    return _cause(PADDING, message, "Give both the same padding_idx, and set that row to zero.")


def values_of(pairs: LayerPairs, setting: str) -> list[list[Any]]:
    """Return the values that each model's layers have for a setting, apart from zero."""
    found = [(x.settings.get(setting) for x in own.values()) for own in pairs.layers]
    return [list(dict.fromkeys(filter(None, each))) for each in found]


def rotary_cause(pairs: LayerPairs) -> Cause | None:
    """The layer that keeps the base has no weights to pair it by, so the models are compared."""
    a, b = values_of(pairs, "rotary_base")
    if not (a and b) or set(a) == set(b):
        return None
    in_a, in_b = (" and ".join(map(str, each)) for each in (a, b))
    message = f"The rotary embedding's base differs: {in_a} in A, {in_b} in B."
    return _cause("rotary_base", message, f"Give B's rope_theta the value {in_a}.")
