"""`max_grad_norm` on the emulated GPU."""

import pytest

import polyopt
from clipped_runs import MAX_NORM, uneven_gradients
from kernel_cases import CLIPPED, clipped_runs
from kernel_runs import Run, assert_same_bits
from problems import weights


@pytest.fixture(autouse=True)
def _in_step(gpu):
    gpu.lazy = False  # NumPy turns the sums into the factor, and is on no stream.


def test_the_norm_takes_two_launches_for_all_tensors(gpu):
    run = Run(polyopt.AdamW(), weights(CLIPPED[:3]), gpu, max_grad_norm=MAX_NORM)
    steps = uneven_gradients(CLIPPED[:3])
    run.step(steps[0])
    gpu.log.clear()
    run.step(steps[1])
    assert gpu.log == ["launch"] * 3


def test_one_norm_spans_two_gpus(gpu):
    run, on_host = clipped_runs(gpu, polyopt.AdamW())
    for grads in uneven_gradients(CLIPPED):
        run.stepper.backend.elsewhere += [run.params[1], grads[1]]
        run.step(grads)
        on_host.step(grads)
    assert_same_bits(run.arrays(), on_host.arrays())
