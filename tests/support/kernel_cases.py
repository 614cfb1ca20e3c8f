"""Tests that compare an accelerator's engine with the CPU's. Each suite supplies its own `gpu`."""

import numpy as np
import pytest

import polyopt
from clipped_runs import MAX_NORM, norm_of, uneven_gradients
from kernel_runs import (
    DTYPES,
    RULES,
    EveryOperation,
    Run,
    assert_close,
    assert_same_bits,
    train,
    unchanged,
)
from polyopt.compiler.traits import traits
from polyopt.model.arrays import Spec, numpy_dtype
from polyopt.model.groups import ParamGroup
from polyopt.model.precision import Precision
from polyopt.runtime.amp import LossScale
from polyopt.runtime.executors.cuda.tiles import TILE
from problems import DECOMPOSING, STRIDED, RowNormalized, drift, gradients, rate_factor, weights
from random_rules import Drawing, NoisyRows

SHAPES = [(), (0,), (1,), (3, 0), (3,), (127,), (129,), (8, 8), (TILE,), (5, 7, 3), (2 * TILE + 5,)]
IN_BLOCKS = [(67, 71), (64, 64), (4099,), (3, 5), ()]
CLIPPED = [(12, 7), (9, 9), (5003,), (1,), (0, 2)]
FORMS = [
    ("bfloat16", "int8"),
    ("bfloat16", "bfloat16"),
    ("float32", "int8"),
    ("float16", "float32"),
]
MATRICES = [(67, 131), (9, 9), (3, 260)]


def shifted(array):
    """Return a copy that is one element off a multiple of 16 bytes."""
    block = np.empty(array.size + 16, array.dtype)
    start = -block.ctypes.data % 16 // array.itemsize + 1
    copy = block[start : start + array.size].reshape(array.shape)
    copy[...] = array
    return copy


LAYOUTS = STRIDED | {"shifted": shifted}


@pytest.mark.parametrize("rule", [*RULES, RowNormalized()], ids=lambda rule: rule.name)
@pytest.mark.slow(keep=3)
def test_each_rule_follows_the_cpu_engine(gpu, rule):
    shapes = [*MATRICES, (TILE + 5,)]
    found, expected = train(rule, shapes, gpu), train(rule, shapes)
    assert "launch" in gpu.log
    if traits(rule, Spec((3, 5), "float32")).elementwise:
        assert_same_bits(found, expected)
    else:
        assert_close(found, expected, weights(shapes))


@pytest.mark.parametrize(
    ("dtype", "settings"),
    [
        *((dtype, {}) for dtype in DTYPES),
        *((dtype, {"master_weights": True}) for dtype in DTYPES[2:]),
        ("bfloat16", {"state_follows_param": True}),
    ],
    ids=str,
)
def test_each_type_and_size_gives_the_same_bits(gpu, dtype, settings):
    rule = polyopt.AdamW(lr=0.05)
    expected = train(rule, SHAPES, None, dtype, **settings)
    assert_same_bits(train(rule, SHAPES, gpu, dtype, **settings), expected)
    assert_same_bits(train(rule, SHAPES, gpu, dtype, (shifted, shifted), **settings), expected)


@pytest.mark.parametrize("dtype", DTYPES[2:])
def test_master_weights_follow_a_parameter_that_was_overwritten(gpu, dtype):
    results = []
    for place in (gpu, None):
        params = weights([(131,)], numpy_dtype(dtype))
        run = Run(polyopt.AdamW(lr=0.05), params, place, master_weights=True)
        for grads in gradients(2, [(131,)], numpy_dtype(dtype)):
            params[0][::3] = 2
            run.step(grads)
            results.append(run.arrays())
    assert_same_bits(results[1], results[3])


@pytest.mark.parametrize("dtype", DTYPES)
def test_special_values_give_the_same_bits(gpu, dtype):
    tiny = [5e-324, 1e-45, 1e-40, 6e-8, 1.0, 3.0, 65504.0, 3e38, 0.0, np.inf, np.nan]
    with np.errstate(all="ignore"):
        values = np.array([*tiny, *np.negative(tiny)]).astype(numpy_dtype(dtype))
    results = []
    for place in (gpu, None):
        run = Run(EveryOperation(), [np.repeat(values, len(values))], place)
        run.step([np.tile(values, len(values))])
        results.append(run.arrays())
    assert_same_bits(*results)


