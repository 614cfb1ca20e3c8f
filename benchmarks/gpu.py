"""Time polyopt on a GPU beside `torch.optim` and the measured copy rate.

It needs torch and CuPy or, with `--engine triton`, only torch for NVIDIA or AMD. Run nothing
else meanwhile. With `--device cpu` the tensors are tiny, and the run shows only that it works.
"""

import argparse
import gc
import itertools
import math
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from forms import FORMS, installed_peers
from tensor_sets import TENSOR_SETS, Shapes
from torch import Tensor, nn

import polyopt
import polyopt_torch

Make = Callable[[list[nn.Parameter]], Any]
Layout = Callable[[Tensor], Tensor]


def _llama() -> Shapes:
    width, shared, hidden = 2048, 512, 8192
    attention = [(width, width), (shared, width), (shared, width), (width, width), (width,)]
    feed_forward = [(hidden, width), (hidden, width), (width, hidden), (width,)]
    return [(128256, width), *(attention + feed_forward) * 16, (width,)]


MODELS = {"GPT-2": TENSOR_SETS["large"], "ResNet-50": TENSOR_SETS["resnet50"], "Llama": _llama()}
HEADINGS = ("model", "case", "polyopt, ms", "compared with, ms", "ratio", "target", "met")


def channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


def transposed(tensor: Tensor) -> Tensor:
    return tensor.T.contiguous().T if tensor.ndim == 2 else tensor


def peers(name: str, **options: Any) -> dict[str, Make]:
    cls = getattr(torch.optim, name)
    return {f"torch {how}": partial(cls, **options, **{how: True}) for how in ("fused", "foreach")}


class Row(NamedTuple):
    """Times are in seconds. The ratio is ours over the first of the others, or its inverse."""

    model: str
    case: str
    ours: float
    others: dict[str, float]
    most: float | None = None
    least_share: float | None = None

    def cells(self) -> list[str]:
        ratio = self.ours / next(iter(self.others.values()))
        others = ", ".join(f"{name} {1e3 * each:.3f}" for name, each in self.others.items())
        verdict = [f"{ratio:.2f}", "", ""]
        if self.least_share:
            met = 1 / ratio >= self.least_share
            verdict = [
                f"{1 / ratio:.0%}",
                f"{self.least_share:.0%} or more",
                "yes" if met else "NO",
            ]
        elif self.most:
            verdict[1:] = f"{self.most:g} or less", "yes" if ratio <= self.most else "NO"
        return [self.model, self.case, f"{1e3 * self.ours:.3f}", others, *verdict]


class Times(NamedTuple):
    """One step's seconds in Python and on the device, and the bytes that it must move."""

    python: float
    kernels: float
    traffic: int

    @property
    def step(self) -> float:
        """Steps overlap, so the slower of the two sets the pace."""
        return max(self.python, self.kernels)


