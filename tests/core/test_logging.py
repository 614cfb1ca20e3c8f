"""The update norm and the shared state, as a training loop reads them."""

import pickle

import numpy as np
import pytest

import polyopt
from problems import SHAPES, distance, weights

GRADS = [[np.random.default_rng(at).normal(size=x).astype("f") for x in SHAPES] for at in range(6)]


@pytest.mark.parametrize("engine", ["auto", "eager"])
@pytest.mark.parametrize("rule", [polyopt.AdamW(weight_decay=0.5), polyopt.Prodigy(d0=1e-2)])
def test_measured_steps_report_their_change_and_keep_their_bits(rule, engine):
    params, others = weights(), weights()
    optimizer, plain = (polyopt.Optimizer(x, rule, engine=engine) for x in (params, others))
    assert (optimizer.track_update_norm, optimizer.update_norm) == (False, None)
    for step, grads in enumerate(GRADS):
        grads = [None, *grads[1:]] if step == 2 else grads
        before = [each.copy() for each in params]
        optimizer.track_update_norm = step % 3 == 2
        optimizer.step(grads)
        plain.step(grads)
        expected = pytest.approx(distance(params, before), rel=1e-6) if step % 3 == 2 else None
        assert optimizer.update_norm == expected
    np.testing.assert_equal(params, others)
    assert pickle.loads(pickle.dumps(optimizer)).track_update_norm


def test_a_single_number_and_an_empty_array_count_like_any_other():
    params = [np.zeros(()), np.zeros((0, 3)), np.zeros(1)]
    optimizer = polyopt.Optimizer(params, "sgd", lr=1.0, track_update_norm=True)
    optimizer.step([np.full((), 3.0), np.zeros((0, 3)), np.full(1, 4.0)])
    assert optimizer.update_norm == 5


def test_a_step_without_gradients_has_the_norm_zero():
    optimizer = polyopt.Optimizer(weights(), polyopt.AdamW())
    optimizer.track_update_norm = True
    optimizer.step([None] * len(SHAPES))
    assert optimizer.update_norm == 0
    assert (optimizer.shared_state, optimizer.effective_lr) == ({}, None)
    with pytest.raises(TypeError, match="True or False, not 10"):
        optimizer.track_update_norm = 10


def test_the_step_size_is_the_one_that_prodigy_used():
    """With these betas and no epsilon, each element moves by the step size itself."""
    rule = polyopt.Prodigy(betas=(0.0, 0.0), beta3=0.9, eps=0.0)
    params = [np.zeros(1), np.zeros(1)]
    optimizer = polyopt.Optimizer([{"params": [params[0]]}, {"params": [params[1]]}], rule)
    assert (optimizer.shared_state, optimizer.effective_lr) == ({}, None)
    for step in range(8):
        optimizer.set(lr=1 - step / 10, group=1)
        optimizer.set(lr=0.0, group=0)
        before = params[1].item()
        optimizer.step([each - 5 for each in params])
        assert optimizer.effective_lr == pytest.approx(params[1].item() - before, rel=1e-9)
        assert optimizer.shared_state["d"] == optimizer.state[1]["d"]
    assert optimizer.shared_state["d"] > 2 * rule.d0
    assert optimizer.shared_state.keys() == rule.init_shared().keys()


def test_the_step_size_has_the_bias_correction():
    optimizer = polyopt.Optimizer([np.zeros(1)], polyopt.Prodigy(lr=0.5, bias_correction=True))
    optimizer.step([np.ones(1)])
    assert optimizer.effective_lr == pytest.approx(0.5e-6 * 0.001**0.5 / 0.1, rel=1e-9)
