"""The public names, what their docstrings lack, and the examples in those."""

import doctest
import inspect
import re
import typing

import pytest

_ENTRIES = re.compile(r"^(?:Args|Keyword Args|Attributes):\n((?:    .*\n?)+)", re.MULTILINE)
_IMPORT = re.compile(r">>> (?:import|from) .*?(torch|paddle|mindspore|optax)")


def _methods(cls):
    """Yield the methods and properties that polyopt adds, but none that overrides another."""
    for base in cls.__mro__:
        for name in vars(base) if base.__module__.startswith("polyopt") else ():
            member = getattr(base, name, None)
            overrides = any(hasattr(each, name) for each in base.__mro__[1:])
            is_method = inspect.isroutine(member) or isinstance(member, property)
            if is_method and not (name.startswith("_") or overrides):
                yield name, member, base


def public(*modules):
    """Return the classes and functions that modules export, and their methods, by dotted name."""
    found, owners = {}, {}
    for module in modules:
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.ismodule(value):
                found |= public(value)
            elif inspect.isclass(value) or inspect.isroutine(value):
                found[path] = value, False
                for method, member, base in _methods(value) if inspect.isclass(value) else ():
                    if owners.setdefault((base, method), path) == path:
                        found[f"{path}.{method}"] = member, True
    return found


def _parameters(value):
    """Return the names that need an entry. Those of `**options: Unpack[...]` are its keys."""
    if inspect.isclass(value) and issubclass(value, Exception):
        return set()
    names = set()
    for each in inspect.signature(value).parameters.values():
        if each.kind is each.VAR_KEYWORD and str(each.annotation).count("Unpack["):
            if each.name not in _entries(value):
                names |= typing.get_args(each.annotation)[0].__annotations__.keys()
        else:
            names.add(each.name)
    return names - {"self"}


def _entries(value):
    sections = "".join(_ENTRIES.findall(inspect.cleandoc(value.__doc__)))
    return set(re.findall(r"^    \**(\w+): \S", sections, re.MULTILINE))


def _described_by_bases(value):
    """An optimizer class may leave arguments to its native class or to the adapter's Optimizer."""
    names = set()
    for base in value.__mro__[1:] if inspect.isclass(value) else ():
        is_stand_in = base.__name__ == f"{value.__name__}Arguments"  # An older torch has no Muon.
        if base.__module__.startswith("polyopt") and not is_stand_in:
            names |= _entries(base) if base.__name__ == "Optimizer" else set()
        elif base.__name__ == value.__name__ or is_stand_in:
            # MindSpore's classes hide their signatures, in which every argument is positional.
            own = inspect.signature(value).parameters.values()
            names |= {each.name for each in own if each.kind is not each.KEYWORD_ONLY}
            names |= inspect.signature(base).parameters.keys()
    return names


def gaps(*modules):
    """List what the docstrings lack. A method may rely on the example of its class."""
    found = []
    for path, (value, is_method) in public(*modules).items():
        if not value.__doc__:
            found.append(f"{path} has no docstring")
        elif not isinstance(value, property):
            missing = sorted(_parameters(value) - _entries(value) - _described_by_bases(value))
            found += [f"{path} has no entry for {name}" for name in missing]
            returns = inspect.isroutine(value) and inspect.signature(value).return_annotation
            if returns not in (False, None, "None") and "Returns:\n" not in value.__doc__:
                found.append(f"{path} has no Returns")
            if not (is_method or doctest.DocTestParser().get_examples(value.__doc__)):
                found.append(f"{path} has no example")
    return found


def examples(framework, *modules):
    """Return as test cases the docstrings whose examples import this framework, or None."""
    cases = []
    for path, (value, _) in public(*modules).items():
        imported = _IMPORT.search(text := value.__doc__ or "")
        if ">>>" in text and (imported and imported[1]) == framework:
            cases.append(pytest.param(text, id=path))
    return cases


def run_example(text, folder, monkeypatch):
    """Run a docstring's example as a reader would: in an empty folder, with nothing imported."""
    monkeypatch.chdir(folder)
    example = doctest.DocTestParser().get_doctest(text, {"__name__": "__main__"}, "", None, 0)
    failed, attempted = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example)
    assert attempted
    assert not failed
