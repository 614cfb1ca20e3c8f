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
from polyopt.runtime.backend import HOST, Backend, cuda_index, is_accelerator
from polyopt.runtime.executors.fused import NEEDS_CUPY, NEEDS_TRITON, no_engine_for, triton_obstacle
from polyopt.runtime.operands import Case
from polyopt.runtime.routes import Task

Engine = Literal["auto", "fused", "triton", "foreach", "eager"]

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
                f"engine must be 'auto', 'fused', 'triton', 'foreach' or 'eager', not {engine!r}."
            )
        if threads is not None and (not isinstance(threads, int) or threads < 1):
            raise ValueError(f"threads must be a positive integer or None, not {threads!r}.")
        self.backend, self.engine, self.threads = backend, engine, threads
        self.operator: Operator | None = None  # It comes before the foreach engine.
        self.counting_operator: CountingOperator | None = None
        self.insists = engine == "fused"  # whether it raises where it might fall back
        self._trial = trial
        self._warned: set[str] = set()
        # By device: the engine whose kernels "auto" takes, and why that is not the first choice.
        self._trusted: dict[str, tuple[Engine | None, str | None]] = {}

    def distrust(self, device: str, like: Array) -> str | None:
        """Return the reason, if "auto" keeps all of our kernels off an accelerator."""
        engine, reason = self._trust(device, like)
        return None if engine else reason or no_engine_for(device)

    def _trust(self, device: str, like: Array) -> tuple[Engine | None, str | None]:
        """Try CUDA and then Triton. Only on NVIDIA's GPUs is a missing package worth a warning."""
        if device not in self._trusted:
            candidates: list[Engine] = ["fused"] if cuda_index(device) is not None else []
            if self.backend.launches_triton and is_accelerator(device):
                candidates.append("triton")
            chosen, reasons = None, []
            for engine in candidates:
                reason = device_check.distrust(self.backend, engine, device, like, self._trial)
                if reason is None:
                    chosen = engine
                    break
                reasons.append(reason)
            if chosen or "fused" not in candidates:
                reasons = [each for each in reasons if each not in (NEEDS_CUPY, NEEDS_TRITON)]
            self._trusted[device] = chosen, ", and ".join(reasons) or None
        return self._trusted[device]

    def _kernels(self, device: str, like: Array) -> Engine | None:
        if self.engine != "auto":
            return self.engine if self.engine in ("fused", "triton") else None
        return "fused" if device == HOST else self._trust(device, like)[0]

    def kernels(self, case: Case) -> Engine | None:
        """Return the engine whose kernels are meant to run for some checked parameters."""
        return self._kernels(case.device, case.params[0].tensors[PARAM])

    def summing_engine(self, tensor: Array) -> Engine | None:
        """The same for kernels that hand their sums to a later stage, which takes float64."""
        engine = self._kernels(self.backend.view(tensor).device, tensor)
        is_narrow = engine == "triton" and self.backend.widest_float(tensor) != "float64"
        return None if is_narrow else engine

    def fuses_on(self, tensor: Array) -> bool:
        """Whether kernels can add up the reductions of a shard on a tensor's device."""
        return self.summing_engine(tensor) is not None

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
        fuses = None if route.is_empty else self.kernels(case)
        _, distrust = self._trusted.get(case.device, (None, None))
        if fuses and obstacle is None:
            if distrust:
                self._report(task, distrust, fuses)
            return fuses
        engine: Engine = "eager" if self.needs_eager(task, overlapping) else "foreach"
        if self.engine == "eager" or route.is_empty:
            return engine
        # The framework's own products are the fast way, so only those who asked for kernels hear.
        expected = route.has_linear_algebra and self.engine not in ("fused", "triton")
        if fuses and not expected:
            reason = obstacle
        elif distrust and not fuses:
            reason = distrust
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
        lacks_triton = self.engine == "triton" and triton_obstacle(self.backend, task.case.device)
        if lacks_triton or (self.insists and not task.route.has_linear_algebra):
            raise RuntimeError(f"{problem} Use engine='auto', 'foreach' or 'eager'.")
        if reason not in self._warned:
            self._warned.add(reason)
            message = f"{problem} It runs on the {instead} engine, which is slower."
            if instead == "triton":
                message = f"The step runs on the Triton engine, not on CUDA's, because {reason}."
            elif instead == "foreach" and self.operator:
                message += " The framework's own operator is used where it has the same update."
            warnings.warn(message, FallbackWarning, stacklevel=2)
