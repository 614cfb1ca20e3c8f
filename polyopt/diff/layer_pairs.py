"""Pair two runs' layers by their weights, and list the places at which to compare their passes."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from polyopt.checkpoint.checkpoint import Checkpoint
from polyopt.checkpoint.layer_kinds import family
from polyopt.checkpoint.layer_samples import MODEL, Activation, LayerCall, LayerInfo
from polyopt.checkpoint.samples import gap
from polyopt.diff.pairs import TensorPair

Names = tuple[str, str]
Calls = Sequence[LayerCall]
_UNKNOWN = LayerInfo("", {})
_ATTENTION = re.compile("attention|attn|mha", re.IGNORECASE)


def parent(name: str) -> str:
    return name.rpartition(".")[0]


def encloses(outer: str, inner: str) -> bool:
    return outer == MODEL or f"{inner}.".startswith(f"{outer}.")


def sample_gap(a: Activation | None, b: Activation | None) -> float | None:
    """Return the relative error, or None for tensors that cannot be compared.

    Tensors whose axes may only be in another order are compared by their norms.
    """
    if a is None or b is None or a.size != b.size:
        return None
    by_norm, by_sample = gap(np.array(a.norm), np.array(b.norm)), gap(a.values, b.values)
    if 0.5 < by_sample < math.inf and (a.shape != b.shape or by_norm < max(1e-5, a.eps, b.eps)):
        return by_norm
    return max(by_norm, by_sample)


@dataclass(eq=False)
class Site:
    """The input or the output of a call in A, and of its counterpart in B."""

    calls: tuple[LayerCall, LayerCall]
    positions: tuple[int, int]  # among each run's calls
    part: Literal["input", "output"]
    has_weights: bool  # Otherwise the two calls are paired only by their kind and their place.

    @property
    def layers(self) -> Names:
        return self.calls[0].layer, self.calls[1].layer

    @property
    def samples(self) -> list[Activation]:
        found = (x.given if self.part == "input" else x.output for x in self.calls)
        return list(filter(None, found))

    @cached_property
    def gap(self) -> float | None:
        if len(self.samples) < 2:
            return None
        found = sample_gap(*self.samples)
        same_input = sample_gap(self.calls[0].given, self.calls[1].given) is not None
        same_rank = len(self.samples[0].shape) == len(self.samples[1].shape)
        if found is None and self.has_weights and same_input and same_rank and all(self.layers):
            return math.inf  # The layer makes another shape of the same input.
        return found

    @property
    def eps(self) -> float:
        return max(1e-7, *(each.eps for each in self.samples))


class LayerPairs:
    """Which layer of B is which of A. `layers` has each run's own, by name."""

    def __init__(
        self,
        runs: Sequence[Checkpoint],
        pairs: Sequence[TensorPair],
        layers: Sequence[Mapping[str, LayerInfo]],
    ) -> None:
        self.layers = layers
        self.tensors: dict[Names, list[str]] = defaultdict(list)  # of each pair, under A's names
        self._whole: dict[Names, None] = {}  # the pairs whose weights are not split or joined
        self._inner = [self._enclosing(run) for run in runs]
        uses = Counter(pair.names[0] for pair in pairs if pair.one_to_one)
        for pair in pairs:
            a, b = ((x, *run.tensors[x].aliases) for run, x in zip(runs, pair.names, strict=True))
            if len(a) == len(b):
                uses_alike = list(zip(a, b, strict=True))
            else:  # Only one run ties the tensor, so only the names tell which use is which.
                namesakes = [(name, name) for name in a if name in b]
                uses_alike = namesakes or ([pair.names] if uses[pair.names[0]] < 2 else [])
            for one, other in uses_alike:
                self.tensors[parent(one), parent(other)].append(pair.names[0])
                if pair.one_to_one:
                    self._whole[parent(one), parent(other)] = None

    @staticmethod
    def _enclosing(run: Checkpoint) -> set[str]:
        """Return the layers that hold other layers with weights."""
        paths = (name.split(".")[:-1] for name in run.tensors)
        return {".".join(path[:depth]) for path in paths for depth in range(len(path))}

    def info(self, side: int, name: str) -> LayerInfo:
        return self.layers[side].get(name, _UNKNOWN)

    def family(self, side: int, name: str) -> str:
        info = self.info(side, name)
        return family(info.kind, info.settings)

    def is_attention(self, side: int, name: str) -> bool:
        return bool(_ATTENTION.search(f"{name.rpartition('.')[2]} {self.info(side, name).kind}"))

    def title(self, names: Names) -> str:
        """Return a pair's name for a message."""
        if names[0] == MODEL:
            return "the model"
        in_b = "" if names[0] == names[1] else f", B's {names[1]!r}"
        return f"{names[0]!r} ({self.info(0, names[0]).kind}{in_b})"

    def _compared(self, called: Sequence[set[str]]) -> Iterator[Names]:
        """Yield the pairs whose calls do the same job. A block may end elsewhere in a port."""
        for a, b in self._whole:
            if a in called[0] and b in called[1]:
                if a not in self._inner[0] and b not in self._inner[1]:
                    yield a, b
            elif self.is_attention(0, parent(a)) and self.is_attention(1, parent(b)):
                yield parent(a), parent(b)  # torch's uses its projection without calling it.
        yield MODEL, MODEL

    def _weighted(self, calls: Sequence[Calls]) -> list[tuple[int, int]]:
        """Return the positions of the calls of layers with weights, in A's order."""
        positions: list[dict[str, list[int]]] = [defaultdict(list), defaultdict(list)]
        for own, listed in zip(positions, calls, strict=True):
            for at, call in enumerate(listed):
                own[call.layer].append(at)
        return sorted(
            both
            for a, b in set(self._compared(list(map(set, positions))))
            if len(positions[0][a]) == len(positions[1][b])
            for both in zip(positions[0][a], positions[1][b], strict=True)
        )

    def _just_before(self, side: int, calls: Calls, at: int) -> list[tuple[str, int]]:
        """Return the family and position of each call since the last layer that has weights."""
        weighted, found = {names[side] for names in self.tensors}, []
        while (at := at - 1) >= 0 and calls[at].layer not in weighted:
            kind = self.family(side, calls[at].layer)
            if kind in ("activation", "pool", "norm") and calls[at].layer not in self._inner[side]:
                found.append((kind, at))
        return found[::-1]

    def sites(self, calls: Sequence[Calls]) -> list[Site]:
        """Return the places where two passes can be compared, in A's order."""
        found = []

        def add(at_a: int, at_b: int, has_weights: bool) -> None:
            both = calls[0][at_a], calls[1][at_b]
            if both[0].layer != MODEL:
                found.append(Site(both, (at_a, at_b), "input", has_weights))
            found.append(Site(both, (at_a, at_b), "output", has_weights))

        for at_a, at_b in self._weighted(calls):
            in_b = self._just_before(1, calls[1], at_b)
            for kind, own in self._just_before(0, calls[0], at_a):
                if partner := next((each for each in in_b if each[0] == kind), None):
                    in_b = in_b[in_b.index(partner) + 1 :]
                    add(own, partner[1], False)
            add(at_a, at_b, True)
        return [each for each in found if each.gap is not None]
