"""The three ways to give a framework many tensors at once: lists, joined buffers and stacks."""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any

from polyopt.compiler.foreach import ListProgram
from polyopt.compiler.ir import GRAD, PARAM, REARRANGING, Program, shape_of
from polyopt.compiler.products import join_products
from polyopt.model.arrays import FLOAT_SIZES, Shape
from polyopt.rule import Array
from polyopt.runtime.backend import Backend
from polyopt.runtime.buckets import Piece, capacity, fill
from polyopt.runtime.executors.foreach.evaluation import Evaluator, cast, is_borrowed, peak_bytes
from polyopt.runtime.executors.foreach.scratch import Joined, Scratch
from polyopt.runtime.operands import Member

Columns = list[Sequence[Array]]  # for each array's number, that array of every member


@functools.lru_cache(maxsize=1024)
def is_elementwise(program: Program, arrays: int) -> bool:
    """Whether the first `arrays` inputs have one shape, and an element needs only its own."""
    records = [program.records[node] for node in program.needed()]
    full = program.records[PARAM].labels
    return not any(
        each.op in REARRANGING
        or each.labels not in (full, ())
        or (each.op == "input" and each.detail[0] < arrays and each.labels != full)
        for each in records
    )


class Plan(abc.ABC):
    """A program, and the members that it steps with one list of numbers."""

    def __init__(self, backend: Backend, program: Program, members: Sequence[Member]) -> None:
        self._backend, self._program, self._members = backend, program, members
        self._columns: Columns = list(zip(*(each.tensors for each in members), strict=True))
        self._like = backend.operand(members[0].tensors[PARAM])
        self._complex = any(backend.operand(each) is not each for each in self._columns[PARAM])
        self._shapes = [each.stored_shape for each in members]
        self._factor = members[0].factor  # All members have the same one, if any.
        self._factor_number = None if self._factor is None else members[0].array_count
        records, changes = program.records, program.changes
        self._inputs = {
            records[node].detail[0]: node
            for node in program.needed()
            if records[node].op == "input"
        }
        self._targets: list[tuple[int, str]] = [records[old].detail for old, _ in changes]
        self._results = tuple(new for _, new in changes)

    def run(self, grads: Sequence[Array], numbers: Sequence[float], overwritten: bool) -> None:
        """`overwritten` says that some gradient is a tensor which its own update writes."""
        columns = list(self._columns)
        columns[GRAD] = [x * 1.0 for x in grads] if overwritten and GRAD in self._inputs else grads
        if self._complex:
            columns = [list(map(self._backend.operand, column)) for column in columns]
        self._run(columns, numbers)

    @abc.abstractmethod
    def _run(self, columns: Columns, numbers: Sequence[float]) -> None: ...

    def _pick(self, column: Sequence[Array], bucket: list[Piece]) -> list[Array]:
        if bucket[0].index is not None:
            return [self._backend.piece(column[bucket[0].place], bucket[0].index)]
        return [column[each.place] for each in bucket]

    def _compute(
        self, evaluator: Evaluator, load: Callable[[int], Array], numbers: Sequence[float]
    ) -> list[tuple[Array, str]]:
        """Return the results, in memory that writing the inputs will not spoil."""
        results = evaluator(self._results, load, numbers)
        return [
            (x * 1.0 if is_borrowed(self._program, node) else x, dtype)
            for node, (x, dtype) in zip(self._results, results, strict=True)
        ]


def _signed(sign: float, factor: Any) -> Any:
    return [sign * each for each in factor] if type(factor) is list else sign * factor


