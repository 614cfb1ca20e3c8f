"""Compare a probe's outputs in two models, and name the first layer that differs."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from polyopt.checkpoint import layer_kinds
from polyopt.checkpoint.probe import Call, Sample
from polyopt.checkpoint.samples import gap, sampled_shape
from polyopt.errors import listing
from polyopt.model.arrays import last_digit

TOLERANCE = 3e-5  # of the norm of the model's output
_LAYER_TOLERANCE = 1e-4  # within which two layers count as having been given the same input
_MOST_AXES = 5  # whose orders are tried
OUTPUT_KEYS = "keys"  # Among the settings of the model's own call, this has each output's key.
Pair = tuple[Call, Call]


def _family(call: Call) -> str:
    return layer_kinds.family(call.kind, call.settings)


def _gap(one: Sample | None, other: Sample | None) -> float:
    """Return the relative error. Shapes that may only be other layouts count as no error."""
    if one is None or other is None:
        return 0.0
    first, second = _squeezed(one), _squeezed(other)
    if first != second:
        return (
            math.inf if len(first) == len(second) and math.prod(first) != math.prod(second) else 0.0
        )
    return max(gap(one.values, other.values), gap(np.array(one.norm), np.array(other.norm)))


def _squeezed(sample: Sample) -> tuple[int, ...]:
    return tuple(n for n in sample.shape if n != 1)


def same_values(one: Sample | None, other: Sample | None) -> bool:
    """Whether two tensors agree, in any order of their axes. Reshaped ones agree by their norms."""
    if one is None or other is None or math.prod(one.shape) != math.prod(other.shape):
        return False
    tolerance = max(_LAYER_TOLERANCE, 8 * last_digit(one.values), 8 * last_digit(other.values))
    if gap(np.array(one.norm), np.array(other.norm)) > tolerance:
        return False
    shape, wanted = _squeezed(one), _squeezed(other)
    if sorted(shape) != sorted(wanted) or len(shape) > _MOST_AXES:
        return True
    values = one.values.reshape(sampled_shape(shape))
    return any(
        gap(values.transpose(axes), other.values) <= tolerance
        for axes in itertools.permutations(range(len(shape)))
        if tuple(shape[axis] for axis in axes) == wanted
    )


def _keys(call: Call) -> list[str]:
    """A probe of an earlier release has no keys."""
    keys = call.settings.get(OUTPUT_KEYS)
    is_whole = isinstance(keys, list) and len(keys) == len(call.outputs)
    return list(map(str, keys or ())) if is_whole else [""] * len(call.outputs)


def output_pairs(saved: Call, found: Call) -> list[tuple[int, int]]:
    """Return the positions of the outputs that both models have.

    One library returns a loss or a cache where another does not, so shapes pair the outputs.
    """
    shapes: list[dict[tuple[int, ...], list[int]]] = [defaultdict(list), defaultdict(list)]
    for own, call in zip(shapes, (saved, found), strict=True):
        for at, each in enumerate(call.outputs):
            own[_squeezed(each)].append(at)
    our_keys, their_keys, pairs = _keys(saved), _keys(found), list[tuple[int, int]]()

    def distance(pair: tuple[int, int]) -> float:
        return _gap(saved.outputs[pair[0]], found.outputs[pair[1]])

    for shape, ours in shapes[0].items():
        theirs = shapes[1][shape]
        if sorted(our_keys[at] for at in ours) == sorted(their_keys[at] for at in theirs):
            ours.sort(key=our_keys.__getitem__)
            theirs.sort(key=their_keys.__getitem__)
        if len(ours) == len(theirs):
            pairs += zip(ours, theirs, strict=True)
        elif len(ours) < len(theirs):
            pairs += [min(((one, other) for other in theirs), key=distance) for one in ours]
        else:
            pairs += [min(((one, other) for one in ours), key=distance) for other in theirs]
    return pairs


def _output_gap(saved: Call, found: Call) -> float:
    gaps = (_gap(saved.outputs[x], found.outputs[y]) for x, y in output_pairs(saved, found))
    return max(gaps, default=math.inf)


def _coarsest_digit(*calls: Call) -> float:
    return max((last_digit(x.values) for call in calls for x in call.outputs), default=0.0)


def _tolerance(saved: Call, found: Call) -> float:
    return max(TOLERANCE, 8 * _coarsest_digit(saved, found))


def outputs_agree(saved: Call, found: Call) -> bool:
    return _output_gap(saved, found) <= _tolerance(saved, found)


def enclosing(name: str) -> Iterator[str]:
    """Yield the layers round a tensor or a layer, from the innermost."""
    while name := name.rpartition(".")[0]:
        yield name


def layer_names(tensors: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Return the second model's name for each layer, given pairs of their tensors' names.

    Two layers correspond if they hold the same tensors.
    """
    held: list[dict[str, list[int]]] = [defaultdict(list), defaultdict(list)]
    for at, names in enumerate(tensors):
        for side, name in zip(held, names, strict=True):
            for layer in enclosing(name):
                side[layer].append(at)
    holders = defaultdict(list)
    for layer, own in held[1].items():
        holders[tuple(own)].append(layer)
    return {x: holders[tuple(own)].pop(0) for x, own in held[0].items() if holders[tuple(own)]}


