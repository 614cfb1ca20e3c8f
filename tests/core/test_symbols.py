"""The step, `lr` and scalar state as symbols: on the host, and in counters on a device."""

import dataclasses
import math

import numpy as np
import pytest

import polyopt
from polyopt.compiler.loops import loop_nest
from polyopt.compiler.step import Update
from polyopt.compiler.trace import trace
from polyopt.model.arrays import Spec
from polyopt.model.groups import ParamGroup
from polyopt.model.layout import state_layout
from polyopt.model.state import COUNT, ParamState
from polyopt.rule import with_options
from polyopt.runtime.arrays import ArrayBackend
from polyopt.runtime.stepper import Stepper
from problems import IN_GRAPHS, RowNormalized, drift, gradients, rate_factor, weights

RULES = [cls() for cls in IN_GRAPHS] + [
    polyopt.SGD(momentum=0.9, dampening=0.3),
    polyopt.AdEMAMix(beta3_warmup=4, alpha_warmup=4),
    polyopt.ASGD(t0=2),
    polyopt.SAG(batches=3),
    RowNormalized(),
]
each_rule = pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)


@each_rule
def test_symbols_give_the_kernel_and_the_very_numbers_that_numbers_give(rule):
    param = Spec((5, 9), "float32")
    layout = state_layout(rule, param)
    scalars = dict.fromkeys(layout.scalars, 0.25)
    once = trace(Update(rule, 1, scalars), param, "float32", layout.arrays, changing=["lr"])
    assert once.prefers_numbers == (rule.name == "SAG")  # which picks an array by the step
    for step, lr in [] if once.prefers_numbers else [(1, 0.0), (2, 0.3), (7, 1e-3), (10**7, 1.0)]:
        update = Update(with_options(rule, {"lr": lr}), step, scalars)
        anew = trace(update, param, "float32", layout.arrays)
        assert once.evaluate(update) == anew.evaluate(update)
        assert once.program == anew.program
    assert once.has_linear_algebra or loop_nest(once.program)


def caught(step):
    try:
        return float(step)
    except Exception:
        return -1.0


PYTHON = {
    "if": lambda step: 1.0 if step > 2 else 0.5,
    "math": math.sqrt,
    "numpy": lambda step: float(np.log1p(step)),
    "min": lambda step: min(step, 2),
    "index": lambda step: [1.0, 0.5][step % 2],
    "key": lambda step: {1: 3.0}.get(step, 1.0),
    "text": lambda step: len(f"{step * 5}"),
    "isinstance": lambda step: step if isinstance(step, int) else -1.0,
    "method": lambda step: step.bit_length(),
    "caught": caught,
    "where": lambda step: sum(polyopt.scalar.where(step > 2, (1, 2), (3, 4))),
}


@pytest.mark.parametrize("engine", ["fused", "foreach"])
@pytest.mark.parametrize("name", PYTHON)
def test_a_rule_may_treat_the_step_as_the_python_number_that_it_is(name, engine):
    class Reading(polyopt.Rule):
        def update(self, xp, param, grad, state, step):
            return param - PYTHON[name](step) * grad, {}

    param, expected = np.zeros(3), 0.0
    optimizer = polyopt.Optimizer([param], Reading(), engine=engine)
    for step in range(1, 5):
        optimizer.step([np.ones(3)])
        expected -= PYTHON[name](step)
    assert param.tolist() == [expected] * 3


def test_a_value_that_a_rule_derives_from_its_lr_follows_the_schedule():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Derived(polyopt.Rule):
        def __post_init__(self):
            object.__setattr__(self, "half", self.lr / 2)

        def update(self, xp, param, grad, state, step):
            return param - self.half * grad, {}

    param = np.zeros(3)
    optimizer = polyopt.Optimizer([param], Derived(), engine="fused")
    for lr in (2.0, 8.0):
        optimizer.set(lr=lr)
        optimizer.step([np.ones(3)])
    assert param.tolist() == [-5] * 3


SHAPES = [(12, 7), (8, 8), (12, 7), (3, 0)]


def train(rule, engine, on_device):
    """The second parameter misses a step, so counts differ within the group."""
    shapes = SHAPES[:3] if "Muon" in rule.name else SHAPES
    params, lr = weights(shapes, "float64"), np.zeros(1)
    stepper, entries = (
        Stepper(ArrayBackend(params[0]), engine),
        [ParamState(x, "w") for x in params],
    )
    for step, grads in enumerate(gradients(7, shapes, "float64")):
        lr[0], grads[1] = rule.lr * rate_factor(step + 4), None if step == 2 else grads[1]
        # Only the first step, which starts the state, may read the rule's own `lr`.
        now = with_options(rule, {"lr": 0.5 if on_device and step else float(lr[0])})
        stepper.step([(ParamGroup(now, entries, lr_tensor=lr if on_device else None), grads)])
        for entry in entries:
            entry.step = 99 if entry.counters else entry.step  # as after the replays of a graph
    stepper.read_counters(entries)
    return stepper, entries


