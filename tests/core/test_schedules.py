"""Schedules as values."""

import copy
import json
import math
import pickle

import numpy as np
import pytest

import polyopt
from polyopt import schedules as s
from polyopt.frameworks.group_schedules import parse

HALVING = s.Exponential(gamma=0.5)
ROOT = math.sqrt(0.5)
# Each schedule's factors from position 0 on, worked out by hand.
CASES = [
    (s.Constant(factor=0.3), [0.3, 0.3]),
    (s.Linear(length=4, start=0.2, end=1), [0.2, 0.4, 0.6, 0.8, 1, 1]),
    (s.Polynomial(length=2, power=2, end=0.2), [1, 0.4, 0.2, 0.2]),
    (s.Cosine(length=2, end=0.2), [1, 0.6, 0.2, 0.6, 1]),
    (s.Restarts(length=4, cycles=2), [1, 0.5, 1, 0.5]),
    (s.Restarts(length=1, growth=2), [1, 1, 0.5, 1, 0.5 + ROOT / 2, 0.5]),
    (s.Step(every=2, gamma=0.5), [1, 1, 0.5, 0.5, 0.25]),
    (s.MultiStep(milestones=(3, 1, 3), gamma=0.5), [1, 0.5, 0.5, 0.125]),
    (HALVING, [1, 0.5, 0.25]),
    (s.InverseSqrt(timescale=1), [1, ROOT, 3**-0.5, 0.5]),
    (s.OneCycle(length=6, rise=0.5, peak=5, end=2, curve="linear"), [1, 3, 5, 4, 3, 2, 2]),
    (s.WarmupStableDecay(warmup=2, stable=1, decay=2, end=0.2), [0, 0.5, 1, 1, 0.6, 0.2, 0.2]),
    (s.Warmup(length=2, start=0.2, then=HALVING, unit="epoch"), [0.2, 0.6, 1, 0.5]),
    (s.Sequence(parts=(HALVING, HALVING), milestones=(2,)), [1, 0.5, 1, 0.5]),
    (s.Product(parts=(HALVING, s.Constant(factor=3))), [3, 1.5]),
    (s.Rescaled(inner=HALVING, every=2, shift=1), [1, 0.5, 0.5, 0.25]),
    (s.Table(values=(0.3, 0.7), first=1), [0.3, 0.3, 0.7, 0.7]),
    (s.Plateau(best=0.25, bad=2), [1, 1]),
]


def test_every_kind_is_here():
    assert {type(each).__name__ for each, _ in CASES} == set(s.__all__) - {"Schedule"}


@pytest.mark.parametrize(("schedule", "expected"), CASES, ids=str)
def test_its_factors_and_its_stored_forms(schedule, expected):
    positions = np.arange(len(expected))
    np.testing.assert_allclose(schedule.factors(positions), expected, atol=1e-15)
    np.testing.assert_allclose(list(map(schedule, positions)), expected, atol=1e-15)
    assert s.from_record(json.loads(json.dumps(s.to_record(schedule)))) == schedule
    assert pickle.loads(pickle.dumps(schedule)) == copy.deepcopy(schedule) == schedule
    assert s.changed(parse(repr(schedule))) | {"unit": 0} == s.changed(schedule) | {"unit": 0}


def test_any_function_can_be_sampled():
    table = s.Table.sample(lambda at: 1 / (1 + at), 3, unit="epoch")
    assert (table.values, table.unit) == ((1, 1 / 2, 1 / 3), "epoch")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: s.Linear(length=0), r"Linear: length must be a number in \(0, inf\), not 0"),
        (lambda: s.Warmup(length=2, then=0.5), "then must be made of schedules"),
        (lambda: s.Warmup(length=2, then=s.Plateau()), "then must be made of schedules"),
        (lambda: s.Sequence(parts=(HALVING,), milestones=(2,)), "one fewer than the parts"),
        (lambda: s.Constant(unit="batch"), "unit must be one of 'step', 'epoch'"),
        (lambda: s.Table(values=()), "must not be empty"),
    ],
)
def test_a_wrong_argument_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize(
    "text", ["open('x', 'w')", "Cosine(10)", "Cosine(length=len('x'))", "1", "("]
)
def test_text_is_never_run(text):
    with pytest.raises(polyopt.CheckpointError, match="schedule= must be like"):
        parse(text)
