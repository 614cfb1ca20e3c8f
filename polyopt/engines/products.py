"""Step a rule that multiplies matrices: a kernel, the framework's products of a stack, a kernel."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from polyopt.compiler.products import Stages, split_at_products
from polyopt.compiler.program import PARAM, Program, shape_of
from polyopt.compiler.sweeps import schedule
from polyopt.core.dtypes import FLOAT_SIZES, Shape
from polyopt.core.state import Spec
from polyopt.engines.backend import Backend, View
from polyopt.engines.buckets import capacity
from polyopt.engines.checked import Gradients
from polyopt.engines.foreach.evaluation import Evaluator, peak_bytes
from polyopt.engines.foreach.scratch import Scratch
from polyopt.engines.fused import Kernels, Launch, Numbers
from polyopt.engines.members import Member
from polyopt.rule import Array


def _layer(stack: View, at: int) -> View:
    address = stack.address + at * stack.strides[0]
    return stack._replace(shape=stack.shape[1:], address=address, strides=stack.strides[1:])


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
        self.before = Kernels(backend, schedule(stages.before), linked)
        self.after = Kernels(backend, schedule(stages.after), linked)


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
        inputs = {each.detail: each.labels for each in stages.middle.records if each.op == "input"}
        self._specs = {
            link.number: Spec(shape_of(inputs[link.number, link.dtype], extents), link.dtype)
            for link in (*stages.operands, *stages.products)
        }
        size = sum(math.prod(shape) * FLOAT_SIZES[dtype] for shape, dtype in self._specs.values())
        size += peak_bytes(stages.middle, extents)
        length = min(capacity(size), backend.most_stacked(self._like, size))
        self._members = [members[at : at + length] for at in range(0, len(members), length)]
        self._buckets: dict[int, _Bucket] = {}
        self._own: dict[tuple[int, Shape], Array] = {}
        self._alone, self._together = (
            Evaluator(backend, stages.middle, extents, self._like, stacked)
            for stacked in (False, True)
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
            calls.append(bucket.before.prepare(launch, grads, [numbers]))
            calls.append(partial(self._multiply, stacks, len(members), numbers))
            calls.append(bucket.after.prepare(launch, grads, [numbers]))

        def run() -> None:
            for call in calls:
                call()

        return run

    def _multiply(self, stacks: dict[int, Array], length: int, numbers: Numbers) -> None:
        results = tuple(new for _, new in self._stages.middle.results)
        if length > 1:
            values = self._together(results, stacks.__getitem__, numbers)
        else:  # A library's product of stacks may add in another order than that of matrices.
            found = self._alone(results, lambda number: stacks[number][0, ...], numbers)
            values = [(self._backend.xp.reshape(x, (1, *x.shape)), dtype) for x, dtype in found]
        for link, (value, _) in zip(self._stages.products, values, strict=True):
            self._backend.assign(stacks[link.number], value)
        self._backend.addresses(list(stacks.values()))  # This waits for the host's queued work.
