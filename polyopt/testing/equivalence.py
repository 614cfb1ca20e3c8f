"""Whether two optimizers, of any frameworks, take the same trajectory."""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from polyopt.diff.replay import with_float32_defaults
from polyopt.errors import CheckpointError
from polyopt.frameworks.catalogue import find_class
from polyopt.frameworks.constructor import Constructor
from polyopt.model.arrays import Shape, working_dtype
from polyopt.rule import Rule, differences, same_algorithm
from polyopt.rules import BUILT_IN
from polyopt.testing import trajectories
from polyopt.testing.trajectories import AfterStep, Build, Problem, distance, length, rounding
from polyopt.testing.worker import Worker

Subject: TypeAlias = Rule | str | tuple[str, Mapping[str, Any] | Rule | Callable[[list[Any]], Any]]


# A run in half precision from small weights may be this many roundings off at each step.
_ROUNDINGS = 4
_SMALL_WEIGHTS = 2**-10
_BLURRED = 0.01  # A floor above this share of the distance moved could hide a difference.
_PAST_WARM_UP = 50  # Some rules take the same first steps.
_SAME = 1e-9  # Two float64 runs of the same mathematics are closer than this.
_UNSURE = (
    " In this type eigenvectors differ between libraries, so that shows no fault. Pass "
    "dtype='float64'."
)


class _Side(NamedTuple):
    framework: str
    build: Build
    rule: Rule | None  # if it is known


def _resolve(subject: Subject) -> _Side:
    match subject:
        case Rule():
            return _Side("numpy", trajectories.from_rule(subject), subject)
        case str():
            return _resolve((subject, {}))
        case (str(framework), Rule() as rule):
            return _Side(framework, trajectories.from_rule(rule), rule)
        case (str(name), Mapping() as arguments):
            native, known = find_class(name), None
            path = native.drop_in if name.startswith("polyopt_") else native.path
            with contextlib.suppress(CheckpointError):  # The class will say what is wrong.
                known = native.rule(arguments)
            build = trajectories.from_constructor(Constructor(path, [{}], dict(arguments)))
            return _Side(native.framework, build, known)
        case (str(framework), factory) if callable(factory):
            return _Side(framework, lambda driver, params: factory(params), None)
    raise TypeError(
        "Expected a rule, a class's name, (a class's name, its arguments), (a framework, a rule) "
        f"or (a framework, a function of the parameters), not a {type(subject).__name__}. A live "
        "optimizer will not do, since stepping it would change your model."
    )


def _blur(run: Sequence[AfterStep], problem: Problem) -> float:
    """Return the least share of the distance moved that rounding takes at any step."""
    start = problem.weights()
    pairs = [
        (
            length(*(np.array(rounding(x, step)) for x in after.weights)),
            distance(after.weights, start),
        )
        for step, after in enumerate(run, 1)
    ]
    return min((floor / moved for floor, moved in pairs if moved), default=math.inf)


def _check_rules(first: Rule, second: Rule, problem: Problem) -> None:
    """Raise for rules that differ, although the problem has not shown it."""
    if type(first) is not type(second) and not {type(first), type(second)} <= set(BUILT_IN):
        return
    first, second = (with_float32_defaults(each) for each in (first, second))
    if not (found := differences(first, second)):
        return
    if same_algorithm(type(first), type(second)):
        option, (one, other) = next(iter(found.items()))
        raise AssertionError(
            f"The optimizers differ in {option} ({one!r} and {other!r}), but this problem cannot "
            "tell them apart. Take more steps, or raise the tolerance if that does not matter."
        )
    exact = problem._replace(dtype="float64", steps=max(problem.steps, _PAST_WARM_UP))
    runs = [
        trajectories.run_trajectory("numpy", trajectories.from_rule(x), exact)
        for x in (first, second)
    ]
    if difference := trajectories.first_difference(runs[1], runs[0], exact, _SAME):
        raise AssertionError(
            f"The optimizers are different rules. In float64 they part {difference}."
        )


def assert_equivalent(
    first: Subject,
    second: Subject,
    *,
    steps: int = 50,
    shapes: Sequence[Shape] | None = None,
    dtype: str = "float32",
    schedule: Callable[[int], float] | None = trajectories.lr_factor,
    tolerance: float = trajectories.TOLERANCE,
) -> None:
    """Step two optimizers on the same gradients, each framework in a process of its own.

    An optimizer is a rule (on NumPy), a class's name such as "paddle.AdamW", a pair of that name
    and its arguments, or a pair of a framework's name and either a rule or a function that builds
    the optimizer from a list of parameters. `schedule` gives each step's multiple of the rate.
    Weights must agree within `tolerance` of the distance moved, rounding aside, and so must the
    state that both keep. Rounding hides much in half precision, so such a pair must also agree in
    float32, and from small weights. If a difference could still be hidden, this raises and says so.
    """
    if steps < 1 or (shapes is not None and not shapes):
        raise ValueError("steps must be at least 1 and shapes not empty, or nothing is compared.")
    sides = [_resolve(first), _resolve(second)]
    rules = [side.rule for side in sides if side.rule]
    problem = sharpest = Problem(shapes or trajectories.shapes_for(*rules), steps, dtype, schedule)
    problems = {"": problem}
    if working_dtype(dtype) != dtype:
        sharpest = problem._replace(dtype="float32")
        problems[", from small weights"] = problem._replace(
            size=_SMALL_WEIGHTS, roundings=_ROUNDINGS
        )
        problems[", in float32"] = sharpest
    with contextlib.ExitStack() as stack:
        frameworks = {side.framework for side in sides} - {"numpy"}
        workers = {name: stack.enter_context(Worker(name)) for name in frameworks}
        for words, each in problems.items():
            calls = [
                functools.partial(
                    trajectories.run_trajectory, name, build, each, known=rule is not None
                )
                for name, build, rule in sides
            ]
            expected, found = (
                workers[side.framework].call(call) if side.framework in workers else call()
                for side, call in zip(sides, calls, strict=True)
            )
            if difference := trajectories.first_difference(found, expected, each, tolerance):
                unsure = _UNSURE * (dtype != "float64" and trajectories.decomposes(*rules))
                raise AssertionError(f"The optimizers first differ {difference}{words}.{unsure}")
    if (blur := _blur(expected, sharpest)) > max(_BLURRED, tolerance):
        raise AssertionError(
            "Neither optimizer moved the weights, so nothing was shown. Raise the rate."
            if blur == math.inf
            else f"The weights moved so little that rounding is {blur:.0%} of it, so this cannot "
            "tell whether the optimizers agree. Raise the rate."
        )
    if len(rules) == 2 and tolerance <= trajectories.TOLERANCE:
        _check_rules(rules[0], rules[1], problem)
