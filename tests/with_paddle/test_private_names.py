"""Paddle's private names stay in one module, which says what to do when one is missing."""

import ast
import re
import runpy
from pathlib import Path

import paddle
import pytest
from paddle_runs import Net, parameters

import polyopt
import polyopt_paddle
from polyopt_paddle import private

ADAPTER = [path for path in Path(private.__file__).parent.glob("*.py") if path.stem != "private"]
UNDOCUMENTED = re.compile(
    r"(paddle\.(base|framework|pir|jit\.(sot|marker)|static\.(nn|pir_io))|nn\.(layer|clip))\b"
)


def nodes(paths):
    return [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]


def our_names():
    """Return the methods and attributes that polyopt's classes give themselves."""
    found = nodes([*ADAPTER, Path(polyopt.runtime.stepper.__file__)])
    stored = [each for each in found if isinstance(each, ast.Attribute)]
    names = {each.attr for each in stored if isinstance(each.ctx, ast.Store)}
    names |= {each.name for each in found if isinstance(each, ast.FunctionDef)}
    return names | {"_replace"}


@pytest.mark.parametrize("path", ADAPTER, ids=lambda path: path.stem)
def test_no_other_module_spells_one(path):
    native = paddle.optimizer.Adam(parameters=parameters())
    inherited = {name for name in dir(native) if re.match("_[^_]", name)}
    ours, found = our_names() - inherited | set(private.OVERRIDDEN), []
    for node in nodes([path]):
        if isinstance(node, ast.Attribute):
            hidden = re.match("_[^_]", node.attr) and node.attr not in ours
            if hidden or UNDOCUMENTED.match(ast.unparse(node)):
                found.append(ast.unparse(node))
        elif isinstance(node, ast.ImportFrom) and UNDOCUMENTED.match(node.module):
            found.append(node.module)
        elif isinstance(node, ast.Constant) and node.value in inherited:
            found.append(node.value)
        elif isinstance(node, ast.FunctionDef) and node.name in inherited - ours:
            found.append(node.name)
    assert not found


@pytest.mark.parametrize(
    ("owner", "name"),
    [(paddle.base.core.eager, "get_all_grads"), (paddle.optimizer.Optimizer, "_apply_optimize")],
)
def test_a_missing_name_is_reported_on_import(monkeypatch, owner, name):
    monkeypatch.delattr(owner, name)
    with pytest.raises(ImportError, match=f"{name}, which paddle {paddle.__version__} .* Upgrade"):
        runpy.run_path(private.__file__)


def test_a_missing_attribute_is_reported_on_use():
    model = Net()
    optimizer = paddle.optimizer.Adam(parameters=model.parameters())
    del optimizer._accumulators_holder
    with pytest.raises(ImportError, match=f"_accumulators_holder, .* {paddle.__version__} .* Upgr"):
        polyopt_paddle.export(model, optimizer)


def test_an_older_paddle_is_refused_but_a_develop_build_is_not(monkeypatch):
    monkeypatch.setattr(paddle, "__version__", "0.0.0")
    runpy.run_path(private.__file__)
    monkeypatch.setattr(paddle, "__version__", "2.6.2")
    with pytest.raises(ImportError, match=r"needs paddle 3\.0 or later, but 2\.6\.2 is installed"):
        runpy.run_path(private.__file__)
