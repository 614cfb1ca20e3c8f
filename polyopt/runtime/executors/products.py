"""Step a rule with linear algebra: kernels take turns with the framework's work on a stack."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial

from polyopt.compiler.ir import PARAM, Program, shape_of
from polyopt.compiler.loops import loop_nest
from polyopt.compiler.products import Stages, split_at_products
from polyopt.model.arrays import FLOAT_SIZES, Shape, Spec
from polyopt.rule import Array
from polyopt.runtime.backend import Backend, View
from polyopt.runtime.buckets import capacity
from polyopt.runtime.executors.foreach.evaluation import Evaluator, is_borrowed, peak_bytes
from polyopt.runtime.executors.foreach.scratch import Scratch
from polyopt.runtime.executors.fused import Kernels, Launch, Numbers
from polyopt.runtime.operands import Member
from polyopt.runtime.plan import Gradients


def _layer(stack: View, at: int) -> View:
    address = stack.address + at * stack.strides[0]
    return stack._replace(shape=stack.shape[1:], address=address, strides=stack.strides[1:])


def _shaped(backend: Backend, x: Array, shape: Shape) -> Array:
    return x if tuple(x.shape) == shape else backend.xp.reshape(x, shape)


class _Bucket:
    """Members of one shape, and the stacks in which their kernels meet the framework."""

    def __init__(
        self, backend: Backend, stages: Stages, members: Sequence[Member], stacks: dict[int, Array]
    ) -> None:
        self.stacks, views = stacks, list(map(backend.view, stacks.values()))
        linked = [
            each._replace(views=[*each.views, *(_layer(view, at) for view in views)])
            for at, each in enumerate(members)
        ]
        self.kernels = [
            Kernels(backend, loop_nest(each), linked) if each.changes else None
            for each in stages.kernels
        ]


class ProductPlan:
    """For members of one shape, with one list of numbers."""

    def __init__(
        self,
        backend: Backend,
        program: Program,
        extents: Sequence[int],
        members: Sequence[Member],
        scratch: Scratch,
    ) -> None:
        self._backend, self._scratch = backend, scratch
        self._like, self._device = members[0].tensors[PARAM], members[0].views[PARAM].device
        self._stages = stages = split_at_products(program, backend.multiplies_bfloat16(self._like))
        program, links = stages.framework, {link.number for link in stages.links}
        inputs = [program.records[node] for node in program.needed()]
        specs = {
            each.detail[0]: Spec(shape_of(each.labels, extents), each.detail[1])
            for each in inputs
            if each.op == "input"
        }
        self._specs = {number: spec for number, spec in specs.items() if number in links}
        self._state_shapes = {number: x.shape for number, x in specs.items() if number not in links}
        size = sum(math.prod(shape) * FLOAT_SIZES[dtype] for shape, dtype in self._specs.values())
        size += peak_bytes(program, extents)
        length = min(capacity(size), backend.most_stacked(self._like, size))
        if type(backend).stack is Backend.stack and (self._state_shapes or program.uses({"take"})):
            length = 1
        results = iter(program.results)
        self._turns = [tuple(next(results)[1] for _ in each) for each in stages.products]
        self._state = [(program.records[old].detail[0], new) for old, new in results]
        self._turns.append(tuple(new for _, new in self._state))
        self._members = [members[at : at + length] for at in range(0, len(members), length)]
        self._buckets: dict[int, _Bucket] = {}
        self._own: dict[tuple[int, Shape], Array] = {}
        self._alone, self._together = (
            Evaluator(backend, program, extents, self._like, stacked) for stacked in (False, True)
        )

    def _stack(self, number: int, length: int) -> Array:
        shape, dtype = (length, *self._specs[number].shape), self._specs[number].dtype
        room = (self._backend, number, dtype, (shape,), self._device, self._like)
        if joined := self._scratch.joined(*room):
            return joined.views[0]
        if (number, shape) not in self._own:
            self._own[number, shape] = self._backend.empty(Spec(shape, dtype), self._like)
        return self._own[number, shape]

    def prepare(self, launch: Launch, grads: Gradients, numbers: Numbers) -> Callable[[], None]:
        calls: list[Callable[[], None]] = []
        for at, members in enumerate(self._members):
            stacks = {number: self._stack(number, len(members)) for number in self._specs}
            bucket = self._buckets.get(at)
            if bucket is None or any(stacks[n] is not x for n, x in bucket.stacks.items()):
                bucket = self._buckets[at] = _Bucket(self._backend, self._stages, members, stacks)
            kernels = [x.prepare(launch, grads, [numbers]) if x else None for x in bucket.kernels]
            calls.append(partial(self._run, members, stacks, kernels, numbers))

        def run() -> None:
            for call in calls:
                call()

        return run

    def _load(self, members: Sequence[Member], stacks: dict[int, Array], number: int) -> Array:
        # A library's product of stacks may add in another order than that of matrices.
        alone, backend = len(members) == 1, self._backend
        if number in stacks:
            return stacks[number][0, ...] if alone else stacks[number]
        tensors = [_shaped(backend, x.tensors[number], self._state_shapes[number]) for x in members]
        return tensors[0] if alone else backend.stack(tensors)

    def _run(
        self,
        members: Sequence[Member],
        stacks: dict[int, Array],
        kernels: Sequence[Callable[[], None] | None],
        numbers: Numbers,
    ) -> None:
        backend, alone = self._backend, len(members) == 1
        evaluator = self._alone if alone else self._together
        turns = evaluator.in_turns(self._turns, partial(self._load, members, stacks), numbers)
        for (
            kernel,
            links,
        ) in zip(kernels, self._stages.products, strict=False):
            if kernel:
                kernel()
            for link, (x, _) in zip(links, next(turns), strict=True):
                x = backend.xp.reshape(x, (1, *x.shape)) if alone else x
                backend.assign(stacks[link.number], x)
            backend.addresses(list(stacks.values()))  # This waits for the host's queued work.
        found = [  # One array may be the new value of another.
            x * 1.0 if is_borrowed(self._stages.framework, node) else x
            for (_, node), (x, _) in zip(self._state, next(turns), strict=True)
        ]
        for (number, _), x in zip(self._state, found, strict=True):
            layers = [x] if alone else backend.unstack(x)
            for member, layer in zip(members, itertools.cycle(layers)):
                target = member.tensors[number]
                backend.assign(target, _shaped(backend, layer, tuple(target.shape)))
        if found:
            backend.addresses([x.tensors[number] for x in members for number, _ in self._state])
        if last := kernels[-1]:
            last()