@each_rule
@pytest.mark.parametrize("engine", ["fused", "foreach"])
def test_counters_on_the_device_give_the_hosts_run(rule, engine):
    (stepper, found), (_, expected) = train(rule, engine, True), train(rule, "eager", False)
    assert engine in stepper.engines
    assert [int(entry.counters[COUNT]) for entry in found] == [entry.step for entry in expected]
    for one, other, start in zip(found, expected, weights(SHAPES, "float64"), strict=False):
        assert drift([one.param], [other.param], [start]) < 1e-10
        assert drift(list(one.arrays.values()), list(other.arrays.values())) < 1e-10
        assert dict(one.scalars) == pytest.approx(dict(other.scalars), rel=1e-12)


@pytest.mark.parametrize("engine", ["fused", "foreach", "eager"])
def test_a_rule_that_needs_the_step_in_python_reads_the_device(engine):
    class Branching(polyopt.Rule):
        def update(self, xp, param, grad, state, step):
            return param - self.lr * (grad if step > 2 else 2 * grad), {}

    found, expected = (train(Branching(), engine, each)[1] for each in (True, False))
    assert [entry.param.tolist() for entry in found] == [entry.param.tolist() for entry in expected]
    assert [entry.step for entry in found] == [7, 6, 7, 7]


CALLS = []


@dataclasses.dataclass(frozen=True, kw_only=True)
class EveryThird(polyopt.Rule):
    """Gathers gradients, and applies them at every third step but the first."""

    def init(self, xp, param):
        return {"gathered": xp.zeros_like(param), "applied": 0.0}

    def update(self, xp, param, grad, state, step):
        CALLS.append(step)
        gathered = state["gathered"] + grad

        def apply():
            # At step 1 this would divide by zero, so it must not be computed then.
            moved = param - self.lr / (step - 1) * gathered
            return moved, {"gathered": xp.zeros_like(param), "applied": state["applied"] + 1}

        def gather():
            return param, state | {"gathered": gathered}

        later = lambda: polyopt.scalar.cond(step % 3 == 1, apply, gather)  # noqa: E731
        return polyopt.scalar.cond(step > 1, later, gather)


@pytest.mark.parametrize("engine", ["fused", "foreach", "eager"])
def test_a_conditional_is_traced_once_for_each_way_through_it(engine):
    param = np.zeros(3)
    optimizer = polyopt.Optimizer([param], EveryThird(), engine=engine)
    CALLS.clear()
    for step in range(1, 12):
        optimizer.set(lr=float(step))
        optimizer.step([np.full(3, 6.0)])
    assert param.tolist() == pytest.approx(
        [-(4 / 3 * 24 + 7 / 6 * 18 + 10 / 9 * 18)] * 3, rel=1e-15
    )
    assert optimizer.state[0]["applied"] == 3
    assert optimizer.state[0]["gathered"].tolist() == [6] * 3
    assert len(CALLS) == 3 + (11 if engine == "eager" else 0)


@pytest.mark.parametrize("engine", ["fused", "foreach"])
def test_a_device_with_counters_selects_the_branch_itself(engine):
    (stepper, found), (_, expected) = (train(EveryThird(), engine, x) for x in (True, False))
    assert engine in stepper.engines
    assert [int(each.counters[COUNT]) for each in found] == [7, 6, 7, 7]
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(one.param, other.param, rtol=1e-14)
        assert one.scalars == other.scalars


@pytest.mark.parametrize("cls", [polyopt.SOAP, polyopt.Shampoo, polyopt.Prodigy])
def test_rules_that_branch_on_the_step_are_not_traced_at_every_step(cls):
    class Counted(cls):
        def update(self, *arguments):
            CALLS.append(None)
            return super().update(*arguments)

    rule = Counted() if cls is polyopt.Prodigy else Counted(precondition_frequency=3)
    optimizer, counts = polyopt.Optimizer(weights([(6, 5)]), rule), []
    for step, grads in enumerate(gradients(12, [(6, 5)])):
        optimizer.set(lr=rule.lr / (1 + step))
        optimizer.step(grads)
        counts.append(len(CALLS))
    assert counts[4] == counts[-1]
