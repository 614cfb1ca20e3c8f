"""The lines of a script that update parameters: by an operator, joined together, or one by one."""

import functools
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
    Namespace,
    ParamGroup,
    Preprocessing,
    Spec,
    State,
    capacity,
    options_of,
    print_update,
    traits,
    working_dtype,
)
from polyopt.frameworks.mindspore.operators import GRAD, PARAM, STEP, Operator, operator_gradient
from polyopt_mindspore import private
from polyopt_mindspore.backend import BACKEND, device
from polyopt_mindspore.script import OPERATIONS, Script, gradient, listed, primitive

# Run on these, an update shows which of its results may be an input, or a view of one.
_FOLLOWING_MEMORY = dict.fromkeys(OPERATIONS, lambda *operands: False) | dict.fromkeys(
    ("reshape", "broadcast_to", "permute_dims", "astype"), lambda x, _: x
)
# Fewer tensors than this are quicker to flatten than to give an update of their own.
_FEWEST_ALIKE = 4


class Member(NamedTuple):
    """One parameter of a step."""

    name: str
    param: Array
    arrays: dict[str, Array]  # the rule's, and any master weights
    scalars: dict[str, Array]
    entries: dict[str, Array]  # by their key in a checkpoint
    grad: int | str  # its place, or what makes it dense, or the rows that a lazy update reads
    grad_dtype: str
    rows: str | None = None

    def specs(self, shape: tuple[int, ...] | None = None) -> tuple[Spec, dict[str, Spec]]:
        """Return those of the parameter and the state, with `shape` for that of their elements."""
        param, *arrays = [
            spec if shape is None else spec._replace(shape=shape)
            for spec in map(BACKEND.spec, (self.param, *self.arrays.values()))
        ]
        scalars = {key: BACKEND.spec(each) for key, each in self.scalars.items()}
        return param, dict(zip(self.arrays, arrays, strict=True)) | scalars


@functools.cache
def _parts_of(cls: type[Rule], values: Any, names: tuple[str, ...]) -> tuple[Any, Any]:
    """Return rules that give an operator's gradient as their parameter, and its values as state."""

    class Gradient(cls):  # type: ignore[valid-type, misc]
        def init(self, xp: Namespace, param: Array) -> State:
            return {}

        def update(self, xp: Namespace, param: Array, grad: Array, state: State, step: int) -> Any:
            return operator_gradient(self, param, grad), {}

    class Values(cls):  # type: ignore[valid-type, misc]
        def init(self, xp: Namespace, param: Array) -> State:
            return dict.fromkeys(names, 0.0)

        def update(self, xp: Namespace, param: Array, grad: Array, state: State, step: int) -> Any:
            found = values(self, step)
            return param, {name: found[name] for name in names}

    return Gradient, Values


