"""Odd things that torch's own classes accept. The drop-ins give torch's result."""

import copy

import pytest
import torch
from torch_runs import (
    HUGGING_FACE,
    SETTINGS,
    assert_close_runs,
    assert_same,
    copies,
    drop_in_class,
    native_class,
    parameters,
    parameters_of,
    shapes_for,
    skeleton,
    through_a_file,
    train,
)

import polyopt
import polyopt_torch

NAMES = [name for name in SETTINGS if name != HUGGING_FACE]
DENSE = [name for name in NAMES if name != "SparseAdam"]
pytestmark = pytest.mark.filterwarnings("ignore:.*(duplicate parameters|fork)")


def both(name, script):
    return script(drop_in_class(name)), script(native_class(name))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, SETTINGS[name][0]) for name in SETTINGS),
        ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.2}),
        ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True}),
    ],
)
def test_a_parameter_listed_twice_is_stepped_twice(name, settings):
    def listed():
        first, second, *_ = parameters(shapes_for(name))
        return [first, second, first, first]

    def script(cls):
        first = train(cls(listed(), **settings), 3)
        saved = through_a_file(first.state_dict())
        second = cls(parameters_of(first), **settings)
        second.load_state_dict(saved)
        return train(second, 5, 3), skeleton(saved)

    (ours, our_skeleton), (native, native_skeleton) = both(name, script)
    assert_close_runs(ours, native, listed(), 1e-2 if name == "Muon" else 2e-5)
    assert our_skeleton == native_skeleton


def test_a_parameter_listed_twice_is_swapped_once_and_not_exported():
    model = torch.nn.Linear(3, 2, bias=False)
    optimizer = train(polyopt_torch.Optimizer([model.weight] * 2, polyopt.ScheduleFreeAdamW()), 3)
    once = polyopt_torch.Optimizer(copies([model.weight]), polyopt.ScheduleFreeAdamW())
    saved = optimizer.state_dict()
    once.load_state_dict(saved | {"param_groups": [saved["param_groups"][0] | {"params": [1]}]})
    for each in (optimizer, once):
        each.eval()
    assert_same(parameters_of(once), [model.weight])
    with pytest.raises(polyopt.CheckpointError, match="lists parameter '0' twice"):
        polyopt_torch.export(model, optimizer)


@pytest.mark.parametrize("momentum", [0, 0.9])
@pytest.mark.parametrize("steps", [0, 2])
def test_a_users_keys_may_be_those_of_another_class(momentum, steps):
    def script(cls):
        optimizer = cls(params := parameters(), lr=0.1, momentum=momentum)
        for param in params:
            optimizer.state[param].update(step=0, exp_avg=torch.ones(2, dtype=torch.float64))
        train(optimizer, steps).load_state_dict(through_a_file(optimizer.state_dict()))
        for number in range(steps, steps + 3):
            train(optimizer, number + 1, number)
            optimizer.state[params[0]]["step"] += 1
        return optimizer

    ours, native = both("SGD", script)
    assert_close_runs(ours, native, parameters())
    assert skeleton(ours.state_dict()) == skeleton(native.state_dict())


@pytest.mark.parametrize("reload", [False, True])
def test_a_buffer_outlasts_a_time_without_momentum(reload):
    def script(cls):
        optimizer = train(cls(parameters(), lr=0.1, momentum=0.9, dampening=0.5), 3)
        optimizer.param_groups[0]["momentum"] = 0
        train(optimizer, 5, 3)
        if reload:
            optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
            train(optimizer, 6, 5)
        optimizer.param_groups[0]["momentum"] = 0.8
        return train(optimizer, 9, 6)

    assert_close_runs(*both("SGD", script), parameters())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
def test_a_users_own_step_tensor_stays_the_one_that_counts(dtype):
    optimizer = train(polyopt_torch.Adam(parameters()), 2)
    entry = optimizer.state[parameters_of(optimizer)[0]]
    entry["step"] = count = torch.tensor(2, dtype=dtype)
    train(optimizer, 5, 2).state_dict()
    assert entry["step"] is count
    assert count == 5


def test_tensors_that_are_equal_but_others_are_noticed():
    optimizer = train(polyopt_torch.Adam(parameters([(1,)])), 2)
    (entry,) = optimizer.state.values()
    entry.update({key: value.clone() for key, value in entry.items()})
    with torch._C.DisableTorchFunction():  # This also switches off the mode that compares.
        train(optimizer, 4, 2)
    (expected,) = train(polyopt_torch.Adam(parameters([(1,)])), 4).state.values()
    assert_same(entry, expected)


@pytest.mark.parametrize("name", ["Adam", "NAdam", "Adagrad"])
def test_forked_workers_share_the_state(name):
    def script(cls):
        optimizer = train(cls([each.share_memory_() for each in parameters()], lr=0.05), 1)
        for entry in optimizer.state.values():
            for value in entry.values():
                value.share_memory_()
        for first in (1, 4):
            context = torch.multiprocessing.get_context("fork")
            worker = context.Process(target=train, args=(optimizer, first + 2, first))
            worker.start()
            worker.join()
            train(optimizer, first + 3, first + 2)
        return optimizer

    ours, native = both(name, script)
    assert {int(entry["step"]) for entry in ours.state.values()} == {7}
    assert_close_runs(ours, native, parameters())


