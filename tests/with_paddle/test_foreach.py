"""The foreach engine on joined buffers and stacks, with Paddle's operations counted."""

import copy
import dataclasses

import ml_dtypes
import numpy as np
import paddle
import pytest
from paddle_runs import (
    GRADS,
    START,
    assert_follows,
    assert_identical,
    assert_same_state,
    give,
    operations,
    parameters,
    run,
    tensors_of,
    through_file,
    values,
    wave,
)

import polyopt
from polyopt.rules import BUILT_IN
from polyopt.runtime import buckets
from polyopt_paddle import Optimizer
from polyopt_paddle.backend import BACKEND
from problems import RowNormalized, gradients, weights

RULES = [cls() for cls in BUILT_IN] + [RowNormalized(), polyopt.SAG(batches=3)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Softened(polyopt.Rule):
    """A user's elementwise rule."""

    lr: float = 1e-2

    def init(self, xp, param):
        return {"average": xp.zeros_like(param), "peak": xp.ones_like(param)}

    def update(self, xp, param, grad, state, step):
        average = 0.9 * state["average"] + 0.1 * grad
        peak = xp.maximum(0.99 * state["peak"], xp.abs(grad))
        return param - self.lr / step * xp.tanh(average / peak), {"average": average, "peak": peak}


def started(rule, start, engine="foreach", **options):
    params = parameters(start)
    groups = [{"params": params, "transposed": True}]
    return Optimizer(groups, rule, engine=engine, **options), params


def without_record(optimizer):
    return {key: value for key, value in optimizer.state_dict().items() if key != "polyopt"}


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
@pytest.mark.parametrize("dtype", [np.float64, ml_dtypes.bfloat16], ids=["float64", "masters"])
@pytest.mark.slow(keep=3)
def test_every_rule_follows_the_fused_engine(rule, dtype):
    shapes = [(12, 7), (12, 7), (8, 8), (8, 8)]
    shapes += [] if "Muon" in rule.name else [(19,), (4, 3, 2, 5), (), (0, 3)]
    start = [each.astype(dtype) for each in weights(shapes)]
    steps = [[each.astype(dtype) for each in grads] for grads in gradients(8, shapes)]
    steps[3][1] = None
    found, states = [], []
    for engine in ("foreach", "fused"):
        optimizer, params = started(
            rule, start, engine, master_weights=True, learning_rate=wave(max(rule.lr, 0.02))
        )
        stepped = run(optimizer, params, steps)
        states.append(without_record(optimizer))
        masters = values(states[-1].get("master_weights", {}).values())
        if masters:
            assert_identical(stepped, [each.astype(dtype) for each in masters])
        found.append(masters or stepped)
    limit = 1e-9 if dtype is np.float64 and "Muon" not in rule.name else 1e-4
    assert_follows(*found, start, limit)
    assert_same_state(*states, limit)


@pytest.mark.parametrize("rule", [Softened(), polyopt.Lion(), polyopt.Adan(), polyopt.NAdam()])
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16], ids=["float32", "masters"])
def test_an_elementwise_rule_costs_three_operations_a_tensor(rule, dtype):
    def cost(count):
        shapes = [(3, 2 + at % 5) for at in range(count)]
        start = [each.astype(dtype) for each in weights(shapes)]
        optimizer, params = started(rule, start, master_weights=True)
        run(optimizer, params, gradients(2, shapes))
        give(params, start)
        return operations(optimizer.step).total()

    assert 0 < cost(110) - cost(10) <= 3 * 100


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16], ids=["float32", "masters"])
def test_joined_state_is_saved_loaded_and_copied(dtype):
    def fresh(arrays):
        return started(Softened(), arrays, master_weights=True)

    optimizer, params = fresh([each.astype(dtype) for each in START])
    middle = run(optimizer, params, GRADS[:3])
    state = optimizer.state_dict()
    first, second = [each for key, each in state.items() if "average" in key][:2]
    assert second.data_ptr() - first.data_ptr() == 4 * START[0].size
    saved, twin = through_file(state), copy.deepcopy((optimizer, params))
    assert_identical(tensors_of(saved), tensors_of(state))
    expected = run(optimizer, params, GRADS[3:6])

    resumed, copies = fresh(middle)
    resumed.set_state_dict(saved)
    assert_identical(run(resumed, copies, GRADS[3:6]), expected)
    assert_identical(run(*twin, GRADS[3:6]), expected)
    for param, value in zip(params, parameters(middle), strict=True):
        param.set_value(value)
    optimizer.set_state_dict(saved)
    assert_identical(run(optimizer, params, GRADS[3:6]), expected)


@pytest.mark.parametrize("strided_kernels", [True, False])
@pytest.mark.parametrize("rule", [Softened(), polyopt.Lamb(lr=0.1)], ids=lambda rule: rule.name)
def test_tensors_larger_than_a_bucket_and_devices_without_views(rule, strided_kernels, monkeypatch):
    shapes = [(40, 30), (2, 700), (900,), (3, 2), (3, 2)]
    start = weights(shapes, "float16")
    steps = gradients(3, shapes, "float16", smallest=1e-2)
    sides = [started(rule, start, engine, master_weights=True) for engine in ("foreach", "fused")]
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 2**14)
    paddle.set_flags({"FLAGS_use_stride_kernel": strided_kernels})
    try:
        found, expected = (run(*side, steps) for side in sides)
    finally:
        paddle.set_flags({"FLAGS_use_stride_kernel": True})
    assert_same_state(*(without_record(optimizer) for optimizer, _ in sides))
    if float(paddle.to_tensor(1 - 2**-13).astype("float16")) < 1:
        pytest.xfail("On the CPU this Paddle casts to float16 by truncating")
    assert_follows(found, expected, start, 5e-2)  # float16's rounding


def test_joining_keeps_values_and_shares_memory():
    tensors = [paddle.full(shape, at + 1.0) for at, shape in enumerate([[2, 3], [], [0, 2], [4]])]
    flat = BACKEND.join(tensors)
    assert flat.tolist() == [1] * 6 + [2] + [4] * 4
    BACKEND.assign(flat, paddle.arange(11))
    assert [each.numpy().tolist() for each in tensors] == [
        [[0, 1, 2], [3, 4, 5]],
        6,
        [],
        [7, 8, 9, 10],
    ]
    assert BACKEND.join([tensors[0].T, tensors[3]]) is None
