"""The ways to take a step: polyopt's engines on the host, or MindSpore's own operations."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mindspore import Parameter, Tensor, nn, ops
from mindspore.common.sparse_tensor import RowTensorInner

from polyopt.backend import HOST
from polyopt.dtypes import NumpyArray
from polyopt.errors import FallbackWarning, listing
from polyopt.rule import Array, Rule
from polyopt_mindspore.backend import BACKEND, device
from polyopt_mindspore.binding import Binding
from polyopt_mindspore.graph import GraphStep
from polyopt_mindspore.groups import Groups
from polyopt_mindspore.loading import Watch
from polyopt_mindspore.plan import Plan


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
        self.groups, self.binding, self.watch = groups, binding, Watch(binding)
        self._places = [[order[slot] for slot in slots] for slots in groups.parts.values()]
        self._keep_graph(None, compiled=False)

    def _keep_graph(self, graph: GraphStep | None, compiled: bool) -> None:
        self.__dict__.update(_graph=graph, _in_compiled_graph=compiled)
        self.watch.graphs_step |= graph is not None

    def __call__(self, gradients: Sequence[Array]) -> bool:
        grads = self._checked(gradients)
        engine = self.binding.stepper.dispatcher.engine
        if device() == HOST or engine == "fused" or any(grad is None for grad in gradients):
            return self._step_with_engines(grads)
        return self.step_with_operations(gradients)

    def construct(self, gradients: Sequence[Array]) -> Any:
        return self.graph_to_compile(gradients)

    def __getattr__(self, name: str) -> Any:
        # The compiler would compile a method or a property, but it runs this.
        if name != "graph_to_compile":
            return super().__getattr__(name)
        try:
            if self.binding.stepper.dispatcher.engine == "fused":
                raise RuntimeError(
                    "A compiled graph runs MindSpore's own operations, so it cannot be fused. Use "
                    "engine='auto', or call the optimizer outside graph mode and jit."
                )
            self._keep_graph(self._current_graph(), compiled=True)
        except Exception as error:  # From here, the compiler would report a missing attribute.
            return _Refusal(error)
        return self._graph

    def _plan(self) -> Plan:
        """Do on the host what a graph cannot do before its step, and describe that step."""
        batches = self.groups.batches()
        self.watch.follow(batches)
        self.binding.resting = self.groups.frozen()
        with BACKEND.stepping():
            for batch in batches:
                for slot in batch.slots:
                    if not slot.started:
                        self.binding.stepper.prepare_state(slot, batch.rule)
                        slot.started = False
        self.watch.publish(batches)
        return Plan(self.binding)

    def _current_graph(self) -> GraphStep:
        self.catch_up()
        plan = self._plan()
        graph: GraphStep | None = self._graph
        return graph if graph is not None and graph.take(plan) else GraphStep(plan)

    def step_with_operations(self, gradients: Sequence[Array]) -> bool:
        """Run the graph's operations one by one. On a device, nothing then visits the host."""
        if self._graph is None or not self._graph.suits(self.groups):
            try:
                graph = self._current_graph()
            except TypeError as reason:  # The rule needs Python numbers.
                warnings.warn(str(reason), FallbackWarning, stacklevel=2)
                return self._step_with_engines(self._checked(gradients))
            self._keep_graph(graph, graph is self._graph and self._in_compiled_graph)
        self.binding.stepper.step([])  # It raises in eval mode.
        with BACKEND.stepping():
            return bool(self._graph.update(gradients))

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
            elif not isinstance(grad, RowTensorInner) and not (grad is None and self.groups.skips):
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
        binding.stepper.step([(batch, [grads[at] for at in places]) for batch, places in work])
        groups.position += 1
        binding.resting = {s for s, grad in zip(groups.slots, grads, strict=True) if grad is None}
        watch.publish(batches)
        self._tell_graph()
        return True

    def catch_up(self) -> Groups:
        """Return the groups, once they know of every load and of every step in a graph."""
        if self.watch.notice():
            self._tell_graph()
        return self.groups

    def publish(self) -> None:
        self.watch.publish(self.groups.batches())
        self._tell_graph()

    def settle(self) -> None:
        """Call this after writing state into the slots."""
        self.watch.settle()
        self._tell_graph()

    def load(self, values: Sequence[tuple[Parameter, NumpyArray]]) -> None:
        self.watch.load(values)
        self._tell_graph()

    def change(self, changes: Mapping[int, Rule], names: Iterable[str]) -> None:
        """Give groups their changed rules, or raise and change none."""
        groups = self.groups
        rules, own_rates = groups.declared_rules(), dict(groups.own_rates)
        groups.change(changes, names)
        try:
            self.watch.follow(groups.batches())
            if self._in_compiled_graph and not self._graph.take(self._plan()):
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

    def _tell_graph(self) -> None:
        if self._graph is None or self._graph.take(self._plan()):
            return
        if self._in_compiled_graph:
            warnings.warn(
                "Graphs compiled with this optimizer are now out of date, because parameters were "
                "cast, frozen, skipped or given new memory by a load. Build the training cell or "
                "the jit function again.",
                RuntimeWarning,
                stacklevel=2,
            )
        self._keep_graph(None, compiled=False)
