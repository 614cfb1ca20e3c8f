"""The adapter's own work in a step, counted in calls of its Python functions."""

import sys

import pytest
import torch

import polyopt
import polyopt_torch

BUILDERS = {
    "AdamW": polyopt_torch.AdamW,
    "SGD": lambda groups: polyopt_torch.SGD(groups, momentum=0.9),
    "rule": lambda groups: polyopt_torch.Optimizer(groups, polyopt.Lion()),
}
every_kind = pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)


def calls(action, *modules):
    """Return the module of each function of these modules that an action calls."""
    found = []

    def profile(frame, event, _):
        module = frame.f_globals.get("__name__", "")
        if event == "call" and module.startswith(modules) and frame.f_code.co_name[0] != "<":
            found.append(module)

    sys.setprofile(profile)
    try:
        action()
    finally:
        sys.setprofile(None)
    return found


def stepped(build, count, idle=0):
    params = [torch.nn.Parameter(torch.ones(3)) for _ in range(count)]
    for param in params[idle:]:
        param.grad = torch.ones(3)
    optimizer = build([{"params": [each]} for each in params])
    optimizer.step()
    optimizer.step()
    return optimizer, params


@every_kind
@pytest.mark.parametrize("factor", [1.0, 0.9])
def test_more_groups_cost_no_more_calls(build, factor):
    def count(groups):
        optimizer, _ = stepped(build, groups)
        for group in optimizer.param_groups:
            group["lr"] *= factor
        return len(calls(optimizer.step, "polyopt_torch", "polyopt.rule"))

    assert 0 < count(60) <= count(3)


@every_kind
def test_new_state_leaves_the_other_entries_alone(build):
    optimizer, params = stepped(build, 20, idle=1)
    before = {param: dict(entry) for param, entry in optimizer.state.items()}
    params[0].grad = torch.ones(3)
    optimizer.step()
    assert all(
        optimizer.state[param][key] is value
        for param, entry in before.items()
        for key, value in entry.items()
    )
    assert params[0] in optimizer.state


@every_kind
def test_new_state_costs_no_more_calls_beside_more_parameters(build):
    def count(others):
        optimizer, params = stepped(build, others + 1, idle=1)
        params[0].grad = torch.ones(3)
        return len(calls(optimizer.step, "polyopt.frameworks"))

    count(1)  # This fills the caches.
    assert 0 < count(20) == count(2)


@every_kind
def test_a_steady_step_runs_four_modules_of_the_adapter(build):
    optimizer, _ = stepped(build, 3)
    assert len(set(calls(optimizer.step, "polyopt_torch", "polyopt.adapter"))) <= 4
