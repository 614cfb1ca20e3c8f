"""The classes of `mindspore.nn`."""

import re

import mindspore

from conformance.drop_in_cases import with_rate_list
from conformance.natives import class_of
from conformance.problem import parameters, record
from polyopt_mindspore import Optimizer
from polyopt_mindspore.driver import MindSporeDriver

# On these small tensors, threads that wait for each other cost far more than they save.
mindspore.device_context.cpu.op_tuning.threads_num(1)
_ON_THE_HOST = range(10, 20)


class Driver(MindSporeDriver):
    """It also takes bfloat16, which NumPy 2 cannot read from MindSpore, and compiles only once."""

    def parameter(self, name, array):
        if array.dtype.name != "bfloat16":
            return super().parameter(name, array)
        param = super().parameter(name, array.astype("float32"))
        param.set_dtype(mindspore.bfloat16)
        return param

    def own(self, params, rule, **options):
        return Optimizer(params, rule, **options)

    def step(self, optimizer, params, grads):
        optimizer(tuple(map(self._tensor, grads)))

    def in_graph(self, optimizer):
        @mindspore.jit(fullgraph=True)
        def graph(*gradients):
            return optimizer(gradients)

        return lambda gradients: graph(*gradients)  # A tuple would be compiled in as a constant.


def run(setting, problem, dtype, ours=False, device="cpu", graph=False):
    """With `graph`, ten steps stay outside it, so each route must find the other's state."""
    driver = Driver(device)
    params = parameters(driver, problem, dtype, "w")
    optimizer = class_of(setting.native, ours)(params, **with_rate_list(setting, problem))
    in_graph = driver.in_graph(optimizer) if graph else optimizer
    states = [{} for _ in params]
    for key, value in optimizer.parameters_dict().items():
        prefix, at = re.fullmatch(r"(.*?)(?:w(\d))?", key).groups()
        if prefix and not prefix.startswith("Parameter$"):  # This placeholder's number varies.
            states[int(at or 0)][prefix] = value

    def step(number, grads):
        driver.step(optimizer if number in _ON_THE_HOST else in_graph, params, grads)

    return record(driver, problem, dtype, params, step, lambda: states, mindspore.Tensor.asnumpy)
