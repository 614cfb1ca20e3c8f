"""The options that all suites share."""

import gc
import signal
import subprocess
from collections import Counter
from pathlib import Path

import pytest

gc.set_threshold(100_000)  # With a framework loaded, collecting often is slow.


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out what is marked slow")
    parser.addoption("--require-all", action="store_true", help="fail where a tool is missing")
    parser.addoption(
        "--case-offset",
        type=int,
        metavar="N",
        help="which cases of slow(keep=n) --quick runs; by default the commit chooses",
    )


def _commit_offset(root):
    """Return a number that changes with the commit, or 0 without git."""
    if not (root / ".git").exists():
        return 0
    try:
        head = subprocess.run(
            ["git", "rev-parse", "HEAD"], cwd=root, capture_output=True, text=True, check=True
        )
    except (OSError, subprocess.CalledProcessError):
        return 0
    return int(head.stdout[:6], 16)


def pytest_configure(config):
    # A shell starts a background job with SIGINT ignored, and some tests interrupt a step.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if config.option.quick and config.option.case_offset is None:
        config.option.case_offset = _commit_offset(Path(__file__).parent)


def pytest_report_collectionfinish(config):
    return f"--quick --case-offset={config.option.case_offset}" if config.option.quick else []


def pytest_collection_modifyitems(config, items):
    """`slow(keep=n)` leaves every n-th case of a test in the quick run, and at least one."""
    if not config.option.quick:
        return
    totals = Counter((item.path, item.originalname) for item in items)
    kept, others, seen = [], [], Counter()
    for item in items:
        slow, test = item.get_closest_marker("slow"), (item.path, item.originalname)
        keep = slow.kwargs.get("keep") if slow else 1
        if keep and seen[test] % keep == config.option.case_offset % min(keep, totals[test]):
            kept.append(item)
        else:
            others.append(item)
        seen[test] += 1
    config.hook.pytest_deselected(items=others)
    items[:] = kept


def _fail_if_skipped(report, node):
    """Only a GPU may be missing. The conformance suite sorts its own skips."""
    excused = node.get_closest_marker("cuda") or node.nodeid.startswith("conformance")
    if report.skipped and node.config.option.require_all and not excused:
        report.outcome, report.longrepr = "failed", f"It cannot run. {report.longrepr[2]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _fail_if_skipped((yield), item)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _fail_if_skipped((yield), collector)
