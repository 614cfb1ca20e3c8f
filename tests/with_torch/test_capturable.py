"""Counts and learning rates on the device. The CPU takes the same route, and has values."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch_runs import (
    SETTINGS,
    assert_close_runs,
    assert_same_runs,
    copies,
    drop_in_class,
    give_gradients,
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
import problems
from polyopt_torch import Optimizer

CAPTURABLE = ["Adam", "AdamW", "Adamax", "NAdam", "RAdam", "Adadelta", "RMSprop", "Rprop", "ASGD"]
BUILDERS = {
    "drop-in": lambda groups, **flags: polyopt_torch.NAdam(groups, lr=0.02, **flags),
    "rule": lambda groups, **flags: Optimizer(groups, polyopt.NAdam(lr=0.02), **flags),
}
both_kinds = pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)
pytestmark = pytest.mark.filterwarnings("error::polyopt.FallbackWarning")


def scheduled(optimizer, stop, start=0):
    """Train at learning rates that float32 holds exactly."""

    def step():
        for group in optimizer.param_groups:
            lr = (1 + next(numbers) % 5) / 256
            if isinstance(group["lr"], torch.Tensor):
                group["lr"].fill_(lr)
            else:
                group["lr"] = lr
        optimizer.step()

    numbers = iter(range(start, stop))
    return train(optimizer, stop, start, step=step, schedule=False)


def with_tensor_lr(params):
    return [{"params": params, "lr": torch.tensor(0.5, device=params[0].device)}]


class Reads(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func is torch.ops.aten._local_scalar_dense.default
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", CAPTURABLE)
def test_a_drop_in_follows_the_native_class(name):
    settings = SETTINGS[name][0]
    ours = drop_in_class(name)(with_tensor_lr(parameters()), capturable=True, **settings)
    native = scheduled(native_class(name)(parameters(), **settings), 12)
    assert_close_runs(scheduled(ours, 12), native, parameters())
    assert skeleton(ours.state_dict()["state"]) == skeleton(native.state_dict()["state"])
    with Reads() as reads:
        scheduled(ours, 14, 12)
    assert not reads.count


@pytest.mark.parametrize("name", [*CAPTURABLE, "SGD", "Adagrad", "Adafactor", "Muon"])
def test_no_step_reads_a_value_of_the_device(name):
    shapes = shapes_for(name)
    params = [torch.nn.Parameter(torch.empty(shape, device="meta")) for shape in shapes]
    flags = {"capturable": True} if name in CAPTURABLE else {}
    ours = drop_in_class(name)(with_tensor_lr(params), **SETTINGS[name][0], **flags)
    general = Optimizer(with_tensor_lr(params), ours.rule, capturable=True)
    for optimizer in (ours, general):
        for number in range(3):
            for param in params:
                param.grad = torch.empty_like(param)
            optimizer.param_groups[0]["lr"].fill_(0.1 * number)
            optimizer.step()
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        counts = [entry["step"] for entry in optimizer.state.values() if "step" in entry]
        assert all(count.is_meta for count in counts)
        assert counts or name in ("SGD", "Muon")


@both_kinds
def test_the_tensors_in_state_are_the_counters(build):
    optimizer = scheduled(build(parameters(), capturable=True), 2)
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    for _ in range(2):  # A capture may follow the load at once, so it must make none of them.
        for param_state in optimizer._groups.all_states():
            entry = optimizer.state[param_state.param]
            assert {id(entry["step"]), id(entry["mu_product"])} == set(
                map(id, param_state.counters.values())
            )
        before = [entry["step"] for entry in optimizer.state.values()]
        scheduled(optimizer, 3, 2)
    assert [int(count) for count in before] == [4] * 4


def replayed(build, model, steps):
    """Return an optimizer whose tensors moved on without it, as they do in a graph's replays."""
    optimizer = scheduled(build(with_tensor_lr(list(model.parameters())), capturable=True), 1)
    ahead = scheduled(copy.deepcopy(optimizer), steps, 1)
    optimizer.param_groups[0]["lr"].copy_(ahead.param_groups[0]["lr"])
    for param, other in zip(parameters_of(optimizer), parameters_of(ahead), strict=True):
        param.data.copy_(other)
        for key, value in optimizer.state[param].items():
            value.data.copy_(ahead.state[other][key])
    return optimizer, ahead


