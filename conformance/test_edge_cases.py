"""Properties of the published rules that a table of references cannot show."""

import numpy as np
import pytest

import polyopt
from conformance.cases import NAMED, PACKAGES
from conformance.problem import Problem
from polyopt import LARS, AdaBelief, Adan, AdEMAMix, Lion, Muon, ScheduleFreeAdamW
from polyopt.compiler.step import Update
from polyopt.compiler.trace import trace
from polyopt.model.arrays import Spec
from polyopt.model.layout import state_layout
from polyopt.rule import with_options

_PUBLISHED = Lion | Muon | ScheduleFreeAdamW | AdEMAMix | Adan | AdaBelief | LARS
_PUBLISHED |= polyopt.MARS | polyopt.ScheduleFreeSGD
RULES = {name: case.rule for name, case in NAMED.items() if isinstance(case.rule, _PUBLISHED)}
every_rule = pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
both_engines = pytest.mark.parametrize("engine", ["fused", "eager"])


def _splits(rule):
    return isinstance(rule, Muon) and rule.split.divides


@every_rule
@both_engines
def test_a_lr_of_zero_moves_nothing(rule, engine):
    problem = Problem(((6, 6), (37, 3)), steps=10)
    if _splits(rule):
        problem = problem.but(shapes=((12, 12), (36, 24)), extremes=False)
    params = problem.weights("float32")
    optimizer = polyopt.Optimizer(params, rule, engine=engine)
    for step, grads in enumerate(problem.gradients("float32")):
        before = [param.copy() for param in params]
        stopped = step in (0, 8)
        optimizer.set(lr=0.0 if stopped else rule.lr)
        optimizer.step(grads)
        assert all(map(np.array_equal, params, before)) == stopped
    assert all(np.isfinite(param).all() for param in params)


@every_rule
def test_lr_and_step_leave_the_program_alone(rule):
    param = Spec((36, 24) if _splits(rule) else (5, 9), "float32")
    layout = state_layout(rule, param)
    programs = set()
    for step, lr, scalar in [(1, 0.0, 0.0), (2, 1.0, 0.0), (40, 0.5, 2.0), (10**6, 1e-3, 0.5)]:
        scalars = dict.fromkeys(layout.scalars, scalar)
        update = Update(with_options(rule, {"lr": lr}), step, scalars)
        programs.add(trace(update, param, "float32", layout.arrays).program)
    assert len(programs) == 1


@both_engines
def test_muon_flattens_more_axes(engine):
    problem = Problem(((4, 3, 2, 2), (9, 2, 2)), steps=5)
    kernels = problem.weights()
    matrices = [each.reshape(len(each), -1).copy() for each in kernels]
    first, second = (polyopt.Optimizer(x, Muon(), engine=engine) for x in (kernels, matrices))
    for grads in problem.gradients():
        first.step(grads)
        second.step([each.reshape(len(each), -1) for each in grads])
    for kernel, matrix in zip(kernels, matrices, strict=True):
        np.testing.assert_array_equal(kernel.reshape(matrix.shape), matrix)


@pytest.mark.parametrize("shape", [(), (3,)])
def test_muon_refuses_fewer_axes(shape):
    with pytest.raises(ValueError, match=r"at least two axes.*AdamW"):
        polyopt.Optimizer([np.ones(shape)], Muon()).step([np.ones(shape)])


@both_engines
def test_schedule_free_switches_its_weights_as_the_package_does(engine, lab):
    lab.need(*PACKAGES)
    lab.run("torch", "references.packages:check_eval_and_train", engine)


def test_schedule_free_starts_from_weights_loaded_after_init():
    rule, loaded, grad = ScheduleFreeAdamW(), np.full(3, 5.0), np.ones(3)
    param, state = rule.update(np, loaded, grad, rule.init(np, np.zeros(3)), 1)
    np.testing.assert_allclose([param, state["base_iterate"]], 5 - rule.lr, rtol=1e-10)


def test_schedule_free_refuses_a_beta1_of_zero():
    with pytest.raises(ValueError, match="betas"):
        ScheduleFreeAdamW(betas=(0.0, 0.999))


def test_ademamix_warms_up_from_a_beta1_of_zero():
    rule = AdEMAMix(betas=(0.0, 0.999, 0.5), beta3_warmup=2)
    optimizer = polyopt.Optimizer([np.zeros(1)], rule)
    optimizer.step([np.ones(1)])
    # Halfway to a half-life of one step, beta3 is 0.25.
    np.testing.assert_allclose(optimizer.state[0]["slow_average"], 0.75)


@both_engines
def test_lars_scales_vectors_too(engine):
    param = np.array([3.0, 4.0])
    polyopt.Optimizer([param], LARS(trust_coefficient=0.1), engine=engine).step([param * 7])
    np.testing.assert_allclose(param, [2.7, 3.6])
