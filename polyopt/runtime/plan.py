"""The checked tensors of a step, kept for the next while nothing about them changes."""

import itertools
import operator
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from polyopt.compiler.ir import GRAD, PARAM
from polyopt.model.arrays import Spec
from polyopt.model.groups import ParamGroup
from polyopt.model.layout import state_layout
from polyopt.model.state import ParamState
from polyopt.rule import Array, structure
from polyopt.runtime.backend import Backend, View, cuda_index
from polyopt.runtime.memory import GradientOverlap, any_overlap
from polyopt.runtime.operands import Member, likeness, make_member

_NOWHERE = View((), "float32", "nowhere")


class EntangledError(ValueError):
    """Tensors of one step share memory. Those of different batches may, if they go in turn."""


class Case:
    """Members of one batch that are alike at some level of detail."""

    def __init__(self, members: list[Member], level: int = -1, key: str = "") -> None:
        self.members, self.level = members, level
        self.key = sys.intern(key)  # equal for cases that one trace can serve
        self.positions = [member.position for member in members]
        self.slots = [member.slot for member in members]
        self.device = members[0].views[PARAM].device
        self.gpu = cuda_index(self.device)

    @cached_property
    def finer(self) -> list["Case"]:
        alike = defaultdict(list)
        for member in self.members:
            alike[likeness(member, self.level + 1)].append(member)
        return [Case(each, self.level + 1, f"{self.key}{key}") for key, each in alike.items()]

    @cached_property
    def _finer_of(self) -> dict[int, "Case"]:
        return {position: case for case in self.finer for position in case.positions}

    def divide(self, chosen: list[int]) -> Iterable[tuple["Case", list[int]]]:
        """Sort some of the positions into the finer cases."""
        if chosen is self.positions:
            return [(case, case.positions) for case in self.finer]
        parts = defaultdict(list)
        for position in chosen:
            parts[self._finer_of[position]].append(position)
        return parts.items()


class Gradients(NamedTuple):
    """For each slot its gradient or None, whether it has one, and its address or 0."""

    tensors: Sequence[Array]
    present: list[bool]
    addresses: list[int]


def presence(grads: Iterable[Array]) -> list[bool]:
    return list(map(operator.is_not, grads, itertools.repeat(None)))


def _outline(batches: Sequence[ParamGroup]) -> list[tuple[list[ParamState], bool, object]]:
    return [
        (b.parameters, b.counts_on_device or b.lr_tensor is not None, b.factor_for) for b in batches
    ]


class _Watch(NamedTuple):
    """Some members' tensors, where they lay, and a test of their gradients' layouts and theirs."""

    kept: list[Array]
    addresses: list[int]
    alike: Callable[[Sequence[Array]], bool]


