"""Every name of Paddle's that is outside its documented API. No other module spells one."""

from collections.abc import Callable
from typing import Any

import paddle

from polyopt.adapter import private_name, require_version

require_version(paddle, "3.0")


def _name(path: str) -> Any:
    return private_name("paddle", path)


class Attribute:
    """A private attribute of Paddle's objects, which cannot be checked before there is one."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self, owner: Any) -> Any:
        try:
            return getattr(owner, self.name)
        except AttributeError:
            kinds = [cls for cls in type(owner).__mro__ if cls.__module__.startswith("paddle.")]
            if not kinds:
                raise
        return private_name(kinds[0].__module__, f"{kinds[0].__name__}.{self.name}")  # It raises.

    def get(self, owner: Any, default: Any = None) -> Any:
        """Read an attribute that only some classes have."""
        return getattr(owner, self.name, default)

    def set(self, owner: Any, value: Any) -> None:
        setattr(owner, self.name, value)


# Tensors
TENSOR: Any = paddle.Tensor
is_simulating = _name("base.dygraph.base.in_sot_simulation_mode")  # as to_static follows code
STATIC_FUNCTION = _name("jit.dy2static.program_translator.StaticFunction")
VALUE = _name("pir.Value")
PARAMETER = _name("base.framework.EagerParamBase")
all_grads = _name("base.core.eager.get_all_grads")
has_memory = _name("Tensor._is_initialized")
after_accumulation = _name("Tensor._register_backward_hook")
mark_written = _name("Tensor._bump_inplace_version")
row_values = _name("Tensor._get_tensor_from_selected_rows")
squared_norm = _name("_C_ops.squared_l2_norm")
merge_rows = _name("nn.clip.merge_selected_rows")
slice_view = _name("Tensor._slice")
share_memory = _name("Tensor._share_buffer_to")
set_shape = _name("base.core.DenseTensor._set_dims")
shares_memory = _name("Tensor._is_shared_buffer_with")
current_place = _name("framework._current_expected_place_")
place_name = _name("Tensor._place_str").__get__
# These take a place in every version, unlike `paddle.empty` and `paddle.full`.
empty, full = _name("_C_ops.empty"), _name("_C_ops.full")
stream_base, cuda_stream = Attribute("stream_base"), Attribute("cuda_stream")

# Automatic casting
amp_state, AMP_OFF = _name("base.core._get_amp_attrs"), _name("base.core.AmpLevel.O0")
amp_level = Attribute("_amp_level")

# Layers
BATCH_NORM = _name("nn.layer.norm._BatchNormBase")
INSTANCE_NORM = _name("nn.layer.norm._InstanceNormBase")
wrapped_layer, sublayers = Attribute("_layers"), Attribute("_sub_layers")
own_parameters, own_buffers = Attribute("_parameters"), Attribute("_buffers")
pre_hooks, gives_sparse = Attribute("_forward_pre_hooks"), Attribute("_sparse")
normalized_shape = Attribute("_normalized_shape")
WEIGHT_NORM = private_name("paddle.nn.utils.weight_norm_hook", "WeightNorm")
unsaved_buffers = Attribute("_non_persistable_buffer_names_set")

# Optimizers
param_groups, parameter_list = Attribute("_param_groups"), Attribute("_parameter_list")
learning_rate, grad_clip = Attribute("_learning_rate"), Attribute("_grad_clip")
defaults, optimizer_name = Attribute("_default_dict"), Attribute("_name")
multi_precision, dtype = Attribute("_multi_precision"), Attribute("_dtype")
use_multi_tensor = Attribute("_use_multi_tensor")
decay_filter = Attribute("_apply_decay_param_fun")
lowprecision_moment = Attribute("_use_lowprecision_moment")
accumulators, waiting_state = Attribute("_accumulators"), Attribute("_accumulators_holder")
master_weights, has_state = Attribute("_master_weights"), Attribute("_already_create_accumulator")
create_accumulators = Attribute("_create_accumulators")
coefficient = Attribute("_coeff")  # of a regularizer
accumulator = _name("optimizer.Optimizer._get_accumulator_master")
get_auxiliary = _name("optimizer.Optimizer._get_auxiliary_var")
set_auxiliary = _name("optimizer.Optimizer._set_auxiliary_var")
create_lr_variable = _name("optimizer.Optimizer._create_global_learning_rate")
lr_variable = _name("optimizer.Optimizer._global_learning_rate")
# Our classes override these methods, which would go unnoticed if Paddle renamed one.
OVERRIDDEN = (
    "_add_param_group",
    "_apply_optimize",
    "_create_accumulators",
    "_create_optimization_pass",
)
for _method in OVERRIDDEN:
    _name(f"optimizer.Optimizer.{_method}")

# Sharding
GROUP = private_name("paddle.distributed.communication.group", "Group")
stepped_slice = Attribute("fw_storage")  # of a parameter under stage 3
first_of_tied = Attribute("is_firstly_shared")  # Only a weight that pipeline stages share has it.
STAGE_3_MARK = "update_slice"  # an attribute that it gives the optimizer
STAGE_2_MODULE = "paddle.distributed.fleet.meta_parallel.sharding.group_sharded_optimizer_stage2"
STAGE_2 = private_name(STAGE_2_MODULE, "GroupShardedOptimizerStage2")
SHARDING_MODULE = (  # that of V1 and V2
    "paddle.distributed.fleet.meta_optimizers.dygraph_optimizer.dygraph_sharding_optimizer"
)
inner_optimizer, stage_2_optimizer = Attribute("_inner_opt"), Attribute("_optim")
# V1
topology_of, unsharded_parameters = Attribute("_hcg"), Attribute("_origin_parameter_list")
params_by_rank, rank_by_name = Attribute("_rank2params"), Attribute("_param2rank")
# V2, its buffers, and their views of each parameter
slices_by_name, buffers = Attribute("_slice_params"), Attribute("_comm_buffer_list")
buffer_reference, buffer_group = Attribute("comm_buffer_ref"), Attribute("_comm_group")
buffer_views, view_start = Attribute("_sharding_param_grad_view"), Attribute("_index")
# Stages 2 and 3
group_of, broadcast_parameters = Attribute("_group"), Attribute("_broadcast_params")
offloads, padded_sizes = Attribute("_offload"), Attribute("_param2buffer_size")
# Tensor parallelism
_SEQUENCES = "paddle.distributed.fleet.utils.sequence_parallel_utils"
PARALLEL_LAYERS = (
    _name("distributed.fleet.meta_parallel.VocabParallelEmbedding"),
    _name("distributed.fleet.meta_parallel.ColumnParallelLinear"),
    _name("distributed.fleet.meta_parallel.RowParallelLinear"),
    private_name(_SEQUENCES, "ColumnSequenceParallelLinear"),
    private_name(_SEQUENCES, "RowSequenceParallelLinear"),
)
_topology = _name("distributed.fleet.base.topology")
_name("distributed.fleet.base.topology._HYBRID_PARALLEL_GROUP")


def hybrid_topology() -> Any:
    """Return fleet's HybridCommunicateGroup, or None."""
    return _topology._HYBRID_PARALLEL_GROUP


# Clipping
grad_for_clipping = Attribute("grad_")  # `clip_grad_norm_` reads gradients through this alone.

# Static graphs
in_pir_mode = _name("framework.in_pir_mode")
persistable_value = _name("pir.core.create_persistable_value")
Assert = private_name("paddle.static.nn.control_flow", "Assert")
set_variable = private_name("paddle.static.pir_io", "set_var")
no_eval_frame = private_name("paddle.jit.sot.utils", "no_eval_frame")


def argument_attribute(name: str) -> str:
    """Return the attribute in which most classes keep an argument of their constructor."""
    return "_n" if name == "batch_num" else f"_{name}"


def operator(name: str) -> Any:
    """Return an optimizer's operator, such as "adam", which works in place."""
    return _name(f"_C_ops.{name}_")


def break_graph_at(function: Callable[..., Any]) -> None:
    """Make `jit.to_static` end its graph where this function is called."""
    if hasattr(getattr(paddle.jit, "marker", None), "force_dynamic"):
        _name("jit.marker.force_dynamic")(function)
    else:
        private_name("paddle.jit.sot.utils.paddle_api_config", "add_break_graph_apis")([function])
