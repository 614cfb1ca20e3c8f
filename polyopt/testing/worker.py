"""A process for one framework. Paddle and MindSpore cannot share one, and either may crash."""

import contextlib
import gc
import os
import pickle
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import cloudpickle

from polyopt.formats.refusals import is_out_of_memory
from polyopt.frameworks.catalogue import FRAMEWORKS

P = ParamSpec("P")
T = TypeVar("T")
_KILLED = -9  # The status of a process that SIGKILL ended.


class WorkerError(RuntimeError):
    """A framework's process ended without an answer."""


class Worker:
    """Calls functions in another interpreter. Use it in a `with`."""

    def __init__(self, framework: str) -> None:
        self._framework = framework
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        settings = FRAMEWORKS[framework].environment if framework in FRAMEWORKS else {}
        self._process = subprocess.Popen(
            [sys.executable, "-c", _START.format(path=sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={**os.environ, **settings},
        )

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *exception: object) -> None:
        with contextlib.suppress(BrokenPipeError), self._process, self._log:
            self._process.kill()

    def send(self, function: Callable[P, Any], *arguments: P.args, **keywords: P.kwargs) -> None:
        """Start a call. `receive` waits for its result."""
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # `receive` says why the process ended.
            pickle.dump(cloudpickle.dumps((function, arguments, keywords)), self._process.stdin)
            self._process.stdin.flush()

    def receive(self) -> Any:
        assert self._process.stdout
        try:
            succeeded, result, trace = pickle.load(self._process.stdout)
        except EOFError:
            status = self._process.wait()
            self._log.seek(0)
            last = self._log.read()[-400:].decode(errors="replace")
            cause = ", as when the system runs out of memory" if status == _KILLED else ""
            raise WorkerError(
                f"{self._framework} ended with status {status}{cause}: {last!r}"
            ) from None
        if succeeded:
            return result
        raise result from WorkerError(f"in the process of {self._framework}:\n{trace}")

    def call(self, function: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> T:
        self.send(function, *arguments, **keywords)
        result: T = self.receive()
        return result


_START = "import sys; sys.path[:] = {path!a}; from polyopt.testing.worker import serve; serve()"


def serve() -> None:
    gc.set_threshold(100_000)  # Otherwise collecting slows a framework's import.
    # Frameworks print, so the answers get a descriptor of their own.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        request = pickle.load(sys.stdin.buffer)
        try:
            function, arguments, keywords = pickle.loads(request)
            answer = pickle.dumps((True, function(*arguments, **keywords), ""))
        except Exception as error:
            # Unpickling a framework's own exception would import that framework.
            # A bare RuntimeError is how frameworks fail, too.
            module = type(error).__module__.partition(".")[0]
            ours = module in ("builtins", "polyopt") and type(error) is not RuntimeError
            sendable = error if ours else WorkerError(repr(error))
            if not ours and is_out_of_memory(error):
                sendable = MemoryError(str(error))
            answer = pickle.dumps((False, sendable, traceback.format_exc()))
        answers.write(answer)
        answers.flush()
