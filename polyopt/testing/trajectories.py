"""A fixed training problem, an optimizer's trajectory through it, and how two differ."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from polyopt.adapter.driver import Driver, driver_for
from polyopt.compiler.traits import traits
from polyopt.errors import CheckpointError
from polyopt.formats.output import scratch_folder
from polyopt.frameworks.constructor import Constructor
from polyopt.model.arrays import NumpyArray, Shape, Spec, finfo, numpy_dtype
from polyopt.model.layout import state_layout
from polyopt.rule import Array, Rule
from polyopt.rules import Muon

SHAPES: tuple[Shape, ...] = ((12, 7), (8, 8), (19,), (4, 3, 2, 5))
# Each of these has full rank along every axis, or nearly, so its eigenvectors are well defined.
FULL_RANK_SHAPES: tuple[Shape, ...] = ((6, 6), (5, 4), (3, 4, 5))
TOLERANCE = 5e-5  # of the distance moved
_SMALLEST_GRADIENT = 1e-9

Build = Callable[[Driver, list[Array]], Any]


def lr_factor(step: int) -> float:
    """Return a wave, for a step counted from 0. It starts at 1, as some state starts from `lr`."""
    return 0.6 + 0.4 * math.cos(step / 5)


class Problem(NamedTuple):
    """Weights and recorded gradients. Each element's gradient has its own scale, from 1e-9 to 1."""

    shapes: Sequence[Shape] = SHAPES
    steps: int = 50
    dtype: str = "float32"
    schedule: Callable[[int], float] | None = lr_factor
    with_state: bool = True  # Reading it takes longer than the step.
    size: float = 0.3  # the standard deviation of the first weights
    roundings: int = 1  # how often a correct step may round

    def _typed(self, values: Any) -> NumpyArray:
        # Through float32, so that a float64 run is of the same problem.
        return np.asarray(values, np.float32).astype(numpy_dtype(self.dtype))

    def weights(self) -> list[NumpyArray]:
        random = np.random.default_rng(0)
        return [self._typed(self.size * random.standard_normal(shape)) for shape in self.shapes]

    def gradients(self) -> Iterator[list[NumpyArray]]:
        random = np.random.default_rng(1)
        sizes = [_SMALLEST_GRADIENT ** (random.random(shape) ** 3) for shape in self.shapes]
        trends = [0.5 * random.standard_normal(shape) for shape in self.shapes]
        for _ in range(self.steps):
            noises = [random.standard_normal(shape) for shape in self.shapes]
            yield [self._typed(a * (b + c)) for a, b, c in zip(sizes, trends, noises, strict=True)]


def decomposes(*rules: Rule) -> bool:
    """Whether any of the rules takes eigenvectors or a QR decomposition of a matrix."""
    with contextlib.suppress(Exception):  # Stepping a faulty rule will say what is wrong.
        return any(traits(rule, Spec((6, 6), "float32")).decomposes for rule in rules)
    return False


def _divisible(shape: Shape, rules: Sequence[Muon]) -> Shape:
    """Round a matrix's sizes up until every rule's split divides it, into parts of two or more."""
    pairs = [rule._outputs_first((rule.split.fewest_rows, rule.input_split)) for rule in rules]
    units = (math.lcm(*along_axis) for along_axis in zip(*pairs, strict=True))
    return tuple(
        unit * max(math.ceil(size / unit), 2) for size, unit in zip(shape, units, strict=True)
    )


def shapes_for(*rules: Rule) -> list[Shape]:
    """Return the usual shapes, or the matrices alone for a rule that refuses a vector."""
    if split := [rule for rule in rules if isinstance(rule, Muon) and rule.split.divides]:
        return [_divisible(shape, split) for shape in SHAPES if len(shape) == 2]
    if decomposes(*rules):
        return list(FULL_RANK_SHAPES)
    try:
        for rule in rules:
            state_layout(rule, Spec((2,), "float32"))
    except ValueError:
        return [shape for shape in SHAPES if len(shape) == 2]
    return list(SHAPES)


class AfterStep(NamedTuple):
    """Each tensor's value, and its state, after a step."""

    weights: list[NumpyArray]
    states: list[dict[str, NumpyArray]]


def from_rule(rule: Rule, **options: Any) -> Build:
    def build(driver: Driver, params: Sequence[Array]) -> Any:
        # Random rounding would hide a difference, and no native class rounds that way.
        exact = {"rounding": "nearest"} if any(map(driver.backend.is_half, params)) else {}
        return driver.own(params, rule, **exact | options)

    return build


