"""Step a rule with linear algebra: kernels take turns with the framework's work on a stack."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial

from polyopt.compiler.ir import PARAM, Operand, Program, shape_of
from polyopt.compiler.loops import loop_nest
from polyopt.compiler.products import Stages, split_at_products
from polyopt.model.arrays import FLOAT_SIZES, Shape, Spec
from polyopt.rule import Array
from polyopt.runtime.backend import Backend, View
from polyopt.runtime.buckets import capacity
from polyopt.runtime.executors.foreach.evaluation import Evaluator, is_borrowed, peak_bytes
from polyopt.runtime.executors.foreach.scratch import Scratch
from polyopt.runtime.executors.fused import Kernels, Launch
from polyopt.runtime.operands import Operands
from polyopt.runtime.plan import Gradients
from polyopt.runtime.routes import Numbers


def _layer(stack: View, at: int) -> View:
    address = stack.address + at * stack.strides[0]
    return stack._replace(shape=stack.shape[1:], address=address, strides=stack.strides[1:])


def _shaped(backend: Backend, x: Array, shape: Shape) -> Array:
    return x if tuple(x.shape) == shape else backend.xp.reshape(x, shape)


class _Bucket:
    """Parameters of one shape, and the stacks in which their kernels meet the framework."""

    def __init__(
        self,
        backend: Backend,
        stages: Stages,
        params: Sequence[Operands],
        stacks: dict[Operand, Array],
        engine: str,
    ) -> None:
        self.stacks, views = stacks, {x: backend.view(stack) for x, stack in stacks.items()}
        linked = [
            each.with_views({x: _layer(view, at) for x, view in views.items()})
            for at, each in enumerate(params)
        ]
        self.kernels = [
            Kernels(backend, loop_nest(each), linked, engine=engine) if each.changes else None
            for each in stages.kernels
        ]


class ProductExecutor:
    """For parameters of one shape, with one list of numbers."""

    def __init__(
        self,
        backend: Backend,
        program: Program,
        extents: Sequence[int],
        params: Sequence[Operands],
        scratch: Scratch,
        engine: str,
    ) -> None:
        self._backend, self._scratch, self._engine = backend, scratch, engine
        self._like, self._device = params[0].tensors[PARAM], params[0].views[PARAM].device
        self._stages = stages = split_at_products(program, backend.multiplies_bfloat16(self._like))
        program, links = stages.framework, {link.operand for link in stages.links}
        inputs = [program.operations[node] for node in program.needed()]
        specs = {
            each.detail[0]: Spec(shape_of(each.labels, extents), each.detail[1])
            for each in inputs
            if each.op == "input"
        }
        self._specs = {operand: spec for operand, spec in specs.items() if operand in links}
        self._state_shapes = {
            operand: x.shape for operand, x in specs.items() if operand not in links
        }
        size = sum(math.prod(shape) * FLOAT_SIZES[dtype] for shape, dtype in self._specs.values())
        size += peak_bytes(program, extents)
        length = min(capacity(size), backend.most_stacked(self._like, size))
        if type(backend).stack is Backend.stack and (self._state_shapes or program.uses({"take"})):
            length = 1
        results = iter(program.results)
        self._turns = [tuple(next(results)[1] for _ in each) for each in stages.products]
        self._state = [(program.operand(old), new) for old, new in results]
        self._turns.append(tuple(new for _, new in self._state))
        self._params = [params[at : at + length] for at in range(0, len(params), length)]
        self._buckets: dict[int, _Bucket] = {}
        self._own: dict[tuple[Operand, Shape], Array] = {}
        self._alone, self._together = (
            Evaluator(backend, program, extents, self._like, stacked) for stacked in (False, True)
        )

    def _stack(self, operand: Operand, length: int) -> Array:
        shape, dtype = (length, *self._specs[operand].shape), self._specs[operand].dtype
        room = (self._backend, operand, dtype, (shape,), self._device, self._like)
        if joined := self._scratch.joined(*room):
            return joined.views[0]
        if (operand, shape) not in self._own:
            self._own[operand, shape] = self._backend.empty(Spec(shape, dtype), self._like)
        return self._own[operand, shape]

    def prepare(self, launch: Launch, grads: Gradients, numbers: Numbers) -> Callable[[], None]:
        calls: list[Callable[[], None]] = []
        for at, params in enumerate(self._params):
            stacks = {operand: self._stack(operand, len(params)) for operand in self._specs}
            bucket = self._buckets.get(at)
            if bucket is None or any(stacks[link] is not x for link, x in bucket.stacks.items()):
                bucket = _Bucket(self._backend, self._stages, params, stacks, self._engine)
                self._buckets[at] = bucket
            kernels = [x.prepare(launch, grads, [numbers]) if x else None for x in bucket.kernels]
            calls.append(partial(self._run, params, stacks, kernels, numbers))

        def run() -> None:
            for call in calls:
                call()

        return run

    def _load(
        self, params: Sequence[Operands], stacks: dict[Operand, Array], operand: Operand
    ) -> Array:
        # A library's product of stacks may add in another order than that of matrices.
        alone, backend = len(params) == 1, self._backend
        if operand in stacks:
            return stacks[operand][0, ...] if alone else stacks[operand]
        tensors = [
            _shaped(backend, x.tensors[operand], self._state_shapes[operand]) for x in params
        ]
        return tensors[0] if alone else backend.stack(tensors)

    def _run(
        self,
        params: Sequence[Operands],
        stacks: dict[Operand, Array],
        kernels: Sequence[Callable[[], None] | None],
        numbers: Numbers,
    ) -> None:
        backend, alone = self._backend, len(params) == 1
        evaluator = self._alone if alone else self._together
        turns = evaluator.in_turns(self._turns, partial(self._load, params, stacks), numbers)
        for kernel, links in zip(kernels, self._stages.products, strict=False):
            if kernel:
                kernel()
            for link, (x, _) in zip(links, next(turns), strict=True):
                x = backend.xp.reshape(x, (1, *x.shape)) if alone else x
                backend.assign(stacks[link.operand], x)
            backend.addresses(list(stacks.values()))  # This waits for the host's queued work.
        found = [  # One array may be the new value of another.
            x * 1.0 if is_borrowed(self._stages.framework, node) else x
            for (_, node), (x, _) in zip(self._state, next(turns), strict=True)
        ]
        for (operand, _), x in zip(self._state, found, strict=True):
            layers = [x] if alone else backend.unstack(x)
            for param, layer in zip(params, itertools.cycle(layers)):
                target = param.tensors[operand]
                backend.assign(target, _shaped(backend, layer, tuple(target.shape)))
        if found:
            backend.addresses([x.tensors[operand] for x in params for operand, _ in self._state])
        if last := kernels[-1]:
            last()
