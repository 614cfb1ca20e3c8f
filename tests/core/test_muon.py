"""Muon's tables and splits, and the accuracy of its iteration on the Gram matrix."""

import json

import ml_dtypes
import numpy as np
import pytest

import polyopt
from polyopt import Muon, NorMuon
from polyopt.model.layout import NUMPY
from polyopt.rule import from_record, to_record
from polyopt.rules import BUILT_IN
from polyopt.rules._newton_schulz import iterate
from problems import gradients

USUAL = [Muon.ns_coefficients]
POLAR_EXPRESS = [
    (8.2872, -23.5959, 17.3004),
    (4.1071, -2.9478, 0.5448),
    (3.9487, -2.9089, 0.5518),
    (3.3184, -2.4885, 0.5100),
    (2.3007, -1.6689, 0.4188),
]
TABLES = {
    "usual": USUAL * 5,
    "Polar Express": [(a / 1.01, b / 1.01**3, c / 1.01**5) for a, b, c in POLAR_EXPRESS],
    "ten rows": USUAL * 8 + [(2.0, -1.5, 0.5)] * 2,
}
SPECTRA = {
    "down to 1e-5": lambda at: 1e-5 ** (at / at[-1]),
    "two levels": lambda at: np.where(at < 2, 1, 1e-3),
    "half rank": lambda at: at < len(at) // 2,
    "rank 8": lambda at: at < 8,
    "rank 1": lambda at: at < 1,
}


def matrix(spectrum, rows=96, columns=288):
    random = np.random.default_rng(0)
    left, right = (np.linalg.qr(random.normal(size=(n, rows)))[0] for n in (rows, columns))
    values = SPECTRA[spectrum](np.arange(rows))
    return (left * values / np.linalg.norm(values) @ right.T).astype(np.float32)


def usual_iteration(x, table):
    x = x / np.linalg.norm(x)
    for a, b, c in table:
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x


def step_of(grad, table):
    plain = {"lr": 1, "weight_decay": 0, "momentum": 0, "adjust_lr_fn": "constant"}
    rule, param = Muon(ns_coefficients=table, ns_steps=len(table), **plain), np.zeros_like(grad)
    polyopt.Optimizer([param], rule, engine="fused").step([grad])
    return -param


def gap(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("spectrum", SPECTRA)
@pytest.mark.parametrize("table", TABLES)
def test_float32_stays_near_the_usual_iteration(table, spectrum):
    """Where rounding grows past 1e-4, it does so in the usual iteration too."""
    grad, rows = matrix(spectrum), TABLES[table]
    exact = usual_iteration(grad.astype(np.float64), rows)
    limit = max(1e-4, 2 * gap(usual_iteration(grad, rows), exact))
    assert limit == 1e-4 or table == "ten rows" or spectrum == "rank 1"
    assert gap(step_of(grad, rows), exact) < limit
    assert gap(step_of(grad.T.copy(), rows).T, exact) < limit


class CoarselyMultiplied(np.ndarray):
    """A TPU rounds a float32 product's operands to bfloat16, as torch may be told to."""

    def __matmul__(self, other):
        x, y = (np.asarray(x).astype(ml_dtypes.bfloat16).astype("float32") for x in (self, other))
        return (x @ y).view(CoarselyMultiplied)


@pytest.mark.parametrize("spectrum", SPECTRA)
@pytest.mark.parametrize("table", TABLES)
def test_coarse_products_do_not_make_it_diverge(table, spectrum):
    found = iterate(NUMPY, matrix(spectrum).view(CoarselyMultiplied), TABLES[table])
    assert type(found) is CoarselyMultiplied
    assert np.linalg.norm(np.asarray(found), 2) < 1.3


def test_options_from_a_configuration_file_survive_json():
    table = [list(row) for row in TABLES["ten rows"]]
    rule = polyopt.create("normuon", ns_coefficients=table, ns_steps=10, output_split=[4, 1, 1])
    assert from_record(json.loads(json.dumps(to_record(rule))), BUILT_IN) == rule
    assert rule.table == TABLES["ten rows"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"ns_coefficients": TABLES["ten rows"]}, "has 10. Pass ns_steps=10"),
        ({"ns_coefficients": [(1, 2)] * 5}, "ns_coefficients must be"),
        ({"output_split": ()}, "output_split is empty"),
        ({"output_split": (2, 0)}, "output_split must be"),
        ({"bias_correction": True, "momentum": 1}, "momentum below 1"),
    ],
)
def test_bad_options_are_refused(options, words):
    with pytest.raises(ValueError, match=words):
        Muon(**options)


def test_a_split_that_does_not_fit_is_refused_before_anything_is_written():
    params, grads = ([np.ones((12, 4)), np.ones((8, 4))] for _ in range(2))
    optimizer = polyopt.Optimizer(params, Muon())
    optimizer.step(grads)
    before = [each.copy() for each in params]
    optimizer.set(output_split=3)
    with pytest.raises(ValueError, match=r"multiple of 3 outputs.*shape \(8, 4\) has 8"):
        optimizer.step(grads)
    assert all(map(np.array_equal, params, before))


@pytest.mark.parametrize("engine", ["fused", "foreach", "eager"])
@pytest.mark.parametrize("cls", [Muon, NorMuon])
def test_a_fused_matrix_steps_as_its_layers_do(cls, engine):
    """Two key heads each have four rows of q, two of k and two of v. Two tensors make a stack."""
    rows = [[0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 12, 13], [6, 7, 14, 15]]
    fused = [np.zeros((16, 5)) for _ in range(2)]
    apart = [np.zeros((len(own), 5)) for _ in fused for own in rows]
    one = polyopt.Optimizer(fused, cls(output_split=(8, 4, 4), output_interleave=2), engine=engine)
    other = polyopt.Optimizer(apart, cls(), engine="eager")
    for grads in gradients(3, [(16, 5)] * 2, "float64"):
        one.step(grads)
        other.step([grad[own] for grad in grads for own in rows])
    for found, expected in zip((x[own] for x in fused for own in rows), apart, strict=True):
        assert gap(found, expected) < 1e-12


@pytest.mark.parametrize(
    ("rule", "shape"), [(Muon(), (8192, 2048)), (NorMuon(output_split=36), (2304, 768))]
)
def test_large_and_split_matrices_take_compact_state(rule, shape):
    param = np.broadcast_to(np.float32(0), shape)
    state = polyopt.functional.init(rule, param, state_dtype="bfloat16")
    assert state.values["gradient_average"].dtype == ml_dtypes.bfloat16
