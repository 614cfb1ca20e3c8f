"""Spare the tests most starts of a process, each of which would import a framework anew."""

import contextlib
import json
import os
import sys
from collections import defaultdict

import pytest

from polyopt.testing.worker import Worker
from polyopt.trainers.hugging_face import model, reader, writer


@contextlib.contextmanager
def _describer_here(inputs=()):
    from polyopt.trainers.hugging_face import model_script

    def describe(asked):
        return model.description_of(json.loads(model_script.answer_to(json.dumps(asked))))

    yield describe


def _describe_here(patch):
    for module in (reader, writer):
        patch(module, "model_describer", _describer_here)


def _prepare(framework, folder, path):
    os.chdir(folder)
    sys.path[:] = path
    if framework == "torch":
        _describe_here(setattr)


@pytest.fixture(scope="session")
def _idle_workers():
    idle = defaultdict(list)
    yield idle
    for worker in (each for workers in idle.values() for each in workers):
        Worker.__exit__(worker)


@pytest.fixture(autouse=True)
def _shared_processes(request, _idle_workers, monkeypatch):
    """A `Worker` takes over an earlier one's process, and transformers builds its model here."""
    if request.node.get_closest_marker("own_processes"):
        return
    start, end = Worker.__init__, Worker.__exit__

    def take_over(worker, framework):
        if _idle_workers[framework]:
            vars(worker).update(vars(_idle_workers[framework].pop()))
        else:
            start(worker, framework)
        worker.call(_prepare, framework, os.getcwd(), sys.path)

    def leave(worker, raised=None, *others):
        if raised:  # It may be in the middle of a call.
            end(worker)
        else:
            _idle_workers[worker._framework].append(worker)

    monkeypatch.setattr(Worker, "__init__", take_over)
    monkeypatch.setattr(Worker, "__exit__", leave)
    _describe_here(monkeypatch.setattr)