def _pairs(
    saved: Sequence[Call], found: Sequence[Call], names: Mapping[str, str]
) -> Iterator[Pair]:
    """Layers are paired by their tensors. Those that have none go by their input or their name."""
    waiting, by_family = defaultdict(list), defaultdict(list)
    for call in found:
        waiting[call.layer].append(call)
        by_family[_family(call)].append(call)
    for call in saved:
        family, (parent, _, leaf) = _family(call), call.layer.rpartition(".")
        name = names.get(call.layer) or f"{names.get(parent, parent)}.{leaf}".lstrip(".")
        alike = by_family[family] if family in ("pool", "activation") else ()
        candidates = [x for x in alike if same_values(call.given, x.given)] + waiting[name][:1]
        if other := next((x for x in candidates if _family(x) == family), None):
            waiting[other.layer] = [x for x in waiting[other.layer] if x is not other]
            by_family[family] = [x for x in alike if x is not other]
            yield call, other


def _activation(given: Sample | None, output: Sample | None) -> str | None:
    if not (given and output and given.shape == output.shape and given.values.size):
        return None
    with np.errstate(all="ignore"):
        x = given.values.astype(np.float64)
        gaps = {name: gap(each(x), output.values) for name, each in layer_kinds.ACTIVATIONS.items()}
    name = min(gaps, key=gaps.__getitem__)
    return name if gaps[name] < 3e-6 else None


def _variants(names: Sequence[str | None]) -> str:
    one, other = (each or "something else" for each in names)
    return f"an activation's variant: {one} then, {other} now" if one != other else ""


def _inside(saved: Call, found: Call) -> str:
    """Return the likely cause for a layer that was given the same input."""
    family, calls = _family(saved), (saved, found)
    then, now = (", ".join(f"{k}={x}" for k, x in each.settings.items()) for each in calls)
    settings = f": {then or 'nothing set'} then, {now or 'nothing set'} now" if then != now else ""
    if family in ("pool", "conv"):
        return f"its padding{settings}"
    if family == "norm":
        return f"the norm's epsilon{settings}" if settings else "the norm's epsilon, or its axes"
    if family == "matrix":
        return "a transposed or exchanged weight. Check transposed= and rename="
    variants = _variants([_activation(each.given, each.outputs[0]) for each in calls])
    return variants or ("an activation's variant" if family else "")


def _between(earlier: Sequence[Pair], given: Sequence[Sample | None]) -> str:
    """Return the likely cause in code that is no layer of its own."""
    if not earlier:
        return "what the model does to its inputs"
    last = earlier[-1]
    found = [_activation(call.outputs[0], own) for call, own in zip(last, given, strict=True)]
    if variants := _variants(found):
        return variants
    beside = [
        other.layer
        for one, other in earlier[-8:]
        if _family(one) == "matrix"
        and one.given
        and last[0].given
        and np.array_equal(one.given.values, last[0].given.values)
    ]
    if len(beside) > 1:
        return f"weights exchanged among {listing(beside)}, or the code that combines them"
    where = f"the code after {last[1].layer!r}"
    return f"the padding of a pool in {where}" if len(last[0].outputs[0].shape) > 3 else where


def difference(
    saved: Sequence[Call], found: Sequence[Call], names: Mapping[str, str], why: bool = True
) -> str | None:
    """If two models' outputs differ, say at which layer they diverge, and `why` they might."""
    coarsest, tolerance = _coarsest_digit(saved[-1], found[-1]), _tolerance(saved[-1], found[-1])
    if (total := _output_gap(saved[-1], found[-1])) <= tolerance:
        return None
    pairs = list(_pairs(saved[:-1], found[:-1], names))
    gaps = [_gap(one.outputs[0], other.outputs[0]) for one, other in pairs]
    # Find the first layer whose error stands out from the rounding errors before it.
    limit = min(tolerance, max(total / 30, 10 * coarsest))
    at = next((at for at, each in enumerate(gaps) if each > limit), None)
    size = "has another shape" if total == math.inf else f"is off by {total:.1e}"
    if at is None and (total == math.inf or not (pairs and why)):
        return f"The model's output {size}, and no layer shows where."
    if at is None:
        cause = _between(pairs, [next(iter(x[-1].outputs), None) for x in (saved, found)])
        return f"The model's output {size}, though no layer's differs. The likely cause is {cause}."
    one, other = pairs[at]
    where = f"The model's output {size}. The first layer that differs is {other.layer!r}"
    if not why:
        return f"{where}."
    if _gap(one.given, other.given) > gaps[at] / 30 and _gap(one.given, other.given) > limit / 3:
        cause = _between(pairs[:at], [one.given, other.given])
    else:
        inner = [x for x in pairs[:at] if x[0].layer.startswith(f"{one.layer}.")]
        outputs = [one.outputs[0], other.outputs[0]]
        cause = _between(inner, outputs) if inner else _inside(one, other) or "its own code"
    return f"{where} ({other.kind}), and the likely cause is {cause}."
