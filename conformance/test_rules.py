"""Every rule against its references, on every backend, engine and type."""

import pytest

from conformance.cases import EXACT, FIRST, NAMED
from conformance.measure import assert_mostly_alike, assert_within, gaps
from conformance.problem import HALF_TYPES
from conformance.report import covers
from conformance.targets import ENGINES, Target, targets
from polyopt.rules import BUILT_IN, SOAP, Muon, Shampoo

SOME_STEPS = 12
_QUICK = [
    ("numpy", "fused", "float32"),
    ("numpy", "fused", "bfloat16"),
    ("torch", "foreach", "float64"),
    ("paddle", "eager", "float64"),
    ("mindspore", "foreach", "float32"),
    ("mindspore", "graph", "float32"),
]
# XLA takes seconds to compile a case. These have reductions, shared state and a remainder.
_QUICK_IN_OPTAX = ("Adam", "Adafactor", "Prodigy", "SAG")
NO_GRAPH = ("Prodigy", "SOAP", "Shampoo")


def _is_routine(case, target):
    """NumPy runs every case. Other backends repeat all only where they bring their own operations.

    Their fused kernels are NumPy's, so there, and in other types, one case a rule is enough.
    """
    # Only a split into unequal parts needs slices and `concat`.
    first = case is FIRST[case.rule.name] or getattr(case.rule, "input_split", 1) > 1
    if target.engine == "graph":
        return first and target.dtype == (*case.only, "float32")[0]
    thorough = "float32" if target.backend == "mindspore" else "float64"
    if target.engine == "foreach":  # Only torch has list operations, which the eager engine lacks.
        return (first or target.backend == "torch") and target.dtype == (*case.only, thorough)[0]
    if target.backend == "numpy":
        return first or target.dtype not in HALF_TYPES
    return first or (target.engine != "fused" and target.dtype == (*case.only, thorough)[0])


def _is_quick(case, target):
    """Every case checks the formulas once. One a rule checks each other way to compute them."""
    if target == ("numpy", "fused", (*case.only, "float64")[0]):
        return True
    if target == ("optax", "jit", "float32"):
        return case is FIRST[case.rule.name] and case.rule.name in _QUICK_IN_OPTAX
    return case is FIRST[case.rule.name] and (
        target in _QUICK or (target.engine == "fused" and target.dtype in case.only)
    )


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames:
        everything = metafunc.config.option.exhaustive
        rows = [
            covers(
                case,
                target,
                backend=target.backend,
                subject=case.rule.name,
                route=target.engine,
                dtype=target.dtype,
                slow=not _is_quick(case, target),
                id=f"{target}-{name}",
            )
            for target in targets(ENGINES)
            for name, case in NAMED.items()
            if target.dtype in (case.only or [target.dtype])
            and (everything or _is_routine(case, target))
        ]
        metafunc.parametrize(("case", "target"), rows)


def tolerance(case, target):
    # MindSpore's operations round Python numbers to float32, and Paddle's round exponents.
    on_operations = target.engine != "fused" or isinstance(case.rule, Muon | SOAP | Shampoo)
    if target.dtype != "float64" or (target.backend == "mindspore" and on_operations):
        return 1e-5
    rounds = target.backend == "paddle" and on_operations and case.rule.name in ("FTRL", "Shampoo")
    return max(case.accuracy, 1e-6 if rounds else EXACT)


def compare(lab, case, target, steps, device="cpu", rule=None):
    """Return the largest gap over the first `steps`, or raise. `rule` replaces the case's."""
    problem = case.problem
    if target.dtype in HALF_TYPES:
        problem = problem.but(grid=target.dtype, restarts=True, steps=min(steps, problem.steps))
    if target.engine == "graph":
        problem = problem.for_graphs(steps)
    lab.need(target.backend)
    expected = case.reference(lab, problem)
    arguments = rule or case.rule, problem, case.norms, min(steps, problem.steps), target, device
    found = lab.run(target.backend, "running:run_rule", *arguments, device=device)
    if found is None:
        pytest.skip("its driver has no graph step")
    if case.coarse:
        return assert_mostly_alike(gaps(found, expected, problem))
    return assert_within(gaps(found, expected, problem), tolerance(case, target))


def test_rule(case, target, lab, device, pytestconfig, record_property):
    if reason := target.obstacle(device):
        pytest.skip(reason)
    if case.coarse and target.backend == "strict":
        pytest.skip(Target("strict", "eager", "bfloat16").obstacle(device))
    if target.engine == "graph" and case.rule.name in NO_GRAPH:
        pytest.skip("no graph takes shared state or a decomposition")
    whole = target.backend == "numpy" and target.dtype not in HALF_TYPES
    steps = case.problem.steps if whole or pytestconfig.option.exhaustive else SOME_STEPS
    record_property("gap", compare(lab, case, target, steps, device))


def test_the_table_has_every_rule():
    assert FIRST.keys() == {cls.name for cls in BUILT_IN}
