"""Checks of the adapters' constructors that are the same in every framework."""

import dataclasses
import inspect
import runpy
import sys

import pytest

import polyopt
from manual import ROOT
from polyopt.adapter import DropInKeywords
from polyopt.rules import BUILT_IN

# Each is a set of a drop-in's keywords, with the type of weights that gives it an effect.
FORMS = {
    "int8": ({"state_dtype": "int8", "seed": 3}, "float32"),
    "bfloat16 state": ({"state_dtype": "bfloat16", "max_grad_norm": 0.5}, "float16"),
    "stochastic": ({"rounding": "stochastic"}, "float16"),
    "masters": ({"master_weights": True}, "float16"),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Shifted(polyopt.Rule):
    """A user's rule, with an option that is also a keyword of `Optimizer`."""

    lr: float = 0.25
    seed: int = 0

    def update(self, xp, param, grad, state, step):
        return param - self.lr * (grad + self.seed), state


def rule_classes(adapter):
    """Return the rules whose names are no drop-in's."""
    return [x for x in BUILT_IN if issubclass(getattr(adapter, x.__name__), adapter.Optimizer)]


def drop_ins(adapter):
    classes = [x for x in map(vars(adapter).get, adapter.__all__) if isinstance(x, type)]
    return [each for each in classes if each.__module__.endswith("drop_ins")]


def other_options(rule):
    """Return options that differ from a rule's defaults."""
    options = {"weight_decay": 0.07}
    if hasattr(rule, "betas"):
        options["betas"] = tuple(each * 0.9 for each in rule.betas)
    return options


def check_signature(cls, rule, positional):
    parameters = inspect.signature(cls.__init__).parameters
    assert list(parameters)[1:3] == positional
    assert all(each.kind is each.KEYWORD_ONLY for each in list(parameters.values())[3:])
    for field in dataclasses.fields(rule):
        name = "learning_rate" if field.name not in parameters else field.name
        assert parameters[name].default == getattr(rule, field.name)
    assert {"state_dtype", "rounding", "max_grad_norm"} < parameters.keys()


def native_arguments(cls):
    """Return a constructor's parameters, without those that only drop-ins have."""
    found = inspect.signature(cls).parameters
    added = {field.name for field in dataclasses.fields(DropInKeywords)} & found.keys()
    assert all(found[name].kind is inspect.Parameter.KEYWORD_ONLY for name in added)
    return [(x.name, x.kind, x.default) for x in found.values() if x.name not in added]


def check_stub_is_current(framework):
    pytest.importorskip("ruff")
    script = runpy.run_path(str(ROOT / "adapters/write_stubs.py"))
    stub = script["stub_path"](framework).read_text()
    if sys.modules[framework].__version__.partition("+")[0] not in stub.partition("\n")[0]:
        pytest.skip("The stub has the native signatures of another version.")
    assert stub == script["stub_of"](framework), f"Run adapters/write_stubs.py {framework}"
