"""What a step asks of the GPU, and when: launches, copies, waits, streams and refusals."""

import gc
import sys
import weakref

import numpy as np
import pytest

import polyopt
from kernel_runs import Run, assert_same_bits, train
from polyopt.runtime.amp import LossScale
from polyopt.runtime.pickles import pickle_run
from problems import RowNormalized, gradients, weights

SHAPES = [(12, 7), (9, 8), (19,), (0,)]
each_rule = pytest.mark.parametrize(
    "rule", [polyopt.AdamW(), polyopt.NAdam(), RowNormalized()], ids=lambda rule: rule.name
)


def scaling(scale=None, skip=False):
    return LossScale(scale and np.array(scale, np.float32), np.array(skip, np.float32))


def scaled(grads, scale, overflow=False):
    return [np.full_like(grad, np.inf) if overflow else grad * scale for grad in grads]


@pytest.mark.parametrize(("tensors", "uploads"), [(480, 0), (600, 2)])
def test_a_step_is_one_launch_and_uploads_only_addresses_that_it_cannot_carry(
    gpu, tensors, uploads
):
    shapes = [(size % 9 + 2, 3) for size in range(tensors)]
    run, expected = (Run(polyopt.AdamW(), weights(shapes), place) for place in (gpu, None))
    grads, moved = gradients(2, shapes)
    for each in (run, expected):
        each.step(grads)
    assert gpu.log.count("launch") == 1
    gpu.created.clear()
    for given, log in [(grads, ["launch"]), (moved, [*["upload"] * uploads, "launch"])]:
        gpu.log.clear()
        for each in (run, expected):
            each.step(given, factor=0.5)
        assert gpu.log == log
    assert not gpu.created  # neither events nor pinned memory
    assert_same_bits(run.arrays(), expected.arrays())


@each_rule
def test_a_step_on_another_stream_waits_on_the_gpu_for_the_last(gpu, rule):
    expected = Run(rule, weights(SHAPES), gpu)
    for grads in gradients(4, SHAPES):
        expected.step(grads)
    run = Run(rule, weights(SHAPES), gpu)
    for gpu.stream, grads in zip([1, 2, 2, 3], gradients(4, SHAPES), strict=True):
        run.step(grads)
        assert gpu.queues[gpu.stream]
    assert not any("wait" in entry for entry in gpu.log)
    assert_same_bits(run.arrays(), expected.arrays())


def test_tables_and_scratch_outlive_their_plan_until_the_gpu_is_done(gpu):
    run, blocks = Run(RowNormalized(), weights(SHAPES), gpu), []
    allocate = run.stepper.backend.empty

    def remembering(spec, like):
        array = allocate(spec, like)
        is_table = array.ndim == 1 and array.size > 19  # No state is as long.
        blocks.extend([weakref.ref(array)] * is_table)
        return array

    run.stepper.backend.empty = remembering
    first, second = gradients(2, SHAPES)
    run.step(first)
    run.stepper.invalidate_plan()
    gc.collect()
    early = list(blocks)
    assert early
    assert all(each() is not None for each in early)
    gpu.synchronize()
    run.step(second)
    gpu.synchronize()
    gc.collect()
    assert all(each() is None for each in early)


@each_rule
@pytest.mark.parametrize("scale", [None, 1024.0, 1000.0])
@pytest.mark.parametrize("overflows", ["..x.", "x...", ".xx.", "...x"])
def test_a_scaled_run_is_the_run_without_its_skipped_steps(gpu, rule, scale, overflows):
    run, expected = (Run(rule, weights(SHAPES), gpu) for _ in range(2))
    for mark, grads in zip(overflows, gradients(4, SHAPES), strict=True):
        grads = scaled(grads, scale or 1, mark == "x")
        run.step(grads, scaling(scale, mark == "x"))
        if mark != "x":
            expected.step(scaled(grads, 1 / (scale or 1)))
    assert run.progress() == expected.progress()
    assert_same_bits(run.arrays(), expected.arrays())


def test_a_scaled_step_waits_only_for_the_verdict_on_the_one_before(gpu):
    run, (grads,) = Run(polyopt.AdamW(), weights(SHAPES), gpu), gradients(1, SHAPES)
    run.step(grads)
    before = run.arrays()
    gpu.log.clear()
    run.step(grads, scaling(8.0, skip=True))
    assert gpu.log == ["read back", "launch"]
    gpu.queue(gpu.stream, lambda: gpu.log.append("the next backward pass"))
    run.step(grads, scaling(8.0, skip=True))
    assert gpu.log[2:] == ["wait for an event", "read back", "launch"]
    assert run.progress() == [(1, {})] * len(SHAPES)
    assert_same_bits(run.arrays(), before)


