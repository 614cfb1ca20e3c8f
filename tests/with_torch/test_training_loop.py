"""What scripts do around `step`: schedulers, closures, hooks, copies and edits."""

import copy
import pickle

import pytest
import torch
from torch.optim import lr_scheduler as lrs
from torch.optim.swa_utils import SWALR
from torch_runs import (
    assert_close_runs,
    assert_same,
    assert_same_runs,
    copies,
    give_gradients,
    parameters,
    parameters_of,
    through_a_file,
    train,
)

import polyopt
import polyopt_torch
import problems


def general(params, **options):
    return polyopt_torch.Optimizer(params, polyopt.AdamW(**options))


both_kinds = pytest.mark.parametrize("build", [polyopt_torch.AdamW, general])


def assert_like_native(build, script):
    """Run a script that takes an optimizer class and returns the optimizer."""
    ours, native = script(build), script(torch.optim.AdamW)
    assert_close_runs(ours, native, parameters()[: len(parameters_of(native))])


SCHEDULERS = {
    "LambdaLR": lambda opt: lrs.LambdaLR(opt, lambda step: step / 9),
    "MultiplicativeLR": lambda opt: lrs.MultiplicativeLR(opt, lambda step: 0.9),
    "StepLR": lambda opt: lrs.StepLR(opt, 4),
    "MultiStepLR": lambda opt: lrs.MultiStepLR(opt, [3, 8]),
    "ConstantLR": lrs.ConstantLR,
    "LinearLR": lrs.LinearLR,
    "ExponentialLR": lambda opt: lrs.ExponentialLR(opt, 0.8),
    "PolynomialLR": lrs.PolynomialLR,
    "CosineAnnealingLR": lambda opt: lrs.CosineAnnealingLR(opt, 9),
    "CosineAnnealingWarmRestarts": lambda opt: lrs.CosineAnnealingWarmRestarts(opt, 5),
    "CyclicLR": lambda opt: lrs.CyclicLR(opt, 0.01, 0.1, 4),
    "OneCycleLR": lambda opt: lrs.OneCycleLR(opt, 0.1, total_steps=12),
    "ReduceLROnPlateau": lambda opt: lrs.ReduceLROnPlateau(opt, patience=3),
    "SequentialLR": lambda opt: lrs.SequentialLR(opt, [lrs.LinearLR(opt), lrs.StepLR(opt, 2)], [5]),
    "ChainedScheduler": lambda opt: lrs.ChainedScheduler([lrs.LinearLR(opt), lrs.StepLR(opt, 4)]),
    "SWALR": lambda opt: SWALR(opt, 0.005),
}


def follow_schedule(optimizer, make_scheduler):
    scheduler = make_scheduler(optimizer)

    def step():
        optimizer.step()
        scheduler.step(*[1.0] * isinstance(scheduler, lrs.ReduceLROnPlateau))

    return train(optimizer, 12, step=step, schedule=False)


def test_the_table_has_every_scheduler():
    assert set(lrs.__all__) - SCHEDULERS.keys() == {"LRScheduler"}


@both_kinds
@pytest.mark.filterwarnings("error", "ignore:The epoch parameter")  # torch 2.6 warns itself.
@pytest.mark.parametrize("name", SCHEDULERS)
def test_schedulers(build, name):
    assert_like_native(
        build, lambda cls: follow_schedule(cls(parameters(), lr=0.05), SCHEDULERS[name])
    )


def test_one_cycle_gives_momentum_to_plain_sgd():
    ours = polyopt_torch.Optimizer(parameters(), polyopt.SGD())
    native = torch.optim.SGD(parameters())
    for optimizer in (ours, native):
        follow_schedule(optimizer, SCHEDULERS["OneCycleLR"])
    assert_close_runs(ours, native, parameters())


@both_kinds
def test_a_schedule_that_ends_below_zero_can_be_saved_but_not_continued(build):
    optimizer = follow_schedule(
        build(parameters()),
        lambda opt: lrs.OneCycleLR(opt, 0.1, total_steps=12, anneal_strategy="linear"),
    )
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    with pytest.raises(ValueError, match="lr of group 0 must not be negative"):
        optimizer.step()


@both_kinds
def test_a_tensor_lr_is_filled_in_place(build):
    def script(cls):
        lr = torch.tensor(0.05)
        optimizer = cls([{"params": parameters(), "lr": lr}])
        follow_schedule(optimizer, SCHEDULERS["ExponentialLR"])
        assert optimizer.param_groups[0]["lr"] is lr
        optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
        assert_same(optimizer.param_groups[0]["lr"], lr)
        return optimizer

    assert_like_native(build, script)


@both_kinds
def test_a_closure_runs_with_gradients_enabled(build):
    def script(cls):
        params = parameters()
        optimizer = cls(params, lr=0.05)

        def closure():
            optimizer.zero_grad()
            sum((param - 1).square().sum() for param in params).backward()
            return "loss"

        with torch.no_grad():
            assert [optimizer.step(closure) for _ in range(3)] == ["loss"] * 3
        return optimizer

    assert_like_native(build, script)


@both_kinds
def test_each_hook_runs_once(build):
    optimizer, calls = build(parameters()), []
    kinds = [
        f"{action}_{when}"
        for action in ("step", "state_dict", "load_state_dict")
        for when in ("pre", "post")
    ]
    for kind in kinds:
        getattr(optimizer, f"register_{kind}_hook")(lambda *_, kind=kind: calls.append(kind))
    optimizer.load_state_dict(train(optimizer, 1).state_dict())
    assert calls == kinds


