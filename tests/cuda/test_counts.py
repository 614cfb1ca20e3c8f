"""The speed targets, in what can be counted without a GPU: sectors, busy lanes and warps' work.

A count is no timing. It knows nothing of caches or latency, and a basic block of the emulator's
build is only a rough measure of a GPU's instructions. `pytest -s` prints the figures.

These are the counts in float32, with the targets on a card, which have not been measured:

                                              Bytes an element  Lanes busy  Target
    AdamW, in any order of axes (28 needed)         28.4           100%     90% of the copy rate
    Adafactor on 3 x 3 convolutions                 83              89%     4 x AdamW's time
    The same, channels-last                         88              93%     1.2 x contiguous
    Adafactor on a matrix, either way round         38              97%     1.2 x contiguous
    Lamb, in any order of axes                      44             100%     1.2 x contiguous

On those convolutions Adafactor runs 8 to 11 times as many basic blocks as AdamW, so on a card it
may be bound by arithmetic and not by memory.
"""

import math

import pytest
from emulator import allocate

import polyopt
from kernel_runs import Run
from problems import RowNormalized

CONVOLUTION, MATRIX = (32, 128, 3, 3), (128, 384)
CHANNELS_LAST, TRANSPOSED = (0, 2, 3, 1), (1, 0)


@pytest.fixture
def count(gpu):
    gpu.metered = True

    def measure(rule, shape, order=None, dtype="float32", **settings):
        run = Run(rule, [allocate(shape, order, dtype)], gpu, **settings)
        for _ in range(2):
            gpu.synchronize()
            run.step([allocate(shape, order, dtype)])
        counts, size = gpu.measure(), math.prod(shape)
        print(
            f"\n{rule.name} {dtype} {shape} {order or ''}: {32 * counts.sectors / size:.1f} bytes,"
            f" {32 * counts.accesses / size:.1f} accesses and {32 * counts.blocks / size:.0f}"
            f" blocks an element, {counts.busy:.0%} of lanes busy"
        )
        return counts

    return measure


@pytest.mark.parametrize(
    ("dtype", "settings", "needed"),
    [
        ("float32", {}, 28),
        ("bfloat16", {}, 22),
        ("bfloat16", {"master_weights": True}, 30),
        ("bfloat16", {"state_follows_param": True}, 14),
    ],
    ids=str,
)
def test_an_elementwise_rule_touches_each_sector_once(count, dtype, settings, needed):
    counts = count(polyopt.AdamW(), CONVOLUTION, CHANNELS_LAST, dtype, **settings)
    assert 0.9 <= needed * math.prod(CONVOLUTION) / (32 * counts.sectors) <= 1
    assert counts.busy > 0.99


def test_the_meter_sees_idle_lanes_and_scattered_accesses(gpu, count):
    assert count(polyopt.SGD(), (4,)).busy < 0.8
    run = Run(polyopt.SGD(), [allocate(MATRIX)], gpu)
    run.step([allocate(MATRIX, TRANSPOSED)])
    assert gpu.measure().sectors > math.prod(MATRIX)


@pytest.mark.parametrize("order", [None, CHANNELS_LAST], ids=["contiguous", "channels last"])
@pytest.mark.parametrize("shape", [CONVOLUTION, (64, 3, 7, 7), (32, 64, 5, 5), (64, 256, 1, 1)])
@pytest.mark.slow(keep=8)
def test_adafactor_on_a_convolution_costs_at_most_four_times_adamw(count, shape, order):
    found, adamw = (count(rule, shape, order) for rule in (polyopt.Adafactor(), polyopt.AdamW()))
    assert found.sectors <= 4 * adamw.sectors
    assert found.busy > 0.6


@pytest.mark.parametrize(
    "shape", [(8192, 2), (4096, 3), (1024, 11), (1024, 17), (512, 33), (3, 4096), (256, 2, 9, 2)]
)
@pytest.mark.slow(keep=4)
def test_any_short_axis_keeps_most_lanes_busy(count, shape):
    assert count(polyopt.Adafactor(), shape).busy > 0.6


@pytest.mark.parametrize(
    "rule",
    [polyopt.Adafactor(), polyopt.Lamb(), polyopt.LARS(), RowNormalized()],
    ids=lambda rule: rule.name,
)
@pytest.mark.parametrize(("shape", "order"), [(CONVOLUTION, CHANNELS_LAST), (MATRIX, TRANSPOSED)])
@pytest.mark.slow(keep=4)
def test_the_order_of_axes_costs_at_most_a_fifth(count, rule, shape, order):
    found, contiguous = count(rule, shape, order), count(rule, shape)
    assert found.sectors <= 1.2 * contiguous.sectors
    assert found.blocks <= 1.2 * contiguous.blocks
