"""An optimizer's arguments and state as the plain data that its pickle or its deep copy holds.

The keys are a stored format. The tensors are the live ones, so that a pickle keeps their identity
with the model's and with those of the framework's own `state`.
"""

import copy
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any, TypeVar, cast

from polyopt.errors import CheckpointError
from polyopt.model.precision import Precision
from polyopt.model.state import ParamState
from polyopt.runtime.backend import Backend
from polyopt.runtime.stepper import Stepper

FORMAT_VERSION = 1
Record = dict[str, Any]
T = TypeVar("T")


def _plain_state(state: ParamState) -> Record:
    return {
        "param": state.param,
        "name": state.name,
        "transposed": state.transposed,
        "started": state.started,
        "step": state.step,
        "arrays": dict(state.arrays),
        "scalars": dict(state.scalars),
        "master": state.master,
        "counters": dict(state.counters),
        "precision": asdict(state.precision),
        "stream": state.stream,
    }


def _state(record: Record) -> ParamState:
    fields: Record = record | {"precision": Precision(**record["precision"])}
    return ParamState(**fields)


def pickle_run(stepper: Stepper, states: Iterable[ParamState]) -> Record:
    """Return an optimizer's arguments and its parameters' state as plain data.

    Hold the stepper's lock, and put the result under "polyopt" in what `__getstate__` returns.
    """
    stepper.synchronize()
    return {
        "format": FORMAT_VERSION,
        "engine": stepper.engine_choice.engine,
        "threads": stepper.engine_choice.threads,
        "max_grad_norm": stepper.max_grad_norm,
        "master_weights": stepper.master_weights,
        "precision": asdict(stepper.precision),
        "has_own_precision": stepper.has_own_precision,
        "chooses_rounding": stepper.chooses_rounding,
        "keeps_nearest": stepper._keeps_nearest,
        "state_follows_param": stepper.state_follows_param,
        "float32_scalars": stepper.float32_scalars,
        "evaluating": stepper.evaluating,
        "engines": stepper.engines,
        "grad_norm": stepper.last_norm.value,
        "track_update_norm": stepper.track_update_norm,
        "parameters": [_plain_state(state) for state in states],
    }


def unpickle_run(run: Record, backend: Backend) -> tuple[Stepper, list[ParamState]]:
    """Return a new stepper and the parameters' state, from what `pickle_run` returned."""
    if run["format"] > FORMAT_VERSION:
        raise CheckpointError(
            f"The pickled optimizer has format version {run['format']}, but this polyopt reads "
            f"versions up to {FORMAT_VERSION}. Upgrade polyopt."
        )
    stepper = Stepper(
        backend,
        run["engine"],
        run["threads"],
        run["max_grad_norm"],
        Precision(**run["precision"]),
        master_weights=run["master_weights"],
        state_follows_param=run["state_follows_param"],
        float32_scalars=run["float32_scalars"],
    )
    stepper.has_own_precision = run.get("has_own_precision", False)
    stepper.chooses_rounding = run["chooses_rounding"]
    stepper._keeps_nearest = run["keeps_nearest"]
    stepper.evaluating = run["evaluating"]
    stepper.engines = run["engines"]
    stepper.last_norm.value = run["grad_norm"]
    stepper.track_update_norm = run.get("track_update_norm", False)
    return stepper, [_state(record) for record in run["parameters"]]


def deep_copy_optimizer(optimizer: T, stepper: Stepper, memo: dict[int, Any]) -> T:
    """Do the work of `__deepcopy__`, with no step of another thread between two tensors."""
    original: Any = optimizer
    cls: Any = type(original)
    twin = memo[id(original)] = cls.__new__(cls)
    with stepper.lock:
        twin.__setstate__(copy.deepcopy(original.__getstate__(), memo))
    return cast(T, twin)
