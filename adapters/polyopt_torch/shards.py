"""Step distributed parameters, as FSDP2 and tensor parallelism make them.

A slot holds DTensors, so that its state is saved and resharded like the native classes'. The
engines step a twin of the slot, which holds this rank's shards. A rule that needs more than
reductions over the whole, or needs those and has no kernel, runs on the DTensors themselves.
"""

import contextlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from polyopt import Rule
from polyopt.adapter import (
    BLOCK,
    CODES,
    LossScale,
    NotFusableError,
    ParamGroup,
    ParamState,
    Sharding,
    Stepper,
    compact_specs,
    has_whole_rows,
    sharding_of,
    stored_layout,
    structure,
    traits,
)
from polyopt_torch.backend import BACKEND, GroupPeers
from polyopt_torch.namespace import is_distributed

Work = list[tuple[ParamGroup, list[Any]]]


class _Twin(NamedTuple):
    circumstances: object
    tensors: list[Any]  # held so that no other can take the id of one
    slot: ParamState | None  # None if the rule needs the whole tensor


def _placed(work: Work) -> Work:
    """Return the work with each gradient divided as its parameter is, and not a partial sum."""

    def placed(slot: ParamState, grad: Any) -> Any:
        param = slot.param
        differs = grad is not None and is_distributed(param) and grad.placements != param.placements
        return grad.redistribute(placements=param.placements) if differs else grad

    with BACKEND.stepping():
        return [(batch, list(map(placed, batch.parameters, given))) for batch, given in work]


