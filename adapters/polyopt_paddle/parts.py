"""Find out whether this process steps only a part of the model, and refuse partial sums.

Every check is local: none adds a collective.
"""

import inspect
from collections.abc import Iterator, Sequence

import paddle

from polyopt import Rule
from polyopt.adapter import Array, ModelPart, ParamGroup
from polyopt_paddle import private
from polyopt_paddle.groups import Groups
from polyopt_paddle.slices import is_slice

_CLIPPING = (
    "Give the optimizer grad_clip=paddle.nn.ClipGradByGlobalNorm(...) instead, which Paddle "
    "extends over the ranks."
)
_FLAT = (
    "Use a rule such as AdamW, which updates each element by itself. For a rule that needs only "
    "whole tensors, use sharding V1 without tensor fusion."
)


def _some(cause: str) -> ModelPart:
    return ModelPart(f"{cause} gives each rank only some of the parameters", True, _CLIPPING)


def _flat(cause: str) -> ModelPart:
    return ModelPart(f"{cause} gives each rank flat pieces of parameters", False, _CLIPPING, _FLAT)


_TENSOR_PARALLEL = ModelPart("tensor parallelism gives each rank a slice", False, _CLIPPING)


def _is_stepped_by_stage_2() -> bool:
    """Its wrapper frees the other ranks' gradients, and leaves no mark on the optimizer."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__") != private.STAGE_2_MODULE:
        frame = frame.f_back
    return frame is not None


def _part_of(param: Array) -> ModelPart | None:
    if is_slice(param.name):
        return _flat("sharding stage 3")
    if getattr(param, "is_distributed", False):
        return _TENSOR_PARALLEL
    return _some("expert parallelism") if getattr(param, "no_sync", False) else None


class Parts:
    """What an optimizer knows of how its model is divided."""

    def __init__(self) -> None:
        # Whether a wrapper has replaced the list of parameters, and with other tensors or not.
        self._reassigned, self._new_tensors = False, False
        self._passed: object = None  # the case that was last checked

    def reassign(self, before: Sequence[Array], now: Sequence[Array]) -> None:
        self._reassigned, self._passed = True, None
        self._new_tensors |= not set(map(id, now)) <= set(map(id, before))

    def _of_whole_optimizer(self, by_stage_2: bool) -> Iterator[ModelPart]:
        topology = private.hybrid_topology()
        if topology and topology.get_pipe_parallel_world_size() > 1:
            yield _some("pipeline parallelism")
        if by_stage_2:  # To offload, it joins all parameters into one buffer.
            yield (_flat if self._new_tensors else _some)("sharding stage 2")
        if self._reassigned and topology and topology.get_sharding_parallel_world_size() > 1:
            yield (_flat if self._new_tensors else _some)("Paddle's sharding")

    def check(
        self,
        groups: Groups,
        batches: Sequence[ParamGroup],
        max_grad_norm: float | None,
        case: object,
    ) -> None:
        """Raise if a step would be wrong. The same `case` stands for the same batches."""
        by_stage_2 = _is_stepped_by_stage_2()
        if self._passed == (case := (case, max_grad_norm, by_stage_2, private.hybrid_topology())):
            return
        if paddle.distributed.get_world_size() > 1:
            # A rank that holds no parameter must refuse with the others.
            names = [slots[0].name if slots else "" for slots in groups.slots]
            rules = dict(zip(map(groups.rule, range(len(names))), names, strict=True))
            found: dict[tuple[ModelPart, Rule], str] = {
                (part, rule): name
                for part in self._of_whole_optimizer(by_stage_2)
                for rule, name in rules.items()
            }
            for batch in batches:
                for slot in batch.parameters:
                    if part := _part_of(slot.param):
                        found.setdefault((part, batch.rule), slot.name)
            for (part, rule), name in found.items():
                part.check_clipping(max_grad_norm)
                part.check_rule(rule, name)
                _check_own_clips(groups, part)
        self._passed = case


def _check_own_clips(groups: Groups, part: ModelPart) -> None:
    """Paddle extends a clipper over the ranks only where it finds that in the native place."""
    for clip in groups.hidden_clips():
        if isinstance(clip, paddle.nn.ClipGradByGlobalNorm):
            raise RuntimeError(
                f"A group's own ClipGradByGlobalNorm needs the group's whole gradient, but "
                f"{part.cause}. {_CLIPPING} Nothing was updated."
            )
