"""Stochastic rounding and the int8 code: unbiased, and harmless to an odd value's neighbours."""

import ml_dtypes
import numpy as np
import pytest
from fused_runs import CopyGradient

import polyopt
from polyopt.model.arrays import numpy_dtype
from polyopt.model.quantize import (
    BLOCK,
    NUMPY_BITS,
    coded,
    decoded,
    noise_for,
    pack,
    random_bits,
    round_stochastically,
    step_bits,
    unpack,
)

EVERY_NOISE = np.arange(2**16, dtype=np.int32)
ODD_VALUES = [0.0, np.inf, -np.inf, np.nan, 1e4, -1e5]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(("rounding", "mean"), [("nearest", 1.0), ("stochastic", 0.9)])
def test_small_steps_add_up_only_when_rounded_stochastically(dtype, rounding, mean):
    weights = np.ones(4096, numpy_dtype(dtype))
    optimizer = polyopt.Optimizer([weights], polyopt.SGD(lr=1e-4), rounding=rounding)
    for _ in range(1000):
        optimizer.step([np.ones_like(weights)])
    assert weights.astype(np.float64).mean() == pytest.approx(mean, abs=1e-3)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("value", [1.0, 0.99993, -1.9999, 3.1416, 6.1e-5, -3.3e-6, 2e-8, 1234.5])
def test_the_mean_over_all_noise_is_the_value_and_the_results_are_its_neighbours(dtype, value):
    x, kind = np.full(2**16, value, np.float32), numpy_dtype(dtype)
    results = round_stochastically(NUMPY_BITS, x, EVERY_NOISE, dtype)
    np.testing.assert_array_equal(results.astype(kind).astype(np.float32), results)
    assert results.mean(dtype=np.float64) == pytest.approx(float(x[0]), rel=1e-9, abs=4e-12)
    assert np.ptp(results.astype(kind).view(np.uint16)) <= 1


