"""Step counts and scalar state that live on the device, where a captured graph can advance them."""

from collections.abc import Iterable

from polyopt.core.state import Spec
from polyopt.engines.backend import Backend
from polyopt.engines.slot import COUNT, Slot
from polyopt.rule import Array


def fill(backend: Backend, counter: Array, value: float) -> None:
    """Write a number without a copy from the host, which would wait."""
    device = getattr(counter, "device", None)
    backend.assign(counter, backend.xp.full((), value, dtype=counter.dtype, device=device))


def make_counters(backend: Backend, slot: Slot, float32_scalars: bool) -> bool:
    """Give a slot the counters that it lacks. Return whether there were any."""
    wide = "float32" if float32_scalars else backend.widest_float(slot.param)
    missing = [each for each in ((COUNT, slot.step), *slot.scalars) if each[0] not in slot.counters]
    for key, value in missing:
        counter = backend.empty(Spec((), "float32" if key == COUNT else wide), slot.param)
        fill(backend, counter, value)
        slot.counters = slot.counters | {key: counter}
    return bool(missing)


def read_counters(backend: Backend, slots: Iterable[Slot]) -> None:
    for slot in slots:
        values = {key: float(backend.borrow(each).item()) for key, each in slot.counters.items()}
        slot.step = int(values.get(COUNT, slot.step))
        slot.scalars = tuple([(key, values.get(key, value)) for key, value in slot.scalars])


def write_counters(backend: Backend, slots: Iterable[Slot]) -> None:
    for slot in slots:
        for key, value in ((COUNT, slot.step), *slot.scalars):
            if key in slot.counters:
                fill(backend, slot.counters[key], value)