class Bench:
    def __init__(self, device: torch.device, rounds: int, engine: str) -> None:
        self.engine = engine
        self.device, self.rounds, self.on_gpu = device, rounds, device.type == "cuda"
        source = torch.ones(1 << (28 if self.on_gpu else 20), device=device)
        self._copy = partial(torch.empty_like(source).copy_, source)
        self._copy_time = 1.0  # until it is known, so that one copy goes ahead of each timed one
        self._copy_time = statistics.median(self.time(self._copy, 1)[1] for _ in range(rounds + 1))
        self.copy_rate = 2 * source.nbytes / self._copy_time

    def own(self, rule: polyopt.Rule, **options: Any) -> Make:
        return partial(polyopt_torch.Optimizer, rule=rule, engine=self.engine, **options)

    def wait(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()

    def time(self, work: Callable[[], object], head_start: float) -> tuple[float, float]:
        """Return the seconds in Python and on the device.

        Copies keep the GPU busy for `head_start` seconds, so that it never waits for Python.
        """
        if not self.on_gpu:
            start = time.perf_counter()
            work()
            return (time.perf_counter() - start,) * 2
        before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self.wait()
        for _ in range(math.ceil(head_start / self._copy_time)):
            self._copy()
        before.record()
        start = time.perf_counter()
        work()
        python = time.perf_counter() - start
        after.record()
        self.wait()
        return python, before.elapsed_time(after) / 1e3

    def shapes(self, model: str) -> Shapes:
        if self.on_gpu:
            return MODELS[model]
        return [tuple(n if n < 8 else 2 + n // 256 for n in shape) for shape in MODELS[model][:24]]

    def steps(
        self,
        make: Make,
        shapes: Shapes,
        layout: Layout = Tensor.contiguous,
        dtype: torch.dtype = torch.float32,
    ) -> Times:
        """Every step has new gradient tensors at other addresses, as after `zero_grad`."""

        def tensors(scale: float) -> list[Tensor]:
            random = partial(torch.randn, dtype=dtype, device=self.device)
            return [layout(scale * random(shape)) for shape in shapes]

        gc.collect()
        params = [nn.Parameter(each) for each in tensors(0.1)]
        optimizer, memories = make(params), itertools.cycle([tensors(0.01), tensors(0.01)])

        def step(head_start: float) -> tuple[float, float]:
            for param, memory in zip(params, next(memories), strict=True):
                param.grad = memory.detach()
            return self.time(optimizer.step, head_start)

        # Python's time is taken without a head start, for which a step that waits would be charged.
        python = statistics.median([step(0)[0] for _ in range(3 + self.rounds)][3:])
        kernels = statistics.median(step(2 * python)[1] for _ in range(self.rounds))
        state = [x for each in optimizer.state.values() for x in each.values()]
        kept = sum(each.nbytes for each in state if isinstance(each, Tensor) and each.ndim)
        return Times(python, kernels, 3 * sum(each.nbytes for each in params) + 2 * kept)


def elementwise(bench: Bench, model: str) -> Iterator[Row]:
    """Elementwise rules: the kernels' time, and the share of the copy rate"""
    half, shapes = {"dtype": torch.bfloat16}, bench.shapes(model)
    cases: list[tuple[str, Make, dict[str, Make], dict[str, Any]]] = [
        ("AdamW", bench.own(polyopt.AdamW()), peers("AdamW"), {}),
        ("SGD", bench.own(polyopt.SGD(momentum=0.9)), peers("SGD", momentum=0.9), {}),
        ("Lion", bench.own(polyopt.Lion()), {}, {}),
        ("AdamW drop-in, bfloat16", polyopt_torch.AdamW, peers("AdamW"), half),
        ("AdamW, bfloat16, nearest", bench.own(polyopt.AdamW(), rounding="nearest"), {}, half),
        ("AdamW, bfloat16", bench.own(polyopt.AdamW()), {}, half),
        ("AdamW, bfloat16, master", bench.own(polyopt.AdamW(), master_weights=True), {}, half),
    ]
    for case, make, natives, options in cases:
        ours = bench.steps(make, shapes, **options)
        others = {"copy": ours.traffic / bench.copy_rate}
        others |= {name: bench.steps(x, shapes, **options).kernels for name, x in natives.items()}
        share = 0.85 if bench.engine == "triton" else 0.9
        yield Row(model, case, ours.kernels, others, least_share=share)


def compact(bench: Bench, model: str) -> Iterator[Row]:
    """AdamW with compact state: the kernels' time, and the share of the copy rate"""
    shapes = bench.shapes(model) if bench.on_gpu else [(64, 64), (64,)]
    for form in FORMS[1:]:
        make = bench.own(polyopt.AdamW(), state_dtype=form.state, rounding=form.rounding)
        ours = bench.steps(make, shapes, dtype=form.dtype)
        others = {"copy": ours.traffic / bench.copy_rate}
        for name, peer in installed_peers(form).items() if bench.on_gpu else ():
            others[name] = bench.steps(peer, shapes, dtype=form.dtype).step
        yield Row(model, f"{form.weights}, {form.state}", ours.kernels, others, least_share=0.85)


def drop_in(bench: Bench, model: str) -> Iterator[Row]:
    """The AdamW drop-in: the longer of Python's time and the kernels'"""
    shapes = bench.shapes(model)
    ours = bench.steps(polyopt_torch.AdamW, shapes)
    others = {name: bench.steps(make, shapes).step for name, make in peers("AdamW").items()}
    case = f"{1e3 * ours.python:.3f} ms in Python"
    most = 0.5 if (model, bench.engine) == ("ResNet-50", "fused") else 1
    yield Row(model, case, ours.step, others, most)


class ClipThenStep(torch.optim.AdamW):
    def step(self, closure: None = None) -> None:
        nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 1.0, foreach=True)
        super().step()


def clipping(bench: Bench, model: str) -> Iterator[Row]:
    """AdamW with max_grad_norm: the longer of Python's time and the kernels'"""
    makers = bench.own(polyopt.AdamW(), max_grad_norm=1.0), partial(ClipThenStep, fused=True)
    ours, native = (bench.steps(make, bench.shapes(model)).step for make in makers)
    yield Row(model, "AdamW", ours, {"clip_grad_norm_ and torch fused": native}, most=0.8)


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.main = nn.Sequential(
            *(_convolution(inputs, width, 1), nn.ReLU(inplace=True)),
            *(_convolution(width, width, 3, stride), nn.ReLU(inplace=True)),
            _convolution(width, 4 * width, 1),
        )
        same = inputs == 4 * width
        self.shortcut = nn.Identity() if same else _convolution(inputs, 4 * width, 1, stride)

    def forward(self, images: Tensor) -> Tensor:
        return torch.relu(self.main(images) + self.shortcut(images))


def _convolution(inputs: int, outputs: int, side: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, side, stride, side // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


def resnet50(width: int = 64) -> nn.Module:
    layers, inputs = [_convolution(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], width
    for stage, blocks in enumerate((3, 4, 6, 3)):
        for block in range(blocks):
            layers.append(Bottleneck(inputs, width << stage, 2 if stage and not block else 1))
            inputs = 4 * (width << stage)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000))


def training(bench: Bench, model: str) -> Iterator[Row]:
    """A whole training step: channels last, bfloat16 autocast and clipping"""
    if model != "ResNet-50":
        return
    width, batch, side, repeats = (64, 128, 224, 5) if bench.on_gpu else (2, 2, 32, 1)
    network = resnet50(width).to(bench.device, memory_format=torch.channels_last)
    images = channels_last(torch.randn(batch, 3, side, side, device=bench.device))
    labels = torch.arange(batch, device=bench.device)

    def seconds(optimizer: Any) -> float:
        bench.wait()
        start = time.perf_counter()
        for _ in range(repeats):
            optimizer.zero_grad()
            with torch.autocast(bench.device.type, torch.bfloat16, enabled=bench.on_gpu):
                loss = nn.functional.cross_entropy(network(images), labels)
            loss.backward()
            nn.utils.clip_grad_norm_(network.parameters(), 1.0)
            optimizer.step()
        bench.wait()
        return (time.perf_counter() - start) / repeats

    # All train one model in turns, so that they meet the same disturbances.
    makers = {"ours": polyopt_torch.AdamW, **peers("AdamW")}
    optimizers = [make(list(network.parameters())) for make in makers.values()]
    rounds = [list(map(seconds, optimizers)) for _ in range(1 + bench.rounds)][1:]
    times = dict(zip(makers, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    yield Row(model, f"AdamW drop-in, {batch} images", times.pop("ours"), times, most=1)


def convolutions(bench: Bench, model: str) -> Iterator[Row]:
    """Adafactor on convolutions: the kernels' time"""
    for layout in (Tensor.contiguous, channels_last) if model == "ResNet-50" else ():
        ours, adamw = (
            bench.steps(bench.own(rule), bench.shapes(model), layout).kernels
            for rule in (polyopt.Adafactor(), polyopt.AdamW())
        )
        yield Row(model, layout.__name__.replace("_", " "), ours, {"our AdamW": adamw}, most=4)


def layouts(bench: Bench, model: str) -> Iterator[Row]:
    """Rules with reductions in other layouts: the kernels' time"""
    layout = channels_last if model == "ResNet-50" else transposed
    for rule in (polyopt.Adafactor(), polyopt.Lamb(), polyopt.LARS()):
        ours, contiguous = (
            bench.steps(bench.own(rule), bench.shapes(model), each).kernels
            for each in (layout, Tensor.contiguous)
        )
        case = f"{rule.name}, {layout.__name__.replace('_', ' ')}"
        yield Row(model, case, ours, {"contiguous": contiguous}, most=1.2)


def muon(bench: Bench, model: str) -> Iterator[Row]:
    """Muon on the hidden matrices: the longer of Python's time and the kernels'"""
    if model == "ResNet-50":
        return
    if not hasattr(torch.optim, "Muon"):
        print(f"Muon's rows for {model} are left out: torch has had the class since 2.9.")
        return
    embeddings = 2 if model == "GPT-2" else 1
    shapes = [shape for shape in bench.shapes(model)[embeddings:] if len(shape) == 2]
    native = {"torch": bench.steps(torch.optim.Muon, shapes).step}
    for case, make, most in [
        ("drop-in", polyopt_torch.Muon, 1),
        ('ns_dtype="bfloat16"', bench.own(polyopt.Muon(ns_dtype="bfloat16")), 1),
        ('ns_dtype="float32"', bench.own(polyopt.Muon()), None),
    ]:
        yield Row(model, case, bench.steps(make, shapes).step, native, most)


TABLES = {
    x.__name__: x
    for x in (elementwise, compact, drop_in, clipping, training, convolutions, layouts, muon)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--engine", choices=["fused", "triton"], default="fused")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--rounds", type=int, default=11, help="of which the median is taken")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU. Install its CUDA build, or pass --device cpu.")
    warnings.simplefilter("error", polyopt.FallbackWarning)  # It would time another engine.
    if options.engine == "triton":
        sys.modules["cupy"] = None  # With it, the drop-ins would take the CUDA engine.

    bench = Bench(torch.device(options.device), options.rounds, options.engine)
    name = torch.cuda.get_device_name() if bench.on_gpu else "The CPU, with tiny tensors"
    print(f"{name}, torch {torch.__version__}. A copy moves {bench.copy_rate / 1e9:.0f} GB/s.")
    for table in map(TABLES.__getitem__, options.tables):
        rows = [row.cells() for model in options.models for row in table(bench, model)]
        if rows:
            lines = [f"| {' | '.join(x)} |" for x in (HEADINGS, ["---"] * len(HEADINGS), *rows)]
            print(f"\n{table.__doc__}\n", *lines, sep="\n", flush=True)


if __name__ == "__main__":
    main()
