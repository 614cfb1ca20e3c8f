"""Paddle parameters with recorded gradients, and comparisons of two runs."""

import gc
import io
import sys
from collections import Counter

import ml_dtypes
import numpy as np
import paddle
import pytest
from paddle import nn

from problems import drift, gradients, rate_factor, weights

new_process = paddle.utils.unique_name.guard
START, GRADS = weights(), gradients(100)


def since(version, feature):
    """Skip a test under a Paddle that came before `feature`."""
    found, needed = (tuple(map(int, each.split(".")[:2])) for each in (paddle.__version__, version))
    return pytest.mark.skipif((0, 0) < found < needed, reason=f"Paddle {version} added {feature}")


def tensor(array):
    array = np.asarray(array)
    return paddle.to_tensor(array.view(np.uint16) if array.dtype == ml_dtypes.bfloat16 else array)


def array(value):
    found = value.numpy()
    return found.view(ml_dtypes.bfloat16) if found.dtype == np.uint16 else found


def values(params):
    return [array(param) for param in params]


def parameters(arrays=START, dtype=None):
    """Return parameters named p0, p1 and so on."""
    tensors = [tensor(each if dtype is None else each.astype(dtype)) for each in arrays]
    make = paddle.base.framework.EagerParamBase.from_tensor
    return [make(each, name=f"p{at}") for at, each in enumerate(tensors)]


def give(params, grads):
    for param, grad in zip(params, grads, strict=True):
        param.clear_gradient(False)
        if grad is not None:
            param.grad = tensor(grad).astype(param.dtype)


def wave(lr=0.01):
    return paddle.optimizer.lr.LambdaDecay(lr, rate_factor)


def advance(optimizer):
    if isinstance(optimizer._learning_rate, paddle.optimizer.lr.LRScheduler):
        optimizer._learning_rate.step()


def run(optimizer, params, steps):
    for grads in steps:
        give(params, grads)
        optimizer.step()
        advance(optimizer)
    return values(params)


def without_kernels(optimizer):
    """Send a step on the CPU the way that it takes on a device where no kernel of ours runs."""
    if hasattr(optimizer, "_stepper"):
        optimizer._stepper.engine_choice.engine = "foreach"
    return optimizer


def operations(work):
    """Count the kernels that Paddle runs. Its own tally leaves out `copy_` and `add_n`."""
    found = Counter()

    def note(frame, event, function):
        if event == "c_call" and function.__name__ in ("copy_", "add_n"):
            found[function.__name__.removesuffix("_")] += 1

    paddle.base.core.clear_low_precision_op_list()
    paddle.set_flags({"FLAGS_low_precision_op_list": 1})
    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
        paddle.set_flags({"FLAGS_low_precision_op_list": 0})
    for name, by_type in paddle.base.core.get_low_precision_op_list().items():
        found[name.removesuffix("_")] += sum(map(int, by_type.split(",")))
    return found


def python_calls(work):
    """Return how many Python functions `work` calls."""
    events = []
    gc.collect()  # What earlier tests left in weak dictionaries would add calls until then.
    sys.setprofile(lambda frame, event, _: events.append(event))
    try:
        work()
    finally:
        sys.setprofile(None)
    return events.count("call")


def through_file(state):
    file = io.BytesIO()
    paddle.save(state, file)
    file.seek(0)
    return paddle.load(file)


def tensors_of(state):
    """Copy a state dict's tensors, master weights included."""
    flat = {**state, **state.get("master_weights", {})}
    return {key: array(value) for key, value in flat.items() if isinstance(value, paddle.Tensor)}


def layout(state):
    return {key: (value.shape, value.dtype) for key, value in tensors_of(state).items()}


def assert_identical(found, expected):
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        found, expected = [found[key] for key in expected], expected.values()
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_array_equal(one, other, strict=True)


def assert_follows(found, expected, start=START, limit=1e-5):
    """Compare each tensor by itself, so that a large one cannot hide a small one."""
    for at, each in enumerate(zip(found, expected, start, strict=True)):
        gap = drift(*([part] for part in each))
        assert gap < limit, f"parameter {at}: {gap:.2g}"


def assert_same_state(found, expected, limit=1e-5):
    assert layout(found) == layout(expected)
    assert found.get("LR_Scheduler") == expected.get("LR_Scheduler")
    found = tensors_of(found)
    for key, value in tensors_of(expected).items():
        gap = drift([found[key]], [value])
        assert gap < limit, f"{key}: {gap:.2g}"


class Net(nn.Layer):
    """An embedding, a square Linear, a norm layer and an oblong Linear."""

    def __init__(self, seed=0, sparse=False, square_attr=None):
        super().__init__()
        self.table = nn.Embedding(20, 6, sparse=sparse)
        self.square = nn.Linear(6, 6, weight_attr=square_attr)
        self.norm = nn.LayerNorm(6)
        self.head = nn.Linear(6, 3)
        if paddle.in_dynamic_mode():
            for param, value in zip(self.parameters(), self.first_weights(seed), strict=True):
                param.set_value(value)

    def first_weights(self, seed=0):
        return weights([tuple(param.shape) for param in self.parameters()], seed=seed)

    def forward(self, tokens):
        return self.head(self.norm(paddle.tanh(self.square(self.table(tokens)))))


def batch(step, size=8):
    random = np.random.default_rng(step)
    return random.integers(0, 20, size), random.standard_normal((size, 3), np.float32)


def loss_of(model, step):
    tokens, targets = map(tensor, batch(step))
    return nn.functional.mse_loss(model(tokens), targets)


def train(model, optimizer, steps):
    for step in steps:
        loss_of(model, step).backward()
        optimizer.step()
        optimizer.clear_grad()
        advance(optimizer)
    return values(model.parameters())
