"""A step made only of MindSpore's operations, for its graph compiler and for its devices.

All that changes from step to step is in parameters, so a step never visits the host. The compiler
reads the methods from `construct` down, and understands only simple Python.
"""

import itertools
from typing import Any

import mindspore
from mindspore import Tensor, nn, ops
from mindspore._c_expression.amp import AmpLevel, create_amp_strategy
from mindspore.common.sparse_tensor import RowTensorInner

from polyopt.state import Spec
from polyopt_mindspore.backend import BACKEND, dtypes
from polyopt_mindspore.binding import new_parameter
from polyopt_mindspore.groups import Groups
from polyopt_mindspore.plan import Plan

_serial_numbers = itertools.count()  # The parameters of one graph need distinct names.
_assign, _cast, _reshape, _gather = ops.Assign(), ops.Cast(), ops.Reshape(), ops.Gather()


class GraphStep(nn.Cell):  # type: ignore[misc]
    """Follows a plan. Its numbers are parameters that no checkpoint holds."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(auto_prefix=False)
        numbers = tuple(
            new_parameter(Spec((), dtype), f"polyopt_number_{next(_serial_numbers)}")
            for _, dtype in plan.numbers
        )
        sources = [numbers[each] if type(each) is int else each for each in plan.sources]
        # Through `__dict__`, so that the cell does not take these parameters for its own.
        self.__dict__.update(
            plan=plan,
            numbers=numbers,
            sources=tuple(sources),
            tensors=tuple(plan.tensors),
            global_step=plan.global_step,
            count=plan.count,
            offsets=tuple(plan.offsets),
            calls=tuple(map(tuple, plan.calls)),
            counts=tuple(plan.counts),
            powers=tuple(plan.powers),
            flags=tuple(plan.flags),
            has_eval_mode=plan.has_eval_mode,
            evaluating=numbers[plan.evaluating],
            one=numbers[plan.one],
            _dtypes=dtypes(plan.params),
        )
        self.amp_strategy = create_amp_strategy(AmpLevel.AmpO0, mindspore.float32, [], [])
        self.take(plan)

    def take(self, plan: Plan) -> bool:
        """Adopt the numbers of a plan, if it has the same structure. Say whether it has."""
        if plan.structure() != self.plan.structure():
            return False
        for parameter, (value, _) in zip(self.numbers, plan.numbers, strict=True):
            BACKEND.write(parameter, value)
        return True

    def suits(self, groups: Groups) -> bool:
        """Whether no parameter was cast, frozen or thawed since the plan was made."""
        uncast = dtypes(self.plan.params) == self._dtypes
        return bool(uncast and groups.frozen() == self.plan.frozen)

    def construct(self, gradients: Any) -> bool:
        if self.has_eval_mode:  # noqa: SIM102  Other rules are spared a branch in the graph.
            if self.evaluating:
                raise RuntimeError(
                    "The optimizer is in eval mode. Call its train() before stepping."
                )
        return self.update(gradients)

    def update(self, gradients: Any) -> bool:
        self._check(gradients)
        position = self.global_step
        settings: Any = ()
        for source in self.sources:
            settings += (_reshape(_setting(source, position), ()),)
        steps: Any = ()
        for offset in self.offsets:
            steps += (_reshape(position + self.numbers[offset], ()),)

        for function, borrowed, dtype, lazy, place, _, held, step, changing, numbers in self.calls:
            targets = _picked(self.tensors, held)
            inputs = (
                _cast(steps[step], dtype),
                _all_cast(_picked(settings, changing), dtype),
                _picked(self.numbers, numbers),
            )
            grad, rows, old = gradients[place], None, targets
            if isinstance(grad, RowTensorInner):
                values = _cast(grad.values, dtype)
                if lazy:
                    rows = grad.indices
                    grad, old = _summed_by_row(values, rows), _rows_of(targets, rows)
                else:
                    grad = ops.unsorted_segment_sum(values, grad.indices, targets[0].shape[0])
            new = function(old[0], _cast(grad, dtype), inputs[0], inputs[1], inputs[2], old[1:])
            _store(targets, _copied(new, borrowed, self.one), rows)

        for at, step in self.counts:
            _fill(self.tensors[at], steps[step])
        for at, step, base in self.powers:
            _fill(self.tensors[at], self.numbers[base] ** _cast(steps[step], mindspore.float32))
        for at, value in self.flags:
            _fill(self.tensors[at], self.numbers[value])
        _assign(self.global_step, position + ops.ones_like(position))
        return True

    def _check(self, gradients: Any) -> None:
        if len(gradients) != self.count:
            raise ValueError(
                f"Expected a tuple of {self.count} gradients, one for each of "
                f"optimizer.parameters, but got {len(gradients)}."
            )
        for _, _, _, _, place, name, held, _, _, _ in self.calls:
            grad, shape = gradients[place], self.tensors[held[0]].shape
            if grad is None:
                raise ValueError(
                    f"Parameter '{name}' has no gradient, and a graph cannot skip it. Pass zeros, "
                    "or set its requires_grad to False before compiling."
                )
            if isinstance(grad, Tensor) and grad.shape != shape:
                raise ValueError(
                    f"The gradient of parameter '{name}' must have shape {shape}, but has "
                    f"{grad.shape}. Check that it belongs there."
                )


def _setting(source: Any, position: Any) -> Any:
    if not isinstance(source, Tensor):
        return source(position)
    return _gather(source, position, 0) if source.ndim else source


def _picked(items: Any, places: Any) -> Any:
    picked: Any = ()
    for place in places:
        picked += (items[place],)
    return picked


def _all_cast(tensors: Any, dtype: Any) -> Any:
    cast: Any = ()
    for tensor in tensors:
        cast += (_cast(tensor, dtype),)
    return cast


def _fill(target: Any, value: Any) -> None:
    _assign(target, ops.broadcast_to(_cast(value, target.dtype), target.shape))


def _summed_by_row(values: Any, rows: Any) -> Any:
    # A repeated row is updated once for each mention, alike. That keeps every shape static.
    places = ops.unique(rows)[1]
    return _gather(ops.unsorted_segment_sum(values, places, rows.shape[0]), places, 0)


def _rows_of(tensors: Any, rows: Any) -> Any:
    taken: Any = ()
    for tensor in tensors:
        taken += (_gather(tensor, rows, 0) if tensor.ndim else tensor,)
    return taken


def _copied(results: Any, borrowed: Any, one: Any) -> Any:
    own: Any = ()
    for at in range(len(results)):
        result = results[at]
        own += (result * _cast(one, result.dtype) if borrowed[at] else result,)
    return own


def _store(targets: Any, results: Any, rows: Any) -> None:
    for at in range(len(targets)):
        result = ops.depend(results[at], results)  # Nothing is written until all is computed.
        if rows is not None and targets[at].ndim:
            ops.scatter_update(targets[at], rows, result)
        else:
            _assign(targets[at], result)
