"""The update norm, and the modes of Paddle's that cannot measure it."""

import ml_dtypes
import numpy as np
import paddle
import pytest
from paddle_runs import give, parameters, values

import polyopt
import polyopt_paddle
from problems import distance


@pytest.mark.parametrize("dtype", [None, ml_dtypes.bfloat16, np.float16])
def test_it_is_the_change_of_the_weights_or_of_their_masters(dtype):
    params = parameters(dtype=dtype)
    optimizer = polyopt_paddle.AdamW(
        1e-4, parameters=params, multi_precision=True, track_update_norm=True
    )
    before = values(params)
    for _ in range(3):
        give(params, [np.ones_like(each) for each in values(params)])
        optimizer.step()
        after = values(optimizer.state_dict()["master_weights"].values() if dtype else params)
        assert optimizer.update_norm == pytest.approx(distance(after, before), rel=1e-6)
        before = after


def test_a_static_program_and_distributed_tensors_are_refused():
    mesh = paddle.distributed.ProcessMesh([0], dim_names=["x"])
    model = paddle.distributed.shard_layer(paddle.nn.Linear(2, 2), mesh)
    with pytest.raises(RuntimeError, match="has no track_update_norm"):
        polyopt_paddle.AdamW(parameters=model.parameters(), track_update_norm=True)
    optimizer = polyopt_paddle.Optimizer(model.parameters(), polyopt.SGD(), engine="eager")
    optimizer.track_update_norm = True
    model(paddle.ones([1, 2])).sum().backward()
    with pytest.raises(RuntimeError, match="track_update_norm needs plain tensors"):
        optimizer.step()

    paddle.enable_static()
    try:
        with pytest.raises(RuntimeError, match="static program has no track_update_norm"):
            polyopt_paddle.Lion(track_update_norm=True)
    finally:
        paddle.disable_static()
