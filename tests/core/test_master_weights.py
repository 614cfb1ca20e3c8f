"""Float32 weights behind half-precision parameters, as every adapter gets them from the core."""

import numpy as np
import pytest

import polyopt
from polyopt.model.arrays import numpy_dtype
from problems import gradients, weights

pytestmark = [
    pytest.mark.parametrize("engine", ["fused", "eager"]),
    pytest.mark.parametrize("dtype", ["float16", "bfloat16"]),
]
SHAPES = [(12, 7), (19,)]


def with_masters(params, rule, engine):
    optimizer = polyopt.Optimizer(params, rule, engine=engine)
    optimizer._stepper.master_weights = True
    return optimizer


@pytest.mark.parametrize("rule", [polyopt.AdamW(lr=1e-5), polyopt.Lamb(lr=1e-5)])
def test_the_run_is_the_float32_run_rounded(dtype, engine, rule):
    halves = [each.astype(numpy_dtype(dtype)) for each in weights(SHAPES)]
    singles = [each.astype(np.float32) for each in halves]
    start = [each.copy() for each in halves]
    ours, plain = (
        with_masters(halves, rule, engine),
        polyopt.Optimizer(singles, rule, engine=engine),
    )
    for grads in gradients(100, SHAPES):
        rounded = [grad.astype(numpy_dtype(dtype)) for grad in grads]
        ours.step(rounded)
        plain.step([grad.astype(np.float32) for grad in rounded])
    for half, single, before in zip(halves, singles, start, strict=True):
        assert (half != before).any()
        assert half.tobytes() == single.astype(half.dtype).tobytes()


def test_an_overwritten_parameter_replaces_its_master(dtype, engine):
    param = np.ones(40, numpy_dtype(dtype))
    optimizer = with_masters([param], polyopt.SGD(lr=2.0**-13), engine)
    optimizer.step([np.ones_like(param)])
    param[20:] = 3
    optimizer.step([np.ones_like(param)])
    assert param.tolist() == [1] * 20 + [3] * 20
    assert optimizer._states[0].master.tolist() == [1 - 2.0**-12] * 20 + [3 - 2.0**-13] * 20
