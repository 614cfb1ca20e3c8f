"""What ran, where, and how close it came: as JSON, and as a table in the terminal."""

import json
import platform
from collections import Counter, defaultdict
from importlib import metadata

import pytest

_DISTRIBUTIONS = (
    "polyopt",
    "numpy",
    "array-api-strict",
    "jax",
    "optax",
    "torch",
    "paddle",
    "mindspore",
)


def covers(*values, backend, subject, route, dtype="", slow=False, id):
    """Return one test's parameters, marked with its place in the report."""
    marks = [pytest.mark.covers(backend, subject, route, dtype)] + [pytest.mark.slow] * slow
    return pytest.param(*values, id=id, marks=marks)


class Report:
    """A pytest plugin."""

    def __init__(self, path, device):
        self.path, self.device, self.rows = path, device, {}

    def pytest_runtest_logreport(self, report):
        properties = dict(report.user_properties)
        if "covers" not in properties or (report.passed and report.when != "call"):
            return
        row = dict(zip(("backend", "subject", "route", "dtype"), properties["covers"], strict=True))
        row |= {"outcome": report.outcome, "gap": properties.get("gap")}
        if report.skipped:
            row["reason"] = report.longrepr[2].removeprefix("Skipped: ")
        elif report.failed:
            crash = getattr(report.longrepr, "reprcrash", None)
            row["reason"] = crash.message if crash else report.longreprtext
        self.rows[report.nodeid] = row

    def pytest_terminal_summary(self, terminalreporter):
        if not self.rows:
            return
        installed = {each.name: each.version for each in metadata.distributions()}
        prefixes = (*_DISTRIBUTIONS, *{row["backend"] for row in self.rows.values()})
        contents = {
            "device": self.device,
            "platform": f"{platform.platform()}, Python {platform.python_version()}",
            "versions": {name: x for name, x in installed.items() if name.startswith(prefixes)},
            "tests": self.rows,
        }
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_text(json.dumps(contents, indent=1) + "\n")

        terminalreporter.section(f"conformance on {self.device}")
        places = defaultdict(list)
        for row in self.rows.values():
            places[" ".join(row[key] for key in ("backend", "route", "dtype"))].append(row)
        for place, rows in sorted(places.items()):
            terminalreporter.write_line(f"{place:34} {_summary(rows)}")
        terminalreporter.write_line(f"The report is in {self.path}.")


def _summary(rows):
    counts = Counter(
        f"skipped ({row['reason']})" if row["outcome"] == "skipped" else row["outcome"]
        for row in rows
    )
    gaps = [row["gap"] for row in rows if row["gap"] is not None]
    worst = [f"largest gap {max(gaps):.1e}"] if gaps else []
    return ", ".join([f"{count} {outcome}" for outcome, count in counts.items()] + worst)
