"""Check what is loaded into an optimizer's Parameters, and make its `ParamState`s follow.

`load_param_into_net` bypasses the optimizer, so the next step or compilation checks what it did,
and raises until a whole, fitting checkpoint is loaded. One without `global_step` is refused.

Moving `global_step` with `ops.assign` moves the schedule and keeps the state. `Optimizer` records
each parameter's step count relative to it. Those counts move with it once a graph has been built,
or if the rule keeps no beta powers, counts or scalar state.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
from mindspore import Parameter, Tensor

from polyopt import CheckpointError
from polyopt.adapter import (
    CODES,
    FLOAT_SIZES,
    KEY,
    NumpyArray,
    ParamState,
    Power,
    Shape,
    as_numpy,
    as_stored,
    check_same_rule,
    from_stored,
    is_half,
    is_shared,
    listing,
    read_metadata,
    recorded_rule,
    to_stored,
)
from polyopt.frameworks.mindspore.optimizers import STEP
from polyopt.frameworks.mindspore.state_dict import (
    OWN_LR,
    SKIPPED,
    check_saved_options,
    decode_state,
    fields_to_decode,
    has_started_momentum,
    master_key,
    recorded_progress,
)
from polyopt_mindspore import private
from polyopt_mindspore.backend import BACKEND
from polyopt_mindspore.masters import follow_saved_run
from polyopt_mindspore.state import Binding, parameters_by_key

# Options that one class keeps as Parameters and another does not, and AdaFactor's placeholder.
_OPTIONAL_KEYS = ("learning_rate", "Parameter$")
# Options that a drop-in takes from a schedule, or from a Parameter that is loaded with the state.
_CHANGING = ("weight_decay", "momentum")


def read_parameters(binding: Binding, loaded: Collection[str] = ()) -> None:
    """Read the step counts and the scalar state from the Parameters, or raise and change nothing.

    `loaded` names the keys that came from a checkpoint. With none, the run is the optimizer's own.
    """
    groups, parameters = binding.groups, binding.parameters
    position = metadata = None
    if binding.global_step is not None and (not loaded or STEP.key in loaded):
        position = _read_position(binding)
    if binding.metadata is not None and (not loaded or KEY in loaded):
        metadata = read_metadata(BACKEND.borrow(binding.metadata).tobytes())
    # Beta powers that were assigned before the first step count for more than our metadata.
    is_new = not (loaded or position or any(state.started for state in groups.states))
    trusts_powers = is_new and _has_assigned_powers(binding)

    decoded, skipped, own_lrs = {}, set(), {}
    tree: dict[str, NumpyArray] = {}
    for group in groups.current():
        for state in group.parameters:
            name, rule, layout = state.name, group.rule, binding.layouts[state]
            recorded = recorded_progress(metadata, name, position or 0)
            if metadata and recorded:
                if loaded:
                    then = recorded_rule(metadata.rules[name], rule, name)
                    check_same_rule(then, rule, name, () if groups.can_skip else _CHANGING)
                if SKIPPED in recorded.scalars:
                    skipped.add(state)
                if OWN_LR in recorded.scalars:
                    own_lrs[group.index] = recorded.scalars[OWN_LR]
            fields = fields_to_decode(name, layout, use_shared=recorded is None or trusts_powers)
            tree |= {key: _preview(parameters[key]) for key in fields if key not in tree}
            if loaded:
                check_saved_options(tree, fields, rule)
            known = recorded or (None if position is None else ParamState.saved(position))
            saved = decoded[state] = decode_state(tree, name, rule, layout, fields, known)
            if not saved.step and has_started_momentum(tree, fields):
                saved.step = 1

    groups.position = max(x.step for x in decoded.values()) if position is None else position
    binding.skipped = skipped
    binding.stepper.evaluating = bool(metadata and metadata.evaluating)
    if loaded:
        groups.replace_own_lrs(own_lrs)
    for state, saved in decoded.items():
        # Winding `global_step` back to restart a schedule does not discard the state.
        state.started = saved.step > 0 or (state.started and not loaded)
        state.step, state.scalars = saved.step, saved.scalars
        if saved.stream and saved.stream != state.stream:
            state.stream = saved.stream
            binding.stepper.invalidate_plan()


def _read_position(binding: Binding) -> int:
    position = int(BACKEND.borrow(binding.global_step).item())
    if position < 0:
        raise CheckpointError(
            f"{STEP.key!r} must be a count of steps, but is {position}. Use an earlier checkpoint."
        )
    return position


def _has_assigned_powers(binding: Binding) -> bool:
    return any(
        isinstance(field.entry, Power) and (BACKEND.borrow(binding.parameters[key]) != 1).any()
        for key, (field, _) in binding.numbers.items()
    )


def _preview(parameter: Parameter) -> NumpyArray:
    """Return an array with a Parameter's shape, dtype and first element, and copy no more."""
    if parameter.has_init:
        return BACKEND.borrow(parameter)
    view = BACKEND.view(parameter)
    if view.address or parameter.size <= 1:
        return BACKEND.borrow(parameter)
    return np.broadcast_to(BACKEND.borrow(parameter.reshape(-1)[0]), view.shape)


