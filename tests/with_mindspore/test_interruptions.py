"""A step is all or nothing, whatever signals and other threads do."""

import contextlib
import signal
import sys
import threading

import numpy as np
import pytest
from mindspore import Tensor, nn
from ms_runs import as_on_ascend, assert_same, jitted, parameters, run, saved, tensors

import polyopt
import polyopt_mindspore
import problems
from polyopt_mindspore import Optimizer, export

SHAPES = [(5, 7), (3,)]
GRADIENTS = problems.gradients(3, SHAPES)
SETTLED = 3  # Each step after so many makes the same calls.
MAKERS = {
    "drop-in": lambda params: polyopt_mindspore.Adam(params),
    "joined": lambda params: Optimizer(params, polyopt.NAdam()),
}


@pytest.fixture(params=["engines", "operations"])
def mode(request):
    with as_on_ascend() if request.param == "operations" else contextlib.nullcontext():
        yield


def signalled_at(moment, action):
    """Send SIGINT at one of the calls that polyopt makes in `action`. Return their number."""
    count = 0

    def note(frame, event, argument):
        nonlocal count
        if event == "call" and frame.f_back.f_globals.get("__name__", "").startswith(
            "polyopt_mindspore"
        ):
            count += 1
            if count == moment:
                signal.raise_signal(signal.SIGINT)

    sys.setprofile(note)
    try:
        action()
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_ctrl_c_leaves_all_old_or_all_new(make, mode):
    optimizer, twin = (make(parameters(problems.weights(SHAPES))) for _ in range(2))
    grads = tensors(GRADIENTS[0])
    for each in (optimizer, twin):
        for _ in range(SETTLED):
            each(grads)
        calls = signalled_at(0, lambda each=each: each(grads))
    assert calls > 30
    for moment in range(1, calls, calls // 25):
        with pytest.raises(KeyboardInterrupt):
            signalled_at(moment, lambda: optimizer(grads))
        if saved(optimizer)["global_step"] != saved(twin)["global_step"]:
            twin(grads)
        assert_same(saved(optimizer), saved(twin))
    assert saved(twin)["global_step"] > 20


def counting_run():
    """Each step moves every weight by 1."""
    model = nn.SequentialCell([nn.Dense(3, 4, "zeros", "zeros") for _ in range(5)])
    optimizer = polyopt_mindspore.Momentum(model.trainable_params(), 1.0, 0.0)
    return model, optimizer, tuple(Tensor(-np.ones(p.shape, "f")) for p in optimizer.parameters)


def counts_in(model, optimizer):
    optimizer.state_dict()
    checkpoint = export(model, optimizer)
    weights = {float(each.flat[0]) for each in checkpoint.weights.values()}
    return weights | {state.step for state in checkpoint.state.values()}


def test_a_signal_handler_saves_a_whole_step(mode):
    (model, optimizer, grads), seen = counting_run(), []
    for _ in range(SETTLED):
        optimizer(grads)
    calls = signalled_at(0, lambda: optimizer(grads))
    before = signal.signal(signal.SIGINT, lambda *_: seen.append(counts_in(model, optimizer)))
    try:
        for moment in range(1, calls, calls // 10):
            signalled_at(moment, lambda: optimizer(grads))
    finally:
        signal.signal(signal.SIGINT, before)
    assert len(seen) >= 10
    assert all(len(each) == 1 for each in seen)
    assert counts_in(model, optimizer) == {SETTLED + 1 + len(seen)}


def test_so_does_another_thread():
    (model, optimizer, grads), seen = counting_run(), []
    optimizer(grads)
    saver = threading.Thread(
        target=lambda: seen.extend(counts_in(model, optimizer) for _ in range(15))
    )
    interval, steps = sys.getswitchinterval(), 1
    sys.setswitchinterval(1e-5)
    try:
        saver.start()
        while saver.is_alive():
            optimizer(grads)
            steps += 1
    finally:
        sys.setswitchinterval(interval)
        saver.join()
    assert [len(each) for each in seen] == [1] * 15
    assert counts_in(model, optimizer) == {steps}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("shape", [(7, 5), (2, 7)])
def test_state_reshaped_in_place_is_noticed(shape, compiled, mode):
    optimizer = polyopt_mindspore.Adam(parameters(problems.weights(SHAPES)))
    run(optimizer, GRADIENTS[:2])
    moment = optimizer.moment2[0]
    moment.assign_value(moment.view(-1)[: shape[0] * shape[1]].view(shape))
    before = saved(optimizer)
    with pytest.raises(ValueError, match=r"'w0'.* shape"):
        run(jitted(optimizer) if compiled else optimizer, GRADIENTS[2:])
    assert_same(saved(optimizer), before)


def test_fused_never_runs_as_operations():
    optimizer = Optimizer(parameters(problems.weights(SHAPES)), polyopt.AdamW(), engine="fused")
    with as_on_ascend():
        run(optimizer, GRADIENTS)
    assert optimizer.engines == ("fused",)
