"""Write a record while a run trains. An adapter tells it of each pass and each step."""

import abc
import contextlib
import functools
import math
import os
import secrets
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from typing_extensions import Self

from polyopt.adapter.export import in_own_scope
from polyopt.adapter.transfer import Transfer
from polyopt.checkpoint import run_record
from polyopt.checkpoint.checkpoint import Checkpoint
from polyopt.checkpoint.findings import Findings
from polyopt.checkpoint.match import without_tensors
from polyopt.checkpoint.run_record import Pass, RunRecord, Snapshot
from polyopt.checkpoint.samples import norm, sample
from polyopt.checkpoint.weights import Weight
from polyopt.conversion.assembly import Provenance, assemble
from polyopt.errors import CheckpointError
from polyopt.frameworks.run import OptimizerState
from polyopt.model.arrays import NumpyArray, working_dtype
from polyopt.model.groups import SavedGroup
from polyopt.model.state import ParamState

_MOST_PASSES = 256  # Only so many forward passes between two steps are kept.
_MOST_STEPS = 999_999


class Recorder(abc.ABC):
    """The context that `record` returns. It only reads the run, and its errors only end the record.

    An adapter sets `transfer`, and implements `attach` and `group_lrs`.
    """

    transfer: ClassVar[Transfer]

    @classmethod
    def record(
        cls, model: Any, optimizer: Any, path: str | os.PathLike[str], *, steps: int = 20
    ) -> contextlib.AbstractContextManager[Any]:
        """Write a run's first steps to a folder, for `polyopt diff` to compare with another's.

        Args:
            model: The model that is trained.
            optimizer: An optimizer of any class, or a list of several. In PyTorch, None stands for
                the first that steps the model, as when a trainer builds it.
            path: The folder to write.
            steps: How many steps to record.

        Returns:
            A context in which to train. The run itself is not changed.
        """
        return cls(model, optimizer, path, steps)

    def __init__(self, model: Any, optimizer: Any, path: str | os.PathLike[str], steps: int):
        if type(steps) is not int or not 1 <= steps <= _MOST_STEPS:
            raise ValueError(
                f"steps must be a whole number from 1 to {_MOST_STEPS}, not {steps!r}."
            )
        self.model = self.transfer.live_model(model)
        self.optimizers = self.transfer.unwrap_all(optimizer, "optimizer")
        self._folder, self._steps_left = Path(path).absolute(), steps
        self._record: RunRecord | None = None
        self._passes = deque[Pass](maxlen=_MOST_PASSES)
        self._step: Snapshot | None = None
        self._stepped, self._last = set[int](), dict[str, NumpyArray]()
        self._hooks = contextlib.ExitStack()

    @abc.abstractmethod
    def attach(self, hooks: contextlib.ExitStack) -> None:
        """Have `before_forward`, `before_step` and `after_step` called until the stack closes."""

    @abc.abstractmethod
    def group_lrs(self, optimizer: Any) -> list[tuple[Sequence[Any], float | None]]:
        """Return the tensors of each group, and its learning rate if that can be read.

        This must work for an optimizer of any class, even one that cannot be exported.
        """

    def __enter__(self) -> Self:
        for each in self.model.weights():
            if each.may_train and not self.model.backend.is_plain(each.tensor):
                raise CheckpointError(
                    f"A record needs whole, dense tensors, and {each.keys[0]!r} is sharded or of "
                    "a special kind. Record the run in one process, or under plain data "
                    "parallelism."
                )
        run_record.prepare(self._folder)
        with contextlib.ExitStack() as hooks:
            self.attach(hooks)
            self._hooks = hooks.pop_all()
        return self

    def __exit__(self, raised: object, *others: object) -> None:
        self._hooks.close()
        if self._steps_left and not (raised or (self._record and self._record.count)):
            warnings.warn(
                "No step was recorded. Either the optimizer took none, or it stepped inside a "
                "compiled graph, where nothing can watch it.",
                stacklevel=2,
            )

    @contextlib.contextmanager
    def _ending_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._steps_left = 0
            warnings.warn(f"The record ends here, and the run goes on: {error!r}", stacklevel=2)

    def before_forward(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> None:
        """The model is about to be called."""
        if self._steps_left:
            with self._ending_on_error():
                named = [
                    each for name, each in keywords.items() if name.startswith(("input", "pixel"))
                ]
                first = next(self.model.tensors_in([arguments, named, keywords]), None)
                x = np.empty(0) if first is None else self.model.backend.borrow(first)
                total = float(x.sum(dtype=np.float64))
                self._passes.append(Pass(bool(self.model.module.training), x.size, total, norm(x)))

    def before_step(
        self, optimizer: Any, gradient_of: Callable[[Any], Any], scale: float = 1
    ) -> None:
        """An optimizer is about to step. Its gradients are `scale` times too large."""
        if self._steps_left:
            with self._ending_on_error():
                self._record = self._record or self._begin()
                self._take_gradients(optimizer, gradient_of, scale)

    def after_step(self, optimizer: Any) -> None:
        """An optimizer has stepped. The step is written once all of them have."""
        if self._steps_left and self._step:
            self._stepped.add(id(optimizer))
            if len(self._stepped) == len(self.optimizers):
                step, self._step, self._stepped = self._step, None, set()
                with self._ending_on_error():
                    self._finish(step)

    def _assembled(
        self, weights: Sequence[Weight], optimizers: Sequence[Any], with_state: bool
    ) -> tuple[Checkpoint, dict[str, str]]:
        """Return the run over borrowed arrays, and the class that holds each tensor."""
        known, unknown, classes = list[OptimizerState](), list[SavedGroup](), dict[str, str]()
        names = {id(each.tensor): each.names[0] for each in weights if each.may_train}
        for optimizer in optimizers:
            try:
                with self.transfer.open(optimizer) as (live,):
                    live.copies = False
                    if with_state:
                        stored = live.read_state(weights)
                    else:
                        stored = live.stored_form(weights).optimizer
            except CheckpointError:
                for tensors, lr in self.group_lrs(optimizer):
                    held = tuple({names[id(x)]: None for x in tensors if id(x) in names})
                    name = run_record.NO_LR if lr is None else run_record.UNKNOWN
                    rule = {"name": name, "version": 1, "options": {"lr": lr or 0.0}}
                    unknown.append(SavedGroup(rule, held))
                    classes |= dict.fromkeys(held, type(optimizer).__name__)
                continue
            known.append(replace(stored, position=None))
            classes |= {x.param.names[0]: stored.name for g in stored.groups for x in g.parameters}
        origin = Provenance([], {}, Findings(), OptimizerState.joined(known) if known else None)
        found = assemble(self.model.framework.naming, weights, origin)
        found.groups += unknown
        idle = {each.names[0] for each in weights if not each.may_train}
        return without_tensors(found, idle), classes

    def _snapshot(self) -> tuple[Snapshot, RunRecord]:
        weights = self.model.weights()
        for weight in (each for each in weights if each.may_train):
            weight.array = self.model.backend.borrow(weight.tensor)
        whole, classes = self._assembled(weights, self.optimizers, with_state=True)
        shapes, state = {name: each.shape for name, each in whole.weights.items()}, {}
        for name, each in whole.state.items():
            arrays = {key: sample(x, shapes[name]) for key, x in each.arrays.items()}
            master = None if each.master is None else sample(each.master)
            state[name] = ParamState.saved(each.step, arrays, dict(each.scalars), master)
        run = replace(whole, weights={k: sample(x) for k, x in whole.weights.items()}, state=state)
        snapshot = Snapshot(run, {name: norm(each) for name, each in whole.weights.items()})
        return snapshot, RunRecord(self._folder, secrets.token_hex(8), shapes, classes, snapshot)

    def _begin(self) -> RunRecord:
        start, record = self._snapshot()
        self._last = start.run.weights
        return record

    def _dense(self, grad: Any, weight: Weight) -> NumpyArray:
        backend = self.model.backend
        if not backend.sparse([grad])[0]:
            return backend.borrow(grad)
        rows, values = backend.rows(grad)
        dense = np.zeros(weight.array.shape, working_dtype(weight.spec.dtype))
        index = tuple(map(backend.borrow, rows if isinstance(rows, tuple) else (rows,)))
        dense[index] = backend.borrow(values)
        return dense

    def _take_gradients(
        self, optimizer: Any, gradient_of: Callable[[Any], Any], scale: float
    ) -> None:
        weights, found = self.model.weights(), []
        held = {id(x) for tensors, _ in self.group_lrs(optimizer) for x in tensors}
        for each in (x for x in weights if x.may_train and id(x.tensor) in held):
            if (grad := gradient_of(each.tensor)) is not None:
                each.array = self._dense(grad, each)  # So it is laid out as its weight would be.
                found.append(each.names[0])
        run, _ = self._assembled(weights, [optimizer], with_state=False)
        step = self._step = self._step or Snapshot(replace(run, groups=[]), {})
        if id(optimizer) not in self._stepped:
            kept = [x for x in step.run.groups if set(x.parameters).isdisjoint(found)]
            step.run.groups = kept + [
                replace(x, clipping=in_own_scope(x.clipping, len(self._stepped)))
                for x in run.groups
                if x not in kept
            ]
        for name in found:
            values = sample(run.weights[name])
            step.gradients[name] = values if scale == 1 else values / np.float32(scale)
            step.gradient_norms[name] = norm(run.weights[name]) / scale

    def _finish(self, step: Snapshot) -> None:
        (now, _), record = self._snapshot(), self._record
        overflowed = not all(map(math.isfinite, step.gradient_norms.values()))
        if overflowed and all(np.array_equal(x, self._last[k]) for k, x in now.run.weights.items()):
            return  # A loss scaler skipped it. Others do that without calling the optimizer.
        assert record
        run, self._last = replace(now.run, groups=step.run.groups), now.run.weights
        step = replace(step, run=run, weight_norms=now.weight_norms, passes=list(self._passes))
        run_record.append(record, step)
        self._steps_left -= 1
        self._passes.clear()


@contextlib.contextmanager
def _intercepted(owner: Any, names: Sequence[str], around: Callable[..., Any]) -> Iterator[None]:
    """Have `around(call, *arguments, **keywords)` take the outermost calls of an object's methods.

    The class is changed meanwhile, since Python looks for `__call__` there, and since a copy or a
    pickle of the object must not take anything along.
    """
    cls, inside = type(owner), threading.local()

    def wrapped(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
            if self is not owner or getattr(inside, "is_set", False):
                return method(self, *arguments, **keywords)
            inside.is_set = True
            try:
                return around(functools.partial(method, self), *arguments, **keywords)
            finally:
                inside.is_set = False

        return call

    with contextlib.ExitStack() as stack:
        for name in names:
            own, replacement = vars(cls).get(name), wrapped(getattr(cls, name))
            setattr(cls, name, replacement)
            if own:
                stack.callback(setattr, cls, name, own)
            else:
                stack.callback(delattr, cls, name)
        yield


class InterceptingRecorder(Recorder):
    """For a framework without hooks: it wraps the model's call and the `step_methods`."""

    step_methods: Sequence[str]

    def attach(self, hooks: contextlib.ExitStack) -> None:
        if not self.optimizers:
            raise ValueError("Pass the optimizer. Have a trainer create its own first.")
        hooks.enter_context(_intercepted(self.model.module, ["__call__"], self.around_forward))
        for each in self.optimizers:
            step = functools.partial(self.around_step, each)
            hooks.enter_context(_intercepted(each, self.step_methods, step))

    def around_forward(self, call: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        self.before_forward(arguments, keywords)
        return call(*arguments, **keywords)

    @abc.abstractmethod
    def around_step(
        self, optimizer: Any, call: Callable[..., Any], /, *given: Any, **more: Any
    ) -> Any:
        """Make the call, between `before_step` and `after_step`."""
