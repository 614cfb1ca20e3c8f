"""Checks that need a GPU. `python card_sides.py FRAMEWORK CHECK ENGINE` runs one by itself."""

import contextlib
import sys
import warnings
from functools import partial
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).parents[1] / "support"))

import polyopt
from kernel_runs import RULES, assert_close, assert_same_bits
from polyopt.compiler.traits import traits
from polyopt.model.arrays import Spec, numpy_dtype
from problems import RowNormalized, drift, gradients, rate_factor, weights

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
        optimizer = polyopt.Optimizer(params, rule, engine=self.engine)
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
        optimizer = Optimizer(params, rule, engine=self.engine)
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
        optimizer = Optimizer([{"params": params, "transposed": False}], rule, engine=self.engine)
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
        optimizer = Optimizer(params, rule, engine=self.engine)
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


def layouts(side):
    """Short axes, channels last and transposed matrices."""
    from polyopt_torch import Optimizer

    torch, shapes = side.torch, [(64, 96, 3, 3), (32, 3, 7, 7), (300, 1028), (5000, 3)]
    start, steps = weights(shapes), gradients(3, shapes)

    def reordered(tensor):
        if tensor.ndim == 4:
            return tensor.contiguous(memory_format=torch.channels_last)
        return tensor.T.contiguous().T

    def train(rule, lay):
        params = [lay(side.tensor(each)).requires_grad_() for each in start]
        optimizer = Optimizer(params, rule, engine=side.engine)
        for grads in steps:
            for param, grad in zip(params, grads, strict=True):
                param.grad = lay(side.tensor(grad))
            optimizer.step()
        return [each.detach().cpu().numpy() for each in params]

    for rule in (polyopt.Adafactor(), polyopt.Lamb(lr=0.05), RowNormalized()):
        for lay in (torch.Tensor.contiguous, reordered):
            found = train(rule, lay)
            assert_close(found, on_cpu(rule, start, steps), start)
            assert_same_bits(train(rule, lay), found)


@contextlib.contextmanager
def never_waiting(side):
    if side.device == "cuda":
        side.torch.cuda.set_sync_debug_mode("error")
    yield
    if side.device == "cuda":
        side.torch.cuda.set_sync_debug_mode("default")


def stepped(side, make, shapes=SHAPES, watched=False):
    """Return an optimizer after three steps with new gradients, and its parameters."""
    params = [side.tensor(each).requires_grad_() for each in weights(shapes)]
    optimizer = make(params)
    for step, grads in enumerate(gradients(3, shapes)):
        for param, grad in zip(params, grads, strict=True):
            param.grad = side.tensor(grad)
        with never_waiting(side) if watched and step else contextlib.nullcontext():
            optimizer.step()
    return optimizer, [each.detach().cpu().numpy() for each in params]


def auto(side):
    from polyopt_torch import Optimizer

    for shapes in (SHAPES, [(3, 5)] * 700):  # The second has more addresses than a launch carries.
        optimizer, found = stepped(side, lambda x: Optimizer(x, polyopt.AdamW()), shapes, True)
        assert optimizer.engines == (side.engine,)
        assert_same_bits(found, on_cpu(polyopt.AdamW(), weights(shapes), gradients(3, shapes)))


def clipping(side):
    """The kernels and the list operations clip without waiting, and so does a replayed graph."""
    from polyopt_torch import Optimizer

    torch, rule, start = side.torch, polyopt.SGD(lr=0.05, momentum=0.9), weights(SHAPES)
    expected, steps = weights(SHAPES), gradients(3, SHAPES)
    on_host = polyopt.Optimizer(expected, rule, max_grad_norm=10.0)
    for grads in steps:
        on_host.step(grads)
    for engine in (side.engine, "foreach"):
        make = partial(Optimizer, rule=rule, max_grad_norm=10.0, engine=engine, capturable=True)
        optimizer, found = stepped(side, make, watched=True)
        assert drift(found, expected, start) < 1e-4
        assert abs(optimizer.grad_norm / on_host.grad_norm - 1) < 1e-5
        if side.device == "cuda":
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                optimizer.step()
            for param in optimizer.param_groups[0]["params"]:
                param.grad.mul_(2)
            graph.replay()
            assert abs(optimizer.grad_norm / on_host.grad_norm - 2) < 1e-5


