"""Make a framework's usual kind of optimizer class from a rule.

An adapter writes one constructor, in a subclass of `RuleClass` and of its `Optimizer`. Each rule
gets a subclass of that, whose signature and docstring also have the rule's options.
"""

import dataclasses
import functools
import inspect
import re
import sys
from collections.abc import Iterable
from typing import Any, ClassVar, TypeVar, cast, get_type_hints

from polyopt.rule import Rule

C = TypeVar("C", bound="RuleClass")
_KEYWORD = inspect.Parameter.KEYWORD_ONLY
_LEARNING_RATES = ("lr", "learning_rate")


class RuleClass:
    """An optimizer whose class says which rule it follows."""

    _rule_class: ClassVar[type[Rule]]

    def __reduce_ex__(self, protocol: Any) -> Any:
        """If the adapter does not offer the class by name, a pickle says how to make it again."""
        reduced: Any = super().__reduce_ex__(protocol)
        cls = type(self)
        if (
            "_rule_class" not in vars(cls)
            or vars(sys.modules[cls.__module__]).get(cls.__name__) is cls
        ):
            return reduced
        return _blank, (cls.__base__, cls._rule_class), *reduced[2:]


def take_rule(optimizer: RuleClass, keywords: dict[str, Any]) -> Rule:
    """Remove the rule's options from a constructor's keywords, and build the rule."""
    rule = optimizer._rule_class
    names = [field.name for field in dataclasses.fields(rule) if field.name != "lr"]
    return rule(**{name: keywords.pop(name) for name in names if name in keywords})


def _blank(template: type[RuleClass], rule: type[Rule]) -> RuleClass:
    return object.__new__(class_for(template, rule))


def class_for(template: type[C], rule: type[Rule]) -> type[C]:
    """Return the subclass of an adapter's `template` that follows a rule, always the same one."""
    if not (isinstance(rule, type) and issubclass(rule, Rule)):
        raise TypeError(
            f"rule must be a subclass of polyopt.Rule, such as polyopt.Lion, not {rule!r}. Pass "
            "the class itself, and give its options to the optimizer."
        )
    return cast(type[C], _class_for(cast(Any, template), cast(Any, rule)))


@functools.cache
def _class_for(template: Any, rule: type[Rule]) -> type:
    def construct(self: Any, *arguments: Any, **keywords: Any) -> None:
        template.__init__(self, *arguments, **keywords)

    declare(construct, _parameters(template, rule))
    construct.__name__, construct.__qualname__ = "__init__", f"{rule.__name__}.__init__"
    attributes = {
        "__init__": construct,
        "__module__": template.__module__.partition(".")[0],
        "__doc__": _docstring(template, rule),
        "_rule_class": rule,
    }
    return cast(type, type(template)(rule.__name__, (template,), attributes))


def declare(constructor: Any, parameters: Iterable[inspect.Parameter]) -> None:
    """Show `help`, and the trainers that read signatures, what a constructor really takes."""
    ordered = sorted(parameters, key=lambda each: each.kind)
    constructor.__signature__ = inspect.Signature(ordered, return_annotation=None)


def _parameters(template: type, rule: type[Rule]) -> list[inspect.Parameter]:
    """Return the template's positional parameters, the rule's options, and the other keywords."""
    optimizer = template.__bases__[-1]
    own, general, options = (
        list(inspect.signature(each).parameters.values())
        for each in (vars(template)["__init__"], vars(optimizer)["__init__"], rule)
    )
    hints = get_type_hints(rule)
    positional = [
        each.replace(default=rule.lr) if each.name in _LEARNING_RATES else each
        for each in own
        if each.kind < _KEYWORD
    ]
    keywords = [
        x.replace(annotation=hints[x.name], kind=_KEYWORD) for x in options if x.name != "lr"
    ]
    keywords += [each for each in (*own, *general) if each.kind is _KEYWORD]
    by_name: dict[str, inspect.Parameter] = {}
    for each in (*positional, *keywords):  # An option hides a keyword of the same name.
        by_name.setdefault(each.name, each)
    return list(by_name.values())


def _docstring(template: type, rule: type[Rule]) -> str:
    """Fill the template's docstring with the rule's description and options."""
    text = inspect.cleandoc(rule.__doc__ or "")
    description = re.split(r"^(?:Args|Raises|Examples?):$", text, flags=re.MULTILINE)[0].strip()
    section = re.search(r"^Args:\n((?:    .*\n?)+)", text, re.MULTILINE)
    entries = re.findall(r"^    \w.*(?:\n {8}.*)*", section[1] if section else "", re.MULTILINE)
    options = "".join(f"\n{entry}" for entry in entries if not entry.startswith("    lr:"))
    form = inspect.cleandoc(template.__doc__ or "")
    return form.format(description=description, options=options, name=rule.__name__)