class CheckedTensors:
    """Kernels write through raw pointers, so `fits` and `locate` come before each use.

    A slot becomes a member with its first gradient, and stays one through steps without any.
    Positions count the slots of all batches.
    """

    def __init__(
        self,
        backend: Backend,
        batches: Sequence[ParamGroup],
        grads: Sequence[Array],
        earlier: "CheckedTensors | None" = None,
    ) -> None:
        """`earlier` is intact, but lacks a member, or the layout of a gradient."""
        self._backend = backend
        self._outline = [(list(slots), *rest) for slots, *rest in _outline(batches)]
        self.slots = [slot for batch in batches for slot in batch.parameters]
        self.params = [slot.param for slot in self.slots]
        if len(set(self.slots)) < len(self.slots):
            raise EntangledError("A parameter is listed twice in one group. List it once.")
        self.rates: dict[tuple[int, str], Array] = dict(earlier.rates) if earlier else {}
        self.members: dict[int, Member] = {}
        self._watches: dict[int, _Watch] = {}
        self.cases: list[list[Case]] = []
        positions = itertools.count()
        for number, batch in enumerate(batches):
            own = [at for _, at in zip(batch.parameters, positions, strict=False)]
            for at in own:
                self._admit(number, batch, at, grads[at], earlier)
            members = [self.members[at] for at in own if at in self.members]
            self.cases.append(Case(members).finer if members else [])
        self.plans: dict[Any, Any] = {}  # whatever the engines have made for these tensors
        self.routes: dict[Case, Any] = {}  # those that last while only the rates change
        self._rules = [batch.rule for batch in batches]
        self._structures = list(map(structure, self._rules))
        self._watch(grads)

    def _admit(
        self, number: int, batch: ParamGroup, at: int, grad: Array, earlier: "CheckedTensors | None"
    ) -> None:
        backend, slot, rate = self._backend, self.slots[at], None
        if earlier and at in earlier.members and (grad is None or earlier._takes(at, grad)):
            self.members[at], self._watches[at] = earlier.members[at], earlier._watches[at]
        elif grad is not None:
            if batch.uses_counters:
                key = number, backend.view(slot.param).device
                if key not in self.rates:
                    spec = Spec((), backend.widest_float(slot.param))
                    self.rates[key] = backend.empty(spec, slot.param)
                rate = self.rates[key]
            factor = batch.factor_for(slot.param) if batch.factor_for else None
            member = self.members[at] = make_member(
                backend, batch.rule, at, slot, grad, rate, factor
            )
            kept = [x for x in member.tensors if not (x is None or x is rate or x is factor)]
            self._watches[at] = _Watch(kept, backend.addresses(kept), backend.watch([grad, *kept]))

    def _watch(self, grads: Sequence[Array]) -> None:
        backend, members = self._backend, self.members.values()
        self._kept = [each for watch in self._watches.values() for each in watch.kept]
        self._addresses = [each for watch in self._watches.values() for each in watch.addresses]
        self._kept_alike = backend.watch(self._kept)
        self._expected = self._latest = presence(grads)
        self._watch_together(list(itertools.compress(grads, self._expected)))
        seen: list[View] = [_NOWHERE] * len(self.slots)
        written: list[list[View]] = [[] for _ in self.slots]
        for at, member in self.members.items():
            seen[at] = member.views[GRAD]
            written[at] = [member.views[PARAM], *member.views[GRAD + 1 : member.array_count]]
        self._overlap = GradientOverlap(seen, written)
        # Where strides are not known, equal addresses still give tied weights away.
        hidden = [m for m in members if not m.views[PARAM].addressable and 0 not in m.spec.shape]
        starts = list(filter(None, backend.addresses([each.slot.param for each in hidden])))
        known = [view for view in itertools.chain(*written) if view.addressable]
        self.overlapping = len(set(starts)) < len(starts) or any_overlap(known)
        if self.overlapping and len(self.cases) > 1:
            raise EntangledError("Two parameters, or their state, share memory.")

    def _watch_together(self, given: Sequence[Array]) -> None:
        watches = [
            self._watches[at] for at in itertools.compress(itertools.count(), self._expected)
        ]
        kept = [each for watch in watches for each in watch.kept]
        addresses = [each for watch in watches for each in watch.addresses]
        self._together = _Watch(kept, addresses, self._backend.watch([*given, *kept]))

    def _takes(self, at: int, grad: Array) -> bool:
        return self._watches[at].alike([grad, *self._watches[at].kept])

    def is_intact(self, batches: Sequence[ParamGroup]) -> bool:
        """Whether it `fits`, and the tensors of all members, stepped or not, lie as they did."""
        return self.fits(batches) and self._is_unmoved()

    def _is_unmoved(self) -> bool:
        kept = self._kept
        return self._kept_alike(kept) and self._backend.addresses(kept) == self._addresses

    def fits(self, batches: Sequence[ParamGroup]) -> bool:
        """Whether these are the same slots, and their rules need no other state."""
        if _outline(batches) != self._outline:
            return False
        rules = [batch.rule for batch in batches]
        structures = list(map(structure, rules))
        if structures != self._structures:
            for cases, old, new in zip(self.cases, self._rules, rules, strict=True):
                specs = {member.spec for case in cases for member in case.members}
                if any(state_layout(old, spec) != state_layout(new, spec) for spec in specs):
                    return False
            self._rules, self._structures, self.routes = rules, structures, {}
        return True

    def _are_as_before(self, given: Sequence[Array], present: list[bool]) -> bool:
        """Check the members that have a gradient. No kernel touches the others."""
        addresses = self._backend.addresses
        if present == self._expected:
            kept, before, alike = self._together
            return alike([*given, *kept]) and addresses(kept) == before
        kept, before = [], []
        watches = map(self._watches.get, itertools.compress(itertools.count(), present))
        for watch, grad in zip(watches, given, strict=True):
            if watch is None or not watch.alike([grad, *watch.kept]):
                return False
            kept += watch.kept
            before += watch.addresses
        if addresses(kept) != before:
            return False
        if present == self._latest:  # This set seems to last, and one test of it is quicker.
            self._expected = present
            self._watch_together(given)
        return True

    def locate(self, grads: Sequence[Array], present: list[bool]) -> Gradients | None:
        """Return None if a gradient is its slot's first, or a tensor's layout or place is new."""
        backend, everyone = self._backend, all(present)
        given = grads if everyone else list(itertools.compress(grads, present))
        if not self._are_as_before(given, present):
            return None
        self._latest, addresses = present, backend.addresses(given)
        if not everyone:
            following = iter(addresses).__next__
            addresses = [following() if each else 0 for each in present]
        if (at := self._overlap.find(addresses)) is not None:
            if not self._is_unmoved():  # The memory may be what a resting member has left.
                return None
            raise EntangledError(
                f"The gradient of parameter {self.slots[at].name!r} shares memory with a parameter "
                "or state that the step overwrites. Pass a copy. Nothing was updated."
            )
        return Gradients(grads, present, addresses)

    def is_overwritten(self, grads: Gradients) -> bool:
        """Whether a gradient is the very tensor that its own update writes."""
        return not self._written_addresses.isdisjoint(grads.addresses)

    @cached_property
    def _written_addresses(self) -> frozenset[int]:
        return frozenset(self._addresses) - {0}

    def by_progress(self, present: list[bool]) -> Callable[[Case], Any]:
        """Return what sorts a case's members that have a gradient by count and scalar state."""
        slots = self.slots
        if all(present):
            steps, scalars = [slot.step for slot in slots], [slot.scalars for slot in slots]
            if steps.count(steps[0]) == scalars.count(scalars[0]) == len(slots):
                return lambda case: [((steps[0], scalars[0]), case.positions)]

        def sort(case: Case) -> Any:
            alike = defaultdict(list)
            for position in case.positions:
                if present[position]:
                    slot = slots[position]
                    alike[slot.step, tuple(slot.scalars.items())].append(position)
            whole = len(case.positions)
            return [
                ((step, dict(scalars)), case.positions if len(x) == whole else x)
                for (step, scalars), x in alike.items()
            ]

        return sort
