"""Steps that are captured in a CUDA graph and replayed."""

import gc
import weakref

import numpy as np
import pytest
from emulator import OnGpu

import polyopt
from kernel_runs import Run, assert_close, assert_same_bits
from problems import RowNormalized, gradients, rate_factor, weights

SHAPES = [(12, 7), (9, 9), (19,)]
STEPS = 21  # one to warm up


class Counted(Run):
    """Its rate and gradients are tensors that the stream overwrites before each step."""

    def __init__(self, rule, gpu, shapes=SHAPES):
        super().__init__(rule, weights(shapes), gpu)
        self.stepper.backend.counting, self.rate = True, np.zeros(())
        self.grads = [np.zeros_like(param) for param in self.params]

    def feed(self, step, grads):
        def write():
            self.rate[...] = rate_factor(step) * self.rule.lr
            for target, grad in zip(self.grads, grads, strict=True):
                target[...] = grad

        self.gpu.queue(self.gpu.stream, write)

    def count(self, grads=None):
        self.step(grads or self.grads, counts_on_device=True, lr_tensor=self.rate)


@pytest.mark.parametrize(
    "rule",
    [polyopt.AdamW(), polyopt.NAdam(), polyopt.Adafactor(), RowNormalized()],
    ids=lambda rule: rule.name,
)
@pytest.mark.parametrize("between", [False, True], ids=["replays", "ordinary steps between"])
def test_twenty_replays_under_a_schedule_are_twenty_ordinary_steps(gpu, rule, between):
    run, ordinary, on_host = Counted(rule, gpu), Counted(rule, gpu), Run(rule, weights(SHAPES))
    for step, grads in enumerate(gradients(STEPS, SHAPES)):
        on_host.step(grads, factor=rate_factor(step))
        ordinary.feed(step, grads)
        ordinary.count()
        if step == 1:
            if between:  # The plan is then made during the capture.
                run.stepper.invalidate_plan()
            with gpu.capture() as graph:
                run.count()
            gpu.log.clear()
        run.feed(step, grads)
        if step == 0 or (between and step % 3 == 1):
            run.count(grads)
        else:
            graph.replay()
    assert not any("wait" in entry for entry in gpu.log)
    assert_same_bits(run.arrays(), ordinary.arrays())
    assert_close(run.arrays(), on_host.arrays(), weights(SHAPES))
    assert run.progress() == ordinary.progress()
    assert [step for step, _ in run.progress()] == [STEPS] * len(SHAPES)


def test_what_a_graph_uses_lives_as_long_as_the_optimizer(gpu):
    run, made = Counted(RowNormalized(), gpu), []

    def remembering(spec, like):
        array = OnGpu(gpu).empty(spec, like)
        made.append(weakref.ref(array))
        return array

    run.stepper.backend.empty = remembering
    run.count()
    with gpu.capture() as graph:
        run.count()
    graph.launches.clear()  # The emulator's own copies hold their tensors.
    used = [each for each in made if each() is not None]
    for _ in range(2):
        run.stepper.invalidate_plan()
        gc.collect()
        run.count()
        gpu.synchronize()
    assert all(each() is not None for each in used)
    del run
    gc.collect()
    Run(polyopt.SGD(), weights(SHAPES), gpu).step(gradients(1, SHAPES)[0])
    gpu.synchronize()
    assert all(each() is None for each in used)


@pytest.mark.parametrize(
    ("earlier_steps", "counted", "remedy"),
    [(0, False, "capturable=True"), (1, False, "capturable=True"), (0, True, "one step before")],
)
def test_a_step_that_replays_would_get_wrong_is_refused(gpu, earlier_steps, counted, remedy):
    run, (grads,) = Run(polyopt.AdamW(), weights(SHAPES), gpu), gradients(1, SHAPES)
    for _ in range(earlier_steps):
        run.step(grads)
    before, progress = run.arrays(), run.progress()
    with gpu.capture(), pytest.raises(RuntimeError, match=f"CUDA graph.*{remedy}"):
        run.step(grads, counts_on_device=counted)
    assert run.progress() == progress
    assert_same_bits(run.arrays(), before)
