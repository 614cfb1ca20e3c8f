"""What `Optimizer` and the drop-ins share, with the cell that takes their steps.

They differ from the native classes in these small ways:

- `grad_centralization` works on the CPU too. As in MindSpore, it applies where the second axis is a
  multiple of 16.
- Every class takes sparse gradients, and half precision is computed in float32. Neither autocast
  nor `to_float` reaches into a step.
- State and master weights follow a model that is cast or reloaded.
- A drop-in's `set` refuses what its class has no argument for, and a separate learning rate for a
  group that was built without one.
- A plain tensor that is assigned to `learning_rate` or `momentum` is followed. Replacing another
  setting or a state Parameter raises, and so does `nn.LARS` around a drop-in with decay or a loss
  scale.

On a device, a step with our kernels waits to read the learning rate and the counters, since
anything may have assigned to those Parameters. A graph's operations do not wait. Without kernels, a
gradient of None or a rule that no graph takes has each tensor updated alone, and the counters read
on the host.
"""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import mindspore
import numpy as np
from mindspore import Parameter, Tensor, nn

from polyopt import FallbackWarning, Rule
from polyopt.adapter import (
    HOST,
    Array,
    Controls,
    ParamGroup,
    ParamState,
    WeightsBefore,
    as_numpy,
    listing,
)
from polyopt_mindspore import private
from polyopt_mindspore.backend import (
    BACKEND,
    compiler_shards_parameters,
    device,
    dtypes,
    may_divide_model,
    uses_device_kernels,
)
from polyopt_mindspore.first_values import FirstStep
from polyopt_mindspore.graph import (
    NAMED_GRADIENTS,
    GraphStep,
    Refusal,
    gradient_specs,
    name_gradients,
)
from polyopt_mindspore.groups import Groups, LiveGroup
from polyopt_mindspore.loader import Loader
from polyopt_mindspore.masters import fall_back_on_masters, room_for_masters
from polyopt_mindspore.program import GradientSpecs, StepProgram, graph_obstacle
from polyopt_mindspore.shards import check_divided_model, refusal
from polyopt_mindspore.state import Binding

_PRECISION_FLAGS = {"fp16", "bf16", "fp32"}
_NO_UPDATE_NORM = (
    "A compiled graph has no track_update_norm. Leave it off, or call the optimizer outside graph "
    "mode and jit; the model and its gradients can stay compiled."
)


