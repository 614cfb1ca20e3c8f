"""Step every rule on each engine of a device, compare with the CPU, and time the native class."""

import inspect
import pkgutil
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from typing import Any, NamedTuple

import numpy as np

from polyopt.adapter.driver import Driver, driver_for, driver_names
from polyopt.errors import CheckpointError, FallbackWarning, listing
from polyopt.frameworks.catalogue import FRAMEWORKS
from polyopt.model.arrays import NumpyArray, numpy_dtype
from polyopt.model.dialect import NativeClass, native_for
from polyopt.rule import Array, Rule
from polyopt.rules import BUILT_IN, SGD, AdamW
from polyopt.runtime.backend import HOST
from polyopt.runtime.executors.fused import NEEDS_CUPY, no_engine_for
from polyopt.runtime.optimizer import Optimizer
from polyopt.testing.trajectories import FULL_RANK_SHAPES, Problem, decomposes, drift, shapes_for

ENGINES = ("auto", "fused", "triton", "foreach")
_KERNELS = ("fused", "triton")
_PACKAGES = ("polyopt", "triton", "triton-ascend", "cupy-cuda12x", "cupy-cuda13x", "torch-npu")
_SHAPES = ((65, 128), (9, 9), (2051,))  # whole and partial tiles
_ROUNDS, _STEPS_A_ROUND = 3, 10

Build = Callable[[list[Array]], Any]


class Trial(NamedTuple):
    """A rule, and how its weights and state are stored."""

    name: str
    rule: Rule
    dtype: str = "float32"
    options: dict[str, Any] = {}  # noqa: RUF012

    @property
    def tolerance(self) -> float:
        """Of the distance moved. Half precision and eigenvectors magnify a last digit."""
        return 2e-2 if self.dtype != "float32" or decomposes(self.rule) else 1e-4


def _trials() -> list[Trial]:
    rules = [SGD(momentum=0.9) if cls is SGD else cls() for cls in BUILT_IN]
    int8 = {"state_dtype": "int8", "rounding": "stochastic"}
    return [
        *(Trial(rule.name, rule) for rule in rules),
        Trial("AdamW, clipped", AdamW(eps=1e-3), options={"max_grad_norm": 1.0}),
        Trial("AdamW, master weights", AdamW(lr=0.05), "bfloat16", {"master_weights": True}),
        Trial("AdamW, bfloat16", AdamW(lr=0.05), "bfloat16", {"rounding": "stochastic"}),
        Trial("AdamW, bfloat16 and int8", AdamW(lr=0.05), "bfloat16", int8),
    ]


def _problem(trial: Trial) -> Problem:
    ranks = {len(shape) for shape in shapes_for(trial.rule)}
    shapes = [shape for shape in _SHAPES if len(shape) in ranks]
    return Problem(FULL_RANK_SHAPES if decomposes(trial.rule) else shapes, 3, trial.dtype)


def _parameters(driver: Driver, values: Sequence[NumpyArray]) -> list[Array]:
    return [driver.parameter(f"tensor{at}", value) for at, value in enumerate(values)]


def _own(driver: Driver, trial: Trial, engine: str) -> Build:
    return partial(driver.own, rule=trial.rule, engine=engine, **trial.options)


def _native(driver: Driver, framework: str, trial: Trial) -> Build | None:
    """Return the native class with the same update, fused if it can be."""
    dialect = native_for(FRAMEWORKS[framework].dialects, trial.rule)
    if dialect is None or trial.options:
        return None
    cls = pkgutil.resolve_name(NativeClass(framework, dialect).path)
    arguments, accepted = dialect.from_rule(trial.rule) or {}, inspect.signature(cls).parameters
    if "fused" in accepted:  # torch's groups hold some values that its constructors do not take.
        arguments = {key: x for key, x in arguments.items() if key in accepted} | {"fused": True}
    return lambda params: driver.construct(cls, [{"params": params}], arguments)


def _weights(driver: Driver, build: Build, problem: Problem) -> tuple[list[NumpyArray], str]:
    """Return the last weights, and the engines that took the last step."""
    params = _parameters(driver, problem.weights())
    optimizer = build(params)
    for grads in problem.gradients():
        driver.step(optimizer, params, grads)
    return list(map(driver.backend.read, params)), ", ".join(optimizer.engines)


def _on_the_cpu(trial: Trial, problem: Problem) -> list[NumpyArray]:
    """Return the last weights. NumPy's optimizer has no master weights, so it steps them itself."""
    options = dict(trial.options)
    dtype = numpy_dtype("float32" if options.pop("master_weights", False) else trial.dtype)
    params = [each.astype(dtype) for each in problem.weights()]
    optimizer = Optimizer(params, trial.rule, engine="fused", **options)
    for grads in problem.gradients():
        optimizer.step(grads)
    return [each.astype(numpy_dtype(trial.dtype)) for each in params]


