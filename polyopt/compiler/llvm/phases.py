"""Divide the instructions of a sweep among loops that take turns on each segment.

Codes need the maximum of their block, and so a loop that has ended. A processor also overlaps the
rounds of a short loop better than those of a long one. So where converting leaves no time to wait
for a square root or for the random bits, those end the first loop too.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from polyopt.compiler.loops import Kernel, Sweep


class Phases(NamedTuple):
    """What the earlier loops leave on the stack. The last loop computes the rest, and writes."""

    by_element: list[int]  # from the first loop
    by_block: list[int]  # from a loop over blocks, which follows it


def needed(sweep: Sweep, places: Iterable[int], given: Collection[int]) -> list[int]:
    """Return, in order, these values and all that they need, but for what lies behind the given."""
    found = set(places)
    for at in reversed(range(len(sweep.instructions))):
        if at in found and at not in given:
            found.update(sweep.instructions[at].arguments)
    return sorted(found)


def phases(kernel: Kernel, sweep: Sweep, invariants: Collection[int]) -> Phases:
    instructions, shared, ends = sweep.instructions, set(invariants), set[int]()
    loaded = [kernel.buffers[each.source] for each in instructions if each.op == "load"]
    converts = any(each.axes and each.dtype not in ("float32", "float64") for each in loaded)
    products = []  # The last one of integers gives the random bits.
    for at, each in enumerate(instructions):
        if each.op == "block_max":
            ends.add(each.arguments[0])
            shared.add(at)
        elif each.arguments and shared.issuperset(each.arguments):
            shared.add(at)
        elif each.op == "sqrt" and converts:
            ends.add(at)
        elif (each.op, each.dtype) == ("multiply", "int32"):
            products.append(at)
    ends.update(products[-1:] if ends else ())
    # Loads and the arithmetic on integers cost less to repeat than to keep.
    early = needed(sweep, ends, invariants)
    floats = {at for at in early if instructions[at].dtype in ("float32", "float64")}
    kept = ends | {at for at in floats - shared if instructions[at].op != "load"}
    late = set(needed(sweep, dict(sweep.writes).values(), kept | shared))
    return Phases(sorted(ends | kept & late), sorted((shared & late).difference(invariants)))
