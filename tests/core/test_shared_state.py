"""Rules that sum over all their parameters."""

import copy

import numpy as np
import pytest

import polyopt
from problems import SHAPES, GloballyNormalized, drift, gradients, weights

each_engine = pytest.mark.parametrize("engine", ["fused", "foreach", "eager"])


@each_engine
@pytest.mark.parametrize("limit", [None, 0.5])
def test_the_sum_spans_groups_and_steps_that_a_parameter_sits_out(engine, limit):
    shapes = [*SHAPES, (), (0, 2)]
    params, expected, total = weights(shapes, "float64"), weights(shapes, "float64"), 0.0
    groups = [{"params": params[:2], "lr": 0.3}, {"params": params[2:]}]
    optimizer = polyopt.Optimizer(groups, GloballyNormalized(), engine=engine, max_grad_norm=limit)
    for step, grads in enumerate(gradients(6, shapes, "float64")):
        present = [at for at in range(len(shapes)) if (at + step) % 3]
        optimizer.step([x if at in present else None for at, x in enumerate(grads)])
        norm = np.sqrt(sum(np.sum(grads[at] ** 2) for at in present))
        factor = min(1, limit / (norm + 1e-6)) if limit else 1
        total += (factor * norm) ** 2
        for at in present:
            expected[at] -= (0.3 if at < 2 else 0.1) * factor * grads[at] / total**0.5
    assert optimizer.engines == (engine,)
    assert drift(params, expected, weights(shapes, "float64")) < 1e-13


def test_order_groups_strides_and_threads_change_no_bit():
    shapes = [(300, 211), (64, 64), (70_001,)]

    def train(order, lay, threads):
        params = list(map(lay, weights(shapes)))
        groups = [{"params": [params[at]]} for at in order]
        optimizer = polyopt.Optimizer(groups, polyopt.Prodigy(d0=1e-3), threads=threads)
        for grads in gradients(12, shapes):
            optimizer.step([lay(grads[at]) for at in order])
        assert optimizer.state[0]["d"] > 1e-2
        return [each.tobytes() for each in params]

    assert train([0, 1, 2], np.asarray, 1) == train([2, 0, 1], np.asfortranarray, 2)


def test_another_rules_group_is_left_out_of_the_sum():
    params = [np.zeros(2), np.zeros(2)]
    groups = [{"params": params[:1]}, {"params": params[1:], "rule": polyopt.SGD(lr=1.0)}]
    polyopt.Optimizer(groups, GloballyNormalized(lr=1.0)).step([np.array([3.0, 4.0])] * 2)
    np.testing.assert_allclose(params, [[-0.6, -0.8], [-3, -4]])


def test_a_copy_goes_on_by_itself():
    params, (first, second) = weights(), gradients(2)
    optimizer = polyopt.Optimizer(params, polyopt.Prodigy())
    optimizer.step(first)
    others, other = copy.deepcopy((params, optimizer))
    for each in (other, optimizer):
        each.step(second)
    assert drift(others, params) == 0 < drift(params, weights())


@pytest.mark.parametrize("fault", ["options", "gradient", "lazy"])
def test_a_step_that_is_refused_changes_nothing(fault):
    params, (first, second) = weights(), gradients(2)
    groups = [{"params": params[:1]}, {"params": params[1:3]}]
    groups += [{"params": params[3:], "rule": polyopt.SGD()}]
    optimizer = polyopt.Optimizer(groups, GloballyNormalized())
    optimizer.step(first)
    before, state = copy.deepcopy((params, optimizer.state))
    if fault == "options":
        optimizer.set(group=1, beta=0.5)
    elif fault == "gradient":
        second[3] = second[0]
    else:
        optimizer = polyopt.Optimizer([{"params": params, "sparse": "lazy"}], GloballyNormalized())
    with pytest.raises(ValueError, match=r"(share one state|must have shape|lazy).*Nothing was"):
        optimizer.step(second)
    assert drift(params, before) == 0
    assert optimizer.state == ([{}] * 4 if fault == "lazy" else state)


def test_prodigy_finds_the_lr():
    for distance in (1e-2, 1e2):
        param, target = np.zeros(50, np.float32), distance * weights([(50,)])[0]
        optimizer = polyopt.Optimizer([param], polyopt.Prodigy())
        for _ in range(300):
            optimizer.step([param - target])
        assert drift([param], [target]) < 1e-3


def test_prodigys_bias_correction_does_not_count_a_step_at_a_lr_of_zero():
    found = []
    for lrs in ([1.0] * 5, [0.0] + [1.0] * 5):
        params = weights()
        optimizer = polyopt.Optimizer(params, polyopt.Prodigy(d0=0.01, bias_correction=True))
        for lr, grads in zip(lrs, gradients(6)[-len(lrs) :], strict=True):
            optimizer.set(lr=lr)
            optimizer.step(grads)
        found.append(params)
    assert drift(*found) == 0 < drift(found[0], weights())


def test_a_subclass_with_other_terms_has_its_own_state_and_must_give_arrays():
    class Counting(GloballyNormalized):
        def shared_terms(self, xp, param, grad, state, step):
            return {"squares": xp.ones_like(grad) if self.beta else 1.0}

    params = [np.zeros(4), np.zeros(4)]
    groups = [{"params": params[:1]}, {"params": params[1:], "rule": Counting(lr=1.0)}]
    polyopt.Optimizer(groups, GloballyNormalized(lr=1.0)).step([np.full(4, 3.0)] * 2)
    np.testing.assert_allclose(np.transpose(params), [[-0.5, -1.5]] * 4)
    with pytest.raises(TypeError, match="must return arrays"):
        polyopt.Optimizer(params, Counting(beta=0.0)).step([np.ones(4)] * 2)


def test_shared_state_starts_from_the_options_of_a_group_that_steps():
    params = [np.ones(3), np.ones(3)]
    groups = [{"params": params[:1]}, {"params": params[1:], "d0": 1e-2}]
    optimizer = polyopt.Optimizer(groups, polyopt.Prodigy())
    optimizer.step([None, np.ones(3)])
    assert optimizer.state[1]["previous_d"] == 1e-2


def test_a_parameter_of_integers_is_refused_before_its_gradient_is_measured():
    optimizer = polyopt.Optimizer([np.ones(3, np.int32)], polyopt.Prodigy(), max_grad_norm=1.0)
    with pytest.raises(TypeError, match="Parameter '0' must be one of float16"):
        optimizer.step([np.ones(3, np.int32)])


@pytest.mark.filterwarnings("error")
def test_groups_that_share_memory_sum_without_a_fallback():
    param = np.ones(3)
    groups = [{"params": [param]}, {"params": [param[:]]}]
    optimizer = polyopt.Optimizer(groups, polyopt.Prodigy(), engine="foreach")
    optimizer.step([np.ones(3), np.ones(3)])
    assert (optimizer.engines, optimizer.steps) == (("foreach",), [1, 1])
