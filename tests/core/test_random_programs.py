"""The other engines against the eager one, on programs, shapes and strides drawn from a seed.

Set POLYOPT_SEEDS to search further than the default.
"""

import dataclasses
import functools
import math
import os
import random

import numpy as np
import pytest
from fused_runs import SCALARS_KEEP_TYPE

import polyopt
from polyopt.model.arrays import numpy_dtype
from polyopt.model.layout import NUMPY
from polyopt.model.namespace import SUBSET

SEEDS = range(int(os.environ.get("POLYOPT_SEEDS", "40")))
GUARD = 7
DTYPES = ("float32", "float64", "float16", "bfloat16")
# NumPy 1 widens float32 scalars to float64, so there its 0-d results are no reference.

# Each takes three arrays and a number. Adding 0 hides which zero wins a tie, which varies by CPU.
EXACT = {
    "add": lambda xp, a, b, c, k: xp.add(a, b) + k,
    "subtract": lambda xp, a, b, c, k: k - xp.subtract(a, b),
    "multiply": lambda xp, a, b, c, k: xp.multiply(a, b) + k * c,
    "divide": lambda xp, a, b, c, k: xp.divide(a, b) / k,
    "negative": lambda xp, a, b, c, k: xp.negative(+a),
    "square": lambda xp, a, b, c, k: xp.square(a) - b**2,
    "reciprocal": lambda xp, a, b, c, k: xp.reciprocal(a),
    "abs": lambda xp, a, b, c, k: xp.abs(a) - abs(b),
    "sign": lambda xp, a, b, c, k: xp.sign(a),
    "sqrt": lambda xp, a, b, c, k: xp.sqrt(abs(a)) + abs(b) ** 0.5,
    "maximum": lambda xp, a, b, c, k: xp.maximum(a, b) + 0.0,
    "minimum": lambda xp, a, b, c, k: xp.minimum(xp.minimum(a, b), k) + 0.0,
    "clip": lambda xp, a, b, c, k: xp.clip(a, min=-abs(k), max=1.5) + 0.0,
    "where": lambda xp, a, b, c, k: xp.where((a > k) & ~(b <= c) | (c == k), a, k),
    "less": lambda xp, a, b, c, k: xp.where(xp.less(a, b), c, a),
    "less_equal": lambda xp, a, b, c, k: xp.where(xp.less_equal(a, b), k, c),
    "greater": lambda xp, a, b, c, k: xp.where(xp.greater(a, k), b, c),
    "greater_equal": lambda xp, a, b, c, k: xp.where(xp.greater_equal(a, b), b, c),
    "equal": lambda xp, a, b, c, k: xp.where(xp.equal(a > 0, b > 0), b, c),
    "not_equal": lambda xp, a, b, c, k: xp.where(xp.not_equal(a, b), b, c),
    "isnan": lambda xp, a, b, c, k: xp.where(xp.isnan(a / b), k, a),
    "isfinite": lambda xp, a, b, c, k: xp.where(xp.isfinite(a / b), a, k),
    "logical_and": lambda xp, a, b, c, k: xp.where(xp.logical_and(a > 0, b < k), a, c),
    "logical_or": lambda xp, a, b, c, k: xp.where(xp.logical_or(a > 0, b < k), a, c),
    "logical_not": lambda xp, a, b, c, k: xp.where(xp.logical_not(a > b), a, c),
    "bool": lambda xp, a, b, c, k: xp.astype(xp.astype(a, xp.bool), a.dtype) * b,
    "astype": lambda xp, a, b, c, k: xp.astype(a > b, a.dtype) + c,
    "float32": lambda xp, a, b, c, k: xp.astype(xp.astype(a, xp.float32) * k, a.dtype),
    "float64": lambda xp, a, b, c, k: xp.astype(xp.astype(a, xp.float64) * k + b, a.dtype),
    "inf": lambda xp, a, b, c, k: xp.where(a == xp.inf, b, a),
    "finfo": lambda xp, a, b, c, k: a * (xp.finfo(a.dtype).eps * k),
    "asarray": lambda xp, a, b, c, k: xp.asarray(a, copy=True) * xp.asarray(k, dtype=a.dtype),
    "zeros_like": lambda xp, a, b, c, k: xp.zeros_like(a) - b,
    "ones_like": lambda xp, a, b, c, k: xp.ones_like(a) / b,
    "full_like": lambda xp, a, b, c, k: xp.full_like(a, k),
    "zeros": lambda xp, a, b, c, k: xp.zeros((), dtype=a.dtype) + a,
    "ones": lambda xp, a, b, c, k: xp.ones(a.shape, dtype=a.dtype) - a,
    "full": lambda xp, a, b, c, k: xp.full(a.shape, k, dtype=a.dtype) * a,
    "broadcast_to": lambda xp, a, b, c, k: xp.broadcast_to(a, (a + b).shape) - b,
    "reshape": lambda xp, a, b, c, k: xp.reshape(xp.reshape(a, (1, *a.shape)) * k, a.shape),
    "expand_dims": lambda xp, a, b, c, k: xp.squeeze(xp.expand_dims(a, axis=-1) + k, axis=-1),
    "squeeze": lambda xp, a, b, c, k: xp.squeeze(a[None, ...], axis=0),
    "permute_dims": lambda xp, a, b, c, k: reverse(xp, reverse(xp, a) * k),
    "matrix_transpose": lambda xp, a, b, c, k: (
        xp.matrix_transpose(xp.matrix_transpose(a) - k) if a.ndim > 1 else a
    ),
}
# These keep values near 1 and have small derivatives, so rounding errors stay rounding errors.
SMOOTH = {
    "exp": lambda xp, a, b, c, k: xp.exp(-abs(a)),
    "log": lambda xp, a, b, c, k: xp.log(1 + a * a),
    "tanh": lambda xp, a, b, c, k: xp.tanh(a * b + k),
    "atan2": lambda xp, a, b, c, k: xp.atan2(a, 1 + abs(b)),
    "pow": lambda xp, a, b, c, k: xp.pow(1 + abs(a), -abs(b)) - 0.5 ** abs(c),
    "root": lambda xp, a, b, c, k: (1 + a * a) ** -0.5 * b,
    "blend": lambda xp, a, b, c, k: (a - b + c) / 3,
}
# The same, for reductions. Those that pick an element are exact.
PICKING = {
    "max": lambda xp, a, **over: xp.max(a, **over) + 0.0,
    "min": lambda xp, a, **over: xp.min(a, **over) + 0.0,
    "any": lambda xp, a, **over: xp.astype(xp.any(a > 1.5, **over), a.dtype),
    "all": lambda xp, a, **over: xp.astype(xp.all(a > -1.5, **over), a.dtype),
    "count": lambda xp, a, **over: xp.sum(xp.astype(a > 0, a.dtype), **over),
    "largest": lambda xp, a, **over: xp.linalg.vector_norm(a, ord=xp.inf, **over),
}
ADDING = {
    "sum": lambda xp, a, **over: xp.log(1 + xp.sum(abs(a), **over)) / 8,
    "mean": lambda xp, a, **over: xp.mean(a, **over),
    "norm": lambda xp, a, **over: xp.log(1 + xp.linalg.vector_norm(a, **over)) / 4,
    "max": PICKING["max"],
}
SMALL = [(), (1,), (1, 1), (0,), (3, 0), (2,), (17,), (16,), (5, 5), (3, 7), (7, 1), (1, 33)]
SMALL += [(4, 4, 4), (2, 1, 19), (3, 5, 2), (2, 3, 4, 5), (1, 3, 3, 1), (1025,), (33, 33)]
LARGE = [(70001,), (67, 4099), (20011, 3), (2, 40003), (300, 300), (67, 70, 9), (2, 67, 4099)]


