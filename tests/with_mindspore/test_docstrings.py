"""Every public name has a whole docstring, and the examples in those run."""

import pytest

import polyopt_mindspore
from docstrings import examples, run_example


@pytest.mark.parametrize("text", examples("mindspore", polyopt_mindspore))
def test_the_example_runs(text, tmp_path, monkeypatch):
    run_example(text, tmp_path, monkeypatch)
