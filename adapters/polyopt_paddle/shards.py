"""Step the part of a divided model that this rank holds, or refuse before anything is written.

An elementwise rule with float32 state and without `max_grad_norm` adds no collective. Otherwise:

- Under sharding V1, stage 2 and pipelines, a rank holds some tensors whole. All-reduces add up the
  gradient norm and shared state, in which a weight that stages share counts once.
- Under tensor parallelism, it holds slices along `split_axis`. A rule's sums over a tensor take
  all-reduces too. For matrix products, one rank gathers each tensor and sends the pieces back.
- Under sharding V2 and stage 3, it holds flat ranges, and more rules go through one rank.

Compact state and stochastic rounding give the bits of one process. For that, V2 and stage 3 gather
a Linear's weight and state at every step. `"transposed": False` in its group avoids this wherever
the ranges begin at multiples of 64 elements, as V2's do. The random bits differ from those of one
process under a pipeline or a `process_group`, and where V2 or stage 3 cuts the slices of tensor
parallelism. A weight that stages share gets the same bits on each.
"""

import itertools
import zlib
from collections.abc import Sequence
from typing import Any

import paddle

from polyopt.adapter import (
    Array,
    ModelPart,
    ParamGroup,
    ParamState,
    Partition,
    Work,
    calling_objects,
    has_two_sets_of_weights,
    instances_of,
    needs_pieces,
)
from polyopt_paddle import private
from polyopt_paddle.backend import BACKEND
from polyopt_paddle.engines import CLIPPING, V1, V2, Engine, Stage2, Stage3, Unknown
from polyopt_paddle.groups import Groups
from polyopt_paddle.layout import Layout, Place, is_sliced
from polyopt_paddle.pieces import FlatSlices
from polyopt_paddle.slices import Slices

_REBUILD = "Build the optimizer anew, wrap it, and load its state_dict."
_STATIC = ModelPart(
    "in a static graph each rank knows only its own part of the model",
    False,
    CLIPPING,
    "Train in dynamic mode, or use a rule such as AdamW, which updates each element by itself.",
)


def _unfollowed(whole_tensors: bool) -> Engine:
    held = "only some of the parameters" if whole_tensors else "flat pieces of parameters"
    cause = f"a wrapper that is unknown, or that a copy has lost, gives each rank {held}"
    return Unknown(ModelPart(cause, whole_tensors, CLIPPING, _REBUILD))


def _wraps(wrapper: Any, optimizer: Any) -> bool:
    """Whether a wrapper of stage 2 has this optimizer, perhaps inside another wrapper."""
    inner = private.stage_2_optimizer.get(wrapper)
    return inner is optimizer or private.inner_optimizer.get(inner) is optimizer


