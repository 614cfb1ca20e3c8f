"""MindSpore's parallel modes, as far as a CPU shows them.

It cannot compile the automatic ones, so these tests slice the Parameters themselves. Those in
tests/mindspore_compiler have the compiler do it.
"""

import dataclasses
import functools

import mindspore
import numpy as np
import pytest
from mindspore import Tensor, nn
from mindspore.nn.utils import no_init_parameters
from ms_runs import assert_same, parameters, run, saved

import mindspore_slices as slices
import polyopt
import polyopt_mindspore
import problems
from polyopt_mindspore import Optimizer, private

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


def sliced(make, dtype="float32", lazy=True):
    """Return an optimizer with the first half of each weight, as `AutoParallel` leaves it."""
    mindspore.set_auto_parallel_context(parallel_mode="semi_auto_parallel")
    try:
        optimizer = slices.build(make, dtype, lazy)
    finally:
        mindspore.reset_auto_parallel_context()
    for weight in optimizer.parameters:
        shape = (weight.shape[0] // 2, *weight.shape[1:])
        for each in weight, *getattr(weight.param_info, "cloned_obj", ()):
            if each.has_init:
                each.shape = each.init_mode.shape = list(shape)
                each.sliced = True
            else:
                each.set_data(Tensor(slices.first_slice(each.asnumpy(), shape)), True)
    slices.load(optimizer)
    return optimizer


@dataclasses.dataclass(frozen=True, kw_only=True)
class Anchored(polyopt.Rule):
    """A user's rule whose state starts as a function of the weights."""

    lr: float = 1e-2

    def init(self, xp, param):
        return {"anchor": 0.5 * param + 1.0}

    def update(self, xp, param, grad, state, step):
        return param - self.lr * (grad + param - state["anchor"]), state


MAKERS = slices.ELEMENTWISE | {"Anchored": functools.partial(Optimizer, rule=Anchored())}
WITH_FIRST_VALUES = [
    *((name, "float32") for name in ("ScheduleFreeAdamW", "Adagrad", "Anchored", "nn.Rprop")),
    *((name, "float16") for name in ("SGD", "nn.SGD")),
]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("lazy", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("name", "dtype"), WITH_FIRST_VALUES)
def test_slices_that_are_loaded_late_step_as_in_one_process(name, dtype, lazy, compiled):
    masters = {"master_weights": True} if (name, dtype) == ("SGD", "float16") else {}
    whole = slices.build(functools.partial(MAKERS[name], **masters), dtype)
    optimizer = sliced(MAKERS[name], dtype, lazy)
    for each in optimizer, whole:
        slices.train(each, compiled)
    slices.assert_holds_first_slices(optimizer, whole)


def test_slices_resume_from_their_own_state_dict():
    first, second = (sliced(MAKERS["ScheduleFreeSGD"]) for _ in "ab")
    whole = slices.build(MAKERS["ScheduleFreeSGD"])
    slices.train(whole, True)
    slices.train(first, True, slices.GRADIENTS[:2])
    second.load_state_dict(first.state_dict())
    slices.train(second, True, slices.GRADIENTS[2:])
    slices.assert_holds_first_slices(second, whole)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("name", "dtype"), WITH_FIRST_VALUES)
def test_a_lazy_model_keeps_lazy_state_and_then_steps_as_any_other(name, dtype, compiled):
    optimizer, expected = (slices.build(MAKERS[name], dtype, lazy) for lazy in (True, False))
    assert all(x.has_init for x in optimizer.get_parameters() if x.shape in slices.SHAPES)
    slices.load(optimizer)
    for each in optimizer, expected:
        slices.train(each, compiled)
    assert_same(saved(optimizer), saved(expected))


def test_building_does_not_end_a_block_of_lazy_parameters():
    with no_init_parameters():
        Optimizer(nn.Dense(4, 3).trainable_params(), polyopt.AdamW())
        assert nn.Dense(4, 3).weight.has_init


def with_arguments(**arguments):
    return functools.partial(Optimizer, rule=polyopt.AdamW(), **arguments)


def centralized(params):
    return Optimizer([{"params": params, "grad_centralization": True}], polyopt.Lion())


@pytest.mark.parametrize(
    ("make", "dtype", "cause"),
    [
        (PARTIAL["max_grad_norm"], "float32", "max_grad_norm"),
        (PARTIAL["Lamb"], "float32", "Lamb"),
        (centralized, "float32", "grad_centralization"),
        (with_arguments(rounding="stochastic"), "float16", "state_dtype or rounding"),
        (with_arguments(state_dtype="int8"), "float32", "state_dtype or rounding"),
    ],
)
def test_slices_are_found_when_the_mode_is_no_longer_set(make, dtype, cause):
    optimizer = sliced(make, dtype)
    before = [np.array(param.asnumpy()) for param in optimizer.parameters]
    with pytest.raises(RuntimeError, match=f"{cause} needs the whole .* each device a slice"):
        slices.train(optimizer, compiled=False)
    assert_same([param.asnumpy() for param in optimizer.parameters], before)


def test_sparse_gradients_of_slices_are_refused():
    optimizer = sliced(MAKERS["nn.LazyAdam"])
    grads = slices.cut(slices.GRADIENTS[0], optimizer)
    grads[0] = private.RowTensor(Tensor([1], mindspore.int32), grads[0][:1], grads[0].shape)
    with pytest.raises(RuntimeError, match="A sparse gradient needs the whole of parameter 'w0'"):
        optimizer(tuple(grads))


def test_slices_are_not_exported_as_a_model():
    optimizer, net = sliced(MAKERS["Lion"]), nn.Cell()
    net.w0, net.w1, net.w2 = optimizer.parameters
    with pytest.raises(polyopt.CheckpointError, match="not hold the whole of parameter 'w0'"):
        polyopt_mindspore.export(net, optimizer)


@pytest.mark.parametrize("how", ["export", "state_dict"])
def test_a_lazy_run_that_is_saved_before_its_first_step_starts_from_its_weights(how):
    def net_of(optimizer):
        net = nn.Cell()
        net.w0, net.w1, net.w2 = optimizer.parameters
        return net

    make = functools.partial(MAKERS["ScheduleFreeAdamW"], master_weights=True)
    source, target, expected = (slices.build(make, "float16", x) for x in (True, True, False))
    slices.load(source)
    if how == "export":
        checkpoint = polyopt_mindspore.export(net_of(source), source)
        polyopt_mindspore.restore(checkpoint, net_of(target), target)
    else:
        target.load_state_dict(source.state_dict())
    for each in target, expected:
        slices.train(each, compiled=False)
    assert_same(saved(target), saved(expected))