@both_kinds
@pytest.mark.parametrize("way", ["go on", "state_dict", "deepcopy", "export", "not capturable"])
def test_counters_that_moved_unseen(build, way):
    model = torch.nn.ParameterList(parameters())
    optimizer, ahead = replayed(build, model, 7)
    twin = copy.deepcopy(model)
    other = build(with_tensor_lr(list(twin)), capturable=True)
    if way == "state_dict":
        other.load_state_dict(through_a_file(optimizer.state_dict()))
    elif way == "export":
        checkpoint = polyopt_torch.export(model, optimizer)
        assert {each.step for each in checkpoint.state.values()} == {7}
        polyopt_torch.restore(checkpoint, twin, other)
        assert other.rule.lr == 2 / 256
    else:
        other = copy.deepcopy(optimizer) if way == "deepcopy" else optimizer
    if way == "not capturable":
        other.param_groups[0]["capturable"] = False
        assert_close_runs(scheduled(other, 10, 7), scheduled(ahead, 10, 7), parameters(), 1e-6)
    else:
        assert_same_runs(scheduled(other, 10, 7), scheduled(ahead, 10, 7))


def test_eval_after_counters_moved_unseen():
    def build(groups, **flags):
        return Optimizer(groups, polyopt.ScheduleFreeAdamW(), **flags)

    optimizer, _ = replayed(build, torch.nn.ParameterList(parameters()), 7)
    plain = scheduled(build(parameters()), 7)
    for each in (optimizer, plain):
        each.eval()
    assert_close_runs(optimizer, plain, parameters())


@both_kinds
def test_a_run_may_become_capturable_and_its_counts_be_replaced(build):
    def script(capturable):
        optimizer = scheduled(build(parameters()), 3)
        optimizer.param_groups[0]["capturable"] = capturable
        entry = scheduled(optimizer, 5, 3).state[parameters_of(optimizer)[0]]
        entry["step"] = count = torch.tensor(20.0)
        scheduled(optimizer, 8, 5)
        assert count == 23
        return optimizer

    assert_close_runs(script(True), script(False), parameters())


def test_a_capturable_optimizer_saves_for_the_native_class_and_loads_as_itself():
    ours = scheduled(Optimizer(parameters(), polyopt.AdamW(), capturable=True), 2)
    assert ours.state_dict()["param_groups"][0]["capturable"] is True
    for rule in (polyopt.AdamW(), polyopt.Lion()):
        pair = [scheduled(Optimizer(parameters(), rule, capturable=x), 2) for x in (True, False)]
        saved = [through_a_file(each.state_dict()) for each in pair]
        for each, other in zip(pair, saved[::-1], strict=True):
            each.load_state_dict(other)
        assert [each.param_groups[0].get("capturable") for each in pair] == [True, None]


def test_a_step_that_the_scaler_skips_is_not_counted():
    def run(cls, **flags):
        optimizer = cls(params := copies(parameters()), lr=0.05, fused=True, **flags)
        optimizer.grad_scale = torch.tensor(4.0)
        for number, grads in enumerate(problems.gradients(5)):
            give_gradients(params, grads)
            optimizer.found_inf = torch.tensor(float(number in (0, 3)))
            optimizer.step()
            assert optimizer.state[params[0]]["step"] == [0, 1, 2, 2, 3][number]
        return optimizer

    native = run(torch.optim.AdamW)
    for capturable in (False, True):
        assert_close_runs(run(polyopt_torch.AdamW, capturable=capturable), native, parameters())
