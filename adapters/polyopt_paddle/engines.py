"""Paddle's sharding engines, each read from the wrapper that it puts around the optimizer."""

import math
from typing import Any, NamedTuple

import paddle

from polyopt.adapter import Array, Grid, ModelPart, Partition
from polyopt_paddle import private
from polyopt_paddle.peers import GroupPeers, grid_of

SLICE_PREFIX = "slice@"
CLIPPING = (
    "Give the optimizer grad_clip=paddle.nn.ClipGradByGlobalNorm(...) instead, which Paddle "
    "extends over the ranks."
)
ELEMENTWISE = "use a rule such as AdamW, which updates each element by itself."


class Share(NamedTuple):
    """What sharding gives this rank of one of the model's tensors.

    Attributes:
        grid: The ranks that between them step each of its elements once.
        is_held: Whether this rank steps any of them.
        ranges: The pieces, if the optimizer has a padded flat slice in the tensor's place.
    """

    grid: Grid = ()
    is_held: bool = True
    ranges: Partition | None = None


def _flat_share(param: Array, group: Any, start: int, length: int) -> Share:
    ranges = Partition.in_flat_buffer(tuple(param.shape), GroupPeers.of(group), start, length)
    return Share(grid_of(group), ranges.box is not None, ranges)


class Engine:
    """No sharding. The subclasses say what differs."""

    setting = ""  # what turns flat slices on, for messages
    obstacle: ModelPart | None = None  # why the engine cannot be followed at all
    is_fused = False  # whether the optimizer steps buffers of several parameters

    def __init__(self, wrapper: Any = None) -> None:
        self.wrapper = wrapper

    def model_parameters(self, listed: list[Array]) -> list[Array]:
        """Return the tensors that the optimizer was built over, given those that it has now."""
        return listed

    def original(self, param: Array) -> Array:
        """Return the model's tensor for one of the optimizer's."""
        return param

    def share(self, param: Array) -> Share | None:
        """Describe one of the model's tensors, or return None if the engine has not placed it."""
        return Share()

    def synchronize(self) -> None:
        """Bring to the other ranks the weights that were changed outside a step."""


class Unknown(Engine):
    """An engine whose layout cannot be read."""

    def __init__(self, obstacle: ModelPart, wrapper: Any = None) -> None:
        super().__init__(wrapper)
        self.obstacle = obstacle


def _offloading(stage: int, wrapper: Any) -> Unknown:
    cause = f"with offload=True, sharding stage {stage} gives the optimizer flat copies on the host"
    return Unknown(
        ModelPart(cause, False, CLIPPING, f"Pass offload=False, or {ELEMENTWISE}"), wrapper
    )


class V1(Engine):
    """Each rank steps some tensors whole. With tensor fusion they lie in a few buffers."""

    def __init__(self, wrapper: Any, wants_buffers: bool) -> None:
        super().__init__(wrapper)
        self._group = private.topology_of(wrapper).get_sharding_parallel_group()
        self.is_fused = wants_buffers and wrapper.tensor_fusion and wrapper.fuse_optimizer
        self.own: list[Array] = private.params_by_rank(wrapper)[self._group.rank]

    def model_parameters(self, listed: list[Array]) -> list[Array]:
        return list(private.unsharded_parameters(self.wrapper))

    def share(self, param: Array) -> Share:
        holder = private.rank_by_name(self.wrapper)[param.name]
        return Share(grid_of(self._group), holder == self._group.rank)

    def synchronize(self) -> None:
        # The wrapper's own method passes over the parameters that have no gradient now.
        for source, params in private.params_by_rank(self.wrapper).items():
            for param in (each for each in params if not each.stop_gradient):
                paddle.distributed.broadcast(param, self._group.ranks[source], self._group)


class V2(Engine):
    """Parameters lie padded in flat buffers, each of which is cut evenly among the ranks."""

    setting = "split_param"

    def __init__(self, wrapper: Any) -> None:
        super().__init__(wrapper)
        self._by_name = {param.name: param for param in private.parameter_list(wrapper)}
        self._buffers: dict[str, Any] = {}  # by the names of their parameters

    def model_parameters(self, listed: list[Array]) -> list[Array]:
        return list(self._by_name.values())

    def original(self, param: Array) -> Array:
        return self._by_name.get(param.name, param)

    def _find_buffers(self) -> None:
        """If a pipeline overlaps the reduction it makes the buffers, and does so later."""
        later = filter(None, map(private.buffer_reference.get, self._by_name.values()))
        buffers = private.buffers(self.wrapper) or filter(None, (each() for each in later))
        self._buffers = {param.name: buffer for buffer in buffers for param in buffer.params}

    def share(self, param: Array) -> Share | None:
        if not self._buffers:
            self._find_buffers()
        if (buffer := self._buffers.get(param.name)) is None:
            return None
        view, group = private.buffer_views(buffer)[param.name], private.buffer_group(buffer)
        start, length = int(private.view_start(view)), int(buffer.buffer_size) // group.nranks
        share = _flat_share(param, group, start, length)
        part = private.slices_by_name(self.wrapper)[param.name]
        # Paddle waits for the first step to do this, but state may be loaded before.
        if share.is_held and private.has_memory(param) and not private.has_memory(part):
            view.fill_slice_param(part)
        return share

    def synchronize(self) -> None:
        for buffer in dict.fromkeys(self._buffers.values()):
            buffer.sync_params()


class Stage2(Engine):
    """The optimizer keeps all tensors, and this rank has the gradients of some."""

    @classmethod
    def of(cls, wrapper: Any) -> Engine:
        return _offloading(2, wrapper) if wrapper.offload else cls(wrapper)

    def share(self, param: Array) -> Share:
        group, holder = private.group_of(self.wrapper), self.wrapper.param2rank.get(param.name)
        return Share() if holder is None else Share(grid_of(group), holder == group.rank)

    def synchronize(self) -> None:
        private.broadcast_parameters(self.wrapper)()


class Stage3(Engine):
    """Each large tensor is padded and cut evenly. Every rank steps all of the small ones."""

    setting = "level='p_g_os'"

    @classmethod
    def of(cls, wrapper: Any) -> Engine:
        return _offloading(3, wrapper) if private.offloads(wrapper) else cls(wrapper)

    def __init__(self, wrapper: Any) -> None:
        super().__init__(wrapper)
        self._by_slice = {SLICE_PREFIX + param.name: param for param in wrapper.parameters()}

    def model_parameters(self, listed: list[Array]) -> list[Array]:
        return list(self._by_slice.values())

    def original(self, param: Array) -> Array:
        return self._by_slice.get(param.name, param)

    def share(self, param: Array) -> Share:
        group, size = (
            private.group_of(self.wrapper),
            private.padded_sizes(self.wrapper).get(param.name),
        )
        if size is None or not math.prod(param.shape):
            return Share()
        return _flat_share(param, group, 0, size // group.nranks)
