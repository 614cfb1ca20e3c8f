"""Every public name has a whole docstring, and the examples in those run."""

import pytest

import polyopt_paddle
from docstrings import examples, gaps, run_example


def test_no_docstring_lacks_an_argument_or_an_example():
    assert gaps(polyopt_paddle) == []


@pytest.mark.parametrize("text", examples("paddle", polyopt_paddle))
def test_the_example_runs(text, tmp_path, monkeypatch):
    run_example(text, tmp_path, monkeypatch)
