"""Checks that need a GPU. `python card_sides.py FRAMEWORK CHECK` runs one, in its own process."""

import sys
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).parents[1] / "support"))

from cuda_runs import RULES, assert_close, assert_same_bits

import polyopt
from polyopt.compiler.traits import traits
from polyopt.dtypes import numpy_dtype
from polyopt.state import Spec
from problems import RowNormalized, gradients, weights

SHAPES = [(301, 1031), (9, 9), (3, 70, 5), (200_003,), (1,)]
UNAVAILABLE = 77  # the exit status if this build of the framework cannot use the GPU


class Cupy:
    dtypes = ("float32", "float64", "float16", "bfloat16")

    def __init__(self):
        import cupy

        self.cupy, self.available = cupy, True

    def side_stream(self):
        return self.cupy.cuda.Stream(non_blocking=True)

    def train(self, rule, start, steps):
        params = [self.cupy.asarray(each) for each in start]
        optimizer = polyopt.Optimizer(params, rule, engine="fused")
        for grads in steps:
            optimizer.step([self.cupy.asarray(each) for each in grads])
        return [each.get() for each in params]


class Torch:
    dtypes = Cupy.dtypes
    device = "cuda"

    def __init__(self):
        import torch

        self.torch, self.available = torch, torch.cuda.is_available()

    def side_stream(self):
        return self.torch.cuda.stream(self.torch.cuda.Stream())

    def tensor(self, array):
        dtype = getattr(self.torch, array.dtype.name)
        return self.torch.tensor(array.astype(np.float64)).to(self.device, dtype)

    def train(self, rule, start, steps, scaler=None):
        from polyopt_torch import Optimizer

        params = [self.tensor(each).requires_grad_() for each in start]
        optimizer = Optimizer(params, rule, engine="fused")
        scaler = scaler or self.torch.amp.GradScaler(self.device, enabled=False)
        for grads in steps:
            optimizer.zero_grad()
            pairs = zip(params, map(self.tensor, grads), strict=True)
            scaler.scale(sum((param * grad).sum() for param, grad in pairs)).backward()
            scaler.step(optimizer)
            scaler.update()
        return [each.detach().double().cpu().numpy().astype(start[0].dtype) for each in params]


class Paddle:
    dtypes = Cupy.dtypes
    device = "gpu"

    def __init__(self):
        import paddle

        self.paddle, self.available = paddle, paddle.is_compiled_with_cuda()

    def side_stream(self):
        return self.paddle.device.stream_guard(self.paddle.device.Stream("gpu:0"))

    def tensor(self, array):
        return self.paddle.to_tensor(array.astype(np.float64)).astype(array.dtype.name)

    def train(self, rule, start, steps):
        from polyopt_paddle import Optimizer

        self.paddle.set_device(self.device)
        from_tensor = self.paddle.base.framework.EagerParamBase.from_tensor
        params = [from_tensor(self.tensor(each)) for each in start]
        optimizer = Optimizer([{"params": params, "transposed": False}], rule, engine="fused")
        for grads in steps:
            for param, grad in zip(params, grads, strict=True):
                param.grad = self.tensor(grad)
            optimizer.step()
        return [each.astype("float64").numpy().astype(start[0].dtype) for each in params]


class Mindspore:
    dtypes = ("float32", "float16")

    def __init__(self):
        import mindspore

        self.ms, self.available = mindspore, mindspore.device_context.gpu.is_available()
        if self.available:
            mindspore.set_device("GPU")

    def side_stream(self):
        return self.ms.runtime.StreamCtx(self.ms.runtime.Stream())

    def train(self, rule, start, steps):
        from polyopt_mindspore import Optimizer

        tensor = self.ms.Tensor
        params = [self.ms.Parameter(tensor(each), f"p{at}") for at, each in enumerate(start)]
        optimizer = Optimizer(params, rule, engine="fused")
        for grads in steps:
            optimizer(tuple(map(tensor, grads)))
        return [each.asnumpy() for each in params]


def on_cpu(rule, start, steps):
    params = [each.copy() for each in start]
    optimizer = polyopt.Optimizer(params, rule, engine="fused")
    for grads in steps:
        optimizer.step(grads)
    return params


def compare(side, rule, dtype="float32"):
    kind = numpy_dtype(dtype)
    start, steps = weights(SHAPES, kind), gradients(3, SHAPES, kind)
    found, expected = side.train(rule, start, steps), on_cpu(rule, start, steps)
    if traits(rule, Spec((3, 5), dtype)).elementwise:
        assert_same_bits(found, expected)
    else:
        assert_close(found, expected, start)
        assert_same_bits(side.train(rule, start, steps), found)


def rules(side):
    for rule in [*RULES, RowNormalized()]:
        print(rule.name, flush=True)
        compare(side, rule)


def types(side):
    for dtype in side.dtypes:
        compare(side, polyopt.AdamW(lr=0.05), dtype)


def streams(side):
    with side.side_stream():
        compare(side, polyopt.AdamW())
        compare(side, RowNormalized())


def subnormals(side):
    units = np.arange(1, 4000, dtype=np.uint32)
    found = side.train(polyopt.SGD(lr=1), [(2 * units).view("f4")], [[units.view("f4")]])
    assert_same_bits(found, [units.view("f4")])


def scaler(side):
    start, steps = weights(SHAPES), gradients(3, SHAPES)
    overflow = [np.full_like(each, np.inf) for each in start]
    given = [overflow, steps[0], overflow, overflow, *steps[1:], overflow]
    found = side.train(polyopt.NAdam(), start, given, side.torch.amp.GradScaler(side.device))
    assert_same_bits(found, on_cpu(polyopt.NAdam(), start, steps))


if __name__ == "__main__":
    framework, check = sys.argv[1:]
    chosen = globals()[framework.capitalize()]()
    sys.exit(globals()[check](chosen) if chosen.available else UNAVAILABLE)
