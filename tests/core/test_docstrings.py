"""Every public name has a whole docstring, and the examples in those run."""

import pytest

import polyopt.options
import polyopt.testing
from docstrings import examples, gaps, run_example


def test_no_docstring_lacks_an_argument_or_an_example():
    assert gaps(polyopt, polyopt.options, polyopt.testing) == []


@pytest.mark.parametrize("text", examples(None, polyopt, polyopt.options, polyopt.testing))
def test_the_example_runs(text, tmp_path, monkeypatch):
    run_example(text, tmp_path, monkeypatch)
