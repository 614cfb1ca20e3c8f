"""A step made only of MindSpore's operations, for its graph compiler and for its devices.

All that changes from step to step is in parameters, so a step never visits the host.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from mindspore import Tensor, nn, ops

from polyopt.adapter import Array, Spec
from polyopt_mindspore import private
from polyopt_mindspore.backend import BACKEND, dtypes, shapes
from polyopt_mindspore.binding import new_parameter, serial_numbers
from polyopt_mindspore.groups import Groups
from polyopt_mindspore.namespace import dtype_name
from polyopt_mindspore.plan import Gradient, Gradients, Plan

# The kinds of gradients that were compiled for, under names that `getattr` can take in a graph.
NAMED_GRADIENTS: dict[str, Gradients] = {}


def described(gradients: Sequence[Array]) -> Gradients:
    return tuple(
        Gradient(tuple(private.shape_of(grad)), dtype_name(private.dtype_of(grad)))
        if isinstance(grad, Tensor)
        else None
        if grad is None
        else Gradient((), dtype_name(grad.values.dtype), sparse=True)
        for grad in gradients
    )


class _NameGradients(ops.PrimitiveWithInfer):  # type: ignore[misc]
    """Hands all shapes and types to Python at once. Reading them in a graph is slow to compile."""

    def __init__(self) -> None:
        super().__init__("NameGradients")
        self.set_const_prim(True)

    def __infer__(self, gradients: dict[str, Any]) -> dict[str, Any]:
        kinds = gradients["dtype"]
        pairs = zip(gradients["shape"], kinds, strict=True) if isinstance(kinds, Sequence) else ()
        found = tuple(itertools.starmap(_inferred, pairs))
        known = (name for name, each in NAMED_GRADIENTS.items() if each == found)
        name = next(known, f"graph_for_gradients_{len(NAMED_GRADIENTS)}")
        NAMED_GRADIENTS[name] = found
        return {"shape": None, "dtype": None, "value": name}


def _inferred(shape: Any, kind: Any) -> Gradient | None:
    """`kind` reads like Tensor[Float32] or RowTensor[Float32]."""
    container, _, dtype = str(kind).lower().rstrip("]").partition("[")
    if container == "rowtensor":
        return Gradient((), dtype, sparse=True)
    return Gradient(tuple(shape), dtype) if container.endswith("tensor") else None


name_gradients = _NameGradients()


class GraphStep(nn.Cell):  # type: ignore[misc]
    """Follows a plan. Its numbers are parameters that no checkpoint holds."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(auto_prefix=False)
        numbers = tuple(
            new_parameter(Spec((), dtype), f"polyopt_number_{next(serial_numbers)}")
            for _, dtype in plan.script.numbers
        )
        # Through `__dict__`, so that the cell does not take these parameters for its own.
        self.__dict__.update(
            plan=plan,
            numbers=numbers,
            evaluating=numbers[0],
            has_eval_mode=plan.has_eval_mode,
            update=plan.script.function(numbers),
            is_compiled=False,
            _layout=(shapes(plan.tensors), dtypes(plan.tensors)),
            _values=[None] * len(numbers),
        )
        private.keep_from_autocast(self)
        self.take(plan)

    def take(self, plan: Plan) -> bool:
        """Adopt the numbers of a plan, if it has the same structure. Say whether it has."""
        if not self.fits(plan):
            return False
        for at, (value, _) in enumerate(plan.script.numbers):
            if value != self._values[at]:
                BACKEND.write(self.numbers[at], value)
                self._values[at] = value
        self.plan.max_grad_norm = plan.max_grad_norm
        return True

    def fits(self, plan: Plan) -> bool:
        return bool(plan.structure() == self.plan.structure())

    def suits(self, groups: Groups) -> bool:
        """Whether no tensor was cast, reshaped, frozen or thawed since the plan was made."""
        tensors = self.plan.tensors
        unchanged = (shapes(tensors), dtypes(tensors)) == self._layout
        return bool(unchanged and groups.frozen() == self.plan.frozen)

    def construct(self, gradients: Any) -> Any:
        if self.has_eval_mode:  # noqa: SIM102  Other rules are spared a branch in the graph.
            if self.evaluating:
                raise RuntimeError(
                    "The optimizer is in eval mode. Call its train() before stepping."
                )
        return self.update(gradients)
