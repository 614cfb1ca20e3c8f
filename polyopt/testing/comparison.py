"""Run two native classes on the same gradients, and find why they diverge."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from polyopt.adapter.driver import NoKernelError
from polyopt.conversion.inspection import class_for, constructor_of
from polyopt.diff.replay import with_float32_defaults
from polyopt.errors import CheckpointError, listing
from polyopt.frameworks.catalogue import COMPARABLE, bugs_of, cause, related
from polyopt.frameworks.constructor import Constructor
from polyopt.model.dialect import NativeClass, Values
from polyopt.rule import Rule, differences, options_of, with_options
from polyopt.testing import trajectories
from polyopt.testing.trajectories import (
    AfterStep,
    Problem,
    from_constructor,
    from_rule,
    run_trajectory,
)
from polyopt.testing.worker import Worker

_FLOORS = 4  # Two correct runs may be this many rounding floors apart.
_LEAST_DRIFT = 1e-6  # Less than this is no difference, even where float32 happens to be exact.
_MAX_FLOOR = 0.01  # A floor above this could hide a difference.
_FALLBACKS = {"lr": 1e-3, "momentum": 0.9}  # for arguments that have no default in either class


class _Configured(NamedTuple):
    """A class, the arguments that it was given, and the rule that it then follows."""

    native: NativeClass
    given: Values
    rule: Rule

    def constructor(self, drop_in: bool = False) -> Constructor:
        return Constructor(self.native.drop_in if drop_in else self.native.path, [{}], self.given)


def _translated(native: NativeClass, other: NativeClass, settings: Mapping[str, Any]) -> Values:
    """Return the settings that a class has, whichever of the two classes names them."""
    own, by_option = native.dialect.arguments, {}
    for name, value in settings.items():
        option = own.get(name) or other.dialect.arguments.get(name) or name
        by_option[option] = value
        if isinstance(value, tuple | list):
            by_option |= {f"{option}.{at}": each for at, each in enumerate(value)}
    given = {name: by_option[option] for name, option in own.items() if option in by_option}
    for name, option in own.items():
        parts = {key: x for key, x in by_option.items() if key.startswith(f"{option}.")}
        if parts and name not in given:
            usual = enumerate(native.defaults[name])
            given[name] = tuple(parts.get(f"{option}.{at}", each) for at, each in usual)
    return given


def _configure(
    natives: Sequence[NativeClass], both: Mapping[str, Any], each: Sequence[Mapping[str, Any]]
) -> list[_Configured]:
    names = {x for native in natives for pair in native.dialect.arguments.items() for x in pair}
    for native in natives:
        native.check_supported(both)
        names |= native.dialect.unsupported.keys()
    if unknown := both.keys() - names - {name.partition(".")[0] for name in names}:
        raise CheckpointError(
            f"Neither class has an argument {listing(sorted(unknown))}. {natives[0]} has "
            f"{listing(natives[0].dialect.arguments, 12)}."
        )
    sides = []
    for native, other, own, theirs in zip(natives, natives[::-1], each, each[::-1], strict=True):
        given = _translated(native, other, both) | native.known(own)
        borrowed = _translated(native, other, other.defaults | other.known(theirs))
        for name in native.dialect.arguments.keys() - native.defaults.keys() - given.keys():
            given[name] = borrowed.get(name) or _FALLBACKS[native.dialect.arguments[name]]
        if (native.defaults | given).get("relative_step"):  # It then takes no learning rate.
            given.pop(native.rate_argument, None)
        sides.append(_Configured(native, given, native.rule(given)))
    return sides


def _in_float32(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_in_float32, value))
    return float(np.float32(value)) if type(value) is float and abs(value) < 1e38 else value


def _floor(
    rule: Rule, problem: Problem, exact: list[AfterStep], drift: Callable[..., float]
) -> float:
    """Return the drift that comes from float32 alone, in the arrays and in the options."""
    options = {name: _in_float32(value) for name, value in options_of(rule).items()}
    try:
        rounded = with_options(rule, options)
    except ValueError:  # A beta was rounded up to 1.
        rounded = rule
    return max(
        drift(run_trajectory("numpy", from_rule(each), problem), exact) for each in (rule, rounded)
    )


def _causes(
    sides: Sequence[_Configured], effect: Callable[[int, Rule], float]
) -> list[dict[str, Any]]:
    """Return the options for which the other class's value changes either float64 run."""
    first, second = sides
    found = differences(first.rule, second.rule)
    if first.rule.lr != second.rule.lr:
        found["lr"] = (first.rule.lr, second.rule.lr)
    causes = []
    for option, values in found.items():
        effects = []
        for at, side in enumerate(sides):
            try:
                effects.append(effect(at, with_options(side.rule, {option: values[1 - at]})))
            except ValueError:  # This option cannot change alone.
                continue
        arguments = [
            [
                name
                for name, x in side.native.dialect.arguments.items()
                if x.partition(".")[0] == option
            ]
            for side in sides
        ]
        by_default = all(
            names and side.given.keys().isdisjoint(names)
            for names, side in zip(arguments, sides, strict=True)
        )
        labels = [str(first.native), str(second.native)]
        if first.native == second.native:
            labels = ["the first", "the second"]
        if not max(effects, default=0) <= _LEAST_DRIFT:
            message = cause(option, dict(zip(labels, values, strict=True)), by_default)
            causes.append(
                {"option": option, "values": values, "cause": message, "effect": max(effects)}
            )
    return sorted(causes, key=lambda each: -each["effect"])


