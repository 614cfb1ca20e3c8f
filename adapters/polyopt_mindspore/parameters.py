"""Make the Parameters that hold state, in a form that MindSpore's compiler slices with a weight."""

import numpy as np
from mindspore import Parameter, Tensor

from polyopt.adapter import Spec
from polyopt_mindspore import private
from polyopt_mindspore.backend import BACKEND, compiler_may_slice


def new_parameter(spec: Spec, name: str, weight: Parameter | None = None) -> Parameter:
    """Return zeros that take no memory until they are written, which a placeholder never is.

    State of the shape of `weight` follows it. It is lazy if that is, so that a device makes only
    its own slice, and it counts as a clone, since the compiler slices nothing else with a weight.
    """
    if weight is not None and spec.shape != weight.shape:
        weight = None
    if weight is not None and weight.has_init and spec.dtype != "bfloat16":
        parameter = private.lazy_zeros(spec)
    else:
        parameter = Parameter(Tensor(0.0), name=name)
        if spec.dtype == "bfloat16":
            parameter.assign_value(BACKEND.empty(spec, None))
        else:
            parameter.assign_value(Tensor.from_numpy(np.zeros(*spec)))
        parameter.param_info.parameter_shape = spec.shape
    if weight is not None and compiler_may_slice():
        private.register_as_clone(parameter, weight)
    parameter.name, parameter.requires_grad = name, False
    return parameter