@dataclass
class Calls:
    """Writes the updates of one batch's parameters that have taken the same number of steps."""

    script: Script
    batch: ParamGroup
    changing: Mapping[str, str]  # the options that are float32 tensors
    step: Callable[[], str]  # this step's number, a tensor of shape (1,)
    step_dtype: str = "int32"
    factor: tuple[str, str] | None = None  # that which clips the gradients, and its type

    def __post_init__(self) -> None:
        self._graphs: dict[object, Graph] = {}
        self._shared: dict[object, str] = {}

    def _print(
        self, rule: Rule, param: Spec, state: Mapping[str, Spec], preprocessing: Preprocessing
    ) -> Graph:
        key = type(rule), param, tuple(state.items())
        if key not in self._graphs:
            self._graphs[key] = print_update(
                rule,
                param,
                state,
                grad_dtype=working_dtype(param.dtype),
                preprocessing=preprocessing,
                clipped=self.factor is not None,
                changing=tuple(self.changing),
                nonzero=self.changing.keys() - {"lr"},
            )
        return self._graphs[key]

    def _update(self, member: Member, shape: tuple[int, ...] | None = None) -> Graph:
        return self._print(self.batch.rule, *member.specs(shape), self.batch.preprocessing)

    def _falses(self, graph: Graph) -> tuple[list[bool], list[bool]]:
        """Return `changing` and `numbers` for an update that follows memory."""
        return [False] * (len(self.changing) + bool(self.factor)), [False] * len(graph.numbers)

    def _cast(self, value: str, dtype: str, wanted: str) -> str:
        return value if dtype == wanted else self.script.let(f"astype({value}, {wanted})")

    def _gradient(self, member: Member, dtype: str) -> int | str:
        if member.grad_dtype == dtype:
            return member.grad
        return self._cast(gradient(member.grad), member.grad_dtype, dtype)

    def _prologue(self, graph: Graph) -> str:
        """Run the scalar arithmetic once for all updates that share it."""
        script, key = self.script, (graph.prologue, graph.numbers, graph.dtype)
        if key not in self._shared:
            step = "None"
            if graph.reads_step:
                single = script.let(f"reshape({self.step()}, ())")
                step = self._cast(single, self.step_dtype, graph.dtype)
            changing = [self._cast(each, "float32", graph.dtype) for each in self.changing.values()]
            changing += [self._cast(*self.factor, graph.dtype)] if self.factor else []
            numbers = [script.number(each, graph.dtype) for each in graph.numbers]
            function = script.hold(graph.function(OPERATIONS, "prologue"))
            self._shared[key] = script.let(
                f"{function}({step}, {listed(changing)}, {listed(numbers)})"
            )
        return self._shared[key]

    def by_operator(
        self, operator: Operator, members: Sequence[Member], powers: Mapping[str, str]
    ) -> None:
        """Call a native operator. `powers` are those of the betas, where the class keeps them."""
        script, rule, first = self.script, self.batch.rule, members[0]
        tensors = [each.entries | each.arrays | {PARAM: each.param} for each in members]
        nested = [each if isinstance(each, tuple) else (each,) for each in operator.inputs]
        known = {GRAD, STEP, *tensors[0], *powers}
        wanted = [n for names in nested for n in names if isinstance(n, str) and n not in known]
        names = tuple(dict.fromkeys(wanted))
        preprocessed, values = (
            cls(**options_of(rule)) for cls in _parts_of(type(rule), operator.values, names)
        )
        single = Spec((), "float32")
        graph = self._print(
            values, first.specs()[0], dict.fromkeys(names, single), NO_PREPROCESSING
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
        for places, grads in self._gradients(preprocessed, members):
            inputs = [
                grads
                if name == GRAD
                else script.hold(tuple(tensors[at][name] for at in places))
                if name in tensors[0]
                else script.repeated(shared(name), len(places))
                for name in operator.inputs
            ]
            script.do(f"each({function}, {', '.join(inputs)})")

    def _gradients(self, rule: Rule, members: Sequence[Member]) -> Iterator[tuple[list[int], str]]:
        """Yield the places of some members, and their gradients as an operator takes them."""
        script, preprocessing, alike = self.script, self.batch.preprocessing, defaultdict(list)
        for at, member in enumerate(members):
            spec = member.specs(None if preprocessing.centralize else (2,))[0]
            alike[self._print(rule, spec, {}, preprocessing)].append(at)
        for graph, places in alike.items():
            chosen = [members[at] for at in places]
            grads = script.gradients([self._gradient(each, graph.dtype) for each in chosen])
            untouched = graph.function(_FOLLOWING_MEMORY)(
                False, True, False, *self._falses(graph), ()
            )
            if not untouched[0]:
                apply = script.hold(graph.function(OPERATIONS, "apply"))
                params = script.hold(tuple(each.param for each in chosen))
                function = f"partial(applied, {apply}, {self._prologue(graph)})"
                grads = f"each({function}, {params}, {grads})"
            yield places, grads

    def by_operations(self, members: Sequence[Member], joining: bool) -> None:
        """Compute the update with elementary operations, once for many tensors where possible."""
        families = defaultdict(list)
        for member in members:
            if (
                member.rows is not None
                and not traits(self.batch.rule, member.specs()[0]).elementwise
            ):
                raise ValueError(
                    f"'sparse': 'lazy' needs an elementwise rule, but {self.batch.rule.name} "
                    f"relates the rows of parameter {member.name!r} to each other. Remove it from "
                    "the group."
                )
            if joining and member.rows is None and self._is_elementwise(member):
                param, state = member.specs(())
                families[param, tuple(state.items()), member.grad_dtype].append(member)
            else:
                self._alone(member)
        for family in families.values():
            for joinable, flatten in self._joinable(family):
                for bucket in _buckets(joinable):
                    if len(bucket) == 1:
                        self._alone(bucket[0])
                    else:
                        self._joined(bucket, flatten)

    def _is_elementwise(self, member: Member) -> bool:
        param, state = member.specs()
        return (
            not self.batch.preprocessing.centralize
            and all(state[key].shape == param.shape for key in member.arrays)
            # An axis of length 1 could hide a reduction.
            and traits(self.batch.rule, Spec((2,) * len(param.shape), param.dtype)).elementwise
            and traits(self.batch.rule, param).elementwise
        )

    def _joinable(self, family: Sequence[Member]) -> Iterator[tuple[list[Member], bool]]:
        """Yield members that can be joined, and whether they must be flattened for it."""
        alike, rest = defaultdict(list), []
        for member in family:
            shape = member.param.shape
            alike[shape[1:] if shape else None].append(member)
        for rows, members in alike.items():
            few = rows is None or (len(members) < _FEWEST_ALIKE and len(alike) > 1)
            if few and all(map(self._ignores_rank, members)):
                rest += members
            elif rows is None:
                yield from (([each], False) for each in members)
            else:
                yield members, False
        yield rest, True

    def _ignores_rank(self, member: Member) -> bool:
        flat = member.specs((2,))[0]
        return traits(self.batch.rule, flat).elementwise and (
            self._update(member) == self._update(member, flat.shape)
        )

    def _results(self, graph: Graph, grad: str, inputs: Sequence[str], own: int) -> list[str]:
        """Apply an update to a parameter and its state, of which the first `own` are copies."""
        script, (param, *state) = self.script, inputs
        apply = script.hold(graph.function(OPERATIONS, "apply"))
        new = script.let(f"{apply}({param}, {grad}, {self._prologue(graph)}, {listed(state)})")
        is_live = [at >= own for at in range(len(inputs))]
        borrowed = graph.function(_FOLLOWING_MEMORY)(
            is_live[0], False, False, *self._falses(graph), is_live[1:]
        )
        results = [f"{new}[{at}]" for at in range(len(inputs))]
        for at in (at for at, each in enumerate(borrowed) if each):
            one = script.number(1.0, "float32")  # A product with a constant would be dropped.
            results[at] = script.let(f"multiply({results[at]}, astype({one}, {results[at]}.dtype))")
        # Writes keep their order, so nothing is written until all is computed.
        return [f"depend({results[0]}, {listed(results)})", *results[1:]]

    def _alone(self, member: Member) -> None:
        script, graph, rows = self.script, self._update(member), member.rows
        tensors = [member.param, *member.arrays.values(), *member.scalars.values()]
        targets = list(map(script.hold, tensors))
        grad = gradient(self._gradient(member, graph.dtype))
        if rows is None:
            results = self._results(graph, grad, targets, 0)
            script.do(f"each(assign, {listed(targets)}, {listed(results)})")
            return
        count = 1 + len(member.arrays)
        inputs = [f"gather({each}, {rows}, 0)" for each in targets[:count]] + targets[count:]
        results = self._results(graph, f"summed_by_row({grad}, {rows})", inputs, count)
        for at, (target, new) in enumerate(zip(targets, results, strict=True)):
            script.do(
                f"scatter({target}, {rows}, {new})" if at < count else f"assign({target}, {new})"
            )

    def _joined(self, members: Sequence[Member], flatten: bool) -> None:
        script, first, count = self.script, members[0], len(members)
        shapes = tuple(each.param.shape for each in members)
        sizes = tuple(math.prod(shape) if flatten else shape[0] for shape in shapes)
        graph = self._update(first, (sum(sizes), *(() if flatten else shapes[0][1:])))

        def joined(tensors: str) -> str:
            lengths = script.constant(tuple((size,) for size in sizes))
            pieces = f"each(reshape, {tensors}, {lengths})" if flatten else tensors
            return script.let(f"concat({pieces})")

        rows = [(each.param, *each.arrays.values(), *each.scalars.values()) for each in members]
        targets = [script.hold(column) for column in zip(*rows, strict=True)]
        arrays = 1 + len(first.arrays)
        inputs = [*map(joined, targets[:arrays]), *map(script.hold, first.scalars.values())]
        # Reading the weights waits for earlier writes, so one bucket is in memory at a time.
        grads = f"(depend({gradient(first.grad)}, {inputs[0]}),)"
        grads += f" + {script.gradients([each.grad for each in members[1:]])}"
        grad = self._cast(joined(grads), first.grad_dtype, graph.dtype)
        rank = 1 if flatten else len(shapes[0])
        # These are no copies to rely on: the compiler cancels a split against a join.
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


def _buckets(members: Sequence[Member]) -> Iterator[list[Member]]:
    """Divide members so that the old and the new values of each part fit into one bucket."""
    bucket: list[Member] = []
    used = 0
    for member in members:
        itemsize = FLOAT_SIZES[working_dtype(BACKEND.spec(member.param).dtype)]
        size = 2 * (2 + len(member.arrays)) * member.param.size * itemsize
        if bucket and used + size > capacity(1):
            yield bucket
            bucket, used = [], 0
        bucket.append(member)
        used += size
    if bucket:
        yield bucket
