"""Find out how the model is divided among processes, without any collective.

Sharding, tensor parallelism and a pipeline may all be in use at once.
"""

from typing import Any, NamedTuple

import paddle

from polyopt.adapter import Array, Grid, ModelPart, Partition, Ranks, instances_of
from polyopt_paddle import private
from polyopt_paddle.backend import has_views
from polyopt_paddle.engines import CLIPPING, ELEMENTWISE, Engine, Share
from polyopt_paddle.peers import UNCOUNTED, GroupPeers, grid_of

_EXPERTS = ModelPart(
    "expert parallelism (no_sync) gives each rank only some of the parameters",
    True,
    CLIPPING,
    "Use a rule without shared state, such as AdamW.",
)
_FUSED_TIES = ModelPart(
    "tensor_fusion hides the weights that pipeline stages share in flat buffers", True, CLIPPING
)
_UNPLACED = ModelPart(
    "sharding V2 has not yet made its buffers",
    False,
    CLIPPING,
    "Turn off the pipeline's sharding_comm_overlap, or have it register its hooks first.",
)
_NO_GROUP = ModelPart(
    "a parameter is marked is_distributed, and fleet has no group for tensor parallelism",
    False,
    CLIPPING,
    f"Set mp_degree in the strategy's hybrid_configs, or {ELEMENTWISE}",
)
_NO_AXIS = ModelPart(
    "tensor parallelism gives each rank a slice, along an axis that it does not state",
    False,
    CLIPPING,
    f"Set the parameter's split_axis, as fleet's own layers do, or {ELEMENTWISE}",
)
_NO_VIEWS = ModelPart(
    "each rank has only a piece, and without strided kernels Paddle cannot join the pieces",
    False,
    CLIPPING,
    f"Set FLAGS_use_stride_kernel if the device has such kernels, or {ELEMENTWISE}",
)


class Place(NamedTuple):
    """How one of the model's tensors is divided.

    Attributes:
        share: What sharding does to it.
        grid: The ranks over which its part of a sum over the model is added.
        partition: Its pieces, if there are any and they are known.
        tie: A name on which the pipeline stages that share it agree.
        is_copy: Whether an earlier stage shares it.
        against_sums: Why it cannot take part in a sum over the model.
        against_pieces: Why its pieces cannot be stepped as one tensor.
    """

    share: Share
    grid: Grid = ()
    partition: Partition | None = None
    tie: str | None = None
    is_copy: bool = False
    against_sums: ModelPart | None = None
    against_pieces: ModelPart | None = None

    @property
    def peers(self) -> Grid:
        return self.grid if self.share.is_held and not self.is_copy else UNCOUNTED


def _ties() -> dict[int, tuple[str, bool]]:
    """Return the `tie` and `is_copy` of weights by id. Paddle 3.3 fails to mark them."""
    found = {}
    for pipeline in instances_of(paddle.distributed.fleet.meta_parallel.PipelineLayer):
        names = {id(layer): name for name, layer in getattr(pipeline, "shared_layers", {}).items()}
        for each in getattr(pipeline, "shared_comm", {}).values():
            layer, attributes = each["layer"], each["weight_attr"]
            is_copy = paddle.distributed.get_rank() != min(each["ranks"])
            for attribute in [attributes] if isinstance(attributes, str) else attributes:
                found[id(getattr(layer, attribute))] = f"{names[id(layer)]}.{attribute}", is_copy
    return found


def _slicing_groups() -> dict[int, Any]:
    """Return the group of each tensor of fleet's parallel layers, which may have their own."""
    layers = (layer for cls in private.PARALLEL_LAYERS for layer in instances_of(cls))
    return {id(x): layer.model_parallel_group for layer in layers for x in layer.parameters()}


