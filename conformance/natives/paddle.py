"""The classes of `paddle.optimizer`."""

import paddle

from conformance.drop_in_cases import resolved
from conformance.natives import class_of
from conformance.problem import parameters, record
from polyopt_paddle.driver import PaddleDriver


def run(setting, problem, dtype, ours=False, device="cpu"):
    driver, arguments = PaddleDriver(device), resolved(setting.arguments)
    params = parameters(driver, problem, dtype)
    schedule = paddle.optimizer.lr.LambdaDecay(arguments["learning_rate"], problem.factor)
    arguments |= {"learning_rate": schedule} if problem.scheduled else {}
    optimizer = class_of(setting.native, ours)(parameters=params, **arguments)

    def step(number, grads):
        for param, grad in zip(params, grads, strict=True):
            param.clear_gradient(set_to_zero=False)
            param.grad = paddle.to_tensor(grad, place=device)
        optimizer.step()
        schedule.step()

    def states():
        found, saved = [{} for _ in params], optimizer.state_dict()
        found[0] |= saved.pop("LR_Scheduler", {})
        for key, value in saved.items():
            name, slot = key.removesuffix("_0").split("_", 1)
            found[int(name[1:])][slot] = value
        return found

    return record(driver, problem, dtype, params, step, states, paddle.Tensor.numpy)