class ListPlan(Plan):
    """Each call takes a list of the tensors themselves. A number may be a list too, by member."""

    def __init__(
        self, backend: Backend, program: Program, members: Sequence[Member], printed: ListProgram
    ) -> None:
        super().__init__(backend, program, members)
        self._printed, arrays = printed, members[0].array_count
        size = FLOAT_SIZES[members[0].views[PARAM].dtype]
        # A factor that differs between members takes one more list.
        self._buckets = [
            fill(self._shapes, capacity(size * (printed.temporaries + more))) for more in (0, 1)
        ]
        self._inputs = {number: node for number, node in self._inputs.items() if number < arrays}
        records = program.records
        self._numbers = {at: each.detail for at, each in enumerate(records) if each.op == "number"}
        self._counters = [pair for pair in program.changes if records[pair[0]].detail[0] >= arrays]
        self._evaluator = Evaluator(backend, program, None, self._like)

    def _singles(self, columns: Columns, numbers: Sequence[float]) -> dict[int, Sequence[Array]]:
        """Compute what follows from the factor and the counters, for all members at once."""
        backend, count = self._backend, len(self._members)
        nodes = (*self._printed.singles, *(new for _, new in self._counters))

        def load(number: int) -> Array:
            return self._factor if number == self._factor_number else backend.stack(columns[number])

        values = self._evaluator(nodes, load, numbers)
        return {
            node: backend.unstack(x) if x.shape else [x] * count
            for node, (x, _) in zip(nodes, values, strict=True)
        }

    def _run(self, columns: Columns, numbers: Sequence[float]) -> None:
        backend, printed = self._backend, self._printed
        known: dict[Any, Any] = {node: numbers[at] for node, at in self._numbers.items()}
        known[None] = 1.0
        varying: dict[int, Sequence[Any]] = {
            node: each for node, each in known.items() if type(each) is list
        }
        singles = self._singles(columns, numbers) if printed.singles or self._counters else {}
        buckets = self._buckets[bool(varying)]
        varying |= {node: singles[node] for node in printed.singles}
        for bucket in buckets:
            values: dict[Any, Any] = known | {
                n: self._pick(columns[at], bucket) for at, n in self._inputs.items()
            }
            values |= {n: [x[each.place] for each in bucket] for n, x in varying.items()}
            targets = [values[old] for old, _ in printed.copies]
            for op, result, operands, factors, sign, in_place, dying in printed.calls:
                x, *others = map(values.__getitem__, operands)
                scale = [_signed(sign, values[each]) for each in factors[:1]]
                if op == "blend":
                    op, own = "lerp", values[factors[1]]
                    if list in (type(own), type(scale[0])) or own + scale[0] != 1:
                        x = backend.apply_to_lists("multiply", in_place, x, own)
                        op, in_place = "add_scaled", True
                if op == "add_scaled" and type(scale[0]) is list:
                    others = [backend.apply_to_lists("multiply", False, *others, scale[0])]
                    scale = [1.0]
                values[result] = backend.apply_to_lists(op, in_place, x, *others, *scale)
                del x, others
                for each in dying:
                    del values[each]
            for target, (_, new) in zip(targets, printed.copies, strict=True):
                value = values[new]
                if type(value) is float:
                    value = [self._evaluator((new,), columns.__getitem__, numbers)[0][0]] * len(
                        target
                    )
                backend.assign_all(target, value)
        for old, new in self._counters:
            backend.assign_all(columns[self._program.records[old].detail[0]], singles[new])


class JoinedPlan(Plan):
    """A bucket's tensors are copied into flat buffers, unless they are state that lives in one."""

    def __init__(
        self,
        backend: Backend,
        program: Program,
        members: Sequence[Member],
        scratch: Scratch,
        move_state: bool,
    ) -> None:
        super().__init__(backend, program, members)
        self._scratch, first = scratch, members[0]
        self._inputs.pop(self._factor_number, None)
        self._dtypes = {number: first.views[number].dtype for number in self._inputs}
        size = peak_bytes(program, None) + sum(map(FLOAT_SIZES.__getitem__, self._dtypes.values()))
        self._buckets = fill(self._shapes, capacity(size))
        self._evaluator = Evaluator(backend, program, None, self._like)
        ours = [n for n in self._inputs if n != GRAD and first.tensors[n] is not first.slot.param]
        self._state = [
            {
                n: scratch.state(backend, self._pick(self._columns[n], bucket), move_state)
                for n in ours
            }
            if len(bucket) > 1
            else {}
            for bucket in self._buckets
        ]
        self._sizes = [tuple(each.shape for each in bucket) for bucket in self._buckets]

    def _run(self, columns: Columns, numbers: Sequence[float]) -> None:
        for each in zip(self._buckets, self._sizes, self._state, strict=True):
            self._run_bucket(columns, numbers, *each)

    def _run_bucket(
        self,
        columns: Columns,
        numbers: Sequence[float],
        bucket: list[Piece],
        shapes: Any,
        state: dict[int, Array | None],
    ) -> None:
        backend, device = self._backend, self._members[0].views[PARAM].device
        tensors = {number: self._pick(columns[number], bucket) for number in self._inputs}
        flat, copies = {}, {}
        for number, dtype in self._dtypes.items():
            flat[number] = tensors[number][0] if len(bucket) == 1 else state.get(number)
            if flat[number] is None:
                joined = self._scratch.joined(backend, number, dtype, shapes, device, self._like)
                assert isinstance(joined, Joined)
                flat[number], copies[number] = joined

        def load(number: int) -> Array:
            if number in copies:
                backend.assign_all(copies[number], tensors[number])
            return self._factor if number == self._factor_number else flat[number]

        results = self._compute(self._evaluator, load, numbers)
        for (number, _), (value, _) in zip(self._targets, results, strict=True):
            backend.assign(flat[number], value)
            if number in copies:
                backend.assign_all(tensors[number], copies[number])


