"""Stepping, saving and loading under Ctrl-C, signal handlers and other threads."""

import contextlib
import copy
import faulthandler
import itertools
import pickle
import signal
import sys
import threading

import pytest
import torch
from torch_runs import assert_same, assert_same_runs, parameters, parameters_of, train

import polyopt
import polyopt_torch
from polyopt import CheckpointError
from polyopt_torch import Optimizer

SHAPES = [(3, 2), (4,), (2, 2)]
BUILDERS = {
    "drop-in": lambda groups: polyopt_torch.NAdam(groups, lr=0.02),
    "rule": lambda groups: Optimizer(groups, polyopt.NAdam(lr=0.02)),
}
both_kinds = pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)
SAVES = {"state_dict": lambda each: each.state_dict(), "deepcopy": copy.deepcopy}


def trained(build, steps):
    first, *others = parameters(SHAPES)
    return train(build([{"params": [first]}, {"params": others, "eps": 0.1}]), steps)


@contextlib.contextmanager
def at_each_call(action):
    """Run `action` with a rising number whenever the adapter or the core calls a function."""
    numbers = itertools.count()

    def profile(frame, event, _):
        if event == "call" and frame.f_globals.get("__name__", "").startswith("polyopt"):
            action(next(numbers))

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)


@contextlib.contextmanager
def signalled(handler, moment):
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with at_each_call(lambda number: number == moment and signal.raise_signal(signal.SIGUSR1)):
            yield
    finally:
        signal.signal(signal.SIGUSR1, before)