class StepCell(nn.Cell):  # type: ignore[misc]
    """Takes an optimizer's steps, with polyopt's engines or as a graph of MindSpore's operations.

    Python calls `__call__`, while the graph compiler goes straight to `construct`. That fork is
    here and not in the optimizer, so that hooks, and a subclass's own `construct`, work as they do
    around a native class.
    """

    def __init__(self, binding: Binding) -> None:
        super().__init__(auto_prefix=False)
        groups = binding.groups
        self.groups, self.binding, self._first_step = groups, binding, FirstStep(binding)
        self._loader = Loader(binding, self._first_step.remember)
        binding.watch()
        place = {state: at for at, state in enumerate(groups.states)}
        self._gradient_places = [[place[x] for x in group.parameters] for group in groups.resolved]
        self._has_cloned_state = binding.may_be_sliced or not groups.can_skip
        self._has_graph_obstacle = False
        self._has_built_graph = False
        self._graphs: dict[GradientSpecs, GraphStep]
        self.__dict__["_graphs"] = {}  # The cell must not take them for parts of its own.

    # A step that Python calls.

    def __call__(self, gradients: Sequence[Array]) -> bool:
        stepper = self.binding.stepper
        with stepper.lock:
            self._check_gradients(gradients)
            self._initialize()
            if stepper.track_update_norm and (self.binding.sliced or may_divide_model()):
                check_divided_model(self.groups.resolved, stepper, self.binding.sliced)
            graph = self._choose_graph(gradients)
            if graph is None:
                return self._step_with_engines(gradients)
            # The graph's operations run one by one. On a device, nothing then visits the host.
            stepper.check_training()
            stepper.engines = graph.program.engines
            with BACKEND.stepping():
                states = self.groups.states
                before = WeightsBefore(BACKEND, states) if stepper.track_update_norm else None
                stepped = bool(graph.update(gradients))
                stepper.update_norm = before.distance(None) if before else None
            return stepped

    def _choose_graph(self, gradients: Sequence[Array]) -> GraphStep | None:
        """Return the graph whose operations take this step, or None if polyopt's engines do."""
        binding, stepper = self.binding, self.binding.stepper
        engine = stepper.engine_choice.engine
        if engine in ("fused", "triton") or self._has_graph_obstacle or self._must_round():
            return None
        if device() == HOST:
            if engine != "foreach" or binding.rounds:
                return None
            if mindspore.bfloat16 in dtypes([state.param for state in self.groups.states]):
                return None  # The CPU has no operation that assigns to bfloat16.
        elif uses_device_kernels(stepper, self.groups.states[0].param):
            return None
        if any(grad is None for grad in gradients):
            return None
        specs = gradient_specs(gradients)
        graph = self._graphs.get(specs)
        if graph is not None and graph.is_current():
            return graph
        self._prepare_for_graph(specs)
        if obstacle := graph_obstacle(binding):
            warnings.warn(obstacle, FallbackWarning, stacklevel=2)
            self._has_graph_obstacle = True
            return None
        return self._graph_for(specs)

    def _must_round(self) -> bool:
        """Whether the user asked for compact state or stochastic rounding, which no graph has."""
        binding = self.binding
        return binding.is_compact or (binding.rounds and not binding.stepper.chooses_rounding)

    def _check_gradients(self, gradients: Sequence[Array]) -> None:
        states = self.groups.states
        is_sequence = isinstance(gradients, tuple | list)
        if not is_sequence or len(gradients) != len(states):
            found = len(gradients) if is_sequence else f"a {type(gradients).__name__}"
            raise ValueError(
                f"Expected a tuple of {len(states)} gradients, one for each of "
                f"optimizer.parameters, but got {found}."
            )
        for state, grad in zip(states, gradients, strict=True):
            if isinstance(grad, Tensor):
                if grad.init is not None:
                    grad.init_data()
            elif grad is None and self.groups.can_skip:
                continue
            elif not isinstance(grad, private.RowTensor):
                raise TypeError(
                    f"The gradient of parameter {state.name!r} must be a Tensor, not "
                    f"{type(grad).__name__}. Pass zeros for an unused parameter; "
                    "polyopt_mindspore.Optimizer also takes None, and then skips it."
                )

    def _step_with_engines(self, gradients: Sequence[Array]) -> bool:
        binding, states, frozen = self.binding, self.groups.states, self.groups.frozen()
        grads = [None if x in frozen else grad for x, grad in zip(states, gradients, strict=True)]
        skipped = {state for state, grad in zip(states, grads, strict=True) if grad is None}
        self._follow_outside_changes()
        groups = self.groups.current(stepping=True)
        binding.follow(groups)
        if binding.sliced or may_divide_model():
            self._follow_division(groups, BACKEND.sparse(grads))
        new = [state for state in states if not state.started and state not in skipped]
        starting = self._start(groups, new, read_weights=True)
        work = [
            (group, [grads[at] for at in places])
            for group, places in zip(groups, self._gradient_places, strict=True)
        ]
        try:
            for state in starting:  # The stepper would replace their first values with its own.
                state.started = True
            binding.stepper.step(work)
        finally:
            for state in starting:
                state.started = state.step > 0
        self.groups.position += 1
        binding.forget_norm()
        binding.skipped = skipped
        binding.publish(groups)
        self._update_graphs()
        return True

    def _start(
        self, groups: Sequence[LiveGroup], new: list[ParamState], read_weights: bool
    ) -> list[ParamState]:
        """Give their first values to parameters that have not started, and return those.

        One whose assigned state shows that it has started after all is left out.
        """
        if not new:
            return new
        if not any(state.started or state.step for state in self.groups.states):
            self._loader.read_own_numbers()
        self._first_step.prepare(
            groups, [state for state in new if not state.started], read_weights
        )
        return [state for state in new if not state.started]

    # A step that MindSpore compiles.

    def construct(self, gradients: Sequence[Array]) -> Any:
        return getattr(self, name_gradients(gradients))(tuple(gradients))

    def __getattr__(self, name: str) -> Any:
        # The compiler would compile a method or a property, but it runs this as Python.
        if name not in NAMED_GRADIENTS:
            return super().__getattr__(name)
        try:
            self._check_compilable()
            with self.binding.stepper.lock:
                specs = NAMED_GRADIENTS[name]
                if not compiler_shards_parameters():
                    self._initialize()
                self._prepare_for_graph(specs)
                graph = self._graph_for(specs)
        except Exception as error:  # From here, the compiler would report a missing attribute.
            return Refusal(error)
        graph.is_compiled = self.binding.is_in_graph = True
        self.binding.stepper.update_norm = None
        self.binding.stepper.engines = graph.program.engines
        return graph

    def _check_compilable(self) -> None:
        if self.binding.stepper.engine_choice.engine in ("fused", "triton"):
            raise RuntimeError(
                "A compiled graph runs MindSpore's own operations, so it cannot be fused. Use "
                "engine='auto', or call the optimizer outside graph mode and jit."
            )
        if self._must_round():
            raise RuntimeError(
                "state_dtype and rounding need a number's bits, which no operation of a "
                "compiled graph reads. Call the optimizer outside graph mode and jit, in PyNative "
                "mode; the model and its gradients can stay compiled."
            )
        if self.binding.stepper.track_update_norm:
            raise RuntimeError(_NO_UPDATE_NORM)
        if compiler_shards_parameters() and not self._has_cloned_state:
            raise RuntimeError(
                "This optimizer was built before the run became parallel, so the compiler cannot "
                "slice its state with the weights. Call mindspore.communication.init() before "
                "building it."
            )

    # Weights that are lazy, or divided among devices.

    def _initialize(self) -> None:
        if self.binding.is_lazy:
            self.synchronize()
            self.binding.initialize()

    def _follow_division(self, groups: Sequence[LiveGroup], sparse: Sequence[bool]) -> None:
        """Refuse a step that slices would spoil, or else make ready for them."""
        binding = self.binding
        check_divided_model(groups, binding.stepper, binding.sliced)
        if binding.sliced or compiler_shards_parameters():
            self._check_storage(sparse)
            binding.divide()
            if fall_back_on_masters(binding):
                binding.rebind()

    def _check_storage(self, sparse: Sequence[bool]) -> None:
        """Rows, blocks of compact state and random bits all go by places in the whole tensor."""
        for state, is_sparse in zip(self.groups.states, sparse, strict=False):
            if is_sparse:
                raise refusal("A sparse gradient", state, "Use dense gradients.")
            if self._must_round() and (state.precision.is_compact or state.precision.is_random):
                remedy = "Leave both out: half-precision weights then get master weights."
                raise refusal("state_dtype or rounding", state, remedy)

    # The graphs, compiled or not.

    def _prepare_for_graph(self, specs: GradientSpecs) -> None:
        binding, groups = self.binding, self.synchronize().current()
        binding.follow(groups)
        if binding.sliced or may_divide_model():
            self._follow_division(groups, [bool(each and each.sparse) for each in specs])
        if fall_back_on_masters(binding):
            binding.rebind()
        self._start_all()

    def _start_all(self) -> None:
        """Do on the host what a graph cannot do before its step."""
        binding, groups = self.binding, self.groups.current()
        binding.follow(groups)
        new = [state for state in self.groups.states if not state.started]
        self._start(groups, new, read_weights=not binding.is_divided)
        binding.skipped = self.groups.frozen()
        binding.publish(groups)

    def _graph_for(self, specs: GradientSpecs) -> GraphStep:
        program, graph = StepProgram(self.binding, specs), self._graphs.get(specs)
        if graph is None or not graph.adopt(program):
            graph = self._graphs[specs] = GraphStep(program)
        self._has_built_graph = True
        return graph

    def _present_programs(self) -> list[tuple[GraphStep, StepProgram]]:
        """Return each graph, with the program that it would have to run now."""
        if not self._graphs:
            return []
        self._start_all()
        return [(graph, StepProgram(self.binding, specs)) for specs, graph in self._graphs.items()]

    def _update_graphs(self) -> None:
        """Give each graph the present options and counts, or drop it if that is not enough."""
        stale = [graph for graph, program in self._present_programs() if not graph.adopt(program)]
        for graph in stale:
            del self._graphs[graph.program.gradient_specs]
        if any(graph.is_compiled for graph in stale):
            warnings.warn(
                "Graphs compiled with this optimizer are now out of date, because parameters were "
                "cast, frozen, skipped or given new memory by a load. Build the training cell or "
                "the jit function again.",
                RuntimeWarning,
                stacklevel=2,
            )

    # Changes between steps.

    def _follow_outside_changes(self) -> bool:
        changed = self.binding.was_changed()
        if changed:
            self._loader.follow_changes(graphs_step=self._has_built_graph)
        return changed

    def synchronize(self) -> Groups:
        """Return the groups, once they know of every load and of every step in a graph."""
        with self.binding.stepper.lock:
            if self._follow_outside_changes():
                self._update_graphs()
        return self.groups

    def publish(self) -> None:
        """Write the counts and the metadata into the Parameters, and tell the graphs."""
        self.binding.publish(self.groups.current())
        self._update_graphs()

    def rebind(self) -> None:
        """Call this after writing saved state into the `ParamState`s."""
        self.binding.rebind()
        self._first_step.remember()
        self._update_graphs()

    def load(self, state_dict: Mapping[str, Any], strict: bool) -> Any:
        with room_for_masters(self.binding, state_dict):
            incompatible_keys = self._loader.load_state_dict(state_dict, strict)
            self._update_graphs()
        return incompatible_keys

    def set_options(self, changes: Mapping[int, Rule], names: Iterable[str]) -> None:
        """Give groups their changed rules, or raise and change none."""
        groups = self.groups
        rules, own_lrs = groups.declared_rules(), dict(groups.own_lrs)
        groups.set_options(changes, names)
        try:
            self.binding.follow(groups.current())
            programs = self._present_programs()
            if any(graph.is_compiled and not graph.can_run(new) for graph, new in programs):
                raise ValueError(
                    f"This change of {listing(names)} needs other operations than the compiled "
                    "graph holds. Set it before compiling, or build a new optimizer. For a "
                    "learning rate, give the group an 'lr' of its own."
                )
            self.publish()
        except ValueError:
            groups.set_options({index: rules[index] for index in changes}, names)
            groups.own_lrs = own_lrs
            self.binding.rebind()
            raise

    @property
    def is_compiled(self) -> bool:
        return any(graph.is_compiled for graph in self._graphs.values())

    def set_max_grad_norm(self, max_norm: float | None) -> None:
        stepper = self.binding.stepper
        switches = (max_norm is None) != (stepper.max_grad_norm is None)
        if switches and self.is_compiled:
            raise ValueError(
                "Turning max_grad_norm on or off needs other operations than the compiled graph "
                "holds. Set it before compiling: math.inf measures the norm and clips nothing."
            )
        self.synchronize()
        stepper.max_grad_norm = max_norm
        if switches:
            self.binding.forget_norm()
        self._update_graphs()


