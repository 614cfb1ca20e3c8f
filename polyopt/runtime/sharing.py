"""Bring shared state up to date ahead of a step: sum over all parameters, and tell each the result.

The sums are the state of a rule that is derived from the user's. It steps twins of the slots, so
every engine computes them as it does any update, and nothing of the user's is written.
"""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from polyopt.compiler.traits import traits
from polyopt.model.groups import ParamGroup
from polyopt.model.layout import first_shared, without_lr
from polyopt.model.partition import Peers
from polyopt.model.shared_state import advanced, exact_sum, latest, term_names
from polyopt.model.state import ParamState
from polyopt.rule import Array, Namespace, Rule, State, options_of
from polyopt.runtime.backend import Backend
from polyopt.runtime.batch import Work

_SUM = "sum of "


@functools.cache
def _summing_class(cls: Any, names: tuple[str, ...], dtype: str | None) -> Any:
    """Return the derived rule. Without `dtype` it adds the terms to the parameter, for `traits`."""

    def init(self: Any, xp: Namespace, param: Array) -> State:
        zeros = {_SUM + x: xp.zeros((), dtype=getattr(xp, dtype)) for x in names} if dtype else {}
        return {**cls.init(self, xp, param), **first_shared(cls(**options_of(self))), **zeros}

    def update(
        self: Any, xp: Namespace, param: Array, grad: Array, state: State, step: int
    ) -> tuple[Array, State]:
        terms = self.shared_terms(xp, param, grad, dict(state), step)
        if tuple(terms) != names:
            raise ValueError(
                f"{cls.name}.shared_terms must always return {names}, not {(*terms,)}."
            )
        if dtype is None:
            return sum(terms.values(), param), state
        wide = getattr(xp, dtype)
        return param, state | {_SUM + key: xp.sum(xp.astype(x, wide)) for key, x in terms.items()}

    members = {"name": cls.name, "init": init, "update": update}
    members |= {"init_shared": Rule.init_shared, "_ignores_zeros": Rule._ignores_zeros}
    return type(cls)(cls.__name__, (cls,), members)


def _summing(rule: Rule, names: tuple[str, ...], dtype: str | None) -> Any:
    return _summing_class(type(rule), names, dtype)(**options_of(rule))


def sharing_slots(work: Work) -> list[tuple[ParamGroup, ParamState]]:
    """Return the slots that have state or a gradient, or raise if they cannot share state."""
    for batch, _ in work:
        if batch.uses_counters or batch.lazy:
            because = "sparse='lazy'" if batch.lazy else "capturable=True and a rate on a GPU"
            raise ValueError(
                f"{batch.rule.name} needs sums over all elements of all parameters, on the host, "
                f"at every step. That rules out {because}. Nothing was updated."
            )
    pairs = ((b, *each) for b, given in work for each in zip(b.parameters, given, strict=True))
    return [(batch, slot) for batch, slot, grad in pairs if slot.started or grad is not None]


class _Twin(NamedTuple):
    slot: ParamState
    names: tuple[str, ...]
    dtype: str  # of the sums
    place: int | None  # of its first sum in the buffer that it shares with others, if it does
    buffer: Array
    is_wide: bool  # whether the parameter is float64


