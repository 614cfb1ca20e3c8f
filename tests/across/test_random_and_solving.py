"""Random numbers, `svd`, `solve`, `triu` and `atan2` in every framework, and two rules on them."""

import numpy as np
import pytest
from sides import FRAMEWORKS, START, distance, on_matrices

from apollo import Apollo
from galore import GaLore
from polyopt.adapter.driver import driver_for
from polyopt.testing.trajectories import Problem, first_difference, from_rule, run_trajectory
from random_rules import RANDOM, Drawing, Polar, Sketching, Solving

MATRICES = [(6, 6), (6, 6), (7, 4), (4, 7)]
EXAMPLES = [cls(rank=3, update_proj_gap=2, weight_decay=0.1) for cls in (Apollo, GaLore)]
each_framework = pytest.mark.parametrize("framework", FRAMEWORKS)
each_engine = pytest.mark.parametrize("engine", ["fused", "foreach", "eager"])


def each_of(*rules):
    return pytest.mark.parametrize("rule", rules, ids=lambda rule: rule.name)


def difference(workers, framework, rule, problem, tolerance, engine="auto", **options):
    build = from_rule(rule, engine=engine)
    found = workers[framework].call(run_trajectory, framework, build, problem, **options)
    expected = run_trajectory("numpy", from_rule(rule, engine="eager"), problem)
    return first_difference(found, expected, problem, tolerance)


@each_framework
@each_engine
@each_of(*RANDOM)
@pytest.mark.slow(keep=4)
def test_every_framework_draws_the_same_bits(workers, framework, engine, rule):
    problem = Problem([(6, 6), (6, 6), (130, 77)], steps=4)
    assert difference(workers, framework, rule, problem, 0, engine, resume_at=2) is None


@each_of(Drawing(), Sketching(), Polar(), EXAMPLES[0])
@pytest.mark.slow(keep=4)
def test_mindspores_graphs_draw_them_too_and_decompose(workers, rule):
    shape, tolerance = ((130, 77), 0) if rule in RANDOM else ((7, 4), 2e-5)
    problem = Problem([shape], steps=3)
    assert difference(workers, "mindspore", rule, problem, tolerance, graph=True) is None


@pytest.mark.slow(keep=2)
@each_of(Drawing(), *EXAMPLES)
def test_paddles_transposed_weights_get_the_same_numbers(inside, rule):
    rules = on_matrices(rule)
    found, expected = (inside(x, "train", range(3), rules=rules)[0] for x in ("paddle", "torch"))
    assert distance(found, expected) <= (0 if rule in RANDOM else 2e-5)
    assert not np.array_equal(found["square.weight"], START["square.weight"])


@each_framework
@each_engine
@each_of(Polar(), Solving(), *EXAMPLES)
@pytest.mark.slow(keep=5)
def test_linear_algebra_gives_one_answer(workers, framework, engine, rule):
    assert difference(workers, framework, rule, Problem(MATRICES, 5), 2e-5, engine) is None


@each_framework
@each_of(*EXAMPLES)
@pytest.mark.slow(keep=2)
def test_a_run_saved_between_two_projections_resumes_exactly(workers, framework, rule):
    problem = Problem(MATRICES, 6)
    runs = (
        workers[framework].call(run_trajectory, framework, from_rule(rule), problem, resume_at=at)
        for at in (3, None)
    )
    assert first_difference(*runs, problem, 0) is None


@pytest.mark.parametrize("target", FRAMEWORKS[1:])
@each_of(*EXAMPLES)
@pytest.mark.slow(keep=3)
def test_such_a_run_moves_to_another_framework(inside, tmp_path, target, rule):
    rules, file = on_matrices(rule), tmp_path / "run.safetensors"
    inside("torch", "train", range(3), rules=rules, target=file)
    code = f"""
import apollo, galore, polyopt, polyopt_{target}
rules = [apollo.Apollo, galore.GaLore]
optimizer = polyopt_{target}.resume(polyopt.load({str(file)!r}, rules=rules), model, rules=rules)
"""
    found, _ = inside(target, "train", range(3, 6), code=code)
    assert distance(found, inside("torch", "train", range(6), rules=rules)[0]) < 2e-5


def in_namespace(framework, name, *arrays):
    driver = driver_for(framework)
    with driver.backend.stepping():
        tensors = [driver.parameter(f"tensor{at}", x) for at, x in enumerate(arrays)]
        result = getattr(driver.backend.xp.linalg, name)(*tensors)
        return list(map(driver.backend.read, result if name == "svd" else [result]))


@pytest.mark.parametrize("framework", ["numpy", *FRAMEWORKS])
def test_a_matrix_that_has_no_answer_gives_nan_and_spoils_no_other(workers, framework):
    def call(*arguments):
        if framework == "numpy":
            return in_namespace(framework, *arguments)
        return workers[framework].call(in_namespace, framework, *arguments)

    stack = np.random.default_rng(0).normal(size=(2, 2, 3, 3)).astype(np.float32)
    stack[0, 1, 0, 0], stack[1, 0, 2, 1], stack[1, 1, 1] = np.inf, np.nan, 0
    right = np.float32([1, 2, 3])
    (solved,) = call("solve", stack, right)
    np.testing.assert_allclose(stack[0, 0] @ solved[0, 0], right, rtol=1e-5)
    assert np.isnan(solved.reshape(4, 3)[1:]).all()

    left, values, right = parts = call("svd", stack[..., :2].copy())
    assert [x.shape[2:] for x in parts] == [(3, 3), (2,), (2, 2)]
    product = left[..., :2] * values[..., None, :] @ right
    for at in (0, 1):
        np.testing.assert_allclose(product[at, at], stack[at, at, :, :2], atol=1e-5)
        assert all(np.isnan(each[at, 1 - at]).all() for each in parts)
