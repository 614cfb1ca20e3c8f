"""The classes of `mindspore.nn`."""

import re

import mindspore

from conformance.drop_in_cases import with_rate_list
from conformance.natives import class_of
from conformance.problem import parameters, record
from polyopt_mindspore.driver import MindSporeDriver

# On these small tensors, threads that wait for each other cost far more than they save.
mindspore.device_context.cpu.op_tuning.threads_num(1)
_ON_THE_HOST = range(10, 20)


def run(setting, problem, dtype, ours=False, device="cpu", graph=False):
    """With `graph`, ten steps stay outside it, so each route must find the other's state."""
    driver = MindSporeDriver(device)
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
