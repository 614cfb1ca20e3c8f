"""torch's private names stay in one module, and other versions are met with clear words."""

import ast
import inspect
import re
import runpy
from pathlib import Path

import pytest
import torch
from torch_runs import MATRICES, assert_same, native_class, parameters, parameters_of, train

import polyopt
import polyopt_torch
from polyopt_torch import private
from polyopt_torch.drop_ins import MuonArguments

ADAPTER = Path(polyopt_torch.__file__).parent
PRIVATE = re.compile(r"_[A-Za-z]\w*")


def nodes(paths):
    return [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]


def defined(node):
    if isinstance(getattr(node, "ctx", None), ast.Store):
        return getattr(node, "attr", None) or getattr(node, "id", None)
    return node.name if isinstance(node, ast.FunctionDef | ast.ClassDef) else None


def used(node):
    if isinstance(node, ast.ImportFrom):
        return node.module.split(".")
    if isinstance(node, ast.alias):
        return node.name.split(".")
    text = node.value if isinstance(node, ast.Constant) else getattr(node, "attr", None)
    return [text] if isinstance(text, str) else []


def test_no_other_module_uses_a_private_name():
    others = [path for path in ADAPTER.glob("*.py") if path.stem not in ("private", "zero")]
    ours = set(map(defined, nodes([*others, Path(polyopt.runtime.stepper.__file__)])))
    ours |= {"_replace", "_make", "_asdict"}
    names = {name for node in nodes(others) for name in used(node) if PRIVATE.fullmatch(name)}
    assert "_stepper" in names
    assert not sorted(names - ours)


def test_a_missing_name_is_reported(monkeypatch):
    monkeypatch.delattr(torch._C, "_DisableAutocast")
    with pytest.raises(ImportError, match=r"needs torch\._C\._DisableAutocast.*Upgrade polyopt"):
        runpy.run_path(private.__file__)


def test_a_missing_attribute_is_reported():
    optimizer = polyopt_torch.SGD(parameters())
    del optimizer._optimizer_state_dict_pre_hooks
    with pytest.raises(AttributeError, match=r"_optimizer_state_dict_pre_hooks.*Upgrade polyopt"):
        optimizer.state_dict()


def test_an_older_torch_is_refused(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.5.1+cu121")
    with pytest.raises(ImportError, match=r"needs torch 2\.6\.0 or later, but 2\.5\.1"):
        runpy.run_path(private.__file__)


def test_muon_works_with_or_without_the_native_class():
    ours = train(polyopt_torch.Muon(parameters(MATRICES), lr=0.02), 3)
    rule = polyopt.Muon(lr=0.02, ns_dtype="bfloat16")
    expected = train(polyopt_torch.Optimizer(parameters(MATRICES), rule), 3)
    assert_same(parameters_of(ours), parameters_of(expected))
    with pytest.raises(ValueError, match=r"2D|matrices only"):
        polyopt_torch.Muon(parameters([(3,)]))


def test_the_stand_in_for_muon_has_the_native_arguments():
    ours, native = (cls(parameters(MATRICES)) for cls in (MuonArguments, native_class("Muon")))
    assert list(ours.defaults.items()) == list(native.defaults.items())
    assert list(inspect.signature(type(ours)).parameters) == ["params", *native.defaults]
