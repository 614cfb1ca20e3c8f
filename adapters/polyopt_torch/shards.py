"""Step distributed parameters, as FSDP2 and tensor parallelism make them.

A parameter's `ParamState` holds DTensors, so that it is saved and resharded like the native
classes' state. The engines step a local one, which holds this rank's shards. A rule that needs more
than reductions over the whole, or needs those and has no kernel, runs on the DTensors themselves.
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
    ParamGroup,
    ParamState,
    Sharding,
    Stepper,
    Work,
    compact_specs,
    has_whole_rows,
    sharding_of,
    stored_layout,
    structure,
    traits,
)
from polyopt_torch.backend import BACKEND, GroupPeers
from polyopt_torch.namespace import is_distributed


class _Local(NamedTuple):
    """The state of this rank's shards, and what it was made from."""

    made_from: object
    tensors: list[Any]  # held so that no other can take the id of one
    state: ParamState | None  # None if the rule needs the whole tensor


def _placed(work: Work) -> Work:
    """Return the work with each gradient divided as its parameter is, and not a partial sum."""

    def placed(state: ParamState, grad: Any) -> Any:
        param = state.param
        differs = grad is not None and is_distributed(param) and grad.placements != param.placements
        return grad.redistribute(placements=param.placements) if differs else grad

    with BACKEND.stepping():
        return [(group, list(map(placed, group.parameters, given))) for group, given in work]


