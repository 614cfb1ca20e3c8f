"""The update norm, in polyopt's engines and in MindSpore's operations."""

import mindspore
import numpy as np
import pytest
from mindspore import Parameter, ops
from ms_runs import jitted, parameters, tensors, values

import polyopt
from polyopt_mindspore import SGD, Optimizer
from problems import distance, weights


@pytest.mark.parametrize("engine", ["fused", "eager", "foreach"])
def test_it_is_the_change_of_the_weights(engine):
    params = parameters()
    optimizer = Optimizer(params, polyopt.AdamW(lr=0.01), engine=engine)
    for measures in (True, False, True):
        optimizer.track_update_norm, before = measures, values(params)
        optimizer(tensors(weights()))
        expected = pytest.approx(distance(values(params), before), rel=1e-6) if measures else None
        assert optimizer.update_norm == expected


@pytest.mark.parametrize("dtype", [mindspore.float16, mindspore.bfloat16])
def test_it_is_the_change_of_the_master_weights(dtype):
    ones = ops.cast(mindspore.Tensor(np.ones(100, np.float32)), dtype)
    param = Parameter(np.ones(100, np.float32), name="weight")
    param.assign_value(ops.cast(param, dtype))
    optimizer = Optimizer(
        [param], polyopt.SGD(lr=1e-4), master_weights=True, track_update_norm=True
    )
    for _ in range(2):
        optimizer((ones,))
        assert optimizer.update_norm == pytest.approx(1e-3, rel=1e-3)


def test_a_compiled_graph_refuses_it():
    optimizer, grads = SGD(parameters(), track_update_norm=True), tensors(weights())
    with pytest.raises(RuntimeError, match="graph has no track_update_norm"):
        jitted(optimizer)(grads)
    optimizer.track_update_norm = False
    jitted(optimizer)(grads)
    with pytest.raises(RuntimeError, match="graph has no track_update_norm"):
        optimizer.track_update_norm = True