class Layout:
    """The places of an optimizer's parameters.

    Attributes:
        grids: Those over which sums are added, in an order on which their ranks agree.
        stages: The groups whose other ranks hold other parameters.
        against_sums: Why a sum over the model cannot be taken.
    """

    def __init__(self, engine: Engine, listed: list[Array], process_group: Any) -> None:
        self._engine, self._topology = engine, private.hybrid_topology()
        params, topology = engine.model_parameters(listed), self._topology
        is_pipeline = topology is not None and topology.get_pipe_parallel_world_size() > 1
        self._ties = _ties() if is_pipeline else {}
        self._groups = _slicing_groups() if any(map(is_sliced, params)) else {}
        self._places = {id(param): self._find(param) for param in params}
        self._kept = list(params)  # so that no other tensor can take the id of one

        places = self._places.values()
        self.is_complete = all(each.against_sums is not _UNPLACED for each in places)
        self.grids = tuple(dict.fromkeys(each.grid for each in places if each.grid))
        self.stages = grid_of(topology.get_pipe_parallel_group()) if is_pipeline else ()
        if process_group is not None and self._holds_others(process_group):
            self.stages += grid_of(process_group)
        obstacles = (each.against_sums for each in places if each.against_sums)
        self.against_sums = next(obstacles, engine.obstacle)
        if engine.is_fused and any(each.tie for each in places):
            self.against_sums = _FUSED_TIES
        self._like = paddle.zeros([1])

    @property
    def ranks(self) -> Ranks:
        return Ranks(self._like, self.grids, self.stages)

    def place(self, param: Array) -> Place:
        """Describe the model's tensor for which one of the optimizer's stands."""
        param = self._engine.original(param)
        if id(param) not in self._places:  # It is a buffer of tensor fusion.
            self._places[id(param)] = self._find(param)
            self._kept.append(param)
        return self._places[id(param)]

    def _holds_others(self, group: Any) -> bool:
        """Whether a given group goes beyond the ranks that are known to divide these parameters."""
        known = [
            x for grid in (*self.grids, self.stages) for x in grid if isinstance(x, GroupPeers)
        ]
        ranks, sharing = set(group.ranks), {rank for x in known for rank in x.group.ranks}
        if ranks <= sharing:
            return False
        if len(ranks & sharing) > 1:
            raise ValueError(
                f"process_group must have one rank for each part of the model, but among its ranks "
                f"{sorted(ranks)}, fleet already divides it over {sorted(ranks & sharing)}. Leave "
                "those out. Nothing was updated."
            )
        return True

    def _find(self, param: Array) -> Place:
        if obstacle := self._engine.obstacle:
            return Place(Share(), against_sums=obstacle, against_pieces=obstacle)
        if (share := self._engine.share(param)) is None:
            return Place(Share(), against_sums=_UNPLACED, against_pieces=_UNPLACED)
        tie, is_copy = self._ties.get(id(param), (None, private.first_of_tied.get(param) is False))
        place = Place(share, share.grid, share.ranges, tie, is_copy)
        if is_sliced(param):
            place = self._sliced(param, place)
        if getattr(param, "no_sync", False):
            place = place._replace(against_sums=_EXPERTS)
        if place.partition and not has_views():
            return place._replace(partition=None, against_pieces=_NO_VIEWS)
        return place

    def _sliced(self, param: Array, place: Place) -> Place:
        """Add what tensor parallelism does to a tensor."""
        usual = self._topology.get_model_parallel_group() if self._topology else None
        grid = grid_of(self._groups.get(id(param), usual))
        place = place._replace(grid=place.grid + grid, partition=None)
        if not grid:
            return place._replace(against_sums=_NO_GROUP, against_pieces=_NO_GROUP)
        if place.share.ranges:
            setting = self._engine.setting
            cause = f"{setting} cuts flat ranges from the slices of tensor parallelism"
            remedy = f"Use sharding V1 or stage 2 in place of {setting}, or {ELEMENTWISE}"
            return place._replace(against_pieces=ModelPart(cause, False, CLIPPING, remedy))
        if (axis := getattr(param, "split_axis", None)) is None:
            return place._replace(against_pieces=_NO_AXIS)
        shape = list(param.shape)
        shape[axis] *= grid[0].count
        return place._replace(
            partition=Partition.along_axes(tuple(shape), grid, [axis % len(shape)])
        )


def is_sliced(param: Array) -> bool:
    """Whether tensor parallelism has divided a tensor."""
    return bool(getattr(param, "is_distributed", False))
