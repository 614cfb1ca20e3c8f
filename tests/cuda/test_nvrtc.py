"""Every kernel compiles for real GPUs, to instructions that round as the CPU's do."""

import re

import pytest
from emulator import allocate

import polyopt
from kernel_runs import DTYPES, RULES, EveryOperation, kernel_inputs, operands_of
from polyopt.compiler.cuda.kernel import UPLOAD, print_kernel
from polyopt.compiler.ir import FACTOR, NotFusableError
from polyopt.compiler.loops import loop_nest
from polyopt.compiler.step import Update
from polyopt.compiler.trace import trace
from polyopt.model.arrays import Spec, working_dtype
from polyopt.model.layout import state_layout
from polyopt.runtime.arrays import ArrayBackend
from polyopt.runtime.executors.cuda.tiles import make_tables
from polyopt.runtime.norm import SQUARES, squaring
from problems import RowNormalized

nvrtc = pytest.importorskip("cupy").cuda.nvrtc
device = pytest.importorskip("polyopt.runtime.executors.cuda.device")

# An addition or a product without a rounding mode may be contracted by the assembler.
INEXACT = r"\b(?:fma|mad)\.\S*f\d\d|\b(?:add|sub|mul)\.f\d\d|\S*\.(?:approx|full|ftz)\b\S*"


def source_of(rule, dtype, master=False, shape=(64, 128), order=None, strided=False):
    param = allocate(shape, order, "float32" if master else dtype)
    grad = allocate(shape, order, dtype)
    plan, _, operands, _ = kernel_inputs(ArrayBackend(param), rule, [param], [grad], master=master)
    tables = make_tables(plan, operands, False)
    return print_kernel(plan.kernel, tables.grad, tables.nests, strided)


def ptx_of(source, architecture="sm_90"):
    with device.compiled(source, architecture) as program:
        assert nvrtc.getCUBIN(program).startswith(b"\x7fELF")
        return nvrtc.getPTX(program).decode()


def assert_argument_is_not_copied(ptx):
    assert all(int(size) < 1024 for size in re.findall(r"__local_depot\d+\[(\d+)\]", ptx))


def joined(sources):
    """Return one module for several, which compiles sooner than they would one by one."""
    prelude, mark, _ = sources[0].partition('extern "C" ')
    bodies = [each[each.index(mark) :].replace('extern "C" ', "") for each in sources]
    return prelude + "".join(f"namespace n{at} {{{body}}}\n" for at, body in enumerate(bodies))


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.slow(keep=8)
def test_every_rule_compiles_to_exact_arithmetic_and_wide_accesses(dtype, architecture):
    rules = [*RULES, RowNormalized(), EveryOperation()]
    ptx = ptx_of(joined([source_of(rule, dtype) for rule in rules]), architecture)
    assert not re.findall(INEXACT, ptx)
    assert not re.findall(r"\b(?:atom|red)\.", ptx)
    entries = ptx.split(".entry ")[1:]
    for at, rule in enumerate(rules):
        own = "".join(each for each in entries if re.match(rf"_ZN\dn{at}\dsweep", each))
        assert re.search(r"ld\.global\.v[24]\.u32", own), rule.name
        assert re.search(r"st\.global\.v[24]\.u32", own), rule.name
    assert_argument_is_not_copied(ptx)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.slow(keep=4)
def test_clipping_compiles_to_exact_arithmetic(dtype):
    param, grad = allocate((64, 128), None, dtype), allocate((64, 128), None, dtype)
    backend, spec = ArrayBackend(param), Spec(param.shape, dtype)
    kernels = [(squaring(dtype), {}, {SQUARES: allocate((), None, "float64")})]
    for rule in (polyopt.AdamW(), polyopt.Adafactor()):
        specs = state_layout(rule, spec).arrays
        program = trace(Update(rule, 9), spec, dtype, specs, clipped=True).program
        state = {key: allocate(x.shape, None, x.dtype) for key, x in specs.items()}
        kernels.append(
            (loop_nest(program), state, {FACTOR: allocate((), None, working_dtype(dtype))})
        )
    sources = []
    for plan, state, others in kernels:
        operands = operands_of(backend, 0, param, grad, state, others)
        tables = make_tables(plan, [operands], plan.kernel.rank == 1)
        sources.append(print_kernel(plan.kernel, tables.grad, tables.nests, False))
    ptx = ptx_of(joined(sources))
    assert not re.findall(INEXACT, ptx)
    assert not re.findall(r"\b(?:atom|red)\.", ptx)


@pytest.mark.parametrize("dtype", DTYPES[2:])
def test_master_weights_compile_to_exact_arithmetic(dtype):
    ptx = ptx_of(source_of(polyopt.AdamW(), dtype, master=True))
    assert not re.findall(INEXACT, ptx)
    assert all(each in ptx for each in ("div.rn.f32", "sqrt.rn.f32", "mul.rn.f32"))
    assert ("cvt.rn.f16.f32" in ptx) == (dtype == "float16")


@pytest.mark.parametrize("flag", ["--fmad", "--ftz", "--prec-div", "--prec-sqrt"])
def test_the_check_notices_each_option_that_is_reversed(monkeypatch, flag):
    opposite = {f"{flag}=true": f"{flag}=false", f"{flag}=false": f"{flag}=true"}
    monkeypatch.setattr(device, "OPTIONS", [opposite.get(each, each) for each in device.OPTIONS])
    assert re.findall(INEXACT, ptx_of(source_of(polyopt.AdamW(), "float32")))


@pytest.mark.parametrize("shape", [(), (2, 3, 4, 5)])
def test_transcendental_functions_and_other_ranks_compile(shape):
    class Smooth(polyopt.Rule):
        def update(self, xp, param, grad, state, step):
            large = xp.min(grad, axis=tuple(range(0, grad.ndim, 2)), keepdims=True) > 0
            return xp.where(large, xp.atan2(xp.tanh(param), xp.exp(grad)), xp.log(grad) ** 0.3), {}

    assert ".entry sweep0" in ptx_of(source_of(Smooth(), "float32", shape=shape))


@pytest.mark.parametrize(("order", "strided"), [(None, True), ((0, 2, 3, 1), False)])
def test_grids_of_lanes_and_walks_compile_to_exact_arithmetic(order, strided):
    ptx = ptx_of(source_of(polyopt.Adafactor(), "float32", False, (32, 128, 3, 3), order, strided))
    assert not re.findall(INEXACT, ptx)
    assert_argument_is_not_copied(ptx)


def test_the_upload_compiles():
    assert_argument_is_not_copied(ptx_of(UPLOAD))


def test_an_unknown_architecture_cannot_be_fused():
    with pytest.raises(NotFusableError, match=r"(?s)for sm_10.*gpu-architecture"):
        ptx_of(source_of(polyopt.SGD(), "float32"), "sm_10")
