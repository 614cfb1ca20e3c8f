"""Choose the engine that runs each part of a step."""

import warnings
from collections.abc import Callable, Sequence
from typing import Literal, get_args

from polyopt.compiler.ir import LR, PARAM
from polyopt.compiler.step import Update
from polyopt.errors import FallbackWarning
from polyopt.model.state import ParamState
from polyopt.rule import Array, Rule
from polyopt.runtime import device_check
from polyopt.runtime.amp import LossScale
from polyopt.runtime.backend import HOST, Backend
from polyopt.runtime.executors.fused import no_engine_for
from polyopt.runtime.operands import Case
from polyopt.runtime.routes import Task

Engine = Literal["auto", "fused", "foreach", "eager"]

# Given parameters that share an update, their gradients and any clipping factor, it returns what
# writes the step through one of the framework's operators, or None if none implements that update.
Operator = Callable[[Update, list[ParamState], list[Array], Array], Callable[[], None] | None]
# The same where the device keeps the counts, which it must advance. It also takes the tensor that
# holds the learning rate, and any loss scaler's tensors.
CountingOperator = Callable[
    [Update, list[ParamState], list[Array], Array, Array, LossScale | None],
    Callable[[], None] | None,
]

SHARED_MEMORY = "two parameters, or their state, share memory"


class EngineChoice:
    """What the user asked for, and what is known of the devices."""

    def __init__(
        self, backend: Backend, engine: Engine, threads: int | None, trial: device_check.Step
    ) -> None:
        if engine not in get_args(Engine):
            raise ValueError(
                f"engine must be 'auto', 'fused', 'foreach' or 'eager', not {engine!r}."
            )
        if threads is not None and (not isinstance(threads, int) or threads < 1):
            raise ValueError(f"threads must be a positive integer or None, not {threads!r}.")
        self.backend, self.engine, self.threads = backend, engine, threads
        self.operator: Operator | None = None  # It comes before the foreach engine.
        self.counting_operator: CountingOperator | None = None
        self._trial = trial
        self._warned: set[str] = set()
        self._distrust: dict[str, str | None] = {}

    def distrust(self, device: str, like: Array) -> str | None:
        """Return the reason, if "auto" keeps our kernels off a GPU."""
        if device not in self._distrust:
            self._distrust[device] = device_check.distrust(self.backend, device, like, self._trial)
        return self._distrust[device]

    def fuses_on(self, tensor: Array) -> bool:
        """Whether our kernels are meant to run on a tensor's device."""
        view = self.backend.view(tensor)
        return self._fuses(view.device, view.is_cuda, tensor)

    def fuses(self, case: Case) -> bool:
        """The same for some checked parameters."""
        return self._fuses(case.device, case.gpu is not None, case.params[0].tensors[PARAM])

    def _fuses(self, device: str, is_cuda: bool, like: Array) -> bool:
        if self.engine != "auto":
            return self.engine == "fused"
        return device == HOST or (is_cuda and not self.distrust(device, like))

    def needs_eager(self, task: Task, overlapping: bool) -> bool:
        """Whether only the rule itself, one parameter at a time, can stand in for a kernel."""
        if self.engine == "eager" or overlapping or task.route.program is None:
            return True
        return not self.backend.is_plain(task.case.params[0].tensors[PARAM])

    def need_host(self, tasks: Sequence[Task], overlapping: bool) -> set[type[Rule]]:
        """Return the rules that cannot leave their counts on the device, as their groups ask."""
        counted = (task for task in tasks if LR in task.case.params[0].views)
        return {
            type(task.update.rule)
            for task in counted
            if task.route.constants is None
            or (self.needs_eager(task, overlapping) and not task.case.params[0].sharding)
        }

    def choose(self, task: Task, overlapping: bool, obstacle: str | None) -> Engine:
        """Return the engine for a task. Warn once, or raise, if it is not the one that was meant.

        Args:
            task: It stands for all that would share a kernel with it.
            overlapping: Whether some of the parameters that were checked with it share memory.
            obstacle: Why its kernel could not be built, if kernels are meant to run on its device.
        """
        case, route = task.case, task.route
        fuses = self.fuses(case) and not route.is_empty
        if fuses and obstacle is None:
            return "fused"
        engine: Engine = "eager" if self.needs_eager(task, overlapping) else "foreach"
        if self.engine == "eager" or route.is_empty:
            return engine
        # The framework's own products are the fast way, so only those who asked for kernels hear.
        expected = route.has_linear_algebra and self.engine != "fused"
        if fuses and not expected:
            reason = obstacle
        elif self.engine == "auto" and case.gpu is not None and not fuses:
            reason = self._distrust[case.device]
        elif engine == "eager" and route.program is None:
            reason = route.obstacle
        elif engine == "eager" and overlapping:
            reason = SHARED_MEMORY
        elif engine == "eager" and not expected:
            reason = no_engine_for(case.device)
        else:
            reason = None
        if reason:
            self._report(task, reason, engine)
        return engine

    def _report(self, task: Task, reason: str, instead: Engine) -> None:
        verb = "run on lists" if self.engine == "foreach" else "be fused"
        name = task.case.states[task.case.positions.index(task.chosen[0])].name
        problem = f"{task.update.rule.name} cannot {verb} for parameter {name!r} because {reason}."
        if self.engine == "fused" and not task.route.has_linear_algebra:
            raise RuntimeError(f"{problem} Use engine='auto', 'foreach' or 'eager'.")
        if reason not in self._warned:
            self._warned.add(reason)
            message = f"{problem} It runs on the {instead} engine, which is slower."
            warnings.warn(message, FallbackWarning, stacklevel=2)
