"""The suite can fail: with any one option of any rule changed, some case breaks."""

import contextlib
import typing

import pytest

from conformance.cases import CASES
from conformance.measure import MismatchError
from conformance.report import covers
from conformance.targets import Target
from conformance.test_rules import compare
from polyopt.rule import options_of, same_algorithm, with_options
from polyopt.rules import BUILT_IN

STEPS = 30


def _choices(hint):
    """Return the values of a switch. A number that may be None has that one."""
    if typing.get_origin(hint) is typing.Literal:
        return list(typing.get_args(hint))
    if hint in (bool, type(None)):
        return [True, False] if hint is bool else [None]
    members = () if typing.get_origin(hint) is tuple else typing.get_args(hint)
    return [value for member in members for value in _choices(member)]


def _nudged(value, index):
    if index is not None:
        return tuple(_nudged(x, None) if at == index else x for at, x in enumerate(value))
    return value + 1 if isinstance(value, int) else value and 0.99 * value


def _changes(cls):
    """Yield each option with a label, and a function from its value to a wrong one."""
    for option, hint in typing.get_type_hints(cls).items():
        if option not in (defaults := options_of(cls())):
            continue
        for choice in _choices(hint):
            yield option, f"{option}={choice}", lambda value, choice=choice: choice
        default = defaults[option]
        if isinstance(default, tuple):
            for at in range(len(default)):
                yield option, f"{option}[{at}]", lambda value, at=at: _nudged(value, at)
        elif not isinstance(default, bool | str) and len(_choices(hint)) < 2:
            yield option, option, lambda value: _nudged(value, None)


ROWS = [
    covers(
        cls, option, change, backend="numpy", subject=cls.name, route="option", id=f"{cls.name}-{x}"
    )
    for cls in BUILT_IN
    for option, x, change in _changes(cls)
    # AdamW is Adam with other defaults, and NorMuon has all of Muon's options.
    if "update" in vars(cls) or option not in options_of(cls.__base__())
]


@pytest.mark.slow(keep=3)
@pytest.mark.parametrize(("cls", "option", "change"), ROWS)
def test_changing_it_breaks_a_case(cls, option, change, lab):
    for case in (each for each in CASES if same_algorithm(type(each.rule), cls)):
        value = getattr(case.rule, option)
        if change(value) == value or (option == "global_norm" and case.norms):
            continue
        with contextlib.suppress(ValueError):  # The rule refuses this combination.
            wrong = with_options(case.rule, {option: change(value)})
            target = Target("numpy", "eager", (*case.only, "float64")[0])
            try:
                compare(lab, case, target, STEPS, rule=wrong)
            except MismatchError:
                return
    pytest.fail("Every case passes with the wrong value. Add one in which this option matters.")
