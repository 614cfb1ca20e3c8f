"""Every name of torch's that is not public, and the check of its version."""

import itertools
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from polyopt.adapter import private_attribute, private_name, read_word, require_version

require_version(torch, "2.6.0")

TensorGuards = private_name("torch", "_C._dynamo.guards.TensorGuards")
DisableAutocast = private_name("torch", "_C._DisableAutocast")
no_torch_function = private_name("torch", "_C._disabled_torch_function_impl")
DisableTorchFunctionSubclass = private_name("torch", "_C.DisableTorchFunctionSubclass")
OPENMP_LIBRARY: str = private_name("torch", "_C.__file__")
is_zero_tensor: Callable[[torch.Tensor], bool] = private_name("torch", "Tensor._is_zerotensor")
# The public ones refuse a tensor that is not coalesced.
sparse_indices = private_name("torch", "Tensor._indices")
sparse_values = private_name("torch", "Tensor._values")
version_of: Callable[[torch.Tensor], int] = private_name("torch", "Tensor._version").__get__
NORM = private_name("torch.nn.modules.batchnorm", "_NormBase")
# Inside vmap and its kin, a tensor has no memory to read.
is_transforming: Callable[[], bool] = private_name("torch", "_C._are_functorch_transforms_active")
foreach_div_ = private_name("torch", "_foreach_div_")
_ON_LISTS = "neg abs sign sqrt exp log tanh reciprocal add sub mul div pow maximum minimum"
FOREACH: dict[str, Callable[..., Any]] = {
    name + end: private_name("torch", f"_foreach_{name}{end}")
    for name in (*_ON_LISTS.split(), "addcmul", "addcdiv", "lerp")
    for end in ("", "_")
}
foreach_norm = private_name("torch", "_foreach_norm")
foreach_copy_ = private_name("torch", "_foreach_copy_")
has_bfloat16_instructions: Callable[[], bool] = private_name(
    "torch", "cpu._is_avx512_bf16_supported"
)
tree_map_only = private_name("torch.utils._pytree", "tree_map_only")
_GLOBAL_PRE_HOOKS = private_name("torch.optim.optimizer", "_global_optimizer_pre_hooks")
_GLOBAL_POST_HOOKS = private_name("torch.optim.optimizer", "_global_optimizer_post_hooks")
GLOBAL_STEP_HOOKS = _GLOBAL_PRE_HOOKS, _GLOBAL_POST_HOOKS
STEP_PRE_HOOKS, STEP_POST_HOOKS = "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"
IS_PROFILING = "_is_profiler_enabled"  # in torch.autograd.profiler
private_name("torch.autograd.profiler", IS_PROFILING)

# `clip_grad_norm_` looks this up at each call, under whatever name it was imported.
SCALING_OF_CLIP_GRAD_NORM = torch.nn.utils.clip_grad, "_clip_grads_with_norm_"
UNFLATTEN_FUNCTION = "_unflatten_optim_state_dict"  # of torch.distributed.checkpoint
# These read an optimizer's groups to build another in its place. DeepSpeed's does so for Adagrad.
DEEPSPEED_REPLACER = "initialize_optimizer_states"
ACCELERATE_REPLACER = "map_pytorch_optim_to_deepspeed"
FSDP1_SAVERS = (
    "torch.distributed.fsdp.fully_sharded_data_parallel",
    "torch.distributed.checkpoint.state_dict",
)
get_frame = sys._getframe
FABRIC_WRAPPER = "_FabricOptimizer"
_FSDP1_MARKS = frozenset({"_fsdp_flattened", "_is_flat_param"})


def fused_operator(name: str) -> Any:
    """Return the fused operator of "sgd", "adam", "adamw" or "adagrad"."""
    return private_name("torch", f"_fused_{name}_")


def has_kernel(name: str, device: torch.device) -> bool:
    """Whether a device has that operator itself. Some would copy everything to the CPU."""
    key = private_name("torch", "_C._dispatch_key_for_device")(device.type)
    has_own = private_name("torch", "_C._dispatch_has_kernel_for_dispatch_key")
    return bool(has_own(f"aten::_fused_{name}_", key))


def hooks(optimizer: torch.optim.Optimizer, event: str) -> Iterable[Callable[..., Any]]:
    """Return the hooks of an event such as "state_dict_pre"."""
    return list(private_attribute(torch, optimizer, f"_optimizer_{event}_hooks").values())


def has_step_pre_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(hooks(optimizer, "step_pre") or _GLOBAL_PRE_HOOKS)


