"""MindSpore's private names stay in one module, which says what to do when one is missing."""

import ast
import ctypes
import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import mindspore
import pytest
from mindspore import nn
from ms_runs import Net

import polyopt_mindspore
from polyopt_mindspore import private

ADAPTER = [path for path in Path(private.__file__).parent.glob("*.py") if path.stem != "private"]
PUBLIC_MODULES = ("mindspore", "mindspore.experimental", "mindspore.nn.learning_rate_schedule")
HIDDEN = re.compile("_[^_]")


def nodes(path):
    return list(ast.walk(ast.parse(path.read_text())))


def our_names():
    """Return the methods and attributes that the adapter's classes give themselves."""
    found = [node for path in ADAPTER for node in nodes(path)]
    stored = [each for each in found if isinstance(each, ast.Attribute)]
    names = {each.attr for each in stored if isinstance(each.ctx, ast.Store)}
    names |= {each.name for each in found if isinstance(each, ast.FunctionDef)}
    names |= {each.arg for each in found if isinstance(each, ast.keyword)}
    return names | {"_replace", "_declared"}


def private_names_in(path):
    net = Net()
    owners = nn.Adam(net.trainable_params()), net.head.weight, mindspore, nn.optim.optimizer
    theirs = {name for owner in owners for name in dir(owner) if HIDDEN.match(name)}
    ours = our_names() - theirs
    for node in nodes(path):
        if isinstance(node, ast.Attribute) and HIDDEN.match(node.attr) and node.attr not in ours:
            yield node.attr
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("mindspore"):
            yield from {node.module} - set(PUBLIC_MODULES)
            yield from filter(HIDDEN.match, (each.name for each in node.names))
        elif isinstance(node, ast.Constant) and node.value in theirs:
            yield node.value
        elif isinstance(node, ast.FunctionDef) and node.name in theirs:
            yield node.name


def test_no_other_module_spells_one():
    assert {path.name: found for path in ADAPTER if (found := set(private_names_in(path)))} == {}
    assert {"_params", "_init_group_params"} <= set(private_names_in(Path(private.__file__)))


def test_a_missing_name_is_reported_on_import(monkeypatch):
    monkeypatch.delattr(mindspore, "_no_grad")
    with pytest.raises(ImportError, match=f"_no_grad, which mindspore {mindspore.__version__} "):
        runpy.run_path(private.__file__)


def test_a_missing_attribute_is_reported_on_use(monkeypatch):
    net = Net()
    optimizer = nn.Adam(net.trainable_params())
    monkeypatch.delattr(nn.Cell, "_non_persistent_buffers_set")
    with pytest.raises(AttributeError, match=r"_non_persistent_buffers_set of Net.* Upgrade"):
        polyopt_mindspore.export(net, optimizer)


def test_an_older_version_is_refused(monkeypatch):
    monkeypatch.setattr(mindspore, "__version__", "2.6.0")
    with pytest.raises(ImportError, match=r"needs mindspore 2\.7\.0 or later, but 2\.6\.0"):
        runpy.run_path(private.__file__)


def test_the_handle_of_a_stream_comes_out_of_its_capsule():
    assert hasattr(mindspore.runtime.Stream, "device_stream")  # The CPU has no stream to ask.
    arguments = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
    wrap = ctypes.PYFUNCTYPE(ctypes.py_object, *arguments)(("PyCapsule_New", ctypes.pythonapi))
    stream = SimpleNamespace(device_stream=lambda: wrap(2**40, None, None))
    assert private.stream_handle(stream) == 2**40
