"""Bring state along when the model was moved or cast, or `state_dtype` was changed."""

from polyopt.core.blocks import CODES
from polyopt.core.dtypes import Shape, working_dtype
from polyopt.core.state import Spec
from polyopt.engines.backend import FREED, Backend
from polyopt.engines.slot import Slot, compact_specs, read_state, stored_layout, write_state
from polyopt.rule import Array, Rule


def follow_parameter(backend: Backend, slot: Slot, rule: Rule, state_follows_param: bool) -> int:
    """Return how many of the slot's tensors were replaced or dropped."""
    layout, compact = stored_layout(backend, slot, rule), compact_specs(backend, slot, rule)
    changes = 0
    param = backend.view(slot.param)

    def brought(tensor: Array, dtype: str, shape: Shape | None = None) -> Array:
        nonlocal changes
        view = backend.view(tensor)
        if (view.device, view.dtype) == (param.device, dtype):
            return tensor
        if view.device.endswith(FREED) or param.device.endswith(FREED):
            raise ValueError(
                f"The storage of parameter {slot.name!r}, or of its state, has been freed. "
                "Bring it back before stepping. Nothing was updated."
            )
        moved = backend.empty(Spec(shape or view.shape, dtype), slot.param)
        if view.dtype == dtype:
            backend.write(moved, backend.borrow(tensor))
        else:
            write_state(backend, slot, moved, read_state(backend, slot, tensor))
        changes += 1
        return moved

    if backend.is_plain(slot.param):  # A distributed tensor's counts lie beside its shard.
        slot.counters = {key: brought(x, backend.spec(x).dtype) for key, x in slot.counters.items()}
    for key in layout.arrays.keys() & slot.arrays.keys():
        dtype, wanted = backend.spec(slot.arrays[key]).dtype, layout.arrays[key].dtype
        spec = compact.get(key, layout.arrays[key])
        # bfloat16 that is not the parameter's own type is left from an earlier `state_dtype`.
        stale = dtype != param.dtype if state_follows_param else dtype == "bfloat16"
        if key in compact or dtype in CODES:
            slot.arrays[key] = brought(slot.arrays[key], spec.dtype, spec.shape)
        else:
            fits = working_dtype(dtype) == wanted and not stale
            slot.arrays[key] = brought(slot.arrays[key], dtype if fits else wanted)
    if slot.master is not None and working_dtype(param.dtype) == param.dtype:
        slot.master = None
        changes += 1
    elif slot.master is not None:
        slot.master = brought(slot.master, "float32")
    return changes
