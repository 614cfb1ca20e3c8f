"""The fused CPU engine: its bits, its memory safety and what a step costs."""

import copy
import os
import pickle
import signal
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from fused_runs import (
    DTYPES,
    SHAPES,
    CopyGradient,
    Factored,
    arrays,
    each_rule,
    run,
    snapshot,
    unchanged,
)

import polyopt
from polyopt.model.arrays import numpy_dtype
from polyopt.runtime.executors.cpu import jit
from problems import STRIDED


def unaligned(array):
    shifted = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    shifted[...] = array
    return shifted


LAYOUTS = STRIDED | {"unaligned": unaligned}


@each_rule
def test_threads_do_not_change_the_bits(rule):
    assert run(rule, threads=1) == run(rule, threads=2) == run(rule, threads=3)


@each_rule
@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides_do_not_change_the_bits(rule, layout):
    shapes, lay = [(67, 4099), (70, 9, 33), (5, 5), (1031,)], LAYOUTS[layout]
    expected = run(rule, shapes)
    assert run(rule, shapes, lay_param=lay) == expected
    assert run(rule, shapes, lay_grad=lay) == expected
    assert run(rule, shapes, lay_param=lay, lay_grad=lay) == expected


@each_rule
def test_other_parameters_do_not_change_the_bits(rule):
    assert run(rule, SHAPES[:1])[0][0] == run(rule, SHAPES)[0][0]


@pytest.mark.parametrize("dtype", DTYPES)
def test_subnormals_survive(dtype):
    kind = numpy_dtype(dtype)
    units = np.resize(np.arange(1, 60, dtype=f"u{kind.itemsize}"), 300_000)
    param = (2 * units).view(kind)
    optimizer = polyopt.Optimizer([param], polyopt.SGD(lr=1), engine="fused", threads=2)
    optimizer.step([units.view(kind)])
    np.testing.assert_array_equal(param.view(units.dtype), units)


@pytest.mark.parametrize("reduction", ["sum", "mean", "max", "min"])
@pytest.mark.parametrize("axis", [0, 1, None])
@pytest.mark.parametrize("odd", [np.nan, np.inf, -np.inf])
def test_nan_and_infinities_reach_exactly_the_results_that_depend_on_them(reduction, axis, odd):
    class Reduce(polyopt.Rule):
        def update(self, xp, param, grad, state, step):
            return param + getattr(xp, reduction)(grad, axis=axis, keepdims=True), {}

    for position in [(0, 0), (18, 36), (7, 17)]:
        param, grad = np.zeros((19, 37), np.float32), np.ones((19, 37), np.float32)
        grad[position] = odd
        polyopt.Optimizer([param], Reduce(), engine="fused").step([grad])
        expected = getattr(np, reduction)(grad, axis=axis, keepdims=True)
        np.testing.assert_array_equal(param, np.broadcast_to(expected, param.shape))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_converts_every_bit_pattern(dtype):
    def converted(values, to):
        param = np.zeros(values.shape, to)
        polyopt.Optimizer([param], CopyGradient(), engine="fused", rounding="nearest").step(
            [values]
        )
        with np.errstate(all="ignore"):
            found, expected = param.astype(np.float32), values.astype(to).astype(np.float32)
        np.testing.assert_array_equal(found, expected)
        assert (np.signbit(found) == np.signbit(expected))[~np.isnan(expected)].all()
        return param

    kind = numpy_dtype(dtype)
    wide = converted(np.arange(2**16, dtype=np.uint16).view(kind), np.float32).view(np.uint32)
    half = 0x8000 if dtype == "bfloat16" else 0x1000  # of the gap to the next value
    offsets = np.array([0, 1, half - 1, half, half + 1, 2 * half - 1], np.uint32)
    converted((wide[:, None] + offsets).view(np.float32), kind)


