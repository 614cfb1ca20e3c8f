"""Try an engine's kernels on scratch tensors before "auto" trusts them with a model."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from polyopt.compiler.ir import NotFusableError
from polyopt.model.arrays import NumpyArray
from polyopt.model.groups import ParamGroup, Work
from polyopt.model.state import ParamState
from polyopt.rule import Array, Namespace, Rule, State
from polyopt.runtime.backend import Backend
from polyopt.runtime.executors.fused import NEEDS_CUPY, NEEDS_TRITON
from polyopt.runtime.state import start

Step = Callable[[Any, Work], None]  # on the engine of that name
_SHAPES = [(37, 131), (3, 5)]  # several tiles, whole packs and a remainder
_TOLERANCE = 1e-4  # Every element moves by about 1.
verdicts: dict[tuple[type, str, str], str | None] = {}


@dataclass(frozen=True, kw_only=True)
class _Trial(Rule):
    reduces: bool = False

    def init(self, xp: Namespace, param: Array) -> State:
        return {"squares": xp.ones_like(param)}

    def update(
        self, xp: Namespace, param: Array, grad: Array, state: State, step: int
    ) -> tuple[Array, State]:
        squares = 0.5 * state["squares"] + grad * grad
        if self.reduces:
            grad = grad * xp.mean(squares, axis=0, keepdims=True) / xp.max(squares)
        return param - self.lr * grad / xp.sqrt(squares), {"squares": squares}


def _outcome(backend: Backend, like: Array, step: Step, engine: str, reduces: bool) -> NumpyArray:
    random = np.random.default_rng(0)

    def tensors() -> list[Array]:
        return [backend.upload(1 + random.random(shape, np.float32), like) for shape in _SHAPES]

    rules = [_Trial(), _Trial(reduces=True)] if reduces else [_Trial()]
    groups: list[ParamGroup] = [
        ParamGroup(rule, [ParamState(each, "scratch") for each in tensors()]) for rule in rules
    ]
    work = [(group, tensors()) for group in groups]
    for group in groups:
        for state in group.parameters:
            start(backend, state, group.rule)
    step(engine, work)
    arrays = [x for each in groups for s in each.parameters for x in (s.param, *s.arrays.values())]
    return np.concatenate([backend.read(each).ravel() for each in arrays])


def distrust(backend: Backend, engine: str, device: str, like: Array, step: Step) -> str | None:
    """Return why an engine should not run on a device, if there is a reason. `like` is on it."""
    is_cuda, key = engine == "fused", (type(backend), engine, device)
    if importlib.util.find_spec("cupy" if is_cuda else "triton") is None:
        return NEEDS_CUPY if is_cuda else NEEDS_TRITON
    if key not in verdicts:
        # Each of Triton's kernels has a check of its own, so one that fails rules out no other.
        expected, reason = _outcome(backend, like, step, "foreach", is_cuda), None
        try:
            gap = np.abs(_outcome(backend, like, step, engine, is_cuda) - expected).max()
            if not gap <= _TOLERANCE:
                reason = f"a trial step on {device} differed from the framework's by {gap:.2g}"
        except (ImportError, OSError, RuntimeError, NotFusableError) as error:
            reason = f"a trial step on {device} failed ({str(error).strip()})"
        verdicts[key] = reason
    return verdicts[key]
