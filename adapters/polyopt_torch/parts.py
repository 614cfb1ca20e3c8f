"""Find out whether an optimizer holds only a part of the model, without any collective."""

import sys
from collections.abc import Container, Iterable, Sequence

import torch

from polyopt import Rule
from polyopt.adapter import ModelPart, ParamGroup
from polyopt_torch import private, unsafe

_DEEPSPEED_CLIPPING = "Set gradient_clipping in DeepSpeed's configuration instead."
ZERO_REDUNDANCY = ModelPart(
    "ZeroRedundancyOptimizer gives each rank only some of the parameters",
    True,
    "Call torch.nn.utils.clip_grad_norm_ instead.",
    "Use DistributedDataParallel alone, or fully_shard.",
)
FSDP1 = ModelPart(
    "FullyShardedDataParallel leaves each parameter a flat piece",
    False,
    "Call the model's clip_grad_norm_ instead, or shard it with "
    "torch.distributed.fsdp.fully_shard.",
    "Shard the model with torch.distributed.fsdp.fully_shard.",
)
FLATTENED = ModelPart(
    "a flat buffer has taken the place of a group's parameters, as under DeepSpeed's ZeRO",
    False,
    _DEEPSPEED_CLIPPING,
    "Use an elementwise rule such as AdamW, or shard the model with "
    "torch.distributed.fsdp.fully_shard.",
)
PIPELINE = ModelPart(
    "a pipeline gives each stage only some of the parameters",
    True,
    "Add up the stages' squared norms with all_reduce, and pass the root to "
    "torch.nn.utils.clip_grads_with_norm_.",
    "Use a rule without shared state, such as AdamW.",
)
DEEPSPEED_PIPELINE = PIPELINE._replace(clipping_remedy=_DEEPSPEED_CLIPPING)
TENSOR_PARALLEL = ModelPart(
    "tensor parallelism gives each rank a slice of some parameters",
    False,
    "Use the framework's own clipping, which sums over the ranks.",
)
EXPERT_PARALLEL = TENSOR_PARALLEL._replace(
    cause="expert parallelism gives each rank only some of the experts",
    whole_tensors=True,
    remedy=PIPELINE.remedy,
)
# These step an optimizer on flat partitions, which they may put into its groups at every step.
_FLATTENING_MODULES = frozenset(
    f"deepspeed.runtime.{name}"
    for name in ("zero.stage_1_and_2", "zero.stage3", "bf16_optimizer", "fp16.fused_optimizer")
)


def has_other_ranks() -> bool:
    distributed = torch.distributed
    running = distributed.is_available() and distributed.is_initialized()
    return running and distributed.get_world_size() > 1


def _were_flattened(lost: Sequence[torch.Tensor], gained: Sequence[torch.Tensor]) -> bool:
    """Whether vectors have taken the place of more parameters, or that of a matrix."""
    if not (lost and gained) or any(map(torch.nn.parameter.is_lazy, (*lost, *gained))):
        return False
    vectors = all(each.ndim == 1 for each in gained)
    return vectors and (len(gained) < len(lost) or any(each.ndim > 1 for each in lost))


def _marked_part(param: torch.Tensor) -> ModelPart | None:
    """Read the marks that FSDP1, Megatron and DeepSpeed leave on the parameters they divide."""
    if private.is_flattened(param):
        return FSDP1
    marks = vars(param)
    if marks.get("tensor_model_parallel") and has_other_ranks():
        return TENSOR_PARALLEL
    return EXPERT_PARALLEL if marks.get("allreduce") is False and has_other_ranks() else None


def _pipeline_of(params: Container[int]) -> ModelPart | None:
    """Look for a pipeline over several ranks that has one of these parameters. This is slow."""

    def holds_ours(module: torch.nn.Module) -> bool:
        return any(id(each) in params for each in module.parameters())

    # A stage leaves no mark on its module.
    stages = unsafe.instances_of(private.pipeline_stage_class())
    if any(stage.group_size > 1 and holds_ours(stage.submod) for stage in stages):
        return PIPELINE
    library = sys.modules.get("deepspeed.runtime.pipe.module")
    modules = unsafe.instances_of(library.PipelineModule if library else None)
    if any(each.num_stages > 1 and holds_ours(each) for each in modules):
        return DEEPSPEED_PIPELINE
    return None


class Parts:
    """What one optimizer has learned of how its parameters are divided."""

    def __init__(self) -> None:
        self._params: dict[int, torch.Tensor] = {}
        self._of_all: ModelPart | None = None
        self._by_param: dict[int, ModelPart] = {}
        self._has_seen_caller = self._has_sought_pipeline = False
        # While this is false, `check` would find nothing in a step that does not clip.
        self.needs_check = True

    def add(self, params: Iterable[torch.Tensor]) -> None:
        """Note the parameters of a new group, to notice if others take their place."""
        self._params |= {id(each): each for each in params}

    def check_wrappers(
        self, wrappers: Iterable[object], rules: Iterable[Rule], max_grad_norm: float | None
    ) -> None:
        """Refuse already in the constructor, if ZeroRedundancyOptimizer is calling that."""
        names = {cls.__name__ for each in wrappers for cls in type(each).__mro__}
        if "ZeroRedundancyOptimizer" in names:
            self._of_all, self.needs_check = ZERO_REDUNDANCY, True
            try:
                ZERO_REDUNDANCY.check_clipping(max_grad_norm)
                for rule in rules:
                    ZERO_REDUNDANCY.check_rule(rule, "")
            except RuntimeError as refusal:
                raise ValueError(refusal) from None

    def regroup(self, params: Iterable[torch.Tensor]) -> None:
        """The groups have these parameters now."""
        before, now = self._params, {id(each): each for each in params}
        lost = [each for key, each in before.items() if key not in now]
        gained = [each for key, each in now.items() if key not in before]
        flat = {key for key, part in self._by_param.items() if part is FLATTENED and key in now}
        if _were_flattened(lost, gained):
            flat.update(map(id, gained))
        marked = {key: part for key, each in now.items() if (part := _marked_part(each))}
        self._params, self._by_param = now, dict.fromkeys(flat, FLATTENED) | marked
        self._has_seen_caller = self._has_sought_pipeline = False
        self.needs_check = True

    def check(self, groups: Sequence[ParamGroup], max_grad_norm: float | None) -> None:
        """Raise if a step would take a sum over this process's part for that over the whole."""
        if not self._has_seen_caller:
            self._has_seen_caller = True
            if "deepspeed" in sys.modules and _FLATTENING_MODULES & unsafe.calling_modules():
                self._of_all = FLATTENED
        sums = max_grad_norm is not None or any(each.rule.init_shared() for each in groups)
        if sums and not self._has_sought_pipeline and has_other_ranks():
            self._has_sought_pipeline = True
            self._of_all = self._of_all or _pipeline_of(self._params)
        is_divided = bool(self._of_all or self._by_param)
        self.needs_check = sums or is_divided
        if not is_divided:
            return
        for group in groups:
            # Each way of dividing is checked once, in the name of its first parameter.
            names = {self._of_all: group.parameters[0].name} if group.parameters else {}
            for state in reversed(group.parameters) if self._by_param else ():
                names[self._by_param.get(id(state.param))] = state.name
            for part, name in names.items():
                if part:
                    part.check_clipping(max_grad_norm)
                    part.check_rule(group.rule, name)
