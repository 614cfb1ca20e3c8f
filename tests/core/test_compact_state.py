"""Compact state under every rule and engine."""

import dataclasses
import tracemalloc

import numpy as np
import pytest
from fused_runs import SCALARS_KEEP_TYPE, Factored, arrays, run

import polyopt
from polyopt.model.quantize import CODES, decoded
from polyopt.rules import BUILT_IN
from polyopt.runtime import buckets
from problems import ByExtremes, RowNormalized, drift, gradients, rate_factor, weights

COMPACT = ["bfloat16", "int8"]
SHAPES = [
    (130, 71),
    (130, 71),
    (64, 64),
    (64, 64),
    (70, 320),
    (40_003,),
    (9, 7, 11, 13),
    (5, 3),
    (),
]
REFUSED = {
    "bfloat16": {"FTRL": "anew", "SAG": "gradient_sum"},
    "int8": {
        "FTRL": "anew",
        "SAG": "gradient_sum",
        "AdEMAMix": "slow_average",
        "Prodigy": "gradient_sum",
    },
}
OPTIONS = {"SGD": {"momentum": 0.9, "weight_decay": 0.1}, "Adafactor": {"beta1": 0.9}}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Averaged(polyopt.Rule):
    """Written as users write it: with a blend, and with two kinds of copy of the weights."""

    def init(self, xp, param):
        return {"squares": xp.zeros_like(param), "first": param, "mean": xp.zeros_like(param)}

    def update(self, xp, param, grad, state, step):
        squares = state["squares"] + 0.01 * (grad * grad - state["squares"])
        param = param - 1e-3 * grad / (xp.sqrt(squares) + 1e-8) + 1e-3 * (state["first"] - param)
        return param, state | {"squares": squares, "mean": 0.999 * state["mean"] + 0.001 * param}


class Lookahead(polyopt.Rule):
    def init(self, xp, param):
        return {"slow": xp.zeros_like(param)}

    def update(self, xp, param, grad, state, step):
        slow = param if step == 1 else state["slow"]
        param = param - 0.01 * grad
        if step % 7 == 0:
            param = slow = (slow + param) / 2
        return param, {"slow": slow}


class BySize(polyopt.Rule):
    """It has a schedule that ends, works in blocks, and treats small tensors otherwise."""

    def init(self, xp, param):
        return {"average": xp.zeros_like(param)}

    def update(self, xp, param, grad, state, step):
        average = 0.9 * state["average"] + (grad * grad if param.size < 2048 else grad)
        blocks = xp.reshape(average, (-1, 1024))
        move = xp.reshape(blocks / xp.max(xp.abs(blocks), axis=1, keepdims=True), param.shape)
        return param - polyopt.scalar.sqrt(1 - step / 1000) * move, {"average": average}


def dtypes_after_a_step(rule, shape, state_dtype):
    optimizer = polyopt.Optimizer(weights([shape]), rule, state_dtype=state_dtype, engine="eager")
    optimizer.step(weights([shape], seed=1))
    return {key: x.dtype.name for key, x in optimizer.state[0].items() if hasattr(x, "dtype")}


@pytest.mark.parametrize(
    ("dtype", "state_dtype"),
    [
        ("bfloat16", "float32"),
        ("bfloat16", "bfloat16"),
        ("bfloat16", "int8"),
        ("float16", "int8"),
        ("float32", "bfloat16"),
        ("float64", "int8"),
    ],
)
def test_every_engine_layout_and_thread_count_gives_the_same_bits(dtype, state_dtype, monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 256 * 9000)  # Large tensors then go in parts.

    def reversed_axes(array):
        return array.T.copy().T

    def spaced(array):
        return np.stack([array, array], axis=-1)[..., 0]

    def outcome(**how):
        return run(
            polyopt.AdamW(lr=0.01),
            [shape for shape in SHAPES if shape or SCALARS_KEEP_TYPE],
            dtype,
            state_dtype=state_dtype,
            rounding="stochastic",
            **how,
        )

    expected = outcome(threads=1)
    assert outcome(threads=3, lay_param=reversed_axes, lay_grad=reversed_axes) == expected
    assert outcome(lay_grad=reversed_axes) == expected
    assert outcome(lay_param=spaced) == expected
    assert outcome(engine="foreach") == expected
    assert outcome(engine="eager") == expected
    assert outcome(seed=1) != expected


def test_parameters_that_are_alike_draw_other_bits():
    params = [np.ones(256, arrays([()], "bfloat16")[0].dtype) for _ in range(2)]
    polyopt.Optimizer(params, polyopt.SGD(lr=2e-3), rounding="stochastic").step(
        [x.copy() for x in params]
    )
    assert 0.4 < (params[0] != params[1]).mean() < 0.6