def drop_ins(side):
    import polyopt_torch

    names = ["SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Adagrad", "Adafactor"]
    for name in names:
        ours, native = (
            partial(getattr(x, name), lr=0.05) for x in (polyopt_torch, side.torch.optim)
        )
        optimizer, found = stepped(side, ours, watched=True)
        assert optimizer.engines == (side.engine,), name
        assert drift(found, stepped(side, native)[1], weights(SHAPES)) < 1e-4, name


def graphs(side):
    """Twenty replays under a schedule, also with ordinary steps between, are twenty steps."""
    import polyopt_torch

    torch, steps = side.torch, gradients(21, SHAPES)

    def train(make, is_replayed):
        params = [side.tensor(each).requires_grad_() for each in weights(SHAPES)]
        optimizer, graph = make(params), None
        lr = optimizer.param_groups[0]["lr"] = torch.tensor(0.05, device=side.device)
        for step, grads in enumerate(steps):
            lr.fill_(0.05 * rate_factor(step))
            given = list(map(side.tensor, grads))
            if step and is_replayed(step) and graph is None:
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph):  # The gradients first get their addresses here.
                    kept = list(map(torch.empty_like, params))
                    for param, grad in zip(params, kept, strict=True):
                        param.grad = grad
                    optimizer.step()
            if step and is_replayed(step):
                for target, grad in zip(kept, given, strict=True):
                    target.copy_(grad)
                graph.replay()
            else:
                for param, grad in zip(params, given, strict=True):
                    param.grad = grad
                with never_waiting(side) if step else contextlib.nullcontext():
                    optimizer.step()
        return params, optimizer.state_dict()["state"]

    rules = polyopt.NAdam(), polyopt.Adafactor()
    makers = [partial(polyopt_torch.Optimizer, rule=rule, capturable=True) for rule in rules]
    for make in [partial(polyopt_torch.AdamW, capturable=True), *makers]:
        expected = train(make, lambda step: False)
        assert expected[1][0]["step"] == len(steps)
        for is_replayed in (lambda step: True, lambda step: step % 3 != 2):
            torch.testing.assert_close(train(make, is_replayed), expected, rtol=0, atol=0)


def compact(side):
    """Compact state and stochastic rounding have the bits of the CPU, in any layout."""
    import polyopt_torch

    def train(device, state_dtype):
        def tensor(array):
            return side.tensor(array).to(device, side.torch.bfloat16)

        params = [tensor(each.T.copy().T).requires_grad_() for each in weights(SHAPES)]
        settings = {"state_dtype": state_dtype, "rounding": "stochastic"}
        settings["engine"] = "fused" if device == "cpu" else side.engine
        optimizer = polyopt_torch.Optimizer(params, polyopt.AdamW(), **settings)
        for grads in gradients(5, SHAPES):
            for param, grad in zip(params, grads, strict=True):
                param.grad = tensor(grad)
            optimizer.step()
        return [each.detach().float().cpu().numpy() for each in params]

    for state_dtype in ("bfloat16", "int8"):
        assert_same_bits(train(side.device, state_dtype), train("cpu", state_dtype))


if __name__ == "__main__":
    framework, check, engine = sys.argv[1:]
    if engine == "triton":
        sys.modules["cupy"] = None  # With it, "auto" and the drop-ins would take the CUDA engine.
    warnings.simplefilter("error", polyopt.FallbackWarning)
    chosen = globals()[framework.capitalize()]()
    chosen.engine = engine
    sys.exit(globals()[check](chosen) if chosen.available else UNAVAILABLE)
