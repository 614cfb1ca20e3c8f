"""Whether a rule keeps the contract, on every engine and in every framework."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import array_api_strict
import numpy as np

from polyopt.adapter.driver import driver_names
from polyopt.compiler.graph import print_update
from polyopt.compiler.ir import LINEAR_ALGEBRA, NotFusableError
from polyopt.compiler.python import UNPRINTABLE
from polyopt.compiler.step import Update
from polyopt.compiler.trace import trace
from polyopt.frameworks.catalogue import WITHOUT_FILES
from polyopt.model.arrays import Shape, Spec
from polyopt.model.layout import first_shared, first_state, state_layout
from polyopt.model.namespace import restrict
from polyopt.model.shared_state import with_shared
from polyopt.rule import Rule, from_record, to_record
from polyopt.runtime.optimizer import Optimizer
from polyopt.testing import trajectories
from polyopt.testing.trajectories import AfterStep, Problem, from_rule, run_trajectory
from polyopt.testing.worker import Worker

_STRICT = restrict(array_api_strict)
_ARRAY = type(array_api_strict.asarray(0.0))


@contextlib.contextmanager
def _checking(rule: Rule, what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        detail = error if isinstance(error, AssertionError) else f"{type(error).__name__}: {error}"
        raise AssertionError(f"{rule.name} fails the check of {what}: {detail}") from error


def _values(arrays: dict[str, Any]) -> dict[str, bytes]:
    return {key: np.from_dlpack(x).tobytes() for key, x in arrays.items() if type(x) is _ARRAY}


def _check_result(what: str, old: Any, new: Any) -> str | None:
    """Say what is wrong with a value that an update returned, if anything is."""
    if type(old) is not _ARRAY:
        if type(new) in (int, float):
            return None
        return f"{what} began as a Python number, and is no longer one"
    if type(new) is not _ARRAY:
        kind = f"{type(new).__module__}.{type(new).__name__}"
        return f"{what} comes back as a {kind}. Compute with xp alone"
    if (new.dtype, new.shape) != (old.dtype, old.shape):
        found, wanted = (f"{each.dtype} of shape {each.shape}" for each in (new, old))
        return f"{what} comes back as {found}, not {wanted}"
    return None


def _check_purity(rule: Rule, problem: Problem) -> None:
    """Call the rule as written, on arrays that have nothing but the standard's operations."""
    params = [array_api_strict.asarray(each) for each in problem.weights()]
    states = [dict(rule.init(_STRICT, param)) for param in params]
    states = [each | first_shared(rule) for each in states]
    for step, grads in enumerate(problem.gradients(), 1):
        given = list(map(array_api_strict.asarray, grads))
        states = with_shared(rule, _STRICT, params, given, states, step)
        for at, grad in enumerate(given):
            place = f"at step {step}, in tensor {at} of shape {grad.shape}"
            old = {"the parameter": params[at]} | {f"state {k!r}": x for k, x in states[at].items()}
            before = _values(old | {"the gradient": grad})
            try:
                if step > 1:
                    evaluated = rule.to_eval(_STRICT, params[at], dict(states[at]))
                    rule.to_train(_STRICT, evaluated, dict(states[at]))
                shared = {key: states[at][key] for key in first_shared(rule)}
                params[at], state = rule.update(_STRICT, params[at], grad, dict(states[at]), step)
                states[at] = state | shared
            except Exception as error:
                raise AssertionError(
                    f"{place}, it raises {error!r} on arrays that follow the standard strictly. "
                    "Compute with xp alone, not with NumPy or a framework."
                ) from error
            new = {"the parameter": params[at]} | {f"state {k!r}": x for k, x in states[at].items()}
            after = _values(old | {"the gradient": grad})
            faults = [
                f"it changes {what} in place" for what in before if before[what] != after[what]
            ]
            faults += [_check_result(what, x, new.get(what)) or "" for what, x in old.items()]
            if fault := next(filter(None, faults), None):
                raise AssertionError(f"{place}, {fault}.")


def _assert_agree(
    found: Sequence[AfterStep], expected: Sequence[AfterStep], problem: Problem, tolerance: float
) -> None:
    if difference := trajectories.first_difference(found, expected, problem, tolerance):
        raise AssertionError(f"they first differ {difference}.")


def _check_evaluation(rule: Rule, problem: Problem, engine: Any, tolerance: float) -> None:
    """Check after every step that `eval` and then `train` restores the weights."""
    params, start = problem.weights(), problem.weights()
    optimizer = Optimizer(params, rule, engine=engine, rounding="nearest")
    for step, grads in enumerate(problem.gradients(), 1):
        optimizer.step(grads)
        before = [each.copy() for each in params]
        optimizer.eval()
        optimizer.train()
        for at, (now, then) in enumerate(zip(params, before, strict=True)):
            allowed = tolerance * trajectories.distance([then], start[at : at + 1])
            if not trajectories.distance([now], [then]) <= allowed + trajectories.rounding(then, 8):
                raise AssertionError(
                    f"after step {step}, tensor {at} of shape {now.shape} is not what it was. "
                    "to_train must undo to_eval."
                )


def _uses(ops: Collection[str], rule: Rule, spec: Spec) -> bool:
    scalars = first_state(rule, _STRICT, array_api_strict.ones(spec.shape))[1]
    with contextlib.suppress(NotFusableError):
        update = Update(rule, 1, scalars)
        return trace(update, spec, spec.dtype, state_layout(rule, spec).arrays).program.uses(ops)
    return False


