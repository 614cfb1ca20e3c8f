"""A step made only of MindSpore's operations, for its graph compiler and for its devices.

All that changes from step to step is in Parameters, so a step never visits the host.

A compiled graph follows `set` where only numbers change, unless an operator holds one as a
constant, as it does SGD's dampening and uncentered RMSProp's options. Centralization cannot be
combined with a schedule of coupled weight decay.

The step count and the learning rate are float32, and so are an operator's betas. Weights agree with
the fused engine to 1e-5 of the distance moved, or 1e-4 for the first steps of RAdam and AdaBelief
at beta2 = 0.999. At that beta2, an operator's second moment differs by 1.3e-5.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from mindspore import Tensor, nn, ops

from polyopt.adapter import Array, Spec
from polyopt_mindspore import private
from polyopt_mindspore.backend import BACKEND, dtypes, shapes
from polyopt_mindspore.namespace import dtype_name
from polyopt_mindspore.parameters import new_parameter
from polyopt_mindspore.program import GradientSpec, GradientSpecs, StepProgram
from polyopt_mindspore.state import serial_numbers

# The kinds of gradients that were compiled for, under names that `getattr` can take in a graph.
NAMED_GRADIENTS: dict[str, GradientSpecs] = {}


def gradient_specs(gradients: Sequence[Array]) -> GradientSpecs:
    """Describe the gradients of a step outside the compiler. None of them is None."""
    return tuple(
        GradientSpec(tuple(private.shape_of(grad)), dtype_name(private.dtype_of(grad)))
        if isinstance(grad, Tensor)
        else GradientSpec((), dtype_name(grad.values.dtype), sparse=True)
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


def _inferred(shape: Any, kind: Any) -> GradientSpec | None:
    """`kind` reads like Tensor[Float32] or RowTensor[Float32]."""
    container, _, dtype = str(kind).lower().rstrip("]").partition("[")
    if container == "rowtensor":
        return GradientSpec((), dtype, sparse=True)
    return GradientSpec(tuple(shape), dtype) if container.endswith("tensor") else None


name_gradients = _NameGradients()


class Refusal(nn.Cell):  # type: ignore[misc]
    """Takes the place of a `GraphStep`, and raises an error while it is being compiled."""

    def __init__(self, error: Exception) -> None:
        super().__init__()

        def fail() -> None:
            raise error

        self.fail = ops.constexpr(fail, reuse_result=False)

    def construct(self, gradients: Sequence[Array]) -> Any:
        return self.fail()


class GraphStep(nn.Cell):  # type: ignore[misc]
    """Runs a `StepProgram`. The program's numbers are Parameters that no checkpoint holds."""

    def __init__(self, program: StepProgram) -> None:
        super().__init__(auto_prefix=False)
        numbers = tuple(
            new_parameter(Spec((), dtype), f"polyopt_number_{next(serial_numbers)}")
            for _, dtype in program.script.numbers
        )
        # Through `__dict__`, so that the cell does not take these Parameters for its own.
        self.__dict__.update(
            program=program,
            numbers=numbers,
            evaluating=numbers[0],
            has_eval_mode=program.has_eval_mode,
            update=program.script.function(numbers),
            is_compiled=False,
            _values=[None] * len(numbers),
        )
        private.keep_from_autocast(self)
        self.adopt(program)

    def can_run(self, program: StepProgram) -> bool:
        """Whether a program differs from this graph's own in nothing but its numbers."""
        return bool(program.structure() == self.program.structure())

    def adopt(self, program: StepProgram) -> bool:
        """Take over a program's numbers if this graph can run it, and return whether it can."""
        if not self.can_run(program):
            return False
        for at, (value, _) in enumerate(program.script.numbers):
            if value != self._values[at]:
                BACKEND.write(self.numbers[at], value)
                self._values[at] = value
        self.__dict__.update(_assumed=self._assumptions())
        return True

    def _assumptions(self) -> object:
        binding, tensors = self.program.binding, self.program.tensors
        frozen, max_norm = binding.groups.frozen(), binding.stepper.max_grad_norm
        return shapes(tensors), dtypes(tensors), frozen, max_norm

    def is_current(self) -> bool:
        """Whether nothing was cast, reshaped, frozen, unfrozen or loaded since the last `adopt`."""
        return self._assumptions() == self._assumed and not self.program.binding.numbers_moved()

    def construct(self, gradients: Any) -> Any:
        if self.has_eval_mode:  # noqa: SIM102  Other rules are spared a branch in the graph.
            if self.evaluating:
                raise RuntimeError(
                    "The optimizer is in eval mode. Call its train() before stepping."
                )
        return self.update(gradients)