class Shards:
    """What one optimizer has learned of how its model is divided.

    Attributes:
        process_group: The ranks whose parameters together are the model, if the user has said so.
        engine: The sharding around the optimizer.
        buffers: The ids of the tensor fusion's buffers, if their parameters are stepped instead.
        marks: What a copy must remember: whether a wrapper has replaced the list of parameters,
            and whether with other tensors.
    """

    def __init__(self, groups: Groups) -> None:
        self._groups, self._stepper = groups, groups.stepper
        self.process_group: Any = None
        self.engine = Engine()
        self.buffers: set[int] = set()
        self.marks = False, False
        self._flat = FlatSlices(groups.stepper)
        self._layout: Layout | None = None
        self._found_for: object = None  # what the layout depends on
        self._placed: object = None  # the case for which the parameters were last placed
        self._checked: object = None  # and that in which a step was last allowed
        self._has_flat = False

    # Learning of the engine

    def _follow(self, engine: Engine) -> None:
        self.engine, self._found_for = engine, None

        def whole(param: Array) -> Array:
            original = engine.original(param)
            return param if is_sliced(original) else original

        self._groups.unflattened = whole if isinstance(engine, V2 | Stage3) else None

    def reassign(self, listed: list[Array], wants_buffers: bool) -> list[Array]:
        """Note that the optimizer is being given a plain list, and return the tensors to step."""
        is_new = not set(map(id, listed)) <= set(map(id, self._groups.params))
        self.marks, self._placed = (True, self.marks[1] or is_new), None
        if self._groups.slices:  # A forward pass takes away even the names of these slices.
            return list(map(self._groups.slices.whole, listed))
        for _, wrapper in calling_objects({private.SHARDING_MODULE})[:1]:
            if private.slices_by_name.get(wrapper) is not None:
                self._follow(V2(wrapper))
                return listed
            self._follow(engine := V1(wrapper, wants_buffers))
            if is_new and not engine.is_fused:
                self.buffers = set(map(id, listed))
                return engine.own
        return listed

    def follow_stage_3(self, wrapper: Any) -> None:
        """It has the optimizer step all of the model, whatever that was built over."""
        self._groups.slices = Slices(wrapper.parameters())
        self._follow(Stage3.of(wrapper))

    def look_for_stage_2(self, everywhere: bool = False) -> None:
        """Its wrapper leaves no mark on the optimizer. Looking `everywhere` is slow."""
        if self.engine.wrapper is not None or not paddle.distributed.is_initialized():
            return
        found = [each for _, each in calling_objects({private.STAGE_2_MODULE})]
        if everywhere and not found:
            found = [x for x in instances_of(private.STAGE_2) if _wraps(x, self._groups.optimizer)]
        if found:
            self._follow(Stage2.of(found[0]))

    def _known_engine(self) -> Engine:
        if self.engine.wrapper is not None:
            return self.engine
        topology, (reassigned, new_tensors) = private.hybrid_topology(), self.marks
        if self._groups.slices:
            return _unfollowed(whole_tensors=False)
        if reassigned and topology and topology.get_sharding_parallel_world_size() > 1:
            return _unfollowed(not new_tensors)
        return self.engine

    def _current_layout(self) -> Layout:
        engine, listed = self._known_engine(), self._groups.params
        found_for = (
            list(map(id, engine.model_parameters(listed))),
            engine.obstacle,
            private.hybrid_topology(),
        )
        if not (self._layout and self._layout.is_complete and found_for == self._found_for):
            self._layout, self._found_for = Layout(engine, listed, self.process_group), found_for
        return self._layout

    def ranges_of(self, param: Array) -> Partition | None:
        """Return the pieces of a parameter, if this tensor is a flat slice of it."""
        is_slice = self.engine.original(param) is not param
        return self._layout.place(param).share.ranges if self._layout and is_slice else None

    # Placing the parameters

    def place(self, groups: Sequence[ParamGroup]) -> None:
        """Say on each parameter's state how it is divided. The groups must be the present ones."""
        if not paddle.distributed.is_initialized() or paddle.distributed.get_world_size() == 1:
            return
        self.look_for_stage_2()
        stepper = self._stepper
        case = self._groups.version, stepper.precision, self.engine, private.hybrid_topology()
        # Until the first step, the model may still be cast.
        if case == self._placed and stepper.engines and self._layout and self._layout.is_complete:
            return
        layout, self._groups.elsewhere = self._current_layout(), set()
        for group in groups:
            for state in group.parameters:
                self._place(group, state, layout.place(state.param))
        pieces = [x.partition for x in itertools.chain(*self._groups.states) if x.partition]
        self._has_flat = any(each.is_flat for each in pieces)
        self._placed, self._checked = case, None

    def _place(self, group: ParamGroup, state: ParamState, place: Place) -> None:
        partition, stream = place.partition, state.stream
        if partition and partition.is_flat and self.engine.original(state.param) is state.param:
            partition = None  # Stage 3 has gathered it.
        if partition and not (state.transposed or group.preprocessing.centralize):
            dtype = BACKEND.spec(state.param).dtype
            partition = partition if needs_pieces(group.rule, state.precision, dtype) else None
        if place.tie and state.precision.is_random:  # The copies must be rounded alike.
            stream = state.precision.stream(zlib.crc32(place.tie.encode()))
        if (partition, place.peers, stream) != (state.partition, state.peers, state.stream):
            state.partition, state.peers, state.stream = partition, place.peers, stream
            state.sharding = None
            self._stepper.invalidate_plan()
        if not place.share.is_held:
            self._groups.elsewhere.add(state)

    def prepare_step(self, groups: Sequence[ParamGroup]) -> None:
        """Tell the stepper of the other ranks, or raise if a step would be wrong."""
        self.place(groups)
        layout, stepper = self._layout, self._stepper
        norms = stepper.max_grad_norm, stepper.track_update_norm
        if layout is None or self._checked == norms:
            return
        rules = [self._groups.rule(number) for number in range(len(self._groups.states))]
        # A rank that holds no parameter must refuse with the others.
        if layout.against_sums:
            layout.against_sums.check_norms(stepper)
        if obstacle := self._known_engine().obstacle:
            for rule, states in zip(rules, self._groups.states, strict=True):
                obstacle.check_rule(rule, states[0].name if states else "")
        for group in groups:
            places = ((layout.place(x.param), x.name) for x in reversed(group.parameters))
            names = {
                part: name for x, name in places for part in (x.against_pieces, x.against_sums)
            }
            for part, name in names.items():
                if part:
                    part.check_rule(group.rule, name)
        is_divided = bool(layout.grids or layout.stages)
        if is_divided or layout.against_sums:
            self._check_own_clips()
        sums = stepper.takes_norm or any(rule.init_shared() for rule in rules)
        stepper.ranks = layout.ranks if self._groups.has_pieces or (sums and is_divided) else None
        self._checked = norms

    def check_program(self, groups: Sequence[ParamGroup]) -> None:
        """Raise if a static program would take a sum over this rank's part for the whole."""
        if paddle.distributed.get_world_size() == 1:
            return
        topology = private.hybrid_topology()
        is_pipeline = topology and topology.get_pipe_parallel_world_size() > 1
        for group in groups:
            for state in group.parameters:
                sliced = is_sliced(state.param)
                if sliced or is_pipeline or getattr(state.param, "no_sync", False):
                    part = _STATIC._replace(whole_tensors=not sliced)
                    part.check_norms(self._stepper)
                    part.check_rule(group.rule, state.name)
                    self._check_own_clips()

    def _check_own_clips(self) -> None:
        """Paddle extends a `grad_clip` over the ranks only if that is in the native place."""
        if any(isinstance(x, paddle.nn.ClipGradByGlobalNorm) for x in self._groups.hidden_clips()):
            raise RuntimeError(
                "A group's own ClipGradByGlobalNorm needs the group's whole gradient, but each "
                f"rank has only a part of the model. {CLIPPING} Nothing was updated."
            )

    # Stepping

    def step(self, work: Work) -> None:
        """Take a step that needs other ranks."""
        # Every rank must join the sums for shared state, in one order, if only with nothing.
        groups = self._groups
        if not all(groups.states):
            pairs = zip(groups.declared_rules(), groups.states, strict=True)
            idle: Work = [
                (ParamGroup(x, []), []) for x, own in pairs if x.init_shared() and not own
            ]
            work = [*work, *idle]
        work = sorted(work, key=lambda x: x[0].rule.name if x[0].rule.init_shared() else "")
        if not self._has_flat:
            self._stepper.step(work)
            return
        with BACKEND.stepping(), self._flat.unpadded(work) as local:
            self._stepper.step(local)
        if groups.slices:  # Stage 3 is about to free the slices.
            self._flat.forget()

    def switch(self, groups: Sequence[ParamGroup], evaluating: bool) -> None:
        """Put the weights for evaluation, or for training, into the model on every rank."""
        rules = self._groups.declared_rules()
        changes = evaluating != self._stepper.evaluating and any(
            map(has_two_sets_of_weights, rules)
        )
        if not (changes and paddle.in_dynamic_mode()):
            self._stepper.switch(groups, evaluating)
            return
        if self._groups.slices:
            self._groups.slices.check_present()
        self.look_for_stage_2(everywhere=True)
        self.prepare_step(groups)
        work = [(x, [each.param if each.step else None for each in x.parameters]) for x in groups]
        with BACKEND.stepping():
            with self._flat.unpadded(work) as local:
                self._stepper.switch([group for group, _ in local], evaluating)
            self.engine.synchronize()
        if self._groups.slices:
            self._flat.forget()
