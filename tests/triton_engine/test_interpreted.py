"""The Triton kernels in the interpreter, beside the CPU engine. No framework is needed."""

import numpy as np
import pytest

import polyopt
from kernel_cases import *  # noqa: F403
from kernel_cases import test_each_rule_follows_the_cpu_engine as _each_rule
from kernel_runs import Run, assert_close, assert_same_bits, train
from polyopt.model.groups import ParamGroup
from polyopt.model.precision import Precision
from polyopt.runtime.arrays import ArrayBackend
from problems import ByExtremes, drift, gradients, weights

pytestmark = pytest.mark.filterwarnings("error::polyopt.FallbackWarning")
# The interpreter compiles nothing, so the quick run has time for every rule.
_each_rule.pytestmark = [mark for mark in _each_rule.pytestmark if mark.name != "slow"]


def test_tensors_share_a_launch_whatever_their_groups_and_counts(gpu):
    shapes, results = [(3, 5), (70,), (2,), (2049,), (4, 4)] * 3, []
    for place in (gpu, None):
        run = Run(polyopt.AdamW(), weights(shapes), place)
        groups = [
            ParamGroup(polyopt.AdamW(lr=0.01 * (1 + at)), run.states[at::3]) for at in range(3)
        ]
        for step, grads in enumerate(gradients(3, shapes)):
            grads[step] = grads[7] = None
            run.stepper.step([(group, grads[at::3]) for at, group in enumerate(groups)])
        results.append(run.arrays())
    assert_same_bits(*results)
    assert gpu.log.count("launch") == 3


def test_more_tiles_than_a_grid_holds_take_several_launches(gpu, monkeypatch):
    monkeypatch.setattr("polyopt.runtime.executors.triton.launcher.MOST_PROGRAMS", 2)
    shapes = [(5000,), (3,), (2048,)]
    assert_same_bits(train(polyopt.Lion(), shapes, gpu), train(polyopt.Lion(), shapes))
    assert gpu.log.count("launch") == 3 * 3


@pytest.mark.parametrize(
    ("rule", "settings"),
    [
        (polyopt.AdamW(), {}),
        (polyopt.AdamW(), {"dtype": "bfloat16", "precision": Precision("int8", "stochastic")}),
        (polyopt.AdamW(), {"max_grad_norm": 1.0}),
        (polyopt.Lamb(), {}),
        (polyopt.Adafactor(), {}),
    ],
    ids=["AdamW", "int8", "clipped", "Lamb", "Adafactor"],
)
def test_a_device_without_float64_gets_none(gpu, monkeypatch, rule, settings):
    from polyopt.runtime.executors.triton import device

    shapes, sources, load = [(67, 64), (5,)], [], device.load
    expected = train(rule, shapes, **settings)
    monkeypatch.setattr(ArrayBackend, "widest_float", lambda *_: "float32")
    monkeypatch.setattr(device, "load", lambda x, name: sources.append(x) or load(x, name))
    found = train(rule, shapes, gpu, **settings)
    assert "launch" in gpu.log
    assert not any("float64" in each for each in sources)
    if rule.name == "AdamW" and "max_grad_norm" not in settings:
        assert_same_bits(found, expected)
    else:
        assert_close(found, expected, weights(shapes))


def test_int8_beside_statistics_of_each_axis(gpu):
    how = {"precision": Precision("int8")}
    for shapes in ([(70, 128)], [(3, 23, 64)]):
        assert_same_bits(
            train(ByExtremes(), shapes, gpu, **how), train(ByExtremes(), shapes, **how)
        )


def test_blocks_that_span_rows_go_to_the_foreach_engine(gpu):
    shapes, how = [(70, 101)], {"precision": Precision("int8")}
    with pytest.warns(polyopt.FallbackWarning, match="not whole blocks.*foreach engine"):
        found = train(ByExtremes(), shapes, gpu, **how)
    assert not gpu.log
    assert drift(found[:1], train(ByExtremes(), shapes, **how)[:1], weights(shapes)) < 1e-5


def test_the_public_optimizer_takes_numpys_arrays(gpu):
    params = [np.ones(5, np.float32)]
    optimizer = polyopt.Optimizer(params, polyopt.SGD(lr=0.25), engine="triton")
    optimizer.step([np.arange(5, dtype=np.float32)])
    assert optimizer.engines == ("triton",)
    assert params[0].tolist() == [1, 0.75, 0.5, 0.25, 0]