def train(rule, shapes, steps, **settings):
    params = weights(shapes)
    optimizer = polyopt.Optimizer(params, rule, **settings)
    for step, grads in enumerate(gradients(steps, shapes, smallest=1e-2)):
        optimizer.set(lr=rule.lr * rate_factor(step))
        optimizer.step(grads)
    return params, optimizer


@pytest.mark.parametrize("state_dtype", COMPACT)
@pytest.mark.parametrize(
    "rule",
    [*(cls(**OPTIONS.get(cls.name, {})) for cls in BUILT_IN), RowNormalized(), Averaged()],
    ids=lambda rule: rule.name,
)
@pytest.mark.slow(keep=3)
def test_a_rule_follows_its_float32_run_or_is_refused_by_name(rule, state_dtype):
    shapes = [(72, 64)]
    if reason := REFUSED[state_dtype].get(rule.name):
        with pytest.raises(
            ValueError, match=f"{rule.name} cannot keep .*'0' as {state_dtype}.*{reason}"
        ):
            polyopt.Optimizer(weights(shapes), rule, state_dtype=state_dtype)
        return
    expected, _ = train(rule, shapes, 30, engine="eager")
    found, optimizer = train(rule, shapes, 30, state_dtype=state_dtype)
    assert optimizer.engines == ("fused",)
    assert drift(found, expected, weights(shapes)) < {"bfloat16": 0.02, "int8": 0.12}[state_dtype]
    by_operations, _ = train(rule, shapes, 30, state_dtype=state_dtype, engine="foreach")
    assert drift(by_operations, found, weights(shapes)) < 2e-3  # Their sums differ in order.


@pytest.mark.parametrize(
    ("rule", "state_dtype", "reason", "remedy"),
    [
        (polyopt.RMSprop(centered=True), "bfloat16", "NaN", "float32"),
        (polyopt.Adam(amsgrad=True), "int8", "max_second_moment", "bfloat16"),
        (polyopt.SGD(momentum=0.9999), "int8", "gradient_trace", "bfloat16"),
    ],
)
def test_options_can_make_a_form_unbearable(rule, state_dtype, reason, remedy):
    with pytest.raises(ValueError, match=f"{rule.name}.*{reason}.*state_dtype='{remedy}'"):
        polyopt.Optimizer(weights([(64, 64)]), rule, state_dtype=state_dtype)
    dtypes_after_a_step(rule, (64, 64), remedy)


@pytest.mark.parametrize(
    ("rule", "shape", "expected"),
    [
        (polyopt.Adam(weight_decay=0.5), (64, 64), ["int8", "uint8"]),
        (polyopt.Adam(), (63, 65), ["float32", "float32"]),
        (polyopt.Adafactor(beta1=0.9), (4096, 4), ["float32", "float32", "int8"]),
        (polyopt.ScheduleFreeAdamW(), (64, 64), ["float32", "uint8"]),
        (polyopt.ASGD(), (64, 64), ["float32"]),
        (Averaged(), (4096,), ["uint8", "float32", "float32"]),
        (Lookahead(), (64, 64), ["float32"]),
        (BySize(), (64, 128), ["int8"]),
    ],
)
@pytest.mark.filterwarnings("ignore::polyopt.FallbackWarning")
def test_small_and_factored_state_and_copies_of_the_weights_stay_float32(rule, shape, expected):
    assert list(dtypes_after_a_step(rule, shape, "int8").values()) == expected


@pytest.mark.parametrize("state_dtype", COMPACT)
def test_a_second_moment_decays_though_each_change_is_far_below_its_last_digit(state_dtype):
    param = np.zeros((128, 64), np.float32)
    optimizer = polyopt.Optimizer([param], polyopt.Adam(), state_dtype=state_dtype)
    optimizer.step([np.ones_like(param)])
    for _ in range(1000):
        optimizer.step([np.zeros_like(param)])
    kept = optimizer.state[0]["second_moment"]
    values = decoded(kept, param.shape) if kept.dtype.name in CODES else kept.astype(np.float32)
    assert values.mean() == pytest.approx(1e-3 * 0.999**1000, rel=0.01)


def test_a_group_has_its_own_state_dtype():
    params = weights([(64, 64)] * 3)
    groups = [{"params": params[:1]}, {"params": params[1:2], "state_dtype": "float32"}]
    groups += [{"params": params[2:], "state_dtype": "bfloat16"}]
    optimizer = polyopt.Optimizer(groups, polyopt.Lion(), state_dtype="int8")
    optimizer.step(weights([(64, 64)] * 3, seed=1))
    assert [x["gradient_average"].nbytes for x in optimizer.state] == [
        4096 + 256,
        4 * 4096,
        2 * 4096,
    ]


