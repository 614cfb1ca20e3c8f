"""Compact state and stochastic rounding on the emulated GPU, against the CPU engine."""

import re

import pytest
from cuda_runs import Run, assert_same_bits, train
from test_nvrtc import INEXACT, assert_argument_is_not_copied, ptx_of

import polyopt
from polyopt.model.arrays import numpy_dtype
from polyopt.model.precision import Precision
from problems import ByExtremes, RowNormalized, drift, gradients, weights

SHAPES = [(67, 71), (64, 64), (4099,), (3, 5), ()]
FORMS = [
    ("bfloat16", "int8"),
    ("bfloat16", "bfloat16"),
    ("float32", "int8"),
    ("float16", "float32"),
]


def reversed_axes(array):
    return array.T.copy().T


@pytest.mark.parametrize(("dtype", "state_dtype"), FORMS)
def test_the_gpu_has_the_bits_of_the_cpu_in_any_layout(gpu, dtype, state_dtype):
    how = {"dtype": dtype, "precision": Precision(state_dtype, "stochastic")}
    expected = train(polyopt.AdamW(lr=0.01), SHAPES, **how)
    assert_same_bits(train(polyopt.AdamW(lr=0.01), SHAPES, gpu, **how), expected)
    if dtype == "bfloat16":
        found = train(polyopt.AdamW(lr=0.01), SHAPES, gpu, lay=[reversed_axes] * 2, **how)
        assert_same_bits(found, expected)


@pytest.mark.parametrize(
    ("rule", "state_dtype"), [(polyopt.Lamb(), "int8"), (RowNormalized(), "bfloat16")]
)
def test_rules_with_sums_round_alike(gpu, rule, state_dtype):
    shapes, how = [(67, 72)], {"precision": Precision(state_dtype)}
    found, expected = train(rule, shapes, gpu, **how), train(rule, shapes, **how)
    assert drift(found[:1], expected[:1], weights(shapes)) < 1e-4
    assert (found[1] != expected[1]).mean() < 1e-3


@pytest.mark.parametrize("shapes", [[(70, 101), (1400, 3), (72, 72)], [(3, 47, 5, 9)]])
@pytest.mark.slow(keep=2)
def test_blocks_that_span_rows_have_the_bits_of_the_cpu(gpu, shapes):
    how = {"precision": Precision("int8")}
    expected = train(ByExtremes(), shapes, **how)
    assert_same_bits(train(ByExtremes(), shapes, gpu, **how), expected)
    assert_same_bits(train(ByExtremes(), shapes, gpu, lay=[reversed_axes] * 2, **how), expected)


def test_a_device_that_counts_the_steps_draws_the_same_bits(gpu):
    def outcome(gpu, **group):
        kind, precision = numpy_dtype("bfloat16"), Precision("int8", "stochastic")
        run = Run(polyopt.Lion(lr=0.01), weights(SHAPES, kind), gpu, precision=precision)
        for grads in gradients(3, SHAPES, kind):
            run.step(grads, **group)
        return run.arrays()

    assert_same_bits(outcome(gpu, counts_on_device=True), outcome(None))


def test_the_kernels_compile_for_a_real_gpu(gpu, monkeypatch):
    from polyopt.runtime.executors.cuda import device

    sources, print_kernel = [], device.print_kernel

    def keep(*arguments):
        sources.append(print_kernel(*arguments))
        return sources[-1]

    monkeypatch.setattr(device, "print_kernel", keep)
    device.load_kernel.cache_clear()
    for dtype, state_dtype in FORMS:
        train(
            polyopt.AdamW(), [(64, 64)], gpu, dtype, precision=Precision(state_dtype, "stochastic")
        )
    train(RowNormalized(), [(67, 72)], gpu, precision=Precision("bfloat16"))
    train(ByExtremes(), [(67, 71)], gpu, precision=Precision("int8"))
    assert len(sources) == len(FORMS) + 2
    for ptx in map(ptx_of, sources):
        assert not re.findall(INEXACT, ptx)
        assert_argument_is_not_copied(ptx)
