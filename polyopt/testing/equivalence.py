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

OptimizerSpec: TypeAlias = (
    Rule | str | tuple[str, Mapping[str, Any] | Rule | Callable[[list[Any]], Any]]
)


# A run in half precision from small weights may be this many roundings off at each step.
_ROUNDINGS = 4
_SMALL_WEIGHTS = 2**-10
_MAX_FLOOR = 0.01  # A floor above this fraction of the distance moved could hide a difference.
_PAST_WARM_UP = 50  # Some rules take the same first steps.
_SAME = 1e-9  # Two float64 runs of the same update are closer than this.
_EIGENVECTOR_ADVICE = (
    " In this type eigenvectors differ between libraries, so that shows no fault. Pass "
    "dtype='float64'."
)


class _Resolved(NamedTuple):
    framework: str
    build: Build
    rule: Rule | None  # if it is known


def _resolve(spec: OptimizerSpec) -> _Resolved:
    match spec:
        case Rule():
            return _Resolved("numpy", trajectories.from_rule(spec), spec)
        case str():
            return _resolve((spec, {}))
        case (str(framework), Rule() as rule):
            return _Resolved(framework, trajectories.from_rule(rule), rule)
        case (str(name), Mapping() as arguments):
            native, known = find_class(name, needs_files=False), None
            path = native.drop_in if name.startswith("polyopt_") else native.path
            with contextlib.suppress(CheckpointError):  # The class will say what is wrong.
                known = native.rule(arguments)
            build = trajectories.from_constructor(Constructor(path, [{}], dict(arguments)))
            return _Resolved(native.framework, build, known)
        case (str(framework), factory) if callable(factory):
            return _Resolved(framework, lambda driver, params: factory(params), None)
    raise TypeError(
        "Expected a rule, a class's name, (a class's name, its arguments), (a framework, a rule) "
        f"or (a framework, a function of the parameters), not a {type(spec).__name__}. A live "
        "optimizer will not do, since stepping it would change your model."
    )


def _relative_floor(run: Sequence[AfterStep], problem: Problem) -> float:
    """Return the rounding floor as a fraction of the distance moved, at the best step."""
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
            f"The optimizers are different rules. In float64 they diverge {difference}."
        )


def assert_equivalent(
    first: OptimizerSpec,
    second: OptimizerSpec,
    *,
    steps: int = 50,
    shapes: Sequence[Shape] | None = None,
    dtype: str = "float32",
    schedule: Callable[[int], float] | None = trajectories.lr_factor,
    tolerance: float = trajectories.TOLERANCE,
) -> None:
    """Check that two optimizers keep the same weights and state, given the same gradients.

    Each framework runs in a process of its own, which takes some seconds to start. Each optimizer
    is given in one of these forms:

    - A rule, which runs on NumPy: `polyopt.Lion()`.
    - A framework and a rule: `("mindspore", polyopt.Lion())`.
    - A class's name: `"paddle.AdamW"`.
    - A class's name and its arguments: `("polyopt_paddle.Adam", {"epsilon": 1e-6})`.
    - A framework and a function of the parameters: `("torch", lambda params: Mine(params))`. Of a
      class that polyopt does not know, only the weights are compared.

    Args:
        first: An optimizer, in one of those forms.
        second: The optimizer to compare it with.
        steps: How many steps to take.
        shapes: The parameters' shapes. By default, a few small ones that both optimizers accept.
        dtype: The parameters' dtype. `SOAP` and `Shampoo` need "float64", since libraries choose
            other eigenvectors in float32. In half precision a rule rounds to nearest, as native
            classes do, and the pair must also agree in float32 and from small weights.
        schedule: Maps a step, counted from 0, to a multiple of the learning rate. None keeps the
            learning rate constant.
        tolerance: How far the weights may differ beyond rounding, as a fraction of the distance
            moved. State that both optimizers keep may differ by this fraction of its norm.

    Raises:
        AssertionError: The optimizers diverge, and the message names the first step, tensor and
            state entry. Or the weights moved too little to tell. Or two built-in rules, or two of
            one class, differ in an option that the problem did not show; that is not checked for a
            function of the parameters, or under a `tolerance` above the default.
        CheckpointError: A class's name is unknown.
        TypeError: An optimizer is in none of the forms.
        ValueError: `steps` is below 1, or `shapes` is empty.

    Examples:
        >>> import polyopt.testing
        >>> adam = polyopt.Adam(lr=0.01, weight_decay=0.1, decoupled_weight_decay=True)
        >>> polyopt.testing.assert_equivalent(adam, polyopt.AdamW(lr=0.01, weight_decay=0.1))
    """
    if steps < 1 or (shapes is not None and not shapes):
        raise ValueError("steps must be at least 1 and shapes not empty, or nothing is compared.")
    sides = [_resolve(first), _resolve(second)]
    rules = [side.rule for side in sides if side.rule]
    problem = most_precise = Problem(
        shapes or trajectories.shapes_for(*rules), steps, dtype, schedule
    )
    problems = {"": problem}
    if working_dtype(dtype) != dtype:
        most_precise = problem._replace(dtype="float32")
        problems[", from small weights"] = problem._replace(
            size=_SMALL_WEIGHTS, roundings=_ROUNDINGS
        )
        problems[", in float32"] = most_precise
    with contextlib.ExitStack() as stack:
        frameworks = {side.framework for side in sides} - {"numpy"}
        workers = {name: stack.enter_context(Worker(name)) for name in frameworks}
        for condition, each in problems.items():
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
                advice = (
                    _EIGENVECTOR_ADVICE
                    if dtype != "float64" and trajectories.decomposes(*rules)
                    else ""
                )
                raise AssertionError(
                    f"The optimizers first differ {difference}{condition}.{advice}"
                )
    floor = _relative_floor(expected, most_precise)
    if floor > max(_MAX_FLOOR, tolerance):
        if floor == math.inf:
            reason = "Neither optimizer moved the weights, so nothing was shown."
        else:
            reason = (
                f"The weights moved so little that rounding is {floor:.0%} of it, so this cannot "
                "tell whether the optimizers agree."
            )
        raise AssertionError(f"{reason} Raise the learning rate.")
    if len(rules) == 2 and tolerance <= trajectories.TOLERANCE:
        _check_rules(rules[0], rules[1], problem)
