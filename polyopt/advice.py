"""Advice in the caller's terms.

A message is written once, with the command's options, as in "Pass --layer 'head'=linear". For a
Python caller, `worded` makes that "Pass layer={'head': 'linear'}". An option's value follows it
after one space. It is quoted, a number, a placeholder in capitals, or has a = or a dot in it. Only
--to, --without and --layout take a plain word. Text in quotes or backticks is left as it is.
"""

import ast
import contextlib
import re
from collections.abc import Collection, Iterator, Mapping
from contextvars import ContextVar
from typing import NamedTuple

FLAGS = {"accept_pairing", "approximate", "drop_optimizer", "force", "mixed_steps"}
_MAPPINGS = {"group", "layer", "members", "rename", "set", "target_layer"}
_LISTS = {"rules", "without"}
_PLACEHOLDERS = {"CLASS", "FILE", "GROUP", "KIND", "NEW", "OLD", "PATTERN", "VALUE", "WHAT"}
_TAKE_A_WORD = {"layout", "to", "without"}

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_TEXT = rf"""(?<![\w'"])(?:{_QUOTED})|`[^`]*`"""
_VALUE = rf"""(?!--)(?:(?<![^ =])(?:{_QUOTED})|(?<==)\([^()]*\)|[^\s,;:'"`().]|\.(?=[\w*]))+"""
# One option with its value, as often as it is repeated.
_OPTION = re.compile(
    rf"{_TEXT}|(?<![^\s(])--(?P<name>[a-z]+(?:-[a-z]+)*)"
    rf"(?P<values> {_VALUE}(?:\s+--(?P=name) {_VALUE})*)?"
)
_SENTENCE = re.compile(rf"(?:{_TEXT}|[^.]|\.(?! ))+\.?\s*")


class Caller(NamedTuple):
    """Who is advised.

    Attributes:
        is_command: Whether it is the command, and not a Python function.
        options: The keywords that it takes, or None if it takes all that it is advised.
        elsewhere: For a keyword that it lacks, the function that takes it.
        instead: What takes the place of the sentences that advise any other keyword.
    """

    is_command: bool = False
    options: Collection[str] | None = None
    elsewhere: Mapping[str, str] = {}
    instead: str = ""


_CALLER: ContextVar[Caller | None] = ContextVar("caller", default=None)


@contextlib.contextmanager
def _advising(caller: Caller) -> Iterator[None]:
    token = _CALLER.set(caller)
    try:
        yield
    finally:
        _CALLER.reset(token)


@contextlib.contextmanager
def advising(caller: Caller) -> Iterator[None]:
    """Word advice for a public function or the command. The outermost is the user's own call."""
    with _advising(_CALLER.get() or caller):
        yield


def advising_only(
    options: Collection[str], instead: str
) -> contextlib.AbstractContextManager[None]:
    """Advise only these options in a part of a call, such as the reading of a template."""
    return _advising(Caller((_CALLER.get() or Caller()).is_command, options, {}, instead))


def _unquoted(value: str) -> str:
    return re.sub(_QUOTED, lambda found: ast.literal_eval(found[0]), value)


def _string(text: str) -> str:
    return text if text in _PLACEHOLDERS else repr(text)


def _literal(text: str) -> str:
    is_literal = re.fullmatch(r"N|True|False|None|-?\d[\d.e+-]*|\(.*\)", text)
    return text if is_literal else _string(text)


def _item(name: str, text: str) -> str:
    if name == "group":
        pattern, _, setting = text.partition(":")
        return f"{_string(pattern)}: {{{_item('set', setting)}}}"
    key, _, value = text.partition("=")
    return (
        f"{_literal(key) if name == 'members' else _string(key)}: "
        f"{_literal(value) if name == 'set' else _string(value)}"
    )


def _keyword(name: str, values: list[str]) -> str:
    texts = list(map(_unquoted, values))
    if name in FLAGS:
        return f"{name}=True"
    if name in _MAPPINGS:
        return f"{name}={{{', '.join(_item(name, each) for each in texts) or '...'}}}"
    if name in _LISTS:
        return f"{name}=[{', '.join(_string(x) for x in texts if x != 'MODULE') or '...'}]"
    if not texts:
        return f"{name}="
    return f"{name}={_literal(texts[0]) if texts == values else repr(texts[0])}"


def _name(found: re.Match[str]) -> str:
    return (found["name"] or "").replace("-", "_")


def _in_python(found: re.Match[str], caller: Caller) -> str:
    if not (name := _name(found)):
        return found[0]
    rest = found["values"] or ""
    values = re.findall(rf"(?<= ){_VALUE}", rest)
    has_value = name in _TAKE_A_WORD or re.search(r"""['"=.\d]|^ [A-Z]+$""", rest)
    if has_value and name not in FLAGS:
        keyword, rest = _keyword(name, values), ""
    else:
        keyword = _keyword(name, [])
    if name in caller.elsewhere and name not in (caller.options or ()):
        keyword = f"{caller.elsewhere[name]}(..., {keyword})"
    return keyword + rest


def worded(message: str) -> str:
    """Return a message as the present caller can follow it."""
    if "--" not in message:
        return message
    caller = _CALLER.get() or Caller()
    if caller.options is not None:
        known = {"", *caller.options, *caller.elsewhere}
        cause, *sentences = _SENTENCE.findall(message)
        kept = [x for x in sentences if known.issuperset(map(_name, _OPTION.finditer(x)))]
        if caller.instead and kept != sentences:
            message = f"{''.join([cause, *kept]).strip()} {caller.instead}"
    if caller.is_command:
        return message
    return _OPTION.sub(lambda found: _in_python(found, caller), message)