class Sharing:
    """One optimizer's twins. `sum_with` steps them."""

    def __init__(self, backend: Backend, sum_with: Callable[[Work], None]) -> None:
        self._backend, self._sum_with = backend, sum_with
        self._twins: dict[ParamState, _Twin] = {}
        self._made_for: object = None
        self._alike: Callable[[Sequence[Array]], bool] = bool

    def is_current(self, pairs: Sequence[tuple[ParamGroup, ParamState]], allocations: int) -> bool:
        """Whether the twins are those of these slots, whose tensors are as they were."""
        slots = [slot for _, slot in pairs]
        return (slots, allocations) == self._made_for and self._alike([x.param for x in slots])

    def make_twins(self, pairs: Sequence[tuple[ParamGroup, ParamState]], allocations: int) -> None:
        """The sums on one device lie in one buffer if they can, so that reading them waits once."""
        backend, by_device = self._backend, defaultdict(list)
        for batch, slot in pairs:
            spec, rule = slot.seen(backend.spec(slot.param)), without_lr(batch.rule)
            names = term_names(rule, len(spec.shape))
            whole = spec._replace(shape=tuple(max(size, 2) for size in spec.shape))
            shared_out = slot.peers or not backend.is_plain(slot.param)
            if shared_out and not (
                slot.peers and traits(_summing(rule, names, None), whole).elementwise
            ):
                raise ValueError(
                    f"Parameter {slot.name!r} is sharded, so the terms and the state of "
                    f"{rule.name} "
                    "must be elementwise, and it must step shard by shard. Nothing was updated."
                )
            by_device[backend.view(slot.param).device].append((slot, names))
        self._twins = {}
        for members in by_device.values():
            like, count = members[0][0].param, sum(len(names) for _, names in members)
            dtype = backend.widest_float(like)
            buffer, place = backend.upload(np.zeros(count, dtype), like), 0  # Empty shards add 0.
            views = backend.split(buffer, [()] * count)
            for slot, names in members:
                if views is None:
                    sums = [backend.upload(np.zeros((), dtype), like) for _ in names]
                else:
                    sums = list(views[place : place + len(names)])
                arrays = slot.arrays | {_SUM + x: y for x, y in zip(names, sums, strict=True)}
                twin = dataclasses.replace(slot, arrays=arrays, sharding=None, is_part=True)
                self._twins[slot] = _Twin(
                    twin,
                    names,
                    dtype,
                    None if views is None else place,
                    buffer,
                    backend.spec(slot.param).dtype == "float64",
                )
                place += len(names)
        self._made_for = [slot for _, slot in pairs], allocations
        self._alike = backend.watch([slot.param for _, slot in pairs])

    def advance(self, work: Work) -> None:
        """Give the new shared state to the slots that have a gradient."""
        by_algorithm = defaultdict(list)
        for each in work:
            cls = type(each[0].rule)
            by_algorithm[cls.shared_terms, cls.update_shared].append(each)
        for part in by_algorithm.values():
            self._advance(part)

    def _advance(self, work: Work) -> None:
        rules = list(dict.fromkeys(batch.rule for batch, _ in work))
        copies = {tuple(slot.scalars.items()) for batch, _ in work for slot in batch.parameters}
        shared = latest(rules[0], map(dict, copies))
        current = {each: dict(each) | shared for each in copies}
        parts: dict[tuple[int, Any, str], tuple[list[ParamState], list[Array]]] = {}
        active: dict[ParamState, _Twin] = {}
        for at, (batch, given) in enumerate(work):
            for slot, grad in zip(batch.parameters, given, strict=True):
                if slot in self._twins and slot not in active:
                    twin = self._twins[slot]
                    slots, grads = parts.setdefault((at, twin.names, twin.dtype), ([], []))
                    slots.append(twin.slot)
                    grads.append(grad)
                    if grad is not None:
                        twin.slot.step, twin.slot.scalars = (
                            slot.step,
                            current[tuple(slot.scalars.items())],
                        )
                        active[slot] = twin
        if not active:
            return
        self._sum_with(
            [
                (
                    replace(
                        work[at][0], rule=_summing(work[at][0].rule, names, dtype), parameters=slots
                    ),
                    grads,
                )
                for (at, names, dtype), (slots, grads) in parts.items()
            ]
        )
        narrow = not any(each.is_wide for each in active.values())
        shared = advanced(rules, shared, self._sums(active), narrow)
        current = {each: dict(each) | shared for each in copies}
        for slot in active:
            slot.scalars = current[tuple(slot.scalars.items())]

    def _sums(self, active: dict[ParamState, _Twin]) -> dict[str, float]:
        backend = self._backend
        buffers = {id(each.buffer): each.buffer for each in active.values()}
        values = {key: backend.borrow(each).tolist() for key, each in buffers.items()}
        terms: dict[tuple[Peers, ...], dict[str, list[float]]] = defaultdict(
            lambda: defaultdict(list)
        )
        for slot, (twin, names, _, place, buffer, _) in active.items():
            for at, name in enumerate(names):
                terms[slot.peers][name].append(
                    backend.borrow(twin.arrays[_SUM + name]).item()
                    if place is None
                    else values[id(buffer)][place + at]
                )
        sums, first = defaultdict(list), next(iter(active.values()))
        for all_peers, own in terms.items():
            found = list(map(exact_sum, own.values()))
            for peers in all_peers:
                message = backend.upload(np.array(found, first.dtype), first.buffer)
                peers.add_up(message)
                found = backend.borrow(message).tolist()
            for name, value in zip(own, found, strict=True):
                sums[name].append(value)
        return {name: exact_sum(each) for name, each in sums.items()}
