"""Find which layer is which by running a probe under one pairing after another.

A layer whose input is that of a saved layer must be that layer, or one that works beside it. Which
of several side by side it is, as with q, k and v, shows only in the layers that follow.

A pair is confirmed only if exchanging it would show. One that the batch does not run, or cannot
tell apart, stays a guess. Most models take a few passes.
"""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from polyopt.adapter.probe_comparison import enclosing, outputs_agree, same_values
from polyopt.checkpoint.pairing import Pairing
from polyopt.checkpoint.probe import Call

_MOST_PASSES = 500
_MOST_SIDE_BY_SIDE = 4  # layers whose orders are all tried
_MOST_SETS = 3  # of such layers, counted back from the first layer with a wrong input
Partners = Mapping[str, str]


class _Execution:
    """One model's pass, by the layers of a pairing. `tensors` names a tensor of each."""

    def __init__(self, calls: Sequence[Call], tensors: Mapping[str, str]) -> None:
        first, starts = dict[str, Call](), dict[str, int]()
        for at, call in enumerate(calls[:-1]):
            first.setdefault(call.layer, call)
            for layer in (call.layer, *enclosing(call.layer)):
                starts.setdefault(layer, at)
        self.calls = {k: first.get(name.rpartition(".")[0]) for k, name in tensors.items()}
        self.inputs = {k: call.given if call else None for k, call in self.calls.items()}
        # A layer that is never called itself counts as running with the layer that holds it.
        self.starts = {
            layer: next((starts[x] for x in enclosing(name) if x in starts), -1)
            for layer, name in tensors.items()
        }


class Trial(NamedTuple):
    """The model's pass under one pairing. `seen` has our layers that got their saved input."""

    partners: Partners
    calls: Sequence[Call]
    execution: _Execution
    agrees: bool
    seen: frozenset[str]

    @property
    def score(self) -> tuple[bool, int]:
        return self.agrees, len(self.seen)


