"""The default engine takes the kernels once a trial step has agreed with the foreach engine."""

import sys
import warnings

import pytest

import polyopt
from kernel_runs import Run, assert_same_bits, train
from polyopt.compiler.cuda import sweep
from problems import gradients, weights

SHAPES = [(12, 7), (9, 8), (19,)]


def test_auto_takes_the_kernels_after_one_trial_and_then_never_waits(gpu):
    (grads,) = gradients(1, SHAPES)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        found = train(polyopt.AdamW(), SHAPES, gpu, engine="auto")
        assert "wait for the stream" in gpu.log
        gpu.log.clear()
        run = Run(polyopt.AdamW(), weights(SHAPES), gpu, "auto")
        run.step(grads)
    assert gpu.log == ["upload", "launch"]
    assert run.stepper.engines == ("fused",)
    gpu.synchronize()
    assert_same_bits(found, train(polyopt.AdamW(), SHAPES))


def without_cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)


def with_wrong_arithmetic(monkeypatch):
    monkeypatch.setitem(sweep._FORMS, "sqrt", "sqrt({}) * 1.01f")


def with_wrong_reductions(monkeypatch):
    monkeypatch.setitem(sweep._REDUCERS, "max", "Min")


def with_a_driver_that_is_too_old(monkeypatch):
    from cupy.cuda import runtime

    def fail(*arguments):
        raise RuntimeError("the driver is too old")

    monkeypatch.setattr(runtime, "setDevice", fail)


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (without_cupy, r"needs CuPy, which polyopt\[cuda12\] or polyopt\[cuda13\]"),
        (with_wrong_arithmetic, "a trial step on cuda:0 differed"),
        (with_wrong_reductions, "a trial step on cuda:0 differed"),
        (with_a_driver_that_is_too_old, "a trial step on cuda:0 failed.*too old"),
    ],
)
def test_auto_falls_back_with_one_warning(gpu, monkeypatch, spoil, reason):
    expected = train(polyopt.AdamW(), SHAPES, engine="foreach")
    spoil(monkeypatch)
    run = Run(polyopt.AdamW(), weights(SHAPES), gpu, "auto")
    with pytest.warns(polyopt.FallbackWarning, match=f"(?s){reason}.*foreach engine") as caught:
        run.step(gradients(1, SHAPES)[0])
    assert run.stepper.engines == ("foreach",)
    gpu.log.clear()
    with pytest.warns(polyopt.FallbackWarning) as later:
        found = train(polyopt.AdamW(), SHAPES, gpu, engine="auto")
    assert len(caught) == len(later) == 1
    assert not gpu.log
    assert_same_bits(found, expected)
