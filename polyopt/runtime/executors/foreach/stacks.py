"""Step tensors of one shape as a stack along a new first axis. That suits any program."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from polyopt.compiler.ir import PARAM, STEP_COUNT, Operand, Program
from polyopt.compiler.lower import Access, Signature
from polyopt.compiler.products import join_products
from polyopt.model.arrays import Shape, Spec
from polyopt.model.quantize import BLOCK
from polyopt.rule import Array
from polyopt.runtime.backend import Backend
from polyopt.runtime.buckets import capacity
from polyopt.runtime.executors.foreach.base import Columns, Executor, is_elementwise
from polyopt.runtime.executors.foreach.evaluation import Evaluator, cast, peak_bytes
from polyopt.runtime.executors.foreach.scratch import Scratch
from polyopt.runtime.operands import Operands

# For an element that is rounded stochastically. It is far more than the temporaries need, since
# they must stay small beside the memory that is saved.
_ROUNDING_BYTES = 256


class StackedExecutor(Executor):
    """Under an elementwise rule, a large tensor that is rounded stochastically goes in parts.

    `stochastic` is as for `with_rounding`.
    """

    def __init__(
        self,
        backend: Backend,
        program: Program,
        params: Sequence[Operands],
        extents: Sequence[int],
        scratch: Scratch,
        stochastic: bool,
    ) -> None:
        super().__init__(backend, join_products(program), params)
        self._shape = params[0].storages[PARAM].seen.shape
        size = math.prod(self._shape)
        rounds = bool(params[0].rounded and size)
        self._stochastic = stochastic and rounds
        bytes_each = max(peak_bytes(self._program, extents), size * _ROUNDING_BYTES * rounds)
        length = capacity(bytes_each) if type(backend).stack is not Backend.stack else 1
        # Each of these is for one tensor alone, and for a stack.
        self._access = [Access(backend.xp, backend.bits, stacked) for stacked in (False, True)]
        self._evaluators = [
            Evaluator(backend, self._program, extents, self._like, each) for each in (False, True)
        ]
        self._in_parts = None
        large = rounds and size > capacity(_ROUNDING_BYTES)
        if large and is_elementwise(program) and scratch.has_views(backend, self._like):
            self._in_parts = Evaluator(backend, self._program, None, self._like)

        alike = defaultdict(list)
        for at, param in enumerate(params):
            alike[(*param.storages.values(), param.stream[1])].append(at)
        self._buckets = []
        for places in alike.values():
            storages = self._for_program(params[places[0]].storages)
            starts = range(0, len(places), length)
            self._buckets += [(places[start : start + length], storages) for start in starts]

    def _for_program(self, storages: Signature) -> Signature:
        """The program converts its inputs from the types that it names, so loading need not."""
        named = {x: self._program.operations[node].detail[1] for x, node in self._inputs.items()}
        return {
            operand: storages[operand]._replace(seen=Spec(storages[operand].seen.shape, dtype))
            for operand, dtype in named.items()
        }

    def _run(self, columns: Columns, numbers: Sequence[float]) -> None:
        for bucket, storages in self._buckets:
            tensors: Columns = {x: [each[at] for at in bucket] for x, each in columns.items()}
            streams = [self._params[at].stream for at in bucket]
            step: Array = None
            if self._stochastic:
                counted = STEP_COUNT in tensors
                step = self._backend.stack(tensors[STEP_COUNT]) + 1 if counted else numbers[-1]
            if self._in_parts and not self._params[bucket[0]].state.transposed:
                self._run_in_parts(self._in_parts, tensors, storages, numbers, streams[0], step)
            else:
                evaluator = self._evaluators[len(bucket) > 1]
                self._step(evaluator, tensors, storages, numbers, streams, self._shape, step)

    def _stretches(self) -> Iterator[tuple[int, int]]:
        """Yield where some rows begin and end. Each stretch begins with a block."""
        rows, length = self._shape[0], math.prod(self._shape[1:])
        fewest = BLOCK // math.gcd(BLOCK, length)
        taken = fewest * capacity(fewest * length * _ROUNDING_BYTES)
        return ((start, min(start + taken, rows)) for start in range(0, rows, taken))

    def _run_in_parts(
        self,
        evaluator: Evaluator,
        tensors: Columns,
        storages: Signature,
        numbers: Sequence[float],
        stream: tuple[int, Shape],
        step: Array,
    ) -> None:
        length, (first, strides) = math.prod(self._shape[1:]), stream
        for start, stop in self._stretches():
            shape, part, own = (stop - start, *self._shape[1:]), dict(tensors), dict(storages)
            for operand in (x for x in storages if x.is_array):
                (tensor,), (stored, seen, *_) = tensors[operand], storages[operand]
                rows = slice(start, stop)
                if storages[operand].is_coded and len(stored.shape) == 2:  # Its rows are blocks.
                    rows = slice(*(-(-row * length // BLOCK) for row in (start, stop)))
                piece = self._backend.piece(tensor, (rows,))
                part[operand] = [piece]
                own[operand] = storages[operand]._replace(
                    stored=Spec(tuple(piece.shape), stored.dtype), seen=Spec(shape, seen.dtype)
                )
            last = stop == self._shape[0]
            streams = [(first + start * strides[0], strides)]
            self._step(evaluator, part, own, numbers, streams, shape, step, last)

    def _step(
        self,
        evaluator: Evaluator,
        tensors: Columns,
        storages: Signature,
        numbers: Sequence[float],
        streams: Sequence[tuple[int, Shape]],
        shape: Shape,
        step: Array,
        last: bool = True,
    ) -> None:
        """Step a tensor for each stream. The counters advance with a parameter's `last` part."""
        backend, stacked = self._backend, len(streams) > 1
        access, lead = self._access[stacked], (len(streams),) if stacked else ()

        def load(operand: Operand) -> Array:
            x = backend.stack(tensors[operand]) if stacked else tensors[operand][0]
            return access.load(storages[operand], x)

        results = self._compute(evaluator, load, numbers)
        random = None
        if self._stochastic:
            firsts, strides = zip(*streams, strict=True)
            random = access.random_bits(firsts, shape, step, self._like, strides[0])
        for operand, (x, held) in zip(self._targets, results, strict=True):
            if not (last or operand.is_array):
                continue
            storage, targets = storages[operand], tensors[operand]
            storage = storage._replace(seen=Spec(storage.seen.shape, held))
            if random is not None and storage.noise is not None:
                x = backend.xp.broadcast_to(x, (*lead, *shape))
                held = storage.stored.dtype if storage.is_coded else "float32"
            x = access.store(storage, x, random)
            if stacked:  # A result that is the same for all has a first axis of length 1.
                values = backend.unstack(cast(backend, x, held, storage.stored.dtype))
                backend.assign_all(targets, [*values] * (len(targets) // len(values)))
            else:
                backend.assign(targets[0], x)