@pytest.mark.parametrize("dtype", DTYPES[2:])
def test_rounding_to_half_precision_agrees_at_every_tie(gpu, dtype):
    class CopyGradient(polyopt.Rule):
        def update(self, xp, param, grad, state, step):
            return grad, {}

    with np.errstate(all="ignore"):
        every = np.arange(2**16, dtype=np.uint16).view(numpy_dtype(dtype)).astype(np.float32)
        half = 0x8000 if dtype == "bfloat16" else 0x1000  # of the gap to the next value
        grad = (every.view("u4")[:, None] + np.uint32([0, half - 1, half, half + 1])).view("f4")
        run = Run(CopyGradient(), [np.zeros(grad.shape, numpy_dtype(dtype))], gpu)
        run.step([grad])
        assert_same_bits(run.arrays(), [grad.astype(numpy_dtype(dtype))])


def test_transcendental_functions_agree_to_rounding(gpu):
    class Smooth(polyopt.Rule):
        def update(self, xp, param, grad, state, step):
            angles = xp.atan2(grad, param) + xp.atan2(0.5, grad)
            return xp.tanh(angles) + xp.exp(grad) + xp.log(2 + grad**2) + xp.abs(grad) ** 0.3, {}

    assert_close(train(Smooth(), [(131,)], gpu), train(Smooth(), [(131,)]), [])


@pytest.mark.parametrize(
    ("rule", "dtype", "layout", "counted"),
    [
        (Drawing(), "float32", "shifted", False),
        (Drawing(), "float64", "transposed", True),
        (Drawing(), "bfloat16", "sliced", False),
        (NoisyRows(), "float32", "transposed", False),
    ],
    ids=lambda each: getattr(each, "name", each),
)
@pytest.mark.slow(keep=2)
def test_random_numbers_have_the_bits_of_the_cpu(gpu, rule, dtype, layout, counted):
    shapes, kind, results = [(67, 64), (9, 9), (3, 1, 5)], numpy_dtype(dtype), []
    for place, lay in ((gpu, LAYOUTS[layout]), (None, unchanged)):
        params = list(map(lay, weights(shapes, kind)))
        run = Run(rule, params, place, precision=Precision(rounding="stochastic"))
        for grads in gradients(3, shapes, kind):
            run.step(grads, counts_on_device=counted and bool(place))
        results.append(run.arrays())
    assert "launch" in gpu.log
    assert_same_bits(*results)


@pytest.mark.parametrize("rule", [polyopt.AdamW(), RowNormalized()], ids=lambda rule: rule.name)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.slow(keep=5)
def test_only_the_order_of_a_parameters_axes_changes_the_bits_of_a_sum(gpu, rule, layout):
    shapes, lay = [(67, 131), (5, 9, 12), (1031,)], LAYOUTS[layout]
    expected = train(rule, shapes, gpu)
    assert_same_bits(train(rule, shapes, gpu, lay=(unchanged, lay)), expected)
    found = train(rule, shapes, gpu, lay=(lay, unchanged))
    assert_same_bits(train(rule, shapes, gpu, lay=(lay, lay)), found)
    if layout in ("transposed", "channels last") and isinstance(rule, RowNormalized):
        assert_close(found, expected, weights(shapes))
    else:
        assert_same_bits(found, expected)


