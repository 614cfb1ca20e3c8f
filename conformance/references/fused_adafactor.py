"""MindSpore's operators `FusedAdaFactor` and `FusedAdaFactorWithGlobalNorm`."""

import numpy as np
from mindspore import Tensor, ops

from conformance.problem import parameters, record
from polyopt_mindspore.driver import MindSporeDriver


def run(rule, norms, problem, dtype="float32"):
    driver = MindSporeDriver()
    switches = rule.scale_parameter, rule.beta1 is not None, bool(rule.weight_decay)
    operator = (ops.FusedAdaFactorWithGlobalNorm if norms else ops.FusedAdaFactor)(*switches)
    params, inputs, used = parameters(driver, problem, dtype), [], []
    for shape in (param.shape for param in params):
        shapes = {"update_average": shape if switches[1] else None}
        shapes["row_squares"] = shape[:-1] if len(shape) > 1 else None
        shapes["column_squares"] = shape[:-2] + shape[-1:] if len(shape) > 1 else None
        shapes["square_average"] = None if len(shape) > 1 else shape
        spare = {"update_average": shape}
        state = {
            key: driver.parameter(key, np.zeros(each or spare.get(key, 1), dtype))
            for key, each in shapes.items()
        }
        inputs.append(state.values())
        used.append({key: each for key, each in state.items() if shapes[key]})

    def step(number, grads):
        beta2, rate = 1 - (number + 1) ** rule.beta2_decay, rule.lr * problem.factor(number)
        # An input whose switch is off must have no effect.
        numbers = rule.eps, rule.d, rule.beta1 or 0.9, beta2, rule.weight_decay or 0.1, rate
        settings = [Tensor(np.array(each, np.float32)) for each in numbers]
        norm = [Tensor(np.float32(norms[number]))] if norms else []
        for param, grad, state in zip(params, grads, inputs, strict=True):
            operator(*settings, Tensor(grad), param, *state, *norm)

    return record(driver, problem, dtype, params, step, lambda: used)
