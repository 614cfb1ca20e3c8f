"""The weights and gradients that every optimizer is given, and the record of what it does."""

import dataclasses
import functools
from collections import defaultdict

import numpy as np

import problems
from polyopt.model.arrays import numpy_dtype

HALF_TYPES = ("float16", "bfloat16")
MATRICES = ((12, 7), (8, 8), (37, 3))
PARAMETER = "parameter"


@dataclasses.dataclass(frozen=True)
class Problem:
    """Tensors of `shapes`, whose gradients range from 1e-9 to 1, and two extreme ones.

    In the first of these all gradients are near epsilon. The second has them near 1,000: one row
    changes sign at each step, one is always zero, and at the fourth step all are zero.
    """

    shapes: tuple = tuple(problems.SHAPES)
    steps: int = 100
    size: float = 0.3  # of the weights; small ones leave float32 more digits for small updates
    scheduled: bool = True
    zero_steps: tuple = ()  # at these, every gradient is zero
    extremes: bool = True
    even: bool = False  # whether all gradients are of one size instead
    decayed: bool = False  # whether the optimizer adds weight decay to the gradient
    grid: str = "float32"  # a type that holds every input exactly
    # Each step starts from the first weights, so that a step's rounding does not reach the next.
    restarts: bool = False

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def for_graphs(self, steps):
        """Compiling takes time for each tensor, so one joins the extremes: a vector, if any."""
        shapes = self.shapes[2:3] if self.extremes else self.shapes[:1]
        return self.but(shapes=shapes, steps=min(steps, self.steps))

    def factor(self, step):
        """The rate of a step, counted from 0, as a fraction of the optimizer's own."""
        return problems.rate_factor(step) if self.scheduled else 1.0

    def weights(self, dtype="float64"):
        arrays = [each * np.float32(self.size / 0.3) for each in problems.weights(self.shapes)]
        if self.extremes:
            tiny, large = (self.size * x for x in problems.weights([(4, 7), (5, 9)], seed=2))
            tiny, large = 1e-11 * tiny, 0.03 * large  # so that float32 can show small updates
            # Decay alone would throw a weight to and fro across zero, where any two runs part.
            for each in (tiny, large[1]) if self.decayed else ():
                each += 7 * self.size
            arrays += [tiny, large]
        return self._rounded(arrays, dtype)

    def gradients(self, dtype="float64"):
        return _gradients(self, dtype)

    @property
    def _tiny(self):
        return 1e-6 if self.grid == "float16" else 1e-8  # which float16 would round to zero

    def _rounded(self, arrays, dtype):
        return [each.astype(numpy_dtype(self.grid)).astype(numpy_dtype(dtype)) for each in arrays]


@functools.lru_cache(maxsize=32)
def _gradients(problem, dtype):
    random, steps = np.random.default_rng(3), problems.gradients(problem.steps, problem.shapes)
    for step, grads in enumerate(steps):
        if problem.even:
            grads[:] = [random.normal(0.3, 1, shape) for shape in problem.shapes]
        if problem.extremes:
            large = (step != 3) * 1e3 * random.normal(0.3, 1, (5, 9))
            large[0], large[1] = (-1) ** step * np.abs(large[0]), 0
            grads += [problem._tiny * random.normal(0.3, 1, (4, 7)), large]
        if step in problem.zero_steps:
            grads[:] = map(np.zeros_like, grads)
    return [problem._rounded(grads, dtype) for grads in steps]


def stacked(snapshots):
    """Turn each step's {(entry, tensor's number): value} into one array a key, steps first."""
    columns = defaultdict(list)
    for snapshot in snapshots:
        for key, value in snapshot.items():
            columns[key].append(np.array(value))
    return {key: np.stack(values) for key, values in columns.items()}


def keyed(weights, states):
    """Return one step's snapshot, from each tensor's weights and state."""
    found = {(PARAMETER, at): each for at, each in enumerate(weights)}
    return found | {(key, at): x for at, state in enumerate(states) for key, x in state.items()}


def record(driver, problem, dtype, params, step, states, read=None):
    """Return a run on a framework's tensors. `step(number, grads)` takes NumPy gradients.

    `read` may be a quicker way to a tensor's values than the backend's.
    """
    backend, start = driver.backend, problem.weights(dtype)

    read = read or backend.read

    def plain(value):
        return value if isinstance(value, int | float | np.ndarray) else read(value)

    def snapshots():
        for number, grads in enumerate(problem.gradients(dtype)):
            if problem.restarts:
                for param, first in zip(params, start, strict=True):
                    backend.write(param, first)
            step(number, grads)
            yield {key: plain(value) for key, value in keyed(params, states()).items()}

    return stacked(snapshots())


def parameters(driver, problem, dtype, prefix="p"):
    arrays = problem.weights(dtype)
    return [driver.parameter(f"{prefix}{at}", each) for at, each in enumerate(arrays)]