class BaseOptimizer(Controls, private.RemembersGroups, nn.Optimizer):  # type: ignore[misc]
    """The methods that `Optimizer` and the drop-ins have beside those of `nn.Optimizer`."""

    _step_cell: StepCell

    def _attach(self, binding: Binding) -> None:
        # Through `__dict__`, so that the cell takes neither for a part of its own.
        self.__dict__.update(_stepper=binding.stepper, _step_cell=StepCell(binding))

    def __setattr__(self, name: str, value: Any) -> None:
        """Refuse to replace what was read when the optimizer was built: no step would notice."""
        cell = vars(self).get("_step_cell")
        if cell is not None and hasattr(self, name):
            old = getattr(self, name)
            held = {*map(id, old if isinstance(old, tuple) else [old])}
            is_state = not held.isdisjoint(map(id, cell.binding.parameters.values()))
            was_read = is_state or name in cell.groups.attributes_read()
            if was_read and not _is_harmless(old, value):
                raise ValueError(
                    f"The optimizer read {name!r} when it was built, and would not follow this "
                    "change. Change an option with set(...) and a parameter with ops.assign, or "
                    "build a new optimizer. In place of nn.LARS, use the rule polyopt.LARS."
                )
        super().__setattr__(name, value)

    def add_flags(self, **flags: Any) -> Any:
        """Stay out of `to_float` on an enclosing cell, which would round the state."""
        if flags.keys() & _PRECISION_FLAGS:
            self.mixed_precision_type = private.NO_PRECISION
        return super().add_flags(**{k: v for k, v in flags.items() if k not in _PRECISION_FLAGS})

    def construct(self, gradients: Sequence[Array]) -> Any:
        """Take one step.

        Args:
            gradients: A tuple with the gradient of each of `parameters`, in their order.
        """
        return self._step_cell(gradients)

    def _current_groups(self) -> list[ParamGroup]:
        return list(self._step_cell.synchronize().current())

    def _declared_rules(self) -> list[Rule]:
        return self._step_cell.synchronize().declared_rules()

    def _set_options(self, changes: Mapping[int, Rule], names: Iterable[str]) -> None:
        self._step_cell.set_options(changes, names)

    def _set_max_grad_norm(self, value: float | None) -> None:
        self._step_cell.set_max_grad_norm(value)

    def _check_update_norm(self) -> None:
        if self._step_cell.is_compiled:
            raise RuntimeError(_NO_UPDATE_NORM)

    @property
    def grad_norm(self) -> float | None:
        """The last step's norm before clipping, or None. Reading it may wait for the device."""
        with self._stepper.lock:
            return self._step_cell.binding.grad_norm()

    def eval(self) -> None:
        with self._stepper.lock:
            super().eval()
            self._step_cell.publish()

    def train(self) -> None:
        with self._stepper.lock:
            super().train()
            self._step_cell.publish()

    def state_dict(self, *arguments: Any, **keywords: Any) -> Any:
        """Return the live Parameters, as MindSpore does, once any step in another thread ends."""
        with self._stepper.lock:
            return super().state_dict(*arguments, **keywords)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Any:
        """Load our state or the native class's. If anything does not fit, nothing is changed.

        Args:
            state_dict: What `state_dict`, `parameters_dict` or `mindspore.load_checkpoint` returns.
                As in MindSpore, that includes the weights.
            strict: If false, weights may be missing, and other keys may be present.

        Returns:
            The missing and the unexpected keys, as `nn.Cell.load_state_dict` gives them.
        """
        with self._stepper.lock:
            return self._step_cell.load(state_dict, strict)


def _is_harmless(old: Any, new: Any) -> bool:
    """Whether an assignment changes nothing, or writes into the Parameter that is there."""
    if old is new:
        return True
    if isinstance(old, Parameter):
        return not isinstance(new, Parameter | nn.Cell)
    if isinstance(old, tuple | list) and isinstance(new, tuple | list):
        return len(old) == len(new) and all(
            one is other or (not isinstance(one, Parameter) and _is_harmless(one, other))
            for one, other in zip(old, new, strict=True)
        )
    numeric = int | float | Tensor
    if isinstance(new, Parameter) or not (isinstance(old, numeric) and isinstance(new, numeric)):
        return False
    before, after = (as_numpy(BACKEND, each, Tensor).astype(np.float32) for each in (old, new))
    return np.array_equal(before.ravel(), after.ravel())