def _run(worker: Worker, side: _Configured, problem: Problem) -> tuple[list[AfterStep], bool]:
    """Return a class's trajectory, and whether its own kernel took it."""
    framework = side.native.framework
    try:
        if side.native.dialect.library and side.native.dialect.avoided:
            raise NoKernelError
        return worker.call(
            run_trajectory, framework, from_constructor(side.constructor()), problem
        ), True
    except NoKernelError:
        stand_in = from_rule(side.rule)
        if side.native.dialect.has_drop_in:
            stand_in = from_constructor(side.constructor(drop_in=True))
        return worker.call(run_trajectory, framework, stand_in, problem), False
    except (TypeError, ValueError, AssertionError) as error:
        raise CheckpointError(
            f"{side.native} does not take these arguments ({str(error)[:300]!r})."
        ) from None


def compare(
    natives: Sequence[NativeClass],
    both: Mapping[str, Any],
    each: Sequence[Mapping[str, Any]],
    steps: int,
    workers: Sequence[Worker],
) -> dict[str, Any]:
    """Return what `polyopt compare --json` prints.

    `both` holds settings for the two classes, and `each` those for one alone.
    """
    first, second = sides = _configure(natives, both, each)
    fixed_lr = any(getattr(side.rule, "relative_step", False) for side in sides)
    problem = Problem(
        trajectories.shapes_for(first.rule, second.rule),
        steps,
        schedule=None if fixed_lr else trajectories.lr_factor,
        with_state=False,
    )
    start = problem.weights()

    def drift(found: list[AfterStep], expected: list[AfterStep], step: int = -1) -> float:
        return trajectories.drift(found[step].weights, expected[step].weights, start)

    def exactly(rule: Rule) -> list[AfterStep]:
        build = from_rule(with_float32_defaults(rule))
        return run_trajectory("numpy", build, problem._replace(dtype="float64"))

    real, has_kernel = zip(
        *(_run(worker, side, problem) for worker, side in zip(workers, sides, strict=True)),
        strict=True,
    )
    ideal = [exactly(side.rule) for side in sides]
    floor = max(
        _floor(side.rule, problem, exact, drift) for side, exact in zip(sides, ideal, strict=True)
    )
    limit, total = max(_FLOORS * floor, _LEAST_DRIFT), drift(real[1], real[0])
    formula_drifts = [
        drift(trajectory, exact) for trajectory, exact in zip(real, ideal, strict=True)
    ]
    faulty = [
        str(side.native)
        for side, formula_drift in zip(sides, formula_drifts, strict=True)
        if not formula_drift <= max(limit, trajectories.TOLERANCE)
    ]

    causes = []
    if related(*natives):
        causes = _causes(sides, lambda at, rule: drift(exactly(rule), ideal[at]))
    if not all(has_kernel):
        verdict = "no native kernel"
    elif not related(*natives):
        verdict = "unrelated algorithm"
    elif faulty and not total <= limit:
        verdict = "native bug"
    elif floor > _MAX_FLOOR and not causes:
        verdict = "inconclusive"
    elif not causes and total <= max(limit, trajectories.TOLERANCE):
        verdict = "equivalent"
    else:
        verdict = "different"

    framework, lazy = second.native.framework, first.native.dialect.lazy
    can_match = second.native.dialect.from_rule(first.rule) is not None
    native = second.native if can_match else class_for(first.rule, framework, lazy)
    unusable = native == second.native and (str(native) in faulty or not has_kernel[1])
    remedy = constructor_of(first.rule, framework, lazy, None if unusable else native)
    fixed = workers[1].call(run_trajectory, framework, from_constructor(remedy), problem)
    return {
        "verdict": verdict,
        "scope": "Arguments that were not set are each class's defaults. Not checked: any "
        "schedule, clipping or model of yours.",
        "steps": steps,
        "drift": total,
        "floor": floor,
        "sides": [
            {
                "optimizer": str(side.native),
                "arguments": side.native.defaults | side.given,
                "has_kernel": kernel,
                "drift_from_its_formula": formula_drift,
            }
            for side, kernel, formula_drift in zip(sides, has_kernel, formula_drifts, strict=True)
        ],
        "causes": causes,
        "bugs": {str(each): bugs_of(each) for each in natives if str(each) in faulty},
        "constructor": COMPARABLE[framework].example_call(remedy),
        "drift_with_constructor": drift(fixed, real[0]),
        "curves": {
            "as given": [drift(real[1], real[0], step) for step in range(steps)],
            "with the constructor": [drift(fixed, real[0], step) for step in range(steps)],
        },
    }