def _copy_counts(source: ParamState, target: ParamState) -> None:
    target.step, target.scalars, target.counters = source.step, source.scalars, source.counters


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
    """Stands in for the stepper of an optimizer that has distributed parameters."""

    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper
        self._locals: dict[ParamState, _Local] = {}
        self._peers: dict[GroupPeers, GroupPeers] = {}

    def forget(self, state: ParamState) -> None:
        self._locals.pop(state, None)

    def step(self, work: Work, scaling: LossScale | None, whole: Work) -> None:
        """Step like the stepper, on local shards wherever that gives the same result."""
        from torch.distributed.tensor.experimental import implicit_replication

        placed = _placed(work)
        # A rule that runs on DTensors may make plain tensors of its own, as with `eye`.
        with self._localized(placed) as local, implicit_replication():
            self._stepper.step(local, scaling, placed if whole is work else _placed(whole))
            self._stepper.synchronize()  # The local counts are about to be copied.

    def switch(self, groups: Iterable[ParamGroup], evaluating: bool) -> None:
        """Likewise for the weights that evaluation uses."""
        groups = list(groups)
        self._stepper.read_counters(state for each in groups for state in each.parameters)
        work = [(each, [x.param if x.step else None for x in each.parameters]) for each in groups]
        with self._localized(work) as local:
            self._stepper.switch([group for group, _ in local], evaluating)

    @contextlib.contextmanager
    def _localized(self, work: Work) -> Iterator[Work]:
        """Yield the work on local shards, and afterwards copy their counts back."""
        local_work, pairs = [], []
        with BACKEND.stepping():
            for group, given in work:
                states, grads, kind = list(group.parameters), list(given), structure(group.rule)
                for at, (state, grad) in enumerate(zip(group.parameters, given, strict=True)):
                    if grad is None or not is_distributed(state.param):
                        continue
                    if local := self._local_state(state, group.rule, kind):
                        _copy_counts(state, local)
                        states[at], grads[at] = local, grad.to_local()
                        pairs.append((state, local))
                local_work.append((replace(group, parameters=states), grads))
        yield local_work
        for state, local in pairs:
            _copy_counts(local, state)
        BACKEND.mark_written([state.param for state, _ in pairs])

    def _local_state(self, state: ParamState, rule: Rule, kind: object) -> ParamState | None:
        """Return the state of this rank's shard, which is kept while its tensors are the same."""
        shard = state.param.to_local()

        def survey() -> tuple[object, list[Any]]:
            tensors = [shard, state.master, *state.arrays.values(), *state.counters.values()]
            settings = kind, state.started, state.precision, state.stream, shard.dtype, shard.device
            return (*settings, *map(id, tensors)), tensors

        known = self._locals.get(state)
        if known and known.made_from == survey()[0]:
            return known.state
        local = self._make_local_state(state, rule, shard)
        if local is None and compact_specs(BACKEND, state, rule):
            raise ValueError(
                f"{rule.name} cannot step parameter {state.name!r} shard by shard here, and only "
                "then can it keep compact state. Give its group state_dtype='float32'. Nothing "
                "was updated."
            )
        self._locals[state] = _Local(*survey(), local)
        return local

    def _make_local_state(self, state: ParamState, rule: Rule, shard: Any) -> ParamState | None:
        """Return None if the rule must run on the DTensors."""
        self._stepper.follow_cast(state)
        replicated = all(each.is_replicate() for each in state.param.placements)
        if state.precision.is_random and not replicated:
            self._check_rounding(state, rule)
        sharding = None
        if replicated or traits(rule, BACKEND.spec(state.param)).elementwise:
            self._stepper.prepare_state(state, rule)
        else:
            sharding = self._divide_state(state, rule)
            if sharding is None:
                return None
        local = ParamState(
            shard, state.name, started=True, sharding=sharding, precision=state.precision
        )
        if state.precision.is_random:
            local.is_part, local.stream = True, (state.stream + _first_index(state.param)) % 2**32
        local.peers = BACKEND.peers(state.param)
        local.arrays = {key: array.to_local() for key, array in state.arrays.items()}
        local.master = None if state.master is None else state.master.to_local()
        return local

    def _check_rounding(self, state: ParamState, rule: Rule) -> None:
        if any(spec.dtype in CODES for spec in compact_specs(BACKEND, state, rule).values()):
            first = torch.distributed.tensor.Shard(0)
            by_rows = all(each.is_replicate() or each == first for each in state.param.placements)
            if not (by_rows and has_whole_rows(BACKEND.spec(state.param).shape)):
                raise ValueError(
                    f"With int8 state, parameter {state.name!r} must be sharded along its first "
                    f"axis, with a multiple of {BLOCK} elements in each row. It has the shape "
                    f"{tuple(state.param.shape)} and {state.param.placements}. Give its group "
                    "state_dtype='bfloat16'. Nothing was updated."
                )

    def _divide_state(self, state: ParamState, rule: Rule) -> Sharding | None:
        """Shard the state that follows the parameter's sharded axis, such as row statistics.

        Return None, with nothing changed, if no kernel can step the shards.
        """
        param, stepper, dtensor = state.param, self._stepper, torch.distributed.tensor
        dim, *other_dims = [at for at, x in enumerate(param.placements) if not x.is_replicate()]
        placement = param.placements[dim]
        if other_dims or type(placement) is not dtensor.Shard:
            return None
        if not stepper.engine_choice.fuses_on(param.to_local()):
            return None
        peers = GroupPeers.along(param, dim)
        peers = self._peers.setdefault(peers, peers)
        found = sharding_of(rule, BACKEND.spec(param), placement.dim, peers)
        if found is None:
            return None
        sharding, axes = found
        stepper.prepare_state(state, rule)
        for key, spec in stored_layout(BACKEND, state, rule).arrays.items():
            array, axis, wanted = state.arrays[key], axes[key], list(param.placements)
            if BACKEND.spec(array).dtype in CODES:
                continue
            if axis is not None and array.shape[: axis + 1] != spec.shape[: axis + 1]:
                axis -= 1  # A native layout drops an axis of length 1.
            wanted[dim] = dtensor.Replicate() if axis is None else dtensor.Shard(axis)
            if list(array.placements) != wanted:
                state.arrays[key] = array.redistribute(placements=wanted)
                stepper.invalidate_plan()
        return sharding
