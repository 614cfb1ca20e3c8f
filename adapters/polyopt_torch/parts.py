"""Find out how the model is divided among processes, without any collective."""

import itertools
import sys
from collections.abc import Container, Iterable, Sequence
from typing import Any

import torch

from polyopt.adapter import (
    Grid,
    ModelPart,
    ParamGroup,
    Ranks,
    Stepper,
    calling_objects,
    instances_of,
)
from polyopt_torch import private
from polyopt_torch.flat import FLAT_BUFFERS, taken_apart
from polyopt_torch.fsdp1 import describe_fsdp1, is_undescribed
from polyopt_torch.namespace import is_distributed
from polyopt_torch.peers import GroupPeers, has_other_ranks
from polyopt_torch.zero import PARTITIONS, Zero

# These are the ways of dividing that we can recognize, but not follow.
_DEEPSPEED_CLIPPING = "Set gradient_clipping in DeepSpeed's configuration instead."
_WITHOUT_SHARED_STATE = "Use a rule without shared state, such as AdamW."
FSDP1 = ModelPart(
    "FullyShardedDataParallel has flattened a parameter that is not a plain contiguous tensor",
    False,
    "Call the model's clip_grad_norm_ instead, or shard it with "
    "torch.distributed.fsdp.fully_shard.",
    "Shard the model with torch.distributed.fsdp.fully_shard.",
)
FLATTENED = ModelPart(
    "a flat buffer of unknown layout has taken the place of a group's parameters",
    False,
    "Use the clipping of the library that has flattened them.",
    "Use an elementwise rule such as AdamW, or shard the model with "
    "torch.distributed.fsdp.fully_shard or DeepSpeed's ZeRO.",
)
SPLIT_PIPELINE = ModelPart(
    "this optimizer has only some of this rank's pipeline stages",
    True,
    "Give one optimizer the parameters of all of them.",
    "Give one optimizer the parameters of all of them.",
)
DEEPSPEED_PIPELINE = ModelPart(
    "DeepSpeed's pipeline gives each stage only some of the parameters",
    True,
    _DEEPSPEED_CLIPPING,
    _WITHOUT_SHARED_STATE,
)
_WITHOUT_WRAPPER = "Give DeepSpeed this optimizer itself. Each group may have a rule of its own."
INDIRECT_ZERO = ModelPart(
    "DeepSpeed hands over one partition at a time, through another optimizer",
    True,
    _WITHOUT_WRAPPER,
    _WITHOUT_WRAPPER,
)
TENSOR_PARALLEL = ModelPart(
    "tensor parallelism without DTensors gives each rank a slice of some parameters",
    False,
    "Use the framework's own clipping, which sums over the ranks.",
)
EXPERT_PARALLEL = TENSOR_PARALLEL._replace(
    cause="expert parallelism gives each rank only some of the experts",
    whole_tensors=True,
    remedy=_WITHOUT_SHARED_STATE,
)
_TENSOR_PARALLEL_MARKS = ("tensor_model_parallel", "ds_tensor_model_parallel", "model_parallel")


def _were_flattened(lost: Sequence[torch.Tensor], gained: Sequence[torch.Tensor]) -> bool:
    """Whether vectors have taken the place of more parameters, or that of a matrix."""
    if not (lost and gained) or any(map(torch.nn.parameter.is_lazy, (*lost, *gained))):
        return False
    vectors = all(each.ndim == 1 for each in gained)
    return vectors and (len(gained) < len(lost) or any(each.ndim > 1 for each in lost))


def _marked_part(param: torch.Tensor) -> ModelPart | None:
    """Read the marks that FSDP1, Megatron and DeepSpeed leave on the parameters they divide."""
    if param.ndim == 1 and is_undescribed(param):
        return FSDP1
    marks = vars(param)
    if any(map(marks.get, _TENSOR_PARALLEL_MARKS)) and has_other_ranks():
        return TENSOR_PARALLEL
    return EXPERT_PARALLEL if marks.get("allreduce") is False and has_other_ranks() else None


