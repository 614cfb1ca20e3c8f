"""Refuse a step that would take a device's slices for the whole model.

MindSpore's compiler adds collectives to the forward and backward passes, and none to an optimizer's
step. It decides which weights to slice only after it has read that step.

State of a weight's shape and master weights get the weight's layout, and stay lazy if the weight
is. Counts and scalar state are whole on every device.
"""

from collections.abc import Sequence

from polyopt import CheckpointError
from polyopt.adapter import ModelPart, ParamGroup, ParamState, Stepper
from polyopt_mindspore.backend import compiler_shards_parameters, parallel_mode

_CLIPPING = (
    "Clip the gradients before the optimizer, by a norm that is added up over the devices, as "
    "MindFormers' use_clip_grad does."
)
_SLICES = ModelPart("automatic parallelism may give each device a slice", False, _CLIPPING)
_LAYERWISE = ModelPart("layerwise_parallel gives each device a slice", False, _CLIPPING)


def is_slice(state: ParamState) -> bool:
    """Whether the compiler has sliced a weight. It keeps a record of the whole shape."""
    is_resized = tuple(state.param.param_info.parameter_shape) != tuple(state.param.shape)
    return is_resized and parallel_mode() != "data_parallel"  # There only a script resizes.


def check_divided_model(
    groups: Sequence[ParamGroup], stepper: Stepper, sliced: Sequence[ParamState]
) -> None:
    """Raise if a step would sum over a slice.

    `sliced` has the weights that are slices already. `AutoParallel` leaves no other trace, since it
    sets the parallel mode only while it compiles.
    """
    is_hybrid = parallel_mode() == "hybrid_parallel"
    divided = set(sliced)
    for state in (state for group in groups for state in group.parameters):
        if compiler_shards_parameters() or (is_hybrid and state.param.layerwise_parallel):
            divided.add(state)
    part = _LAYERWISE if is_hybrid else _SLICES
    for group in groups:
        if first := next((x for x in group.parameters if x in divided), None):
            part.check_norms(stepper)
            part.check_rule(group.rule, first.name)
            if group.preprocessing.centralize:
                raise refusal("grad_centralization", first, "Leave it out of the group.", part)


def check_whole_model(states: Sequence[ParamState]) -> None:
    """Raise if this process has slices or one pipeline stage, which no polyopt checkpoint holds."""
    # The compiler marks each weight that it has seen, and it sees none of another stage.
    was_compiled = any(state.param.sliced for state in states)
    for state in states:
        if is_slice(state) or (was_compiled and not state.param.sliced):
            raise CheckpointError(
                f"This process does not hold the whole of parameter {state.name!r}. Restore before "
                "compiling. To export, save with MindSpore and merge the ranks' files with its "
                "unified_safetensors."
            )


def refusal(what: str, state: ParamState, remedy: str, part: ModelPart = _SLICES) -> RuntimeError:
    return RuntimeError(
        f"{what} needs the whole of parameter {state.name!r}, but {part.cause}. {remedy} Nothing "
        "was updated."
    )