@each_rule
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("view", [np.s_[2:-2, :], np.s_[2:-2, 1:-1], np.s_[-3:1:-1, 1:-1:2]])
def test_nothing_is_written_outside_a_tensor(rule, dtype, view):
    shapes = [(5, 3), (6, 15), (7, 16), (7, 19), (9, 1027), (13, 4099)]
    blocks = arrays(shapes, dtype)
    expected = [block.copy() for block in blocks]
    grads = [grad[view] for grad in arrays(shapes, dtype, seed=1)]
    gradient_bytes = [grad.tobytes() for grad in grads]
    alone = [block[view].copy() for block in blocks]
    polyopt.Optimizer([block[view] for block in blocks], rule, engine="fused").step(grads)
    polyopt.Optimizer(alone, rule, engine="fused").step(grads)
    for block, guarded, inside in zip(blocks, expected, alone, strict=True):
        guarded[view] = inside
        assert block.tobytes() == guarded.tobytes()
    assert [grad.tobytes() for grad in grads] == gradient_bytes


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_tensor_of_one_element_or_a_few_spares_its_neighbours(dtype):
    sizes = range(1, 34)
    block = np.full((len(sizes), 64), 3, numpy_dtype(dtype))
    params = [row[8 : 8 + size] for row, size in zip(block, sizes, strict=True)]
    polyopt.Optimizer(params, polyopt.SGD(lr=1), engine="fused").step(map(np.ones_like, params))
    assert block.tolist() == [[3] * 8 + [2] * size + [3] * (56 - size) for size in sizes]


@pytest.mark.parametrize("engine", ["fused", "eager"])
@pytest.mark.parametrize("earlier_steps", [0, 1])
@pytest.mark.parametrize("at", [0, 1, 3])
@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (np.ones((3, 2), np.float32), r"must have shape \(2, 3\), but has \(3, 2\)"),
        (np.ones(3, np.float32), r"must have shape \(2, 3\), but has \(3,\)"),
        (np.ones((2, 3), np.int32), "must be one of .* but is int32"),
        (np.ones((2, 3), np.dtype("f4").newbyteorder()), "must be one of .* but is .f4"),
    ],
)
def test_a_wrong_gradient_raises_before_anything_is_written(
    wrong, message, at, earlier_steps, engine
):
    params, grads = arrays([(2, 3)] * 4), arrays([(2, 3)] * 4, seed=1)
    groups = [{"params": params[:2]}, {"params": params[2:], "lr": 0.1}]
    optimizer = polyopt.Optimizer(groups, polyopt.Adam(), engine=engine)
    for _ in range(earlier_steps):
        optimizer.step(grads)
    before = snapshot(params, optimizer)
    with pytest.raises(ValueError, match=f"gradient of parameter '{at}' {message}"):
        optimizer.step([*grads[:at], wrong, *grads[at + 1 :]])
    assert snapshot(params, optimizer) == before
    optimizer.step(grads)
    assert optimizer.steps == [earlier_steps + 1] * 4


def test_a_gradient_may_change_strides_and_type_between_steps():
    (grad,) = arrays([(33, 33)], seed=1)
    changing = [grad, grad.T, grad[::-1], np.broadcast_to(grad[0], grad.shape), grad.astype("f8")]
    results = []
    for engine in ("fused", "eager"):
        params = arrays([grad.shape])
        optimizer = polyopt.Optimizer(params, polyopt.Adam(), engine=engine)
        for each in changing * 2:
            optimizer.step([each])
        results.append(snapshot(params, optimizer))
    assert results[0] == results[1]


def test_parameters_that_share_memory_are_stepped_in_turn():
    block = np.zeros(6)
    params, grads = [block[:4], block[2:]], [np.ones(4), np.full(4, 2.0)]
    with pytest.raises(RuntimeError, match="share memory"):
        polyopt.Optimizer(params, polyopt.SGD(lr=1), engine="fused").step(grads)
    with pytest.warns(polyopt.FallbackWarning, match="share memory"):
        polyopt.Optimizer(params, polyopt.SGD(lr=1)).step(grads)
    assert block.tolist() == [-1, -1, -3, -3, -2, -2]


def test_interleaved_parameters_and_gradients_are_fused():
    block = np.tile([1.0, 2.0, 10.0, 20.0], (200_000, 1))
    optimizer = polyopt.Optimizer(list(block.T[:2]), polyopt.SGD(lr=1), engine="fused", threads=2)
    optimizer.step(list(block.T[2:]))
    assert (block == [-9, -18, 10, 20]).all()


@pytest.mark.parametrize("strides", [(0, 8), (8, 8)])
def test_a_parameter_that_overlaps_itself_is_refused(strides):
    param = np.lib.stride_tricks.as_strided(np.zeros(9), (3, 3), strides)
    with pytest.raises(ValueError, match="several of its elements share memory"):
        polyopt.Optimizer([param], polyopt.SGD()).step([np.ones((3, 3))])


