"""The shape of the package: who may name a framework, who imports whom, and what users import."""

import ast
import graphlib
import pkgutil
import re
from pathlib import Path

import pytest

import polyopt
from polyopt.frameworks.catalogue import COMPARABLE

ROOT = Path(polyopt.__file__).parent
MODULES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
}
OWN_FOLDERS = tuple(f"polyopt.frameworks.{name}" for name in COMPARABLE)
TRAINERS = tuple(
    f"polyopt.trainers.{x}"
    for x in (
        "hugging_face",
        "paddlenlp",
        "mindformers",
        "fsdp",
        "torchtitan",
        "verl",
        "deepspeed",
        "catalogue",
    )
)
NAME = re.compile(rf"(polyopt_)?({'|'.join(COMPARABLE)})(\.\w+)*\.?", re.IGNORECASE)


def imports_of(module):
    for node in ast.walk(ast.parse(MODULES[module].read_bytes())):
        if isinstance(node, ast.ImportFrom):
            for inner in (f"{node.module}.{alias.name}" for alias in node.names):
                yield inner if inner in MODULES else node.module
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def framework_names(source):
    """Return the strings that are nothing but a framework's name, or one of its classes'."""
    texts = [x.value for x in ast.walk(ast.parse(source)) if isinstance(x, ast.Constant)]
    return [text for text in texts if isinstance(text, str) and NAME.fullmatch(text)]


def test_only_a_frameworks_own_folder_and_its_trainers_name_it():
    assert framework_names("if x == 'paddle' or y in {'torch.AdamW': 1}: 'as in torch'") == [
        "paddle",
        "torch.AdamW",
    ]
    exempt = (*OWN_FOLDERS, *TRAINERS, "polyopt.old_pickles")  # Pickles name the adapters' modules.
    others = [module for module in MODULES if not module.startswith(exempt)]
    assert not {x: found for x in others if (found := framework_names(MODULES[x].read_bytes()))}
    importers = {x for x in others if any(each.startswith(OWN_FOLDERS) for each in imports_of(x))}
    assert importers == {"polyopt.frameworks.catalogue"}


def test_there_is_no_import_circle():
    # The package's own front page imports nearly all, and lets its parts import one another by it.
    graph = {x: set(imports_of(x)) & MODULES.keys() - {"polyopt"} for x in MODULES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


@pytest.mark.parametrize(
    "path",
    [
        *("adapter.Backend", "adapter.Stepper", "adapter.driver.Driver", "options.Beta"),
        *("scalar.where", "onnx.to_rule", "rules.Lion", "testing.check_rule", "load", "convert"),
    ],
)
def test_the_released_paths_work(path):
    assert pkgutil.resolve_name(f"polyopt.{path}") is not None
