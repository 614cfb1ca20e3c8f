"""`xp.random`: its distributions, its seeds, and its bits on every engine of NumPy."""

import dataclasses
import hashlib
import statistics

import numpy as np
import pytest

import polyopt
from polyopt.compiler.graph import print_update
from polyopt.model.arrays import Spec
from polyopt.model.layout import NUMPY
from polyopt.model.quantize import NUMPY_BITS
from polyopt.model.random_numbers import _normal
from polyopt.testing import check_rule
from problems import STRIDED, gradients, weights
from random_rules import RANDOM, Drawing

FLOAT32, MANY = np.zeros((), np.float32), 2**17
normal, uniform = NUMPY.random.normal, NUMPY.random.uniform
each_rule = pytest.mark.parametrize("rule", RANDOM, ids=lambda rule: rule.name)


def test_the_numbers_never_change():
    """Saved runs go on with them, so they are a stored format."""
    drawn = [each((3, 1), FLOAT32, (100, 10)) for each in (uniform, normal)]
    assert (
        hashlib.sha256(np.stack(drawn).astype("<f4").tobytes()).hexdigest()[:16]
        == "3e4721414ac5ae37"
    )


def test_a_normal_number_is_the_quantile_of_its_bits():
    tails = np.unique(np.geomspace(1, 2**31, 5000).astype(np.int64) - 1)
    tails = np.concatenate([tails, np.arange(0, 2**31, 2**19)])
    expected = [-statistics.NormalDist().inv_cdf((each + 0.5) / 2**32) for each in tails]
    for sign, bits in ((1, tails), (-1, ~tails)):
        found = sign * _normal(NUMPY_BITS, bits.astype(np.int32))
        np.testing.assert_allclose(found, expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize("seed", [0, 1, (0, 0), (2**24 - 1, 200)])
def test_the_distributions(seed):
    flat, bell = (each(seed, FLOAT32, MANY).astype(float) for each in (uniform, normal))
    assert 0 <= flat.min() < flat.max() < 1
    # Each bound is five standard deviations.
    for cells in (flat * 256, flat * 2**24 % 256, flat[::2] * 16 // 1 * 16 + flat[1::2] * 16):
        counts = np.bincount(cells.astype(int), minlength=256)
        assert abs(counts.var() / counts.mean() - 1) < 5 * (2 / 255) ** 0.5
    for power, mean, variance in ((1, 0, 1), (2, 1, 2), (3, 0, 15), (4, 3, 96)):
        assert abs(np.mean(bell**power) - mean) < 5 * (variance / MANY) ** 0.5


def test_no_two_seeds_or_distributions_are_correlated_at_any_shift():
    seeds = [0, 1, 2, (0, 0), (0, 1), (1, 0), (1, 1)]
    rows = [normal(each, FLOAT32, MANY) for each in seeds] + [uniform(0, FLOAT32, MANY)]
    spectra = [np.fft.rfft((each - each.mean()) / each.std()) for each in rows]
    for at, one in enumerate(spectra):
        for other in spectra[: at + 1]:
            shifted = np.fft.irfft(one * other.conj())[int(one is other) :]
            assert abs(shifted).max() < 6 * MANY**0.5


def test_one_element_is_independent_from_step_to_step():
    rows = np.array([normal((0, step), FLOAT32, 8) for step in range(1000)])
    assert abs(np.corrcoef(np.hstack([rows[1:], rows[:-1]]).T) - np.eye(16)).max() < 5 / 1000**0.5


def test_like_gives_the_type_and_the_shape_and_changes_no_number():
    wide = normal(4, np.ones((3, 5)))
    assert (wide.dtype, wide.shape) == (np.float64, (3, 5))
    np.testing.assert_array_equal(wide.ravel(), normal((4,), FLOAT32, 15))


def train(rule, shapes, lay=np.asarray, dtype="float32", **settings):
    params = list(map(lay, weights(shapes, dtype)))
    optimizer = polyopt.Optimizer(params, rule, **settings)
    for step, grads in enumerate(gradients(5, shapes, dtype)):
        optimizer.step([None if (at, step) == (1, 1) else x for at, x in enumerate(grads)])
    assert optimizer.engines == (settings["engine"],)
    return [np.asarray(x) for x in params + [x for each in optimizer.state for x in each.values()]]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("engine", "threads", "layout", "dtype"),
    [
        ("fused", 1, None, "float32"),
        ("fused", 3, "transposed", "float32"),
        ("fused", 2, "reversed", "float64"),
        ("foreach", 1, "transposed", "float32"),
    ],
)
@each_rule
@pytest.mark.slow(keep=5)
def test_every_engine_draws_the_same_bits(rule, engine, threads, layout, dtype):
    shapes = [(9, 9), (9, 9), (9, 9), (301, 290), (2, 1, 7), (1,), (0, 3)]
    found = train(
        rule, shapes, STRIDED.get(layout, np.asarray), dtype, engine=engine, threads=threads
    )
    for one, other in zip(found, train(rule, shapes, dtype=dtype, engine="eager"), strict=True):
        np.testing.assert_array_equal(one, other)


def test_a_rule_gets_the_numbers_of_its_seed_and_is_traced_once():
    calls = []

    class Counted(Drawing):
        def update(self, *arguments):
            calls.append(None)
            return super().update(*arguments)

    params = [np.zeros((), np.float32)]
    optimizer, expected = polyopt.Optimizer(params, Counted(seed=9), engine="fused"), FLOAT32
    for step in range(1, 9):
        optimizer.step([FLOAT32])
        expected = expected + normal((9, step), FLOAT32)
    assert params[0] == expected != 0
    assert len(calls) == 1


def test_groups_with_their_own_seeds_draw_their_own_numbers():
    params = [np.zeros((4, 5), np.float32) for _ in range(3)]
    groups = [{"params": [x], "rule": Drawing(seed=at)} for at, x in enumerate(params)]
    polyopt.Optimizer(groups, Drawing(), engine="fused").step([x + 1 for x in params])
    for at, param in enumerate(params):
        np.testing.assert_array_equal(param, normal((at, 1), param))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Seeded(polyopt.Rule):
    first: float = 0.0

    def update(self, xp, param, grad, state, step):
        return xp.random.uniform((self.first, 2**24 - 2 + step), param), {}


@pytest.mark.parametrize("engine", ["fused", "foreach", "eager"])
def test_a_seed_that_some_route_would_round_is_refused_before_any_write(engine):
    params = weights([(3,), (4,)])
    optimizer = polyopt.Optimizer(params, Seeded(), engine=engine)
    optimizer.step(weights([(3,), (4,)]))
    before = np.concatenate(params)
    with pytest.raises(ValueError, match=r"whole number from 0 to 16,777,215.*has 16777216"):
        optimizer.step(weights([(3,), (4,)]))
    np.testing.assert_array_equal(np.concatenate(params), before)


@pytest.mark.parametrize("first", [-1.0, 0.5, 2.0**24])
def test_a_graph_refuses_such_an_option(first):
    with pytest.raises(ValueError, match=f"A seed for xp.random .* has {first}"):
        print_update(Seeded(first=first), Spec((3,), "float32"), {})


@each_rule
def test_check_rule_accepts_them(rule):
    check_rule(rule, steps=4, shapes=[(5, 4)], frameworks=())