def test_a_count_that_another_worker_adds_during_the_step_is_kept(monkeypatch):
    optimizer = train(polyopt_torch.Adam(parameters([(3,)])), 1)
    (entry,) = optimizer.state.values()
    entry["step"].share_memory_()
    with monkeypatch.context() as patch:
        patch.setattr(optimizer, "_check_gradients", lambda _: entry["step"].add_(10))
        optimizer.step()
    optimizer.step()
    assert entry["step"] == 13


@pytest.mark.parametrize("name", DENSE)
def test_the_meta_device(name):
    def script(cls):
        shapes = [*shapes_for(name), (1, 1)]
        params = [torch.nn.Parameter(torch.empty(each, device="meta")) for each in shapes]
        for param in params:
            param.grad = torch.empty_like(param)
        optimizer = cls(params, **SETTINGS[name][0])
        optimizer.step()
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        optimizer = copy.deepcopy(optimizer)
        for param in parameters_of(optimizer):
            param.grad = torch.empty_like(param)
        optimizer.step()
        return optimizer.state_dict()

    ours = script(drop_in_class(name))
    assert all(each["step"] == 2 for each in ours["state"].values() if "step" in each)
    on_cpu = native_class(name)(parameters([*shapes_for(name), (1, 1)]), **SETTINGS[name][0])
    assert skeleton(ours) == skeleton(train(on_cpu, 2, schedule=False).state_dict())


def test_fused_has_the_step_on_the_parameters_device():
    param = torch.nn.Parameter(torch.empty(3, device="meta"))
    param.grad = torch.empty_like(param)
    optimizer = polyopt_torch.AdamW([param], fused=True)
    optimizer.step()
    saved = optimizer.state_dict()
    assert saved["state"][0]["step"].is_meta
    optimizer.load_state_dict(saved)
    optimizer.step()


@pytest.mark.parametrize("first_shared", [0, 2])
def test_two_parameters_may_have_one_gradient(first_shared):
    def script(cls):
        optimizer = train(cls(params := parameters([(3, 2)] * 2), lr=0.05), first_shared)
        for number in range(3):
            params[0].grad = params[1].grad = torch.full((3, 2), number - 0.5)
            optimizer.step()
        return optimizer

    assert_close_runs(*both("AdamW", script), parameters([(3, 2)] * 2))


def test_groups_that_are_alike_may_part_and_meet_again():
    def script(cls):
        optimizer = cls([{"params": [each]} for each in parameters()], lr=0.05)
        lrs = [(1, 1, 1, 1), (2, 2, 2, 2), (2, 3, 2, 3), (1, 3, 3, 3), (0, 0, 0, 0), (1, 2, 3, 4)]
        for number, factors in enumerate(lrs):
            for group, factor in zip(optimizer.param_groups, factors, strict=True):
                group["lr"] = 0.01 * factor
            optimizer.param_groups[number % 4]["weight_decay"] = 0.1 * (number // 2)
            train(optimizer, number + 1, number, schedule=False)
        return optimizer

    assert_close_runs(*both("AdamW", script), parameters())


def test_groups_may_be_empty_and_come_and_go():
    def script(cls):
        first, second, *others = parameters()
        optimizer = train(cls([{"params": []}, {"params": [first, second]}], lr=0.05), 2)
        optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
        optimizer.param_groups[0]["params"] += others
        removed = train(optimizer, 4, 2).param_groups.pop()
        train(optimizer, 6, 4).param_groups.append(removed)
        optimizer.param_groups.reverse()
        return train(optimizer, 8, 6)

    assert_close_runs(*both("AdamW", script), parameters())


def test_settings_changed_in_place_are_noticed():
    def script(cls):
        decay, betas = torch.tensor(0.125), [0.5, 0.75]
        optimizer = cls([{"params": parameters(), "betas": betas, "weight_decay": decay}], lr=0.05)
        train(optimizer, 2, schedule=False)
        betas[0] = 0.25
        train(optimizer, 4, 2, schedule=False)
        decay.data.mul_(4)
        return train(optimizer, 6, 4, schedule=False)

    assert_close_runs(*both("AdamW", script), parameters())


def test_a_shallow_copy_shares_the_run():
    def script(cls):
        optimizer = cls(parameters(), lr=0.05)
        pair = optimizer, copy.copy(optimizer)
        for number in range(5):
            train(pair[number % 2], number + 1, number)
        return optimizer

    assert_close_runs(*both("AdamW", script), parameters())


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "Adagrad"])
@pytest.mark.parametrize("fused", [None, True])
def test_trainers_are_told_what_the_native_class_tells_them(name, fused):
    def script(cls):
        return getattr(cls(parameters(), fused=fused), "_step_supports_amp_scaling", False)

    ours, native = both(name, script)
    assert ours == native


@pytest.mark.parametrize("name", ["SGD", "AdamW"])
@pytest.mark.parametrize("unscale_first", [False, True])
def test_fused_under_a_scaler_leaves_the_native_weights_and_gradients(name, unscale_first):
    def script(cls):
        optimizer, grads = cls(params := parameters(), lr=0.05, fused=True), []
        scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
        for factor in (1, 2, torch.inf, 3):
            optimizer.zero_grad()
            scaler.scale(params[0].sin().sum() * factor + params[1].sum()).backward()
            if unscale_first:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
            grads.append(params[1].grad)
        return optimizer, grads

    (ours, our_grads), (native, native_grads) = both(name, script)
    assert_close_runs(ours, native, parameters())
    assert_same(our_grads, native_grads)
