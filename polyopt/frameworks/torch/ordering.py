"""Deal out tensors to an optimizer's indices when their file has lost the model's order.

A model lists each layer's tensors together, `weight` before `bias`, and numbered layers in the
order of their numbers. Any order of the other siblings is possible, and all are tried.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence

_MOST_WORK = 10**6
Filled = tuple[int, ...]  # how many parameters each group has so far
Dealt = frozenset[tuple[int, int, int]]  # group, position and tensor
# For each state that can be reached, up to two of the ways there.
Ways = dict[Filled, set[Dealt]]


class _TooManyError(Exception):
    pass


def _stem(name: str) -> tuple[str, tuple[int, ...]]:
    if name in ("weight", "bias"):
        return "weight", (name == "bias",)
    return re.sub(r"\d+", "#", name), tuple(map(int, re.findall(r"\d{1,9}", name)))


class _Walk:
    def __init__(self, sizes: Sequence[int], count: int, fits: Callable[[int, int, int], bool]):
        self._sizes, self._fits, self._spare, self._work = sizes, fits, count - sum(sizes), 0

    def _add(self, ways: Ways, filled: Filled, found: set[Dealt]) -> None:
        self._work += 1 + sum(filled) // 16
        if self._work > _MOST_WORK:
            raise _TooManyError
        ways[filled] = set(list(ways.get(filled, set()) | found)[:2])

    def _tensor(self, at: int, ways: Ways, seen: int) -> Ways:
        after: Ways = {}
        for filled, dealt in ways.items():
            if seen - sum(filled) < self._spare:
                self._add(after, filled, dealt)
            for group, taken in enumerate(filled):
                if taken < self._sizes[group] and self._fits(group, taken, at):
                    grown = (*filled[:group], taken + 1, *filled[group + 1 :])
                    self._add(after, grown, {each | {(group, taken, at)} for each in dealt})
        return after

    def layer(self, paths: Sequence[tuple[int, Sequence[str]]], ways: Ways, seen: int) -> Ways:
        """Go through the tensors of one layer, after `seen` others."""
        if len(paths) == 1:
            return self._tensor(paths[0][0], ways, seen)
        children = defaultdict(list)
        for at, path in paths:
            children[path[0] if path else str(at)].append((at, path[1:]))
        queues = defaultdict(list)
        for name in sorted(children, key=_stem):
            queues[_stem(name)[0]].append(children[name])
        rows = list(queues.values())
        reached = {(0,) * len(rows): (ways, seen)}
        for _ in children:
            before, reached = reached, {}
            for done, (so_far, count) in before.items():
                for row in (at for at, n in enumerate(done) if n < len(rows[at])):
                    child = rows[row][done[row]]
                    now = (*done[:row], done[row] + 1, *done[row + 1 :])
                    for filled, dealt in self.layer(child, so_far, count).items():
                        self._add(
                            reached.setdefault(now, ({}, count + len(child)))[0], filled, dealt
                        )
        return next(iter(reached.values()), ({}, 0))[0]


def only_order(
    names: Sequence[str], sizes: Sequence[int], fits: Callable[[int, int, int], bool]
) -> list[int] | None:
    """Return each parameter's tensor, if every order that fits gives it the same."""
    paths = [(at, name.split(".", 32)) for at, name in enumerate(names)]
    try:
        ways = _Walk(sizes, len(names), fits).layer(paths, {(0,) * len(sizes): {frozenset()}}, 0)
    except _TooManyError:
        return None
    found = ways.get(tuple(sizes), set())
    return [at for *_, at in sorted(*found)] if len(found) == 1 else None
