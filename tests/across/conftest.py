import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
from sides import FRAMEWORKS, call


@pytest.fixture(scope="session")
def inside():
    """Return a function that calls a method of a framework's `Side`, in a process of its own."""
    context = multiprocessing.get_context("spawn")
    workers = {name: ProcessPoolExecutor(1, context) for name in FRAMEWORKS}
    yield (
        lambda name, *arguments, **keywords: (
            workers[name].submit(call, name, *arguments, **keywords).result()
        )
    )
    for worker in workers.values():
        worker.shutdown()
