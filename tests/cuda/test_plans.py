"""What a plan promises to the stepper, whatever the stepper asks of it today."""

import contextlib

import numpy as np
import pytest
from emulator import CaptureError

import polyopt
from kernel_runs import assert_same_bits, plan_of
from problems import gradients, weights


def addresses(arrays):
    return [0 if each is None else each.ctypes.data for each in arrays]


@pytest.mark.parametrize("count", [5, 700])
def test_each_parameter_uses_its_own_numbers_or_sits_out(gpu, count):
    shapes = [(3, 2)] * count
    params, (grads,) = weights(shapes), gradients(1, shapes)
    plan, numbers, _ = plan_of(gpu, polyopt.SGD(lr=0.5), params, grads)
    lrs = [0.5, 0.25, 2.0]
    lists = [[lr * each / 0.5 for each in numbers] for lr in lrs]
    expected = [each.copy() for each in params]
    for rows in (np.arange(count) % 4 - 1, None, np.arange(count) % 2 * 3 - 1):
        given = list(grads)
        for at, row in enumerate([0] * count if rows is None else rows):
            if row < 0:
                given[at] = None
            else:
                expected[at] -= np.float32(lrs[row]) * grads[at]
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
        plan.prepare(given, [numbers], None, 1, None)()
    for (rows, _), state in zip(shapes, states, strict=True):
        assert state["sum"].tolist() == [2 * rows + 1] * 5
        assert state["max"].tolist() == [2 if rows else -np.inf] * 5


class Halve(polyopt.Rule):
    """Has scratch memory, and gives exact results."""

    def update(self, xp, param, grad, state, step):
        return param / 2 + xp.max(grad, axis=-1, keepdims=True), {}


@pytest.mark.parametrize("count", [3, 600], ids=["carried", "spilled"])
@pytest.mark.parametrize(
    "script",
    # A capital captures a graph, its small letter replays that, and a dot is an ordinary step.
    ["Aaa..a.", "A.aa.", ".Aa..a.", "ABba.ab", ".AB.ab."],
)
@pytest.mark.slow(keep=4)
def test_graphs_and_ordinary_steps_may_come_in_any_order(gpu, count, script):
    shapes = [(3, 2)] * count
    params, expected = weights(shapes), weights(shapes)
    calls = []  # They hold what the graphs use.
    grads, graphs = dict(zip("ab.", gradients(3, shapes), strict=True)), {}
    with gpu.capture() if script[0] == "A" else contextlib.nullcontext():
        plan, numbers, _ = plan_of(gpu, Halve(), params, grads["."])
    for letter in script:
        given = grads[letter.lower()]
        if letter.isupper():
            with gpu.capture() as graphs[letter.lower()]:
                assert plan.is_capturing()
                calls.append(plan.prepare(addresses(given), [numbers], None, None))
                calls[-1]()
            continue
        if letter == ".":
            assert not plan.is_capturing()
            plan.prepare(addresses(given), [numbers], None, None)()
        else:
            graphs[letter].replay()
        expected = [p / 2 + g.max(-1, keepdims=True) for p, g in zip(expected, given, strict=True)]
    gpu.synchronize()
    assert_same_bits(params, expected)


def test_the_emulator_rejects_what_a_capture_forbids(gpu):
    from polyopt.runtime.executors.cuda import device

    event = device.hold(None, gpu.stream)
    calls = [
        device.release_finished,
        event.synchronize,
        lambda: device.follow(gpu.stream, event),
        lambda: device.hold(None, gpu.stream),
        lambda: device.Readback(0, None, gpu.stream),
        lambda: device.upload(0, bytes(8), 0, 7),
        gpu.synchronize,
    ]
    for call in calls:
        with gpu.capture(), pytest.raises(CaptureError):
            call()
