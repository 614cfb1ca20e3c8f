"""Load a run's files into the real optimizer, and step it. This runs in a framework's process."""

import importlib.util
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from polyopt.adapter.driver import NoKernelError, driver_for
from polyopt.adapter.state import install_state
from polyopt.checkpoint.checkpoint import Checkpoint
from polyopt.checkpoint.weights import Weight
from polyopt.conversion.assembly import provenance_of
from polyopt.conversion.load import open_run
from polyopt.frameworks.catalogue import FRAMEWORKS
from polyopt.frameworks.files import write
from polyopt.frameworks.group_schedules import update_schedule
from polyopt.frameworks.load_options import LoadOptions
from polyopt.frameworks.run import OptimizerState
from polyopt.model.arrays import NumpyArray, Shape
from polyopt.model.groups import ParamGroup
from polyopt.model.precision import FULL_PRECISION
from polyopt.model.state import ParamState
from polyopt.rule import Rule, from_record, with_options
from polyopt.rules import BUILT_IN
from polyopt.runtime.arrays import ArrayBackend
from polyopt.runtime.stepper import Stepper
from polyopt.testing.derivations import Derivation

# Each step's gradient is one array times one of these, so that signs and sizes change.
FACTORS = (1.0, 0.6, -0.8, 1.5, 0.9, -0.3, 1.2, 0.7, -1.1, 0.8)


class RandomGradient(NamedTuple):
    seed: int
    shape: Shape
    scale: float

    def make(self) -> NumpyArray:
        values = np.random.default_rng(self.seed).standard_normal(self.shape, np.float32)
        return np.asarray(values * np.float32(self.scale))


def _with_nonzero_lr(rule: Rule, base_lr: float) -> Rule:
    """Use the base learning rate where a schedule has reached zero, which would hide any fault."""
    return rule if rule.lr else with_options(rule, {"lr": base_lr})


def _gradients(
    bases: Sequence[NumpyArray], like: Sequence[NumpyArray]
) -> Iterator[list[NumpyArray]]:
    for factor in FACTORS:
        yield [
            np.asarray(x * np.float32(factor)).astype(y.dtype)
            for x, y in zip(bases, like, strict=True)
        ]


def _in_framework(saved: OptimizerState, bases: Mapping[str, NumpyArray]) -> dict[str, NumpyArray]:
    """Load the state into the real optimizer, and step it unless `bases` is empty."""
    driver, states = driver_for(saved.framework), saved.param_states
    params = {x.name: driver.parameter(x.param.generated or x.name, x.param.array) for x in states}
    optimizer = driver.build(FRAMEWORKS[saved.framework].constructor(saved), params)
    driver.load(optimizer, saved.tree)
    if not bases:
        return {}
    states = [each for each in states if each.name in bases]  # Integers are not stepped.
    params = {each.name: params[each.name] for each in states}
    if saved.evaluating:
        optimizer.train()
    for grads in _gradients([bases[x.name] for x in states], [x.param.array for x in states]):
        driver.step(optimizer, list(params.values()), grads)
    return {key: driver.backend.read(param) for key, param in params.items()}


def _on_arrays(checkpoint: Checkpoint, bases: Mapping[str, NumpyArray]) -> dict[str, NumpyArray]:
    """Step with NumPy. The gradients and the results are named and laid out as in the files."""
    names = [name for group in checkpoint.groups for name in group.parameters]
    states = {name: ParamState(np.array(checkpoint.weights[name]), name) for name in names}
    files = provenance_of(checkpoint).weights
    stored = {x: files.get(x) or Weight([x], [x], checkpoint.weights[x]) for x in names}

    def transposed(name: str, array: NumpyArray, like: NumpyArray) -> NumpyArray:
        return (array.T if stored[name].transposed else array).reshape(like.shape)

    first_grads = [
        transposed(name, bases[stored[name].keys[0]], states[name].param) for name in names
    ]
    stepper = Stepper(ArrayBackend(np.empty(0)))
    stepper.master_weights = any(each.master is not None for each in checkpoint.state.values())
    groups, classes = [], (*provenance_of(checkpoint).options.get("rules", ()), *BUILT_IN)
    for group in checkpoint.groups:
        rule = _with_nonzero_lr(from_record(group.rule, classes), group.base_lr)
        groups.append(ParamGroup(rule, [states[name] for name in group.parameters]))
        for state in groups[-1].parameters:
            install_state(stepper, state, rule, checkpoint.state.get(state.name))
    stepper.evaluating = checkpoint.evaluating
    stepper.switch(groups, evaluating=False)
    for grads in _gradients(first_grads, [state.param for state in states.values()]):
        given = dict(zip(names, grads, strict=True))
        stepper.step([(each, [given[state.name] for state in each.parameters]) for each in groups])
    return {x.keys[0]: transposed(name, states[name].param, x.array) for name, x in stored.items()}


def _check_available(saved: OptimizerState) -> None:
    """Raise for another package's class, unless it is installed and its groups describe it."""
    if saved.native and saved.native.dialect.library:
        whole = all(group.dialect is saved.native.dialect for group in saved.groups)
        if (
            saved.native.dialect.quantizes
            or saved.native.dialect.avoided
            or not (whole and importlib.util.find_spec(saved.native.path.partition(".")[0]))
        ):
            raise NoKernelError


def resume_and_step(
    paths: Sequence[str],
    options: LoadOptions,
    derivations: Mapping[str, Derivation],
    gradients: Mapping[str, RandomGradient],
    drop_in: bool,
    on_arrays: bool,
    result: Path,
) -> dict[str, Any]:
    """Write the weights after some steps to `result`, and say what took the steps.

    With `on_arrays` the real optimizer only loads the state, and NumPy steps it.
    """
    checkpoint = open_run(paths, options)
    bases = {
        key: derivation.apply([gradients[name].make() for name in derivation.names])
        for key, derivation in derivations.items()
    }
    saved = checkpoint.provenance.optimizer if checkpoint.provenance else None
    weights, ran, missing = dict[str, NumpyArray](), list[str](), None
    for each in saved.optimizers if saved else ():
        each.drop_in, constructor_of = drop_in, FRAMEWORKS[each.framework].constructor
        for group in each.groups:
            if schedule := update_schedule(group.schedule, checkpoint.training):
                lr = group.base_lr * schedule(each.position or 0)
                group.rule = with_options(group.rule, {"lr": lr})
            group.rule = _with_nonzero_lr(group.rule, group.base_lr)
            group.clipping = None
        for state in each.param_states:  # Random rounding would hide a fault, so state is upcast.
            state.precision = FULL_PRECISION
        try:
            _check_available(each)
            weights |= _in_framework(each, {} if on_arrays else bases)
        except NoKernelError:
            missing = each.native.path if each.native else each.name
            each.drop_in = True
            if not (each.native and each.native.dialect.has_drop_in):
                ran = []
                break
            weights |= _in_framework(each, {} if on_arrays else bases)
        ran.append(constructor_of(each).constructor)
    if on_arrays or not ran:
        weights, ran = _on_arrays(checkpoint, bases), ran or ["polyopt.Optimizer"]
    write("safetensors", result, weights)
    return {"ran": " and ".join(ran), "no_kernel": missing}