@pytest.mark.parametrize("engine", ["fused", "foreach", "eager"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_infinities_zeros_and_every_nan_survive(dtype, engine):
    nans = np.array([0x7FFFFFFF, 0xFFFFFFFF, 0x7FC00000], np.uint32).view(np.float32)
    values = np.tile(np.array([np.inf, -np.inf, 0.0, -0.0, *nans], np.float32), 50)
    weights = np.zeros(len(values), numpy_dtype(dtype))
    polyopt.Optimizer([weights], CopyGradient(), rounding="stochastic", engine=engine).step(
        [values]
    )
    np.testing.assert_array_equal(weights.astype(np.float32), values)
    assert np.signbit(weights[3::7].astype(np.float32)).all()


def test_noise_is_uniform_and_unrelated_between_steps_neighbours_and_arrays():
    index, steps = np.arange(512, dtype=np.int32), np.arange(1, 4097, dtype=np.int32)[:, None]
    random = random_bits(NUMPY_BITS, index, step_bits(NUMPY_BITS, steps))
    high, low = (noise_for(NUMPY_BITS, random, number) / 2**16 - 0.5 for number in (0, 1))
    for each in (high, low):
        counts = np.histogram(each, 64, (-0.5, 0.5))[0]
        assert np.abs(counts / counts.mean() - 1).max() < 0.03
        assert np.abs(each.mean(axis=0)).max() < 0.02  # No element is favoured.
        assert np.abs(each.mean(axis=1)).max() < 0.06  # Nor is any step.
        pairs = [(each[gap:], each[:-gap]) for gap in (1, 2, 16)]
        pairs += [(each[:, gap:], each[:, :-gap]) for gap in (1, 2, 16, 64)]
        assert max(abs(12 * (x * y).mean()) for x, y in [*pairs, (high, low)]) < 0.02


@pytest.mark.parametrize(("dtype", "depth"), [("int8", 18), ("uint8", 38)])
def test_codes_are_unbiased_far_below_the_largest_value(dtype, depth):
    random = np.random.default_rng(0)
    values = (3.7 * 2.0 ** -np.linspace(0, depth, BLOCK)).astype(np.float32)
    values *= random.choice([-1, 1], BLOCK).astype(np.float32) if dtype == "int8" else 1
    noise = EVERY_NOISE[8::16, None]
    found = unpack(
        NUMPY_BITS, pack(NUMPY_BITS, np.tile(values, (len(noise), 1)), noise, dtype), dtype
    )
    np.testing.assert_allclose(found.mean(axis=0, dtype=np.float64), values, rtol=2e-4)
    assert np.abs(found[:, :10] / values[:10] - 1).max() < 0.125
    assert np.abs(found / values - 1).max() < 1


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("size", [1e-36, 1e-9, 1.0, 1e36])
def test_a_value_that_has_a_code_keeps_it(dtype, size):
    values = np.random.default_rng(0).random((7, 61)).astype(np.float32) * np.float32(size)
    once = decoded(coded(values, dtype), values.shape)
    assert np.linalg.norm((once - values) / size) < 0.02 * np.linalg.norm(values / size)
    np.testing.assert_array_equal(
        once.astype(ml_dtypes.bfloat16).astype(np.float32)[once > 1e-37], once[once > 1e-37]
    )
    blocks = np.pad(once.ravel(), (0, -once.size % BLOCK)).reshape(-1, BLOCK)
    for noise in (0, 2**16 - 1):
        again = unpack(NUMPY_BITS, pack(NUMPY_BITS, blocks, np.int32([noise]), dtype), dtype)
        np.testing.assert_array_equal(again, blocks)


def test_a_small_second_moment_never_becomes_zero_and_a_zero_stays_one():
    values = np.float32([1.0, 0.0, *10.0 ** -np.linspace(1, 36, BLOCK - 2)])
    found = unpack(NUMPY_BITS, pack(NUMPY_BITS, values[None], np.int32([0]), "uint8"), "uint8")[0]
    assert found[1] == 0
    assert (found[2:] > 0.49 * values[2:]).all()


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("odd", [np.inf, np.nan])
def test_a_value_that_is_not_finite_changes_no_other_code(dtype, odd):
    values = np.linspace(1e-3, 2e-3, BLOCK, dtype=np.float32)
    expected = decoded(coded(values, dtype), values.shape)
    values[5] = expected[5] = odd
    np.testing.assert_array_equal(decoded(coded(values, dtype), values.shape), expected)


def moves(state_dtype, odd):
    """Return each step's change. At one of them, an element of each block has an odd gradient."""
    random, weights = np.random.default_rng(0), np.zeros((64, BLOCK), np.float32)
    optimizer = polyopt.Optimizer([weights], polyopt.Adam(lr=1.0), state_dtype=state_dtype)
    found = []
    for step in range(60):
        grad, before = random.normal(0.5, 1, weights.shape).astype(np.float32), weights.copy()
        grad[:, 0] = odd if step == 20 else grad[:, 0]
        optimizer.step([grad])
        with np.errstate(invalid="ignore"):
            found.append(weights - before)
    return np.array(found)


@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
@pytest.mark.parametrize("odd", [*ODD_VALUES, 1e25])
def test_one_odd_gradient_leaves_the_steps_of_its_neighbours(state_dtype, odd):
    found, expected = moves(state_dtype, odd), moves("float32", odd)
    np.testing.assert_array_equal(np.isfinite(found), np.isfinite(expected))
    found, expected = found[:, :, 1:], expected[:, :, 1:]
    assert np.abs(found).max() < 2.5 * np.abs(expected).max()
    if odd != 1e25 or state_dtype == "bfloat16":  # That is beyond the range of a block.
        assert found.mean() == pytest.approx(expected.mean(), rel=0.05)


@pytest.mark.parametrize("odd", [1e8, 1e12, 1e18])
def test_beyond_the_range_of_a_block_steps_only_get_shorter(odd):
    found, expected = (moves(each, odd)[:, :, 1:] for each in ("int8", "float32"))
    assert np.abs(found).max() < 1.2 * np.abs(expected).max()