def _zero_part(zero: Zero) -> ModelPart | None:
    """Return what keeps a rule from the whole of its parameters, or of the model, under ZeRO."""
    if setting := zero.obstacle:
        cause = f"with {setting} DeepSpeed shows the optimizer one flat partition at a time"
        remedy = f"Do without {setting}, or use an elementwise rule such as AdamW."
        return ModelPart(cause, False, _DEEPSPEED_CLIPPING, remedy)
    marked = set(map(_marked_part, itertools.chain(*zero.model_parameters)))
    if TENSOR_PARALLEL in marked or (zero.is_model_parallel and not _deepspeed_pipelines()):
        return TENSOR_PARALLEL._replace(clipping_remedy=_DEEPSPEED_CLIPPING)
    if EXPERT_PARALLEL in marked:
        return EXPERT_PARALLEL._replace(clipping_remedy=_DEEPSPEED_CLIPPING)
    if zero.is_model_parallel:
        return DEEPSPEED_PIPELINE
    return INDIRECT_ZERO if zero.is_indirect else None


def _deepspeed_pipelines() -> list[Any]:
    library = sys.modules.get("deepspeed.runtime.pipe.module")
    modules = instances_of(library.PipelineModule if library else None)
    return [each for each in modules if each.num_stages > 1]


def _pipeline_of(params: Container[int]) -> tuple[GroupPeers | None, ModelPart | None]:
    """Look for a pipeline over several ranks that has one of these parameters. This is slow."""

    def holds_ours(module: torch.nn.Module) -> bool:
        return any(id(each) in params for each in module.parameters())

    if any(map(holds_ours, _deepspeed_pipelines())):
        return None, DEEPSPEED_PIPELINE
    # A stage leaves no mark on its module.
    stages = [x for x in instances_of(private.pipeline_stage_class()) if x.group_size > 1]
    ours = [each for each in stages if holds_ours(each.submod)]
    if not ours:
        return None, None
    # Each rank has as many stages. Those without a parameter to train do not count.
    first, numbers = ours[0], {each.stage_index for each in ours}
    alike = [x for x in stages if (x.group, x.num_stages) == (first.group, first.num_stages)]
    training = [x for x in alike if any(each.requires_grad for each in x.submod.parameters())]
    if {each.stage_index for each in training} - numbers:
        return None, SPLIT_PIPELINE
    return GroupPeers.of(first.group), None


