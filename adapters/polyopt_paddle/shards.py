"""Paddle's ways of dividing a model among processes.

A step that would sum over only a part of the model is refused. Every check is local: none adds a
collective.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import paddle

from polyopt import Rule
from polyopt.adapter import Array, ModelPart, ParamGroup
from polyopt_paddle import private
from polyopt_paddle.private import is_stepped_by_stage_2

if TYPE_CHECKING:
    from polyopt_paddle.groups import Groups

_SLICE_PREFIX = "slice@"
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


def _part_of(param: Array) -> ModelPart | None:
    if is_slice(param.name):
        return _flat("sharding stage 3")
    if getattr(param, "is_distributed", False):
        return _TENSOR_PARALLEL
    return _some("expert parallelism") if getattr(param, "no_sync", False) else None


class ShardingCheck:
    """What an optimizer knows of how its model is divided."""

    def __init__(self) -> None:
        # Whether a wrapper has replaced the list of parameters, and with other tensors or not.
        self._reassigned, self._new_tensors = False, False
        self._passed: object = None  # the case that was last checked

    def reassign(self, before: Sequence[Array], now: Sequence[Array]) -> None:
        """Note that a wrapper has replaced the optimizer's list of parameters."""
        self._reassigned, self._passed = True, None
        self._new_tensors |= not set(map(id, now)) <= set(map(id, before))

    def _of_whole_optimizer(self, by_stage_2: bool) -> Iterator[ModelPart]:
        topology = private.hybrid_topology()
        if topology and topology.get_pipe_parallel_world_size() > 1:
            yield _some("pipeline parallelism")
        divided = _flat if self._new_tensors else _some
        if by_stage_2:  # To offload, it joins all parameters into one buffer.
            yield divided("sharding stage 2")
        if self._reassigned and topology and topology.get_sharding_parallel_world_size() > 1:
            yield divided("Paddle's sharding")

    def check(self, groups: "Groups", stepped: Sequence[ParamGroup]) -> None:
        """Raise if a step would be wrong. `stepped` is what `groups` has just returned."""
        by_stage_2, max_grad_norm = is_stepped_by_stage_2(), groups.stepper.max_grad_norm
        case = groups.version, max_grad_norm, by_stage_2, private.hybrid_topology()
        if case == self._passed:
            return
        if paddle.distributed.get_world_size() > 1:
            # A rank that holds no parameter must refuse with the others.
            names = [states[0].name if states else "" for states in groups.states]
            rules = dict(zip(map(groups.rule, range(len(names))), names, strict=True))
            found: dict[tuple[ModelPart, Rule], str] = {
                (part, rule): name
                for part in self._of_whole_optimizer(by_stage_2)
                for rule, name in rules.items()
            }
            for group in stepped:
                for state in group.parameters:
                    if part := _part_of(state.param):
                        found.setdefault((part, group.rule), state.name)
            for (part, rule), name in found.items():
                part.check_clipping(max_grad_norm)
                part.check_rule(rule, name)
                _check_own_clips(groups.hidden_clips(), part)
        self._passed = case


def _check_own_clips(clips: Iterable[Any], part: ModelPart) -> None:
    """Paddle extends a `grad_clip` over the ranks only where it finds that in the native place."""
    for clip in clips:
        if isinstance(clip, paddle.nn.ClipGradByGlobalNorm):
            raise RuntimeError(
                f"A group's own ClipGradByGlobalNorm needs the group's whole gradient, but "
                f"{part.cause}. {_CLIPPING} Nothing was updated."
            )


def is_slice(name: str) -> bool:
    return name.startswith(_SLICE_PREFIX)


class Slices:
    """The slices of parameters that sharding stage 3 steps.

    It wraps each anew for every step, and takes them away while the whole parameters are gathered.
    Native state outlives all that because it is kept by name.
    """

    def __init__(self, params: Iterable[Array]) -> None:
        self._wholes = {_SLICE_PREFIX + param.name: param for param in params}
        self._layouts: dict[str, tuple[list[int], Any]] = {}
        self._stand_ins: dict[str, Array] = {}

    def whole(self, param: Array) -> Array:
        return self._wholes.get(param.name, param)

    def present(self, param: Array) -> Array:
        """Given a parameter or any of its slices, return the tensor that now stands for it."""
        name = param.name if is_slice(param.name) else _SLICE_PREFIX + param.name
        part = private.stepped_slice.get(self._wholes.get(name))
        if part is not None:
            self._layouts[name] = list(part.shape), part.dtype
            self._stand_ins.pop(name, None)
            return part
        if name in self._layouts and name not in self._stand_ins:
            stand_in = self._stand_ins[name] = paddle.zeros(*self._layouts[name])
            stand_in.name, stand_in.stop_gradient = name, False
        return self._stand_ins.get(name, param)
