"""`max_grad_norm` on the emulated GPU."""

import numpy as np
import pytest
from cuda_runs import Run, assert_close, assert_same_bits

import polyopt
from clipped_runs import MAX_NORM, norm_of, uneven_gradients
from polyopt.model.arrays import numpy_dtype
from polyopt.runtime.amp import LossScale
from problems import weights

SHAPES = [(12, 7), (9, 9), (5003,), (1,), (0, 2)]


@pytest.fixture(autouse=True)
def _in_step(gpu):
    gpu.lazy = False  # NumPy turns the sums into the factor, and is on no stream.


def runs(gpu, rule, dtype="float32", **settings):
    start = weights(SHAPES, numpy_dtype(dtype))
    return [
        Run(rule, [each.copy() for each in start], where, max_grad_norm=MAX_NORM, **settings)
        for where in (gpu, None)
    ]


@pytest.mark.parametrize(
    ("rule", "dtype", "counted"),
    [
        (polyopt.AdamW(), "float32", False),
        (polyopt.AdamW(), "bfloat16", True),
        (polyopt.Adafactor(), "float32", False),
    ],
    ids=lambda each: getattr(each, "name", each),
)
def test_the_kernels_clip_as_the_cpu_does_and_never_wait(gpu, rule, dtype, counted):
    run, on_host = runs(gpu, rule, dtype, master_weights=True)
    for step, grads in enumerate(uneven_gradients(SHAPES, numpy_dtype(dtype))):
        grads[0], grads[2] = grads[0].T.copy().T, None if step == 3 else grads[2] / 16
        before = [each.copy() for each in grads[:2]]
        gpu.log.clear()
        for each in (run, on_host):
            each.step(grads, counts_on_device=counted)
        assert set(gpu.log) <= {"launch", "upload"}
        assert run.stepper.grad_norm == pytest.approx(norm_of(grads), rel=1e-14)
        assert_same_bits(grads[:2], before)
    if rule.name == "AdamW":
        assert_same_bits(run.arrays(), on_host.arrays())
    else:
        assert_close(run.arrays(), on_host.arrays(), weights(SHAPES))


def test_the_norm_takes_two_launches_for_all_tensors(gpu):
    run = Run(polyopt.AdamW(), weights(SHAPES[:3]), gpu, max_grad_norm=MAX_NORM)
    steps = uneven_gradients(SHAPES[:3])
    run.step(steps[0])
    gpu.log.clear()
    run.step(steps[1])
    assert gpu.log == ["launch"] * 3


def test_a_scale_on_the_device_is_taken_out_of_the_norm(gpu):
    run, on_host = runs(gpu, polyopt.AdamW())
    for step, grads in enumerate(uneven_gradients(SHAPES)):
        scale, skip = np.array(2.0 ** (60 - step), "float32"), np.array(step == 2, "float32")
        gpu.log.clear()
        run.step([each * (np.inf if skip else scale) for each in grads], LossScale(scale, skip))
        assert not step or "wait for the stream" not in gpu.log
        if not skip:
            on_host.step(grads)
            assert run.stepper.grad_norm == pytest.approx(norm_of(grads), rel=1e-14)
    assert_same_bits(run.arrays(), on_host.arrays())
    assert run.progress() == on_host.progress()


def test_one_norm_spans_two_gpus(gpu):
    run, on_host = runs(gpu, polyopt.AdamW())
    for grads in uneven_gradients(SHAPES):
        run.stepper.backend.elsewhere += [run.params[1], grads[1]]
        run.step(grads)
        on_host.step(grads)
    assert_same_bits(run.arrays(), on_host.arrays())
