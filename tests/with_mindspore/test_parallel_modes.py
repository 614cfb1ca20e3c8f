"""MindSpore's parallel modes, as far as a CPU shows them. It cannot compile the automatic ones."""

import mindspore
import numpy as np
import pytest
from ms_runs import assert_same, parameters, run, saved

import polyopt
import polyopt_mindspore
import problems
from polyopt_mindspore import Optimizer

SHAPES = [(8, 4), (16,)]
WEIGHTS, GRADIENTS = problems.weights(SHAPES), problems.gradients(2, SHAPES)
PARTIAL = {
    "max_grad_norm": lambda params: Optimizer(params, polyopt.Lion(), max_grad_norm=1.0),
    "Prodigy": lambda params: Optimizer(params, polyopt.Prodigy()),
    "Adafactor": polyopt_mindspore.AdaFactor,
    "Lamb": lambda params: Optimizer(params, polyopt.Lamb(), engine="foreach"),  # as a graph does
}


@pytest.fixture
def set_mode():
    yield lambda mode: mindspore.set_auto_parallel_context(parallel_mode=mode)
    mindspore.reset_auto_parallel_context()


def test_state_and_masters_are_cloned_from_their_weights_for_the_compiler_to_divide(set_mode):
    def build():
        params = parameters([each.astype(np.float16) for each in WEIGHTS])
        return params, Optimizer(params, polyopt.AdamW(), master_weights=True)

    _, expected = build()
    set_mode("semi_auto_parallel")
    params, optimizer = build()
    for param in params:
        own = {x.name for x in optimizer.get_parameters() if x.shape == param.shape} - {param.name}
        assert len(own) >= 3  # two moments and a master
        assert {each.name for each in param.param_info.cloned_obj} == own
    assert len(optimizer.trainable_params()) == len(expected.trainable_params())
    for each in optimizer, expected:
        run(each, GRADIENTS)
    assert_same(saved(optimizer), saved(expected))


@pytest.mark.parametrize("mode", ["semi_auto_parallel", "auto_parallel", "hybrid_parallel"])
@pytest.mark.parametrize("name", PARTIAL)
def test_a_partial_sum_is_refused_before_anything_is_written(name, mode, set_mode):
    set_mode(mode)
    params = parameters(WEIGHTS)
    params[0].layerwise_parallel = mode == "hybrid_parallel"
    optimizer = PARTIAL[name](params)
    before = saved(optimizer)
    with pytest.raises(RuntimeError, match=f"{name} .* each device a slice"):
        run(optimizer, GRADIENTS)
    assert_same(saved(optimizer), before)


@pytest.mark.parametrize("mode", ["data_parallel", "hybrid_parallel"])
@pytest.mark.parametrize("name", PARTIAL)
def test_whole_models_step_as_they_do_alone(name, mode, set_mode):
    expected, optimizer = (PARTIAL[name](parameters(WEIGHTS)) for _ in "ab")
    run(expected, GRADIENTS)
    set_mode(mode)
    run(optimizer, GRADIENTS)
    assert_same(saved(optimizer), saved(expected))