class StackedPlan(Plan):
    """Tensors of one shape are stacked along a new axis. That suits any program."""

    def __init__(
        self, backend: Backend, program: Program, members: Sequence[Member], extents: Sequence[int]
    ) -> None:
        super().__init__(backend, join_products(program), members)
        stacks = type(backend).stack is not Backend.stack
        length = capacity(self._bytes_each(extents)) if stacks else 1
        self._seen = {
            number: shape_of(program.records[node].labels, extents)
            for number, node in self._inputs.items()
        }
        self._evaluators = [
            Evaluator(backend, self._program, extents, self._like, each) for each in (False, True)
        ]
        alike: dict[object, list[int]] = {}
        for at, member in enumerate(members):
            stored = tuple(view.shape for view in member.views)
            alike.setdefault((member.slot.transposed, stored), []).append(at)
        self._buckets = [
            places[start : start + length]
            for places in alike.values()
            for start in range(0, len(places), length)
        ]

    def _bytes_each(self, extents: Sequence[int]) -> int:
        return peak_bytes(self._program, extents)

    def _run(self, columns: Columns, numbers: Sequence[float]) -> None:
        for bucket in self._buckets:
            members = [self._members[at] for at in bucket]
            self._run_bucket(
                [[column[at] for at in bucket] for column in columns], numbers, members
            )

    def _is_turned(self, number: int, member: Member) -> bool:
        return bool(member.slot.transposed) and self._seen[number] == member.views[PARAM].shape

    def _shaped(self, x: Array, shape: Shape, members: Sequence[Member]) -> Array:
        shape = (*x.shape[: int(len(members) > 1)], *shape)
        return x if tuple(x.shape) == shape else self._backend.xp.reshape(x, shape)

    def _load(self, tensors: Columns, members: Sequence[Member], number: int) -> Array:
        backend = self._backend
        x = backend.stack(tensors[number]) if len(members) > 1 else tensors[number][0]
        if self._is_turned(number, members[0]):
            return backend.xp.matrix_transpose(x)
        return self._shaped(x, self._seen[number], members)

    def _store(self, targets: Sequence[Array], x: Array, held: str, dtype: str) -> None:
        backend = self._backend
        if len(targets) == 1:
            backend.assign(targets[0], x)
        else:
            values = backend.unstack(cast(backend, x, held, dtype))
            backend.assign_all(targets, [*values] * (len(targets) // len(values)))

    def _as_stored(self, x: Array, number: int, like: Array, members: Sequence[Member]) -> Array:
        if self._is_turned(number, members[0]):
            return self._backend.xp.matrix_transpose(x)
        return self._shaped(x, tuple(like.shape), members)

    def _run_bucket(
        self, tensors: Columns, numbers: Sequence[float], members: Sequence[Member]
    ) -> None:
        load = functools.partial(self._load, tensors, members)
        results = self._compute(self._evaluators[len(members) > 1], load, numbers)
        for (number, dtype), (x, held) in zip(self._targets, results, strict=True):
            x = self._as_stored(x, number, tensors[number][0], members)
            self._store(tensors[number], x, held, dtype)
