"""Runs jobs in a process for each framework, and remembers the references."""

import contextlib
import functools
import importlib
import importlib.util
import os
import pkgutil
import tempfile

import pytest

from polyopt.testing.worker import Worker, WorkerError

_HERE = ("numpy", "strict")
_PACKAGES = {"strict": "array_api_strict"}


def _call(job, *arguments):
    try:
        return pkgutil.resolve_name(f"conformance.{job}")(*arguments)
    except pytest.fail.Exception as failure:  # It is no Exception, and would end a worker.
        raise AssertionError(str(failure)) from None


def _start(framework, device, folder):
    os.chdir(folder)  # MindSpore's compiler leaves reports in the working directory.
    if importlib.util.find_spec(module := f"conformance.natives.{framework}"):
        importlib.import_module(module)
    if (framework, device) == ("mindspore", "cpu"):
        # Passing tiny operations between its queues takes three times as long as running them.
        importlib.import_module("mindspore").runtime.launch_blocking()


class Lab(contextlib.ExitStack):
    def __init__(self, is_required):
        super().__init__()
        self._is_required = is_required
        self._workers = {}
        self._references = {}
        self._folder = self.enter_context(tempfile.TemporaryDirectory())

    def need(self, *packages):
        for package in packages:
            if not _installed(_PACKAGES.get(package, package)):
                end = pytest.fail if self._is_required(package) else pytest.skip
                end(f"{_PACKAGES.get(package, package)} is not installed")

    def run(self, framework, job, *arguments, device="cpu"):
        """Call `job`, a "module:function" of this package, where the framework may be loaded."""
        self.need(framework)
        if framework in _HERE:
            return _call(job, *arguments)
        key = framework, device
        try:
            if key not in self._workers:
                self._workers[key] = self.enter_context(Worker(framework))
                self._workers[key].call(_start, framework, device, self._folder)
            return self._workers[key].call(_call, job, *arguments)
        except WorkerError as error:
            if error.__cause__ is None:  # The process has died. Later tests get a new one.
                del self._workers[key]
            raise

    def once(self, framework, job, *arguments):
        """Like `run`, on the CPU, for a job whose result several tests need."""
        key = framework, job, repr(arguments)
        if key not in self._references:
            self._references[key] = self.run(framework, job, *arguments)
        return self._references[key]


@functools.cache
def _installed(package):
    return importlib.util.find_spec(package) is not None