class Search:
    """`run` gives the model's calls under a pairing, or None if that does not fit."""

    def __init__(
        self,
        pairing: Pairing,
        saved: Sequence[Call],
        run: Callable[[Partners], Sequence[Call] | None],
    ) -> None:
        self._pairing, self._output, self._run, self._passes = pairing, saved[-1], run, 0
        self._saved = _Execution(saved, {one: pairing.sources(one)[0] for one in pairing.partners})
        self._tensors = {k: next(iter(x.values())).names[0] for k, x in pairing.theirs.items()}
        self._last_order: tuple[int, ...] = ()

    def judged(self, partners: Partners, calls: Sequence[Call]) -> Trial:
        execution = _Execution(calls, self._tensors)

        def is_seen(one: str) -> bool:
            ours, theirs = self._saved.calls[one], execution.calls[partners[one]]
            if not (ours and theirs):
                return False
            if ours.given or theirs.given:
                return same_values(ours.given, theirs.given)
            # An embedding's input is not kept.
            return any(map(same_values, ours.outputs, theirs.outputs))

        seen = frozenset(filter(is_seen, partners))
        return Trial(partners, calls, execution, outputs_agree(self._output, calls[-1]), seen)

    def _tried(self, trial: Trial, moves: Partners) -> Trial | None:
        if self._passes >= _MOST_PASSES or not all(map(self._pairing.fits, moves, moves.values())):
            return None
        self._passes += 1
        calls = self._run(partners := {**trial.partners, **moves})
        return self.judged(partners, calls) if calls else None

    def _in_order(self, trial: Trial, layers: Collection[str]) -> list[str]:
        """Sort our layers as their partners ran."""
        ours = (one for one in trial.partners if one in layers)
        return sorted(ours, key=lambda one: trial.execution.starts[trial.partners[one]])

    def _by_execution(self, trial: Trial, layers: Collection[str]) -> Trial:
        """Pair layers of equal shape in the order in which they ran, unless that does worse."""
        free, moves = [trial.partners[one] for one in self._in_order(trial, layers)], {}
        for one in sorted(layers, key=self._saved.starts.__getitem__):
            if (other := next((x for x in free if self._pairing.fits(one, x)), None)) is None:
                return trial
            free.remove(other)
            if other != trial.partners[one]:
                moves[one] = other
        found = self._tried(trial, moves) if moves else None
        return found if found and found.score >= trial.score else trial

    def _first_wrong(self, trial: Trial) -> list[str]:
        """Return the first layer with a wrong input, and the first after all that are right.

        The former may only be called in another way in this model.
        """
        called = {one for one, other in trial.partners.items() if trial.execution.calls[other]}
        order = self._in_order(trial, called)
        last = max((at for at, one in enumerate(order) if one in trial.seen), default=-1)
        first = [one for one in order if one not in trial.seen][:1]
        return list(dict.fromkeys([*first, *order[last + 1 : last + 2]]))

    def _swaps_by_input(self, trial: Trial, movable: Collection[str]) -> Iterator[Partners]:
        for one in filter(movable.__contains__, self._first_wrong(trial)):
            other = trial.partners[one]
            given = trial.execution.inputs[other]
            for rival in self._in_order(trial, movable):
                saved = self._saved.inputs[rival]
                if rival != one and (same_values(saved, given) or not (saved or given)):
                    yield {rival: other, one: trial.partners[rival]}

    def _followed(self, trial: Trial, movable: Collection[str]) -> Trial:
        """Give one layer after another the weights of the saved layer whose input it gets."""
        while True:
            tried = (self._tried(trial, moves) for moves in self._swaps_by_input(trial, movable))
            if not (better := next((x for x in tried if x and x.score > trial.score), None)):
                return trial
            trial = better

    def _could_trade(self, trial: Trial, one: str, rival: str) -> bool:
        """Whether the inputs leave open that two layers have each other's partners."""
        for own, new in ((one, rival), (rival, one)):
            other = trial.partners[own]
            if not self._pairing.fits(new, other):
                return False
            given = trial.execution.inputs[other]
            if own in trial.seen and given and not same_values(self._saved.inputs[new], given):
                return False
        return True

    def _side_by_side(self, trial: Trial, movable: Collection[str]) -> Iterator[list[str]]:
        """Yield sets of layers that could be exchanged, from the first wrong input backwards."""
        order = self._in_order(trial, trial.partners)
        end = max(map(order.index, self._first_wrong(trial)), default=len(order))
        earlier = [one for one in order[:end] if one in movable]
        while earlier:
            last = earlier.pop()
            rivals = [x for x in earlier if self._could_trade(trial, last, x)]
            if rivals := rivals[1 - _MOST_SIDE_BY_SIDE :]:
                earlier = [x for x in earlier if x not in rivals]
                yield [*rivals, last]

    def _reordered(self, trial: Trial, movable: Collection[str]) -> Trial | None:
        for layers in itertools.islice(self._side_by_side(trial, movable), _MOST_SETS):
            orders = list(itertools.permutations(range(len(layers))))[1:]
            # What was right for one block is likely to be right for the next.
            for order in sorted(orders, key=lambda each: each != self._last_order):
                others = (trial.partners[layers[at]] for at in order)
                found = self._tried(trial, dict(zip(layers, others, strict=True)))
                if found and (found := self._followed(found, movable)).score > trial.score:
                    self._last_order = order
                    return found
        return None

    def best(self, trial: Trial, doubted: Collection[str], movable: Collection[str]) -> Trial:
        """Return the best pairing that can be found, starting with the order of the `doubted`."""
        if not trial.agrees or self._first_wrong(trial):
            trial = self._followed(self._by_execution(trial, doubted), movable)
        while (not trial.agrees or self._first_wrong(trial)) and (
            better := self._reordered(trial, movable)
        ):
            trial = better
        return trial

    def unconfirmed(self, trial: Trial, layers: Collection[str]) -> set[str]:
        """Return those of the layers that could have another partner, for all the probe shows."""
        found, ours = set[str](), list(trial.partners)
        for at, one in enumerate(ours):
            for rival in ours[:at]:
                if (one in layers or rival in layers) and self._could_trade(trial, one, rival):
                    moves = {one: trial.partners[rival], rival: trial.partners[one]}
                    swapped = self._tried(trial, moves)
                    rest = set(ours) - moves.keys()
                    is_worse = swapped and self._followed(swapped, rest).score < trial.score
                    if not is_worse or self._passes >= _MOST_PASSES:
                        found |= moves.keys()
        return found.intersection(layers)
