"""A step is all or nothing, reading state never writes, and groups cost little."""

import copy
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle.regularizer import L2Decay
from paddle_runs import (
    GRADS,
    assert_follows,
    assert_identical,
    give,
    parameters,
    python_calls,
    run,
    tensors_of,
    values,
    wave,
)

import polyopt
import polyopt_paddle
from polyopt_paddle import Optimizer, backend, private


def at_call(number, action, work):
    """Run `work`, with `action` at its `number`th call. Return whether it had that many."""
    calls = 0

    def count(frame, event, _):
        nonlocal calls
        calls += event == "call"
        if event == "call" and calls == number:
            action()

    sys.setprofile(count)
    try:
        work()
    finally:
        sys.setprofile(None)
    return calls >= number


def outcome(optimizer, params):
    return [*values(params), *tensors_of(optimizer.state_dict()).values()]


def same(found, expected):
    return len(found) == len(expected) and all(map(np.array_equal, found, expected))


def ready(engine, steps):
    params = parameters()[:2]
    groups = [{"params": params[:1]}, {"params": params[1:], "eps": 0.1}]
    optimizer = Optimizer(groups, polyopt.AdamW(), engine=engine)
    run(optimizer, params, [grads[:2] for grads in GRADS[:steps]])
    give(params, GRADS[steps][:2])
    return optimizer, params