def from_constructor(constructor: Constructor) -> Build:
    """Return a builder in which the constructor's one group gets all the parameters."""

    def build(driver: Driver, params: list[Array]) -> Any:
        named = {str(at): param for at, param in enumerate(params)}
        group = constructor.groups[0] | {"params": list(named)}
        return driver.build(constructor._replace(groups=[group]), named)

    return build


def run_trajectory(
    framework: str,
    build: Build,
    problem: Problem,
    graph: bool = False,
    resume_at: int | None = None,
    known: bool = True,
) -> list[AfterStep]:
    """Step an optimizer through the problem. At `resume_at`, a new one takes over from its file.

    Unless its class is `known`, state that cannot be read is passed over.
    """
    driver = driver_for(framework)

    def begin(values: Sequence[NumpyArray]) -> tuple[list[Array], Any, Any, Callable[[float], Any]]:
        params = [driver.parameter(f"tensor{at}", value) for at, value in enumerate(values)]
        optimizer = build(driver, params)
        stepper = driver.in_graph(optimizer) if graph else optimizer
        scale_lr = driver.lr_scaler(optimizer) if problem.schedule else lambda factor: None
        return params, optimizer, stepper, scale_lr

    params, optimizer, stepper, scale_lr = begin(problem.weights())
    trajectory: list[AfterStep] = []
    if stepper is None:
        return trajectory
    for step, grads in enumerate(problem.gradients()):
        if step == resume_at:
            earlier = optimizer
            params, optimizer, stepper, scale_lr = begin(trajectory[-1].weights)
            with scratch_folder() as folder:
                driver.reload(earlier, optimizer, folder)
        scale_lr(problem.schedule(step) if problem.schedule else 1.0)
        driver.step(stepper, params, grads)
        states: list[dict[str, NumpyArray]] = [{} for _ in params]
        if problem.with_state:
            try:
                states = driver.states(optimizer, params)
            except CheckpointError:
                if known:
                    raise
        trajectory.append(AfterStep([driver.backend.read(param) for param in params], states))
    return trajectory


def length(*arrays: NumpyArray) -> float:
    """Return the Euclidean norm of all the arrays together."""
    return math.sqrt(sum(np.square(array, dtype=np.float64).sum() for array in arrays))


def _gaps(ones: Sequence[NumpyArray], others: Sequence[NumpyArray]) -> list[NumpyArray]:
    return [x.astype(np.float64) - y.astype(np.float64) for x, y in zip(ones, others, strict=True)]


def distance(ones: Sequence[NumpyArray], others: Sequence[NumpyArray]) -> float:
    return length(*_gaps(ones, others))


def drift(
    found: Sequence[NumpyArray], expected: Sequence[NumpyArray], start: Sequence[NumpyArray]
) -> float:
    """Return the distance between two sets of weights, relative to how far `expected` moved."""
    gap, moved = distance(found, expected), distance(expected, start)
    if not moved:
        return math.inf if gap else 0.0
    return gap / moved


def rounding(weights: NumpyArray, steps: int) -> float:
    """Return how far two correct runs may diverge, if each step rounds by half a last digit."""
    info = finfo(weights.dtype.name)
    digits = np.maximum(np.abs(weights, dtype=np.float64), float(info.tiny)) * float(info.eps)
    return steps / 2 * length(digits)


def first_difference(
    found: Sequence[AfterStep], expected: Sequence[AfterStep], problem: Problem, tolerance: float
) -> str | None:
    """Name the first step, tensor and state entry that differ. A tolerance of 0 allows none."""
    starts = problem.weights()
    for step, (ours, theirs) in enumerate(zip(found, expected, strict=True), 1):
        for at, start in enumerate(starts):
            one, other = ours.states[at], theirs.states[at]
            # State comes first, since the weights follow from it.
            pairs = [
                (f"state {key!r}", one[key], other[key], 0 * other[key])
                for key in other
                if key in one and one[key].size == other[key].size
            ]
            pairs.append(("the weights", ours.weights[at], theirs.weights[at], start))
            for what, value, wanted, origin in pairs:
                gap, size = (distance([x.reshape(wanted.shape)], [wanted]) for x in (value, origin))
                floor = max(rounding(x, step * problem.roundings) for x in (value, wanted))
                allowed = tolerance * size + floor if tolerance else 0
                if not gap <= allowed < math.inf:  # NaN fails too.
                    fraction = f"{gap / size:.1e}" if size else "more than all"
                    measure = "the distance moved" if what == "the weights" else "its size"
                    return (
                        f"at step {step}, in tensor {at} of shape {start.shape}, {what}: off by "
                        f"{fraction} of {measure}, where {tolerance:.0e} is allowed"
                    )
    return None