@pytest.mark.parametrize("engine", ["fused", "eager"])
@pytest.mark.parametrize(
    "overlapping",
    [
        lambda block, state: block[1:5],
        lambda block, state: block[:4].T,
        lambda block, state: block[4:],
        lambda block, state: state[1]["first_moment"],
        lambda block, state: state[0]["first_moment"][::-1],
    ],
    ids=["shifted", "transposed", "another parameter", "another's state", "reversed state"],
)
def test_a_gradient_in_memory_that_the_step_overwrites_is_refused(overlapping, engine):
    (block,) = arrays([(8, 4)])
    params, grads = [block[:4], block[4:]], arrays([(4, 4)] * 2, seed=1)
    optimizer = polyopt.Optimizer(params, polyopt.Adam(), engine=engine)
    optimizer.step(grads)
    before = snapshot(params, optimizer)
    with pytest.raises(ValueError, match="gradient of parameter '0' shares memory"):
        optimizer.step([overlapping(block, optimizer.state), grads[1]])
    assert snapshot(params, optimizer) == before


@each_rule
@pytest.mark.parametrize("engine", ["fused", "eager"])
def test_a_parameter_may_be_its_own_gradient(rule, engine):
    (aliased,), (expected,) = arrays([(70, 4099)]), arrays([(70, 4099)])
    polyopt.Optimizer([aliased], rule, engine=engine).step([aliased])
    polyopt.Optimizer([expected], rule, engine=engine).step([expected.copy()])
    assert aliased.tobytes() == expected.tobytes()


@pytest.mark.parametrize("rule", [polyopt.AdamW(), polyopt.SGD(momentum=0.9, dampening=0.1)])
def test_a_new_lr_or_step_compiles_nothing(rule):
    optimizer, grads = polyopt.Optimizer(arrays([(5, 3)]), rule, engine="fused"), arrays([(5, 3)])
    optimizer.step(grads)
    before = jit.compile_kernel.cache_info()
    for lr in (0.5, 2, 1, 0, 1e-3):
        optimizer.set(lr=lr)
        optimizer.step(grads)
    assert jit.compile_kernel.cache_info() == before


@pytest.mark.parametrize(
    ("read", "cases"),
    [(lambda x: 1, 1), (lambda x: x.ndim, 2), (lambda x: x.shape[0], 3)],
    ids=["nothing", "rank", "shape"],
)
def test_a_run_traces_once_for_each_distinct_case(read, cases):
    calls = []

    class Counted(polyopt.Rule):
        def update(self, xp, param, grad, state, step):
            calls.append(None)
            return param - self.lr * step * read(param) * grad, {}

    shapes = [(2, 3), (4, 3), (5,)] * 10
    params = [np.zeros(shape) for shape in shapes]
    optimizer = polyopt.Optimizer(params, Counted(), engine="fused")
    for lr in (1.0, 0.5, 2.0):
        optimizer.set(lr=lr)
        optimizer.step([np.ones(shape) for shape in shapes])
    assert len(calls) == cases
    assert all((param == -8 * read(param)).all() for param in params)


@each_rule
@pytest.mark.parametrize("shape", [(64, 16384), (16384, 64), (64, 128, 128)], ids=str)
@pytest.mark.parametrize("lay_grad", [unchanged, np.asfortranarray])
def test_a_step_allocates_nothing_the_size_of_a_parameter(rule, shape, lay_grad):
    param, grad = np.ones(shape, np.float32), np.ones(shape, np.float32)
    optimizer = polyopt.Optimizer([param], rule, engine="fused")
    optimizer.step([grad])
    grad = lay_grad(grad)  # New strides make a new plan, so its scratch memory is measured too.
    tracemalloc.start()
    try:
        optimizer.step([grad])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < param.nbytes / 6


UNFUSABLE = {
    "reads an array's value": lambda xp, p, g: p - g if xp.sum(g) > 0 else p + g,
    "joins or splits axes": lambda xp, p, g: p - xp.reshape(xp.reshape(g, (-1,)), p.shape),
    "pairs one axis": lambda xp, p, g: p - g.T,
    "selects part": lambda xp, p, g: p - g[0],
    "uses %": lambda xp, p, g: p - g % 2,
    "booleans or numbers alone": lambda xp, p, g: p - xp.where(g > 0, 0.1, 0.2),
    "computes in bfloat16": lambda xp, p, g: (
        p - xp.astype(xp.ones_like(g, dtype=xp.bfloat16), p.dtype)
    ),
}