def moments(calls):
    """Spread over a step. It makes two calls fewer if its gradients lie where the last ones did."""
    return range(1, calls - 2, calls // 16)


@pytest.mark.parametrize("engine", ["fused", "foreach", "eager"])
@pytest.mark.parametrize("steps", [0, 2])
def test_an_interrupted_step_is_all_or_nothing(engine, steps):
    old, new = outcome(*ready(engine, steps)), outcome(*ready(engine, steps + 1))
    calls = python_calls(ready(engine, steps)[0].step)
    found = set()
    for number in moments(calls):
        optimizer, params = ready(engine, steps)
        with pytest.raises(KeyboardInterrupt):
            at_call(number, lambda: signal.raise_signal(signal.SIGINT), optimizer.step)
        now = outcome(optimizer, params)
        found.add("old" if same(now, old) else "new" if same(now, new) else "mixed")
    assert found == {"old", "new"}


def test_a_signal_handler_saves_a_whole_step():
    old, new = outcome(*ready("fused", 2)), outcome(*ready("fused", 3))
    calls, saved = python_calls(ready("fused", 2)[0].step), []
    before = signal.signal(signal.SIGUSR1, lambda *_: saved.append(outcome(optimizer, params)))
    try:
        for number in moments(calls):
            optimizer, params = ready("fused", 2)
            at_call(number, lambda: signal.raise_signal(signal.SIGUSR1), optimizer.step)
            assert_identical(outcome(optimizer, params), new)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert len(saved) >= 15
    assert all(same(each, old) or same(each, new) for each in saved)


def test_another_thread_never_saves_the_middle_of_a_step():
    calls, powers = python_calls(ready("eager", 2)[0].step), []
    for number in moments(calls):
        optimizer, params = ready("eager", 2)

        def save(optimizer=optimizer):
            state = optimizer.state_dict()
            powers.append({state[f"p{at}_beta1_pow_acc_0"].item() for at in range(2)})

        saver = threading.Thread(target=save)
        at_call(number, lambda each=saver: (each.start(), each.join(0.02)), optimizer.step)
        saver.join()
        assert_identical(outcome(optimizer, params), outcome(*ready("eager", 3)))
    assert len(powers) >= 15
    assert {len(each) for each in powers} == {1}


def test_saving_changes_nothing():
    model = paddle.nn.Linear(3, 2)
    optimizer = Optimizer(model.parameters(), polyopt.Adam(), master_weights=True)
    run(optimizer, model.parameters(), [[np.ones((3, 2)), None]])
    model.to(dtype="float16")  # Master weights are now due, and so is the bias's state.

    def live():
        states = optimizer._groups.states[0]
        tensors = [(id(each), each.name) for state in states for each in state.arrays.values()]
        progress = [(state.step, state.started, id(state.master)) for state in states]
        return tensors, progress, optimizer._stepper.allocations

    before = live()
    assert len(optimizer.state_dict()["master_weights"]) == 2
    assert live() == before


@pytest.mark.parametrize("engine", ["fused", "foreach"])
@pytest.mark.parametrize("shape", [[7, 12], [2, 7]], ids=["reshaped", "shortened"])
def test_state_reshaped_in_place_is_noticed(engine, shape):
    optimizer, params = ready(engine, 2)
    before, moment = values(params), optimizer.state_dict()["p0_moment1_0"]
    moment.get_tensor()._set_dims(shape)
    with pytest.raises(ValueError, match="'first_moment' of parameter 'p0' must have shape"):
        optimizer.step()
    assert_identical(values(params), before)


def test_a_build_for_devices_also_watches_where_tensors_are(monkeypatch):
    monkeypatch.setattr(backend, "_HOST_ONLY", False)
    kept, grad = paddle.ones([2, 3]), paddle.ones([2, 3])
    alike, new = backend.BACKEND.watch([kept, grad]), paddle.ones([2, 3])
    assert alike([kept, new])
    assert not alike([kept, paddle.ones([3, 2]).T])
    monkeypatch.setattr(private, "place_name", lambda tensor: "Place(gpu:1)")
    assert not alike([kept, new])


def test_a_static_graph_refuses_the_fused_engine():
    paddle.enable_static()
    try:
        with pytest.raises(ValueError, match="engine='fused' needs dynamic mode"):
            Optimizer(None, polyopt.Lion(), engine="fused")
    finally:
        paddle.disable_static()


EDITS = {
    "a group's option": lambda opt, params: opt._param_groups[1].update(momentum=0.5),
    "a default": lambda opt, params: opt._default_dict.update(momentum=0.5),
    "an attribute": lambda opt, params: setattr(opt, "regularization", L2Decay(0.5)),
    "a coefficient": lambda opt, params: setattr(params[0].regularizer, "_coeff", 0.5),
    "a multiplier": lambda opt, params: params[2].optimize_attr.update(learning_rate=3.0),
    "a parameter": lambda opt, params: opt._param_groups[1]["params"].pop(),
    "the lr": lambda opt, params: opt.set_lr(0.05),
    "a group's lr": lambda opt, params: opt.set(group=1, lr=0.05),
    "an option": lambda opt, params: opt.set(group=1, eps=0.5),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_groups_that_step_together_follow_an_edit(edit):
    def edited(change, read_afresh=False):
        params = parameters()
        groups = [{"params": params[:2]}, {"params": params[2:]}]
        optimizer = polyopt_paddle.RMSProp(0.01, parameters=groups)
        params[0].regularizer = L2Decay(0.1)
        run(optimizer, params, GRADS[:3])
        change(optimizer, params)
        if read_afresh:  # A copy has never read its groups.
            optimizer, params = copy.deepcopy((optimizer, params))
        return run(optimizer, params, GRADS[3:6])

    found, unedited = edited(edit), edited(lambda *_: None)
    assert_identical(found, edited(edit, read_afresh=True))
    assert not same(found, unedited)


@pytest.mark.parametrize("grouped", [False, True])
def test_many_groups_and_changing_gradients_cost_fewer_calls_than_natively(grouped):
    def cost(module):
        params = parameters([np.ones(3, np.float32)] * 100)
        groups = [{"params": [each], "weight_decay": at % 2 / 10} for at, each in enumerate(params)]
        optimizer = module.AdamW(wave(), parameters=groups if grouped else params)
        random = np.random.default_rng(0)
        steps = [[np.ones(3) if random.random() < 0.7 else None for _ in params] for _ in range(9)]
        run(optimizer, params, steps[:-1])
        give(params, steps[-1])
        return python_calls(optimizer.step), values(params)

    (ours, found), (native, expected) = cost(polyopt_paddle), cost(paddle.optimizer)
    assert_follows(found, expected, [np.ones(3)] * 100, 1e-4)
    assert ours < native


@pytest.mark.parametrize(
    "build",
    [lambda x: polyopt_paddle.AdamW(parameters=x), lambda x: Optimizer(x, polyopt.AdamW())],
    ids=["drop-in", "Optimizer"],
)
def test_a_steady_step_runs_in_few_modules_of_the_adapter(build):
    params, files = parameters(), set()
    optimizer = build(params)
    run(optimizer, params, GRADS[:2])
    give(params, GRADS[2])
    sys.setprofile(lambda frame, *_: files.add(Path(frame.f_code.co_filename)))
    try:
        optimizer.step()
    finally:
        sys.setprofile(None)
    ours = {file for file in files if file.parent.name in ("polyopt_paddle", "adapter")}
    assert 1 <= len(ours) <= 4, ours
