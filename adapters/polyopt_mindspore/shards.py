"""Refuse the sums that would be partial where MindSpore divides a model among devices.

Its compiler adds collectives to the forward and backward passes, and none to an optimizer's step.
"""

from collections.abc import Sequence

from polyopt.adapter import ModelPart, ParamGroup
from polyopt_mindspore.backend import parallel_mode

_CLIPPING = (
    "Clip the gradients before the optimizer, by a norm that is added up over the devices, as "
    "MindFormers' use_clip_grad does."
)
_SLICES = ModelPart("automatic parallelism may give each device a slice", False, _CLIPPING)
_LAYERWISE = ModelPart("layerwise_parallel gives each device a slice", False, _CLIPPING)


def check_divided_model(groups: Sequence[ParamGroup], max_grad_norm: float | None) -> None:
    """Raise if a step would take a part of the model for the whole.

    Call this only in a parallel mode that may divide the model.
    """
    is_hybrid = parallel_mode() == "hybrid_parallel"
    part = _LAYERWISE if is_hybrid else _SLICES
    for group in groups:
        divided = (x for x in group.parameters if not is_hybrid or x.param.layerwise_parallel)
        if state := next(divided, None):
            part.check_clipping(max_grad_norm)
            part.check_rule(group.rule, state.name)