@pytest.mark.parametrize(
    "setting",
    [{"state_dtype": "float16"}, {"state_dtype": np.int8}, {"rounding": True}, {"seed": 0.5}],
)
def test_other_values_are_refused(setting):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(setting))} must be"):
        polyopt.Optimizer(weights(), polyopt.AdamW(), **setting)


def stored_in(order):
    """Return what lays out an array's last axes in this order."""

    def lay(array):
        first = array.ndim - len(order)
        axes = [*range(first), *(first + each for each in order)]
        return array.transpose(axes).copy().transpose(np.argsort(axes)) if first >= 0 else array

    return lay


TRANSPOSED, CHANNELS_LAST = stored_in((1, 0)), stored_in((1, 2, 0))


@pytest.mark.parametrize("shapes", [[(70, 101), (5, 4201), (4300, 3), (300, 257)], [(3, 47, 5, 9)]])
def test_blocks_that_span_rows_have_the_bits_of_the_eager_engine(shapes):
    def outcome(**how):
        return run(ByExtremes(), shapes, state_dtype="int8", **how)

    expected = outcome(engine="eager")
    assert outcome(threads=1) == expected
    for lay in (TRANSPOSED, CHANNELS_LAST):
        assert outcome(threads=3, lay_param=lay, lay_grad=lay) == expected


@pytest.mark.parametrize(
    "rule",
    [
        *(cls(**OPTIONS.get(cls.name, {})) for cls in BUILT_IN if cls.name not in REFUSED["int8"]),
        polyopt.AdamW(cautious=True),
    ],
    ids=lambda rule: rule.name,
)
@pytest.mark.slow(keep=5)
def test_int8_stays_fused_with_the_same_bits_in_any_shape_and_orientation(rule):
    shapes = [(70, 101), (64, 128), (20, 23, 3, 3)]

    def outcome(lay):
        params = [lay(each) for each in arrays(shapes)]
        optimizer = polyopt.Optimizer(params, rule, state_dtype="int8", engine="fused")
        for seed in (1, 2, 3):
            optimizer.step([lay(each) for each in arrays(shapes, seed=seed)])
            assert optimizer.engines == ("fused",)
        state = [np.asarray(x) for each in optimizer.state for x in each.values()]
        return [each.tobytes() for each in (*params, *state)]

    assert outcome(TRANSPOSED) == outcome(CHANNELS_LAST) == outcome(np.asarray)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
@pytest.mark.parametrize(
    "rule", [polyopt.Lamb(), polyopt.Adafactor(beta1=0.9)], ids=["Lamb", "Adafactor"]
)
@pytest.mark.slow(keep=3)
def test_transposed_matrices_of_several_bands_have_the_same_bits(rule, dtype):
    def outcome(**how):
        return run(rule, [(530, 135), (70, 4210), (3, 270, 131)], dtype, state_dtype="int8", **how)

    expected = outcome()
    assert outcome(lay_param=TRANSPOSED, lay_grad=TRANSPOSED) == expected
    assert outcome(lay_param=TRANSPOSED, threads=1) == expected


def test_sums_over_axes_are_fused_with_stochastic_weights():
    found = [
        run(Factored(), [(70, 130)], "bfloat16", rounding="stochastic", threads=n) for n in (1, 2)
    ]
    assert found[0] == found[1] != run(Factored(), [(70, 130)], "bfloat16", rounding="nearest")


@pytest.mark.parametrize("engine", ["fused", "foreach"])
@pytest.mark.parametrize("state_dtype", COMPACT)
def test_no_float32_copy_of_the_state_is_made(state_dtype, engine, monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 2**22)
    small = polyopt.Optimizer(
        weights([(64, 64)]), polyopt.AdamW(), state_dtype=state_dtype, engine=engine
    )
    small.step(weights([(64, 64)]))  # Compiling is not counted.
    param, grad = (np.ones((1024, 2048), arrays([()], "bfloat16")[0].dtype) for _ in range(2))
    tracemalloc.start()
    optimizer = polyopt.Optimizer([param], polyopt.AdamW(), state_dtype=state_dtype, engine=engine)
    optimizer.step([grad])
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept / param.size < {"bfloat16": 4.3, "int8": 2.4}[state_dtype]
    assert (peak - kept) / param.size < 2.5  # One state array in float32 would be 4.
