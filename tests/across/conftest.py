import contextlib

import pytest
from sides import FRAMEWORKS, call

from polyopt.testing.worker import Worker


@pytest.fixture(scope="session")
def workers():
    with contextlib.ExitStack() as stack:
        yield {name: stack.enter_context(Worker(name)) for name in FRAMEWORKS}


@pytest.fixture(scope="session")
def inside(workers):
    """Return a function that calls a method of a framework's `Side`, in a process of its own."""
    return lambda name, *given, **keywords: workers[name].call(call, name, *given, **keywords)


@pytest.fixture(scope="session")
def templates(inside, tmp_path_factory):
    """Each framework's file of a fresh model's weights."""
    folder = tmp_path_factory.mktemp("templates")
    for name in FRAMEWORKS:
        inside(name, "train", (), files=folder / name)
    return {name: next((folder / name).iterdir()) for name in FRAMEWORKS}
