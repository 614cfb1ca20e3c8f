"""Small MindSpore runs, for the tests to compare."""

import contextlib
from unittest import mock

import mindspore
import numpy as np
from mindspore import Parameter, Tensor, nn, ops

import polyopt
import problems
from problems import STEADY

MATRICES = [(12, 7), (8, 8), (4, 3, 2, 5)]
# Every built-in rule, with the options that give it most to do.
_BUSY = {
    "SGD": {"momentum": 0.9, "dampening": 0.1},
    "Adam": {"amsgrad": True},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "Adafactor": {"beta1": 0.9, "keep_rms": True},
    "ASGD": {"t0": 3.0},
    "SAG": {"batches": 3},
    "FTRL": {"l1": 0.01},
    "ProximalAdagrad": {"l1": 0.01},
    "AdEMAMix": {"alpha_warmup": 5, "beta3_warmup": 5},
    "RAdam": {"betas": (0.9, 0.99)},
    "AdaBelief": {"betas": (0.9, 0.99)},
    "LARS": {"trust_coefficient": 0.5},
    "ScheduleFreeAdamW": {"warmup_steps": 3},
}
RULES = {cls.name: cls(lr=0.03, weight_decay=0.05, **_BUSY.get(cls.name, {})) for cls in STEADY} | {
    "RowNormalized": problems.RowNormalized()
}


def shapes_for(rule):
    return MATRICES if isinstance(rule, polyopt.Muon) else problems.SHAPES


def parameters(arrays=None, names=None):
    arrays = problems.weights() if arrays is None else arrays
    names = names or [f"w{at}" for at in range(len(arrays))]
    return [Parameter(Tensor(each), name=name) for each, name in zip(arrays, names, strict=True)]


def tensors(arrays):
    return tuple(None if each is None else Tensor(each) for each in arrays)


def value(tensor):
    if tensor.dtype == mindspore.bfloat16:
        tensor = ops.cast(tensor, mindspore.float32)
    return np.array(tensor.asnumpy())


def values(params):
    return [value(each) for each in params]


def saved(optimizer):
    """Return what a checkpoint of the optimizer would hold."""
    return {key: value(each) for key, each in optimizer.parameters_dict().items()}


def run(step, gradients):
    for grads in gradients:
        step(tensors(grads))


def rates(peak, steps):
    return [peak * problems.rate_factor(step) for step in range(steps)]


def as_float32(lr):
    """Return the number that stands for a learning rate once MindSpore has stored it."""
    return float(str(np.float32(lr)))


def with_numpy(rule, weights, gradients, schedule=None):
    lr_at = (lambda step: as_float32(schedule[step])) if schedule else None
    return problems.numpy_run(rule, weights, gradients, lr_at)


def through_file(source, folder, name="run.ckpt"):
    path = str(folder / name)
    mindspore.save_checkpoint(source, path)
    return mindspore.load_checkpoint(path)


def jitted(optimizer):
    @mindspore.jit(fullgraph=True)
    def step(*gradients):
        return optimizer(gradients)

    return lambda gradients: step(*gradients)  # A tuple would be compiled in as a constant.


def _ascend():
    return "Ascend"


@contextlib.contextmanager
def as_on_ascend():
    """Inside this, an optimizer chooses how to step as it would on Ascend, and runs on the CPU."""
    with (
        mock.patch("polyopt_mindspore.base.device", _ascend),
        mock.patch("polyopt_mindspore.optimizer.device", _ascend),
    ):
        yield


def one_by_one(optimizer):
    """Return a step that runs a graph's operations one by one, as any optimizer does on Ascend."""

    def step(gradients):
        with as_on_ascend():
            return optimizer(gradients)

    return step


def assert_same(found, expected):
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
    np.testing.assert_equal(found, expected)


class Net(nn.Cell):
    """A convolution, a norm with buffers, a square Dense and another."""

    def __init__(self, seed=0):
        super().__init__()
        self.conv = nn.Conv2d(1, 2, 3)
        self.norm = nn.BatchNorm2d(2)
        self.square = nn.Dense(32, 32)
        self.head = nn.Dense(32, 3)
        params = self.trainable_params()
        for param, array in zip(
            params, problems.weights([each.shape for each in params], seed=seed), strict=True
        ):
            param.set_data(Tensor(array))

    def construct(self, x):
        x = self.norm(self.conv(x)).reshape(x.shape[0], -1)
        return self.head(ops.tanh(self.square(x)))


def batches(count, size=8):
    random = np.random.default_rng(5)
    return [
        (random.standard_normal((size, 1, 4, 4), "float32"), random.standard_normal((size, 3), "f"))
        for _ in range(count)
    ]