@both_kinds
def test_hooks_may_replace_the_state_dict(build):
    first, second = train(build(parameters()), 3), build(parameters())
    first.register_state_dict_post_hook(lambda _, saved: {"wrapped": through_a_file(saved)})
    second.register_load_state_dict_pre_hook(lambda _, saved: saved["wrapped"])
    second.load_state_dict(first.state_dict())
    assert_same(list(second.state.values()), list(first.state.values()))


@both_kinds
def test_a_group_added_later_counts_its_own_steps(build):
    def script(cls):
        params = parameters()
        optimizer = train(cls(params[:2], lr=0.05), 5)
        optimizer.add_param_group({"params": params[2:], "eps": 0.1, "maximize": True})
        return train(optimizer, 10, 5)

    assert_like_native(build, script)


@both_kinds
def test_frozen_thawed_and_unused_parameters(build):
    def script(cls):
        always, thawed, frozen, unused = params = parameters()
        optimizer = cls(params, lr=0.05)
        for step in range(9):
            thawed.requires_grad_(step >= 3)
            frozen.requires_grad_(step < 6)
            optimizer.zero_grad()
            sum(param.sin().sum() for param in (always, thawed, frozen)).backward()
            optimizer.step()
        assert unused not in optimizer.state
        return optimizer

    assert_like_native(build, script)


@both_kinds
def test_tied_weights_are_stepped_once(build):
    def script(cls):
        layers = torch.nn.Sequential(torch.nn.Embedding(12, 7), torch.nn.Linear(7, 12, bias=False))
        layers[0].weight = layers[1].weight = parameters()[0]
        optimizer = cls(layers.parameters(), lr=0.05)
        for _ in range(5):
            optimizer.zero_grad()
            layers(torch.arange(5)).sin().sum().backward()
            optimizer.step()
        return optimizer

    assert_like_native(build, script)


def _clear(optimizer):
    optimizer.state.clear()


def _restart_counts(optimizer):
    for entry in optimizer.state.values():
        entry["step"].zero_()


def _replace_moments(optimizer):
    for entry in optimizer.state.values():
        entry["exp_avg"] = torch.ones_like(entry["exp_avg"])


def _swap_storage(optimizer):
    for param, entry in optimizer.state.items():
        param.data, entry["exp_avg"].data = 2 * param.data, 3 * entry["exp_avg"]


def _replace_parameter(optimizer):
    params = optimizer.param_groups[0]["params"]
    old, params[0] = params[0], torch.nn.Parameter(params[0].detach().flip(0))
    optimizer.state[params[0]] = optimizer.state.pop(old)


@both_kinds
@pytest.mark.parametrize(
    "edit", [_clear, _restart_counts, _replace_moments, _swap_storage, _replace_parameter]
)
def test_edits_take_effect(build, edit):
    def script(cls):
        optimizer = train(cls(parameters(), lr=0.05), 5)
        edit(optimizer)
        return train(optimizer, 10, 5)

    assert_like_native(build, script)


def test_counts_go_on_in_entries_that_were_rebuilt():
    optimizer = train(polyopt_torch.transformers.Adafactor(parameters()), 2)
    optimizer.state.update({param: dict(entry) for param, entry in optimizer.state.items()})
    assert [entry["step"] for entry in train(optimizer, 5, 2).state.values()] == [5] * 4


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
@pytest.mark.parametrize(
    "build",
    [
        polyopt_torch.NAdam,
        polyopt_torch.transformers.Adafactor,
        lambda params: polyopt_torch.Optimizer(params, problems.RowNormalized()),
    ],
)
def test_a_copy_goes_on_by_itself(build, clone):
    original, untouched = (train(build(parameters()), 3) for _ in range(2))
    duplicate = train(clone(original), 6, 3)
    assert_same_runs(original, untouched)
    assert_same_runs(duplicate, train(original, 6, 3))


@both_kinds
def test_autograd_notices_a_step_between_forward_and_backward(build):
    optimizer = train(build(parameters()), 1)
    loss = parameters_of(optimizer)[0].square().sum()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("engine", ["fused", "eager"])
def test_state_made_in_inference_mode_serves_outside_it(engine):
    first, second = (
        polyopt_torch.Optimizer(parameters(), polyopt.Adam(), engine=engine) for _ in range(2)
    )
    with torch.inference_mode():
        train(first, 1)
    assert not any(each.is_inference() for each in first.state[parameters_of(first)[0]].values())
    assert_same_runs(train(first, 3, 1), train(second, 3))


def test_a_subclass_can_extend_the_step():
    class Halving(polyopt_torch.SGD):
        def __init__(self, params):
            super().__init__(params, lr=1.0)

        def step(self, closure=None):
            for param in parameters_of(self):
                param.grad /= 2
            return super().step(closure)

    params = parameters()
    expected = [param - 0.5 for param in copies(params)]
    give_gradients(params, [torch.ones_like(param).numpy() for param in params])
    Halving(params).step()
    assert_same(params, expected)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("cls", [polyopt.SOAP, polyopt.Shampoo], ids=lambda cls: cls.name)
def test_a_preconditioner_takes_an_embedding_with_unused_rows(cls, seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Embedding(256, 64), torch.nn.Linear(64, 10))
    optimizer = polyopt_torch.Optimizer(model.parameters(), cls(lr=0.01, precondition_frequency=2))
    for _ in range(6):
        optimizer.zero_grad()
        logits = model(torch.randint(256, (32,)))
        torch.nn.functional.cross_entropy(logits, torch.randint(10, (32,))).backward()
        optimizer.step()
    assert all(each.isfinite().all() for each in model.parameters())