def reverse(xp, a):
    return xp.permute_dims(a, tuple(reversed(range(a.ndim))))


def reduce_and_restore(xp, reduction, a, bits, style):
    """Reduce the axes that `bits` picks, in a way that broadcasts back."""
    if style == "whole":
        return reduction(xp, a)
    if style == "whole, kept":
        return reduction(xp, a, keepdims=True)
    axes = tuple(axis for axis in range(a.ndim) if bits >> (a.ndim - 1 - axis) & 1)
    if not axes:
        return a
    if style == "kept":
        return reduction(xp, a, axis=tuple(axis - a.ndim for axis in axes), keepdims=True)
    result = reduction(xp, a, axis=axes[0] if len(axes) == 1 else axes)
    for axis in axes:
        result = xp.expand_dims(result, axis=axis)
    return result


@dataclasses.dataclass(frozen=True, kw_only=True)
class RandomRule(polyopt.Rule):
    seed: int = 0
    exact: bool = True
    reduces: bool = False

    def _forms(self):
        """For each state array: which axes it lacks, and how."""
        draw = random.Random(self.seed)
        styles = ["full", "full", "whole", "whole, kept", "kept", "dropped"][: 2 + 4 * self.reduces]
        count = draw.randrange(4)
        return {f"s{n}": (draw.randrange(1, 16), draw.choice(styles)) for n in range(count)}

    def init(self, xp, param):
        state = {"scale": 0.75}
        for key, (bits, style) in self._forms().items():
            total = lambda xp, a, **over: xp.sum(a, **over)  # noqa: E731
            like = param if style == "full" else reduce_and_restore(xp, total, param, bits, style)
            state[key] = xp.full_like(xp.asarray(like), 0.25)
        return state

    def update(self, xp, param, grad, state, step):
        draw, forms = random.Random(self.seed), self._forms()
        functions = list((EXACT if self.exact else SMOOTH).values())
        reductions = list((PICKING if self.exact else ADDING).values())
        values = [param, *(state[key] for key in forms), grad]
        for value in values:
            param + value  # State that never met the parameter would have axes of unknown meaning.

        def recent():
            return values[-1 - min(int(draw.expovariate(0.4)), len(values) - 1)]

        for _ in range(draw.randrange(1, 12)):
            a, b, c = recent(), recent(), draw.choice(values)
            if self.reduces and draw.random() < 0.35:
                style = draw.choice(["whole", "whole, kept", "kept", "dropped"])
                bits = draw.randrange(1, 16)
                values.append(reduce_and_restore(xp, draw.choice(reductions), a, bits, style))
            else:
                k = draw.choice([0.1, -1.5, 2, self.lr, state["scale"], 1 / step])
                values.append(draw.choice(functions)(xp, a, b, c, k))

        new = {"scale": state["scale"] * 0.5 + step / 16}
        for key, form in forms.items():
            if draw.random() < 0.3:  # an input, handed back as it is
                alike = [state[other] for other in forms if forms[other][1] == form[1] == "full"]
                new[key] = draw.choice([*alike, param, grad]) if alike else state[key]
            elif form[1] == "full":
                new[key] = recent() - grad
            else:
                reduced = reduce_and_restore(xp, draw.choice(reductions), recent() - grad, *form)
                new[key] = (state[key] + reduced) / 2
        return (param - self.lr * (values[-1] + recent())) / 2, new