def test_a_gradient_may_be_broadcast_or_of_another_type(gpu):
    lay = unchanged, lambda grad: np.broadcast_to(grad[0].astype("f8"), grad.shape)
    found, expected = (train(polyopt.AdamW(), MATRICES, place, lay=lay) for place in (gpu, None))
    assert_same_bits(found, expected)


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        ("float32", (67, 131)),
        ("float32", (2, 70, 133)),
        ("float32", (131, 3, 2, 5)),
        ("float32", (34 * TILE + 1,)),
        ("float64", (66, 67, 3)),
        ("bfloat16", (66, 261)),
        ("bfloat16", (72, 264)),
        ("float32", (12, 40, 3, 3)),
    ],
)
@pytest.mark.slow(keep=4)
def test_reductions_count_every_element_once_along_any_axes(gpu, dtype, shape):
    """Sums of small whole numbers are exact in any order."""
    rank = len(shape)
    choices = [tuple(at for at in range(rank) if bits >> at & 1) for bits in range(1, 2**rank)]
    cases = [(op, axes) for axes in choices for op in ("sum", "max")]
    cases = [*cases[:: max(rank - 1, 1) | 1], ("mean", choices[-1]), ("min", choices[0])]

    class Reduce(polyopt.Rule):
        def init(self, xp, param):
            return {
                key: xp.zeros_like(each) for key, each in self.update(xp, param, param)[1].items()
            }

        def update(self, xp, param, grad, state=None, step=None):
            results = {
                f"{op}{at}": getattr(xp, op)(grad, axis=at, keepdims=True) for op, at in cases
            }
            return param, results

    random, kind = np.random.default_rng(0), numpy_dtype(dtype)
    lays = [unchanged, LAYOUTS["transposed"], LAYOUTS["channels last"]][:rank]
    lays = [(lay, unchanged) for lay in lays] + [(lays[-1], lays[-1])]
    runs = [
        Run(Reduce(), [lay(np.zeros(shape, kind)) for lay, _ in lays], place)
        for place in (gpu, None)
    ]
    for low, high in [(1, 99), (-99, -1)]:  # The second step must not see the first one's slabs.
        grads = [lay(random.integers(low, high, shape).astype(kind)) for _, lay in lays]
        for run in runs:
            run.step(grads)
        assert_same_bits(*(run.arrays() for run in runs))


@pytest.mark.parametrize("odd", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("axis", [0, 1])
def test_nan_and_infinities_reach_only_the_results_that_depend_on_them(gpu, odd, axis):
    class Extremes(polyopt.Rule):
        def update(self, xp, param, grad, state, step):
            high, low = (each(grad, axis=axis, keepdims=True) for each in (xp.max, xp.min))
            return param + xp.where(high > 2, high, low), {}

    grad = np.ones((67, 131), np.float32)
    grad[65, 130] = grad[3, 40] = odd
    runs = [Run(Extremes(), [np.zeros_like(grad)], place) for place in (gpu, None)]
    for run in runs:
        run.step([grad])
    assert_same_bits(*(run.arrays() for run in runs))


@pytest.mark.parametrize("rule", [polyopt.Adafactor(), RowNormalized()], ids=lambda rule: rule.name)
def test_rules_with_reductions_take_any_shape(gpu, rule):
    shapes = [(), (0,), (1, 1), (1, 7), (3, 0), (2, 67, 9), (4, 3, 2, 5)]
    found, expected = (train(rule, shapes, place, "float64") for place in (gpu, None))
    assert_close(found, expected, weights(shapes, "float64"), "float64")


@pytest.mark.parametrize("lay", [unchanged, np.asfortranarray], ids=["contiguous", "transposed"])
def test_the_kernels_around_matrix_products_follow_the_cpu_engine(gpu, lay):
    gpu.lazy = False
    rule, shapes = polyopt.Muon(lr=0.1), [(12, 40), (12, 40), (40, 12), (9, 9), (6, 4, 3, 3)]
    found, expected = (train(rule, shapes, place, lay=(lay, lay)) for place in (gpu, None))
    assert "launch" in gpu.log
    assert_close(found, expected, weights(shapes))


@pytest.mark.parametrize("cls", DECOMPOSING, ids=lambda cls: cls.name)
def test_so_do_the_kernels_between_decompositions(gpu, cls):
    gpu.lazy = False
    rule, shapes = cls(precondition_frequency=2), [(6, 6), (6, 6), (5, 4), (3, 4, 5)]
    found, expected = (train(rule, shapes, place, "float64") for place in (gpu, None))
    assert "launch" in gpu.log
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-7, atol=1e-9)


def test_other_parameters_do_not_change_the_bits(gpu):
    together = train(RowNormalized(), MATRICES[:1] * 3, gpu)[0]
    params, grads = weights(MATRICES[:1]), gradients(3, MATRICES[:1] * 3)
    run = Run(RowNormalized(), params, gpu)
    for step, given in enumerate(grads):
        run.step(given[:1], factor=rate_factor(step))
    assert_same_bits(run.arrays()[:1], [together])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("view", [np.s_[1, 8:-8], np.s_[1:-1, 1:-1], np.s_[-2:0:-1, 1:-1:2]])
