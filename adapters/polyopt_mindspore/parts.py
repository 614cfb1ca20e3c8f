"""Refuse the sums that would be partial where MindSpore divides a model among devices.

Its compiler adds collectives to the forward and backward passes, and none to an optimizer's step.
"""

from collections.abc import Sequence

import mindspore

from polyopt.adapter import ModelPart, ParamGroup

_CLIPPING = (
    "Clip the gradients before the optimizer, by a norm that is added up over the devices, as "
    "MindFormers' use_clip_grad does."
)
_SLICES = ModelPart("automatic parallelism may give each device a slice", False, _CLIPPING)
_LAYERWISE = ModelPart("layerwise_parallel gives each device a slice", False, _CLIPPING)


def _mode() -> str:
    return str(mindspore.get_auto_parallel_context("parallel_mode"))


def shards_parameters() -> bool:
    """Whether the compiler may divide parameters, or pipeline stages, between devices."""
    return _mode().endswith("auto_parallel")


def check_parts(batches: Sequence[ParamGroup], max_grad_norm: float | None) -> None:
    """Raise if a step would take a part of the model for the whole."""
    mode = _mode()
    if mode in ("stand_alone", "data_parallel"):
        return
    part = _LAYERWISE if mode == "hybrid_parallel" else _SLICES
    for batch in batches:
        divided = (x for x in batch.parameters if part is _SLICES or x.param.layerwise_parallel)
        if slot := next(divided, None):
            part.check_clipping(max_grad_norm)
            part.check_rule(batch.rule, slot.name)
