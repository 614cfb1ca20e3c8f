"""Write the lines of a script that update parameters: with an operator, joined, or one by one.

Each parameter takes the first of these forms that fits:

- A native operator steps the float32 parameters of a drop-in, and of the rules Adam, AdamW, SGD and
  Adadelta, where it implements the same update on that device. That takes one operation a tensor,
  two more for coupled decay and one for a loss scale, which is no more than the native class takes.
  `max_grad_norm` adds three.
- Under any other elementwise rule, and with half precision or master weights, tensors are joined in
  buckets whose old and new values fit into 256 MiB. State cannot stay joined, because MindSpore
  refuses to assign to a view. So the parameter and each state tensor take an `Assign`: two for
  Lion, three for RAdam and four for NAdam. On GPUs, and on the CPU before MindSpore 2.10, each also
  needs a `Slice`.
- A tensor is updated alone under a rule with reductions or products, with centralization or lazy
  rows, and in place of joining where the compiler may slice it.

The drop-ins ASGD and Rprop have no operator. Lamb has one only on Ascend, and AdaFactor only on the
CPU. The CPU's operators with a bug are not used: Nesterov Momentum, uncentered RMSProp, and FTRL
with `l1`.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from polyopt import Rule
from polyopt.adapter import (
    FLOAT_SIZES,
    NO_PREPROCESSING,
    Array,
    Graph,
    ParamGroup,
    ParamState,
    Preprocessing,
    Spec,
    capacity,
    print_update,
    traits,
    working_dtype,
)
from polyopt.frameworks.mindspore.operators import GRAD, PARAM, STEP, Operator
from polyopt_mindspore import private
from polyopt_mindspore.backend import BACKEND, device
from polyopt_mindspore.script import OPERATIONS, Script, gradient, listed, primitive
from polyopt_mindspore.shards import refusal

# Run on these, an update shows which of its results may be an input, or a view of one.
_TRACK_ALIASES = dict.fromkeys(OPERATIONS, lambda *operands, dtype=None: False) | dict.fromkeys(
    ("reshape", "broadcast_to", "permute_dims", "astype"), lambda x, _: x
)
# Fewer tensors than this are quicker to flatten than to give an update of their own.
_FEWEST_ALIKE = 4


class Gradient(NamedTuple):
    """Where a script finds a parameter's gradient."""

    source: int | str  # its place among the gradients, or an expression
    dtype: str
    rows: str | None = None  # for a lazy update, the expression of the rows that `source` holds


def printed_update(
    rule: Rule,
    param: Spec,
    state: Mapping[str, Spec],
    preprocessing: Preprocessing,
    inputs: tuple[str, ...],
    clipped: bool,
) -> Graph:
    """Print an update that takes the options `inputs` as tensors, and an upcast gradient."""
    return print_update(
        rule,
        param,
        state,
        grad_dtype=working_dtype(param.dtype),
        preprocessing=preprocessing,
        clipped=clipped,
        changing=inputs,
        nonzero=set(inputs) - {"lr"},
    )


def _specs(state: ParamState, shape: tuple[int, ...] | None = None) -> tuple[Spec, dict[str, Spec]]:
    """Return the specs of a parameter and of its state. `shape` replaces that of the arrays."""
    param, *arrays = [
        spec if shape is None else spec._replace(shape=shape)
        for spec in map(BACKEND.spec, (state.param, *state.arrays.values()))
    ]
    scalars = {key: BACKEND.spec(each) for key, each in state.counters.items()}
    return param, dict(zip(state.arrays, arrays, strict=True)) | scalars


def _tensors(state: ParamState) -> tuple[Array, ...]:
    """Return what an update writes, in the order of its results."""
    return state.param, *state.arrays.values(), *state.counters.values()