def dispatch_keys_place() -> tuple[int, int] | None:
    """Return the word of a tensor that points to its TensorImpl, and that one's dispatch keys.

    The keys alone show a pending negation or conjugation, which DLPack leaves out. `is_neg` would
    release the GIL for each tensor.
    """
    keys_of = private_name("torch", "_C._dispatch_keys")
    plain = torch.from_numpy(np.ones(1, np.complex64))
    probes = [(x, x._cdata, keys_of(x).raw_repr()) for x in (plain, plain.conj())]
    inner = range(torch.Tensor.__basicsize__ // 8)
    pointers = (at for at in inner if all(read_word(id(x), at) == impl for x, impl, _ in probes))
    places = (at for at in range(32) if all(read_word(x, at) == keys for _, x, keys in probes))
    pointer, place = next(pointers, None), next(places, None)
    return None if pointer is None or place is None else (pointer, place)


def unhooked_step(cls: type[torch.optim.Optimizer]) -> Callable[..., Any]:
    """Return a class's `step` without the hooks, which torch adds with the first instance."""
    step: Any = cls.step
    return step.__wrapped__ if hasattr(step, "hooked") else step  # type: ignore[no-any-return]


def register_like_dict(cls: type, plain: Callable[[Any], Any]) -> None:
    """Have torch's `tree_map` look into a subclass of `dict`. `plain` builds its result."""
    pytree = private_name("torch", "utils._pytree")
    pytree.register_pytree_node(
        cls,
        lambda node: (list(node.values()), list(node)),
        lambda values, keys: plain(zip(keys, values, strict=True)),
        flatten_with_keys_fn=lambda node: (
            [(pytree.MappingKey(key), value) for key, value in node.items()],
            list(node),
        ),
    )


def own_parameters(module: torch.nn.Module) -> dict[str, torch.Tensor | None]:
    return dict(private_attribute(torch, module, "_parameters"))


def saved_buffers(module: torch.nn.Module) -> dict[str, torch.Tensor | None]:
    unsaved: Collection[str] = private_attribute(torch, module, "_non_persistent_buffers_set")
    buffers = private_attribute(torch, module, "_buffers")
    return {k: v for k, v in buffers.items() if k not in unsaved}


def children(module: torch.nn.Module) -> Mapping[str, torch.nn.Module | None]:
    """Unlike `named_children`, this gives a shared module under each of its names."""
    return dict(private_attribute(torch, module, "_modules"))


def local_tensor(tensor: Any) -> Any:
    """Return a DTensor's shard itself. For a parameter, `to_local` makes a new view each time."""
    return private_attribute(torch, tensor, "_local_tensor")


def is_flattened(param: torch.Tensor) -> bool:
    """Whether a parameter is a piece of FSDP1's flat buffer."""
    return not _FSDP1_MARKS.isdisjoint(vars(param))


def fsdp1_handle_class() -> Any:
    """Return the class that manages one of FSDP1's flat buffers."""
    return private_name("torch.distributed.fsdp._flat_param", "FlatParamHandle")


class Fsdp1Buffer(NamedTuple):
    """The length of a rank's shard, and each parameter's name, shape, start and original."""

    length: int
    params: list[tuple[str, tuple[int, ...], int, torch.Tensor | None]]


def fsdp1_buffer(handle: Any) -> Fsdp1Buffer | None:
    """Return None unless a handle has flattened plain tensors, each in row-major order."""
    flat = handle.flat_param

    def read(name: str) -> Any:
        return private_attribute(torch, flat, name)

    if any(read("_param_extensions")) or not all(read("_contiguities")):
        return None
    offsets = itertools.accumulate(read("_numels_with_padding"), initial=0)
    starts = [at for at, pads in zip(offsets, read("_is_padding_mask"), strict=False) if not pads]
    originals = read("_params") or [None] * len(starts)
    params = zip(read("_fqns"), map(tuple, read("_shapes")), starts, originals, strict=True)
    return Fsdp1Buffer(read("_sharded_size").numel(), list(params))


def inner_schedulers(scheduler: Any) -> Any:
    """Return the parts of a sequence or a chain. Its state dict has them under this name too."""
    return getattr(scheduler, "_schedulers", ())


def pipeline_stage_class() -> Any:
    """Return the base class of torch's pipeline stages, or None if they were never imported."""
    library = sys.modules.get("torch.distributed.pipelining.stage")
    return private_attribute(torch, library, "_PipelineStageBase") if library else None


def is_compiled(module: torch.nn.Module) -> bool:
    """Whether a module is what `torch.compile` returned, or its own `compile` was called."""
    in_place = private_attribute(torch, module, "_compiled_call_impl")
    return in_place is not None or "_orig_mod" in children(module)