def _check_framework(
    worker: Worker,
    name: str,
    rule: Rule,
    problem: Problem,
    fused: list[AfterStep],
    fused_tolerance: float,
    tolerance: float,
    graph: bool,
) -> None:
    def trajectory(engine: str = "auto", **options: Any) -> list[AfterStep]:
        return worker.call(run_trajectory, name, from_rule(rule, engine=engine), problem, **options)

    if name in WITHOUT_FILES:  # It has one way to step, and no file to resume from.
        with _checking(rule, f"{name}'s compiled step against the fused engine"):
            _assert_agree(trajectory(), fused, problem, tolerance)
        return
    with _checking(rule, f"{name}'s fused engine against NumPy's"):
        uninterrupted = trajectory("fused")
        _assert_agree(uninterrupted, fused, problem, fused_tolerance)
    for engine in ("eager", "foreach"):
        with _checking(rule, f"{name}'s {engine} engine against the fused one"):
            _assert_agree(trajectory(engine), fused, problem, tolerance)
    with _checking(rule, f"a run saved and resumed in {name} against an uninterrupted one"):
        _assert_agree(trajectory("fused", resume_at=problem.steps // 2), uninterrupted, problem, 0)
    with _checking(rule, f"{name}'s graph mode against the fused engine"):
        if graph and (compiled := trajectory(graph=True)):
            _assert_agree(compiled, fused, problem, tolerance)


def check_rule(
    rule: Rule,
    *,
    steps: int = 20,
    shapes: Sequence[Shape] | None = None,
    frameworks: Collection[str] | None = None,
    graph: bool = True,
    tolerance: float = trajectories.TOLERANCE,
) -> None:
    """Check that a rule of your own is sound, on every engine and in every framework.

    The rule must leave its inputs as they are, keep to the array API, return the same dtypes and
    shapes, and fuse. It must be rebuilt from its options as a file records them, and get its
    weights back from `eval` and then `train`. It must give one result on all engines, in each
    framework, across a save and a load, and in a compiled graph. Each framework runs in a process
    of its own, which takes some seconds to start.

    Args:
        rule: An instance of the rule, with the options to check.
        steps: How many steps to take, at least 2.
        shapes: The parameters' shapes. By default, a few small ones that the rule accepts. A rule
            with `eigh`, `qr` or `svd` is compared in float64, and these must give it distinct
            eigenvalues or singular values.
        frameworks: The names of the frameworks to check in. By default, all that are installed,
            except for "optax".
        graph: Whether to check graph mode too, which fails for a rule that uses `if` or `math` on
            the step or the learning rate. It is skipped for a rule with shared state, or with
            linear algebra other than matrix products.
        tolerance: How far two runs may differ, as a fraction of the distance moved.

    Raises:
        AssertionError: A check fails. The message names the first step, tensor and state entry.
        TypeError: `rule` is not an instance of a rule, `steps` is below 2, or `shapes` is empty.

    Examples:
        >>> import polyopt.testing
        >>> polyopt.testing.check_rule(polyopt.Lion(lr=0.01), frameworks=[])
    """
    if not isinstance(rule, Rule) or steps < 2 or (shapes is not None and not shapes):
        raise TypeError(
            "check_rule takes a rule such as MyRule(lr=0.01), 2 steps or more, and some shapes."
        )
    problem = Problem(shapes or trajectories.shapes_for(rule), steps)
    specs = [Spec(tuple(shape), "float32") for shape in problem.shapes]
    if decomposes := trajectories.decomposes(rule):
        problem = problem._replace(dtype="float64")
    with _checking(rule, "array API purity"), np.errstate(all="ignore"):
        for dtype in ("float32", "float64"):
            _check_purity(rule, problem._replace(dtype=dtype))
    with _checking(rule, "its options as a file records them"):
        if from_record(to_record(rule), [type(rule)]) != rule:
            raise AssertionError("the rule that is rebuilt from them is another.")
    with _checking(rule, "the fused engine against the eager one"):
        fused = run_trajectory("numpy", from_rule(rule, engine="fused"), problem)
        _assert_agree(
            fused,
            run_trajectory("numpy", from_rule(rule, engine="eager"), problem),
            problem,
            tolerance,
        )
    for engine in ("eager", "fused"):
        with _checking(rule, f"eval() and train() on the {engine} engine"):
            _check_evaluation(rule, problem, engine, tolerance)
    unprintable = any(_uses(UNPRINTABLE, rule, spec) for spec in specs)
    graph = graph and not (unprintable or decomposes or rule.init_shared())
    with _checking(rule, "graph mode"):
        for spec in specs if graph else ():
            layout = state_layout(rule, spec)
            print_update(
                rule, spec, layout.arrays | dict.fromkeys(layout.scalars, Spec((), "float32"))
            )
    # Matrix products are each framework's own.
    inexact = decomposes or any(_uses(LINEAR_ALGEBRA, rule, spec) for spec in specs)
    fused_tolerance = tolerance if inexact else 0
    if frameworks is None:
        frameworks = [name for name in driver_names() if name not in WITHOUT_FILES]
    for name in frameworks:
        with Worker(name) as worker:
            _check_framework(worker, name, rule, problem, fused, fused_tolerance, tolerance, graph)