def test_nothing_is_written_outside_a_tensor(gpu, dtype, view):
    shapes = [(3, width) for width in (*range(18, 34), 300, TILE + 17)]
    results = []
    for place in (gpu, None):
        blocks, (grads,) = (
            weights(shapes, numpy_dtype(dtype)),
            gradients(1, shapes, numpy_dtype(dtype)),
        )
        run = Run(polyopt.AdamW(lr=0.05), [block[view] for block in blocks], place)
        run.step([grad[view] for grad in grads])
        gpu.synchronize()
        results.append(blocks + grads)
    assert_same_bits(*results)


def test_the_evaluation_weights_are_the_same(gpu):
    results = []
    for place in (gpu, None):
        run = Run(polyopt.ScheduleFreeAdamW(), weights(MATRICES), place)
        for grads in gradients(3, MATRICES):
            run.step(grads)
        run.stepper.switch([ParamGroup(run.rule, run.states)], evaluating=True)
        results.append(run.arrays())
    assert_same_bits(*results)


def reversed_axes(array):
    return array.T.copy().T


@pytest.mark.parametrize(("dtype", "state_dtype"), FORMS)
def test_compact_forms_have_the_bits_of_the_cpu_in_any_layout(gpu, dtype, state_dtype):
    how = {"dtype": dtype, "precision": Precision(state_dtype, "stochastic")}
    expected = train(polyopt.AdamW(lr=0.01), IN_BLOCKS, **how)
    assert_same_bits(train(polyopt.AdamW(lr=0.01), IN_BLOCKS, gpu, **how), expected)
    if dtype == "bfloat16":
        found = train(polyopt.AdamW(lr=0.01), IN_BLOCKS, gpu, lay=[reversed_axes] * 2, **how)
        assert_same_bits(found, expected)


@pytest.mark.parametrize(
    ("rule", "state_dtype"), [(polyopt.Lamb(), "int8"), (RowNormalized(), "bfloat16")]
)
def test_rules_with_sums_round_alike(gpu, rule, state_dtype):
    shapes, how = [(67, 128)], {"precision": Precision(state_dtype)}
    found, expected = train(rule, shapes, gpu, **how), train(rule, shapes, **how)
    assert drift(found[:1], expected[:1], weights(shapes)) < 1e-4
    assert (found[1] != expected[1]).mean() < 1e-3


def test_a_device_that_counts_the_steps_draws_the_same_bits(gpu):
    def outcome(gpu, **group):
        kind, precision = numpy_dtype("bfloat16"), Precision("int8", "stochastic")
        run = Run(polyopt.Lion(lr=0.01), weights(IN_BLOCKS, kind), gpu, precision=precision)
        for grads in gradients(3, IN_BLOCKS, kind):
            run.step(grads, **group)
        return run.arrays()

    assert_same_bits(outcome(gpu, counts_on_device=True), outcome(None))


def clipped_runs(gpu, rule, dtype="float32", **settings):
    gpu.lazy = False  # NumPy turns the sums into the factor, and is on no stream.
    start = weights(CLIPPED, numpy_dtype(dtype))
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
    run, on_host = clipped_runs(gpu, rule, dtype, master_weights=True)
    for step, grads in enumerate(uneven_gradients(CLIPPED, numpy_dtype(dtype))):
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
        assert_close(run.arrays(), on_host.arrays(), weights(CLIPPED))


def test_a_scale_on_the_device_is_taken_out_of_the_norm(gpu):
    run, on_host = clipped_runs(gpu, polyopt.AdamW())
    for step, grads in enumerate(uneven_gradients(CLIPPED)):
        scale, skip = np.array(2.0 ** (60 - step), "float32"), np.array(step == 2, "float32")
        gpu.log.clear()
        run.step([each * (np.inf if skip else scale) for each in grads], LossScale(scale, skip))
        assert not step or "wait for the stream" not in gpu.log
        if not skip:
            on_host.step(grads)
            assert run.stepper.grad_norm == pytest.approx(norm_of(grads), rel=1e-14)
    assert_same_bits(run.arrays(), on_host.arrays())
    assert run.progress() == on_host.progress()
