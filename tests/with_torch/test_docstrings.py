"""Every public name has a whole docstring, and the examples in those run."""

import pytest

import polyopt.testing
import polyopt_torch
from docstrings import examples, gaps, run_example


def test_no_docstring_lacks_an_argument_or_an_example():
    assert gaps(polyopt_torch) == []


@pytest.mark.parametrize("text", examples("torch", polyopt_torch, polyopt, polyopt.testing))
def test_the_example_runs(text, tmp_path, monkeypatch):
    run_example(text, tmp_path, monkeypatch)