@pytest.mark.parametrize("reason", UNFUSABLE)
def test_auto_warns_once_where_fused_raises(reason):
    class Awkward(polyopt.Rule):
        def update(self, xp, param, grad, state, step):
            return UNFUSABLE[reason](xp, param, grad), {}

    shapes = [(3, 3), (4, 4)]
    with pytest.raises(RuntimeError, match=f"Awkward cannot be fused .* '0' because .*{reason}"):
        run(Awkward(), shapes, "float64")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        automatic = run(Awkward(), shapes, "float64", engine="auto")
        assert automatic == run(Awkward(), shapes, "float64", engine="eager")
    assert [each.category for each in caught] == [polyopt.FallbackWarning]
    assert reason in str(caught[0].message)


def test_one_shape_that_cannot_be_fused_leaves_the_others_fused():
    seen = set()

    class Partly(polyopt.Rule):
        def update(self, xp, param, grad, state, step):
            if isinstance(param, np.ndarray):
                seen.add(param.shape)
            return param - (grad[0] if param.ndim == 2 else grad), {}

    with pytest.warns(polyopt.FallbackWarning):
        run(Partly(), [(2, 3), (5,)], engine="auto")
    assert seen == {(2, 3)}


def test_a_matrix_product_runs_in_the_library_without_a_warning():
    class Gram(polyopt.Rule):
        def update(self, xp, param, grad, state, step):
            return param - grad @ xp.matrix_transpose(grad) @ grad, {}

    shapes = [(3, 5), (2, 4, 3)]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert run(Gram(), shapes, engine="auto") == run(Gram(), shapes, engine="eager")


def test_a_missing_gradient_skips_the_parameter_and_its_count():
    params, grads = arrays([(5,)] * 2), arrays([(5,)] * 2, seed=1)
    alone = params[1].copy()
    optimizer = polyopt.Optimizer(params, polyopt.AdamW(), engine="fused")
    reference = polyopt.Optimizer([alone], polyopt.AdamW(), engine="eager")
    for given in ([grads[0], None], grads, [None, None], [grads[0], None], grads):
        optimizer.step(given)
    for _ in range(2):
        reference.step(grads[1:])
    assert optimizer.steps == [4, 2]
    assert params[1].tobytes() == alone.tobytes()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_forked_child_can_step_and_compile():
    expected = run(Factored(), threads=2)
    child = os.fork()
    if not child:
        passed = False
        try:
            signal.alarm(60)
            jit.compile_kernel.cache_clear()
            passed = run(Factored(), threads=2) == expected
        finally:
            os._exit(0 if passed else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_two_optimizers_may_step_on_two_threads():
    rules = [Factored(), polyopt.AdamW(), Factored(lr=0.5), Factored()]
    expected = [run(rule, threads=1) for rule in rules]
    jit.compile_kernel.cache_clear()
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda rule: run(rule, threads=2), rules)) == expected


@each_rule
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_continues_alike_in_its_own_memory(rule, clone):
    params, grads = arrays([(5, 3), (7,)]), arrays([(5, 3), (7,)], seed=1)
    optimizer = polyopt.Optimizer(params, rule, engine="fused")
    optimizer.step(grads)
    before = snapshot(params, optimizer)
    copied_params, copied = clone((params, optimizer))
    copied.step(grads)
    assert snapshot(params, optimizer) == before
    optimizer.step(grads)
    assert snapshot(copied_params, copied) == snapshot(params, optimizer)


@pytest.mark.parametrize("cls", [polyopt.Lamb, polyopt.LARS, polyopt.MARS], ids=lambda x: x.name)
def test_a_norm_has_the_same_bits_whichever_way_round_a_matrix_is_stored(cls):
    plain, *grads = arrays([(150, 380)] * 30)
    turned = plain.T.copy()
    first, second = (polyopt.Optimizer([each], cls()) for each in (plain, turned))
    for grad in grads:
        first.step([grad])
        second.step([grad.T.copy()])
    np.testing.assert_array_equal(turned.T, plain)
