"""Find the parameter behind each of a torch optimizer's indices, by name or by shape and order."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from polyopt.checkpoint.patterns import select
from polyopt.checkpoint.weights import (
    BATCH_COUNTER,
    STATISTICS,
    Naming,
    Weight,
    spellings,
    unwrapped,
)
from polyopt.errors import CheckpointError, listing
from polyopt.frameworks.load_options import ReadContext
from polyopt.frameworks.torch.ordering import only_order
from polyopt.model.arrays import FLOAT_SIZES, Shape, Spec

NAMING = Naming(
    framework="torch",
    wrappers=("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"),
    sparse_flag=("model.modules()", "sparse"),
    counts_batches=True,
)

_WORK_A_TENSOR = 300  # A search that needs more has found too many ways for one to be certain.
_REMEDY = (
    "List the parameters by index with --names FILE, or narrow the choice with --frozen PATTERN "
    "and --members GROUP=PATTERN."
)
# Whether the parameter at (group, position) can be the candidate of that number.
Fits = Callable[[int, int, int], bool]
# How many ways lead to a state, counted up to two; then the last choice, and what came before it.
_Trail = tuple[int, tuple[int, "_Trail"] | None]
_SKIPPED = -1
_NEVER_HELD = (*STATISTICS, BATCH_COUNTER)


class AmbiguousError(CheckpointError):
    """More evidence could decide it."""


def _latest(group: int, size: int, candidates: int, fits: Fits) -> list[int]:
    """Return the last candidate that each position can be, if all after it are to find one."""
    latest, at = [candidates] * (size + 1), candidates - 1
    for position in reversed(range(size)):
        while at >= 0 and not fits(group, position, at):
            at -= 1
        latest[position], at = at, at - 1
    return latest


def _align(sizes: Sequence[int], count: int, fits: Fits) -> list[int] | None:
    """Return the one way to deal out candidates, in their order, to groups of these sizes."""
    latest = [_latest(group, size, count, fits) for group, size in enumerate(sizes)]
    spare, work = count - sum(sizes), _WORK_A_TENSOR * (count + 1000)
    states: dict[tuple[int, ...], _Trail] = {(0,) * len(sizes): (1, None)}
    for at in range(count):
        following: dict[tuple[int, ...], _Trail] = {}
        for filled, trail in states.items():
            choices = [(_SKIPPED, filled)] if at - sum(filled) < spare else []
            choices += [
                (group, (*filled[:group], taken + 1, *filled[group + 1 :]))
                for group, taken in enumerate(filled)
                if taken < sizes[group] and fits(group, taken, at)
            ]
            work -= len(sizes) * (1 + len(choices))
            for group, after in choices:
                if all(limits[taken] > at for limits, taken in zip(latest, after, strict=True)):
                    ways = trail[0] + (following[after][0] if after in following else 0)
                    following[after] = min(ways, 2), (group, trail)
        states = following
        if work < 0:
            break
    ways, last = states.get(tuple(sizes), (0, None)) if work >= 0 else (2, None)
    if ways == 0:
        return None
    if ways > 1:
        frozen = (
            f" It holds {sum(sizes)} of {count} tensors, and the files do not say which were "
            "frozen."
            if spare > 0
            else ""
        )
        raise AmbiguousError(
            "The optimizer's state is stored by index, and the indices fit the model's names in "
            f"more than one way.{frozen} {_REMEDY}"
        )
    positions: list[list[int]] = [[] for _ in sizes]
    for at in reversed(range(count)):
        assert last is not None
        group, (_, last) = last
        if group != _SKIPPED:
            positions[group].append(at)
    return [at for each in positions for at in reversed(each)]


def by_name(names: Sequence[Any], weights: Sequence[Weight], origin: str) -> list[Weight]:
    """Names may lack a prefix that the weights have, as when the model is inside a wrapper."""
    if not names:
        raise CheckpointError(f"{origin} is empty. List the parameters' names in it.")
    known = {name: each for each in weights for name in (*each.keys, *each.names)}
    plain = unwrapped(map(str, names), NAMING.wrappers)
    spelt = [name if name in known else plain[str(name)] for name in names]
    prefixes = {name.removesuffix(spelt[0]) for name in known if name.endswith(f".{spelt[0]}")}
    for choices in ([""], prefixes):
        fitting = [prefix for prefix in choices if all(prefix + name in known for name in spelt)]
        if len(fitting) == 1:
            found = [known[fitting[0] + name] for name in spelt]
            if len(set(found)) == len(found):
                return found
    absent = [name for name in spelt if name not in known]
    raise CheckpointError(
        f"Each name in {origin} must be one tensor of the model, but "
        f"{f'{listing(absent)} is not among its names' if absent else 'one is there twice'}. They "
        f"are like {listing(known, 3)}. List the parameters by index with --names FILE."
    )


def by_shape(
    saved: Sequence[Sequence[Mapping[str, Shape] | None]],
    expected: Callable[[int, Spec], Mapping[str, Shape] | None],
    weights: Sequence[Weight],
    ordered: bool,
    stated: Mapping[int, str],
    context: ReadContext,
    allowed: Callable[[int, Weight], bool] = lambda number, weight: True,
) -> list[Weight]:
    """`saved` has the shapes of the state in each group, and `expected` those of a parameter's.

    `stated` has the patterns that `--members` gives for some groups.
    """
    if "order" in context.options:
        weights, ordered = (
            by_name(cast(list[str], context.options["order"]), weights, "--order"),
            True,
        )
    frozen, sizes = context.frozen(weights), list(map(len, saved))
    weights = [each for each in weights if each.names[0] not in frozen]
    named = {n: set(select(each, spellings(weights), "--members")) for n, each in stated.items()}
    claimed = set().union(*named.values())

    def fits(pool: Sequence[Weight], number: int, position: int, at: int) -> bool:
        name, found = pool[at].names[0], saved[number][position]
        if name not in named[number] if number in named else name in claimed:
            return False
        if not allowed(number, pool[at]):
            return False
        if pool[at].spec.dtype not in FLOAT_SIZES:
            return found is None or all(each == pool[at].array.shape for each in found.values())
        if (shapes := expected(number, pool[at].spec)) is None or found is None:
            return shapes is not None
        stateless = not any(math.prod(each) > 1 for each in found.values())
        return shapes.items() <= found.items() if shapes else stateless

    floats = [each for each in weights if each.may_train]
    # An optimizer may hold a frozen parameter of whole numbers, but most such tensors are buffers.
    others = [x for x in weights if x.may_train or x.names[0].rpartition(".")[2] not in _NEVER_HELD]
    for pool in (floats, others):
        test = functools.partial(fits, pool)
        places = (
            _align(sizes, len(pool), test) if ordered else _unordered(sizes, pool, test, context)
        )
        if places is not None:
            return [pool[at] for at in places]
    raise CheckpointError(
        f"The optimizer's {sum(sizes)} parameters do not fit the model's {len(floats)} tensors in "
        "the model's order. Check that both files are of one run, or list the parameters by index "
        "with --names FILE."
    )


def _unordered(
    sizes: Sequence[int], pool: Sequence[Weight], fits: Fits, context: ReadContext
) -> list[int]:
    positions = [(n, m) for n, size in enumerate(sizes) for m in range(size)]
    chosen: dict[int, None] = {}
    for number, position in positions:
        options = [at for at in range(len(pool)) if fits(number, position, at)]
        if len(options) != 1 or options[0] in chosen:
            break
        chosen[options[0]] = None
    else:
        return list(chosen)
    if (found := only_order([each.names[0] for each in pool], sizes, fits)) is None:
        raise AmbiguousError(
            "The optimizer's state is stored by index, and the file of weights has lost the "
            "model's order, so the indices fit its names in more than one way. List the names "
            "as model.named_parameters() gives them, one a line, in --order FILE."
        )
    context.findings.assumed.append("Numbered layers were made in the order of their numbers.")
    return found
