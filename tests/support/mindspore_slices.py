"""Optimizers whose weights MindSpore slices, and the comparison of a slice with one process."""

import contextlib
import functools

import mindspore
import numpy as np
from mindspore import Parameter, Tensor
from mindspore.common.initializer import initializer
from mindspore.nn.utils import no_init_parameters

import polyopt
import polyopt_mindspore
import problems

SHAPES = [(16, 32), (32, 32), (32,)]
WEIGHTS, GRADIENTS = problems.weights(SHAPES), problems.gradients(4, SHAPES)
LRS = [0.03 * problems.rate_factor(step) for step in range(len(GRADIENTS))]
_RULES = [
    polyopt.SGD(momentum=0.9, dampening=0.1),
    polyopt.Adam(amsgrad=True),
    polyopt.RMSprop(momentum=0.5, centered=True),
    polyopt.ASGD(t0=2.0),
    polyopt.SAG(batches=3),
    polyopt.FTRL(l1=0.01),
    polyopt.Adagrad(initial_accumulator_value=0.3),
    *(
        getattr(polyopt, name)()
        for name in (
            *("AdamW", "Lion", "ScheduleFreeAdamW", "ScheduleFreeSGD", "ADOPT", "AdEMAMix"),
            *("AdaBelief", "Adadelta", "Adamax", "Adan", "NAdam", "ProximalAdagrad", "RAdam"),
            "Rprop",
        )
    ),
]
_DROP_INS = {
    "SGD": {"momentum": 0.9, "dampening": 0.1},
    "Momentum": {"momentum": 0.9, "use_nesterov": True},
    "FTRL": {"learning_rate": 0.03, "l1": 0.01},
    "AdamWeightDecay": {"weight_decay": 0.05},
    **{name: {} for name in ("Adagrad", "Adadelta", "Adam", "LazyAdam", "AdaMax", "RMSProp")},
    **{name: {} for name in ("ASGD", "Rprop", "ProximalAdagrad")},
}
# Every rule and every drop-in that updates each element by itself.
ELEMENTWISE = {
    rule.name: functools.partial(polyopt_mindspore.Optimizer, rule=rule, learning_rate=LRS)
    for rule in _RULES
} | {
    f"nn.{name}": functools.partial(
        getattr(polyopt_mindspore, name), **{"learning_rate": LRS} | arguments
    )
    for name, arguments in _DROP_INS.items()
}


def build(make, dtype="float32", lazy=False):
    """Return an optimizer over new weights. Lazy ones are random, so a run starts with `load`."""
    if lazy:
        firsts = [initializer("normal", shape, getattr(mindspore, dtype)) for shape in SHAPES]
    else:
        firsts = [Tensor(array.astype(dtype)) for array in WEIGHTS]
    with no_init_parameters() if lazy else contextlib.nullcontext():
        return make([Parameter(first, f"w{at}") for at, first in enumerate(firsts)])


def first_slice(array, shape):
    """Return the block of this shape that the first rank holds."""
    return np.ascontiguousarray(array[tuple(map(slice, shape))]).reshape(shape)


def cut(arrays, optimizer):
    pairs = zip(arrays, optimizer.parameters, strict=True)
    return [Tensor(first_slice(array, param.shape), param.dtype) for array, param in pairs]


def load(optimizer, weights=WEIGHTS):
    """Give the weights their values as `load_param_into_net` does, unseen by the optimizer."""
    for param, value in zip(optimizer.parameters, cut(weights, optimizer), strict=True):
        param.set_data(value, param.sliced)


def train(optimizer, compiled, gradients=GRADIENTS):
    def step(*grads):
        return optimizer(grads)

    step = mindspore.jit(step, fullgraph=True) if compiled else step
    for grads in gradients:
        step(*cut(grads, optimizer))


def contents(optimizer):
    saved = optimizer.parameters_dict()
    return {key: np.array(x.asnumpy()) for key, x in saved.items() if key != "polyopt"}


def assert_holds_first_slices(optimizer, whole):
    """Weights are compared by the distance that they moved, and state by its size."""
    found, expected = contents(optimizer), contents(whole)
    assert found.keys() == expected.keys()
    for key, array in found.items():
        wanted, start = first_slice(expected[key], array.shape), None
        if key.removeprefix("master_param.") in ("w0", "w1", "w2"):
            rounded = WEIGHTS[int(key[-1])].astype(expected[key[-2:]].dtype)
            start = [first_slice(rounded, array.shape)]
        assert problems.drift([array], [wanted], start) < 2e-5, key