def lay_out(draw, values):
    """Return an equal array with other strides, amid guard values."""
    order = list(range(values.ndim))
    if draw.random() < 0.5:
        draw.shuffle(order)
    steps = [draw.choice([1, 1, 1, 1, -1, 2, -2]) for _ in order]
    margin = draw.choice([0, 0, 1])
    lengths = [values.shape[axis] for axis in order]
    room = [size * abs(step) + margin for size, step in zip(lengths, steps, strict=True)]
    array = np.full(math.prod(room) + 32, GUARD, values.dtype)[16:-16].reshape(room)
    array = array[(*(slice(None, None, step) for step in steps), ...)]
    array = array[(*map(slice, lengths), ...)].transpose(np.argsort(order))
    array[...] = values
    return array


@functools.cache
def pool():
    values = np.random.default_rng(0).normal(size=700_000).clip(-3, 3)
    values[::7] = np.round(values[::7])  # ties, and zeros of both signs
    return values


def random_array(draw, shape, dtype):
    start = draw.randrange(100_000)
    return pool()[start : start + math.prod(shape)].reshape(shape).astype(numpy_dtype(dtype))


def random_gradient(draw, shape, dtype):
    if draw.random() < 0.2:
        smaller = tuple(draw.choice([size, 1]) for size in shape)
        return np.broadcast_to(random_array(draw, smaller, dtype), shape)
    return lay_out(draw, random_array(draw, shape, dtype))


def assert_same_bits(found, expected):
    """NaNs may differ in sign and payload."""
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    np.testing.assert_array_equal(found, expected, strict=True)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(found)[numbers], np.signbit(expected)[numbers])


def compare_engines(rule, dtypes, check, engine):
    draw = random.Random(f"arrays {rule}")
    small = [shape for shape in SMALL if shape or SCALARS_KEEP_TYPE]
    shapes = [draw.choice(LARGE)] * (draw.random() < 0.4) + draw.sample(small, draw.randrange(1, 5))
    shapes += shapes[-1:] * draw.randrange(3)
    draw.shuffle(shapes)
    common = draw.choice(dtypes)
    types = [common if draw.random() < 0.85 else draw.choice(dtypes) for _ in shapes]
    expected = [random_array(draw, *each) for each in zip(shapes, types, strict=True)]
    found = [lay_out(draw, each) for each in expected]
    fused = polyopt.Optimizer(found, rule, engine=engine, threads=draw.randrange(1, 4))
    eager = polyopt.Optimizer(expected, rule, engine="eager")
    for _ in range(3):
        grads = [random_gradient(draw, *each) for each in zip(shapes, types, strict=True)]
        grads = [None if draw.random() < 0.1 else grad for grad in grads]
        fused.step(grads)
        eager.step([None if grad is None else grad.copy() for grad in grads])
        for one, other in zip(found, expected, strict=True):
            check(one, other)
        for one, other in zip(fused.state, eager.state, strict=True):
            assert one.keys() == other.keys()
            for key in one:
                check(one[key], other[key])
    for param in found:
        param[...] = GUARD
        assert (param.base == GUARD).all()


