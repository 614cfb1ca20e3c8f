"""Decide how a parameter that is divided among processes is stepped, and where its state lies.

There are three ways, and every process comes to the same one without asking the others.

- "local": each process steps its own piece, since no element depends on another.
- "sums": kernels step the pieces, with an all-reduce after each reduction (executors/shards.py).
- "owner": one process gathers the pieces and steps the whole (owners.py). That suits any rule.

Lamb takes one all-reduce a step and Adafactor three, each for all tensors together. A mesh that
divides in two ways takes its collectives along each. Besides matrix products, an owner steps
whatever the other ways cannot: int8 blocks that lie across two pieces, row statistics of a flat
range, and sums on a device without our kernels.
"""

import math
from collections.abc import Callable, Collection
from typing import Literal, NamedTuple

from polyopt.compiler.ir import NotFusableError
from polyopt.compiler.traits import has_elementwise_init, has_elementwise_terms, state_axes, traits
from polyopt.model.arrays import Shape, Spec
from polyopt.model.groups import ParamGroup, Work
from polyopt.model.layout import state_layout, without_lr
from polyopt.model.partition import Partition, Sharding
from polyopt.model.quantize import BLOCK, BLOCK_BYTES, CODES, coded_shape, has_whole_rows
from polyopt.model.shared_state import term_names
from polyopt.model.state import ParamState
from polyopt.rule import Array, Rule, structure
from polyopt.runtime.plan import Plan
from polyopt.runtime.state import check_state_keys, trainable_spec, whole_state_specs


class DividedArray(NamedTuple):
    """How one of a divided parameter's state arrays is stored."""

    partition: Partition
    local: Spec


class Division(NamedTuple):
    """The way in which a parameter is stepped, and the state that it is to have."""

    way: Literal["local", "sums", "owner"]
    arrays: dict[str, DividedArray]
    scalars: tuple[str, ...]
    cost: int  # the work of its owner


def partition_of(state: ParamState) -> Partition:
    assert state.partition
    return state.partition


def _seen(state: ParamState) -> Partition | None:
    """Return the pieces as the rule sees them. A transposed flat range is no simple piece."""
    partition = partition_of(state)
    if not state.transposed:
        return partition
    return None if partition.is_flat else partition.transposed()


def _traced_shape(whole: Shape, cut: Collection[int | None]) -> Shape:
    return tuple(max(length, 2) if axis in cut else length for axis, length in enumerate(whole))


def followed_axes(
    rule: Rule, whole: Spec, cut: Collection[int | None]
) -> dict[str, tuple[int | None, ...]] | None:
    """Return the parameter's axis that each axis of each state array follows, or None for none.

    The result is None if kernels cannot step slices along the axes `cut`.
    """
    traced = Spec(_traced_shape(whole.shape, cut), whole.dtype)
    try:
        axes = state_axes(rule, traced)
    except NotFusableError:
        return None
    shapes = {key: tuple(1 if at is None else whole.shape[at] for at in axes[key]) for key in axes}
    expected = {key: spec.shape for key, spec in state_layout(rule, whole).arrays.items()}
    if 0 in whole.shape or shapes != expected:
        return None
    # The rule may read a shape whose sliced axis is too short to divide.
    return None if traced != whole and traits(rule, traced).reads_shape else axes


