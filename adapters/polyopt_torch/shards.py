"""Step distributed parameters, as FSDP2 and tensor parallelism make them.

A slot holds DTensors, so that its state is saved and resharded like the native classes'. An
elementwise rule steps a twin of the slot, which holds this rank's shards and can be fused. Any
other rule runs on the DTensors themselves, whose sums and products span all ranks.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from polyopt.compiler.traits import traits
from polyopt.engines.scaling import Scaling
from polyopt.optimizer import Batch, Stepper
from polyopt.rule import Rule
from polyopt.slot import Slot
from polyopt.state import without_rate
from polyopt_torch.backend import BACKEND, is_distributed

Work = list[tuple[Batch, list[Any]]]


class _Twin(NamedTuple):
    circumstances: object
    tensors: list[Any]  # held so that no other can take the id of one
    slot: Slot | None  # None if the rule needs the whole tensor


class Shards:
    """The twins of one optimizer's slots."""

    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper
        self._twins: dict[Slot, _Twin] = {}

    def step(self, work: Work, scaling: Scaling | None) -> None:
        """Step like the stepper, on local shards wherever that gives the same result."""
        with self._localized(work) as local:
            self._stepper.step(local, scaling)
            self._stepper.settle()  # The twins' counts are about to be copied.

    def switch(self, batches: Iterable[Batch], evaluating: bool) -> None:
        """Likewise for the weights that evaluation uses."""
        work = [(each, [s.param if s.step else None for s in each.slots]) for each in batches]
        with self._localized(work) as local:
            self._stepper.switch([batch for batch, _ in local], evaluating)

    @contextlib.contextmanager
    def _localized(self, work: Work) -> Iterator[Work]:
        local, pairs = [], []
        with BACKEND.stepping():
            for batch, given in work:
                slots, grads, kind = list(batch.slots), list(given), without_rate(batch.rule)
                for at, (slot, grad) in enumerate(zip(batch.slots, given, strict=True)):
                    if grad is None or not is_distributed(slot.param):
                        continue
                    if twin := self._twin(slot, batch.rule, kind):
                        twin.step, twin.scalars = slot.step, slot.scalars
                        if grad.placements != slot.param.placements:
                            grad = grad.redistribute(placements=slot.param.placements)
                        slots[at], grads[at] = twin, grad.to_local()
                        pairs.append((slot, twin))
                local.append((batch._replace(slots=slots), grads))
        yield local
        for slot, twin in pairs:
            slot.step, slot.scalars = twin.step, twin.scalars
        BACKEND.mark_written([slot.param for slot, _ in pairs])

    def _twin(self, slot: Slot, rule: Rule, kind: Rule) -> Slot | None:
        shard = slot.param.to_local()

        def survey() -> tuple[object, list[Any]]:
            tensors = [shard, slot.master, *slot.arrays.values()]
            return (kind, slot.started, shard.dtype, shard.device, *map(id, tensors)), tensors

        known = self._twins.get(slot)
        if known and known.circumstances == survey()[0]:
            return known.slot
        twin = None
        if traits(rule, BACKEND.spec(slot.param)).elementwise:
            self._stepper.prepare_state(slot, rule)
            twin = Slot(shard, slot.name, started=True)
            twin.arrays = {key: array.to_local() for key, array in slot.arrays.items()}
            twin.master = None if slot.master is None else slot.master.to_local()
        self._twins[slot] = _Twin(*survey(), twin)
        return twin