def test_the_programs_cover_the_subset():
    assert SUBSET - {*EXACT, *SMOOTH, *PICKING, *ADDING} == {
        "matmul",
        "eye",
        "triu",
        "argsort",
        "take",
    }


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("engine", ["fused", "foreach"])
@pytest.mark.slow(keep=2)
def test_correctly_rounded_programs_give_numpys_bits(seed, engine):
    compare_engines(RandomRule(lr=0.3, seed=seed), DTYPES, assert_same_bits, engine)


@pytest.mark.skipif(not SCALARS_KEEP_TYPE, reason="NumPy 1 widens float32 scalars")
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("engine", ["fused", "foreach"])
@pytest.mark.slow(keep=4)
def test_exact_reductions_give_numpys_bits(seed, engine):
    compare_engines(RandomRule(lr=0.3, seed=seed, reduces=True), DTYPES, assert_same_bits, engine)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("engine", ["fused", "foreach"])
@pytest.mark.slow(keep=4)
def test_sums_and_transcendentals_agree_to_rounding(seed, engine):
    # In float64, because NumPy's own float32 sums along an outer axis drift.
    check = functools.partial(np.testing.assert_allclose, rtol=1e-11, atol=1e-11)
    compare_engines(
        RandomRule(lr=0.3, seed=seed, exact=False, reduces=True), ["float64"], check, engine
    )


@pytest.mark.parametrize("name", EXACT)
def test_each_exact_function_on_special_values(name):
    class OneFunction(polyopt.Rule):
        def update(self, xp, param, grad, state, step):
            return EXACT[name](xp, param, grad, -grad, 0.1), {}

    special = np.array([0.0, -0.0, 1, -1, 0.1, 3e38, 1e-42, np.inf, -np.inf, np.nan], np.float32)
    start, grad = np.meshgrid(special, special)
    found, expected = start.copy(), start.copy()
    polyopt.Optimizer([found], OneFunction(), engine="fused").step([grad])
    polyopt.Optimizer([expected], OneFunction(), engine="eager").step([grad])
    assert_same_bits(found, expected)


@pytest.mark.parametrize("name", SMOOTH)
def test_each_transcendental_in_float32(name):
    class OneFunction(polyopt.Rule):
        def update(self, xp, param, grad, state, step):
            return SMOOTH[name](xp, param, grad, -grad, 0.1), {}

    param, grad = pool()[:2002].astype(np.float32).reshape(2, -1)
    wide = param.astype(np.float64), grad.astype(np.float64)
    polyopt.Optimizer([param], OneFunction(), engine="fused").step([grad])
    rounding = 2 * np.finfo(np.float32).eps
    expected = OneFunction().update(NUMPY, *wide, {}, 1)[0]
    np.testing.assert_allclose(param, expected, rtol=rounding, atol=rounding)


@pytest.mark.parametrize("shape", LARGE, ids=str)
@pytest.mark.parametrize("dtype", DTYPES)
def test_sums_count_every_element_once(shape, dtype):
    """Small integers add exactly in any order, so this needs no tolerance in any type."""

    class Totals(polyopt.Rule):
        def init(self, xp, param):
            return {key: xp.zeros_like(total) for key, total in self.totals(xp, param).items()}

        def update(self, xp, param, grad, state, step):
            totals = self.totals(xp, grad)
            return param + sum(totals.values()) / 1024, totals

        def totals(self, xp, x):
            choices = {(0,), (x.ndim - 1,), tuple(range(1, x.ndim)), tuple(range(x.ndim))} - {()}
            return {str(axes): xp.sum(x, axis=axes, keepdims=True) for axes in sorted(choices)}

    grad = np.random.default_rng(0).integers(-3, 4, shape).astype(numpy_dtype(dtype))
    found, expected = np.zeros_like(grad), np.zeros_like(grad)
    fused = polyopt.Optimizer([found], Totals(), engine="fused")
    eager = polyopt.Optimizer([expected], Totals(), engine="eager")
    fused.step([grad])
    eager.step([grad])
    assert_same_bits(found, expected)
    for key, total in eager.state[0].items():
        assert_same_bits(fused.state[0][key], total)
