"""How "auto" comes to Triton. Host memory passes for an accelerator's, and is interpreted."""

import sys
import warnings

import numpy as np
import pytest

import polyopt
from kernel_runs import Run, assert_same_bits, train
from polyopt.compiler import triton as printer
from polyopt.runtime import device_check
from polyopt.runtime.arrays import ArrayBackend
from polyopt.runtime.backend import Backend
from problems import gradients, weights

SHAPES = [(12, 7), (19,)]


@pytest.fixture
def accelerator(gpu, monkeypatch):
    from polyopt.runtime.executors.triton import check, device

    class OnAccelerator(ArrayBackend):
        launches_triton = True

        def view(self, tensor):
            return super().view(tensor)._replace(device=gpu.name)

        def layouts(self, tensors):
            return Backend.layouts(self, tensors)

        def download(self, tensor):
            gpu.log.append("wait")
            return tensor.copy()

    gpu.name, gpu.engine, gpu.backend = "hip:0", "auto", lambda: OnAccelerator(np.empty(0))
    monkeypatch.setattr(device, "obstacle", lambda name: None)
    monkeypatch.setattr(device_check, "verdicts", {})
    monkeypatch.setattr(check, "verdicts", {})
    monkeypatch.setitem(sys.modules, "cupy", None)
    return gpu


@pytest.mark.parametrize("name", ["cuda:0", "hip:0", "xpu:1", "npu:0"])
@pytest.mark.slow(keep=2)
def test_auto_takes_triton_after_a_trial_and_then_never_waits(accelerator, name):
    accelerator.name = name
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        found = train(polyopt.AdamW(), SHAPES, accelerator)
    assert_same_bits(found, train(polyopt.AdamW(), SHAPES))
    assert "wait" in accelerator.log
    accelerator.log.clear()
    run = Run(polyopt.AdamW(), weights(SHAPES), accelerator)
    run.step(gradients(1, SHAPES)[0])
    assert run.stepper.engines == ("triton",)
    assert [each for each in accelerator.log if each != "upload"] == ["launch"]


@pytest.mark.parametrize(
    ("rule", "table", "key", "form", "reason"),
    [
        (polyopt.AdamW(), "_FORMS", "subtract", "{} + {}", "a trial .* on hip:0"),
        # The trial of the device has no `sign`, so only that of this kernel can notice.
        (polyopt.Lion(), "_FORMS", "sign", "{0} * 0.5", "its Triton kernel on hip:0 gave other"),
    ],
    ids=["every kernel", "one kernel"],
)
def test_a_wrong_kernel_never_touches_the_model(
    accelerator, monkeypatch, rule, table, key, form, reason
):
    monkeypatch.setitem(getattr(printer, table), key, form)
    with pytest.warns(polyopt.FallbackWarning, match=f"{reason}.*foreach engine") as caught:
        found = train(rule, SHAPES, accelerator)
    assert len(caught) == 1
    assert_same_bits(found, train(rule, SHAPES, engine="foreach"))


def test_without_triton_only_a_request_for_it_is_refused(accelerator, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        found = train(polyopt.AdamW(), SHAPES, accelerator)
    assert_same_bits(found, train(polyopt.AdamW(), SHAPES, engine="foreach"))
    run = Run(polyopt.AdamW(), weights(SHAPES), accelerator, "triton")
    with pytest.raises(RuntimeError, match="needs Triton"):
        run.step(gradients(1, SHAPES)[0])
    assert_same_bits(run.params, weights(SHAPES))


def test_on_ascend_a_strided_gradient_goes_to_the_foreach_engine(accelerator):
    accelerator.name, lay = "npu:0", (np.ascontiguousarray, np.asfortranarray)
    with pytest.warns(polyopt.FallbackWarning, match="strided.*foreach engine"):
        found = train(polyopt.AdamW(), SHAPES[:1], accelerator, lay=lay)
    assert_same_bits(found, train(polyopt.AdamW(), SHAPES[:1], engine="foreach"))


def test_a_captured_step_sends_all_that_a_replay_needs(accelerator, monkeypatch):
    """Replaying the launches that were made under capture must take further, right steps."""
    from polyopt.runtime.executors.triton import device

    graph, capturing, load = [], [], device.load

    def recording(source, name):
        def launch(programs, *arguments):
            function = load(source, name)(programs)
            (graph.append if capturing else lambda work: work())(lambda: function(*arguments))

        return lambda programs: lambda *arguments: launch(programs, *arguments)

    monkeypatch.setattr(device, "load", recording)
    run, on_host = (Run(polyopt.NAdam(), weights(SHAPES), x) for x in (accelerator, None))
    run.stepper.backend.is_capturing = lambda: bool(capturing)
    first, *steps = gradients(5, SHAPES)
    kept = [np.empty_like(each) for each in first]
    for each in (run, on_host):
        each.step(first, counts_on_device=True)
    capturing.append(True)
    run.step(kept, counts_on_device=True)
    capturing.clear()
    for at, grads in enumerate(steps):
        on_host.step(grads, counts_on_device=True)
        if at == 2:  # An ordinary step in between writes other addresses to the tables.
            run.step(grads, counts_on_device=True)
            continue
        for target, grad in zip(kept, grads, strict=True):
            target[...] = grad
        for work in graph:
            work()
    assert_same_bits(run.arrays(), on_host.arrays())
    assert run.progress() == on_host.progress()