def test_a_skipped_first_step_starts_no_state(gpu):
    run = Run(polyopt.AdamW(), weights(SHAPES), gpu)
    run.step(gradients(1, SHAPES)[0], scaling(8.0, skip=True))
    assert not any(state.started or state.arrays for state in run.states)


@pytest.mark.parametrize("reason", ["matrix product", "eager", "second GPU"])
def test_where_a_kernel_cannot_skip_the_host_does(gpu, reason):
    shapes, engine = [(12, 7), (9, 8)], "eager" if reason == "eager" else "fused"
    rule = polyopt.Muon() if reason == "matrix product" else polyopt.AdamW()
    run, expected = (Run(rule, weights(shapes), gpu, engine) for _ in range(2))
    for step, grads in enumerate(gradients(4, shapes)):
        given = scaled(grads, 8, step == 2)
        if reason == "second GPU":
            run.stepper.backend.elsewhere += [run.params[1], given[1]]
        run.step(given, scaling(8.0, step == 2))
        if step != 2:
            expected.step(grads)
    assert "read back" not in gpu.log
    assert gpu.device == 0
    assert run.progress() == expected.progress()
    assert_same_bits(run.arrays(), expected.arrays())


def test_a_pickle_knows_of_a_skipped_step(gpu):
    run, (grads,) = Run(polyopt.AdamW(), weights(SHAPES), gpu), gradients(1, SHAPES)
    run.step(grads)
    run.step(grads, scaling(skip=True))
    pickled = pickle_run(run.stepper, run.states)
    assert [state["step"] for state in pickled["parameters"]] == [1] * len(SHAPES)
    gpu.synchronize()


def unaligned(shape):
    return np.zeros(4 * np.prod(shape) + 1, np.uint8)[1:].view(np.float32).reshape(shape)


@pytest.mark.parametrize("earlier_steps", [0, 1])
@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda run, grads: [run.params[1], grads[1]], ValueError, "'0' shares memory"),
        (lambda run, grads: [run.params[0].T, grads[1]], ValueError, "'0' shares memory"),
        (lambda run, grads: [grads[0], unaligned((4, 4))], RuntimeError, "not aligned"),
        (
            lambda run, grads: run.stepper.backend.elsewhere.append(grads[1]),
            ValueError,
            "'1' must be on cuda:0 with it, but is on cuda:1",
        ),
    ],
    ids=["another parameter", "transposed", "unaligned", "another GPU"],
)
def test_a_refused_step_changes_nothing(gpu, spoil, error, message, earlier_steps):
    run, (grads,) = Run(polyopt.AdamW(), weights([(4, 4)] * 2), gpu), gradients(1, [(4, 4)] * 2)
    for _ in range(earlier_steps):
        run.step(grads)
    before, progress = run.arrays(), run.progress()
    with pytest.raises(error, match=message):
        run.step(spoil(run, grads) or grads)
    assert run.progress() == progress
    assert_same_bits(run.arrays(), before)


def test_parameters_that_overlap_are_refused_and_interleaved_ones_are_not(gpu):
    block, grads = np.zeros(8, np.float32), [np.ones(4, np.float32), np.full(4, 2, np.float32)]
    rule = polyopt.SGD(lr=1)
    with pytest.raises(RuntimeError, match="share memory"):
        Run(rule, [block[:4], block[2:6]], gpu).step(grads)
    with pytest.raises(ValueError, match="several of its elements share memory"):
        Run(rule, [np.lib.stride_tricks.as_strided(block, (4,), (0,))], gpu).step(grads[:1])
    Run(rule, [block[::2], block[1::2]], gpu).step(grads)
    gpu.synchronize()
    assert block.tolist() == [-1, -2] * 4


@pytest.mark.parametrize("call", ["_load_module", "driver.moduleGetFunction"])
def test_a_kernel_that_does_not_load_is_refused_before_anything_changes(gpu, monkeypatch, call):
    def fail(*arguments):
        raise RuntimeError("no kernel image")

    monkeypatch.setattr(f"polyopt.runtime.executors.cuda.device.{call}", fail)
    run = Run(polyopt.AdamW(), weights(SHAPES), gpu)
    with pytest.raises(RuntimeError, match=r"cannot be fused.*could not load.*no kernel image"):
        run.step(gradients(1, SHAPES)[0])
    assert_same_bits(run.arrays()[: len(SHAPES)], weights(SHAPES))


def test_without_cupy_the_error_says_what_to_install(gpu, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(RuntimeError, match=r"needs CuPy, which polyopt\[cuda12\] or"):
        train(polyopt.AdamW(), SHAPES, gpu)