class Parts:
    """What one optimizer has learned of how its parameters are divided.

    Attributes:
        process_group: The ranks whose parameters together are the model, if the user or a wrapper
            has said so.
        zero: DeepSpeed's optimizer around this one.
        needs_check: While this is false, `check` would find nothing new in a step that does not
            take a norm.
    """

    def __init__(self) -> None:
        self.process_group: Any = None
        self.zero: Zero | None = None
        self.needs_check = True
        self._params: dict[int, Any] = {}
        self._of_all: ModelPart | None = None
        self._by_param: dict[int, ModelPart] = {}
        self._pipeline: tuple[GroupPeers | None, ModelPart | None] | None = None  # once sought
        self._meshes: set[Any] = set()

    def add(self, params: Iterable[torch.Tensor]) -> None:
        """Note the parameters of a new group, to notice if others take their place."""
        self._params |= {id(each): each for each in params}

    def note_wrappers(self, wrappers: Iterable[Any]) -> None:
        """Take the group of ZeroRedundancyOptimizer, if that is calling the constructor."""
        for wrapper in wrappers:
            if any(cls.__name__ == "ZeroRedundancyOptimizer" for cls in type(wrapper).__mro__):
                self.process_group = wrapper.process_group

    def look_for_zero(self, optimizer: torch.optim.Optimizer) -> None:
        """Take note of DeepSpeed's optimizer, if that is calling this one."""
        if "deepspeed" not in sys.modules or (self.zero and self.zero.wrapper is not None):
            return
        self.zero, ours = None, {id(x) for group in optimizer.param_groups for x in group["params"]}
        for module, wrapper in calling_objects(PARTITIONS):
            if not ours.isdisjoint(map(id, getattr(wrapper, PARTITIONS[module], ()))):
                self.zero = Zero(wrapper, module, optimizer)
                self._of_all, self.needs_check = _zero_part(self.zero), True
                # The partitions may have been seen already, as by an `eval` before the first step.
                self._by_param = {k: x for k, x in self._by_param.items() if x is not FLATTENED}
                if not self._of_all or self._of_all.whole_tensors:
                    self.zero.describe_partitions()
                return

    def regroup(self, params: Iterable[torch.Tensor]) -> None:
        """The groups have these parameters now."""
        before, now = self._params, {id(each): each for each in params}
        lost = [each for key, each in before.items() if key not in now]
        gained = [each for key, each in now.items() if key not in before]
        describe_fsdp1(now.values())
        flat = {key for key, part in self._by_param.items() if part is FLATTENED and key in now}
        if not self.zero and _were_flattened(lost, gained):
            flat.update(id(each) for each in gained if each not in FLAT_BUFFERS)
        marked = {key: part for key, each in now.items() if (part := _marked_part(each))}
        self._params, self._by_param = now, dict.fromkeys(flat, FLATTENED) | marked
        distributed: Iterable[Any] = filter(is_distributed, now.values())
        self._meshes = {each.device_mesh for each in distributed}
        self._pipeline, self.needs_check = None, True

    def check(self, groups: Sequence[ParamGroup], stepper: Stepper) -> Ranks | None:
        """Return the ranks that step together, or None if this one can step as if it were alone.

        Raise if a step would take a sum over this process's part for that over the whole.
        """
        sums = stepper.takes_norm or any(each.rule.init_shared() for each in groups)
        stages, pipeline = self._stages() if sums else ((), None)
        self._refuse(groups, stepper, self._of_all or pipeline)
        self.needs_check = sums or bool(self._of_all or self._by_param)

        pairs = [(x.rule, state) for x in groups for state in x.parameters] if FLAT_BUFFERS else []
        pairs = [(rule, state) for rule, state in pairs if state.param in FLAT_BUFFERS]
        flat = [state for rule, state in pairs if sums or taken_apart(rule, state)]
        if not (stages or flat or self._meshes):
            return None
        grids = dict.fromkeys(FLAT_BUFFERS[state.param].grid for state in flat)
        device = next((each.device for each in self._params.values()), "cpu")
        return Ranks(torch.empty(0, device=device), tuple(filter(None, grids)), stages)

    def _stages(self) -> tuple[Grid, ModelPart | None]:
        """Return the group whose other ranks hold other parameters, or why there is none."""
        if self.process_group is not None:
            peers = GroupPeers.of(self.process_group)
            return (peers,) if peers.count > 1 and self._holds_others(peers) else (), None
        if self._pipeline is None:
            self._pipeline = _pipeline_of(self._params) if has_other_ranks() else (None, None)
        found, obstacle = self._pipeline
        return (found,) if found else (), obstacle

    def _holds_others(self, peers: GroupPeers) -> bool:
        """Whether a given group goes beyond the ranks that are known to share these parameters."""
        sharing = [set(mesh.mesh.flatten().tolist()) for mesh in self._meshes]
        grids = {FLAT_BUFFERS[x].grid for x in self._params.values() if x in FLAT_BUFFERS}
        sharing += [
            each.global_ranks for grid in grids for each in grid if isinstance(each, GroupPeers)
        ]
        ranks = peers.global_ranks
        if all(len(ranks & each) == 1 for each in sharing):
            return True
        if ranks <= set().union(*sharing):
            return False
        raise ValueError(
            f"process_group must have one rank for each part of the model, but of its ranks "
            f"{sorted(ranks)}, {sorted(ranks & set().union(*sharing))} shard the same parameters. "
            "Pass the group along the pipeline alone. Nothing was updated."
        )

    def _refuse(
        self, groups: Sequence[ParamGroup], stepper: Stepper, of_all: ModelPart | None
    ) -> None:
        for group in groups if of_all or self._by_param else ():
            # Each way of dividing is checked once, in the name of its first parameter.
            names = {of_all: group.parameters[0].name} if group.parameters else {}
            for state in reversed(group.parameters) if self._by_param else ():
                names[self._by_param.get(id(state.param))] = state.name
            for part, name in names.items():
                if part:
                    part.check_norms(stepper)
                    part.check_rule(group.rule, name)
