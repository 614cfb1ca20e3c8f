"""Step the parts of a divided model that this rank holds: DTensors' shards and buffers' pieces."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from dataclasses import replace
from typing import Any, NamedTuple

from polyopt import Rule
from polyopt.adapter import LossScale, ParamGroup, ParamState, Stepper, Work, structure
from polyopt.frameworks.torch.state_dict import PIECES
from polyopt_torch import dtensors, private
from polyopt_torch.backend import BACKEND
from polyopt_torch.flat import FLAT_BUFFERS, Pieces, taken_apart
from polyopt_torch.namespace import is_distributed
from polyopt_torch.watched_state import HOLDERS

Entries = MutableMapping[Any, Any]  # `optimizer.state`


class _Local(NamedTuple):
    """What the runtime steps in a parameter's place, and what that was made from."""

    kind: object  # the structure of the rule
    made_from: object
    tensors: list[Any]  # held so that no other can take the id of one
    state: Any  # a `ParamState` for a DTensor, and `Pieces` for a flat buffer


def _copy_counts(source: ParamState, target: ParamState) -> None:
    target.step, target.scalars, target.counters = source.step, source.scalars, source.counters


def _local_gradient(param: Any, grad: Any) -> Any:
    """Return this rank's shard of a gradient, which may have come as a partial sum."""
    if grad.placements != param.placements:
        grad = grad.redistribute(placements=param.placements)
    return grad.to_local()


def _positions(states: Iterable[ParamState]) -> dict[ParamState, int]:
    """Return the places by which one process gives out random bits. Frozen ones count down."""
    positions, trained, frozen = {}, 0, 0
    for state in states:
        buffer = FLAT_BUFFERS.get(state.param)
        count = len(buffer.pieces) if buffer else 1
        if state.param.requires_grad:
            positions[state], trained = trained, trained + count
        else:
            positions[state] = frozen = frozen - count
    return positions


class Shards:
    """Stands in for the stepper of an optimizer whose model is divided among processes."""

    def __init__(
        self,
        stepper: Stepper,
        states: Iterable[ParamState],
        entries: Callable[[], Entries],
        with_dialect: Callable[[ParamGroup], ParamGroup],
    ) -> None:
        """`states` are all of the optimizer's, in its order."""
        self._stepper, self._entries, self._with_dialect = stepper, entries, with_dialect
        self._locals: dict[ParamState, _Local] = {}
        self._positions = _positions(states)
        self._trained: set[ParamState] = set()

    def forget(self, state: ParamState) -> None:
        self._locals.pop(state, None)

    def release(self, tensor: Any) -> None:
        """Let go of the pieces that a tensor belongs to. The next step reads their entry again."""
        with self._stepper.lock:
            for state, (*_, local) in list(self._locals.items()):
                if isinstance(local, Pieces) and any(x is tensor for x in local.own_arrays()):
                    self.forget(state)
                    self._stepper.invalidate_plan()

    def step(self, work: Work, scaling: LossScale | None, whole: Work) -> None:
        with self._localized(work) as local:
            measured = local if whole is work else self._localize(whole, [])
            self._stepper.step(local, scaling, measured)
            self._stepper.synchronize()  # The local counts are about to be copied.

    def switch(self, groups: Iterable[ParamGroup], evaluating: bool) -> None:
        """Put the weights for evaluation, or for training, into the shards."""
        groups = list(groups)
        self._stepper.read_counters(state for each in groups for state in each.parameters)
        work = [(each, [x.param if x.step else None for x in each.parameters]) for each in groups]
        with self._localized(work) as local:
            self._stepper.switch([group for group, _ in local], evaluating)

    @contextlib.contextmanager
    def _localized(self, work: Work) -> Iterator[Work]:
        """Yield the work on local tensors, and then bring the parameters' state up to date."""
        stepped: list[tuple[ParamState, Any]] = []
        yield self._localize(work, stepped)
        for state, local in stepped:
            if isinstance(local, Pieces):
                kind = self._locals[state].kind
                local.publish(self._stepper, self._entries())
                HOLDERS.update(dict.fromkeys(map(id, local.own_arrays()), self))
                self._remember(state, kind, local)
            else:
                _copy_counts(local, state)
        BACKEND.mark_written([state.param for state, _ in stepped])

    def _localize(self, work: Work, stepped: list[tuple[ParamState, Any]]) -> Work:
        """Note in `stepped` each parameter that has a gradient, with what stands for it."""
        local_work = []
        with BACKEND.stepping():
            for group, given in work:
                states, grads, kind = [], [], structure(group.rule)
                for state, grad in zip(group.parameters, given, strict=True):
                    local: Any = None
                    if grad is not None and is_distributed(state.param):
                        local = self._shard(state, group.rule, kind)
                        states.append(local)
                        grads.append(_local_gradient(state.param, grad))
                    elif self._has_trained(state) and taken_apart(group.rule, state):
                        local = self._pieces(state, group, kind)
                        states += local.states
                        grads += local.gradients(grad)
                    else:
                        if buffer := FLAT_BUFFERS.get(state.param):
                            state.peers = buffer.grid
                        states.append(state)
                        grads.append(grad)
                    if local and grad is not None:
                        stepped.append((state, local))
                local_work.append((replace(group, parameters=states), grads))
        return local_work

    def _has_trained(self, state: ParamState) -> bool:
        """A parameter that has always been frozen may have a shape that its rule would refuse."""
        if state.param.requires_grad:
            self._trained.add(state)
        return state in self._trained

    def _made_from(self, state: ParamState) -> tuple[object, list[Any]]:
        """Return a value that changes whenever the local state must be made anew.

        It has the ids of the tensors that are returned with it.
        """
        tensors = [state.master, *state.arrays.values(), *state.counters.values()]
        own = [each for each in (state.param, *tensors) if each is not None]
        if is_distributed(state.param):
            shards = list(map(private.local_tensor, filter(is_distributed, own)))
            layout: object = shards[0].dtype, shards[0].device
            tensors += shards
        else:  # Pieces are views, and an engine may give a tensor other memory.
            layout = state.step, state.scalars, [(x.data_ptr(), x.shape, x.dtype) for x in own]
            tensors.append(self._entries().get(state.param, {}).get(PIECES))
        return (state.started, state.precision, state.stream, layout, *map(id, tensors)), tensors

    def _remember(self, state: ParamState, kind: object, local: Any) -> None:
        self._locals[state] = _Local(kind, *self._made_from(state), local)

    def _known(self, state: ParamState, kind: object) -> Any:
        known = self._locals.get(state)
        if known and known.kind == kind and known.made_from == self._made_from(state)[0]:
            return known.state
        if known:
            self._stepper.invalidate_plan()
        return None

    def _shard(self, state: ParamState, rule: Rule, kind: object) -> ParamState:
        local: ParamState | None = self._known(state, kind)
        if local is None:
            local = dtensors.local_state(self._stepper, state, rule)
            self._remember(state, kind, local)
        _copy_counts(state, local)
        return local

    def _pieces(self, state: ParamState, group: ParamGroup, kind: object) -> Pieces:
        pieces: Pieces | None = self._known(state, kind)
        if pieces is None:
            entry, position = self._entries().get(state.param, {}), self._positions[state]
            pieces = Pieces(self._stepper, self._with_dialect(group), state, entry, position)
            self._remember(state, kind, pieces)
        return pieces
