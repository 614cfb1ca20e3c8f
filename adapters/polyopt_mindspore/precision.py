"""How an `Optimizer` that was given no `rounding` stores its half-precision weights."""

import contextlib
from collections.abc import Collection, Iterator

from polyopt.adapter import ParamState, read_metadata, warn_of_nearest_rounding
from polyopt.frameworks.mindspore.layers import MASTER_PREFIX
from polyopt_mindspore.backend import BACKEND
from polyopt_mindspore.binding import Binding


def fall_back_on_masters(binding: Binding) -> bool:
    """Keep master weights in place of a rounding that was only chosen. Say if anything changed."""
    stepper = binding.stepper
    if not (stepper.chooses_rounding and stepper.precision.rounding == "stochastic"):
        return False
    binding.chose_masters |= not stepper.master_weights
    stepper.follow_saved_run("nearest", master_weights=True)
    binding.bind(binding.groups.batches())
    return True


def give_up_masters(binding: Binding) -> None:
    """A run that rounded to nearest goes on so, unless a compiled graph holds the masters."""
    if binding.chose_masters and not binding.is_in_graph:
        binding.stepper.master_weights = binding.chose_masters = False


def _master_keys(binding: Binding) -> dict[ParamState, str]:
    half = (slot for slot in binding.groups.slots if BACKEND.is_half(slot.param))
    return {slot: MASTER_PREFIX + slot.name for slot in half}


@contextlib.contextmanager
def room_for_masters(binding: Binding, keys: Collection[str]) -> Iterator[None]:
    """Make the master weights that a state dict has, and remove them again if it is refused."""
    stepper = binding.stepper
    is_open = stepper.chooses_rounding and not stepper.master_weights
    if not (is_open and any(key in keys for key in _master_keys(binding).values())):
        yield
        return
    stepper.master_weights = True
    binding.bind(binding.groups.batches())
    try:
        yield
    except BaseException:
        stepper.master_weights = False
        binding.bind(binding.groups.batches())
        raise


def follow_saved_run(
    binding: Binding, loaded: Collection[str], has_record: bool, was_half: bool | None
) -> None:
    """Go on as the run that was loaded. `was_half` is None if its weights' type is not known."""
    stepper, keys = binding.stepper, _master_keys(binding)
    if not (stepper.chooses_rounding and keys):
        return
    record = read_metadata(BACKEND.borrow(binding.record).tobytes()) if has_record else None
    masters = any(key in loaded for key in keys.values())
    for slot in (slot for slot, key in keys.items() if key not in loaded):
        if slot.master is not None:
            BACKEND.assign(slot.master, slot.param)
    if masters:  # The recorded rounding only stands in for them.
        stepper.follow_saved_run("nearest", True)
    elif record and any(
        each.precision.rounding == "stochastic" for each in record.progress.values()
    ):
        if not binding.chose_masters:
            stepper.follow_saved_run("stochastic", False)
    elif any(slot.step for slot in keys) and (has_record if was_half is None else was_half):
        give_up_masters(binding)
        stepper.follow_saved_run("nearest", False)
        if not stepper.master_weights:
            warn_of_nearest_rounding()