def _milliseconds(driver: Driver, build: Build, values: Sequence[NumpyArray]) -> float:
    """Time steps that follow each other, so the slower of Python and the device sets the pace."""
    params, times = _parameters(driver, values), []
    step = driver.repeated_step(build(params), params, values)
    for _ in range(1 + _ROUNDS):
        start = time.perf_counter()
        for _ in range(_STEPS_A_ROUND):
            step()
        driver.backend.read(params[-1])  # This waits for the device.
        times.append((time.perf_counter() - start) / _STEPS_A_ROUND)
    return 1e3 * statistics.median(times[1:])


def _reason(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0]


def _row(driver: Driver, trial: Trial, engine: str, values: Sequence[NumpyArray]) -> dict[str, Any]:
    problem = _problem(trial)
    expected = _on_the_cpu(trial, problem)
    row: dict[str, Any] = {"rule": trial.name, "engine": engine, "agrees": False}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FallbackWarning)
        try:
            found, row["ran"] = _weights(driver, _own(driver, trial, engine), problem)
            row["drift"] = drift(found, expected, problem.weights())
            row["ms"] = (
                _milliseconds(driver, _own(driver, trial, engine), values) if values else None
            )
            row["agrees"] = row["drift"] <= trial.tolerance
        except Exception as error:  # Whatever a device raises belongs in the report.
            row["note"] = _reason(error)
    fallbacks = [str(each.message) for each in caught if each.category is FallbackWarning]
    if fallbacks:  # A kernel that fails its own trial leaves a right result, from another engine.
        row = {"note": fallbacks[0]} | row | {"agrees": row["agrees"] and engine not in _KERNELS}
    return row


def _why_unavailable(driver: Driver, engine: str) -> str | None:
    """Say if a package is missing or the engine is not for this device. Other errors are faults."""
    row = _row(driver, Trial("SGD", SGD()), engine, [])
    note = "" if "ran" in row else row["note"]
    signs = (NEEDS_CUPY, no_engine_for("")) if engine == "fused" else ("cannot be fused",)
    return note if any(each in note for each in signs) else None


def _versions(framework: str) -> dict[str, str]:
    found = {framework: str(pkgutil.resolve_name(f"{framework}:__version__"))}
    for package in _PACKAGES:
        try:
            found[package] = version(package)
        except PackageNotFoundError:
            continue
    return found


def _chosen(option: str, asked: Sequence[str], known: Sequence[str]) -> list[str]:
    for name in {each.lower() for each in asked} - {each.lower() for each in known}:
        raise CheckpointError(f"{option} takes {listing(known, 40)}, not {name!r}.")
    return [each for each in known if not asked or each.lower() in map(str.lower, asked)]


def check_device(
    framework: str | None,
    device: str | None,
    rules: Sequence[str],
    engines: Sequence[str],
    width: int,
) -> dict[str, Any]:
    """Return the report. The timed model has four transformer layers of this width, if any."""
    trials = _trials()
    rules = _chosen("--rule", rules, list(dict.fromkeys(trial.rule.name for trial in trials)))
    engines = _chosen("--engine", engines, ENGINES)
    installed = [each for each in FRAMEWORKS if each in driver_names()]
    framework = framework or (installed or list(FRAMEWORKS))[0]
    (framework,) = _chosen("--framework", [framework], list(FRAMEWORKS))
    try:
        driver = driver_for(framework, (device or "cpu").lower())
        if device is None:
            driver.choose_accelerator()
        probe = driver.parameter("probe", np.ones(1, np.float32))
        place = driver.backend.view(probe).device
        driver.backend.read(probe)
    except (AssertionError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise CheckpointError(f"{framework} cannot use {device!r}: {_reason(error)}") from None
    if device is None and place == HOST:
        raise CheckpointError(
            f"{framework} finds no accelerator. Install its build for yours, or name another "
            "--framework, or pass --device cpu."
        )

    layer = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width), (width,)]
    random = np.random.default_rng(0)
    model = [0.02 * random.standard_normal(x, np.float32) for x in layer * 4] if width else []
    absent = {x: why for x in engines if x in _KERNELS and (why := _why_unavailable(driver, x))}
    rows = []
    for trial in (each for each in trials if each.rule.name in rules):
        ranks = {len(shape) for shape in shapes_for(trial.rule)}
        values = [x.astype(numpy_dtype(trial.dtype), copy=False) for x in model if x.ndim in ranks]
        native_ms, failure = None, {}
        try:
            native = _native(driver, framework, trial)
            native_ms = _milliseconds(driver, native, values) if native and values else None
        except Exception as error:  # The native class may have no kernel on this device.
            failure = {"note": f"The native class failed: {_reason(error)}"}
        for engine in (each for each in engines if each not in absent):
            rows.append(failure | _row(driver, trial, engine, values) | {"native_ms": native_ms})
    agree = bool(rows) and all(row["agrees"] for row in rows)
    return {
        "verdict": "equivalent" if agree else "different",
        "device": f"{place} ({driver.device_name()})",
        "versions": _versions(framework),
        "elements": sum(each.size for each in model),
        "unavailable": absent,
        "rows": rows,
    }
