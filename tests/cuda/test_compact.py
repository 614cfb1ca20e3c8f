"""Compact state and stochastic rounding on the emulated GPU, against the CPU engine."""

import re

import pytest
from test_nvrtc import INEXACT, assert_argument_is_not_copied, ptx_of

import polyopt
from kernel_cases import FORMS, reversed_axes
from kernel_runs import assert_same_bits, train
from polyopt.model.precision import Precision
from problems import ByExtremes, RowNormalized


@pytest.mark.parametrize("shapes", [[(70, 101), (1400, 3), (72, 72)], [(3, 47, 5, 9)]])
@pytest.mark.slow(keep=2)
def test_blocks_that_span_rows_have_the_bits_of_the_cpu(gpu, shapes):
    how = {"precision": Precision("int8")}
    expected = train(ByExtremes(), shapes, **how)
    assert_same_bits(train(ByExtremes(), shapes, gpu, **how), expected)
    assert_same_bits(train(ByExtremes(), shapes, gpu, lay=[reversed_axes] * 2, **how), expected)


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
