"""Every public name has a whole docstring, and the examples in those run."""

import pytest

import polyopt_mindspore
from docstrings import examples, gaps, run_example


def test_no_docstring_lacks_an_argument_or_an_example():
    assert gaps(polyopt_mindspore) == []


@pytest.mark.parametrize("text", examples("mindspore", polyopt_mindspore))
def test_the_example_runs(text, tmp_path, monkeypatch):
    run_example(text, tmp_path, monkeypatch)
