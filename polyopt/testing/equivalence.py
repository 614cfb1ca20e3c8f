"""Whether two optimizers, of any frameworks, take the same course."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from polyopt.dialects.catalogue import find_class
from polyopt.dtypes import Shape
from polyopt.migration.recipe import Recipe
from polyopt.rule import Rule
from polyopt.testing import courses
from polyopt.testing.courses import Build, Moment, Problem
from polyopt.testing.worker import Worker

Subject: TypeAlias = Rule | str | tuple[str, Mapping[str, Any] | Rule | Callable[[list[Any]], Any]]


def _resolve(subject: Subject) -> tuple[str, Build, list[Rule]]:
    """Return the framework, how to build the optimizer there, and its rule if that is known."""
    match subject:
        case Rule():
            return "numpy", courses.from_rule(subject), [subject]
        case str():
            return _resolve((subject, {}))
        case (str(framework), Rule() as rule):
            return framework, courses.from_rule(rule), [rule]
        case (str(name), Mapping() as arguments):
            native = find_class(name)
            drop_in = f"polyopt_{native.framework}.{native.dialect.name}"
            recipe = Recipe(
                drop_in if name.startswith("polyopt_") else native.path, [{}], dict(arguments)
            )
            return native.framework, courses.from_recipe(recipe), [native.dialect.rule()]
        case (str(framework), factory) if callable(factory):
            return framework, lambda driver, params: factory(params), []
    raise TypeError(
        "Expected a rule, a class's name, (a class's name, its arguments), (a framework, a rule) "
        f"or (a framework, a function of the parameters), not a {type(subject).__name__}. A live "
        "optimizer will not do, since stepping it would change your model."
    )


def follow_each(builds: Sequence[tuple[str, Build]], problem: Problem) -> list[list[Moment]]:
    with contextlib.ExitStack() as stack:
        frameworks = {framework for framework, _ in builds} - {"numpy"}
        workers = {name: stack.enter_context(Worker(name)) for name in frameworks}
        return [
            workers[name].call(courses.follow, name, build, problem)
            if name in workers
            else courses.follow(name, build, problem)
            for name, build in builds
        ]


def assert_equivalent(
    first: Subject,
    second: Subject,
    *,
    steps: int = 50,
    shapes: Sequence[Shape] | None = None,
    dtype: str = "float32",
    schedule: Callable[[int], float] | None = courses.rate_factor,
    tolerance: float = courses.TOLERANCE,
) -> None:
    """Step two optimizers on the same gradients, each framework in a process of its own.

    An optimizer is a rule (on NumPy), a class's name such as "paddle.AdamW", a pair of that name
    and its arguments, or a pair of a framework's name and either a rule or a function that builds
    the optimizer from a list of parameters. `schedule` gives each step's multiple of the rate.
    Weights must agree within `tolerance` of the distance moved, rounding aside, and so must the
    state that both keep.
    """
    if steps < 1 or (shapes is not None and not shapes):
        raise ValueError("steps must be at least 1 and shapes not empty, or nothing is compared.")
    subjects = [_resolve(first), _resolve(second)]
    rules = [rule for _, _, known in subjects for rule in known]
    problem = Problem(shapes or courses.shapes_for(*rules), steps, dtype, schedule)
    expected, found = follow_each([subject[:2] for subject in subjects], problem)
    if difference := courses.first_difference(found, expected, problem, tolerance):
        raise AssertionError(f"The optimizers first differ {difference}.")
    if not courses.drift(problem.weights(), expected[-1].weights, problem.weights()):
        raise AssertionError(
            "Neither optimizer moved the weights, so nothing was shown. Raise the rate."
        )