def _first_index(param: Any) -> int:
    """Return how many elements lie in the shards before this one, as if all were stacked."""
    mesh, before, shape = param.device_mesh, 0, list(param.shape)
    for dim, placement in enumerate(param.placements):
        if not placement.is_replicate():
            axis = placement.dim
            length = -(-shape[axis] // mesh.size(dim))
            start = min(length * mesh.get_local_rank(dim), shape[axis])
            before += start * math.prod(shape[:axis] + shape[axis + 1 :])
            shape[axis] = min(length, shape[axis] - start)
    return before


class Shards:
    """The twins of one optimizer's slots."""

    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper
        self._twins: dict[ParamState, _Twin] = {}
        self._peers: dict[GroupPeers, GroupPeers] = {}

    def forget(self, slot: ParamState) -> None:
        self._twins.pop(slot, None)

    def step(self, work: Work, scaling: LossScale | None, whole: Work) -> None:
        """Step like the stepper, on local shards wherever that gives the same result."""
        from torch.distributed.tensor.experimental import implicit_replication

        placed = _placed(work)
        # A rule that runs on DTensors may make plain tensors of its own, as with `eye`.
        with self._localized(placed) as local, implicit_replication():
            self._stepper.step(local, scaling, placed if whole is work else _placed(whole))
            self._stepper.synchronize()  # The twins' counts are about to be copied.

    def switch(self, batches: Iterable[ParamGroup], evaluating: bool) -> None:
        """Likewise for the weights that evaluation uses."""
        batches = list(batches)
        self._stepper.read_counters(slot for each in batches for slot in each.parameters)
        work = [(each, [s.param if s.step else None for s in each.parameters]) for each in batches]
        with self._localized(work) as local:
            self._stepper.switch([batch for batch, _ in local], evaluating)

    @contextlib.contextmanager
    def _localized(self, work: Work) -> Iterator[Work]:
        local, pairs = [], []
        with BACKEND.stepping():
            for batch, given in work:
                slots, grads, kind = list(batch.parameters), list(given), structure(batch.rule)
                for at, (slot, grad) in enumerate(zip(batch.parameters, given, strict=True)):
                    if grad is None or not is_distributed(slot.param):
                        continue
                    if twin := self._twin(slot, batch.rule, kind):
                        twin.step, twin.scalars, twin.counters = (
                            slot.step,
                            slot.scalars,
                            slot.counters,
                        )
                        slots[at], grads[at] = twin, grad.to_local()
                        pairs.append((slot, twin))
                local.append((replace(batch, parameters=slots), grads))
        yield local
        for slot, twin in pairs:
            slot.step, slot.scalars, slot.counters = twin.step, twin.scalars, twin.counters
        BACKEND.mark_written([slot.param for slot, _ in pairs])

    def _twin(self, slot: ParamState, rule: Rule, kind: object) -> ParamState | None:
        shard = slot.param.to_local()

        def survey() -> tuple[object, list[Any]]:
            tensors = [shard, slot.master, *slot.arrays.values(), *slot.counters.values()]
            return (
                kind,
                slot.started,
                slot.precision,
                slot.stream,
                shard.dtype,
                shard.device,
                *map(id, tensors),
            ), tensors

        known = self._twins.get(slot)
        if known and known.circumstances == survey()[0]:
            return known.slot
        self._stepper.follow_cast(slot)
        twin, placements = None, slot.param.placements
        whole = all(each.is_replicate() for each in placements)
        if slot.precision.is_random and not whole:
            self._check_rounding(slot, rule)
        with contextlib.suppress(NotFusableError):
            sharding = None
            if whole or traits(rule, BACKEND.spec(slot.param)).elementwise:
                self._stepper.prepare_state(slot, rule)
            else:
                sharding = self._divide_state(slot, rule)
            twin = ParamState(
                shard, slot.name, started=True, sharding=sharding, precision=slot.precision
            )
            if slot.precision.is_random:
                twin.is_part, twin.stream = True, (slot.stream + _first_index(slot.param)) % 2**32
            twin.peers = BACKEND.peers(slot.param)
            twin.arrays = {key: array.to_local() for key, array in slot.arrays.items()}
            twin.master = None if slot.master is None else slot.master.to_local()
        if twin is None and compact_specs(BACKEND, slot, rule):
            raise ValueError(
                f"{rule.name} cannot step parameter {slot.name!r} shard by shard here, and only "
                "then can it keep compact state. Give its group state_dtype='float32'. Nothing "
                "was updated."
            )
        self._twins[slot] = _Twin(*survey(), twin)
        return twin

    def _check_rounding(self, slot: ParamState, rule: Rule) -> None:
        if any(spec.dtype in CODES for spec in compact_specs(BACKEND, slot, rule).values()):
            first = torch.distributed.tensor.Shard(0)
            by_rows = all(each.is_replicate() or each == first for each in slot.param.placements)
            if not (by_rows and has_whole_rows(BACKEND.spec(slot.param).shape)):
                raise ValueError(
                    f"With int8 state, parameter {slot.name!r} must be sharded along its first "
                    f"axis, with a multiple of {BLOCK} elements in each row. It has the shape "
                    f"{tuple(slot.param.shape)} and {slot.param.placements}. Give its group "
                    "state_dtype='bfloat16'. Nothing was updated."
                )

    def _divide_state(self, slot: ParamState, rule: Rule) -> Sharding:
        """Shard the state that follows the parameter's sharded axis, such as row statistics."""
        param, stepper, dtensor = slot.param, self._stepper, torch.distributed.tensor
        (dim, placement), *others = [
            p for p in enumerate(param.placements) if not p[1].is_replicate()
        ]
        if others or type(placement) is not dtensor.Shard:
            raise NotFusableError("it is sharded in more than one way")
        if not stepper.engine_choice.fuses_on(param.to_local()):
            raise NotFusableError("no kernel runs on its device")
        peers = GroupPeers.along(param, dim)
        peers = self._peers.setdefault(peers, peers)
        sharding, axes = sharding_of(rule, BACKEND.spec(param), placement.dim, peers)
        stepper.prepare_state(slot, rule)
        for key, spec in stored_layout(BACKEND, slot, rule).arrays.items():
            array, axis, wanted = slot.arrays[key], axes[key], list(param.placements)
            if BACKEND.spec(array).dtype in CODES:
                continue
            if axis is not None and array.shape[: axis + 1] != spec.shape[: axis + 1]:
                axis -= 1  # A native layout drops an axis of length 1.
            wanted[dim] = dtensor.Replicate() if axis is None else dtensor.Shard(axis)
            if list(array.placements) != wanted:
                slot.arrays[key] = array.redistribute(placements=wanted)
                stepper.allocations += 1
        return sharding
