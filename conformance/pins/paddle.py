"""The bugs of `paddle.optimizer`."""

import functools
import subprocess
import sys

import ml_dtypes
import numpy as np
import paddle
import pytest

import polyopt_paddle
from conformance.references.paddle_transcriptions import nadam, transcribed
from polyopt_paddle.driver import PaddleDriver
from problems import drift, gradients, weights

DRIVER, START, GRADS = PaddleDriver(), weights(), gradients(10)


def _parameters(arrays=START):
    return [DRIVER.parameter(f"p{at}", each) for at, each in enumerate(arrays)]


def _values(params):
    return [DRIVER.backend.read(each) for each in params]


def _run(optimizer, params, steps):
    for grads in steps:
        DRIVER.step(optimizer, params, grads)
    return _values(params)


def _after(module, name, start=START, steps=GRADS[:5], **options):
    params = _parameters(start)
    return _run(getattr(module, name)(0.01, parameters=params, **options), params, steps)


def _wrong_number(*names):
    """Make a pin of a function that measures the error of a module's class."""

    def decorate(error):
        @functools.wraps(error)
        def pin():
            for name in names:
                assert error(polyopt_paddle, name) < 1e-5, name
                assert error(paddle.optimizer, name) > 0.01, name

        return pin

    return decorate


@_wrong_number("Momentum")
def rescale_grad(module, name):
    expected = transcribed(name, START, GRADS[:5], [0.01] * 5, rescale_grad=0.25)
    return drift(_after(module, name, rescale_grad=0.25), expected, START)


@_wrong_number("Adam", "AdamW")
def tensor_betas(module, name):
    betas = {"beta1": 0.5, "beta2": 0.6}
    expected = transcribed(name, START, GRADS[:5], [0.01] * 5, **betas)
    tensors = {key: paddle.to_tensor([value]) for key, value in betas.items()}
    return drift(_after(module, name, **tensors), expected, START)


@_wrong_number("Adam")
def sparse_correction(module, name):
    layer = paddle.nn.Embedding(3, 2, sparse=True)
    start = _values(layer.parameters())
    layer(paddle.to_tensor([0, 1, 2])).sum().backward()
    getattr(module, name)(0.1, parameters=layer.parameters()).step()
    return drift(_values(layer.parameters()), [start[0] - 0.1], start)


@_wrong_number("NAdam")
def frozen_schedule(module, name):
    steps, params = 3000, _parameters([np.zeros(2, np.float32)])
    state = {"moment1": 0.0, "moment2": 1.0, "mu_product": 0.0, "beta2_pow": 0.999**steps}
    state["momentum_decay_pow"] = np.cumprod(np.full(steps, 0.96, np.float32))[-1]
    optimizer = getattr(module, name)(0.1, parameters=params)
    optimizer.set_state_dict({f"p0_{k}_0": np.full(2, v, np.float32) for k, v in state.items()})
    expected = nadam(state, np.zeros(2), np.ones(2), steps + 1, 0.1)
    return drift(_run(optimizer, params, [[np.ones(2, np.float32)]]), [expected])


@_wrong_number("Adamax")
def skipped_step(module, name):
    params = _parameters()
    optimizer = getattr(module, name)(0.01, parameters=params)
    for grads, skipped in ((GRADS[9], True), (GRADS[0], False)):
        optimizer._set_auxiliary_var("found_inf", paddle.to_tensor([skipped]))
        DRIVER.step(optimizer, params, grads)
    return drift(_values(params), transcribed(name, START, GRADS[:1], [0.01]), START)


@_wrong_number("SGD", "Rprop")
def bfloat16_masters(module, name):
    ones = [np.ones((2, 2), ml_dtypes.bfloat16)]
    params = _parameters(ones)
    optimizer = getattr(module, name)(0.25, parameters=params, multi_precision=True)
    _run(optimizer, params, [ones])
    masters = _values(optimizer.state_dict()["master_weights"].values())
    return drift(masters, [np.full((2, 2), 0.75)])


@_wrong_number("Rprop")
def group_multiplier(module, name):
    params = _parameters()
    optimizer = getattr(module, name)(0.01, parameters=[{"params": params, "learning_rate": 2.0}])
    expected = transcribed(name, START, GRADS[:3], [0.02] * 3)
    return drift(_run(optimizer, params, GRADS[:3]), expected, START)


@_wrong_number("SGD")
def no_grad_set(module, name):
    params = _parameters()
    for param, grad in zip(params, GRADS[0], strict=True):
        param.grad = paddle.to_tensor(grad)
    getattr(module, name)(1.0, parameters=params).minimize(params[0].sum(), no_grad_set={"p1"})
    return drift(_values(params[1:2]), START[1:2])


def _only_the_native_class_raises(name, start):
    steps = [[np.ones_like(each) for each in start]]
    found = _after(polyopt_paddle, name, start, steps)
    assert drift(found, transcribed(name, start, steps, [0.01]), start) < 1e-5
    with pytest.raises((ValueError, IndexError)):
        _after(paddle.optimizer, name, start, steps)


def mixed_types():
    _only_the_native_class_raises("Adam", [START[0], START[1].astype(np.float64)])


def lone_scalar():
    _only_the_native_class_raises("Rprop", [np.array(0.5, np.float32)])


def _clip_sparse_gradient(module):
    layer, clip = paddle.nn.Embedding(3, 2, sparse=True), paddle.nn.ClipGradByValue(0.5)
    layer(paddle.to_tensor([0, 1, 2, 2])).sum().backward()
    expected = layer.weight.numpy() - 0.5
    print("ready", flush=True)
    module.SGD(1.0, parameters=layer.parameters(), grad_clip=clip).step()
    np.testing.assert_array_equal(layer.weight.numpy(), expected)


def sparse_clipping():
    _clip_sparse_gradient(polyopt_paddle)
    # The native kernel misreads memory, so it may fail in any way: it gets a process of its own.
    script = f"import sys; sys.path[:] = {sys.path!a}; import {__name__} as pins; "
    script += "pins._clip_sparse_gradient(pins.paddle.optimizer)"
    native = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "ready" in native.stdout
    assert native.returncode
