"""What a plan promises to the stepper, whatever the stepper asks of it today."""

import numpy as np
import pytest
from cuda_runs import assert_same_bits, plan_of

import polyopt
from problems import gradients, weights


def addresses(arrays):
    return [0 if each is None else each.ctypes.data for each in arrays]


@pytest.mark.parametrize("count", [5, 700])
def test_each_member_uses_its_own_numbers_or_sits_out(gpu, count):
    shapes = [(3, 2)] * count
    params, (grads,) = weights(shapes), gradients(1, shapes)
    plan, numbers, _ = plan_of(gpu, polyopt.SGD(lr=0.5), params, grads)
    rates = [0.5, 0.25, 2.0]
    lists = [[rate * each / 0.5 for each in numbers] for rate in rates]
    expected = [each.copy() for each in params]
    for rows in (np.arange(count) % 4 - 1, None, np.arange(count) % 2 * 3 - 1):
        given = list(grads)
        for at, row in enumerate([0] * count if rows is None else rows):
            if row < 0:
                given[at] = None
            else:
                expected[at] -= np.float32(rates[row]) * grads[at]
        gpu.log.clear()
        plan.prepare(addresses(given), lists, rows, None)()
        assert gpu.log.count("launch") == 1
    gpu.synchronize()
    assert_same_bits(params, expected)


class ColumnTotals(polyopt.Rule):
    def init(self, xp, param):
        return {key: xp.zeros_like(xp.sum(param, axis=0)) for key in ("sum", "max")}

    def update(self, xp, param, grad, state, step):
        return param - grad, {"sum": xp.sum(grad, axis=0) + 1, "max": xp.max(grad, axis=0)}


@pytest.mark.parametrize("on_gpu", [True, False])
@pytest.mark.parametrize("shapes", [[(0, 5)], [(3, 5), (0, 5), (2, 5)]])
def test_a_reduction_over_an_empty_axis_gives_its_identity(gpu, on_gpu, shapes):
    params, grads = weights(shapes), [np.full(shape, 2, np.float32) for shape in shapes]
    plan, numbers, states = plan_of(gpu if on_gpu else None, ColumnTotals(), params, grads, (3, 5))
    given = addresses(grad if grad.size else None for grad in grads)
    if on_gpu:
        plan.prepare(given, [numbers], None, None)()
        gpu.synchronize()
    else:
        plan.run(given, numbers, 1, None)
    for (rows, _), state in zip(shapes, states, strict=True):
        assert state["sum"].tolist() == [2 * rows + 1] * 5
        assert state["max"].tolist() == [2 if rows else -np.inf] * 5
