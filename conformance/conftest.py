import os
from pathlib import Path

import pytest

from conformance.lab import Lab
from conformance.report import Report
from conformance.targets import ENGINES

os.environ.setdefault("OMP_NUM_THREADS", "1")  # for the workers, whose tensors are tiny


def pytest_addoption(parser):
    add = parser.getgroup("conformance").addoption
    add(
        "--backend",
        choices=ENGINES,
        help="run this backend alone; it must be installed. An adapter of your own is listed here "
        "once its Driver is in the entry-point group polyopt.drivers.",
    )
    add(
        "--device",
        help="the device under test, in the backend's words (default: the CPU). References always "
        "run on the CPU, and a case whose reference is not installed is skipped.",
    )
    add("--exhaustive", action="store_true", help="run every case in every type, for all steps")
    add(
        "--report",
        type=Path,
        help="the JSON report, with each test's outcome, reason and largest gap (default: "
        "build/conformance.json)",
    )


def pytest_configure(config):
    options = config.option
    if options.device and not options.backend:
        raise pytest.UsageError("--device needs --backend, since each names devices its own way.")
    options.device = options.device or ("cuda" if options.backend == "cupy" else "cpu")
    path = options.report or config.rootpath / "build" / "conformance.json"
    config.addinivalue_line("markers", "covers(backend, subject, route, dtype): for the report")
    config.pluginmanager.register(Report(path, options.device))


def pytest_collection_modifyitems(config, items):
    chosen, kept, others = config.option.backend, [], []
    for item in items:
        marker = item.get_closest_marker("covers")
        if marker:
            item.user_properties.append(("covers", marker.args))
        (others if chosen and marker and marker.args[0] != chosen else kept).append(item)
    config.hook.pytest_deselected(items=others)
    items[:] = kept


@pytest.fixture(scope="session")
def lab(pytestconfig):
    options = pytestconfig.option
    with Lab(lambda package: options.require_all or package == options.backend) as opened:
        yield opened


@pytest.fixture
def device(pytestconfig):
    return pytestconfig.option.device
