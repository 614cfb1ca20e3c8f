"""The ways to take a step: polyopt's engines on the host, or MindSpore's own operations."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import mindspore
from mindspore import Parameter, Tensor, nn, ops

from polyopt import FallbackWarning, Rule
from polyopt.adapter import HOST, Array, NumpyArray, ParamGroup, ParamState, listing
from polyopt_mindspore import private
from polyopt_mindspore.backend import BACKEND, device, dtypes
from polyopt_mindspore.binding import Binding
from polyopt_mindspore.first_step import FirstStep
from polyopt_mindspore.gpu import takes_kernels
from polyopt_mindspore.graph import NAMED_GRADIENTS, GraphStep, described, name_gradients
from polyopt_mindspore.groups import Groups
from polyopt_mindspore.loading import Watch
from polyopt_mindspore.parts import check_parts, shards_parameters
from polyopt_mindspore.plan import Gradients, Plan
from polyopt_mindspore.precision import fall_back_on_masters


class _Refusal(nn.Cell):  # type: ignore[misc]
    """Raises an error while it is being compiled."""

    def __init__(self, error: Exception) -> None:
        super().__init__()

        def fail() -> None:
            raise error

        self.fail = ops.constexpr(fail, reuse_result=False)

    def construct(self, gradients: Sequence[Array]) -> Any:
        return self.fail()


class Routes(nn.Cell):  # type: ignore[misc]
    """Python calls `__call__`, while the graph compiler goes straight to `construct`.

    The fork is here and not in the optimizer, so that hooks, and a subclass's own `construct`,
    work as they do around a native class.
    """

    def __init__(self, binding: Binding) -> None:
        super().__init__(auto_prefix=False)
        groups = binding.groups
        order = {slot: index for index, slot in enumerate(groups.slots)}
        self.groups, self.binding, self._first = groups, binding, FirstStep(binding)
        self.watch = Watch(binding, self._first.remember)
        self._has_divisible_state = not groups.skips or shards_parameters()
        self._places = [[order[slot] for slot in slots] for slots in groups.parts.values()]
        self._needs_numbers = False  # whether a rule reads the step or the rate in Python
        self._graphs: dict[Gradients, GraphStep]
        self.__dict__["_graphs"] = {}

    def __call__(self, gradients: Sequence[Array]) -> bool:
        with self.binding.stepper.lock:
            grads = self._checked(gradients)
            if self._takes_engines() or any(grad is None for grad in gradients):
                return self._step_with_engines(grads)
            return self.step_with_operations(gradients)

    def _takes_engines(self) -> bool:
        stepper = self.binding.stepper
        engine = stepper.engine_choice.engine
        if engine == "fused" or self._needs_numbers or self._must_round():
            return True
        if device() != HOST:
            return takes_kernels(stepper, self.groups.slots[0].param)
        if engine != "foreach" or self.binding.rounds:
            return True
        # The CPU has no operation that assigns to bfloat16.
        return mindspore.bfloat16 in dtypes([slot.param for slot in self.groups.slots])

    def _must_round(self) -> bool:
        """Whether random rounding was asked for, so that master weights cannot stand in for it."""
        binding = self.binding
        return binding.is_compact or (binding.rounds and not binding.stepper.chooses_rounding)

    def construct(self, gradients: Sequence[Array]) -> Any:
        return getattr(self, name_gradients(gradients))(tuple(gradients))

    def __getattr__(self, name: str) -> Any:
        # The compiler would compile a method or a property, but it runs this.
        if name not in NAMED_GRADIENTS:
            return super().__getattr__(name)
        try:
            if self.binding.stepper.engine_choice.engine == "fused":
                raise RuntimeError(
                    "A compiled graph runs MindSpore's own operations, so it cannot be fused. Use "
                    "engine='auto', or call the optimizer outside graph mode and jit."
                )
            if self._must_round():
                raise RuntimeError(
                    "state_dtype and rounding need a number's bits, which no operation of a "
                    "compiled graph reads. Call the optimizer outside graph mode and jit; the "
                    "model and its gradients can stay compiled."
                )
            if shards_parameters() and not self._has_divisible_state:
                raise RuntimeError(
                    "This optimizer was built before automatic parallelism was turned on, so the "
                    "compiler cannot divide its state with the weights. Call "
                    "set_auto_parallel_context before building it, or use a drop-in."
                )
            with self.binding.stepper.lock:
                graph = self._current_graph(NAMED_GRADIENTS[name])
        except Exception as error:  # From here, the compiler would report a missing attribute.
            return _Refusal(error)
        graph.is_compiled = self.binding.is_in_graph = True
        self.binding.stepper.engines = tuple(sorted(graph.plan.engines))
        return graph

    def _prepare(self) -> None:
        """Do on the host what a graph cannot do before its step."""
        batches = self.groups.batches()
        self.watch.follow(batches)
        self._start(batches, self.groups.slots)
        self.binding.resting = self.groups.frozen()
        self.watch.publish(batches)

    def _start(
        self, batches: Sequence[ParamGroup], slots: Sequence[ParamState]
    ) -> list[ParamState]:
        """Prepare the first step of those slots that have taken none, and return them."""
        new = [slot for slot in slots if not slot.started]
        if new and not any(slot.started or slot.step for slot in self.groups.slots):
            self.watch.read_numbers()
            new = [slot for slot in new if not slot.started]
        if new:
            self._first.prepare(batches, new)
        return [slot for slot in new if not slot.started]

    def _current_graph(self, gradients: Gradients) -> GraphStep:
        batches = self.catch_up().batches()
        check_parts(batches, self.binding.stepper.max_grad_norm)
        self.watch.follow(batches)
        if fall_back_on_masters(self.binding):
            self.watch.settle()
        self._prepare()
        plan, graph = Plan(self.binding, gradients), self._graphs.get(gradients)
        if graph is None or not graph.take(plan):
            graph = self._graphs[gradients] = GraphStep(plan)
        self.watch.graphs_step = True
        return graph

    def step_with_operations(self, gradients: Sequence[Array]) -> bool:
        """Run the graph's operations one by one. On a device, nothing then visits the host."""
        kinds = described(gradients)
        graph = self._graphs.get(kinds)
        stale = graph is None or graph.plan.max_grad_norm != self.binding.stepper.max_grad_norm
        if graph is None or stale or not graph.suits(self.groups) or self.watch.has_new_memory():
            try:
                graph = self._current_graph(kinds)
            except TypeError as reason:  # The rule needs Python numbers.
                warnings.warn(str(reason), FallbackWarning, stacklevel=2)
                self._needs_numbers = True
                return self._step_with_engines(self._checked(gradients))
        self.binding.stepper.check_training()
        self.binding.stepper.engines = tuple(sorted(graph.plan.engines))
        with BACKEND.stepping():
            return bool(graph.update(gradients))

    def _checked(self, gradients: Sequence[Array]) -> list[Array]:
        """Return the gradients, with None for each parameter that sits this step out."""
        slots = self.groups.slots
        is_sequence = isinstance(gradients, tuple | list)
        if not is_sequence or len(gradients) != len(slots):
            found = len(gradients) if is_sequence else f"a {type(gradients).__name__}"
            raise ValueError(
                f"Expected a tuple of {len(slots)} gradients, one for each of "
                f"optimizer.parameters, but got {found}."
            )
        for slot, grad in zip(slots, gradients, strict=True):
            if isinstance(grad, Tensor):
                if grad.init is not None:
                    grad.init_data()
            elif not isinstance(grad, private.RowTensor) and not (
                grad is None and self.groups.skips
            ):
                raise TypeError(
                    f"The gradient of parameter {slot.name!r} must be a Tensor, not "
                    f"{type(grad).__name__}. Pass zeros for an unused parameter; "
                    "polyopt_mindspore.Optimizer also takes None, and then skips it."
                )
        frozen = self.groups.frozen()
        return [None if s in frozen else grad for s, grad in zip(slots, gradients, strict=True)]

    def _step_with_engines(self, grads: Sequence[Array]) -> bool:
        groups, binding, watch = self.groups, self.binding, self.watch
        watch.notice()
        batches = groups.batches(stepping=True)
        watch.follow(batches)
        work = zip(batches, self._places, strict=True)
        check_parts(batches, binding.stepper.max_grad_norm)
        stepped = [slot for slot, grad in zip(groups.slots, grads, strict=True) if grad is not None]
        new = self._start(batches, stepped)
        try:
            for slot in new:
                slot.started = True
            binding.stepper.step([(batch, [grads[at] for at in own]) for batch, own in work])
        finally:
            for slot in new:
                slot.started = slot.step > 0
        groups.position += 1
        binding.forget_norm()
        binding.resting = {s for s, grad in zip(groups.slots, grads, strict=True) if grad is None}
        watch.publish(batches)
        self._tell_graph()
        return True

    def catch_up(self) -> Groups:
        """Return the groups, once they know of every load and of every step in a graph."""
        with self.binding.stepper.lock:
            if self.watch.notice():
                self._tell_graph()
        return self.groups

    def publish(self) -> None:
        self.watch.publish(self.groups.batches())
        self._tell_graph()

    def settle(self) -> None:
        """Call this after writing state into the slots."""
        self.watch.settle()
        self._first.remember()
        self._tell_graph()

    def load(self, values: Sequence[tuple[Parameter, NumpyArray]]) -> None:
        with self.binding.stepper.lock:
            self.watch.load(values)
            self._tell_graph()

    def change(self, changes: Mapping[int, Rule], names: Iterable[str]) -> None:
        """Give groups their changed rules, or raise and change none."""
        groups = self.groups
        rules, own_rates = groups.declared_rules(), dict(groups.own_rates)
        groups.change(changes, names)
        try:
            self.watch.follow(groups.batches())
            if any(each.is_compiled and not each.fits(plan) for each, plan in self._plans()):
                raise ValueError(
                    f"This change of {listing(names)} needs other operations than the compiled "
                    "graph holds. Set it before compiling, or build a new optimizer. For a rate, "
                    "give the group an 'lr' of its own."
                )
            self.publish()
        except ValueError:
            groups.change({number: rules[number] for number in changes}, names)
            groups.own_rates = own_rates
            self.watch.settle()
            raise

    def clip_at(self, max_norm: float | None) -> None:
        stepper = self.binding.stepper
        switches = (max_norm is None) != (stepper.max_grad_norm is None)
        if switches and any(graph.is_compiled for graph in self._graphs.values()):
            raise ValueError(
                "Turning max_grad_norm on or off needs other operations than the compiled graph "
                "holds. Set it before compiling: math.inf measures the norm and clips nothing."
            )
        self.catch_up()
        stepper.max_grad_norm = max_norm
        if switches:
            self.binding.forget_norm()
        self._tell_graph()

    def _plans(self) -> list[tuple[GraphStep, Plan]]:
        """Return each graph, with the plan that it would have to follow now."""
        if self._graphs:
            self._prepare()
        return [(graph, Plan(self.binding, kinds)) for kinds, graph in self._graphs.items()]

    def _tell_graph(self) -> None:
        stale = [graph for graph, plan in self._plans() if not graph.take(plan)]
        for graph in stale:
            del self._graphs[graph.plan.gradients]
        if any(graph.is_compiled for graph in stale):
            warnings.warn(
                "Graphs compiled with this optimizer are now out of date, because parameters were "
                "cast, frozen, skipped or given new memory by a load. Build the training cell or "
                "the jit function again.",
                RuntimeWarning,
                stacklevel=2,
            )