class Loader:
    """Takes over state from `load_state_dict`, from `load_param_into_net` and from assignments."""

    def __init__(self, binding: Binding, after_load: Callable[[], None]) -> None:
        self._binding, self._after_load = binding, after_load

    def follow_changes(self, graphs_step: bool) -> None:
        """Take over the change that `Binding.was_changed` has found.

        With `graphs_step`, a graph may be what has advanced `global_step`.
        """
        binding = self._binding
        replaced, was_sliced = binding.replaced(), binding.was_sliced()
        if was_sliced:
            binding.bind()
        if replaced and self._is_checkpoint(replaced):
            binding.bind()
            self._check_complete(replaced, "A checkpoint was loaded into the optimizer without")
            read_parameters(binding, replaced)
            self._finish_load(replaced, None)
            return
        by_script = binding.groups.can_skip and not graphs_step
        if by_script and binding.counters_changed() and binding.shows_no_progress():
            # Only the schedule was moved. Bias correction goes on from the steps taken.
            binding.groups.position = _read_position(binding)
        else:
            read_parameters(binding)
        if replaced or was_sliced:
            binding.rebind()
        else:
            binding.forget_published()
            binding.publish(binding.groups.current())

    def read_own_numbers(self) -> None:
        """Take over each parameter's own counts and scalar state, which no step looks at."""
        binding = self._binding
        if not all(is_shared(field.entry) for field, _ in binding.numbers.values()):
            read_parameters(binding)
            binding.forget_published()

    def _is_checkpoint(self, replaced: Mapping[str, Parameter]) -> bool:
        """A script's own `set_data` is not a load, and nor is some state in the middle of a run."""
        if KEY in replaced:
            return True
        if replaced.keys().isdisjoint(self._binding.counter_keys):
            by_loader = any(map(private.was_loaded, replaced.values()))
            return by_loader and not self._binding.groups.position
        return not all(map(private.was_set, replaced.values()))

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool) -> Any:
        """Write a state dict into the Parameters, or raise and change none."""
        optimizer, states = self._binding.groups.optimizer, self._binding.groups.states
        known = {key: x for key, x in optimizer.state_dict().items() if isinstance(x, Parameter)}
        known |= parameters_by_key(optimizer)
        weight_shapes = {id(x): each.param.shape for each in states for x in each.arrays.values()}
        values = {}  # by identity, since a Parameter may have two keys
        for key, value in state_dict.items():
            if (target := known.get(key)) is not None:
                array = _checked_array(key, value, target, weight_shapes.get(id(target)))
                values[id(target)] = target, array
        unexpected = [key for key in state_dict if key not in known]
        missing = [x.name for x in states if id(x.param) not in values and x.param.size]
        foreign = [key for key in unexpected if key != KEY and not key.startswith(_OPTIONAL_KEYS)]
        if strict and (missing or foreign):
            raise CheckpointError(
                f"The state dict does not fit. Weights that it lacks: {listing(missing)}. Keys "
                f"that have no place here: {listing(foreign)}. Build the optimizer of the saved "
                "run, or pass strict=False."
            )
        self._write_checked(list(values.values()))
        return private.IncompatibleKeys(missing, unexpected)

    def _write_checked(self, values: Sequence[tuple[Parameter, NumpyArray]]) -> None:
        binding, states = self._binding, self._binding.groups.states
        given = {id(parameter) for parameter, _ in values}
        loaded = {key for key, each in binding.parameters.items() if id(each) in given}
        large = {id(each) for x in states for each in (x.param, x.master, *x.arrays.values())}
        # Counts and options are written first, since the checks read them where they belong.
        small = [(each, array) for each, array in values if id(each) not in large]
        before = [(each, BACKEND.read(each)) for each, _ in small]
        try:
            _write(small)
            binding.bind()
            self._check_complete(loaded, "The state dict lacks")
            read_parameters(binding, loaded or {KEY})
        except ValueError:
            _write(before)
            binding.bind()
            raise
        _write([(each, array) for each, array in values if id(each) in large])
        weights = {id(state.param) for state in states}
        halves = [is_half(array.dtype.name) for each, array in values if id(each) in weights]
        self._finish_load(loaded, any(halves) if halves else None)

    def _check_complete(self, loaded: Collection[str], problem: str) -> None:
        binding, optional = self._binding, set()
        if binding.chose_masters:  # The saved run need not have had any.
            optional = {master_key(state.name) for state in binding.groups.states}
        missing = [key for key in binding.state_keys if key not in loaded and key not in optional]
        if missing:
            raise CheckpointError(
                f"{problem} {listing(missing)}, so it is another optimizer's, or its names differ. "
                "Build the optimizer with the class and options of the saved run, and load all of "
                "its state. To move only a counter, use ops.assign."
            )

    def _finish_load(self, loaded: Collection[str], was_half: bool | None) -> None:
        follow_saved_run(self._binding, loaded, was_half)
        self._binding.rebind()
        self._after_load()


def _write(values: Sequence[tuple[Parameter, NumpyArray]]) -> None:
    for parameter, array in values:
        BACKEND.write(parameter, np.asarray(array))


def _checked_array(key: str, value: Any, target: Parameter, weight: Shape | None) -> NumpyArray:
    """Return a saved value in the form that `target` stores, or raise if it does not fit.

    For state, `weight` is the shape of its parameter. Either side may hold it as int8.
    """
    array, (shape, dtype) = as_numpy(BACKEND, value, Tensor), BACKEND.spec(target)
    if weight is not None and {dtype, array.dtype.name} & CODES.keys():
        array = from_stored(array, weight)
        if array.shape == weight and array.dtype.name in FLOAT_SIZES:
            array = to_stored(as_stored(array, dtype, False))
    same_shape = array.shape == shape or (array.size == 1 and shape in ((), (1,)))
    if not same_shape or not (array.dtype.kind in "iu" or array.dtype.name in FLOAT_SIZES):
        raise CheckpointError(
            f"The saved {key!r} must be {dtype} of shape {shape}, but is {array.dtype} of shape "
            f"{array.shape}. Check that the model, the groups and the list of learning rates are "
            "those of the saved run."
        )
    return array.reshape(shape)