def _own_blocks(state: ParamState) -> Partition | None:
    """Return the int8 blocks of each piece, if no block lies across two pieces."""
    if (seen := _seen(state)) is None:
        return None
    shape, size = coded_shape(seen.shape), math.prod(seen.shape)
    if (ranges := seen.ranges()) is not None:
        ends = {end for each in ranges.values() if each for end in (each.start, each.stop)}
        if any(end % BLOCK for end in ends - {size}):
            return None
        blocks = [(each.start // BLOCK, -(-each.stop // BLOCK)) for each in ranges.values()]
        return seen.of_ranges(shape, (range(a * BLOCK_BYTES, b * BLOCK_BYTES) for a, b in blocks))
    inner, boxes = math.prod(seen.shape[2:]), {}
    for place, (rows, columns, *others) in seen.boxes.items():
        start, stop = columns.start * inner, columns.stop * inner
        if start % BLOCK or stop % BLOCK or tuple(map(len, others)) != seen.shape[2:]:
            return None
        boxes[place] = rows, range(start // BLOCK, stop // BLOCK), range(BLOCK_BYTES)
    return Partition(shape, seen.grid, boxes, seen.axes) if has_whole_rows(seen.shape) else None


def divide_array(rule: Rule, state: ParamState, key: str, whole: Spec) -> DividedArray:
    """Return where a state array lies: with its elements if it can, and else spread evenly."""
    partition, seen = partition_of(state), _seen(state)
    if key in state.state_partitions:
        found = state.state_partitions[key]
    elif len(partition.boxes) == 1:
        found = partition.repeated(whole.shape)
    elif whole.dtype in CODES and (blocks := _own_blocks(state)):
        own = state.seen(Spec(partition.local_shape, whole.dtype))
        return DividedArray(blocks, Spec(coded_shape(own.shape), whole.dtype))
    elif whole.dtype in CODES:
        found = partition.spread(whole.shape)
    elif whole.shape == partition.shape:
        found = partition
    elif (
        seen and seen.axes and (axes := followed_axes(rule, Spec(seen.shape, "float32"), seen.axes))
    ):
        found = seen.following(axes[key])
    else:
        found = partition.spread(whole.shape)
    return DividedArray(found, Spec(found.local_shape, whole.dtype))


def _sharding(rule: Rule, state: ParamState, whole: Spec) -> Sharding | None:
    """Return None unless an all-reduce after each reduction gives the result of the whole."""
    partition = partition_of(state)
    cut: tuple[int | None, ...] = ()
    if partition.is_flat:
        # A process that holds no piece has no step count, and could not join the collectives.
        everyone = len(partition.boxes) == math.prod(peers.count for peers in partition.grid)
        if state.transposed or not everyone or traits(rule, whole).keeps_axes:
            return None
        cuts = [frozenset(range(len(whole.shape)))]
    else:
        cut = (partition.transposed() if state.transposed else partition).axes or ()
        cuts = [frozenset() if axis is None else frozenset({axis}) for axis in cut]
    traced = _traced_shape(whole.shape, cut)
    # Where an axis of length 1 is cut, its shape does not tell a row's statistics from the rest.
    is_unclear = traced != whole.shape and traits(rule, Spec(traced, whole.dtype)).keeps_axes
    if (is_unclear and not state.state_partitions) or followed_axes(rule, whole, cut) is None:
        return None
    return Sharding(whole.shape, traced, tuple(cuts), partition.grid)


def _pieces_suffice(
    group: ParamGroup, state: ParamState, whole: Spec, arrays: dict[str, DividedArray]
) -> bool:
    """Whether all but the rule's own update can be done piece by piece."""
    rule, blocks = without_lr(group.rule), _own_blocks(state)
    coded = [each.partition for each in arrays.values() if each.local.dtype in CODES]
    if not all(blocks and blocks.has_same_pieces(each) for each in coded):
        return False
    if group.preprocessing.centralize or (state.precision.is_random and _seen(state) is None):
        return False
    if not rule.init_shared():
        return True
    traced = Spec(_traced_shape(whole.shape, range(len(whole.shape))), whole.dtype)
    return has_elementwise_terms(rule, traced, term_names(rule, len(whole.shape)))


class Divisions:
    """The divisions of one optimizer's parameters, each kept while its rule's structure stays."""

    def __init__(
        self, plan: Plan, fuses_on: Callable[[Array], bool], state_follows_param: bool
    ) -> None:
        self._plan, self._backend = plan, plan.backend
        self._fuses_on, self._follows_param = fuses_on, state_follows_param
        self._known: dict[ParamState, tuple[object, Division]] = {}

    def __getitem__(self, state: ParamState) -> Division:
        return self._known[state][1]

    def has_its_arrays(self, state: ParamState) -> bool:
        """Whether a parameter has all the state that it is to have, in the right types."""
        spec, held = self._backend.spec, state.arrays
        return state.started and all(
            key in held and spec(held[key]).dtype == wanted.local.dtype
            for key, wanted in self[state].arrays.items()
        )

    def sort(self, work: Work) -> tuple[Work, Work]:
        """Return the work that this process does on its own pieces, and that of the owners.

        A rule that cannot step a parameter raises here, in every process alike.
        """
        local, owned = [], []
        for group, given in work:
            kind, grads = (structure(group.rule), group.preprocessing), list(given)
            states, taken = [], []
            for at, state in enumerate(group.parameters):
                # Only the holders of a flat range know whether it has a gradient.
                counts = state.partition and (grads[at] is not None or state.partition.is_flat)
                if counts and self._goes_to_owner(group, state, kind):
                    states.append(state)
                    taken.append(grads[at])
                    grads[at] = None
            local.append((group, grads))
            if states:
                owned.append((group.like(group.rule, states), taken))
        return local, owned

    def _goes_to_owner(self, group: ParamGroup, state: ParamState, kind: object) -> bool:
        known = self._known.get(state)
        if known is None or known[0] != (kind, state.precision):
            sharding = state.sharding
            known = self._known[state] = (kind, state.precision), self._divide(group, state)
            self._plan.revision += state.sharding != sharding
        way = known[1].way
        # Only an owner can start or convert state that may depend on the whole tensor.
        return way == "owner" or (way == "sums" and not self.has_its_arrays(state))

    def _divide(self, group: ParamGroup, state: ParamState) -> Division:
        backend, rule, partition = self._backend, group.rule, partition_of(state)
        stored = Spec(partition.shape, trainable_spec(backend, state).dtype)
        whole = state.seen(stored)
        layout, found = state_layout(rule, whole), traits(rule, whole)
        if state.started and (state.arrays or state.scalars):
            check_state_keys(state, rule, layout)
        specs = whole_state_specs(rule, state, stored, self._follows_param)
        for key in specs.keys() & state.state_partitions.keys():  # The adapter has made these.
            specs[key] = specs[key]._replace(dtype=backend.spec(state.arrays[key]).dtype)
        arrays = {key: divide_array(rule, state, key, spec) for key, spec in specs.items()}
        self._check_sizes(state, arrays)

        cost = math.prod(whole.shape) + found.products
        division, state.sharding = Division("local", arrays, layout.scalars, cost), None
        if len(partition.boxes) <= 1 or 0 in whole.shape:
            return division
        if _pieces_suffice(group, state, whole, arrays):
            if found.elementwise and has_elementwise_init(rule, len(whole.shape)):
                return division
            if self._fuses_on(state.param):
                state.sharding = _sharding(rule, state, whole)
        return division._replace(way="sums" if state.sharding else "owner")

    def _check_sizes(self, state: ParamState, arrays: dict[str, DividedArray]) -> None:
        """Pieces travel as bytes, so nothing else would notice one of another size."""
        for key in arrays.keys() & state.arrays.keys():
            found, expected = self._backend.spec(state.arrays[key]), arrays[key].local
            if found.dtype == expected.dtype and math.prod(found.shape) != math.prod(
                expected.shape
            ):
                raise ValueError(
                    f"This rank's piece of the state {key!r} of parameter {state.name!r} must have "
                    f"the shape {expected.shape}, but has {found.shape}. Load it on the rank that "
                    "saved it, with as many ranks as then. Nothing was updated."
                )
