"""The runtime steps pieces as one process steps the whole. Threads stand for the processes."""

import itertools
import math

import numpy as np
import pytest
from thread_ranks import on_every_rank

import polyopt
import problems
from polyopt.adapter import ArrayBackend, ParamGroup, ParamState, Partition, Ranks, Stepper
from polyopt.runtime import owners
from random_rules import RANDOM

SHAPES = [(70, 65), (64, 128), (9, 9), (2, 3, 4), (7,), (1, 5), (1,)]
RULES = {
    "AdamW": (polyopt.AdamW(lr=0.01), "float32"),
    "int8": (polyopt.AdamW(lr=0.01), "int8"),
    "bfloat16": (polyopt.AdamW(lr=0.01), "bfloat16"),
    "Lamb": (polyopt.Lamb(lr=0.01), "float32"),
    "Adafactor": (polyopt.Adafactor(lr=0.05), "float32"),
    "SOAP": (polyopt.SOAP(lr=0.01, precondition_frequency=2), "float32"),
    "Prodigy": (polyopt.Prodigy(d0=1e-2), "float32"),
    "rows": (problems.RowNormalized(), "float32"),
}


def joined(shapes, grid):
    starts = list(itertools.accumulate(map(math.prod, shapes), initial=0))
    length = -(-starts[-1] // grid[0].count)
    return [Partition.in_flat_buffer(x, grid[0], starts[at], length) for at, x in enumerate(shapes)]


def each_flat(shapes, grid):
    lengths = (-(-math.prod(x) // grid[0].count) for x in shapes)
    return [
        Partition.in_flat_buffer(x, grid[0], 0, n) for x, n in zip(shapes, lengths, strict=True)
    ]


def sliced(*axes):
    return lambda shapes, grid: [
        Partition.along_axes(x, grid, [axis % len(x) for axis in axes]) for x in shapes
    ]


LAYOUTS = {
    "one buffer": ((5,), joined),
    "flat ranges": ((2,), each_flat),
    "rows": ((3,), sliced(0)),
    "columns": ((2,), sliced(-1)),
    "both": ((3, 2), sliced(0, -1)),
}


def piece_of(whole, partition):
    if partition is None:
        return whole.copy()
    index = tuple(slice(x.start, x.stop) for x in partition.box or [range(0)])
    return (
        (whole.ravel() if partition.is_flat else whole)[index].reshape(partition.local_shape).copy()
    )


def arrays(shapes, seed):
    random = np.random.default_rng(seed)
    return [random.normal(size=shape).astype(np.float32) for shape in shapes]


def train(name, transposed, partitions=None, shapes=SHAPES, steps=4, engine="auto"):
    (rule, state_dtype), backend = RULES.get(name, (name, "float32")), ArrayBackend(np.zeros(1))
    stepper, states = (
        Stepper(backend, engine, threads=1, max_grad_norm=1e6 if name in RANDOM else 50.0),
        [],
    )
    partitions = partitions or [None] * len(shapes)
    for at, (whole, partition) in enumerate(zip(arrays(shapes, 0), partitions, strict=True)):
        state = ParamState(piece_of(whole, partition), str(at), transposed and whole.ndim == 2)
        state.partition, state.peers = partition, partition.grid if partition else ()
        states.append(state)
    stepper.ask_precision(state_dtype, "nearest", 0)
    stepper.set_precision([({}, states)])
    if partitions[0]:
        stepper.ranks = Ranks(np.zeros(0), (partitions[0].grid,))
    for step in range(1, steps + 1):
        grads = [
            None if (cut and cut.box is None) or (step, at) == (2, 1) else piece_of(whole, cut)
            for at, (whole, cut) in enumerate(zip(arrays(shapes, step), partitions, strict=True))
        ]
        group = ParamGroup(polyopt.adapter.with_options(rule, {"lr": rule.lr / step}), states)
        stepper.step([(group, grads)])
    return states


@pytest.mark.slow(keep=5)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_pieces_step_like_the_whole(layout, name, transposed):
    counts, divide = LAYOUTS[layout]
    expected = train(name, transposed)
    for found in on_every_rank(counts, lambda grid: train(name, transposed, divide(SHAPES, grid))):
        for own, whole, first in zip(found, expected, arrays(SHAPES, 0), strict=True):
            if own.partition.box is None:
                assert not own.started
                continue
            gap = np.linalg.norm(own.param - piece_of(whole.param, own.partition))
            assert gap <= 2e-5 * np.linalg.norm(whole.param - first)
            assert own.step == whole.step
            assert own.scalars == pytest.approx(whole.scalars, rel=1e-6)
            for key, array in whole.arrays.items():
                if array.shape == first.shape and array.dtype == np.float32:
                    gap = np.linalg.norm(own.arrays[key] - piece_of(array, own.partition))
                    assert gap <= 2e-5 * np.linalg.norm(array)


@pytest.mark.slow(keep=7)
@pytest.mark.parametrize(
    ("transposed", "engine"), [(False, "auto"), (True, "auto"), (False, "foreach")]
)
@pytest.mark.parametrize("rule", RANDOM, ids=lambda rule: rule.name)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_pieces_draw_the_random_numbers_of_the_whole(layout, rule, transposed, engine):
    (counts, divide), shapes = LAYOUTS[layout], [(70, 65), (9, 9), (2, 3, 4), (7,), (1, 5)]

    def run(grid):
        return train(rule, transposed, divide(shapes, grid), shapes, engine=engine)

    expected = train(rule, transposed, shapes=shapes, engine="eager")
    for found in on_every_rank(counts, run):
        for own, whole in zip(found, expected, strict=True):
            if own.partition.box is not None:
                np.testing.assert_array_equal(own.param, piece_of(whole.param, own.partition))


@pytest.mark.parametrize("name", ["SOAP", "Lamb"])
def test_more_tensors_take_no_more_collectives_and_no_rank_has_all_the_state(name):
    def run(count):
        def work(grid):
            shapes = [(8, 6)] * count
            states = train(name, False, each_flat(shapes, grid), shapes)
            return grid[0].calls, sum(x.size for each in states for x in each.arrays.values())

        return on_every_rank((2,), work)

    whole = sum(x.size for x in train(name, False, shapes=[(8, 6)])[0].arrays.values())
    (few, _), _ = run(3)
    assert run(12) == [(few, 6 * whole)] * 2


def test_owners_have_nearly_equal_work():
    shapes = [(2304, 768), (768, 768), (3072, 768), (768, 3072)] * 12
    costs, loads = [math.prod(x) * min(x) for x in shapes], np.zeros(8)
    for at, owner in owners.balanced(costs, [range(8)] * len(shapes)):
        loads[owner] += costs[at]
    assert loads.max() < 1.06 * loads.mean()


def test_a_piece_of_state_of_another_size_is_refused():
    def work(grid):
        (state,) = train("SOAP", False, each_flat([(8, 6)], grid), [(8, 6)], steps=1)
        key, before = next(reversed(state.arrays)), state.param.copy()
        state.arrays[key] = state.arrays[key].ravel()[1:]
        stepper = Stepper(ArrayBackend(before))
        stepper.ranks = Ranks(before)
        with pytest.raises(ValueError, match=f"piece of the state '{key}' of parameter '0'"):
            stepper.step([(ParamGroup(RULES["SOAP"][0], [state]), [before])])
        return np.array_equal(state.param, before)

    assert on_every_rank((2,), work) == [True, True]


def test_pieces_of_one_shape_draw_the_random_bits_of_their_own_wholes():
    shapes = [(600, 7), (600, 8)]  # The first rank has four columns of each.
    expected = train("bfloat16", False, shapes=shapes)
    assert all(x.dtype.name == "bfloat16" for each in expected for x in each.arrays.values())
    ranks = on_every_rank((2,), lambda x: train("bfloat16", False, sliced(-1)(shapes, x), shapes))
    for own, whole in zip(ranks[0], expected, strict=True):
        for key, array in whole.arrays.items():
            assert np.mean(own.arrays[key] != piece_of(array, own.partition)) < 0.01
