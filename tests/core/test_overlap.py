"""Whether tensors share memory: exactly, and without comparing every pair."""

import itertools
import sys

import numpy as np
import pytest

import polyopt
from polyopt.runtime.arrays import ArrayBackend
from polyopt.runtime.memory import GradientOverlap, any_overlap

view = ArrayBackend(np.zeros(1)).view


def matrix(*shape):
    return np.zeros(shape, np.float32)


def columns(count):
    return list(matrix(5, count).T)


def reversed_columns(count):
    return list(matrix(5, count)[::-1].T)


def interleaved(count):
    flat = matrix(3 * count + 7)
    return [flat[at::count] for at in range(count)]


def interleaved_columns(count):
    whole = matrix(4, 2 * count + 3)  # A row's length is no multiple of the step.
    return [whole[:, at::count] for at in range(count)]


def blocks(count):
    return [
        block for band in np.vsplit(matrix(6, count), 2) for block in np.hsplit(band, count // 2)
    ]


def columns_with_different_steps(count):
    return [column[at % 2 :: 2 + at % 3] for at, column in enumerate(matrix(20, count).T)]


def columns_beside_rows(count):
    left, right = np.hsplit(matrix(count // 2, count), 2)
    return [*left.T, *right]


def fibres(count):
    whole = matrix(3, count // 4, 5, 4)
    return [whole[:, row, :, column] for row in range(count // 4) for column in range(4)]


LAYOUTS = [
    columns,
    reversed_columns,
    interleaved,
    interleaved_columns,
    blocks,
    columns_with_different_steps,
    columns_beside_rows,
    fibres,
]


def calls(function, *arguments):
    """Count the calls of Python and C functions, and the resumptions of generators."""
    counter = itertools.count()
    sys.setprofile(lambda frame, event, _: event.endswith("call") and next(counter))
    try:
        function(*arguments)
    finally:
        sys.setprofile(None)
    return next(counter)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("gradients_between", [False, True])
def test_a_first_step_is_linear_in_the_number_of_views(layout, gradients_between):
    def first_step(count):
        if gradients_between:
            both = layout(2 * count)
            common = tuple(map(slice, np.min([each.shape for each in both], axis=0)))
            both = [each[common] for each in both]
            params, grads = both[::2], both[1::2]
        else:
            params = layout(count)
            grads = [np.empty_like(param) for param in params]
        for grad in grads:
            grad[...] = 1
        made = calls(polyopt.Optimizer(params, polyopt.SGD(lr=0.5), engine="fused").step, grads)
        assert all((param == -0.5).all() for param in params)
        return made

    first_step(8)  # It compiles.
    assert first_step(96) < 4.4 * first_step(24)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_shared_element_among_many_views_is_found(layout):
    arrays = layout(40)
    last = arrays[17][(slice(-1, None),) * arrays[17].ndim]
    assert not any_overlap([view(each) for each in arrays])
    assert any_overlap([view(each) for each in (*arrays, last)])
    grads = [view(each) for each in (*arrays[:9], last)]
    overlap = GradientOverlap(grads, [[view(each) for each in arrays[9:]], *[[]] * 9])
    assert overlap.find([grad.address for grad in grads]) == 9


def random_view(random, memory):
    """Cut from one of several readings of the same bytes, so that periods and types differ."""
    shape = [(24, 20), (24, 20), (24, 20), (4, 6, 20), (480,), (16, 30)][random.integers(6)]
    whole = memory.reshape(shape)
    whole = whole.view(np.float16) if random.random() < 0.2 else whole
    cuts = []
    for size in whole.shape:
        start, step = random.integers(size), random.choice([1, 1, 1, 2, 3, 7, -1, -2])
        cuts.append(slice(start, start + 1) if random.random() < 0.4 else slice(start, None, step))
    return whole[tuple(cuts)][: random.choice([0, 2, 3, 99, 99, 99, 99])].T


def test_answers_are_those_of_comparing_every_pair():
    random, memory, answers = np.random.default_rng(0), matrix(480), set()
    for _ in range(150):
        apart = []
        for _ in range(12):
            new = random_view(random, memory)
            expected = any(np.shares_memory(new, each) for each in apart)
            views = [view(each) for each in apart]
            assert any_overlap([*views, view(new)]) == expected
            grads = [view(matrix(1)), view(new)]
            found = GradientOverlap(grads, [views, []]).find([grad.address for grad in grads])
            assert found == (1 if expected else None)
            apart += [] if expected else [new]
            answers.add((len(apart) > 4, expected))
    assert len(answers) == 4


def test_an_absent_gradient_has_address_zero():
    params, grads = ([view(each) for each in columns] for columns in np.split(matrix(5, 6).T, 2))
    overlap = GradientOverlap(grads, [[param] for param in params])
    addresses = [0, grads[1].address, 0]
    assert overlap.find(addresses) is None
    addresses[2] = params[0].address
    assert overlap.find(addresses) == overlap.find(addresses) == 2
    assert overlap.find([0, params[0].address, params[0].address]) == 1
    assert overlap.find([0, 0, 0]) is None


def test_gradients_at_new_addresses_cost_no_call_each():
    def cost(count):
        params, old, new = ([view(row) for row in part] for part in matrix(3, count, 2))
        overlap = GradientOverlap(old, [[param] for param in params])
        return calls(overlap.find, [grad.address for grad in new])

    assert cost(300) == cost(3)