@dataclass
class UpdateWriter:
    """Writes the updates of one group's parameters that have taken the same number of steps.

    Each `ParamState` has Parameters for all of its state: any master weights among the arrays, and
    the scalar state in `counters`.
    """

    script: Script
    group: ParamGroup
    grads: Mapping[ParamState, Gradient]
    inputs: Mapping[str, str]  # the options that are float32 tensors
    step: Callable[[], str]  # names this step's number, a tensor of shape (1,)
    step_dtype: str
    factor: tuple[str, str] | None  # the factor that clips the gradients, and its dtype

    def __post_init__(self) -> None:
        self._graphs: dict[object, Graph] = {}
        self._prologues: dict[object, str] = {}

    def _print(
        self, rule: Rule, param: Spec, state: Mapping[str, Spec], preprocessing: Preprocessing
    ) -> Graph:
        key = type(rule), param, tuple(state.items())
        if key not in self._graphs:
            inputs, clipped = tuple(self.inputs), self.factor is not None
            self._graphs[key] = printed_update(rule, param, state, preprocessing, inputs, clipped)
        return self._graphs[key]

    def _update(self, state: ParamState, shape: tuple[int, ...] | None = None) -> Graph:
        return self._print(self.group.rule, *_specs(state, shape), self.group.preprocessing)

    def _aliases(self, graph: Graph, param: bool, grad: bool, state: Sequence[bool]) -> list[bool]:
        """Return which results of an update may share memory with the inputs marked True."""
        inputs = [False] * (len(self.inputs) + (self.factor is not None))
        numbers = [False] * len(graph.numbers)
        return list(graph.function(_TRACK_ALIASES)(param, grad, False, inputs, numbers, state))

    def _cast(self, value: str, dtype: str, wanted: str) -> str:
        return value if dtype == wanted else self.script.let(f"astype({value}, {wanted})")

    def _gradient(self, state: ParamState, dtype: str) -> int | str:
        grad = self.grads[state]
        if grad.dtype == dtype:
            return grad.source
        return self._cast(gradient(grad.source), grad.dtype, dtype)

    def _prologue(self, graph: Graph) -> str:
        """Run the scalar arithmetic once for all updates that share it."""
        script, key = self.script, (graph.prologue, graph.numbers, graph.dtype)
        if key not in self._prologues:
            step = "None"
            if graph.reads_step:
                single = script.let(f"reshape({self.step()}, ())")
                step = self._cast(single, self.step_dtype, graph.dtype)
            changing = [self._cast(each, "float32", graph.dtype) for each in self.inputs.values()]
            changing += [self._cast(*self.factor, graph.dtype)] if self.factor else []
            numbers = [script.number(each, graph.dtype) for each in graph.numbers]
            function = script.hold(graph.function(OPERATIONS, "prologue"))
            self._prologues[key] = script.let(
                f"{function}({step}, {listed(changing)}, {listed(numbers)})"
            )
        return self._prologues[key]

    def with_operator(
        self,
        operator: Operator,
        states: Sequence[ParamState],
        entries: Mapping[ParamState, dict[str, Array]],
        powers: Mapping[str, str],
    ) -> None:
        """Call a native operator for each parameter.

        `entries` has each parameter's own Parameters by the prefix of their keys, and `powers`
        names the beta powers, where the class keeps them.
        """
        script = self.script
        tensors = [entries[state] | state.arrays | {PARAM: state.param} for state in states]
        names = operator.value_names(known={*tensors[0], *powers})
        gradient_rule, values_rule = operator.as_rules(self.group.rule, names)
        single = Spec((), "float32")
        graph = self._print(
            values_rule, _specs(states[0])[0], dict.fromkeys(names, single), NO_PREPROCESSING
        )
        apply = script.hold(graph.function(OPERATIONS, "apply"))
        found = script.let(f"{apply}(None, None, {self._prologue(graph)}, {(None,) * len(names)})")

        def shared(name: Any) -> str:
            if isinstance(name, tuple):
                return listed(map(shared, name))
            if name in names:
                return f"{found}[{names.index(name) + 1}]"
            return self.step() if name == STEP else powers.get(name, repr(name))

        function = script.hold(primitive(operator.name, operator.attributes))
        for places, grads in self._gradients(gradient_rule, states):
            inputs = [
                grads
                if name == GRAD
                else script.hold(tuple(tensors[at][name] for at in places))
                if name in tensors[0]
                else script.repeated(shared(name), len(places))
                for name in operator.inputs
            ]
            script.do(f"each({function}, {', '.join(inputs)})")

    def _gradients(
        self, rule: Rule, states: Sequence[ParamState]
    ) -> Iterator[tuple[list[int], str]]:
        """Yield the places of some parameters, and their gradients as an operator takes them."""
        script, preprocessing, alike = self.script, self.group.preprocessing, defaultdict(list)
        for at, state in enumerate(states):
            spec = _specs(state, None if preprocessing.centralize else (2,))[0]
            alike[self._print(rule, spec, {}, preprocessing)].append(at)
        for graph, places in alike.items():
            chosen = [states[at] for at in places]
            grads = script.gradients([self._gradient(each, graph.dtype) for each in chosen])
            is_unchanged = self._aliases(graph, param=False, grad=True, state=())[0]
            if not is_unchanged:
                apply = script.hold(graph.function(OPERATIONS, "apply"))
                params = script.hold(tuple(each.param for each in chosen))
                function = f"partial(applied, {apply}, {self._prologue(graph)})"
                grads = f"each({function}, {params}, {grads})"
            yield places, grads

    def with_operations(self, states: Sequence[ParamState], is_divided: bool) -> None:
        """Compute the update with elementary operations, once for many tensors where possible.

        With `is_divided` the compiler may slice the tensors, so no line may hold a shape.
        """
        families = defaultdict(list)
        for state in states:
            grad = self.grads[state]
            if grad.rows is not None and not traits(self.group.rule, _specs(state)[0]).elementwise:
                raise ValueError(
                    f"'sparse': 'lazy' needs an elementwise rule, but {self.group.rule.name} "
                    f"relates the rows of parameter {state.name!r} to each other. Remove it from "
                    "the group."
                )
            if is_divided and self._holds_shape(state):
                remedy = "Use a rule that broadcasts and reshapes nothing."
                raise refusal(f"In a graph, {self.group.rule.name}", state, remedy)
            if not is_divided and grad.rows is None and self._is_elementwise(state):
                param, specs = _specs(state, ())
                families[param, tuple(specs.items()), grad.dtype].append(state)
            else:
                self._alone(state)
        for family in families.values():
            for joinable, flatten in self._joinable(family):
                for bucket in _buckets(joinable):
                    if len(bucket) == 1:
                        self._alone(bucket[0])
                    else:
                        self._joined(bucket, flatten)

    def _holds_shape(self, state: ParamState) -> bool:
        other = tuple(length + 1 for length in state.param.shape)
        return self._update(state) != self._update(state, other)

    def _is_elementwise(self, state: ParamState) -> bool:
        param, specs = _specs(state)
        return (
            not self.group.preprocessing.centralize
            and all(specs[key].shape == param.shape for key in state.arrays)
            # An axis of length 1 could hide a reduction.
            and traits(self.group.rule, Spec((2,) * len(param.shape), param.dtype)).elementwise
            and traits(self.group.rule, param).elementwise
        )

    def _joinable(self, family: Sequence[ParamState]) -> Iterator[tuple[list[ParamState], bool]]:
        """Yield parameters that can be joined, and whether they must be flattened for it."""
        alike, rest = defaultdict(list), []
        for state in family:
            shape = state.param.shape
            alike[shape[1:] if shape else None].append(state)
        for row_shape, states in alike.items():
            few = row_shape is None or (len(states) < _FEWEST_ALIKE and len(alike) > 1)
            if few and all(map(self._ignores_rank, states)):
                rest += states
            elif row_shape is None:
                yield from (([each], False) for each in states)
            else:
                yield states, False
        yield rest, True

    def _ignores_rank(self, state: ParamState) -> bool:
        flat = _specs(state, (2,))[0]
        return traits(self.group.rule, flat).elementwise and (
            self._update(state) == self._update(state, flat.shape)
        )

    def _results(self, graph: Graph, grad: str, inputs: Sequence[str], copies: int) -> list[str]:
        """Apply an update to a parameter and its state, of which the first `copies` are copies."""
        script, (param, *state) = self.script, inputs
        apply = script.hold(graph.function(OPERATIONS, "apply"))
        new = script.let(f"{apply}({param}, {grad}, {self._prologue(graph)}, {listed(state)})")
        is_live = [at >= copies for at in range(len(inputs))]
        aliases = self._aliases(graph, param=is_live[0], grad=False, state=is_live[1:])
        results = [f"{new}[{at}]" for at in range(len(inputs))]
        for at in itertools.compress(range(len(results)), aliases):
            one = script.number(1.0, "float32")  # A product with a constant would be dropped.
            results[at] = script.let(f"multiply({results[at]}, astype({one}, {results[at]}.dtype))")
        # Writes keep their order, so nothing is written until all is computed.
        return [f"depend({results[0]}, {listed(results)})", *results[1:]]

    def _alone(self, state: ParamState) -> None:
        script, graph, rows = self.script, self._update(state), self.grads[state].rows
        targets = list(map(script.hold, _tensors(state)))
        grad = gradient(self._gradient(state, graph.dtype))
        if rows is None:
            results = self._results(graph, grad, targets, 0)
            script.do(f"each(assign, {listed(targets)}, {listed(results)})")
            return
        count = 1 + len(state.arrays)
        inputs = [f"gather({each}, {rows}, 0)" for each in targets[:count]] + targets[count:]
        results = self._results(graph, f"summed_by_row({grad}, {rows})", inputs, count)
        for at, (target, new) in enumerate(zip(targets, results, strict=True)):
            script.do(
                f"scatter({target}, {rows}, {new})" if at < count else f"assign({target}, {new})"
            )

    def _joined(self, states: Sequence[ParamState], flatten: bool) -> None:
        script, first, count = self.script, states[0], len(states)
        shapes = tuple(each.param.shape for each in states)
        sizes = tuple(math.prod(shape) if flatten else shape[0] for shape in shapes)
        graph = self._update(first, (sum(sizes), *(() if flatten else shapes[0][1:])))

        def joined(tensors: str) -> str:
            lengths = script.constant(tuple((size,) for size in sizes))
            pieces = f"each(reshape, {tensors}, {lengths})" if flatten else tensors
            return script.let(f"concat({pieces})")

        targets = [script.hold(column) for column in zip(*map(_tensors, states), strict=True)]
        arrays = 1 + len(first.arrays)
        inputs = [*map(joined, targets[:arrays]), *map(script.hold, first.counters.values())]
        # Reading the weights waits for earlier writes, so one bucket is in memory at a time.
        grads = f"(depend({gradient(self.grads[first].source)}, {inputs[0]}),)"
        grads += f" + {script.gradients([self.grads[each].source for each in states[1:]])}"
        grad = self._cast(joined(grads), self.grads[first].dtype, graph.dtype)
        rank = 1 if flatten else len(shapes[0])
        # Joined tensors do not count as copies, since the compiler cancels a split against a join.
        for at, result in enumerate(self._results(graph, grad, inputs, 0)):
            pieces = (
                self._split(result, sizes, rank) if at < arrays else script.repeated(result, count)
            )
            if flatten and at < arrays:
                pieces = f"each(reshape, {pieces}, {script.constant(shapes)})"
            script.do(f"each(assign, {targets[at]}, {pieces})")

    def _split(self, joined: str, sizes: tuple[int, ...], rank: int) -> str:
        script = self.script
        if private.can_split(device()):
            return f"split({joined}, {script.constant(sizes)}, 0)"
        starts = itertools.accumulate(sizes[:-1], initial=0)
        begins = script.constant(tuple((start, *[0] * (rank - 1)) for start in starts))
        lengths = script.constant(tuple((size, *[-1] * (rank - 1)) for size in sizes))
        return f"each(cut, {script.repeated(joined, len(sizes))}, {begins}, {lengths})"


def _buckets(states: Sequence[ParamState]) -> Iterator[list[ParamState]]:
    """Divide parameters into buckets, whose old and new values fit the limit on memory."""
    bucket: list[ParamState] = []
    used = 0
    for state in states:
        itemsize = FLOAT_SIZES[working_dtype(BACKEND.spec(state.param).dtype)]
        size = 2 * (2 + len(state.arrays)) * state.param.size * itemsize
        if bucket and used + size > capacity(1):
            yield bucket
            bucket, used = [], 0
        bucket.append(state)
        used += size
    if bucket:
        yield bucket
