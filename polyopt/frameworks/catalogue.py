"""The frameworks, and their classes by the names that users type: `paddle.AdamW`."""

import difflib
import re
from importlib.metadata import entry_points

from polyopt.checkpoint.weights import Naming
from polyopt.errors import CheckpointError, listing
from polyopt.frameworks import mindspore, paddle, torch
from polyopt.frameworks.interface import Framework
from polyopt.model.dialect import NativeClass

_BUILT_IN = (torch.FRAMEWORK, paddle.FRAMEWORK, mindspore.FRAMEWORK)
_ADDED: list[Framework] = [each.load() for each in entry_points(group="polyopt.frameworks")]
FRAMEWORKS = {each.name: each for each in (*_BUILT_IN, *_ADDED)}
USUAL = _BUILT_IN[0]  # whose a file is taken to be if its format does not tell
CLASSES = {str(each): each for framework in FRAMEWORKS.values() for each in framework.classes}
LIBRARY_CLASSES = {
    name: NativeClass(x.name, each)
    for x in FRAMEWORKS.values()
    for name, each in x.libraries.items()
}


def naming_of(framework: str) -> Naming:
    """A checkpoint may come from a framework that is not installed here."""
    return FRAMEWORKS[framework].naming if framework in FRAMEWORKS else Naming(framework=framework)


def bugs_of(native: NativeClass) -> list[str]:
    bugs = FRAMEWORKS[native.framework].bugs.values()
    return [bug.fault for bug in bugs if native.dialect.name in bug.classes or not bug.classes]


def _short(path: str) -> str:
    return re.sub(r"\.(optim|optimizer|optimization|nn)(?=\.)", "", path).lower()


def find_class(text: str) -> NativeClass:
    """Return the class that is called so, with or without its module path, in any case."""
    short = _short(text.removeprefix("polyopt_"))
    classes = CLASSES | LIBRARY_CLASSES
    known = {_short(x): each for name, each in classes.items() for x in (name, each.path)}
    if short in known:
        return known[short]
    close = [name for name in known if name.endswith(f".{short}")]
    close = close or difflib.get_close_matches(short, known) or list(known)[:1]
    raise CheckpointError(
        f"{text!r} is not a known optimizer class. Write the framework and the class, as in "
        f"{listing({str(known[name]): None for name in close})}."
    )
