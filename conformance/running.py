"""Runs a rule on one backend, in that backend's process."""

import importlib

import numpy as np

import polyopt
from conformance.problem import keyed, parameters, record, stacked
from polyopt.adapter.driver import ArrayDriver, driver_for
from polyopt.model.namespace import restrict
from polyopt.model.shared_state import with_shared
from polyopt.rule import with_options
from polyopt.runtime.arrays import backend_for
from polyopt.testing.trajectories import from_rule


class _LibraryDriver(ArrayDriver):
    """A library of mutable arrays other than NumPy."""

    def __init__(self, library, device):
        super().__init__(device)
        self._library = importlib.import_module(library)
        if library == "cupy":
            self._library.cuda.Device(int(device.partition(":")[2] or 0)).use()
        self.backend = backend_for(self._library.zeros(1))

    def parameter(self, name, array):
        return self._library.asarray(np.array(array))

    def own(self, params, rule, **options):
        return polyopt.Optimizer(params, rule, **options)

    def step(self, optimizer, params, grads):
        optimizer.step([self.parameter("", each) for each in grads])

    def states(self, optimizer, params):
        read = self.backend.read
        return [
            {key: np.array(x) if isinstance(x, float) else read(x) for key, x in state.items()}
            for state in optimizer.state
        ]


_LIBRARIES = {"strict": "array_api_strict", "cupy": "cupy"}


def _driver(backend, device):
    if backend in _LIBRARIES:
        return _LibraryDriver(_LIBRARIES[backend], device)
    if backend == "mindspore":
        importlib.import_module("conformance.natives.mindspore")  # It limits MindSpore's threads.
    return driver_for(backend, device)


def _changes(rule, problem, norms, step):
    return {"lr": rule.lr * problem.factor(step)} | ({"global_norm": norms[step]} if norms else {})


def run_rule(rule, problem, norms, steps, target, device="cpu"):
    """Record the first `steps` of a problem. Return None for a graph where there are none."""
    if target.engine == "pure":
        return _run_on_jax(rule, problem, norms, steps, target.dtype, device)
    driver, problem = _driver(target.backend, device), problem.but(steps=steps)
    params = parameters(driver, problem, target.dtype)
    engine = "auto" if target.engine == "graph" else target.engine
    optimizer = from_rule(rule, engine=engine)(driver, params)
    stepper = driver.in_graph(optimizer) if target.engine == "graph" else optimizer
    if stepper is None:
        return None

    def step(number, grads):
        optimizer.set(**_changes(rule, problem, norms, number))
        driver.step(stepper, params, grads)

    states = lambda: driver.states(optimizer, params)  # noqa: E731
    return record(driver, problem, target.dtype, params, step, states)


def call_purely(rule, xp, convert, weights, steps, restarts=False):
    """Yield the weights and states after each step, which is changed options and gradients."""
    start = weights = list(map(convert, weights))
    states = None
    for number, (changes, grads) in enumerate(steps, 1):
        now = with_options(rule, changes)
        states = states or [now.init(xp, each) for each in weights]
        weights, grads = start if restarts else weights, list(map(convert, grads))
        before = with_shared(now, xp, weights, grads, states, number)
        inputs = zip(weights, grads, map(dict, before), strict=True)
        weights, states = zip(*(now.update(xp, *each, number) for each in inputs), strict=True)
        states = [old | new for old, new in zip(before, states, strict=True)]
        yield weights, states


def _run_on_jax(rule, problem, norms, steps, dtype, device):
    import jax

    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_disable_most_optimizations", True)  # Each operation is compiled alone.
    place = jax.devices(device.partition(":")[0])[int(device.partition(":")[2] or 0)]
    gradients = problem.gradients(dtype)[:steps]
    run = call_purely(
        rule,
        restrict(jax.numpy),
        lambda array: jax.device_put(array, place),
        problem.weights(dtype),
        [(_changes(rule, problem, norms, at), each) for at, each in enumerate(gradients)],
        problem.restarts,
    )
    return stacked(keyed(*each) for each in run)
