"""Write an adapter's `__init__.pyi`, which shows editors and type checkers its constructors.

The classes get their signatures when they are made, where those tools cannot see them. Run this
after changing a rule's options or an optimizer's keywords, once for each framework:

    python adapters/write_stubs.py torch
"""

import importlib
import inspect
import re
import subprocess
import sys
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

from polyopt.adapter import DropInKeywords

# The names that the frameworks' own annotations use. ruff drops those that a stub does not need.
_IMPORTS = {
    "torch": "from torch import Tensor\nfrom torch.distributed import ProcessGroup",
    "paddle": (
        "from paddle import Tensor\nfrom paddle.nn import Layer\n"
        "from paddle.nn.clip import GradientClipBase\nfrom paddle.optimizer.lr import LRScheduler\n"
        "from paddle.regularizer import WeightDecayRegularizer"
    ),
    "mindspore": (
        "from mindspore import Parameter, Tensor\nfrom mindspore.nn import Cell\n"
        "from mindspore.nn.learning_rate_schedule import LearningRateSchedule"
    ),
}


def _annotation(parameter: inspect.Parameter) -> str:
    hint = parameter.annotation
    if hint is parameter.empty:
        return "Any"
    text = hint if isinstance(hint, str) else inspect.formatannotation(hint)
    text = re.sub(r"\b(?:[a-z_]\w*\.)+(?=[A-Z])", "", text)  # Classes are imported by name.
    return re.sub(r"\b_\w+Config\b", "dict[str, Any]", text).replace("NoneType", "None")


def _parameters(function: Any) -> list[inspect.Parameter]:
    return list(inspect.signature(function).parameters.values())[1:]


def _keywords(name: str, parameters: list[inspect.Parameter]) -> str:
    """Declare the keywords that many constructors share."""
    shared = (each for each in parameters if each.kind is each.KEYWORD_ONLY)
    fields = "".join(f"    {each.name}: {_annotation(each)}\n" for each in shared)
    return f"class {name}(TypedDict, total=False):\n{fields}"


def _class(cls: Any, base: str, keywords: str, shared: Container[str]) -> str:
    parameters = _parameters(cls.__init__)
    takes_any = parameters[-1].kind is inspect.Parameter.VAR_KEYWORD
    texts = []
    for each in parameters:
        if each.kind is each.KEYWORD_ONLY and each.name in shared and not takes_any:
            continue
        if each.kind is each.KEYWORD_ONLY and "*" not in texts:
            texts.append("*")
        stars = "**" if each.kind is each.VAR_KEYWORD else ""
        default = "" if each.default is each.empty else f" = {each.default!r}"
        texts.append(f"{stars}{each.name}: {_annotation(each)}{default}")
    if not takes_any:
        texts.append(f"**keywords: Unpack[{keywords}]")
    summary = "\n    ".join(cls.__doc__.split("\n\n")[0].splitlines())
    return (
        f'class {cls.__name__}({base}):\n    """{summary}"""\n'
        f"    def __init__(self, {', '.join(texts)}) -> None: ...\n"
    )


def _classes(package: Any, classes: list[Any]) -> Iterator[str]:
    """A drop-in is declared as a subclass of itself, which type checkers know without keywords."""
    general = [x for x in _parameters(package.Optimizer.__init__) if x.name != "learning_rate"]
    of_drop_ins = _parameters(DropInKeywords.__init__)
    yield _keywords("_Keywords", general)
    yield _keywords("_DropInKeywords", of_drop_ins)
    for cls in classes:
        if cls.__module__ == package.__name__:
            yield _class(cls, "Optimizer", "_Keywords", {each.name for each in general})
        else:
            shared = {each.name for each in of_drop_ins}
            yield _class(cls, f"drop_ins.{cls.__name__}", "_DropInKeywords", shared)


def stub_of(framework: str) -> str:
    """Return the text of an adapter's stub, for the version of its framework that is installed."""
    package = importlib.import_module(f"polyopt_{framework}")
    source = Path(str(package.__file__)).read_text()
    classes = [
        each
        for each in map(vars(package).get, package.__all__)
        if isinstance(each, type) and hasattr(each.__init__, "__signature__")
    ]
    # The package's other names are imported as it imports them.
    imports = re.findall(r"^from polyopt_\w+[\w.]* import (?:\([^)]*\)|.*)", source, re.MULTILINE)
    declared = rf"\b(?:{'|'.join(each.__name__ for each in classes)})\b,?"
    others = [re.sub(r",\s*\)", ")", re.sub(declared, "", x).partition("#")[0]) for x in imports]
    version = sys.modules[framework].__version__.partition("+")[0]
    text = "\n".join(
        [
            f"# Written by adapters/write_stubs.py, from {framework} {version}.",
            "from collections.abc import Callable, Iterable, Mapping, Sequence",
            "from typing import Any, Literal, Optional, TypedDict, Union",
            "from math import inf\nfrom typing_extensions import Unpack",
            _IMPORTS[framework],
            f"from {package.__name__} import drop_ins",
            *(each for each in others if not re.search(r"import [\s(),]*$", each)),
            f"__all__ = {package.__all__!r}",
            *_classes(package, classes),
        ]
    )
    for command in (("check", "--fix-only", "--unsafe-fixes"), ("format",)) * 2:
        ruff = [sys.executable, "-m", "ruff", *command, "--quiet"]
        arguments = [*ruff, "--stdin-filename", str(stub_path(framework).with_stem("stub")), "-"]
        text = subprocess.check_output(arguments, input=text, text=True)
    return text


def stub_path(framework: str) -> Path:
    return Path(__file__).parent / f"polyopt_{framework}" / "__init__.pyi"


if __name__ == "__main__":
    stub_path(sys.argv[1]).write_text(stub_of(sys.argv[1]))