def moments(action, count=12):
    """Return some of the calls that `action` makes, from the first to the last."""
    calls = []
    with at_each_call(calls.append):
        action()
    return [*calls[:: max(1, len(calls) // count)], calls[-1]]


def contents(optimizer):
    saved = optimizer.state_dict()
    state = {at: {k: v.tolist() for k, v in each.items()} for at, each in saved["state"].items()}
    return [each.tolist() for each in parameters_of(optimizer)], state, saved["param_groups"]


def assert_all_or_nothing(make, action):
    old, new = make(), make()
    action(new)
    assert contents(old) != contents(new)
    allowed = [(contents(each), contents(train(each, 9, 8))) for each in (old, new)]
    rehearsal, interrupted = make(), 0
    for moment in moments(lambda: action(rehearsal)):
        optimizer = make()
        try:
            with signalled(signal.default_int_handler, moment):
                action(optimizer)
        except KeyboardInterrupt:
            interrupted += 1
        assert (contents(optimizer), contents(train(optimizer, 9, 8))) in allowed
    assert interrupted > 5


@both_kinds
@pytest.mark.parametrize("steps", [0, 2])
def test_an_interrupted_step(build, steps):
    def make():
        optimizer = trained(build, steps)
        return train(optimizer, steps + 1, steps, step=lambda: None)

    assert_all_or_nothing(make, lambda optimizer: optimizer.step())


@both_kinds
def test_an_interrupted_load(build):
    saved = trained(build, 5).state_dict()
    assert_all_or_nothing(lambda: trained(build, 2), lambda each: each.load_state_dict(saved))


def test_an_interrupted_change_of_options():
    assert_all_or_nothing(lambda: trained(BUILDERS["rule"], 2), lambda each: each.set(eps=0.5))


@both_kinds
def test_a_load_that_fails_late_changes_nothing(build):
    saved, (ours, untouched) = trained(build, 5).state_dict(), (trained(build, 2) for _ in "ab")
    saved["state"][2]["lock"] = threading.Lock()  # It passes the checks, but cannot be copied.
    with pytest.raises(TypeError, match="lock"):
        ours.load_state_dict(saved)
    del saved["state"][2]["lock"]

    class Refusing(type(ours)):
        def __setstate__(self, state):
            super().__setstate__(state)
            raise RuntimeError("refused")

    ours.__class__ = Refusing
    with pytest.raises(RuntimeError, match="refused"):
        ours.load_state_dict(saved)
    saved["state"][2]["exp_avg"] = saved["state"][2]["exp_avg"].to("meta")
    with pytest.raises(CheckpointError, match="'exp_avg' of parameter '2' must have values"):
        ours.load_state_dict(saved)
    assert contents(ours) == contents(untouched)
    assert_same_runs(train(ours, 4, 2), train(untouched, 4, 2))


def fingerprint(optimizer):
    entries = [
        (id(k), id(each), list(each.items())) for k, each in vars(optimizer)["state"].items()
    ]
    return (
        [(k, at, [(key, id(x), x.tolist()) for key, x in items]) for k, at, items in entries],
        [[(key, id(value)) for key, value in group.items()] for group in optimizer.param_groups],
        [(s.step, s.scalars, *map(id, s.arrays.values())) for s in optimizer._groups.all_states()],
    )


@pytest.mark.parametrize("save", [*SAVES.values(), pickle.dumps], ids=[*SAVES, "pickle"])
@pytest.mark.parametrize("kind", ["drop-in", "rule"])
def test_saving_writes_nothing_at_any_moment_even_with_edits_pending(kind, save):
    given = {"params": parameters(SHAPES)}
    cls = polyopt_torch.Adam if kind == "drop-in" else lambda each: Optimizer(each, polyopt.Adam())
    optimizer = train(cls([given]), 2)
    first, second, _ = parameters_of(optimizer)
    optimizer.state[first]["step"] = torch.tensor(7.0)
    del optimizer.state[second]
    given["eps"] = 0.25
    if kind == "rule":  # No native class has this, so the state dict has other keys.
        optimizer.param_groups[0]["eps_before_correction"] = True
    before, seen = fingerprint(optimizer), []
    with at_each_call(lambda _: seen.append(fingerprint(optimizer) == before)):
        result = save(optimizer)
    assert seen
    assert all(seen)
    assert fingerprint(optimizer) == before

    result = pickle.loads(result) if isinstance(result, bytes) else result
    saved = result if isinstance(result, dict) else result.state_dict()
    assert {at: int(each["step"]) for at, each in saved["state"].items()} == {0: 7, 2: 2}
    resumed = cls(copy.deepcopy(parameters_of(optimizer)))
    resumed.load_state_dict(saved)
    resumed.param_groups[0]["eps"] = 0.25
    assert_same(parameters_of(train(resumed, 4, 2)), parameters_of(train(optimizer, 4, 2)))


@both_kinds
@pytest.mark.parametrize("steps", [0, 2])
def test_a_signal_handler_saves_a_whole_step(build, steps):
    def make():
        return train(trained(build, steps), steps + 1, steps, step=lambda: None)

    old, new = make(), make()
    for moment in moments(new.step):
        optimizer, found = make(), []
        with signalled(lambda *_, x=optimizer, to=found: to.append(contents(x)), moment):
            optimizer.step()
        assert found in ([], [contents(old)], [contents(new)])
        assert contents(optimizer) == contents(new)


@both_kinds
@pytest.mark.parametrize("save", SAVES.values(), ids=SAVES)
def test_another_thread_saves_whole_steps(build, save):
    optimizer, done, counts = trained(build, 1), threading.Event(), []

    def keep_saving():
        while not done.is_set():
            saved = save(optimizer)
            state = saved["state"] if isinstance(saved, dict) else saved.state
            counts.append({int(each["step"]) for each in state.values()})

    saver, interval = threading.Thread(target=keep_saving), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    saver.start()
    try:
        train(optimizer, 40, 1)
    finally:
        done.set()
        saver.join()
        sys.setswitchinterval(interval)
    assert {len(each) for each in counts} == {1}
    assert_same_runs(optimizer, trained(build, 40))


@pytest.mark.parametrize(
    ("cls", "key"),
    [(polyopt_torch.AdamW, "exp_avg"), (polyopt_torch.transformers.Adafactor, "exp_avg_sq_row")],
)
@pytest.mark.parametrize(
    "shorten", [lambda x: setattr(x, "data", x.data[:2]), lambda x: x.resize_(2)]
)
def test_state_shortened_in_place_is_noticed(cls, key, shorten):
    optimizer = train(cls(parameters([(9, 4)])), 3)
    (param,) = parameters_of(optimizer)
    whole = optimizer.state[param][key].data
    before = param.clone(), whole.clone()
    shorten(optimizer.state[param][key])
    with pytest.raises(ValueError, match="must have shape"):
        optimizer.step()
    assert_same((param, whole), before)


def test_a_step_leaves_the_systems_signal_handler_in_place(tmp_path):
    arrived, params = [], parameters(SHAPES)
    earlier = signal.signal(signal.SIGUSR1, lambda *_: arrived.append(1))
    with (tmp_path / "dump").open("w") as file:
        faulthandler.register(signal.SIGUSR1, file, chain=True)
        try:
            Optimizer(params, polyopt.Lion()).step()
            signal.raise_signal(signal.SIGUSR1)
        finally:
            faulthandler.unregister(signal.SIGUSR1)
            signal.signal(signal.SIGUSR1, earlier)
    assert arrived
    assert __file__ in (tmp_path / "dump").read_text()


def test_state_whose_storage_was_freed_is_noticed():
    param = torch.nn.Parameter(torch.ones(64))
    optimizer, param.grad = polyopt_torch.AdamW([param]), torch.ones(64)
    optimizer.step()
    optimizer.state[param]["exp_avg"].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="has been freed"):
        optimizer.step()


@pytest.mark.parametrize("engine", ["auto", "fused", "foreach"])
def test_matrix_products_do_not_run_eagerly_in_silence(engine):
    first = torch.nn.Parameter(torch.ones(3, 2))
    params = [first, torch.nn.Parameter(first.data)]
    for param in params:
        param.grad = torch.ones(3, 2)
    with pytest.warns(polyopt.FallbackWarning, match=r"share memory.*eager") as caught:
        Optimizer(params, polyopt.Muon(), engine=engine).step()
    assert len(caught) == 1
