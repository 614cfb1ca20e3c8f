"""The benchmark's tables, from which the manual's chart is drawn."""

import importlib
from pathlib import Path

import pytest


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module


def test_the_chart_reads_the_printed_tables(load, monkeypatch, tmp_path):
    tables, chart = load("tables"), load("chart")
    measured = [
        ("small", "SGD with momentum", 0.002, {"default": 0.009, "fused": 0.001}),
        ("small", "Optimizer(Lion)", 0.002, {}),
        ("large", "SGD with momentum", 1.5, {"default": 4.5, "fused": 6.0}),
        ("large", "Optimizer(Lion)", 0.05, {}),
        ("groups", "SGD", 0.01, {"default": 0.07}),
    ]
    results = [tables.Result("paddle", *each, None, 0.1, 0) for each in measured]
    page = tmp_path / "performance.md"
    page.write_text("\n\n".join(tables.sections(results)), "utf-8")
    monkeypatch.setattr(chart, "PAGE", page)
    assert chart.speed_ups("Paddle") == [("SGD with momentum", 3.0, 0.5)]
    assert "| Paddle `SGD` | 500 groups | 10.0 | - | 70 (default) | 7.00 |" in page.read_text(
        "utf-8"
    )


def test_the_chart_finds_rows_for_every_framework_in_the_manual(load):
    chart = load("chart")
    assert all(len(chart.speed_ups(framework)) > 10 for framework in chart.FRAMEWORKS)
